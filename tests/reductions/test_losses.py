"""A loss reaches the native backend however it is spelt, with the optimum that Clarabel finds."""

from collections.abc import Callable
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import svmqp

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3))
TARGETS = np.sin(2 * X[:, 0]) + X[:, 1] + 0.5 * rng.normal(size=40)
WEIGHTS = rng.uniform(0.5, 2, size=40)
WIDTHS = rng.uniform(0.05, 1, size=40)


@dataclass(frozen=True)
class WithLoss(svmqp.Regression):
    loss: Callable
    C: float = 2.0

    def primal(self, f, data):
        loss = self.loss(data.y - f.values - f.b)
        loss, constraints = loss if isinstance(loss, tuple) else (loss, [])
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * data.weight @ loss), constraints)


def one_slack_tube(r):
    xi = cp.Variable(r.size, nonneg=True)
    return xi, [r <= 0.3 + xi, -r <= 0.3 + xi]


def huber_by_slacks(r):
    core, tail = cp.Variable(r.size), cp.Variable(r.size, nonneg=True)
    return cp.square(core) + tail, [cp.abs(r) <= core + tail, core >= 0, core <= 0.5]


def capped_slack(r):
    xi = cp.Variable(r.size, bounds=[0, 1.5])
    return xi, [cp.abs(r) <= xi]


def split_residual(r):
    over, under = cp.Variable(r.size, nonneg=True), cp.Variable(r.size, nonneg=True)
    return 0.2 * over + cp.square(under), [r == over - under]


LOSSES = {
    "tube": lambda r: cp.pos(cp.abs(r) - 0.3),
    "tube as a maximum": lambda r: cp.maximum(cp.abs(r), 0.3),
    "tube of each row's width": lambda r: cp.pos(cp.abs(r) - WIDTHS),
    "one-sided square": lambda r: cp.square(cp.pos(r)) + 0.1 * cp.neg(r),
    "squared tube": lambda r: cp.square(cp.pos(cp.abs(r) - 0.2)),
    "huber": lambda r: cp.huber(r, 0.4),
    "huberised tube": lambda r: cp.huber(cp.pos(r - 0.1), 0.4) + cp.huber(cp.neg(r + 0.1), 0.2),
    "five lines": lambda r: cp.maximum(-3 * r - 1, -r, 0.1, r, 2 * r - WIDTHS),
    "nested": lambda r: cp.pos(cp.pos(r) + 2 * cp.pos(r - 1) + cp.neg(r) - 0.2),
    "square of a sum": lambda r: cp.square(cp.pos(r - 0.1) + cp.neg(r + 0.3)),
    "rows of a matrix": lambda r: cp.max(cp.vstack([r - 0.1, -2 * r, 0 * r]), axis=0),
    "no zero slope": lambda r: cp.square(cp.pos(r)) + cp.maximum(-r, -2 * r - 1, -3 * r - 3),
    "one slack": one_slack_tube,
    "huber by slacks": huber_by_slacks,
    "capped slack": capped_slack,
    "split residual": split_residual,
}


def assert_native_and_optimal(formulation, kernel):
    arguments = {"kernel": kernel, "sample_weight": WEIGHTS}
    solution = svmqp.solve(formulation, X, TARGETS, **arguments)
    assert solution.backend == "native"
    assert solution.kkt.worst < 1e-10
    reference = svmqp.problem(formulation, X, TARGETS, **arguments).solve(cp.CLARABEL)
    assert solution.primal_objective == pytest.approx(reference, rel=1e-6, abs=1e-6)
    return solution


@pytest.mark.parametrize("kernel", [svmqp.Linear(), svmqp.RBF(0.5)], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_every_spelling_is_native(name, kernel):
    assert_native_and_optimal(WithLoss(LOSSES[name]), kernel)


@pytest.mark.parametrize("C", [1e-8, 1.0, 1e12])
@pytest.mark.parametrize("loss", [LOSSES["tube"], one_slack_tube])
def test_a_tube_has_the_support_of_the_built_in_one(loss, C):
    spelt = svmqp.solve(WithLoss(loss, C), X, TARGETS, kernel=svmqp.RBF(1.0))
    built_in = svmqp.solve(svmqp.EpsilonTube(C, 0.3), X, TARGETS, kernel=svmqp.RBF(1.0))
    np.testing.assert_array_equal(spelt.support, built_in.support)
    np.testing.assert_allclose(spelt.coef, built_in.coef, rtol=1e-7, atol=1e-10 * min(C, 1))


@given(st.lists(st.tuples(st.integers(-4, 4), st.integers(-4, 4)), min_size=1, max_size=6))
def test_any_maximum_of_lines(lines):
    def loss(r):
        return cp.maximum(r, -r, *(slope / 2 * r + offset / 4 for slope, offset in lines))

    assert_native_and_optimal(WithLoss(loss), svmqp.RBF(0.5))


def test_a_loss_of_two_arguments_runs_natively():
    class FreeTube(svmqp.Regression):
        def primal(self, f, data):
            epsilon = cp.Variable(nonneg=True)
            outside = cp.pos(cp.abs(data.y - f.values - f.b) - epsilon)
            return cp.Problem(cp.Minimize(f.norm2 / 2 + 0.4 * data.n * epsilon + cp.sum(outside)))

    solution = svmqp.solve(FreeTube(), X, TARGETS, kernel=svmqp.RBF(0.5))
    built_in = svmqp.solve(svmqp.NuTube(1.0, 0.4), X, TARGETS, kernel=svmqp.RBF(0.5))
    assert solution.backend == "native"
    np.testing.assert_allclose(solution.values, built_in.values, atol=1e-9)
