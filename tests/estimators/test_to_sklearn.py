"""Models that leave for scikit-learn and ONNX, and the size of a linear model's pickle."""

import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import rbf_kernel

import svmqp

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(400, 3)) * (RNG.random((400, 3)) < 0.8)
X = POINTS[:48]
T = X[:, 0] + 0.5 * RNG.normal(size=48)
TWO = np.where(T > 0, "up", "down")
FOUR = RNG.permutation(48) % 4 * 10
WEIGHT = RNG.uniform(0.5, 2, 48) * (np.arange(48) != 3)


def assert_same(model, rows, kind):
    pickled = pickle.dumps(model.to_sklearn())
    assert b"svmqp" not in pickled
    exported = pickle.loads(pickled)
    assert (type(exported).__name__, type(exported).__module__[:8]) == (kind, "sklearn.")
    if hasattr(model, "decision_function"):
        assert_array_equal(exported.predict(rows), model.predict(rows))
    for method in "decision_function", "score_samples":
        if hasattr(model, method):
            ours = getattr(model, method)(rows)
            assert_allclose(getattr(exported, method)(rows), ours, atol=1e-9)
    if not hasattr(model, "decision_function"):
        assert_allclose(exported.predict(rows), model.predict(rows), atol=1e-9)
    return exported


@pytest.mark.parametrize("as_given", [np.asarray, sparse.csr_matrix], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("model", "y", "kind"),
    [
        (svmqp.SVC(class_weight="balanced"), TWO, "SVC"),
        (svmqp.SVC(kernel="linear"), FOUR, "SVC"),
        (svmqp.SVC(kernel="sigmoid", gamma=0.1, coef0=-1), TWO, "SVC"),
        (svmqp.SVC(kernel="laplacian", loss="squared_hinge"), FOUR, "SVC"),
        (svmqp.SVC(multiclass="ovr"), FOUR, "OneVsRestClassifier"),
        (svmqp.NuSVC(kernel=svmqp.RBF(2.0)), FOUR, "NuSVC"),
        (svmqp.LSSVC(kernel="poly", degree=2, coef0=1), FOUR, "SVC"),
        (svmqp.SVR(kernel=rbf_kernel), T, "SVR"),
        (svmqp.SVR(epsilon=9), T, "SVR"),
        (svmqp.NuSVR(kernel="poly"), T, "NuSVR"),
        (svmqp.LSSVR(), T, "SVR"),
        (svmqp.OneClassSVM(nu=0.2), None, "OneClassSVM"),
        (svmqp.IncrementalSVC(window=30), FOUR, "SVC"),
        (svmqp.LinearSVC(), FOUR, "LinearSVC"),
        (svmqp.LinearSVC(multi_class="crammer_singer", fit_intercept=False), TWO, "LinearSVC"),
        (svmqp.LinearSVR(), T, "LinearSVR"),
    ],
    ids=lambda value: type(value).__name__ if hasattr(value, "fit") else "",
)
def test_the_same_predictions_also_from_a_file(model, y, kind, as_given, tmp_path):
    model.fit(as_given(X), y, sample_weight=WEIGHT)
    assert_same(model, as_given(POINTS), kind)
    svmqp.save(model, tmp_path / "model")
    code = {"kernel": rbf_kernel} if getattr(model, "kernel", None) is rbf_kernel else {}
    assert_same(svmqp.load(tmp_path / "model", **code), POINTS, kind)


class Lasso(svmqp.Classification):
    def primal(self, f, data):
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(cp.norm1(f.w) + data.weight @ hinge))


class LassoRegression(svmqp.Regression):
    def primal(self, f, data):
        errors = cp.abs(data.y - f.values - f.b)
        return cp.Problem(cp.Minimize(cp.norm1(f.w) + data.weight @ errors))


class TwoTargets(svmqp.Regression):
    def primal(self, f, data):
        f = f.outputs(2)
        return cp.Problem(cp.Minimize(f.norm2 + cp.sum_squares(data.y - f.values - f.b)))


SEMI_SUPERVISED = svmqp.TransductiveMargin(POINTS[-9:])


@pytest.mark.parametrize(
    ("model", "y", "kind"),
    [
        (svmqp.Classifier(svmqp.SoftMargin(3), "rbf"), FOUR, "SVC"),
        (svmqp.Classifier(svmqp.NuMargin(0.7), "rbf"), TWO, "NuSVC"),
        (svmqp.Classifier(svmqp.CrammerSinger(), "rbf"), FOUR, "OneVsRestClassifier"),
        (svmqp.Classifier(svmqp.WestonWatkins(), "rbf"), TWO, "SVC"),
        (svmqp.Classifier(svmqp.WestonWatkins()), TWO, "LinearSVC"),
        (svmqp.Classifier(Lasso(), multiclass="ovr"), np.digitize(T, [-0.5, 0.5]), "LinearSVC"),
        (svmqp.Classifier(SEMI_SUPERVISED), TWO, "LinearSVC"),
        (svmqp.Regressor(svmqp.NuTube(), "rbf"), T, "NuSVR"),
        (svmqp.Regressor(LassoRegression()), T, "LinearSVR"),
        (svmqp.Detector(svmqp.OneClass(0.2), "rbf"), None, "OneClassSVM"),
    ],
    ids=lambda value: type(value.formulation).__name__ if hasattr(value, "fit") else "",
)
def test_any_formulation_that_predicts_as_scikit_learn_does(model, y, kind):
    exported = assert_same(model.fit(X, y), POINTS[48:], kind)  # Scores may tie at training rows.
    for name in {"C", "nu"} & set(vars(model.formulation)) & set(exported.get_params()):
        assert getattr(exported, name) == getattr(model.formulation, name)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (svmqp.Classifier(svmqp.OrdinalMargin()), FOUR, "its own `evaluate`"),
        (svmqp.Classifier(SEMI_SUPERVISED, "rbf"), TWO, "only with the linear kernel"),
        (svmqp.Classifier(Lasso()), FOUR, "no pairs"),
        (svmqp.Regressor(TwoTargets()), X[:, :2], "one output"),
        (svmqp.Detector(svmqp.SVDD()), None, "its own `decision`"),
    ],
    ids=lambda value: type(value.formulation).__name__ if hasattr(value, "fit") else "",
)
def test_any_other_formulation_is_told_why_not(model, y, message):
    with pytest.raises(svmqp.InputError, match=message):
        model.fit(X, y).to_sklearn()


def test_tied_votes_and_values_of_zero_go_the_same_way():
    model = svmqp.SVC(C=10).fit(X, FOUR)
    votes = np.sort(np.round(model.decision_function(POINTS)), axis=1)
    assert (votes[:, -1] == votes[:, -2]).any()
    assert_same(model, POINTS, "SVC")
    assert_same(svmqp.SVC(kernel="linear").fit([[-1], [1]], [0, 1]), [[0]], "SVC")

    model.set_params(decision_function_shape="ovo")
    with pytest.warns(UserWarning, match="tied vote"):
        exported = model.to_sklearn()
    assert_allclose(exported.decision_function(X), model.decision_function(X), atol=1e-9)


def shared_letters(A, B):
    return np.array([[len(set(a) & set(b)) for b in B] for a in A], float)


def test_matrices_objects_and_tables():
    model = svmqp.SVC(kernel="precomputed").fit(rbf_kernel(X), FOUR, sample_weight=WEIGHT)
    assert_same(model, rbf_kernel(POINTS, X), "SVC")
    words = ["ab", "abc", "bcd", "xy", "xyz", "az"]
    assert_same(svmqp.SVC(kernel=shared_letters).fit(words, [0, 0, 0, 1, 1, 1]), words, "SVC")
    table = pd.DataFrame(X, columns=list("abc"))
    exported = assert_same(svmqp.SVC(kernel="linear").fit(table, TWO), table, "SVC")
    assert exported.feature_names_in_.tolist() == list("abc")
    assert_allclose(exported.coef_, svm.SVC(kernel="linear", tol=1e-9).fit(X, TWO).coef_, atol=1e-5)


@pytest.mark.parametrize(("y", "multiclass"), [(TWO, "ovo"), (FOUR, "ovo"), (FOUR, "ovr")])
def test_the_same_probabilities(y, multiclass):
    model = svmqp.SVC(probability=True, multiclass=multiclass, random_state=0)
    model.fit(X + (np.unique(y, return_inverse=True)[1])[:, None], y)
    exported = model.to_sklearn(probability=True)
    assert_allclose(exported.predict_proba(POINTS), model.predict_proba(POINTS), atol=1e-9)
    assert not hasattr(model.to_sklearn(), "predict_proba")


@pytest.mark.parametrize(
    ("parameters", "options", "message"),
    [
        ({"multiclass": "dag"}, {}, "no multiclass"),
        ({"gamma": [1, 2, 3]}, {}, "no kernel like"),
        ({"kernel": svmqp.RBF(1.0) + svmqp.Linear()}, {}, "no kernel like"),
        ({}, {"probability": True}, "no probabilities"),
    ],
)
def test_what_scikit_learn_lacks_is_refused(parameters, options, message):
    with pytest.raises(NotFittedError):
        svmqp.SVC(**parameters).to_sklearn()
    with pytest.raises(svmqp.InputError, match=message):
        svmqp.SVC(**parameters).fit(X, FOUR).to_sklearn(**options)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_onnx():
    skl2onnx = pytest.importorskip("skl2onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    model = svmqp.SVC(C=10).fit(X, TWO)
    rows = POINTS.astype(np.float32)
    graph = skl2onnx.to_onnx(model.to_sklearn(), rows[:1], options={"zipmap": False})
    session = onnxruntime.InferenceSession(
        graph.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    labels, scores = session.run(None, {"X": rows})
    assert_array_equal(labels, model.predict(rows))
    assert_allclose(scores[:, 0], model.decision_function(rows), atol=1e-4)


def test_a_linear_model_is_small_and_loses_nothing():
    words = sparse.csr_matrix(sparse.random(90, 2**16, density=1e-3, random_state=0))
    y = np.arange(90) % 3
    model = svmqp.LinearSVC().fit(words, y)
    theirs = svm.LinearSVC().fit(words, y)
    first = model.solutions_[1]
    for step in "densify", "sparsify", "densify":
        pickled = pickle.dumps(getattr(model, step)())
        assert len(pickled) < 1.1 * len(pickle.dumps(getattr(theirs, step)()))
        copy = pickle.loads(pickled)
        assert_array_equal(copy.decision_function(words), model.decision_function(words))
        copy.coef_ *= 2
        assert copy.kkt_.per_row().equals(model.kkt_.per_row())
        assert_array_equal(copy.solutions_[1].w, first.w)
        assert_array_equal(copy.solutions_[1].predict(words), first.predict(words))
        assert_array_equal(pickle.loads(pickle.dumps(copy)).solutions_[1].w, first.w)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_a_kernel_function_is_not_called_without_support_vectors(layout):
    rows = layout(np.arange(6.0).reshape(3, 2))
    model = svmqp.SVR(kernel="laplacian", epsilon=5).fit(rows, [1.0, 2.0, 3.0])
    assert_allclose(model.to_sklearn().predict(rows), [2.0, 2.0, 2.0])
