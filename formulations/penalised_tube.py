"""LIBLINEAR's regression, whose intercept is one more weight (Ho and Lin, 2012)."""

from dataclasses import dataclass

import cvxpy as cp

from formulations.contract import Data, Function
from formulations.errors import require_positive
from formulations.penalised_intercept import penalised
from formulations.tasks import Regression


@dataclass(frozen=True)
class PenalisedTube(Regression):
    """Primal:  min ½‖w‖² + ½(b/s)² + CΣ(ξᵢᵖ + ξᵢ*ᵖ)
             subject to  yᵢ − g(xᵢ) ≤ ε + ξᵢ,  g(xᵢ) − yᵢ ≤ ε + ξᵢ*,  ξ, ξ* ≥ 0.

    b/s is the weight of a constant feature s, the `intercept_scaling`; s = 0 leaves b out. p is 2
    if `squared`, else 1.
    """

    rowwise = True

    C: float = 1.0
    epsilon: float = 0.1
    intercept_scaling: float = 1.0
    squared: bool = False

    def __post_init__(self) -> None:
        require_positive("C", self.C)
        require_positive("epsilon", self.epsilon, or_zero=True)
        require_positive("intercept_scaling", self.intercept_scaling, or_zero=True)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        xi = cp.Variable(data.n, name="xi")
        xi_star = cp.Variable(data.n, name="xi_star")
        g, penalty = penalised(f, self.intercept_scaling)
        loss = cp.square(xi) + cp.square(xi_star) if self.squared else xi + xi_star
        tube = [
            (data.y - g <= self.epsilon + xi).set_label("above"),
            (g - data.y <= self.epsilon + xi_star).set_label("below"),
        ]
        signs = [(xi >= 0).set_label("slack"), (xi_star >= 0).set_label("slack_star")]
        return cp.Problem(
            cp.Minimize(penalty + self.C * data.weight @ loss),
            tube if self.squared else tube + signs,
        )
