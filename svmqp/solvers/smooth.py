"""The native solver for smooth losses: Newton's method on the dual with their conjugates.

A bound ‖w‖ ≤ radius acts as a ridge. Its inverse, a gain on all losses, is found by the secant
method on log ‖w‖ as a function of the gain's logarithm.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import lsqr

from formulations.contract import Array
from svmqp.problems.dual import Dual
from svmqp.problems.iterate import Iterate
from svmqp.problems.problem import Point, Problem
from svmqp.problems.smooth_losses import SmoothLosses
from svmqp.problems.tolerances import TINY
from svmqp.reductions.chain import Reduction
from svmqp.reductions.dualisation import Dualisation
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.solvers.attainment import require_no_free_ray
from svmqp.solvers.backend import Limits, RawPoint, Status
from svmqp.solvers.native import obstacle
from svmqp.solvers.newton.optimality import ACCURACY
from svmqp.solvers.newton.rays import Infeasible, Unbounded
from svmqp.solvers.newton.working_sets import newton
from svmqp.solvers.solver import Approximation

GAIN_STEPS = 60
GAIN_CHANGE = 30.0
"""The largest factor by which a step changes the gain."""
IDLE_RIDGE = 1e-12
"""A ridge that is this small a share of the objective is zero: the bound on ‖w‖ is slack."""


class Smooth:
    name, side, takes_start = "native", "dual", True

    @np.errstate(all="ignore")
    def solve(self, reduction: Reduction, start: Iterate | None, limits: Limits) -> Approximation:
        clock = Clock(limits.time_limit, limits.max_iter)
        method = SmoothProblem(reduction, start)
        status: Status = "limit"
        proof = None
        try:
            status = "solved" if method.refine(ACCURACY, clock) else "inaccurate"
        except LimitReached:
            pass
        except (Unbounded, Infeasible) as failure:
            status, proof = "inaccurate", failure
        raw = RawPoint(method.iterate.x, method.iterate.y, status, clock.iterations)
        return Approximation(raw, reduction.iterate_at(method.point()), method=method, proof=proof)


class Ball(NamedTuple):
    term: int
    radius: float
    per_ridge: float
    """The term's multiplier, for each unit that it adds to the ridge."""

    @classmethod
    def of(cls, problem: Problem) -> "Ball | None":
        """‖w‖ ≤ radius, if that is the only use of a norm, and there is no other function."""
        model, *others = problem.functions
        if others or len(model.norms) != 1:
            return None
        column, power = model.norms[0]
        rows, _, entries, offset = problem.terms.entries(problem.terms.columns == column)
        if len(rows) != 1 or problem.cost[column]:
            return None
        term = rows[0]
        is_constraint = problem.curvature[term] == 0 and problem.upper[term] == np.inf
        if problem.terms.counts()[term] > 1 or not is_constraint or offset[term] >= 0:
            return None
        radius = (-offset[term] / entries[0]) ** (1 / power)
        return cls(term, radius, radius ** (2 - power) / power / entries[0])


def smooth_obstacle(reduction: Reduction) -> str | None:
    """Why this solver does not suit the problem, if it does not."""
    problem, dual = reduction.simplified, reduction.dual
    if not all(curve.loss for curve in problem.curves):
        return "it has a second-order cone"
    if not problem.only_losses:
        return "it has a square or a smooth function inside a constraint or another atom"
    if any(function.norms for function in problem.functions):
        kinks = (problem.curvature == 0) & (problem.lower < problem.upper)
        scalable = np.count_nonzero(kinks) == 1 and not (dual.m.any() or dual.e.any())
        if not (scalable and Ball.of(problem)):
            return "it has a second-order cone"
    return obstacle(dual)


def with_losses(dualisation: Dualisation, gain: float) -> Dual:
    """The dual with the conjugates of its smooth losses, and all its losses times `gain`."""
    problem, dual = dualisation.problem, dualisation.reduced
    kinds = tuple(curve.loss for curve in problem.curves if curve.loss)
    kind = np.full(dual.size, -1)
    weight = np.zeros(dual.size)
    lower, upper = gain * dual.lower, gain * dual.upper
    for place, (_, terms, columns) in enumerate(problem.curves):
        kind[terms] = place
        weight[terms] = -gain * problem.cost[columns] * dualisation.scale[terms] / dualisation.ridge
        ends = np.outer(kinds[place].slopes, weight[terms])
        lower[terms] = np.maximum(lower[terms], ends.min(axis=0))
        upper[terms] = np.minimum(upper[terms], ends.max(axis=0))
    kind[weight == 0] = -1
    idle = problem.in_curve & (weight == 0)
    lower[idle] = upper[idle] = 0
    losses = SmoothLosses(kinds, kind, -dualisation.scale, weight) if kinds else None
    curvature = dual.curvature * ~problem.in_curve / gain
    return replace(dual, curvature=curvature, lower=lower, upper=upper, losses=losses)


class SmoothProblem:
    def __init__(self, reduction: Reduction, start: Iterate | None) -> None:
        self.reduction = reduction
        self.ball = Ball.of(reduction.simplified)
        self.steps = 0
        self.gain = 1.0
        self._most_gain = 1.0 if reduction.simplified.functions[0].ridge else np.inf
        dual = self._dual()
        if start is None or self.ball:  # A start does not tell its gain.
            x = np.zeros(dual.size)
            if dual.m.any():  # A cost on the values would put w far from zero.
                x = lsqr(dual.M.transposed().T, -dual.m, iter_lim=GAIN_STEPS)[0]
            start = Iterate(dual, x, np.zeros(len(dual.e)))
        self.iterate = Iterate(dual, np.clip(start.x, dual.lower, dual.upper), start.y, start.w)

    def _dual(self) -> Dual:
        dual = with_losses(self.reduction.dualisation, self.gain)
        if self.ball:
            dual.lower[self.ball.term] = dual.upper[self.ball.term] = 0
        return dual

    def refine(self, accuracy: float, clock: Clock) -> bool:
        if self.ball:
            return self._fit_ball(self.ball.radius, accuracy, clock)
        return self._solve(accuracy, clock)

    def _solve(self, accuracy: float, clock: Clock) -> bool:
        finished = newton(self.iterate, accuracy, clock, warm=self.steps > 0)
        self.steps += finished.steps
        if not finished.solved and len(self.iterate.y):
            require_no_free_ray(self.reduction.dualisation, self.iterate.y)
        return finished.solved

    def _norm(self) -> float:
        iterate = self.iterate
        norm2 = iterate.x @ iterate.values if iterate.w is None else iterate.w @ iterate.w
        return math.sqrt(max(float(norm2), TINY))

    def _fit_ball(self, radius: float, accuracy: float, clock: Clock) -> bool:
        aim = 1e-3 if not self.steps else accuracy
        elasticity, change, previous = 0.5, 0.0, np.nan
        for _ in range(GAIN_STEPS):
            solved = self._solve(aim, clock)
            stretch = np.log(radius / self._norm())
            iterate = self.iterate
            work = np.abs(iterate.x) @ np.abs(iterate.gradient())
            if stretch > 0 and (self.gain >= self._most_gain or radius**2 < IDLE_RIDGE * work):
                stretch = 0.0
            if abs(stretch) <= accuracy and aim <= accuracy:
                return solved
            if change and (previous - stretch) / change > 0:
                elasticity = min((previous - stretch) / change, 1.0)
            elif change:
                elasticity /= 4
            limit = np.log(GAIN_CHANGE)
            if previous * stretch < 0:  # It has overshot, so the root is within the last step.
                limit = min(limit, abs(change))
            gain = min(
                self.gain * np.exp(np.clip(stretch / elasticity, -limit, limit)), self._most_gain
            )
            change, previous = np.log(gain / self.gain), stretch
            self.gain = gain
            dual = self._dual()
            x = np.clip(iterate.x * np.exp(elasticity * change), dual.lower, dual.upper)
            self.iterate = Iterate(dual, x, iterate.y)
            aim = max(min(aim, min(abs(stretch), 1) ** 2 / 1000), accuracy)
        return False

    def point(self) -> Point:
        """Of the simplified problem."""
        iterate, problem = self.iterate, self.reduction.simplified
        x = _with_exact_slopes(iterate)
        exact = Iterate(self.reduction.dual, x, iterate.y, iterate.w)
        exact.coef = iterate.coef
        exact.refresh()
        point = self.reduction.simplified_point(exact)
        if not self.ball:
            return point
        dualisation, model = self.reduction.dualisation, problem.functions[0]
        per_multiplier = -dualisation.scale / dualisation.ridge * self.gain
        multipliers = x / per_multiplier + 0.0
        for bound in problem.lower, problem.upper:
            on_bound = np.isclose(multipliers, bound, rtol=4 * np.finfo(float).eps, atol=0)
            multipliers = np.where(on_bound, bound, multipliers)
        tight = self._norm() > (1 - 1e-6) * self.ball.radius
        ridge = dualisation.ridge / self.gain - model.ridge
        multipliers[self.ball.term] = ridge * self.ball.per_ridge if tight else 0.0
        if not (tight or model.ridge or point.w[0] is None):
            # With no ridge the multipliers cancel, and say nothing of coef.
            for values, w in zip(model.values.T, point.w[0].T, strict=True):
                point.coef[values] = lsqr(model.embedding.points.T, w, atol=0, btol=0)[0]
        return replace(point, multipliers=multipliers)


def _with_exact_slopes(iterate: Iterate) -> Array:
    """x with each tiny multiplier at its loss's slope to all digits, where that cannot move g."""
    dual, x = iterate.dual, iterate.x
    if dual.losses is None:
        return x
    slopes, derivative = dual.losses.proximal_point(-iterate.gradient(), np.zeros(dual.size))
    slopes = np.clip(slopes, dual.lower, dual.upper)
    weak = dual.losses.smooth & (derivative * dual.kernel_diagonal.sum() <= 1)
    near = np.abs(slopes - x) <= ACCURACY * np.abs(x).max()
    return np.where(weak & near, slopes, x)
