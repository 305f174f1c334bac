"""Rows of K in memory, and the compiled loops that read a table of them."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np

from formulations.contract import Array
from svmqp.kernels import tuning
from svmqp.kernels.stretches import Stretches
from svmqp.runtime.clock import Clock
from svmqp.runtime.compiling import compiled_in_place, subroutine
from svmqp.runtime.settings import settings
from svmqp.runtime.threads import map_slices


def capacity(n: int, dtype: Any) -> int:
    """How many rows of an n × n matrix fit in the cache's share of the memory limit."""
    return int(min(tuning.CACHE_SHARE * settings.memory_limit / np.dtype(dtype).itemsize / n, n))


class BlockSource(Protocol):
    """What the cache needs of a `Gram`."""

    everything: Array
    entry_cost: float

    def block(self, rows: Array, columns: Array, dtype: Any) -> Array: ...


class KernelCache:
    """Keeps the rows that are asked for, until it is full. Once whole, it is only read."""

    def __init__(self, gram: BlockSource, dtype: Any, memory: Array | None = None) -> None:
        """Make an empty cache. It reuses `memory`, that of a discarded cache, if that is enough."""
        self.gram = gram
        n = len(gram.everything)
        # A kernel with no float32 form is kept exactly, and then serves exact products too.
        first = gram.everything[:1]
        self.dtype = gram.block(first, first, dtype).dtype.type
        self._costly = tuning.cost_in(self.dtype, gram.entry_cost) > tuning.MIRRORED

        # Pages are committed as they are written, so an unused row costs nothing.
        rows = capacity(n, self.dtype)
        if memory is None or memory.size < rows * n:
            memory = np.empty(rows * n, self.dtype)
        self.memory = memory
        self.table = memory[: rows * n].reshape(rows, n)
        self.slot = np.full(n, -1)
        """Each point's row in the table, or −1."""
        self.held = np.empty(0, np.intp)
        """The point of each row in use."""

    def fetch(self, points: Array) -> None:
        """Compute and keep the rows of these points, as far as there is room."""
        rows, n = self.table.shape
        missing = np.unique(points[self.slot[points] < 0])[: rows - len(self.held)]
        if len(missing) and rows == n and len(self.held) > tuning.FILL_SHARE * n:
            missing = np.flatnonzero(self.slot < 0)
        for start in range(0, len(missing), tuning.STRIP):
            Clock().tick()  # Hears a cancellation.
            self._append(missing[start : start + tuning.STRIP])

    def _append(self, new: Array) -> None:
        """Compute the rows of K for the `new` points, and store them after those held."""
        count = len(self.held)
        rows = self.table[count : count + len(new)]
        unknown = np.flatnonzero(self.slot < 0)
        if self._costly and count > tuning.MIRRORED_SHARE * len(unknown):
            # By symmetry, the rows that are held already have their entries in the new ones.
            block = np.ascontiguousarray(self.gram.block(unknown, new, self.dtype), self.dtype)
            _write_rows(partial(_mirror, self.table[:count], self.held), new, rows)
            _write_rows(partial(_mirror, block, unknown), np.arange(len(new)), rows)
        else:
            block = self.gram.block(new, self.gram.everything, self.dtype)
            _write_rows(lambda source, out: np.copyto(out, source), block, rows)
        self.slot[new] = count + np.arange(len(new))
        self.held = np.append(self.held, new)


def _write_rows(write: Callable[[Array, Array], None], source: Array, out: Array) -> None:
    """Call `write(source[piece], out[piece])` for each piece of the rows, on several threads.

    The threads thereby share the cost of first touching fresh pages.
    """
    map_slices(lambda piece: write(source[piece], out[piece]), len(out), 2 * tuning.FEWEST_ROWS)


def gather(table: Array, rows: Array, columns: Array) -> Array:
    """Copy table[rows][:, columns] into a new array, on several threads."""
    rows = np.array(rows, np.int64)
    columns = np.array(columns, np.int64)
    out = np.empty((len(rows), len(columns)), table.dtype)

    def copy_piece(piece: slice) -> None:
        copy_blocks(table, tuple(Stretches.one(rows[piece], columns)), out[piece].ravel())

    piece_entries = int(tuning.SHORTEST_PIECE / tuning.GATHERED)
    map_slices(copy_piece, len(rows), max(piece_entries // max(len(columns), 1), 1))
    return out


def combine(table: Array, rows: Array, columns: Array, weights: Array) -> Array:
    """Compute table[rows][:, columns].T @ weights, without a copy of all those rows.

    `weights` is a vector, or has a column for each product.
    """
    rows = np.array(rows, np.int64)
    columns = np.array(columns, np.int64)
    weights = np.array(weights, np.float64)

    def tile_product(piece: slice) -> Array:
        return np.asarray(gather(table, rows, columns[piece]).T @ weights)

    def partial_sum(piece: slice) -> Array:
        return transposed_products(table, Stretches.one(columns, rows[piece]), weights[piece])

    if weights.ndim == 2:
        step = tuning.tile_rows(len(rows))
        return np.concatenate(map_slices(tile_product, max(len(columns), 1), step))
    step = max(tuning.TILE // 2 // table.shape[1], tuning.SUMMED_ROWS)
    return np.asarray(sum(map_slices(partial_sum, len(rows), step), np.zeros(len(columns))))


def transposed_products(table: Array, stretches: Stretches, weights: Array) -> Array:
    """As `Gram.products`, for K = tableᵀ. So only a row of the table for each weight is read."""
    sums = np.zeros(len(stretches.rows))
    _multiply_blocks(table, tuple(stretches), weights, np.empty(table.shape[1]), sums)
    return sums


@compiled_in_place
def copy_blocks(table: Array, stretches: tuple[Array, ...], entries: Array) -> None:
    """Write the table's entries in each of the `Stretches` to `entries`, row after row.

    Unsigned indices skip numba's test of the sign.
    """
    rows, columns, ends = stretches
    filled = 0
    for p in range(len(ends) - 1):
        across = columns[ends[p, 1] : ends[p + 1, 1]]
        for i in range(ends[p, 0], ends[p + 1, 0]):
            source = table[rows[i]]
            target = entries[filled:]
            if i > ends[p, 0] and rows[i] == rows[i - 1]:
                previous = entries[filled - len(across) :]
                for j in range(len(across)):
                    target[j] = previous[j]
            else:
                for j in range(len(across)):
                    target[j] = source[np.uint64(across[j])]
            filled += len(across)


@compiled_in_place
def _multiply_blocks(
    table: Array, stretches: tuple[Array, ...], weights: Array, total: Array, sums: Array
) -> None:
    """The loop of `transposed_products`, which adds to `sums`.

    A few of the table's rows at a time are added up in `total`, which rounds less than one long
    sum. If many of their entries are wanted, the whole rows are, since those are quicker to read.
    """
    rows, columns, ends = stretches
    for p in range(len(ends) - 1):
        wanted = rows[ends[p, 0] : ends[p + 1, 0]]
        out = sums[ends[p, 0] :]
        whole_rows = len(wanted) * tuning.STREAMED_PER_GATHERED > len(total)
        for first in range(ends[p, 1], ends[p + 1, 1], tuning.SUMMED_ROWS):
            sources = columns[first : min(first + tuning.SUMMED_ROWS, ends[p + 1, 1])]
            if whole_rows:
                _add_rows(table, sources, weights[first:], total)
                for i in range(len(wanted)):
                    out[i] += total[np.uint64(wanted[i])]
            else:
                _add_entries(table, sources, wanted, weights[first:], total)
                for i in range(len(wanted)):
                    out[i] += total[i]


@subroutine
def _add_entries(table: Array, rows: Array, columns: Array, weights: Array, total: Array) -> None:
    """Set the head of `total` to weights @ table[rows][:, columns]."""
    for j in range(len(columns)):
        total[j] = 0.0
    for i in range(len(rows)):
        source = table[rows[i]]
        for j in range(len(columns)):
            total[j] += weights[i] * source[np.uint64(columns[j])]


@subroutine
def _add_rows(table: Array, rows: Array, weights: Array, total: Array) -> None:
    """Set total = weights @ table[rows]."""
    for j in range(len(total)):
        total[j] = 0.0
    last = len(rows) - 1
    for i in range(0, len(rows), 4):  # Four rows at a time keep more of the memory's reads going.
        a = table[rows[i]]
        b = table[rows[min(i + 1, last)]]
        c = table[rows[min(i + 2, last)]]
        d = table[rows[min(i + 3, last)]]
        weight_a = weights[i]
        weight_b = weights[i + 1] if i + 1 <= last else 0.0
        weight_c = weights[i + 2] if i + 2 <= last else 0.0
        weight_d = weights[i + 3] if i + 3 <= last else 0.0
        for j in range(len(total)):
            total[j] += weight_a * a[j] + weight_b * b[j] + weight_c * c[j] + weight_d * d[j]


@compiled_in_place
def _mirror(table: Array, places: Array, columns: Array, out: Array) -> None:
    """out[:, places] = table[:, columns].T, for few enough columns to stay in the cache."""
    for j in range(len(places)):
        for i in range(len(columns)):
            out[i, np.uint64(places[j])] = table[j, np.uint64(columns[i])]
