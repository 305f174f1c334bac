"""A sparse point that meets the equalities."""

from formulations.contract import Array
from svmqp.runtime.compiling import compiled


@compiled
def fill(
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
