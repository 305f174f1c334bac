"""The interior-point method on only the variables, or the equalities, that matter."""

import numpy as np
from scipy import sparse

from svmqp.problems.dual import FEW_EQUALITIES, Dual
from svmqp.problems.iterate import Iterate, violation
from svmqp.runtime.clock import Clock
from svmqp.solvers import tuning
from svmqp.solvers.native.descent import survey
from svmqp.solvers.native.feasible_start import cold_start
from svmqp.solvers.native.interior_point import interior_point
from svmqp.solvers.pivoting import Pivoting, basic_variables


def with_few_equalities(dual: Dual, clock: Clock) -> Iterate | None:
    """Sets aside each equality that has a slack, until the slack leaves its box.

    Under ‖w‖₁ there is one for each feature, so this is a working set of features. None if too many
    equalities remain.
    """
    iterate, lone = cold_start(dual), ~dual.M.in_kernel & (dual.lower < dual.upper)
    rows, basic = basic_variables(iterate, lone, np.ones(len(dual.e), bool))
    aside = np.ones(len(rows), bool)
    while len(dual.e) - np.count_nonzero(aside) <= tuning.LARGEST_SYSTEM / 2:
        pivoting = Pivoting(iterate, rows[aside], basic[aside])
        pivoting.inner = interior_point(pivoting.inner.dual, clock)
        broken = pivoting.invert()
        if not (broken > 0).any() or clock.expired:
            return iterate
        count = max(len(rows) - len(broken), tuning.FIRST_EQUALITIES)
        count = min(count, 2 * int(np.count_nonzero(broken > 0)) + tuning.FEW_MISSED)
        aside[np.flatnonzero(aside)[np.argsort(-broken)[:count]]] = False
    return None


def screened_interior_point(dual: Dual, clock: Clock) -> Iterate:
    """On sparse rows, a pass of coordinate descent costs a small part of an interior-point step."""
    Phi = dual.gram.features
    if not (
        sparse.issparse(Phi)
        and len(dual.e) <= FEW_EQUALITIES
        and dual.size > tuning.SCREENED_SIZE
        and dual.M.in_kernel.any()
    ):
        return interior_point(dual, clock)
    assert Phi is not None
    # The first look has a clock of its own: its many small steps are not the caller's iterations.
    budget = 30 * (Phi.nnz**2 / dual.size + 10 * Phi.nnz)
    if (rough := survey(dual, 1.0, Clock(clock.seconds_left), budget)) is None:
        return interior_point(dual, clock)
    margin = tuning.SCREENING_MARGIN * dual.level(rough.y)
    x, open_ = rough.x, ~rough.held(margin)
    for _ in range(3):
        undecided = np.flatnonzero(open_)
        if not 0 < len(undecided) < dual.size / 2:
            break
        inner = interior_point(dual.subset(undecided, x), clock)
        everything = x.copy()
        everything[undecided] = inner.x
        iterate = Iterate(dual, everything, inner.y, inner.w)
        g = iterate.gradient()
        wrong = (violation(g, x, dual.lower, dual.upper) > 0) & ~open_
        if np.count_nonzero(wrong) <= tuning.FEW_MISSED or clock.expired:
            return iterate
        open_ |= wrong | (np.abs(g) < margin)
    return interior_point(dual, clock)
