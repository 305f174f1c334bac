"""The problems of one fit as a `Family`, whose solutions and reports are built when they are read.

Posing a small problem in cvxpy and building its `Solution` take far longer than solving it, and k
classes make k(k − 1)/2 of them. So a fit keeps only each problem's coef and b, in flat arrays.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from formulations import Classification, Data, Formulation
from formulations.contract import Array, Matrix
from svmqp.driver.functions import SPARSE_BELOW, FittedFunction
from svmqp.driver.predictor import Predictor, as_fitted
from svmqp.driver.small.family import Family
from svmqp.driver.small.members import Members
from svmqp.driver.solution import Solution
from svmqp.estimators.parts import (
    PairParts,
    PairRows,
    Part,
    Sample,
    distinct_by_class,
    sharing_points,
)
from svmqp.kernels.functions import Linear, Precomputed
from svmqp.kernels.gram import Gram, dense
from svmqp.kernels.points import Points
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.arguments.validation import Extras
from svmqp.problems.small_duals import starts_of
from svmqp.runtime.lazy import LazySequence
from svmqp.runtime.threads import computing

AHEAD_ROWS = 500
AHEAD_CLASSES = 4
"""Beyond both, the pairs (i, i + 1) are solved first, and the others start from their support
vectors: a class has much the same ones in all its pairs."""


class Problems(NamedTuple):
    """The problems of one fit, before any formulation is put to them."""

    sample: Sample
    parts: Sequence[Part]
    groups: Array
    """Each row's class number, or 0 if there are no classes."""
    members: Members
    """The parts, with only their rows of positive weight."""

    @classmethod
    def of(cls, sample: Sample, parts: Sequence[Part], groups: Array, signed: bool) -> "Problems":
        """With `signed`, each part has two classes, of which the later one gets y = +1."""
        if isinstance(parts, PairParts):
            later_class = parts.second.repeat(np.diff(parts.starts))
            y = np.where(groups[parts.rows] == later_class, 1.0, -1.0)
            weight = parts.weight[parts.rows]
            return cls(sample, parts, groups, Members(parts.starts, parts.rows, y, weight, True))

        pieces = []
        for part in parts:  # Each has all rows.
            y = np.ones(len(groups)) if part.y is None else part.y
            if signed:
                y = np.where(y if len(parts) > 1 else groups, 1.0, -1.0)
            rows = part.weight.nonzero()[0]
            pieces.append((rows, y[rows], part.weight[rows]))
        starts = starts_of(np.array([len(rows) for rows, _, _ in pieces]))
        rows, y, weight = map(np.concatenate, zip(*pieces, strict=True))
        return cls(sample, parts, groups, Members(starts, rows, y, weight))


class SolvedParts(NamedTuple):
    """A family whose problems from the number `first` on are the parts of one fit."""

    family: Family
    first: int = 0


def solved_family(
    problems: Problems,
    formulations: Sequence[Formulation],
    tol: float,
    serving: Callable[[Gram], Gram] | None = None,
) -> Family | None:
    """Solve the problems under each formulation; None if they do not suit, or none is certified.

    `serving` puts the kernel matrix that a search shares in the place of the problems' own.
    """
    sample, parts, groups, members = problems
    if members.y.ndim > 1 or (isinstance(sample.kernel, Precomputed) and sparse.issparse(sample.X)):
        return None
    n = len(groups)
    k = 2 if isinstance(formulations[0], Classification) else 0
    data = Data(sample.X, groups, sample.weight, np.arange(n), Extras(sample.extras), k)
    inputs = Inputs(formulations[0], data, sample.kernel, sample.X.shape)
    ahead = None
    has_large_members = len(members.rows) > AHEAD_ROWS * len(members)
    if isinstance(parts, PairParts) and len(parts.classes) > AHEAD_CLASSES and has_large_members:
        ahead = parts.second == parts.first + 1
    with computing():
        if serving:
            inputs = inputs.with_gram(serving(inputs.gram))
        family = Family.of(inputs, members, formulations, tol, not isinstance(parts, PairParts))
        if family is None:
            return None
        family.solve(sample.deadline, groups, ahead)
    return family if family.steps.max() >= 0 else None


def solved_parts(problems: Problems, formulation: Formulation, tol: float) -> SolvedParts | None:
    """The default way to solve a fit's problems side by side: as a family of their own."""
    family = solved_family(problems, [formulation], tol)
    return SolvedParts(family) if family else None


def is_plain(solution: Solution) -> bool:
    """Whether it predicts by Σ coef·k(xᵢ, x) + b over its own rows, as `PartSolutions` needs."""
    predictor = solution.predictor
    own_rule = any(map(solution.formulation.declares, ("evaluate", "decision")))
    if own_rule or predictor.refusal or predictor.functions or solution.coef is None:
        return False
    return solution.coef.ndim == 1 and bool((predictor.f.rows >= 0).all())


class PartSolutions(LazySequence[Solution]):
    """An estimator's `solutions_`, each of which is made when it is first read.

    What predictions need is ready at once: the `predictor`, the `margins`, and the `support` rows
    of X, with which the `pool` of points starts. So are the `iterations`, whether all are `ok`, and
    the `worst` residual.
    """

    def __init__(
        self,
        problems: Problems,
        solved: SolvedParts | None,
        others: dict[int, Solution],
        formulation: Formulation,
        tol: float,
    ) -> None:
        """`others` are the parts that were solved one by one. Any that remain had no time."""
        sample, self._parts, groups, self._members = problems
        self.solved = solved
        self._formulation = as_fitted(formulation)
        self._columns = sample.columns
        self._n_features = sample.X.shape[1]
        self._tol = tol
        parts = self._parts
        self.rows: Sequence[Array] = (
            PairRows(parts) if isinstance(parts, PairParts) else [part.rows for part in parts]
        )

        self._gather(others)
        used = self._coef.nonzero()[0]
        self.support = distinct_by_class(self._members.rows[used], groups)
        self._made: dict[int, Solution] = {}
        if others or isinstance(sample.kernel, Precomputed):
            rows = [self.rows[p] for p in others]
            pooled, self.pool = sharing_points(list(others.values()), rows, sample, self.support)
            self._made.update(zip(others, pooled, strict=True))
        else:
            self.pool = sample.X[self.support]
        self._place = np.full(len(groups), -1)
        """Each support vector's row in the pool, and −1 for the other rows of X."""
        self._place[self.support] = np.arange(len(self.support))

        self._f = self._side_by_side(used, sample)
        first = self[0].predictor
        f = self._f if self._f.w is None else replace(self._f, rows=first.f.rows)
        self.predictor = replace(first, f=f, parts=(first,) * len(parts))
        if solved and not solved.family.reports.pin(solved.first):
            self._make_all(sample)

    def _make_all(self, sample: Sample) -> None:
        """Make the parts' solutions now, of which all but the first only while there is time."""
        for p in range(len(self)):
            self._item(p)
            if sample.out_of_time:
                return

    def _gather(self, others: dict[int, Solution]) -> None:
        """Put each part's coef, b and outcome in flat arrays, from the family or from `others`."""
        count = len(self._parts)
        if self.solved:
            family, first = self.solved
            numbers = slice(first, first + count)
            start = family.duals.span(first).start
            self._coef = family.coef[start : start + len(self._members.rows)]
            self._b = family.b[numbers].copy()
            self.margins = family.margin[numbers].copy()
            steps = family.steps[numbers].copy()
            residuals = [family.worst[numbers].max()]
        else:
            self._coef = np.zeros(len(self._members.rows))
            self._b = np.zeros(count)
            self.margins = np.ones(count)
            steps = np.full(count, -1)
            residuals = []
        rejected = steps < 0
        if np.count_nonzero(rejected):  # A family may reject a problem after it has its numbers.
            self._coef = self._coef * (~rejected).repeat(self._members.sizes)
            self._b[rejected] = 0
        for p, solution in others.items():
            assert solution.coef is not None
            self._coef[self._members.span(p)] = solution.coef[self._numbers(p)]
            self._b[p] = solution.b
            self.margins[p] = solution.margin - solution.margin_from_norm
            steps[p] = solution.stats.iterations + solution.stats.finish_steps
            residuals.append(solution.kkt.worst)
        self._unstarted = steps < 0
        self.iterations = np.maximum(steps, 0)
        all_started = not np.count_nonzero(self._unstarted)
        self.ok = all_started and all(solution.kkt.ok for solution in others.values())
        self.worst = float(max(residuals)) if all_started else np.inf

    def _numbers(self, p: int) -> Array:
        """The numbers that part p's own solution gives to its rows of positive weight."""
        rows = self._members.rows[self._members.span(p)]
        return np.arange(len(rows)) if self._members.renumbered else rows

    def _side_by_side(self, used: Array, sample: Sample) -> FittedFunction:
        """One function with an output for each part. `used` are the entries that have a coef."""
        kernel = sample.kernel
        n = len(self._place)
        count = len(self._parts)
        # A linear or precomputed kernel is expanded on the rows of X, and any other on the pool.
        on_pool = not isinstance(kernel, Linear | Precomputed)
        n_points = self.pool.shape[0] if on_pool else n
        rows = self._members.rows[used]
        places = self._place[rows] if on_pool else rows
        ends = used.searchsorted(self._members.starts)
        weights: Matrix
        if count > 1 and len(used) < SPARSE_BELOW * n_points * count:
            weights = sparse.csc_array((self._coef[used], places, ends), (n_points, count))
            weights.sort_indices()
        else:
            weights = np.zeros((n_points, count))
            weights[places, np.arange(count).repeat(ends[1:] - ends[:-1])] = self._coef[used]

        everything = np.arange(n_points)
        if isinstance(kernel, Linear):
            w = self._linear_weights(weights, sample.X)
            for p, solution in self._made.items():
                w[:, p] = solution.w
            return FittedFunction(kernel, self._b, None, everything[:0], n, w=w)
        points = Points(self.pool, everything, everything) if on_pool else None
        return FittedFunction(kernel, self._b, weights, everything, n, points)

    def _linear_weights(self, coef: Matrix, X: Matrix) -> Array:
        """A new array with a column for each part: w = Xᵀcoef, or the w that was solved for."""
        if not (self.solved and self.solved.family.on_features):
            return np.ascontiguousarray(dense(X.T @ coef))
        family, first = self.solved
        w = family.weights(slice(first, first + len(self._parts)))
        w[:, self._unstarted] = 0
        return w

    def weight_rows(self) -> Array:
        """A new array with each part's w as a row, for which no solution is made."""
        assert self._f.w is not None
        return np.array(self._f.w.T)

    def function(self, p: int) -> FittedFunction:
        """Part p's function, with exactly the numbers of its column of `predictor`."""
        if p in self._made:
            return self._made[p].predictor.f
        f = self._f
        coef = self._coef[self._members.span(p)]
        used = coef.nonzero()[0]
        rows = self._numbers(p)[used]
        points = Points(self.pool, self._place[self.rows[p][rows]], rows) if f.points else None
        w = None if f.w is None else f.w[:, p].copy()
        n = len(self.rows[p])
        return FittedFunction(f.kernel, float(f.b[p]), coef[used], rows, n, points, w)

    def _predictor(self, p: int) -> Predictor:
        """Part p's predictor, with the caller's labels and columns."""
        classes = None
        if isinstance(self._parts, PairParts):
            classes = self._parts.classes_of(p)
        elif isinstance(self._formulation, Classification):
            span = self._members.span(p)
            signs = self._members.y[span]
            one_of_each = self._members.rows[span][[signs.argmin(), signs.argmax()]]
            classes = self._parts[p].y[one_of_each]
        error = self.solved.family.error[self.solved.first + p] if self.solved else 0.0
        f = self.function(p)
        return Predictor(self._formulation, f, {}, {}, classes, self._columns, float(error))

    def _solution(self, p: int) -> Solution:
        """Part p's solution, whose points are in the pool; a blank one if it had no time."""
        predictor = self._predictor(p)
        if self.solved is None or self._unstarted[p]:
            shape = len(self.rows[p]), self._n_features
            blank = Solution.unstarted(self._formulation, self._f.kernel, shape, self._tol)
            return replace(blank, predictor=replace(predictor, variables=None))
        family, first = self.solved
        in_pool = partial(_in_pool, self.pool, self._place[self.rows[p]])
        return family.reports.solution(first + p, predictor, in_pool)

    def __len__(self) -> int:
        return len(self._parts)

    def _item(self, p: int) -> Solution:
        if p not in self._made:
            self._made.setdefault(p, self._solution(p))  # Two threads both return the first.
        return self._made[p]

    def __repr__(self) -> str:
        return f"<the solutions of {len(self)} problems>" if len(self) > 1 else repr(self[:])


def _in_pool(pool: Matrix, place: Array, points: Points) -> Points:
    """The points as a view of the pool, if all are there. `place` has each row's, or −1."""
    places = place[points.rows]
    return Points(pool, places, points.rows) if (places >= 0).all() else points
