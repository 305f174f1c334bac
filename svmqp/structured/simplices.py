"""Compiled block-coordinate ascent on  max Σ α·loss − ½‖Σ α·row‖²  over a product of simplices.

Block i is the rows blocks[i]:blocks[i + 1], and keeps the sum of its multipliers.
"""

from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.runtime.compiling import compiled
from svmqp.structured.constraints import Constraints


class Rows(NamedTuple):
    data: Array
    columns: Array
    """Unsigned, which spares every access a test for a negative index."""
    starts: Array
    scale: Array
    loss: Array
    blocks: Array

    @classmethod
    def of(cls, rows: Constraints, scale: Array, n_examples: int) -> "Rows":
        """The constraints must be in the order of their owners."""
        X, blocks = rows.X, np.searchsorted(rows.owner, np.arange(n_examples + 1))
        columns = X.indices.view(f"u{X.indices.itemsize}")
        return cls(X.data, columns, X.indptr.astype(np.uint64), scale, rows.loss, blocks)


@compiled
def _dot(rows: Rows, k: int, w: Array) -> float:
    total = 0.0
    for entry in range(rows.starts[k], rows.starts[k + 1]):
        total += rows.data[entry] * w[rows.columns[entry]]
    return float(rows.scale[k] * total)


@compiled
def _add(rows: Rows, k: int, amount: float, w: Array) -> None:
    amount *= rows.scale[k]
    for entry in range(rows.starts[k], rows.starts[k + 1]):
        w[rows.columns[entry]] += amount * rows.data[entry]


@compiled
def block_grams(rows: Rows, size: int) -> tuple[Array, Array]:
    """Each block's Gram matrix, flattened and end to end, and where each starts."""
    counts = np.diff(rows.blocks)
    places = np.zeros(len(rows.blocks), np.int64)
    places[1:] = np.cumsum(counts * counts)
    grams, scratch = np.empty(places[-1]), np.zeros(size)
    for i in range(len(counts)):
        first, count, place = rows.blocks[i], counts[i], places[i]
        for a in range(count):
            _add(rows, first + a, 1.0, scratch)
            for b in range(a + 1):
                product = _dot(rows, first + b, scratch)
                grams[place + a * count + b] = grams[place + b * count + a] = product
            for entry in range(rows.starts[first + a], rows.starts[first + a + 1]):
                scratch[rows.columns[entry]] = 0.0
    return grams, places


@compiled
def _pairwise_steps(gram: Array, slope: Array, alpha: Array) -> None:
    """Moves weight to the steepest row, from the row where that gains most."""
    count, first_gain = len(alpha), 0.0
    for _ in range(2 * count):
        up = slope.argmax()
        down, gain, amount = -1, 0.0, 0.0
        for k in range(count):
            rise = slope[up] - slope[k]
            if alpha[k] > 0 and rise > 0:
                curvature = gram[up * count + up] + gram[k * count + k] - 2 * gram[up * count + k]
                step = alpha[k] if rise >= curvature * alpha[k] else rise / curvature
                gained = step * (rise - curvature * step / 2)
                if gained > gain:
                    down, gain, amount = k, gained, step
        if down < 0 or gain < 1e-2 * first_gain:
            return
        first_gain = max(first_gain, gain)
        alpha[up] += amount
        alpha[down] -= amount
        for k in range(count):
            slope[k] -= amount * (gram[up * count + k] - gram[down * count + k])


@compiled
def sweep(
    rows: Rows, grams: Array, places: Array, order: Array, alpha: Array, w: Array, gaps: Array
) -> None:
    """Improves the blocks in `order`, and notes in `gaps` the duality gap that each had."""
    widest = np.diff(rows.blocks).max()
    slope, before = np.empty(widest), np.empty(widest)
    for i in order:
        first, count = rows.blocks[i], rows.blocks[i + 1] - rows.blocks[i]
        for k in range(count):
            slope[k] = rows.loss[first + k] - _dot(rows, first + k, w)
            before[k] = alpha[first + k]
        steepest, gap = slope[:count].max(), 0.0
        for k in range(count):
            gap += before[k] * (steepest - slope[k])
        gaps[i] = gap
        if gap > 0:
            _pairwise_steps(grams[places[i] :], slope[:count], alpha[first : first + count])
            for k in range(count):
                if alpha[first + k] != before[k]:
                    _add(rows, first + k, alpha[first + k] - before[k], w)


@compiled
def project(centre: Array, step: Array, blocks: Array) -> Array:
    """The point nearest to centre + step in the simplices that hold `centre`."""
    alpha, inside = np.empty(len(centre)), np.ones(len(centre), np.bool_)
    for i in range(len(blocks) - 1):
        block = range(blocks[i], blocks[i + 1])
        top, settled = step[blocks[i] : blocks[i + 1]].max(), False
        while not settled:
            # Summing changes, not values, keeps small multipliers accurate beside a large C.
            surplus, count = 0.0, 0
            for k in block:
                surplus += step[k] - top if inside[k] else -centre[k]
                count += inside[k]
            settled = True
            for k in block:
                alpha[k] = centre[k] + (step[k] - top - surplus / count) if inside[k] else 0.0
                if alpha[k] < 0:
                    inside[k] = settled = False
    return alpha
