"""The learner for large problems: pairwise steps in the dual, over cached constraints.

A round is one pass of inference, then many cheap sweeps over the constraints in the cache. Only
the first depends on the model, so a model in plain Python runs the same compiled sweeps.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy import sparse

from svmqp.kernels.fused import LinearGram
from svmqp.problems.coefficient_map import Selection
from svmqp.problems.dual import Dual
from svmqp.problems.iterate import Iterate
from svmqp.problems.simplices import Simplices
from svmqp.runtime.clock import LimitReached
from svmqp.solvers.descent.rounds import Descent, crawls
from svmqp.solvers.newton.working_sets import newton
from svmqp.structured.learner import Learner
from svmqp.structured.training import Point, Training

TARGET = 0.5
"""A round ends when the gap over the cache is this share of the true gap at its start."""
MOST_ROUNDS = 60
"""Of the descent; after them, inference is the better use of the time."""
NEWTON_ACCURACY = 1e-8
"""Where descent crawls, as on raw features. The last digits cost Newton's method a step or two."""
SLOW_ROUNDS = 20
"""After so many rounds in which the gap has not halved, idle constraints stay for IDLE_ROUNDS."""
IDLE_ROUNDS = 5


class BlockCoordinate(Learner):
    def __init__(self, training: Training) -> None:
        super().__init__(training)
        examples = training.examples
        # The true outputs stay in the cache, and hold what the others leave of C.
        self.rows = examples.constraints(np.arange(examples.n), examples.y)
        self.alpha, self.idle = training.caps.copy(), np.zeros(examples.n, int)
        self.patience = 1
        # The gap when it last halved, and the rounds since.
        self.milestone, self.slow_rounds = np.inf, 0

    def measure(self) -> float:
        self.new, slack = self.training.new_constraints(self.rows, self.w)
        return self.gap(slack, float(self.alpha @ self.rows.loss - self.w @ self.w / 2))

    def improve(self) -> bool:
        self._review_progress()
        self._renew_cache()
        dual, owner = self._restricted_dual(), self.rows.owner
        iterate = Iterate(dual, self.alpha, np.zeros(len(dual.e)), self.w)
        descent = Descent(iterate, self.training.clock, crawls)
        active = descent.active

        def enough() -> bool:
            own, least = owner[active.variables], np.full(len(dual.e), np.inf)
            np.minimum.at(least, own, active.g)
            gap = active.x @ (active.g - least[own])
            return active.rounds > MOST_ROUNDS or (
                active.rounds > 0 and gap <= TARGET * self.absolute_gap
            )

        reached = True
        with suppress(LimitReached):
            reached = descent.run(0.0, enough=enough)
        self.alpha = active.everything()
        if not reached:
            iterate.jump(self.alpha, active.y)
            with suppress(LimitReached):
                newton(iterate, NEWTON_ACCURACY, self.training.clock, warm=False)
            iterate.meet_simplices()
            self.alpha = iterate.x
        self.w = self.alpha @ dual.gram.features
        return True

    def _restricted_dual(self) -> Dual:
        """Each cached constraint is a point, and each example a simplex."""
        training, rows, size = self.training, self.rows, len(self.rows)
        scale, ones = training.formulation.scale(rows.loss), np.ones(size)
        X = rows.X if (scale == 1).all() else sparse.diags_array(scale) @ rows.X
        shape = training.examples.n, size
        dual = Dual.of(
            LinearGram(X),
            Selection(np.arange(size), np.ones(size, bool), size),
            0 * ones,
            sparse.csc_array((ones, rows.owner, np.arange(size + 1)), shape),
            training.caps,
            # Aiming a little beyond the margin adds under tol/4 to the gap, and keeps a large C
            # from magnifying every small error on the margin.
            target=rows.loss * (1 + training.tol / 8),
            curvature=0 * ones,
            lower=0 * ones,
            upper=np.inf * ones,
        )
        # However few they are, they have to hold exactly for the gap to be a bound.
        return replace(dual, simplices=Simplices(np.ones(shape[0], bool), rows.owner, ones))

    def _review_progress(self) -> None:
        self.slow_rounds += 1
        if self.absolute_gap <= self.milestone / 2:
            self.milestone, self.slow_rounds = self.absolute_gap, 0
        if self.slow_rounds >= SLOW_ROUNDS:
            self.patience = IDLE_ROUNDS

    def _renew_cache(self) -> None:
        """Takes in the new constraints, drops the idle ones, and groups them by example."""
        rows, fresh = self.rows + self.new, np.zeros(len(self.new), int)
        alpha = np.append(self.alpha, fresh)
        idle = np.append(np.where(self.alpha > 0, 0, self.idle + 1), fresh)
        kept = np.flatnonzero((idle < self.patience) | rows.trivial)
        kept = kept[np.argsort(rows.owner[kept], kind="stable")]
        self.rows, self.alpha, self.idle = rows[kept], alpha[kept], idle[kept]

    def point(self) -> Point:
        alpha = np.where(self.rows.trivial, 0.0, self.alpha)
        return Point(self.w, self.rows.owner, self.rows.outputs, alpha)
