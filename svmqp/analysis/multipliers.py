"""Finds the multipliers that cvxpy does not give: those inside atoms and variable attributes."""

import numpy as np
from scipy import optimize, sparse

from formulations.contract import Array
from svmqp.analysis.units import PlainUnits
from svmqp.errors import BackendError
from svmqp.reading.affine import scatter, scatter_max
from svmqp.reading.program import Program

CLEARLY_SLACK = 1e-3
"""A constraint with this much slack, and more than the tolerance, gets no multiplier."""


def fit_multipliers(
    program: Program, z: Array, given: Array, units: PlainUnits, tol: float
) -> Array:
    """`given` with each NaN replaced, so that the KKT conditions hold as nearly as they can."""
    residual = program.terms(z)
    slack = np.maximum(-residual, 0) * (program.lower == 0)
    unknown = np.isnan(given)
    multipliers = np.where(unknown, program.best_response(residual, np.zeros(len(given))), given)
    unknown &= (program.softness == 0) & (program.lower < program.upper)
    unknown &= slack <= max(CLEARLY_SLACK, tol) * units.residual
    multipliers[unknown] = 0
    _settle_atoms(program, multipliers, unknown)
    if unknown.any():
        multipliers[unknown] = _least_violation(program, multipliers, unknown, slack, units)
    return multipliers


def _gradient(program: Program, multipliers: Array) -> Array:
    return np.asarray(program.cost + program.terms.adjoint(multipliers, program.width))


def _settle_atoms(program: Program, multipliers: Array, unknown: Array) -> None:
    """An atom away from its kink has a plain derivative, which leaves little for the LP."""
    rows, columns, entries, _ = program.terms
    auxiliary = np.zeros(program.width, bool)
    for block in program.variables:
        auxiliary[block.span] = block.hidden
    for _ in range(8):
        open_entries = unknown[rows] & auxiliary[columns]
        alone = scatter(columns, open_entries, program.width) == 1
        if not (ready := open_entries & alone[columns]).any():
            return
        row, needed = rows[ready], -_gradient(program, multipliers)[columns[ready]] / entries[ready]
        multipliers[row] = np.clip(needed, program.lower[row], program.upper[row])
        unknown[row] = False


def _least_violation(
    program: Program, multipliers: Array, unknown: Array, slack: Array, units: PlainUnits
) -> Array:
    """Minimises the scaled stationarity residuals plus the gap that the multipliers open."""
    force = units.given(multipliers).force
    rows, columns, entries, _ = terms = program.terms.only(unknown)
    # The LP solver's tolerances are absolute, so each multiplier is taken in its own unit.
    effect = entries / force[columns]
    size = scatter_max(rows, np.abs(effect), terms.size)
    size[size == 0] = 1
    touched, equation = np.unique(columns, return_inverse=True)
    if not len(touched):
        return np.zeros(terms.size)
    A = sparse.csc_array((effect / size[rows], (equation, rows)), (len(touched), terms.size))
    give = sparse.eye_array(len(touched))
    lower = np.concatenate([program.lower[unknown], np.zeros(2 * len(touched))])
    result = optimize.linprog(
        np.concatenate([slack[unknown] / size / units.objective, np.ones(2 * len(touched))]),
        A_eq=sparse.hstack([A, give, -give]),
        b_eq=-(_gradient(program, multipliers) / force)[touched],
        bounds=np.column_stack([lower, np.full(len(lower), np.inf)]),
        options={
            "primal_feasibility_tolerance": 1e-10,
            "dual_feasibility_tolerance": 1e-10,
            "time_limit": 600,
        },
    )
    if result.x is None:
        raise BackendError(
            f"The hidden multipliers could not be fitted: {result.message} Write the atoms and "
            "variable attributes as explicit constraints, which have multipliers of their own."
        )
    return np.asarray(np.maximum(result.x[: terms.size], lower[: terms.size]) / size)
