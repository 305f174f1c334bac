"""Three ways to hold the weight vector w = Σ xⱼzⱼ, where zⱼ is variable j's column of MᵀΦ.

With Z for the matrix whose rows are the zⱼ, the Hessian of the dual is Q = ZZᵀ = MᵀKM.
"""

from abc import ABC, abstractmethod
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.kernels.gram import EPS, dense
from svmqp.problems.dual_form.coefficient_map import SparseMap
from svmqp.problems.dual_form.dual import DENSE, Dual
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import fits_memory
from svmqp.solvers import costs
from svmqp.solvers.newton.projection import Face
from svmqp.solvers.normal_matrix import normal_matrix

CACHED_ORDER = 1500
"""A matrix of this order stays in the processor's cache."""
STREAMED = 0.3
"""The cost of reading an entry of a larger one. Cheaper kernels are computed again."""
SHORT_ROW = 32
"""Up to this many entries in a row, products run faster down the columns."""


class Space(ABC):
    """The products of Z with a dual's variables, for one way of holding a weight vector."""

    def __init__(self, dual: Dual) -> None:
        self.dual = dual
        self.E = dual.E[dual.coupling] if dual.simplices else dual.E
        """The equalities that are no simplices."""

    @abstractmethod
    def combine(self, x: Array) -> Array:
        """Zᵀx."""

    @abstractmethod
    def values(self, w: Array) -> Array:
        """Zw."""

    def from_equalities(self, y: Array) -> Array:
        """Eᵀy. With one equality, `@` takes several times as long as `dot`."""
        return np.asarray(y @ self.E if sparse.issparse(self.E) else np.dot(y, self.E))

    def inner(self, other: Array, w: Array, values: Array) -> float:
        """⟨other, w⟩, given the values of w."""
        return float(other @ w)

    def cancels(self, x: Array) -> bool:
        """Whether Zᵀx is zero to within rounding. Its square is all that a kernel can tell."""
        w = self.combine(x)
        size = np.abs(x) @ np.sqrt(self.dual.kernel_diagonal)
        return bool(self.inner(w, w, self.values(w)) <= 100 * EPS * size**2)


class KernelSpace(Space):
    """The coordinates of w = Σ xⱼzⱼ are the xⱼ themselves."""

    def __init__(self, dual: Dual) -> None:
        super().__init__(dual)
        self.dtype: Any = np.float64
        """Of the kernel's entries in products."""
        size = dual.size
        fits = fits_memory(2 * size, size) and size <= 2 * len(dual.m) and not dual.simplices
        quick_to_compute = dual.gram.entry_cost < STREAMED and size > CACHED_ORDER
        self.worth_holding = fits and not quick_to_compute
        self._computed = 3 * costs.ROUND
        """Entries of K so far, with some in advance for the Python around them."""

    @property
    def held(self) -> bool:
        """Whether to form Q and keep it, as that costs less than the entries computed so far."""
        return self.worth_holding and self._computed > 1.5 * self.dual.size**2

    @cached_property
    def Q(self) -> Array:
        return self.dual.block(np.arange(self.dual.size))

    def combine(self, x: Array) -> Array:
        return x

    def values(self, w: Array) -> Array:
        """Qw, from the kernel or, once it is `held`, from Q."""
        if not self.held:
            self._computed += self.dual.size * np.count_nonzero(w)
            return self.dual.values(self.dual.M @ w, self.dtype)
        used = np.flatnonzero(w != 0)
        if 4 * len(used) < len(w):
            return np.asarray(w[used] @ self.Q[used])
        return np.asarray(self.Q @ w)

    def inner(self, other: Array, w: Array, values: Array) -> float:
        return float(other @ values)

    def rounding(self, x: Array) -> Array:
        """An estimate of the rounding error in Qx."""
        lengths = np.sqrt(self.dual.kernel_diagonal)
        error = EPS * (lengths @ np.abs(x))
        if self.dtype != np.float64:  # These errors are too many and too alike to add up.
            error += np.finfo(self.dtype).eps * np.linalg.norm(lengths * x)
        return np.asarray(error * lengths)

    def block(self, face: Face) -> Array:
        """Q on the face's variables or, if it has simplices, RᵀQR."""
        dual, variables = self.dual, face.variables
        if dual.simplices:
            directions = SparseMap(face.root @ dual.M.take(variables).transposed())
            return directions.block(dual.gram, directions, np.float64)
        if self.held:
            return self.Q.take(variables, axis=0).take(variables, axis=1)
        self._computed += len(variables) ** 2
        return dual.block(variables)


class ExplicitSpace(Space):
    """The coordinates are the `width` entries of w."""

    width: int

    @abstractmethod
    def normal(self, face: Face) -> Array:
        """The upper triangle of AᵀJA, where A = [Z, Eᵀ]."""


class FeatureSpace(ExplicitSpace):
    """Z is at hand, as it is for the linear kernel."""

    def __init__(self, dual: Dual, Z: Matrix) -> None:
        super().__init__(dual)
        self.Z = Z
        self.width = Z.shape[1]
        self._transposed = Z.T  # SciPy would build it for each product.

    def combine(self, x: Array) -> Array:
        return np.asarray(self._transposed @ x) if x.any() else np.zeros(self.width)

    def values(self, w: Array) -> Array:
        return np.asarray(self.Z @ w) if w.any() else np.zeros(self.dual.size)

    def cancels(self, x: Array) -> bool:
        """Whether each feature of Zᵀx is zero to within rounding, for an x with max |x| = 1."""
        magnitudes = abs(self.Z)
        sizes = np.maximum(np.abs(x) @ magnitudes, dense(magnitudes.max(axis=0)).ravel())
        return bool((np.abs(self.combine(x)) <= 1000 * EPS * sizes).all())

    @cached_property
    def A(self) -> Matrix:
        return bordered(self.Z, self.E)

    def normal(self, face: Face) -> Array:
        if self.dual.simplices:
            return normal_matrix(self.rows(face), np.ones(face.root.shape[0]))
        return normal_matrix(self.A, face.derivative)

    def rows(self, face: Face) -> Matrix:
        """RᵀA."""
        return face.root @ self.A[face.variables]

    def block(self, face: Face) -> Array:
        """As `KernelSpace.block`."""
        rows = self.Z[face.variables]
        if self.dual.simplices:
            rows = face.root @ rows
        if rows.size >= DENSE * rows.shape[0] * self.width:  # BLAS is then far quicker.
            rows = dense(rows)
        return dense(rows @ rows.T)


class FactorSpace(ExplicitSpace):
    """Z = MᵀL, for a block-diagonal L with a row for each point that M uses.

    Z is never formed, as a point may have many variables: one for each ranked pair, say.
    """

    def __init__(self, dual: Dual, blocks: list[Array]) -> None:
        super().__init__(dual)
        self.blocks = blocks
        self.links = dual.M.on_sites()
        self._transposed = self.links.T
        self._points = _runs([block.shape[0] for block in blocks])
        self._columns = _runs([block.shape[1] for block in blocks])
        self.width = self._columns[-1].stop

    def _adjoint(self, at_points: Array) -> Array:
        """Lᵀ·at_points."""
        parts = zip(self.blocks, self._points, strict=True)
        return np.concatenate([block.T @ at_points[points] for block, points in parts])

    def combine(self, x: Array) -> Array:
        return self._adjoint(self._transposed @ x)

    def values(self, w: Array) -> Array:
        parts = zip(self.blocks, self._columns, strict=True)
        at_points = np.concatenate([block @ w[columns] for block, columns in parts])
        return np.asarray(self.links @ at_points)

    def normal(self, face: Face) -> Array:
        """The upper triangle of AᵀJA, for A = [Z, Eᵀ] and the face's Jacobian J = RRᵀ.

        Its main block is ZᵀJZ = LᵀSL, where S = MJMᵀ is sparse.
        """
        links = face.root @ self.links[face.variables]
        equalities = face.root @ self.E.T[face.variables]
        S = sparse.csr_array(links.T @ links)
        width = self.width
        normal = np.zeros((width + self.E.shape[0],) * 2)
        for block, points, columns in zip(self.blocks, self._points, self._columns, strict=True):
            normal[:width, columns] = self._adjoint(S[points].T @ block)
        normal[:width, width:] = self._adjoint(dense(links.T @ equalities))
        normal[width:, width:] = dense(equalities.T @ equalities)
        return normal


def bordered(Z: Matrix, E: Matrix) -> Matrix:
    """A = [Z, Eᵀ], in the layout that its products are quickest in."""
    rows, width = Z.shape
    if sparse.issparse(Z) or (sparse.issparse(E) and E.shape[0] > width):
        return sparse.hstack([sparse.csr_array(Z), sparse.csr_array(E.T)], format="csr")
    width += E.shape[0]
    A = np.empty((rows, width), order="F" if width <= SHORT_ROW else "C")
    return np.concatenate([Z, dense(E).T], axis=1, out=A)


def _runs(lengths: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
