"""The KKT report on any solved convex cvxpy problem."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.reductions.complex2real import complex2real

from formulations.contract import Array
from formulations.errors import InputError, require_positive
from svmqp.auditing.conic_multipliers import completed_point, domain_conditions, left_to_the_gap
from svmqp.auditing.multipliers import completed_multipliers
from svmqp.certificate.conditions import KernelPart, KKTConditions
from svmqp.certificate.reading_check import misreadings
from svmqp.certificate.report import Condition, KKTReport
from svmqp.kernels.gram import dense
from svmqp.problems.declarations.convex_atoms import Reader
from svmqp.problems.declarations.reading import Reading
from svmqp.problems.general_form.problem import Problem, named

SHORT_STEP = 0.3
"""τ·√tol for a proximal step that fits multipliers. A point at the distance d from a curved optimum
then has a gap of about d² and a gradient of d/τ, which reach the tolerance at about the same d."""
LONG_STEP = 0.1
"""τ·tol for a second fit, which leaves nearly all of the error to the gap."""
CLOSED_GAP = 0.1
"""That fit counts only if the gap is then under this share of the tolerance."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ProblemReport(KKTReport):
    """A KKT report on a cvxpy problem. Its "rows" are a constraint's entries, column by column."""

    multipliers: Mapping[str, Array]
    """By label, in cvxpy's sign; with those of variable attributes, which cvxpy does not give."""


def check_kkt(problem: cp.Problem, tol: float = 1e-6) -> ProblemReport:
    """Check the values of a problem's variables and multipliers, whatever its status says.

    The multipliers that cvxpy gives are checked as they are. Those that it hides, or that are
    missing because the values were set by hand, are fitted. The problem is not changed.

    A constraint whose relative slack is above both `tol` and 1e-3 gets no fitted multiplier, so a
    rough point fails in stationarity. Objectives are in the problem's own sign. A variable with no
    value raises `InputError`.
    """
    argument: object = problem
    if not isinstance(argument, cp.Problem):
        raise InputError(
            f"problem is a {type(problem).__name__}; give a solved cp.Problem. For a fitted "
            "model, use svmqp.audit."
        )
    require_positive("tol", tol)
    reading = Reader(_in_real_numbers(problem)).reading()
    z = _variable_values(reading)
    given_multipliers = _given_multipliers(reading)
    faults = misreadings(reading, z)

    def report(step: float | None) -> ProblemReport:
        return _report(reading, z, given_multipliers, tol, step, faults)

    is_conic = bool(reading.problem.cones or reading.canonical_atoms)
    first = report(SHORT_STEP / np.sqrt(tol) if is_conic else None)
    if first.ok or (reading.problem.is_qp and not is_conic):
        return first
    # A solver that closes the gap to ε leaves the point only √ε from a curved optimum.
    second = report(LONG_STEP / tol)
    return second if second.ok and second.gap <= CLOSED_GAP * tol else first


@np.errstate(all="ignore")
def _report(
    reading: Reading,
    z: Array,
    given: Array,
    tol: float,
    step: float | None,
    faults: list[Condition],
) -> ProblemReport:
    """The report, with the missing multipliers from a proximal step or, with none, from slopes."""
    # A constant added to the objective must not shrink the relative gap.
    constant = reading.problem.constant
    as_read = replace(reading.problem, constant=0.0)
    if step is None:
        multipliers, units = completed_multipliers(as_read, z, given, tol)
    else:
        z, multipliers, units = completed_point(reading, z, given, tol, step)
    no_kernel = KernelPart(np.empty(0), np.empty(0), 0.0, 0.0)
    kkt = KKTConditions(as_read, z, multipliers, no_kernel, tol=0.0, units=units)
    primal, dual, gap = kkt.objectives()
    conditions = [*kkt.constraints(None), *kkt.stationarity(None), gap]
    if step is not None:
        skipped = left_to_the_gap(reading)
        conditions = [c for c in conditions if (c.name, c.subject) not in skipped]
        conditions += domain_conditions(reading, z, tol)

    return ProblemReport(
        _worth_listing(conditions + faults, as_read, tol),
        tol,
        reading.sign * (primal + constant) + 0.0,  # Adding zero turns −0.0 into 0.0.
        reading.sign * (dual + constant) + 0.0,
        "by construction",
        multipliers=named(as_read.constraints, multipliers),
    )


def _in_real_numbers(problem: cp.Problem) -> cp.Problem:
    """The problem itself or, if it is complex, cvxpy's real form of it at the same point."""
    if not complex2real.accepts(problem):
        return problem
    reduction = complex2real.Complex2Real()
    real_form, _ = reduction.apply(problem)
    reduction.update_parameters(problem)
    by_id = {variable.id: variable for variable in real_form.variables()}
    for variable in problem.variables():
        if variable.is_real() or variable.value is None:
            continue
        value = np.asarray(variable.value)
        imaginary = value.imag
        if variable.is_hermitian():
            imaginary = imaginary[np.triu_indices(len(value), 1)]
        parts = [imaginary] if variable.is_imag() else [value.real, imaginary]
        for part_id, part in zip(reduction.var_id_map[variable.id], parts, strict=False):
            if part_id in by_id:
                by_id[part_id].save_value(part)
    return real_form


def _worth_listing(
    conditions: list[Condition], problem: Problem, tol: float
) -> tuple[Condition, ...]:
    """The conditions, less those inside an atom that hold and are not the worst."""
    blocks = problem.variables + problem.constraints
    declared = {block.name for block in blocks if not block.hidden}
    atoms = {block.name for block in blocks} - declared
    worst = max(conditions, key=lambda c: c.residual)
    return tuple(c for c in conditions if c.subject not in atoms or c.residual > tol or c is worst)


def _given_multipliers(reading: Reading) -> Array:
    """The multiplier that cvxpy has for each term; NaN where it has none."""
    multipliers = np.full(reading.problem.terms.size, np.nan)
    for constraint in reading.declared.constraints:
        value = constraint.dual_value
        if value is None or constraint.id not in reading.rows:
            continue
        if isinstance(value, list):  # A cone has one array for each of its arguments.
            if any(part is None for part in value):
                continue
            # A second-order cone is read as a bound on a norm, whose multiplier is the first.
            parts = value[:1] if isinstance(constraint, cp.SOC) else value
            value = np.concatenate([np.ravel(part, order="F") for part in parts])
        multipliers[reading.rows[constraint.id].span] = _finite(value, "A multiplier")
    return multipliers


def _variable_values(reading: Reading) -> Array:
    """z from the values of cvxpy's variables, with each atom's variable at the atom's value."""
    problem = reading.declared
    z = np.zeros(reading.problem.width)
    for variable in problem.variables():
        value = variable.value if variable.sparse_idx is None else variable.value_sparse
        if value is None:
            state = f"ended as {problem.status}" if problem.status else "has not been solved"
            raise InputError(
                f"The variable {variable.name()} has no value to check: the problem {state}. "
                "Solve it, or set every variable's value."
            )
        if variable.id in reading.columns:
            z[reading.columns[variable.id].span] = _finite(value, f"The variable {variable.name()}")
    return reading.with_atoms(z)


def _finite(value: Any, what: str) -> Array:
    """The entries in column-major order. `what` names them in the error if one is not finite."""
    entries = dense(value).astype(np.float64).ravel(order="F")
    if not np.isfinite(entries).all():
        raise InputError(f"{what} is NaN or infinite, so the solve failed; use another solver.")
    return entries
