"""The soft margin with squared slacks, also called the L2-SVM."""

from dataclasses import dataclass

import cvxpy as cp

from formulations.contract import Data, Function, KernelMatrix
from formulations.errors import require_positive
from formulations.tasks import Classification


@dataclass(frozen=True)
class SquaredHinge(Classification):
    """Primal:  min ½‖w‖² + CΣξᵢ²             subject to  yᵢg(xᵢ) ≥ 1 − ξᵢ.

    Dual:    max Σαᵢ − ½‖w‖² − Σαᵢ²/(4C)   subject to  α ≥ 0,  Σyᵢαᵢ = 0,
             where w = Σyᵢαᵢφ(xᵢ).

    A negative slack only costs more, so ξ ≥ 0 needs no constraint. A row's weight multiplies its C.
    """

    rowwise = True

    C: float = 1.0

    def __post_init__(self) -> None:
        require_positive("C", self.C)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        xi = cp.Variable(data.n, name="xi")
        margin = cp.multiply(data.y, f.values + f.b)
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.C * data.weight @ cp.square(xi)),
            [(margin >= 1 - xi).set_label("margin")],
        )

    def dual(self, K: KernelMatrix, data: Data) -> cp.Problem:
        alpha = cp.Variable(data.n, name="margin")
        ridge = 1 / (4 * self.C * data.weight) @ cp.square(alpha)
        return cp.Problem(
            cp.Maximize(cp.sum(alpha) - K.quad(cp.multiply(data.y, alpha)) / 2 - ridge),
            [alpha >= 0, (data.y @ alpha == 0).set_label("b")],
        )
