"""scikit-learn estimators: three that take any formulation, and the named ones over them.

A fit validates its arguments as a `Sample`, and cuts that into a `Part` for each problem (`parts`).
It solves those one by one (`base`) or, if they are class pairs, in batches (`pairs`). The solutions
are then joined into one predictor, whose columns `multiclass` and `probability` combine.
"""

from svmqp.estimators.base import Estimator
from svmqp.estimators.classification import BaseClassifier
from svmqp.estimators.general import Classifier, Detector, Regressor
from svmqp.estimators.linear import LinearSVC, LinearSVR
from svmqp.estimators.named import LSSVC, LSSVR, SVC, SVR, NuSVC, NuSVR, OneClassSVM
from svmqp.estimators.single import BaseDetector, BaseRegressor

__all__ = [
    "LSSVC",
    "LSSVR",
    "SVC",
    "SVR",
    "BaseClassifier",
    "BaseDetector",
    "BaseRegressor",
    "Classifier",
    "Detector",
    "Estimator",
    "LinearSVC",
    "LinearSVR",
    "NuSVC",
    "NuSVR",
    "OneClassSVM",
    "Regressor",
]
