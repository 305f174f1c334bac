"""The interior-point method by itself, on each stand-in for K, against Clarabel."""

import cvxpy as cp
import numpy as np
import pytest
from duals import assert_optimal, random_dual
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.datasets import make_moons

import svmqp
from examples.gallery.l1_svm import L1Margin
from svmqp.problems.arguments.inputs import prepare
from svmqp.problems.declarations.declaration import declare
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import Clock
from svmqp.solvers.feasible_start import cold_start
from svmqp.solvers.interior.first_look import first_look
from svmqp.solvers.interior.models import Model
from svmqp.solvers.interior.working_sets import on_few_equalities, on_few_variables


def dual_of(formulation, X, y, kernel=None):
    return Reduction(declare(prepare(formulation, X, y, kernel, None, None))).dual


@pytest.mark.parametrize("shape", ["rows", "pairs", "simplices"])
@pytest.mark.parametrize("kernel", ["dense", "sparse", "rbf"])
@settings(max_examples=2, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), curved=st.booleans())
def test_it_ends_near_the_optimum(kernel, shape, seed, curved):
    dual = random_dual(seed, kernel, shape, curved=curved)
    assert_optimal(dual, Model(dual, Clock()).solve(cold_start(dual)).x, 1e-8)


@pytest.mark.parametrize("C", [1e-2, 1e2, 1e6])
def test_a_kernel_of_low_rank_takes_some_tens_of_steps_whatever_c_is(C):
    X, y = make_moons(1500, noise=0.3, random_state=0)
    kernel, clock = svmqp.Polynomial(3, 1.0, 1.0), Clock()
    dual = dual_of(svmqp.SoftMargin(C), X, y, kernel)
    model, start = Model(dual, clock), cold_start(dual)
    assert model.fits(start.x, start.y, budget=1e8)
    solution = model.solve(start)
    assert clock.iterations < 60
    assert 0 < np.count_nonzero(dual.free(solution.rounded)) <= 11  # The rank, and b.


def test_a_working_set_grows_until_few_are_left_out_wrongly():
    dual = random_dual(0, "rbf", "rows", points=400)
    start = cold_start(dual)
    working = start.free() | (np.arange(dual.size) < 20)
    near = on_few_variables(start, working, Model(dual, Clock()))
    assert np.count_nonzero(near.violations() > 1e-3) <= 20


def test_an_l1_penalty_works_on_few_of_the_features():
    X = np.random.default_rng(0).normal(size=(80, 3000))
    y = np.sign(X[:, :5].sum(axis=1))
    near = on_few_equalities(dual_of(L1Margin(), X, y), Clock())
    assert 0 < np.count_nonzero(near.y) < 600

    solution, w, b = svmqp.solve(L1Margin(), X, y), cp.Variable(3000), cp.Variable()
    hinge = cp.sum(cp.pos(1 - cp.multiply(y, X @ w + b)))
    best = cp.Problem(cp.Minimize(cp.norm1(w) + hinge)).solve(
        "CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11
    )
    assert solution.primal_objective == pytest.approx(best, rel=1e-8)
    np.testing.assert_array_equal(solution.w != 0, np.abs(w.value) > 1e-7)


@pytest.mark.parametrize("formulation", [svmqp.SoftMargin(10.0), svmqp.EpsilonTube(1.0, 0.1)])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_first_look_leaves_few_rows_undecided(formulation, form):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 8)) * (rng.random((6000, 8)) < np.geomspace(1, 0.002, 8))
    y = X.sum(axis=1) + rng.normal(size=6000)
    y = y > 1.5 if isinstance(formulation, svmqp.Classification) else y
    assert 0 < first_look(dual_of(formulation, form(X), y), Clock()).undecided.sum() < 3000

    screened = svmqp.solve(formulation, form(X), y)
    peer = svmqp.solve(formulation, X, y, backend="CLARABEL", side="primal", polish=False)
    assert screened.primal_objective == pytest.approx(peer.primal_objective, rel=1e-6)
