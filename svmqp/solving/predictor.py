"""The fitted function, with no more of the training data than it needs."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from formulations import Classification, Formulation, InputError, NoveltyDetection
from formulations.contract import Array, Matrix
from svmqp.kernels.functions import Kernel, Precomputed
from svmqp.kernels.gram import PointGram
from svmqp.problems.inputs import Inputs
from svmqp.problems.validation import checked_matrix
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.threads import computing


@dataclass(frozen=True, eq=False)
class Predictor:
    """g(x) = Σ weightsᵢ·k(centresᵢ, x) + b or, with no centres, ⟨weights, x⟩ + b."""

    formulation: Formulation
    kernel: Kernel
    centres: Matrix | None = field(repr=False)
    weights: Array = field(repr=False)
    b: float
    classes: Array | None = None
    diagonal: float | None = None
    """k(x, x) of a precomputed kernel, if it is the same for all training rows."""
    rows: Array | None = field(default=None, repr=False)
    """The caller's row number of each centre."""
    doubt: float = 0.0
    """How far from zero rounding may put the decision value of a point on the boundary."""

    @classmethod
    def of(
        cls, inputs: Inputs, coef: Array, w: Array | None, b: float, doubt: float
    ) -> "Predictor":
        if inputs.spectrum is not None:
            # With these coefficients the original kernel gives what the repaired one did.
            root, vectors = np.sqrt(inputs.data.weight), inputs.spectrum[1]
            coef = root * (vectors @ (coef / root @ vectors))
        centres, diagonal, rows = None, None, None
        if w is not None:
            weights = w
        elif isinstance(inputs.kernel, Precomputed):
            weights, diag = inputs.spread(coef), inputs.data.X.diagonal()
            diagonal = (
                float(diag[0]) if np.ptp(diag) <= 4 * inputs.rounding * abs(diag[0]) else None
            )
        else:
            used = np.flatnonzero(coef)
            centres, weights, rows = inputs.data.X[used], coef[used], inputs.data.rows[used]
        return cls(
            inputs.formulation,
            inputs.kernel,
            centres,
            weights,
            b,
            inputs.classes,
            diagonal,
            rows,
            doubt,
        )

    @cached_property
    def _gram(self) -> PointGram:
        gram = self.kernel.gram(self.centres)
        assert isinstance(gram, PointGram)
        return gram

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_gram"}

    def _diag(self, X: Matrix) -> Array:
        if not isinstance(self.kernel, Precomputed):
            return self.kernel.diag(X)
        if self.diagonal is None:
            raise InputError(
                f"{type(self.formulation).__name__} needs k(x, x) for each new point, which this "
                "precomputed kernel does not give. Normalise the kernel, or pass it as a function."
            )
        return np.full(X.shape[0], self.diagonal)

    def decision_function(self, X: Any) -> Array:
        X = checked_matrix(X)
        expected = len(self.weights) if self.centres is None else self.centres.shape[1]
        if X.shape[1] != expected:
            what = "training row" if isinstance(self.kernel, Precomputed) else "feature of the fit"
            raise InputError(f"X has {X.shape[1]} columns; give {expected}, one for each {what}.")
        if self.centres is None:
            values = X @ self.weights
        elif not len(self.weights):
            values = np.zeros(X.shape[0])
        else:
            with computing():
                values = self._gram.at(X, self.weights)
        return self.formulation.decision(values + self.b, lambda: self._diag(X))

    def predict(self, X: Any) -> Array:
        return self.outputs(self.decision_function(X))

    def outputs(self, scores: Array) -> Array:
        """The predictions that these decision values stand for."""
        if isinstance(self.formulation, Classification) and self.classes is not None:
            return np.asarray(self.classes[(scores > 0).astype(np.intp)])
        return (
            np.where(scores >= -self.doubt, 1, -1)
            if isinstance(self.formulation, NoveltyDetection)
            else scores
        )
