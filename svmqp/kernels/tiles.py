"""Compiled kernel products: inner products in cache-sized tiles, fused with the kernel's profile.

Points come as (data, indices, indptr, norms, raw): CSR arrays in the working precision, each
point's scaled squared norm, and the caller's own float64 values in the same pattern.
"""

from typing import TypeAlias

import numpy as np

from formulations.contract import Array
from svmqp.kernels import lanes
from svmqp.kernels.tuning import (
    BLAS_ROWS,
    EXPONENT_ROUNDINGS,
    GEMM_VECTORS,
    PANEL_BYTES,
    SAFE_NORM,
    SCATTER_VECTORS,
)
from svmqp.runtime.compiling import compiled

Points: TypeAlias = tuple[Array, Array, Array, Array, Array]

# How a tile of inner products is made: by BLAS, by sparse rows against a dense panel of columns,
# or by sparse rows against sparse columns.
GEMM, PANEL, SCATTER = 0, 1, 2
MANHATTAN = -1
"""In the place of a degree: K is 2^(gain·‖a − b‖₁), for full rows against a panel."""


@compiled
def _aligned(size: int, like: Array) -> Array:
    """Zeros that start on a cache line."""
    spare = np.zeros(size + 16, like.dtype)
    start = -np.int64(spare.ctypes.data) % 64 // like.itemsize
    return spare[start : start + size]


@compiled
def _gather(data: Array, chosen: Array, spare: Array) -> Array:
    """These rows of dense data: a view if they are consecutive, or else a copy in `spare`."""
    count, d, consecutive = len(chosen), spare.shape[1], True
    for i in range(count):
        consecutive &= chosen[i] == chosen[0] + i
    if consecutive:
        return data[chosen[0] * d : (chosen[0] + count) * d].reshape(count, d)
    for i in range(count):
        source, target = data[chosen[i] * d :], spare[i]
        for k in range(d):
            target[k] = source[k]
    return spare[:count]


@compiled
def _transpose(points: Points, chosen: Array, d: int) -> tuple[Array, Array, Array]:
    data, indices, indptr, _, _ = points
    starts = np.zeros(d + 2, np.uint32)
    for j in chosen:
        for k in range(indptr[j], indptr[j + 1]):
            starts[indices[k] + 2] += 1
    for k in range(2, d + 2):
        starts[k] += starts[k - 1]
    values, positions = np.empty(starts[-1], data.dtype), np.empty(starts[-1], np.uint32)
    for position, j in enumerate(chosen):
        for k in range(indptr[j], indptr[j + 1]):
            slot = starts[indices[k] + 1]
            values[slot], positions[slot] = data[k], position
            starts[indices[k] + 1] += 1
    return values, positions, starts


@compiled
def _distance2(A: Points, i: int, B: Points, j: int) -> float:
    p, p_end, q, q_end = A[2][i], A[2][i + 1], B[2][j], B[2][j + 1]
    dense = len(A[1]) == 0 and len(B[1]) == 0
    total = 0.0
    while p < p_end or q < q_end:
        take_a = dense or q == q_end or (p < p_end and A[1][p] <= B[1][q])
        take_b = dense or p == p_end or (q < q_end and B[1][q] <= A[1][p])
        difference = (A[4][p] if take_a else 0.0) - (B[4][q] if take_b else 0.0)
        total += difference * difference
        p, q = p + take_a, q + take_b
    return total


@compiled
def _repair(
    A: Points, i: int, B: Points, chosen: Array, gamma: float, matters: float, exponents: Array
) -> None:
    for lane, j in enumerate(chosen):
        if exponents[lane] > matters:
            exponents[lane] = -gamma * _distance2(A, i, B, j)


@compiled
def _write_panel(points: Points, chosen: Array, d: int, present: np.bool_, panel: Array) -> None:
    """Set or clear the points' nonzeros, in groups of one per lane and feature by feature."""
    data, indices, indptr, _, _ = points
    count = lanes.BYTES // data.itemsize
    for position, j in enumerate(chosen):
        start = position // count * count * d + position % count
        for k in range(np.uint64(indptr[j]), np.uint64(indptr[j + 1])):
            panel[np.uint64(start + indices[k] * count)] = data[k] if present else 0


@compiled
def evaluate(
    layout: int,
    d: int,
    profile: tuple[float, float, int],
    A: Points,
    B: Points,
    columns: Array,
    rows: Array,
    weights: Array,
    sums: Array,
    block: Array,
) -> None:
    """Add K[rows, columns] @ weights to `sums` or, with no weights, write K to `block`.

    With profile (gain, offset, degree), K is (gain⟨a, b⟩ + offset)^degree, and for degree 0 it is
    2^(gain⟨a, b⟩ − norm(a) − norm(b)).
    """
    data, indices, indptr, norms, _ = A
    real, eps = data.dtype.type, np.finfo(data.dtype).eps
    gain, offset, degree = real(profile[0]), real(profile[1]), profile[2]
    count = lanes.BYTES // data.itemsize
    groups = (GEMM_VECTORS, PANEL_BYTES // (d * lanes.BYTES), SCATTER_VECTORS)[layout]
    width = count * max(min(groups, -(-len(columns) // count)), 1)
    height = min(BLAS_ROWS, len(rows)) if layout == GEMM else 0
    tile = _aligned(width * (d if layout == PANEL else height + 1), data)
    left, right = np.empty((height, d), data.dtype), np.empty((width * (height > 0), d), data.dtype)
    minus_norms, factors = _aligned(width, data), _aligned(width, data)
    spill, across = _aligned(count, data), right
    values, positions, starts = _transpose(B, columns[:0], 0 * d)
    summed = len(weights) > 0

    for first in range(0, len(columns), width):
        chosen = columns[first : first + width]
        m = len(chosen)
        for j in range(-(-m // count) * count):  # Lanes past the last column count for nothing.
            minus_norms[j] = -B[3][chosen[j]] if j < m else -np.inf
            factors[j] = weights[first + j] if summed and j < m else 0
        if layout == GEMM:
            across = _gather(B[0], chosen, right)
        elif layout == PANEL:
            if first and len(B[0]) < d * len(B[3]):  # Full rows overwrite the last panel anyway.
                _write_panel(B, columns[first - width : first], d, np.bool_(False), tile)
            _write_panel(B, chosen, d, np.bool_(True), tile)
        else:
            values, positions, starts = _transpose(B, chosen, d)

        for r in range(len(rows)):
            i, place = rows[r], 0
            begin, end = np.uint64(indptr[i]), np.uint64(indptr[i + 1])
            if layout == GEMM:
                place = r % height * m
                if not place:
                    down = _gather(data, rows[r : r + height], left)
                    np.dot(down, across.T, tile[: len(down) * m].reshape(len(down), m))
            elif layout == SCATTER:
                for k in range(begin, end):
                    for slot in range(starts[indices[k]], starts[indices[k] + 1]):
                        tile[positions[slot]] += data[k] * values[slot]

            norm, weighted = norms[i], lanes.zeros(data)
            matters = -np.log2(norm) - EXPONENT_ROUNDINGS * eps * norm if norm > SAFE_NORM else 0.0
            for j in range(0, m, count):
                inner = lanes.zeros(data)
                if degree == MANHATTAN:
                    for k in range(d):
                        feature = lanes.load(tile, j * d + k * count)
                        apart = lanes.add(feature, -data[begin + np.uint64(k)])
                        inner = lanes.add(inner, lanes.absolute(apart))
                elif layout == PANEL:
                    # Two sums, because one would wait on the latency of each multiply-add.
                    other, at, one = inner, begin, np.uint64(1)
                    while at + one < end:
                        feature = lanes.load(tile, j * d + indices[at] * count)
                        inner = lanes.multiply_add(feature, data[at], inner)
                        feature = lanes.load(tile, j * d + indices[at + one] * count)
                        other = lanes.multiply_add(feature, data[at + one], other)
                        at += one + one
                    if at < end:
                        feature = lanes.load(tile, j * d + indices[at] * count)
                        inner = lanes.multiply_add(feature, data[at], inner)
                    inner = lanes.add(inner, other)
                else:
                    inner = lanes.load(tile, place + j)
                    if layout == SCATTER:
                        lanes.store(tile, j, lanes.zeros(data))

                if degree == MANHATTAN:
                    entries = lanes.exp2(lanes.multiply_add(inner, gain, -0.0))
                elif degree:
                    entries = base = lanes.multiply_add(inner, gain, offset)
                    for _ in range(degree - 1):
                        entries = lanes.multiply_add(entries, base, -0.0)
                else:
                    both = lanes.add(lanes.load(minus_norms, j), -norm)
                    exponent = lanes.multiply_add(inner, gain, both)
                    if norm > SAFE_NORM and lanes.any_above(exponent, matters):
                        lanes.store(spill, 0, exponent)
                        _repair(A, i, B, chosen[j : j + count], profile[0] / 2, matters, spill)
                        exponent = lanes.load(spill, 0)
                    entries = lanes.exp2(exponent)

                if summed:
                    weighted = lanes.multiply_add(entries, lanes.load(factors, j), weighted)
                elif j + count <= m:
                    lanes.store(block, r * len(columns) + first + j, entries)
                else:
                    lanes.store(spill, 0, entries)
                    for lane in range(m - j):
                        block[r, first + j + lane] = spill[lane]
            if summed:
                sums[r] += lanes.total(weighted)
