"""`probability=True`: Platt scaling of cross-validated scores."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import StratifiedKFold
from sklearn.utils.metaestimators import available_if

from formulations import Formulation
from formulations.contract import Array
from svmqp.driver.predictor import Predictor
from svmqp.estimators.base import Extras
from svmqp.estimators.classification import KernelClassifier
from svmqp.estimators.multiclass import coupled_odds
from svmqp.estimators.parameters import require_choice
from svmqp.estimators.problems import Sample, from_scratch, sharing_points
from svmqp.runtime.threads import computing

FOLDS = 5
SIGMOID_TOL = 1e-14
"""On the mean loss, which leaves the probabilities about seven digits."""


def platt_sigmoid(scores: Array, positive: Array, weight: Array) -> tuple[float, float]:
    """A and B of P = 1/(1 + exp(A·score + B)), fitted to Platt's smoothed targets.

    A is at most 0. Where there is no signal, held-out scores lean the wrong way, and a free slope
    would turn the classifier round.
    """
    ones, zeros = weight[positive].sum(), weight[~positive].sum()
    target = np.where(positive, (ones + 1) / (ones + 2), 1 / (zeros + 2))
    unit, share = np.abs(scores).max() or 1.0, weight / weight.sum()
    design = np.stack([scores / unit, np.ones(len(scores))])

    def loss(parameters: Array) -> tuple[float, Array]:
        z = parameters @ design
        return share @ (target * z - log_expit(z)), design @ (share * (target - expit(-z)))

    start, bounds = [0.0, np.log((zeros + 1) / (ones + 1))], [(None, 0), (None, None)]
    A, B = minimize(loss, start, method="L-BFGS-B", jac=True, bounds=bounds, tol=SIGMOID_TOL).x
    return A / unit, B


def _folds(codes: Array, weight: Array, random_state: Any) -> list[Array]:
    """The rows to hold out in turn. A class's only row is in none, so no fold lacks a class."""
    counts = np.bincount(codes, weight > 0)[codes]
    if not len(rows := np.flatnonzero((weight > 0) & (counts > 1))):
        return []
    splits = int(min(FOLDS, counts[rows].min()))
    folds = StratifiedKFold(splits, shuffle=True, random_state=random_state)
    return [rows[held_out] for _, held_out in folds.split(rows, codes[rows])]


def _calibrates(model: Any) -> bool:
    return bool(model.probability and model.probability != "deprecated")


def _has_probability(model: Any) -> bool:
    own = getattr(model, "formulation", None)
    if not (_calibrates(model) or (isinstance(own, Formulation) and own.declares("log_odds"))):
        raise AttributeError("predict_proba is not available when probability=False")
    return True


@dataclass(eq=False, repr=False, kw_only=True)
class ProbabilityClassifier(KernelClassifier):
    probability: bool | str = False
    random_state: Any = None
    """Shuffles the folds of `probability=True`. The fit itself is deterministic."""

    def _fit(self, sample: Sample, y: Any) -> None:
        require_choice("probability", self.probability, True, False, "deprecated")
        codes, weight = self._solve_classes(sample, y, self.multiclass)
        if _calibrates(self):
            self._calibrate(sample, codes, weight)

    def _calibrated_scores(self, decisions: Array) -> Array:
        """A column for each class, or for the second of two."""
        if 1 < decisions.shape[1] == len(self.classes_) - 1:  # An Ordinal's.
            # Where g falls from column to column, the predicted rank has the largest of these.
            ranks = np.pad(decisions.cumsum(axis=1), ((0, 0), (1, 0)))
            return np.asarray(log_softmax(ranks, axis=1))
        return self._scores(decisions).reshape(len(decisions), -1)

    def _calibrate(self, sample: Sample, codes: Array, weight: Array) -> None:
        """A row never held out, for lack of classmates or time, has the full fit's score."""
        k = len(self.classes_)
        scores, unscored = np.zeros((len(codes), k if k > 2 else 1)), weight > 0

        def score(rows: Array, predictor: Predictor, units: Array) -> None:
            scores[rows], unscored[rows] = (
                predictor.map(
                    lambda g: self._calibrated_scores(g * units),
                    sample.X[rows],
                    sample.extras_of(rows),
                ),
                False,
            )

        for held_out in _folds(codes, weight, self.random_state):
            if not sample.out_of_time:
                parts = self._parts(codes, weight * ~np.isin(np.arange(len(codes)), held_out))
                pairs = self._together(sample, parts, codes)
                found = [] if pairs else self._solve_each(from_scratch, sample, parts)
            if sample.out_of_time:
                warnings.warn(
                    f"{type(self).__name__} reached time_limit={self.time_limit} before it had "
                    "cross-validated its probabilities, so they may be too sure. Raise the limit.",
                    ConvergenceWarning,
                    stacklevel=4,
                )
                break
            if pairs:
                score(held_out, pairs.predictor, pairs.units)
                continue
            rows = [part.rows for part in parts]
            solutions, _ = sharing_points(list(filter(None, found)), rows, sample, held_out[:0])
            score(held_out, self._joined(solutions, rows), self._units(solutions, sample))
        if unscored.any():
            score(np.flatnonzero(unscored), self.predictor_, self.units_)
        columns = zip(range(k - scores.shape[1], k), scores.T, strict=True)
        with computing():
            sigmoids = [platt_sigmoid(own, codes == code, weight) for code, own in columns]
        self.probA_, self.probB_ = np.array(sigmoids).T.copy()

    def _log_proba(self, decisions: Array) -> Array:
        if not _calibrates(self):
            odds, k = self.solutions_[0].formulation.log_odds, len(self.classes_)
            scores = odds(decisions / self.units_) * np.sign(self.units_)
            if scores.shape[1] == 1:
                scores = np.hstack([0 * scores, scores])
            elif len(self.solutions_) > 1:
                scores = log_expit(scores) if self.multiclass_ == "ovr" else coupled_odds(scores, k)
            return np.asarray(log_softmax(scores, axis=1))
        if not hasattr(self, "probA_"):
            raise NotFittedError("This model was fitted with probability=False; fit it again.")
        odds = -(self.probA_ * self._calibrated_scores(decisions) + self.probB_)
        both = np.hstack([-odds, odds]) if odds.shape[1] == 1 else odds
        return np.asarray(log_softmax(log_expit(both), axis=1))

    @available_if(_has_probability)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any, extras: Extras = None) -> Array:
        """Each class's probability. Near a boundary, the largest may not be `predict`'s class."""
        return self._map(lambda decisions: np.exp(self._log_proba(decisions)), X, extras)

    @available_if(_has_probability)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any, extras: Extras = None) -> Array:
        return self._map(self._log_proba, X, extras)
