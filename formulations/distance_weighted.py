"""Distance-weighted discrimination (Marron, Todd and Ahn, 2007)."""

from dataclasses import dataclass

import cvxpy as cp

from formulations.contract import Data, Function
from formulations.errors import require_positive
from formulations.tasks import Classification


@dataclass(frozen=True)
class DistanceWeighted(Classification):
    """Primal:  min Σ1/rᵢ + CΣξᵢ    subject to  rᵢ = yᵢg(xᵢ) + ξᵢ,  ξ ≥ 0,  ‖w‖ ≤ 1.

    Dual:    max 2Σ√αᵢ − ‖Σyᵢαᵢφ(xᵢ)‖   subject to  0 ≤ α ≤ C,  Σyᵢαᵢ = 0.

    Every row pulls on w, by the inverse square of its distance. That is C from 1/√C inwards, so C
    goes with the scale of X. A row's weight multiplies its loss.
    """

    rowwise = True

    C: float = 1.0

    def __post_init__(self) -> None:
        require_positive("C", self.C)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        xi = cp.Variable(data.n, name="xi")
        loss = cp.inv_pos(cp.multiply(data.y, f.values + f.b) + xi).set_label("distance")
        return cp.Problem(
            cp.Minimize(data.weight @ loss + self.C * data.weight @ xi),
            [(xi >= 0).set_label("slack"), (f.norm <= 1).set_label("ball")],
        )
