"""What all estimators share: their options, their input, and running their solves."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cache, partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.validation import column_or_1d, validate_data

from formulations import Classification, Formulation, InputError
from formulations.contract import Array, Matrix
from formulations.errors import require_positive
from svmqp.driver.options import Options
from svmqp.driver.predictor import Predictor
from svmqp.driver.small.row_terms import has_plain_rule
from svmqp.driver.small.solving import leaves_method_open
from svmqp.driver.solution import Solution
from svmqp.estimators.families import PartSolutions, Problems, is_plain, solved_parts
from svmqp.estimators.parameters import named_kernel, nested_parameters, rebuilt
from svmqp.estimators.parts import (
    NO_ROWS,
    PairParts,
    Part,
    Sample,
    Solved,
    distinct_by_class,
    from_scratch,
    sharing_points,
    solve_part,
    support_rows,
    unstarted,
)
from svmqp.estimators.pipelines import refuse_points_in_pipeline
from svmqp.kernels.functions import Custom, Kernel, Precomputed
from svmqp.kernels.points import Points
from svmqp.problems.arguments.point_parameters import require_points_like_rows
from svmqp.problems.arguments.validation import (
    checked_extras,
    checked_matrix,
    checked_table,
    checked_weights,
    column_names,
    require_same_columns,
)
from svmqp.runtime.clock import Deadline
from svmqp.runtime.parallel import parallel_map
from svmqp.runtime.settings import require_memory

Extras = Mapping[str, Any] | None

THREADED_ROWS = 1000
"""Smaller problems are mostly Python, and threads would only queue for the interpreter."""
PARTS_PER_LOOK = 256
"""Under a time limit, so many problems are posed between looks at the clock."""


def extras_keyword(extras: Extras) -> dict[str, Extras]:
    """The keyword that passes on any `extras`. It is left out for None: a subclass may lack it."""
    return {} if extras is None else {"extras": extras}


def target_column(y: Any) -> Array:
    """scikit-learn's `column_or_1d`, whose checks are slow and have nothing to find in a vector."""
    is_vector = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biufU"
    return y if is_vector else column_or_1d(y, warn=True)  # type: ignore[no-any-return]


def _is_numeric_table(X: Any) -> bool:
    """Whether X is a table of numbers. Strings or graphs need a kernel of the user's."""
    if sparse.issparse(X):
        return True
    try:
        return np.asarray(X, np.float64).ndim == 2
    except (TypeError, ValueError):
        return False


@dataclass(eq=False, repr=False, kw_only=True)
class Estimator(BaseEstimator):  # type: ignore[misc]
    """The base of every estimator. Its options are those of `svmqp.solve`.

    After `fit`, `solutions_` holds a `Solution` for each problem, in textbook units, and `rows_`
    the rows of X that each was given. `kkt_` is the certificate.
    """

    tol: float = 1e-8
    max_iter: int | None = -1
    time_limit: float | None = None
    side: str = "auto"
    backend: Any = "auto"
    indefinite: str = "auto"
    verbose: int = False

    _tasks: ClassVar[tuple[type[Formulation], ...]]
    """The kinds of formulation that it takes."""
    _keeps_support: ClassVar[bool] = False
    """Whether a fit sets `vectors_` and `n_support_`."""
    _solver = staticmethod(from_scratch)
    """Gives the function that solves a part. A search puts one here that starts warm."""
    _family_solver = staticmethod(solved_parts)
    """Solves the parts side by side. A search puts one here that solves all its candidates'."""

    def make_formulation(self) -> Formulation:
        """The formulation that these parameters stand for."""
        raise NotImplementedError

    def make_kernel(self) -> Kernel:
        """The kernel that these parameters stand for."""
        return named_kernel(self.kernel)

    def _iteration_limit(self) -> int | None:
        """`max_iter` as `svmqp.solve` takes it, with None for no limit."""
        limit = self.max_iter
        if limit is None:
            return None
        if not isinstance(limit, Integral) or not (limit > 0 or limit == -1):
            raise InputError(f"max_iter is {limit!r}; give a whole number above 0, or -1 for none.")
        return None if limit == -1 else limit

    @classmethod
    @cache
    def _get_param_names(cls) -> Any:
        return super()._get_param_names()  # A search would inspect the signature for every fit.

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters and, if `deep`, those inside the formulation and the kernel too."""
        params: dict[str, Any] = super().get_params(deep)
        if deep:
            for name in ("formulation", "kernel"):
                params |= nested_parameters(name, params.get(name))
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. `formulation__C` replaces the formulation, since that is frozen."""
        nested: dict[str, dict[str, Any]] = {"formulation": {}, "kernel": {}}
        direct = {}
        for key, value in params.items():
            owner, separator, name = key.partition("__")
            if separator and owner in nested and owner in vars(self):
                nested[owner][name] = value
            else:
                direct[key] = value
        super().set_params(**direct)
        for owner, changes in nested.items():
            if changes:
                frozen = self.make_kernel() if owner == "kernel" else self.formulation
                setattr(self, owner, rebuilt(frozen, changes))
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        kernel = getattr(self, "kernel", None)
        tags.input_tags.pairwise = kernel in ("precomputed", Precomputed())
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        state.pop("predictor_", None)  # It is rebuilt from the solutions.
        if "solutions_" in state:
            state["solutions_"] = list(self.solutions_)
            state["rows_"] = list(self.rows_)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled estimator, and rebuild its joint predictor from the solutions."""
        super().__setstate__(state)
        if "solutions_" in state:
            self.predictor_ = self._joined(self.solutions_, self.rows_)

    def __sklearn_is_fitted__(self) -> bool:
        return "solutions_" in vars(self)

    def _require_fit(self) -> None:
        """Raise `NotFittedError` unless the estimator is fitted."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; call fit first.")

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, extras: Extras = None) -> Self:
        """Solve and certify. If that fails, the estimator stays as it was.

        A weight counts as that many repeats of its row. `extras` are per-row arrays that the
        formulation reads from `data.extras`.
        """
        with self._refitting():
            self._fit(self._sample(X, y, sample_weight, extras), y)
        self._report()
        return self

    @contextmanager
    def _refitting(self, keep: Sequence[str] = ()) -> Iterator[None]:
        """Drop the fitted attributes, and bring them back if the block fails."""
        before = dict(vars(self))
        try:
            for key in before:
                is_fitted_attribute = key.endswith("_") and not key.startswith("_")
                if is_fitted_attribute and key not in keep:
                    delattr(self, key)
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _report(self) -> None:
        """Print the certificate if `verbose`, and warn if the fit stopped at a limit."""
        if self.verbose:
            print(self.kkt_)
        solutions = self.solutions_
        if not (solutions.ok if isinstance(solutions, PartSolutions) else self.kkt_.ok):
            warnings.warn(
                f"{type(self).__name__} stopped at its limit (max_iter={self.max_iter}, "
                f"time_limit={self.time_limit}) with a KKT residual of {self.kkt_.worst:.1e}, so "
                "the model is not certified. Raise the limit, or remove it.",
                ConvergenceWarning,
                stacklevel=3,
            )

    def _fit(self, sample: Sample, y: Any) -> None:
        """Solve the estimator's problems on the validated sample, and set the fitted attributes."""
        raise NotImplementedError

    def _sample(self, X: Any, y: Any, sample_weight: Any, extras: Extras) -> Sample:
        """Validate the arguments of `fit`, record the shape of X, and start the clock."""
        kernel = self.make_kernel()
        deadline = self._deadline()
        columns = column_names(X, extras)
        if isinstance(kernel, Custom) and not _is_numeric_table(X):
            require_memory(len(X), len(X), "A kernel on objects", "Give it numeric features")
            self.objects_ = copy(X)
            X = kernel.function(X, X)
            kernel = Precomputed()
        matrix = checked_matrix(X, kernel=kernel)
        if type(X) is np.ndarray and y is not None:
            self.n_features_in_ = X.shape[1]  # scikit-learn's search for names is slow.
        else:
            validate_data(self, X, y, skip_check_array=True)
        self.shape_fit_ = matrix.shape
        n = matrix.shape[0]
        if isinstance(kernel, Precomputed) and matrix.shape != (n, n):
            raise InputError(
                f"A precomputed kernel must be a square matrix, but X has shape {matrix.shape}."
            )
        formulation = getattr(self, "formulation", None)
        refuse_points_in_pipeline(formulation)
        require_points_like_rows(formulation, kernel, matrix.shape[1], columns)
        weight = checked_weights(sample_weight, n)
        per_row = checked_extras(extras, n)
        return Sample(matrix, weight, per_row, kernel.fitted(matrix, weight), columns, deadline)

    def _deadline(self) -> Deadline | None:
        """Start the clock of `time_limit`, if there is one. All problems of a fit share it."""
        if self.time_limit is None:
            return None
        require_positive("time_limit", self.time_limit)
        return Deadline(self.time_limit)

    def _fit_parts(self, sample: Sample, parts: Sequence[Part], groups: Array) -> None:
        """Solve the parts, and set the fitted attributes. `groups` has each row's class number."""
        solved = self._solve_as_family(sample, parts, groups)
        if solved:
            self.solutions_: Sequence[Solution] = solved
        else:
            self._solve(sample, parts)
        self._conclude(sample, groups)

    def _solve_as_family(
        self, sample: Sample, parts: Sequence[Part], groups: Array
    ) -> PartSolutions | None:
        """Solve the parts side by side; None if the options or the formulation rule that out.

        A part that this leaves uncertified is then solved by itself.
        """
        formulation = self.make_formulation()
        suits = isinstance(formulation, self._tasks) and has_plain_rule(formulation)
        if not (suits and leaves_method_open(Options(**self._options()))):
            return None
        problems = Problems.of(sample, parts, groups, isinstance(formulation, Classification))
        solved = self._family_solver(problems, formulation, self.tol)
        if not solved:
            return None
        steps = solved.family.steps[solved.first : solved.first + len(parts)]
        uncertified = (steps < 0).nonzero()[0]
        if len(uncertified) == len(parts):
            return None

        others = {}
        if len(uncertified) and not sample.out_of_time:
            if isinstance(parts, PairParts):
                left: Sequence[Part] = parts.taken(uncertified)
            else:
                left = [parts[p] for p in uncertified.tolist()]
            results = self._solve_each(self._solver, sample, left)
            numbered = zip(uncertified.tolist(), results, strict=True)
            others = {p: solution for p, solution in numbered if solution}
            if not all(map(is_plain, others.values())):
                return None  # The formulation declares another kind of model for some parts.
        return PartSolutions(problems, solved, others, formulation, self.tol)

    def _options(self) -> dict[str, Any]:
        """The options of `svmqp.solve` that all parts have in common."""
        options = {name: getattr(self, name) for name in ("side", "backend", "tol", "indefinite")}
        return options | {"max_iter": self._iteration_limit()}

    def _solve(self, sample: Sample, parts: Sequence[Part]) -> None:
        """Solve the parts one by one, and set `solutions_` and `rows_`."""
        self._keep_solutions(sample, parts, self._solve_each(self._solver, sample, parts))

    def _keep_solutions(
        self, sample: Sample, parts: Sequence[Part], results: Sequence[Solution | None]
    ) -> None:
        """Set `solutions_` and `rows_`. A problem that had no time gets a blank solution."""
        blank = unstarted(self.make_formulation(), sample, self.tol)
        solutions = [result or blank(part) for result, part in zip(results, parts, strict=True)]
        solutions[0].predictor.require_complete()
        self.solutions_ = solutions
        self.rows_: Sequence[Array] = [part.rows for part in parts]

    def _solve_each(
        self, solver: Callable[[Part], Callable[..., Solved]], sample: Sample, parts: Sequence[Part]
    ) -> list[Solved | None]:
        """Solve each part with `solver(part)`, in parallel, and return the results in order.

        A part that the time limit left no time to start gives None.
        """
        formulation = self.make_formulation()
        if not isinstance(formulation, self._tasks):
            tasks = " or ".join(f"svmqp.{task.__name__}" for task in self._tasks)
            raise InputError(
                f"formulation is {formulation!r}, but {type(self).__name__} takes an instance of "
                f"{tasks}."
            )
        work = partial(solve_part, solver, formulation, sample, self._options(), parts[0].name)
        step = PARTS_PER_LOOK if sample.deadline else len(parts)
        results: list[Solved | None] = []
        for start in range(0, len(parts), step):
            batch = parts[start : start + step]
            brief = max(len(part.rows) for part in batch) < THREADED_ROWS
            results += parallel_map(work, batch, "binary problems", brief)
            if sample.out_of_time:
                break
        return results + [None] * (len(parts) - len(results))

    def _units(self, solutions: Sequence[Solution], sample: Sample) -> Array:
        """The factor, with its sign, from each solution's g to the estimator's decision values."""
        return np.ones(len(solutions))

    def _conclude(self, sample: Sample, groups: Array) -> None:
        """Pool the solutions' points, and set the support, `units_` and `predictor_`.

        `groups` has each row's class number, by which the support vectors are ordered.
        """
        solutions = self.solutions_
        if isinstance(solutions, PartSolutions):
            self.rows_ = solutions.rows
            self.predictor_ = solutions.predictor
            support = solutions.support
            pool = solutions.pool
        else:
            support = NO_ROWS
            if self._keeps_support:
                solved = zip(solutions, self.rows_, strict=True)
                used = np.concatenate([rows[support_rows(solution)] for solution, rows in solved])
                support = distinct_by_class(used, groups)
            self.solutions_, pool = sharing_points(solutions, self.rows_, sample, support)
            self.predictor_ = self._joined(self.solutions_, self.rows_)
        if self._keeps_support:
            self._keep_support(pool, support, groups)
        self.units_ = self._units(self.solutions_, sample)

    def _keep_support(self, pool: Matrix, support: Array, groups: Array) -> None:
        """Set `vectors_` and `n_support_`. The pool starts with the rows `support` of X."""
        self.vectors_ = Points(pool, np.arange(len(support)), support)
        self.n_support_ = np.bincount(groups[support], minlength=groups.max() + 1).astype(np.int32)

    def _joined(self, solutions: Sequence[Solution], rows: Sequence[Array]) -> Predictor:
        """Join the solutions into one predictor, with a column of decision values for each.

        `rows` has the rows of X that each was fitted on.
        """
        predictors = [solution.predictor for solution in solutions]
        return Predictor.side_by_side(predictors, rows, self.shape_fit_[0])

    def _predictor(self) -> Predictor:
        """The predictor for new rows. A subclass may put in weights that the user has changed."""
        return self.predictor_

    def _map(self, then: Callable[[Array], Array], X: Any, extras: Extras) -> Array:
        """Apply `then` to the decision values at X, which are columns in the estimator's units."""
        self._require_fit()
        X = self._new_rows(X)
        units = self.units_
        return self._predictor().map(lambda g: then(np.multiply(g, units, out=g)), X, extras)

    def _new_rows(self, X: Any) -> Any:
        """Check new rows against the columns of the fit, and convert them for the predictor."""
        if "objects_" in vars(self):
            X = self.kernel(X, self.objects_)
        is_matrix = (type(X) is np.ndarray or sparse.issparse(X)) and X.ndim == 2
        has_names = "feature_names_in_" in vars(self)
        if is_matrix and not has_names and X.shape[1] == self.n_features_in_:
            return X  # scikit-learn's checks would be most of the time of a small prediction.
        table = checked_table(X, kernel=self.predictor_.f.kernel)
        validate_data(self, X, reset=False, skip_check_array=True)
        require_same_columns(self.predictor_.columns, X)
        return table

    @property
    def kkt_(self) -> Any:
        """The certificate: a `KKTReport`, with a part for each problem if there are several."""
        self._require_fit()
        return self.solutions_[0].kkt

    @property
    def fit_status_(self) -> int:
        """0 if the fit is certified, and 1 if it stopped at a limit."""
        return int(not self.kkt_.ok)

    def _iterations(self) -> Array:
        """For each solution, the backend's iterations plus the steps of the exact finish."""
        self._require_fit()
        if isinstance(self.solutions_, PartSolutions):
            return np.array(self.solutions_.iterations)
        return np.array([s.stats.iterations + s.stats.finish_steps for s in self.solutions_])

    @property
    def n_iter_(self) -> Any:
        """The backend's iterations plus the steps of the exact finish."""
        return int(self._iterations().max())
