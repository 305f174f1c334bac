"""Finds the multipliers that cvxpy does not give: those inside atoms and variable attributes."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import TypeAlias

import cvxpy as cp
import numpy as np
from scipy import optimize, sparse

from formulations.contract import Array
from svmqp.auditing.units import LINKS, PlainUnits
from svmqp.certificate.conditions import Units
from svmqp.errors import BackendError
from svmqp.problems.affine import Affine, scatter, scatter_max
from svmqp.problems.curves import Power
from svmqp.problems.problem import Problem
from svmqp.solvers.backend import Limits
from svmqp.solvers.general.cvxpy_backend import Cvxpy

Balls: TypeAlias = Sequence[tuple[int, Array]]
"""Each has a term, and others whose multipliers must be no longer than its own."""
CLEARLY_SLACK = 1e-3
"""A constraint with this much slack, and more than the tolerance, gets no multiplier."""
LP_OPTIONS = {
    # The tightest that HiGHS accepts.
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
    "time_limit": 600,  # Seconds; HiGHS does not hear Ctrl-C.
}


def completed(problem: Problem, z: Array, given: Array, tol: float) -> tuple[Array, Units]:
    """The multipliers, and the units to check them in.

    A curve's tangent is an equality whose multiplier is the weight on it. At the apex of a norm,
    where it has none, the multipliers inside are fitted too.
    """
    count, residual, own = problem.terms.size, problem.terms(z), np.flatnonzero(problem.stand_ins)
    slope, curvature, tangent_of = np.zeros(count), problem.curvature.copy(), np.zeros(count, int)
    apex, unit = np.zeros(count, bool), PlainUnits(problem, z).residual if len(own) else residual
    for curve in problem.curves:
        loss, terms, columns = curve
        if not loss:
            size = scatter_max(columns, unit[terms], len(z))[columns]
            apex[terms] = curve.lengths(residual[terms]) <= tol * size
        slope[terms] = (
            np.nan_to_num(curve.slope(residual[terms]), posinf=0, neginf=0) * ~apex[terms]
        )
        curvature[terms] *= isinstance(loss, Power)  # Like a square, it may vanish with its slope.
        tangent_of[terms] = own.searchsorted(columns)
    sums = sparse.csr_array((slope, (tangent_of, np.arange(count))), (max(len(own), 1), count))
    rows = problem.terms.after(sums[: len(own)]).minus(Affine.select(0, len(z)).take(own))
    offset = np.nan_to_num(rows.offset - rows(z), posinf=0, neginf=0)
    # The tangent at an apex has no constant. A solver's noise there must not pass for a scale.
    offset[tangent_of[apex]] = 0
    rows = rows._replace(offset=offset)
    reach, idle = np.full(len(own), np.inf), problem.in_curve & ~apex
    flat = replace(
        problem,
        terms=Affine.stack([problem.terms, rows]).canonical(),
        lower=np.append(np.where(idle, 0, problem.lower), -reach),
        upper=np.append(np.where(idle, 0, problem.upper), reach),
        curvature=np.append(curvature, 0 * own),
        declared_curves=(),
    )
    balls = [(count + k, np.flatnonzero(apex & (tangent_of == k))) for k in set(tangent_of[apex])]
    units = PlainUnits(flat, z)
    found = fit_multipliers(flat, z, np.append(given, reach * np.nan), units, tol, balls)
    found[:count][idle] = slope[idle] * found[count + tangent_of[idle]]
    *of_terms, force, objective = astuple(units.given(found))
    first, second, third = (part[:count] for part in of_terms)
    return found[:count], Units(first, second, third, force, objective)


def fit_multipliers(
    problem: Problem, z: Array, given: Array, units: PlainUnits, tol: float, balls: Balls = ()
) -> Array:
    """`given` with each NaN replaced, so that the KKT conditions hold as nearly as they can."""
    residual = problem.terms(z)
    slack = np.maximum(-residual, 0) * (problem.lower == 0)
    unknown = np.isnan(given)
    multipliers = np.where(unknown, problem.best_response(residual, np.zeros(len(given))), given)
    unknown &= (problem.curvature == 0) & (problem.lower < problem.upper)
    unknown &= slack <= max(CLEARLY_SLACK, tol) * units.residual
    multipliers[unknown] = 0
    _settle_atoms(problem, multipliers, unknown)
    if unknown.any():
        multipliers[unknown] = _least_violation(problem, multipliers, unknown, slack, units, balls)
    return multipliers


def _settle_atoms(problem: Problem, multipliers: Array, unknown: Array) -> None:
    """An atom away from its kink has a plain derivative, which leaves little for the LP."""
    rows, columns, entries, _ = problem.terms
    auxiliary = np.zeros(problem.width, bool)
    for block in problem.variables:
        auxiliary[block.span] = block.hidden
    for _ in range(LINKS):
        open_entries = unknown[rows] & auxiliary[columns]
        alone = scatter(columns, open_entries, problem.width) == 1
        if not (ready := open_entries & alone[columns]).any():
            return
        row, needed = rows[ready], -problem.weights(multipliers)[columns[ready]] / entries[ready]
        multipliers[row] = np.clip(needed, problem.lower[row], problem.upper[row])
        unknown[row] = False


def _least_violation(
    problem: Problem,
    multipliers: Array,
    unknown: Array,
    slack: Array,
    units: PlainUnits,
    balls: Balls,
) -> Array:
    """Minimises the scaled stationarity residuals plus the gap that the multipliers open."""
    force = units.given(multipliers).force
    rows, columns, entries, _ = terms = problem.terms.only(unknown)
    # The LP solver's tolerances are absolute, so each multiplier is taken in its own unit.
    effect = entries / force[columns]
    size = scatter_max(rows, np.abs(effect), terms.size)
    size[size == 0] = 1
    touched, equation = np.unique(columns, return_inverse=True)
    if not len(touched):
        return np.zeros(terms.size)
    A = sparse.csc_array((effect / size[rows], (equation, rows)), (len(touched), terms.size))
    identity = sparse.eye_array(len(touched))
    lower = np.concatenate([problem.lower[unknown] * size, np.zeros(2 * len(touched))])
    upper = np.concatenate([problem.upper[unknown] * size, np.full(2 * len(touched), np.inf)])
    cost = np.concatenate([slack[unknown] / size / units.objective, np.ones(2 * len(touched))])
    A, b = sparse.hstack([A, identity, -identity]), -(problem.weights(multipliers) / force)[touched]
    if balls:
        x = cp.Variable(len(cost), bounds=[lower, upper])
        spread = sparse.eye_array(len(unknown), format="csc")[:, unknown] / size
        whole = multipliers + spread @ x[: terms.size]
        cones = [cp.SOC(whole[radius], whole[inside]) for radius, inside in balls]
        fit = cp.Problem(cp.Minimize(cost @ x), [A @ x == b, *cones])
        if solution := Cvxpy("CLARABEL").solve_problem(fit, Limits())[0]:
            return np.asarray(
                np.clip(solution.primal_vars[x.id], lower, upper)[: terms.size] / size
            )
    bounds = np.column_stack([lower, upper])
    result = optimize.linprog(cost, A_eq=A, b_eq=b, bounds=bounds, options=LP_OPTIONS)
    if result.x is None:
        raise BackendError(
            f"The hidden multipliers could not be fitted: {result.message} Write the atoms and "
            "variable attributes as explicit constraints, which have multipliers of their own."
        )
    return np.asarray(np.clip(result.x, lower, upper)[: terms.size] / size)
