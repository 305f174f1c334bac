"""Finds terms that contradict the default rule, which predicts from g = values + b alone.

A known part of g, as in source(X) + values + b, leaves no variable to be found. Nor does a rule
that is not the sign of g. Both show in where the rows' terms have their kinks.
"""

from typing import NamedTuple

import numpy as np

from formulations import (
    Classification,
    MultiClassification,
    NoveltyDetection,
    Ordinal,
    Regression,
)
from formulations.contract import Array
from svmqp.problems.declarations.declaration import Declaration, declare
from svmqp.problems.general_form.affine import scatter, scatter_max
from svmqp.problems.general_form.problem import Problem

CLEARLY = 1e-6
"""A contradiction is larger than this share of the numbers that it is found among."""
REMEDY = (
    "Declare evaluate(self, new), which gives g at new rows: new.g plus any known part, or new.g "
    "alone if that is what you mean. For another rule than the task's, declare "
    "decision(self, g, diag)"
)


class RowKinks(NamedTuple):
    """The terms that depend on just one of the model's values on the training rows."""

    terms: Array
    values: Array
    """The index of each one's value in rows × outputs, in column-major order."""
    slope: Array
    """The derivative of its residual in that value."""
    kink: Array
    """The g at which its residual is zero, while the declaration's own variables are."""

    @classmethod
    def of(cls, problem: Problem) -> "RowKinks":
        """Collect the problem's terms that depend on exactly one value of the model."""
        place = np.full(problem.n_values, -1)
        place[problem.model_values.ravel(order="F")] = np.arange(problem.model_values.size)
        on_values = problem.value_terms
        alone = (on_values.counts() == 1)[on_values.rows] & (place[on_values.columns] >= 0)
        terms, columns, slope, offset = on_values.entries(alone)
        return cls(terms, place[columns], slope, -offset[terms] / slope)

    def pushes(self, problem: Problem) -> tuple[Array, Array]:
        """Masks of the terms that can push g up, and of those that can push it down.

        A term adds −slope·λ to its value's ridge·coef, so this follows from the signs that λ may
        take.
        """
        lower = problem.lower.copy()
        upper = problem.upper.copy()
        for loss, terms, _ in problem.loss_curves:
            lower[terms], upper[terms] = loss.slopes
        negative = lower[self.terms] < 0
        positive = upper[self.terms] > 0
        rising = self.slope > 0
        return np.where(rising, negative, positive), np.where(rising, positive, negative)


def contradiction(declaration: Declaration, z: Array) -> str:
    """A message that says why the default prediction rule does not fit the declaration; or "".

    z is the solution. A formulation that declares its own rule is not judged.
    """
    formulation = declaration.inputs.formulation
    if formulation.declares("evaluate") or formulation.declares("decision"):
        return ""
    reason = ""
    if isinstance(formulation, Classification):
        reason = _clear_row_predicted_wrongly(declaration, z) or _known_part(declaration)
    elif isinstance(formulation, Regression):
        reason = _target_outside_its_loss(declaration)
    elif isinstance(formulation, NoveltyDetection):
        reason = _boundary_above_zero(declaration)
    elif isinstance(formulation, MultiClassification | Ordinal):
        reason = _clear_row_predicted_wrongly(declaration, z)
    return f"{reason}. {REMEDY}" if reason else ""


def _clear_row_predicted_wrongly(declaration: Declaration, z: Array) -> str:
    """A message about a row that meets all its terms, yet gets the wrong class; "" if none does."""
    problem = declaration.problem
    intercept = problem.functions[0].intercept
    g = z[problem.model_values] + (z[intercept] if len(intercept) else 0.0)
    tolerance = CLEARLY * np.abs(g).max()
    wrong = _functional_margins(declaration, g) < -tolerance
    if not wrong.any():
        return ""
    wrong &= _clear_rows(problem, z, tolerance)
    if not wrong.any():
        return ""
    row = declaration.inputs.data.rows[np.argmax(wrong)]
    return f"row {row} is clear of all its terms, yet f.values + f.b gives it the wrong class"


def _clear_rows(problem: Problem, z: Array, tolerance: float) -> Array:
    """Mask the rows that have terms, and meet them all with every variable but the model's at 0.

    Such a row needs no slack, so it must be on the right side of the boundary.
    """
    model_alone = np.zeros(problem.width)
    for indices in (problem.model_values, problem.functions[0].intercept):
        model_alone[indices] = z[indices]
    residual = problem.terms(model_alone)
    unmet = np.where(residual > 0, problem.upper > 0, problem.lower < 0)
    unmet &= np.abs(residual) > tolerance * problem.slopes
    # A zero cost or a smooth loss says nothing of where a row should be.
    unmet |= (problem.lower == problem.upper) | problem.in_curve

    on_values = problem.value_terms
    terms, columns, _, _ = on_values.entries(problem.value_rows[on_values.columns] >= 0)
    rows = problem.value_rows[columns]
    clear = np.zeros(problem.n_rows, bool)
    clear[rows[problem.term_rows[terms] >= 0]] = True
    clear[rows[unmet[terms]]] = False
    return clear


def _functional_margins(declaration: Declaration, g: Array) -> Array:
    """Each row's margin under the default rule, which is negative if that gives the wrong class.

    g is rows × outputs.
    """
    formulation = declaration.inputs.formulation
    data = declaration.inputs.data
    outputs = np.arange(g.shape[1])
    if isinstance(formulation, MultiClassification):
        of_class = outputs == data.y[:, None]
        return np.asarray((g * of_class).sum(axis=1) - g.max(axis=1))
    # Output j should be positive just if the row's class lies above class j.
    rank = (data.y + 1) / 2 if isinstance(formulation, Classification) else data.y
    return np.asarray(np.where(outputs < rank[:, None], g, -g).min(axis=1))


def _known_part(declaration: Declaration) -> str:
    """A message if a classifier's terms add to g a known s that varies by row; otherwise "".

    A term in y·(s + g) has its kink at g = y·margin − s. Margins may differ from row to row too,
    but the mean of the kinks for y and for −y leaves just −s.
    """
    inputs = declaration.inputs
    y = inputs.data.y
    losses = RowKinks.of(declaration.problem)
    rows = losses.values % len(y)
    if _same_within_classes(scatter(rows, losses.kink, len(y)), y):
        return ""
    try:
        on_flipped = declare(inputs.with_data(y=-y), declaration.side, check_weights=False)
    except (ValueError, IndexError):  # It holds a constant that fits only these labels.
        return ""
    flipped = RowKinks.of(on_flipped.problem)
    if not np.array_equal(losses.values, flipped.values):
        return ""
    # A term that ignores the label, such as a pull towards a teacher's g, has no part in this.
    uses_label = (losses.slope * flipped.slope < 0) | (losses.kink != flipped.kink)
    counts = np.bincount(rows[uses_label], minlength=len(y))
    if not counts.any():
        return ""
    sums = scatter(rows[uses_label], -(losses.kink + flipped.kink)[uses_label] / 2, len(y))
    known = sums[counts > 0] / counts[counts > 0]
    if np.ptp(known) <= CLEARLY * np.abs(losses.kink[uses_label]).max():
        return ""
    return (
        f"its terms add a number of each row's own to f.values + f.b, from {known.min():.3g} to "
        f"{known.max():.3g}, which predictions would leave out"
    )


def _same_within_classes(numbers: Array, y: Array) -> bool:
    """Whether `numbers` is constant within each of the classes y = −1 and y = +1."""
    spreads = [np.ptp(numbers[y == label]) for label in (-1, 1) if (y == label).any()]
    return bool(max(spreads) <= CLEARLY * np.abs(numbers).max())


def _target_outside_its_loss(declaration: Declaration) -> str:
    """A message about a row whose regression loss is not centred on its target; "" if none.

    Such a row has terms that push g from both sides, and all their kinks lie on one side of the
    target. The terms then fit something other than y, such as y less a known part.
    """
    problem = declaration.problem
    data = declaration.inputs.data
    losses = RowKinks.of(problem)
    targets = data.y.ravel(order="F")
    if problem.model_values.size != len(targets) and data.y.ndim > 1:
        return ""
    # Several outputs may serve one target, as quantiles do.
    target_of = losses.values % len(targets)
    beyond = losses.kink - targets[target_of]
    up, down = losses.pushes(problem)

    def any_of(chosen: Array) -> Array:
        """Which targets have one of the chosen terms."""
        return np.asarray(np.bincount(target_of[chosen], minlength=len(targets)) > 0)

    # The kinks' own rounding follows the size of the targets, and not their spread.
    close = np.abs(beyond) <= CLEARLY * (np.ptp(targets) + CLEARLY * np.abs(targets).max())
    surrounded = any_of(close) | (any_of(beyond < 0) & any_of(beyond > 0))
    if surrounded.all():
        return ""
    # A kink that all rows share, as in g ≥ 0 or g², is no statement about a target.
    _, inverse, counts = np.unique(losses.kink, return_inverse=True, return_counts=True)
    per_row = counts[inverse] < data.n
    missed = ~surrounded & any_of(up & per_row) & any_of(down & per_row)
    if not missed.any():
        return ""
    distance = scatter_max(target_of[per_row], np.abs(beyond[per_row]), len(targets))
    worst = np.argmax(distance * missed)
    kinks = losses.kink[(target_of == worst) & per_row]
    return (
        f"the terms of row {data.rows[worst % data.n]} draw f.values + f.b to {kinks.mean():.6g}, "
        f"but its target is {targets[worst]:.6g}"
    )


def _boundary_above_zero(declaration: Declaration) -> str:
    """A message if a novelty detector's terms all ask for g ≥ κ with κ > 0; otherwise "".

    The default rule, g ≥ 0, would take its outliers for inliers.
    """
    problem = declaration.problem
    losses = RowKinks.of(problem)
    if not len(losses.terms) or len(losses.terms) < np.count_nonzero(problem.slopes):
        return ""
    _, down = losses.pushes(problem)
    if (losses.kink <= 0).any() or down.any():
        return ""
    return (
        f"its terms put the boundary at f.values + f.b = {losses.kink.min():.6g} or above, but a "
        "point is taken for an inlier from 0 upwards"
    )
