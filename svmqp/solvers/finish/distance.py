"""The solvers' one test of optimality."""

import numpy as np

from svmqp.kernels.gram import EPS
from svmqp.problems.iterate import Iterate, violation
from svmqp.problems.tolerances import TINY
from svmqp.solvers import tuning


class Distance:
    """How far an iterate is from optimal, in multiples of what it may be."""

    def __init__(self, iterate: Iterate, accuracy: float, afresh: bool) -> None:
        """`afresh` computes the values again if their updates may have lost digits."""
        dual, x = iterate.dual, iterate.x
        self.level = dual.level(iterate.y) or 1.0
        # With a tiny C, the active set turns on differences in g far below the level.
        # Values that cancel, as where w is 0, are no such case.
        spread = max(np.ptp(iterate.values), dual.typical_diagonal * np.abs(x).max() * tuning.ROUGH)
        self.goal = accuracy * min(self.level, float(spread) or self.level)
        self.noise = iterate.rounding(self.goal)
        drift = EPS * iterate.travel * float(dual.gram.lengths.max()) ** 2
        self.drifted = drift > self.goal if iterate.w is None else iterate.travel > 0
        if afresh and self.drifted:
            iterate.refresh()
        self.gradient = iterate.gradient()
        if dual.simplices:
            iterate.y = iterate.y.copy()
            dual.simplices.balance(self.gradient, iterate.y, x, dual.lower, dual.upper)
        self.steepness = violation(self.gradient, x, dual.lower, dual.upper)
        self.reach = abs(dual.E) @ np.abs(x) + np.abs(dual.e)
        slack = np.maximum(accuracy * np.abs(x).max() * dual.equation_sizes, 8 * EPS * self.reach)
        imbalance = (np.abs(dual.E @ x - dual.e) / (slack + TINY)).max(initial=0)
        self.excess = float(
            max((self.steepness / (self.noise + self.goal + TINY)).max(), imbalance)
        )
        trusted = (afresh or not self.drifted) and self.noise.max() < 10 * self.goal
        # Where w is 0, so is the spread of the values, and only the certificate can judge.
        self.clear = bool(self.excess <= 1 and trusted and np.ptp(iterate.values) > 0)
