"""Moves a function's points by their mean μ, where free variables such as b can take up ⟨μ, w⟩.

Shifted features then keep their digits, and a kernel need be positive only where Σcoef = 0.
"""

from dataclasses import replace

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import Gram
from svmqp.problems.affine import scatter
from svmqp.problems.problem import Point, Problem
from svmqp.problems.tolerances import SAME

MOST_INTERCEPTS = 256
"""With no b, up to this many free variables are tried in its place, as thresholds are."""


class Centring:
    """w = w′ + total·μ, where the equalities fix total = Σcoef. The optimum moves by a constant."""

    @classmethod
    def apply(cls, problem: Problem) -> list["Centring"]:
        steps: list[Centring] = []
        for place, function in enumerate(problem.functions):
            centred = not _has_term_on_b(problem) and function.embedding.gram.centred()
            if centred and (absorbing := _absorbing(problem, place)):
                steps.append(cls(problem, place, *absorbing, centred))
                problem = steps[-1].reduced
        return steps

    def __init__(
        self,
        problem: Problem,
        place: int,
        columns: Array,
        rates: Array,
        totals: Array,
        centred: tuple[Gram, Array, Array],
    ) -> None:
        """Adding 1 to output j's values has the effect of adding rates[:, j] to z[columns]."""
        gram, overlap, mean = centred
        self.place, self.function = place, problem.functions[place]
        self.columns, self.rates, self.totals, self.mean = columns, rates, totals, mean
        shift = np.zeros(problem.n_values)
        own = self.function.columns
        shift[own] = np.outer(np.concatenate([overlap, mean])[: len(own)], totals)
        embedding = replace(self.function.embedding, treatment="plain", known=gram)
        functions = list(problem.functions)
        functions[place] = replace(self.function, embedding=embedding)
        terms = problem.terms._replace(offset=problem.value_terms(shift))
        self.reduced = replace(problem, terms=terms, functions=tuple(functions))

    def invert(self, point: Point) -> Point:
        point = self._with_w_moved(point, 1.0)
        return replace(point, z=self._z_moved(point, -1.0))

    def restrict(self, point: Point) -> Point:
        return self._with_w_moved(replace(point, z=self._z_moved(point, 1.0)), -1.0)

    def _with_w_moved(self, point: Point, sign: float) -> Point:
        w = list(point.w)
        if (own := w[self.place]) is not None:
            w[self.place] = own + sign * np.outer(self.mean, self.totals)
        return replace(point, w=tuple(w))

    def _z_moved(self, point: Point, sign: float) -> Array:
        z, w = point.z.copy(), point.w[self.place]
        overlap = self.mean @ (point.coef[self.function.values] if w is None else w)
        z[self.columns] += sign * self.rates @ overlap
        return z


def _has_term_on_b(problem: Problem) -> bool:
    """As where b is penalised. It then takes up no shift, which spares a pass over the points."""
    (model, *others), (rows, columns, _, _) = problem.functions, problem.terms
    if others or model.intercept.size != 1 or not len(problem.lone_terms.rows):
        return False
    return not problem.slopes[rows[columns == model.intercept.item()]].all()


def _absorbing(problem: Problem, place: int) -> tuple[Array, Array, Array] | None:
    """The free variables that can undo a shift in each output, their rates, and each Σcoef."""
    function, terms = problem.functions[place], problem.terms
    columns = function.intercept.ravel() if len(function.intercept) else problem.free_columns
    if len(columns) > max(MOST_INTERCEPTS, function.intercept.size):
        return None
    A = terms.matrix(problem.width)[:, columns]
    normal, rates = (A.T @ A).toarray(), []
    for values in function.values.T:
        rows, _, entries, _ = terms.entries(np.isin(terms.columns, values, kind="table"))
        response, size = (scatter(rows, part, terms.size) for part in (entries, np.abs(entries)))
        rates.append(np.linalg.lstsq(normal, response @ A)[0])
        size += abs(A) @ np.abs(rates[-1])
        if (np.abs(response - A @ rates[-1]) > SAME * size).any():
            return None
    drift = np.array(rates) @ problem.cost[columns] - problem.cost[function.values].sum(axis=0)
    drift[np.abs(drift) <= SAME * np.abs(problem.cost[function.values]).sum(axis=0)] = 0
    if (function.norms or not function.ridge) and drift.any():
        return None
    return columns, np.array(rates).T, drift / (function.ridge or 1.0)
