"""Every kind of record that a model file may hold, with its members. docs/files.md explains them.

Released files must open in every later release. So a record's name and members never change here:
when a class changes, its `write` and `read` translate.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sklearn import preprocessing
from sklearn.pipeline import Pipeline

import formulations
from formulations import InputError
from svmqp import estimators, incremental, structured
from svmqp.certificate.report import Condition, KKTReport
from svmqp.estimators.expansion import Expansion, GroupedWeights
from svmqp.files.dataset import Columns
from svmqp.files.values import Record, plain
from svmqp.incremental.window import Held
from svmqp.kernels import functions
from svmqp.solvers.cvxpy_backend import Cvxpy
from svmqp.solvers.finish.degeneracy import Tight
from svmqp.solvers.protocol import RawPoint
from svmqp.solving.predictor import Predictor
from svmqp.solving.solution import Solution, Stats

_FORMULATIONS = {
    "HardMargin": "",
    "SoftMargin": "C",
    "SquaredHinge": "C",
    "NuMargin": "nu",
    "LeastSquares": "C",
    "PenalisedIntercept": "C intercept_scaling squared l1",
    "EpsilonTube": "C epsilon",
    "NuTube": "C nu",
    "LeastSquaresRegression": "C",
    "OneClass": "nu",
    "SVDD": "nu",
    "StructuredMargin": "C rescaling",
}
_KERNELS = {
    "Linear": "",
    "RBF": "gamma",
    "Polynomial": "degree gamma coef0",
    "Laplacian": "gamma",
    "Sigmoid": "gamma coef0",
    "Precomputed": "",
    "Constant": "value",
    "Sum": "left right",
    "Product": "left right",
    "Custom": "function",
}
_REPORT = "conditions tol primal_objective dual_objective convexity row_view"
_STRUCTURED = {
    "Chain": "n_labels",
    "Multiclass": "n_labels cost",
    "StructuredReport": f"{_REPORT} support worst_constraint",
    "Support": "examples outputs multipliers exact",
    "Violation": "example output excess",
}
_SOLUTION = [
    plain(
        "Solution",
        Solution,
        "predictor kkt w coef b_interval norm2 values pull support on_margin shared multipliers "
        "variables summary strictly_convex finished side backend note raw stats tight",
    ),
    plain(
        "Predictor", Predictor, "formulation kernel centres weights b classes diagonal rows doubt"
    ),
    plain("KKTReport", KKTReport, _REPORT),
    plain("Condition", Condition, "name subject residual floor rows violators"),
    plain("RawPoint", RawPoint, "x y status iterations"),
    plain("Stats", Stats, "iterations finish_steps seconds"),
    plain("Tight", Tight, "points kernel live E side"),
]

_INPUT = "n_features_in_ feature_names_in_"
_SCALERS = {
    "StandardScaler": "mean_ var_ scale_ n_samples_seen_",
    "MinMaxScaler": "min_ scale_ data_min_ data_max_ data_range_ n_samples_seen_",
    "MaxAbsScaler": "max_abs_ scale_ n_samples_seen_",
    "RobustScaler": "center_ scale_",
    "Normalizer": "",
}
_SOLVED = "solutions_ rows_ shape_fit_"
_CLASSES = "classes_ class_weight_ multiclass_"
_ESTIMATORS = {
    "Classifier SVC NuSVC LSSVC": f"{_SOLVED} expansion_ {_CLASSES} order_ probA_ probB_",
    "LinearSVC": f"{_SOLVED} {_CLASSES} coef_ intercept_",
    "Regressor SVR NuSVR LSSVR Detector OneClassSVM": f"{_SOLVED} expansion_",
}
_INCREMENTAL = "SVC SVR OneClassSVM Classifier Regressor Detector"


def fitted(kind: type, attributes: str) -> Record:
    """An estimator: its `parameters`, and whichever of these attributes its fit has set."""
    names = [*_INPUT.split(), *attributes.split()]

    def write(model: Any) -> Mapping[str, Any]:
        state = {
            key: value for key, value in model.__getstate__().items() if key[0] != "_" == key[-1]
        }
        if others := [key for key in state if key not in names]:
            raise InputError(f"A model file has no place for {kind.__name__}.{others[0]}.")
        return {"parameters": model.get_params(deep=False), **state}

    def read(parameters: dict[str, Any], **state: Any) -> Any:
        model = kind(**parameters)
        for key in state:
            if key not in names:
                raise KeyError(key)
        if "expansion_" in state:
            predictors = tuple(solution.predictor for solution in state["solutions_"])
            state["expansion_"] = replace(state["expansion_"], predictors=predictors)
        vars(model).update(state)
        return model

    return Record(kind.__name__, kind, write, read)


def _write_expansion(expansion: Expansion) -> Mapping[str, Any]:
    own = {name: getattr(expansion, name) for name in ("units", "support", "vectors")}
    return own | {
        name: getattr(expansion.weights, name) for name in ("entries", "sizes", "functions")
    }


def _read_expansion(units: Any, support: Any, vectors: Any, **weights: Any) -> Expansion:
    return Expansion((), units, support, vectors, GroupedWeights(**weights))


RECORDS = [
    plain("Columns", Columns, "count names target first_index"),
    *(plain(name, getattr(formulations, name), own) for name, own in _FORMULATIONS.items()),
    *(plain(name, getattr(functions, name), own) for name, own in _KERNELS.items()),
    *_SOLUTION,
    Record(
        "Cvxpy",
        Cvxpy,
        lambda backend: {"solver": backend.solver, "options": backend.options},
        lambda solver, options: Cvxpy(solver, **options),
    ),
    Record("Expansion", Expansion, _write_expansion, _read_expansion),
    *(
        fitted(getattr(estimators, name), own)
        for names, own in _ESTIMATORS.items()
        for name in names.split()
    ),
    plain("Held", Held, "X y weight extras arrival"),
    *(
        fitted(getattr(incremental, f"Incremental{name}"), f"{own} held_ n_samples_seen_")
        for names, own in _ESTIMATORS.items()
        for name in names.split()
        if name in _INCREMENTAL.split()
    ),
    *(fitted(getattr(preprocessing, name), own) for name, own in _SCALERS.items()),
    *(plain(name, getattr(structured, name), own) for name, own in _STRUCTURED.items()),
    fitted(structured.StructuredSVM, "w_ kkt_ n_iter_ learner_ side_ backend_"),
    plain("Pipeline", Pipeline, "steps"),
]
