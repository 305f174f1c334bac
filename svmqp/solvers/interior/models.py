"""What stands in for K in the interior-point method: features, a low-rank factor, or K itself.

A factor L gives the model K ≈ LLᵀ + diag(K − LLᵀ). It is made exact at the current point, so its
error is in proportion to the distance from there.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.problems.dual_form.dual import Dual
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.tolerances import TINY
from svmqp.runtime.clock import Clock
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import fits_memory
from svmqp.solvers import costs
from svmqp.solvers.interior.method import InteriorPoint
from svmqp.solvers.newton import rays
from svmqp.solvers.newton.low_rank import LowRankFactor
from svmqp.solvers.newton.spaces import ExplicitSpace, FactorSpace, FeatureSpace, KernelSpace

USUAL_STEPS = 30
"""Of the method, whatever the problem."""
FACTOR_ERROR = 3.0
"""The bound on a factor's error in g, in levels. The error itself is far less, as signs differ."""
FARTHEST = 1e14
"""A multiplier whose term of g is so many times the level leaves g with no digits."""
NEAR_ENOUGH = 1e-5
"""The relative gap and infeasibility from which Newton's method is sure to finish quickly."""


class InteriorSolution(NamedTuple):
    """Where the interior-point method ends. It has a w only if it ran on the features."""

    x: Array
    """Inside the box."""
    rounded: Array
    """On the bounds that x is heading for."""
    y: Array
    w: Array | None


def cost_on_kernel(order: int) -> float:
    """The cost of the interior-point method on K itself, with so many variables and equalities."""
    if not fits_memory(3 * order, order):
        return math.inf
    return USUAL_STEPS * costs.factorisation(order)


def cost_on_features(dual: Dual) -> float:
    """The cost of the interior-point method on a linear kernel's features; infinite for others."""
    features = dual.gram.features
    if features is None:
        return math.inf
    order = features.shape[1] + len(dual.coupling)
    if not fits_memory(3 * order, order):
        return math.inf
    blocks = dual.gram.dense_blocks
    if blocks:
        rows = 2 * len(dual.M.sites) // len(blocks)
        sparse_work = 500 * dual.size + 100 * dual.size**2 / rows * 2
        return USUAL_STEPS * (costs.normal_equations(order, rows, order) + sparse_work)
    points_per_variable = dual.M.transposed().nnz / dual.size
    row_length = features.size / len(dual.m) * points_per_variable + dual.E.size / dual.size
    return USUAL_STEPS * costs.normal_equations(order, dual.size, row_length)


class Model:
    """Runs the interior-point method on one dual, with the cheapest stand-in for its K.

    It keeps the low-rank factor of K, which grows as it is given a larger budget.
    """

    def __init__(self, dual: Dual, clock: Clock) -> None:
        self.dual = dual
        self.clock = clock

    @cached_property
    def _factor(self) -> LowRankFactor:
        return LowRankFactor(self.dual)

    def fits(self, x: Array, y: Array, budget: float) -> bool:
        """Whether the method fits the budget, on features or on a factor of K.

        The factor is grown to that budget, and must be accurate enough for any move from (x, y).
        """
        dual = self.dual
        if dual.gram.features is not None:
            return cost_on_features(dual) < budget
        level = dual.level(y) or 1.0
        width = dual.upper - dual.lower
        # A variable with no box is taken to move as far as the others, if anything bounds those.
        largest = width.max(where=np.isfinite(width), initial=0)
        if dual.simplices:
            largest = np.abs(x).max()
        reach = np.minimum(width, largest or FARTHEST * level / dual.typical_diagonal)
        reach = np.minimum(reach, level / (dual.curvature + TINY))
        factor = self._factor
        allowed = FACTOR_ERROR * level
        factor.grow(reach, factor.rank_for(budget / USUAL_STEPS), allowed, self.clock)
        return bool(reach @ factor.remainder() <= allowed)

    def solve(self, iterate: Iterate) -> InteriorSolution | None:
        """Run the method, on a model of K that is exact at the iterate.

        Returns None if it does not get near the optimum, and raises `Unbounded` if it finds a ray.
        """
        dual, x = self.dual, iterate.x
        on_kernel = cost_on_kernel(dual.dimension(np.ones(dual.size, bool)) + len(dual.coupling))
        # Among cheap ones the most accurate wins: features keep digits that K loses.
        cheap = USUAL_STEPS * costs.NOTICEABLE
        if cost_on_features(dual) < max(on_kernel, cheap):
            space = _on_features(dual)
            base = dual.m @ dual.gram.features if dual.m.any() else np.zeros(space.width)
            return self._run(space, base, has_w=True)

        model = replace(_boxed(dual, iterate.level()), target=dual.target - iterate.values)
        # A factor is inexact, and saves nothing on a hundred variables or so.
        needs_factor = dual.gram.features is None and on_kernel > cheap / 4
        if needs_factor and self.fits(x, iterate.y, on_kernel):
            remainder = self._factor.remainder()
            target = model.target + remainder * x
            model = replace(model, target=target, curvature=dual.curvature + remainder)
            on_factor = self._factor.space(model)
            return self._run(on_factor, -on_factor.combine(x), has_w=False)
        if on_kernel == math.inf:
            return None
        return self._run(KernelSpace(model), -x, has_w=False)

    def _run(
        self, space: ExplicitSpace | KernelSpace, base: Array, has_w: bool
    ) -> InteriorSolution | None:
        """Run the method where the weights are base + Zᵀx. With `has_w`, those are the real w."""
        method = InteriorPoint(space, base, self.clock)
        error = method.run()
        rays.require_bounded(space if has_w else KernelSpace(self.dual), method.x)
        if not (error < NEAR_ENOUGH or self.clock.expired):
            return None
        return InteriorSolution(method.x, method.rounded(), method.y, method.w if has_w else None)


def _on_features(dual: Dual) -> ExplicitSpace:
    """The space of a linear kernel's features, kept in blocks if there are several outputs."""
    blocks = dual.gram.dense_blocks
    if not blocks:
        return FeatureSpace(dual, dual.features())
    starts = np.cumsum([0, *map(len, blocks[:-1])])
    used = np.split(dual.M.sites, np.searchsorted(dual.M.sites, starts[1:]))
    parts = zip(blocks, used, starts, strict=True)
    return FactorSpace(dual, [block[points - start] for block, points, start in parts])


def _boxed(dual: Dual, level: float) -> Dual:
    """With a far bound opposite each lone one.

    The method then has an optimum to approach, which is on a ray if the dual itself has none.
    """
    endless = dual.curvature == 0
    if dual.simplices:
        endless &= dual.simplices.row < 0
    far = FARTHEST * level / dual.typical_diagonal
    lower = np.where(endless & np.isinf(dual.lower), np.minimum(dual.upper, 0) - far, dual.lower)
    upper = np.where(endless & np.isinf(dual.upper), np.maximum(dual.lower, 0) + far, dual.upper)
    return replace(dual, lower=lower, upper=upper)
