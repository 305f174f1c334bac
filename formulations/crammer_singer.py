"""One machine for all classes, with a slack for each row (Crammer and Singer, 2001)."""

from collections.abc import Mapping
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from formulations.contract import Array, Data, Function, KernelMatrix
from formulations.errors import require_positive
from formulations.tasks import MultiClassification, own_class


@dataclass(frozen=True)
class CrammerSinger(MultiClassification):
    """Primal:  min ½Σ‖wₘ‖² + CΣξᵢ   subject to  g_yᵢ(xᵢ) − gₘ(xᵢ) ≥ 1 − δᵢₘ − ξᵢ  for each class m.

    Dual:    max Σ(1 − δᵢₘ)αᵢₘ − ½Σ‖wₘ‖²   subject to  α ≥ 0,  Σₘαᵢₘ = C,
             where wₘ = Σᵢ(δᵢₘΣₗαᵢₗ − αᵢₘ)φ(xᵢ).

    δᵢₘ is 1 for the row's own class, whose constraint is ξᵢ ≥ 0. A row's weight multiplies its C.
    The paper has no intercept. An `intercept_scaling` s gives LIBLINEAR's, which adds ½‖b/s‖².
    """

    rowwise = True

    C: float = 1.0
    intercept_scaling: float = 0.0

    def __post_init__(self) -> None:
        require_positive("C", self.C)
        require_positive("intercept_scaling", self.intercept_scaling, or_zero=True)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        f = f.outputs(data.k)
        xi = cp.Variable(data.n, name="xi")
        g = f.values
        penalty = f.norm2 / 2
        if self.intercept_scaling:
            g = g + f.b
            penalty += cp.sum_squares(f.b / self.intercept_scaling) / 2
        margin = g[np.arange(data.n), data.y][:, None] - g
        return cp.Problem(
            cp.Minimize(penalty + self.C * data.weight @ xi),
            [(margin >= 1 - own_class(data) - xi[:, None]).set_label("margin")],
        )

    def dual(self, K: KernelMatrix, data: Data) -> cp.Problem:
        alpha = cp.Variable((data.n, data.k), name="margin")
        delta = own_class(data)
        coef = cp.multiply(delta, cp.sum(alpha, axis=1, keepdims=True)) - alpha
        penalty = K.quad(coef) / 2
        if self.intercept_scaling:
            penalty += cp.sum_squares(self.intercept_scaling * cp.sum(coef, axis=0)) / 2
        return cp.Problem(
            cp.Maximize(cp.sum(cp.multiply(1 - delta, alpha)) - penalty),
            [alpha >= 0, (cp.sum(alpha, axis=1) == self.C * data.weight).set_label("xi")],
        )

    def level(self, data: Data, variables: Mapping[str, Array], norm2: float) -> float:
        return 1.0
