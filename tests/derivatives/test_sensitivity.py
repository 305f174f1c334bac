"""Derivatives against central differences of separate solves, and against closed forms."""

import tracemalloc
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest
from derivative_cases import ALL, BUILT_IN, LINEAR_ONLY, NORMS, USERS, problem
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import make_moons

import svmqp
from svmqp.estimators.parameters import rebuilt

STEP = 1e-6
CLOSE = {"rtol": 2e-5, "atol": 2e-5}
CONSTRAINED = "HardMargin", "HardTube", "PrivilegedMargin"
"""A row brings its constraint at any weight."""
SOFT = svmqp.SoftMargin(C=2)


def central(at):
    return (np.asarray(at(STEP)) - at(-STEP)) / (2 * STEP)


def check(  # noqa: PLR0913
    formulation, X, y, kernel, weight, extras=None, seed=0, new=None, tie=lambda V: V, has_coef=True
):
    """Every derivative and gradient. `tie` makes a direction keep repeated rows together."""
    rng = np.random.default_rng(seed)
    new = rng.normal(size=(4, X.shape[1])) if new is None else new
    new_extras = extras and {key: array[:4] for key, array in extras.items()}
    given = {"formulation": formulation, "X": X, "y": y, "kernel": kernel}
    given |= {"sample_weight": weight, "extras": extras}
    at = svmqp.sensitivity(**given)
    upstream = rng.normal(size=at.solution.decision_function(new, new_extras).shape)
    back = at.gradient(new, upstream, new_extras)

    def total(solution, rows=new):
        return np.vdot(upstream, solution.decision_function(rows, new_extras))

    for name, value in at.parameters.items():
        direction = rng.normal(size=np.shape(value))
        if hasattr(formulation, name) and not name.startswith("kernel"):
            key, part = "formulation", formulation
        else:
            key, part = "kernel", at.solution.kernel
        changes = ({name.removeprefix("kernel__"): value + h * direction} for h in (STEP, -STEP))
        up, down = (svmqp.solve(**given | {key: rebuilt(part, change)}) for change in changes)
        d = at.derivative(name, direction)
        pairs = [(d.b, up.b - down.b), (d.objective, up.primal_objective - down.primal_objective)]
        g = [solution.decision_function(new, new_extras) for solution in (up, down)]
        pairs += [(d.decision_function(new, new_extras), g[0] - g[1])]
        pairs += [(np.vdot(back.parameters[name], direction), total(up) - total(down))]
        if not has_coef:
            assert d.coef is None
        elif up.coef is not None and (up.unique or len(up.shared)):
            pairs += [(d.coef, up.coef - down.coef)]
        if up.w is not None:
            pairs += [(d.w, up.w - down.w)]
        for rate, difference in pairs:
            assert_allclose(rate, difference / (2 * STEP), **CLOSE, err_msg=name)

    arrays = ["X"] if weight is None else ["X", "sample_weight"]
    if isinstance(formulation, svmqp.Regression) and y.dtype == float:
        arrays.append("y")
    for name in arrays:
        V = rng.normal(size=given[name].shape)
        V = V if name == "sample_weight" else tie(V)
        form = sparse.csr_array if sparse.issparse(given[name]) else np.asarray
        solves = (svmqp.solve(**given | {name: form(given[name] + h * V)}) for h in (STEP, -STEP))
        difference = np.subtract(*map(total, solves)) / (2 * STEP)
        assert_allclose(np.vdot(getattr(back, name), V), difference, **CLOSE, err_msg=name)
    V = rng.normal(size=new.shape)
    difference = central(lambda h: total(at.solution, new + h * V))
    assert_allclose(np.vdot(back.X_new, V), difference, **CLOSE)


def weights(seed, n=21):
    """Unequal ones keep the intercept unique."""
    return np.random.default_rng(seed).uniform(0.5, 2, n)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(BUILT_IN)))
def test_every_built_in(seed, name):
    kernels = svmqp.RBF(), svmqp.RBF(1.5), 2 * svmqp.RBF(0.7) + svmqp.Linear()
    X, y, extras = problem(ALL[name], seed)
    check(ALL[name], X, y, kernels[seed % 3], weights(seed), extras, seed)


@pytest.mark.parametrize("name", USERS)
def test_a_formulation_of_ones_own(name):
    linear = name in (*LINEAR_ONLY, "fairness", "power", "ridge", "twin", "universum")
    seed = 4 if linear else 3
    X, y, extras = problem(USERS[name], seed)
    check(USERS[name], X, y, svmqp.Linear() if linear else svmqp.RBF(), weights(seed), extras)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [(name, svmqp.RBF(0.7)) for name in NORMS if name not in LINEAR_ONLY]
    + [(name, svmqp.Linear()) for name in ("robust", "wasserstein", "group lasso")],
    ids=str,
)
def test_norms_of_w(name, kernel):
    X, y, _ = problem(NORMS[name], 0)
    check(NORMS[name], X, y, kernel, weights(0))


def test_a_kernel_that_is_left_out_of_three():
    formulation = NORMS["three kernels"]
    X, y, _ = problem(formulation, 1)
    solution = svmqp.solve(formulation, X, y, svmqp.RBF(0.7), sample_weight=weights(1))
    assert np.sort(solution.variables["d"])[0] < 1e-9
    check(formulation, X, y, svmqp.RBF(0.7), weights(1), seed=1)


def test_two_kernels_that_are_left_out_change_no_derivative():
    X, y = make_moons(200, noise=0.3, random_state=0)
    three = svmqp.sensitivity(NORMS["three kernels"], X, y, svmqp.RBF(2.0) * 0.01)
    assert_allclose(three.solution.variables["d"], [0, 0, 1], atol=1e-9)
    one = svmqp.sensitivity(svmqp.SoftMargin(), X, y, svmqp.RBF(3.0))
    actual, expected = (at.gradient(X[:3] + 0.1, np.ones(3)) for at in (three, one))
    assert_allclose(actual.parameters["C"], expected.parameters["C"], rtol=1e-6)
    assert_allclose(actual.X, expected.X, atol=1e-6)


@dataclass(frozen=True)
class Capped(svmqp.Classification):
    convex = False
    cap: float = 1.2

    def primal(self, f, data):
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(f.norm2 / 2 + data.weight @ cp.minimum(hinge, self.cap)))


def test_a_stationary_point_of_a_non_convex_loss():
    X, y, _ = problem(Capped(), 0)
    check(Capped(), X, y, svmqp.RBF(0.7), weights(0))


def test_the_radius_at_which_w_leaves_zero_is_a_kink():
    # With ξ = 1 + (radius ∓ 1)·|w| on both rows, the objective is 2 + (2·radius − 1)·|w|.
    at = svmqp.sensitivity(rebuilt(NORMS["robust"], {"C": 1, "radius": 0.5}), [[-1.0], [1]], [0, 1])
    with pytest.raises(svmqp.NotDifferentiableError):
        at.derivative("radius")


@pytest.mark.parametrize(
    ("formulation", "classes"),
    [
        (svmqp.SoftMargin(0.05), 2),
        (svmqp.EpsilonTube(0.02), 0),
        (svmqp.WestonWatkins(0.01), 3),
        (svmqp.OrdinalMargin(0.01), 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("kernel", [svmqp.Linear(), svmqp.RBF(0.3)], ids=["linear", "rbf"])
def test_the_middle_of_a_range_of_intercepts(formulation, classes, kernel):
    X = np.random.default_rng(3).normal(size=(12, 2))
    y = np.arange(12) % classes if classes else X[:, 0] ** 2
    check(formulation, X, y, kernel, None)
    at = svmqp.sensitivity(formulation, X, y, kernel)
    back = at.gradient(X, np.cos(at.solution.decision_function(X)))
    with pytest.raises(svmqp.NotDifferentiableError, match="b is not unique"):
        _ = back.sample_weight


@dataclass(frozen=True)
class Cauchy(svmqp.Kernel):
    width: float = 1.5

    def __call__(self, A, B):
        return 1 / (1 + cdist(A, B, "sqeuclidean") / self.width)


KERNELS = {
    "linear": svmqp.Linear(),
    "polynomial": svmqp.Polynomial(2, "scale", 1.0),
    "laplacian": svmqp.Laplacian(0.4),
    "each feature": svmqp.RBF([0.3, 1.2]),
    "composite": svmqp.RBF([0.3, 1.2]) * svmqp.Polynomial(2, [0.5, 0.2], 1.0)
    + 2 * svmqp.Laplacian([0.2, 0.6]),
    "own class": Cauchy(),
    "function": lambda A, B: np.exp(-cdist(A, B)),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", ["EpsilonTube", "SVDD"])
def test_every_kernel(name, kernel):
    X, y, _ = problem(ALL[name], 5)
    check(ALL[name], X, y, KERNELS[kernel], weights(5))


@pytest.mark.parametrize("name", ["SoftMargin", "semi-parametric"])
@pytest.mark.parametrize("kernel", [svmqp.Linear(), svmqp.RBF()], ids=["linear", "rbf"])
def test_sparse_rows_have_a_gradient_at_their_zeros_too(name, kernel):
    X, y, _ = problem(ALL[name], 2)
    X[::3, 0] = 0
    check(ALL[name], sparse.csr_array(X), y, kernel, weights(2))


def test_columns_of_zeros():
    X, y, _ = problem(SOFT, 2)
    X = sparse.csr_array(np.pad(X, [(0, 0), (0, 30)]))
    check(SOFT, X, y, svmqp.RBF(), weights(2))
    # An unpenalised coefficient of such a column jumps when the column moves.
    at = svmqp.sensitivity(ALL["semi-parametric"], X, np.cos(np.arange(21)), svmqp.RBF())
    with pytest.raises(svmqp.NotDifferentiableError, match=r"in X.*variables change"):
        _ = at.gradient(X[:1], [1.0]).X


@pytest.mark.parametrize("name", ["SoftMargin", "CrammerSinger"])
def test_a_precomputed_kernel(name):
    X, y, _ = problem(ALL[name], 2)
    K = svmqp.RBF(2.0)(X, X)
    new = svmqp.RBF(2.0)(X[:4] + 0.3, X)
    check(ALL[name], K, y, svmqp.Precomputed(), weights(2), new=new, tie=lambda V: (V + V.T) / 2)


@pytest.mark.parametrize("precomputed", [False, True])
def test_rows_of_weight_zero_keep_their_places(precomputed):
    X, y, _ = problem(SOFT, 2)
    weight = weights(2)
    kernel = svmqp.RBF(1.0)
    weight[[0, 7]] = 0
    kept = weight > 0
    new = X[:3] + 0.2
    whole = (X, y, kernel, new)
    part = (X[kept], y[kept], kernel, new)
    if precomputed:
        whole, part = ((k(A, A), b, svmqp.Precomputed(), k(Z, A)) for A, b, k, Z in (whole, part))
    at = svmqp.sensitivity(SOFT, *whole[:3], sample_weight=weight)
    without = svmqp.sensitivity(SOFT, *part[:3], sample_weight=weight[kept])
    back = at.gradient(whole[3], [1, 2, 3])
    expected = without.gradient(part[3], [1, 2, 3])
    columns = kept if precomputed else slice(None)
    assert_allclose(back.X[kept][:, columns], expected.X, atol=1e-9)
    assert_allclose(back.X_new[:, columns], expected.X_new, atol=1e-9)
    assert_allclose(back.sample_weight[kept], expected.sample_weight, atol=1e-9)
    assert_allclose(at.derivative("C").coef[kept], without.derivative("C").coef, atol=1e-9)
    assert not back.X[~kept].any()


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in CONSTRAINED])
def test_a_weight_of_zero_has_its_gradient_from_the_right(name):
    X, y, extras = problem(ALL[name], 2, 30)
    weight = weights(2, 30)
    weight[[0, 7, 8, 29]] = 0
    new = X[:3] + 0.2
    direction = (weight == 0) * weights(3, 30)

    def fitted(h):
        moved = weight + h * direction
        return svmqp.sensitivity(ALL[name], X, y, svmqp.RBF(), sample_weight=moved, extras=extras)

    g = [fitted(h).solution.decision_function(new) for h in (0, STEP, 2 * STEP)]
    upstream = np.cos(np.arange(g[0].size)).reshape(g[0].shape)
    one_sided = np.vdot(upstream, 4 * g[1] - g[2] - 3 * g[0]) / (2 * STEP)
    assert_allclose(fitted(0).gradient(new, upstream).sample_weight @ direction, one_sided, **CLOSE)


def test_a_row_that_enters_with_a_jump_has_no_gradient_in_its_weight():
    X = [[-2.0], [2], [1]]
    y = [0, 1, 1]
    weight = [1, 1, 0]
    back = svmqp.sensitivity(svmqp.HardMargin(), X, y, sample_weight=weight).gradient([[3.0]], [1])
    assert_allclose(back.sample_weight, [0, 0, np.nan])


def test_weights_of_pairs_take_few_readings(monkeypatch):
    formulation = svmqp.RankMargin(0.1)
    X, y, _ = problem(formulation, 0, 300)
    weight = weights(0, 300)
    given = formulation, X, y, svmqp.RBF(1.0)
    extras = {"query": np.arange(300) // 10}
    direction = weights(1, 300)

    def g(h):
        solution = svmqp.solve(*given, sample_weight=weight + h * direction, extras=extras)
        return solution.decision_function(X[:1])[0]

    back = svmqp.sensitivity(*given, sample_weight=weight, extras=extras).gradient(X[:1], [1.0])
    expected = central(g)
    calls = []
    primal = svmqp.RankMargin.primal

    def counted(*arguments):
        calls.append(1)
        return primal(*arguments)

    monkeypatch.setattr(svmqp.RankMargin, "primal", counted)
    assert_allclose(back.sample_weight @ direction, expected, **CLOSE)
    assert len(calls) < len(X) / 4


def test_weights_that_a_declaration_ignores_have_no_gradient():
    class Unweighted(svmqp.Classification):
        def primal(self, f, data):
            hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
            return cp.Problem(cp.Minimize(f.norm2 / 2 + cp.sum(hinge)))

    X, y, _ = problem(Unweighted(), 0)
    back = svmqp.sensitivity(Unweighted(), X, y).gradient(X[:1], [1.0])
    with pytest.raises(svmqp.NotDifferentiableError, match=r"data\.weight"):
        _ = back.sample_weight


def test_three_gammas_each_have_their_own_name():
    X, y, extras = problem(SOFT, 0)

    def fitted(ridge=1.0, inner=0.5, outer=0.5):
        formulation = svmqp.PrivilegedMargin(gamma=ridge, kernel=svmqp.RBF(inner))
        return svmqp.sensitivity(formulation, X, y, svmqp.RBF(outer), extras=extras)

    def slope(name, value):
        return central(lambda h: fitted(**{name: value + h}).solution.decision_function(X[:1])[0])

    gradients = fitted().gradient(X[:1], [1.0]).parameters
    assert_allclose(gradients["gamma"], slope("ridge", 1.0), **CLOSE)
    assert_allclose(gradients["formulation__kernel__gamma"], slope("inner", 0.5), **CLOSE)
    assert_allclose(gradients["kernel__gamma"], slope("outer", 0.5), **CLOSE)
    assert gradients["formulation__gamma"] == gradients["gamma"]


def test_a_ball_that_is_slack():
    X, _, _ = problem(SOFT, 1)
    y = np.arange(21) % 2
    formulation = svmqp.DistanceWeighted()
    assert svmqp.solve(formulation, 100 * X, y, sample_weight=weights(1)).norm2 < 0.5
    check(formulation, 100 * X, y, svmqp.Linear(), weights(1), has_coef=False)


def test_a_shift_of_the_features_changes_no_gradient():
    X, y = make_moons(300, noise=0.3, random_state=0)
    near, far = (
        svmqp.sensitivity(SOFT, X + shift, y).gradient(X[:9] + 0.1 + shift, np.ones(9))
        for shift in (0, 1e6)
    )
    assert_allclose(far.parameters["C"], near.parameters["C"], atol=1e-5)
    assert_allclose(far.X, near.X, atol=1e-5)


def test_a_far_outlier_costs_the_gradient_in_gamma_no_digits():
    X, y, _ = problem(SOFT, 0, 60)
    kernel = svmqp.RBF([1.0, 0.3])
    near, far = (
        svmqp.sensitivity(SOFT, np.vstack([[out, out], X]), np.append(True, y), kernel)
        .gradient(X[:3] + 0.1, np.ones(3))
        .parameters["gamma"]
        for out in (30, 1e7)
    )
    assert_allclose(far, near, rtol=1e-7)


@pytest.mark.parametrize("kind", [svmqp.SoftMargin, svmqp.LeastSquares])
def test_a_stationary_point_of_an_indefinite_kernel(kind):
    X, y, _ = problem(SOFT, 0, 60)

    def fitted(C):
        return svmqp.sensitivity(kind(C), X, y, svmqp.Sigmoid(1.0, 1.0), indefinite="stationary")

    expected = central(lambda h: fitted(2 + h).solution.decision_function(X[:1])[0])
    assert fitted(2).solution.kkt.verdict == "stationary"
    assert_allclose(fitted(2).gradient(X[:1], [1.0]).parameters["C"], expected, **CLOSE)


def test_ridge_regression_in_closed_form():
    formulation = svmqp.LeastSquaresRegression(C=3.0)
    X, y, _ = problem(formulation, 0)
    K = svmqp.RBF(0.5)(X, X)
    ones = np.ones((21, 1))
    inverse = np.linalg.inv(np.block([[K + np.eye(21) / 3, ones], [ones.T, 0]]))
    at = svmqp.sensitivity(formulation, X, y, svmqp.RBF(0.5))
    d = at.derivative("C")
    assert_allclose(np.append(d.coef, d.b), inverse[:, :21] @ at.solution.coef / 9, atol=1e-10)
    leverage = np.append(K[0], 1) @ inverse[:, :21]
    assert_allclose(at.gradient(X[:1], [1.0]).y, leverage, atol=1e-10)


def test_a_feature_that_is_left_out_has_its_gradient_from_the_right():
    X, y, _ = problem(SOFT, 2)

    def g(gamma):
        return svmqp.solve(SOFT, X, y, svmqp.RBF([3.0, gamma])).decision_function(X[:1] + 0.3)[0]

    back = svmqp.sensitivity(SOFT, X, y, svmqp.RBF([3.0, 0])).gradient(X[:1] + 0.3, [1.0])
    one_sided = (4 * g(STEP) - g(2 * STEP) - 3 * g(0)) / (2 * STEP)
    assert_allclose(back.parameters["gamma"][1], one_sided, **CLOSE)


@pytest.mark.parametrize("name", ["SoftMargin", "EpsilonTube", "CrammerSinger", "NuMargin"])
@pytest.mark.parametrize("kernel", [svmqp.RBF(1.0), svmqp.Polynomial(3, 0.5, 1.0)], ids=str)
def test_repeated_rows(name, kernel):
    def together(V):
        return np.concatenate([V[:14], V[:7]])

    X, y, _ = problem(ALL[name], 1, kind="repeats")
    with pytest.warns(UserWarning, match="repeats on the margin"):
        check(ALL[name], X, y, kernel, weights(1), tie=together)


@dataclass(frozen=True)
class Lifted(svmqp.Classification):
    lift: float = 0.0

    def primal(self, f, data):
        asked = 1 + self.lift * data.extras["late"]
        return cp.Problem(cp.Minimize(f.norm2), [cp.multiply(data.y, f.values + f.b) >= asked])


def test_a_parameter_that_parts_repeats_has_no_derivative():
    at = svmqp.sensitivity(Lifted(), [[-1.0], [1], [1]], [0, 1, 1], extras={"late": [0, 0, 1.0]})
    for call in (lambda: at.derivative("lift"), lambda: at.gradient([[2.0]], [1.0])):
        with pytest.raises(svmqp.NotDifferentiableError, match=r"rows \[1, 2\]"):
            call()


def test_a_tie_has_no_derivative_and_names_its_row():
    X, y, _ = problem(SOFT, 0)
    path = svmqp.exact_path(SOFT, X, y, svmqp.RBF(1.0), C=(1, 100))
    assert len(path.breakpoints) > 5
    for C, entering, leaving in zip(path.breakpoints, path.entering, path.leaving, strict=True):
        at = svmqp.sensitivity(svmqp.SoftMargin(C), X, y, svmqp.RBF(1.0))
        with pytest.raises(svmqp.NotDifferentiableError, match="multiplier on its bound") as error:
            at.derivative("C")
        assert error.value.rows.tolist() == [*entering, *leaving]
        with pytest.raises(svmqp.NotDifferentiableError):
            at.gradient(X[:1], [1.0])


def test_a_tie_that_a_parameter_keeps_still_has_a_derivative_in_it():
    X = np.array([[1.0, 0], [-1, 0], [1, 2], [3, 1]])
    y = [1, -1, 1, 1]
    at = svmqp.sensitivity(svmqp.HardMargin(), X, y, 2.0 * svmqp.Linear())
    assert_allclose(at.derivative("right__value").coef, [-1 / 8, 1 / 8, 0, 0], atol=1e-10)
    with pytest.raises(svmqp.NotDifferentiableError, match=r"in X, because rows \[2\]"):
        _ = at.gradient([[0.5, 1]], [1.0]).X


def test_the_middle_of_a_range_by_hand():
    """w = 7.5·C, and the outer rows limit b to [2w − 1, 1 − 3w], whose middle is −w/2."""
    X = [[-2.0], [-1], [1.5], [3]]
    at = svmqp.sensitivity(svmqp.SoftMargin(C=0.01), X, [0, 0, 1, 1])
    assert_allclose(at.derivative("C").b, -3.75)
    back = at.gradient([[0.0]], [1.0])
    assert_allclose(back.parameters["C"], -3.75)
    # Any change in the classes' balance sends b to one end.
    with pytest.raises(svmqp.NotDifferentiableError, match="b is not unique") as error:
        _ = back.sample_weight
    assert error.value.rows.tolist() == [0, 3]


def test_two_rows_that_tie_for_an_end_of_the_range_make_a_kink():
    X = [[-2.0, 1], [-2, -1], [1, 0], [3, 0]]
    back = svmqp.sensitivity(svmqp.SoftMargin(C=0.01), X, [0, 0, 1, 1]).gradient([[0.0, 0]], [1.0])
    assert_allclose(back.parameters["C"], -4)
    with pytest.raises(svmqp.NotDifferentiableError, match=r"in X.*rows \[0, 1, 3\]"):
        _ = back.X


def test_weights_that_are_not_unique():
    X, y, _ = problem(USERS["l1"], 0)
    at = svmqp.sensitivity(USERS["l1"], X[:, [0, 0, 1]], y)
    with pytest.raises(svmqp.NotDifferentiableError, match="w is not unique"):
        at.derivative("C").decision_function([[1.0, 0, 0]])


def test_a_parameter_at_the_edge_of_its_range_is_not_listed_and_says_why():
    formulation = svmqp.CrammerSinger()
    X, y, _ = problem(formulation, 0)
    back = svmqp.sensitivity(formulation, X, y, svmqp.Polynomial()).gradient(X, np.ones((21, 3)))
    assert list(back.parameters) == ["C", "gamma", "coef0"]
    with pytest.raises(svmqp.NotDifferentiableError, match="both sides"):
        back.parameters["intercept_scaling"]


def test_kinks_of_the_declaration_and_of_the_kernel():
    X, y, _ = problem(svmqp.RankMargin(), 0, kind="grid")
    with pytest.raises(svmqp.NotDifferentiableError, match="in y"):
        _ = svmqp.sensitivity(svmqp.RankMargin(), X, y, svmqp.RBF(1)).gradient(X, y).y
    back = svmqp.sensitivity(svmqp.LeastSquares(), X, y > 0, svmqp.Laplacian(1)).gradient(X, y)
    with pytest.raises(svmqp.NotDifferentiableError, match="kink between two points"):
        _ = back.X


@dataclass(frozen=True)
class TopTwo(svmqp.MultiClassification):
    """It is maximised, and has an atom that is read through cvxpy's canonical form."""

    C: float = 0.7

    def primal(self, f, data):
        f = f.outputs(data.k)
        margins = f.values[np.arange(data.n), data.y][:, None] - f.values
        loss = cp.sum_largest(cp.pos(1 - margins), 2, axis=1)
        return cp.Problem(cp.Maximize(-f.norm2 / 2 - self.C * data.weight @ loss))


def test_a_maximised_primal():
    X, y, _ = problem(TopTwo(), 0)
    check(TopTwo(), X, y, svmqp.RBF(1.0), weights(0))


@dataclass(frozen=True)
class LowRank(svmqp.Classification):
    C: float = 1.0

    def primal(self, f, data):
        penalty = cp.normNuc(cp.reshape(f.w, (2, 2), order="C"))
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(f.norm2 + penalty + self.C * data.weight @ hinge))


def test_a_semidefinite_cone_is_refused():
    X, y, _ = problem(SOFT, 0)
    at = svmqp.sensitivity(LowRank(), np.c_[X, X**2], y)
    for call in (lambda: at.derivative("C"), lambda: at.gradient(np.ones((1, 4)), [1.0])):
        with pytest.raises(svmqp.NotDifferentiableError, match="LowRank needs semidefinite cones"):
            call()
    with pytest.raises(svmqp.InputError, match="not piecewise linear"):
        svmqp.exact_path(LowRank(), np.c_[X, X**2], y, C=(1, 2))


def test_what_cannot_be_differentiated_says_so():
    X, y, _ = problem(SOFT, 0)
    at = svmqp.sensitivity(SOFT, X, y, svmqp.RBF([1.0, 2.0]))
    with pytest.raises(svmqp.InputError, match=r"no real parameter 'c'.*has C, gamma"):
        at.derivative("c")
    with pytest.raises(svmqp.InputError, match=r"direction .* shape of gamma, which is \(2,\)"):
        at.derivative("gamma")
    for upstream in (np.ones((21, 1)), np.full(21, np.nan), ["a"] * 21, [[1], [1, 2]]):
        with pytest.raises(svmqp.InputError, match=r"upstream .* which is \(21,\)"):
            at.gradient(X, upstream)
    with pytest.raises(svmqp.NotCertifiedError, match="exact optimum"):
        svmqp.sensitivity(SOFT, X, y, polish=False)
    with pytest.raises(svmqp.NotDifferentiableError, match="clipped"):
        svmqp.sensitivity(SOFT, X, y, svmqp.Sigmoid(2.0, 1.0), indefinite="clip")


def test_the_caller_may_change_its_arrays_afterwards():
    X, y, _ = problem(SOFT, 0)
    upstream = np.ones(21)
    first, second = (svmqp.sensitivity(SOFT, X, y, svmqp.RBF()).gradient(X, upstream) for _ in "12")
    expected = first.X, first.X_new
    X[:], upstream[:] = 0, 0
    assert_allclose((second.X, second.X_new), expected)


@pytest.mark.parametrize("formulation", [SOFT, svmqp.Logistic()], ids=str)
def test_many_rows_need_no_square_matrix(formulation):
    X, y = make_moons(6000, noise=0.3, random_state=0)
    at = svmqp.sensitivity(formulation, X, y, svmqp.RBF(1.0))
    tracemalloc.start()
    back = at.gradient(X[:50] + 0.1, np.ones(50))
    slope = back.sample_weight.sum()
    assert back.X.shape == X.shape
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000**2 * 8 / 4
    # Scaling every weight is scaling C.
    forward = at.derivative("C").decision_function(X[:50] + 0.1).sum()
    assert_allclose([slope / formulation.C, back.parameters["C"]], forward, rtol=1e-6)
