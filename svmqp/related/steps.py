"""One problem of a stream, solved from the one before and certified when it is first read."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from formulations import Formulation
from formulations.contract import Array
from svmqp.backends import native
from svmqp.backends.protocol import RawPoint
from svmqp.finish.active_set import Infeasible, Unbounded
from svmqp.finish.polish import finish
from svmqp.kernels.gram import EPS
from svmqp.methods.iterate import Iterate, violation
from svmqp.reading.task import Task, prepare
from svmqp.related.succession import solve_from
from svmqp.runtime.clock import Clock, showing_progress
from svmqp.runtime.threads import computing
from svmqp.solving.assembly import Origin, assemble
from svmqp.solving.model import Model
from svmqp.solving.options import Options
from svmqp.solving.solution import Solution, Stats
from svmqp.solving.warm import FEW_WRONG, Earlier, warm_iterate, wrongly_bound


class Step:
    """An optimum on the rows with these `arrival` numbers, which are in increasing order."""

    def __init__(
        self,
        arrival: Array,
        earlier: Earlier | None,
        solution: Solution | None = None,
        task: Task | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.arrival, self.earlier, self.task, self.settings = arrival, earlier, task, settings
        self._solution = solution
        self.unchecked: tuple[Model, Iterate, Origin, Options] | None = None

    def solution(self) -> Solution:
        if self.unchecked is not None:
            model, iterate, origin, options = self.unchecked
            with computing(), np.errstate(all="ignore"):
                started = time.perf_counter()
                solution = assemble(model, iterate, origin, options.tol, finished=True)
                seconds = {**origin.stats.seconds, "certificate": time.perf_counter() - started}
                solution = replace(solution, stats=replace(origin.stats, seconds=seconds))
                if not solution.kkt.ok:
                    solution, self.earlier = solve_from(None, model, options)
            self._solution, self.unchecked = solution, None
        assert self._solution is not None
        return self._solution

    def repeats(self, arrival: Array, task: Task, settings: Mapping[str, Any]) -> bool:
        """Whether this is that very problem, as a pair of classes is when a third one changes."""
        own = self.task
        return (
            own is not None
            and self.earlier is not None
            and np.array_equal(self.arrival, arrival)
            and (self.settings, own.formulation, own.kernel)
            == (settings, task.formulation, task.kernel)
            and np.array_equal(own.data.rows, task.data.rows)
            and np.array_equal(own.data.weight, task.data.weight)
            and np.array_equal(own.data.y, task.data.y)
        )

    def passed_to(self, arrival: Array, task: Task) -> Earlier | None:
        """This optimum on another set of rows."""
        if (earlier := self.earlier) is None:
            return None
        place = np.minimum(np.searchsorted(self.arrival, arrival), len(self.arrival) - 1)
        place[self.arrival[place] != arrival] = -1
        own = self.task
        if own is None or own.kernel != task.kernel:
            return replace(earlier, values=None).taken(place)
        return earlier.kept(own, place[task.data.rows]).taken(place)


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
    """Stands in for `svmqp.solve`. Wherever the certificate is in doubt, it is computed at once."""
    started = time.perf_counter()
    options = Options(**{key: value for key, value in settings.items() if key != "indefinite"})
    with computing(), showing_progress(), np.errstate(all="ignore"):
        task = prepare(formulation, X, y, kernel, sample_weight, extras)
        if last and last.repeats(arrival, task, settings):
            return last
        model = Model.of(task, settings["indefinite"])
        earlier = last.passed_to(arrival, task) if last else None
        if earlier and _is_plain(model, options) and (found := _mended(model, earlier, options)):
            iterate, steps, iterations, seconds = found
            raw = RawPoint(iterate.x.copy(), iterate.y.copy(), "solved", iterations)
            read = time.perf_counter() - started - seconds
            stats = Stats(iterations, steps, {"read": read, "backend": 0.0, "finish": seconds})
            step = Step(arrival, Earlier.at(model, iterate), None, task, settings)
            step.unchecked = model, iterate, Origin("dual", native.NAME, raw, "", stats), options
            return step
        solution, passed = solve_from(earlier, model, options, started)
        return Step(arrival, passed, solution, task, settings)


def _is_plain(model: Model, options: Options) -> bool:
    """Whether the native finish may stand for the whole solve."""
    return (
        (options.side, options.time_limit, options.max_iter) == ("auto", None, None)
        and options.backend in ("auto", native.NAME)
        and model.task.kernel.positive
        and not native.obstacle(model.form)
    )


def _mended(
    model: Model, earlier: Earlier, options: Options
) -> tuple[Iterate, int, int, float] | None:
    """The optimum, with its steps, iterations and seconds, if it is near and beyond doubt."""
    started, clock, steps = time.perf_counter(), Clock(), 0
    if (iterate := warm_iterate(model, earlier)) is None:
        return None
    if not _is_optimal(iterate, options.tol):
        if wrongly_bound(iterate) > FEW_WRONG:
            return None
        try:
            steps = finish(iterate, min(options.tol, 1e-8) / 400, clock)
        except (Infeasible, Unbounded):
            return None
        if not _is_optimal(iterate, options.tol):
            return None
    if model.cancels(iterate):
        return None
    return iterate, steps, clock.iterations, time.perf_counter() - started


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
