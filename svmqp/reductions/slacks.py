"""Eliminates a variable that stands in just two terms: αᵢ + μᵢ = C becomes αᵢ ≤ C."""

from dataclasses import replace

import numpy as np

from formulations.contract import Array
from formulations.errors import NoSolutionError
from svmqp.problems.affine import Affine
from svmqp.problems.curves import Power
from svmqp.problems.problem import Block, Point, Problem


class IdleSigns:
    """Drops ξ ≥ 0 where ξ only eases constraints and costs |ξ|ᵖ, so that it is never negative."""

    @classmethod
    def apply(cls, problem: Problem) -> list["IdleSigns"]:
        if not problem.declared_curves:
            return []
        powers = [c.terms for c in problem.curves if isinstance(c.loss, Power) and c.loss.p > 1]
        if not (powers and problem.only_losses):
            return []
        rows, columns, entries, offset = problem.terms
        alone = ((problem.terms.counts() == 1) & (offset == 0))[rows]
        power = alone & np.isin(rows, np.concatenate(powers))
        eases = (entries < 0) & ((problem.lower == 0) & (problem.upper == np.inf))[rows]
        slack = problem.slacks() & (problem.cost == 0)
        slack &= np.bincount(columns, power, problem.width) > 0
        slack[columns[~(power | eases)]] = False
        idle = rows[alone & eases & slack[columns]]
        return [cls(problem, ~np.isin(np.arange(problem.terms.size), idle))] if len(idle) else []

    def __init__(self, problem: Problem, survives: Array) -> None:
        self.survives = survives
        own = {
            name: getattr(problem, name)[survives]
            for name in ("lower", "upper", "curvature", "origin")
        }
        self.reduced = replace(problem, terms=problem.terms.only(survives), **own)

    def invert(self, point: Point) -> Point:
        multipliers = np.zeros(len(self.survives))
        multipliers[self.survives] = point.multipliers
        return replace(point, multipliers=multipliers)

    def restrict(self, point: Point) -> Point:
        return replace(point, multipliers=point.multipliers[self.survives])


class SlackElimination:
    """Stationarity in the variable gives the dropped multiplier as shift + slope × the kept one."""

    @classmethod
    def apply(cls, problem: Problem) -> list["SlackElimination"]:
        steps: list[SlackElimination] = []
        slacks = problem.slacks()
        waiting = [block for block in problem.variables if block.size and slacks[block.start]]
        while True:
            twice = problem.degrees == 2
            # Later variables first: an atom's own comes after those of its argument.
            block = next((b for b in reversed(waiting) if twice[b.span].any()), None)
            if block is None:
                return steps
            waiting.remove(block)
            rows, columns = problem.terms.rows, problem.terms.columns
            twice[: block.start] = twice[block.span.stop :] = False
            places = twice.take(columns).nonzero()[0]
            pairs = places[columns[places].argsort(kind="stable")].reshape(-1, 2).T.copy()
            # Variables that share a term would have to be eliminated one after another.
            usable = (np.bincount((own := rows[pairs]).ravel()) == 1)[own].all(axis=0)
            length = problem.terms.counts()[own]
            if problem.curves:  # A smooth loss is kept, and can take only a box from the other.
                one_flat = (problem.curvature[own] == 0).any(axis=0) & problem.only_losses
                usable &= ~problem.in_curve[own].any(axis=0) | one_flat
                length = np.where(problem.in_curve[own], np.inf, length)
            if usable.any():
                kept, dropped = np.where(length[0] >= length[1], pairs, pairs[::-1])
                steps.append(cls(problem, block, kept[usable], dropped[usable]))
                problem = steps[-1].reduced

    def __init__(self, problem: Problem, block: Block, kept: Array, dropped: Array) -> None:
        """`kept` and `dropped` are the places of each variable's two entries in `problem.terms`."""
        terms = problem.terms
        self.problem = problem
        self.columns = terms.columns[kept]
        self.kept, self.dropped = terms.rows[kept], terms.rows[dropped]
        self.entries = terms.values[kept], terms.values[dropped]
        self.shift = -problem.cost[self.columns] / self.entries[1]
        self.slope = -self.entries[0] / self.entries[1]
        self.limits = problem.lower[self.dropped], problem.upper[self.dropped]
        self.ends = [(limit - self.shift) / self.slope for limit in self.limits]
        self.survives = np.ones(terms.size, bool)
        self.survives[self.dropped] = False

        lower, upper = problem.lower.copy(), problem.upper.copy()
        lower[self.kept] = np.maximum(lower[self.kept], np.minimum(*self.ends))
        upper[self.kept] = np.minimum(upper[self.kept], np.maximum(*self.ends))
        if (lower > upper).any():
            raise NoSolutionError(
                f"The primal is unbounded: its objective falls without limit along {block.name}. "
                "Check the sign of its cost and of the constraints on it."
            )
        self.pinned = (lower == upper)[self.kept]
        curvature, curved = problem.curvature.copy(), problem.curvature[self.dropped]
        curvature[self.kept] += curved * self.slope**2

        # The dropped term joins the kept one, times slope, and the objective, times shift.
        others = np.ones(len(terms.rows), bool)
        others[kept] = others[dropped] = False
        rest = terms.entries(others)
        shift, slope, into = np.zeros(terms.size), np.ones(terms.size), np.arange(terms.size)
        shift[self.dropped], slope[self.dropped] = self.shift, self.slope
        into[self.dropped] = self.kept
        cost, shifted = problem.cost.copy(), rest.entries(shift[rest.rows] != 0)
        if len(shifted.rows):  # Summed in pairs: a running sum would leave Σcoef = 0 unmet.
            cost += shifted.times(shift).total().canonical().adjoint(np.ones(1), problem.width)
        cost[self.columns] = 0
        offset = terms.offset.copy()
        offset[self.kept] += self.slope * (offset[self.dropped] - curved * self.shift)
        moved = Affine(into[rest.rows], rest.columns, rest.values * slope[rest.rows], offset)
        merged = moved.only(self.survives)
        self.reduced = replace(
            problem,
            terms=merged if self.survives[rest.rows].all() else merged.canonical(),
            lower=lower[self.survives],
            upper=upper[self.survives],
            curvature=curvature[self.survives],
            cost=cost,
            constant=problem.constant + float(shift @ terms.offset - curved @ self.shift**2 / 2),
            origin=problem.origin[self.survives],
        )

    def invert(self, point: Point) -> Point:
        problem, multipliers = self.problem, np.zeros(len(self.survives))
        multipliers[self.survives] = point.multipliers
        own = multipliers[self.kept]
        other = self.shift + self.slope * own
        for end, limit in zip(self.ends, self.limits, strict=True):
            other = np.where(own == end, limit, other)  # Exactly on the bound, despite rounding.
        multipliers[self.dropped] = other

        # The variable makes a term tight: the one whose multiplier is off its bounds.
        z = point.z.copy()
        z[self.columns] = 0
        missing = problem.tight_residuals(multipliers) - problem.terms(z)
        by_kept = missing[self.kept] / self.entries[0]
        by_dropped = missing[self.dropped] / self.entries[1]
        can_fall, can_rise = self.limits[0] < other, other < self.limits[1]
        # With no cost both are on a bound, and the choice must leave the other term satisfied.
        excess = (by_kept - by_dropped) * self.entries[1]
        broken = self.pinned & np.where(excess > 0, can_rise, can_fall)
        z[self.columns] = np.where((can_fall & can_rise) | broken, by_dropped, by_kept) + 0.0
        return replace(point, z=z, multipliers=multipliers)

    def restrict(self, point: Point) -> Point:
        return replace(point, multipliers=point.multipliers[self.survives])
