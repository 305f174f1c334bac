"""The one exporter to a general backend.

A problem with no functions is the saddle point of its Lagrangian,

    min over x  max over y   f(x) + yᵀAx − g(y),

where f and g are convex quadratics on boxes. This form, Rockafellar's, is symmetric: the dual has
g in the place of f, and −Aᵀ in the place of A. So one function writes either side as a QP.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.problems.general_form.affine import scatter
from svmqp.problems.general_form.problem import Problem
from svmqp.solvers.backend import QP


@dataclass(frozen=True)
class Quadratic:
    """½vᵀ·hessian·v + costᵀv on lower ≤ v ≤ upper."""

    hessian: Matrix
    cost: Array
    lower: Array
    upper: Array

    @property
    def absent(self) -> Array:
        """Which entries of v are fixed at zero."""
        return np.asarray((self.lower == 0) & (self.upper == 0))


@dataclass(frozen=True)
class Saddle:
    """min over x, max over y, of f(x) + yᵀAx − g(y)."""

    f: Quadratic
    A: Matrix
    g: Quadratic

    @classmethod
    def of(cls, problem: Problem) -> Self:
        """x is z, and y the multipliers. The cones are left for the caller to add."""
        reach = np.where(problem.in_use, np.inf, 0.0)
        f = Quadratic(sparse.csr_array((problem.width,) * 2), problem.cost, -reach, reach)
        curvature = sparse.diags_array(problem.curvature * ~problem.in_curve, format="csr")
        g = Quadratic(curvature, -problem.terms.offset, problem.lower, problem.upper)
        return cls(f, problem.terms.matrix(problem.width), g)

    def transposed(self) -> "Saddle":
        """The dual, in which x and y have changed places."""
        return Saddle(self.g, -self.A.T.tocsr(), self.f)


def _ones(rows: Array, columns: Array, shape: tuple[int, int]) -> Matrix:
    """The sparse matrix with a 1 at each of these places."""
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)


class Export:
    """One side of a saddle as a `QP`, and the way back.

    The primal is min f(x) + max {yᵀAx − g(y)}, and the dual is the same of the transposed saddle.
    Each yⱼ must price a constraint or a square, as it does in a declared primal and in any dual.
    With r = Ax − g.cost, and s the diagonal of g's Hessian:

        box of yⱼ    sⱼ     the maximum over yⱼ    in the QP
        [0, ∞)       0      rⱼ ≤ 0                 a row
        (−∞, ∞)      0      rⱼ = 0                 a row
        (−∞, ∞)      > 0    rⱼ²/(2sⱼ)              a variable u, and the row rⱼ = u

    A square of one variable alone goes straight into P. The rows that are `left_out` get yⱼ = 0.
    """

    def __init__(self, saddle: Saddle, side: str, left_out: Array | None = None) -> None:
        self._is_dual = side == "dual"
        if self._is_dual:
            saddle = saddle.transposed()
        f, g = saddle.f, saddle.g
        self._saddle = saddle
        self._variables = np.flatnonzero(~f.absent)
        self._curvature = g.hessian.diagonal()
        A = saddle.A[:, self._variables]
        present = ~g.absent if left_out is None else ~g.absent & ~left_out
        self._in_P = present & (self._curvature > 0) & (np.diff(A.indptr) == 1)
        self._rows = present & ~self._in_P
        self._squares = self._rows & (self._curvature > 0)
        self._width = len(self._variables) + int(np.count_nonzero(self._squares))
        self.to_x = _ones(self._variables, np.arange(A.shape[1]), (len(f.cost), self._width))
        """The matrix that gives x from the QP's variables, which are those of x and then u."""
        self.qp = QP(*self._objective(A), *self._constraints(A))

    def _objective(self, A: Matrix) -> tuple[Matrix, Array]:
        """P and q: those of f, and of the squares."""
        f, g = self._saddle.f, self._saddle.g
        first = A.indptr[:-1][self._in_P]
        columns = A.indices[first]
        entries = A.data[first]
        weights = entries / self._curvature[self._in_P]
        diagonal = scatter(columns, weights * entries, self._width)
        diagonal[A.shape[1] :] = 1 / self._curvature[self._squares]
        P = f.hessian[self._variables][:, self._variables]
        P.resize(self._width, self._width)
        P = P + sparse.diags_array(diagonal, format="csr")
        q = f.cost @ self.to_x - scatter(columns, weights * g.cost[self._in_P], self._width)
        return sparse.csc_matrix(P.T), q

    def _constraints(self, A: Matrix) -> tuple[Matrix, Array, Array]:
        """The rows of the table above, and then the box of x."""
        f, g = self._saddle.f, self._saddle.g
        rows = A[self._rows]
        rows.resize(rows.shape[0], self._width)
        with_u = np.flatnonzero(self._squares[self._rows])
        rows = rows - _ones(with_u, np.arange(A.shape[1], self._width), rows.shape)
        bounded = ~f.absent & (np.isfinite(f.lower) | np.isfinite(f.upper))
        least = np.where(g.lower < 0, g.cost, -np.inf)
        lower = np.append(least[self._rows], f.lower[bounded])
        upper = np.append(g.cost[self._rows], f.upper[bounded])
        return sparse.csc_matrix(sparse.vstack([rows, self.to_x[bounded]])), lower, upper

    def point(self, variables: Array, multipliers: Array) -> tuple[Array, Array]:
        """The x and y of the saddle that was given, from the QP's variables and multipliers."""
        x = self.to_x @ variables
        y = np.zeros(len(self._rows))
        y[self._rows] = multipliers[: np.count_nonzero(self._rows)]
        residual = self._saddle.A @ x - self._saddle.g.cost
        y[self._in_P] = residual[self._in_P] / self._curvature[self._in_P]
        return (y, x) if self._is_dual else (x, y)
