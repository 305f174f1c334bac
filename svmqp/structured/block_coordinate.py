"""The learner for large problems: pairwise steps in the dual, over cached constraints.

A round is one pass of inference, then many cheap sweeps over the constraints in the cache. Only
the first depends on the model, so a model in plain Python runs the same compiled sweeps.
"""

import numpy as np

from formulations.contract import Array
from svmqp.structured.learner import PATIENCE, Learner
from svmqp.structured.newton import ProximalNewton, newton_cost
from svmqp.structured.simplices import Rows, block_grams, sweep
from svmqp.structured.training import Point, Training

TARGET = 0.3
"""A round ends when the gap over the cache is this share of the true gap at its start."""
FEWEST_SWEEPS, MOST_SWEEPS = 3, 100
FULL_SWEEP_EVERY = 5
SLOW_ROUNDS = 20
"""After so many rounds in which the gap has not halved, idle constraints stay for IDLE_ROUNDS."""
IDLE_ROUNDS = 5
SWEEP_OVERHEAD, EXAMPLE_OVERHEAD = 20_000, 100
"""What a sweep costs before it visits any entry, in visits to an entry."""


class BlockCoordinate(Learner):
    def __init__(self, training: Training) -> None:
        super().__init__(training)
        examples = training.examples
        # The true outputs stay in the cache, and hold what the others leave of C.
        self.rows = examples.constraints(np.arange(examples.n), examples.y)
        self.alpha, self.idle = training.caps.copy(), np.zeros(examples.n, int)
        self.patience = 1
        self.random = np.random.default_rng(0)
        self.newton: ProximalNewton | None = None
        # The gap when it last halved, and the rounds and work since.
        self.milestone, self.slow_rounds, self.work = np.inf, 0, 0

    def measure(self) -> float:
        self.new, slack = self.training.new_constraints(self.rows, self.w)
        return self.gap(slack, float(self.alpha @ self.rows.loss - self.w @ self.w / 2))

    def improve(self) -> bool:
        training = self.training
        self._review_progress()
        self._renew_cache()
        scale = training.formulation.scale(self.rows.loss)
        rows = Rows.of(self.rows, scale, training.examples.n)
        # Aiming a little beyond the margin adds under tol/4 to the gap, and keeps a large C from
        # magnifying every small error on the margin.
        rows = rows._replace(loss=rows.loss * (1 + training.tol / 8))
        target = TARGET * self.absolute_gap
        if self.newton:
            self.alpha = self.newton.improve(rows, self.alpha, self.w, target)
        else:
            self._sweep(rows, target)
        self.w = (self.alpha * scale) @ self.rows.X  # Sheds the rounding of the updates.
        return True

    def _review_progress(self) -> None:
        """Changes method once halving the gap has cost more than a round of Newton's would."""
        self.slow_rounds += 1
        if self.absolute_gap <= self.milestone / 2:
            self.milestone, self.slow_rounds, self.work = self.absolute_gap, 0, 0
        if self.slow_rounds >= SLOW_ROUNDS:
            self.patience = IDLE_ROUNDS
        cost = newton_cost(self.rows.X)
        last_resort = self.slow_rounds > PATIENCE / 2 and cost < np.inf
        if not self.newton and (self.work > cost or last_resort):
            self.newton = ProximalNewton(self.training.clock)

    def _renew_cache(self) -> None:
        """Takes in the new constraints, drops the idle ones, and groups them by example."""
        rows, fresh = self.rows + self.new, np.zeros(len(self.new), int)
        alpha = np.append(self.alpha, fresh)
        idle = np.append(np.where(self.alpha > 0, 0, self.idle + 1), fresh)
        kept = np.flatnonzero((idle < self.patience) | rows.trivial)
        kept = kept[np.argsort(rows.owner[kept], kind="stable")]
        self.rows, self.alpha, self.idle = rows[kept], alpha[kept], idle[kept]

    def _sweep(self, rows: Rows, target: float) -> None:
        n = self.training.examples.n
        grams, places = block_grams(rows, len(self.w))
        gaps: Array = np.zeros(n)
        for done in range(MOST_SWEEPS):
            order = self.random.permutation(n)
            if done % FULL_SWEEP_EVERY:
                # Gap sampling: an example below the mean gap is visited in proportion to its own.
                order = order[gaps[order] > gaps.mean() * self.random.random(n)]
            sweep(rows, grams, places, order, self.alpha, self.w, gaps)
            self.work += len(rows.data) + EXAMPLE_OVERHEAD * n + SWEEP_OVERHEAD
            reached = done + 1 >= FEWEST_SWEEPS and gaps.sum() <= target
            if reached or self.training.clock.seconds_left <= 0:
                return

    def point(self) -> Point:
        alpha = np.where(self.rows.trivial, 0.0, self.alpha)
        return Point(self.w, self.rows.owner, self.rows.outputs, alpha)
