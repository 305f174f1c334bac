"""The solver for smooth losses. It hands on a method that can refine its point."""

from contextlib import suppress

import numpy as np

from svmqp.problems.iterate import Iterate
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.solvers.backend import Limits, RawPoint, Status
from svmqp.solvers.curved import tuning
from svmqp.solvers.curved.newton import Newton
from svmqp.solvers.solver import Approximation


class Smooth:
    name, side, takes_start = "native", "dual", True

    @np.errstate(all="ignore")
    def solve(self, reduction: Reduction, start: Iterate | None, limits: Limits) -> Approximation:
        clock, method = Clock(limits.time_limit, limits.max_iter), Newton(reduction, start)
        reached = False
        with suppress(LimitReached):
            reached = method.refine(tuning.APPROXIMATE, clock)
        status: Status = "solved" if reached else "limit" if clock.expired else "inaccurate"
        raw = RawPoint(method.at.x, method.at.y, status, clock.iterations)
        return Approximation(raw, reduction.iterate_at(method.point()), method=method)
