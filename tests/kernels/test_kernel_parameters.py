"""Sums of kernels, a gamma for each feature, and paths over a kernel's parameter."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import svm
from sklearn.datasets import make_classification

import svmqp

X, y = make_classification(60, 4, random_state=0)
X[np.abs(X) < 0.3] = 0
GAMMA = np.array([0.05, 0.2, 0.0, 0.01])
DIFFERENCES = X[:, None] - X
PRODUCTS = X[:, None] * X
MATRICES = {
    svmqp.RBF: np.exp(-(DIFFERENCES**2) @ GAMMA),
    svmqp.Laplacian: np.exp(-np.abs(DIFFERENCES) @ GAMMA),
    svmqp.Polynomial: (PRODUCTS @ GAMMA) ** 3,
}


def libsvm_decisions(K, C=1.0):
    return svm.SVC(kernel="precomputed", C=C, tol=1e-10).fit(K, y).decision_function(K)


def test_the_builtin_sum_adds_kernels():
    kernel = sum(kind(gamma=GAMMA) for kind in MATRICES)
    decisions = svmqp.solve(svmqp.SoftMargin(), X, y, kernel).decision_function(X)
    assert_allclose(decisions, libsvm_decisions(sum(MATRICES.values())), atol=1e-5)


@pytest.mark.parametrize("layout", [np.array, sparse.csr_matrix])
@pytest.mark.parametrize("kind", MATRICES)
def test_a_gamma_for_each_feature(kind, layout, tmp_path):
    assert_allclose(kind(gamma=GAMMA)(layout(X), layout(X)), MATRICES[kind], atol=1e-13)
    svmqp.save(svmqp.SVC(kernel=kind(gamma=GAMMA)).fit(layout(X), y), tmp_path / "model")
    decisions = svmqp.load(tmp_path / "model").decision_function(layout(X))
    assert_allclose(decisions, libsvm_decisions(MATRICES[kind]), atol=1e-5)


def test_a_gamma_for_each_feature_on_the_other_routes():
    assert_allclose(svmqp.Sigmoid(GAMMA)(X, X), np.tanh(PRODUCTS @ GAMMA), atol=1e-14)
    expected = libsvm_decisions(MATRICES[svmqp.RBF])
    stream = svmqp.IncrementalSVC(gamma=GAMMA).fit(X[:40], y[:40]).partial_fit(X[40:], y[40:])
    search = svmqp.search(svmqp.SVC(), X, y, gamma=[GAMMA, [1e3] * 4], cv=2)
    for model in (svmqp.SVC(gamma=GAMMA).fit(X, y), stream, search):
        assert_allclose(model.decision_function(X), expected, atol=1e-5)
    assert svmqp.audit(stream, X, y).ok


@pytest.mark.parametrize(
    ("gamma", "message"),
    [([1, 2], "2 entries, but there are 4"), ([1, -2, 1, 1], r"gamma\[1\] is -2")],
)
def test_wrong_gammas(gamma, message):
    with pytest.raises(svmqp.InputError, match=message):
        svmqp.SVC(gamma=gamma).fit(X, y)


@pytest.mark.parametrize("name", ["gamma", "left__gamma", "kernel__left__gamma"])
def test_a_path_over_the_kernel(name):
    path = svmqp.path(svmqp.SoftMargin(3), X, y, 2 * svmqp.RBF(), **{name: [0.1, 0.12, 1]})
    for gamma, solution in zip(path.values, path, strict=True):
        K = 2 * np.exp(-gamma * (DIFFERENCES**2).sum(axis=2))
        assert_allclose(solution.decision_function(X), libsvm_decisions(K, 3), atol=1e-5)


def test_a_path_over_a_name_of_two_kernels():
    with pytest.raises(svmqp.InputError, match="kernel__left__gamma, kernel__right__gamma"):
        svmqp.path(svmqp.SoftMargin(), X, y, svmqp.RBF() + svmqp.Laplacian(), gamma=[1, 2])
