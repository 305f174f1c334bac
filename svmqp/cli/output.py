"""What the commands print and draw."""

import json
import math
import os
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
from svmqp.cli.arguments import given_parameters
from svmqp.tabular import Tabular, printable

PLOT_INCHES = (8, 5)
PLOT_DPI = 150


@dataclass(frozen=True, repr=False)
class Table(Tabular):
    """Lines of text, printed above a table of rows."""

    lines: list[str]
    rows: list[dict[str, Any]]

    def heading(self) -> list[str]:
        return self.lines

    def records(self) -> list[dict[str, Any]]:
        return self.rows

    def format_cell(self, column: str, value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "NO"
        if isinstance(value, float) and column in ("residual", "raw residual", "Δg"):
            return f"{value:.1e}"
        return super().format_cell(column, value)


def tell(message: str) -> None:
    """Print a message on standard error, with any control character spelt out."""
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)


def _for_json(value: Any) -> Any:
    """The value in JSON's types. Anything that has no such type becomes its text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def as_json(value: Any) -> str:
    """The value as JSON text. JSON has no NaN or infinity, so those become null."""
    return json.dumps(_for_json(value), allow_nan=False)


def show(options: Namespace, facts: Mapping[str, Any], *parts: Tabular | list[str]) -> None:
    """Print the facts with --json, and otherwise the parts: tables, or lists of lines."""
    if options.json:
        print(as_json(facts))
        return
    tables = [Table(part, []) if isinstance(part, list) else part for part in parts]
    print("\n\n".join(text for text in map(str, tables) if text))


def attributes(value: Any, *names: str) -> dict[str, Any]:
    """These attributes of the value, by name."""
    return {name: getattr(value, name) for name in names}


def settings_of(value: Any) -> dict[str, Any]:
    """The name and parameters of a formulation or kernel, for JSON."""
    names = [field.name for field in fields(value)] if is_dataclass(value) else []
    return {"name": type(value).__name__} | attributes(value, *names)


def report_facts(report: KKTReport) -> dict[str, Any]:
    """A certificate, for JSON."""
    failures = report.failures
    facts = attributes(report, "ok", "verdict", "worst", "tol", "floor", "convexity")
    facts["conditions"] = [
        {
            "condition": condition.name,
            "of": condition.subject,
            "residual": condition.residual,
            "worst_rows": condition.rows,
            "holds": not any(condition is failure for failure in failures),
        }
        for condition in report.conditions
    ]
    return facts


def check_outputs(options: Namespace, *outputs: Path | None) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input."""
    from svmqp.files.opening import require_writable

    in_use = {Path(options.data): "the data"}
    if options.command in ("predict", "audit"):
        in_use[options.model] = "the model"
    if options.formulation and ":" in options.formulation:
        in_use[Path(options.formulation.rpartition(":")[0])] = "the formulation"
    for name, text in given_parameters(options, "formulation").items():
        if os.path.isfile(str(text)):  # A parameter may name a file of points.
            in_use[Path(str(text))] = f"the rows of --{name}"
    for path in filter(None, outputs):
        require_writable(path)
        for other, content in in_use.items():
            if _same_file(path, other):
                raise InputError(f"Writing {path} would replace {content}; choose another name.")
        in_use[path] = "another output"
    if getattr(options, "plot", None):
        _check_plot_format(options.plot)


def _same_file(path: Path, other: Path) -> bool:
    if path.resolve() == other.resolve():
        return True
    return path.is_file() and other.is_file() and path.samefile(other)


def _check_plot_format(path: Path) -> None:
    """Refuse a suffix that matplotlib cannot write, or a plot without matplotlib."""
    import_module("svmqp.plot")  # Says how to install matplotlib, if it is missing.
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"--plot is {path}; end its name in .png, .pdf or .svg.")


def draw(path: Path | None, paint: Callable[[Any, Any], Any]) -> None:
    """Save what `paint(svmqp.plot, ax)` draws, if there is a path. No window opens."""
    if path is None:
        return
    from matplotlib.figure import Figure

    from svmqp import plot
    from svmqp.files.opening import writing

    figure = Figure(PLOT_INCHES, layout="constrained")
    paint(plot, figure.add_subplot())
    with writing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=PLOT_DPI)
