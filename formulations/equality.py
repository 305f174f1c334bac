"""Equality of parameters, which may be arrays, sparse matrices or tables."""

from collections.abc import Mapping
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse


def same_value(a: Any, b: Any) -> bool:
    """a == b, where an array equals another of its type that has the same shape and entries."""
    if a is b:
        return True
    if not (_is_compound(a) or _is_compound(b)):
        return bool(a == b)
    if type(a) is not type(b) or isinstance(a, cp.Expression):
        return False
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(same_value(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same_value, a, b))
    if sparse.issparse(a):
        return bool(a.shape == b.shape and not (a != b).nnz)
    same_columns = list(getattr(a, "columns", ())) == list(getattr(b, "columns", ()))
    return same_columns and np.array_equal(a, b)


def _is_compound(value: Any) -> bool:
    """Whether `==` on it may give something other than one truth value."""
    is_array = hasattr(value, "shape") and not np.isscalar(value)
    return is_array or isinstance(value, Mapping | list | tuple)
