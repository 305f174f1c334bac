"""What a learner does, and the loop that runs any of them to a certificate."""

from abc import ABC, abstractmethod
from collections import deque

import numpy as np
from tqdm.auto import tqdm

from formulations.contract import Array
from svmqp.errors import NotCertifiedError
from svmqp.runtime.clock import QUIET_SECONDS
from svmqp.structured.certificate import certify
from svmqp.structured.training import Point, Training

PATIENCE = 200
STALLED_SHARE = 0.9
"""A fit has stalled if so many rounds leave this share of its smallest gap."""


class Learner(ABC):
    """Starts at w = 0. `measure` and `improve` alternate until the gap is small enough."""

    def __init__(self, training: Training) -> None:
        self.training, self.w = training, np.zeros(training.examples.size)
        self.absolute_gap = np.inf

    @abstractmethod
    def measure(self) -> float:
        """Runs inference at w, and returns the relative gap by the learner's own books."""

    @abstractmethod
    def improve(self) -> bool:
        """Moves w, and says whether there was anything left to try."""

    @abstractmethod
    def point(self) -> Point: ...

    def gap(self, slack: Array, dual: float) -> float:
        primal = float(self.w @ self.w / 2 + self.training.caps @ slack)
        self.absolute_gap = primal - dual
        return self.absolute_gap / primal if primal else 0.0


class Result:
    """Where a learner has come to, with its certificate."""

    def __init__(self, learner: Learner, rounds: int) -> None:
        point, training = learner.point(), learner.training
        self.w, self.side, self.backend = point.w, point.side, point.backend
        self.kkt, self.rounds = certify(training, point, training.tol), rounds


def learn(learner: Learner, max_iter: int | None) -> Result:
    """Certified, or stopped by one of the caller's limits, or an error."""
    training, rounds = learner.training, 0
    smallest = deque([np.inf], maxlen=PATIENCE)
    # disable=None draws the bar only on a terminal or in a notebook.
    with tqdm(desc="svmqp", unit=" rounds", disable=None, delay=QUIET_SECONDS, leave=False) as bar:
        while True:
            gap = learner.measure()
            if gap <= training.tol and (result := Result(learner, rounds)).kkt.ok:
                return result
            if rounds == max_iter or (rounds and training.clock.seconds_left <= 0):
                return Result(learner, rounds)
            smallest.append(min(smallest[-1], learner.absolute_gap))
            stalled = np.inf > smallest[-1] >= STALLED_SHARE * smallest[0]
            if stalled or not learner.improve():
                break
            rounds += 1
            bar.set_postfix_str(f"gap {gap:.1e}, to reach {training.tol:.1e}", refresh=False)
            bar.update()
    if (result := Result(learner, rounds)).kkt.ok:
        return result
    worst = result.kkt.worst_condition
    error = NotCertifiedError(
        f"The fit cannot be certified: after {rounds:,} rounds, {worst.name} of {worst.subject} "
        f"stays at {worst.residual:.1e}, with tol {training.tol:.1e} and a rounding floor of "
        f"{result.kkt.floor:.1e}. Standardise the features, lower C or raise tol. The last point "
        "is this error's `best`."
    )
    error.best = result
    raise error
