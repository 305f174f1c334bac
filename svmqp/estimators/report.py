"""The certificates of a multiclass model's binary problems, read as one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from formulations.contract import Array
from svmqp.certificate.report import KKTReport
from svmqp.tabular import Tabular


@dataclass(frozen=True, repr=False, eq=False)
class MulticlassReport(Tabular):
    """A sequence of `KKTReport`s, which holds only if each of them does."""

    names: tuple[str, ...]
    reports: tuple[KKTReport, ...]
    rows: tuple[Array, ...]
    """For each report, the caller's row number of each of its rows."""

    def __len__(self) -> int:
        return len(self.reports)

    def __iter__(self) -> Iterator[KKTReport]:
        return iter(self.reports)

    def __getitem__(self, position: int) -> KKTReport:
        return self.reports[position]

    @property
    def ok(self) -> bool:
        return all(report.ok for report in self)

    @property
    def worst(self) -> float:
        return max(report.worst for report in self)

    @property
    def floor(self) -> float:
        return max(report.floor for report in self)

    @property
    def gap(self) -> float:
        return max(report.gap for report in self)

    @property
    def tol(self) -> float:
        return self[0].tol

    @property
    def verdict(self) -> str:
        """The weakest of the verdicts."""
        verdicts = {report.verdict for report in self}
        return min(verdicts, key=["not certified", "stationary", "optimal"].index)

    def heading(self) -> list[str]:
        count = sum(report.verdict == self.verdict for report in self)
        return [
            f"KKT: {self.verdict} in {count} of {len(self)} binary problems; worst residual "
            f"{self.worst:.1e}, tolerance {self.tol:.1e}, rounding floor {self.floor:.1e}"
        ]

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "problem": name,
                "verdict": report.verdict,
                "residual": report.worst,
                "condition": report.worst_condition.name,
                "of": report.worst_condition.subject,
                "worst rows": ", ".join(str(rows[row]) for row in report.worst_condition.rows),
            }
            for name, report, rows in zip(self.names, self.reports, self.rows, strict=True)
        ]

    def format_cell(self, column: str, value: Any) -> str:
        return self[0].format_cell(column, value)
