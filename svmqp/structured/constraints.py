"""A set of margin constraints, one for each of some (example, output) pairs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from formulations import Structured
from formulations.contract import Array, Matrix
from svmqp.problems.general_form.affine import scatter_max


def objects(items: Iterable[Any]) -> Array:
    """Return a one-dimensional array of the items, even if they are themselves arrays."""
    return np.fromiter(items, object)


@dataclass(frozen=True, eq=False)
class Constraints:
    """The constraints ⟨w, Ψ(xᵢ, yᵢ) − Ψ(xᵢ, y)⟩ ≥ Δ(yᵢ, y) − ξᵢ of some pairs (i, y), one a row.

    `X` and `extras` are what `svmqp.solve` takes with a `Structured` formulation.
    """

    X: Matrix
    """The rows Ψ(xᵢ, yᵢ) − Ψ(xᵢ, y), as a CSR array."""
    owner: Array
    """Each row's example, i."""
    loss: Array
    """Each row's Δ(yᵢ, y)."""
    outputs: Array
    """Each row's output, y."""

    @property
    def extras(self) -> dict[str, Array]:
        return {"owner": self.owner, "loss": self.loss}

    def __len__(self) -> int:
        return len(self.owner)

    def __getitem__(self, rows: Array) -> "Constraints":
        return Constraints(self.X[rows], self.owner[rows], self.loss[rows], self.outputs[rows])

    def __add__(self, other: "Constraints") -> "Constraints":
        return Constraints(
            sparse.vstack([self.X, other.X], format="csr"),
            np.concatenate([self.owner, other.owner]),
            np.concatenate([self.loss, other.loss]),
            np.concatenate([self.outputs, other.outputs]),
        )

    @property
    def trivial(self) -> Array:
        """Which rows say only that ξ ≥ 0, as the true output's does."""
        return np.asarray((np.diff(self.X.indptr) == 0) & (self.loss == 0))

    def violations(self, formulation: Structured, w: Array) -> Array:
        """Return the slack that each constraint needs: Δ − Xw, or Δ·(1 − Xw) if slack-rescaled."""
        return np.asarray(self.loss - formulation.scale(self.loss) * (self.X @ w))

    def term_sizes(self, formulation: Structured, w: Array) -> Array:
        """Return `violations` with each term in absolute value, which bounds its rounding."""
        return np.asarray(self.loss + formulation.scale(self.loss) * (abs(self.X) @ np.abs(w)))

    def largest(self, values: Array, n_examples: int) -> Array:
        """Return the largest value among each example's rows, or zero if that is larger."""
        return scatter_max(self.owner, values, n_examples)
