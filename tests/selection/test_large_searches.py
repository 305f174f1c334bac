"""Searches whose problems have hundreds of support vectors, against scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.metrics import hinge_loss, make_scorer
from sklearn.model_selection import GridSearchCV

import svmqp
from svmqp.driver.run import Run

random = np.random.default_rng(0)
X = random.normal(size=(1300, 12))
X[-20:] = X[:20]
TARGETS = np.sin(X[:, 0]) + X[:, 1] + random.normal(size=len(X))
LABELS = TARGETS > 0
FOLD = [(np.arange(100, 1300), np.arange(100))]
HINGE = make_scorer(hinge_loss, response_method="decision_function")

# At the lesser gamma most support vectors are on a bound, and at the greater most are free.
GAMMAS = [0.02, 0.5]
CASES = {
    "SVC": (LABELS, {"C": [0.1, 3.0]}, HINGE),
    "NuSVC": (LABELS, {"nu": [0.6]}, HINGE),
    "SVR": (TARGETS, {"C": [0.1, 3.0]}, "neg_mean_squared_error"),
}


@pytest.mark.parametrize("name", CASES)
def test_large_problems_are_certified_side_by_side(name, monkeypatch):
    y, grid, scoring = CASES[name]
    grid = grid | {"gamma": GAMMAS}
    options = {"cv": FOLD, "scoring": scoring, "refit": False}
    wanted = GridSearchCV(getattr(svm, name)(tol=1e-7), grid, **options).fit(X, y).cv_results_
    monkeypatch.delattr(Run, "solution")
    found = svmqp.search(getattr(svmqp, name)(), X, y, grid, **options).cv_results_
    assert_allclose(found["mean_test_score"], wanted["mean_test_score"], rtol=1e-5)
    assert found["worst_kkt_residual"].max() < 1e-10


def test_a_refined_fit_passes_the_whole_certificate():
    def residual(model, X, y):
        assert len(model.solutions_[0].on_margin) > 1000
        return model.kkt_.worst

    found = svmqp.search(svmqp.SVC(gamma=0.5), X, LABELS, C=[3.0], cv=FOLD, scoring=residual)
    assert found.best_score_ < 1e-10


def test_a_working_set_over_the_memory_limit_is_left_to_a_single_solve():
    options = {"C": [3.0], "cv": FOLD, "scoring": HINGE, "refit": False}
    wanted = svmqp.search(svmqp.SVC(gamma=0.5), X, LABELS, **options)
    with svmqp.configure(memory_limit=1e7):
        found = svmqp.search(svmqp.SVC(gamma=0.5), X, LABELS, **options)
    assert found.best_score_ == pytest.approx(wanted.best_score_)
