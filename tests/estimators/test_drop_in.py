"""What scikit-learn's programs take for granted: its other estimators, and imperfect kernels."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import svm
from sklearn.datasets import load_diabetes, load_iris, make_blobs, make_moons
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import scale

import svmqp
from benchmarks.dropin.causes import CAUSES, INTERNALS
from svmqp.cli import main

X, Y = load_iris(return_X_y=True)
X = scale(X)
MOONS, SIDES = make_moons(200, noise=0.25, random_state=0)
GRAM = rbf_kernel(MOONS, gamma=1)


def test_every_departure_that_excuses_a_failure_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "scikit-learn.md").read_text("utf-8")
    subjects = set(re.findall(r"(?m)^\| (.*?) \|", page))
    assert {cause for cause, *_ in CAUSES} - subjects == {INTERNALS}


def test_the_sigmoid_kernel_on_every_route(tmp_path, capsys):
    model = svmqp.SVC(kernel="sigmoid").fit(X, Y)
    svmqp.save(model, tmp_path / "model")
    stream = svmqp.IncrementalSVC(kernel="sigmoid").fit(X[:120], Y[:120])
    for own in (
        model,
        svmqp.load(tmp_path / "model"),
        stream.partial_fit(X[120:], Y[120:]),
        svmqp.search(svmqp.SVC(kernel="sigmoid"), X, Y, C=[1], cv=2).best_estimator_,
    ):
        assert own.score(X, Y) == svm.SVC(kernel="sigmoid").fit(X, Y).score(X, Y) == 133 / 150
        assert own.kkt_.verdict == "stationary"
        assert "optimal" not in repr(own.kkt_)
    assert main(["fit", "iris", "--scale", "--kernel", "sigmoid"]) == 0
    assert re.search("stationary in 3 of 3.*88.67%", capsys.readouterr().out, re.DOTALL)
    with pytest.raises(svmqp.IndefiniteKernelError):
        svmqp.solve(svmqp.SoftMargin(), X, Y > 1, svmqp.Sigmoid())


@pytest.mark.parametrize(
    ("seed", "n", "gamma", "coef0", "C"),
    [(seed, 40 + 10 * seed, 10.0 ** (seed % 3 - 1), -1, 5.0 ** (seed % 5)) for seed in range(15)],
)
def test_a_sigmoid_fit_is_stationary_by_the_textbook(seed, n, gamma, coef0, C):
    X, y = make_blobs(n, centers=2, cluster_std=4, random_state=seed)
    model = svmqp.SVC(kernel="sigmoid", gamma=gamma, coef0=coef0, C=C).fit(X, y)
    coef, y = np.zeros(n), 2 * y - 1
    coef[model.support_] = model.dual_coef_[0]
    margin = y * (np.tanh(gamma * X @ X.T + coef0) @ coef + model.intercept_)
    assert (margin[y * coef < C] >= 1 - 1e-7).all()
    assert (margin[y * coef > 0] <= 1 + 1e-7).all()
    assert abs(coef.sum()) < 1e-9 * C


def test_a_saturated_sigmoid_ends_where_a_ridge_would_crawl():
    X, y = make_blobs(100, centers=10, random_state=0)
    model = svmqp.SVC(kernel="sigmoid", gamma=1, probability=True, random_state=0)
    assert model.fit(X[:80], y[:80]).kkt_.verdict == "stationary"


def test_least_squares_with_a_sigmoid_is_its_linear_system():
    K, ones = np.tanh(X @ X.T / 4), np.ones((150, 1))
    system = np.block([[K + np.eye(150), ones], [ones.T, 0]])
    *coef, b = np.linalg.solve(system, np.append(Y, 0))
    model = svmqp.LSSVR(kernel="sigmoid").fit(X, Y)
    assert_allclose(model.predict(X), K @ coef + b, atol=1e-8)
    assert model.kkt_.verdict == "stationary"


def in_float32(A, B):
    A, B = A.astype(np.float32), B.astype(np.float32)
    return np.exp(2 * A @ B.T - (A * A).sum(axis=1)[:, None] - (B * B).sum(axis=1)).astype(float)


@pytest.mark.parametrize(
    ("kernel", "data", "C", "verdict", "atol"),
    [
        (in_float32, MOONS, 1, "optimal", 1e-4),
        (lambda A, B: in_float32(A, B) / 3, MOONS, 3, "optimal", 1e-4),
        ("precomputed", in_float32(MOONS, MOONS) / 3, 3, "optimal", 1e-4),
        ("precomputed", GRAM.round(6), 1, "optimal", 1e-4),
        ("precomputed", np.char.mod("%g", 40 * GRAM).astype(float), 1 / 40, "optimal", 1e-4),
        ("precomputed", GRAM.round(3), 1, "stationary", 0.05),
    ],
)
def test_kernels_that_lost_digits(kernel, data, C, verdict, atol):
    model = svmqp.SVC(kernel=kernel, C=C).fit(data, SIDES)
    exact = svm.SVC(gamma=1, tol=1e-9).fit(MOONS, SIDES)
    assert_allclose(model.decision_function(data), exact.decision_function(MOONS), atol=atol)
    assert model.kkt_.verdict == verdict


def test_a_float32_kernel_on_more_rows_than_are_verified():
    X, y = make_moons(4100, noise=0.1, random_state=0)
    model, exact = svmqp.SVC(kernel=in_float32).fit(X, y), svmqp.SVC(gamma=1).fit(X, y)
    assert_allclose(model.decision_function(MOONS), exact.decision_function(MOONS), atol=1e-3)


@pytest.mark.parametrize(("decimals", "depth"), [(16, 1e-7), (6, 1e-3), (3, 0.5)])
def test_a_users_matrix_that_rounding_does_not_explain(decimals, depth):
    flat = np.linalg.eigh(GRAM)[1][:, :1]
    K = (GRAM - depth * flat @ flat.T).round(decimals)
    with pytest.raises(svmqp.IndefiniteKernelError) as caught:
        svmqp.SVC(kernel="precomputed").fit(K, SIDES)
    assert caught.value.eigenvalue == pytest.approx(-depth, rel=0.01)
    with pytest.raises(svmqp.IndefiniteKernelError):
        svmqp.SVC(kernel=lambda A, B: np.tanh(A @ B.T)).fit(MOONS, SIDES)


@pytest.mark.parametrize("layout", [np.array, sparse.csr_matrix])
@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared_epsilon_insensitive"])
@pytest.mark.parametrize(
    "options", [{}, {"epsilon": 0.3, "intercept_scaling": 3}, {"C": 0.2, "fit_intercept": False}]
)
def test_linear_svr_is_liblinears(options, loss, layout, tmp_path):
    X, y = load_diabetes(return_X_y=True)
    X, y, weight = layout(scale(X[:60, :4])), y[:60] / 100, np.linspace(0.5, 2, 60)
    theirs = svm.LinearSVR(loss=loss, dual=True, tol=1e-11, max_iter=10**7, **options)
    theirs.fit(X, y, weight)
    svmqp.save(svmqp.LinearSVR(loss=loss, **options).fit(X, y, weight), tmp_path / "model")
    model = svmqp.load(tmp_path / "model")
    assert_allclose(model.coef_, theirs.coef_, atol=1e-7, strict=True)
    assert_allclose(model.intercept_, theirs.intercept_, atol=1e-7)
    assert_allclose(model.predict(X), theirs.predict(X), atol=1e-7, strict=True)
    assert all(svmqp.audit(own, X, y, sample_weight=weight).ok for own in (model, theirs))
    assert not svmqp.audit(theirs, X, y).ok
    model.coef_ = 0 * model.coef_
    assert (model.predict(X) == model.intercept_).all()


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("y", [Y, Y == 1])
def test_the_model_is_empty_up_to_l1_min_c(y, fit_intercept):
    C = svmqp.l1_min_c(X, y, fit_intercept=fit_intercept)
    at, above = (
        svmqp.LinearSVC("l1", C=own, fit_intercept=fit_intercept).fit(X, y)
        for own in (C, 1.001 * C)
    )
    assert not np.append(at.coef_, at.intercept_).any()
    assert np.count_nonzero(np.append(above.coef_, above.intercept_)) == 1


def test_svr_with_an_infinite_c():
    model = svmqp.SVR(kernel="linear", C=np.inf, epsilon=0.5).fit([[0], [1], [2]], [0, 2, 4])
    assert_allclose([*model.coef_[0], *model.intercept_], [1.5, 0.5])
    with pytest.raises(svmqp.NoSolutionError, match=r"rows \[0 1 2\]. Use a finite C"):
        model.fit([[0], [1], [2]], [0, 5, 0])


def test_numbers_as_text():
    text = [list(map(repr, row)) for row in X.tolist()]
    assert (
        svmqp.SVC().fit(text, Y).predict(np.array(text)) == svm.SVC().fit(X, Y).predict(X)
    ).all()
    with pytest.raises(svmqp.InputError, match=r"could not convert string to float.*'tall'"):
        svmqp.SVC().fit([["1"], ["tall"]], [0, 1])


def test_libsvms_stationary_point_is_not_held_to_another():
    theirs = svm.SVC(kernel="sigmoid", gamma=2, tol=1e-9).fit(MOONS, SIDES)
    report = svmqp.audit(theirs, MOONS, SIDES, tol=1e-4)
    assert (report.verdict, report.optimum, len(report.wrongly_in)) == ("stationary", None, 0)
