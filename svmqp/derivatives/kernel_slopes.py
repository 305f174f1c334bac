"""Gradients of a weighted sum of kernel values, in the points and in gamma.

    S = Σᵢⱼ Wᵢⱼ·k(aᵢ, bⱼ),   with W = left·rightᵀ, which is formed a tile of rows at a time.

Each built-in kernel with a gamma is k = h(t), for t = Σ γ·d(a, b) summed over the features:

    kernel        d(a, b)     h′(t)
    RBF           (a − b)²    −k
    Laplacian     |a − b|     −k
    Polynomial    a·b         degree·(t + coef0)^(degree − 1)
    Sigmoid       a·b         1 − k²

So ∂k/∂γ = h′·d and ∂k/∂a = h′·γ·∂d/∂a. Sums and products follow the product rule, and a user's
kernel takes central differences.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.derivatives.probing import natural_steps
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

Kinked: TypeAlias = Literal["all", "off the diagonal", "none"]
"""The pairs (aᵢ, bⱼ) for which a kink of the kernel is reported. If aᵢ and bᵢ are one point, a kink
between them is none. At a kink that is not reported, the slope is the mean of both sides."""


class KernelLeaf(NamedTuple):
    """A kernel inside sums and products, which is neither itself."""

    prefix: str
    """Of its parameters' names, such as "left__"."""
    kernel: Kernel
    factors: list[Kernel]
    """The kernels that it is multiplied by."""


def leaves(kernel: Kernel, prefix: str = "") -> Iterator[KernelLeaf]:
    """The kernels that sums and products make this one of, from left to right."""
    if not isinstance(kernel, Sum | Product):
        yield KernelLeaf(prefix, kernel, [])
        return
    for side, other in ("left", kernel.right), ("right", kernel.left):
        for leaf in leaves(getattr(kernel, side), f"{prefix}{side}__"):
            if isinstance(kernel, Product):
                yield leaf._replace(factors=[*leaf.factors, other])
            else:
                yield leaf


def expansion(kernel: Kernel, A: Matrix, B: Matrix, weights: Array) -> Array:
    """k(A, B) @ weights. If the kernel is precomputed, A is that matrix."""
    if isinstance(kernel, Precomputed):
        return np.asarray(A @ weights)
    used = np.flatnonzero(weights.any(axis=1))
    if not (len(used) and A.shape[0]):
        return np.zeros((A.shape[0], weights.shape[1]))
    gram = kernel.gram(B[used])
    assert isinstance(gram, PointGram)
    weights = weights[used]
    return gram.at(A, weights.ravel() if weights.shape[1] == 1 else weights).reshape(A.shape[0], -1)


def median_point(points: Matrix) -> Array:
    """A centre near which differences keep their digits. An outlier would drag a mean away."""
    return np.asarray(np.median(dense(points[:: 1 + points.shape[0] // SAMPLE]), axis=0))


def gradient_in_points(
    kernel: Kernel, A: Matrix, B: Matrix, left: Array, right: Array, kinks: Kinked
) -> Array:
    """∂S/∂A, with a row for each row of A."""
    terms = _NonzeroTerms(A, B, left, right)
    if type(kernel) is RBF:
        return terms.rbf_gradient(kernel)

    def of_tile(leaf: Kernel, rows: Array, points: Array, W: Array) -> Array:
        """Σⱼ Wᵢⱼ·∂k(aᵢ, bⱼ)/∂aᵢ for one leaf k, at the `points` A[rows]."""
        if type(leaf) in (Linear, RBF, Polynomial, Sigmoid):
            return _smooth_in_points(leaf, points, terms.B, W)
        kink_matters = (W != 0) & (kinks != "none")
        if kinks == "off the diagonal":
            kink_matters &= rows[:, None] != terms.columns
        if type(leaf) is Laplacian:
            return _laplacian_in_points(leaf, points, terms.B, W, kink_matters)
        return _by_differences(leaf, points, terms.B, W, kink_matters)

    varying = [leaf for leaf in leaves(kernel) if type(leaf.kernel) is not Constant]
    return terms.by_tiles(varying, of_tile)


def gradient_in_gamma(
    kernel: Kernel, A: Matrix, B: Matrix, left: Array, right: Array, name: str
) -> Array:
    """∂S/∂γ for each feature. `name` says which gamma, as in "left__gamma"."""
    terms = _NonzeroTerms(A, B, left, right)

    def of_tile(leaf: Kernel, rows: Array, points: Array, W: Array) -> Array:
        """Σⱼ Wᵢⱼ·∂k(aᵢ, bⱼ)/∂γ for one leaf k, at the `points` A[rows]."""
        return _in_gamma(leaf, points, terms.B, W)

    named = [leaf for leaf in leaves(kernel) if name == f"{leaf.prefix}gamma"]
    return np.asarray(terms.by_tiles(named, of_tile).sum(axis=0))


class _NonzeroTerms:
    """The `rows` and `columns` of W that are not zero. `B` and `right` keep only those columns."""

    def __init__(self, A: Matrix, B: Matrix, left: Array, right: Array) -> None:
        """For S = Σ W ⊙ k(A, B), with W = left·rightᵀ."""
        self.rows = np.flatnonzero(left.any(axis=1))
        self.columns = np.flatnonzero(right.any(axis=1))
        self.empty = not (len(self.rows) and len(self.columns))
        n, d = A.shape
        require_memory(n + len(self.columns), d, "This gradient", "Use fewer features")
        self.A = A.astype(np.float64, copy=False)
        self.B = dense(B.astype(np.float64, copy=False)[self.columns])
        self.left = left
        self.right = right[self.columns]

    def by_tiles(
        self, leaves: list[KernelLeaf], of_tile: Callable[[Kernel, Array, Array, Array], Array]
    ) -> Array:
        """The sum over the leaves of `of_tile(kernel, rows, A[rows], W[rows] ⊙ its factors)`."""
        total = np.zeros(self.A.shape)

        def fill(tile: slice) -> None:
            """Add every leaf's part for one tile of the rows."""
            rows = self.rows[tile]
            points = dense(self.A[rows])
            weights = self.left[rows] @ self.right.T
            for leaf in leaves:
                W = weights
                if leaf.factors:
                    W = weights * np.prod([k(points, self.B) for k in leaf.factors], axis=0)
                total[rows] += of_tile(leaf.kernel, rows, points, W)

        if not self.empty:
            tile_rows = max(tuning.TILE // len(self.columns), tuning.FEWEST_ROWS)
            map_slices(fill, len(self.rows), tile_rows)
        return total

    def rbf_gradient(self, kernel: RBF) -> Array:
        """∂S/∂aᵢ = 2γ·leftᵢ·Σⱼ rightⱼ·k(aᵢ, bⱼ)·(bⱼ − aᵢ), summed over the outputs.

        The sums over j are kernel expansions, which are several times as quick as tiles of W.
        """
        gradient = np.zeros(self.A.shape)
        if self.empty:
            return gradient
        points = dense(self.A[self.rows])
        centre = median_point(self.B)
        for left, right in zip(self.left[self.rows].T, self.right.T, strict=True):
            weights = np.column_stack([right, right[:, None] * (self.B - centre)])
            total, moments = np.hsplit(expansion(kernel, points, self.B, weights), [1])
            gradient[self.rows] += left[:, None] * (moments - total * (points - centre))
        return np.asarray(2 * np.array(kernel.gamma) * gradient)


# One tile, of one leaf. Each function returns a row for each row of A.


def _outer_slope(kernel: Any, A: Array, B: Array) -> Array:
    """h′(t) for each pair of points."""
    if type(kernel) is Polynomial:
        inner = A * kernel.gamma @ B.T + kernel.coef0
        return np.asarray(kernel.degree * inner ** (kernel.degree - 1))
    if type(kernel) is Sigmoid:
        return np.asarray(1 - kernel(A, B) ** 2)
    return np.asarray(-kernel(A, B))


def _in_gamma(kernel: Kernel, A: Array, B: Array, W: Array) -> Array:
    """Σⱼ Wᵢⱼ·h′·d(aᵢ, bⱼ), for each feature."""
    W = W * _outer_slope(kernel, A, B)
    if type(kernel) is Laplacian:
        distances = (np.abs(a[:, None] - b) for a, b in zip(A.T, B.T, strict=True))
        return np.column_stack([(W * distance).sum(axis=1) for distance in distances])
    if type(kernel) is RBF:
        centre = median_point(B)
        A = A - centre
        B = B - centre
        return np.asarray(A * (A * W.sum(axis=1, keepdims=True) - 2 * (W @ B)) + W @ B**2)
    return np.asarray(A * (W @ B))


def _smooth_in_points(kernel: Any, A: Array, B: Array, W: Array) -> Array:
    """Σⱼ Wᵢⱼ·∂k(aᵢ, bⱼ)/∂aᵢ, for a built-in kernel that has no kink."""
    if type(kernel) is Linear:
        return W @ B
    W = W * _outer_slope(kernel, A, B)
    gamma = np.asarray(kernel.gamma)
    if type(kernel) is RBF:
        centre = median_point(B)
        offsets = (A - centre) * W.sum(axis=1, keepdims=True) - W @ (B - centre)
        return np.asarray(2 * gamma * offsets)
    return np.asarray(gamma * (W @ B))


def _laplacian_in_points(kernel: Any, A: Array, B: Array, W: Array, kink_matters: Array) -> Array:
    """The same for the Laplacian kernel, which has a kink wherever two coordinates are equal."""
    W = W * _outer_slope(kernel, A, B)
    gradient = np.zeros(A.shape)
    for j, gamma in enumerate(np.broadcast_to(kernel.gamma, A.shape[1])):
        signs = np.sign(A[:, j, None] - B[:, j])
        if gamma > 0:
            _report_kinks(kernel, j, A, B, (signs == 0) & kink_matters & (W != 0))
        gradient[:, j] = gamma * (W * signs).sum(axis=1)
    return gradient


def _by_differences(kernel: Kernel, A: Array, B: Array, W: Array, kink_matters: Array) -> Array:
    """The same for a user's kernel. A large second difference is taken for a kink."""
    gradient = np.zeros(A.shape)
    centre = kernel(A, B)
    for j in range(A.shape[1]):
        scale = natural_steps(np.append(A[:, j], B[:, j]))[0]
        step = np.zeros(A.shape[1])
        step[j] = STEPS[1] * scale
        up = kernel(A + step, B) - centre
        down = kernel(A - step, B) - centre
        kinks = np.abs(up + down) > BENT * np.abs(up).max() + ROUNDING * np.abs(centre).max()
        _report_kinks(kernel, j, A, B, kinks & kink_matters)
        gradient[:, j] = _central_slopes(kernel, A, B, W, j, scale)
    return gradient


def _central_slopes(kernel: Kernel, A: Array, B: Array, W: Array, j: int, scale: float) -> Array:
    """Σₖ Wᵢₖ·∂k(aᵢ, bₖ)/∂aᵢⱼ, by central differences at two steps that must agree."""

    def quotients(step: float) -> Array:
        """Wᵢₖ times the central difference of k(aᵢ, bₖ) in feature j."""
        up = A.copy()
        up[:, j] += step
        down = A.copy()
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


def _report_kinks(kernel: Kernel, j: int, A: Array, B: Array, kinks: Array) -> None:
    """Refuse a kink in feature j between two different points, and warn of one between repeats."""
    rows, columns = np.nonzero(kinks)
    different = rows[(A[rows] != B[columns]).any(axis=1)]
    if len(different):
        raise NotDifferentiableError(
            f"There is no derivative in X: {kernel} has a kink between two points whose feature "
            f"{j} is {A[different[0], j]:g}. Use a smooth kernel, or break the ties in X."
        )
    if len(rows):
        warnings.warn(
            f"{kernel} has a kink where two points meet, and some rows are equal. The gradient "
            "holds as long as each row moves together with its copies, in X and in X_new.",
            stacklevel=1,
        )
