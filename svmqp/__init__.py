"""Support vector machines as explicit quadratic programs: solved fast, and certified."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from formulations import (
    SVDD,
    Classification,
    Data,
    EpsilonTube,
    Failure,
    Fit,
    Formulation,
    Function,
    HardMargin,
    InputError,
    KernelMatrix,
    LeastSquares,
    LeastSquaresRegression,
    NoSolutionError,
    NoveltyDetection,
    NuMargin,
    NuTube,
    OneClass,
    PenalisedIntercept,
    Regression,
    SoftMargin,
    SquaredHinge,
    Structured,
    StructuredMargin,
)
from svmqp.backends.cvxpy_solvers import Cvxpy
from svmqp.backends.protocol import QP, Backend, Limits, RawPoint
from svmqp.certificate.report import KKTReport
from svmqp.errors import (
    BackendError,
    DeclarationError,
    DualMismatchError,
    IndefiniteKernelError,
    NotCertifiedError,
    TooLargeError,
)
from svmqp.kernels.functions import RBF, Kernel, Laplacian, Linear, Polynomial, Precomputed, Sigmoid
from svmqp.runtime.settings import configure
from svmqp.solving.calls import problem, solve
from svmqp.solving.solution import Solution

if TYPE_CHECKING:
    from svmqp import plot as plot
    from svmqp.analysis import *  # noqa: F403
    from svmqp.comparing import compare as compare
    from svmqp.estimators import *  # noqa: F403
    from svmqp.files import *  # noqa: F403
    from svmqp.related import *  # noqa: F403
    from svmqp.solving.system import linear_system as linear_system
    from svmqp.structured import *  # noqa: F403

# These need scikit-learn, numba or matplotlib, which are slow to import, so they load on first use.
_LAZY = {
    "svmqp.estimators": [
        "Classifier",
        "Regressor",
        "Detector",
        "SVC",
        "NuSVC",
        "SVR",
        "NuSVR",
        "OneClassSVM",
        "LSSVC",
        "LSSVR",
        "LinearSVC",
    ],
    "svmqp.analysis": [
        "derive_dual",
        "check_kkt",
        "audit",
        "ForeignModel",
        "ForeignFunction",
        "AuditReport",
        "DerivedDual",
    ],
    "svmqp.structured": [
        "StructuredSVM",
        "Chain",
        "Multiclass",
        "Enumerated",
        "StructuredModel",
        "all_constraints",
    ],
    "svmqp.files": ["save", "load"],
    "svmqp.related": [
        "IncrementalSVC",
        "IncrementalSVR",
        "IncrementalOneClassSVM",
        "IncrementalClassifier",
        "IncrementalRegressor",
        "IncrementalDetector",
        "path",
        "search",
        "leave_one_out",
    ],
    "svmqp.comparing": ["compare"],
    "svmqp.solving.system": ["linear_system"],
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("svmqp.plot")
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'svmqp' has no attribute {name!r}")


__all__ = [
    "QP",
    "RBF",
    "SVDD",
    "Backend",
    "BackendError",
    "Classification",
    "Cvxpy",
    "Data",
    "DeclarationError",
    "DualMismatchError",
    "EpsilonTube",
    "Failure",
    "Fit",
    "Formulation",
    "Function",
    "HardMargin",
    "IndefiniteKernelError",
    "InputError",
    "KKTReport",
    "Kernel",
    "KernelMatrix",
    "Laplacian",
    "LeastSquares",
    "LeastSquaresRegression",
    "Limits",
    "Linear",
    "NoSolutionError",
    "NotCertifiedError",
    "NoveltyDetection",
    "NuMargin",
    "NuTube",
    "OneClass",
    "PenalisedIntercept",
    "Polynomial",
    "Precomputed",
    "RawPoint",
    "Regression",
    "Sigmoid",
    "SoftMargin",
    "Solution",
    "SquaredHinge",
    "Structured",
    "StructuredMargin",
    "TooLargeError",
    "configure",
    "problem",
    "solve",
]
__all__ += [name for names in _LAZY.values() for name in names]


def __dir__() -> list[str]:
    return [*__all__, "plot"]
