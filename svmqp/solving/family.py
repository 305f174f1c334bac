"""Two-class problems on subsets of the same rows, solved from one reading.

Where each row has a loss of its own, whatever other rows there are, a member's dual is a selection
from two tables: the rows' terms as −1, and as +1. Members are solved and checked in batches.
Whichever is not certified so is left for `solve`.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from formulations import Classification
from formulations.contract import Array
from svmqp.certificate.convexity import convexity
from svmqp.certificate.evaluation import misreadings
from svmqp.certificate.family import residuals
from svmqp.certificate.tolerances import FOREIGN_EVALUATION, SAME_EVALUATION, SAMPLED_ROWS
from svmqp.kernels.functions import calls_function
from svmqp.kernels.gram import EPS
from svmqp.problems.declaration import declare
from svmqp.problems.inputs import Inputs
from svmqp.problems.problem import Point, Problem
from svmqp.reductions.chain import Reduction, simplification
from svmqp.runtime.clock import Clock
from svmqp.runtime.parallel import parallel_map
from svmqp.runtime.threads import computing
from svmqp.solvers.backend import RawPoint
from svmqp.solvers.native.family import optima
from svmqp.solving.assembly import assemble
from svmqp.solving.certifying import certify
from svmqp.solving.solution import Solution, Stats

THREADED_ROWS = 20_000
"""With fewer rows in all its members, a family takes no longer than starting the threads."""


class Unsuitable(Exception):
    """The members cannot be had from one reading."""


def _terms(problem: Problem) -> Array:
    """Each row's kink, lower, upper and curvature, if the problem has nothing else but a free b."""
    n, losses, f = problem.n_rows, problem.row_losses, problem.functions[0]
    on_b = problem.terms.entries(problem.terms.columns >= problem.n_values)
    if not (
        problem.n_values == n == problem.terms.size
        and f.ridge
        and not f.shape
        and not problem.cost[problem.in_use].any()
        and np.array_equal(np.sort(losses.values), np.arange(n))
        and np.array_equal(problem.free_columns, f.intercept.ravel())
        and np.array_equal(np.bincount(on_b.rows, on_b.values, n)[losses.terms], losses.slope)
        and ((losses.lower <= 0) & (losses.upper >= 0) & (losses.lower < losses.upper)).all()
    ):
        raise Unsuitable
    table = np.empty((4, n))
    table[:, losses.values] = losses.kink, losses.lower, losses.upper, losses.curvature
    return table


class Family:
    """Member p has the `rows` and `signs` in starts[p]:starts[p + 1], and so has its `coef`."""

    def __init__(self, inputs: Inputs, rows: Array, signs: Array, starts: Array) -> None:
        """`inputs` has all rows, with any two classes of about equal size."""
        self.inputs, self.rows, self.signs, self.starts = inputs, rows, signs, starts
        self.coef, self.b = np.zeros(len(rows)), np.zeros(len(starts) - 1)
        self.steps = np.full(len(self.b), -1)
        """Negative for a member that is not certified."""
        self.worst = 0.0
        """The largest residual of the others."""
        kind, data = type(inputs.formulation), inputs.data
        own = ("evaluate", "decision", "check", "level", "margin")
        if any(getattr(kind, name) is not getattr(Classification, name) for name in own):
            raise Unsuitable
        # A term that depends on n, on the classes' shares or on other rows will differ between
        # the whole and the extreme members. The smallest goes first, as the cheapest refusal.
        weight = data.weight[rows]
        lean = np.add.reduceat(weight * signs, starts[:-1]) / np.add.reduceat(weight, starts[:-1])
        self.smallest = int(np.diff(starts).argmin())
        self._read = {self.smallest: Reduction(declare(self.member(self.smallest)))}
        probes = {self.smallest: _terms(self._read[self.smallest].simplified)}
        if abs(lean[p := int(np.abs(lean).argmax())]) > abs(lean[self.smallest]):
            probes[p] = _terms(simplification(declare(self.member(p)).problem).reduced)
        self._tables = np.empty((4, 2, data.n))
        for y in data.y, -data.y:
            declaration = declare(replace(inputs, data=replace(data, y=y)))
            problem = simplification(declaration.problem).reduced
            self._tables[:, (y > 0).astype(np.intp), np.arange(data.n)] = _terms(problem)
            if misreadings(declaration.reading, np.ones(declaration.reading.problem.width)):
                raise Unsuitable
        for p, terms in probes.items():
            span = self.span(p)
            if not np.array_equal(terms, self._tables[:, (signs[span] + 1) // 2, rows[span]]):
                raise Unsuitable
        self.margin = float(self._tables[0, 1, 0])
        if not (self.margin > 0 and (self._tables[0] == [[-self.margin], [self.margin]]).all()):
            raise Unsuitable
        self.convexity = convexity(inputs, problem, problem)
        if self.convexity == "assumed":  # The members may be small enough to be verified.
            raise Unsuitable

    def span(self, p: int) -> slice:
        return slice(self.starts[p], self.starts[p + 1])

    def member(self, p: int) -> Inputs:
        some = self.inputs.on_rows(self.rows[self.span(p)])
        data = replace(some.data, y=self.signs[self.span(p)] * 1.0, rows=np.arange(some.data.n))
        return replace(some, data=data, shape=data.X.shape)

    def solve(
        self, waves: Sequence[Sequence[Array]], groups: Array, tol: float, deadline: float | None
    ) -> None:
        """Each wave has batches of members that share many rows, and starts from the support of
        the waves before it. A member that has a row has all of that row's group."""
        first = np.arange(len(groups))
        if (copies := self.inputs.gram.copies) is not None:  # They become one, and share equally.
            some = np.flatnonzero(np.bincount(copies)[copies] > 1)
            keys = np.vstack([copies[some], groups[some], *self._tables[:, :, some]])
            _, leaders, which = np.unique(keys, axis=1, return_index=True, return_inverse=True)
            first[some] = some[leaders[which]]
        count, likely = np.bincount(first, minlength=len(first)), np.zeros(len(first), bool)
        merging = np.maximum(count, 1)
        factors = np.array([np.ones(len(count)), merging, merging, self.margin / merging])
        merged = (self._tables * factors[:, None] / self.margin).reshape(4, -1)
        work = partial(self._solve_batch, merged, first, count, likely, tol, deadline)
        for batches in filter(None, waves):
            found = parallel_map(work, batches, "binary problems", len(self.rows) < THREADED_ROWS)
            for batch, (entries, coef, b, steps, worst) in zip(batches, found, strict=True):
                self.coef[entries], self.b[batch], self.steps[batch] = coef, b, steps
                likely[self.rows[entries]], self.worst = True, float(worst.max(initial=self.worst))
            if np.median(self.steps[np.concatenate(batches)]) < 0:
                break  # The others would mostly fail too.
        self._hold_to_formula()
        self.inputs = replace(self.inputs, known_gram=None)
        del self._tables

    @np.errstate(all="ignore")  # What overflows is not certified.
    def _solve_batch(
        self,
        merged: Array,
        first: Array,
        count: Array,
        likely: Array,
        tol: float,
        deadline: float | None,
        batch: Array,
    ) -> tuple[Array, ...]:
        """The places of its nonzero coef, that coef, each member's b and steps, and residuals."""
        sizes, n, gram = self.starts[batch + 1] - self.starts[batch], len(first), self.inputs.gram
        owner = np.repeat(np.arange(len(batch)), sizes)
        entries = np.arange(len(owner)) + (self.starts[batch + 1] - sizes.cumsum())[owner]
        every = self.rows[entries]
        kept = np.flatnonzero(count[every])
        rows, starts = every[kept], np.searchsorted(owner[kept], np.arange(len(batch) + 1))
        cells = (self.signs[entries[kept]] > 0) * n + rows
        terms, clock = merged.take(cells, axis=1), Clock(deadline and deadline - time.time())
        with computing():
            x, values, b, steps = optima(gram, rows, starts, terms, likely[rows], clock)
        worst = residuals(starts, terms, gram.lengths[rows], x, values, b, tol)
        steps[worst == np.inf] = -1

        used, coef = np.flatnonzero(x * (steps >= 0)[owner[kept]]), np.zeros(len(every))
        x, (_, lower, upper, _) = x[used], terms[:, used]
        _, low, high, _ = self._tables.reshape(4, -1)[:, cells[used]]
        inside = x * self.margin / count[rows[used]]
        coef[kept[used]] = np.where(x == lower, low, np.where(x == upper, high, inside))
        if len(later := np.flatnonzero(count[every] == 0)):
            leaders = owner[later] * n + first[every[later]]
            coef[later] = coef[np.searchsorted(owner * n + every, leaders)]
        return entries[coef != 0], coef[coef != 0], b * self.margin, steps, worst[steps >= 0]

    def _hold_to_formula(self) -> None:
        """A fault in the compiled kernel would be shared by the solver and the check."""
        gram, embedding = self.inputs.gram, self.inputs.embedding
        weights = np.bincount(self.rows, np.abs(self.coef))
        if not len(used := np.flatnonzero(weights)):
            return
        rows, weights = used[:: -(-len(used) // SAMPLED_ROWS[0])], weights[used]
        error = gram.product(rows, used, weights) - embedding.plain_entries(rows, used) @ weights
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
            outcome = certify(reduction, iterate, self.convexity, tol, True)
            raw = RawPoint(iterate.x, iterate.y, "solved", int(self.steps[p]))
            stats = Stats(
                raw.iterations, 0, dict.fromkeys(("read", "backend", "finish", "certificate"), 0.0)
            )
            return assemble(outcome, side="dual", backend="native", note="", raw=raw, stats=stats)
