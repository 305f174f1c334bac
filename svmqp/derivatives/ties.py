"""Which terms are tight at an optimum, and the ties that can keep it from having a derivative."""

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse.linalg import splu

from formulations.contract import Array
from svmqp.derivatives.second_order import expanded
from svmqp.derivatives.tolerances import AGREED, NEAR_ZERO, NULL, TIED
from svmqp.driver.certifying import Outcome
from svmqp.driver.uniqueness import Kinks
from svmqp.errors import NotDifferentiableError
from svmqp.kernels.functions import RBF, Laplacian
from svmqp.kernels.gram import dense, sum_by
from svmqp.problems.coefficient_map import Selection
from svmqp.problems.problem import Function
from svmqp.problems.tolerances import SAME, TINY
from svmqp.reductions.dualisation import Dualisation
from svmqp.runtime.lazy import cached_property


class Ties:
    """Of the simplified problem, which has no slack left that could be ambiguous for no reason."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome, self.point, self.level = outcome, outcome.simplified, outcome.level
        simplified = outcome.reduction.simplified
        self.problem = problem = expanded(simplified, self.point, outcome.norms)
        multipliers, report = self.point.multipliers, outcome.report
        self.excess = problem.terms(self.point.z) - problem.curvature * multipliers
        residual = simplified.terms(self.point.z)
        inside = simplified.in_curve & problem.between(multipliers)
        clipped = np.where(inside, residual, simplified.tight_residuals(multipliers))
        self.excess[simplified.in_curve] = (residual - clipped)[simplified.in_curve]
        self.arguments = residual - self.excess
        """Of the smooth losses."""
        self.room = np.minimum(multipliers - problem.lower, problem.upper - multipliers)
        self.upper = problem.upper - multipliers < multipliers - problem.lower
        slope = np.where(problem.slopes > 0, problem.slopes, problem.terms.lengths())
        size = np.abs(multipliers * slope).max() / np.maximum(slope, TINY)
        self.free = self.room > TIED * np.minimum(size, problem.upper - problem.lower)
        # With a tiny C, the active set turns on differences in g far below the level.
        share = np.clip(np.ptp(self.point.z[: problem.n_values]) / self.level, NEAR_ZERO, 1)
        width = (TIED * share + max(report.worst, report.floor)) * self.level
        # Under a small weight, a square's multiplier is small however far the row is from its kink.
        squares = ~self.free & ~simplified.in_curve
        self.free |= problem.curvature * np.where(squares, self.room, 0) > width * slope
        tight = (np.abs(self.excess) <= width * slope) | (self.room > 0)
        self.weak = tight & ~self.free & (problem.lower < problem.upper)
        """At a kink, with a multiplier on its bound."""
        stiffness = inside / np.where(inside, problem.curvature, 1.0)
        typical = stiffness.sum(where=stiffness < 1 / NULL**4) / max(inside.sum(), 1)
        self.straight = inside & self.free & (stiffness <= NULL * typical)
        """Losses that have no curvature to speak of, so that their slopes are given."""
        self.free &= ~self.straight
        held = np.flatnonzero(self.free & (problem.curvature == 0))
        _, first, group = np.unique(
            outcome.reduction.merged[held], return_index=True, return_inverse=True
        )
        self.leader = np.arange(len(multipliers))
        """Of free terms that are repeats, the first stands for all."""
        self.leader[held] = held[first][group]
        self.repeats = np.bincount(self.leader)[self.leader] > 1
        self.degenerate = bool(self.weak.any() or not self._independent(held[first]))

    def _independent(self, held: Array) -> bool:
        reduction, problem = self.outcome.reduction, self.problem
        M, marked = reduction.dual.M, np.isin(np.arange(len(self.free)), held)
        # If each has a point to itself, a definite kernel spares the general test.
        plain = reduction.simplified.is_qp and (problem.value_terms.counts()[held] == 1).all()
        if plain and isinstance(M, Selection) and all(map(_definite, problem.functions)):
            return len(np.unique(M.point[reduction.merged[held]])) == len(held)
        return not Kinks.of(problem, self.point, marked, reduction.inputs.data.rows).tradable()

    def shared(self, multipliers: Array) -> Array:
        """Repeats share their total in proportion to their boxes, as they do in a solve."""
        if not self.repeats.any():
            return multipliers
        problem, scale = self.problem, self.outcome.reduction.dualisation.scale
        width = np.abs((problem.upper - problem.lower) * scale)
        share = np.where(self.repeats & np.isfinite(width), width, 1.0)
        return np.where(
            self.repeats, evenly(multipliers * scale, self.leader, share) / scale, multipliers
        )

    def trade(self) -> Array:
        """A random change of the repeats' multipliers that leaves their totals as they are."""
        own = np.random.default_rng(0).normal(size=len(self.free)) * self.repeats
        return np.asarray(own - self.shared(own))

    def rows(self, terms: Array) -> Array:
        """The caller's numbers of the rows that the marked terms are about."""
        own = self.problem.value_terms
        rows = np.unique(self.problem.value_rows[own.columns[terms[own.rows]]])
        return np.asarray(self.outcome.reduction.inputs.data.rows[rows[rows >= 0]])

    def named(self, terms: Array) -> str:
        problem, rows = self.problem, self.rows(terms)
        others = np.zeros(problem.constraints[-1].span.stop, bool)
        others[problem.origin[terms & (problem.slopes == 0)]] = True
        names = [f"terms of {own.name!r}" for own in problem.constraints if others[own.span].any()]
        listed = np.array2string(rows, 1000, separator=", ", threshold=12)
        return " and ".join([f"rows {listed}"] * bool(len(rows)) + names) or "no rows"

    def refusal(self, name: str, moved: Array | None = None) -> NotDifferentiableError:
        """For the repeats; or for the weak terms, of which some may be known to have `moved`."""
        terms, why = self.repeats, "no unique multipliers"
        if moved is not None and self.weak.any():
            terms, why = moved if moved.any() else self.weak, "a multiplier on its bound"
        elif moved is not None:
            terms = self.problem.held(self.point.multipliers)
        return NotDifferentiableError(
            f"There is no derivative in {name}, because {self.named(terms)} are on the margin with "
            f"{why}, so that the solution moves differently to either side. Change a parameter a "
            "little, or break the tie in the data.",
            rows=self.rows(terms),
        )

    @cached_property
    def gauge(self) -> tuple[Array, Array]:
        """The shifts of z that no term notices, as columns; and their orthonormal parts in b.

        A solve takes the shortest such b. An atom's variable may follow it, as a softmax's does.
        """
        problem, b = self.problem, self.problem.functions[0].intercept.ravel()
        if len(b) < 2:
            return np.zeros((problem.width, 0)), np.zeros((problem.width, 0))
        A, shifts = problem.terms.matrix(problem.width), np.zeros((problem.width, len(b)))
        hidden, shifts[b] = np.zeros(problem.width, bool), np.eye(len(b))
        for block in problem.variables:
            hidden[block.span] = block.hidden
        in_b, others = shifts.copy(), problem.free_columns[hidden[problem.free_columns]]
        if len(others):
            normal = A[:, others].T @ A[:, others]
            normal += SAME * sparse.diags_array(normal.diagonal())
            shifts[others] = -splu(normal.tocsc()).solve(dense(A[:, others].T @ A[:, b]))
        basis = scipy.linalg.null_space(np.linalg.qr(A @ shifts, mode="r"), TIED)
        return shifts @ basis, in_b @ basis

    def gauged(self, z: Array) -> Array:
        return np.asarray(z - self.gauge[0] @ (z @ self.gauge[1]))

    @cached_property
    def _dualisation(self) -> Dualisation:
        return Dualisation(self.problem)

    def require_unique(self, tight: Array, columns: Array | None = None, name: str = "b") -> None:
        """That the tight terms fix these entries of z, or else b, and any w that has no ridge."""
        problem, (rows, entries, _, _) = self.problem, self.problem.terms
        free, ridges = problem.free_columns, all(f.ridge for f in problem.functions)
        if ridges and len(free) <= 1 and all(tight[rows[entries == own]].any() for own in free):
            return
        dual = self._dualisation.reduced
        unit = dual.equation_sizes
        E = dual.E / unit[:, None]
        normal = sparse.csc_array((E * tight) @ E.T)
        shift = NULL * max(normal.diagonal().max(), 1.0)
        factor = splu(sparse.csc_array(normal + shift * sparse.eye_array(len(unit))))
        y = np.random.default_rng(0).uniform(1, 2, len(unit))
        for _ in range(3):  # Inverse iteration leaves the part in the null space.
            y = shift * factor.solve(y)
        z = np.zeros(problem.width)
        z[free] = (y / unit)[: len(free)]
        y[: len(free)] = self.gauged(z)[free] * unit[: len(free)]
        columns = problem.functions[0].intercept if columns is None else columns
        loose = np.abs(y) > AGREED
        if loose[len(free) :].any():
            name = "w"
        elif not np.isin(free[loose[: len(free)]], columns).any():
            return
        rate, ends = y @ E * self._dualisation.scale * (1 - 2 * self.upper), np.zeros_like(tight)
        limits = (
            ~(tight | self.straight) & (np.abs(y @ E) > AGREED) & (problem.lower < problem.upper)
        )
        for side in (limits & (rate > 0), limits & (rate < 0)):
            reach = np.abs(self.excess[side] / rate[side])
            ends[side] = reach <= reach.min(initial=np.inf) * (1 + TIED) + TIED * self.level
        raise NotDifferentiableError(
            f"There is no derivative, because {name} is not unique: no row on the margin has a "
            f"free multiplier that fixes it, and {self.named(ends)} limit its range. Other "
            "parameters or slightly unequal weights usually put such a row there.",
            rows=self.rows(ends),
        )


def _definite(f: Function) -> bool:
    kernel = f.embedding.kernel
    return type(kernel) in (RBF, Laplacian) and bool(np.all(getattr(kernel, "gamma", 0)))


def evenly(values: Array, copies: Array, weight: Array) -> Array:
    """Each group's total, shared among its members by their weights."""
    totals, weights = (sum_by(copies, own, len(copies))[copies] for own in (values, weight))
    return np.asarray((totals.T * (weight / weights)).T)
