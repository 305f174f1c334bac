"""Takes a few dominant columns of sparse features, such as a length beside word counts, out of K.

They make K so ill-conditioned that descent stalls. Their weights become multipliers like b, each
with an equality Σcᵢxᵢₖ = u and the cost ½u², which is the same problem.
"""

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.kernels.fused import LinearGram
from svmqp.problems.affine import scatter
from svmqp.problems.dual import FEW_EQUALITIES, Form
from svmqp.problems.iterate import Iterate

MOST = 8
DOMINANCE = 4.0
"""A heavy column's sum of squares is this many times that of all the light ones together."""


def heavy_columns(form: Form) -> Array:
    """Judged on a sample of the rows; none unless the features are sparse."""
    Phi, most = form.gram.features, min(MOST, FEW_EQUALITIES - len(form.e))
    if Phi is None or not sparse.issparse(Phi) or form.size <= 512 or most < 1:
        return np.empty(0, np.intp)
    sample = Phi[:: max(Phi.shape[0] // 128, 1)]
    columns, place = np.unique(sample.indices, return_inverse=True)
    energy = scatter(place, sample.data**2, len(columns))
    order = np.argsort(-energy)
    rest = np.cumsum(energy[order[:0:-1]])[::-1][:most]
    dominant = np.flatnonzero(energy[order[: len(rest)]] > DOMINANCE * rest)
    return np.asarray(columns[order[: dominant.max(initial=-1) + 1]])


class WithoutHeavy:
    """`inner` is the same point of the problem with these columns as equalities."""

    def __init__(self, iterate: Iterate, columns: Array) -> None:
        form, Phi = iterate.form, iterate.form.gram.features
        assert Phi is not None
        assert iterate.w is not None
        self.outer, self.columns = iterate, columns
        # Orthogonal equalities are met sooner, and a rotation leaves ‖w‖ as it is.
        H = Phi[:, columns].toarray()
        self.rotation = np.linalg.svd(H, full_matrices=False)[2]
        H = H @ self.rotation.T
        self.sizes = np.maximum(np.abs(H).max(axis=0), form.gram.lengths.max() * 1e-12)
        H /= self.sizes
        light = np.ones(Phi.shape[1])
        light[columns] = 0
        k, zeros, endless = len(columns), np.zeros(len(columns)), np.full(len(columns), np.inf)
        E = np.block(
            [[form.E, np.zeros((len(form.e), k))], [H[form.point].T * form.live, -np.eye(k)]]
        )
        split = Form(
            gram=LinearGram(sparse.csr_array(Phi @ sparse.diags_array(light))),
            point=np.append(form.point, np.zeros(k, np.intp)),
            live=np.append(form.live, zeros),
            target=np.append(form.target, zeros),
            curvature=np.append(form.curvature, self.sizes**2),
            lower=np.append(form.lower, -endless),
            upper=np.append(form.upper, endless),
            E=E,
            e=np.append(form.e, -form.base @ H),
            base=form.base,
        )
        prices = self.rotation @ iterate.w[columns] * self.sizes
        x, y = np.append(iterate.x, prices / self.sizes**2), np.append(iterate.y, prices)
        self.inner = Iterate(split, x, y, iterate.w * light)

    def restore(self) -> None:
        """Carry the inner point over."""
        inner, outer, k = self.inner, self.outer, len(self.columns)
        assert inner.w is not None
        assert outer.w is not None
        w = inner.w.copy()
        w[self.columns] = inner.y[-k:] / self.sizes @ self.rotation
        outer.move(inner.x[:-k], w - outer.w)
        outer.y = inner.y[:-k]
