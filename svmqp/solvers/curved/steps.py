"""The minimum of a quadratic model of the losses, beside kinks."""

from dataclasses import replace
from typing import cast

import numpy as np

from formulations.contract import Array
from svmqp.problems.dual import Dual
from svmqp.problems.iterate import Iterate
from svmqp.reductions.chain import Chain
from svmqp.reductions.repeats import RepeatMerge
from svmqp.runtime.clock import Clock
from svmqp.solvers.finish.active_set import Unbounded
from svmqp.solvers.finish.driver import finish
from svmqp.solvers.linear_step import State
from svmqp.solvers.native.interior_point import round_to_bounds
from svmqp.solvers.native.methods import Native


class QuadraticStep:
    """Beside kinks the model is a QP, for the native methods and their finish."""

    def __init__(self, dual: Dual, smooth: Array) -> None:
        self.dual, self.smooth = dual, smooth
        self.last: Iterate | None = None

    def __call__(
        self, at: State, residual: Array, slope: Array, curvature: Array, aim: float, clock: Clock
    ) -> State:
        dual, smooth = self.dual, self.smooth
        give = np.where(smooth, 1 / curvature, dual.curvature)
        model = replace(
            dual,
            target=np.where(smooth, dual.target - residual + slope * give, dual.target),
            curvature=give,
            lower=np.where(smooth, -np.inf, dual.lower),
            upper=np.where(smooth, np.inf, dual.upper),
        )
        merge, start = Chain([RepeatMerge], model), None
        if last := self.last:
            x = np.where(smooth, slope, last.x)
            start = merge.restrict(Iterate(model, x, last.y, last.w))
        inner = Clock(clock.seconds_left)
        found = Native().approximate(merge.reduced, start, inner)
        assert found.iterate
        if found.interior:
            round_to_bounds(found.iterate)
        try:
            finish(found.iterate, aim, inner)
        except Unbounded as unbounded:
            ray = cast(Iterate, merge.invert(Iterate(merge.reduced, unbounded.ray, at.y)))
            raise Unbounded(ray.x) from None
        self.last = new = cast(Iterate, merge.invert(found.iterate))
        w = at.w if new.w is None else new.w
        return State(new.x, new.y, new.values, w).plus(-1, at)
