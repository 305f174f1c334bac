"""The caller's arguments, validated, as one object."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from formulations import (
    Classification,
    Data,
    Formulation,
    InputError,
    MultiClassification,
    Ordinal,
    Regression,
)
from formulations.contract import Array
from svmqp.kernels.extended import ExtendedGram
from svmqp.kernels.functions import Kernel, Linear, Precomputed, as_kernel
from svmqp.kernels.gram import EPS, Gram, MatrixGram, dense, first_copies
from svmqp.problems.validation import (
    LARGEST_VALUE,
    Extras,
    checked_extras,
    checked_labels,
    checked_matrix,
    checked_targets,
    checked_weights,
    column_names,
    one_value_per_row,
    ordered_labels,
)
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import fits_memory, require_memory

VERIFIED_ROWS = 4000
"""Up to here, a kernel that may be indefinite is held whole and tested."""


@dataclass(frozen=True)
class Inputs:
    formulation: Formulation
    data: Data
    kernel: Kernel
    shape: tuple[int, int]
    """Of the caller's X, rows of weight zero included."""
    classes: Array | None = None
    """The labels that stand for −1 and +1, or for 0 … k − 1."""
    rounding: float = EPS
    """The relative precision in which the kernel's entries were given."""
    spectrum: tuple[Array, Array] | None = None
    """If the kernel is repaired: the positive eigenvalues of √W·K·√W, and their eigenvectors."""
    extended: bool = False
    """Whether kernel products are computed in long double."""
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """`column_names` of the caller's tables."""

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

    def with_gram(self, gram: Gram) -> "Inputs":
        """The same inputs, with an operator for its kernel matrix that is already at hand."""
        inputs = replace(self)
        vars(inputs)["gram"] = gram
        return inputs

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


def _classes(formulation: Formulation, y: Any, n: int, rows: Array) -> tuple[Array, Array]:
    """The classes, and `data.y`."""
    order = ordered_labels(y) if isinstance(formulation, Ordinal) else None
    classes, codes = checked_labels(one_value_per_row(y, n, "y")[rows], rows, order)
    if len(classes) == 1:
        raise InputError(
            f"Only one class, {classes.tolist()[0]!r}, has rows of positive weight. A classifier "
            "needs two; for one, use OneClass or SVDD."
        )
    if not isinstance(formulation, Classification):
        return classes, codes
    if len(classes) > 2:
        raise InputError(
            f"y has {len(classes)} classes, starting with {classes[:3].tolist()}, but one problem "
            "has two. Use svmqp.Classifier for more, or a regression formulation for real targets."
        )
    return classes, 2.0 * codes - 1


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
) -> Inputs:
    """Validate the arguments, drop the rows of weight zero, and let the formulation check them."""
    require_formulation(formulation)
    kernel = Linear() if kernel is None else as_kernel(kernel)
    columns, X = column_names(X, extras), checked_matrix(X, kernel=kernel)
    n, shape = X.shape[0], X.shape
    weight = checked_weights(sample_weight, n)
    rows = np.flatnonzero(weight)
    kept = rows if len(rows) < n else slice(None)

    classes, rounding = None, EPS
    labelled = isinstance(formulation, Classification | MultiClassification | Ordinal)
    if y is None and (labelled or isinstance(formulation, Regression)):
        raise InputError(
            f"y is None, but {type(formulation).__name__} needs a target for each row."
        )
    if labelled:
        classes, y = _classes(formulation, y, n, rows)
    elif isinstance(formulation, Regression):
        y = checked_targets(y, n)[kept]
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
    per_row = Extras({key: value[kept] for key, value in checked_extras(extras, n).items()})
    data = Data(X, y, weight[kept], rows, per_row, 0 if classes is None else len(classes))
    formulation.check(data)
    kernel = kernel.fitted(X, data.weight)
    return Inputs(formulation, data, kernel, shape, classes, rounding, columns=columns)
