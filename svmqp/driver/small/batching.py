"""Cuts a family's problems into batches, by a model of their cost in nanoseconds and in bytes."""

import numpy as np

from formulations.contract import Array
from svmqp.driver.small.duals import FamilyDuals
from svmqp.kernels.tuning import GATHERED, ROW_COST
from svmqp.runtime.parallel import chosen_backend
from svmqp.runtime.settings import settings
from svmqp.solvers.batch.reviewing import FIRST_VARIABLES
from svmqp.solvers.batch.rounds import LARGEST_START

BATCH_COST = 2e6
"""Rough nanoseconds of one pass over a batch, which then repays its Python and fits the cache."""
THREADED_COST = 1.5e6
"""Members are worth threads if one pass over all of them costs this much."""
MEMBER_COST = 1000
"""What a member adds to a pass, however small it is."""
FEWEST_BATCHES = 2
"""Threaded members make a multiple of so many batches, which keeps two threads equally busy."""
MOST_READINGS = 64
"""Of a batch whose members are read one by one. A time limit loses the batch that it cuts short."""
BLOCK_BYTES = 48
"""An entry is held in both precisions, and a batch may take a quarter of the memory limit."""


def in_batches(duals: FamilyDuals, numbers: Array, likely: Array) -> tuple[list[Array], bool]:
    """Cut these problems into batches, and say whether they are too brief to be worth threads.

    `likely` marks the rows of the first working sets. A lone problem that does not fit in memory
    makes no batch.
    """
    members = duals.members
    if len(numbers) == 1:
        size = min(members.largest * duals.first.per_row, LARGEST_START)
        fits = size**2 * BLOCK_BYTES <= settings.memory_limit
        return [numbers] if fits else [], True

    sizes = members.sizes[numbers % len(members)] * duals.first.per_row
    if likely.all():
        row_costs = sizes * GATHERED + ROW_COST
    else:
        working_sets = np.minimum(sizes, 2 * FIRST_VARIABLES)
        row_costs = working_sets * duals.inputs.gram.entry_cost + ROW_COST
    cost = sizes @ row_costs + len(sizes) * MEMBER_COST
    brief = bool(cost < THREADED_COST)
    count = FEWEST_BATCHES * int(cost / BATCH_COST / FEWEST_BATCHES + 1)
    if brief and not chosen_backend():
        count = 1

    memory = np.sum(np.minimum(sizes, LARGEST_START) ** 2) * BLOCK_BYTES
    count = max(count, int(memory / settings.memory_limit + 1))
    if not all(duals.tables.values()):
        count = max(count, len(numbers) // MOST_READINGS)
    if sizes.min() > LARGEST_START:  # Each fills the processor's cache, and has little Python.
        count = len(numbers)
    return np.array_split(numbers, min(count, len(numbers))), brief
