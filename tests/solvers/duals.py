"""Random duals of each shape, built directly, and their optimum by Clarabel."""

import cvxpy as cp
import numpy as np
from scipy import sparse

import svmqp
from svmqp.kernels.fused import LinearGram
from svmqp.kernels.gram import PointGram, dense
from svmqp.problems.dual_form.coefficient_map import CoefficientMap
from svmqp.problems.dual_form.dual import Dual


def random_dual(seed, kernel, shape, points=50, curved=False):
    """`shape` is "rows", "pairs" or "simplices". Each has two coupling equalities as well."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(points, 6))
    if kernel == "rbf":
        gram = PointGram(svmqp.RBF(0.3), X, np.ones(points))
    elif kernel == "sparse":
        gram = LinearGram(sparse.random_array((points, 4000), density=0.005, format="csr", rng=rng))
    else:
        gram = LinearGram(X)
    size = points if shape == "rows" else 4 * points
    own = np.arange(size)
    entries = own, own % points, np.ones(size)
    if shape != "rows":
        others = (own + rng.integers(1, points, size)) % points
        entries = np.tile(own, 2), np.append(own % points, others), np.repeat([1.0, -0.7], size)
    E = rng.choice([-1.0, 0.5, 1.0], (2, size))
    if shape == "simplices":
        slopes = rng.choice([-1.0, 1.0, 2.0], size)
        E = sparse.vstack([sparse.csr_array((slopes, (own // 4, own))), sparse.csr_array(E)])
    lower, upper = -rng.choice([0.0, 0.3], size), rng.uniform(0.5, 2, size)
    return Dual.of(
        gram,
        CoefficientMap.of(*entries, (size, points)),
        rng.normal(size=points) / 10,
        E,
        E @ rng.uniform(lower, upper),
        target=rng.normal(size=size),
        curvature=rng.uniform(0.5, 1, size) * curved,
        lower=lower,
        upper=upper,
    )


def _terms(dual):
    return dual.gram.block(dual.gram.everything, dual.gram.everything), dense(dual.M.transposed())


def objective(dual, x):
    K, transposed = _terms(dual)
    c = x @ transposed + dual.m
    return c @ K @ c / 2 + dual.curvature @ x**2 / 2 - dual.target @ x


def optimum(dual):
    K, transposed = _terms(dual)
    x, c = cp.Variable(dual.size), cp.Variable(len(K))
    cost = cp.quad_form(c, cp.psd_wrap(K)) / 2 + dual.curvature @ x**2 / 2 - dual.target @ x
    limits = [c == x @ transposed + dual.m, dual.E @ x == dual.e, dual.lower <= x, x <= dual.upper]
    return cp.Problem(cp.Minimize(cost), limits).solve(
        "CLARABEL", tol_gap_rel=1e-11, tol_gap_abs=1e-11
    )


def assert_optimal(dual, x, accuracy):
    assert (dual.lower - 1e-12 <= x).all()
    assert (x <= dual.upper + 1e-12).all()
    np.testing.assert_allclose(dual.E @ x, dual.e, rtol=0, atol=10 * accuracy)
    np.testing.assert_allclose(objective(dual, x), optimum(dual), rtol=accuracy, atol=accuracy)
