"""What all estimators share: their options, their input, and running their solves."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.validation import validate_data

from formulations import Formulation, InputError
from formulations.contract import Array, Matrix
from formulations.errors import require_positive
from svmqp.estimators.expansion import Expansion
from svmqp.estimators.parameters import named_kernel, nested_parameters, rebuilt
from svmqp.kernels.functions import Custom, Kernel, Precomputed
from svmqp.kernels.gram import dense
from svmqp.problems.validation import checked_extras, checked_matrix, checked_weights
from svmqp.runtime.parallel import parallel_map
from svmqp.runtime.settings import require_memory
from svmqp.solving.solution import Solution
from svmqp.solving.solve import solve

Extras = Mapping[str, Any] | None
Solved = TypeVar("Solved")

THREADED_ROWS = 400
"""Smaller problems are mostly Python, and threads would only queue for the interpreter."""


class Sample(NamedTuple):
    """The validated arguments of `fit`."""

    X: Matrix
    weight: Array
    extras: dict[str, Array]
    kernel: Kernel
    """With gamma resolved on the whole of X."""


class Part(NamedTuple):
    """One problem of a fit."""

    rows: Array
    y: Array | None
    weight: Array
    name: str = ""

    def padded(self, n: int) -> "Part":
        """The same problem on all n rows, the others with weight zero."""
        assert self.y is not None
        y, weight = np.resize(self.y, n), np.zeros(n)
        y[self.rows], weight[self.rows] = self.y, self.weight
        return Part(np.arange(n), y, weight, self.name)


def _is_numeric_table(X: Any) -> bool:
    """False for strings, graphs and the like, which only a user's kernel can compare."""
    if sparse.issparse(X):
        return True
    try:
        return np.asarray(X, np.float64).ndim == 2
    except (TypeError, ValueError):
        return False


def _from_scratch(part: Part) -> Callable[..., Solution]:
    return solve


def _solve_part(
    solver: Callable[[Part], Callable[..., Solved]],
    formulation: Formulation,
    sample: Sample,
    options: dict[str, Any],
    deadline: float | None,
    part: Part,
) -> Solved:
    X, rows, kernel = sample.X, part.rows, sample.kernel
    if len(rows) < (n := X.shape[0]):
        X = X[np.ix_(rows, rows)] if isinstance(kernel, Precomputed) else X[rows]
    try:
        return solver(part)(
            formulation,
            X,
            part.y,
            kernel,
            sample_weight=part.weight,
            extras={key: value[rows] for key, value in sample.extras.items()},
            time_limit=None if deadline is None else max(deadline - time.time(), 1e-6),
            **options,
        )
    except InputError as error:
        if len(rows) < n and hasattr(error, "rows"):
            # Posed with zero weights, the same failure names the caller's own row numbers.
            _solve_part(_from_scratch, formulation, sample, options, deadline, part.padded(n))
        if part.name:
            error.args = (f"For the classes {part.name}: {error}",)
            error.__suppress_context__ = True
        raise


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
    indefinite: str = "error"
    verbose: int = False

    _task: ClassVar[type[Formulation]]

    def make_formulation(self) -> Formulation:
        """The formulation that these parameters stand for."""
        raise NotImplementedError

    def make_kernel(self) -> Kernel:
        """The kernel that these parameters stand for."""
        return named_kernel(self.kernel)

    def _iteration_limit(self) -> int | None:
        limit = self.max_iter
        if limit is not None and not (isinstance(limit, Integral) and (limit > 0 or limit == -1)):
            raise InputError(f"max_iter is {limit!r}; give a whole number above 0, or -1 for none.")
        return None if limit == -1 else limit

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params: dict[str, Any] = super().get_params(deep)
        for name in ("formulation", "kernel") if deep else ():
            params |= nested_parameters(name, params.get(name))
        return params

    def set_params(self, **params: Any) -> Self:
        """Formulations and kernels are frozen, so `formulation__C` replaces the formulation."""
        inner = {
            name: {
                key.removeprefix(f"{name}__"): params.pop(key)
                for key in list(params)
                if key.startswith(f"{name}__")
            }
            for name in ("formulation", "kernel")
            if name in vars(self)
        }
        super().set_params(**params)
        for name, changes in inner.items():
            if changes:
                part = self.make_kernel() if name == "kernel" else self.formulation
                setattr(self, name, rebuilt(part, changes))
        return self

    def __sklearn_tags__(self) -> Any:
        tags, kernel = super().__sklearn_tags__(), getattr(self, "kernel", None)
        tags.input_tags.pairwise = kernel in ("precomputed", Precomputed())
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "solutions_" in vars(self)

    def _require_fit(self) -> None:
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
                if key.endswith("_") and not key.startswith("_") and key not in keep:
                    delattr(self, key)
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _report(self) -> None:
        if self.verbose:
            print(self.kkt_)
        if not self.kkt_.ok:
            warnings.warn(
                f"{type(self).__name__} stopped at its limit (max_iter={self.max_iter}, "
                f"time_limit={self.time_limit}) with a KKT residual of {self.kkt_.worst:.1e}, so "
                "the model is not certified. Raise the limit, or remove it.",
                ConvergenceWarning,
                stacklevel=3,
            )

    def _fit(self, sample: Sample, y: Any) -> None:
        raise NotImplementedError

    def _sample(self, X: Any, y: Any, sample_weight: Any, extras: Extras) -> Sample:
        kernel = self.make_kernel()
        if isinstance(kernel, Custom) and not _is_numeric_table(X):
            require_memory(len(X), len(X), "A kernel on objects", "Give it numeric features")
            self.objects_ = X
            X, kernel = kernel.function(X, X), Precomputed()
        matrix = checked_matrix(X)
        validate_data(self, X, y, skip_check_array=True)
        n, self.shape_fit_ = matrix.shape[0], matrix.shape
        if isinstance(kernel, Precomputed) and matrix.shape != (n, n):
            raise InputError(
                f"A precomputed kernel must be a square matrix, but X has shape {matrix.shape}."
            )
        weight = checked_weights(sample_weight, n)
        per_row = checked_extras(extras, n)
        return Sample(matrix, weight, per_row, kernel.fitted(matrix, weight))

    _solver = staticmethod(_from_scratch)
    """Gives the function that solves a part. A search puts one here that starts warm."""

    def _solve(self, sample: Sample, parts: Sequence[Part]) -> None:
        self.solutions_: list[Solution] = self._solve_each(self._solver, sample, parts)
        self.solutions_[0].require_intercept()
        self.rows_ = [part.rows for part in parts]

    def _solve_each(
        self, solver: Callable[[Part], Callable[..., Solved]], sample: Sample, parts: Sequence[Part]
    ) -> list[Solved]:
        formulation = self.make_formulation()
        if not isinstance(formulation, self._task):
            raise InputError(
                f"formulation is {formulation!r}, but {type(self).__name__} takes an instance of "
                f"svmqp.{self._task.__name__}."
            )
        deadline = None
        if self.time_limit is not None:
            require_positive("time_limit", self.time_limit)
            deadline = time.time() + self.time_limit
        options = {name: getattr(self, name) for name in ("side", "backend", "tol", "indefinite")}
        options["max_iter"] = self._iteration_limit()
        work = partial(_solve_part, solver, formulation, sample, options, deadline)
        brief = max(len(part.rows) for part in parts) < THREADED_ROWS
        return parallel_map(work, parts, "binary problems", brief)

    def _conclude(self, sample: Sample, groups: Array) -> None:
        """Set the attributes that follow from `solutions_`. `groups` is each row's class."""
        raise NotImplementedError

    def _expand(self, X: Matrix, units: Array, groups: Array, functions: Array) -> None:
        self.expansion_ = Expansion.of(self.solutions_, self.rows_, units, X, groups, functions)

    def _checked(self, X: Any) -> Matrix:
        self._require_fit()
        if "objects_" in vars(self):
            X = self.kernel(X, self.objects_)
        # scikit-learn's checks would be most of the time of a small prediction.
        array = type(X) is np.ndarray or sparse.issparse(X)
        plain = array and X.shape[1:] == (self.n_features_in_,)
        matrix = checked_matrix(X)
        if not plain or "feature_names_in_" in vars(self):
            validate_data(self, X, reset=False, skip_check_array=True)
        if sparse.issparse(matrix) and isinstance(self.solutions_[0].kernel, Precomputed):
            return dense(matrix)
        return matrix

    def _decisions(self, X: Any) -> Array:
        """A column for each solution, in the estimator's units."""
        X = self._checked(X)
        return self.expansion_(X)

    @property
    def kkt_(self) -> Any:
        """A `KKTReport`; for more than two classes, with a part for each problem."""
        self._require_fit()
        return self.solutions_[0].kkt

    @property
    def fit_status_(self) -> int:
        """0 if the fit is certified, and 1 if it stopped at a limit."""
        return int(not self.kkt_.ok)

    def _iterations(self) -> Array:
        self._require_fit()
        return np.array([s.stats.iterations + s.stats.finish_steps for s in self.solutions_])

    @property
    def n_iter_(self) -> Any:
        """The backend's iterations plus the steps of the exact finish."""
        return int(self._iterations().max())
