"""Gram operators for kernels of an inner product or a distance, on the compiled tiles."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.kernels import tiles, tuning
from svmqp.kernels.gram import EPS, Gram, PointGram, dense, first_copies, row_norms2
from svmqp.kernels.stretches import Stretches
from svmqp.kernels.tiles import TilePoints
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import fits_memory
from svmqp.runtime.threads import map_slices, share

_NOTHING = np.empty(0)
_NO_INDICES = np.empty(0, np.uint32)


class FusedGram(PointGram):
    """(gamma·⟨a, b⟩ + coef0)^degree or, for degree 0, exp(−gamma·‖a − b‖²)."""

    kernel: Any

    def __init__(self, kernel: Any, X: Matrix, gamma: float, coef0: float, degree: int) -> None:
        n, self.d = X.shape
        stretched = kernel.stretched(X) if kernel else X
        norms = row_norms2(stretched)
        super().__init__(kernel, X, (gamma * norms + coef0) ** degree if degree else np.ones(n))
        self.degree = int(degree)
        gain = gamma if degree else 2 * gamma / math.log(2)
        self.profile = gain, float(coef0), self.degree
        """As `tiles` defines it."""

        costs = self._layout_costs(stretched)
        self.layout = min(costs, key=costs.__getitem__)
        self.entry_cost = costs[self.layout]

        self._centre: Array | None = None
        """Distances do not change under a shift, and centred ones keep their digits."""
        if not degree and gamma * norms.max(initial=0) >= tuning.SMALL_NORM:
            if self.layout == tiles.DENSE:
                self._centre = np.asarray(stretched.mean(axis=0))
            else:
                self._centre = _full_column_means(stretched)
        largest = max(self.diag.max(), norms.max(), gamma, 1 / gamma) if n else 0.0
        self.needs_float64 = largest > tuning.FLOAT32_RANGE
        self._points: dict[Any, TilePoints] = {}

    def _layout_costs(self, X: Matrix) -> dict[int, float]:
        """The estimated nanoseconds for an entry of K, in each layout of `tiles` that X allows."""
        n, d = X.shape
        nonzeros = X.nnz if sparse.issparse(X) else np.count_nonzero(X != 0)
        row_length = nonzeros / max(n, 1)
        costs = {}
        if not sparse.issparse(X) or fits_memory(n, 3 * d):  # Raw, centred and in float32.
            costs[tiles.DENSE] = tuning.dense_cost(d)
        costs[tiles.PANEL] = tuning.panel_cost(d, row_length)
        if row_length < tuning.SCATTER_SHARE * d:
            costs[tiles.SCATTER] = tuning.scatter_cost(_shared_features(self.X))
        return costs

    def _prepare(self, X: Matrix) -> TilePoints:
        """Convert rows to the tiles' layout, in float64: scaled, centred and with their norms."""
        if self.kernel:
            X = self.kernel.stretched(X)
        half_gain = self.profile[0] / 2
        if self.layout == tiles.DENSE:
            raw = np.require(dense(X), np.float64, ["C", "W"])
            centred = raw if self._centre is None else raw - self._centre
            indptr = np.arange(len(raw) + 1) * self.d
            norms = row_norms2(centred) * half_gain
            return TilePoints(centred.ravel(), _NO_INDICES, indptr, norms, raw.ravel())

        if not sparse.issparse(X):
            X = _compressed(X, most_density=1.0)
        if self._centre is not None:
            X = _with_stored_columns(X, np.flatnonzero(self._centre))
        data = raw = X.data.astype(np.float64)
        if self._centre is not None:
            data = raw - self._centre[X.indices]
            X = sparse.csr_array((data, X.indices, X.indptr), X.shape)
        norms = row_norms2(X) * half_gain
        return TilePoints(data, X.indices.astype(np.uint32), X.indptr.astype(np.int64), norms, raw)

    def points(self, dtype: Any) -> TilePoints:
        """X in the tiles' layout, kept for reuse. It is in `dtype`, unless only float64 will do."""
        if self.needs_float64:
            dtype = np.float64
        if dtype not in self._points:
            if dtype == np.float64:
                self._points[dtype] = self._prepare(self.X)
            else:
                exact = self.points(np.float64)
                data = exact.data.astype(dtype)
                self._points[dtype] = exact._replace(data=data, norms=exact.norms.astype(dtype))
        return self._points[dtype]

    @cached_property
    def _far(self) -> bool:
        """Whether distances among X's own rows need the repair of `_reaches_far`."""
        return self._reaches_far(self.points(np.float64))

    def _reaches_far(self, points: TilePoints) -> bool:
        """Whether some points are so far out that ‖a‖² + ‖b‖² − 2⟨a, b⟩ loses digits."""
        return not self.degree and bool(points.norms.max(initial=0) > tuning.SAFE_NORM)

    def _run(
        self, A: TilePoints, B: TilePoints, stretches: Stretches, weights: Array, out: Array
    ) -> None:
        """Run the compiled loop on the blocks of K between A and B that `stretches` lists.

        Each block's product with `weights` is added to `out`. If `weights` is empty, the blocks
        themselves are written there.
        """
        far = self._far or (A is not B and self._reaches_far(A))
        dtype = B.data.dtype
        results = (weights, out, np.empty(0, dtype)) if len(weights) else (weights, _NOTHING, out)
        room = tiles.workspace(self.layout, self.d, len(stretches.columns), dtype)
        evaluate = tiles.evaluator(self.layout, far)
        evaluate(self.d, self.profile, A, B, tuple(stretches), results, room)

    def _run_on_threads(
        self, points: TilePoints, stretches: Stretches, weights: Array, out: Array
    ) -> None:
        """Do `_run` in parallel: each thread takes consecutive blocks, of equal total size."""
        ends = stretches.ends
        entries = ends[-1, 2]
        threads = share()
        if threads == 1 or entries * self.entry_cost < 2 * tuning.SHORTEST_PIECE:
            self._run(points, points, stretches, weights, out)
            return
        cuts = [*ends[:, 2].searchsorted(np.arange(threads) * entries / threads), len(ends) - 1]
        runs = [stretches._replace(ends=ends[first : last + 1]) for first, last in pairwise(cuts)]
        map_slices(lambda s: self._run(points, points, runs[s.start], weights, out), threads, 1)

    def _piece_rows(self, height: int, width: int, by_tiles: bool) -> int:
        """How many rows a thread takes at a time, in a block of `height` × `width` entries.

        `by_tiles` says that each piece is stored and then multiplied by BLAS.
        """
        row_cost = self.entry_cost * width + tuning.ROW_COST
        shortest = max(tuning.SHORTEST_PIECE / row_cost, tuning.PIECE_ROWS)
        longest = max(tuning.LONGEST_PIECE / row_cost, tuning.PIECE_ROWS)
        if by_tiles:  # A tile is read again at once, so it should stay in the processor's cache.
            step: float = max(tuning.TILE // tuning.PIECES // width, tuning.PIECE_ROWS)
        elif share() > 1:
            step = min(max(height / tuning.PIECES, shortest), longest)
        else:  # A row's result is the same in any piece, so a lone thread may take long ones.
            step = longest
        pieces = max(int(height / step) // 2 * 2, 1)  # An even number suits an even one of cores.
        return max(math.ceil(height / pieces), 1)

    def _evaluate(
        self, A: TilePoints, rows: Array, columns: Array, weights: Array | None, dtype: Any
    ) -> Array:
        """Compute the block k(A[rows], X[columns]) or, given `weights`, its product with them."""
        B = self.points(dtype)
        dtype = B.data.dtype
        rows = np.array(rows, dtype=np.int64)
        columns = np.array(columns, dtype=np.int64)
        # The compiled loop sums with one column of weights. For several, BLAS multiplies its tiles.
        by_tiles = weights is not None and weights.ndim > 1
        if weights is None:
            out = np.empty((len(rows), len(columns)), dtype)
            factors = _NOTHING
        else:
            out = np.zeros((len(rows), *weights.shape[1:]))
            factors = np.array(weights, dtype if by_tiles else np.float64)

        def fill(piece: slice) -> None:
            stretch = Stretches.one(rows[piece], columns)
            if by_tiles:
                tile = np.empty((len(stretch.rows), len(columns)), dtype)
                self._run(A, B, stretch, _NOTHING, tile.ravel())
                out[piece] = tile @ factors
            else:
                self._run(A, B, stretch, factors, out[piece].ravel())

        if len(columns):
            map_slices(fill, len(rows), self._piece_rows(len(rows), len(columns), by_tiles))
        return out

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        return self._evaluate(self.points(dtype), rows, columns, None, dtype)

    def blocks(self, stretches: Stretches, dtype: Any = np.float64) -> Array:
        points = self.points(dtype)
        entries = np.empty(stretches.ends[-1, 2], points.data.dtype)
        self._run_on_threads(points, stretches, _NOTHING, entries)
        return entries

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        scale = _binary_scale(weights)
        return scale * self._evaluate(self.points(dtype), rows, columns, weights / scale, dtype)

    def products(self, stretches: Stretches, weights: Array, dtype: Any = np.float64) -> Array:
        stretches, place = stretches.without_repeats()  # A tube has two variables for each row.
        sums = np.zeros(len(stretches.rows))
        scale = _binary_scale(weights)
        if len(weights):
            self._run_on_threads(self.points(dtype), stretches, weights / scale, sums)
        return np.asarray(scale * sums[place])

    def magnitude(self, columns: Array, weights: Array) -> Array:
        if self.degree % 2 == 0:  # No entry is negative.
            return self.product(self.everything, columns, np.abs(weights))
        return super().magnitude(columns, weights)

    def against(self, new: Matrix) -> Array:
        rows = np.arange(new.shape[0])
        return self._evaluate(self._prepare(new), rows, self.everything, None, np.float64)

    def at(self, new: Matrix, weights: Array) -> Array:
        rows = np.arange(new.shape[0])
        return self._evaluate(self._prepare(new), rows, self.everything, weights, np.float64)


class LaplacianGram(FusedGram):
    """exp(−gamma·‖a − b‖₁) on dense rows: the profile of degree 0 on distances, with no norms."""

    def __init__(self, kernel: Any, X: Array, gamma: float) -> None:
        PointGram.__init__(self, kernel, X, np.ones(len(X)))
        self.d = X.shape[1]
        self.degree = 0
        self.profile = -gamma / math.log(2), 0.0, self.degree
        self.layout = tiles.MANHATTAN
        self.entry_cost = tuning.dense_cost(2 * self.d)
        # Differences of the rows as they are lose nothing in float64, but may in float32.
        size = np.abs(kernel.stretched(X)).sum(axis=1).max(initial=0)
        loses_digits = gamma * size > tuning.SAFE_NORM
        self.needs_float64 = loses_digits or max(size, gamma) > tuning.FLOAT32_RANGE
        self._points = {}

    def _prepare(self, X: Matrix) -> TilePoints:
        n = X.shape[0]
        data = np.require(dense(self.kernel.stretched(X)), np.float64, ["C", "W"]).ravel()
        return TilePoints(data, _NO_INDICES, np.arange(n + 1) * self.d, np.zeros(n), data)


class LinearGram(Gram):
    """K = ΦΦᵀ, with products taken through w."""

    features: Matrix

    def __init__(self, features: Matrix) -> None:
        n, d = features.shape
        # Mostly full columns gain nothing from sparse storage, and only dense ones can be centred.
        small = n * d <= tuning.SMALL_MATRIX
        if sparse.issparse(features) and (small or features.nnz >= tuning.DENSE_SHARE * n * d):
            features = features.toarray()
        elif not sparse.issparse(features) and not small and d > tuning.FEW_FEATURES:
            features = _compressed(features)
        super().__init__(row_norms2(features))
        self.features = features
        by_blas = tuning.dense_cost(2 * d)
        self.entry_cost = tuning.GATHERED if sparse.issparse(features) else by_blas

    @cached_property
    def _fused(self) -> FusedGram:
        return FusedGram(None, self.features, 1.0, 0.0, 1)

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        if sparse.issparse(self.features):
            return self._fused.block(rows, columns, dtype)
        return np.asarray(self.features[rows] @ self.features[columns].T)

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        w = self.features[columns].T @ weights
        if len(rows) < tuning.COPIED_SHARE * len(self.diag):
            return np.asarray(self.features[rows] @ w)
        return np.asarray(self.features @ w)[rows]

    def entries(self, rows: Array, columns: Array) -> Array:
        def inner_products(piece: slice) -> Array:
            terms = self.features[rows[piece]] * self.features[columns[piece]]
            return np.asarray(terms.sum(axis=1))

        step = tuning.TILE * len(self.diag) // max(self.features.size, 1) + 1
        return np.concatenate(map_slices(inner_products, len(rows), step))

    def rounding(self, coef: Array, negligible: float) -> Array:
        """As `Gram.rounding`, but the values are Φw here, so `coef` is the vector w."""
        bound = EPS * self.lengths * np.linalg.norm(coef)
        if bound.max() <= negligible:
            return np.asarray(bound)
        return np.asarray(EPS * (abs(self.features) @ abs(coef)))

    @cached_property
    def copies(self) -> Array | None:
        return first_copies(self.features)

    def centred(self) -> tuple[Gram, Array, Array] | None:
        """As `Gram.centred`, with μ the mean row; None if that is too short to cost digits."""
        X = self.features
        mean = np.asarray(X.mean(axis=0))
        if mean @ mean < tuning.OFF_CENTRE * self.diag.mean():
            return None
        if sparse.issparse(X):
            # Only the full columns can be shifted without filling in zeros.
            full = np.bincount(X.indices, minlength=len(mean)) == X.shape[0]
            mean = mean * full
            shifted = sparse.csr_array((X.data - mean[X.indices], X.indices, X.indptr), X.shape)
        else:
            shifted = X - mean
        return LinearGram(shifted), shifted @ mean, mean


def _binary_scale(weights: Array) -> float:
    """A power of 2 that brings the weights within the range of float32."""
    _, exponent = math.frexp(np.abs(weights).max(initial=0))
    return float(2.0**exponent)


def _shared_features(X: Matrix) -> float:
    """How many nonzero features two rows have in common, on average."""
    counts = np.bincount(X.indices) if sparse.issparse(X) else np.count_nonzero(X, axis=0)
    return float(np.square(counts / max(X.shape[0], 1)).sum())


def _full_column_means(X: Matrix) -> Array | None:
    """The means of the nearly full columns, with 0 for the others: a shift that keeps X sparse.

    None if the mean is short beside the rows, so that centring would gain little.
    """
    mean = np.asarray(X.mean(axis=0))
    if mean @ mean < tuning.OFF_CENTRE * row_norms2(X).mean():
        return None
    nearly_full = (X != 0).sum(axis=0) >= tuning.FULL_COLUMN * X.shape[0]
    return np.asarray(mean * nearly_full)


def _with_stored_columns(X: Matrix, columns: Array) -> Matrix:
    """X as a CSR array that stores even the zeros of these columns."""
    X = X.tocoo()
    n = X.shape[0]
    every_row = np.append(X.row, np.repeat(np.arange(n), len(columns)))
    every_column = np.append(X.col, np.tile(columns, n))
    data = np.append(X.data, np.zeros(n * len(columns)))
    return sparse.csr_array((data, (every_row, every_column)), X.shape)


def _compressed(X: Array, most_density: float = tuning.SPARSE_SHARE) -> Matrix:
    """Convert X to CSR, unless more than the share `most_density` of its entries are nonzero."""
    nonzero = X != 0
    if np.count_nonzero(nonzero) > most_density * X.size:
        return X
    n, d = X.shape
    flat = np.flatnonzero(nonzero)
    indptr = np.searchsorted(flat, np.arange(n + 1) * d)
    return sparse.csr_array((X.ravel()[flat], flat % d, indptr), X.shape)
