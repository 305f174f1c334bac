"""Each side of a problem as the matrices that a general backend takes, and the way back.

Both are in units that bring the multipliers and g near 1, since solvers' tolerances are absolute.
`cap` limits the multipliers' box in those units.
"""

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.problems.affine import scatter_max
from svmqp.problems.dual import Dual
from svmqp.problems.iterate import Iterate
from svmqp.problems.problem import Point
from svmqp.reductions.chain import Reduction, centring
from svmqp.solvers.backend import QP
from svmqp.solvers.weights import substitution, weights_in

FEW_MORE_VARIABLES = 1.2
"""With up to this many variables a point, P is on the variables; with more, on coef."""


def _units(dual: Dual) -> tuple[float, float]:
    """Of g, and of coef."""
    widths = dual.upper - dual.lower
    widths = widths[np.isfinite(widths) & (widths > 0)]
    width = float(np.median(widths)) if len(widths) else np.inf
    level = dual.level(np.zeros(len(dual.e))) or width * dual.typical_diagonal
    level = level if level < np.inf else 1.0
    # The equalities may demand more than the curvature suggests.
    demanded = float((np.abs(dual.e) / dual.equation_sizes).max(initial=0)) / dual.size
    return level, max(min(level / dual.typical_diagonal, width), demanded)


def _qp(P: Matrix, q: Array, A: Matrix, lower: Array, upper: Array) -> QP:
    return QP(sparse.csc_matrix(P), q, sparse.csc_matrix(A), lower, upper)


class DeclaredPrimal:
    """The declaration's own variables and constraints, with no reduction between.

    x is each function's w, on a factor of its K; then the free variables; then the residual of
    each square that is not of one such variable alone.
    """

    def __init__(self, reduction: Reduction, cap: float) -> None:
        self.reduction, self.shift = reduction, centring(reduction.declaration.problem)
        self.problem = problem = self.shift.reduced
        level, coef = _units(reduction.dual)
        self.size = max(f.ridge for f in problem.functions) or 1.0
        self.size *= level * coef
        self.factors = [f.embedding.gram.factor() for f in problem.functions]
        units, penalties = [], []
        for f, factor in zip(problem.functions, self.factors, strict=True):
            unit = np.sqrt(self.size / f.ridge) if f.ridge else level / f.feature_sizes()
            units.append(np.resize(unit, factor.shape[1] * f.values.shape[1]))
            penalties.append(np.full(len(units[-1]), 1.0 * bool(f.ridge)))
        n_weights, free = sum(map(len, units)), problem.free_columns - problem.n_values
        self.x_unit = np.concatenate([*units, np.full(len(free), level)])
        used = np.append(np.arange(n_weights), n_weights + free)
        self.to_z = substitution(problem, self.factors)[:, used] @ sparse.diags_array(self.x_unit)

        terms, squared = problem.terms, (problem.curvature > 0) & (problem.upper > 0)
        self.inline = squared & (terms.counts() == 1) & (problem.slopes == 0)
        self.kept = (problem.lower < problem.upper) & ~self.inline
        largest = scatter_max(terms.rows, np.abs(terms.values), terms.size)
        slope = np.where(problem.slopes > 0, problem.slopes, largest)
        self.unit = (level * np.where(slope > 0, slope, 1.0))[self.kept]
        A = terms.matrix(problem.width) @ self.to_z
        own = A[self.inline].T / (problem.curvature[self.inline] * self.size)
        diagonal = np.concatenate([*penalties, np.zeros(len(free))])
        q = problem.cost @ self.to_z / self.size + own @ terms.offset[self.inline]
        q[n_weights:] = np.clip(q[n_weights:], -np.inf, cap)

        squared, bound = squared[self.kept], -terms.offset[self.kept] / self.unit
        stiffness = self.unit[squared] ** 2 / (problem.curvature[self.kept][squared] * self.size)
        residuals = -sparse.eye_array(len(bound), format="csc")[:, squared]
        self.qp = _qp(
            sparse.block_diag(
                [sparse.diags_array(diagonal) + own @ A[self.inline], sparse.diags_array(stiffness)]
            ),
            np.append(q, np.zeros(len(stiffness))),
            sparse.hstack([A[self.kept] / self.unit[:, None], residuals]),
            np.where(problem.lower[self.kept] < 0, bound, -np.inf),
            bound,
        )

    def iterate(self, x: Array, y: Array) -> Iterate:
        problem, x = self.problem, x[: len(self.x_unit)]
        z, multipliers = self.to_z @ x, np.zeros(problem.terms.size)
        multipliers[self.kept] = y * self.size / self.unit
        multipliers[self.inline] = problem.terms(z)[self.inline] / problem.curvature[self.inline]
        found = weights_in(problem, self.factors, x * self.x_unit)
        w = [
            own if f.embedding.linear else None
            for f, own in zip(problem.functions, found, strict=True)
        ]
        point = self.shift.invert(Point(z, multipliers, problem.coef(multipliers), tuple(w)))
        return self.reduction.iterate_at(self.reduction.simplify(point))


class ReducedDual:
    """In x, and in w or coef too where that keeps P smaller than the square of the variables."""

    def __init__(self, reduction: Reduction, cap: float) -> None:
        self.dual = dual = reduction.dual
        self.level, self.unit = _units(dual)
        gain, features, M = self.unit / self.level, dual.gram.features, dual.M.transposed()
        q, P = -dual.target / self.level, sparse.diags_array(dual.curvature * gain)
        bounded = np.isfinite(dual.lower) | np.isfinite(dual.upper)
        box = sparse.eye_array(dual.size, format="csr")[bounded]
        A = sparse.vstack([sparse.csr_array(dual.E) / dual.equation_sizes[:, None], box])
        lower, upper = (
            np.append(
                dual.e / dual.equation_sizes / self.unit,
                np.where(np.isfinite(end), np.clip(end / self.unit, -cap, cap), end)[bounded],
            )
            for end in (dual.lower, dual.upper)
        )
        self.has_w = features is not None and features.shape[1] < dual.size
        points, link = np.unique(M.indices), None
        if self.has_w:
            link, start = sparse.csr_array(dual.features()).T * gain**0.5, dual.m @ features
            start, extra = start * gain**0.5 / self.unit, sparse.eye_array(len(start))
        else:
            q, extra = q + dual.values(dual.m) / self.level, dual.gram.explicit(points) * gain
            if dual.size < FEW_MORE_VARIABLES * len(points):
                P = P + M[:, points] @ extra @ M[:, points].T
            else:
                link, start = M[:, points].T, np.zeros(len(points))
        if link is not None:
            P, q = sparse.block_diag([P, extra]), np.append(q, np.zeros(len(start)))
            A = sparse.block_array([[A, None], [-link, sparse.eye_array(len(start))]])
            lower, upper = np.append(lower, start), np.append(upper, start)
        self.qp = _qp(P, q, A, lower, upper)

    def iterate(self, x: Array, y: Array) -> Iterate:
        dual = self.dual
        w = x[dual.size :] * np.sqrt(self.unit * self.level) if self.has_w else None
        y = y[: len(dual.e)] * self.level / dual.equation_sizes
        return Iterate(dual, x[: dual.size] * self.unit, y, w)
