"""Checks the range that is reported for the intercept."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from formulations.contract import Array
from svmqp.certificate.checker import Checked
from svmqp.certificate.independent import fault
from svmqp.certificate.report import Condition
from svmqp.certificate.tolerances import SAME_EVALUATION
from svmqp.problems.problem import Point, Problem

INTERVAL = "intercept interval"


def interval_faults(
    problem: Problem,
    point: Point,
    interval: tuple[Array, Array],
    ends: Sequence[Array],
    checked: Checked,
    check: Callable[[Point], Checked],
) -> list[Condition]:
    """Optimal points must reach both ends of it, and b must not be free to go further.

    `ends` has the z of such points, and `check` gives the verdict on one.
    """
    (low, high), columns = interval, problem.functions[0].intercept.ravel()
    if not len(columns := columns[problem.in_use[columns]]):
        return []
    reached = np.array([z[columns] for z in (point.z, *ends)])
    b, least, most = reached[0], reached.min(axis=0), reached.max(axis=0)
    down, up = np.transpose([_room(problem, point, column) for column in columns])
    with np.errstate(invalid="ignore"):
        errors = np.array(
            [
                np.where(np.isinf(low) & (least < b), 0, least - low),
                np.where(np.isinf(high) & (most > b), 0, high - most),
                np.fmax(low - (b - down), 0),
                np.fmax(b + up - high, 0),
            ]
        )
    report = checked.report
    allowed = (
        4 * checked.level * max(report.worst, report.floor)
        + SAME_EVALUATION * np.abs(reached).max()
    )
    found = fault(INTERVAL, "b", errors, allowed, checked.level)
    for end in (check(replace(point, z=z)).report for z in ends):
        if end.worst > max(end.tol, end.floor, 4 * report.worst):
            found.append(Condition(INTERVAL, "b", end.worst, 0.0))
    return found


def _room(problem: Problem, point: Point, column: int) -> tuple[float, float]:
    """How far this variable alone can fall and rise before a multiplier would have to change."""
    rows, _, slope, _ = problem.terms.entries(problem.terms.columns == column)
    multipliers = point.multipliers[rows]
    can_fall, can_rise = multipliers > problem.lower[rows], multipliers < problem.upper[rows]
    if (can_fall & can_rise).any():
        return 0.0, 0.0
    excess = problem.terms(point.z)[rows] - problem.curvature[rows] * multipliers
    distance = np.maximum(np.where(can_fall, excess, -excess), 0) / np.abs(slope)
    stops_rise = np.where(slope > 0, can_rise, can_fall)
    stops_fall = np.where(slope > 0, can_fall, can_rise)
    return distance[stops_fall].min(initial=np.inf), distance[stops_rise].min(initial=np.inf)
