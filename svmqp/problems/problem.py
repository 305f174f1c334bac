"""The one shape in which every declaration is held, and its sign conventions."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.problems.affine import Affine


class Block(NamedTuple):
    """A named run of rows or of columns, in column-major order."""

    name: str
    start: int
    shape: tuple[int, ...]
    hidden: bool = False
    """Made by the reader for an atom, and not by the declaration."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    def of(self, vector: Array) -> Array:
        return vector[self.span].reshape(self.shape, order="F")


@dataclass(frozen=True)
class Problem:
    """A primal in Rockafellar's extended linear-quadratic form:

        min  ½·ridge·‖w‖² + costᵀz + constant
             + Σⱼ max {λⱼrⱼ − ½·curvatureⱼ·λⱼ² : lowerⱼ ≤ λⱼ ≤ upperⱼ}

    with r = terms(z). The first `n_values` entries of z are values ⟨w, φᵢ⟩; the rest are free.

        r ≤ 0:  [0, ∞)      r = 0:  (−∞, ∞)      r²/(2s):  (−∞, ∞) with curvature s
        C·pos(r):  [0, C]   C·|r|:  [−C, C]      Huber:  a box with curvature

    λ is the multiplier, in cvxpy's sign. At an optimum, cost + Aᵀλ is zero on the free entries and
    −ridge·coef on the values. The dual is read off directly:

        max  offsetᵀλ − ½Σ curvature·λ² − ½·ridge·coefᵀK·coef + constant  over the box.
    """

    terms: Affine
    lower: Array
    upper: Array
    curvature: Array
    cost: Array
    constant: float
    ridge: float
    n_values: int
    variables: tuple[Block, ...]
    constraints: tuple[Block, ...]
    origin: Array
    """Each term's place among `constraints`; reductions drop terms but keep the names."""
    intercept: int | None = None
    """The entry of z that is b."""
    stray_intercept: str = ""
    """If something else plays the part of b: what it is, and the remedy."""

    @property
    def width(self) -> int:
        return len(self.cost)

    def value_terms(self) -> Affine:
        return self.terms.entries(self.terms.columns < self.n_values)

    def pull(self, multipliers: Array) -> Array:
        """ridge·coef, as the multipliers give it."""
        force = self.value_terms().adjoint(multipliers, self.n_values)
        return np.asarray(0.0 - (self.cost[: self.n_values] + force))

    def private(self) -> Array:
        """Which entries of z belong to vectors such as ξ, and not to scalars such as b or ρ."""
        private = np.zeros(self.width, bool)
        for block in self.variables:
            private[block.span] = bool(block.shape) and block.start >= self.n_values
        return private

    def best_response(self, residual: Array, multipliers: Array) -> Array:
        """Each term's maximising λ; the given one where that is not unique or not finite."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            best = np.clip(residual / self.curvature, self.lower, self.upper)
        return np.where(np.isfinite(best), best, multipliers)


def named(blocks: tuple[Block, ...], vector: Array) -> dict[str, Array]:
    """The declaration's own names, each with its part of the vector."""
    return {block.name: block.of(vector) for block in blocks if not block.hidden}
