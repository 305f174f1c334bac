"""The KKT conditions of a `Problem`, linearised at its optimum.

With terms r = Az + offset of curvature s, the rates of z, λ and coef solve

    Aᵀλ′ + [cost′ + A′ᵀλ + ridge′·coef] = −ridge·coef′   on the values, and 0 on free variables
    z′ = K·coef′ + [K′·coef]                              on the values
    Az′ + [A′z + offset′ − s′λ] = sλ′                     for each term whose λ is off its bounds
    λ′ = [bound′]                                         for each other term.

The brackets are the data, a `Change`. These are the KKT conditions of one more `Problem`, in which
each multiplier is either unbounded or fixed. So the finish solves it, for derivatives and adjoints.
`second_order` adds the terms for smooth losses and norms, and `middle` those for a b with a range.

A *weak* term is at its kink with λ on a bound. Its λ′ is bounded on one side, which makes the
system a QP on the critical cone. That is solved for each sign of the change, and there is a
derivative if the two solutions are opposite.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.certificate.report import INDEFINITE
from svmqp.derivatives.second_order import linear_part, linear_values
from svmqp.derivatives.ties import Ties
from svmqp.derivatives.tolerances import ACCURACY, AGREED, NEAR_ZERO, PROXIMAL, TIED
from svmqp.errors import NotCertifiedError
from svmqp.problems.dual_form.dual import Dual, Level, compact
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.general_form.problem import Point, Problem, UnknownFunction
from svmqp.problems.tolerances import TINY
from svmqp.reductions.centring import Centring
from svmqp.reductions.chain import ReductionChain
from svmqp.reductions.dualisation import Dualisation
from svmqp.runtime.clock import Clock
from svmqp.solvers.finish import finish
from svmqp.solvers.indefinite import finish_indefinite
from svmqp.solvers.newton.rays import Infeasible, Unbounded


class Change(NamedTuple):
    """The rates of the KKT conditions while the point stays: the data of the linearised problem."""

    cost: Array
    """cost′ + A′ᵀλ + ridge′·coef."""
    values: Array
    """A vector like z: K′·coef, or X′w for the linear kernel; and for a stand-in of a loss that is
    in a term, the rate of that loss while its argument stays."""
    cost_of_w: dict[UnknownFunction, Array]
    """The rate of the Lagrangian's gradient in w, for each function with the linear kernel."""
    offset: Array
    """A′z + offset′ − s′λ."""
    bound: Array
    """The rate of the bound that each multiplier is on."""
    slope: Array
    """The rate of each smooth loss's slope, while its argument stays."""
    norm_excess: Array
    """For each function, 2·coefᵀz′ less the rate of ‖w‖². It is zero unless K moves."""
    floor: float = 0.0
    """A change in g that is small beside this may be rounding error."""

    def reversed(self) -> "Change":
        """The change for a step to the other side."""
        return Change(
            cost=-self.cost,
            values=-self.values,
            cost_of_w={f: -cost for f, cost in self.cost_of_w.items()},
            offset=-self.offset,
            bound=-self.bound,
            slope=-self.slope,
            norm_excess=-self.norm_excess,
            floor=self.floor,
        )


@dataclass(frozen=True, eq=False)
class PointRate(Point):
    """The rates of a `Point`."""

    ridges: Array
    """The rate of each function's ridge, through the multipliers of its norms."""
    at_ends: Array
    """For each term, the force with which it holds b in the middle of its range.

    It is zero for a derivative, or else b would jump. An adjoint has some if the loss reads b."""


class Linearisation(Ties):
    """Solves the linearised conditions at an optimum, for any `Change`."""

    def rate(self, change: Change, tight: Array) -> PointRate:
        """The rate of the optimum, if exactly the `tight` terms stay tight."""
        self.require_unique(tight)
        rate = self._solve(change, tight, one_sided=False)
        if rate is None:
            raise NotCertifiedError(
                "Rounding hides the derivative: the free support vectors are all but dependent. "
                "Scale the features, or use a smaller C."
            )
        return rate

    def tangent(self, change: Change, name: str) -> tuple[PointRate, Array]:
        """The derivative in the argument `name`, and the terms that stay tight along it."""
        if self.repeats.any() and self._separates_repeats(change):
            raise self.refusal(name)
        if not self.degenerate:
            return self.rate(change, self.free), self.free

        self.require_unique(self.free | self.weak)
        up = self._solve(change, self.free, one_sided=True)
        if up is None:
            raise self.refusal(name, np.zeros_like(self.free))
        tight = self.free
        if self.one_sided:
            tight = tight | self._freed(change, name, up)
            self.require_unique(tight)
        if self._leaves_middle(change, up):
            raise self.refusal_of_middle(name)
        return up, tight

    def _freed(self, change: Change, name: str, up: PointRate) -> Array:
        """The weak terms whose multipliers leave their bounds, to either side.

        It raises an error unless the rate to the other side is the opposite of `up`.
        """
        down = self._solve(change.reversed(), self.free, one_sided=True)
        if down is None:
            raise self.refusal(name, np.zeros_like(self.free))
        off_bound = np.maximum(
            np.abs(up.multipliers - change.bound), np.abs(down.multipliers + change.bound)
        )
        freed = self.weak & (off_bound > AGREED * np.abs(up.multipliers).max())
        if not self._are_opposite(up.z, down.z) or self._pushes_b(down):
            raise self.refusal(name, freed)
        return np.asarray(freed)

    def _pushes_b(self, rate: PointRate) -> bool:
        """Whether the change tilts the objective along b's range, so that b jumps to one end."""
        floor = NEAR_ZERO * np.abs(self.point.multipliers).max()
        size = np.abs(rate.multipliers).max(initial=floor)
        return bool(np.abs(rate.at_ends).max() > AGREED * size)

    def _leaves_middle(self, change: Change, rate: PointRate) -> bool:
        """Whether b has a range, and its middle has no derivative along this change."""
        if not self.middle.conditions.size:
            return False
        problem = self.problem
        term_rates = problem.terms._replace(offset=change.offset)(rate.z)
        excess_rates = term_rates - problem.curvature * (rate.multipliers - change.slope)
        return self._pushes_b(rate) or self.middle.bends(excess_rates, change.floor)

    def declared(self, rate: Point) -> tuple[Array, Array]:
        """The rates of z and λ in the declared problem, from those in the simplified one.

        The map between the two is linear up to the nearest kink, so a difference is exact.
        """
        point = self.point
        # A tied multiplier that moves is put well inside its box, where the map is the same.
        width = self.problem.upper - self.problem.lower
        inward = np.minimum(width / 2, np.abs(point.multipliers).max() or 1.0)
        inward = np.where(self.tied & (rate.multipliers != 0), inward, 0.0)
        centre = point.multipliers + np.where(self.upper, -inward, inward)
        step = self._step_within_piece(rate, self.room + inward)

        def declared_at(t: float) -> Point:
            """The declared point after a step t along the rates."""
            z = point.z + t * rate.z
            multipliers = centre + t * rate.multipliers
            moved = replace(point, z=z, multipliers=multipliers)
            return self.outcome.reduction.declared_point(moved, exact=True)

        up = declared_at(step)
        down = declared_at(-step)
        return (up.z - down.z) / (2 * step), (up.multipliers - down.multipliers) / (2 * step)

    def _step_within_piece(self, rate: Point, room: Array) -> float:
        """A quarter of the step along `rate` that reaches a kink, or changes z or λ by its size.

        `room` is each multiplier's distance from its nearer bound.
        """
        problem = self.problem
        term_rates = linear_part(problem.terms)(rate.z)
        excess_rates = term_rates - problem.curvature * rate.multipliers
        off_kink = ~(self.free | self.weak | self.straight) & (problem.lower < problem.upper)
        moving = (self.free | self.tied) & (rate.multipliers != 0)
        speeds = [
            rate.multipliers[moving] / room[moving],
            excess_rates[off_kink] / self.excess[off_kink],
            term_rates / np.maximum(problem.terms.lengths(), TINY) / self.level,
            rate.multipliers / (np.abs(self.point.multipliers).max() or 1.0),
        ]
        return float(1 / (4 * np.abs(np.concatenate(speeds)).max() or 1.0))

    def _separates_repeats(self, change: Change) -> bool:
        """Whether the change moves the tight terms of repeated rows by different amounts."""
        scale = self.outcome.reduction.dualisation.scale
        moves = self.problem.terms._replace(offset=change.offset)(change.values) / scale
        apart = np.abs(moves - moves[self.leader]).max()
        return bool(apart > AGREED * np.abs(moves).max(initial=change.floor))

    def _are_opposite(self, up: Array, down: Array) -> bool:
        """Whether two rates of z are opposite in all that a prediction can read.

        Other variables may have a range, as the threshold inside a `sum_largest` has. Each entry is
        weighed by its effect on the terms.
        """
        problem = self.problem
        own_rule = self.outcome.reduction.inputs.formulation.declares("evaluate")
        readable = np.arange(problem.width) < problem.n_values
        for block in problem.variables:
            readable[block.span] |= own_rule and not block.hidden
        readable[problem.functions[0].intercept] = True
        A = linear_part(problem.terms).entries(readable[problem.terms.columns])
        lengths = np.maximum(problem.terms.lengths(), TINY)
        gap = np.abs(A(up + down) / lengths).max()
        size = np.abs(A(up) / lengths).max()
        return bool(gap <= AGREED * size + TIED * self.level)

    # The linearised problem

    def _solve(self, change: Change, tight: Array, one_sided: bool) -> PointRate | None:
        """The rate of the optimum, or None if it has to jump.

        The `tight` terms stay tight. In a `one_sided` rate, each weak term either leaves its kink
        or frees its multiplier. Otherwise its multiplier stays on its bound.
        """
        problem = self.problem
        cost_on_values, w_shifts = self._without_costs_of_w(change)
        known_z = change.values.copy()
        for f, shift in w_shifts.items():
            known_z[f.columns] += linear_values(f, shift)
        # The known part may cancel in every term, and leave only its rounding error there.
        floor = max(change.floor, NEAR_ZERO * float(np.abs(known_z).max()))
        change = change._replace(cost=change.cost + cost_on_values, values=known_z, floor=floor)

        linearised = self._linearised(change, tight, one_sided)
        point = self._optimum_of(linearised, change)
        if point is None:
            return None

        u = self.middle.gauge.fixed(point.z)
        w_rates: list[Array | None] = []
        for f, w in zip(problem.functions, point.w, strict=True):
            if w is None:
                u[f.values] += f.embedding.gram.times(point.coef[f.values])
                w_rates.append(None)
            else:
                u[f.columns] += linear_values(f, w)
                w_rates.append(w + w_shifts.get(f, 0.0))
        z = self.second_order.rates(u) + known_z

        added = self.second_order.added.of_terms
        count = len(tight)
        of_terms, of_added, of_middle = np.split(point.multipliers, [count, count + added.size])
        of_terms = self.shared(of_terms)
        coef = linearised.coef(np.concatenate([of_terms, of_added, of_middle]))
        coef += cost_on_values[: problem.n_values] / problem.ridges
        multipliers = of_terms + added.adjoint(of_added, count) + change.slope
        at_ends = self.middle.conditions.adjoint(of_middle, count)

        # So far coef and w have the rates of v, in w′ = v + τ·w.
        ridges = np.zeros(len(problem.functions))
        for j, (column, term) in self.second_order.radial.items():
            f = problem.functions[j]
            tau = u[column]
            coef[f.columns] += tau * self.point.coef[f.columns]
            ridges[j] = point.multipliers[term] - tau * f.ridge
            w = self.point.w[j]
            if w is not None:
                w_rates[j] = w_rates[j] + tau * w
        return PointRate(z, multipliers, coef, tuple(w_rates), ridges, at_ends)

    def _without_costs_of_w(self, change: Change) -> tuple[Array, dict[UnknownFunction, Array]]:
        """Each cost qᵀw of a penalised w, as a cost on the values and a known shift of w.

        A `Problem` has no cost on w, but ½·ridge·‖w‖² + qᵀw is a square about −q/ridge. The part
        of q along the rows' mean goes on their values instead, where centring can take it up.
        """
        cost_on_values = np.zeros(self.problem.width)
        shifts = {}
        for f, cost in change.cost_of_w.items():
            if not f.ridge:
                continue
            gram = f.embedding.gram
            n = len(f.values)
            mean = np.full(n, 1 / n) @ gram.features
            along_mean = mean @ cost / (gram.diag.mean() or 1.0)
            cost_on_values[f.values] = along_mean / n
            shifts[f] = (np.outer(mean, along_mean) - cost) / f.ridge
        return cost_on_values, shifts

    def _linearised(self, change: Change, tight: Array, one_sided: bool) -> Problem:
        """The QP whose optimum is the u of z′ = T·u + `change.values`.

        The multipliers of the problem's own terms are λ′ − `change.slope`, but for the parts that
        the added terms carry.
        """
        problem = self.problem
        second_order = self.second_order
        fixed = np.where(self.straight, 0.0, change.bound - change.slope)

        cost = change.cost + problem.terms.adjoint(change.slope, problem.width)
        # A shift that no term notices must cost nothing, or the problem would be unbounded.
        cost = second_order.costs(self.middle.gauge.neutral(cost))
        cost[problem.n_values :] *= self.qp.in_use[problem.n_values :]

        own_offset = problem.terms._replace(offset=change.offset)(change.values)
        of_added = second_order.added.of_terms(own_offset)
        of_middle = self.middle.conditions(own_offset - problem.curvature * fixed)
        offset = np.concatenate([own_offset, of_added, of_middle])
        for j, (column, term) in second_order.radial.items():
            # What is known of w′ has a part along w, which v must cancel.
            f = problem.functions[j]
            along_w = np.vdot(self.point.coef[f.columns], change.values[f.columns])
            offset[term] = along_w - change.norm_excess[j] / 2
            cost[column] -= f.ridge * offset[term]

        is_leader = self.leader == np.arange(len(tight))
        can_fall = self.padded(tight & is_leader, True)
        can_rise = can_fall.copy()
        if one_sided:
            can_fall |= self.padded(self.weak & self.upper, False)
            can_rise |= self.padded(self.weak & ~self.upper, False)
            can_fall[len(tight) + np.flatnonzero(second_order.added.one_sided)] = False
        return replace(
            self.qp,
            terms=self.qp.terms._replace(offset=offset),
            cost=cost,
            lower=np.where(can_fall, -np.inf, self.padded(fixed, 0.0)),
            upper=np.where(can_rise, np.inf, self.padded(fixed, 0.0)),
            curvature=np.where(can_fall | can_rise, self.qp.curvature, 0.0),
        )

    def _optimum_of(self, linearised: Problem, change: Change) -> Point | None:
        """Solve a linearised problem through its dual. None if it has no optimum."""
        # A w that has no ridge is a free variable, so its cost goes into the dual's equalities.
        unpenalised = [cost.ravel(order="F") for f, cost in change.cost_of_w.items() if not f.ridge]
        centring = ReductionChain([] if unpenalised else [Centring], linearised)
        dualisation = Dualisation(centring.reduced)
        added_costs = np.hstack([np.zeros(len(linearised.free_columns)), *unpenalised])
        dual = dualisation.reduced
        dual = replace(dual, e=dual.e + added_costs / dualisation.ridge)
        if len(self.middle.gauge.pivots):
            # These equalities follow from the others, but for rounding that no step could mend.
            kept = np.ones(len(dual.e))
            kept[linearised.free_columns.searchsorted(self.middle.gauge.pivots)] = 0
            dual = replace(dual, E=compact(dual.E * kept[:, None]), e=dual.e * kept)

        indefinite = self.outcome.report.convexity == INDEFINITE
        iterate = _solve_dual(dual, change.floor, self.singular, indefinite)
        if iterate is None:
            return None
        return centring.invert(dualisation.invert(iterate))


@np.errstate(all="ignore")
def _solve_dual(dual: Dual, level: float, singular: bool, indefinite: bool) -> Iterate | None:
    """The optimum of a dual in which most variables are fixed, or None if there is none.

    Residuals are relative to the size of the data, or to `level` if that is more.
    """
    whole = Iterate(dual, np.clip(0.0, dual.lower, dual.upper), np.zeros(len(dual.e)))
    moving = np.flatnonzero(dual.lower < dual.upper)
    if len(moving):
        part, equalities = _restricted(dual, moving, whole.x)
        start = Iterate(part, whole.x[moving], whole.y[equalities])
        unmet = part.typical_diagonal * (part.E @ start.x - part.e) / part.equation_sizes
        size = float(np.abs(np.append(start.gradient(), unmet)).max())
        level = max(level, size)
        # Data that are only rounding error may have no optimum. The start is then as good.
        optimum = _finished(start, size, singular, indefinite) or start
        if not optimum.violations().max() <= AGREED * level:
            return None
        whole.x[moving] = optimum.x
        whole.y[equalities] = optimum.y
        whole.w = optimum.w

    # The equalities that have only fixed variables must hold as well.
    sizes = (abs(dual.E) @ np.abs(whole.x) + np.abs(dual.e)) / dual.equation_sizes
    allowed = AGREED * sizes.max(initial=level / dual.typical_diagonal) * dual.equation_sizes
    return whole if (np.abs(dual.E @ whole.x - dual.e) <= allowed).all() else None


def _restricted(dual: Dual, moving: Array, x: Array) -> tuple[Dual, Array]:
    """The dual in the `moving` variables, with the rest at x; and the equalities that it keeps."""
    part = dual.subset(moving, x)
    equalities = np.flatnonzero(abs(part.E) @ np.ones(len(moving)))
    restricted = Dual.of(
        part.gram,
        part.M,
        part.m,
        part.E[equalities],
        part.e[equalities],
        target=part.target,
        curvature=part.curvature,
        lower=part.lower,
        upper=part.upper,
    )
    return restricted, equalities


def _finished(start: Iterate, size: float, singular: bool, indefinite: bool) -> Iterate | None:
    """The finish's optimum, to an accuracy that is relative to the `size` of the data."""
    dual = start.dual
    # No bound stops a step along a flat direction here, which rounding alone would make huge.
    least = PROXIMAL * np.maximum(dual.diagonal, dual.typical_diagonal) if singular else 0.0
    curvature = np.where(dual.curvature > 0, dual.curvature, least)
    level = Level(np.array([size]), np.zeros((1, 1)))
    iterate = Iterate(replace(dual, curvature=curvature, level=level), start.x, start.y)
    method = finish_indefinite if indefinite else finish
    try:
        method(iterate, ACCURACY, Clock())
    except (Infeasible, Unbounded):
        return None
    iterate.dual = dual
    iterate.refresh()
    return iterate
