"""The KKT report on any solved cvxpy problem that the reader can read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import cvxpy as cp
import numpy as np

from formulations.contract import Array
from formulations.errors import InputError, require_positive
from svmqp.auditing.multipliers import completed
from svmqp.certificate.conditions import Check, Values
from svmqp.certificate.evaluation import misreadings
from svmqp.certificate.report import KKTReport
from svmqp.kernels.gram import dense
from svmqp.problems.problem import named
from svmqp.problems.reader import Reader
from svmqp.problems.reading import Reading


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ProblemReport(KKTReport):
    """A KKT report on a cvxpy problem. Its "rows" are a constraint's entries, column by column."""

    multipliers: Mapping[str, Array]
    """By label, in cvxpy's sign; with those of variable attributes, which cvxpy does not give."""


def check_kkt(problem: cp.Problem, tol: float = 1e-6) -> ProblemReport:
    """Check the values of a problem's variables and multipliers, whatever its status says.

    The multipliers that cvxpy gives are checked as they are. Those that it hides, or that are
    missing because the values were set by hand, are fitted. The problem is not changed.
    """
    given: object = problem
    if not isinstance(given, cp.Problem):
        raise InputError(
            f"problem is a {type(problem).__name__}; give a solved cp.Problem. For a fitted "
            "model, use svmqp.audit."
        )
    require_positive("tol", tol)
    reading = Reader(problem).reading()
    read, z = reading.problem, _point(reading)
    multipliers = np.full(read.terms.size, np.nan)
    for constraint in problem.constraints:
        if (dual_value := constraint.dual_value) is not None:
            dual_value = dual_value[0] if isinstance(constraint, cp.SOC) else dual_value
            multipliers[reading.rows[constraint.id].span] = _finite(dual_value, "A multiplier")

    # A constant added to the objective must not shrink the relative gap.
    constant, read = read.constant, replace(read, constant=0.0)
    with np.errstate(all="ignore"):
        multipliers, units = completed(read, z, multipliers, tol)
        no_kernel = Values(np.empty(0), np.empty(0), 0.0, 0.0)
        check = Check(read, z, multipliers, no_kernel, 0.0, units=units)
        primal, dual, gap = check.objectives()
        found = [*check.constraints(None), *check.stationarity(None), gap]
    found += misreadings(reading, z)

    # An atom's own conditions are listed only where they matter.
    atoms = {block.name for block in read.variables + read.constraints if block.hidden}
    atoms -= {block.name for block in read.variables + read.constraints if not block.hidden}
    worst = max(found, key=lambda c: c.residual)
    found = [c for c in found if c.subject not in atoms or c.residual > tol or c is worst]
    sign = -1.0 if isinstance(problem.objective, cp.Maximize) else 1.0
    return ProblemReport(
        tuple(found),
        tol,
        sign * (primal + constant) + 0.0,
        sign * (dual + constant) + 0.0,
        "by construction",
        multipliers=named(read.constraints, multipliers),
    )


def _point(reading: Reading) -> Array:
    problem, z = reading.declared, np.zeros(reading.problem.width)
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
    entries = dense(value).astype(np.float64).ravel(order="F")
    if not np.isfinite(entries).all():
        raise InputError(f"{what} is NaN or infinite, so the solve failed; use another solver.")
    return entries
