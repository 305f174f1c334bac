"""Fit and score each candidate of a search on each fold.

`GridSearchCV` makes a job of every fit. Here a job is all the candidates that share a kernel, on
one fold. They run the transformers once, share the kernel matrix, and start from each other's
optima. Each fit also reports its KKT residual or its error, which `GridSearchCV` would drop.
"""

import traceback
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from inspect import signature
from math import prod
from typing import Any, NamedTuple

import joblib
import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.validation import has_fit_parameter

from formulations import Formulation, InputError
from formulations.contract import Array, Matrix, is_rowwise
from svmqp.driver.solution import Solution
from svmqp.driver.warm_solver import WarmSolver
from svmqp.estimators.base import THREADED_ROWS
from svmqp.estimators.families import PartSolutions
from svmqp.estimators.parameters import nested_parameters
from svmqp.estimators.parts import Part
from svmqp.kernels.functions import Kernel
from svmqp.kernels.shared_kernel import SharedKernel
from svmqp.kernels.tuning import CACHE_SHARE
from svmqp.runtime.clock import working_time
from svmqp.runtime.parallel import parallel_map
from svmqp.runtime.settings import FLOAT_BYTES, settings
from svmqp.runtime.threads import computing
from svmqp.selection.grids import Candidate, by_kernel, final_step
from svmqp.selection.side_by_side import SharedFamilies, StandIn

PREDICTIONS = "predict", "decision_function", "predict_proba", "predict_log_proba", "score_samples"
THREADED_SMALL_ROWS = 250
"""From so many rows on, a family of small problems spends most of its time in compiled code."""
OPERATOR_COPIES = 3
"""A kernel operator holds its rows about so many times over, in several layouts."""
FOLD_COPIES = 5
"""A fold holds about so many times X, as its rows, its model and their kernel operators."""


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


class _FoldJob(NamedTuple):
    """The candidates that share a kernel, on one fold."""

    numbers: list[int]
    models: list[Any]
    train: Array
    test: Array
    shared: SharedKernel | None
    """The kernel matrix of all rows, if every fold has the same points and the same kernel."""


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


def row_count(X: Any) -> int:
    """The number of rows of an array, a table or a list."""
    return int(X.shape[0]) if hasattr(X, "shape") else len(X)


def _transformers(model: Any) -> list[Any]:
    """The steps of a Pipeline before its last; none for a plain estimator."""
    steps = model.steps[:-1] if isinstance(model, Pipeline) else []
    return [step for _, step in steps if step not in (None, "passthrough")]


def _fit_transformers(model: Any, data: FitArguments) -> FitArguments:
    """Fit the steps before the last, with the weights if they take any, and transform X."""
    for step in _transformers(model):
        weighting = data.weight_keyword if has_fit_parameter(step, "sample_weight") else {}
        data = data._replace(X=step.fit_transform(data.X, data.y, **weighting))
    return data


def fitted(model: Any, data: FitArguments) -> Any:
    """A copy of the model, fitted on these rows."""
    model = clone(model)
    final_step(model).fit(*_fit_transformers(model, data))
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


def _split(data: FitArguments, job: _FoldJob) -> tuple[FitArguments, FitArguments]:
    """Return the fold's training and test rows, transformed as fitted on the training rows."""
    model = clone(job.models[0]) if _transformers(job.models[0]) else job.models[0]
    train = data.taken(job.train)
    test = data.taken(job.test)
    if get_tags(model).input_tags.pairwise:
        train = train._replace(X=_safe_indexing(train.X, job.train, axis=1))
        test = test._replace(X=_safe_indexing(test.X, job.train, axis=1))
    train = _fit_transformers(model, train)
    for step in _transformers(model):
        test = test._replace(X=step.transform(test.X))
    return train, test


class _WarmSolvers:
    """A warm solver for each of an estimator's binary problems."""

    def __init__(self, shared: SharedKernel, place: Array) -> None:
        """`place` has each training row's number among the rows of `shared`."""
        self.shared = shared
        self.place = place
        self.solvers: dict[tuple[str, bytes], WarmSolver] = {}
        self.room = CACHE_SHARE * settings.memory_limit / settings.threads / FLOAT_BYTES
        """Entries that the kernel operators of further binary problems may keep between fits."""

    def __call__(self, part: Part) -> Callable[..., Solution]:
        """The function that solves this part, from the optimum of the last candidate."""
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
        """Solve the part with its own `WarmSolver`, which is made on first use."""
        key = part.name, part.rows.tobytes()
        if key not in self.solvers:
            self.room -= OPERATOR_COPIES * X.size
            if not kernel.positive:  # Its matrix is held whole.
                self.room -= len(part.rows) ** 2
            keeps_kernel = not part.name or self.room >= 0
            self.solvers[key] = WarmSolver(self.shared, self.place[part.rows], keeps_kernel)
        return self.solvers[key](formulation, X, y, kernel, **options)


class _Trials:
    """Fits and scores one job's candidates, on rows that are already transformed."""

    def __init__(
        self, solvers: _WarmSolvers, families: SharedFamilies, scoring: Scoring, test: FitArguments
    ) -> None:
        self.solvers = solvers
        self.families = families
        self.scoring = scoring
        self.test = test
        self.stand_in: StandIn | None = None

    def run(self, candidate: Any, train: FitArguments) -> Trial:
        """The trial of one candidate, which is the final step of a model."""
        test = self.test
        started = working_time()
        known = self._by_stand_in(candidate)
        if not known:
            fitted, residual = self._fitted(candidate, train)
            # A stand-in's kernel values serve the candidate that it was fitted for as well.
            known = self._by_stand_in(candidate) or (with_extras(fitted, test.extras), residual)
        estimator, residual = known
        solved = working_time()
        scores = self.scoring.scorer(estimator, test.X, test.y, **test.weight_keyword)
        scored = working_time()
        if not isinstance(scores, Mapping):
            scores = {"score": scores}
        return Trial(
            scores={name: float(score) for name, score in scores.items()},
            fit_time=solved - started,
            score_time=scored - solved,
            kkt_residual=residual,
        )

    def _by_stand_in(self, candidate: Any) -> tuple[Any, float] | None:
        """What `StandIn.predicting_as` gives, if there is a stand-in yet."""
        return self.stand_in.predicting_as(candidate) if self.stand_in else None

    def _fitted(self, candidate: Any, train: FitArguments) -> tuple[Any, float]:
        """A copy of the candidate, fitted with the job's solvers, and its worst KKT residual."""
        estimator = clone(candidate)
        estimator._solver = self.solvers
        estimator._family_solver = self.families
        estimator.fit(*train)
        del estimator._solver, estimator._family_solver
        if self.scoring.only_predicts:
            self.stand_in = StandIn.of(estimator, self.families, self.test.X) or self.stand_in
        if isinstance(estimator.solutions_, PartSolutions):
            return estimator, estimator.solutions_.worst  # The report would build each solution.
        return estimator, estimator.kkt_.worst


def _run_job(data: FitArguments, scoring: Scoring, job: _FoldJob) -> list[Trial]:
    """Run a trial for each of the job's models. An error is kept in the trial, and not raised."""
    try:
        train, test = _split(data, job)
    except Exception as error:
        return [Trial(error=error) for _ in job.models]
    if job.shared:
        shared = job.shared
        place = job.train
    else:
        shared = SharedKernel(train.X, len(job.models))
        place = np.arange(len(job.train))
    candidates = [final_step(model) for model in job.models]
    trials = []
    # Class pairs stay on this worker, where their warm starts are.
    with computing(), shared, joblib.parallel_config(backend="threading"):
        families = SharedFamilies(candidates, partial(shared.serving, rows=place))
        runner = _Trials(_WarmSolvers(shared, place), families, scoring, test)
        for candidate in candidates:
            try:
                trials.append(runner.run(candidate, train))
            except Exception as error:
                # Its frames would keep the fold's arrays alive until the search is dropped.
                traceback.clear_frames(error.__traceback__)
                trials.append(Trial(error=error))
    return trials


def _is_mostly_python(model: Any, rows: int) -> bool:
    """Whether the model's fits on so many rows would only queue for the interpreter on threads."""
    try:
        compiled = is_rowwise(final_step(model).make_formulation(), given_total=True)
    except InputError:  # Its trials will report this.
        compiled = False
    return rows < (THREADED_SMALL_ROWS if compiled else THREADED_ROWS)


def _same_on_every_fold(model: Any) -> bool:
    """Whether neither the points nor the kernel depend on which rows are held out."""
    if _transformers(model):
        return False
    parameters = nested_parameters("kernel", final_step(model).make_kernel())
    return not any(isinstance(value, str) and value == "scale" for value in parameters.values())


def _folds_at_once(X: Any) -> int:
    """How many folds the memory limit has room for; at least one."""
    entries = X.nnz if sparse.issparse(X) else prod(getattr(X, "shape", [len(X)]))
    fold_bytes = FOLD_COPIES * FLOAT_BYTES * max(entries, 1)
    return max(int(settings.memory_limit / fold_bytes), 1)


def run_trials(
    candidates: Sequence[Candidate],
    data: FitArguments,
    folds: Sequence[tuple[Any, Any]],
    scoring: Scoring,
) -> list[list[Trial]]:
    """Fit and score every candidate on every fold, and return the trials as candidates × folds."""
    rows = np.arange(row_count(data.X))  # Indexing it turns a mask into row numbers.
    spare_memory: list[Array] = []
    jobs = []
    for numbers in by_kernel(candidates):
        models = [candidates[number].model for number in numbers]
        shared = None
        if _same_on_every_fold(models[0]):
            shared = SharedKernel(data.X, len(models), len(folds), spare_memory)
        for train, test in folds:
            jobs.append(_FoldJob(numbers, models, rows[train], rows[test], shared))

    work = partial(_run_job, data, scoring)
    brief = _is_mostly_python(candidates[0].model, len(rows))
    # Values mostly rise, and their cost with them. The costliest job should not be left for last.
    outcomes = parallel_map(work, jobs[::-1], "search", brief, _folds_at_once(data.X))
    trials: list[list[Trial]] = [[] for _ in candidates]
    for job, outcome in zip(jobs, reversed(outcomes), strict=True):
        for number, trial in zip(job.numbers, outcome, strict=True):
            trials[number].append(trial)
    return trials
