"""Checks a structured model against all outputs, listed or not, through inference."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from formulations import InputError
from formulations.contract import Array
from svmqp.certificate.conditions import condition, weights_condition
from svmqp.certificate.report import Condition, KKTReport
from svmqp.certificate.tolerances import MARGIN
from svmqp.kernels.gram import EPS
from svmqp.problems.tolerances import TINY
from svmqp.structured.training import Point, Training
from svmqp.tabular import Tabular

ZERO_SLACK = 64
"""A slack within so many rounding errors of zero is zero, or a large C would fail an optimum."""


@dataclass(frozen=True, repr=False, eq=False)
class Support(Tabular):
    """The (example, wrong output) pairs with a positive multiplier; iterates over the triples."""

    examples: Array
    outputs: tuple[Any, ...]
    multipliers: Array
    exact: bool
    """Whether it is the active set of an optimum, and not only of a point near one."""

    def __len__(self) -> int:
        return len(self.examples)

    def __iter__(self) -> Iterator[tuple[int, Any, float]]:
        return zip(self.examples.tolist(), self.outputs, self.multipliers.tolist(), strict=True)

    def heading(self) -> list[str]:
        return [f"{'Exact' if self.exact else 'Approximate'} support of {len(self):,} pairs"]

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(("example", "output", "multiplier"), p, strict=True)) for p in self]


@dataclass(frozen=True, eq=False)
class Violation:
    """An output that calls for more slack than its example's multipliers account for."""

    example: int
    output: Any
    excess: float
    """In units of the loss."""


@dataclass(frozen=True, repr=False, eq=False)
class StructuredReport(KKTReport):
    """Its rows are examples."""

    support: Support = field(kw_only=True)
    worst_constraint: Violation = field(kw_only=True)

    def heading(self) -> list[str]:
        worst = self.worst_constraint
        return [
            *super().heading(),
            *self.support.heading(),
            f"Worst constraint of all: example {worst.example} with output {worst.output}, "
            f"violated by {worst.excess:.1e}",
        ]


class _Verdict(NamedTuple):
    conditions: list[Condition]
    primal: float
    dual: float
    allowed: Array
    """The slack that the point grants each example."""


def certify(training: Training, point: Point, tol: float) -> StructuredReport:
    """Takes w, the pairs and their multipliers from a learner, and computes all else afresh."""
    return _Checker(training, point, tol).report()


class _Checker:
    def __init__(self, training: Training, point: Point, tol: float) -> None:
        self.training, self.point, self.tol, self.n = training, point, tol, training.examples.n
        used = np.flatnonzero(point.alpha)
        used = used[np.argsort(point.owner[used], kind="stable")]
        self.alpha = point.alpha[used]
        self.rows = training.examples.constraints(point.owner[used], point.outputs[used])
        self.violations = self.rows.violations(training.formulation, point.w)
        self.known = self.rows.largest(self.violations, self.n)
        training.check_predictions(point.w, self.rows)
        self.worst, self.slack = training.separate(point.w, self.known)
        self.level = max(self.rows.loss.max(initial=0), self.worst.loss.max()) or 1.0
        self.rounding = np.zeros(self.n)
        for rows in (self.rows, self.worst):
            terms = rows.term_sizes(training.formulation, point.w)
            self.rounding = np.maximum(self.rounding, MARGIN * EPS * rows.largest(terms, self.n))

    def report(self) -> StructuredReport:
        training, point = self.training, self.point
        verdict = self._of_restricted() if training.C is None else self._of_hinge()
        excess = np.where(training.weight > 0, np.maximum(self.slack - verdict.allowed, 0), 0)
        conditions = verdict.conditions
        # With no rescaling, every constraint was listed, and a violation has no meaning here.
        if training.formulation.rescaling is None:
            excess[:] = 0
        elif point.exact or training.C is None:
            floor = self.rounding / self.level
            name = "primal feasibility"
            conditions.insert(0, self._condition(name, "all outputs", excess / self.level, floor))
        i = int(excess.argmax())
        view = {
            "row": np.arange(self.n),
            "slack": self.slack,
            "multiplier": self._by_example(self.alpha),
            "support size": np.bincount(self.rows.owner, minlength=self.n),
            "excess": excess,
        }
        return StructuredReport(
            tuple(conditions),
            self.tol,
            verdict.primal,
            verdict.dual,
            "by construction",
            view,
            support=Support(self.rows.owner, tuple(self.rows.outputs), self.alpha, point.exact),
            worst_constraint=Violation(i, self.worst.outputs[i], float(excess[i])),
        )

    def _condition(self, name: str, subject: str, residuals: Array, floor: Any) -> Condition:
        """One with a residual for each example."""
        return condition(name, subject, residuals, floor, np.arange(self.n), self.tol)

    def _by_example(self, values: Array) -> Array:
        return np.bincount(self.rows.owner, values, self.n)

    def _of_restricted(self) -> _Verdict:
        """Any other objective: the optimum over some constraints that meets all is the optimum."""
        report = self.point.restricted
        if report is None:
            raise InputError(
                "No example has a wrong output with a loss, so there is nothing to learn; check "
                "the model's outputs and loss."
            )
        conditions = [c._replace(rows=(), violators=()) for c in report.conditions]
        return _Verdict(conditions, report.primal_objective, report.dual_objective, self.known)

    def _of_hinge(self) -> _Verdict:
        """For ½‖w‖² + CΣξ, where w gives an upper bound on the optimum and α a lower one."""
        rows, alpha, w, owner = self.rows, self.alpha, self.point.w, self.rows.owner
        caps, spent = self.training.caps, self._by_example(alpha)
        safe_caps = np.where(caps > 0, caps, TINY)
        outside = np.maximum(spent - caps, rows.largest(-alpha, self.n)) / safe_caps
        coef = alpha * self.training.formulation.scale(rows.loss)
        net, gross = coef @ rows.X, np.abs(coef) @ abs(rows.X)
        summing = MARGIN * EPS * np.sqrt(1 + len(rows))
        conditions = [
            self._condition("dual feasibility", "margin", outside, summing),
            weights_condition(w, net, gross, len(rows))[0],
        ]

        allowed = np.maximum(self._by_example(alpha * self.violations) / safe_caps, 0)
        if self.point.exact:
            # The true output takes what is left of C, and its violation is zero.
            apart = rows.largest(np.abs(allowed[owner] - self.violations), self.n)
            unspent = np.minimum(1 - spent / safe_caps, allowed / self.level)
            residuals, floor = np.maximum(apart / self.level, unspent), self.rounding / self.level
            conditions.append(
                self._condition("complementary slackness", "margin", residuals, floor)
            )

        slack = np.where(self.slack > ZERO_SLACK * self.rounding, self.slack, 0.0)
        primal = float(w @ w / 2 + caps @ slack)
        dual = float(alpha @ rows.loss - net @ net / 2)
        size = max(abs(primal), abs(dual), TINY)
        floor = np.maximum(spent, caps * (slack > 0)) @ self.rounding / size
        gap = condition("gap", "objective", np.array([abs(primal - dual) / size]), floor, None)
        return _Verdict([*conditions, gap], primal, dual, allowed)
