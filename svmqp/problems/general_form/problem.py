"""The general form, in which every declaration is held, and its sign conventions."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import dense
from svmqp.problems.arguments.embedding import Embedding
from svmqp.problems.general_form.affine import Affine, scatter
from svmqp.problems.general_form.cones import Cones
from svmqp.problems.general_form.curves import Curve, Loss
from svmqp.problems.tolerances import CANCELLED
from svmqp.runtime.lazy import cached_property


class Block(NamedTuple):
    """The entries of one cvxpy variable in z, or of one constraint in λ, in column-major order."""

    name: str
    start: int
    shape: tuple[int, ...]
    hidden: bool = False
    """Whether it was made for an atom or a placeholder, and not by the declaration."""
    symmetric: bool = False
    """Whether it is a symmetric matrix, of which only the upper triangle is used."""

    @property
    def size(self) -> int:
        """The number of its entries."""
        return prod(self.shape)

    @property
    def span(self) -> slice:
        """Its entries, as a slice."""
        return slice(self.start, self.start + self.size)

    @property
    def indices(self) -> Array:
        """Its entries, as an array of indices."""
        return np.arange(self.start, self.start + self.size)

    def of(self, vector: Array) -> Array:
        """This block's part of the vector, in its shape."""
        part = vector[self.span].reshape(self.shape, order="F")
        if self.symmetric:
            return np.asarray(np.triu(part) + np.triu(part, 1).swapaxes(-1, -2))
        return part


def named(blocks: tuple[Block, ...], vector: Array) -> dict[str, Array]:
    """Each name that the declaration gave, with its part of the vector."""
    return {block.name: block.of(vector) for block in blocks if not block.hidden}


def in_blocks(blocks: Iterable[Block], length: int) -> Array:
    """Which entries of a vector of this length are in one of the blocks."""
    marked = np.zeros(length, bool)
    for block in blocks:
        marked[block.span] = True
    return marked


def by_block(blocks: tuple[Block, ...], sizes: Array) -> Array:
    """For each entry, the largest size in its block."""
    largest = np.zeros(len(sizes))
    for block in blocks:
        largest[block.span] = sizes[block.span].max(initial=0)
    return largest


@dataclass(frozen=True, eq=False)
class UnknownFunction:
    """An unknown ⟨w, φ(·)⟩ + b, and its indices in z. Each array has a column for each output."""

    name: str
    embedding: Embedding
    """The training rows, followed by the points of `f.at`."""
    ridge: float
    """The objective has ½·ridge·‖w‖²."""
    values: Array
    """The index of ⟨w, φ⟩ at each point."""
    weights: Array
    """The index of each wⱼ = ⟨w, eⱼ⟩; no rows unless the declaration uses `w`."""
    intercept: Array
    """The index of b; no rows unless the declaration uses it."""
    shape: tuple[int, ...] = ()
    """The shape of g at one point: (k,) for `f.outputs(k)`."""
    on: str | None = None
    """The entry of `extras` that holds its points, if X does not."""
    norms: tuple[tuple[int, int], ...] = ()
    """The index and the power p of each stand-in for ‖w‖ᵖ, beside the ridge."""

    def ridge_at(self, weights: Array, norm2: float) -> float:
        """The ridge with the same gradient as ½·ridge·‖w‖² + μ₂‖w‖² + μ₁‖w‖, where ‖w‖² = norm2.

        That is ridge + 2μ₂ + μ₁/‖w‖, with the μ from `weights`. It may be infinite at w = 0.
        """
        ridge = self.ridge
        for column, power in self.norms:
            weight = float(weights[column])
            if not weight:
                continue
            if power == 2:
                ridge += 2 * weight
            elif norm2 > 0:
                ridge += weight / norm2**0.5
            else:
                ridge = np.inf
        return ridge

    @cached_property
    def columns(self) -> Array:
        """`values`, followed by `weights`."""
        return np.vstack([self.values, self.weights]) if len(self.weights) else self.values

    def numbered(self, rows: Array) -> Array:
        """The training rows' numbers, followed by −1 for each other point."""
        return np.append(rows, np.full(len(self.values) - len(rows), -1))

    def feature_sizes(self) -> Array:
        """The largest magnitude of each feature, or 1 if it is all zeros; linear kernel only."""
        size = dense(abs(self.embedding.points).max(axis=0)).ravel()
        return np.where(size > 0, size, 1.0)

    def weights_from(self, coef: Array) -> Array | None:
        """w = Σ coef·φ, from the coef of the whole problem; None unless the kernel is linear."""
        features = self.embedding.gram.features
        if features is None:
            return None
        w = features.T @ coef[self.values]
        return np.asarray(w + coef[self.weights] if len(self.weights) else w)


@dataclass(frozen=True, eq=False)
class Point:
    """A primal-dual point of a `Problem`."""

    z: Array
    multipliers: Array
    coef: Array
    """One for each value, so that w = Σ coef·φ."""
    w: tuple[Array | None, ...]
    """For each function with the linear kernel, features × outputs. Its values come from this."""


class RowLosses(NamedTuple):
    """The terms that depend on one row's value alone and are in no curve.

    Each is described in the units of g and of coef.
    """

    terms: Array
    values: Array
    """The index in z of each one's value."""
    slope: Array
    """The derivative of its residual in that value."""
    kink: Array
    """The value at which the residual is zero, while the other variables are zero."""
    lower: Array
    upper: Array
    """The least and the most that the term can add to the value's coef."""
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

    The terms in one of `cones` have −r in that cone and λ in its dual, in the place of a box.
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
    """Each term's index in the declared λ. Reductions drop terms, but keep `constraints` whole."""
    functions: tuple[UnknownFunction, ...] = ()
    """The one that predicts, which is called the model, comes first."""
    n_rows: int = 0
    declared_curves: tuple[Curve, ...] = ()
    """The curves, with their terms numbered as in `origin`."""
    declared_cones: tuple[Cones, ...] = ()
    """The cones, likewise."""

    # The entries of z.

    @property
    def width(self) -> int:
        """The length of z."""
        return len(self.cost)

    @cached_property
    def n_values(self) -> int:
        """How many entries of z, at its start, are the functions' values and weights."""
        return sum(function.columns.size for function in self.functions)

    @property
    def model_values(self) -> Array:
        """The indices in z of the model's values on the training rows, rows × outputs."""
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
    def degrees(self) -> Array:
        """How many terms each entry of z appears in."""
        return np.bincount(self.terms.columns, minlength=self.width)

    @cached_property
    def in_use(self) -> Array:
        """Which entries of z appear in a term or have a cost."""
        return np.asarray((self.degrees > 0) | (self.cost != 0))

    @cached_property
    def free_columns(self) -> Array:
        """The indices in z of the free variables that are in use."""
        free = self.in_use & ~self.stand_ins
        return self.n_values + np.flatnonzero(free[self.n_values :])

    @property
    def hidden_columns(self) -> Array:
        """Which entries of z were made for an atom or a placeholder."""
        return in_blocks((block for block in self.variables if block.hidden), self.width)

    def slacks(self) -> Array:
        """Which entries of z belong to vectors such as ξ, and not to b or a scalar such as ρ."""
        free = (block for block in self.variables if block.start >= self.n_values)
        slacks = in_blocks((block for block in free if block.shape), self.width)
        for function in self.functions:
            slacks[function.intercept] = False
        return slacks & ~self.stand_ins

    # The terms.

    @cached_property
    def value_terms(self) -> Affine:
        """The terms, with only their entries on values."""
        return self.terms.entries(self.terms.columns < self.n_values)

    @cached_property
    def slopes(self) -> Array:
        """How far each term's residual moves, at most, when the values move by 1."""
        return self.value_terms.lengths()

    @cached_property
    def term_rows(self) -> Array:
        """For each term, the training row that all its values belong to, or −1."""
        terms, columns, _, _ = self.value_terms
        entry_rows = self.value_rows[columns]
        rows = np.full(self.terms.size, -1)
        rows[terms] = entry_rows
        rows[terms[rows[terms] != entry_rows]] = -1
        return rows

    @cached_property
    def lone_terms(self) -> Affine:
        """`value_terms`, with only the entries of the terms that are `row_losses`."""
        alone = (self.value_terms.counts() == 1) & (self.term_rows >= 0) & ~self.in_curve
        return self.value_terms.entries(alone[self.value_terms.rows])

    @cached_property
    def row_losses(self) -> RowLosses:
        """The terms on one row's value alone, in the units of g and of coef."""
        terms, values, slope, offset = self.lone_terms
        coef_per_multiplier = -slope / self.ridges[values]
        # Adding 0.0 turns −0.0 into 0.0.
        at_lower = self.lower[terms] * coef_per_multiplier + 0.0
        at_upper = self.upper[terms] * coef_per_multiplier + 0.0
        return RowLosses(
            terms,
            values,
            slope,
            kink=-offset[terms] / slope,
            lower=np.minimum(at_lower, at_upper),
            upper=np.maximum(at_lower, at_upper),
            curvature=-self.curvature[terms] / (slope * coef_per_multiplier) + 0.0,
        )

    def coef_range(self) -> tuple[Array, Array]:
        """The least and the greatest coef of the model that the `row_losses` allow each row."""
        losses = self.row_losses
        from_cost = self.coef(np.zeros(self.terms.size))
        least = from_cost + scatter(losses.values, losses.lower, self.n_values)
        most = from_cost + scatter(losses.values, losses.upper, self.n_values)
        return least[self.model_values], most[self.model_values]

    # Smooth losses, norms and cones. For a QP, each list is empty and each mask marks nothing.

    @property
    def has_norms_of_w(self) -> bool:
        """Whether some function's ‖w‖ or ‖w‖² has a stand-in, and is not only a ridge."""
        return any(function.norms for function in self.functions)

    @cached_property
    def is_qp(self) -> bool:
        """Whether it has no curve, no cone and no norm of w."""
        return not (self.declared_curves or self.declared_cones or self.has_norms_of_w)

    @cached_property
    def cones(self) -> list[Cones]:
        """`declared_cones`, with their terms numbered as in this problem."""
        return [cones.on(self.origin.searchsorted(cones.terms)) for cones in self.declared_cones]

    @cached_property
    def curves(self) -> list[Curve]:
        """`declared_curves`, with their terms numbered as in this problem."""
        renumbered = self.origin.searchsorted
        return [curve._replace(terms=renumbered(curve.terms)) for curve in self.declared_curves]

    @cached_property
    def loss_curves(self) -> list[tuple[Loss, Array, Array]]:
        """The loss, the terms and the stand-ins of each curve that is a smooth loss."""
        return [(loss, terms, columns) for loss, terms, columns in self.curves if loss]

    @cached_property
    def norm_curves(self) -> list[Curve]:
        """The curves that are Euclidean norms."""
        return [curve for curve in self.curves if not curve.loss]

    @cached_property
    def only_losses(self) -> bool:
        """Whether every curve is a smooth loss in the objective, so that its weight is its cost."""
        if self.declared_cones:
            return False
        return all(curve.loss and not self.degrees[curve.columns].any() for curve in self.curves)

    @cached_property
    def in_curve(self) -> Array:
        """Which terms are the argument of a curve, or are in a cone."""
        inside = np.zeros(self.terms.size, bool)
        for curve in self.curves:
            inside[curve.terms] = True
        for cones in self.cones:
            inside[cones.terms] = True
        return inside

    @cached_property
    def is_square(self) -> Array:
        """Which terms have a `curvature` that is part of the objective, and not only a scale."""
        return np.asarray((self.curvature > 0) & ~self.in_curve)

    @cached_property
    def stand_ins(self) -> Array:
        """Which entries of z are the value of a curve or a power of ‖w‖."""
        stand_ins = np.zeros(self.width, bool)
        for curve in self.curves:
            stand_ins[curve.columns] = True
        for function in self.functions:
            for column, _ in function.norms:
                stand_ins[column] = True
        return stand_ins

    @np.errstate(all="ignore")
    def with_curves(self, z: Array) -> Array:
        """A copy of z in which each curve's stand-in is h(r)."""
        for _ in self.variables:  # Each pass settles one more level of nested curves.
            previous = z
            residual = self.terms(previous)
            z = previous.copy()
            for curve in self.curves:
                z[curve.columns] = curve.value(residual[curve.terms])
            if self.only_losses or np.array_equal(z, previous, equal_nan=True):
                break
        return z

    # The multipliers.

    def weights(self, multipliers: Array) -> Array:
        """cost + Aᵀλ, the Lagrangian's gradient in z. On a stand-in, that is its weight μ."""
        return np.asarray(self.cost + self.terms.adjoint(multipliers, self.width))

    def forces(self, multipliers: Array) -> tuple[Array, Array]:
        """On the values: ridge·coef = −(cost + Aᵀλ), and the size |cost| + |A|ᵀ|λ| of its parts."""
        rows, columns, entries, _ = self.value_terms
        cost = self.cost[: self.n_values]
        parts = entries * multipliers[rows]
        net = cost + scatter(columns, parts, self.n_values)
        gross = np.abs(cost) + scatter(columns, np.abs(parts), self.n_values)
        return 0.0 - net, gross  # A plain minus would give −0.0.

    def coef(self, multipliers: Array) -> Array:
        """−(cost + Aᵀλ)/ridge on the values; exactly zero where the multipliers cancel."""
        net, gross = self.forces(multipliers)
        return np.where(np.abs(net) > CANCELLED * gross, net / self.ridges, 0.0)

    def between(self, multipliers: Array) -> Array:
        """Which multipliers are on neither bound."""
        return np.asarray((self.lower < multipliers) & (multipliers < self.upper))

    def held(self, multipliers: Array) -> Array:
        """Which terms must have a zero residual for these multipliers to be optimal."""
        return np.asarray(self.between(multipliers) & (self.curvature == 0))

    def tight_residuals(self, multipliers: Array) -> Array:
        """The residual at which each λ would be optimal if it had no box.

        That is curvature·λ or, under `only_losses`, the r with μ·h′(r) = λ.
        """
        residual = self.curvature * multipliers
        if self.only_losses:
            for loss, terms, columns in self.loss_curves:
                with np.errstate(all="ignore"):
                    u = loss.argument(multipliers[terms] / self.cost[columns])
                residual[terms] = np.where(np.isfinite(u), u, 0.0)
        return np.asarray(residual)

    def best_response(self, residual: Array, multipliers: Array) -> Array:
        """Each term's maximising λ; the given one where that is not unique, finite or known."""
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            best = residual / self.curvature
            if self.only_losses:
                for loss, terms, columns in self.loss_curves:
                    best[terms] = self.cost[columns] * loss.derivatives(residual[terms])[0]
            else:
                best[self.in_curve] = np.nan  # The weights μ depend on other multipliers.
            best = np.clip(best, self.lower, self.upper)
        return np.where(np.isfinite(best), best, multipliers)
