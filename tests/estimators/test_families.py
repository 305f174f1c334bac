"""Class pairs from one reading are what separate solves give."""

import _thread
import pickle
import time
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_digits, make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import svmqp
from svmqp.driver.small import batching, family
from svmqp.kernels.fused import FusedGram
from svmqp.runtime.clock import Deadline

X, Y = make_blobs(300, 3, centers=5, cluster_std=3, random_state=1)
NEW = np.random.default_rng(0).uniform(-10, 10, (50, 3))
RBF = svmqp.RBF(0.05)
READINGS = []


@dataclass(frozen=True)
class Hinge(svmqp.Classification):
    """A user's, with a margin and a ridge of its own."""

    rowwise = True

    def cost(self, data):
        return data.weight

    def primal(self, f, data):
        READINGS.append(data.n)
        loss = cp.pos(3 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(0.7 * f.norm2 + self.cost(data) @ loss))


def assert_same_as_separate(formulation, X, y, kernel, weight=None):
    model = svmqp.Classifier(formulation, kernel).fit(X, y, weight)
    before = model.dual_coef_, model.intercept_
    for solution, rows in zip(model.solutions_, model.rows_, strict=True):
        own = X[rows][:, rows] if kernel == svmqp.Precomputed() else X[rows]
        share = None if weight is None else weight[rows]
        alone = svmqp.solve(formulation, own, y[rows], kernel, sample_weight=share, max_iter=10**9)
        assert solution.kkt.ok
        assert_array_equal(solution.support, alone.support)
        assert_array_equal(solution.on_margin, alone.on_margin)
        assert_array_equal(solution.predictor.classes, alone.predictor.classes)
        assert_allclose(*(s.decision_function(own) for s in (solution, alone)), atol=1e-7)
        assert solution.unique == alone.unique
        assert_allclose(solution.coef, alone.coef, atol=1e-6 * np.abs(alone.coef).max())
        found, wanted = ([s.b, *s.b_interval, s.margin] for s in (solution, alone))
        assert_allclose(found, wanted, atol=1e-7)
    assert_array_equal(before[1], model.intercept_)
    assert (before[0] != model.dual_coef_).sum() == 0
    return model


@pytest.mark.parametrize(
    "formulation",
    [svmqp.SoftMargin(2), svmqp.SquaredHinge(), svmqp.LeastSquares(), svmqp.NuMargin(), Hinge()],
)
@pytest.mark.parametrize("kernel", [RBF, svmqp.Linear(), svmqp.Laplacian(0.1)])
def test_formulations_and_kernels(formulation, kernel):
    assert_same_as_separate(formulation, X, Y, kernel)


def test_weights_sparse_rows_and_a_precomputed_kernel():
    weight = np.random.default_rng(0).integers(0, 4, len(Y)) / 3
    assert_same_as_separate(Hinge(), X, Y, RBF, weight)
    assert_same_as_separate(Hinge(), sparse.csr_array(X * (X > 0)), Y, RBF, weight)
    assert_same_as_separate(Hinge(), sparse.csr_array(X * (X > 0)), Y, svmqp.Linear())
    assert_same_as_separate(Hinge(), rbf_kernel(X, gamma=0.05), Y, svmqp.Precomputed(), weight)


@given(st.integers(0, 1000), st.sampled_from([0.01, 1, 100]), st.booleans(), st.booleans())
def test_ties_repeats_and_open_intercepts(seed, C, linear, squared):
    rng = np.random.default_rng(seed)
    X, y = rng.integers(0, 4, (16, 2)) * 1.0, np.append(np.arange(12) % 4, rng.integers(0, 4, 4))
    formulation = (svmqp.SquaredHinge if squared else svmqp.SoftMargin)(C)
    assert_same_as_separate(formulation, X, y, svmqp.Linear() if linear else svmqp.RBF(0.3))


def test_one_large_class_among_small_ones():
    X, y = make_blobs([1700, 12, 30, 5, 500], 4, cluster_std=3, random_state=0)
    assert_same_as_separate(svmqp.SoftMargin(10), X, y, RBF)


def test_a_search_scores_as_separate_fits_do():
    found = svmqp.search(svmqp.SVC(), X, Y, cv=3, C=[0.1, 10])
    wanted = GridSearchCV(SVC(tol=1e-9, break_ties=True), {"C": [0.1, 10]}, cv=3).fit(X, Y)
    assert_allclose(*(own.cv_results_["mean_test_score"] for own in (found, wanted)))


def test_an_open_intercept_is_centred_among_all_rows():
    X, y = make_blobs(700, 1, centers=5, cluster_std=0.3, random_state=4)
    y[::7] = 5 + np.arange(100) % 2
    model = assert_same_as_separate(svmqp.SoftMargin(1e-4), X, y, svmqp.Polynomial(3, 0.03, 0))
    assert any(low < high for low, high in (own.b_interval for own in model.solutions_))


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize("data", ["digits", "many"])
def test_agrees_with_scikit_learn_from_a_few_readings(data):
    X, y = (
        load_digits(return_X_y=True)
        if data == "digits"
        else make_blobs(240, 5, centers=60, random_state=0)
    )

    @dataclass(frozen=True)
    class Counted(svmqp.SoftMargin):
        rowwise = True

        def primal(self, f, data):
            READINGS.append(data.n)
            return super().primal(f, data)

    READINGS.clear()
    model = svmqp.Classifier(Counted(), "rbf", decision_function_shape="ovo").fit(X, y)
    peer = SVC(tol=1e-10, decision_function_shape="ovo").fit(X, y)
    assert model.kkt_.ok
    assert_array_equal(model.support_, peer.support_)
    assert_allclose(model.dual_coef_, peer.dual_coef_, atol=1e-3)
    assert_allclose(model.intercept_, peer.intercept_, atol=1e-4)
    assert_allclose(model.decision_function(X[:40]), peer.decision_function(X[:40]), atol=1e-4)
    assert len(READINGS) <= 4


@pytest.mark.parametrize(
    "cost",
    [
        lambda data: np.full(data.n, 50 / data.n),
        lambda data: data.n / 2 / np.where(data.y > 0, (data.y > 0).sum(), (data.y < 0).sum()),
        lambda data: np.full(data.n, 1 + (abs(data.y.mean()) > 0.4)),
        lambda data: np.linalg.norm(data.X - data.X.mean(axis=0), axis=1),
    ],
)
def test_terms_that_depend_on_other_rows_are_read_for_each_pair(cost):
    formulation = type("Coupled", (Hinge,), {"cost": staticmethod(cost)})()
    y = np.repeat(np.arange(4), [10, 10, 20, 60])
    assert_same_as_separate(formulation, X[:100], y, RBF)


def test_a_formulation_that_states_nothing_is_read_for_each_pair_and_solved_with_the_rest():
    cost = staticmethod(lambda data: np.full(data.n, 50 / data.n))
    READINGS.clear()
    model = svmqp.Classifier(type("Averaged", (Hinge,), {"cost": cost})(), RBF).fit(X, Y)
    assert 10 <= len(READINGS) <= 12
    assert not any(own.stats.finish_steps for own in model.solutions_)  # As for a batch.


def test_each_pair_may_have_a_margin_of_its_own():
    class Growing(svmqp.Classification):
        def primal(self, f, data):
            loss = cp.pos(data.n / 7 - cp.multiply(data.y, f.values + f.b))
            return cp.Problem(cp.Minimize(f.norm2 + data.weight @ loss))

    y = np.repeat(np.arange(4), [10, 15, 20, 55])
    together = assert_same_as_separate(Growing(), X[:100], y, RBF)
    apart = svmqp.Classifier(Growing(), RBF, side="primal").fit(X[:100], y)
    assert_allclose(together.decision_function(NEW), apart.decision_function(NEW), atol=1e-7)


def test_a_false_statement_is_refuted_where_a_pair_is_read():
    cost = staticmethod(lambda data: np.full(data.n, 50 / data.n))
    formulation = type("Averaged", (Hinge,), {"cost": cost, "rowwise": True})()
    with pytest.raises(svmqp.DeclarationError, match="Averaged states rowwise = True"):
        svmqp.Classifier(formulation, RBF).fit(X, Y)


def test_a_row_of_a_precomputed_kernel_is_not_its_own():
    cost = staticmethod(lambda data: data.X.mean(axis=1))
    formulation = type("Dense", (Hinge,), {"cost": cost, "rowwise": True})()
    K = rbf_kernel(X[:90], gamma=0.05)
    assert_same_as_separate(formulation, K, Y[:90], svmqp.Precomputed())


def test_a_row_s_own_features_may_set_its_cost():
    cost = staticmethod(lambda data: 1 + data.X[:, 0] ** 2)
    formulation = type("Fuzzy", (Hinge,), {"cost": cost, "rowwise": True})()
    READINGS.clear()
    svmqp.Classifier(formulation, RBF).fit(X, Y)
    assert len(READINGS) < 10  # That is how many pairs there are.
    assert_same_as_separate(formulation, X, Y, RBF)


@dataclass(frozen=True)
class Costly(Hinge):
    C: float = 1.0
    averaged: bool = False

    @property
    def rowwise(self):
        return not self.averaged

    def cost(self, data):
        return self.C * data.weight / (data.n if self.averaged else 1)


@pytest.mark.parametrize("y", [Y % 3, Y % 2])
@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("class_weight", [None, {0: 2.0}, "balanced"])
def test_a_search_has_the_decision_values_of_separate_solves(y, averaged, class_weight):
    def size(model, X, y):
        return np.abs(model.decision_function(X)).mean() + len(model.support_)

    model = svmqp.Classifier(Costly(averaged=averaged), RBF, class_weight=class_weight)
    grid = {"formulation__C": [0.1, 10], "kernel": [svmqp.RBF(0.02), RBF, svmqp.Linear()]}
    READINGS.clear()
    found = svmqp.search(model, X[:100], y[:100], grid, cv=3, scoring=size, refit=False)
    if not averaged and class_weight is None:
        assert len(READINGS) <= 12  # At most three for each C and kind of kernel, of 18 fits.
    model.set_params(max_iter=10**9)  # With a limit, each problem is solved by itself.
    wanted = GridSearchCV(model, grid, cv=3, scoring=size, refit=False).fit(X[:100], y[:100])
    assert_allclose(*(own.cv_results_["mean_test_score"] for own in (found, wanted)), rtol=1e-7)
    assert found.cv_results_["worst_kkt_residual"].max() < 1e-8


def test_the_sign_of_a_row_may_set_its_cost():
    cost = staticmethod(lambda data: np.where(data.y > 0, 2.0, 0.5))
    formulation = type("Uneven", (Hinge,), {"cost": cost, "rowwise": True})()
    READINGS.clear()
    svmqp.Classifier(formulation, RBF).fit(X, Y)
    assert len(READINGS) <= 4
    assert_same_as_separate(formulation, X, Y, RBF)


def test_an_infeasible_pair_is_named():
    x, y = [[-9], [-8], [0], [1], [2], [7]], ["far", "far", "out", "in", "out", "top"]
    with pytest.raises(svmqp.NoSolutionError, match=r"^For the classes 'in' v 'out'"):
        svmqp.SVC(kernel="linear", C=np.inf).fit(x, y)


@pytest.mark.parametrize("fault", ["coef", "b"])
def test_a_fault_of_the_solver_is_not_certified(monkeypatch, fault):
    def wrong(gram, duals, *rest):
        found = optima(gram, duals, *rest)
        if fault == "b":
            found.y[1:] += 1e-6
        else:
            found.x[duals.starts[1] :] *= 1 - 1e-6
            found.values[duals.starts[1] :] *= 1 - 1e-6
        return found

    optima = family.optima
    monkeypatch.setattr(family, "optima", wrong)
    assert_same_as_separate(svmqp.SoftMargin(), X, Y, RBF)


def test_a_fault_of_the_shared_kernel_is_not_certified(monkeypatch):
    def wrong(self, *arguments):
        return evaluate(self, *arguments) * (1 + 1e-9 * (self.X.shape[0] == len(X)))

    evaluate = FusedGram.block
    monkeypatch.setattr(FusedGram, "block", wrong)
    READINGS.clear()
    svmqp.Classifier(Hinge(), RBF).fit(X, Y)
    assert READINGS[-10:] == [120] * 10  # Each pair was solved by itself.


@pytest.mark.parametrize("kernel", ["rbf", "linear", "precomputed"])
def test_copies_predict_the_same_though_the_caller_s_rows_change(kernel, tmp_path):
    own, new = (rbf_kernel(A, X) if kernel == "precomputed" else A.copy() for A in (X, NEW))
    model = svmqp.SVC(kernel=kernel).fit(own, Y)
    expected, own[:] = model.decision_function(new), 0
    report = pickle.loads(pickle.dumps(model.kkt_))
    svmqp.save(model, tmp_path / "model")
    for copy in model, pickle.loads(pickle.dumps(model)), svmqp.load(tmp_path / "model"):
        assert_array_equal(copy.decision_function(new), expected)
        assert_array_equal(copy.n_iter_, model.n_iter_)
        assert copy.kkt_.worst == report.worst <= 1e-8
        assert copy.solutions_[-2:] == [copy.solutions_[8], copy.solutions_[-1]]


def test_probabilities_are_those_of_separate_solves():
    together, apart = (
        svmqp.SVC(probability=True, random_state=0, side=side).fit(X, Y).predict_proba(NEW)
        for side in ("auto", "primal")
    )
    assert_allclose(together, apart, atol=1e-5)


def test_a_time_limit_leaves_the_rest_uncertified(monkeypatch):
    def slow(*arguments):
        found = optima(*arguments)
        monkeypatch.setattr(time, "time", lambda: now() + 1000)
        return found

    optima, now = family.optima, time.time
    monkeypatch.setattr(family, "optima", slow)
    monkeypatch.setattr(batching, "THREADED_COST", 0)
    monkeypatch.setattr(batching, "BATCH_COST", 1e4)
    X, y = make_blobs(200, 5, centers=40, random_state=0)
    with pytest.warns(ConvergenceWarning, match="time_limit=500"):
        model = svmqp.SVC(time_limit=500).fit(X, y)
    backends = [solution.backend for solution in model.solutions_]
    assert (model.fit_status_, set(backends)) == (1, {"native", "none"})
    pairs = model.set_params(decision_function_shape="ovo").decision_function(X)
    assert not pairs[:, backends.index("none")].any()


@pytest.mark.parametrize("side", ["auto", "primal"])
@pytest.mark.parametrize("kernel", [RBF, svmqp.Linear()])
def test_pairs_that_had_no_time_cost_nothing_until_they_are_read(monkeypatch, side, kernel):
    # Time is up after the third reading, or the first batch.
    batches, optima = [], family.optima
    time_left = property(lambda _: -1.0 if len(READINGS) > 2 or batches else 500.0)
    monkeypatch.setattr(Deadline, "seconds_left", time_left)
    monkeypatch.setattr(family, "optima", lambda *given: batches.append(1) or optima(*given))
    monkeypatch.setattr(batching, "THREADED_COST", 0)
    monkeypatch.setattr(batching, "BATCH_COST", 1e3)
    blanks, blank = [], svmqp.Solution.unstarted
    monkeypatch.setattr(svmqp.Solution, "unstarted", lambda *a: blanks.append(1) or blank(*a))
    X, y = make_blobs(60, 5, centers=12, random_state=0)
    model = svmqp.Classifier(Hinge(), kernel, side=side, decision_function_shape="ovo")
    READINGS.clear()
    with svmqp.configure(threads=1), pytest.warns(ConvergenceWarning, match="residual of inf"):
        model.set_params(time_limit=500).fit(X, y)
    assert len(READINGS) <= 3
    assert not blanks

    g = model.decision_function(X)
    copy = pickle.loads(pickle.dumps(model))
    assert_allclose(copy.decision_function(X), g, atol=1e-12)
    assert (copy.kkt_.ok, copy.kkt_.worst) == (False, np.inf)
    assert_allclose(g[:, 0], model.set_params(time_limit=None).fit(X, y).decision_function(X)[:, 0])
    assert not g[:, -1].any()


def test_ctrl_c_leaves_the_estimator_as_it_was(monkeypatch):
    def interrupted(*arguments):
        _thread.interrupt_main()
        return optima(*arguments)

    model, optima = svmqp.SVC().fit(X, Y), family.optima
    expected = model.decision_function(NEW)
    monkeypatch.setattr(family, "optima", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X[:200], Y[:200])
    assert_array_equal(model.decision_function(NEW), expected)


def test_a_search_certifies_each_candidate_to_its_own_tolerance():
    def tolerance(model, X, y):
        return model.kkt_.tol

    found = svmqp.search(svmqp.SVC(), X, Y % 2, cv=2, scoring=tolerance, tol=[1e-3, 1e-9])
    assert_allclose(found.cv_results_["mean_test_score"], [1e-3, 1e-9])
