"""Descent in float32, from an exact gradient.

A descent gains up to five digits, and its errors are relative to its own step. So another one
refines the result, as in mixed-precision iterative refinement.

The equalities enter by the method of multipliers, which works for any number of them.
"""

import math
from contextlib import suppress

import numpy as np

from svmqp.problems.dual import Dual
from svmqp.problems.iterate import Iterate, violation
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.solvers import tuning
from svmqp.solvers.native.coordinate_descent import sweep_coordinates
from svmqp.solvers.native.dominant_columns import DominantColumns, dominant_columns
from svmqp.solvers.native.feasible_start import cold_start
from svmqp.solvers.native.shrinking import Active
from svmqp.solvers.native.working_set import WorkingSet, all_at_once


def approach(iterate: Iterate, clock: Clock) -> bool:
    """From any point to near the optimum; False if it stalled on the way."""
    if not len(columns := dominant_columns(iterate.dual)):
        return _approach(iterate, clock)
    split = DominantColumns(iterate, columns)
    if not iterate.y.any():  # The dominant weights of a cold start are far worse than zero.
        split.inner.y[:] = split.inner.x[-len(columns) :] = 0
    try:
        return _approach(split.inner, clock)
    finally:
        split.invert()


def _approach(iterate: Iterate, clock: Clock) -> bool:
    dual, active = iterate.dual, Active(iterate)
    small = all_at_once(dual, dual.size)
    try:
        reached = _descend(active, tuning.DEPTH if small else tuning.ROUGH, clock, math.inf)
        while reached and active.shrunk:
            active.restore()
            reached = _descend(active, tuning.ROUGH, clock, math.inf)
    except LimitReached:
        _accept(iterate, active)
        raise
    if reached and not small and iterate.w is None:
        margin = tuning.FIRM * max(tuning.ROUGH * dual.level(active.y), active.rounding)
        undecided = np.flatnonzero(~active.held(margin))
        if 0 < len(undecided) < (1 - tuning.WORTH_DROPPING) * dual.size:
            iterate.jump(active.x, active.y)
            iterate.undecided = undecided
            return True
    return _accept(iterate, active) and reached


def survey(dual: Dual, accuracy: float, clock: Clock, budget: float) -> Active | None:
    """A rough solution with its gradient at every variable, if the budget reaches one."""
    active = Active(cold_start(dual))
    with suppress(LimitReached):
        if _descend(active, accuracy, clock, budget):
            active.restore()
            return active
    return None


def refine(iterate: Iterate, accuracy: float, clock: Clock, budget: float) -> bool:
    """Lower the violation to `accuracy` times the level, or as far as float32 goes.

    Returns False if it stalled, or spent its budget of modelled nanoseconds, before that.
    """
    active = Active(iterate)
    try:
        reached = _descend(active, accuracy, clock, budget)
    finally:
        accepted = _accept(iterate, active)
    return reached and accepted


def _descend(active: Active, accuracy: float, clock: Clock, budget: float) -> bool:
    whole, blocks = active.whole, WorkingSet(active, clock)
    patience = tuning.PATIENCE + tuning.PATIENCE_PASSES * whole.size**2 * whole.gram.entry_cost
    mark, marked_at, floor = math.inf, active.cost, 0.0
    while True:
        worst, level = active.worst(), whole.level(active.y)
        floor = floor or tuning.DEPTH**2 * worst
        goal = max(accuracy * level, active.rounding, floor)
        if worst <= goal:
            return active.rounding < level
        if worst < mark / 2:
            mark, marked_at = worst, active.cost
        allowance = min(budget - active.cost, patience - (active.cost - marked_at))
        if allowance <= 0 or not math.isfinite(worst):
            return False
        clock.tick(violation=worst / (level or 1.0))
        if active.by_coordinates:
            active.shrink(worst / 4)
        elif active.dual.size > tuning.SMALL and active.rounds % 2 == 0:
            active.shrink(worst)
        active.rounds += 1
        if active.by_coordinates:
            sweep_coordinates(active, worst, clock)
        else:
            blocks.round(worst, goal, allowance)


def _accept(iterate: Iterate, active: Active) -> bool:
    """Take the new point, unless float32 has led it astray."""
    dual, before = iterate.dual, iterate.gradient()
    old_x, old_y, x = iterate.x, iterate.y, active.everything()
    kept = iterate.w, iterate.known_values, iterate.travel
    if not (np.isfinite(x).all() and np.isfinite(active.y).all()):
        return False
    iterate.move(x)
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
