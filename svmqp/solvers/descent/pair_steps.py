"""The compiled loops of the working-set method: choosing a block, and solving it in float32."""

from itertools import pairwise

import numpy as np

from formulations.contract import Array
from svmqp.kernels.lanes import INDEX_MASK, larger
from svmqp.runtime.compiling import compiled_in_place, subroutine
from svmqp.solvers.descent import tuning

LARGEST_BLOCK = INDEX_MASK + 1
_LEAST_SCORE = np.float32(1e-3)
"""Of a variable that can move at all; zero is for those that cannot."""


@compiled_in_place
def select(
    g: Array,
    x: Array,
    lower: Array,
    upper: Array,
    kind: Array,
    kinds: int,
    worst: float,
    chosen: Array,
    rise: Array,
    fall: Array,
) -> None:
    """Mark, in each stratum and for each kind of variable, the best one to raise and to lower.

    Equal shares of every kind let a block keep the equalities, however wrong their multipliers
    are. Strata, every so-manyth variable, stand in for a sort and find most of the best. `rise`
    and `fall` have room for a score in each.
    """
    strata = len(rise)
    for wanted in range(kinds):
        for s in range(strata):
            rise[s] = fall[s] = 0
        for layer in range(-(-len(g) // strata)):
            first = np.uint64(layer * strata)
            for s in range(min(strata, len(g) - layer * strata)):
                j = first + np.uint64(s)
                slope, open_ = np.float32(g[j] / worst), (kind[j] == wanted) & ~chosen[j]
                up = max(np.float32(2) - slope, _LEAST_SCORE) * (open_ & (x[j] < upper[j]))
                down = max(np.float32(2) + slope, _LEAST_SCORE) * (open_ & (x[j] > lower[j]))
                rise[s], fall[s] = larger(rise[s], up, layer), larger(fall[s], down, layer)
        for s in range(strata):
            if rise[s] > INDEX_MASK:
                chosen[(rise[s] & INDEX_MASK) * strata + s] = True
            if fall[s] > INDEX_MASK:
                chosen[(fall[s] & INDEX_MASK) * strata + s] = True


def solve_blocks(
    K: Array, starts: Array, variables: Array, E: Array, residual: Array, aims: Array, updates: int
) -> tuple[Array, Array]:
    """Lower each block's violation, by the method of multipliers.

    Args:
        K: The entries of one block after another, which are used up.
        starts: Block p has the variables starts[p]:starts[p + 1].
        variables: The rows (x, gradient, lower, upper, curvature, the Hessian's diagonal with the
            penalty). x and the gradient are updated.
        E: The equalities, times the root of their penalty.
        residual: A row of theirs for each block, which becomes the change in the multipliers.
        aims: For each block, its violation, the factor to lower that by, and the most steps.

    Returns each block's steps, and the rounding error that they add.
    """
    scale = variables[5] = 1 / np.sqrt(variables[5])
    if K.dtype != np.float32:  # Its entries may be out of float32's range until they are scaled.
        own = [scale[start:end] for start, end in pairwise(starts.tolist())]
        K = (K * np.concatenate([np.outer(s, s).ravel() for s in own])).astype(np.float32)
        scale = np.ones(len(scale))
    n, (k, p) = len(scale), residual.shape
    narrow, wide, outcome = np.empty((5 + p, n), np.float32), np.zeros((4, n + p)), np.zeros((2, k))
    narrow[0], narrow[5:] = scale, E * variables[5]
    _solve_blocks(K, starts, variables, E, residual, aims, updates, narrow, wide, outcome)
    return outcome[0].astype(np.int64), outcome[1]


@compiled_in_place
def _solve_blocks(
    K: Array,
    starts: Array,
    variables: Array,
    E: Array,
    residual: Array,
    aims: Array,
    updates: int,
    narrow: Array,
    wide: Array,
    outcome: Array,
) -> None:
    corner, p = 0, len(E)
    for member in range(len(starts) - 1):
        first, end = starts[member], starts[member + 1]
        m, worst, depth, limit = end - first, aims[0, member], aims[1, member], aims[2, member]
        if not m:
            continue
        Q, corner = K[corner:], corner + m * m
        x, scale = variables[0, first:end], variables[5, first:end]
        factor, g, size = narrow[0, first:end], narrow[1, first:end], narrow[2, first:end]
        moved, lower, upper = wide[0, first:end], wide[1, first:end], wide[2, first:end]
        now, multipliers, typical = wide[3], wide[0, starts[-1] :], 0.0
        for j in range(m):
            typical += scale[j] / m
        unit = worst * typical  # The gradient starts near 1.
        for j in range(m):
            g[j], size[j] = variables[1, first + j] * scale[j] / unit, typical / scale[j]
            lower[j] = (variables[2, first + j] - x[j]) / (scale[j] * unit)
            upper[j] = (variables[3, first + j] - x[j]) / (scale[j] * unit)
            row, own = Q[j * m :], factor[j]
            for i in range(m):
                row[i] *= own * factor[i]
            row[j] += variables[4, first + j] * scale[j] * scale[j]
            for k in range(p):
                others = narrow[5 + k, first:end]
                own = others[j]
                for i in range(m):
                    row[i] += own * others[i]

        taken, goal = 0, max(depth, tuning.FIRST_DEPTH)
        for update in range(updates + 1):
            error = 0.0
            for k in range(p):
                total = residual[member, k] / unit
                for j in range(m):
                    total += E[k, first + j] * scale[j] * moved[j]
                now[k] = total
            for j in range(m):
                push = 0.0
                for k in range(p):
                    push += now[k] * narrow[5 + k, first + j]
                error, factor[j] = max(error, abs(push) * size[j]), push
            if update == updates or taken >= limit or (update > 0 and max(goal, error) <= depth):
                break
            for k in range(p):
                multipliers[k] += now[k]
            for j in range(m):
                g[j] += factor[j]
            goal = max(depth, min(goal, error) / 10) if update else goal
            rises, falls, left = narrow[3, first:end], narrow[4, first:end], int(limit) - taken
            taken += _pair_steps(Q, g, moved, lower, upper, size, rises, falls, goal, left)

        length = 0.0
        for j in range(m):
            low, high = variables[2, first + j], variables[3, first + j]
            new = min(max(x[j] + moved[j] * scale[j] * unit, low), high)
            x[j] = low if moved[j] == lower[j] else high if moved[j] == upper[j] else new
            variables[1, first + j] = g[j] * unit / scale[j]
            length += moved[j] * moved[j]
        for k in range(p):
            residual[member, k] = (multipliers[k] + now[k]) * unit - residual[member, k]
            multipliers[k] = 0
        outcome[0, member], outcome[1, member] = taken, tuning.FLOAT32_ERROR * worst * length**0.5


@subroutine
def _pair_steps(
    Q: Array,
    g: Array,
    x: Array,
    lower: Array,
    upper: Array,
    size: Array,
    rises: Array,
    falls: Array,
    goal: float,
    limit: int,
) -> int:
    """Minimise over a box, for a float32 Q with unit diagonal; returns the steps taken.

    Each step minimises in the steepest variable i, then moves the variable j that gains most when
    i follows it. With the equalities as a penalty in Q, this is second-order SMO for any number
    of equalities. Steepness is g times `size`, which undoes the scaling.
    """
    m, one = len(g), np.float32(1)
    for k in range(m):
        rises[k], falls[k] = -one * (x[k] < upper[k]), one * (x[k] > lower[k])
    i = j = np.int64(0)
    step_i = step_j = np.float32(0)
    for steps in range(limit + 1):
        best, row_i, row_j = np.int32(0), Q[i * m :], Q[j * m :]
        for k in range(m):
            slope = g[k] + step_i * row_i[k] + step_j * row_j[k]
            g[k] = slope
            best = larger(best, max(slope * rises[k], slope * falls[k]) * size[k], k)
        i = np.int64(best & INDEX_MASK)
        if steps == limit or not max(g[i] * rises[i], g[i] * falls[i]) * size[i] > goal:
            return steps

        old_i, old_j, j = x[i], 0.0, i
        x[i] = min(max(old_i - g[i], lower[i]), upper[i])
        step_i, step_j = np.float32(x[i] - old_i), np.float32(0)
        if lower[i] < x[i] < upper[i]:
            best, row_i = np.int32(0), Q[i * m :]
            rises[i] = falls[i] = 0
            for k in range(m):
                slope = g[k] + step_i * row_i[k]
                slope = max(slope * rises[k], slope * falls[k])
                curvature = max(one - row_i[k] * row_i[k], np.float32(tuning.LEAST_CURVATURE))
                best = larger(best, slope * abs(slope) / curvature, k)
            if best > INDEX_MASK:
                j = np.int64(best & INDEX_MASK)
                old_j, follow = x[j], -np.float64(row_i[j])
                wanted = -(g[j] + step_i * row_i[j]) / max(
                    1 - follow * follow, tuning.LEAST_CURVATURE
                )
                new_j = min(max(old_j + wanted, lower[j]), upper[j])
                free_i = x[i] + follow * (new_j - old_j)
                new_i = min(max(free_i, lower[i]), upper[i])
                if new_i != free_i:
                    new_j = min(max(old_j + (new_i - x[i]) / follow, lower[j]), upper[j])
                x[i], x[j] = new_i, new_j
                step_i, step_j = np.float32(new_i - old_i), np.float32(new_j - old_j)
        rises[i], falls[i] = -one * (x[i] < upper[i]), one * (x[i] > lower[i])
        rises[j], falls[j] = -one * (x[j] < upper[j]), one * (x[j] > lower[j])
    return limit
