"""Forward mode: the derivative of a whole solution in one direction of one argument.

The rates of the problem's coefficients make a `Change`, and one linear solve turns that into z′,
λ′ and coef′. The rest follows from those:

    objective′ = the Lagrangian's rate at the fixed optimum        (the envelope theorem)
    g′(x) = Σ coefᵢ′·k(xᵢ, x) + Σ coefᵢ·k′(xᵢ, x) + b′

The second sum, which is what g gains while coef stays, is called its *drift* below.
"""

from typing import Any

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.derivatives.decision_rule import DecisionRule
from svmqp.derivatives.kernel_slopes import expansion
from svmqp.derivatives.linearisation import Change, Linearisation
from svmqp.derivatives.second_order import loss_slopes, loss_values
from svmqp.derivatives.tolerances import NEAR_ZERO
from svmqp.derivatives.variation import (
    Variation,
    expansion_rate,
    kernel_rate,
    loss_value_rates,
    point_rates,
    ridge_rates,
    term_rates,
)
from svmqp.driver.solution import Solution
from svmqp.kernels.functions import Kernel
from svmqp.kernels.gram import dense
from svmqp.problems.general_form.problem import Problem
from svmqp.runtime.threads import computing


class Derivative:
    """The rates of a solution's `coef`, `w`, `b` and `objective`, in the shapes that they have."""

    def __init__(
        self,
        solution: Solution,
        kkt: Linearisation,
        variation: Variation,
        name: str,
        step: Array,
        scale: float = 1.0,
    ) -> None:
        """In the argument `name`, along step/scale. `step` should be of the argument's size."""
        self._solution = solution
        self._kkt = kkt
        self._variation = variation
        self._name = name
        self._step = step
        self._scale = scale
        self._stencil = variation.stencil(name, step, simplified=True)

        curvature_rates = self._stencil(lambda problem: problem.curvature * ~problem.in_curve)
        self._change = self._change_of_conditions(curvature_rates)
        sign = variation.reduction.declaration.sign
        self.objective = sign * self._objective_rate(curvature_rates) / scale
        rate, self.tight = kkt.tangent(self._change, name)
        self._rate = rate

        model = kkt.problem.functions[0]
        b = (rate.z[model.intercept].sum(axis=0) / scale).reshape(model.shape)
        self.b: Any = b if model.shape else float(b)
        self.w = None if rate.w[0] is None else rate.w[0].reshape(-1, *model.shape) / scale
        self.coef: Array | None = None
        if solution.coef is not None and model.ridge:
            coef = rate.coef[kkt.problem.model_values].reshape(-1, *model.shape) / scale
            self.coef = variation.inputs.spread(coef)

    def __repr__(self) -> str:
        return f"Derivative({self._name}: objective={self.objective:.9g}, b={self.b})"

    @computing()
    def decision_function(self, X: Any, extras: Any = None) -> Array:
        """The rate of `solution.decision_function`."""
        rule = DecisionRule(self._solution.predictor, self._variation.inputs, X, extras)
        return self.of_decisions(rule)

    def of_decisions(self, rule: DecisionRule) -> Array:
        """The rate of the rule's decision values."""
        columns = rule.columns(self._kkt, self.tight)
        rates = {key: self._rate.z[entries] for key, entries in columns.items()}
        for j, f in enumerate(self._kkt.problem.functions):
            key = ("function", f.name)
            if key in rule.reads:
                b_rate = rates.get(key, 0.0)
                rates[key] = self._values_rate(j, rule.argument(f.name)) + b_rate
            rates["variable", f"{f.name}.norm2"] = self._norm2_rate(j)

        total = rule.along({key: rates[key].reshape(v.shape) for key, v in rule.reads.items()})
        if not rule.plain:  # The rule may read the argument itself.
            total += rule.rate(
                lambda t: rule({}, self._variation.moved(self._name, t * self._step)),
                self._variation.far(self._name, self._step),
            )
        return total / self._scale

    def _values_rate(self, j: int, new: Matrix) -> Array:
        """The rate of function j's ⟨w, φ(x)⟩ at new rows."""
        f = self._kkt.problem.functions[j]
        w_rate = self._rate.w[j]
        if w_rate is None:
            coef_rate = self._rate.coef[f.values]
            through_coef = expansion(f.embedding.kernel, new, f.embedding.points, coef_rate)
        else:
            through_coef = new @ w_rate
        return np.asarray(through_coef + self._drift(j, new))

    def _norm2_rate(self, j: int) -> Array:
        """The rate of function j's ‖w‖²: 2⟨w, w′⟩, or with a kernel 2·coefᵀ(z′ − ½K′·coef)."""
        point = self._kkt.point
        w = point.w[j]
        w_rate = self._rate.w[j]
        if w is not None and w_rate is not None:
            return np.asarray(2 * np.vdot(w, w_rate))
        values = self._kkt.problem.functions[j].values
        values_rate = self._rate.z[values] - self._change.values[values] / 2
        return np.asarray(2 * np.vdot(point.coef[values], values_rate))

    def _change_of_conditions(self, curvature_rates: Array) -> Change:
        """The rates of the KKT conditions while the point stays."""
        kkt = self._kkt
        rate_of = self._stencil
        problem = kkt.problem
        point = kkt.point

        def active_bounds(moved: Problem) -> Array:
            """The bound that each multiplier is on, or zero."""
            nearer = np.where(kkt.upper, moved.upper, moved.lower)
            return np.where(kkt.free | kkt.straight | np.isinf(nearer), 0, nearer)

        terms = term_rates(rate_of)
        cost = rate_of(lambda moved: moved.cost) + terms.adjoint(point.multipliers, problem.width)
        cost[: problem.n_values] += rate_of(lambda moved: moved.ridges) * point.coef

        gradient = problem.weights(point.multipliers)
        arguments = kkt.second_order.arguments
        values = loss_value_rates(rate_of, arguments)
        norm_excess = np.zeros(len(problem.functions))
        cost_of_w = {}
        for j, (f, w) in enumerate(zip(problem.functions, point.w, strict=True)):
            values[f.values] = self._drift(j)
            norm_excess[j] = np.vdot(point.coef[f.values], values[f.values])
            if w is not None:
                # The drift X′w leaves ‖w‖² as it is, whereas K′·coef adds coefᵀK′·coef to it.
                norm_excess[j] *= 2
                X_rate = point_rates(rate_of, j)
                cost_of_w[f] = 0 * w if X_rate is None else X_rate.T @ gradient[f.values]

        return Change(
            cost=cost,
            values=values,
            cost_of_w=cost_of_w,
            offset=terms(point.z) - curvature_rates * point.multipliers,
            bound=rate_of(active_bounds),
            slope=rate_of(lambda moved: loss_slopes(moved, arguments, gradient)),
            norm_excess=norm_excess,
            floor=NEAR_ZERO * kkt.level,
        )

    def _objective_rate(self, curvature_rates: Array) -> float:
        """The rate of the Lagrangian while the point stays, and multipliers follow their bounds."""
        kkt = self._kkt
        rate_of = self._stencil
        change = self._change
        multipliers = kkt.point.multipliers
        simplified = kkt.outcome.reduction.simplified
        gradient = simplified.weights(multipliers)

        def losses(moved: Problem) -> Array:
            """Each smooth loss times its weight μ, with both μ and the argument fixed."""
            return np.asarray(gradient * loss_values(moved, kkt.second_order.arguments))

        rate = ridge_rates(rate_of) @ np.array(kkt.outcome.norms) / 2
        rate += rate_of(lambda moved: moved.cost) @ kkt.point.z + rate_of(losses).sum()
        rate += rate_of(lambda moved: moved.constant)
        rate += multipliers @ (change.offset + curvature_rates * multipliers / 2)
        rate += change.bound @ kkt.excess
        for f, w in zip(kkt.problem.functions, kkt.point.w, strict=True):
            through_values = np.vdot(gradient[f.values], change.values[f.values])
            # An entry of K moves ‖w‖² as well as the values, which takes back half.
            rate += through_values / 2 if w is None else through_values
        return float(rate)

    def _drift(self, j: int, new: Matrix | None = None) -> Any:
        """The rate of function j's values while its coef, or its w, stays.

        They are the values at `new` rows, or by default at its own points.
        """
        point = self._kkt.point
        f = self._kkt.problem.functions[j]
        points = f.embedding.points
        coef = point.coef[f.values]
        X_rate = point_rates(self._stencil, j)
        through_kernel = kernel_rate(self._stencil, j, points if new is None else new, coef)
        if X_rate is None:
            return through_kernel
        if f.embedding.linear or f.embedding.precomputed:
            if new is not None:
                return through_kernel
            return X_rate @ (coef if point.w[j] is None else point.w[j])

        def arguments(t: float) -> tuple[Kernel, Matrix, Matrix]:
            """The kernel and its two arguments, with the function's points moved by t·X′."""
            moved = dense(points) + t * X_rate
            return f.embedding.kernel, moved if new is None else new, moved

        return through_kernel + expansion_rate(self._stencil, arguments, coef)
