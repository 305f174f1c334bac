"""One problem of a stream, solved from the one before and certified when it is first read."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from formulations import Formulation
from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.problems.inputs import Inputs, prepare
from svmqp.problems.iterate import Iterate, violation
from svmqp.runtime.clock import Clock, showing_progress
from svmqp.runtime.threads import computing
from svmqp.solvers.finish.active_set import Infeasible, Unbounded
from svmqp.solvers.finish.polish import finish
from svmqp.solvers.native import solver as native
from svmqp.solvers.protocol import RawPoint
from svmqp.solving.assembly import Origin, assemble
from svmqp.solving.locality import idle_values, rows_stand_alone
from svmqp.solving.model import Model
from svmqp.solving.options import Options
from svmqp.solving.solution import Solution, Stats
from svmqp.solving.warm_solver import solve_from
from svmqp.solving.warm_start import FEW_WRONG, Earlier, warm_iterate, wrongly_bound

ENOUGH_TO_TELL = 20
"""Rows on which it shows whether a formulation's terms depend on one another."""
FEW_NEW = 8
"""Among more new rows than this there is nearly always a support vector."""


class _Basis(NamedTuple):
    """The last problem that was read whole, and its optimum."""

    model: Model
    optimum: Earlier


@dataclass
class Step:
    """An optimum on the rows with these `arrival` numbers, which are in increasing order."""

    arrival: Array
    earlier: Earlier | None
    certified: Solution | None = None
    inputs: Inputs | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    basis: _Basis | None = None
    stand_alone: bool | None = None
    """Whether the formulation's rows stand alone, once that has been tried."""
    unchecked: tuple[Iterate, Stats] | None = None
    """The basis's optimum, until it is certified."""

    @property
    def options(self) -> Options:
        return Options(**{key: own for key, own in self.settings.items() if key != "indefinite"})

    def solve(self, started: float) -> None:
        """From `earlier` to the optimum. Wherever the certificate is in doubt, it comes at once."""
        assert self.inputs is not None
        model, options = Model.of(self.inputs, self.settings["indefinite"]), self.options
        read, plain = time.perf_counter() - started, _is_plain(model, options)
        if self.earlier and plain and (found := _mended(model, self.earlier, options.tol, read)):
            self.unchecked, self.earlier = found, Earlier.at(model, found[0])
        else:
            self.certified, self.earlier = solve_from(self.earlier, model, options, started)
        self.basis = _Basis(model, self.earlier) if self.earlier and plain else None

    def solution(self) -> Solution:
        with computing(), np.errstate(all="ignore"):
            if not (self.certified or self.unchecked):
                self.solve(time.perf_counter())
            if self.unchecked and self.basis:
                self._certify(self.basis.model, *self.unchecked)
        assert self.certified is not None
        return self.certified

    def _certify(self, model: Model, iterate: Iterate, stats: Stats) -> None:
        started, seconds = time.perf_counter(), dict(stats.seconds)
        raw = RawPoint(iterate.x.copy(), iterate.y.copy(), "solved", stats.iterations)
        origin = Origin("dual", native.NAME, raw, "", replace(stats, seconds=seconds))
        solution = assemble(model, iterate, origin, self.options.tol, finished=True)
        seconds["certificate"] = time.perf_counter() - started
        if not solution.kkt.ok:
            (solution, self.earlier), self.basis = solve_from(None, model, self.options), None
        self.certified, self.unchecked = solution, None

    def followed_by(self, step: "Step") -> "Step":
        """Give the next step its start, and a basis too if this optimum is its own as well."""
        earlier, own, inputs = self.earlier, self.inputs, step.inputs
        if earlier is None or inputs is None:
            return step
        place = np.minimum(np.searchsorted(self.arrival, step.arrival), len(self.arrival) - 1)
        place[self.arrival[place] != step.arrival] = -1
        if own is None or own.kernel != inputs.kernel:
            step.earlier = replace(earlier, values=None).taken(place)
            return step
        before = place[inputs.data.rows]
        kept = earlier.kept(own, before)
        step.earlier = kept.taken(place)
        if (self.settings, own.formulation) != (step.settings, inputs.formulation):
            return step
        step.stand_alone = self.stand_alone
        if kept is earlier and _rows_agree(own, inputs, before):
            if np.array_equal(self.arrival, step.arrival) and own.data.n == inputs.data.n:
                return self  # As for a pair of classes when a third one changes.
            self._lend_basis(step, inputs, np.flatnonzero(before < 0))
        return step

    def _lend_basis(self, step: "Step", inputs: Inputs, new: Array) -> None:
        """Rows with no coef have left, and these have come. If they need none, nothing changes."""
        if not self.basis or len(new) > FEW_NEW:
            return
        if step.stand_alone is None and self.basis.model.inputs.data.n >= ENOUGH_TO_TELL:
            step.stand_alone = rows_stand_alone(self.basis.model)
        if not step.stand_alone:
            return
        values = idle_values(*self.basis, inputs, new) if len(new) else np.empty(0)
        if values is not None:
            step.basis = self.basis
            if step.earlier and step.earlier.values is not None:
                step.earlier.values[inputs.data.rows[new]] = values


def _rows_agree(old: Inputs, inputs: Inputs, before: Array) -> bool:
    """Whether the rows that stay keep their weights and targets. `before` is where they were."""
    stay = before >= 0
    return all(
        np.array_equal(old.spread(was)[before[stay]], now[stay])
        for was, now in ((old.data.weight, inputs.data.weight), (old.data.y, inputs.data.y))
    )


def take_step(
    last: Step | None,
    arrival: Array,
    formulation: Formulation,
    X: Any,
    y: Any,
    kernel: Any,
    sample_weight: Array,
    extras: Mapping[str, Any],
    **settings: Any,
) -> Step:
    """Stands in for `svmqp.solve`."""
    started = time.perf_counter()
    with computing(), showing_progress(), np.errstate(all="ignore"):
        inputs = prepare(formulation, X, y, kernel, sample_weight, extras)
        step = Step(arrival, None, None, inputs, settings)
        step = last.followed_by(step) if last else step
        if not (step.basis or step.certified):
            step.solve(started)
    return step


def _is_plain(model: Model, options: Options) -> bool:
    """Whether the native finish may stand for the whole solve."""
    return (
        (options.side, options.time_limit, options.max_iter) == ("auto", None, None)
        and options.backend in ("auto", native.NAME)
        and model.inputs.kernel.positive
        and not native.obstacle(model.form)
    )


def _mended(
    model: Model, earlier: Earlier, tol: float, read: float
) -> tuple[Iterate, Stats] | None:
    """The optimum, if it is near and beyond doubt."""
    started, clock, steps = time.perf_counter(), Clock(), 0
    if (iterate := warm_iterate(model, earlier)) is None:
        return None
    if not _is_optimal(iterate, tol):
        if wrongly_bound(iterate) > FEW_WRONG:
            return None
        try:
            steps = finish(iterate, min(tol, 1e-8) / 400, clock)
        except (Infeasible, Unbounded):
            return None
        if not _is_optimal(iterate, tol):
            return None
    seconds = {"read": read, "backend": 0.0, "finish": time.perf_counter() - started}
    return None if model.cancels(iterate) else (iterate, Stats(clock.iterations, steps, seconds))


def _is_optimal(iterate: Iterate, tol: float) -> bool:
    """By the values that the iterate carries, with a wide allowance for their rounding."""
    form, x, accuracy = iterate.form, iterate.x, min(tol, 1e-8) / 100
    level = form.level(iterate.y)
    if EPS * iterate.travel * form.gram.lengths.max() ** 2 > accuracy * level:
        iterate.refresh()
    # Where w is 0, so is the spread of the values, and only the certificate can judge.
    goal = accuracy * min(level, float(np.ptp(iterate.values)))
    noise = iterate.rounding(goal)
    steep = violation(iterate.gradient(), x, form.lower, form.upper)
    imbalance = np.abs(form.E @ x - form.e) / form.equation_sizes
    return bool(
        noise.max() < 10 * goal
        and (steep <= goal + noise).all()
        and (imbalance <= accuracy * np.abs(x).max()).all()
    )
