"""Work on new rows, in memory that does not grow with their number."""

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
FEWEST_ROWS = 64, 256
"""To repay reading the support vectors, a block has a row for each feature, within this range."""
MOST_ROWS = 8192
"""More would keep Ctrl-C waiting."""
UNTHREADED_PRODUCTS = 2**18
"""BLAS starts no threads for fewer multiplications, which take less time than holding it back."""


class Cost(NamedTuple):
    """Of one row."""

    entries: int
    """In the largest temporary."""
    products: int


def in_blocks(work: Callable[[slice], Array], n: int, cost: Cost) -> Array:
    """The results of `work` on consecutive blocks of n rows, one below the other."""
    entries = max(cost.entries, 1)
    largest = int(min(LARGEST_ENTRIES, settings.memory_limit / 8)) // entries
    fewest = min(max(cost.products // entries, FEWEST_ROWS[0]), FEWEST_ROWS[1])
    step = max(min(max(CACHED_ENTRIES // entries, fewest), MOST_ROWS, largest), 1)
    if n <= step and n * cost.products <= UNTHREADED_PRODUCTS:
        return work(slice(step))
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
