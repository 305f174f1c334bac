"""Logistic regression, with any kernel."""

from dataclasses import dataclass

import cvxpy as cp

from formulations.contract import Array, Data, Function
from formulations.errors import require_positive
from formulations.tasks import Classification


@dataclass(frozen=True)
class Logistic(Classification):
    """Primal:  min ½‖w‖² + CΣlog(1 + exp(−yᵢg(xᵢ))).

    Dual:    max CΣH(αᵢ/C) − ½‖w‖²   subject to  Σyᵢαᵢ = 0,  where w = Σyᵢαᵢφ(xᵢ),

    and H is the binary entropy. Every α is above zero. A row's weight multiplies its C.
    """

    rowwise = True

    C: float = 1.0

    def __post_init__(self) -> None:
        require_positive("C", self.C)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        loss = cp.logistic(cp.multiply(-data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * data.weight @ loss))

    def log_odds(self, g: Array) -> Array:
        return g
