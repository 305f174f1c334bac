"""The time and iteration limits of one solve."""

import math
import time


class LimitReached(Exception):
    """Unwinds a method whose iterate is already in a consistent state."""


class Clock:
    def __init__(self, time_limit: float | None = None, max_iter: int | None = None) -> None:
        self.deadline = time.perf_counter() + (math.inf if time_limit is None else time_limit)
        self.max_iter = math.inf if max_iter is None else max_iter
        self.iterations = 0

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.perf_counter()

    def allow(self, iterations: int) -> int:
        """As many of these iterations as the limit leaves."""
        return int(min(iterations, self.max_iter - self.iterations))

    def tick(self, iterations: int = 0) -> None:
        self.iterations += iterations
        if self.iterations >= self.max_iter or self.seconds_left <= 0:
            raise LimitReached
