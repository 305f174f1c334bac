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
    MultiLabel,
    Ordinal,
    Regression,
)
from formulations.contract import Array, Matrix
from formulations.tasks import LABELLED
from svmqp.kernels.functions import Kernel, Linear, Precomputed, as_kernel
from svmqp.kernels.gram import Gram, dense
from svmqp.problems.arguments import validation
from svmqp.problems.arguments.embedding import Embedding, Treatment
from svmqp.problems.arguments.point_parameters import require_points_like_rows
from svmqp.problems.arguments.validation import Extras
from svmqp.problems.nonconvex.tangents import Tangents
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import require_memory


@dataclass(frozen=True)
class Inputs:
    """What a formulation is declared on. `data` leaves out the rows of weight zero."""

    formulation: Formulation
    data: Data
    kernel: Kernel
    shape: tuple[int, int]
    """The shape of the caller's X, rows of weight zero included."""
    classes: Array | None = None
    """The labels that stand for −1 and +1, or for 0 … k − 1; a `MultiLabel`'s columns."""
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """`column_names` of the caller's tables."""
    treatment: Treatment = "plain"
    known_gram: Gram | None = None
    tangents: Tangents | None = None
    """For a formulation with `convex = False`, which of its convex problems is meant."""

    @cached_property
    def embedding(self) -> Embedding:
        """The rows in the kernel's feature space."""
        data = self.data
        return Embedding(self.kernel, data.X, data.weight, self.treatment, self.known_gram)

    @property
    def gram(self) -> Gram:
        return self.embedding.gram

    def with_gram(self, gram: Gram) -> "Inputs":
        """A copy that uses `gram`, an operator that is already at hand, as its kernel matrix."""
        return replace(self, known_gram=gram)

    def with_tangents(self, tangents: Tangents) -> "Inputs":
        """A copy that has these `tangents`, and shares the work that is done on the kernel."""
        copy = replace(self, tangents=tangents)
        vars(copy)["embedding"] = self.embedding
        return copy

    def on_rows(self, rows: Array) -> "Inputs":
        """A copy that has only these rows of `data`."""
        data = self.data
        X = data.X[np.ix_(rows, rows)] if isinstance(self.kernel, Precomputed) else data.X[rows]
        extras = Extras(data.extras).at(rows)
        subset = Data(X, data.y[rows], data.weight[rows], data.rows[rows], extras, data.k)
        return replace(self, data=subset, known_gram=None)

    def with_data(self, **changes: Any) -> "Inputs":
        """A copy with some fields of `data` replaced."""
        return replace(self, data=replace(self.data, **changes))

    def spread(self, per_row: Array, fill: Any = 0) -> Array:
        """Expand an array over `data` to the caller's rows, with `fill` in those of weight zero."""
        if len(per_row) == self.shape[0]:
            return per_row
        full = np.full((self.shape[0], *per_row.shape[1:]), fill, per_row.dtype)
        full[self.data.rows] = per_row
        return full


def _encoded_labels(formulation: Formulation, y: Any, n: int, rows: Array) -> tuple[Array, Array]:
    """Return the classes of y[rows], and those rows' labels as numbers.

    The numbers are ±1 for a `Classification`, and otherwise 0 … k − 1. n is the length of y.
    """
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


def label_table(y: Any, n: int) -> Array:
    """Check that a `MultiLabel`'s y is n × k with entries 0 and 1, and return it as integers."""
    remedy = "as sklearn.preprocessing.MultiLabelBinarizer makes from lists of labels"
    try:
        table = dense(validation.one_per_row(y, n, "y")).astype(float)
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError(f"y is no table of numbers; give one of 0 and 1, {remedy}.") from None
    if table.ndim != 2 or table.shape[1] < 2:
        raise InputError(
            f"y has shape {table.shape}; give a table of 0 and 1 with a column for each of two or "
            f"more labels, {remedy}."
        )
    faults = np.argwhere((table != 0) & (table != 1))
    if len(faults):
        row, column = faults[0]
        raise InputError(
            f"y has {table[row, column]:g} in row {row}, column {column}; give 1 where a row has a "
            "label, and 0 where it has not."
        )
    return table.astype(np.intp)


def _targets(formulation: Formulation, y: Any, n: int, rows: Array) -> tuple[Array | None, Array]:
    """Return the classes, or None if the task has none, and `data.y` for these of the n rows.

    A task with no targets, such as novelty detection, gets ones.
    """
    if not isinstance(formulation, LABELLED | MultiLabel | Regression):
        return None, np.ones(len(rows))
    if y is None:
        raise InputError(
            f"y is None, but {type(formulation).__name__} needs a target for each row."
        )
    if isinstance(formulation, LABELLED):
        return _encoded_labels(formulation, y, n, rows)
    if isinstance(formulation, MultiLabel):
        table = label_table(y, n)
        return np.arange(table.shape[1]), 2.0 * table[rows] - 1
    targets = validation.checked_targets(y, n)
    return None, targets[rows] if len(rows) < n else targets


def _dense_kernel_matrix(K: Matrix) -> Array:
    """Check that a precomputed kernel matrix is square, and return it as a dense array."""
    n = K.shape[0]
    if K.shape != (n, n):
        raise InputError(f"A precomputed kernel must be square, but X has shape {K.shape}.")
    if sparse.issparse(K):
        require_memory(n, n, "A sparse precomputed kernel", "Give the features instead")
    return dense(K)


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
    columns = validation.column_names(X, extras)
    X = validation.checked_matrix(X, kernel=kernel)
    shape = X.shape
    n = shape[0]
    require_points_like_rows(formulation, kernel, shape[1], columns)
    weight = validation.checked_weights(sample_weight, n)
    rows = np.flatnonzero(weight)
    kept = rows if len(rows) < n else slice(None)  # A slice copies nothing.

    classes, y = _targets(formulation, y, n, rows)
    if isinstance(kernel, Precomputed):
        X = _dense_kernel_matrix(X)[kept][:, kept]
    elif len(rows) < n:
        X = X[rows]
    extras = validation.checked_extras(extras, n).at(kept)
    n_classes = 0 if classes is None else len(classes)

    data = Data(X, y, weight[kept], rows, extras, n_classes)
    formulation.check(data)
    return Inputs(formulation, data, kernel.fitted(X, data.weight), shape, classes, columns)
