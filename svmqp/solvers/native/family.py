"""Many duals over one kernel matrix, each with a box and Σx = 0, solved without the GIL.

Each member is solved on a working set, which its other rows then join where they are violated.
Members go through these rounds together, and share the kernel's blocks and products.
"""

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import Gram, distinct_points
from svmqp.kernels.lanes import INDEX_MASK, larger
from svmqp.runtime.clock import Clock
from svmqp.runtime.compiling import compiled

ROUGH, CLOSE = 1e-2, 1e-4
"""The violations at which the support is mostly known, and at which the free set is usually right
and so worth a factorisation."""
EXACT = 1e-12
"""Well under any accuracy that a check asks for, and above rounding."""
SNAP = 1e-12
"""A step this close to its bound has missed it only by rounding."""
SINGULAR = 1e-11
"""A pivot this far below its diagonal entry leaves the multipliers open."""
WORK, STEP_COST, FACTORISATIONS = 10_000_000, 100, 12
"""A member's steps may visit about as many entries as a single solve would take time for, and one
step costs so many beside its rows. A harder problem is for the general methods."""
CALL_WORK = 50 * WORK
"""Half a second, after which Ctrl-C and the time limit get their turn."""
FIRST_ROWS = 48
"""In a first working set that has nothing to go by, and the fewest that a round may add."""
MOST_ROWS = 1000
"""With more support than this, a member's time is not in Python, and the general methods win."""
NEAR = 0.05
"""A row this close to its kink is likely to cross it, and is worth a place in the working set."""
SETTLED = 4
"""With this many support vectors to each violated row, the next round may be the last."""
ROUNDS = 16
"""Working sets grow fast, so a member that needs more rounds is going in circles."""
SEARCHING, FINISHING, SOLVED, FAILED = range(4)


def optima(
    gram: Gram, rows: Array, starts: Array, terms: Array, likely: Array, clock: Clock
) -> tuple[Array, Array, Array, Array]:
    """x, K·x straight from the kernel, and each member's b and steps; −1 steps if it is unsolved.

    Member p has the variables starts[p]:starts[p + 1], on these `rows` of K. `terms` has their
    (kink, lower, upper, curvature), scaled to kinks of ±1. Some are `likely` to be in the support.
    """
    k, sizes = len(starts) - 1, np.diff(starts)
    owner, working = np.repeat(np.arange(k), sizes), likely.copy()
    x, values, b, steps = np.zeros(len(rows)), np.zeros(len(rows)), np.zeros(k), np.zeros(k, int)
    state = np.where(sizes <= 2 * FIRST_ROWS, FINISHING, SEARCHING)
    for side in np.flatnonzero(terms[0] < 0), np.flatnonzero(terms[0] > 0):
        stride = -(-np.bincount(owner[side]) // (FIRST_ROWS // 2)) * (state == SEARCHING)
        working[side[np.arange(len(side)) % np.maximum(stride, 1)[owner[side]] == 0]] = True
    state[np.bincount(owner, working) > MOST_ROWS] = FAILED
    points, place = distinct_points(rows, len(gram.diag))
    chosen = np.flatnonzero(working & (state != FAILED)[owner])
    for _ in range(ROUNDS):
        if not len(chosen) or clock.expired_after(0):
            break
        some, places = distinct_points(place[chosen], len(points))
        own, ends, some = x[chosen], np.searchsorted(chosen, starts), points[some]
        K = np.ascontiguousarray(gram.block(some, some), np.float64)
        _solve(K, ends, places, terms.take(chosen, axis=1), own, b, state, steps)
        x[chosen], support = own, chosen[own != 0]
        if not len(support):
            break
        dtype = np.float64 if (state == FINISHING).any() else np.float32
        if k == 1:
            values = gram.product(rows, rows[support], x[support], dtype).astype(np.float64)
        else:
            used, slots = distinct_points(place[support], len(points))
            K = np.ascontiguousarray(gram.block(points[used], points), np.float64)
            _products(K, starts, place, np.searchsorted(support, starts), slots, x[support], values)
        chosen = _choose(starts, terms, x, values, b, state, working)
    # With no free variable b has a range, whose ends may be set by rows outside the working set.
    tight = terms[0] - values - terms[3] * x
    low = np.maximum.reduceat(np.where(x < terms[2], tight, -np.inf), starts[:-1])
    high = np.minimum.reduceat(np.where(x > terms[1], tight, np.inf), starts[:-1])
    return x, values, (low + high) / 2, np.where(state == SOLVED, steps, -1)


@compiled
def _products(
    K: Array, starts: Array, place: Array, ends: Array, slots: Array, x: Array, values: Array
) -> None:
    """K·x for each member that has some of this x. `slots` are rows of K, and `place` columns."""
    for p in range(len(starts) - 1):
        own, at = values[starts[p] : starts[p + 1]], place[starts[p] : starts[p + 1]]
        for j in range(ends[p], ends[p + 1]):
            row, weight, first = K[slots[j]], x[j], j == ends[p]
            for i in range(len(own)):
                own[i] = (0.0 if first else own[i]) + weight * row[np.uint64(at[i])]


@compiled
def _choose(
    starts: Array, terms: Array, x: Array, values: Array, b: Array, state: Array, working: Array
) -> Array:
    """The next working sets: the support, and the worst of the others."""
    chosen, size, violation = np.empty(len(x), np.int64), 0, np.empty(len(x))
    for p in range(len(b)):
        if state[p] >= SOLVED:
            continue
        span, wrong, support, worst = range(starts[p], starts[p + 1]), 0, 0, 0.0
        allowed = EXACT if state[p] == FINISHING else ROUGH
        for i in span:
            excess = values[i] + b[p] - terms[0, i]
            own = -excess if terms[1, i] == 0 else excess if terms[2, i] == 0 else abs(excess)
            violation[i] = own = own if x[i] == 0 else -np.inf
            wrong += (own > allowed) & ~working[i]
            support, worst = support + (x[i] != 0), max(worst, own)
        if state[p] == FINISHING and not wrong:
            state[p] = SOLVED
        elif support + min(wrong, 4 * support) > MOST_ROWS:
            state[p] = FAILED
        else:
            state[p] = FINISHING if wrong * SETTLED <= support else SEARCHING
            room, low, high = min(max(2 * support, FIRST_ROWS), MOST_ROWS // 2), -NEAR, worst
            cut, own_violation = low, violation[starts[p] : starts[p + 1]]
            for _ in range(20):  # Bisect for a cut that about fills the room.
                count = 0
                for i in range(len(own_violation)):
                    count += own_violation[i] > cut
                if count <= room and (cut == -NEAR or 4 * count >= 3 * room):
                    break
                low, high = (cut, high) if count > room else (low, cut)
                cut = (low + high) / 2
            cut = cut if count else low
            for i in span:
                joins = violation[i] >= cut and room > 0
                working[i], chosen[size], room = joins or x[i] != 0, i, room - joins
                size += working[i]
    return chosen[:size]


@compiled
def _solve(
    K: Array,
    starts: Array,
    places: Array,
    terms: Array,
    x: Array,
    b: Array,
    state: Array,
    taken: Array,
) -> None:
    """Each member on its working set, which stands at these `places` of K."""
    left = CALL_WORK
    for p in range(len(b)):
        first, m = starts[p], starts[p + 1] - starts[p]
        own, at = x[first : first + m], places[first : first + m]
        lower, upper = terms[1, first : first + m], terms[2, first : first + m]
        Q, g = np.empty((m, m)), np.empty(m)
        for i in range(m):
            row, total = K[at[i]], 0.0
            for j in range(m):
                Q[i, j] = row[np.uint64(at[j])]
            Q[i, i] += terms[3, first + i]
            for j in range(m):
                total += Q[i, j] * own[j]
            g[i] = total - terms[0, first + i]
        goal, done = ROUGH if state[p] == SEARCHING else CLOSE, m == 0
        for _ in range(FACTORISATIONS * (m > 0)):
            limit = max(min(WORK // (m + STEP_COST) - taken[p], left // (m + STEP_COST)), 0)
            steps, b[p] = _pair_steps(Q, g, own, lower, upper, b[p], goal, limit)
            taken[p], left = taken[p] + steps, left - steps * (m + STEP_COST)
            if steps == limit:
                break
            if state[p] == SEARCHING:
                done = True
                break
            b[p], done = _finish(Q, g, own, lower, upper, b[p])
            if done:
                break
            goal = max(goal / 10, EXACT)
        state[p] = state[p] if done else FAILED


@compiled
def _pair_steps(
    Q: Array, g: Array, x: Array, lower: Array, upper: Array, b: float, goal: float, limit: int
) -> tuple[int, float]:
    """SMO with second-order selection (Fan, Chen and Lin, 2005). Returns the steps, and b."""
    m = len(g)
    movable, diagonal = np.empty((2, m), np.float32), np.empty(m)
    rises, falls = movable[0], movable[1]
    for k in range(m):
        rises[k], falls[k], diagonal[k] = x[k] < upper[k], x[k] > lower[k], Q[k, k]
    i = j = np.int64(0)
    step = 0.0
    for steps in range(limit):
        best, row_i, row_j = np.int32(0), Q[i], Q[j]
        for k in range(m):
            g[k] += step * (row_i[k] - row_j[k])
            slope = np.float32(g[k] + b)
            best = larger(best, max(-slope * rises[k], slope * falls[k]), k)
        i = np.int64(best & INDEX_MASK)
        if not max(-(g[i] + b) * rises[i], (g[i] + b) * falls[i]) > goal:
            return steps, b
        sign, partners = (1.0, falls) if g[i] + b < 0 else (-1.0, rises)
        best, row_i, own, least = np.int32(0), Q[i], g[i], SINGULAR * diagonal[i] + 1e-30
        for k in range(m):
            slope = np.float32(sign * (g[k] - own)) * partners[k]
            curvature = np.float32(max(diagonal[i] + diagonal[k] - 2 * row_i[k], least))
            best = larger(best, slope * abs(slope) / curvature, k)
        if best <= INDEX_MASK:  # Only b was wrong.
            b, step = -own, 0.0
            continue
        j = np.int64(best & INDEX_MASK)
        i, j = (i, j) if sign > 0 else (j, i)
        step = (g[j] - g[i]) / max(diagonal[i] + diagonal[j] - 2 * Q[i, j], least)
        room_i, room_j = upper[i] - x[i], x[j] - lower[j]
        step = min(step, room_i, room_j)
        reach = step + SNAP * (step + abs(x[i]) + abs(x[j]))
        x[i] = upper[i] if room_i <= reach else x[i] + step
        x[j] = lower[j] if room_j <= reach else x[j] - step
        for at in (i, j):
            rises[at], falls[at] = x[at] < upper[at], x[at] > lower[at]
        at = i if rises[i] else j
        b = -(g[at] + step * (Q[i, at] - Q[j, at]))
    return limit, b


@compiled
def _finish(
    Q: Array, g: Array, x: Array, lower: Array, upper: Array, b: float
) -> tuple[float, bool]:
    """Newton's step on the free variables, up to the first bound. Returns b, and whether that is
    the optimum. With no free variable, b is the middle of its range."""
    m, count, free = len(g), 0, np.empty(len(g), np.int64)
    for k in range(m):
        free[count] = k
        count += lower[k] < x[k] < upper[k]
    if count:
        # The first free variable keeps Σx = 0. The last row of L is the right-hand side.
        n, first = count - 1, free[0]
        L, column, move = np.zeros((count + 3, count)), np.empty(count + 3), np.zeros(count)
        for i in range(count):
            k = free[min(i + 1, n)]
            for j in range(min(i + 1, n)):
                other = free[j + 1]
                entry = Q[k, other] - Q[first, other] - Q[k, first] + Q[first, first]
                L[i, j] = entry if i < n else g[first] - g[other]
        for j in range(n):
            for i in range(j, count, 4):  # Four rows share each load of row j.
                s0 = s1 = s2 = s3 = 0.0
                for k in range(j):
                    own = L[j, k]
                    s0, s1 = s0 + own * L[i, k], s1 + own * L[i + 1, k]
                    s2, s3 = s2 + own * L[i + 2, k], s3 + own * L[i + 3, k]
                column[i], column[i + 1], column[i + 2], column[i + 3] = s0, s1, s2, s3
            pivot = L[j, j] - column[j]
            if not pivot > SINGULAR * Q[first, first]:
                return b, False
            inverse = 1 / np.sqrt(pivot)
            for i in range(j, count):
                L[i, j] = (L[i, j] - column[i]) * inverse
        for i in range(n - 1, -1, -1):
            move[i + 1] = own = L[n, i] / L[i, i]
            move[0] -= own
            for j in range(i):
                L[n, j] -= own * L[i, j]
        length, blocked, end = 1.0, -1, 0.0
        for i in range(count):
            bound = upper[free[i]] if move[i] > 0 else lower[free[i]]
            if abs(bound - x[free[i]]) < length * abs(move[i]):
                length, blocked, end = (bound - x[free[i]]) / move[i], free[i], bound
        for i in range(count):
            row, own = Q[free[i]], length * move[i]
            x[free[i]] += own
            for k in range(m):
                g[k] += own * row[k]
        if blocked >= 0:
            x[blocked] = end
            return b, False
    low, high = -np.inf, np.inf
    for k in range(m):
        low = max(low, -g[k]) if x[k] < upper[k] else low
        high = min(high, -g[k]) if x[k] > lower[k] else high
    return (low + high) / 2, low - high <= 100 * EXACT and high - low < np.inf
