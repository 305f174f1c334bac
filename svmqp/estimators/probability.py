"""`probability=True`: Platt scaling of cross-validated scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import StratifiedKFold
from sklearn.utils.metaestimators import available_if

from formulations import InputError
from formulations.contract import Array
from svmqp.estimators.base import Sample
from svmqp.estimators.classification import KernelClassifier
from svmqp.estimators.parameters import require_choice
from svmqp.kernels.functions import Precomputed

FOLDS = 5


def _has_probability(model: Any) -> bool:
    if model.probability == "deprecated" or not model.probability:
        raise AttributeError("predict_proba is not available when probability=False")
    return True


@dataclass(eq=False, repr=False, kw_only=True)
class ProbabilityClassifier(KernelClassifier):
    probability: bool | str = False
    random_state: Any = None
    """Shuffles the folds of `probability=True`. The fit itself is deterministic."""
    break_ties: bool = False
    """Accepted for scikit-learn's sake: ties always go by confidence."""

    def _fit(self, sample: Sample, y: Any) -> None:
        require_choice("probability", self.probability, True, False, "deprecated")
        super()._fit(sample, y)
        if hasattr(self, "predict_proba"):
            self._calibrate(sample, np.asarray(y).ravel())

    def _calibrate(self, sample: Sample, y: Array) -> None:
        rows = np.flatnonzero(np.isin(y, self.classes_) & (sample.weight > 0))
        labels, counts = np.unique(y[rows], return_counts=True)
        if counts.min() < 2:
            raise InputError(
                f"probability=True cross-validates, but class {labels.tolist()[counts.argmin()]!r} "
                "has one row. Give it more, or use probability=False."
            )
        folds = StratifiedKFold(
            min(FOLDS, counts.min()), shuffle=True, random_state=self.random_state
        )
        plain = clone(self).set_params(
            kernel=sample.kernel, probability=False, decision_function_shape="ovr", verbose=False
        )
        X = sample.X[rows][:, rows] if isinstance(sample.kernel, Precomputed) else sample.X[rows]
        calibrated = CalibratedClassifierCV(plain, cv=folds, ensemble=False).fit(
            X, y[rows], sample.weight[rows]
        )
        sigmoids = calibrated.calibrated_classifiers_[0].calibrators
        self.probA_, self.probB_ = np.array([[sigmoid.a_, sigmoid.b_] for sigmoid in sigmoids]).T

    @available_if(_has_probability)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """Each class's probability. Near a boundary, the largest may not be `predict`'s class."""
        return np.asarray(np.exp(self.predict_log_proba(X)))

    @available_if(_has_probability)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Array:
        scores = self._scores(X)
        if not hasattr(self, "probA_"):
            raise NotFittedError("This model was fitted with probability=False; fit it again.")
        odds = -(self.probA_ * scores + self.probB_)
        both = np.column_stack([-odds, odds]) if odds.ndim == 1 else odds
        return np.asarray(log_softmax(log_expit(both), axis=1))
