"""All class pairs as one family, whose solutions and reports are built when they are read."""

import pickle
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from formulations import Formulation
from formulations.contract import Array
from svmqp.certificate.report import KKTReport
from svmqp.errors import DeclarationError
from svmqp.estimators.problems import Part, Sample, sharing_points
from svmqp.kernels.gram import dense
from svmqp.kernels.points import Points
from svmqp.problems.embedding import VERIFIED_ROWS
from svmqp.problems.inputs import prepare
from svmqp.runtime.threads import computing
from svmqp.solving.family import Family
from svmqp.solving.functions import SPARSE_BELOW, FittedFunction
from svmqp.solving.row_terms import RowTerms
from svmqp.solving.solution import Solution

LONE_ROWS = 1500
"""Up to here, a search's two-class problem is mostly reading and checking, which a family saves."""
AHEAD_ROWS, AHEAD_CLASSES = 500, 4
"""A class has much the same support in all its pairs. If they are this large, a few go ahead."""


class Precedent(NamedTuple):
    """What one family has established about its formulation, for later ones of a search."""

    terms: RowTerms
    solution: Solution
    """Of a member. Its full certificate vouches for the reductions."""


def solved_family(
    formulation: Formulation,
    sample: Sample,
    parts: Sequence[Part],
    codes: Array,
    tol: float,
    precedents: dict[Any, Precedent] | None,
) -> tuple[Family, Solution, int | None] | None:
    """Also a precedent's solution, and which member that is if it is of this family."""
    if not (sample.kernel.positive or len(codes) <= VERIFIED_ROWS):
        return None  # Its convexity can be verified only pair by pair.
    k, sizes = codes.max() + 1, [len(part.rows) for part in parts]
    rows, (first, second) = np.concatenate([part.rows for part in parts]), np.triu_indices(k, 1)
    weight = np.zeros(len(codes))
    weight[rows] = np.concatenate([part.weight for part in parts])
    signs = np.where(codes[rows] == second.repeat(sizes), 1, -1)
    X, extras = sample.X.copy(), {key: own.copy() for key, own in sample.extras.items()}
    with computing():
        try:
            inputs = prepare(
                formulation, X, np.cumsum(weight > 0) % 2, sample.kernel, weight, extras
            )
            places = (np.cumsum(weight > 0) - 1)[rows]
            # Equal formulations may differ in attributes that are no fields.
            key = precedents is not None and (pickle.dumps(formulation), type(sample.kernel), tol)
            precedent = precedents.get(key) if precedents else None
            known = precedent.terms.for_rows(inputs) if precedent else None
            family = Family(inputs, places, signs, np.cumsum([0, *sizes]), known)
        except Exception:  # If the pairs have this fault too, they will say so in their own terms.
            return None
        groups = codes[inputs.data.rows]
        ahead = (second == first + 1) & (np.mean(sizes) > AHEAD_ROWS and k > AHEAD_CLASSES)
        family.solve(ahead, groups, tol, sample.deadline)
    if (family.steps < 0).all():
        return None
    if precedent and known:
        return family, precedent.solution, None
    smallest = int(np.where(family.steps < 0, np.inf, sizes).argmin())
    solution = family.solution(smallest, tol)
    if not solution.kkt.ok:
        return None
    if precedents is not None:
        precedents[key] = Precedent(family.terms, solution)
    return family, solution, smallest


class Pairs(Sequence[Solution]):
    """`solutions_`. It keeps a copy of the training rows, from which to build them."""

    def __init__(
        self,
        family: Family,
        model: Solution,
        sampled: int | None,
        others: dict[int, Solution],
        sample: Sample,
        parts: Sequence[Part],
        codes: Array,
    ) -> None:
        """`others` are the members that were solved one by one."""
        self._family, self._parts, self._columns = family, parts, sample.columns
        self._tol, self.ok = model.kkt.tol, all(own.kkt.ok for own in others.values())
        self.worst = max([family.worst, *(own.kkt.worst for own in others.values())])
        margins, self.iterations = np.full(len(parts), model.margin), family.steps.copy()
        for p, own in others.items():
            family.coef[family.span(p)], family.b[p], margins[p] = own.coef, own.b, own.margin
            self.iterations[p] = own.stats.iterations + own.stats.finish_steps
        self.units = (-1 if len(parts) > 1 else 1) / np.where(margins > 0, margins, 1.0)

        used = np.flatnonzero(family.coef)
        rows, n = family.inputs.data.rows[family.rows[used]], len(codes)
        support = np.flatnonzero(np.bincount(rows))
        self.support = support = support[np.argsort(codes[support], kind="stable")]
        shared, self.pool = sharing_points(
            list(others.values()), [parts[p].rows for p in others], sample, support
        )
        self._built, self._place = dict(zip(others, shared, strict=True)), np.full(n, -1)
        self._place[support] = np.arange(len(support))

        f = model.predictor.f
        size, places = (self.pool.shape[0], self._place[rows]) if f.points else (n, rows)
        entries = family.coef[used], places, np.searchsorted(used, family.starts)
        weights, everything = sparse.csc_array(entries, (size, len(parts))), np.arange(size)
        weights.sort_indices()
        self._f = f = replace(f, kernel=sample.kernel, b=family.b, n_rows=n, diagonal=None)
        if f.w is not None:
            w = np.ascontiguousarray(dense(weights.T @ sample.X).T)
            for p, own in others.items():
                w[:, p] = own.w
            self._f = replace(f, weights=None, w=w)
        else:
            full = len(used) >= SPARSE_BELOW * size * len(parts)
            points = f.points and Points(self.pool, everything, everything)
            weights = weights.toarray("C") if full else weights
            self._f = replace(f, weights=weights, rows=everything, points=points)
        if sampled is not None:
            self._built[sampled] = self._placed(sampled, model)
        classes, one = np.unique(parts[0].y), self.function(0)
        part = replace(model.predictor, f=one, classes=classes, columns=sample.columns)
        self.predictor = replace(part, f=self._f, parts=(part,) * len(parts))

    def function(self, p: int) -> FittedFunction:
        """A pair's part of `predictor`, to the last bit."""
        if p in self._built:
            return self._built[p].predictor.f
        f, coef = self._f, self._family.coef[self._family.span(p)]
        used = np.flatnonzero(coef)
        points = f.points and Points(self.pool, self._place[self._parts[p].rows[used]], used)
        w = None if f.w is None else f.w[:, p].copy()
        return FittedFunction(f.kernel, float(f.b[p]), coef[used], used, len(coef), points, w)

    def _placed(self, p: int, solution: Solution) -> Solution:
        def in_pool(points: Points) -> Points:
            places = self._place[self._parts[p].rows[points.rows]]
            return Points(self.pool, places, points.rows) if (places >= 0).all() else points

        f, (low, high) = self.function(p), solution.b_interval
        solution = solution.with_points(in_pool).with_predictor(
            f=replace(f, diagonal=solution.predictor.f.diagonal),
            classes=np.unique(self._parts[p].y),
            columns=self._columns,
        )
        return replace(solution, b_interval=(low, high) if low < high else (f.b, f.b), w=f.w)

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(p := range(len(self))[position], range):
            return [self[own] for own in p]
        if p not in self._built:
            solution = self._family.solution(p, self._tol)
            if not solution.kkt.ok:
                raise DeclarationError(
                    f"{solution.formulation} declares other terms for the classes "
                    f"{self._parts[p].name} than for the same rows among all classes, so this fit "
                    'is not its optimum. Fit with side="primal", which reads each pair by itself.'
                )
            self._built.setdefault(p, self._placed(p, solution))
        return self._built[p]

    def __repr__(self) -> str:
        return f"<the solutions of {len(self)} class pairs>"


class DeferredReport(KKTReport):
    """Knows its verdict, and builds the rest when any of it is read."""

    _ok: bool
    _build: Callable[[], KKTReport]

    @classmethod
    def of(cls, ok: bool, build: Callable[[], KKTReport]) -> KKTReport:
        report = object.__new__(cls)
        object.__setattr__(report, "_ok", ok)
        object.__setattr__(report, "_build", cache(build))
        return report

    def __getattribute__(self, name: str) -> Any:
        if name in KKTReport.__dataclass_fields__:
            return getattr(self._build(), name)
        return super().__getattribute__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy, (self._build(),)

    @property
    def ok(self) -> bool:
        return self._ok
