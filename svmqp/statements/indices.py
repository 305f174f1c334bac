"""Finds the indices of variables and multipliers: rows, classes, pairs and subsets."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import permutations
from math import prod
from operator import eq, ge, gt, le, lt, ne
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from formulations.contract import Array, Data, Matrix
from svmqp.statements.notation import Symbols, number, stem, sub, symbol, tupled, words

LARGEST_GRID = 4_000_000
"""The most tuples that are gone through to find the rule of a subset."""
ZEROS_READ = 100_000
"""A sparse matrix is read at its nonzeros, and at this many places in its emptiest lines."""
FEW = 3
"""So many values may be named one by one."""
_TESTS = {"=": eq, "≠": ne, ">": gt, "<": lt, "≥": ge, "≤": le}


class Relation(NamedTuple):
    left: str
    sign: str
    right: str
    holds: Array

    @property
    def math(self) -> str:
        return f"{self.left} {self.sign} {self.right}"


class Axis(NamedTuple):
    name: str
    size: int
    """It runs from 0 to size − 1. Zero for a column of the data that has other values."""
    at: Array
    """Its value at each of some places."""

    def compared(self, sign: str, value: float) -> Relation:
        return Relation(self.name, sign, number(value), _TESTS[sign](self.at, value))


Grid: TypeAlias = tuple[Axis, ...]


def _key(grid: Grid, length: int) -> Array:
    sizes = [axis.size for axis in grid]
    return (
        np.ravel_multi_index([axis.at for axis in grid], sizes) if grid else np.zeros(length, int)
    )


class Indices:
    def __init__(self, data: Data, symbols: Symbols) -> None:
        self._n, self._symbols = data.n, symbols
        self._letters = defaultdict(list, {data.n: [symbols.fresh("iI"), symbols.fresh("jJ")]})
        self._sets: dict[tuple[object, ...], str] = {}
        self._columns: dict[str, tuple[int, Array]] = {}
        for name, column in [("y", data.y), *data.extras.items()]:
            if column.ndim == 1:
                if column.dtype.kind not in "biuf":
                    column = np.unique(column.astype(str), return_inverse=True)[1]
                whole = (column >= 0) & (column < data.n) & (column == np.floor(column))
                size = int(column.max()) + 1 if whole.all() else 0
                self._columns[symbol(str(name))] = size, column.astype(int if size else float)

    def letter(self, size: int, used: Collection[str] = ()) -> str:
        """Each stands for one range."""
        if free := [letter for letter in self._letters[size] if letter not in used]:
            return free[0]
        self._letters[size].append(letter := self._symbols.fresh("mlprthvea"))
        self._symbols.legend[letter] = f"{letter} = 0, …, {size - 1}"
        return letter

    def lettered(self, sizes: Collection[int], coordinates: Collection[Array]) -> Grid:
        grid: Grid = ()
        for size, at in zip(sizes, coordinates, strict=True):
            grid += (Axis(self.letter(size, [axis.name for axis in grid]), size, at),)
        return grid

    def with_labels(self, grid: Grid) -> Grid:
        """Followed by the target and the extras of each index that is a row."""
        return grid + tuple(
            Axis(sub(name, axis.name), size, column[axis.at])
            for axis in grid
            if axis.size == self._n
            for name, (size, column) in self._columns.items()
        )

    def relations(self, grid: Grid) -> Iterator[Relation]:
        """Equations first, and of those the ones that give the last index."""
        labels = self.with_labels(grid)[len(grid) :]
        pairs = [(a, b) for a in grid[::-1] for b in grid + labels if b.size and a is not b]
        pairs += [(a, b) for a, b in permutations(labels, 2) if stem(a.name) == stem(b.name)]
        pairs = [(a, b) for a, b in pairs if abs(a.size - b.size) < FEW]
        for a, b in pairs:
            for shift, written in (0, ""), (1, " + 1"), (-1, " − 1"):
                yield Relation(a.name, "=", b.name + written, a.at == b.at + shift)
        for sign in "≠><≥":
            yield from (Relation(a.name, sign, b.name, _TESTS[sign](a.at, b.at)) for a, b in pairs)
        for a in labels:
            if len(values := np.unique(a.at)) <= FEW:
                yield from (a.compared("=", value) for value in values)

    def inferred(self, matrix: Matrix, columns: Grid) -> Grid | None:
        """If each row has one entry, or each has two, the columns' indices that tell rows apart."""
        count = np.diff(matrix.indptr)
        if np.ptp(count) or count[0] not in (1, 2):
            return None
        order = np.argsort(np.sign(matrix.data).reshape(len(count), -1), kind="stable")
        grid: Grid = ()
        for entry in np.take_along_axis(matrix.indices.reshape(order.shape), order, 1).T:
            for axis in columns:
                at = axis.at[entry]
                if np.ptp(at) and all(np.ptp(at - known.at) for known in self.with_labels(grid)):
                    grid += (Axis(self.letter(axis.size, [a.name for a in grid]), axis.size, at),)
        return grid if len(np.unique(_key(grid, len(count)))) == len(count) else None

    def domain(self, grid: Grid) -> tuple[str, ...]:
        """The conditions that hold at just these tuples of indices."""
        sizes = [axis.size for axis in grid]
        if not grid or prod(sizes) == len(grid[0].at):
            return ()
        members = _key(grid, 0)
        if prod(sizes) <= LARGEST_GRID and (rule := self._rule(grid, members)):
            return rule
        indices = tupled([axis.name for axis in grid])
        if (key := (*sizes, np.sort(members).tobytes())) not in self._sets:
            name = self._sets[key] = self._symbols.fresh("PQTU" if grid[1:] else "STUV")
            kind = "pairs" if grid[1:] else "rows" if sizes[0] == self._n else "indices"
            self._symbols.legend[name] = f"{name} = " + words(f"a set of {len(members)} {kind}")
        return (f"{indices} ∈ {self._sets[key]}",)

    def _rule(self, grid: Grid, members: Array) -> tuple[str, ...]:
        every = np.indices([axis.size for axis in grid], np.int32).reshape(len(grid), -1)
        whole = tuple(axis._replace(at=at) for axis, at in zip(grid, every, strict=True))
        true = [relation for relation in self.relations(whole) if relation.holds[members].all()]
        for axis in self.with_labels(whole):
            low, high = axis.at[members].min(), axis.at[members].max()
            if low == high:
                true.append(axis.compared("=", low))
            elif axis.size:
                true += [axis.compared("≥", low), axis.compared("≤", high)]
        left, rule = np.ones(every.shape[1], bool), tuple[str, ...]()
        for _ in range(FEW):
            best = min(true, key=lambda relation: np.count_nonzero(left & relation.holds))
            left, rule = left & best.holds, (*rule, best.math)
            if np.count_nonzero(left) == len(members):
                return rule
        return ()

    def joint(
        self, matrix: Matrix, on: Grid, by: Grid
    ) -> tuple[Array, Array, Grid, Mapping[str, str]]:
        """The rows and columns at which to read a matrix, their indices, and new names for `by`'s.

        Where the matrix is diagonal in an index, rows and columns share it.
        """
        (rows, columns), shared = matrix.nonzero(), {}
        for b in by:
            same = (a for a in on if a.size == b.size and np.array_equal(a.at[rows], b.at[columns]))
            if a := next(same, None):
                shared[b.name] = a
        keys = (
            _key(tuple(shared.values()), matrix.shape[0]),
            _key(tuple(b for b in by if b.name in shared), matrix.shape[1]),
        )
        codes = np.unique(np.concatenate(keys), return_inverse=True)[1]
        kinds = sparse.eye_array(codes.max() + 1, format="csr")[codes]
        A, B = kinds[: len(keys[0])], kinds[len(keys[0]) :]
        read = abs(matrix) + _emptiest(A, B, rows) + _emptiest(B, A, columns).T
        rows, columns = read.nonzero()

        grid = tuple(axis._replace(at=axis.at[rows]) for axis in on)
        names = {index: axis.name for index, axis in shared.items()}
        for index, size, at in by:
            if index not in shared:
                used = [axis.name for axis in grid]
                names[index] = self.letter(size, used) if index in used else index
                grid += (Axis(names[index], size, at[columns]),)
        return rows, columns, grid, names


def _emptiest(A: Matrix, B: Matrix, filled: Array) -> Matrix:
    """Those rows of ABᵀ that have the fewest entries in `filled`."""
    order = np.argsort(np.bincount(filled, minlength=A.shape[0]), kind="stable")
    lengths, chosen = (A @ B.sum(axis=0))[order], np.zeros(A.shape[0])
    chosen[order] = np.cumsum(lengths) - lengths < ZEROS_READ
    return sparse.diags_array(chosen) @ A @ B.T
