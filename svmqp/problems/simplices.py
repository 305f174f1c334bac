"""Equalities that share no variable, such as Σⱼαᵢⱼ = C for each row i.

However many they are, each can be met, and its multiplier found, from its own variables.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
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

    def grouped(self) -> tuple[Array, Array]:
        """An order with each simplex's variables side by side, and where each group starts.

        A variable of no simplex is a group itself.
        """
        row, order = self.row, np.argsort(self.row, kind="stable")
        starts = (row[order] < 0) | (np.diff(row[order], prepend=-1) > 0)
        return order, np.flatnonzero(np.append(starts, True))

    def project(self, g: Array, sizes: Array, lower: Array, upper: Array, groups: Array) -> Array:
        """The step in these bounds that keeps them and minimises gᵀstep + ½Σstep²/size."""
        return _project(self.slope, g, sizes, lower, upper, groups)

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
    slope: Array, g: Array, sizes: Array, lower: Array, upper: Array, groups: Array
) -> Array:
    """By fixing variables on the side that overshoots more (Bitran and Hax, 1981)."""
    step, fixed = np.empty(len(g)), np.zeros(len(g), np.bool_)
    for group in range(len(groups) - 1):
        members, unsettled = range(groups[group], groups[group + 1]), True
        while unsettled:
            total = weight = surplus = 0.0
            for j in members:
                total += slope[j] * (step[j] if fixed[j] else -sizes[j] * g[j])
                weight += 0.0 if fixed[j] else slope[j] ** 2 * sizes[j]
            y, unsettled = total / weight if weight else 0.0, False
            for j in members:
                if not fixed[j]:
                    wanted = -sizes[j] * (g[j] + y * slope[j])
                    step[j] = min(max(wanted, lower[j]), upper[j])
                    surplus += slope[j] * (step[j] - wanted)
            for j in members:
                beyond = step[j] + sizes[j] * (g[j] + y * slope[j])
                on_bound = step[j] == lower[j] or step[j] == upper[j]
                if not fixed[j] and on_bound and slope[j] * beyond * surplus > 0:
                    fixed[j] = unsettled = True
    return step


@compiled
def _fill(
    row: Array, slope: Array, residual: Array, x: Array, lower: Array, upper: Array, order: Array
) -> None:
    for j in order:
        if row[j] >= 0 and residual[row[j]]:
            wanted = x[j] - residual[row[j]] / slope[j]
            new = min(max(wanted, lower[j]), upper[j])
            residual[row[j]], x[j] = slope[j] * (new - wanted), new
