"""How rows of any dimension are laid out on the page."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.impute import SimpleImputer
from sklearn.utils import check_array

from formulations.contract import Array, Matrix
from svmqp.kernels.functions import as_matrix
from svmqp.kernels.gram import dense
from svmqp.plot.style import literal
from svmqp.problems.frames import names_of


@dataclass(frozen=True)
class View:
    """Coordinates for the rows, on axes through `origin` along `directions`."""

    points: Array
    labels: list[str]
    origin: Array
    directions: Array

    def grid(self, size: int) -> list[Array]:
        """A mesh that reaches a little beyond the rows."""
        low, high = self.points.min(axis=0), self.points.max(axis=0)
        pad = 0.08 * np.where(high > low, high - low, 1.0)
        return list(np.meshgrid(*np.linspace(low - pad, high + pad, size).T))

    def evaluate(self, function: Callable[[Array], Array], grid: list[Array]) -> Array:
        """A function of the features on a mesh, a few megabytes of points at a time."""
        flat = np.column_stack([axis.ravel() for axis in grid])
        step = max(4_000_000 // len(self.origin), 1)
        parts = [
            function(self.origin + flat[start : start + step] @ self.directions)
            for start in range(0, len(flat), step)
        ]
        return np.concatenate(parts).reshape(*grid[0].shape, *parts[0].shape[1:])


def _placed(X: Any) -> Matrix:
    """The rows as floats. A NaN, which a user's kernel may take, is drawn at its column's mean."""
    matrix = as_matrix(
        check_array(X, accept_sparse=True, dtype=float, ensure_all_finite="allow-nan")
    )
    if np.isnan(matrix.sum()):
        return SimpleImputer(keep_empty_features=True).fit_transform(matrix)
    return matrix


def view(X: Any, dimensions: int) -> View:
    """The features themselves if there are that few, or else their principal components."""
    matrix = _placed(X)
    n, d = matrix.shape
    if d <= dimensions:
        names = names_of(X) or (["x"] if d == 1 else ["x₁", "x₂"])
        return View(dense(matrix), [literal(name) for name in names], np.zeros(d), np.eye(d))
    from sklearn.decomposition import PCA

    if sparse.issparse(matrix) and n <= dimensions:
        matrix = dense(matrix)
    with np.errstate(invalid="ignore"):
        pca = PCA(dimensions, random_state=0).fit(matrix)
    labels = [
        f"principal component {k + 1} of {d:,} ({share:.1%} of the variance)"
        for k, share in enumerate(np.nan_to_num(pca.explained_variance_ratio_))
    ]
    return View(pca.transform(matrix), labels, pca.mean_, pca.components_)
