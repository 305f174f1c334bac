"""After every call, an incremental estimator equals the batch fit on the rows that it holds."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.estimator_checks import check_estimator

import svmqp

RNG = np.random.default_rng(0)
X = RNG.normal(size=(700, 3))
SIGNAL = X[:, 0] + X[:, 1] ** 2 - 1 + 0.5 * RNG.normal(size=len(X))
TWO, THREE = np.where(SIGNAL > 0, "yes", "no"), np.digitize(SIGNAL, [-0.7, 0.5])
PROBES = RNG.normal(size=(30, 3))
RBF = svmqp.RBF(0.4)


@dataclass(frozen=True)
class Fair(svmqp.Classification):
    """A hinge loss on the mean, with a constraint that couples all rows."""

    def primal(self, f, data):
        loss = data.weight @ cp.pos(1 - cp.multiply(data.y, f.values + f.b)) / data.total
        group = data.extras["group"]
        centred = data.weight * (group - data.weight @ group / data.total)
        return cp.Problem(cp.Minimize(f.norm2 / 2 + 20 * loss), [centred @ f.values == 0])


CASES = {
    "rbf": ("SVC", {"C": 10, "gamma": 0.4}, TWO),
    "scale": ("SVC", {"C": 3}, TWO),
    "linear": ("SVC", {"kernel": "linear"}, TWO),
    "small C": ("SVC", {"C": 0.01, "gamma": 0.4}, TWO),
    "squared": ("SVC", {"loss": "squared_hinge", "kernel": "poly", "gamma": 0.5, "coef0": 1}, TWO),
    "balanced": ("SVC", {"class_weight": "balanced", "gamma": 0.4}, THREE),
    "pairs": ("SVC", {"gamma": 0.4}, THREE),
    "rest": ("SVC", {"gamma": 0.4, "multiclass": "ovr"}, THREE),
    "function": ("SVC", {"kernel": lambda A, B: (A @ B.T + 1) ** 2}, TWO),
    "tube": ("SVR", {"C": 3, "gamma": 0.4}, SIGNAL),
    "no tube": ("SVR", {"epsilon": 0, "gamma": 0.4}, SIGNAL),
    "one class": ("OneClassSVM", {"nu": 0.3, "gamma": 0.4}, SIGNAL),
    "squares": ("Classifier", {"formulation": svmqp.LeastSquares(3), "kernel": RBF}, TWO),
    "own": ("Classifier", {"formulation": Fair(), "kernel": RBF}, TWO),
    "nu tube": ("Regressor", {"formulation": svmqp.NuTube(2, 0.4), "kernel": RBF}, SIGNAL),
    "sphere": ("Detector", {"formulation": svmqp.SVDD(0.3), "kernel": RBF}, SIGNAL),
}


def pair(case, **own):
    name, parameters, y = CASES[case]
    incremental = getattr(svmqp, f"Incremental{name}")(**parameters, **own)
    return incremental, getattr(svmqp, name)(**parameters), y


def scores(model, points=PROBES):
    return getattr(model, "decision_function", model.predict)(points)


def assert_same_model(model, batch):
    assert_allclose(scores(model), scores(batch), rtol=0, atol=1e-7)
    assert model.kkt_.ok


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("window", [None, 25])
def test_any_sequence_of_adds_and_forgets_equals_the_batch_fit(case, window):
    rng = np.random.default_rng([list(CASES).index(case), window or 0])  # No two are alike.
    held = np.empty(0, int)
    model, batch, y = pair(case, window=window)
    weight, group = rng.choice([0.5, 1, 1, 2], len(X)), X[:, 2] + X[:, 0]

    def arguments(rows):
        return {"sample_weight": weight[rows], "extras": {"group": group[rows]}}

    for turn in range(14):
        if len(held) > 8 and rng.random() < 0.35:
            gone = rng.choice(len(held), rng.integers(1, 4), replace=False)
            model.forget(gone)
            held = np.delete(held, gone)
        else:
            new = rng.integers(60, size=rng.choice([1, 1, 2, 12]))  # Rows repeat.
            model.partial_fit(X[new], y[new], **arguments(new))
            held = np.append(held, new)[-(window or len(X)) :]
        assert_array_equal(model.held_.X, X[held])
        # Some steps go unread, so that their values are carried on with no certificate between.
        if (turn == 13 or rng.random() < 0.4) and len(set(y[held])) > 1:
            assert_same_model(model, batch.fit(X[held], y[held], **arguments(held)))


@pytest.mark.parametrize("case", ["rbf", "linear", "tube", "one class"])
def test_a_long_window_stays_exact(case):
    model, batch, y = pair(case, window=600)
    model.fit(X[:600], y[:600])
    for row in range(600, 700):
        model.partial_fit(X[[row]], y[[row]])
    assert_same_model(model, batch.fit(X[100:], y[100:]))
    assert_array_equal(model.support_, batch.support_)
    assert_array_equal(model.held_.arrival, np.arange(100, 700))


def test_a_stream_agrees_with_libsvm():
    model = svmqp.IncrementalSVC(C=5)
    for rows in np.array_split(np.arange(200), 40):
        model.partial_fit(X[rows], TWO[rows])
    model.forget(np.arange(200) < 20)
    peer = svm.SVC(C=5, tol=1e-9).fit(X[20:200], TWO[20:200])
    assert_allclose(scores(model), scores(peer), atol=1e-4)  # It holds K in float32.
    assert_array_equal(model.support_, peer.support_)


def test_a_row_outside_the_margin_needs_no_solve_until_the_model_is_read():
    sizes = []

    class Counted(svmqp.SoftMargin):
        rowwise = True

        def primal(self, f, data):
            sizes.append(data.n)
            return super().primal(f, data)

    model = svmqp.IncrementalClassifier(Counted(10), RBF).fit(X[:300], TWO[:300])
    easy = 300 + np.argmax(scores(model, X[300:]) * (TWO[300:] == "yes"))
    sizes.clear()
    model.partial_fit(X[[easy]], TWO[[easy]]).forget(-1).partial_fit(X[[easy]], TWO[[easy]])
    assert max(sizes) <= 3  # The new row, and one of each class.
    assert model.n_iter_ == [0]
    assert sizes[-1] == 301
    assert len(model.kkt_.row_view["row"]) == 301


def test_only_the_pairs_of_a_new_rows_class_are_solved_again():
    model = svmqp.IncrementalSVC(gamma=0.4).fit(X[:90], THREE[:90])
    before = model.solutions_
    model.partial_fit(X[[95]], [2])
    kept = [a.kkt is b.kkt for a, b in zip(before, model.solutions_, strict=True)]
    assert kept == [True, False, False]


def test_a_stream_waits_for_a_second_class_and_loses_nothing():
    first, second = np.flatnonzero(TWO == "no")[:5], np.flatnonzero(TWO == "yes")[:2]
    model = svmqp.IncrementalSVC().partial_fit(X[first], TWO[first], classes=["no", "yes"])
    with pytest.raises(NotFittedError, match="holds 5 rows"):
        model.predict(X)
    model = pickle.loads(pickle.dumps(model)).partial_fit(X[second], TWO[second])
    both = np.append(first, second)
    assert_same_model(model, svmqp.SVC().fit(X[both], TWO[both]))
    with pytest.raises(NotFittedError, match="holds 5 rows"):
        model.forget([5, 6]).predict(X)
    assert len(model.forget(range(5)).held_) == 0
    assert_same_model(model.partial_fit(X[:20], THREE[:20]), svmqp.SVC().fit(X[:20], THREE[:20]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.partial_fit([[np.nan, 0, 0]], ["no"]), "finite"),
        (lambda m: m.partial_fit([[0, 0]], ["no"]), "features"),
        (lambda m: m.partial_fit(X[:2], ["no"]), "one per row"),
        (lambda m: m.partial_fit(X[:1], [1]), "one kind"),
        (lambda m: m.partial_fit(X[:1], ["maybe"], ["no", "yes"]), "maybe"),
        (lambda m: m.partial_fit(X[:1], ["no"], sample_weight=[-1]), "sample_weight"),
        (lambda m: m.partial_fit(X[:1], ["no"], extras={"group": [1]}), "extras"),
        (lambda m: m.partial_fit(X[:1], ["no" if TWO[0] == "yes" else "yes"]), "separa"),
        (lambda m: m.forget([31]), "31 rows held"),
        (lambda m: m.forget([0.5]), "positions"),
        (lambda m: m.forget([True, False]), "mask"),
        (lambda m: m.fit(X[:3], ["no"] * 3), "one class"),
    ],
)
def test_a_refused_call_changes_nothing(call, message):
    model = svmqp.IncrementalSVC(C=np.inf, gamma=1.0).fit(X[:30], TWO[:30])
    model.partial_fit(X[[30]], TWO[[30]])
    with pytest.raises(ValueError, match=message):
        call(model)
    assert model.n_samples_seen_ == len(model.held_) == 31
    batch = svmqp.SVC(C=np.inf, gamma=1.0)
    assert_same_model(model, batch.fit(X[:31], TWO[:31]))
    assert_same_model(model.partial_fit(X[31:35], TWO[31:35]), batch.fit(X[:35], TWO[:35]))


def test_an_interrupted_step_changes_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = svmqp.IncrementalSVR().fit(X[:40], SIGNAL[:40])
    with monkeypatch.context() as patch:
        patch.setattr("svmqp.driver.run.finish", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.partial_fit(X[[40]], [100.0])
    assert_same_model(model.forget([]), svmqp.SVR().fit(X[:40], SIGNAL[:40]))


@pytest.mark.parametrize(
    "parameters", [{"window": 0}, {"window": 2.5}, {"kernel": "precomputed"}, {"C": -1}]
)
def test_bad_parameters_are_refused_at_the_first_row(parameters):
    with pytest.raises(svmqp.InputError, match=next(iter(parameters))):
        svmqp.IncrementalSVC(**parameters).partial_fit(X[:1], [0])


def test_parameters_may_change_between_steps():
    model = svmqp.IncrementalSVC(gamma=0.4).fit(X[:80], TWO[:80])
    for change in {"C": 2}, {"gamma": 0.5}, {"kernel": "linear"}, {"backend": "clarabel"}:
        model.set_params(**change).forget([])
        assert_same_model(model, clone(model).fit(X[:80], TWO[:80]))
    assert model.solutions_[0].backend == "clarabel"


def test_a_step_that_stops_at_a_limit_warns():
    with pytest.warns(ConvergenceWarning):
        model = svmqp.IncrementalSVC(max_iter=2).partial_fit(X[:200], TWO[:200])
    assert not model.kkt_.ok


def test_the_callers_buffers_may_be_used_again():
    buffer, labels, model = np.empty((10, 3)), np.empty(10, int), svmqp.IncrementalSVC()
    for rows in np.arange(30).reshape(3, 10):
        buffer[:], labels[:] = X[rows], THREE[rows]
        model.partial_fit(buffer, labels)
    assert_same_model(model, svmqp.SVC().fit(X[:30], THREE[:30]))


@pytest.mark.parametrize("kinds", [(np.array, sparse.csr_array), (sparse.csr_array, np.array)])
def test_an_extra_may_come_dense_and_sparse_by_turns(kinds):
    model = svmqp.IncrementalSVC()
    for kind, rows in zip(kinds, (slice(20), slice(20, 30)), strict=True):
        model.partial_fit(X[rows], TWO[rows], extras={"notes": kind(X[rows])})
    assert_array_equal(sparse.csr_array(model.held_.extras["notes"]).toarray(), X[:30])


def test_sparse_rows_and_frames():
    batch = svmqp.SVC().fit(X[1:60], TWO[1:60])
    model = svmqp.IncrementalSVC().partial_fit(sparse.csr_matrix(X[:50]), TWO[:50])
    assert_same_model(model.partial_fit(X[50:60], TWO[50:60]).forget(0), batch)
    frame, labels = pd.DataFrame(X, columns=list("abc")), pd.Series(TWO)
    model = svmqp.IncrementalSVC().partial_fit(frame[:50], labels[:50])
    model.partial_fit(frame[50:60], labels[50:60]).forget(0)
    assert_allclose(scores(model, frame), scores(batch, X), atol=1e-7)
    with pytest.raises(ValueError, match="feature names"):
        model.partial_fit(frame[list("cba")][:1], labels[:1])


@pytest.mark.parametrize("case", ["rbf", "pairs", "tube", "one class", "nu tube"])
def test_a_saved_stream_goes_on(case, tmp_path):
    model, batch, y = pair(case, window=50)
    model.fit(X[:55], y[:55]).partial_fit(X[[55]], y[[55]])
    svmqp.save(model, tmp_path / "model")
    for copy in svmqp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_same_model(copy, batch.fit(X[6:56], y[6:56]))
        assert_same_model(copy.partial_fit(X[56:58], y[56:58]), batch.fit(X[8:58], y[8:58]))
        assert copy.held_.arrival[-1] == 57


def test_threads_may_all_be_the_first_to_read():
    model, batch, _ = pair("one class")
    model.fit(X[:300]).partial_fit(X[[300]])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(scores, [model] * 4))
    assert_allclose(found, [scores(batch.fit(X[:301]))] * 4, atol=1e-7)


@pytest.mark.parametrize("name", ["IncrementalSVC", "IncrementalSVR", "IncrementalOneClassSVM"])
def test_scikit_learns_checks(name):
    check_estimator(getattr(svmqp, name)(), on_skip=None)
