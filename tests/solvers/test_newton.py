"""Newton's method and its parts, with no other method before it, against independent answers."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
from duals import assert_optimal, random_dual
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, null_space

from svmqp.kernels.gram import dense
from svmqp.problems.general_form.curves import ExponentialLoss, LogisticLoss, PowerLoss
from svmqp.runtime.clock import Clock
from svmqp.solvers.feasible_start import cold_start
from svmqp.solvers.newton.face_factors import Squares, Triangle
from svmqp.solvers.newton.finite import finite_newton
from svmqp.solvers.newton.iterative import Aim, ConjugateGradients, Preconditioner
from svmqp.solvers.newton.low_rank import LowRankFactor
from svmqp.solvers.newton.projection import Face, Projection
from svmqp.solvers.newton.rays import Infeasible, Unbounded
from svmqp.solvers.newton.spaces import FeatureSpace, KernelSpace
from svmqp.solvers.newton.systems import FreeVariables, NormalEquations, RightSide
from svmqp.solvers.newton.working_sets import newton

SEEDS = st.integers(0, 10**6)
FEW = settings(max_examples=3, deadline=None, derandomize=True)
SHAPES = "rows", "pairs", "simplices"


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kernel", ["rbf", "dense", "sparse"])
@FEW
@given(seed=SEEDS, curved=st.booleans(), warm=st.booleans())
def test_it_reaches_the_optimum_from_afar_even_if_told_that_it_is_near(
    kernel, shape, seed, curved, warm
):
    iterate = cold_start(random_dual(seed, kernel, shape, curved=curved))
    assert newton(iterate, 1e-11, Clock(), warm).solved
    assert_optimal(iterate.dual, iterate.x, 1e-9)
    iterate.refresh()
    assert iterate.violations().max() < 1e-9


@pytest.mark.parametrize("shape", ["rows", "pairs"])
@FEW
@given(seed=SEEDS)
def test_with_curvature_everywhere_it_ends_on_the_optimum_with_no_proximal_term(shape, seed):
    iterate = finite_newton(
        cold_start(random_dual(seed, "dense", shape, curved=True)), 1e-11, Clock()
    )
    assert_optimal(iterate.dual, iterate.x, 1e-9)
    assert_allclose(iterate.w, iterate.coefficients() @ iterate.dual.gram.features, atol=1e-12)
    assert iterate.violations().max() < 1e-11


def test_the_finite_method_leaves_a_start_where_no_variable_is_free():
    dual = random_dual(0, "dense", "rows", curved=True)
    dual = replace(dual, target=dual.target + 100)
    assert_optimal(dual, finite_newton(cold_start(dual), 1e-11, Clock()).x, 1e-9)


def test_the_finite_method_gives_up_on_equalities_that_cannot_be_met():
    dual = random_dual(0, "dense", "rows", curved=True)
    assert finite_newton(cold_start(replace(dual, e=dual.e + 1e3)), 1e-11, Clock()) is None


@pytest.mark.parametrize("shape", SHAPES)
def test_near_the_optimum_it_takes_few_steps(shape):
    iterate = cold_start(random_dual(0, "rbf", shape))
    newton(iterate, 1e-11, Clock(), warm=False)
    optimum = iterate.x.copy()
    noise = 1e-6 * np.random.default_rng(0).normal(size=len(optimum))
    iterate.move(optimum + noise * iterate.free())
    assert newton(iterate, 1e-11, Clock()).steps <= 4
    np.testing.assert_array_equal(iterate.free(), iterate.dual.free(optimum))


@pytest.mark.parametrize("shape", SHAPES)
def test_equalities_that_cannot_be_met_give_a_farkas_ray(shape):
    dual = random_dual(0, "rbf", shape)
    dual = replace(dual, e=dual.e + 1e3 * (np.arange(len(dual.e)) == len(dual.e) - 1))
    with pytest.raises(Infeasible) as caught:
        newton(cold_start(dual), 1e-10, Clock(), warm=False)
    slope = caught.value.ray @ dual.E
    assert np.minimum(slope * dual.lower, slope * dual.upper).sum() > caught.value.ray @ dual.e


def test_an_unbounded_dual_gives_a_ray():
    dual = random_dual(0, "dense", "rows")
    dual = replace(dual, upper=dual.upper * np.inf, target=np.abs(dual.target))
    with pytest.raises(Unbounded) as caught:
        newton(cold_start(dual), 1e-10, Clock(), warm=False)
    ray = caught.value.ray / caught.value.ray.max()
    assert ray.min() >= 0
    assert_allclose(np.append(ray @ dual.features(), dual.E @ ray), 0, atol=1e-9)


def jacobian(dual, derivative):
    """G on the null space of the simplices, from its definition."""
    free = derivative > 0
    simplices = dense(dual.E)[:-2][:, free]
    basis = null_space(simplices) if len(simplices) else np.eye(free.sum())
    J = np.zeros((dual.size, dual.size))
    J[np.ix_(free, free)] = basis @ np.linalg.inv(basis.T / derivative[free] @ basis) @ basis.T
    return J


def by_iteration(space, face, delta, right):
    preconditioner = Preconditioner(space.dual, Clock())
    preconditioner.prepare(face, delta, product_cost=1e6)
    iteration = ConjugateGradients(space, face, delta, right)
    assert iteration.iterate(preconditioner, 500, Aim(1e-11, 0.0), Clock()) < 500
    return iteration.direction()


def on_a_whole_factor(dual):
    factor = LowRankFactor(dual)
    factor.grow(np.ones(dual.size), dual.size, 0.0, Clock())
    return factor.space(dual)


def by(system):
    return lambda space, face, delta, right: system(space, face, delta, Clock()).solve(right)


WAYS = {
    "free variables": ("rbf", KernelSpace, by(FreeVariables)),
    "free variables, by features": ("sparse", None, by(FreeVariables)),
    "normal equations": ("dense", None, by(NormalEquations)),
    "normal equations of a factor": ("rbf", on_a_whole_factor, by(NormalEquations)),
    "iteration": ("rbf", KernelSpace, by_iteration),
    "iteration, by features": ("sparse", None, by_iteration),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("way", WAYS)
def test_each_way_solves_the_one_system(way, shape):
    kernel, space_of, solve = WAYS[way]
    dual, rng = random_dual(1, kernel, shape), np.random.default_rng(1)
    space = space_of(dual) if space_of else FeatureSpace(dual, dual.features())
    derivative = 10 ** rng.uniform(-2, 2, dual.size) * (rng.random(dual.size) < 0.7)
    force, given_step = rng.normal(size=(2, dual.size))
    residual, delta = rng.normal(size=2), np.array([1e-6, 0.1])
    right = RightSide(force, space.combine(given_step), residual)
    direction = solve(space, Face(dual, derivative), delta, right)

    Q, E = dual.block(np.arange(dual.size)), dense(dual.E)[-2:]
    assert_allclose(direction.values, Q @ (given_step + direction.x), atol=1e-7)
    left = force - direction.values - direction.y @ E
    assert_allclose(direction.x, jacobian(dual, derivative) @ left, atol=1e-6)
    assert_allclose(delta * direction.y, residual + E @ direction.x, atol=1e-7)


@FEW
@given(seed=SEEDS)
def test_the_projection_on_simplices(seed):
    dual, rng = random_dual(seed, "dense", "simplices"), np.random.default_rng(seed)
    force, proximal = 3 * rng.normal(size=dual.size), rng.uniform(0.1, 5, dual.size)
    origin = np.zeros(dual.size)
    step = cp.Variable(dual.size, bounds=[dual.lower, dual.upper])
    cost = cp.sum_squares(cp.multiply(np.sqrt(proximal), step)) / 2 - force @ step
    problem = cp.Problem(cp.Minimize(cost), [dual.E[:-2] @ step == dual.e[:-2]])
    problem.solve("CLARABEL", tol_gap_abs=1e-13, tol_gap_rel=1e-13)
    projected = Projection(dual, origin, -dual.e, proximal, origin)(force)
    assert_allclose(projected.step, step.value, atol=1e-5)


LOSSES = (
    LogisticLoss(),
    ExponentialLoss(),
    PowerLoss(1.5),
    PowerLoss(3, one_sided=True),
    PowerLoss(-1),
    PowerLoss(0.5),
)


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_a_proximal_point_has_the_slope_that_it_started_from(loss):
    u, weight = (
        own.ravel() for own in np.meshgrid(np.linspace(-12, 12, 22), np.logspace(-9, 9, 7))
    )
    if loss.steep < 0:
        u = np.exp(u / 2)
    with np.errstate(all="ignore"):
        slope = loss.derivatives(u)[0]
        recovered = loss.proximal_derivatives(u + weight * slope, weight)[0]
    assert_allclose(recovered, slope, rtol=1e-10)


def test_the_factor_of_the_squares_serves_one_face_after_another():
    dual, rng = random_dual(2, "rbf", "rows", curved=True), np.random.default_rng(2)
    is_square = np.arange(dual.size) % 3 == 0
    dual.lower[is_square], dual.upper[is_square] = -np.inf, np.inf
    squares = Squares(dual)
    for share, own_derivative in (0.5, 1.0), (0.7, 1.0), (0.0, 1.0), (0.5, 2.0):
        derivative = rng.uniform(1, 100, dual.size) * (rng.random(dual.size) < share)
        face = Face(dual, np.where(is_square, own_derivative, derivative))
        factor = squares.factor(face, Clock())
        matrix = dual.block(face.variables) + np.diag(1 / face.derivative[face.variables])
        b = rng.normal(size=len(matrix))
        assert_allclose(matrix @ factor.solve_upper(factor.solve_lower(b)), b, atol=1e-10)


def test_a_block_diagonal_matrix_has_the_factors_of_its_blocks():
    rng = np.random.default_rng(0)
    roots = [rng.normal(size=(size, size)) for size in (256, 300, 90)]
    matrix = block_diag(*(root @ root.T for root in roots))
    R = Triangle.of(matrix.copy(), np.ones(len(matrix)), Clock()).R
    assert_allclose(np.triu(R), np.linalg.cholesky(matrix + np.eye(len(matrix))).T, atol=1e-9)
