"""A primal in `f.w` has the rows, roles and support of the same primal in `f.values`."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from written import LABELS, SET_A, hinge, overlapping, written

import svmqp
from svmqp import Classification, MultiClassification, Regression

SPELLINGS = {
    "loop": lambda f, d: [d.y[i] * (d.X[i] @ f.w + f.b) >= 1 for i in range(d.n)],
    "w first": lambda f, d: [y * (f.w.T @ x + f.b) >= 1 for x, y in zip(d.X, d.y, strict=True)],
    "by class": lambda f, d: [d.X[d.y > 0] @ f.w + f.b >= 1, d.X[d.y < 0] @ f.w + f.b <= -1],
    "transposed": lambda f, d: [cp.multiply(d.y, f.w @ d.X.T + f.b) >= 1],
    "reversed": lambda f, d: [cp.multiply(d.y[::-1], d.X[::-1] @ f.w + f.b) >= 1],
    "signed rows": lambda f, d: [(d.y[:, None] * d.X) @ f.w + d.y * f.b >= 1],
    "scaled": lambda f, d: [0.3 * d.y[i] * (d.X[i] @ f.w + f.b) >= 0.3 for i in range(d.n)],
    "by feature": lambda f, d: [
        d.y[i] * (sum(x * f.w[j] for j, x in enumerate(d.X[i])) + f.b) >= 1 for i in range(d.n)
    ],
}


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_the_hard_margin_of_homework(spelling):
    mine = written(Classification, lambda f, g, d: [0, *spelling(f, d)])
    s = svmqp.solve(mine, SET_A, LABELS)
    assert s.support.tolist() == s.on_margin.tolist() == [1, 2]
    assert s.margin_width == pytest.approx(2)
    assert s.roles.tolist() == ["outside margin", "on margin", "on margin", "outside margin"]

    X, _ = overlapping(20)
    y = X[:, 0] > X[:, 1]
    known = svmqp.solve(svmqp.HardMargin(), X, y)
    assert_allclose(svmqp.solve(mine, X, y).pull, known.coef, atol=1e-7)
    assert sorted(svmqp.Classifier(mine, kernel=svmqp.Linear()).fit(X, y).support_) == list(
        known.support
    )


def hinges_in_a_loop(f, g, d):
    losses = [cp.pos(1 - d.y[i] * (d.X[[i]] @ f.w + f.b)[0]) for i in range(d.n)]
    return [sum(weight * loss for weight, loss in zip(d.weight, losses, strict=True))]


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_repeated_rows_and_a_row_of_zeros(form):
    X, y = overlapping(12)
    X[3] = 0
    X = np.vstack([X, X[:5]])
    y = np.append(y, y[:5] * [1, -1, 1, -1, -1])
    weight = np.arange(1.0, 18) / 9
    mine, known = (
        svmqp.solve(each, form(X), y, sample_weight=weight)
        for each in (written(Classification, hinges_in_a_loop), svmqp.SoftMargin(1))
    )
    assert mine.roles.tolist() == known.roles.tolist()
    assert mine.margin_width == pytest.approx(known.margin_width)
    assert_allclose(mine.pull, known.coef, atol=1e-8)


def test_a_regression_with_no_intercept():
    X, _ = overlapping(15)
    y = X @ [1, 2, 3] + np.sin(9 * X[:, 0])
    mine, known = (
        svmqp.solve(written(Regression, build), X, y)
        for build in (
            lambda f, g, d: [cp.sum(cp.pos(cp.abs(d.y - f.w @ d.X.T) - 0.5))],
            lambda f, g, d: [cp.sum(cp.pos(cp.abs(d.y - f.values) - 0.5))],
        )
    )
    assert 0 < len(known.support) < 15
    assert_allclose(mine.pull, known.coef, atol=1e-8)


def test_several_outputs():
    class Looped(MultiClassification):
        def primal(self, f, data):
            f = f.outputs(data.k)
            xi = cp.Variable(data.n, nonneg=True)
            margins = [
                x @ f.w[:, y] - x @ f.w[:, rival] >= 1 - xi[i]
                for i, (x, y) in enumerate(zip(data.X, data.y, strict=True))
                for rival in range(data.k)
                if rival != y
            ]
            return cp.Problem(cp.Minimize(f.norm2 / 2 + cp.sum(xi)), margins)

    X, _ = overlapping(18)
    y = X.argmax(axis=1)
    mine = svmqp.solve(Looped(), X, y)
    known = svmqp.solve(svmqp.CrammerSinger(1, intercept_scaling=0), X, y)
    assert_allclose(mine.pull, known.coef, atol=1e-7)


@pytest.mark.parametrize("on_w", [lambda w: [cp.norm1(w)], lambda w: [0, w <= 0.8]])
def test_a_term_on_the_weights_is_about_no_row(on_w):
    def build(f, g, d):
        cost, *bounds = on_w(f.w)
        return [cost + 10 * cp.sum(hinge(g, d)), *bounds]

    # The row x = 1 has the coefficients of w itself.
    s = svmqp.solve(written(Classification, build), SET_A + 1, LABELS)
    assert s.support.tolist() == [1, 2]


def test_an_intercept_of_the_wrong_sign_is_refused_in_a_loop_too():
    def build(f, g, d):
        return [0, *(d.y[i] * (d.X[i] @ f.w - f.b) >= 1 for i in range(d.n))]

    with pytest.raises(svmqp.DeclarationError, match=r"\(-1\)·f.b"):
        svmqp.solve(written(Classification, build), SET_A, LABELS)


def test_support_that_is_not_defined_is_not_reported_as_empty():
    X, _ = overlapping(8)
    mine = written(Regression, lambda f, g, d: [cp.sum(cp.pos(1 - np.diff(d.X, axis=0) @ f.w))])
    s = svmqp.solve(mine, X, np.arange(8.0))
    assert s.support.tolist() == list(range(8))
    assert set(s.roles) == {"undefined"}
    assert "Support vectors are not defined" in str(s)


@pytest.mark.parametrize("base", [Classification, Regression, MultiClassification])
def test_the_time_limit_stops_a_long_reading(base):
    def build(f, g, d):
        return [0, *(g[i] >= -1 for i in range(d.n))]

    X, y = overlapping(900)
    s = svmqp.solve(written(base, build), X, y, svmqp.RBF(1.0), time_limit=1e-6)
    assert not s.kkt.ok
    assert "while the declaration was read" in str(s)
    assert s.predict(X).shape == (900,)
