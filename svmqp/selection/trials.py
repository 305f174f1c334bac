"""One candidate of a search on some rows: the arguments of its fit, the fit, and its scores."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import has_fit_parameter

from formulations.contract import Array
from svmqp.runtime.clock import working_time
from svmqp.selection.grids import final_step

PREDICTIONS = "predict", "decision_function", "predict_proba", "predict_log_proba", "score_samples"


class Scoring(NamedTuple):
    """How a fitted candidate is scored."""

    scorer: Callable[..., Any]
    only_predicts: bool
    """Whether the scorer is known to call nothing but a method that predicts, or `score`."""


def _rows_of(table: Any, rows: Array) -> Any:
    """These rows of an array, a list or a table. scikit-learn is slow to recognise an array."""
    return table[rows] if type(table) is np.ndarray else _safe_indexing(table, rows)


class FitArguments(NamedTuple):
    """The arguments of an estimator's `fit`, in their order."""

    X: Any
    y: Any
    weight: Array | None
    extras: Mapping[str, Array]

    def taken(self, rows: Array) -> "FitArguments":
        """The arguments for these rows only."""
        return FitArguments(
            _rows_of(self.X, rows),
            None if self.y is None else _rows_of(self.y, rows),
            None if self.weight is None else self.weight[rows],
            {key: value[rows] for key, value in self.extras.items()},
        )

    @property
    def weight_keyword(self) -> dict[str, Array]:
        """The keyword `sample_weight`, or no keyword if there are no weights."""
        return {} if self.weight is None else {"sample_weight": self.weight}


@dataclass
class Trial:
    """One candidate on one fold."""

    scores: dict[str, float] = field(default_factory=dict)
    fit_time: float = 0.0
    score_time: float = 0.0
    kkt_residual: float = np.nan
    error: Exception | None = None

    def score(self, name: str) -> float:
        """The score of this name; NaN if the trial failed."""
        return self.scores.get(name, np.nan)


def scored(
    estimator: Any, residual: float, fit_time: float, test: FitArguments, scoring: Scoring
) -> Trial:
    """The trial of a fitted estimator, whose worst KKT residual is known, on the test rows."""
    started = working_time()
    scores = scoring.scorer(estimator, test.X, test.y, **test.weight_keyword)
    if not isinstance(scores, Mapping):
        scores = {"score": scores}
    return Trial(
        scores={name: float(score) for name, score in scores.items()},
        fit_time=fit_time,
        score_time=working_time() - started,
        kkt_residual=residual,
    )


def row_count(X: Any) -> int:
    """The number of rows of an array, a table or a list."""
    return int(X.shape[0]) if hasattr(X, "shape") else len(X)


def transformers(model: Any) -> list[Any]:
    """The steps of a Pipeline before its last; none for a plain estimator."""
    steps = model.steps[:-1] if isinstance(model, Pipeline) else []
    return [step for _, step in steps if step not in (None, "passthrough")]


def fit_transformers(model: Any, data: FitArguments) -> FitArguments:
    """Fit the steps before the last, with the weights if they take any, and transform X."""
    for step in transformers(model):
        weighting = data.weight_keyword if has_fit_parameter(step, "sample_weight") else {}
        data = data._replace(X=step.fit_transform(data.X, data.y, **weighting))
    return data


def fitted(model: Any, data: FitArguments) -> Any:
    """A copy of the model, fitted on these rows."""
    model = clone(model)
    final_step(model).fit(*fit_transformers(model, data))
    return model


def with_extras(model: Any, extras: Mapping[str, Any] | None) -> Any:
    """A copy of the fitted model that predicts with these extras.

    A scorer passes X alone to `predict`, even under scikit-learn's metadata routing.
    """
    if not extras:
        return model
    model = copy(model)
    if isinstance(model, Pipeline):
        name, last = model.steps[-1]
        model.steps = [*model.steps[:-1], (name, with_extras(last, extras))]
        return model
    for name in (*PREDICTIONS, "score"):
        method = getattr(model, name, None)
        if method and "extras" in signature(method).parameters:
            setattr(model, name, update_wrapper(partial(method, extras=extras), method))
    return model
