"""The kernel matrix of a set of points, as an operator: computed, cached or held whole.

`cache` is imported where it is first needed, because numba is slow to import.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.linalg
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.kernels import tuning
from svmqp.kernels.stretches import Stretches
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import require_memory
from svmqp.runtime.threads import map_slices

if TYPE_CHECKING:
    from svmqp.kernels.cache import KernelCache

EPS = float(np.finfo(np.float64).eps)


def dense(matrix: Matrix) -> Array:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)


def stacked(blocks: Sequence[Matrix]) -> Matrix:
    """Stack matrices vertically. The result is sparse if the first of them is."""
    if sparse.issparse(blocks[0]):
        return sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    rows = sum(block.shape[0] for block in blocks)
    require_memory(rows, blocks[0].shape[1], "This formulation", "Pass sparse X")
    return np.vstack([dense(block) for block in blocks])


def row_norms2(X: Matrix) -> Array:
    """‖x‖² for each row."""
    if sparse.issparse(X):
        X = X.tocsr()
        # All entries go into one column, so that the work does not grow with the width.
        squares = type(X)((X.data**2, np.zeros_like(X.indices), X.indptr), (X.shape[0], 1))
        return np.asarray(squares @ np.ones(1))
    return np.asarray(np.einsum("ij,ij->i", X, X))


def sum_by(groups: Array, weights: Array, length: int) -> Array:
    """Sum the entries, or rows, of `weights` by their group, which is a number under `length`."""
    sums = np.zeros((length, *weights.shape[1:]))
    np.add.at(sums, groups, weights)
    return sums


def distinct_points(points: Array, limit: int) -> tuple[Array, Array]:
    """`np.unique(points, return_inverse=True)` without a sort, for integers under `limit`."""
    present = np.zeros(limit, bool)
    present[points] = True
    distinct = present.nonzero()[0]
    place = np.empty(limit, np.min_scalar_type(len(distinct)))  # A short table stays in the cache.
    place[distinct] = np.arange(len(distinct))
    return distinct, place[points].astype(np.intp)


def first_copies(X: Matrix) -> Array | None:
    """For each row, the first row equal to it; None if all rows differ."""
    # Rows are grouped by a hash, their product with an irregular vector. It is not left to BLAS,
    # which may round equal rows differently, depending on where they stand.
    probe = np.cos(np.arange(1.0, X.shape[1] + 1) ** 2)
    key = X @ probe if sparse.issparse(X) else np.einsum("ij,j->i", X, probe)
    ordered = np.sort(key)
    differs = ordered[1:] != ordered[:-1]
    if differs.all():
        return None
    starts_group = np.append(True, differs)
    order = np.argsort(key)
    first_of_group = np.minimum.reduceat(order, starts_group.nonzero()[0])
    copies = np.empty(len(key), np.intp)
    copies[order] = first_of_group[np.cumsum(starts_group) - 1]

    later = np.flatnonzero(copies != np.arange(len(key)))
    differences = np.asarray((X[later] != X[copies[later]]).sum(axis=1))
    collided = later[differences > 0]
    copies[collided] = collided
    return copies


def low_rank_root(K: Array) -> Array:
    """Φ with ΦΦᵀ = K and as many columns as K's numerical rank, by pivoted Cholesky."""
    scale = np.sqrt(np.abs(K.diagonal()))
    scale[scale == 0] = 1
    K = K / scale / scale[:, None]
    lower, pivots, rank, _ = scipy.linalg.lapack.dpstrf(K.T, lower=True, overwrite_a=True)
    root = np.tril(lower[:, : max(rank, 1)])
    return np.asarray(root[np.argsort(pivots)] * scale[:, None])


class Gram(ABC):
    """K[i, j] = k(xᵢ, xⱼ). Float32 results are for search only; float64 ones are exact."""

    features: Matrix | None = None
    """Φ with K = ΦΦᵀ, for the linear kernel."""
    dense_blocks: Sequence[Array] = ()
    """The blocks of a block-diagonal Φ, if they are dense."""
    origin: Array | None = None
    """For a centred kernel matrix, shares of the points that add up to 1 and whose mean is 0."""
    entry_cost = tuning.UNKNOWN_COST
    """Rough nanoseconds for one float32 entry, to choose between methods."""

    def __init__(self, diag: Array) -> None:
        self.diag = diag
        self.everything = np.arange(len(diag))

    @abstractmethod
    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        """K[rows][:, columns], as a new array."""

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        """K[rows][:, columns] @ weights, for one column of weights or several, tile by tile."""
        return self._tiled(lambda tile: tile @ weights, rows, columns, dtype)

    def blocks(self, stretches: Stretches, dtype: Any = np.float64) -> Array:
        """Compute each of the listed blocks, and return them flattened, one after another."""
        rows, columns, _ = stretches
        blocks = [
            self.block(rows[down], columns[across], dtype).ravel()
            for down, across in stretches.spans()
            if len(rows[down]) and len(columns[across])
        ]
        return np.concatenate(blocks) if blocks else np.empty(0, dtype)

    def products(self, stretches: Stretches, weights: Array, dtype: Any = np.float64) -> Array:
        """Multiply each listed block by its part of `weights`, and join the results.

        `weights` lines up with `stretches.columns`, and the result with `stretches.rows`.
        """
        rows, columns, _ = stretches
        sums = np.zeros(len(rows))
        for down, across in stretches.spans():
            if len(rows[down]) and len(columns[across]):
                sums[down] = self.product(rows[down], columns[across], weights[across], dtype)
        return sums

    def entries(self, rows: Array, columns: Array) -> Array:
        """K[i, j] for each pair of a row and a column, from the diagonals of small blocks."""
        step = 8 * tuning.FEWEST_ROWS
        pieces = [slice(start, start + step) for start in range(0, len(rows), step)]
        return np.concatenate([self.block(rows[s], columns[s]).diagonal() for s in pieces])

    def diagonal_blocks(self, rows: Array, columns: Array) -> list[tuple[slice, slice]]:
        """Pairs of slices of the sorted `rows` and `columns`; outside their blocks, K is zero."""
        if not len(rows) or not len(columns):
            return []
        return [(slice(0, len(rows)), slice(0, len(columns)))]

    def magnitude(self, columns: Array, weights: Array) -> Array:
        """|K[:, columns]| @ |weights|: what the rounding error of a product is proportional to."""
        size = np.abs(weights)
        return self._tiled(lambda tile: np.abs(tile) @ size, self.everything, columns, np.float64)

    def rounding(self, coef: Array, negligible: float) -> Array:
        """The rounding error of K·coef at each point, or a cheap bound if that is negligible."""
        bound = EPS * self.lengths * (self.lengths @ np.abs(coef))
        if bound.max() <= negligible:
            return np.asarray(bound)
        used = np.flatnonzero(coef)
        return EPS * self.magnitude(used, coef[used])

    @cached_property
    def copies(self) -> Array | None:
        """For each point, the first point known to be equal to it; None if none is repeated."""
        return None

    def times(self, coef: Array) -> Array:
        """K·coef, with the work for a repeated point done once."""
        copies = self.copies
        if copies is None:
            return self.exact_product(self.everything, coef)
        distinct = np.flatnonzero(copies == self.everything)
        return self.exact_product(distinct, sum_by(copies, coef, len(coef)))[copies]

    def exact_product(self, rows: Array, coef: Array) -> Array:
        """Compute K·coef in float64 at `rows`, in an array like coef. Read only those rows of it.

        Where entries are costly and many coefficients are nonzero, K's symmetry halves the work.
        """
        in_support = np.asarray(coef.reshape(len(coef), -1).any(axis=1))
        support = np.flatnonzero(in_support)
        result = np.zeros(coef.shape)
        fewest = max(tuning.MIRRORED_SUPPORT, tuning.MIRRORED_SHARE * len(rows))
        if self.entry_cost < tuning.COSTLY or not fewest <= len(support) <= len(rows):
            result[rows] = self.product(rows, support, coef[support])
            return result

        others = rows[~in_support[rows]]
        result[others] = self.product(others, support, coef[support])
        # Among the support, each entry of the lower triangle serves for its mirror image too.
        for start in range(0, len(support), tuning.STRIP):
            columns = support[start : start + tuning.STRIP]
            below = support[start + tuning.STRIP :]
            strip = self.block(support[start:], columns)
            result[support[start:]] += strip @ coef[columns]
            result[columns] += strip[len(columns) :].T @ coef[below]
        return result

    def remembering(self) -> "Gram":
        """This matrix with a cache of rows, if that pays for a solver that asks for them often."""
        return self

    def centred(self) -> "tuple[Gram, Array, Array] | None":
        """The Gram matrix of φᵢ − μ, ⟨φᵢ − μ, μ⟩ for each point, and μ's dual vector.

        That vector gives ⟨μ, w⟩ from w for the linear kernel, and from coef otherwise. Kernels
        that gain nothing from a shift give None.
        """
        return None

    def matrix(self, purpose: str = "An explicit kernel QP") -> Array:
        """All of K, if the memory limit allows. `purpose` starts the message if it does not."""
        n = len(self.diag)
        require_memory(n, n, purpose, 'Use backend="native", which never forms it')
        return self.block(self.everything, self.everything)

    def factor(self) -> Matrix:
        """Φ with K = ΦΦᵀ."""
        return low_rank_root(self.matrix()) if self.features is None else self.features

    @cached_property
    def lengths(self) -> Array:
        """A bound ℓ with |K[i, j]| ≤ ℓᵢℓⱼ: ‖φᵢ‖, if K is positive semidefinite."""
        return np.asarray(np.sqrt(np.abs(self.diag)))

    def _tiled(
        self, reduce: Callable[[Array], Array], rows: Array, columns: Array, dtype: Any
    ) -> Array:
        """Cut K[rows][:, columns] into tiles of rows, `reduce` each, and join the results."""
        if not len(rows) or not len(columns):
            return reduce(np.zeros((len(rows), len(columns))))
        step = tuning.tile_rows(len(columns))
        pieces = map_slices(lambda s: reduce(self.block(rows[s], columns, dtype)), len(rows), step)
        return np.concatenate(pieces)


class PointGram(Gram):
    """A kernel function on the rows of X, which can also meet new points."""

    def __init__(self, kernel: Callable[[Matrix, Matrix], Array], X: Matrix, diag: Array) -> None:
        super().__init__(diag)
        self.kernel, self.X = kernel, X

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        return self.kernel(self.X[rows], self.X[columns])

    @cached_property
    def copies(self) -> Array | None:
        return first_copies(self.X)

    def remembering(self) -> Gram:
        if self.entry_cost < tuning.COSTLY or len(self.diag) <= tuning.STRIP:
            return self
        from svmqp.kernels.cache import KernelCache

        return CachedGram(self, KernelCache(self, np.float32), self.everything)

    def against(self, new: Matrix) -> Array:
        """The matrix of k between the `new` rows and the rows of X."""
        return self.kernel(new, self.X)

    def at(self, new: Matrix, weights: Array) -> Array:
        """k(new, X) @ weights, for one column of weights or several."""
        step = tuning.tile_rows(len(weights))
        return np.concatenate(
            map_slices(lambda s: self.kernel(new[s], self.X) @ weights, new.shape[0], step)
        )


class CachedGram(PointGram):
    """A kernel matrix `base` that is read from a cache wherever that is cheaper than computing it.

    Point i of `base` is point place[i] of the cache.
    """

    def __init__(self, base: PointGram, cache: "KernelCache", place: Array) -> None:
        super().__init__(base.kernel, base.X, base.diag)
        self.base = base
        self.cache = cache
        self.place = place
        self.copies = base.copies
        self.entry_cost = base.entry_cost
        capacity, n = cache.table.shape
        self.whole = len(cache.held) == n
        """Whether the cache had every row from the start."""
        self._cached_cost = tuning.GATHERED if self.whole else tuning.CACHED
        if 2 * capacity >= n:
            self.entry_cost = min(self._cached_cost, base.entry_cost)

    def _worth_gathering(self, dtype: Any) -> bool:
        """Whether the cache is precise enough for `dtype`, and reading it beats computing."""
        precise = np.can_cast(dtype, self.cache.dtype)
        return precise and tuning.cost_in(dtype, self.base.entry_cost) >= self._cached_cost

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        from svmqp.kernels.cache import gather

        slots = self.cache.slot[self.place[rows]]
        absent = slots < 0
        if not self._worth_gathering(dtype) or 2 * np.count_nonzero(absent) > len(rows):
            return self.base.block(rows, columns, dtype)
        result = gather(self.cache.table, np.maximum(slots, 0), self.place[columns])
        if absent.any():
            result[absent] = self.base.block(rows[absent], columns, dtype)
        return result

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        from svmqp.kernels.cache import combine

        cache, base = self.cache, self.base
        # The cache reads a whole row for each column, however few entries of it are wanted.
        if tuning.cost_in(dtype, base.entry_cost) * len(rows) < tuning.STREAMED * len(cache.slot):
            return base.product(rows, columns, weights, dtype)
        if not np.can_cast(dtype, cache.dtype):
            return base.exact_product(rows, sum_by(columns, weights, len(self.diag)))[rows]
        cache.fetch(self.place[columns])
        slots = cache.slot[self.place[columns]]
        absent = slots < 0
        result = combine(cache.table, slots[~absent], self.place[rows], weights[~absent])
        if absent.any():
            result += base.product(rows, columns[absent], weights[absent], dtype)
        return result

    def blocks(self, stretches: Stretches, dtype: Any = np.float64) -> Array:
        from svmqp.kernels.cache import copy_blocks

        if not (self.whole and self._worth_gathering(dtype)):
            return self.base.blocks(stretches, dtype)
        rows, columns, ends = stretches
        in_table = self.cache.slot[self.place[rows]], self.place[columns], ends
        entries = np.empty(ends[-1, 2], dtype)
        copy_blocks(self.cache.table, in_table, entries)
        return entries

    def products(self, stretches: Stretches, weights: Array, dtype: Any = np.float64) -> Array:
        from svmqp.kernels.cache import transposed_products

        if not (self.whole and np.can_cast(dtype, self.cache.dtype)):
            return self.base.products(stretches, weights, dtype)
        rows, columns, ends = stretches
        in_table = Stretches(self.place[rows], self.cache.slot[self.place[columns]], ends)
        return transposed_products(self.cache.table, in_table, weights)

    def magnitude(self, columns: Array, weights: Array) -> Array:
        if self._worth_gathering(np.float64):
            return super().magnitude(columns, weights)
        return self.base.magnitude(columns, weights)


class MatrixGram(Gram):
    """A kernel matrix that is held whole."""

    entry_cost = tuning.GATHERED

    def __init__(self, K: Array, copies: Array | None = None) -> None:
        super().__init__(K.diagonal().copy())
        self.K = np.ascontiguousarray(K, np.float64)
        self.copies = copies

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        from svmqp.kernels.cache import gather

        return gather(self.K, rows, columns)

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        from svmqp.kernels.cache import combine

        return combine(self.K, columns, rows, weights)

    def centred(self) -> tuple[Gram, Array, Array]:
        """As `Gram.centred`, with μ the mean in which each point has the weight 1/‖φᵢ‖².

        The plain mean follows a few long points, and subtracting it from the short ones would round
        away digits of their entries.
        """
        squares = np.maximum(self.lengths**2, np.finfo(np.float64).tiny)
        shares = squares.min() / squares
        shares /= shares.sum()
        means = self.K @ shares
        overlap = means - shares @ means
        centred = self.K - means
        centred -= overlap[:, None]
        gram = MatrixGram(centred, self.copies)
        gram.origin = shares
        return gram, overlap, means

    @cached_property
    def lengths(self) -> Array:
        # An indefinite matrix is not bounded by its diagonal.
        lengths = np.sqrt(np.abs(self.diag))
        largest = np.maximum(self.K.max(axis=1), -self.K.min(axis=1))
        bounded = (largest <= tuning.DIAGONAL_SLACK * lengths * lengths.max()).all()
        return np.asarray(lengths if bounded else np.sqrt(largest))
