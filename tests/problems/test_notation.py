"""Notation that cvxpy takes in another sense than its author does."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from written import LABELS, SET_A, overlapping, written

import svmqp
from svmqp import Classification, Regression

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*This use of")


@pytest.mark.parametrize(
    "build",
    [
        lambda f, g, d: [0, d.y * g >= 1],
        lambda f, g, d: [0, g * d.y >= 1 - cp.Variable(d.n, bounds=[0, 0.1])],
        lambda f, g, d: [cp.sum(cp.pos(1 - d.y * g))],
        lambda f, g, d: [d.weight @ cp.pos(1 - d.y * g)],
    ],
)
def test_a_star_between_vectors_is_refused(build):
    with pytest.raises(svmqp.DeclarationError, match=r"cp\.multiply"):
        svmqp.solve(written(Classification, build), SET_A, LABELS)


def test_a_star_in_a_dual_is_refused():
    class Starred(Classification):
        def dual(self, K, data):
            alpha = cp.Variable(data.n, nonneg=True)
            return cp.Problem(cp.Maximize(cp.sum(alpha) - K.quad(data.y * alpha) / 2))

    with pytest.raises(svmqp.DeclarationError, match=r"cp\.multiply"):
        svmqp.solve(Starred(), SET_A, LABELS)


def test_a_star_after_a_matrix_or_in_another_thread_is_no_mistake():
    def build(f, g, d):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: np.ones(3) * cp.Variable(3)).result()
        return [0, cp.multiply(d.y, d.X * f.w + f.b) >= 1]

    assert_allclose(svmqp.solve(written(Classification, build), SET_A, LABELS).w, [1])


@pytest.mark.parametrize("approx", [True, False])
@pytest.mark.parametrize("p", [4, 6, 10])
def test_an_even_power_charges_both_sides(p, approx):
    mine = written(Regression, lambda f, g, d: [cp.sum(cp.power(d.y - g, p, approx=approx))])
    arguments = mine, np.zeros((2, 1)), [-1.0, 1.0]
    s = svmqp.solve(*arguments)
    assert_allclose([s.b, s.primal_objective], [0, 2], atol=1e-8)
    with warnings.catch_warnings(action="ignore"):
        assert svmqp.problem(*arguments).solve("CLARABEL") == pytest.approx(2, rel=1e-5)


@pytest.mark.parametrize("loss", [lambda r: r**3, lambda r: r**1.5, lambda r: (cp.abs(r) - 1) ** 6])
def test_a_power_that_would_bound_the_residual_is_refused(loss):
    mine = written(Regression, lambda f, g, d: [cp.sum(loss(d.y - g))])
    with pytest.raises(svmqp.DeclarationError, match=r"cp\.abs"):
        svmqp.solve(mine, SET_A, LABELS)


@pytest.mark.parametrize(("approx", "optimum"), [(False, -1.0), (True, 0.0)])
def test_a_plain_problem_has_the_sixth_power_that_cvxpy_solves(approx, optimum):
    x = cp.Variable()
    problem = cp.Problem(cp.Minimize(cp.power(x, 6, approx=approx) + 6 * x))
    with warnings.catch_warnings(action="ignore"):
        problem.solve("CLARABEL")
    assert x.value == pytest.approx(optimum, abs=1e-3)
    x.value = -1.0
    assert svmqp.check_kkt(problem).ok == (not approx)


def test_a_number_in_an_array_with_no_axes(tmp_path):
    X, y = overlapping()
    for kind, number in (svmqp.SoftMargin, 2.0), (svmqp.NuMargin, 0.5):
        wrapped, plain = (svmqp.solve(kind(value), X, y) for value in (np.array(number), number))
        assert_allclose(wrapped.w, plain.w)
        svmqp.save(wrapped, tmp_path / "model.svmqp")
        assert_allclose(svmqp.load(tmp_path / "model.svmqp").w, plain.w)
    classes = X.argmax(axis=1)
    wrapped = svmqp.SVC(C=np.array(2), gamma=np.array(0.5), tol=np.array(1e-8)).fit(X, classes)
    assert_allclose(wrapped.dual_coef_, svmqp.SVC(C=2, gamma=0.5).fit(X, classes).dual_coef_)
    with pytest.raises(svmqp.InputError, match="C is"):
        svmqp.SoftMargin(np.array(-1.0))
