"""The active set at an optimum, and the ties that can keep the optimum from having a derivative.

The solution is differentiable in the problem's data under three conditions:

- strict complementarity: no term is `weak`, at a kink with its multiplier on a bound;
- the multipliers are unique, but for repeated terms, which `driver.uniqueness` tests;
- the tight terms fix the free variables (`require_unique`). Where they leave b a range,
  `driver.intercepts` says which b a solve returns, and `Middle` holds the rates to that.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from formulations.contract import Array, Matrix
from svmqp.derivatives.middle import Middle
from svmqp.derivatives.second_order import SecondOrder
from svmqp.derivatives.tolerances import AGREED, NEAR_ZERO, NULL, TIED
from svmqp.driver.certifying import Outcome
from svmqp.driver.uniqueness import Kinks
from svmqp.errors import NotDifferentiableError
from svmqp.kernels.functions import RBF, Laplacian
from svmqp.kernels.gram import sum_by
from svmqp.problems.dual_form.coefficient_map import SelectionMap
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.problem import Problem, UnknownFunction
from svmqp.problems.tolerances import TINY
from svmqp.reductions.dualisation import Dualisation
from svmqp.runtime.lazy import cached_property

INVERSE_ITERATIONS = 3
"""Each shrinks all but a vector's part in the null space by about the factor `NULL`."""


class Ties:
    """Sorts the terms of an optimum into free, weak, straight and slack ones.

    It works on the simplified problem, which has no slack left that could be ambiguous for no
    reason. `problem` is that, with the curvatures and ridges of its `second_order` model.
    """

    def __init__(self, outcome: Outcome, strict: bool = True) -> None:
        """Unless it is `strict`, no term is weak: each `tied` one counts as free."""
        self.outcome = outcome
        self.strict = strict
        self.point = outcome.simplified
        self.level = outcome.level
        self.second_order = SecondOrder(outcome)
        simplified = outcome.reduction.simplified
        problem = self.second_order.problem
        self.problem = problem
        multipliers = self.point.multipliers

        residual = simplified.terms(self.point.z)
        tight_residual = problem.curvature * multipliers
        tight_residual[simplified.in_curve] = self.second_order.arguments[simplified.in_curve]
        self.excess = residual - tight_residual
        """How far each term is from being tight."""

        above_lower = multipliers - problem.lower
        below_upper = problem.upper - multipliers
        self.room = np.minimum(above_lower, below_upper)
        """Each multiplier's distance from its nearer bound."""
        self.upper = below_upper < above_lower
        """Whether that is its upper bound."""

        off_bounds, tight = _active_set(outcome, problem, self.excess, self.room)
        self.tied = tight & ~off_bounds & (problem.lower < problem.upper)
        """The terms at a kink whose multipliers are on a bound."""
        self.weak = self.tied & strict
        """Those of them that may go either way."""
        off_bounds |= self.tied & ~self.weak
        self.straight = off_bounds & _straight_losses(simplified, problem.curvature, off_bounds)
        """The smooth losses that have no curvature to speak of, so that their slopes are given."""
        self.free = off_bounds & ~self.straight
        """The terms whose multipliers move freely."""
        self._require_smooth_norms()

        held = np.flatnonzero(self.free & (problem.curvature == 0))
        dual_variables = outcome.reduction.merged[held]
        _, first, group = np.unique(dual_variables, return_index=True, return_inverse=True)
        self.leader = np.arange(len(multipliers))
        """For each free term, the first of its repeats, which stands for them all."""
        self.leader[held] = held[first][group]
        self.repeats = np.bincount(self.leader)[self.leader] > 1

        own_rule = outcome.reduction.inputs.formulation.declares("evaluate")
        self.middle = Middle(simplified, self.point, own_rule, self.level)
        at_apex = strict and self.second_order.added.one_sided.any()
        self.one_sided = bool(self.weak.any() or at_apex)
        """Whether the rates to the two sides may come from different active sets."""
        self.singular = self.one_sided or not self._independent(held[first])
        """Whether the multipliers' rates may not be unique."""
        self.degenerate = strict and (self.singular or self.middle.conditions.size > 0)
        """Whether some argument may have no derivative."""

    def _require_smooth_norms(self) -> None:
        """Raise an error if a tight term has a norm whose rate `second_order` cannot give."""
        terms = self.problem.terms
        on_kink = terms.rows[self.second_order.kinked[terms.columns]]
        if (self.free | self.weak)[on_kink].any():
            raise NotDifferentiableError(
                "There is no derivative, because a norm has no multiplier, and yet is in a tight "
                "constraint or in another norm. Change a parameter a little."
            )

    def _independent(self, held: Array) -> bool:
        """Whether the terms with these numbers surely have linearly independent gradients."""
        reduction = self.outcome.reduction
        problem = self.problem
        if self.second_order.added.of_terms.size:
            # The test takes a stand-in for a variable of its own. A single term needs no test.
            return len(held) <= 1
        # If each has a point to itself, a definite kernel spares the general test.
        M = reduction.dual.M
        on_one_value = (problem.value_terms.counts()[held] == 1).all()
        definite = all(map(_has_definite_kernel, problem.functions))
        if reduction.simplified.is_qp and on_one_value and definite and isinstance(M, SelectionMap):
            return len(np.unique(M.point[reduction.merged[held]])) == len(held)
        marked = np.isin(np.arange(len(self.free)), held)
        return not Kinks.of(problem, self.point, marked, reduction.inputs.data.rows).tradable()

    @cached_property
    def qp(self) -> Problem:
        """The shape of the linearised problem, with no costs or offsets and every term tight.

        Its terms are the problem's own, those of `second_order`, and the middle's conditions.
        """
        problem = self.problem
        terms = self.second_order.terms
        conditions = self.middle.conditions
        if conditions.size:
            terms = Affine.stack([terms, terms.after(conditions.matrix(terms.size))]).canonical()
        curvatures = problem.curvature, self.second_order.added.curvature, np.zeros(conditions.size)
        # A w that is held at zero is in no term, so that any finite ridge will do.
        functions = [
            replace(f, norms=(), ridge=f.ridge if f.ridge < np.inf else 1.0)
            for f in problem.functions
        ]
        return replace(
            problem,
            terms=terms,
            cost=np.zeros(problem.width),
            lower=np.full(terms.size, -np.inf),
            upper=np.full(terms.size, np.inf),
            curvature=np.concatenate(curvatures),
            functions=tuple(functions),
        )

    def padded(self, of_terms: Array, fill: float) -> Array:
        """An array over the problem's terms as one over those of `qp`, with `fill` for the rest."""
        return np.pad(of_terms, (0, self.qp.terms.size - len(of_terms)), constant_values=fill)

    def shared(self, multipliers: Array) -> Array:
        """The multipliers, with each total of repeats shared in proportion to their boxes.

        A solve shares them in the same way.
        """
        if not self.repeats.any():
            return multipliers
        scale = self.outcome.reduction.dualisation.scale
        width = np.abs((self.problem.upper - self.problem.lower) * scale)
        shares = np.where(self.repeats & np.isfinite(width), width, 1.0)
        shared = evenly(multipliers * scale, self.leader, shares) / scale
        return np.where(self.repeats, shared, multipliers)

    def trade(self) -> Array:
        """A random change of the repeats' multipliers that leaves their totals as they are."""
        random = np.random.default_rng(0).normal(size=len(self.free))
        change = np.where(self.repeats, random, 0.0)
        return np.asarray(change - self.shared(change))

    def rows(self, terms: Array) -> Array:
        """The caller's numbers of the rows that the marked terms are about."""
        on_values = self.problem.value_terms
        values = on_values.columns[terms[on_values.rows]]
        rows = np.unique(self.problem.value_rows[values])
        return np.asarray(self.outcome.reduction.inputs.data.rows[rows[rows >= 0]])

    def named(self, terms: Array) -> str:
        """The marked terms in words: by their rows, or else by the labels of their constraints."""
        problem = self.problem
        names = []
        rows = self.rows(terms)
        if len(rows):
            listed = np.array2string(rows, max_line_width=1000, separator=", ", threshold=12)
            names.append(f"rows {listed}")
        on_no_row = np.zeros(problem.constraints[-1].span.stop, bool)
        on_no_row[problem.origin[terms & (problem.slopes == 0)]] = True
        for block in problem.constraints:
            if on_no_row[block.span].any():
                names.append(f"terms of {block.name!r}")
        return " and ".join(names) or "no rows"

    def refusal(self, name: str, moved: Array | None = None) -> NotDifferentiableError:
        """The error for a derivative in `name` that a tie prevents.

        Without `moved` it names the repeats. With it, it names the weak terms that are known to
        have moved, or all of them if none is.
        """
        reason = "no unique multipliers"
        if moved is None:
            terms = self.repeats
        elif self.weak.any():
            terms = moved if moved.any() else self.weak
            reason = "a multiplier on its bound"
        else:
            terms = self.problem.held(self.point.multipliers)
        return NotDifferentiableError(
            f"There is no derivative in {name}, because {self.named(terms)} are on the margin with "
            f"{reason}, so that the solution moves differently to either side. Change a parameter "
            "a little, or break the tie in the data.",
            rows=self.rows(terms),
        )

    def refusal_of_middle(self, name: str) -> NotDifferentiableError:
        """The error for a derivative in `name` that the middle of b's range does not have."""
        ends = self.middle.limiting
        return NotDifferentiableError(
            f"There is no derivative in {name}, because b is not unique, and the middle of its "
            f"range jumps or bends: no free multiplier fixes b, and {self.named(ends)} limit it. "
            "Other parameters or slightly unequal weights usually put a row on the margin.",
            rows=self.rows(ends),
        )

    @cached_property
    def _equalities(self) -> tuple[Matrix, Array]:
        """The E of `qp`'s dual, with each row divided by its size; and those sizes."""
        dual = Dualisation(self.qp).reduced
        return dual.E / dual.equation_sizes[:, None], dual.equation_sizes

    def require_unique(self, tight: Array, columns: Array | None = None, name: str = "b") -> None:
        """Raise an error unless the tight terms fix every w, and these entries of z.

        By default the entries are those of b. Each of them, a w with no ridge, and the length of a
        w that only its norm holds, is the multiplier of one of the dual's equations Ex = e. They
        are fixed unless yᵀE vanishes on the tight terms for some y ≠ 0.
        """
        qp = self.qp
        free = qp.free_columns
        tight = self.padded(tight, True)
        if len(free) <= 1 and all(function.ridge for function in qp.functions):
            terms = qp.terms
            if not len(free) or tight[terms.rows[terms.columns == free[0]]].any():
                return

        E, sizes = self._equalities
        y = _null_part_of_random_vector(sparse.csc_array((E * tight) @ E.T))
        move = np.zeros(qp.width)
        move[free] = (y / sizes)[: len(free)]
        y[: len(free)] = self.middle.gauge.fixed(move)[free] * sizes[: len(free)]

        variable_is_loose, weight_is_loose = np.split(np.abs(y) > AGREED, [len(free)])
        loose = free[variable_is_loose]
        lengths = [radial.column for radial in self.second_order.radial.values()]
        if columns is None:
            columns = qp.functions[0].intercept
        if weight_is_loose.any() or np.isin(lengths, loose).any():
            name = "w"
        elif not np.isin(loose, columns).any():
            return
        raise NotDifferentiableError(
            f"There is no derivative, because {name} is not unique: too few rows on the margin "
            "have a free multiplier to fix it. Change a parameter or the weights a little, and "
            "drop any feature that repeats others."
        )


def _active_set(
    outcome: Outcome, problem: Problem, excess: Array, room: Array
) -> tuple[Array, Array]:
    """Which multipliers are clearly off their bounds, and which terms are tight or nearly so."""
    point = outcome.simplified
    slopes = np.where(problem.slopes > 0, problem.slopes, problem.terms.lengths())
    multiplier_unit = np.abs(point.multipliers * slopes).max() / np.maximum(slopes, TINY)
    off_bounds = room > TIED * np.minimum(multiplier_unit, problem.upper - problem.lower)

    # With a tiny C, the active set turns on differences in g far below the level.
    spread = np.clip(np.ptp(point.z[: problem.n_values]) / outcome.level, NEAR_ZERO, 1)
    error = max(outcome.report.worst, outcome.report.floor)
    close = (TIED * spread + error) * outcome.level * slopes
    # Under a small weight, a square's multiplier is small however far the row is from its kink.
    undecided = ~off_bounds & ~outcome.reduction.simplified.in_curve
    off_bounds |= problem.curvature * np.where(undecided, room, 0) > close
    return off_bounds, (np.abs(excess) <= close) | (room > 0)


def _straight_losses(simplified: Problem, curvature: Array, off_bounds: Array) -> Array:
    """Which smooth losses have a μ·h″ = 1/curvature that is negligible beside the mean."""
    smooth = np.zeros(len(curvature), bool)
    for _, terms, _ in simplified.loss_curves:
        smooth[terms] = off_bounds[terms]
    second = np.divide(1.0, curvature, out=np.zeros(len(smooth)), where=smooth)
    # One that is all but infinite, as at the pole of a power's, is left out of the mean.
    mean = second.sum(where=second < 1 / NULL**4) / max(smooth.sum(), 1)
    return np.asarray(smooth & (second <= NULL * mean))


def _null_part_of_random_vector(normal: Matrix) -> Array:
    """Project a random vector on the null space of a semidefinite matrix, by inverse iteration."""
    order = normal.shape[0]
    shift = NULL * max(normal.diagonal().max(), 1.0)
    factor = splu(sparse.csc_array(normal + shift * sparse.eye_array(order)))
    y = np.random.default_rng(0).uniform(1, 2, order)
    for _ in range(INVERSE_ITERATIONS):
        y = shift * factor.solve(y)
    return np.asarray(y)


def _has_definite_kernel(function: UnknownFunction) -> bool:
    """Whether the kernel matrix of any distinct points is positive definite."""
    kernel = function.embedding.kernel
    return type(kernel) in (RBF, Laplacian) and bool(np.all(getattr(kernel, "gamma", 0)))


def evenly(values: Array, copies: Array, weight: Array) -> Array:
    """Each group's total, shared among its members by their weights. `copies` names the groups."""
    totals = sum_by(copies, values, len(copies))[copies]
    total_weights = sum_by(copies, weight, len(copies))[copies]
    return np.asarray((totals.T * (weight / total_weights)).T)
