"""The fitted attributes of scikit-learn's kernel machines, in its units and layout."""

import numpy as np
import sklearn
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.estimators.base import Estimator
from svmqp.estimators.expansion import Expansion


def as_sklearn_sparse(matrix: Matrix) -> Matrix:
    """CSR, as an array or a matrix according to scikit-learn's configuration."""
    arrays = sklearn.get_config().get("sparse_interface") == "sparray"
    return (sparse.csr_array if arrays else sparse.csr_matrix)(matrix)


class SupportLayout(Estimator):
    """Read-only views of the solutions. After a sparse fit the matrices are sparse."""

    @property
    def _expansion(self) -> Expansion:
        self._require_fit()
        return self.expansion_

    def _like_input(self, matrix: Matrix) -> Matrix:
        if sparse.issparse(self._expansion.vectors):
            return as_sklearn_sparse(matrix)
        view = matrix.view()
        view.flags.writeable = False
        return view

    @property
    def support_(self) -> Array:
        """The support vectors' row numbers in X, class by class."""
        return self._expansion.support.astype(np.int32)

    @property
    def support_vectors_(self) -> Matrix:
        return self._like_input(self._expansion.vectors)

    @property
    def n_support_(self) -> Array:
        return self._expansion.weights.sizes.astype(np.int32)

    @property
    def intercept_(self) -> Array:
        return np.asarray(self._expansion.units * [solution.b for solution in self.solutions_])

    @property
    def dual_coef_(self) -> Matrix:
        """A column for each support vector; for pairs, a row for each of its opposing classes."""
        weights, units = self._expansion.weights, self._expansion.units
        if self.solutions_[0].coef is None:
            raise AttributeError("A formulation that uses f.w has no dual_coef_; use coef_.")
        factors = np.repeat(units[weights.functions], weights.sizes, axis=0)
        return self._like_input((weights.entries * factors).T + 0.0)

    @property
    def coef_(self) -> Matrix:
        """A row of weights for each solution."""
        self._require_fit()
        if self.solutions_[0].w is None:
            raise AttributeError("coef_ is only available when using a linear kernel")
        w = np.array([solution.w for solution in self.solutions_])
        return self._like_input(w * self._expansion.units[:, None])
