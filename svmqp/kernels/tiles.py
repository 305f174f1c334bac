"""Compiled kernel products: inner products in cache-sized tiles, fused with the kernel's profile.

Points come as (data, indices, indptr, norms, raw): CSR arrays in the working precision, each
point's scaled squared norm, and the caller's own float64 values in the same pattern. Dense rows
have no indices.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from formulations.contract import Array
from svmqp.kernels import lanes
from svmqp.kernels.tuning import EXPONENT_ROUNDINGS, SAFE_NORM, SCATTER_VECTORS, STRIP_BYTES
from svmqp.runtime.compiling import compiled, subroutine

Points: TypeAlias = tuple[Array, Array, Array, Array, Array]

DENSE, PANEL, SCATTER, MANHATTAN = range(4)
"""How a tile is made: of dense rows against a dense panel of columns; of sparse rows against such a
panel; of sparse rows against sparse columns; or as the first, but of 1-norm distances."""
CACHE_LINE = 64
PACKED_FEATURES = 32
"""A panel is written so many features at a time, whose lines then stay in the first-level cache."""


def workspace(layout: int, d: int, columns: int, real: np.dtype) -> tuple[Array, Array, int]:
    """Room for a tile's rows; memory that starts on a cache line; and the columns it holds."""
    count = lanes.BYTES // real.itemsize
    most = (
        SCATTER_VECTORS if layout == SCATTER else STRIP_BYTES[layout == PANEL] // lanes.BYTES // d
    )
    width = count * max(min(most, -(-columns // count)), 1)
    size = 2 * lanes.ROWS * count + width * (3 if layout == SCATTER else 2 + d) + CACHE_LINE
    spare = np.zeros(size, real) if layout in (PANEL, SCATTER) else np.empty(size, real)
    start = -spare.__array_interface__["data"][0] % CACHE_LINE // real.itemsize
    return np.empty(lanes.ROWS, np.int64), spare[start:], width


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


@subroutine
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


@subroutine
def _repaired(
    exponents: Array, A: Points, i: int, B: Points, columns: Array, gain: float, spill: Array
) -> Any:
    """Those that are large enough to matter are computed again, from differences."""
    norm = A[3][i]
    matters = -np.log2(norm) - EXPONENT_ROUNDINGS * np.finfo(spill.dtype).eps * norm
    if not lanes.any_above(exponents, matters):
        return exponents
    lanes.store(spill, 0, exponents)
    for lane in range(len(columns)):
        if spill[lane] > matters:
            spill[lane] = -gain / 2 * _distance2(A, i, B, columns[lane])
    return lanes.load(spill, 0)


@cache
def evaluator(layout: int, far: bool) -> Callable[..., None]:
    """The loop for one layout, so that a first fit compiles no more than it runs. `far` says that
    some points are so far from the origin that their distances may need repair."""
    # The cache is keyed on what the loop closes over, so that must be plain values.
    dense, manhattan = layout in (DENSE, MANHATTAN), layout == MANHATTAN
    panel, scatter = layout == PANEL, layout == SCATTER

    def evaluate(
        d: int,
        profile: tuple[float, float, int],
        A: Points,
        B: Points,
        rows: Array,
        columns: Array,
        ends: Array,
        weights: Array,
        sums: Array,
        block: Array,
        starts: Array,
        work: Array,
        width: int,
    ) -> None:
        """Add K[rows, columns] @ weights to `sums` or, with no weights, write K to `block`.

        Each row of `ends` has the first row, column and entry of a stretch, which the next ends.
        With profile (gain, offset, degree), K is (gain⟨a, b⟩ + offset)^degree, and for degree 0 it
        is 2^(gain⟨a, b⟩ − norm(a) − norm(b)).
        """
        data, indices, indptr, norms, _ = A
        gain, offset, degree = profile
        count = lanes.BYTES // data.itemsize
        totals = lanes.ROWS * count  # Places in `work`, which starts with a tile.
        minus_norms = 2 * totals
        factors, strip = minus_norms + width, minus_norms + 2 * width
        summed = len(weights) > 0

        for part in range(len(ends) - 1):
            top, left, corner = ends[part, 0], ends[part, 1], ends[part, 2]
            bottom, right = ends[part + 1, 0], ends[part + 1, 1]
            for first in range(left, right, width):
                m = width if first + width < right else right - first
                for j in range((m + count - 1) // count * count):
                    # Lanes past the last column repeat it, and count for nothing. No repair reaches
                    # them, so they are infinitely far: rounding could make 0 · ∞ of them.
                    column = columns[first + j if j < m else right - 1]
                    work[minus_norms + j] = -B[3][column] if j < m else -np.inf
                    work[factors + j] = weights[first + j] if summed and j < m else 0
                    if panel:
                        at = strip + j // count * count * d + j % count
                        for k in range(B[2][column], B[2][column + (j < m)]):
                            work[np.uint64(at + B[1][k] * count)] = B[0][k]
                if dense:
                    for k0 in range(0, d, PACKED_FEATURES):
                        for j in range((m + count - 1) // count * count):
                            at = strip + j // count * count * d + j % count + k0 * count
                            begin = B[2][columns[first + j if j < m else right - 1]] + k0
                            for k in range(min(PACKED_FEATURES, d - k0)):
                                work[np.uint64(at + k * count)] = B[0][np.uint64(begin + k)]
                if scatter:
                    values, positions, heads = _transpose(B, columns[first : first + m], d)

                for r in range(top, bottom, lanes.ROWS if dense else 1):
                    if dense:
                        for k in range(lanes.ROWS):
                            starts[k] = indptr[rows[r + k if r + k < bottom else r]]
                    height = (lanes.ROWS if r + lanes.ROWS < bottom else bottom - r) if dense else 1
                    start, end = np.uint64(indptr[rows[r]]), np.uint64(indptr[rows[r] + 1])
                    if scatter:
                        for e in range(start, end):
                            for slot in range(heads[indices[e]], heads[indices[e] + 1]):
                                work[strip + positions[slot]] += data[e] * values[slot]

                    for j in range(0, m, count):
                        if manhattan:
                            lanes.manhattan_distances(data, starts, d, work, strip + j * d)
                        elif dense:
                            lanes.inner_products(data, starts, d, work, strip + j * d)
                        for down in range(height):
                            i = rows[r + down]
                            if dense:
                                inner = lanes.load(work, down * count)
                            if panel:
                                # Two sums, because one would wait on each multiply-add.
                                inner = other = lanes.zeros(data)
                                entry, one, own = start, np.uint64(1), strip + j * d
                                while entry + one < end:
                                    feature = lanes.load(work, own + indices[entry] * count)
                                    inner = lanes.multiply_add(feature, data[entry], inner)
                                    feature = lanes.load(work, own + indices[entry + one] * count)
                                    other = lanes.multiply_add(feature, data[entry + one], other)
                                    entry += one + one
                                if entry < end:
                                    feature = lanes.load(work, own + indices[entry] * count)
                                    inner = lanes.multiply_add(feature, data[entry], inner)
                                inner = lanes.add(inner, other)
                            if scatter:
                                inner = lanes.load(work, strip + j)
                                lanes.store(work, strip + j, lanes.zeros(data))

                            if degree:
                                entries = base = lanes.multiply_add(inner, gain, offset)
                                for _ in range(degree - 1):
                                    entries = lanes.multiply_add(entries, base, -0.0)
                            else:
                                norm = norms[i]
                                both = lanes.add(lanes.load(work, minus_norms + j), -norm)
                                exponent = lanes.multiply_add(inner, gain, both)
                                if far:  # noqa: SIM102  (numba drops a branch on a constant)
                                    if norm > SAFE_NORM:
                                        some = columns[first + j : first + m][:count]
                                        exponent = _repaired(exponent, A, i, B, some, gain, work)
                                entries = lanes.exp2(exponent)

                            place = corner + (r + down - top) * (right - left) + first - left + j
                            if summed:
                                own = totals + down * count
                                total = lanes.load(work, own) if j else lanes.zeros(data)
                                weight = lanes.load(work, factors + j)
                                total = lanes.multiply_add(entries, weight, total)
                                if j + count < m:
                                    lanes.store(work, own, total)
                                else:
                                    sums[r + down] += lanes.total(total)
                            else:
                                lanes.store_first(block, place, entries, m - j)

                if panel:
                    for j in range(m):
                        at, column = strip + j // count * count * d + j % count, columns[first + j]
                        for k in range(B[2][column], B[2][column + 1]):
                            work[np.uint64(at + B[1][k] * count)] = 0

    evaluate.__qualname__ += f"_{layout}_{far:d}"
    return compiled(evaluate, _nrt=scatter)
