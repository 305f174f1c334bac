"""The smooth losses and norms of a declaration, and what each leaves in the dual.

A curve h(u) has a weight μ in the Lagrangian, and μ·h(u) = max over λ of λu − μ·h*(λ/μ). So it adds
λu to the Lagrangian, subtracts a `Conjugate` from the dual's objective, and may limit λ.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import cvxpy as cp
import numpy as np
from sympy import Expr, Mul

from formulations.contract import Array
from svmqp.statements.notation import (
    ONE,
    ZERO,
    Call,
    Curved,
    Domain,
    Group,
    Index,
    Largest,
    Magnitude,
    Multiplier,
    Norm,
    Positive,
    Relation,
    Role,
    Tensor,
    brackets,
    over,
)
from svmqp.statements.terms import collected, common_factor, divided

Conic: TypeAlias = tuple[cp.Expression, list[cp.Constraint]]
"""A cvxpy expression, and the constraints on the variables that it brings."""

EXP = Tensor(Role.OPERATOR, title="exp")
LOG = Tensor(Role.OPERATOR, title="log")
MAX = Tensor(Role.OPERATOR, title="max")
MIN = Tensor(Role.OPERATOR, title="min")
SIGN = Tensor(Role.OPERATOR, title="sign")
HUBER = Tensor(Role.OPERATOR, title="huber", about="the square up to its threshold, then a line")


class Conjugate(Curved):
    """μ·h*(λ/μ). Its arguments are λ, μ and any setting of h."""

    def shown(self) -> Expr:
        """The same in elementary functions."""
        raise NotImplementedError

    def conic(self, multiplier: Any, weight: Any, setting: float) -> Conic:
        """The same in cvxpy, for vectors λ and μ."""
        raise NotImplementedError


class PowerConjugate(Conjugate):
    """±|p − 1|·μ·(|λ|/(|p|μ))^q, with 1/p + 1/q = 1 and the sign of p. For p = 2 it is λ²/(4μ)."""

    def _eval_is_nonnegative(self) -> bool | None:
        return self.args[2].is_positive or None

    def shown(self) -> Expr:
        multiplier, weight, p, sign_of_p, sign_of_excess = self.args
        q = p / (p - 1)
        terms = collected(multiplier)
        if not terms:
            return ZERO
        scale = common_factor(terms)
        if not (q.is_even or scale.is_positive):
            scale = ONE
        base = divided(terms, scale)
        if sign_of_excess > 0 and not (q.is_even or base.is_nonnegative):
            base = Magnitude(base)
        factor = sign_of_p * sign_of_excess * (p - 1) * (sign_of_p * p) ** -q
        return factor * weight ** (1 - q) * scale**q * base**q

    def conic(self, multiplier: Any, weight: Any, setting: float) -> Conic:
        p = setting
        q = p / (p - 1)
        factor = np.sign(p) * abs(p - 1) * abs(p) ** -q
        if weight.is_constant():
            power, held = _weighted_powers(multiplier, weight.value, q)
            return factor * power, held
        t = cp.Variable(multiplier.shape, name="conjugate")
        if not multiplier.is_affine():  # It is then a norm, in which the conjugate rises.
            bound = cp.Variable(multiplier.shape, name="conjugate")
            return factor * t, [multiplier <= bound, cp.PowCone3D(t, weight, bound, 1 / q)]
        if p > 1:
            cone = cp.PowCone3D(t, weight, multiplier, 1 / q)
        elif p > 0:
            cone = cp.PowCone3D(t, multiplier, weight, 1 / (1 - q))
        else:
            cone = cp.PowCone3D(multiplier, weight, t, q)
        return factor * t, [cone]


def _weighted_powers(multiplier: Any, weight: Array, q: float) -> Conic:
    """μ·(|λ|/μ)^q for a constant μ, which holds λ at 0 where it is 0."""
    is_free = weight > 0
    scale = np.power(weight, 1 - q, out=np.zeros(len(weight)), where=is_free)
    held = [] if is_free.all() else [multiplier[~is_free] == 0]
    if q == 2:
        return cp.multiply(scale, cp.square(multiplier)), held
    base = cp.abs(multiplier) if q > 1 else multiplier
    return cp.multiply(scale, cp.power(base, q, approx=False)), held


def power_conjugate(multiplier: Expr, weight: Expr, p: Expr, value_of_p: float) -> Expr:
    signs = [ONE if value_of_p > threshold else -ONE for threshold in (0, 1)]
    return PowerConjugate(multiplier, weight, p, *signs)


def square_conjugate(multiplier: Expr, weight: Expr) -> Expr:
    return power_conjugate(multiplier, weight, 2 * ONE, 2)


class RelativeEntropy(Conjugate):
    """λ·log(λ/μ)."""

    def shown(self) -> Expr:
        multiplier, weight = self.args
        share = Group(multiplier) / Group(weight)
        return Group(multiplier) * Call(LOG, share)

    def conic(self, multiplier: Any, weight: Any, setting: float) -> Conic:
        return cp.rel_entr(multiplier, weight), []


@dataclass(eq=False)
class ConvexTerm:
    """A convex h(u), entry by entry. All formulas are in the indices of the multiplier."""

    multiplier: Multiplier
    stand_in: Expr
    """The entry of the variable that takes the place of h(u)."""
    argument: Expr
    setting: Expr = ZERO
    """The exponent of a power, Huber's threshold, or a divisor."""
    exponent: float = 2.0
    """The value of a power's exponent."""
    is_smooth: ClassVar[bool] = True
    """Whether h has a `slope` everywhere."""

    @property
    def multipliers(self) -> list[Multiplier]:
        return [self.multiplier]

    def value(self) -> Expr:
        """h(u)."""
        raise NotImplementedError

    def slope(self) -> Expr:
        """h′(u), or its magnitude if h falls."""
        raise NotImplementedError

    def conjugate(self, weight: Expr) -> Expr:
        """μ·h*(λ/μ)."""
        return ZERO

    def pairing(self) -> Expr:
        """What one entry adds to the Lagrangian."""
        return self.multiplier.entry * self.argument

    def limits(self, weight: Expr) -> list[Relation]:
        """The constraints on λ, besides its sign."""
        return []

    def conditions(self, weight: Expr) -> list[Relation]:
        """The optimality conditions that tie λ to u."""
        return [self._relation(self.multiplier.entry - weight * self.slope(), is_equality=True)]

    def _relation(self, expression: Expr, is_equality: bool = False) -> Relation:
        return Relation.on(self.multiplier, expression, is_equality)

    @property
    def _base(self) -> Expr:
        """u or, if the loss is on one side only, max(0, u)."""
        is_clipped = self.multiplier.is_nonnegative and self.exponent > 1
        return Positive(self.argument) if is_clipped else self.argument


class Softplus(ConvexTerm):
    """log(1 + eᵘ)."""

    def value(self) -> Expr:
        return Call(LOG, 1 + Call(EXP, self.argument))

    def slope(self) -> Expr:
        return 1 / (1 + Call(EXP, -self.argument))

    def conjugate(self, weight: Expr) -> Expr:
        share = self.multiplier.entry
        return RelativeEntropy(share, weight) + RelativeEntropy(weight - share, weight)

    def limits(self, weight: Expr) -> list[Relation]:
        return [self._relation(weight - self.multiplier.entry)]


class Exponential(ConvexTerm):
    """eᵘ."""

    def value(self) -> Expr:
        return Call(EXP, self.argument)

    slope = value

    def conjugate(self, weight: Expr) -> Expr:
        return RelativeEntropy(self.multiplier.entry, weight) - self.multiplier.entry


class Power(ConvexTerm):
    """|u|ᵖ or max(0, u)ᵖ for p > 1, −uᵖ for 0 < p < 1, and uᵖ for p < 0."""

    @property
    def _magnitude(self) -> Expr:
        is_plain = self.multiplier.is_nonnegative or self.setting.is_even
        return self._base if is_plain else Magnitude(self._base)

    def value(self) -> Expr:
        power = self._magnitude**self.setting
        return -power if 0 < self.exponent < 1 else power

    def slope(self) -> Expr:
        p = self.setting
        slope = (p if self.exponent > 0 else -p) * self._magnitude ** (p - 1)
        if isinstance(self._magnitude, Magnitude):
            slope *= Call(SIGN, self.argument)
        return slope

    def conjugate(self, weight: Expr) -> Expr:
        return power_conjugate(self.multiplier.entry, weight, self.setting, self.exponent)

    def pairing(self) -> Expr:
        return super().pairing() if self.exponent > 1 else -super().pairing()


class Huber(ConvexTerm):
    """u² up to |u| = M, and 2M|u| − M² beyond."""

    def value(self) -> Expr:
        return Call(HUBER, self._base, self.setting)

    def slope(self) -> Expr:
        least = ZERO if self.multiplier.is_nonnegative else -self.setting
        return 2 * Call(MIN, self.setting, Call(MAX, least, self.argument))

    def conjugate(self, weight: Expr) -> Expr:
        return square_conjugate(self.multiplier.entry, weight)

    def limits(self, weight: Expr) -> list[Relation]:
        most = 2 * self.setting * weight
        return [self._relation(most + sign * self.multiplier.entry) for sign in (1, -1)]


@dataclass(eq=False)
class Ratio(ConvexTerm):
    """u²/v, which is the largest λu − κv with κ ≥ λ²/4."""

    is_smooth = False

    def __post_init__(self) -> None:
        first = self.multiplier
        domain = Domain(first.domain.dimensions)
        self._kappa = Multiplier(
            Role.MULTIPLIER, domain, "nonnegative", label=f"{first.label} divisor", atom=first.atom
        )
        self._price = self._kappa[first.domain.indices]

    @property
    def multipliers(self) -> list[Multiplier]:
        return [self.multiplier, self._kappa]

    def value(self) -> Expr:
        return self.argument**2 / self.setting

    def pairing(self) -> Expr:
        return super().pairing() - self._price * self.setting

    def limits(self, weight: Expr) -> list[Relation]:
        return [self._relation(self._price - square_conjugate(self.multiplier.entry, weight))]

    def conditions(self, weight: Expr) -> list[Relation]:
        (limit,) = self.limits(weight)
        slope = self.multiplier.entry * self.setting - 2 * weight * self.argument
        tight = Group(self.setting) * Group(limit.expression)
        return [limit, *(self._relation(zero, is_equality=True) for zero in (slope, tight))]


class VectorNorm(ConvexTerm):
    """‖u‖, over the indices that the stand-in lacks. It is the largest λᵀu with ‖λ‖* ≤ 1."""

    is_smooth = False

    def norm(self, indices: Sequence[Index], condition: Expr, u: Expr) -> Expr:
        """‖u‖, over the values of the indices that meet the condition."""
        raise NotImplementedError

    def dual_norm(self, indices: Sequence[Index], condition: Expr, u: Expr) -> Expr:
        """‖u‖*, over the same."""
        raise NotImplementedError

    def _split(self) -> tuple[list[Any], Expr, Relation]:
        """The indices and the condition inside the norm, and a blank relation on those outside."""
        domain = self.multiplier.domain
        inner = [index for index in domain.indices if not self.stand_in.has(index)]
        outer = tuple(index for index in domain.indices if index not in inner)
        inside = Mul(*(part for part in brackets(domain.condition) if part.has(*inner)))
        outside = Mul(*(part for part in brackets(domain.condition) if not part.has(*inner)))
        return inner, inside, Relation(ZERO, False, outer, outside, self.multiplier)

    def value(self) -> Expr:
        inner, inside, _ = self._split()
        return self.norm(inner, inside, self.argument)

    def limits(self, weight: Expr) -> list[Relation]:
        inner, inside, blank = self._split()
        size = self.dual_norm(inner, inside, self.multiplier.entry)
        return [blank._replace(expression=weight - size)]

    def conditions(self, weight: Expr) -> list[Relation]:
        inner, inside, blank = self._split()
        pairing = over(inner, inside * self.multiplier.entry * Group(self.argument))
        gap = pairing - weight * self.value()
        return [*self.limits(weight), blank._replace(expression=gap, is_equality=True)]


class Euclidean(VectorNorm):
    """√Σuᵢ², which is its own dual norm."""

    def norm(self, indices: Sequence[Index], condition: Expr, u: Expr) -> Expr:
        return Norm.of(indices, condition * u)

    dual_norm = norm


class MaximumNorm(VectorNorm):
    """max |uᵢ|, whose dual norm is Σ|λᵢ|."""

    def norm(self, indices: Sequence[Index], condition: Expr, u: Expr) -> Expr:
        return Largest.of(indices, condition * Magnitude(u))

    def dual_norm(self, indices: Sequence[Index], condition: Expr, u: Expr) -> Expr:
        return over(indices, condition * Magnitude(u))
