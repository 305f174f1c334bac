"""The range of optimal intercepts.

With w and the multipliers fixed, the free variables may move as long as each term whose multiplier
is off its bounds stays tight, and each other term stays on its side.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse.linalg import splu

from formulations.contract import Array
from svmqp.problems.affine import scatter_max
from svmqp.problems.problem import Point, Problem
from svmqp.problems.tolerances import JOINED, PROPORTIONAL, SAME

FEW_VARIABLES = 64
"""With more free variables, slacks are not searched over: they follow the terms that hold them."""
FAR_OUT, RETURNS = 1e3, 8
"""The way back from so far along an endless range loses digits, so its end is taken again from
nearer, up to that many times."""


class InterceptRange(NamedTuple):
    z: Array
    """With each b in the middle of its range, or at its one end, or as near zero as it can be."""
    interval: tuple[Array, Array]
    ends: list[Array]
    """The z at each end, or some way towards an infinite one."""


def intercept_range(problem: Problem, point: Point, own_rule: bool = False) -> InterceptRange:
    """A model's `own_rule` may read other variables, such as thresholds. They are centred too."""
    found = _range_around(problem, point, own_rule)
    for _ in range(RETURNS):
        if np.abs(point.z).max() <= FAR_OUT * np.abs(found.z).max():
            break
        point = replace(point, z=found.z + SAME * (point.z - found.z))
        found = _range_around(problem, point, own_rule)
    return found


def _range_around(problem: Problem, point: Point, own_rule: bool) -> InterceptRange:
    z, intercept = point.z, problem.functions[0].intercept.ravel()
    held, unique = problem.between(point.multipliers), InterceptRange(z, (z[intercept],) * 2, [])
    free = problem.free_columns
    others = np.setdiff1d(free, intercept) if own_rule and len(free) <= FEW_VARIABLES else free[:0]
    if not len(centred := np.append(intercept[problem.in_use[intercept]], others)):
        return unique
    rows, columns, _, _ = problem.terms
    if len(free) == 1 and held[rows[columns == free[0]]].any():
        return unique
    moves, slopes, size = _moves(problem, held)
    open_ = _null_basis(slopes[held])
    units, moves = np.abs(moves).max(axis=1), moves @ open_
    b_moves, unit = moves[intercept], units[intercept]
    loose = np.abs(moves).max(axis=1, initial=0) > PROPORTIONAL * units
    if not loose[centred].any():
        return unique

    # z may move by moves·t as long as slopes·t ≤ room.
    bound = ~held & (problem.lower < problem.upper)
    sign = np.where(point.multipliers == problem.lower, 1.0, -1.0)[bound]
    excess = (problem.terms(z) - problem.tight_residuals(point.multipliers)) / size
    slopes, room = slopes[bound] @ open_ * sign[:, None], np.maximum(-excess[bound] * sign, 0)
    far = 2 * room.max(initial=0) or 1.0

    def middle(z: Array, within: Array) -> Array:
        """Each variable in turn goes to the middle of what the earlier ones leave it."""
        t = np.zeros(len(within))
        for column in centred:
            move = moves[column] @ within
            if np.abs(move).max(initial=0) > PROPORTIONAL * units[column]:
                left = slopes @ within, np.maximum(room - slopes @ t, 0), far
                found = [_furthest(side * move, *left) for side in (-1, 1)]
                t += within @ np.mean([s for s, bounded in found if bounded] or [0 * move], axis=0)
                within = within @ scipy.linalg.null_space(move[None])
        return np.asarray(z + moves @ t)

    _, values, directions = np.linalg.svd(np.linalg.qr(np.vstack([slopes, 0 * open_]), mode="r"))
    endless = directions[values <= JOINED].T
    runs_off = np.abs(b_moves @ endless).max(axis=1, initial=0) > JOINED * unit
    if runs_off.any():  # As when only the differences between outputs count.
        z = z - moves @ endless @ np.linalg.lstsq(b_moves @ endless, z[intercept])[0]
        z = middle(z, scipy.linalg.null_space((b_moves @ endless).T @ b_moves))
        ends = [z + side * far * move for move in (moves @ endless).T for side in (-1, 1)]
        reach = np.where(runs_off, np.inf, 0.0)
        return InterceptRange(z, (z[intercept] - reach, z[intercept] + reach), ends)

    (low, high), ends = (z[intercept] for _ in range(2)), []
    for j in np.flatnonzero(loose[intercept]):
        for side, limits in ((-1, low), (1, high)):
            t, bounded = _furthest(side * b_moves[j], slopes, room, far)
            ends.append(z + moves @ t)
            limits[j] = ends[-1][intercept[j]] if bounded else side * np.inf
    return InterceptRange(middle(z, np.eye(moves.shape[1])), (low, high), ends)


def _null_basis(A: Array) -> Array:
    """Each vector moves a variable of its own. An orthonormal basis may mix them by so little that
    the LP solver drops the entries, and finds a way barred that is open."""
    basis = scipy.linalg.null_space(np.linalg.qr(A, mode="r"), rcond=JOINED)
    pivots = scipy.linalg.qr(basis.T, mode="r", pivoting=True)[1][: basis.shape[1]]
    return np.asarray(basis @ np.linalg.inv(basis[pivots]))


def _moves(problem: Problem, held: Array) -> tuple[Array, Array, Array]:
    """Directions of z as columns, the slopes of the terms along them, and each term's unit."""
    free, terms = problem.free_columns, problem.terms
    size = scatter_max(terms.rows, np.abs(terms.values), terms.size)
    size[size == 0] = 1
    follows = problem.slacks()[free] & (len(free) > FEW_VARIABLES)
    A = terms.times(1 / size).matrix(problem.width)
    slopes, moves = A[:, free[~follows]].toarray(), np.zeros((problem.width, sum(~follows)))
    moves[free[~follows]] = np.eye(moves.shape[1])
    if follows.any():
        own = A[:, free[follows]]
        normal = own[held].T @ own[held]
        shift = sparse.diags_array(np.where(normal.diagonal() > 0, SAME * normal.diagonal(), 1.0))
        moves[free[follows]] = -splu((normal + shift).tocsc()).solve(own[held].T @ slopes[held])
        slopes = slopes + own @ moves[free[follows]]
        slopes[np.abs(slopes) < JOINED] = 0
    unit = np.abs(slopes).max(axis=0)
    unit[unit == 0] = 1
    return moves / unit, slopes / unit, size


def _furthest(direction: Array, slopes: Array, room: Array, far: float) -> tuple[Array, bool]:
    """argmax directionᵀt subject to slopes·t ≤ room; with no limit, a far t, and False."""
    if len(direction) == 1:
        rate = slopes[:, 0] * np.sign(direction[0])
        steps = room[rate > JOINED] / rate[rate > JOINED]
        return np.sign(direction) * (steps.min() if len(steps) else far), bool(len(steps))
    from scipy.optimize import linprog

    # Of parallel constraints only the tightest counts; what is left sets the scale of the LP.
    order = np.argsort(room)
    slopes, first = np.unique(slopes[order], axis=0, return_index=True)
    room = room[order][first]
    unit = max(float(np.median(room[room > 0])), SAME * far) if room.any() else far
    options = {"bounds": (None, None), "options": {"primal_feasibility_tolerance": JOINED}}
    result = linprog(-direction, slopes, room / unit, **options)
    if result.success:
        return result.x * unit, True
    limit = far * np.abs(direction).max()
    slopes, room = np.vstack([slopes, direction]), np.append(room, limit)
    return linprog(-direction, slopes, room / unit, **options).x * unit, False
