"""The candidates of a search that share a kernel, on one fold, as one `Family`.

The first of them is fitted in the usual way, and the problems of all the others are solved beside
its own. Even so, the Python of another fit and prediction would take longer than its solve. So if
the score needs only predictions, the first fit stands in for the others.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from formulations import Formulation, InputError
from formulations.contract import Array, Matrix
from svmqp.driver.functions import SPARSE_BELOW
from svmqp.driver.small.family import Family
from svmqp.driver.small.row_terms import has_plain_rule
from svmqp.estimators import LSSVC, LSSVR, SVC, SVR, Classifier, NuSVC, NuSVR, Regressor
from svmqp.estimators.families import (
    PartSolutions,
    Problems,
    SolvedParts,
    solved_family,
    solved_parts,
)
from svmqp.kernels.functions import Precomputed
from svmqp.kernels.gram import Gram, dense, distinct_points
from svmqp.kernels.tuning import tile_rows
from svmqp.problems.arguments.validation import checked_matrix
from svmqp.problems.declarations.self_contained import declaration_key
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import fits_memory
from svmqp.runtime.threads import map_slices

PLAIN_ESTIMATORS = SVC, NuSVC, LSSVC, Classifier, SVR, NuSVR, LSSVR, Regressor
"""Their predictions follow from their decision values alone. A subclass's may not."""
SOLVED_FOR = {"formulation", "C", "nu", "epsilon", "loss", "kernel", "gamma", "degree", "coef0"}
"""The parameters that only make up an estimator's formulation and its kernel."""
OWN_SCORES = "score", "log_odds"
"""Methods by which a formulation has a part in its score, beyond its decision values."""


class Formulations:
    """The distinct formulations of some estimators that can share a family."""

    def __init__(self, estimators: Sequence[Any]) -> None:
        self.distinct: list[Formulation] = []
        self.number_of: dict[Hashable, int] = {}
        """Where each formulation is in that list, by its `declaration_key`."""
        self.number_by_id: dict[int, int] = {}
        """The same, by the `id` of each estimator."""
        for estimator in estimators:
            with suppress(InputError):  # Its own fit will raise this.
                formulation = estimator.make_formulation()
                suits = isinstance(formulation, estimator._tasks) and has_plain_rule(formulation)
                key = declaration_key(formulation) if suits else None
                if key is None:
                    continue
                number = self.number_of.setdefault(key, len(self.distinct))
                self.number_by_id[id(estimator)] = number
                if number == len(self.distinct):
                    self.distinct.append(formulation)


class SharedFamilies:
    """Solves the small problems of all a job's candidates side by side, when one asks for its own.

    The time of that goes to the first candidate's fit.
    """

    def __init__(self, formulations: Formulations, serving: Callable[[Gram], Gram]) -> None:
        """`serving` backs the kernel matrix of the job's rows by the one that the search shares."""
        self.formulations = formulations
        self.serving = serving
        self.families: dict[Hashable, Family | None] = {}
        """A family for each set of problems that has been asked for."""

    def __call__(
        self, problems: Problems, formulation: Formulation, tol: float
    ) -> SolvedParts | None:
        """As `solved_parts`. All calls must have the same kernel on the same rows."""
        number = self.formulations.number_of.get(declaration_key(formulation))
        if number is None or problems.sample.deadline:
            return solved_parts(problems, formulation, tol)
        members = problems.members
        arrays = members.starts, members.rows, members.y, members.weight
        key = tol, *(array.tobytes() for array in arrays)
        if key not in self.families:
            distinct = self.formulations.distinct
            self.families[key] = solved_family(problems, distinct, tol, self.serving)
        family = self.families[key]
        return SolvedParts(family, number * len(members)) if family else None

    def stand_in(self, fitted: Any, test_X: Any) -> "StandIn | None":
        """The stand-in that this fit makes; None unless it is a plain one of these families."""
        family = family_of(fitted) if is_plain_estimator(fitted) else None
        if family is None or family not in self.families.values():
            return None
        if not fits_memory(np.shape(test_X)[0], len(family.steps)):
            return None
        return StandIn(fitted, family, self.formulations, test_X)


def is_plain_estimator(estimator: Any) -> bool:
    """Whether its fit does nothing but solve, and its scores follow from its decision values."""
    if type(estimator) not in PLAIN_ESTIMATORS:
        return False
    does_more = getattr(estimator, "probability", False) or estimator.verbose
    return not (does_more or any(map(estimator.make_formulation().declares, OWN_SCORES)))


def family_of(fitted: Any) -> Family | None:
    """The family that solved a fit's problems for their coef on the rows of X, if one did."""
    solutions = fitted.solutions_
    if not (isinstance(solutions, PartSolutions) and solutions.solved):
        return None
    family = solutions.solved.family
    return None if family.on_features or "objects_" in vars(fitted) else family


def _expansion(family: Family) -> tuple[Array, Matrix]:
    """The rows that have a coef in any problem, and their coef, with a column for each problem."""
    members = family.members
    used = family.coef.nonzero()[0]
    formulation, entry = np.divmod(used, len(members.rows))
    problem = formulation * len(members) + members.starts.searchsorted(entry, "right") - 1
    support, place = distinct_points(members.rows[entry], family.inputs.data.n)
    shape = len(support), len(family.steps)
    if len(used) < SPARSE_BELOW * shape[0] * shape[1]:
        return support, sparse.csr_array((family.coef[used], (place, problem)), shape)
    weights = np.zeros(shape)
    weights[place, problem] = family.coef[used]
    return support, weights


class StandIn:
    """A fitted estimator that predicts at the test rows as the other candidates would."""

    def __init__(
        self, fitted: Any, family: Family, formulations: Formulations, test_X: Any
    ) -> None:
        """The family's members are the fitted estimator's problems, for one fold after another."""
        self.fitted = fitted
        self.family = family
        self.formulations = formulations
        self.test_X = test_X

    @cached_property
    def _decisions(self) -> Array:
        """g at the test rows, with a column for each of the family's problems.

        Each kernel value is computed once, for all of them.
        """
        kernel = self.family.inputs.kernel
        X = checked_matrix(self.test_X, kernel=kernel)
        support, weights = _expansion(self.family)
        points = self.family.inputs.data.X[support]

        def at(rows: slice) -> Array:
            if isinstance(kernel, Precomputed):
                return np.asarray(dense(X[rows])[:, support] @ weights)
            return np.asarray(kernel(X[rows], points) @ weights)

        values = np.concatenate(map_slices(at, X.shape[0], tile_rows(len(support))))
        return np.asarray(values + self.family.b)

    def predicting_as(
        self, candidate: Any, fold: int = 0, rows: Array | slice = slice(None)
    ) -> tuple[Any, float] | None:
        """An estimator that predicts at these test rows as the candidate would, fitted on the fold.

        It comes with the candidate's worst KKT residual. The result is None if the candidate needs
        a fit of its own: it differs in more than its formulation, or has an uncertified problem.
        """
        number = self.formulations.number_by_id.get(id(candidate))
        if number is None or not self._is_alike(candidate):
            return None
        if any(map(self.formulations.distinct[number].declares, OWN_SCORES)):
            return None
        family = self.family
        parts = len(self.fitted.solutions_)
        first = number * len(family.members) + fold * parts
        problems = slice(first, first + parts)
        if family.steps[problems].min() < 0:
            return None

        decisions = self._decisions[rows, problems].copy()
        if hasattr(self.fitted, "classes_"):
            decisions *= self.fitted._margin_units(family.margin[problems])

        def at_test_rows(then: Callable[[Array], Array], X: Any, extras: Any) -> Array:
            """In the place of `Estimator._map`: the decision values are known already."""
            return then(decisions.copy())

        estimator = object.__new__(type(self.fitted))  # `copy` would build the solutions.
        vars(estimator).update(vars(self.fitted), _map=at_test_rows)
        return estimator, float(family.worst[problems].max())

    def _is_alike(self, candidate: Any) -> bool:
        """Whether the candidate has the fitted one's parameters, except those `SOLVED_FOR`."""
        fitted = vars(self.fitted)
        return type(candidate) is type(self.fitted) and all(
            name in SOLVED_FOR or np.array_equal(value, fitted[name])
            for name, value in vars(candidate).items()
            if value is not fitted[name]
        )
