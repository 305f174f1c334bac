"""Gram operators for kernels of an inner product, on the compiled tiles."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.kernels import tiles
from svmqp.kernels.gram import EPS, TILE, Gram, PointGram, dense, first_copies, row_norms2
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.threads import map_slices

_NOTHING = np.empty(0)


class FusedGram(PointGram):
    """(gamma·⟨a, b⟩ + coef0)^degree or, for degree 0, exp(−gamma·‖a − b‖²)."""

    def __init__(self, kernel: Any, X: Matrix, gamma: float, coef0: float, degree: int) -> None:
        n, self.d = X.shape
        norms = row_norms2(X)
        super().__init__(kernel, X, (gamma * norms + coef0) ** degree if degree else np.ones(n))
        self.profile = (gamma if degree else 2 * gamma / math.log(2), float(coef0), int(degree))

        per_row = (X.nnz if sparse.issparse(X) else np.count_nonzero(X != 0)) / max(n, 1)
        costs = {
            tiles.GEMM: 0.05 + 0.02 * self.d,
            tiles.PANEL: 0.015 * per_row * (1 + self.d / 400) + self.d / 2000,
            tiles.SCATTER: 0.2 + 0.8 * self._shared_features()
            if per_row < self.d / 20
            else math.inf,
        }
        self.layout = min(costs, key=costs.__getitem__)
        self.entry_cost = 0.15 + costs[self.layout]
        # Distances do not change under a shift, and centred ones keep their digits.
        keep_zeros = self.layout != tiles.GEMM and per_row < 0.7 * self.d
        small = gamma * norms.max(initial=0) < 4
        self.centre = None if degree or keep_zeros or small else np.asarray(X.mean(axis=0))
        self._shift = _dense_column_means(X) if keep_zeros and not (degree or small) else None
        self.wide_range = bool(n) and max(self.diag.max(), norms.max(), gamma, 1 / gamma) > 1e15
        self._points: dict[Any, tiles.Points] = {}

    def _shared_features(self) -> float:
        """How many nonzero features two rows have in common, on average."""
        X = self.X
        counts = np.bincount(X.indices) if sparse.issparse(X) else np.count_nonzero(X, axis=0)
        return float(np.square(counts / max(X.shape[0], 1)).sum())

    def _prepare(self, X: Matrix) -> tiles.Points:
        n = X.shape[0]
        if self.layout == tiles.GEMM or self.centre is not None:
            raw = np.require(dense(X), np.float64, ["C", "W"])
            shifted = raw if self.centre is None else raw - self.centre
            indices = np.tile(np.arange(self.d, dtype=np.uint32), n * (self.layout != tiles.GEMM))
            data, indptr, norms = shifted.ravel(), np.arange(n + 1) * self.d, row_norms2(shifted)
            return data, indices, indptr, norms * (self.profile[0] / 2), raw.ravel()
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

    def _evaluate(
        self, A: tiles.Points, rows: Array, columns: Array, weights: Array | None, dtype: Any
    ) -> Array:
        B = self.points(dtype)
        summed = weights is not None
        sums = np.zeros(len(rows) * summed)
        block = np.empty((0, 0) if summed else (len(rows), len(columns)), B[0].dtype)
        weights = _NOTHING if weights is None else np.array(weights, dtype=np.float64)
        rows, columns = np.array(rows, dtype=np.int64), np.array(columns, dtype=np.int64)

        def piece(s: slice) -> None:
            tiles.evaluate(
                self.layout,
                self.d,
                self.profile,
                A,
                rows[s],
                B,
                columns,
                weights,
                sums[s],
                block[s],
            )

        # A piece is long enough to pay for its thread, and short enough for Ctrl-C.
        row_cost = self.entry_cost * len(columns) + 20
        step = min(max(len(rows) / 8, 1.5e5 / row_cost, 192), max(3e7 / row_cost, 192))
        pieces = max(int(len(rows) / step) // 2 * 2, 1)
        map_slices(piece, len(rows), max(-(-len(rows) // pieces), 1))
        return sums if summed else block

    def block(self, rows: Array, columns: Array, dtype: Any = np.float64) -> Array:
        return self._evaluate(self.points(dtype), rows, columns, None, dtype)

    def product(
        self, rows: Array, columns: Array, weights: Array, dtype: Any = np.float64
    ) -> Array:
        # Scaled, the weights stay within the range of float32.
        scale = 2.0 ** math.frexp(np.abs(weights).max(initial=0))[1]
        return scale * self._evaluate(self.points(dtype), rows, columns, weights / scale, dtype)

    def magnitude(self, columns: Array, weights: Array) -> Array:
        if self.profile[2] % 2 == 0:  # No entry is negative.
            return self.product(self.everything, columns, np.abs(weights))
        return super().magnitude(columns, weights)

    def against(self, new: Matrix) -> Array:
        """k(new, X)."""
        rows = np.arange(new.shape[0])
        return self._evaluate(self._prepare(new), rows, self.everything, None, np.float64)

    def at(self, new: Matrix, weights: Array) -> Array:
        points, rows = self._prepare(new), np.arange(new.shape[0])
        if weights.ndim == 1:
            return self._evaluate(points, rows, self.everything, weights, np.float64)

        def piece(s: slice) -> Array:
            part = rows[s]
            block = np.empty((len(part), len(weights)))
            B, columns = self.points(np.float64), self.everything
            tiles.evaluate(
                self.layout,
                self.d,
                self.profile,
                points,
                part,
                B,
                columns,
                _NOTHING,
                _NOTHING,
                block,
            )
            return np.asarray(block @ weights)

        step = max(TILE // 8 // max(len(weights), 1), 192)
        return np.concatenate(map_slices(piece, len(rows), step))


class LinearGram(Gram):
    """K = ΦΦᵀ, with products taken through w."""

    features: Matrix

    def __init__(self, features: Matrix) -> None:
        n, d = features.shape
        # Mostly full columns gain nothing from sparse storage, and only dense ones can be centred.
        if sparse.issparse(features) and (features.nnz >= 0.3 * n * d or n * d <= 100_000):
            features = features.toarray()
        elif not sparse.issparse(features) and n * d > 100_000 and d > 32:
            features = _compressed(features)
        super().__init__(row_norms2(features))
        self.features = features
        self.entry_cost = 1.0 if sparse.issparse(features) else 0.2 + 0.02 * d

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
        w = weights @ self.features[columns]
        if 4 * len(rows) < len(self.diag):
            return np.asarray(self.features[rows] @ w)
        return np.asarray(self.features @ w)[rows]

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
        # The sparse and the nearly centred are left alone: a shift would gain less than a digit.
        if mean @ mean < 0.9 * self.diag.mean():
            return None
        if sparse.issparse(X):
            mean = mean * (np.bincount(X.indices, minlength=len(mean)) == X.shape[0])
            shifted = sparse.csr_array((X.data - mean[X.indices], X.indices, X.indptr), X.shape)
        else:
            shifted = X - mean
        return LinearGram(shifted), shifted @ mean, mean


def _dense_column_means(X: Matrix) -> Array | None:
    """The shift that centres the nearly full columns, if they carry most of the rows' length."""
    mean = np.asarray(X.mean(axis=0))
    if mean @ mean < 0.9 * row_norms2(X).mean():
        return None
    return np.asarray(mean * ((X != 0).sum(axis=0) >= 0.9 * X.shape[0]))


def _with_stored_columns(X: Matrix, columns: Array) -> Matrix:
    """X as a CSR array that stores even the zeros of these columns."""
    X, (rows, place) = X.tocoo(), np.indices((X.shape[0], len(columns))).reshape(2, -1)
    where = np.append(X.row, rows), np.append(X.col, columns[place])
    return sparse.csr_array((np.append(X.data, np.zeros(len(rows))), where), X.shape)


def _compressed(X: Array, density: float = 0.15) -> Matrix:
    """X as a CSR array, if no more than this share of it is nonzero."""
    nonzero = X != 0
    if np.count_nonzero(nonzero) > density * X.size:
        return X
    flat, (n, d) = np.flatnonzero(nonzero), X.shape
    indptr = np.searchsorted(flat, np.arange(n + 1) * d)
    return sparse.csr_array((X.ravel()[flat], flat % d, indptr), X.shape)
