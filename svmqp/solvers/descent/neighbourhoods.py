"""Blocks for coordinate descent. It pays for points, so a block has many variables on few."""

import numpy as np

from formulations.contract import Array
from svmqp.problems.coefficient_map import Selection
from svmqp.runtime.settings import settings
from svmqp.solvers.descent import tuning
from svmqp.solvers.descent.shrinking import Active


class Neighbourhoods:
    def __init__(self, active: Active, random: np.random.Generator) -> None:
        self.active, self.random = active, random
        self.seeds = tuning.BLOCK_SIZES[0]
        self.room = min(tuning.MOST_TILES, settings.memory_limit / 16)

    def choose(self) -> Array | None:
        """Some steep variables, their neighbours, and all others that need no further point.

        None if there is room for all.
        """
        active, M = self.active, self.active.dual.M
        if self._entries(M.sites) <= self.room:
            return None
        seeded = M.points_of(self._seeds())
        lively = (active.steepness > 0) | active.dual.free(active.x)
        points = seeded | M.points_of(lively & (M.sizes(seeded) > 0))
        excess = self._entries(np.flatnonzero(points)) / min(tuning.BLOCK_TILES, self.room)
        self.seeds = min(int(self.seeds / max(excess**0.5, 1 / 4)) + 1, active.dual.size)
        return np.flatnonzero(M.sizes(~(points if excess <= 4 else seeded)) == 0)

    def _entries(self, points: Array) -> float:
        """The measure of a block on these points: the entries of K, or their like in features."""
        dual, gram = self.active.dual, self.active.dual.gram
        if gram.features is None or not self.active.by_features:
            return sum((s.stop - s.start) ** 2 for s, _ in gram.diagonal_blocks(points, points))
        copies = 0 if isinstance(dual.M, Selection) else dual.M.transposed().nnz
        nonzeros = copies * gram.features.size / len(gram.diag)
        return float(tuning.NONZERO_TILES * nonzeros * len(points) / max(len(dual.M.sites), 1))

    def _seeds(self) -> Array:
        """The best of each bucket, by violation times luck, since the steepest are alike."""
        active, dual, random = self.active, self.active.dual, self.random
        rise = np.where(active.x < dual.upper, -active.g, -np.inf)
        fall = np.where(active.x > dual.lower, active.g, -np.inf)
        score = np.maximum(rise, fall) * random.random(dual.size)
        # Equal shares of every kind and direction let the block keep the equalities.
        kind, kinds = active.kinds
        kind = kind[active.variables].astype(np.intp)
        if len(dual.coupling):
            kind, kinds = 2 * kind + (rise > fall), 2 * kinds
        strata = self.seeds // kinds + 1
        bucket = kind * strata + random.integers(strata, size=dual.size)
        best = np.full(kinds * strata, -np.inf)
        np.maximum.at(best, bucket, score)
        chosen = (score == best[bucket]) & (score > -np.inf)
        if dual.simplices:  # A variable cannot move without another of its simplex.
            pairs = active.pairs[dual.simplices.row[chosen & (dual.simplices.row >= 0)]]
            chosen[pairs[pairs >= 0]] = True
        return np.asarray(chosen)
