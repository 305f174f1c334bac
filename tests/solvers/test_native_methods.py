"""Each method by itself, with no finish to hide behind, against Clarabel."""

import cvxpy as cp
import numpy as np
import pytest
from duals import assert_optimal, random_dual
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import svmqp
from examples.gallery.l1_svm import L1Margin
from svmqp.problems.simplices import Simplices
from svmqp.runtime.clock import Clock
from svmqp.solvers import tuning
from svmqp.solvers.native import screening
from svmqp.solvers.native.coordinate_descent import CoordinateDescent
from svmqp.solvers.native.descent import Descent
from svmqp.solvers.native.feasible_start import cold_start
from svmqp.solvers.native.interior_point import interior_point
from svmqp.solvers.native.newton import newton
from svmqp.solvers.native.newton_system import NewtonSystem
from svmqp.solvers.native.proximal_newton import ProximalNewton
from svmqp.solvers.native.working_set import WorkingSet

SEEDS = st.integers(0, 10**6)
FEW = settings(max_examples=4, deadline=None, derandomize=True)
SHAPES = "rows", "pairs", "simplices"


def descend(dual, method, accuracy):
    descent = Descent(cold_start(dual), Clock())
    descent.active.by_features = dual.gram.features is not None
    descent.method = method(descent.active, descent.clock)
    assert descent.run_on_all(accuracy)
    return descent.active.everything()


@pytest.mark.parametrize(("shape", "points"), [("rows", 50), ("pairs", 50), ("rows", 700)])
def test_the_working_set_method(shape, points, monkeypatch):
    monkeypatch.setattr(tuning, "WHOLE_MATRIX_COST", 0)
    dual = random_dual(0, "rbf", shape, points)
    assert_optimal(dual, descend(dual, WorkingSet, 1e-5), 1e-4)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kernel", ["rbf", "sparse"])
@FEW
@given(seed=SEEDS, curved=st.booleans())
def test_coordinate_descent(kernel, shape, seed, curved):
    dual = random_dual(seed, kernel, shape, curved=curved)
    assert_optimal(dual, descend(dual, CoordinateDescent, 1e-5), 1e-3)


@pytest.mark.parametrize("shape", ["pairs", "simplices"])
def test_coordinate_descent_in_blocks(shape, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_TILES", 80**2)
    monkeypatch.setattr(tuning, "BLOCK_SIZES", (8, 8))
    dual = random_dual(1, "rbf", shape, points=150, curved=True)
    assert_optimal(dual, descend(dual, CoordinateDescent, 1e-5), 1e-3)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kernel", ["dense", "sparse"])
@FEW
@given(seed=SEEDS, curved=st.booleans())
def test_proximal_newton(kernel, shape, seed, curved):
    dual = random_dual(seed, kernel, shape, curved=curved)
    assert_optimal(dual, descend(dual, ProximalNewton, 1e-10), 1e-8)


@pytest.mark.parametrize("shape", SHAPES)
@FEW
@given(seed=SEEDS, curved=st.booleans())
def test_the_interior_point_method(shape, seed, curved):
    dual = random_dual(seed, "dense", shape, curved=curved)
    assert (dual.simplices is not None) == (shape == "simplices")
    assert_optimal(dual, interior_point(dual, Clock()).x, 1e-8)


@FEW
@given(seed=SEEDS)
def test_newtons_method(seed):
    dual = random_dual(seed, "dense", "pairs", curved=True)
    assert_optimal(dual, newton(dual, Clock()).x, 1e-9)


@pytest.mark.parametrize("shape", [(300, 40), (40, 300)])
@pytest.mark.parametrize("iterations", [0, 10**6], ids=["by the diagonal", "factorised"])
def test_a_newton_system(shape, iterations):
    rng = np.random.default_rng(0)
    G = sparse.vstack(
        [30 * sparse.random_array(shape, density=0.1, rng=rng), sparse.eye(5, shape[1])]
    )
    system, right = NewtonSystem(Clock()), rng.normal(size=shape[1])
    system.iterations = iterations
    u = system.solve(sparse.csr_array(G), right)
    assert np.linalg.norm(u + G.T @ (G @ u) - right) <= tuning.FORCING * np.linalg.norm(right)


@FEW
@given(seed=SEEDS)
def test_the_projection_on_simplices(seed):
    dual, rng = random_dual(seed, "dense", "simplices"), np.random.default_rng(seed)
    g, sizes = 3 * rng.normal(size=dual.size), rng.uniform(0.1, 5, dual.size)
    order, groups = dual.simplices.grouped()
    np.testing.assert_array_equal(order, np.arange(dual.size))
    step = cp.Variable(dual.size, bounds=[dual.lower, dual.upper])
    cost = g @ step + cp.sum_squares(step / np.sqrt(sizes)) / 2
    cp.Problem(cp.Minimize(cost), [dual.E[:-2] @ step == 0]).solve("HIGHS")
    found = dual.simplices.project(g, sizes, dual.lower, dual.upper, groups)
    np.testing.assert_allclose(found, step.value, atol=1e-5)


def test_equalities_that_overlap_are_no_simplices():
    chain = sparse.csc_array(sparse.eye(100, 101) - sparse.eye(100, 101, 1))
    assert Simplices.of(chain) is None
    assert Simplices.of(chain[::2]).rows.all()


def test_an_l1_penalty_works_on_few_of_the_features(monkeypatch):
    rng, seen = np.random.default_rng(0), []
    X = rng.normal(size=(80, 3000))
    y = np.sign(X[:, :5].sum(axis=1))

    def counting(dual, clock):
        seen.append(len(dual.e))
        return interior_point(dual, clock)

    monkeypatch.setattr(screening, "interior_point", counting)
    solution, w, b = svmqp.solve(L1Margin(), X, y), cp.Variable(3000), cp.Variable()
    hinge = cp.sum(cp.pos(1 - cp.multiply(y, X @ w + b)))
    best = cp.Problem(cp.Minimize(cp.norm1(w) + hinge)).solve(
        "CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11
    )
    assert solution.primal_objective == pytest.approx(best, rel=1e-8)
    np.testing.assert_array_equal(solution.w != 0, np.abs(w.value) > 1e-7)
    assert 0 < max(seen) < 600


@pytest.mark.parametrize("formulation", [svmqp.SoftMargin(10.0), svmqp.EpsilonTube(1.0, 0.1)])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_smoothing_leaves_few_rows_to_the_interior_point_method(formulation, form, monkeypatch):
    rng, seen = np.random.default_rng(0), []
    X = rng.normal(size=(6000, 8)) * (rng.random((6000, 8)) < np.geomspace(1, 0.002, 8))
    y = X.sum(axis=1) + rng.normal(size=6000)
    y = y > 1.5 if isinstance(formulation, svmqp.Classification) else y

    def counting(dual, clock):
        seen.append(dual.size)
        return interior_point(dual, clock)

    monkeypatch.setattr(screening, "interior_point", counting)
    screened = svmqp.solve(formulation, form(X), y)
    assert 0 < max(seen) < 3000
    peer = svmqp.solve(formulation, X, y, backend="CLARABEL", side="primal", polish=False)
    assert screened.primal_objective == pytest.approx(peer.primal_objective, rel=1e-6)
