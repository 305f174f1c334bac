"""The problems of one fit: solving them within one time limit, and keeping their points once."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from formulations import Formulation, InputError
from formulations.contract import Array, Matrix
from svmqp.driver.solution import Solution
from svmqp.driver.solve import solve
from svmqp.estimators.multiclass import pair_numbers
from svmqp.kernels.functions import Kernel, Precomputed
from svmqp.kernels.points import Points, pooled
from svmqp.runtime.clock import Deadline

Solved = TypeVar("Solved")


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
        return self.deadline is not None and self.deadline.seconds_left <= 0

    def extras_of(self, rows: Array) -> dict[str, Array]:
        return {key: value[rows] for key, value in self.extras.items()}


class Part(NamedTuple):
    """One problem of a fit."""

    rows: Array
    y: Any
    weight: Array
    name: str = ""

    def padded(self, n: int) -> "Part":
        """The same problem on all n rows, the others with weight zero."""
        y, weight = np.resize(self.y, n), np.zeros(n)
        y[self.rows], weight[self.rows] = self.y, self.weight
        return Part(np.arange(n), y, weight, self.name)


class PairParts(Sequence[Part]):
    """A part for each pair of classes, made when it is read.

    Pair p has the classes first[p] and second[p], and rows[starts[p]:starts[p + 1]].
    """

    def __init__(self, classes: Array, codes: Array, weight: Array) -> None:
        self.classes = classes
        self.codes = codes
        self.weight = weight
        self.first, self.second = np.triu_indices(len(classes), 1)
        n = len(codes)
        present = np.flatnonzero(weight)
        # pair·n + row for each row and each rival class. Its own class gives a negative key.
        keys = np.sort(pair_numbers(len(classes))[codes[present]] * n + present[:, None], axis=None)
        keys = keys[len(present) :]
        self.starts = keys.searchsorted(n * np.arange(len(self.first) + 1))
        self.rows = keys - n * np.arange(len(self.first)).repeat(np.diff(self.starts))

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, position: Any) -> Any:
        p = range(len(self))[position]
        if isinstance(p, range):
            return [self[pair] for pair in p]
        first, second = self.classes_of(p).tolist()
        name = pair_name(first, second) if len(self.classes) > 2 else ""
        rows = self.rows[self.span(p)]
        return Part(rows, self.classes[self.codes[rows]], self.weight[rows], name)

    def classes_of(self, p: int) -> Array:
        return self.classes[[self.first[p], self.second[p]]]

    def taken(self, pairs: Array) -> "PairParts":
        """Only these pairs, in increasing order."""
        some = copy(self)
        sizes = np.diff(self.starts)
        some.first = self.first[pairs]
        some.second = self.second[pairs]
        some.starts = np.append(0, sizes[pairs].cumsum())
        some.rows = self.rows[np.isin(np.arange(len(self)), pairs).repeat(sizes)]
        return some

    def span(self, p: int) -> slice:
        return slice(self.starts[p], self.starts[p + 1])

    def all_rows(self) -> list[Array]:
        return [self.rows[start:end] for start, end in pairwise(self.starts.tolist())]


def pair_name(first: Any, second: Any) -> str:
    return f"{first!r} v {second!r}"


def fingerprint(formulation: Formulation) -> object:
    """Equal only for formulations of one class and one state, which `==` does not ensure."""
    try:
        return type(formulation), pickle.dumps(formulation.__getstate__())
    except (pickle.PicklingError, AttributeError, TypeError):
        return object()


def from_scratch(part: Part) -> Callable[..., Solution]:
    return solve


def solve_part(
    solver: Callable[[Part], Callable[..., Solved]],
    formulation: Formulation,
    sample: Sample,
    options: dict[str, Any],
    first: str,
    part: Part,
) -> Solved | None:
    """None once time is up. The `first` is always read, so that bad input is always refused."""
    if sample.out_of_time and part.name != first:
        return None
    X, rows, kernel, deadline = sample.X, part.rows, sample.kernel, sample.deadline
    if len(rows) < (n := X.shape[0]):
        X = X[np.ix_(rows, rows)] if isinstance(kernel, Precomputed) else X[rows]
    try:
        solved: Any = solver(part)(
            formulation,
            X,
            part.y,
            kernel,
            sample_weight=part.weight,
            extras=sample.extras_of(rows),
            time_limit=None if deadline is None else max(deadline.seconds_left, 1e-6),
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
    # Until they are pooled, the copies of all class pairs would add up to k times X.
    many = part.name and isinstance(solved, Solution)
    return solved.with_points(Points.released) if many else solved  # type: ignore[no-any-return]


def unstarted(formulation: Formulation, sample: Sample, tol: float) -> Callable[[Part], Solution]:
    """Makes the solution of a two-class problem that `solve_part` had no time for."""
    by_size: dict[int, Solution] = {}

    def make(part: Part) -> Solution:
        if (n := len(part.rows)) not in by_size:
            shape = n, sample.X.shape[1]
            by_size[n] = Solution.unstarted(formulation, sample.kernel, shape, tol)
        return by_size[n].with_predictor(classes=np.unique(part.y))

    return make


def support_rows(solution: Solution) -> Array:
    """The training rows that its function is made of."""
    f = solution.predictor.f
    return solution.support if f.weights is None else f.rows[f.rows >= 0]


def sharing_points(
    solutions: Sequence[Solution], rows: Sequence[Array], sample: Sample, leading: Array
) -> tuple[list[Solution], Matrix]:
    """The solutions with their points as views of one pool, which starts with X[leading]."""
    members: dict[str | None, list[tuple[Points, Array]]] = defaultdict(list)

    def note(own: Array, points: Points) -> Points:
        members[points.on].append((points, own))
        return points

    for solution, own in zip(solutions, rows, strict=True):
        solution.with_points(partial(note, own))
    pool = np.empty((0, 0))
    views: dict[str | None, Iterator[Points]] = {}
    if members[None] or not isinstance(sample.kernel, Precomputed):
        pool, on_X = pooled(members[None], sample.X, leading)
        views[None] = iter(on_X)
    for on in filter(None, members):
        source = sample.extras[on]
        source = source if sparse.issparse(source) else source.reshape(len(source), -1)
        source = source.astype(members[on][0][0].pool.dtype, copy=False)
        views[on] = iter(pooled(members[on], source, leading[:0])[1])
    shared = [solution.with_points(lambda points: next(views[points.on])) for solution in solutions]
    return [s.with_predictor(columns=sample.columns) if sample.columns else s for s in shared], pool
