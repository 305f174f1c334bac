"""The range of optimal intercepts.

With w and the multipliers fixed, the free variables may move as long as each term whose multiplier
is off its bounds stays tight, and each other term stays on its side.
"""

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


class InterceptRange(NamedTuple):
    z: Array
    """With each b in the middle of its range, or at its one end, or as near zero as it can be."""
    interval: tuple[Array, Array]
    ends: list[Array]
    """The z at each end, or some way towards an infinite one."""


def intercept_range(problem: Problem, point: Point) -> InterceptRange:
    z, intercept = point.z, problem.functions[0].intercept.ravel()
    held, unique = problem.between(point.multipliers), InterceptRange(z, (z[intercept],) * 2, [])
    if not (len(intercept) and problem.in_use[intercept].all()):
        return unique
    rows, columns, _, _ = problem.terms
    if len(problem.free_columns) == 1 and held[rows[columns == intercept[0]]].any():
        return unique
    moves, slopes, size = _moves(problem, held)
    fixing = np.linalg.qr(slopes[held], mode="r") if held.any() else slopes[:1] * 0
    open_ = scipy.linalg.null_space(fixing, rcond=JOINED)
    unit, moves = np.abs(moves[intercept]).max(axis=1), moves @ open_
    b_moves = moves[intercept]
    loose = np.abs(b_moves).max(axis=1, initial=0) > PROPORTIONAL * unit
    if not loose.any():
        return unique

    # z may move by moves·t as long as slopes·t ≤ room.
    bound = ~held & (problem.lower < problem.upper)
    sign = np.where(point.multipliers == problem.lower, 1.0, -1.0)[bound]
    excess = (problem.terms(z) - problem.curvature * point.multipliers) / size
    slopes, room = slopes[bound] @ open_ * sign[:, None], np.maximum(-excess[bound] * sign, 0)
    far = 2 * room.max(initial=0) or 1.0
    _, values, directions = np.linalg.svd(np.linalg.qr(np.vstack([slopes, 0 * open_]), mode="r"))
    endless = directions[values <= JOINED].T
    if (
        np.abs(b_moves @ endless) > JOINED * unit[:, None]
    ).any():  # As when only the differences between outputs count.
        z = z - moves @ endless @ np.linalg.lstsq(b_moves @ endless, z[intercept])[0]
        ends = [z + side * far * move for move in (moves @ endless).T for side in (-1, 1)]
        reach = np.where(np.abs(b_moves @ endless).max(axis=1) > JOINED * unit, np.inf, 0.0)
        return InterceptRange(z, (z[intercept] - reach, z[intercept] + reach), ends)

    (low, high), ends, finite = (z[intercept] for _ in range(2)), [], []
    for j in np.flatnonzero(loose):
        for side, limits in ((-1, low), (1, high)):
            t, bounded = _furthest(side * b_moves[j], slopes, room, far)
            ends.append(z + moves @ t)
            finite += ends[-1:] * bounded
            limits[j] = ends[-1][intercept[j]] if bounded else side * np.inf
    return InterceptRange(np.mean(finite, axis=0) if finite else z, (low, high), ends)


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
    unit = float(np.median(room[room > 0])) if room.any() else 1.0
    options = {"bounds": (None, None), "options": {"primal_feasibility_tolerance": JOINED}}
    result = linprog(-direction, slopes, room / unit, **options)
    if bounded := result.success:
        return result.x * unit, bounded
    limit = far * np.abs(direction).max()
    result = linprog(
        -direction, np.vstack([slopes, direction]), np.append(room, limit) / unit, **options
    )
    return result.x * unit, False
