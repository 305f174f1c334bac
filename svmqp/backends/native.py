"""The native backend: it works on the `Form` itself, and never forms the kernel matrix."""

from contextlib import suppress

import numpy as np
from scipy import sparse

from svmqp.backends.protocol import Limits, RawPoint, Status
from svmqp.duality.form import FEW_EQUALITIES, Form
from svmqp.methods.descent import approach
from svmqp.methods.interior import interior_point
from svmqp.methods.iterate import Iterate, starting_point
from svmqp.runtime.clock import Clock, LimitReached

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
    status: Status = "limit"
    bounded = np.isfinite(form.lower).any() or np.isfinite(form.upper).any()
    interior = bool(bounded) and start is None and suits_interior_point(form)
    if interior:
        iterate, limited = interior_point(form, clock)
        status = "limit" if limited else "solved"
    else:
        iterate = start or Iterate(form, starting_point(form), np.zeros(len(form.e)))
        with suppress(LimitReached):
            # With no bounds the optimum is one linear system, which is the finish's first step.
            skip = not bounded or suits_interior_point(form)
            reached = not skip and approach(iterate, clock)
            status = "solved" if reached else "inaccurate"
    return RawPoint(iterate.x.copy(), iterate.y.copy(), status, clock.iterations), iterate, interior
