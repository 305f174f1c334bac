"""The models that give each position a label: chains, and single positions."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from formulations import InputError
from formulations.contract import Array, Matrix
from svmqp.problems.validation import checked_matrix
from svmqp.runtime.settings import require_memory
from svmqp.structured.examples import items, require_one_output_each
from svmqp.structured.positions import Labelling
from svmqp.structured.viterbi import slack_viterbi, viterbi


@dataclass(frozen=True)
class Chain(Labelling):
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
class Multiclass(Labelling):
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
