"""Points at which so many rows tie that the finish needs help."""

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.problems.dual_form.coefficient_map import SelectionMap
from svmqp.problems.dual_form.dual import FEW_EQUALITIES, Dual
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.tolerances import CANCELLED, SAME
from svmqp.solvers.descent.accuracy import ROUGH
from svmqp.solvers.newton.optimality import Optimality

COLLAPSED_LEVEL = 1e-14
"""A level under this share of diag(K)·|x| is the rounding of w = 0."""
QUICK_TO_FINISH = 100
"""With fewer variables, the finish can tell w = 0 in little time, and is the better judge."""


def zero_optimum(dual: Dual) -> Iterate | None:
    """The optimum, if it has w = 0 with every row on its kink, as for a constant target.

    Every row then ties, and any method would leave rounding noise as support.
    """
    in_kernel = dual.M.in_kernel
    if len(dual.e) > FEW_EQUALITIES or not in_kernel.any():
        return None
    # The flat variables fix y, y fixes the curved ones, and the flat ones cancel what is left.
    flat = in_kernel & (dual.curvature == 0)
    if not flat.any():
        flat = in_kernel
    y = _tying_multipliers(dual, flat)
    if y is None:
        return None
    x = np.zeros(dual.size)
    np.divide(dual.target - y @ dual.E, dual.curvature, out=x, where=in_kernel & ~flat)
    x -= flat * dual.M.adjoint(dual.coefficients(x).take)
    x += 0.0  # Turns −0 into 0.
    x[~in_kernel] = np.linalg.lstsq(dual.E[:, ~in_kernel], dual.e - dual.E @ x)[0]

    uncancelled = np.abs(dual.coefficients(x)) > CANCELLED * np.abs(dual.m)
    if uncancelled.any() or (x != np.clip(x, dual.lower, dual.upper)).any():
        return None
    iterate = Iterate(dual, x, y)
    optimality = Optimality(iterate, SAME * dual.size, False)
    return iterate if optimality.excess <= 1 else None


def _tying_multipliers(dual: Dual, flat: Array) -> Array | None:
    """The y that gives each `flat` variable a zero gradient at w = 0, if there is one."""
    x = -dual.M.adjoint(dual.m.take)
    E = dual.E * flat
    target = (dual.target - dual.curvature * x) * flat
    normal_matrix = E @ E.T
    y = np.linalg.lstsq(normal_matrix, E @ target)[0]
    residual = target - y @ E
    if np.abs(residual).max() > SAME * np.abs(dual.target).max():
        return None
    return np.asarray(y + np.linalg.lstsq(normal_matrix, E @ residual)[0])


def collapsed(iterate: Iterate) -> bool:
    """Whether w seems to be 0, in a large problem with no targets, where w alone sets the level."""
    dual = iterate.dual
    if dual.size < QUICK_TO_FINISH or dual.target.any():
        return False
    # Where rows of zeros carry all of x, w is made of the others' rounding.
    sizes = np.abs(iterate.x) + EPS * np.abs(iterate.x).max()
    return bool(dual.level(iterate.y) < COLLAPSED_LEVEL * dual.diagonal @ sizes)


def cancels(iterate: Iterate) -> bool:
    """Whether a row's multipliers offset each other, as α and α* may in a tube of no width."""
    dual, x = iterate.dual, iterate.x
    if not isinstance(dual.M, SelectionMap) or np.count_nonzero(dual.M.in_kernel) <= len(dual.m):
        return False
    tight = iterate.free() | (np.abs(iterate.gradient()) <= ROUGH * dual.level(iterate.y))
    tight &= dual.M.in_kernel
    # Two in different equalities, such as those of two thresholds, cannot give way together. So a
    # variable's key is its point, with a hash of its equalities as the imaginary part.
    equalities_hash = np.cos(np.arange(len(dual.e))) @ (dual.E != 0)
    keys = dual.M.point + 1j * equalities_hash
    return bool(np.isin(keys[tight & (x > 0)], keys[tight & (x < 0)]).any())
