"""Fit and score each candidate of a search on each fold.

`GridSearchCV` makes a job of every fit. Here a job is all the candidates that share a kernel, on
one fold. They run the transformers once, share the kernel matrix, and start from each other's
optima. Each fit also reports its KKT residual or its error, which `GridSearchCV` would drop.

On few rows, `across_folds` goes first, and the jobs are of the trials that it leaves.
"""

import traceback
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import joblib
import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.utils import _safe_indexing, get_tags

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
from svmqp.selection.across_folds import trials_across_folds
from svmqp.selection.grids import Candidate, by_kernel, final_step
from svmqp.selection.side_by_side import Formulations, SharedFamilies, StandIn
from svmqp.selection.trials import (
    FitArguments,
    Scoring,
    Trial,
    fit_transformers,
    row_count,
    scored,
    transformers,
    with_extras,
)

THREADED_SMALL_ROWS = 250
"""From so many rows on, a family of small problems spends most of its time in compiled code."""
OPERATOR_COPIES = 3
"""A kernel operator holds its rows about so many times over, in several layouts."""
FOLD_COPIES = 5
"""A fold holds about so many times X, as its rows, its model and their kernel operators."""


class _FoldJob(NamedTuple):
    """The candidates that share a kernel, on one fold."""

    numbers: list[int]
    models: list[Any]
    fold: int
    train: Array
    test: Array
    shared: SharedKernel | None
    """The kernel matrix of all rows, if every fold has the same points and the same kernel."""


def _split(data: FitArguments, job: _FoldJob) -> tuple[FitArguments, FitArguments]:
    """Return the fold's training and test rows, transformed as fitted on the training rows."""
    model = clone(job.models[0]) if transformers(job.models[0]) else job.models[0]
    train = data.taken(job.train)
    test = data.taken(job.test)
    if get_tags(model).input_tags.pairwise:
        train = train._replace(X=_safe_indexing(train.X, job.train, axis=1))
        test = test._replace(X=_safe_indexing(test.X, job.train, axis=1))
    train = fit_transformers(model, train)
    for step in transformers(model):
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
        return scored(estimator, residual, working_time() - started, test, self.scoring)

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
            self.stand_in = self.families.stand_in(estimator, self.test.X) or self.stand_in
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
        families = SharedFamilies(Formulations(candidates), partial(shared.serving, rows=place))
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
    if transformers(model):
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
    folds = [(rows[train], rows[test]) for train, test in folds]
    models = [candidate.model for candidate in candidates]
    brief = _is_mostly_python(models[0], len(rows))
    groups = by_kernel(candidates)

    on_one_kernel = [numbers for numbers in groups if _same_on_every_fold(models[numbers[0]])]
    numbered = [{number: models[number] for number in numbers} for numbers in on_one_kernel]
    trials = trials_across_folds(numbered, data, folds, scoring, brief)

    spare_memory: list[Array] = []
    jobs = []
    for numbers in groups:
        left = [[n for n in numbers if (n, fold) not in trials] for fold in range(len(folds))]
        users = sum(map(bool, left))
        shared = None
        if users and numbers in on_one_kernel:
            shared = SharedKernel(data.X, sum(map(len, left)) // users, users, spare_memory)
        for fold, untried in enumerate(left):
            if untried:
                of_job = [models[n] for n in untried]
                jobs.append(_FoldJob(untried, of_job, fold, *folds[fold], shared))

    # Values mostly rise, and their cost with them. The costliest job should not be left for last.
    jobs.reverse()
    work = partial(_run_job, data, scoring)
    outcomes = parallel_map(work, jobs, "search", brief, _folds_at_once(data.X))
    for job, outcome in zip(jobs, outcomes, strict=True):
        for number, trial in zip(job.numbers, outcome, strict=True):
            trials[number, job.fold] = trial
    return [[trials[number, fold] for fold in range(len(folds))] for number in range(len(models))]
