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


def rescue(iterate: Iterate, chosen: Array, clock: Clock) -> None:
    """The interior-point method in these variables, on a factor of their part of the Hessian."""
    part, x = iterate.dual.subset(chosen, iterate.x), iterate.x.copy()
    own = np.arange(part.size)
    root = low_rank_root(part.block(own))
    linear = replace(
        part,
        gram=LinearGram(root),
        M=Selection(own, np.ones(part.size, bool), part.size),
        m=np.zeros(part.size),
        target=part.target - iterate.values[chosen] + root @ (x[chosen] @ root),
    )
    found = interior_point(linear, Clock(clock.seconds_left))
    clock.tick()
    round_to_bounds(found)
    x[chosen] = found.x
    iterate.move(x)
    iterate.y = np.where(abs(part.E) @ np.ones(part.size) > 0, found.y, iterate.y)
