"""The working-set method for `SmallDuals`.

A round solves each member on its working set, computes the gradient of all its variables, and lets
the violated ones join. Members go through the rounds side by side, so that the Python of a round is
paid once. They search by pair steps in float32 until all have settled, and then finish in float64
by Newton's method. Accuracies are relative to a member's level, which is its size of g.
"""

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import Gram
from svmqp.kernels.stretches import Stretches
from svmqp.problems.small_duals import (
    CURVATURE,
    EQUALITIES,
    IN_KERNEL,
    LOWER,
    TARGET,
    UPPER,
    Optima,
    SmallDuals,
    starts_of,
)
from svmqp.problems.tolerances import NEGLIGIBLE, TINY
from svmqp.runtime.clock import Clock
from svmqp.runtime.compiling import compiled_in_place, subroutine
from svmqp.solvers.batch.small_newton import UNIQUE, UNSOLVED, finish_blocks
from svmqp.solvers.descent.pair_steps import solve_blocks

FIRST_VARIABLES = 48
"""The size of a first working set, and the fewest variables that a round has room for."""
WHOLE_MEMBER = 128
"""Up to so many variables, one round on all costs less than a search among them."""
MOST_SUPPORT = 700
"""With more support, a member's time is not in Python, and the methods of a single solve win."""
LARGEST_START = 2 * MOST_SUPPORT
"""The most variables in a first working set, which shrinks if the member starts inside its box."""
SEARCH_ACCURACY = 1e-2
"""At this violation, the support is mostly known."""
FACE_ACCURACY = 1e-4
"""At this violation, the face is worth a factorisation."""
LEAST_DEPTH = 1e-6
"""float32 cannot lower a violation by a smaller factor in one round."""
NEAR_KINK = 0.05
"""A row this close to its kink is likely to cross it, and is worth a place in the working set."""
SUPPORT_PER_VIOLATOR = 4
"""With so few violators, the next round may be the last."""
MOST_ROUNDS = 16
"""Working sets grow fast, so more rounds go in circles."""
STEPS_PER_VARIABLE = 50
"""A descent that needs more pair steps is crawling."""
MULTIPLIER_UPDATES = 40
"""So is one that needs more updates of y."""

SEARCHING, SETTLED, FINISHING, SOLVED, FAILED = range(5)


def optima(gram: Gram, duals: SmallDuals, likely: Array, clock: Clock) -> Optima:
    """Solve the members. The first working sets are the variables that are marked `likely`."""
    batch = Batch(gram, duals, likely)
    state = batch.state
    for _ in range(MOST_ROUNDS):
        moving = state == SEARCHING
        exact = not moving.any()
        if exact:
            state[state == SETTLED] = FINISHING
            moving = state == FINISHING
        if not moving.any() or clock.expired_after(0):
            break
        batch.round(moving, exact)
    steps = np.where(state == SOLVED, batch.steps, -1)
    return Optima(batch.x, batch.values, batch.y, batch.level, steps, batch.unique)


class Batch:
    """The members' points, working sets and states."""

    def __init__(self, gram: Gram, duals: SmallDuals, likely: Array) -> None:
        """Choose each member's first point and working set, and estimate its level."""
        self.gram = gram
        self.duals = duals
        starts, points, terms, e = duals
        self.sizes = starts[1:] - starts[:-1]
        self.all_in_kernel = bool(terms[IN_KERNEL].all())
        self.diagonal = gram.diag[points] * terms[IN_KERNEL] + terms[CURVATURE]
        """The Hessian's."""

        self.x, self.y = self._start()
        self.level = self._levels()
        self.values = np.zeros(len(points))
        self.working = likely | (self.sizes <= WHOLE_MEMBER).repeat(self.sizes) | (self.x != 0)
        counts = np.add.reduceat(self.working, starts[:-1])
        self.state = np.where(counts == self.sizes, SETTLED, SEARCHING)
        self.state[counts > MOST_SUPPORT // 2] = SEARCHING
        self.state[counts > LARGEST_START] = FAILED
        self.steps = np.zeros(len(e), np.int64)
        self.unique = np.zeros(len(e), bool)
        if self.x.any():
            self._compute_values(self.state != FAILED, np.float64)

    def _start(self) -> tuple[Array, Array]:
        """A first (x, y), which takes the equalities one at a time, as if they were orthogonal.

        x is then the shortest solution of Ex = e, clipped to the box, and Eᵀy is the nearest to
        the targets.
        """
        starts, _, terms, e = self.duals
        E = terms[EQUALITIES:]
        squares = np.add.reduceat(E * E, starts[:-1], axis=1) + TINY
        y = np.add.reduceat(E * terms[TARGET], starts[:-1], axis=1) / squares
        x = np.zeros(terms.shape[1])
        if e.any():
            x = np.einsum("rj,rj->j", E, (e.T / squares).repeat(self.sizes, axis=1))
        return np.minimum(np.maximum(x, terms[LOWER]), terms[UPPER]), y.T.copy()

    def _levels(self) -> Array:
        """Each member's size of g: half the range of its targets.

        If they coincide, as in the ν forms, it is what the largest variable adds to its own value.
        """
        starts, _, terms, _ = self.duals
        highest = np.maximum.reduceat(terms[TARGET], starts[:-1])
        level = (highest - np.minimum.reduceat(terms[TARGET], starts[:-1])) / 2
        if level.all():
            return np.asarray(level)
        own_part = np.maximum.reduceat(np.abs(self.x) * self.diagonal, starts[:-1])
        return np.where(level > 0, level, np.maximum(own_part, np.abs(highest)))

    def round(self, moving: Array, exact: bool) -> None:
        """Solve the `moving` members on their working sets, and choose their next ones."""
        starts, points, terms, _ = self.duals
        dtype = np.float64 if exact else np.float32
        working = self.working if moving.all() else self.working & moving.repeat(self.sizes)
        chosen = working.nonzero()[0]
        ends = chosen.searchsorted(starts)
        chosen_points = points[chosen]
        chosen_terms = terms.take(chosen, axis=1)
        Q = self.gram.blocks(Stretches.of(chosen_points, ends, chosen_points, ends), dtype)
        if not self.all_in_kernel:
            _clear_outside_kernel(Q, ends, chosen_terms[IN_KERNEL])

        # Descent overwrites its matrix, which Newton's method still needs.
        single = Q.astype(np.float32, copy=exact)
        accuracy = FACE_ACCURACY if exact else SEARCH_ACCURACY
        x, stiffness = self._descend(single, chosen, ends, chosen_terms, accuracy)
        if exact:
            sizes = np.array([stiffness, self.level])
            ended, steps = finish_blocks(Q, ends, chosen_terms, self.duals.e, (x, self.y), sizes)
            self.steps += steps
            self.state[moving & (ended == UNSOLVED)] = FAILED
            np.copyto(self.unique, ended == UNIQUE, where=moving)
        self.x[chosen] = x

        self._compute_values(moving, dtype)
        point = self.x, self.values, self.y
        room = np.empty(len(self.x))
        _review((starts, terms), point, self.level, moving, self.state, self.working, room)

    def _descend(
        self, Q: Array, chosen: Array, ends: Array, terms: Array, accuracy: float
    ) -> tuple[Array, Array]:
        """Take pair steps on the `chosen` variables, of which member p has ends[p]:ends[p + 1].

        The equalities are a penalty in these steps, and y is updated here. Returns the variables'
        new values, and each member's stiffness, which is the weight of its penalty.
        """
        count, q = self.y.shape
        variables = np.empty((6, len(chosen)))
        penalty = np.empty((q, len(chosen)))
        residual = np.zeros((count, q))
        aims = np.zeros((3, count))
        stiffness = np.zeros(count)
        point = self.x[chosen], self.values[chosen], self.y
        blocks = ends, terms, self.duals.e, self.diagonal[chosen]
        posed = variables, penalty, residual, aims
        _pose_descent(blocks, point, accuracy * self.level, posed, stiffness)
        steps, _ = solve_blocks(Q, ends, variables, penalty, residual, aims, MULTIPLIER_UPDATES)
        self.y += np.sqrt(stiffness)[:, None] * residual
        self.steps += steps
        return variables[0], stiffness

    def _compute_values(self, members: Array, dtype: type) -> None:
        """Compute Qx from the kernel, for all the variables of the marked members."""
        starts, points, terms, _ = self.duals
        coef = self.x if self.all_in_kernel else self.x * terms[IN_KERNEL]
        variables: Array | slice = slice(None)
        row_ends = starts
        if not members.all():
            variables = members.repeat(self.sizes)
            row_ends = starts_of(self.sizes * members)
            coef = coef * variables
        support = coef.nonzero()[0]
        support_ends = support.searchsorted(starts)
        stretches = Stretches.of(points[variables], row_ends, points[support], support_ends)
        self.values[variables] = self.gram.products(stretches, coef[support], dtype)
        if not self.all_in_kernel:
            self.values *= terms[IN_KERNEL]


@compiled_in_place
def _clear_outside_kernel(Q: Array, ends: Array, in_kernel: Array) -> None:
    """In each block of Q, zero the row and the column of each variable that has no point."""
    corner = 0
    for p in range(len(ends) - 1):
        m = ends[p + 1] - ends[p]
        for i in range(m):
            if not in_kernel[ends[p] + i]:
                for j in range(m):
                    Q[corner + i * m + j] = 0
                    Q[corner + j * m + i] = 0
        corner += m * m


@subroutine
def _gradient(terms: Array, x: Array, values: Array, y: Array, first: int, out: Array) -> None:
    """Write the Lagrangian's gradient to `out`, for the variables of one member from `first` on."""
    for i in range(len(out)):
        j = np.uint64(first + i)
        out[i] = values[j] + terms[CURVATURE, j] * x[j] - terms[TARGET, j]
    for r in range(len(y)):
        equality = terms[EQUALITIES + r, first:]
        for i in range(len(out)):
            out[i] += equality[i] * y[r]


@subroutine
def _violation(terms: Array, x: Array, j: int, slope: float) -> float:
    """How steeply the objective falls as variable j moves within its box; negative if it rises."""
    rising = -slope if x[j] < terms[UPPER, j] else -np.inf
    falling = slope if x[j] > terms[LOWER, j] else -np.inf
    return max(rising, falling)


@compiled_in_place
def _pose_descent(
    blocks: tuple[Array, Array, Array, Array],
    point: tuple[Array, Array, Array],
    goal: Array,
    posed: tuple[Array, Array, Array, Array],
    stiffness: Array,
) -> None:
    """Fill in `posed`, the arguments with which `solve_blocks` lowers each violation to its `goal`.

    The weight of a block's penalty is the mean of the Hessian's diagonal. It goes to `stiffness`.
    """
    ends, terms, e, diagonal = blocks
    x, values, y = point
    variables, penalty, residual, aims = posed
    for p in range(len(e)):
        first = ends[p]
        end = ends[p + 1]
        _gradient(terms, x, values, y[p], first, variables[1, first:end])
        worst = goal[p]
        for j in range(np.uint64(first), np.uint64(end)):
            variables[0, j] = x[j]
            variables[2, j] = terms[LOWER, j]
            variables[3, j] = terms[UPPER, j]
            variables[4, j] = terms[CURVATURE, j]
            variables[5, j] = diagonal[j]
            stiffness[p] += diagonal[j] / (end - first)
            worst = max(worst, _violation(terms, x, j, variables[1, j]))

        root = np.sqrt(stiffness[p])
        for r in range(e.shape[1]):
            total = -e[p, r]
            for j in range(np.uint64(first), np.uint64(end)):
                penalty[r, j] = root * terms[EQUALITIES + r, j]
                variables[5, j] += penalty[r, j] * penalty[r, j]
                total += terms[EQUALITIES + r, j] * x[j]
            residual[p, r] = root * total
            worst = max(worst, stiffness[p] * abs(total))
        for j in range(np.uint64(first), np.uint64(end)):
            if variables[5, j] == 0:  # The steps divide by it.
                variables[5, j] = stiffness[p]

        aims[0, p] = worst
        aims[1, p] = max(goal[p] / worst, LEAST_DEPTH)
        aims[2, p] = STEPS_PER_VARIABLE * (end - first) if worst > goal[p] else 0


@compiled_in_place
def _review(
    duals: tuple[Array, Array],
    point: tuple[Array, Array, Array],
    level: Array,
    moved: Array,
    state: Array,
    working: Array,
    room: Array,
) -> None:
    """Give each member that has `moved` its next state and working set.

    `room` has an entry for each variable. It holds the gradient, and then the violations.
    """
    starts, terms = duals
    x, values, y = point
    for p in range(len(y)):
        if not moved[p] or state[p] == FAILED:
            continue
        first = starts[p]
        end = starts[p + 1]
        _gradient(terms, x, values, y[p], first, room[first:end])
        finishing = state[p] == FINISHING
        to_centre = _shift_to_centre(terms, x, room, first, end) if finishing else 0.0

        allowed = NEGLIGIBLE if finishing else SEARCH_ACCURACY
        violators = support = 0
        worst = NEGLIGIBLE
        for j in range(np.uint64(first), np.uint64(end)):
            violation = _violation(terms, x, j, room[j]) / level[p]
            room[j] = violation if x[j] == 0 else -np.inf
            worst = max(worst, violation)
            violators += (room[j] > allowed) & ~working[j]
            support += x[j] != 0

        if finishing and not violators:
            state[p] = SOLVED
            if to_centre:
                y[p, 0] += to_centre
        elif support + min(violators, 2 * support) > MOST_SUPPORT or not worst < np.inf:
            state[p] = FAILED
        else:
            if state[p] == SEARCHING and violators * SUPPORT_PER_VIOLATOR <= support:
                state[p] = SETTLED
            joining = min(max(2 * support, FIRST_VARIABLES), MOST_SUPPORT // 2)
            _choose(x[first:end], room[first:end], worst, joining, working[first:end])


@subroutine
def _shift_to_centre(terms: Array, x: Array, gradient: Array, first: int, end: int) -> float:
    """The change that puts a member's y in the middle of the range where its x is optimal.

    With no free variable, b has such a range. The change is 0 if y is not a single number, or if
    the range has no middle.
    """
    if len(terms) != EQUALITIES + 1:
        return 0.0
    low = -np.inf
    high = np.inf
    for j in range(np.uint64(first), np.uint64(end)):
        slope = terms[EQUALITIES, j]
        tight = -gradient[j] / slope
        can_rise = x[j] < terms[UPPER, j]
        can_fall = x[j] > terms[LOWER, j]
        bounds_below = (can_rise & (slope > 0)) | (can_fall & (slope < 0))
        bounds_above = (can_fall & (slope > 0)) | (can_rise & (slope < 0))
        low = max(low, tight if bounds_below else -np.inf)
        high = min(high, tight if bounds_above else np.inf)
    return (low + high) / 2 if high - low < np.inf else 0.0


@subroutine
def _choose(x: Array, violation: Array, worst: float, room: int, working: Array) -> None:
    """Mark the support, and up to `room` of the other variables with the largest violations.

    `violation` and its maximum `worst` are relative to the level.
    """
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
