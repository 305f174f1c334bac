"""The slope and curvature of a problem's losses, in the units of its `Dual`."""

import numpy as np

from formulations.contract import Array
from svmqp.problems.curves import Exponential
from svmqp.problems.problem import Problem
from svmqp.reductions.dualisation import Dualisation


class Losses:
    """`residual` is target − values − Eᵀy, and a loss's slope in it is the x that it asks for.

    On its steep side, a loss is its second-order expansion at an `edge`. That keeps it finite at
    any start, and the edge moves on as the multiplier grows.
    """

    def __init__(self, step: Dualisation) -> None:
        self.problem, self.scale = problem, _ = step.problem, step.scale
        self.to_x = -step.scale / step.ridge
        self.edges = [np.full(len(c.terms), c.loss.start) for c in problem.curves if c.loss]
        self.steep = any(c.loss and c.loss.steep for c in problem.curves)
        self._give = np.divide(
            1, problem.curvature, out=0 * self.scale, where=problem.curvature > 0
        )
        self.typical = self._give * self.scale * -self.to_x
        """A curvature for each loss, to use where its own says nothing."""
        units = [c.loss.unit / np.abs(self.scale[c.terms]).max() for c in problem.curves if c.loss]
        self.unit = float(min(units, default=np.inf))
        self._sums = _sums_of_exponentials(problem)

    def _excess(self, r: Array) -> Array:
        """For each term of a `log_sum_exp`, how far its variable is below its best value."""
        terms, columns, weights = self._sums
        top = np.full(self.problem.width, -np.inf)
        np.maximum.at(top, columns, r[terms])
        total = np.bincount(columns, weights * np.exp(r[terms] - top[columns]))
        return np.asarray(top[columns] + np.log(total[columns]))

    def normalised(self, residual: Array, y: Array) -> Array:
        """y with those variables at their best, which Newton's steps would find only slowly."""
        if len(columns := self._sums[1]):
            y, excess = y.copy(), self._excess(-self.scale * residual)
            y[self.problem.free_columns.searchsorted(columns)] += excess
        return y

    def slopes(self, residual: Array, x: Array | None = None) -> tuple[Array, Array]:
        """And their derivatives. A kink has zero for both. `x` is what the last model asked for."""
        problem, r = self.problem, -self.scale * residual
        if len(summed := self._sums[0]):
            r[summed] -= self._excess(r)
        slope, second = r * self._give, self._give.copy()
        for (loss, terms, columns), edge in zip(problem.curves, self.edges, strict=True):
            assert loss
            weight, u = problem.cost[columns], r[terms]
            at = np.where(loss.steep * (u - edge) > 0, edge, u) if loss.steep else u
            first, bend = loss.derivatives(at)
            first = first + bend * (u - at) if loss.steep else first
            if x is not None and loss.slopes[1] == np.inf:
                # Where a steep loss is flat, h″ is no guide: take the chord to x's own point.
                asked = np.nan_to_num(x[terms] / self.to_x[terms] / weight)
                asked = np.clip(asked, *loss.slopes)
                run = u - loss.argument(asked)
                far = np.abs(run) > (loss.unit if loss.steep else np.abs(u) / 2)
                chord = np.where(far, (first - asked) / run, 0.0)
                bend = np.maximum(np.where(bend < np.inf, bend, 0.0), chord)
            slope[terms], second[terms] = weight * first, weight * bend
        inside = np.clip(slope, problem.lower, problem.upper)
        return inside * self.to_x, np.where(inside == slope, second, 0.0) * self.scale * -self.to_x

    def advance(self, x: Array) -> None:
        """Move each edge to where the loss itself has this slope, if that is beyond it."""
        problem = self.problem
        for (loss, terms, columns), edge in zip(problem.curves, self.edges, strict=True):
            if loss and loss.steep:
                asked = x[terms] / self.to_x[terms] / problem.cost[columns]
                u = loss.argument(np.clip(asked, *loss.slopes))
                beyond = loss.steep * (u - edge) > 0
                edge[beyond] = u[beyond]


def _sums_of_exponentials(problem: Problem) -> tuple[Array, Array, Array]:
    """The terms exp(u − t) whose t is the reader's and is nowhere else; that t; and their weights
    over its cost."""
    weights, own = np.zeros(problem.terms.size), np.zeros(problem.width, bool)
    for loss, terms, columns in problem.curves:
        weights[terms] = problem.cost[columns] * isinstance(loss, Exponential)
    if not weights.any():
        return np.arange(0), np.arange(0), weights[:0]
    for block in problem.variables:
        own[block.span] = block.hidden and block.start >= problem.n_values
    rows, columns, entries, _ = problem.terms
    plain = (weights > 0) & np.isinf(problem.lower) & np.isinf(problem.upper)
    own[columns[~plain[rows] | (entries != -1)]] = False
    rows, columns, _, _ = problem.terms.entries((own & (problem.cost > 0))[columns])
    return rows, columns, weights[rows] / problem.cost[columns]
