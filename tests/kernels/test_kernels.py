"""Kernels and their operators against the plain formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist

import svmqp
from svmqp.kernels.functions import as_matrix


def rbf(A, B):
    return np.exp(-0.3 * cdist(A, B, "sqeuclidean"))


KERNELS = {
    "linear": (svmqp.Linear(), lambda A, B: A @ B.T),
    "rbf": (svmqp.RBF(0.3), rbf),
    "cubic": (svmqp.Polynomial(3, 0.2, 1.0), lambda A, B: (0.2 * A @ B.T + 1) ** 3),
    "laplacian": (svmqp.Laplacian(0.3), lambda A, B: np.exp(-0.3 * cdist(A, B, "cityblock"))),
    "sigmoid": (svmqp.Sigmoid(0.1, -0.5), lambda A, B: np.tanh(0.1 * A @ B.T - 0.5)),
    "sum": (2 * svmqp.RBF(0.3) + svmqp.Linear(), lambda A, B: 2 * rbf(A, B) + A @ B.T),
    "product": (svmqp.Linear() * svmqp.RBF(0.3), lambda A, B: A @ B.T * rbf(A, B)),
}


def points(n, d, density=1.0, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(n, d)) * (random.uniform(size=(n, d)) < density)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (601, 3, 1), (70, 30, 1), (300, 60, 0.1), (90, 3000, 0.001)]
)
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_products(name, shape, storage):
    kernel, formula = KERNELS[name]
    X = points(*shape)
    new = points(7, *shape[1:], seed=1)
    K = formula(X, X)
    gram = kernel.gram(as_matrix(storage(X)))
    size = np.abs(K).max()
    for form in (np.asarray, sparse.csr_array):
        assert_allclose(kernel(form(new), storage(X)), formula(new, X), atol=1e-13 * size)
    assert_allclose(gram.diag, K.diagonal(), atol=1e-14 * size)
    random = np.random.default_rng(2)
    rows, columns = random.integers(len(X), size=(2, len(X)))
    block = K[np.ix_(rows, columns)]
    weights = random.normal(size=len(X))
    for dtype, error in ((np.float64, 1e-13 * size), (np.float32, 1e-4 * size)):
        assert_allclose(gram.block(rows, columns, dtype), block, rtol=0, atol=error)
        product = gram.product(rows, columns, weights, dtype)
        assert_allclose(product, block @ weights, rtol=0, atol=error * len(X) ** 0.5)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("name", ["rbf", "laplacian"])
def test_distances_keep_their_digits_in_clusters_far_apart(name, storage):
    kernel, formula = KERNELS[name]
    X = points(60, 4) + np.repeat([[0], [1e6], [-1e3]], 20, axis=0)
    assert_allclose(kernel(storage(X), storage(X)), formula(X, X), rtol=0, atol=1e-13)


@pytest.mark.parametrize("name", sorted(KERNELS.keys() - {"sigmoid"}))
def test_a_kernel_its_function_and_its_matrix_give_one_model(name):
    kernel, formula = KERNELS[name]
    X = points(50, 3)
    new = points(9, 3, seed=1)
    y = X[:, 0] * X[:, 1] > X[:, 2]
    formulation = svmqp.SoftMargin(3)
    matrix = svmqp.solve(formulation, formula(X, X), y, svmqp.Precomputed())
    for given in (kernel, formula):
        decision = svmqp.solve(formulation, X, y, given).decision_function(new)
        assert_allclose(decision, matrix.decision_function(formula(new, X)), atol=1e-8)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_gamma_from_the_data(storage):
    X = points(20, 5, 0.5)
    weight = np.arange(20) % 3
    for rule, expected in (("scale", 1 / (5 * X.repeat(weight, 0).var())), ("auto", 1 / 5)):
        s = svmqp.solve(svmqp.OneClass(), storage(X), kernel=svmqp.RBF(rule), sample_weight=weight)
        assert s.kernel.gamma == pytest.approx(expected)


@pytest.mark.parametrize("widened", [False, True])
def test_a_matrix_rounded_to_float32_is_still_convex(widened):
    X = points(80, 3)
    K = (X @ X.T).astype(np.float32)
    y = X[:, 0] > X[:, 1] ** 2
    assert np.linalg.eigvalsh(K.astype(float))[0] < -1e-8
    s = svmqp.solve(svmqp.SoftMargin(), K.astype(float) if widened else K, y, svmqp.Precomputed())
    assert_allclose(s.coef @ X, svmqp.solve(svmqp.SoftMargin(), X, y).w, atol=1e-4)


def test_rbf_on_sparse_rows_with_a_shifted_column():
    X = points(200, 500, 0.01)
    new = points(7, 500, 0.01, seed=1)
    X[:, 3] = 1e5 + points(200, 1)[:, 0]
    new[1:, 3] = 1e5
    X[0, 3] = new[0, 3] = 0
    gram = svmqp.RBF(0.3).gram(sparse.csr_array(X))
    assert np.median(gram.points(np.float64).norms) < np.square(X).sum(axis=1).mean() / 1000
    assert_allclose(gram.matrix(), rbf(X, X), rtol=0, atol=1e-13)
    assert_allclose(gram.against(sparse.csr_array(new)), rbf(new, X), rtol=0, atol=1e-13)
