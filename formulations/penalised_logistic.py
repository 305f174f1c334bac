"""LIBLINEAR's logistic regression, whose intercept is one more weight (Fan et al., 2008)."""

from dataclasses import dataclass

import cvxpy as cp

from formulations.contract import Data, Function
from formulations.errors import require_positive
from formulations.penalised_intercept import penalised
from formulations.tasks import Classification


@dataclass(frozen=True)
class PenalisedLogistic(Classification):
    """Primal:  min ½‖w‖² + ½(b/s)² + CΣlog(1 + exp(−yᵢg(xᵢ))).

    s is the `intercept_scaling`. It and `l1` are as in `PenalisedIntercept`.
    """

    rowwise = True

    C: float = 1.0
    intercept_scaling: float = 1.0
    l1: bool = False

    def __post_init__(self) -> None:
        require_positive("C", self.C)
        require_positive("intercept_scaling", self.intercept_scaling, or_zero=True)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        g, penalty = penalised(f, self.intercept_scaling, self.l1)
        loss = cp.logistic(cp.multiply(-data.y, g))
        return cp.Problem(cp.Minimize(penalty + self.C * data.weight @ loss))
