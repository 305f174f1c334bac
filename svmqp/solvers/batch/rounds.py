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
from svmqp.problems.tolerances import TINY
from svmqp.runtime.clock import Clock
from svmqp.runtime.compiling import compiled_in_place
from svmqp.runtime.settings import settings
from svmqp.solvers.batch.reviewing import (
    FAILED,
    FEW_SUPPORT,
    FINISHING,
    FIRST_VARIABLES,
    REFINED,
    REFINING,
    SEARCH_ACCURACY,
    SEARCHING,
    SOLVED,
    STEPS_PER_VARIABLE,
    review,
    violation_of,
    write_gradient,
)
from svmqp.solvers.batch.small_newton import UNIQUE, UNSOLVED, finish_blocks
from svmqp.solvers.descent.accuracy import DEPTH, LEAST_CURVATURE
from svmqp.solvers.descent.pair_steps import solve_blocks

WHOLE_MEMBER = 128
"""Up to so many variables, one round on all costs less than a search among them."""
LARGEST_START = 1400
"""The variables of a working set for which a batch of several members allows memory."""
MOST_WORKING = 4096
"""On a larger working set, the methods of a single solve win."""
ENTRY_BYTES = 20
"""A round holds each entry of its matrix in both precisions, and may hold a factor."""

SEARCH_DEPTH = 0.03
"""A searching round lowers the violation by this factor at most, as others have yet to move."""
FACE_ACCURACY = 1e-4
"""At this violation, the face is worth a factorisation."""
TINY_FACE_ACCURACY = 1e-3
"""Or at this one, in a member of up to `FIRST_VARIABLES`, whose Newton steps are cheap."""
MOST_ROUNDS = 32
"""Working sets grow fast, so more rounds go in circles."""
MULTIPLIER_UPDATES = 40
"""The most updates of y in a round."""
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
        self.all_in_kernel = np.count_nonzero(terms[IN_KERNEL]) == len(points)
        self.diagonal = gram.diag[points] * terms[IN_KERNEL] + terms[CURVATURE]
        """The Hessian's."""

        self.x = np.zeros(len(points))
        self.y: Array = np.empty(e.shape)
        self.level = np.empty(len(e))
        """Each member's size of g."""
        _start((starts, terms, e), self.diagonal, (self.x, self.y, self.level))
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
        if np.count_nonzero(self.x):
            self._add_to_values(self.state != FAILED, self.x, np.float64)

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
                if np.count_nonzero(resting):
                    part.terms[TARGET] -= self._products(chosen, part.starts, resting, np.float64)
                self._finish(Q, part, x, stiffness, moving)
            self.x[chosen] = x
            self.values[is_moving] = 0
            self._add_to_values(moving, self.x, np.float64)

        starts, _, terms, _ = self.duals
        point = self.x, self.values, self.y, self.level
        progress = self.state, self.steps, self.working
        room = np.empty((2, len(self.x)))
        review((starts, terms), point, moving, progress, float(self.most_working), room)
        if stage == REFINING:
            for p in np.flatnonzero(moving & (self.state == SOLVED)).tolist():
                self.unique[p] = self._fixes_y(p)

    def _restricted(self, chosen: Array, resting: Array) -> SmallDuals:
        """The duals in the `chosen` variables, whose e allows for the `resting` x of the others.

        Their targets do not allow for it.
        """
        starts, points, terms, e = self.duals
        if np.count_nonzero(resting):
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
        goal = accuracy * self.level
        if stage == FINISHING:
            goal[self.sizes <= FIRST_VARIABLES] *= TINY_FACE_ACCURACY / FACE_ACCURACY
        _pose_descent(blocks, point, (goal, depth), posed, stiffness)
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
        if np.count_nonzero(members) == len(members):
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
def _start(
    duals: tuple[Array, Array, Array], diagonal: Array, point: tuple[Array, Array, Array]
) -> None:
    """Write each member's first x, y and level to `point`, whose x must be zero.

    The equalities are taken one at a time, as if they were orthogonal. x is then the shortest
    solution of Ex = e, clipped to the box, and Eᵀy is the nearest to the targets.

    The level is half the range of the targets. If they coincide, as in the ν forms, it is what the
    largest variable adds to its own value.
    """
    starts, terms, e = duals
    x, y, level = point
    for p in range(len(e)):
        variables = range(np.uint64(starts[p]), np.uint64(starts[p + 1]))
        for r in range(e.shape[1]):
            square = TINY
            product = 0.0
            for j in variables:
                square += terms[EQUALITIES + r, j] * terms[EQUALITIES + r, j]
                product += terms[EQUALITIES + r, j] * terms[TARGET, j]
            y[p, r] = product / square
            share = e[p, r] / square
            for j in variables:
                x[j] += share * terms[EQUALITIES + r, j]

        lowest = np.inf
        highest = -np.inf
        own_part = 0.0
        for j in variables:
            x[j] = min(max(x[j], terms[LOWER, j]), terms[UPPER, j])
            lowest = min(lowest, terms[TARGET, j])
            highest = max(highest, terms[TARGET, j])
            own_part = max(own_part, abs(x[j]) * diagonal[j])
        level[p] = (highest - lowest) / 2 if highest > lowest else max(own_part, abs(highest))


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
        write_gradient(terms, x, values, y[p], first, variables[1, first:end])
        worst = goal[p]
        for j in range(np.uint64(first), np.uint64(end)):
            variables[0, j] = x[j]
            variables[2, j] = terms[LOWER, j]
            variables[3, j] = terms[UPPER, j]
            variables[4, j] = terms[CURVATURE, j]
            variables[5, j] = diagonal[j]
            stiffness[p] += diagonal[j] / (end - first)
            worst = max(worst, violation_of(terms, x, j, variables[1, j]))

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
