"""The multiclass, ordinal, ranking and privileged formulations, against plain cvxpy and others."""

import tracemalloc
from functools import cache
from itertools import product

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

import svmqp

RNG, N, C = np.random.default_rng(0), 12, 0.7
POINTS = RNG.normal(size=(N + 5, 3))
X, SCORE = POINTS[:N], POINTS[:N, 0] + 0.5 * RNG.normal(size=N)
RANK, SIGN = np.argsort(np.argsort(SCORE)) // 4, np.sign(SCORE)
WEIGHT, QUERY, STAR = RNG.uniform(0.5, 2, N), np.arange(N) % 2, RNG.normal(size=(N, 2))
PER_ROW = {"sample_weight": WEIGHT, "extras": {"query": QUERY, "privileged": STAR}}


def function(features):
    w = cp.Variable(features.shape[1])
    return cp.sum_squares(w) / 2, features @ w


def classes(features, intercept, price, combine):
    penalties, gs = zip(*(function(features) for _ in range(3)), strict=True)
    b = cp.Variable(3)
    gs = [g + intercept * b[m] for m, g in enumerate(gs)]
    losses = [
        combine(*(cp.pos(1 + gs[m][i] - gs[own][i]) for m in range(3) if m != own))
        for i, own in enumerate(RANK)
    ]
    objective = sum(penalties) + price * cp.sum_squares(b) + C * WEIGHT @ cp.hstack(losses)
    return objective, [cp.sum(b) == 0], cp.vstack(gs).T


def ordinal(features):
    penalty, values = function(features)
    gs = [values - cp.Variable() for _ in range(2)]
    sides = [np.where(j < RANK, 1, -1) for j in range(2)]
    loss = sum(cp.pos(1 - cp.multiply(s, g[:N])) for s, g in zip(sides, gs, strict=True))
    return penalty + C * WEIGHT @ loss, [], cp.vstack(gs).T


def ranking(features):
    penalty, g = function(features)
    loss = sum(
        WEIGHT[i] * WEIGHT[j] * cp.pos(1 - g[i] + g[j])
        for i, j in product(range(N), repeat=2)
        if RANK[i] > RANK[j] and QUERY[i] == QUERY[j]
    )
    return penalty + C * loss, [], g


def privileged(features):
    (penalty, g), (own, xi) = map(
        function, (features, np.linalg.cholesky(rbf_kernel(STAR, gamma=1)))
    )
    g, xi = g + cp.Variable(), xi + cp.Variable()
    return penalty + 2 * own + C * WEIGHT @ xi, [cp.multiply(SIGN, g[:N]) >= 1 - xi, xi >= 0], g


CASES = {
    "CrammerSinger": (svmqp.CrammerSinger(C), RANK, lambda F: classes(F, 0, 1, cp.maximum)),
    "intercept": (svmqp.CrammerSinger(C, 2.0), RANK, lambda F: classes(F, 2, 0.5, cp.maximum)),
    "WestonWatkins": (svmqp.WestonWatkins(C), RANK, lambda F: classes(F, 1, 0, lambda a, b: a + b)),
    "OrdinalMargin": (svmqp.OrdinalMargin(C), RANK, ordinal),
    "RankMargin": (svmqp.RankMargin(C), RANK, ranking),
    "PrivilegedMargin": (svmqp.PrivilegedMargin(C, 2.0, svmqp.RBF(1.0)), SIGN, privileged),
}


@cache
def plain(name, linear):
    features = POINTS if linear else np.linalg.cholesky(rbf_kernel(POINTS, gamma=0.3))
    objective, constraints, g = CASES[name][2](features)
    return cp.Problem(cp.Minimize(objective), constraints).solve("CLARABEL"), g.value


@pytest.mark.parametrize("backend", ["native", "osqp", "clarabel"])
@pytest.mark.parametrize("side", ["primal", "dual"])
@pytest.mark.parametrize("linear", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_against_plain_cvxpy(name, linear, side, backend):
    (formulation, y, _), (best, g) = CASES[name], plain(name, linear)
    kernel = svmqp.Linear() if linear else svmqp.RBF(0.3)
    solution = svmqp.solve(formulation, X, y, kernel, side, backend, **PER_ROW)
    assert solution.kkt.ok
    assert solution.primal_objective == pytest.approx(best, rel=1e-6)
    assert_allclose(solution.decision_function(POINTS), g, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_the_written_dual_in_plain_cvxpy(name):
    dual = svmqp.problem(CASES[name][0], X, CASES[name][1], svmqp.RBF(0.3), "dual", **PER_ROW)
    assert dual.solve("CLARABEL") == pytest.approx(plain(name, False)[0], rel=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_a_weight_is_repeats(name):
    (formulation, y, _), weight = CASES[name], np.arange(N) % 4
    rows = np.repeat(np.arange(N), weight)
    extras = {key: own[rows] for key, own in PER_ROW["extras"].items()}
    repeated = svmqp.solve(formulation, X[rows], y[rows], extras=extras)
    weighted = svmqp.solve(
        formulation, sparse.csr_array(X), y, **PER_ROW | {"sample_weight": weight}
    )
    assert_allclose(weighted.decision_function(X), repeated.decision_function(X), atol=1e-7)


@pytest.mark.parametrize("y", [RANK, SIGN])
@pytest.mark.parametrize("options", [{"fit_intercept": False}, {"intercept_scaling": 3}])
def test_crammer_singer_is_liblinears(y, options):
    options = options | {"multi_class": "crammer_singer", "class_weight": {1: 2}, "C": C}
    theirs = svm.LinearSVC(tol=1e-10, max_iter=10**6, random_state=0, **options).fit(X, y)
    ours = svmqp.LinearSVC(**options).fit(X, y)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-6)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-6)
    assert_allclose(ours.sparsify().decision_function(X), theirs.decision_function(X), atol=1e-6)
    assert (ours.predict(POINTS) == theirs.predict(POINTS)).all()


@pytest.mark.parametrize(
    ("formulation", "same"), [(svmqp.WestonWatkins, 2), (svmqp.OrdinalMargin, 1)]
)
@pytest.mark.parametrize("cost", [0.01, 1])
def test_two_classes_give_the_soft_margin(formulation, same, cost):
    """With balanced classes and a small C, the intercept is not unique, and is centred alike."""
    given = X, np.median(SCORE) < SCORE
    ours = svmqp.Classifier(formulation(cost), svmqp.RBF(0.3)).fit(*given)
    theirs = svm.SVC(C=same * cost, gamma=0.3, tol=1e-10).fit(*given)
    assert_allclose(ours.decision_function(POINTS), theirs.decision_function(POINTS), atol=1e-6)


def test_thresholds_are_ordered_and_in_the_middle_of_their_range():
    # Every α is C, so w = C·Σs·x, and θ may lie anywhere from 5w − 1 to 1 − 3w.
    solution = svmqp.solve(svmqp.OrdinalMargin(1e-3), [[-3.0], [0], [4], [5]], [0, 0, 1, 1])
    assert_allclose([*solution.w, *solution.variables["theta"]], [0.012, 0.012], atol=1e-12)
    for cost in (1e-3, 1, 100):
        given = svmqp.OrdinalMargin(cost), X, np.argsort(np.argsort(SCORE)) // 3
        thetas = [svmqp.solve(*given, backend=b).variables["theta"] for b in ("osqp", "clarabel")]
        assert_allclose(*thetas, atol=1e-7)
        assert np.diff(thetas[0]).min() > -1e-9


def test_privileged_information_that_names_each_row_gives_a_squared_slack():
    """With orthogonal x*, ‖w*‖² is Σ(ξᵢ − b*)²."""
    w, xi, b_star = cp.Variable(3), cp.Variable(N, nonneg=True), cp.Variable()
    objective = cp.sum_squares(w) / 2 + cp.sum_squares(xi - b_star) / 2 + cp.sum(xi)
    margin = cp.multiply(SIGN, X @ w + cp.Variable()) >= 1 - xi
    cp.Problem(cp.Minimize(objective), [margin]).solve("CLARABEL")
    solution = svmqp.solve(svmqp.PrivilegedMargin(), X, SIGN, extras={"privileged": np.eye(N)})
    assert_allclose(solution.functions["xi"].decision_function(np.eye(N)), xi.value, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_roles_follow_the_margins(name):
    formulation, y, _ = CASES[name]
    solution = svmqp.solve(formulation, X, y, svmqp.RBF(0.3), **PER_ROW)
    g = solution.decision_function(X)
    if name == "RankMargin":
        pairs = np.sign(RANK[:, None] - RANK) * (QUERY[:, None] == QUERY)
        margins = np.where(pairs, pairs * (g[:, None] - g), np.inf).min(axis=1)
    elif name == "OrdinalMargin":
        margins = np.where(RANK[:, None] > [0, 1], g, -g).min(axis=1)
    elif g.ndim == 2:
        margins = g[range(N), y] - (g - 1e9 * np.eye(3)[y]).max(axis=1)
    else:
        margins = y * g
    places = np.digitize(margins, [0, 1 - 1e-7, 1 + 1e-7])
    wrong = "misordered" if name == "RankMargin" else "misclassified"
    names = [wrong, "inside margin", "on margin", "outside margin"]
    assert solution.roles.tolist() == [names[place] for place in places]
    assert solution.on_margin.tolist() == np.flatnonzero(places == 2).tolist()


def data_of(y, query):
    n = len(y)
    return svmqp.Data(np.zeros((n, 1)), np.array(y), np.ones(n), np.arange(n), {"query": query})


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abc")), max_size=12))
def test_pairs(rows):
    y, query = zip((0, "a"), (1, "a"), *rows, strict=True)
    found = zip(*svmqp.RankMargin().pairs(data_of(y, np.array(query))), strict=True)
    every = product(range(len(y)), repeat=2)
    assert sorted(found) == [(i, j) for i, j in every if y[i] > y[j] and query[i] == query[j]]


@pytest.mark.parametrize("side", ["primal", "dual"])
@pytest.mark.parametrize("name", CASES)
def test_reading_takes_linear_memory(name, side):
    from svmqp.problems.arguments.inputs import prepare
    from svmqp.problems.declarations.declaration import declare

    (formulation, y, _), rows = CASES[name], np.arange(20_000)
    points = np.random.default_rng(0).normal(size=(len(rows), 2))
    extras = {"query": rows // 15, "privileged": points}
    tracemalloc.start()
    try:
        declare(prepare(formulation, points, y[rows % N], svmqp.RBF(1.0), extras=extras), side)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("y", "query", "message"),
    [
        (np.arange(100_000.0), np.zeros(100_000), "4,999,950,000 pairs, but max_pairs"),
        ([0, 1], ["a", "b"], "nothing is ranked"),
        ([0, 1], ["a", None], "none missing"),
        ([[0, 1], [1, 0]], [0, 0], r"y has shape \(2, 2\)"),
    ],
)
def test_pairs_that_are_refused(y, query, message):
    with pytest.raises(ValueError, match=message):
        svmqp.solve(svmqp.RankMargin(), np.ones((len(y), 1)), y, extras={"query": query})
