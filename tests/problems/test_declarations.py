"""Unusual and mistaken declarations: the right function, or a refusal that says what to change."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import svmqp
from svmqp.problems.declarations.convex_atoms import Reader

rng = np.random.default_rng(1)
X = rng.normal(size=(40, 3))
Y = np.where(X[:, 0] + rng.normal(size=40) > 0.4, 1.0, -1.0)
RBF = svmqp.RBF(0.5)


def primal(build, base=svmqp.Classification):
    """`build` gives the cost beside ½‖w‖² and any constraints, from f and the margins."""

    class Mine(base):
        def primal(self, f, data):
            cost, *constraints = build(f, cp.multiply(data.y, f.values + f.b))
            return cp.Problem(cp.Minimize(f.norm2 / 2 + cost), constraints)

    return Mine()


def test_an_intercept_of_the_wrong_sign_is_refused():
    platt = primal(lambda f, _: [cp.sum(cp.pos(1 - cp.multiply(Y, f.values - f.b)))])
    with pytest.raises(svmqp.DeclarationError, match=r"\(-1\)·f.b"):
        svmqp.solve(platt, X, Y)


def test_a_threshold_of_its_own_is_solved_but_does_not_predict():
    rho = cp.Variable(name="rho")
    mine = primal(lambda f, _: [cp.sum(cp.pos(rho - f.values)) / 12 - rho], svmqp.NoveltyDetection)
    solution = svmqp.solve(mine, X, kernel=RBF)
    assert_allclose(solution.variables["rho"], -svmqp.solve(svmqp.OneClass(0.3), X, kernel=RBF).b)
    for use in (solution.predict, svmqp.Detector(mine, kernel=RBF).fit):
        with pytest.raises(svmqp.DeclarationError, match=r"rho acts as the intercept.*-1 \* f.b"):
            use(X)


def test_a_margin_variable_is_no_intercept():
    rho = cp.Variable()
    mine = primal(lambda f, _: [cp.sum(cp.pos(rho - cp.multiply(Y, f.values))) / 20 - rho])
    solution = svmqp.solve(mine, X, Y, kernel=RBF)
    assert_allclose(solution.predict(X), np.sign(solution.values))


def test_a_dual_that_names_its_coef_keeps_its_intercept():
    class Named(svmqp.Classification):
        def dual(self, K, data):
            alpha = cp.Variable(data.n, bounds=[0, 1])
            coef = cp.Variable(data.n)
            constraints = [coef == cp.multiply(data.y, alpha), (data.y @ alpha == 0).set_label("b")]
            return cp.Problem(cp.Maximize(cp.sum(alpha) - K.quad(coef) / 2), constraints)

    mine, known = (svmqp.solve(each, X, Y, kernel=RBF) for each in (Named(), svmqp.SoftMargin(1)))
    assert_allclose(mine.decision_function(X), known.decision_function(X), atol=1e-8)


def test_a_dual_with_one_sum_per_class_is_solved_but_does_not_predict():
    class Hulls(svmqp.Classification):
        def dual(self, K, data):
            alpha = cp.Variable(data.n, bounds=[0, 1 / data.n])
            sums = [cp.sum(alpha[data.y == label]) == 0.2 for label in (-1, 1)]
            return cp.Problem(cp.Maximize(-K.quad(cp.multiply(data.y, alpha)) / 2), sums)

    mine, known = (svmqp.solve(each, X, Y, kernel=RBF) for each in (Hulls(), svmqp.NuMargin(0.4)))
    assert_allclose(mine.coef, known.coef, atol=1e-10)
    with pytest.raises(svmqp.DeclarationError, match="2 constraints"):
        mine.predict(X)


@pytest.mark.parametrize("backend", ["auto", "clarabel"])
def test_slacks_without_a_sign(backend):
    xi = cp.Variable(40)
    mine = primal(lambda f, margin: [cp.sum(xi), margin >= 1 - xi])
    with pytest.raises(svmqp.NoSolutionError, match=r"unbounded.*xi >= 0"):
        svmqp.solve(mine, X, Y, backend=backend)


@pytest.mark.parametrize("backend", ["auto", "clarabel", "osqp"])
@pytest.mark.parametrize("kernel", [svmqp.Linear(), RBF])
@pytest.mark.parametrize("slacks", [False, True])
def test_a_linear_loss_gives_the_difference_of_the_classes(slacks, kernel, backend):
    def build(f, _):
        xi = cp.Variable(40)
        loss = 1 - cp.multiply(Y, f.values)
        return [cp.sum(xi), xi >= loss] if slacks else [cp.sum(loss)]

    solution = svmqp.solve(primal(build), X, Y, kernel=kernel, backend=backend)
    assert_allclose(solution.decision_function(X), kernel(X, X) @ Y, atol=1e-9)


def test_a_primal_that_ignores_the_function():
    with pytest.raises(svmqp.DeclarationError, match="no row bears"):
        svmqp.solve(primal(lambda f, _: [0]), X, Y)


def test_a_loss_on_the_worst_margin_alone_is_certified_at_w_zero():
    solution = svmqp.solve(primal(lambda f, margin: [cp.pos(1 - cp.min(margin))]), X, Y)
    assert_allclose([*solution.w, solution.b, solution.primal_objective - 1], 0, atol=1e-12)


def test_a_collapse_with_nothing_to_set_the_scale_is_named():
    rho = cp.Variable()
    mine = primal(lambda f, margin: [cp.sum(cp.pos(rho - margin)) - 2 * rho])
    with pytest.raises(svmqp.NotCertifiedError, match="w = 0"):
        svmqp.solve(mine, X, Y)


@pytest.mark.parametrize(
    "length", [cp.sum_squares, lambda w: cp.sum(w**2), lambda w: cp.norm(w) ** 2]
)
def test_the_squares_of_many_weights_count_as_norm2(length):
    class Mine(svmqp.Classification):
        def primal(self, f, data):
            loss = cp.sum(cp.pos(1 - cp.multiply(data.y, f.values + f.b)))
            return cp.Problem(cp.Minimize(length(f.w) / 2 + loss))

    wide = sparse.random_array((40, 30_000), density=0.002, rng=0, format="csr")
    solution = svmqp.solve(Mine(), wide, Y)
    assert solution.backend == "native"
    assert_allclose(solution.w, svmqp.solve(svmqp.SoftMargin(1), wide, Y).w, atol=1e-9)


@pytest.mark.parametrize("worst", [cp.norm_inf, lambda r: cp.max(cp.pos(r))])
def test_the_largest_loss_reaches_the_native_backend(worst):
    mine = primal(lambda f, margin: [5 * worst(1 - margin)])
    solution, problem = (call(mine, X, Y, kernel=RBF) for call in (svmqp.solve, svmqp.problem))
    assert solution.backend == "native"
    assert_allclose(solution.primal_objective, problem.solve("CLARABEL"), rtol=1e-6)


@pytest.mark.parametrize(
    "product",
    [
        lambda V, A: A[:2] @ V,
        lambda V, A: sparse.csr_array(A[:2]) @ V,
        lambda V, A: A[0] @ V,
        lambda V, A: V.T @ A[:, :2],
        lambda V, A: V.T @ A[0],
    ],
)
def test_products_with_a_matrix_variable_are_read_as_cvxpy_means_them(product):
    V = cp.Variable((3, 4), value=X[:4].T)
    expression = product(V, X[4:7])
    affine = Reader(cp.Problem(cp.Minimize(0))).read(expression)
    assert_allclose(affine(V.value.ravel("F")), expression.value.ravel("F"))


def test_a_missing_extra_is_named():
    class Priced(svmqp.Regression):
        def primal(self, f, data):
            loss = data.extras["price"] @ cp.abs(data.y - f.values)
            return cp.Problem(cp.Minimize(f.norm2 / 2 + loss))

    with pytest.raises(svmqp.InputError, match=r"extras\['price'\].*has \['cost'\]"):
        svmqp.solve(Priced(), [[0.0], [1.0]], [0.0, 1.0], extras={"cost": [1, 2]})
