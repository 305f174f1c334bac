"""The models that give each position a label: chains, and single positions."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise, product
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from formulations import InputError
from formulations.contract import Array, Matrix
from svmqp.problems.validation import checked_matrix
from svmqp.runtime.settings import require_memory
from svmqp.structured.constraints import Constraints, objects
from svmqp.structured.examples import ROW_BYTES, Examples, items, require_one_output_each
from svmqp.structured.model import StructuredModel
from svmqp.structured.viterbi import differences, slack_viterbi, viterbi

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


class _Labelling(StructuredModel):
    """Works on all positions of all examples at once; one example is the smallest case of that."""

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
        return [name for name in methods if getattr(type(self), name).__module__ != __name__]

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


@dataclass(frozen=True)
class Chain(_Labelling):
    """Sequences of any length, with the Hamming loss.

    x is a dense or sparse matrix with a row for each position, and y a label from 0 to
    n_labels − 1 for each. w holds the `emission` weights, then the `transition` weights:

        ⟨w, Ψ(x, y)⟩ = Σₜ ⟨emission[yₜ], xₜ⟩ + Σₜ transition[yₜ, yₜ₊₁].
    """

    n_labels: int
    linked: ClassVar[bool] = True

    def transition(self, w: Array) -> Array:
        return np.array(w[-self.size(0) :], np.float64).reshape(self.n_labels, self.n_labels)

    def loss(self, truth: Any, y: Any) -> float:
        return float(np.count_nonzero(np.not_equal(truth, y)))

    def outputs(self, x: Any) -> Iterable[Any]:
        every = product(range(self.n_labels), repeat=np.shape(x)[0])
        return (np.array(labels, np.intp) for labels in every)

    def n_outputs(self, x: Any) -> int:
        return int(int(self.n_labels) ** np.shape(x)[0])

    def positions(self, X: Any) -> tuple[Matrix, Array]:
        parts = [x if sparse.issparse(x) else np.asarray(x) for x in items(X, "X")]
        if not parts:
            raise InputError("X is empty; give at least one sequence.")
        for i, x in enumerate(parts):
            if x.ndim != 2 or x.shape[1] != parts[0].shape[1]:
                raise InputError(
                    f"Example {i} has shape {x.shape}, and example 0 has {parts[0].shape}; give a "
                    "list of matrices, each with a row for each position and the same columns."
                )
        if any(map(sparse.issparse, parts)):
            stacked = sparse.vstack([sparse.csr_array(x) for x in parts], format="csr")
        else:
            stacked = np.concatenate(parts)
        starts = np.cumsum([0] + [x.shape[0] for x in parts])
        if not starts[-1]:
            return stacked, starts
        return checked_matrix(stacked, "X, with its sequences stacked,"), starts

    def flatten(self, y: Any, starts: Array) -> Array:
        parts = [np.asarray(labels) for labels in items(y, "y")]
        require_one_output_each(len(starts) - 1, len(parts))
        for i, (labels, length) in enumerate(zip(parts, np.diff(starts), strict=True)):
            if labels.shape != (length,):
                raise InputError(
                    f"Example {i} has {length} positions, but its labels have shape "
                    f"{labels.shape}; give one label for each position."
                )
        return np.concatenate(parts)

    def split(self, labels: Array, starts: Array) -> Any:
        return [labels[start:end] for start, end in pairwise(starts.tolist())]

    def decode(self, X: Matrix, starts: Array, w: Array, truth: Array | None = None) -> Array:
        scores = self.scores(X, w)
        if truth is not None:
            scores += self.costs(truth)
        return viterbi(scores, self.transition(w), starts)

    def decode_for_slack(self, X: Matrix, starts: Array, w: Array, truth: Array) -> Array:
        longest = int(np.diff(starts).max())
        purpose = f"Slack rescaling on a sequence of {longest:,} positions"
        require_memory(longest, (longest + 1) * self.n_labels, purpose, "Use margin rescaling")
        transition = self.transition(w)
        parts = zip(self.split(self.scores(X, w), starts), self.split(truth, starts), strict=True)
        return np.concatenate([slack_viterbi(scores, transition, own) for scores, own in parts])


@dataclass(frozen=True)
class Multiclass(_Labelling):
    """Crammer and Singer's classifier, without an intercept.

    X is a dense or sparse matrix, and y a label from 0 to n_labels − 1 for each row.
    `cost[truth][label]` is the loss, 1 for every wrong label by default.
    """

    n_labels: int
    cost: Any = None
    linked: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cost is None:
            return
        cost, count = checked_matrix(self.cost, "cost"), self.n_labels
        if cost.shape != (count, count) or cost.min() < 0 or cost.diagonal().any():
            raise InputError(
                f"cost is {self.cost!r}; give a {count} × {count} matrix with zeros on its "
                "diagonal and no negative entry."
            )
        # Tuples, so that models compare and hash by value.
        object.__setattr__(self, "cost", tuple(map(tuple, cost.tolist())))

    def loss(self, truth: Any, y: Any) -> float:
        return float(truth != y if self.cost is None else self.cost[int(truth)][int(y)])

    def outputs(self, x: Any) -> Iterable[Any]:
        return range(self.n_labels)

    def costs(self, truth: Array) -> Array:
        return super().costs(truth) if self.cost is None else np.array(self.cost)[truth]

    def _as_batch(self, x: Any) -> Any:
        return x.reshape(1, -1) if sparse.issparse(x) else np.reshape(x, (1, -1))

    def positions(self, X: Any) -> tuple[Matrix, Array]:
        X = checked_matrix(X)
        return X, np.arange(X.shape[0] + 1)

    def flatten(self, y: Any, starts: Array) -> Array:
        if (labels := np.asarray(y)).ndim != 1:
            raise InputError(f"y has shape {labels.shape}; give one label for each row of X.")
        require_one_output_each(len(starts) - 1, len(labels))
        return labels

    def split(self, labels: Array, starts: Array) -> Any:
        return labels

    def decode(self, X: Matrix, starts: Array, w: Array, truth: Array | None = None) -> Array:
        scores = self.scores(X, w)
        return np.asarray((scores if truth is None else scores + self.costs(truth)).argmax(axis=1))

    def decode_for_slack(self, X: Matrix, starts: Array, w: Array, truth: Array) -> Array:
        scores = self.scores(X, w)
        scores += 1 - scores[np.arange(len(truth)), truth, None]
        return np.asarray((self.costs(truth) * scores).argmax(axis=1))


class _LabelledExamples(Examples):
    model: _Labelling

    def __init__(self, model: _Labelling, X: Any, y: Any) -> None:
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
