"""The explicit reading of a declaration: an ordinary cvxpy problem."""

import cvxpy as cp
import numpy as np

from formulations.contract import Matrix
from svmqp.kernels.gram import Gram
from svmqp.problems.inputs import Inputs
from svmqp.problems.symbolic import Diagonal, declare, require_linear
from svmqp.runtime.lazy import cached_property


class _Function(Diagonal):
    def __init__(self, inputs: Inputs, factor: Matrix) -> None:
        super().__init__(inputs)
        self._weights = cp.Variable(factor.shape[1], name="w")
        self.values = factor @ self._weights
        self.norm2 = cp.sum_squares(self._weights)
        self.b = cp.Variable(name="b")

    @cached_property
    def w(self) -> cp.Variable:
        require_linear(self._inputs)
        return self._weights


class ExplicitKernel(Diagonal):
    def __init__(self, inputs: Inputs, gram: Gram) -> None:
        super().__init__(inputs)
        self._gram = gram

    def quad(self, coef: cp.Expression) -> cp.Expression:
        factor = self._gram.factor()
        # A factor is far quicker at low rank, and a little slower at full rank.
        if 2 * factor.shape[1] <= factor.shape[0]:
            return cp.sum_squares(factor.T @ coef)
        K = self._gram.matrix()
        # cvxpy's own test of convexity rejects valid Gram matrices.
        return cp.quad_form(coef, np.asarray((K + K.T) / 2), assume_PSD=True)


def explicit_problem(inputs: Inputs, side: str, gram: Gram) -> cp.Problem:
    """`gram` is the inputs's own, or a centred one with the same optimum."""
    unknown = _Function(inputs, gram.factor()) if side == "primal" else ExplicitKernel(inputs, gram)
    return declare(inputs, side, unknown)
