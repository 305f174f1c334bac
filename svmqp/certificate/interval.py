"""Checks the range that is reported for the intercept."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from formulations.contract import Array
from svmqp.certificate.checker import Checked
from svmqp.certificate.independent import INTERVAL, fault, worst
from svmqp.certificate.report import Condition
from svmqp.certificate.tolerances import CONE, SAME_EVALUATION
from svmqp.problems.affine import scatter_max
from svmqp.problems.problem import Point, Problem
from svmqp.problems.tolerances import TINY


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
    if not (len(columns) and problem.in_use[columns].all()):
        return []
    points, report = np.array([point.z, *ends]), checked.report
    reached = points[:, columns]
    width = 4 * checked.level * max(report.worst, report.floor)
    width += SAME_EVALUATION * np.abs(reached).max()
    # `_held_back` keeps slacks still, so with any it cannot show that b is free.
    found, only_scalars = [], len(columns) == 1 and not problem.slacks()[problem.free_columns].any()
    for side, limits in ((-1, low), (1, high)):
        furthest = (side * reached).argmax(axis=0)
        # An end that is infinite needs only a point on the way there.
        short = np.where(np.isinf(limits) & (furthest > 0), 0, limits - points[furthest, columns])
        found += fault(INTERVAL, "b", short, width, checked.level)
        for z, column, limit in zip(points[furthest], columns, limits, strict=True):
            if not (finite := np.isfinite(limit)) and not only_scalars:
                continue
            if _held_back(problem, replace(point, z=z), column, side, width) != finite:
                found.append(Condition(INTERVAL, "b", np.inf, 0.0))
    for end in (check(replace(point, z=z)).report for z in ends):
        if end.worst > max(end.tol, end.floor, 4 * report.worst):
            found.append(Condition(INTERVAL, "b", end.worst, 0.0))
    return worst(found)


def _held_back(problem: Problem, point: Point, column: int, side: int, width: float) -> bool:
    """Whether the tight terms stop this variable, however the scalars such as ρ move with it.

    By Farkas's lemma they do if their slopes, each with a sign that it may take, add up to it.
    """
    scalar, multipliers = ~problem.slacks(), point.multipliers
    scalar = scalar if problem.is_qp else scalar & ~problem.stand_ins
    scalar[: problem.n_values] = False
    rows, columns, slopes, _ = on_scalars = problem.terms.entries(scalar[problem.terms.columns])
    can_fall, can_rise = multipliers > problem.lower, multipliers < problem.upper
    held = can_fall & can_rise
    if (held & (on_scalars.counts() == 1))[rows[columns == column]].any():
        return True
    excess = problem.terms(point.z) - problem.tight_residuals(multipliers)
    size = scatter_max(rows, np.abs(slopes), len(held))
    tight = (size > 0) & (held | (np.where(can_fall, excess, -excess) <= width * size))
    used, keep = np.unique(columns), tight[rows]
    A = np.zeros((len(used), np.count_nonzero(tight)))
    A[np.searchsorted(used, columns[keep]), (np.cumsum(tight) - 1)[rows[keep]]] = slopes[keep]
    A = np.hstack([A[:, can_rise[tight]], -A[:, can_fall[tight]]])
    A /= np.abs(A).max(axis=1, keepdims=True, initial=TINY)
    return bool(A.size and nnls(A, side * (used == column))[1] <= CONE)
