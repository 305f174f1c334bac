"""Checks of the caller's arrays, with errors that name the offending value."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from formulations import InputError
from formulations.contract import Array, Matrix
from svmqp.kernels.functions import Kernel, as_matrix, calls_function
from svmqp.kernels.gram import dense

LARGEST_VALUE = 1e100
"""Squares and products of larger inputs would overflow."""


def checked_table(X: Any, name: str = "X") -> Matrix:
    """A finite matrix of numbers, whose rows can be sliced. An array is not copied."""
    # A plain array needs only the test below, at a tenth of the general check's cost.
    plain = type(X) in (np.ndarray, sparse.csr_array, sparse.csr_matrix) and X.dtype.kind in "fiu"
    if not (plain and X.ndim == 2 and all(X.shape)):
        from sklearn.utils import check_array

        try:
            X = np.asarray(X) if isinstance(X, list | tuple) else X
            text = isinstance(X, np.ndarray) and X.dtype.kind in "US"  # As from `csv.reader`.
            X = X.astype(np.float64) if text else X
            X = check_array(X, accept_sparse=True, input_name=name, ensure_all_finite=False)
        except ValueError as error:
            raise InputError(str(error) if name == "X" else f"{name}: {error}") from None
        X = sparse.csr_array(X) if sparse.issparse(X) else np.asarray(X)
        X = X if X.dtype.kind in "fiub" else as_matrix(X)
    values = X.data if sparse.issparse(X) else X
    if values.size and not max(float(values.max()), -float(values.min())) < LARGEST_VALUE:
        found = sparse.coo_array(as_matrix(X))
        first = np.argmin(np.abs(found.data) < LARGEST_VALUE)
        raise InputError(
            f"{name} has {found.data[first]} in row {found.row[first]}, column {found.col[first]}. "
            f"Values must be finite, not NaN, and below {LARGEST_VALUE:g}: impute, drop or rescale."
        )
    return X


def checked_matrix(X: Any, name: str = "X", kernel: Kernel | None = None) -> Matrix:
    """A finite matrix, in the form that `as_matrix` gives it for this kernel."""
    matrix = as_matrix(checked_table(X, name), kernel)
    mixed = not hasattr(X, "dtype") and matrix.dtype == np.float64
    if mixed and kernel and calls_function(kernel) and np.abs(matrix).max() >= 2**53:
        import pandas

        given = pandas.DataFrame(X, dtype=object).to_numpy()
        if (rounded := given[given != matrix.astype(object)]).size:
            raise InputError(
                f"{name} has {rounded[0]}, which float64 would round before the kernel function "
                f"sees it. Give {name} as an array of one integer type, or number such values "
                "from 0."
            )
    return matrix


def column_names(X: Any, extras: Any = None) -> dict[str, tuple[str, ...]]:
    """The columns of X and of each extra, where those are DataFrames."""
    tables = {"X": X} | {f"extras[{key!r}]": extras[key] for key in _keys(extras)}
    return {
        name: tuple(map(str, table.columns))
        for name, table in tables.items()
        if hasattr(table, "columns")
    }


def require_same_columns(fitted: Mapping[str, tuple[str, ...]], X: Any, extras: Any = None) -> None:
    """Names that are all new say nothing about the order, and pass like an array's lack of them."""
    for name, given in column_names(X, extras).items() if fitted else ():
        known = fitted.get(name, given)
        if len(given) == len(known) and given != known and not set(given).isdisjoint(known):
            at = next(j for j in range(len(given)) if given[j] != known[j])
            raise InputError(
                f"Column {at} of {name} is {given[at]!r}, but in the fit it was {known[at]!r}. "
                "Give the columns of the fit, in their order."
            )


def one_per_row(values: Any, n: int, name: str) -> Array:
    array: Array = as_matrix(values) if sparse.issparse(values) else np.asarray(values)
    if array.shape[:1] != (n,):
        raise InputError(f"{name} has shape {array.shape}, but X has {n} rows; give one per row.")
    return array


def one_value_per_row(values: Any, n: int, name: str) -> Array:
    array = dense(one_per_row(values, n, name))
    if array.size != n:
        raise InputError(f"{name} has shape {array.shape}; give one value per row.")
    return array.reshape(n)


def checked_numbers(values: Any, n: int, name: str) -> Array:
    column = one_value_per_row(values, n, name)
    try:
        numbers = column.astype(float, casting="safe" if column.dtype.kind == "c" else "unsafe")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}.") from None
    return np.asarray(checked_matrix(numbers[:, None], name)[:, 0])


def checked_targets(y: Any, n: int) -> Array:
    """A vector or, if it has several columns, a matrix."""
    values = dense(one_per_row(y, n, "y"))
    return checked_numbers(values, n, "y") if values.size == n else checked_matrix(values, "y")


def ordered_labels(y: Any) -> Array | None:
    """The labels in their order, if y is an ordered pandas Categorical."""
    dtype: Any = getattr(y, "dtype", None)
    return dtype.categories.to_numpy() if getattr(dtype, "ordered", False) else None


def checked_labels(labels: Array, rows: Array, order: Array | None = None) -> tuple[Array, Array]:
    """The distinct labels, sorted or in this order, and each row's position among them."""
    if labels.dtype == object:
        from pandas import isna

        missing = isna(labels)
    else:
        missing = labels != labels
    if missing.any():
        raise InputError(
            f"y is NaN or missing in row {rows[missing][0]}; label that row or drop it."
        )
    try:
        classes = np.unique(labels)
        codes = classes.searchsorted(labels)  # `return_inverse` would sort all the rows' numbers.
    except TypeError as error:
        raise InputError(f"y mixes kinds of label ({error}); use labels of one kind.") from None
    if order is None:
        return classes, codes
    ranked = np.searchsorted(classes, order[np.isin(order, classes)])
    return classes[ranked], np.argsort(ranked)[codes]


class Extras(dict[str, Array]):
    def __missing__(self, key: str) -> Array:
        raise InputError(
            f"The formulation reads extras[{key!r}], but extras has {list(self)}. Pass "
            f"extras={{{key!r}: one value for each row}}."
        )

    def at(self, rows: Array | slice) -> "Extras":
        return Extras({key: value[rows] for key, value in self.items()})


def _keys(extras: Any) -> Any:
    if extras is not None and not hasattr(extras, "keys"):
        raise InputError(f"extras is a {type(extras).__name__}; give a dict of per-row arrays.")
    return () if extras is None else extras.keys()


def checked_extras(extras: Any, n: int) -> Extras:
    """From a mapping or a DataFrame."""
    return Extras({key: one_per_row(extras[key], n, f"extras[{key!r}]") for key in _keys(extras)})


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
