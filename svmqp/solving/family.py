"""Two-class problems on subsets of the same rows, solved from one reading.

Members are solved and checked in batches. Whichever is not certified so is left for `solve`.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from formulations.contract import Array
from svmqp.certificate.family import residuals
from svmqp.certificate.tolerances import FOREIGN_EVALUATION, SAME_EVALUATION, SAMPLED_ROWS
from svmqp.kernels.functions import calls_function
from svmqp.kernels.gram import EPS, Stretches
from svmqp.kernels.tuning import ROW_COST
from svmqp.problems.declaration import declare
from svmqp.problems.inputs import Inputs
from svmqp.problems.problem import Point
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import Clock, Deadline
from svmqp.runtime.parallel import chosen_backend, parallel_map
from svmqp.runtime.settings import settings
from svmqp.runtime.threads import computing
from svmqp.solvers.backend import RawPoint
from svmqp.solvers.native.family import optima
from svmqp.solvers.tuning import FIRST_ROWS, MOST_SUPPORT, ROUND_COST
from svmqp.solving.assembly import assemble
from svmqp.solving.certifying import certify
from svmqp.solving.row_terms import RowTerms
from svmqp.solving.solution import Solution, Stats

BATCH_COST = 2e6
"""Rough nanoseconds of one pass over a batch, which then repays its Python and fits the cache."""
FEWEST_BATCHES, THREADED_COST = 2, 1.5e6
"""A wave has at least so many, and is worth threads if a pass over it costs that much."""
BLOCK_BYTES = 48
"""An entry is held in both precisions, and a batch may take a quarter of the memory limit."""


def _evenly_spaced(groups: Array, eligible: Array) -> Array:
    """Marks half of a first working set in each group."""
    rows = np.flatnonzero(eligible)
    rows, sizes = rows[np.argsort(groups[rows], kind="stable")], np.bincount(groups[rows])
    shares = np.linspace(0, 1, FIRST_ROWS // 2, endpoint=False)
    places = (sizes.cumsum() - sizes)[:, None] + np.outer(sizes, shares).astype(np.intp)
    return np.bincount(rows[places.ravel()], minlength=len(groups)) > 0


def _batching(sizes: Array, entry_cost: float) -> tuple[int, bool]:
    """How many batches members of these sizes make, and whether threads would gain nothing."""
    cost = sizes @ (np.minimum(sizes, 2 * FIRST_ROWS) * entry_cost + ROW_COST)
    brief, blocks = bool(cost < THREADED_COST), np.minimum(sizes, 1.5 * MOST_SUPPORT)
    parts = FEWEST_BATCHES * int(cost / BATCH_COST / FEWEST_BATCHES + 1)
    fitting = int(blocks @ blocks * BLOCK_BYTES / settings.memory_limit + 1)
    return min(max(1 if brief and not chosen_backend() else parts, fitting), len(sizes)), brief


class Family:
    """Member p has the `rows` and `signs` in starts[p]:starts[p + 1], and so has its `coef`."""

    def __init__(
        self, inputs: Inputs, rows: Array, signs: Array, starts: Array, known: RowTerms | None
    ) -> None:
        """`inputs` has all rows. Raises `Unsuitable` if the members need a reading each, which
        terms that are `known` from a like family do not."""
        self.inputs, self.rows, self.signs, self.starts = inputs, rows, signs, starts
        self.coef, self.b = np.zeros(len(rows)), np.zeros(len(starts) - 1)
        self.steps = np.full(len(self.b), -1)
        """Negative for a member that is not certified."""
        self.worst = 0.0
        """The largest residual of the others."""
        self.terms = terms = known or RowTerms(inputs)
        self._read: dict[int, Reduction] = {}
        if known:
            return
        # A term that depends on n, on the classes' shares or on other rows will differ between
        # that reading and the extreme members.
        weight = inputs.data.weight[rows]
        lean = np.add.reduceat(weight * signs, starts[:-1]) / np.add.reduceat(weight, starts[:-1])
        smallest, leaning = int(np.diff(starts).argmin()), int(np.abs(lean).argmax())
        for p in smallest, leaning if abs(lean[leaning]) > abs(lean[smallest]) else smallest:
            if p not in self._read:
                self._read[p], span = Reduction(declare(self.member(p))), self.span(p)
                terms.require_same(self._read[p].simplified, rows[span], signs[span])
        own = signs[self.span(smallest)]
        if 3 * abs(own.sum()) == len(own):  # Its shares are that reading's, so it showed nothing.
            terms.require_same_on_two(inputs, rows[:2])

    def span(self, p: int) -> slice:
        return slice(self.starts[p], self.starts[p + 1])

    def member(self, p: int) -> Inputs:
        some = self.inputs.on_rows(self.rows[self.span(p)])
        data = replace(some.data, y=self.signs[self.span(p)] * 1.0, rows=np.arange(some.data.n))
        return replace(some, data=data, shape=data.X.shape)

    def solve(self, ahead: Array, groups: Array, tol: float, deadline: Deadline | None) -> None:
        """The members marked `ahead` go first, and the others start from their support.

        A member that has a row has all of that row's group.
        """
        gram, terms, first = self.inputs.gram, self.terms, np.arange(len(groups))
        if (copies := gram.copies) is not None:  # They become one, and share equally.
            some = np.flatnonzero(np.bincount(copies)[copies] > 1)
            keys = np.vstack([copies[some], groups[some], *terms.table[:, :, terms.kind[some]]])
            _, leaders, which = np.unique(keys, axis=1, return_index=True, return_inverse=True)
            first[some] = some[leaders[which]]
        count = np.bincount(first, minlength=len(first))
        merging, likely = np.maximum(count, 1), _evenly_spaced(groups, count > 0)
        factors = np.array([np.ones(len(count)), merging, merging, terms.margin / merging])
        merged = (terms.table[:, :, terms.kind] * factors[:, None] / terms.margin).reshape(4, -1)
        work = partial(self._solve_batch, merged, first, count, likely, tol, deadline)
        sizes = np.diff(self.starts)
        # Decided for the whole family, so that no result depends on how it is cut into batches.
        likely |= sizes @ sizes * (gram.entry_cost + 1) <= ROUND_COST
        for wave in filter(len, (np.flatnonzero(ahead), np.flatnonzero(~ahead))):
            parts, brief = _batching(sizes[wave], gram.entry_cost)
            batches = np.array_split(wave, parts)
            found = parallel_map(work, batches, "binary problems", brief)
            for batch, (entries, coef, b, steps, worst) in zip(batches, found, strict=True):
                self.coef[entries], self.b[batch], self.steps[batch] = coef, b, steps
                likely[self.rows[entries]], self.worst = True, float(worst.max(initial=self.worst))
            if 2 * np.count_nonzero(self.steps[wave] < 0) > len(wave):
                break  # The others would mostly fail too.
        self._hold_to_formula()
        self.inputs = replace(self.inputs)  # Without the kernel operator that it has cached.

    @np.errstate(all="ignore")  # What overflows is not certified.
    def _solve_batch(
        self,
        merged: Array,
        first: Array,
        count: Array,
        likely: Array,
        tol: float,
        deadline: Deadline | None,
        batch: Array,
    ) -> tuple[Array, ...]:
        """The places of its nonzero coef, that coef, each member's b and steps, and residuals."""
        sizes, n, gram = self.starts[batch + 1] - self.starts[batch], len(first), self.inputs.gram
        starts = np.append(0, sizes.cumsum())
        entries = np.arange(starts[-1]) + (self.starts[batch] - starts[:-1]).repeat(sizes)
        rows, signs, kept = self.rows[entries], self.signs[entries], None
        if not count.all():
            keys = np.arange(len(batch)).repeat(sizes) * n + first[rows]
            kept = np.flatnonzero(count[rows])
            leader = np.searchsorted(keys[kept], keys)
            starts, rows, signs = np.searchsorted(kept, starts), rows[kept], signs[kept]
        terms = merged.take((signs > 0) * n + rows, axis=1)
        clock = Clock(deadline and deadline.seconds_left)
        with computing():
            x, values, b, steps = optima(gram, rows, starts, terms, likely[rows], clock)
        worst = residuals(starts, terms, gram.lengths[rows], x, values, b, tol)
        steps[worst == np.inf] = -1

        used = np.flatnonzero((x != 0) & (steps >= 0).repeat(np.diff(starts)))
        own, (_, lower, upper, _), margin = x[used], terms[:, used], self.terms.margin
        _, low, high, _ = self.terms.of(rows[used], signs[used])
        inside = own * margin / count[rows[used]]
        coef = np.where(own == lower, low, np.where(own == upper, high, inside))
        if kept is not None:
            each = np.bincount(used, coef, len(x))[leader]
            used, coef = np.flatnonzero(each), each[each != 0]
        return entries[used], coef, b * margin, steps, worst[steps >= 0]

    def _hold_to_formula(self) -> None:
        """A fault in the compiled kernel would be shared by the solver and the check."""
        gram, embedding = self.inputs.gram, self.inputs.embedding
        nonzero = np.flatnonzero(self.coef != 0)
        weights = np.bincount(self.rows[nonzero], np.abs(self.coef[nonzero]))
        if not len(used := np.flatnonzero(weights)):
            return
        rows, weights = used[:: -(-len(used) // SAMPLED_ROWS[0])], weights[used]
        found = gram.products(Stretches.one(rows, used), weights)
        error = found - embedding.plain_entries(rows, used) @ weights
        rough = calls_function(embedding.kernel) or embedding.rounding > EPS
        size = gram.lengths[rows] * (gram.lengths[used] @ weights)
        if not (np.abs(error) <= (FOREIGN_EVALUATION if rough else SAME_EVALUATION) * size).all():
            self.steps[:] = -1

    def solution(self, p: int, tol: float) -> Solution:
        """Read by itself, and put through the whole certificate."""
        with computing(), np.errstate(all="ignore"):
            reduction = self._read.pop(p, None) or Reduction(declare(self.member(p)))
            problem, coef = reduction.simplified, self.coef[self.span(p)]
            f, losses, z = problem.functions[0], problem.row_losses, np.zeros(problem.width)
            x, multipliers = coef[losses.values], np.zeros(problem.terms.size)
            multipliers[losses.terms], z[f.intercept] = -x * f.ridge / losses.slope + 0.0, self.b[p]
            for bound in problem.lower, problem.upper:
                reached = losses.terms[x == bound[losses.terms] * (-losses.slope / f.ridge)]
                multipliers[reached] = bound[reached]
            iterate = reduction.iterate_at(Point(z, multipliers, coef, (f.weights_from(coef),)))
            outcome = certify(reduction, iterate, self.terms.convexity, tol, True)
            raw = RawPoint(iterate.x, iterate.y, "solved", int(self.steps[p]))
            stats = Stats(
                raw.iterations, 0, dict.fromkeys(("read", "backend", "finish", "certificate"), 0.0)
            )
            return assemble(outcome, side="dual", backend="native", note="", raw=raw, stats=stats)
