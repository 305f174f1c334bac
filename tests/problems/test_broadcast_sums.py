"""A long sum that is broadcast, as in m − mean(m), is read with a variable of its own."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest

import svmqp


@dataclass(frozen=True)
class CentredResiduals(svmqp.Regression):
    """Ridge regression, with the residuals' mean in the place of an intercept."""

    def primal(self, f, data):
        residuals = data.y - f.values
        spread = cp.sum_squares(residuals - cp.mean(residuals))
        return cp.Problem(cp.Minimize(f.norm2 + spread), [f.b == 0])


@pytest.mark.parametrize("rows", [30, 400, 20_000])
def test_centring_the_residuals_gives_ridge_regression_with_an_intercept(rows):
    random = np.random.default_rng(rows)
    X = random.normal(1, 1, size=(rows, 3))
    y = X @ [1.0, -2.0, 0.5] + 4 + random.normal(size=rows)
    centred = X - X.mean(axis=0)
    w = np.linalg.solve(centred.T @ centred + np.eye(3), centred.T @ y)

    # 20,000 copies of a sum of 20,000 terms would take gigabytes.
    solution = svmqp.solve(CentredResiduals(), X, y)
    assert solution.kkt.ok
    np.testing.assert_allclose(solution.w, w, rtol=1e-7)
