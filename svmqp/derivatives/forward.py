"""The derivative of a solution in one direction."""

from typing import Any

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.derivatives.kernel_slopes import expansion
from svmqp.derivatives.linearisation import Change, Linearisation
from svmqp.derivatives.rule import Rule
from svmqp.derivatives.second_order import loss_slopes
from svmqp.derivatives.tolerances import NEAR_ZERO
from svmqp.derivatives.variation import (
    Variation,
    expansion_rate,
    kernel_rate,
    point_rates,
    term_rates,
)
from svmqp.driver.solution import Solution
from svmqp.kernels.functions import Kernel
from svmqp.kernels.gram import dense
from svmqp.problems.problem import Problem
from svmqp.runtime.threads import computing


class Derivative:
    """The rates of a solution's `coef`, `w`, `b` and `objective`, in the shapes that they have."""

    def __init__(
        self,
        solution: Solution,
        at: Linearisation,
        variation: Variation,
        name: str,
        step: Array,
        unit: float = 1.0,
    ) -> None:
        """`step` is `unit` times the one that the derivative is for."""
        self._solution, self._at, self._variation = solution, at, variation
        self._name, self._step, self._unit = name, step, unit
        self._stencil = variation.stencil(name, step, simplified=True)
        self._change, objective = self._linearised()
        self._rate, self.tight = at.tangent(self._change, name)

        rate, model = self._rate, at.problem.functions[0]
        b = (rate.z[model.intercept].sum(axis=0) / unit).reshape(model.shape)
        self.b: Any = b if model.shape else float(b)
        self.objective = objective / unit
        self.w = None if rate.w[0] is None else rate.w[0].reshape(-1, *model.shape) / unit
        coef = rate.coef[at.problem.model_values].reshape(-1, *model.shape) / unit
        defined = solution.coef is not None and model.ridge
        self.coef = variation.inputs.spread(coef) if defined else None

    def _linearised(self) -> tuple[Change, float]:
        """The rates of the optimality conditions at the point as it is, and of the Lagrangian,
        which by the envelope theorem is that of the objective."""
        at, stencil, problem = self._at, self._stencil, self._at.problem
        z, multipliers, norms = at.point.z, at.point.multipliers, np.array(at.outcome.norms)

        def linear_costs(own: Problem) -> Array:
            filled = z.copy()
            for curve in own.curves:
                filled[curve.columns] = curve.value(at.arguments[curve.terms])
            return np.asarray(own.cost * filled)

        terms = term_rates(stencil)
        softening = stencil(lambda own: own.curvature * ~own.in_curve) * multipliers
        residual = terms(z) - softening
        given = ~(at.free | at.straight)
        bound = stencil(lambda own: np.where(given, np.where(at.upper, own.upper, own.lower), 0))
        slope = stencil(lambda own: loss_slopes(own, at.arguments))
        cost = stencil(lambda own: own.cost) + terms.adjoint(multipliers, problem.width)

        objective = stencil(lambda own: np.array([f.ridge for f in own.functions])) @ norms / 2
        objective += stencil(linear_costs).sum() + stencil(lambda own: own.constant)
        objective += multipliers @ (residual + softening / 2) + bound @ at.excess
        stretch = np.zeros(len(norms))
        cost[: problem.n_values] += stencil(lambda own: own.ridges) * at.point.coef
        values, cost_of_w = np.zeros(problem.width), {}
        for j, (f, w) in enumerate(zip(problem.functions, at.point.w, strict=True)):
            pull, values[f.values] = problem.weights(multipliers)[f.values], self._drift(j, None)
            # An entry of K moves ‖w‖² as well as the values, which takes back half.
            objective += np.vdot(pull, values[f.values]) / (2 if w is None else 1)
            stretch[j] = np.vdot(at.point.coef[f.values], values[f.values]) * (
                1 if w is None else 2
            )
            if w is not None:
                rates = point_rates(stencil, j)
                cost_of_w[f] = 0 * w if rates is None else rates.T @ pull
        of_terms = residual, bound, slope
        change = Change(cost, values, cost_of_w, *of_terms, stretch, NEAR_ZERO * at.level)
        return change, float(objective)

    def _drift(self, j: int, new: Any) -> Any:
        """The rate of a function's values, at new rows or its own points, if its coef stayed."""
        f, point = self._at.problem.functions[j], self._at.point
        points, coef = f.embedding.points, point.coef[f.values]
        rates = point_rates(self._stencil, j)
        flat = f.embedding.linear or f.embedding.precomputed
        drift = kernel_rate(self._stencil, j, points if new is None else new, coef)
        if rates is None or (flat and new is not None):
            return drift
        if flat:
            return rates @ (coef if point.w[j] is None else point.w[j])

        def arguments(t: float) -> tuple[Kernel, Matrix, Matrix]:
            moved = dense(points) + t * rates
            return f.embedding.kernel, moved if new is None else new, moved

        return drift + expansion_rate(self._stencil, arguments, coef)

    @computing()
    def decision_function(self, X: Any, extras: Any = None) -> Array:
        """The rate of `solution.decision_function`."""
        return self.under(Rule(self._solution.predictor, self._variation.inputs, X, extras))

    def under(self, rule: Rule) -> Array:
        point, rate = self._at.point, self._rate
        moves = {key: rate.z[own] for key, own in rule.columns(self._at, self.tight).items()}
        for j, f in enumerate(self._at.problem.functions):
            w, dw, coef, points = point.w[j], rate.w[j], rate.coef[f.values], f.embedding.points
            if (key := ("function", f.name)) in rule.reads:
                new = rule.argument(f.name)
                own = expansion(f.embedding.kernel, new, points, coef) if dw is None else new @ dw
                moves[key] = own + self._drift(j, new) + moves.get(key, 0.0)
            if w is None or dw is None:
                w, dw = point.coef[f.values], (rate.z - self._change.values / 2)[f.values]
            moves["variable", f"{f.name}.norm2"] = np.asarray(2 * np.vdot(w, dw))
        rates = rule.along({key: moves[key].reshape(own.shape) for key, own in rule.reads.items()})
        if not rule.plain:
            rates += rule.rate(
                lambda t: rule({}, self._variation.moved(self._name, t * self._step)),
                self._stencil.far,
            )
        return rates / self._unit

    def __repr__(self) -> str:
        return f"Derivative({self._name}: objective={self.objective:.9g}, b={self.b})"
