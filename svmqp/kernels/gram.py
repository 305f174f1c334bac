"""The kernel matrix of a set of points, as an operator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.kernels import tuning
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import require_memory
from svmqp.runtime.threads import map_slices

EPS = float(np.finfo(np.float64).eps)


def dense(matrix: Matrix) -> Array:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)


def stacked(blocks: Sequence[Matrix]) -> Matrix:
    """One above the other, and sparse if the first is."""
    if sparse.issparse(blocks[0]):
        return sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    rows, width = sum(block.shape[0] for block in blocks), blocks[0].shape[1]
    require_memory(rows, width, "This formulation", "Pass sparse X")
    return np.vstack([dense(block) for block in blocks])


def row_norms2(X: Matrix) -> Array:
    if sparse.issparse(X):
        X = X.tocsr()
        return np.asarray(type(X)((X.data**2, X.indices, X.indptr), X.shape) @ np.ones(X.shape[1]))
    return np.asarray(np.einsum("ij,ij->i", X, X))


def sum_by(groups: Array, weights: Array, length: int) -> Array:
    """The sum of each group's weights, or rows of weights."""
    sums = np.zeros((length, *weights.shape[1:]))
    np.add.at(sums, groups, weights)
    return sums


def distinct_points(points: Array, limit: int) -> tuple[Array, Array]:
    """`np.unique` with its inverse, without a sort, for numbers under `limit`."""
    present, place = np.zeros(limit, bool), np.empty(limit, np.intp)
    present[points] = True
    distinct = present.nonzero()[0]
    place[distinct] = np.arange(len(distinct))
    return distinct, place[points]


def first_copies(X: Matrix) -> Array | None:
    """For each row, the first row equal to it; None if all rows differ."""
    probe = np.cos(np.arange(1.0, X.shape[1] + 1) ** 2)
    # BLAS may round equal rows differently, depending on where they stand.
    key = X @ probe if sparse.issparse(X) else np.einsum("ij,j->i", X, probe)
    fresh = np.append(True, np.diff(np.sort(key)) != 0)
    if fresh.all():
        return None
    order = np.argsort(key)
    copies = np.empty(len(key), np.intp)
    copies[order] = np.minimum.reduceat(order, fresh.nonzero()[0])[np.cumsum(fresh) - 1]
    later = np.flatnonzero(copies != np.arange(len(key)))
    collided = later[np.asarray((X[later] != X[copies[later]]).sum(axis=1)) > 0]
    copies[collided] = collided
    return copies


def low_rank_root(K: Array) -> Array:
    """Φ with ΦΦᵀ = K and as many columns as K's numerical rank."""
    scale = np.sqrt(np.abs(K.diagonal()))
    scale[scale == 0] = 1
    K = K / scale / scale[:, None]
    lower, pivots, rank, _ = scipy.linalg.lapack.dpstrf(K.T, lower=True, overwrite_a=True)
    return np.asarray(np.tril(lower[:, : max(rank, 1)])[np.argsort(pivots)] * scale[:, None])


class Stretches(NamedTuple):
    """Several blocks of K, for problems that are solved side by side."""

    rows: Array
    columns: Array
    ends: Array
    """Each block's first place among the rows, the columns and all entries; and then their ends."""

    @classmethod
    def of(cls, rows: Array, row_ends: Array, columns: Array, column_ends: Array) -> "Stretches":
        ends = np.zeros((len(row_ends), 3), np.int64)
        ends[:, 0], ends[:, 1] = row_ends, column_ends
        sizes = ends[1:] - ends[:-1]
        ends[1:, 2] = (sizes[:, 0] * sizes[:, 1]).cumsum()
        return cls(rows, columns, ends)

    @classmethod
    def one(cls, rows: Array, columns: Array) -> "Stretches":
        height, width = len(rows), len(columns)
        return cls(rows, columns, np.array([[0, 0, 0], [height, width, height * width]]))

    def spans(self) -> list[tuple[slice, slice]]:
        return [(slice(a[0], b[0]), slice(a[1], b[1])) for a, b in pairwise(self.ends.tolist())]


class Gram(ABC):
    """K[i, j] = k(xᵢ, xⱼ). Float32 results are for search only; float64 ones are exact."""

    features: Matrix | None = None
    """Φ with K = ΦΦᵀ, for the linear kernel."""
    dense_blocks: Sequence[Array] = ()
    """The blocks of a block-diagonal Φ, if they are dense."""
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
        """The entries of one block after another."""
        rows, columns, _ = stretches
        parts = [(rows[down], columns[across]) for down, across in stretches.spans()]
        found = [self.block(*own, dtype).ravel() for own in parts if len(own[0]) and len(own[1])]
        return np.concatenate(found or [np.empty(0, dtype)])

    def products(self, stretches: Stretches, weights: Array, dtype: Any = np.float64) -> Array:
        """For each row, its block's product with the weights of that block's columns."""
        (rows, columns, _), sums = stretches, np.zeros(len(stretches.rows))
        for down, across in stretches.spans():
            if len(rows[down]) and len(columns[across]):
                sums[down] = self.product(rows[down], columns[across], weights[across], dtype)
        return sums

    def entries(self, rows: Array, columns: Array) -> Array:
        """K[i, j] for each pair of a row and a column."""
        pieces = [
            slice(start, start + tuning.FEWEST_ROWS * 8)
            for start in range(0, len(rows), tuning.FEWEST_ROWS * 8)
        ]
        return np.concatenate([self.block(rows[s], columns[s]).diagonal() for s in pieces])

    def diagonal_blocks(self, rows: Array, columns: Array) -> list[tuple[slice, slice]]:
        """The stretches of these sorted points outside which K is zero."""
        return [(slice(0, len(rows)), slice(0, len(columns)))] * bool(len(rows) and len(columns))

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
        if (copies := self.copies) is None:
            return self.exact_product(self.everything, coef)
        coef, distinct = sum_by(copies, coef, len(coef)), copies == self.everything
        return self.exact_product(np.flatnonzero(distinct), coef)[copies]

    def exact_product(self, rows: Array, coef: Array) -> Array:
        """An array like coef that holds K·coef at these rows."""
        nonzero = np.asarray(coef.reshape(len(coef), -1).any(axis=1))
        used, result = np.flatnonzero(nonzero), np.zeros(coef.shape)
        fewest = max(tuning.MIRRORED_SUPPORT, tuning.MIRRORED_SHARE * len(rows))
        if self.entry_cost < tuning.COSTLY or not fewest <= len(used) <= len(rows):
            result[rows] = self.product(rows, used, coef[used])
            return result
        # Among the support, each entry serves for its mirror image too.
        others = rows[~nonzero[rows]]
        result[others] = self.product(others, used, coef[used])
        for start in range(0, len(used), tuning.STRIP):
            some, rest = used[start : start + tuning.STRIP], used[start:]
            strip = self.block(rest, some)
            result[rest] += strip @ coef[some]
            result[some] += strip[len(some) :].T @ coef[rest[len(some) :]]
        return result

    def remembering(self) -> "Gram":
        """The same matrix for a solver, which asks for the same rows again and again."""
        return self

    def centred(self) -> "tuple[Gram, Array, Array] | None":
        """The Gram matrix of φᵢ − μ, ⟨φᵢ − μ, μ⟩ for each point, and μ's dual vector.

        That vector gives ⟨μ, w⟩ from w for the linear kernel, and from coef otherwise. Kernels
        that gain nothing from a shift give None.
        """
        return None

    def matrix(self, purpose: str = "An explicit kernel QP") -> Array:
        n = len(self.diag)
        require_memory(n, n, purpose, 'Use backend="native", which never forms it')
        return self.block(self.everything, self.everything)

    def factor(self) -> Matrix:
        return low_rank_root(self.matrix()) if self.features is None else self.features

    @cached_property
    def lengths(self) -> Array:
        return np.asarray(np.sqrt(np.abs(self.diag)))

    def _tiled(
        self, reduce: Callable[[Array], Array], rows: Array, columns: Array, dtype: Any
    ) -> Array:
        if not len(rows) or not len(columns):
            return reduce(np.zeros((len(rows), len(columns))))
        step = max(tuning.TILE // len(columns), tuning.FEWEST_ROWS)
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
        from svmqp.kernels.cache import CachedGram, KernelCache

        return CachedGram(self, KernelCache(self, np.float32), self.everything)

    def against(self, new: Matrix) -> Array:
        """k(new, X)."""
        return self.kernel(new, self.X)

    def at(self, new: Matrix, weights: Array) -> Array:
        """k(new, X) @ weights, for one column of weights or several."""
        step = max(tuning.TILE // max(len(weights), 1), tuning.FEWEST_ROWS)
        return np.concatenate(
            map_slices(lambda s: self.kernel(new[s], self.X) @ weights, new.shape[0], step)
        )


class PairGram(PointGram):
    """The sum or the product of two kernels' matrices. A number stands for a constant kernel."""

    def __init__(
        self, kernel: Any, X: Matrix, join: np.ufunc, left: Gram, right: Gram | float
    ) -> None:
        super().__init__(kernel, X, join(left.diag, getattr(right, "diag", right)))
        self.join, self.left, self.right = join, left, right
        self.entry_cost = left.entry_cost + getattr(right, "entry_cost", 0) + tuning.STREAMED
        size = np.abs(self.diag).max(initial=0)
        self._narrow = 1 / tuning.FLOAT32_RANGE < size < tuning.FLOAT32_RANGE

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        dtype, right = dtype if self._narrow else np.float64, self.right
        own = self.left.block(rows, columns, dtype)
        other = right.block(rows, columns, dtype) if isinstance(right, Gram) else right
        return np.asarray(self.join(own, other, out=own))

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        left, right = self.left, self.right
        if self.join is np.add and isinstance(right, Gram):
            return np.add(*(own.product(rows, columns, weights, dtype) for own in (left, right)))
        if self.join is np.multiply and not isinstance(right, Gram):
            return right * left.product(rows, columns, weights, dtype)
        return super().product(rows, columns, weights, dtype)


class MatrixGram(Gram):
    """A kernel matrix that is held whole."""

    entry_cost = tuning.GATHERED

    def __init__(self, K: Array, copies: Array | None = None) -> None:
        super().__init__(K.diagonal().copy())
        self.K, self.copies = np.ascontiguousarray(K, np.float64), copies

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        from svmqp.kernels.cache import gather

        return gather(self.K, rows, columns)

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        from svmqp.kernels.cache import combine

        return combine(self.K, columns, rows, weights)

    def centred(self) -> tuple[Gram, Array, Array]:
        """μ weighs each point by 1/‖φᵢ‖². The plain mean follows a few long points, and taking it
        from the short ones would round away digits of their entries."""
        squares = np.maximum(self.lengths**2, np.finfo(np.float64).tiny)
        shares = squares.min() / squares
        shares /= shares.sum()
        means = self.K @ shares
        overlap = means - shares @ means
        centred = self.K - means
        centred -= overlap[:, None]
        return MatrixGram(centred, self.copies), overlap, means

    @cached_property
    def lengths(self) -> Array:
        # An indefinite matrix is not bounded by its diagonal.
        own = np.sqrt(np.abs(self.diag))
        largest = np.maximum(self.K.max(axis=1), -self.K.min(axis=1))
        bounded = (largest <= tuning.DIAGONAL_SLACK * own * own.max()).all()
        return np.asarray(own if bounded else np.sqrt(largest))
