"""Units for a problem that has no margin to take them from.

A residual is measured against the size of the terms that make it up. That fails where those terms
are themselves a solver's noise, as in x ≥ 0 at x = 1e-10, so each variable also gets a unit from
the constraints and squares that hold it against a constant.
"""

import numpy as np

from formulations.contract import Array
from svmqp.certificate.conditions import TINY, Units, largest_forces
from svmqp.problems.affine import scatter, scatter_max
from svmqp.problems.problem import Problem

CANCELLATION = 100.0
"""Large terms that cancel can raise a constraint's unit to this multiple of its constants."""
NEGLIGIBLE = 1e-12
"""A constant this much smaller than the variables beside it is a rounded zero."""


class PlainUnits:
    """Each is unchanged if a constraint, a variable or the objective is rescaled."""

    def __init__(self, problem: Problem, z: Array) -> None:
        self.problem, self.z = problem, np.abs(z)
        self.sizes = rows, columns, entries, offset = problem.terms.magnitudes()
        self.soft = soft = problem.curvature > 0
        self.own = np.maximum(offset, scatter_max(rows, entries * self.z[columns], len(offset)))
        # A bound that is far away, such as x ≤ 1e9, says nothing of the size of x.
        slack = -problem.terms(z) * (problem.lower == 0)
        self.loose = slack > self.own / 2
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
        self.objective = self._objective(z, variable, np.where(constant, self.own, derived))

    def given(self, multipliers: Array) -> Units:
        """A multiplier counts by what it adds to the stationarity of its variables."""
        rows, columns, entries, offset = self.sizes
        least = self.objective / self.reach
        largest = np.maximum(least, largest_forces(self.problem, multipliers))
        effect = scatter_max(rows, entries / largest[columns], len(offset))
        gross = scatter(columns, entries * np.abs(multipliers[rows]), len(least))
        force = np.maximum(largest, gross)
        return Units(self.residual, self.slack, 1 / np.maximum(effect, TINY), force, self.objective)

    def _terms(self, variable: Array) -> Array:
        rows, columns, entries, offset = self.sizes
        return scatter_max(rows, entries * variable[columns], len(offset))

    def _variables(self, anchors: Array) -> Array:
        """How much of each variable matters in the anchors, or in the terms that lead to them."""
        rows, columns, entries, offset = self.sizes
        term, unit = self.own * anchors, np.zeros(len(self.z))
        for _ in range(8):
            new = (term[rows] > 0) & (unit[columns] == 0)
            if not new.any():
                break
            unit += _lower_medians(columns[new], term[rows[new]] / entries[new], len(unit))
            linked = self._terms(unit)
            term = np.where((linked > 0) & (offset == 0), np.maximum(linked, self.own), 0.0)
        return np.maximum(np.where(unit > 0, unit, self._last_resort()), self.z)

    def _last_resort(self) -> Array:
        """The size of the variable's other entries; at least 1, unless the data are smaller."""
        problem, (rows, columns, entries, offset) = self.problem, self.sizes
        stiffness = np.divide(1, problem.curvature, out=np.zeros(len(offset)), where=self.soft)
        hessian = scatter(columns, entries**2 * stiffness[rows], len(self.z))
        curved, far = (hessian > 0) & (problem.cost != 0), (self.loose & (offset > 0))[rows]
        hints = np.maximum(
            scatter_max(columns[far], offset[rows[far]] / entries[far], len(self.z)),
            np.divide(np.abs(problem.cost), hessian, out=np.zeros(len(self.z)), where=curved),
        )
        unit = np.ones(len(self.z))
        for block in problem.variables:
            least = min(hints[block.span].max(initial=0) or 1.0, 1.0)
            unit[block.span] = self.z[block.span].max(initial=least)
        return unit

    def _objective(self, z: Array, variable: Array, term: Array) -> float:
        """The objective's largest term; if all are near zero, what its cheapest part could be."""
        problem, cost = self.problem, np.abs(self.problem.cost)
        stiffness = np.divide(0.5, problem.curvature, out=np.zeros(len(term)), where=self.soft)
        actual = np.concatenate([cost * self.z, stiffness * problem.terms(z) ** 2])
        typical = [
            float(np.median(part[part > 0]))
            for blocks, work in (
                (problem.variables, cost * variable),
                (problem.constraints, stiffness * term**2),
            )
            for block in blocks
            if (part := work[block.span]).any()
        ]
        return float(actual.max(initial=min(typical, default=1.0)))


def _lower_medians(groups: Array, values: Array, length: int) -> Array:
    count = np.bincount(groups, minlength=length)
    middle = np.cumsum(count) - count + (count - 1) // 2
    return np.where(count > 0, values[np.lexsort((values, groups))[middle]], 0.0)
