"""A point of a `Dual`, with its gradient kept up to date in float64."""

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.problems.dual import Dual

FLOAT32_EPS = float(np.finfo(np.float32).eps)
SUMMING_ERROR = 64 * EPS
"""Of Σcᵢxᵢ, relative to the sizes of its terms."""


def violation(g: Array, x: Array, lower: Array, upper: Array) -> Array:
    """How steeply the objective falls as each variable moves within its box."""
    return np.asarray(np.maximum(g * (x > lower), -g * (x < upper)))


class Iterate:
    """For the linear kernel, w is carried beside x and values are taken from it.

    Φᵀc may cancel to few digits, whereas a correction to w is accurate relative to itself.
    """

    def __init__(self, dual: Dual, x: Array, y: Array, w: Array | None = None) -> None:
        self.dual, self.x, self.y, self.w = dual, x, y, w
        self.known_values: Array | None = None
        self.travel = 0.0
        """Σ|Δc| since the values were last computed afresh, which their rounding grows with."""
        self.undecided: Array | None = None
        """If a method has estimated it: the variables that are not held firmly on a bound."""
        if w is None and dual.gram.features is not None:
            self.refresh()

    @property
    def values(self) -> Array:
        """MᵀKc."""
        if self.known_values is None:
            dual = self.dual
            if self.w is None:
                self.known_values = dual.values(dual.coefficients(self.x))
            else:
                self.known_values = dual.M.adjoint((dual.gram.features @ self.w).take)
        return self.known_values

    def jump(self, x: Array, y: Array) -> None:
        """Go to a point whose values may never be needed."""
        self.x, self.y = x, y
        self.refresh()

    def refresh(self) -> None:
        """Compute the values from x again. A weight stays if rounding explains its difference."""
        self.travel, self.undecided, self.known_values = 0.0, None, None
        if (features := self.dual.gram.features) is None:
            return
        coef = self.dual.coefficients(self.x)
        used = np.flatnonzero(coef)
        rows = features[used]
        w = coef[used] @ rows
        if self.w is not None:
            rounding = SUMMING_ERROR * (np.abs(coef[used]) @ abs(rows))
            w = np.where(np.abs(self.w - w) <= rounding, self.w, w)
        self.w = w

    def move(self, x: Array, dw: Array | None = None, negligible: float = 0.0) -> None:
        """Go to x. `dw` is the change in w, where the caller knows it better than Φᵀ·Δc. A step so
        short that float32 would add a `negligible` error to the values is taken in that."""
        dual, change = self.dual, self.dual.M @ (x - self.x)
        travel = float(np.abs(change).sum())
        if self.w is None:
            error = FLOAT32_EPS * np.linalg.norm(change) * dual.typical_diagonal
            dtype = np.float32 if error < negligible else np.float64
            self.known_values = self.values + dual.values(change, dtype)
            travel *= np.finfo(dtype).eps / EPS
        else:
            if dw is None:
                assert dual.gram.features is not None
                dw = change[change != 0] @ dual.gram.features[np.flatnonzero(change)]
            self.w, self.known_values = self.w + dw, None
        self.x, self.undecided, self.travel = x, None, self.travel + float(travel)

    def meet_simplices(self) -> None:
        """Slacks move first, which leaves w as it is."""
        if simplices := (dual := self.dual).simplices:
            x, order = self.x.copy(), np.argsort(dual.M.in_kernel, kind="stable")
            residual = dual.E @ x - dual.e
            residual[np.abs(residual) <= SUMMING_ERROR * (abs(dual.E) @ np.abs(x))] = 0
            if residual[simplices.rows].any():
                simplices.fill(residual, x, dual.lower, dual.upper, order)
                self.move(x)

    def gradient(self) -> Array:
        """Of the Lagrangian."""
        dual = self.dual
        return np.asarray(self.values + dual.curvature * self.x - dual.target + self.y @ dual.E)

    def violations(self) -> Array:
        return violation(self.gradient(), self.x, self.dual.lower, self.dual.upper)

    def free(self) -> Array:
        return self.dual.free(self.x)

    def rounding(self, negligible: float) -> Array:
        """The rounding error of each entry of the gradient, or a bound if that is negligible."""
        dual = self.dual
        size = dual.gram.rounding(
            dual.coefficients(self.x) if self.w is None else self.w, negligible
        )
        rest = np.abs(dual.target) + dual.curvature * np.abs(self.x) + np.abs(self.y) @ abs(dual.E)
        return np.asarray(dual.M.sizes(size) + EPS * rest)

    def clip(self) -> None:
        self.jump(np.clip(self.x, self.dual.lower, self.dual.upper), self.y)
