"""Gathers a row's own variables and terms into one loss, and conjugates it.

However a convex piecewise linear-quadratic loss of one argument is spelt, its conjugate is a sum
of box variables: one for each kink and one for each quadratic stretch.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from formulations.contract import Array
from svmqp.problems.affine import Affine
from svmqp.problems.problem import Block, Point, Problem
from svmqp.problems.tolerances import NEGLIGIBLE, SAME, TINY
from svmqp.reductions.subgradients import Losses, Path, trace

MAX_TERMS, MAX_VARIABLES = 64, 16
"""Anything larger ties many rows together, and is no loss of one row."""


class _Gathered(NamedTuple):
    """Where the losses stand in the problem, and the units in which `Losses` holds them."""

    terms: Array
    columns: Array
    leader: Array
    """The term whose residual, without the loss's own variables, is the argument."""
    argument_unit: Array
    slope_unit: Array
    variable_unit: Array
    multiplier_unit: Array


class LossConjugation:
    """Piece k of a loss is anchored at the end nearest to slope zero, so that a variable is exactly
    zero while the loss has not reached its piece."""

    @classmethod
    def apply(cls, problem: Problem) -> list["LossConjugation"]:
        steps: list[LossConjugation] = []
        place = np.arange(problem.terms.size)
        for where, losses in _gather(problem):
            for path in trace(losses):
                some = _Gathered(*(part[path.which] for part in where))
                some = some._replace(terms=place[some.terms], leader=place[some.leader])
                step = cls(problem, some, losses.at(path.which), path)
                # A loss with no kink and no curvature leaves no term, and a dual needs a variable.
                if step.reduced.terms.size:
                    steps.append(step)
                    problem = step.reduced
                    place = np.maximum(np.cumsum(step.survives) - 1, 0)[place]
        return steps

    def __init__(self, problem: Problem, where: _Gathered, losses: Losses, path: Path) -> None:
        self.where, self.losses = where, losses
        self.bounds = problem.lower[where.terms], problem.upper[where.terms]
        count, _, k = losses.B.shape
        self.rate, self.run = path.rate, path.rate[..., 0]
        self.rise = np.where(self.run < 1 - NEGLIGIBLE, 1 - self.run, 0.0)
        self.boxed = self.rise > 0
        self._per_rise = 1 / np.where(self.boxed, self.rise, np.inf)
        # π = θ − s is zero at this θ.
        flat = path.start[..., 0] * self._per_rise
        anchor = np.clip(flat, path.breaks[:, :-1], path.breaks[:, 1:])
        self.at = path.start + anchor[..., None] * path.rate
        slopes = anchor - self.at[..., 0]
        self.span = path.breaks[:, :-1] - anchor, path.breaks[:, 1:] - anchor
        for values in (self.at, slopes, *self.span):
            values[np.abs(values) < NEGLIGIBLE] = 0
        self.box = [np.where(self.boxed, end, 0) * self.rise for end in self.span]
        home = np.arange(count), np.abs(slopes).argmin(axis=1)
        self.slopes = slopes - slopes[home][:, None]

        terms = problem.terms
        own = np.zeros(problem.width, bool)
        own[where.columns] = True
        self.argument = terms.entries(~own[terms.columns]).take(where.leader)
        self.survives = np.ones(terms.size, bool)
        self.survives[where.terms] = False
        piece, loss = np.nonzero(self.boxed.T)
        self.pieces = loss, piece
        pieces = self.argument.take(loss)
        s_unit, unit = where.argument_unit, where.slope_unit
        pieces = pieces._replace(offset=pieces.offset - s_unit[loss] * self.at[loss, piece, 0])

        self.base = base = slopes[home] * unit
        cost = np.where(own, 0.0, problem.cost) + self.argument.adjoint(base, problem.width)
        multipliers = self.at[home][:, 1 + k :]
        value = (multipliers * (losses.h - losses.curvature * multipliers / 2)).sum(axis=1)
        first = start = problem.constraints[-1].span.stop
        blocks: list[Block] = []
        for size in self.boxed.sum(axis=0)[self.boxed.any(axis=0)]:
            name = f"piece {len(blocks) + 1}"
            blocks.append(Block(name, start, (int(size),), hidden=True))
            start += int(size)

        def extended(kept: Array, added: Array) -> Array:
            return np.concatenate([kept[self.survives], added])

        curvature = self.run * self._per_rise * (s_unit / unit)[:, None]
        self.reduced = replace(
            problem,
            terms=Affine.stack([terms.only(self.survives), pieces]).canonical(),
            lower=extended(problem.lower, self.box[0][self.pieces] * unit[loss]),
            upper=extended(problem.upper, self.box[1][self.pieces] * unit[loss]),
            curvature=extended(problem.curvature, curvature[self.pieces]),
            cost=cost,
            constant=problem.constant
            + float(value @ (s_unit * unit) + base @ self.argument.offset),
            constraints=(*problem.constraints, *blocks),
            origin=extended(problem.origin, np.arange(first, start)),
        )

    def _locate(self, reduced: Array) -> tuple[Array, Array, Array]:
        """On each piece: θ at the loss's slope, from the anchor; how far that slope lies outside
        the piece; and the size of the numbers that gave it."""
        loss = self.pieces[0]
        added = reduced[len(reduced) - len(loss) :] / self.where.slope_unit[loss]
        total = np.bincount(loss, added, len(self.at))[:, None]
        position, size = total - self.slopes, np.abs(total) + np.abs(self.slopes)
        outside = np.abs(position - np.clip(position, *self.box))
        return position * self._per_rise, outside, size

    def invert(self, point: Point) -> Point:
        multipliers, z = self._multipliers(point.multipliers), point.z.copy()
        z[self.where.columns] = self._variables(point.z, point.multipliers)
        return replace(point, z=z, multipliers=multipliers)

    def restrict(self, point: Point) -> Point:
        """The pieces take up the loss's slope in turn."""
        where = self.where
        slope = (self.losses.a * point.multipliers[where.terms] / where.multiplier_unit).sum(axis=1)
        pieces = np.clip((slope - self.base / where.slope_unit)[:, None] - self.slopes, *self.box)
        added = pieces[self.pieces] * where.slope_unit[self.pieces[0]]
        return replace(point, multipliers=np.append(point.multipliers[self.survives], added))

    def _multipliers(self, reduced: Array) -> Array:
        theta, outside, size = self._locate(reduced)
        # Past the ends of the path, a box piece extrapolates, so that a wrong multiplier shows.
        preference = outside + ~self.boxed * (outside + TINY)
        on = np.arange(len(theta)), preference.argmin(axis=1)
        first = 1 + self.losses.B.shape[2]
        at, rate = self.at[on][:, first:], self.rate[on][:, first:]
        scaled = at + theta[on][:, None] * rate
        rounding = SAME * (np.abs(at) + np.abs(rate) * (size * self._per_rise)[on][:, None])
        values = scaled * self.where.multiplier_unit
        for bound, exact in zip((self.losses.lower, self.losses.upper), self.bounds, strict=True):
            values = np.where(np.abs(scaled - bound) <= rounding, exact, values)
        full = np.zeros(len(self.survives))
        full[self.survives] = reduced[: np.count_nonzero(self.survives)]
        full[self.where.terms] = values
        return full

    def _variables(self, z: Array, reduced: Array) -> Array:
        """Of the points on the path that have the loss's slope, take the nearest in s."""
        theta, outside, size = self._locate(reduced)
        ahead = (self.argument(z) / self.where.argument_unit)[:, None] - self.at[..., 0]
        theta = np.clip(np.where(self.boxed, theta, ahead), *self.span)
        consistent = outside <= outside.min(axis=1, keepdims=True) + SAME * size
        miss = np.where(consistent, np.abs(ahead - theta * self.run), np.inf)
        on = np.arange(len(theta)), miss.argmin(axis=1)
        own = slice(1, 1 + self.losses.B.shape[2])
        scaled = self.at[on][:, own] + theta[on][:, None] * self.rate[on][:, own]
        return np.asarray(scaled * self.where.variable_unit)


def _gather(problem: Problem) -> Iterator[tuple[_Gathered, Losses]]:
    """The groups of terms that share variables of their own and have one argument between them."""
    terms, degree = problem.terms, problem.degrees
    own = problem.slacks() & (degree > 0) & (degree <= MAX_TERMS)
    if not own.any():
        return
    # A variable in the terms of several rows, as a threshold is, belongs to their arguments.
    on_rows = terms.entries(problem.term_rows[terms.rows] >= 0)
    own &= ~on_rows.shared(problem.term_rows, problem.width)
    inner, outer = terms.entries(own[terms.columns]), terms.entries(~own[terms.columns])
    nodes = terms.size + problem.width
    links = (np.ones(len(inner.rows)), (inner.rows, terms.size + inner.columns))
    count, component = connected_components(sparse.csr_array(links, (nodes, nodes)), directed=False)
    of_term, of_column = component[: terms.size], component[terms.size :]
    m, k = np.bincount(of_term, minlength=count), np.bincount(of_column, minlength=count)
    small = (m > 0) & (m <= MAX_TERMS) & (k > 0) & (k <= MAX_VARIABLES)
    small[of_term[problem.in_curve]] = False

    # Terms have the same argument if their outer parts are proportional at two random points.
    outer = outer._replace(offset=np.zeros(terms.size))
    probes = np.array([outer(z) for z in np.random.default_rng(0).normal(size=(2, problem.width))])
    size, B = outer.lengths(), inner.matrix(problem.width)
    for shape in np.unique(np.column_stack([m, k])[small], axis=0):
        alike = (m == shape[0]) & (k == shape[1])
        rows, columns = _members(of_term, alike, shape[0]), _members(of_column, alike, shape[1])
        leader = rows[np.arange(len(rows)), (size[rows] > 0).argmax(axis=1)]
        lead = probes[:, leader, None]
        a = (probes[:, rows] * lead).sum(axis=0) / np.maximum((lead**2).sum(axis=0), TINY)
        single = (np.abs(probes[:, rows] - a * lead) <= SAME * size[rows]).all(axis=(0, 2))
        single &= size[leader] > 0
        if single.any():
            rows, columns = rows[single], columns[single]
            grid = np.broadcast_arrays(rows[:, :, None], columns[:, None, :])
            entries = B[grid[0].ravel(), grid[1].ravel()].reshape(grid[0].shape)
            yield _in_units(problem, rows, columns, leader[single], a[single], entries)


def _members(groups: Array, chosen: Array, size: int) -> Array:
    """A row for each of the chosen groups, which all have this size."""
    members = np.flatnonzero(chosen[groups])
    return members[np.argsort(groups[members], kind="stable")].reshape(-1, size)


def _in_units(
    problem: Problem, rows: Array, columns: Array, leader: Array, a: Array, B: Array
) -> tuple[_Gathered, Losses]:
    """Scale each loss so that its numbers are near 1, whatever C and the targets are."""
    h = problem.terms.offset[rows] - a * problem.terms.offset[leader, None]
    length = np.maximum(np.abs(a), np.abs(B).max(axis=2))
    a, B, h = a / length, B / length[..., None], h / length
    height = np.abs(B).max(axis=1)
    B, cost = B / height[:, None], problem.cost[columns] / height
    lower, upper = problem.lower[rows] * length, problem.upper[rows] * length
    curvature = problem.curvature[rows] / length**2

    sizes = np.abs(np.concatenate([cost, lower, upper], axis=1))
    unit = sizes.max(axis=1, where=np.isfinite(sizes), initial=0, keepdims=True)
    curved = curvature.max(axis=1, keepdims=True)
    s_unit = np.abs(h).max(axis=1, keepdims=True)
    s_unit = np.where(s_unit > 0, s_unit, np.where(curved * unit > 0, curved * unit, 1.0))
    unit = np.where(unit > 0, unit, s_unit / np.where(curved > 0, curved, s_unit))
    units = s_unit[:, 0], unit[:, 0], s_unit / height, unit / length
    scaled = h / s_unit, lower / unit, upper / unit, curvature * unit / s_unit, cost / unit
    return _Gathered(rows, columns, leader, *units), Losses(a, B, *scaled)
