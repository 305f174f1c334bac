"""Work on new rows, in memory that does not grow with their number."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.runtime.settings import settings
from svmqp.runtime.threads import computing, map_slices

CACHED_ENTRIES = 2**16
"""A temporary of this size stays in a core's own cache."""
LARGEST_ENTRIES = 2**21
"""16 MB, which no temporary exceeds unless one row does."""
FEWEST_ROWS = 64, 384
"""To repay reading the support vectors, a batch has a row for each feature, within this range."""
MOST_ROWS = 8192
"""More would keep Ctrl-C waiting."""
UNTHREADED_PRODUCTS = 2**18
"""BLAS starts no threads for fewer multiplications, which take less time than holding it back."""


class Cost(NamedTuple):
    """Of one row."""

    entries: int
    """In the largest temporary that is read again."""
    stored: int
    """In the row itself, which may be copied."""
    features: int
    products: int


def in_batches(work: Callable[[slice], Array], n: int, cost: Cost) -> Array:
    """The results of `work` on consecutive batches of n rows, one below the other."""
    fewest = min(max(cost.features, FEWEST_ROWS[0]), FEWEST_ROWS[1])
    most = int(min(LARGEST_ENTRIES, settings.memory_limit / 8)) // max(cost.entries, cost.stored)
    step = max(min(max(CACHED_ENTRIES // cost.entries, fewest), MOST_ROWS, most), 1)
    if n <= step and n * cost.products <= UNTHREADED_PRODUCTS:
        return work(slice(0, n))
    result: list[Array] = []
    lock = threading.Lock()

    def fill(rows: slice) -> None:
        batch = work(rows)
        with lock:  # Only a batch tells the result's type and width.
            if not result:
                result.append(np.empty((n, *batch.shape[1:]), batch.dtype))
        result[0][rows] = batch

    with computing():
        map_slices(fill, n, step)
    return result[0]
