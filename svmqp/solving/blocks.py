"""Work on new rows, in memory that does not grow with their number."""

from collections.abc import Callable

import numpy as np

from formulations.contract import Array
from svmqp.runtime.settings import settings
from svmqp.runtime.threads import computing, map_slices

CACHED_ENTRIES = 2**16
"""A temporary of this size stays in a core's own cache."""
LARGEST_ENTRIES = 2**21
"""16 MB, which no temporary exceeds unless one row does."""
FEWEST_ROWS, MOST_ROWS = 192, 8192
"""Fewer do not repay reading the support vectors, and more would keep Ctrl-C waiting."""


def in_blocks(work: Callable[[slice], Array], n: int, entries_per_row: int) -> Array:
    """The results of `work` on consecutive blocks of n rows, one below the other."""
    entries = max(entries_per_row, 1)
    if n * entries <= FEWEST_ROWS:  # No BLAS would start threads, and holding it takes longer.
        return work(slice(None))
    largest = int(min(LARGEST_ENTRIES, settings.memory_limit / 8)) // entries
    step = max(min(max(CACHED_ENTRIES // entries, FEWEST_ROWS), MOST_ROWS, largest), 1)
    with computing():
        first = work(slice(step))
        if n <= step:
            return first
        result = np.empty((n, *first.shape[1:]), first.dtype)
        result[:step] = first

        def fill(rest: slice) -> None:
            rows = slice(rest.start + step, rest.stop + step)
            result[rows] = work(rows)

        map_slices(fill, n - step, step)
    return result
