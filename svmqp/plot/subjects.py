"""The model that a plot is of."""

from typing import Any, Self, get_args

import numpy as np
import pandas

from formulations import InputError
from formulations.contract import Array
from svmqp.driver.solution import Solution
from svmqp.estimators.base import given
from svmqp.estimators.unwrapped import Unwrapped
from svmqp.kernels.functions import Precomputed
from svmqp.problems.validation import require_same_columns


class Subject(Unwrapped):
    def __init__(self, model: Any, extras: Any = None) -> None:
        super().__init__(model)
        if not self.solutions:
            raise InputError(
                f"This {type(self.last).__name__} holds no solution to draw. Give a Solution, a "
                "fitted svmqp estimator, or a Pipeline that ends in one."
            )
        own_rule = self.solutions[0].formulation.declares("evaluate")
        self.extras = extras if own_rule and extras is not None and len(extras) else None

    @property
    def solution(self) -> Solution:
        if len(self.solutions) > 1:
            raise InputError(
                f"This model has {len(self.solutions)} two-class problems. Draw all with "
                "plot.regions, or give one of its solutions_."
            )
        return self.solutions[0]

    @property
    def has_plane(self) -> bool:
        """Whether g can be evaluated between the rows."""
        f = self.predictor.f
        on_integers = f.points is not None and f.points.pool.dtype.kind != "f"
        return self.extras is None and not on_integers and not isinstance(f.kernel, Precomputed)

    def of_kind(self, task: Any, *training: Any) -> Self:
        """Checks the task, and that these arrays have an entry for each training row."""
        formulation = self.solutions[0].formulation
        if not isinstance(formulation, task):
            tasks = " or ".join(own.__name__ for own in get_args(task) or [task])
            raise InputError(
                f"This plot is for {tasks}, which {formulation} is not; use plot.fitted."
            )
        for array in training:
            size = array.shape[0] if hasattr(array, "shape") else 0 if array is None else len(array)
            if size != (n := len(self.solution.values)):
                raise InputError(
                    f"The model was fitted on {n} rows, but X or y has {size}. "
                    "Roles belong to the training rows, so give those."
                )
        return self

    def laid_out(self, X: Any, dimensions: int) -> Any:
        """X if it can be drawn as it is. Otherwise the features that the last step sees, which are
        the better ones to project; the subject then takes those."""
        # A mesh has no names, so the model would not notice columns in another order.
        names = getattr(self.first, "feature_names_in_", None)
        own = {} if self.transformers else self.predictor.columns
        require_same_columns(own if names is None else {"X": tuple(names)}, X)
        if getattr(X, "shape", ())[1:] == (dimensions,):
            return X
        X, self.transformers = self._transformed(X), []
        return X

    def _transformed(self, X: Any) -> Any:
        for step in self.transformers:
            X = step.transform(_named(step, X))
        return X

    def decision(self, X: Any) -> Array:
        """In the solution's own units."""
        return self.solution.decision_function(self._transformed(X), self.extras)

    def predict(self, X: Any) -> Array:
        X = _named(self.last, self._transformed(X))
        return np.asarray(self.last.predict(X, **given(self.extras)))


def _named(step: Any, X: Any) -> Any:
    """A mesh has no column names, and a step that was fitted with names would warn."""
    if not (isinstance(X, np.ndarray) and hasattr(step, "feature_names_in_")):
        return X
    return pandas.DataFrame(X, columns=step.feature_names_in_, copy=False)
