"""Any formulation as an estimator; weights, limits, and inputs that other tools get wrong."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, make_blobs, make_moons
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, cross_validate

import svmqp

A, A_LABELS = np.array([[0.0], [1], [3], [4]]), np.array([-1, -1, 1, 1])
X, Y = make_blobs(90, centers=3, cluster_std=2.5, random_state=3)


@dataclass(frozen=True)
class OwnMargins(svmqp.Classification):
    """Each row asks for a margin of its own."""

    C: float = 1.0

    def primal(self, f, data):
        shortfall = data.extras["margin"] - cp.multiply(data.y, f.values + f.b)
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * data.weight @ cp.pos(shortfall)))


class NonnegativeWeights(svmqp.Classification):
    def __init__(self, C=1.0):
        self.C = C

    def primal(self, f, data):
        loss = data.weight @ cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * loss), [f.w >= 0])


def scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def test_grid_search_reaches_inside_formulations_and_kernels():
    model = svmqp.Classifier(svmqp.SoftMargin(), svmqp.RBF())
    grid = {"formulation__C": [0.01, 10], "kernel__gamma": [0.01, 3]}
    inside = GridSearchCV(model, grid, cv=2).fit(X, Y)
    flat = GridSearchCV(svmqp.SVC(), {"C": [0.01, 10], "gamma": [0.01, 3]}, cv=2).fit(X, Y)
    found = inside.cv_results_["mean_test_score"]
    assert_array_equal(found, flat.cv_results_["mean_test_score"])
    assert len(set(found)) > 1
    assert (model.formulation, model.kernel) == (svmqp.SoftMargin(), svmqp.RBF())


def test_nested_parameters():
    model = svmqp.Classifier(svmqp.SoftMargin(), svmqp.RBF() + svmqp.Linear())
    model.set_params(formulation__C=3, formulation=NonnegativeWeights(), kernel__left__gamma=2)
    parameters = clone(model).get_params()
    assert (parameters["formulation__C"], parameters["kernel__left__gamma"]) == (3, 2)
    assert model.set_params(kernel="rbf", kernel__gamma=4).kernel == svmqp.RBF(4)
    with pytest.raises(svmqp.InputError, match="no parameter 'nu'; it has C"):
        model.set_params(formulation__nu=0.5)


@pytest.mark.parametrize("routed", [False, True])
def test_extras_follow_their_rows_through_folds_and_pairs(routed):
    margin = np.random.default_rng(0).uniform(0.5, 2, len(X))
    model = svmqp.Classifier(OwnMargins(), svmqp.RBF(0.1))
    with sklearn.config_context(enable_metadata_routing=routed):
        folds = cross_validate(
            model.set_fit_request(extras=True) if routed else model,
            X,
            Y,
            cv=2,
            params={"extras": pd.DataFrame({"margin": margin})},
            return_estimator=True,
            return_indices=True,
        )
    for fitted, train in zip(folds["estimator"], folds["indices"]["train"], strict=True):
        rows = train[Y[train] != 1]
        alone = svmqp.solve(
            OwnMargins(), X[rows], Y[rows], svmqp.RBF(0.1), extras={"margin": margin[rows]}
        )
        assert_allclose(fitted.solutions_[1].decision_function(X), alone.decision_function(X))


def test_a_formulation_that_constrains_w():
    model = svmqp.Classifier(NonnegativeWeights(), decision_function_shape="ovo").fit(X, Y)
    assert model.kkt_.ok
    assert (model.coef_ <= 1e-12).all()  # A pair's row is positive for its first class.
    assert_allclose(model.decision_function(X), X @ model.coef_.T + model.intercept_, atol=1e-12)
    assert not hasattr(model, "dual_coef_")


@pytest.mark.parametrize("backend", ["osqp", "clarabel"])
@pytest.mark.parametrize("side", ["primal", "dual"])
def test_side_and_backend_are_passed_on(side, backend):
    model = svmqp.SVC(side=side, backend=backend).fit(X, Y)
    assert {(s.side, s.backend.lower()) for s in model.solutions_} == {(side, backend)}
    assert_allclose(scores(model, X), scores(svmqp.SVC().fit(X, Y), X), atol=1e-7)


def test_a_detector_keeps_its_formulation_s_units():
    model = svmqp.Detector(svmqp.SVDD(0.2)).fit(X)
    centre, radius = model.coef_[0], model.solutions_[0].summary["radius"]
    assert_allclose(scores(model, X), radius**2 - ((X - centre) ** 2).sum(axis=1), atol=1e-9)


@pytest.mark.parametrize("nu", [0.05, 0.2, 0.5])
def test_rows_on_the_boundary_are_inliers(nu):
    model = svmqp.OneClassSVM(nu=nu, gamma=0.5).fit(X)
    assert_array_equal(model.predict(X) == -1, model.solutions_[0].roles == "outlier")
    assert (model.predict(X) == -1).mean() <= nu


WEIGHTED = [
    svmqp.SVC(class_weight="balanced"),
    svmqp.SVC(loss="squared_hinge", multiclass="ovr"),
    svmqp.NuSVC(nu=0.6, class_weight="balanced"),
    svmqp.LSSVC(multiclass="dag"),
    svmqp.LinearSVC(),
    svmqp.SVR(),
    svmqp.NuSVR(),
    svmqp.LSSVR(),
    svmqp.OneClassSVM(nu=0.37),
]


@given(st.sampled_from(WEIGHTED), st.integers(0, 10**6))
def test_a_weight_is_a_repetition(model, seed):
    weight = np.random.default_rng(seed).integers(0, 4, len(X))
    weighted = clone(model).fit(X, Y, weight)
    repeated = clone(model).fit(X.repeat(weight, axis=0), Y.repeat(weight))
    assert_allclose(scores(weighted, X), scores(repeated, X), atol=1e-7)


@pytest.mark.parametrize("model", [svmqp.SVC(), svmqp.NuSVC(nu=0.45), svmqp.LSSVC()], ids=repr)
def test_a_class_weight_is_a_repetition(model):
    model, copies = clone(model).set_params(gamma=0.1), np.where(Y == 2, 3, 1)
    repeated = clone(model).fit(X.repeat(copies, axis=0), Y.repeat(copies))
    weighted = model.set_params(class_weight={2: 3}).fit(X, Y)
    assert_allclose(scores(weighted, X), scores(repeated, X), atol=1e-7)


@pytest.mark.parametrize("model", [svmqp.SVC(gamma=0.1), svmqp.LinearSVC()], ids=repr)
def test_a_class_without_weight_is_left_out(model):
    without = clone(model).fit(X[Y != 1], Y[Y != 1])
    by_rows = clone(model).fit(X, Y, sample_weight=Y != 1)
    for fitted in (by_rows, clone(model).set_params(class_weight={1: 0}).fit(X, Y)):
        assert fitted.classes_.tolist() == [0, 2]
        assert_allclose(scores(fitted, X), scores(without, X), atol=1e-9)
    with pytest.raises(svmqp.InputError, match=r"one class, \[1\]"):
        model.fit(X, Y, sample_weight=Y == 1)


@pytest.mark.parametrize("kernel", ["linear", "precomputed"])
def test_a_row_of_weight_zero_shifts_nothing(kernel):
    x = np.vstack([[9.0], A])
    given = x if kernel == "linear" else x @ x.T
    model = svmqp.SVC(kernel=kernel, C=10).fit(given, [-1, *A_LABELS], [0, 1, 1, 1, 1])
    assert model.support_.tolist() == [2, 3]
    assert_allclose(model.decision_function(given), [7, -2, -1, 1, 2])


@pytest.mark.parametrize(
    ("scale", "shift", "C", "w", "b"),
    [
        (1, 1e4, 10, 1, -2 - 1e4),
        (1, 1e5, 10, 1, -2 - 1e5),
        (1000, 0, 10, 1e-3, -2),
        (1, 0, 1e10, 1, -2),
        (1, 0, 0.01, 0.06, -0.12),
    ],
)
def test_scales_and_shifts(scale, shift, C, w, b):
    model = svmqp.SVC(kernel="linear", C=C).fit(A * scale + shift, A_LABELS)
    assert_allclose([model.coef_[0, 0], model.intercept_[0]], [w, b], rtol=1e-9)
    assert model.support_.tolist() == ([1, 2] if C > 1 else [0, 1, 2, 3])


def test_inseparable_points_with_a_large_c():
    model = svmqp.SVC(kernel="linear", C=1e5).fit([[0], [1], [2]], [1, -1, 1])
    assert_allclose(model.dual_coef_, [[-1e5, 5e4, 5e4]])
    assert_allclose(model.decision_function([[0], [7]]), 1)


def test_unscaled_breast_cancer():
    model = svmqp.SVC(kernel="linear").fit(*load_breast_cancer(return_X_y=True))
    assert model.solutions_[0].primal_objective == pytest.approx(48.8757257, abs=5e-8)


def test_one_class_units():
    model = svmqp.OneClassSVM(kernel="linear").fit([[1], [2], [3], [4]])
    assert_allclose(model.solutions_[0].coef, [0.5, 0.5, 0, 0])
    assert_allclose(model.dual_coef_, [[1, 1]])
    assert_allclose(model.offset_, [2 * 3.75])


def test_nu_out_of_range_names_its_limit():
    with pytest.raises(svmqp.NoSolutionError, match=r"at most 0\.4"):
        svmqp.NuSVC().fit(np.arange(10)[:, None], np.arange(10) < 2)
    with pytest.raises(svmqp.NoSolutionError, match=r"up to 0\.3715"):
        svmqp.NuSVC(kernel="linear", nu=0.3).fit(*make_moons(200, noise=0.3, random_state=0))


def test_indefinite_kernels():
    model = svmqp.SVC(
        kernel="sigmoid", gamma=0.05, decision_function_shape="ovo", indefinite="error"
    )
    with pytest.raises(svmqp.IndefiniteKernelError, match="negative eigenvalue"):
        model.fit(X, Y)
    for way, verdict in (("clip", "optimal"), ("stationary", "stationary")):
        model.set_params(indefinite=way).fit(X, Y)
        assert model.kkt_.verdict == verdict
        each = [-solution.decision_function(X) for solution in model.solutions_]
        assert_allclose(model.decision_function(X).T, each, atol=1e-9)


@pytest.mark.parametrize("limit", [{"max_iter": 2}, {"time_limit": 1e-9}], ids=str)
@pytest.mark.parametrize("make", [svmqp.SVC, svmqp.NuSVC, svmqp.SVR, svmqp.OneClassSVM])
def test_a_limit_warns_and_is_reported(make, limit):
    with pytest.warns(ConvergenceWarning, match="not certified"):
        model = make(**limit).fit(X, Y)
    assert (model.kkt_.ok, model.fit_status_) == (False, 1)
    assert np.isfinite(scores(model, X)).all()


def test_a_failed_fit_changes_nothing():
    model = svmqp.SVC(kernel="linear")
    with pytest.raises(svmqp.InputError):
        model.fit(X, np.zeros(len(X)))
    with pytest.raises(NotFittedError):
        model.predict(X)
    before = model.fit(X, Y).decision_function(X)
    with pytest.raises(svmqp.NoSolutionError):
        model.set_params(C=np.inf).fit([[0], [1], [2]], ["a", "b", "a"])
    assert_array_equal(model.decision_function(X), before)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (svmqp.SVC(C=-1), "C is -1"),
        (svmqp.SVC(kernel="gauss"), "kernel is 'gauss'; give one of 'linear'"),
        (svmqp.SVC(multiclass="all"), "multiclass is 'all'"),
        (svmqp.SVC(max_iter=0), "max_iter is 0"),
        (svmqp.SVC(time_limit=-1), "time_limit is -1"),
        (svmqp.SVC(class_weight="even"), "class_weight is 'even'"),
        (svmqp.SVC(class_weight={0: -2}), r"class_weight\[0\] is -2"),
        (svmqp.SVC(kernel="precomputed"), "must be a square matrix"),
        (svmqp.SVC(multiclass="ovr", decision_function_shape="ovo"), "shape is 'ovo'"),
        (svmqp.OneClassSVM(nu="half"), "nu is 'half'"),
        (svmqp.LinearSVC(multi_class="joint"), "multi_class is 'joint'"),
        (svmqp.Classifier(svmqp.EpsilonTube()), "svmqp.Classification"),
        (svmqp.Regressor(svmqp.EpsilonTube), "takes an instance"),
    ],
)
def test_bad_parameters_are_named(model, message):
    with pytest.raises(svmqp.InputError, match=message):
        model.fit(X, Y)


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", "b", None, "a"], "missing in row 2"),
        ([0, np.nan, 1, 1], "missing in row 1"),
        (np.array(["a", 1, "a", 1], object), "labels of one kind"),
        ([0.5, 1.5, 0.5, 1.5], "Unknown label type: continuous"),
        (np.arange(3000), "Pairing 3,000 classes"),
    ],
)
def test_bad_labels_are_named(y, message):
    with pytest.raises(svmqp.InputError, match=message):
        svmqp.SVC().fit(np.arange(len(y))[:, None], y)


def test_verbose_prints_the_certificate(capsys):
    svmqp.SVR().fit(X, Y)
    assert not capsys.readouterr().out
    svmqp.SVR(verbose=True).fit(X, Y)
    assert "KKT: optimal" in capsys.readouterr().out
