"""Mehrotra's interior-point method for a linear kernel with far more rows than features.

Each step solves the normal equations in (w, y), so it costs n·d² whatever C is.
"""

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.problems.dual import Dual
from svmqp.problems.iterate import Iterate
from svmqp.problems.tolerances import TINY
from svmqp.runtime.clock import Clock
from svmqp.runtime.compiling import compiled
from svmqp.solvers import tuning
from svmqp.solvers.native.feasible_start import cold_start
from svmqp.solvers.native.normal_equations import EliminatingSimplices, NormalEquations


@compiled
def _linearise(state: Array, sides: Array, curvature: Array, least: float, weight: Array) -> float:
    """Set each variable's weight in the normal equations; returns Σ slack × multiplier."""
    below, above, z_below, z_above = state[0], state[1], state[2], state[3]
    has_lower, has_upper, gap = sides[0], sides[1], 0.0
    for j in range(len(weight)):
        weight[j] = 1 / (curvature[j] + z_below[j] / below[j] + z_above[j] / above[j] + least)
        gap += z_below[j] * below[j] * has_lower[j] + z_above[j] * above[j] * has_upper[j]
    return gap


@compiled
def _direction(state: Array, sides: Array, aims: Array, dx: Array, out: Array) -> float:
    """The change in slacks and multipliers that goes with dx; returns the longest step."""
    steepest = tuning.LEAST_STEP
    for side in range(2):
        slack, z, present, aim = state[side], state[2 + side], sides[side], aims[side]
        d_slack, d_z, sign = out[side], out[2 + side], 1.0 - 2 * side
        for j in range(len(dx)):
            d_slack[j] = sign * dx[j] * present[j]
            d_z[j] = (aim[j] - z[j] * d_slack[j]) / slack[j] - z[j]
        for j in range(len(dx)):
            if -d_slack[j] > steepest * slack[j]:
                steepest = -d_slack[j] / slack[j]
            if -d_z[j] > steepest * z[j]:
                steepest = -d_z[j] / z[j]
    return 1 / steepest


def interior_point(dual: Dual, clock: Clock) -> Iterate:
    """Stops early at the clock's limits."""
    equations = (EliminatingSimplices if dual.simplices else NormalEquations)(dual)
    d = equations.d
    sides = np.isfinite([dual.lower, dual.upper]) & (dual.lower < dual.upper)
    pinned = dual.lower == dual.upper
    level = dual.level(np.zeros(len(dual.e))) or 1.0
    width = np.where(sides.all(axis=0), dual.upper - dual.lower, 2 * level / dual.typical_diagonal)
    if simplices := dual.simplices:  # Equal shares of each.
        shares = np.abs(dual.e) / (abs(dual.E) @ np.ones(dual.size) + TINY)
        own = shares[simplices.row] * ((simplices.row >= 0) & ~sides.all(axis=0))
        width = np.where(own > 0, 2 * own, width)
    x = np.where(sides[0], dual.lower + width / 2, np.where(sides[1], dual.upper - width / 2, 0.0))
    x = np.where(pinned, dual.lower, x)
    # Rows: the slacks to the lower and upper bounds, then their multipliers. A missing bound has
    # slack 1 and multiplier 0 throughout.
    state = np.vstack([np.where(sides, width / 2, 1.0), sides * level])
    sides, count = sides.astype(np.float64), max(int(sides.sum()), 1)
    u = np.zeros(equations.width)
    weight, change, aims = np.empty(dual.size), np.empty_like(state), np.zeros_like(sides)
    shortfall, g = 1.0, dual.curvature * x - dual.target
    imbalance = equations.imbalance(x, u)

    with np.errstate(all="ignore"):
        for taken in range(1, tuning.INTERIOR_STEPS):
            size = float(np.abs(x).max())
            gap = _linearise(
                state, sides, dual.curvature, tuning.REGULARISATION * level / (size or 1.0), weight
            )
            weight[pinned] = 0
            scale = (dual.level(u[d:]) or level) * float(np.abs(x).sum())
            closed = (
                gap <= tuning.INTERIOR_GAP * scale and shortfall < tuning.INTERIOR_INFEASIBILITY
            )
            if closed or gap < EPS**2 * level * size > 0:
                break
            if not equations.factorise(weight):
                break

            aims.fill(0)
            for corrector in (False, True):
                force = aims[0] / state[0] - aims[1] / state[1] - g if corrector else -g
                du = equations.solve(imbalance + equations.adjoint(weight * force))
                dg = equations.times(du)
                dx = weight * (force - dg)
                step = min(tuning.TO_BOUNDARY * _direction(state, sides, aims, dx, change), 1.0)
                if not corrector:
                    np.multiply(change[:2], change[2:], out=aims)
                    predicted = (1 - step) * gap + step**2 * float(aims.sum())
                    centring = min(max(predicted, 0) / (gap or 1.0), 1.0) ** 3 * gap / count
                    np.subtract(centring * sides, aims, out=aims)
            if not (np.isfinite(du).all() and step > tuning.LEAST_STEP):
                break
            x, u = x + step * dx, u + step * du
            change *= step
            state += change
            shortfall *= 1 - step
            # Both residuals are linear in the step, but rounding adds up and matters at the end.
            if taken % 8 and gap > tuning.INTERIOR_REFRESH * scale:
                g, imbalance = g + step * (dg + dual.curvature * dx), imbalance * (1 - step)
            else:
                g = equations.times(u) + dual.curvature * x - dual.target
                imbalance = equations.imbalance(x, u)
            if clock.expired_after(1):
                break
    endless = np.isinf(np.where(x > 0, dual.upper, dual.lower)) & (dual.curvature == 0)
    if (
        endless.any()
        and not clock.expired
        and not max(gap / (scale or 1.0), shortfall) < tuning.INTERIOR_FAILURE
    ):
        # Probably there is no optimum. From zero, the finish finds the few rows that show why.
        return cold_start(dual)
    return Iterate(dual, x, u[d:], u[:d])


def round_to_bounds(iterate: Iterate) -> None:
    """Put each variable of an interior point on the bound that it is heading for.

    Of a distance to a bound and its multiplier, the relatively smaller is the one going to zero.
    This is only a first guess at the active set, which the finish then corrects.
    """
    dual, g = iterate.dual, iterate.gradient()
    x = np.clip(iterate.x, dual.lower, dual.upper)
    bound = np.where(g > 0, dual.lower, dual.upper)
    reach = np.minimum(np.abs(x).max(initial=0), dual.upper - dual.lower)
    near = np.abs(x - bound) * (dual.level(iterate.y) or 1.0) < np.abs(g) * reach
    iterate.jump(np.where(near, bound, x), iterate.y)
