"""Copies of the caller's matrices, which results that are built later share."""

from collections.abc import Hashable
from weakref import WeakValueDictionary

import numpy as np

from formulations.contract import Array, Matrix

LEAST_SHARED = 10_000
"""A matrix with fewer entries takes about as much memory as a solution does."""
KEY_ENTRIES = 1000
"""So many entries tell most matrices apart. All are compared before a copy is shared."""

_in_use: WeakValueDictionary[Hashable, Matrix] = WeakValueDictionary()
"""The copies that something still holds, by their shape and a sample of their entries."""


def snapshot(X: Matrix) -> Matrix:
    """A copy of X, which must not be written to. Many solves on one X get the same copy."""
    if X.size < LEAST_SHARED:
        return X.copy()
    arrays = _arrays(X)
    sample = arrays[0].flat[:: X.size // KEY_ENTRIES]
    key = len(arrays), X.shape, X.dtype, hash(sample.tobytes())
    copy = _in_use.get(key)
    if copy is None or not all(map(np.array_equal, _arrays(copy), arrays)):
        copy = X.copy()
        _in_use[key] = copy
    return copy


def _arrays(X: Matrix) -> tuple[Array, ...]:
    """The arrays that hold a dense or a CSR matrix, with its entries first."""
    return (X,) if isinstance(X, np.ndarray) else (X.data, X.indices, X.indptr)
