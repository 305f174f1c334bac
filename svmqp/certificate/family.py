"""The KKT conditions of many problems at once, where each row has one loss of its g = value + b."""

import numpy as np

from formulations.contract import Array
from svmqp.certificate.tolerances import AT_KINK, MARGIN
from svmqp.kernels.gram import EPS
from svmqp.runtime.compiling import compiled_in_place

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
    worst = np.empty(len(b))
    _residuals(starts, terms, lengths, coef, values, b, min(tol, AT_KINK), worst)
    return worst


@compiled_in_place
def _residuals(
    starts: Array,
    terms: Array,
    lengths: Array,
    coef: Array,
    values: Array,
    b: Array,
    tol: float,
    worst: Array,
) -> None:
    for p in range(len(b)):
        below = above = tie = -np.inf
        unit = imbalance = dual = gap = longest = mass = 0.0
        nearest = np.inf
        for i in range(np.uint64(starts[p]), np.uint64(starts[p + 1])):
            kink, lower, upper, curvature, c = (
                terms[0, i],
                terms[1, i],
                terms[2, i],
                terms[3, i],
                coef[i],
            )
            excess, size = values[i] + b[p] + curvature * c - kink, abs(c)
            short, over = -excess if c < upper else -np.inf, excess if c > lower else -np.inf
            violation, room = max(short, over), min(c - lower, upper - c)
            below, above = max(below, short), max(above, over)
            tie = max(tie, violation if room == 0 else -np.inf)
            nearest = min(nearest, np.inf if room == 0 else min(room, size))
            unit, imbalance, longest = max(unit, size), imbalance + c, max(longest, lengths[i])
            dual += c * (kink - (curvature * c + values[i]) / 2)
            gap, mass = gap + size * max(violation, 0.0), mass + lengths[i] * size
        gap = (gap + abs(b[p] * imbalance)) / abs(dual)  # Any NaN ends up here.
        found = max(max(max(below, above), abs(below - above)), max(abs(imbalance) / unit, gap))
        clear = tie < -AT_KINK and nearest > AT_KINK * unit and MARGIN * EPS * longest * mass <= tol
        worst[p] = found if clear and found <= tol / SAFETY and gap <= tol else np.inf
