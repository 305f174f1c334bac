"""The evidence that a symmetric matrix is not positive definite."""

import numpy as np
from scipy.linalg import solve_triangular

from formulations.contract import Array
from svmqp.runtime.clock import Clock

LANCZOS_STEPS = 60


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
