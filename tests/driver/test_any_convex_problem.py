"""Published formulations that need the general route, against what each is known to equal."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import svmqp
from benchmarks.general_route import Lanckriet
from examples.gallery.lp_multiple_kernels import LpMultipleKernels, kernel_weights
from examples.gallery.multiple_kernels import MultipleKernels
from examples.gallery.support_matrix_machine import SupportMatrixMachine

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 9))
Y = np.sign(X @ np.outer([1, -1, 2], [1, 1, -1]).ravel() + RNG.normal(size=40))
WEIGHT = RNG.integers(1, 4, 40)
RBF = svmqp.RBF(0.1)
OTHERS = svmqp.RBF(0.02), svmqp.RBF(1.0)
MATRIX = SupportMatrixMachine((3, 3), tau=8.0)


def hinge(f, data):
    return data.weight @ cp.pos(1 - cp.multiply(data.y, f.values + f.b))


@dataclass(frozen=True)
class Likelihood(svmqp.Classification):
    """Logistic regression as a maximised likelihood, and its dual in entropies."""

    slip: float = 1.0

    def primal(self, f, data):
        log_likelihood = -cp.logistic(-cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Maximize(data.weight @ log_likelihood - f.norm2 / 2))

    def dual(self, K, data):
        p = cp.Variable(data.n, name="p")
        coef = cp.multiply(data.y * data.weight, p)
        entropy = self.slip * data.weight @ (cp.entr(p) + cp.entr(1 - p))
        return cp.Problem(cp.Minimize(K.quad(coef) / 2 - entropy), [cp.sum(coef) == 0])


class LearntMetric(svmqp.Classification):
    """The least wᵀM⁻¹w over matrices M with trace 1 is ‖w‖², at M = wwᵀ/‖w‖²."""

    def primal(self, f, data):
        M = cp.Variable((9, 9), PSD=True, name="M")
        objective = cp.matrix_frac(f.w, M) / 2 + hinge(f, data)
        return cp.Problem(cp.Minimize(objective), [(cp.trace(M) <= 1).set_label("trace")])


@dataclass(frozen=True)
class Declared(svmqp.Classification):
    build: object

    def primal(self, f, data):
        objective, constraints = self.build(f, hinge(f, data))
        return cp.Problem(cp.Minimize(objective), constraints)


def test_the_support_matrix_machine_has_a_low_rank():
    solution = svmqp.solve(MATRIX, X, Y, sample_weight=WEIGHT)
    W = solution.w.reshape(3, 3)
    assert np.linalg.matrix_rank(W, tol=1e-9) < 3
    # The paper's solution: W is Σ αᵢyᵢXᵢ with its singular values lowered by τ.
    U, values, Vt = np.linalg.svd((solution.pull @ X).reshape(3, 3))
    assert_allclose(W, U * np.maximum(values - MATRIX.tau, 0) @ Vt, atol=1e-9)
    assert_array_equal(
        solution.support, np.flatnonzero(Y * solution.decision_function(X) < 1 + 1e-9)
    )


def test_lp_kernels_are_the_soft_margin_of_their_best_mixture():
    solution = svmqp.solve(LpMultipleKernels(OTHERS, p=2), X, Y, RBF)
    theta = kernel_weights(solution)
    mixture = theta[0] * RBF + theta[1] * OTHERS[0] + theta[2] * OTHERS[1]
    soft = svmqp.solve(svmqp.SoftMargin(), X, Y, mixture)
    assert_allclose(solution.decision_function(X + 1), soft.decision_function(X + 1), atol=1e-7)
    # By Hölder's inequality, no other θ with ‖θ‖₂ = 1 does better against these multipliers.
    gains = np.array([soft.coef @ kernel(X, X) @ soft.coef for kernel in (RBF, *OTHERS)])
    assert_allclose(theta, gains / np.linalg.norm(gains), rtol=1e-7)


@pytest.mark.parametrize("side", ["primal", "dual"])
def test_a_maximised_likelihood_reports_its_own_objective(side):
    solution = svmqp.solve(Likelihood(), X, Y, RBF, side, sample_weight=WEIGHT)
    usual = svmqp.solve(svmqp.Logistic(), X, Y, RBF, sample_weight=WEIGHT)
    assert_allclose([solution.primal_objective, solution.dual_objective], -usual.primal_objective)
    assert_allclose(solution.coef, usual.coef, atol=1e-8)


def test_a_wrong_dual_with_cones_is_a_mismatch():
    with pytest.raises(svmqp.DualMismatchError, match="primal's optimum is -"):
        svmqp.solve(Likelihood(slip=1.001), X, Y, RBF, side="dual")


def test_lanckriets_dual_predicts_as_its_primal_does():
    solution = svmqp.solve(Lanckriet(OTHERS), X, Y, RBF)
    primal = svmqp.solve(MultipleKernels(OTHERS), X, Y, RBF)
    assert solution.dual_objective == pytest.approx(primal.primal_objective, rel=1e-9)
    assert_allclose(solution.decision_function(X + 1), primal.decision_function(X + 1), atol=1e-7)


@dataclass(frozen=True)
class Ball(svmqp.Classification):
    """The least hinge loss in a ball. Its dual has the norm of coef, if `root` is a square root."""

    radius: float = 2.0
    root: object = cp.sqrt

    def primal(self, f, data):
        return cp.Problem(cp.Minimize(hinge(f, data)), [f.norm <= self.radius])

    def dual(self, K, data):
        alpha = cp.Variable(data.n, name="alpha", bounds=[0, data.weight])
        gain = cp.sum(alpha) - self.radius * self.root(K.quad(cp.multiply(data.y, alpha)))
        return cp.Problem(cp.Maximize(gain), [data.y @ alpha == 0])


def test_a_dual_with_the_root_of_its_quadratic():
    soft = svmqp.solve(svmqp.SoftMargin(), X, Y, RBF, sample_weight=WEIGHT)
    arguments = Ball(soft.norm2**0.5), X, Y, RBF, "dual"
    solution = svmqp.solve(*arguments, sample_weight=WEIGHT)
    assert_allclose(solution.coef, soft.coef, atol=1e-7)
    plain = svmqp.problem(*arguments, sample_weight=WEIGHT).solve("CLARABEL")
    assert solution.dual_objective == pytest.approx(plain, rel=1e-6)


def test_a_dual_that_is_refused_is_no_agreement():
    comparison = svmqp.compare(Ball(root=cp.log), X, Y, RBF, backends=("clarabel", "native"))
    assert not comparison.agree
    assert "log(K.quad(...))" in comparison.disagreements[0]


@pytest.mark.parametrize("backend", ["native", "clarabel"])
def test_roles_in_a_slack_ball_are_those_with_no_ball(backend):
    noisy = np.where(np.arange(40) % 5, Y, -Y)
    solution = svmqp.solve(Ball(1e3), X, noisy, backend=backend)
    free = svmqp.solve(Declared(lambda f, loss: (loss, [])), X, noisy)
    assert_array_equal(solution.roles, free.roles)
    assert_allclose(solution.pull, free.pull, atol=1e-8)
    assert not solution.unique


def test_a_norm_that_holds_w_at_zero_leaves_the_support():
    solution = svmqp.solve(Declared(lambda f, loss: (1e3 * f.norm + loss, [])), X, Y, RBF)
    assert not solution.coef.any()
    assert_array_equal(solution.support, np.flatnonzero(solution.kkt.per_row()["alpha"]))
    assert len(solution.support) >= 2 * min(sum(Y > 0), sum(Y < 0))


def test_the_pull_in_a_ball_is_in_the_units_of_coef():
    slack_coupling = Declared(lambda f, loss: (loss, [f.norm <= 2, cp.sum(f.values) <= 1e3]))
    solution = svmqp.solve(slack_coupling, X, Y, RBF)
    assert_allclose(solution.pull, solution.coef, atol=1e-8)


@pytest.mark.parametrize(
    "route", [{}, {"backend": "scs"}, {"backend": "clarabel", "side": "dual"}], ids=str
)
def test_a_semidefinite_variable_whose_optimum_is_singular(route):
    solution = svmqp.solve(LearntMetric(), X, Y, **route)
    w = svmqp.solve(svmqp.SoftMargin(), X, Y).w
    assert_allclose(solution.w, w, atol=1e-7)
    assert_allclose(solution.variables["M"], np.outer(w, w) / (w @ w), atol=1e-7)
    assert solution.multipliers["trace"] == pytest.approx(w @ w / 2)
    assert solution.multipliers["M >> 0"].shape == (9, 9)


def test_it_goes_wherever_a_solution_does(tmp_path):
    solution = svmqp.solve(MATRIX, X, Y)
    g = solution.decision_function(X)
    svmqp.save(solution, tmp_path / "model")
    loaded = svmqp.load(tmp_path / "model", formulation=MATRIX)
    assert_array_equal(loaded.decision_function(X), g)
    assert_allclose(svmqp.Classifier(MATRIX).fit(X, Y).decision_function(X), g)
    comparison = svmqp.compare(MATRIX, X, Y)
    assert comparison.agree
    assert [own.side for own in comparison.solutions] == ["primal", "dual"]
    assert svmqp.search(MATRIX, X, Y, cv=2, tau=[1.0, 1e3]).best_params_ == {"tau": 1.0}
    assert_allclose(svmqp.path(MATRIX, X, Y, tau=[4.0, 8.0])[1].w, solution.w, atol=1e-8)


def test_what_cannot_serve_it_says_so():
    solution = svmqp.solve(MATRIX, X, Y)
    with pytest.raises(svmqp.InputError, match="check_kkt"):
        svmqp.audit(solution, X, Y)
    with pytest.raises(svmqp.DeclarationError, match="normNuc"):
        svmqp.derive_dual(MATRIX, X, Y)
    with pytest.raises(svmqp.InputError, match="cone"):
        svmqp.sensitivity(MATRIX, X, Y).derivative("C")
    with pytest.raises(svmqp.InputError, match="semidefinite cones"):
        svmqp.solve(MATRIX, X, Y, backend="native")


def test_the_weights_must_reach_a_sum_of_cones():
    class Unweighted(svmqp.Classification):
        def primal(self, f, data):
            logs = cp.log(2 + cp.multiply(data.y, f.values + f.b))
            return cp.Problem(cp.Minimize(f.norm2 + hinge(f, data) - cp.sum(logs)))

    with pytest.raises(svmqp.DeclarationError, match="do not scale"):
        svmqp.solve(Unweighted(), X, Y, sample_weight=WEIGHT)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda f, loss: (loss, [cp.normNuc(f.w[:, None]) <= 1, f.w[0] >= 2]), "infeasible"),
        (lambda f, loss: (cp.pnorm(f.w, 3) - 9 * f.w[0] + loss / 100, []), "unbounded"),
        (lambda f, loss: (loss + cp.square(f.norm - 1), []), r"since f\.norm - 1 is convex, of"),
        (lambda f, loss: (loss + cp.log(f.norm2), []), r"log\(f\.norm2\) is concave"),
    ],
)
def test_errors_speak_of_what_was_typed(build, message):
    with pytest.raises(svmqp.InputError, match=message):
        svmqp.solve(Declared(build), X, Y)


def test_a_likelihood_of_large_counts():
    class Poisson(svmqp.Regression):
        def primal(self, f, data):
            rate = f.values + f.b
            return cp.Problem(cp.Maximize(data.y @ cp.log(rate) - cp.sum(rate) - f.norm2 / 2e6))

    counts = 1e6 * np.abs(X[:, 0])
    solution = svmqp.solve(Poisson(), X, counts, RBF)
    assert_allclose(solution.coef / 1e6, counts / solution.predict(X) - 1, atol=1e-8)


def test_an_unbounded_logarithm_is_not_certified_far_out():
    def volume(f, _):
        return -cp.log_det(cp.diag(cp.multiply(Y, f.values + f.b)[:3])), []

    with pytest.raises(svmqp.NotCertifiedError, match="unbounded"):
        svmqp.solve(Declared(volume), X, Y, backend="clarabel")


def test_a_squared_norm_inside_an_increasing_atom():
    by_square = Declared(lambda f, loss: (cp.square(f.norm2) + loss, []))
    by_norm = Declared(lambda f, loss: (cp.power(f.norm, 4) + loss, []))
    first, second = (svmqp.solve(own, X, Y, RBF) for own in (by_square, by_norm))
    assert_allclose(first.coef, second.coef, atol=1e-8)


def test_a_norm_of_w_inside_another_norm():
    v = cp.Variable(2)
    nested = Declared(lambda f, loss: (cp.norm(cp.hstack([v, f.norm])) + loss, [cp.sum(v) == 1]))
    plain = svmqp.problem(nested, X, Y, RBF).solve("CLARABEL")
    assert svmqp.solve(nested, X, Y, RBF).primal_objective == pytest.approx(plain, rel=1e-7)


def test_integers_are_refused_but_can_be_had_as_a_cvxpy_problem():
    used = cp.Variable(9, boolean=True, name="used")
    sparse = Declared(lambda f, loss: (loss, [cp.abs(f.w) <= 5 * used, cp.sum(used) <= 1]))
    with pytest.raises(svmqp.DeclarationError, match=r"used is boolean.*svmqp\.problem"):
        svmqp.solve(sparse, X, Y)
    problem = svmqp.problem(sparse, X, Y)
    problem.solve("HIGHS")
    assert np.count_nonzero(np.abs(problem.var_dict["w"].value) > 1e-6) == 1
