"""Judges each member after a round of `rounds`, and gives it its next state and working set."""

import numpy as np

from formulations.contract import Array
from svmqp.problems.small_duals import CURVATURE, EQUALITIES, LOWER, TARGET, UPPER
from svmqp.problems.tolerances import NEGLIGIBLE
from svmqp.runtime.compiling import compiled_in_place, subroutine

FIRST_VARIABLES = 48
"""The size of a first working set, and the fewest variables that a round has room for."""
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
LARGEST_PRODUCT = 60_000_000
"""If variables times support vectors are more, a single solve wins. This keeps a round short."""

SEARCH_ACCURACY = 1e-2
"""At this violation, the support is mostly known."""
REFINED = 1e-11
"""At this violation, a refined member is solved."""
STEPS_PER_VARIABLE = 50
"""A round that needs more pair steps is crawling."""
MOST_STEPS = 200_000
"""So is a member that needs more in all, on a face that is too large for Newton's method."""

SEARCHING, REFINING, FINISHING, SOLVED, FAILED = range(5)
"""A member's states. The members that are in the earliest of them take the next round."""


@compiled_in_place
def review(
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
        write_gradient(terms, x, values, y[p], first, violation[first:end])
        finishing = state[p] == FINISHING
        refining = state[p] == REFINING
        to_centre = _shift_to_centre(terms, x, violation, first, end) if finishing else 0.0

        allowed = SEARCH_ACCURACY if state[p] == SEARCHING else NEGLIGIBLE
        violators = support = face = 0
        worst = NEGLIGIBLE
        for j in range(np.uint64(first), np.uint64(end)):
            violation[j] = violation_of(terms, x, j, violation[j]) / level[p]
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


@subroutine
def write_gradient(terms: Array, x: Array, values: Array, y: Array, first: int, out: Array) -> None:
    """Write the Lagrangian's gradient to `out`, for the variables of one member from `first` on."""
    for i in range(len(out)):
        j = np.uint64(first + i)
        out[i] = values[j] + terms[CURVATURE, j] * x[j] - terms[TARGET, j]
    for r in range(len(y)):
        equality = terms[EQUALITIES + r, first:]
        for i in range(len(out)):
            out[i] += equality[i] * y[r]


@subroutine
def violation_of(terms: Array, x: Array, j: int, slope: float) -> float:
    """How steeply the objective falls as variable j moves within its box; negative if it rises."""
    rising = -slope if x[j] < terms[UPPER, j] else -np.inf
    falling = slope if x[j] > terms[LOWER, j] else -np.inf
    return max(rising, falling)
