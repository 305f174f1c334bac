"""One-vs-one, one-vs-rest and DAG, and how their binary problems are run."""

import _thread
import pickle
import threading
import time
from dataclasses import dataclass
from itertools import combinations

import joblib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

import svmqp
from svmqp.runtime.clock import Clock
from svmqp.runtime.parallel import parallel_map

X, Y = make_blobs(150, centers=5, cluster_std=4, random_state=1)
NEW = np.random.default_rng(0).uniform(-15, 10, (400, 2))
SCHEMES = ["ovo", "ovr", "dag"]


def test_each_pair_is_the_binary_problem_of_its_rows():
    model = svmqp.SVC(decision_function_shape="ovo").fit(X, Y)
    kernel, pairs = svmqp.RBF(1 / (2 * X.var())), model.decision_function(NEW)
    for position, pair in enumerate(combinations(range(5), 2)):
        rows = np.flatnonzero(np.isin(Y, pair))
        alone = svmqp.solve(svmqp.SoftMargin(), X[rows], Y[rows], kernel)
        assert_array_equal(model.rows_[position], rows)
        assert_array_equal(model.solutions_[position].predict(NEW), alone.predict(NEW))
        assert_allclose(pairs[:, position], -alone.decision_function(NEW), atol=1e-9)


def test_one_vs_rest_agrees_with_scikit_learn():
    model = svmqp.SVC(multiclass="ovr", gamma=0.3).fit(X, Y)
    expected = OneVsRestClassifier(SVC(tol=1e-10, gamma=0.3)).fit(X, Y).decision_function(NEW)
    assert_allclose(model.decision_function(NEW), expected, atol=1e-5)
    K = rbf_kernel(NEW, model.support_vectors_, gamma=0.3)
    assert_allclose(K @ model.dual_coef_.T + model.intercept_, expected, atol=1e-5)


@given(st.sampled_from(SCHEMES), st.permutations("abcde"))
def test_predictions_do_not_depend_on_the_classes_names(scheme, names):
    names = np.array(names)
    numbered = svmqp.SVC(multiclass=scheme).fit(X, Y)
    named = svmqp.SVC(multiclass=scheme, dag_order=names).fit(X, names[Y])
    assert_array_equal(named.predict(NEW), names[numbered.predict(NEW)])
    assert_array_equal(named.predict(NEW), named.classes_[named.decision_function(NEW).argmax(1)])


def test_tied_votes_go_by_confidence():
    model = svmqp.SVC(decision_function_shape="ovo", gamma=0.3).fit(X, Y)
    pairs = np.zeros((len(NEW), 5, 5))
    pairs[:, *np.triu_indices(5, 1)] = model.decision_function(NEW)
    pairs -= pairs.transpose(0, 2, 1)
    votes, confidence = (pairs > 0).sum(axis=2), pairs.sum(axis=2)
    expected = np.where(votes == votes.max(axis=1)[:, None], confidence, -np.inf).argmax(axis=1)
    assert (expected != votes.argmax(axis=1)).any()
    assert_array_equal(model.predict(NEW), expected)


@given(st.permutations(range(5)))
def test_a_dag_follows_its_order(order):
    model = svmqp.SVC(multiclass="dag", dag_order=order, gamma=0.3).fit(X, Y)
    new = NEW[:30]
    winners = {
        frozenset(pair): solution.predict(new)
        for pair, solution in zip(combinations(range(5), 2), model.solutions_, strict=True)
    }
    for row, (path, predicted) in enumerate(
        zip(model.decision_path(new), model.predict(new), strict=True)
    ):
        left = list(order)
        for node in path:
            winner = winners[frozenset((left[0], left[-1]))][row]
            assert node.tolist() == [left[0], left[-1], winner]
            left.pop(-1 if winner == left[0] else 0)
        assert left == [predicted]


def test_dag_of_two_classes_and_bad_orders():
    model = svmqp.SVC(multiclass="dag").fit(X, Y > 1)
    assert_array_equal(model.decision_path(NEW)[:, 0, 2], model.predict(NEW))
    assert not hasattr(svmqp.SVC().fit(X, Y), "decision_path")
    for order in ([0, 1, 2, 3], [0, 1, 2, 3, 4, 4], 3):
        with pytest.raises(svmqp.InputError, match="name each of"):
            model.set_params(dag_order=order).fit(X, Y)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_formulation_s_own_decision_function_is_used(scheme):
    @dataclass(frozen=True)
    class Squashed(svmqp.SoftMargin):
        def decision(self, g, diag):
            return np.tanh(g) / diag()

    shape = "ovr" if scheme == "ovr" else "ovo"
    options = {"kernel": "rbf", "multiclass": scheme, "decision_function_shape": shape}
    plain = svmqp.Classifier(svmqp.SoftMargin(), **options).fit(X, Y).decision_function(NEW)
    squashed = svmqp.Classifier(Squashed(), **options).fit(X, Y).decision_function(NEW)
    assert_allclose(squashed, np.tanh(plain))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_kernel_value_is_computed_once(scheme):
    entries = []

    def kernel(A, B):
        entries.append(len(A) * len(B))
        return rbf_kernel(A, B)

    model = svmqp.SVC(kernel=kernel, multiclass=scheme).fit(X, Y)
    model.predict(NEW[:1])
    entries.clear()
    model.predict(NEW)
    assert sum(entries) == len(NEW) * len(model.support_)


def test_predicting_adds_nothing_to_a_pickle():
    model = svmqp.SVC().fit(X, Y)
    size, expected = len(pickle.dumps(model)), model.decision_function(NEW)
    assert len(pickle.dumps(model)) == size
    assert_array_equal(pickle.loads(pickle.dumps(model)).decision_function(NEW), expected)


def test_the_report_covers_every_problem():
    report = svmqp.SVC().fit(X, np.array(["<b>", "b", "c", "d", "e"])[Y]).kkt_
    assert (report.ok, len(report)) == (True, 10)
    assert report.worst == max(part.worst for part in report) <= 1e-8
    assert "optimal in 10 of 10" in str(report)
    assert report.to_frame()["problem"][0] == "'<b>' v 'b'"
    assert "<b>" not in report._repr_html_()


def test_an_error_names_the_pair_and_the_caller_s_rows():
    x, y = [[-9], [-8], [0], [1], [2]], ["far", "far", "out", "in", "out"]
    with pytest.raises(
        svmqp.NoSolutionError, match=r"^For the classes 'in' v 'out': The"
    ) as caught:
        svmqp.SVC(kernel="linear", C=np.inf).fit(x, y)
    assert caught.value.rows.tolist() == [2, 3, 4]


def test_threads_are_capped_and_change_nothing():
    seen = set()

    def kernel(A, B):
        seen.add(threading.get_ident())
        return rbf_kernel(A, B)

    X, y = make_blobs(1560, centers=3, cluster_std=3, random_state=0)
    found = []
    for threads in (1, 2):
        with svmqp.configure(threads=threads):
            seen.clear()
            model = svmqp.SVC(kernel=kernel, side="dual").fit(X, y)
            assert (seen == {threading.get_ident()}) == (threads == 1)
        found.append(model.dual_coef_)
    assert_array_equal(*found)


def test_ctrl_c_reaches_the_solves_in_other_threads():
    started, stopped = threading.Barrier(2, _thread.interrupt_main), threading.Semaphore(0)

    def endless_solve(item):
        clock = Clock(time_limit=20)
        started.wait(20)
        try:
            while True:
                clock.tick()
                time.sleep(0.001)
        except KeyboardInterrupt:
            stopped.release()
            raise

    with svmqp.configure(threads=2), pytest.raises(KeyboardInterrupt):
        parallel_map(endless_solve, [0, 1])
    assert stopped.acquire(timeout=10)
    assert stopped.acquire(timeout=10)


def test_pairs_go_to_a_dask_cluster():
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster), joblib.parallel_config(backend="dask"):
        remote = svmqp.SVC().fit(X, Y)
        assert cluster.workers[0].state.executed_count > 0
    assert_array_equal(remote.dual_coef_, svmqp.SVC().fit(X, Y).dual_coef_)
