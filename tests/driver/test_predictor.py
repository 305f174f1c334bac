"""Models built from plain arrays, held to the formulas written out in NumPy."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

import svmqp
from svmqp.driver.functions import FittedFunction
from svmqp.driver.predictor import Predictor
from svmqp.problems.arguments.inputs import prepare

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(12, 3))
NEW = RANDOM.normal(size=(700, 3))
Z = RANDOM.normal(size=(4, 3))
SIDE = RANDOM.normal(size=(12, 2))
NEW_SIDE = RANDOM.normal(size=(700, 2))
COEF = RANDOM.normal(size=(12, 3)) * (np.arange(12) % 3 > 0)[:, None]
B = np.array([0.1, -0.2, 0.3])
BETA = np.array([1.0, 2, 3])
ROWS = np.arange(12)
K = rbf_kernel(NEW, X, gamma=0.5)
RBF = svmqp.RBF(0.5)


def function(coef=COEF[:, 0], b=B[0], kernel=RBF, points=X, **more):
    return FittedFunction.of(kernel, points, coef, b, **{"rows": ROWS, "n_rows": 12} | more)


@dataclass(frozen=True)
class Rule(svmqp.Regression):
    rule: object

    def evaluate(self, new):
        return self.rule(new)


class Largest(svmqp.MultiClassification):
    pass


class Ranks(svmqp.Ordinal):
    pass


def with_rule(rule):
    side = function(COEF[:, 1], B[1], svmqp.Laplacian(2.0), SIDE, on="side")
    return Predictor(Rule(rule), function(), {"h": side}, {"beta": BETA})


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, np.asfortranarray, pd.DataFrame])
@pytest.mark.parametrize("outputs", [0, slice(1), slice(None)])
def test_each_kind_of_kernel_with_any_number_of_outputs(outputs, form):
    coef = COEF[:, outputs]
    b = B[outputs]
    for f, new, expected in [
        (function(coef, b), NEW, K @ coef),
        (function(coef, b, svmqp.Linear(), w=X.T @ coef), NEW, NEW @ X.T @ coef),
        (function(coef, b, svmqp.Precomputed(), rbf_kernel(X, gamma=0.5)), K, K @ coef),
        (function(0 * coef, b), NEW, K @ (0 * coef)),
    ]:
        with svmqp.configure(memory_limit=4000):  # Many blocks.
            predicted = Predictor(svmqp.Regression(), f).predict(form(new))
        assert_allclose(predicted, expected + b, atol=1e-12, strict=True)
    assert_array_equal(function(coef, b).coef, coef)


def test_points_that_are_not_rows_and_rows_of_weight_zero():
    coef = np.append(COEF[:, 0], [1, 0, 2, 3])
    rows = np.append(2 * ROWS, [-1] * 4)
    f = function(coef, points=np.vstack([X, Z]), rows=rows, n_rows=24)
    expected = K @ coef[:12] + rbf_kernel(NEW, Z, gamma=0.5) @ coef[12:] + B[0]
    assert_allclose(f.decision_function(NEW), expected, atol=1e-12)
    assert_array_equal(f.coef, np.column_stack([coef[:12], np.zeros(12)]).ravel())


def test_classes_and_ranks():
    labels = np.array(list("abcd"))
    g = K @ COEF + B
    largest = Predictor(Largest(), function(COEF, B), classes=labels[:3])
    assert_array_equal(largest.predict(NEW), labels[g.argmax(axis=1)])
    ranks = Predictor(Ranks(), function(COEF, B), classes=labels)
    assert_array_equal(ranks.predict(NEW), labels[(g > 0).sum(axis=1)])
    with pytest.raises(svmqp.InputError, match=r"\(700, 3\) on 700 rows.*needs \(700, 4\)"):
        replace(largest, classes=labels).predict(NEW)


def test_an_own_rule_reads_variables_functions_and_extras():
    model = with_rule(
        lambda new: new.g + new.X @ new.variables["beta"] + new.functions["h"] * new.extras["s"]
    )
    h = laplacian_kernel(NEW_SIDE, SIDE, gamma=2) @ COEF[:, 1] + B[1]
    extras = {"side": NEW_SIDE, "s": NEW[:, 0]}
    with svmqp.configure(memory_limit=4000):
        predicted = model.predict(NEW, extras)
    assert_allclose(predicted, K @ COEF[:, 0] + B[0] + NEW @ BETA + h * NEW[:, 0], atol=1e-12)
    assert_allclose(model.functions["h"].decision_function(NEW, extras), h, atol=1e-12)
    assert_allclose(model.functions["h"].decision_function(NEW_SIDE), h, atol=1e-12)
    known = model.evaluate(X, {"s": np.full(12, 2.0)}, np.ones(12), {"h": ROWS}.__getitem__)
    assert_allclose(known, 1 + X @ BETA + 2 * ROWS)


def test_a_function_that_is_not_read_needs_no_extra():
    assert_allclose(with_rule(lambda new: 2 * new.g).predict(NEW), 2 * (K @ COEF[:, 0] + B[0]))


@pytest.mark.parametrize(
    ("rule", "extras", "message"),
    [
        (lambda new: new.functions["h"], None, r"extras\['side'\]"),
        (lambda new: new.functions["h"], {"side": NEW}, r"extras\['side'\] has 3 columns; give 2"),
        (lambda new: new.functions["h"], {"side": SIDE}, "700 rows"),
        (lambda new: new.functions["k"], None, r"no function 'k'.*\['h'\]"),
        (lambda new: new.variables["gamma"], None, "no variable 'gamma'"),
        (lambda new: new.extras["group"], None, "'group'"),
        (lambda new: new.g[1:], None, r"Rule.evaluate gave g the shape \(699,\)"),
        (lambda new: new.g + new.X[:, :1], None, r"shape \(700, 700\)"),
        (lambda new: new.g * np.nan, None, "NaN"),
    ],
)
def test_what_is_missing_or_misshapen_is_named(rule, extras, message):
    with pytest.raises(svmqp.InputError, match=message):
        with_rule(rule).predict(NEW, extras)


def test_as_many_outputs_as_rows_is_no_broadcast():
    model = with_rule(lambda new: new.g[:, None] + [-1, 0, 1])
    assert_allclose(model.predict(NEW[:3]), (K[:3] @ COEF[:, :1]) + B[0] + [-1, 0, 1])


def test_labels_and_targets_of_each_task():
    labels = np.array(["low", "high", "mid"] * 4)
    inputs = prepare(Largest(), X, labels)
    assert (inputs.data.k, inputs.data.y[:3].tolist()) == (3, [1, 0, 2])
    ordered = pd.Series(pd.Categorical(labels, ["none", "low", "mid", "high"], ordered=True))
    inputs = prepare(Ranks(), X, ordered)
    assert inputs.classes.tolist() == ["low", "mid", "high"]
    assert inputs.data.y[:3].tolist() == [0, 2, 1]
    assert_array_equal(prepare(svmqp.Regression(), X, COEF, sample_weight=ROWS).data.y, COEF[1:])
