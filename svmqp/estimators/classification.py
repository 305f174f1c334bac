"""Classifiers: any binary formulation, for any number of classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, ClassVar

import numpy as np
import pandas
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from formulations import Classification, InputError, MultiClassification, Ordinal
from formulations.contract import Array
from formulations.errors import require_positive
from svmqp.certificate.report import KKTReport
from svmqp.driver.solution import Solution
from svmqp.estimators import multiclass
from svmqp.estimators.base import Estimator, Extras, extras_keyword, target_column
from svmqp.estimators.families import PartSolutions, Problems, is_plain
from svmqp.estimators.layout import SupportLayout
from svmqp.estimators.parameters import require_choice
from svmqp.estimators.parts import PairParts, Part, Sample, pair_name
from svmqp.problems.arguments.validation import checked_labels, grade_order, one_per_row
from svmqp.runtime.lazy import deferred
from svmqp.runtime.settings import require_memory


def _surely_labels(labels: Array) -> bool:
    """Whether these are text, booleans or whole numbers, which need no check by scikit-learn."""
    if labels.dtype.kind == "f":
        return all(abs(label) < 2**53 and label % 1 == 0 for label in labels.tolist())
    return labels.dtype.kind in "biuU"


def class_labels(y: Array, order: Array | None = None) -> tuple[Array, Array]:
    """Check y by scikit-learn's rules, and return its classes and each row's class number."""
    labels, codes = checked_labels(y, np.arange(len(y)), order)
    mostly_distinct = 2 * len(labels) > len(y)  # scikit-learn warns of that.
    try:
        if mostly_distinct or not _surely_labels(labels):
            check_classification_targets(y)
    except (TypeError, ValueError) as error:
        raise InputError(f"y must be labels of one kind, whole numbers or text. {error}") from None
    return labels, codes


def _problem_names(classes: Array, scheme: str) -> list[str]:
    """The names of the binary problems into which a multiclass `scheme` splits these classes."""
    labels = classes.tolist()
    if scheme == "ovr":
        return [f"{label!r} v the rest" for label in labels]
    return [pair_name(first, second) for first, second in combinations(labels, 2)]


@dataclass(eq=False, repr=False, kw_only=True)
class BaseClassifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """Labels, class weights, and the certificate of several binary problems."""

    class_weight: Any = None

    _tasks = (Classification, MultiClassification, Ordinal)
    __metadata_request__score: ClassVar = {"extras": True}  # They follow their rows unasked.

    def _encode(self, y: Any, weight: Array) -> tuple[Array, Array]:
        """Set `classes_` and `class_weight_`. Return each row's class number and sample weight.

        A class with no weight is left out, as if its rows were not there; they get class 0.
        """
        order = grade_order(y) if isinstance(self.make_formulation(), Ordinal) else None
        y = one_per_row(target_column(y), len(weight), "y")
        labels, codes = class_labels(y, order)
        factors = self._class_factors(labels, y, np.bincount(codes, weight))
        present = factors > 0
        self.classes_ = labels[present]
        self.class_weight_ = factors[present]
        if len(self.classes_) < 2:
            raise InputError(
                f"No more than one class, {self.classes_.tolist()}, has rows of positive weight. "
                "A classifier needs two; for one, use OneClassSVM."
            )
        if len(self.classes_) == len(labels):
            return codes, weight
        new_codes = np.where(present, np.cumsum(present) - 1, 0)
        return new_codes[codes], np.where(present[codes], weight, 0.0)

    def _class_factors(self, labels: Array, y: Array, totals: Array) -> Array:
        """Each class's factor under `class_weight`; 0 for a class whose weights total 0.

        `totals` has the sum of the sample weights of each of the `labels`.
        """
        has_weight = totals > 0
        factors = has_weight.astype(float)
        if isinstance(self.class_weight, dict):
            factors *= compute_class_weight(self.class_weight, classes=labels, y=y)
            for label, factor in self.class_weight.items():
                require_positive(f"class_weight[{label!r}]", factor, or_zero=True)
        elif self.class_weight == "balanced":
            factors[has_weight] = totals[has_weight].mean() / totals[has_weight]
        elif self.class_weight is not None:
            raise InputError(
                f'class_weight is {self.class_weight!r}; give a dict, "balanced" or None.'
            )
        return factors

    def _problem_names(self) -> list[str]:
        """A name such as "0 v 1" or "2 v the rest" for each binary problem, in their order."""
        return _problem_names(self.classes_, self.multiclass_)

    def _rest_weight(self, weight: Array, weighted: Array) -> Array:
        """The rows' weights when they count among "the rest" in a one-vs-rest problem.

        `weight` has the sample weights, and `weighted` those times the class weights.
        """
        return weighted

    def _solve_classes(self, sample: Sample, y: Any, scheme: str) -> tuple[Array, Array]:
        """Fit by a multiclass `scheme`, and return each row's class number and sample weight."""
        codes, weight = self._encode(y, sample.weight)
        joint = isinstance(self.make_formulation(), MultiClassification | Ordinal)
        self.multiclass_ = "joint" if joint else scheme
        self._fit_parts(sample, self._parts(codes, weight), codes)
        return codes, weight

    def _solve(self, sample: Sample, parts: Sequence[Part]) -> None:
        """Solve the parts one by one, and keep their solutions."""
        results = self._solve_each(self._solver, sample, parts)
        solved = {p: solution for p, solution in enumerate(results) if solution}
        cut_short = len(solved) < len(parts)
        if cut_short and isinstance(parts, PairParts) and all(map(is_plain, solved.values())):
            # Even blank solutions would take long to make for many classes.
            problems = Problems.of(sample, parts, parts.codes, signed=True)
            formulation = self.make_formulation()
            self.solutions_ = PartSolutions(problems, None, solved, formulation, self.tol)
        else:
            self._keep_solutions(sample, parts, results)

    def _parts(self, codes: Array, weight: Array) -> Sequence[Part]:
        """The problems to solve: one for all classes, one for each class, or one for each pair."""
        k = len(self.classes_)
        everything = np.arange(len(codes))
        labels = self.classes_[codes]
        weighted = weight * self.class_weight_[codes]
        if self.multiclass_ == "joint" and isinstance(self.make_formulation(), Ordinal):
            labels = pandas.Categorical.from_codes(codes, self.classes_, ordered=True)
        if k == 2 or self.multiclass_ == "joint":
            return [Part(everything, labels, weighted)]
        if self.multiclass_ == "ovr":
            rest = self._rest_weight(weight, weighted)
            return [
                Part(everything, codes == code, np.where(codes == code, weighted, rest), name)
                for code, name in enumerate(self._problem_names())
            ]
        remedy = 'Use multiclass="ovr" or, if y is a quantity, a regressor'
        require_memory(k, k * (k - 1) // 2, f"Pairing {k:,} classes", remedy)
        return PairParts(self.classes_, codes, weighted)

    def _units(self, solutions: Sequence[Solution], sample: Sample) -> Array:
        """Factors that put each margin at ±1, and make a pair's value positive for its first class.

        With only two classes it stays positive for the second, as in scikit-learn.
        """
        if isinstance(solutions, PartSolutions):
            margins = solutions.margins
        else:
            margins = np.array([part.margin - part.margin_from_norm for part in solutions])
        return self._margin_units(margins)

    def _margin_units(self, margins: Array) -> Array:
        """`_units` for problems that have these margins. One with no margin keeps its scale."""
        units = 1 / np.where(margins > 0, margins, 1.0)
        return -units if len(margins) > 1 and self.multiclass_ != "ovr" else units

    @property
    def kkt_(self) -> Any:
        """The certificate: a `KKTReport`, with a part for each problem if there are several."""
        self._require_fit()
        solutions = self.solutions_
        if len(solutions) == 1:
            return solutions[0].kkt
        names = partial(_problem_names, self.classes_, self.multiclass_)
        rows = self.rows_

        def whole_report() -> KKTReport:
            """The report that has each problem's own as a part."""
            reports = tuple(solution.kkt for solution in solutions)
            return KKTReport.of_parts(tuple(names()), reports, rows)

        if not isinstance(solutions, PartSolutions):
            return whole_report()
        # If a problem has failed, its residual is known and is the largest.
        known = {} if solutions.ok else {"worst": solutions.worst}
        return deferred(KKTReport, whole_report, ok=solutions.ok, **known)

    def _scores(self, decisions: Array) -> Array:
        """Convert the problems' decision values to a score for each class.

        For two classes it is one vector, which is positive for the second.
        """
        k = len(self.classes_)
        if k == 2 and decisions.shape[1] == 1:
            return decisions[:, 0]
        if k == 2:
            return np.asarray(decisions[:, 1] - decisions[:, 0])
        if self.multiclass_ == "ovo":
            return multiclass.vote_scores(decisions, k)
        if self.multiclass_ == "dag":
            return multiclass.dag_scores(decisions, self.order_)
        return decisions

    def _winners(self, decisions: Array) -> Array:
        """Convert the problems' decision values to each row's predicted label."""
        if len(self.solutions_) == 1:
            return self.predictor_.outputs(decisions)
        if self.multiclass_ == "ovo":
            return np.asarray(self.classes_[multiclass.vote_winners(decisions, len(self.classes_))])
        return np.asarray(self.classes_[self._scores(decisions).argmax(axis=1)])

    def decision_function(self, X: Any, extras: Extras = None) -> Array:
        """A score for each class or, for two classes, one that is positive for the second."""
        return self._map(self._scores, X, extras)

    def predict(self, X: Any, extras: Extras = None) -> Array:
        """The class with the largest score; for an `Ordinal`, the rank."""
        return self._map(self._winners, X, extras)

    def score(self, X: Any, y: Any, sample_weight: Any = None, extras: Extras = None) -> float:
        """The accuracy of the predictions at X: the weighted share of them that equal y."""
        predictions = self.predict(X, **extras_keyword(extras))
        comparable = (
            type(y) is np.ndarray and y.shape == predictions.shape and y.dtype == predictions.dtype
        )
        if comparable and sample_weight is None and set(y.tolist()) <= set(self.classes_.tolist()):
            # scikit-learn's checks take longer than a fit.
            return np.count_nonzero(predictions == y) / len(y)
        return float(accuracy_score(y, predictions, sample_weight=sample_weight))


@dataclass(eq=False, repr=False, kw_only=True)
class KernelClassifier(BaseClassifier, SupportLayout):
    """One-vs-one, one-vs-rest or a DAG, with each function scaled to put its margin at ±1.

    The problems share one copy of each support vector, so a DAG predicts at the cost of one-vs-one.
    """

    multiclass: str = "ovo"
    dag_order: Any = None
    decision_function_shape: str = "ovr"

    def _encode(self, y: Any, weight: Array) -> tuple[Array, Array]:
        """Check the multiclass options, encode the labels as the base does, and set `order_`."""
        require_choice("multiclass", self.multiclass, "ovo", "ovr", "dag")
        shapes = ("ovr",) if self.multiclass == "ovr" else ("ovr", "ovo")
        require_choice("decision_function_shape", self.decision_function_shape, *shapes)
        formulation = self.make_formulation()
        at_defaults = self.multiclass == "ovo" and self.decision_function_shape == "ovr"
        if isinstance(formulation, MultiClassification | Ordinal) and not at_defaults:
            raise InputError(
                f"{formulation} is one problem for all classes, so leave multiclass and "
                "decision_function_shape at their defaults."
            )
        encoded = super()._encode(y, weight)
        if self.multiclass == "dag":
            self.order_ = self._dag_codes()
        return encoded

    def _dag_codes(self) -> Array:
        """`dag_order` as class numbers. It may name more classes than a fold has."""
        code_of = {label: code for code, label in enumerate(self.classes_.tolist())}
        named = list(code_of) if self.dag_order is None else self.dag_order
        order = [code_of[label] for label in np.array(named, object, ndmin=1) if label in code_of]
        if sorted(order) != list(code_of.values()):
            raise InputError(f"dag_order is {self.dag_order!r}; name each of {list(code_of)} once.")
        return np.array(order)

    def decision_function(self, X: Any, extras: Extras = None) -> Array:
        """Each class's score or, with `decision_function_shape="ovo"`, each pair's value."""
        self._require_fit()
        pairs = self.decision_function_shape == "ovo" and len(self.classes_) > 2
        return self._map(np.asarray if pairs else self._scores, X, extras)

    @available_if(lambda self: getattr(self, "multiclass_", self.multiclass) == "dag")  # type: ignore[untyped-decorator]
    def decision_path(self, X: Any, extras: Extras = None) -> Array:
        """Trace the DAG: for each row and each node, the two labels that meet and the winner."""

        def path(decisions: Array) -> Array:
            for_first = -decisions if len(self.classes_) == 2 else decisions
            return np.asarray(self.classes_[multiclass.dag_path(for_first, self.order_)])

        return self._map(path, X, extras)

    @property
    def n_iter_(self) -> Array:
        """For each solution, the backend's iterations plus the steps of the exact finish."""
        return self._iterations()
