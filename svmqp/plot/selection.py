"""Plots for choosing a model and for reading it: paths, searches and weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from formulations import InputError
from svmqp.derivatives import ExactPath
from svmqp.plot.style import BLUE, GREY, INK, ORANGE, axes, legend, literal, palette
from svmqp.plot.subjects import Subject
from svmqp.selection import Path

DRAWN_BREAKPOINTS = 200
"""The lines pass through no more than these, since each is certified. All get a tick."""


def path(solutions: Any, figure: str | None = None, *, ax: Axes | None = None) -> Axes:
    """A figure along `svmqp.path` or `svmqp.exact_path`: "coef" (a line for each support vector),
    "w" (one for each feature), or a column of the former's `to_frame()`. By default it is
    "coef", or "w" for a formulation that has none."""
    if isinstance(solutions, ExactPath):
        ax, bends = path(_sampled(solutions), figure, ax=ax), solutions.breakpoints
        ax.plot(bends, 0 * bends, "|", color=GREY, transform=ax.get_xaxis_transform(), scaley=False)
        return ax
    if not (isinstance(solutions, Path) and len(solutions)):
        raise InputError(
            f"A {type(solutions).__name__} has no path to draw; give what svmqp.path or "
            "svmqp.exact_path returns, with at least one value."
        )
    values, first = np.asarray(solutions.values, np.float64), solutions[0]
    order, figure = np.argsort(values), figure or ("w" if first.coef is None else "coef")
    if figure in ("coef", "w") and getattr(first, figure) is not None:
        ax, lines = axes(ax), np.array([np.ravel(getattr(s, figure)) for s in solutions])[order].T
        lines = lines[lines.any(axis=1)]
        colours = np.where(lines.sum(axis=1) > 0, ORANGE, BLUE).tolist()
        points = np.stack(np.broadcast_arrays(values[order], lines), axis=-1)
        faint = float(np.clip(8 / np.sqrt(len(lines) + 1), 0.1, 1))
        ax.add_collection(LineCollection(list(points), colors=colours, lw=0.9, alpha=faint))
        label = "weight of each feature" if figure == "w" else "coefficient of each support vector"
    elif figure in (table := solutions.to_frame()):
        ax, label = axes(ax), literal(figure)
        ax.plot(values[order], table[figure].to_numpy()[order], "o-", color=BLUE, markersize=3)
    else:
        known = [name for name in ("coef", "w") if getattr(first, name) is not None]
        raise InputError(f"figure is {figure!r}; this path has {[*known, *table.columns]}.")
    if values.min() > 0 and values.max() > 50 * values.min():
        ax.set_xscale("log")
    ax.autoscale_view()
    ax.set(xlabel=literal(solutions.parameter), ylabel=label)
    return ax


def _sampled(exact: ExactPath) -> Path:
    """At its breakpoints, and between them, where a line bends on a logarithmic axis."""
    (low, high), step = exact.range, 1 + len(exact.breakpoints) // DRAWN_BREAKPOINTS
    grid = (np.geomspace if low > 0 else np.linspace)(low, high, DRAWN_BREAKPOINTS // 4)
    values = tuple(np.union1d(grid, exact.breakpoints[::step]).tolist())
    return Path(exact.parameter, values, tuple(map(exact.at, values)))


def search(
    results: Any, across: str | None = None, up: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """The mean test score over two parameters of `svmqp.search` or scikit-learn's GridSearchCV.

    By default these are the first two that vary. Each cell is the best over any others.
    """
    found = getattr(results, "cv_results_", results)
    # Of several scores, the one that chose the best candidate.
    chosen = getattr(results, "metric", getattr(results, "refit", None))
    metric = chosen if isinstance(chosen, str) else "score"
    if not isinstance(found, Mapping) or f"mean_test_{metric}" not in found:
        raise InputError("Give a fitted search, or a cv_results_ that has a mean_test_score.")
    grid = pandas.DataFrame(found["params"]).map(lambda v: v if np.isscalar(v) else repr(v))
    varying = [name for name in grid if grid[name].nunique() > 1]
    spare = iter(name for name in varying if name not in (across, up))
    names = [across or next(spare, None), up or next(spare, None)]
    if not set(names) <= set(grid):
        raise InputError(f"This plot needs two parameters that vary; the search has {varying}.")
    scores = pandas.Series(found[f"mean_test_{metric}"], dtype=float)
    table = scores.groupby([grid[names[1]], grid[names[0]]]).max().unstack()
    ax, cells = axes(ax), table.to_numpy()
    image = ax.imshow(cells, origin="lower", aspect="auto", cmap="viridis")
    row, column = np.unravel_index(np.nanargmax(cells), cells.shape)
    ax.scatter(column, row, s=160, marker="*", color="white", edgecolors=INK)
    for axis, name, ticks in zip((ax.xaxis, ax.yaxis), names, table.axes[::-1], strict=True):
        shown = [f"{t:.3g}" if isinstance(t, float) else literal(t) for t in ticks]
        step = 1 + len(shown) // 11
        axis.set_ticks(range(0, len(shown), step), shown[::step])
        axis.set_label_text(literal(name))
    ax.figure.colorbar(image, ax=ax, label=f"mean test {literal(metric)}")
    ax.set_title(f"Best score {cells[row, column]:.4g}")
    return ax


def weights(
    model: Any, names: Sequence[Any] | None = None, top: int = 20, *, ax: Axes | None = None
) -> Axes:
    """A linear model's largest weights, as bars. A Pipeline or DataFrame supplies the names."""
    subject = Subject(model)
    if (w := subject.solution.w) is None:
        raise InputError(f"Only the linear kernel has weights; this is {subject.solution.kernel}.")
    classes = subject.solution.predictor.classes
    if names is None:
        columns = subject.solution.predictor.columns.get("X")
        names = getattr(
            subject.last, "feature_names_in_", None if subject.transformers else columns
        )
    if names is None:
        for step in subject.transformers:
            names = step.get_feature_names_out(names)
    labels = [f"x{j}" for j in range(len(w))] if names is None else list(names)
    if len(labels) != len(w) or top < 1:
        raise InputError(
            f"There are {len(labels)} names and top is {top}; give a name for each of the {len(w)} "
            "features, and a top of 1 or more."
        )
    if w.ndim > 1:  # A bar for each feature and output.
        outputs = (
            classes if classes is not None and len(classes) == w.shape[1] else range(w.shape[1])
        )
        labels = [f"{label} ({output})" for label in labels for output in outputs]
        w, classes = w.ravel(), None
    largest = np.argsort(-np.abs(w), kind="stable")[:top]
    largest = largest[np.argsort(w[largest])]
    ax, positive, colours = axes(ax), w[largest] > 0, palette(2)
    bars = ax.barh(range(len(largest)), w[largest], color=[colours[int(p)] for p in positive])
    ax.set_yticks(range(len(largest)), [literal(labels[j]) for j in largest], fontsize="small")
    ax.axvline(0, color=GREY, linewidth=0.6)
    if classes is not None and len(classes) == 2:
        sides = {int(side): bar for side, bar in zip(positive, bars, strict=True)}
        legend(ax, [(bar, f"for class {literal(classes[side])}") for side, bar in sides.items()])
    ax.set(xlabel="weight")
    return ax
