"""A family: small problems on the same rows, which are solved and checked in batches.

This is the one route for small problems. A single small solve is a family of one. Others are the
class pairs of a fit, the values of a path or a search, and the refits of leave-one-out.

    `duals`               gives each member's dual, from few readings or none
    `solvers.batch`       solves a batch of them side by side
    `family_residuals`    checks their KKT conditions, from fresh kernel products
    `reports`             builds a member's `Solution` and its report, when they are read

Linear problems with short rows and squared losses take this route at any size, since reading and
reporting would be most of their time. Each is then a batch of its own, solved on the features.

A member that is not certified here is left to `Run`. So is one that has ties or several optima,
for which `Run` has rules, and one whose working set would grow too large.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from formulations import Formulation, InputError
from formulations.contract import Array
from svmqp.certificate.family_residuals import residuals, residuals_on_features
from svmqp.certificate.tolerances import FOREIGN_EVALUATION, SAME_EVALUATION, SAMPLED_ROWS
from svmqp.driver.small.batching import in_batches
from svmqp.driver.small.duals import FamilyDuals, PosedBatch
from svmqp.driver.small.members import Members
from svmqp.driver.small.reports import FamilyPoints, Reports
from svmqp.driver.small.row_terms import Unsuitable
from svmqp.kernels.functions import Kernel, Linear, Precomputed, calls_function
from svmqp.kernels.fused import LinearGram
from svmqp.kernels.gram import EPS, Gram, MatrixGram
from svmqp.kernels.held import HeldGram
from svmqp.kernels.stretches import Stretches
from svmqp.problems.arguments.embedding import VERIFIED_ROWS
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.arguments.validation import Extras
from svmqp.problems.small_duals import CURVATURE, Optima, SmallDuals, merged, starts_of
from svmqp.reductions.narrowing import all_columns, used_columns
from svmqp.runtime.clock import Clock, Deadline, working_time
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.parallel import parallel_map
from svmqp.runtime.settings import fits_memory
from svmqp.runtime.snapshots import snapshot
from svmqp.runtime.threads import computing
from svmqp.solvers.batch.on_features import optimum_on_features
from svmqp.solvers.batch.reviewing import FIRST_VARIABLES
from svmqp.solvers.batch.rounds import optima
from svmqp.solvers.native import suits_normal_equations

SMALL_ROWS = 700
"""The most rows of a lone small problem. Beyond it, the general route is about as fast."""
SHARED_GAIN = 1.6
"""Problems that share their K and their Python may have so many times more rows."""
LINEAR_LOSS = 0.7
"""And with the linear kernel so many times fewer, since descent crawls where K has a low rank."""
SEARCHED_ROWS = 8000
"""The most rows of a search's problems, whose reports are never read. Beyond it, K does not fit in
the default memory limit, and a face may outgrow a working set."""
HELD_ROWS = 1200
"""A larger K is not worth holding whole, since it would not stay in the processor's cache."""
ENTRIES_PER_VARIABLE = 500
"""A solve asks for about so many entries of K for each of its variables."""
THREADED_ROWS = 5000
"""A linear problem with fewer rows is mostly Python, and threads would only queue for it."""
REPORTED_NUMBERS = 16
"""A problem's report holds about so many numbers for each row."""
LIGHT_TEXT = 2**21
"""A sparse X with so many entries takes 25 MB. Beyond it, the passes are most of a fit anyway."""


def is_small(rows: int, problems: int, kernel: Kernel | None) -> bool:
    """Whether so many problems, each of so many rows, are faster as a family. None is `Linear`."""
    most = SMALL_ROWS * (SHARED_GAIN if problems > 1 else 1)
    return rows <= (LINEAR_LOSS * most if isinstance(kernel, Linear | None) else most)


def _has_short_rows(inputs: Inputs, problems: int) -> bool:
    """Whether the problems are linear, on few or sparse features, and X is light.

    A family keeps a copy of X until the solutions are read, so a large X may not outweigh those.
    """
    if not isinstance(inputs.kernel, Linear):
        return False
    X = inputs.data.X
    n, d = X.shape
    reported = problems * (REPORTED_NUMBERS * n + d)
    if sparse.issparse(X):
        return bool(X.size <= max(reported, LIGHT_TEXT))
    return X.size <= reported and suits_normal_equations(X, n)


class _Checked(NamedTuple):
    """A batch's optima, with each member's margin and the three results of `residuals`."""

    reached: Optima
    margin: Array
    worst: Array
    clear: Array
    error: Array


_Method = Callable[[PosedBatch, Clock], _Checked | None]


class _Solved(NamedTuple):
    """What the family keeps of a batch. A member that is not certified has only zeros."""

    numbers: Array
    entries: Array
    points: FamilyPoints
    figures: Array
    """Rows with the `b`, `margin`, `worst` and `error` of `Family`."""


class Family:
    """The optima of the problems of some `FamilyDuals`, which says how they are numbered.

    After `solve`, each entry has a `coef`. Each problem has its `steps`, `b` and `margin`, its
    `worst` residual, and a bound on the `error` in its g. It is certified unless `steps` < 0.
    """

    def __init__(self, duals: FamilyDuals, tol: float, started: float, on_features: bool) -> None:
        """Raises `Unsuitable` or an `InputError` unless the problems are known to be convex."""
        # Solutions are built later, and the caller may change the arrays by then.
        data = duals.inputs.data
        extras = Extras({key: extra.copy() for key, extra in data.extras.items()})
        duals.inputs = duals.inputs.with_data(X=snapshot(data.X), extras=extras)
        self.duals = duals
        self.members = duals.members
        self.tol = tol
        self.on_features = on_features
        """Whether each problem is solved for its w, which is then in `points`."""
        X = duals.inputs.data.X
        self.space = (used_columns(X) if on_features else None) or all_columns(X)
        """The features that such a w is on."""
        self.points = FamilyPoints.zeros(duals, self.space.features.shape[1] if on_features else 0)
        self.steps = self.points.steps
        self._figures = np.zeros((4, len(self.steps)))
        self.b, self.margin, self.worst, self.error = self._figures
        self.reports = Reports(duals, self.points, self.space, tol)
        self.reports.seconds["read"] = working_time() - started

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        members: Members,
        formulations: Sequence[Formulation],
        tol: float,
        only_kept: bool = False,
    ) -> "Family | None":
        """The family, not yet solved; None if its problems are better solved one by one.

        `inputs` has all the rows; its y and weights are not used. `only_kept` admits only built-in
        kernels, and formulations whose reading is kept from call to call. Those are sure to give
        the same problem when a solution is built. A single member gains from no others.
        """
        started = working_time()
        only_kept = only_kept or len(members) == 1
        kernel = inputs.kernel
        too_large = not is_small(members.largest, len(members) * len(formulations), kernel)
        if inputs.known_gram and not isinstance(kernel, Linear):
            too_large = members.largest > SEARCHED_ROWS
        # Class pairs of any size gain, since they share their search for support vectors.
        on_features = too_large and not members.renumbered
        if on_features and not _has_short_rows(inputs, len(members)):
            return None
        if only_kept and calls_function(kernel):
            return None
        # A built-in kernel that is not positive by construction is mostly indefinite.
        worth_a_test = isinstance(kernel, Precomputed) or not only_kept
        if not (kernel.positive or (worth_a_test and inputs.data.n <= VERIFIED_ROWS)):
            return None
        try:
            if calls_function(kernel) and inputs.embedding.rounding > EPS:
                return None  # On a member's rows alone, it may round its entries differently.
            duals = FamilyDuals(inputs, members, formulations, only_kept)
            if on_features and not duals.first.terms[CURVATURE].all():
                return None
            return cls(duals, tol, started, on_features)
        except (Unsuitable, InputError):  # A solve of each will name any fault in its own terms.
            return None

    @property
    def inputs(self) -> Inputs:
        """The family's copy of all the rows."""
        return self.duals.inputs

    @cached_property
    def coef(self) -> Array:
        """Each entry's coef, which is the sum of its variables. Read it only after `solve`."""
        x = self.points.x
        return x[:, 0] if x.shape[1] == 1 else x.sum(axis=1)

    def weights(self, numbers: slice) -> Array:
        """A new array with a column for the w of each of these problems, if `on_features`."""
        return self.space.expand(self.points.w[numbers].T)

    def solve(
        self,
        deadline: Deadline | None,
        groups: Array | None = None,
        ahead: Array | None = None,
        likely: Array | None = None,
    ) -> None:
        """Solve and check all problems that the time allows. Call it inside `computing()`.

        Args:
            groups: A class number for each row. First working sets take rows of each class.
            ahead: Marks members to solve first. The others start from their support vectors.
            likely: Marks rows that are likely to be support vectors.
        """
        started = working_time()
        count = len(self.members)
        numbers = np.concatenate([np.arange(f * count, (f + 1) * count) for f in self.duals.tables])
        try:
            if self.on_features:
                optima_of = partial(self._optima_on_features, LinearGram(self.space.features))
                brief = self.members.largest < THREADED_ROWS
                self._solve_batches(optima_of, deadline, list(numbers[:, None]), brief)
            else:
                self._solve_on_kernel(deadline, numbers, groups, ahead, likely)
        except InputError:  # The kernel has a fault, which each problem's own solve will name.
            self.steps[:] = -1
        self.reports.seconds["backend"] = working_time() - started
        for f in self.duals.tables:
            self.reports.confirm(f)
        self.duals.inputs = replace(self.inputs, known_gram=None)  # This frees the operator.

    def _solve_on_kernel(
        self,
        deadline: Deadline | None,
        numbers: Array,
        groups: Array | None,
        ahead: Array | None,
        likely: Array | None,
    ) -> None:
        """Solve these problems side by side, from entries of K, as `solve` describes."""
        gram = self._operator()
        if likely is None:
            likely = self._first_rows(gram, groups)
        if ahead is None:
            self._solve_wave(gram, likely, deadline, numbers)
        else:
            self._solve_in_two_waves(gram, likely, deadline, numbers, ahead)
        if not self._kernel_is_right(gram):
            self.steps[:] = -1

    def _operator(self) -> Gram:
        """K on all rows. It is held whole if the problems would ask for more entries than that."""
        gram = self.inputs.gram
        if isinstance(gram, MatrixGram):
            return HeldGram(gram.K[None])
        n = len(gram.diag)
        variables = len(self.duals.tables) * len(self.members.rows) * self.duals.first.per_row
        if n * n <= variables * ENTRIES_PER_VARIABLE and n <= HELD_ROWS and fits_memory(n, 4 * n):
            return HeldGram(gram.matrix()[None])
        return gram

    def _first_rows(self, gram: Gram, groups: Array | None) -> Array:
        """Mark the rows of the first working sets: all, or some evenly spaced ones of each group.

        This is decided for the whole family, so that no result depends on its batches.
        """
        n = len(gram.diag)
        most_variables = self.members.largest * self.duals.first.per_row
        if isinstance(gram, HeldGram) and most_variables <= HELD_ROWS:
            return np.ones(n, bool)
        if groups is None:
            groups = np.zeros(n, np.intp)
        rows = np.flatnonzero(np.bincount(self.members.rows))
        rows = rows[np.argsort(groups[rows], kind="stable")]
        counts = np.bincount(groups[rows])
        shares = np.arange(FIRST_VARIABLES // 2) / (FIRST_VARIABLES // 2)
        places = starts_of(counts)[:-1, None] + np.outer(counts, shares).astype(np.intp)
        return np.bincount(rows[places.ravel()], minlength=n) > 0

    def _solve_wave(
        self, gram: Gram, likely: Array, deadline: Deadline | None, numbers: Array
    ) -> None:
        """Solve these problems in batches, whose first working sets are the `likely` rows."""
        batches, brief = in_batches(self.duals, numbers, likely)
        self._solve_batches(partial(self._optima_on_kernel, gram, likely), deadline, batches, brief)

    def _solve_batches(
        self, optima_of: _Method, deadline: Deadline | None, batches: list[Array], brief: bool
    ) -> None:
        """Solve the batches, in parallel unless they are `brief`, and keep the results."""
        work = partial(self._solve_batch, optima_of, deadline)
        for solved in filter(None, parallel_map(work, batches, "small problems", brief)):
            self.points.x[solved.entries] = solved.points.x
            self.points.shared_x[solved.numbers] = solved.points.shared_x
            self.points.y[solved.numbers] = solved.points.y
            self.points.w[solved.numbers] = solved.points.w
            self.steps[solved.numbers] = solved.points.steps
            self._figures[:, solved.numbers] = solved.figures

    def _solve_in_two_waves(
        self, gram: Gram, likely: Array, deadline: Deadline | None, numbers: Array, ahead: Array
    ) -> None:
        """Solve the members marked `ahead`, and then the others from their support vectors."""
        early = ahead[numbers % len(self.members)]
        self._solve_wave(gram, likely, deadline, numbers[early])
        if np.mean(self.steps[numbers[early]] < 0) > 1 / 2:
            return  # The others would mostly fail too.
        support = np.flatnonzero(self.points.x.any(axis=1))
        likely = likely.copy()
        likely[self.members.rows.take(support, mode="wrap")] = True
        self._solve_wave(gram, likely, deadline, numbers[~early])

    @np.errstate(all="ignore")  # What overflows is not certified.
    def _solve_batch(
        self, optima_of: _Method, deadline: Deadline | None, numbers: Array
    ) -> _Solved | None:
        """Solve and check these problems; None if there is no time, or none of them suits."""
        clock = Clock(deadline.seconds_left if deadline else None)
        if clock.expired:
            return None
        with computing():
            batch = self.duals.posed(numbers, clock)
            if batch is None:
                return None
            checked = optima_of(batch, clock)
        if checked is None:
            return None
        reached, margin, worst, clear, error = checked
        b = np.add.reduce(reached.y * batch.intercepts, axis=1) + 0.0
        figures = np.array([b, margin, worst, error])
        x = reached.x

        certified = (worst < np.inf) & clear & reached.unique
        if np.count_nonzero(certified) < len(certified):
            figures[:, ~certified] = 0
            reached.steps[~certified] = -1
            x[~certified.repeat(np.diff(batch.duals.starts))] = 0
        per_row, shared, _ = self.duals.first.layout
        row_x = x[batch.of_rows].reshape(-1, per_row)
        shared_x = x[batch.duals.starts[1:, None] + np.arange(-shared, 0)]
        w = np.zeros((len(b), 0)) if reached.w is None else reached.w
        points = FamilyPoints(row_x, shared_x, reached.y, w, reached.steps)
        return _Solved(batch.numbers, batch.entries, points, figures)

    def _optima_on_kernel(
        self, gram: Gram, likely: Array, batch: PosedBatch, clock: Clock
    ) -> _Checked:
        """Solve and check a batch by kernel products, with one variable for equal rows."""
        duals, spread = merged(batch.duals, self.inputs.gram.copies)
        reached = optima(gram, duals, likely[duals.points], clock)
        margins = self._margins_and_levels(batch, duals, reached)
        figures = residuals(duals, reached, gram.lengths[duals.points], self.tol)
        return _Checked(reached._replace(x=spread(reached.x)), margins, *figures)

    def _optima_on_features(self, gram: Gram, batch: PosedBatch, clock: Clock) -> _Checked | None:
        """Solve and check a batch of one problem by products with X; None if that fails."""
        reached = optimum_on_features(gram, batch.duals, clock)
        if reached is None:
            return None
        margins = self._margins_and_levels(batch, batch.duals, reached)
        figures = residuals_on_features(batch.duals, reached, self.space.features, self.tol)
        return _Checked(reached, margins, *figures)

    def _margins_and_levels(self, batch: PosedBatch, duals: SmallDuals, reached: Optima) -> Array:
        """Return the problems' margins, and lower their levels to any that a formulation gives."""
        margins = self.duals.margins(batch, reached.y)
        if self.duals.has_own_figures:
            norms = np.add.reduceat(reached.x * reached.values, duals.starts[:-1])
            for p in np.flatnonzero(reached.steps >= 0).tolist():
                level, margin = self.duals.own_figures(batch, p, reached.y[p], norms[p], margins[p])
                reached.level[p] = min(reached.level[p], level)
                margins[p] = margin
        return margins

    def _kernel_is_right(self, gram: Gram) -> bool:
        """Compare the operator, which solver and check share, with the kernel's plain formula."""
        embedding = self.inputs.embedding
        sizes = np.abs(self.coef).reshape(len(self.duals.formulations), -1)
        weights = np.bincount(self.members.rows, np.add.reduce(sizes))
        used = weights.nonzero()[0]
        if not len(used):
            return True
        rows = used[:: math.ceil(len(used) / SAMPLED_ROWS[0])].copy()
        weights = weights[used]
        compiled = gram.products(Stretches.one(rows, used), weights)
        error = compiled - embedding.plain_entries(rows, used) @ weights
        few_digits = embedding.rounding > EPS or calls_function(embedding.kernel)
        tolerance = FOREIGN_EVALUATION if few_digits else SAME_EVALUATION
        size = gram.lengths[rows] * (gram.lengths[used] @ weights)
        return bool((np.abs(error) <= tolerance * size).all())
