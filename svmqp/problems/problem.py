"""The one shape in which every declaration is held, and its sign conventions."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import dense
from svmqp.problems.affine import Affine, scatter
from svmqp.problems.embedding import Embedding
from svmqp.problems.tolerances import CANCELLED
from svmqp.runtime.lazy import cached_property


class Block(NamedTuple):
    """A named run of terms or of variables, in column-major order."""

    name: str
    start: int
    shape: tuple[int, ...]
    hidden: bool = False
    """Made by the reader, for an atom or a placeholder, and not by the declaration."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    def of(self, vector: Array) -> Array:
        return vector[self.span].reshape(self.shape, order="F")


def named(blocks: tuple[Block, ...], vector: Array) -> dict[str, Array]:
    """The declaration's own names, each with its part of the vector."""
    return {block.name: block.of(vector) for block in blocks if not block.hidden}


def by_block(blocks: tuple[Block, ...], sizes: Array) -> Array:
    """For each entry, the largest size in its block."""
    largest = np.zeros(len(sizes))
    for block in blocks:
        largest[block.span] = sizes[block.span].max(initial=0)
    return largest


@dataclass(frozen=True, eq=False)
class Function:
    """An unknown ⟨w, φ(·)⟩ + b, and where it stands in z. Each array has a column per output."""

    name: str
    embedding: Embedding
    """The training rows come first, and then the points of `f.at`."""
    ridge: float
    """The objective has ½·ridge·‖w‖²."""
    values: Array
    """The entry of z that is ⟨w, φ⟩ at each point."""
    weights: Array
    """The entry that is each wⱼ = ⟨w, eⱼ⟩; none unless the declaration uses `w`."""
    intercept: Array
    """The entry that is b; none unless the declaration uses it."""
    shape: tuple[int, ...] = ()
    """Of g at one point: (k,) for `f.outputs(k)`."""
    on: str | None = None
    """The entry of `extras` that holds its points, if X does not."""

    @cached_property
    def columns(self) -> Array:
        """`values`, followed by `weights`."""
        return np.vstack([self.values, self.weights]) if len(self.weights) else self.values

    def numbered(self, rows: Array) -> Array:
        """The training rows' numbers, followed by −1 for each other point."""
        return np.append(rows, np.full(len(self.values) - len(rows), -1))

    def feature_sizes(self) -> Array:
        """The largest entry of each feature; linear kernel only."""
        size = dense(abs(self.embedding.points).max(axis=0)).ravel()
        return np.where(size > 0, size, 1.0)

    def weights_from(self, coef: Array) -> Array | None:
        """w for the linear kernel, from the coef of all values."""
        if (features := self.embedding.gram.features) is None:
            return None
        w = features.T @ coef[self.values]
        return np.asarray(w + coef[self.weights] if len(self.weights) else w)


@dataclass(frozen=True, eq=False)
class Point:
    """Both sides of a problem."""

    z: Array
    multipliers: Array
    coef: Array
    """For each value: w = Σ coef·φ."""
    w: tuple[Array | None, ...]
    """For each function with the linear kernel, features × outputs. Its values come from this."""


class RowLosses(NamedTuple):
    """The terms that bear on one value alone, in the units of g and of coef."""

    terms: Array
    values: Array
    """The entry of z that each is about."""
    slope: Array
    """Of its residual in that value."""
    kink: Array
    """The value at which the residual is zero, while the other variables are."""
    lower: Array
    upper: Array
    """What the term can add to the value's coef."""
    curvature: Array
    """What it adds to K's diagonal."""


@dataclass(frozen=True, eq=False)
class Problem:
    """A primal in Rockafellar's extended linear-quadratic form:

        min  Σ over functions ½·ridge·‖w‖²  +  costᵀz + constant
             + Σⱼ max {λⱼrⱼ − ½·curvatureⱼ·λⱼ² : lowerⱼ ≤ λⱼ ≤ upperⱼ},   with r = terms(z).

    The first `n_values` entries of z are the functions' values; the rest are free variables.

        r ≤ 0:  [0, ∞)      r = 0:  (−∞, ∞)      r²/(2s):  (−∞, ∞) with curvature s
        C·pos(r):  [0, C]   C·|r|:  [−C, C]      Huber:  a box with curvature

    λ is the multiplier, in cvxpy's sign. At an optimum, cost + Aᵀλ is zero on the free variables
    and −ridge·coef on the values. The dual is read off directly:

        max  offsetᵀλ − ½Σ curvature·λ² − Σ ½·ridge·coefᵀK·coef + constant   over the box.
    """

    terms: Affine
    lower: Array
    upper: Array
    curvature: Array
    cost: Array
    constant: float
    variables: tuple[Block, ...]
    constraints: tuple[Block, ...]
    origin: Array
    """Each term's place among `constraints`; reductions drop terms but keep the names."""
    functions: tuple[Function, ...] = ()
    """The model's own comes first."""
    n_rows: int = 0

    @property
    def width(self) -> int:
        return len(self.cost)

    @cached_property
    def n_values(self) -> int:
        return sum(function.columns.size for function in self.functions)

    @cached_property
    def value_terms(self) -> Affine:
        """The terms, with only their entries on values."""
        return self.terms.entries(self.terms.columns < self.n_values)

    @cached_property
    def slopes(self) -> Array:
        """How far each term moves, at most, when the values move by 1."""
        return self.value_terms.lengths()

    @property
    def model_values(self) -> Array:
        """The entries of z that are the model's values on the training rows, rows × outputs."""
        return self.functions[0].values[: self.n_rows]

    @cached_property
    def ridges(self) -> Array:
        """For each value, its function's ridge, or 1 if that has none."""
        ridges = np.empty(self.n_values)
        for function in self.functions:
            ridges[function.columns] = function.ridge or 1.0
        return ridges

    @cached_property
    def value_rows(self) -> Array:
        """The training row of each value, or −1."""
        rows = np.full(self.n_values, -1)
        for function in self.functions:
            rows[function.values[: self.n_rows]] = np.arange(self.n_rows)[:, None]
        return rows

    @cached_property
    def term_rows(self) -> Array:
        """The one training row that each term is about, or −1."""
        terms, columns, _, _ = self.value_terms
        rows, of_entry = np.full(self.terms.size, -1), self.value_rows[columns]
        rows[terms] = of_entry
        rows[terms[rows[terms] != of_entry]] = -1
        return rows

    @cached_property
    def row_losses(self) -> RowLosses:
        alone = (self.value_terms.counts() == 1) & (self.term_rows >= 0)
        terms, values, slope, offset = self.value_terms.entries(alone[self.value_terms.rows])
        per_multiplier = -slope / self.ridges[values]
        ends = self.lower[terms] * per_multiplier + 0.0, self.upper[terms] * per_multiplier + 0.0
        curvature = -self.curvature[terms] / (slope * per_multiplier) + 0.0
        lower, upper = np.minimum(*ends), np.maximum(*ends)
        return RowLosses(terms, values, slope, -offset[terms] / slope, lower, upper, curvature)

    def coef_range(self) -> tuple[Array, Array]:
        """The least and the greatest coef that each row's own terms allow the model."""
        losses, base = self.row_losses, self.coef(np.zeros(self.terms.size))
        least = base + scatter(losses.values, losses.lower, self.n_values)
        most = base + scatter(losses.values, losses.upper, self.n_values)
        return least[self.model_values], most[self.model_values]

    @cached_property
    def in_use(self) -> Array:
        """Which entries of z stand in a term or have a cost."""
        in_terms = np.bincount(self.terms.columns, minlength=self.width) > 0
        return np.asarray(in_terms | (self.cost != 0))

    @cached_property
    def free_columns(self) -> Array:
        """The entries of z, past the values, that are in use."""
        return self.n_values + np.flatnonzero(self.in_use[self.n_values :])

    def slacks(self) -> Array:
        """Which entries of z belong to vectors such as ξ, and not to b or a scalar such as ρ."""
        slacks = np.zeros(self.width, bool)
        for block in self.variables:
            slacks[block.span] = bool(block.shape) and block.start >= self.n_values
        for function in self.functions:
            slacks[function.intercept] = False
        return slacks

    def forces(self, multipliers: Array) -> tuple[Array, Array]:
        """ridge·coef as the multipliers give it, and the sum of the sizes of its parts."""
        rows, columns, entries, _ = self.value_terms
        parts, cost = entries * multipliers[rows], self.cost[: self.n_values]
        net, gross = (scatter(columns, part, self.n_values) for part in (parts, np.abs(parts)))
        return 0.0 - (cost + net), np.abs(cost) + gross

    def coef(self, multipliers: Array) -> Array:
        """Exactly zero where the multipliers cancel."""
        net, gross = self.forces(multipliers)
        return np.where(np.abs(net) > CANCELLED * gross, net / self.ridges, 0.0)

    def between(self, multipliers: Array) -> Array:
        """Which multipliers are on neither bound."""
        return np.asarray((self.lower < multipliers) & (multipliers < self.upper))

    def held(self, multipliers: Array) -> Array:
        """Which terms these multipliers hold exactly at their kink."""
        return np.asarray(self.between(multipliers) & (self.curvature == 0))

    def best_response(self, residual: Array, multipliers: Array) -> Array:
        """Each term's maximising λ; the given one where that is not unique or not finite."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            best = np.clip(residual / self.curvature, self.lower, self.upper)
        return np.where(np.isfinite(best), best, multipliers)
