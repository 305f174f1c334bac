"""Describes scikit-learn's support vector machines as foreign models."""

from dataclasses import dataclass, replace
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse
from sklearn import svm
from sklearn.utils.class_weight import compute_class_weight

import formulations
from formulations import Data, Formulation, Function, InputError
from formulations.contract import Matrix
from svmqp.analysis.foreign import ForeignFunction, ForeignModel
from svmqp.kernels.functions import (
    RBF,
    Kernel,
    Linear,
    Polynomial,
    Precomputed,
    Sigmoid,
    as_kernel,
)
from svmqp.kernels.gram import dense
from svmqp.reading.task import checked_matrix

ON_LIBSVM = (svm.SVC, svm.NuSVC, svm.SVR, svm.NuSVR, svm.OneClassSVM)


def _formulation(model: Any) -> Formulation:
    if isinstance(model, svm.SVC):
        return formulations.SoftMargin(model.C) if np.inf > model.C else formulations.HardMargin()
    if isinstance(model, svm.NuSVC):
        return formulations.NuMargin(model.nu)
    if isinstance(model, svm.SVR):
        return formulations.EpsilonTube(model.C, model.epsilon)
    if isinstance(model, svm.NuSVR):
        return formulations.NuTube(model.C, model.nu)
    return formulations.OneClass(model.nu)


def _kernel(model: Any) -> Kernel:
    # `_gamma` is the only record of what "scale" came to.
    match model.kernel:
        case "linear":
            return Linear()
        case "precomputed":
            return Precomputed()
        case "rbf":
            return RBF(float(model._gamma))
        case "poly":
            return Polynomial(model.degree, float(model._gamma), model.coef0)
        case "sigmoid":
            return Sigmoid(float(model._gamma), model.coef0)
    return as_kernel(model.kernel)


def from_libsvm_estimator(model: Any) -> ForeignModel:
    sv_coef, rho = dense(model.dual_coef_), -model.intercept_
    # With a precomputed kernel or a function, the model keeps row numbers and no vectors.
    keeps_vectors = isinstance(model.kernel, str) and model.kernel != "precomputed"
    vectors = model.support_vectors_ if keeps_vectors else None
    classes, notes = {}, []
    if isinstance(model, svm.SVC | svm.NuSVC):
        labels = model.classes_.tolist()
        if len(labels) == 2:  # scikit-learn turns a two-class model round.
            sv_coef, rho = -sv_coef, -rho
        weights = dict(zip(labels, model.class_weight_, strict=True))
        classes = {"labels": labels, "counts": model.n_support_, "class_weight": weights}
        if isinstance(model, svm.NuSVC) and np.ptp(model.class_weight_):
            notes = ["NuSVC ignores class_weight, but this audit does not; use sample_weight."]
    described = ForeignModel.from_libsvm(
        _formulation(model), _kernel(model), sv_coef, rho, vectors, model.support_, **classes
    )
    return replace(described, n_rows=model.shape_fit_[0], notes=notes)


@dataclass(frozen=True)
class Liblinear(formulations.Classification):
    """LinearSVC's problem. Its intercept is the weight of one more feature, and so is penalised."""

    C: float
    loss: str
    penalty: str

    def primal(self, f: Function, data: Data) -> cp.Problem:
        xi = cp.Variable(data.n, name="xi")
        penalty = f.norm2 / 2 if self.penalty == "l2" else cp.norm1(f.w)
        constraints = [(cp.multiply(data.y, f.values) >= 1 - xi).set_label("margin")]
        if self.loss == "hinge":
            constraints.append((xi >= 0).set_label("slack"))
        loss = xi if self.loss == "hinge" else cp.square(xi)
        return cp.Problem(cp.Minimize(penalty + self.C * data.weight @ loss), constraints)


def from_linear_svc(model: Any, X: Any, y: Any, sample_weight: Any) -> tuple[ForeignModel, Matrix]:
    """The model, and X with the intercept's feature."""
    labels = model.classes_.tolist()
    if model.multi_class != "ovr":
        raise InputError(
            f'multi_class is {model.multi_class!r}; a LinearSVC can be audited with "ovr" only.'
        )
    X, weights = checked_matrix(X), dense(model.coef_)
    if model.fit_intercept:
        constant = np.full((X.shape[0], 1), float(model.intercept_scaling))
        X = sparse.hstack([X, constant]) if sparse.issparse(X) else np.hstack([X, constant])
        weights = np.column_stack([weights, model.intercept_ / model.intercept_scaling])
    factors = compute_class_weight(
        model.class_weight, classes=model.classes_, y=np.ravel(y), sample_weight=sample_weight
    )
    class_weight = dict(zip(labels, factors, strict=True))
    if len(labels) == 2:
        functions = [
            ForeignFunction(w=weights[0], classes=tuple(labels), class_weight=class_weight)
        ]
    else:
        # LIBLINEAR weights a class in its own problem only, and not among the rest.
        functions = [
            ForeignFunction(w=w, classes=(None, label), class_weight={label: class_weight[label]})
            for w, label in zip(weights, labels, strict=True)
        ]
    return ForeignModel(Liblinear(model.C, model.loss, model.penalty), Linear(), functions), X
