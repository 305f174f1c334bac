"""What an audit returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from formulations.contract import Array
from svmqp.certificate.report import KKTReport
from svmqp.solving.solution import Solution


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class AuditReport(KKTReport):
    """A KKT report on a foreign model, and how the model differs from the exact optimum.

    Objectives are in textbook units. Where no optimum could be certified, the heading says why,
    the two figures are NaN and no row is listed.
    """

    excess: float = np.nan
    """How much higher the model's primal objective is than the optimum, relative to it."""
    distance: float = np.nan
    """The largest error of g on a training row, in units of the margin."""
    wrongly_in: Array = field(default_factory=lambda: np.empty(0, np.intp))
    """The model's support vectors that are not support vectors at any optimum."""
    wrongly_out: Array = field(default_factory=lambda: np.empty(0, np.intp))
    """The rows that the optimum needs as support vectors, and the model leaves out."""
    optimum: Solution | None = None
    parts: Mapping[str, "AuditReport"] = field(default_factory=dict)
    """With several classes, the report on each two-class problem, such as "0 v 1"."""
    notes: Sequence[str] = ()

    @classmethod
    def of_parts(cls, parts: Mapping[str, "AuditReport"], notes: Sequence[str]) -> "AuditReport":
        """Objectives add up; every other figure is the worst of any part."""
        reports = list(parts.values())
        views = [
            {"problem": np.full(len(report.row_view["row"]), name), **report.row_view}
            for name, report in parts.items()
        ]
        kinds = {report.convexity for report in reports}
        return cls(
            tuple(
                found._replace(subject=f"{name}: {found.subject}")
                for name, report in parts.items()
                for found in report.conditions
            ),
            reports[0].tol,
            sum(report.primal_objective for report in reports),
            sum(report.dual_objective for report in reports),
            min(kinds, key=["indefinite", "assumed", "verified", "by construction"].index),
            {key: np.concatenate([view[key] for view in views]) for key in views[0]},
            excess=float(np.max([report.excess for report in reports])),
            distance=float(np.max([report.distance for report in reports])),
            wrongly_in=np.unique(np.concatenate([report.wrongly_in for report in reports])),
            wrongly_out=np.unique(np.concatenate([report.wrongly_out for report in reports])),
            parts=parts,
            notes=[*notes, *(f"{name}: {n}" for name, part in parts.items() for n in part.notes)],
        )

    @property
    def ok(self) -> bool:
        # One part's rounding floor must not excuse another part.
        return all(part.ok for part in self.parts.values()) if self.parts else super().ok

    def heading(self) -> list[str]:
        lines = [*super().heading(), *self.notes]
        if np.isnan(self.distance):
            return lines
        return [
            *lines,
            f"Against the exact optimum: the objective is off by {self.excess:.1e} of its value, "
            f"and g by up to {self.distance:.1e} of the margin",
            f"Wrongly in the support: {_listed(self.wrongly_in)}",
            f"Wrongly out of the support: {_listed(self.wrongly_out)}",
        ]

    def records(self) -> list[dict[str, Any]]:
        if not self.parts:
            return super().records()
        return [
            {"problem": name, **max(part.records(), key=lambda record: record["residual"])}
            | {"holds": part.ok}
            for name, part in self.parts.items()
        ]


def _listed(rows: Array) -> str:
    shown = ", ".join(map(str, rows[:10]))
    more = f" and {len(rows) - 10:,} more" if len(rows) > 10 else ""
    return f"row{'s' * (len(rows) > 1)} {shown}{more}" if len(rows) else "none"
