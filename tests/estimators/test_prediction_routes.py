"""What holds for a solution holds for estimators, streams, searches and loaded files."""

import pickle
import tracemalloc
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.metrics.pairwise import rbf_kernel

import svmqp
from svmqp.driver.functions import FittedFunction

A, SIGNS = np.array([[0.0], [1], [3], [4]]), np.array([-1, -1, 1, 1])
RANDOM = np.random.default_rng(0)
Y = np.arange(45) % 3
X, NEW = RANDOM.normal(size=(45, 3)) + 2 * np.eye(3)[Y], RANDOM.normal(size=(30, 3))


@pytest.fixture
def loaded(tmp_path):
    def again(model, **own):
        svmqp.save(model, tmp_path / "model")
        return svmqp.load(tmp_path / "model", **own)

    return again


@dataclass(frozen=True)
class Stray(svmqp.Classification):
    C: float = 10.0

    def primal(self, f, data):
        g = f.values + cp.Variable(name="shift")
        loss = data.weight @ cp.pos(1 - cp.multiply(data.y, g))
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * loss))


def test_a_refusal_holds_on_every_route(loaded):
    solution = svmqp.solve(Stray(), A, SIGNS)
    stream = svmqp.IncrementalClassifier(Stray()).partial_fit(A, SIGNS)
    calls = [
        lambda: svmqp.Classifier(Stray()).fit(A, SIGNS),
        lambda: svmqp.IncrementalClassifier(Stray()).fit(A, SIGNS),
        lambda: svmqp.search(Stray(), A, SIGNS, C=[1, 10], cv=2),
        lambda: svmqp.leave_one_out(Stray(), A, SIGNS),
        lambda: svmqp.path(Stray(), A, SIGNS, C=[10])[0].decision_function(A),
        lambda: svmqp.plot.boundary(solution, A, SIGNS),
    ]
    for model in solution, stream:
        for own in model, loaded(model), pickle.loads(pickle.dumps(model)):
            calls += [lambda own=own: own.predict(A), lambda own=own: own.decision_function(A)]
    for call in calls:
        with pytest.raises(svmqp.InputError, match=r"cannot predict.*shift"):
            call()


@pytest.mark.parametrize("names", [["a", "b"], [0, 1]])
def test_columns_in_another_order_are_refused(loaded, names):
    frame = pd.DataFrame(np.column_stack([A, [5] * 4]), columns=names)
    estimator, stream = svmqp.SVC().fit(frame, SIGNS), svmqp.IncrementalSVC().fit(frame, SIGNS)
    for model in (
        svmqp.solve(svmqp.SoftMargin(), frame, SIGNS),
        svmqp.path(svmqp.SoftMargin(), frame, SIGNS, C=[1])[0],
        svmqp.leave_one_out(svmqp.SoftMargin(), frame, SIGNS).solution,
        *(estimator, estimator.solutions_[0], stream),
    ):
        for own in model, loaded(model):
            assert_array_equal(own.predict(frame), SIGNS)
            with pytest.raises(ValueError, match="order"):
                own.predict(frame[names[::-1]])
    with pytest.raises(ValueError, match="order"):
        stream.partial_fit(frame[names[::-1]], SIGNS)


def equal_entries(first, second):
    return (first[:, None] == second).sum(axis=2)


def test_integers_that_float64_would_round_reach_a_kernel_whole(loaded):
    labels = np.array([0, 1, 0, 1])
    big, hinge = 2**53 + labels[:, None], svmqp.SoftMargin(10)
    stream = svmqp.IncrementalSVC(kernel=equal_entries, C=10).partial_fit([[7]], [0])
    for model in (
        svmqp.solve(hinge, big, labels, equal_entries),
        svmqp.solve(hinge, big.tolist(), labels, svmqp.RBF(1.0) + equal_entries),
        svmqp.path(hinge, big, labels, equal_entries, C=[10])[0],
        svmqp.SVC(kernel=equal_entries).fit(big, labels),
        svmqp.search(hinge, big, labels, kernel=equal_entries, C=[10], cv=2).best_estimator_,
        stream.partial_fit(big, labels),
    ):
        assert_array_equal(model.predict(big), labels)
        assert_array_equal(loaded(model, kernel=equal_entries).predict(big), labels)
    assert svmqp.leave_one_out(hinge, big, labels, equal_entries).error == 0
    with pytest.raises(svmqp.InputError, match=str(2**53 + 1)):
        svmqp.solve(hinge, pd.DataFrame({"id": big[:, 0], "x": 0.5}), labels, equal_entries)
    with pytest.raises(svmqp.InputError, match="one type"):
        stream.partial_fit([[0.5]], [0])


def test_small_integers_cannot_overflow_in_a_kernel():
    pixels = (60 * A).astype(np.uint8)
    model = svmqp.SVC(kernel=lambda a, b: a @ b.T).fit(pixels, SIGNS)
    assert_allclose(model.decision_function(pixels), [-2, -1, 1, 2], atol=1e-9)


@dataclass(frozen=True)
class Lifted(svmqp.SoftMargin):
    def evaluate(self, new):
        return new.g + new.extras["lift"] * new.variables["f.norm2"]


def test_an_own_rule_gets_each_pairs_variables_and_the_extras(loaded):
    options = {"kernel": svmqp.RBF(0.3), "decision_function_shape": "ovo"}
    plain = svmqp.Classifier(svmqp.SoftMargin(), **options).fit(X, Y)
    expected = plain.decision_function(NEW) - NEW[:, :1] * [s.norm2 for s in plain.solutions_]
    for kind in svmqp.Classifier, svmqp.IncrementalClassifier:
        model = kind(Lifted(), **options).fit(X, Y, extras={"lift": np.zeros(45)})
        for own in model, loaded(model, formulation=Lifted):
            assert_allclose(own.decision_function(NEW, {"lift": NEW[:, 0]}), expected, atol=1e-7)
            with pytest.raises(svmqp.InputError, match="'lift'"):
                own.predict(NEW)
    with pytest.raises(svmqp.InputError, match="Lifted to predict"):
        loaded(model)
    with pytest.raises(svmqp.InputError, match=r"C=1\.0, and not with 2"):
        loaded(model, formulation=Lifted(2))


def test_another_kernel_than_the_fits_is_refused(loaded):
    model = svmqp.SVC(kernel=rbf_kernel).fit(X, Y)
    with pytest.raises(svmqp.InputError, match="function that the model was fitted with"):
        loaded(model, kernel=lambda a, b: rbf_kernel(a, b, gamma=0.4))
    with pytest.raises(svmqp.InputError, match="kernel__gamma"):
        svmqp.SVC(kernel=svmqp.RBF(), gamma=5).fit(X, Y)


class Largest(svmqp.MultiClassification):
    pass


class Ranks(svmqp.Ordinal):
    pass


def with_known_outputs(estimator, outputs):
    """Its solver returns the function with coef = `outputs(y)`, on the rows and on NEW[:2]."""

    def solve(formulation, points, y, kernel, sample_weight, extras, **options):
        inputs = svmqp.problems.arguments.inputs.prepare(
            formulation, points, y, kernel, sample_weight
        )
        coef, n = outputs(inputs.data.y), len(points)
        coef, rows = np.vstack([coef, coef[:2] * 0 + 0.5]), np.append(np.arange(n), [-1, -1])
        b = np.zeros(coef.shape[1])
        f = FittedFunction.of(kernel, np.vstack([points, NEW[:2]]), coef, b, rows=rows, n_rows=n)
        solution = svmqp.solve(svmqp.SoftMargin(), points, np.arange(n) % 2, kernel)
        solution = replace(solution, margin=np.nan)
        return solution.with_predictor(formulation=formulation, f=f, classes=inputs.classes)

    estimator._solver = lambda part: solve
    return estimator


def test_problems_with_several_outputs(loaded):
    kernel, K = svmqp.RBF(0.5), rbf_kernel(NEW, X, gamma=0.5)
    others = rbf_kernel(NEW, NEW[:2], gamma=0.5).sum(axis=1, keepdims=True) / 2
    labels = np.array(["low", "mid", "high"])

    joint = with_known_outputs(svmqp.Classifier(Largest(), kernel), lambda y: np.eye(3)[y])
    g = K @ np.eye(3)[Y] + others
    for model in joint.fit(X, Y), loaded(joint):
        assert_allclose(model.decision_function(NEW), g, atol=1e-12)
        assert_array_equal(model.predict(NEW), g.argmax(axis=1))
        assert_array_equal(model.dual_coef_, np.eye(3).repeat(15, axis=1))

    steps = np.array([[-1.0, -1], [1, -1], [1, 1]])
    ordinal = with_known_outputs(svmqp.Classifier(Ranks(), kernel), lambda y: steps[y])
    ordinal.fit(X, pd.Series(pd.Categorical(labels[Y], labels, ordered=True)))
    for model in ordinal, loaded(ordinal):
        assert_array_equal(model.predict(NEW), labels[(K @ steps[Y] + others > 0).sum(axis=1)])

    several = with_known_outputs(svmqp.Regressor(svmqp.Regression(), kernel), np.asarray)
    assert_allclose(several.fit(X, X[:, :2]).predict(NEW), K @ X[:, :2] + others, atol=1e-12)


def test_points_that_are_not_rows_are_pooled_too():
    class Summed(svmqp.Classification):
        def evaluate(self, new):
            return new.g.sum(axis=1)

    model = svmqp.Classifier(Summed(), svmqp.RBF(0.5), decision_function_shape="ovo")
    with_known_outputs(model, lambda y: np.column_stack([y, 0 * y])).fit(X, Y)
    K = rbf_kernel(NEW, np.vstack([X, NEW[:2]]), gamma=0.5)
    signs = [np.append(1.0 * (a == Y) - (b == Y), [-1, -1]) for a, b in [(0, 1), (0, 2), (1, 2)]]
    assert_allclose(model.decision_function(NEW), K @ np.transpose(signs), atol=1e-12)
    assert len(model.vectors_.pool) == 45 + 2


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_each_support_vector_is_held_once(tmp_path, kernel, form):
    wide = np.random.default_rng(1).normal(size=(120, 2000)) + 9
    given = form(wide.copy())
    model = svmqp.SVC(kernel=kernel).fit(given, np.arange(120) % 6)
    expected, unique = model.decision_function(wide), [s.unique for s in model.solutions_]
    svmqp.save(model, tmp_path / "model")
    once = len(pickle.dumps(given))  # A copy in each pair would be five times that.
    per_pair = 15_000 + 2 * wide[0].nbytes * (kernel == "linear")  # Its rows' figures; w; a centre.
    for size in (tmp_path / "model").stat().st_size, len(pickle.dumps(model)):
        assert size < once + 15 * per_pair
    model.fit(given, np.arange(120) % 6)
    given *= 0
    assert_array_equal(model.decision_function(wide), expected)
    assert [s.unique for s in model.solutions_] == unique == [True] * 15


@pytest.fixture(scope="module")
def many_classes():
    points = np.random.default_rng(2).normal(size=(60, 4))
    return points, np.arange(60) % 20


@pytest.mark.parametrize("scheme", ["ovo", "dag"])
def test_memory_does_not_grow_with_the_rows_predicted(many_classes, scheme):
    model = svmqp.SVC(multiclass=scheme, probability=True).fit(*many_classes)
    new = np.random.default_rng(3).normal(size=(40_000, 4)).astype(np.float32)
    for method in model.predict, model.decision_function, model.predict_proba:
        last = method(new[-5:])
        with svmqp.configure(threads=2):
            tracemalloc.start()
            found = method(new)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak - found.nbytes < 6e6  # All pairs' values would take 61 MB.
        assert_allclose(found[-5:], last, atol=1e-12)


def test_many_classes_agree_with_scikit_learn(many_classes):
    new = np.random.default_rng(3).normal(size=(2000, 4))
    ours = svmqp.SVC(C=50).fit(*many_classes)
    theirs = svm.SVC(C=50, tol=1e-12, break_ties=True).fit(*many_classes)
    assert_array_equal(ours.predict(new), ours.decision_function(new).argmax(axis=1))
    for model in ours, theirs:
        model.set_params(decision_function_shape="ovo", break_ties=False)
    assert_allclose(ours.decision_function(new), theirs.decision_function(new), atol=1e-4)


def test_a_change_to_a_linear_svcs_weights_changes_its_predictions():
    model = svmqp.LinearSVC().fit(X, Y)
    model.coef_[:, 0], model.intercept_ = 0, 0.0
    assert_allclose(model.decision_function(NEW), NEW @ model.coef_.T)
    assert model.solutions_[0].w[0]
