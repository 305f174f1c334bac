"""The second-order model that takes the place of a norm in one QP of the sequence.

Near the ray of a unit vector û, the constraint ‖u‖ ≤ N with the multiplier μ is

    ⟨û, u⟩ ≤ N,   0 ≤ N,   and the cost ½·ridge·‖rest‖²,   where u = t·û + rest and t ≥ 0,

with ridge = μ/‖u‖. So a norm is a ridge and one more row, which is called the cut. The model is
exact on the ray, and its constraints hold on the whole cone, so the QP has an optimum if the
problem has one.

That optimum gives two vectors, which are parallel at the problem's own: u, and the force on it,

    c = μ·û + ridge·rest.

The next model has ridge = ‖c‖/‖u‖, and the ray of u or of c, whichever has turned less. The same
rule serves the ends of the cone. At its apex u tends to zero and the ridge grows; where the bound
is slack c tends to zero and the ridge falls.
"""

import math
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.problem import Point
from svmqp.problems.tolerances import NEGLIGIBLE, TINY

LONGEST_STEP = math.log(1e3)
"""The largest change in the logarithm of a ridge, from one round to the next."""
EXTREME_RIDGE = 1e4
"""At an end of the cone, a ridge stops at this factor from its natural size. Each round then gains
about so much, and the QP keeps its digits."""
SETTLED = 1e-4
"""An error on the boundary from which two more rounds reach rounding."""

State = Literal["boundary", "apex", "slack"]


class Estimate(NamedTuple):
    """What a QP's optimum says of one norm. A pair (a, b) stands for the vector a·û + b·rest."""

    products: Array
    """The 2 × 2 matrix of the inner products of û and `rest`."""
    t: float
    cut_multiplier: float
    N: float
    mu: float
    """The whole force on N, which is that of the cut and that of 0 ≤ N."""
    u_size: float
    c_size: float
    """How long u and c would be if the terms that add up to them did not cancel."""

    def inner(self, first: Array, second: Array) -> float:
        return float(first @ self.products @ second)

    def length(self, pair: Array) -> float:
        return math.sqrt(max(self.inner(pair, pair), 0.0))


def inner_products(direction: Array, rest: Array) -> Array:
    """`Estimate.products`, from the coordinates of the two vectors in an orthonormal basis."""
    vectors = np.array([direction.ravel(), rest.ravel()])
    return np.asarray(vectors @ vectors.T)


class NormTangent(ABC):
    """The model of one norm, which `measure` and `advance` bring up to date. At first û = 0.

    It adds its own `terms` to the QP: those with no `curvature` are inequalities, and the others
    squares. The first is the cut.
    """

    def __init__(self, ridge: float) -> None:
        self.ridge = ridge
        self._u_unit = self._c_unit = TINY
        self._last_step = 0.0
        self._longest_step = LONGEST_STEP

    @abstractmethod
    def terms(self) -> Affine:
        """The residuals of its own terms in the QP."""

    @abstractmethod
    def curvature(self) -> Array:
        """Each of those terms' curvature: zero for an inequality, or 1/ridge for a square."""

    @abstractmethod
    def _estimate(self, optimum: Point, multipliers: Array) -> Estimate:
        """Read the QP's optimum, in which its own terms have these multipliers."""

    @abstractmethod
    def _turn(self, ray: Array, start: Point) -> Array:
        """Take the pair `ray` for the new û, and do the rest of what `advance` promises."""

    @abstractmethod
    def write(self, solution: Point) -> None:
        """Fill in this norm's part of a point of the problem, whose z is still the QP's."""

    def measure(self, optimum: Point, multipliers: Array) -> None:
        """Set `state`, the part of the cone that fits the QP's optimum best, and its `error`."""
        self.estimate = estimate = self._estimate(optimum, multipliers)
        self.u = np.array([estimate.t, 1.0])
        self.c = np.array([estimate.cut_multiplier, self.ridge])
        self.u_length = estimate.length(self.u)
        self.c_length = estimate.length(self.c)
        self._u_unit = max(self._u_unit, self.u_length, estimate.u_size)
        self._c_unit = max(self._c_unit, self.c_length, estimate.c_size, estimate.mu)
        errors = self._errors()
        self.state: State = min(errors, key=errors.__getitem__)
        if errors["boundary"] < SETTLED:  # The other two are relative to sizes that may be far off.
            self.state = "boundary"
        self.error = errors[self.state]

    def _errors(self) -> dict[State, float]:
        """The relative error in each of the three ways to meet the KKT conditions:

        boundary   ‖u‖ ≤ N,  ‖c‖ ≤ μ,  and u is parallel to c
        apex       u = 0,    ‖c‖ ≤ μ
        slack      ‖u‖ ≤ N,  c = 0
        """
        estimate, u, c = self.estimate, self.u_length, self.c_length
        beyond_bound = max(u - estimate.N, 0.0)
        excess_force = max(c - estimate.mu, 0.0) / (c + TINY)
        angle = estimate.length(self.u / u - self.c / c) if u and c else math.inf
        return {
            "boundary": max(beyond_bound / (u + TINY), excess_force, angle),
            "apex": max(u / self._u_unit, excess_force),
            "slack": max(c / self._c_unit, beyond_bound / self._u_unit),
        }

    def advance(self, start: Point) -> Array:
        """Become the next model, and restate the last optimum in place as a `start` for its QP.

        Returns the multipliers of its own terms there.
        """
        estimate = self.estimate
        # u is the pair (t, 1), and c/ridge is (μ/ridge, 1). The one with more of û has turned less.
        ray = np.array([max(estimate.t, estimate.cut_multiplier / self.ridge, 0.0), 1.0])
        multipliers = self._turn(ray / (estimate.length(ray) or math.inf), start)
        wanted_step = math.log(self._wanted_ridge() / self.ridge + TINY)
        self.ridge *= math.exp(self._damped(wanted_step))
        return multipliers

    def _along(self, ray: Array) -> tuple[float, Array]:
        """Split u and c along the new û. Returns t, and λ for the cut, 0 ≤ N and 0 ≤ t."""
        estimate = self.estimate
        on_cut = max(estimate.inner(ray, self.c), 0.0)
        on_sign = max(estimate.mu - on_cut, 0.0) if estimate.N <= 0 else 0.0
        return max(estimate.inner(ray, self.u), 0.0), np.array([on_cut, on_sign, 0.0])

    def _wanted_ridge(self) -> float:
        """‖c‖/‖u‖, but no further towards an end of the cone than `EXTREME_RIDGE`."""
        u, c = self.u_length, self.c_length
        if not (u or c):
            return self.ridge
        ridge = c / (u + TINY)
        # Once a vector is down to rounding, so is the bound that it would be compared with.
        if u / 2 > self.estimate.N or u < NEGLIGIBLE * EXTREME_RIDGE * self._u_unit:
            ridge = min(ridge, max(self.ridge, EXTREME_RIDGE * c / self._u_unit))
        if c / 2 > self.estimate.mu or c < NEGLIGIBLE * EXTREME_RIDGE * self._c_unit:
            ridge = max(ridge, min(self.ridge, self._c_unit / self._u_unit / EXTREME_RIDGE))
        return ridge

    def _damped(self, step: float) -> float:
        """The change in the ridge's logarithm. One that turns back is halved, which ends cycles."""
        if step * self._last_step < 0:
            self._longest_step = max(abs(self._last_step) / 2, self._longest_step / 10)
        else:
            self._longest_step = min(2 * self._longest_step, LONGEST_STEP)
        self._last_step = min(max(step, -self._longest_step), self._longest_step)
        return self._last_step
