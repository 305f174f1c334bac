import copy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import svm
from sklearn.datasets import load_iris, make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmqp
from svmqp.auditing import ForeignFunction, ForeignModel
from svmqp.files import read_libsvm_model

A = np.array([[0.0], [1], [3], [4]])
A_LABELS = np.array([-1, -1, 1, 1])
X, Y = make_classification(80, 4, flip_y=0.1, weights=[0.6], random_state=0)
TARGET = np.sin(X[:, 0]) + 0.3 * X[:, 1] + 0.1 * np.random.default_rng(0).normal(size=80)
WEIGHT = np.random.default_rng(1).integers(0, 4, 80).astype(float)
IRIS = load_iris().data, np.array(["setosa", "versicolor", "virginica"])[load_iris().target]

ON_LIBSVM = {
    "SVC": (svm.SVC(C=3, tol=1e-9), Y),
    "SVC poly": (svm.SVC(kernel="poly", degree=2, coef0=1, tol=1e-9), Y),
    "SVC linear": (svm.SVC(kernel="linear", class_weight="balanced", tol=1e-9), Y),
    "NuSVC": (svm.NuSVC(nu=0.4, tol=1e-9), Y),
    "SVR": (svm.SVR(C=2, tol=1e-9), TARGET),
    "NuSVR": (svm.NuSVR(C=2, nu=0.4, tol=1e-9), TARGET),
    "OneClassSVM": (svm.OneClassSVM(nu=0.3, tol=1e-9), None),
}


def test_default_svc_on_heart_scale_is_good_to_its_tolerance(libsvm_data):
    X, y = libsvm_data("heart_scale")
    model = svm.SVC().fit(X, y)
    report = svmqp.audit(model, X, y, tol=1e-2)
    assert report.ok
    assert 1e-4 < report.worst < 2e-3
    assert not svmqp.audit(model, X, y).ok


def test_svc_on_shifted_data_fails():
    shifted = A + 1e4
    model = svm.SVC(kernel="linear", C=10).fit(shifted, A_LABELS)
    report = svmqp.audit(model, shifted, A_LABELS, tol=1e-2)
    assert not report.ok
    assert report.optimum.w == pytest.approx([1])
    true_error = np.abs(model.decision_function(shifted) - (A[:, 0] - 2)).max()
    assert report.distance == pytest.approx(true_error, rel=1e-5)
    assert report.distance > 0.1


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
@pytest.mark.parametrize("name", ON_LIBSVM)
def test_converged_models_pass_and_moved_ones_fail(name, weight, layout):
    model, y = copy.deepcopy(ON_LIBSVM[name])
    model.fit(layout(X), y, sample_weight=weight)
    report = svmqp.audit(model, layout(X), y, tol=1e-4, sample_weight=weight)
    assert report.ok
    assert abs(report.excess) < 1e-4
    assert len(report.wrongly_in) == len(report.wrongly_out) == 0
    model.intercept_ = model.intercept_ + 0.1
    assert not svmqp.audit(model, layout(X), y, tol=1e-3, sample_weight=weight).ok


@pytest.mark.parametrize("name", ON_LIBSVM)
def test_shuffled_rows_pass_and_forgotten_weights_fail(name):
    model, y = copy.deepcopy(ON_LIBSVM[name])
    model.fit(X, y, sample_weight=WEIGHT + 1)
    order = np.random.default_rng(0).permutation(len(X))
    shuffled = X[order], None if y is None else y[order]
    assert svmqp.audit(model, *shuffled, tol=1e-4, sample_weight=WEIGHT[order] + 1).ok
    assert not svmqp.audit(model, X, y, tol=1e-2).ok


def test_shuffled_copies_with_opposite_labels_pass():
    coarse = np.round(X[:, :2])
    model = svm.SVC(tol=1e-9).fit(coarse, Y)
    assert svmqp.audit(model, coarse[::-1], Y[::-1], tol=1e-4).ok


def test_the_objective_does_not_depend_on_the_tolerance():
    model = svm.LinearSVC(tol=1e-2, dual=False).fit(X, Y)
    hinge = np.maximum(1 - (2 * Y - 1) * model.decision_function(X), 0)
    cost = (np.sum(model.coef_**2) + model.intercept_[0] ** 2) / 2 + hinge @ hinge
    report = svmqp.audit(model, X, Y, tol=0.1)
    assert report.primal_objective == pytest.approx(cost, rel=1e-12)
    assert report.excess > 0


def test_a_rough_nu_svc_is_judged_by_its_own_support():
    rough, exact = (svm.NuSVC(nu=0.3, tol=tol).fit(X, Y) for tol in (0.5, 1e-10))
    report = svmqp.audit(rough, X, Y)
    wrong = set(rough.support_) ^ set(exact.support_)
    assert wrong
    assert {*report.wrongly_in, *report.wrongly_out} == wrong
    assert report.per_row()["alpha"].sum() == pytest.approx(0.3)


def test_early_stop_is_measured_against_a_converged_fit():
    rough, exact = (svm.SVC(C=10, gamma=0.3, tol=tol).fit(X, Y) for tol in (1.0, 1e-10))
    report = svmqp.audit(rough, X, Y)
    assert report.wrongly_in.tolist() == sorted(set(rough.support_) - set(exact.support_))
    assert report.wrongly_out.tolist() == sorted(set(exact.support_) - set(rough.support_))
    assert len(report.wrongly_in) + len(report.wrongly_out) > 0

    def objective(model):
        coef = model.dual_coef_[0]
        K = rbf_kernel(model.support_vectors_, gamma=0.3)
        hinge = np.maximum(1 - (2 * Y - 1) * model.decision_function(X), 0)
        return coef @ K @ coef / 2 + 10 * hinge.sum()

    assert report.primal_objective == pytest.approx(objective(rough), rel=1e-9)
    assert report.excess == pytest.approx(objective(rough) / objective(exact) - 1, rel=1e-3)
    assert report.per_row()["g"].to_numpy() == pytest.approx(rough.decision_function(X))
    assert "Wrongly in the support" in str(report)


@pytest.mark.parametrize(
    "model", [svm.SVC(class_weight={"setosa": 3}, tol=1e-9), svm.NuSVC(nu=0.3, tol=1e-9)]
)
def test_multiclass_in_a_pipeline(model):
    pipeline = make_pipeline(StandardScaler(), model).fit(*IRIS)
    report = svmqp.audit(pipeline, *IRIS, tol=1e-4)
    assert report.ok
    assert list(report.parts) == [
        "setosa v versicolor",
        "setosa v virginica",
        "versicolor v virginica",
    ]
    assert len(report.per_row()) == 300
    model.intercept_[1] += 0.1
    report = svmqp.audit(pipeline, *IRIS, tol=1e-4)
    assert not report.ok
    assert [part.ok for part in report.parts.values()] == [True, False, True]
    assert str(report).count("NO") == 1


def test_precomputed_and_callable_kernels():
    K = rbf_kernel(IRIS[0], gamma=0.5)
    model = svm.SVC(kernel="precomputed", tol=1e-9).fit(K, IRIS[1])
    assert svmqp.audit(model, K, IRIS[1], tol=1e-4).ok
    assert not svmqp.audit(model, K**2, IRIS[1], tol=1e-2).ok
    model = svm.SVC(kernel=rbf_kernel, tol=1e-9).fit(X, Y)
    assert svmqp.audit(model, X, Y, tol=1e-4).ok


def test_an_indefinite_kernel_is_never_called_optimal():
    model = svm.SVC(kernel="sigmoid", gamma=0.5, tol=1e-9).fit(X, Y)
    assert svmqp.audit(model, X, Y, tol=1e-4).verdict == "stationary"


def test_nu_svc_is_held_to_the_class_weight_that_it_ignores():
    model = svm.NuSVC(nu=0.3, class_weight={1: 2}, tol=1e-9).fit(X, Y)
    plain = svm.NuSVC(nu=0.3, tol=1e-9).fit(X, Y)
    assert np.array_equal(model.dual_coef_, plain.dual_coef_)
    report = svmqp.audit(model, X, Y, tol=1e-2)
    assert not report.ok
    assert "ignores class_weight" in str(report)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "hinge"},
        {"penalty": "l1"},
        {"fit_intercept": False},
        {"intercept_scaling": 5, "class_weight": "balanced"},
    ],
    ids=str,
)
@pytest.mark.parametrize("classes", [2, 3])
def test_linear_svc_against_its_own_problem(options, classes):
    y = Y + (X[:, 3] > 0.8) * (classes - 2) * (2 - Y)
    model = svm.LinearSVC(tol=1e-9, max_iter=10**6, random_state=0, **options)
    model.fit(X, y, sample_weight=WEIGHT)
    report = svmqp.audit(model, X, y, tol=1e-4, sample_weight=WEIGHT)
    assert report.ok
    assert len(report.wrongly_in) == len(report.wrongly_out) == 0
    model.coef_ *= 1.05
    assert not svmqp.audit(model, X, y, tol=1e-4, sample_weight=WEIGHT).ok


def test_a_search_is_audited_by_its_best_model():
    search = GridSearchCV(svm.SVC(tol=1e-9), {"C": [0.5, 2]}, cv=2).fit(X, Y)
    assert svmqp.audit(search, X, Y, tol=1e-4).ok


def test_raw_alpha_and_b():
    soft = svmqp.SoftMargin(10)
    assert svmqp.audit(soft, A, A_LABELS, alpha=[0, 0.5, 0.5, 0], b=-2, tol=1e-12).ok
    assert svmqp.audit(soft, A, A_LABELS, coef=[0, -0.5, 0.5, 0], b=-2, tol=1e-12).ok
    assert svmqp.audit(soft, A, A_LABELS, w=[1], b=-2, tol=1e-12).ok
    assert not svmqp.audit(soft, A, A_LABELS, alpha=[0, 0.5, 0.5, 0]).ok
    # The right function, from multipliers that are not.
    report = svmqp.audit(soft, A, A_LABELS, alpha=[0.25, 0, 0, 0.25], b=-2)
    assert not report.ok
    assert report.distance < 1e-12
    assert (report.wrongly_in.tolist(), report.wrongly_out.tolist()) == ([0, 3], [1, 2])
    outside = svmqp.audit(svmqp.SoftMargin(0.4), A, A_LABELS, alpha=[0, 0.5, 0.5, 0], b=-2)
    assert "dual feasibility" in {failure.name for failure in outside.failures}


def test_any_optimal_intercept_and_any_split_between_copies_passes():
    report = svmqp.audit(svmqp.SoftMargin(0.01), A, A_LABELS, alpha=[0.01] * 4, b=0.7)
    assert report.ok
    assert report.distance < 1e-12
    twice = A[[0, 1, 2, 2, 3]]
    labels = A_LABELS[[0, 1, 2, 2, 3]]
    report = svmqp.audit(svmqp.SoftMargin(10), twice, labels, alpha=[0, 0.5, 0, 0.5, 0], b=-2)
    assert report.ok
    assert len(report.wrongly_out) == 0


def test_a_problem_with_no_optimum_still_gets_a_report():
    report = svmqp.audit(svmqp.HardMargin(), A[:3], [1, -1, 1], alpha=[1, 2, 1], b=0)
    assert not report.ok
    assert report.optimum is None
    assert "not separable" in str(report)


@pytest.mark.parametrize("kernel", [svmqp.Linear(), svmqp.RBF(0.3)], ids=str)
@pytest.mark.parametrize(
    ("formulation", "y"),
    [
        (svmqp.SoftMargin(2), Y),
        (svmqp.SquaredHinge(2), Y),
        (svmqp.NuMargin(0.6), Y),
        (svmqp.LeastSquares(2), Y),
        (svmqp.NuTube(2, 0.5), TARGET),
        (svmqp.SVDD(0.3), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_own_solutions(formulation, y, kernel):
    solution = svmqp.solve(formulation, X, y, kernel=kernel, sample_weight=WEIGHT)
    assert svmqp.audit(solution, X, y, tol=1e-8, sample_weight=WEIGHT).ok
    assert not svmqp.audit(solution, 1.1 * X, y, tol=1e-3, sample_weight=WEIGHT).ok


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SVC", {"class_weight": "balanced"}),
        ("SVC", {"class_weight": {"setosa": 0}}),
        ("NuSVC", {"multiclass": "ovr", "nu": 0.2, "class_weight": {"setosa": 2}}),
        ("LinearSVC", {"class_weight": {"virginica": 3}}),
        ("LinearSVC", {"penalty": "l1"}),
        ("SVR", {}),
        ("OneClassSVM", {}),
    ],
    ids=str,
)
def test_own_estimators(name, options):
    X, y = IRIS if name.endswith("SVC") else (IRIS[0][:, 1:], IRIS[0][:, 0])
    weight = np.resize(WEIGHT, 150)
    model = getattr(svmqp, name)(**options).fit(X, y, sample_weight=weight)
    assert svmqp.audit(model, X, y, tol=1e-8, sample_weight=weight).ok
    assert not svmqp.audit(model, X, y, tol=1e-3).ok


def test_violators_are_the_rows_that_break_their_margin_condition():
    model = svm.SVC(C=10, tol=0.5).fit(X, Y)
    alpha = np.zeros(80)
    margin = (2 * Y - 1) * model.decision_function(X)
    alpha[model.support_] = np.abs(model.dual_coef_[0])
    wrong = ((alpha > 0.1) & (margin > 1.01)) | ((alpha < 9.9) & (margin < 0.99))
    assert wrong.any()
    assert svmqp.audit(model, X, Y, tol=1e-2).violators.tolist() == np.flatnonzero(wrong).tolist()


@given(seed=st.integers(0, 10**6), regression=st.booleans())
def test_vectors_kept_to_eight_digits_are_found_among_repeated_rows(seed, regression):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(12, 2))[rng.integers(0, 12, 40)]
    y = rng.normal(size=40) if regression else np.arange(40) % 2
    formulation = svmqp.EpsilonTube() if regression else svmqp.SoftMargin()
    solution = svmqp.solve(formulation, X, y, kernel=svmqp.RBF(1.0))
    support = rng.permutation(solution.support)
    vectors = np.array([[float(f"{value:.8g}") for value in row] for row in X[support]])
    function = ForeignFunction(solution.coef[support], solution.b, vectors=vectors)
    assert svmqp.audit(ForeignModel(formulation, svmqp.RBF(1.0), [function]), X, y).ok


@pytest.mark.parametrize(
    ("X_given", "y_given", "message"),
    [
        (X * 1.001, Y, "not rows of X"),
        (X[:-1], Y[:-1], "79 rows"),
        (X[:, :3], Y, "3 features"),
        (X, Y + 1, "classes"),
        (X, None, "label for each"),
    ],
)
def test_wrong_data_is_refused(X_given, y_given, message):
    with pytest.raises(svmqp.InputError, match=message):
        svmqp.audit(svm.SVC().fit(X, Y), X_given, y_given)
    if "rows" not in message:  # LinearSVC keeps nothing of its rows.
        with pytest.raises(svmqp.InputError, match=message):
            svmqp.audit(svm.LinearSVC().fit(X, Y), X_given, y_given)


def test_wrong_labels_fail():
    model = svm.SVC(tol=1e-9).fit(X, Y)
    for row in (model.support_[0], np.setdiff1d(np.arange(80), model.support_)[0]):
        labels = Y.copy()
        labels[row] = 1 - labels[row]
        assert not svmqp.audit(model, X, labels, tol=1e-2).ok


def test_bad_arguments_are_refused():
    soft = svmqp.SoftMargin()
    with pytest.raises(svmqp.InputError, match="LogisticRegression cannot"):
        svmqp.audit(LogisticRegression().fit(X, Y), X, Y)
    with pytest.raises(ValueError, match="not fitted"):
        svmqp.audit(svm.SVC(), X, Y)
    with pytest.raises(svmqp.InputError, match="alpha and coef"):
        svmqp.audit(soft, A, A_LABELS)
    with pytest.raises(svmqp.InputError, match="3 entries"):
        svmqp.audit(soft, A, A_LABELS, alpha=[1, 1, 1], b=0)
    with pytest.raises(svmqp.InputError, match="nan"):
        svmqp.audit(soft, A, A_LABELS, alpha=[1, np.nan, 1, 1], b=0)
    with pytest.raises(svmqp.InputError, match="weight zero"):
        svmqp.audit(soft, A, A_LABELS, alpha=[1, 1, 1, 1], b=0, sample_weight=[0, 1, 1, 1])


@pytest.mark.parametrize("storage", [np.array, sparse.csr_array])
@pytest.mark.parametrize(
    "twins", [(0.3, 0.1 + 0.2), (0.3 + 3e-9, 0.3 - 1e-9), (1 / 3, 1 / 3 + 1e-10), (0.0, 1e-17)]
)
@pytest.mark.parametrize("y", [[-1, -1, 1, 1], [-1, 1, 1, 1], [1, -1, -1, 1]])
def test_rows_that_differ_beyond_a_model_file_s_digits(tmp_path, twins, y, storage):
    svmutil = pytest.importorskip("libsvm.svmutil")
    x = [*twins, 1.0, 0.9]
    trained = svmutil.svm_train(y, [{1: value} for value in x], "-t 0 -e 1e-9 -q")
    svmutil.svm_save_model(str(tmp_path / "model"), trained)
    X = storage(np.array(x)[:, None])
    model = read_libsvm_model(tmp_path / "model").described(X.shape, first_index=1, C=1.0)
    assert svmqp.audit(model, X, y).ok
    (function,) = model.functions
    wrong = replace(model, functions=[replace(function, coef=function.coef / 2)])
    assert not svmqp.audit(wrong, X, y).ok


@pytest.mark.parametrize(("kept", "apart"), [(np.float32, 1e-9), (np.float64, 6e-17)])
def test_rows_that_differ_beyond_a_model_s_precision(kept, apart):
    X = np.array([[1 / 3], [1 / 3 + apart], [1.0], [0.9]])
    y = [-1, -1, 1, 1]
    function = svmqp.ForeignFunction(np.array(y, float), -0.8, vectors=X.astype(kept))
    assert svmqp.audit(svmqp.ForeignModel(svmqp.SoftMargin(1), functions=[function]), X, y).ok
