"""The truth about the formulations that couple rows or functions. Nothing here comes from svmqp.

Each textbook dual is  min ½cᵀKc − targetᵀx  with  c = Mx + m,  Ex = e  and  0 ≤ x ≤ upper,  where
c has a block for each function. With the equalities' multipliers y, which are the primal's b, θ or
ξ,  G = MᵀKc + Eᵀy − target  is ≤ 0 where x > 0, and ≥ 0 where x < upper. The margin is 1.
"""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from benchmarks.stress.judge import (
    INFINITY,
    NEGLIGIBLE,
    ONE,
    ZERO,
    Truth,
    convexity_shift,
    exact,
    kernel_matrix,
    minimise,
)
from benchmarks.stress.problems import Array, Problem


@dataclass(frozen=True)
class CoupledAnswer:
    """In float64, on the rows of positive weight. `coef` and `w` have a line for each function."""

    x: Array
    y: Array
    coef: Array
    w: Array | None


class CoupledTextbook:
    """Use it within `localcontext(prec=DIGITS)`."""

    def __init__(self, p: Problem) -> None:
        self.problem, self.kept, name = p, p.weight > 0, p.formulation
        classes, label = np.unique(p.y[self.kept], return_inverse=True)
        n, k, C, weight = len(label), len(classes), Decimal(p.C), exact(p.weight[self.kept])
        self.possible, self.points, row = k > 1, [exact(p.X[self.kept])], np.eye(n)
        m, e, own = np.full(n, ZERO), None, np.eye(k)[label]
        if name == "RankMargin":
            order = np.argsort(label, kind="stable")
            i, j = (
                np.array([(i, j) for i in range(n) for j in order if label[i] > label[j]], int)
                .reshape(-1, 2)
                .T
            )
            M, E, target, upper = (
                (row[i] - row[j]).T,
                np.zeros((0, len(i))),
                1 + 0 * i,
                C * weight[i] * weight[j],
            )
        elif name == "OrdinalMargin":
            side = np.where(np.arange(k - 1) < label[:, None], 1.0, -1.0).ravel()
            M, E = row.repeat(k - 1, axis=1) * side, -np.tile(np.eye(k - 1), n) * side
            target, upper = np.ones(len(side)), C * weight.repeat(k - 1)
        elif name == "PrivilegedMargin":
            self.points.append(exact(p.privileged[self.kept]))
            M = np.block([[row * (2 * label - 1), 0 * row], [row, row]])
            m, e = np.append(m, -C * weight), np.array([ZERO, C * weight.sum()])
            E, target = M.reshape(2, n, -1).sum(axis=1), np.repeat([1, 0], n)
            upper = np.full(2 * n, INFINITY)
        else:
            self.points, m, target = self.points * k, np.tile(m, k), (1 - own).ravel()
            M = np.einsum("mil,ij->mijl", own.T[:, :, None] - np.eye(k)[:, None], row).reshape(
                k * n, -1
            )
            E, upper = M.reshape(k, n, -1).sum(axis=1), C * weight.repeat(k) * exact(target)
            if name == "CrammerSinger":
                E, e, upper = row.repeat(k, axis=1), C * weight, np.full(n * k, INFINITY)
        self.M, self.E, self.target, self.m, self.upper = (
            exact(M),
            exact(E),
            exact(target),
            m,
            upper,
        )
        self.e = np.full(len(E), ZERO) if e is None else e
        self.K = [kernel_matrix(p, X) for X in self.points]

    def values(self, answer: CoupledAnswer) -> Array:
        pairs = zip(self.K, answer.coef) if answer.w is None else zip(self.points, answer.w)  # noqa: B905
        return np.concatenate([matrix @ exact(own) for matrix, own in pairs])

    def residual(self, answer: CoupledAnswer) -> float:
        """The worst KKT condition: g in margins, and each sum against the largest of its kind."""
        x, coef = exact(answer.x), exact(answer.coef)
        G = self.values(answer) @ self.M + exact(answer.y) @ self.E - self.target
        gross = (abs(self.M) @ abs(x) + abs(self.m)).reshape(coef.shape)
        largest, inside = abs(x).max() or ONE, 1 - Decimal("1e-13")
        found = [
            *G[x > 0],
            *-G[x < self.upper * inside],
            *np.maximum(-x, x - self.upper) / largest,
            *abs(self.E @ x - self.e) / largest,
            *abs(self.M @ x + self.m - coef.ravel()) / (gross.max() or ONE),
        ]
        for X, own, parts, w in zip(
            self.points, coef, gross, [] if answer.w is None else answer.w, strict=False
        ):
            size = parts @ abs(X)
            found += [*abs(exact(w) - own @ X) / np.where(size > 0, size, size.max() or ONE)]
        return float(max(found))

    def distance(self, truth: Truth, answer: CoupledAnswer) -> float:
        """Of the values without intercepts, which alone are unique."""
        return float(abs(self.values(answer) - truth.values).max())

    def truth(self) -> Truth:
        if not self.possible:
            return Truth("no solution")
        centred = self.problem.formulation != "CrammerSinger"
        shift = max(convexity_shift(self.problem, K, centred) for K in self.K)
        if shift == INFINITY:
            return Truth("indefinite")
        size, count = max(abs(K).max() for K in self.K) or ONE, len(self.K)
        blocks = zip(self.K, np.split(self.M, count), np.split(self.m, count), strict=True)
        parts = [(M.T @ (K @ M + shift * M), m @ K @ M) for K, M, m in blocks]
        H, q = sum(part[0] for part in parts), self.target - sum(part[1] for part in parts)
        least = Decimal(self.problem.C) * Decimal(self.problem.weight[self.kept].min())
        penalty, movable = (size + 1 / least) / NEGLIGIBLE, self.upper > 0
        H = H + np.diag(np.full(len(q), size * NEGLIGIBLE)) + penalty * (self.E.T @ self.E)
        x, q = np.full(len(q), ZERO), q + penalty * (self.e @ self.E)
        x[movable] = minimise(
            H[np.ix_(movable, movable)], q[movable], x[movable], self.upper[movable]
        )
        y, coef = penalty * (self.E @ x - self.e), np.array(np.split(self.M @ x + self.m, count))
        values = np.concatenate([K @ own for K, own in zip(self.K, coef, strict=True)])
        x = np.where(x < Decimal("1e-35") * min(least, 1 / size), ZERO, x)
        w = [own @ X for own, X in zip(coef, self.points, strict=True)]
        rounded = (np.array(part, float) for part in (x, y, coef))
        linear = self.problem.kernel == "linear"
        residual = self.residual(CoupledAnswer(*rounded, np.array(w, float) if linear else None))
        return Truth("solvable" if residual < 1e-5 else "beyond float64", residual, values)
