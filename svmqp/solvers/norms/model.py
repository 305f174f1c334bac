"""The QP that stands for a problem with norms: its other terms, and a tangent for each norm."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

import numpy as np

from formulations.contract import Array
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.problem import Point, Problem
from svmqp.problems.tolerances import SAME
from svmqp.solvers.norms.of_residuals import Quotient, QuotientTangent, ResidualTangent
from svmqp.solvers.norms.of_weights import WeightColumns, WeightTangent
from svmqp.solvers.norms.tangent import NormTangent


class TangentModel:
    """Gives one `qp` after another. Smooth losses in the objective stay in it as they are.

    Its z has the problem's values, those at each û, the problem's other variables, and then new
    ones. A stand-in for a norm is a free variable in it. Its terms are those of the problem that
    no tangent replaces, followed by each tangent's own.

    `ridge` is the first ridge of every norm, and `level` is the size of g.
    """

    def __init__(self, problem: Problem, ridge: float, level: float) -> None:
        self.problem = problem
        self._level = level
        self._largest_multiplier = 0.0
        added_values = sum(f.values.shape[1] ** 2 for f in problem.functions if f.norms)
        self._columns = np.arange(problem.width)
        """The index in the QP's z of each entry of the problem's."""
        self._columns[problem.n_values :] += added_values
        self._terms = problem.terms._replace(columns=self._columns[problem.terms.columns])
        self._new_variables = count(problem.width + added_values)
        self._kept = np.ones(problem.terms.size, bool)

        self.tangents = [*self._tangents_of_functions(ridge), *self._tangents_of_terms(ridge)]
        self._width = next(self._new_variables)
        self._of_weights = [each for each in self.tangents if isinstance(each, WeightTangent)]
        self.size = int(np.count_nonzero(self._kept))
        """The number of the problem's own terms in the QP."""

    def _tangents_of_functions(self, ridge: float) -> Iterator[NormTangent]:
        """The tangents of each ‖w‖ ≤ N and, where ‖w‖² has a stand-in S, of N² ≤ S."""
        new_values = count(self.problem.n_values)
        for place, function in enumerate(self.problem.functions):
            if not function.norms:
                continue
            stand_ins = {power: int(self._columns[column]) for column, power in function.norms}
            bound = stand_ins[1] if 1 in stand_ins else next(self._new_variables)
            k = function.values.shape[1]
            at_direction = np.reshape(list(islice(new_values, k * k)), (k, k))
            columns = WeightColumns(bound, next(self._new_variables), at_direction)
            tangent = WeightTangent(ridge, self.problem, place, columns, self._level)
            yield tangent
            if 2 in stand_ins:
                one = Affine.constant(np.ones(1))
                square = Quotient(Affine.select(bound, 1), one, Affine.select(stand_ins[2], 1))
                yield QuotientTangent(ridge, square, tangent.natural_length)

    def _tangents_of_terms(self, ridge: float) -> Iterator[NormTangent]:
        """The tangents of the norms of residuals. It takes the terms they replace off `_kept`."""
        for curve in self.problem.norm_curves:
            for stand_in in np.unique(curve.columns):
                inside = curve.terms[curve.columns == stand_in]
                quotient = self._as_quotient(inside, stand_in)
                if quotient:
                    self._kept[quotient.written_as] = False
                    yield QuotientTangent(ridge, quotient)
                else:
                    self._kept[inside] = False
                    columns = int(self._columns[stand_in]), next(self._new_variables)
                    yield ResidualTangent(ridge, inside, self._terms.take(inside), *columns)

    def _as_quotient(self, inside: Array, stand_in: int) -> Quotient | None:
        """The norm as a `Quotient`, if its only use is ‖(2u, T − v)‖ ≤ T + v for a variable T."""
        problem = self.problem
        uses, _, factors, _ = problem.terms.entries(problem.terms.columns == stand_in)
        if len(uses) != 1 or factors[0] != 1 or problem.cost[stand_in] or len(inside) < 2:
            return None
        is_inequality = problem.lower[uses] == 0 and problem.upper[uses] == np.inf
        if problem.curvature[uses] or not is_inequality:
            return None
        total = Affine.select(self._columns[stand_in], 1).minus(self._terms.take(uses))
        difference = self._terms.take(inside[-1:])
        T = Affine.sum_of([total, difference]).times(0.5).canonical()
        if len(T.columns) != 1 or T.offset.any():
            return None
        v = total.minus(difference).times(0.5).canonical()
        return Quotient(self._terms.take(inside[:-1]).times(0.5), v, T, np.append(inside, uses))

    def qp(self) -> Problem:
        """The QP of the tangents as they now stand."""
        problem, kept = self.problem, self._kept
        terms = Affine.stack([self._terms.only(kept), *(each.terms() for each in self.tangents)])
        cost = np.zeros(self._width)
        cost[self._columns] = problem.cost

        functions = list(problem.functions)
        parts = [terms]
        for tangent in self._of_weights:
            functions[tangent.place] = function = tangent.model()
            per_t = np.zeros(self._width)
            per_t[function.columns] = tangent.values
            parts.append(_column(terms, per_t, tangent.columns.t))
            cost[tangent.columns.t] = cost @ per_t

        curvature = np.concatenate([each.curvature() for each in self.tangents])
        new_origins = problem.origin[-1] + 1 + np.arange(len(curvature))
        losses = [curve for curve in problem.declared_curves if curve.loss]
        return replace(
            problem,
            terms=Affine.sum_of(parts).canonical(),
            lower=np.append(problem.lower[kept], np.where(curvature > 0, -np.inf, 0.0)),
            upper=np.append(problem.upper[kept], np.full(len(curvature), np.inf)),
            curvature=np.append(problem.curvature[kept], curvature),
            cost=cost,
            origin=np.append(problem.origin[kept], new_origins),
            functions=tuple(functions),
            declared_curves=tuple(c._replace(columns=self._columns[c.columns]) for c in losses),
        )

    def multipliers(self, of_qp: Array) -> Array:
        """The problem's multipliers from the QP's, with zero on the terms inside norms."""
        multipliers = np.zeros(self.problem.terms.size)
        multipliers[self._kept] = of_qp[: self.size]
        return multipliers

    def measure(self, optimum: Point) -> float:
        """Take in the QP's optimum, and return the largest error that a norm has there."""
        self._optimum = optimum
        with_own_terms = replace(optimum, multipliers=self.multipliers(optimum.multipliers))
        largest = float(np.abs(optimum.multipliers[: self.size]).max(initial=0))
        self._largest_multiplier = max(self._largest_multiplier, largest)
        start = self.size
        for tangent in self.tangents:
            end = start + len(tangent.curvature())
            tangent.measure(with_own_terms, optimum.multipliers[start:end])
            start = end
        return float(np.max([tangent.error for tangent in self.tangents]))

    def advance(self) -> Point:
        """Move each tangent to the last optimum, and return that as a start for the next QP."""
        start = self._optimum
        multipliers = [tangent.advance(start) for tangent in self.tangents]
        kept = start.multipliers[: self.size]
        return replace(start, multipliers=np.concatenate([kept, *multipliers]))

    def solution(self) -> Point:
        """The last optimum as a point of the problem."""
        optimum = self._optimum
        solution = Point(
            optimum.z.copy(),
            self.multipliers(optimum.multipliers),
            optimum.coef[: self.problem.n_values].copy(),
            tuple(None if w is None else w.copy() for w in optimum.w),
        )
        for tangent in self.tangents:
            tangent.write(solution)

        # The rounds only tend to an optimum of zero, where nothing is left to compare errors with.
        if np.abs(solution.multipliers).max() <= SAME * self._largest_multiplier:
            solution.multipliers[:] = 0
        if all(tangent.vanishes for tangent in self._of_weights):
            solution.z[np.abs(solution.z) <= SAME * self._level] = 0
        return replace(solution, z=solution.z[self._columns])

    def slack_functions(self) -> list[int]:
        """The places of the functions on whose w no force acts. Nothing then fixes their coef."""
        return [each.place for each in self._of_weights if each.state == "slack"]


def _column(terms: Affine, per_unit: Array, variable: int) -> Affine:
    """The entries on a variable that moves z by `per_unit`, as A·per_unit."""
    no_offset = np.zeros(terms.size)
    entries = terms._replace(offset=no_offset)(per_unit)
    rows = np.flatnonzero(entries)
    return Affine(rows, np.full(len(rows), variable), entries[rows], no_offset)
