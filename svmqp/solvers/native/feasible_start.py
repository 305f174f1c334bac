"""A sparse point that meets the equalities."""

import numpy as np

from formulations.contract import Array
from svmqp.problems.dual import Form
from svmqp.runtime.compiling import compiled


def starting_point(form: Form, near: Array | float = 0.0) -> Array:
    """A point that meets the equalities, as far as a greedy change of few variables can."""
    x = np.clip(near, form.lower, form.upper)
    residual = (form.E @ x - form.e) / form.equation_sizes
    if residual.any():
        order = np.random.default_rng(0).permutation(form.size)
        columns = np.ascontiguousarray(form.E.T / form.equation_sizes)
        _fill(columns, residual, x, form.lower, form.upper, order[form.live[order] > 0])
    return x


@compiled
def _fill(
    columns: Array, residual: Array, x: Array, lower: Array, upper: Array, order: Array
) -> None:
    """Coordinate descent on ‖Ex − e‖², which sends one variable after another to a bound."""
    for _ in range(20):
        for j in order:
            slope = length = 0.0
            for k in range(len(residual)):
                slope += columns[j, k] * residual[k]
                length += columns[j, k] ** 2
            if length > 0 and abs(slope) > 1e-13 * length * abs(x[j]):
                new = min(max(x[j] - slope / length, lower[j]), upper[j])
                for k in range(len(residual)):
                    residual[k] += columns[j, k] * (new - x[j])
                x[j] = new
