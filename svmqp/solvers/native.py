"""The native solver: which of the three methods bring a `Dual` near its optimum, in what order."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from formulations.contract import Matrix
from svmqp.problems.dual_form.dual import FEW_EQUALITIES, Dual
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.solvers import costs
from svmqp.solvers.backend import Limits, RawPoint
from svmqp.solvers.descent.rounds import approach, crawls
from svmqp.solvers.descent.shrinking import Active
from svmqp.solvers.feasible_start import cold_start
from svmqp.solvers.interior import working_sets
from svmqp.solvers.interior.first_look import first_look
from svmqp.solvers.interior.models import Model, cost_on_features, cost_on_kernel
from svmqp.solvers.newton.finite import finite_newton
from svmqp.solvers.newton.optimality import ACCURACY
from svmqp.solvers.newton.rays import Infeasible, Unbounded
from svmqp.solvers.newton.slacks import FEWEST_ADDED
from svmqp.solvers.newton.working_sets import newton
from svmqp.solvers.solver import Approximation

FEW_WRONG = 60
"""With at most so many variables on the wrong bound, a warm start goes straight to the finish."""
MOST_COUPLING = 256
"""With more equalities that share variables, descent crawls and a sparse factorisation wins."""
FEW_FEATURES = 64
"""Normal equations of this order always pay."""
MOST_FEATURES, MOST_SPARSE_FEATURES = 1000, 1500
"""And of these orders, for dense and for sparse rows, if the rows are twice as many."""
MOST_WITH_SIMPLICES = 300 * costs.NOTICEABLE
"""The cost of the interior-point method beyond which a dual with simplices starts by descent."""


class Native:
    """The native solver of a QP. It only gets near the optimum; `finish` does the rest."""

    name, side, takes_start = "native", "dual", True

    def solve(self, reduction: Reduction, start: Iterate | None, limits: Limits) -> Approximation:
        """Run the `Stages` from the start, or from a cold one; or none, if the start is near."""
        clock = Clock(limits.time_limit, limits.max_iter)
        stages = Stages(start or cold_start(reduction.dual), clock)
        near = False
        proof = None
        try:
            if not (start and is_near(start)):
                near = stages.run()
        except LimitReached:
            pass
        except (Unbounded, Infeasible) as failure:
            proof = failure
        iterate = stages.iterate
        x = iterate.x.copy()
        y = iterate.y.copy()
        if near or not clock.expired:
            raw = RawPoint(x, y, "solved" if near else "inaccurate", clock.iterations)
        else:
            raw = RawPoint(x, y, "limit", clock.iterations)
        return Approximation(raw, iterate, proof=proof)


def obstacle(dual: Dual) -> str | None:
    """Why the native solver does not suit this dual, if it does not."""
    count = len(dual.coupling)
    if dual.M.in_kernel.any() and count > MOST_COUPLING:
        return f"{count:,} equalities of its dual share variables, which suits a factorisation"
    return None


def is_near(start: Iterate) -> bool:
    """Whether so few variables are on a wrong bound that the finish can take the start as it is."""
    steep = start.violations() > ACCURACY * start.level()
    return bool(np.count_nonzero(steep & ~start.free()) <= FEW_WRONG)


class Stages:
    """Each stage moves `iterate`, and returns whether that is now near the optimum."""

    def __init__(self, iterate: Iterate, clock: Clock) -> None:
        self.iterate = iterate
        self.dual = dual = iterate.dual
        self.clock = clock
        self._model = Model(dual, clock)
        two_passes = 2 * len(dual.m) * dual.size * dual.gram.entry_cost
        self._next_look = min(5 * costs.NOTICEABLE + two_passes, 100 * costs.NOTICEABLE)
        """The cost at which descent is next weighed against the interior-point method."""

    def run(self, enough: float = 0.0) -> bool:
        """Run stages until one gets near. Descent stops sooner if an accuracy is `enough`."""
        self._enough = enough
        for stage in self._in_order():
            near = stage()
            self.clock.tick()
            if near:
                return True
        return False

    def _in_order(self) -> list[Callable[[], bool]]:
        """The stages that suit this dual, as in the table of docs/architecture.md."""
        dual = self.dual
        if not dual.bounded:
            return [self._newton]
        if not dual.M.in_kernel.any() and len(dual.e) > MOST_COUPLING:
            return [self._interior_point_on_few_equalities, self._newton]
        if dual.M.in_kernel.any() and not _has_few_features(dual):
            return [self._descent, self._interior_point_after_descent, self._newton]
        if dual.curvature.all() and dual.M.in_kernel.any() and not dual.simplices:
            return [self._finite_newton, self._interior_point, self._newton]
        return [self._interior_point, self._newton]

    def _descent(self) -> bool:
        """Descend until near the optimum, or until the interior-point method would be quicker."""
        return approach(self.iterate, self.clock, self._is_descent_slower, self._enough)

    def _is_descent_slower(self, active: Active) -> bool:
        """Whether descent has spent half of what the interior-point method would.

        Whichever is quicker, the time is then within a small factor of its own.
        """
        if crawls(active):
            return True
        if active.cost < self._next_look:
            return False
        budget = 2 * active.cost
        moving = active.dual.free(active.x) | (active.steepness > 0)
        order = active.dual.dimension(moving) * 5 // 4 + FEWEST_ADDED
        if 2 * cost_on_kernel(order + len(self.dual.coupling)) < budget:
            return True
        if self._model.fits(active.everything(), active.y, budget):
            return True
        self._next_look = 1.5 * active.cost
        return False

    def _interior_point_after_descent(self) -> bool:
        """Run the interior-point method on working sets, the first chosen from descent's point.

        It takes all variables at once if that costs no more than two working sets. It declines if
        Newton's method would be cheaper than either.
        """
        dual, iterate = self.dual, self.iterate
        gradient = iterate.gradient()
        if dual.simplices:
            dual.simplices.balance(gradient, iterate.y, iterate.x, dual.lower, dual.upper)
        working = working_sets.working_set(dual, iterate.x, gradient)
        everything = np.ones(dual.size, bool)
        order = dual.dimension(working) + len(dual.coupling)
        part = dual.subset(np.flatnonzero(working))
        on_working_set = min(cost_on_kernel(order), cost_on_features(part))
        by_newton = self._cost_by_newton()
        budget = min(2 * on_working_set, by_newton)
        on_kernel = cost_on_kernel(dual.dimension(everything) + len(dual.coupling))
        if on_kernel < budget or self._model.fits(iterate.x, iterate.y, budget):
            working = everything
        elif 2 * on_working_set > by_newton:
            return False
        return self._take(working_sets.on_few_variables(iterate, working, self._model))

    def _cost_by_newton(self) -> float:
        """The cost of Newton's method from afar, which takes some hundreds of steps.

        Only on sparse features are those cheap.
        """
        dual = self.dual
        features = dual.gram.features
        if features is None or not sparse.issparse(features) or dual.gram.dense_blocks:
            return 2 * cost_on_kernel(working_sets.LARGEST * 6 // 5)
        free = dual.dimension(self.iterate.free())
        product = 2 * free * features.nnz / features.shape[0]
        return 100 * min(costs.factorisation(free), 100 * costs.iteration(product, free))

    def _interior_point(self) -> bool:
        """Run the interior-point method: on the variables that a first look leaves, or all."""
        dual, iterate = self.dual, self.iterate
        guess = first_look(dual, self.clock)
        if guess:
            start = Iterate(dual, guess.x, iterate.y, iterate.w)
            if self._take(working_sets.on_few_variables(start, guess.undecided, self._model)):
                return True
        everything = np.ones(dual.size, bool)
        return self._take(working_sets.on_few_variables(iterate, everything, self._model))

    def _interior_point_on_few_equalities(self) -> bool:
        return self._take(working_sets.on_few_equalities(self.dual, self.clock))

    def _take(self, iterate: Iterate | None) -> bool:
        """Adopt a stage's result, and return whether it had one."""
        self.iterate = iterate or self.iterate
        return iterate is not None

    def _newton(self) -> bool:
        return newton(self.iterate, ACCURACY, self.clock, warm=False).solved

    def _finite_newton(self) -> bool:
        """Try Newton's method on the primal. It gives up where a huge C makes the squares kinks."""
        return self._take(finite_newton(self.iterate, ACCURACY / 4, self.clock))


def _has_few_features(dual: Dual) -> bool:
    """Whether the dual has features, on which the interior-point method is quick."""
    features = dual.gram.features
    if features is None:
        return False
    # With simplices, descent soon drops most variables of a large problem.
    if dual.simplices and cost_on_features(dual) > MOST_WITH_SIMPLICES:
        return False
    return suits_normal_equations(features, dual.size, len(dual.coupling), sparse.issparse(dual.E))


def suits_normal_equations(
    features: Matrix, variables: int, equalities: int = 0, sparse_equalities: bool = False
) -> bool:
    """Whether the features and the coupling equalities are few, or far fewer than the variables."""
    if features.shape[1] <= FEW_FEATURES and equalities <= FEW_EQUALITIES:
        return True
    is_sparse = sparse.issparse(features) or sparse_equalities
    most = MOST_SPARSE_FEATURES if is_sparse else MOST_FEATURES
    return bool(features.shape[1] + equalities <= min(most, variables / 2))
