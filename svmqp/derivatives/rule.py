"""A model's decision values at new rows, as a function of all that they are made from."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.derivatives.differences import pull_back
from svmqp.derivatives.stencil import Stencil
from svmqp.derivatives.ties import Ties
from svmqp.derivatives.tolerances import STEPS
from svmqp.derivatives.variation import far_step
from svmqp.driver.predictor import Named, Predictor
from svmqp.errors import DeclarationError
from svmqp.kernels.functions import Precomputed, as_matrix
from svmqp.problems.inputs import Inputs
from svmqp.problems.placeholders import MODEL
from svmqp.problems.validation import checked_extras, require_same_columns

Key: TypeAlias = tuple[str, str]
"""The kind, "function" or "variable", and the name."""


class Rule:
    """`reads` has what `evaluate` and `decision` use; of a function, that is its values + b."""

    def __init__(self, predictor: Predictor, inputs: Inputs, X: Any, extras: Any) -> None:
        predictor.require_complete()
        require_same_columns(predictor.columns, X, extras)
        self.predictor, self.inputs = predictor, inputs
        self.X = as_matrix(predictor.f.checked(X), inputs.kernel).copy()
        self.extras = deepcopy(checked_extras(extras, self.X.shape[0]))
        self.functions = {MODEL: predictor.f, **predictor.functions}
        self.plain = not any(map(inputs.formulation.declares, ("evaluate", "decision")))
        self.reads: dict[Key, Array] = {}
        self.decisions = self({})

    def argument(self, name: str) -> Matrix:
        """Where this function is evaluated. Of a precomputed kernel, the columns in use."""
        function = self.functions[name]
        own = as_matrix(function.argument(self.X, self.extras), function.kernel)
        precomputed = isinstance(self.functions[name].kernel, Precomputed)
        return own[:, self.inputs.data.rows] if precomputed else own

    def __call__(
        self, moves: Mapping[Key, Array], inputs: Inputs | None = None, X: Any = None
    ) -> Array:
        """With these added to what it reads, or under other parameters, or with another X."""

        def read(kind: str, name: str) -> Array:
            if (key := (kind, name)) not in self.reads:
                own = self.functions[name] if kind == "function" else None
                self.reads[key] = own.at(own.argument(self.X, self.extras)) if own else known[name]
            return np.asarray(self.reads[key] + moves.get(key, 0.0))

        inputs, X = inputs or self.inputs, self.X if X is None else X
        known, f = self.predictor.variables or {}, replace(self.predictor.f, kernel=inputs.kernel)
        variables = Named("variable", known, partial(read, "variable"))
        own = replace(self.predictor, formulation=inputs.formulation, f=f, variables=variables)
        g = own.evaluate(X, self.extras, read("function", MODEL), partial(read, "function"))
        return inputs.formulation.decision(g, lambda: own.diag(X))

    def rate(self, at: Callable[[float], Array], far: float = STEPS[0]) -> Array:
        """The derivative of the decision values `at(t)` at t = 0. `far` is that of a `Stencil`."""
        stencil = Stencil(at, lambda decisions: [decisions], "the rule at these new rows", far)
        return np.asarray(stencil(np.asarray))

    def along(self, moves: Mapping[Key, Array]) -> Array:
        """The rate of the decision values, from the rates of what they read."""
        if self.plain:
            return moves["function", MODEL].reshape(self.decisions.shape)
        speed: float = max(np.abs(own).max() / self._unit(key) for key, own in moves.items()) or 1.0
        steps = {key: move / speed for key, move in moves.items()}
        moving = [key for key, step in steps.items() if step.any()]
        far = min((far_step(self._unit(key), steps[key]) for key in moving), default=STEPS[0])
        return speed * self.rate(
            lambda t: self({key: t * step for key, step in steps.items()}), far
        )

    def gradient(self, upstream: Array, key: Key) -> Array:
        """Of Σ upstream ⊙ decisions, in one thing that they read."""
        if self.plain:
            return upstream
        unit = np.full(self.reads[key].shape, self._unit(key))
        return pull_back(lambda step: upstream * self.along({key: step}), unit)

    def _unit(self, key: Key) -> float:
        return float(np.abs(self.reads[key]).max()) or 1.0

    def columns(self, ties: Ties, tight: Array) -> dict[Key, Array]:
        """The entries of z that it reads, which the tight terms must fix."""
        declared = ties.outcome.reduction.declaration.problem
        places = np.arange(declared.width)
        columns = {("variable", b.name): b.of(places) for b in declared.variables if not b.hidden}
        columns |= {("function", f.name): f.intercept for f in declared.functions}
        columns = {key: own for key, own in columns.items() if key in self.reads and own.size}
        for (kind, name), own in columns.items():
            if (
                declared.in_use[own] & ~ties.problem.in_use[own] & (own >= declared.n_values)
            ).any():
                raise DeclarationError(
                    f"evaluate reads {name}, which is a slack of single rows, and derivatives do "
                    "not follow those. Compute it in evaluate from the function's values."
                )
            if (kind, name) != ("function", MODEL):
                ties.require_unique(tight, own, name if kind == "variable" else f"{name}.b")
        return columns
