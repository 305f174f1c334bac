"""Class pairs, searches, paths, leave-one-out and streams give what separate solves give,
whatever a row's cost depends on."""

from dataclasses import dataclass, replace
from itertools import combinations

import cvxpy as cp
import numpy as np
import pytest
import sklearn
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.datasets import make_blobs, make_moons
from sklearn.model_selection import GridSearchCV, LeaveOneOut, TimeSeriesSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import svmqp

RBF = svmqp.RBF(0.5)
FEW = settings(max_examples=settings().max_examples // 2)


def share(data):
    """Of each row's class."""
    return np.where(data.y > 0, np.mean(data.y > 0), np.mean(data.y < 0))


# Each takes the data and a number t in (0, 1). A threshold hides a rule from small samples.
OF_OWN_ROW = {
    "nothing": lambda data, t: 1.0,
    "label": lambda data, t: np.where(data.y > 0, 1.0, t),
    "features": lambda data, t: 1 + t * data.X[:, 0] ** 2,
}
OF_OTHER_ROWS = {
    "n": lambda data, t: 20 * t / data.n,
    "large total": lambda data, t: min(1, (12 + 20 * t) / data.total),
    "n in a band": lambda data, t: 1 + 2 * (0 <= data.n - 15 - 15 * t < 4),
    "parity of n": lambda data, t: 1 + data.n % 2,
    "shares": lambda data, t: share(data) ** -t,
    "rarer class": lambda data, t: np.where(share(data) < 0.2 + 0.3 * t, 3.0, 1.0),
    "place": lambda data, t: (1 - t / 10) ** np.arange(data.n)[::-1],
    "late place": lambda data, t: np.where(np.arange(data.n) > 10 + 10 * t, 3.0, 1.0),
    "mean": lambda data, t: t + np.linalg.norm(data.X - data.X.mean(axis=0), axis=1),
    "largest feature": lambda data, t: 1 / max(np.abs(data.X).max(), 3 * t),
}
RULES = OF_OWN_ROW | OF_OTHER_ROWS
LOSSES = {"hinge": cp.pos, "squared hinge": lambda u: cp.square(cp.pos(u)), "square": cp.square}


@dataclass(frozen=True)
class Stated(svmqp.Classification):
    rowwise = True

    rule: str = "nothing"
    t: float = 0.5
    loss: str = "hinge"
    C: float = 1.0

    def cost(self, data):
        return OF_OWN_ROW[self.rule](data, self.t)

    def primal(self, f, data):
        loss = LOSSES[self.loss](1 - cp.multiply(data.y, f.values + f.b))
        costs = self.C * self.cost(data) * data.weight
        return cp.Problem(cp.Minimize(f.norm2 / 2 + costs @ loss))


@dataclass(frozen=True)
class Unstated(Stated):
    """It inherits the primal, but not the statement."""

    def cost(self, data):
        return RULES[self.rule](data, self.t)


@st.composite
def cases(draw, classes=2):
    """A formulation, X, y and weights. Hypothesis would favour the first rule, so a seed draws."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    rule = str(rng.choice(list(RULES)))
    cls = Stated if rule in OF_OWN_ROW else Unstated
    loss = str(rng.choice(list(LOSSES)))
    formulation = cls(rule, rng.uniform(0.1, 0.9), loss, C=10 ** rng.uniform(-0.5, 1))
    sizes = rng.integers(3, 16, classes)
    # Every stretch from the start has every class.
    y = np.append(np.arange(classes), rng.permutation(np.arange(classes).repeat(sizes)))
    X = rng.normal(size=(len(y), 2)) + 1.5 * y[:, None]
    weight = rng.choice([0.5, 1, 2], len(y)) if rng.random() < 0.5 else np.ones(len(y))
    return formulation, X, y, weight


def separately(formulation, X, y, weight, new, kernel=RBF):
    """Each pair's decision values at the new rows, positive for its later class."""
    columns = []
    for pair in combinations(np.unique(y), 2):
        rows = np.isin(y, pair)
        solution = svmqp.solve(formulation, X[rows], y[rows], kernel, sample_weight=weight[rows])
        columns.append(solution.decision_function(new))
    return np.column_stack(columns)


def pairwise(model, new):
    """The same of a classifier."""
    decisions = model.decision_function(new)
    return decisions[:, None] if decisions.ndim == 1 else -decisions


def classifier(formulation, cls=svmqp.Classifier, **options):
    return cls(formulation, RBF, decision_function_shape="ovo", **options)


def assert_pairs(formulation, X, y, weight):
    model = classifier(formulation).fit(X, y, weight)
    assert model.kkt_.ok
    assert_allclose(pairwise(model, X), separately(formulation, X, y, weight, X), atol=1e-6)


def assert_search(formulation, X, y, weight, folds):
    def size(model, X, y, sample_weight=None):
        return np.abs(model.decision_function(X)).mean()

    values = [formulation.C, 2 * formulation.C]
    options = {"cv": folds, "scoring": size, "sample_weight": weight, "refit": False}
    found = svmqp.search(classifier(formulation), X, y, C=values, **options)
    for fold, (train, test) in enumerate(folds):
        for C, score in zip(values, found.cv_results_[f"split{fold}_test_score"], strict=True):
            g = separately(replace(formulation, C=C), X[train], y[train], weight[train], X[test])
            assert score == pytest.approx(np.abs(g).mean(), abs=1e-6)


def assert_leave_one_out(formulation, X, y, weight, kernel):
    found = svmqp.leave_one_out(formulation, X, y, kernel, sample_weight=weight)
    for row in range(len(y)):
        rest = np.arange(len(y)) != row
        g = separately(formulation, X[rest], y[rest], weight[rest], X[[row]], kernel)
        assert found.decisions[row] == pytest.approx(g.item(), abs=1e-6)


@given(cases(classes=4))
def test_class_pairs(case):
    assert_pairs(*case)


@FEW
@given(cases() | cases(classes=3))
def test_search(case):
    rows = np.arange(len(case[2]))
    assert_search(*case, [np.split(rows, [len(rows) * tenths // 10]) for tenths in (4, 7, 9)])


@FEW
@given(cases())
def test_path(case):
    formulation, X, y, weight = case
    for solution in svmqp.path(formulation, X, y, RBF, sample_weight=weight, t=[0.2, 0.3, 0.8]):
        g = separately(solution.formulation, X, y, weight, X)
        assert_allclose(solution.decision_function(X), g[:, 0], atol=1e-6)


@FEW
@given(cases(), st.sampled_from([RBF, RBF, svmqp.RBF("scale")]))
def test_leave_one_out(case, kernel):
    assert_leave_one_out(*case, kernel)


@FEW
@given(cases() | cases(classes=3))
def test_streams(case):
    formulation, X, y, weight = case
    model = classifier(formulation, svmqp.IncrementalClassifier).fit(X[:-4], y[:-4], weight[:-4])
    for row in range(len(y) - 4, len(y)):
        model.partial_fit(X[[row]], y[[row]], sample_weight=weight[[row]])
    model.forget([5])
    rest = np.arange(len(y)) != 5
    g = separately(formulation, X[rest], y[rest], weight[rest], X)
    assert_allclose(pairwise(model, X), g, atol=1e-6)


def costing(cost):
    return type("Costing", (Unstated,), {"cost": staticmethod(cost)})()


@pytest.mark.parametrize(
    ("sizes", "cost"),
    [
        ([20, 20, 120, 120], lambda data: min(1, 150 / data.total)),
        ([30, 200, 120], lambda data: np.where(share(data) < 0.5, 3.0, 1.0)),
    ],
)
def test_costs_that_change_only_in_some_pairs(sizes, cost):
    X, y = make_blobs(sizes, cluster_std=4, random_state=0)
    assert_pairs(costing(cost), X, y, np.ones(len(y)))


def test_costs_that_change_only_in_later_folds():
    X, y = make_moons(300, noise=0.35, random_state=0)
    folds = list(TimeSeriesSplit(5).split(X))
    capped = Unstated("large total", t=4.4)  # min(1, 100 / total)
    assert_search(capped, X, y, np.ones(300), folds)


def test_balanced_costs_change_with_the_row_left_out():
    X, y = make_moons((40, 8), noise=0.35, random_state=0)
    balanced = costing(lambda data: 0.5 / share(data))
    assert_leave_one_out(balanced, X, y, np.ones(48), svmqp.RBF(1.0))


@pytest.mark.parametrize("formulation", [svmqp.SoftMargin(), svmqp.LeastSquares()])
def test_gamma_does_not_see_the_row_left_out(formulation):
    X, y = make_moons(30, noise=0.35, random_state=0)
    X[0] = 40
    model = svmqp.Classifier(formulation, svmqp.RBF())
    wanted = cross_val_predict(model, X, y, cv=LeaveOneOut(), method="decision_function")
    assert_allclose(
        svmqp.leave_one_out(formulation, X, y, svmqp.RBF()).decisions, wanted, atol=1e-7
    )
    assert svmqp.leave_one_out(svmqp.LeastSquares(), X, y, svmqp.RBF("auto")).closed_form


def test_a_stream_follows_a_formulation_that_is_changed_in_place():
    @dataclass
    class Mutable(svmqp.Classification):
        C: float = 1.0
        primal = svmqp.SoftMargin.primal

    X, y = make_blobs(40, centers=3, cluster_std=3, random_state=0)
    model = classifier(Mutable(), svmqp.IncrementalClassifier).fit(X[:-1], y[:-1])
    model.formulation.C = 10.0
    model.partial_fit(X[-1:], y[-1:])
    assert_allclose(pairwise(model, X), separately(Mutable(10.0), X, y, np.ones(40), X), atol=1e-6)


def test_threads_keep_scikit_learns_configuration():
    X, y = make_moons(1000, noise=0.1, random_state=0)
    # A frame's std() is by column, and an array's is over all entries.
    steps = StandardScaler(with_std=False), FunctionTransformer(lambda T: T / T.std())
    model = make_pipeline(*steps, svmqp.SVC())
    X, grid = X * [1, 1000], {"svc__C": [1]}
    with sklearn.config_context(transform_output="pandas"), svmqp.configure(threads=2):
        found = svmqp.search(model, X, y, grid, refit=False)
        wanted = GridSearchCV(model, grid, refit=False).fit(X, y)
    assert found.best_score_ == wanted.best_score_ > 0.98
