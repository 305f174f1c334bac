"""The state of a descent: the variables still in play, with a gradient of float32 quality."""

import math

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.problems.coefficient_map import Selection
from svmqp.problems.dual import Dual
from svmqp.problems.iterate import Iterate, violation
from svmqp.runtime.lazy import cached_property
from svmqp.solvers.descent import tuning


def suits_coordinates(dual: Dual) -> bool:
    """Whether coordinate descent beats the working-set method."""
    if dual.simplices or sparse.issparse(dual.E):
        return True
    return dual.size > tuning.SMALL and (
        sparse.issparse(dual.gram.features) or dual.size > tuning.CROWDED * len(dual.m)
    )


class Active:
    """`cost` is in modelled nanoseconds, so that the same input always takes the same path."""

    def __init__(self, iterate: Iterate) -> None:
        self.whole = self.dual = iterate.dual
        iterate.meet_simplices()
        self.by_coordinates = suits_coordinates(self.whole)
        features = self.whole.gram.features
        narrow = features is not None and features.shape[1] <= tuning.MOST_DENSE_FEATURES
        self.by_features = self.by_coordinates and (narrow or sparse.issparse(features))
        self.stiffness = self.whole.typical_diagonal * (
            tuning.COORDINATE_PENALTY if self.by_coordinates else 1
        )
        widths = (self.whole.upper - self.whole.lower)[self.whole.M.in_kernel]
        # With no targets, the gradient shrinks with the box, which is then never too narrow.
        boxed = widths.any() and self.whole.target.any()
        self._width = float(widths.mean()) if boxed else math.inf
        self.variables = np.arange(self.whole.size)
        self.x, self.y, self.g = iterate.x.copy(), iterate.y.copy(), iterate.gradient()
        self.cost = self.rounding = 0.0
        self.idle_cost = 0.0
        """Since the violation last halved."""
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
        if not isinstance(dual.M, Selection) or sparse.issparse(dual.E):
            return None
        if (copies := dual.gram.copies) is None:
            return None
        repeated = (np.bincount(copies)[copies[dual.M.point]] > 1) & dual.M.in_kernel
        keys = np.vstack([copies[dual.M.point], dual.E])[:, repeated]
        twins = np.full(dual.size, -1)
        twins[repeated] = np.unique(keys, axis=1, return_inverse=True)[1].ravel()
        return twins

    @cached_property
    def kinds(self) -> tuple[Array, int]:
        """Each variable's kind, and their number. Those of one kind have the same signs in E."""
        whole = self.whole
        E = whole.E[whole.coupling] if whole.simplices else whole.E
        signs = E.sign() if sparse.issparse(E) else np.sign(E)
        key = (3.0 ** (np.arange(E.shape[0]) % 8) + np.arange(E.shape[0]) // 8) @ signs
        key = (key - key.min()).astype(np.intp)
        common = np.bincount(key) > len(key) / 1000 + 1
        count = int(np.clip(common.sum(), 1, tuning.KINDS[self.by_coordinates]))
        return ((np.cumsum(common) - 1) % count).astype(np.int8)[key], count

    def worst(self) -> float:
        """The largest violation; the equalities count by the change in g that would mend them."""
        dual = self.dual
        if dual.simplices:
            self.pairs = dual.simplices.balance(self.g, self.y, self.x, dual.lower, dual.upper)
        self.steepness = violation(self.g, self.x, dual.lower, dual.upper)
        self.imbalance = dual.E @ self.x - dual.e
        # Every step keeps the simplices, so none would mend one that cannot be met.
        imbalance = (np.abs(self.imbalance) / self.whole.equation_sizes)[self.whole.coupling]
        return float(max(self.steepness.max(), self.stiffness * imbalance.max(initial=0)))

    def penalty(self, worst: float) -> Array:
        """The root of each equality's penalty: as stiff as K, or as a narrow box needs."""
        stiffness = max(self.stiffness, worst / self._width)
        return math.sqrt(stiffness) / self.whole.equation_sizes[self.whole.coupling]

    def everything(self) -> Array:
        """x, with the shrunk variables too."""
        self._everything = self._everything.copy()
        self._everything[self.variables] = self.x
        return self._everything

    def held(self, margin: float) -> Array:
        """Which variables a gradient of more than `margin` holds on a bound."""
        dual, x, g = self.dual, self.x, self.g
        held = ((g > margin) & (x == dual.lower)) | ((g < -margin) & (x == dual.upper))
        if not dual.simplices:
            return np.asarray(held & dual.M.in_kernel)
        # The last open variable of a simplex has no other to trade with.
        row = dual.simplices.row
        alone = np.bincount(row + 1, ~held, len(dual.e) + 1)[row + 1] == 1
        return np.asarray(np.where(row >= 0, held | alone, held & dual.M.in_kernel))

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
            self.worst()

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
