"""Certificates that a dual has no optimum.

The proximal method's steps then tend to a ray: those of x if the dual is unbounded, and those of y
if it is infeasible (Hermans, Themelis and Patrinos, 2022). Each ray is checked before it is used.
"""

import numpy as np

from formulations.contract import Array
from svmqp.problems.dual_form.dual import Dual
from svmqp.solvers.newton.spaces import Space

RAY_SHARE = 1e-9
"""Smaller entries of a point that runs off to infinity are no part of its ray."""


class Unbounded(Exception):
    """The dual improves without limit along `ray`, as far as float64 can tell."""

    def __init__(self, ray: Array) -> None:
        self.ray = ray


class Infeasible(Exception):
    """No x in the box meets the equalities. `ray` is a y with yᵀ(Ex − e) > 0 for all of them."""

    def __init__(self, ray: Array) -> None:
        self.ray = ray


def require_bounded(space: Space, x: Array) -> None:
    """Raise `Unbounded` if the part of x that has no bound is a ray.

    A ray lowers the objective, and leaves w and Ex as they are.
    """
    dual = space.dual
    endless = np.isinf(np.where(x > 0, dual.upper, dual.lower)) & (dual.curvature == 0)
    if dual.losses:
        endless &= ~dual.losses.smooth
    size = np.abs(x).max(where=endless, initial=0)
    if not size > 0:
        return
    ray = x * (endless & (np.abs(x) > RAY_SHARE * size))
    unit = ray / size
    improves = dual.target @ unit > RAY_SHARE * (np.abs(dual.target) @ np.abs(unit))
    dropped = 10 * RAY_SHARE * np.abs(unit).sum()
    keeps_equalities = (np.abs(dual.E @ unit) <= dropped * dual.equation_sizes).all()
    if improves and keeps_equalities and space.cancels(unit):
        raise Unbounded(ray)


def opposing(dual: Dual, y: Array) -> Array:
    """Eᵀy, without the entries that are negligible beside the ray y."""
    slope = y @ dual.E
    size = np.abs(y * dual.equation_sizes).max(initial=0)
    return np.where(np.abs(slope) > RAY_SHARE * size, slope, 0.0)


def require_feasible(dual: Dual, y: Array, x: Array) -> None:
    """Raise `Infeasible` if yᵀ(Ex − e) is positive on the whole box (Farkas's lemma).

    It must be so by more than the negligible entries of Eᵀy could make up at the size of x.
    """
    if dual.simplices:  # The caller may have left out their variables, and so their multipliers.
        y = y.copy()
        dual.simplices.balance(y @ dual.E, y, x, dual.lower, dual.upper)
    slope = opposing(dual, y)
    moving = slope != 0
    least = slope[moving] * np.where(slope > 0, dual.lower, dual.upper)[moving]
    dropped = np.abs(y * dual.equation_sizes).max(initial=0) * np.abs(x).sum()
    size = np.abs(least).sum() + np.abs(y) @ np.abs(dual.e) + dropped
    if least.sum() - y @ dual.e > 2 * RAY_SHARE * size:
        raise Infeasible(y)
