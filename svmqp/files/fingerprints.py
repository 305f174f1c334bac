"""A digest of the code that declares a user's problem, to tell whether it has been edited.

It covers the instructions of `primal` and `dual`, or of a structured model's Ψ, Δ and oracles, and
whatever of the user's own they name: methods, functions, attributes and constants. Comments, layout
and the names of local variables do not enter. A library's code enters by its name only.
Instructions differ between versions of Python, and so does the digest.
"""

import dis
import hashlib
import inspect
import sys
import sysconfig
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from numbers import Real
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from scipy import sparse

from formulations import Formulation

_INSTALLED = tuple(sysconfig.get_paths()[key] for key in ("stdlib", "purelib", "platlib"))
# How a call is compiled depends on whether the import stands in the same file or notebook cell.
_IGNORED = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
_ALIASES = {"LOAD_METHOD": "LOAD_ATTR"}
_STRUCTURED = (
    *("joint_feature", "loss", "outputs", "loss_augmented_inference", "slack_rescaled_inference"),
    *("psi", "delta", "candidates"),  # Those of `Enumerated`.
)


def fingerprint(subject: Any) -> str:
    """The digest of a formulation or a structured model."""
    reader = _Reader(subject)
    names: tuple[str, ...] = _STRUCTURED
    if isinstance(subject, Formulation):
        names = "primal", "dual", *_overridden_helpers(type(subject))
    for name in names:
        reader.attribute(subject, name)
    return reader.digest.hexdigest()


def _overridden_helpers(kind: type) -> list[str]:
    """The methods of a built-in variant, such as `RankMargin.pairs`, that a subclass replaces."""
    built_in: set[str] = set()
    users: set[str] = set()
    for base in kind.__mro__:
        methods = {name for name, member in vars(base).items() if inspect.isfunction(member)}
        if base.__module__.startswith("formulations."):
            built_in |= methods
        else:
            users |= methods
    return sorted(name for name in built_in & users if not hasattr(Formulation, name))


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Each operation and its argument, with local variables and jump targets by their number."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IGNORED]
    offsets = [step.offset for step in steps]
    for step in steps:
        argument = step.argval
        if step.opcode in dis.hasjrel:
            argument = bisect_left(offsets, step.argval)
        elif step.opcode in dis.haslocal:
            argument = step.arg
        yield _ALIASES.get(step.opname, step.opname), argument


class _Reader:
    """Feeds `digest` with values, and with the code and values that those lead to."""

    def __init__(self, subject: Any) -> None:
        self.subject = subject
        self.package = type(subject).__module__.partition(".")[0]
        self.digest = hashlib.sha256()
        self.seen: dict[int, Any] = {}
        self.written: set[str] = set()

    def add(self, *words: Any) -> None:
        self.digest.update(repr(words).encode())

    def is_users(self, thing: Any) -> bool:
        """Whether this function, class or module is no part of svmqp or of an installed library."""
        module = thing.__name__ if isinstance(thing, ModuleType) else str(thing.__module__)
        package = module.partition(".")[0]
        if package in ("svmqp", "formulations"):
            return False
        if package in (self.package, "__main__"):
            return True
        file = getattr(sys.modules.get(module), "__file__", None)
        return file is not None and not file.startswith(_INSTALLED)

    def attribute(self, owner: Any, name: str) -> None:
        """Each definition of the name in the owner and in its classes, which `super` may reach."""
        kind = owner if isinstance(owner, type) else type(owner)
        attributes = getattr(owner, "__dict__", {})
        defined = [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
        # What an instance has cached comes and goes.
        is_cache = name.startswith("_") or any(isinstance(d, cached_property) for d in defined)
        if name in attributes and (isinstance(owner, ModuleType) or not is_cache):
            defined = [attributes[name]]
        for definition in defined:
            self.value(definition)

    def value(self, thing: Any) -> None:
        if isinstance(thing, np.generic):
            thing = thing.item()
        if isinstance(thing, Real):
            self.add(float(thing))
        elif isinstance(thing, str | bytes | slice | None):
            self.add(thing)
        elif isinstance(thing, frozenset | set):
            self.add(sorted(map(repr, thing)))
        elif id(thing) not in self.seen:  # It may hold itself, or call itself.
            self.seen[id(thing)] = thing
            self.compound(thing)
            if not isinstance(thing, FunctionType):
                del self.seen[id(thing)]

    def compound(self, thing: Any) -> None:
        parts: Any = ()
        if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
            self.add(thing.shape, thing.dtype.str, hashlib.sha256(thing.tobytes()).digest())
        elif sparse.issparse(thing):
            entries = thing.tocoo()
            parts = *entries.coords, entries.data
        elif isinstance(thing, list | tuple):
            self.add(len(thing))
            parts = thing
        elif isinstance(thing, Mapping):
            parts = thing.items()
        elif isinstance(thing, partial):
            parts = thing.func, thing.args, thing.keywords
        elif isinstance(thing, FunctionType) and self.is_users(thing):
            self.function(thing)
        elif _wrapped_function(thing) is not None:
            parts = [_wrapped_function(thing)]
        elif is_dataclass(thing) and not isinstance(thing, type):
            self.add(type(thing).__name__)
            parts = [getattr(thing, field.name, None) for field in fields(thing)]
        else:
            self.add(getattr(thing, "__name__", type(thing).__name__))
        for part in parts:
            self.value(part)

    def function(self, function: FunctionType) -> None:
        self.value(function.__defaults__)
        self.value(function.__kwdefaults__)
        # Objects whose attributes the code may name.
        owners = [self.subject]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # Its variable has been deleted, or was never set.
                self.named(cell.cell_contents, owners)
        self.code(function.__code__, function.__globals__, owners)

    def named(self, thing: Any, owners: list[Any]) -> None:
        self.value(thing)
        has_code = isinstance(thing, ModuleType | type)
        if self.is_users(thing if has_code else type(thing)):
            owners.append(thing)

    def code(self, code: CodeType, names: Mapping[str, Any], owners: list[Any]) -> None:
        instructions = list(_instructions(code))
        # An attribute that the code sets is its scratch space, and no setting.
        self.written |= {name for operation, name in instructions if operation == "STORE_ATTR"}
        for operation, argument in instructions:
            self.add(operation)
            if isinstance(argument, CodeType):
                self.code(argument, names, owners)
                continue
            self.value(argument)
            if operation == "LOAD_GLOBAL" and argument in names:
                self.named(names[argument], owners)
            elif operation in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and argument not in self.written:
                for owner in owners:
                    self.attribute(owner, argument)


def _wrapped_function(thing: Any) -> Any:
    """The function inside a property, a static or class method, or a decorator; or else None."""
    for name in ("fget", "__func__", "__wrapped__"):
        if inspect.getattr_static(thing, name, None) is not None and not isinstance(thing, type):
            return getattr(thing, name)
    return thing.func if isinstance(thing, cached_property) else None
