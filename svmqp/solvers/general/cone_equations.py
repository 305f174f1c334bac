"""The KKT equations of a problem with no functions, on a guess at its active constraints and cones.

The unknowns are z, the weight μ on each stand-in t, and the multipliers λ. With r = Az + offset:

    cost + Aᵀλ = μ     for each entry of z, where μ is zero unless it is a stand-in
    h(u) = t           for each stand-in
    r = s·λ            for a term that is tight, with curvature s
    λ = its bound      for one that is slack
    λ = μ·h′(u)        for one that is in a curve, where u is r
    u = 0              instead, for a norm at its apex: so its group comes out exactly zero

A term is tight if its trial multiplier, λ plus a multiple of r − s·λ, is within its bounds.
Equations and unknowns are each divided by their unit.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse.linalg import splu

from formulations.contract import Array, Matrix
from svmqp.problems.general_form.curves import Curve
from svmqp.problems.general_form.problem import Problem
from svmqp.runtime.settings import fits_memory
from svmqp.solvers.general.units import Units

PROXIMAL = 1e-10
"""On the Jacobian's diagonal. It keeps a step short where the optimum is not unique."""
SAFE_PIVOT = 1e-5
"""A diagonal entry this large is no mere `PROXIMAL`, and can be divided by."""
SHORT_ROW = 8
"""Eliminating a multiplier with so few entries adds little fill."""
DENSE_SYSTEM = 0.03
"""A system this full fills in, so that LAPACK is quicker than SuperLU."""


class Unknowns(NamedTuple):
    z: Array
    weights: Array
    """μ, for each entry of z."""
    multipliers: Array

    def moved(self, step: "Unknowns", length: float) -> "Unknowns":
        return Unknowns(
            *(value + length * change for value, change in zip(self, step, strict=True))
        )


class _Expansion(NamedTuple):
    """A curve near a point, with an entry for each of its terms."""

    multiplier: Array
    """The λ that the expansion asks for at the current u."""
    slope: Array
    bend: Array
    """μ·h″."""
    value: Array


def trial_multipliers(problem: Problem, units: Units, at: Unknowns) -> Array:
    """Where each multiplier would go if it followed its residual."""
    curvature = problem.curvature * ~problem.in_curve
    excess = problem.terms(at.z) - curvature * at.multipliers
    return np.asarray(at.multipliers + excess / (curvature + units.residuals / units.multipliers))


class Equations:
    """At one point: the `residuals`, which terms are `tight`, and the Jacobian on demand.

    A term's equation, linearised, is  on_r·dr + on_λ·dλ + on_μ·dμ + on_t·dt = −missed.
    """

    def __init__(self, problem: Problem, units: Units, at: Unknowns) -> None:
        self._problem, self._units, self._at = problem, units, at
        self._stand_ins = np.flatnonzero(problem.stand_ins)
        self._r = problem.terms(at.z)
        self._trial = trial_multipliers(problem, units, at)
        self.tight = (problem.lower < self._trial) & (self._trial < problem.upper)

        unit, force = units.residuals, units.multipliers
        if_tight = (self._r - problem.curvature * at.multipliers) / unit
        if_slack = (np.clip(self._trial, problem.lower, problem.upper) - at.multipliers) / force
        self._missed = np.where(self.tight, if_tight, if_slack)
        self._on_r = self.tight / unit
        self._on_multiplier = np.where(self.tight, -problem.curvature / unit, -1 / force)
        self._on_weight, self._on_stand_in, self._slopes = np.zeros((3, len(unit)))
        self._stand_in_of = np.zeros(len(unit), np.intp)
        self._values = at.z.copy()
        for curve in problem.curves:
            if curve.loss:
                self._add_loss(curve)
            else:
                self._add_norm(curve)

        stationarity = (problem.weights(at.multipliers) - at.weights) * units.z / units.objective
        definitions = ((self._values - at.z) / units.z)[self._stand_ins]
        self.residuals = np.concatenate([stationarity, definitions, self._missed])

    def _add_curve(self, curve: Curve, expansion: _Expansion) -> Array:
        """Write λ = μ·h′(u) for its terms, and return the factors that those equations get."""
        terms, units = curve.terms, self._units
        scale = 1 / (units.multipliers[terms] + expansion.bend * units.residuals[terms])
        self._missed[terms] = (expansion.multiplier - self._at.multipliers[terms]) * scale
        self._on_r[terms] = expansion.bend * scale
        self._on_multiplier[terms] = -scale
        self._on_weight[terms] = expansion.slope * scale
        self._slopes[terms] = expansion.slope
        self._stand_in_of[terms] = curve.columns
        self._values[curve.columns] = expansion.value
        return np.asarray(scale)

    def _add_loss(self, curve: Curve) -> None:
        """Where it bends much, λ says better than u where to expand it, unless u is well on a side
        where it is flat."""
        loss, terms, columns = curve
        assert loss
        problem = self._problem
        u = self._r[terms]
        multipliers = self._at.multipliers[terms]
        usual_bend = self._units.multipliers[terms] / self._units.residuals[terms]
        weight = np.maximum(self._at.weights[columns], 0)
        implied = loss.argument(np.clip(multipliers / weight, *loss.slopes))
        bend = weight * loss.derivatives(implied)[1]
        has_flat_side = loss.slopes[0] == 0 and loss.steep == 0
        flat = has_flat_side & (multipliers + usual_bend * u < 0)
        centre = np.where((usual_bend < bend) & (bend < np.inf) & ~flat, implied, u)

        slope, second = loss.derivatives(centre)
        bend = np.minimum(np.nan_to_num(weight * second), usual_bend / PROXIMAL**2)
        wanted = weight * slope + np.where(centre == u, 0.0, bend * (u - centre))
        allowed = np.clip(wanted, problem.lower[terms], problem.upper[terms])
        free = allowed == wanted
        # A loss in the objective alone has no use for its value.
        in_terms = problem.degrees[columns] > 0
        value = np.where(in_terms, loss.value(centre) + slope * (u - centre), self._at.z[columns])
        self._add_curve(curve, _Expansion(allowed, np.where(free, slope, 0), bend * free, value))
        self._slopes[terms] *= in_terms

    def _add_norm(self, curve: Curve) -> None:
        """It is expanded where the trial multipliers, put back in their ball, leave u."""
        _, terms, columns = curve
        u = self._r[terms]
        weight = self._at.weights[columns]
        unit = self._units.residuals[terms]
        outside = curve.lengths(self._trial[terms]) - weight
        length = outside * unit / self._units.multipliers[terms]
        apex = ~(length > 0)
        slope = curve.slope(self._trial[terms]) * ~apex
        bend = np.where(apex, 0.0, np.maximum(weight, 0) / length)
        # The stand-in's step is the part of du along u, which has no curvature.
        wanted = weight * slope + bend * (u - slope * self._at.z[columns])
        value = np.bincount(columns, slope * u)[columns]
        scale = self._add_curve(curve, _Expansion(wanted, slope, bend, value))
        self._on_stand_in[terms] = -bend * slope * scale

        self.tight[terms] = apex
        self._missed[terms[apex]] = u[apex] / unit[apex]
        self._on_r[terms[apex]] = 1 / unit[apex]
        self._on_multiplier[terms[apex]] = 0

    def jacobian(self, A: Matrix) -> Matrix:
        """In z, μ and λ. A is the matrix of the problem's terms."""
        problem, units, stand_ins = self._problem, self._units, self._stand_ins
        A = A @ _diagonal(units.z)
        select = sparse.eye_array(problem.width, format="csr")[stand_ins]

        def by_stand_in(entries: Array) -> Matrix:
            """A row for each term, with its entry in the column of its stand-in."""
            return sparse.csr_array((entries, (np.arange(A.shape[0]), self._stand_in_of)), A.shape)

        proximal = np.where(problem.in_use, PROXIMAL, 1.0) * ~problem.stand_ins
        stationarity = [_diagonal(proximal), -select.T, (_diagonal(1 / units.residuals) @ A).T]
        stand_in_unit = units.z[self._stand_in_of]
        gradients = by_stand_in(self._slopes / stand_in_unit).T.tocsr()[stand_ins] @ A
        definitions = [gradients - select, None, None]
        on_multiplier = self._on_multiplier * units.multipliers
        terms = [
            _diagonal(self._on_r) @ A + by_stand_in(self._on_stand_in * stand_in_unit),
            by_stand_in(self._on_weight * units.objective / stand_in_unit)[:, stand_ins],
            _diagonal(np.where(on_multiplier == 0, -PROXIMAL, on_multiplier)),
        ]
        jacobian = sparse.block_array([stationarity, definitions, terms], format="csr")
        jacobian.eliminate_zeros()
        return jacobian

    def unscaled(self, step: Array) -> Unknowns:
        """A vector in the Jacobian's unknowns, in the problem's own units."""
        units, stand_ins = self._units, self._stand_ins
        dz, on_stand_ins, on_terms = np.split(step, np.cumsum([len(units.z), len(stand_ins)]))
        weights = np.zeros(len(dz))
        weights[stand_ins] = on_stand_ins * units.objective / units.z[stand_ins]
        return Unknowns(dz * units.z, weights, on_terms * units.multipliers)


def _diagonal(entries: Array) -> Matrix:
    return sparse.diags_array(entries, format="csr")


def factorised(J: Matrix, n_terms: int) -> Callable[[Array], Array]:
    """b ↦ J⁻¹b. Multipliers meet one another only on the diagonal, so the easy ones go first."""
    pivots = J.diagonal()
    easy = (np.abs(pivots) > SAFE_PIVOT) & (np.diff(J.indptr) <= SHORT_ROW)
    easy[: len(easy) - n_terms] = False
    hard_rows = J[~easy]
    upper = hard_rows[:, easy]
    lower = sparse.diags_array(1 / pivots[easy]) @ J[easy][:, ~easy]
    schur = hard_rows[:, ~easy] - upper @ lower
    size = schur.shape[0]
    solve_schur: Callable[[Array], Array]
    if schur.nnz > DENSE_SYSTEM * size**2 and fits_memory(size, size):
        factors = scipy.linalg.lapack.dgetrf(schur.toarray(order="F"), overwrite_a=True)[:2]
        solve_schur = partial(scipy.linalg.lu_solve, factors, check_finite=False)
    else:
        solve_schur = splu(schur.tocsc()).solve

    def solve(b: Array) -> Array:
        x = np.empty(len(b))
        uncoupled = b[easy] / pivots[easy]
        x[~easy] = solve_schur(b[~easy] - upper @ uncoupled)
        x[easy] = uncoupled - lower @ x[~easy]
        return x

    return solve
