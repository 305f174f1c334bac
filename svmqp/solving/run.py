"""One solve: read, choose, run a backend, finish, certify."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from formulations.contract import Array
from formulations.errors import InputError, NoSolutionError
from svmqp.certificate.report import HIGHEST_FLOOR, INDEFINITE, KKTReport
from svmqp.errors import BackendError, DeclarationError, NotCertifiedError
from svmqp.problems.iterate import Iterate, round_to_bounds
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.runtime.lazy import cached_property
from svmqp.solvers.cvxpy_backend import Cvxpy
from svmqp.solvers.finish.active_set import Infeasible, Unbounded
from svmqp.solvers.finish.polish import finish
from svmqp.solvers.general import ExplicitDual, ExplicitPrimal
from svmqp.solvers.native import solver as native
from svmqp.solvers.native.feasible_start import starting_point
from svmqp.solvers.protocol import Backend, Limits, RawPoint
from svmqp.solving.assembly import Origin, assemble
from svmqp.solving.failures import cause, own_explanation
from svmqp.solving.mismatch import require_same_optimum
from svmqp.solving.model import Model
from svmqp.solving.options import Options
from svmqp.solving.solution import Solution, Stats
from svmqp.solving.warm_start import Earlier, warm_iterate

NARROWED_BOX = 1e4


@dataclass
class _Start:
    """A backend's point, in the terms of the model that it solved."""

    raw: RawPoint
    iterate: Iterate
    interior: bool
    usable: bool = True


class Run:
    """`model` is what the certificate refers to. `source` is what is solved: the same, or a
    hand-written dual beside a primal."""

    def __init__(
        self,
        model: Model,
        options: Options,
        started: float | None = None,
        earlier: Earlier | None = None,
    ) -> None:
        self.started = time.perf_counter() if started is None else started
        self.model, self.options, self.earlier = model, options, earlier
        self.steps = 0
        self.seconds = dict.fromkeys(("read", "backend", "finish", "certificate"), 0.0)
        inputs = model.inputs
        if options.side == "primal" and model.side == "dual":
            raise DeclarationError(
                f'{type(inputs.formulation).__name__} declares no primal; use side="dual".'
            )
        by_hand = (
            options.side == "dual"
            and model.side == "primal"
            and inputs.formulation.declares("dual")
        )
        self.source = model.declared_dual() if by_hand else model
        self._finishing = self.source
        self.backend, self.side, self.note = self._choose()
        self.seconds["read"] = time.perf_counter() - self.started
        limit = options.time_limit
        self.clock = Clock(None if limit is None else limit - self.seconds["read"])

    def _choose(self) -> tuple[Backend | None, str, str]:
        """The general backend, or None for the native one; the side; and why."""
        options, form, note = self.options, self.source.form, ""
        backend, obstacle = options.backend, native.obstacle(form)
        if backend == "auto":
            backend = Cvxpy("CLARABEL") if obstacle else native.NAME
            note = f"Solved by a general backend because {obstacle}." if obstacle else ""
        elif backend == native.NAME and obstacle and not native.suits_interior_point(form):
            raise InputError(f'native cannot solve this problem: {obstacle}. Use backend="auto".')
        if isinstance(backend, str):
            return None, "dual" if options.side == "auto" else options.side, note
        if self.model.convexity == INDEFINITE:
            raise InputError(f'{backend.name} needs a convex problem; use backend="native".')
        inputs = self.model.inputs
        small_primal = (
            self.model.side == "primal" and inputs.linear and inputs.data.n >= inputs.shape[1]
        )
        side = options.side if options.side != "auto" else "primal" if small_primal else "dual"
        return backend, side, note

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] += time.perf_counter() - start

    def _limits(self) -> Limits:
        timed = self.options.time_limit is not None
        return Limits(max(self.clock.seconds_left, 1e-6) if timed else None, self.options.max_iter)

    def _stopped(self, raw: RawPoint) -> bool:
        """Whether the caller's own limit, and not the backend's default one, ended its run."""
        counted = self.options.max_iter is not None and (
            raw.status == "limit" or raw.iterations >= self.options.max_iter
        )
        return raw.status != "solved" and (counted or self.clock.seconds_left <= 0)

    @cached_property
    def start(self) -> _Start:
        form = self.source.form
        with self._timing("backend"):
            if self.backend is None:
                return _Start(*native.solve(form, self._warm_iterate(), self._limits()))
            # Solvers call a problem with a very wide box unbounded; the finish can widen it again.
            for cap in (np.inf, NARROWED_BOX):
                explicit = (ExplicitPrimal if self.side == "primal" else ExplicitDual)(form, cap)
                raw = self.backend.solve(explicit.qp, self._limits())
                x, y = _vectors(raw, explicit.qp.A.shape, self.backend.name)
                if x is not None:
                    return _Start(raw, explicit.read(x, y), interior=True)
                if self._stopped(raw):
                    break
            origin = Iterate(form, starting_point(form), np.zeros(len(form.e)))
            return _Start(raw, origin, interior=False, usable=False)

    def _warm_iterate(self) -> Iterate | None:
        earlier = self.earlier or self.options.warm_start
        if earlier is None or isinstance(earlier, Iterate):
            return earlier
        if isinstance(earlier, Solution):
            earlier = Earlier.of(earlier)
        return warm_iterate(self.source, earlier.resized(self.model.inputs.shape[0]))

    def _in_model(self, iterate: Iterate) -> Iterate:
        """A point of the source as a point of the model."""
        return iterate if self.source is self.model else self.model.restated(iterate, self.source)

    def raw_report(self) -> KKTReport:
        """The certificate of the backend's own point. Call it before `solution`, which moves it."""
        claim = self.model.claim(self._in_model(self.start.iterate), exact=False)
        return self.model.check(claim, self.options.tol).report

    def _solution(self, model: Model, iterate: Iterate, finished: bool) -> Solution:
        name = native.NAME if self.backend is None else self.backend.name
        raw = self.start.raw
        origin = Origin(
            self.side, name, raw, self.note, Stats(raw.iterations, self.steps, self.seconds)
        )
        with self._timing("certificate"):
            return assemble(model, iterate, origin, self.options.tol, finished)

    def _certified(self, model: Model, iterate: Iterate) -> Solution:
        self.iterate, self._finishing = iterate, model
        # If the first aim falls short in the certificate's units, go on down to rounding.
        for accuracy in (aim := min(self.options.tol, 1e-8) / 100, aim / 4, 0.0):
            try:
                with self._timing("finish"):
                    self.steps += finish(iterate, accuracy, self.clock)
                    if model.cancels(iterate):  # Their difference, the coef, has lost digits.
                        self.iterate = iterate = _within_bounds(model.restated(iterate, model))
                        self.steps += finish(iterate, accuracy, self.clock)
            except Unbounded as unbounded:
                raise self._failure(model, iterate, None, unbounded.ray) from None
            except Infeasible:
                error = NoSolutionError(
                    "The dual is infeasible: no multipliers within their bounds meet its "
                    "equalities, so the primal is unbounded. Check the costs of its free "
                    "variables, and that each slack has a sign, as in xi >= 0."
                )
                error.best = self._solution(model, iterate, finished=False)
                raise error from None
            solution = self._solution(model, iterate, finished=True)
            if solution.kkt.ok:
                return solution
            if solution.kkt.worst <= solution.kkt.floor:
                break
            iterate.refresh()
        # Past this floor, not even the exact optimum would survive being rounded to float64.
        if HIGHEST_FLOOR < solution.kkt.floor < 1e-2 and (
            extended := model.extended(len(solution.support))
        ):
            return self._certified(extended, Iterate(extended.form, iterate.x, iterate.y))
        raise self._failure(model, iterate, solution, None)

    @np.errstate(all="ignore")  # What overflows fails the certificate, which says why.
    def solution(self) -> Solution:
        start, model = self.start, self.model
        iterate = self.iterate = start.iterate
        if self._stopped(start.raw) or (start.usable and not self.options.polish):
            return self._solution(model, self._in_model(iterate), finished=False)
        if start.interior and _collapsed(iterate) and (why := own_explanation(model, None)):
            why.best = self._solution(model, self._in_model(iterate), finished=False)
            raise why
        try:
            if start.interior:
                with self._timing("finish"):
                    round_to_bounds(iterate)
            if self.source is model:
                solution = self._certified(model, iterate)
            else:
                solution = self._through_declared_dual(iterate)
        except LimitReached:
            own = self._finishing.side == model.side
            return self._solution(
                model, self.iterate if own else self._in_model(self.iterate), False
            )
        if not start.usable and self.options.backend != "auto":
            error = BackendError(
                f"{solution.backend} ended as {start.raw.status!r} with no point, though the "
                'problem has a solution. Use backend="native" or the other side, or scale X.'
            )
            error.best = replace(solution, backend="none")
            raise error
        return solution

    def _through_declared_dual(self, iterate: Iterate) -> Solution:
        """Finish the hand-written dual as it stands, then hold it to the primal."""
        declared: Solution | InputError
        try:
            declared = self._certified(self.source, iterate)
            iterate = _within_bounds(self._in_model(self.iterate))
        except (NoSolutionError, NotCertifiedError) as error:
            form = self.model.form
            declared, iterate = error, Iterate(form, starting_point(form), np.zeros(len(form.e)))
        solution = self._certified(self.model, iterate)
        require_same_optimum(self.model, solution, self.source, declared)
        return solution

    def _failure(
        self, model: Model, iterate: Iterate, best: Solution | None, ray: Array | None
    ) -> InputError:
        error = cause(model, None if best is None else best.kkt, ray)
        error.best = best or self._solution(model, iterate, finished=False)
        return error


def _collapsed(iterate: Iterate) -> bool:
    """Whether w, which alone sets the level, seems to be 0. Every row then ties, and the finish
    would take a step for each to find that out."""
    form = iterate.form
    if form.size < 500 or form.target.any():
        return False
    return bool(form.level(iterate.y) < 1e-14 * form.diag @ np.abs(iterate.x))


def _within_bounds(iterate: Iterate) -> Iterate:
    iterate.x = np.clip(iterate.x, iterate.form.lower, iterate.form.upper)
    iterate.refresh()
    return iterate


def _vectors(raw: Any, shape: tuple[int, int], name: str) -> tuple[Array | None, Array]:
    """A backend's x, if it is usable, and its y."""
    if not isinstance(raw, RawPoint):
        raise BackendError(f"{name} returned {type(raw).__name__}; a backend returns a RawPoint.")
    y = np.zeros(shape[0]) if raw.y is None else np.asarray(raw.y, np.float64)
    x = None if raw.x is None else np.asarray(raw.x, np.float64)
    if x is not None and (y.shape, x.shape) != (shape[:1], shape[1:]):
        raise BackendError(
            f"{name} returned x of shape {x.shape} and y of {y.shape}, but A is {shape}."
        )
    if (
        x is None
        or raw.status in ("infeasible", "unbounded")
        or not np.abs(np.append(x, y)).max() < 1e50
    ):
        return None, y
    return x, y
