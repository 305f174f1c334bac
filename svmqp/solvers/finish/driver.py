"""Drives the finish: chooses the variables that matter, solves for them, and checks the rest."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.problems.dual import FEW_EQUALITIES
from svmqp.problems.iterate import Iterate
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory
from svmqp.solvers import tuning
from svmqp.solvers.finish.active_set import ActiveSet, Infeasible, Unbounded
from svmqp.solvers.finish.distance import Distance
from svmqp.solvers.finish.faces import face_for
from svmqp.solvers.finish.rescue import Rescue, Root
from svmqp.solvers.native.descent import refine
from svmqp.solvers.native.dominant_columns import DominantColumns, dominant_columns
from svmqp.solvers.native.suitability import obstacle
from svmqp.solvers.pivoting import Pivoting, basic_variables


class Finished(NamedTuple):
    steps: int
    """Of the active-set method."""
    clear: bool
    """Whether the accuracy was met on all variables, with rounding far too small to matter."""


def finish(iterate: Iterate, accuracy: float, clock: Clock) -> Finished:
    """Bring the violation under `accuracy` times the level, or down to rounding.

    Raises `Unbounded` or `Infeasible` if there is no optimum.
    """
    dual, wide = iterate.dual, iterate.w is not None and len(iterate.w) > tuning.NARROW
    if wide and len(columns := dominant_columns(dual)):
        split = DominantColumns(iterate, columns)
        try:
            return _finish(split.inner, accuracy, clock)
        except Unbounded as unbounded:
            raise Unbounded(unbounded.ray[: dual.size]) from None
        finally:
            split.invert()
    if (undecided := iterate.undecided) is not None:
        # The others need no exact gradient here: the certificate computes it, and would object.
        inner = Iterate(dual.subset(undecided, iterate.x), iterate.x[undecided], iterate.y)
        try:
            return _finish(inner, accuracy, clock)._replace(clear=False)
        except (Infeasible, Unbounded):
            iterate.undecided = None
        finally:
            if iterate.undecided is not None:
                x = iterate.x.copy()
                x[undecided] = inner.x
                iterate.jump(x, inner.y)
    return _finish(iterate, accuracy, clock)


def _finish_pivoted(iterate: Iterate, accuracy: float, clock: Clock) -> Finished:
    """With as many equalities set aside as keep their basic variable inside its box."""
    steps, allowed = 0, np.ones(len(iterate.y), bool)
    for _ in range(tuning.PIVOTINGS):
        rows, basic = basic_variables(iterate, iterate.free(), allowed)
        if not 0 < len(rows) < iterate.dual.size:
            break
        pivoting = Pivoting(iterate, rows, basic)
        try:
            steps += _finish(pivoting.inner, accuracy, clock, pivoted=True).steps
        except Unbounded:
            break
        if not len(broken := rows[pivoting.invert() > 0]):
            return Finished(steps, clear=False)
        allowed[broken] = False
    finished = _finish(iterate, accuracy, clock, pivoted=True)
    return finished._replace(steps=steps + finished.steps)


def _finish(iterate: Iterate, accuracy: float, clock: Clock, pivoted: bool = False) -> Finished:
    """By descent while that is cheaper than a face, and then by faces."""
    dual, features = iterate.dual, iterate.dual.gram.features
    narrow = features is not None and features.shape[1] <= tuning.NARROW
    many = len(dual.e) > FEW_EQUALITIES and not pivoted
    descending = dual.bounded and not obstacle(dual)
    descending &= len(dual.e) > tuning.FEW_FEATURES or not narrow
    steps, spare, least, stalls = 0, tuning.SPARE_VARIABLES[0], np.inf, 0
    solved = refreshed = crawling = False
    rescues = tuning.RESCUES * (
        dual.bounded and (many or not narrow) and not isinstance(dual.gram, Root)
    )
    for attempt in range(tuning.FINISH_ROUNDS):
        distance = Distance(iterate, accuracy, afresh=solved and not refreshed)
        refreshed |= solved and distance.drifted
        excess, free = distance.excess, iterate.free()
        count = int(np.count_nonzero(free))
        if dual.simplices and not pivoted:  # Each has a basic variable.
            count -= int(np.count_nonzero(np.bincount(dual.simplices.row[free] + 1)[1:]))
        cost, stuck = tuning.face_cost(count, dual.gram.entry_cost), excess >= least / 2
        if excess <= 1 and (solved or cost > tuning.CHEAP_FACE):
            break
        stalls, least = stalls + solved if stuck else 0, min(least, excess)
        if stalls > tuning.STALLED_ROUNDS[excess >= 100]:
            break
        if stuck and not solved and excess <= tuning.CLOSE_ENOUGH and accuracy:
            break

        allowed = distance.noise + distance.goal
        wrong = int(np.count_nonzero((distance.steepness > allowed) & ~free))
        fits = fits_memory(count + spare, count + spare)
        if descending and excess > 1 and (cost > tuning.CHEAP_FACE or wrong > 2 or not fits):
            budget = (
                cost + tuning.changes_cost(wrong, count, len(dual.coupling)) if fits else np.inf
            )
            # Descent weighs the equalities less than this does, and may have to go on for them.
            beyond = 4 if (distance.steepness > allowed).any() else 4 / tuning.COORDINATE_PENALTY
            aim = max(distance.steepness.max() * tuning.DEPTH, distance.goal / beyond)
            descending = refine(iterate, aim / distance.level, clock, budget)
            descending &= attempt < 6 or not fits
            continue
        room = min(2 * (int(free.sum()) + wrong + spare), tuning.LARGEST_RESCUE, dual.size)
        may_rescue = rescues > 0 and free.sum() < room and fits_memory(2 * room, 2 * room)
        far = distance.steepness.max() > tuning.ROUGH * distance.level
        if may_rescue and (crawling or (many and far)):
            rescue = Rescue(iterate, most_urgent(iterate, distance, room), clock)
            if rescue.failed:
                rescues = 0
                continue
            with suppress(Infeasible, Unbounded):  # That would be so only in these variables.
                steps += _finish(rescue.inner, accuracy, clock, pivoted).steps
            rescue.invert()
            rescues, crawling, descending, solved = rescues - 1, False, False, True
            continue
        if many:
            finished = _finish_pivoted(iterate, accuracy, clock)
            return finished._replace(steps=steps + finished.steps)
        size = min(count + spare + min(wrong, 4 * spare), dual.size)
        limit = most = 200 + 20 * size
        if may_rescue and dual.size <= tuning.LARGEST_RESCUE:  # On a part, it gains too little.
            limit = min(most, tuning.steps_of_a_rescue(count, len(dual.e), room))
        taken = _solve_face(iterate, distance, size, narrow, attempt, clock, limit)
        steps, solved, crawling = steps + taken, True, taken == limit < most
        if attempt and fits_memory(2 * size, 2 * size):
            spare = min(2 * spare, tuning.SPARE_VARIABLES[1])
    _settle(iterate, accuracy * dual.level(iterate.y))
    return Finished(steps, distance.clear)


def most_urgent(iterate: Iterate, distance: Distance, size: int) -> Array:
    """The free variables, the violators, and then those closest to leaving their bounds."""
    steep, open_ = distance.steepness, iterate.free() | iterate.dual.essential
    urgency = np.where(open_, np.inf, np.where(steep > 0, steep, -np.abs(distance.gradient)))
    return np.sort(np.argpartition(-urgency, size - 1)[:size])


def _solve_face(
    iterate: Iterate,
    distance: Distance,
    size: int,
    narrow: bool,
    attempt: int,
    clock: Clock,
    limit: int,
) -> int:
    dual, x, chosen = iterate.dual, iterate.x.copy(), most_urgent(iterate, distance, size)
    face = face_for(dual.subset(chosen, x), int(iterate.free().sum()), narrow, attempt, clock)
    g, noise = distance.gradient[chosen], distance.noise[chosen] / 2
    method = ActiveSet(face, x[chosen], g, noise, distance.reach)
    try:
        method.run(distance.level, limit)
    except Infeasible:
        if size == dual.size:
            raise
    except Unbounded as unbounded:
        raise Unbounded(np.bincount(chosen, unbounded.ray, dual.size)) from None
    x[chosen] = method.x
    iterate.move(x, None if iterate.w is None else method.moved @ face.dual.features())
    iterate.y = iterate.y + method.dy
    return method.steps


def _settle(iterate: Iterate, negligible: float) -> None:
    """Put on its bound a variable that is off it by rounding alone, as at a degenerate vertex."""
    dual, x = iterate.dual, iterate.x
    nearest = np.where(x - dual.lower < dual.upper - x, dual.lower, dual.upper)
    # At a kink in the middle of its box, as in |y − g|, a row with no multiplier is no support.
    nearest = np.where((np.abs(x) < np.abs(x - nearest)) & dual.M.in_kernel, 0.0, nearest)
    distance, size = np.abs(x - nearest), np.abs(x * dual.M.in_kernel).max()
    effect = distance * dual.diagonal.max()
    harmless = (effect <= negligible / 100) & (distance <= tuning.SETTLING * size)
    close = (distance > 0) & (harmless | (distance <= 2 * EPS * size)) & (dual.curvature == 0)
    if close.any():
        iterate.move(np.where(close, nearest, x), None if iterate.w is None else 0 * iterate.w)
