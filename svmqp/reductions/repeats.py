"""Merges the variables of repeated rows, which makes a repeat the same thing as a weight."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.kernels.gram import first_copies
from svmqp.problems.affine import scatter
from svmqp.problems.coefficient_map import Selection
from svmqp.problems.dual import Dual
from svmqp.problems.iterate import Iterate

CURVED = 1e-6
"""With this share of K's diagonal as curvature, copies come out in proportion by themselves."""
CHEAP_ROW, MANY_ROWS = 32, 4096
"""With so few features and so many rows, solving for such copies then beats finding them."""


class RepeatMerge:
    """Copies share their merged value in proportion to their boxes, whatever the backend did."""

    @classmethod
    def apply(cls, dual: Dual) -> list["RepeatMerge"]:
        M, features = dual.M, dual.gram.features
        cheap = features is not None and features.shape[1] <= CHEAP_ROW and dual.size > MANY_ROWS
        if cheap and (dual.curvature > CURVED * dual.kernel_diagonal).all():
            return []
        if not isinstance(M, Selection) or (copies := dual.gram.copies) is None:
            return []
        M = Selection(copies[M.point], M.in_kernel, M.n_points)
        bounds = np.array([dual.lower, dual.upper])
        finite = np.isfinite(bounds)
        # Curved copies stay in proportion only if their boxes shrink as their curvature grows.
        reach = np.where(finite, bounds, 0) * dual.curvature
        apart = ~M.in_kernel | (dual.lower > 0) | (dual.upper < 0)
        kind = 2.0 ** np.arange(5) @ np.vstack([finite, bounds == 0, dual.curvature > 0])
        identity = np.where(apart, -1 - np.arange(dual.size), M.point)
        join = sparse.vstack if sparse.issparse(dual.E) else np.vstack
        key = join([np.vstack([identity, kind, dual.target, reach]), dual.E]).T
        first = first_copies(sparse.csr_array(key) if sparse.issparse(key) else key)
        on_first_copies = replace(dual, M=M, m=scatter(copies, dual.m, len(copies)))
        return [cls(dual, on_first_copies, np.arange(dual.size) if first is None else first)]

    def __init__(self, dual: Dual, on_first_copies: Dual, first: Array) -> None:
        leaders = first == np.arange(dual.size)
        self.dual, self.group = dual, (np.cumsum(leaders) - 1)[first]
        self.count = int(leaders.sum())
        curved = dual.curvature > 0
        give = np.divide(1, dual.curvature, out=np.ones(dual.size), where=curved)
        self.reduced = replace(
            on_first_copies.subset(np.flatnonzero(leaders)),
            lower=self._merge(dual.lower),
            upper=self._merge(dual.upper),
            curvature=curved[leaders] / self._merge(give),
        )
        self._shares = [
            share / self._merge(share)[self.group]
            for bound in (dual.lower, dual.upper)
            for share in [np.where(np.isfinite(bound) & (bound != 0), np.abs(bound), give)]
        ]

    def _merge(self, x: Array) -> Array:
        return scatter(self.group, x, self.count)

    def invert(self, iterate: Iterate) -> Iterate:
        total = iterate.x[self.group]
        x = total * np.where(total < 0, *self._shares)
        x = np.where(total == self.reduced.lower[self.group], self.dual.lower, x)
        x = np.where(total == self.reduced.upper[self.group], self.dual.upper, x)
        return Iterate(self.dual, x, iterate.y, iterate.w)

    def restrict(self, iterate: Iterate) -> Iterate:
        return Iterate(self.reduced, self._merge(iterate.x), iterate.y, iterate.w)
