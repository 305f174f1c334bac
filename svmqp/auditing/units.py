"""Units for a problem that has no margin to take them from.

A residual is measured against the size of the terms that make it up. That fails where those terms
are themselves a solver's noise, as in x ≥ 0 at x = 1e-10, so each variable also gets a unit from
the constraints and squares that hold it against a constant.
"""

from collections.abc import Callable

import numpy as np

from formulations.contract import Array
from svmqp.certificate.conditions import Units, largest_forces
from svmqp.problems.affine import scatter, scatter_max
from svmqp.problems.problem import Problem
from svmqp.problems.tolerances import TINY

CANCELLATION = 100.0
"""Large terms that cancel can raise a constraint's unit to this multiple of its constants."""
NEGLIGIBLE = 1e-12
"""A constant this much smaller than the variables beside it is a rounded zero."""
LOOSE = 0.5
"""A constraint whose slack is over this share of its largest term does not hold its variables."""
LINKS = 8
"""A unit is passed along this many terms at most, which is deeper than atoms are nested."""


class PlainUnits:
    """Each is unchanged if a constraint, a variable or the objective is rescaled, except for a
    variable that nothing ties to a constant, whose unit is 1."""

    def __init__(self, problem: Problem, z: Array) -> None:
        self.problem, self.z = problem, np.abs(z)
        self.sizes = rows, columns, entries, offset = problem.terms.magnitudes()
        self.stiffness, soft = _ratio(1.0, problem.curvature), problem.curvature > 0
        parts = np.abs(problem.cost * z), self.stiffness * problem.terms(z) ** 2 / 2
        self.largest_term = float(np.concatenate(parts).max(initial=0))
        self.own = np.maximum(offset, scatter_max(rows, entries * self.z[columns], len(offset)))
        # A bound that is far away, such as x ≤ 1e9, says nothing of the size of x.
        slack = -problem.terms(z) * (problem.lower == 0)
        self.loose = slack > LOOSE * self.own
        bound = (np.bincount(rows, minlength=len(offset)) == 1) & ~soft

        # Nor does a tight x ≥ 1e-6 say how far x might have to move.
        reach = self._variables((offset > 0) & ~self.loose & ~bound)
        constant = offset > NEGLIGIBLE * self._terms(reach)
        variable = self._variables(constant & ~self.loose)
        self.reach = np.maximum(reach, variable)

        largest = offset.copy()
        for block in problem.constraints:
            largest[block.span] = offset[block.span].max(initial=0)
        derived = np.maximum(self.own, self._terms(variable))
        unit = np.where(constant, np.minimum(self.own, CANCELLATION * largest), derived)
        self.residual = np.where(unit > 0, unit, 1.0)
        self.slack = np.maximum(self.residual, self._terms(self.reach) * bound)
        term = np.where(constant, self.own, derived)
        self.objective = self._objective(variable, term)
        self.least_force = self._least_forces(term)

    def given(self, multipliers: Array) -> Units:
        """A multiplier counts by what it adds to the stationarity of its variables."""
        rows, columns, entries, offset = self.sizes
        largest = np.maximum(self.least_force, largest_forces(self.problem, multipliers))
        effect = scatter_max(rows, entries / largest[columns], len(offset))
        gross = self._slopes(np.abs(multipliers[rows]))
        force = np.maximum(largest, gross)
        return Units(self.residual, self.slack, 1 / np.maximum(effect, TINY), force, self.objective)

    def _terms(self, variable: Array) -> Array:
        rows, columns, entries, offset = self.sizes
        return scatter_max(rows, entries * variable[columns], len(offset))

    def _spread(self, unit: Array, term: Array, onward: Callable[[Array], Array]) -> Array:
        """Variables without a unit take one from their terms, and pass it `onward` to others."""
        rows, columns, entries, _ = self.sizes
        for _ in range(LINKS):
            new = (term[rows] > 0) & (unit[columns] == 0)
            if not new.any():
                break
            unit = unit + _lower_medians(columns[new], term[rows[new]] / entries[new], len(unit))
            term = onward(unit)
        return unit

    def _variables(self, anchors: Array) -> Array:
        """How much of each variable matters in the anchors, or in the terms that lead to them."""

        def onward(unit: Array) -> Array:
            linked = self._terms(unit) * (self.sizes.offset == 0)
            return np.where(linked > 0, np.maximum(linked, self.own), 0.0)

        unit = self._spread(np.zeros(len(self.z)), self.own * anchors, onward)
        unit = np.where(unit > 0, unit, self._unanchored())
        unit = self._spread(unit, onward(unit), onward)
        return np.maximum(np.where(unit > 0, unit, 1.0), self.z)

    def _unanchored(self) -> Array:
        """Where a variable's squares would balance what pulls on it, or else its far bound."""
        (rows, columns, entries, offset), cost = self.sizes, np.abs(self.problem.cost)
        far = (self.loose & (offset > 0))[rows]
        bound = scatter_max(columns[far], offset[rows[far]] / entries[far], len(cost))
        hessian = self._slopes(entries * self.stiffness[rows])
        hints = np.array([_ratio(cost, hessian), bound])
        hint = hints.min(axis=0, where=hints > 0, initial=np.inf)
        # A tiny ridge or x ≤ 1e9 must not make every x look like zero.
        limit = np.maximum(_ratio(self.largest_term, cost), 1)
        coupling = self._slopes((self._terms(self.z * (cost > 0)) * self.stiffness)[rows])
        own = np.where(hint < np.inf, np.minimum(hint, limit), 0.0)
        return np.asarray(np.maximum(own, _ratio(coupling, hessian)))

    def _slopes(self, multipliers: Array) -> Array:
        """For each variable, Σ |coefficient|·multiplier, given a multiplier for each entry."""
        _, columns, entries, _ = self.sizes
        return scatter(columns, entries * multipliers, len(self.z))

    def _least_forces(self, term: Array) -> Array:
        """Each variable's own cost and squares, or those of the variables that it is tied to.

        The whole objective only caps this: one variable's large terms would hide another's error.
        """
        squares = self._slopes((term * self.stiffness)[self.sizes.rows])
        # The reciprocal of a force scales, and so spreads, as its variable does.
        reciprocal = _ratio(1.0, np.maximum(np.abs(self.problem.cost), squares))
        reciprocal = self._spread(reciprocal, self._terms(reciprocal), self._terms)
        return np.asarray(1 / np.maximum(reciprocal, self.reach / self.objective))

    def _objective(self, variable: Array, term: Array) -> float:
        """The objective's largest term; if all are near zero, what its cheapest part could be."""
        problem = self.problem
        typical = [
            float(np.median(part[part > 0]))
            for blocks, work in (
                (problem.variables, np.abs(problem.cost) * variable),
                (problem.constraints, self.stiffness * term**2 / 2),
            )
            for block in blocks
            if (part := work[block.span]).any()
        ]
        return max(self.largest_term, min(typical, default=1.0))


def _ratio(above: Array | float, below: Array) -> Array:
    """0 where `below` is."""
    return np.asarray(np.divide(above, below, out=np.zeros(len(below)), where=below > 0))


def _lower_medians(groups: Array, values: Array, length: int) -> Array:
    count = np.bincount(groups, minlength=length)
    middle = np.cumsum(count) - count + (count - 1) // 2
    return np.where(count > 0, values[np.lexsort((values, groups))[middle]], 0.0)
