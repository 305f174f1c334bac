"""Proximal steps on the dual, each solved by semismooth Newton in w.

This is the way out where coordinate steps crawl: with unscaled features, or a large C. From a
centre c, a step maximises  Σ α·loss − ½‖Rᵀα‖² − ‖α − c‖²/2σ  over the simplices. Its solution is

    α(w) = project(c + σ·(loss − Rw))    at the root of    w − Rᵀα(w),

the gradient of a convex piecewise quadratic function. The Hessian is I + σGᵀG, where G holds the
rows with α > 0, each less their mean over its example.
"""

import numpy as np
from scipy import linalg, optimize, sparse

from formulations.contract import Array, Matrix
from svmqp.runtime.clock import Clock
from svmqp.structured.simplices import Rows, project

LARGEST_SYSTEM = 5000
STEPS = 60
"""In one call; after them, inference is the better use of the time."""
USUAL_STEPS = 15
STEPS_PER_CENTRE = 30
WORST_CONDITION = 1e12


def newton_cost(rows: Matrix) -> float:
    """Of one call, in visits to an entry of a sparse row; a dense operation takes about 1/20."""
    order = int(min(rows.shape))
    # Near the optimum G has at most about two rows for each weight.
    step = order**2 * (min(rows.shape[0], 2 * order) + order / 3) / 20 + 10 * rows.nnz
    return float(USUAL_STEPS * step) if order <= LARGEST_SYSTEM else np.inf


class ProximalNewton:
    """Keeps σ from one set of constraints to the next."""

    def __init__(self, clock: Clock) -> None:
        self.clock, self.sigma = clock, 0.0

    def improve(self, rows: Rows, alpha: Array, w: Array, target: float) -> Array:
        """A better α, with a gap of at most `target` if the steps allow."""
        shape = (len(alpha), len(w))
        unscaled = sparse.csr_array((rows.data, rows.columns, rows.starts), shape)
        self.R = sparse.diags_array(rows.scale) @ unscaled
        self.rows, self.owner = (
            rows,
            np.repeat(np.arange(len(rows.blocks) - 1), np.diff(rows.blocks)),
        )
        curvature = float(self.R.power(2).sum(axis=1).max()) or 1.0
        self.sigma = self.sigma or 100 / curvature
        # An error of this size in w adds at most a fifth of the target to the gap.
        self.accuracy = target / (10 * alpha.sum() * np.sqrt(curvature))
        left = STEPS
        while left > 0 and self.clock.seconds_left > 0:
            found, steps = self._proximal_point(alpha, w)
            left -= steps
            if found is None:
                self.sigma /= 8
                continue
            alpha, w = found, found @ self.R
            if alpha @ self._shortfall(w) <= target:
                break
            if steps <= STEPS_PER_CENTRE / 3:
                self.sigma = min(4 * self.sigma, WORST_CONDITION / curvature)
        return alpha

    def _proximal_point(self, centre: Array, w: Array) -> tuple[Array | None, int]:
        """The step's α, or None if σ is too bold; and the number of Newton steps."""
        R, blocks, sigma = self.R, self.rows.blocks, self.sigma
        push = -sigma * self._shortfall(w)
        alpha, last, same_piece = project(centre, push, blocks), np.inf, False
        for steps in range(STEPS_PER_CENTRE):
            gradient = w - alpha @ R
            size = float(np.linalg.norm(gradient))
            # A full step within one quadratic piece is exact; repeats only remove rounding error.
            if steps and (size <= self.accuracy or (same_piece and size > last / 2)):
                return alpha, steps
            try:
                direction = -self._solve_hessian(np.flatnonzero(alpha), gradient)
            except linalg.LinAlgError:
                break
            change = R @ direction
            line = (centre, push, change, float(w @ direction), float(direction @ direction))
            piece = project(centre, push - sigma * change, blocks) > 0
            length, last, same_piece = 1.0, size, np.array_equal(piece, alpha > 0)
            if not same_piece and self._slope(0.0, *line) < 0 < self._slope(1.0, *line):
                length = optimize.brentq(self._slope, 0, 1, line, 1e-300, 1e-3, disp=False)
            w, push = w + length * direction, push - length * sigma * change
            push -= np.maximum.reduceat(push, blocks[:-1])[self.owner]
            alpha = project(centre, push, blocks)
            if self.clock.seconds_left <= 0:
                break
        return None, STEPS_PER_CENTRE

    def _shortfall(self, w: Array) -> Array:
        """How far each row's violation is below its example's largest."""
        slope = self.rows.loss - self.R @ w
        return np.asarray(np.maximum.reduceat(slope, self.rows.blocks[:-1])[self.owner] - slope)

    def _slope(
        self, length: float, centre: Array, push: Array, change: Array, start: float, rate: float
    ) -> float:
        alpha = project(centre, push - length * self.sigma * change, self.rows.blocks)
        return start + length * rate - float(alpha @ change)

    def _solve_hessian(self, used: Array, gradient: Array) -> Array:
        counts = np.bincount(self.owner[used])
        used = used[counts[self.owner[used]] > 1]
        if not len(used):
            return gradient
        owner, rows = self.owner[used], self.R[used]
        members = sparse.csr_array((counts[owner] ** -0.5, (owner, np.arange(len(used)))))
        G = (rows - members.T @ (members @ rows)) * np.sqrt(self.sigma)
        if G.shape[0] >= G.shape[1]:
            return _solve_shifted(G.T, gradient)
        return np.asarray(gradient - _solve_shifted(G, G @ gradient) @ G)


def _solve_shifted(A: Matrix, right: Array) -> Array:
    """Solves (I + AAᵀ)x = right."""
    entries = A.shape[0] * A.shape[1]
    if entries <= LARGEST_SYSTEM**2 and entries <= 50 * A.nnz:
        A = A.toarray()
        square = A @ A.T
    else:
        square = (A @ A.T).toarray()
    square[np.diag_indices_from(square)] += 1
    factor = linalg.cho_factor(square.T, overwrite_a=True, check_finite=False)
    return np.asarray(linalg.cho_solve(factor, right, check_finite=False))
