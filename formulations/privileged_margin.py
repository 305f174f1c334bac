"""Learning with privileged information, SVM+ (Vapnik and Vashist, 2009)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cvxpy as cp

from formulations.contract import Array, Data, Fit, Function, KernelMatrix
from formulations.errors import require_positive
from formulations.tasks import INSIDE, Classification, roles_by_margin


@dataclass(frozen=True)
class PrivilegedMargin(Classification):
    """Primal:  min ½‖w‖² + (γ/2)‖w*‖² + CΣξᵢ   subject to  yᵢg(xᵢ) ≥ 1 − ξᵢ,  ξ ≥ 0,
             where ξᵢ = ⟨w*, φ*(xᵢ*)⟩ + b*.

    Dual:    max Σαᵢ − ½‖w‖² − (γ/2)‖w*‖²   subject to  α, β ≥ 0,  Σyᵢαᵢ = 0,  Σ(αᵢ + βᵢ − C) = 0,
             where w = Σyᵢαᵢφ(xᵢ) and γw* = Σ(αᵢ + βᵢ − C)φ*(xᵢ*).

    x* is `extras["privileged"]`, which predictions do not need. The slack is a function of it, with
    this `kernel`, or else the solve's. A row's weight multiplies its C.

    `kernel=svmqp.RBF()` takes its gamma from x*, not from X.
    """

    C: float = 1.0
    gamma: float = 1.0
    kernel: Any = None

    def __post_init__(self) -> None:
        require_positive("C", self.C)
        require_positive("gamma", self.gamma)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        h = f.another("xi", self.kernel, on="privileged")
        xi = h.values + h.b
        margin = cp.multiply(data.y, f.values + f.b)
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.gamma * h.norm2 / 2 + self.C * data.weight @ xi),
            [(margin >= 1 - xi).set_label("margin"), (xi >= 0).set_label("slack")],
        )

    def dual(self, K: KernelMatrix, data: Data) -> cp.Problem:
        alpha = cp.Variable(data.n, name="margin")
        beta = cp.Variable(data.n, name="slack")
        K_star = K.another("xi", self.kernel, on="privileged")
        coef = cp.multiply(data.y, alpha)
        coef_star = (alpha + beta - self.C * data.weight) / self.gamma
        return cp.Problem(
            cp.Maximize(cp.sum(alpha) - K.quad(coef) / 2 - self.gamma * K_star.quad(coef_star) / 2),
            [
                alpha >= 0,
                beta >= 0,
                (cp.sum(coef) == 0).set_label("b"),
                (cp.sum(coef_star) == 0).set_label("xi.b"),
            ],
        )

    def level(self, data: Data, variables: Mapping[str, Array], norm2: float) -> float:
        return 1.0

    def margin(self, fit: Fit) -> float:
        return 1.0

    def on_margin(self, data: Data, fit: Fit) -> Array:
        return fit.on_margin & (data.y * fit.g >= INSIDE)

    def roles(self, data: Data, fit: Fit) -> Array:
        return roles_by_margin(data.y * fit.g, fit)
