"""Whether other multipliers are optimal too: the dual side of the optimal face.

Only the multipliers of terms at a kink could differ. They are not unique if some change d ≠ 0 in
them leaves every w and every equality as it is, and moves none out of its box:

    Σ dⱼ·(term j's gradient in w and in the free variables) = 0,   sideⱼ·dⱼ ≥ 0.

A rank test finds the d that meet the equations, and a linear programme tries their signs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.kernels.cholesky import factorise
from svmqp.kernels.functions import Kernel, Linear
from svmqp.kernels.gram import EPS, dense
from svmqp.kernels.points import Points
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.problem import Point, Problem, UnknownFunction
from svmqp.problems.tolerances import PROPORTIONAL
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory
from svmqp.runtime.threads import computing

LARGEST_SVD = 1500
"""An SVD of this size takes about a second. One of 13,000 takes minutes, deaf to Ctrl-C."""
QUICK_SVD = 64
"""Beyond this a Cholesky test comes first, since `save` asks every problem of a model."""
DEPENDENT = 64 * EPS
"""A relative singular value that rounding could explain, per root of the size."""


class _Effect(NamedTuple):
    """What each multiplier adds to one w, or to the equalities."""

    matrix: Matrix
    """A row for each multiplier. With a kernel, its entries are coefficients of points."""
    K: Callable[[], Array] | None = None
    """Computes the kernel matrix of those points."""

    def equations(self) -> Array:
        """A matrix whose null space has the changes of the multipliers that have no effect."""
        return dense(self.matrix if self.K is None else self.matrix @ self.K()).T

    def inner_products(self) -> Array:
        """The Gram matrix of the multipliers' effects."""
        from svmqp.problems.dual_form.dual import compact  # It imports numba.

        if self.K is None:
            rows = compact(self.matrix)  # Dense features fill it, and BLAS is then far quicker.
            return dense(rows @ rows.T)
        return np.asarray(self.matrix @ (self.matrix @ self.K()).T)


class Touched(NamedTuple):
    """The points of one function that the terms bear on."""

    kernel: Kernel
    points: Points | Array
    """Or their block of K, if the kernel cannot give it later."""
    values: Array
    """The entries of z that are the function's values at these points."""
    weights: Array
    """The entries of z that are its w, if the declaration uses that."""


def _touched(function: UnknownFunction, used_columns: Array, rows: Array) -> Touched:
    """The function's points whose values are among the `used_columns` of z."""
    embedding = function.embedding
    used = np.flatnonzero(used_columns[function.values].any(axis=1))
    points: Points | Array
    if embedding.precomputed or embedding.repaired:
        points = embedding.gram.block(used, used)
    else:
        points = Points.of(embedding.points, used, function.numbered(rows), function.on)
    return Touched(embedding.kernel, points, function.values[used], function.weights)


@dataclass(frozen=True)
class Kinks:
    """The terms at a kink, with all that the test needs. A solution keeps this to test later."""

    terms: Affine
    side: Array
    """+1 for a multiplier on its lower bound, −1 on its upper, 0 between."""
    functions: tuple[Touched, ...]
    n_values: int

    @classmethod
    def of(cls, problem: Problem, point: Point, at_kink: Array, rows: Array) -> "Kinks":
        """The terms marked `at_kink` whose multipliers have a choice.

        `rows` has the caller's number of each training row.
        """
        chosen = at_kink & (problem.curvature == 0) & (problem.lower < problem.upper)
        terms = problem.terms.only(chosen)
        multipliers = point.multipliers[chosen]
        side = np.zeros(terms.size)
        side[multipliers == problem.lower[chosen]] = 1
        side[multipliers == problem.upper[chosen]] = -1
        used_columns = np.bincount(terms.columns, minlength=problem.width) > 0
        functions = tuple(_touched(function, used_columns, rows) for function in problem.functions)
        return cls(terms, side, functions, problem.n_values)

    def with_points(self, change: Callable[[Points], Points]) -> "Kinks":
        """A copy with `change` applied to each function's points."""
        functions = [
            f._replace(points=change(f.points)) if isinstance(f.points, Points) else f
            for f in self.functions
        ]
        return replace(self, functions=tuple(functions))

    def tradable(self) -> bool:
        """Whether some feasible direction changes neither any w nor the equalities.

        Among thousands of terms, True means only that this could not be ruled out.
        """
        # A free multiplier on one variable alone takes up any change in that variable's equation.
        rows, columns, _, _ = self.terms
        width = max(self.n_values, int(columns.max(initial=0)) + 1)
        absorbs = (self.terms.counts() == 1) & (self.side == 0)
        for f in self.functions:
            absorbs[rows[np.isin(columns, f.values)]] = False
        absorbers = np.bincount(columns, absorbs[rows], width)
        if absorbers.max() > 1:  # Two on one variable can trade with each other.
            return True
        side = self.side[~absorbs]
        count = len(side)
        if not count:
            return False

        A = self.terms.only(~absorbs).matrix(width)
        with computing():
            effects = list(self._effects(A, binding=absorbers == 0))
            n_equations = sum(effect.matrix.shape[1] for effect in effects)
            if min(count, n_equations) > LARGEST_SVD or not fits_memory(count, n_equations):
                return not _clearly_independent(effects, count)
            if count > QUICK_SVD and _clearly_independent(effects, count):
                return False
            equations = np.vstack([effect.equations() for effect in effects])
            return _has_feasible_null_direction(equations, side)

    def _effects(self, A: Matrix, binding: Array) -> Iterator[_Effect]:
        """The effects of the terms A on each output's w, and on the free variables' equations.

        `binding` marks the entries of z whose equations no multiplier absorbs.
        """
        for kernel, points, values, weights in self.functions:
            X = points.matrix() if isinstance(points, Points) else None
            for of_values, of_weights in zip(values.T, weights.T, strict=True):
                if isinstance(kernel, Linear) and X is not None:
                    on_w = sparse.csr_array(A[:, of_values] @ X)
                    if len(of_weights):
                        on_w = (on_w + A[:, of_weights])[:, binding[of_weights]]
                    yield _Effect(on_w)
                elif len(of_values):
                    K = partial(np.asarray, points) if X is None else partial(kernel, X, X)
                    yield _Effect(A[:, of_values], K)
        free = np.unique(A.indices[A.indices >= self.n_values])
        yield _Effect(A[:, free[binding[free]]])


def _clearly_independent(effects: list[_Effect], count: int) -> bool:
    """Whether the Gram matrix of all effects has a Cholesky factor, with a margin for rounding."""
    if not fits_memory(count, count) or count > sum(effect.matrix.shape[1] for effect in effects):
        return False
    total = np.zeros((count, count))
    for effect in effects:
        part = effect.inner_products()
        total += part / (part.diagonal().mean() or 1.0)
    total[np.diag_indices(count)] *= 1 - DEPENDENT * count**0.5
    return factorise(total, Clock()) == count


def _has_feasible_null_direction(A: Array, side: Array) -> bool:
    """Whether Ad = 0 for some d ≠ 0 with side·d ≥ 0 in each entry."""
    largest = np.abs(A).max(axis=1)
    A = A[largest > 0] / largest[largest > 0, None]
    _, values, directions = np.linalg.svd(A, full_matrices=False)
    row_space = directions[values > DEPENDENT * max(A.shape) ** 0.5 * values.max(initial=0)]
    if len(row_space) == len(side):
        return False
    free = side == 0
    if free.any() and np.linalg.matrix_rank(row_space[:, free], PROPORTIONAL) < free.sum():
        return True
    from scipy.optimize import linprog

    # Any such d now moves a multiplier off its bound. With each of those moves at most 1, their
    # largest sum is therefore either 0 or at least 1.
    signed = row_space * np.where(free, 1, side)
    bounds = [(None, None) if is_free else (0, 1) for is_free in free]
    result = linprog(-np.abs(side), A_eq=signed, b_eq=np.zeros(len(signed)), bounds=bounds)
    return bool(result.success and -result.fun > 0.5)
