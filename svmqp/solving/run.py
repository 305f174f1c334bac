"""The one driver: read, reduce, run a solver, finish, certify."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from formulations.errors import InputError, NoSolutionError
from svmqp.certificate.convexity import convexity
from svmqp.certificate.report import HIGHEST_FLOOR, INDEFINITE, KKTReport
from svmqp.errors import (
    BackendError,
    DeclarationError,
    IndefiniteKernelError,
    NotCertifiedError,
)
from svmqp.kernels.extended import can_extend
from svmqp.problems.declaration import declare
from svmqp.problems.inputs import Inputs
from svmqp.problems.iterate import Iterate
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import Clock, LimitReached, working_time
from svmqp.runtime.lazy import cached_property
from svmqp.solvers import tuning
from svmqp.solvers.backend import NO_TIME, Limits
from svmqp.solvers.choice import choose_solver, fallbacks
from svmqp.solvers.curved.rays import require_attained
from svmqp.solvers.finish.active_set import Infeasible, Unbounded
from svmqp.solvers.finish.degenerate import cancels, collapsed, zero_optimum
from svmqp.solvers.finish.distance import Distance
from svmqp.solvers.finish.driver import finish
from svmqp.solvers.finish.indefinite import finish_indefinite
from svmqp.solvers.native.feasible_start import cold_start
from svmqp.solvers.native.interior_point import round_to_bounds
from svmqp.solvers.solver import Approximation
from svmqp.solving import failures
from svmqp.solving.assembly import assemble
from svmqp.solving.certifying import Outcome, certify
from svmqp.solving.mismatch import mismatch
from svmqp.solving.options import Options
from svmqp.solving.restating import restated
from svmqp.solving.solution import Solution, Stats
from svmqp.solving.warm_start import WarmStart

HOPELESS_FLOOR = 1e-2
"""Past this rounding floor, not even the exact optimum would survive being rounded to float64."""


class Run:
    """`reduction` is of the declaration that the certificate refers to. `solved` is what the solver
    is given: the same, or that of a hand-written dual beside a primal."""

    def __init__(
        self,
        inputs: Inputs,
        options: Options,
        started: float | None = None,
        warm_start: WarmStart | None = None,
    ) -> None:
        self.started = working_time() if started is None else started
        self.options, self.steps, self._finished = options, 0, False
        self.warm_start = warm_start or (options.warm_start and WarmStart.of(options.warm_start))
        self.seconds = dict.fromkeys(("read", "backend", "finish", "certificate"), 0.0)
        self.solved = self.reduction = self._reduce(inputs)
        side, formulation = self.reduction.declaration.side, inputs.formulation
        if (options.side, side) == ("primal", "dual"):
            raise DeclarationError(
                f'{type(formulation).__name__} declares no primal; use side="dual".'
            )
        if (options.side, side) == ("dual", "primal") and formulation.declares("dual"):
            if not self.reduction.simplified.is_qp:
                raise DeclarationError(
                    f"{type(formulation).__name__} has a smooth loss or a cone, so svmqp cannot "
                    "hold a hand-written dual to it. Remove `dual`, and it will be derived."
                )
            self.solved = Reduction(declare(self.reduction.inputs, "dual"))
        convex = self.convexity != INDEFINITE
        self.solver, self.note = choose_solver(self.solved, options.backend, options.side, convex)
        self.seconds["read"] = working_time() - self.started
        self.limits = Limits(options.time_limit, options.max_iter).after(self.seconds["read"])
        self.clock = Clock(self.limits.time_limit)

    def _reduce(self, inputs: Inputs) -> Reduction:
        reduction, way = Reduction(declare(inputs)), self.options.indefinite
        # A built-in kernel is indefinite by design, but a user's matrix is more likely at fault.
        built_in = not any(f.embedding.foreign for f in reduction.simplified.functions)
        try:
            problems = reduction.simplified, reduction.centred
            self.convexity = convexity(inputs, *problems, self.options.time_limit)
        except IndefiniteKernelError as error:
            if not error.by_rounding and (way == "error" or (way == "auto" and not built_in)):
                raise
            if way == "clip":
                return self._reduce(replace(inputs, treatment="repaired"))
            self.convexity = INDEFINITE
        if self.convexity == "assumed" and built_in and way in ("auto", "stationary"):
            self.convexity = INDEFINITE
        if self.convexity == INDEFINITE:
            # Which stationary point is found must not turn on an earlier solve of a series.
            self.warm_start = self.options.warm_start and self.warm_start
        return reduction

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        start = working_time()
        try:
            yield
        finally:
            self.seconds[stage] += working_time() - start

    @cached_property
    def _zero(self) -> Iterate | None:
        return zero_optimum(self.solved.dual) if self.solved.simplified.is_qp else None

    @cached_property
    def approximation(self) -> Approximation:
        return self._approximate()

    def _approximate(self) -> Approximation:
        with self._timing("backend"):
            warm = self.solver.takes_start and self.warm_start
            start = self._zero or (warm.iterate(self.solved) if warm else None)
            try:
                return self.solver.solve(self.solved, start, self.limits)
            except (Unbounded, Infeasible) as failure:
                raise failures.no_optimum(self.solved, failure) from None

    @cached_property
    def iterate(self) -> Iterate:
        """The current point, of `solved` at first."""
        return self.approximation.iterate or cold_start(self.solved.dual)

    def raw_report(self) -> KKTReport:
        """The certificate of the backend's own point. Call it before `solution`, which moves it."""
        return self._unfinished().report

    def _unfinished(self) -> Outcome:
        iterate = self.iterate
        if self.solved.declaration.side != self.reduction.declaration.side:
            iterate = restated(iterate, self.solved, self.reduction)
        return self._certify(self.reduction, iterate, finished=False)

    def _certify(self, reduction: Reduction, iterate: Iterate, finished: bool) -> Outcome:
        with self._timing("certificate"):
            found = method.point() if (method := self.approximation.method) else iterate
            return certify(reduction, found, self.convexity, self.options.tol, finished)

    def _assemble(self, outcome: Outcome) -> Solution:
        self.outcome, raw, side = outcome, self.approximation.raw, self.options.side
        with self._timing("certificate"):
            return assemble(
                outcome,
                side=self.solver.side if side == "auto" else side,
                backend=self.solver.name,
                note=self.note,
                raw=raw,
                stats=Stats(raw.iterations, self.steps, self.seconds),
            )

    @np.errstate(all="ignore")
    def finish_early(self) -> bool:
        """Go to the optimum, and say whether its certificate is so sure that it can wait."""
        if self.solved is not self.reduction or self.convexity == INDEFINITE or self._zero:
            return False
        if not (self.approximation.interior or self.approximation.method):
            aim = self._accuracies[0]
            with suppress(Infeasible, Unbounded):
                near = Distance(self.iterate, aim, afresh=True).clear and not cancels(self.iterate)
                self._finished = near or self._finish(aim)
        return self._finished

    def solution(self) -> Solution:
        try:
            return self._solution()
        except (NotCertifiedError, BackendError):
            others = fallbacks(self.solved, self.solver) if self.options.backend == "auto" else []
            for solver in others:
                self.solver, self._finished = solver, False
                self.note = self.note or "Solved by a general backend, as Newton's method stalled."
                self.limits = replace(self.limits, time_limit=self._time_left())
                with suppress(InputError, BackendError):
                    self.approximation = self._approximate()
                    self.iterate = self.approximation.iterate or self.iterate
                    return self._solution()
            raise

    def _time_left(self) -> float | None:
        return self.limits.time_limit and max(self.clock.seconds_left, NO_TIME)

    @np.errstate(all="ignore")  # What overflows fails the certificate, which says why.
    def _solution(self) -> Solution:
        found = self.approximation
        stopped = self.limits.reached(found.raw, self.seconds["backend"])
        if stopped or (found.iterate and not self.options.polish):
            return self._assemble(self._unfinished())
        if self._zero:
            self.iterate, self._finished = self._zero, True
        elif found.interior:
            if collapsed(self.iterate) and (why := failures.own_explanation(self.reduction, None)):
                why.best = self._assemble(self._unfinished())
                raise why
            with self._timing("finish"):
                round_to_bounds(self.iterate)
        try:
            beside_primal = self.solved is not self.reduction
            outcome = self._through_declared_dual() if beside_primal else self._optimum()
        except LimitReached:
            return self._assemble(self._unfinished())
        solution = self._assemble(outcome)
        if not found.iterate and self.options.backend != "auto":
            error = BackendError(
                f"{solution.backend} ended as {found.raw.status!r} with no point, though the "
                'problem has a solution. Use backend="native" or the other side, or scale X.'
            )
            error.best = replace(solution, backend="none")
            raise error
        return solution

    @property
    def _accuracies(self) -> tuple[float, ...]:
        """If the first aim falls short in the certificate's units, it goes on down to rounding."""
        aim = min(self.options.tol / 100, tuning.FINISH_ACCURACY)
        return aim, aim / 4, 0.0

    def _finish(self, accuracy: float) -> bool:
        with self._timing("finish"):
            if method := self.approximation.method:
                before = method.steps
                method.refine(accuracy, self.clock)
                self.clock.tick()
                self.steps += method.steps - before
                self.iterate = self.solved.iterate_at(method.point())
                require_attained(self.solved.dualisation, self.iterate)
                return False
            if self.convexity == INDEFINITE:
                self.steps += finish_indefinite(self.iterate, accuracy, self.clock)
                return False
            finished = finish(self.iterate, accuracy, self.clock)
            if cancels(self.iterate):  # Their difference, the coef, has lost digits.
                self.steps += finished.steps
                self.iterate = restated(self.iterate, self.solved, self.solved)
                self.iterate.clip()
                finished = finish(self.iterate, accuracy, self.clock)
        self.steps += finished.steps
        return finished.clear

    def _optimum(self) -> Outcome:
        """Of `solved`, certified."""
        for accuracy in self._accuracies:
            try:
                if not self._finished:
                    self._finish(accuracy)
            except (Unbounded, Infeasible) as failure:
                error = failures.no_optimum(self.solved, failure)
                error.best = self._assemble(self._certify(self.solved, self.iterate, False))
                raise error from None
            outcome, self._finished = self._certify(self.solved, self.iterate, finished=True), False
            if (report := outcome.report).ok:
                return outcome
            # In long double, another round can get under the floor of float64.
            if report.worst <= report.floor and self.solved.inputs.treatment != "extended":
                break
            self.iterate.refresh()
        if HIGHEST_FLOOR < report.floor < HOPELESS_FLOOR and self._extend(outcome):
            return self._optimum()
        error = failures.not_certified(self.solved, report, outcome.declared.z)
        error.best = self._assemble(outcome)
        raise error

    def _extend(self, outcome: Outcome) -> bool:
        """Go on with kernel products in long double, where that can be had."""
        declaration, coef = self.solved.declaration, outcome.declared.coef
        kernels = [f for f in declaration.problem.functions if not f.embedding.linear]
        if declaration.inputs.treatment != "plain" or not (kernels and declaration.problem.is_qp):
            return False
        for f in kernels:
            support = int(np.count_nonzero(coef[f.values]))
            if not can_extend(f.embedding.kernel, f.embedding.points, support):
                return False
        extended = replace(declaration.inputs, treatment="extended")
        self.solved = Reduction(declare(extended, declaration.side))
        self.iterate = Iterate(self.solved.dual, self.iterate.x, self.iterate.y)
        return True

    def _through_declared_dual(self) -> Outcome:
        """Finish the hand-written dual as it stands, then hold it to the primal."""
        dual, declared = self.solved, None
        try:
            declared = self._optimum()
            self.iterate = restated(self.iterate, self.solved, self.reduction)
            self.iterate.clip()
        except (NoSolutionError, NotCertifiedError):
            self.iterate = cold_start(self.reduction.dual)
        self.solved = self.reduction
        outcome = self._optimum()
        if error := mismatch(outcome, dual.simplified, declared):
            error.best = self._assemble(outcome)
            raise error
        return outcome
