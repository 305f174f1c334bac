"""Fits the multipliers that cvxpy does not give: those inside atoms and variable attributes.

The fit minimises the violation of the KKT conditions, by a linear programme. It cannot make a wrong
point pass, since the conditions prove optimality whoever supplies the multipliers.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy import optimize, sparse

from formulations.contract import Array, Matrix
from svmqp.certificate.units import LONGEST_CHAIN, ResidualUnits, UnitsFromConstants
from svmqp.errors import BackendError
from svmqp.problems.general_form.affine import Affine, scatter, scatter_max
from svmqp.problems.general_form.curves import PowerLoss
from svmqp.problems.general_form.problem import Problem
from svmqp.solvers.backend import Limits
from svmqp.solvers.general.cvxpy_backend import Cvxpy

CLEARLY_SLACK = 1e-3
"""A constraint with this much slack, and more than the tolerance, gets no multiplier."""
LP_OPTIONS = {
    # The tightest that HiGHS accepts.
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
    "time_limit": 600,  # Seconds; HiGHS does not hear Ctrl-C.
}


class _Ball(NamedTuple):
    """The condition ‖λ[inside]‖ ≤ λ[radius], for a norm at its apex."""

    radius: int
    inside: Array


def completed_multipliers(
    problem: Problem, z: Array, given: Array, tol: float
) -> tuple[Array, ResidualUnits]:
    """`given` with each NaN replaced by a fitted multiplier, and the units to check them in.

    Each curve t = h(u) is replaced by its tangent, an equality whose multiplier is the weight μ on
    h. The terms inside then get λ = μ·h′(u). A norm has no slope at its apex, so there they are
    fitted too, within ‖λ‖ ≤ μ.
    """
    n_terms = problem.terms.size
    slopes, at_apex = _curve_slopes(problem, z, tol)
    stand_ins = np.flatnonzero(problem.stand_ins)
    tangent_of = np.zeros(n_terms, int)
    for curve in problem.curves:
        tangent_of[curve.terms] = stand_ins.searchsorted(curve.columns)
    has_slope = problem.in_curve & ~at_apex
    tangents = _tangents(problem, z, slopes, tangent_of, at_apex)
    linearised = _with_tangents(problem, tangents, has_slope)
    balls = [
        _Ball(n_terms + tangent, np.flatnonzero(at_apex & (tangent_of == tangent)))
        for tangent in set(tangent_of[at_apex])
    ]

    scale = UnitsFromConstants(linearised, z)
    given = np.append(given, np.full(tangents.size, np.nan))
    multipliers = fit_multipliers(linearised, z, given, scale, tol, balls)
    weights = multipliers[n_terms + tangent_of[has_slope]]
    multipliers[np.flatnonzero(has_slope)] = slopes[has_slope] * weights

    units = scale.at(multipliers)
    return multipliers[:n_terms], units._replace(
        residual=units.residual[:n_terms],
        slack=units.slack[:n_terms],
        multiplier=units.multiplier[:n_terms],
    )


def _curve_slopes(problem: Problem, z: Array, tol: float) -> tuple[Array, Array]:
    """For each term u inside a curve: h′(u), and whether h is a norm within `tol` of its apex."""
    slopes = np.zeros(problem.terms.size)
    at_apex = np.zeros(problem.terms.size, bool)
    if not problem.curves:
        return slopes, at_apex
    residual = problem.terms(z)
    unit = UnitsFromConstants(problem, z).residual
    for curve in problem.curves:
        loss, terms, columns = curve
        slopes[terms] = np.nan_to_num(curve.slope(residual[terms]), posinf=0, neginf=0)
        if not loss:
            norm_unit = scatter_max(columns, unit[terms], len(z))[columns]
            at_apex[terms] = curve.lengths(residual[terms]) <= tol * norm_unit
    slopes[at_apex] = 0
    return slopes, at_apex


def _tangents(
    problem: Problem, z: Array, slopes: Array, tangent_of: Array, at_apex: Array
) -> Affine:
    """h′(u)ᵀu − t + constant for each stand-in t, with the constant that makes it zero at z."""
    stand_ins = np.flatnonzero(problem.stand_ins)
    n_terms = problem.terms.size
    shape = max(len(stand_ins), 1), n_terms
    gradients = sparse.csr_array((slopes, (tangent_of, np.arange(n_terms))), shape)
    tangents = problem.terms.after(gradients[: len(stand_ins)])
    tangents = tangents.minus(Affine.select(0, len(z)).take(stand_ins))
    offset = np.nan_to_num(tangents.offset - tangents(z), posinf=0, neginf=0)
    # The tangent at an apex has no constant. A solver's noise there must not pass for a scale.
    offset[tangent_of[at_apex]] = 0
    return tangents._replace(offset=offset)


def _with_tangents(problem: Problem, tangents: Affine, has_slope: Array) -> Problem:
    """The QP with the tangents as equalities, and no multiplier on the terms that they replace."""
    curvature = problem.curvature.copy()
    for loss, terms, _ in problem.curves:
        # A power may vanish with its slope, as a square does, so it keeps a square's scale.
        if not isinstance(loss, PowerLoss):
            curvature[terms] = 0
    unbounded = np.full(tangents.size, np.inf)
    return replace(
        problem,
        terms=Affine.stack([problem.terms, tangents]).canonical(),
        lower=np.append(np.where(has_slope, 0, problem.lower), -unbounded),
        upper=np.append(np.where(has_slope, 0, problem.upper), unbounded),
        curvature=np.append(curvature, np.zeros(tangents.size)),
        declared_curves=(),
    )


def fit_multipliers(
    problem: Problem,
    z: Array,
    given: Array,
    scale: UnitsFromConstants,
    tol: float,
    balls: Sequence[_Ball] = (),
) -> Array:
    """`given` with each NaN replaced, so that the KKT conditions hold as nearly as they can."""
    residual = problem.terms(z)
    slack = np.where(problem.lower == 0, np.maximum(-residual, 0), 0.0)
    unknown = np.isnan(given)
    multipliers = np.where(unknown, problem.best_response(residual, np.zeros(len(given))), given)
    # Only a term that is near a kink has a choice of multipliers.
    unknown &= (problem.curvature == 0) & (problem.lower < problem.upper)
    unknown &= slack <= max(CLEARLY_SLACK, tol) * scale.residual
    multipliers[unknown] = 0
    _settle_atoms(problem, multipliers, unknown)
    if unknown.any():
        multipliers[unknown] = _least_violation(problem, multipliers, unknown, slack, scale, balls)
    return multipliers


def _settle_atoms(problem: Problem, multipliers: Array, unknown: Array) -> None:
    """Solve stationarity in each atom's variable that has just one unknown multiplier, in place.

    That is so for every atom away from its kink, which leaves little for the linear programme.
    """
    rows, columns, entries, _ = problem.terms
    of_atom = problem.hidden_columns
    for _ in range(LONGEST_CHAIN):
        open_entries = unknown[rows] & of_atom[columns]
        one_unknown = scatter(columns, open_entries, problem.width) == 1
        ready = open_entries & one_unknown[columns]
        if not ready.any():
            return
        terms = rows[ready]
        needed = -problem.weights(multipliers)[columns[ready]] / entries[ready]
        multipliers[terms] = np.clip(needed, problem.lower[terms], problem.upper[terms])
        unknown[terms] = False


class _ViolationProgramme(NamedTuple):
    """min costᵀx subject to Ax = b and lower ≤ x ≤ upper, with x = (sizes·λ, under, over)."""

    cost: Array
    A: Matrix
    b: Array
    lower: Array
    upper: Array
    sizes: Array

    def multipliers(self, x: Array) -> Array:
        """λ from a solution x, within its bounds."""
        return np.asarray(np.clip(x, self.lower, self.upper)[: len(self.sizes)] / self.sizes)


def _least_violation(
    problem: Problem,
    multipliers: Array,
    unknown: Array,
    slack: Array,
    scale: UnitsFromConstants,
    balls: Sequence[_Ball],
) -> Array:
    """The unknown λ that minimise ‖cost + Aᵀλ‖₁ + slackᵀλ, with each part in its unit."""
    terms = problem.terms.only(unknown)
    variables, equations = np.unique(terms.columns, return_inverse=True)
    count = len(variables)
    if not count:
        return np.zeros(terms.size)

    # The solver's tolerances are absolute, so each multiplier is taken in its own unit.
    gradient_unit = scale.at(multipliers).gradient
    effects = terms.values / gradient_unit[terms.columns]
    sizes = scatter_max(terms.rows, np.abs(effects), terms.size)
    sizes[sizes == 0] = 1
    entries = effects / sizes[terms.rows]
    A = sparse.csc_array((entries, (equations, terms.rows)), (count, terms.size))
    identity = sparse.eye_array(count)
    lp = _ViolationProgramme(
        cost=np.append(slack[unknown] / sizes / scale.objective, np.ones(2 * count)),
        A=sparse.hstack([A, identity, -identity]),
        b=-(problem.weights(multipliers) / gradient_unit)[variables],
        lower=np.append(problem.lower[unknown] * sizes, np.zeros(2 * count)),
        upper=np.append(problem.upper[unknown] * sizes, np.full(2 * count, np.inf)),
        sizes=sizes,
    )
    x = _solve_within_balls(lp, multipliers, unknown, balls) if balls else None
    return lp.multipliers(_solve_linear(lp) if x is None else x)


def _solve_within_balls(
    lp: _ViolationProgramme, multipliers: Array, unknown: Array, balls: Sequence[_Ball]
) -> Array | None:
    """The programme's solution with the balls as second-order cones; None if the solver fails."""
    x = cp.Variable(len(lp.cost), bounds=[lp.lower, lp.upper])
    to_terms = sparse.eye_array(len(unknown), format="csc")[:, unknown] / lp.sizes
    completed = multipliers + to_terms @ x[: len(lp.sizes)]
    cones = [cp.SOC(completed[radius], completed[inside]) for radius, inside in balls]
    fit = cp.Problem(cp.Minimize(lp.cost @ x), [lp.A @ x == lp.b, *cones])
    solution = Cvxpy("CLARABEL").solve_problem(fit, Limits())[0]
    return np.asarray(solution.primal_vars[x.id]) if solution else None


def _solve_linear(lp: _ViolationProgramme) -> Array:
    """The programme's solution, by HiGHS."""
    bounds = np.column_stack([lp.lower, lp.upper])
    result = optimize.linprog(lp.cost, A_eq=lp.A, b_eq=lp.b, bounds=bounds, options=LP_OPTIONS)
    if result.x is None:
        raise BackendError(
            f"The hidden multipliers could not be fitted: {result.message} Write the atoms and "
            "variable attributes as explicit constraints, which have multipliers of their own."
        )
    return np.asarray(result.x)
