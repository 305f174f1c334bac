"""The size of g, which makes residuals free of scale."""

import numpy as np

from formulations import Regression
from formulations.contract import Array
from svmqp.certificate.tolerances import FAR_KINK, LEAST_LEVEL, VANISHED
from svmqp.problems.declaration import Declaration
from svmqp.problems.problem import Point, Problem, named
from svmqp.problems.tolerances import NEGLIGIBLE


def level_of(declaration: Declaration, point: Point, norm2: float) -> float:
    """The formulation's own, if it gives one."""
    problem, formulation = declaration.problem, declaration.described_by
    level = formulation.level(declaration.inputs.data, named(problem.variables, point.z), norm2)
    if level is None and problem.curves and not problem.terms.offset[problem.slopes > 0].any():
        # A loss such as the logistic has a scale of its own, and otherwise g sets it.
        units = [curve.loss.unit for curve in problem.curves if curve.loss]
        sizes = np.abs(point.z[np.append(problem.model_values, problem.functions[0].intercept)])
        level = max(float(sizes.max()), float(1 in units))
        beside = float(np.abs(point.z[problem.slacks()]).max(initial=0))  # At w = 0, b is noise.
        level = level if level > VANISHED * beside else beside or 1.0
    elif level is None:
        level = _spread_of_kinks(problem, point.z)
        # At w = 0 the kinks may all be at zero, and their spread is then only rounding error.
        if level < VANISHED * np.abs(problem.terms.offset).max():
            constant = _least_constant(problem, point.multipliers)
            level = constant if level < VANISHED * constant else level
    elif type(formulation).level is Regression.level:
        # The spread of the targets is too large for a declaration that scales them down.
        on_values = problem.slopes > 0
        constants = np.abs(problem.terms.offset[on_values]) / problem.slopes[on_values]
        if constants.any():
            level = min(level, max(constants.max(), np.abs(point.z[: problem.n_values]).max()))
    return max(level, LEAST_LEVEL)


def _spread_of_kinks(problem: Problem, z: Array) -> float:
    """Half the range of the values at which the rows' own constraints become tight."""
    losses, shared = problem.lone_terms, np.where(problem.slacks(), 0.0, z)
    largest, shared[: problem.n_values] = np.abs(z[: problem.n_values]).max(), 0
    near, slope = problem.slopes > 0, np.where(problem.slopes > 0, problem.slopes, np.inf)
    margins = np.abs(problem.terms(shared)) / slope
    for function in problem.functions:
        shared[function.intercept] = 0
    residual = problem.terms(shared) if shared.any() else problem.terms.offset
    # A bound that is far away, such as g ≤ 1e9, would let any error pass.
    distance = -residual / slope * (problem.lower == 0)
    if reach := FAR_KINK * margins.compress(distance <= 0).max(initial=0):
        near &= distance <= max(reach, FAR_KINK * largest)
    if (own := near[losses.rows]).any():
        near, _, slope, _ = losses.entries(own)
        kinks = residual[near] / slope
        if (spread := float(np.ptp(kinks)) / 2) > NEGLIGIBLE * np.abs(kinks).max():
            return spread
    margin = margins[near].max(initial=0)
    return float(margin if margin > NEGLIGIBLE * largest else largest or 1.0)


def _least_constant(problem: Problem, multipliers: Array) -> float:
    """Among the terms with a multiplier, per unit of their coefficients; 0 if they have none."""
    offset, slope = np.abs(problem.terms.offset), problem.terms.lengths()
    binding = (multipliers != 0) & (offset > 0) & (slope > 0)
    return float((offset[binding] / slope[binding]).min()) if binding.any() else 0.0
