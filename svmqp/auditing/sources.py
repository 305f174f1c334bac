"""Brings each kind of model that `audit` takes into the one description."""

from dataclasses import replace
from typing import Any

import numpy as np

from formulations import Classification, Formulation, InputError, MultiClassification, Ordinal
from formulations.contract import Array
from svmqp.auditing.foreign import ForeignFunction, ForeignModel
from svmqp.auditing.matching import checked_numbers
from svmqp.kernels.functions import Linear, as_kernel
from svmqp.solving.functions import FittedFunction
from svmqp.solving.solution import Solution


def describe(model: Any, X: Any, y: Any, sample_weight: Any) -> tuple[ForeignModel, Any]:
    """The description, and the features that its functions act on."""
    if isinstance(model, ForeignModel):
        return model, X
    if isinstance(model, Solution):
        return from_solution(model), X

    from sklearn.base import BaseEstimator
    from sklearn.pipeline import Pipeline
    from sklearn.utils.validation import check_is_fitted

    from svmqp.auditing import scikit
    from svmqp.estimators import Estimator

    if isinstance(model, BaseEstimator):
        check_is_fitted(model)
    if isinstance(model, Pipeline):
        features = model[:-1].transform(X) if len(model) > 1 else X
        return describe(model[-1], features, y, sample_weight)
    if hasattr(model, "best_estimator_"):
        return describe(model.best_estimator_, X, y, sample_weight)
    if isinstance(model, Estimator):
        return from_estimator(model), X
    if isinstance(model, scikit.ON_LIBSVM):
        return scikit.from_libsvm_estimator(model), X
    if isinstance(model, scikit.ON_LIBLINEAR):
        return scikit.from_liblinear_estimator(model, y, sample_weight), X
    raise InputError(
        f"A {type(model).__name__} cannot be audited. Give an estimator of sklearn.svm or svmqp, "
        "a Pipeline that ends in one, a Solution, a ForeignModel, or a formulation with alpha "
        "and b."
    )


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
        notes=["It was fitted on a repaired kernel, but is held to the original."] * repaired,
    )


def _on(rows: Array, function: ForeignFunction) -> ForeignFunction:
    further = {name: _on(rows, own) for name, own in function.functions.items()}
    return replace(function, rows=rows, functions=further)


def from_estimator(model: Any) -> ForeignModel:
    parts = [from_solution(solution) for solution in model.solutions_]
    functions = [
        _on(rows, part.functions[0]) for part, rows in zip(parts, model.rows_, strict=True)
    ]
    if hasattr(model, "classes_"):
        labels, factors = model.classes_.tolist(), model.class_weight_
        given = model.class_weight if isinstance(model.class_weight, dict) else {}
        weights = given | dict(zip(labels, factors, strict=True))
        functions = [replace(function, class_weight=weights) for function in functions]
        if model.multiclass_ == "ovr" and len(labels) > 2:
            as_rest = model._rest_weight(np.ones(len(labels)), factors)
            rest = given | dict(zip(labels, as_rest, strict=True))
            functions = [
                replace(
                    function, classes=(None, label), class_weight=rest | {label: weights[label]}
                )
                for function, label in zip(functions, labels, strict=True)
            ]
    return replace(parts[0], functions=functions, n_rows=model.shape_fit_[0])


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
