"""Compiled kernel products: inner products in cache-sized tiles, fused with the kernel's profile.

Points come as (data, indices, indptr, norms, raw): CSR arrays in the working precision, each
point's scaled squared norm, and the caller's own float64 values in the same pattern.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from formulations.contract import Array
from svmqp.runtime.compiling import FAST_MATH, compiled

Points: TypeAlias = tuple[Array, Array, Array, Array, Array]

# How a tile of inner products is made: by BLAS, by sparse rows against a dense panel of columns,
# or by sparse rows against sparse columns.
GEMM, PANEL, SCATTER = 0, 1, 2

# |a|² + |b|² − 2⟨a, b⟩ loses about log₂ of the norms in bits. Beyond this norm, the entries that
# are large enough to matter are computed again from differences.
SAFE_NORM = 32.0


@intrinsic  # type: ignore[untyped-decorator]
def _as_float(context: Any, bits: Any) -> Any:
    target = types.float32 if bits.bitwidth == 32 else types.float64

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return target(bits), build


def _exp2(t: Any) -> Any:
    """2ᵗ for t ≤ 0. Compiled as a polynomial, which LLVM vectorises where a libm call is not."""
    return 2.0**t


@overload(_exp2, jit_options={"fastmath": FAST_MATH - {"reassoc"}})  # type: ignore[untyped-decorator]
def _exp2_polynomial(t: Any) -> Any:
    # The cut-off keeps products of entries clear of denormal numbers, which are slow.
    real, integer, degree, bias, mantissa, cut_off = (
        (np.float32, np.int32, 6, 127, 23, -50)
        if t.bitwidth == 32
        else (np.float64, np.int64, 12, 1023, 52, -500)
    )
    taylor = tuple(real(math.log(2) ** k / math.factorial(k)) for k in range(degree, -1, -1))

    def exp2(t: Any) -> Any:
        whole = np.rint(t)
        fraction = t - whole
        value = taylor[0]
        for k in range(1, degree + 1):
            value = value * fraction + taylor[k]
        value *= _as_float(integer((integer(np.int32(whole)) + bias) << mantissa))
        return value if t > real(cut_off) else real(0)

    return exp2


@compiled
def _gather(data: Array, chosen: Array, out: Array) -> None:
    d = out.shape[1]
    for i in range(len(chosen)):
        source, target = data[chosen[i] * d :], out[i]
        for k in range(d):
            target[k] = source[k]


@compiled
def _against_panel(points: Points, i: int, panel: Array, out: Array) -> None:
    data, indices, indptr, _, _ = points
    for j in range(len(out)):
        out[j] = 0
    last = indptr[i + 1] - 1
    zero = data.dtype.type(0)
    for k in range(indptr[i], last + 1, 4):  # Four features a pass spare loads and stores of `out`.
        a, b = data[k], data[k + 1] if k + 1 <= last else zero
        c, d = data[k + 2] if k + 2 <= last else zero, data[k + 3] if k + 3 <= last else zero
        pa, pb = panel[indices[k]], panel[indices[min(k + 1, last)]]
        pc, pd = panel[indices[min(k + 2, last)]], panel[indices[min(k + 3, last)]]
        for j in range(len(out)):
            out[j] += a * pa[j] + b * pb[j] + c * pc[j] + d * pd[j]


@compiled
def _transpose(points: Points, chosen: Array, d: int) -> tuple[Array, Array, Array]:
    data, indices, indptr, _, _ = points
    starts = np.zeros(d + 2, np.int64)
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
def evaluate(
    layout: int,
    d: int,
    profile: tuple[float, float, int],
    A: Points,
    rows: Array,
    B: Points,
    columns: Array,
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
    width = 4096 if layout == SCATTER else 2048 // data.itemsize
    width = max(min(width, len(columns)), 1)
    height = min(192, len(rows)) if layout == GEMM else 1
    # Rows of a panel start on cache lines, and their stride avoids a power of two.
    stride = (width + 15) // 16 * 16 + 16
    store = np.empty(64 + stride * (d * (layout == PANEL) + 1), data.dtype)
    store = store[-store.ctypes.data % 64 // data.itemsize :]
    panel = store[stride : stride * (d * (layout == PANEL) + 1)].reshape(-1, stride)
    tile = np.empty(height * width * (layout == GEMM), data.dtype)
    left = np.empty((height * (layout == GEMM), d), data.dtype)
    right = np.empty((width * (layout == GEMM), d), data.dtype)
    column_norms, column_weights = np.empty(width, data.dtype), np.zeros(width, data.dtype)
    base = np.empty(width, data.dtype)
    values, positions, starts = _transpose(B, columns[:0], d * 0)

    for first in range(0, len(columns), width):
        chosen = columns[first : first + width]
        m = len(chosen)
        for j in range(m):
            column_norms[j] = B[3][chosen[j]]
            if len(weights):
                column_weights[j] = weights[first + j]
        if layout == GEMM:
            _gather(B[0], chosen, right)
        elif layout == PANEL:
            panel.fill(0)
            for j in range(m):
                for k in range(B[2][chosen[j]], B[2][chosen[j] + 1]):
                    panel[B[1][k], j] = B[0][k]
        else:
            values, positions, starts = _transpose(B, chosen, d)

        for r, i in enumerate(rows):
            row = store[:m]
            if layout == GEMM:
                if r % height == 0:
                    h = min(height, len(rows) - r)
                    _gather(data, rows[r : r + h], left)
                    np.dot(left[:h], right[:m].T, tile[: h * m].reshape(h, m))
                row = tile[r % height * m : (r % height + 1) * m]
            elif layout == PANEL:
                _against_panel(A, i, panel, row)
            else:
                row.fill(0)
                for k in range(indptr[i], indptr[i + 1]):
                    for slot in range(starts[indices[k]], starts[indices[k] + 1]):
                        row[positions[slot]] += data[k] * values[slot]

            norm, total = norms[i], real(0)
            if degree:
                for j in range(m):
                    base[j] = row[j] = gain * row[j] + offset
                for _ in range(degree - 1):
                    for j in range(m):
                        row[j] *= base[j]
            elif norm > SAFE_NORM:
                matters = real(-np.log2(norm) - 32 * eps * norm)
                for j in range(m):
                    row[j] = gain * row[j] - norm - column_norms[j]
                for j in range(m):
                    if row[j] > matters:
                        row[j] = -profile[0] / 2 * _distance2(A, i, B, chosen[j])
                for j in range(m):
                    row[j] = _exp2(row[j])
            else:
                for j in range(m):
                    row[j] = _exp2(gain * row[j] - norm - column_norms[j])
            if len(weights):
                for j in range(m):
                    total += row[j] * column_weights[j]
                sums[r] += total
            else:
                target = block[r, first : first + m]
                for j in range(m):
                    target[j] = row[j]
