"""Gives a wide linear function fewer features with the same Gram matrix.

If w is used only through the values Xw and through ‖w‖, then its optimum lies in the span of X's
rows. For any Q whose orthonormal columns cover that span,

    w = Qu,     Xw = (XQ)·u,     ‖w‖ = ‖u‖,

so the problem in u, with the features XQ, is the same problem.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from formulations.contract import Array, Matrix
from svmqp.kernels.fused import LinearGram
from svmqp.kernels.gram import dense, distinct_points
from svmqp.problems.general_form.problem import Point, Problem, UnknownFunction
from svmqp.problems.tolerances import SAME
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory
from svmqp.runtime.waiting import interruptibly

FEW_FEATURES = 64
"""Up to here, finding a basis takes longer than it saves."""
MOST_PRODUCTS = 3e10
"""The multiplications that XXᵀ may take: under a second, since no time limit stops them."""
LEAST_PIVOT = 1e-4
"""A Cholesky pivot under this share of its diagonal entry would cost the values four digits."""


class RowSpace(NamedTuple):
    """An orthonormal basis Q that covers the rows of X."""

    features: Matrix
    """XQ."""
    expand: Callable[[Array], Array]
    """u ↦ Qu, for a column of weights per output."""
    project: Callable[[Array], Array]
    """w ↦ Qᵀw."""


class Narrowing:
    """Replaces the features X of the function at `place` by the narrower XQ."""

    @classmethod
    def apply(cls, problem: Problem) -> list["Narrowing"]:
        """Steps that drop a wide function's empty columns, and then reduce it to its row space."""
        steps: list[Narrowing] = []
        for place in range(len(problem.functions)):
            for find in used_columns, _span_of_rows:
                X = _wide_features(problem.functions[place])
                space = None if X is None else find(X)
                if space is not None:
                    steps.append(cls(problem, place, space))
                    problem = steps[-1].reduced
        return steps

    def __init__(self, problem: Problem, place: int, space: RowSpace) -> None:
        self.place = place
        self.space = space
        functions = list(problem.functions)
        gram = LinearGram(space.features)
        embedding = replace(functions[place].embedding, points=space.features, known=gram)
        functions[place] = replace(functions[place], embedding=embedding)
        self.reduced = replace(problem, functions=tuple(functions))

    def invert(self, point: Point) -> Point:
        return self._with_weights(point, self.space.expand)

    def restrict(self, point: Point) -> Point:
        return self._with_weights(point, self.space.project)

    def _with_weights(self, point: Point, convert: Callable[[Array], Array]) -> Point:
        """The point with this function's weights w replaced by convert(w)."""
        w = list(point.w)
        weights = w[self.place]
        if weights is not None:
            w[self.place] = convert(weights)
        return replace(point, w=tuple(w))


def _wide_features(function: UnknownFunction) -> Matrix | None:
    """The function's features X, if narrowing applies to them; otherwise None.

    It applies to a linear function with a ridge and more columns than rows, none of whose weights
    appears in the declaration by itself.
    """
    if not (function.embedding.linear and function.ridge) or len(function.weights):
        return None
    X = function.embedding.gram.features
    if X is None or X.shape[1] <= max(X.shape[0], FEW_FEATURES):
        return None
    return X


def used_columns(X: Matrix) -> RowSpace | None:
    """The basis of unit vectors for a sparse X's nonempty columns; None if over half are in use."""
    if not sparse.issparse(X):
        return None
    rows, width = X.shape
    X = sparse.csr_array(X)
    used, places = distinct_points(X.indices, width)
    if not 0 < len(used) <= width / 2:
        return None
    places = places.astype(X.indices.dtype)
    features = sparse.csr_array((X.data, places, X.indptr), (rows, len(used)))
    return RowSpace(features, partial(_padded, used, width), partial(np.take, indices=used, axis=0))


def all_columns(X: Matrix) -> RowSpace:
    """The basis of all unit vectors, which leaves X as it is. Weights are copied."""
    return RowSpace(X, partial(np.array, order="C"), np.array)


def _padded(places: Array, width: int, u: Array) -> Array:
    """The weights w with w[places] = u, and zeros in the rest of their `width` rows."""
    w = np.zeros((width, u.shape[1]))
    w[places] = u
    return w


def _span_of_rows(X: Matrix) -> RowSpace | None:
    """An orthonormal basis of X's row space; None if it costs too much, or saves too little.

    It saves enough if the new n × n features have at most half as many entries as X.
    """
    rows, width = X.shape
    products = rows * X.size
    if 2 * rows**2 > X.size or products > MOST_PRODUCTS or not fits_memory(3 * rows, rows):
        return None
    space: RowSpace | None = interruptibly(partial(_by_cholesky, X), Clock(), products)
    if space is None and 10 * rows**2 * width <= MOST_PRODUCTS and fits_memory(3 * rows, width):
        # A pivoted QR factorisation takes about ten times as long.
        space = interruptibly(partial(_by_householder, dense(X)), Clock(), 10 * products)
    return space


def _by_cholesky(X: Matrix) -> RowSpace | None:
    """The basis Q = BᵀL⁻ᵀ, where B holds independent rows of X and BBᵀ = LLᵀ by pivoted Cholesky.

    None unless each other row is a combination of those, as a repeat or the last centred row is.
    XXᵀ alone cannot tell, because it rounds away columns that are far smaller than the rest.
    """
    K = dense(X @ X.T)
    lengths = np.sqrt(K.diagonal())
    lengths[lengths == 0] = 1
    cosines = K / lengths / lengths[:, None]
    factor, pivots, rank, _ = linalg.lapack.dpstrf(cosines.T, tol=LEAST_PIVOT, lower=True)
    if not rank:
        return None
    order = pivots - 1
    factor = np.tril(factor[:, :rank]) * lengths[order, None]
    L = factor[:rank]
    basic = order[:rank]
    features = factor[np.argsort(order)]
    space = RowSpace(features, partial(_expanded, X, basic, L), partial(_projected, X, basic, L))
    if rank < len(order):
        if not fits_memory(3 * (len(order) - rank), X.shape[1]):
            return None
        error = dense(X[order[rank:]]) - space.expand(factor[rank:].T).T
        column_sizes = np.ones(len(order)) @ abs(X)
        if (np.abs(error) > SAME * column_sizes).any():
            return None
    return space


def _expanded(X: Matrix, basic: Array, L: Array, u: Array) -> Array:
    """Compute w = Qu = BᵀL⁻ᵀu, where B = X[basic] and BBᵀ = LLᵀ."""
    coef = np.zeros((X.shape[0], u.shape[1]))
    coef[basic] = linalg.solve_triangular(L, u, lower=True, trans="T", check_finite=False)
    return np.asarray((coef.T @ X).T)


def _projected(X: Matrix, basic: Array, L: Array, w: Array) -> Array:
    """Compute u = Qᵀw = L⁻¹Bw, where B = X[basic] and BBᵀ = LLᵀ."""
    return np.asarray(linalg.solve_triangular(L, (X @ w)[basic], lower=True, check_finite=False))


def _by_householder(X: Array) -> RowSpace:
    """The basis Q of the factorisation Xᵀ = QR, so that the new features are Rᵀ.

    With pivoting, and the largest features first, small features keep their digits.
    """
    by_size = np.argsort(-np.abs(X).max(axis=0))
    Q, R, order = linalg.qr(X[:, by_size].T, mode="economic", pivoting=True, check_finite=False)
    Q = Q[np.argsort(by_size)]
    features = R.T[np.argsort(order)]
    return RowSpace(features, partial(np.matmul, Q), partial(np.matmul, Q.T))
