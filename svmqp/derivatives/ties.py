"""The active set at an optimum, and the ties that can keep the optimum from having a derivative.

The solution is differentiable in the problem's data under three conditions:

- strict complementarity: no term is `weak`, at a kink with its multiplier on a bound;
- the multipliers are unique, but for repeated terms, which `driver.uniqueness` tests;
- the tight terms fix the free variables, but for shifts that no term notices (`require_unique`).
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from formulations.contract import Array, Matrix
from svmqp.derivatives.second_order import expanded
from svmqp.derivatives.tolerances import AGREED, NEAR_ZERO, NULL, TIED
from svmqp.driver.certifying import Outcome
from svmqp.driver.intercepts import compensating_moves, tall_null_space
from svmqp.driver.uniqueness import Kinks
from svmqp.errors import NotDifferentiableError
from svmqp.kernels.functions import RBF, Laplacian
from svmqp.kernels.gram import sum_by
from svmqp.problems.dual_form.coefficient_map import SelectionMap
from svmqp.problems.general_form.problem import Problem, UnknownFunction
from svmqp.problems.tolerances import TINY
from svmqp.reductions.dualisation import Dualisation
from svmqp.runtime.lazy import cached_property

INVERSE_ITERATIONS = 3
"""Each shrinks all but a vector's part in the null space by about the factor `NULL`."""


class Ties:
    """Sorts the terms of an optimum into free, weak, straight and slack ones.

    It works on the simplified problem, which has no slack left that could be ambiguous for no
    reason. In `problem`, each smooth loss is replaced by its second-order expansion.
    """

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.point = outcome.simplified
        self.level = outcome.level
        simplified = outcome.reduction.simplified
        problem = expanded(simplified, self.point, outcome.norms)
        self.problem = problem
        multipliers = self.point.multipliers

        residual = simplified.terms(self.point.z)
        smooth = simplified.in_curve & problem.between(multipliers)
        tight_residual = np.where(smooth, residual, simplified.tight_residuals(multipliers))
        self.excess = problem.terms(self.point.z) - problem.curvature * multipliers
        """How far each term is from being tight."""
        self.excess[simplified.in_curve] = (residual - tight_residual)[simplified.in_curve]
        self.arguments = residual - self.excess
        """The argument u of each smooth loss."""

        above_lower = multipliers - problem.lower
        below_upper = problem.upper - multipliers
        self.room = np.minimum(above_lower, below_upper)
        """Each multiplier's distance from its nearer bound."""
        self.upper = below_upper < above_lower
        """Whether that is its upper bound."""

        off_bounds, tight = _active_set(outcome, problem, self.excess, self.room)
        self.weak = tight & ~off_bounds & (problem.lower < problem.upper)
        """The terms at a kink whose multipliers are on a bound."""
        self.straight = off_bounds & _straight_losses(problem, smooth)
        """The smooth losses that have no curvature to speak of, so that their slopes are given."""
        self.free = off_bounds & ~self.straight
        """The terms whose multipliers move freely."""

        held = np.flatnonzero(self.free & (problem.curvature == 0))
        dual_variables = outcome.reduction.merged[held]
        _, first, group = np.unique(dual_variables, return_index=True, return_inverse=True)
        self.leader = np.arange(len(multipliers))
        """For each free term, the first of its repeats, which stands for them all."""
        self.leader[held] = held[first][group]
        self.repeats = np.bincount(self.leader)[self.leader] > 1
        self.degenerate = bool(self.weak.any() or not self._independent(held[first]))

    def _independent(self, held: Array) -> bool:
        """Whether the terms with these numbers have linearly independent gradients."""
        reduction, problem = self.outcome.reduction, self.problem
        M = reduction.dual.M
        # If each has a point to itself, a definite kernel spares the general test.
        on_one_value = (problem.value_terms.counts()[held] == 1).all()
        definite = all(map(_has_definite_kernel, problem.functions))
        if reduction.simplified.is_qp and on_one_value and definite and isinstance(M, SelectionMap):
            return len(np.unique(M.point[reduction.merged[held]])) == len(held)
        marked = np.isin(np.arange(len(self.free)), held)
        return not Kinks.of(problem, self.point, marked, reduction.inputs.data.rows).tradable()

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

    @cached_property
    def gauge(self) -> tuple[Array, Array]:
        """The shifts of z that no term notices, as columns; and their orthonormal parts in b.

        A solve takes the shortest such b. An atom's variable may follow it, as a softmax's does.
        """
        problem = self.problem
        b = problem.functions[0].intercept.ravel()
        if len(b) < 2:
            return np.zeros((problem.width, 0)), np.zeros((problem.width, 0))
        in_b = np.zeros((problem.width, len(b)))
        in_b[b] = np.eye(len(b))

        of_atom = np.zeros(problem.width, bool)
        for block in problem.variables:
            of_atom[block.span] = block.hidden
        followers = problem.free_columns[of_atom[problem.free_columns]]
        A = problem.terms.matrix(problem.width)
        shifts = in_b.copy()
        if len(followers):
            shifts[followers] = compensating_moves(A[:, followers], A[:, b])
        unnoticed = tall_null_space(A @ shifts, TIED)
        return shifts @ unnoticed, in_b @ unnoticed

    def gauged(self, z: Array) -> Array:
        """z, shifted along the `gauge` to the shortest b."""
        shifts, in_b = self.gauge
        return np.asarray(z - shifts @ (z @ in_b))

    @cached_property
    def _dualisation(self) -> Dualisation:
        return Dualisation(self.problem)

    def require_unique(self, tight: Array, columns: Array | None = None, name: str = "b") -> None:
        """Raise an error unless the tight terms fix these entries of z, and any w with no ridge.

        By default the entries are those of b. Each such unknown is the multiplier of one of the
        dual's equations Ex = e. They are fixed unless yᵀE vanishes on the tight terms for a y ≠ 0.
        """
        problem = self.problem
        free = problem.free_columns
        if len(free) <= 1 and all(function.ridge for function in problem.functions):
            terms = problem.terms
            if not len(free) or tight[terms.rows[terms.columns == free[0]]].any():
                return

        dual = self._dualisation.reduced
        sizes = dual.equation_sizes
        E = dual.E / sizes[:, None]
        y = _null_part_of_random_vector(sparse.csc_array((E * tight) @ E.T))
        move = np.zeros(problem.width)
        move[free] = (y / sizes)[: len(free)]
        y[: len(free)] = self.gauged(move)[free] * sizes[: len(free)]

        if columns is None:
            columns = problem.functions[0].intercept
        variable_is_loose, weight_is_loose = np.split(np.abs(y) > AGREED, [len(free)])
        if weight_is_loose.any():
            name = "w"
        elif not np.isin(free[variable_is_loose], columns).any():
            return
        ends = self._limiting_terms(y @ E, tight)
        raise NotDifferentiableError(
            f"There is no derivative, because {name} is not unique: no row on the margin has a "
            f"free multiplier that fixes it, and {self.named(ends)} limit its range. Other "
            "parameters or slightly unequal weights usually put such a row there.",
            rows=self.rows(ends),
        )

    def _limiting_terms(self, slopes: Array, tight: Array) -> Array:
        """The slack terms that first become tight, to either side, along a move with these slopes.

        The slopes are in the units of the dual's variables.
        """
        problem = self.problem
        rates = slopes * self._dualisation.scale * np.where(self.upper, -1, 1)
        slack = ~(tight | self.straight) & (problem.lower < problem.upper)
        moving = slack & (np.abs(slopes) > AGREED)
        limiting = np.zeros_like(tight)
        for side in (moving & (rates > 0), moving & (rates < 0)):
            steps = np.abs(self.excess[side] / rates[side])
            limiting[side] = steps <= steps.min(initial=np.inf) * (1 + TIED) + TIED * self.level
        return limiting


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


def _straight_losses(problem: Problem, smooth: Array) -> Array:
    """Which of the `smooth` terms have a second derivative that is negligible beside the mean."""
    second = np.divide(1.0, problem.curvature, out=np.zeros(len(smooth)), where=smooth)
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
