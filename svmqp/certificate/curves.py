"""The conditions on the terms inside a smooth loss or a norm: λ ∈ μ·∂h(u)."""

from typing import TYPE_CHECKING

import numpy as np

from formulations.contract import Array
from svmqp.problems.affine import scatter_max
from svmqp.problems.curves import Curve
from svmqp.problems.problem import Problem
from svmqp.problems.tolerances import TINY

if TYPE_CHECKING:
    from svmqp.certificate.conditions import Units


def _slopes(multipliers: Array, weight: Array, limits: tuple[float, float]) -> Array:
    slopes = np.divide(multipliers, weight, out=0 * weight, where=weight > 0)
    return np.asarray(np.clip(slopes, *limits))


@np.errstate(all="ignore")
def conjugates(problem: Problem, multipliers: Array) -> Array:
    """μ·h*(λ/μ) for each term. Whether λ is in its domain is a condition of its own."""
    found, weights = np.zeros(len(multipliers)), problem.weights(multipliers)
    for loss, terms, columns in problem.curves:
        if loss:
            slopes = _slopes(multipliers[terms], weight := weights[columns], loss.slopes)
            found[terms] = np.where(weight > 0, weight * loss.conjugate(slopes), 0.0)
    return found


@np.errstate(all="ignore")
def curve_residuals(
    problem: Problem,
    curve: Curve,
    residual: Array,
    multipliers: Array,
    rounding: Array,
    units: "Units",
) -> tuple[Array, Array, Array, Array]:
    """Primal and dual feasibility, complementary slackness, and their floor, for each term.

    The third is the distance to the graph of μ·∂h, along u or along λ, whichever is less.
    """
    loss, terms, columns = curve
    weight = np.maximum(problem.weights(multipliers)[columns], 0)
    u, own, rounding = residual[terms], multipliers[terms], rounding[terms]
    unit, force = units.residual[terms], units.multiplier[terms]
    missed = np.abs(own - weight * curve.slope(u))
    if not loss:
        unit = scatter_max(columns, unit, problem.width)[columns]
        force = np.maximum(weight, 1 / scatter_max(columns, 1 / force, problem.width)[columns])
        outside = (curve.lengths(own) - weight) / force
        slack = np.minimum(curve.lengths(u) / unit, curve.lengths(missed) / force)
        return 0 * u, outside, slack, curve.lengths(rounding) / unit
    unit = np.minimum(unit, np.where(loss.steep < 0, np.abs(u) + TINY, loss.unit))
    infeasible = np.where(loss.steep < 0, (u <= 0) * (1 - u / units.residual[terms]), 0.0)
    least, most = (np.where(np.isinf(end), end, weight * end) for end in loss.slopes)
    outside = np.maximum(least - own, own - most) / force
    apart = np.abs(u - loss.argument(_slopes(own, weight, loss.slopes))) / unit
    slack = np.fmin(missed / force, np.where(weight > 0, apart, np.inf))
    floor = rounding * np.fmin(1 / unit, weight * loss.derivatives(u)[1] / force)
    return infeasible, outside, slack, floor
