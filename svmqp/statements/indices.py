"""Finds the indices of variables and multipliers: rows, classes, pairs and subsets.

A declaration arrives as flat vectors and sparse matrices. To print αᵢⱼ for yᵢ > yⱼ, each entry
needs coordinates (a `Grid`), and the set of those needs a rule (made of `Relation`s).
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import permutations
from math import prod
from operator import eq, ge, gt, le, lt, ne
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from formulations.contract import Array, Data, Matrix
from svmqp.statements.notation import (
    Factors,
    Monomial,
    Symbols,
    number,
    stem,
    sub,
    symbol,
    tupled,
    words,
)

LARGEST_GRID = 4_000_000
"""The most tuples that are gone through to find the rule of a subset."""
ZEROS_READ = 100_000
"""A sparse matrix is read at its nonzeros, and at this many places in its emptiest lines."""
FEW_VALUES = 3
"""So many values may be named one by one."""
MOST_CONDITIONS = 3
"""A subset whose rule would be longer gets a letter instead."""
LARGEST_SIZE_DIFFERENCE = 2
"""Two indices are compared only if their ranges differ by no more, as n and n − 1 do."""
_TESTS = {"=": eq, "≠": ne, ">": gt, "<": lt, "≥": ge, "≤": le}


class Relation(NamedTuple):
    """A condition on indices, such as m ≠ yᵢ."""

    left: str
    sign: str
    right: str
    holds: Array
    """Whether it is true, for each entry."""

    @property
    def math(self) -> str:
        return f"{self.left} {self.sign} {self.right}"


class Axis(NamedTuple):
    """An index such as i, or a column of the data at an index, such as yᵢ."""

    name: str
    size: int
    """It runs from 0 to size − 1. Zero for a column of the data that has other values."""
    at: Array
    """Its value for each entry."""

    def compared(self, sign: str, value: float) -> Relation:
        return Relation(self.name, sign, number(value), _TESTS[sign](self.at, value))


Grid: TypeAlias = tuple[Axis, ...]
"""The coordinates of the entries of a vector."""


class Summand(NamedTuple):
    """constant·factors·[relation], one part of the formula for an array's typical entry."""

    constant: Monomial
    factors: Factors = ()
    """The entries of known arrays, such as yᵢ."""
    relation: Relation | None = None


class MatrixEntries(NamedTuple):
    """Some entries of a matrix, with the indices of their rows and then those of their columns."""

    rows: Array
    columns: Array
    grid: Grid
    renaming: Mapping[str, str]
    """The name in `grid` of each index of the columns."""


def names_of(grid: Grid) -> list[str]:
    return [axis.name for axis in grid]


class Indices:
    """Gives out the letters of indices, and finds the rules that they follow."""

    def __init__(self, data: Data, symbols: Symbols) -> None:
        self._n = data.n
        self._symbols = symbols
        self._letters_by_size = defaultdict[int, list[str]](list)
        self._letters_by_size[data.n] = [symbols.fresh("iI"), symbols.fresh("jJ")]
        self._set_names: dict[tuple[object, ...], str] = {}
        self._labels = [
            _label_axis(str(name), column, data.n)
            for name, column in [("y", data.y), *data.extras.items()]
            if column.ndim == 1
        ]

    def letter(self, size: int, used: Collection[str] = ()) -> str:
        """Return a letter, not among those `used`, that runs from 0 to size − 1 everywhere."""
        for letter in self._letters_by_size[size]:
            if letter not in used:
                return letter
        letter = self._symbols.fresh("mlprthvea")
        self._letters_by_size[size].append(letter)
        self._symbols.legend[letter] = f"{letter} = 0, …, {size - 1}"
        return letter

    def lettered(self, sizes: Collection[int], coordinates: Collection[Array]) -> Grid:
        """Return a grid with a letter of its own for each coordinate."""
        grid: Grid = ()
        for size, at in zip(sizes, coordinates, strict=True):
            grid = self._extended(grid, size, at)
        return grid

    def _extended(self, grid: Grid, size: int, at: Array) -> Grid:
        return (*grid, Axis(self.letter(size, names_of(grid)), size, at))

    def with_labels(self, grid: Grid) -> Grid:
        """Return the grid, followed by the target and the extras at each index that is a row."""
        return grid + tuple(
            Axis(sub(label.name, axis.name), label.size, label.at[axis.at])
            for axis in grid
            if axis.size == self._n
            for label in self._labels
        )

    def relations(self, grid: Grid) -> Iterator[Relation]:
        """Yield the candidate relations: equations first, and of those the last index's first."""
        labels = self.with_labels(grid)[len(grid) :]
        pairs = [(a, b) for a in grid[::-1] for b in grid + labels if b.size and a is not b]
        pairs += [(a, b) for a, b in permutations(labels, 2) if stem(a.name) == stem(b.name)]
        pairs = [(a, b) for a, b in pairs if abs(a.size - b.size) <= LARGEST_SIZE_DIFFERENCE]
        for a, b in pairs:
            for shift, suffix in (0, ""), (1, " + 1"), (-1, " − 1"):
                yield Relation(a.name, "=", b.name + suffix, a.at == b.at + shift)
        for sign in "≠><≥":
            for a, b in pairs:
                yield Relation(a.name, sign, b.name, _TESTS[sign](a.at, b.at))
        for label in labels:
            values = np.unique(label.at)
            if len(values) <= FEW_VALUES:
                yield from (label.compared("=", value) for value in values)

    def inferred(self, matrix: Matrix, columns: Grid) -> Grid | None:
        """Return indices for a matrix's rows, taken from the columns at which they are nonzero.

        The row of f(xᵢ) − f(xⱼ) gets (i, j). The result is None unless every row has one entry,
        or every row two, and their indices tell the rows apart.
        """
        counts = np.diff(matrix.indptr)
        if np.ptp(counts) or counts[0] not in (1, 2):
            return None
        n_rows = len(counts)
        negative_first = np.argsort(np.sign(matrix.data).reshape(n_rows, -1), kind="stable")
        entries = np.take_along_axis(matrix.indices.reshape(n_rows, -1), negative_first, 1)
        grid: Grid = ()
        for column_of_row in entries.T:
            for axis in columns:
                at = axis.at[column_of_row]
                # An index is of no use if it is constant, or a known one plus a constant.
                if np.ptp(at) and all(np.ptp(at - known.at) for known in self.with_labels(grid)):
                    grid = self._extended(grid, axis.size, at)
        n_distinct = len(np.unique(_flat_index(grid, n_rows)))
        return grid if n_distinct == n_rows else None

    def domain(self, grid: Grid) -> tuple[str, ...]:
        """Return conditions that hold for just the grid's entries: a rule, or (i, j) ∈ P."""
        if not grid:
            return ()
        n_entries = len(grid[0].at)
        n_tuples = prod(axis.size for axis in grid)
        if n_entries == n_tuples:
            return ()
        members = _flat_index(grid, n_entries)
        rule = self._rule(grid, members) if n_tuples <= LARGEST_GRID else ()
        return rule or (f"{tupled(names_of(grid))} ∈ {self._set_name(grid, members)}",)

    def _set_name(self, grid: Grid, members: Array) -> str:
        key = (*(axis.size for axis in grid), np.sort(members).tobytes())
        if key not in self._set_names:
            if len(grid) > 1:
                name = self._symbols.fresh("PQTU")
                kind = "pairs"
            else:
                name = self._symbols.fresh("STUV")
                kind = "rows" if grid[0].size == self._n else "indices"
            self._symbols.legend[name] = f"{name} = " + words(f"a set of {len(members)} {kind}")
            self._set_names[key] = name
        return self._set_names[key]

    def _rule(self, grid: Grid, members: Array) -> tuple[str, ...]:
        """Return a few relations that together hold for just the members, or none if it fails.

        Of the relations that all members meet, each step takes the one that leaves fewest tuples.
        """
        tuples = np.indices([axis.size for axis in grid], np.int32).reshape(len(grid), -1)
        full = tuple(axis._replace(at=at) for axis, at in zip(grid, tuples, strict=True))
        valid = [relation for relation in self.relations(full) if relation.holds[members].all()]
        for axis in self.with_labels(full):
            low = axis.at[members].min()
            high = axis.at[members].max()
            if low == high:
                valid.append(axis.compared("=", low))
            elif axis.size:
                valid += [axis.compared("≥", low), axis.compared("≤", high)]

        remaining = np.ones(tuples.shape[1], bool)
        rule = []
        for _ in range(MOST_CONDITIONS):
            best = min(valid, key=lambda relation: np.count_nonzero(remaining & relation.holds))
            remaining &= best.holds
            rule.append(best.math)
            if np.count_nonzero(remaining) == len(members):
                return tuple(rule)
        return ()

    def entries(self, matrix: Matrix, of_rows: Grid, of_columns: Grid) -> MatrixEntries:
        """Return the entries that a formula for the matrix has to match, with their indices.

        Where the matrix is diagonal in an index, its rows and its columns share that index.
        """
        rows, columns = matrix.nonzero()
        shared = {}
        for b in of_columns:
            for a in of_rows:
                if a.size == b.size and np.array_equal(a.at[rows], b.at[columns]):
                    shared[b.name] = a
                    break
        row_keys = _flat_index(tuple(shared.values()), matrix.shape[0])
        column_keys = _flat_index(tuple(b for b in of_columns if b.name in shared), matrix.shape[1])
        rows, columns = _nonzeros_and_some_zeros(matrix, row_keys, column_keys)

        grid = tuple(axis._replace(at=axis.at[rows]) for axis in of_rows)
        renaming = {name: axis.name for name, axis in shared.items()}
        for name, size, at in of_columns:
            if name not in shared:
                used = names_of(grid)
                renaming[name] = self.letter(size, used) if name in used else name
                grid += (Axis(renaming[name], size, at[columns]),)
        return MatrixEntries(rows, columns, grid, renaming)


def _label_axis(name: str, column: Array, n_rows: int) -> Axis:
    """Return a column of the data as an axis. It has a size if its values can serve as indices."""
    if column.dtype.kind not in "biuf":
        _, column = np.unique(column.astype(str), return_inverse=True)
    is_index = (column >= 0) & (column < n_rows) & (column == np.floor(column))
    if is_index.all():
        return Axis(symbol(name), int(column.max()) + 1, column.astype(int))
    return Axis(symbol(name), 0, column.astype(float))


def _flat_index(grid: Grid, n_entries: int) -> Array:
    """Return one number for each entry's tuple of indices."""
    if not grid:
        return np.zeros(n_entries, int)
    return np.ravel_multi_index([axis.at for axis in grid], [axis.size for axis in grid])


def _nonzeros_and_some_zeros(
    matrix: Matrix, row_keys: Array, column_keys: Array
) -> tuple[Array, Array]:
    """Return the places of the nonzeros, and of the zeros at which a formula is likeliest to fail.

    Those are in the emptiest rows and columns. A zero counts only where the keys of its row and
    its column agree, since the shared indices account for all others.
    """
    rows, columns = matrix.nonzero()
    _, codes = np.unique(np.concatenate([row_keys, column_keys]), return_inverse=True)
    one_hot = sparse.eye_array(codes.max() + 1, format="csr")[codes]
    A = one_hot[: len(row_keys)]
    B = one_hot[len(row_keys) :]
    read = abs(matrix) + _emptiest_rows(A, B, rows) + _emptiest_rows(B, A, columns).T
    rows, columns = read.nonzero()
    return rows, columns


def _emptiest_rows(A: Matrix, B: Matrix, nonzero_rows: Array) -> Matrix:
    """Return about ZEROS_READ entries of ABᵀ, in the rows that occur least in `nonzero_rows`."""
    order = np.argsort(np.bincount(nonzero_rows, minlength=A.shape[0]), kind="stable")
    lengths = (A @ B.sum(axis=0))[order]
    chosen = np.zeros(A.shape[0])
    chosen[order] = np.cumsum(lengths) - lengths < ZEROS_READ
    return sparse.diags_array(chosen) @ A @ B.T
