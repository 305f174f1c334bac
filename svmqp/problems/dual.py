"""The one form that the native methods and the finish work on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.kernels.gram import Gram
from svmqp.problems.affine import scatter
from svmqp.runtime.lazy import cached_property

FEW_EQUALITIES = 16
"""Up to here, descent methods can treat the equalities as a correction to a box."""


@dataclass(frozen=True)
class Form:
    """min ½cᵀKc + ½Σ curvature·x² − targetᵀx  subject to  Ex = e,  lower ≤ x ≤ upper.

    Variable j adds xⱼ to the coefficient c[point[j]], or to none if it is not `live`, and c starts
    from `base`. So x is in the units of coef, the Hessian is K itself, and the gradient is in the
    units of g. The multipliers y of the equalities are the primal's scalars, such as b and ρ.
    """

    gram: Gram
    point: Array
    live: Array
    """1.0 or 0.0."""
    target: Array
    curvature: Array
    lower: Array
    upper: Array
    E: Array
    e: Array
    base: Array

    @property
    def size(self) -> int:
        return len(self.point)

    @cached_property
    def diag(self) -> Array:
        return np.asarray(self.live * np.abs(self.gram.diag[self.point]) + self.curvature)

    @cached_property
    def typical_curvature(self) -> float:
        """A typical entry of the Hessian's diagonal."""
        positive = np.sort(self.diag[self.diag > 0])
        return float(positive[len(positive) // 2]) if len(positive) else 1.0

    @cached_property
    def equation_sizes(self) -> Array:
        """The largest coefficient of each equality."""
        largest = np.abs(self.E).max(axis=1, initial=0)
        return np.where(largest > 0, largest, 1.0)

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        """Mean and covariance of (target, −E) over live variables; of target alone if it varies."""
        rows = self.live > 0 if self.live.any() else slice(None)
        table = self.target[None, rows]
        if table.std() <= 1e-12 * abs(table[0, 0]):
            table = np.vstack([table, -self.E[:, rows]])
        mean = table.mean(axis=1)
        table = table - mean[:, None]
        return mean, table @ table.T / table.shape[1]

    def level(self, y: Array) -> float:
        """The size of g: the spread of the values at which the terms have their kinks."""
        mean, covariance = self._moments
        if len(mean) == 1 and covariance[0, 0] > (1e-12 * mean[0]) ** 2:
            return float(covariance[0, 0] ** 0.5)
        weights = np.append(1.0, y)
        centre, spread = abs(weights @ mean), max(weights @ covariance @ weights, 0) ** 0.5
        return float(spread if spread > 1e-12 * centre else centre)

    def subset(self, variables: Array, x: Array | None = None) -> "Form":
        """The problem in some variables. Given x, the others stay at their values in it."""
        e, base = self.e, self.base
        if x is not None:
            others = x.copy()
            others[variables] = 0
            e, base = e - self.E @ others, self.coefficients(others)
        own = (self.point, self.live, self.target, self.curvature, self.lower, self.upper)
        point, live, target, curvature, lower, upper = (part[variables] for part in own)
        E = self.E.take(variables, axis=1)
        form = Form(self.gram, point, live, target, curvature, lower, upper, E, e, base)
        vars(form)["_moments"] = self._moments  # The level belongs to the whole problem.
        return form

    def coefficients(self, x: Array) -> Array:
        return self.base + scatter(self.point, x * self.live, len(self.base))

    def block(self, variables: Array, dtype: Any = np.float64) -> Array:
        """K on these variables, without the curvature."""
        K = self.gram.block(self.point[variables], self.point[variables], dtype)
        if len(self._dead) and len(dead := np.flatnonzero(self.live[variables] == 0)):
            K[dead] = K[:, dead] = 0
        return K

    def features(self) -> Matrix:
        """Each variable's row of Φ; linear kernel only."""
        Phi = self.gram.features
        assert Phi is not None
        if self.live.all():
            return Phi if np.array_equal(self.point, self.gram.everything) else Phi[self.point]
        rows = Phi[self.point] * self.live[:, None]
        return rows.tocsr() if sparse.issparse(rows) else rows

    def essential(self) -> Array:
        """Which variables every block should hold: the few, if few, that serve only equalities."""
        return np.asarray((self.live == 0) & (len(self._dead) <= 4 * FEW_EQUALITIES))

    @cached_property
    def _dead(self) -> Array:
        return np.flatnonzero(self.live == 0)

    @cached_property
    def _sites(self) -> tuple[Array, Array | slice]:
        """The points in use, each once, and each variable's place among them."""
        used = np.zeros(len(self.base), bool)
        used[self.point] = True
        if np.count_nonzero(used) == self.size:
            return self.point, slice(None)
        return np.flatnonzero(used), (np.cumsum(used) - 1)[self.point]

    def at_variables(self, at_points: Callable[[Array], Array]) -> Array:
        """Evaluate something once per point, and give each live variable its point's value."""
        sites, place = self._sites
        values = at_points(sites)[place]
        values[self._dead] = 0
        return values

    def product(self, points: Array, weights: Array, dtype: Any = np.float64) -> Array:
        """Σ weights·k(points, ·) at each variable."""
        used = np.flatnonzero(weights)
        points, weights = points[used], weights[used]
        if not len(points):
            return np.zeros(self.size)
        return self.at_variables(lambda sites: self.gram.product(sites, points, weights, dtype))
