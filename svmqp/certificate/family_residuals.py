"""The KKT conditions of many problems at once, where each row has one loss of its g = value + b.

With excessᵢ = gᵢ + curvatureᵢ·cᵢ − kinkᵢ, they are

    Σc = 0,     excessᵢ ≥ 0 if cᵢ < upperᵢ,     excessᵢ ≤ 0 if cᵢ > lowerᵢ.
"""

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
    _residuals(starts, terms, lengths, (coef, values, b), min(tol, AT_KINK), worst)
    return worst


@compiled_in_place
def _residuals(
    starts: Array,
    terms: Array,
    lengths: Array,
    point: tuple[Array, Array, Array],
    tol: float,
    worst: Array,
) -> None:
    coef, values, b = point
    for p in range(len(b)):
        below = above = -np.inf  # How far b is under the least, and over the most, that it may be.
        tie = -np.inf  # The largest violation among the coefs on a bound.
        nearest = np.inf  # The least distance of any other coef from a bound or from zero.
        largest = imbalance = objective = gap = longest = mass = 0.0
        for i in range(np.uint64(starts[p]), np.uint64(starts[p + 1])):
            kink = terms[0, i]
            lower = terms[1, i]
            upper = terms[2, i]
            curvature = terms[3, i]
            c = coef[i]
            size = abs(c)

            excess = values[i] + b[p] + curvature * c - kink
            short = -excess if c < upper else -np.inf
            over = excess if c > lower else -np.inf
            violation = max(short, over)
            below = max(below, short)
            above = max(above, over)

            room = min(c - lower, upper - c)
            tie = max(tie, violation if room == 0 else -np.inf)
            nearest = min(nearest, np.inf if room == 0 else min(room, size))

            largest = max(largest, size)
            imbalance += c
            objective += c * (kink - (curvature * c + values[i]) / 2)
            gap += size * max(violation, 0.0)
            longest = max(longest, lengths[i])
            mass += lengths[i] * size

        gap = (gap + abs(b[p] * imbalance)) / abs(objective)  # Any NaN ends up here.
        off_centre = abs(below - above)
        residual = max(max(below, above), off_centre)
        residual = max(residual, max(abs(imbalance) / largest, gap))
        untied = tie < -AT_KINK and nearest > AT_KINK * largest
        rounding = MARGIN * EPS * longest * mass
        optimal = residual <= tol / SAFETY and gap <= tol and rounding <= tol
        worst[p] = residual if optimal and untied else np.inf
