"""Estimators that gain and lose rows."""

from svmqp.incremental.estimators import (
    IncrementalClassifier,
    IncrementalDetector,
    IncrementalOneClassSVM,
    IncrementalRegressor,
    IncrementalSVC,
    IncrementalSVR,
)

__all__ = [
    "IncrementalClassifier",
    "IncrementalDetector",
    "IncrementalOneClassSVM",
    "IncrementalRegressor",
    "IncrementalSVC",
    "IncrementalSVR",
]
