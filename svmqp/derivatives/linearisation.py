"""The KKT conditions of a `Problem`, linearised at its optimum.

With terms r = Az + offset of curvature s, the rates of z, λ and coef solve

    Aᵀλ′ + [cost′ + A′ᵀλ + ridge′·coef] = −ridge·coef′   on the values, and 0 on free variables
    z′ = K·coef′ + [K′·coef]                              on the values
    Az′ + [A′z + offset′ − s′λ] = sλ′                     for each term whose λ is off its bounds
    λ′ = [bound′]                                         for each other term.

The brackets are the data, a `Change`. These are the KKT conditions of one more `Problem`, in which
each multiplier is either unbounded or fixed. So the finish solves it, for derivatives and adjoints.

A *weak* term is at its kink with λ on a bound. Its λ′ is bounded on one side, which makes the
system a QP on the critical cone. That is solved for each sign of the change, and there is a
derivative if the two solutions are opposite.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.certificate.report import INDEFINITE
from svmqp.derivatives.second_order import norm_definitions
from svmqp.derivatives.ties import Ties
from svmqp.derivatives.tolerances import ACCURACY, AGREED, PROXIMAL, TIED
from svmqp.errors import NotCertifiedError
from svmqp.problems.dual_form.dual import Dual, Level
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.problem import Point, Problem, UnknownFunction
from svmqp.problems.tolerances import TINY
from svmqp.reductions.centring import Centring
from svmqp.reductions.chain import ReductionChain
from svmqp.reductions.dualisation import Dualisation
from svmqp.runtime.clock import Clock
from svmqp.runtime.lazy import cached_property
from svmqp.solvers.finish import finish
from svmqp.solvers.indefinite import finish_indefinite
from svmqp.solvers.newton.rays import Infeasible, Unbounded


class Change(NamedTuple):
    """The rates of the KKT conditions while the point stays: the data of the linearised problem."""

    cost: Array
    """cost′ + A′ᵀλ + ridge′·coef."""
    values: Array
    """K′·coef, or X′w for the linear kernel, as a vector like z."""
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
    """The rate of each function's ridge, through the multipliers of bounds on its norm."""


class Linearisation(Ties):
    """Solves the linearised conditions at an optimum, for any `Change`."""

    def rate(self, change: Change, tight: Array) -> PointRate:
        """The rate of the optimum, if exactly the `tight` terms stay tight."""
        self.require_unique(tight)
        rate = self._solve(change, tight, weak=np.zeros_like(tight))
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
        up = self._solve(change, self.free, self.weak)
        if up and not self.weak.any():
            return up, self.free
        down = self._solve(change.reversed(), self.free, self.weak) if up else None
        if up is None or down is None:
            raise self.refusal(name, np.zeros_like(self.free))

        off_bound = np.maximum(
            np.abs(up.multipliers - change.bound), np.abs(down.multipliers + change.bound)
        )
        freed = self.weak & (off_bound > AGREED * np.abs(up.multipliers).max())
        if not self._are_opposite(up.z, down.z):
            raise self.refusal(name, freed)
        self.require_unique(self.free | freed)
        return up, self.free | freed

    def declared(self, rate: Point) -> tuple[Array, Array]:
        """The rates of z and λ in the declared problem, from those in the simplified one.

        The map between the two is linear up to the nearest kink, so a difference is exact.
        """
        point = self.point
        step = self._step_within_piece(rate)

        def declared_at(t: float) -> Point:
            z = point.z + t * rate.z
            multipliers = point.multipliers + t * rate.multipliers
            moved = replace(point, z=z, multipliers=multipliers)
            return self.outcome.reduction.declared_point(moved, exact=True)

        up = declared_at(step)
        down = declared_at(-step)
        return (up.z - down.z) / (2 * step), (up.multipliers - down.multipliers) / (2 * step)

    def _step_within_piece(self, rate: Point) -> float:
        """A quarter of the step along `rate` that reaches a kink, or changes z or λ by its size."""
        problem = self.problem
        term_rates = linear_part(problem.terms)(rate.z)
        excess_rates = term_rates - problem.curvature * rate.multipliers
        off_kink = ~(self.free | self.weak | self.straight) & (problem.lower < problem.upper)
        speeds = [
            rate.multipliers[self.free] / self.room[self.free],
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
        """Whether two rates of z move every term by opposite amounts."""
        A = linear_part(self.problem.terms)
        lengths = np.maximum(A.lengths(), TINY)
        gap = np.abs(A(up + down) / lengths).max()
        size = np.abs(A(up) / lengths).max()
        return bool(gap <= AGREED * size + TIED * self.level)

    # The linearised problem

    @cached_property
    def _norm_definitions(self) -> tuple[Affine, Array]:
        return norm_definitions(self.problem, self.point, self.outcome.norms)

    def _solve(self, change: Change, tight: Array, weak: Array) -> PointRate | None:
        """The rate of the optimum, or None if it has to jump.

        The `tight` terms stay tight. A `weak` term either leaves its kink or frees its multiplier.
        """
        problem = self.problem
        cost_on_values, w_shifts = self._without_costs_of_w(change)
        known_z = change.values.copy()
        for f, shift in w_shifts.items():
            known_z[f.columns] += _linear_values(f, shift)
        change = change._replace(cost=change.cost + cost_on_values)

        is_leader = self.leader == np.arange(len(tight))
        linearised = self._linearised(change, tight & is_leader, weak, known_z)
        point = self._optimum_of(linearised, change)
        if point is None:
            return None

        z = self.gauged(point.z) + known_z
        w_rates: list[Array | None] = []
        for f, w in zip(problem.functions, point.w, strict=True):
            if w is None:
                z[f.values] += f.embedding.gram.times(point.coef[f.values])
                w_rates.append(None)
            else:
                z[f.columns] += _linear_values(f, w)
                w_rates.append(w + w_shifts.get(f, 0.0))
        of_terms, of_definitions = np.split(point.multipliers, [len(tight)])
        of_terms = self.shared(of_terms)
        coef = linearised.coef(np.append(of_terms, of_definitions))
        coef += cost_on_values[: problem.n_values] / problem.ridges
        _, norm_slopes = self._norm_definitions
        ridges = 2 * of_definitions @ norm_slopes
        return PointRate(z, of_terms + change.slope, coef, tuple(w_rates), ridges)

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

    def _linearised(self, change: Change, tight: Array, weak: Array, known_z: Array) -> Problem:
        """The problem whose optimum is z′ − known_z.

        Its multipliers are λ′ − `change.slope`, followed by those of the norms' definitions.
        """
        problem = self.problem
        definitions, norm_slopes = self._norm_definitions

        cost = change.cost + problem.terms.adjoint(change.slope, problem.width)
        # A shift that no term notices must cost nothing, or the problem would be unbounded.
        cost -= self.gauge[1] @ (cost @ self.gauge[0])
        cost[problem.n_values :] *= problem.in_use[problem.n_values :]

        definitions = definitions._replace(offset=-norm_slopes @ change.norm_excess)
        terms = Affine.stack([problem.terms._replace(offset=change.offset), definitions])

        fixed = np.where(self.straight, 0.0, change.bound - change.slope)
        lower = np.where(tight | (weak & self.upper), -np.inf, fixed)
        upper = np.where(tight | (weak & ~self.upper), np.inf, fixed)
        curvature = np.where(tight | weak, problem.curvature, 0.0)
        return replace(
            problem,
            terms=terms._replace(offset=terms(known_z)),
            cost=cost,
            lower=np.append(lower, np.full(definitions.size, -np.inf)),
            upper=np.append(upper, np.full(definitions.size, np.inf)),
            curvature=np.append(curvature, np.zeros(definitions.size)),
            functions=tuple(replace(f, norms=()) for f in problem.functions),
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

        indefinite = self.outcome.report.convexity == INDEFINITE
        iterate = _solve_dual(dual, change.floor, self.degenerate, indefinite)
        if iterate is None:
            return None
        return centring.invert(dualisation.invert(iterate))


def linear_part(terms: Affine) -> Affine:
    """z ↦ Az, from z ↦ Az + offset."""
    return terms._replace(offset=np.zeros(terms.size))


def _linear_values(f: UnknownFunction, w: Array) -> Array:
    """The entries `f.columns` of z, for a function with the linear kernel and this w."""
    return np.vstack([f.embedding.gram.features @ w, w])[: len(f.columns)]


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
