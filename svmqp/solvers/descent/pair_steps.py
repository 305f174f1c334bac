"""The compiled loops of the working-set method: choosing a block, and solving it in float32.

On a block, the step d minimises ½dᵀQd + gᵀd over a box, for Q = K + curvature + ρEᵀE. It is scaled
so that Q has a unit diagonal and g starts near 1, which keeps every value in float32's range.

A search for the best variable packs each score and its index into one integer, with `larger`. So
the search is a plain maximum, which vectorises.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.kernels.lanes import INDEX_MASK, larger
from svmqp.runtime.compiling import compiled_in_place, subroutine
from svmqp.solvers.descent.accuracy import FLOAT32_ERROR, LEAST_CURVATURE

LARGEST_BLOCK = INDEX_MASK + 1
"""The indices that fit beside a score."""
FIRST_DEPTH = 0.03
"""The depth before y is first updated. Any more would be spent on the wrong multipliers."""


@compiled_in_place
def select(
    g: Array,
    box: tuple[Array, Array, Array],
    kind: Array,
    kinds: int,
    worst: float,
    chosen: Array,
    scores: Array,
) -> None:
    """Mark, in each stratum and for each kind of variable, the best one to raise and to lower.

    Equal shares of every kind let a block keep the equalities, however wrong their multipliers
    are. Strata stand in for a sort and find most of the best: variable j is in stratum j mod
    `strata`. `box` is (x, lower, upper), and `scores` is room of shape (2, strata).
    """
    x, lower, upper = box
    best_rise = scores[0]
    best_fall = scores[1]
    strata = len(best_rise)
    # A variable that can move has a positive score. Multiplying by a mask vectorises.
    neutral = np.float32(2)
    least = np.float32(1e-3)
    for wanted in range(kinds):
        for s in range(strata):
            best_rise[s] = 0
            best_fall[s] = 0
        for layer in range((len(g) + strata - 1) // strata):
            first = np.uint64(layer * strata)
            for s in range(min(strata, len(g) - layer * strata)):
                j = first + np.uint64(s)
                slope = np.float32(g[j] / worst)
                eligible = (kind[j] == wanted) & ~chosen[j]
                rise = max(neutral - slope, least) * (eligible & (x[j] < upper[j]))
                fall = max(neutral + slope, least) * (eligible & (x[j] > lower[j]))
                best_rise[s] = larger(best_rise[s], rise, layer)
                best_fall[s] = larger(best_fall[s], fall, layer)
        for s in range(strata):
            if best_rise[s] > INDEX_MASK:
                chosen[(best_rise[s] & INDEX_MASK) * strata + s] = True
            if best_fall[s] > INDEX_MASK:
                chosen[(best_fall[s] & INDEX_MASK) * strata + s] = True


def solve_blocks(
    K: Array, starts: Array, variables: Array, E: Array, residual: Array, aims: Array, updates: int
) -> tuple[Array, Array]:
    """Lower each block's violation, by the method of multipliers.

    Args:
        K: The entries of one block after another, which are overwritten.
        starts: Block p has the variables starts[p]:starts[p + 1].
        variables: The rows (x, gradient, lower, upper, curvature, the Hessian's diagonal with the
            penalty). x and the gradient are updated, and the last row is overwritten.
        E: The equalities, times the root of their penalty.
        residual: A row of theirs for each block, which becomes the change in the multipliers.
        aims: For each block, its violation, the factor to lower that by, and the most steps.
        updates: The most updates of the multipliers.

    Returns each block's steps, and the rounding error that they add.
    """
    scale = 1 / np.sqrt(variables[5])
    variables[5] = scale
    narrow = np.empty((6, len(scale)), np.float32)
    if K.dtype == np.float32:
        narrow[0] = scale
    else:  # Its entries may be out of float32's range until they are scaled.
        scales = [scale[start:end] for start, end in pairwise(starts.tolist())]
        K = (K * np.concatenate([np.outer(s, s).ravel() for s in scales])).astype(np.float32)
        narrow[0] = 1
    scaled_E = (E * scale).astype(np.float32, order="C")
    wide = np.zeros((5, len(scale) + len(E)))
    outcome = np.zeros((2, len(residual)))
    equalities = E, scaled_E, residual
    _solve_blocks(K, starts, variables, equalities, aims, updates, (narrow, wide, outcome))
    return outcome[0].astype(np.int64), outcome[1]


class ScaledBlock(NamedTuple):
    """One block's problem in the scaled step d. Only d and its bounds are in float64."""

    Q: Array
    """Row after row."""
    g: Array
    d: Array
    lower: Array
    upper: Array
    weight: Array
    """g times this is the unscaled gradient, relative to the first violation."""
    rises: Array
    """−1 where d can rise, else 0. So max(g·rises, g·falls) is the violation, with no branch."""
    falls: Array
    """1 where d can fall, else 0."""


@compiled_in_place
def _solve_blocks(
    K: Array,
    starts: Array,
    variables: Array,
    equalities: tuple[Array, Array, Array],
    aims: Array,
    updates: int,
    room: tuple[Array, Array, Array],
) -> None:
    """The loop of `solve_blocks`. It allocates nothing, and works in the rows of `room`."""
    E, scaled_E, residual = equalities
    narrow, wide, outcome = room
    imbalance = wide[3]
    multipliers = wide[4]
    corner = 0
    for p in range(len(starts) - 1):
        first = starts[p]
        end = starts[p + 1]
        if first == end:
            continue
        block = ScaledBlock(
            Q=K[corner:],
            g=narrow[1, first:end],
            weight=narrow[2, first:end],
            rises=narrow[3, first:end],
            falls=narrow[4, first:end],
            d=wide[0, first:end],
            lower=wide[1, first:end],
            upper=wide[2, first:end],
        )
        corner += (end - first) * (end - first)
        worst = aims[0, p]
        depth = aims[1, p]
        most_steps = int(aims[2, p])
        unit = _scale(block, variables, first, narrow[0, first:end], scaled_E, worst)

        taken = 0
        goal = max(depth, FIRST_DEPTH)
        push = narrow[5, first:end]
        for update in range(updates + 1):
            # An update adds √ρ(Ex − e) to the multipliers, which adds `push` to g.
            for k in range(len(E)):
                total = residual[p, k] / unit
                for j in range(end - first):
                    total += E[k, first + j] * variables[5, first + j] * block.d[j]
                imbalance[k] = total
            error = _find_push(block, scaled_E, first, imbalance, push)
            converged = update > 0 and max(goal, error) <= depth
            if converged or update == updates or taken >= most_steps:
                break
            for k in range(len(E)):
                multipliers[k] += imbalance[k]
            for j in range(end - first):
                block.g[j] += push[j]
            if update > 0:
                goal = max(depth, min(goal, error) / 10)
            taken += _pair_steps(block, goal, most_steps - taken)

        for k in range(len(E)):
            residual[p, k] = (multipliers[k] + imbalance[k]) * unit - residual[p, k]
            multipliers[k] = 0
        outcome[0, p] = taken
        outcome[1, p] = FLOAT32_ERROR * worst * _unscale(block, variables, first, unit)


@subroutine
def _scale(
    block: ScaledBlock, variables: Array, first: int, K_scale: Array, scaled_E: Array, worst: float
) -> float:
    """Fill in the block, whose Q holds K. Returns the `unit` for which Δx = d·scale·unit."""
    size = len(block.g)
    typical = 0.0
    for j in range(size):
        typical += variables[5, first + j] / size
    unit = worst * typical
    for j in range(size):
        x = variables[0, first + j]
        scale = variables[5, first + j]
        block.g[j] = variables[1, first + j] * scale / unit
        block.lower[j] = (variables[2, first + j] - x) / (scale * unit)
        block.upper[j] = (variables[3, first + j] - x) / (scale * unit)
        block.weight[j] = typical / scale

        row = block.Q[j * size :]
        factor = K_scale[j]
        for i in range(size):
            row[i] *= factor * K_scale[i]
        row[j] += variables[4, first + j] * scale * scale
        for k in range(len(scaled_E)):
            equality = scaled_E[k, first:]
            factor = equality[j]
            for i in range(size):
                row[i] += factor * equality[i]
    return unit


@subroutine
def _find_push(
    block: ScaledBlock, scaled_E: Array, first: int, imbalance: Array, push: Array
) -> float:
    """Set push = Eᵀ·imbalance, and return its largest entry as a violation."""
    largest = 0.0
    for j in range(len(push)):
        total = 0.0
        for k in range(len(scaled_E)):
            total += imbalance[k] * scaled_E[k, first + j]
        push[j] = total
        largest = max(largest, abs(total) * block.weight[j])
    return largest


@subroutine
def _unscale(block: ScaledBlock, variables: Array, first: int, unit: float) -> float:
    """Write x and its gradient back, with x exactly on any bound that d reached. Returns ‖d‖."""
    squares = 0.0
    for j in range(len(block.d)):
        lower = variables[2, first + j]
        upper = variables[3, first + j]
        scale = variables[5, first + j]
        if block.d[j] == block.lower[j]:
            x = lower
        elif block.d[j] == block.upper[j]:
            x = upper
        else:
            x = min(max(variables[0, first + j] + block.d[j] * scale * unit, lower), upper)
        variables[0, first + j] = x
        variables[1, first + j] = block.g[j] * unit / scale
        squares += block.d[j] * block.d[j]
    return float(squares**0.5)


@subroutine
def _pair_steps(block: ScaledBlock, goal: float, most_steps: int) -> int:
    """Take steps until the violation is at most `goal`, and return their number.

    Each step minimises in the steepest variable i, then moves the variable j that gains most when
    i follows it: gⱼ²/(1 − Qᵢⱼ²). With the equalities as a penalty in Q, this is second-order SMO
    for any number of equalities.
    """
    Q, g, d, lower, upper, weight, rises, falls = block
    size = len(g)
    one = np.float32(1)
    for k in range(size):
        rises[k] = -one * (d[k] < upper[k])
        falls[k] = one * (d[k] > lower[k])
    i = j = np.int64(0)
    step_i = step_j = np.float32(0)
    for steps in range(most_steps + 1):
        # One pass adds the last step to g, and finds the steepest variable.
        best = np.int32(0)
        row_i = Q[i * size :]
        row_j = Q[j * size :]
        for k in range(size):
            slope = g[k] + step_i * row_i[k] + step_j * row_j[k]
            g[k] = slope
            best = larger(best, max(slope * rises[k], slope * falls[k]) * weight[k], k)
        i = j = np.int64(best & INDEX_MASK)
        if steps == most_steps or not max(g[i] * rises[i], g[i] * falls[i]) * weight[i] > goal:
            return steps

        old_i = d[i]
        d[i] = min(max(old_i - g[i], lower[i]), upper[i])
        step_i = np.float32(d[i] - old_i)
        step_j = np.float32(0)
        if lower[i] < d[i] < upper[i]:  # Only then can it follow another.
            best = np.int32(0)
            row_i = Q[i * size :]
            rises[i] = falls[i] = 0
            for k in range(size):
                slope = g[k] + step_i * row_i[k]
                slope = max(slope * rises[k], slope * falls[k])
                curvature = max(one - row_i[k] * row_i[k], np.float32(LEAST_CURVATURE))
                best = larger(best, slope * abs(slope) / curvature, k)
            if best > INDEX_MASK:
                j = np.int64(best & INDEX_MASK)
                step_j = _move_pair(block, i, j, g[j] + step_i * row_i[j], -np.float64(row_i[j]))
                step_i = np.float32(d[i] - old_i)
        for moved in (i, j):
            rises[moved] = -one * (d[moved] < upper[moved])
            falls[moved] = one * (d[moved] > lower[moved])
    return most_steps


@subroutine
def _move_pair(
    block: ScaledBlock, i: np.int64, j: np.int64, slope: float, follow: float
) -> np.float32:
    """Minimise along Δdᵢ = follow·Δdⱼ, as far as either bound allows. Returns Δdⱼ."""
    d, lower, upper = block.d, block.lower, block.upper
    old_j = d[j]
    wanted = -slope / max(1 - follow * follow, LEAST_CURVATURE)
    new_j = min(max(old_j + wanted, lower[j]), upper[j])
    unclipped_i = d[i] + follow * (new_j - old_j)
    new_i = min(max(unclipped_i, lower[i]), upper[i])
    if new_i != unclipped_i:
        new_j = min(max(old_j + (new_i - d[i]) / follow, lower[j]), upper[j])
    d[i] = new_i
    d[j] = new_j
    return np.float32(new_j - old_j)
