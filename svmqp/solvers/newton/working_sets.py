"""Newton's method on the variables that matter, with the others checked afterwards.

A working set holds the free variables, the violated ones, and some that are near their kinks. It
only grows, so the rounds cannot cycle. Each ends with a gradient from the kernel in float64. Where
the equalities are many, those that have a free slack are left out in the same way.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.problems.dual_form.iterate import FLOAT32_EPS, Iterate
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.solvers import costs
from svmqp.solvers.newton import rays
from svmqp.solvers.newton.linear_solver import LinearSolver
from svmqp.solvers.newton.method import POLISH, FirstPoint, ProximalMultipliers
from svmqp.solvers.newton.optimality import HOPELESS, Optimality
from svmqp.solvers.newton.slacks import FEWEST_ADDED, Slacks, take_in
from svmqp.solvers.newton.spaces import FeatureSpace, KernelSpace

SPARE_VARIABLES = 100
"""On their bounds and near their kinks. They save a round when the free ones move."""
MOST_STEPS = 1500
"""Several times what a cold start on the hardest problems takes."""
STALLED_ROUNDS = 3
"""So many rounds that find no new variable and do not halve the error end the method."""


class Finished(NamedTuple):
    """How a run of Newton's method ended."""

    steps: int
    solved: bool
    """Whether the accuracy was met, or rounding."""
    clear: bool
    """Whether it was met on all variables, with rounding far too small to matter."""


def newton(iterate: Iterate, accuracy: float, clock: Clock, warm: bool = True) -> Finished:
    """Bring the violation under `accuracy` times the level, or down to rounding.

    `warm` says that the iterate is near the optimum. Raises `Unbounded` or `Infeasible` if there is
    no optimum.
    """
    steps = 0
    if len(iterate.dual.coupling) > FEWEST_ADDED:
        slacks = Slacks(iterate.dual)
        aside = iterate.free()[slacks.variables]
        # That fewer equalities leave the dual unbounded says nothing of all of them.
        with suppress(rays.Unbounded):
            while aside.any() and steps < MOST_STEPS:
                part, variables, equalities = slacks.without(aside)
                x = iterate.x.copy()
                y = iterate.y.copy()
                inner = Iterate(part, x[variables], y[equalities], iterate.w)
                finished = _on_working_sets(inner, accuracy, clock, warm, MOST_STEPS - steps)
                steps += finished.steps
                x[variables] = inner.x
                y[equalities] = inner.y
                broken = slacks.complete(x, y, aside)
                iterate.w = inner.w
                iterate.jump(x, y)
                if not (broken > 0).any():
                    return Finished(steps, finished.solved, clear=False)
                take_in(aside, broken)
    finished = _on_working_sets(iterate, accuracy, clock, warm, MOST_STEPS - steps)
    return finished._replace(steps=steps + finished.steps)


def _on_working_sets(
    iterate: Iterate, accuracy: float, clock: Clock, warm: bool, most_steps: int
) -> Finished:
    """Check all variables, grow the working set, solve in it, and repeat, as for `newton`.

    It stops once all are optimal, rounding hides the violations, or rounds gain nothing.
    """
    iterate.meet_simplices()
    working = WorkingSet(iterate, clock)
    least_excess = np.inf
    steps = stalled = 0
    while True:
        _try_zero(iterate, accuracy)
        optimality = Optimality(iterate, accuracy, afresh=steps > 0)
        if optimality.excess <= 1 and not steps and not _is_cheap(iterate) and iterate.gap().any():
            optimality = Optimality(iterate, accuracy, afresh=True)
        if optimality.excess <= 1 and (steps or not _is_worth_polishing(iterate, optimality)):
            break
        grew = working.grow(optimality)
        if optimality.excess < least_excess / 2:
            least_excess = optimality.excess
            stalled = 0
        elif not grew:
            stalled += 1
        hopeless = not optimality.noise.max() < HOPELESS * optimality.level
        if (
            hopeless
            or np.isnan(optimality.excess)
            or stalled >= STALLED_ROUNDS
            or steps >= most_steps
        ):
            break
        steps += working.solve(optimality, warm, most_steps - steps, in_float32=not stalled)
        warm = True
    return Finished(steps, optimality.excess <= 1, optimality.clear)


def _try_zero(iterate: Iterate, accuracy: float) -> None:
    """Go to x = 0 if x is too small to show in g, and zero is optimal with the same y.

    The equalities are judged relative to x, so the rounds would otherwise shrink x without end.
    """
    dual = iterate.dual
    if dual.losses or dual.e.any():
        return
    effect = np.abs(iterate.x).max() * dual.diagonal.max()
    if not 0 < effect < EPS * iterate.level():
        return
    if (dual.lower > 0).any() or (dual.upper < 0).any():
        return
    zero = Iterate(dual, np.zeros(dual.size), iterate.y)
    if Optimality(zero, accuracy, afresh=False).excess <= 1:
        iterate.w = zero.w
        iterate.jump(zero.x, zero.y)


def _is_cheap(iterate: Iterate) -> bool:
    """Whether a Newton step on the iterate's face costs too little to be noticed."""
    dual = iterate.dual
    order = dual.dimension(iterate.free())
    if iterate.w is not None:
        order = min(order, len(iterate.w) + len(dual.coupling))
    return costs.factorisation(order, dual.gram.entry_cost) < costs.NOTICEABLE


def _is_worth_polishing(iterate: Iterate, optimality: Optimality) -> bool:
    """Whether a start that meets the accuracy should still get a round, to make its zeros exact."""
    if iterate.gap().any():
        return True
    has_kinks = iterate.dual.kinks(np.flatnonzero(iterate.free())) > 0
    return optimality.excess > POLISH and has_kinks and _is_cheap(iterate)


class WorkingSet:
    """The variables that Newton's method moves, with the linear solver for their problem."""

    def __init__(self, iterate: Iterate, clock: Clock) -> None:
        self.iterate = iterate
        self.clock = clock
        dual = iterate.dual
        self._members = (
            dual.essential | dual.losses.smooth if dual.losses else dual.essential.copy()
        )
        self._solver: LinearSolver | None = None

    def grow(self, optimality: Optimality) -> bool:
        """Add the free and the violated variables to the set; return whether to build a new solver.

        That is False, and nothing changes, if a solver exists and the set already holds every
        violated variable. Otherwise the set also gains the variables with the least |gradient|,
        which are the likeliest to leave their bounds: one for each violated variable on a bound,
        and `SPARE_VARIABLES` more. A set that would hold most of the variables takes them all.
        """
        iterate, members = self.iterate, self._members
        violated = optimality.violations > optimality.allowed
        if self._solver and not (violated & ~members).any():
            return False
        free = iterate.free()
        members |= free | violated
        count = np.count_nonzero(members) + np.count_nonzero(violated & ~free) + SPARE_VARIABLES
        # With an explicit w, products cost little, so a working set must be smaller to pay.
        largest_share = 0.8 if iterate.w is None else 0.5
        if count > largest_share * len(members) - SPARE_VARIABLES:
            members[:] = True
        else:
            distance = np.where(members, -1.0, np.abs(optimality.gradient))
            members[np.argpartition(distance, count)[:count]] = True
        self._solver = None
        return True

    def solve(self, optimality: Optimality, warm: bool, most_steps: int, in_float32: bool) -> int:
        """Move the iterate to the optimum in these variables. Returns the Newton steps taken."""
        iterate, dual = self.iterate, self.iterate.dual
        variables = self._variables()
        self._solver = solver = self._solver or self._new_solver(variables)
        if isinstance(solver.space, KernelSpace):
            rough = in_float32 and _suits_float32(solver.space, iterate.free()[variables])
            solver.space.dtype = np.float32 if rough else np.float64
        start = FirstPoint(
            x=iterate.x[variables],
            gradient=optimality.gradient[variables],
            residual=optimality.residual,
            gap=np.zeros(len(variables)) if iterate.w is None else iterate.gap(),
            reach=optimality.reach,
            allowed=optimality.allowed[variables] / 2,
            accuracy=optimality.accuracy / 2,
            level=optimality.level,
        )
        method = ProximalMultipliers(solver, start, warm)
        try:
            method.run(most_steps)
        except rays.Unbounded as unbounded:
            raise rays.Unbounded(np.bincount(variables, unbounded.ray, dual.size)) from None
        except rays.Infeasible as infeasible:
            self._take_in_remedies(infeasible.ray)
            return method.steps
        except LimitReached:
            self._accept(method, variables)
            raise
        self._accept(method, variables)
        return method.steps

    def _variables(self) -> Array:
        """The indices of the members, without any that is stuck alone in its simplex."""
        dual = self.iterate.dual
        movable = self._members if dual.losses else dual.movable(self._members)
        return np.flatnonzero(movable if movable.any() else self._members)

    def _new_solver(self, variables: Array) -> LinearSolver:
        """A linear solver for the dual in these variables, with the others fixed where they are."""
        iterate, dual = self.iterate, self.iterate.dual
        part = dual
        if len(variables) < dual.size:
            others = iterate.x.copy()
            others[variables] = 0
            part = replace(dual.subset(variables), e=dual.e - dual.E @ others)
        space = KernelSpace(part) if iterate.w is None else FeatureSpace(part, part.features())
        return LinearSolver(space, self.clock)

    def _take_in_remedies(self, ray: Array) -> None:
        """Add the variables that could mend equalities which the working set cannot meet.

        `ray` proves that it cannot. Raises `Infeasible` if the ray holds for all variables.
        """
        dual, x = self.iterate.dual, self.iterate.x
        rays.require_feasible(dual, ray, x)
        slope = rays.opposing(dual, ray)
        self._members |= ((slope > 0) & (x > dual.lower)) | ((slope < 0) & (x < dual.upper))
        self._solver = None

    def _accept(self, method: ProximalMultipliers, variables: Array) -> None:
        """Move the iterate to the point that the method has reached in these variables."""
        iterate, dual = self.iterate, self.iterate.dual
        x = iterate.x.copy()
        x[variables] = method.x
        inside = np.clip(x, dual.lower, dual.upper)
        dw = method.dw
        if iterate.w is None:
            dw = inside - x
            dw[variables] += method.dw
        iterate.move(inside, dw)
        iterate.y = iterate.y + method.dy


def _suits_float32(space: KernelSpace, free: Array) -> bool:
    """Whether products are most of the work, and the terms' curvature outweighs their errors."""
    dual = space.dual
    if space.worth_holding or 2 * dual.kinks(np.flatnonzero(free)) > np.count_nonzero(free):
        return False
    curvature = dual.curvature + (dual.losses.least_curvature if dual.losses else 0)
    curved = curvature > 0
    error = FLOAT32_EPS * np.linalg.norm(dual.kernel_diagonal[curved] / curvature[curved])
    return bool(curved.any() and error < 1e-2)
