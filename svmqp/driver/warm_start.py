"""From the optimum of one problem to a starting point for a related one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from formulations.contract import Array
from svmqp.driver.restating import by_name, iterate_with
from svmqp.driver.solution import Solution
from svmqp.kernels.gram import EPS
from svmqp.problems.affine import scatter
from svmqp.problems.coefficient_map import Selection
from svmqp.problems.inputs import Inputs
from svmqp.problems.iterate import Iterate
from svmqp.problems.tolerances import SAME
from svmqp.reductions.chain import Reduction

OVERGROWN = 0.6
"""A point whose best multiple is less than this is further from the optimum than zero is."""


@dataclass(frozen=True)
class WarmStart:
    """What an optimum passes on. Its arrays are the caller's rows × outputs."""

    coef: Array
    variables: Mapping[str, Array]
    multipliers: Mapping[str, Array]
    end: Array
    """+1 or −1 where coef is as large or as small as its bounds allow, and not zero."""
    simplified: Array | None = None
    """The multipliers of the simplified problem, while the rows stay the same."""
    values: Array | None = None
    """K·coef, if the kernel is to stay the same; NaN where it is not known."""
    travel: float = 0.0
    """Σ|Δcoef| since the values were last computed afresh."""

    @classmethod
    def of(cls, solution: Solution) -> "WarmStart":
        coef = solution.pull if solution.coef is None else solution.coef
        coef = coef.reshape(len(coef), -1)
        return cls(coef, solution.variables, solution.multipliers, np.zeros(coef.shape))

    @classmethod
    def at(cls, reduction: Reduction, iterate: Iterate, values: Array | None = None) -> "WarmStart":
        """`values` are those that a checker has computed; otherwise the iterate's own serve."""
        problem, spread = reduction.simplified, reduction.inputs.spread
        point, travel = reduction.simplified_point(iterate), iterate.travel * (values is None)
        coef, (least, most) = point.coef[problem.model_values], problem.coef_range()
        end = 1.0 * (coef >= most - SAME * np.abs(coef)) - (coef <= least + SAME * np.abs(coef))
        if not (M := _plain_selection(reduction)):
            values = None
        elif values is None and iterate.known_values is not None:
            values, copies = np.full(len(coef), np.nan), reduction.inputs.gram.copies
            values[M.point[M.in_kernel]] = iterate.values[M.in_kernel]
            values = spread(values if copies is None else values[copies], np.nan)
        names, end = by_name(reduction, point), spread(end * (coef != 0))
        return cls(spread(coef), *names, end, point.multipliers, values, travel)

    def taken(self, rows: Array) -> "WarmStart":
        """For a problem whose rows were these; −1 stands for a new row."""
        if np.array_equal(rows, np.arange(len(self.coef))):
            return self
        coef, end = (np.vstack([part, 0 * part[:1]])[rows] for part in (self.coef, self.end))
        values = None if self.values is None else np.append(self.values, np.nan)[rows]
        return replace(self, coef=coef, end=end, simplified=None, values=values)

    def kept(self, inputs: Inputs, rows: Array) -> "WarmStart":
        """With no coef outside these rows, and values to match. It is the optimum of `inputs`."""
        leaving = self.coef.any(axis=1) & ~np.isin(np.arange(len(self.coef)), rows)
        if not leaving.any():
            return self
        gram, gone, values = inputs.gram, np.flatnonzero(leaving[inputs.data.rows]), self.values
        if values is not None:
            lost = gram.product(gram.everything, gone, self.coef[leaving, 0])
            values = values - inputs.spread(lost)
        coef, end = (part * ~leaving[:, None] for part in (self.coef, self.end))
        travel = self.travel + float(np.abs(self.coef[leaving]).sum())
        return replace(self, coef=coef, end=end, simplified=None, values=values, travel=travel)

    def iterate(self, reduction: Reduction) -> Iterate | None:
        """A point near this optimum, or None if a cold start will be quicker.

        Coefficients on a bound follow it, and the others grow in proportion, because they are what
        cancels the first ones' sum.
        """
        problem, dual, inputs = reduction.simplified, reduction.dual, reduction.inputs
        everyone, rows = np.arange(inputs.shape[0]), inputs.data.rows
        start = self.taken(np.where(everyone < len(self.coef), everyone, -1))
        before, end, (least, most) = start.coef[rows], start.end[rows], problem.coef_range()
        if before.shape != least.shape:
            return None
        bound = np.where(end > 0, most, least)
        follows = (end != 0) & np.isfinite(bound) & (bound * before > 0)
        growth = float(np.median(bound[follows] / before[follows])) if follows.any() else 1.0
        growth = 1.0 if abs(growth - 1) < SAME else growth
        coefs = {problem.functions[0].name: np.where(follows, bound, growth * before)}
        multipliers = {name: growth * own for name, own in start.multipliers.items()}
        simplified = None if start.simplified is None else growth * start.simplified
        iterate = iterate_with(reduction, coefs, {}, start.variables, multipliers, simplified)
        iterate.clip()
        if start.values is not None and (M := _plain_selection(reduction)):
            _carry(iterate, M, growth * before[:, 0], growth * start.values[rows])
            iterate.travel += growth * start.travel
        x = iterate.x
        overgrown = growth > 2 and dual.target @ x < OVERGROWN * (iterate.values @ x)
        return None if overgrown else iterate


def _plain_selection(reduction: Reduction) -> Selection | None:
    """M, if the dual's values are those of the kernel on the rows, and are costly to compute."""
    dual, n = reduction.dual, reduction.inputs.data.n
    plain = reduction.centred is reduction.simplified and reduction.inputs.treatment != "repaired"
    plain &= len(dual.m) == n == reduction.simplified.n_values and dual.gram.features is None
    return dual.M if plain and isinstance(dual.M, Selection) else None


def _carry(iterate: Iterate, M: Selection, coef: Array, values: Array) -> None:
    """Set the iterate's values from `values` = K·coef, with kernel work only for what differs."""
    dual, now = iterate.dual, iterate.dual.coefficients(iterate.x)
    copies = dual.gram.copies
    change = now - (coef if copies is None else scatter(copies, coef, len(coef)))
    change[np.abs(change) <= 4 * EPS * np.abs(now)] = 0
    if 2 * np.count_nonzero(change) > np.count_nonzero(now):
        return
    known = np.where(M.in_kernel, values[M.point], 0.0) + dual.values(change)
    if len(unknown := np.flatnonzero(np.isnan(known))):
        known[unknown] = dual.subset(unknown).values(now)
    iterate.known_values, iterate.travel = known, float(np.abs(change).sum() + np.abs(now).sum())
