"""A damped Newton method on the primal, for smooth losses with any kernel.

A bound on ‖w‖ acts as a ridge. Its inverse, the `gain` on all losses, is sought along the way.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import lsqr

from formulations.contract import Array
from svmqp.problems.iterate import Iterate
from svmqp.problems.problem import Point, Problem
from svmqp.problems.tolerances import SAME, TINY
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import Clock
from svmqp.solvers.curved import tuning
from svmqp.solvers.curved.losses import Losses
from svmqp.solvers.curved.rays import require_no_free_ray
from svmqp.solvers.curved.steps import QuadraticStep
from svmqp.solvers.finish.active_set import Infeasible
from svmqp.solvers.linear_step import LinearStep, State
from svmqp.solvers.native.suitability import obstacle


class _Ball(NamedTuple):
    term: int
    radius: float
    per_ridge: float
    """The term's multiplier, for each unit that it adds to the ridge."""


def _ball(problem: Problem) -> _Ball | None:
    """‖w‖ ≤ radius, if that is the only use of a norm, and no other function has a ridge."""
    (model, *others), terms = problem.functions, problem.terms
    if others or len(model.norms) != 1:
        return None
    column, power = model.norms[0]
    rows, _, entries, offset = terms.entries(terms.columns == column)
    if len(rows) != 1 or problem.cost[column] or terms.counts()[term := rows[0]] > 1:
        return None
    if problem.curvature[term] or problem.upper[term] < np.inf or offset[term] >= 0:
        return None
    radius = (-offset[term] / entries[0]) ** (1 / power)
    return _Ball(term, radius, radius ** (2 - power) / power / entries[0])


def _kinks(problem: Problem) -> Array:
    return np.asarray((problem.curvature == 0) & (problem.lower < problem.upper))


def newton_obstacle(reduction: Reduction) -> str | None:
    """Why this method does not suit the problem, if it does not."""
    problem, dual = reduction.simplified, reduction.dual
    if not all(curve.loss for curve in problem.curves):
        return "it has a second-order cone"
    if not problem.only_losses:
        return "it has a square or a smooth function inside a constraint or another atom"
    if any(function.norms for function in problem.functions):
        plain = _kinks(problem).sum() == 1 and not (dual.m.any() or dual.e.any())
        if not (plain and _ball(problem)):
            return "it has a second-order cone"
    return obstacle(dual)


class Newton:
    def __init__(self, reduction: Reduction, start: Iterate | None) -> None:
        self.reduction, self.dual, problem = reduction, reduction.dual, reduction.simplified
        dual, self.ball, self.losses = self.dual, _ball(problem), Losses(reduction.dualisation)
        self.exact = _kinks(problem).any() and not self.ball
        """Whether each model is a QP, which takes all terms but the smooth ones as they are."""
        self.smooth = problem.in_curve if self.exact else np.ones(dual.size, bool)
        self.linear = None if self.exact else LinearStep(dual, self.losses.typical)
        self.quadratic = QuadraticStep(dual, self.smooth)
        self.gain, self.moved, self.steps = 1.0, np.inf, 0
        self._stretch = self._change = 0.0
        self._lost = np.zeros(dual.size)
        """What x has lost to rounding, and coef needs where x all but cancels a cost."""
        self._cold = start is None or bool(self.ball)  # A start does not tell its gain.
        x, y = (start.x, start.y) if start and not self._cold else (np.zeros(dual.size), 0 * dual.e)
        if self._cold and dual.m.any():  # A cost on the values would put w far from zero.
            x = lsqr(dual.M.transposed().T, -dual.m, iter_lim=tuning.SEARCH_STEPS)[0]
        self.losses.advance(x)
        self.at, self._most = self._state(x, y), 1.0 if problem.functions[0].ridge else np.inf
        if self.ball:
            length = self._state(self.losses.slopes(dual.target)[0], y).norm2() ** 0.5
            self.gain = min(self.ball.radius / length if length else 1.0, self._most)

    def _state(self, x: Array, y: Array) -> State:
        iterate = Iterate(self.dual, x, y)
        return State(x, y, iterate.values, np.empty(0) if iterate.w is None else iterate.w)

    def _residual(self) -> Array:
        return np.asarray(self.dual.target - self.at.values - self.at.y @ self.dual.E)

    def _slopes(self, residual: Array, x: Array | None = None) -> tuple[Array, Array]:
        slope, curvature = self.losses.slopes(residual, None if x is None else x / self.gain)
        return slope * self.gain, curvature * self.gain

    def refine(self, accuracy: float, clock: Clock) -> bool:
        """Whether it has come within `accuracy`, or as near as rounding allows."""
        least, idle = np.inf, 0
        while self.steps < tuning.STEPS:
            self.at = self.at._replace(y=self.losses.normalised(self._residual(), self.at.y))
            residual = self._residual()
            if self.losses.steep:
                self.losses.advance(self._slopes(residual)[0] / self.gain)
            slope, curvature = self._slopes(residual, self.at.x)
            error = self._error(slope, curvature) if self.moved <= tuning.NEAR**0.5 else np.inf
            idle = idle + 1 if self.moved <= tuning.NEAR and error >= least / 2 else 0
            done, least = error <= accuracy or idle >= tuning.PATIENCE, min(least, error)
            if self.linear and self.linear.drift:
                self.linear.rough &= not idle
                drift = self.linear.drift / self._unit
                if drift > tuning.DRIFT * max(accuracy, SAME) and (done or error < drift):
                    self.at, self.linear.drift = self._state(self.at.x, self.at.y), 0.0
                    least, idle, self._lost = np.inf, 0, 0 * self._lost
                    continue
            # A step has to be only as exact as the model is, or as the aim needs.
            expected = min(self.moved**2, error) + TINY
            forcing = min(max(min(self.moved, error), accuracy / expected / 4), tuning.FORCING)
            aim = (
                forcing
                if self.linear
                else min(max(expected / 100, accuracy / 4), tuning.APPROXIMATE)
            )
            if done:
                return True
            if clock.expired_after(0, error) or not self._step(
                residual, slope, curvature, aim, clock
            ):
                break
            self.steps, clock.iterations = self.steps + 1, clock.iterations + 1
        return False

    @property
    def _unit(self) -> float:
        """The size of g, or the change in it that matters to a loss, if that is less."""
        g = np.abs(self.at.values + self.at.y @ self.dual.E).max(where=self.smooth, initial=0)
        return min(float(g) or 1.0, self.losses.unit)

    def _error(self, slope: Array, curvature: Array) -> float:
        """How far x is from the slopes, by the change in g that would mend it or that it causes."""
        dual, x, level = self.dual, self.at.x, self._unit
        size = np.abs(x).max() + TINY
        harmless = min(size, level / (dual.kernel_diagonal.sum() + TINY))
        missed = np.abs(x - slope) / (curvature * level + harmless)
        unmet = np.abs(dual.E @ x - dual.e) / (size * dual.equation_sizes)
        return float(max(missed[self.smooth].max(), unmet.max(initial=0), abs(self._stretch)))

    def _step(
        self, residual: Array, slope: Array, curvature: Array, aim: float, clock: Clock
    ) -> bool:
        at, dual, typical = self.at, self.dual, self.losses.typical * self.gain
        if (self._cold and not self.steps) or not curvature[self.smooth].any():
            curvature = np.maximum(curvature, typical)
        if not np.isfinite(slope @ curvature):
            return False
        if self.linear:
            if not self.linear.prepare(curvature, clock):
                return False
            step = self.linear(at, slope, aim, clock)
        else:
            usual = min(curvature[self.smooth].max(), 1 / (dual.kernel_diagonal.max() + TINY))
            curvature = np.maximum(curvature, tuning.LEAST_CURVATURE * usual)
            try:
                step = self.quadratic(at, residual, slope, curvature, aim, clock)
            except Infeasible:  # If the first model is feasible, so are all, but for rounding.
                if not self.steps:
                    raise
                return False
        change = step.values + step.y @ dual.E
        if not np.isfinite(change).all():
            return False
        length = self._search(residual, slope, curvature, step.norm2(), change)
        self.at = at.plus(length, step)
        self._lost += at.x - self.at.x + length * step.x
        if length == 1 and self.quadratic.last:  # Exactly on the bounds.
            self.at = self.at._replace(x=self.quadratic.last.x)
        self.moved = max(length, 1) * np.abs(change[self.smooth]).max() / self._unit
        self.moved = self.moved if length == 1 else max(self.moved, tuning.NEAR)
        if self.moved > tuning.NEAR and len(dual.e) and self.steps >= tuning.USUAL_STEPS:
            for dy in step.y, self.at.y:
                require_no_free_ray(self.reduction.dualisation, dy)
        if self.ball and length > 1 / 2:
            self._fit_ball(clock)
        return True

    def _search(
        self, residual: Array, slope: Array, curvature: Array, growth: float, change: Array
    ) -> float:
        """Where the Lagrangian is about level along the step. Slopes keep their digits to the end,
        which values of the objective would not."""
        change = change * self.smooth
        descent = growth + change @ (curvature * change)
        if np.abs(change).max() <= tuning.NEAR**2 * self._unit:
            return 1.0
        length, longest = 1.0, 1.0 if self.exact else tuning.LONGEST_STEP
        (low, at_low), (high, at_high) = (0.0, -descent), (np.inf, np.inf)
        for _ in range(tuning.SEARCH_STEPS):
            moved = self._slopes(residual - length * change)[0]
            rate = length * growth - descent - change @ (moved - slope)
            if abs(rate) <= tuning.FLAT_ENOUGH * descent or (rate < 0 and length >= longest):
                break
            if rate < 0:
                low, at_low = length, rate
            else:
                high, at_high = length, rate
            if high < np.inf:
                length = low + (high - low) * np.clip(
                    np.nan_to_num(at_low / (at_low - at_high)), 0.1, 0.9
                )
            else:
                length = min(length * min(descent / max(descent + rate, TINY), 4), longest)
        return float(length)

    def _fit_ball(self, clock: Clock) -> None:
        """A Newton step on log ‖w‖ as a function of the gain's logarithm."""
        assert self.ball
        assert self.linear
        at, radius = self.at, self.ball.radius
        norm2, before = at.norm2(), self._stretch
        self._stretch = np.log(radius**2 / (norm2 + TINY)) / 2
        work = np.abs(at.x) @ np.abs(self._residual())
        if self._stretch > 0 and (self.gain >= self._most or radius**2 < tuning.IDLE_RIDGE * work):
            self._stretch = 0.0
            return
        origin = State(*(0 * part for part in at))
        rate = self.linear(origin, at.x, tuning.FORCING**2, clock)
        elasticity = (at.w @ rate.w if len(at.w) else at.values @ rate.x) / (norm2 + TINY)
        reach = np.log(tuning.RIDGE_CHANGE)
        if before * self._stretch < 0:  # It has overshot, so go back by less.
            reach = min(reach, abs(self._change) * 0.7)
        self._change = np.clip(self._stretch / max(elasticity, TINY), -reach, reach)
        self.gain = min(self.gain * np.exp(self._change), self._most)
        self.moved = max(self.moved, abs(self._change))

    def point(self) -> Point:
        """Of the simplified problem."""
        at, dual, problem = self.at, self.dual, self.reduction.simplified
        slope, curvature = self._slopes(self._residual())
        # A tiny multiplier is its loss's slope to all digits, where that cannot move g.
        settled = (curvature * dual.kernel_diagonal.sum() <= 1) & (self.moved <= tuning.NEAR**0.5)
        settled &= np.abs(slope - at.x) <= tuning.NEAR**2 * np.abs(at.x).max()
        x = np.where(settled & self.smooth, slope, at.x)
        iterate = Iterate(dual, x, at.y, at.w if len(at.w) else None)
        if self.linear and not self.linear.direct:  # A rare feature's sum of steps has lost digits.
            iterate.refresh()
        elif len(at.w):
            (iterate := Iterate(dual, at.x, at.y, at.w)).move(x)
        point = self.reduction.simplified_point(iterate)
        if self.linear and dual.m.any() and not len(at.w):
            lost = problem.value_terms.adjoint(self._lost / self.losses.to_x, problem.n_values)
            point = replace(point, coef=point.coef - lost / problem.ridges * (point.coef != 0))
        if not self.ball:
            return point
        multipliers = x / self.gain / self.losses.to_x + 0.0
        for bound in problem.lower, problem.upper:
            multipliers = np.where(x == bound * self.losses.to_x * self.gain, bound, multipliers)
        ridge = self.reduction.dualisation.ridge / self.gain - problem.functions[0].ridge
        tight = at.norm2() > (1 - tuning.NEAR) * self.ball.radius**2
        multipliers[self.ball.term] = ridge * self.ball.per_ridge * tight
        if not (tight or problem.functions[0].ridge or point.w[0] is None):
            # With no ridge the multipliers cancel, and say nothing of coef.
            model = problem.functions[0]
            for values, own in zip(model.values.T, point.w[0].T, strict=True):
                point.coef[values] = lsqr(model.embedding.points.T, own, atol=0, btol=0)[0]
        return replace(point, multipliers=multipliers)
