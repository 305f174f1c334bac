"""Smooth losses and norms to second order, which makes the linearised conditions those of a QP.

Each has a stand-in t in z, whose weight in the Lagrangian is μ. The QP's unknowns u give the rates

    z′ = T·u + known,

where T is the identity but for the norms of w. The QP has the problem's terms r, and some more:

a loss t = h(r)    r gets the curvature 1/(μ·h″). If t is in a term, one more term h′·r′ − t′ = 0
                   defines it.
a norm t = ‖r‖     With d = r/‖r‖, the terms become r′ − d·t′, of curvature ‖r‖/μ, because a norm
                   curves only across d. One more term, dᵀr′ − t′ = 0, defines t.
‖w‖ and ‖w‖²       w′ = v + τ·w, where one more term says that ⟨w, v⟩ = 0. Across w the ridge is
                   ridge + 2μ₂ + μ₁/‖w‖, which is that of v. Along w it is only ridge + 2μ₂, which
                   is a square in τ. τ takes the place of the function's stand-ins.

At its apex, a norm's argument can leave zero only along the multiplier: r′ = t′·λ/μ with t′ ≥ 0.
If ‖λ‖ < μ, it cannot leave at all, so t′ = 0. The same holds for w = 0.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.derivatives.tolerances import AGREED, TIED
from svmqp.driver.certifying import Outcome
from svmqp.errors import NotDifferentiableError
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.curves import Curve, Loss
from svmqp.problems.general_form.problem import Problem, UnknownFunction
from svmqp.problems.tolerances import TINY


class AddedTerms(NamedTuple):
    """Terms S·r′ + B·u that the QP has beyond the problem's own."""

    of_terms: Affine
    """S."""
    of_unknowns: Affine
    """B."""
    curvature: Array
    one_sided: Array
    """Which are inequalities t′ ≥ 0 at an apex with ‖λ‖ = μ. The others are tight."""

    @classmethod
    def of(
        cls, of_unknowns: Affine, curvature: float = 0.0, one_sided: Array | bool = False
    ) -> "AddedTerms":
        """Terms B·u, with no S."""
        size = of_unknowns.size
        no_terms = Affine.constant(np.zeros(size))
        return cls(no_terms, of_unknowns, np.full(size, curvature), np.full(size, one_sided))

    @classmethod
    def stack(cls, parts: list["AddedTerms"]) -> "AddedTerms":
        """The parts one above the other. There may be none."""
        return cls(
            Affine.stack([part.of_terms for part in parts]),
            Affine.stack([part.of_unknowns for part in parts]),
            np.concatenate([np.zeros(0), *(part.curvature for part in parts)]),
            np.concatenate([np.zeros(0, bool), *(part.one_sided for part in parts)]),
        )


class Radial(NamedTuple):
    """Where the split w′ = v + τ·w of one function stands in the QP."""

    column: int
    """τ's index in u."""
    term: int
    """The index of ⟨w, v⟩ = 0 among the QP's terms."""


class SecondOrder:
    """The second-order model of the simplified problem at its optimum.

    `problem` keeps the terms and variables as they are, but has the curvatures and ridges of the
    model; the ridge of a w that is held at zero is infinite. `terms` are the QP's, in u.
    """

    def __init__(self, outcome: Outcome) -> None:
        """Expand each loss, each Euclidean norm and each function in turn."""
        simplified = outcome.reduction.simplified
        self._outcome = outcome
        self._simplified = simplified
        self._point = outcome.simplified
        multipliers = self._point.multipliers
        self._weights = np.maximum(simplified.weights(multipliers), 0)

        self.arguments = simplified.terms(self._point.z)
        """Each term's r; for a loss whose slope a box cuts off, the r at which it does so."""
        cut_off = simplified.in_curve & ~simplified.between(multipliers)
        self.arguments[cut_off] = simplified.tight_residuals(multipliers)[cut_off]
        self.kinked = np.zeros(simplified.width, bool)
        """The stand-ins that have no weight and no rate, and so must be in no tight term."""
        self.radial: dict[int, Radial] = {}
        """By the function's place, for each nonzero w that has a stand-in."""

        # The next steps fill these in.
        self._curvature = simplified.curvature.copy()
        self._weightless = np.zeros(simplified.terms.size, bool)
        self._along_norms = Affine.constant(np.zeros(simplified.terms.size))
        self._T = Affine.select(0, simplified.width)
        self._added: list[AddedTerms] = []
        for loss, terms, columns in simplified.loss_curves:
            self._expand_loss(loss, terms, columns)
        for curve in simplified.norm_curves:
            self._expand_norms(curve)
        functions = [self._expand_function(j) for j in range(len(simplified.functions))]

        self.problem = simplified
        if not simplified.is_qp:
            self.problem = replace(
                simplified,
                curvature=self._curvature,
                lower=np.where(self._weightless, 0.0, simplified.lower),
                upper=np.where(self._weightless, 0.0, simplified.upper),
                functions=tuple(functions),
                declared_curves=(),
            )
        self.added = AddedTerms.stack(self._added)
        self.terms = self._terms_of_qp()

    def rates(self, u: Array) -> Array:
        """T·u."""
        return self._T(u)

    def costs(self, cost: Array) -> Array:
        """Tᵀ·cost, which is a cost on z′ as one on u."""
        return self._T.adjoint(cost, len(cost))

    def _terms_of_qp(self) -> Affine:
        """The linear parts of the problem's terms in u, followed by those of the `added` ones."""
        simplified = self._simplified
        if simplified.is_qp:
            return linear_part(simplified.terms)
        r = self._T.after(simplified.terms.matrix(simplified.width))
        combined = r.after(self.added.of_terms.matrix(r.size))
        added = Affine.sum_of([combined, self.added.of_unknowns])
        return Affine.stack([r.minus(self._along_norms), added]).canonical()

    # Losses and Euclidean norms

    def _expand_loss(self, loss: Loss, terms: Array, columns: Array) -> None:
        """Give the terms the curvature 1/(μ·h″), and define the stand-ins that are in terms."""
        with np.errstate(all="ignore"):
            slope, second = loss.derivatives(self.arguments[terms])
            bend = np.where(self._weights[columns] > 0, self._weights[columns] * second, 0.0)
        self._curvature[terms] = 1 / np.clip(bend, TINY**0.5, TINY**-0.5)
        in_terms = self._simplified.degrees[columns] > 0
        self._weightless[terms] = in_terms & (self._weights[columns] == 0)
        self._define(terms[in_terms], columns[in_terms], slope[in_terms])

    def _expand_norms(self, curve: Curve) -> None:
        """Make the terms r′ − d·t′, and add each norm's definition or, at its apex, t′ ≥ 0."""
        _, terms, columns = curve
        multipliers = self._point.multipliers[terms]
        weight = self._weights[columns]
        length = curve.lengths(self.arguments[terms])
        weighted = weight > 0
        on_boundary = curve.lengths(multipliers) >= (1 - AGREED) * weight
        # On the boundary, only its share of the objective tells whether a norm is zero.
        objective_size = np.abs(self._point.multipliers) @ self._simplified.slopes
        negligible = weight * length <= TIED * objective_size * self._outcome.level
        apex = weighted & (negligible | ~on_boundary)

        direction = curve.slope(self.arguments[terms])
        direction[apex] = multipliers[apex] / weight[apex]
        self._along_norms = Affine(terms, columns, direction, self._along_norms.offset)
        self._curvature[terms] = np.divide(length, weight, out=0 * length, where=weighted & ~apex)
        self._weightless[terms] = ~weighted
        self.kinked[columns[~weighted & (length == 0)]] = True
        self._define(terms[~apex], columns[~apex], direction[~apex])

        stand_ins, first = np.unique(columns[apex], return_index=True)
        self._added.append(AddedTerms.of(_negated(stand_ins), one_sided=on_boundary[apex][first]))

    def _define(self, terms: Array, columns: Array, slopes: Array) -> None:
        """Add Σ slope·r′ − t′ = 0 for each stand-in t among the terms' `columns`."""
        stand_ins, which = np.unique(columns, return_inverse=True)
        of_terms = Affine(which, terms, slopes, np.zeros(len(stand_ins)))
        self._added.append(AddedTerms.of(_negated(stand_ins))._replace(of_terms=of_terms))

    # Norms of w

    def _expand_function(self, j: int) -> UnknownFunction:
        """Function j with the ridge that it has across w. Its stand-ins become multiples of τ."""
        f = self._simplified.functions[j]
        if not f.norms:
            return f
        stand_ins = np.array([column for column, _ in f.norms])
        powers = np.array([power for _, power in f.norms])
        self._drop_from_rates(stand_ins)

        norm2 = max(self._outcome.norms[j], 0.0)
        largest_value = norm2**0.5 * f.embedding.gram.lengths.max()
        vanishes = largest_value <= TIED * self._outcome.level
        ridge = f.ridge_at(self._weights, 0.0 if vanishes else norm2)
        ridge_along_w = f.ridge + 2 * float(self._weights[stand_ins[powers == 2]].sum())
        if not (ridge or f.embedding.linear):
            raise NotDifferentiableError(
                f"There is no derivative, because every bound on {f.name}.norm is slack, so that "
                "nothing makes w unique. Tighten a bound, or add a small multiple of "
                f"{f.name}.norm2 to the objective."
            )

        if ridge == np.inf:
            self._hold_at_zero(f, int(stand_ins[powers == 1][0]), ridge_along_w)
        elif ridge and not vanishes:
            self._split_along_w(j, stand_ins, powers, ridge_along_w * norm2)
        else:  # ‖w‖² has the rate 0 at w = 0, but ‖w‖ has a kink there.
            self.kinked[stand_ins] = (powers == 1) | (not vanishes)
        return replace(f, ridge=ridge)

    def _split_along_w(self, j: int, stand_ins: Array, powers: Array, stiffness: float) -> None:
        """Add τ, ⟨w, v⟩ = 0 and ½·stiffness·τ². Along w′ = τ·w, ‖w‖ᵖ has the rate p·τ·‖w‖ᵖ."""
        z = self._point.z
        columns = self._simplified.functions[j].columns.ravel()
        tau = int(stand_ins[0])
        self._add_to_rates(tau, columns, z[columns])
        self._add_to_rates(tau, stand_ins, powers * z[stand_ins])

        count = self._simplified.terms.size + sum(len(part.curvature) for part in self._added)
        self.radial[j] = Radial(tau, count)
        rows = np.zeros(len(columns), np.intp)
        inner_product = Affine(rows, columns, self._point.coef[columns], np.zeros(1))
        self._added.append(AddedTerms.of(inner_product))
        self._add_square(tau, stiffness)

    def _hold_at_zero(self, f: UnknownFunction, column: int, stiffness: float) -> None:
        """Let w leave zero only along Σ netᵢ·φᵢ, the force on it. `column` is that of ‖w‖."""
        net, _ = self._simplified.forces(self._point.multipliers)
        force = f.weights_from(net)
        gram = f.embedding.gram
        values = gram.times(net[f.values]) if force is None else linear_values(f, force)
        length = max(float(np.vdot(net[f.columns], values)), 0.0) ** 0.5
        weight = self._weights[column]

        self._drop_from_rates(f.columns.ravel())
        self._add_to_rates(column, f.columns.ravel(), values.ravel() / weight)
        self._add_to_rates(column, np.array([column]), np.ones(1))
        on_boundary = length >= (1 - AGREED) * weight
        self._added.append(AddedTerms.of(_negated(np.array([column])), one_sided=on_boundary))
        self._add_square(column, stiffness)

    def _add_square(self, column: int, stiffness: float) -> None:
        """Add ½·stiffness·u², for one entry of u."""
        if stiffness:
            self._added.append(AddedTerms.of(Affine.select(column, 1), curvature=1 / stiffness))

    def _drop_from_rates(self, entries: Array) -> None:
        """Make these rows of T zero."""
        self._T = self._T.entries(~np.isin(self._T.rows, entries))

    def _add_to_rates(self, unknown: int, entries: Array, factors: Array) -> None:
        """Let these entries of z′ gain factors·u[unknown]."""
        part = Affine(entries, np.full(len(entries), unknown), factors, self._T.offset)
        self._T = Affine.sum_of([self._T, part])


def _negated(columns: Array) -> Affine:
    """u ↦ −u[columns]."""
    count = len(columns)
    return Affine(np.arange(count), columns, np.full(count, -1.0), np.zeros(count))


def linear_part(terms: Affine) -> Affine:
    """z ↦ Az, from z ↦ Az + offset."""
    return terms._replace(offset=np.zeros(terms.size))


def linear_values(f: UnknownFunction, w: Array) -> Array:
    """The entries `f.columns` of z, for a function with the linear kernel and this w."""
    return np.vstack([f.embedding.gram.features @ w, w])[: len(f.columns)]


def loss_values(problem: Problem, arguments: Array) -> Array:
    """A vector like z, with h(r) for each smooth loss at these arguments, and zero elsewhere."""
    values = np.zeros(problem.width)
    for loss, terms, columns in problem.loss_curves:
        values[columns] = loss.value(arguments[terms])
    return values


def loss_slopes(problem: Problem, arguments: Array, weights: Array) -> Array:
    """The multiplier μ·h′(r) of each smooth loss at these arguments, and zero for other terms.

    μ is the stand-in's cost or, for one that is in a term, its entry of `weights`.
    """
    slopes = np.zeros(problem.terms.size)
    for loss, terms, columns in problem.loss_curves:
        weight = np.where(problem.degrees[columns] > 0, weights[columns], problem.cost[columns])
        slopes[terms] = weight * loss.derivatives(arguments[terms])[0]
    return slopes
