"""Fitted estimators of scikit-learn's own, made from svmqp's without fitting them.

scikit-learn has no public way to do that, so the attributes that its `fit` would set are set here,
private ones included. Nothing in the result refers to svmqp or shares an array with the model.
"""

import warnings
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import LabelBinarizer

from formulations import InputError, MultiLabel, NuMargin, NuTube, Ordinal
from formulations.contract import Array, Matrix
from svmqp.estimators.families import PartSolutions
from svmqp.estimators.layout import as_sklearn_sparse
from svmqp.estimators.multiclass import TIED
from svmqp.kernels.functions import KERNELS, Custom, Laplacian
from svmqp.kernels.gram import dense

PARAMETERS = (
    "C nu epsilon class_weight shrinking cache_size random_state "
    "loss penalty dual fit_intercept intercept_scaling multi_class"
)
"""Those that are passed on, where both estimators have them."""
OF_FORMULATION = "C", "nu", "epsilon"
"""Those that are taken from the formulation, by an estimator that is given one."""
INPUT = "n_features_in_", "feature_names_in_"
NO_SUM = (
    "This formulation uses f.w or f.at, but scikit-learn's kernel machines need w as a sum over "
    "the training rows"
)
KEEP = "Keep the model with svmqp.save"


def linear_machine(model: Any, name: str) -> Any:
    """scikit-learn's `LinearSVC` or `LinearSVR`."""
    machine = _unfitted(model, name)
    return _with_attributes(machine, model, "coef_", "intercept_", "classes_", "n_iter_")


def regressor(model: Any) -> Any:
    """scikit-learn's `SVR` or `NuSVR`; or `LinearSVR`, if w is no sum over training rows."""
    _require_plain_rule(model)
    if len(model.intercept_) > 1:
        raise InputError("scikit-learn's SVR has one output. Fit a model for each column of y.")
    if not _sums_training_rows(model):
        machine = linear_machine(model, "LinearSVR")
        machine.coef_ = dense(machine.coef_).ravel()
        return machine
    is_nu = isinstance(model.predictor_.formulation, NuTube)
    return _without_classes(model, "NuSVR" if is_nu else "SVR")


def detector(model: Any) -> Any:
    """scikit-learn's `OneClassSVM`.

    It would leave the side of a point on the boundary to rounding. So the boundary moves out by
    the model's own allowance for rounding, which makes such a point an inlier in both.
    """
    _require_plain_rule(model)
    if not _sums_training_rows(model):
        raise InputError(f"{NO_SUM}. Use coef_ and intercept_.")
    machine = _without_classes(model, "OneClassSVM")
    allowance = model.predictor_.boundary_tolerance * model.units_[0]
    machine.intercept_ = np.nextafter(model.intercept_ + allowance, np.inf)
    machine._intercept_ = machine.intercept_.copy()
    machine.offset_ = -machine.intercept_
    return machine


def classifier(model: Any, probability: bool) -> Any:
    """scikit-learn's classifier, with the model's sigmoids if `probability` is asked for."""
    _require_plain_rule(model)
    formulation = model.predictor_.formulation
    if isinstance(formulation, Ordinal | MultiLabel):
        task = "ordinal" if isinstance(formulation, Ordinal) else "multi-label"
        raise InputError(f"scikit-learn has no {task} SVM like {formulation}. {KEEP}.")
    if probability:
        return _calibrated(model)
    return _classifier(model, model.decision_function_shape)


def _require_plain_rule(model: Any) -> None:
    """Raise an error unless the model is fitted, and decides by f.values + f.b alone."""
    model._require_fit()
    formulation = model.predictor_.formulation
    for method in "evaluate", "decision":
        if formulation.declares(method):
            raise InputError(
                f"{type(formulation).__name__} predicts by its own `{method}`, but scikit-learn's "
                f"SVMs know only f.values + f.b. {KEEP}."
            )


def _sums_training_rows(model: Any) -> bool:
    """Whether each w is Σ coefᵢ·φ(xᵢ) over training rows. If not, the kernel has to be linear."""
    if isinstance(model.solutions_, PartSolutions):  # These are plain, and slow to make.
        return True
    functions = [solution.predictor.f for solution in model.solutions_]
    if all(f.weights is not None and (f.rows >= 0).all() for f in functions):
        return True
    if functions[0].w is None:
        raise InputError(f"{NO_SUM}, so it exports only with the linear kernel. {KEEP}.")
    return False


def _without_classes(model: Any, name: str) -> Any:
    """The kernel machine of this name, for a model that has one function and no classes."""
    machine = _kernel_machine(model, name, slice(None), dense(model.dual_coef_), model.intercept_)
    machine._n_support = np.repeat(model.n_support_, 2)
    machine.n_iter_ = model.n_iter_
    return machine


def _classifier(model: Any, decision_function_shape: str) -> Any:
    """`SVC` or `NuSVC`, a `OneVsRestClassifier` of those, or `LinearSVC`."""
    several = len(model.classes_) > 2
    if several and model.multiclass_ == "dag":
        raise InputError('scikit-learn has no multiclass="dag". Fit with "ovo" or "ovr" to export.')
    joint = model.multiclass_ == "joint"
    intercept = _as_scores(model, model.intercept_)
    if not _sums_training_rows(model) or (joint and model.predictor_.f.w is not None):
        if several and model.multiclass_ == "ovo":
            raise InputError(f'{NO_SUM}, and its LinearSVC has no pairs. Use multiclass="ovr".')
        machine = linear_machine(model, "LinearSVC")
        machine.coef_ = _as_scores(model, dense(machine.coef_))
        machine.intercept_ = intercept
        return machine

    name = "NuSVC" if isinstance(model.predictor_.formulation, NuMargin) else "SVC"
    if several and model.multiclass_ != "ovo":
        return _one_vs_rest(model, name)
    coef = _as_scores(model, dense(model.dual_coef_))
    machine = _kernel_machine(model, name, slice(None), coef, intercept)
    _set_classes(machine, model.classes_, model.n_support_, model.class_weight_, model.n_iter_)
    machine.decision_function_shape = decision_function_shape
    machine.break_ties = several and decision_function_shape == "ovr"
    if several and not machine.break_ties:
        warnings.warn(
            'With decision_function_shape="ovo", scikit-learn gives a tied vote to the first '
            'class, so a few predictions may differ. Set it to "ovr" before you export.',
            stacklevel=4,
        )
    return machine


def _as_scores(model: Any, by_output: Array) -> Array:
    """The rows as they are or, for two classes with an output each, the second less the first."""
    return np.diff(by_output, axis=0) if len(by_output) == len(model.classes_) == 2 else by_output


def _calibrated(model: Any) -> Any:
    """A `CalibratedClassifierCV` with the model's sigmoids. Those in LIBSVM are not the same."""
    from sklearn import calibration  # It is slow to import.

    if not hasattr(model, "probA_"):
        raise InputError("This model has no probabilities to export; fit with probability=True.")
    machine = _classifier(model, "ovr")
    sigmoids = []
    for slope, offset in zip(model.probA_, model.probB_, strict=True):
        sigmoid = calibration._SigmoidCalibration()
        sigmoid.a_ = slope
        sigmoid.b_ = offset
        sigmoids.append(sigmoid)
    result = calibration.CalibratedClassifierCV(clone(machine), ensemble=False)
    result.calibrated_classifiers_ = [
        calibration._CalibratedClassifier(machine, sigmoids, classes=machine.classes_)
    ]
    return _with_attributes(result, model, "classes_")


def _one_vs_rest(model: Any, name: str) -> Any:
    """Export a model with a score for each class as a `OneVsRestClassifier` of binary machines.

    `name` is that of their class in scikit-learn. Each keeps only its own support vectors.
    """
    class_of_vector = np.arange(len(model.classes_)).repeat(model.n_support_)
    steps = np.resize(model.n_iter_, len(model.classes_))  # A joint problem has one count.
    machines = []
    for code, coef in enumerate(dense(model.dual_coef_)):
        rest = np.flatnonzero((coef != 0) & (class_of_vector != code))
        members = np.flatnonzero((coef != 0) & (class_of_vector == code))
        chosen = np.append(rest, members)
        machine = _kernel_machine(model, name, chosen, coef[None, chosen], model.intercept_[[code]])
        counts = [len(rest), len(members)]
        _set_classes(machine, np.arange(2), counts, np.ones(2), steps[[code]])
        machines.append(machine.set_params(class_weight=None))
    result = OneVsRestClassifier(clone(machines[0]))
    result.estimators_ = machines
    result.label_binarizer_ = LabelBinarizer(sparse_output=True).fit(model.classes_)
    return _with_attributes(result, model, "classes_")


def _set_classes(machine: Any, classes: Array, counts: Any, weights: Array, steps: Array) -> None:
    """Make a classifier of the machine. As in svmqp, a value of 0 goes to a pair's first class."""
    machine.classes_ = classes.copy()
    machine.class_weight_ = weights.copy()
    machine._n_support = np.array(counts, np.int32)
    machine.n_iter_ = steps.astype(np.int32)
    if len(classes) == 2:  # LIBSVM's own function is positive for the first class.
        machine._dual_coef_ = -machine.dual_coef_
        machine._intercept_ = np.nextafter(-machine.intercept_, np.inf)
    else:
        machine._intercept_ = machine.intercept_ + TIED


def _kernel_machine(model: Any, name: str, chosen: Any, coef: Array, intercept: Array) -> Any:
    """The estimator with these coefficients on the `chosen` of the model's support vectors."""
    machine = _unfitted(model, name).set_params(**_kernel_parameters(model))
    machine._gamma = 0.0 if isinstance(machine.gamma, str) else machine.gamma
    machine.support_ = model.support_[chosen]
    machine.support_vectors_ = np.empty((0, 0))
    machine.shape_fit_ = tuple(model.shape_fit_)
    # With a function for its kernel, it looks up the rows `support_` in its training data.
    if "objects_" in vars(model):
        machine._BaseLibSVM__Xfit = deepcopy(model.objects_)
    elif callable(machine.kernel) and not coef.size:
        # The function may refuse an empty matrix. With no support vectors, any kernel gives b.
        machine.kernel = "linear"
        machine.support_vectors_ = _for_libsvm(model.support_vectors_[chosen])
    elif callable(machine.kernel):
        machine._BaseLibSVM__Xfit = _for_libsvm(model.support_vectors_[chosen])
        machine.support_ = np.arange(coef.shape[1], dtype=np.int32)
        machine.shape_fit_ = coef.shape[1], model.n_features_in_
    elif machine.kernel != "precomputed":
        machine.support_vectors_ = _for_libsvm(model.support_vectors_[chosen])

    machine._sparse = sparse.issparse(machine.support_vectors_)
    machine.dual_coef_ = _with_every_entry(coef) if machine._sparse else np.array(coef, order="C")
    machine._dual_coef_ = machine.dual_coef_
    machine.intercept_ = intercept.copy()
    machine._intercept_ = intercept.copy()
    machine._probA = np.empty(0)
    machine._probB = np.empty(0)
    machine._effective_probability = False
    return _with_attributes(machine, model, "fit_status_")


def _kernel_parameters(model: Any) -> dict[str, Any]:
    """scikit-learn's parameters for the kernel of the fit, in which gamma is a number."""
    kernel = model.make_kernel() if "objects_" in vars(model) else model.predictor_.f.kernel
    if type(kernel) is Custom:
        return {"kernel": kernel.function}
    names = {kind: name for name, kind in KERNELS.items()}
    if type(kernel) not in names or np.ndim(getattr(kernel, "gamma", 0.0)):
        raise InputError(
            f"scikit-learn has no kernel like {kernel}. Fit on its matrix, with "
            'kernel="precomputed". For a gamma for each feature, scale the features instead.'
        )
    if type(kernel) is Laplacian:
        return {"kernel": partial(laplacian_kernel, gamma=kernel.gamma)}
    return {"kernel": names[type(kernel)], **vars(kernel)}


def _for_libsvm(vectors: Matrix) -> Matrix:
    """A copy of the rows; if they are sparse, with the 32-bit indices that LIBSVM needs."""
    if not sparse.issparse(vectors):
        return np.array(vectors, order="C")
    rows = as_sklearn_sparse(vectors).copy()
    rows.indices, rows.indptr = sparse.safely_cast_index_arrays(rows, np.int32, "LIBSVM")
    return rows


def _with_every_entry(coef: Array) -> Matrix:
    """A sparse matrix that stores its zeros too, since LIBSVM reads its `data` as a full one."""
    matrix = as_sklearn_sparse(np.ones(coef.shape))
    matrix.data = coef.flatten()
    return matrix


def _unfitted(model: Any, name: str) -> Any:
    """The estimator of `sklearn.svm` with this name, and the model's parameters."""
    machine = getattr(svm, name)()
    formulation = getattr(model, "formulation", None)
    given = {key: getattr(formulation, key) for key in OF_FORMULATION if hasattr(formulation, key)}
    given |= {key: vars(model)[key] for key in PARAMETERS.split() if key in vars(model)}
    shared = given.keys() & machine.get_params().keys()
    return machine.set_params(**{key: deepcopy(given[key]) for key in shared})


def _with_attributes(machine: Any, model: Any, *names: str) -> Any:
    """Copy those of these attributes that the model has, and what it knows of its input."""
    for name in (*names, *INPUT):
        if hasattr(model, name):
            setattr(machine, name, deepcopy(getattr(model, name)))
    return machine
