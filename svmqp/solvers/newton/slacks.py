"""Leaves out an equality while its slack is inside its box, as a working set leaves out variables.

Under ‖w‖₁ each feature has an equality Σcᵢxᵢⱼ = sⱼ with a slack |sⱼ| ≤ 1. While the slack is off
its bounds the weight wⱼ, which is the equality's multiplier, is zero, and the feature has no part.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.problems.dual_form.dual import Dual, compact

FEWEST_ADDED = 128
"""A round costs about the same with fewer equalities, or variables on their bounds."""


def take_in(aside: Array, broken: Array) -> None:
    """Unmark the equalities that are most `broken`, and as many that nearly are.

    That at most doubles the number of equalities that are in.
    """
    doubling = max(int(np.count_nonzero(~aside)), FEWEST_ADDED)
    count = min(doubling, 2 * int(np.count_nonzero(broken > 0)) + doubling // 10)
    aside[np.argsort(-broken)[:count]] = False


class Slacks:
    """The variables that stand in one equality and nowhere else, at most one for each."""

    def __init__(self, dual: Dual) -> None:
        self.dual = dual
        outside = ~dual.M.in_kernel & (dual.curvature == 0) & (dual.lower < dual.upper)
        if dual.losses:
            outside &= ~dual.losses.smooth
        candidates = np.flatnonzero(outside)
        entries = sparse.coo_array(dual.E[:, candidates])
        alone = np.bincount(entries.col, minlength=len(candidates))[entries.col] == 1
        alone &= np.isin(entries.row, dual.coupling)
        self.equalities, first = np.unique(entries.row[alone], return_index=True)
        self.variables = candidates[entries.col[alone][first]]
        self._entries = entries.data[alone][first]

    def without(self, aside: Array) -> tuple[Dual, Array, Array]:
        """Leave out the slacks marked `aside`, with their equalities.

        Returns that dual, and the indices of the variables and of the equalities that it keeps.
        """
        dual = self.dual
        variables = np.delete(np.arange(dual.size), self.variables[aside])
        equalities = np.delete(np.arange(len(dual.e)), self.equalities[aside])
        target = dual.target - self._multipliers(aside) @ dual.E
        part = replace(dual, target=target).subset(variables)
        E = compact(sparse.csr_array(part.E)[equalities])
        simplices = part.simplices and part.simplices.among(equalities)
        level = part.level.among(equalities)
        part = replace(part, E=E, e=dual.e[equalities], simplices=simplices, level=level)
        return part, variables, equalities

    def _multipliers(self, aside: Array) -> Array:
        """The y at which those slacks have no gradient; zero for the other equalities."""
        y = np.zeros(len(self.dual.e))
        y[self.equalities[aside]] = (self.dual.target[self.variables] / self._entries)[aside]
        return y

    def complete(self, x: Array, y: Array, aside: Array) -> Array:
        """Fill in the slacks that were `aside`, and their multipliers, in place.

        Returns by how much each of their equalities is broken, as the slack would leave its box;
        or, below zero, how far it is from that.
        """
        dual, variables = self.dual, self.variables
        y[self.equalities[aside]] = self._multipliers(aside)[self.equalities[aside]]
        wanted = x[variables] - (dual.E @ x - dual.e)[self.equalities] / self._entries
        lower = dual.lower[variables]
        upper = dual.upper[variables]
        x[variables[aside]] = np.clip(wanted, lower, upper)[aside]
        beyond = np.maximum(lower - wanted, wanted - upper) * np.abs(self._entries)
        return np.where(aside, beyond, -np.inf)
