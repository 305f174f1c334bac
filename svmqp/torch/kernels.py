"""The built-in kernels on batches of tensors, so that autograd takes a gradient on from K."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from svmqp.derivatives.kernel_slopes import leaves
from svmqp.kernels.functions import (
    RBF,
    Constant,
    Kernel,
    Laplacian,
    Linear,
    Polynomial,
    Precomputed,
    Product,
    Sum,
)
from svmqp.torch.autograd import InnerProducts


def has_formula(kernel: Kernel) -> bool:
    """Whether `kernel_matrices` knows each part of the kernel. A subclass may differ from it."""
    known = Linear, RBF, Laplacian, Polynomial, Constant, Precomputed
    return all(type(leaf.kernel) in known for leaf in leaves(kernel))


def kernel_matrices(
    kernel: Any, A: Tensor, X: Tensor, tensors: Mapping[str, Tensor], prefix: str = "kernel__"
) -> Tensor:
    """k(A, X) for each episode, where X has the training rows.

    `tensors` take the place of the kernel's parameters, by full names such as kernel__left__gamma.
    """

    def parameter(name: str) -> Tensor:
        """The tensor that was given for a parameter, or else the kernel's own value."""
        value = tensors.get(prefix + name, getattr(kernel, name))
        if not isinstance(value, str):
            return torch.as_tensor(value, dtype=X.dtype, device=X.device)
        return _scale_gamma(X) if value == "scale" else X.new_tensor(1 / X.shape[-1])

    if isinstance(kernel, Sum | Product):
        left = kernel_matrices(kernel.left, A, X, tensors, f"{prefix}left__")
        right = kernel_matrices(kernel.right, A, X, tensors, f"{prefix}right__")
        return left + right if isinstance(kernel, Sum) else left * right
    if isinstance(kernel, Precomputed):
        return A
    if isinstance(kernel, Constant):
        return parameter("value").expand(*A.shape[:2], X.shape[1])
    if isinstance(kernel, Linear):
        return InnerProducts.apply(A, X)

    gamma = parameter("gamma")
    if isinstance(kernel, Polynomial):
        return (InnerProducts.apply(A, X * gamma) + parameter("coef0")) ** kernel.degree
    if isinstance(kernel, Laplacian):
        return torch.exp(-torch.cdist(A * gamma, X * gamma, p=1))
    return torch.exp(-_squared_distances(A, X, gamma))


def _scale_gamma(X: Tensor) -> Tensor:
    """1/(d·Var X) for each episode, and 1 if its entries are all equal."""
    spread = X.shape[-1] * X.var(dim=(1, 2), correction=0, keepdim=True)
    return 1 / torch.where(spread > 0, spread, 1.0)


def _squared_distances(A: Tensor, X: Tensor, gamma: Tensor) -> Tensor:
    """Σ gamma·(a − x)² for each pair of rows. Centring keeps the digits of shifted features."""
    first, second, third = X.detach()[:, [0, X.shape[1] // 2, -1]].split(1, dim=1)
    # Their median, which an outlier cannot drag away. That of all rows takes longer than a solve.
    centre = first.clamp(second.minimum(third), second.maximum(third))
    is_gram = A is X
    X = X - centre
    A = X if is_gram else A - centre
    gamma = gamma.expand(centre.shape)
    of_X = InnerProducts.apply(X.square(), gamma)
    of_A = of_X if is_gram else InnerProducts.apply(A.square(), gamma)
    return of_A + of_X.mT - 2 * InnerProducts.apply(A, X * gamma)
