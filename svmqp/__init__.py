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
    MultiClassification,
    NewRows,
    NoSolutionError,
    NoveltyDetection,
    NuMargin,
    NuTube,
    OneClass,
    Ordinal,
    PenalisedIntercept,
    Regression,
    SoftMargin,
    SquaredHinge,
    Structured,
    StructuredMargin,
)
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
from svmqp.solvers.cvxpy_backend import Cvxpy
from svmqp.solvers.protocol import QP, Backend, Limits, RawPoint
from svmqp.solving.solution import Solution
from svmqp.solving.solve import problem, solve

if TYPE_CHECKING:
    from svmqp import plot as plot
    from svmqp.auditing import *  # noqa: F403
    from svmqp.comparing import compare as compare
    from svmqp.derive import *  # noqa: F403
    from svmqp.estimators import *  # noqa: F403
    from svmqp.files import *  # noqa: F403
    from svmqp.incremental import *  # noqa: F403
    from svmqp.selection import *  # noqa: F403
    from svmqp.solving.linear_system import linear_system as linear_system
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
    "svmqp.auditing": [
        "check_kkt",
        "audit",
        "ForeignModel",
        "ForeignFunction",
        "AuditReport",
    ],
    "svmqp.derive": ["derive_dual", "DerivedDual"],
    "svmqp.structured": [
        "StructuredSVM",
        "Chain",
        "Multiclass",
        "Enumerated",
        "StructuredModel",
        "all_constraints",
    ],
    "svmqp.files": ["save", "load"],
    "svmqp.incremental": [
        "IncrementalSVC",
        "IncrementalSVR",
        "IncrementalOneClassSVM",
        "IncrementalClassifier",
        "IncrementalRegressor",
        "IncrementalDetector",
    ],
    "svmqp.selection": ["path", "search", "leave_one_out"],
    "svmqp.comparing": ["compare"],
    "svmqp.solving.linear_system": ["linear_system"],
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
    "MultiClassification",
    "NewRows",
    "NoSolutionError",
    "NotCertifiedError",
    "NoveltyDetection",
    "NuMargin",
    "NuTube",
    "OneClass",
    "Ordinal",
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
