"""The estimators that take any formulation."""

from dataclasses import dataclass
from typing import Any

from formulations import Formulation
from svmqp.estimators import export
from svmqp.estimators.layout import SupportLayout
from svmqp.estimators.multilabel import MultiLabelClassifier
from svmqp.estimators.single import BaseDetector, BaseRegressor


@dataclass(eq=False, repr=False)
class _AnyFormulation:
    """The two leading parameters of an estimator that is given its formulation."""

    formulation: Formulation
    kernel: Any = "linear"

    def make_formulation(self) -> Formulation:
        return self.formulation


@dataclass(eq=False, repr=False)
class Classifier(_AnyFormulation, MultiLabelClassifier):
    """A scikit-learn classifier for any formulation that has classes.

    A `Classification` is applied to any number of classes by a multiclass scheme. A
    `MultiClassification`, an `Ordinal` or a `MultiLabel` is solved as one problem.
    """

    def to_sklearn(self, probability: bool = False) -> Any:
        """As `SVC.to_sklearn`, or an `InputError` if scikit-learn has no model that predicts so."""
        return export.classifier(self, probability)


@dataclass(eq=False, repr=False)
class Regressor(_AnyFormulation, BaseRegressor, SupportLayout):
    """Any `Regression` formulation as a scikit-learn regressor."""

    _takes_matrix_y = True

    def to_sklearn(self) -> Any:
        """As `SVR.to_sklearn`, or an `InputError` if scikit-learn has no model that predicts so."""
        return export.regressor(self)


@dataclass(eq=False, repr=False)
class Detector(_AnyFormulation, BaseDetector):
    """Any `NoveltyDetection` formulation as a scikit-learn outlier detector, in its own units."""

    def to_sklearn(self) -> Any:
        """scikit-learn's own fitted `OneClassSVM`, or an `InputError` if that cannot predict so."""
        return export.detector(self)
