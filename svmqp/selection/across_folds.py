"""A search on few rows: the candidates that share a kernel, on all folds, as one `Family`.

A fit of each fold would be mostly Python. So one candidate is fitted once, on all rows. A fold's
problems are that fit's without the other rows, and that fit stands in for every trial.

That is right if a row's label and weight in a problem do not depend on the other rows. Whatever
this route cannot do, or fails at, is left to the jobs of `folds`, which report any error.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from formulations.contract import Array
from svmqp.driver.small.family import Family, is_small
from svmqp.driver.small.members import Members
from svmqp.kernels.functions import Kernel, calls_function
from svmqp.problems.small_duals import starts_of
from svmqp.runtime.clock import working_time
from svmqp.runtime.parallel import chosen_backend, parallel_map
from svmqp.runtime.settings import fits_memory
from svmqp.runtime.threads import computing
from svmqp.selection.side_by_side import Formulations, StandIn, family_of, is_plain_estimator
from svmqp.selection.trials import FitArguments, Scoring, Trial, fitted, row_count, scored

Folds = Sequence[tuple[Array, Array]]
"""The numbers of each fold's training rows, and of its test rows."""
Trials = dict[tuple[int, int], Trial]
"""By the numbers of the candidate and of the fold."""

NUMBERS_PER_ENTRY = 8
"""A family holds about so many numbers for each row of each of its problems."""
DECISION_COPIES = 3
"""The decision values are held so many times over while they are put together."""


def trials_across_folds(
    groups: Sequence[Mapping[int, Any]],
    data: FitArguments,
    folds: Folds,
    scoring: Scoring,
    brief: bool,
) -> Trials:
    """The trials that this route can run. With `brief`, it uses no threads for the groups.

    A group has estimators, by their numbers, with one kernel that is the same on every fold.
    """
    if not groups or not scoring.only_predicts or data.extras or chosen_backend():
        return {}
    whole = _fit_on_all_rows(next(iter(groups[0].values())), data)
    family = family_of(whole) if whole else None
    if family is None or not _has_room(family, len(folds) * max(map(len, groups))):
        return {}
    members = _on_folds(family, folds)
    if members is None:
        return {}

    def trials_of(group: Mapping[int, Any]) -> Trials:
        """Solve one group's problems on all folds, and score those that are certified."""
        trials: Trials = {}
        with computing(), suppress(Exception):
            started = working_time()
            stand_in = _stand_in(whole, family, members, list(group.values()))
            if stand_in is None:
                return trials
            fit_time = (working_time() - started) / (len(group) * len(folds))
            for fold, (_, rows) in enumerate(folds):
                test = data.taken(rows)
                for number, estimator in group.items():
                    known = stand_in.predicting_as(estimator, fold, rows)
                    if known:
                        trials[number, fold] = scored(*known, fit_time, test, scoring)
        return trials

    # As in `folds`, the last group is mostly the costliest.
    by_group = parallel_map(trials_of, groups[::-1], "search", brief)
    return {key: trial for trials in by_group for key, trial in trials.items()}


def _fit_on_all_rows(estimator: Any, data: FitArguments) -> Any:
    """A fitted copy, if its problems are small and a fold's would be parts of them; else None."""
    with suppress(Exception):
        if not is_plain_estimator(estimator) or estimator.time_limit is not None:
            return None
        kernel = estimator.make_kernel()
        weighs_by_counts = isinstance(getattr(estimator, "class_weight", None), str)
        if _suits(kernel) and is_small(row_count(data.X), 1, kernel) and not weighs_by_counts:
            return fitted(estimator, data)
    return None


def _suits(kernel: Kernel) -> bool:
    """Whether the kernel is built in, and positive by construction.

    A user's might be `fitted` to the test rows. A test of convexity would not be that of each fold.
    """
    return kernel.positive and not calls_function(kernel)


def _has_room(family: Family, copies: int) -> bool:
    """Whether so many copies of the family's problems fit in memory, with their decision values."""
    members = family.members
    decisions = family.inputs.data.n * len(members)
    return fits_memory(copies, NUMBERS_PER_ENTRY * len(members.rows) + DECISION_COPIES * decisions)


def _on_folds(family: Family, folds: Folds) -> Members | None:
    """The family's members on the training rows of one fold after another.

    None if a fold repeats a row, or lacks a class. A fit on it would have other problems.
    """
    members = family.members
    classes = family.inputs.data.y[members.rows]
    pieces = []
    for train, _ in folds:
        counts = np.bincount(train, minlength=family.inputs.data.n)
        entries = counts[members.rows].nonzero()[0]
        if counts.max() > 1 or len(np.unique(classes[entries])) <= classes.max():
            return None
        pieces.append((entries, np.diff(entries.searchsorted(members.starts))))
    entries, sizes = map(np.concatenate, zip(*pieces, strict=True))
    return Members(
        starts=starts_of(sizes),
        rows=members.rows[entries],
        y=members.y[entries],
        weight=members.weight[entries],
        renumbered=members.renumbered,
    )


def _stand_in(whole: Any, model: Family, members: Members, group: list[Any]) -> StandIn | None:
    """Solve the `members` for each of a group of estimators; None if they do not suit a family.

    `whole` is the fit on all rows, and `model` is its family.
    """
    data = model.inputs.data
    formulations = Formulations(group)
    kernel = group[0].make_kernel()
    if not _suits(kernel):
        return None
    inputs = replace(model.inputs, kernel=kernel.fitted(data.X, data.weight))
    family = Family.of(inputs, members, formulations.distinct, whole.tol, only_kept=True)
    if family is None or family.on_features:
        return None
    family.solve(None, groups=data.y)
    return StandIn(whole, family, formulations, data.X)
