"""The steps of a layer that have a backward pass of their own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from formulations.contract import Array
from svmqp.derivatives.at_optimum import Sensitivity
from svmqp.derivatives.episodes import Episodes
from svmqp.errors import NotDifferentiableError
from svmqp.runtime.threads import computing

ARRAYS = "X", "y", "X_new", "sample_weight"
"""The attributes of a `Gradient` that are no parameters."""


def as_array(tensor: Tensor) -> Array:
    """The tensor's values in NumPy. Half precision becomes float32, as NumPy has no bfloat16."""
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        tensor = tensor.float()
    return np.asarray(tensor.detach().cpu().numpy())


class InnerProducts(torch.autograd.Function):  # type: ignore[misc]
    """(A, B) ↦ ABᵀ for each episode, where the rows are few and long.

    Autograd's own rule gives B's gradient transposed, which is slow to compute and to copy, and
    takes two products where A is B.
    """

    @staticmethod
    def forward(ctx: Any, A: Tensor, B: Tensor) -> Tensor:
        """The inner product of each row of A with each row of B."""
        ctx.is_gram = A is B
        ctx.save_for_backward(A, B)
        return A @ B.mT

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients in A and in B."""
        A, B = ctx.saved_tensors
        upstream = upstream.to(A)  # Under autocast, the products had fewer digits.
        if ctx.is_gram:
            return (upstream + upstream.mT) @ A, None
        needs_A, needs_B = ctx.needs_input_grad
        return upstream @ B if needs_A else None, upstream.mT @ A if needs_B else None


class SolvedTogether(torch.autograd.Function):  # type: ignore[misc]
    """(K, parameters) ↦ (coef, b), for episodes that have been solved. All are CPU float64."""

    @staticmethod
    def forward(ctx: Any, episodes: Episodes, names: list[str], *_: Tensor) -> tuple[Tensor, ...]:
        """coef and b. K and the parameters in `names` are given so that autograd tracks them."""
        ctx.episodes = episodes
        ctx.names = names
        return torch.tensor(episodes.coef), torch.tensor(episodes.b)

    @staticmethod
    def backward(ctx: Any, in_coef: Tensor, in_b: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient in each argument of `forward`."""
        _refuse_second_derivatives()
        with computing(), np.errstate(all="ignore"):  # What has overflowed upstream goes on as NaN.
            in_K, in_numbers = ctx.episodes.backward(as_array(in_coef), as_array(in_b), ctx.names)
        return None, None, torch.from_numpy(in_K), *torch.from_numpy(in_numbers)


class SolvedAlone(torch.autograd.Function):  # type: ignore[misc]
    """(X, y, X_new, sample_weight, parameters) ↦ g, for one episode that has been solved."""

    @staticmethod
    def forward(ctx: Any, at: Sensitivity, extras: Any, names: list[str], *tensors: Any) -> Tensor:
        """The decision values. `tensors` are the `ARRAYS`, and then the parameters in `names`."""
        X, _, X_new, *_ = tensors
        ctx.at = at
        ctx.extras = extras
        ctx.names = (*ARRAYS, *names)
        ctx.save_for_backward(*tensors)
        return torch.tensor(at.solution.decision_function(as_array(X_new), extras)).to(X)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient in each argument of `forward`. Only those that are needed are computed."""
        _refuse_second_derivatives()
        tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        needs = zip(ctx.names, ctx.needs_input_grad[3:], strict=True)
        needed = [name for name, is_needed in needs if is_needed]
        gradients = {}
        if upstream.isfinite().all():
            back = ctx.at.gradient(as_array(tensors["X_new"]), as_array(upstream), ctx.extras)
            for name in needed:
                gradient = getattr(back, name) if name in ARRAYS else back.parameters[name]
                if gradient is not None:  # Labels have none.
                    gradients[name] = _like(gradient, tensors[name])
        else:  # An overflow goes on as NaN, which is how a loss scaler learns of it.
            gradients = {name: torch.full_like(tensors[name], np.nan) for name in needed}
        return None, None, None, *map(gradients.get, ctx.names)


def _refuse_second_derivatives() -> None:
    """Refuse a backward pass that autograd records, as it does only under create_graph=True.

    It would take these gradients for constants. Under `once_differentiable` a Hessian is still
    silently zero.
    """
    if torch.is_grad_enabled():
        raise NotDifferentiableError(
            "The layer has first derivatives only, but create_graph=True asks for second ones. "
            "Leave it False, or take differences of gradients."
        )


def _like(gradient: Any, tensor: Tensor) -> Tensor:
    """A gradient in the shape, the type and the device of its tensor."""
    return torch.from_numpy(np.array(gradient)).reshape(tensor.shape).to(tensor)
