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
from svmqp.kernels.functions import Kernel, Linear, Precomputed, as_kernel
from svmqp.kernels.gram import Gram, dense
from svmqp.problems import validation
from svmqp.problems.embedding import Embedding, Treatment
from svmqp.problems.validation import Extras
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import require_memory


@dataclass(frozen=True)
class Inputs:
    formulation: Formulation
    data: Data
    kernel: Kernel
    shape: tuple[int, int]
    """Of the caller's X, rows of weight zero included."""
    classes: Array | None = None
    """The labels that stand for −1 and +1, or for 0 … k − 1."""
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """`column_names` of the caller's tables."""
    treatment: Treatment = "plain"
    known_gram: Gram | None = None

    @cached_property
    def embedding(self) -> Embedding:
        """The rows, under the kernel."""
        X, weight = self.data.X, self.data.weight
        return Embedding(self.kernel, X, weight, self.treatment, self.known_gram)

    @property
    def gram(self) -> Gram:
        return self.embedding.gram

    def with_gram(self, gram: Gram) -> "Inputs":
        """The same, with an operator for the kernel matrix that is already at hand."""
        return replace(self, known_gram=gram)

    def on_rows(self, rows: Array) -> "Inputs":
        """The same, on these of the rows of `data`."""
        data = self.data
        X = data.X[np.ix_(rows, rows)] if isinstance(self.kernel, Precomputed) else data.X[rows]
        extras = Extras(data.extras).at(rows)
        some = Data(X, data.y[rows], data.weight[rows], data.rows[rows], extras, data.k)
        return replace(self, data=some, known_gram=None)

    def spread(self, per_row: Array, fill: Any = 0) -> Array:
        """From the rows of `data` to the caller's rows."""
        if len(per_row) == self.shape[0]:
            return per_row
        full = np.full((self.shape[0], *per_row.shape[1:]), fill, per_row.dtype)
        full[self.data.rows] = per_row
        return full


def _classes(formulation: Formulation, y: Any, n: int, rows: Array) -> tuple[Array, Array]:
    """The classes, and `data.y`."""
    order = validation.grade_order(y) if isinstance(formulation, Ordinal) else None
    labels = validation.one_value_per_row(y, n, "y")[rows]
    classes, codes = validation.checked_labels(labels, rows, order)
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
    columns, X = validation.column_names(X, extras), validation.checked_matrix(X, kernel=kernel)
    n, shape = X.shape[0], X.shape
    weight = validation.checked_weights(sample_weight, n)
    rows = np.flatnonzero(weight)
    kept = rows if len(rows) < n else slice(None)

    classes = None
    labelled = isinstance(formulation, Classification | MultiClassification | Ordinal)
    if y is None and (labelled or isinstance(formulation, Regression)):
        raise InputError(
            f"y is None, but {type(formulation).__name__} needs a target for each row."
        )
    if labelled:
        classes, y = _classes(formulation, y, n, rows)
    elif isinstance(formulation, Regression):
        y = validation.checked_targets(y, n)[kept]
    else:
        y = np.ones(len(rows))

    if isinstance(kernel, Precomputed):
        if shape != (n, n):
            raise InputError(f"A precomputed kernel must be square, but X has shape {shape}.")
        if sparse.issparse(X):
            require_memory(n, n, "A sparse precomputed kernel", "Give the features instead")
        X = dense(X)[kept][:, kept]
    elif len(rows) < n:
        X = X[rows]
    per_row = validation.checked_extras(extras, n).at(kept)
    data = Data(X, y, weight[kept], rows, per_row, 0 if classes is None else len(classes))
    formulation.check(data)
    kernel = kernel.fitted(X, data.weight)
    return Inputs(formulation, data, kernel, shape, classes, columns)
