"""Linear algebra on a face of the box: solves with H = K + curvature + EᵀE on the free variables.

EᵀE changes nothing where the equalities hold, and makes H definite whenever the step is unique.
A ridge at the level of rounding covers the rest: along a flat direction the step is then huge,
and the first bound cuts it short. The ridge shapes only the step, never the problem.
"""

from abc import ABC, abstractmethod
from functools import partial

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS, dense
from svmqp.problems.dual import Dual
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory, require_memory
from svmqp.runtime.waiting import interruptibly
from svmqp.solvers import tuning
from svmqp.solvers.finish import cholesky


class Face(ABC):
    """Vectors have an entry for every variable of the dual, zero where it is not free."""

    ridge: Array

    def __init__(self, dual: Dual, clock: Clock) -> None:
        self.dual, self.clock = dual, clock
        # Beside a narrow box K may be all but zero, and a step that it scales would have no digits.
        width = float((dual.upper - dual.lower).max(where=dual.M.in_kernel, initial=0)) or np.inf
        stiffness = max(
            dual.typical_diagonal, tuning.LEAST_STIFFNESS * float(np.abs(dual.target).max()) / width
        )
        self.equation_scale = np.sqrt(stiffness) / dual.equation_sizes
        require_memory(len(dual.e), dual.size, "The exact finish's equalities", "Use fewer rows")
        self.E = dense(dual.E) * self.equation_scale[:, None]
        diag = dual.diagonal + np.einsum("kj,kj->j", self.E, self.E)
        self.diag = np.where(diag > 0, diag, dual.typical_diagonal)

    @abstractmethod
    def solve(self, free: Array, B: Array, noise: Array) -> tuple[Array, Array | None]:
        """H⁻¹b for each row b of B. The part of the first row's solution that is known to lie in
        the null space of K and E comes apart, unless `noise` in that row accounts for it."""

    @abstractmethod
    def apply(self, step: Array) -> Array:
        """K·step."""


def face_for(dual: Dual, free: int, narrow: bool, attempt: int, clock: Clock) -> Face:
    """`free` variables are off their bounds, and `attempt` faces have been tried before."""
    features, fits = dual.gram.features, fits_memory(dual.size, dual.size)
    if features is not None and fits_memory(free, features.shape[1] + len(dual.e)):
        # K is quicker for a large face, but not once it has failed to deliver.
        large = not narrow or tuning.FEW_FEATURES < free <= 4 * features.shape[1]
        if not (fits and large and attempt < 3) and (narrow or free <= tuning.NARROW):
            return FactorFace(dual, clock)
    purpose = f"The exact finish on {free:,} free support vectors"
    require_memory(dual.size, dual.size, purpose, "Use a smaller C or a smoother kernel")
    return CholeskyFace(dual, clock)


class CholeskyFace(Face):
    """For any kernel: O(m²) for each change of the face."""

    def __init__(self, dual: Dual, clock: Clock) -> None:
        super().__init__(dual, clock)
        self.K = dual.block(np.arange(dual.size))
        self.ridge = EPS * (4 + np.sqrt(dual.size)) * self.diag
        self.R = np.empty((0, 0))
        self.order = np.empty(0, np.intp)
        self.attached = np.empty(0, bool)

    def _factorise(self, free: Array) -> None:
        self.order = order = np.flatnonzero(free)
        self.attached = np.ones(len(order), bool)
        size, E = len(order), self.E.take(order, axis=1)
        self.R = np.zeros((size + 64 + size // 16,) * 2)
        H = self.R[:size, :size]
        while True:
            cholesky.assemble(self.K, order, E, (self.dual.curvature + self.ridge)[order], self.R)
            if cholesky.factorise(H, self.clock):
                return
            # Rounding has made K indefinite, or the caller accepts an indefinite one.
            self.ridge *= 8

    def _attach(self, j: int) -> bool:
        size, order = len(self.order), self.order
        column = ((self.K[j, order] + self.E[:, j] @ self.E[:, order]) * self.attached)[None]
        cholesky.forward(self.R, column)
        own = self.K[j, j] + self.dual.curvature[j] + self.E[:, j] @ self.E[:, j] + self.ridge[j]
        pivot = own - column[0] @ column[0]
        if not pivot > self.ridge[j] / 4:
            return False
        self.R[:size, size], self.R[size, size] = column[0], np.sqrt(pivot)
        self.order, self.attached = np.append(order, j), np.append(self.attached, True)
        return True

    def _follow(self, free: Array) -> None:
        leaving = np.flatnonzero(self.attached & ~free[self.order])
        entering = free.copy()
        entering[self.order[self.attached]] = False
        count = np.count_nonzero(entering)
        if (
            len(self.order) + count > len(self.R)
            or count + len(leaving) > 16 + len(self.order) // 16
        ):
            return self._factorise(free)
        for k in leaving.tolist():
            cholesky.detach(self.R, len(self.order), k)
        self.attached[leaving] = False
        if not all(self._attach(j) for j in np.flatnonzero(entering).tolist()):
            self._factorise(free)

    def solve(self, free: Array, B: Array, noise: Array) -> tuple[Array, None]:
        self._follow(free)
        packed = B.take(self.order, axis=1) * self.attached
        cholesky.forward(self.R, packed)
        cholesky.backward(self.R, packed)
        result = np.zeros_like(B)
        result[:, self.order[self.attached]] = packed[:, self.attached]
        return result, None

    def apply(self, step: Array) -> Array:
        return np.asarray(self.K @ step)


class FactorFace(Face):
    """For the linear kernel: an SVD of [Φ, Eᵀ] keeps the digits that forming ΦΦᵀ would lose."""

    def __init__(self, dual: Dual, clock: Clock) -> None:
        super().__init__(dual, clock)
        self.Phi = dual.features()
        curved = dual.curvature[dual.curvature > 0]
        size = (
            tuning.CURVED_RIDGE * min(curved.min(), dual.typical_diagonal)
            if len(curved)
            else tuning.FLAT_RIDGE * dual.typical_diagonal
        )
        self.ridge = np.where(dual.curvature > 0, 0.0, size)
        self._free = np.empty(0, bool)

    def solve(self, free: Array, B: Array, noise: Array) -> tuple[Array, Array | None]:
        chosen = np.flatnonzero(free)
        scale = 1 / np.sqrt(self.dual.curvature[chosen] + self.ridge[chosen])
        if not np.array_equal(free, self._free):
            self._free = free.copy()
            A = np.hstack([dense(self.Phi[chosen]), self.E[:, chosen].T])
            A = A[:, A.any(axis=0)] * scale[:, None]
            decompose = partial(np.linalg.svd, A, full_matrices=False)
            U, values, _ = interruptibly(decompose, self.clock, A.size * min(A.shape))
            keep = values > 32 * EPS * values.max(initial=0)
            self._U, self._gain = U[:, keep], 1 / (1 + values[keep] ** 2)
        U, packed = self._U, B[:, chosen] * scale
        along = packed @ U
        result = np.zeros_like(B)
        result[:, chosen] = (along * self._gain) @ U.T * scale
        if U.shape[1] == len(chosen):
            return result, None
        rest = packed[0] - U @ along[0]
        rest -= U @ (rest @ U)  # Twice, so that what is left of the range is rounding squared.
        floor = np.linalg.norm(noise[chosen] * scale) + 16 * EPS * np.linalg.norm(packed[0])
        if np.linalg.norm(rest) <= floor:
            return result, None
        flat = np.zeros(len(free))
        flat[chosen] = rest * scale
        return result, flat

    def apply(self, step: Array) -> Array:
        return np.asarray(self.Phi @ (step @ self.Phi))
