"""Regression with an ε-insensitive tube, ε-SVR (Vapnik, 1995)."""

from dataclasses import dataclass

import cvxpy as cp

from formulations.contract import Data, Function, KernelMatrix
from formulations.errors import require_positive
from formulations.tasks import Regression


@dataclass(frozen=True)
class EpsilonTube(Regression):
    """Primal:  min ½‖w‖² + CΣ(ξᵢ + ξᵢ*)
             subject to  yᵢ − g(xᵢ) ≤ ε + ξᵢ,  g(xᵢ) − yᵢ ≤ ε + ξᵢ*,  ξ, ξ* ≥ 0.

    Dual:    max Σyᵢ(αᵢ − αᵢ*) − εΣ(αᵢ + αᵢ*) − ½‖w‖²
             subject to  0 ≤ α, α* ≤ C,  Σ(αᵢ − αᵢ*) = 0,  where w = Σ(αᵢ − αᵢ*)φ(xᵢ).

    A row's weight multiplies its C.
    """

    rowwise = True

    C: float = 1.0
    epsilon: float = 0.1

    def __post_init__(self) -> None:
        require_positive("C", self.C)
        require_positive("epsilon", self.epsilon, or_zero=True)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        xi = cp.Variable(data.n, name="xi")
        xi_star = cp.Variable(data.n, name="xi_star")
        g = f.values + f.b
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.C * data.weight @ (xi + xi_star)),
            [
                (data.y - g <= self.epsilon + xi).set_label("above"),
                (g - data.y <= self.epsilon + xi_star).set_label("below"),
                (xi >= 0).set_label("slack"),
                (xi_star >= 0).set_label("slack_star"),
            ],
        )

    def dual(self, K: KernelMatrix, data: Data) -> cp.Problem:
        above = cp.Variable(data.n, name="above")
        below = cp.Variable(data.n, name="below")
        coef = above - below
        box = self.C * data.weight
        return cp.Problem(
            cp.Maximize(data.y @ coef - self.epsilon * cp.sum(above + below) - K.quad(coef) / 2),
            [
                above >= 0,
                above <= box,
                below >= 0,
                below <= box,
                (cp.sum(coef) == 0).set_label("b"),
            ],
        )
