"""Several fitted functions over one set of support vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from formulations import Formulation
from formulations.contract import Array, Matrix
from svmqp.kernels.functions import Precomputed
from svmqp.kernels.gram import PointGram
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.threads import computing
from svmqp.solving.predictor import Predictor
from svmqp.solving.solution import Solution


@dataclass(frozen=True, eq=False)
class GroupedWeights:
    """A support vectors × functions matrix in which each class has only a few functions.

    One-vs-one has k(k − 1)/2 functions, and a support vector is in at most k − 1 of them.
    """

    entries: Array
    """A row for each support vector, class by class."""
    sizes: Array
    """Each class's number of support vectors."""
    functions: Array
    """For each class, the function that each column of its entries belongs to."""

    ndim = 2
    __array_ufunc__ = None  # NumPy then leaves `array @ self` to `__rmatmul__`.

    def __len__(self) -> int:
        return len(self.entries)

    def __rmatmul__(self, K: Array) -> Array:
        if (self.functions == self.functions[0]).all():
            return np.asarray(K @ self.entries)
        parts, start = np.empty((*self.functions.shape, len(K))), 0
        for part, end in zip(parts, np.cumsum(self.sizes).tolist(), strict=True):
            np.matmul(self.entries[start:end].T, K[:, start:end].T, out=part)
            start = end
        first, second = np.argsort(self.functions, axis=None, kind="stable").reshape(-1, 2).T
        parts = parts.reshape(-1, len(K))
        return np.asarray((parts[first] + parts[second]).T)


def _terms(solution: Solution) -> tuple[Array, Array]:
    """The rows that a solution's function is made of, and their coefficients."""
    if solution.coef is None:
        return solution.support, solution.pull[solution.support]
    predictor = solution.predictor
    if predictor.rows is not None:
        return predictor.rows, predictor.weights
    coef = predictor.weights if solution.w is None else solution.coef
    return np.flatnonzero(coef), coef[coef != 0]


@dataclass(frozen=True, eq=False)
class Expansion:
    """An estimator's functions. Each support vector's kernel value is computed once for all."""

    predictors: tuple[Predictor, ...]
    units: Array
    """What each solution's function is multiplied by, sign included."""
    support: Array
    vectors: Matrix
    weights: GroupedWeights

    @classmethod
    def of(
        cls,
        solutions: Sequence[Solution],
        rows: Sequence[Array],
        units: Array,
        X: Matrix,
        groups: Array,
        functions: Array,
    ) -> "Expansion":
        """`groups` is each row's class, and `functions` lists each class's solutions."""
        terms = [_terms(solution) for solution in solutions]
        used = np.concatenate([own[kept] for own, (kept, _) in zip(rows, terms, strict=True)])
        function = np.repeat(np.arange(len(terms)), [len(kept) for kept, _ in terms])
        support = np.flatnonzero(np.bincount(used))
        support = support[np.argsort(groups[support], kind="stable")]
        position = np.empty(len(groups), np.intp)
        position[support] = np.arange(len(support))
        column = np.empty((len(functions), len(solutions)), np.int32)
        np.put_along_axis(column, functions, np.arange(functions.shape[1]), axis=1)
        entries = np.zeros((len(support), functions.shape[1]))
        entries[position[used], column[groups[used], function]] = np.concatenate(
            [coef for _, coef in terms]
        )
        sizes = np.bincount(groups[support], minlength=len(functions))
        return cls(
            tuple(solution.predictor for solution in solutions),
            units,
            support,
            np.empty((0, 0)) if isinstance(solutions[0].kernel, Precomputed) else X[support],
            GroupedWeights(entries, sizes, functions),
        )

    @cached_property
    def _gram(self) -> PointGram:
        gram = self.predictors[0].kernel.gram(self.vectors)
        assert isinstance(gram, PointGram)
        return gram

    @cached_property
    def _intercepts(self) -> Array:
        return np.array([predictor.b for predictor in self.predictors])

    @cached_property
    def _w(self) -> Array:
        return np.column_stack([predictor.weights for predictor in self.predictors])

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def __call__(self, X: Matrix) -> Array:
        """The decision values, with a column for each function."""
        first = self.predictors[0]
        if len(self.predictors) == 1:
            return np.asarray(first.decision_function(X)[:, None] * self.units)
        if isinstance(first.kernel, Precomputed):
            g = X[:, self.support] @ self.weights
        elif first.centres is None:
            g = X @ self._w
        elif not len(self.support):
            g = np.zeros((X.shape[0], len(self.predictors)))
        else:
            with computing():
                g = self._gram.at(X, self.weights)  # type: ignore[arg-type]
        g += self._intercepts
        if type(first.formulation).decision is not Formulation.decision:
            diag = first._diag(X)
            g = np.column_stack([first.formulation.decision(own, lambda: diag) for own in g.T])
        g *= self.units
        return np.asarray(g)
