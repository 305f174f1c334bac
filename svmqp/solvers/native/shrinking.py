"""The state of a descent: the variables still in play, with a gradient of float32 quality."""

import math

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.problems.coefficient_map import Selection
from svmqp.problems.iterate import Iterate, violation
from svmqp.runtime.lazy import cached_property
from svmqp.solvers import tuning


class Active:
    """`cost` is in modelled nanoseconds, so that the same input always takes the same path."""

    def __init__(self, iterate: Iterate) -> None:
        self.whole = self.dual = iterate.dual
        self.by_coordinates = (
            sparse.issparse(self.whole.gram.features) and self.whole.size > tuning.SMALL
        )
        self.stiffness = self.whole.typical_diagonal * (
            tuning.COORDINATE_PENALTY if self.by_coordinates else 1
        )
        widths = (self.whole.upper - self.whole.lower)[self.whole.M.in_kernel]
        # With no targets, the gradient shrinks with the box, which is then never too narrow.
        narrow = widths.any() and self.whole.target.any()
        self._width = float(widths.mean()) if narrow else math.inf
        self.variables = np.arange(self.whole.size)
        self.x, self.y, self.g = iterate.x.copy(), iterate.y.copy(), iterate.gradient()
        self.cost = self.rounding = 0.0
        self.rounds = 0
        self.recent = np.zeros(self.whole.size, bool)
        """The last block."""
        self._everything = self.x
        self.shrunk: list[tuple[Array, Array, Array, Array]] = []
        """For each shrink: the variables dropped, and their gradient, x and y at the time."""

    @cached_property
    def twins(self) -> Array | None:
        """A number shared by the variables of repeated rows that also agree in E; −1 for others."""
        dual = self.whole
        if not isinstance(dual.M, Selection) or (copies := dual.gram.copies) is None:
            return None
        repeated = (np.bincount(copies)[copies[dual.M.point]] > 1) & dual.M.in_kernel
        keys = np.vstack([copies[dual.M.point], dual.E])[:, repeated]
        twins = np.full(dual.size, -1)
        twins[repeated] = np.unique(keys, axis=1, return_inverse=True)[1].ravel()
        return twins

    def worst(self) -> float:
        """The largest violation; the equalities count by the change in g that would mend them."""
        dual = self.dual
        steepest = violation(self.g, self.x, dual.lower, dual.upper).max()
        imbalance = np.abs(dual.E @ self.x - dual.e) / self.whole.equation_sizes
        return float(max(steepest, self.stiffness * imbalance.max(initial=0)))

    def penalty(self, worst: float) -> Array:
        """The root of each equality's penalty: as stiff as K, or as a narrow box needs."""
        stiffness = max(self.stiffness, worst / self._width)
        return np.asarray(math.sqrt(stiffness) / self.whole.equation_sizes)

    def everything(self) -> Array:
        """x, with the shrunk variables too."""
        self._everything = self._everything.copy()
        self._everything[self.variables] = self.x
        return self._everything

    def held(self, margin: float) -> Array:
        """Which variables a gradient of more than `margin` holds on a bound."""
        dual, x, g = self.dual, self.x, self.g
        held = ((g > margin) & (x == dual.lower)) | ((g < -margin) & (x == dual.upper))
        return np.asarray(held & dual.M.in_kernel)

    def shrink(self, margin: float) -> None:
        held = self.held(margin)
        if tuning.WORTH_SHRINKING * len(held) < np.count_nonzero(held) < len(held):
            keep = np.flatnonzero(~held)
            self.shrunk.append(
                (self.variables[held], self.g[held], self.everything(), self.y.copy())
            )
            self.dual = self.dual.subset(keep, self.x)
            self.variables, self.x, self.g = self.variables[keep], self.x[keep], self.g[keep]
            self.recent = self.recent[keep]

    def restore(self) -> None:
        """Bring all variables back. Each group's gradient needs only the changes since it left."""
        whole, x = self.whole, self.everything()
        g, recent = np.empty(whole.size), np.zeros(whole.size, bool)
        g[self.variables], recent[self.variables] = self.g, self.recent
        for dropped, gradient, old_x, old_y in self.shrunk:
            part, step = whole.subset(dropped), whole.M @ (x - old_x)
            change = part.values(step, np.float32)
            g[dropped] = gradient + change + (self.y - old_y) @ part.E
            self.cost += len(dropped) * np.count_nonzero(step) * whole.gram.entry_cost
        self.dual, self.variables, self.shrunk = whole, np.arange(whole.size), []
        self.x, self.g, self.recent = x.copy(), g, recent
