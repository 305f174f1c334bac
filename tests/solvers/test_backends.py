"""One behaviour on every backend: limits, statuses, silence, and no trust in what it says."""

import pickle
import sys
import threading
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest
import scs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize
from sklearn.datasets import make_moons

import svmqp

pytestmark = pytest.mark.filterwarnings("error")

X, Y = make_moons(120, noise=0.3, random_state=0)
GENERAL = [
    name.lower()
    for name in ("OSQP", "CLARABEL", "SCS", "HIGHS", "PIQP")
    if name in cp.installed_solvers()
]
every_backend = pytest.mark.parametrize("backend", ["native", *GENERAL])
both_sides = pytest.mark.parametrize("side", ["primal", "dual"])
both_kernels = pytest.mark.parametrize("kernel", [svmqp.Linear(), svmqp.RBF(2.0)], ids=repr)


def solve(kernel=None, n=None, C=3.0, **options):
    return svmqp.solve(svmqp.SoftMargin(C), X[:n], Y[:n], kernel, **options)


class SLSQP:
    """A user's backend, which gives no multipliers."""

    name = "slsqp"

    def solve(self, qp, limits):
        A, equal = qp.A.toarray(), qp.lower == qp.upper
        result = optimize.minimize(
            lambda x: (x @ qp.P @ x / 2 + qp.q @ x, qp.P @ x + qp.q),
            np.zeros(len(qp.q)),
            jac=True,
            method="SLSQP",
            constraints=[
                optimize.LinearConstraint(A[rows], qp.lower[rows], qp.upper[rows])
                for rows in (equal, ~equal)
                if rows.any()
            ],
            options={"maxiter": limits.max_iter or 200},
        )
        return svmqp.RawPoint(result.x, None, "solved" if result.success else "limit", result.nit)


@dataclass
class Fake:
    answer: object
    name = "fake"

    def solve(self, qp, limits):
        return self.answer(len(qp.q))


@both_sides
@both_kernels
@pytest.mark.parametrize("backend", [*GENERAL, SLSQP()], ids=lambda b: getattr(b, "name", b))
def test_all_agree_in_silence(backend, kernel, side, capfd):
    expected = solve(kernel, n=40)
    capfd.readouterr()
    s = solve(kernel, n=40, side=side, backend=backend)
    assert capfd.readouterr() == ("", "")
    assert (s.kkt.ok, s.backend) == (True, getattr(backend, "name", backend))
    assert_array_equal(s.support, expected.support)
    assert_allclose([*s.coef, s.b], [*expected.coef, expected.b], atol=1e-8)


@both_kernels
@pytest.mark.parametrize(("side", "name"), [("primal", "xi"), ("dual", "margin")])
def test_a_backend_is_given_the_side_that_was_asked_for(side, name, kernel):
    """Up to a unit and the labels' signs, n of its variables in a row are the slacks, or α."""
    s = solve(kernel, n=40, side=side, backend="clarabel")
    expected = {**s.variables, **s.multipliers}[name]
    runs = np.abs(np.lib.stride_tricks.sliding_window_view(s.raw.x, 40))
    errors = np.abs(runs / runs.max(axis=1, keepdims=True) - expected / expected.max())
    assert errors.max(axis=1).min() < 1e-4


@both_sides
def test_a_backend_that_lies_is_not_believed(side):
    liar = Fake(lambda n: svmqp.RawPoint(np.linspace(-3, 3, n), status="solved"))
    assert not solve(backend=liar, side=side, polish=False).kkt.ok
    assert_allclose(solve(backend=liar, side=side).w, solve().w)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda n: None, "returns a RawPoint"),
        (lambda n: svmqp.RawPoint(np.zeros(n + 1)), "shape"),
        (lambda n: svmqp.RawPoint(np.full(n, np.nan)), "no point"),
        (lambda n: svmqp.RawPoint(None, status="infeasible"), "'infeasible' with no point"),
    ],
)
def test_a_broken_backend_is_named_and_not_swapped(answer, message):
    with pytest.raises(svmqp.BackendError, match=f"fake.*{message}"):
        solve(backend=Fake(answer))


@both_sides
@both_kernels
@every_backend
def test_an_iteration_limit_gives_a_truthful_point(backend, kernel, side, capfd):
    s = solve(kernel, side=side, backend=backend, max_iter=2)
    assert (s.kkt.ok, s.finished, s.raw.status) == (False, False, "limit")
    assert np.isfinite(s.decision_function(X)).all()
    assert not capfd.readouterr().out


def test_scs_prints_no_warning_and_other_threads_are_still_heard(capfd, monkeypatch):
    class Volume(svmqp.Regression):
        def primal(self, f, data):
            below = (data.y - f.values - f.b)[:4]
            return cp.Problem(cp.Minimize(f.norm2 - 1e12 * cp.log_det(cp.diag(below))))

    def beside_a_thread(*arguments, set_up=scs.SCS, **options):
        other = threading.Thread(target=print, args=["heard"])
        other.start()
        other.join()
        return set_up(*arguments, **options)

    monkeypatch.setattr(scs, "SCS", beside_a_thread)
    points, y = make_moons(20, noise=0.2, random_state=0)
    stream = sys.stdout
    with pytest.raises(svmqp.NotCertifiedError):
        svmqp.solve(Volume(), points, 100 * y, backend=svmqp.Cvxpy("SCS", max_iters=300))
    assert set(capfd.readouterr().out.split()) == {"heard"}
    assert sys.stdout is stream


@both_sides
@both_kernels
@every_backend
def test_a_time_limit_gives_a_truthful_point(backend, kernel, side):
    if backend == "piqp":
        with pytest.raises(svmqp.InputError, match="no such option of PIQP"):
            solve(kernel, side=side, backend=backend, time_limit=60)
        return
    s = solve(kernel, side=side, backend=backend, time_limit=1e-9)
    assert (s.kkt.ok, s.finished) == (False, False)
    assert solve(kernel, n=20, side=side, backend=backend, time_limit=60, max_iter=10**6).kkt.ok


@every_backend
def test_no_state_is_carried_between_solves(backend):
    first = solve(backend=backend)
    solve(backend=backend, C=100, max_iter=1)
    assert_array_equal(solve(backend=backend).raw.x, first.raw.x)


def test_a_solvers_own_options_reach_it():
    def raw(accuracy):
        backend = svmqp.Cvxpy("OSQP", eps_abs=accuracy, eps_rel=accuracy)
        return solve(backend=backend, polish=False)

    loose, tight = raw(1e-2), raw(1e-7)
    assert not loose.kkt.ok
    assert tight.kkt.worst < loose.kkt.worst / 100


@pytest.mark.parametrize("backend", GENERAL)
def test_an_option_that_the_solver_lacks(backend):
    with pytest.raises(svmqp.InputError, match="no_such_option"):
        solve(backend=svmqp.Cvxpy(backend, no_such_option=1))


@both_kernels
@pytest.mark.parametrize(
    "formulation",
    [svmqp.SoftMargin(3), svmqp.NuMargin(0.6), svmqp.NuTube(), svmqp.SVDD()],
    ids=repr,
)
def test_a_warm_start_at_the_optimum_has_nothing_left_to_do(formulation, kernel):
    cold = svmqp.solve(formulation, X, Y, kernel)
    warm = svmqp.solve(formulation, X, Y, kernel, warm_start=cold)
    assert warm.stats.iterations <= 3 < cold.stats.iterations
    assert warm.stats.finish_steps <= 3
    assert_allclose(warm.values, cold.values, atol=1e-9)


@both_kernels
@both_sides
def test_any_warm_start_leads_to_the_same_optimum(kernel, side):
    expected = solve(kernel, n=100)
    for start in (
        solve(kernel, C=1e4),
        solve(kernel, n=30, C=1e-3),
        solve(kernel, max_iter=1),
        svmqp.solve(svmqp.LeastSquaresRegression(), X, 1e6 * X[:, 0], svmqp.RBF(0.1)),
    ):
        s = solve(kernel, n=100, side=side, warm_start=start)
        assert_allclose(s.coef, expected.coef, atol=1e-7)


@both_kernels
def test_a_solution_survives_pickling(kernel):
    s = solve(kernel)
    expected = s.decision_function(X)
    copy = pickle.loads(pickle.dumps(s))
    assert_array_equal(copy.decision_function(X), expected)
    assert (repr(copy), repr(copy.kkt), copy.unique) == (repr(s), repr(s.kkt), s.unique)


def test_a_solver_that_overruns_its_time_limit_is_left_behind():
    release = threading.Event()

    class Stuck(svmqp.Cvxpy):
        def _solve(self, *arguments):
            release.wait()

    s = solve(backend=Stuck("OSQP"), time_limit=0.01)
    release.set()
    assert (s.kkt.ok, s.raw.status) == (False, "limit")
