"""The matrix of a quadratic form as RᵀR, so that the form is a sum of squares.

cvxpy's own factors drop small pivots, and `psd_wrap` tests nothing.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from formulations.contract import Matrix
from svmqp.kernels.gram import EPS, dense, low_rank_root
from svmqp.problems.tolerances import INDEFINITE, SAME
from svmqp.runtime.settings import require_memory


def root(P: Matrix) -> Matrix | None:
    """R, as sparse as P allows; None if P is indefinite."""
    if sparse.issparse(P) or (np.ndim(P) == 2 and 4 * np.count_nonzero(P) < np.size(P)):
        symmetric = sparse.csc_array(P + P.T, dtype=np.float64) / 2
        for factorise in (_by_edges, _by_cholesky):
            if (R := factorise(symmetric)) is not None:
                return R
        n = P.shape[0]
        require_memory(n, n, "A singular quadratic form", "Write it with cp.sum_squares")
    P = np.atleast_2d(dense(P)).astype(np.float64)
    size = np.sqrt(np.abs(P.diagonal()))
    size[size == 0] = 1
    P = (P + P.T) / 2 / size / size[:, None]
    # Eigenvectors would mix variables that P hardly couples, and one's scale would hide another.
    R = low_rank_root(P).T
    if np.abs(R.T @ R - P).max() <= SAME:
        return R * size
    values, vectors = np.linalg.eigh(P)
    if values[0] < -INDEFINITE * np.abs(values).max():
        return None
    keep = values > EPS * np.abs(values).max()
    return (vectors[:, keep] * np.sqrt(values[keep])).T * size


def _by_edges(P: Matrix) -> Matrix | None:
    """A diagonally dominant P, such as a graph's Laplacian, has a square for each edge."""
    edges, diagonal = sparse.triu(P, 1, format="coo"), P.diagonal()
    spare = 2 * diagonal - abs(P).sum(axis=1)
    if (spare < -SAME * diagonal).any():
        return None
    size, count = np.sqrt(np.abs(edges.data)), edges.nnz
    places = np.tile(np.arange(count), 2), np.append(edges.row, edges.col)
    pairs = sparse.csr_array(
        (np.append(size, size * np.sign(edges.data)), places), (count, len(spare))
    )
    singles = sparse.diags_array(np.sqrt(np.abs(spare)), format="csr")[spare > SAME * diagonal]
    return sparse.vstack([pairs, singles], format="csr")


def _by_cholesky(P: Matrix) -> Matrix | None:
    """LDLᵀ, with a shift at the level of rounding so that a singular P has one too."""
    diagonal = P.diagonal()
    if (diagonal < 0).any() or abs(P)[:, diagonal == 0].sum():
        return None
    shifted = P + sparse.diags_array(np.where(diagonal > 0, SAME * diagonal, 1.0))
    try:
        factors = splu(shifted.tocsc(), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    except RuntimeError:  # It is singular even so.
        return None
    pivots = factors.U.diagonal()
    if (pivots <= 0).any() or (factors.perm_r != factors.perm_c).any():
        return None
    R = sparse.diags_array(pivots**-0.5) @ factors.U.tocsc()[:, factors.perm_c]
    return sparse.csr_array(R @ sparse.diags_array(1.0 * (diagonal > 0)))
