"""Least-squares SVM regression: kernel ridge regression with an unpenalised intercept."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from formulations.contract import Array, Data, Fit, Function, KernelMatrix
from formulations.errors import require_positive
from formulations.tasks import Regression


@dataclass(frozen=True)
class LeastSquaresRegression(Regression):
    """Primal:  min ½‖w‖² + (C/2)Σeᵢ²           subject to  g(xᵢ) = yᵢ − eᵢ.

    Dual:    max Σyᵢαᵢ − ½‖w‖² − Σαᵢ²/(2C)   subject to  Σαᵢ = 0,  where w = Σαᵢφ(xᵢ).

    With no inequality, the KKT conditions are one linear system. A row's weight multiplies its C.
    """

    rowwise = True

    C: float = 1.0

    def __post_init__(self) -> None:
        require_positive("C", self.C)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        e = cp.Variable(data.n, name="e")
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.C / 2 * data.weight @ cp.square(e)),
            # cvxpy prices lhs − rhs, so this order gives α its textbook sign.
            [(data.y - e == f.values + f.b).set_label("fit")],
        )

    def dual(self, K: KernelMatrix, data: Data) -> cp.Problem:
        alpha = cp.Variable(data.n, name="fit")
        ridge = 1 / (2 * self.C * data.weight) @ cp.square(alpha)
        return cp.Problem(
            cp.Maximize(data.y @ alpha - K.quad(alpha) / 2 - ridge),
            [(cp.sum(alpha) == 0).set_label("b")],
        )

    def roles(self, data: Data, fit: Fit) -> Array:
        return np.select([fit.on_margin, fit.pull > 0], ["on fit", "above fit"], "below fit")
