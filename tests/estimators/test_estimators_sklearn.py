"""Changing the import is enough: the same parameters, numbers and layout as scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import RFE
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmqp
from svmqp.kernels.gram import dense

X, CLASSES = make_classification(
    160, 6, n_informative=5, n_redundant=0, n_classes=4, n_clusters_per_class=1, random_state=0
)
X = StandardScaler().fit_transform(X)
NEW = np.random.default_rng(0).normal(size=(40, 6))
TARGET = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 4
WEIGHT = np.random.default_rng(1).uniform(0.5, 2, len(X))
KERNELS = {
    "linear": {"kernel": "linear"},
    "rbf": {"gamma": 0.3},
    "poly": {"kernel": "poly", "degree": 2, "gamma": "auto", "coef0": 1},
}
# Where ν·n/2 is a whole number, b is often not unique; that has a test of its own.
CASES = {
    "SVC-2": ("SVC", {"class_weight": {0: 2}}, CLASSES // 3),
    "SVC-4": ("SVC", {"class_weight": {1: 3}}, CLASSES),
    "SVC-pairs": ("SVC", {"decision_function_shape": "ovo"}, CLASSES),
    "NuSVC-2": ("NuSVC", {"nu": 0.81}, CLASSES // 2),
    "NuSVC-4": ("NuSVC", {"nu": 0.71}, CLASSES),
    "SVR": ("SVR", {"C": 0.5}, TARGET),
    "NuSVR": ("NuSVR", {"C": 0.5, "nu": 0.41}, TARGET),
    "OneClassSVM": ("OneClassSVM", {"nu": 0.3}, None),
}


def scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def both(name, X, y, weight=None, **parameters):
    ours = getattr(svmqp, name)(**parameters).fit(X, y, weight)
    assert ours.kkt_.ok
    return ours, getattr(svm, name)(tol=1e-10, **parameters).fit(X, y, weight)


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "LinearSVC"])
def test_parameters_and_defaults(name):
    ours, theirs = getattr(svmqp, name)().get_params(), getattr(svm, name)().get_params()
    # scikit-learn's default for `probability` is False or, from 1.9 on, "deprecated".
    departures = {"tol": 1e-8} | ({"probability": False} if name in ("SVC", "NuSVC") else {})
    assert {key: ours[key] for key in theirs} == theirs | departures


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("case", CASES)
def test_decisions_and_attributes(case, kernel, weight):
    name, parameters, y = CASES[case]
    # Off the origin, a one-class w is not zero; its units grow with n, so the features are small.
    shift = (lambda X: (X + 1) / 4) if y is None and kernel != "rbf" else np.asarray
    ours, theirs = both(name, shift(X), y, weight, **parameters, **KERNELS[kernel])
    assert_allclose(scores(ours, shift(NEW)), scores(theirs, shift(NEW)), rtol=0, atol=1e-5)
    for attribute in ("support_", "support_vectors_", "n_support_", "shape_fit_", "fit_status_"):
        assert_array_equal(getattr(ours, attribute), getattr(theirs, attribute))
    present = {
        "intercept_": True,
        "coef_": kernel == "linear",
        "offset_": name == "OneClassSVM",
        "class_weight_": name.endswith("SVC"),
    }
    assert {attribute: hasattr(ours, attribute) for attribute in present} == present
    for attribute in filter(present.get, present):
        expected = getattr(theirs, attribute)
        assert_allclose(getattr(ours, attribute), expected, rtol=0, atol=1e-5, strict=True)
    # LIBSVM holds the kernel in float32, which its multipliers feel more than its decisions do.
    assert_allclose(ours.dual_coef_, theirs.dual_coef_, rtol=0, atol=1e-3, strict=True)
    steps = [s.stats.iterations + s.stats.finish_steps for s in ours.solutions_]
    assert min(steps) > 0
    assert_array_equal(ours.n_iter_, np.reshape(steps, np.shape(theirs.n_iter_)), strict=True)


def test_an_open_intercept_is_centred():
    ours, theirs = both("NuSVR", X, TARGET, C=0.5, nu=0.4, kernel="linear")
    low, high = ours.solutions_[0].b_interval
    assert high - low > 1e-4
    assert ours.intercept_[0] == pytest.approx((low + high) / 2)
    assert low - 1e-6 <= theirs.intercept_[0] <= high + 1e-6


@pytest.mark.parametrize("y", [CLASSES // 3, CLASSES], ids=["binary", "multiclass"])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"loss": "hinge", "C": 0.5},
        {"penalty": "l1", "C": 0.1},
        {"fit_intercept": False},
        {"intercept_scaling": 0.1},
        {"class_weight": "balanced"},
        {"class_weight": {1: 5}},
    ],
    ids=str,
)
def test_linear_svc(parameters, y):
    ours, theirs = both("LinearSVC", X, y, WEIGHT, max_iter=10**6, random_state=0, **parameters)
    assert_allclose(scores(ours, NEW), scores(theirs, NEW), rtol=0, atol=1e-5)
    assert_allclose(ours.coef_, theirs.coef_, rtol=0, atol=1e-5, strict=True)


def test_linear_svc_is_certified_where_liblinear_runs_out_of_passes():
    model = svmqp.LinearSVC(C=1000, max_iter=10, dual="auto", loss="hinge").fit(X * 30, CLASSES)
    assert model.kkt_.ok


@pytest.mark.parametrize("name", ["LSSVC", "LSSVR"])
def test_least_squares_solves_its_system(name):
    y = np.where(CLASSES > 1, 1, -1) if name == "LSSVC" else TARGET
    system = np.ones((len(X) + 1, len(X) + 1))
    system[0, 0], system[1:, 1:] = 0, rbf_kernel(X, gamma=0.3) + np.diag(1 / (7 * WEIGHT))
    b, *coef = np.linalg.solve(system, np.append(0, y))
    model = getattr(svmqp, name)(C=7, gamma=0.3).fit(X, y, WEIGHT)
    assert_allclose(scores(model, NEW), rbf_kernel(NEW, X, gamma=0.3) @ coef + b, atol=1e-10)


def wide_indices(X):
    X = sparse.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


@pytest.mark.parametrize("kernel", ["linear", "rbf", "laplacian"])
@pytest.mark.parametrize(
    "convert", [np.float32, pd.DataFrame, np.ndarray.tolist, sparse.csc_matrix, wide_indices]
)
def test_kinds_of_input(convert, kernel):
    rounded = np.round(X * 4) / 4 * (X > 0)
    expected = svmqp.SVC(kernel=kernel).fit(rounded, CLASSES).decision_function(rounded)
    model = svmqp.SVC(kernel=kernel).fit(convert(rounded), CLASSES)
    for new in (rounded, convert(rounded), sparse.coo_array(rounded)):
        assert_allclose(model.decision_function(new), expected, atol=1e-8)


def test_a_sparse_fit_has_sparse_attributes():
    ours, theirs = both("SVC", sparse.csr_matrix(X * (X > 0)), CLASSES, kernel="linear")
    for name in ("coef_", "dual_coef_", "support_vectors_"):
        assert type(getattr(ours, name)) is type(getattr(theirs, name))
        assert_allclose(dense(getattr(ours, name)), dense(getattr(theirs, name)), atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_precomputed_and_callable_kernels(case):
    name, parameters, y = CASES[case]
    make = getattr(svmqp, name)
    expected = scores(make(gamma=1 / 6, **parameters).fit(X, y), NEW)
    given = make(kernel="precomputed", **parameters).fit(rbf_kernel(X), y)
    assert_allclose(scores(given, rbf_kernel(NEW, X)), expected, atol=1e-8)
    assert_allclose(
        scores(make(kernel=rbf_kernel, **parameters).fit(X, y), NEW), expected, atol=1e-8
    )


def test_a_callable_kernel_on_strings():
    words = ["a a", "a", "b", "b b", "a b", "c", "c c a"]
    y = [0, 0, 1, 1, 1, 2, 2]

    def counts(words):
        return np.array([[word.count(letter) for letter in "abc"] for word in words])

    def kernel(first, second):
        return counts(first) @ counts(second).T

    new = ["c b b", "a a a"]
    model = svmqp.SVC(kernel="linear", decision_function_shape="ovo")
    expected = model.fit(counts(words), y).decision_function(counts(new))
    model.set_params(kernel=kernel).fit(words, y)
    assert_allclose(model.decision_function(new), expected, atol=1e-9)


def test_precomputed_kernels_are_sliced_by_cross_validation():
    expected = cross_val_score(svmqp.SVC(gamma=1 / 6), X, CLASSES, cv=2)
    model = svmqp.Classifier(svmqp.SoftMargin(), svmqp.Precomputed())
    assert_array_equal(cross_val_score(model, rbf_kernel(X), CLASSES, cv=2), expected)


def test_a_scikit_learn_program():
    frame = pd.DataFrame(X, columns=list("abcdef"))
    names = pd.Series(CLASSES).map(dict(enumerate(["oak", "ash", "elm", "fir"])))

    def program(library, **options):
        pipeline = make_pipeline(StandardScaler(), library.SVC(break_ties=True, **options))
        search = GridSearchCV(pipeline, {"svc__C": [0.1, 10]}, cv=2).fit(frame, names)
        calibrated = CalibratedClassifierCV(search.best_estimator_, cv=2).fit(frame, names)
        chosen = RFE(library.SVC(kernel="linear", **options), n_features_to_select=4)
        return (
            search.cv_results_["mean_test_score"],
            pickle.loads(pickle.dumps(calibrated)).predict_proba(frame),
            chosen.fit(frame, names).ranking_,
        )

    for ours, theirs in zip(program(svmqp), program(svm, tol=1e-10), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


def test_columns_are_checked_by_name_and_number():
    frame = pd.DataFrame(X, columns=list("abcdef"))
    model = svmqp.SVC().fit(frame, CLASSES)
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match="X has 5 features, but SVC is expecting 6"):
        model.fit(X, CLASSES).predict(X[:, :5])


@pytest.mark.parametrize("y", [CLASSES // 3, CLASSES], ids=["binary", "multiclass"])
def test_probability(y):
    model = svmqp.SVC(gamma=0.2, probability=True, random_state=0).fit(X[:120], y[:120])
    probabilities = model.predict_proba(X[120:])
    assert_allclose(probabilities.sum(axis=1), 1)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    theirs = CalibratedClassifierCV(svm.SVC(tol=1e-10, gamma=0.2), cv=folds, ensemble=False)
    assert_allclose(probabilities, theirs.fit(X[:120], y[:120]).predict_proba(X[120:]), atol=1e-5)
    assert not hasattr(svmqp.SVC(), "predict_proba")
    with pytest.raises(NotFittedError):
        svmqp.SVC().fit(X, y).set_params(probability=True).predict_proba(X)
