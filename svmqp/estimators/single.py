"""Estimators that solve one problem: regressors and novelty detectors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import OutlierMixin, RegressorMixin
from sklearn.utils.validation import column_or_1d

from formulations import Formulation, NoveltyDetection, Regression
from formulations.contract import Array
from svmqp.estimators.base import Part, Sample
from svmqp.estimators.layout import SupportLayout


class _Single(SupportLayout):
    def _fit_one(self, sample: Sample, y: Array | None) -> None:
        n = len(sample.weight)
        self._solve(sample, [Part(np.arange(n), y, sample.weight)])
        self._conclude(sample, np.zeros(n, np.intp))

    def _unit(self, total_weight: float) -> float:
        return 1.0

    def _conclude(self, sample: Sample, groups: Array) -> None:
        units = np.array([self._unit(float(sample.weight.sum()))])
        self._expand(sample.X, units, groups, np.zeros((1, 1), np.intp))


class BaseRegressor(RegressorMixin, _Single):  # type: ignore[misc]
    _task = Regression

    def _fit(self, sample: Sample, y: Any) -> None:
        self._fit_one(sample, column_or_1d(y, warn=True))

    def predict(self, X: Any) -> Array:
        return self._decisions(X)[:, 0]


class BaseDetector(OutlierMixin, _Single):  # type: ignore[misc]
    _task = NoveltyDetection

    def _fit(self, sample: Sample, y: Any) -> None:
        self._fit_one(sample, None)

    @property
    def offset_(self) -> Array:
        return -self.intercept_

    def decision_function(self, X: Any) -> Array:
        """Positive inside the boundary, zero on it, and negative outside."""
        scores = self._decisions(X)[:, 0]
        # Rows on the boundary are inliers, whichever way rounding takes their decision values.
        doubt = self.expansion_.predictors[0].doubt * self.expansion_.units[0]
        return np.where(np.abs(scores) <= doubt, 0.0, scores)

    def score_samples(self, X: Any) -> Array:
        return np.asarray(self.decision_function(X) + self.offset_)

    def predict(self, X: Any) -> Array:
        """+1 for an inlier and −1 for an outlier."""
        return np.where(self.decision_function(X) >= 0, 1, -1)


@dataclass(eq=False, repr=False)
class Regressor(BaseRegressor):
    """Any `Regression` formulation as a scikit-learn regressor."""

    formulation: Formulation
    kernel: Any = "linear"

    def make_formulation(self) -> Formulation:
        return self.formulation


@dataclass(eq=False, repr=False)
class Detector(BaseDetector):
    """Any `NoveltyDetection` formulation as a scikit-learn outlier detector, in its own units."""

    formulation: Formulation
    kernel: Any = "linear"

    def make_formulation(self) -> Formulation:
        return self.formulation
