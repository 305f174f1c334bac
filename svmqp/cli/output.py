"""What the commands print and draw."""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from formulations import InputError
from svmqp.certificate.report import KKTReport
from svmqp.tabular import Tabular, printable

PLOT_INCHES, PLOT_DPI = (8, 5), 150


@dataclass(frozen=True, repr=False)
class Table(Tabular):
    lines: list[str]
    rows: list[dict[str, Any]]

    def heading(self) -> list[str]:
        return self.lines

    def records(self) -> list[dict[str, Any]]:
        return self.rows

    def format_cell(self, column: str, value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "NO"
        small = isinstance(value, float) and column in ("residual", "raw residual", "Δg")
        return f"{value:.1e}" if small else super().format_cell(column, value)


def tell(message: str) -> None:
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def as_json(value: Any) -> str:
    """JSON has no NaN or infinity, so those become null."""
    return json.dumps(_plain(value), allow_nan=False)


def show(options: Namespace, facts: Mapping[str, Any], *parts: Tabular | list[str]) -> None:
    """The facts as JSON, or the parts as text."""
    texts = (str(Table(part, []) if isinstance(part, list) else part) for part in parts)
    print(as_json(facts) if options.json else "\n\n".join(filter(None, texts)))


def settings_of(thing: Any) -> dict[str, Any]:
    """A formulation or kernel, for JSON."""
    own = fields(thing) if is_dataclass(thing) else ()
    return {"name": type(thing).__name__} | {f.name: getattr(thing, f.name) for f in own}


def report_facts(report: KKTReport) -> dict[str, Any]:
    failures = report.failures
    conditions = [
        {"condition": c.name, "of": c.subject, "residual": c.residual, "worst_rows": c.rows}
        | {"holds": not any(c is failure for failure in failures)}
        for c in report.conditions
    ]
    names = "ok", "verdict", "worst", "tol", "floor", "convexity"
    return {name: getattr(report, name) for name in names} | {"conditions": conditions}


def check_outputs(options: Namespace, *outputs: Path | None) -> None:
    """Refuses, before any work, an output that cannot be written or would replace an input."""
    from svmqp.files.streams import require_writable

    taken = {Path(options.data): "the data"}
    if options.command in ("predict", "audit"):
        taken[options.model] = "the model"
    if options.formulation and ":" in options.formulation:
        taken[Path(options.formulation.rpartition(":")[0])] = "the formulation"
    for path in filter(None, outputs):
        require_writable(path)
        for other, what in taken.items():
            both = path.is_file() and other.is_file()
            if path.resolve() == other.resolve() or (both and path.samefile(other)):
                raise InputError(f"Writing {path} would replace {what}; choose another name.")
        taken[path] = "another output"
    if plot := getattr(options, "plot", None):
        import_module("svmqp.plot")
        from matplotlib.backend_bases import FigureCanvasBase

        if plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise InputError(f"--plot is {plot}; end its name in .png, .pdf or .svg.")


def draw(path: Path | None, paint: Callable[[Any, Any], Any]) -> None:
    """`paint` takes the module `svmqp.plot` and an Axes. No window opens."""
    if path is None:
        return
    from matplotlib.figure import Figure

    from svmqp import plot
    from svmqp.files.streams import writing

    figure = Figure(PLOT_INCHES, layout="constrained")
    paint(plot, figure.add_subplot())
    with writing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=PLOT_DPI)
