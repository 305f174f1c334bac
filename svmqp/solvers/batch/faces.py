"""The face of a small dual, and its Cholesky factor, which follows the face from step to step."""

from typing import NamedTuple, cast

import numpy as np

from formulations.contract import Array
from svmqp.problems.tolerances import JOINED, SAME
from svmqp.runtime.compiling import inlined
from svmqp.solvers.batch.dense import add_multiple, cholesky, dot, least_pivot

SINGULAR = 1e-11
"""A face with a smaller pivot, relative to the diagonal, does not determine its variables."""
NO_ROWS = cast(int, np.int64(0))
"""The size of a factor that has to be made anew. numba would compile twice for a literal 0."""


class SmallDual(NamedTuple):
    """One member on its working set, with its current point (x, y)."""

    Q: Array
    """Row after row."""
    lower: Array
    upper: Array
    curvature: Array
    E: Array
    """The equalities of all members side by side. This member's columns start at `first`."""
    first: int
    e: Array
    x: Array
    y: Array
    stiffness: float
    """The mean of the Hessian's diagonal."""
    level: float
    """The size of g."""


class FaceFactor(NamedTuple):
    """LLᵀ = Q_JJ + D + stiffness·E_JᵀE_J.

    The last term changes no Newton step. With it, Q_JJ need be definite only where E_J·x = 0.
    """

    L: Array
    variables: Array
    """J, in the order of L's rows."""
    listed: Array
    """Which variables are in J."""
    normals: Array
    """E_J, and later V = L⁻¹E_Jᵀ, with a row for each equality."""
    right: Array
    """Room for a right-hand side."""
    schur: Array
    """Room for the factor of a matrix with a row for each equality."""


@inlined
def update_face(factor: FaceFactor, size: int, side: Array, m: int) -> tuple[int, int]:
    """List the free variables as the factor's J, with those that were not free before at the end.

    Returns how many leading rows of L still hold, and J's size.
    """
    known = size
    count = 0
    for k in range(size):
        if side[factor.variables[k]] == 0:
            factor.variables[count] = factor.variables[k]
            count += 1
        else:
            known = min(known, k)
    for i in range(m):
        if side[i] == 0 and (size == 0 or not factor.listed[i]):
            factor.variables[count] = i
            count += 1
        factor.listed[i] = side[i] == 0
    return known, count


@inlined
def _gather_normals(dual: SmallDual, factor: FaceFactor, size: int) -> None:
    """Set `factor.normals` to E_J."""
    for r in range(len(dual.e)):
        equality = dual.E[r, dual.first :]
        for k in range(size):
            factor.normals[r, k] = equality[factor.variables[k]]


@inlined
def factorise(dual: SmallDual, factor: FaceFactor, known: int, size: int, proximal: float) -> bool:
    """Compute the face's L from its row `known` on, and return whether the matrix is definite."""
    L = factor.L
    _gather_normals(dual, factor, size)
    for k in range(known, size):
        i = factor.variables[k]
        entries = dual.Q[np.int64(i) * len(dual.x) :]
        for j in range(k + 1):
            L[k, j] = entries[factor.variables[j]]
        L[k, k] += max(dual.curvature[i], proximal)
        for r in range(len(dual.e)):
            if factor.normals[r, k] != 0:
                normal = factor.normals[r]
                add_multiple(dual.stiffness * normal[k], normal, L[k], k + 1)
    return cholesky(L, known, size)


@inlined
def fixes_x(dual: SmallDual, factor: FaceFactor, size: int, proximal: float) -> bool:
    """Whether the face is definite without the proximal term, so that it has only one optimum."""
    # On a singular face, the proximal term alone gives a pivot of ‖its null vector‖²·proximal.
    if least_pivot(factor.L, size) > 1e4 * proximal:
        return True
    definite = factorise(dual, factor, NO_ROWS, size, SAME * dual.stiffness)
    return definite and least_pivot(factor.L, size) > SINGULAR * dual.stiffness


@inlined
def fixes_y(dual: SmallDual, factor: FaceFactor, size: int) -> bool:
    """Whether E_J has independent rows, or there is only one, whose y can be centred."""
    q = len(dual.e)
    if q <= 1:
        return True
    _gather_normals(dual, factor, size)
    for r in range(q):
        for other in range(r + 1):
            factor.schur[r, other] = dot(factor.normals[r], factor.normals[other], size)
        factor.schur[r, r] *= 1 - JOINED  # A pivot that is only rounding error becomes negative.
    return cholesky(factor.schur, NO_ROWS, q)
