"""Checks of the caller's arrays, with errors that name the offending value."""

from typing import Any

import numpy as np
from scipy import sparse

from formulations import InputError
from formulations.contract import Array, Matrix
from svmqp.kernels.functions import as_matrix

LARGEST_VALUE = 1e100
"""Squares and products of larger inputs would overflow."""


def checked_matrix(X: Any, name: str = "X") -> Matrix:
    """A finite two-dimensional float64 matrix."""
    # A plain float64 array needs only the test below, at a tenth of the general check's cost.
    plain = type(X) in (np.ndarray, sparse.csr_array, sparse.csr_matrix) and X.dtype == np.float64
    if not (plain and X.ndim == 2 and all(X.shape)):
        from sklearn.utils import check_array

        try:
            X = check_array(X, accept_sparse=True, input_name=name, ensure_all_finite=False)
        except ValueError as error:
            raise InputError(str(error)) from None
    X = as_matrix(X)
    values = X.data if sparse.issparse(X) else X
    if values.size and not (values.min() > -LARGEST_VALUE and values.max() < LARGEST_VALUE):
        found = sparse.coo_array(X)
        first = np.argmin(np.abs(found.data) < LARGEST_VALUE)
        raise InputError(
            f"{name} has {found.data[first]} in row {found.row[first]}, column {found.col[first]}. "
            f"Values must be finite, not NaN, and below {LARGEST_VALUE:g}: impute, drop or rescale."
        )
    return X


def one_per_row(values: Any, n: int, name: str) -> Array:
    array = np.asarray(values)
    if array.shape[:1] != (n,):
        raise InputError(f"{name} has shape {array.shape}, but X has {n} rows; give one per row.")
    return array


def one_value_per_row(values: Any, n: int, name: str) -> Array:
    array = one_per_row(values, n, name)
    if array.size != n:
        raise InputError(f"{name} has shape {array.shape}; give one value per row.")
    return array.reshape(n)


def checked_numbers(values: Any, n: int, name: str) -> Array:
    column = one_value_per_row(values, n, name)
    try:
        numbers = column.astype(
            np.float64, casting="safe" if column.dtype.kind == "c" else "unsafe"
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}.") from None
    return np.asarray(checked_matrix(numbers[:, None], name)[:, 0])


class Extras(dict[str, Array]):
    def __missing__(self, key: str) -> Array:
        raise InputError(
            f"The formulation reads data.extras[{key!r}], but extras has {list(self)}. Pass "
            f"extras={{{key!r}: one value for each row}}."
        )


def checked_extras(extras: Any, n: int) -> dict[str, Array]:
    """From a mapping or a DataFrame."""
    keys = () if extras is None else extras
    return {key: one_per_row(extras[key], n, f"extras[{key!r}]") for key in keys}


def checked_weights(sample_weight: Any, n: int) -> Array:
    if sample_weight is None:
        return np.ones(n)
    if np.asarray(sample_weight).ndim == 0:
        sample_weight = np.full(n, sample_weight)
    weight = checked_numbers(sample_weight, n, "sample_weight")
    if weight.min() < 0:
        raise InputError(
            f"sample_weight is {weight.min()} in row {weight.argmin()}; give 0 or more."
        )
    if not weight.any():
        raise InputError("Every sample_weight is zero; give at least one row a positive weight.")
    return weight
