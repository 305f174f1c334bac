"""A Dask cluster on this machine gives the local results, even if it loses a worker."""

import os
from dataclasses import dataclass

import cvxpy as cp
import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import svmqp

distributed = pytest.importorskip("distributed")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
SIGNAL = X[:, 0] + X[:, 1] ** 2 - 1 + 0.5 * RNG.normal(size=len(X))
TWO, FOUR = SIGNAL > 0, np.digitize(SIGNAL, [-1, 0, 1])
RBF = svmqp.RBF(0.4)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            local_directory=tmp_path_factory.mktemp("dask"),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def own_formulation(folder, fatal_call=None):
    """A class that no worker can import. It notes who reads it, and may end that worker, once."""
    home = os.getpid()

    @dataclass(frozen=True)
    class Hinge(svmqp.Classification):
        C: float = 1.0

        def primal(self, f, data):
            if os.getpid() != home:
                with open(folder / "calls", "a") as calls:
                    calls.write(".")
                if fatal_call and (folder / "calls").stat().st_size >= fatal_call:
                    try:
                        (folder / "stopped").touch(exist_ok=False)
                        os._exit(1)
                    except FileExistsError:
                        pass
            loss = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
            return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * data.weight @ loss))

    return Hinge()


def multiclass(formulation):
    return svmqp.Classifier(formulation, RBF, multiclass="ovr").fit(X, FOUR).decision_function(X)


def comparison(formulation):
    found = svmqp.compare(formulation, X[:80], TWO[:80], RBF, backends=("clarabel", "native"))
    assert found.agree
    return [attempt.solution.decision_function(X) for attempt in found.attempts]


def path(formulation):
    found = svmqp.path(formulation, X, TWO, RBF, C=np.logspace(-1, 1, 14))
    return [solution.decision_function(X) for solution in found]


def leave_one_out(formulation):
    return svmqp.leave_one_out(formulation, X[:90], TWO[:90], RBF).decisions


@pytest.mark.parametrize("job", [multiclass, comparison, path, leave_one_out])
def test_a_cluster_gives_the_local_result(client, job, tmp_path):
    formulation = own_formulation(tmp_path)
    with joblib.parallel_config(backend="dask"):
        remote = job(formulation)
    assert (tmp_path / "calls").exists()
    assert_allclose(remote, job(formulation), rtol=0, atol=1e-9)


def test_pairs_from_one_reading_give_the_local_result(client, tmp_path):
    model = svmqp.Classifier(own_formulation(tmp_path), RBF)
    with joblib.parallel_config(backend="dask"), distributed.get_task_stream() as tasks:
        remote = model.fit(X, FOUR).decision_function(X)
    assert tasks.data
    assert_array_equal(remote, model.fit(X, FOUR).decision_function(X))


def test_a_search_outlives_a_worker(client, tmp_path):
    def search():
        lists = {"C": [0.5, 1, 4], "gamma": [0.1, 0.5, 2]}
        return svmqp.search(formulation, X, FOUR > 1, kernel=RBF, scale=True, cv=4, **lists)

    formulation = own_formulation(tmp_path, fatal_call=8)
    with joblib.parallel_config(backend="dask"):
        remote = search()
    assert (tmp_path / "stopped").exists()
    assert not remote.failures_
    local = search()
    for key in (key for key in local.cv_results_ if "_test_" in key):
        assert_array_equal(remote.cv_results_[key], local.cv_results_[key])
    assert_array_equal(remote.decision_function(X), local.decision_function(X))
