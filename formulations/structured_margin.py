"""The structured SVM (Taskar, Guestrin and Koller, 2003; Tsochantaridis et al., 2005)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from formulations.contract import Array, Data, Fit, Formulation, Function, KernelMatrix, Matrix
from formulations.errors import InputError, require_positive


class Pairs(NamedTuple):
    """The (example, output) pairs that the rows of `Data` stand for."""

    owner: Array
    """Each pair's example, numbered from 0 in the order of `extras["owner"]`'s values."""
    loss: Array
    """Each pair's Δ(yᵢ, y)."""
    weight: Array
    """Each example's weight."""

    @property
    def n_examples(self) -> int:
        return len(self.weight)

    @property
    def sum_by_example(self) -> Matrix:
        """The matrix that adds up each example's pairs."""
        n = len(self.owner)
        return sparse.csr_array((np.ones(n), (self.owner, np.arange(n))))


class Structured(Formulation):
    """A row is Ψ(xᵢ, yᵢ) − Ψ(xᵢ, y), for an example i and a wrong output y.

    `extras["owner"]` gives each row's i, and `extras["loss"]` its Δ(yᵢ, y).
    """

    grouped_by = "owner"

    rescaling: str | None = None
    """"margin" promises that of an example's outputs only the one with the largest Δ − value
    matters, and only if that is positive; "slack" promises the same of Δ·(1 − value). Inference
    can then find the constraints, and they need not all be listed."""

    def pairs(self, data: Data) -> Pairs:
        _, first, owner = np.unique(data.extras["owner"], return_index=True, return_inverse=True)
        return Pairs(owner, data.extras["loss"].astype(np.float64), data.weight[first])

    def scale(self, loss: Array) -> Array:
        """The s for which an output's violation is Δ − s·value."""
        return loss if self.rescaling == "slack" else np.ones(len(loss))

    def slack_price(self) -> float | None:
        """C, if the objective is ½‖w‖² + CΣξ with ξ the largest violation. The 1-slack and
        block-coordinate learners rest on that."""
        return None

    def check(self, data: Data) -> None:
        for key in ("owner", "loss"):
            if key not in data.extras or data.extras[key].ndim != 1:
                raise InputError(
                    f"{type(self).__name__} needs extras[{key!r}], with one value for each row. "
                    "svmqp.structured.all_constraints builds the rows and the extras."
                )
        pairs = self.pairs(data)
        wrong = np.flatnonzero(~np.isfinite(pairs.loss) | (pairs.loss < 0))
        if wrong.size:
            raise InputError(
                f"The loss is {pairs.loss[wrong[0]]} in row {data.rows[wrong[0]]}; give a finite "
                "number, 0 or more."
            )

    def level(self, data: Data, variables: Mapping[str, Array], norm2: float) -> float | None:
        if self.rescaling == "slack":
            return 1.0
        return float(self.pairs(data).loss.max()) or 1.0

    def columns(self, data: Data, fit: Fit) -> dict[str, Array]:
        return {"owner": data.extras["owner"], "loss": data.extras["loss"], "margin": fit.g}


@dataclass(frozen=True)
class StructuredMargin(Structured):
    """With δΨᵢ(y) = Ψ(xᵢ, yᵢ) − Ψ(xᵢ, y), for every example i and wrong output y:

    Primal:  min ½‖w‖² + CΣξᵢ          subject to  s·⟨w, δΨᵢ(y)⟩ ≥ Δ(yᵢ, y) − ξᵢ,  ξ ≥ 0.

    Dual:    max ΣαᵢᵧΔ(yᵢ, y) − ½‖w‖²  subject to  α ≥ 0,  Σᵧαᵢᵧ ≤ C,  where w = Σαᵢᵧ·s·δΨᵢ(y).

    Margin rescaling has s = 1, and slack rescaling s = Δ(yᵢ, y). Each example's multipliers lie in
    a simplex; what they leave of C belongs to the true output, whose constraint is ξᵢ ≥ 0. An
    example's weight multiplies its C.
    """

    C: float = 1.0
    rescaling: str = "margin"

    def __post_init__(self) -> None:
        require_positive("C", self.C)
        if self.rescaling not in ("margin", "slack"):
            raise InputError(f'rescaling is {self.rescaling!r}; give "margin" or "slack".')

    def primal(self, f: Function, data: Data) -> cp.Problem:
        pairs = self.pairs(data)
        xi = cp.Variable(pairs.n_examples, name="xi")
        margin = cp.multiply(self.scale(pairs.loss), f.values)
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.C * pairs.weight @ xi),
            [
                (margin >= pairs.loss - xi[pairs.owner]).set_label("margin"),
                (xi >= 0).set_label("slack"),
            ],
        )

    def dual(self, K: KernelMatrix, data: Data) -> cp.Problem:
        pairs = self.pairs(data)
        alpha = cp.Variable(data.n, name="margin")
        coef = cp.multiply(self.scale(pairs.loss), alpha)
        return cp.Problem(
            cp.Maximize(pairs.loss @ alpha - K.quad(coef) / 2),
            [alpha >= 0, (pairs.sum_by_example @ alpha <= self.C * pairs.weight).set_label("xi")],
        )

    def slack_price(self) -> float | None:
        # A subclass with a primal of its own has an objective of its own.
        return self.C if type(self).primal is StructuredMargin.primal else None
