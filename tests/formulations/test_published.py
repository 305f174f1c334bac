"""Results that have been published, or that other software reports, for fixed inputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer, load_digits, make_blobs
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import svmqp


def test_hard_margin_on_blobs():
    X, y = make_blobs(80, centers=2, cluster_std=0.8, random_state=42)
    model = svmqp.SVC(kernel="linear", C=np.inf).fit(X, y)
    assert_allclose(model.coef_, [[0.2005289, -0.1765487]], rtol=0, atol=5e-8)
    assert_allclose(model.intercept_, [0.7843388], rtol=0, atol=5e-8)
    assert sorted(model.support_) == [16, 23, 76]


def test_support_of_a_noisy_sine():
    x = np.linspace(0, 10, 120)
    y = np.sin(x) + 0.25 * np.random.default_rng(42).normal(size=120)
    model = svmqp.SVR(gamma=0.5, C=10, epsilon=0.15).fit(x[:, None], y)
    assert len(model.support_) == 63


@pytest.mark.parametrize(
    ("load", "model", "right", "total"),
    [
        (load_breast_cancer, svmqp.SVC(kernel="linear"), 141, 143),
        (load_digits, svmqp.SVC(gamma=0.001, C=10), 444, 450),
    ],
    ids=["breast cancer", "digits"],
)
def test_held_out_accuracy(load, model, right, total):
    X, y = load(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.25, random_state=42, stratify=y)
    predicted = make_pipeline(StandardScaler(), model).fit(X, y).predict(X_test)
    assert ((predicted == y_test).sum(), len(y_test)) == (right, total)
    assert model.kkt_.ok


def test_dag_path():
    centres = [[-3, -2], [-1, 2], [2, 2], [4, -1]]
    X, y = make_blobs(160, centers=centres, cluster_std=0.8, random_state=7)
    model = svmqp.SVC(kernel="linear", C=10, multiclass="dag").fit(X, y)
    assert model.decision_path([[0.5, 1.5]]).tolist() == [[[0, 3, 3], [1, 3, 1], [1, 2, 1]]]
    assert model.predict([[0.5, 1.5]]).tolist() == [1]


def test_heart_scale(libsvm_data):
    X, y = libsvm_data("heart_scale")
    model = svmqp.SVC(gamma=1 / 13).fit(X, y)
    assert model.solutions_[0].primal_objective == pytest.approx(100.87729156, abs=5e-9)
    assert model.intercept_[0] == pytest.approx(-0.42450771, abs=5e-9)
    assert len(model.support_) == 132
    assert (np.abs(model.dual_coef_) == 1).sum() == 107
    assert (model.predict(X) == y).sum() == 234


@pytest.mark.parametrize(
    ("name", "gamma", "C", "right", "total"),
    [("svmguide1", 2, 2, 3875, 4000), ("svmguide3", 0.125, 128, 36, 41)],
)
def test_libsvm_guide(libsvm_data, name, gamma, C, right, total):
    X, y = libsvm_data(f"{name}.svm.xz")
    X_test, y_test = libsvm_data(f"{name}.t.svm.xz", X.shape[1])
    model = make_pipeline(MinMaxScaler((-1, 1)), svmqp.SVC(gamma=gamma, C=C)).fit(X, y)
    assert ((model.predict(X_test) == y_test).sum(), len(y_test)) == (right, total)


@pytest.mark.parametrize(
    ("parameters", "training", "population"),
    [
        ({"kernel": "linear", "C": 1e4}, 0.270, 0.288),
        ({"kernel": "linear", "C": 0.01}, 0.260, 0.300),
        ({"gamma": 1, "C": 1}, 0.160, 0.218),
    ],
)
def test_esl_mixture(data_file, parameters, training, population):
    data = np.load(data_file("esl_mixture.npz"))
    model = svmqp.SVC(**parameters).fit(data["x"], data["y"])
    other_class = np.where(model.predict(data["xnew"]) == 1, 1 - data["prob"], data["prob"])
    assert 1 - model.score(data["x"], data["y"]) == pytest.approx(training)
    assert data["marginal"] @ other_class == pytest.approx(population, abs=5e-4)
