"""The compiled loop of coordinate descent.

The Hessian is AGAᵀ + curvature, and u = GAᵀ·Δx is kept current. So a slope costs one row of A, and
a step as many rows of G. For sparse features, A holds them and G is the identity. For a kernel,
A is Mᵀ and G is K on a block's points.
"""

from typing import NamedTuple

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.problems.dual_form.dual import Dual
from svmqp.runtime.compiling import compiled, subroutine
from svmqp.solvers.descent.accuracy import BLOCK_DEPTH, LEAST_CURVATURE

OVERRELAXATION = 1.4
"""Steps this much longer than the best single ones save a third of them. That is a gain only
where variables are coupled, so a variable's own curvature takes no part in it."""
STEPS_IN_SIMPLEX = 16
"""The most pair steps in one visit to a simplex, since the other variables have yet to move."""

VARIABLE = np.dtype(
    [(name, float) for name in ("rest", "curvature", "diagonal", "lower", "upper", "entry")],
    align=True,
)
"""What a step reads of its variable, side by side in memory. The gradient is rest + curvature·x +
Au. `entry` is the variable's coefficient in its simplex, or 0 if it is in none."""


def variable_records(dual: Dual, diagonal: Array) -> Array:
    """A `VARIABLE` for each of the dual's, with this diagonal of the Hessian, and no `rest` yet."""
    variables = np.zeros(dual.size, VARIABLE)
    variables["curvature"] = dual.curvature
    variables["diagonal"] = diagonal
    variables["lower"] = dual.lower
    variables["upper"] = dual.upper
    if dual.simplices:
        variables["entry"] = dual.simplices.slope
    return variables


class SparseRows(NamedTuple):
    """A in compressed rows. Indices are unsigned, which spares each access a test."""

    data: Array
    indices: Array
    starts: Array

    @classmethod
    def of(cls, A: Matrix) -> "SparseRows":
        indices = np.asarray(A.indices, np.int32).view(np.uint32)
        return cls(A.data, indices, A.indptr.astype(np.uint64))


class Tiles(NamedTuple):
    """A block-diagonal G: a row has `length` entries from `offset`, for columns from `first`."""

    entries: Array
    offset: Array
    first: Array
    length: Array


class ColumnCache(NamedTuple):
    """Each variable's column of the Hessian within its simplex, once it has been needed."""

    pool: Array
    place: Array
    """Where each column starts in the pool, or −1."""
    used: Array
    """Its one entry is where the free room starts."""

    @classmethod
    def empty(cls, size: int) -> "ColumnCache":
        """With room for the columns of the few members that move in each simplex."""
        return cls(np.empty(8 * size), np.full(size, -1), np.zeros(1, np.int64))


@compiled
def sweep(
    A: SparseRows,
    G: Tiles | None,
    variables: Array,
    simplices: tuple[Array, ColumnCache] | None,
    order: Array,
    point: tuple[Array, Array, float],
    threshold: float,
) -> tuple[float, int]:
    """Visit each variable or simplex in `order`, and step if its violation exceeds `threshold`.

    `point` is (x, u, unit), with u in multiples of the unit. `simplices` has the start of each
    group of variables. Returns the largest violation met, and the number of steps.
    """
    x, u, unit = point
    worst = 0.0
    steps = 0
    # The gradient and the new values of the group at hand.
    g = np.empty(len(x))
    new = np.empty(len(x))
    scratch = np.zeros(len(u))
    for group in order:
        first = group
        end = group + 1
        if simplices is not None:
            first = simplices[0][group]
            end = simplices[0][group + 1]
        for j in range(first, end):
            separable = variables[j]["rest"] + variables[j]["curvature"] * x[j]
            g[j - first] = separable + unit * _dot(A, j, u)

        variable = variables[first]
        if variable["entry"] == 0:
            # Masks, as a branch here would be mispredicted half of the time.
            can_rise = x[first] < variable["upper"]
            can_fall = x[first] > variable["lower"]
            violation = max(-g[0] * can_rise, g[0] * can_fall)
            diagonal = variable["diagonal"] + (OVERRELAXATION - 1) * variable["curvature"]
            wanted = x[first] - OVERRELAXATION * g[0] / diagonal
            new[0] = min(max(wanted, variable["lower"]), variable["upper"])
        elif simplices is not None:
            members = first, end
            violation = _steepest_pair(variables, members, g, x, first)[2]
            if violation > threshold:
                goal = max(threshold, BLOCK_DEPTH * violation)
                _descend_simplex(A, G, variables, simplices[1], members, (x, g, new, scratch), goal)
                _overrelax(variables, members, x, new)

        worst = max(worst, violation)
        if violation > threshold:
            steps += 1
            for j in range(first, end):
                if new[j - first] != x[j]:
                    _add(A, G, j, (new[j - first] - x[j]) / unit, u)
                    x[j] = new[j - first]
    return worst, steps


@subroutine
def _steepest_pair(
    variables: Array, members: tuple[int, int], g: Array, x: Array, start: int
) -> tuple[int, int, float]:
    """The members whose terms in the simplex should rise and fall, and their violation.

    The members' values are in x from `start`.
    """
    first, end = members
    up, down = 0, 0
    lowest = np.inf
    highest = -np.inf
    for k in range(end - first):
        variable = variables[first + k]
        entry = variable["entry"]
        top = variable["upper"] if entry > 0 else variable["lower"]
        bottom = variable["lower"] if entry > 0 else variable["upper"]
        slope = g[k] / entry
        if x[start + k] != top and slope < lowest:
            up, lowest = k, slope
        if x[start + k] != bottom and slope > highest:
            down, highest = k, slope
    return up, down, (highest - lowest) * abs(variables[first]["entry"]) / 2


@subroutine
def _descend_simplex(
    A: SparseRows,
    G: Tiles | None,
    variables: Array,
    cache: ColumnCache,
    members: tuple[int, int],
    vectors: tuple[Array, Array, Array, Array],
    goal: float,
) -> None:
    """Take exact steps on pairs within one simplex, from x to `new`, and keep g current."""
    x, g, new, scratch = vectors
    first, end = members
    count = end - first
    pool = cache.pool
    for k in range(count):
        new[k] = x[first + k]
    for _ in range(min(2 * count - 3, STEPS_IN_SIMPLEX)):  # Two members need only one.
        up, down, violation = _steepest_pair(variables, members, g, new, 0)
        if violation <= goal:
            break
        if cache.used[0] + 2 * count > len(pool):
            cache.used[0] = 0
            for j in range(len(cache.place)):
                cache.place[j] = -1
        column_up = _column(A, G, variables, cache, members, first + up, scratch)
        column_down = _column(A, G, variables, cache, members, first + down, scratch)

        # The direction (rise, fall) keeps the simplex's sum.
        riser = variables[first + up]
        faller = variables[first + down]
        rise = 1 / riser["entry"]
        fall = -1 / faller["entry"]
        diagonal = pool[column_up + up] * rise**2 + pool[column_down + down] * fall**2
        curvature = diagonal + 2 * rise * fall * pool[column_up + down]
        wanted = -(g[up] * rise + g[down] * fall) / max(curvature, LEAST_CURVATURE * diagonal)

        top = riser["upper"] if rise > 0 else riser["lower"]
        bottom = faller["upper"] if fall > 0 else faller["lower"]
        room_up = (top - new[up]) / rise
        room_down = (bottom - new[down]) / fall
        length = min(wanted, room_up, room_down)
        new[up] = top if length == room_up else new[up] + length * rise
        new[down] = bottom if length == room_down else new[down] + length * fall
        for k in range(count):
            g[k] += length * (rise * pool[column_up + k] + fall * pool[column_down + k])


@subroutine
def _overrelax(variables: Array, members: tuple[int, int], x: Array, new: Array) -> None:
    """Lengthen a simplex's step from x to `new`, by at most half of the room to any bound."""
    first, end = members
    stretch = OVERRELAXATION - 1
    for k in range(end - first):
        change = new[k] - x[first + k]
        if change != 0:
            variable = variables[first + k]
            bound = variable["upper"] if change > 0 else variable["lower"]
            stretch = min(stretch, (bound - new[k]) / change / 2)
    for k in range(end - first):
        new[k] += stretch * (new[k] - x[first + k])


@subroutine
def _column(
    A: SparseRows,
    G: Tiles | None,
    variables: Array,
    cache: ColumnCache,
    members: tuple[int, int],
    i: int,
    scratch: Array,
) -> int:
    """The place of variable i's column in the pool, where it is put if need be.

    `scratch` is zero before and after. In between it holds row i of A.
    """
    if cache.place[i] >= 0:
        return int(cache.place[i])
    first, end = members
    place = cache.used[0]
    cache.place[i] = place
    cache.used[0] += end - first
    for a in range(A.starts[i], A.starts[i + 1]):
        scratch[A.indices[a]] += A.data[a]
    for j in range(first, end):
        if j == i:
            total = variables[i]["diagonal"]
        elif cache.place[j] >= 0:  # By symmetry.
            total = cache.pool[cache.place[j] + i - first]
        elif G is None:
            total = _dot(A, j, scratch)
        else:
            total = 0.0
            for a in range(A.starts[i], A.starts[i + 1]):
                for b in range(A.starts[j], A.starts[j + 1]):
                    p = A.indices[a]
                    q = A.indices[b]
                    if G.first[p] == G.first[q]:
                        total += A.data[a] * A.data[b] * G.entries[G.offset[p] + q - G.first[p]]
        cache.pool[place + j - first] = total
    for a in range(A.starts[i], A.starts[i + 1]):
        scratch[A.indices[a]] = 0
    return int(place)


@compiled
def tiles_times(G: Tiles, v: Array) -> Array:
    """Gv, for a v of G's own type."""
    product = np.empty(len(v))
    for p in range(len(v)):
        offset = G.offset[p]
        first = G.first[p]
        total = v.dtype.type(0)
        for q in range(G.length[p]):
            total += G.entries[offset + q] * v[first + q]
        product[p] = total
    return product


@subroutine
def _dot(A: SparseRows, j: int, u: Array) -> float:
    """Row j of A, times u."""
    total = 0.0
    for a in range(A.starts[j], A.starts[j + 1]):
        total += A.data[a] * u[A.indices[a]]
    return total


@subroutine
def _add(A: SparseRows, G: Tiles | None, j: int, step: float, u: Array) -> None:
    """u += step·G·(row j of A)."""
    for a in range(A.starts[j], A.starts[j + 1]):
        p = A.indices[a]
        if G is None:
            u[p] += step * A.data[a]
        else:
            amount = u.dtype.type(step * A.data[a])
            offset = G.offset[p]
            first = G.first[p]
            for q in range(G.length[p]):
                u[first + q] += amount * G.entries[offset + q]
