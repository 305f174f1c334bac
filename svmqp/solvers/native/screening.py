"""The interior-point method on only the variables, or the equalities, that matter."""

from dataclasses import replace
from typing import TypeAlias

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.problems.dual import FEW_EQUALITIES, Dual
from svmqp.problems.iterate import Iterate, violation
from svmqp.runtime.clock import Clock
from svmqp.solvers import tuning
from svmqp.solvers.native.descent import survey
from svmqp.solvers.native.feasible_start import cold_start
from svmqp.solvers.native.interior_point import interior_point
from svmqp.solvers.native.newton import newton
from svmqp.solvers.native.normal_equations import NormalEquations
from svmqp.solvers.pivoting import Pivoting, basic_variables

Guess: TypeAlias = tuple[Array, Array, float]
"""A rough x, which variables it leaves open, and the gradient that holds the others."""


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


def _by_smoothing(dual: Dual, clock: Clock) -> Guess | None:
    """Newton's method, with each kink rounded into a parabola over an ever narrower zone of g."""
    equations, flat = NormalEquations(dual), dual.curvature == 0
    u, zone = np.zeros(equations.width), tuning.FIRST_ZONE * np.abs(dual.target).max()
    boxed = ((width := dual.upper - dual.lower) > 0) & (width < np.inf)
    middle = np.where(boxed, dual.lower, 0) + np.where(boxed, width, 0) / 2
    width = np.where(boxed, width, zone / dual.typical_diagonal)
    for _ in range(tuning.ZONES):
        added = flat * zone / width
        own = replace(dual, curvature=dual.curvature + added, target=dual.target + added * middle)
        if not (found := newton(own, clock, tuning.ZONE_ACCURACY, (equations, u))):
            break
        u, level, free = np.r_[found.w, found.y], dual.level(found.y), found.free()
        if zone <= tuning.LAST_ZONE * level and (free & flat).mean() <= tuning.FEW_IN_ZONE:
            near = np.abs(Iterate(dual, found.x, found.y, found.w).gradient()) < zone
            return found.x, free | near | ~dual.M.in_kernel, zone
        zone = min(zone / tuning.NARROWING, tuning.FIRST_ZONE * level)
    return None


def _by_descent(dual: Dual, clock: Clock) -> Guess | None:
    """On sparse rows, a pass of coordinate descent costs a small part of an interior-point step."""
    Phi = dual.gram.features
    if Phi is None or not sparse.issparse(Phi):
        return None
    if not (rough := survey(dual, 1.0, clock, 30 * (Phi.nnz**2 / dual.size + 10 * Phi.nnz))):
        return None
    margin = tuning.SCREENING_MARGIN * dual.level(rough.y)
    return rough.x, ~rough.held(margin), margin


def screened_interior_point(dual: Dual, clock: Clock) -> Iterate:
    """Leaves out the variables that a first look finds far from their kinks."""
    # With no target, as under ν, only the solution tells how wide a zone should be.
    look = _by_smoothing if dual.target.any() and not dual.simplices else _by_descent
    pays = dual.size > tuning.SCREENED_SIZE and len(dual.e) <= FEW_EQUALITIES
    # It has a clock of its own: its steps are not the caller's iterations.
    if not (pays and dual.M.in_kernel.any() and (guess := look(dual, Clock(clock.seconds_left)))):
        return interior_point(dual, clock)
    x, open_, margin = guess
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
        allowed = tuning.FEW_MISSED if len(undecided) > tuning.QUICK_RUN else 0
        if np.count_nonzero(wrong) <= allowed or clock.expired:
            return iterate
        open_ |= wrong | (np.abs(g) < margin)
    return interior_point(dual, clock)
