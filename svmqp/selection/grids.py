"""From the arguments of a search to its candidates."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid
from sklearn.pipeline import Pipeline

from formulations import InputError, NoveltyDetection, Regression
from formulations.tasks import LABELLED
from svmqp.estimators import Classifier, Detector, Estimator, Regressor

Grid = Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Candidate(NamedTuple):
    params: dict[str, Any]
    """By the caller's names."""
    model: Any
    upstream: dict[str, Any]
    """The parameters that do not belong to the final step."""


def listed(name: str, values: Any) -> list[Any]:
    """The values to try for a parameter."""
    if isinstance(values, str | Mapping) or not np.iterable(values):
        raise InputError(f"{name} is {values!r}; give a list of the values to try.")
    found = [value.item() if isinstance(value, np.generic) else value for value in values]
    if not found:
        raise InputError(f"{name} has no values; give at least one.")
    return found


def final_step(model: Any) -> Any:
    return model[-1] if isinstance(model, Pipeline) else model


def as_estimator(model: Any) -> Any:
    """A formulation as the estimator of its kind."""
    kinds: dict[Any, Any] = {
        LABELLED: Classifier,
        Regression: Regressor,
        NoveltyDetection: Detector,
    }
    for kind, estimator in kinds.items():
        if isinstance(model, kind):
            return estimator(model)
    if not isinstance(final_step(model), Estimator):
        raise InputError(
            f"model is {model!r}; give a formulation such as svmqp.SoftMargin(), an estimator "
            "such as svmqp.SVC(), or a Pipeline that ends in one."
        )
    return model


def full_name(model: Any, name: str) -> str:
    """The parameter that a short name stands for: gamma for svc__kernel__gamma.

    The innermost counts, because a kernel object overrides an estimator's own gamma.
    """
    known: list[str] = list(model.get_params())
    found = [key for key in known if f"__{key}".endswith(f"__{name}")]
    if name.partition("__")[0] == "kernel":  # The estimator's, and not a further function's.
        found = [key for key in found if "formulation__kernel" not in key]
    if not found:
        names = ", ".join(sorted({key.rpartition("__")[2] for key in known}))
        raise InputError(f"{model!r} has no parameter {name!r}; it has {names}.")
    innermost = max(found, key=len)
    around = [key for key in found if innermost.startswith(key.removesuffix(name))]
    if around != found:
        raise InputError(f"{name!r} could be any of {', '.join(found)}; give the full name.")
    return innermost


def _candidate(model: Any, params: dict[str, Any]) -> Candidate:
    model, upstream = clone(model), {}
    final = f"{model.steps[-1][0]}__" if isinstance(model, Pipeline) else ""
    wholes = {"formulation", "kernel", *getattr(model, "named_steps", ())}
    # A whole part is put in before its own parameters are looked for.
    for name in sorted(params, key=lambda name: name.rpartition("__")[2] not in wholes):
        key = full_name(model, name)
        model.set_params(**{key: clone(params[name], safe=False)})
        if not key.startswith(final):
            upstream[key] = id(params[name])
    return Candidate(params, as_estimator(model), upstream)


def candidates(model: Any, grid: Grid | None, lists: Mapping[str, Any]) -> list[Candidate]:
    """In GridSearchCV's order. `lists` goes with each of the grid's dicts."""
    grids = [grid or {}] if isinstance(grid, Mapping | None) else list(grid)
    if not grids or not all(isinstance(own, Mapping) for own in grids):
        raise InputError(f'grid is {grid!r}; give a dict such as {{"C": [1, 10]}}, or several.')
    if twice := [name for own in grids for name in own if name in lists]:
        raise InputError(f"{twice[0]} is both in the grid and an argument; give it once.")
    shared = {name: listed(name, values) for name, values in lists.items()}
    full = [{name: listed(name, values) for name, values in own.items()} | shared for own in grids]
    return [_candidate(model, params) for params in ParameterGrid(full)]


def by_kernel(found: Sequence[Candidate]) -> list[list[int]]:
    """The candidates' numbers, in groups that have one kernel matrix on any fold."""
    keys: list[Any] = []
    groups: list[list[int]] = []
    for number, candidate in enumerate(found):
        key = candidate.upstream, final_step(candidate.model).make_kernel()
        if key not in keys:
            keys.append(key)
            groups.append([])
        groups[keys.index(key)].append(number)
    return groups
