"""Newton's method on the primal, for a linear kernel whose every loss is smooth.

The primal is then piecewise quadratic in (w, y), and a few steps end on the optimum's own piece.
"""

import numpy as np

from svmqp.problems.dual import Form
from svmqp.problems.iterate import Iterate
from svmqp.runtime.clock import Clock
from svmqp.solvers.native.normal_equations import Design

MAX_STEPS = 30


def newton(form: Form, clock: Clock) -> Iterate | None:
    """None if it does not settle, as when a huge C makes the losses all but kinks."""
    design, give = Design(form), 1 / form.curvature
    u, residual = np.zeros(design.width), form.target.copy()
    # Where no loss is curved, the intercept needs some curvature of its own.
    damping = np.append(np.zeros(design.d), 1e-12 * give.min() * form.equation_sizes**2)
    for _ in range(MAX_STEPS):
        x = np.clip(residual * give, form.lower, form.upper)
        curved = (form.lower < x) & (x < form.upper)
        if clock.expired_after(1) or not design.factorise(give * curved, damping):
            return None
        imbalance = design.imbalance(x, u)
        du = design.solve(imbalance)
        change = design.times(du)
        if np.abs(change).max() <= 1e-12 * form.level(u[design.d :]):
            return Iterate(form, x, u[design.d :], u[: design.d])

        # Along the step, the primal's slope is increasing and piecewise linear: find its zero.
        steady, growth = du @ (design.ridge * u + design.wanted), du @ (design.ridge * du)
        step, descent = 1.0, du @ imbalance
        for _ in range(30):
            moved = np.clip((residual - step * change) * give, form.lower, form.upper)
            slope = steady + step * growth - change @ moved
            if slope <= 0.1 * descent:
                break
            step *= max(descent / (descent + slope), 0.1)
        u, residual = u + step * du, residual - step * change
    return None
