"""Descent in float32, from an exact gradient.

A descent gains up to five digits, and its errors are relative to its own step. So another one
refines the result, as in mixed-precision iterative refinement.

The equalities enter by the method of multipliers, which works for any number of them.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from svmqp.problems.dual import Dual
from svmqp.problems.iterate import Iterate, violation
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.solvers import costs
from svmqp.solvers.descent import tuning
from svmqp.solvers.descent.coordinate_descent import CoordinateDescent
from svmqp.solvers.descent.shrinking import Active
from svmqp.solvers.descent.working_set import WorkingSet, all_at_once
from svmqp.solvers.dominant_columns import DominantColumns, dominant_columns
from svmqp.solvers.feasible_start import cold_start


def approach(iterate: Iterate, clock: Clock, give_up: Callable[[Active], bool]) -> bool:
    """From any point to near the optimum; False if it stalled on the way."""
    if not len(columns := dominant_columns(iterate.dual)):
        return _repeatedly(iterate, clock, give_up)
    split = DominantColumns(iterate, columns)
    if not iterate.y.any():  # The dominant weights of a cold start are far worse than zero.
        split.inner.y[:] = split.inner.x[-len(columns) :] = 0
    try:
        return _repeatedly(split.inner, clock, give_up)
    finally:
        split.invert()


def _repeatedly(iterate: Iterate, clock: Clock, give_up: Callable[[Active], bool]) -> bool:
    """A descent from far off may use up the digits of float32. Another then starts afresh."""
    for _ in range(3):
        before = iterate.violations().max()
        if _approach(iterate, clock, give_up):
            return True
        if not iterate.violations().max() < tuning.ROUGH * before:
            break
    return False


def _approach(iterate: Iterate, clock: Clock, give_up: Callable[[Active], bool]) -> bool:
    dual, descent = iterate.dual, Descent(iterate, clock, give_up)
    active, small = descent.active, all_at_once(dual, dual.size)
    stages = tuning.STAGES if active.by_coordinates and not small else (tuning.ROUGH,)
    try:
        reached = descent.run(tuning.DEPTH) if small else True
        reached = reached and all(descent.run_on_all(stage) for stage in stages)
    except LimitReached:
        _accept(iterate, active)
        raise
    if reached and not small and iterate.w is None:
        margin = tuning.FIRM * max(tuning.ROUGH * dual.level(active.y), active.rounding)
        undecided, free = ~active.held(margin), int(dual.free(active.x).sum())
        if (cost := costs.factorisation(free, dual.gram.entry_cost)) > tuning.COSTLY_FACE:
            with suppress(LimitReached):  # The finish would descend too, after an exact gradient.
                descent.run(tuning.DEPTH / 4, active.cost + cost / 2)
            undecided |= dual.free(active.everything())
        if 0 < np.count_nonzero(undecided) < (1 - tuning.WORTH_DROPPING) * dual.size:
            iterate.jump(active.everything(), active.y)
            iterate.undecided = np.flatnonzero(undecided)
            return True
    return _accept(iterate, active) and reached


def survey(dual: Dual, accuracy: float, clock: Clock, budget: float) -> Active | None:
    """A rough solution with its gradient at every variable, if the budget reaches one."""
    descent = Descent(cold_start(dual), clock)
    with suppress(LimitReached):
        if descent.run(accuracy, budget):
            descent.active.restore()
            return descent.active
    return None


def refine(iterate: Iterate, accuracy: float, clock: Clock, budget: float) -> bool:
    """Lower the violation to `accuracy` times the level, or as far as float32 goes.

    Returns False if it stalled, or spent its budget of modelled nanoseconds, before that.
    """
    descent = Descent(iterate, clock, crawls)
    try:
        reached = descent.run(accuracy, budget)
    finally:
        accepted = _accept(iterate, descent.active)
    return reached and accepted


class Descent:
    """Rounds of whichever method suits, on fewer and fewer variables."""

    def __init__(
        self, iterate: Iterate, clock: Clock, give_up: Callable[[Active], bool] = lambda cost: False
    ) -> None:
        self.give_up = give_up
        self.active, self.clock = Active(iterate), clock
        kind = CoordinateDescent if self.active.by_coordinates else WorkingSet
        self.method: CoordinateDescent | WorkingSet = kind(self.active, clock)

    def run_on_all(self, accuracy: float) -> bool:
        reached = self.run(accuracy)
        while reached and self.active.shrunk:
            self.active.restore()
            reached = self.run(accuracy)
        return reached

    def run(
        self, accuracy: float, budget: float = math.inf, enough: Callable[[], bool] = bool
    ) -> bool:
        """Until the variables in play have this accuracy; False if it stalls or overspends."""
        active, whole = self.active, self.active.whole
        patience = tuning.PATIENCE + tuning.PATIENCE_PASSES * whole.size**2 * whole.gram.entry_cost
        mark, marked_at, floor = math.inf, active.cost, 0.0
        while True:
            worst, level = active.worst(), whole.level(active.y)
            floor = floor or tuning.DEPTH**2 * worst
            goal = max(accuracy * level, active.rounding, floor)
            if worst <= goal or enough():
                return active.rounding < level
            if worst < mark / 2:
                mark, marked_at = worst, active.cost
            allowance = min(budget - active.cost, patience - (active.cost - marked_at))
            active.idle_cost = active.cost - marked_at
            if self.give_up(active) or allowance <= 0 or not math.isfinite(worst):
                return False
            self.clock.tick(violation=worst / (level or 1.0))
            if active.by_coordinates and active.shrunk and 4 * active.steepness.max() < worst:
                active.restore()  # The equalities may need a variable that was dropped.
                worst = active.worst()
            elif active.by_coordinates:
                active.shrink(worst * tuning.COORDINATE_MARGIN)
            elif active.dual.size > tuning.SMALL and active.rounds % 2 == 0:
                active.shrink(worst)
            active.rounds += 1
            self.method.round(worst, goal, allowance)


def crawls(active: Active) -> bool:
    """Whether steps on features have cost a round of Newton's method since they last gained."""
    if not active.by_features:
        return False
    dual, features = active.dual, active.dual.gram.features
    assert features is not None
    free = int(np.count_nonzero(dual.free(active.x)))
    row_length = features.size / features.shape[0]
    passes = tuning.round_cost(dual.size, int(dual.size * row_length))
    step = costs.normal_equations(min(free, features.shape[1]), free, row_length)
    return bool(active.idle_cost > 30 * passes + min(10 * step, 300 * passes))


def _accept(iterate: Iterate, active: Active) -> bool:
    """Take the new point, unless float32 has led it astray."""
    dual, before = iterate.dual, iterate.gradient()
    old_x, old_y, x = iterate.x, iterate.y, active.everything()
    kept = iterate.w, iterate.known_values, iterate.travel
    if not (np.isfinite(x).all() and np.isfinite(active.y).all()):
        return False
    costly = dual.size * np.count_nonzero(x != old_x) * dual.gram.entry_cost > costs.NOTICEABLE
    iterate.move(x, negligible=costly * tuning.UNSEEN_ERROR * dual.level(old_y))
    step, dy, after = x - old_x, active.y - old_y, iterate.gradient()
    # Restoring the equalities may cost objective; the new multipliers say how much at most.
    excused = 2 * np.abs(dy) @ (np.abs(dual.E @ old_x - dual.e) + np.abs(dual.E @ x - dual.e))
    rose = (before + after) @ step / 2 > excused + tuning.ROUGH * np.abs(before) @ np.abs(step)
    steepest = violation(after + dy @ dual.E, x, dual.lower, dual.upper).max()
    if rose or steepest > tuning.ASTRAY * max(np.abs(before).max(), dual.level(old_y)):
        # Moving back would leave the rounding error of the way out.
        iterate.x, (iterate.w, iterate.known_values, iterate.travel) = old_x, kept
        return False
    iterate.y = active.y
    return True
