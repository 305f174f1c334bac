"""Checks the range that is reported for the intercept, by other means than those that found it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from formulations.contract import Array
from svmqp.certificate.checker import Checked
from svmqp.certificate.independent import INTERVAL, faults_beyond, only_worst, outright_fault
from svmqp.certificate.report import Condition
from svmqp.certificate.tolerances import CONE, END_RESIDUAL, SAME_EVALUATION
from svmqp.problems.general_form.affine import scatter_max
from svmqp.problems.general_form.problem import Point, Problem
from svmqp.problems.tolerances import TINY


def interval_faults(
    problem: Problem,
    point: Point,
    interval: tuple[Array, Array],
    ends: Sequence[Array],
    checked: Checked,
    check: Callable[[Point], Checked],
) -> list[Condition]:
    """Test that optimal points reach both ends of the interval, and that b can go no further.

    Args:
        ends: The z of the points that are said to reach the ends.
        checked: The verdict on `point`.
        check: Gives the verdict on another point.
    """
    columns = problem.functions[0].intercept.ravel()
    if not (len(columns) and problem.in_use[columns].all()):
        return []
    report = checked.report
    points = np.array([point.z, *ends])
    reached = points[:, columns]
    allowed = END_RESIDUAL * checked.level * max(report.worst, report.floor)
    allowed += SAME_EVALUATION * np.abs(reached).max()
    # `_is_blocked` keeps slacks still, so with any it cannot show that b is free.
    can_show_freedom = len(columns) == 1 and not problem.slacks()[problem.free_columns].any()

    faults = []
    for side, limits in zip((-1, 1), interval, strict=True):
        furthest = (side * reached).argmax(axis=0)
        # An end that is infinite needs only a point on the way there.
        on_the_way = np.isinf(limits) & (furthest > 0)
        shortfall = np.where(on_the_way, 0, limits - points[furthest, columns])
        faults += faults_beyond(INTERVAL, "b", shortfall, allowed, checked.level)
        for z, column, finite in zip(points[furthest], columns, np.isfinite(limits), strict=True):
            if not (finite or can_show_freedom):
                continue
            if _is_blocked(problem, replace(point, z=z), column, side, allowed) != finite:
                faults.append(outright_fault(INTERVAL, "b"))

    for z in ends:
        at_end = check(replace(point, z=z)).report
        if at_end.worst > max(at_end.tol, at_end.floor, END_RESIDUAL * report.worst):
            faults.append(Condition(INTERVAL, "b", at_end.worst, 0.0))
    return only_worst(faults)


def _is_blocked(problem: Problem, point: Point, column: int, side: int, allowed: float) -> bool:
    """Whether the tight terms stop z[column] on this side, however the scalars such as ρ move.

    By Farkas's lemma they do if their gradients, each with a sign that its multiplier may move in,
    have a nonnegative combination that is side·e_column. A term within `allowed` counts as tight.
    """
    is_scalar = ~problem.slacks()
    if not problem.is_qp:
        is_scalar &= ~problem.stand_ins
    is_scalar[: problem.n_values] = False
    on_scalars = problem.terms.entries(is_scalar[problem.terms.columns])
    rows, columns, slopes, _ = on_scalars

    can_fall = point.multipliers > problem.lower
    can_rise = point.multipliers < problem.upper
    between = can_fall & can_rise
    fixes_its_scalar = between & (on_scalars.counts() == 1)
    if fixes_its_scalar[rows[columns == column]].any():
        return True

    excess = problem.terms(point.z) - problem.tight_residuals(point.multipliers)
    slack = np.where(can_fall, excess, -excess)
    size = scatter_max(rows, np.abs(slopes), len(between))
    tight = (size > 0) & (between | (slack <= allowed * size))

    scalars = np.unique(columns)
    tight_rows, tight_columns, tight_slopes, _ = on_scalars.only(tight)
    gradients = np.zeros((len(scalars), np.count_nonzero(tight)))
    gradients[np.searchsorted(scalars, tight_columns), tight_rows] = tight_slopes
    generators = np.hstack([gradients[:, can_rise[tight]], -gradients[:, can_fall[tight]]])
    if not generators.size:
        return False
    generators /= np.abs(generators).max(axis=1, keepdims=True, initial=TINY)
    _, distance = nnls(generators, np.where(scalars == column, side, 0))
    return bool(distance <= CONE)
