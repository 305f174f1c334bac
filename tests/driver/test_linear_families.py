"""Linear problems of many short rows under squared losses, against closed forms and LIBLINEAR."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.datasets import make_classification

import svmqp
from svmqp.certificate.family_residuals import residuals_on_features
from svmqp.kernels.fused import LinearGram
from svmqp.problems.small_duals import SmallDuals
from svmqp.runtime.clock import Clock
from svmqp.solvers.batch.on_features import optimum_on_features

ROWS = 1500


@pytest.mark.parametrize("stored", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("classes", [2, 4])
def test_it_has_the_weights_that_liblinear_tends_to(stored, classes):
    X, y = make_classification(ROWS, 8, n_informative=5, n_classes=classes, random_state=0)
    weight = np.random.default_rng(0).integers(0, 3, ROWS)
    ours = svmqp.LinearSVC(C=0.3).fit(stored(X), y, weight)
    theirs = svm.LinearSVC(C=0.3, tol=1e-14, dual=False).fit(X, y, weight)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-6)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-6)
    assert ours.kkt_.worst < 1e-10


@settings(max_examples=10, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), log_C=st.floats(-4, 6), log_shift=st.floats(0, 3))
def test_least_squares_on_raw_features_is_ridge_regression(seed, log_C, log_shift):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROWS, 4)) * [1e-2, 1, 10, 1e3] + 10**log_shift
    y = X[:, 1] + rng.normal(size=ROWS)
    C = 10**log_C
    solution = svmqp.solve(svmqp.LeastSquaresRegression(C), X, y)
    centred = X - X.mean(axis=0)
    stacked = np.vstack([centred, np.eye(4) / np.sqrt(C)])
    w = np.linalg.lstsq(stacked, np.append(y - y.mean(), np.zeros(4)))[0]
    assert_allclose(solution.predict(X), centred @ w + y.mean(), atol=1e-8)
    assert solution.kkt.worst <= 1e-8


def text(seed, width, classes=2, length=4):
    """Rows of a few words, among them empty and repeated ones, and labels from a noisy rule."""
    rng = np.random.default_rng(seed)
    vocabulary = rng.choice(width, 2000, replace=False).astype(np.int32)
    words = rng.integers(2000, size=length * ROWS)
    places = rng.integers(ROWS, size=len(words), dtype=np.int32), vocabulary[words]
    X = sparse.csr_array((rng.uniform(size=len(words)), places), (ROWS, width))
    X = X[rng.integers(ROWS, size=ROWS)]
    scores = X[:, vocabulary] @ rng.normal(size=(2000, classes))
    return X, (scores + rng.normal(size=scores.shape) / 3).argmax(axis=1)


@pytest.mark.parametrize("width", [2000, 2**16])
@pytest.mark.parametrize("classes", [2, 3])
def test_text_has_the_weights_that_liblinear_tends_to(width, classes):
    X, y = text(0, width, classes)
    weight = 1 + np.arange(ROWS) % 2
    ours = svmqp.LinearSVC(C=0.5).fit(X, y, weight)
    assert ours.solutions_.solved.family.steps.min() > 0
    theirs = svm.LinearSVC(C=0.5, tol=1e-10, random_state=0).fit(X, y, weight)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-8)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-8)
    assert ours.kkt_.worst < 1e-9
    assert_array_equal(ours.solutions_[-1].w, ours.coef_[-1])


@settings(max_examples=6, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), log_C=st.floats(-4, 4))
def test_least_squares_on_text_solves_its_linear_system(seed, log_C):
    X, y = text(seed, 2**14)
    C = 10**log_C
    solution = svmqp.solve(svmqp.LeastSquaresRegression(C), X, y)
    ones = np.ones((ROWS, 1))
    system = sparse.block_array([[X @ X.T + sparse.eye_array(ROWS) / C, ones], [ones.T, None]])
    *coef, b = np.linalg.solve(system.toarray(), np.append(y, 0))
    assert_allclose(solution.predict(X), X @ (coef @ X) + b, atol=1e-7)
    assert solution.kkt.worst <= 1e-8


def test_fits_on_the_same_long_rows_share_a_copy_and_fits_on_other_rows_do_not():
    X, y = text(0, 2**16, length=80)
    X = sparse.csr_array(X / 5)
    first, second = (svmqp.LinearSVC(C=C).fit(X, y) for C in (0.1, 0.2))
    assert first.solutions_.solved.family.inputs.data.X is (
        second.solutions_.solved.family.inputs.data.X
    )

    X.indptr[1:-1] -= 1  # The same entries, of which each row gives its last to the next.
    X = sparse.csr_array((X.data, X.indices, X.indptr), X.shape)
    ours = svmqp.LinearSVC(C=0.1).fit(X, y)
    theirs = svm.LinearSVC(C=0.1, tol=1e-10, random_state=0).fit(X, y)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-8)


@pytest.mark.filterwarnings("error")
def test_text_whose_optimum_rounding_hides_is_refused():
    X, y = text(0, 2000)
    with pytest.raises(svmqp.NotCertifiedError, match="Standardise the features"):
        svmqp.LinearSVC().fit(1e90 * X, y)


def test_the_report_is_of_the_rows_as_they_were_and_a_pickle_has_none_of_them():
    X, y = make_classification(ROWS, 8, random_state=0)
    svmqp.LinearSVC().fit(X, y)
    model = svmqp.LinearSVC().fit(X, y)
    decisions = model.decision_function(X)
    first_row = X[0].tobytes()
    X[:] = 0
    solution = model.solutions_[0]
    assert_allclose(solution.values + solution.b, decisions, atol=1e-12)
    assert_array_equal(solution.support, np.flatnonzero((2 * y - 1) * decisions < 1))
    copy = pickle.loads(pickle.dumps(model))
    assert first_row not in pickle.dumps(copy.solutions_)


@pytest.mark.parametrize("field", ["x", "y", "w", "x and w"])
def test_the_check_fails_a_point_that_is_slightly_off(field):
    X, y = make_classification(200, 5, random_state=0)
    y = 2.0 * y - 1
    ones = np.ones(200)
    lower, upper = np.where(y > 0, 0, -np.inf), np.where(y > 0, np.inf, 0)
    terms = np.array([y, lower, upper, ones / 2, ones, ones])
    duals = SmallDuals(np.array([0, 200]), np.arange(200), terms, np.zeros((1, 1)))
    found = optimum_on_features(LinearGram(X), duals, Clock())
    assert residuals_on_features(duals, found, X, 1e-8)[0][0] < 1e-12

    changes = {name: getattr(found, name) * (1 + 1e-7) for name in field.split(" and ")}
    assert residuals_on_features(duals, found._replace(**changes), X, 1e-8)[0][0] == np.inf


def test_the_check_fails_the_optimum_for_another_ridge():
    """Every row then meets its own condition, and only w = Φᵀcoef is broken."""
    X, y = make_classification(200, 5, random_state=0)
    ones = np.ones(200)
    terms = np.array([y, -np.inf * ones, np.inf * ones, ones, ones])
    duals = SmallDuals(np.array([0, 200]), np.arange(200), terms, np.zeros((1, 0)))
    stretch = 1 + 1e-6
    found = optimum_on_features(LinearGram(stretch * X), duals, Clock())
    assert residuals_on_features(duals, found, stretch * X, 1e-8)[0][0] < 1e-12
    assert (
        residuals_on_features(duals, found._replace(w=stretch * found.w), X, 1e-8)[0][0] == np.inf
    )
