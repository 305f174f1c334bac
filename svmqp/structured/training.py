"""What every learner is given, and what it gives back."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from formulations import InputError, Structured
from formulations.contract import Array
from svmqp.certificate.report import KKTReport
from svmqp.runtime.clock import Clock
from svmqp.runtime.lazy import cached_property
from svmqp.structured.constraints import Constraints
from svmqp.structured.examples import Examples, inference_for

INFERENCE_TOL = 1e-6
"""Relative to the scores; it leaves room for inference in float32."""
NEGLIGIBLE = 1e-13
"""A violation this far above the known ones, relative to the loss, is no new constraint."""


class InferenceError(InputError):
    """A model's inference missed a better output for `example`."""


@dataclass(frozen=True, eq=False)
class Point:
    """A learner's claim: w, and a multiplier for each of some (example, wrong output) pairs."""

    w: Array
    owner: Array
    outputs: Array
    alpha: Array
    exact: bool = False
    """Whether it is said to be the optimum itself."""
    restricted: KKTReport | None = None
    """The certificate over the constraints that were solved for."""
    side: str = "dual"
    backend: str = "native"


@dataclass(frozen=True, eq=False)
class Training:
    formulation: Structured
    examples: Examples
    weight: Array
    side: str
    backend: Any
    tol: float
    clock: Clock

    @cached_property
    def C(self) -> float | None:
        return self.formulation.slack_price()

    @cached_property
    def caps(self) -> Array:
        """What each example's multipliers may add up to."""
        assert self.C is not None
        return self.C * self.weight

    def separate(self, w: Array, known: Array) -> tuple[Constraints, Array]:
        """Each example's most violated constraint, and the slack that it calls for.

        `known` is the violation of an output that each example is known to have.
        """
        examples, rescaling = self.examples, self.formulation.rescaling or "margin"
        worst = examples.constraints(np.arange(examples.n), examples.most_violating(w, rescaling))
        violations = worst.violations(self.formulation, w)
        self._require_best(inference_for(rescaling), worst, known - violations, w)
        return worst, np.maximum(violations, known)

    def new_constraints(self, cache: Constraints, w: Array) -> tuple[Constraints, Array]:
        """Those that are violated more than any in the cache, and every example's slack."""
        known = cache.largest(cache.violations(self.formulation, w), self.examples.n)
        worst, slack = self.separate(w, known)
        return worst[(slack - known > NEGLIGIBLE * worst.loss.max()) & (self.weight > 0)], slack

    def check_predictions(self, w: Array, known: Constraints) -> None:
        """Holds plain inference to the true outputs and the known ones."""
        examples = self.examples
        best = examples.constraints(np.arange(examples.n), examples.predictions(w))
        shortfall = known.largest(-(known.X @ w), examples.n) + best.X @ w
        self._require_best("inference", best, shortfall, w)

    def _require_best(self, method: str, found: Constraints, shortfall: Array, w: Array) -> None:
        suspects = np.flatnonzero(shortfall > INFERENCE_TOL * (found.loss.max() or 1.0))
        sizes = found[suspects].term_sizes(self.formulation, w)
        if (caught := suspects[shortfall[suspects] > INFERENCE_TOL * sizes]).size:
            i = int(caught[shortfall[caught].argmax()])
            raise InferenceError(
                f"{type(self.examples.model).__name__}.{method} returned {found.outputs[i]!r} for "
                f"example {i}, but the true output or one found earlier scores {shortfall[i]:.6g} "
                "more. Inference must be exact, and agree with joint_feature and loss.",
                example=i,
                w=w,
            )
