"""The finish for cones: semismooth Newton steps on `cone_equations`, from a backend's point."""

from functools import partial

import numpy as np

from formulations.contract import Array
from svmqp.problems.general_form.problem import Problem
from svmqp.runtime.clock import Clock
from svmqp.runtime.waiting import interruptibly
from svmqp.solvers.general.cone_equations import Equations, Unknowns, factorised, trial_multipliers
from svmqp.solvers.general.rays import ROUNDING, require_no_ray
from svmqp.solvers.general.units import Units

MOST_STEPS = 100
"""A few suffice on the right active set. A wrong one takes about a step for each term."""
NEAR = 1e-5
"""A step or a residual under this, in its unit, is within a backend's error. A longer step may
rest on a wrong active set, so it stops where that changes."""
REUSE = 0.05
"""A factorisation serves again while each step leaves less than this share of the residual."""
SETTLED = 1e-13
"""A multiplier may change by this share of its unit to be exact: the certificate cannot see it."""


class ConeFinish:
    """For a problem with no functions."""

    def __init__(self, problem: Problem, z: Array, multipliers: Array, units: Units) -> None:
        self.problem, self.units = problem, units
        self.at = Unknowns(z, problem.weights(multipliers) * problem.stand_ins, multipliers)
        self.steps = 0
        self._A = problem.terms.matrix(problem.width)

    def refine(self, accuracy: float, clock: Clock) -> bool:
        """Move to the best point that the steps reach, and say whether it has this accuracy."""
        problem, units = self.problem, self.units
        require_no_ray(problem, self.at.z, units, ROUNDING)
        best, least_error = None, np.inf
        solve = None
        last_tight: Array = np.empty(0, bool)
        last_error = np.inf
        stalls = 0
        for _ in range(MOST_STEPS):
            clock.tick()
            equations = Equations(problem, units, self.at)
            error = np.abs(equations.residuals).max()
            same_set = np.array_equal(equations.tight, last_tight)
            stalled = same_set and least_error < NEAR and error >= least_error / 2
            stalls = stalls + 1 if stalled else 0
            if error < least_error and self.steps:  # A backend's own point is on no bound exactly.
                best = (self.at, equations.tight)
                least_error = error
            # The certificate's units differ from these, so go well past the accuracy.
            if least_error <= accuracy / 100 or stalls > 1 or not np.isfinite(error):
                break
            if solve is None or not same_set or error >= REUSE * last_error:
                work = partial(factorised, equations.jacobian(self._A), problem.terms.size)
                try:
                    solve = interruptibly(work, clock)
                except RuntimeError:  # SuperLU's word for a singular matrix.
                    break
            scaled_step = solve(-equations.residuals)
            self._take(equations.unscaled(scaled_step), np.abs(scaled_step).max())
            last_tight, last_error = equations.tight, error
        if best is not None:
            self.at = self._settled(*best)
        return bool(least_error <= accuracy)

    def _take(self, step: Unknowns, size: float) -> None:
        self.steps += 1
        if size <= NEAR:
            self.at = self.at.moved(step, 1.0)
            return
        length = min(self._first_change(step) + NEAR / size, 1)
        self.at = self.at.moved(step, length)
        require_no_ray(self.problem, step.z, self.units, ROUNDING)

    def _first_change(self, step: Unknowns) -> float:
        """The share of a step at which a term first becomes tight or slack, or 1."""
        problem = self.problem
        trial = trial_multipliers(problem, self.units, self.at)
        rate = trial_multipliers(problem, self.units, self.at.moved(step, 1.0)) - trial
        room = np.concatenate([(problem.lower - trial) / rate, (problem.upper - trial) / rate])
        return float(room.min(where=room > 0, initial=1))

    def _settled(self, at: Unknowns, tight: Array) -> Unknowns:
        """The point with its rounding error removed, wherever the active set fixes a value."""
        problem = self.problem
        slack = ~tight & ~problem.in_curve
        multipliers = np.where(slack, trial_multipliers(problem, self.units, at), at.multipliers)
        multipliers = np.clip(multipliers, problem.lower, problem.upper)
        self._settle_curves(at, multipliers)

        at_zero = tight & (problem.curvature == 0)
        for curve in problem.curves:
            if not curve.loss:
                at_zero[curve.terms] = tight[curve.terms]
        fixes_a_variable = at_zero & (problem.terms.counts() == 1)
        rows, columns, entries, offset = problem.terms.entries(fixes_a_variable[problem.terms.rows])
        z = at.z.copy()
        z[columns] = -offset[rows] / entries + 0.0
        return Unknowns(z, at.weights, multipliers)

    def _settle_curves(self, at: Unknowns, multipliers: Array) -> None:
        """A tiny multiplier takes its digits from its loss's slope; one in a slack cone is zero."""
        problem, units = self.problem, self.units
        residuals = problem.terms(at.z)
        weightless = np.abs(at.weights * units.z / units.objective) < SETTLED
        for curve in problem.curves:
            loss, terms, columns = curve
            if loss:
                exact = at.weights[columns] * curve.slope(residuals[terms])
                exact = np.clip(exact, problem.lower[terms], problem.upper[terms])
                agrees = np.abs(exact - multipliers[terms]) <= SETTLED * units.multipliers[terms]
                tiny = np.abs(exact) <= NEAR * units.multipliers[terms]
                multipliers[terms] = np.where(agrees & tiny, exact, multipliers[terms])
            in_slack_cone = weightless[columns] & (problem.degrees[columns] > 0)
            multipliers[terms[in_slack_cone]] = 0
