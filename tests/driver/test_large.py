"""Each method that only larger problems reach, against a solve that takes another route."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.datasets import make_classification, make_friedman1
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics.pairwise import laplacian_kernel, polynomial_kernel, rbf_kernel

import svmqp


def assert_soft_margin_optimum(solution, K, y, C):
    """The textbook conditions, on a kernel matrix from elsewhere."""
    y = np.where(y > 0, 1.0, -1.0)
    alpha, margin = y * solution.coef, y * (K @ solution.coef + solution.b)
    assert alpha.min() >= 0
    assert alpha.max() <= C
    assert abs(solution.coef.sum()) <= 1e-8 * alpha.max()
    assert margin[alpha < C].min() >= 1 - 1e-8
    assert margin[alpha > 0].max() <= 1 + 1e-8


@pytest.mark.parametrize(
    ("features", "kernel", "reference", "C"),
    [
        (6, svmqp.RBF(0.1), lambda X: rbf_kernel(X, gamma=0.1), 10.0),
        (6, svmqp.RBF(0.1), lambda X: rbf_kernel(X, gamma=0.1), 1e-4),
        (6, svmqp.RBF(0.02), lambda X: rbf_kernel(X, gamma=0.02), 1e3),
        (6, svmqp.RBF(5.0), lambda X: rbf_kernel(X, gamma=5.0), 10.0),
        (450, svmqp.RBF(0.002), lambda X: rbf_kernel(X, gamma=0.002), 10.0),
        (6, svmqp.Polynomial(3, 0.2, 1.0), lambda X: polynomial_kernel(X, gamma=0.2), 1.0),
        (6, svmqp.Laplacian(0.2), lambda X: laplacian_kernel(X, gamma=0.2), 10.0),
    ],
    ids=["shrinking", "tiny C", "large C", "mostly free", "cached", "polynomial", "not fused"],
)
def test_working_sets(features, kernel, reference, C):
    X, y = make_classification(2600, features, flip_y=0.1, weights=[0.7], random_state=0)
    solution = svmqp.solve(svmqp.SoftMargin(C), X, y, kernel=kernel)
    assert_soft_margin_optimum(solution, reference(X), y, C)


def test_a_row_cache_that_fills_up():
    X, y = make_classification(1500, 6, flip_y=0.1, random_state=0)
    with svmqp.configure(memory_limit=8e6):
        solution = svmqp.solve(svmqp.SoftMargin(), X, y, kernel=svmqp.Laplacian(0.2))
    assert_soft_margin_optimum(solution, laplacian_kernel(X, gamma=0.2), y, 1.0)


def test_two_equalities_give_the_equivalent_solutions():
    X, y = make_friedman1(2500, 5, noise=1.0, random_state=0)
    kernel = svmqp.RBF(1.0)
    tube = svmqp.solve(svmqp.NuTube(10.0, 0.4), X, y, kernel=kernel)
    same = svmqp.solve(svmqp.EpsilonTube(10.0, tube.summary["epsilon"]), X, y, kernel=kernel)
    np.testing.assert_allclose(tube.predict(X), same.predict(X), atol=1e-7)
    nu = svmqp.solve(svmqp.NuMargin(0.3), X, y > 14, kernel=kernel)
    same = svmqp.solve(svmqp.SoftMargin(nu.summary["equivalent C"]), X, y > 14, kernel=kernel)
    np.testing.assert_allclose(nu.values / nu.summary["rho"], same.values, atol=1e-7)


def sparse_problem(rows, features, density):
    rng = np.random.default_rng(0)
    X = sparse.random_array((rows, features), density=density, format="csr", rng=rng)
    return X, np.sign(X @ rng.normal(size=features) + 0.3 * rng.normal(size=rows) - 0.5)


@pytest.mark.parametrize("formulation", [svmqp.SoftMargin(), svmqp.SquaredHinge()], ids=str)
@pytest.mark.parametrize("shape", [(7000, 60, 0.1), (900, 3000, 0.003)], ids=["narrow", "wide"])
def test_sparse_linear_methods(formulation, shape):
    X, y = sparse_problem(*shape)
    solution = svmqp.solve(formulation, X, y)
    optimum = svmqp.problem(formulation, X, y).solve(cp.CLARABEL)
    assert solution.kkt.worst < 1e-8
    assert solution.primal_objective == pytest.approx(optimum, rel=1e-7)


def test_an_l1_penalty_leaves_exact_zeros():
    X, y = sparse_problem(200, 400, 0.03)
    formulation = svmqp.PenalisedIntercept(l1=True)
    solution = svmqp.solve(formulation, X, y)
    problem = svmqp.problem(formulation, X, y)
    assert solution.primal_objective == pytest.approx(problem.solve(cp.CLARABEL), rel=1e-7)
    np.testing.assert_array_equal(solution.w != 0, np.abs(problem.var_dict["w"].value) > 1e-4)


def test_least_squares_beyond_the_memory_limit():
    X, y = make_friedman1(1200, 5, random_state=0)
    formulation, kernel = svmqp.LeastSquaresRegression(100.0), svmqp.RBF(2.0)
    with svmqp.configure(memory_limit=4e6):
        solution = svmqp.solve(formulation, X, y, kernel=kernel)
    K = rbf_kernel(X, gamma=2.0) + np.eye(1200) / 100
    system = np.block([[0, np.ones(1200)], [np.ones((1200, 1)), K]])
    direct = np.linalg.solve(system, [0, *y])
    np.testing.assert_allclose([solution.b, *solution.coef], direct, atol=1e-6)


def test_a_nu_tube_with_targets_far_beyond_what_c_can_fit():
    X, y = make_friedman1(2000, 5, noise=1.0, random_state=0)
    solution = svmqp.solve(svmqp.NuTube(1.0, 0.45), X, 1e5 * y, kernel=svmqp.RBF(1.0))
    # So small a g leaves the order of the residuals as that of y.
    extremes = np.argsort(y)[np.r_[:450, -450:0]]
    assert len(np.setxor1d(solution.support, extremes)) <= 4
    assert solution.raw.status == "solved"
    assert solution.stats.finish_steps < 50


def test_a_collapsed_nu_margin_is_explained_without_a_step_for_each_row():
    X, y = make_classification(4000, 6, flip_y=0.5, random_state=0)
    with pytest.raises(svmqp.NoSolutionError, match="w = 0") as caught:
        svmqp.solve(svmqp.NuMargin(0.5), X, y)
    assert caught.value.best.stats.finish_steps == 0
    assert svmqp.solve(svmqp.NuMargin(1.001 * caught.value.limit), X, y).norm2 > 0


def documents(n=1200, d=6000):
    random = np.random.default_rng(0)
    X = sparse.random_array((n, d), density=10 / d, rng=random, format="csr")
    return X, X @ random.normal(size=d) + 0.5 * random.normal(size=n) > 0.2


@pytest.mark.parametrize("shift", [0, 1000])
def test_sparse_rows_beside_two_large_dense_columns(shift):
    X, y = documents()
    heavy = shift + np.random.default_rng(1).normal(size=(len(y), 2)) @ [[100, 30], [0, 20]]
    X = sparse.hstack([heavy + 50 * y[:, None], X], format="csr")
    solution = svmqp.solve(svmqp.SoftMargin(1.0), X, y)
    sign = np.where(y, 1, -1)
    alpha, margin = sign * solution.coef, sign * (X @ solution.w + solution.b)
    assert (np.abs(solution.coef @ X - solution.w) <= 1e-9 * (alpha @ abs(X)) + 1e-12).all()
    assert margin[alpha < 1].min() >= 1 - 1e-8
    assert margin[alpha > 0].max() <= 1 + 1e-8
    assert solution.stats.iterations < 500 * len(y)


@pytest.mark.parametrize("formulation", [svmqp.SoftMargin(1e4), svmqp.SquaredHinge(100.0)])
def test_empty_sparse_rows_of_both_classes(formulation):
    X, y = documents()
    X = sparse.csr_array(X * (np.arange(len(y)) >= 200)[:, None])
    solution = svmqp.solve(formulation, X, y)
    # The other rows can be separated at little cost, so the empty ones decide b.
    balance = 2 * y[:200].mean() - 1
    expected = np.sign(balance) if isinstance(formulation, svmqp.SoftMargin) else balance
    assert solution.b == pytest.approx(expected, abs=0.02)
    assert solution.raw.status == "solved"
    assert solution.stats.iterations < 2000 * len(y)


def test_a_linear_program_with_more_terms_than_one_face_holds():
    class Deviations(svmqp.Regression):
        def primal(self, f, data):
            return cp.Problem(cp.Minimize(cp.norm1(data.y - f.values - f.b)))

    X, y = make_friedman1(5000, 5, noise=1.0, random_state=0)
    solution = svmqp.solve(Deviations(), X, y)
    other = QuantileRegressor(alpha=0, solver="highs-ipm").fit(X, y)
    np.testing.assert_allclose(solution.w, other.coef_, atol=1e-6)


def test_uniqueness_among_thousands_of_free_vectors():
    X, y = make_classification(1800, 6, flip_y=0.1, random_state=0)
    narrow = svmqp.RBF(20.0)
    solution = svmqp.solve(svmqp.SoftMargin(100.0), X, y, kernel=narrow)
    assert len(solution.on_margin) > 1500
    assert solution.unique
    # The kernel cannot tell these twins from their rows, but they are not merged as repeats.
    twins = np.vstack([X, X[:50] + 1e-13]), np.append(y, y[:50])
    assert not svmqp.solve(svmqp.SoftMargin(100.0), *twins, kernel=narrow).unique


@pytest.mark.parametrize("C", [1e-3, 1.0, 1e4])
def test_many_repeats_under_a_squared_loss_are_the_same_as_weights(C):
    random = np.random.default_rng(0)
    X = random.normal(size=(500, 4))
    y, rows = X[:, 0] + random.normal(size=500) > 0, random.integers(0, 500, 6000)
    counts = np.bincount(rows, minlength=500)
    repeated = svmqp.solve(svmqp.SquaredHinge(C), X[rows], y[rows])
    weighted = svmqp.solve(svmqp.SquaredHinge(C), X, y, sample_weight=counts)
    assert_allclose(repeated.w, weighted.w, rtol=1e-9)
    assert_allclose(repeated.coef, weighted.coef[rows] / counts[rows], atol=1e-9 * C)
    assert repeated.unique
