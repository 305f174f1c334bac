"""The size of g, which makes residuals free of scale."""

import numpy as np

from formulations.contract import Array
from svmqp.certificate.tolerances import LEAST_LEVEL, VANISHED
from svmqp.problems.affine import scatter
from svmqp.problems.declaration import Declaration
from svmqp.problems.problem import Point, Problem, named
from svmqp.problems.tolerances import NEGLIGIBLE


def level_of(declaration: Declaration, point: Point, norm2: float) -> float:
    """The formulation's own, if it gives one."""
    problem = declaration.problem
    variables = named(problem.variables, point.z)
    level = declaration.described_by.level(declaration.inputs.data, variables, norm2)
    if level is None:
        level = _spread_of_kinks(problem, point.z)
        # At w = 0 the kinks may all be at zero, and their spread is then only rounding error.
        if level < VANISHED * np.abs(problem.terms.offset).max():
            constant = _least_constant(problem, point.multipliers)
            level = constant if level < VANISHED * constant else level
    return max(level, LEAST_LEVEL)


def _spread_of_kinks(problem: Problem, z: Array) -> float:
    """Half the range of the values at which the rows' own constraints become tight."""
    losses, shared = problem.row_losses, np.where(problem.slacks(), 0.0, z)
    shared[: problem.n_values] = 0
    if not len(losses.terms):
        rows, _, entries, _ = problem.value_terms
        slope = scatter(rows, np.abs(entries), problem.terms.size)
        margins = np.abs(problem.terms(shared)[slope > 0] / slope[slope > 0])
        return float(margins.max(initial=0) or np.abs(z[: problem.n_values]).max() or 1.0)
    with_intercept = problem.terms(shared)[losses.terms] / losses.slope
    for function in problem.functions:
        shared[function.intercept] = 0
    kinks = problem.terms(shared)[losses.terms] / losses.slope
    if (spread := float(np.ptp(kinks)) / 2) > NEGLIGIBLE * np.abs(kinks).max():
        return spread
    return float(np.abs(with_intercept).max()) or 1.0


def _least_constant(problem: Problem, multipliers: Array) -> float:
    """Among the terms with a multiplier, per unit of their coefficients; 0 if they have none."""
    rows, _, entries, offset = problem.terms.magnitudes()
    slope = scatter(rows, entries, len(offset))
    binding = (multipliers != 0) & (offset > 0) & (slope > 0)
    return float((offset[binding] / slope[binding]).min()) if binding.any() else 0.0
