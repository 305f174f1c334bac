"""The soft-margin classifier, C-SVC (Cortes and Vapnik, 1995)."""

from dataclasses import dataclass

import cvxpy as cp

from formulations.contract import Data, Function, KernelMatrix
from formulations.errors import require_positive
from formulations.tasks import Classification


@dataclass(frozen=True)
class SoftMargin(Classification):
    """Primal:  min ½‖w‖² + CΣξᵢ    subject to  yᵢg(xᵢ) ≥ 1 − ξᵢ,  ξ ≥ 0.

    Dual:    max Σαᵢ − ½‖w‖²     subject to  0 ≤ α ≤ C,  Σyᵢαᵢ = 0,  where w = Σyᵢαᵢφ(xᵢ).

    A row's weight multiplies its C.
    """

    rowwise = True

    C: float = 1.0

    def __post_init__(self) -> None:
        require_positive("C", self.C)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        xi = cp.Variable(data.n, name="xi")
        margin = cp.multiply(data.y, f.values + f.b)
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.C * data.weight @ xi),
            [(margin >= 1 - xi).set_label("margin"), (xi >= 0).set_label("slack")],
        )

    def dual(self, K: KernelMatrix, data: Data) -> cp.Problem:
        alpha = cp.Variable(data.n, name="margin")
        return cp.Problem(
            cp.Maximize(cp.sum(alpha) - K.quad(cp.multiply(data.y, alpha)) / 2),
            [alpha >= 0, alpha <= self.C * data.weight, (data.y @ alpha == 0).set_label("b")],
        )
