"""The native solver for problems that are no QP.

Smooth losses enter Newton's method through their conjugates. Norms take a sequence of QPs.
"""

import numpy as np
from scipy.sparse.linalg import lsqr

from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.general_form.problem import Point
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.solvers.attainment import require_no_free_ray
from svmqp.solvers.backend import Limits, RawPoint, Status
from svmqp.solvers.native import obstacle
from svmqp.solvers.newton.optimality import ACCURACY
from svmqp.solvers.newton.rays import Infeasible, Unbounded
from svmqp.solvers.newton.smooth_losses import with_exact_slopes, with_losses
from svmqp.solvers.newton.working_sets import newton
from svmqp.solvers.norms.method import SequentialQP, has_norms, norm_obstacle
from svmqp.solvers.solver import Approximation, Method

START_STEPS = 60
"""Of LSQR, for a cold start that need not be exact."""


class Smooth:
    """The native solver for smooth losses and norms. Its method is also its finish."""

    name, side, takes_start = "native", "dual", True

    @np.errstate(all="ignore")
    def solve(self, reduction: Reduction, start: Iterate | None, limits: Limits) -> Approximation:
        """Run the problem's method to the usual accuracy, or as far as the limits allow."""
        clock = Clock(limits.time_limit, limits.max_iter)
        method: Method
        if has_norms(reduction.simplified):
            method = SequentialQP(reduction)  # A start does not tell its ridges.
        else:
            method = SmoothProblem(reduction, start)
        status: Status = "limit"
        proof = None
        try:
            status = "solved" if method.refine(ACCURACY, clock) else "inaccurate"
        except LimitReached:
            pass
        except (Unbounded, Infeasible) as failure:
            status, proof = "inaccurate", failure
        iterate = reduction.iterate_at(method.point())
        raw = RawPoint(iterate.x, iterate.y, status, clock.iterations)
        return Approximation(raw, iterate, method=method, proof=proof)


def smooth_obstacle(reduction: Reduction) -> str | None:
    """Why this solver does not suit the problem, if it does not."""
    problem = reduction.simplified
    if any(problem.degrees[stand_ins].any() for _, _, stand_ins in problem.loss_curves):
        return "it has a square or a smooth function inside a constraint or another atom"
    if has_norms(problem):
        return norm_obstacle(problem, reduction.dual)
    return obstacle(reduction.dual)


class SmoothProblem:
    """The `Method` for a problem whose only curves are smooth losses in the objective."""

    def __init__(self, reduction: Reduction, start: Iterate | None) -> None:
        self.reduction = reduction
        self.steps = 0
        self._accuracy_met = np.inf
        self._point: Point | None = None
        dual = with_losses(reduction.dualisation)
        if start is None:
            x = np.zeros(dual.size)
            if dual.m.any():  # A cost on the values would put w far from zero.
                x = lsqr(dual.M.transposed().T, -dual.m, iter_lim=START_STEPS)[0]
            start = Iterate(dual, x, np.zeros(len(dual.e)))
        self.iterate = Iterate(dual, np.clip(start.x, dual.lower, dual.upper), start.y, start.w)

    def refine(self, accuracy: float, clock: Clock) -> bool:
        """Take Newton steps to this accuracy, and say whether it was met."""
        if self._accuracy_met <= accuracy:
            return True
        self._point = None
        finished = newton(self.iterate, accuracy, clock, warm=self.steps > 0)
        self.steps += finished.steps
        if finished.solved:
            self._accuracy_met = accuracy
        elif len(self.iterate.y):
            require_no_free_ray(self.reduction.dualisation, self.iterate.y)
        return finished.solved

    @np.errstate(all="ignore")  # A point that is far off may be outside a loss's domain.
    def point(self) -> Point:
        """The iterate, as a point of the simplified problem."""
        if self._point is None:
            self._point = self.reduction.simplified_point(with_exact_slopes(self.iterate))
        return self._point
