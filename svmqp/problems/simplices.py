"""Equalities that share no variable, such as Σⱼαᵢⱼ = C for each row i.

However many they are, each can be met, and its multiplier found, from its own variables.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.problems.affine import scatter
from svmqp.runtime.compiling import compiled

MANY = 32
"""Fewer than this are quicker to treat like any other equality."""


class Simplices(NamedTuple):
    rows: Array
    """Which of the equalities these are."""
    row: Array
    """Each variable's own equality among them, or −1."""
    slope: Array
    """Its entry of E there."""

    @classmethod
    def of(cls, E: Matrix) -> "Simplices | None":
        """Those that are the shortest equality of each of their variables, if most are."""
        count, size = E.shape
        if count < MANY or (not sparse.issparse(E) and np.count_nonzero(E) > E.size / 2):
            return None
        entries = sparse.coo_array(E)
        length = np.bincount(entries.row, minlength=count) + np.arange(count) / count
        shortest = np.full(size, np.inf)
        np.minimum.at(shortest, entries.col, length[entries.row])
        rows = np.bincount(entries.row, length[entries.row] > shortest[entries.col], count) == 0
        if np.count_nonzero(rows) < max(MANY, count / 2):
            return None
        own, row, slope = rows[entries.row], np.full(size, -1), np.zeros(size)
        row[entries.col[own]], slope[entries.col[own]] = entries.row[own], entries.data[own]
        return cls(rows, row, slope)

    def take(self, variables: Array) -> "Simplices":
        return Simplices(self.rows, self.row[variables], self.slope[variables])

    def among(self, equalities: Array) -> "Simplices":
        """For a dual that has only these equalities, in order, which include the simplices."""
        row = np.where(self.row < 0, -1, np.searchsorted(equalities, self.row))
        return Simplices(self.rows[equalities], row, self.slope)

    def grouped(self) -> tuple[Array, Array]:
        """An order with each simplex's variables side by side, and where each group starts.

        A variable of no simplex is a group itself.
        """
        row, order = self.row, np.argsort(self.row, kind="stable")
        starts = (row[order] < 0) | (np.diff(row[order], prepend=-1) > 0)
        return order, np.flatnonzero(np.append(starts, True))

    def sums(self, x: Array) -> Array:
        """Ex for these equalities, and zero for the others."""
        return scatter(self.row + 1, self.slope * x, len(self.rows) + 1)[1:]

    def adjoint(self, y: Array) -> Array:
        """Eᵀy, over these equalities alone."""
        return np.asarray(self.slope * y[self.row])

    def project(
        self, step: Array, derivative: Array, lower: Array, upper: Array, residual: Array
    ) -> tuple[Array, Array]:
        """clip(step − derivative·Eᵀy), with the y at which it removes their `residual`; and y."""
        return _project(self.row, self.slope, step, derivative, lower, upper, residual)

    def balance(self, g: Array, y: Array, x: Array, lower: Array, upper: Array) -> Array:
        """Change their multipliers y, and g with them, so that the violations are least.

        Returns each equality's steepest pair of variables, with −1 where it has none.
        """
        return _balance(self.row, self.slope, g, y, x, lower, upper)

    def fill(self, residual: Array, x: Array, lower: Array, upper: Array, order: Array) -> None:
        """Meet them by moving the variables in turn. `residual` is Ex − e."""
        _fill(self.row, self.slope, residual, x, lower, upper, order)


@compiled
def _balance(
    row: Array, slope: Array, g: Array, y: Array, x: Array, lower: Array, upper: Array
) -> Array:
    # Each variable that can move bounds the change in y from below or from above.
    least, most = np.full(len(y), -np.inf), np.full(len(y), np.inf)
    pairs = np.full((len(y), 2), -1)
    for j in range(len(row)):
        own = row[j]
        if own < 0:
            continue
        zero_at, rises, falls = -g[j] / slope[j], x[j] < upper[j], x[j] > lower[j]
        if slope[j] < 0:
            rises, falls = falls, rises
        if rises and zero_at > least[own]:
            least[own], pairs[own, 0] = zero_at, j
        if falls and zero_at < most[own]:
            most[own], pairs[own, 1] = zero_at, j
    for k in range(len(y)):
        if pairs[k, 0] >= 0 and pairs[k, 1] >= 0:
            least[k] = (least[k] + most[k]) / 2
        else:
            least[k] = min(max(0.0, least[k]), most[k])
        y[k] += least[k]
    for j in range(len(row)):
        if row[j] >= 0:
            g[j] += slope[j] * least[row[j]]
    return pairs


@compiled
def _project(
    row: Array,
    slope: Array,
    step: Array,
    derivative: Array,
    lower: Array,
    upper: Array,
    residual: Array,
) -> tuple[Array, Array]:
    """Variable fixing (Bitran and Hax, 1981): solve each equality with no regard to the bounds, fix
    the variables on the side that overshoots more, and repeat."""
    y = np.zeros(len(residual))
    unmet = residual.copy()
    projected = np.minimum(np.maximum(step, lower), upper)
    pending = np.flatnonzero(row >= 0)
    while len(pending):
        total = unmet.copy()
        reach = np.zeros(len(y))
        for j in pending:
            total[row[j]] += slope[j] * step[j]
            reach[row[j]] += slope[j] ** 2 * derivative[j]

        surplus = np.zeros(len(y))
        overshoot = np.empty(len(pending))
        for place, j in enumerate(pending):
            if reach[row[j]] > 0:
                y[row[j]] = total[row[j]] / reach[row[j]]
            wanted = step[j] - derivative[j] * slope[j] * y[row[j]]
            projected[j] = min(max(wanted, lower[j]), upper[j])
            overshoot[place] = slope[j] * (projected[j] - wanted)
            surplus[row[j]] += overshoot[place]

        count = 0
        for place, j in enumerate(pending):
            if np.sign(overshoot[place]) * np.sign(surplus[row[j]]) > 0:
                unmet[row[j]] += slope[j] * projected[j]
            elif abs(surplus[row[j]]) > 0:
                pending[count] = j
                count += 1
        if count == len(pending):  # Only NaN fixes nothing.
            break
        pending = pending[:count]
    return projected, y


@compiled
def _fill(
    row: Array, slope: Array, residual: Array, x: Array, lower: Array, upper: Array, order: Array
) -> None:
    for j in order:
        if row[j] >= 0 and residual[row[j]]:
            wanted = x[j] - residual[row[j]] / slope[j]
            new = min(max(wanted, lower[j]), upper[j])
            residual[row[j]], x[j] = slope[j] * (new - wanted), new
