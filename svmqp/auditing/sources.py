"""Describes a `Solution`, or a researcher's own numbers, as a foreign model."""

from dataclasses import replace
from typing import Any

import numpy as np

from formulations import (
    Classification,
    Formulation,
    InputError,
    MultiClassification,
    MultiLabel,
    Ordinal,
)
from svmqp.auditing.foreign import ForeignFunction, ForeignModel
from svmqp.auditing.matching import checked_columns
from svmqp.driver.functions import FittedFunction
from svmqp.driver.solution import Solution
from svmqp.kernels.functions import Linear, as_kernel


def _as_foreign(fitted: FittedFunction) -> ForeignFunction:
    """One of a solution's functions, in the form that any other solver's is given in."""
    not_rows = fitted.rows < 0  # These are points of `f.at`.
    if fitted.points is not None and fitted.weights is not None:
        others = fitted.points.matrix()[not_rows], fitted.weights[not_rows]
        return ForeignFunction(fitted.coef, fitted.b, others=others)
    # A linear model keeps no other points, so only its w can be checked if it has used some.
    coef = None if not_rows.any() else fitted.coef
    no_others = np.empty((0, 0)), np.empty((0, np.size(fitted.b)))
    return ForeignFunction(coef, fitted.b, fitted.w, others=no_others)


def from_solution(solution: Solution) -> ForeignModel:
    """What a solution claims, without its multipliers or its report."""
    predictor = solution.predictor
    of_functions = {"w", "b"}
    for name in predictor.functions:
        of_functions |= {f"{name}.w", f"{name}.b"}
    variables = {
        name: value for name, value in solution.variables.items() if name not in of_functions
    }
    function = replace(
        _as_foreign(predictor.f),
        classes=None if predictor.classes is None else tuple(predictor.classes.tolist()),
        variables=variables,
        functions={name: _as_foreign(fitted) for name, fitted in predictor.functions.items()},
    )
    notes = []
    if solution.kkt.convexity == "repaired":
        notes.append("It was fitted on a repaired kernel, but is held to the original.")
    return ForeignModel(
        solution.formulation,
        solution.kernel,
        [function],
        n_rows=len(solution.values),
        columns=predictor.columns,
        notes=notes,
    )


def from_numbers(
    formulation: Formulation, y: Any, kernel: Any, alpha: Any, **given: Any
) -> ForeignModel:
    """A researcher's own answer, in textbook units. `given` has fields of a `ForeignFunction`."""
    has_alpha = alpha is not None
    has_coef = "coef" in given
    if (has_alpha and has_coef) or not (has_alpha or has_coef or "w" in given):
        raise InputError("To audit your own answer, give one of alpha and coef, or w, and b.")
    if has_alpha:
        given["coef"] = _coef_from_alpha(formulation, y, alpha)
    kernel = Linear() if kernel is None else as_kernel(kernel)
    return ForeignModel(formulation, kernel, [ForeignFunction(**given)])


def _coef_from_alpha(formulation: Formulation, y: Any, alpha: Any) -> Any:
    """y·α for a classifier, where the greater label is +1; and otherwise α itself."""
    if isinstance(formulation, MultiClassification | MultiLabel | Ordinal):
        raise InputError(f"{formulation} has no single alpha for each row; give coef or w.")
    if not isinstance(formulation, Classification):
        return alpha
    labels = np.ravel(y)
    alpha = checked_columns(alpha, "alpha", 1).ravel()
    if len(labels) != len(alpha):
        raise InputError(f"alpha has {len(alpha)} entries, but y has {len(labels)}.")
    return np.where(labels == np.unique(labels)[-1], alpha, -alpha)
