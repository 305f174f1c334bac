"""Dense linear algebra for compiled code, on the leading entries of arrays with room to spare."""

import numpy as np

from formulations.contract import Array
from svmqp.runtime.compiling import inlined


@inlined
def cholesky(L: Array, known: int, size: int) -> bool:
    """Replace a lower triangle by its Cholesky factor, and return whether it is definite.

    The first `known` rows are those of the factor already. L needs three spare rows.
    """
    for j in range(size):
        pivot_row = L[j]
        start = max(j, known)
        for i in range(start, size, 4):  # Four rows share each load of the pivot's row.
            a = b = c = d = 0.0
            for k in range(j):
                a += L[i, k] * pivot_row[k]
                b += L[i + 1, k] * pivot_row[k]
                c += L[i + 2, k] * pivot_row[k]
                d += L[i + 3, k] * pivot_row[k]
            L[i, j] -= a
            L[i + 1, j] -= b
            L[i + 2, j] -= c
            L[i + 3, j] -= d
        if j >= known:
            if not L[j, j] > 0:
                return False
            L[j, j] = np.sqrt(L[j, j])
            start += 1
        root = L[j, j]
        for i in range(start, size):
            L[i, j] /= root
    return True


@inlined
def solve_lower(L: Array, v: Array, size: int) -> None:
    """Replace v by L⁻¹v. Its leading zeros, of which a simplex has many, cost nothing."""
    first = 0
    while first < size and v[first] == 0:
        first += 1
    for k in range(first, size):
        v[k] = (v[k] - dot(L[k, first:], v[first:], k - first)) / L[k, k]


@inlined
def solve_upper(L: Array, v: Array, size: int) -> None:
    """Replace v by L⁻ᵀv."""
    for k in range(size - 1, -1, -1):
        v[k] /= L[k, k]
        add_multiple(-v[k], L[k], v, k)


@inlined
def least_pivot(L: Array, size: int) -> float:
    """The least square on the diagonal of a Cholesky factor of this size."""
    least = np.inf
    for k in range(size):
        least = min(least, L[k, k] * L[k, k])
    return least


@inlined
def add_product(Q: Array, x: Array, total: Array, m: int) -> None:
    """Add Qx to `total`, for a symmetric Q of order m. The zeros of x cost nothing."""
    for i in range(m):
        if x[i] != 0:
            add_multiple(x[i], Q[i * m :], total, m)


@inlined
def add_multiple(factor: float, v: Array, total: Array, size: int) -> None:
    """Add factor·v to the first `size` entries of `total`."""
    for j in range(size):
        total[j] += factor * v[j]


@inlined
def dot(u: Array, v: Array, size: int) -> float:
    """The inner product of the first `size` entries."""
    total = 0.0
    for j in range(size):
        total += u[j] * v[j]
    return total
