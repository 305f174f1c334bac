"""The null-space method for a stack of small saddle-point systems, compiled.

Each system, on those of its variables that are marked free, is

    Hx + Eᵀy = top,     Ex = bottom,

with a positive semidefinite H. Gauss-Jordan elimination gives R = TE, in which each independent
equality has a *pivot* variable to itself. Then x = x₀ + Zu, where x₀ is T·bottom on the pivots, u
has the other free variables N, and Z = [−R_N; I]. What is left is

    ZᵀHZ·u = Zᵀ(top − Hx₀),     y = Tᵀ(top − Hx) on the pivots.

Z is held as a list of its entries, so an equality over the terms of one row costs next to nothing.

A system may be singular, if it is consistent. A slight proximal term makes H definite, and one
refinement takes out that term's effect.
"""

from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.derivatives.tolerances import PROXIMAL
from svmqp.problems.tolerances import JOINED
from svmqp.runtime.compiling import compiled_in_place, subroutine
from svmqp.solvers.batch.dense import add_multiple, cholesky, dot, solve_lower, solve_upper

DEPENDENT = -1
"""In the place of a pivot, for an equality that follows from the others."""


class _Factors(NamedTuple):
    """Room for the factors of one system at a time, with m variables and q equalities."""

    echelon: Array
    """[R T], as q × (m + q)."""
    pivots: Array
    """For each equality."""
    others: Array
    """N."""
    places: Array
    """A row (pivot, other variable) for each nonzero entry of −R_N."""
    entries: Array
    """The values of those."""
    L: Array
    """The Cholesky factor of ZᵀHZ."""
    vectors: Array
    """Two rows of m numbers."""


def solve_saddles(
    H: Array, E: Array, free: Array, top: Array, bottom: Array
) -> tuple[Array, Array]:
    """x and y of each system. All arguments but E have a leading axis, and H is overwritten.

    x is zero where it is not `free`.
    """
    q, m = E.shape
    diagonal = np.einsum("pii->pi", H)
    typical = diagonal.mean(axis=1, keepdims=True)
    proximal = PROXIMAL * np.maximum(diagonal, np.where(typical > 0, typical, 1.0))
    diagonal += proximal

    # With each equality's largest entry at 1, one tolerance tells which of them are dependent.
    sizes = np.abs(E).max(axis=1)
    sizes[sizes == 0] = 1
    equalities = np.ascontiguousarray(E / sizes[:, None])
    right_sides = np.array(top, order="C"), np.ascontiguousarray(bottom / sizes)
    factors = _Factors(
        echelon=np.empty((q, m + q)),
        pivots=np.empty(q, np.intp),
        others=np.empty(m, np.uintp),
        places=np.empty((q * m, 2), np.uintp),
        entries=np.empty(q * m),
        L=np.empty((m + 3, m | 1)),
        vectors=np.empty((2, m)),
    )
    x = np.empty(top.shape)
    y = np.empty(bottom.shape)
    _solve_each((H, equalities, free, proximal), right_sides, factors, x, y)
    return x, y / sizes


@compiled_in_place
def _solve_each(
    systems: tuple[Array, Array, Array, Array],
    right_sides: tuple[Array, Array],
    factors: _Factors,
    x: Array,
    y: Array,
) -> None:
    """The loop of `solve_saddles`. A system whose H is not semidefinite gets NaN."""
    H, E, free, proximal = systems
    top, bottom = right_sides
    m = x.shape[1]
    for p in range(len(H)):
        _eliminate(E, free[p], factors)
        size, count = _list_null_space(free[p], factors)
        definite = _factorise(H[p], factors, size, count)
        for _ in range(2):  # The second solve is the refinement.
            _substitute(H[p], top[p], bottom[p], factors, (size, count), x[p])
            _find_multipliers(H[p], top[p], factors, x[p], y[p])
            for j in range(m):
                top[p, j] += proximal[p, j] * x[p, j] if definite else np.nan


@subroutine
def _eliminate(E: Array, free: Array, factors: _Factors) -> None:
    """Set `echelon` and `pivots`. Each equality in turn pivots on its largest entry."""
    q, m = E.shape
    echelon = factors.echelon
    for r in range(q):
        for j in range(m):
            echelon[r, j] = E[r, j] * free[j]
        for other in range(q):
            echelon[r, m + other] = r == other

    for r in range(q):
        pivot = DEPENDENT
        largest = JOINED
        for j in range(m):
            if abs(echelon[r, j]) > largest:
                pivot = j
                largest = abs(echelon[r, j])
        factors.pivots[r] = pivot
        if pivot == DEPENDENT:
            continue
        divisor = echelon[r, pivot]
        for j in range(m + q):
            echelon[r, j] /= divisor
        for other in range(q):
            if other != r and echelon[other, pivot] != 0:
                add_multiple(-echelon[other, pivot], echelon[r], echelon[other], m + q)
                echelon[other, pivot] = 0


@subroutine
def _list_null_space(free: Array, factors: _Factors) -> tuple[int, int]:
    """List N and the nonzero entries of −R_N, and return how many there are of each."""
    pivots = factors.pivots
    size = 0
    count = 0
    for j in range(len(free)):
        is_other = free[j]
        for pivot in pivots:
            is_other &= pivot != j
        if not is_other:
            continue
        factors.others[size] = j
        size += 1
        for r in range(len(pivots)):
            if pivots[r] != DEPENDENT and factors.echelon[r, j] != 0:
                factors.places[count, 0] = pivots[r]
                factors.places[count, 1] = j
                factors.entries[count] = -factors.echelon[r, j]
                count += 1
    return size, count


@subroutine
def _restrict(v: Array, factors: _Factors, count: int) -> None:
    """Replace v on N by Zᵀv."""
    for k in range(count):
        v[factors.places[k, 1]] += factors.entries[k] * v[factors.places[k, 0]]


@subroutine
def _factorise(H: Array, factors: _Factors, size: int, count: int) -> bool:
    """Set L, and return whether ZᵀHZ is definite. Only H's rows on N are overwritten."""
    for k in range(count):
        pivot_row = H[factors.places[k, 0]]
        add_multiple(factors.entries[k], pivot_row, H[factors.places[k, 1]], len(H))
    for i in range(size):
        row = H[factors.others[i]]
        _restrict(row, factors, count)
        for j in range(i + 1):
            factors.L[i, j] = row[factors.others[j]]
    return cholesky(factors.L, 0, size)


@subroutine
def _substitute(
    H: Array, top: Array, bottom: Array, factors: _Factors, counts: tuple[int, int], x: Array
) -> None:
    """Set x = x₀ + Zu."""
    size, count = counts
    m = len(x)
    residual = factors.vectors[0]
    u = factors.vectors[1]
    for j in range(m):
        x[j] = 0
        residual[j] = top[j]
    for r in range(len(bottom)):
        pivot = factors.pivots[r]
        if pivot != DEPENDENT:
            x[pivot] = dot(factors.echelon[r, m:], bottom, len(bottom))
            add_multiple(-x[pivot], H[pivot], residual, m)

    _restrict(residual, factors, count)
    for i in range(size):
        u[i] = residual[factors.others[i]]
    solve_lower(factors.L, u, size)
    solve_upper(factors.L, u, size)
    for i in range(size):
        x[factors.others[i]] = u[i]
    for k in range(count):
        x[factors.places[k, 0]] += factors.entries[k] * x[factors.places[k, 1]]


@subroutine
def _find_multipliers(H: Array, top: Array, factors: _Factors, x: Array, y: Array) -> None:
    """Set y = Tᵀ(top − Hx) on the pivots."""
    m = len(x)
    for r in range(len(y)):
        y[r] = 0
    for r in range(len(y)):
        pivot = factors.pivots[r]
        if pivot != DEPENDENT:
            add_multiple(top[pivot] - dot(H[pivot], x, m), factors.echelon[r, m:], y, len(y))
