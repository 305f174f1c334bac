"""Newton's method of `solvers.newton`, compiled, for small dense duals with a box and one equality:

    min ½xᵀKx + Σᵢ (½·curvatureᵢ·xᵢ² − kinkᵢ·xᵢ)   subject to   Σx = 0,   lower ≤ x ≤ upper.

It is the proximal method of multipliers. A round starts at (x, b), where the Lagrangian has the
gradient g, and finds the changes (s, y) for which

    s = ŝ = clip(force / D, lower − x, upper − x),     force = −g − Ks − y,     δ·y = Σ(x + s).

D is each variable's curvature or, if that is more, the proximal weight. Semismooth Newton steps
solve these equations. On the variables J that the clip leaves free, their matrix is

    [ K_JJ + D   1 ]
    [ 1ᵀ        −δ ].

The first step trusts the face of x. Each later one has an exact line search.
"""

from typing import NamedTuple, cast

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.problems.tolerances import NEGLIGIBLE, SAME
from svmqp.runtime.compiling import compiled_in_place, subroutine
from svmqp.solvers.newton.method import MOST_STEPS, POLISH, WARM_WEIGHT
from svmqp.solvers.newton.optimality import ACCURACY

AIM = POLISH * ACCURACY
"""For the violations. Rounds are cheap here, so they always polish."""
MOST_ROUNDS, MOST_WORK = 30, 1e9
"""Of one dual, which is otherwise left to a single solve. So many multiplications take 0.2 s."""
WEIGHT_CHANGE = 100.0
"""The factor by which the weights rise after an unsolved subproblem, and fall after a slow one."""
SINGULAR = 1e-11
"""A face with a smaller pivot, relative to the diagonal, leaves its multipliers open."""
LINE_SEARCH_STEPS = 60
"""Enough for bisection alone. Newton's steps on the slope usually end it in ten."""
NO_ROWS = cast(int, np.int64(0))
"""The size of a factor that has to be made anew. numba would compile twice for a literal 0."""


class SmallDual(NamedTuple):
    K: Array
    """Row after row."""
    lower: Array
    upper: Array
    curvature: Array
    x: Array
    stiffness: float
    """The mean of the Hessian's diagonal."""


class Workspace(NamedTuple):
    """Room for the largest dual."""

    gradient: Array
    step: Array
    force: Array
    direction: Array
    """Newton's change in the step."""
    change: Array
    """K·direction + dy, by which the force falls along it."""
    side: Array
    """−1 or +1 where ŝ is on its lower or its upper bound, and otherwise 0."""


class FaceFactor(NamedTuple):
    """LLᵀ = K_JJ + D + stiffness·11ᵀ.

    The last term changes no Newton step. With it, K_JJ need be definite only where Σx = 0.
    """

    L: Array
    variables: Array
    """J, in the order of L's rows."""
    listed: Array
    """Which variables are in J."""
    sides: Array
    """Room for two right-hand sides."""


def finish_blocks(
    K: Array, starts: Array, terms: Array, x: Array, b: Array, stiffness: Array, steps: Array
) -> Array:
    """Bring x and b to each block's optimum, and add to its `steps`. Returns which blocks failed.

    Block p has the variables starts[p]:starts[p + 1]. K has the entries of one block after another,
    and `terms` each variable's (kink, lower, upper, curvature), with kinks of ±1.
    """
    size = int(np.diff(starts).max())
    work = Workspace(*np.empty((len(Workspace._fields), size)))
    L = np.zeros((size + 3, size | 1))  # Rows go in fours. An odd stride spreads them in the cache.
    factor = FaceFactor(L, np.empty(size, np.uint64), np.empty(size, bool), np.empty((2, size)))
    failed = np.zeros(len(b), bool)
    _finish_blocks(K, starts, terms, x, b, stiffness, steps, failed, work, factor)
    return failed


@compiled_in_place
def _finish_blocks(  # noqa: PLR0913
    K: Array,
    starts: Array,
    terms: Array,
    x: Array,
    b: Array,
    stiffness: Array,
    steps: Array,
    failed: Array,
    work: Workspace,
    factor: FaceFactor,
) -> None:
    corner = 0
    for p in range(len(b)):
        first = starts[p]
        end = starts[p + 1]
        m = end - first
        if not m:
            continue
        lower = terms[1, first:end]
        upper = terms[2, first:end]
        curvature = terms[3, first:end]
        dual = SmallDual(K[corner:], lower, upper, curvature, x[first:end], stiffness[p])
        corner += m * m
        for i in range(m):
            row = dual.K[i * m :]
            value = 0.0  # A dot product is summed in lanes, and rounds less than `_add_product`.
            for j in range(m):
                value += row[j] * dual.x[j]
            work.gradient[i] = value + curvature[i] * dual.x[i] - terms[0, first + i] + b[p]
        solved, shift, taken = _proximal_rounds(dual, work, factor)
        failed[p] = not solved
        b[p] += shift
        steps[p] += taken


@subroutine
def _proximal_rounds(
    dual: SmallDual, work: Workspace, factor: FaceFactor
) -> tuple[bool, float, int]:
    """Move x to the optimum. Returns whether it is there and unique, b's change, and the steps."""
    excess, residual, largest = _measure(dual, work.gradient)
    least = SAME * dual.stiffness  # A smaller proximal weight is lost in the rounding of K.
    weight = WARM_WEIGHT
    shift = effort = 0.0
    steps = 0
    size = NO_ROWS
    for _ in range(MOST_ROUNDS):
        proximal = max(weight / largest, least)
        delta = weight * min(largest, 1 / dual.stiffness)
        solved, y, taken, size = _subproblem(dual, work, factor, size, proximal, delta, residual)
        steps += taken
        effort += taken * (size * size * size / 6 + size * len(dual.x))
        if effort > MOST_WORK:
            break
        if not solved:
            weight *= WEIGHT_CHANGE
            size = NO_ROWS
            continue

        _accept(dual, work, y, NEGLIGIBLE * largest)
        shift += y
        previous = excess
        excess, residual, _ = _measure(dual, work.gradient)
        if excess <= 1 or (proximal == least and excess > previous / 2):
            return _is_unique(dual, factor, size, proximal), shift, steps
        if excess > previous / 1000:
            weight /= WEIGHT_CHANGE
            size = NO_ROWS
    return False, shift, steps


@subroutine
def _measure(dual: SmallDual, gradient: Array) -> tuple[float, float, float]:
    """The worst KKT residual, in multiples of what it may be; Σx beyond rounding; and max |x|."""
    violation = total = mass = largest = 0.0
    for i in range(len(dual.x)):
        x = dual.x[i]
        room = x - dual.lower[i] if gradient[i] > 0 else dual.upper[i] - x
        if room > 0:
            violation = max(violation, abs(gradient[i]))
        total += x
        mass += abs(x)
        largest = max(largest, abs(x))
    excess = max(violation / AIM, abs(total) / (8 * EPS * mass))
    residual = total if abs(total) > EPS * mass else 0.0
    return excess, residual, largest


@subroutine
def _subproblem(
    dual: SmallDual,
    work: Workspace,
    factor: FaceFactor,
    size: int,
    proximal: float,
    delta: float,
    residual: float,
) -> tuple[bool, float, int, int]:
    """Find `work.step`, from a factor of this `size` and from `residual` = Σx.

    Returns whether it is solved, y, the number of Newton steps, and the factor's new size.
    """
    on_face = False
    for i in range(len(dual.x)):
        side = 1.0 if dual.x[i] >= dual.upper[i] else -1.0 if dual.x[i] <= dual.lower[i] else 0.0
        work.side[i] = side
        work.step[i] = 0.0
        # A variable whose violation is within the aim stays exactly on its bound.
        work.force[i] = side * AIM / 4 - work.gradient[i]
        on_face |= side == 0

    y = 0.0
    if not on_face:  # At a vertex, no variable could keep the equality.
        _project(dual, work, proximal)
    for steps in range(1, MOST_STEPS + 1):
        known, size = _update_face(factor, size, work.side, len(dual.x))
        if not _factorise(dual, factor, known, size, proximal):
            return False, y, steps, size
        dy = _newton_direction(dual, work, factor, size, proximal, delta, residual)
        length = 1.0 if on_face else _line_search(dual, work, proximal, residual * dy)
        on_face = False
        for i in range(len(dual.x)):
            work.step[i] += length * work.direction[i]
            work.force[i] -= length * work.change[i]
        y += length * dy
        residual *= 1 - length  # It is Σ(x + s) − δ·y, which is linear.
        if _project(dual, work, proximal) and length == 1:
            return True, y, steps, size
    return False, y, MOST_STEPS, size


@subroutine
def _project(dual: SmallDual, work: Workspace, proximal: float) -> bool:
    """Set the side of each ŝ. Returns whether all are as they were."""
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


@subroutine
def _newton_direction(
    dual: SmallDual,
    work: Workspace,
    factor: FaceFactor,
    size: int,
    proximal: float,
    delta: float,
    residual: float,
) -> float:
    """Set `work.direction` and `work.change` for Newton's step on s = ŝ, and return dy."""
    m = len(dual.x)
    for i in range(m):  # A variable on a bound goes straight there.
        bound = dual.upper[i] if work.side[i] > 0 else dual.lower[i]
        work.direction[i] = bound - dual.x[i] - work.step[i] if work.side[i] else 0.0
        work.change[i] = 0.0
        residual += work.direction[i]
    _add_product(dual.K, work.direction, work.change, m)

    # With u = L⁻¹·(the right side) and v = L⁻¹·1, the free ones move by L⁻ᵀ(u − coupling·dy·v).
    u = factor.sides[0]
    v = factor.sides[1]
    across = along = 0.0
    for k in range(size):
        i = factor.variables[k]
        unmet = work.force[i] - max(dual.curvature[i], proximal) * work.step[i]
        right = unmet - work.change[i] - dual.stiffness * residual
        one = 1.0
        row = factor.L[k]
        for j in range(k):
            right -= row[j] * u[j]
            one -= row[j] * v[j]
        u[k] = right / row[k]
        v[k] = one / row[k]
        across += u[k] * v[k]
        along += v[k] * v[k]
    coupling = 1 - dual.stiffness * delta
    dy = (across + residual) / (delta + coupling * along)
    for k in range(size - 1, -1, -1):
        row = factor.L[k]
        move = (u[k] - coupling * dy * v[k]) / row[k]
        work.direction[factor.variables[k]] = move
        for j in range(k):
            u[j] -= move * row[j]

    for i in range(m):
        work.change[i] = dy
    _add_product(dual.K, work.direction, work.change, m)
    return float(dy)


@subroutine
def _line_search(dual: SmallDual, work: Workspace, proximal: float, pull: float) -> float:
    """The length t ≤ 1 that minimises the subproblem's convex function. Its slope is

        changeᵀ(s + t·direction − ŝ(t)) − (1 − t)·pull,     pull = dy·(Σ(x + s) − δ·y),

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


@subroutine
def _accept(dual: SmallDual, work: Workspace, y: float, rounding: float) -> None:
    """Take the step, and update the gradient. Within `rounding` of a bound, x goes onto it."""
    for i in range(len(dual.x)):
        x = dual.x[i] + work.step[i]
        if work.side[i] > 0 or x > dual.upper[i] - rounding:
            x = dual.upper[i]
            work.step[i] = x - dual.x[i]
        elif work.side[i] < 0 or x < dual.lower[i] + rounding:
            x = dual.lower[i]
            work.step[i] = x - dual.x[i]
        work.gradient[i] += dual.curvature[i] * work.step[i] + y
        dual.x[i] = x
    _add_product(dual.K, work.step, work.gradient, len(dual.x))


@subroutine
def _is_unique(dual: SmallDual, factor: FaceFactor, size: int, proximal: float) -> bool:
    """Whether the face is definite by itself. If not, a single solve chooses among the optima."""
    # On a singular face, the proximal term alone gives a pivot of ‖its null vector‖²·proximal.
    if _least_pivot(factor.L, size) > 1e4 * proximal:
        return True
    definite = _factorise(dual, factor, NO_ROWS, size, SAME * dual.stiffness)
    return definite and _least_pivot(factor.L, size) > SINGULAR * dual.stiffness


@subroutine
def _least_pivot(L: Array, size: int) -> float:
    least = np.inf
    for k in range(size):
        least = min(least, L[k, k] * L[k, k])
    return least


@subroutine
def _update_face(factor: FaceFactor, size: int, side: Array, m: int) -> tuple[int, int]:
    """Make J the free variables, with the new ones last.

    Returns how many leading rows of L still hold, and J's size.
    """
    known = size
    count = 0
    for k in range(size):
        if side[factor.variables[k]] == 0:
            factor.variables[count] = factor.variables[k]
            count += 1
        else:
            known = min(known, k)
    for i in range(m):
        if side[i] == 0 and (size == 0 or not factor.listed[i]):
            factor.variables[count] = i
            count += 1
        factor.listed[i] = side[i] == 0
    return known, count


@subroutine
def _factorise(dual: SmallDual, factor: FaceFactor, known: int, size: int, proximal: float) -> bool:
    """Cholesky's method, from L's row `known` on. Returns whether the matrix is definite."""
    L = factor.L
    for k in range(known, size):
        i = factor.variables[k]
        entries = dual.K[np.int64(i) * len(dual.x) :]
        for j in range(k + 1):
            L[k, j] = entries[factor.variables[j]] + dual.stiffness
        L[k, k] += max(dual.curvature[i], proximal)

    for j in range(size):
        pivot_row = L[j]
        start = max(j, known)
        for i in range(start, size, 4):  # Four rows share each load of the pivot's row.
            a = b = c = d = 0.0
            for k in range(j):
                a += L[i, k] * pivot_row[k]
                b += L[i + 1, k] * pivot_row[k]
                c += L[i + 2, k] * pivot_row[k]
                d += L[i + 3, k] * pivot_row[k]
            L[i, j] -= a
            L[i + 1, j] -= b
            L[i + 2, j] -= c
            L[i + 3, j] -= d
        if j >= known:
            if not L[j, j] > 0:
                return False
            L[j, j] = np.sqrt(L[j, j])
            start += 1
        root = L[j, j]
        for i in range(start, size):
            L[i, j] /= root
    return True


@subroutine
def _add_product(K: Array, x: Array, total: Array, m: int) -> None:
    """Add Kx to `total`, for a symmetric K of order m. The zeros of x cost nothing."""
    for i in range(m):
        weight = x[i]
        if weight != 0:
            row = K[i * m :]
            for j in range(m):
                total[j] += weight * row[j]
