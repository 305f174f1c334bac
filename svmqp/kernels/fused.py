"""Gram operators for kernels of an inner product or a distance, on the compiled tiles."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.kernels import tiles, tuning
from svmqp.kernels.gram import EPS, Gram, PointGram, Stretches, dense, first_copies, row_norms2
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import fits_memory
from svmqp.runtime.threads import map_slices, share

_NOTHING, _NO_INDICES = np.empty(0), np.empty(0, np.uint32)


class FusedGram(PointGram):
    """(gamma·⟨a, b⟩ + coef0)^degree or, for degree 0, exp(−gamma·‖a − b‖²)."""

    kernel: Any

    def __init__(self, kernel: Any, X: Matrix, gamma: float, coef0: float, degree: int) -> None:
        n, self.d = X.shape
        given, X = X, kernel.stretched(X) if kernel else X
        norms = row_norms2(X)
        super().__init__(kernel, given, (gamma * norms + coef0) ** degree if degree else np.ones(n))
        self.profile = (gamma if degree else 2 * gamma / math.log(2), float(coef0), int(degree))

        per_row = (X.nnz if sparse.issparse(X) else np.count_nonzero(X != 0)) / max(n, 1)
        very_sparse = per_row < tuning.SCATTER_SHARE * self.d
        shared = self._shared_features() if very_sparse else math.inf
        costs = tuning.tile_costs(self.d, per_row, shared)
        if sparse.issparse(X) and not fits_memory(n, 3 * self.d):  # Raw, centred and in float32.
            costs = math.inf, *costs[1:]
        self.entry_cost = min(costs)
        self.layout = costs.index(self.entry_cost)
        # Distances do not change under a shift, and centred ones keep their digits.
        keep_zeros = self.layout != tiles.DENSE
        small = gamma * norms.max(initial=0) < tuning.SMALL_NORM
        self.centre = None if degree or keep_zeros or small else np.asarray(X.mean(axis=0))
        self._shift = _dense_column_means(X) if keep_zeros and not (degree or small) else None
        largest = max(self.diag.max(), norms.max(), gamma, 1 / gamma) if n else 0.0
        self.wide_range = largest > tuning.FLOAT32_RANGE
        self._points: dict[Any, tiles.Points] = {}

    def _shared_features(self) -> float:
        """How many nonzero features two rows have in common, on average."""
        X = self.X
        counts = np.bincount(X.indices) if sparse.issparse(X) else np.count_nonzero(X, axis=0)
        return float(np.square(counts / max(X.shape[0], 1)).sum())

    def _prepare(self, X: Matrix) -> tiles.Points:
        n, X = X.shape[0], self.kernel.stretched(X) if self.kernel else X
        if self.layout == tiles.DENSE:
            raw = np.require(dense(X), np.float64, ["C", "W"])
            shifted = raw if self.centre is None else raw - self.centre
            norms = row_norms2(shifted) * (self.profile[0] / 2)
            return shifted.ravel(), _NO_INDICES, np.arange(n + 1) * self.d, norms, raw.ravel()
        X = X if sparse.issparse(X) else _compressed(X, density=1.0)
        if self._shift is not None:
            X = _with_stored_columns(X, np.flatnonzero(self._shift))
        data = raw = X.data.astype(np.float64)
        if self._shift is not None:
            data = raw - self._shift[X.indices]
            X = sparse.csr_array((data, X.indices, X.indptr), X.shape)
        norms = row_norms2(X) * (self.profile[0] / 2)
        return data, X.indices.astype(np.uint32), X.indptr.astype(np.int64), norms, raw

    def points(self, dtype: Any) -> tiles.Points:
        dtype = np.float64 if self.wide_range else dtype
        if dtype not in self._points:
            if dtype == np.float64:
                self._points[dtype] = self._prepare(self.X)
            else:
                data, indices, indptr, norms, raw = self.points(np.float64)
                self._points[dtype] = data.astype(dtype), indices, indptr, norms.astype(dtype), raw
        return self._points[dtype]

    @cached_property
    def _far(self) -> bool:
        return self._reaches_far(self.points(np.float64))

    def _reaches_far(self, points: tiles.Points) -> bool:
        return not self.profile[2] and bool(points[3].max(initial=0) > tuning.SAFE_NORM)

    def _run(
        self, A: tiles.Points, B: tiles.Points, stretches: Stretches, weights: Array, out: Array
    ) -> None:
        """Add the products with `weights` to `out` or, with no weights, write the blocks there."""
        rows, columns, ends = stretches
        far, real = self._far or (A is not B and self._reaches_far(A)), B[0].dtype
        results = (out, np.empty(0, real)) if len(weights) else (_NOTHING, out)
        scratch = tiles.workspace(self.layout, self.d, len(columns), real)
        tiles.evaluator(self.layout, far)(
            self.d, self.profile, A, B, rows, columns, ends, weights, *results, *scratch
        )

    def _run_all(
        self, points: tiles.Points, stretches: Stretches, weights: Array, out: Array
    ) -> None:
        """Threads take runs of stretches that have about equally many entries."""
        ends, pieces = stretches.ends, share()
        if pieces == 1 or ends[-1, 2] * self.entry_cost < 2 * tuning.PIECE_COST[0]:
            return self._run(points, points, stretches, weights, out)
        cuts = [*ends[:, 2].searchsorted(np.arange(pieces) * ends[-1, 2] / pieces), len(ends) - 1]
        runs = [stretches._replace(ends=ends[a : b + 1]) for a, b in pairwise(cuts)]
        map_slices(lambda s: self._run(points, points, runs[s.start], weights, out), pieces, 1)

    def _evaluate(
        self, A: tiles.Points, rows: Array, columns: Array, weights: Array | None, dtype: Any
    ) -> Array:
        """K between these points of A and of X, times the weights if there are any."""
        B = self.points(dtype)
        rows, columns = np.array(rows, dtype=np.int64), np.array(columns, dtype=np.int64)
        real, width, several = B[0].dtype, len(columns), weights is not None and weights.ndim > 1
        row_cost = self.entry_cost * width + tuning.ROW_COST
        shortest, longest = (max(cost / row_cost, tuning.PIECE_ROWS) for cost in tuning.PIECE_COST)
        # A row's result is the same in any piece, so a lone thread may take long ones.
        step = min(max(len(rows) / tuning.PIECES, shortest), longest) if share() > 1 else longest
        if several:  # A tile is read again at once, so it should stay in the processor's cache.
            step = max(tuning.TILE // tuning.PIECES // max(width, 1), tuning.PIECE_ROWS)
        if weights is None:
            out, factors = np.empty((len(rows), width), real), _NOTHING
        else:
            out = np.zeros((len(rows), *weights.shape[1:]))
            factors = np.array(weights, real if several else np.float64)

        def piece(own: slice) -> None:
            some, into = Stretches.one(rows[own], columns), out[own]
            if several:
                tile = np.empty((len(into), width), real)
                self._run(A, B, some, _NOTHING, tile.ravel())
                into[:] = tile @ factors
            else:
                self._run(A, B, some, factors, into.ravel())

        pieces = max(int(len(rows) / step) // 2 * 2, 1)
        map_slices(piece, len(rows) * bool(width), max(-(-len(rows) // pieces), 1))
        return out

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        return self._evaluate(self.points(dtype), rows, columns, None, dtype)

    def blocks(self, stretches: Stretches, dtype: Any = np.float64) -> Array:
        points = self.points(dtype)
        entries = np.empty(stretches.ends[-1, 2], points[0].dtype)
        self._run_all(points, stretches, _NOTHING, entries)
        return entries

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        scale = _magnitude(weights)
        return scale * self._evaluate(self.points(dtype), rows, columns, weights / scale, dtype)

    def products(self, stretches: Stretches, weights: Array, dtype: Any = np.float64) -> Array:
        points, sums, scale = self.points(dtype), np.zeros(len(stretches.rows)), _magnitude(weights)
        if len(weights):
            self._run_all(points, stretches, weights / scale, sums)
        return scale * sums

    def magnitude(self, columns: Array, weights: Array) -> Array:
        if self.profile[2] % 2 == 0:  # No entry is negative.
            return self.product(self.everything, columns, np.abs(weights))
        return super().magnitude(columns, weights)

    def against(self, new: Matrix) -> Array:
        """k(new, X)."""
        rows = np.arange(new.shape[0])
        return self._evaluate(self._prepare(new), rows, self.everything, None, np.float64)

    def at(self, new: Matrix, weights: Array) -> Array:
        rows = np.arange(new.shape[0])
        return self._evaluate(self._prepare(new), rows, self.everything, weights, np.float64)


class LaplacianGram(FusedGram):
    """exp(−gamma·‖a − b‖₁) on dense rows."""

    def __init__(self, kernel: Any, X: Array, gamma: float) -> None:
        PointGram.__init__(self, kernel, X, np.ones(len(X)))
        self.d, self.layout, self._points = X.shape[1], tiles.MANHATTAN, {}
        self.profile = -gamma / math.log(2), 0.0, 0
        self.entry_cost = tuning.tile_costs(2 * self.d, self.d, self.d)[tiles.DENSE]
        # Differences of the rows as they are lose nothing in float64, but may in float32.
        size = np.abs(kernel.stretched(X)).sum(axis=1).max(initial=0)
        self.wide_range = gamma * size > tuning.SAFE_NORM or max(size, gamma) > tuning.FLOAT32_RANGE

    def _prepare(self, X: Matrix) -> tiles.Points:
        X = self.kernel.stretched(X)
        data, n = np.require(dense(X), np.float64, ["C", "W"]).ravel(), X.shape[0]
        return data, _NO_INDICES, np.arange(n + 1) * self.d, np.zeros(n), data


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
        by_blas = tuning.tile_costs(2 * d, d, d)[tiles.DENSE]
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
        def some(own: slice) -> Array:
            return np.asarray((self.features[rows[own]] * self.features[columns[own]]).sum(axis=1))

        step = tuning.TILE * len(self.diag) // max(self.features.size, 1) + 1
        return np.concatenate(map_slices(some, len(rows), step))

    def rounding(self, coef: Array, negligible: float) -> Array:
        """Values come from w here, so w takes the place of coef."""
        bound = EPS * self.lengths * np.linalg.norm(coef)
        return np.asarray(
            bound if bound.max() <= negligible else EPS * (abs(self.features) @ abs(coef))
        )

    @cached_property
    def copies(self) -> Array | None:
        return first_copies(self.features)

    def centred(self) -> tuple[Gram, Array, Array] | None:
        X = self.features
        mean = np.asarray(X.mean(axis=0))
        if mean @ mean < tuning.OFF_CENTRE * self.diag.mean():
            return None
        if sparse.issparse(X):
            mean = mean * (np.bincount(X.indices, minlength=len(mean)) == X.shape[0])
            shifted = sparse.csr_array((X.data - mean[X.indices], X.indices, X.indptr), X.shape)
        else:
            shifted = X - mean
        return LinearGram(shifted), shifted @ mean, mean


def _magnitude(weights: Array) -> float:
    """A power of 2 that brings the weights within the range of float32."""
    return float(2.0 ** math.frexp(np.abs(weights).max(initial=0))[1])


def _dense_column_means(X: Matrix) -> Array | None:
    """The shift that centres the nearly full columns, if they carry most of the rows' length."""
    mean = np.asarray(X.mean(axis=0))
    if mean @ mean < tuning.OFF_CENTRE * row_norms2(X).mean():
        return None
    return np.asarray(mean * ((X != 0).sum(axis=0) >= tuning.FULL_COLUMN * X.shape[0]))


def _with_stored_columns(X: Matrix, columns: Array) -> Matrix:
    """X as a CSR array that stores even the zeros of these columns."""
    X, (rows, place) = X.tocoo(), np.indices((X.shape[0], len(columns))).reshape(2, -1)
    where = np.append(X.row, rows), np.append(X.col, columns[place])
    return sparse.csr_array((np.append(X.data, np.zeros(len(rows))), where), X.shape)


def _compressed(X: Array, density: float = tuning.SPARSE_SHARE) -> Matrix:
    """X as a CSR array, if no more than this share of it is nonzero."""
    nonzero = X != 0
    if np.count_nonzero(nonzero) > density * X.size:
        return X
    flat, (n, d) = np.flatnonzero(nonzero), X.shape
    indptr = np.searchsorted(flat, np.arange(n + 1) * d)
    return sparse.csr_array((X.ravel()[flat], flat % d, indptr), X.shape)
