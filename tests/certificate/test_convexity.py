"""A kernel matrix of the user's is proved convex, or its solution is not called optimal."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_moons
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel

import svmqp

N = 1100


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    """So that 1,100 rows take the route of those past 4,000."""
    monkeypatch.setattr("svmqp.problems.arguments.embedding.VERIFIED_ROWS", 1000)
    monkeypatch.setattr("svmqp.certificate.convexity.VERIFIED_ROWS", 1000)


def moons(n=N):
    X, y = make_moons(n, noise=0.2, random_state=0)
    return rbf_kernel(X, gamma=1.0), y


def as_matrix(K, y, **options):
    return svmqp.solve(svmqp.SoftMargin(), K, y, svmqp.Precomputed(), **options)


def as_function(K, y, **options):
    def kernel(A, B):
        return K[np.ix_(A[:, 0].astype(int), B[:, 0].astype(int))]

    return svmqp.solve(svmqp.SoftMargin(), np.arange(len(K))[:, None], y, kernel, **options)


routes = pytest.mark.parametrize("solve", [as_matrix, as_function])


@routes
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_large_matrix_is_proved_convex(solve, dtype):
    K, y = moons()
    report = solve(K.astype(dtype), y).kkt
    assert (report.verdict, report.convexity) == ("optimal", "verified")


@routes
def test_one_wrong_pair_of_entries_is_found(solve):
    K, y = moons()
    far = K[-1].argmin()
    K[-1, far] = K[far, -1] = 1
    with pytest.raises(svmqp.IndefiniteKernelError) as raised:
        solve(K, y)
    v = raised.value.direction
    centring = np.eye(N) - (1 / N if solve is as_matrix else 0)
    least = np.linalg.eigvalsh(centring @ K @ centring)[0]
    assert_allclose([raised.value.eigenvalue, v @ K @ v], least, rtol=1e-6)
    assert_allclose(centring @ v, v, atol=1e-6)
    assert solve(K, y, indefinite="stationary").kkt.verdict == "stationary"


def test_one_wrong_pair_is_found_in_4001_rows():
    K, y = moons(4001)
    far = K[1200].argmin()
    K[1200, far] = K[far, 1200] = 1
    with pytest.raises(svmqp.IndefiniteKernelError):
        as_matrix(K, y)


@routes
def test_one_asymmetric_entry_is_found(solve):
    K, y = moons()
    K[-2, -1] += 0.1
    with pytest.raises(svmqp.InputError, match=f"not symmetric.* rows {N - 2} and {N - 1}"):
        solve(K, y)


@routes
def test_without_room_for_a_proof_nothing_is_optimal(solve):
    with svmqp.configure(memory_limit=8 * N * N - 1):
        report = solve(*moons()).kkt
    assert (report.ok, report.verdict) == (True, "stationary")
    assert "convexity is not proved" in str(report)


def test_a_proof_keeps_to_the_time_limit():
    assert as_matrix(*moons(), time_limit=1e-9).kkt.convexity == "assumed"


def test_a_kernel_that_is_positive_only_where_the_dual_allows():
    X, y = make_moons(N, noise=0.2, random_state=0)
    K = -euclidean_distances(X)
    with pytest.raises(svmqp.IndefiniteKernelError, match="pass the matrix"):
        as_function(K, y)
    assert as_matrix(K, y).kkt.verdict == "optimal"


def test_a_few_rounded_entries_excuse_no_negative_eigenvalue():
    K, y = moons(200)
    K[::5, ::5] = K[::5, ::5].astype(np.float32)
    with pytest.raises(svmqp.IndefiniteKernelError):
        as_matrix(K, y)


def test_a_subclass_of_kernel_is_not_taken_for_positive():
    class Distance(svmqp.Kernel):
        def __call__(self, A, B):
            return 1 + euclidean_distances(A, B)

    X, y = make_moons(60, noise=0.2, random_state=0)
    with pytest.raises(svmqp.IndefiniteKernelError):
        svmqp.solve(svmqp.SoftMargin(), X, y, Distance())
