"""The optimality conditions, linearised at a solution.

They are those of one more problem of the same form, in which each multiplier that is off its bounds
is free and each other one is given. So the finish solves it, for derivatives and adjoints alike.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.derivatives.face import solve_face
from svmqp.derivatives.second_order import definitions
from svmqp.derivatives.ties import Ties
from svmqp.derivatives.tolerances import AGREED, TIED
from svmqp.errors import NotCertifiedError
from svmqp.problems.affine import Affine
from svmqp.problems.problem import Function, Point, Problem
from svmqp.problems.tolerances import TINY
from svmqp.reductions.centring import Centring
from svmqp.reductions.chain import Chain
from svmqp.reductions.dualisation import Dualisation
from svmqp.runtime.lazy import cached_property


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
        arrays: dict[str, Any] = {
            name: -own for name, own in self._asdict().items() if type(own) is np.ndarray
        }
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
        shifts, spread = {}, np.zeros(problem.width)
        for f, own in ((f, own) for f, own in costs.items() if f.ridge):
            # A cost along the rows' mean goes on their values, where centring can take it up.
            gram, n = f.embedding.gram, len(f.values)
            mean = np.full(n, 1 / n) @ gram.features
            spread[f.values] = (along := mean @ own / (gram.diag.mean() or 1.0)) / n
            shifts[f] = (np.outer(mean, along) - own) / f.ridge
            direct[f.columns] += _linear_values(f, shifts[f])
        change = change._replace(cost=change.cost + spread)
        linearised = self._linearised(
            change, tight & (self.leader == np.arange(len(tight))), weak, direct
        )
        # A w that has no ridge is a free variable, so that its cost goes into the equalities.
        unpenalised = [own.ravel(order="F") for f, own in costs.items() if not f.ridge]
        centring = Chain([] if unpenalised else [Centring], linearised)
        dualisation = Dualisation(centring.reduced)
        dual, more = dualisation.reduced, np.hstack([0.0 * linearised.free_columns, *unpenalised])
        dual = replace(dual, e=dual.e + more / dualisation.ridge)
        if not (iterate := solve_face(dual, change.floor, self.degenerate, self.outcome)):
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
        own = self.shared(own)
        coef = linearised.coef(np.append(own, others)) + spread[: problem.n_values] / problem.ridges
        return Rate(z, own + change.slope, coef, tuple(weights), ridges)

    def _parts_repeats(self, change: Change) -> bool:
        scale = self.outcome.reduction.dualisation.scale
        own = self.problem.terms._replace(offset=change.offset)(change.values) / scale
        return bool(
            np.abs(own - own[self.leader]).max() > AGREED * np.abs(own).max(initial=change.floor)
        )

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
        if self.repeats.any() and self._parts_repeats(change):
            raise self.refusal(name)
        if not self.degenerate:
            return self.rate(change, self.free), self.free
        self.require_unique(self.free | self.weak)
        up = self._respond(change, self.free, self.weak)
        if up and not self.weak.any():
            return up, self.free
        down = up and self._respond(change.reversed(), self.free, self.weak)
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
        lengths = np.maximum(problem.terms.lengths(), TINY)
        speeds = [
            rate.multipliers[self.free] / self.room[self.free],
            residual[slack] / self.excess[slack],
            problem.terms._replace(offset=0 * residual)(rate.z) / lengths / self.level,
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
