"""Solves (I + GᵀG)u = b for a sparse G, by conjugate gradients."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg

from formulations.contract import Array, Matrix
from svmqp.kernels.gram import EPS
from svmqp.runtime.clock import Clock
from svmqp.runtime.compiling import compiled
from svmqp.runtime.settings import fits_memory
from svmqp.runtime.threads import map_slices
from svmqp.solvers import tuning
from svmqp.solvers.native.coordinate_steps import Rows
from svmqp.solvers.native.normal_equations import normal_matrix


class NewtonSystem:
    """The preconditioner is the diagonal, or a factorisation once that has proved cheaper."""

    def __init__(self, clock: Clock) -> None:
        self.clock, self.cost = clock, 0.0
        self.iterations = tuning.USUAL_ITERATIONS
        """That the diagonal last needed."""

    def solve(self, G: Matrix, right: Array) -> Array:
        lone = np.diff(G.indptr) == 1
        entry, width = G.indptr[:-1][lone], len(right)
        own = 1 + np.bincount(G.indices[entry], G.data[entry] ** 2, width)
        G = G[~lone]
        shared = np.bincount(G.indices, G.data**2, width)
        # A column that its own diagonal dominates is all but decoupled, as is a weight held at 0.
        coupled, each = np.flatnonzero(shared > own), tuning.iteration_cost(G.nnz, width)
        order = min(G.shape[0], len(coupled))
        exact, cost = None, tuning.factor_cost(order, G.shape[0], G.nnz / max(G.shape[0], 1))
        affordable = 0 < order <= tuning.LARGEST_SYSTEM and fits_memory(order, order)
        if affordable and cost < self.iterations * each:
            scale, self.cost = own[coupled] ** -0.5, self.cost + cost
            exact = _inverse(G[:, coupled] @ sparse.diags_array(scale))
        # With few rows, most eigenvalues are those of `own`; the whole diagonal would smear them.
        diagonal = own + shared * (exact is not None or G.shape[0] > len(coupled))
        rows, taken = Rows.of(G), 0
        step = max(-(-G.shape[0] // 2), tuning.SHARED_ENTRIES * G.shape[0] // (G.nnz + 1), 1)

        def times(u: Array) -> Array:
            nonlocal taken
            taken += 1
            self.clock.tick()
            pieces = map_slices(
                lambda s: _normal_product(rows, s.start, s.stop, u), G.shape[0], step
            )
            return np.asarray(sum(pieces, own * u))

        def precondition(b: Array) -> Array:
            u = b / diagonal
            if exact:
                u[coupled] = scale * exact(scale * b[coupled])
            return np.asarray(u)

        H, M = (LinearOperator((width, width), f, dtype=float) for f in (times, precondition))
        u, _ = cg(H, right, rtol=tuning.FORCING, maxiter=tuning.CG_STEPS, M=M)
        self.cost += taken * each
        if not exact:
            self.iterations = max(taken, self.iterations // 2)
        return np.asarray(u)


@compiled
def _normal_product(rows: Rows, start: int, stop: int, u: Array) -> Array:
    """GᵀGu for some rows of G, each of which is read once."""
    result = np.zeros(len(u))
    for j in range(start, stop):
        total = 0.0
        for entry in range(rows.starts[j], rows.starts[j + 1]):
            total += rows.data[entry] * u[rows.indices[entry]]
        for entry in range(rows.starts[j], rows.starts[j + 1]):
            result[rows.indices[entry]] += total * rows.data[entry]
    return result


def _inverse(G: Matrix) -> Callable[[Array], Array]:
    """Of I + GᵀG, by a factorisation on G's shorter side."""
    tall = G.shape[0] >= G.shape[1]
    A = G if tall else G.T.tocsr()
    square = normal_matrix(A, np.ones(A.shape[0]))
    square[np.diag_indices_from(square)] += 1 + 16 * EPS * len(square) ** 0.5 * square.diagonal()
    factor = linalg.cho_factor(square.T, lower=True, overwrite_a=True, check_finite=False)
    solve = partial(linalg.cho_solve, factor, check_finite=False)
    return solve if tall else lambda b: b - A @ solve(G @ b)
