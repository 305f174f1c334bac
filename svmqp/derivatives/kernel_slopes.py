"""Sums of kernel values, and their gradients in the points and in gamma, a tile at a time."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.derivatives.differences import spread
from svmqp.derivatives.tolerances import BENT, FAR, LARGEST_ERROR, ROUNDING, SAMPLE, STEPS
from svmqp.errors import NotDifferentiableError
from svmqp.kernels import tuning
from svmqp.kernels.functions import (
    RBF,
    Constant,
    Kernel,
    Laplacian,
    Linear,
    Polynomial,
    Precomputed,
    Product,
    Sigmoid,
    Sum,
)
from svmqp.kernels.gram import PointGram, dense
from svmqp.runtime.settings import require_memory
from svmqp.runtime.threads import map_slices

WITH_GAMMA = RBF, Laplacian, Polynomial, Sigmoid
"""These very types, since a subclass may have another formula."""


def expansion(kernel: Kernel, A: Matrix, B: Matrix, weights: Array) -> Array:
    """k(A, B) @ weights. If the kernel is precomputed, A is that matrix."""
    if isinstance(kernel, Precomputed):
        return np.asarray(A @ weights)
    if not (len(used := np.flatnonzero(weights.any(axis=1))) and A.shape[0]):
        return np.zeros((A.shape[0], weights.shape[1]))
    gram, own = kernel.gram(B[used]), weights[used]
    assert isinstance(gram, PointGram)
    return gram.at(A, own.ravel() if own.shape[1] == 1 else own).reshape(A.shape[0], -1)


def middle(points: Matrix) -> Array:
    """A centre near which differences keep their digits. An outlier would drag a mean away."""
    return np.asarray(np.median(dense(points[:: 1 + points.shape[0] // SAMPLE]), axis=0))


def parts(kernel: Kernel, prefix: str = "") -> Iterator[tuple[str, Kernel, list[Kernel]]]:
    """Each kernel inside sums and products, with its parameters' prefix and its other factors."""
    if not isinstance(kernel, Sum | Product):
        yield prefix, kernel, []
        return
    for side, other in ("left", kernel.right), ("right", kernel.left):
        for name, part, factors in parts(getattr(kernel, side), f"{prefix}{side}__"):
            yield name, part, factors + [other] * isinstance(kernel, Product)


def slopes(
    kernel: Kernel, A: Matrix, B: Matrix, left: Array, right: Array, among: bool, gamma: str = ""
) -> Array:
    """The gradient of Σ left ⊙ (k(A, B) @ right) in A, which may be `among` B as its first rows.

    Given the name of a `gamma` for each feature, it is each row's part of the gradient in that.
    """
    A, B = A.astype(np.float64, copy=False), B.astype(np.float64, copy=False)
    rows, columns = (np.flatnonzero(own.any(axis=1)) for own in (left, right))
    require_memory(A.shape[0] + len(columns), A.shape[1], "This gradient", "Use fewer features")
    gradient, B, right = np.zeros(A.shape), dense(B[columns]), right[columns]
    if type(kernel) is RBF and not gamma and len(rows) and len(columns):
        # The weights stay outside the kernel's products, which are then several times as quick.
        points, centre = dense(A[rows]), middle(B)
        for own, other in zip(left[rows].T, right.T, strict=True):
            sums = expansion(
                kernel, points, B, np.column_stack([other, other[:, None] * (B - centre)])
            )
            gradient[rows] += own[:, None] * (sums[:, 1:] - sums[:, :1] * (points - centre))
        return np.asarray(2 * np.array(kernel.gamma) * gradient)

    def fill(some: slice) -> None:
        own = rows[some]
        points, weights = dense(A[own]), left[own] @ right.T
        for prefix, part, factors in parts(kernel):
            W = weights * np.prod([k(points, B) for k in factors], axis=0) if factors else weights
            if not gamma and type(part) is not Constant:
                gradient[own] += _in_points(part, points, B, W, own if among else -1 - own, columns)
            elif gamma == f"{prefix}gamma":
                gradient[own] += _in_gamma(part, points, B, W)

    if len(rows) and len(columns):
        map_slices(fill, len(rows), max(tuning.TILE // len(columns), tuning.FEWEST_ROWS))
    return gradient


def _in_exponent(kernel: Any, A: Array, B: Array) -> Array:
    """The slope of k in the sum over the features that gamma weighs."""
    if type(kernel) is Polynomial:
        inner = A * kernel.gamma @ B.T + kernel.coef0
        return np.asarray(kernel.degree * inner ** (kernel.degree - 1))
    return np.asarray(1 - kernel(A, B) ** 2 if type(kernel) is Sigmoid else -kernel(A, B))


def _in_gamma(kernel: Kernel, A: Array, B: Array, W: Array) -> Array:
    W = W * _in_exponent(kernel, A, B)
    if type(kernel) is Laplacian:
        distances = (np.abs(a[:, None] - b) for a, b in zip(A.T, B.T, strict=True))
        return np.column_stack([(W * own).sum(axis=1) for own in distances])
    if type(kernel) is not RBF:
        return np.asarray(A * (W @ B))
    A, B = A - middle(B), B - middle(B)
    return np.asarray(A * (A * W.sum(axis=1, keepdims=True) - 2 * (W @ B)) + W @ B**2)


def _in_points(kernel: Any, A: Array, B: Array, W: Array, rows: Array, columns: Array) -> Array:
    """Σⱼ Wᵢⱼ·∇ₐk(aᵢ, bⱼ) for each i. Where `rows` equals `columns`, a point meets itself."""
    if type(kernel) is Linear:
        return W @ B
    if type(kernel) in WITH_GAMMA:
        W, gamma = W * _in_exponent(kernel, A, B), np.broadcast_to(kernel.gamma, A.shape[1])
        if type(kernel) is RBF:
            A, B = A - middle(B), B - middle(B)
            return np.asarray(2 * gamma * (A * W.sum(axis=1, keepdims=True) - W @ B))
        if type(kernel) is not Laplacian:
            return np.asarray(gamma * (W @ B))
    counts = (W != 0) & (rows[:, None] != columns)
    if type(kernel) is not Laplacian:
        return _by_differences(kernel, A, B, W, counts)
    gradient = np.zeros(A.shape)
    for j in range(A.shape[1]):
        signs = np.sign(A[:, j, None] - B[:, j])
        if gamma[j] > 0:
            _report_kinks(kernel, j, A, B, *np.nonzero((signs == 0) & counts))
        gradient[:, j] = gamma[j] * (W * signs).sum(axis=1)
    return gradient


def _by_differences(kernel: Kernel, A: Array, B: Array, W: Array, counts: Array) -> Array:
    """The same for a user's kernel. A kink matters only at the pairs where `counts` holds."""
    gradient = np.zeros(A.shape)
    centre = kernel(A, B)
    for j in range(A.shape[1]):
        direction = np.arange(A.shape[1]) == j
        scale = spread(np.append(A[:, j], B[:, j]))[0]
        up, down = (kernel(A + t * scale * direction, B) - centre for t in (STEPS[1], -STEPS[1]))
        kinks = np.abs(up + down) > BENT * np.abs(up).max() + ROUNDING * np.abs(centre).max()
        _report_kinks(kernel, j, A, B, *np.nonzero(kinks & counts))
        gradient[:, j] = _central_slopes(kernel, A, B, W, j, scale)
    return gradient


def _central_slopes(kernel: Kernel, A: Array, B: Array, W: Array, j: int, scale: float) -> Array:
    """Σₖ Wᵢₖ·∂k(aᵢ, bₖ)/∂aᵢⱼ, by central differences at two steps that must agree."""

    def quotients(step: float) -> Array:
        up, down = A.copy(), A.copy()
        up[:, j] += step
        down[:, j] -= step
        return np.asarray(W * (kernel(up, B) - kernel(down, B)) / (up - down)[:, [j]])

    for step in STEPS[1], STEPS[0], STEPS[2]:
        terms = quotients(step * scale)
        error = np.abs(terms - quotients(FAR * step * scale)).sum(axis=1)
        if error.max() <= LARGEST_ERROR * np.abs(terms).sum(axis=1).max():
            return np.asarray(terms.sum(axis=1))
    raise NotDifferentiableError(
        f"There is no derivative in X to six digits: the differences of {kernel} in feature {j} "
        "do not settle. Compute it in float64, on scaled features."
    )


def _report_kinks(kernel: Kernel, j: int, A: Array, B: Array, rows: Array, columns: Array) -> None:
    if len(apart := rows[(A[rows] != B[columns]).any(axis=1)]):
        raise NotDifferentiableError(
            f"There is no derivative in X: {kernel} has a kink between two points whose feature "
            f"{j} is {A[apart[0], j]:g}. Use a smooth kernel, or break the ties in X."
        )
    if len(rows):
        warnings.warn(
            f"{kernel} has a kink where two points meet, and some rows are equal. The gradient "
            "holds as long as each row moves together with its copies, in X and in X_new.",
            stacklevel=1,
        )
