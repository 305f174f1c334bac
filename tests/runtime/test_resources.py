"""Memory, time, Ctrl-C, threads, and leaving the caller's things as they were."""

import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cvxpy as cp
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import make_moons
from sklearn.neighbors import kneighbors_graph
from threadpoolctl import threadpool_info, threadpool_limits

import svmqp
from examples.gallery.laplacian_svm import LaplacianMargin
from svmqp.runtime.threads import computing

RBF = svmqp.RBF(1.0)
SOFT = svmqp.SoftMargin()
X, Y = make_moons(2500, noise=0.3, random_state=0)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "request_",
    [
        lambda X, y: svmqp.solve(SOFT, X, y, RBF, "dual", "osqp"),
        lambda X, y: svmqp.solve(SOFT, X, y, RBF, "primal", "clarabel"),
        lambda X, y: svmqp.problem(SOFT, X, y, RBF, "dual"),
        lambda X, y: svmqp.solve(SOFT, X, y, svmqp.Sigmoid(1.0), indefinite="clip"),
    ],
)
def test_a_matrix_beyond_the_limit_is_refused_before_it_is_made(request_):
    def refused():
        message = r"30,000 × 30,000 matrix of 7\.2 GB.*limit of 2 GB.*memory_limit"
        with pytest.raises(svmqp.TooLargeError, match=message) as caught:
            request_(*make_moons(30_000, noise=0.3, random_state=0))
        assert caught.value.size == 7.2e9

    assert peak_bytes(refused) < 1e9  # The row cache may reserve a quarter of the limit.


def test_the_memory_limit_is_adjustable():
    with svmqp.configure(memory_limit=1e4), pytest.raises(svmqp.TooLargeError, match="native"):
        svmqp.solve(SOFT, X[:100], Y[:100], RBF, backend="osqp")
    assert svmqp.solve(SOFT, X[:100], Y[:100], RBF, backend="osqp").kkt.ok


@pytest.mark.parametrize("formulation", [SOFT, svmqp.LeastSquares()], ids=repr)
def test_native_works_without_the_whole_matrix(formulation):
    expected = svmqp.solve(formulation, X, Y, RBF)

    def solve():
        assert_allclose(svmqp.solve(formulation, X, Y, RBF).values, expected.values, atol=1e-7)

    with svmqp.configure(memory_limit=8e6):
        assert peak_bytes(solve) < 8 * len(X) ** 2 / 2


def test_a_declarations_search_for_neighbours_keeps_to_the_limit():
    class Crowded(svmqp.Classification):
        def primal(self, f, data):
            distance = kneighbors_graph(sparse.csr_array(X), 3, mode="distance").mean()
            hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
            return cp.Problem(cp.Minimize(distance * f.norm2 + data.weight @ hinge))

    before = sklearn.get_config()
    svmqp.problem(SOFT, X[:20], Y[:20])  # Its imports are not to be counted.
    with svmqp.configure(memory_limit=8e6):
        assert peak_bytes(lambda: svmqp.problem(Crowded(), X[:20], Y[:20])) < 2 * 8e6
    assert sklearn.get_config() == before


def test_a_graph_whose_edges_all_start_at_rest_keeps_to_the_limit():
    def solve():
        formulation = LaplacianMargin(X[20:])
        assert not svmqp.solve(formulation, X[:20], Y[:20], RBF, max_iter=1).finished

    with svmqp.configure(memory_limit=8e6):
        solve()  # Compiling is not to be counted.
        assert peak_bytes(solve) < 8 * len(X) ** 2 / 2


LONG_SOLVE = """
import joblib, numpy as np, signal, sys, svmqp
signal.signal(signal.SIGINT, signal.default_int_handler)
n, backend = int(sys.argv[1]), sys.argv[2]
X, y = np.random.default_rng(0).normal(size=(n, 10)), np.arange(n) % 2
arguments = svmqp.SoftMargin(1e4), X, y, svmqp.RBF(0.05)
# Solves in threads must leave the signal's handler in place.
small = joblib.delayed(svmqp.solve)(arguments[0], X[:150], y[:150], arguments[3], backend="osqp")
joblib.Parallel(2, prefer="threads")([small] * 4)
endless = svmqp.Cvxpy("OSQP", eps_abs=1e-30, eps_rel=0, max_iter=10**9)
print("solving", flush=True)
try:
    svmqp.solve(*arguments, backend=endless if backend == "osqp" else backend)
except KeyboardInterrupt:
    print("interrupted", flush=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT to one process.")
@pytest.mark.parametrize(("n", "backend"), [(100_000, "native"), (300, "osqp"), (3000, "clarabel")])
def test_ctrl_c_ends_a_long_solve(n, backend):
    command = [sys.executable, "-c", LONG_SOLVE, str(n), backend]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "solving\n"
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(1)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[0].endswith("interrupted\n")
            assert child.returncode == 0
        finally:
            child.kill()


def test_a_time_limit_ends_a_solve_that_would_take_hours():
    rows = np.random.default_rng(0).normal(size=(50_000, 10))
    formulation = svmqp.SoftMargin(1e4)
    labels = np.arange(len(rows)) % 2
    s = svmqp.solve(formulation, rows, labels, svmqp.RBF(0.05), time_limit=0.3)
    assert (s.kkt.ok, s.raw.status) == (False, "limit")


def test_results_do_not_depend_on_threads():
    def coef(job):
        formulation, kernel, backend, n = job
        return svmqp.solve(formulation, X[:n], Y[:n], kernel, backend=backend).coef

    jobs = [
        (SOFT, RBF, "native", 2500),
        (svmqp.NuMargin(), None, "native", 2500),
        (svmqp.LeastSquares(), RBF, "native", 900),
        (SOFT, RBF, "osqp", 100),
        (SOFT, None, "clarabel", 100),
    ]
    with svmqp.configure(threads=1):
        alone = [coef(job) for job in jobs]
    with svmqp.configure(threads=4), ThreadPoolExecutor(4) as pool:
        together = [*pool.map(coef, 2 * jobs), *map(coef, jobs)]
    for actual, expected in zip(together, 3 * alone, strict=True):
        assert_array_equal(actual, expected)


def test_process_settings_are_left_as_they_were():
    def state():
        blas = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
        return blas, np.geterr(), np.get_printoptions()

    def solve_and_fail(n):
        svmqp.solve(SOFT, X[:n], Y[:n], RBF).predict(X)
        with pytest.raises(svmqp.NoSolutionError):
            svmqp.solve(svmqp.HardMargin(), X[:n], Y[:n])

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(3) as pool:
        before = state()
        list(pool.map(solve_and_fail, [100, 200, 300]))
        solve_and_fail(100)
        assert state() == before


def test_blas_is_limited_and_restored_by_whichever_threads_come_first_and_last():
    def blas():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    before = blas()
    with ThreadPoolExecutor(1) as other:
        for _ in range(2):
            block = computing()
            with computing():
                other.submit(block.__enter__).result()
            assert blas() == {1}
            other.submit(block.__exit__, None, None, None).result()
            assert blas() == before


def unsorted_sparse(rows):
    n = len(rows)
    return sparse.csr_array((rows[:, ::-1].ravel(), np.tile([1, 0], n), 2 * np.arange(n + 1)))


@pytest.mark.parametrize("backend", ["native", "osqp"])
@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, unsorted_sparse])
@pytest.mark.parametrize(
    "kernel", [None, RBF, svmqp.Polynomial(), svmqp.Laplacian(), svmqp.Precomputed()], ids=repr
)
def test_the_callers_arrays_are_neither_written_nor_kept(kernel, layout, backend):
    rows = layout(X[:60])
    y = X[:60, 0] ** 2
    weight = np.linspace(1, 2, 60)
    if kernel == svmqp.Precomputed():
        rows = rows @ rows.T
    new = rows.copy()
    arrays = [y, weight, *([rows.data, rows.indices] if sparse.issparse(rows) else [rows])]
    for array in arrays:
        array.flags.writeable = False
    s = svmqp.solve(svmqp.EpsilonTube(), rows, y, kernel, backend=backend, sample_weight=weight)
    expected = s.decision_function(rows)
    for array in arrays:
        array.flags.writeable = True
        array[:] = 0
    assert_array_equal(s.decision_function(new), expected)
