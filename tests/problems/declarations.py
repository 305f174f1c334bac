"""Declarations drawn from every supported atom, each with its optimum by plain cvxpy."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
from scipy import sparse

import svmqp


def some_form(random, A):
    return random.choice([np.asarray, sparse.csr_array, sparse.csc_matrix])(A)


def costs(random, size):
    """Some are zero, and they may span eight orders of magnitude."""
    spread = random.choice([0, 1, 4])
    return 10 ** random.uniform(-spread, spread, size) * (
        random.random(size) < random.choice([0.7, 1])
    )


def quadratic_form(random, r):
    n = r.size
    B = random.normal(size=(random.choice([2, 2 * n]), n))
    B = [B, B * (random.random(B.shape) < 0.2), np.diff(np.eye(n), axis=0), np.eye(n)][
        random.integers(4)
    ]
    B = B * np.sqrt(costs(random, n))
    return cp.quad_form(r, some_form(random, B.T @ B), assume_PSD=True)


def with_slack(random, r, constraints):
    kind = random.integers(3)
    xi = cp.Variable(r.size, **[{"nonneg": True}, {"bounds": [-0.1, 50]}, {}][kind])
    constraints += [r <= xi, -0.5 * r - 0.2 <= xi][: random.integers(1, 3)] + [xi >= 0] * int(
        kind == 2
    )
    return xi


ENTRYWISE = {
    "pos": lambda random, r, _: cp.pos(r - random.random()),
    "neg": lambda random, r, _: cp.neg(r),
    "abs": lambda random, r, _: cp.abs(r),
    "maximum": lambda random, r, _: cp.maximum(r, -2 * r - random.random(r.size), 0.3 * r, -0.1),
    "minimum": lambda random, r, _: -cp.minimum(r, 0.2, 1 - r),
    "tube": lambda random, r, _: cp.pos(cp.abs(r) - random.random(r.size)),
    "max by axis": lambda random, r, _: cp.max(cp.vstack([r, -r / 3, 0 * r]), axis=0),
    "scalene": lambda random, r, _: cp.scalene(r, 0.3, 2),
    "square": lambda random, r, _: cp.square(r),
    "squared hinge": lambda random, r, _: cp.square(cp.pos(r)),
    "huber": lambda random, r, _: cp.huber(r, random.uniform(0.1, 2)),
    "slack": with_slack,
}
LINEAR_TOTALS = {
    "norm1": lambda random, r: cp.norm1(r),
    "norm_inf": lambda random, r: cp.norm_inf(r),
    "range": lambda random, r: cp.max(r) - cp.min(r),
    "largest hinge": lambda random, r: cp.max(cp.pos(r)),
    "sum_largest": lambda random, r: cp.sum_largest(cp.abs(r), random.choice([1, 1.5, 2])),
    "sum_smallest": lambda random, r: -cp.sum_smallest(cp.minimum(r, 0), 2),
    "tv": lambda random, r: cp.tv(r),
}
TOTALS = LINEAR_TOTALS | {
    "sum_squares": lambda random, r: cp.sum_squares(r),
    "quad_over_lin": lambda random, r: cp.quad_over_lin(r, 3.0),
    "squared norm": lambda random, r: cp.norm(r) ** 2,
    "quad_form": quadratic_form,
}


def pick(random, table):
    return list(table.values())[random.integers(len(table))]


def coupled(random, r):
    n = r.size
    A = random.normal(size=(random.integers(2, n + 2), n))
    A *= random.random(A.shape) < random.choice([0.3, 1])
    return random.choice(
        [
            lambda: some_form(random, A) @ r,
            lambda: r[random.integers(n, size=n)] - r[random.integers(n, size=n)] + 0.5,
            lambda: r - cp.sum(r) / n,
            lambda: (np.eye(n) - 1 / n) @ r,
            lambda: np.tri(n) @ r,
        ]
    )()


@dataclass(frozen=True)
class Drawn(svmqp.Regression):
    seed: int
    linear: bool

    def primal(self, f, data):
        random = np.random.default_rng(self.seed)
        constraints = []
        y = data.y
        if random.random() < 0.2:
            f = f.outputs(2)
            y = np.column_stack([y, y**2])
        uses_w = self.linear and random.random() < 0.5
        values = some_form(random, data.X) @ f.w if uses_w and random.random() < 0.5 else f.values
        g = values + f.b if random.random() < 0.8 else values
        objective = random.choice([0.5, 3, 0.01]) * f.norm2
        if uses_w:
            w = cp.vec(f.w, order="F")
            objective = objective * random.integers(2) + pick(random, TOTALS)(random, w)
            constraints += [[], [w >= 0], [cp.abs(w) <= 0.5], [cp.sum(w) == 0]][random.integers(4)]
        if g.ndim == 1 and random.random() < 0.2:
            h = f.another("h", svmqp.Laplacian(0.5))
            g = g + h.values
            objective = objective + h.norm2
        if random.random() < 0.2:
            objective += cp.sum(cp.abs(f.at(data.X[:3] + 0.5) - 1))
        if random.random() < 0.2:
            shift = cp.Variable(nonneg=True)
            g = g + cp.multiply(np.sign(y), shift)
            objective = objective + random.random() * shift
        r = cp.vec(y - g, order="F")
        for first in (True, False, False)[: random.integers(1, 4)]:
            argument = r if first or random.random() < 0.5 else coupled(random, r)
            if random.random() < 0.65:
                loss = pick(random, ENTRYWISE)(random, argument, constraints)
                objective += costs(random, argument.size) @ loss
            else:
                objective += (costs(random, 1)[0] + first) * pick(random, TOTALS)(random, argument)
        # The zero function meets each of these.
        if random.random() < 0.3:
            v = cp.vec(values, order="F")
            limit = pick(random, LINEAR_TOTALS)(random, v) <= 0.5
            constraints.append(
                [limit, v[0] == v[1], v[:-1] <= v[1:] + 0.1, v <= 1e6][random.integers(4)]
            )
        return cp.Problem(cp.Minimize(objective), constraints)

    def evaluate(self, new):
        return new.g


class Explicit:
    """An `f` made of an explicit feature matrix, with nothing from svmqp's reader."""

    def __init__(self, kernel, X, shape=()):
        self.kernel = kernel
        self.X = X
        n = len(X)
        points = np.vstack([X, X[:3] + 0.5])
        if not isinstance(kernel, svmqp.Linear):
            values, vectors = np.linalg.eigh(kernel(points, points))
            points = vectors * np.sqrt(np.maximum(values, 0))
        self.w = cp.Variable((points.shape[1], *shape))
        self.b = cp.Variable(shape)
        self.values = points[:n] @ self.w
        self.norm2 = cp.sum_squares(self.w)
        self.at = lambda _: points[n:] @ self.w

    def outputs(self, k):
        return Explicit(self.kernel, self.X, (k,))

    def another(self, name, kernel):
        return Explicit(kernel, self.X)


def draw(seed):
    """The arguments of `solve`, and the plain cvxpy problem."""
    random = np.random.default_rng([seed, 1])
    X = random.normal(size=(random.integers(4, 13), random.integers(2, 5)))
    y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * random.normal(size=len(X))
    kernel = random.choice([svmqp.Linear(), svmqp.Linear(), svmqp.RBF(0.5), svmqp.Laplacian(0.3)])
    formulation = Drawn(seed, isinstance(kernel, svmqp.Linear))
    data = svmqp.Data(X, y, np.ones(len(X)), np.arange(len(X)))
    return (formulation, X, y, kernel), formulation.primal(Explicit(kernel, X), data)
