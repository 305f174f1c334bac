"""LIBLINEAR's classifiers, whose intercept is one more weight (Fan et al., 2008)."""

from dataclasses import dataclass

import cvxpy as cp

from formulations.contract import Data, Function
from formulations.errors import require_positive
from formulations.tasks import Classification


def penalised(f: Function, s: float, l1: bool = False) -> tuple[cp.Expression, cp.Expression]:
    """g and the penalty, with b/s as the weight of a constant feature s; s = 0 leaves b out."""
    penalty = cp.norm1(f.w) if l1 else f.norm2 / 2
    if not s:
        return f.values, penalty
    # As a vector under the 1-norm, b comes out as exactly zero where it is zero.
    intercept_penalty = cp.norm1(cp.hstack([f.b / s])) if l1 else cp.square(f.b / s) / 2
    return f.values + f.b, penalty + intercept_penalty


@dataclass(frozen=True)
class PenalisedIntercept(Classification):
    """Primal:  min ½‖w‖² + ½(b/s)² + CΣξᵢᵖ   subject to  yᵢg(xᵢ) ≥ 1 − ξᵢ,  ξ ≥ 0.

    b/s is the weight of a constant feature s, the `intercept_scaling`; s = 0 leaves b out. p is 2
    if `squared`, else 1. With `l1`, the penalty is ‖w‖₁ + |b|/s and the kernel must be linear.
    """

    rowwise = True

    C: float = 1.0
    intercept_scaling: float = 1.0
    squared: bool = True
    l1: bool = False

    def __post_init__(self) -> None:
        require_positive("C", self.C)
        require_positive("intercept_scaling", self.intercept_scaling, or_zero=True)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        xi = cp.Variable(data.n, name="xi")
        g, penalty = penalised(f, self.intercept_scaling, self.l1)
        margin = (cp.multiply(data.y, g) >= 1 - xi).set_label("margin")
        slack = (xi >= 0).set_label("slack")
        loss = cp.square(xi) if self.squared else xi
        return cp.Problem(
            cp.Minimize(penalty + self.C * data.weight @ loss),
            [margin] if self.squared else [margin, slack],
        )
