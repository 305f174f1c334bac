"""The unit of work of a search: the candidates that share a kernel, on one fold."""

import traceback
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from inspect import signature
from typing import Any, NamedTuple

import joblib
import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.validation import has_fit_parameter

from formulations import Formulation
from formulations.contract import Array, Matrix
from svmqp.driver.solution import Solution
from svmqp.driver.warm_solver import WarmSolver
from svmqp.estimators.pairs import Pairs, Precedent
from svmqp.estimators.problems import Part
from svmqp.kernels.cache import SharedKernel
from svmqp.kernels.functions import Kernel
from svmqp.kernels.tuning import CACHE_SHARE
from svmqp.runtime.clock import working_time
from svmqp.runtime.settings import FLOAT_BYTES, settings
from svmqp.runtime.threads import computing
from svmqp.selection.grids import final_step

PREDICTIONS = "predict", "decision_function", "predict_proba", "predict_log_proba", "score_samples"
OPERATOR_COPIES = 3
"""A kernel operator holds its rows about so many times over, in several layouts."""


class Rows(NamedTuple):
    X: Any
    y: Any
    weight: Array | None
    extras: Mapping[str, Array]

    def taken(self, rows: Array) -> "Rows":
        X, y, weight = (None if part is None else _safe_indexing(part, rows) for part in self[:3])
        return Rows(X, y, weight, {key: value[rows] for key, value in self.extras.items()})

    @property
    def weighting(self) -> dict[str, Array]:
        return {} if self.weight is None else {"sample_weight": self.weight}


class Unit(NamedTuple):
    models: list[Any]
    train: Array
    test: Array
    shared: SharedKernel | None
    """Of all rows, if every fold has the same points and the same kernel."""
    precedents: dict[Any, Precedent]
    """Of the whole search."""


@dataclass
class Trial:
    """One candidate on one fold."""

    scores: dict[str, float] = field(default_factory=dict)
    fit_time: float = 0.0
    score_time: float = 0.0
    kkt_residual: float = np.nan
    error: Exception | None = None


def transformers(model: Any) -> list[Any]:
    steps = model.steps[:-1] if isinstance(model, Pipeline) else []
    return [step for _, step in steps if step not in (None, "passthrough")]


def _fit_transformers(model: Any, rows: Rows) -> Rows:
    for step in transformers(model):
        weighting = rows.weighting if has_fit_parameter(step, "sample_weight") else {}
        rows = rows._replace(X=step.fit_transform(rows.X, rows.y, **weighting))
    return rows


def fitted(model: Any, rows: Rows) -> Any:
    model = clone(model)
    final_step(model).fit(*_fit_transformers(model, rows))
    return model


def with_extras(model: Any, extras: Mapping[str, Any] | None) -> Any:
    """The fitted model, predicting with these extras: scikit-learn's scorers pass it X alone."""
    if not extras:
        return model
    model = copy(model)
    if isinstance(model, Pipeline):
        name, last = model.steps[-1]
        model.steps = [*model.steps[:-1], (name, with_extras(last, extras))]
        return model
    for name in (*PREDICTIONS, "score"):
        if (method := getattr(model, name, None)) and "extras" in signature(method).parameters:
            setattr(model, name, update_wrapper(partial(method, extras=extras), method))
    return model


def _split(model: Any, rows: Rows, unit: Unit) -> tuple[Rows, Rows]:
    """Both sides of the fold, through transformers that have seen only its training rows."""
    train, test, model = rows.taken(unit.train), rows.taken(unit.test), clone(model)
    if get_tags(model).input_tags.pairwise:
        train, test = (
            side._replace(X=_safe_indexing(side.X, unit.train, axis=1)) for side in (train, test)
        )
    train = _fit_transformers(model, train)
    for step in transformers(model):
        test = test._replace(X=step.transform(test.X))
    return train, test


class _WarmSolvers:
    """A warm solver for each of an estimator's binary problems."""

    def __init__(
        self, shared: SharedKernel, place: Array, precedents: dict[Any, Precedent]
    ) -> None:
        self.shared = shared
        self.place = place
        self.precedents = precedents
        self.solvers: dict[tuple[str, bytes], WarmSolver] = {}
        self.room = CACHE_SHARE * settings.memory_limit / settings.threads / FLOAT_BYTES
        """Entries that the kernel operators of further binary problems may keep between fits."""

    def __call__(self, part: Part) -> Callable[..., Solution]:
        return partial(self._solve, part)

    def _solve(
        self,
        part: Part,
        formulation: Formulation,
        X: Matrix,
        y: Any,
        kernel: Kernel,
        **options: Any,
    ) -> Solution:
        key = part.name, part.rows.tobytes()
        if key not in self.solvers:
            self.room -= OPERATOR_COPIES * X.size
            if not kernel.positive:  # Its matrix is held whole.
                self.room -= len(part.rows) ** 2
            keeps_kernel = not part.name or self.room >= 0
            self.solvers[key] = WarmSolver(self.shared, self.place[part.rows], keeps_kernel)
        return self.solvers[key](formulation, X, y, kernel, **options)


def _trial(model: Any, solver: _WarmSolvers, train: Rows, test: Rows, scorer: Any) -> Trial:
    estimator, started = clone(final_step(model)), working_time()
    estimator._solver = solver
    estimator.fit(*train)
    del estimator._solver
    solved = working_time()
    found = scorer(with_extras(estimator, test.extras), test.X, test.y, **test.weighting)
    scores = found if isinstance(found, Mapping) else {"score": found}
    return Trial(
        {name: float(score) for name, score in scores.items()},
        solved - started,
        working_time() - solved,
        pairs.worst if isinstance(pairs := estimator.solutions_, Pairs) else estimator.kkt_.worst,
    )


def run_unit(rows: Rows, scorer: Callable[..., Any], unit: Unit) -> list[Trial]:
    """A trial for each model. A failure is returned, so that the search can report it."""
    try:
        train, test = _split(unit.models[0], rows, unit)
    except Exception as error:
        return [Trial(error=error) for _ in unit.models]
    place = unit.train if unit.shared else np.arange(len(unit.train))
    shared = unit.shared or SharedKernel(train.X, len(unit.models))
    # Class pairs stay on this worker, where their warm starts are.
    with computing(), shared, joblib.parallel_config(backend="threading"):
        solver, trials = _WarmSolvers(shared, place, unit.precedents), []
        for model in unit.models:
            try:
                trials.append(_trial(model, solver, train, test, scorer))
            except Exception as error:
                # Its frames would keep the fold's arrays alive until the search is dropped.
                traceback.clear_frames(error.__traceback__)
                trials.append(Trial(error=error))
    return trials
