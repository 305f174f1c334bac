"""The compiled loops of the working-set method: choosing a block, and solving it in float32."""

import numpy as np

from formulations.contract import Array
from svmqp.kernels.lanes import INDEX_MASK, larger
from svmqp.runtime.compiling import compiled
from svmqp.solvers import tuning

LARGEST_BLOCK = INDEX_MASK + 1
_LEAST_SCORE = np.float32(1e-3)
"""Of a variable that can move at all; zero is for those that cannot."""


@compiled
def select(
    g: Array,
    x: Array,
    lower: Array,
    upper: Array,
    kind: Array,
    kinds: int,
    strata: int,
    worst: float,
    chosen: Array,
) -> None:
    """Mark, in each stratum and for each kind of variable, the best one to raise and to lower.

    Equal shares of every kind let a block keep the equalities, however wrong their multipliers
    are. Strata, every so-manyth variable, stand in for a sort and find most of the best.
    """
    rise, fall = np.empty(strata, np.int32), np.empty(strata, np.int32)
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
            for best in (rise[s], fall[s]):
                if best > INDEX_MASK:
                    chosen[(best & INDEX_MASK) * strata + s] = True


@compiled
def solve_block(
    Q: Array,
    unscaled: Array,
    variables: Array,
    equations: Array,
    residual: Array,
    worst: float,
    depth: float,
    updates: int,
    limit: int,
) -> tuple[int, float]:
    """Lower a block's violation by the factor `depth`, by the method of multipliers.

    `variables` has the rows (x, gradient, lower, upper, curvature, scale), where scale brings the
    Hessian's diagonal to 1, penalty included. The equalities come times the root of their penalty.
    x and the gradient are updated, `residual` becomes the change in the multipliers, and Q, the
    block of K that still needs the factors `unscaled`, is used up.

    Returns the steps taken and the rounding error that they add.
    """
    m, p = len(Q), len(residual)
    x, gradient, scale = variables[0], variables[1], variables[5]
    E, g = np.empty((p, m), np.float32), np.empty(m, np.float32)
    moved, lower, upper, factor = np.zeros(m), np.empty(m), np.empty(m), np.empty(m, np.float32)
    size, typical = np.empty(m, np.float32), 0.0
    for j in range(m):
        typical += scale[j] / m
    unit = worst * typical  # The gradient starts near 1.
    for j in range(m):
        factor[j], g[j] = unscaled[j], gradient[j] * scale[j] / unit
        size[j] = typical / scale[j]
        lower[j] = (variables[2, j] - x[j]) / (scale[j] * unit)
        upper[j] = (variables[3, j] - x[j]) / (scale[j] * unit)
        for k in range(p):
            E[k, j] = equations[k, j] * scale[j]
    for i in range(m):
        own = factor[i]
        for j in range(m):
            Q[i, j] *= own * factor[j]
        Q[i, i] += variables[4, i] * scale[i] ** 2
        for k in range(p):
            own = E[k, i]
            for j in range(m):
                Q[i, j] += own * E[k, j]

    now, multipliers, push = np.empty(p), np.zeros(p), np.empty(m)
    taken, goal = 0, max(depth, tuning.FIRST_DEPTH)
    for update in range(updates + 1):
        for k in range(p):
            now[k] = residual[k] / unit
            for j in range(m):
                now[k] += equations[k, j] * scale[j] * moved[j]
        error = 0.0
        for j in range(m):
            push[j] = 0
            for k in range(p):
                push[j] += now[k] * E[k, j]
            error = max(error, abs(push[j]) * size[j])
        if update == updates or taken >= limit or (update > 0 and max(goal, error) <= depth):
            break
        for k in range(p):
            multipliers[k] += now[k]
        for j in range(m):
            g[j] += push[j]
        goal = max(depth, min(goal, error) / 10) if update else goal
        taken += _pair_steps(Q, g, moved, lower, upper, size, goal, limit - taken)

    length = 0.0
    for j in range(m):
        new = min(max(x[j] + moved[j] * scale[j] * unit, variables[2, j]), variables[3, j])
        x[j] = (
            variables[2, j]
            if moved[j] == lower[j]
            else variables[3, j]
            if moved[j] == upper[j]
            else new
        )
        gradient[j] = g[j] * unit / scale[j]
        length += moved[j] ** 2
    for k in range(p):
        residual[k] = (multipliers[k] + now[k]) * unit - residual[k]
    return taken, tuning.FLOAT32_ERROR * worst * np.sqrt(length)


@compiled
def _pair_steps(
    Q: Array, g: Array, x: Array, lower: Array, upper: Array, size: Array, goal: float, limit: int
) -> int:
    """Minimise over a box, for a float32 Q with unit diagonal; returns the steps taken.

    Each step minimises in the steepest variable i, then moves the variable j that gains most when
    i follows it. With the equalities as a penalty in Q, this is second-order SMO for any number
    of equalities. Steepness is g times `size`, which undoes the scaling.
    """
    m, one = len(g), np.float32(1)
    rises, falls = np.empty(m, np.float32), np.empty(m, np.float32)
    for k in range(m):
        rises[k], falls[k] = -one * (x[k] < upper[k]), one * (x[k] > lower[k])
    i = j = np.int64(0)
    step_i = step_j = np.float32(0)
    for steps in range(limit + 1):
        best, row_i, row_j = np.int32(0), Q[i], Q[j]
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
            best, row_i = np.int32(0), Q[i]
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
        for at in (i, j):
            rises[at], falls[at] = -one * (x[at] < upper[at]), one * (x[at] > lower[at])
    return limit
