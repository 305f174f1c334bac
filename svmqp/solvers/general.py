"""A `Form` written out as a primal or a dual QP for a general backend, and the way back.

Both are in units that bring the multipliers and g near 1, since solvers' tolerances are absolute.
"""

from abc import ABC, abstractmethod

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.problems.dual import Form
from svmqp.problems.iterate import Iterate
from svmqp.runtime.settings import require_memory
from svmqp.solvers.protocol import QP


class Explicit(ABC):
    qp: QP

    def __init__(self, form: Form, cap: float = np.inf) -> None:
        """`cap` limits the box, in these units, for a solver that a wide one has defeated."""
        self.form = form
        widths = form.upper - form.lower
        widths = widths[np.isfinite(widths) & (widths > 0)]
        width = float(np.median(widths)) if len(widths) else np.inf
        self.level = form.level(np.zeros(len(form.e))) or min(width * form.typical_curvature, 1e100)
        self.unit = min(self.level / form.typical_curvature, width)
        # The equalities may demand more than the curvature suggests.
        self.unit = max(
            self.unit, float((np.abs(form.e) / form.equation_sizes).max(initial=0)) / form.size
        )
        self.gain = self.unit / self.level
        self.lower, self.upper = (
            np.where(np.isfinite(bound), np.clip(bound / self.unit, -cap, cap), bound)
            for bound in (form.lower, form.upper)
        )
        self.curvature, self.target = form.curvature * self.gain, form.target / self.level
        self.E = sparse.csr_array(form.E / form.equation_sizes[:, None])
        self.e = form.e / form.equation_sizes / self.unit

    @abstractmethod
    def read(self, x: Array, y: Array) -> Iterate:
        """The backend's point, as it is, in the form's terms."""

    def _iterate(self, x: Array, y: Array, w: Array | None) -> Iterate:
        linear = w is not None and self.form.gram.features is not None
        weights = w * np.sqrt(self.unit * self.level) if linear else None
        return Iterate(self.form, x * self.unit, y * self.level / self.form.equation_sizes, weights)

    def _rows(self, factor: Matrix) -> tuple[Matrix, Array]:
        """Each variable's row of the factor, and the w that `base` gives."""
        form, root = self.form, np.sqrt(self.gain)
        rows = sparse.diags_array(form.live * root) @ sparse.csr_array(factor)[form.point]
        return rows, form.base @ factor * (root / self.unit)


class ExplicitPrimal(Explicit):
    """In (w, y, the squared terms' residuals, slacks). For the soft margin it is the textbook's."""

    def __init__(self, form: Form, cap: float = np.inf) -> None:
        super().__init__(form, cap)
        Phi, w0 = self._rows(form.gram.factor())
        self.d = Phi.shape[1]
        # Each multiplier is measured from the bound nearer zero; the other bound prices a slack.
        rising = np.abs(self.lower) <= np.abs(self.upper)
        near = np.where(rising, self.lower, self.upper)
        self.anchor = np.where(np.isfinite(near), near, 0.0)
        width = self.upper - self.lower
        boxed, soft = np.isfinite(width), self.curvature > 0
        identity = sparse.eye_array(form.size, format="csc")
        slack = sparse.diags_array(np.where(rising, 1.0, -1.0), format="csc")[:, boxed]
        rows = sparse.hstack([Phi, self.E.T, identity[:, soft], slack])
        count = slack.shape[1]
        signs = sparse.eye_array(count, rows.shape[1], k=rows.shape[1] - count)
        kink = self.target - self.curvature * self.anchor
        equal = np.isinf(near)
        hessian = [
            np.ones(self.d),
            np.zeros(len(self.e)),
            1 / self.curvature[soft],
            np.zeros(count),
        ]
        cost = [
            -w0 - self.anchor @ Phi,
            self.e - self.E @ self.anchor,
            np.zeros(soft.sum()),
            width[boxed],
        ]
        self.qp = QP(
            P=sparse.csc_matrix(sparse.diags_array(np.concatenate(hessian))),
            q=np.concatenate(cost),
            A=sparse.csc_matrix(sparse.vstack([rows, signs])),
            lower=np.concatenate([np.where(rising | equal, kink, -np.inf), np.zeros(count)]),
            upper=np.concatenate([np.where(~rising | equal, kink, np.inf), np.full(count, np.inf)]),
        )

    def read(self, x: Array, y: Array) -> Iterate:
        prices = x[self.d : self.d + len(self.e)]
        return self._iterate(self.anchor - y[: self.form.size], prices, x[: self.d])


class ExplicitDual(Explicit):
    """In x, and in w or coef too where that keeps P smaller than the square of the variables."""

    def __init__(self, form: Form, cap: float = np.inf) -> None:
        super().__init__(form, cap)
        size, features = form.size, form.gram.features
        q, P = -self.target, sparse.diags_array(self.curvature)
        box = sparse.eye_array(size, format="csr")
        bounded = np.isfinite(self.lower) | np.isfinite(self.upper)
        A = sparse.vstack([self.E, box[bounded]])
        lower, upper = (np.concatenate([self.e, b[bounded]]) for b in (self.lower, self.upper))
        points, place = np.unique(form.point, return_inverse=True)
        self.has_w = features is not None and features.shape[1] < size
        link = None
        if self.has_w:
            Phi, w0 = self._rows(features)
            link, start, extra = Phi.T, w0, sparse.eye_array(len(w0))
        else:
            require_memory(
                len(points),
                len(points),
                "An explicit kernel QP",
                'Use backend="native", which never forms it',
            )
            q = q + form.product(form.gram.everything, form.base) / self.level
            if size < 1.2 * len(points):
                P = P + sparse.csc_array(form.block(np.arange(size)) * self.gain)
            else:
                link = sparse.csr_array((form.live, (place, np.arange(size))))
                start = np.zeros(len(points))
                extra = sparse.csc_array(form.gram.block(points, points) * self.gain)
        if link is not None:
            P, q = sparse.block_diag([P, extra]), np.concatenate([q, np.zeros(len(start))])
            A = sparse.block_array([[A, None], [-link, sparse.eye_array(len(start))]])
            lower, upper = np.concatenate([lower, start]), np.concatenate([upper, start])
        self.qp = QP(sparse.csc_matrix(P), q, sparse.csc_matrix(A), lower, upper)

    def read(self, x: Array, y: Array) -> Iterate:
        size = self.form.size
        return self._iterate(x[:size], y[: len(self.e)], x[size:] if self.has_w else None)
