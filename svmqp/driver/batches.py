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
FEWEST_ROWS, ENOUGH_ROWS = 64, 384
"""To repay reading the support vectors, a batch has a row for each feature, within this range."""
MOST_ROWS = 8192
"""More would keep Ctrl-C waiting."""
UNTHREADED_PRODUCTS = 2**18
"""BLAS starts no threads for fewer multiplications, which take less time than holding it back."""


class Cost(NamedTuple):
    """What the work on one row takes."""

    entries: int
    """In the largest temporary that is read again."""
    stored: int
    """In the row itself, which may be copied."""
    features: int
    products: int
    """The multiplications."""


def _batch_size(cost: Cost) -> int:
    """As many rows as stay in the cache, or as repay the work; and no more than fit in memory."""
    cached = CACHED_ENTRIES // cost.entries
    repaying = min(max(cost.features, FEWEST_ROWS), ENOUGH_ROWS)
    most_entries = int(min(LARGEST_ENTRIES, settings.memory_limit / 8))
    fitting = most_entries // max(cost.entries, cost.stored)
    rows = min(max(cached, repaying), MOST_ROWS, fitting)
    return max(rows, 1)


def in_batches(work: Callable[[slice], Array], n: int, cost: Cost) -> Array:
    """The results of `work` on consecutive batches of n rows, one below the other."""
    step = _batch_size(cost)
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
