"""Whether a symmetric matrix is positive definite, and the evidence if it is not."""

from functools import partial

import numpy as np
from scipy.linalg import lapack, solve_triangular

from formulations.contract import Array
from svmqp.runtime.clock import Clock
from svmqp.runtime.threads import map_slices

PANEL = 256
"""Rows that are factorised at a time. Threads share the rest, and the clock is read in between."""
LANCZOS_STEPS = 60


def factorise(A: Array, clock: Clock) -> int:
    """Overwrite the upper triangle of A with its Cholesky factor R, as far as there is one.

    Returns the order of the largest leading block that is positive definite.
    """
    n = len(A)
    for start in range(0, n, PANEL):
        clock.tick()
        stop = min(start + PANEL, n)
        corner, failed_at = lapack.dpotrf(A[start:stop, start:stop].T, lower=True)
        A[start:stop, start:stop] = corner.T
        if failed_at:
            return start + int(failed_at) - 1
        if stop < n:
            strip = solve_triangular(corner, A[start:stop, stop:], lower=True, check_finite=False)
            A[start:stop, stop:] = strip
            update = partial(_subtract_products, A[stop:, stop:], np.ascontiguousarray(strip.T))
            map_slices(update, n - stop, PANEL)
    return n


def _subtract_products(rest: Array, strip: Array, rows: slice) -> None:
    rest[rows, rows.start :] -= strip[rows] @ strip[rows.start :].T


def breakdown_direction(R: Array, column: Array) -> Array:
    """A vector v with vᵀAv ≤ 0, where A = [[RᵀR, a], [aᵀ, α]] is not positive definite.

    `column` is a, and v = (−(RᵀR)⁻¹a, 1).
    """
    inner = solve_triangular(R, column, trans="T", check_finite=False)
    return np.append(-solve_triangular(R, inner, check_finite=False), 1.0)


def least_ritz_pair(A: Array, start: Array, clock: Clock) -> tuple[float, Array]:
    """The least vᵀAv over the unit vectors of a Krylov space, and that v, by Lanczos's method.

    A has an eigenvalue that is at most this, and it is at most the value at `start`.
    """
    basis = [start / np.linalg.norm(start)]
    images = [A @ basis[0]]
    for _ in range(LANCZOS_STEPS):
        clock.tick()
        # Householder's QR stays orthogonal even when the space has stopped growing.
        orthonormal = np.linalg.qr(np.column_stack([*basis, images[-1]]))[0]
        if orthonormal.shape[1] == len(basis):
            break
        basis.append(orthonormal[:, -1].copy())
        images.append(A @ basis[-1])
    values, vectors = np.linalg.eigh(np.array(basis) @ np.transpose(images))
    return float(values[0]), vectors[:, 0] @ np.array(basis)
