"""Rows of K that are held in memory."""

from typing import Any

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import PointGram
from svmqp.runtime.compiling import compiled
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import settings
from svmqp.runtime.threads import map_slices


@compiled
def _gather(table: Array, rows: Array, columns: Array, out: Array) -> None:
    for i in range(len(rows)):
        for j in range(len(columns)):
            out[i, j] = table[np.uint64(rows[i]), np.uint64(columns[j])]


@compiled
def _combine(table: Array, rows: Array, weights: Array, out: Array) -> None:
    for i in range(len(rows)):
        row, weight = table[rows[i]], weights[i]
        for j in range(len(out)):
            out[j] += weight * row[j]


def gather(table: Array, rows: Array, columns: Array, dtype: Any) -> Array:
    """table[rows][:, columns]."""
    out = np.empty((len(rows), len(columns)), dtype)
    rows, columns = np.array(rows, np.int64), np.array(columns, np.int64)
    step = max(200_000 // max(len(columns), 1), 1)
    map_slices(lambda s: _gather(table, rows[s], columns, out[s]), len(rows), step)
    return out


def combine(table: Array, rows: Array, weights: Array) -> Array:
    """weights @ table[rows], without a copy of those rows."""
    rows, weights = np.array(rows, np.int64), np.array(weights, np.float64)

    def piece(s: slice) -> Array:
        out = np.zeros(table.shape[1])
        _combine(table, rows[s], weights[s], out)
        return out

    step = max(500_000 // table.shape[1], 64)
    return sum(map_slices(piece, len(rows), step), np.zeros(table.shape[1]))


class RowCache(PointGram):
    """Keeps the rows that products ask for, within a quarter of the memory limit.

    Once it is full, further rows are computed each time. The checker never reads from it.
    """

    def __init__(self, base: PointGram) -> None:
        super().__init__(base.kernel, base.X, base.diag)
        n, first = len(base.diag), self.everything[:1]
        # A kernel with no float32 form is kept exactly, and then serves exact products too.
        self.kind = base.block(first, first, np.float32).dtype.type
        self.capacity = int(min(settings.memory_limit / 4 / self.kind(0).itemsize / n, n))
        self.base, self.entry_cost = base, 2.0 if 2 * self.capacity >= n else base.entry_cost
        self.slot, self.held = np.full(n, -1), np.empty(0, np.intp)

    @cached_property
    def table(self) -> Array:
        """Pages are committed as they are written, so an unused row costs nothing."""
        return np.empty((self.capacity, len(self.slot)), self.kind)

    def _serves(self, dtype: Any) -> bool:
        return self.capacity > 0 and bool(np.can_cast(dtype, self.kind))

    def _fetch(self, points: Array) -> None:
        missing = np.unique(points[self.slot[points] < 0])[: self.capacity - len(self.held)]
        if len(missing) and 3 * len(self.held) > self.capacity == len(self.slot):
            # Most rows will be wanted, and they are cheaper together than a few at a time.
            missing = np.flatnonzero(self.slot < 0)
        for start in range(0, len(missing), 512):
            new, count = missing[start : start + 512], len(self.held)
            rows, unknown = self.table[count : count + len(new)], np.flatnonzero(self.slot < 0)
            if self.base.entry_cost > 8 and 4 * count > len(unknown):  # K is symmetric.
                rows[:, self.held] = gather(self.table, np.arange(count), new, self.kind).T
                rows[:, unknown] = self.base.block(unknown, new, self.kind).T
            else:
                rows[:] = self.base.block(new, self.everything, self.kind)
            self.slot[new], self.held = count + np.arange(len(new)), np.append(self.held, new)

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        known = self.slot[rows] >= 0
        if 2 * np.count_nonzero(known) < len(rows) or not self._serves(dtype):
            return self.base.block(rows, columns, dtype)
        result = gather(self.table, np.maximum(self.slot[rows], 0), columns, self.kind)
        if not known.all():
            result[~known] = self.base.block(rows[~known], columns, dtype)
        return result

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        if not self._serves(dtype):
            return self.base.exact_product(rows, np.bincount(columns, weights, len(self.slot)))[
                rows
            ]
        self._fetch(columns)
        known = self.slot[columns] >= 0
        result = combine(self.table, self.slot[columns[known]], weights[known])[rows]
        if not known.all():
            result += self.base.product(rows, columns[~known], weights[~known], dtype)
        return np.asarray(result)
