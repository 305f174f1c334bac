"""The whole path of solutions along a parameter in which it is piecewise linear."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from formulations import Formulation, InputError, NoSolutionError
from formulations.contract import Array
from svmqp.derivatives.homotopy import DeadEnd, Homotopy, Rates, Segment, Stalled
from svmqp.derivatives.parameters import same_kernel
from svmqp.derivatives.tolerances import AGREED, STANDSTILL, TIED
from svmqp.driver.options import Options
from svmqp.driver.run import Run
from svmqp.driver.solution import Solution
from svmqp.errors import NotCertifiedError
from svmqp.estimators.parameters import kernel_parameter, rebuilt
from svmqp.problems.declaration import declare
from svmqp.problems.dual import Dual
from svmqp.problems.inputs import Inputs, prepare
from svmqp.problems.iterate import Iterate
from svmqp.problems.problem import Function
from svmqp.problems.tolerances import NEGLIGIBLE
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import showing_progress
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.threads import computing
from svmqp.solvers.backend import RawPoint
from svmqp.solvers.solver import Approximation
from svmqp.tabular import Tabular

PROBES = 0.0137, 0.382, 0.786
"""The shares of the range at which the dual is held to a straight line."""
PRINTED = 20


class ExactPath(Tabular):
    """`breakpoints` are the values inside the range at which a multiplier meets or leaves a bound.

    The path is linear between them, in the parameter or, if `reciprocal`, in one over it.
    """

    def __init__(
        self, inputs: Inputs, parameter: str, ends: tuple[float, float], tol: float
    ) -> None:
        self.parameter, self.range = parameter, ends
        self._inputs, self._options = inputs.with_gram(inputs.gram), Options(tol=tol)
        self.reciprocal, (start, end), self._rates = self._line()
        run = Run(self._inputs_at(self._t(start)), self._options)
        run.solution()
        self._reduction, self._first = run.reduction, run.iterate
        # Where only differences of b count, a solver's may have drifted far. The certified has not.
        self._first.y = run.reduction.iterate_at(run.outcome.simplified).y
        homotopy = Homotopy(run.iterate, self._rates, start)
        try:
            with np.errstate(all="ignore"):
                self._segments: list[Segment] = list(homotopy.segments(end))
            self._require_optimal(end)
            hidden = False
        except (DeadEnd, Stalled):
            hidden = True
        last = ends[not self.reciprocal]
        try:
            Run(self._inputs_at(last), self._options).solution() if hidden else self.at(last)
        except NoSolutionError as error:
            error.args = (f"At {parameter} = {last!r}: {error}",)
            raise
        if hidden:
            raise NotCertifiedError(
                f"Rounding hides the exact path by {parameter} = {self._t(homotopy.t):.6g}. Scale "
                "the features, narrow the range, or use svmqp.path."
            )
        self._bends = [segment for segment in self._segments[1:] if len(segment.changed)]
        self._order = slice(None, None, -1 if self.reciprocal else 1)
        self.breakpoints = np.array([self._t(bend.start) for bend in self._bends])[self._order]

    def _t(self, value: float) -> float:
        """From the parameter to what the path is linear in, and back."""
        return 1 / value if self.reciprocal else value

    def _inputs_at(self, value: float) -> Inputs:
        formulation = rebuilt(self._inputs.formulation, {self.parameter: value})
        formulation.check(self._inputs.data)
        return replace(self._inputs, formulation=formulation)

    def _reduction_at(self, value: float) -> Reduction:
        return Reduction(declare(self._inputs_at(value)))

    def _line(self) -> tuple[bool, tuple[float, float], Rates]:
        """Whether t is the reciprocal; its range; and the dual's rates in it."""
        (low, high), read = self.range, self._reduction_at
        outer = read(low), read(high)
        probes = {value: read(value) for value in low + np.array(PROBES) * (high - low)}
        model, ends = next(iter(probes.values())), []
        # At the edge of its range, a parameter may take terms away, as epsilon = 0 does.
        for value, other, reduction in zip((low, high), (high, low), outer, strict=True):
            if not _same_matrices(model, reduction):
                reduction = read(value := value + TIED * (other - value))
            ends.append((value, reduction))
        if model.simplified.is_qp and all(
            _same_matrices(model, own) for _, own in (*ends, *probes.items())
        ):
            for reciprocal in (False, True)[: 1 + (low > 0)]:
                t: Callable[[float], float] = np.reciprocal if reciprocal else float
                (start, first), (end, last) = sorted((t(v), _moving(r.dual)) for v, r in ends)
                rates = Rates(*((b - a) / (end - start) for a, b in zip(first, last, strict=True)))
                if all(
                    _close(own, a + (t(value) - start) * rate, np.abs(a) + np.abs(b))
                    for value, probe in probes.items()
                    for own, a, b, rate in zip(_moving(probe.dual), first, last, rates, strict=True)
                ):
                    return reciprocal, (float(start), float(end)), rates
        raise _not_linear(
            self.parameter,
            f"in {type(self._inputs.formulation).__name__} it does more than move the dual's "
            "bounds and linear terms along a line",
        )

    def _iterate(self, dual: Dual, t: float) -> Iterate:
        passed = self._segments[: max(bisect_right(self._segments, t, key=lambda s: s.start), 1)]
        u, last = np.append(self._first.x, self._first.y), passed[-1]
        side = np.zeros(len(u))
        for segment in passed:
            side[segment.changed] = segment.side
        u[last.basic] = last.at + (t - last.start) * last.rate
        x, side = np.clip(u[: dual.size], dual.lower, dual.upper), side[: dual.size]
        return Iterate(
            dual, np.select([side < 0, side > 0], [dual.lower, dual.upper], x), u[dual.size :]
        )

    def _require_optimal(self, t: float) -> None:
        """An error that the updates made on the way would still be there at the end."""
        iterate = self._iterate(self._reduction_at(self._t(t)).dual, t)
        dual, lengths = iterate.dual, np.sqrt(iterate.dual.diagonal)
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
        """The rows that gain their first free multiplier at each breakpoint, and that lose their
        last, as the parameter grows."""
        problem, rows = self._reduction.centred, self._inputs.data.rows
        terms, values, _, _ = problem.value_terms.entries(
            problem.value_rows[problem.value_terms.columns] >= 0
        )
        places = self._reduction.merged[terms], problem.value_rows[values]
        dual = self._first.dual
        free = np.append(
            dual.lower < dual.upper + np.abs(self._rates.upper - self._rates.lower), dual.e * 0
        )
        touches = sparse.csr_array((np.ones(len(terms)), places), (len(free), len(rows)))
        count, changes = free @ touches, []
        for segment in (self._segments[0], *self._bends):
            before = count > 0
            for j, side in zip(segment.changed, segment.side, strict=True):
                own = slice(*touches.indptr[j : j + 2])
                count[touches.indices[own]] += ((side == 0) - free[j]) * touches.data[own]
                free[j] = side == 0
            changes.append((rows[(count > 0) & ~before], rows[before & (count == 0)])[self._order])
        return changes[1:][self._order]

    @property
    def entering(self) -> list[Array]:
        """For each breakpoint, the rows that come onto the margin there."""
        return [entered for entered, _ in self._changes]

    @property
    def leaving(self) -> list[Array]:
        """For each breakpoint, the rows that go off the margin there, to either side."""
        return [left for _, left in self._changes]

    def heading(self) -> list[str]:
        inputs, count = self._inputs, len(self.breakpoints)
        return [
            f"{type(inputs.formulation).__name__} with {inputs.kernel} over {self.parameter} from "
            f"{self.range[0]:g} to {self.range[1]:g}: {count:,} breakpoints"
            + f", of which these are the first {PRINTED}"
            * (count > PRINTED)
        ]

    def records(self) -> list[dict[str, Any]]:
        return [
            {self.parameter: float(value), "entering": entered.tolist(), "leaving": left.tolist()}
            for value, (entered, left) in zip(self.breakpoints, self._changes, strict=True)
        ]

    def printed_records(self) -> list[dict[str, Any]]:
        return self.records()[:PRINTED]


def _moving(dual: Dual) -> Rates:
    return Rates(
        *(np.nan_to_num(getattr(dual, part), posinf=0, neginf=0) for part in Rates._fields)
    )


def _close(a: Any, b: Any, size: Any) -> bool:
    return not a.size or bool(abs(a - b).max() <= NEGLIGIBLE * abs(size).max())


def _same_matrices(one: Reduction, other: Reduction) -> bool:
    """Whether two duals differ in no more than their finite bounds and their linear terms."""

    def parts(dual: Dual) -> list[Any]:
        endless = [1.0 * np.isinf(end) for end in (dual.lower, dual.upper)]
        return [dual.M.transposed(), dual.E, dual.curvature, dual.kernel_diagonal, *endless]

    def alike(f: Function, h: Function) -> bool:
        A, B = f.embedding.points, h.embedding.points
        return same_kernel(f, h) and (A is B or (A.shape == B.shape and not (A != B).sum()))

    return all(
        a.shape == b.shape and _close(a, b, a)
        for a, b in zip(parts(one.dual), parts(other.dual), strict=True)
    ) and all(map(alike, one.simplified.functions, other.simplified.functions))


def _not_linear(name: str, why: str) -> InputError:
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
    pair = np.array(ends, object).shape == (2,) and all(isinstance(end, Real) for end in ends)
    if not (pair and -np.inf < ends[0] < ends[1] < np.inf):
        raise InputError(f"{name} is {ends!r}; give the finite ends of a range, the lower first.")
    with computing(), showing_progress():
        inputs = prepare(formulation, X, y, kernel, sample_weight, extras)
        if kernel_parameter(name, formulation, inputs.kernel):
            raise _not_linear(name, "it changes the kernel")
        inputs = replace(inputs, data=deepcopy(inputs.data))  # The caller may change its own.
        return ExactPath(inputs, name, (float(ends[0]), float(ends[1])), tol)
