"""The one driver: pose the problem, run a solver, finish its point, certify that."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Protocol

import numpy as np

from formulations.errors import InputError, NoSolutionError
from svmqp.certificate.report import HIGHEST_FLOOR, INDEFINITE, KKTReport
from svmqp.driver import failures
from svmqp.driver.assembly import assemble
from svmqp.driver.certifying import Outcome, certify
from svmqp.driver.mismatch import mismatch
from svmqp.driver.options import Options
from svmqp.driver.posing import Posed, pose
from svmqp.driver.restating import restated
from svmqp.driver.solution import Solution, Stats
from svmqp.driver.warm_start import WarmStart
from svmqp.errors import BackendError, DualMismatchError, NotCertifiedError
from svmqp.kernels.extended import can_extend
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.declarations.declaration import declare
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import Clock, LimitReached, working_time
from svmqp.runtime.lazy import cached_property
from svmqp.solvers.attainment import require_attained
from svmqp.solvers.backend import Limits
from svmqp.solvers.choice import choose_solver, fallbacks
from svmqp.solvers.degenerate import cancels, collapsed, zero_optimum
from svmqp.solvers.feasible_start import cold_start
from svmqp.solvers.finish import finish
from svmqp.solvers.indefinite import finish_indefinite
from svmqp.solvers.interior.method import round_to_bounds
from svmqp.solvers.newton.optimality import ACCURACY, Optimality
from svmqp.solvers.newton.rays import Infeasible, Unbounded
from svmqp.solvers.solver import Approximation

HOPELESS_FLOOR = 1e-2
"""Past this rounding floor, not even the exact optimum would survive being rounded to float64."""


class Start(Protocol):
    """What an earlier optimum passes on, such as a `WarmStart`."""

    def iterate(self, reduction: Reduction) -> Iterate | None: ...


class Run:
    """One solve. `reduction`, `solved` and `convexity` are as in `Posed`."""

    def __init__(
        self,
        inputs: Inputs,
        options: Options,
        started: float | None = None,
        warm_start: Start | None = None,
        posed: Posed | None = None,
    ) -> None:
        """Pose the problem, unless it is given as `posed`, and choose its solver.

        `started` is the `working_time` from which the time limit counts. `warm_start` comes from
        the last solve of a series, and takes the place of the one in `options`.
        """
        self.started = working_time() if started is None else started
        self.options = options
        self.reduction, self.solved, self.convexity = posed or pose(inputs, options)
        convex = self.convexity != INDEFINITE
        self.solver, self.note = choose_solver(self.solved, options.backend, options.side, convex)

        self.warm_start: Start | None = None
        if options.warm_start:
            self.warm_start = WarmStart.of(options.warm_start)
        # Which stationary point is found must not turn on an earlier solve of a series.
        if warm_start and (convex or options.warm_start):
            self.warm_start = warm_start

        self.steps = 0
        self.seconds = dict.fromkeys(("read", "backend", "finish", "certificate"), 0.0)
        self.seconds["read"] = working_time() - self.started
        self.limits = self._limits_left()
        self.clock = Clock(self.limits.time_limit)

    def solution(self) -> Solution:
        """Solve, and return a solution that is certified or that a limit has stopped.

        With backend="auto", other solvers are tried if the first fails. If none succeeds, it raises
        an error that names the cause.
        """
        try:
            return self._solution()
        except (NotCertifiedError, BackendError) as error:
            by_rounding = error.best is not None and 1 > error.best.kkt.floor > HIGHEST_FLOOR
            # With a norm of w, the floor may be that of a point which is still far off.
            floor_is_final = not self.solved.simplified.has_norms_of_w
            hopeless = by_rounding and self.solver.name == "native" and floor_is_final
            if self.options.backend != "auto" or hopeless:
                raise
            for solver in fallbacks(self.solved, self.solver):
                if self.solver.name == "native":
                    self.note = "Solved by a general backend, as Newton's method stalled."
                self.solver = solver
                self.limits = self._limits_left()
                try:
                    self.approximation = self._approximate()
                    self.iterate = self.approximation.iterate or self.iterate
                    return self._solution()
                except (NoSolutionError, DualMismatchError):
                    raise
                except (InputError, BackendError):
                    continue
            raise

    def raw_report(self) -> KKTReport:
        """The certificate of the backend's own point. Call it before `solution`, which moves it."""
        return self._unfinished().report

    @np.errstate(all="ignore")
    def finish_early(self) -> bool:
        """Solve without certifying, and return whether the point is clearly optimal.

        If so, the caller may put off its certificate.
        """
        if self.solved is not self.reduction or self.convexity == INDEFINITE or self._zero:
            return False
        approximation = self.approximation
        if approximation.interior or approximation.method or approximation.proof:
            return False
        aim = self._accuracies[0]
        if Optimality(self.iterate, aim, afresh=True).clear and not cancels(self.iterate):
            return True
        with suppress(Infeasible, Unbounded):
            return self._finish(aim)
        return False

    # The solver

    @cached_property
    def approximation(self) -> Approximation:
        """The solver's result, before the finish. Reading it first runs the solver."""
        return self._approximate()

    @cached_property
    def iterate(self) -> Iterate:
        """The current point of the dual of `solved`, which the finish moves."""
        return self.approximation.iterate or cold_start(self.solved.dual)

    def _approximate(self) -> Approximation:
        """Run the solver, from x = 0 if that is optimal, or else from any warm start."""
        with self._timing("backend"):
            start = self._zero
            if start is None and self.warm_start and self.solver.takes_start:
                start = self.warm_start.iterate(self.solved)
            return self.solver.solve(self.solved, start, self.limits)

    @cached_property
    def _zero(self) -> Iterate | None:
        """The iterate x = 0, if that is already optimal; otherwise None."""
        return zero_optimum(self.solved.dual) if self.solved.simplified.is_qp else None

    @np.errstate(all="ignore")  # What overflows fails the certificate, which says why.
    def _solution(self) -> Solution:
        """Take the present solver's point through the finish and the certificate, to a solution."""
        approximation = self.approximation
        stopped = self.limits.reached(approximation.raw, self.seconds["backend"])
        unpolished = approximation.iterate and not self.options.polish
        if (stopped or unpolished) and not approximation.proof:
            return self._assemble(self._unfinished())

        if self._zero:
            self.iterate = self._zero
        elif collapsed(self.iterate):
            self._ask_formulation_why()
        if approximation.interior and not self._zero:
            with self._timing("finish"):
                round_to_bounds(self.iterate)
        try:
            outcome = self._optimum() if self.solved is self.reduction else self._through_dual()
        except LimitReached:
            return self._assemble(self._unfinished())

        solution = self._assemble(outcome)
        if not approximation.iterate and self.options.backend != "auto":
            error = BackendError(
                f"{solution.backend} ended as {approximation.raw.status!r} with no point, though "
                'the problem has a solution. Use backend="native" or the other side, or scale X.'
            )
            error.best = replace(solution, backend="none")
            raise error
        return solution

    def _ask_formulation_why(self) -> None:
        """Raise the formulation's own error for a collapse to w = 0, if it has one."""
        error = failures.own_explanation(self.reduction, None)
        if error:
            error.best = self._assemble(self._unfinished())
            raise error

    # The finish

    @property
    def _accuracies(self) -> tuple[float, ...]:
        """The accuracies that the finish aims at in turn, until the certificate passes.

        The finish and the certificate measure in different units, so the first may fall short. The
        last, 0, means as far as rounding allows.
        """
        aim = min(self.options.tol / 100, ACCURACY)
        return aim, aim / 4, 0.0

    def _optimum(self) -> Outcome:
        """Finish and certify the iterate of `solved`, or raise an error that names the cause."""
        for attempt, accuracy in enumerate(self._accuracies):
            try:
                if attempt or self.iterate is not self._zero:
                    self._finish(accuracy)
            except (Unbounded, Infeasible) as proof:
                error = failures.no_optimum(self.solved, proof)
                error.best = self._assemble(self._certify(self.solved, self.iterate, False))
                raise error from None
            outcome = self._certify(self.solved, self.iterate, finished=True)
            report = outcome.report
            if report.ok:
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

    def _finish(self, accuracy: float) -> bool:
        """Move the iterate to the optimum, to this accuracy.

        Returns whether that was met on all variables, with rounding too small to matter. Raises
        `Unbounded` or `Infeasible` on a proof that there is no optimum.
        """
        proof = self.approximation.proof
        if proof:
            self.approximation = replace(self.approximation, proof=None)
            raise proof
        with self._timing("finish"):
            method = self.approximation.method
            if method:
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
            for last in False, False, True:
                finished = finish(self.iterate, accuracy, self.clock)
                self.steps += finished.steps
                if last or not cancels(self.iterate):
                    break
                # Two multipliers of a row offset each other, and their difference has lost digits.
                self.iterate = restated(self.iterate, self.solved, self.solved)
                self.iterate.clip()
            return finished.clear

    def _extend(self, outcome: Outcome) -> bool:
        """Switch to kernel products in long double, and return whether that was possible.

        If the solution then passes, its report's floor is the limit that it was held to, which is
        just under `HIGHEST_FLOOR`.
        """
        declaration = self.solved.declaration
        kernels = [f for f in declaration.problem.functions if not f.embedding.linear]
        if declaration.inputs.treatment != "plain" or not (kernels and declaration.problem.is_qp):
            return False
        for f in kernels:
            support = int(np.count_nonzero(outcome.declared.coef[f.values]))
            if not can_extend(f.embedding.kernel, f.embedding.points, support):
                return False
        extended = replace(declaration.inputs, treatment="extended")
        self.solved = Reduction(declare(extended, declaration.side))
        self.iterate = Iterate(self.solved.dual, self.iterate.x, self.iterate.y)
        return True

    def _through_dual(self) -> Outcome:
        """Finish the hand-written dual, go from there to the primal's optimum, and compare the two.

        Raises `DualMismatchError` if they differ.
        """
        if not self._restates:
            return self._beside_primal()
        dual = self.solved
        try:
            of_dual = self._optimum()
            self.iterate = restated(self.iterate, self.solved, self.reduction)
            self.iterate.clip()
        except (NoSolutionError, NotCertifiedError):
            of_dual = None
            self.iterate = cold_start(self.reduction.dual)
        self.solved = self.reduction
        outcome = self._optimum()
        error = mismatch(outcome, dual.simplified, of_dual)
        if error:
            error.best = self._assemble(outcome)
            raise error
        return outcome

    @property
    def _restates(self) -> bool:
        """Whether a point of the hand-written dual can be made one of the primal: both are QPs."""
        return self.solved.simplified.is_qp and self.reduction.simplified.is_qp

    def _beside_primal(self) -> Outcome:
        """Solve the hand-written dual and the primal each by itself, and compare the two."""
        of_dual = self._optimum()
        posed = Posed(self.reduction, self.reduction, self.convexity)
        primal = Run(self.reduction.inputs, self.options, self.started, posed=posed)
        solution = primal.solution()
        error = mismatch(primal.outcome, self.solved.simplified, of_dual)
        if error and solution.finished:
            error.best = solution
            raise error
        return primal.outcome

    # The certificate

    def _unfinished(self) -> Outcome:
        """Check the current iterate as it stands, with no finish, against the declared problem."""
        iterate = self.iterate
        if self.solved.declaration.side != self.reduction.declaration.side:
            if not self._restates:
                return self._certify(self.solved, iterate, finished=False)
            iterate = restated(iterate, self.solved, self.reduction)
        return self._certify(self.reduction, iterate, finished=False)

    def _certify(self, reduction: Reduction, iterate: Iterate, finished: bool) -> Outcome:
        with self._timing("certificate"):
            method = self.approximation.method
            point = method.point() if method else iterate
            return certify(reduction, point, self.convexity, self.options.tol, finished)

    def _assemble(self, outcome: Outcome) -> Solution:
        """Keep a checked point as `outcome`, and build its solution, with this run's statistics."""
        self.outcome = outcome
        raw = self.approximation.raw
        with self._timing("certificate"):
            return assemble(
                outcome,
                side=self.solver.side if self.options.side == "auto" else self.options.side,
                backend=self.solver.name,
                note=self.note,
                raw=raw,
                stats=Stats(raw.iterations, self.steps, self.seconds),
            )

    def _limits_left(self) -> Limits:
        """The user's limits, less the time that this run has used."""
        limits = Limits(self.options.time_limit, self.options.max_iter)
        return limits.after(working_time() - self.started)

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        """Add the time that the block takes to `seconds[stage]`."""
        start = working_time()
        try:
            yield
        finally:
            self.seconds[stage] += working_time() - start
