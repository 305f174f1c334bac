"""The public call that differentiates a solution."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from formulations import Formulation, InputError
from formulations.contract import Array
from svmqp.derivatives.forward import Derivative
from svmqp.derivatives.gradient import Gradient
from svmqp.derivatives.linearisation import Linearisation
from svmqp.derivatives.rule import Rule
from svmqp.derivatives.tolerances import JUMP, TRACE
from svmqp.derivatives.variation import Variation
from svmqp.driver.options import Options
from svmqp.driver.run import Run
from svmqp.errors import NotCertifiedError, NotDifferentiableError
from svmqp.kernels.functions import Kernel, Linear, as_kernel
from svmqp.problems.inputs import prepare
from svmqp.runtime.clock import showing_progress
from svmqp.runtime.threads import computing
from svmqp.solvers.backend import Backend


class Sensitivity:
    """A `solution`, and its derivatives. One that is undefined raises `NotDifferentiableError`."""

    def __init__(self, run: Run, kernel: Kernel, filled: Callable[[], "Sensitivity"]) -> None:
        """`filled` solves again, with a trace of weight on the rows that have none."""
        self._filled = filled
        self.solution = solution = run.solution()
        if not (solution.finished and solution.kkt.ok):
            raise NotCertifiedError(
                "Derivatives need the exact optimum, but the solve stopped short of it. Leave "
                "polish on, and raise time_limit and max_iter.",
                best=solution,
            )
        embeddings = [f.embedding for f in run.outcome.reduction.simplified.functions]
        if any(own.repaired or own.extended for own in embeddings):
            raise NotDifferentiableError(
                "Derivatives need the kernel as it is, but this solve clipped it or needed long "
                "double for it. Use a positive definite kernel, on scaled features.",
                best=solution,
            )
        self._at = Linearisation(run.outcome)
        self._variation = Variation(run.outcome.reduction, kernel)
        self._derivative = partial(Derivative, solution, self._at, self._variation)

    @property
    def parameters(self) -> dict[str, Any]:
        """The real parameters of the formulation and the kernel, with their values."""
        return {name: value for name, (_, value) in self._variation.parameters.items()}

    def derivative(self, name: str, direction: Any = None) -> Derivative:
        """In one parameter. One that is an array needs a `direction` of its shape."""
        shape = np.shape(self._variation.value(name := self._variation.named(name)))
        step = _numbers("direction", 1.0 if direction is None else direction, shape, name)
        unit = 1 / float(np.abs(step / self._variation.unit(name)).max() or 1.0)
        with computing(), showing_progress():
            return self._derivative(name, unit * step, unit)

    def gradient(
        self, X_new: Any, upstream: Any, extras: Mapping[str, Any] | None = None
    ) -> Gradient:
        """Of Σ upstream ⊙ solution.decision_function(X_new, extras), by one more linear solve."""
        with computing(), showing_progress():
            rule = Rule(self.solution.predictor, self._variation.inputs, X_new, extras)
            weights = _numbers("upstream", upstream, rule.decisions.shape, "the decision values")
            from_zero = partial(self._from_zero, rule, weights)
            return Gradient(self._at, self._variation, rule, weights, self._derivative, from_zero)

    def _from_zero(self, rule: Rule, upstream: Array) -> Array:
        filled = self._filled()
        before, after = (
            own.solution.decision_function(rule.X, rule.extras) for own in (self, filled)
        )
        if before.shape != after.shape or np.abs(after - before).max() > JUMP * self._at.level:
            raise NotDifferentiableError("The solution jumps when the rows of weight zero enter.")
        return filled.gradient(rule.X, upstream, rule.extras).sample_weight

    def __repr__(self) -> str:
        return f"Sensitivity({self.solution.formulation} with {self.solution.kernel})"


def _numbers(name: str, given: Any, shape: tuple[int, ...], whose: str) -> Any:
    try:
        array = np.array(given)
    except ValueError:  # It is ragged.
        array = np.array(given, object)
    if array.shape != shape or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(
            f"{name} is {array.dtype} of shape {array.shape}; give finite numbers in the shape of "
            f"{whose}, which is {shape}."
        )
    return array.astype(np.float64)


def sensitivity(
    formulation: Formulation,
    X: Any,
    y: Any = None,
    kernel: Any = None,
    side: str = "auto",
    backend: str | Backend = "auto",
    sample_weight: Any = None,
    extras: Mapping[str, Any] | None = None,
    **options: Any,
) -> Sensitivity:
    """Solve, and keep what it takes to differentiate the solution. It takes `svmqp.solve`'s
    arguments."""
    with computing(), showing_progress():
        inputs = prepare(formulation, X, y, kernel, sample_weight, extras)
        inputs = replace(inputs, data=deepcopy(inputs.data))  # The caller may change its own.
        weight = inputs.spread(inputs.data.weight, TRACE * inputs.data.weight.min())
        # Only rows that `inputs` lacks call for the caller's own arrays.
        X, y, extras = deepcopy((X, y, extras)) if inputs.data.n < len(weight) else (None,) * 3
        filled = partial(
            sensitivity, formulation, X, y, kernel, side, backend, weight, extras, **options
        )
        run = Run(inputs, Options(side, backend, **options))
        return Sensitivity(run, Linear() if kernel is None else as_kernel(kernel), filled)
