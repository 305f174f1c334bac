"""The KKT conditions of many `SmallDuals` at once, in compiled code that no solver shares.

With the gradient Gⱼ = (Qx)ⱼ + curvatureⱼ·xⱼ − targetⱼ + (Eᵀy)ⱼ, they are

    lower ≤ x ≤ upper,     Ex = e,     Gⱼ ≥ 0 if xⱼ < upperⱼ,     Gⱼ ≤ 0 if xⱼ > lowerⱼ.

The duality gap and the rounding error of Qx are held to the tolerance too.
"""

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.certificate.tolerances import AT_KINK, CANCELLING_SUM, MARGIN
from svmqp.kernels.gram import EPS
from svmqp.problems.general_form.affine import scatter
from svmqp.problems.small_duals import (
    CURVATURE,
    EQUALITIES,
    IN_KERNEL,
    LOWER,
    TARGET,
    UPPER,
    Optima,
    SmallDuals,
)
from svmqp.problems.tolerances import SAME
from svmqp.runtime.compiling import compiled_in_place, subroutine

SAFETY = 100
"""A member passes this far within the tolerance, so that its own report is sure to hold too."""


def residuals(
    duals: SmallDuals, optima: Optima, lengths: Array, tol: float
) -> tuple[Array, Array, Array]:
    """Check each member's point. `lengths` has √k(x, x) for each variable's point.

    Violations are relative to `optima.level`, or to the spread of the kinks if that is less.

    Returns three arrays, with an entry for each member:
        Its worst scale-free residual, which is infinite unless the member is optimal.
        Whether it is clear of ties: no variable is both at its kink and on a bound, none is all but
            zero, and a y that is a single number is in the middle of its range.
        A bound on how far rounding and the violations may have moved g.
    """
    figures = np.empty((3, len(duals.e)))
    point = optima.x, optima.values, optima.y, optima.level
    room = np.empty(len(optima.x))
    _residuals(tuple(duals), point, lengths, min(tol, AT_KINK), room, figures)
    worst, clear, error = figures
    worst[optima.steps < 0] = np.inf
    return worst, clear > 0, error


def residuals_on_features(
    duals: SmallDuals, optima: Optima, features: Matrix, tol: float
) -> tuple[Array, Array, Array]:
    """As `residuals`, for a batch of one member that has a w of its own.

    The values are then Φw, and w must equal Φᵀcoef to within the rounding of that sum.
    """
    assert optima.w is not None
    (w,) = optima.w
    in_kernel = duals.terms[IN_KERNEL]
    values = (features @ w)[duals.points] * in_kernel
    no_rounding = np.zeros(len(values))
    worst, clear, error = residuals(duals, optima._replace(values=values), no_rounding, tol)

    magnitudes = abs(features)
    coef = scatter(duals.points, optima.x * in_kernel, features.shape[0])
    is_sum = np.abs(w - coef @ features) <= CANCELLING_SUM * (np.abs(coef) @ magnitudes)
    rounding = MARGIN * EPS * (magnitudes @ np.abs(w)).max()
    if not (is_sum.all() and rounding <= min(tol, AT_KINK) / SAFETY * optima.level[0]):
        worst[0] = np.inf
    return worst, clear, np.maximum(error, 4 * rounding)


@compiled_in_place
def _residuals(
    duals: tuple[Array, ...],
    point: tuple[Array, Array, Array, Array],
    lengths: Array,
    tol: float,
    kinks: Array,
    figures: Array,
) -> None:
    """The loop of `residuals`, which writes the results to the rows of `figures`."""
    starts, _, terms, e = duals
    x, values, y, levels = point
    for p in range(len(e)):
        first = np.uint64(starts[p])
        end = np.uint64(starts[p + 1])
        level = min(levels[p], _find_kinks(terms, y[p], first, end, kinks))

        violation = -np.inf
        tie = -np.inf  # The largest violation among the variables on a bound.
        nearest = np.inf  # The least distance of any other variable from a bound or from zero.
        below = above = -np.inf  # How far the first y is under, and over, what it may be.
        least_room = largest = objective = gap = longest = mass = 0.0
        for j in range(first, end):
            size = abs(x[j])
            gradient = values[j] + terms[CURVATURE, j] * x[j] - kinks[j]
            short = -gradient if x[j] < terms[UPPER, j] else -np.inf
            over = gradient if x[j] > terms[LOWER, j] else -np.inf
            own_violation = max(short, over)
            violation = max(violation, own_violation)
            if e.shape[1] == 1 and terms[EQUALITIES, j] != 0:
                slope = terms[EQUALITIES, j]
                below = max(below, (short if slope > 0 else over) / abs(slope))
                above = max(above, (over if slope > 0 else short) / abs(slope))

            room = min(x[j] - terms[LOWER, j], terms[UPPER, j] - x[j])
            least_room = min(least_room, room)
            tie = max(tie, own_violation if room == 0 else -np.inf)
            nearest = min(nearest, np.inf if room == 0 else min(room, size))

            largest = max(largest, size)
            objective += x[j] * (kinks[j] - (terms[CURVATURE, j] * x[j] + values[j]) / 2)
            gap += size * max(own_violation, 0.0)
            longest = max(longest, lengths[j])
            mass += lengths[j] * size * terms[IN_KERNEL, j]

        imbalance = 0.0
        for r in range(e.shape[1]):
            total, slope = _equality(terms[EQUALITIES + r], x, first, end)
            imbalance = max(imbalance, abs(total - e[p, r]) / (slope * largest))
            gap += abs(y[p, r] * (total - e[p, r]))
            objective += y[p, r] * e[p, r]

        gap /= max(largest * level, abs(objective))
        rounding = MARGIN * EPS * longest * mass
        residual = max(max(violation / level, imbalance), gap)
        # A NaN anywhere reaches `objective`, and then fails the last comparison.
        optimal = least_room == 0 and residual <= tol / SAFETY and rounding <= tol * level
        figures[0, p] = residual if optimal and abs(objective) < np.inf else np.inf
        centred = e.shape[1] != 1 or abs(below - above) <= tol / SAFETY * level
        figures[1, p] = centred and tie < -AT_KINK * level and nearest > AT_KINK * largest
        figures[2, p] = 4 * max(max(violation, rounding), SAME * level)


@subroutine
def _find_kinks(terms: Array, y: Array, first: np.uint64, end: np.uint64, kinks: Array) -> float:
    """Write target − Eᵀy, the value at which each term has its kink, and return the kinks' spread.

    That is half their range or, if they coincide, their distance from zero.
    """
    for j in range(first, end):
        kinks[j] = terms[TARGET, j]
    for r in range(len(y)):
        for j in range(first, end):
            kinks[j] -= terms[EQUALITIES + r, j] * y[r]
    low = np.inf
    high = -np.inf
    for j in range(first, end):
        low = min(low, kinks[j] if terms[IN_KERNEL, j] else np.inf)
        high = max(high, kinks[j] if terms[IN_KERNEL, j] else -np.inf)
    return (high - low) / 2 if high > low else abs(high)


@subroutine
def _equality(row: Array, x: Array, first: np.uint64, end: np.uint64) -> tuple[float, float]:
    """One member's product of a row of E with x, and its largest entry there, or 1 for none."""
    total = largest = 0.0
    for j in range(first, end):
        total += row[j] * x[j]
        largest = max(largest, abs(row[j]))
    return total, largest if largest > 0 else 1.0
