"""One kernel matrix for many solves."""

import threading
from typing import Any, Self

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import PointGram, first_copies
from svmqp.kernels.rows import combine, gather
from svmqp.problems.inputs import Inputs
from svmqp.problems.validation import checked_matrix
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory

WORTHWHILE = 10
"""From this many solves on, the matrix saves more than it costs."""
STRIP = 192
STREAMED = 0.15
"""The `entry_cost` of reading along a row of the matrix."""
GATHERED = 1.0
"""And of picking entries out of it."""


class _Matrix:
    """On the distinct rows. Every thread that waits for it helps to compute it."""

    def __init__(self, kernel: Any, X: Any) -> None:
        X = checked_matrix(X)
        copies = first_copies(X)
        distinct, self.place = np.unique(
            np.arange(X.shape[0]) if copies is None else copies, return_inverse=True
        )
        self.kernel, self.gram = kernel, kernel.gram(X[distinct])
        n = len(self.gram.diag)
        self.K = np.empty((n, n))
        self.missing = {start: threading.Lock() for start in range(0, n, STRIP)}

    def _fill(self, start: int, wait: bool) -> None:
        if (lock := self.missing.get(start)) and lock.acquire(wait):
            try:
                if start in self.missing:
                    own, rest = slice(start, start + STRIP), self.gram.everything[start:]
                    strip = self.gram.block(rest, rest[:STRIP])
                    self.K[start:, own], self.K[own, start:] = strip, strip.T
                    del self.missing[start]
            finally:
                lock.release()

    def whole(self) -> Array:
        for wait in False, True:
            for start in list(self.missing):
                Clock().tick()
                self._fill(start, wait)
        return self.K


class KernelTable:
    """The float64 kernel matrix of X, computed when it is first read and never written again.

    Each of `users` makes `solves` solves inside a `with` block, and the last to leave frees it.
    """

    def __init__(self, X: Any, solves: int, users: int = 1) -> None:
        self.X, self.solves, self.users = X, solves, users
        self.worthwhile = solves * users >= WORTHWHILE
        self._lock = threading.Lock()
        self._held: _Matrix | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelTable, (self.X, self.solves)  # In another process it has one user.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.users -= 1
            if not self.users:
                self._held = None

    def matrix(self, kernel: Any) -> tuple[Array, Array]:
        """The matrix, and the place in it of each row of X."""
        with self._lock:
            if self._held is None or self._held.kernel != kernel:
                self._held = _Matrix(kernel, self.X)
            held = self._held
        return held.whole(), held.place

    def serving(self, inputs: Inputs, rows: Array) -> Inputs:
        """The inputs, with its kernel read from here if that pays. `rows` places its rows in X."""
        if not (
            self.worthwhile
            and inputs.kernel.positive
            and isinstance(inputs.gram, PointGram)
            and inputs.data.n > 512
        ):
            return inputs
        n = np.shape(self.X)[0]
        if not fits_memory(n, 4 * n):
            return inputs
        return inputs.with_gram(_Tabled(inputs.gram, self, rows[inputs.data.rows], n))


class _Tabled(PointGram):
    """Reads from the table wherever that is cheaper than the kernel function."""

    def __init__(self, base: PointGram, table: KernelTable, place: Array, width: int) -> None:
        super().__init__(base.kernel, base.X, base.diag)
        self.base, self.table, self.place, self.width = base, table, place, width
        self.copies, self.entry_cost = base.copies, min(base.entry_cost, GATHERED)

    def _table(self) -> tuple[Array, Array]:
        K, place = self.table.matrix(self.kernel)
        return K, place[self.place]

    def _base_cost(self, dtype: Any) -> float:
        return float(self.base.entry_cost * np.dtype(dtype).itemsize / 4)

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        if self._base_cost(dtype) < 2 * GATHERED:
            return self.base.block(rows, columns, dtype)
        K, place = self._table()
        return gather(K, place[rows], place[columns], np.float64)

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        if self._base_cost(dtype) * len(rows) < STREAMED * self.width:
            return self.base.product(rows, columns, weights, dtype)
        K, place = self._table()
        return np.asarray(combine(K, place[columns], weights)[place[rows]])

    def magnitude(self, columns: Array, weights: Array) -> Array:
        if self.base.entry_cost < GATHERED:
            return self.base.magnitude(columns, weights)
        return super().magnitude(columns, weights)
