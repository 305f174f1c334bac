"""Attributes and items that are computed on first use."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields
from typing import Any, Generic, Self, TypeVar, cast, overload

T = TypeVar("T")


class cached_property(functools.cached_property[T]):
    """`functools.cached_property`, without the lock that it has in Python 3.11.

    All instances share that lock, so it would run solves one at a time.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        super().__init__(compute)
        self.lock = nullcontext()


class presettable_property(cached_property[T]):
    """A property that is computed at each reading, unless `deferred` was told its value."""

    @overload
    def __get__(self, instance: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: Any = None) -> T: ...
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else self.func(instance)


def deferrable(cls: type[T]) -> type[T]:
    """Let `deferred` make instances of this dataclass. Copying or pickling one completes it."""
    for name in vars(cls)["__dataclass_fields__"]:
        if name in vars(cls):
            delattr(cls, name)  # A default on the class would answer for a field that is not built.
    cls.__getattr__ = _missing_attribute  # type: ignore[attr-defined]
    cls.__getstate__ = _completed  # type: ignore[assignment]
    return cls


def deferred(cls: type[T], build: Callable[[], T], **known: Any) -> T:
    """An instance that has the `known` attributes, and calls `build` when another field is read."""
    instance = object.__new__(cls)
    vars(instance).update(known, _build=build)
    return instance


def _completed(instance: Any) -> dict[str, Any]:
    """Build the fields that a `deferred` instance lacks, and return all its attributes."""
    attributes: dict[str, Any] = vars(instance)
    build = attributes.get("_build")
    if build:
        whole = build()
        for field in fields(whole):  # If two threads build, the first one's values stay.
            attributes.setdefault(field.name, getattr(whole, field.name))
        for name in attributes.keys() - vars(whole).keys():
            attributes.pop(name, None)
    return attributes


def _missing_attribute(instance: Any, name: str) -> Any:
    """The `__getattr__` of a `deferrable` class, which Python calls where its own lookup fails."""
    if name in instance.__dataclass_fields__ and name in _completed(instance):
        return vars(instance)[name]
    return object.__getattribute__(instance, name)


class Once(Generic[T]):
    """Calls `compute` when it is first called, and then keeps the result in its place."""

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute: Callable[[], T] | None = compute

    def __call__(self) -> T:
        """The result. If two threads compute it at once, both return the first one's."""
        compute = self._compute
        if compute:
            vars(self).setdefault("_result", compute())
            self._compute = None
        return cast(T, vars(self)["_result"])


class DeferredMapping(Mapping[str, Any]):
    """The mapping that `get_whole` returns, which must not be empty. A copy of it is a dict."""

    def __init__(self, get_whole: Callable[[], Mapping[str, Any]]) -> None:
        self._whole = get_whole

    def __getitem__(self, key: str) -> Any:
        return self._whole()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole())

    def __len__(self) -> int:
        return len(self._whole())

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class LazySequence(Sequence[T]):
    """A sequence that makes an item when it is read. A subclass has `_item` and `__len__`."""

    def _item(self, position: int) -> T:
        """The item at this position, which is in range and not negative."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        positions = range(len(self))[index]
        if isinstance(positions, range):
            return [self._item(position) for position in positions]
        return self._item(positions)
