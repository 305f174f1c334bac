"""Declarations drawn at random have the optimum that plain cvxpy finds."""

import pytest
from declarations import draw

import svmqp

NOISE_AT_W_ZERO = [5, 157, 278]
CANCELLED_INTERCEPT = [465, 810, 821]
FAR_INTERCEPT = [322, 793, 1115, 1614]
LARGE_MULTIPLIER = [497, 742]
FAR_VARIABLE_WITH_NO_COST = [2456]
CURVED_BESIDE_FLAT = [34, 1656, 1893]


@pytest.mark.parametrize(
    "seed",
    [
        *range(100_000, 100_060),
        *NOISE_AT_W_ZERO,
        *CANCELLED_INTERCEPT,
        *FAR_INTERCEPT,
        *LARGE_MULTIPLIER,
        *CURVED_BESIDE_FLAT,
        *FAR_VARIABLE_WITH_NO_COST,
    ],
)
def test_the_optimum_is_that_of_plain_cvxpy(seed):
    arguments, plain = draw(seed)
    optimum = plain.solve("CLARABEL", tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    solution = svmqp.solve(*arguments)
    assert solution.kkt.ok
    assert solution.primal_objective == pytest.approx(optimum, rel=1e-6, abs=1e-6)
