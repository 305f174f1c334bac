"""The caller's arguments, validated, as one object."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from formulations import Classification, Data, Formulation, InputError, Regression
from formulations.contract import Array, Matrix
from svmqp.kernels.extended import ExtendedGram
from svmqp.kernels.functions import Kernel, Linear, Precomputed, as_kernel, as_matrix
from svmqp.kernels.gram import EPS, Gram, MatrixGram, dense, first_copies
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import fits_memory, require_memory

VERIFIED_ROWS = 4000
"""Up to here, a kernel that may be indefinite is held whole and tested."""
LARGEST_VALUE = 1e100
"""Squares and products of larger inputs would overflow."""


@dataclass(frozen=True)
class Task:
    formulation: Formulation
    data: Data
    kernel: Kernel
    shape: tuple[int, int]
    """Of the caller's X, rows of weight zero included."""
    classes: Array | None = None
    """The labels that stand for −1 and +1."""
    rounding: float = EPS
    """The relative precision in which the kernel's entries were given."""
    spectrum: tuple[Array, Array] | None = None
    """If the kernel is repaired: the positive eigenvalues of √W·K·√W, and their eigenvectors."""
    extended: bool = False
    """Whether kernel products are computed in long double."""

    @cached_property
    def gram(self) -> Gram:
        if self.extended:
            return ExtendedGram(self.kernel, self.data.X)
        if self.spectrum is not None:
            factor = self.spectrum[1] * np.sqrt(self.spectrum[0] / self.data.weight[:, None])
            return MatrixGram(factor @ factor.T, first_copies(self.data.X))
        with np.errstate(over="ignore"):
            gram = self.kernel.gram(self.data.X)
        if not np.abs(gram.diag).max() < LARGEST_VALUE**2.5:
            raise InputError(
                f"{self.kernel} overflows on these features: k(x, x) reaches "
                f"{gram.diag.max():.3g}. Scale the features, or lower gamma or the degree."
            )
        n = self.data.n
        if self.kernel.positive or n > VERIFIED_ROWS or not fits_memory(n, n):
            return gram
        return gram if isinstance(gram, MatrixGram) else MatrixGram(gram.matrix(), gram.copies)

    def with_gram(self, gram: Gram) -> "Task":
        """The same task, with an operator for its kernel matrix that is already at hand."""
        task = replace(self)
        vars(task)["gram"] = gram
        return task

    @property
    def linear(self) -> bool:
        return isinstance(self.kernel, Linear)

    def spread(self, per_row: Array, fill: Any = 0) -> Array:
        """From the rows of `data` to the caller's rows."""
        if len(per_row) == self.shape[0]:
            return per_row
        full = np.full((self.shape[0], *per_row.shape[1:]), fill, per_row.dtype)
        full[self.data.rows] = per_row
        return full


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


def _column(values: Any, n: int, name: str) -> Array:
    array = one_per_row(values, n, name)
    if array.size != n:
        raise InputError(f"{name} has shape {array.shape}; give one value per row.")
    return array.reshape(n)


def checked_numbers(values: Any, n: int, name: str) -> Array:
    column = _column(values, n, name)
    try:
        numbers = column.astype(
            np.float64, casting="safe" if column.dtype.kind == "c" else "unsafe"
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}.") from None
    return np.asarray(checked_matrix(numbers[:, None], name)[:, 0])


class _Extras(dict[str, Array]):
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


def _signs(labels: Array, rows: Array) -> tuple[Array, Array]:
    if labels.dtype == object:
        from pandas import isna

        missing = isna(labels)
    else:
        missing = labels != labels
    if missing.any():
        raise InputError(
            f"y is missing or NaN in row {rows[missing][0]}; label that row or drop it."
        )
    try:
        classes = np.unique(labels)
    except TypeError as error:
        raise InputError(f"y mixes kinds of label ({error}); use one kind.") from None
    if len(classes) == 1:
        raise InputError(
            f"Only one class, {classes.tolist()[0]!r}, has rows of positive weight. A classifier "
            "needs two; for one, use OneClass or SVDD."
        )
    if len(classes) > 2:
        raise InputError(
            f"y has {len(classes)} classes, starting with {classes[:3].tolist()}, but one problem "
            "has two. Use svmqp.Classifier for more, or a regression formulation for real targets."
        )
    return np.where(labels == classes[1], 1.0, -1.0), classes


def _was_float32(values: Array) -> bool:
    """Widening a matrix does not bring back the digits that it has lost."""
    with np.errstate(over="ignore"):
        return bool((values == values.astype(np.float32)).all())


def require_formulation(formulation: object) -> None:
    if not isinstance(formulation, Formulation):
        raise InputError(
            f"formulation is {formulation!r}; give an instance such as svmqp.SoftMargin(C=1.0)."
        )


def prepare(
    formulation: Formulation,
    X: Any,
    y: Any,
    kernel: Any = None,
    sample_weight: Any = None,
    extras: Mapping[str, Any] | None = None,
) -> Task:
    """Validate the arguments, drop the rows of weight zero, and let the formulation check them."""
    require_formulation(formulation)
    kernel = Linear() if kernel is None else as_kernel(kernel)
    if not isinstance(extras, Mapping | None):
        raise InputError(f"extras is a {type(extras).__name__}; give a dict of per-row arrays.")
    X = checked_matrix(X)
    n, shape = X.shape[0], X.shape
    weight = checked_weights(sample_weight, n)
    rows = np.flatnonzero(weight)
    kept = rows if len(rows) < n else slice(None)

    classes, rounding = None, EPS
    if y is None and isinstance(formulation, Classification | Regression):
        raise InputError(
            f"y is None, but {type(formulation).__name__} needs a target for each row."
        )
    if isinstance(formulation, Classification):
        y, classes = _signs(_column(y, n, "y")[kept], rows)
    elif isinstance(formulation, Regression):
        y = checked_numbers(y, n, "y")[kept]
    else:
        y = np.ones(len(rows))

    if isinstance(kernel, Precomputed):
        if shape != (n, n):
            raise InputError(f"A precomputed kernel must be square, but X has shape {shape}.")
        if sparse.issparse(X):
            require_memory(n, n, "A sparse precomputed kernel", "Give the features instead")
        X = dense(X)[kept][:, kept]
        if _was_float32(X[0]) and _was_float32(X) and ((np.rint(X) != X) | (abs(X) > 2**24)).any():
            rounding = float(np.finfo(np.float32).eps)
    elif len(rows) < n:
        X = X[rows]
    per_row = _Extras({key: value[kept] for key, value in checked_extras(extras, n).items()})
    data = Data(X, y, weight[kept], rows, per_row)
    formulation.check(data)
    return Task(formulation, data, kernel.fitted(X, data.weight), shape, classes, rounding)
