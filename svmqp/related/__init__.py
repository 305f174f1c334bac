"""Many related problems, each solved from the last one's optimum."""

from svmqp.related.incremental import (
    IncrementalClassifier,
    IncrementalDetector,
    IncrementalOneClassSVM,
    IncrementalRegressor,
    IncrementalSVC,
    IncrementalSVR,
)
from svmqp.related.left_out import LeaveOneOut, leave_one_out
from svmqp.related.paths import Path, path
from svmqp.related.selection import Search, search

__all__ = [
    "IncrementalClassifier",
    "IncrementalDetector",
    "IncrementalOneClassSVM",
    "IncrementalRegressor",
    "IncrementalSVC",
    "IncrementalSVR",
    "LeaveOneOut",
    "Path",
    "Search",
    "leave_one_out",
    "path",
    "search",
]
