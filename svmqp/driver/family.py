"""A family: two-class problems on subsets of the same rows, solved and checked in batches.

Its members' terms come from one `TermTable` if the formulation is `rowwise`, and otherwise from a
reading of each. `solvers.batch` solves a batch of members side by side, and `family_residuals`
checks them. A member that is not certified here is left for `solve`.

Each row must have one loss of its own g, with the kink at the same margin for all rows of a member.
The hinge, the squared hinge, the hard margin and least squares qualify. A member with ties, with no
solution or with over `MOST_SUPPORT` support vectors is solved by itself.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from formulations import InputError
from formulations.contract import Array
from svmqp.certificate.family_residuals import residuals
from svmqp.certificate.tolerances import FOREIGN_EVALUATION, SAME_EVALUATION, SAMPLED_ROWS
from svmqp.driver.assembly import assemble
from svmqp.driver.certifying import certify
from svmqp.driver.row_terms import (
    CURVATURE,
    KINK,
    LOWER,
    UPPER,
    TermTable,
    Unsuitable,
    read_terms,
    terms_of,
)
from svmqp.driver.solution import Solution, Stats
from svmqp.errors import DeclarationError
from svmqp.kernels.functions import calls_function
from svmqp.kernels.gram import EPS, Stretches
from svmqp.kernels.tuning import ROW_COST
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.declarations.declaration import declare
from svmqp.problems.general_form.problem import Point, Problem
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import Clock, Deadline
from svmqp.runtime.parallel import chosen_backend, parallel_map
from svmqp.runtime.settings import settings
from svmqp.runtime.threads import computing
from svmqp.solvers.backend import RawPoint
from svmqp.solvers.batch.rounds import FIRST_ROWS, MOST_SUPPORT, optima

BATCH_COST = 2e6
"""Rough nanoseconds of one pass over a batch, which then repays its Python and fits the cache."""
WHOLE_FAMILY_COST = 1e5
"""Kernel matrices that cost less than the Python of one round are not worth a search."""
THREADED_COST = 1.5e6
"""Members are worth threads if one pass over all of them costs this much."""
FEWEST_BATCHES = 2
"""They then make a multiple of so many batches, which keeps two threads equally busy."""
MOST_READINGS = 64
"""Of a batch whose members are read one by one. A time limit loses the batch that it cuts short."""
BLOCK_BYTES = 48
"""An entry is held in both precisions, and a batch may take a quarter of the memory limit."""


@dataclass(frozen=True, eq=False)
class Members:
    """Member p has the `rows` and `signs` at the *entries* starts[p]:starts[p + 1]."""

    rows: Array
    signs: Array
    starts: Array

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def sizes(self) -> Array:
        return np.diff(self.starts)

    def span(self, p: int) -> slice:
        return slice(self.starts[p], self.starts[p + 1])

    def taken(self, batch: Array) -> tuple["Members", Array]:
        """These members, and their entries."""
        sizes = self.starts[batch + 1] - self.starts[batch]
        starts = np.append(0, sizes.cumsum())
        entries = np.arange(starts[-1]) + (self.starts[batch] - starts[:-1]).repeat(sizes)
        return Members(self.rows[entries], self.signs[entries], starts), entries


class Repeats(NamedTuple):
    """Equal rows with equal terms become one variable, whose coef they share equally."""

    leader: Array
    """For each row, the first that is equal to it."""
    copies: Array
    """How many rows each row leads."""

    def merged(self, members: Members) -> tuple[Members, Array, Array]:
        """The members with only their leaders, those entries, and each entry's place in them."""
        kept = np.flatnonzero(self.copies[members.rows])
        member = np.arange(len(members)).repeat(members.sizes)
        keys = member * len(self.leader) + self.leader[members.rows]
        starts = kept.searchsorted(members.starts)
        leaders = Members(members.rows[kept], members.signs[kept], starts)
        return leaders, kept, keys[kept].searchsorted(keys)


class Optima(NamedTuple):
    """Of some members."""

    coef: Array
    b: Array
    margin: Array
    steps: Array
    """Negative for a member that is not certified, whose coef is zero."""
    worst: float
    """The largest residual of those that are."""


class SolvedBatch(NamedTuple):
    members: Array
    entries: Array
    """Those with a nonzero coef. `optima.coef` has no others."""
    optima: Optima


def _evenly_spaced(groups: Array, eligible: Array) -> Array:
    """Mark evenly spaced `eligible` rows of each group: half of a first working set."""
    rows = np.flatnonzero(eligible)
    sizes = np.bincount(groups[rows])
    rows = rows[np.argsort(groups[rows], kind="stable")]
    starts = sizes.cumsum() - sizes
    shares = np.linspace(0, 1, FIRST_ROWS // 2, endpoint=False)
    places = starts[:, None] + np.outer(sizes, shares).astype(np.intp)
    return np.bincount(rows[places.ravel()], minlength=len(groups)) > 0


def _point(problem: Problem, coef: Array, b: float) -> Point:
    """The point of a simplified problem that has this coef and intercept."""
    f = problem.functions[0]
    losses = problem.row_losses
    z = np.zeros(problem.width)
    z[f.intercept] = b
    x = coef[losses.values]
    multipliers = np.zeros(problem.terms.size)
    multipliers[losses.terms] = -x * f.ridge / losses.slope + 0.0
    for bound in problem.lower, problem.upper:  # Rounding must not take a multiplier off its bound.
        reached = losses.terms[x == bound[losses.terms] * (-losses.slope / f.ridge)]
        multipliers[reached] = bound[reached]
    return Point(z, multipliers, coef, (f.weights_from(coef),))


class Family:
    """The members' optima: a `coef` for each entry, and a `b` and a `margin` for each member."""

    def __init__(self, inputs: Inputs, members: Members, table: TermTable | None) -> None:
        """`inputs` has all rows. Without a `table`, raises `Unsuitable` if the first member is."""
        self.inputs = inputs
        self.members = members
        self.table = table
        self.convexity = (table or read_terms(self.member(0))).convexity
        self.coef = np.zeros(len(members.rows))
        self.b = np.zeros(len(members))
        self.margin = np.full(len(members), np.nan)
        self.steps = np.full(len(members), -1)
        """Negative for a member that is not certified."""
        self.worst = 0.0
        """The largest residual of those that are."""

    def member(self, p: int) -> Inputs:
        """What `solve` would make of this member's rows."""
        span = self.members.span(p)
        inputs = self.inputs.on_rows(self.members.rows[span])
        y = self.members.signs[span].astype(float)
        data = replace(inputs.data, y=y, rows=np.arange(len(y)))
        return replace(inputs, data=data, shape=data.X.shape)

    def solve(self, ahead: Array, groups: Array, tol: float, deadline: Deadline | None) -> None:
        """Solve the members marked `ahead`, and then the others, starting from their support.

        A member that has a row has all of that row's group.
        """
        repeats = self._repeats(groups)
        sizes = self.members.sizes
        likely = _evenly_spaced(groups, repeats.copies > 0)
        # Decided for the whole family, so that no result depends on how it is cut into batches.
        if sizes @ sizes * (self.inputs.gram.entry_cost + 1) <= WHOLE_FAMILY_COST:
            likely[:] = True
        work = partial(self._solve_batch, repeats, likely, tol, deadline)
        for wave in np.flatnonzero(ahead), np.flatnonzero(~ahead):
            if not len(wave):
                continue
            count, brief = self._batching(sizes[wave])
            batches = np.array_split(wave, count)
            for solved in filter(None, parallel_map(work, batches, "binary problems", brief)):
                self._record(solved)
                likely[self.members.rows[solved.entries]] = True
            if 2 * np.count_nonzero(self.steps[wave] < 0) > len(wave):
                break  # The others would mostly fail too.
        self._hold_to_formula()
        self.inputs = replace(self.inputs)  # Without the kernel operator that it has cached.

    def _record(self, solved: SolvedBatch) -> None:
        coef, b, margin, steps, worst = solved.optima
        self.coef[solved.entries] = coef
        self.b[solved.members] = np.where(steps < 0, 0.0, b)
        self.margin[solved.members] = margin
        self.steps[solved.members] = steps
        self.worst = max(self.worst, worst)

    def _repeats(self, groups: Array) -> Repeats:
        """The rows with equal points, groups and terms. Only a table shows equal terms."""
        leader = np.arange(len(groups))
        copies = self.inputs.gram.copies
        if self.table and copies is not None:
            repeated = np.flatnonzero(np.bincount(copies)[copies] > 1)
            terms = self.table.table[:, :, self.table.kind[repeated]]
            keys = np.vstack([copies[repeated], groups[repeated], *terms])
            _, first, which = np.unique(keys, axis=1, return_index=True, return_inverse=True)
            leader[repeated] = repeated[first[which]]
        return Repeats(leader, np.bincount(leader, minlength=len(leader)))

    def _batching(self, sizes: Array) -> tuple[int, bool]:
        """How many batches members of these sizes make, and whether threads would gain nothing."""
        row_costs = np.minimum(sizes, 2 * FIRST_ROWS) * self.inputs.gram.entry_cost + ROW_COST
        cost = sizes @ row_costs
        brief = bool(cost < THREADED_COST)
        count = FEWEST_BATCHES * int(cost / BATCH_COST / FEWEST_BATCHES + 1)
        if brief and not chosen_backend():
            count = 1
        largest_working_sets = np.minimum(sizes, 1.5 * MOST_SUPPORT)
        memory = largest_working_sets @ largest_working_sets * BLOCK_BYTES
        count = max(count, int(memory / settings.memory_limit + 1))
        if not self.table:
            count = max(count, len(sizes) // MOST_READINGS)
        return min(count, len(sizes)), brief

    @np.errstate(all="ignore")  # What overflows is not certified.
    def _solve_batch(
        self, repeats: Repeats, likely: Array, tol: float, deadline: Deadline | None, batch: Array
    ) -> SolvedBatch | None:
        """None if there is no time, or no member has the family's shape."""
        clock = Clock(deadline.seconds_left if deadline else None)
        if clock.expired:
            return None
        with computing():
            if self.table:
                members, entries = self.members.taken(batch)
                terms = self.table.of(members.rows, members.signs)
            else:
                read = self._read_each(batch, clock)
                if not read:
                    return None
                batch = np.array(list(read))
                members, entries = self.members.taken(batch)
                terms = np.hstack(list(read.values()))

            if repeats.copies.all():
                result = self._certified_optima(members, terms, None, likely, tol, clock)
                coef = result.coef
            else:
                leaders, kept, place = repeats.merged(members)
                terms = terms.take(kept, axis=1)
                copies = repeats.copies[leaders.rows]
                result = self._certified_optima(leaders, terms, copies, likely, tol, clock)
                coef = result.coef[place]
        used = np.flatnonzero(coef)
        return SolvedBatch(batch, entries[used], result._replace(coef=coef[used]))

    def _read_each(self, batch: Array, clock: Clock) -> dict[int, Array]:
        """The terms of those members that have the family's shape."""
        terms = {}
        for p in batch.tolist():
            if clock.expired_after(0):
                break
            with suppress(Unsuitable, InputError):  # `solve` will name the fault and the member.
                terms[p] = read_terms(self.member(p)).terms
        return terms

    def _certified_optima(
        self,
        members: Members,
        terms: Array,
        copies: Array | None,
        likely: Array,
        tol: float,
        clock: Clock,
    ) -> Optima:
        """Solve and check these members, in which each entry stands for `copies` equal rows.

        The solver's variable is x = copies·coef/margin, which puts every kink at ±1.
        """
        gram = self.inputs.gram
        rows, starts = members.rows, members.starts
        margin = np.abs(terms[KINK, starts[:-1]])
        unit = margin.repeat(members.sizes)
        scaled = terms.copy()
        scaled[:CURVATURE] /= unit
        if copies is not None:
            scaled[LOWER:CURVATURE] *= copies
            scaled[CURVATURE] /= copies
            unit /= copies

        x, values, b, steps = optima(gram, rows, starts, scaled, likely[rows], clock)
        worst = residuals(starts, scaled, gram.lengths[rows], x, values, b, tol)
        steps[worst == np.inf] = -1
        certified = steps >= 0

        coef = np.where(certified.repeat(members.sizes), x * unit, 0.0)
        used = np.flatnonzero(coef)
        for bound in LOWER, UPPER:  # Rounding must not take a coef off its bound.
            reached = used[x[used] == scaled[bound, used]]
            coef[reached] = terms[bound, reached]
        return Optima(coef, b * margin, margin, steps, float(worst[certified].max(initial=0)))

    def _hold_to_formula(self) -> None:
        """Reject every member if the compiled kernel, which solver and check share, is at fault."""
        gram, embedding = self.inputs.gram, self.inputs.embedding
        nonzero = np.flatnonzero(self.coef != 0)
        weights = np.bincount(self.members.rows[nonzero], np.abs(self.coef[nonzero]))
        used = np.flatnonzero(weights)
        if not len(used):
            return
        rows = used[:: math.ceil(len(used) / SAMPLED_ROWS[0])]
        weights = weights[used]
        compiled = gram.products(Stretches.one(rows, used), weights)
        error = compiled - embedding.plain_entries(rows, used) @ weights
        foreign = calls_function(embedding.kernel) or embedding.rounding > EPS
        tolerance = FOREIGN_EVALUATION if foreign else SAME_EVALUATION
        size = gram.lengths[rows] * (gram.lengths[used] @ weights)
        if not (np.abs(error) <= tolerance * size).all():
            self.steps[:] = -1

    def solution(self, p: int, tol: float) -> Solution:
        """A certified member, read by itself and put through the whole certificate."""
        with computing(), np.errstate(all="ignore"):
            reduction = Reduction(declare(self.member(p)))
            problem = reduction.simplified
            self._require_tabled(p, problem)
            point = _point(problem, self.coef[self.members.span(p)], self.b[p])
            iterate = reduction.iterate_at(point)
            outcome = certify(reduction, iterate, self.convexity, tol, True)
            raw = RawPoint(iterate.x, iterate.y, "solved", int(self.steps[p]))
            seconds = dict.fromkeys(("read", "backend", "finish", "certificate"), 0.0)
            stats = Stats(raw.iterations, 0, seconds)
            return assemble(outcome, side="dual", backend="native", note="", raw=raw, stats=stats)

    def _require_tabled(self, p: int, problem: Problem) -> None:
        """Raise if a member's own reading differs from the table, which refutes `rowwise`."""
        if not self.table:
            return
        span = self.members.span(p)
        rows = self.members.rows[span]
        signs = self.members.signs[span]
        with suppress(Unsuitable):
            tabled = self.table.of(rows, signs)
            if np.allclose(terms_of(problem, signs), tabled, rtol=SAME_EVALUATION, atol=0):
                return
        raise DeclarationError(
            f"{type(self.inputs.formulation).__name__} states rowwise = True, but the terms of "
            f"{len(rows)} rows change with the rows around them. Remove that statement."
        )
