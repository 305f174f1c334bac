"""The range of optimal intercepts: the primal side of the optimal face.

With w and the multipliers fixed, the free variables may move as long as each term whose multiplier
is between its bounds stays tight, and each other term stays on its side. That is a polyhedron

    z + moves·t,   with   slopes·t ≤ room,

and each end of the range of b is a linear programme over it. `uniqueness` has the dual side.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse.linalg import splu

from formulations.contract import Array, Matrix
from svmqp.kernels.gram import dense
from svmqp.problems.general_form.affine import scatter_max
from svmqp.problems.general_form.problem import Point, Problem
from svmqp.problems.tolerances import JOINED, PROPORTIONAL, SAME

FEW_VARIABLES = 64
"""With more free variables, slacks are not searched over: they follow the terms that hold them."""
FAR_OUT = 1e3
"""A point this many times the size of the middle of its range has lost digits on the way there."""
RESTARTS = 8
"""The range is then computed again from nearer, up to this many times."""


class InterceptRange(NamedTuple):
    z: Array
    """With each b in the middle of its range, or at its one end, or as near zero as it can be."""
    interval: tuple[Array, Array]
    ends: list[Array]
    """The z at each end, or some way towards an infinite one."""


def intercept_range(problem: Problem, point: Point, own_rule: bool = False) -> InterceptRange:
    """The optimal intercepts around an optimal point.

    `own_rule` says that predictions may read other variables, such as thresholds. Those are then
    centred too.
    """
    result = _range_around(problem, point, own_rule)
    for _ in range(RESTARTS):
        if np.abs(point.z).max() <= FAR_OUT * np.abs(result.z).max():
            break
        point = replace(point, z=result.z + SAME * (point.z - result.z))
        result = _range_around(problem, point, own_rule)
    return result


def _range_around(problem: Problem, point: Point, own_rule: bool) -> InterceptRange:
    intercept = problem.functions[0].intercept.ravel()
    to_centre = intercept[problem.in_use[intercept]]
    if own_rule and len(problem.free_columns) <= FEW_VARIABLES:
        to_centre = np.append(to_centre, np.setdiff1d(problem.free_columns, intercept))
    face = _face_if_loose(problem, point, to_centre)
    if face is None:
        b = point.z[intercept]
        return InterceptRange(point.z, (b, b), [])

    lines = face.lines()
    largest_b_moves = np.abs(face.moves[intercept] @ lines).max(axis=1, initial=0)
    unbounded = largest_b_moves > JOINED * face.units[intercept]
    if unbounded.any():
        return _unbounded_range(face, point.z, intercept, to_centre, lines, unbounded)

    low = point.z[intercept]
    high = low.copy()
    ends = []
    for output in np.flatnonzero(_is_loose(face.moves[intercept], face.units[intercept])):
        column = intercept[output]
        for side, limits in ((-1, low), (1, high)):
            t, bounded = _furthest(side * face.moves[column], face.slopes, face.room, face.far)
            end = point.z + face.moves @ t
            ends.append(end)
            limits[output] = end[column] if bounded else side * np.inf
    middle = face.centred(point.z, to_centre, np.eye(face.moves.shape[1]))
    return InterceptRange(middle, (low, high), ends)


@dataclass(frozen=True)
class _PrimalFace:
    """The optimal points z + moves·t, with slopes·t ≤ room."""

    moves: Array
    slopes: Array
    room: Array
    units: Array
    """For each entry of z, the size of a move in it that matters to its terms."""

    @property
    def far(self) -> float:
        """A step that would pass every limit there is."""
        return float(2 * self.room.max(initial=0) or 1.0)

    def lines(self) -> Array:
        """An orthonormal basis of the t that no term limits on either side."""
        count = self.moves.shape[1]
        padded = np.vstack([self.slopes, np.zeros((count, count))])  # At least as tall as wide.
        _, values, directions = np.linalg.svd(np.linalg.qr(padded, mode="r"))
        return np.asarray(directions[values <= JOINED].T)

    def centred(self, z: Array, columns: Array, within: Array) -> Array:
        """z with each of these entries in turn in the middle of what the earlier ones leave it.

        t stays in the span of the columns of `within`. A range with one end gives that end.
        """
        t = np.zeros(len(within))
        for column in columns:
            move = self.moves[column] @ within
            if not _is_loose(move, self.units[column]):
                continue
            slopes = self.slopes @ within
            room = np.maximum(self.room - self.slopes @ t, 0)
            steps = [_furthest(side * move, slopes, room, self.far) for side in (-1, 1)]
            finite_steps = [step for step, bounded in steps if bounded]
            if finite_steps:
                t += within @ np.mean(finite_steps, axis=0)
            within = within @ scipy.linalg.null_space(move[None])
        return np.asarray(z + self.moves @ t)


def _face_if_loose(problem: Problem, point: Point, columns: Array) -> _PrimalFace | None:
    """The face through the point; None if these entries of z cannot move on it."""
    if not len(columns):
        return None
    held = problem.between(point.multipliers)
    free = problem.free_columns
    # The usual case: b is the only free variable, and a free support vector fixes it.
    if len(free) == 1 and held[problem.terms.rows[problem.terms.columns == free[0]]].any():
        return None

    moves, slopes, term_units = _candidate_moves(problem, held)
    units = np.abs(moves).max(axis=1)
    keeping_tight = _pivoted_null_space(slopes[held])
    moves = moves @ keeping_tight
    if not _is_loose(moves[columns], units[columns]).any():
        return None

    at_bound = ~held & (problem.lower < problem.upper)
    sign = np.where(point.multipliers == problem.lower, 1.0, -1.0)[at_bound]
    excess = (problem.terms(point.z) - problem.tight_residuals(point.multipliers)) / term_units
    slopes = slopes[at_bound] @ keeping_tight * sign[:, None]
    room = np.maximum(-excess[at_bound] * sign, 0)
    return _PrimalFace(moves, slopes, room, units)


def _is_loose(moves: Array, units: Array) -> Array:
    """Which entries of z, each a row of `moves`, change by more than rounding."""
    return np.asarray(np.abs(moves).max(axis=-1, initial=0) > PROPORTIONAL * units)


def _unbounded_range(
    face: _PrimalFace, z: Array, intercept: Array, to_centre: Array, lines: Array, unbounded: Array
) -> InterceptRange:
    """The range where b runs along whole lines, as when only differences of outputs count.

    The middle has the shortest b along those lines, and is centred across them.
    """
    b_moves = face.moves[intercept]
    b_lines = b_moves @ lines
    z_lines = face.moves @ lines
    z = z - z_lines @ np.linalg.lstsq(b_lines, z[intercept])[0]
    z = face.centred(z, to_centre, scipy.linalg.null_space(b_lines.T @ b_moves))
    ends = [z + side * face.far * line for line in z_lines.T for side in (-1, 1)]
    radius = np.where(unbounded, np.inf, 0.0)
    return InterceptRange(z, (z[intercept] - radius, z[intercept] + radius), ends)


def _candidate_moves(problem: Problem, held: Array) -> tuple[Array, Array, Array]:
    """A move of z for each free variable that leads, as columns; and the terms' slopes along them.

    Each term is divided by its unit, which is returned too, and each move has a largest slope of 1.
    """
    terms = problem.terms
    term_units = scatter_max(terms.rows, np.abs(terms.values), terms.size)
    term_units[term_units == 0] = 1
    A = terms.times(1 / term_units).matrix(problem.width)

    free = problem.free_columns
    follows = problem.slacks()[free] & (len(free) > FEW_VARIABLES)
    followers = free[follows]
    leaders = free[~follows]
    moves = np.zeros((problem.width, len(leaders)))
    moves[leaders] = np.eye(len(leaders))
    slopes = A[:, leaders].toarray()
    if len(followers):
        on_followers = A[:, followers]
        moves[followers] = compensating_moves(on_followers[held], slopes[held])
        slopes = slopes + on_followers @ moves[followers]
        slopes[np.abs(slopes) < JOINED] = 0
    largest = np.abs(slopes).max(axis=0)
    largest[largest == 0] = 1
    return moves / largest, slopes / largest, term_units


def compensating_moves(A: Matrix, changes: Matrix) -> Array:
    """argmin ‖A·X + changes‖: how some variables best undo the changes that others make to terms.

    A is sparse. A slight shift of the normal equations serves where its columns are dependent.
    """
    normal = A.T @ A
    diagonal = normal.diagonal()
    shift = sparse.diags_array(np.where(diagonal > 0, SAME * diagonal, 1.0))
    return np.asarray(-splu((normal + shift).tocsc()).solve(dense(A.T @ changes)))


def tall_null_space(A: Array, tolerance: float) -> Array:
    """An orthonormal basis of the null space. A QR first keeps the SVD of many rows small."""
    return np.asarray(scipy.linalg.null_space(np.linalg.qr(A, mode="r"), rcond=tolerance))


def _pivoted_null_space(A: Array) -> Array:
    """A basis of the null space in which each vector moves a variable of its own.

    An orthonormal basis may mix the variables by so little that the LP solver drops the entries,
    and finds a way barred that is open.
    """
    basis = tall_null_space(A, JOINED)
    _, pivots = scipy.linalg.qr(basis.T, mode="r", pivoting=True)
    return np.asarray(basis @ np.linalg.inv(basis[pivots[: basis.shape[1]]]))


def _furthest(direction: Array, slopes: Array, room: Array, far: float) -> tuple[Array, bool]:
    """argmax directionᵀt subject to slopes·t ≤ room, and True; with no limit, a far t and False."""
    if len(direction) == 1:  # A ratio test.
        sign = np.sign(direction)
        rates = slopes[:, 0] * sign
        limiting = rates > JOINED
        if not limiting.any():
            return sign * far, False
        return sign * (room[limiting] / rates[limiting]).min(), True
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

    slopes = np.vstack([slopes, direction])
    room = np.append(room, far * np.abs(direction).max())
    return linprog(-direction, slopes, room / unit, **options).x * unit, False
