"""Describes a `Solution`, or a researcher's own numbers, as a foreign model."""

from dataclasses import replace
from typing import Any

import numpy as np

from formulations import Classification, Formulation, InputError, MultiClassification, Ordinal
from svmqp.auditing.foreign import ForeignFunction, ForeignModel
from svmqp.auditing.matching import checked_numbers
from svmqp.driver.functions import FittedFunction
from svmqp.driver.solution import Solution
from svmqp.kernels.functions import Linear, as_kernel


def _foreign(fitted: FittedFunction) -> ForeignFunction:
    other = fitted.rows < 0
    if fitted.points is None or fitted.weights is None:
        # A linear model keeps no other points, so only its w can be checked if it has used some.
        none = (np.empty((0, 0)), np.empty((0, np.size(fitted.b))))
        return ForeignFunction(
            None if other.any() else fitted.coef, fitted.b, fitted.w, others=none
        )
    others = fitted.points.matrix()[other], fitted.weights[other]
    return ForeignFunction(fitted.coef, fitted.b, others=others)


def from_solution(solution: Solution) -> ForeignModel:
    predictor, classes = solution.predictor, solution.predictor.classes
    names = ["w", "b", *(f"{name}.{part}" for name in predictor.functions for part in "wb")]
    function = replace(
        _foreign(predictor.f),
        classes=None if classes is None else tuple(classes.tolist()),
        variables={name: own for name, own in solution.variables.items() if name not in names},
        functions={name: _foreign(own) for name, own in predictor.functions.items()},
    )
    repaired = solution.kkt.convexity == "repaired"
    return ForeignModel(
        solution.formulation,
        solution.kernel,
        [function],
        n_rows=len(solution.values),
        columns=predictor.columns,
        notes=["It was fitted on a repaired kernel, but is held to the original."] * repaired,
    )


def from_numbers(
    formulation: Formulation, y: Any, kernel: Any, alpha: Any, **given: Any
) -> ForeignModel:
    """A researcher's own answer, in textbook units. `given` has fields of a `ForeignFunction`."""
    coefs = (alpha is not None) + ("coef" in given)
    if coefs > 1 or not (coefs or "w" in given):
        raise InputError("To audit your own answer, give one of alpha and coef, or w, and b.")
    if alpha is not None:
        if isinstance(formulation, MultiClassification | Ordinal):
            raise InputError(f"{formulation} has no single alpha for each row; give coef or w.")
        if isinstance(formulation, Classification):
            labels, alpha = np.ravel(y), checked_numbers(alpha, "alpha", 1).ravel()
            if len(labels) != len(alpha):
                raise InputError(f"alpha has {len(alpha)} entries, but y has {len(labels)}.")
            alpha = np.where(labels == np.unique(labels)[-1], alpha, -alpha)
        given["coef"] = alpha
    kernel = Linear() if kernel is None else as_kernel(kernel)
    return ForeignModel(formulation, kernel, [ForeignFunction(**given)])
