"""A model does not predict by `f.values + f.b` where its terms say that this is not its rule."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_circles
from written import hinge, overlapping, written

import svmqp
from svmqp import Classification, MultiClassification, NoveltyDetection, Regression

X, Y = overlapping(60)
TARGETS = 3 * X[:, 0] + np.sin(X[:, 1])
CIRCLES, INNER = make_circles(60, noise=0.1, factor=0.4, random_state=0)
RBF = svmqp.RBF(1.0)


def adaptive(loss, size=3.0, **methods):
    """Yang, Yan and Hauptmann's: a source model, plus a correction."""
    return written(
        Classification, lambda f, g, d: [cp.sum(loss(size * d.X[:, 0] + g, d)) / 10], **methods
    )


LOSSES = {
    "hinge": hinge,
    "squares": lambda g, d: cp.square(d.y - g),
    "logistic": lambda g, d: cp.logistic(-cp.multiply(d.y, g)),
}


@pytest.mark.parametrize("size", [3.0, 0.05])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_known_part_of_a_classifier_needs_evaluate(loss, size):
    with pytest.raises(svmqp.DeclarationError, match="evaluate"):
        svmqp.solve(adaptive(loss, size), X, Y, RBF).predict(X)
    whole = adaptive(loss, size, evaluate=lambda _, new: new.g + size * new.X[:, 0])
    s = svmqp.solve(whole, X, Y, RBF)
    assert_allclose(s.decision_function(X), size * X[:, 0] + s.values + s.b, atol=1e-9)


@pytest.mark.parametrize(
    "route",
    [
        lambda mine: svmqp.Classifier(mine, kernel=RBF).fit(X, Y),
        lambda mine: svmqp.Classifier(mine, kernel=RBF).fit(X, X.argmax(axis=1)),
        lambda mine: svmqp.leave_one_out(mine, X, Y, RBF),
        lambda mine: svmqp.search(
            svmqp.Classifier(mine, kernel=RBF), X, Y, {"kernel__gamma": [1, 2]}
        ),
    ],
    ids=["estimator", "pairs", "leave-one-out", "search"],
)
def test_no_route_predicts_without_the_known_part(route):
    with pytest.raises(svmqp.InputError, match="evaluate"):
        route(adaptive(hinge))


def test_a_loaded_model_does_not_either(tmp_path):
    mine = adaptive(hinge)
    svmqp.save(svmqp.solve(mine, X, Y, RBF), tmp_path / "model.svmqp")
    with pytest.raises(svmqp.DeclarationError, match="evaluate"):
        svmqp.load(tmp_path / "model.svmqp", formulation=mine).predict(X)


def test_a_known_part_of_several_classes():
    class Adapted(MultiClassification):
        def primal(self, f, data):
            f = f.outputs(data.k)
            g = 5 * data.X + f.values
            margin = g[np.arange(data.n), data.y][:, None] - g
            loss = cp.max(1 - np.eye(data.k)[data.y] - margin, axis=1)
            return cp.Problem(cp.Minimize(f.norm2 / 2 + cp.sum(loss)))

    with pytest.raises(svmqp.DeclarationError, match="evaluate"):
        svmqp.solve(Adapted(), X, X.argmax(axis=1), RBF).predict(X)


@pytest.mark.parametrize(
    "loss",
    [cp.abs, cp.square, cp.huber, lambda r: cp.pos(cp.abs(r) - 0.1), lambda r: cp.abs(r) ** 3],
)
def test_a_known_part_of_a_regression_needs_evaluate(loss):
    def build(f, g, d):
        return [cp.sum(loss(d.y - 3 * d.X[:, 0] - g))]

    with pytest.raises(svmqp.DeclarationError, match=r"its target is.*evaluate"):
        svmqp.solve(written(Regression, build), X, TARGETS, RBF).predict(X)
    whole = written(Regression, build, evaluate=lambda _, new: new.g + 3 * new.X[:, 0])
    assert svmqp.Regressor(whole, kernel=RBF).fit(X, TARGETS).score(X, TARGETS) > 0.98


class BallWithNegatives(Classification):
    """Tax and Duin's SVDD with negative examples."""

    def dual(self, K, data):
        alpha = cp.Variable(data.n, bounds=[0, 1])
        coef = cp.multiply(data.y, alpha)
        return cp.Problem(cp.Maximize(K.diag @ coef - K.quad(coef)), [cp.sum(coef) == 1])


def test_a_rule_that_is_not_the_sign_of_g_needs_decision():
    class Decided(BallWithNegatives):
        def decision(self, g, diag):
            return 2 * g - diag()

    with pytest.raises(svmqp.DeclarationError, match="decision"):
        svmqp.solve(BallWithNegatives(), CIRCLES, INNER, RBF).predict(CIRCLES)
    s = svmqp.solve(Decided(), CIRCLES, INNER, RBF)
    assert np.mean(s.predict(CIRCLES) == INNER) > 0.9
    wrong = (s.predict(CIRCLES) != INNER) & (s.roles != "on margin")
    assert ((s.roles == "misclassified") == wrong).all()


def test_a_ball_as_a_detector_needs_decision():
    def ball(f, g, d):
        return [2 * f.b + cp.sum(cp.pos(f.diag - 2 * g)) / 10]

    with pytest.raises(svmqp.DeclarationError, match="decision"):
        svmqp.solve(written(NoveltyDetection, ball, ridge=1), X, kernel=RBF).predict(X)


@pytest.mark.parametrize(
    ("base", "build"),
    [
        (Classification, lambda f, g, d: [cp.sum_largest(hinge(g, d), 3) + cp.sum(f.values) / 9]),
        (Classification, lambda f, g, d: [(d.X[:, 1] > 0) @ hinge(g, d)]),
        (Classification, lambda f, g, d: [cp.sum(hinge(g, d)) + cp.sum_squares(g - d.X[:, 1])]),
        (Classification, lambda f, g, d: [cp.sum(cp.pos(d.X[:, 1] ** 2 - cp.multiply(d.y, g)))]),
        (Classification, lambda f, g, d: [cp.sum(cp.pos(2 + d.y - cp.multiply(d.y, g)))]),
        (Regression, lambda f, g, d: [cp.norm1(d.y - g) + cp.sum_squares(g - d.X[:, 1])]),
        (Regression, lambda f, g, d: [cp.sum(cp.pos(d.y - 0.1 - g)) + cp.sum_squares(g)]),
        (Regression, lambda f, g, d: [cp.sum(cp.pos(d.y - g - 1) + cp.pos(g - d.y)), g >= 0]),
        (Regression, lambda f, g, d: [cp.sum(cp.exp(g)) - np.abs(d.y) @ g]),
    ],
)
def test_margins_teachers_and_bounds_are_no_part_of_g(base, build):
    s = svmqp.solve(written(base, build), X, Y if base is Classification else TARGETS)
    assert_allclose(s.decision_function(X), X @ s.w + s.b)
