"""Model selection, against GridSearchCV and against leaving each row out by hand."""

import gc
import weakref
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import svmqp

RNG = np.random.default_rng(0)
X = RNG.normal(size=(900, 3))
TARGET = X[:, 0] + X[:, 1] ** 2 - 1 + 0.5 * RNG.normal(size=len(X))
TWO, THREE = np.where(TARGET > 0, "yes", "no"), np.digitize(TARGET, [-0.7, 0.5])
RBF = svmqp.RBF(0.4)
GRID = {"C": [0.3, 0.5, 10], "gamma": [0.1, "scale"]}


def assert_same_scores(found, peer, atol=1e-7):
    keys = [key for key in peer.cv_results_ if "_test_" in key]
    for key in keys:
        assert_allclose(found.cv_results_[key], peer.cv_results_[key], atol=atol, err_msg=key)
    assert found.best_index_ == peer.best_index_
    assert found.best_score_ == pytest.approx(peer.best_score_, abs=atol)
    assert found.cv_results_["worst_kkt_residual"].max() <= 1e-8


@pytest.mark.parametrize("y", [TWO, THREE], ids=["two classes", "three"])
def test_the_results_of_grid_search_over_libsvm(y):
    found = svmqp.search(svmqp.SVC(), X, y, GRID, cv=4)
    peer = GridSearchCV(svm.SVC(tol=1e-8, break_ties=True), GRID, cv=4).fit(X, y)
    assert_same_scores(found, peer)
    assert set(peer.cv_results_) <= set(found.cv_results_)
    assert found.cv_results_["params"] == peer.cv_results_["params"]
    assert found.best_params_ == peer.best_params_
    assert_array_equal(found.predict(X), peer.predict(X))
    assert found.score(X, y) == peer.score(X, y)
    assert len(pd.DataFrame(found.cv_results_)) == len(found.to_frame()) == 6


def test_scaling_sees_only_each_folds_training_rows():
    drifting, y = X[:150] * np.geomspace(1, 30, 150)[:, None], TARGET[:150]
    lists = {"epsilon": [0.1, 0.3], "gamma": [0.5, 2]}
    found = svmqp.search(svmqp.EpsilonTube(), drifting, y, kernel=RBF, scale=True, **lists)
    grid = {f"svr__{name}": values for name, values in lists.items()}
    peer = GridSearchCV(make_pipeline(StandardScaler(), svmqp.SVR()), grid).fit(drifting, y)
    assert_same_scores(found, peer)
    assert_allclose(found.predict(drifting), peer.predict(drifting), atol=1e-7)


def test_a_pipeline_on_a_frame_with_groups_and_several_scores():
    frame, groups = pd.DataFrame(X[:120], np.arange(120)[::-1], list("abc")), np.arange(120) % 7
    model = make_pipeline(MinMaxScaler(), svmqp.SVC())
    grid = [
        {"minmaxscaler": [StandardScaler(), "passthrough"], "svc__C": [1, 2]},
        {"minmaxscaler__feature_range": [(0, 1), (0, 9)], "svc__kernel": ["linear"]},
    ]
    options = {"cv": GroupKFold(3), "scoring": ["roc_auc", "accuracy"], "refit": "roc_auc"}
    found = svmqp.search(model, frame, TWO[:120], grid, groups=groups, **options)
    assert_same_scores(
        found, GridSearchCV(model, grid, **options).fit(frame, TWO[:120], groups=groups)
    )


@pytest.mark.parametrize(
    ("points", "kernel"), [(RBF(X[:90], X[:90]), "precomputed"), (sparse.csr_array(X[:90]), RBF)]
)
def test_precomputed_and_sparse_input(points, kernel):
    found = svmqp.search(svmqp.LSSVR(kernel=kernel), points, TARGET[:90], C=[1, 10])
    assert_same_scores(
        found, GridSearchCV(svmqp.LSSVR(gamma=0.4), {"C": [1, 10]}).fit(X[:90], TARGET[:90])
    )


def test_a_short_name_reaches_into_a_kernel_object():
    found = svmqp.search(
        svmqp.SVC(), X[:90], TWO[:90], kernel=[RBF, svmqp.Laplacian()], gamma=[1e-4, 1]
    )
    assert found.best_estimator_.kernel.gamma == 1


@dataclass(frozen=True)
class Shifted(svmqp.Regression):
    """Ridge regression on targets less a per-row offset."""

    C: float = 1.0

    def primal(self, f, data):
        residual = data.y - data.extras["offset"] - f.values - f.b
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C / 2 * data.weight @ cp.square(residual)))

    def evaluate(self, new):
        return new.g + new.extras["offset"]


def test_weights_and_extras_follow_their_rows():
    weight, offset, y = RNG.integers(3, size=80), X[:80, 2], TARGET[:80]
    folds = list(KFold(3, shuffle=True, random_state=0).split(y))
    options = {"sample_weight": weight, "extras": {"offset": offset}, "cv": folds, "refit": False}
    found = svmqp.search(Shifted(), X[:80], y, kernel=RBF, C=[1, 5], **options)
    for fold, (train, test) in enumerate(folds):
        model = svmqp.LSSVR(C=5, gamma=0.4).fit(X[train], (y - offset)[train], weight[train])
        score = r2_score(y[test], model.predict(X[test]) + offset[test], sample_weight=weight[test])
        assert found.cv_results_[f"split{fold}_test_score"][1] == pytest.approx(score)
    with pytest.raises(NotFittedError, match="refit"):
        found.predict(X)


def test_a_detector_is_scored_against_labels():
    y, options = np.where(np.abs(X[:120]).max(axis=1) > 2, -1, 1), {"scoring": "roc_auc", "cv": 2}
    found = svmqp.search(svmqp.OneClass(), X[:120], y, kernel=RBF, nu=[0.1, 0.5], **options)
    peer = GridSearchCV(svmqp.OneClassSVM(gamma=0.4), {"nu": [0.1, 0.5]}, **options)
    assert_same_scores(found, peer.fit(X[:120], y))


def test_a_fold_that_fails_is_reported():
    with pytest.warns(FitFailedWarning, match="3 of 9 fits failed.*nu is 0.999"):
        found = svmqp.search(svmqp.NuSVC(), X[:90], TWO[:90], nu=[0.4, 0.999, 0.5], cv=3)
    assert [(f.params, f.fold) for f in found.failures_] == [({"nu": 0.999}, k) for k in range(3)]
    assert np.isnan(found.cv_results_["mean_test_score"]).tolist() == [False, True, False]
    assert found.cv_results_["rank_test_score"][1] == 3
    assert "3 of 9 fits failed" in repr(found)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (svm.SVC(), {"C": [1]}, "give a formulation"),
        (svmqp.SVC(), {"c": [1]}, "no parameter 'c'"),
        (svmqp.SVC(), {"C": 1}, "give a list"),
        (svmqp.SVC(), {"grid": {"C": [1]}, "C": [1]}, "give it once"),
        (svmqp.SVC(), {"C": [-1]}, "No candidate.*C is -1"),
        (svmqp.SVC(), {"cv": 1000}, "n_splits"),
        (svmqp.SVC(), {"cv": iter([])}, "no folds"),
        (svmqp.SVC(), {"scoring": "best"}, "scoring"),
        (svmqp.SVC(), {"scoring": ["accuracy", "roc_auc"]}, "refit"),
        (svmqp.SVC(kernel=RBF + RBF), {"gamma": [1]}, "full name"),
        (svmqp.SVC(kernel="precomputed"), {"scale": True}, "precomputed"),
        (svmqp.OneClass(), {}, "scoring"),
    ],
)
def test_bad_arguments(model, arguments, message):
    with pytest.raises(svmqp.InputError, match=message):
        svmqp.search(model, X[:60], TWO[:60], **arguments)


@dataclass(frozen=True)
class MeanSquares(svmqp.Regression):
    """Its curvature depends on the number of rows, which rules out the closed form."""

    def primal(self, f, data):
        loss = data.weight @ cp.square(data.y - f.values - f.b) / data.total
        return cp.Problem(cp.Minimize(f.norm2 / 2 + 20 * loss))


@pytest.mark.parametrize(
    ("formulation", "kernel", "solves"),
    [
        (svmqp.LeastSquares(5), RBF, "none"),
        (svmqp.LeastSquaresRegression(5), svmqp.Linear(), "none"),
        (svmqp.LeastSquaresRegression(5), svmqp.Precomputed(), "none"),
        (svmqp.SoftMargin(5), RBF, "some"),
        (svmqp.SoftMargin(5), svmqp.Linear(), "some"),
        (svmqp.SquaredHinge(5), svmqp.Precomputed(), "some"),
        (svmqp.EpsilonTube(2, 0.5), RBF, "some"),
        (svmqp.NuMargin(0.4), RBF, "all"),
        (svmqp.SVDD(0.3), RBF, "all"),
        (MeanSquares(), RBF, "all"),
    ],
    ids=str,
)
def test_leave_one_out_equals_a_fit_without_each_row(formulation, kernel, solves):
    rows = np.append(np.arange(28), [0, 1])
    y = (TARGET if isinstance(formulation, svmqp.Regression) else TWO)[rows]
    points = RBF(X[rows], X[rows]) if kernel == svmqp.Precomputed() else X[rows] + 9
    weight = np.resize([1, 2, 0.5, 1, 1, 1, 0], len(y))
    found = svmqp.leave_one_out(formulation, points, y, kernel, sample_weight=weight)
    for row in range(len(y)):
        others = weight * (np.arange(len(y)) != row)
        fit = svmqp.solve(formulation, points, y, kernel, sample_weight=others)
        assert found.decisions[row] == pytest.approx(fit.decision_function(points)[row], abs=1e-7)
        assert found.predictions[row] == pytest.approx(fit.predict(points)[row], abs=1e-7)
    assert {0: "none", 26: "all"}.get(len(found.refitted), "some") == solves
    if isinstance(formulation, svmqp.Classification):
        assert found.error == pytest.approx(np.average(found.predictions != y, weights=weight))


def test_leave_one_out_where_a_row_with_no_multiplier_limits_the_intercept():
    points, y = np.array([[-1.0], [1], [5], [-20], [-30], [40]]), [0, 1, 1, 0, 0, 1]
    found = svmqp.leave_one_out(svmqp.SoftMargin(0.1), points, y)
    assert 2 not in found.solution.support
    without = svmqp.solve(svmqp.SoftMargin(0.1), np.delete(points, 2, 0), np.delete(y, 2))
    assert without.b != pytest.approx(found.solution.b)
    assert found.decisions[2] == pytest.approx(without.decision_function(points)[2])


def test_leave_one_out_of_least_squares_is_that_of_ridge_regression():
    found = svmqp.leave_one_out(svmqp.LeastSquaresRegression(C=0.1), X, TARGET)
    assert found.error == pytest.approx(-RidgeCV([10.0]).fit(X, TARGET).best_score_)
    assert "closed form" in repr(found)


def test_leave_one_out_names_the_row_that_cannot_be_spared():
    with pytest.raises(svmqp.InputError, match="Without row 2"):
        svmqp.leave_one_out(svmqp.SoftMargin(), X[:5], [0, 0, 1, 0, 0])


class WithOffset(svmqp.LSSVR):
    def predict(self, X, extras=None):
        return super().predict(X) + extras["offset"]


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("scoring", [None, "r2"])
def test_extras_and_weights_reach_the_scores(scale, scoring):
    x, y, weight = X[:60], TARGET[:60], np.arange(60) % 3 + 1.0
    extras, folds = {"offset": X[60:120, 0]}, [(np.arange(40), np.arange(40, 60))]
    found = svmqp.search(
        WithOffset(), x, y, C=[2], cv=folds, scale=scale, scoring=scoring, extras=extras
    )

    def plain(rows):
        return make_pipeline(StandardScaler() if scale else None, svmqp.LSSVR(C=2)).fit(
            x[rows], y[rows]
        )

    held_out = plain(slice(40)).predict(x[40:]) + extras["offset"][40:]
    assert found.best_score_ == pytest.approx(r2_score(y[40:], held_out))
    expected = plain(slice(60)).predict(x) + extras["offset"]
    assert_allclose(found.predict(x, extras), expected)
    score = r2_score(y, expected, sample_weight=weight)
    assert found.score(x, y, weight, extras) == pytest.approx(score)


def test_a_number_of_folds_keeps_groups_together():
    # Each row comes three times with a random label, so only a leak can predict it.
    groups, y = np.tile(np.arange(60), 3), np.random.default_rng(1).integers(2, size=60)
    arguments = svmqp.SVC(gamma=50), X[groups], y[groups], {"C": [10]}
    assert svmqp.search(*arguments, cv=3).best_score_ > 0.95
    assert svmqp.search(*arguments, cv=3, groups=groups).best_score_ < 0.7


def test_a_function_as_refit_is_refused():
    with pytest.raises(svmqp.InputError, match="refit is <function"):
        svmqp.search(svmqp.SVC(), X, TWO, C=[1, 2], refit=lambda results: 0)


def test_a_fit_frees_its_rows_without_a_garbage_collection():
    """Or those of a search's many fits would pile up past the memory limit."""
    seen = []

    class Watched(svmqp.SoftMargin):
        def primal(self, f, data):
            seen.append(weakref.ref(data.X))
            return super().primal(f, data)

    gc.disable()
    try:
        svmqp.search(svmqp.Classifier(Watched(), RBF), X[:60], THREE[:60], C=[1], refit=False)
        assert seen
        assert not any(rows() is not None for rows in seen)
    finally:
        gc.enable()
