"""The interior-point method on only the variables that a cheap first look leaves in doubt."""

import numpy as np
from scipy import sparse

from svmqp.problems.dual import Form
from svmqp.problems.iterate import Iterate, violation
from svmqp.runtime.clock import Clock
from svmqp.solvers.native.descent import survey
from svmqp.solvers.native.interior_point import interior_point

FEW = 10
"""Violators that the finish takes in sooner than another run would."""


def screened_interior_point(form: Form, clock: Clock) -> Iterate:
    """On sparse rows, a pass of coordinate descent costs a small part of an interior-point step."""
    Phi = form.gram.features
    if not (sparse.issparse(Phi) and form.size > 5000 and form.live.any()):
        return interior_point(form, clock)
    assert Phi is not None
    # The first look has a clock of its own: its many small steps are not the caller's iterations.
    budget = 30 * (Phi.nnz**2 / form.size + 10 * Phi.nnz)
    if (rough := survey(form, 1.0, Clock(clock.seconds_left), budget)) is None:
        return interior_point(form, clock)
    margin = 0.5 * form.level(rough.y)
    x, doubtful = rough.x, ~rough.held(margin)
    for _ in range(3):
        scope = np.flatnonzero(doubtful)
        if not 0 < len(scope) < form.size / 2:
            break
        inner = interior_point(form.subset(scope, x), clock)
        everything = x.copy()
        everything[scope] = inner.x
        iterate = Iterate(form, everything, inner.y, inner.w)
        g = iterate.gradient()
        wrong = (violation(g, x, form.lower, form.upper) > 0) & ~doubtful
        if np.count_nonzero(wrong) <= FEW or clock.expired:
            return iterate
        doubtful |= wrong | (np.abs(g) < margin)
    return interior_point(form, clock)
