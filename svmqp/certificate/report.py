"""The result of a KKT check."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.tabular import Tabular

HIGHEST_FLOOR = 1e-5
"""If rounding alone could hide a larger residual than this, nothing is certified."""
INDEFINITE = "indefinite"


class Condition(NamedTuple):
    name: str
    """Primal feasibility, dual feasibility, stationarity, complementary slackness or gap."""
    subject: str
    """The constraint's label; for stationarity, the variable's name."""
    residual: float
    floor: float
    rows: tuple[int, ...] = ()
    """The worst first: the caller's row numbers, if the subject has an entry per row."""
    violators: tuple[int, ...] = ()
    """Every row on which it fails."""


@dataclass(frozen=True, repr=False, eq=False)
class KKTReport(Tabular):
    """Scale-free residuals of every optimality condition."""

    conditions: tuple[Condition, ...]
    tol: float
    primal_objective: float
    dual_objective: float
    convexity: str
    """"by construction", "verified", "assumed", "repaired" or "indefinite"."""
    row_view: Mapping[str, Array] = field(default_factory=dict)

    @property
    def worst_condition(self) -> Condition:
        return max(self.conditions, key=lambda condition: condition.residual)

    @property
    def worst(self) -> float:
        return self.worst_condition.residual

    @property
    def floor(self) -> float:
        """The residual that rounding in float64 could cause at the exact optimum."""
        return max(condition.floor for condition in self.conditions)

    @property
    def gap(self) -> float:
        return max(condition.residual for condition in self.conditions if condition.name == "gap")

    @property
    def ok(self) -> bool:
        return self.worst <= max(self.tol, self.floor) and self.floor <= HIGHEST_FLOOR

    @property
    def failures(self) -> list[Condition]:
        """The conditions that do not hold, the worst first."""
        limit = max(self.tol, min(self.floor, HIGHEST_FLOOR))
        return sorted((c for c in self.conditions if c.residual > limit), key=lambda c: -c.residual)

    @property
    def violators(self) -> Array:
        """The caller's numbers of the rows on which some condition fails, sorted."""
        return np.array(sorted({row for c in self.failures for row in c.violators}), np.intp)

    @property
    def verdict(self) -> str:
        if not self.ok:
            return "not certified"
        return "stationary" if self.convexity == INDEFINITE else "optimal"

    def per_row(self) -> Any:
        """A DataFrame of each row's multiplier, margins, slack and role, by the caller's rows."""
        import pandas

        return pandas.DataFrame(dict(self.row_view)).set_index("row")

    def heading(self) -> list[str]:
        convexity = (
            "the kernel is indefinite"
            if self.convexity == INDEFINITE
            else f"convexity {self.convexity}"
        )
        return [
            f"KKT: {self.verdict}; worst residual {self.worst:.1e}, tolerance {self.tol:.1e}, "
            f"rounding floor {self.floor:.1e}; {convexity}"
        ]

    def records(self) -> list[dict[str, Any]]:
        failures = self.failures
        return [
            {
                "condition": c.name,
                "of": c.subject,
                "residual": c.residual,
                "holds": c not in failures,
                "worst rows": ", ".join(map(str, c.rows)),
            }
            for c in self.conditions
        ]

    def format_cell(self, column: str, value: Any) -> str:
        if column == "holds":
            return "yes" if value else "NO"
        return f"{value:.1e}" if column == "residual" else super().format_cell(column, value)
