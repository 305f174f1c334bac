"""Estimators' parameters: choices, kernel names, and the insides of frozen objects."""

import inspect
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from formulations import Formulation, InputError
from svmqp.kernels.functions import KERNELS, Gamma, Kernel, Linear, as_kernel


def require_choice(name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; give one of {', '.join(map(repr, choices))}.")


def named_kernel(
    kernel: Any, degree: int = 3, gamma: Gamma = "scale", coef0: float = 0.0
) -> Kernel:
    """The kernel for one of scikit-learn's names; a kernel or a function stands for itself."""
    if not isinstance(kernel, str):
        return Linear() if kernel is None else as_kernel(kernel)
    require_choice("kernel", kernel, *KERNELS)
    given = {"degree": degree, "gamma": gamma, "coef0": coef0}
    return as_kernel(KERNELS[kernel](*(given[own.name] for own in fields(KERNELS[kernel]))))


def _arguments(part: Any) -> dict[str, Any]:
    """What a formulation or kernel was built from, as far as it keeps it under the same names."""
    if not isinstance(part, Formulation | Kernel):
        return {}
    names = inspect.signature(type(part)).parameters
    return {name: getattr(part, name) for name in names if hasattr(part, name)}


def nested_parameters(prefix: str, part: Any) -> dict[str, Any]:
    """The parameters of a formulation or kernel, by names such as kernel__left__gamma."""
    found: dict[str, Any] = {}
    for name, value in _arguments(part).items():
        found |= {f"{prefix}__{name}": value} | nested_parameters(f"{prefix}__{name}", value)
    return found


def rebuilt(part: Any, changes: Mapping[str, Any]) -> Any:
    """A copy of a formulation or kernel with these parameters changed."""
    arguments = _arguments(part)
    inner: dict[str, dict[str, Any]] = {}
    for key, value in changes.items():
        name, _, rest = key.partition("__")
        if name not in arguments:
            raise InputError(
                f"{part!r} has no parameter {name!r}; it has {', '.join(arguments) or 'none'}."
            )
        if rest:
            inner.setdefault(name, {})[rest] = value
        else:
            arguments[name] = value
    return type(part)(**arguments | {name: rebuilt(arguments[name], inner[name]) for name in inner})


def kernel_parameter(name: str, formulation: Formulation, kernel: Any) -> str:
    """The kernel's parameter that is meant, if any. A name of both is the formulation's."""
    found = [key for key in nested_parameters("kernel", kernel) if f"__{key}".endswith(f"__{name}")]
    if not found or f"__{name}" in nested_parameters("", formulation):
        return ""
    if len(found) > 1:
        raise InputError(f"{name!r} could be any of {', '.join(found)}; give the full name.")
    return found[0].removeprefix("kernel__")
