"""The compiled inner loops of the descent methods."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from formulations.contract import Array
from svmqp.runtime.compiling import compiled

LARGEST_BLOCK = 1 << 13
_INDEX = LARGEST_BLOCK - 1


@intrinsic  # type: ignore[untyped-decorator]
def _larger(context: Any, best: Any, score: Any, index: Any) -> Any:
    """max(best, the bits of a float32 score with `index` in the lowest ones), in 32 bits.

    Floats order like their bits, and LLVM vectorises an integer maximum but not an argmax.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        best, score, index = arguments
        bits = builder.and_(builder.bitcast(score, best.type), best.type(~_INDEX))
        key = builder.or_(bits, builder.trunc(index, best.type))
        return builder.select(builder.icmp_signed(">", key, best), key, best)

    return types.int32(types.int32, types.float32, types.int64), build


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


@compiled
def select(
    g: Array, x: Array, lower: Array, upper: Array, kind: Array, strata: int, chosen: Array
) -> None:
    """Mark, in each stratum and for each kind of variable, the best one to raise and to lower.

    Equal shares of every kind let a block keep the equalities, however wrong their multipliers
    are. Strata stand in for a sort: they find most of the best, in one pass.
    """
    kinds = 4
    score = np.full((strata, 2 * kinds), -np.inf)
    best = np.full((strata, 2 * kinds), -1)
    stratum = 0
    for j in range(len(g)):
        if not chosen[j]:
            slot = 2 * kind[j]
            if -g[j] > score[stratum, slot] and x[j] < upper[j]:
                score[stratum, slot], best[stratum, slot] = -g[j], j
            if g[j] > score[stratum, slot + 1] and x[j] > lower[j]:
                score[stratum, slot + 1], best[stratum, slot + 1] = g[j], j
        stratum = stratum + 1 if stratum + 1 < strata else 0
    for j in best.ravel():
        if j >= 0:
            chosen[j] = True


@compiled
def normalise(Q: Array, scale: Array, softness: Array, E: Array) -> None:
    """Q ← scale·Q·scale + diag(softness) + EᵀE."""
    for i in range(len(Q)):
        row, own = Q[i], scale[i]
        for j in range(len(row)):
            row[j] *= own * scale[j]
        row[i] += softness[i]
        for k in range(len(E)):
            equation, own = E[k], E[k, i]
            for j in range(len(row)):
                row[j] += own * equation[j]


@compiled
def pair_steps(
    Q: Array, g: Array, x: Array, lower: Array, upper: Array, goal: float, limit: int
) -> int:
    """Minimise over a box, for a float32 Q with unit diagonal; returns the steps taken.

    Each step minimises in the steepest variable i, then moves the variable j that gains most when
    i follows it. With the equalities as a penalty in Q, this is second-order SMO for any number
    of equalities.
    """
    m, one = len(g), np.float32(1)
    rises, falls = np.empty(m, np.float32), np.empty(m, np.float32)
    for k in range(m):
        rises[k], falls[k] = -one * (x[k] < upper[k]), one * (x[k] > lower[k])
    i = j = 0
    step_i = step_j = np.float32(0)
    for steps in range(limit + 1):
        best, row_i, row_j = np.int32(0), Q[i], Q[j]
        for k in range(m):
            slope = g[k] + step_i * row_i[k] + step_j * row_j[k]
            g[k] = slope
            best = _larger(best, max(slope * rises[k], slope * falls[k]), k)
        i = best & _INDEX
        if steps == limit or not max(g[i] * rises[i], g[i] * falls[i]) > goal:
            return steps

        old_i, old_j, j = x[i], 0.0, i
        x[i] = min(max(old_i - g[i], lower[i]), upper[i])
        step_i, step_j = np.float32(x[i] - old_i), np.float32(0)
        if lower[i] < x[i] < upper[i]:
            best, row_i = np.int32(0), Q[i]
            rises[i] = falls[i] = 0
            for k in range(m):
                slope = g[k] + step_i * row_i[k]
                slope = max(slope * rises[k], slope * falls[k])
                curvature = max(one - row_i[k] * row_i[k], np.float32(1e-6))
                best = _larger(best, slope * abs(slope) / curvature, k)
            if best > _INDEX:
                j = best & _INDEX
                old_j, follow = x[j], -np.float64(row_i[j])
                wanted = -(g[j] + step_i * row_i[j]) / max(1 - follow * follow, 1e-6)
                new_j = min(max(old_j + wanted, lower[j]), upper[j])
                free_i = x[i] + follow * (new_j - old_j)
                new_i = min(max(free_i, lower[i]), upper[i])
                if new_i != free_i:
                    new_j = min(max(old_j + (new_i - x[i]) / follow, lower[j]), upper[j])
                x[i], x[j] = new_i, new_j
                step_i, step_j = np.float32(new_i - old_i), np.float32(new_j - old_j)
        for k in (i, j):
            rises[k], falls[k] = -one * (x[k] < upper[k]), one * (x[k] > lower[k])
    return limit


@compiled
def coordinate_sweep(
    rows: tuple[Array, Array, Array],
    order: Array,
    columns: Array,
    problem: Array,
    x: Array,
    w: Array,
    y: Array,
) -> None:
    """One pass of coordinate descent for a sparse linear kernel, with w and y kept current.

    `problem` has a row (gradient less its parts in w and y, softness, curvature, lower, upper)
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
