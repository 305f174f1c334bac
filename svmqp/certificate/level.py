"""The level: the size of g that residuals are measured against, such as the margin 1 or ρ."""

import numpy as np

from formulations import Regression
from formulations.contract import Array
from svmqp.certificate.tolerances import FAR_KINK, LEAST_LEVEL, VANISHED
from svmqp.problems.declarations.declaration import Declaration
from svmqp.problems.general_form.problem import Point, Problem, named
from svmqp.problems.tolerances import NEGLIGIBLE


def level_of(declaration: Declaration, point: Point, norm2: float) -> float:
    """The level that the formulation gives or, failing that, one read from its terms.

    That is half the range of the values of g at which the rows' constraints become tight, leaving
    out a far bound such as g ≤ 1e9. If smooth losses leave no such values, it is the largest of
    |values| and |b|, and at least 1 under `logistic` and `exp`.

    `Regression` gives the standard deviation of y. That is lowered if the declaration's constants
    and the values are all smaller.
    """
    problem = declaration.problem
    formulation = declaration.described_by
    level = formulation.level(declaration.inputs.data, named(problem.variables, point.z), norm2)
    if level is None:
        if problem.curves and not problem.terms.offset[problem.slopes > 0].any():
            level = _level_without_kinks(problem, point.z)
        else:
            level = _level_from_kinks(problem, point)
    elif type(formulation).level is Regression.level:
        level = _capped_by_constants(level, problem, point.z)
    return max(level, LEAST_LEVEL)


def _capped_by_constants(level: float, problem: Problem, z: Array) -> float:
    """Cap the level at the largest of |values| and the terms' constants, in the units of g.

    The spread of the targets is too large a level for a declaration that scales them down.
    """
    on_values = problem.slopes > 0
    constants = np.abs(problem.terms.offset[on_values]) / problem.slopes[on_values]
    if not constants.any():
        return level
    return float(min(level, max(constants.max(), np.abs(z[: problem.n_values]).max())))


def _level_without_kinks(problem: Problem, z: Array) -> float:
    """The largest of the values and b; at least 1 under a loss of that scale, as the logistic."""
    columns = np.append(problem.model_values, problem.functions[0].intercept)
    level = float(np.abs(z[columns]).max())
    if any(curve.loss and curve.loss.unit == 1 for curve in problem.curves):
        level = max(level, 1.0)
    largest_slack = float(np.abs(z[problem.slacks()]).max(initial=0))
    if level > VANISHED * largest_slack:
        return level
    return largest_slack or 1.0  # w = 0, and b is rounding error.


def _level_from_kinks(problem: Problem, point: Point) -> float:
    """The spread of the rows' kinks or, if that is only rounding, the least binding constant."""
    level = _spread_of_kinks(problem, point.z)
    # At w = 0 the kinks may all be at zero, and their spread is then only rounding error.
    if level < VANISHED * np.abs(problem.terms.offset).max():
        constant = _least_binding_constant(problem, point.multipliers)
        if level < VANISHED * constant:
            return constant
    return level


def _spread_of_kinks(problem: Problem, z: Array) -> float:
    """Half the range of the kinks: the values of g at which the terms on one row become tight.

    For yᵢgᵢ ≥ ρ − ξᵢ the kinks are ±ρ, and the result is ρ. If the kinks all coincide, the result
    is their largest distance from values = 0. If that is negligible too, it is max |values|, or 1.
    """
    largest_value = np.abs(z[: problem.n_values]).max()
    counted = problem.slopes > 0
    slopes = np.where(counted, problem.slopes, np.inf)

    # With values and slacks at zero, residual/slope is the distance to a term's kink. That
    # depends on the scalars, such as ρ and b. `distances` includes b, and `residual` does not.
    scalars = np.where(problem.slacks(), 0.0, z)
    scalars[: problem.n_values] = 0
    distances = np.abs(problem.terms(scalars)) / slopes
    for function in problem.functions:
        scalars[function.intercept] = 0
    residual = problem.terms(scalars) if scalars.any() else problem.terms.offset

    # Leave out a bound such as g ≤ 1e9, which holds at g = 0 with far more room than the distance
    # to any other kink. So large a level would let any error pass.
    slack_at_zero = np.where(problem.lower == 0, -residual / slopes, 0.0)
    far = FAR_KINK * distances.compress(slack_at_zero <= 0).max(initial=0)
    if far:
        counted &= slack_at_zero <= max(far, FAR_KINK * largest_value)

    # If some terms are on a single value, only they count.
    lone, _, signed_slopes, _ = problem.lone_terms.entries(counted[problem.lone_terms.rows])
    if len(lone):
        kinks = residual[lone] / signed_slopes  # Negated, which leaves their range the same.
        spread = float(np.ptp(kinks)) / 2
        if spread > NEGLIGIBLE * np.abs(kinks).max():
            return spread
    furthest = distances[lone if len(lone) else counted].max(initial=0)
    if furthest > NEGLIGIBLE * largest_value:
        return float(furthest)
    return float(largest_value or 1.0)


def _least_binding_constant(problem: Problem, multipliers: Array) -> float:
    """The least |offset| / Σ|coefficients| among the terms with a multiplier; 0 if none has one."""
    constants = np.abs(problem.terms.offset)
    lengths = problem.terms.lengths()
    binding = (multipliers != 0) & (constants > 0) & (lengths > 0)
    if not binding.any():
        return 0.0
    return float((constants[binding] / lengths[binding]).min())
