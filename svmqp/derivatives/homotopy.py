"""A parametric active-set method for a dual whose bounds and linear terms move with t.

The basis always has a nonsingular KKT matrix. Where a pivot would make it singular, the optimum is
not unique at that t: the point crosses the optimal set until a second variable blocks, and both
pivot together. That is a jump in x for dependent rows, and a jump in b for an empty margin.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.derivatives.basis import Basis
from svmqp.derivatives.tolerances import PIVOT, ROUNDING, STALE, STANDSTILL, TIED, TIED_PIVOTS
from svmqp.problems.iterate import Iterate
from svmqp.runtime.clock import Clock


class Rates(NamedTuple):
    """Of the parts of a `Dual` that may move, for each unit of t."""

    target: Array
    m: Array
    e: Array
    lower: Array
    upper: Array


class Segment(NamedTuple):
    """From `start` on, the `basic` entries of x and y are `at` + (t − start)·`rate`."""

    start: float
    basic: Array
    at: Array
    rate: Array
    changed: Array
    """The variables that are on another `side` than in the segment before."""
    side: Array
    """−1 for the lower bound, +1 for the upper, and 0 for neither."""


class DeadEnd(Exception):
    """Nothing blocks a jump, so that there is no optimum any further."""


class Stalled(Exception):
    """Rounding keeps the pivots from getting past a tie."""


class Homotopy:
    """u is x followed by y, and G is the gradient of the Lagrangian in both."""

    def __init__(self, iterate: Iterate, rates: Rates, start: float) -> None:
        dual, x, gradient = iterate.dual, iterate.x, iterate.gradient()
        self.basis, self.t, self.start = Basis(dual), start, start
        self.level, rest = dual.level(iterate.y), np.zeros(len(dual.e) + 1)
        self.ends = np.array(
            [np.append(dual.lower, rest - np.inf), np.append(dual.upper, rest + np.inf)]
        )
        self.end_rates = np.array([np.append(rates.lower, rest), np.append(rates.upper, rest)])
        self.fixed = (self.ends[0] == self.ends[1]) & (self.end_rates[0] == self.end_rates[1])
        side = 1.0 * (x == dual.upper) - (x == dual.lower)
        side = np.where(dual.lower == dual.upper, np.where(gradient < 0, 1.0, -1.0), side)
        self.side = np.append(side, rest) * ~self.fixed
        self.loose = np.flatnonzero(((self.side == 0) & ~self.fixed)[:-1])
        """On no bound and yet not basic. Each enters as soon as its gradient would leave zero."""
        self.u = np.concatenate([x, iterate.y / self.basis.scale, [0]])
        self.G = np.append(gradient, rest) * np.abs(self.side)
        self.follow = np.where(self.side > 0, *self.end_rates[::-1]) * np.abs(self.side)
        own = dual.values(rates.m) - rates.target
        self.driven = np.concatenate([own, -rates.e * self.basis.scale, [0]])
        self.driven_size = self.basis.dual.gram.lengths @ np.abs(rates.m)
        self._tiebreak: Array | None = None
        self._draw = np.random.default_rng(0)
        self._refresh()

    def _refresh(self) -> None:
        """`pushed` is G's rate if the basic variables stood still."""
        self.pushed, self._travel = self.basis.times(self.follow) + self.driven, 0.0

    def segments(self, end: float) -> Iterator[Segment]:
        basis, clock, pivots = self.basis, Clock(), 0
        before, units = (
            np.zeros(len(self.u)),
            np.concatenate([np.ones(basis.dual.size), basis.scale]),
        )
        while self.t < end:
            clock.tick()
            if self._travel > STALE * np.abs(self.follow).sum():
                self._refresh()
            basic, du = basis.variables.copy(), self.follow.copy()
            du[basic] = own = basis.solve(-self.pushed[basic])
            dG = self.pushed + own @ basis.rows
            step, j, side = self._blocker(du, dG, moving=True)
            last, step = step >= end - self.t - TIED * abs(end), min(step, end - self.t)
            if last or step > TIED * abs(self.t):
                sides, used = self._sides(du, step), basic[basic < basis.empty]
                changed = np.flatnonzero(sides != before)
                at, rate = self.u[used] * units[used], du[used] * units[used]
                yield Segment(self.t, used, at, rate, changed, sides[changed])
                before, pivots = sides, 0
            if (pivots := pivots + 1) > TIED_PIVOTS * len(du) or not np.isfinite(step):
                raise Stalled
            self.t = end if last else self.t + step
            self.u += step * du
            self.G += step * dG
            if not last:
                self._leave(j, side) if side else self._enter(j, dG[j])

    def _bounds(self, variables: Array | int) -> Array:
        return np.asarray(
            self.ends[:, variables] + (self.t - self.start) * self.end_rates[:, variables]
        )

    def _sides(self, du: Array, step: float) -> Array:
        """Halfway through a step. An equality may keep a basic variable on its bound."""
        basic, sides = self.basis.variables, self.side.copy()
        bounds = self._bounds(basic) + step / 2 * self.end_rates[:, basic]
        u = self.u + step / 2 * du
        on = np.abs(u[basic] - bounds) <= STANDSTILL * np.abs(u[: self.basis.dual.size]).sum()
        sides[basic] = 1.0 * on[1] - on[0]
        return np.asarray(sides)

    def _blocker(
        self, du: Array, dG: Array, moving: bool, entering: int | None = None
    ) -> tuple[float, int, int]:
        """How far the point can go; the variable that stops it; and the side of the bound that it
        reaches, or 0 if its gradient reaches zero. The bounds move too if t is `moving`."""
        basis, size, count = self.basis, self.basis.dual.size, len(du)
        basic = basis.variables if entering is None else np.append(basis.variables, entering)
        lengths, speed = basis.lengths, np.abs(du)
        noise = (STANDSTILL if moving else PIVOT) * (lengths @ speed + moving * self.driven_size)
        rate = self.side * dG
        rate[self.loose] = np.abs(dG[self.loose])
        near = np.flatnonzero(rate > noise * lengths)
        slack = -self.side[near] * self.G[near]
        slack[slack <= ROUNDING * (self.level + (lengths @ np.abs(self.u)) * lengths[near])] = 0

        closing = (du[basic] - moving * self.end_rates[:, basic]) * _OUTWARD
        room = (self._bounds(basic) - self.u[basic]) * _OUTWARD
        room[room <= ROUNDING * np.abs(self.u[:size]).max()] = 0
        end, slot = np.nonzero(closing > PIVOT * speed[:size].max() + STANDSTILL * speed.max())
        places = np.concatenate([near, (end + 1) * count + basic[slot]])
        rates = np.concatenate([rate[near], closing[end, slot]])
        steps = np.concatenate([slack, room[end, slot]]) / rates
        if not len(steps):
            return np.inf, basis.empty, 0
        if steps[first := steps.argmin()] > 0:
            self._tiebreak = None
        else:
            # As if each tied variable had an infinitesimal random slack, which rules out a cycle.
            if self._tiebreak is None:
                self._tiebreak = self._draw.uniform(1, 2, 3 * count)
            tied = np.flatnonzero(steps == 0)
            shares = self._tiebreak[places[tied]] / rates[tied]
            first = tied[shares.argmin()]
            self._tiebreak[:count] -= shares.min() * rate
            self._tiebreak.reshape(3, -1)[1:, basic] -= shares.min() * closing
            self._tiebreak[places[first] % count :: count] = 0
            np.maximum(self._tiebreak, 0, out=self._tiebreak)
        kind, j = divmod(int(places[first]), count)
        return float(steps[first]), j, (0, -1, 1)[kind]

    def _set_side(self, j: int, side: int, row: Array) -> None:
        rate = self.end_rates[int(side > 0), j] if side else 0.0
        if change := rate - self.follow[j]:
            self.pushed += change * row
            self._travel += abs(change)
        if side:
            self.u[j] = self._bounds(j)[int(side > 0)]
        self.side[j], self.follow[j], self.G[j] = side, rate, 0.0
        self.loose = self.loose[self.loose != j]

    def _jump(self, du: Array, dG: Array, entering: int | None = None) -> tuple[int, int]:
        step, j, side = self._blocker(du, dG, False, entering)
        if step == np.inf:
            raise DeadEnd
        self.u += step * du
        self.G += step * dG
        return j, side

    def _enter(self, j: int, slope: float) -> None:
        basis, row = self.basis, self.basis.row(j)
        du, size = np.zeros(len(row)), basis.dual.size
        du[basis.variables] = own = basis.solve(-row[basis.variables])
        du[j] = 1.0
        self._set_side(j, 0, row)
        if abs(row @ du) > ROUNDING * (basis.lengths @ np.abs(du)) ** 2:
            return basis.exchange({j: row})
        # Either x moves and keeps w, or y moves and keeps x.
        dG = row + own @ basis.rows
        if j < size:
            du[size:] = dG[:size] = 0
        else:
            du[:size] = dG[size:] = 0
        sign = np.sign(slope) * (-1 if j < size else 1)
        k, side = self._jump(sign * du, sign * dG, j)
        other = row if k == j else basis.row(k)
        self._set_side(k, side, other)
        if not side:
            basis.exchange({j: row, k: other})
        elif k != j:
            basis.exchange({j: row}, k)

    def _leave(self, j: int, side: int) -> None:
        basis, size = self.basis, self.basis.dual.size
        slot, du = basis.variables == j, np.zeros(len(self.u))
        du[basis.variables] = own = basis.solve(-side * slot.astype(float))
        self._set_side(j, side, basis.rows[slot.argmax()])
        if abs(du[j]) * basis.lengths[j] ** 2 > PIVOT:
            return basis.exchange({}, j)
        # The equalities pinned it, so y moves until another variable can take its place.
        du[:size] = 0
        k, _ = self._jump(du, own @ basis.rows)
        row = basis.row(k)
        self._set_side(k, 0, row)
        basis.exchange({k: row}, j)


_OUTWARD = np.array([[-1.0], [1.0]])
