"""Sparse affine maps as bare triplets.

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

_NO_INDICES, _NO_VALUES = np.empty(0, np.intp), np.empty(0)


def scatter(indices: Array, values: Array, length: int) -> Array:
    """The sum of the values that fall on each index."""
    total = np.zeros(length)
    np.add.at(total, indices, values.astype(np.float64, copy=False))  # It beats `bincount`.
    return total


def scatter_max(indices: Array, values: Array, length: int) -> Array:
    """The largest of the values that fall on each index, and at least zero."""
    largest = np.zeros(length)
    np.maximum.at(largest, indices, values)
    return largest


def exact_solution(A: Matrix, b: Array) -> Array | None:
    """The shortest x with Ax = b; None if there is none, or it does not come quickly."""
    x, _, _, missed, *_ = lsqr(A, b, atol=SINGULAR, btol=SINGULAR, iter_lim=200)
    return np.asarray(x) if missed <= JOINED * np.linalg.norm(b) else None


class Affine(NamedTuple):
    """z ↦ Az + offset. Entries of A that share a place add up."""

    rows: Array
    columns: Array
    values: Array
    offset: Array

    @classmethod
    def constant(cls, offset: Array) -> "Affine":
        return cls(_NO_INDICES, _NO_INDICES, _NO_VALUES, offset)

    @classmethod
    def select(cls, start: int, size: int) -> "Affine":
        """z[start : start + size]."""
        rows = np.arange(size)
        return cls(rows, rows + start, np.ones(size), np.zeros(size))

    @classmethod
    def sum_of(cls, parts: Sequence["Affine"]) -> "Affine":
        rows, columns, values, offsets = zip(*parts, strict=True)
        offset = sum(offsets[1:], offsets[0])
        return cls(np.concatenate(rows), np.concatenate(columns), np.concatenate(values), offset)

    @classmethod
    def stack(cls, parts: Sequence["Affine"]) -> "Affine":
        shifted, start = [cls.constant(_NO_VALUES)], 0
        for part in parts:
            shifted.append(cls(part.rows + start, *part[1:]))
            start += part.size
        return cls(*map(np.concatenate, zip(*shifted, strict=True)))

    @property
    def size(self) -> int:
        return len(self.offset)

    def __call__(self, z: Array) -> Array:
        return scatter(self.rows, self.values * z.take(self.columns), self.size) + self.offset

    def counts(self) -> Array:
        """How many entries each row has."""
        return np.bincount(self.rows, minlength=self.size)

    def lengths(self) -> Array:
        """The sum of the sizes of each row's entries."""
        return scatter(self.rows, np.abs(self.values), self.size)

    def shared(self, groups: Array, width: int) -> Array:
        """Which columns have entries in more than one group. `groups` has that of each row."""
        of_entry, one, shared = groups[self.rows], np.zeros(width, np.intp), np.zeros(width, bool)
        one[self.columns] = of_entry
        shared[self.columns[one[self.columns] != of_entry]] = True
        return shared

    def adjoint(self, weights: Array, width: int) -> Array:
        """Aᵀ·weights."""
        return scatter(self.columns, self.values * weights.take(self.rows), width)

    def minus(self, other: "Affine") -> "Affine":
        return Affine.sum_of([self, other.times(-1.0)])

    def times(self, factor: Array | float) -> "Affine":
        """Each row times its own factor, or all times one."""
        per_entry = factor[self.rows] if isinstance(factor, np.ndarray) else factor
        return Affine(self.rows, self.columns, self.values * per_entry, self.offset * factor)

    def magnitudes(self) -> "Affine":
        return Affine(self.rows, self.columns, np.abs(self.values), np.abs(self.offset))

    def total(self) -> "Affine":
        return Affine(self.rows * 0, self.columns, self.values, self.offset.sum(keepdims=True))

    def entries(self, keep: Array) -> "Affine":
        """The same rows, with only some of the entries."""
        places = keep.nonzero()[0]
        if len(places) == len(keep):
            return self
        rows, columns, values, offset = self
        return Affine(rows.take(places), columns.take(places), values.take(places), offset)

    def only(self, keep: Array) -> "Affine":
        """The rows where the mask holds."""
        rows, columns, values, offset = self.entries(keep.take(self.rows))
        kept, place = keep.nonzero()[0], np.empty(len(keep), np.intp)
        place[kept] = np.arange(len(kept))
        return Affine(place.take(rows), columns, values, offset.take(kept))

    def take(self, rows: Array) -> "Affine":
        """These rows in this order, with repeats."""
        count = len(rows)
        if (
            count == 1
        ):  # As in a loop over the rows, where a sparse product would be the whole cost.
            own = np.flatnonzero(self.rows == rows[0])
            return Affine(0 * own, self.columns[own], self.values[own], self.offset[rows])
        if self.size == 1:
            repeated = np.arange(count).repeat(len(self.rows))
            columns, values = (own[None].repeat(count, 0).ravel() for own in self[1:3])
            return Affine(repeated, columns, values, self.offset[rows])
        return self.after(
            sparse.csr_array((np.ones(count), rows, np.arange(count + 1)), (count, self.size))
        )

    def after(self, matrix: Matrix) -> "Affine":
        """matrix @ self."""
        width = int(self.columns.max(initial=0)) + 1
        left, right = sparse.csr_array(matrix), self.matrix(width)
        product = left @ right
        adds_rows = np.diff(left.indptr).max(initial=0) > 1
        if adds_rows and np.bincount(self.columns, minlength=1).max() > 1:
            # What cancels is zero, as in (I − 1/n)·b.
            product = product * (abs(product) > SAME * (abs(left) @ abs(right)))
        product = product.tocoo()
        rows, columns = product.row.astype(np.intp), product.col.astype(np.intp)
        return Affine(rows, columns, product.data, np.asarray(matrix @ self.offset).ravel())

    def matrix(self, width: int) -> Matrix:
        return sparse.csr_array((self.values, (self.rows, self.columns)), (self.size, width))

    def canonical(self) -> "Affine":
        """Sorted by row and column, with one nonzero entry per place."""
        place = self.rows * (self.columns.max(initial=0) + 1) + self.columns
        if (place[1:] > place[:-1]).all():
            return self.entries(self.values != 0)
        order = place.argsort(kind="stable")
        place, values = place.take(order), self.values.take(order)
        repeated = place[1:] == place[:-1]
        if repeated.any():
            first = np.flatnonzero(np.concatenate([[True], ~repeated]))
            size = np.add.reduceat(np.abs(values), first)
            order, values = order[first], np.add.reduceat(values, first)
            values[np.abs(values) < SAME * size] = 0
        merged = Affine(self.rows.take(order), self.columns.take(order), values, self.offset)
        return merged.entries(values != 0)
