"""Coordinate descent for a sparse linear kernel, where a step costs one row's nonzeros."""

import numpy as np

from formulations.contract import Array
from svmqp.runtime.clock import Clock
from svmqp.runtime.compiling import compiled
from svmqp.solvers import tuning
from svmqp.solvers.native.shrinking import Active


def sweep_coordinates(active: Active, worst: float, clock: Clock) -> None:
    """A few passes in random order, with the equalities' multipliers updated after each."""
    _trade_between_copies(active)
    dual, x = active.dual, active.x
    Phi = dual.features()
    rows = np.array(Phi.data), Phi.indices.astype(np.uint32), Phi.indptr.astype(np.uint64)
    root = active.penalty(worst)
    columns = np.ascontiguousarray(dual.E.T * root)
    diag = dual.diagonal + np.einsum("jk,jk->j", columns, columns)
    rest = active.g - dual.curvature * x
    problem = np.column_stack(
        [
            rest,
            dual.curvature,
            np.where(diag > 0, diag, active.stiffness),
            dual.lower,
            dual.upper,
        ]
    )
    dw, multipliers = np.zeros(Phi.shape[1]), np.zeros(len(root))
    shuffle = np.random.default_rng(active.rounds)
    for _ in range(tuning.PASSES):
        multipliers += root * (dual.E @ x - dual.e)
        _sweep(rows, shuffle.permutation(dual.size), columns, problem, x, dw, multipliers)
    active.g = rest + dual.curvature * x + Phi @ dw + columns @ multipliers
    active.y += root * multipliers
    active.cost += tuning.sweep_cost(Phi.nnz, dual.size)
    clock.iterations += tuning.PASSES * dual.size


def _trade_between_copies(active: Active) -> None:
    """Exact steps on pairs of variables with equal rows, such as empty ones with either label.

    Their changes cancel in w, so single steps would need about C passes to go the same way.
    """
    if (twins := active.twins) is None:
        return
    dual, x, g, group = active.dual, active.x, active.g, twins[active.variables]
    order = np.flatnonzero(group >= 0)
    order = order[np.lexsort((g[order], group[order]))]
    # Within a group, the lowest gradient is paired with the highest, and so on inwards.
    first, end = (np.searchsorted(group[order], group[order], side) for side in ("left", "right"))
    place = np.arange(len(order))
    mirror = first + end - 1 - place
    up, down = order[place < mirror], order[mirror[place < mirror]]
    above, below = dual.upper[up] - x[up], x[down] - dual.lower[down]
    with np.errstate(divide="ignore", invalid="ignore"):
        wanted = (g[down] - g[up]) / (dual.curvature[up] + dual.curvature[down])
    step = np.minimum(wanted, np.minimum(above, below))
    step[~np.isfinite(step)] = 0
    x[up] = np.where(step == above, dual.upper[up], x[up] + step)
    x[down] = np.where(step == below, dual.lower[down], x[down] - step)
    g[up] += dual.curvature[up] * step
    g[down] -= dual.curvature[down] * step


@compiled
def _sweep(
    rows: tuple[Array, Array, Array],
    order: Array,
    columns: Array,
    problem: Array,
    x: Array,
    w: Array,
    y: Array,
) -> None:
    """One pass, with w and y kept current.

    `problem` has a row (gradient less its parts in w and y, curvature, curvature, lower, upper)
    per variable, and `columns` has E's columns times the root of their penalty.
    """
    data, indices, indptr = rows
    for j in order:
        slope = problem[j, 0] + problem[j, 1] * x[j]
        for k in range(indptr[j], indptr[j + 1]):
            slope += data[k] * w[indices[k]]
        for k in range(len(y)):
            slope += columns[j, k] * y[k]
        new = min(max(x[j] - slope / problem[j, 2], problem[j, 3]), problem[j, 4])
        step, x[j] = new - x[j], new
        if step:
            for k in range(indptr[j], indptr[j + 1]):
                w[indices[k]] += step * data[k]
            for k in range(len(y)):
                y[k] += step * columns[j, k]
