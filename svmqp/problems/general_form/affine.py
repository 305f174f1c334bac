"""Sparse affine maps z ↦ Az + offset, with A held as bare (row, column, value) triplets.

Reading a declaration takes dozens of small sparse operations. On SciPy's sparse arrays their
validation alone costs more than solving a small SVM.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from formulations.contract import Array, Matrix
from svmqp.problems.tolerances import JOINED, SAME, SINGULAR

LSQR_STEPS = 200
_NO_INDICES = np.empty(0, np.intp)
_NO_VALUES = np.empty(0)


def scatter(indices: Array, values: Array, length: int) -> Array:
    """The sum of the values that fall on each index."""
    total = np.zeros(length)
    np.add.at(total, indices, values.astype(np.float64, copy=False))  # Faster than `bincount`.
    return total


def scatter_max(indices: Array, values: Array, length: int) -> Array:
    """The largest of the values that fall on each index, and at least zero."""
    largest = np.zeros(length)
    np.maximum.at(largest, indices, values)
    return largest


def exact_solution(A: Matrix, b: Array) -> Array | None:
    """The least-norm x with Ax = b; None if LSQR finds none within `LSQR_STEPS`."""
    x, _, _, residual_norm, *_ = lsqr(A, b, atol=SINGULAR, btol=SINGULAR, iter_lim=LSQR_STEPS)
    return np.asarray(x) if residual_norm <= JOINED * np.linalg.norm(b) else None


class Affine(NamedTuple):
    """z ↦ Az + offset. Entries of A with the same row and column add up."""

    rows: Array
    columns: Array
    values: Array
    offset: Array

    @classmethod
    def constant(cls, offset: Array) -> "Affine":
        """z ↦ offset."""
        return cls(_NO_INDICES, _NO_INDICES, _NO_VALUES, offset)

    @classmethod
    def select(cls, start: int, size: int) -> "Affine":
        """z ↦ z[start : start + size]."""
        rows = np.arange(size)
        return cls(rows, rows + start, np.ones(size), np.zeros(size))

    @classmethod
    def sum_of(cls, parts: Sequence["Affine"]) -> "Affine":
        """The sum of maps that have the same number of rows."""
        rows, columns, values, offsets = zip(*parts, strict=True)
        offset = sum(offsets[1:], offsets[0])
        return cls(np.concatenate(rows), np.concatenate(columns), np.concatenate(values), offset)

    @classmethod
    def stack(cls, parts: Sequence["Affine"]) -> "Affine":
        """The maps one above the other. There may be none."""
        shifted = [cls.constant(_NO_VALUES)]
        start = 0
        for part in parts:
            shifted.append(cls(part.rows + start, part.columns, part.values, part.offset))
            start += part.size
        return cls(*map(np.concatenate, zip(*shifted, strict=True)))

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.offset)

    def __call__(self, z: Array) -> Array:
        return scatter(self.rows, self.values * z.take(self.columns), self.size) + self.offset

    def counts(self) -> Array:
        """How many entries each row has."""
        return np.bincount(self.rows, minlength=self.size)

    def last_in_row(self) -> Array:
        """Which entries are the last of their row, in a `canonical` map."""
        return np.asarray(np.diff(self.rows, append=self.size) > 0)

    def lengths(self) -> Array:
        """The 1-norm of each row of A."""
        return scatter(self.rows, np.abs(self.values), self.size)

    def shared(self, groups: Array, width: int) -> Array:
        """Which columns have entries in more than one group. `groups` has the group of each row."""
        entry_group = groups[self.rows]
        last_group = np.zeros(width, np.intp)
        last_group[self.columns] = entry_group
        shared = np.zeros(width, bool)
        shared[self.columns[last_group[self.columns] != entry_group]] = True
        return shared

    def adjoint(self, weights: Array, width: int) -> Array:
        """Aᵀ·weights."""
        return scatter(self.columns, self.values * weights.take(self.rows), width)

    def minus(self, other: "Affine") -> "Affine":
        """This map less another, which has as many rows."""
        return Affine.sum_of([self, other.times(-1.0)])

    def times(self, factor: Array | float) -> "Affine":
        """Each row times its own factor, or all rows times one factor."""
        per_entry = factor[self.rows] if isinstance(factor, np.ndarray) else factor
        return Affine(self.rows, self.columns, self.values * per_entry, self.offset * factor)

    def magnitudes(self) -> "Affine":
        """z ↦ |A|z + |offset|."""
        return Affine(self.rows, self.columns, np.abs(self.values), np.abs(self.offset))

    def total(self) -> "Affine":
        """The sum of the rows, as a map with one row."""
        rows = np.zeros(len(self.rows), np.intp)
        return Affine(rows, self.columns, self.values, self.offset.sum(keepdims=True))

    def entries(self, keep: Array) -> "Affine":
        """The same rows, with only the entries that the mask keeps."""
        kept = keep.nonzero()[0]
        if len(kept) == len(keep):
            return self
        rows, columns, values, offset = self
        return Affine(rows.take(kept), columns.take(kept), values.take(kept), offset)

    def only(self, keep: Array) -> "Affine":
        """Only the rows that the mask keeps, numbered from zero."""
        rows, columns, values, offset = self.entries(keep.take(self.rows))
        kept = keep.nonzero()[0]
        new_number = np.empty(len(keep), np.intp)
        new_number[kept] = np.arange(len(kept))
        return Affine(new_number.take(rows), columns, values, offset.take(kept))

    def take(self, rows: Array) -> "Affine":
        """These rows in this order, with repeats.

        Indexing in a loop and broadcasting a scalar are common, so they avoid the sorting.
        """
        count = len(rows)
        if count == 1:
            in_row = np.flatnonzero(self.rows == rows[0])
            new_rows = np.zeros(len(in_row), np.intp)
            return Affine(new_rows, self.columns[in_row], self.values[in_row], self.offset[rows])
        if self.size == 1:
            new_rows = np.arange(count).repeat(len(self.rows))
            columns = self.columns[None].repeat(count, 0).ravel()
            values = self.values[None].repeat(count, 0).ravel()
            return Affine(new_rows, columns, values, self.offset[rows])
        by_row = self.rows.argsort(kind="stable")
        counts = self.counts()
        lengths = counts[rows]
        # A row's entries end at these places in `by_row`, and its copy's at these in the result.
        shifts = counts.cumsum()[rows] - lengths.cumsum()
        new_rows = np.arange(count).repeat(lengths)
        taken = by_row[np.arange(len(new_rows)) + shifts[new_rows]]
        return Affine(new_rows, self.columns[taken], self.values[taken], self.offset[rows])

    def after(self, matrix: Matrix) -> "Affine":
        """z ↦ matrix·(Az + offset)."""
        width = int(self.columns.max(initial=0)) + 1
        left = sparse.csr_array(matrix)
        right = self.matrix(width)
        product = left @ right
        adds_rows = np.diff(left.indptr).max(initial=0) > 1
        if adds_rows and np.bincount(self.columns, minlength=1).max() > 1:
            # What cancels is made exactly zero, as the b in (I − 11ᵀ/n)(values + b).
            product = product * (abs(product) > SAME * (abs(left) @ abs(right)))
        product = product.tocoo()
        offset = np.asarray(matrix @ self.offset).ravel()
        return Affine(
            product.row.astype(np.intp), product.col.astype(np.intp), product.data, offset
        )

    def matrix(self, width: int) -> Matrix:
        """A, as a CSR array."""
        return sparse.csr_array((self.values, (self.rows, self.columns)), (self.size, width))

    def canonical(self) -> "Affine":
        """The same map, sorted by row and column, with no duplicate entries and no zeros."""
        keys = self.rows * (self.columns.max(initial=0) + 1) + self.columns
        if (keys[1:] > keys[:-1]).all():
            return self.entries(self.values != 0)
        order = keys.argsort(kind="stable")
        keys = keys.take(order)
        values = self.values.take(order)
        duplicate = keys[1:] == keys[:-1]
        if duplicate.any():
            starts = np.flatnonzero(np.concatenate([[True], ~duplicate]))
            magnitudes = np.add.reduceat(np.abs(values), starts)
            values = np.add.reduceat(values, starts)
            values[np.abs(values) < SAME * magnitudes] = 0
            order = order[starts]
        merged = Affine(self.rows.take(order), self.columns.take(order), values, self.offset)
        return merged.entries(values != 0)
