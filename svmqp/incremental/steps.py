"""One problem of a stream, solved from the one before and certified when it is first read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from formulations import Formulation
from formulations.contract import Array
from svmqp.driver.locality import rows_stand_alone, values_if_inactive
from svmqp.driver.options import Options
from svmqp.driver.run import Run
from svmqp.driver.solution import Solution
from svmqp.driver.warm_solver import conclude
from svmqp.driver.warm_start import WarmStart
from svmqp.estimators.problems import fingerprint
from svmqp.problems.inputs import Inputs, prepare
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import showing_progress, working_time
from svmqp.runtime.threads import computing

FEW_NEW = 8
"""Among more new rows than this there is nearly always a support vector."""


class _Basis(NamedTuple):
    """The last problem that was read whole, and its optimum."""

    reduction: Reduction
    optimum: WarmStart


@dataclass
class Step:
    """An optimum on the rows with these `arrival` numbers, which are in increasing order."""

    arrival: Array
    start: WarmStart | None
    certified: Solution | None = None
    inputs: Inputs | None = None
    settings: Mapping[str, Any] | None = None
    fingerprint: object = None
    """Of the formulation when the step was taken."""
    basis: _Basis | None = None
    waiting: Run | None = None
    """At the optimum, until it is certified."""

    def solve(self, started: float) -> None:
        """Wherever the certificate is in doubt, it comes at once."""
        assert self.inputs is not None
        options = Options(**self.settings or {})
        run = Run(self.inputs, options, started, self.start)
        limited = options.time_limit or options.max_iter
        plain = not limited and run.solver.takes_start and self.inputs.kernel.positive
        if self.start and plain and run.finish_early():
            self.waiting, self.start = run, WarmStart.at(run.solved, run.iterate)
        else:
            self.certified, self.start = conclude(run)
        self.basis = _Basis(run.reduction, self.start) if self.start and plain else None

    def solution(self) -> Solution:
        with computing():
            if not (self.certified or self.waiting):
                self.solve(working_time())
            if self.waiting:
                (self.certified, self.start), self.waiting = conclude(self.waiting), None
        assert self.certified is not None
        return self.certified

    def followed_by(self, step: "Step", inputs: Inputs) -> "Step":
        """Give the next step its start, and a basis too if this optimum is its own as well."""
        start, previous = self.start, self.inputs
        if start is None:
            return step
        place = np.minimum(np.searchsorted(self.arrival, step.arrival), len(self.arrival) - 1)
        place[self.arrival[place] != step.arrival] = -1
        if previous is None or previous.kernel != inputs.kernel:
            step.start = replace(start, values=None).taken(place)
            return step
        before = place[inputs.data.rows]
        kept = start.kept(previous, before)
        step.start = kept.taken(place)
        if self.settings != step.settings or self.fingerprint != step.fingerprint:
            return step
        if kept is start and _rows_agree(previous, inputs, before):
            if np.array_equal(self.arrival, step.arrival) and previous.data.n == inputs.data.n:
                return self  # As for a pair of classes when a third one changes.
            self._lend_basis(step, inputs, np.flatnonzero(before < 0))
        return step

    def _lend_basis(self, step: "Step", inputs: Inputs, new: Array) -> None:
        """Pass on the basis if the `new` rows need no coef. No row that has left had one."""
        if not self.basis or len(new) > FEW_NEW or not rows_stand_alone(self.basis.reduction):
            return
        values = values_if_inactive(*self.basis, inputs, new) if len(new) else np.empty(0)
        if values is not None:
            step.basis = self.basis
            if step.start and step.start.values is not None:
                step.start.values[inputs.data.rows[new]] = values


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
    started = working_time()
    with computing(), showing_progress(), np.errstate(all="ignore"):
        inputs = prepare(formulation, X, y, kernel, sample_weight, extras)
        step = Step(arrival, None, None, inputs, settings, fingerprint(formulation))
        step = last.followed_by(step, inputs) if last else step
        if not (step.basis or step.certified):
            step.solve(started)
    return step
