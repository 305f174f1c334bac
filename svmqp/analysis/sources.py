"""Brings each kind of model that `audit` takes into the one description."""

from typing import Any

import numpy as np

from formulations import Classification, Formulation, InputError
from svmqp.analysis.foreign import ForeignFunction, ForeignModel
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

    from svmqp.analysis import scikit

    if isinstance(model, BaseEstimator):
        check_is_fitted(model)
    if isinstance(model, Pipeline):
        features = model[:-1].transform(X) if len(model) > 1 else X
        return describe(model[-1], features, y, sample_weight)
    if hasattr(model, "best_estimator_"):
        return describe(model.best_estimator_, X, y, sample_weight)
    if isinstance(model, scikit.ON_LIBSVM):
        return scikit.from_libsvm_estimator(model), X
    if isinstance(model, LinearSVC):
        return scikit.from_linear_svc(model, X, y, sample_weight)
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
    return ForeignModel(
        solution.formulation, solution.kernel, [function], n_rows=len(solution.values)
    )


def from_numbers(
    formulation: Formulation, y: Any, kernel: Any, alpha: Any, coef: Any, w: Any, b: float | None
) -> ForeignModel:
    """A researcher's own answer, in textbook units."""
    if (alpha is not None and coef is not None) or all(part is None for part in (alpha, coef, w)):
        raise InputError("To audit your own answer, give one of alpha and coef, or w, and b.")
    if alpha is not None:
        coef = np.ravel(alpha)
        if isinstance(formulation, Classification):
            labels = np.ravel(y)
            if len(labels) != len(coef):
                raise InputError(f"alpha has {len(coef)} entries, but y has {len(labels)}.")
            coef = np.where(labels == np.unique(labels)[-1], coef, -coef)
    kernel = Linear() if kernel is None else as_kernel(kernel)
    return ForeignModel(formulation, kernel, [ForeignFunction(coef, 0.0 if b is None else b, w)])
