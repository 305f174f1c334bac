"""One machine for all classes, with a slack for each row and rival (Weston and Watkins, 1999)."""

from collections.abc import Mapping
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from formulations.contract import Array, Data, Function, KernelMatrix
from formulations.errors import require_positive
from formulations.tasks import MultiClassification, own_class


@dataclass(frozen=True)
class WestonWatkins(MultiClassification):
    """Primal:  min ½Σ‖wₘ‖² + CΣ(1 − δᵢₘ)ξᵢₘ
             subject to  g_yᵢ(xᵢ) − gₘ(xᵢ) ≥ 1 − δᵢₘ − ξᵢₘ,  ξ ≥ 0.

    Dual:    max Σαᵢₘ − ½Σ‖wₘ‖²   subject to  0 ≤ αᵢₘ ≤ C(1 − δᵢₘ),  Σᵢcᵢₘ = 0,
             where wₘ = Σᵢcᵢₘφ(xᵢ) and cᵢₘ = δᵢₘΣₗαᵢₗ − αᵢₘ.

    δᵢₘ is 1 for the row's own class. A row's weight multiplies its C. Only the differences of the
    intercepts matter. The paper's margin is 2, so its g is twice that of half its C here.
    For two classes, g₁ − g₀ is the g of `SoftMargin(2C)`.
    """

    rowwise = True

    C: float = 1.0

    def __post_init__(self) -> None:
        require_positive("C", self.C)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        f = f.outputs(data.k)
        xi = cp.Variable((data.n, data.k), name="xi")
        g = f.values + f.b
        rival = 1 - own_class(data)
        margin = g[np.arange(data.n), data.y][:, None] - g
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.C * cp.sum(data.weight @ cp.multiply(rival, xi))),
            [(margin >= rival - xi).set_label("margin"), (xi >= 0).set_label("slack")],
        )

    def dual(self, K: KernelMatrix, data: Data) -> cp.Problem:
        alpha = cp.Variable((data.n, data.k), name="margin")
        delta = own_class(data)
        coef = cp.multiply(delta, cp.sum(alpha, axis=1, keepdims=True)) - alpha
        return cp.Problem(
            cp.Maximize(cp.sum(alpha) - K.quad(coef) / 2),
            [
                alpha >= 0,
                alpha <= self.C * data.weight[:, None] * (1 - delta),
                (cp.sum(coef, axis=0) == 0).set_label("b"),
            ],
        )

    def level(self, data: Data, variables: Mapping[str, Array], norm2: float) -> float:
        return 1.0
