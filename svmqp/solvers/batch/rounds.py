"""The working-set method for many duals over one kernel matrix, each with a box and Σx = 0.

A round solves each member on its working set, computes the values of all its rows, and lets the
violated ones join. Members go through the rounds side by side, so that the Python of a round is
paid once. They search by pair steps in float32 until all have settled, and then finish in float64
by Newton's method. Accuracies are relative to the kinks, which are at ±1.
"""

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import Gram, Stretches
from svmqp.problems.tolerances import NEGLIGIBLE
from svmqp.runtime.clock import Clock
from svmqp.runtime.compiling import compiled_in_place, subroutine
from svmqp.solvers.batch.small_newton import finish_blocks
from svmqp.solvers.descent.pair_steps import solve_blocks

FIRST_ROWS = 48
"""In a member's first working set, and the fewest that a round has room for."""
WHOLE_MEMBER = 128
"""Up to so many variables, one round on all costs less than a search among them."""
MOST_SUPPORT = 700
"""With more support, a member's time is not in Python, and the methods of a single solve win."""
SEARCH_ACCURACY, FACE_ACCURACY = 1e-2, 1e-4
"""At the first, the support is mostly known; at the second, the face is worth a factorisation."""
NEAR_KINK = 0.05
"""A row this close to its kink is likely to cross it, and is worth a place in the working set."""
SUPPORT_PER_VIOLATOR = 4
"""With so few violators, the next round may be the last."""
MOST_ROUNDS = 16
"""Working sets grow fast, so more rounds go in circles."""
STEPS_PER_VARIABLE, MULTIPLIER_UPDATES = 50, 40
"""A descent that needs more pair steps, or more updates of b, is crawling."""

SEARCHING, SETTLED, FINISHING, SOLVED, FAILED = range(5)


def optima(
    gram: Gram, rows: Array, starts: Array, terms: Array, likely: Array, clock: Clock
) -> tuple[Array, Array, Array, Array]:
    """x, K·x straight from the kernel, and each member's b and steps; −1 steps if it is unsolved.

    Member p has the variables starts[p]:starts[p + 1], on these `rows` of K. `terms` has their
    (kink, lower, upper, curvature), scaled to kinks of ±1. Some are `likely` to be in the support.
    """
    batch = Batch(gram, rows, starts, terms, likely)
    state = batch.state
    for _ in range(MOST_ROUNDS):
        exact = SEARCHING not in state
        if exact:
            state[state == SETTLED] = FINISHING
        moving = state == (FINISHING if exact else SEARCHING)
        if not moving.any() or clock.expired_after(0):
            break
        batch.round(moving, exact)
    return batch.x, batch.values, batch.b, np.where(state == SOLVED, batch.steps, -1)


class Batch:
    """The members' points, working sets and states."""

    def __init__(self, gram: Gram, rows: Array, starts: Array, terms: Array, likely: Array) -> None:
        self.gram = gram
        self.rows = rows
        self.starts = starts
        self.terms = terms
        self.sizes = np.diff(starts)

        self.x = np.zeros(len(rows))
        self.values = np.zeros(len(rows))
        self.working = likely | (self.sizes <= WHOLE_MEMBER).repeat(self.sizes)

        self.b = np.zeros(len(self.sizes))
        self.steps = np.zeros(len(self.sizes), np.int64)
        self.worst = np.ones(len(self.sizes))
        """Each member's largest violation."""
        counts = np.add.reduceat(self.working, starts[:-1])
        self.state = np.where(counts == self.sizes, SETTLED, SEARCHING)
        self.state[counts > MOST_SUPPORT] = FAILED

    def round(self, moving: Array, exact: bool) -> None:
        """Solve the `moving` members on their working sets, and choose their next ones."""
        dtype = np.float64 if exact else np.float32
        entries: Array | slice = slice(None)
        working = self.working
        if not moving.all():
            entries = moving.repeat(self.sizes)
            working = working & entries
        chosen = working.nonzero()[0]
        ends = chosen.searchsorted(self.starts)
        points = self.rows[chosen]
        K = self.gram.blocks(Stretches.of(points, ends, points, ends), dtype)
        x = self._solve_blocks(K, chosen, ends, exact)
        self.x[chosen] = x

        support = x.nonzero()[0]
        row_ends = np.append(0, np.where(moving, self.sizes, 0).cumsum())
        support_ends = support.searchsorted(ends)
        stretches = Stretches.of(self.rows[entries], row_ends, points[support], support_ends)
        self.values[entries] = self.gram.products(stretches, x[support], dtype)

        point = self.x, self.values, self.b
        progress = self.state, self.worst
        violation = np.empty(len(self.x))
        _review(self.starts, self.terms, point, moving, progress, self.working, violation)

    def _solve_blocks(self, K: Array, chosen: Array, ends: Array, exact: bool) -> Array:
        """The new values of the `chosen` variables, of which member p has ends[p]:ends[p + 1]."""
        count = len(self.sizes)
        sizes = np.diff(ends)
        owner = np.arange(count).repeat(sizes)
        terms = self.terms.take(chosen, axis=1)
        kink, lower, upper, curvature = terms
        x = self.x[chosen]
        gradient = self.values[chosen] + curvature * x - kink + self.b[owner]

        # Descent has the equality as a penalty, weighted by the mean of the Hessian's diagonal.
        diagonal = self.gram.diag[self.rows[chosen]] + curvature
        stiffness = np.bincount(owner, diagonal, count) / np.maximum(sizes, 1)
        root = np.sqrt(stiffness)
        variables = np.array([x, gradient, lower, upper, curvature, diagonal + stiffness[owner]])
        equality = root[owner][None]
        residual = (root * np.bincount(owner, x, count))[:, None]
        depth = (FACE_ACCURACY if exact else SEARCH_ACCURACY) / self.worst
        most_steps = np.where(depth < 1, STEPS_PER_VARIABLE * sizes, 0)
        aims = np.array([self.worst, depth, most_steps])
        single = K.astype(np.float32, copy=exact)  # Descent uses it up.
        steps, _ = solve_blocks(
            single, ends, variables, equality, residual, aims, MULTIPLIER_UPDATES
        )
        x = variables[0]
        self.b += root * residual[:, 0]
        self.steps += steps

        if exact:
            failed = finish_blocks(K, ends, terms, x, self.b, stiffness, self.steps)
            self.state[failed] = FAILED
        return np.asarray(x)


@compiled_in_place
def _review(
    starts: Array,
    terms: Array,
    point: tuple[Array, Array, Array],
    moved: Array,
    progress: tuple[Array, Array],
    working: Array,
    violation: Array,
) -> None:
    """Give each member that has `moved` its next state, worst violation and working set."""
    x, values, b = point
    state, worst = progress
    for p in range(len(b)):
        if not moved[p] or state[p] == FAILED:
            continue
        first = starts[p]
        end = starts[p + 1]
        allowed = NEGLIGIBLE if state[p] == FINISHING else SEARCH_ACCURACY
        intercept = b[p]
        violators = support = 0
        low = -np.inf  # The KKT conditions hold for b between `low` and `high`.
        high = np.inf
        for i in range(np.uint64(first), np.uint64(end)):
            tight = terms[0, i] - values[i] - terms[3, i] * x[i]
            least = tight if x[i] < terms[2, i] else -np.inf
            most = tight if x[i] > terms[1, i] else np.inf
            low = max(low, least)
            high = min(high, most)
            violation[i] = max(least - intercept, intercept - most) if x[i] == 0 else -np.inf
            violators += (violation[i] > allowed) & ~working[i]
            support += x[i] != 0
        worst[p] = max(max(low - intercept, intercept - high), NEGLIGIBLE)

        if state[p] == FINISHING and not violators:
            state[p] = SOLVED
            b[p] = (low + high) / 2  # With no free variable, any row may set an end of b's range.
        elif support + min(violators, 2 * support) > MOST_SUPPORT or not worst[p] < np.inf:
            state[p] = FAILED
        else:
            if state[p] == SEARCHING and violators * SUPPORT_PER_VIOLATOR <= support:
                state[p] = SETTLED
            room = min(max(2 * support, FIRST_ROWS), MOST_SUPPORT // 2)
            _choose(x[first:end], violation[first:end], worst[p], room, working[first:end])


@subroutine
def _choose(x: Array, violation: Array, worst: float, room: int, working: Array) -> None:
    """Mark the support, and up to `room` of the other variables with the largest violations."""
    cut = low = -NEAR_KINK
    high = worst
    count = 0
    for _ in range(20):  # Bisect for a cut that about fills the room, which is faster than a sort.
        count = 0
        for i in range(len(x)):
            count += violation[i] > cut
        if count > room:
            low = cut
        elif cut == -NEAR_KINK or 4 * count >= 3 * room:
            break
        else:
            high = cut
        cut = (low + high) / 2
    if not count:  # More than fit are tied for the worst.
        cut = low
    for i in range(len(x)):
        joins = (violation[i] >= cut) & (room > 0)
        working[i] = joins | (x[i] != 0)
        room -= joins
