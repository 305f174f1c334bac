"""The normal equations of a linear kernel, in the unknowns u = (w, y)."""

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from formulations.contract import Array, Matrix
from svmqp.kernels.gram import EPS, dense
from svmqp.problems.dual import Dual
from svmqp.problems.tolerances import TINY
from svmqp.runtime.compiling import compiled
from svmqp.runtime.threads import map_slices
from svmqp.solvers import tuning

SHORT_ROW = 32
"""Up to this many entries in a row, products run faster down the columns."""


@compiled
def _sparse_normal(data: Array, indices: Array, indptr: Array, weight: Array, out: Array) -> None:
    for i in range(len(weight)):
        end = indptr[i + 1] if weight[i] else indptr[i]
        for p in range(indptr[i], end):
            row, factor = out[indices[p]], weight[i] * data[p]
            for q in range(p, end):
                row[indices[q]] += factor * data[q]


def normal_matrix(B: Matrix, weight: Array) -> Array:
    """The upper triangle of Bᵀ·diag(weight)·B."""
    width = B.shape[1]
    if sparse.issparse(B) and B.shape[0] * width <= tuning.BLAS_ADVANTAGE * B.nnz:
        B = B.toarray()
    elif sparse.issparse(B):
        B.sort_indices()
    elif 0 < len(used := (weight != 0).nonzero()[0]) < len(weight) / 2:
        B, weight = B.T.take(used, axis=1).T if np.isfortran(B) else B[used], weight[used]

    def part(rows: slice) -> Array:
        total = np.zeros((width, width))
        if sparse.issparse(B):
            indices, starts = (a.view(f"u{a.itemsize}") for a in (B.indices, B.indptr))
            _sparse_normal(B.data, indices, starts[rows.start :], weight[rows], total)
            return total
        for start in range(rows.start, rows.stop, tile := max(32768 // width, 512)):
            some = slice(start, min(start + tile, rows.stop))
            scaled = B[some] * np.sqrt(weight[some, None])
            total += scaled.T @ scaled
        return total

    # Each piece has a matrix of its own to add up, so a wide one gets few pieces.
    step = max(_piece(len(weight)), min(width**2 // 4, -(-len(weight) // 2)))
    step = len(weight) if width <= 2 else step  # Not worth a thread.
    normal, *others = map_slices(part, len(weight), step)
    for other in others:
        normal += other
    return normal


def _piece(rows: int) -> int:
    return max(-(-rows // 8), 4096)


class NormalEquations:
    """B = [Φ, Eᵀ]. The dual's gradient is Bu + curvature·x − target, and x and u belong together
    when their `imbalance` is zero."""

    def __init__(self, dual: Dual, factor: Array | None = None) -> None:
        """A `factor` of any kernel's MᵀKM, or of a part of it, may take the place of Φ."""
        Phi = dual.features() if factor is None else factor
        self.B: Matrix
        many = sparse.issparse(dual.E) and len(dual.e) > Phi.shape[1]
        if sparse.issparse(Phi) or many or dual.simplices:
            self.B = sparse.hstack([sparse.csr_array(A) for A in (Phi, dual.E.T)], format="csr")
        else:
            shape = dual.size, Phi.shape[1] + len(dual.e)
            self.B = np.empty(shape, order="F" if shape[1] <= SHORT_ROW else "C")
            np.concatenate([Phi, dense(dual.E).T], axis=1, out=self.B)
        self.d, self.width = Phi.shape[1], self.B.shape[1]
        self._kept = np.arange(self.width)
        self.ridge = np.arange(self.width) < self.d
        fixed = dual.m @ dual.gram.features if factor is None and dual.m.any() else np.zeros(self.d)
        self.wanted = np.concatenate([-fixed, dual.e])
        self._shared = not sparse.issparse(self.B) and self.B.size > 1 << 20
        self._step = _piece(dual.size)

    def times(self, u: Array) -> Array:
        if not self._shared:
            return np.asarray(self.B @ u)
        return np.concatenate(map_slices(lambda s: self.B[s] @ u, len(self.B), self._step))

    def adjoint(self, x: Array) -> Array:
        if not self._shared:
            return np.asarray(x @ self.B)
        return np.asarray(sum(map_slices(lambda s: x[s] @ self.B[s], len(x), self._step)))

    def imbalance(self, x: Array, u: Array) -> Array:
        return np.asarray(self.adjoint(x) - self.ridge * u - self.wanted)

    def factorise(self, weight: Array, damping: Array | float = TINY) -> bool:
        """Prepare `solve` for ridge + Bᵀ·diag(weight)·B; False if that is singular."""
        # Equalities that depend on each other leave it singular but for rounding.
        for lift in 4 * EPS, tuning.RANK:
            normal = self._normal(weight)
            diagonal = normal.reshape(-1)[:: len(normal) + 1]
            diagonal += self.ridge[self._kept] + lift * diagonal + damping
            self._factor, failed = lapack.dpotrf(normal.T, lower=True, overwrite_a=True)
            if not failed:
                break
        return not failed

    def _normal(self, weight: Array) -> Array:
        return normal_matrix(self.B, weight)

    def solve(self, right: Array) -> Array:
        return np.asarray(lapack.dpotrs(self._factor, right, lower=True)[0])


class EliminatingSimplices(NormalEquations):
    """Their multipliers meet only on the diagonal, so a Schur complement leaves the rest.

    Each row first loses a multiple of its simplex's heaviest, which would otherwise cancel.
    """

    def __init__(self, dual: Dual, factor: Array | None = None) -> None:
        super().__init__(dual, factor)
        assert dual.simplices
        self._kept = np.append(np.arange(self.d), self.d + dual.coupling)
        self._own = self.d + np.flatnonzero(dual.simplices.rows)
        self._rest, self._members = self.B[:, self._kept], self.B[:, self._own]
        self._simplices = self._members.T.tocsr()

    def _normal(self, weight: Array) -> Array:
        weighted = self._simplices * weight
        energy = sparse.csr_array(weighted * self._simplices)
        heaviest, self._total = energy.argmax(axis=1), energy.sum(axis=1) + TINY
        slope = self._members[heaviest].diagonal()
        self._pivots = sparse.diags_array(slope / (slope**2 + TINY)) @ self._rest[heaviest]
        rest = self._rest - self._members @ self._pivots
        self._cross = sparse.csr_array(weighted) @ rest
        return normal_matrix(rest, weight) - normal_matrix(self._cross, 1 / self._total)

    def solve(self, right: Array) -> Array:
        u, own = np.empty(self.width), right[self._own]
        kept = right[self._kept] - own @ self._pivots - (own / self._total) @ self._cross
        u[self._kept] = kept = super().solve(kept)
        u[self._own] = (own - self._cross @ kept) / self._total - self._pivots @ kept
        return u
