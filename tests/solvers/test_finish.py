"""The finish and its parts, from points that no method has prepared."""

import numpy as np
import pytest
from duals import assert_optimal, random_dual
from hypothesis import given, settings
from hypothesis import strategies as st

from svmqp.runtime.clock import Clock
from svmqp.solvers.finish import cholesky, driver
from svmqp.solvers.finish.rescue import Rescue
from svmqp.solvers.native.feasible_start import cold_start
from svmqp.solvers.pivoting import Pivoting, basic_variables

SHAPES = "rows", "pairs", "simplices"


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kernel", ["rbf", "dense", "sparse"])
@settings(max_examples=3, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), curved=st.booleans())
def test_it_reaches_the_optimum_from_a_cold_start(kernel, shape, seed, curved):
    iterate = cold_start(random_dual(seed, kernel, shape, curved=curved))
    driver.finish(iterate, 1e-11, Clock())
    assert_optimal(iterate.dual, iterate.x, 1e-9)
    iterate.refresh()
    assert iterate.violations().max() < 1e-9


@pytest.mark.parametrize("shape", SHAPES)
def test_the_active_set_method_does_so_alone(shape, monkeypatch):
    monkeypatch.setattr(driver, "refine", lambda *_: False)
    monkeypatch.setattr(driver.tuning, "RESCUES", 0)
    iterate = cold_start(random_dual(0, "rbf", shape))
    assert driver.finish(iterate, 1e-11, Clock()).steps > 10
    assert_optimal(iterate.dual, iterate.x, 1e-9)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_rescue_ends_near_the_optimum(shape):
    iterate = cold_start(random_dual(0, "rbf", shape))
    Rescue(iterate, np.arange(iterate.dual.size), Clock()).invert()
    assert_optimal(iterate.dual, iterate.x, 1e-7)
    assert iterate.violations().max() < 1e-5


def test_pivoting_keeps_the_optimum_and_finds_the_multipliers_again():
    iterate = cold_start(random_dual(0, "rbf", "simplices"))
    driver.finish(iterate, 1e-12, Clock())
    x, y = iterate.x.copy(), iterate.y.copy()
    rows, basic = basic_variables(iterate, iterate.free(), np.ones(len(y), bool))
    pivoting = Pivoting(iterate, rows, basic)
    assert len(rows) > 40
    assert pivoting.inner.violations().max() < 1e-10
    iterate.y[rows] = 0
    assert (pivoting.invert() < 0).all()
    np.testing.assert_allclose(iterate.x, x, atol=1e-12)
    np.testing.assert_allclose(iterate.y, y, atol=1e-9)


@pytest.mark.parametrize("size", [30, 600])
def test_a_factor_that_loses_a_row_solves_the_smaller_system(size):
    rng = np.random.default_rng(0)
    root, b = rng.normal(size=(size, size + 50)), rng.normal(size=(1, size))
    H, kept = root @ root.T, np.arange(size) != 7
    R, found = H.copy(), b * kept
    assert cholesky.factorise(R, Clock())
    cholesky.detach(R, size, 7)
    cholesky.forward(R, found)
    cholesky.backward(R, found)
    np.testing.assert_allclose(
        found[0, kept], np.linalg.solve(H[kept][:, kept], b[0, kept]), atol=1e-10
    )
