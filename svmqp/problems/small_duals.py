"""Many small duals over one kernel matrix, in flat arrays that compiled code can take.

Each of them, called a *member*, is

    min ½xᵀQx + ½Σ curvatureⱼ·xⱼ² − targetᵀx   subject to   Ex = e,   lower ≤ x ≤ upper.

Variable j adds xⱼ to the coef of one point of K, so Q is K on the variables' points. A variable
that belongs to no point, such as the multiplier of ρ ≥ 0, has zeros in Q. The multipliers y of the
equalities are the primal's free variables, such as b and ρ. The Lagrangian has the gradient

    Qx + curvature·x − target + Eᵀy,

which is in the units of g. A variable is optimal between its bounds only where this is zero.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from formulations.contract import Array

TARGET, LOWER, UPPER, CURVATURE, IN_KERNEL, EQUALITIES = range(6)
"""The rows of `SmallDuals.terms`. `IN_KERNEL` is 1 or 0, and E fills the rows from `EQUALITIES`."""


class SmallDuals(NamedTuple):
    """Member p has the variables starts[p]:starts[p + 1]. All have equally many equalities."""

    starts: Array
    points: Array
    """Each variable's point of K. It is any point for a variable that is not in the kernel."""
    terms: Array
    """A column for each variable."""
    e: Array
    """A row for each member."""


class Optima(NamedTuple):
    """The points that a solver has reached in some `SmallDuals`."""

    x: Array
    values: Array
    """Qx, computed afresh from the kernel at the final x."""
    y: Array
    """A row for each member."""
    level: Array
    """For each member, an estimate of the size of g that was made from its terms."""
    steps: Array
    """For each member, its steps of descent and of Newton's method; −1 if it was not solved."""
    unique: Array
    """For each member, whether its free variables leave no choice of x, and none of y unless that
    is a single number. On a face too large to factorise, only y is tested."""
    w: Array | None = None
    """A row for each member, if they were solved on the features. The values then come from it."""


def starts_of(sizes: Array) -> Array:
    """Where each of consecutive pieces of these sizes starts, followed by the end of the last."""
    starts = np.zeros(len(sizes) + 1, np.intp)
    np.add.accumulate(sizes, out=starts[1:])
    return starts


def merged(duals: SmallDuals, copies: Array | None) -> tuple[SmallDuals, Callable[[Array], Array]]:
    """Make one variable of those of a member that have equal points and equal terms.

    `copies` has the first point that is equal to each point, or is None if all differ. Also returns
    the function that shares the x of the merged duals equally among the variables of these.
    """
    if copies is None:
        return duals, np.copy
    starts, points, terms, e = duals
    is_repeated = np.bincount(copies)[copies] > 1
    repeated = np.flatnonzero(is_repeated[points] & (terms[IN_KERNEL] > 0))
    keys = starts.searchsorted(repeated, "right") * len(copies) + copies[points[repeated]]
    order = np.lexsort((terms[UPPER, repeated], terms[TARGET, repeated], keys))
    repeated = repeated[order]
    described = np.vstack([keys[order], terms[:, repeated]])
    leads = np.ones(len(repeated), bool)
    leads[1:] = (described[:, 1:] != described[:, :-1]).any(axis=0)
    if leads.all():
        return duals, np.copy

    leader = np.arange(len(points))
    leader[repeated] = repeated[leads][leads.cumsum() - 1]
    counts = np.bincount(leader, minlength=len(points))
    kept = counts.nonzero()[0]
    place = (np.cumsum(counts > 0) - 1)[leader]
    counts = counts[kept]
    merged_terms = terms.take(kept, axis=1)
    merged_terms[LOWER : UPPER + 1] *= counts
    merged_terms[CURVATURE] /= counts

    def spread(x: Array) -> Array:
        """Each original variable's share of its merged one."""
        shares = (x / counts)[place]
        for bound in LOWER, UPPER:  # Rounding must not take a share off its bound.
            np.copyto(shares, terms[bound], where=(x == merged_terms[bound])[place])
        return np.asarray(shares)

    return SmallDuals(kept.searchsorted(starts), points[kept], merged_terms, e), spread
