"""Fits at the ends of a process's life: before anything is compiled, and after the main thread."""

import subprocess
import sys
import time

import pytest
from sklearn.datasets import load_iris

import svmqp
from svmqp.runtime.clock import Deadline, compiling

LONG_COMPILE = 1000.0


@pytest.fixture
def compile_slowly(monkeypatch):
    """A function whose call stands for a long compilation, on clocks that jump forward."""
    skipped = []
    for name in "time", "perf_counter":
        real = getattr(time, name)
        monkeypatch.setattr(time, name, lambda real=real: real() + sum(skipped))
    monkeypatch.setattr(compiling, "state", compiling.state)
    monkeypatch.setattr(compiling, "spells", [])

    def pause():
        with compiling:
            skipped.append(LONG_COMPILE)

    return pause


@pytest.mark.parametrize("estimator", [svmqp.NuSVC, svmqp.SVC])
def test_compiling_does_not_count_towards_an_estimators_limit(estimator, compile_slowly):
    def kernel(A, B):
        compile_slowly()
        return A @ B.T

    X, y = load_iris(return_X_y=True)
    model = estimator(kernel=kernel, time_limit=LONG_COMPILE / 2).fit(X, y)
    assert model.kkt_.ok
    assert model.score(X, y) > 0.95


def test_a_deadline_gains_nothing_from_earlier_compiling(compile_slowly):
    compile_slowly()
    assert Deadline(5.0).seconds_left <= 5


def test_a_thread_that_outlives_the_main_one_can_fit():
    script = """
import threading
import numpy as np
import svmqp

def fit():
    threading.main_thread().join()
    svmqp.configure(threads=2)
    X = np.random.default_rng(0).normal(size=(3000, 5))
    for model, classes in (svmqp.SVC(), 2), (svmqp.NuSVC(), 3):
        y = np.digitize(X[:, 0], [-0.4, 0.4][: classes - 1])
        print(model.fit(X, y).kkt_.ok, model.score(X, y) > 0.9)

threading.Thread(target=fit).start()
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=300)
    assert printed.split() == ["True"] * 4
