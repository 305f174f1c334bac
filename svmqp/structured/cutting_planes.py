"""Cutting-plane learners, which call `solve` on the formulation over a set of constraints.

Each round adds the constraints that inference finds violated, and solves again. The restricted
problem's dual objective is a lower bound on the optimum, and ½‖w‖² + CΣξ, with the slacks that
inference finds, is an upper bound.
"""

import pickle
from dataclasses import replace

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.driver.solution import Solution
from svmqp.driver.solve import solve
from svmqp.problems.tolerances import TINY
from svmqp.solvers.backend import NO_TIME
from svmqp.structured.constraints import Constraints, objects
from svmqp.structured.learner import Learner
from svmqp.structured.training import NEGLIGIBLE, LearnedPoint, Training

RESTRICTED_TOL = 1e-8
"""Tight whatever the tol of the fit, because the multipliers decide which constraints stay."""
IDLE_ROUNDS = 20
"""A constraint that has had no multiplier for so long is dropped."""


class _CuttingPlanes(Learner):
    """Holds the solution of the formulation restricted to the constraints in `rows`."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.rows = training.examples.constraints(np.empty(0, np.intp), [])
        self.alpha = np.empty(0)
        self.solution: Solution | None = None
        self.complete = False
        """Whether no constraint outside `rows` is violated."""
        self._idle_rounds = np.empty(0, int)

    def solve_with(self, new_rows: Constraints, weight: Array) -> None:
        """Add `new_rows`, drop the constraints that have long been idle, and solve again.

        `weight` has the sample weight of each example that owns constraints.
        """
        training = self.training
        kept = np.flatnonzero(self._idle_rounds < IDLE_ROUNDS)
        self.rows = self.rows[kept] + new_rows
        previous_dual = self.dual_objective
        seconds_left = training.clock.seconds_left
        self.solution = solve(
            training.formulation,
            self.rows.X,
            side=training.side,
            backend=training.backend,
            sample_weight=weight[self.rows.owner],
            extras=self.rows.extras,
            tol=min(training.tol, RESTRICTED_TOL),
            time_limit=max(seconds_left, NO_TIME) if seconds_left < np.inf else None,
        )
        assert self.solution.w is not None
        self.w = self.solution.w
        scale = training.formulation.scale(self.rows.loss)
        self.alpha = self.solution.pull / np.where(scale > 0, scale, np.inf)

        idle_rounds = np.append(self._idle_rounds[kept], np.zeros(len(new_rows), int))
        # Dropping constraints while the objective stands still could go round in a circle, and
        # another objective may depend on which examples are present.
        if self.dual_objective > previous_dual and training.C is not None:
            idle_rounds += 1
        self._idle_rounds = np.where(self.alpha != 0, 0, idle_rounds)

    @property
    def dual_objective(self) -> float:
        return self.solution.dual_objective if self.solution else 0.0

    def point(self) -> LearnedPoint:
        point = LearnedPoint(self.w, self.rows.owner, self.rows.outputs, self.alpha, self.complete)
        if self.solution is None:
            return point
        return replace(
            point,
            exact=self.complete and self.solution.finished,
            restricted_report=self.solution.kkt,
            side=self.solution.side,
            backend=self.solution.backend,
        )


class Enumeration(_CuttingPlanes):
    """Adds every constraint in the first round."""

    def measure(self) -> float:
        return 0.0 if self.complete else np.inf

    def improve(self) -> bool:
        if self.complete:
            return False
        rows = self.training.examples.enumerate()
        matters = self.training.weight[rows.owner] > 0
        if self.training.C is not None:
            # Where no wrong output has a loss, w = 0 meets every margin constraint.
            matters &= rows.loss > 0
        if matters.any():
            self.solve_with(rows, self.training.weight)
        self.complete = True
        return True


class NSlack(_CuttingPlanes):
    """Adds each example's most violated constraint in every round (Tsochantaridis et al., 2005)."""

    def measure(self) -> float:
        """Find each example's most violated constraint, and return the relative duality gap.

        With an objective that gives no such gap, it is ∞ until no constraint is violated.
        """
        self._new_rows, slack = self.training.new_constraints(self.rows, self.w)
        self.complete = len(self._new_rows) == 0
        if self.complete:
            return 0.0
        if self.training.C is None:
            return np.inf
        return self.record_gap(slack, self.dual_objective)

    def improve(self) -> bool:
        if self.complete:
            return False
        self.solve_with(self._new_rows, self.training.weight)
        return True


class OneSlack(_CuttingPlanes):
    """Adds the sum of the most violated constraints in each round (Joachims, Finley and Yu, 2009).

    The restricted problem has a single example, the whole training set. A plane's "output" is
    the output of every example, and a mask of those that are wrong.
    """

    def measure(self) -> float:
        """Add up the most violated constraints into a new plane, and return the relative gap."""
        training = self.training
        worst, slack = training.separate(self.w, np.zeros(training.examples.n))
        self._new_plane = self._sum(worst, training.weight)
        known_slack = self.rows.violations(training.formulation, self.w).max(initial=0)
        excess = training.weight @ slack - known_slack
        self._violated = excess > NEGLIGIBLE * self._new_plane.loss[0]
        return self.record_gap(slack, self.dual_objective)

    def _sum(self, rows: Constraints, weight: Array) -> Constraints:
        """Return the one constraint whose violation is Σᵢ weightᵢ·violationᵢ."""
        scale = self.training.formulation.scale
        loss = np.array([weight @ rows.loss])
        row = (weight * scale(rows.loss)) @ rows.X / (scale(loss) + TINY)
        is_wrong = ~rows.trivial & (weight > 0)
        outputs = objects([(rows.outputs, is_wrong)])
        return Constraints(sparse.csr_array(row[None]), np.zeros(1, np.intp), loss, outputs)

    def improve(self) -> bool:
        if not self._violated:
            return False
        self.solve_with(self._new_plane, np.ones(1))
        return True

    def point(self) -> LearnedPoint:
        """Share each plane's multiplier out among the pairs whose sum it is."""
        weight = self.training.weight
        output_of: dict[tuple[int, bytes], object] = {}
        alpha_of: dict[tuple[int, bytes], float] = {}
        for plane in np.flatnonzero(self.alpha):
            outputs, is_wrong = self.rows.outputs[plane]
            for i in np.flatnonzero(is_wrong).tolist():
                # Outputs need not be hashable, nor comparable with ==.
                pair = (i, pickle.dumps(outputs[i]))
                output_of.setdefault(pair, outputs[i])
                alpha_of[pair] = alpha_of.get(pair, 0.0) + self.alpha[plane] * weight[i]
        return replace(
            super().point(),
            owner=np.array([i for i, _ in output_of], np.intp),
            outputs=objects(output_of.values()),
            alpha=np.array(list(alpha_of.values()), np.float64),
        )
