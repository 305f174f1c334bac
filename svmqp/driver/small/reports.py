"""The whole `Solution` of a family's problem, with its report from the general certificate.

That takes some milliseconds, since the problem is declared by itself. So it is done only to confirm
a reading, and when a solution is read.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from formulations import Formulation, InputError
from formulations.contract import Array
from svmqp.certificate.convexity import convexity
from svmqp.certificate.report import KKTReport
from svmqp.driver.assembly import assemble
from svmqp.driver.certifying import certify
from svmqp.driver.predictor import Predictor
from svmqp.driver.small.duals import FamilyDuals
from svmqp.driver.small.pinning import pinned
from svmqp.driver.small.row_terms import Unsuitable, terms_of
from svmqp.driver.solution import Solution, Stats
from svmqp.errors import DeclarationError
from svmqp.kernels.points import Points
from svmqp.problems.declarations.declaration import declare
from svmqp.reductions.chain import Reduction
from svmqp.reductions.narrowing import RowSpace
from svmqp.runtime.clock import working_time
from svmqp.runtime.lazy import DeferredMapping, Once, deferred
from svmqp.runtime.threads import computing
from svmqp.solvers.backend import RawPoint


class FamilyPoints(NamedTuple):
    """The points that some of a family's problems have reached."""

    x: Array
    """A row for each entry, with its variables."""
    shared_x: Array
    """A row for each problem, with the variables that belong to no entry."""
    y: Array
    """A row for each problem."""
    w: Array
    """A row for each problem, with no entries unless it was solved on the features."""
    steps: Array
    """For each problem, the steps that it took; −1 if it is not certified."""

    @classmethod
    def zeros(cls, duals: FamilyDuals, features: int) -> "FamilyPoints":
        """Room for all of a family's problems, of which none is certified yet."""
        count = len(duals.formulations) * len(duals.members)
        entries = len(duals.formulations) * len(duals.members.rows)
        per_row, shared, q = duals.first.layout
        x = np.zeros((entries, per_row))
        shared_x, y, w = (np.zeros((count, width)) for width in (shared, q, features))
        return cls(x, shared_x, y, w, np.full(count, -1))


def _proof_of_convexity(duals: FamilyDuals) -> str:
    """How K on all rows is known to be positive semidefinite. Raises an error if it is not."""
    inputs = duals.inputs
    if inputs.kernel.positive:
        return "by construction"
    problem = duals.first.problem
    on_all_rows = replace(problem.functions[0], embedding=inputs.embedding)
    problem = replace(problem, functions=(on_all_rows,))
    proof = convexity(inputs, problem, problem)
    if proof != "verified":
        raise Unsuitable
    return proof


class Reports:
    """Builds the solutions at a family's `points`."""

    def __init__(
        self, duals: FamilyDuals, points: FamilyPoints, space: RowSpace, tol: float
    ) -> None:
        """Raises `Unsuitable` or an `InputError` unless the problems are known to be convex."""
        self.duals = duals
        self.points = points
        self.space = space
        """The features that the points' w are on."""
        self.tol = tol
        self.convexity = _proof_of_convexity(duals)
        self.seconds: dict[str, float] = {}
        """The time that the whole family took for each stage."""
        self._ready: dict[int, Solution] = {}
        """The solutions that were built to confirm a reading."""
        self._pinned: dict[int, Formulation | None] = {}
        """By the number of the formulation."""

    def confirm(self, f: int) -> None:
        """Test formulation f's reading on one of its problems, and reject them all if that fails.

        The problem is read by itself, and must have the terms that its table gave it. Its point
        must pass the general certificate, which tests the reading and the reductions too. Tables
        that have passed before are not tested again.
        """
        tables = self.duals.tables[f]
        readings = tables.readings if tables else []
        if readings and all(reading.confirmation.passed for reading in readings):
            return
        members = self.duals.members
        first = f * len(members)
        steps = self.points.steps[first : first + len(members)]
        # A problem with as many rows as the table would not show that a term depends on them.
        tabled_rows = readings[0].problem.n_rows if tables else 0
        telling = (steps >= 0) & (members.sizes != tabled_rows)
        if not telling.any():
            steps[:] = -1
            return
        number = first + int(np.where(telling, members.sizes, np.inf).argmin())
        inputs = self.duals.member(number)
        solution = None
        as_tabled = False
        with np.errstate(all="ignore"), suppress(Unsuitable):
            try:
                reduction = Reduction(declare(inputs))
            except InputError:  # Its own solve will raise this again, in its caller's terms.
                raise Unsuitable from None
            own_reading = terms_of(reduction.simplified)
            as_tabled = not tables or self.duals.is_as_tabled(number, own_reading)
            if as_tabled:
                solution = self._certified(number, reduction)
        if solution:
            self._ready[number] = solution
        else:
            steps[:] = -1
        if solution or not as_tabled:  # A certificate that fails may be this problem's fault.
            for reading in readings:
                reading.confirmation.passed = as_tabled

    def pin(self, number: int) -> bool:
        """Keep this problem's formulation as it is now, so that its solution can be built later.

        Returns False if no copy can hold all that the formulation's code reads.
        """
        f = number // len(self.duals.members)
        if f not in self._pinned:
            self._pinned[f] = pinned(self.duals.formulations[f])
        return self._pinned[f] is not None

    def solution(
        self, number: int, predictor: Predictor, place: Callable[[Points], Points] | None = None
    ) -> Solution:
        """A certified problem's solution, of which all but the model is built when it is read.

        Where `pin` fails, all of it is built now.

        Args:
            predictor: The problem's own, made from the family's numbers, without `variables`.
            place: Moves the further points that the solution keeps into the predictor's pool.
        """
        f = predictor.f

        def build() -> Solution:
            """Build the whole solution, with the predictor's b and its pool."""
            built = self._ready.pop(number, None) or self._built(number)
            low, high = built.b_interval
            built = replace(built, b_interval=(low, high) if low < high else (f.b, f.b))
            return built.with_points(place) if place else built

        whole = Once(build)
        if not self.pin(number):
            whole()
        variables = DeferredMapping(lambda: whole().predictor.variables or {})
        return deferred(
            Solution,
            whole,
            predictor=replace(predictor, variables=variables),
            kkt=deferred(KKTReport, lambda: whole().kkt, ok=True),
            w=f.w,
            coef=f.coef,
        )

    def _certified(self, number: int, reduction: Reduction) -> Solution | None:
        """A problem's whole solution, if its point passes the general certificate.

        `reduction` is of the problem's own declaration. Raises `Unsuitable` if that has no such
        point.
        """
        started = working_time()
        reading = terms_of(reduction.simplified)
        if reading.layout != self.duals.first.layout:
            raise Unsuitable
        points = self.points
        x = np.append(points.x[self.duals.span(number)], points.shared_x[number])
        point = reading.point(x, points.y[number])
        if points.w.size:
            point = replace(point, w=(self.space.expand(points.w[number, :, None]),))
        iterate = reduction.iterate_at(point)
        outcome = certify(reduction, iterate, self.convexity, self.tol, True)
        if not outcome.report.ok:
            return None
        raw = RawPoint(iterate.x, iterate.y, "solved", int(points.steps[number]))
        seconds = {stage: total / len(points.steps) for stage, total in self.seconds.items()}
        seconds |= {"finish": 0.0, "certificate": working_time() - started}
        stats = Stats(raw.iterations, 0, seconds)
        return assemble(outcome, side="dual", backend="native", note="", raw=raw, stats=stats)

    def _built(self, number: int) -> Solution:
        """The whole solution of a problem that the family has certified."""
        inputs = self.duals.member(number)
        formulation = self._pinned[number // len(self.duals.members)]
        if formulation is not None:
            inputs = replace(inputs, formulation=formulation)
        with computing(), np.errstate(all="ignore"), suppress(Unsuitable):
            solution = self._certified(number, Reduction(declare(inputs)))
            if solution:
                return solution
        raise DeclarationError(
            f"{inputs.formulation} declares another problem on these {inputs.data.n} rows than the "
            "one that was solved. If it states rowwise = True, but its terms depend on other rows, "
            "remove that statement. If the kernel's function has changed since, undo that. "
            "Otherwise make its primal give the same problem for the same rows. Then solve again."
        )
