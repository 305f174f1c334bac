"""The KKT matrix of a dual, and the inverse of a part of it that changes a variable at a time.

The finish's faces would hold all of K, and take a solve for each equality at every step.
"""

import numpy as np
from scipy.linalg import blas, lapack

from formulations.contract import Array
from svmqp.derivatives.tolerances import REFINEMENTS, SPARE_SLOTS
from svmqp.kernels.gram import EPS, dense
from svmqp.problems.dual import Dual
from svmqp.runtime.settings import require_memory


class Basis:
    """Q = [[MᵀKM + curvature, Eᵀ], [E, 0]], with E scaled so that y is in the units of x.

    Q has one more variable, which is all zeros and stands in the slots that are empty.
    """

    def __init__(self, dual: Dual) -> None:
        self.dual, self.unit = dual, dual.typical_diagonal
        self.scale = self.unit / dual.equation_sizes
        require_memory(len(dual.e), dual.size, "An exact path's equalities", "Use svmqp.path")
        self.E = dense(dual.E) * self.scale[:, None]
        self.empty = dual.size + len(dual.e)
        own = dual.diagonal + np.abs(self.E).max(axis=0, initial=0) ** 2 / self.unit
        self.lengths = np.sqrt(np.concatenate([own, np.full(len(dual.e), self.unit), [0]]))
        """|Qᵢⱼ| is at most the product of two of these."""
        self.variables, self.rows = np.empty(0, np.intp), np.empty((0, self.empty + 1))
        self._pack()

    def row(self, j: int) -> Array:
        dual, row = self.dual, np.zeros(self.empty + 1)
        if j >= dual.size:
            row[: dual.size] = self.E[j - dual.size]
            return row
        row[: dual.size] = dual.M.take(np.array([j])).block(dual.gram, dual.M, np.float64)
        row[dual.size : -1] = self.E[:, j]
        row[j] += dual.curvature[j]
        return row

    def times(self, u: Array) -> Array:
        dual, x, y = self.dual, u[: self.dual.size], u[self.dual.size : -1]
        own = dual.values(dual.M @ x) + dual.curvature * x + y @ self.E
        return np.concatenate([own, self.E @ x, [0]])

    def solve(self, b: Array) -> Array:
        """For the basic variables, with a residual as small as a new factorisation would leave."""
        u, lengths = self._inverse @ b, self.lengths[self.variables]
        for _ in range(REFINEMENTS):
            residual = b - self._matrix @ u
            if (np.abs(residual) <= 4 * EPS * (lengths @ np.abs(u)) * lengths).all():
                return np.asarray(u)
            u += self._inverse @ residual
        return np.asarray(lapack.dgetrs(*self._factorise(), b)[0])

    def exchange(self, entering: dict[int, Array], leaving: int | None = None) -> None:
        """Put in these variables, with their rows of Q, and take one out, by Woodbury's formula."""
        vacant = np.flatnonzero(self.variables == self.empty)
        if not 2 <= len(vacant) <= 2 * SPARE_SLOTS:
            self._pack()
            return self.exchange(entering, leaving)
        slots = (
            vacant[: len(entering)] if leaving is None else (self.variables == leaving).nonzero()[0]
        )
        entering = entering or {self.empty: np.zeros(self.empty + 1)}
        self.variables[slots], self.rows[slots] = list(entering), list(entering.values())
        count, new = len(slots), self.rows[slots].take(self.variables, axis=1)
        if self.empty in entering:
            new[0, slots] = self.unit
        # The change is A·Bᵀ + B·Aᵀ, where B picks the slots.
        A = new - self._matrix[slots]
        A[:, slots] /= 2
        self._matrix[slots], self._matrix[:, slots] = new, new.T
        W = np.concatenate([A @ self._inverse, self._inverse[slots]])
        core = np.concatenate([W @ A.T, W[:, slots]], axis=1)
        core += np.eye(2 * count, k=count) + np.eye(2 * count, k=-count)
        solved = lapack.dgesv(core, W)[2]
        blas.dgemm(-1.0, W.T, solved, 1.0, self._inverse.T, overwrite_c=True)
        if self.empty in entering:
            self._inverse[slots] = self._inverse[:, slots] = 0
            self._inverse[slots, slots] = 1 / self.unit

    def _pack(self) -> None:
        used = self.variables != self.empty
        self.variables = np.append(self.variables[used], np.full(SPARE_SLOTS, self.empty))
        purpose = f"An exact path with {used.sum():,} free variables"
        require_memory(3 * len(self.variables), self.empty, purpose, "Use svmqp.path")
        self.rows = np.vstack([self.rows[used], np.zeros((SPARE_SLOTS, self.empty + 1))])
        self._matrix = self.rows.take(self.variables, axis=1)
        self._matrix += np.diag(self.unit * (self.variables == self.empty))
        self._factorise()

    def _factorise(self) -> tuple[Array, Array]:
        lu, pivots, _ = lapack.dgetrf(self._matrix)
        inverse = lapack.dgetri(lu, pivots, lwork=64 * len(lu))[0]
        self._inverse = np.ascontiguousarray(inverse + inverse.T) / 2
        return lu, pivots
