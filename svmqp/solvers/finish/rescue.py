"""The way out where descent stalls and the active set is still far off, as under a huge C."""

from dataclasses import replace

import numpy as np

from formulations.contract import Array
from svmqp.kernels.fused import LinearGram
from svmqp.kernels.gram import low_rank_root
from svmqp.problems.coefficient_map import Selection
from svmqp.problems.iterate import Iterate
from svmqp.runtime.clock import Clock
from svmqp.solvers.native.interior_point import interior_point, round_to_bounds


class Rescue:
    """`inner` is an interior point's answer in some variables, on a factor of their Hessian.

    As features, that factor also tells the flat directions of a face from the curved ones.
    """

    def __init__(self, iterate: Iterate, chosen: Array, clock: Clock) -> None:
        self.outer, self.chosen = iterate, chosen
        part, own = iterate.dual.subset(chosen, iterate.x), np.arange(len(chosen))
        root = low_rank_root(part.block(own))
        linear = replace(
            part,
            gram=LinearGram(root),
            M=Selection(own, np.ones(part.size, bool), part.size),
            m=np.zeros(part.size),
            target=part.target - iterate.values[chosen] + root @ (iterate.x[chosen] @ root),
        )
        self.inner = interior_point(linear, Clock(clock.seconds_left))
        clock.tick()
        self.failed = not self.inner.free().any()
        round_to_bounds(self.inner)

    def invert(self) -> None:
        outer, inner, x = self.outer, self.inner, self.outer.x.copy()
        x[self.chosen] = inner.x
        outer.move(x)
        outer.y = np.where(abs(inner.dual.E) @ np.ones(len(inner.x)) > 0, inner.y, outer.y)
