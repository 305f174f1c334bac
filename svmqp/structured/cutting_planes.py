"""The learners that hand the declaration itself to a backend, over all constraints or some."""

import pickle
from dataclasses import replace

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.driver.solution import Solution
from svmqp.driver.solve import solve
from svmqp.problems.tolerances import TINY
from svmqp.structured.constraints import Constraints, objects
from svmqp.structured.learner import Learner
from svmqp.structured.training import NEGLIGIBLE, Point, Training

RESTRICTED_TOL = 1e-8
"""That of any solve: the multipliers decide which constraints stay."""
SHORTEST_LIMIT = 1e-6
"""Seconds for a solve once time is up, since a limit has to be positive."""
IDLE_ROUNDS = 20
"""A constraint that has had no multiplier for so long is dropped."""


class _Restricted(Learner):
    """Holds the solution of the declaration over `rows`."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.rows = training.examples.constraints(np.empty(0, np.intp), [])
        self.alpha, self.idle = np.empty(0), np.empty(0, int)
        self.solution: Solution | None = None
        self.complete = False

    def resolve(self, new: Constraints, weight: Array) -> None:
        """Adds constraints, drops those long idle, and solves; `weight` is each owner's."""
        training, kept = self.training, np.flatnonzero(self.idle < IDLE_ROUNDS)
        self.rows = rows = self.rows[kept] + new
        before, left = self.dual, training.clock.seconds_left
        self.solution = solution = solve(
            training.formulation,
            rows.X,
            side=training.side,
            backend=training.backend,
            sample_weight=weight[rows.owner],
            extras=rows.extras,
            tol=min(training.tol, RESTRICTED_TOL),
            time_limit=max(left, SHORTEST_LIMIT) if left < np.inf else None,
        )
        assert solution.w is not None
        self.w = solution.w
        scale = training.formulation.scale(rows.loss)
        self.alpha = solution.pull / np.where(scale > 0, scale, np.inf)
        idle = np.append(self.idle[kept], np.zeros(len(new), int))
        # Dropping constraints while the objective stands still could go round in a circle, and
        # another objective may depend on which examples are present.
        ageing = self.dual > before and training.C is not None
        self.idle = np.where(self.alpha != 0, 0, idle + ageing)

    @property
    def dual(self) -> float:
        return self.solution.dual_objective if self.solution else 0.0

    def point(self) -> Point:
        point = Point(self.w, self.rows.owner, self.rows.outputs, self.alpha, self.complete)
        if (solution := self.solution) is None:
            return point
        return replace(
            point,
            exact=self.complete and solution.finished,
            restricted=solution.kkt,
            side=solution.side,
            backend=solution.backend,
        )


class Enumeration(_Restricted):
    """Every constraint at once."""

    def measure(self) -> float:
        return 0.0 if self.complete else np.inf

    def improve(self) -> bool:
        if self.complete:
            return False
        rows = self.training.examples.enumerate()
        counted = self.training.weight[rows.owner] > 0
        # Where no wrong output has a loss, w = 0 meets every margin constraint.
        if (counted & ((rows.loss > 0) | (self.training.C is None))).any():
            self.resolve(rows, self.training.weight)
        self.complete = True
        return True


class NSlack(_Restricted):
    """Adds each example's most violated constraint in every round (Tsochantaridis et al., 2005)."""

    def measure(self) -> float:
        self.new, slack = self.training.new_constraints(self.rows, self.w)
        self.complete = not len(self.new)
        if self.complete:
            return 0.0
        return np.inf if self.training.C is None else self.gap(slack, self.dual)

    def improve(self) -> bool:
        if not self.complete:
            self.resolve(self.new, self.training.weight)
        return not self.complete


class OneSlack(_Restricted):
    """Treats the training set as one example, whose output is an output for each of its own, and
    whose constraint is their mean (Joachims, Finley and Yu, 2009)."""

    def measure(self) -> float:
        training, formulation = self.training, self.training.formulation
        worst, slack = training.separate(self.w, np.zeros(training.examples.n))
        share = training.weight / training.weight.sum()
        loss = np.array([share @ worst.loss])
        row = (share * formulation.scale(worst.loss)) @ worst.X / (formulation.scale(loss) + TINY)
        outputs = objects([(worst.outputs, ~worst.trivial & (share > 0))])
        self.new = Constraints(sparse.csr_array(row[None]), np.zeros(1, np.intp), loss, outputs)
        known = self.rows.violations(formulation, self.w).max(initial=0)
        self.violated = share @ slack - known > NEGLIGIBLE * loss[0]
        return self.gap(slack, self.dual)

    def improve(self) -> bool:
        if self.violated:
            self.resolve(self.new, np.array([self.training.weight.sum()]))
        return bool(self.violated)

    def point(self) -> Point:
        """Shares each mean constraint's multiplier out among the pairs that made it."""
        share = self.training.weight / self.training.weight.sum()
        pairs: dict[tuple[int, bytes], list[object]] = {}
        for plane in np.flatnonzero(self.alpha):
            outputs, wrong = self.rows.outputs[plane]
            for i in np.flatnonzero(wrong).tolist():
                # Outputs need not be hashable, nor comparable with ==.
                pair = pairs.setdefault((i, pickle.dumps(outputs[i])), [outputs[i], 0.0])
                pair[1] += self.alpha[plane] * share[i]
        return replace(
            super().point(),
            owner=np.array([i for i, _ in pairs], np.intp),
            outputs=objects(output for output, _ in pairs.values()),
            alpha=np.array([alpha for _, alpha in pairs.values()], np.float64),
        )
