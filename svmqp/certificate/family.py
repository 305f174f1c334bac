"""The KKT conditions of many problems at once, where each row has one loss of its g = value + b."""

from functools import partial

import numpy as np

from formulations.contract import Array
from svmqp.certificate.tolerances import AT_KINK, MARGIN
from svmqp.kernels.gram import EPS

SAFETY = 100
"""A member passes this far within the tolerance, so that its own report is sure to hold too."""


def residuals(
    starts: Array, terms: Array, lengths: Array, coef: Array, values: Array, b: Array, tol: float
) -> Array:
    """Each member's worst residual; infinite unless it is optimal, with a centred b and no tie.

    Args:
        starts: Member p has the rows starts[p]:starts[p + 1].
        terms: The (kink, lower, upper, curvature) of `RowLosses`, scaled to kinks of ±1.
        lengths: √k(x, x).
        values: K·coef, computed afresh from the kernel.
    """
    (kink, lower, upper, curvature), sizes = terms, np.diff(starts)
    largest, total = (partial(by.reduceat, indices=starts[:-1]) for by in (np.maximum, np.add))
    excess, size = values + b.repeat(sizes) + curvature * coef - kink, np.abs(coef)
    below, above = np.where(coef < upper, -excess, -np.inf), np.where(coef > lower, excess, -np.inf)
    violation = np.maximum(below, above)
    room, unit = np.minimum(coef - lower, upper - coef), largest(size)
    clear = np.where(
        room == 0, violation < -AT_KINK, np.minimum(room, size) > AT_KINK * unit.repeat(sizes)
    )
    imbalance = np.abs(total(coef))
    dual = total(coef * (kink - (curvature * coef + values) / 2))
    gap = total(size * np.maximum(violation, 0)) + np.abs(b) * imbalance
    off_centre = np.abs(largest(below) - largest(above))
    worst = np.max([largest(violation), imbalance / unit, gap / np.abs(dual), off_centre], axis=0)
    floor, tol = MARGIN * EPS * largest(lengths) * total(lengths * size), min(tol, AT_KINK)
    return np.where((worst <= tol / SAFETY) & (floor <= tol) & ~largest(~clear), worst, np.inf)
