"""The solutions of a linear model in little space, with nothing lost.

Their weights are the rows of one matrix, which may be sparse, or be the model's `coef_` itself.
All the rest, which is mostly figures for each training row, is compressed until it is read.
"""

import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.driver.solution import Solution
from svmqp.estimators.families import PartSolutions
from svmqp.kernels.gram import dense
from svmqp.kernels.points import Points
from svmqp.runtime.lazy import LazySequence, cached_property


def weight_rows(solutions: Sequence[Solution]) -> Array:
    """A new array with a row of weights for each solution, or for each of its outputs."""
    if isinstance(solutions, PartSolutions):
        return solutions.weight_rows()
    return np.vstack([np.transpose(solution.predictor.f.w) for solution in solutions])  # type: ignore[arg-type]


def without_weights(solutions: Sequence[Solution]) -> list[Solution]:
    """The solutions, each with a w that has no features."""
    if isinstance(solutions, PackedSolutions):
        return solutions.decompressed()
    return [_with_weights(s, np.empty((0, *np.shape(s.b)))) for s in solutions]


def _with_weights(solution: Solution, w: Array) -> Solution:
    return replace(solution, w=w).with_predictor(f=replace(solution.predictor.f, w=w))


def _without_idle_pool(points: Points) -> Points:
    """An empty set of points must not keep its pool of training rows alive."""
    return points if len(points.places) else replace(points, pool=points.pool[:0])


@dataclass(frozen=True, eq=False, repr=False)
class PackedSolutions(LazySequence[Solution]):
    """Each solution is put together, with a dense w of its own, whenever it is read."""

    weights: Matrix
    """As from `weight_rows`; a single row may be a vector."""
    compressed: bytes
    length: int

    @classmethod
    def of(cls, solutions: Sequence[Solution]) -> "PackedSolutions":
        if isinstance(solutions, PackedSolutions):
            return solutions
        lean = [solution.with_points(_without_idle_pool) for solution in without_weights(solutions)]
        compressed = zlib.compress(pickle.dumps(lean), zlib.Z_BEST_SPEED)
        return cls(weight_rows(solutions), compressed, len(solutions))

    def sharing(self, coef: Matrix) -> "PackedSolutions":
        """With `coef` itself for the weights if it equals them, so that a pickle has them once."""
        weights = self.weights
        if sparse.issparse(coef) != sparse.issparse(weights):
            return self
        if sparse.issparse(coef):
            equal = coef.shape == weights.shape and not (coef != weights).nnz
        else:
            equal = np.array_equal(np.atleast_2d(coef), weights)
        return replace(self, weights=coef) if equal else self

    def decompressed(self) -> list[Solution]:
        return pickle.loads(zlib.decompress(self.compressed))  # type: ignore[no-any-return]

    @cached_property
    def _without_weights(self) -> list[Solution]:
        return self.decompressed()

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedSolutions, (self.weights, self.compressed, self.length)

    def __len__(self) -> int:
        return self.length

    def _item(self, place: int) -> Solution:
        solution = self._without_weights[place]
        outputs = np.size(solution.b)
        rows = self.weights.reshape(-1, self.weights.shape[-1])
        w = dense(rows[place * outputs : (place + 1) * outputs]).T.copy()
        return _with_weights(solution, w.reshape(-1, *np.shape(solution.b)))

    def __repr__(self) -> str:
        return f"<the solutions of {len(self)} problems>"
