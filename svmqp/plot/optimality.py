"""Plots of the optimality conditions."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from formulations import InputError
from svmqp.certificate.report import KKTReport
from svmqp.plot.style import BLUE, GREY, RED, axes, dots, legend, literal, palette
from svmqp.plot.subjects import Subject

_MARGINS = {
    "functional margin": "functional margin  y·g(x)",
    "residual": "residual  y − g(x)",
    "g": "g(x)",
}
_MULTIPLIERS = {"alpha": "multiplier α", "coef": "coefficient"}


def slackness(model: Any, *, ax: Axes | None = None) -> Axes:
    """Each row's multiplier against its margin, with the rows that break a condition crossed.

    At an optimum the points lie on one curve, the derivative of the loss: for a soft margin, a
    step from C down to 0 at margin 1. `model` is a solution, an estimator or a KKT report.
    """
    report = model if isinstance(model, KKTReport) else Subject(model).solution.kkt
    rows = report.row_view
    across, up = ([key for key in known if key in rows] for known in (_MARGINS, _MULTIPLIERS))
    if not (across and up):
        raise InputError(
            f"This plot needs one margin and one multiplier for each row, but the report has the "
            f"columns {list(rows)}. Give the report of one solution, or one of an audit's parts."
        )
    x, height = (np.reshape(rows[own[0]], (len(rows["row"]), -1)) for own in (across, up))
    if x.shape != height.shape and 1 not in (x.shape[1], height.shape[1]):
        raise InputError(f"Each row has {x.shape[1]} margins, but {height.shape[1]} multipliers.")
    ax, points = axes(ax), np.stack(np.broadcast_arrays(x, height), axis=-1)
    # An audit assigns no roles, as only an optimum has them.
    role_of = rows.get("role", np.full(len(points), "rows"))
    known = ~np.isnan(points).any(axis=(1, 2))  # A model file has the support vectors' only.
    roles, entries = np.unique(role_of[known]), []
    ax.axhline(0, color=GREY, linewidth=0.5)
    for role, colour in zip(roles, palette(len(roles)), strict=True):
        own = points[known & (role_of == role)]
        mark = dots(ax, own.reshape(-1, 2), len(points), color=colour, alpha=0.8)
        entries.append((mark, f"{literal(role)} ({len(own):,})"))
    if len(wrong := points[np.isin(rows["row"], report.violators)]):
        mark = dots(
            ax, wrong.reshape(-1, 2), len(points), color=RED, marker="x", linewidths=1, zorder=4
        )
        entries.append((mark, f"violates KKT ({len(wrong):,})"))
    legend(ax, entries)
    ax.set(xlabel=_MARGINS[across[0]], ylabel=_MULTIPLIERS[up[0]])
    ax.set_title(f"{report.verdict.capitalize()}: worst residual {report.worst:.1e}")
    return ax


def primal_dual(primal: Any, dual: Any, *, ax: Axes | None = None) -> Axes:
    """One solution's g(xᵢ) against another's on the same rows. They agree on the diagonal."""
    solutions = Subject(primal).solution, Subject(dual).solution
    if len({s.values.shape for s in solutions}) > 1:
        raise InputError(
            f"The solutions have values of shape {solutions[0].values.shape} and "
            f"{solutions[1].values.shape}; solve both on the same rows."
        )
    ax, points = axes(ax), np.column_stack([np.ravel(s.values + s.b) for s in solutions])
    n = len(points)
    rows = np.arange(n) // np.size(solutions[0].b)
    votes = sum(np.isin(rows, s.support).astype(int) for s in solutions)
    kinds = [("in neither support", GREY), ("in one support only", RED), ("in both supports", BLUE)]
    entries = [
        (dots(ax, points[votes == count], n, color=colour), f"{text} ({np.sum(votes == count):,})")
        for count, (text, colour) in enumerate(kinds)
    ]
    middle = float(np.nanmean(points))
    ax.axline((middle, middle), slope=1, color=GREY, linewidth=0.6)
    legend(ax, entries)
    across, up = (f"g(x), {s.side} on {literal(s.backend)}" for s in solutions)
    ax.set(xlabel=across, ylabel=up)
    ax.set_title(f"Largest difference {np.nanmax(np.abs(points[:, 0] - points[:, 1])):.1e}")
    return ax
