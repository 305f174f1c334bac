"""What the core assumes of cvxpy and the solvers. A failure here means that a library changed."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import svmqp

SOLVERS = sorted({"OSQP", "CLARABEL", "SCS", "HIGHS", "PIQP"} & set(cp.installed_solvers()))


def test_cvxpy_prices_the_left_side_less_the_right():
    x = cp.Variable()
    for objective in (cp.Minimize(x**2), cp.Maximize(-(x**2))):
        for constraint, price in ((x == 1, -2), (x <= -1, 2), (x >= 1, 2)):
            cp.Problem(objective, [constraint]).solve("CLARABEL")
            assert constraint.dual_value == pytest.approx(price, abs=1e-6)


def test_the_intercept_is_the_price_of_the_duals_equality():
    problem = svmqp.problem(svmqp.SoftMargin(10), [[0], [1], [3], [4]], [0, 0, 1, 1], side="dual")
    problem.solve("CLARABEL")
    (equality,) = (c for c in problem.constraints if c.label == "b")
    assert equality.dual_value == pytest.approx(-2, abs=1e-6)


def test_cvxpy_takes_a_matrix_on_trust_when_told_to():
    X = np.random.default_rng(0).normal(size=(40, 2)) * 1000
    assert cp.quad_form(cp.Variable(40), X @ X.T - 1e-6 * np.eye(40), assume_PSD=True).is_convex()


@pytest.mark.parametrize("solver", SOLVERS)
def test_multipliers_come_back_with_the_protocols_signs(solver):
    identity = sparse.csc_matrix(np.eye(4))
    lower, upper = np.array([1, -np.inf, 3, -5]), np.array([np.inf, -2, 3, 5])
    qp = svmqp.QP(identity, np.zeros(4), identity, lower, upper)
    raw = svmqp.Cvxpy(solver).solve(qp, svmqp.Limits())
    assert raw.status == "solved"
    assert_allclose([raw.x, -raw.y], [[1, -2, 3, 0]] * 2, atol=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
def test_an_infeasible_qp_is_not_called_solved(solver):
    A, P = sparse.csc_matrix(np.ones((2, 1))), sparse.csc_matrix(np.eye(1))
    qp = svmqp.QP(P, np.zeros(1), A, np.array([1, -np.inf]), np.array([np.inf, 0]))
    assert svmqp.Cvxpy(solver).solve(qp, svmqp.Limits()).status != "solved"


@pytest.mark.parametrize("solver", sorted(set(SOLVERS) - {"PIQP"}))
def test_a_solver_heeds_the_time_limit(solver):
    random = np.random.default_rng(0)
    A, bound = sparse.csc_matrix(random.normal(size=(300, 100))), random.uniform(size=300)
    qp = svmqp.QP(sparse.csc_matrix(np.eye(100)), random.normal(size=100), A, -bound, bound)
    backend = svmqp.Cvxpy(solver)
    stopped, whole = (backend.solve(qp, svmqp.Limits(limit)) for limit in (1e-6, None))
    assert (stopped.status, whole.status) == ("limit", "solved")
    assert stopped.iterations < whole.iterations
