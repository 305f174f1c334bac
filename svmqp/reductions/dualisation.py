"""The Lagrangian dual: each term's multiplier is a variable, and each free variable an equality."""

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from formulations.errors import NoSolutionError
from svmqp.kernels.composite import BlockDiagonalGram, BorderedGram
from svmqp.kernels.fused import LinearGram
from svmqp.kernels.gram import Gram, dense, stacked
from svmqp.problems.affine import Affine, scatter
from svmqp.problems.coefficient_map import CoefficientMap
from svmqp.problems.dual import FEW_EQUALITIES, Dual, columns
from svmqp.problems.iterate import SUMMING_ERROR, Iterate
from svmqp.problems.problem import Function, Point, Problem

LONG_COLUMN, FEW_LONG_COLUMNS = 64, 64
"""A term on so many points, such as a mean, becomes a point itself if there are few such terms."""


class Dualisation:
    """x = −λ·scale/ridge, which for a term on one value is its share of that value's coef.

    The penalised functions become one. The weights of any other are free variables, like b.
    """

    @classmethod
    def apply(cls, problem: Problem) -> list["Dualisation"]:
        if (problem.lower > problem.upper).any():
            raise NoSolutionError("The dual is infeasible: a lower bound is above its upper bound.")
        return [cls(problem)]

    def __init__(self, problem: Problem) -> None:
        self.problem, terms = problem, problem.terms
        self.ridge = next((f.ridge for f in problem.functions if f.ridge), 1.0)
        gram, point, stretch = _joint_space(problem, self.ridge)
        self._point, self._stretch = point, stretch
        E, e = _equalities(problem)

        rows, values, entries, _ = problem.value_terms
        entries = entries / stretch[values]
        count = problem.value_terms.counts()
        scale = scatter(rows, np.where(count[rows] == 1, entries, np.abs(entries)), terms.size)
        if not count.all():
            scale[count == 0] = _scale_in_equalities(E, scale)
        self.scale = scale
        on_points = Affine(rows, point[values], entries / scale[rows], terms.offset)
        gram, on_points = _with_long_columns(gram, on_points.entries(on_points.columns >= 0))
        size, inside = len(gram.diag), point >= 0
        m = scatter(point[inside], (-problem.cost[: len(point)] / stretch)[inside], size)

        self._ends = [-end * scale / self.ridge + 0.0 for end in (problem.lower, problem.upper)]
        self.reduced = Dual.of(
            gram,
            CoefficientMap.of(*on_points[:3], (terms.size, size)),
            m / self.ridge,
            E @ sparse.diags_array(1 / scale) if sparse.issparse(E) else E / scale,
            e / self.ridge,
            target=-terms.offset / scale,
            curvature=problem.curvature * self.ridge / scale**2,
            lower=np.minimum(*self._ends),
            upper=np.maximum(*self._ends),
        )

    def invert(self, iterate: Iterate) -> Point:
        """The values in z are left at zero: the checker computes them."""
        problem, x = self.problem, iterate.x
        multipliers = -x * self.ridge / self.scale + 0.0
        for end, bound in zip(self._ends, (problem.lower, problem.upper), strict=True):
            multipliers = np.where(x == end, bound, multipliers)
        z, coef = np.zeros(problem.width), problem.coef(multipliers)
        if iterate.coef is not None:  # It has the digits that are lost where x cancels a cost.
            carried_coef = iterate.coef[self._point] / self._stretch
            rounding = SUMMING_ERROR * np.abs(problem.cost[: len(coef)]) / problem.ridges
            coef = np.where(np.abs(carried_coef - coef) < rounding, carried_coef, coef)
        count = len(problem.free_columns)
        z[problem.free_columns], free, carried = iterate.y[:count], iterate.y[count:], iterate.w
        w: list[Array | None] = []
        for function in problem.functions:
            d, k = function.embedding.points.shape[1], function.values.shape[1]
            if not function.ridge:
                own, free = free[: d * k], free[d * k :]
            elif carried is not None:
                own, carried = carried[: d * k] / self._gain(function), carried[d * k :]
            else:
                w.append(function.weights_from(coef))
                continue
            w.append(own.reshape(k, d).T)
        return Point(z, multipliers, coef, tuple(w))

    def restrict(self, point: Point) -> Iterate:
        problem = self.problem
        x = -point.multipliers * self.scale / self.ridge + 0.0
        for end, bound in zip(self._ends, (problem.lower, problem.upper), strict=True):
            x = np.where(point.multipliers == bound, end, x)
        y = [point.z[problem.free_columns]]
        carried: list[Array] = []
        for function, w in zip(problem.functions, point.w, strict=True):
            if w is not None:
                (carried if function.ridge else y).append(w.T.ravel() * self._gain(function))
        linear = carried and self.reduced.gram.features is not None
        return Iterate(
            self.reduced, x, np.concatenate(y), np.concatenate(carried) if linear else None
        )

    def _gain(self, function: Function) -> float:
        """Turns a function's w into its part of the joint one, which has one ridge."""
        return float(np.sqrt((function.ridge or self.ridge) / self.ridge))


def _joint_space(problem: Problem, ridge: float) -> tuple[Gram, Array, Array]:
    """The kernel matrix of all penalised functions; each value's point in it, or −1; and the
    factor from that value to the point's."""
    point, stretch = np.full(problem.n_values, -1), np.ones(problem.n_values)
    parts: list[Gram] = []
    cached: dict[Gram, Gram] = {}
    for function in problem.functions:
        gram, own = function.embedding.gram, function.values
        if len(function.weights) and problem.in_use[function.weights].any():
            # wⱼ is the value at a point sⱼeⱼ, with sⱼ such that it is in the units of g.
            own, size = function.columns, function.feature_sizes()
            stretch[function.weights] = size[:, None]
            if function.ridge:
                gram = LinearGram(stacked([gram.features, sparse.diags_array(size, format="csr")]))
        if function.ridge:
            start = sum(len(part.diag) for part in parts)
            point[own] = start + np.arange(own.size).reshape(own.shape, order="F")
            stretch[own] *= np.sqrt(function.ridge / ridge)
            gram = cached.get(gram) or cached.setdefault(gram, gram.remembering())
            parts += [gram] * own.shape[1]
    if len(parts) <= 1:
        return parts[0] if parts else LinearGram(np.zeros((1, 1))), point, stretch
    if any(part.features is None for part in parts):
        return BlockDiagonalGram(parts), point, stretch
    compressed = {part: sparse.csr_array(part.features) for part in set(parts)}
    features = [compressed[part] for part in parts]
    joint = LinearGram(_block_diagonal(features))
    if not any(sparse.issparse(part.features) for part in parts):
        joint.dense_blocks = [dense(part.features) for part in parts]
    return joint, point, stretch


def _block_diagonal(blocks: list[Matrix]) -> Matrix:
    """Of CSR arrays. `sparse.block_diag` goes through coordinates, and takes ten times as long."""
    starts = np.cumsum([0, *(block.shape[1] for block in blocks)]).tolist()
    shifted = [
        sparse.csr_array((b.data, b.indices + start, b.indptr), (b.shape[0], starts[-1]))
        for b, start in zip(blocks, starts, strict=False)
    ]
    return sparse.vstack(shifted, format="csr")


def _equalities(problem: Problem) -> tuple[Matrix, Array]:
    """Stationarity in each free variable, and then in the weights that have no ridge."""
    terms, free = problem.terms, problem.free_columns
    is_free = terms.columns >= problem.n_values
    is_free = is_free if problem.is_qp else is_free & ~problem.stand_ins[terms.columns]
    rows, own, entries, _ = terms.entries(is_free)
    places, shape = (np.searchsorted(free, own), rows), (len(free), terms.size)
    if len(free) <= FEW_EQUALITIES:
        E = np.zeros(shape)
        E[places] = entries
    else:
        E = sparse.csr_array((entries, places), shape)
    blocks, costs = [E], [problem.cost[free]]
    for function in problem.functions:
        if not function.ridge:
            A, X = terms.matrix(problem.width), function.embedding.gram.features
            for values, weights in zip(function.values.T, function.weights.T, strict=True):
                direct = (A[:, weights], problem.cost[weights]) if len(weights) else None
                block, cost = A[:, values] @ X, problem.cost[values] @ X
                blocks.append(sparse.csr_array(block).T + direct[0].T if direct else block.T)
                costs.append(cost + direct[1] if direct else cost)
    if len(blocks) > 1:
        E = sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    return E, np.concatenate(costs)


def _scale_in_equalities(E: Matrix, scale: Array) -> Array:
    """For terms on no value: the scale at which they weigh as much in E as the others do."""
    if not E.shape[0]:
        return np.ones(np.count_nonzero(scale == 0))
    inverse = np.divide(1, np.abs(scale), out=np.zeros(len(scale)), where=scale != 0)
    typical = dense((abs(E) * inverse).max(axis=1)).ravel()
    own = abs(columns(E, np.flatnonzero(scale == 0))) / np.where(typical > 0, typical, 1)[:, None]
    size = dense(own.max(axis=0)).ravel()
    return np.where(size > 0, size, 1)


def _with_long_columns(gram: Gram, entries: Affine) -> tuple[Gram, Affine]:
    """Otherwise every block that held such a term would cost all of K."""
    long = np.bincount(entries.rows, minlength=entries.size) > LONG_COLUMN
    if not 0 < np.count_nonzero(long) <= FEW_LONG_COLUMNS:
        return gram, entries
    n, terms = len(gram.diag), np.flatnonzero(long)
    combinations = entries.only(long).matrix(n)
    own = Affine(terms, n + np.arange(len(terms)), np.ones(len(terms)), entries.offset)
    entries = Affine.sum_of([entries.entries(~long[entries.rows]), own])
    if gram.features is None:
        return BorderedGram(gram, combinations), entries
    return LinearGram(stacked([gram.features, combinations @ gram.features])), entries
