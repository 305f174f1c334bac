"""The general route against plain cvxpy with Clarabel: `python -m benchmarks.general_route`.

The target is 1.3 times cvxpy's time plus 20 ms, which is a ratio of 1.3 in the last column.
"""

import time
import warnings
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

import svmqp
from examples.gallery.lp_multiple_kernels import LpMultipleKernels
from examples.gallery.support_matrix_machine import SupportMatrixMachine

ROWS = 400
ALLOWANCE = 0.02
REPEATS = 2
OTHERS = svmqp.RBF(0.05), svmqp.RBF(2.0)


@dataclass(frozen=True)
class Penalised(svmqp.Classification):
    """`build` gives the objective from f and the hinge losses."""

    build: object

    def primal(self, f, data):
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(self.build(f, hinge)))


def learnt_covariance(f, hinge):
    S = cp.Variable((f.w.size, f.w.size), symmetric=True)
    return cp.matrix_frac(f.w, S) + cp.trace(S) - cp.log_det(S) + cp.sum(hinge)


class TopTwo(svmqp.MultiClassification):
    def primal(self, f, data):
        f = f.outputs(data.k)
        is_true = np.eye(data.k)[data.y]
        of_class = cp.sum(cp.multiply(is_true, f.values), axis=1, keepdims=True)
        violations = 1 - is_true + f.values - of_class
        loss = cp.pos(cp.sum_largest(violations, 2, axis=1) / 2)
        return cp.Problem(cp.Minimize(f.norm2 / 2 + data.weight @ loss))


@dataclass(frozen=True)
class Lanckriet(svmqp.Classification):
    """The QCQP for the best mixture of the solve's kernel and these others."""

    others: tuple

    def dual(self, K, data):
        alpha = cp.Variable(data.n, name="alpha")
        t = cp.Variable(name="t")
        kernels = [K, *(K.another(f"f{m}", kernel) for m, kernel in enumerate(self.others, 1))]
        bounds = [each.quad(cp.multiply(data.y, alpha)) <= t for each in kernels]
        box = [alpha >= 0, alpha <= data.weight, data.y @ alpha == 0]
        return cp.Problem(cp.Maximize(cp.sum(alpha) - t / 2), bounds + box)

    def evaluate(self, new):
        return new.g + sum(new.functions.values())


class Poisson(svmqp.Regression):
    def primal(self, f, data):
        rate = f.values + f.b
        likelihood = data.weight @ (cp.multiply(data.y, cp.log(rate)) - rate)
        return cp.Problem(cp.Maximize(likelihood - f.norm2 / 2))


class Budget(svmqp.Regression):
    def primal(self, f, data):
        error = cp.sum_squares(f.values + f.b - data.y)
        return cp.Problem(cp.Minimize(cp.norm1(f.w)), [error <= 0.9 * data.n * data.y.var()])


def cases():
    random = np.random.default_rng(0)
    X = random.normal(size=(ROWS, 10))
    y = np.sign(X[:, 0] + X[:, 1] * X[:, 2] + 0.5 * random.normal(size=ROWS))
    classes = np.argmax(X[:, :4] + 0.5 * random.normal(size=(ROWS, 4)), axis=1)
    counts = 1.0 + random.poisson(2 + np.sin(X[:, 0]))
    images = random.normal(size=(ROWS, 144))
    labels = np.sign(images @ np.outer(*random.normal(size=(2, 12))).ravel())
    rbf = svmqp.RBF(0.1)
    lp_weights = Penalised(lambda f, hinge: cp.pnorm(f.w, 1.5) + cp.sum(hinge))
    lp_slacks = Penalised(lambda f, hinge: f.norm2 / 2 + 30 * cp.pnorm(hinge, 3))
    return {
        "support matrix machine": (SupportMatrixMachine((12, 12)), images, labels),
        "lp-norm kernels": (LpMultipleKernels(OTHERS), X[:250], y[:250], rbf),
        "Lanckriet's QCQP": (Lanckriet(OTHERS), X[:250], y[:250], rbf),
        "top-2 SVM": (TopTwo(), X, classes),
        "Poisson likelihood": (Poisson(), X, counts, rbf),
        "learnt covariance": (Penalised(learnt_covariance), X, y),
        "1.5-norm of w": (lp_weights, X, y),
        "3-norm of the slacks": (lp_slacks, X, y),
        "budget of squares": (Budget(), X, counts),
    }


def plain(*arguments):
    with warnings.catch_warnings(action="ignore"):
        svmqp.problem(*arguments).solve("CLARABEL")


def seconds(solve, arguments):
    """The least processor time of a few calls."""
    times = []
    for _ in range(REPEATS):
        started = time.process_time()
        solve(*arguments)
        times.append(time.process_time() - started)
    return min(times)


if __name__ == "__main__":
    print(f"{'':24}{'svmqp':>8}{'cvxpy':>8}{'ratio':>7}")
    for name, arguments in cases().items():
        ours = seconds(svmqp.solve, arguments)
        theirs = seconds(plain, arguments)
        print(f"{name:24}{ours:8.3f}{theirs:8.3f}{(ours - ALLOWANCE) / theirs:7.2f}")
