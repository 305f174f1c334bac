"""What a structured model declares. It knows nothing of the learners."""

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
from scipy import sparse

from formulations import InputError
from formulations.contract import Array
from svmqp.structured.constraints import Constraints
from svmqp.structured.examples import MOST_CONSTRAINTS, Examples, items, require_one_output_each


class StructuredModel:
    """Declare Ψ and Δ, and either the two kinds of inference or `outputs`.

    Inputs and outputs may be any objects. Inference must be exact: the certificate rests on it.
    """

    def joint_feature(self, x: Any, y: Any) -> Any:
        """Ψ(x, y): a dense or sparse vector, of the same length for every x and y."""
        raise NotImplementedError(f"{type(self).__name__} needs a method joint_feature(x, y).")

    def loss(self, truth: Any, y: Any) -> float:
        """Δ(truth, y) ≥ 0, with Δ(y, y) = 0."""
        raise NotImplementedError(f"{type(self).__name__} needs a method loss(truth, y).")

    def inference(self, x: Any, w: Array) -> Any:
        """The y that maximises ⟨w, Ψ(x, y)⟩."""
        return max(self._candidates(x, "inference"), key=lambda y: self._score(x, y, w))

    def loss_augmented_inference(self, x: Any, truth: Any, w: Array) -> Any:
        """The y that maximises Δ(truth, y) + ⟨w, Ψ(x, y)⟩."""
        return max(
            self._candidates(x, "loss_augmented_inference"),
            key=lambda y: self.loss(truth, y) + self._score(x, y, w),
        )

    def slack_rescaled_inference(self, x: Any, truth: Any, w: Array) -> Any:
        """The y that maximises Δ(truth, y)·(1 + ⟨w, Ψ(x, y) − Ψ(x, truth)⟩)."""
        offset = 1 - self._score(x, truth, w)
        return max(
            self._candidates(x, "slack_rescaled_inference"),
            key=lambda y: self.loss(truth, y) * (offset + self._score(x, y, w)),
        )

    def outputs(self, x: Any) -> Iterable[Any]:
        """Every output for x, the true one included; for the enumerated problem."""
        raise NotImplementedError

    def n_outputs(self, x: Any) -> int | None:
        """How many there are, if that is known without walking through them."""
        outputs = self.outputs(x)
        return len(outputs) if isinstance(outputs, Sized) else None

    def predict(self, X: Any, w: Array) -> Any:
        return [self.inference(x, w) for x in items(X, "X")]

    def accuracies(self, y: Any, predicted: Any) -> tuple[Array, Array]:
        """For each example, how many of its parts are right, and how many it has."""
        y = items(y, "y")
        require_one_output_each(len(predicted), len(y))
        right = [self.loss(truth, guess) == 0 for truth, guess in zip(y, predicted, strict=True)]
        return np.array(right), np.ones(len(y))

    def examples(self, X: Any, y: Any) -> Examples:
        """The validated training set. Override it to work on all examples at once."""
        return Examples(self, X, y)

    def _score(self, x: Any, y: Any, w: Array) -> float:
        psi = self.joint_feature(x, y)
        psi = psi.reshape(1, -1) if sparse.issparse(psi) else np.reshape(psi, (1, -1))
        if psi.shape[1] != len(w):
            raise InputError(
                f"joint_feature has {psi.shape[1]} entries, but w has {len(w)}; give inputs like "
                "those of the fit."
            )
        if not np.isfinite(score := float((psi @ w)[0])):
            raise InputError(f"The output {y!r} scores {score}; give finite inputs.")
        return score

    def _candidates(self, x: Any, method: str) -> Iterable[Any]:
        try:
            return self.outputs(x)
        except NotImplementedError:
            raise InputError(
                f"{type(self).__name__} has no method {method}; give it one, or outputs(x)."
            ) from None


def checked_model(model: object) -> StructuredModel:
    if not isinstance(model, StructuredModel):
        raise InputError(
            f"model is {model!r}; give a Chain, a Multiclass, an Enumerated, or an instance of "
            "your own subclass of svmqp.structured.StructuredModel."
        )
    return model


def all_constraints(
    model: StructuredModel, X: Any, y: Any, max_constraints: int = MOST_CONSTRAINTS
) -> Constraints:
    """The enumerated problem's rows, one for each example and wrong output.

    `svmqp.solve(StructuredMargin(C), rows.X, extras=rows.extras)` solves it; `svmqp.problem` and
    `svmqp.compare` take the same arguments.
    """
    return checked_model(model).examples(X, y).enumerate(max_constraints)
