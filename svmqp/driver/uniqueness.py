"""Whether other multipliers are optimal too. Only those of terms at a kink could differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.kernels.cholesky import factorise
from svmqp.kernels.functions import Kernel, Linear
from svmqp.kernels.gram import EPS, dense
from svmqp.kernels.points import Points
from svmqp.problems.affine import Affine
from svmqp.problems.problem import Point, Problem
from svmqp.problems.tolerances import PROPORTIONAL
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory
from svmqp.runtime.threads import computing

LARGEST_SVD = 1500
"""About a second. One of 13,000 rows runs for many minutes, deaf to Ctrl-C."""
QUICK_SVD = 64
"""Beyond this a Cholesky test comes first, since `save` asks every problem of a model."""
DEPENDENT = 64 * EPS
"""A relative singular value that rounding could explain, per root of the size."""

Effect: TypeAlias = tuple[Matrix, Callable[[], Array] | None]
"""What each multiplier adds to one w or to the equalities; for a kernel, as a factor of its K."""


class Touched(NamedTuple):
    """The points of one function that the terms bear on."""

    kernel: Kernel
    points: Points | Array
    """Or their block of K, if the kernel cannot give it later."""
    values: Array
    weights: Array


@dataclass(frozen=True)
class Kinks:
    terms: Affine
    side: Array
    """+1 for a multiplier on its lower bound, −1 on its upper, 0 between."""
    functions: tuple[Touched, ...]
    n_values: int

    @classmethod
    def of(cls, problem: Problem, point: Point, at_kink: Array, rows: Array) -> "Kinks":
        """`rows` has the caller's number of each training row."""
        chosen = at_kink & (problem.curvature == 0) & (problem.lower < problem.upper)
        terms, multipliers = problem.terms.only(chosen), point.multipliers[chosen]
        side = 1.0 * (multipliers == problem.lower[chosen]) - (multipliers == problem.upper[chosen])
        used, functions = np.bincount(terms.columns, minlength=problem.width) > 0, []
        for f in problem.functions:
            own, embedding = np.flatnonzero(used[f.values].any(axis=1)), f.embedding
            points: Points | Array
            if embedding.precomputed or embedding.repaired:
                points = embedding.gram.block(own, own)
            else:
                points = Points.of(embedding.points, own, f.numbered(rows), f.on)
            functions.append(Touched(embedding.kernel, points, f.values[own], f.weights))
        return cls(terms, side, tuple(functions), problem.n_values)

    def with_points(self, change: Callable[[Points], Points]) -> "Kinks":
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
        absorbing = np.bincount(columns, absorbs[rows], width)
        A, side = self.terms.only(~absorbs).matrix(width), self.side[~absorbs]
        if absorbing.max() > 1 or not len(side):
            return bool(absorbing.max() > 1)
        with computing():
            effects = list(self._effects(A, absorbing == 0))
            length = sum(effect.shape[1] for effect, _ in effects)
            if min(len(side), length) > LARGEST_SVD or not fits_memory(len(side), length):
                return not _clearly_independent(effects, len(side))
            if len(side) > QUICK_SVD and _clearly_independent(effects, len(side)):
                return False
            equations = [dense(effect if K is None else effect @ K()).T for effect, K in effects]
            return _has_feasible_null_direction(np.vstack(equations), side)

    def _effects(self, A: Matrix, binding: Array) -> Iterator[Effect]:
        for kernel, points, values, weights in self.functions:
            X = points.matrix() if isinstance(points, Points) else None
            for own, direct in zip(values.T, weights.T, strict=True):
                if isinstance(kernel, Linear) and X is not None:
                    effect = sparse.csr_array(A[:, own] @ X)
                    if len(direct):
                        effect = (effect + A[:, direct])[:, binding[direct]]
                    yield effect, None
                elif len(own):
                    K = partial(np.asarray, points) if X is None else partial(kernel, X, X)
                    yield A[:, own], K
        free = np.unique(A.indices[A.indices >= self.n_values])
        yield A[:, free[binding[free]]], None


def _clearly_independent(effects: list[Effect], size: int) -> bool:
    if not fits_memory(size, size) or size > sum(effect.shape[1] for effect, _ in effects):
        return False
    total = np.zeros((size, size))
    for effect, K in effects:
        part = dense(effect @ effect.T) if K is None else effect @ (effect @ K()).T
        total += part / (part.diagonal().mean() or 1.0)
    total[np.diag_indices(size)] *= 1 - DEPENDENT * size**0.5
    return factorise(total, Clock()) == size


def _has_feasible_null_direction(A: Array, side: Array) -> bool:
    largest = np.abs(A).max(axis=1)
    A = A[largest > 0] / largest[largest > 0, None]
    _, values, basis = np.linalg.svd(A, full_matrices=False)
    basis = basis[values > DEPENDENT * max(A.shape) ** 0.5 * values.max(initial=0)]
    if len(basis) == len(side):
        return False
    between = side == 0
    if between.any() and np.linalg.matrix_rank(basis[:, between], PROPORTIONAL) < between.sum():
        return True
    from scipy.optimize import linprog

    signed = basis * np.where(between, 1, side)
    bounds = [(None, None) if inside else (0, 1) for inside in between]
    result = linprog(-np.abs(side), A_eq=signed, b_eq=np.zeros(len(basis)), bounds=bounds)
    return bool(result.success and -result.fun > 0.5)
