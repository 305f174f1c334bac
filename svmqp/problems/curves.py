"""The convex functions beyond the QP. Reader, solvers, checker and printer all use this table.

Each has a conjugate h*, so that μ·h(u) = max {λu − μ·h*(λ/μ)}, where μ is the weight on it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import cvxpy as cp
import numpy as np
from scipy.special import xlogy

from formulations.contract import Array

LEAST_EXPONENT = -230.0
"""A slope stops falling at e to this power, 1e-100, so that it is never rounded to zero."""
PROXIMAL_STEPS = 100
"""Far from its root, an exponential takes one step for each power of e."""
LAST_STEP = 1e-8
"""A Newton step that is relatively this short leaves an error at the level of rounding."""

Conic: TypeAlias = tuple[Any, list[cp.Constraint]]
"""A cvxpy expression, and the constraints on the variables that it brings."""


class Loss(ABC):
    """A smooth function h of one number."""

    printed: tuple[str, str, str]
    """h, h′ and h* as text, with {} for u and ^(…) for a power. h* is of the size of the slope,
    if that is always negative."""
    legend = ""
    slopes: tuple[float, float]
    """The range of h′, outside which h* is infinite."""
    unit = np.inf
    """The change in u over which h′ changes much, if that does not depend on the size of u."""
    start = 0.0
    """Where h′ and h″ are near 1."""
    most_curvature = np.inf
    """The largest h″."""
    steep = 0
    """The side of `start` on which h′ explodes, so that Newton's method must go there in stages."""
    limit = 0
    """The side on which h falls for ever, and no u is the best."""

    @abstractmethod
    def value(self, u: Array) -> Array:
        """Infinite outside the domain."""

    @abstractmethod
    def derivatives(self, u: Array) -> tuple[Array, Array]:
        """h′ and h″."""

    @abstractmethod
    def argument(self, slope: Array) -> Array:
        """The u that has this slope, which is the derivative of h*."""

    def proximal_derivatives(self, v: Array, weight: Array) -> tuple[Array, Array]:
        """h′ and h″ at the u with u + weight·h′(u) = v, by Newton's method."""
        if not weight.any():
            return self.derivatives(v)
        u = self.proximal_start(v, weight)
        for _ in range(PROXIMAL_STEPS):
            slope, curvature = self.derivatives(u)
            step = (v - u - weight * slope) / (1 + weight * curvature)
            # Convergence is quadratic, so a first-order correction after this has all its digits.
            if not (np.abs(step) > LAST_STEP * np.minimum(np.abs(u), self.unit)).any():
                break
            u = u + step
        return slope + np.where(step == 0, 0.0, curvature * step), curvature

    @abstractmethod
    def proximal_start(self, v: Array, weight: Array) -> Array:
        """A u from which those Newton steps approach the root from one side."""

    @abstractmethod
    def conjugate(self, slope: Array) -> Array: ...

    @abstractmethod
    def atom(self, u: Any) -> Any:
        """h in cvxpy."""

    @abstractmethod
    def perspective(self, multiplier: Any, weight: Any) -> Conic:
        """μ·h*(λ/μ) in cvxpy."""


@dataclass(frozen=True)
class Logistic(Loss):
    """log(1 + eᵘ), whose conjugate is the negative of the binary entropy."""

    slopes, unit, limit = (0.0, 1.0), 1.0, -1
    printed = "log(1 + exp({}))", "1/(1 + exp(−({})))", "−H({})"
    legend = "H(p) = −p log(p) − (1 − p) log(1 − p)"
    most_curvature = 0.25

    def value(self, u: Array) -> Array:
        return np.asarray(np.maximum(u, 0) + np.log1p(np.exp(-np.abs(u))))

    def derivatives(self, u: Array) -> tuple[Array, Array]:
        odds = np.exp(np.clip(u, LEAST_EXPONENT, -LEAST_EXPONENT))
        return (slope := odds / (1 + odds)), slope / (1 + odds)

    def argument(self, slope: Array) -> Array:
        return np.asarray(np.log(slope / (1 - slope)))

    def proximal_start(self, v: Array, weight: Array) -> Array:
        """The root lies between v − weight and v. h′ is convex below 0, and concave above."""
        return np.asarray(np.clip(0.0, v - weight, v))

    def conjugate(self, slope: Array) -> Array:
        rest = np.log1p(-slope, out=np.zeros(len(slope)), where=slope < 1)
        return np.asarray(xlogy(slope, slope) + (1 - slope) * rest)

    def atom(self, u: Any) -> Any:
        return cp.logistic(u)

    def perspective(self, multiplier: Any, weight: Any) -> Conic:
        return cp.rel_entr(multiplier, weight) + cp.rel_entr(weight - multiplier, weight), []


@dataclass(frozen=True)
class Exponential(Loss):
    slopes, unit, steep, limit = (0.0, np.inf), 1.0, 1, -1
    printed, legend = ("exp({})", "exp({})", "−E({})"), "E(p) = p − p log(p)"

    def value(self, u: Array) -> Array:
        return np.asarray(np.exp(u))

    def derivatives(self, u: Array) -> tuple[Array, Array]:
        return (slope := np.exp(np.maximum(u, LEAST_EXPONENT))), slope

    def argument(self, slope: Array) -> Array:
        return np.asarray(np.log(slope))

    def proximal_start(self, v: Array, weight: Array) -> Array:
        """h′ is convex, so it is an upper bound on the root."""
        return np.asarray(np.minimum(v, np.log(np.maximum(v / weight, 1))))

    def conjugate(self, slope: Array) -> Array:
        return np.asarray(xlogy(slope, slope) - slope)

    def atom(self, u: Any) -> Any:
        return cp.exp(u)

    def perspective(self, multiplier: Any, weight: Any) -> Conic:
        return cp.rel_entr(multiplier, weight) - multiplier, []


@dataclass(frozen=True)
class Power(Loss):
    """|u|ᵖ for p > 1, or pos(u)ᵖ if `one_sided`. On u > 0: uᵖ for p < 0, and otherwise −uᵖ."""

    p: float
    one_sided: bool = False
    start = 1.0

    def __post_init__(self) -> None:
        falls = self.p < 1
        slopes = (-np.inf, 0.0) if falls else (0.0 if self.one_sided else -np.inf, np.inf)
        base = "pos({})" if self.one_sided else "({})" if falls else "|{}|"
        sign, p = "sign({0})·" * (slopes[0] < 0 < slopes[1]), self.p
        factor = "−" * falls + f"{abs(p):g}·" * (p != -1)
        printed = (
            "−" * (0 < p < 1) + f"{base}^({p:g})",
            f"{factor}{sign}{base.format('{0}')}^({p - 1:g})",
            f"{self.factor:.6g}·{'|{}|' if sign else '({})'}^({self.q:g})",
        )
        own = {"slopes": slopes, "steep": -falls, "limit": +falls, "printed": printed}
        for name, value in own.items():
            object.__setattr__(self, name, value)

    @property
    def q(self) -> float:
        """The conjugate is factor·|slope|^q."""
        return self.p / (self.p - 1)

    @property
    def factor(self) -> float:
        return float(np.sign(self.p) * abs(self.p - 1) * abs(self.p) ** -self.q)

    def _base(self, u: Array) -> Array:
        return np.asarray(np.maximum(u, 0) if self.one_sided or self.p < 1 else np.abs(u))

    def value(self, u: Array) -> Array:
        power = self._base(u) ** self.p
        return np.where(u < 0, np.inf, -power) if 0 < self.p < 1 else power

    def derivatives(self, u: Array) -> tuple[Array, Array]:
        base, p = self._base(u), self.p
        slope = abs(p) * base ** (p - 1) * (np.sign(u) if p > 1 else -1)
        second = abs(p * (p - 1)) * base ** (p - 2)
        return slope + 0.0, np.where(u > 0, second, 0.0) if self.one_sided else second

    def argument(self, slope: Array) -> Array:
        size = np.abs(slope / self.p) ** (self.q - 1)
        return np.asarray(size * np.sign(slope) if self.p > 1 else size)

    def proximal_start(self, v: Array, weight: Array) -> Array:
        """A bound on |u|: from above where h′ is convex in it, and otherwise from below."""
        if self.p < 1:
            root_for_zero = (weight * abs(self.p)) ** (1 / (2 - self.p))
            below = self.argument((root_for_zero + np.abs(v)) / weight)
            return np.where(v >= 0, np.maximum(v, root_for_zero), below)
        # The larger of the equation's two terms is between half of v and all of it.
        share = v if self.p >= 2 else v / 2
        start = np.sign(v) * np.minimum(np.abs(share), np.abs(self.argument(share / weight)))
        return np.where(v < 0, v, start) if self.one_sided else np.asarray(start)

    def conjugate(self, slope: Array) -> Array:
        return np.asarray(self.factor * np.abs(slope) ** self.q)

    def atom(self, u: Any) -> Any:
        base = u if self.p < 1 or self.p == 2 else cp.pos(u) if self.one_sided else cp.abs(u)
        power = cp.square(base) if self.p == 2 else cp.power(base, self.p, approx=self.p == -1)
        return -power if 0 < self.p < 1 else power

    def perspective(self, multiplier: Any, weight: Any) -> Conic:
        q, signs = self.q, [multiplier >= 0] * self.one_sided
        if isinstance(weight, np.ndarray) and weight.all():
            power = cp.power(cp.abs(multiplier) if self.p > 1 else -multiplier, q, approx=q == 0.5)
            return cp.multiply(self.factor * weight ** (1 - q), power), signs
        own = cp.Variable(multiplier.shape, name="power")
        if self.p > 1:
            cone = own, weight, multiplier, 1 / q
        elif self.p < 0:
            cone = -multiplier, weight, own, q
        else:
            cone = own, -multiplier, weight, 1 / (1 - q)
        return self.factor * own, [cp.PowCone3D(*cone), *signs]


class Curve(NamedTuple):
    """All uses of one function h. Each has a stand-in, an entry of z that is h(u) by definition.

    u is the residual of a term or, for a norm, of several.
    """

    loss: Loss | None
    """None for the Euclidean norm, whose conjugate is zero where ‖λ‖ ≤ μ."""
    terms: Array
    columns: Array
    """The stand-in of each term, in increasing order."""

    def lengths(self, vector: Array) -> Array:
        """For each of a norm's terms, the length of its whole group in this vector of them."""
        return np.asarray(np.sqrt(np.bincount(self.columns, vector**2))[self.columns])

    def value(self, u: Array) -> Array:
        return self.loss.value(u) if self.loss else self.lengths(u)

    def slope(self, u: Array) -> Array:
        """Zero for a norm at its apex."""
        if self.loss:
            return self.loss.derivatives(u)[0]
        return np.asarray(np.divide(u, self.lengths(u), out=0 * u, where=self.lengths(u) > 0))
