"""Chooses blocks of variables for coordinate descent.

A block's cost depends on the points of K that its variables touch, through M. So a good block has
many variables on few points. Two variables are *neighbours* if they touch the same point, and a
variable is *steep* if it violates its KKT condition by much.
"""

import numpy as np

from formulations.contract import Array
from svmqp.problems.dual_form.coefficient_map import SelectionMap
from svmqp.runtime.settings import settings
from svmqp.solvers.descent.shrinking import Active
from svmqp.solvers.descent.working_set import FEWEST_IN_BLOCK

BLOCK_ENTRIES = 4e6
"""The entries of K that a block aims at, which bounds the cost of a round."""
MOST_ENTRIES = 2e7
"""A block that holds all variables may have this many, since it is made only once."""
NONZERO_ENTRIES = 6
"""A copy of one nonzero feature counts as so many entries of K."""
OVERSIZE = 4
"""A block may be this many times its aim. Beyond that, it goes without the seeds' neighbours."""


class Neighbourhoods:
    """Chooses each block around some steep variables, the seeds, whose number it adapts."""

    def __init__(self, active: Active, random: np.random.Generator) -> None:
        self.active = active
        self.random = random
        self.seed_count = FEWEST_IN_BLOCK
        self.room = min(MOST_ENTRIES, settings.memory_limit / 16)

    def choose(self) -> Array | None:
        """The variables of the next block, or None if one block has room for them all.

        The block's points are those of the seeds and of the seeds' neighbours that are free or
        violated. The block is every variable that touches no other point. `seed_count` is then
        rescaled, so that the next block comes nearer to `BLOCK_ENTRIES`.
        """
        active, M = self.active, self.active.dual.M
        if self._entries(M.sites) <= self.room:
            return None
        seed_points = M.points_of(self._seeds())
        movable = (active.steepness > 0) | active.dual.free(active.x)
        # `M.sizes(mask)` is |M|ᵀ·mask, which is positive for a variable that touches those points.
        neighbours = movable & (M.sizes(seed_points) > 0)
        points = seed_points | M.points_of(neighbours)

        size_ratio = self._entries(np.flatnonzero(points)) / min(BLOCK_ENTRIES, self.room)
        # The entries grow as the square of the seeds.
        seed_count = self.seed_count / max(size_ratio**0.5, 1 / OVERSIZE)
        self.seed_count = min(int(seed_count) + 1, active.dual.size)
        if size_ratio > OVERSIZE:
            points = seed_points
        return np.flatnonzero(M.sizes(~points) == 0)

    def _entries(self, points: Array) -> float:
        """The size of a block on these points: the entries of K, or their like in features."""
        dual, gram = self.active.dual, self.active.dual.gram
        if gram.features is None or not self.active.by_features:
            blocks = gram.diagonal_blocks(points, points)
            return sum((rows.stop - rows.start) ** 2 for rows, _ in blocks)
        if isinstance(dual.M, SelectionMap):  # Each variable has one row, so none is repeated.
            return 0.0
        nonzeros = dual.M.transposed().nnz * gram.features.size / len(gram.diag)
        return float(NONZERO_ENTRIES * nonzeros * len(points) / max(len(dual.M.sites), 1))

    def _seeds(self) -> Array:
        """Mark about `seed_count` steep variables, from which the next block grows.

        The variables are dealt into random buckets, and each bucket gives the one with the largest
        product of its violation and a random number. The steepest alone would all be alike.
        """
        active, dual, random = self.active, self.active.dual, self.random
        rise = np.where(active.x < dual.upper, -active.g, -np.inf)
        fall = np.where(active.x > dual.lower, active.g, -np.inf)
        score = np.maximum(rise, fall) * random.random(dual.size)

        # Equal shares of every kind and direction let the block keep the equalities.
        kind, kinds = active.kinds
        kind = kind[active.variables].astype(np.intp)
        if len(dual.coupling):
            kind = 2 * kind + (rise > fall)
            kinds *= 2
        buckets_of_kind = self.seed_count // kinds + 1
        bucket = kind * buckets_of_kind + random.integers(buckets_of_kind, size=dual.size)
        best = np.full(kinds * buckets_of_kind, -np.inf)
        np.maximum.at(best, bucket, score)
        leaders = np.flatnonzero((score == best[bucket]) & (score > -np.inf))
        # All variables with no violation tie, as a graph's edges do at w = 0, so take only one.
        _, first = np.unique(bucket[leaders], return_index=True)
        chosen = np.zeros(dual.size, bool)
        chosen[leaders[first]] = True

        if dual.simplices:  # A variable cannot move without another of its simplex.
            pairs = active.pairs[dual.simplices.row[chosen & (dual.simplices.row >= 0)]]
            chosen[pairs[pairs >= 0]] = True
        return chosen
