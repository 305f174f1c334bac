"""Moves a point of an exponential cone to where the cone's three entries are of one size.

At t = log(u) the cone holds (t, 1, u). With u in the thousands, no one unit suits all three, and no
scaling of single entries keeps the cone as it is. But for any ρ, this map does:

    (x, y, z) ↦ (x − ρ·y, y, e⁻ᵖ·z)

With ρ = log(z/y), it takes a point of the cone's surface to (0, y, y). It is used where y is a
constant and z > y. A variable y may be only a solver's noise, and scaling up a small z would
magnify its rounding error.
"""

from dataclasses import replace

import numpy as np

from formulations.contract import Array
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.cones import Cones, ExponentialCones
from svmqp.problems.general_form.problem import Problem

NEAR_SURFACE = 1.0
"""Where x/y and log(z/y) differ by more, the point is inside the cone."""


class Balancing:
    """A problem in which that map has been applied to the exponential ones of `cones`, at z."""

    def __init__(self, problem: Problem, cones: list[Cones], z: Array) -> None:
        of_cones = [each.terms for each in cones if isinstance(each, ExponentialCones)]
        terms = np.vstack([np.empty((0, 3), np.intp), *of_cones])
        self._terms = terms[problem.terms.counts()[terms[:, 1]] == 0]
        self._rho = _ratios(-problem.terms(z)[self._terms])
        self.problem = problem
        if self._rho.any():
            self.problem = replace(problem, terms=self._mapped(problem.terms))

    def _mapped(self, terms: Affine) -> Affine:
        """The terms after the map."""
        x, y, z = self._terms.T
        factors = np.ones(terms.size)
        factors[z] = np.exp(-self._rho)
        partners = np.arange(terms.size)
        partners[x] = y
        shears = np.zeros(terms.size)
        shears[x] = -self._rho
        return Affine.sum_of([terms.times(factors), terms.take(partners).times(shears)]).canonical()

    def balanced(self, multipliers: Array) -> Array:
        """The multipliers of `problem`, from those of the given one."""
        return self._sheared(multipliers, self._rho)

    def restored(self, multipliers: Array) -> Array:
        """The inverse of `balanced`."""
        return self._sheared(multipliers, -self._rho)

    def _sheared(self, multipliers: Array, rho: Array) -> Array:
        """All the multipliers, after the map for this ρ."""
        multipliers = multipliers.copy()
        multipliers[self._terms] = ExponentialCones.sheared(multipliers[self._terms], rho)
        return multipliers


@np.errstate(all="ignore")
def _ratios(slacks: Array) -> Array:
    """ρ = log(z/y) for each point near the surface that has z > y, and 0 for the others."""
    x, y, _ = slacks.T
    rho = ExponentialCones.logarithms(slacks)
    return np.where(np.abs(x / y - rho) < NEAR_SURFACE, rho, 0.0)
