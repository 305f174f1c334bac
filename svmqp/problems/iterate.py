"""A point of a `Form`, with its gradient kept up to date in float64."""

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.problems.dual import Form
from svmqp.runtime.lazy import cached_property


def violation(g: Array, x: Array, lower: Array, upper: Array) -> Array:
    """How steeply the objective falls as each variable moves within its box."""
    return np.asarray(np.maximum(g * (x > lower), -g * (x < upper)))


class Iterate:
    """For the linear kernel, w is carried beside x and values are taken from it.

    Φᵀc may cancel to few digits, whereas a correction to w is accurate relative to itself.
    """

    def __init__(self, form: Form, x: Array, y: Array, w: Array | None = None) -> None:
        self.form, self.x, self.y, self.w = form, x, y, w
        self.travel = 0.0
        """Σ|Δx| since the values were last computed afresh, which their rounding grows with."""
        self.scope: Array | None = None
        """If a method has estimated it: the variables that are not held firmly on a bound."""
        if w is None and form.gram.features is not None:
            self.refresh()

    @cached_property
    def values(self) -> Array:
        """K·coef at each variable."""
        form = self.form
        if self.w is None:
            return form.product(form.gram.everything, form.coefficients(self.x))
        return np.asarray((form.gram.features @ self.w)[form.point] * form.live)

    def jump(self, x: Array, y: Array) -> None:
        """Go to a point whose values may never be needed."""
        self.x, self.y = x, y
        self.refresh()

    def refresh(self) -> None:
        """Compute the values from x again. A weight stays if rounding explains its difference."""
        self.travel, self.scope = 0.0, None
        vars(self).pop("values", None)
        if (features := self.form.gram.features) is None:
            return
        coef = self.form.coefficients(self.x)
        used = np.flatnonzero(coef)
        rows = features[used]
        w = coef[used] @ rows
        if self.w is not None:
            rounding = 64 * EPS * (np.abs(coef[used]) @ abs(rows))
            w = np.where(np.abs(self.w - w) <= rounding, self.w, w)
        self._set_weights(w)

    def _set_weights(self, w: Array) -> None:
        self.w = w
        vars(self).pop("values", None)

    def move(self, x: Array, dw: Array | None = None) -> None:
        """Go to x. `dw` is the change in w, where the caller knows it better than Φᵀ·Δc."""
        form = self.form
        changed = np.flatnonzero(x != self.x)
        step = (x[changed] - self.x[changed]) * form.live[changed]
        self.travel += float(np.abs(step).sum())
        if self.w is None:
            self.values = self.values + form.product(form.point[changed], step)
        elif dw is not None:
            self._set_weights(self.w + dw)
        elif len(changed):
            assert form.gram.features is not None
            self._set_weights(self.w + step @ form.gram.features[form.point[changed]])
        self.x, self.scope = x, None

    def gradient(self) -> Array:
        """Of the Lagrangian."""
        form = self.form
        return np.asarray(self.values + form.curvature * self.x - form.target + self.y @ form.E)

    def free(self) -> Array:
        return np.asarray((self.form.lower < self.x) & (self.x < self.form.upper))

    def rounding(self, negligible: float) -> Array:
        """The rounding error of each entry of the gradient, or a bound if that is negligible."""
        form, gram = self.form, self.form.gram
        if self.w is None:
            size = gram.rounding(form.coefficients(self.x), negligible)
        else:
            size = gram.rounding(self.w, negligible)
        rest = (
            np.abs(form.target) + form.curvature * np.abs(self.x) + np.abs(self.y) @ np.abs(form.E)
        )
        return np.asarray(size[form.point] * form.live + EPS * rest)


def round_to_bounds(iterate: Iterate) -> None:
    """Put each variable of an interior point on the bound that it is heading for.

    Of a distance to a bound and its multiplier, the relatively smaller is the one going to zero.
    This is only a first guess at the active set, which the finish then corrects.
    """
    form, g = iterate.form, iterate.gradient()
    x = np.clip(iterate.x, form.lower, form.upper)
    bound = np.where(g > 0, form.lower, form.upper)
    reach = np.minimum(np.abs(x).max(initial=0), form.upper - form.lower)
    near = np.abs(x - bound) * (form.level(iterate.y) or 1.0) < np.abs(g) * reach
    iterate.x = np.where(near, bound, x)
    iterate.refresh()
