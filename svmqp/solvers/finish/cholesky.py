"""An upper Cholesky factor that follows a matrix as it gains and loses rows."""

import numpy as np
from scipy.linalg import lapack, solve_triangular

from formulations.contract import Array
from svmqp.runtime.clock import Clock
from svmqp.runtime.compiling import compiled
from svmqp.runtime.threads import map_slices

PANEL = 256


def assemble(K: Array, order: Array, E: Array, diagonal: Array, out: Array) -> None:
    """Write the upper triangle of K[order][:, order] + EᵀE + diag(diagonal) to out's corner."""
    size = len(order)
    if len(E) > 8:  # BLAS is quicker for many rows.
        out[:size, :size] = K[np.ix_(order, order)] + E.T @ E + np.diag(diagonal)
        return
    step = max(200_000 // max(size, 1), 1)
    map_slices(lambda s: _assemble(K, order, E, diagonal, s.start, s.stop, out), size, step)


@compiled
def _assemble(
    K: Array, order: Array, E: Array, diagonal: Array, start: int, stop: int, out: Array
) -> None:
    for i in range(start, stop):
        row, source, later = out[i, i : len(order)], K[order[i]], order[i:]
        for j in range(len(row)):
            row[j] = source[np.uint64(later[j])]
        row[0] += diagonal[i]
        for k in range(len(E)):
            own, others = E[k, i], E[k, i:]
            for j in range(len(row)):
                row[j] += own * others[j]


def factorise(A: Array, clock: Clock) -> bool:
    """Overwrite A's upper triangle with R, where RᵀR = A; False if A is not positive definite.

    Panel by panel, so that threads share the work and Ctrl-C is heard.
    """
    size = len(A)
    width = size if size <= 2 * PANEL else PANEL
    for start in range(0, size, max(width, 1)):
        stop = min(start + width, size)
        corner, failed = lapack.dpotrf(A[start:stop, start:stop].T, lower=True, clean=False)
        if failed:
            return False
        A[start:stop, start:stop] = corner.T
        if stop < size:
            clock.tick()
            strip = solve_triangular(corner, A[start:stop, stop:], lower=True, check_finite=False)
            A[start:stop, stop:] = strip
            _update(A[stop:, stop:], np.ascontiguousarray(strip.T))
    return True


def _update(rest: Array, strip: Array) -> None:
    def subtract(rows: slice) -> None:
        rest[rows, rows.start :] -= strip[rows] @ strip[rows.start :].T

    map_slices(subtract, len(rest), PANEL // 2)


@compiled
def forward(R: Array, B: Array) -> None:
    """Each row b of B becomes R⁻ᵀb, with R cut to b's length."""
    size = B.shape[1]
    for i in range(size):
        tail = R[i, i + 1 : size]
        for b in B:
            b[i] /= R[i, i]
            value, rest = b[i], b[i + 1 :]
            for j in range(len(rest)):
                rest[j] -= value * tail[j]


@compiled
def backward(R: Array, B: Array) -> None:
    """Each row b of B becomes R⁻¹b."""
    size = B.shape[1]
    for i in range(size - 1, -1, -1):
        tail = R[i, i + 1 : size]
        for b in B:
            total, rest = 0.0, b[i + 1 :]
            for j in range(len(rest)):
                total += rest[j] * tail[j]
            b[i] = (b[i] - total) / R[i, i]


@compiled
def detach(R: Array, size: int, k: int) -> None:
    """Make row and column k of RᵀR those of the identity, by Givens rotations."""
    spill = R[k, :size].copy()
    for j in range(size):
        R[k, j] = R[j, k] = 0.0
    R[k, k] = 1.0
    for i in range(k + 1, size):
        if spill[i]:
            length = np.hypot(R[i, i], spill[i])
            cos, sin = R[i, i] / length, spill[i] / length
            row, rest = R[i, i:size], spill[i:]
            for j in range(len(row)):
                row[j], rest[j] = cos * row[j] + sin * rest[j], cos * rest[j] - sin * row[j]
