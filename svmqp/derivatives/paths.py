"""`exact_path`: the optimum over a whole range of one parameter θ. The dual is

    min ½cᵀKc + ½Σsⱼxⱼ² − targetᵀx   subject to   c = Mx + m,   Ex = e,   lower ≤ x ≤ upper.

Suppose that K, M, s and E stay, and that target, m, e and the bounds are linear in t, for t = θ or
t = 1/θ. The optimum is then piecewise linear in t, and `Homotopy` follows it from one end. The
rates in t come from reading the declaration at both ends of the range.

Where the symbols prove that the declared coefficients are affine in θ or in 1/θ, each part of the
dual is a ratio of two such, or the largest or least of a few. If it is then on the line at one
value inside the range, it is so at all. A declaration that branches on θ within the range is
refused. Where no symbol follows θ, as through float(θ), the dual is only tested at three values.
`at` certifies its point in any case.
"""

from bisect import bisect_right
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from formulations import Formulation, InputError, NoSolutionError
from formulations.contract import Array, Matrix
from svmqp.derivatives.homotopy import DeadEnd, Homotopy, MovingParts, Segment, Stalled
from svmqp.derivatives.symbols import Linearity, linearity
from svmqp.derivatives.tolerances import AGREED, STANDSTILL, TIED
from svmqp.derivatives.variation import same_kernel
from svmqp.driver.options import Options
from svmqp.driver.run import Run
from svmqp.driver.solution import Solution
from svmqp.errors import NotCertifiedError
from svmqp.estimators.parameters import kernel_parameter, rebuilt
from svmqp.problems.arguments.inputs import Inputs, prepare
from svmqp.problems.declarations.declaration import declare
from svmqp.problems.dual_form.dual import Dual
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.general_form.problem import UnknownFunction
from svmqp.problems.tolerances import NEGLIGIBLE
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import showing_progress
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.threads import computing
from svmqp.solvers.backend import RawPoint
from svmqp.solvers.solver import Approximation
from svmqp.tabular import Tabular

PROBES = 0.382, 0.0137, 0.786
"""The shares of the range at which the dual is held to a line. With a proof, the first will do."""
PRINTED = 20
"""The most breakpoints that a printed path lists."""


class _Line(NamedTuple):
    """The dual as a linear function of t, from t = `start` up to `end`."""

    reciprocal: bool
    """Whether t is one over the parameter."""
    start: float
    end: float
    rates: MovingParts


class ExactPath(Tabular):
    """`breakpoints` are the values inside the range at which a multiplier meets or leaves a bound.

    The path is linear between them, in the parameter or, if `reciprocal`, in one over it.
    """

    def __init__(
        self, inputs: Inputs, parameter: str, ends: tuple[float, float], tol: float
    ) -> None:
        """Solve at one end of the range, and follow the optimum to the other."""
        self.parameter = parameter
        self.range = ends
        self._inputs = inputs.with_gram(inputs.gram)
        self._options = Options(tol=tol)
        self.reciprocal, start, end, self._rates = self._line()

        run = Run(self._inputs_at(self._t(start)), self._options)
        run.solution()
        self._reduction = run.reduction
        self._first = run.iterate
        # Where only differences of b count, a solver's may have drifted far. The certified has not.
        self._first.y = run.reduction.iterate_at(run.outcome.simplified).y

        self._segments: list[Segment] = []
        self._follow(start, end)
        self._bends = [segment for segment in self._segments[1:] if len(segment.changed)]
        breakpoints = np.array([self._t(bend.start) for bend in self._bends])
        self.breakpoints = breakpoints[::-1] if self.reciprocal else breakpoints

    def _follow(self, start: float, end: float) -> None:
        """Find the segments from t = `start` to `end`, and certify the last point."""
        homotopy = Homotopy(self._first, self._rates, start)
        try:
            with np.errstate(all="ignore"):
                self._segments = list(homotopy.segments(end))
            self._require_optimal(end)
            arrived = True
        except (DeadEnd, Stalled):
            arrived = False

        last = self.range[0] if self.reciprocal else self.range[1]
        try:
            if arrived:
                self.at(last)
            else:  # A plain solve tells whether there is an optimum to arrive at.
                Run(self._inputs_at(last), self._options).solution()
        except NoSolutionError as error:
            error.args = (f"At {self.parameter} = {last!r}: {error}",)
            raise
        if not arrived:
            raise NotCertifiedError(
                f"Rounding hides the exact path by {self.parameter} = {self._t(homotopy.t):.6g}. "
                "Scale the features, narrow the range, or use svmqp.path."
            )

    def _t(self, value: float) -> float:
        """t at a value of the parameter. It is its own inverse."""
        return 1 / value if self.reciprocal else value

    def _inputs_at(self, value: float) -> Inputs:
        """The inputs with the parameter at this value, checked by the formulation."""
        formulation = rebuilt(self._inputs.formulation, {self.parameter: value})
        formulation.check(self._inputs.data)
        return replace(self._inputs, formulation=formulation)

    def _reduction_at(self, value: float) -> Reduction:
        """The problem and its dual at this value of the parameter."""
        return Reduction(declare(self._inputs_at(value)))

    def _line(self) -> _Line:
        """The dual as a line in the parameter or in its reciprocal, or else an error."""
        low, high = self.range
        at_low = self._reduction_at(low)
        at_high = self._reduction_at(high)
        inside = low + np.array(PROBES) * (high - low)
        typical = self._reduction_at(inside[0])
        probes = {inside[0]: typical}
        known = linearity(typical.declaration, self.parameter, self.range)
        if known is Linearity.BRANCHES:
            raise _not_linear(self.parameter, "the declaration takes another branch in this range")
        if known is Linearity.UNKNOWN:
            probes |= {value: self._reduction_at(value) for value in inside[1:]}

        ends = []
        for value, other, reduction in (low, high, at_low), (high, low, at_high):
            if _same_matrices(typical, reduction):
                ends.append((value, reduction))
            else:  # At the edge of its range, a parameter may take terms away, as epsilon = 0 does.
                just_inside = value + TIED * (other - value)
                ends.append((just_inside, self._reduction_at(just_inside)))

        readings = [*ends, *probes.items()]
        if typical.simplified.is_qp and all(_same_matrices(typical, r) for _, r in readings):
            points = [(value, _moving_parts(reduction.dual)) for value, reduction in readings]
            line = _line_through(points, reciprocal=False)
            if line is None and low > 0:
                line = _line_through(points, reciprocal=True)
            if line is not None:
                return line
        raise _not_linear(
            self.parameter,
            f"in {type(self._inputs.formulation).__name__} it does more than move the dual's "
            "bounds and linear terms along a line",
        )

    def _iterate(self, dual: Dual, t: float) -> Iterate:
        """The path's point at t, where `dual` is the dual there."""
        count = bisect_right(self._segments, t, key=lambda segment: segment.start)
        passed = self._segments[: max(count, 1)]
        u = np.append(self._first.x, self._first.y)
        side = np.zeros(len(u))
        for segment in passed:
            side[segment.changed] = segment.side
        current = passed[-1]
        u[current.basic] = current.at + (t - current.start) * current.rate

        x, y = np.split(u, [dual.size])
        side = side[: dual.size]
        x = np.clip(x, dual.lower, dual.upper)
        return Iterate(dual, np.select([side < 0, side > 0], [dual.lower, dual.upper], x), y)

    def _require_optimal(self, t: float) -> None:
        """Check the KKT conditions at t. Errors of the updates on the way would show there."""
        iterate = self._iterate(self._reduction_at(self._t(t)).dual, t)
        dual = iterate.dual
        lengths = np.sqrt(dual.diagonal)
        rounding = STANDSTILL * lengths * (lengths @ np.abs(iterate.x))
        if not (iterate.violations() <= AGREED * dual.level(iterate.y) + rounding).all():
            raise Stalled

    def at(self, value: float) -> Solution:
        """The path's point at this value, certified."""
        low, high = self.range
        if not (isinstance(value, Real) and low <= value <= high):
            raise InputError(f"{self.parameter} is {value!r}; give a value from {low} to {high}.")
        with computing():
            run = Run(self._inputs_at(value), self._options)
            if run.solver.name == "native" and _same_matrices(self._reduction, run.reduction):
                iterate = self._iterate(run.reduction.dual, self._t(value))
                run.approximation = Approximation(RawPoint(iterate.x), iterate)
            return run.solution()

    @cached_property
    def _changes(self) -> list[tuple[Array, Array]]:
        """For each breakpoint, the rows that enter the margin as the parameter grows, and leave it.

        A row is on the margin while one of its dual variables is off its bounds.
        """
        rows = self._inputs.data.rows
        dual = self._first.dual
        bounds_part = np.abs(self._rates.upper - self._rates.lower)
        free = np.append(dual.lower < dual.upper + bounds_part, np.zeros(len(dual.e)))
        rows_of = self._rows_of_variables(len(free))
        free_count = free @ rows_of

        changes = []
        for segment in (self._segments[0], *self._bends):
            was_on_margin = free_count > 0
            for j, side in zip(segment.changed, segment.side, strict=True):
                is_free = float(side == 0)
                span = slice(rows_of.indptr[j], rows_of.indptr[j + 1])
                free_count[rows_of.indices[span]] += (is_free - free[j]) * rows_of.data[span]
                free[j] = is_free
            entered = rows[(free_count > 0) & ~was_on_margin]
            left = rows[was_on_margin & (free_count == 0)]
            changes.append((entered, left))
        del changes[0]  # The first segment starts at no breakpoint.
        if self.reciprocal:
            return [(left, entered) for entered, left in reversed(changes)]
        return changes

    def _rows_of_variables(self, count: int) -> Matrix:
        """The incidence of the dual's x and y on the training rows, as `count` × rows."""
        problem = self._reduction.centred
        on_row = problem.value_rows[problem.value_terms.columns] >= 0
        terms, values, _, _ = problem.value_terms.entries(on_row)
        places = self._reduction.merged[terms], problem.value_rows[values]
        return sparse.csr_array((np.ones(len(terms)), places), (count, self._inputs.data.n))

    @property
    def entering(self) -> list[Array]:
        """For each breakpoint, the rows that come onto the margin there."""
        return [entered for entered, _ in self._changes]

    @property
    def leaving(self) -> list[Array]:
        """For each breakpoint, the rows that go off the margin there, to either side."""
        return [left for _, left in self._changes]

    def heading(self) -> list[str]:
        """The line above the printed table."""
        inputs = self._inputs
        low, high = self.range
        count = len(self.breakpoints)
        line = (
            f"{type(inputs.formulation).__name__} with {inputs.kernel} over {self.parameter} from "
            f"{low:g} to {high:g}: {count:,} breakpoints"
        )
        if count > PRINTED:
            line += f", of which these are the first {PRINTED}"
        return [line]

    def records(self) -> list[dict[str, Any]]:
        """For each breakpoint: its value, and the rows that enter and leave the margin."""
        return [
            {self.parameter: float(value), "entering": entered.tolist(), "leaving": left.tolist()}
            for value, (entered, left) in zip(self.breakpoints, self._changes, strict=True)
        ]

    def printed_records(self) -> list[dict[str, Any]]:
        """The first `PRINTED` of the records."""
        return self.records()[:PRINTED]


def _moving_parts(dual: Dual) -> MovingParts:
    """The parts that may move, with zeros for infinite bounds."""
    parts = dual.target, dual.m, dual.e, dual.lower, dual.upper
    return MovingParts(*(np.nan_to_num(part, posinf=0, neginf=0) for part in parts))


def _line_through(points: list[tuple[float, MovingParts]], reciprocal: bool) -> _Line | None:
    """The line through the first two points, which are the ends, if the others lie on it too."""
    in_t = [(1 / value if reciprocal else value, parts) for value, parts in points]
    (start, first), (end, last) = sorted(in_t[:2], key=lambda point: point[0])
    rates = MovingParts(*((b - a) / (end - start) for a, b in zip(first, last, strict=True)))
    for t, parts in in_t[2:]:
        for part, a, b, rate in zip(parts, first, last, rates, strict=True):
            if not _close(part, a + (t - start) * rate, np.abs(a) + np.abs(b)):
                return None
    return _Line(reciprocal, float(start), float(end), rates)


def _close(a: Any, b: Any, size: Any) -> bool:
    """Whether two arrays, dense or sparse, differ negligibly beside the largest of `size`."""
    return not a.size or bool(abs(a - b).max() <= NEGLIGIBLE * abs(size).max())


def _same_matrices(one: Reduction, other: Reduction) -> bool:
    """Whether two duals differ in no more than their finite bounds and their linear terms."""
    for a, b in zip(_fixed_parts(one.dual), _fixed_parts(other.dual), strict=True):
        if a.shape != b.shape or not _close(a, b, a):
            return False
    return all(map(_same_gram, one.simplified.functions, other.simplified.functions))


def _fixed_parts(dual: Dual) -> list[Any]:
    """What must stay along a path: M, E, the curvature, K's diagonal, and which bounds exist."""
    unbounded = [np.isinf(bound).astype(float) for bound in (dual.lower, dual.upper)]
    return [dual.M.transposed(), dual.E, dual.curvature, dual.kernel_diagonal, *unbounded]


def _same_gram(f: UnknownFunction, h: UnknownFunction) -> bool:
    """Whether two functions surely have the same kernel matrix."""
    if not same_kernel(f, h):
        return False
    A = f.embedding.points
    B = h.embedding.points
    return A is B or (A.shape == B.shape and not (A != B).sum())


def _not_linear(name: str, why: str) -> InputError:
    """The error for a parameter in which the optimum has no piecewise linear path."""
    return InputError(
        f"The path in {name} is not piecewise linear, since {why}. Use svmqp.path, which solves "
        "at the values that you give."
    )


def exact_path(
    formulation: Formulation,
    X: Any,
    y: Any = None,
    kernel: Any = None,
    *,
    sample_weight: Any = None,
    extras: Mapping[str, Any] | None = None,
    tol: float = 1e-8,
    **parameter: Any,
) -> ExactPath:
    """Follow the optimum over a range of one parameter, such as `C=(0.01, 100)`, with no grid.

    The other arguments are those of `svmqp.solve`.
    """
    if len(parameter) != 1:
        raise InputError(
            f"A path goes over one parameter, but got {list(parameter)}. Give one, such as "
            "C=(0.01, 100), and set the others in the formulation. Of the options of solve, "
            "it takes sample_weight, extras and tol."
        )
    ((name, ends),) = parameter.items()
    is_pair = np.array(ends, object).shape == (2,) and all(isinstance(end, Real) for end in ends)
    if not (is_pair and -np.inf < ends[0] < ends[1] < np.inf):
        raise InputError(f"{name} is {ends!r}; give the finite ends of a range, the lower first.")
    with computing(), showing_progress():
        inputs = prepare(formulation, X, y, kernel, sample_weight, extras)
        if kernel_parameter(name, formulation, inputs.kernel):
            raise _not_linear(name, "it changes the kernel")
        inputs = replace(inputs, data=deepcopy(inputs.data))  # The caller may change its own.
        return ExactPath(inputs, name, (float(ends[0]), float(ends[1])), tol)
