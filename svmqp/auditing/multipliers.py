"""Finds the multipliers that cvxpy does not give: those inside atoms and variable attributes."""

import numpy as np
from scipy import optimize, sparse

from formulations.contract import Array
from svmqp.auditing.units import LINKS, PlainUnits
from svmqp.errors import BackendError
from svmqp.problems.affine import scatter, scatter_max
from svmqp.problems.problem import Problem

CLEARLY_SLACK = 1e-3
"""A constraint with this much slack, and more than the tolerance, gets no multiplier."""
LP_OPTIONS = {
    # The tightest that HiGHS accepts.
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
    "time_limit": 600,  # Seconds; HiGHS does not hear Ctrl-C.
}


def fit_multipliers(
    problem: Problem, z: Array, given: Array, units: PlainUnits, tol: float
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
        multipliers[unknown] = _least_violation(problem, multipliers, unknown, slack, units)
    return multipliers


def _gradient(problem: Problem, multipliers: Array) -> Array:
    return np.asarray(problem.cost + problem.terms.adjoint(multipliers, problem.width))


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
        row, needed = rows[ready], -_gradient(problem, multipliers)[columns[ready]] / entries[ready]
        multipliers[row] = np.clip(needed, problem.lower[row], problem.upper[row])
        unknown[row] = False


def _least_violation(
    problem: Problem, multipliers: Array, unknown: Array, slack: Array, units: PlainUnits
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
    result = optimize.linprog(
        np.concatenate([slack[unknown] / size / units.objective, np.ones(2 * len(touched))]),
        A_eq=sparse.hstack([A, identity, -identity]),
        b_eq=-(_gradient(problem, multipliers) / force)[touched],
        bounds=np.column_stack([lower, upper]),
        options=LP_OPTIONS,
    )
    if result.x is None:
        raise BackendError(
            f"The hidden multipliers could not be fitted: {result.message} Write the atoms and "
            "variable attributes as explicit constraints, which have multipliers of their own."
        )
    return np.asarray(np.clip(result.x, lower, upper)[: terms.size] / size)
