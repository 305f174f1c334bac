"""One kernel matrix in memory, for the many solves of a search or a path."""

import threading
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np

from formulations.contract import Array
from svmqp.kernels import tuning
from svmqp.kernels.cache import KernelCache, capacity
from svmqp.kernels.functions import as_matrix
from svmqp.kernels.gram import CachedGram, Gram, PointGram, first_copies
from svmqp.runtime.threads import holding


class _HeldMatrix(NamedTuple):
    kernel: Any
    cache: KernelCache
    place: Array
    """For each row of X, its point in the cache."""


class SharedKernel:
    """One whole float64 cache on the distinct rows of X, for solves on any of its rows.

    Each of `users` makes `solves` solves inside a `with` block, and the last to leave frees it.
    It is filled in one go, so that no result depends on which thread asked first. Its memory
    comes from `spare` and goes back there, since fresh pages can cost more than their entries.

    It serves `SHARED_SOLVES` or more solves, if the kernel is positive by construction, the matrix
    fits in the cache's share of the memory limit, and its entries cost more than reading them, as
    from about 10 dense features on. Folds share it unless the points or the kernel depend on the
    fold.
    """

    def __init__(
        self, X: Any, solves: int, users: int = 1, spare: list[Array] | None = None
    ) -> None:
        self.X = X
        self.solves = solves
        self.users = users
        self.spare = [] if spare is None else spare
        self._worthwhile = solves * users >= tuning.SHARED_SOLVES
        self._lock = threading.Lock()
        self._held: _HeldMatrix | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedKernel, (self.X, self.solves)  # In another process it has one user.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.users -= 1
            if not self.users and self._held:
                self.spare.append(self._held.cache.memory)
                self._held = None

    def serving(self, gram: Gram, rows: Array) -> Gram:
        """Return `gram` backed by the shared cache or, where that would not pay, unchanged.

        The points of `gram` must be X[rows].
        """
        if not (self._worthwhile and isinstance(gram, PointGram) and len(rows) > tuning.STRIP):
            return gram
        if gram.entry_cost < tuning.WORTH_SHARING:
            return gram
        n = np.shape(self.X)[0]
        kernel = gram.kernel
        if not getattr(kernel, "positive", False) or capacity(n, np.float64) < n:
            return gram
        with holding(self._lock):
            if self._held is None or self._held.kernel != kernel:
                self._held = _HeldMatrix(kernel, *self._fill_cache(kernel))
            held = self._held
        return CachedGram(gram, held.cache, held.place[rows])

    def _fill_cache(self, kernel: Any) -> tuple[KernelCache, Array]:
        """Compute the whole kernel matrix of X's distinct rows; return it, and each row's index."""
        X = as_matrix(self.X, kernel)
        copies = first_copies(X)
        first = np.arange(X.shape[0]) if copies is None else copies
        distinct, place = np.unique(first, return_inverse=True)
        memory = None
        with suppress(IndexError):  # Another thread may take the last, so there is no test first.
            memory = self.spare.pop()
        cache = KernelCache(kernel.gram(X[distinct]), np.float64, memory)
        cache.fetch(place)
        return cache, place
