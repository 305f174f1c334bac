"""A copy of a formulation with its code, which later changes to that code do not reach.

A small problem's report is built when it is read, by running the formulation again. In a notebook,
a helper or a method may have been defined anew by then, or reloaded in place. So the copy is an
instance of copies of its author's classes, whose functions see the globals as they were.

`copies` has each copied class and function by the `id` of its original, as `deepcopy` takes them.
"""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from types import CellType, CodeType, FunctionType
from typing import Any

from formulations import Formulation
from svmqp.problems.declarations.self_contained import is_built_in, reached_functions

NOT_COPIED = frozenset({"__dict__", "__weakref__", "__slots__", "__init_subclass__"})
"""Members that belong to the making of a class."""


def pinned(formulation: Formulation) -> Formulation | None:
    """Such a copy; None if the code reads what the copy would not hold, such as a global array."""
    if is_built_in(type(formulation)):
        return deepcopy(formulation)
    reached = reached_functions(formulation)
    if reached is None:
        return None
    try:
        return _with_copied_code(formulation, reached)
    except (TypeError, AttributeError):  # Python cannot copy it, as with a class that has slots.
        return None


def _with_copied_code(formulation: Formulation, reached: set[FunctionType]) -> Formulation:
    """Copy the author's classes, their methods and the `reached` functions; then the instance."""
    classes = [cls for cls in type(formulation).__mro__[:-1] if not is_built_in(cls)]
    # Even a method that is not reached needs a copy, since its `super()` names its class.
    members = [member for cls in classes for member in vars(cls).values()]
    functions = reached | {member for member in members if isinstance(member, FunctionType)}

    # The copies may refer to each other, so all are made before any is filled in.
    copies: dict[int, Any] = {}
    for cls in reversed(classes):
        bases = tuple(copies.get(id(base), base) for base in cls.__bases__)
        copies[id(cls)] = type(cls.__name__, bases, {})
    for function in functions:
        cells = tuple(CellType() for _ in function.__code__.co_freevars)
        copies[id(function)] = FunctionType(function.__code__, {}, closure=cells)

    for function in functions:
        _fill_function(function, copies)
    for cls in classes:
        for name in vars(cls).keys() - NOT_COPIED:
            setattr(copies[id(cls)], name, _member(vars(cls)[name], copies))
    return deepcopy(formulation, copies)


def _fill_function(function: FunctionType, copies: dict[int, Any]) -> None:
    """Give a function's copy its globals, its enclosed variables, its defaults and attributes."""
    copy = copies[id(function)]
    for name in function.__globals__.keys() & _names(function.__code__):
        value = function.__globals__[name]
        copy.__globals__[name] = copies.get(id(value), value)
    for cell, own_cell in zip(function.__closure__ or (), copy.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            own_cell.cell_contents = copies.get(id(cell.cell_contents), cell.cell_contents)
    for name in "__defaults__", "__kwdefaults__", "__dict__":
        setattr(copy, name, deepcopy(getattr(function, name), copies))


def _names(code: CodeType) -> Iterator[str]:
    """The names, global or not, in this code and in the functions that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _member(member: Any, copies: dict[int, Any]) -> Any:
    """What stands for a member of a class in that class's copy."""
    if isinstance(member, staticmethod | classmethod):
        return type(member)(_member(member.__func__, copies))
    if isinstance(member, property):
        return property(_member(member.fget, copies))
    return copies.get(id(member), member)
