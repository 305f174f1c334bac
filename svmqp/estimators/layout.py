"""The fitted attributes of scikit-learn's kernel machines, in its units and layout."""

from itertools import combinations

import numpy as np
import sklearn
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.estimators.base import Estimator
from svmqp.estimators.pairs import Pairs
from svmqp.kernels.points import Points


def as_sklearn_sparse(matrix: Matrix) -> Matrix:
    """CSR, as an array or a matrix according to scikit-learn's configuration."""
    arrays = sklearn.get_config().get("sparse_interface") == "sparray"
    return (sparse.csr_array if arrays else sparse.csr_matrix)(matrix)


class SupportLayout(Estimator):
    """Read-only views of the solutions. After a sparse fit the matrices are sparse."""

    _keeps_support = True

    @property
    def _support(self) -> Points:
        self._require_fit()
        return self.vectors_

    def _like_input(self, matrix: Matrix) -> Matrix:
        if sparse.issparse(self._support.pool):
            return as_sklearn_sparse(matrix)
        view = matrix.view()
        view.flags.writeable = False
        return view

    @property
    def _output_units(self) -> Array:
        self._require_fit()
        return np.repeat(self.units_, [np.size(part.f.b) for part in self.predictor_.parts])

    @property
    def support_(self) -> Array:
        """The support vectors' row numbers in X, class by class."""
        return self._support.rows.astype(np.int32)

    @property
    def support_vectors_(self) -> Matrix:
        return self._like_input(self._support.pool[: len(self._support.rows)])

    @property
    def intercept_(self) -> Array:
        return np.asarray(self._output_units * self.predictor_.f.b)

    @property
    def dual_coef_(self) -> Matrix:
        """A column for each support vector; for pairs, a row for each of its opposing classes."""
        support, units = self._support.rows, self._output_units
        if isinstance(pairs := self.solutions_, Pairs):
            functions = [pairs.function(p) for p in range(len(pairs))]
        else:
            functions = [solution.predictor.f for solution in self.solutions_]
        if functions[0].weights is None:
            raise AttributeError("A formulation that uses f.w has no dual_coef_; use coef_.")
        if len(functions) == 1 or self.multiclass_ == "ovr":
            coef = np.column_stack([np.take(f.coef, support, axis=0) for f in functions])  # type: ignore[arg-type]
            return self._like_input((coef * units).T + 0.0)
        if len(units) > len(functions):
            raise AttributeError("Pairs with several outputs have no dual_coef_; use solutions_.")
        k = len(self.n_support_)
        place, label = np.empty((2, self.shape_fit_[0]), np.intp)
        place[support], label[support] = (
            np.arange(len(support)),
            np.arange(k).repeat(self.n_support_),
        )
        coef = np.zeros((k - 1, len(support)))
        each = zip(combinations(range(k), 2), functions, self.rows_, units, strict=True)
        for (first, second), f, rows, unit in each:
            used = rows[f.rows[f.rows >= 0]]
            opponent = np.where(label[used] == first, second - 1, first)
            coef[opponent, place[used]] = (unit * f.weights)[f.rows >= 0]
        return self._like_input(coef)

    @property
    def coef_(self) -> Matrix:
        """A row of weights for each solution, or for each of its outputs."""
        units = self._output_units
        if self.predictor_.f.w is None:
            raise AttributeError("coef_ is only available when using a linear kernel")
        return self._like_input((self.predictor_.f.w * units).T)
