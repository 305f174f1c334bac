"""All class pairs as one `Family`, whose solutions and reports are built when they are read.

k classes make k(k − 1)/2 small problems. Posing each in cvxpy and building its `Solution` would
take far longer than solving it. So a fit keeps only each pair's coef and b, in flat arrays.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from formulations import Classification, Formulation
from formulations.contract import Array, Matrix
from svmqp.certificate.report import KKTReport
from svmqp.driver.family import Family, Members
from svmqp.driver.functions import SPARSE_BELOW, FittedFunction
from svmqp.driver.row_terms import TermTable
from svmqp.driver.solution import Solution
from svmqp.errors import DeclarationError
from svmqp.estimators.parts import PairParts, Sample, distinct_by_class, fingerprint, sharing_points
from svmqp.kernels.gram import dense
from svmqp.kernels.points import Points
from svmqp.problems.arguments.embedding import VERIFIED_ROWS
from svmqp.problems.arguments.inputs import Inputs, prepare
from svmqp.runtime.threads import computing

LONE_ROWS = 1500
"""Up to here, a search's two-class problem is mostly reading and checking, which a family saves."""
AHEAD_ROWS = 500
AHEAD_CLASSES = 4
"""Beyond both, the pairs (i, i + 1) are solved first, and the others start from their support
vectors: a class has much the same ones in all its pairs."""
DEFAULT_RULES = "evaluate", "decision", "level", "margin"
"""A family's certificate and predictions take the default of each of these methods."""


class Precedent(NamedTuple):
    """What one family has read of a `rowwise` formulation, for later families of a search."""

    table: TermTable
    solution: Solution


class SolvedFamily(NamedTuple):
    family: Family
    template: Solution
    """One pair's whole solution, or a precedent's. Its full certificate checks the reductions."""
    member: int | None
    """Which pair that is; None if it is a precedent's."""


def _has_default_rules(formulation: Formulation) -> bool:
    cls = type(formulation)
    return isinstance(formulation, Classification) and all(
        getattr(cls, name) is getattr(Classification, name) for name in DEFAULT_RULES
    )


def _all_rows(formulation: Formulation, sample: Sample, weight: Array) -> Inputs:
    """A copy of the arguments, with alternating labels that each member replaces by its own."""
    extras = {key: extra.copy() for key, extra in sample.extras.items()}
    labels = np.cumsum(weight > 0) % 2
    return prepare(copy(formulation), sample.X.copy(), labels, sample.kernel, weight, extras)


def _members(parts: PairParts) -> Members:
    """The pairs' rows, numbered among those of positive weight, with +1 for the later class."""
    places = np.cumsum(parts.weight > 0) - 1
    later_class = parts.second.repeat(np.diff(parts.starts))
    signs = np.where(parts.codes[parts.rows] == later_class, 1, -1)
    return Members(places[parts.rows], signs, parts.starts)


def _solved_first(parts: PairParts) -> Array:
    """Marks the pairs whose support vectors the others start from."""
    if np.diff(parts.starts).mean() > AHEAD_ROWS and len(parts.classes) > AHEAD_CLASSES:
        return np.asarray(parts.second == parts.first + 1)
    return np.zeros(len(parts), bool)


def solved_family(
    formulation: Formulation,
    sample: Sample,
    parts: PairParts,
    tol: float,
    precedents: dict[Any, Precedent] | None,
) -> SolvedFamily | None:
    """The pairs, solved in batches. None if the formulation does not suit, or none is certified.

    `precedents` is a search's record of the formulations that it has read, and is added to.
    """
    if not _has_default_rules(formulation):
        return None
    if not sample.kernel.positive and len(parts.codes) > VERIFIED_ROWS:
        return None  # Its convexity can be verified only pair by pair.
    key = None
    precedent = None
    if precedents is not None:
        key = fingerprint(formulation), type(sample.kernel), tol
        precedent = precedents.get(key)

    members = _members(parts)
    with computing():
        try:
            inputs = _all_rows(formulation, sample, parts.weight)
            inherited_table = precedent.table.for_rows(inputs) if precedent else None
            table = inherited_table or TermTable.read(inputs)
            family = Family(inputs, members, table)
        except Exception:  # If the pairs have this fault too, they will say so in their own terms.
            return None
        family.solve(_solved_first(parts), parts.codes[inputs.data.rows], tol, sample.deadline)

    certified = family.steps >= 0
    if not certified.any():
        return None
    if precedent and inherited_table:
        return SolvedFamily(family, precedent.solution, None)
    smallest = int(np.where(certified, members.sizes, np.inf).argmin())
    solution = family.solution(smallest, tol)
    if not solution.kkt.ok:
        return None
    if precedents is not None and table:
        precedents[key] = Precedent(table, solution)
    return SolvedFamily(family, solution, smallest)


def margin_units(margins: Array, flipped: bool) -> Array:
    """The factors that put each margin at ±1; a problem with no margin keeps its scale.

    Several pairs are `flipped`: a pair's solution is positive for its later class, and
    scikit-learn's for the earlier.
    """
    units = 1 / np.where(margins > 0, margins, 1.0)
    return -units if flipped else units


def is_plain(solution: Solution) -> bool:
    """Whether it predicts by Σ coef·k(xᵢ, x) + b over its own rows, as `PairSolutions` needs."""
    predictor = solution.predictor
    own_rule = any(map(solution.formulation.declares, ("evaluate", "decision")))
    if own_rule or predictor.refusal or predictor.functions or solution.coef is None:
        return False
    return solution.coef.ndim == 1 and bool((predictor.f.rows >= 0).all())


class PairSolutions(Sequence[Solution]):
    """A classifier's `solutions_`, each built on first reading from the family's copy of the rows.

    What predictions need is ready at once: `predictor`, `units`, and the `support` rows of X, with
    which the `pool` of points starts. So are `ok`, the `worst` residual, and the `iterations`.
    """

    def __init__(
        self,
        solved: SolvedFamily | None,
        others: dict[int, Solution],
        sample: Sample,
        parts: PairParts,
    ) -> None:
        """`others` are the pairs that were solved one by one. Any that remain had no time."""
        family, template, member = solved or (None, others[0], None)
        self._family = family
        self._parts = parts
        self._formulation = template.formulation
        self._columns = sample.columns
        self._n_features = sample.X.shape[1]
        self._tol = template.kkt.tol
        self.rows = parts.all_rows()

        self._gather(others)
        used = np.flatnonzero(self._coef)
        self._pool_points(parts.rows[used], others, sample)
        self._f = self._side_by_side(template.predictor.f, used, sample)
        if member is not None:
            self._built[member] = self._placed(member, template)
        first = replace(
            template.predictor,
            f=self.function(0),
            classes=parts.classes[:2],
            columns=sample.columns,
        )
        self.predictor = replace(first, f=self._f, parts=(first,) * len(parts))

    def _gather(self, others: dict[int, Solution]) -> None:
        """Put each pair's coef, b and outcome in flat arrays, from the family or from `others`."""
        family = self._family
        parts = self._parts
        if family:
            self._coef = family.coef
            self._b = family.b
            margins = family.margin
            steps = family.steps.copy()
            residuals = [family.worst]
        else:
            self._coef = np.zeros(len(parts.rows))
            self._b = np.zeros(len(parts))
            margins = np.ones(len(parts))
            steps = np.full(len(parts), -1)
            residuals = []
        for p, solution in others.items():
            self._coef[parts.span(p)] = solution.coef
            self._b[p] = solution.b
            margins[p] = solution.margin - solution.margin_from_norm
            steps[p] = solution.stats.iterations + solution.stats.finish_steps
            residuals.append(solution.kkt.worst)
        self._unstarted = steps < 0
        self.iterations = np.maximum(steps, 0)
        self.ok = not self._unstarted.any() and all(solution.kkt.ok for solution in others.values())
        self.worst = np.inf if self._unstarted.any() else max(residuals)
        self.units = margin_units(margins, flipped=len(parts) > 1)

    def _pool_points(self, used_rows: Array, others: dict[int, Solution], sample: Sample) -> None:
        """Keep each support vector once, and note its place in the pool (−1 for other rows)."""
        codes = self._parts.codes
        self.support = distinct_by_class(used_rows, codes)
        rows = [self.rows[p] for p in others]
        pooled, self.pool = sharing_points(list(others.values()), rows, sample, self.support)
        self._built = dict(zip(others, pooled, strict=True))
        self._place = np.full(len(codes), -1)
        self._place[self.support] = np.arange(len(self.support))

    def _side_by_side(self, like: FittedFunction, used: Array, sample: Sample) -> FittedFunction:
        """One function with an output for each pair. `used` are the entries with a coef."""
        parts = self._parts
        n = len(parts.codes)
        f = replace(like, kernel=sample.kernel, b=self._b, n_rows=n, diagonal=None)
        if f.points:
            n_points = self.pool.shape[0]
            places = self._place[parts.rows[used]]
        else:  # A linear or precomputed kernel is expanded on the rows of X.
            n_points = n
            places = parts.rows[used]
        by_column = self._coef[used], places, used.searchsorted(parts.starts)
        weights: Matrix = sparse.csc_array(by_column, (n_points, len(parts)))
        weights.sort_indices()
        if f.w is not None:
            w = np.ascontiguousarray(dense(weights.T @ sample.X).T)
            for p, solution in self._built.items():
                w[:, p] = solution.w
            return replace(f, weights=None, w=w)
        if len(used) >= SPARSE_BELOW * n_points * len(parts):
            weights = weights.toarray("C")
        everything = np.arange(n_points)
        points = Points(self.pool, everything, everything) if f.points else None
        return replace(f, weights=weights, rows=everything, points=points)

    def function(self, p: int) -> FittedFunction:
        """Pair p's function, with exactly the numbers of its column of `predictor`."""
        if p in self._built:
            return self._built[p].predictor.f
        f = self._f
        coef = self._coef[self._parts.span(p)]
        used = np.flatnonzero(coef)
        points = Points(self.pool, self._place[self.rows[p][used]], used) if f.points else None
        w = None if f.w is None else f.w[:, p].copy()
        return FittedFunction(f.kernel, float(f.b[p]), coef[used], used, len(coef), points, w)

    def _placed(self, p: int, solution: Solution) -> Solution:
        """The solution with its points in the pool, and the caller's labels and columns."""

        def in_pool(points: Points) -> Points:
            places = self._place[self.rows[p][points.rows]]
            return Points(self.pool, places, points.rows) if (places >= 0).all() else points

        f = self.function(p)
        low, high = solution.b_interval
        solution = solution.with_points(in_pool).with_predictor(
            f=replace(f, diagonal=solution.predictor.f.diagonal),
            classes=self._parts.classes_of(p),
            columns=self._columns,
        )
        b_interval = (low, high) if low < high else (f.b, f.b)
        return replace(solution, b_interval=b_interval, w=f.w)

    def _build(self, p: int) -> Solution:
        """Pair p's whole solution, with its full certificate; a blank one if it had no time."""
        if not self._family or self._unstarted[p]:
            shape = len(self.rows[p]), self._n_features
            return Solution.unstarted(self._formulation, self._f.kernel, shape, self._tol)
        solution = self._family.solution(p, self._tol)
        if not solution.kkt.ok:
            raise DeclarationError(
                f"{self._formulation} declares another problem for the classes "
                f"{self._parts[p].name} than it did in the fit. Make its primal give the "
                "same problem for the same rows, and fit again."
            )
        return solution

    def report(self) -> KKTReport:
        """The full certificate, which builds every solution."""
        reports = tuple(solution.kkt for solution in self)
        if len(reports) == 1:
            return reports[0]
        return KKTReport.of_parts(tuple(part.name for part in self._parts), reports, self.rows)

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, position: Any) -> Any:
        p = range(len(self))[position]
        if isinstance(p, range):
            return [self[pair] for pair in p]
        if p not in self._built:
            # If two threads build it, both return the first.
            self._built.setdefault(p, self._placed(p, self._build(p)))
        return self._built[p]

    def __repr__(self) -> str:
        return f"<the solutions of {len(self)} class pairs>"


class DeferredReport(KKTReport):
    """The pairs' certificate. It knows its verdict, and builds the rest when that is read."""

    _pairs: PairSolutions
    _build: Callable[[], KKTReport]

    @classmethod
    def of(cls, pairs: PairSolutions) -> KKTReport:
        report = object.__new__(cls)
        object.__setattr__(report, "_pairs", pairs)
        object.__setattr__(report, "_build", cache(pairs.report))
        return report

    def __getattribute__(self, name: str) -> Any:
        if name in KKTReport.__dataclass_fields__:
            return getattr(self._build(), name)
        return super().__getattribute__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy, (self._build(),)

    @property
    def ok(self) -> bool:
        return self._pairs.ok

    @property
    def worst(self) -> float:
        # If a pair has failed, its residual is known and is the largest, so nothing is built.
        return self._build().worst if self.ok else self._pairs.worst
