"""Python values as JSON and arrays. Reading builds only the kinds of record that it is given."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from formulations import InputError
from formulations.contract import Array


@dataclass(frozen=True)
class Record:
    """One kind of object in a model file: `{"type": name, member: value, ...}`."""

    name: str
    kind: type
    write: Callable[[Any], Mapping[str, Any]]
    read: Callable[..., Any]


def plain(name: str, kind: type, members: str) -> Record:
    """A record whose members are both attributes and arguments of its class."""
    return Record(name, kind, lambda thing: {m: getattr(thing, m) for m in members.split()}, kind)


def _sparse(layout: str, shape: tuple[int, int], data: Array, indices: Array, indptr: Array) -> Any:
    matrix = {"array": sparse.csr_array, "matrix": sparse.csr_matrix}[layout](
        (data, indices, indptr), shape
    )
    matrix.check_format(full_check=True)  # Compiled loops trust the indices.
    return matrix


def _listed(items: Any) -> list[Any]:
    """Text would pass for a list of its letters."""
    if not isinstance(items, list):
        raise TypeError(f"it has {items!r} in the place of a list")
    return items


_CONTAINERS: dict[str, Callable[..., Any]] = {
    "float": lambda value: float(value),
    "tuple": lambda items: tuple(_listed(items)),
    "mapping": lambda keys, values: dict(zip(_listed(keys), _listed(values), strict=True)),
    "objects": lambda items: np.fromiter(_listed(items), object),
    "sparse": _sparse,
}


class Writer:
    def __init__(self, records: Iterable[Record], other: Callable[[Any], tuple[str, Any]]) -> None:
        """`other` gives the type and members of any other object, or refuses it."""
        self.records, self.other = {record.kind: record for record in records}, other
        self.table: list[Any] = []
        """Each array and sparse matrix once, however often the model refers to it."""
        self.arrays: list[Array] = []
        """In the order of their bytes."""
        self._size = 0
        self._numbers: dict[int, tuple[int, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        finite = isinstance(value, float) and math.isfinite(value)
        if finite or isinstance(value, str | int | None):
            return value
        if isinstance(value, list):
            return [self(item) for item in value]
        name, members = self._members(value)
        return {"type": name} | {key: self(member) for key, member in members.items()}

    def _members(self, value: Any) -> tuple[str, Mapping[str, Any]]:
        if record := self.records.get(type(value)):
            return record.name, record.write(value)
        if isinstance(value, float):
            return "float", {"value": repr(value)}
        if isinstance(value, tuple | range):
            return "tuple", {"items": list(value)}
        if isinstance(value, Mapping):
            return "mapping", {"keys": list(value), "values": list(value.values())}
        if sparse.issparse(value) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
            if id(value) not in self._numbers:
                self.table.append(self._entry(value))
                self._numbers[id(value)] = len(self.table) - 1, value  # Held, so the id stays its.
            return "array", {"number": self._numbers[id(value)][0]}
        if isinstance(value, np.ndarray) and value.ndim == 1:
            return "objects", {"items": value.tolist()}
        return self.other(value)

    def _entry(self, value: Any) -> dict[str, Any]:
        if sparse.issparse(value):
            layout, rows = "matrix" if sparse.isspmatrix(value) else "array", value.tocsr()
            parts = {
                key: self(getattr(rows, key)) for key in ("shape", "data", "indices", "indptr")
            }
            return {"type": "sparse", "layout": layout, **parts}
        self.arrays.append(value)
        start, self._size = self._size, self._size + value.nbytes
        return {"type": "bytes", "dtype": value.dtype.str, "shape": value.shape, "start": start}


def read_bytes(buffer: bytes, dtype: str, shape: list[int], start: int) -> Array:
    """NumPy refuses a dtype that holds objects here."""
    return np.frombuffer(buffer, dtype, math.prod(shape), start).reshape(shape).copy()


class UnknownRecord(InputError):
    """The file names a type that is not in the schema."""


def read_value(value: Any, readers: Mapping[str, Callable[..., Any]]) -> Any:
    if isinstance(value, list):
        return [read_value(item, readers) for item in value]
    if not isinstance(value, dict):
        return value
    if (reader := _CONTAINERS.get(value["type"]) or readers.get(value["type"])) is None:
        raise UnknownRecord(f"it holds a {value['type']!r}, which this version does not know")
    return reader(
        **{key: read_value(item, readers) for key, item in value.items() if key != "type"}
    )
