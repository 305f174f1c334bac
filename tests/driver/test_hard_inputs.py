"""Inputs on which other tools hang or are silently wrong, under default settings."""

import pickle
from dataclasses import replace
from decimal import Decimal, localcontext

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer, make_blobs, make_moons
from sklearn.preprocessing import scale

import svmqp
from benchmarks.stress.contenders import with_svmqp
from benchmarks.stress.judge import DIGITS, Answer, Textbook, distance, exact
from benchmarks.stress.problems import CLASSIFIERS, COUPLED, FORMULATIONS, KINDS, Problem
from benchmarks.stress.trial import judge_svmqp, reference

pytestmark = pytest.mark.filterwarnings("error")

A, A_LABELS = np.array([[0.0], [1], [3], [4]]), np.array([-1, -1, 1, 1])
H, H_LABELS = np.array([[0.0], [1], [2]]), np.array([1, -1, 1])
LONG_DOUBLE = np.finfo(np.longdouble).eps < 1e-18
ROUTES = [("auto", "auto")] + [
    (side, backend) for side in ("primal", "dual") for backend in ("native", "osqp", "clarabel")
]


@pytest.fixture(params=ROUTES, ids="-".join)
def solve(request):
    def certified(*arguments, **options):
        side, backend = request.param
        solution = svmqp.solve(*arguments, side=side, backend=backend, **options)
        assert solution.kkt.ok
        return solution

    return certified


@pytest.mark.parametrize("shift", [1e4, 1e5, 1e6])
def test_shifted_features(solve, shift):
    s = solve(svmqp.SoftMargin(10), A + shift, A_LABELS)
    assert_allclose([s.w[0], s.b], [1, -2 - shift], rtol=1e-12)
    assert_allclose(s.multipliers["margin"], [0, 0.5, 0.5, 0], rtol=1e-10)


@pytest.mark.parametrize("factor", [1e3, 1e6])
def test_scaled_features(solve, factor):
    s = solve(svmqp.SoftMargin(10), A * factor, A_LABELS)
    assert s.support.tolist() == [1, 2]
    assert_allclose(s.multipliers["margin"] * factor**2, [0, 0.5, 0.5, 0], rtol=1e-10)


@pytest.mark.parametrize("C", [10, 1e10, 1e12])
def test_huge_c(solve, C):
    s = solve(svmqp.SoftMargin(C), A, A_LABELS)
    assert_allclose([*s.w, s.b, *s.multipliers["margin"]], [1, -2, 0, 0.5, 0.5, 0], rtol=1e-10)
    assert s.unique
    assert s.b_interval == (s.b, s.b)
    assert not len(s.ties)


@pytest.mark.parametrize("C", [1e-2, 1e-8])
def test_no_free_support_vector(solve, C):
    s = solve(svmqp.SoftMargin(C), A, A_LABELS)
    assert_allclose(s.w, 6 * C)
    assert_allclose(s.b_interval, [-1, 1 - 24 * C], rtol=1e-12)
    assert s.b == pytest.approx(-12 * C, rel=1e-6)


def test_a_repeated_row_shares_its_multiplier(solve):
    s = solve(svmqp.SoftMargin(10), np.vstack([A, [3]]), [*A_LABELS, 1])
    assert_allclose([*s.w, s.b, s.multipliers["margin"][[2, 4]].sum()], [1, -2, 0.5])
    assert not s.unique
    assert s.ties.tolist() == [2, 4]


def test_multipliers_can_be_traded_without_any_repeat(solve):
    s = solve(svmqp.HardMargin(), [[-1, 0], [-1, 1], [1, 0], [1, 1]], A_LABELS)
    assert_allclose(s.w, [1, 0], atol=1e-12)
    assert s.on_margin.tolist() == [0, 1, 2, 3]
    assert not s.unique


def test_a_tie_on_the_margin_with_unique_multipliers(solve):
    s = solve(svmqp.HardMargin(), [[-1, 0], [1, 0], [1, 1]], [-1, 1, 1])
    assert (s.support.tolist(), s.ties.tolist(), s.unique) == ([0, 1], [2], True)


@pytest.mark.parametrize("precomputed", [False, True])
def test_a_row_of_weight_zero_keeps_its_number(solve, precomputed):
    X = np.vstack([[9], A])
    X, kernel = (X @ X.T, svmqp.Precomputed()) if precomputed else (X, None)
    s = solve(svmqp.SoftMargin(10), X, [-1, *A_LABELS], kernel, sample_weight=[0, 1, 1, 1, 1])
    assert s.support.tolist() == [2, 3]
    assert_allclose(s.decision_function(X), [7, -2, -1, 1, 2])
    assert s.roles[0] == "unused"


@pytest.mark.parametrize("formulation", [svmqp.SoftMargin(0.3), svmqp.NuMargin(0.4)], ids=repr)
def test_a_weight_is_repetition_in_gamma_too(solve, formulation):
    weight, grid = [1, 5, 1, 1], np.linspace(-2, 6, 17)[:, None]
    weighted = solve(formulation, A, A_LABELS, svmqp.RBF("scale"), sample_weight=weight)
    repeated = solve(formulation, A.repeat(weight, 0), A_LABELS.repeat(weight), svmqp.RBF("scale"))
    assert_allclose(weighted.decision_function(grid), repeated.decision_function(grid), atol=1e-10)


@pytest.mark.parametrize("C", [1e5, 1e12])
def test_inseparable_rows_with_a_huge_c(solve, C):
    s = solve(svmqp.SoftMargin(C), H, H_LABELS)
    assert_allclose([*s.w, s.b], [0, 1], atol=1e-10)
    assert_allclose(s.multipliers["margin"], [C / 2, C, C / 2])


def test_the_work_does_not_grow_with_c():
    stats = svmqp.solve(svmqp.SoftMargin(1e5), H, H_LABELS).stats
    assert stats.iterations + stats.finish_steps < 200


@pytest.mark.parametrize("shift", [0, 1e6])
def test_hard_margin_names_the_point_in_both_hulls(solve, shift):
    with pytest.raises(svmqp.NoSolutionError, match="not separable") as caught:
        solve(svmqp.HardMargin(), H + shift, H_LABELS)
    error = pickle.loads(pickle.dumps(caught.value))
    assert_allclose(error.point, [1 + shift], rtol=1e-12)
    assert error.rows.tolist() == [0, 1, 2]
    assert_allclose(error.weights, [0.5, 1, 0.5])
    assert not error.best.kkt.ok


@pytest.mark.parametrize("n", [60, 1200])
@pytest.mark.parametrize("kernel", [svmqp.Linear(), svmqp.Polynomial(2, 1.0, 1.0)], ids=repr)
def test_the_evidence_of_overlap_can_be_checked(n, kernel):
    X, y = make_moons(n, noise=0.3, random_state=0)
    with pytest.raises(svmqp.NoSolutionError) as caught:
        svmqp.solve(svmqp.HardMargin(), X, y, kernel)
    rows, weights = caught.value.rows, caught.value.weights
    assert_allclose(np.bincount(y[rows], weights), 1)
    assert_allclose(kernel(X, X[rows]) @ (weights * (2 * y[rows] - 1)), 0, atol=1e-7)


def test_nu_beyond_its_range_is_refused_before_any_kernel_work():
    def kernel(left, right):
        pytest.fail("The kernel was evaluated.")

    x = np.arange(10.0)
    with pytest.raises(svmqp.NoSolutionError, match=r"at most 0\.4\b") as caught:
        svmqp.solve(svmqp.NuMargin(0.5), x[:, None], x < 2, kernel)
    assert caught.value.limit == pytest.approx(0.4)


def test_nu_at_its_limit(solve):
    x = np.arange(10.0)
    s = solve(svmqp.NuMargin(0.4), x[:, None], x < 2)
    assert_allclose(s.multipliers["margin"], [0.1] * 4 + [0] * 6)


def test_nu_so_small_that_w_is_zero(solve):
    X, y = make_moons(200, noise=0.3, random_state=0)
    with pytest.raises(svmqp.NoSolutionError, match=r"w = 0 for every nu up to 0\.3715") as caught:
        solve(svmqp.NuMargin(0.3), X, y)
    assert solve(svmqp.NuMargin(caught.value.limit + 1e-3), X, y).norm2 > 0


@pytest.mark.parametrize("n", [20, 1000])
def test_one_class_around_the_origin(n):
    with pytest.raises(svmqp.NoSolutionError, match="surround the origin") as caught:
        svmqp.solve(svmqp.OneClass(0.3), np.random.default_rng(0).normal(size=(n, 2)))
    assert caught.value.best.stats.finish_steps < 3 * n + 100


def test_one_class_in_textbook_units(solve):
    s = solve(svmqp.OneClass(0.5), [[1], [2], [3], [4]])
    assert_allclose([*s.multipliers["margin"], *s.w], [0.5, 0.5, 0, 0, 1.5])
    assert_allclose(s.b_interval, [-4.5, -3])


def test_a_ball_around_one_repeated_point(solve):
    s = solve(svmqp.SVDD(0.3), np.full((7, 2), 0.1))
    assert s.summary["radius"] == pytest.approx(0, abs=1e-7)


def test_a_tube_that_holds_every_row(solve):
    s = solve(svmqp.EpsilonTube(1, 3), A, [0, 1, 0, 2])
    assert not len(s.support)
    assert_allclose(s.b_interval, [-1, 3])


@pytest.mark.parametrize("formulation", [svmqp.EpsilonTube(1e6, 0), svmqp.NuTube(1e6, 0.5)])
def test_a_tube_of_no_width_has_one_multiplier_a_row(solve, formulation):
    s = solve(formulation, A, [0, 1, 0, 2], svmqp.RBF(1.0))
    assert_allclose(s.decision_function(A), [0, 1, 0, 2], atol=1e-10)
    assert not (s.multipliers["above"] * s.multipliers["below"]).any()


def test_an_indefinite_matrix_names_its_eigenvalue(solve):
    with pytest.raises(svmqp.IndefiniteKernelError, match="negative eigenvalue -1 ") as caught:
        solve(svmqp.SoftMargin(), [[1, 2], [2, 1]], [1, -1], svmqp.Precomputed())
    assert caught.value.eigenvalue == pytest.approx(-1)
    assert caught.value.direction.sum() == pytest.approx(0, abs=1e-12)


def test_a_matrix_that_is_indefinite_only_where_the_dual_cannot_go(solve):
    s = solve(svmqp.SoftMargin(10), -((A - A.T) ** 2) / 2, A_LABELS, svmqp.Precomputed())
    assert_allclose(s.coef, [0, -0.5, 0.5, 0])
    assert s.kkt.verdict == "optimal"


@pytest.fixture
def sigmoid():
    X, y = make_moons(80, noise=0.2, random_state=1)
    return X, 2 * y - 1, svmqp.Sigmoid(1.0, 0.5), np.tanh(X @ X.T + 0.5)


@pytest.mark.parametrize("seed", [1, 6, 8, 9])
def test_a_stationary_point_has_no_multiplier_that_is_off_its_bound_by_rounding(seed):
    X, y = make_blobs(80, centers=10, random_state=seed)
    alpha = np.abs(svmqp.SVC(kernel="sigmoid", gamma=1).fit(X, y).dual_coef_)
    distance = np.minimum(alpha, 1 - alpha)
    assert not ((distance != 0) & (distance < 1e-12)).any()


def test_clipping_solves_the_nearest_convex_problem(solve, sigmoid):
    X, y, kernel, K = sigmoid
    with pytest.raises(svmqp.IndefiniteKernelError, match=r"clip.*stationary"):
        solve(svmqp.SoftMargin(), X, y, kernel)
    values, vectors = np.linalg.eigh(K)
    factor = vectors * np.sqrt(np.maximum(values, 0))
    expected = svmqp.solve(svmqp.SoftMargin(), factor, y)
    s = solve(svmqp.SoftMargin(), X, y, kernel, indefinite="clip")
    assert s.kkt.convexity == "repaired"
    assert_allclose(s.decision_function(X), expected.decision_function(factor), atol=1e-6)


@pytest.mark.parametrize("C", [0.1, 1, 1000])
def test_a_stationary_point_is_never_called_optimal(sigmoid, C):
    X, y, kernel, K = sigmoid
    s = svmqp.solve(svmqp.SoftMargin(C), X, y, kernel, indefinite="stationary")
    assert s.kkt.verdict == "stationary"
    assert "optimal" not in repr(s.kkt)
    margin, alpha = y * (K @ s.coef + s.b), y * s.coef
    assert (margin[alpha < C] >= 1 - 1e-8).all()
    assert (margin[alpha > 0] <= 1 + 1e-8).all()


def test_a_gram_matrix_of_large_features(solve):
    X = np.random.default_rng(0).normal(size=(40, 2)) * 1000
    y = X @ [1, 1] > 0
    s = solve(svmqp.SoftMargin(), X @ X.T, y, svmqp.Precomputed())
    assert_allclose(s.coef @ X, svmqp.solve(svmqp.SoftMargin(), X, y).w)


def test_unscaled_breast_cancer(solve):
    s = solve(svmqp.SoftMargin(1), *load_breast_cancer(return_X_y=True))
    assert s.primal_objective == pytest.approx(48.8757257, abs=1e-7)


class Hinge(svmqp.Classification):
    def primal(self, f, data):
        loss = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(f.norm2 / 2 + data.weight @ loss))


@pytest.mark.parametrize(
    "backend",
    ["native", *sorted({"OSQP", "CLARABEL", "HIGHS", "SCS", "PIQP"} & {*cp.installed_solvers()})],
)
def test_a_hinge_written_with_pos(backend):
    X, y = load_breast_cancer(return_X_y=True)
    s = svmqp.solve(Hinge(), scale(X), y, backend=backend)
    assert s.kkt.ok
    assert s.primal_objective == pytest.approx(26.5254552, abs=1e-7)


def test_a_problem_beyond_float64_says_so():
    X, y = make_moons(60, noise=0.4, random_state=0)
    with pytest.raises(svmqp.NotCertifiedError, match=r"rounding.*Standardise") as caught:
        svmqp.solve(svmqp.SoftMargin(1e12), 10 * X, y, svmqp.Polynomial(2, 1.0, 1.0))
    assert caught.value.best.kkt.floor > 1e-5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("names", [FORMULATIONS, COUPLED], ids=["by row", "coupled"])
def test_each_kind_against_the_high_precision_optimum(kind, names):
    first = list(KINDS).index(kind) * len(names)
    for seed in range(first, first + len(names)):
        book, truth = reference(seed, names is COUPLED)
        found, labels = judge_svmqp(book, truth), book.problem.y[book.kept]
        expected = {
            "solvable": "right",
            "beyond float64": "right" if LONG_DOUBLE else "NotCertifiedError",
            "indefinite": "IndefiniteKernelError",
            "no solution": "NoSolutionError",
        }[truth.verdict]
        if book.problem.formulation in (*CLASSIFIERS, *COUPLED) and not np.ptp(labels):
            expected = "InputError"
        assert found.get("error", found["svmqp"]) == expected, (seed, found)


@pytest.mark.skipif(not LONG_DOUBLE, reason="long double is float64 here")
@pytest.mark.parametrize("side", ["primal", "dual"])
def test_a_polynomial_on_raw_features_is_measured_in_long_double(side):
    X, y = load_breast_cancer(return_X_y=True)
    s = svmqp.solve(svmqp.SoftMargin(), X, y, svmqp.Polynomial(3, 1 / 30, 1.0), side)
    assert s.kkt.ok
    with localcontext(prec=DIGITS):
        K = (Decimal(1 / 30) * (exact(X) @ exact(X[s.support]).T) + 1) ** 3
        margin = (2 * y - 1) * ((K @ exact(s.coef[s.support])).astype(float) + s.b)
    assert margin.min() >= 1 - 1e-5
    assert margin[s.support].max() <= 1 + 1e-5
    assert np.abs(margin[s.support] - 1).max() == pytest.approx(s.kkt.worst, rel=0.2)


def test_contradicting_rows_that_leave_a_kernel_no_w():
    X = np.random.default_rng(0).normal(size=(20, 1))
    X, y = np.vstack([X, X[:6]]), np.append(X[:, 0] > 0, X[:6, 0] <= 0)
    with pytest.raises(svmqp.NoSolutionError, match="w = 0") as caught:
        svmqp.solve(svmqp.NuMargin(0.3), X, y, svmqp.RBF(0.8))
    assert caught.value.limit >= 12 / 26 - 1e-9


def test_the_high_precision_judge_knows_a_closed_form_and_can_fail():
    problem = Problem("A", "SoftMargin", A, A_LABELS, np.ones(4), "linear", 10.0, 0.5, 0.1)
    optimum = Answer(np.array([0, -0.5, 0.5, 0]), b=-2.0, w=np.ones(1))
    with localcontext(prec=DIGITS):
        book = Textbook(problem)
        truth = book.truth()
        assert distance(truth, exact(A[:, 0] - 2)) < 1e-30
        assert distance(truth, exact(A[:, 0] - 1.9)) == pytest.approx(0.1)
        assert book.residual(optimum) == 0
        for change in ({"b": -1.999}, {"w": np.array([1.001])}, {"coef": optimum.coef * 1.01}):
            assert book.residual(replace(optimum, **change)) > 1e-4


def test_repeated_rows_do_not_hide_a_residual_from_the_long_double_check():
    book, truth = reference(11544)
    assert len(np.unique(book.problem.X, axis=0)) < len(book.problem.X)
    assert truth.verdict == "beyond float64"
    # Its point is at the edge of what float64 can hold, so a refusal is as right as a certificate.
    assert judge_svmqp(book, truth)["svmqp"] in ("refused", "right")


@pytest.mark.parametrize("seed", range(len(COUPLED)))
def test_the_judge_of_coupled_problems_can_fail(seed):
    book, truth = reference(seed + 35, coupled=True)
    answer = with_svmqp(book.problem)[1]
    with localcontext(prec=DIGITS):
        assert max(book.residual(answer), book.distance(truth, answer)) < 1e-9
        assert book.residual(replace(answer, x=answer.x * 1.001)) > 1e-5
        assert book.distance(truth, replace(answer, coef=answer.coef * 1.1, w=None)) > 1e-3


def test_a_saturated_sigmoid_is_convex_to_within_rounding():
    book, truth = reference(200_542)
    assert (truth.verdict, judge_svmqp(book, truth)["svmqp"]) == ("solvable", "right")


def test_pairs_need_a_kernel_to_be_positive_only_on_differences():
    book, truth = reference(203, coupled=True)
    assert (book.problem.formulation, book.problem.kernel) == ("RankMargin", "sigmoid")
    assert judge_svmqp(book, truth)["svmqp"] == "right"


def test_one_class_with_its_weight_on_rows_of_zeros_has_no_boundary():
    """The origin is a training row, so no plane separates the rows from it."""
    X = (np.random.default_rng(0).uniform(size=(450, 300)) < 0.04).astype(float)
    X[:40] = 0
    with pytest.raises(svmqp.NoSolutionError):
        svmqp.solve(svmqp.OneClass(0.01), X)
