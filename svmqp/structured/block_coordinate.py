"""The learner for large problems: pairwise steps in the dual, over cached constraints.

A round is one pass of inference, then many cheap sweeps over the constraints in the cache. Only
the first depends on the model, so a model in plain Python runs the same compiled sweeps.
"""

import numpy as np

from formulations.contract import Array
from svmqp.structured.learner import Learner
from svmqp.structured.newton import ProximalNewton, newton_cost
from svmqp.structured.simplices import Rows, block_grams, sweep
from svmqp.structured.training import Point, Training

TARGET = 0.3
"""A round ends when the gap over the cache is this share of the true gap at its start."""
FEWEST_SWEEPS, MOST_SWEEPS = 3, 100
FULL_SWEEP_EVERY = 5
IDLE_ROUNDS = 5
"""How long a constraint with no multiplier is kept, once the sweeps have become slow."""
SWEEP_OVERHEAD = 20_000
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
        self.wasted = 0.0

    def measure(self) -> float:
        self.new, slack = self.training.new_constraints(self.rows, self.w)
        return self.gap(slack, float(self.alpha @ self.rows.loss - self.w @ self.w / 2))

    def improve(self) -> bool:
        training = self.training
        rows, alpha = self.rows + self.new, np.append(self.alpha, np.zeros(len(self.new)))
        idle = np.append(np.where(self.alpha > 0, 0, self.idle + 1), np.zeros(len(self.new), int))
        kept = (idle < self.patience) | rows.trivial
        order = np.flatnonzero(kept)[np.argsort(rows.owner[kept], kind="stable")]
        self.rows, self.alpha, self.idle = rows[order], alpha[order], idle[order]
        scale = training.formulation.scale(self.rows.loss)
        packed = Rows.of(self.rows, scale, training.examples.n)
        # Aiming a little beyond the margin adds under tol/4 to the gap, and keeps a large C from
        # magnifying every small error on the margin.
        packed = packed._replace(loss=packed.loss * (1 + training.tol / 8))
        target = TARGET * self.absolute_gap
        if self.newton:
            self.alpha = self.newton.improve(packed, self.alpha, self.w, target)
        elif not self._sweep(packed, target):
            self.patience = IDLE_ROUNDS
            # Change method once the sweeps that fell short have cost as much as the change will.
            self.wasted += MOST_SWEEPS * (len(packed.data) + SWEEP_OVERHEAD)
            if self.wasted > newton_cost(len(self.rows), len(self.w)):
                self.newton = ProximalNewton(training.clock)
        self.w = (self.alpha * scale) @ self.rows.X  # Sheds the rounding of the updates.
        return True

    def _sweep(self, rows: Rows, target: float) -> bool:
        n = self.training.examples.n
        grams, places = block_grams(rows, len(self.w))
        gaps: Array = np.zeros(n)
        for done in range(MOST_SWEEPS):
            order = self.random.permutation(n)
            if done % FULL_SWEEP_EVERY:
                # Gap sampling: an example below the mean gap is visited in proportion to its own.
                order = order[gaps[order] > gaps.mean() * self.random.random(n)]
            sweep(rows, grams, places, order, self.alpha, self.w, gaps)
            reached = done + 1 >= FEWEST_SWEEPS and gaps.sum() <= target
            if reached or self.training.clock.seconds_left <= 0:
                return True
        return False

    def point(self) -> Point:
        alpha = np.where(self.rows.trivial, 0.0, self.alpha)
        return Point(self.w, self.rows.owner, self.rows.outputs, alpha)
