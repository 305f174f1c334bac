"""The optimality conditions, linearised at a solution.

They are those of one more problem of the same form, in which each multiplier that is off its bounds
is free and each other one is given. So the finish solves it, for derivatives and adjoints alike.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.derivatives.expansion import definitions
from svmqp.derivatives.ties import Ties
from svmqp.derivatives.tolerances import ACCURACY, AGREED, REFINEMENTS, TIED
from svmqp.errors import NotCertifiedError
from svmqp.problems.affine import Affine
from svmqp.problems.dual import Dual, Level
from svmqp.problems.iterate import Iterate
from svmqp.problems.problem import Function, Point, Problem
from svmqp.problems.tolerances import TINY
from svmqp.reductions.centring import Centring
from svmqp.reductions.chain import Chain
from svmqp.reductions.dualisation import Dualisation
from svmqp.runtime.clock import Clock
from svmqp.runtime.lazy import cached_property
from svmqp.solvers.curved.steps import LinearStep, State
from svmqp.solvers.finish.active_set import Infeasible, Unbounded
from svmqp.solvers.finish.driver import finish


class Change(NamedTuple):
    """What moves the optimum, at first order."""

    cost: Array
    values: Array
    """What the functions' values gain while their coef stay, as a vector like z."""
    cost_of_w: dict[Function, Array]
    """Features × outputs, for each function with the linear kernel."""
    offset: Array
    bound: Array
    """Of the bound that each multiplier is on."""
    slope: Array
    """Of each smooth loss, while its argument stays."""
    stretch: Array
    """For each function, what 2·coefᵀvalues gains but ‖w‖² does not."""
    floor: float = 0.0
    """A change in g that is small beside this may be rounding error."""

    def reversed(self) -> "Change":
        costs = {f: -own for f, own in self.cost_of_w.items()}
        arrays: dict[str, Any] = {name: -own for name, own in self._asdict().items() if type(own) is np.ndarray}
        return self._replace(cost_of_w=costs, **arrays)


@dataclass(frozen=True, eq=False)
class Rate(Point):
    ridges: Array
    """Of each function's ridge, through the weights on its norms."""


class Linearisation(Ties):
    def _linearised(self, change: Change, tight: Array, weak: Array, direct: Array) -> Problem:
        """Its multipliers are the rates less `change.slope`, and then those of the definitions."""
        problem, (defining, slopes) = self.problem, self._definitions
        cost = change.cost + problem.terms.adjoint(change.slope, problem.width)
        cost -= self.gauge[1] @ (cost @ self.gauge[0])
        cost[problem.n_values :] *= problem.in_use[problem.n_values :]
        own = problem.terms._replace(offset=change.offset)
        terms = Affine.stack([own, defining._replace(offset=-slopes @ change.stretch)])
        given = np.where(self.straight, 0.0, change.bound - change.slope)
        free, functions = np.full(defining.size, np.inf), problem.functions
        return replace(
            problem,
            terms=terms._replace(offset=terms(direct)),
            cost=cost,
            lower=np.append(np.where(tight | (weak & self.upper), -np.inf, given), -free),
            upper=np.append(np.where(tight | (weak & ~self.upper), np.inf, given), free),
            curvature=np.append(problem.curvature * (tight | weak), np.zeros(defining.size)),
            functions=tuple(replace(f, norms=()) for f in functions),
        )

    @cached_property
    def _definitions(self) -> tuple[Affine, Array]:
        return definitions(self.problem, self.point, self.outcome.norms)

    def _respond(self, change: Change, tight: Array, weak: Array) -> Rate | None:
        """The rate of the optimum, while the `tight` terms stay so and the `weak` ones do as they
        must. None if the optimum has to jump."""
        problem, direct, costs = self.problem, change.values.copy(), change.cost_of_w
        shifts = {f: -own / f.ridge for f, own in costs.items() if f.ridge}
        for f, shift in shifts.items():
            direct[f.columns] += _linear_values(f, shift)
        linearised = self._linearised(change, tight, weak, direct)
        # A w that has no ridge is a free variable, so that its cost goes into the equalities.
        unpenalised = [own.ravel(order="F") for f, own in costs.items() if not f.ridge]
        centring = Chain([] if unpenalised else [Centring], linearised)
        dualisation = Dualisation(centring.reduced)
        dual, more = dualisation.reduced, np.hstack([0.0 * linearised.free_columns, *unpenalised])
        dual = replace(dual, e=dual.e + more / dualisation.ridge)
        if not (
            iterate := _solve(dual, change.floor, bool(self.outcome.reduction.simplified.curves))
        ):
            return None
        point = centring.invert(dualisation.invert(iterate))
        z, weights = self.gauged(point.z) + direct, []
        for f, w in zip(problem.functions, point.w, strict=True):
            if w is None:
                z[f.values] += f.embedding.gram.times(point.coef[f.values])
            else:
                z[f.columns] += _linear_values(f, w)
            weights.append(w if w is None else w + shifts.get(f, 0.0))
        own, others = np.split(point.multipliers, [len(tight)])
        ridges = 2 * others @ self._definitions[1]
        return Rate(z, own + change.slope, point.coef, tuple(weights), ridges)

    def rate(self, change: Change, tight: Array) -> Rate:
        self.require_unique(tight)
        if not (point := self._respond(change, tight, np.zeros_like(tight))):
            raise NotCertifiedError(
                "Rounding hides the derivative: the free support vectors are all but dependent. "
                "Scale the features, or use a smaller C."
            )
        return point

    def tangent(self, change: Change, name: str) -> tuple[Rate, Array]:
        """The derivative, and the terms that stay tight along it. At a degenerate point it is found
        from each side, as a QP on the critical cone, and exists if the two agree."""
        if not self.degenerate:
            return self.rate(change, self.free), self.free
        self.require_unique(self.free | self.weak)
        up, down = (self._respond(own, self.free, self.weak) for own in (change, change.reversed()))
        moved = np.zeros_like(self.free)
        if up and down:
            pushes = np.abs([up.multipliers - change.bound, down.multipliers + change.bound])
            moved = self.weak & (pushes.max(axis=0) > AGREED * np.abs(up.multipliers).max())
            terms = self.problem.terms._replace(offset=0 * change.offset)
            unit = np.maximum(terms.lengths(), TINY)
            gap, size = (np.abs(terms(z) / unit).max() for z in (up.z + down.z, up.z))
            if gap <= AGREED * size + TIED * self.level:
                self.require_unique(self.free | moved)
                return up, self.free | moved
        raise self.refusal(name, moved)

    def declared(self, rate: Point) -> tuple[Array, Array]:
        """The rates of z and of the multipliers in the problem as it was declared. The way back to
        it is linear up to the nearest kink."""
        point, problem = self.point, self.problem
        residual = problem.terms._replace(offset=-problem.curvature * rate.multipliers)(rate.z)
        slack = ~(self.free | self.weak | self.straight) & (problem.lower < problem.upper)
        speeds = [
            rate.multipliers[self.free] / self.room[self.free],
            residual[slack] / self.excess[slack],
            rate.z[: problem.n_values] / self.level,
            rate.multipliers / (np.abs(point.multipliers).max() or 1.0),
        ]
        h = 1 / (4 * np.abs(np.concatenate(speeds)).max() or 1.0)

        def at(t: float) -> Point:
            z, multipliers = point.z + t * rate.z, point.multipliers + t * rate.multipliers
            moved = replace(point, z=z, multipliers=multipliers)
            return self.outcome.reduction.declared_point(moved, exact=True)

        up, down = at(h), at(-h)
        return (up.z - down.z) / (2 * h), (up.multipliers - down.multipliers) / (2 * h)


def _linear_values(f: Function, w: Array) -> Array:
    return np.vstack([f.embedding.gram.features @ w, w])[: len(f.columns)]


def _by_conjugate_gradients(iterate: Iterate) -> None:
    """As the solver of smooth losses does, since all their rows are free and K may not fit."""
    give, clock = 1 / iterate.dual.curvature, Clock()
    (method := LinearStep(iterate.dual, give)).prepare(give, clock)
    for _ in range(REFINEMENTS):
        x, y, w = iterate.x, iterate.y, np.empty(0) if iterate.w is None else iterate.w
        slope = x - give * iterate.gradient()
        step = method(State(x, y, iterate.values, w), slope, AGREED, False, clock)
        iterate.move(x + step.x, None if iterate.w is None else step.w)
        iterate.y = y + step.y


@np.errstate(all="ignore")
def _solve(dual: Dual, level: float, smooth: bool) -> Iterate | None:
    """On the variables that can move, and the equalities that have one."""
    whole = Iterate(dual, np.clip(0.0, dual.lower, dual.upper), np.zeros(len(dual.e)))
    if len(moving := np.flatnonzero(dual.lower < dual.upper)):
        part = dual.subset(moving, whole.x)
        used = np.flatnonzero(abs(part.E) @ np.ones(len(moving)))
        own = {name: getattr(part, name) for name in ("target", "curvature", "lower", "upper")}
        part = Dual.of(part.gram, part.M, part.m, part.E[used], part.e[used], **own)
        inner = Iterate(part, whole.x[moving], whole.y[used])
        unmet = part.typical_diagonal * (part.E @ inner.x - part.e) / part.equation_sizes
        level = np.abs(np.append(inner.gradient(), unmet)).max(initial=level)
        inner.dual = replace(part, level=Level(np.array([level]), np.zeros((1, 1))))
        try:
            if smooth and inner.dual.curvature.all() and not inner.dual.bounded:
                _by_conjugate_gradients(inner)
            finish(inner, ACCURACY, Clock())
        except (Infeasible, Unbounded):
            return None
        inner.refresh()
        if not inner.violations().max() <= AGREED * level:
            return None
        whole.x[moving], whole.y[used], whole.w = inner.x, inner.y, inner.w
    reach = (abs(dual.E) @ np.abs(whole.x) + np.abs(dual.e)) / dual.equation_sizes
    allowed = AGREED * reach.max(initial=level / dual.typical_diagonal) * dual.equation_sizes
    return whole if (np.abs(dual.E @ whole.x - dual.e) <= allowed).all() else None
