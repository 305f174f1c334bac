"""The problems of one fit: solving them within one time limit, and keeping their points once."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from formulations import Formulation, InputError
from formulations.contract import Array, Matrix
from svmqp.driver.options import Options
from svmqp.driver.solution import Solution
from svmqp.driver.solve import run_solution
from svmqp.estimators.multiclass import pair_numbers
from svmqp.kernels.functions import Kernel, Precomputed
from svmqp.kernels.points import Points, pooled
from svmqp.problems.arguments.inputs import prepare
from svmqp.runtime.clock import Deadline, showing_progress, working_time
from svmqp.runtime.lazy import LazySequence
from svmqp.runtime.threads import computing

Solved = TypeVar("Solved")

NO_ROWS = np.empty(0, np.intp)
LEAST_SECONDS = 1e-6
"""The limit of a solve that starts after the deadline, since `solve` refuses 0."""


class Sample(NamedTuple):
    """The validated arguments of `fit`."""

    X: Matrix
    weight: Array
    extras: Mapping[str, Array]
    kernel: Kernel
    """With gamma resolved on the whole of X."""
    columns: Mapping[str, tuple[str, ...]]
    deadline: Deadline | None

    @property
    def out_of_time(self) -> bool:
        """Whether the fit's time limit has passed."""
        return self.deadline is not None and self.deadline.seconds_left <= 0

    def extras_of(self, rows: Array) -> dict[str, Array]:
        """The extras of these rows of X."""
        return {key: value[rows] for key, value in self.extras.items()}


class Part(NamedTuple):
    """One problem of a fit: some rows of X, with their targets and weights.

    If a fit has several, each has a `name`, such as "0 v 1".
    """

    rows: Array
    y: Any
    weight: Array
    name: str = ""

    def padded(self, n: int) -> "Part":
        """The same problem on all n rows, the others with weight zero."""
        y = np.resize(self.y, n)
        y[self.rows] = self.y
        weight = np.zeros(n)
        weight[self.rows] = self.weight
        return Part(np.arange(n), y, weight, self.name)


class PairParts(LazySequence[Part]):
    """A part for each pair of classes, made when it is read.

    Pair p has the classes first[p] and second[p], and rows[starts[p]:starts[p + 1]].
    """

    def __init__(self, classes: Array, codes: Array, weight: Array) -> None:
        self.classes = classes
        self.codes = codes
        self.weight = weight
        self.first, self.second = np.triu_indices(len(classes), 1)
        # Each row is in a pair with each rival class. Sorting pair·n + row groups them by pair.
        n = len(codes)
        present = np.flatnonzero(weight)
        pairs_of_row = pair_numbers(len(classes))[codes[present]]
        keys = np.sort(pairs_of_row * n + present[:, None], axis=None)
        keys = keys[len(present) :]  # A row's own class gave a negative key.
        offsets = n * np.arange(len(self.first) + 1)
        self.starts = keys.searchsorted(offsets)
        self.rows = keys - offsets[:-1].repeat(np.diff(self.starts))

    def __len__(self) -> int:
        return len(self.first)

    def _item(self, p: int) -> Part:
        first, second = self.classes_of(p).tolist()
        name = pair_name(first, second) if len(self.classes) > 2 else ""
        rows = self.rows[self.span(p)]
        return Part(rows, self.classes[self.codes[rows]], self.weight[rows], name)

    def classes_of(self, p: int) -> Array:
        """The two labels of pair p."""
        return self.classes[[self.first[p], self.second[p]]]

    def taken(self, pairs: Array) -> "PairParts":
        """A copy that has only these pairs, whose numbers must be in increasing order."""
        subset = copy(self)
        sizes = np.diff(self.starts)
        subset.first = self.first[pairs]
        subset.second = self.second[pairs]
        subset.starts = np.append(0, sizes[pairs].cumsum())
        subset.rows = self.rows[np.isin(np.arange(len(self)), pairs).repeat(sizes)]
        return subset

    def span(self, p: int) -> slice:
        """The slice of `rows` that belongs to pair p."""
        return slice(self.starts[p], self.starts[p + 1])


class PairRows(LazySequence[Array]):
    """The rows of X that each pair has. For many classes, a list takes 5% of a small fit."""

    def __init__(self, pairs: PairParts) -> None:
        self._pairs = pairs

    def __len__(self) -> int:
        return len(self._pairs)

    def _item(self, p: int) -> Array:
        return np.asarray(self._pairs.rows[self._pairs.span(p)])


def pair_name(first: Any, second: Any) -> str:
    """The name of the problem between two labels, such as "0 v 1"."""
    return f"{first!r} v {second!r}"


def fingerprint(formulation: Formulation) -> object:
    """A key that is equal only for formulations of one class and state, unlike their `==`."""
    try:
        return type(formulation), pickle.dumps(formulation.__getstate__())
    except (pickle.PicklingError, AttributeError, TypeError):
        return object()


def from_scratch(part: Part) -> Callable[..., Solution]:
    """The default solver of every part, which has no warm start."""
    return _solve_alone


def _solve_alone(
    formulation: Formulation,
    X: Matrix,
    y: Any,
    kernel: Kernel,
    sample_weight: Array,
    extras: Mapping[str, Array],
    **options: Any,
) -> Solution:
    """`svmqp.solve` without its route for small problems, which the fit has tried already."""
    started = working_time()
    checked_options = Options(**options)
    with computing(), showing_progress():
        inputs = prepare(formulation, X, y, kernel, sample_weight, extras)
        return run_solution(inputs, checked_options, started)


def solve_part(
    solver: Callable[[Part], Callable[..., Solved]],
    formulation: Formulation,
    sample: Sample,
    options: dict[str, Any],
    first_name: str,
    part: Part,
) -> Solved | None:
    """Solve one part, or return None if time is up.

    The fit's first part is posed even then, so that bad input is always refused.

    `solver(part)` is called like `svmqp.solve`, with these `options`. `first_name` is the name of
    the fit's first part.
    """
    if sample.out_of_time and part.name != first_name:
        return None
    X = sample.X
    n = X.shape[0]
    rows = part.rows
    if len(rows) < n:
        X = X[np.ix_(rows, rows)] if isinstance(sample.kernel, Precomputed) else X[rows]
    time_limit = None
    if sample.deadline is not None:
        time_limit = max(sample.deadline.seconds_left, LEAST_SECONDS)
    try:
        solved: Any = solver(part)(
            formulation,
            X,
            part.y,
            sample.kernel,
            sample_weight=part.weight,
            extras=sample.extras_of(rows),
            time_limit=time_limit,
            **options,
        )
    except InputError as error:
        if len(rows) < n and hasattr(error, "rows"):
            # Posed with zero weights, the same failure names the caller's own row numbers.
            solve_part(from_scratch, formulation, sample, options, part.name, part.padded(n))
        if part.name:
            error.args = (f"For the classes {part.name}: {error}",)
            error.__suppress_context__ = True
        raise
    if part.name and isinstance(solved, Solution):
        # Until they are pooled, the copies of all class pairs would add up to k times X.
        solved = solved.with_points(Points.released)
    return solved  # type: ignore[no-any-return]


def unstarted(formulation: Formulation, sample: Sample, tol: float) -> Callable[[Part], Solution]:
    """A function that gives the blank solution, g = 0, of a part that there was no time for."""
    by_size: dict[int, Solution] = {}

    def blank(part: Part) -> Solution:
        """This part's blank solution. Parts of one size share its arrays."""
        n = len(part.rows)
        if n not in by_size:
            shape = n, sample.X.shape[1]
            by_size[n] = Solution.unstarted(formulation, sample.kernel, shape, tol)
        return by_size[n].with_predictor(classes=np.unique(part.y))

    return blank


def support_rows(solution: Solution) -> Array:
    """The training rows that the solution's function is made of."""
    f = solution.predictor.f
    return solution.support if f.weights is None else f.rows[f.rows >= 0]


def distinct_by_class(rows: Array, codes: Array) -> Array:
    """The distinct `rows`, sorted by their class in `codes`, as in scikit-learn's `support_`."""
    distinct = np.flatnonzero(np.bincount(rows))
    return distinct[np.argsort(codes[distinct], kind="stable")]


def sharing_points(
    solutions: Sequence[Solution], rows: Sequence[Array], sample: Sample, leading: Array
) -> tuple[list[Solution], Matrix]:
    """Move the points of all solutions into one pool, and return the new solutions and that pool.

    `rows` has each solution's rows of X, and the pool starts with X[leading]. Points that come from
    an entry of `extras` get a pool of their own.
    """
    # By the name of the extra, or None for X.
    by_source: dict[str | None, list[tuple[Points, Array]]] = defaultdict(list)

    def collect(part_rows: Array, points: Points) -> Points:
        """Note these points with their part's rows of X, and leave them as they are."""
        by_source[points.on].append((points, part_rows))
        return points

    for solution, part_rows in zip(solutions, rows, strict=True):
        solution.with_points(partial(collect, part_rows))

    pool = np.empty((0, 0))
    views: dict[str | None, Iterator[Points]] = {}
    if by_source[None] or not isinstance(sample.kernel, Precomputed):
        pool, views_of_X = pooled(by_source[None], sample.X, leading)
        views[None] = iter(views_of_X)
    for name, members in by_source.items():
        if name:
            views[name] = iter(_pooled_extra(members, sample.extras[name]))

    # `with_points` visits the points in the order in which they were collected.
    shared = [solution.with_points(lambda points: next(views[points.on])) for solution in solutions]
    if sample.columns:
        shared = [solution.with_predictor(columns=sample.columns) for solution in shared]
    return shared, pool


def _pooled_extra(members: list[tuple[Points, Array]], extra: Matrix) -> Sequence[Points]:
    """Pool the points that come from one entry of `extras`, and return each member's view."""
    if not sparse.issparse(extra):
        extra = extra.reshape(len(extra), -1)
    first_points, _ = members[0]
    extra = extra.astype(first_points.pool.dtype, copy=False)
    _, views = pooled(members, extra, NO_ROWS)
    return views
