"""Each step keeps the optimum, which plain cvxpy finds, and takes it there and back."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import svmqp
from svmqp.problems.arguments.inputs import prepare
from svmqp.problems.declarations.declaration import declare
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.general_form.problem import Point
from svmqp.reductions.centring import Centring
from svmqp.reductions.chain import ReductionChain, simplification
from svmqp.reductions.dualisation import Dualisation
from svmqp.reductions.losses import LossConjugation
from svmqp.reductions.repeats import RepeatMerge
from svmqp.reductions.slacks import SlackElimination

rng = np.random.default_rng(0)
X = rng.normal(size=(12, 3))[[*range(12), 0, 1, 1]] + 4
Y = np.sin(2 * X[:, 0]) + X[:, 1] - 4
WEIGHTS = rng.uniform(0.5, 2, len(X))
EXACTLY = {"solver": "CLARABEL", "tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-11}
CLOSE = 1e-6


class Nested(svmqp.Regression):
    def primal(self, f, data):
        r = data.y - f.values - f.b
        loss = cp.huber(r, 0.3) + cp.pos(cp.abs(r) - 0.2) + cp.maximum(r, -2 * r, 0.1)
        return cp.Problem(cp.Minimize(3 * f.norm2 + data.weight @ loss + 2))


CASES = {
    "soft margin": (svmqp.SoftMargin(0.7), Y > 0),
    "squared hinge": (svmqp.SquaredHinge(0.7), Y > 0),
    "nu tube": (svmqp.NuTube(2.0, 0.5), Y),
    "ball": (svmqp.SVDD(0.4), None),
    "nested": (Nested(), Y),
}


def declared(case):
    formulation, y = CASES[case]
    return declare(prepare(formulation, X, y, None, WEIGHTS)).problem


def optimum(problem):
    """The value and the point, with each term's conjugate pair written out as an infimum."""
    f, z, r = problem.functions[0], cp.Variable(problem.width), cp.Variable(problem.terms.size)
    w, over, under = cp.Variable(3), *(cp.Variable(r.size, nonneg=True) for _ in range(2))
    lower, upper = (np.where(np.isinf(end), 0, end) for end in (problem.lower, problem.upper))
    terms = problem.terms.matrix(problem.width) @ z + problem.terms.offset
    link = terms == cp.multiply(problem.curvature, r) + over - under
    cost = f.ridge / 2 * cp.sum_squares(w) + problem.cost @ z + problem.constant
    cost += problem.curvature @ cp.square(r) / 2 + upper @ over - lower @ under
    values = z[f.values[:, 0]] == f.embedding.gram.features @ w
    free = [
        cp.multiply(np.isinf(end), part) == 0
        for end, part in ((problem.upper, over), (problem.lower, under))
    ]
    value = cp.Problem(cp.Minimize(cost), [link, values, *free]).solve(**EXACTLY)
    multipliers = on_bounds(link.dual_value, problem)
    return value, Point(z.value, multipliers, problem.coef(multipliers), (w.value[:, None],))


def on_bounds(x, box):
    """An interior point's multipliers, with the exact active set that `invert` expects."""
    for end in (box.lower, box.upper):
        x = np.where(np.abs(x - end) < 1e-7, end, x)
    return x


def with_values(problem, point):
    z, f = point.z.copy(), problem.functions[0]
    z[f.values] = f.embedding.gram.features @ point.w[0]
    return replace(point, z=z)


def assert_optimal(problem, point):
    point, f = with_values(problem, point), problem.functions[0]
    multipliers = point.multipliers
    excess = problem.terms(point.z) - problem.curvature * multipliers
    assert_allclose(
        np.clip(multipliers + excess, problem.lower, problem.upper), multipliers, atol=CLOSE
    )
    gradient = problem.cost + problem.terms.adjoint(multipliers, problem.width)
    assert_allclose(gradient[problem.n_values :], 0, atol=CLOSE)
    assert_allclose(
        -f.embedding.gram.features.T @ gradient[f.values], f.ridge * point.w[0], atol=CLOSE
    )


def dual_optimum(dual):
    x = cp.Variable(dual.size, bounds=[dual.lower, dual.upper])
    w = dual.features().T @ x + dual.gram.features.T @ dual.m
    cost = (cp.sum_squares(w) + dual.curvature @ cp.square(x)) / 2 - dual.target @ x
    equalities = dual.E @ x == dual.e
    value = cp.Problem(cp.Minimize(cost), [equalities]).solve(**EXACTLY)
    return value, Iterate(dual, on_bounds(x.value, dual), equalities.dual_value, w.value)


def assert_dual_optimal(iterate):
    dual = iterate.dual
    assert_allclose(
        np.clip(iterate.x - iterate.gradient(), dual.lower, dual.upper), iterate.x, atol=CLOSE
    )
    assert_allclose(dual.E @ iterate.x, dual.e, atol=CLOSE)
    assert_allclose(dual.coefficients(iterate.x) @ dual.gram.features, iterate.w, atol=CLOSE)


@pytest.mark.parametrize(
    ("kind", "case"),
    [(SlackElimination, case) for case in CASES]
    + [(LossConjugation, case) for case in ("soft margin", "squared hinge", "nested")],
)
def test_a_simplification(kind, case):
    problem = declared(case)
    step = ReductionChain([kind], problem)
    assert len(step.reduced.free_columns) < len(problem.free_columns)
    (value, point), (reduced_value, reduced_point) = optimum(problem), optimum(step.reduced)
    assert reduced_value == pytest.approx(value, rel=1e-8)
    assert_optimal(problem, step.invert(reduced_point))
    assert_optimal(step.reduced, step.restrict(point))
    assert_allclose(
        step.restrict(step.invert(reduced_point)).multipliers, reduced_point.multipliers, atol=CLOSE
    )


@pytest.mark.parametrize("case", CASES)
def test_centring(case):
    """The optimal value moves by a constant, so the points are compared."""
    problem = simplification(declared(case)).reduced
    (step,) = Centring.apply(problem)
    assert_allclose(step.reduced.functions[0].embedding.gram.features.sum(axis=0), 0, atol=1e-12)
    point, centred = optimum(problem)[1], optimum(step.reduced)[1]
    assert_optimal(problem, step.invert(centred))
    assert_optimal(step.reduced, step.restrict(point))
    assert_allclose(step.invert(step.restrict(point)).z, point.z, atol=1e-12)


@pytest.mark.parametrize("simplified", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_dualisation(case, simplified):
    problem = simplification(declared(case)).reduced if simplified else declared(case)
    (step,) = Dualisation.apply(problem)
    (value, point), (dual_value, iterate) = optimum(problem), dual_optimum(step.reduced)
    assert problem.constant - problem.functions[0].ridge * dual_value == pytest.approx(
        value, rel=1e-8
    )
    assert_optimal(problem, step.invert(iterate))
    assert_dual_optimal(step.restrict(point))
    assert_allclose(step.restrict(step.invert(iterate)).x, iterate.x, atol=1e-14)


@pytest.mark.parametrize("case", CASES)
def test_merging_repeats(case):
    dual = ReductionChain([Dualisation], simplification(declared(case)).reduced).reduced
    (step,) = RepeatMerge.apply(dual)
    assert step.reduced.size < dual.size
    (value, iterate), (merged_value, merged) = dual_optimum(dual), dual_optimum(step.reduced)
    assert merged_value == pytest.approx(value, rel=1e-8)
    assert_dual_optimal(step.invert(merged))
    assert_dual_optimal(step.restrict(iterate))
    assert_allclose(step.restrict(step.invert(merged)).x, merged.x, atol=1e-14)
