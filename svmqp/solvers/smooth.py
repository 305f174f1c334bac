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
from svmqp.kernels.gram import EPS
from svmqp.problems.dual_form.dual import Dual
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.dual_form.smooth_losses import SmoothLosses
from svmqp.problems.general_form.problem import Point, Problem
from svmqp.problems.tolerances import TINY
from svmqp.reductions.chain import Reduction
from svmqp.reductions.dualisation import Dualisation
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.solvers.attainment import require_no_free_ray
from svmqp.solvers.backend import Limits, RawPoint, Status
from svmqp.solvers.native import obstacle
from svmqp.solvers.newton.optimality import ACCURACY
from svmqp.solvers.newton.projection import Projection
from svmqp.solvers.newton.rays import Infeasible, Unbounded
from svmqp.solvers.newton.working_sets import newton
from svmqp.solvers.solver import Approximation

ROUGH = 1e-3
"""The accuracy of the first solves, while the gain is still far off."""
GAIN_STEPS = 60
"""A slack ball takes about ten, and any other fewer."""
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
    lower = gain * dual.lower
    upper = gain * dual.upper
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
    """The `Method` that holds a point of the dual with its losses, and refines it."""

    def __init__(self, reduction: Reduction, start: Iterate | None) -> None:
        self.reduction = reduction
        self.ball = Ball.of(reduction.simplified)
        self.steps = 0
        self.gain = 1.0
        self._most_gain = 1.0 if reduction.simplified.functions[0].ridge else np.inf
        if self.ball:
            self.gain = min(self._first_gain(self.ball.radius), self._most_gain)
        dual = self._dual()
        if start is None or self.ball:  # A start does not tell its gain.
            x = np.zeros(dual.size)
            if dual.m.any():  # A cost on the values would put w far from zero.
                x = lsqr(dual.M.transposed().T, -dual.m, iter_lim=60)[0]
            start = Iterate(dual, x, np.zeros(len(dual.e)))
        self.iterate = Iterate(dual, np.clip(start.x, dual.lower, dual.upper), start.y, start.w)

    def _first_gain(self, radius: float) -> float:
        """That at which the losses' slopes at g = 0 would put w on the sphere."""
        dual = self._dual()
        y = np.zeros(len(dual.e))
        origin = np.zeros(dual.size)
        project = Projection(dual, origin, y, np.where(dual.curvature > 0, 0.0, 1.0), origin)
        length = _norm(Iterate(dual, project(dual.target).step, y))
        return radius / length if length > math.sqrt(TINY) else 1.0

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

    def _fit_ball(self, radius: float, accuracy: float, clock: Clock) -> bool:
        """Solve for one gain after another, each only as exactly as the next secant step needs."""
        aim = accuracy if self.steps else ROUGH
        secant = Secant()
        for _ in range(GAIN_STEPS):
            solved = self._solve(aim, clock)
            stretch = math.log(radius / _norm(self.iterate))
            if stretch > 0 and self._is_ball_slack(radius):
                stretch = 0.0
            if abs(stretch) <= accuracy and aim <= accuracy:
                return solved
            change = secant.step(stretch, most=math.log(self._most_gain / self.gain))
            self.gain = min(self.gain * math.exp(change), self._most_gain)
            dual = self._dual()
            x = self.iterate.x * math.exp(secant.slope * change)
            self.iterate = Iterate(dual, np.clip(x, dual.lower, dual.upper), self.iterate.y)
            aim = max(min(aim, ROUGH * stretch**2), accuracy)
        return False

    def _is_ball_slack(self, radius: float) -> bool:
        """Whether it adds nothing to the ridge, or nothing that the objective could show."""
        losses = np.abs(self.iterate.x) @ np.abs(self.iterate.gradient())
        return bool(self.gain >= self._most_gain or radius**2 < IDLE_RIDGE * losses)

    @np.errstate(all="ignore")  # A point that is far off may be outside a loss's domain.
    def point(self) -> Point:
        """Of the simplified problem."""
        iterate = self.iterate
        exact = Iterate(self.reduction.dual, _with_exact_slopes(iterate), iterate.y, iterate.w)
        exact.coef = iterate.coef
        exact.refresh()
        point = self.reduction.simplified_point(exact)
        return self._without_gain(point, self.ball) if self.ball else point

    def _without_gain(self, point: Point, ball: Ball) -> Point:
        """The multipliers of the problem as declared, in which the ball's stands for the gain."""
        problem = self.reduction.simplified
        model = problem.functions[0]
        multipliers = point.multipliers / self.gain
        for bound in problem.lower, problem.upper:
            on_bound = np.isclose(multipliers, bound, rtol=8 * EPS, atol=0)
            multipliers = np.where(on_bound, bound, multipliers)
        tight = _norm(self.iterate) > (1 - ROUGH**2) * ball.radius
        ridge = self.reduction.dualisation.ridge / self.gain - model.ridge
        multipliers[ball.term] = ridge * ball.per_ridge if tight else 0.0
        if not (tight or model.ridge or point.w[0] is None):
            # With no ridge the multipliers cancel, and say nothing of coef.
            for values, w in zip(model.values.T, point.w[0].T, strict=True):
                point.coef[values] = lsqr(model.embedding.points.T, w, atol=0, btol=0)[0]
        return replace(point, multipliers=multipliers)


class Secant:
    """Seeks the zero of log(radius/‖w‖), which falls with log(gain) at a `slope` of at most 1."""

    def __init__(self) -> None:
        self.slope = 0.5
        self._value = math.nan
        self._step = 0.0

    def step(self, value: float, most: float) -> float:
        """The next change in log(gain), given the value after the last."""
        if self._step:
            slope = (self._value - value) / self._step
            self.slope = min(slope, 1.0) if slope > 0 else self.slope / 4
        limit = math.log(GAIN_CHANGE)
        if self._value * value < 0:  # It has overshot, so the root is within the last step.
            limit = min(limit, abs(self._step))
        self._value = value
        self._step = min(max(value / self.slope, -limit), limit, most)
        return self._step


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


def _norm(iterate: Iterate) -> float:
    """‖w‖, for a dual with no cost on its values."""
    norm2 = iterate.x @ iterate.values if iterate.w is None else iterate.w @ iterate.w
    return math.sqrt(max(float(norm2), TINY))
