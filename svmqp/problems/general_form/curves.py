"""The curves: the convex functions beyond the QP, which are smooth losses and the Euclidean norm.

Each has a conjugate h*, so that μ·h(u) = max {λu − μ·h*(λ/μ)}, where μ is the weight on it.
Reading, solving and checking all take what they need to know of h from here.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from formulations.contract import Array

LEAST_EXPONENT = -230.0
"""A slope stops falling at e to this power, 1e-100, so that it is never rounded to zero."""
PROXIMAL_STEPS = 100
"""The limit on Newton steps. Far from its root, an exponential takes one for each power of e."""
LAST_STEP = 1e-8
"""A Newton step that is relatively this short leaves an error at the level of rounding."""


class Loss(ABC):
    """A smooth convex function h of one number."""

    slopes: tuple[float, float]
    """The range of h′, outside which h* is infinite."""
    unit = np.inf
    """The change in u over which h′ changes much, if that does not depend on the size of u."""
    start = 0.0
    """A u at which h′ and h″ are of the order of 1."""
    most_curvature = np.inf
    """The largest h″."""
    steep = 0
    """+1 or −1 if h′ explodes above or below `start`, so that steps that way must be cautious."""
    limit = 0
    """+1 or −1 if h keeps falling as u → +∞ or u → −∞, so that it has no minimiser."""

    @abstractmethod
    def value(self, u: Array) -> Array:
        """h(u), which is infinite outside the domain."""

    @abstractmethod
    def derivatives(self, u: Array) -> tuple[Array, Array]:
        """h′(u) and h″(u)."""

    @abstractmethod
    def argument(self, slope: Array) -> Array:
        """The u with h′(u) = slope, which is the derivative of h*."""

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
    def conjugate(self, slope: Array) -> Array:
        """h*(slope), for a slope within `slopes`."""


@dataclass(frozen=True)
class LogisticLoss(Loss):
    """log(1 + eᵘ), whose conjugate is the negative of the binary entropy."""

    slopes = (0.0, 1.0)
    unit = 1.0
    limit = -1
    most_curvature = 0.25

    def value(self, u: Array) -> Array:
        return np.asarray(np.maximum(u, 0) + np.log1p(np.exp(-np.abs(u))))

    def derivatives(self, u: Array) -> tuple[Array, Array]:
        odds = np.exp(np.clip(u, LEAST_EXPONENT, -LEAST_EXPONENT))
        slope = odds / (1 + odds)
        return slope, slope / (1 + odds)

    def argument(self, slope: Array) -> Array:
        return np.asarray(np.log(slope / (1 - slope)))

    def proximal_start(self, v: Array, weight: Array) -> Array:
        """The nearest point to h′'s inflection at 0 in [v − weight, v], where the root lies."""
        return np.asarray(np.clip(0.0, v - weight, v))

    def conjugate(self, slope: Array) -> Array:
        log_complement = np.log1p(-slope, out=np.zeros(len(slope)), where=slope < 1)
        return np.asarray(xlogy(slope, slope) + (1 - slope) * log_complement)


@dataclass(frozen=True)
class ExponentialLoss(Loss):
    """eᵘ, whose conjugate is p·log(p) − p."""

    slopes = (0.0, np.inf)
    unit = 1.0
    steep = 1
    limit = -1

    def value(self, u: Array) -> Array:
        return np.asarray(np.exp(u))

    def derivatives(self, u: Array) -> tuple[Array, Array]:
        slope = np.exp(np.maximum(u, LEAST_EXPONENT))
        return slope, slope

    def argument(self, slope: Array) -> Array:
        return np.asarray(np.log(slope))

    def proximal_start(self, v: Array, weight: Array) -> Array:
        """An upper bound on the root, since h′ is convex."""
        return np.asarray(np.minimum(v, np.log(np.maximum(v / weight, 1))))

    def conjugate(self, slope: Array) -> Array:
        return np.asarray(xlogy(slope, slope) - slope)


@dataclass(frozen=True)
class PowerLoss(Loss):
    """The convex power with the exponent p.

    p > 1:       |u|ᵖ, or pos(u)ᵖ if `one_sided`
    0 < p < 1:   −uᵖ on u ≥ 0
    p < 0:       uᵖ on u > 0
    """

    p: float
    one_sided: bool = False
    start = 1.0

    def __post_init__(self) -> None:
        set_attribute = partial(object.__setattr__, self)  # The dataclass is frozen.
        if self.p < 1:
            set_attribute("slopes", (-np.inf, 0.0))
            set_attribute("steep", -1)
            set_attribute("limit", 1)
        elif self.one_sided:
            set_attribute("slopes", (0.0, np.inf))
        else:
            set_attribute("slopes", (-np.inf, np.inf))

    @property
    def q(self) -> float:
        """The conjugate exponent, with 1/p + 1/q = 1."""
        return self.p / (self.p - 1)

    @property
    def factor(self) -> float:
        """The c in h*(slope) = c·|slope|^q."""
        return float(np.sign(self.p) * abs(self.p - 1) * abs(self.p) ** -self.q)

    def _base(self, u: Array) -> Array:
        """The number that is raised to the power: pos(u) or |u|."""
        return np.asarray(np.maximum(u, 0) if self.one_sided or self.p < 1 else np.abs(u))

    def value(self, u: Array) -> Array:
        power = self._base(u) ** self.p
        return np.where(u < 0, np.inf, -power) if 0 < self.p < 1 else power

    @np.errstate(divide="ignore")  # For p < 2, the curvature at 0 is indeed infinite.
    def derivatives(self, u: Array) -> tuple[Array, Array]:
        p = self.p
        base = self._base(u)
        sign = np.sign(u) if p > 1 else -1
        slope = abs(p) * base ** (p - 1) * sign + 0.0  # Adding 0.0 turns −0.0 into 0.0.
        curvature = abs(p * (p - 1)) * base ** (p - 2)
        if self.one_sided:
            curvature = np.where(u > 0, curvature, 0.0)
        return slope, curvature

    def argument(self, slope: Array) -> Array:
        size = np.abs(slope / self.p) ** (self.q - 1)
        return np.asarray(size * np.sign(slope) if self.p > 1 else size)

    def proximal_start(self, v: Array, weight: Array) -> Array:
        """A bound on |u|: from above where h′ is convex in it, and otherwise from below."""
        if self.p < 1:
            root_for_zero = (weight * abs(self.p)) ** (1 / (2 - self.p))
            below = self.argument((root_for_zero + np.abs(v)) / weight)
            return np.where(v >= 0, np.maximum(v, root_for_zero), below)
        # The larger term of u + weight·h′(u) is between half of v and all of it.
        share = v if self.p >= 2 else v / 2
        start = np.sign(v) * np.minimum(np.abs(share), np.abs(self.argument(share / weight)))
        return np.where(v < 0, v, start) if self.one_sided else np.asarray(start)

    def conjugate(self, slope: Array) -> Array:
        return np.asarray(self.factor * np.abs(slope) ** self.q)


class Curve(NamedTuple):
    """All uses of one function h. Each has a stand-in, an entry of z that is h(u) by definition.

    u is the residual of one term or, for a norm, of a group of terms. The methods take and return
    vectors with an entry for each of `terms`.
    """

    loss: Loss | None
    """None for the Euclidean norm, whose conjugate is zero where ‖λ‖ ≤ μ."""
    terms: Array
    columns: Array
    """The index in z of each term's stand-in, in increasing order."""

    def lengths(self, vector: Array) -> Array:
        """For each of a norm's terms, the Euclidean norm of its group's part of the vector."""
        return np.asarray(np.sqrt(np.bincount(self.columns, vector**2))[self.columns])

    def value(self, u: Array) -> Array:
        """h(u)."""
        return self.loss.value(u) if self.loss else self.lengths(u)

    def slope(self, u: Array) -> Array:
        """The gradient of h. For a norm it is u/‖u‖, and zero at u = 0."""
        if self.loss:
            return self.loss.derivatives(u)[0]
        lengths = self.lengths(u)
        return np.asarray(np.divide(u, lengths, out=0 * u, where=lengths > 0))
