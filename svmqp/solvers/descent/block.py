"""Some of a descent's variables, with the coupling equalities as further features."""

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.solvers.descent.shrinking import Active


class Block:
    """Each simplex's variables stand side by side, as one of the `groups`; any other is its own."""

    def __init__(self, active: Active, root: Array, variables: Array | None = None) -> None:
        """`root` is that of each equality's penalty. With no `variables`, it holds them all."""
        dual, coupling = active.dual, active.whole.coupling
        self.active, self.root, self.whole = active, root, variables is None
        self.variables = np.arange(dual.size) if variables is None else variables
        self.groups = np.arange(len(self.variables) + 1)
        if dual.simplices:
            order, self.groups = dual.simplices.take(self.variables).grouped()
            self.variables = self.variables[order]
        same = np.array_equal(self.variables, np.arange(dual.size))
        self.dual = dual if same else dual.subset(self.variables)
        self.equalities = sparse.csr_array(self.dual.E[coupling].T * root)

    def residual(self) -> Array:
        """Of the equalities, times `root`."""
        return np.asarray(self.root * self.active.imbalance[self.active.whole.coupling])

    def beside(self, rows: Matrix) -> Matrix:
        """[rows, Eᵀ·root], whose last columns are then the `links`."""
        self.links = slice(rows.shape[1], None)
        joined = sparse.csr_array(rows)
        if len(self.root):
            joined = sparse.hstack([joined, self.equalities], format="csr")
        return joined

    def accept(self, x: Array, multipliers: Array, change: Array) -> None:
        """Move to x. `change` is that of the block's own gradient, less the curvature's part."""
        active, own = self.active, self.variables
        step, dy = x - active.x[own], self.root * multipliers
        if self.whole:
            active.g[own] += change
        else:
            active.g += active.dual.values(self.dual.M @ step, np.float32)
            active.g += dy @ active.dual.E[active.whole.coupling]
        active.g[own] += self.dual.curvature * step
        active.x[own] = x
        active.y[active.whole.coupling] += dy
