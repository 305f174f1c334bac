"""Brings each kind of model that `audit` takes into the one description."""

from dataclasses import replace
from typing import Any

import numpy as np

from formulations import Classification, Formulation, InputError
from svmqp.auditing.foreign import ForeignFunction, ForeignModel
from svmqp.auditing.matching import checked_vector
from svmqp.kernels.functions import Linear, as_kernel
from svmqp.solving.solution import Solution


def describe(model: Any, X: Any, y: Any, sample_weight: Any) -> tuple[ForeignModel, Any]:
    """The description, and the features that its functions act on."""
    if isinstance(model, ForeignModel):
        return model, X
    if isinstance(model, Solution):
        return from_solution(model), X

    from sklearn.base import BaseEstimator
    from sklearn.pipeline import Pipeline
    from sklearn.svm import LinearSVC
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
    if isinstance(model, LinearSVC):
        return scikit.from_linear_svc(model, y, sample_weight), X
    raise InputError(
        f"A {type(model).__name__} cannot be audited. Give scikit-learn's SVC, NuSVC, SVR, NuSVR, "
        "OneClassSVM or LinearSVC, a Pipeline that ends in one, an svmqp estimator or Solution, a "
        "ForeignModel, or a formulation with alpha and b."
    )


def from_solution(solution: Solution) -> ForeignModel:
    classes = solution.predictor.classes
    function = ForeignFunction(
        solution.coef,
        solution.b,
        solution.w,
        classes=None if classes is None else tuple(classes.tolist()),
    )
    repaired = solution.kkt.convexity == "repaired"
    return ForeignModel(
        solution.formulation,
        solution.kernel,
        [function],
        n_rows=len(solution.values),
        notes=["It was fitted on a repaired kernel, but is held to the original."] * repaired,
    )


def from_estimator(model: Any) -> ForeignModel:
    parts = [from_solution(solution) for solution in model.solutions_]
    functions = [
        replace(part.functions[0], rows=rows) for part, rows in zip(parts, model.rows_, strict=True)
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
    formulation: Formulation, y: Any, kernel: Any, alpha: Any, coef: Any, w: Any, b: float | None
) -> ForeignModel:
    """A researcher's own answer, in textbook units."""
    if (alpha is not None and coef is not None) or all(part is None for part in (alpha, coef, w)):
        raise InputError("To audit your own answer, give one of alpha and coef, or w, and b.")
    if alpha is not None:
        coef = checked_vector(alpha, "alpha")
        if isinstance(formulation, Classification):
            labels = np.ravel(y)
            if len(labels) != len(coef):
                raise InputError(f"alpha has {len(coef)} entries, but y has {len(labels)}.")
            coef = np.where(labels == np.unique(labels)[-1], coef, -coef)
    kernel = Linear() if kernel is None else as_kernel(kernel)
    return ForeignModel(formulation, kernel, [ForeignFunction(coef, 0.0 if b is None else b, w)])
