from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest
from sklearn.datasets import make_moons
from sklearn.metrics.pairwise import rbf_kernel

import svmqp

X, Y = make_moons(60, noise=0.25, random_state=0)
RBF = svmqp.RBF(1.0)


def test_six_solves_agree():
    comparison = svmqp.compare(svmqp.SoftMargin(2.0), X, Y, kernel=RBF)
    assert comparison.agree
    assert {(s.side, s.backend) for s in comparison.solutions} == {
        (side, backend) for side in ("primal", "dual") for backend in ("osqp", "clarabel", "native")
    }
    table = comparison.to_frame()
    assert (table["Δsupport"] == 0).all()
    assert (table["raw residual"] > table["residual"]).all()


def test_a_failing_backend_is_a_row():
    class GivesUp:
        name = "gives up"

        def solve(self, qp, limits):
            return svmqp.RawPoint(None, status="failed")

    comparison = svmqp.compare(svmqp.SoftMargin(), X, Y, backends=(GivesUp(), "native"))
    assert list(comparison.to_frame()["status"]) == ["failed", "failed", "certified", "certified"]
    assert "primal on gives up" in str(comparison)
    assert not svmqp.compare(svmqp.SoftMargin(), X, Y, backends=(GivesUp(),)).agree


def test_a_large_kernel_problem_is_left_to_native():
    big = make_moons(3100, noise=0.2, random_state=0)
    comparison = svmqp.compare(svmqp.SoftMargin(), *big, kernel=RBF, backends=("osqp", "native"))
    assert list(comparison.to_frame()["status"]) == ["too slow"] * 2 + ["certified"] * 2
    assert comparison.agree


def test_no_solution_is_an_error():
    with pytest.raises(svmqp.NoSolutionError, match="not separable"):
        svmqp.compare(svmqp.HardMargin(), X, Y)


@dataclass(frozen=True)
class Misderived(svmqp.SoftMargin):
    box: float = 1.0
    half: float = 0.5
    gain: float = 1.0
    balanced: bool = True

    def dual(self, K, data):
        alpha = cp.Variable(data.n, name="margin")
        objective = self.gain * cp.sum(alpha) - self.half * K.quad(cp.multiply(data.y, alpha))
        balance = [(data.y @ alpha == 0).set_label("b")] * self.balanced
        return cp.Problem(cp.Maximize(objective), [alpha >= 0, alpha <= self.box, *balance])


@pytest.mark.parametrize(
    ("mistake", "pointer"),
    [
        ({"box": 2.0}, "highest coef allowed"),
        ({"half": 1.0}, "K.quad has the factor 1"),
        ({"gain": 2.0}, "linear term"),
        ({"balanced": False}, "free variables (b)"),
    ],
)
def test_a_wrong_dual_is_named(mistake, pointer):
    comparison = svmqp.compare(Misderived(**mistake), X, Y, kernel=RBF)
    assert not comparison.agree
    assert "is not the dual of its primal" in str(comparison)
    assert pointer in str(comparison)
    with pytest.raises(svmqp.DualMismatchError):
        svmqp.solve(Misderived(**mistake), X, Y, kernel=RBF, side="dual")


def test_the_bordered_system_is_the_textbook_one():
    y = 2.0 * Y - 1
    matrix, rhs = svmqp.linear_system(svmqp.LeastSquares(4.0), X, y, kernel=RBF)
    omega = np.outer(y, y) * rbf_kernel(X, gamma=1.0) + np.eye(60) / 4
    np.testing.assert_allclose(matrix, np.block([[0, y], [y[:, None], omega]]), atol=1e-14)
    np.testing.assert_array_equal(rhs, [0, *np.ones(60)])
    solution = svmqp.solve(svmqp.LeastSquares(4.0), X, y, kernel=RBF)
    expected = [solution.b, *solution.multipliers["margin"]]
    np.testing.assert_allclose(np.linalg.solve(matrix, rhs), expected, atol=1e-11)
    with pytest.raises(svmqp.DeclarationError, match="inequality"):
        svmqp.linear_system(svmqp.SoftMargin(), X, y)
