"""Classifiers: any binary formulation, for any number of classes."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from formulations import Classification, Fit, Formulation, InputError
from formulations.contract import Array
from formulations.errors import require_positive
from svmqp.certificate.report import KKTReport
from svmqp.estimators import multiclass
from svmqp.estimators.base import Estimator, Part, Sample
from svmqp.estimators.layout import SupportLayout
from svmqp.estimators.parameters import require_choice
from svmqp.problems.validation import one_per_row
from svmqp.runtime.settings import require_memory
from svmqp.solving.solution import Solution


def _labels(y: Array) -> tuple[Array, Array]:
    """The distinct labels, and each row's position among them."""
    whole = y.dtype.kind == "f" and bool(((np.rint(y) == y) & (np.abs(y) < 2**53)).all())
    plain = whole or y.dtype.kind in "biuU"
    if not plain and (missing := np.flatnonzero(pandas.isna(y))).size:
        raise InputError(f"y is NaN or missing in row {missing[0]}; give it a label or drop it.")
    try:
        labels, codes = np.unique(y, return_inverse=True)
        if not plain or 2 * len(labels) > len(y):  # It warns of that many classes.
            check_classification_targets(labels[codes])
    except (TypeError, ValueError) as error:
        raise InputError(f"y must be labels of one kind, whole numbers or text. {error}") from None
    return labels, codes


def _margin(solution: Solution) -> float:
    """The value of y·g on the margin; 1 if a solve stopped before it had one."""
    s, formulation = solution, solution.formulation
    assert isinstance(formulation, Classification)
    on_margin = np.bincount(s.on_margin, minlength=len(s.values)) > 0
    fit = Fit(s.values + s.b, s.b, s.norm2, s.pull, on_margin, s.variables, s.multipliers)
    margin = formulation.margin(fit)
    return margin if margin > 0 else 1.0


@dataclass(eq=False, repr=False, kw_only=True)
class BaseClassifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """Labels, class weights, and the certificate of several binary problems."""

    class_weight: Any = None

    _task = Classification

    def _encode(self, y: Any, weight: Array) -> tuple[Array, Array]:
        """Set `classes_` and `class_weight_`. Return each row's class number and sample weight.

        A class with no weight is left out, as if its rows were not there; they get class 0.
        """
        y = one_per_row(column_or_1d(y, warn=True), len(weight), "y")
        labels, codes = _labels(y)
        totals = np.bincount(codes, weight)
        factors = (totals > 0).astype(float)
        if isinstance(self.class_weight, dict):
            factors *= compute_class_weight(self.class_weight, classes=labels, y=y)
            for label, factor in self.class_weight.items():
                require_positive(f"class_weight[{label!r}]", factor, or_zero=True)
        elif self.class_weight == "balanced":
            factors[totals > 0] = totals[totals > 0].mean() / totals[totals > 0]
        elif self.class_weight is not None:
            raise InputError(
                f'class_weight is {self.class_weight!r}; give a dict, "balanced" or None.'
            )
        present = factors > 0
        self.classes_, self.class_weight_ = labels[present], factors[present]
        if len(self.classes_) < 2:
            raise InputError(
                f"No more than one class, {self.classes_.tolist()}, has rows of positive weight. "
                "A classifier needs two; for one, use OneClassSVM."
            )
        return ((np.cumsum(present) - 1) * present)[codes], weight * present[codes]

    def _problem_names(self) -> list[str]:
        labels = self.classes_.tolist()
        if self.multiclass_ == "ovr":
            return [f"{label!r} v the rest" for label in labels]
        return [f"{first!r} v {second!r}" for first, second in combinations(labels, 2)]

    def _rest_weight(self, weight: Array, weighted: Array) -> Array:
        """What a row weighs as one of "the rest", given its weight without and with its class's."""
        return weighted

    def _solve_classes(self, sample: Sample, y: Any, scheme: str) -> Array:
        """Solve the binary problems, and return each row's class number."""
        codes, weight = self._encode(y, sample.weight)
        self.multiclass_ = scheme
        k, everything = len(self.classes_), np.arange(len(codes))
        labels, weighted = self.classes_[codes], weight * self.class_weight_[codes]
        if k == 2:
            parts = [Part(everything, labels, weighted)]
        elif scheme == "ovr":
            rest = self._rest_weight(weight, weighted)
            parts = [
                Part(everything, codes == own, np.where(codes == own, weighted, rest), name)
                for own, name in enumerate(self._problem_names())
            ]
        else:
            remedy = 'Use multiclass="ovr" or, if y is a quantity, a regressor'
            require_memory(k, k * (k - 1) // 2, f"Pairing {k:,} classes", remedy)
            members = [np.flatnonzero((codes == own) & (weight > 0)) for own in range(k)]
            pairs = [np.sort(np.concatenate(pair)) for pair in combinations(members, 2)]
            parts = [
                Part(rows, labels[rows], weighted[rows], name)
                for rows, name in zip(pairs, self._problem_names(), strict=True)
            ]
        self._solve(sample, parts)
        return codes

    @property
    def kkt_(self) -> Any:
        self._require_fit()
        reports = tuple(solution.kkt for solution in self.solutions_)
        if len(reports) == 1:
            return reports[0]
        return KKTReport.of_parts(tuple(self._problem_names()), reports, self.rows_)

    def _scores(self, X: Any) -> Array:
        """A column for each class or, for two classes, a vector that is positive for the second."""
        decisions = self._decisions(X)
        return decisions[:, 0] if len(self.classes_) == 2 else self._combine(decisions)

    def _combine(self, decisions: Array) -> Array:
        return decisions

    def decision_function(self, X: Any) -> Array:
        return self._scores(X)

    def predict(self, X: Any) -> Array:
        """The class with the largest score."""
        scores = self._scores(X)
        best = (scores > 0).astype(np.intp) if scores.ndim == 1 else scores.argmax(axis=1)
        return np.asarray(self.classes_[best])


@dataclass(eq=False, repr=False, kw_only=True)
class KernelClassifier(BaseClassifier, SupportLayout):
    """One-vs-one, one-vs-rest or a DAG, with each function scaled to put its margin at ±1."""

    multiclass: str = "ovo"
    dag_order: Any = None
    decision_function_shape: str = "ovr"

    def _fit(self, sample: Sample, y: Any) -> None:
        require_choice("multiclass", self.multiclass, "ovo", "ovr", "dag")
        shapes = ("ovr",) if self.multiclass == "ovr" else ("ovr", "ovo")
        require_choice("decision_function_shape", self.decision_function_shape, *shapes)
        self._conclude(sample, self._solve_classes(sample, y, self.multiclass))

    def _conclude(self, sample: Sample, groups: Array) -> None:
        k, count = len(self.classes_), len(self.solutions_)
        units = 1 / np.array([_margin(solution) for solution in self.solutions_])
        if k == 2 or self.multiclass_ == "ovr":
            self._expand(sample.X, units, groups, np.tile(np.arange(count), (k, 1)))
        else:  # A solution is positive for its later class, and scikit-learn's for the earlier.
            self._expand(sample.X, -units, groups, multiclass.pairs_of_each_class(k))

    def _encode(self, y: Any, weight: Array) -> tuple[Array, Array]:
        encoded = super()._encode(y, weight)
        if self.multiclass == "dag":
            number = {label: code for code, label in enumerate(self.classes_.tolist())}
            # A fold may lack a class, so the order may name more than there are.
            given = list(number) if self.dag_order is None else self.dag_order
            order = [number[label] for label in np.array(given, object, ndmin=1) if label in number]
            if sorted(order) != list(number.values()):
                raise InputError(
                    f"dag_order is {self.dag_order!r}; name each of {list(number)} once."
                )
            self.order_ = np.array(order)
        return encoded

    def _combine(self, decisions: Array) -> Array:
        if self.multiclass_ == "ovo":
            return multiclass.vote_scores(decisions, len(self.classes_))
        if self.multiclass_ == "dag":
            return multiclass.dag_scores(decisions, self.order_)
        return decisions

    def decision_function(self, X: Any) -> Array:
        """Each class's score or, with `decision_function_shape="ovo"`, each pair's value."""
        self._require_fit()
        if self.decision_function_shape == "ovo" and len(self.classes_) > 2:
            return self._decisions(X)
        return self._scores(X)

    @available_if(lambda self: getattr(self, "multiclass_", self.multiclass) == "dag")  # type: ignore[untyped-decorator]
    def decision_path(self, X: Any) -> Array:
        """For each row and each node that it visits: the two labels that meet, and the winner."""
        decisions = self._decisions(X)
        for_first = -decisions if len(self.classes_) == 2 else decisions
        return np.asarray(self.classes_[multiclass.dag_path(for_first, self.order_)])

    @property
    def n_iter_(self) -> Array:
        """For each solution, the backend's iterations plus the steps of the exact finish."""
        return self._iterations()


@dataclass(eq=False, repr=False)
class Classifier(KernelClassifier):
    """Any `Classification` formulation as a scikit-learn classifier."""

    formulation: Formulation
    kernel: Any = "linear"

    def make_formulation(self) -> Formulation:
        return self.formulation
