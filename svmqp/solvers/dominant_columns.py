"""Takes a few dominant columns of sparse features, such as a length beside word counts, out of K.

They make K so ill-conditioned that descent stalls. Their weights become multipliers like b, each
with an equality Σcᵢxᵢₖ = u and the cost ½u², which is the same problem.
"""

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.kernels.fused import LinearGram
from svmqp.problems.affine import scatter
from svmqp.problems.coefficient_map import CoefficientMap
from svmqp.problems.dual import FEW_EQUALITIES, Dual
from svmqp.problems.iterate import Iterate
from svmqp.solvers.descent import tuning


def dominant_columns(dual: Dual) -> Array:
    """Judged on a sample of the rows; none unless the features are sparse."""
    Phi, most = dual.gram.features, min(tuning.MOST_DOMINANT, FEW_EQUALITIES - len(dual.e))
    if Phi is None or not sparse.issparse(Phi) or dual.size <= tuning.SMALL or most < 1:
        return np.empty(0, np.intp)
    sample = Phi[:: max(Phi.shape[0] // 128, 1)]
    columns, place = np.unique(sample.indices, return_inverse=True)
    energy = scatter(place, sample.data**2, len(columns))
    order = np.argsort(-energy)
    rest = np.cumsum(energy[order[:0:-1]])[::-1][:most]
    dominant = np.flatnonzero(energy[order[: len(rest)]] > tuning.DOMINANCE * rest)
    return np.asarray(columns[order[: dominant.max(initial=-1) + 1]])


class DominantColumns:
    """`inner` is the same point of the problem with these columns as equalities."""

    def __init__(self, iterate: Iterate, columns: Array) -> None:
        dual, Phi = iterate.dual, iterate.dual.gram.features
        assert Phi is not None
        assert iterate.w is not None
        self.outer, self.columns = iterate, columns
        # Orthogonal equalities are met sooner, and a rotation leaves ‖w‖ as it is.
        H = Phi[:, columns].toarray()
        self.rotation = np.linalg.svd(H, full_matrices=False)[2]
        H = H @ self.rotation.T
        self.sizes = np.maximum(np.abs(H).max(axis=0), dual.gram.lengths.max() * tuning.RANK)
        H /= self.sizes
        light = np.ones(Phi.shape[1])
        light[columns] = 0
        k, zeros, endless = len(columns), np.zeros(len(columns)), np.full(len(columns), np.inf)
        E = np.block([[dual.E, np.zeros((len(dual.e), k))], [dual.M.rows_of(H).T, -np.eye(k)]])
        entries = dual.M.transposed().tocoo()
        split = Dual.of(
            LinearGram(sparse.csr_array(Phi @ sparse.diags_array(light))),
            CoefficientMap.of(entries.row, entries.col, entries.data, (dual.size + k, len(dual.m))),
            dual.m,
            E,
            np.append(dual.e, -dual.m @ H),
            target=np.append(dual.target, zeros),
            curvature=np.append(dual.curvature, self.sizes**2),
            lower=np.append(dual.lower, -endless),
            upper=np.append(dual.upper, endless),
        )
        multipliers = self.rotation @ iterate.w[columns] * self.sizes
        x, y = np.append(iterate.x, multipliers / self.sizes**2), np.append(iterate.y, multipliers)
        self.inner = Iterate(split, x, y, iterate.w * light)

    def invert(self) -> None:
        """Carry the inner point over."""
        inner, outer, k = self.inner, self.outer, len(self.columns)
        assert inner.w is not None
        assert outer.w is not None
        w = inner.w.copy()
        w[self.columns] = inner.y[-k:] / self.sizes @ self.rotation
        outer.move(inner.x[:-k], w - outer.w)
        outer.y = inner.y[:-k]
