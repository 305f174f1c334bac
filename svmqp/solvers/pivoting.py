"""Sets equalities aside by solving each for one of its free variables, as the simplex method does.

A row's simplex, or the bound |Σαᵢyᵢxᵢⱼ| < 1 on a weight that an L1 penalty holds at zero, then
costs nothing. What is left has few equalities, or as many as the model has parameters.
"""

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.kernels.gram import dense
from svmqp.problems.coefficient_map import SparseMap
from svmqp.problems.dual import Dual, columns
from svmqp.problems.iterate import Iterate


def basic_variables(iterate: Iterate, candidates: Array, allowed: Array) -> tuple[Array, Array]:
    """Some of the `allowed` equalities, and for each a candidate that is in no other of them.

    Of several, it is the one furthest from its bounds.
    """
    dual, x = iterate.dual, iterate.x
    candidates = np.flatnonzero(candidates & (dual.curvature == 0))
    entries = sparse.coo_array(columns(dual.E, candidates))
    alone = np.bincount(entries.col, minlength=len(candidates))[entries.col] == 1
    # A variable of the kernel that is solved for passes its column to all others of its equality.
    lone = alone & ~dual.M.in_kernel[candidates[entries.col]]
    usable = allowed[entries.row] & (lone | ~np.isin(entries.row, dual.coupling))
    rows, own = entries.row[usable], candidates[entries.col[usable]]
    in_one = np.bincount(entries.col, np.isin(entries.row, rows), len(candidates)) == 1
    rows, own = rows[in_one[entries.col[usable]]], own[in_one[entries.col[usable]]]
    order = np.argsort(-np.minimum(x - dual.lower, dual.upper - x)[own], kind="stable")
    rows, first = np.unique(rows[order], return_index=True)
    return rows, own[order][first]


class Pivoting:
    """x[basic] = start + follow·x[kept]. The basic variables' bounds are left out of `inner`."""

    def __init__(self, iterate: Iterate, rows: Array, basic: Array) -> None:
        dual, E = iterate.dual, sparse.csr_array(iterate.dual.E)
        self.outer, self.rows, self.basic = iterate, rows, basic
        self.kept = kept = np.delete(np.arange(dual.size), basic)
        self.others = np.setdiff1d(np.flatnonzero(np.diff(E.indptr)), rows)
        self.pivots, rest = dense(E[rows, basic]), E[self.others]
        self.start = dual.e[rows] / self.pivots
        self.follow = follow = sparse.diags_array(-1 / self.pivots) @ E[rows][:, kept]
        M, own = dual.M.take(kept), dual.M.take(basic)
        if own.in_kernel.any():
            M = SparseMap(sparse.csr_array(M.transposed() + follow.T @ own.transposed()))
        inner = Dual.of(
            dual.gram,
            M,
            dual.m + own @ self.start,
            rest[:, kept] + rest[:, basic] @ follow,
            dual.e[self.others] - rest[:, basic] @ self.start,
            target=dual.target[kept] + dual.target[basic] @ follow,
            curvature=dual.curvature[kept],
            lower=dual.lower[kept],
            upper=dual.upper[kept],
        )
        self.inner = Iterate(inner, iterate.x[kept], iterate.y[self.others], iterate.w)
        if iterate.w is not None:  # Meeting the equalities exactly has moved it.
            self.inner.refresh()

    def invert(self) -> Array:
        """Carry the inner point over. Returns by how much each equality is broken, as its variable
        has left its box; or, below zero, how far it is from that."""
        outer, dual, basic = self.outer, self.outer.dual, self.basic
        x, y = np.zeros(dual.size), outer.y.copy()
        y[self.rows] = 0
        x[self.kept], y[self.others] = self.inner.x, self.inner.y
        x[basic] = wanted = self.start + self.follow @ self.inner.x
        own = Iterate(dual.subset(basic, x), wanted, y, self.inner.w)
        y[self.rows] = -own.gradient() / self.pivots
        x[basic] = np.clip(wanted, dual.lower[basic], dual.upper[basic])
        outer.w = self.inner.w
        outer.jump(x, y)
        beyond = np.maximum(dual.lower[basic] - wanted, wanted - dual.upper[basic])
        return np.asarray(beyond * np.abs(self.pivots))
