"""Newton's method on the primal, for a linear kernel whose every loss is smooth.

The primal is then piecewise quadratic in (w, y), and a few steps end on the optimum's own piece.
"""

import numpy as np

from formulations.contract import Array
from svmqp.problems.dual import Dual
from svmqp.problems.iterate import Iterate
from svmqp.runtime.clock import Clock
from svmqp.solvers import tuning
from svmqp.solvers.native.normal_equations import NormalEquations


def newton(
    dual: Dual,
    clock: Clock,
    accuracy: float = 0.0,
    start: tuple[NormalEquations, Array] | None = None,
) -> Iterate | None:
    """None if it does not settle, as when a huge C makes the losses all but kinks.

    With an `accuracy`, it stops once a step promises no more than that share of the objective.
    """
    equations, u = start or (own := NormalEquations(dual), np.zeros(own.width))
    give, residual = 1 / dual.curvature, dual.target - equations.times(u)
    # Where no loss is curved, the intercept needs some curvature of its own.
    damping = np.append(np.zeros(equations.d), tuning.RANK * give.min() * dual.equation_sizes**2)
    x, curved = np.clip(residual * give, dual.lower, dual.upper), np.empty(0, bool)
    for _ in range(tuning.NEWTON_STEPS):
        same_piece = np.array_equal(curved, curved := dual.free(x))
        if clock.expired_after(1) or not (
            same_piece or equations.factorise(give * curved, damping)
        ):
            return None
        imbalance = equations.imbalance(x, u)
        du = equations.solve(imbalance)
        change = equations.times(du)
        level = dual.level(u[equations.d :])
        if np.abs(change).max() <= tuning.NEWTON_ACCURACY * level:
            return Iterate(dual, x, u[equations.d :], u[: equations.d])

        # Along the step, the primal's slope is increasing and piecewise linear: find its zero.
        steady, growth = du @ (equations.ridge * u + equations.wanted), du @ (equations.ridge * du)
        step, descent = 1.0, du @ imbalance
        for _ in range(tuning.NEWTON_STEPS):
            taken, moved = step, residual - step * change
            x = np.clip(moved * give, dual.lower, dual.upper)
            slope = steady + step * growth - change @ x
            if slope <= tuning.SUFFICIENT_SLOPE * descent:
                break
            step *= max(descent / (descent + slope), tuning.SUFFICIENT_SLOPE)
        u, residual = u + taken * du, moved
        if accuracy and descent <= accuracy * level * np.abs(x).sum():
            return Iterate(dual, x, u[equations.d :], u[: equations.d])
    return None
