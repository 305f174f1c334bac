"""Descent in float32, from an exact gradient.

A descent gains up to five digits, and its errors are relative to its own step. So another one
refines the result, as in mixed-precision iterative refinement.

The equalities enter by the method of multipliers, which works for any number of them.
"""

import math
from contextlib import suppress

import numpy as np

from svmqp.problems.dual import Form
from svmqp.problems.iterate import Iterate, violation
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.solvers.native.coordinate_descent import sweep_coordinates
from svmqp.solvers.native.dominant_columns import WithoutHeavy, heavy_columns
from svmqp.solvers.native.feasible_start import starting_point
from svmqp.solvers.native.shrinking import Active
from svmqp.solvers.native.working_set import DEPTH, WorkingSet, all_at_once

ROUGH = 1e-3
"""Enough to tell which variables will stay on their bounds."""
FIRM = 30
"""A gradient this many times the violation left is taken to hold its variable for good."""


def approach(iterate: Iterate, clock: Clock) -> bool:
    """From any point to near the optimum; False if it stalled on the way."""
    if not len(columns := heavy_columns(iterate.form)):
        return _approach(iterate, clock)
    split = WithoutHeavy(iterate, columns)
    if not iterate.y.any():  # The heavy weights of a cold start are far worse than zero.
        split.inner.y[:] = split.inner.x[-len(columns) :] = 0
    try:
        return _approach(split.inner, clock)
    finally:
        split.restore()


def _approach(iterate: Iterate, clock: Clock) -> bool:
    form, active = iterate.form, Active(iterate)
    small = all_at_once(form, form.size)
    try:
        reached = _descend(active, DEPTH if small else ROUGH, clock, math.inf)
        while reached and active.shrunk:
            active.restore()
            reached = _descend(active, ROUGH, clock, math.inf)
    except LimitReached:
        _accept(iterate, active)
        raise
    if reached and not small and iterate.w is None:
        margin = FIRM * max(ROUGH * form.level(active.y), active.rounding)
        scope = np.flatnonzero(~active.held(margin))
        if 0 < len(scope) < 0.8 * form.size:
            iterate.jump(active.x, active.y)
            iterate.scope = scope
            return True
    return _accept(iterate, active) and reached


def survey(form: Form, accuracy: float, clock: Clock, budget: float) -> Active | None:
    """A rough solution with its gradient at every variable, if the budget reaches one."""
    active = Active(Iterate(form, starting_point(form), np.zeros(len(form.e))))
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
    patience = 3e6 + 50 * whole.size**2 * whole.gram.entry_cost
    mark, marked_at, floor = math.inf, active.cost, 0.0
    while True:
        worst, level = active.worst(), whole.level(active.y)
        floor = floor or DEPTH**2 * worst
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
        elif active.form.size > 512 and active.rounds % 2 == 0:
            active.shrink(worst)
        active.rounds += 1
        if active.by_coordinates:
            sweep_coordinates(active, worst, clock)
        else:
            blocks.round(worst, goal, allowance)


def _accept(iterate: Iterate, active: Active) -> bool:
    """Take the new point, unless float32 has led it astray."""
    form, before = iterate.form, iterate.gradient()
    kept, old_x, old_y, x = dict(vars(iterate)), iterate.x, iterate.y, active.everything()
    if not (np.isfinite(x).all() and np.isfinite(active.y).all()):
        return False
    iterate.move(x)
    step, dy, after = x - old_x, active.y - old_y, iterate.gradient()
    # Restoring the equalities may cost objective; the new multipliers say how much at most.
    excused = 2 * np.abs(dy) @ (np.abs(form.E @ old_x - form.e) + np.abs(form.E @ x - form.e))
    rose = (before + after) @ step / 2 > excused + 1e-3 * np.abs(before) @ np.abs(step)
    steepest = violation(after + dy @ form.E, x, form.lower, form.upper).max()
    if rose or steepest > 1e3 * max(np.abs(before).max(), form.level(old_y)):
        vars(iterate).update(kept)  # Moving back would leave the rounding error of the way out.
        return False
    iterate.y = active.y
    return True
