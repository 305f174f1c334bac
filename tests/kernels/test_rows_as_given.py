"""A kernel function gets row numbers, bits and padded series as they were given."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn import svm

import svmqp
from svmqp import plot

RNG = np.random.default_rng(0)
Y = np.arange(24) % 2
FEATURES = RNG.normal(size=(24, 4)) + Y[:, None]
GRAM = np.exp(-((FEATURES[:, None] - FEATURES) ** 2).sum(axis=2) / 4)
PADDED = np.where(np.arange(4) <= RNG.integers(1, 4, size=(24, 1)), FEATURES, np.nan)


def looked_up(A, B):
    return GRAM[np.ix_(A[:, 0], B[:, 0])]


def agreeing_bits(A, B):
    return np.bitwise_count(~(A[:, None] ^ B)).sum(axis=2) / 4


def on_series(A, B):
    return np.nan_to_num(A) @ np.nan_to_num(B).T


CASES = {
    "row numbers": (np.arange(24)[:, None], looked_up),
    "short row numbers": (np.arange(24, dtype=np.int16)[:, None], looked_up),
    "packed bits": (np.packbits(RNG.normal(size=(24, 16)) + Y[:, None] > 0.5, 1), agreeing_bits),
    "padded series": (PADDED, on_series),
}
HINGE = svmqp.SoftMargin()


@pytest.mark.parametrize("name", CASES)
def test_every_route_agrees_with_libsvm(name, tmp_path):
    X, kernel = CASES[name]
    K = kernel(X, X)
    expected = svm.SVC(kernel="precomputed", tol=1e-9).fit(K, Y).decision_function(K)
    stream = svmqp.IncrementalSVC(kernel=kernel).partial_fit(X[:9], Y[:9])
    for model in (
        svmqp.solve(HINGE, X, Y, kernel),
        svmqp.SVC(kernel=kernel).fit(X, Y),
        svmqp.path(HINGE, X, Y, kernel, C=[0.5, 1])[1],
        svmqp.search(HINGE, X, Y, kernel=kernel, C=[1], cv=2).best_estimator_,
        stream.partial_fit(X[9:], Y[9:]),
    ):
        svmqp.save(model, tmp_path / "model")
        for fitted in model, svmqp.load(tmp_path / "model", kernel=kernel):
            assert_allclose(fitted.decision_function(X), expected, atol=1e-5)
        assert svmqp.audit(model, X, Y).ok
    left_out = svmqp.leave_one_out(HINGE, K, Y, svmqp.Precomputed())
    assert_allclose(svmqp.leave_one_out(HINGE, X, Y, kernel).decisions, left_out.decisions)
    ax = plot.fitted(model, X, Y, ax=Figure().add_subplot())
    assert ax.get_ylabel() == "decision value"


@pytest.mark.parametrize("name", CASES)
def test_three_classes(name):
    X, kernel = CASES[name]
    y = np.arange(24) % 3
    K = kernel(X, X)
    expected = svmqp.SVC(kernel="precomputed").fit(K, y).decision_function(K)
    assert_allclose(svmqp.SVC(kernel=kernel).fit(X, y).decision_function(X), expected, atol=1e-7)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda A, B: np.exp(-((A[:, None] - B) ** 2).sum(axis=2) / 1e4),
        1e-4 * (svmqp.Linear() + (lambda A, B: A @ B.T)),
    ],
)
def test_arithmetic_on_pixels_does_not_wrap_around(kernel):
    pixels = (100 + 30 * FEATURES).astype(np.uint8)
    expected = svmqp.solve(HINGE, pixels / 1, Y, kernel).decision_function(pixels / 1)
    assert_allclose(svmqp.solve(HINGE, pixels, Y, kernel).decision_function(pixels), expected)


def test_the_gradient_in_integer_rows_is_that_in_floats():
    pixels = (100 + 30 * FEATURES).astype(np.uint8)
    kernel = svmqp.RBF(1e-3) + on_series
    actual, expected = (
        svmqp.sensitivity(HINGE, X, Y, 1e-3 * kernel).gradient(X[:3], np.ones(3))
        for X in (pixels, pixels / 1)
    )
    assert_allclose(actual.X, expected.X, atol=1e-9)
    assert_allclose(actual.X_new, expected.X_new, atol=1e-9)


def test_a_stream_of_integers_takes_floats_later():
    X = np.round(FEATURES * 3)
    X[12:] += 0.5
    stream = svmqp.IncrementalSVC(kernel=on_series).fit(X[:12].astype(int), Y[:12])
    stream.partial_fit(X[12:], Y[12:])
    batch = svmqp.SVC(kernel="linear").fit(X, Y)
    assert_allclose(stream.decision_function(X), batch.decision_function(X), atol=1e-7)


def test_nan_is_refused_where_a_built_in_kernel_would_meet_it():
    with pytest.raises(svmqp.InputError, match="X has nan in row"):
        svmqp.solve(HINGE, PADDED, Y, svmqp.RBF() + on_series)
    with pytest.raises(svmqp.InputError, match="even if those hold NaN"):
        svmqp.solve(HINGE, PADDED, Y, lambda A, B: A @ B.T)
