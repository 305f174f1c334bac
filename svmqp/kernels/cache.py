"""Rows of K in memory, for one solve or for many that share a kernel."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np

from formulations.contract import Array
from svmqp.kernels import tuning
from svmqp.kernels.functions import as_matrix
from svmqp.kernels.gram import Gram, PointGram, first_copies, sum_by
from svmqp.runtime.clock import Clock
from svmqp.runtime.compiling import compiled_in_place
from svmqp.runtime.settings import settings
from svmqp.runtime.threads import holding, map_slices


@compiled_in_place
def _gather(table: Array, rows: Array, columns: Array, out: Array) -> None:
    for i in range(len(rows)):
        for j in range(len(columns)):
            out[i, j] = table[np.uint64(rows[i]), np.uint64(columns[j])]


@compiled_in_place
def _combine(table: Array, rows: Array, weights: Array, out: Array) -> None:
    last = len(rows) - 1
    for i in range(0, len(rows), 4):  # Four rows at a time keep more of the memory's reads going.
        a, b = table[rows[i]], table[rows[min(i + 1, last)]]
        c, d = table[rows[min(i + 2, last)]], table[rows[min(i + 3, last)]]
        p, q, r, s = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        for j in range(len(out)):
            out[j] += p * a[j] + q * b[j] + r * c[j] + s * d[j]


@compiled_in_place
def _mirror(table: Array, places: Array, columns: Array, out: Array) -> None:
    """out[:, places] = table[:, columns].T, for few enough columns to stay in the cache."""
    for j in range(len(places)):
        for i in range(len(columns)):
            out[i, np.uint64(places[j])] = table[j, np.uint64(columns[i])]


def _by_rows(write: Callable[[Array, Array], None], source: Array, out: Array) -> None:
    """Threads share the writing, and with it the cost of fresh pages."""
    map_slices(lambda s: write(source[s], out[s]), len(out), 2 * tuning.FEWEST_ROWS)


def gather(table: Array, rows: Array, columns: Array) -> Array:
    """table[rows][:, columns]."""
    out = np.empty((len(rows), len(columns)), table.dtype)
    rows, columns = np.array(rows, np.int64), np.array(columns, np.int64)
    step = max(int(tuning.PIECE_COST[0] / tuning.GATHERED) // max(len(columns), 1), 1)
    map_slices(lambda s: _gather(table, rows[s], columns, out[s]), len(rows), step)
    return out


def combine(table: Array, rows: Array, columns: Array, weights: Array) -> Array:
    """table[rows][:, columns].T @ weights, without a copy of those rows."""
    rows, weights, n = np.array(rows, np.int64), np.array(weights, np.float64), table.shape[1]
    if weights.ndim == 2:
        step = max(tuning.TILE // max(len(rows), 1), tuning.FEWEST_ROWS)
        tiles = map_slices(
            lambda s: gather(table, rows, columns[s]).T @ weights, max(len(columns), 1), step
        )
        return np.concatenate(tiles)

    def piece(s: slice) -> Array:
        out = np.zeros(n)
        _combine(table, rows[s], np.append(weights[s], np.zeros(3)), out)
        return out

    step = max(tuning.TILE // 2 // n, tuning.SUMMED_ROWS)
    return np.asarray(sum(map_slices(piece, len(rows), step), np.zeros(n))[columns])


def _capacity(n: int, dtype: Any) -> int:
    return int(min(tuning.CACHE_SHARE * settings.memory_limit / np.dtype(dtype).itemsize / n, n))


def _cost(gram: Gram, dtype: Any) -> float:
    return float(gram.entry_cost * np.dtype(dtype).itemsize / np.dtype(np.float32).itemsize)


class KernelCache:
    """Keeps the rows that are asked for, until it is full. Once whole, it is only read."""

    def __init__(self, gram: Gram, dtype: Any, memory: Array | None = None) -> None:
        """`memory` is the table of a cache that is no longer in use."""
        n, first = len(gram.diag), gram.everything[:1]
        # A kernel with no float32 form is kept exactly, and then serves exact products too.
        self.gram, self.dtype = gram, gram.block(first, first, dtype).dtype.type
        # Pages are committed as they are written, so an unused row costs nothing.
        shape = _capacity(n, self.dtype), n
        if memory is None or memory.size < shape[0] * n:
            memory = np.empty(shape[0] * n, self.dtype)
        self.memory, self.table = memory, memory[: shape[0] * n].reshape(shape)
        self.slot, self.held = np.full(n, -1), np.empty(0, np.intp)

    def fetch(self, points: Array) -> None:
        table, gram = self.table, self.gram
        capacity, n = table.shape
        missing = np.unique(points[self.slot[points] < 0])[: capacity - len(self.held)]
        if len(missing) and capacity == n and len(self.held) > tuning.FILL_SHARE * n:
            missing = np.flatnonzero(self.slot < 0)
        for start in range(0, len(missing), tuning.STRIP):
            Clock().tick()
            new, count = missing[start : start + tuning.STRIP], len(self.held)
            rows, unknown = table[count : count + len(new)], np.flatnonzero(self.slot < 0)
            mirrored = count > tuning.MIRRORED_SHARE * len(unknown)
            if mirrored and _cost(gram, self.dtype) > tuning.MIRRORED:
                block = np.ascontiguousarray(gram.block(unknown, new, self.dtype), self.dtype)
                _by_rows(partial(_mirror, table[:count], self.held), new, rows)
                _by_rows(partial(_mirror, block, unknown), np.arange(len(new)), rows)
            else:
                block = gram.block(new, gram.everything, self.dtype)
                _by_rows(lambda some, out: np.copyto(out, some), block, rows)
            self.slot[new], self.held = count + np.arange(len(new)), np.append(self.held, new)


class CachedGram(PointGram):
    """Reads `base` from a cache wherever that is cheaper. `place` finds its points there."""

    def __init__(self, base: PointGram, cache: KernelCache, place: Array) -> None:
        super().__init__(base.kernel, base.X, base.diag)
        self.base, self.cache, self.place, self.copies = base, cache, place, base.copies
        capacity, n = cache.table.shape
        cost = tuning.GATHERED if len(cache.held) == n else tuning.CACHED
        self.entry_cost = min(cost, base.entry_cost) if 2 * capacity >= n else base.entry_cost

    def _worth_gathering(self, dtype: Any) -> bool:
        return np.can_cast(dtype, self.cache.dtype) and _cost(self.base, dtype) >= tuning.CACHED

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        slots = self.cache.slot[self.place[rows]]
        absent = slots < 0
        if not self._worth_gathering(dtype) or 2 * np.count_nonzero(absent) > len(rows):
            return self.base.block(rows, columns, dtype)
        result = gather(self.cache.table, np.maximum(slots, 0), self.place[columns])
        if absent.any():
            result[absent] = self.base.block(rows[absent], columns, dtype)
        return result

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        cache, base = self.cache, self.base
        if _cost(base, dtype) * len(rows) < tuning.STREAMED * len(cache.slot):
            return base.product(rows, columns, weights, dtype)
        if not np.can_cast(dtype, cache.dtype):
            return base.exact_product(rows, sum_by(columns, weights, len(self.diag)))[rows]
        cache.fetch(self.place[columns])
        slots = cache.slot[self.place[columns]]
        absent = slots < 0
        result = combine(cache.table, slots[~absent], self.place[rows], weights[~absent])
        if absent.any():
            result += base.product(rows, columns[absent], weights[absent], dtype)
        return result

    def magnitude(self, columns: Array, weights: Array) -> Array:
        if self._worth_gathering(np.float64):
            return super().magnitude(columns, weights)
        return self.base.magnitude(columns, weights)


class SharedKernel:
    """One whole float64 cache on the distinct rows of X, for solves on any of its rows.

    Each of `users` makes `solves` solves inside a `with` block, and the last to leave frees it.
    It is filled in one go, so that no result depends on which thread asked first. Its memory
    comes from `spare` and goes back there, since fresh pages can cost more than their entries.
    """

    def __init__(
        self, X: Any, solves: int, users: int = 1, spare: list[Array] | None = None
    ) -> None:
        self.X, self.solves, self.users = X, solves, users
        self.spare = [] if spare is None else spare
        self._worthwhile = solves * users >= tuning.SHARED_SOLVES
        self._lock = threading.Lock()
        self._held: tuple[Any, KernelCache, Array] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedKernel, (self.X, self.solves)  # In another process it has one user.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.users -= 1
            if not self.users and self._held:
                self.spare.append(self._held[1].memory)
                self._held = None

    def serving(self, gram: Gram, rows: Array) -> Gram:
        """`gram`, whose points are these rows of X, read from the cache if that pays."""
        if not (self._worthwhile and isinstance(gram, PointGram) and len(rows) > tuning.STRIP):
            return gram
        if gram.entry_cost < tuning.GATHERED:  # It is computed as soon as it is read from memory.
            return gram
        n, kernel = np.shape(self.X)[0], gram.kernel
        if not getattr(kernel, "positive", False) or _capacity(n, np.float64) < n:
            return gram
        with holding(self._lock):
            if self._held is None or self._held[0] != kernel:
                self._held = kernel, *self._whole(kernel)
            _, cache, place = self._held
        return CachedGram(gram, cache, place[rows])

    def _whole(self, kernel: Any) -> tuple[KernelCache, Array]:
        X = as_matrix(self.X, kernel)
        copies = first_copies(X)
        first = np.arange(X.shape[0]) if copies is None else copies
        distinct, place = np.unique(first, return_inverse=True)
        memory = None
        with suppress(IndexError):
            memory = self.spare.pop()
        cache = KernelCache(kernel.gram(X[distinct]), np.float64, memory)
        cache.fetch(place)
        return cache, place
