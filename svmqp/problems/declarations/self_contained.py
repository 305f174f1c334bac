"""Tells whether a declaration depends on nothing but its formulation's attributes and its data.

Only then may one call's reading serve a later call. The answer is read from the code. Every name in
the declaration, and in each function that it can reach, must stand for a numerical library, a
function, or a plain attribute of the instance. So a global such as `margin = 2` rules it out.
"""

import builtins
import dis
import sys
from collections.abc import Hashable
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from formulations import Formulation

LIBRARIES = frozenset({"builtins", "cvxpy", "math", "numpy"})
"""Their functions give equal results for equal arguments, except for those in `OUTSIDE`."""
OUTSIDE = frozenset(
    {"__dict__", "__import__", "eval", "exec", "getattr", "globals", "hasattr", "input", "vars"}
    | {"fromfile", "genfromtxt", "load", "loadtxt", "memmap", "open", "random"}
)
"""Names through which code can reach what it does not name."""
IMPLICIT = frozenset({"__call__", "__getattr__", "__getattribute__", "__getitem__"})
"""Methods that code calls without naming them."""
REPORTING = "columns", "level", "margin", "on_margin", "roles", "summary"
"""Methods that are called while a solution is built."""
SCALARS = bool, int, float, str, type(None), np.bool_, np.int32, np.int64, np.float32, np.float64
LARGEST_ARRAY = 1000
"""The entries of an attribute that is still cheap to compare and to keep."""


class _NotSelfContained(Exception):
    """The code reaches something whose value no key can stand for."""


class _Names(NamedTuple):
    """The names that a function's code reads."""

    outer: frozenset[str]
    """Globals, built-ins and the variables of enclosing functions."""
    attributes: frozenset[str]


class DeclarationKey(NamedTuple):
    """It is equal only for formulations that declare the same.

    It changes when an attribute is assigned, or a class, a method or a helper is defined anew.
    """

    attributes: tuple[tuple[str, Hashable], ...]
    """The names and values of the instance's."""
    code: tuple[Hashable, ...]
    """The class, and each function that is reached."""

    def with_attribute(self, name: str, value: float) -> "DeclarationKey":
        """The key that the formulation would have with this value for one of its attributes."""
        changed: dict[str, Any] = dict(self.attributes)
        changed[name] = type(value), value
        return DeclarationKey(tuple(changed.items()), self.code)


def declaration_key(formulation: Formulation) -> DeclarationKey | None:
    """The key of the formulation's declaration; None if that is not self-contained."""
    walk = _walked(formulation, [])
    return DeclarationKey(walk.values, tuple(walk.key)) if walk else None


def reached_functions(formulation: Formulation) -> set[FunctionType] | None:
    """The functions that the declaration and its author's `REPORTING` methods can reach.

    It is None unless all of them are self-contained.
    """
    methods = {name: getattr(formulation, name, None) for name in REPORTING}
    written = [name for name, method in methods.items() if method and not is_built_in(method)]
    walk = _walked(formulation, written)
    return walk.seen if walk else None


def names_read(formulation: Formulation) -> frozenset[str]:
    """The globals and attributes that a self-contained declaration's code reads."""
    walk = _walked(formulation, [])
    names = [_names(function.__code__) for function in walk.seen] if walk else []
    return frozenset().union(*(each.outer | each.attributes for each in names if each))


def is_built_in(code: Any) -> bool:
    """Whether this class or function is one of the package `formulations`."""
    return str(getattr(code, "__module__", "")).startswith("formulations.")


def _walked(formulation: Formulation, methods: list[str]) -> "_Walk | None":
    """The walk from the declaration and from these methods; None if it leads outside."""
    declaration = "primal" if formulation.declares("primal") else "dual"
    try:
        walk = _Walk(formulation)
        walk.attributes(IMPLICIT.union([declaration], methods))
    except (_NotSelfContained, RecursionError, ValueError):  # The last is of an empty cell.
        return None
    return walk


class _Walk:
    """Visits all that a formulation's code can reach, and collects the `key` of it."""

    def __init__(self, formulation: Formulation) -> None:
        self.classes = type(formulation).__mro__[:-1]
        self.state = vars(formulation)
        self.seen: set[FunctionType] = set()
        self.key: list[Hashable] = [type(formulation)]
        self.values = tuple((name, self.frozen(value)) for name, value in self.state.items())

    def frozen(self, value: Any) -> Any:
        """An immutable copy of a plain value. Code is visited, and stands for itself."""
        kind = type(value)
        if kind in SCALARS:
            return kind, value
        if kind in (tuple, list):
            return kind, tuple(map(self.frozen, value))
        if kind is dict:
            return kind, tuple(map(self.frozen, value.items()))
        if kind is np.ndarray and value.size <= LARGEST_ARRAY and not value.dtype.hasobject:
            return value.dtype, value.shape, value.tobytes()
        self.code(value)
        return kind

    def attributes(self, names: frozenset[str]) -> None:
        """Visit what the classes define under these names, in case they are read from `self`."""
        for cls in self.classes:
            members = cls.__dict__
            for name in sorted(members.keys() & names):
                member = members[name]
                if isinstance(member, staticmethod | classmethod):
                    self.code(member.__func__)
                elif isinstance(member, property):
                    self.code(member.fget)
                elif name in self.state:  # The default of a field.
                    self.key.append(self.frozen(member))
                else:
                    self.code(member)

    def code(self, value: Any) -> None:
        """Visit a function, or accept a library's object or one of the formulation's classes."""
        if _is_from_library(value) or (isinstance(value, type) and value in self.classes):
            self.key.append(value)
        elif isinstance(value, FunctionType):
            self.function(value)
        else:
            raise _NotSelfContained

    def function(self, function: FunctionType) -> None:
        """Visit a function's defaults and attributes, and all the names that it reads."""
        self.key.append(function)  # At each use, since it matters which name stands for which.
        if function in self.seen:
            return
        self.seen.add(function)
        code = function.__code__
        self.key.append(code)  # A notebook's automatic reloading replaces it in place.
        attached = function.__defaults__, function.__kwdefaults__, function.__dict__
        if any(attached):
            self.key.append(self.frozen(attached))

        names = _names(code)
        if names is None:
            raise _NotSelfContained
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name in names.outer:
            if name in cells:
                self.code(cells[name].cell_contents)
            else:
                self.code(function.__globals__.get(name, getattr(builtins, name, None)))
        self.attributes(names.attributes)


def _is_from_library(value: Any) -> bool:
    """Whether this is a module of the `LIBRARIES`, or a function or class that one defines."""
    if isinstance(value, ModuleType):
        home = value.__name__
    else:
        home = str(getattr(value, "__module__", ""))
        name = str(getattr(value, "__name__", ""))
        if getattr(sys.modules.get(home), name, False) is not value or not callable(value):
            return False
    path = home.split(".")
    return path[0] in LIBRARIES and OUTSIDE.isdisjoint(path)


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> _Names | None:
    """The names that this code and the functions inside it read; None if they lead `OUTSIDE`."""
    outer = set()
    attributes = set()
    for step, following in pairwise(dis.get_instructions(code)):
        if step.opname in ("IMPORT_NAME", "LOAD_BUILD_CLASS"):
            return None
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            attributes.add(step.argval)
        is_enclosed = step.opname == "LOAD_DEREF" and step.argval in code.co_freevars
        # Appending to a list, as to a log, reads nothing from it.
        only_logs = following.argval == "append" and following.opname != "LOAD_CONST"
        if (step.opname == "LOAD_GLOBAL" or is_enclosed) and not only_logs:
            outer.add(step.argval)

    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _names(constant)
            if inner is None:
                return None
            outer |= inner.outer - set(code.co_cellvars)
            attributes |= inner.attributes
    if OUTSIDE & (outer | attributes):
        return None
    return _Names(frozenset(outer), frozenset(attributes))
