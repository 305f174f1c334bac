"""The tangent of a convex or concave atom h at given values u⁰ of its arguments:

    h(u) ≈ offset + Σ over arguments slope ⊙ u,    summed along the axis that h reduces, if any.

It lies below a convex atom and above a concave one, everywhere, and touches it at u⁰. At a *tie*,
where pieces meet and h has many subgradients, `side` chooses among them: 0 takes the least in
norm, and each of `SIDES` takes one piece.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy.atoms.elementwise.elementwise import Elementwise
from cvxpy.atoms.elementwise.power import Power
from cvxpy.atoms.pnorm import Pnorm
from scipy import sparse
from scipy.special import softmax

from formulations.contract import Array

TIED = 1e-9
"""Pieces that differ by this share of their size are equal to within a solve's error."""
FIRST = 1
LAST = -1
MIXED = 2
"""A piece at random, for a symmetric problem in which all ties on one side would gain nothing."""
SIDES = FIRST, LAST, MIXED


class Tangent(NamedTuple):
    slopes: tuple[Array, ...]
    """One for each argument. A piecewise linear atom has them for its constant pieces too."""
    offset: Array | None = None
    """None for a piecewise linear atom, whose tangent stays the same while the point moves."""
    ties: int = 0
    """How many of the atom's entries are at a tie."""


@dataclass(frozen=True, eq=False)
class Tangents:
    """What turns a non-convex declaration into one convex problem."""

    by_atom: Mapping[int, Tangent] = field(default_factory=dict)
    """By the atom's number in the declaration."""
    reversed: Mapping[int, Array] = field(default_factory=dict)
    """A nonlinear equality is held as an inequality: at first its convex one, if it has one. This
    marks the entries that are held by the other, by the constraint's position."""
    penalty: float | None = None
    """If given, each non-convex constraint may be broken at this price for each unit."""

    @property
    def ties(self) -> int:
        return sum(tangent.ties for tangent in self.by_atom.values())

    @property
    def curved(self) -> bool:
        """Whether some tangent turns as the point moves."""
        return any(tangent.offset is not None for tangent in self.by_atom.values())

    def distance(self, other: "Tangents") -> float:
        """The largest change in any slope, relative to the largest slope of its atom."""
        if self.by_atom.keys() != other.by_atom.keys() or self.penalty != other.penalty:
            return np.inf
        largest = 0.0
        for number, tangent in self.by_atom.items():
            for mine, theirs in zip(tangent.slopes, other.by_atom[number].slopes, strict=True):
                change = np.abs(mine - theirs).max(initial=0)
                if change:
                    largest = max(largest, change / max(np.abs(mine).max(), np.abs(theirs).max()))
        return float(largest)


GENERIC = Tangents()
"""Stands for no point in particular. Every slope is ±1, so that no term of the declaration is
switched off, and the checks of its structure see them all."""


def generic_tangent(atom: Any) -> Tangent:
    """The atom's tangent under `GENERIC`."""
    slopes = []
    for place, argument in enumerate(atom.args):
        slope = -1.0 if atom.is_decr(place) else 1.0
        slopes.append(np.full(argument.shape, 0.0 if argument.is_constant() else slope))
    return Tangent(tuple(slopes))


def tangent(atom: Any, arguments: Sequence[Array], level: float, side: int) -> Tangent | None:
    """The atom's tangent; None if it has no finite one there, or none of this module's form.

    `level` is the size of g, which the error in the arguments follows.
    """
    if isinstance(atom, cp.maximum | cp.minimum):
        sign = 1.0 if isinstance(atom, cp.maximum) else -1.0
        pieces = np.array([np.broadcast_to(sign * piece, atom.shape) for piece in arguments])
        is_constant = np.array([argument.is_constant() for argument in atom.args])
        shares, ties = _among_pieces(pieces, is_constant, level, side)
        return Tangent(tuple(shares), ties=ties)

    u = arguments[0]
    if isinstance(atom, cp.abs | cp.norm1):
        signs, at_zero = _signs(u, level, side)
        return Tangent((signs,), ties=int(np.count_nonzero(at_zero)))
    if isinstance(atom, cp.max | cp.min | cp.sum_largest):
        count = float(atom.k) if isinstance(atom, cp.sum_largest) else 1.0
        entries = -u if isinstance(atom, cp.min) else u
        shares, ties = _among_entries(entries, atom.axis, count, level, side)
        return Tangent((shares,), ties=ties)
    if isinstance(atom, cp.norm_inf):
        signs, at_zero = _signs(u, level, side)
        shares, ties = _among_entries(np.abs(u), atom.axis, 1.0, level, side)
        return Tangent((signs * shares,), ties=max(ties, int(np.count_nonzero(shares * at_zero))))
    if isinstance(atom, cp.cummax):  # An entry of u bears on several of the atom's.
        return None
    return _curved_tangent(atom, arguments, side)


# The sides of a tie.


def _sign_of(side: int, shape: tuple[int, ...]) -> Array:
    """The sign that a side gives to each entry of a u that is zero."""
    if side == MIXED:
        return np.asarray(np.random.default_rng(0).choice([-1.0, 1.0], shape))
    return np.full(shape, float(side))


def _ahead(tied: Array, side: int) -> Array:
    """For each tied piece along the first axis, how many of the others this side prefers to it."""
    if side != MIXED:
        return np.asarray(np.cumsum(tied[::side], axis=0)[::side] - 1)
    ranks = np.where(tied, np.random.default_rng(0).random(tied.shape), np.inf)
    return np.asarray(ranks.argsort(axis=0).argsort(axis=0))


# Piecewise linear atoms.


def _tie_width(pieces: Array, at: Array | float, level: float) -> Array:
    """How close to the value `at` another piece must be to tie with it."""
    finite = np.isfinite(pieces)
    return np.asarray(TIED * (np.abs(at) + min(level, np.abs(pieces).max(where=finite, initial=0))))


def _among_pieces(pieces: Array, is_constant: Array, level: float, side: int) -> tuple[Array, int]:
    """Each piece's share in the maximum along the first axis, and the number of ties."""
    top = pieces.max(axis=0)
    chosen = pieces >= top - _tie_width(pieces, top, level)
    ties = int(np.count_nonzero(chosen.sum(axis=0) > 1))
    if not ties:
        return chosen.astype(float), 0
    if side:
        chosen &= _ahead(chosen, side) == 0
    else:  # A constant piece has the slope zero, which is least.
        constant = (chosen.T & is_constant).T
        chosen = np.where(constant.any(axis=0), constant, chosen)
    return chosen / chosen.sum(axis=0), ties


def _signs(u: Array, level: float, side: int) -> tuple[Array, Array]:
    """The slopes of |u|, and where it has a tie."""
    at_zero = np.abs(u) <= _tie_width(u, 0.0, level)
    return np.where(at_zero, _sign_of(side, u.shape), np.sign(u)), at_zero


def _among_entries(u: Array, axis: Any, count: float, level: float, side: int) -> tuple[Array, int]:
    """Each entry's share in the sum of the `count` largest along the axis; the number of ties."""
    axes = np.arange(u.ndim) if axis is None else np.atleast_1d(axis)
    leading = np.arange(len(axes))
    moved = np.moveaxis(u, axes, leading)
    lines = moved.reshape(np.prod(moved.shape[: len(axes)], dtype=int), -1)

    count = min(count, len(lines))
    threshold = np.sort(lines, axis=0)[-int(np.ceil(count))]
    width = _tie_width(lines, threshold, level)
    above = lines > threshold + width
    tied = ~above & (lines >= threshold - width)
    remaining = count - above.sum(axis=0)
    if side:
        shares = above + tied * np.clip(remaining - _ahead(tied, side), 0, 1)
    else:
        shares = above + tied * remaining / tied.sum(axis=0)
    ties = int(np.count_nonzero(tied.sum(axis=0) > np.ceil(remaining)))
    return np.moveaxis(shares.reshape(moved.shape), leading, axes), ties


# Smooth atoms and norms.


@np.errstate(all="ignore")
def _curved_tangent(atom: Any, arguments: Sequence[Array], side: int) -> Tangent | None:
    """A norm or a square has the slope zero at u = 0, from where no round could move.

    So that counts as a tie, whose sides are the tangents at u = ±1, if that is in its domain.
    """
    slopes = _gradient(atom, arguments)
    flat = slopes is not None and not (np.any(arguments[0]) or np.any(slopes[0]))
    if flat and side:
        aside = [_sign_of(side, np.shape(arguments[0])), *arguments[1:]]
        slopes_aside = _gradient(atom, aside)
        if slopes_aside is not None:
            arguments = aside
            slopes = slopes_aside
    if slopes is None:
        return None

    offset = np.reshape(atom.numeric(list(arguments)), atom.shape)
    for argument, slope, u in zip(atom.args, slopes, arguments, strict=True):
        if argument.is_constant():
            continue
        product = slope * u
        if np.shape(product) != atom.shape:
            product = np.sum(product, axis=getattr(atom, "axis", None)).reshape(atom.shape)
        offset = offset - product
    return Tangent(slopes, offset, ties=int(flat)) if np.isfinite(offset).all() else None


def is_even_power(atom: Power) -> bool:
    """Whether uᵖ has p = 2, 4, 6, ..., and so is convex for u of either sign."""
    p = float(atom.p.value)
    return p > 1 and p % 2 == 0


def _gradient(atom: Any, arguments: Sequence[Array]) -> tuple[Array, ...] | None:
    """The atom's derivative in each entry of its arguments; zero for a constant argument."""
    u = arguments[0]
    # cvxpy's Jacobian along an axis takes quadratic time, or is missing.
    if isinstance(atom, cp.log_sum_exp):
        return (softmax(u, axis=atom.axis),)
    if isinstance(atom, Pnorm) and atom.p == 2:
        length = np.sqrt(np.sum(u**2, axis=atom.axis, keepdims=True))
        return (u / np.where(length > 0, length, 1.0),)
    if isinstance(atom, cp.quad_over_lin) and atom.args[1].is_constant():
        return 2 * u / arguments[1], np.zeros(atom.args[1].shape)
    # It has none for u³ at u = 0, nor for u⁶ at u < 0.
    if isinstance(atom, Power):
        p = float(atom.p.value)
        in_domain = is_even_power(atom) or np.min(u) >= 0
        return (p * np.power(u, p - 1),) if in_domain else None
    return _gradient_by_cvxpy(atom, arguments)


def _gradient_by_cvxpy(atom: Any, arguments: Sequence[Array]) -> tuple[Array, ...] | None:
    """`_gradient`, from the Jacobians of the atom with a variable for each unknown argument."""
    leaves = []
    for argument, value in zip(atom.args, arguments, strict=True):
        # A scalar that is broadcast has a slope for each entry of the atom.
        shape = atom.shape if isinstance(atom, Elementwise) else argument.shape
        if argument.is_constant():
            leaves.append(argument)
        else:
            leaves.append(cp.Variable(shape, value=np.broadcast_to(value, shape)))
    jacobians = atom.copy(leaves).grad
    slopes = []
    for leaf in leaves:
        if leaf.is_constant():
            slopes.append(np.zeros(leaf.shape))
            continue
        jacobian = jacobians[leaf]
        if jacobian is None:
            return None
        if not sparse.issparse(jacobian):
            jacobian = np.reshape(jacobian, (leaf.size, atom.size))
        jacobian = sparse.csr_array(jacobian)
        if np.diff((jacobian != 0).indptr).max() > 1:  # An entry bears on several of the atom's.
            return None
        slopes.append(jacobian.sum(axis=1).reshape(leaf.shape, order="F"))
    return tuple(slopes)
