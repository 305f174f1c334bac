"""The M of c = Mx + m: how a dual's variables make up the coefficients of the points."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.kernels.gram import Gram, distinct_points
from svmqp.problems.affine import scatter
from svmqp.runtime.compiling import compiled
from svmqp.runtime.lazy import cached_property

SHORT_COLUMN = 16
"""Up to this many entries, a column's diagonal entry of MᵀKM is added up pair by pair."""
TILE_ENTRIES = 1 << 23
"""The most of K that is held at once for a block of MᵀKM."""


class CoefficientMap(ABC):
    """Points × variables."""

    n_points: int
    in_kernel: Array
    """Which variables have a column that is not empty. The others serve only equalities."""

    @staticmethod
    def of(
        variables: Array, points: Array, values: Array, shape: tuple[int, int]
    ) -> "CoefficientMap":
        """From the entries of Mᵀ."""
        in_kernel = np.bincount(variables, minlength=shape[0]) > 0
        if len(variables) > np.count_nonzero(in_kernel) or (values != 1).any():
            return SparseMap(sparse.csr_array((values, (variables, points)), shape))
        point = np.zeros(shape[0], np.intp)
        point[variables] = points
        return Selection(point, in_kernel, shape[1])

    @abstractmethod
    def __matmul__(self, x: Array) -> Array: ...

    @abstractmethod
    def take(self, variables: Array) -> Self: ...

    @abstractmethod
    def transposed(self) -> Matrix:
        """Mᵀ, as a CSR array."""

    @property
    @abstractmethod
    def sites(self) -> Array:
        """The points in use, in order."""

    def on_sites(self) -> Matrix:
        """Mᵀ, without the columns of other points."""
        rows, place = self.transposed(), np.zeros(self.n_points, np.int32)
        place[self.sites] = np.arange(len(self.sites))
        shape = rows.shape[0], len(self.sites)
        return sparse.csr_array((rows.data, place[rows.indices], rows.indptr), shape)

    def points_of(self, variables: Array) -> Array:
        """Which points the marked variables have."""
        used = np.zeros(self.n_points, bool)
        used[self.take(np.flatnonzero(variables)).sites] = True
        return used

    @abstractmethod
    def adjoint(self, at_points: Callable[[Array], Array]) -> Array:
        """Mᵀv, for a v that is computed only at the points in use."""

    @abstractmethod
    def rows_of(self, table: Matrix) -> Matrix:
        """Mᵀ·table."""

    @abstractmethod
    def sizes(self, at_points: Array) -> Array:
        """|M|ᵀv."""

    @abstractmethod
    def block(self, gram: Gram, other: Self, dtype: Any) -> Array:
        """MᵀK·other."""

    @abstractmethod
    def diagonal(self, gram: Gram) -> Array:
        """Of MᵀKM."""


class Selection(CoefficientMap):
    """Each variable adds itself to one coefficient at most, so the Hessian is K itself."""

    def __init__(self, point: Array, in_kernel: Array, n_points: int) -> None:
        self.point, self.in_kernel, self.n_points = point, in_kernel, n_points
        self._outside = np.flatnonzero(~in_kernel)

    def __matmul__(self, x: Array) -> Array:
        return scatter(self.point, x * self.in_kernel, self.n_points)

    def take(self, variables: Array) -> Self:
        return type(self)(self.point[variables], self.in_kernel[variables], self.n_points)

    def transposed(self) -> Matrix:
        inside, starts = self.point[self.in_kernel], np.append(0, np.cumsum(self.in_kernel))
        shape = len(self.point), self.n_points
        return sparse.csr_array((np.ones(len(inside)), inside, starts), shape)

    @cached_property
    def sites(self) -> Array:
        return np.flatnonzero(np.bincount(self.point[self.in_kernel]))

    @cached_property
    def _sites(self) -> tuple[Array, Array | slice]:
        """The points in use, each once, and each variable's place among them."""
        sites, place = distinct_points(self.point, self.n_points)
        return (self.point, slice(None)) if len(sites) == len(self.point) else (sites, place)

    def adjoint(self, at_points: Callable[[Array], Array]) -> Array:
        sites, place = self._sites
        values = at_points(sites)[place]
        values[self._outside] = 0
        return values

    def rows_of(self, table: Matrix) -> Matrix:
        if self.in_kernel.all() and np.array_equal(self.point, np.arange(self.n_points)):
            return table
        if not sparse.issparse(table):
            rows = table.take(self.point, axis=0)
            rows[self._outside] = 0
            return rows
        rows = table[self.point[self.in_kernel]]
        starts = rows.indptr[np.append(0, np.cumsum(self.in_kernel))]
        return sparse.csr_array((rows.data, rows.indices, starts), (len(self.point), rows.shape[1]))

    def sizes(self, at_points: Array) -> Array:
        return np.asarray(at_points[self.point] * self.in_kernel)

    def block(self, gram: Gram, other: Self, dtype: Any) -> Array:
        K = gram.block(self.point, other.point, dtype)
        K[self._outside] = K[:, other._outside] = 0
        return K

    def diagonal(self, gram: Gram) -> Array:
        return self.sizes(gram.diag)


class SparseMap(CoefficientMap):
    """A variable may couple points, as a ranked pair does, or the outputs of one."""

    def __init__(self, transposed: Matrix) -> None:
        self._rows, self.n_points = transposed, transposed.shape[1]
        self.in_kernel = np.diff(transposed.indptr) > 0

    def __matmul__(self, x: Array) -> Array:
        return np.asarray(x @ self._rows)

    def take(self, variables: Array) -> Self:
        return type(self)(self._rows[variables])

    def transposed(self) -> Matrix:
        return self._rows

    @cached_property
    def sites(self) -> Array:
        return np.flatnonzero(np.bincount(self._rows.indices))

    @cached_property
    def _sites(self) -> tuple[Array, Matrix]:
        return self.sites, self.on_sites()

    @cached_property
    def _magnitudes(self) -> Matrix:
        return abs(self._rows)

    def adjoint(self, at_points: Callable[[Array], Array]) -> Array:
        sites, rows = self._sites
        return np.asarray(rows @ at_points(sites)) if len(sites) else np.zeros(rows.shape[0])

    def rows_of(self, table: Matrix) -> Matrix:
        return self._rows @ table

    def sizes(self, at_points: Array) -> Array:
        return np.asarray(self._magnitudes @ at_points)

    def block(self, gram: Gram, other: Self, dtype: Any) -> Array:
        (sites, rows), (other_sites, other_rows) = self._sites, other._sites
        block = np.zeros((rows.shape[0], other_rows.shape[0]), dtype)
        own, theirs = (_by_site(part) for part in (rows, other_rows))
        step = max(TILE_ENTRIES // (len(other_sites) + 1), 1)
        for down, across in gram.diagonal_blocks(sites, other_sites):
            for start in range(down.start, down.stop, step):
                tile = gram.block(
                    sites[start : min(start + step, down.stop)], other_sites[across], dtype
                )
                _add_block(block, tile, own, start, theirs, across.start)
        return block

    def diagonal(self, gram: Gram) -> Array:
        rows, count = self._rows, np.diff(self._rows.indptr)
        owner = np.repeat(np.arange(len(count)), count)
        total = scatter(owner, rows.data**2 * gram.diag[rows.indices], len(count))
        first = np.flatnonzero((count <= SHORT_COLUMN)[owner])
        for gap in range(1, SHORT_COLUMN):
            first = first[first + gap < rows.indptr[owner[first] + 1]]
            if not len(first):
                break
            entries = gram.entries(rows.indices[first], rows.indices[first + gap])
            both = 2 * rows.data[first] * rows.data[first + gap]
            total += scatter(owner[first], both * entries, len(count))
        for j in np.flatnonzero(count > SHORT_COLUMN):
            own = slice(rows.indptr[j], rows.indptr[j + 1])
            points, values = rows.indices[own], rows.data[own]
            total[j] = values @ gram.product(points, points, values)
        return total


def _by_site(rows: Matrix) -> tuple[Array, Array, Array]:
    columns = rows.tocsc()
    return columns.data, columns.indices.astype(np.uint32), columns.indptr.astype(np.int64)


@compiled
def _add_block(
    block: Array,
    K: Array,
    own: tuple[Array, Array, Array],
    top: int,
    theirs: tuple[Array, Array, Array],
    left: int,
) -> None:
    """Add the part of MᵀKM that comes from this tile of K, which starts at (top, left)."""
    values, variables, starts = own
    other_values, others, other_starts = theirs
    spread = np.empty(block.shape[1], block.dtype)
    first, end = other_starts[left], other_starts[left + K.shape[1]]
    site = np.empty(end - first, np.uint32)
    for q in range(K.shape[1]):
        for entry in range(other_starts[left + q], other_starts[left + q + 1]):
            site[entry - first] = q
    other_values, others = other_values[first:end], others[first:end]
    for p in range(len(K)):
        row, begin, stop = K[p], starts[top + p], starts[top + p + 1]
        if (stop - begin) * len(site) > len(site) + len(spread):
            for j in range(len(spread)):
                spread[j] = 0
            for b in range(len(site)):
                spread[others[b]] += other_values[b] * row[site[b]]
            for a in range(begin, stop):
                target, value = block[variables[a]], block.dtype.type(values[a])
                for j in range(len(spread)):
                    target[j] += value * spread[j]
        else:
            for a in range(begin, stop):
                target = block[variables[a]]
                for b in range(len(site)):
                    target[others[b]] += values[a] * other_values[b] * row[site[b]]
