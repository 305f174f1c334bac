"""The truth about a problem, in 160-digit decimal arithmetic. Nothing here comes from svmqp.

Every textbook dual is written in the same way. Variable j adds xⱼ to the coef of its row, and

    Gⱼ = g(its row) + softⱼ·xⱼ − targetⱼ − signⱼ·r

is ≤ 0 if xⱼ > lowerⱼ, and ≥ 0 if xⱼ < upperⱼ. Σx = total. The ν forms add Σ sign·x ≥ mass, whose
multiplier r is ρ or ε.
"""

from dataclasses import dataclass
from decimal import Decimal, localcontext
from functools import cached_property
from typing import Any

import numpy as np

from benchmarks.stress.problems import CLASSIFIERS, REGRESSORS, Array, Problem

DIGITS = 160
NEGLIGIBLE = Decimal("1e-50")
"""The relative size of the ridge that makes the dual strictly convex, and of 1/penalty."""
ZERO, ONE, INFINITY = Decimal(0), Decimal(1), Decimal("inf")


def exact(values: Any) -> Any:
    return np.frompyfunc(Decimal, 1, 1)(np.asarray(values, float))


def kernel_matrix(p: Problem, X: Array) -> Array:
    gamma, coef0 = Decimal(p.gamma), Decimal(p.coef0)

    def entry(a: Array, b: Array) -> Any:
        if p.kernel == "linear":
            return a @ b
        if p.kernel == "poly":
            return (gamma * (a @ b) + coef0) ** p.degree
        with localcontext(prec=60):
            if p.kernel == "sigmoid":
                return 1 - 2 / (min(2 * (gamma * (a @ b) + coef0), Decimal(999)).exp() + 1)
            distance = (a - b) @ (a - b) if p.kernel == "rbf" else abs(a - b).sum()
            return (-gamma * distance).exp()

    K = np.empty((len(X), len(X)), object)
    for i in range(len(X)):
        K[i, : i + 1] = K[: i + 1, i] = [entry(X[i], other) for other in X[: i + 1]]
    return K


def convexity_shift(p: Problem, K: Array, centred: bool = True) -> Decimal:
    """Infinite for an indefinite K. Where one rounding of each entry to float64 is more than the
    negative eigenvalue, as for a saturated tanh, it is what makes K definite."""
    rounding = np.finfo(float).eps / 2 * float(abs(K).max())
    if centred:
        K = K - K.mean(axis=0)
        K = K - K.mean(axis=1)[:, None]
    least = np.linalg.eigvalsh(K.astype(float))[0]
    may_fail = p.kernel == "sigmoid" or (p.kernel == "poly" and p.coef0 < 0)
    if not may_fail or least >= -1e-14 * len(K) * float(abs(K).max()):
        return ZERO
    return Decimal(-2 * least) if -least < rounding else INFINITY


def _solve(A: Array, b: Array) -> Array:
    """Gaussian elimination for a positive definite A."""
    M = np.column_stack([A, b])
    for k in range(len(b)):
        M[k, k:] /= M[k, k]
        M[k + 1 :, k + 1 :] -= np.outer(M[k + 1 :, k], M[k, k + 1 :])
    for k in range(len(b) - 1, 0, -1):
        M[:k, -1] -= M[:k, k] * M[k, -1]
    return M[:, -1]


def minimise(H: Array, q: Array, lower: Array, upper: Array) -> Array:
    """argmin ½xᵀHx − qᵀx over a box, for a positive definite H, by the active-set method."""
    x, g, free = np.full(len(q), ZERO), -q, (lower < 0) & (upper > 0)
    for _ in range(10_000):
        F = np.flatnonzero(free)
        if len(F):
            step = _solve(H[np.ix_(F, F)], -g[F])
            ends = np.where(step > 0, upper[F], lower[F])
            room = [
                (end - at) / s if s else ONE for end, at, s in zip(ends, x[F], step, strict=True)
            ]
            length, first = min(*room, ONE), int(np.argmin(room))
            x[F] += length * step
            g = g + H[:, F] @ (length * step)
            if length < 1:
                x[F[first]], free[F[first]] = ends[first], False
                continue
        steepness = np.where(free, ZERO, np.where(x == lower, -g, g))
        if steepness.max() <= max(abs(q).max(), H.max() * abs(x).max()) * Decimal("1e-130"):
            return x
        free[steepness.argmax()] = True
    raise RuntimeError("The reference solver did not converge.")


@dataclass(frozen=True)
class Answer:
    """A solution in float64 and in textbook units, on the rows of positive weight."""

    coef: Array
    b: float
    r: float = 0.0
    w: Array | None = None


@dataclass(frozen=True)
class Truth:
    verdict: str
    """"solvable", "beyond float64", "no solution" or "indefinite"."""
    residual: float = np.inf
    """Of the optimum rounded to float64."""
    values: Any = None
    b_interval: Any = None
    level: Any = None


class Textbook:
    """Use it within `localcontext(prec=DIGITS)`."""

    def __init__(self, p: Problem) -> None:
        self.problem, self.kept, name = p, p.weight > 0, p.formulation
        self.X, y, weight = (exact(part[self.kept]) for part in (p.X, p.y, p.weight))
        self.y, n = y, len(y)
        C, nu, epsilon = Decimal(p.C), Decimal(p.nu), Decimal(p.epsilon)
        zeros, share = np.full(n, ZERO), weight / weight.sum()
        self.row, self.target, self.soft, self.sign = np.arange(n), y, zeros, zeros
        self.total, self.mass, self.possible = ZERO, None, True
        box = C * weight if name in ("SoftMargin", "EpsilonTube", "NuTube") else zeros + INFINITY
        if name in CLASSIFIERS:
            self.possible = len(set(y)) == 2
        if name == "SquaredHinge":
            self.soft = 1 / (2 * C * weight)
        if name == "NuMargin":
            limit = 2 * min(share[y > 0].sum(), share[y < 0].sum())
            self.possible = nu <= limit * Decimal(1 + 1e-15)  # The limit, rounded, is still it.
            box, self.target, self.sign, self.mass = share, zeros, y, min(nu, limit)
        if name.startswith("LeastSquares"):
            self.lower, self.upper, self.soft = -box, box, 1 / (C * weight)
        elif name in CLASSIFIERS:
            self.lower, self.upper = np.where(y > 0, zeros, -box), np.where(y > 0, box, zeros)
        elif name in REGRESSORS:
            self.row, self.soft = np.tile(self.row, 2), np.tile(zeros, 2)
            self.lower, self.upper = np.append(zeros, -box), np.append(box, zeros)
            side = np.append(zeros - 1, zeros + 1)
            self.target, self.sign = np.tile(y, 2) + side * epsilon, self.soft
            if name == "NuTube":
                self.target, self.sign, self.mass = np.tile(y, 2), side, -C * nu * weight.sum()
        else:
            self.lower, self.upper, self.total = zeros, share / nu, ONE
            self.target = self.K.diagonal() / 2 if name == "SVDD" else zeros
        self.share = share

    @cached_property
    def K(self) -> Array:
        return kernel_matrix(self.problem, self.X)

    def equalities(self) -> tuple[Array, Array]:
        ones = np.full(len(self.row), ONE)
        if self.mass is None:
            return ones[None], np.array([self.total])
        return np.array([ones, -self.sign]), np.array([self.total, -self.mass])

    def level(self, coef: Array, values: Array, b: Decimal, r: Decimal) -> Any:
        """The unit of g: the margin, the spread of the targets, ρ, or half the squared radius."""
        name = self.problem.formulation
        if name in REGRESSORS:
            return self.y.var().sqrt() or abs(self.y[0]) or ONE
        if name == "SVDD":
            outside = self.share @ np.maximum(self.K.diagonal() - 2 * (values + b), ZERO)
            spread, size = (2 * b + coef @ values + outside) / 2, abs(coef @ values)
            return spread if (self.X[0] != self.X).any() and spread > 0 else size or ONE
        return {"NuMargin": r, "OneClass": abs(b)}.get(name, ONE)

    def values(self, answer: Answer) -> Array:
        return self.K @ exact(answer.coef) if answer.w is None else self.X @ exact(answer.w)

    def residual(self, answer: Answer) -> float:
        """The worst KKT condition: g in units of the level, multipliers against the largest."""
        coef, b, r, values = (
            exact(answer.coef),
            exact(answer.b),
            exact(answer.r),
            self.values(answer),
        )
        level = self.level(coef, values, b, r)
        if not level > 0:
            return np.inf
        x, largest = coef[self.row], abs(coef).max() or ONE
        if len(x) > len(coef):
            x = np.where(self.upper > 0, np.maximum(x, ZERO), np.minimum(x, ZERO))
        G = (values[self.row] + b + self.soft * x - self.target - self.sign * r) / level
        inside = 1 - Decimal("1e-13")  # A bound such as C·weight is itself rounded.
        found = [
            *G[x > self.lower * inside],
            *-G[x < self.upper * inside],
            *np.maximum(self.lower - x, x - self.upper) / largest,
            abs(x.sum() - self.total) / largest,
        ]
        if self.mass is not None:
            spare = (self.sign @ x - self.mass) / abs(self.mass)
            found += [-spare, -r / level, min(spare, r / level)]
        if answer.w is not None:
            size = abs(coef) @ abs(self.X)
            # A feature that no support vector has is measured against the others.
            size = np.where(size > 0, size, size.max() or ONE)
            found += [*abs(exact(answer.w) - coef @ self.X) / size]
        return float(max(found))

    def distance(self, truth: Truth, answer: Answer) -> float:
        return distance(truth, self.values(answer) + exact(answer.b))

    def _b_interval(self, x: Array, values: Array) -> tuple[Any, Any, Any]:
        """Its ends, a b within it, and the r that goes with that b."""
        prices = self.target - values[self.row] - self.soft * x
        # ν = 0.4 on five rows means two of them, though the float is a little more.
        dust = np.minimum(self.upper - self.lower, abs(x).max()) * Decimal("1e-14")
        ends = [
            (
                prices[(self.sign == sign) & (x < self.upper - dust)].max(initial=-INFINITY),
                prices[(self.sign == sign) & (x > self.lower + dust)].min(initial=INFINITY),
            )
            for sign in sorted(set(self.sign))
        ]
        middles = [np.mean([end for end in pair if end.is_finite()]) for pair in ends]
        low, high = (sum(side) / len(ends) for side in zip(*ends, strict=True))
        return (low, high), sum(middles) / len(ends), max((middles[0] - middles[-1]) / 2, ZERO)

    def truth(self) -> Truth:
        if not self.possible:
            return Truth("no solution")
        if (shift := convexity_shift(self.problem, self.K)) == INFINITY:
            return Truth("indefinite")
        (E, e), size = self.equalities(), abs(self.K).max() or ONE
        penalty = (size + self.soft.max() + 1 / min(self.upper - self.lower)) / NEGLIGIBLE
        H = self.K[np.ix_(self.row, self.row)] + np.diag(self.soft + shift + size * NEGLIGIBLE)
        x = minimise(
            H + penalty * (E.T @ E), self.target + penalty * (e @ E), self.lower, self.upper
        )
        # What the ridge and the penalty alone have moved off a bound goes back onto it.
        dust = Decimal("1e-35") * min(min(self.upper - self.lower), abs(x).max() + 1 / size)
        for bound in (self.lower, self.upper):
            x = np.where(abs(x - bound) < dust, bound, x)
        coef = x.reshape(-1, len(self.y)).sum(axis=0)
        values = self.K @ coef
        interval, b, r = self._b_interval(x, values)
        level = self.level(coef, values, b, r)
        name, gross = self.problem.formulation, size * abs(coef).max()
        if (name == "HardMargin" and gross > 1e45) or (
            name in ("NuMargin", "OneClass")
            and abs(coef @ values) <= gross * abs(coef).max() / 10**45
        ):
            return Truth("no solution")
        w = (coef @ self.X).astype(float) if self.problem.kernel == "linear" else None
        residual = self.residual(Answer(coef.astype(float), float(b), float(r), w))
        verdict = "solvable" if residual < 1e-5 else "beyond float64"
        return Truth(verdict, residual, values, interval, level)


def distance(truth: Truth, g: Array) -> float:
    """How far decision values on the training rows are from the nearest optimal ones, in levels."""
    difference = g - truth.values
    b = min(
        max((difference.max() + difference.min()) / 2, truth.b_interval[0]), truth.b_interval[1]
    )
    return float(abs(difference - b).max() / truth.level)
