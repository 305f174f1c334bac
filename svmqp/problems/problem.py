"""The one shape in which every declaration is held, and its sign conventions."""

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import dense
from svmqp.problems.affine import Affine, scatter
from svmqp.problems.curves import Curve
from svmqp.problems.embedding import Embedding
from svmqp.problems.tolerances import CANCELLED, TINY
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
    norms: tuple[tuple[int, int], ...] = ()
    """Each entry of z that stands in for a power of ‖w‖ beside the ridge, and that power."""

    def ridge_at(self, weights: Array, norm2: float) -> float:
        """The one ridge that acts as these `weights` on its norms do here; infinite if ‖w‖ has
        some, and holds w at zero."""
        ridge = self.ridge
        for column, power in self.norms:
            if weight := float(weights[column]):
                ridge += 2 * weight if power == 2 else weight / norm2**0.5 if norm2 > 0 else np.inf
        return ridge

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
    """The terms that bear on one value alone and are in no curve, in the units of g and of coef."""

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

    Beyond the QP, some entries of z are *stand-ins*: by definition ‖w‖, or h(r) for a function of
    `curves`. There cost + Aᵀλ is not zero but the weight μ on h. The terms inside h have
    λ ∈ μ·∂h(r), and μ·h*(λ/μ) in the place of their square. Their `curvature` is only a scale.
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
    declared_curves: tuple[Curve, ...] = ()
    """With their terms numbered as in `origin`."""

    @cached_property
    def curves(self) -> list[Curve]:
        places = self.origin.searchsorted
        return [curve._replace(terms=places(curve.terms)) for curve in self.declared_curves]

    @cached_property
    def is_qp(self) -> bool:
        return not (self.declared_curves or any(f.norms for f in self.functions))

    @cached_property
    def in_curve(self) -> Array:
        """Which terms are the argument of a curve."""
        inside = np.zeros(self.terms.size, bool)
        for curve in self.curves:
            inside[curve.terms] = True
        return inside

    @cached_property
    def stand_ins(self) -> Array:
        """Which entries of z are."""
        own = np.zeros(self.width, bool)
        for curve in self.curves:
            own[curve.columns] = True
        own[[column for f in self.functions for column, _ in f.norms]] = True
        return own

    @cached_property
    def only_losses(self) -> bool:
        """Whether every curve is a smooth loss in the objective, so that its weight is its cost."""
        return all(curve.loss and not self.degrees[curve.columns].any() for curve in self.curves)

    def weights(self, multipliers: Array) -> Array:
        """The Lagrangian's gradient in z, which on a stand-in is its weight μ."""
        return np.asarray(self.cost + self.terms.adjoint(multipliers, self.width))

    @np.errstate(all="ignore")
    def with_curves(self, z: Array) -> Array:
        """z with each curve's stand-in at its value."""
        for _ in self.variables:  # Each pass settles one more level of nested curves.
            before, z, residual = z, z.copy(), self.terms(z)
            for curve in self.curves:
                z[curve.columns] = curve.value(residual[curve.terms])
            if self.only_losses or np.array_equal(z, before, equal_nan=True):
                break
        return z

    def tight_residuals(self, multipliers: Array) -> Array:
        """The residual at which each term has this multiplier, if no box holds that back."""
        residual = self.curvature * multipliers
        for loss, terms, columns in self.curves:
            if loss and self.only_losses:
                with np.errstate(all="ignore"):
                    own = loss.argument(multipliers[terms] / self.cost[columns])
                residual[terms] = np.where(np.isfinite(own), own, 0.0)
        return np.asarray(residual)

    @np.errstate(all="ignore")
    def quadratic_at(self, z: Array) -> "Problem":
        """The QP in which each smooth loss is its second-order expansion at z: a square whose
        `curvature` is 1/(μ·h″). It has the same terms and variables. Needs `only_losses`."""
        assert self.only_losses
        residual, cost = self.terms(z), self.cost.copy()
        offset, curvature = self.terms.offset.copy(), self.curvature.copy()
        for loss, terms, columns in self.curves:
            assert loss
            weight, cost[columns] = self.cost[columns], 0
            free = weight * loss.derivatives(residual[terms])[0]
            slope = np.clip(free, self.lower[terms], self.upper[terms])
            u = np.where(slope == free, residual[terms], loss.argument(slope / weight))
            curvature[terms] = 1 / np.clip(weight * loss.derivatives(u)[1], TINY**0.5, TINY**-0.5)
            offset[terms] += slope * curvature[terms] - u
        moved = self.terms._replace(offset=offset)
        return replace(self, terms=moved, curvature=curvature, cost=cost, declared_curves=())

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
    def lone_terms(self) -> Affine:
        """The entries on values of the terms that are `row_losses`."""
        alone = (self.value_terms.counts() == 1) & (self.term_rows >= 0)
        if self.curves:
            alone &= ~self.in_curve
        return self.value_terms.entries(alone[self.value_terms.rows])

    @cached_property
    def row_losses(self) -> RowLosses:
        terms, values, slope, offset = self.lone_terms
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
    def degrees(self) -> Array:
        """How many terms each entry of z stands in."""
        return np.bincount(self.terms.columns, minlength=self.width)

    @cached_property
    def in_use(self) -> Array:
        """Which entries of z stand in a term or have a cost."""
        return np.asarray((self.degrees > 0) | (self.cost != 0))

    @cached_property
    def free_columns(self) -> Array:
        """The entries of z, past the values, that are in use and are no stand-ins."""
        free = self.in_use if self.is_qp else self.in_use & ~self.stand_ins
        return self.n_values + np.flatnonzero(free[self.n_values :])

    def slacks(self) -> Array:
        """Which entries of z belong to vectors such as ξ, and not to b or a scalar such as ρ."""
        slacks = np.zeros(self.width, bool)
        for block in self.variables:
            slacks[block.span] = bool(block.shape) and block.start >= self.n_values
        for function in self.functions:
            slacks[function.intercept] = False
        return slacks if self.is_qp else slacks & ~self.stand_ins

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
            best = residual / self.curvature
            for loss, terms, columns in self.curves:
                own = loss.derivatives(residual[terms])[0] if loss and self.only_losses else np.nan
                best[terms] = self.cost[columns] * own
            best = np.clip(best, self.lower, self.upper)
        return np.where(np.isfinite(best), best, multipliers)
