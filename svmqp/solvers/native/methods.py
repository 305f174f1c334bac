"""The native solver: it works on the `Dual` itself, and never forms the kernel matrix."""

from contextlib import suppress

import numpy as np

from svmqp.problems.dual import Dual
from svmqp.problems.iterate import Iterate
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.solvers import tuning
from svmqp.solvers.backend import Limits, RawPoint, Status
from svmqp.solvers.native.descent import approach
from svmqp.solvers.native.feasible_start import cold_start
from svmqp.solvers.native.interior_point import interior_point
from svmqp.solvers.native.newton import newton
from svmqp.solvers.native.screening import screened_interior_point, with_few_equalities
from svmqp.solvers.native.suitability import affords_interior_point, suits_interior_point
from svmqp.solvers.solver import Approximation


def _is_near(start: Iterate) -> bool:
    steep = start.violations() > tuning.FINISH_ACCURACY * start.dual.level(start.y)
    return bool(np.count_nonzero(steep & ~start.free()) <= tuning.FEW_WRONG)


class Native:
    name, side, takes_start = "native", "dual", True

    def solve(self, reduction: Reduction, start: Iterate | None, limits: Limits) -> Approximation:
        return self.approximate(reduction.dual, start, Clock(limits.time_limit, limits.max_iter))

    def approximate(self, dual: Dual, start: Iterate | None, clock: Clock) -> Approximation:
        few_unknowns, interior, reached = suits_interior_point(dual), False, True
        many_weights = not dual.M.in_kernel.any() and len(dual.e) > tuning.MOST_COUPLING
        if start and _is_near(start):
            iterate, reached = start, False
        elif (
            few_unknowns
            and dual.curvature.all()
            and not dual.simplices
            and (found := newton(dual, clock))
        ):
            iterate = found
        elif many_weights and (found := with_few_equalities(dual, clock)):
            iterate, interior, reached = found, True, not clock.expired
        elif few_unknowns and dual.bounded:
            iterate, interior = screened_interior_point(dual, clock), True
            reached = not clock.expired
        else:
            iterate, reached = start or cold_start(dual), False
            # With no bounds the optimum is one linear system, which is the finish's first step.
            if dual.bounded:
                with suppress(LimitReached):
                    reached = approach(iterate, clock)
                if not (reached or clock.expired) and affords_interior_point(dual):
                    iterate, interior = interior_point(dual, clock), True
                    reached = not clock.expired
        status: Status = "solved" if reached else "limit" if clock.expired else "inaccurate"
        raw = RawPoint(iterate.x.copy(), iterate.y.copy(), status, clock.iterations)
        return Approximation(raw, iterate, interior)
