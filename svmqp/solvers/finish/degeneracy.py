"""What an optimum leaves open: the range of the intercept, and trades among multipliers."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg
from scipy import sparse

from formulations.contract import Array, Data, Matrix
from svmqp.kernels.gram import EPS, PointGram, dense
from svmqp.kernels.points import Points
from svmqp.problems.iterate import Iterate
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory
from svmqp.runtime.threads import computing
from svmqp.solvers.finish.basic_variables import idle_equalities

LARGEST_SVD = 1500
"""About a second. One of 13,000 rows runs for many minutes, deaf to Ctrl-C."""
QUICK_SVD = 64
"""Beyond this a Cholesky test comes first, since `save` asks every problem of a model."""


def centre_price(iterate: Iterate, index: int) -> tuple[float, float]:
    """Move y to the middle of the range in which y[index] is optimal; returns that range about it.

    A range with one end puts y at that end.
    """
    form, x = iterate.form, iterate.x
    held = iterate.free()
    if len(form.e) == 1 and form.E[0, held].any():
        return 0.0, 0.0
    idle, _ = idle_equalities(iterate)
    if index in idle:
        return 0.0, 0.0
    busy = np.setdiff1d(np.arange(len(form.e)), idle)
    sizes, index = form.equation_sizes[busy], int(np.searchsorted(busy, index))
    E = form.E[busy] / sizes[:, None]
    fixing = np.linalg.qr(E[:, held].T, mode="r") if held.any() else np.zeros((1, len(E)))
    open_ = scipy.linalg.null_space(fixing, rcond=1e-11)
    if not np.abs(open_[index]).max(initial=0) > 1e-9:
        return 0.0, 0.0
    # y may move by open·t as long as slopes·t ≤ room keeps each variable on its bound.
    bound = ~held & (form.lower < form.upper)
    sign = np.where(x[bound] == form.lower[bound], 1.0, -1.0)
    slopes = -(open_.T @ E[:, bound] * sign).T
    room = np.maximum(iterate.gradient()[bound] * sign, 0)
    ends = [_furthest(direction * open_[index], slopes, room) for direction in (-1, 1)]
    moves = [None if end is None else open_ @ end / sizes for end in ends]
    finite = [move for move in moves if move is not None]
    middle = np.mean(finite, axis=0) if finite else np.zeros(len(E))
    iterate.y = iterate.y + np.bincount(busy, middle, len(form.e))
    low, high = (
        default if move is None else float((move - middle)[index])
        for move, default in zip(moves, (-np.inf, np.inf), strict=True)
    )
    return low, high


def _furthest(direction: Array, slopes: Array, room: Array) -> Array | None:
    """argmax directionᵀt subject to slopes·t ≤ room; None if there is no limit."""
    if len(direction) == 1:
        rate = slopes[:, 0] * np.sign(direction[0])
        limiting = rate > 1e-11
        return (
            np.sign(direction) * (room[limiting] / rate[limiting]).min() if limiting.any() else None
        )
    from scipy.optimize import linprog

    # Of parallel constraints only the tightest counts; what is left sets the scale of the LP.
    order = np.argsort(room)
    slopes, first = np.unique(slopes[order], axis=0, return_index=True)
    room = room[order][first]
    unit = float(np.median(room[room > 0])) if room.any() else 1.0
    tight = {"primal_feasibility_tolerance": 1e-10}
    result = linprog(-direction, slopes, room / unit, bounds=(None, None), options=tight)
    return np.asarray(result.x * unit) if result.success else None


@dataclass(frozen=True)
class Tight:
    """The variables at a kink of their loss: only their values can differ between optima."""

    held: Points | Matrix
    """Their rows of Φ or of X or, where there are none, their block of K."""
    kernel: Callable[[Matrix, Matrix], Array] | None
    """What turns rows of X into K."""
    live: Array
    E: Array
    side: Array
    """+1 on the lower bound, −1 on the upper, 0 between."""
    centre: Array | None = None
    """What the solver took from each row of X."""

    @classmethod
    def of(cls, iterate: Iterate, at_kink: Array, data: Data) -> "Tight":
        form, gram = iterate.form, iterate.form.gram
        idle, own = idle_equalities(iterate)
        tight = at_kink & (form.curvature == 0) & (form.lower < form.upper)
        tight[own] = False  # Each takes up any change in its own equality, which so binds nothing.
        chosen = np.flatnonzero(tight)
        point, x, kernel = form.point[chosen], iterate.x[chosen], None
        points: Points | Matrix
        centre = None
        if gram.features is not None and gram.features.shape == data.X.shape:
            points = Points.of(data.X, point, data.rows)
            centre = dense(data.X[:1]) - dense(gram.features[:1])
            centre = centre if centre.any() else None
        elif gram.features is not None:
            points = gram.features[point]
        elif isinstance(gram, PointGram):
            points, kernel = Points.of(gram.X, point, data.rows), gram.kernel
        else:
            points = form.block(chosen)
        side = 1.0 * (x == form.lower[chosen]) - (x == form.upper[chosen])
        E = np.delete(form.E[:, chosen], idle, 0)
        return cls(points, kernel, form.live[chosen], E, side, centre)

    def with_points(self, change: Callable[[Points], Points]) -> "Tight":
        return replace(self, held=change(self.held)) if isinstance(self.held, Points) else self

    @property
    def points(self) -> Matrix:
        points = self.held.matrix() if isinstance(self.held, Points) else self.held
        if self.centre is None:
            return points
        return points - sparse.csr_array(self.centre)[np.zeros(len(self.side), np.intp)]

    def _independent(self) -> bool:
        """Whether the points are clearly independent, which rules out any trade."""
        from svmqp.solvers.finish.cholesky import factorise  # It loads numba.

        size, points = len(self.side), self.points
        if not fits_memory(size, size) or (not self.kernel and size > points.shape[1]):
            return False
        with computing():
            K = self.kernel(points, points) if self.kernel else dense(points @ points.T)
            if len(dead := np.flatnonzero(self.live == 0)):
                E = self.E * np.sqrt(K.diagonal().mean()) / (np.abs(self.E).max() or 1.0)
                K[dead] = K[:, dead] = 0
                K += E.T @ E
            K[np.diag_indices(size)] *= 1 - 64 * size**0.5 * EPS
            return factorise(K, Clock())

    def tradable(self) -> bool:
        """Whether some feasible direction changes neither w nor the equalities.

        Among thousands of variables, True means only that this could not be ruled out.
        """
        size = len(self.side)
        if not size:
            return False
        width = size if self.kernel else self.points.shape[1]
        if min(size, width) > LARGEST_SVD or not fits_memory(size, width):
            return not self._independent()
        if size > QUICK_SVD and self._independent():
            return False
        rows = self.kernel(self.points, self.points) if self.kernel else dense(self.points)
        A = np.vstack([rows.T * self.live, self.E])
        largest = np.abs(A).max(axis=1)
        A = A[largest > 0] / largest[largest > 0, None]
        _, values, basis = np.linalg.svd(A, full_matrices=False)
        basis = basis[values > 64 * max(A.shape) ** 0.5 * EPS * values.max(initial=0)]
        if len(basis) == size:
            return False
        between = self.side == 0
        if between.any() and np.linalg.matrix_rank(basis[:, between], 1e-9) < between.sum():
            return True
        from scipy.optimize import linprog

        signed = basis * np.where(between, 1, self.side)
        bounds = [(None, None) if inside else (0, 1) for inside in between]
        result = linprog(-np.abs(self.side), A_eq=signed, b_eq=np.zeros(len(basis)), bounds=bounds)
        return bool(result.success and -result.fun > 0.5)
