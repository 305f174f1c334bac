"""The compiled loop of coordinate descent.

The Hessian is AGAᵀ + curvature, and u = GAᵀ·Δx is kept current. So a slope costs one row of A, and
a step as many rows of G. For sparse features, A holds them and G is the identity. For a kernel,
A is Mᵀ and G is K on a block's points.
"""

from typing import NamedTuple

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.runtime.compiling import compiled
from svmqp.solvers.descent import tuning


class Rows(NamedTuple):
    """Of A. Indices are unsigned, which spares each access a test."""

    data: Array
    indices: Array
    starts: Array

    @classmethod
    def of(cls, A: Matrix) -> "Rows":
        return cls(
            A.data, np.asarray(A.indices, np.int32).view(np.uint32), A.indptr.astype(np.uint64)
        )


class Tiles(NamedTuple):
    """A block-diagonal G: a row has `length` entries from `offset`, for columns from `first`."""

    entries: Array
    offset: Array
    first: Array
    length: Array


class Columns(NamedTuple):
    """Each variable's column of the Hessian within its simplex, once it has been needed."""

    pool: Array
    place: Array
    """In the pool, or −1. The last entry is where the free room starts."""


REST, CURVATURE, DIAGONAL, LOWER, UPPER, SLOPE = range(6)
"""The columns of `variables`. REST is the gradient less its parts in u and the curvature, and
SLOPE the entry in the variable's simplex, if it has one."""


@compiled
def sweep(
    rows: Rows,
    tiles: Tiles | None,
    variables: Array,
    simplices: tuple[Array, Columns] | None,
    order: Array,
    x: Array,
    u: Array,
    unit: float,
    least: float,
) -> tuple[float, int]:
    """Visit each variable, or group of `simplices`, and step if it is steeper than `least`.

    u is in multiples of `unit`. Returns the largest violation met, and the number of steps.
    """
    worst, steps = 0.0, 0
    g, new, scratch = np.empty(len(x)), np.empty(len(x)), np.zeros(len(u))
    for group in order:
        first, end = group, group + 1
        if simplices is not None:
            first, end = simplices[0][group], simplices[0][group + 1]
        for j in range(first, end):
            own = variables[j, REST] + variables[j, CURVATURE] * x[j]
            g[j - first] = own + unit * _dot(rows, j, u)
        if variables[first, SLOPE] == 0:
            rises, falls = x[first] < variables[first, UPPER], x[first] > variables[first, LOWER]
            steep = max(-g[0] * rises, g[0] * falls)
            wanted = x[first] - tuning.OVERRELAXATION * g[0] / variables[first, DIAGONAL]
            new[0] = min(max(wanted, variables[first, LOWER]), variables[first, UPPER])
        elif simplices is not None:
            members, steep = (first, end), _steepest_pair(variables, first, end, g, x, first)[2]
            if steep > least:
                enough = max(least, tuning.BLOCK_DEPTH * steep)
                _trade(rows, tiles, variables, simplices[1], members, g, x, new, scratch, enough)
        worst = max(worst, steep)
        if steep > least:
            steps += 1
            for j in range(first, end):
                if new[j - first] != x[j]:
                    _add(rows, tiles, j, (new[j - first] - x[j]) / unit, u)
                    x[j] = new[j - first]
    return worst, steps


@compiled
def _steepest_pair(
    variables: Array, first: int, end: int, g: Array, x: Array, start: int
) -> tuple[int, int, float]:
    """The members to raise and to lower, and their violation. Theirs are in x from `start`."""
    up, down, lowest, highest = 0, 0, np.inf, -np.inf
    for k in range(end - first):
        slope = variables[first + k, SLOPE]
        rises = x[start + k] != variables[first + k, UPPER if slope > 0 else LOWER]
        falls = x[start + k] != variables[first + k, LOWER if slope > 0 else UPPER]
        if rises and g[k] / slope < lowest:
            up, lowest = k, g[k] / slope
        if falls and g[k] / slope > highest:
            down, highest = k, g[k] / slope
    return up, down, (highest - lowest) * abs(variables[first, SLOPE]) / 2


@compiled
def _trade(
    rows: Rows,
    tiles: Tiles | None,
    variables: Array,
    columns: Columns,
    members: tuple[int, int],
    g: Array,
    x: Array,
    new: Array,
    scratch: Array,
    enough: float,
) -> None:
    """Steps in pairs within one simplex, from x to `new`."""
    first, count = members[0], members[1] - members[0]
    for k in range(count):
        new[k] = x[first + k]
    for _ in range(min(2 * count - 3, tuning.STEPS_IN_SIMPLEX)):
        up, down, steep = _steepest_pair(variables, first, members[1], g, new, 0)
        if steep <= enough:
            break
        if columns.place[-1] + 2 * count > len(columns.pool):
            for j in range(len(columns.place)):
                columns.place[j] = -1 if j < len(x) else 0
        a = _column(rows, tiles, variables, columns, members, first + up, scratch)
        b = _column(rows, tiles, variables, columns, members, first + down, scratch)
        rise, fall = 1 / variables[first + up, SLOPE], -1 / variables[first + down, SLOPE]
        apart = columns.pool[a + up] * rise**2 + columns.pool[b + down] * fall**2
        curvature = apart + 2 * rise * fall * columns.pool[a + down]
        wanted = -(g[up] * rise + g[down] * fall) / max(curvature, tuning.LEAST_CURVATURE * apart)
        top = variables[first + up, UPPER if rise > 0 else LOWER]
        bottom = variables[first + down, UPPER if fall > 0 else LOWER]
        above, below = (top - new[up]) / rise, (bottom - new[down]) / fall
        share = min(wanted, above, below)
        new[up] = top if share == above else new[up] + share * rise
        new[down] = bottom if share == below else new[down] + share * fall
        for k in range(count):
            g[k] += share * (rise * columns.pool[a + k] + fall * columns.pool[b + k])
    stretch = tuning.OVERRELAXATION - 1
    for k in range(count):
        change = new[k] - x[first + k]
        if change != 0:
            room = variables[first + k, UPPER if change > 0 else LOWER] - new[k]
            stretch = min(stretch, room / change / 2)
    for k in range(count):
        new[k] += stretch * (new[k] - x[first + k])


@compiled
def _column(
    rows: Rows,
    tiles: Tiles | None,
    variables: Array,
    columns: Columns,
    members: tuple[int, int],
    i: int,
    scratch: Array,
) -> int:
    """The place of variable i's column in the pool."""
    if columns.place[i] >= 0:
        return int(columns.place[i])
    first, end = members
    place = columns.place[i] = columns.place[-1]
    columns.place[-1] += end - first
    for a in range(rows.starts[i], rows.starts[i + 1]):
        scratch[rows.indices[a]] += rows.data[a]
    for j in range(first, end):
        if j == i:
            total = variables[i, DIAGONAL]
        elif columns.place[j] >= 0:
            total = columns.pool[columns.place[j] + i - first]
        elif tiles is None:
            total = _dot(rows, j, scratch)
        else:
            total = 0.0
            for a in range(rows.starts[i], rows.starts[i + 1]):
                for b in range(rows.starts[j], rows.starts[j + 1]):
                    p, q = rows.indices[a], rows.indices[b]
                    if tiles.first[p] == tiles.first[q]:
                        entry = tiles.entries[tiles.offset[p] + q - tiles.first[p]]
                        total += rows.data[a] * rows.data[b] * entry
        columns.pool[place + j - first] = total
    for a in range(rows.starts[i], rows.starts[i + 1]):
        scratch[rows.indices[a]] = 0
    return int(place)


@compiled
def tiles_times(tiles: Tiles, v: Array) -> Array:
    """Gv, for a v of G's own type."""
    result = np.empty(len(v))
    for p in range(len(v)):
        total, offset, first = v.dtype.type(0), tiles.offset[p], tiles.first[p]
        for q in range(tiles.length[p]):
            total += tiles.entries[offset + q] * v[first + q]
        result[p] = total
    return result


@compiled
def _dot(rows: Rows, j: int, u: Array) -> float:
    total = 0.0
    for entry in range(rows.starts[j], rows.starts[j + 1]):
        total += rows.data[entry] * u[rows.indices[entry]]
    return total


@compiled
def _add(rows: Rows, tiles: Tiles | None, j: int, step: float, u: Array) -> None:
    for entry in range(rows.starts[j], rows.starts[j + 1]):
        p = rows.indices[entry]
        if tiles is None:
            u[p] += step * rows.data[entry]
        else:
            amount = u.dtype.type(step * rows.data[entry])
            offset, first = tiles.offset[p], tiles.first[p]
            for q in range(tiles.length[p]):
                u[first + q] += amount * tiles.entries[offset + q]
