"""The least-squares classifier, LS-SVM (Suykens and Vandewalle, 1999)."""

from dataclasses import dataclass

import cvxpy as cp

from formulations.contract import Data, Function, KernelMatrix
from formulations.errors import require_positive
from formulations.tasks import Classification


@dataclass(frozen=True)
class LeastSquares(Classification):
    """Primal:  min ½‖w‖² + (C/2)Σeᵢ²         subject to  yᵢg(xᵢ) = 1 − eᵢ.

    Dual:    max Σαᵢ − ½‖w‖² − Σαᵢ²/(2C)   subject to  Σyᵢαᵢ = 0,  where w = Σyᵢαᵢφ(xᵢ).

    With no inequality, the KKT conditions are one linear system. A row's weight multiplies its C.
    """

    rowwise = True

    C: float = 1.0

    def __post_init__(self) -> None:
        require_positive("C", self.C)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        e = cp.Variable(data.n, name="e")
        margin = cp.multiply(data.y, f.values + f.b)
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.C / 2 * data.weight @ cp.square(e)),
            # cvxpy prices lhs − rhs, so this order gives α its textbook sign.
            [(1 - e == margin).set_label("margin")],
        )

    def dual(self, K: KernelMatrix, data: Data) -> cp.Problem:
        alpha = cp.Variable(data.n, name="margin")
        ridge = 1 / (2 * self.C * data.weight) @ cp.square(alpha)
        return cp.Problem(
            cp.Maximize(cp.sum(alpha) - K.quad(cp.multiply(data.y, alpha)) / 2 - ridge),
            [(data.y @ alpha == 0).set_label("b")],
        )
