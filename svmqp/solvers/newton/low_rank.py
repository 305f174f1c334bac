"""K ≈ LLᵀ by randomly pivoted Cholesky, in blocks (Chen, Epperly, Tropp and Webber, 2022).

Each pivot is drawn in proportion to what is left of K's diagonal there, times the point's weight.
"""

from bisect import bisect

import numpy as np
from scipy.linalg import lapack, solve_triangular

from formulations.contract import Array
from svmqp.problems.dual_form.coefficient_map import SelectionMap
from svmqp.problems.dual_form.dual import Dual
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import FLOAT_BYTES, settings
from svmqp.solvers import costs
from svmqp.solvers.newton.spaces import ExplicitSpace, FactorSpace, FeatureSpace

PIVOTS = 128
"""Drawn at a time, so that the work is in products of matrices."""
EXPLAINED = 1e-13
"""What is left of a diagonal entry under this share of it is rounding error."""


class LowRankFactor:
    """The factor L, with a row for each point that a dual uses. It starts with rank zero.

    Each diagonal block of K has a factor of its own.
    """

    def __init__(self, dual: Dual) -> None:
        self.dual = dual
        self.points = dual.M.sites
        self._spans = [span for span, _ in dual.gram.diagonal_blocks(self.points, self.points)]
        self._factors = [np.empty((0, span.stop - span.start)) for span in self._spans]
        """Lᵀ for each block."""
        self._left = np.abs(dual.gram.diag[self.points])
        self._rounding = EXPLAINED * self._left
        self._squares = dual.M.on_sites().power(2)
        self._random = np.random.default_rng(0)

    @property
    def rank(self) -> int:
        return sum(len(factor) for factor in self._factors)

    @property
    def affordable_rank(self) -> int:
        """The rank at which L, or its normal equations, take a quarter of the memory limit."""
        entries = settings.memory_limit / FLOAT_BYTES / 4
        rows = len(self.points) / max(len(self._spans), 1)
        return int(min(entries / max(rows, 1), entries**0.5))

    def rank_for(self, cost: float) -> int:
        """The rank at which its normal equations cost so much."""
        rows = len(self.points) / max(len(self._spans), 1)
        ranks = range(1, len(self.points) + 1)
        return bisect(ranks, cost, key=lambda rank: costs.normal_equations(rank, int(rows), rank))

    def remainder(self) -> Array:
        """The diagonal of Mᵀ·diag(K − LLᵀ)·M."""
        return np.asarray(self._squares @ self._left)

    def grow(self, weights: Array, rank: int, enough: float, clock: Clock) -> None:
        """Add pivots up to this rank, or until weights·remainder is at most `enough`."""
        weights = weights @ self._squares
        rank = min(rank, self.affordable_rank)
        while self.rank < rank:
            clock.tick()
            odds = weights * self._left
            if not odds.sum() > enough:
                return
            count = min(PIVOTS * len(self._spans), rank - self.rank, int(np.count_nonzero(odds)))
            # The largest of odds over an exponential variate are a sample without replacement.
            keys = odds / self._random.exponential(size=len(odds))
            drawn = np.zeros(len(odds), bool)
            drawn[np.argpartition(-keys, count - 1)[:count]] = True
            for place, span in enumerate(self._spans):
                self._eliminate(place, np.flatnonzero(drawn[span]))

    def _eliminate(self, place: int, pivots: Array) -> None:
        """Give block `place` of the factor a column for each pivot that still adds to it."""
        if not len(pivots):
            return
        span = self._spans[place]
        factor = self._factors[place]
        points = self.points[span]
        left = self._left[span]
        rounding = self._rounding[span]
        rows = self.dual.gram.block(points[pivots], points) - factor[:, pivots].T @ factor
        # Among themselves, the pivots are taken greedily, and those that add nothing are dropped.
        scale = np.sqrt(rounding[pivots])
        corner = rows[:, pivots] / scale / scale[:, None]
        root, order, count, _ = lapack.dpstrf(corner, lower=True, tol=1.0)
        if count:
            order = order[:count] - 1
            rows = rows[order] / scale[order, None]
            added = solve_triangular(root[:count, :count], rows, lower=True, check_finite=False)
            self._factors[place] = np.vstack([factor, added])
            left -= np.einsum("kj,kj->j", added, added)
        left[pivots] = 0
        left[left <= rounding] = 0

    def space(self, dual: Dual) -> ExplicitSpace:
        """The space of weights of a dual that has this M, with LLᵀ in the place of K."""
        blocks = [np.ascontiguousarray(factor.T) for factor in self._factors]
        if not self.rank:
            return FeatureSpace(dual, np.empty((dual.size, 0)))
        if (
            len(blocks) == 1
            and isinstance(dual.M, SelectionMap)
            and dual.size < 2 * len(self.points)
        ):
            return FeatureSpace(dual, dual.M.on_sites() @ blocks[0])
        return FactorSpace(dual, blocks)
