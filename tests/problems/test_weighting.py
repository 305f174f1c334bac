"""Sample weights give the fit on repeated rows, or the declaration is refused."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from written import hinge, overlapping, written

import svmqp
from svmqp import Classification

X, Y = overlapping(14)
WEIGHTS = {
    "by row": np.random.default_rng(1).integers(1, 5, 14),
    "by class": np.where(Y > 0, 3, 1),
    "equal": np.full(14, 2),
}
by_weights = pytest.mark.parametrize("weight", WEIGHTS.values(), ids=WEIGHTS)


def balanced(d):
    return d.weight / np.where(d.y > 0, d.weight @ (d.y > 0), d.weight @ (d.y < 0))


def nearness(d):
    """Fuzzy memberships, from the weighted mean."""
    return 1 / (1 + np.linalg.norm(d.X - d.weight @ d.X / d.total, axis=1))


def second_slack(f, g, d):
    xi = cp.Variable(d.n, nonneg=True)
    return [d.weight @ hinge(g, d) + cp.sum(xi), g <= 0.5 + xi]


def pairs(g, d, power=1):
    """The ranking loss, with each pair's two weights to this power."""
    i, j = np.nonzero(d.y[:, None] > d.y)
    return (d.weight[i] * d.weight[j]) ** power @ cp.pos(1 - g[i] + g[j])


def rows_slacks_in_pairs(g, d, costs):
    xi = cp.Variable(d.n, nonneg=True)
    i, j = np.nonzero(d.y[:, None] > d.y)
    return [d.weight @ cp.square(g) + costs @ xi, g[i] - g[j] >= 1 - xi[i] - xi[j]]


def scaled_slack(f, g, d):
    xi = cp.Variable(d.n, bounds=[0, 2 * d.weight])
    return [cp.sum(xi), cp.multiply(d.weight * d.y, g) >= d.weight - xi]


def times(d, u):
    return cp.multiply(d.weight, u)


UNWEIGHTED = {
    "inside log": lambda f, g, d: [-cp.sum(cp.log(times(d, 2 + cp.multiply(d.y, g))))],
    "inside entr": lambda f, g, d: [-cp.sum(cp.entr(times(d, 2 + g)))],
    "inside and outside": lambda f, g, d: [d.weight @ cp.logistic(times(d, g))],
    "on the margin alone": lambda f, g, d: [cp.sum(hinge(times(d, g), d))],
    "as a bound": lambda f, g, d: [d.weight @ hinge(g, d), g <= d.weight],
    "pairs": lambda f, g, d: [d.weight @ hinge(g, d) + pairs(g, d, power=0)],
    "squares of pairs": lambda f, g, d: [d.weight @ hinge(g, d) + cp.sum_squares(g[:, None] - g)],
    "slacks in pairs": lambda f, g, d: rows_slacks_in_pairs(g, d, np.ones(d.n)),
    "a mean in a constraint": lambda f, g, d: [d.weight @ hinge(g, d), cp.mean(g) == 0],
    "squares": lambda f, g, d: [d.weight @ hinge(g, d) + cp.sum_squares(g)],
    "the same loss twice": lambda f, g, d: [(d.weight + 1) @ hinge(g, d)],
    "nested": lambda f, g, d: [d.weight @ hinge(g, d) + cp.sum(cp.pos(cp.abs(g) - 1))],
    "smooth": lambda f, g, d: [d.weight @ hinge(g, d) + cp.sum(cp.logistic(g))],
    "linear": lambda f, g, d: [d.weight @ hinge(g, d) + cp.sum(f.values) / 9],
    "norm": lambda f, g, d: [d.weight @ hinge(g, d) + cp.norm2(g)],
    "cubed weights": lambda f, g, d: [cp.pnorm(cp.multiply(d.weight, d.y - g), 3)],
    "one class": lambda f, g, d: [d.weight @ hinge(g, d) + cp.sum(hinge(g, d)[d.y > 0])],
    "a mean": lambda f, g, d: [cp.sum(hinge(g, d)) / d.weight.sum()],
    "squared weights": lambda f, g, d: [cp.sum_squares(cp.multiply(d.weight, d.y - g))],
    "budget": lambda f, g, d: [d.weight @ cp.square(g), cp.sum(hinge(g, d)) <= 9],
    "second slack": second_slack,
    "in w": lambda f, g, d: [d.weight @ hinge(g, d) + cp.sum_squares(f.w @ d.X.T + f.b)],
}
WEIGHTED = {
    "outside log": lambda f, g, d: [-d.weight @ cp.log(2 + cp.multiply(d.y, g))],
    "rel_entr": lambda f, g, d: [cp.sum(cp.rel_entr(times(d, 2 + cp.multiply(d.y, g)), d.weight))],
    "geo_mean": lambda f, g, d: [
        d.weight @ hinge(g, d) - 3 * cp.geo_mean(g + 9, d.weight, approx=False)
    ],
    "pairs": lambda f, g, d: [d.weight @ hinge(g, d) + pairs(g, d)],
    "slacks in pairs": lambda f, g, d: rows_slacks_in_pairs(g, d, d.weight),
    "a slack in other units": scaled_slack,
    "a mean in a constraint": lambda f, g, d: [d.weight @ hinge(g, d), d.weight @ g == 0],
    "two sums": lambda f, g, d: [d.weight @ (hinge(g, d) + cp.square(g))],
    "inside a hinge": lambda f, g, d: [cp.sum(cp.pos(d.weight - cp.multiply(d.weight * d.y, g)))],
    "inside squares": lambda f, g, d: [cp.sum_squares(cp.multiply(d.weight**0.5, d.y - g))],
    "inside a norm": lambda f, g, d: [cp.norm2(cp.multiply(d.weight**0.5, d.y - g))],
    "inside a 3-norm": lambda f, g, d: [cp.pnorm(cp.multiply(d.weight ** (1 / 3), d.y - g), 3)],
    "inside a cube": lambda f, g, d: [
        cp.sum(cp.abs(cp.multiply(d.weight ** (1 / 3), d.y - g)) ** 3)
    ],
    "inside exp": lambda f, g, d: [cp.log_sum_exp(np.log(d.weight) - cp.multiply(d.y, g))],
    "balanced": lambda f, g, d: [balanced(d) @ hinge(g, d)],
    "a cost for each row": lambda f, g, d: [(d.weight * (1 + d.X[:, 0] ** 2)) @ hinge(g, d)],
    "memberships": lambda f, g, d: [(d.weight * nearness(d)) @ hinge(g, d)],
    "bounds": lambda f, g, d: [d.weight @ hinge(g, d), cp.abs(g) <= 1.2],
    "largest": lambda f, g, d: [d.weight @ hinge(g, d) + cp.max(cp.abs(g))],
    "budget": lambda f, g, d: [0, d.weight @ hinge(g, d) <= 0.7 * d.total],
}


@by_weights
@pytest.mark.parametrize("build", UNWEIGHTED.values(), ids=UNWEIGHTED)
def test_one_sum_without_the_weights_is_refused(build, weight):
    with pytest.raises(svmqp.DeclarationError, match=r"data\.weight"):
        svmqp.solve(written(Classification, build), X, Y, sample_weight=weight)


@by_weights
@pytest.mark.parametrize("build", WEIGHTED.values(), ids=WEIGHTED)
def test_weights_act_as_repeats_wherever_they_are_typed(build, weight):
    mine = written(Classification, build)
    weighted = svmqp.solve(mine, X, Y, sample_weight=weight)
    repeated = svmqp.solve(mine, X.repeat(weight, axis=0), Y.repeat(weight))
    assert weighted.primal_objective == pytest.approx(repeated.primal_objective, rel=1e-7)


@by_weights
def test_costs_that_fit_only_these_rows(weight):
    decay = np.linspace(0.1, 1, len(Y))
    mine = written(Classification, lambda f, g, d: [(decay * d.weight) @ hinge(g, d)])
    known = svmqp.solve(svmqp.SoftMargin(1), X, Y, sample_weight=decay * weight)
    assert_allclose(svmqp.solve(mine, X, Y, sample_weight=weight).w, known.w, atol=1e-8)


@by_weights
def test_a_dual_with_a_ridge_that_lacks_the_weights(weight):
    class Huberised(Classification):
        def __init__(self, weighted):
            self.weighted = weighted

        def dual(self, K, data):
            alpha = cp.Variable(data.n, bounds=[0, data.weight])
            ridge = data.weight**-self.weighted @ cp.square(alpha)
            gain = cp.sum(alpha) - ridge - K.quad(cp.multiply(data.y, alpha)) / 2
            return cp.Problem(cp.Maximize(gain), [data.y @ alpha == 0])

    repeated = svmqp.solve(Huberised(1), X.repeat(weight, axis=0), Y.repeat(weight))
    assert_allclose(svmqp.solve(Huberised(1), X, Y, sample_weight=weight).w, repeated.w, atol=1e-8)
    with pytest.raises(svmqp.DeclarationError, match=r"data\.weight"):
        svmqp.solve(Huberised(0), X, Y, sample_weight=weight)


def with_gain(gain):
    """A dual that is `gain` less the usual quadratic, for 0 ≤ α ≤ weight."""

    def dual(self, K, data):
        alpha = cp.Variable(data.n, bounds=[0, data.weight])
        objective = gain(alpha, data.weight) - K.quad(cp.multiply(data.y, alpha)) / 2
        return cp.Problem(cp.Maximize(objective), [data.y @ alpha == 0])

    return type("Written", (Classification,), {"dual": dual})()


WEIGHTED_GAINS = {
    "roots": lambda alpha, w: np.sqrt(w) @ cp.sqrt(alpha),
    "logs": lambda alpha, w: w @ cp.log(alpha),
    "entropies": lambda alpha, w: cp.sum(cp.entr(alpha) + cp.entr(w - alpha)),
}
UNWEIGHTED_GAINS = {
    "roots": lambda alpha, w: w @ cp.sqrt(alpha),
    "logs": lambda alpha, w: cp.sum(cp.log(cp.multiply(w, alpha))),
    "entropy": lambda alpha, w: cp.sum(cp.entr(alpha)),
}


@pytest.mark.parametrize("gain", WEIGHTED_GAINS.values(), ids=WEIGHTED_GAINS)
def test_weights_act_as_repeats_in_a_dual_with_cones(gain):
    weight = WEIGHTS["by row"]
    weighted = svmqp.solve(with_gain(gain), X, Y, sample_weight=weight)
    repeated = svmqp.solve(with_gain(gain), X.repeat(weight, axis=0), Y.repeat(weight))
    assert_allclose(weighted.w, repeated.w, atol=1e-6)


@by_weights
@pytest.mark.parametrize("gain", UNWEIGHTED_GAINS.values(), ids=UNWEIGHTED_GAINS)
def test_a_dual_with_cones_that_misplaces_the_weights_is_refused(gain, weight):
    with pytest.raises(svmqp.DeclarationError, match=r"data\.weight"):
        svmqp.solve(with_gain(gain), X, Y, sample_weight=weight)


def test_a_graphs_quadratic_form_takes_no_weights():
    laplacian = len(Y) * np.eye(len(Y)) - 1

    def smooth(costs):
        return lambda f, g, d: [costs(d) @ hinge(g, d) + cp.quad_form(f.values, laplacian) / 99]

    weight = WEIGHTS["by row"]
    weighted = written(Classification, smooth(lambda d: d.weight))
    known = svmqp.solve(written(Classification, smooth(lambda d: weight)), X, Y)
    assert_allclose(svmqp.solve(weighted, X, Y, sample_weight=weight).w, known.w, atol=1e-8)


def test_a_sum_that_cannot_be_tried_on_repeated_rows_is_refused():
    group = np.arange(len(Y)) % 2
    mine = written(Classification, lambda f, g, d: [d.weight @ hinge(g, d), group @ g <= 0])
    with pytest.raises(svmqp.DeclarationError, match="extras"):
        svmqp.solve(mine, X, Y, sample_weight=WEIGHTS["by row"])


def test_class_weights_of_an_estimator():
    model = svmqp.Classifier(written(Classification, UNWEIGHTED["squares"]), class_weight={0: 2})
    with pytest.raises(svmqp.DeclarationError, match=r"data\.weight"):
        model.fit(X, X.argmax(axis=1))


@by_weights
def test_an_atom_over_many_rows_needs_the_weights_too(weight):
    def with_nuclear_norm(power):
        def terms(f, g, d):
            scaled = cp.multiply(d.weight**power, cp.vstack([g, g - d.y]))
            return [d.weight @ hinge(g, d) + cp.normNuc(scaled)]

        return written(Classification, terms)

    rows = slice(12)
    weight = weight[rows]
    repeats = X[rows].repeat(weight, axis=0), Y[rows].repeat(weight)
    weighted = svmqp.solve(with_nuclear_norm(0.5), X[rows], Y[rows], sample_weight=weight)
    assert_allclose(weighted.w, svmqp.solve(with_nuclear_norm(0.5), *repeats).w, atol=1e-7)
    with pytest.raises(svmqp.DeclarationError, match=r"data\.weight"):
        svmqp.solve(with_nuclear_norm(0), X[rows], Y[rows], sample_weight=weight)


@by_weights
def test_a_geometric_mean_over_rows_does_not_ignore_the_weights(weight):
    mine = written(Classification, lambda f, g, d: [d.weight @ hinge(g, d) - cp.geo_mean(g + 9)])
    with pytest.raises(svmqp.DeclarationError, match=r"data\.weight"):
        svmqp.solve(mine, X, Y, sample_weight=weight)
