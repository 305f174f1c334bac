"""Plots of a fitted function over its training rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from formulations import Classification, InputError, NoveltyDetection, Regression
from formulations.contract import Array
from formulations.tasks import LABELLED
from svmqp.driver.solution import Solution
from svmqp.kernels.functions import Precomputed
from svmqp.plot.style import BLUE, INK, ORANGE, axes, dot_size, dots, legend, literal, palette
from svmqp.plot.subjects import Subject
from svmqp.plot.views import view

Entries = list[tuple[Any, str]]
MESH = 220


def fitted(
    model: Any, X: Any, y: Any = None, *, extras: Any = None, ax: Axes | None = None
) -> Axes:
    """`boundary`, `regions`, `tube` or `one_class`, whichever suits the model.

    `extras` are for a model whose predictions need them. They exist only at the rows, so the plot
    is then the one for many features.
    """
    solutions = Subject(model).solutions
    formulation = solutions[0].formulation
    if isinstance(formulation, Regression):
        return tube(model, X, y, extras=extras, ax=ax)
    if isinstance(formulation, NoveltyDetection):
        return one_class(model, X, extras=extras, ax=ax)
    if isinstance(formulation, Classification) and len(solutions) == 1:
        return boundary(model, X, y, extras=extras, ax=ax)
    return regions(model, X, y, extras=extras, ax=ax)


def boundary(model: Any, X: Any, y: Any, *, extras: Any = None, ax: Axes | None = None) -> Axes:
    """The boundary and margins of a two-class model, with its training rows marked by KKT role.

    With other than two features, the height of a row is g(x), its projection on w in feature
    space. The boundary and margins are then level lines, and every row is on its true side.
    """
    subject = Subject(model, extras).of_kind(Classification, X, y)
    solution, ax = subject.solution, axes(ax)
    width, norm = solution.margin_width, np.sqrt(abs(solution.norm2))
    margin = solution.margin if np.isinf(width) else width * norm / 2
    margins = [-margin, margin] if margin > 0 else []
    points = _level_sets(ax, subject, X, margins, (BLUE, ORANGE))
    entries = _classes(ax, points, np.ravel(y), subject.classes)
    entries += _roles(ax, points, solution)
    entries += [(_line("-"), "boundary"), *[(_line("--"), "margins")] * bool(margins)]
    legend(ax, entries)
    return ax


def one_class(model: Any, X: Any, *, extras: Any = None, ax: Axes | None = None) -> Axes:
    """The region of a novelty detector, with its training rows marked by KKT role."""
    subject, ax = Subject(model, extras).of_kind(NoveltyDetection, X), axes(ax)
    points = _level_sets(ax, subject, X, [], ("white", BLUE))
    entries = [(dots(ax, points, len(points), color=BLUE), "training rows")]
    entries += _roles(ax, points, subject.solution)
    legend(ax, [*entries, (Patch(facecolor=(BLUE, 0.15), edgecolor=INK), "region")])
    return ax


def tube(model: Any, X: Any, y: Any, *, extras: Any = None, ax: Axes | None = None) -> Axes:
    """A regression's ε-tube: along the feature if there is one, or else along the prediction."""
    subject, ax = Subject(model, extras).of_kind(Regression, X, y), axes(ax)
    solution, X = subject.solution, subject.laid_out(X, 1)
    if np.shape(X)[1] == 1 and subject.has_plane:
        line = view(X, 1)
        across, label, (grid,) = line.points[:, 0], line.labels[0], line.grid(600)
        curve = line.evaluate(subject.decision, [grid])
    else:
        across, label = subject.decision(X), "prediction g(x)"
        grid = curve = np.array([across.min(), across.max()])
    n = len(across)
    across, targets = across.reshape(n, -1), np.reshape(np.asarray(y), (n, -1))
    if across.shape != targets.shape and 1 not in (across.shape[1], targets.shape[1]):
        raise InputError(f"The model has {across.shape[1]} outputs, but y has {targets.shape[1]}.")
    outputs = np.stack(np.broadcast_arrays(across.T, targets.T), axis=-1)
    entries = [
        (dots(ax, own, n, color=colour), f"output {j}" if len(outputs) > 1 else "training rows")
        for j, (own, colour) in enumerate(zip(outputs, palette(len(outputs)), strict=True))
    ]
    # A role belongs to a whole row, and would be wrong for some of its outputs.
    entries += _roles(ax, outputs[0], solution) if len(outputs) == 1 else []
    if "residual" in solution.kkt.row_view or curve is not grid:  # A rank's score is no y.
        entries.append((ax.plot(grid, curve, color=INK, linewidth=1.4, zorder=5)[0], "g(x)"))
    if epsilon := solution.summary.get("epsilon", getattr(solution.formulation, "epsilon", 0)):
        for own in np.atleast_2d(curve.T):
            band = ax.fill_between(grid, own - epsilon, own + epsilon, color=(ORANGE, 0.2), lw=0)
        entries.append((band, f"tube, ε = {epsilon:.3g}"))
    legend(ax, entries)
    ax.set(xlabel=label, ylabel=literal(getattr(y, "name", None) or "target y"))
    return ax


def regions(model: Any, X: Any, y: Any, *, extras: Any = None, ax: Axes | None = None) -> Axes:
    """The class that a classifier predicts at each point, under any labelled rows.

    Above two features, the regions are those of the plane of the first two principal components.
    The rows lie off that plane, so the crosses, and not the background, show which are wrong.
    """
    subject, y = Subject(model, extras).of_kind(LABELLED), np.ravel(y)
    X = subject.laid_out(X, 2)
    if isinstance(subject.solutions[0].kernel, Precomputed):
        raise InputError("A precomputed kernel has no feature space to draw; give the features.")
    if np.shape(X)[1] < 2 or y.shape != np.shape(X)[:1]:
        raise InputError(
            f"X has shape {np.shape(X)} and y {y.shape}; give two or more features, and a label "
            "for each row."
        )
    ax, classes, plane = axes(ax), subject.classes, view(X, 2)
    if subject.has_plane:
        grid = plane.grid(MESH if np.shape(X)[1] < 1000 else MESH // 4)
        order = pandas.Index(classes)
        winner = plane.evaluate(lambda at: order.get_indexer(subject.predict(at)), grid)
        shades, top = ListedColormap(palette(len(classes))), len(classes) - 0.5
        ax.pcolormesh(*grid, winner, cmap=shades, vmin=-0.5, vmax=top, alpha=0.16, rasterized=True)
    entries = _classes(ax, plane.points, y, classes)
    if len(wrong := plane.points[subject.predict(X) != y]):
        mark = dots(
            ax, wrong, len(y), color=INK, marker="x", linewidths=0.9, s=max(dot_size(len(y)), 16)
        )
        entries.append((mark, f"misclassified ({len(wrong):,})"))
    legend(ax, entries)
    ax.set(xlabel=plane.labels[0], ylabel=plane.labels[1])
    if np.shape(X)[1] > 2 and subject.has_plane:
        ax.set_title("Regions in this plane only; the rows are projected", fontsize="medium")
    return ax


def _level_sets(
    ax: Axes, subject: Subject, X: Any, margins: Sequence[float], sides: tuple[str, str]
) -> Array:
    """Draws where the decision function is zero and at the margins; returns the rows' places."""
    X = subject.laid_out(X, 2)
    if np.shape(X)[1] == 2 and subject.has_plane:
        layout = view(X, 2)
        grid, points, labels = layout.grid(MESH), layout.points, layout.labels
        heights = layout.evaluate(subject.decision, grid)
    else:
        layout, scores = view(X, 1), subject.decision(X)
        points = np.column_stack([layout.points, scores])
        labels = [*layout.labels, "decision value"]
        low, high = min(scores.min(), 0, *margins), max(scores.max(), 0, *margins)
        pad = 0.08 * (high - low or 1.0)
        grid = list(np.meshgrid(layout.grid(2)[0], [low - pad, high + pad]))
        heights = grid[1]
    far = 2 * max(np.abs(heights).max(), *margins, 1e-300)
    levels = sorted([-far, 0, far, *margins])
    shades = [(sides[0], 0.15), *[(side, 0.06) for side in sides if margins], (sides[1], 0.15)]
    ax.contourf(*grid, heights, levels, colors=shades)
    ax.contour(*grid, heights, [0], colors=INK, linewidths=1.4)
    if margins:
        ax.contour(*grid, heights, margins, colors=INK, linewidths=0.7, linestyles="--")
    ax.set(xlabel=labels[0], ylabel=labels[1])
    return points


def _line(style: Any) -> Line2D:
    return Line2D([], [], color=INK, linestyle=style, linewidth=1.4 if style == "-" else 0.7)


def _classes(ax: Axes, points: Array, y: Array, classes: Array) -> Entries:
    return [
        (dots(ax, points[y == label], len(y), color=colour), f"class {literal(label)}")
        for label, colour in zip(classes, palette(len(classes)), strict=True)
    ]


def _roles(ax: Axes, points: Array, solution: Solution) -> Entries:
    """Outlines the support vectors by role, and rings the rows on the margin."""
    roles, n, entries = solution.roles, len(points), []
    ringed, shapes = solution.on_margin, iter("sD^vphP")
    groups = [(True, ringed), (False, np.setdiff1d(solution.support, ringed))]
    for ring, role, own in [
        (ring, role, points[rows[roles[rows] == role]])
        for ring, rows in groups
        for role in sorted(set(roles[rows]))
    ]:
        both = ring and role in roles[groups[1][1]]
        mark = dots(
            ax,
            own,
            n,
            s=dot_size(n) * (3.6 if ring else 1.7),
            marker="o" if ring else next(shapes, "*"),
            facecolors="none",
            edgecolors=INK,
            linewidths=(1.1 if ring else 0.5) * (dot_size(n) / 30) ** 0.75,
            zorder=4 + ring,
        )
        entries.append((mark, f"{literal(role)}{', on margin' * both} ({len(own):,})"))
    return entries
