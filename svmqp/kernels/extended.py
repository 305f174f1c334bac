"""Kernel products in the platform's long double, for sums that cancel too much for float64."""

from functools import singledispatch
from typing import Any

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.kernels.functions import (
    RBF,
    Constant,
    Kernel,
    Laplacian,
    Linear,
    Polynomial,
    Product,
    Sum,
)
from svmqp.kernels.gram import EPS, PointGram, dense
from svmqp.runtime.threads import map_slices

LONG_EPS = float(np.finfo(np.longdouble).eps)
MOST_WORK = 3e8
"""Multiplications in one product, which takes about a second: long double has no BLAS."""
ATTAINABLE = 1 / 32
"""Roughly what share of the bound on float64's error is left once only coef is rounded."""


@singledispatch
def _entries(kernel: Kernel, a: Array, B: Array) -> Any:
    """k(a, b) for each row b of B."""
    raise NotImplementedError


_entries.register(Linear, lambda _, a, B: B @ a)
_entries.register(Constant, lambda k, a, B: np.full(len(B), k.value, B.dtype))
_entries.register(Polynomial, lambda k, a, B: (k.gamma * (B @ a) + k.coef0) ** k.degree)
_entries.register(RBF, lambda k, a, B: np.exp(-k.gamma * np.square(B - a).sum(axis=1)))
_entries.register(Laplacian, lambda k, a, B: np.exp(-k.gamma * np.abs(B - a).sum(axis=1)))
_entries.register(Sum, lambda k, a, B: _entries(k.left, a, B) + _entries(k.right, a, B))
_entries.register(Product, lambda k, a, B: _entries(k.left, a, B) * _entries(k.right, a, B))


def can_extend(kernel: Kernel, X: Matrix, support: int) -> bool:
    """Whether long double has more digits here, and this kernel is known and cheap enough."""
    n, d = X.shape
    if LONG_EPS > EPS / 1000 or n * max(support, 20) * (d + 30) > MOST_WORK:
        return False
    try:
        _entries(kernel, np.zeros(1), np.zeros((1, 1)))
    except NotImplementedError:
        return False
    return True


class ExtendedGram(PointGram):
    """Blocks only shape the steps, and stay in float64."""

    def __init__(self, kernel: Kernel, X: Matrix) -> None:
        self._kernel, self._points = kernel, dense(X).astype(np.longdouble)
        diag = [_entries(kernel, point, point[None])[0] for point in self._points]
        super().__init__(kernel, X, np.array(diag, np.float64))

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        if dtype != np.float64 or not len(rows):
            return super().product(rows, columns, weights, dtype)
        B, long_weights = self._points[columns], weights.astype(np.longdouble)

        def piece(some: slice) -> list[Any]:
            return [_entries(self._kernel, a, B) @ long_weights for a in self._points[rows[some]]]

        return np.concatenate(map_slices(piece, len(rows), 64)).astype(np.float64)

    def exact_product(self, rows: Array, coef: Array) -> Array:
        used, result = np.flatnonzero(coef), np.zeros(len(coef))
        result[rows] = self.product(rows, used, coef[used])
        return result

    def times(self, coef: Array) -> Array:
        """Repeated points stay apart: adding their coefficients would round in float64."""
        return self.exact_product(self.everything, coef)

    def remembering(self) -> "ExtendedGram":
        return self

    def rounding(self, coef: Array, negligible: float) -> Array:
        return ATTAINABLE * super().rounding(coef, negligible)
