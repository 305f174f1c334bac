"""Each side of a problem as the matrices that a general backend takes, and the way back.

Both are in units that bring the multipliers and g near 1, since solvers' tolerances are absolute.
`cap` limits the multipliers' box in those units.
"""

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.problems.affine import scatter, scatter_max
from svmqp.problems.dual import Dual
from svmqp.problems.iterate import Iterate
from svmqp.problems.problem import Function, Point
from svmqp.reductions.chain import Reduction, centring
from svmqp.solvers.backend import QP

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
        self.to_z, self.w_units = self._substitution(level)
        n_weights = sum(map(len, self.w_units))

        terms, squared = problem.terms, (problem.curvature > 0) & (problem.upper > 0)
        alone = np.bincount(terms.rows, minlength=terms.size) == 1
        self.inline = (
            squared & alone & (np.bincount(problem.value_terms.rows, minlength=terms.size) == 0)
        )
        self.kept = (problem.lower < problem.upper) & ~self.inline
        slope = scatter(problem.value_terms.rows, np.abs(problem.value_terms.values), terms.size)
        slope = np.where(
            slope > 0, slope, scatter_max(terms.rows, np.abs(terms.values), terms.size)
        )
        self.unit = (level * np.where(slope > 0, slope, 1.0))[self.kept]
        A = terms.matrix(problem.width) @ self.to_z
        own = A[self.inline].T / (problem.curvature[self.inline] * self.size)
        penalties = [np.full(len(unit), 1.0 * bool(f.ridge)) for f, unit in self._outputs()]
        diagonal = np.concatenate([*penalties, np.zeros(len(problem.free_columns))])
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

    def _outputs(self) -> list[tuple[Function, Array]]:
        return list(zip(self.problem.functions, self.w_units, strict=True))

    def _substitution(self, level: float) -> tuple[Matrix, list[Array]]:
        """The matrix that gives z, and the units of each function's w, output after output."""
        problem, blocks, units, order = self.problem, [], [], []
        for function in problem.functions:
            factor = sparse.csr_array(function.embedding.gram.factor())
            if function.ridge:
                unit = np.full(factor.shape[1], np.sqrt(self.size / function.ridge))
            else:
                unit = level / function.feature_sizes()
            direct = sparse.eye_array(len(function.weights), len(unit))
            blocks += [sparse.vstack([factor, direct]) * unit] * function.values.shape[1]
            units.append(np.tile(unit, function.values.shape[1]))
            order.append(function.columns.ravel(order="F"))
        blocks.append(level * sparse.eye_array(len(problem.free_columns)))
        place = np.concatenate([*order, problem.free_columns])
        whole = sparse.block_diag(blocks, format="coo")
        shape = problem.width, whole.shape[1]
        return sparse.csr_array((whole.data, (place[whole.row], whole.col)), shape), units

    def iterate(self, x: Array, y: Array) -> Iterate:
        problem, z = self.problem, self.to_z @ x[: self.to_z.shape[1]]
        multipliers = np.zeros(problem.terms.size)
        multipliers[self.kept] = y * self.size / self.unit
        multipliers[self.inline] = problem.terms(z)[self.inline] / problem.curvature[self.inline]
        w = []
        for function, unit in self._outputs():
            own, x = (x[: len(unit)] * unit).reshape(function.values.shape[1], -1).T, x[len(unit) :]
            w.append(own if function.embedding.linear else None)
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
