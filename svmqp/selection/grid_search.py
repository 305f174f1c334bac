"""Cross-validation over a grid of formulation and kernel parameters."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.stats import rankdata
from sklearn.base import clone, is_classifier
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.metrics import check_scoring
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags, indexable

from formulations import InputError
from formulations.contract import Array
from svmqp.estimators.base import THREADED_ROWS, Extras
from svmqp.estimators.parameters import nested_parameters
from svmqp.kernels.cache import SharedKernel
from svmqp.problems.validation import checked_extras, checked_weights
from svmqp.runtime.parallel import parallel_map
from svmqp.runtime.settings import FLOAT_BYTES, settings
from svmqp.selection.folds import Rows, Trial, Unit, fitted, run_unit, transformers, with_extras
from svmqp.selection.grids import Grid, as_estimator, by_kernel, candidates, final_step, full_name
from svmqp.tabular import Tabular

FOLD_COPIES = 5
"""A fold holds about so many times X, as its rows, its model and their kernel operators."""


class FoldFailure(NamedTuple):
    params: dict[str, Any]
    fold: int
    error: Exception

    def __str__(self) -> str:
        return f"{self.params} on fold {self.fold}: {type(self.error).__name__}: {self.error}"


@dataclass(frozen=True, repr=False, eq=False)
class Search(Tabular):
    """A finished search, with the attributes of a fitted `GridSearchCV`."""

    cv_results_: dict[str, Any]
    best_index_: int
    n_splits_: int
    failures_: list[FoldFailure]
    metric: str
    """The score that chose the best candidate, as `cv_results_` names it."""
    scorer_: Any
    refitted: Any

    @property
    def best_params_(self) -> dict[str, Any]:
        return dict(self.cv_results_["params"][self.best_index_])

    @property
    def best_score_(self) -> float:
        return float(self.cv_results_[f"mean_test_{self.metric}"][self.best_index_])

    @property
    def best_estimator_(self) -> Any:
        """The best candidate, fitted on all rows."""
        if self.refitted is None:
            raise NotFittedError("This search had refit=False, so it has no fitted model.")
        return self.refitted

    def predict(self, X: Any, extras: Extras = None) -> Array:
        return np.asarray(with_extras(self.best_estimator_, extras).predict(X))

    def decision_function(self, X: Any, extras: Extras = None) -> Array:
        return np.asarray(with_extras(self.best_estimator_, extras).decision_function(X))

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, extras: Extras = None
    ) -> float:
        weighting = {} if sample_weight is None else {"sample_weight": sample_weight}
        found = self.scorer_(with_extras(self.best_estimator_, extras), X, y, **weighting)
        return float(found[self.metric] if isinstance(found, Mapping) else found)

    def heading(self) -> list[str]:
        count = len(self.cv_results_["params"])
        return [
            f"Best of {count} candidates on {self.n_splits_} folds: {self.best_params_}, with a "
            f"mean {self.metric} of {self.best_score_:.6g}",
            *([_failed(self.failures_, count * self.n_splits_)] if self.failures_ else []),
        ]

    def records(self) -> list[dict[str, Any]]:
        results, names = self.cv_results_, ("mean_test_", "std_test_", "rank_test_")
        columns = [key for key in results if key.startswith(names)] + ["failed_folds"] * bool(
            self.failures_
        )
        return [
            params | {key: results[key][number].item() for key in columns}
            for number, params in enumerate(results["params"])
        ]

    def format_cell(self, column: str, value: Any) -> str:
        return f"{value:.6g}" if isinstance(value, float) else super().format_cell(column, value)


def _failed(failures: Sequence[FoldFailure], total: int) -> str:
    return f"{len(failures)} of {total} fits failed, and score NaN. The first is {failures[0]}"


def _results(params: list[dict[str, Any]], trials: list[list[Trial]]) -> dict[str, Any]:
    """`trials` has a list of folds for each candidate."""
    results: dict[str, Any] = {}
    for name in ("fit_time", "score_time"):
        seconds = np.array([[getattr(trial, name) for trial in own] for own in trials])
        results |= {f"mean_{name}": seconds.mean(axis=1), f"std_{name}": seconds.std(axis=1)}
    for name in dict.fromkeys(name for own in params for name in own):
        column = np.fromiter((own.get(name) for own in params), object, len(params))
        results[f"param_{name}"] = np.ma.array(column, mask=[name not in own for own in params])
    results["params"] = params
    for name in dict.fromkeys(name for own in trials for trial in own for name in trial.scores):
        scores = np.array([[trial.scores.get(name, np.nan) for trial in own] for own in trials])
        results |= {f"split{fold}_test_{name}": own for fold, own in enumerate(scores.T)}
        mean = results[f"mean_test_{name}"] = scores.mean(axis=1)
        results[f"std_test_{name}"] = scores.std(axis=1)
        ranks = rankdata(np.where(np.isnan(mean), np.inf, -mean), method="min")
        results[f"rank_test_{name}"] = ranks.astype(np.int32)
    results["failed_folds"] = np.array([sum(t.error is not None for t in own) for own in trials])
    results["worst_kkt_residual"] = np.max(
        [[t.kkt_residual for t in own] for own in trials], axis=1
    )
    return results


def _same_on_every_fold(model: Any) -> bool:
    kernel = nested_parameters("kernel", final_step(model).make_kernel())
    return not transformers(model) and not any(
        isinstance(v, str) and v == "scale" for v in kernel.values()
    )


def _folds_at_once(X: Any) -> int:
    """As many as the memory limit has room for, and at least one."""
    entries = X.nnz if sparse.issparse(X) else prod(getattr(X, "shape", [len(X)]))
    return max(int(settings.memory_limit / (FOLD_COPIES * FLOAT_BYTES * max(entries, 1))), 1)


def _metric(scoring: Any, refit: bool | str) -> str:
    if callable(refit):
        raise InputError(
            f"refit is {refit!r}; give True, False or a score's name. To choose by a rule of your "
            "own, apply it to cv_results_."
        )
    several = isinstance(scoring, list | tuple | set | Mapping)
    if several and refit not in scoring:
        raise InputError(
            f"refit is {refit!r}; name the score to choose by, one of {list(scoring)}."
        )
    return refit if isinstance(refit, str) else "score"


def search(
    model: Any,
    X: Any,
    y: Any = None,
    grid: Grid | None = None,
    *,
    kernel: Any = None,
    scale: bool = False,
    cv: Any = 5,
    scoring: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    extras: Extras = None,
    refit: bool | str = True,
    **lists: Any,
) -> Search:
    """Cross-validate every combination of parameters, such as `C=[1, 10], gamma=[0.1, 1]`.

    Args:
        model: A formulation, an svmqp estimator, or a Pipeline that ends in one.
        grid: The lists as a dict, or several dicts, as for `GridSearchCV`.
        kernel: The kernel, or a list of kernels to try.
        scale: Standardise the features by each fold's training rows. Sparse X is not centred.
        cv: A number of folds, a scikit-learn splitter (given `groups`), or (train, test) pairs.
        groups: Rows of one group stay in one fold, unless a splitter says otherwise.
        scoring: A scikit-learn scorer or its name. With several, `refit` names the main one.
        sample_weight: Weighs the fits, the scaling and the scores.
        refit: Whether to fit the best candidate on all rows.
    """
    model = clone(as_estimator(model))
    if isinstance(kernel, list | tuple):
        lists["kernel"] = kernel
    elif kernel is not None:
        model.set_params(**{full_name(model, "kernel"): kernel})
    if scale:
        if get_tags(model).input_tags.pairwise:
            raise InputError("A precomputed kernel has no features to scale; use scale=False.")
        steps = model.steps if isinstance(model, Pipeline) else [("model", model)]
        scaler = StandardScaler(with_mean=not sparse.issparse(X))
        model = Pipeline([*steps[:-1], ("standardise", scaler), steps[-1]])
    found, metric = candidates(model, grid, lists), _metric(scoring, refit)
    if scoring is None and not hasattr(final_step(model), "score"):
        raise InputError('A detector has no score of its own; give y and scoring="roc_auc".')
    try:
        X, y, groups = indexable(X, y, groups)
        scorer = check_scoring(model, scoring)
        if groups is not None and isinstance(cv, Integral | None):
            # Plain folds would ignore the groups, and test on rows related to the training rows.
            splitter = StratifiedGroupKFold if is_classifier(model) else GroupKFold
            cv = splitter(check_cv(cv).n_splits)
        folds = list(check_cv(cv, y, classifier=is_classifier(model)).split(X, y, groups))
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    if not folds:
        raise InputError("cv gave no folds; if it is a generator, it may have been used up.")
    n = X.shape[0] if hasattr(X, "shape") else len(X)
    weight = None if sample_weight is None else checked_weights(sample_weight, n)
    per_row = checked_extras(extras, n)
    rows, numbers = Rows(X, y, weight, per_row), np.arange(n)

    units, members = [], []
    spare: list[Array] = []
    precedents: dict[Any, Any] = {}
    for group in by_kernel(found):
        models = [found[number].model for number in group]
        same = _same_on_every_fold(models[0])
        shared = SharedKernel(X, len(group), len(folds), spare) if same else None
        units += [
            Unit(models, numbers[train], numbers[test], shared, precedents) for train, test in folds
        ]
        members += [group] * len(folds)
    work = partial(run_unit, rows, scorer)
    done = parallel_map(work, units, "search", n < THREADED_ROWS, _folds_at_once(X))
    trials: list[list[Trial]] = [[] for _ in found]
    for group, own in zip(members, done, strict=True):
        for number, trial in zip(group, own, strict=True):
            trials[number].append(trial)

    results = _results([candidate.params for candidate in found], trials)
    failures = [
        FoldFailure(candidate.params, fold, trial.error)
        for candidate, own in zip(found, trials, strict=True)
        for fold, trial in enumerate(own)
        if trial.error is not None
    ]
    best = _best(results, metric, failures, len(found) * len(folds))
    refitted = fitted(found[best].model, rows) if refit else None
    return Search(results, best, len(folds), failures, metric, scorer, refitted)


def _best(results: dict[str, Any], metric: str, failures: list[FoldFailure], total: int) -> int:
    if results["failed_folds"].all():
        raise InputError(
            f"No candidate could be fitted on every fold. {_failed(failures, total)}",
            failures=failures,
        ) from failures[0].error
    if (mean := results.get(f"mean_test_{metric}")) is None:
        names = [key.removeprefix("mean_test_") for key in results if key.startswith("mean_test_")]
        raise InputError(f"There is no score {metric!r}; give one of {names} as refit.")
    if np.isnan(mean).all():
        raise InputError(f"The {metric} is NaN on some fold for every candidate; use larger folds.")
    if failures:
        message = f"{_failed(failures, total)} All are in `failures_`."
        warnings.warn(message, FitFailedWarning, stacklevel=3)
    return int(np.nanargmax(mean))
