"""Many duals over one kernel matrix, each with a box and Σx = 0, solved without the GIL.

Each member is solved on a working set, which its other rows then join where they are violated.
Members go through these rounds side by side, first in float32 and then exactly.
"""

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import Gram, Stretches
from svmqp.runtime.clock import Clock
from svmqp.runtime.compiling import compiled_in_place
from svmqp.solvers.batch.small_faces import finish_blocks
from svmqp.solvers.descent import tuning
from svmqp.solvers.descent.pair_steps import solve_blocks

SEARCHING, SETTLED, FINISHING, SOLVED, FAILED = range(5)


def optima(
    gram: Gram, rows: Array, starts: Array, terms: Array, likely: Array, clock: Clock
) -> tuple[Array, Array, Array, Array]:
    """x, K·x straight from the kernel, and each member's b and steps; −1 steps if it is unsolved.

    Member p has the variables starts[p]:starts[p + 1], on these `rows` of K. `terms` has their
    (kink, lower, upper, curvature), scaled to kinks of ±1. Some are `likely` to be in the support.
    """
    k, sizes = len(starts) - 1, np.diff(starts)
    working = likely | (sizes <= tuning.WHOLE_MEMBER).repeat(sizes)
    counts = np.add.reduceat(working, starts[:-1])
    state = np.where(counts == sizes, SETTLED, SEARCHING)
    state[counts > tuning.MOST_SUPPORT] = FAILED
    x, values, spare = np.zeros((3, len(rows)))
    b, worst, steps = np.zeros(k), np.ones(k), np.zeros(k, np.int64)
    for _ in range(tuning.MEMBER_ROUNDS):
        if exact := SEARCHING not in state:
            state[state == SETTLED] = FINISHING
        moving = state == (FINISHING if exact else SEARCHING)
        if not moving.any() or clock.expired_after(0):
            break
        part = slice(None) if moving.all() else moving.repeat(sizes)
        chosen = (working if isinstance(part, slice) else working & part).nonzero()[0]
        ends, points, own = chosen.searchsorted(starts), rows[chosen], terms.take(chosen, axis=1)
        owner, dtype = np.arange(k).repeat(np.diff(ends)), np.float64 if exact else np.float32
        K = gram.blocks(Stretches.of(points, ends, points, ends), dtype)

        diagonal = gram.diag[points] + own[3]
        stiffness = np.bincount(owner, diagonal, k) / np.maximum(np.diff(ends), 1)
        root, old = np.sqrt(stiffness), x[chosen]
        gradient = values[chosen] + own[3] * old - own[0] + b[owner]
        variables = np.array([old, gradient, *own[1:], diagonal + stiffness[owner]])
        residual = (root * np.bincount(owner, old, k) * moving)[:, None]
        depth = (tuning.FACE_ACCURACY if exact else tuning.SEARCH_ACCURACY) / worst
        aims = np.array([worst, depth, tuning.MEMBER_STEPS * np.diff(ends) * (depth < 1)])
        narrow = K.astype(np.float32, copy=exact)
        taken, _ = solve_blocks(
            narrow, ends, variables, root[owner][None], residual, aims, tuning.WHOLE_UPDATES
        )
        new, b, steps = variables[0], b + root * residual[:, 0], steps + taken
        if exact:
            state[finish_blocks(K, ends, own, new, b, stiffness, steps) & moving] = FAILED
        x[chosen], support = new, new.nonzero()[0]

        row_ends = np.append(0, (sizes * moving).cumsum())
        stretches = Stretches.of(rows[part], row_ends, points[support], support.searchsorted(ends))
        values[part] = gram.products(stretches, new[support], dtype)
        _choose(starts, terms, x, values, b, moving, state, working, worst, spare)
    return x, values, b, np.where(state == SOLVED, steps, -1)


@compiled_in_place
def _choose(
    starts: Array,
    terms: Array,
    x: Array,
    values: Array,
    b: Array,
    moved: Array,
    state: Array,
    working: Array,
    worst: Array,
    spare: Array,
) -> None:
    """Each member's next state and working set: its support, and the worst of the others."""
    for p in range(len(b)):
        if not moved[p] or state[p] == FAILED:
            continue
        first, end = starts[p], starts[p + 1]
        kink, lower, upper = terms[0, first:end], terms[1, first:end], terms[2, first:end]
        own, g, inside = x[first:end], values[first:end], working[first:end]
        curvature, violation = terms[3, first:end], spare[first:end]
        allowed = tuning.EXACT if state[p] == FINISHING else tuning.SEARCH_ACCURACY
        wrong, support, low, high, intercept = 0, 0, -np.inf, np.inf, b[p]
        for i in range(len(own)):
            tight = kink[i] - g[i] - curvature[i] * own[i]
            least = tight if own[i] < upper[i] else -np.inf
            most = tight if own[i] > lower[i] else np.inf
            low, high = max(low, least), min(high, most)
            violation[i] = max(least - intercept, intercept - most) if own[i] == 0 else -np.inf
            wrong += (violation[i] > allowed) & ~inside[i]
            support += own[i] != 0
        worst[p] = max(max(low - intercept, intercept - high), tuning.EXACT)
        if state[p] == FINISHING and not wrong:
            # With no free variable b has a range, whose ends may be set by any row.
            state[p], b[p] = SOLVED, (low + high) / 2
            continue
        if support + min(wrong, 2 * support) > tuning.MOST_SUPPORT or not worst[p] < np.inf:
            state[p] = FAILED
            continue
        if state[p] == SEARCHING and wrong * tuning.SUPPORT_PER_VIOLATOR <= support:
            state[p] = SETTLED
        room = min(max(2 * support, tuning.FIRST_ROWS), tuning.MOST_SUPPORT // 2)
        cut = low = -tuning.NEAR_KINK
        high, count = worst[p], 0
        for _ in range(20):  # Bisect for a cut that about fills the room.
            count = 0
            for i in range(len(own)):
                count += violation[i] > cut
            if count <= room and (cut == -tuning.NEAR_KINK or 4 * count >= 3 * room):
                break
            low, high = (cut, high) if count > room else (low, cut)
            cut = (low + high) / 2
        cut = cut if count else low
        for i in range(len(own)):
            joins = (violation[i] >= cut) & (room > 0)
            inside[i], room = joins | (own[i] != 0), room - joins
