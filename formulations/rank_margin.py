"""The ranking SVM (Herbrich, Graepel and Obermayer, 2000; Joachims, 2002)."""

from collections.abc import Mapping
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
from scipy import sparse

from formulations.contract import Array, Data, Fit, Function, KernelMatrix
from formulations.errors import InputError, require_positive
from formulations.tasks import INSIDE, Regression, margin_width, roles_by_margin


@dataclass(frozen=True)
class RankMargin(Regression):
    """Primal:  min ½‖w‖² + CΣξᵢⱼ    subject to  g(xᵢ) − g(xⱼ) ≥ 1 − ξᵢⱼ,  ξ ≥ 0.

    Dual:    max Σαᵢⱼ − ½‖w‖²     subject to  0 ≤ α ≤ C,  where w = Σαᵢⱼ(φ(xᵢ) − φ(xⱼ)).

    The pairs are those with yᵢ > yⱼ and, if it is given, the same `extras["query"]`. Both rows'
    weights multiply a pair's C. g is a score with no intercept: only its order means anything.
    """

    C: float = 1.0
    max_pairs: int = 2_000_000
    """Pairs grow as the square of the rows, so more than this are refused before they are built."""

    def __post_init__(self) -> None:
        require_positive("C", self.C)
        require_positive("max_pairs", self.max_pairs)

    def primal(self, f: Function, data: Data) -> cp.Problem:
        i, j = self.pairs(data)
        xi = cp.Variable(len(i), name="xi")
        margin = f.values[i] - f.values[j]
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.C * (data.weight[i] * data.weight[j]) @ xi),
            [(margin >= 1 - xi).set_label("margin"), (xi >= 0).set_label("slack")],
        )

    def dual(self, K: KernelMatrix, data: Data) -> cp.Problem:
        i, j = self.pairs(data)
        alpha = cp.Variable(len(i), name="margin")
        identity = sparse.eye_array(data.n, format="csr")
        coef = (identity[i] - identity[j]).T @ alpha
        return cp.Problem(
            cp.Maximize(cp.sum(alpha) - K.quad(coef) / 2),
            [alpha >= 0, alpha <= self.C * data.weight[i] * data.weight[j]],
        )

    def pairs(self, data: Data) -> tuple[Array, Array]:
        """The higher and the lower row of each pair, in the order of the multipliers."""
        from pandas import factorize

        query = factorize(data.extras.get("query", np.zeros(data.n)).ravel())[0]
        if data.y.ndim > 1:
            raise InputError(f"y has shape {data.y.shape}; give one grade for each row.")
        if len(query) != data.n or query.min() < 0:
            raise InputError('extras["query"] needs one value for each row, and none missing.')
        grade = np.unique(data.y, return_inverse=True)[1]
        key = query * data.n + grade
        # In this order, the rows that a row beats run from its query's first to its first equal.
        order = np.argsort(key, kind="stable")
        query_start = np.searchsorted(key[order], query * data.n)
        n_beaten = np.searchsorted(key[order], key) - query_start
        count = n_beaten.sum()
        if not count:
            raise InputError("Each query has one sample or one value of y, so nothing is ranked.")
        if count > self.max_pairs:
            raise InputError(
                f"These rows make {count:,} pairs, but max_pairs is {self.max_pairs:,}. Group them "
                'by extras["query"], use fewer rows or OrdinalMargin, or raise max_pairs.'
            )
        higher = np.repeat(np.arange(data.n), n_beaten)
        first_pair = n_beaten.cumsum() - n_beaten
        place_in_query = np.arange(count) - first_pair[higher]
        lower = order[query_start[higher] + place_in_query]
        return higher, lower

    def level(self, data: Data, variables: Mapping[str, Array], norm2: float) -> float:
        return 1.0

    def least_margin(self, data: Data, fit: Fit) -> Array:
        """For each row, the least g(xᵢ) − g(xⱼ) of the pairs that it is in."""
        i, j = self.pairs(data)
        least = np.full(data.n, np.inf)
        np.minimum.at(least, np.append(i, j), np.tile(fit.g[i] - fit.g[j], 2))
        return least

    def on_margin(self, data: Data, fit: Fit) -> Array:
        return fit.on_margin & (self.least_margin(data, fit) >= INSIDE)

    def roles(self, data: Data, fit: Fit) -> Array:
        return roles_by_margin(self.least_margin(data, fit), fit, wrong="misordered")

    def columns(self, data: Data, fit: Fit) -> dict[str, Array]:
        return {"coef": fit.pull, "g": fit.g}

    def summary(self, data: Data, fit: Fit) -> dict[str, float]:
        pairs = len(fit.multipliers["margin"])
        ordered = self.score(data, fit.g)
        return margin_width(1.0, fit) | {"pairs": pairs, "ordered fraction": ordered}

    def score(self, data: Data, g: Array) -> float:
        """The weighted share of pairs that g puts in order. A tie counts a half."""
        i, j = self.pairs(data)
        right = (1 + np.sign(g[i] - g[j])) / 2
        return float(np.average(right, weights=data.weight[i] * data.weight[j]))
