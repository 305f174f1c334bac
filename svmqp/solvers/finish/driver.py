"""Drives the finish: chooses the variables that matter, solves for them, and checks the rest."""

from contextlib import suppress
from dataclasses import dataclass, replace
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
from svmqp.solvers.finish.faces import Face, face_for
from svmqp.solvers.finish.rescue import Rescue
from svmqp.solvers.linear_step import solve_unbounded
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
            return _Finish(split.inner, accuracy, clock).run()
        except Unbounded as unbounded:
            raise Unbounded(unbounded.ray[: dual.size]) from None
        finally:
            split.invert()
    if (undecided := iterate.undecided) is not None:
        # The others need no exact gradient here: the certificate computes it, and would object.
        inner = Iterate(dual.subset(undecided, iterate.x), iterate.x[undecided], iterate.y)
        try:
            return _Finish(inner, accuracy, clock).run()._replace(clear=False)
        except (Infeasible, Unbounded):
            iterate.undecided = None
        finally:
            if iterate.undecided is not None:
                x = iterate.x.copy()
                x[undecided] = inner.x
                iterate.jump(x, inner.y)
    return _Finish(iterate, accuracy, clock).run()


@dataclass
class _Finish:
    """Each round descends while that is cheaper than a face, or rescues, or solves a face."""

    iterate: Iterate
    accuracy: float
    clock: Clock
    may_pivot: bool = True
    may_rescue: bool = True

    def __post_init__(self) -> None:
        dual, features = self.iterate.dual, self.iterate.dual.gram.features
        self.narrow = features is not None and features.shape[1] <= tuning.NARROW
        self.many = self.may_pivot and len(dual.e) > FEW_EQUALITIES
        """Whether there are too many equalities for a face."""
        suits_descent = len(dual.e) > tuning.FEW_FEATURES or not self.narrow
        self.descending = dual.bounded and suits_descent and not obstacle(dual)
        suits_rescue = self.may_rescue and dual.bounded and (self.many or not self.narrow)
        self.rescues = tuning.RESCUES if suits_rescue else 0
        self.steps, self.spare = 0, tuning.SPARE_VARIABLES[0]
        self.crawling = False
        """Whether the last face took as long as a rescue would."""

    def run(self) -> Finished:
        iterate, least, stalls = self.iterate, np.inf, 0
        solved = refreshed = False
        for attempt in range(tuning.FINISH_ROUNDS):
            distance = Distance(iterate, self.accuracy, afresh=solved and not refreshed)
            refreshed |= solved and distance.drifted
            now = _Round(attempt, iterate, distance, self.may_pivot)
            excess, stuck = distance.excess, distance.excess >= least / 2
            stalls, least = stalls + solved if stuck else 0, min(least, excess)
            if (
                (excess <= 1 and (solved or now.cost > tuning.CHEAP_FACE))
                or stalls > tuning.STALLED_ROUNDS[excess >= 100]
                or (stuck and not solved and excess <= tuning.CLOSE_ENOUGH and self.accuracy)
            ):
                break
            if self._descended(now):
                continue
            if not self._rescued(now):
                if self.many:
                    return self._pivoted()
                self._solve_face(now)
            solved = True
        _settle(iterate, self.accuracy * iterate.dual.level(iterate.y))
        return Finished(self.steps, distance.clear)

    def _descended(self, now: "_Round") -> bool:
        distance, fits = now.distance, fits_memory(now.count + self.spare, now.count + self.spare)
        cheap = fits and now.cost <= tuning.CHEAP_FACE and now.wrong <= 2
        if cheap or distance.excess <= 1 or not self.descending:
            return False
        changes = tuning.changes_cost(now.wrong, now.count, len(self.iterate.dual.coupling))
        # Descent weighs the equalities less than this does, and may have to go on for them.
        beyond = 4 if now.steep.any() else 4 / tuning.COORDINATE_PENALTY
        aim = max(distance.steepness.max() * tuning.DEPTH, distance.goal / beyond) / distance.level
        gained = refine(self.iterate, aim, self.clock, now.cost + changes if fits else np.inf)
        self.descending = gained and (now.attempt < 6 or not fits)
        return True

    def _rescue_size(self, now: "_Round") -> int:
        """Zero if there can be none."""
        wanted = 2 * (now.free + now.wrong + self.spare)
        size = min(wanted, tuning.LARGEST_RESCUE, self.iterate.dual.size)
        return size if self.rescues and now.free < size and fits_memory(2 * size, 2 * size) else 0

    def _rescued(self, now: "_Round") -> bool:
        far = now.distance.steepness.max() > tuning.ROUGH * now.distance.level
        if not ((self.crawling or (self.many and far)) and (size := self._rescue_size(now))):
            return False
        rescue = Rescue(self.iterate, most_urgent(self.iterate, now.distance, size), self.clock)
        if rescue.failed:
            self.rescues = 0
            return False
        with suppress(Infeasible, Unbounded):  # That would be so only in these variables.
            self.steps += replace(self, iterate=rescue.inner, may_rescue=False).run().steps
        rescue.invert()
        self.rescues, self.crawling, self.descending = self.rescues - 1, False, False
        return True

    def _pivoted(self) -> Finished:
        """With as many equalities set aside as keep their basic variable inside its box."""
        iterate, allowed = self.iterate, np.ones(len(self.iterate.y), bool)
        for _ in range(tuning.PIVOTINGS):
            rows, basic = basic_variables(iterate, iterate.free(), allowed)
            if not 0 < len(rows) < iterate.dual.size:
                break
            pivoting = Pivoting(iterate, rows, basic)
            try:
                self.steps += replace(self, iterate=pivoting.inner, may_pivot=False).run().steps
            except Unbounded:
                break
            if not len(broken := rows[pivoting.invert() > 0]):
                return Finished(self.steps, clear=False)
            allowed[broken] = False
        steps, clear = replace(self, may_pivot=False).run()
        return Finished(self.steps + steps, clear)

    def _solve_face(self, now: "_Round") -> None:
        iterate, dual = self.iterate, self.iterate.dual
        size = min(now.count + self.spare + min(now.wrong, 4 * self.spare), dual.size)
        if not (dual.bounded or self.narrow or fits_memory(size, size)) and dual.curvature.all():
            self.steps += solve_unbounded(iterate, self.accuracy, self.clock, budget=np.inf)
            return
        limit = most = 200 + 20 * size
        # On a part of the variables, a rescue gains too little.
        if dual.size <= tuning.LARGEST_RESCUE and (room := self._rescue_size(now)):
            limit = min(most, tuning.steps_of_a_rescue(now.count, len(dual.e), room))
        chosen = most_urgent(iterate, now.distance, size)
        part = dual.subset(chosen, iterate.x)
        face = face_for(part, now.free, self.narrow, now.attempt, self.clock)
        taken = solve_on(face, chosen, iterate, now.distance, limit)
        self.steps, self.crawling = self.steps + taken, taken == limit < most
        if now.attempt and fits_memory(2 * size, 2 * size):
            self.spare = min(2 * self.spare, tuning.SPARE_VARIABLES[1])


class _Round:
    """How many variables are `free`, `count` for a face's `cost`, and are on the `wrong` bound."""

    def __init__(self, attempt: int, iterate: Iterate, distance: Distance, pivots: bool) -> None:
        dual, free = iterate.dual, iterate.free()
        self.attempt, self.distance = attempt, distance
        self.free = self.count = int(np.count_nonzero(free))
        if dual.simplices and pivots:  # Each has a basic variable.
            self.count -= int(np.count_nonzero(np.bincount(dual.simplices.row[free] + 1)[1:]))
        self.cost = tuning.face_cost(self.count, dual.gram.entry_cost)
        self.steep = distance.steepness > distance.noise + distance.goal
        self.wrong = int(np.count_nonzero(self.steep & ~free))


def most_urgent(iterate: Iterate, distance: Distance, size: int) -> Array:
    """The free variables, the violators, and then those closest to leaving their bounds."""
    steep, open_ = distance.steepness, iterate.free() | iterate.dual.essential
    urgency = np.where(open_, np.inf, np.where(steep > 0, steep, -np.abs(distance.gradient)))
    return np.sort(np.argpartition(-urgency, size - 1)[:size])


def solve_on(face: Face, chosen: Array, iterate: Iterate, distance: Distance, limit: int) -> int:
    """Move the `chosen` variables, which are the face's, in `limit` steps at most; the steps."""
    dual, x = iterate.dual, iterate.x.copy()
    g, noise = distance.gradient[chosen], distance.noise[chosen] / 2
    method = ActiveSet(face, x[chosen], g, noise, distance.reach)
    try:
        method.run(distance.level, limit)
    except Infeasible:
        if len(chosen) == dual.size:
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
