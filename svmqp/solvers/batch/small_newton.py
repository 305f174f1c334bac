"""Newton's method of `solvers.newton`, compiled, for the small dense duals of `SmallDuals`.

It is the proximal method of multipliers. A round starts at (x, y), where the Lagrangian has the
gradient g, and finds the changes (s, Δy) for which

    s = ŝ = clip(force / D, lower − x, upper − x),   force = −g − Qs − EᵀΔy,   δ·Δy = E(x + s) − e.

D is each variable's curvature or, if that is more, the proximal weight. Semismooth Newton steps
solve these equations. On the variables J that the clip leaves free, their matrix is

    [ Q_JJ + D   E_Jᵀ ]
    [ E_J        −δI  ].

The first step trusts the face of x. Each later one has an exact line search.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.problems.small_duals import CURVATURE, EQUALITIES, LOWER, TARGET, UPPER
from svmqp.problems.tolerances import NEGLIGIBLE, SAME
from svmqp.runtime.compiling import compiled_in_place, inlined, subroutine
from svmqp.solvers.batch.dense import (
    add_multiple,
    add_product,
    cholesky,
    dot,
    solve_lower,
    solve_upper,
)
from svmqp.solvers.batch.faces import (
    NO_ROWS,
    FaceFactor,
    SmallDual,
    factorise,
    fixes_x,
    fixes_y,
    update_face,
)

AIM = 1e-13
"""The violation to reach, relative to the level. Rounds are cheap here, so it is near rounding."""
FIRST_WEIGHT = 1e-11
"""The proximal weight of the first round, relative to level / max |x|. Descent has come so near
that this round should be the last."""
WEIGHT_CHANGE = 100.0
"""The factor by which the weights rise after an unsolved subproblem, and fall after a slow one."""
MOST_ROUNDS = 30
MOST_STEPS = 30
"""The Newton steps of one round."""
MOST_WORK = 4e9
"""The multiplications after which a dual is given up. They take about 0.6 s."""
LINE_SEARCH_STEPS = 60
"""Enough for bisection alone. Newton's steps on the slope usually end it in ten."""

UNSOLVED, OPTIMAL, UNIQUE = range(3)
"""How a dual ends. `UNIQUE` is optimal too, and is explained at `Optima.unique`."""

# Every step is inlined. numba would otherwise call one copy of a step in the process that compiles
# it, and another where the cache is loaded. The two order their sums differently.
merged_subroutine = partial(subroutine, inline="always")
"""Compiled as a part of its one caller. numba would otherwise optimise all below it once more."""


class NewtonVectors(NamedTuple):
    """Vectors with room for the largest dual's variables, and then with one entry per equality."""

    gradient: Array
    step: Array
    """s."""
    force: Array
    direction: Array
    """Newton's change in s."""
    change: Array
    """Q·direction + Eᵀdy, by which the force falls along the direction."""
    side: Array
    """−1 or +1 where ŝ is on its lower or its upper bound, and otherwise 0."""
    residual: Array
    """E(x + s) − e − δ·Δy."""
    y_step: Array
    """Δy."""
    dy: Array
    """Newton's change in Δy."""


def finish_blocks(
    Q: Array, starts: Array, terms: Array, e: Array, point: tuple[Array, Array], sizes: Array
) -> tuple[Array, Array]:
    """Move each block's point (x, y) to its optimum. Return how each ended, and its Newton steps.

    Args:
        Q: The entries of one block after another.
        starts, terms, e: As in `SmallDuals`. A block with no variables is skipped.
        sizes: Two rows, with each block's stiffness and its level.
    """
    size = int((starts[1:] - starts[:-1]).max())
    count, q = e.shape
    work = NewtonVectors(*np.empty((6, size)), *np.empty((3, q)))
    # Rows are factorised in fours. An odd stride spreads them over the cache.
    factor = FaceFactor(
        L=np.empty((size + 3, size | 1)),
        variables=np.empty(size, np.uint64),
        listed=np.empty(size, bool),
        normals=np.empty((q, size)),
        right=np.empty(size),
        schur=np.zeros((q + 3, q)),
    )
    outcome = np.zeros((2, count), np.int64)
    _finish_blocks(Q, (starts, terms, e), point, sizes, work, factor, outcome)
    return outcome[0], outcome[1]


@compiled_in_place
def _finish_blocks(
    Q: Array,
    duals: tuple[Array, Array, Array],
    point: tuple[Array, Array],
    sizes: Array,
    work: NewtonVectors,
    factor: FaceFactor,
    outcome: Array,
) -> None:
    """The loop of `finish_blocks`, which writes the two results to the rows of `outcome`."""
    starts, terms, e = duals
    x, y = point
    corner = 0
    for p in range(len(e)):
        first = starts[p]
        end = starts[p + 1]
        m = end - first
        if not m:
            continue
        dual = SmallDual(
            Q=Q[corner:],
            lower=terms[LOWER, first:end],
            upper=terms[UPPER, first:end],
            curvature=terms[CURVATURE, first:end],
            E=terms[EQUALITIES:],
            first=first,
            e=e[p],
            x=x[first:end],
            y=y[p],
            stiffness=sizes[0, p],
            level=sizes[1, p],
        )
        corner += m * m
        for i in range(m):
            # A dot product is summed in lanes, and rounds less than `add_product`.
            value = dot(dual.Q[i * m :], dual.x, m)
            work.gradient[i] = value + dual.curvature[i] * dual.x[i] - terms[TARGET, first + i]
        _add_equalities(dual, dual.y, work.gradient)
        outcome[0, p], outcome[1, p] = _proximal_rounds(dual, work, factor)


@merged_subroutine
def _proximal_rounds(dual: SmallDual, work: NewtonVectors, factor: FaceFactor) -> tuple[int, int]:
    """Move the point to the optimum. Return `UNSOLVED`, `OPTIMAL` or `UNIQUE`, and the steps."""
    excess, largest = _measure(dual, work)
    least = SAME * dual.stiffness  # A smaller proximal weight is lost in the rounding of Q.
    weight = FIRST_WEIGHT
    effort = 0.0
    steps = 0
    size = NO_ROWS
    for _ in range(MOST_ROUNDS if largest > 0 else 0):
        proximal = max(weight * dual.level / largest, least)
        delta = weight * min(largest / dual.level, 1 / dual.stiffness)
        solved, taken, size = _subproblem(dual, work, factor, size, proximal, delta)
        steps += taken
        effort += taken * (size * size * size / 6 + size * len(dual.x))
        if effort > MOST_WORK:
            break
        if solved:
            _accept(dual, work, NEGLIGIBLE * largest)
        previous = excess
        excess, _ = _measure(dual, work)

        if not solved:
            weight *= WEIGHT_CHANGE
            size = NO_ROWS
        elif excess <= 1 or (proximal == least and excess > previous / 2):
            unique = fixes_x(dual, factor, size, proximal) and fixes_y(dual, factor, size)
            return UNIQUE if unique else OPTIMAL, steps
        elif excess > previous / 1000:
            weight /= WEIGHT_CHANGE
            size = NO_ROWS
    return UNSOLVED, steps


@inlined
def _aim(dual: SmallDual) -> float:
    """The violation to reach. A large y, such as the b of targets far from zero, limits it."""
    aim = AIM * dual.level
    for r in range(len(dual.y)):
        aim = max(aim, 8 * EPS * abs(dual.y[r]))
    return aim


@inlined
def _measure(dual: SmallDual, work: NewtonVectors) -> tuple[float, float]:
    """Return the worst KKT residual, in multiples of what it may be, and max |x|.

    This also sets `work.residual` to Ex − e, or to zero where that is only rounding error.
    """
    violation = largest = 0.0
    for i in range(len(dual.x)):
        x = dual.x[i]
        room = x - dual.lower[i] if work.gradient[i] > 0 else dual.upper[i] - x
        violation = max(violation, abs(work.gradient[i]) if room > 0 else 0.0)
        largest = max(largest, abs(x))
    excess = violation / _aim(dual)

    for r in range(len(dual.e)):
        equality = dual.E[r, dual.first :]
        total = mass = 0.0
        for i in range(len(dual.x)):
            total += equality[i] * dual.x[i]
            mass += abs(equality[i] * dual.x[i])
        total -= dual.e[r]
        rounding = EPS * max(mass, largest)
        excess = max(excess, abs(total) / (8 * rounding))
        work.residual[r] = total if abs(total) > rounding else 0.0
    return excess, largest


@merged_subroutine
def _subproblem(
    dual: SmallDual,
    work: NewtonVectors,
    factor: FaceFactor,
    size: int,
    proximal: float,
    delta: float,
) -> tuple[bool, int, int]:
    """Find one round's `work.step` and `work.y_step`, reusing a factor of this `size`.

    Returns whether they were found, the number of Newton steps, and the factor's new size.
    """
    m = len(dual.x)
    aim = _aim(dual)
    on_face = False
    for i in range(m):
        side = 1.0 if dual.x[i] >= dual.upper[i] else -1.0 if dual.x[i] <= dual.lower[i] else 0.0
        work.side[i] = side
        work.step[i] = 0.0
        # A variable whose violation is within the aim stays exactly on its bound.
        work.force[i] = side * aim / 4 - work.gradient[i]
        on_face |= side == 0
    for r in range(len(dual.e)):
        work.y_step[r] = 0.0

    if not on_face:  # At a vertex, no variable could keep the equalities.
        _project(dual, work, proximal)
    for steps in range(1, MOST_STEPS + 1):
        known, size = update_face(factor, size, work.side, m)
        definite = factorise(dual, factor, known, size, proximal)
        if not (definite and _newton_direction(dual, work, factor, size, proximal, delta)):
            return False, steps, size
        pull = dot(work.residual, work.dy, len(dual.e))
        length = 1.0 if on_face else _line_search(dual, work, proximal, pull)
        on_face = False
        for i in range(m):
            work.step[i] += length * work.direction[i]
            work.force[i] -= length * work.change[i]
        for r in range(len(dual.e)):
            work.y_step[r] += length * work.dy[r]
            work.residual[r] *= 1 - length  # It is linear, and a full step makes it zero.
        if _project(dual, work, proximal) and length == 1:
            return True, steps, size
    return False, MOST_STEPS, size


@inlined
def _project(dual: SmallDual, work: NewtonVectors, proximal: float) -> bool:
    """Record in `work.side` which bound clips each ŝ, and return whether none has changed."""
    same = True
    for i in range(len(dual.x)):
        wanted = work.force[i] / max(dual.curvature[i], proximal)
        side = 0.0
        if wanted >= dual.upper[i] - dual.x[i]:
            side = 1.0
        elif wanted <= dual.lower[i] - dual.x[i]:
            side = -1.0
        same &= side == work.side[i]
        work.side[i] = side
    return same


@inlined
def _newton_direction(
    dual: SmallDual,
    work: NewtonVectors,
    factor: FaceFactor,
    size: int,
    proximal: float,
    delta: float,
) -> bool:
    """Set `work.direction`, `work.dy` and `work.change` to Newton's step; False if that fails.

    With u = L⁻¹·(the right side), V = L⁻¹E_Jᵀ and κ = 1 − stiffness·δ, the step is

        (δI + κVᵀV)·dy = Vᵀu + residual,     direction_J = L⁻ᵀ(u − κV·dy).
    """
    m = len(dual.x)
    q = len(dual.e)
    for i in range(m):  # A variable on a bound goes straight there.
        bound = dual.upper[i] if work.side[i] > 0 else dual.lower[i]
        work.direction[i] = bound - dual.x[i] - work.step[i] if work.side[i] else 0.0
        work.change[i] = 0.0
    add_product(dual.Q, work.direction, work.change, m)

    u = factor.right
    V = factor.normals
    for k in range(size):
        i = factor.variables[k]
        u[k] = work.force[i] - max(dual.curvature[i], proximal) * work.step[i] - work.change[i]
    for r in range(q):
        work.dy[r] = work.residual[r] + dot(dual.E[r, dual.first :], work.direction, m)
        add_multiple(-dual.stiffness * work.dy[r], V[r], u, size)
        solve_lower(factor.L, V[r], size)
    solve_lower(factor.L, u, size)

    kappa = 1 - dual.stiffness * delta
    for r in range(q):
        work.dy[r] += dot(V[r], u, size)
        for other in range(r + 1):
            factor.schur[r, other] = kappa * dot(V[r], V[other], size)
        # Among dependent equalities, rounding must not make a pivot negative.
        factor.schur[r, r] += max(delta, SAME * factor.schur[r, r])
    if not cholesky(factor.schur, NO_ROWS, q):
        return False
    solve_lower(factor.schur, work.dy, q)
    solve_upper(factor.schur, work.dy, q)

    for r in range(q):
        add_multiple(-kappa * work.dy[r], V[r], u, size)
    solve_upper(factor.L, u, size)
    for k in range(size):
        work.direction[factor.variables[k]] = u[k]
    for i in range(m):
        work.change[i] = 0.0
    _add_equalities(dual, work.dy, work.change)
    add_product(dual.Q, work.direction, work.change, m)
    return True


@inlined
def _line_search(dual: SmallDual, work: NewtonVectors, proximal: float, pull: float) -> float:
    """Return the step length t ≤ 1 that minimises the subproblem's convex function. Its slope is

        changeᵀ(s + t·direction − ŝ(t)) − (1 − t)·pull,     pull = dyᵀ(E(x + s) − e − δ·Δy),

    which is piecewise linear. Newton's steps find its root, with bisection as their safeguard.
    """
    low = 0.0
    high = length = 1.0
    for _ in range(LINE_SEARCH_STEPS):
        slope = (length - 1) * pull
        rate = pull
        same_piece = True
        for i in range(len(dual.x)):
            change = work.change[i]
            derivative = 1 / max(dual.curvature[i], proximal)
            wanted = (work.force[i] - length * change) * derivative
            projected = min(max(wanted, dual.lower[i] - dual.x[i]), dual.upper[i] - dual.x[i])
            slope += change * (work.step[i] + length * work.direction[i] - projected)
            rate += change * work.direction[i]
            if projected == wanted:
                rate += change * change * derivative
                same_piece &= work.side[i] == 0
            else:
                same_piece &= work.side[i] * (wanted - projected) > 0
        # A full step that stays on its piece is exact, and its slope is only rounding error.
        if length == 1 and (same_piece or slope <= 0):
            break
        root = length - slope / rate
        if abs(root - length) <= SAME * length:
            break
        if slope > 0:
            high = length
        else:
            low = length
        length = root if low < root < high else (low + high) / 2
    return length


@inlined
def _accept(dual: SmallDual, work: NewtonVectors, rounding: float) -> None:
    """Take the round's step, and update the gradient. x goes onto a bound within `rounding`."""
    for i in range(len(dual.x)):
        x = dual.x[i] + work.step[i]
        if work.side[i] > 0 or x > dual.upper[i] - rounding:
            x = dual.upper[i]
            work.step[i] = x - dual.x[i]
        elif work.side[i] < 0 or x < dual.lower[i] + rounding:
            x = dual.lower[i]
            work.step[i] = x - dual.x[i]
        work.gradient[i] += dual.curvature[i] * work.step[i]
        dual.x[i] = x
    for r in range(len(dual.y)):
        dual.y[r] += work.y_step[r]
    _add_equalities(dual, work.y_step, work.gradient)
    add_product(dual.Q, work.step, work.gradient, len(dual.x))


@inlined
def _add_equalities(dual: SmallDual, y: Array, total: Array) -> None:
    """Add Eᵀy to `total`."""
    for r in range(len(dual.e)):
        add_multiple(y[r], dual.E[r, dual.first :], total, len(dual.x))
