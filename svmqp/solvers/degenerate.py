"""Points at which so many rows tie that the finish needs help."""

import numpy as np

from svmqp.problems.coefficient_map import Selection
from svmqp.problems.dual import FEW_EQUALITIES, Dual
from svmqp.problems.iterate import Iterate
from svmqp.problems.tolerances import CANCELLED
from svmqp.solvers.descent import tuning
from svmqp.solvers.newton.optimality import Optimality


def zero_optimum(dual: Dual) -> Iterate | None:
    """The optimum, if the free variables alone put every row on its kink, as b does for a constant
    target. Every row then ties, and any method would leave rounding noise as support."""
    inside, outside = dual.M.in_kernel, ~dual.M.in_kernel
    if len(dual.e) > FEW_EQUALITIES or not inside.any():
        return None
    # The flat variables fix y, y fixes the curved ones, and the flat ones cancel what is left.
    flat = inside & (dual.curvature == 0)
    flat, x = flat if flat.any() else inside, 0.0 - dual.M.adjoint(dual.m.take)
    E, target = dual.E * flat, (dual.target - dual.curvature * x) * flat
    y = np.linalg.lstsq(E @ E.T, E @ target)[0]
    if np.abs(target - y @ E).max() > tuning.STEP_ERROR * np.abs(dual.target).max():
        return None
    y += np.linalg.lstsq(E @ E.T, E @ (target - y @ E))[0]
    x = np.divide(dual.target - y @ dual.E, dual.curvature, out=0 * x, where=inside & ~flat)
    x = x - flat * dual.M.adjoint(dual.coefficients(x).take) + 0.0
    x[outside] = np.linalg.lstsq(dual.E[:, outside], dual.e - dual.E @ x)[0]
    left = np.abs(dual.coefficients(x)) > CANCELLED * np.abs(dual.m)
    if left.any() or (x != np.clip(x, dual.lower, dual.upper)).any():
        return None
    iterate = Iterate(dual, x, y)
    return (
        iterate if Optimality(iterate, tuning.STEP_ERROR * dual.size, False).excess <= 1 else None
    )


def collapsed(iterate: Iterate) -> bool:
    """Whether w, which alone sets the level, seems to be 0. The finish would take a step for each
    row to find that out."""
    dual = iterate.dual
    if dual.size < tuning.SMALL or dual.target.any():
        return False
    return bool(dual.level(iterate.y) < tuning.COLLAPSED_LEVEL * dual.diagonal @ np.abs(iterate.x))


def cancels(iterate: Iterate) -> bool:
    """Whether a row's multipliers offset each other, as α and α* may in a tube of no width."""
    dual, x = iterate.dual, iterate.x
    if not isinstance(dual.M, Selection) or np.count_nonzero(dual.M.in_kernel) <= len(dual.m):
        return False
    tight = iterate.free() | (np.abs(iterate.gradient()) <= tuning.ROUGH * dual.level(iterate.y))
    # Two in different equalities, such as those of two thresholds, cannot give way together.
    pattern = np.cos(np.arange(len(dual.e))) @ (dual.E != 0)
    keys, tight = dual.M.point + 1j * pattern, tight & dual.M.in_kernel
    return bool(np.isin(keys[tight & (x > 0)], keys[tight & (x < 0)]).any())
