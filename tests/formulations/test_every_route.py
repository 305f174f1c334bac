"""Formulations with several functions, other points or their own rule, on every route."""

import pickle
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import KFold

import svmqp
from svmqp.selection.grids import as_estimator

RNG, N, KERNEL = np.random.default_rng(0), 18, svmqp.RBF(0.5)
X = RNG.normal(size=(N, 2))
T = X[:, 0] + 0.3 * RNG.normal(size=N)
TWO, THREE = np.where(T > 0, "up", "down"), np.array(list("123"))[np.argsort(np.argsort(T)) // 6]
MATRIX = np.column_stack([T, X[:, 1] ** 2])
EXTRAS = {"query": np.arange(N) % 2, "privileged": np.column_stack([T, T * T, X[:, 1]])}


def minimise(objective, *constraints):
    return cp.Problem(cp.Minimize(objective), list(constraints))


def hinge(g, data):
    return data.weight @ cp.pos(1 - cp.multiply(data.y, g))


@dataclass(frozen=True)
class TwoViews(svmqp.Classification):
    C: float = 1.0
    kernel: svmqp.Kernel = KERNEL

    def primal(self, f, data):
        h = f.another("view", self.kernel, on="privileged")
        g, other = f.values + f.b, h.values + h.b
        loss = hinge(g, data) + hinge(other, data) + data.weight @ cp.square(g - other)
        return minimise(f.norm2 + h.norm2 + self.C * loss)

    def evaluate(self, new):
        return (new.g + new.functions["view"]) / 2


@dataclass(frozen=True)
class GroupIntercepts(svmqp.Classification):
    C: float = 0.1

    def primal(self, f, data):
        b = cp.Variable(2, name="offsets")
        return minimise(f.norm2 + self.C * hinge(f.values + b[data.extras["query"]], data))

    def evaluate(self, new):
        return new.g + new.variables["offsets"][new.extras["query"]]


@dataclass(frozen=True)
class Monotone(svmqp.Regression):
    grid: np.ndarray
    C: float = 1.0

    def primal(self, f, data):
        loss = data.weight @ cp.square(data.y - f.values - f.b)
        return minimise(f.norm2 + self.C * loss, cp.diff(f.at(self.grid)) >= 0)


@dataclass(frozen=True)
class MultiOutput(svmqp.Regression):
    C: float = 1.0

    def primal(self, f, data):
        f = f.outputs(data.y.shape[1])
        return minimise(f.norm2 + self.C * cp.sum(data.weight @ cp.abs(data.y - f.values - f.b)))


@dataclass(frozen=True)
class Interval(svmqp.Regression):
    C: float = 1.0

    def primal(self, f, data):
        g, (low, high) = f.values + f.b, np.sort(data.y).T
        return minimise(f.norm2 + self.C * data.weight @ (cp.pos(low - g) + cp.pos(g - high)))

    def evaluate(self, new):
        return new.g

    def score(self, data, g):
        return np.average(np.prod(data.y.T - g, axis=0) <= 0, weights=data.weight)


GRID = np.column_stack([np.linspace(-2, 2, 9), np.zeros(9)])
CASES = [
    (svmqp.CrammerSinger(), THREE),
    (svmqp.WestonWatkins(), THREE),
    (svmqp.OrdinalMargin(), THREE),
    (svmqp.RankMargin(), T),
    (svmqp.PrivilegedMargin(kernel=svmqp.RBF(1.0)), TWO),
    (TwoViews(), TWO),
    (GroupIntercepts(), TWO),
    (Monotone(GRID), T),
    (MultiOutput(), MATRIX),
    (Interval(), MATRIX),
]
every_case = pytest.mark.parametrize(
    ("formulation", "y"), CASES, ids=[type(own).__name__ for own, _ in CASES]
)


def extras(rows):
    return {key: own[rows] for key, own in EXTRAS.items()}


def solved(formulation, y, rows=slice(None), **options):
    return svmqp.solve(formulation, X[rows], y[rows], KERNEL, extras=extras(rows), **options)


def fitted(formulation, y, rows=slice(None)):
    model = as_estimator(formulation).set_params(kernel=KERNEL)
    return model.fit(X[rows], y[rows], extras=extras(rows))


def g(model, rows=X):
    return getattr(model, "decision_function", model.predict)(rows, EXTRAS)


@every_case
def test_an_estimator_on_frames_and_sparse_rows(formulation, y):
    expected, model = g(solved(formulation, y)), fitted(formulation, y)
    for rows in (pd.DataFrame(X, columns=["p", "q"]), sparse.csr_array(X)):
        assert_allclose(g(model.fit(rows, y, extras=EXTRAS), rows), expected, atol=1e-7)


@every_case
def test_saved_and_pickled(formulation, y, tmp_path):
    own = None if hasattr(svmqp, type(formulation).__name__) else type(formulation)
    for model in (solved(formulation, y), fitted(formulation, y)):
        svmqp.save(model, tmp_path / "m")
        for copy in (
            svmqp.load(tmp_path / "m", formulation=own),
            pickle.loads(pickle.dumps(model)),
        ):
            assert_allclose(g(copy), g(model), atol=1e-12)


@every_case
def test_paths_and_warm_starts(formulation, y):
    path = svmqp.path(formulation, X, y, KERNEL, extras=EXTRAS, C=[0.5, formulation.C])
    for solution in (path[-1], solved(formulation, y, warm_start=path[0])):
        assert_allclose(g(solution), g(solved(formulation, y)), atol=1e-7)


@every_case
def test_leave_one_out(formulation, y):
    found = svmqp.leave_one_out(formulation, X, y, KERNEL, extras=EXTRAS)
    for row in (0, 7):
        without = solved(formulation, y, np.arange(N) != row)
        assert_allclose(found.decisions[row], g(without)[row], atol=1e-7)
    if y.dtype.kind == "U":
        assert found.error == pytest.approx(np.mean(found.predictions != y))
    elif formulation.declares("score"):
        assert (found.measure, -1 <= found.error < 0) == ("negated score", True)
    else:
        assert found.error == pytest.approx(np.mean((found.predictions - y) ** 2))


@every_case
def test_search(formulation, y):
    folds = list(KFold(2, shuffle=True, random_state=0).split(X))
    found = svmqp.search(formulation, X, y, kernel=KERNEL, extras=EXTRAS, cv=folds, C=[0.5, 2])
    scores = [
        fitted(replace(formulation, C=2), y, train).score(X[test], y[test], extras=extras(test))
        for train, test in folds
    ]
    assert found.cv_results_["mean_test_score"][1] == pytest.approx(np.mean(scores), abs=1e-6)
    assert found.best_estimator_.kernel == KERNEL


@every_case
def test_stream(formulation, y):
    kind = getattr(svmqp, f"Incremental{type(as_estimator(formulation)).__name__}")
    model = kind(formulation, KERNEL, window=15)
    for rows in np.split(np.arange(N), [10, 11, 16]):
        model.partial_fit(X[rows], y[rows], extras=extras(rows))
    assert_allclose(g(model.forget([0])), g(fitted(formulation, y, slice(4, N))), atol=1e-7)


@every_case
def test_plots_and_tables_show_every_row(formulation, y):
    solution = solved(formulation, y)
    one, other = Figure().subplots(2)
    svmqp.plot.fitted(solution, X, y, extras=EXTRAS, ax=one)
    svmqp.plot.slackness(solution, ax=other)
    for ax in (one, other):
        dots = sum(len(own.get_offsets()) for own in ax.collections if own.get_zorder() == 3)
        wrong = np.sum(solution.predict(X, EXTRAS) != y) if y is THREE and ax is one else 0
        assert dots == y.size + wrong
    assert solution.kkt.per_row().role.tolist() == solution.roles.tolist()


@pytest.mark.parametrize(("formulation", "y"), [*CASES[:5], CASES[8]])
def test_a_precomputed_kernel(formulation, y):
    K = rbf_kernel(X, gamma=0.5)
    solution = svmqp.solve(formulation, K, y, svmqp.Precomputed(), extras=EXTRAS)
    assert_allclose(g(solution, K), g(solved(formulation, y)), atol=1e-7)


def test_weights_of_several_outputs():
    solution, ax = svmqp.solve(svmqp.WestonWatkins(), X, THREE), Figure().subplots()
    svmqp.plot.weights(solution, ax=ax)
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert ax.patches[names.index("x1 (3)")].get_width() == solution.w[1, 2]


def test_a_ranking_is_scored_by_its_pairs():
    model = svmqp.Regressor(svmqp.RankMargin()).fit([[0.0], [1]], [0, 1])
    rows, y = [[0.0], [1], [2], [3]], [0, 2, 1, 3]
    assert model.score(rows, y) == pytest.approx(5 / 6)
    assert model.score(rows, y, extras={"query": [0, 1, 1, 0]}) == 0.5
    assert model.score(rows, y, [1, 0, 1, 1]) == 1


def test_a_stream_takes_another_array_parameter():
    model = svmqp.IncrementalRegressor(Monotone(GRID), KERNEL).fit(X[:9], T[:9])
    model.set_params(formulation__grid=-GRID).partial_fit(X[9:], T[9:])
    assert_allclose(g(model), g(solved(Monotone(-GRID), T)), atol=1e-7)


def test_evaluate_gets_a_variable_that_is_as_long_as_the_rows_used():
    weight = np.isin(np.arange(N), [0, np.flatnonzero((TWO[0] != TWO) & (EXTRAS["query"] == 0))[0]])
    found = g(solved(GroupIntercepts(), TWO, sample_weight=weight * 1.0))
    assert_allclose(found, g(solved(GroupIntercepts(), TWO, weight)), atol=1e-9)


class Short(Interval):
    def evaluate(self, new):
        return new.g[:3]


class Broadcast(svmqp.Regression):
    def primal(self, f, data):
        f = f.outputs(2)
        return minimise(f.norm2 + cp.sum(cp.abs(data.y[:, None] - f.values)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: solved(TwoViews(), TWO).functions["other"], "no function 'other'"),
        (lambda: solved(TwoViews(), TWO).predict(X), r"reads extras\['privileged'\]"),
        (lambda: solved(TwoViews(), TWO).predict(X[:3], EXTRAS), r"extras\['query'\] has shape"),
        (lambda: solved(TwoViews(), TWO).predict(X, {"privileged": X}), "has 2 columns; give 3"),
        (lambda: svmqp.solve(TwoViews(), X, TWO, extras={"privileged": TWO}), "privileged"),
        (lambda: solved(Monotone(GRID[:, :1]), T), r"at\(Z\) have 1 features"),
        (lambda: solved(Monotone(GRID[0]), T), "Z: Expected 2D"),
        (lambda: solved(Short(), MATRIX), r"Short.evaluate gave g the shape \(3,\)"),
        (lambda: fitted(svmqp.EpsilonTube(), MATRIX), r"y has shape \(18, 2\)"),
        (lambda: solved(Broadcast(), MATRIX), r"has shape \(18, 18, 2\)"),
        (lambda: fitted(MultiOutput(), MATRIX).score(X, T), "there is no R²"),
        (
            lambda: svmqp.leave_one_out(svmqp.OrdinalMargin(), X, [*THREE[:-1], "9"]),
            "row 17: Its class has no other row",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
