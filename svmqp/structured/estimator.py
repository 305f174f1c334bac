"""The structured SVM as a scikit-learn estimator."""

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from formulations import InputError, Structured, StructuredMargin
from formulations.contract import Array
from svmqp.driver.options import Options
from svmqp.problems.arguments.validation import checked_weights
from svmqp.runtime.clock import Clock
from svmqp.runtime.threads import computing
from svmqp.structured.block_coordinate import BlockCoordinate
from svmqp.structured.certificate import Support
from svmqp.structured.cutting_planes import Enumeration, NSlack, OneSlack
from svmqp.structured.learner import Learner, learn
from svmqp.structured.model import Examples, StructuredModel, checked_model
from svmqp.structured.training import Training

LEARNERS: dict[str, type[Learner]] = {
    "enumerated": Enumeration,
    "n-slack": NSlack,
    "1-slack": OneSlack,
    "block-coordinate": BlockCoordinate,
}
FEW_EXAMPLES = 100
FEW_PAIRS = 800
FEW_WEIGHTS = 100
"""Within all of these the exact solution takes a second or two at worst."""


@dataclass(eq=False, repr=False)
class StructuredSVM(BaseEstimator):  # type: ignore[misc]
    """Learns the w with which `model` predicts argmax ⟨w, Ψ(x, y)⟩.

    Args:
        model: A `Chain`, `Multiclass`, `Enumerated`, or any other `StructuredModel`.
        C: The cost of slack, summed over the examples.
        rescaling: "margin" or "slack".
        formulation: Any `Structured`, in place of `StructuredMargin(C, rescaling)`.
        learner: "enumerated", "n-slack", "1-slack", "block-coordinate", or "auto", which is the
            first for small problems and otherwise the last (n-slack, if that cannot be used).
        side, backend: As in `svmqp.solve`, for the problems that a learner hands to it.
        tol: The relative duality gap, over all outputs, at which a fit ends.
        max_iter: In rounds of inference. A fit that reaches it warns, and has a truthful `kkt_`.
        time_limit: The same, in seconds.

    Attributes:
        w_, objective_: The weights, and the primal objective at them.
        kkt_, support_: The certificate, and its (example, output, multiplier) triples.
        learner_, side_, backend_, n_iter_: What ran, and for how many rounds.
    """

    model: StructuredModel
    C: float = 1.0
    _: KW_ONLY
    rescaling: str = "margin"
    formulation: Structured | None = None
    learner: str = "auto"
    side: str = "auto"
    backend: Any = "auto"
    tol: float = 1e-4
    max_iter: int | None = None
    time_limit: float | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn w from inputs X and their true outputs y.

        A weight counts as that many repeats of its example.
        """
        options = Options(
            self.side, self.backend, self.tol, time_limit=self.time_limit, max_iter=self.max_iter
        )
        formulation = self._formulation()
        clock = Clock(self.time_limit)
        with computing():
            examples = checked_model(self.model).examples(X, y)
            weight = checked_weights(sample_weight, examples.n)
            name = self._choose_learner(formulation, examples, options)
            training = Training(
                formulation, examples, weight, options.side, options.backend, self.tol, clock
            )
            result = learn(LEARNERS[name](training), self.max_iter)
        self.w_ = result.w
        self.kkt_ = result.kkt
        self.n_iter_ = result.rounds
        self.learner_ = name
        self.side_ = result.side
        self.backend_ = result.backend
        if not self.kkt_.ok:
            warnings.warn(
                f"StructuredSVM stopped at its limit (max_iter={self.max_iter}, time_limit="
                f"{self.time_limit}) after {self.n_iter_:,} rounds, with a KKT residual of "
                f"{self.kkt_.worst:.1e}, so the model is not certified. Raise or remove the limit.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    @property
    def objective_(self) -> float:
        return self.kkt_.primal_objective

    @property
    def support_(self) -> Support:
        return self.kkt_.support

    def predict(self, X: Any) -> Any:
        """The output argmax ⟨w, Ψ(x, y)⟩ for each input x."""
        check_is_fitted(self)
        return self.model.predict(X, self.w_)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of labels that are right; for other models, of outputs with no loss."""
        right, parts = self.model.accuracies(y, self.predict(X))
        weight: Array = checked_weights(sample_weight, len(parts))
        return float(np.divide(weight @ right, weight @ parts))

    def _formulation(self) -> Structured:
        """Return the given `formulation`, or else the `StructuredMargin` of `C` and `rescaling`."""
        given: object = self.formulation
        if given is None:
            return StructuredMargin(self.C, self.rescaling)
        if not isinstance(given, Structured):
            raise InputError(
                f"formulation is {given!r}; give an instance of a Structured subclass."
            )
        if (self.C, self.rescaling) != (1.0, "margin"):
            raise InputError(
                f"C={self.C!r} and rescaling={self.rescaling!r} would have no effect beside "
                f"formulation={given!r}; set them in the formulation."
            )
        return given

    def _choose_learner(self, formulation: Structured, examples: Examples, options: Options) -> str:
        """Return the learner's name, after a check that it can do what was asked."""
        obstacles = _obstacles(formulation, options)
        usable = [name for name in LEARNERS if name not in obstacles]
        if self.learner == "auto":
            if _is_small(examples):
                return "enumerated"
            preferred = ("block-coordinate", "n-slack", "enumerated")
            return next(name for name in preferred if name in usable)
        if self.learner not in usable:
            reason = obstacles.get(str(self.learner), "there is no such learner")
            raise InputError(f"learner is {self.learner!r}, but {reason}; give one of {usable}.")
        return self.learner


def _obstacles(formulation: Structured, options: Options) -> dict[str, str]:
    """Return the learners that cannot be used, each with the reason."""
    obstacles = {}
    kind = type(formulation).__name__
    if options.side == "primal" or options.backend not in ("auto", "native"):
        obstacles["block-coordinate"] = "it is a native dual method, with no other side or backend"
    if formulation.slack_price() is None:
        reason = f"it needs the objective ½‖w‖² + CΣξ, and {kind}.slack_price() is None"
        obstacles |= dict.fromkeys(("1-slack", "block-coordinate"), reason)
    if formulation.rescaling is None:
        reason = f"{kind} sets no `rescaling`, so inference cannot find its constraints"
        obstacles |= dict.fromkeys(("n-slack", "1-slack", "block-coordinate"), reason)
    return obstacles


def _is_small(examples: Examples) -> bool:
    """Return whether the constraints can be listed, and are few enough to solve at once."""
    if examples.n > FEW_EXAMPLES or examples.n_weights > FEW_WEIGHTS:
        return False
    n_pairs = examples.count(FEW_PAIRS)
    return n_pairs is not None and 0 < n_pairs <= FEW_PAIRS
