"""The native backend: it works on the `Form` itself, and never forms the kernel matrix."""

from contextlib import suppress

import numpy as np
from scipy import sparse

from svmqp.problems.dual import FEW_EQUALITIES, Form
from svmqp.problems.iterate import Iterate
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.solvers.native.descent import approach
from svmqp.solvers.native.feasible_start import starting_point
from svmqp.solvers.native.newton import newton
from svmqp.solvers.native.screening import screened_interior_point
from svmqp.solvers.protocol import Limits, RawPoint, Status

NAME = "native"


def obstacle(form: Form) -> str | None:
    """Why the native methods do not suit this form, if they do not."""
    if len(form.e) > FEW_EQUALITIES:
        return f"its dual has {len(form.e):,} equalities, and native takes up to {FEW_EQUALITIES}"
    return None if form.live.any() else "it does not penalise f.norm2"


def suits_interior_point(form: Form) -> bool:
    """Whether there are few enough features for their normal equations to be cheap."""
    features = form.gram.features
    if features is None:
        return False
    d = features.shape[1]
    return bool(
        d <= 64 or (2 * d <= form.size and d <= (1500 if sparse.issparse(features) else 1000))
    )


def solve(form: Form, start: Iterate | None, limits: Limits) -> tuple[RawPoint, Iterate, bool]:
    """The raw point, the same as an iterate, and whether it lies in the interior of the box."""
    clock = Clock(limits.time_limit, limits.max_iter)
    bounded = np.isfinite(form.lower).any() or np.isfinite(form.upper).any()
    narrow, interior, reached = suits_interior_point(form), False, False
    if narrow and start is None and form.curvature.all() and (found := newton(form, clock)):
        iterate, reached = found, True
    elif narrow and start is None and bounded:
        iterate, interior = screened_interior_point(form, clock), True
        reached = not clock.expired
    else:
        iterate = start or Iterate(form, starting_point(form), np.zeros(len(form.e)))
        # With no bounds the optimum is one linear system, which is the finish's first step.
        if bounded and not narrow:
            with suppress(LimitReached):
                reached = approach(iterate, clock)
    status: Status = "solved" if reached else "limit" if clock.expired else "inaccurate"
    return RawPoint(iterate.x.copy(), iterate.y.copy(), status, clock.iterations), iterate, interior
