"""Merges the variables of repeated rows, which makes a repeat the same thing as a weight.

Copies have the same point, target and column of E. Their sum is one variable, whose box is the sum
of their boxes, and whose compliance 1/curvature is the sum of theirs.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.kernels.gram import first_copies
from svmqp.problems.dual_form.coefficient_map import SelectionMap
from svmqp.problems.dual_form.dual import Dual
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.general_form.affine import scatter

CURVED = 1e-6
"""With this share of K's diagonal as curvature, copies come out in proportion by themselves."""
CHEAP_ROW, MANY_ROWS = 32, 4096
"""With so few features and so many rows, solving for such copies then beats finding them."""


class RepeatMerge:
    """Copies share their merged value in proportion to their boxes, whatever the backend did."""

    @classmethod
    def apply(cls, dual: Dual) -> list["RepeatMerge"]:
        M = dual.M
        if _is_faster_unmerged(dual) or not isinstance(M, SelectionMap):
            return []
        copies = dual.gram.copies
        if copies is None:
            return []
        M = SelectionMap(copies[M.point], M.in_kernel, M.n_points)
        on_first_copies = replace(dual, M=M, m=scatter(copies, dual.m, len(copies)))
        return [cls(dual, on_first_copies, _first_equal_variables(dual, M.point))]

    def __init__(self, dual: Dual, on_first_copies: Dual, first: Array) -> None:
        """`first` has, for each variable, the first of its copies."""
        self.dual = dual
        leaders = first == np.arange(dual.size)
        self.count = int(leaders.sum())
        self.group = (np.cumsum(leaders) - 1)[first]
        """Each variable's place in `reduced`."""

        curved = dual.curvature > 0
        compliance = np.divide(1, dual.curvature, out=np.ones(dual.size), where=curved)
        self.reduced = replace(
            on_first_copies.subset(np.flatnonzero(leaders)),
            lower=self._merge(dual.lower),
            upper=self._merge(dual.upper),
            curvature=np.where(curved[leaders], 1 / self._merge(compliance), 0.0),
        )
        self._negative_shares = self._shares(dual.lower, compliance)
        self._positive_shares = self._shares(dual.upper, compliance)

    def _merge(self, x: Array) -> Array:
        return scatter(self.group, x, self.count)

    def _shares(self, bound: Array, compliance: Array) -> Array:
        """Each copy's share on the way to this bound; by its compliance if that tells nothing."""
        sizes = np.where(np.isfinite(bound) & (bound != 0), np.abs(bound), compliance)
        return np.asarray(sizes / self._merge(sizes)[self.group])

    def invert(self, iterate: Iterate) -> Iterate:
        total = iterate.x[self.group]
        x = total * np.where(total < 0, self._negative_shares, self._positive_shares)
        x = np.where(total == self.reduced.lower[self.group], self.dual.lower, x)
        x = np.where(total == self.reduced.upper[self.group], self.dual.upper, x)
        return Iterate(self.dual, x, iterate.y, iterate.w)

    def restrict(self, iterate: Iterate) -> Iterate:
        return Iterate(self.reduced, self._merge(iterate.x), iterate.y, iterate.w)


def _is_faster_unmerged(dual: Dual) -> bool:
    features = dual.gram.features
    if features is None or features.shape[1] > CHEAP_ROW or dual.size <= MANY_ROWS:
        return False
    return bool((dual.curvature > CURVED * dual.kernel_diagonal).all())


def _first_equal_variables(dual: Dual, point: Array) -> Array:
    """For each variable, the first one on the same `point` that it can be merged with."""
    alone = ~dual.M.in_kernel | (dual.lower > 0) | (dual.upper < 0)
    identity = np.where(alone, -1 - np.arange(dual.size), point)

    bounds = np.array([dual.lower, dual.upper])
    finite = np.isfinite(bounds)
    traits = np.vstack([finite, bounds == 0, dual.curvature > 0])
    kind = 2.0 ** np.arange(len(traits)) @ traits
    # Curved copies stay in proportion only if their boxes shrink as their curvature grows.
    reach = np.where(finite, bounds, 0) * dual.curvature

    keys = np.vstack([identity, kind, dual.target, reach])
    if sparse.issparse(dual.E):
        first = first_copies(sparse.csr_array(sparse.vstack([keys, dual.E]).T))
    else:
        first = first_copies(np.vstack([keys, dual.E]).T)
    return np.arange(dual.size) if first is None else first
