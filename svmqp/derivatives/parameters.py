"""The real parameters of a formulation and its kernel, by name."""

import inspect
from numbers import Real
from typing import Any

import numpy as np

from svmqp.estimators.parameters import nested_parameters
from svmqp.kernels.functions import calls_function
from svmqp.problems.problem import Function

DATA = {"X": "X", "y": "y", "sample_weight": "weight"}
"""The arguments that are parts of `Data`, with their names there."""


def real_parameters(formulation: Any, kernel: Any) -> dict[str, tuple[str, Any]]:
    """Each one's full name, such as kernel__left__gamma, and its value. It goes by the name without
    the first part, unless that could be taken for another."""
    parts = {"formulation": formulation, "kernel": kernel}
    every = dict(parts)
    for name, part in parts.items():
        every |= nested_parameters(name, part)
    found: dict[str, tuple[str, Any]] = {}
    for full, value in every.items():
        (owner, _, name), short = full.rpartition("__"), full.partition("__")[2]
        if owner and _is_real(value, inspect.signature(type(every[owner])).parameters[name]):
            key = full if short in found or short in DATA or short.startswith("kernel__") else short
            found[key] = full, np.array(value, np.float64) if np.ndim(value) else float(value)
    return found


def _is_real(value: Any, declared: inspect.Parameter) -> bool:
    """C=1 is real, and degree=3 is not; only the annotation tells them apart."""
    if declared.annotation in (int, "int"):
        return False
    entries = value if isinstance(value, tuple | list) else [value]
    known = all(isinstance(own, Real | np.ndarray) for own in entries)
    shapes = {np.shape(own) for own in entries} if known else set()
    return len(shapes) == 1 and np.asarray(value).dtype.kind in "iuf" and np.size(value) > 0


def same_kernel(f: Function, h: Function) -> bool:
    """A user's function that was made anew may close over anything."""
    one, other = f.embedding.kernel, h.embedding.kernel
    return one is other or (not calls_function(one) and one == other)
