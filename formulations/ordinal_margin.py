"""Ordinal regression with implicit constraints on the thresholds (Chu and Keerthi, 2005)."""

from collections.abc import Mapping
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from formulations.contract import Array, Data, Fit, Function, KernelMatrix, NewRows
from formulations.errors import require_positive
from formulations.tasks import Ordinal, margin_width, sides


@dataclass(frozen=True)
class OrdinalMargin(Ordinal):
    """Primal:  min ½‖w‖² + CΣξᵢⱼ    subject to  sᵢⱼ(⟨w, φ(xᵢ)⟩ − θⱼ) ≥ 1 − ξᵢⱼ,  ξ ≥ 0.

    Dual:    max Σαᵢⱼ − ½‖w‖²     subject to  0 ≤ α ≤ C,  Σᵢsᵢⱼαᵢⱼ = 0,  where w = Σsᵢⱼαᵢⱼφ(xᵢ).

    sᵢⱼ is +1 if the row's rank is above threshold j, and −1 if not. Each row meets each threshold,
    and so the thresholds come out in order with no constraint. A row's weight multiplies its C.
    """

    rowwise = True

    C: float = 1.0

    def __post_init__(self) -> None:
        require_positive("C", self.C)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        theta = cp.Variable(data.k - 1, name="theta")
        xi = cp.Variable((data.n, data.k - 1), name="xi")
        margin = cp.multiply(sides(data), f.values[:, None] - theta)
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.C * cp.sum(data.weight @ xi)),
            [(margin >= 1 - xi).set_label("margin"), (xi >= 0).set_label("slack")],
        )

    def dual(self, K: KernelMatrix, data: Data) -> cp.Problem:
        alpha = cp.Variable((data.n, data.k - 1), name="margin")
        signed = cp.multiply(sides(data), alpha)
        return cp.Problem(
            cp.Maximize(cp.sum(alpha) - K.quad(cp.sum(signed, axis=1)) / 2),
            [
                alpha >= 0,
                alpha <= self.C * data.weight[:, None],
                (cp.sum(signed, axis=0) == 0).set_label("theta"),
            ],
        )

    def evaluate(self, new: NewRows) -> Array:
        return np.asarray(new.g[:, None] - new.variables["theta"])

    def level(self, data: Data, variables: Mapping[str, Array], norm2: float) -> float:
        return 1.0

    def summary(self, data: Data, fit: Fit) -> dict[str, float]:
        theta = fit.variables["theta"]
        thresholds = {f"theta[{j}]": float(value) for j, value in enumerate(theta)}
        return super().summary(data, fit) | margin_width(1.0, fit) | thresholds
