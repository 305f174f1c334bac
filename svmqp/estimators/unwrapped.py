"""A Solution, an estimator, a Pipeline or a search, seen in one way."""

from typing import Any

from svmqp.driver.predictor import Predictor
from svmqp.driver.solution import Solution


class Unwrapped:
    """The `last` step, the `transformers` before it, and its `solutions`, if it has any."""

    def __init__(self, model: Any) -> None:
        model = getattr(model, "best_estimator_", model)
        *before, self.last = (step for _, step in getattr(model, "steps", [("", model)]))
        self.transformers = [step for step in before if hasattr(step, "transform")]
        own = [self.last] if isinstance(self.last, Solution) else None
        self.solutions: list[Solution] = own or getattr(self.last, "solutions_", [])

    @property
    def first(self) -> Any:
        """The step that is given X."""
        return [*self.transformers, self.last][0]

    @property
    def predictor(self) -> Predictor:
        """That of the first problem."""
        return self.solutions[0].predictor

    @property
    def classes(self) -> Any:
        return getattr(self.last, "classes_", self.predictor.classes)
