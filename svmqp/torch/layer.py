"""`Layer`: g = decision values at X_new of the model that is fitted to X and y, with gradients.

Small episodes that differ only in their kernel matrix are solved together, by `Episodes`, and
autograd sees K ↦ (coef, b). Any other is solved by itself, and autograd sees (X, y, X_new) ↦ g,
with the gradient of `sensitivity`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from formulations import Formulation, InputError
from formulations.contract import Array
from svmqp.derivatives.at_optimum import Arguments, solved
from svmqp.derivatives.episodes import Episodes
from svmqp.derivatives.shared_terms import MOST_TERMS
from svmqp.derivatives.variation import with_parameter
from svmqp.driver.options import Options
from svmqp.estimators.parameters import kernel_parameter, nested_parameters, rebuilt
from svmqp.kernels.functions import Kernel, Linear, Precomputed, as_kernel
from svmqp.problems.arguments.inputs import require_formulation
from svmqp.problems.arguments.point_parameters import point_fields
from svmqp.runtime.threads import computing
from svmqp.torch.autograd import InnerProducts, SolvedAlone, SolvedTogether, as_array
from svmqp.torch.kernels import has_formula, kernel_matrices


class _Rows(NamedTuple):
    """The arguments of a call that have an entry for each row, with a leading batch axis."""

    X: Tensor
    y: Tensor | None
    X_new: Tensor
    sample_weight: Tensor | None
    extras: Mapping[str, Array]
    extras_new: Mapping[str, Array]

    def take(self, index: int | slice) -> "_Rows":
        """One episode, or a slice of them."""
        return _Rows(
            self.X[index],
            None if self.y is None else self.y[index],
            self.X_new[index],
            None if self.sample_weight is None else self.sample_weight[index],
            {key: extra[index] for key, extra in self.extras.items()},
            {key: extra[index] for key, extra in self.extras_new.items()},
        )


class _Model(NamedTuple):
    """A formulation and a kernel at the values that a call gives their parameters."""

    formulation: Formulation
    kernel: Kernel
    tensors: dict[str, Tensor]
    """The parameters that need a gradient, by full names such as formulation__C."""


class Layer(torch.nn.Module):  # type: ignore[misc]
    """Fits a formulation to X and y, and returns its decision values at X_new.

    Each fit is solved in float64 on the CPU, and certified. The result has the type and the device
    of X. At a kink of the solution the gradient is that of one side, as for a ReLU.
    """

    def __init__(self, formulation: Formulation, kernel: Any = None, **options: Any) -> None:
        """The kernel and the options, such as `tol`, are those of `svmqp.solve`."""
        super().__init__()
        require_formulation(formulation)
        self.formulation = formulation
        self.kernel = Linear() if kernel is None else as_kernel(kernel)
        for name, value in self._values.items():
            if isinstance(value, Tensor):
                raise InputError(
                    f"{name.partition('__')[2]} is a tensor, which would get no gradient here. "
                    "Give it by keyword in each call of the layer."
                )
        unknown = options.keys() - {field.name for field in fields(Options)}
        if unknown:
            raise InputError(
                f"{min(unknown)} is no option of svmqp.solve. Give a parameter to the formulation "
                "or the kernel or, if it is a tensor, by keyword in each call of the layer."
            )
        self.options = Options(**options)

    def extra_repr(self) -> str:
        """What a printed network shows of this layer."""
        return f"{self.formulation}, kernel={self.kernel}"

    def forward(
        self,
        X: Any,
        y: Any,
        X_new: Any,
        *,
        sample_weight: Any = None,
        extras: Mapping[str, Any] | None = None,
        extras_new: Mapping[str, Any] | None = None,
        **parameters: Any,
    ) -> Tensor:
        """The decision values, with gradients in X, X_new, real targets, weights and parameters.

        Args:
            X: rows × features, or episodes × rows × features for a batch.
            y: The labels or targets. A batch may share one vector of them.
            X_new: Like X. A batch may share one matrix.
            sample_weight: Like y.
            extras: As for `solve`, with a batch axis if X has one. They get no gradient.
            extras_new: The same for X_new.
            parameters: Values for parameters of the formulation or the kernel, such as C or gamma.
                The formulation's numbers and points may have a leading axis of episodes.
        """
        X = _floats("X", X)
        if X.ndim not in (2, 3) or not len(X):
            raise InputError(
                f"X has shape {tuple(X.shape)}; give rows × features, or episodes × rows × "
                "features with at least one episode."
            )
        batched = partial(_with_batch_axis, len(X) if X.ndim == 3 else None)
        X_new = _floats("X_new", X_new)
        if not (2 <= X_new.ndim <= X.ndim and X_new.shape[-1] == X.shape[-1]):
            raise InputError(
                f"X_new has shape {tuple(X_new.shape)}, but X has {tuple(X.shape)}. Give it rows "
                f"of {X.shape[-1]} columns, with an axis of episodes only if X has one."
            )
        weight = None if sample_weight is None else _floats("sample_weight", sample_weight)
        rows = _Rows(
            batched("X", X, 2),
            None if y is None else batched("y", _tensor("y", y), 1),
            batched("X_new", X_new, 2),
            None if weight is None else batched("sample_weight", weight, 1),
            _constant_extras(extras, batched),
            _constant_extras(extras_new, batched),
        )
        g = self._batch(rows, {self._full_name(name): value for name, value in parameters.items()})
        return g if X.ndim == 3 else g[0]

    def _full_name(self, name: str) -> str:
        """A keyword as formulation__C or kernel__gamma. A name of both is the formulation's."""
        of_kernel = kernel_parameter(name, self.formulation, self.kernel)
        full_name = f"kernel__{of_kernel}" if of_kernel else f"formulation__{name}"
        known = self._values
        if full_name not in known:
            names = ", ".join(key.partition("__")[2] for key in known) or "none"
            raise InputError(
                f"There is no parameter {name!r}; {type(self.formulation).__name__} with "
                f"{self.kernel} has {names}."
            )
        return full_name

    @property
    def _values(self) -> dict[str, Any]:
        """The layer's own value of each parameter, by its full name."""
        of_formulation = nested_parameters("formulation", self.formulation)
        return of_formulation | nested_parameters("kernel", self.kernel)

    def _batch(self, rows: _Rows, parameters: dict[str, Any]) -> Tensor:
        """g for a batch: of all the episodes that can be together, and then of each other one."""
        count = len(rows.X)
        varying = [name for name in parameters if self._by_episode(name, parameters[name], count)]
        if varying:
            parts = []
            for episode in range(count):
                values = parameters | {name: parameters[name][episode] for name in varying}
                with _naming(episode, count):
                    parts.append(self._batch(rows.take(slice(episode, episode + 1)), values)[0])
            return _stacked(parts)

        model = self._model(parameters)
        together = self._together(model, rows)
        if together is None:
            return _stacked([self._alone(model, rows, e) for e in range(count)])
        g, is_solved = together
        if is_solved.all():
            return g
        parts = list(g)
        for episode in np.flatnonzero(~is_solved).tolist():
            parts[episode] = self._alone(model, rows, episode)
        return _stacked(parts)

    def _by_episode(self, name: str, value: Any, count: int) -> bool:
        """Whether a number of the formulation, or its points, come with an axis of episodes."""
        owner, _, short_name = name.partition("__")
        if owner != "formulation" or "__" in short_name:
            return False
        shape = tuple(value.shape) if isinstance(value, Tensor | np.ndarray) else ()
        if short_name in point_fields(self.formulation):
            if len(shape) == 3 and shape[0] != count:
                raise InputError(f"{short_name} has shape {shape}, but X has {count} episodes.")
            return len(shape) == 3
        if not isinstance(self._values[name], Real) or shape in ((), (1,)):
            return False
        if shape != (count,):
            raise InputError(
                f"{short_name} has shape {shape}; give one number, or one for each of the {count} "
                "episodes."
            )
        return True

    def _model(self, parameters: dict[str, Any]) -> _Model:
        """The formulation and the kernel with these values, which their constructors check."""
        parts: dict[str, Any] = {"formulation": self.formulation, "kernel": self.kernel}
        tensors = {}
        for full_name, value in parameters.items():
            owner, _, name = full_name.partition("__")
            if isinstance(value, np.ndarray):
                value = torch.tensor(value)
            if not isinstance(value, Tensor):
                parts[owner] = rebuilt(parts[owner], {name: value})
                continue
            if value.numel() == 1 and np.ndim(self._values[full_name]) == 0:
                value = value.reshape(())
            if name in point_fields(parts[owner]):  # The layer's own may be None, or a table.
                parts[owner] = rebuilt(parts[owner], {name: as_array(value.double())})
            else:
                parts[owner] = with_parameter(parts[owner], full_name, as_array(value))
            if value.requires_grad:
                tensors[full_name] = value
        return _Model(parts["formulation"], parts["kernel"], tensors)

    def _together(self, model: _Model, rows: _Rows) -> tuple[Tensor, Array] | None:
        """g of the episodes that `Episodes` solves, and which those are. None if it solves none."""
        formulation, kernel, tensors = model
        in_terms = {name: tensors[name] for name in tensors if name.startswith("formulation")}
        if any(value.ndim for value in in_terms.values()) or not self._suits_episodes(model, rows):
            return None
        assert rows.y is not None
        X = _on_cpu(rows.X)
        of_kernel = {name: _on_cpu(value) for name, value in tensors.items()}
        K = kernel_matrices(kernel, X, X, of_kernel)
        with computing():
            arrays = as_array(X), as_array(rows.y), as_array(K)
            episodes = Episodes.solve(formulation, kernel, *arrays, self.options.tol)
        if episodes is None:
            return None

        coef, b = SolvedTogether.apply(
            episodes, list(in_terms), K, *map(_on_cpu, in_terms.values())
        )
        if isinstance(kernel, Linear):  # The new rows are many, and can keep their type.
            w = (coef.mT @ X).to(rows.X)
            g = InnerProducts.apply(rows.X_new.to(w), w) + b[:, None].to(w)
        else:
            K_new = kernel_matrices(kernel, _on_cpu(rows.X_new), X, of_kernel)
            g = (K_new @ coef + b[:, None]).to(rows.X)
        # A solve of its own says what is wrong with an episode's new rows.
        is_solved = episodes.solved & np.isfinite(as_array(g)).all(axis=(1, 2))
        return g.reshape(*g.shape[:2], *episodes.shape), is_solved

    def _suits_episodes(self, model: _Model, rows: _Rows) -> bool:
        """Whether the episodes are small, have a kernel with a formula, and have only labels."""
        _, n, d = rows.X.shape
        only_labels = rows.sample_weight is None and not (rows.extras or rows.extras_new)
        only_tol = self.options == Options(tol=self.options.tol)
        if rows.y is None or rows.y.requires_grad or not (only_labels and only_tol):
            return False
        # A solve of its own also says what is wrong with the shapes.
        gammas = [v for k, v in nested_parameters("", model.kernel).items() if k.endswith("gamma")]
        fitting = rows.y.shape[1:2] == (n,)
        fitting &= all(np.shape(gamma) in ((), (d,)) for gamma in gammas)
        fitting &= n == d or not isinstance(model.kernel, Precomputed)
        return bool(fitting and 0 < n <= MOST_TERMS and has_formula(model.kernel))

    def _alone(self, model: _Model, rows: _Rows, episode: int) -> Tensor:
        """g of one episode, from a solve of its own."""
        X, y, X_new, weight, extras, extras_new = rows.take(episode)
        formulation, kernel, tensors = model
        arguments = Arguments(
            formulation,
            as_array(X),
            None if y is None else as_array(y),
            kernel,
            None if weight is None else as_array(weight),
            extras or None,
        )
        tracked = X, y, X_new, weight, *tensors.values()
        with _naming(episode, len(rows.X)):
            at = solved(arguments, self.options, strict=False)
            return SolvedAlone.apply(at, extras_new or None, list(tensors), *tracked)


@contextmanager
def _naming(episode: int, count: int) -> Iterator[None]:
    """Say in which of `count` episodes an error arose, if there are several."""
    try:
        yield
    except InputError as error:
        if count > 1:
            error.args = (f"In episode {episode}: {error}",)
        raise


def _tensor(name: str, given: Any) -> Tensor:
    """The argument of this name as a dense tensor."""
    try:
        return torch.as_tensor(given).to_dense()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is no tensor or array of numbers: {error}") from None


def _floats(name: str, given: Any) -> Tensor:
    """The same, of floats. Whole numbers become torch's default type."""
    tensor = _tensor(name, given)
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def _on_cpu(tensor: Tensor) -> Tensor:
    """The tensor in float64 on the CPU, still attached to its graph."""
    return tensor.cpu().double()


def _with_batch_axis(count: int | None, name: str, given: Any, shared_ndim: int) -> Any:
    """An argument with a leading axis for the episodes. `count` is None if X has no such axis.

    A tensor with only `shared_ndim` axes serves every episode.
    """
    if count is None:
        return given[None]
    if given.ndim == shared_ndim:
        return given.expand(count, *given.shape)
    if given.shape[:1] != (count,):
        raise InputError(
            f"{name} has shape {tuple(given.shape)}, but X has {count} episodes. Give it a leading "
            "axis of that length."
        )
    return given


def _constant_extras(
    extras: Mapping[str, Any] | None, batched: Callable[..., Any]
) -> dict[str, Array]:
    """The extras as arrays with a batch axis. One that asks for a gradient is refused."""
    arrays = {}
    for key, extra in (extras or {}).items():
        if isinstance(extra, Tensor) and extra.requires_grad:
            raise InputError(f"extras[{key!r}] requires a gradient, but gets none. Detach it.")
        array = as_array(extra) if isinstance(extra, Tensor) else np.asarray(extra)
        arrays[key] = batched(f"extras[{key!r}]", array, -1)
    return arrays


def _stacked(parts: list[Tensor]) -> Tensor:
    """The episodes' decision values as one tensor."""
    shapes = sorted({tuple(part.shape) for part in parts})
    if len(shapes) > 1:
        raise InputError(
            f"The episodes' decision values have the shapes {shapes}. Give each episode the same "
            "number of classes, or call the layer on one at a time."
        )
    return torch.stack(parts)
