"""A sparse point that meets the equalities."""

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.problems.dual_form.dual import Dual
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.tolerances import SAME
from svmqp.runtime.compiling import compiled


def cold_start(dual: Dual) -> Iterate:
    """A point that meets the equalities, as far as a greedy change of few variables can."""
    x = np.clip(0.0, dual.lower, dual.upper)
    residual = dual.E @ x - dual.e
    if residual.any() and not dual.simplices and not sparse.issparse(dual.E):
        residual /= dual.equation_sizes
        order = np.random.default_rng(0).permutation(dual.size)
        columns = np.ascontiguousarray(dual.E.T / dual.equation_sizes)
        _fill(columns, residual, x, dual.lower, dual.upper, order[dual.M.in_kernel[order]])
    iterate = Iterate(dual, x, np.zeros(len(dual.e)))
    iterate.meet_simplices()
    return iterate


@compiled
def _fill(
    columns: Array, residual: Array, x: Array, lower: Array, upper: Array, order: Array
) -> None:
    """Coordinate descent on ‖Ex − e‖², which sends one variable after another to a bound.

    It updates x and the residual. The passes are few, since every method mends what is left.
    """
    for _ in range(20):
        for j in order:
            slope = 0.0
            curvature = 0.0
            for k in range(len(residual)):
                slope += columns[j, k] * residual[k]
                curvature += columns[j, k] ** 2
            if curvature > 0 and abs(slope) > SAME * curvature * abs(x[j]):
                new = min(max(x[j] - slope / curvature, lower[j]), upper[j])
                for k in range(len(residual)):
                    residual[k] += columns[j, k] * (new - x[j])
                x[j] = new
