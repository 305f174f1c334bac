"""The working-set method for `SmallDuals`.

A round solves each member on its working set, computes the gradient of all its variables, and lets
the violated ones join. Members go through the rounds side by side, so that the Python of a round is
paid once. There are three kinds of round:

    searching   pair steps in float32, until few variables outside the working set are violated
    finishing   Newton's method in float64, on a face that is cheap to factorise
    refining    on a larger face, pair steps from an exact gradient, which gain five digits a round

Accuracies are relative to a member's level, which is its size of g.
"""

import math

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
from svmqp.runtime.settings import settings
from svmqp.solvers.batch.small_newton import UNIQUE, UNSOLVED, finish_blocks
from svmqp.solvers.descent.accuracy import DEPTH, LEAST_CURVATURE
from svmqp.solvers.descent.pair_steps import solve_blocks

FIRST_VARIABLES = 48
"""The size of a first working set, and the fewest variables that a round has room for."""
WHOLE_MEMBER = 128
"""Up to so many variables, one round on all costs less than a search among them."""
FEW_SUPPORT = 350
"""So many support vectors all stay in the working set. Of more, only the free ones are sure to."""
MOST_JOINING = 500
"""The most variables that a round adds to those which stay, unless the support is very large."""
SPREAD = 4
"""Those that join are spread over up to so many times more of the worst violators. The very worst
are neighbours, and to move a few of them would mend the others."""
NEAR_KINK = 0.05
"""A row this close to its kink is likely to cross it, and is worth a place in the working set."""
NEAR_SHARE = 0.3
"""So is one within this share of the worst violation, or of the level if that is less."""
STAYING_PER_VIOLATOR = 8
"""With so few violators, the next round may be the last."""
LARGEST_FACE = 700
"""A face of more free variables mostly costs more to factorise than to refine."""
LARGEST_SLOW_FACE = 2 * LARGEST_FACE
"""Up to this size it is factorised after all, once the pair steps have cost as much."""
LARGEST_START = 1400
"""The variables of a working set for which a batch of several members allows memory."""
MOST_WORKING = 4096
"""On a larger working set, the methods of a single solve win."""
LARGEST_PRODUCT = 60_000_000
"""They also win if variables times support vectors are more. This keeps a round short, too."""
ENTRY_BYTES = 20
"""A round holds each entry of its matrix in both precisions, and may hold a factor."""

SEARCH_ACCURACY = 1e-2
"""At this violation, the support is mostly known."""
SEARCH_DEPTH = 0.03
"""A searching round lowers the violation by this factor at most, as others have yet to move."""
FACE_ACCURACY = 1e-4
"""At this violation, the face is worth a factorisation."""
REFINED = 1e-11
"""At this violation, a refined member is solved."""
MOST_ROUNDS = 32
"""Working sets grow fast, so more rounds go in circles."""
STEPS_PER_VARIABLE = 50
"""A round that needs more pair steps is crawling."""
MOST_STEPS = 200_000
"""So is a member that needs more in all, on a face that is too large for Newton's method."""
MULTIPLIER_UPDATES = 40
"""The most updates of y in a round."""

SEARCHING, REFINING, FINISHING, SOLVED, FAILED = range(5)
"""A member's states. The members that are in the earliest of them take the next round."""
AIMS = (SEARCH_ACCURACY, SEARCH_DEPTH), (REFINED / 2, DEPTH), (FACE_ACCURACY, LEAST_CURVATURE)
"""For each kind of round, the violation and the depth at either of which its pair steps stop."""


def optima(gram: Gram, duals: SmallDuals, likely: Array, clock: Clock) -> Optima:
    """Solve the members. The first working sets are the variables that are marked `likely`."""
    batch = Batch(gram, duals, likely)
    state = batch.state
    for _ in range(MOST_ROUNDS):
        stage = int(state.min())
        if stage >= SOLVED or clock.expired_after(0):
            break
        batch.round(stage)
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
        self.state = np.where(counts == self.sizes, FINISHING, SEARCHING)
        self.state[counts > FEW_SUPPORT] = SEARCHING
        self.most_working = min(MOST_WORKING, math.sqrt(settings.memory_limit / ENTRY_BYTES))
        self.state[counts > self.most_working] = FAILED
        self.steps = np.zeros(len(e), np.int64)
        self.unique = np.zeros(len(e), bool)
        self._last_exact = np.empty(0), np.empty(0)
        """The variables of the last round in float64, and their matrices."""
        if self.x.any():
            self._add_to_values(self.state != FAILED, self.x, np.float64)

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

    def round(self, stage: int) -> None:
        """Solve the members in this state on their working sets, and choose their next ones."""
        moving = self.state == stage
        is_moving = moving.repeat(self.sizes)
        chosen = (self.working & is_moving).nonzero()[0]
        resting = self.x * is_moving
        resting[chosen] = 0
        part = self._restricted(chosen, resting)

        if stage == SEARCHING:
            x, _ = self._descend(self._matrices(part, np.float32), chosen, part, stage)
            step = np.zeros(len(self.x))
            step[chosen] = x - self.x[chosen]
            self.x[chosen] = x
            self._add_to_values(moving, step, np.float32)
        else:
            # Entries that are computed in float32 are too rough for the last digits.
            if not np.array_equal(chosen, self._last_exact[0]):
                self._last_exact = chosen, self._matrices(part, np.float64)
            _, Q = self._last_exact
            x, stiffness = self._descend(Q, chosen, part, stage)
            if stage == FINISHING:
                if resting.any():
                    part.terms[TARGET] -= self._products(chosen, part.starts, resting, np.float64)
                self._finish(Q, part, x, stiffness, moving)
            self.x[chosen] = x
            self.values[is_moving] = 0
            self._add_to_values(moving, self.x, np.float64)

        starts, _, terms, _ = self.duals
        point = self.x, self.values, self.y, self.level
        progress = self.state, self.steps, self.working
        room = np.empty((2, len(self.x)))
        _review((starts, terms), point, moving, progress, float(self.most_working), room)
        if stage == REFINING:
            for p in np.flatnonzero(moving & (self.state == SOLVED)):
                self.unique[p] = self._fixes_y(p)

    def _restricted(self, chosen: Array, resting: Array) -> SmallDuals:
        """The duals in the `chosen` variables, whose e allows for the `resting` x of the others.

        Their targets do not allow for it.
        """
        starts, points, terms, e = self.duals
        if resting.any():
            e = e - np.add.reduceat(terms[EQUALITIES:] * resting, starts[:-1], axis=1).T
        return SmallDuals(chosen.searchsorted(starts), points[chosen], terms.take(chosen, 1), e)

    def _matrices(self, part: SmallDuals, dtype: type) -> Array:
        """The entries of each member's Q, one member after another."""
        starts, points, terms, _ = part
        Q = self.gram.blocks(Stretches.of(points, starts, points, starts), dtype)
        if not self.all_in_kernel:
            _clear_outside_kernel(Q, starts, terms[IN_KERNEL])
        return Q

    def _descend(
        self, Q: Array, chosen: Array, part: SmallDuals, stage: int
    ) -> tuple[Array, Array]:
        """Take pair steps on the `chosen` variables, which are those of `part`.

        The equalities are a penalty in these steps, and y is updated here. Returns the variables'
        new values, and each member's stiffness, which is the weight of its penalty.
        """
        count, q = self.y.shape
        variables = np.empty((6, len(chosen)))
        penalty = np.empty((q, len(chosen)))
        residual = np.zeros((count, q))
        aims = np.zeros((3, count))
        stiffness = np.zeros(count)
        ends = part.starts
        point = self.x[chosen], self.values[chosen], self.y
        blocks = ends, part.terms, part.e, self.diagonal[chosen]
        posed = variables, penalty, residual, aims
        accuracy, depth = AIMS[stage]
        _pose_descent(blocks, point, (accuracy * self.level, depth), posed, stiffness)
        single = Q.astype(np.float32, copy=stage != SEARCHING)  # The steps overwrite it.
        steps, _ = solve_blocks(
            single, ends, variables, penalty, residual, aims, MULTIPLIER_UPDATES
        )
        self.y += np.sqrt(stiffness)[:, None] * residual
        self.steps += steps
        return variables[0], stiffness

    def _finish(
        self, Q: Array, part: SmallDuals, x: Array, stiffness: Array, moving: Array
    ) -> None:
        """Move y and the variables x of `part` to its optimum, by Newton's method."""
        sizes = np.array([stiffness, self.level])
        ended, steps = finish_blocks(Q, part.starts, part.terms, part.e, (x, self.y), sizes)
        self.steps += steps
        self.state[moving & (ended == UNSOLVED)] = FAILED
        np.copyto(self.unique, ended == UNIQUE, where=moving)

    def _fixes_y(self, p: int) -> bool:
        """Whether member p's equalities are independent on its free variables."""
        span = slice(*self.duals.starts[p : p + 2])
        terms = self.duals.terms[:, span]
        free = (terms[LOWER] < self.x[span]) & (self.x[span] < terms[UPPER])
        E = terms[EQUALITIES:, free]
        return bool(len(E) <= 1 or np.linalg.matrix_rank(E) == len(E))

    def _add_to_values(self, members: Array, x: Array, dtype: type) -> None:
        """Add Qx to the values of all the variables of the marked members."""
        if members.all():
            self.values += self._products(slice(None), self.duals.starts, x, dtype)
            return
        marked = members.repeat(self.sizes)
        ends = starts_of(self.sizes * members)
        self.values[marked] += self._products(marked, ends, x * marked, dtype)

    def _products(self, variables: Array | slice, ends: Array, x: Array, dtype: type) -> Array:
        """Compute Qx from the kernel at `variables`, of which member p has ends[p]:ends[p + 1]."""
        starts, points, terms, _ = self.duals
        coef = x if self.all_in_kernel else x * terms[IN_KERNEL]
        support = coef.nonzero()[0]
        support_ends = support.searchsorted(starts)
        stretches = Stretches.of(points[variables], ends, points[support], support_ends)
        products = self.gram.products(stretches, coef[support], dtype)
        return products if self.all_in_kernel else products * terms[IN_KERNEL, variables]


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
    aim: tuple[Array, float],
    posed: tuple[Array, Array, Array, Array],
    stiffness: Array,
) -> None:
    """Fill in `posed`, the arguments with which `solve_blocks` lowers each block's violation.

    `aim` has the violation that each is to reach, and the least factor to lower one by. The weight
    of a block's penalty is the mean of the Hessian's diagonal. It goes to `stiffness`.
    """
    ends, terms, e, diagonal = blocks
    x, values, y = point
    goal, depth = aim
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
        aims[1, p] = max(goal[p] / worst, depth)
        aims[2, p] = STEPS_PER_VARIABLE * (end - first) if worst > goal[p] else 0


@compiled_in_place
def _review(
    duals: tuple[Array, Array],
    point: tuple[Array, Array, Array, Array],
    moved: Array,
    progress: tuple[Array, Array, Array],
    most_working: float,
    room: Array,
) -> None:
    """Give each member that has `moved` its next state and working set.

    `room` has two rows with an entry for each variable. The first holds the gradient, and then the
    violations.
    """
    starts, terms = duals
    x, values, y, level = point
    state, steps, working = progress
    violation = room[0]
    for p in range(len(y)):
        if not moved[p] or state[p] == FAILED:
            continue
        first = starts[p]
        end = starts[p + 1]
        _gradient(terms, x, values, y[p], first, violation[first:end])
        finishing = state[p] == FINISHING
        refining = state[p] == REFINING
        to_centre = _shift_to_centre(terms, x, violation, first, end) if finishing else 0.0

        allowed = SEARCH_ACCURACY if state[p] == SEARCHING else NEGLIGIBLE
        violators = support = face = 0
        worst = NEGLIGIBLE
        for j in range(np.uint64(first), np.uint64(end)):
            violation[j] = _violation(terms, x, j, violation[j]) / level[p]
            worst = max(worst, violation[j])
            violators += (violation[j] > allowed) & ~working[j]
            support += x[j] != 0
            face += _is_free(terms, x, j)

        slow = steps[p] > STEPS_PER_VARIABLE * face
        large = face > (LARGEST_SLOW_FACE if slow else LARGEST_FACE)
        few = support <= FEW_SUPPORT
        staying = support if few else face
        most_joining = min(max(MOST_JOINING, face // 2, support // 4), int(most_working) - staying)
        joining = min(max(2 * support, FIRST_VARIABLES), most_joining)
        too_large = joining < FIRST_VARIABLES or (end - first) * support > LARGEST_PRODUCT
        crawling = large and steps[p] > MOST_STEPS
        if (finishing and not violators) or (refining and worst <= REFINED):
            state[p] = SOLVED
            if to_centre:
                y[p, 0] += to_centre
        elif crawling or too_large or not worst < np.inf:
            state[p] = FAILED
        elif violators or not (refining and large):  # Otherwise its matrix serves again.
            if state[p] != SEARCHING or violators * STAYING_PER_VIOLATOR <= staying:
                state[p] = REFINING if large else FINISHING
            for j in range(np.uint64(first), np.uint64(end)):
                working[j] = x[j] != 0 if few else _is_free(terms, x, j)
                # A working set keeps its equalities only if some variables rise, and some fall.
                outside = -np.inf if working[j] else violation[j]
                at_top = x[j] == terms[UPPER, j]
                room[0, j] = outside if at_top else -np.inf
                room[1, j] = -np.inf if at_top else outside
            for side in range(2):
                _admit(room[side, first:end], worst, joining // 2, working[first:end])


@subroutine
def _is_free(terms: Array, x: Array, j: int) -> bool:
    """Whether variable j is neither on a bound nor zero."""
    return bool((terms[LOWER, j] < x[j]) & (x[j] < terms[UPPER, j]) & (x[j] != 0))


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
def _admit(violation: Array, worst: float, room: int, working: Array) -> None:
    """Mark up to `room` variables, evenly spaced among those with the largest violations.

    `violation` and its maximum `worst` are relative to the level.
    """
    wanted = min(max(_count_from(violation, 0.0), room), SPREAD * room)
    cut = low = lowest = -max(NEAR_KINK, NEAR_SHARE * min(worst, 1.0))
    high = worst
    for _ in range(20):  # Bisect for a cut that leaves about so many, which is faster than a sort.
        count = _count_from(violation, cut)
        if count > wanted:
            low = cut
        elif cut == lowest or 4 * count >= 3 * wanted:
            break
        else:
            high = cut
        cut = (low + high) / 2
    else:  # Many are tied at the cut.
        cut = low
        count = _count_from(violation, cut)

    share = 0  # Each candidate adds room/count of a place.
    for i in range(len(violation)):
        share += room * (violation[i] >= cut)
        joins = (violation[i] >= cut) & (share >= count)
        working[i] |= joins
        share -= count * joins


@subroutine
def _count_from(numbers: Array, least: float) -> int:
    """How many of the numbers are `least` or more."""
    count = 0
    for i in range(len(numbers)):
        count += numbers[i] >= least
    return count
