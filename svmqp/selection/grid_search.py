"""Cross-validation over a grid of formulation and kernel parameters.

The grid's order, the splitters and the scorers are scikit-learn's, and so is the layout of
`cv_results_`. The fits are run by `folds`, which says why `GridSearchCV` does not run them.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from numbers import Integral
from operator import attrgetter, methodcaller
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
from svmqp.estimators.base import Extras
from svmqp.problems.arguments.validation import checked_extras, checked_weights
from svmqp.selection.folds import run_trials
from svmqp.selection.grids import Grid, as_estimator, final_step, full_name, list_candidates
from svmqp.selection.trials import FitArguments, Scoring, Trial, fitted, row_count, with_extras
from svmqp.tabular import Tabular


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
        """Score the best estimator on new rows, by the metric that chose it."""
        weighting = {} if sample_weight is None else {"sample_weight": sample_weight}
        scores = self.scorer_(with_extras(self.best_estimator_, extras), X, y, **weighting)
        return float(scores[self.metric] if isinstance(scores, Mapping) else scores)

    def heading(self) -> list[str]:
        count = len(self.cv_results_["params"])
        lines = [
            f"Best of {count} candidates on {self.n_splits_} folds: {self.best_params_}, with a "
            f"mean {self.metric} of {self.best_score_:.6g}"
        ]
        if self.failures_:
            lines.append(_failure_summary(self.failures_, count * self.n_splits_))
        return lines

    def records(self) -> list[dict[str, Any]]:
        results = self.cv_results_
        prefixes = "mean_test_", "std_test_", "rank_test_"
        columns = [key for key in results if key.startswith(prefixes)]
        if self.failures_:
            columns.append("failed_folds")
        return [
            params | {key: results[key][number].item() for key in columns}
            for number, params in enumerate(results["params"])
        ]

    def format_cell(self, column: str, value: Any) -> str:
        return f"{value:.6g}" if isinstance(value, float) else super().format_cell(column, value)


def _failure_summary(failures: Sequence[FoldFailure], total: int) -> str:
    return f"{len(failures)} of {total} fits failed, and score NaN. The first is {failures[0]}"


def _cv_results(params: list[dict[str, Any]], trials: list[list[Trial]]) -> dict[str, Any]:
    """Build `GridSearchCV`'s `cv_results_`, plus `failed_folds` and `worst_kkt_residual`.

    `trials` is candidates × folds.
    """

    def table(read: Callable[[Trial], Any]) -> Array:
        return np.array([[read(trial) for trial in row] for row in trials])

    results: dict[str, Any] = {}
    for name in ("fit_time", "score_time"):
        seconds = table(attrgetter(name))
        results[f"mean_{name}"] = seconds.mean(axis=1)
        results[f"std_{name}"] = seconds.std(axis=1)
    for name in dict.fromkeys(chain(*params)):
        values = np.fromiter((candidate.get(name) for candidate in params), object, len(params))
        absent = [name not in candidate for candidate in params]
        results[f"param_{name}"] = np.ma.array(values, mask=absent)
    results["params"] = params
    for name in dict.fromkeys(name for trial in chain(*trials) for name in trial.scores):
        results |= _score_columns(name, table(methodcaller("score", name)))
    results["failed_folds"] = table(lambda trial: trial.error is not None).sum(axis=1)
    results["worst_kkt_residual"] = table(attrgetter("kkt_residual")).max(axis=1)
    return results


def _score_columns(name: str, scores: Array) -> dict[str, Array]:
    """The columns of `cv_results_` for one score, given as candidates × folds. NaN ranks last."""
    columns = {f"split{fold}_test_{name}": column for fold, column in enumerate(scores.T)}
    mean = scores.mean(axis=1)
    ranks = rankdata(np.where(np.isnan(mean), np.inf, -mean), method="min")
    columns[f"mean_test_{name}"] = mean
    columns[f"std_test_{name}"] = scores.std(axis=1)
    columns[f"rank_test_{name}"] = ranks.astype(np.int32)
    return columns


def _with_scaler(model: Any, X: Any) -> Pipeline:
    """The model with a `StandardScaler` before its last step."""
    if get_tags(model).input_tags.pairwise:
        raise InputError("A precomputed kernel has no features to scale; use scale=False.")
    steps = model.steps if isinstance(model, Pipeline) else [("model", model)]
    scaler = StandardScaler(with_mean=not sparse.issparse(X))
    return Pipeline([*steps[:-1], ("standardise", scaler), steps[-1]])


def _splitter(model: Any, cv: Any, y: Any, groups: Any) -> Any:
    """scikit-learn's splitter for `cv`, except that a number of folds keeps groups together."""
    if groups is not None and isinstance(cv, Integral | None):
        # Plain folds would ignore the groups, and test on rows related to the training rows.
        grouped = StratifiedGroupKFold if is_classifier(model) else GroupKFold
        cv = grouped(check_cv(cv).n_splits)
    return check_cv(cv, y, classifier=is_classifier(model))


def _metric(scoring: Any, refit: bool | str) -> str:
    """The name of the score that chooses the best candidate."""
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


def search(  # noqa: PLR0913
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
        model = _with_scaler(model, X)
    candidates = list_candidates(model, grid, lists)
    metric = _metric(scoring, refit)
    if scoring is None and not hasattr(final_step(model), "score"):
        raise InputError('A detector has no score of its own; give y and scoring="roc_auc".')
    try:
        X, y, groups = indexable(X, y, groups)
        scorer = check_scoring(model, scoring)
        folds = list(_splitter(model, cv, y, groups).split(X, y, groups))
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    if not folds:
        raise InputError("cv gave no folds; if it is a generator, it may have been used up.")
    n = row_count(X)
    weight = None if sample_weight is None else checked_weights(sample_weight, n)
    data = FitArguments(X, y, weight, checked_extras(extras, n))

    by_name = scoring is None or isinstance(scoring, str | list | tuple | set)
    trials = run_trials(candidates, data, folds, Scoring(scorer, only_predicts=by_name))
    results = _cv_results([candidate.params for candidate in candidates], trials)
    failures = [
        FoldFailure(candidate.params, fold, trial.error)
        for candidate, row in zip(candidates, trials, strict=True)
        for fold, trial in enumerate(row)
        if trial.error is not None
    ]
    best = _best(results, metric, failures, len(candidates) * len(folds))
    refitted = fitted(candidates[best].model, data) if refit else None
    return Search(results, best, len(folds), failures, metric, scorer, refitted)


def _best(results: dict[str, Any], metric: str, failures: list[FoldFailure], total: int) -> int:
    """The number of the candidate with the best mean score. Warns if any of `total` fits failed."""
    if results["failed_folds"].all():
        raise InputError(
            f"No candidate could be fitted on every fold. {_failure_summary(failures, total)}",
            failures=failures,
        ) from failures[0].error
    mean = results.get(f"mean_test_{metric}")
    if mean is None:
        names = [key.removeprefix("mean_test_") for key in results if key.startswith("mean_test_")]
        raise InputError(f"There is no score {metric!r}; give one of {names} as refit.")
    if np.isnan(mean).all():
        raise InputError(f"The {metric} is NaN on some fold for every candidate; use larger folds.")
    if failures:
        message = f"{_failure_summary(failures, total)} All are in `failures_`."
        warnings.warn(message, FitFailedWarning, stacklevel=3)
    return int(np.nanargmax(mean))
