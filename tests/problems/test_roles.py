"""What a solution says about each row."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from written import hinge, overlapping, written

import svmqp
from svmqp import Classification, Regression

X, Y = overlapping(80)


def wasserstein(f, g, d):
    """The distributionally robust SVM of Shafieezadeh-Abadeh, Kuhn and Mohajerin Esfahani."""
    m = cp.multiply(d.y, g)
    t = cp.Variable(d.n, nonneg=True)
    lam = cp.Variable(name="lam")
    kept = (1 - m <= t).set_label("kept")
    return [0.02 * lam + cp.sum(t) / d.n, kept, 1 + m - lam / 2 <= t, f.norm <= lam]


def test_a_row_with_several_constraints():
    s = svmqp.solve(written(Classification, wasserstein, ridge=0), X, Y)
    margins = Y * s.decision_function(X)
    lam = s.variables["lam"]
    assert (margins < -0.1).any()
    assert ((s.roles == "misclassified") == (margins < 0)).all()
    kinks = np.array([1, lam / 4, lam / 2 - 1])
    assert (np.abs(margins[s.on_margin, None] - kinks).min(axis=1) < 1e-6).all()
    assert_allclose(s.kkt.per_row()["alpha"], s.multipliers["kept"], atol=1e-12)
    assert s.kkt.per_row()["alpha"].max() == pytest.approx(1 / 80)


@pytest.mark.parametrize("second", [-0.5, 0.0, 0.5])
def test_only_the_kink_at_the_margin_is_on_the_margin(second):
    def build(f, g, d):
        return [cp.sum(hinge(g, d)) + 9 * cp.sum(cp.pos(second - cp.multiply(d.y, g)))]

    s = svmqp.solve(written(Classification, build), X, Y, svmqp.RBF(0.1))
    margins = Y * s.decision_function(X)
    assert np.isclose(margins, second).any()
    assert ((s.roles == "on margin") == np.isclose(margins, 1)).all()
    assert_allclose(s.kkt.per_row()["slack"], np.maximum(1 - margins, 0), atol=1e-8)


@pytest.mark.parametrize("ridge", [0.5, 1, 7])
def test_alpha_is_the_multiplier_whatever_the_ridge(ridge):
    s = svmqp.solve(written(Classification, lambda f, g, d: [cp.sum(hinge(g, d))], ridge), X, Y)
    known = svmqp.solve(svmqp.SoftMargin(0.5 / ridge), X, Y)
    assert_allclose(s.kkt.per_row()["alpha"], 2 * ridge * known.multipliers["margin"], atol=1e-8)


def test_a_tube_whose_slack_serves_both_sides():
    def build(f, g, d):
        xi = cp.Variable(d.n, nonneg=True)
        epsilon = cp.Variable()
        residual = d.y - g
        return [
            cp.sum(xi) + 0.3 * d.n * epsilon,
            residual <= epsilon + xi,
            -residual <= epsilon + xi,
        ]

    y = X[:, 0] + np.sin(3 * X[:, 1])
    mine, known = (
        svmqp.solve(each, X, y) for each in (written(Regression, build), svmqp.NuTube(nu=0.3))
    )
    assert mine.roles.tolist() == known.roles.tolist()


@pytest.mark.parametrize("target", [7.3, 0.1])
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("seed", range(3))
def test_a_constant_target_needs_no_support(seed, kernel, target):
    rows = np.random.default_rng(seed).normal(size=(10, 1))
    model = svmqp.NuSVR(nu=0.3, kernel=kernel).fit(rows, np.full(10, target))
    assert not len(model.support_)
    assert_allclose(model.predict(rows + 0.5), target, rtol=1e-14)


def test_a_tiny_cost_keeps_its_support():
    s = svmqp.solve(svmqp.EpsilonTube(C=1e-14, epsilon=0.0), X, X[:, 0])
    assert len(s.support) == 80
