"""What the labelling models share: work on all positions of all examples at once."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from formulations import InputError
from formulations.contract import Array, Matrix
from svmqp.structured.constraints import Constraints, objects
from svmqp.structured.examples import ROW_BYTES, Examples
from svmqp.structured.model import StructuredModel
from svmqp.structured.viterbi import differences

POSITION_BYTES = 40
"""For each nonzero feature of a position: two sparse entries, and room to build them."""
_DECLARATION = (
    "joint_feature",
    "loss",
    "inference",
    "loss_augmented_inference",
    "slack_rescaled_inference",
    "outputs",
)


class Labelling(StructuredModel):
    """One example is the smallest case of many."""

    linked: ClassVar[bool]
    n_labels: int

    def __post_init__(self) -> None:
        count: object = self.n_labels
        if not (isinstance(count, Integral) and self.n_labels >= 2):
            raise InputError(f"n_labels is {count!r}; give a whole number, 2 or more.")

    def positions(self, X: Any) -> tuple[Matrix, Array]:
        """The features of every position, and where each example starts."""
        raise NotImplementedError

    def flatten(self, y: Any, starts: Array) -> Array:
        """The label of every position, not yet validated."""
        raise NotImplementedError

    def split(self, labels: Array, starts: Array) -> Any:
        """The inverse of `flatten`."""
        raise NotImplementedError

    def costs(self, truth: Array) -> Array:
        """The loss of each label at each position."""
        return np.asarray(truth[:, None] != np.arange(self.n_labels))

    def decode(self, X: Matrix, starts: Array, w: Array, truth: Array | None = None) -> Array:
        """Inference; with `truth`, loss-augmented."""
        raise NotImplementedError

    def decode_for_slack(self, X: Matrix, starts: Array, w: Array, truth: Array) -> Array:
        raise NotImplementedError

    def labels(self, y: Any, starts: Array) -> Array:
        flat = self.flatten(y, starts)
        known = (
            np.isin(flat, np.arange(self.n_labels))
            if flat.dtype.kind in "biufO"
            else np.zeros(len(flat), bool)
        )
        if not known.all():
            place = int(known.argmin())
            raise InputError(
                f"Example {np.searchsorted(starts, place, 'right') - 1} has the unknown label "
                f"{flat.tolist()[place]!r}; give whole numbers from 0 to {self.n_labels - 1} "
                "(scikit-learn's LabelEncoder makes them)."
            )
        return flat.astype(np.intp)

    def size(self, n_features: int) -> int:
        return int(self.n_labels * (n_features + self.linked * self.n_labels))

    def emission(self, w: Array) -> Array:
        """The weights of the features, a row for each label."""
        return w[: len(w) - self.size(0)].reshape(self.n_labels, -1)

    def scores(self, X: Matrix, w: Array) -> Array:
        weights = self.emission(np.asarray(w, np.float64))
        if X.shape[1] != weights.shape[1]:
            raise InputError(
                f"X has {X.shape[1]} features; give {weights.shape[1]}, as in the fit."
            )
        return np.ascontiguousarray(X @ weights.T)

    def _one(self, x: Any, y: Any) -> tuple[Matrix, Array, Array]:
        X, starts = self.positions(self._as_batch(x))
        return X, starts, self.labels([y], starts)

    def _as_batch(self, x: Any) -> Any:
        return [x]

    def joint_feature(self, x: Any, y: Any) -> Any:
        X, _, labels = self._one(x, y)
        chosen = np.eye(self.n_labels)[labels]
        links = (chosen[:-1].T @ chosen[1:]).ravel()[: self.size(0)]
        return np.concatenate([(chosen.T @ X).ravel(), links])

    def inference(self, x: Any, w: Array) -> Any:
        self._require_unchanged("inference", "joint_feature")
        X, starts = self.positions(self._as_batch(x))
        return self.split(self.decode(X, starts, w), starts)[0]

    def loss_augmented_inference(self, x: Any, truth: Any, w: Array) -> Any:
        self._require_unchanged("loss_augmented_inference", "joint_feature", "loss")
        X, starts, labels = self._one(x, truth)
        return self.split(self.decode(X, starts, w, labels), starts)[0]

    def slack_rescaled_inference(self, x: Any, truth: Any, w: Array) -> Any:
        self._require_unchanged("slack_rescaled_inference", "joint_feature", "loss")
        X, starts, labels = self._one(x, truth)
        return self.split(self.decode_for_slack(X, starts, w, labels), starts)[0]

    def _changed(self, *methods: str) -> list[str]:
        """Those that a subclass has declared anew, and the loops here know nothing of."""
        homes = {name: getattr(type(self), name).__module__ for name in methods}
        return [name for name, home in homes.items() if not home.startswith("svmqp.structured.")]

    def _require_unchanged(self, method: str, *inputs: str) -> None:
        if not self._changed(method) and (changed := self._changed(*inputs, "outputs")):
            raise InputError(
                f"{type(self).__name__} changes {changed[0]}, so the {method} that it inherits is "
                "no longer exact; give it its own."
            )

    def predict(self, X: Any, w: Array) -> Any:
        if self._changed(*_DECLARATION):
            return super().predict(X, w)
        X, starts = self.positions(X)
        return self.split(self.decode(X, starts, w), starts)

    def accuracies(self, y: Any, predicted: Any) -> tuple[Array, Array]:
        lengths = np.array([np.size(output) for output in predicted])
        starts = np.append(0, np.cumsum(lengths))
        right = self.labels(y, starts) == self.flatten(predicted, starts)
        return np.diff(np.append(0, np.cumsum(right))[starts]), lengths

    def examples(self, X: Any, y: Any) -> Examples:
        return (
            Examples(self, X, y) if self._changed(*_DECLARATION) else _LabelledExamples(self, X, y)
        )


class _LabelledExamples(Examples):
    model: Labelling

    def __init__(self, model: Labelling, X: Any, y: Any) -> None:
        self.model = model
        self._features_by_position, self._starts = model.positions(X)
        self._labels = model.labels(y, self._starts)
        self._sparse = sparse.csr_array(self._features_by_position)
        self.n, self.size = len(self._starts) - 1, model.size(self._sparse.shape[1])
        self.y = model.split(self._labels, self._starts)
        self._costs = model.costs(self._labels)

    def constraints(self, owner: Array, outputs: Iterable[Any]) -> Constraints:
        outputs, X, starts = objects(outputs), self._sparse, self._starts
        if self.model.linked:
            labels = np.concatenate([np.empty(0, np.intp), *outputs])
        else:
            labels = outputs.astype(np.intp)
        lengths = np.diff(starts)[owner]
        row = np.repeat(np.arange(len(owner)), lengths)
        position = np.arange(len(labels)) + (starts[owner + 1] - np.cumsum(lengths))[row]
        loss = np.bincount(row, self._costs[position, labels], len(owner)).astype(np.float64)
        shape = (int(self.model.n_labels), X.shape[1])
        triple = (X.data, X.indices, X.indptr)
        data, columns, ends = differences(
            triple, shape, self.model.linked, starts, self._labels, owner, labels
        )
        index = sparse.get_index_dtype(maxval=max(self.size, len(data)))
        rows = sparse.csr_array(
            (data, columns.astype(index), ends.astype(index)), (len(owner), self.size)
        )
        return Constraints(rows, owner, loss, outputs)

    def most_violating(self, w: Array, rescaling: str) -> Any:
        decode = self.model.decode_for_slack if rescaling == "slack" else self.model.decode
        labels = decode(self._features_by_position, self._starts, w, self._labels)
        return self.model.split(labels, self._starts)

    def predictions(self, w: Array) -> Any:
        labels = self.model.decode(self._features_by_position, self._starts, w)
        return self.model.split(labels, self._starts)

    def count(self, limit: int) -> int:
        lengths = np.diff(self._starts).tolist()
        return sum(int(self.model.n_labels) ** length - 1 for length in lengths)

    def bytes_for(self, count: int) -> int:
        return count * (ROW_BYTES + POSITION_BYTES * int(self._sparse.nnz) // self.n)

    def listing(self) -> Constraints:
        lengths = np.diff(self._starts).tolist()
        by_length = {t: list(self.model.outputs(np.empty((t, 0)))) for t in set(lengths)}
        owner = np.repeat(np.arange(self.n), [len(by_length[t]) for t in lengths])
        return self.constraints(owner, (y for t in lengths for y in by_length[t]))
