"""Small kernel matrices that are held whole, and serve many problems in one compiled call."""

from typing import Any

import numpy as np

from formulations.contract import Array
from svmqp.kernels import tuning
from svmqp.kernels.cache import copy_blocks, transposed_products
from svmqp.kernels.gram import Gram
from svmqp.kernels.stretches import Stretches


class HeldGram(Gram):
    """A block-diagonal K, given as a stack of blocks of the order n. Point i is in block i // n.

    Only entries within a block may be asked for. A block may be symmetric only up to rounding. As
    in `MatrixGram`, products are with its transpose.
    """

    entry_cost = tuning.GATHERED

    def __init__(self, stack: Array) -> None:
        stack = np.require(stack, np.float64, ["C", "W"])
        super().__init__(stack.diagonal(axis1=1, axis2=2).ravel())
        self.order = stack.shape[1]
        self.table = stack.reshape(-1, self.order)

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        """K[rows][:, columns], in float64."""
        return self.blocks(Stretches.one(rows, columns)).reshape(len(rows), len(columns))

    def blocks(self, stretches: Stretches, dtype: Any = np.float64) -> Array:
        """The entries of each of the stretches, row after row."""
        rows, columns, ends = stretches
        entries = np.empty(ends[-1, 2], dtype)
        copy_blocks(self.table, (rows, columns % self.order, ends), entries)
        return entries

    def products(self, stretches: Stretches, weights: Array, dtype: Any = np.float64) -> Array:
        """Each stretch's product with its columns' weights, always in float64."""
        rows, columns, ends = stretches
        in_table = Stretches(rows % self.order, columns, ends)
        return transposed_products(self.table, in_table, weights)
