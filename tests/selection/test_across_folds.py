"""Searches on few rows, whose folds are solved together, against `GridSearchCV`'s own fits."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GridSearchCV, ShuffleSplit

import svmqp
from svmqp.selection import folds

random = np.random.default_rng(0)
X = random.normal(size=(90, 4))
TARGETS = X[:, 0] + 0.5 * random.normal(size=90)
TWO = np.where(TARGETS > 0.4, "high", "low")
THREE = np.digitize(TARGETS, [-0.5, 0.6])
GRID = {"C": [0.5, 5.0], "gamma": [0.1, 1.0]}
SHUFFLED = ShuffleSplit(2, test_size=0.4, random_state=0)
BOOTSTRAP = [(random.integers(60, size=60), np.arange(60, 90)) for _ in range(2)]
WITHOUT_A_CLASS = [(np.flatnonzero(THREE > 0)[::2], np.arange(90))]


def assert_as_separate_fits(model, X, y, grid, **options):
    found = svmqp.search(model, X, y, grid, refit=False, **options).cv_results_
    wanted = GridSearchCV(model, grid, refit=False, **options).fit(X, y).cv_results_
    for key in wanted:
        if key.startswith("split"):
            assert_allclose(found[key], wanted[key], atol=1e-8)
    assert found["worst_kkt_residual"].max() < 1e-10


@pytest.mark.parametrize(
    ("model", "X", "y", "grid", "scoring"),
    [
        (svmqp.SVC(class_weight={"high": 3}), X, TWO, GRID, "roc_auc"),
        (svmqp.SVC(), sparse.csr_array(X), THREE, GRID, None),
        (svmqp.SVC(multiclass="ovr"), X, THREE, GRID, "f1_macro"),
        (svmqp.NuSVC(gamma=0.5), X, TWO, {"nu": [0.3, 0.5], "kernel": ["rbf", "poly"]}, "roc_auc"),
        (svmqp.SVR(), X, TARGETS, GRID, None),
    ],
)
def test_no_fold_needs_a_fit_of_its_own(model, X, y, grid, scoring, monkeypatch):
    monkeypatch.setattr(folds, "_run_job", lambda *_: pytest.fail("A fold was fitted."))
    assert_as_separate_fits(model, X, y, grid, cv=SHUFFLED, scoring=scoring)


@pytest.mark.parametrize(
    ("model", "y", "grid", "cv", "scoring"),
    [
        (svmqp.SVC(class_weight="balanced"), TWO, GRID, SHUFFLED, "roc_auc"),
        (svmqp.SVC(gamma=1.0), TWO, {"class_weight": [None, "balanced"]}, SHUFFLED, "roc_auc"),
        (svmqp.SVR(), TARGETS, {"gamma": [1.0, "scale"]}, SHUFFLED, None),
        (svmqp.SVR(), TARGETS, GRID, BOOTSTRAP, None),
        (svmqp.SVC(), THREE, GRID, WITHOUT_A_CLASS, None),
    ],
)
def test_folds_whose_problems_are_no_parts_of_the_whole(model, y, grid, cv, scoring):
    assert_as_separate_fits(model, X, y, grid, cv=cv, scoring=scoring)


class MedianRBF(svmqp.RBF):
    def fitted(self, X, weight):
        return svmqp.RBF(1 / np.median((X**2).sum(axis=1)))


def test_a_users_kernel_is_fitted_to_the_training_rows_alone():
    grid = {"kernel": [svmqp.RBF(0.5), MedianRBF(1.0)]}
    assert_as_separate_fits(svmqp.Regressor(svmqp.EpsilonTube()), X, TARGETS, grid, cv=SHUFFLED)


@pytest.mark.parametrize("scale", [False, True])
def test_a_formulation_of_another_task_fails(scale):
    model = svmqp.Classifier(svmqp.LeastSquares(), svmqp.RBF(0.5))
    formulations = [svmqp.LeastSquares(), svmqp.LeastSquaresRegression(), svmqp.OneClass()]
    with pytest.warns(FitFailedWarning, match="takes an instance of"):
        found = svmqp.search(model, X, TWO, formulation=formulations, cv=2, scale=scale)
    assert found.cv_results_["failed_folds"].tolist() == [0, 2, 2]


def test_many_splits_do_not_hold_all_their_test_rows_at_once():
    wide = np.random.default_rng(0).normal(size=(90, 2000))
    splits = ShuffleSplit(100, test_size=0.5, random_state=0)
    model = svmqp.SVC(gamma=1e-3).fit(wide, TWO)
    model.predict(wide)  # Compiling takes memory too.
    tracemalloc.start()
    try:
        svmqp.search(model, wide, TWO, C=[1.0], cv=splits, refit=False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 25 * wide.nbytes  # The test rows of all splits make 50 copies.
