"""The active-set method, compiled, for the small blocks of a family: a box, and Σx = 0.

It takes the steps of `active_set` where the face is definite, and gives up where it is not.
"""

import numpy as np

from formulations.contract import Array
from svmqp.runtime.compiling import compiled_in_place, subroutine
from svmqp.solvers.descent import tuning


def finish_blocks(
    K: Array, starts: Array, terms: Array, x: Array, b: Array, stiffness: Array, steps: Array
) -> Array:
    """Bring x and b to each block's optimum, and count the steps. Returns which blocks failed.

    K has the entries of one block after another, and `terms` each variable's (kink, lower, upper,
    curvature). `stiffness` is the weight of the equality in a face's matrix.
    """
    most, failed = int(np.diff(starts).max()), np.zeros(len(b), bool)
    scratch = np.zeros((most + 8, (most | 7) + 1)), np.empty(most, np.int64), np.empty(most, bool)
    _finish_blocks(K, starts, terms, x, b, stiffness, steps, failed, *scratch)
    return failed


@compiled_in_place
def _finish_blocks(
    K: Array,
    starts: Array,
    terms: Array,
    all_x: Array,
    b: Array,
    stiffness: Array,
    steps: Array,
    failed: Array,
    L: Array,
    face: Array,
    free: Array,
) -> None:
    corner, g, move = 0, L[-1], L[-2]
    for p in range(len(b)):
        first, end = starts[p], starts[p + 1]
        m, x, lower, upper = end - first, all_x[first:end], terms[1, first:end], terms[2, first:end]
        Q, corner, size = K[corner:], corner + m * m, 0
        for i in range(m):
            row, total = Q[i * m :], 0.0
            row[i] += terms[3, first + i]
            for j in range(m):
                total += row[j] * x[j]
            g[i] = total - terms[0, first + i] + b[p]
            face[size], free[i] = i, lower[i] < x[i] < upper[i]
            size += free[i]

        known, work, before, failed[p] = 0, 0.0, np.inf, m > 0
        while work < tuning.FACE_WORK and failed[p]:
            work += (size - known + 2) * size * size / 3 + (size + 100) * m
            imbalance, largest, steps[p] = 0.0, 0.0, steps[p] + 1
            for i in range(m):
                imbalance, largest = imbalance + x[i], max(largest, abs(x[i]))
            if not size:  # The dual ratio test finds the first variable to mend the equality.
                sign, best = 1.0 if imbalance > 0 else -1.0, -np.inf
                for i in range(m):
                    if (x[i] > lower[i] if sign > 0 else x[i] < upper[i]) and sign * g[i] > best:
                        face[0], best, size = i, sign * g[i], 1
                if not size:
                    break
                free[face[0]] = True

            # The right-hand sides g and 1 are two more rows of L, and are solved along with it.
            ridge = tuning.STEP_ERROR * stiffness[p]
            for i in range(known, size):
                row = Q[face[i] * m :]
                for j in range(i + 1):
                    L[i, j] = row[np.uint64(face[j])] + stiffness[p]
                L[i, i] += ridge
            for j in range(size):
                L[size, j], L[size + 1, j] = g[face[j]], 1.0
                L[size + 2, j] = L[size + 3, j] = L[size + 4, j] = 0.0  # Lanes past the end.
            if not _extend_factor(L, known, size):
                break
            known, across, along, pivot = size, 0.0, 0.0, np.inf
            for j in range(size):
                across, along = (
                    across + L[size, j] * L[size + 1, j],
                    along + L[size + 1, j] * L[size + 1, j],
                )
                pivot = min(pivot, L[j, j] * L[j, j])
            multiplier = (imbalance - across) / along
            for j in range(size):
                move[j] = -L[size, j] - multiplier * L[size + 1, j]
            for i in range(size - 1, -1, -1):
                row = L[i]
                move[i] = own = move[i] / row[i]
                for j in range(i):
                    move[j] -= own * row[j]

            length, blocked, noise = 1.0, -1, tuning.STEP_ERROR * largest
            for i in range(size):
                room = (upper[face[i]] if move[i] > 0 else lower[face[i]]) - x[face[i]]
                if abs(move[i]) > noise and abs(room) < length * abs(move[i]):
                    length, blocked = room / move[i], i
            shift = length * (multiplier - stiffness[p] * imbalance)
            for i in range(size):
                j, own = face[i], length * move[i]
                row, new = Q[j * m :], x[j] + own
                x[j] = (
                    upper[j]
                    if new > upper[j] - noise
                    else lower[j]
                    if new < lower[j] + noise
                    else new
                )
                for other in range(m):
                    g[other] += own * row[other] + (shift if i == 0 else 0.0)
            b[p] += shift
            if blocked >= 0:
                j, size, known, before = face[blocked], size - 1, blocked, np.inf
                x[j], free[j] = upper[j] if move[blocked] > 0 else lower[j], False
                for i in range(blocked, size):
                    face[i] = face[i + 1]
                continue

            residual, steepest, entering = 0.0, tuning.EXACT, -1
            for i in range(m):
                slope = max(g[i] if x[i] > lower[i] else 0.0, -g[i] if x[i] < upper[i] else 0.0)
                if free[i]:
                    residual = max(residual, slope)
                elif slope > steepest:
                    steepest, entering = slope, i
            if residual > steepest and residual < before / 2:
                before = residual  # The face is not solved yet: refine.
            elif entering >= 0 and steepest > 2 * residual:
                face[size], free[entering], size, before = entering, True, size + 1, np.inf
            else:
                failed[p], work = pivot < tuning.SINGULAR * stiffness[p], np.inf


@subroutine
def _extend_factor(L: Array, known: int, size: int) -> bool:
    """A lower Cholesky factor from its row `known` on, and two rows past its `size`."""
    for j in range(0, size, 2):  # Four rows and two columns share their loads.
        u, v = L[j], L[j + 1]
        for i in range(max(j, known), size + 2, 4):
            a, b, c, d = L[i], L[i + 1], L[i + 2], L[i + 3]
            au = bu = cu = du = av = bv = cv = dv = 0.0
            for k in range(j):
                au, bu, cu, du = (
                    au + a[k] * u[k],
                    bu + b[k] * u[k],
                    cu + c[k] * u[k],
                    du + d[k] * u[k],
                )
                av, bv, cv, dv = (
                    av + a[k] * v[k],
                    bv + b[k] * v[k],
                    cv + c[k] * v[k],
                    dv + d[k] * v[k],
                )
            a[j], b[j], c[j], d[j] = a[j] - au, b[j] - bu, c[j] - cu, d[j] - du
            k = j + 1
            a[k], b[k], c[k], d[k] = a[k] - av, b[k] - bv, c[k] - cv, d[k] - dv
        for column in range(j, min(j + 2, size)):
            pivot, overlap = L[column, column], v[j] if column > j else 0.0
            if column >= known:
                if not pivot > overlap * overlap:
                    return False
                L[column, column] = pivot = (pivot - overlap * overlap) ** 0.5
            for i in range(max(column + 1, known), size + 2):
                L[i, column] = (L[i, column] - L[i, j] * overlap) / pivot
    return True
