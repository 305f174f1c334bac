"""Solves the dual of a linearised problem, whose variables are given, free or one-sided."""

from dataclasses import replace

import numpy as np

from svmqp.certificate.report import INDEFINITE
from svmqp.derivatives.tolerances import ACCURACY, AGREED, PROXIMAL
from svmqp.driver.certifying import Outcome
from svmqp.problems.dual import Dual, Level
from svmqp.problems.iterate import Iterate
from svmqp.runtime.clock import Clock
from svmqp.solvers.finish import finish
from svmqp.solvers.indefinite import finish_indefinite
from svmqp.solvers.newton.rays import Infeasible, Unbounded


@np.errstate(all="ignore")
def solve_face(dual: Dual, level: float, singular: bool, outcome: Outcome) -> Iterate | None:
    """None if there is no optimum. Residuals are relative to the data, or to a higher `level`.

    It works on the variables that can move, and the equalities that have one.
    """
    whole = Iterate(dual, np.clip(0.0, dual.lower, dual.upper), np.zeros(len(dual.e)))
    if len(moving := np.flatnonzero(dual.lower < dual.upper)):
        part = dual.subset(moving, whole.x)
        used = np.flatnonzero(abs(part.E) @ np.ones(len(moving)))
        terms = {name: getattr(part, name) for name in ("target", "curvature", "lower", "upper")}
        part = Dual.of(part.gram, part.M, part.m, part.E[used], part.e[used], **terms)
        start = Iterate(part, whole.x[moving], whole.y[used])
        unmet = part.typical_diagonal * (part.E @ start.x - part.e) / part.equation_sizes
        size = float(np.abs(np.append(start.gradient(), unmet)).max())
        level = max(level, size)
        # Data that are only rounding error may have no optimum. The start is then as good.
        inner = _optimum(start, size, singular, outcome.report.convexity == INDEFINITE) or start
        if not inner.violations().max() <= AGREED * level:
            return None
        whole.x[moving] = inner.x
        whole.y[used] = inner.y
        whole.w = inner.w
    reach = (abs(dual.E) @ np.abs(whole.x) + np.abs(dual.e)) / dual.equation_sizes
    allowed = AGREED * reach.max(initial=level / dual.typical_diagonal) * dual.equation_sizes
    return whole if (np.abs(dual.E @ whole.x - dual.e) <= allowed).all() else None


def _optimum(start: Iterate, size: float, singular: bool, indefinite: bool) -> Iterate | None:
    """By Newton's method, to an accuracy that is relative to the `size` of the data."""
    dual = start.dual
    # No bound stops a step along a flat direction here, which rounding alone would make huge.
    least = PROXIMAL * np.maximum(dual.diagonal, dual.typical_diagonal) if singular else 0.0
    curvature = np.where(dual.curvature > 0, dual.curvature, least)
    level = Level(np.array([size]), np.zeros((1, 1)))
    iterate = Iterate(replace(dual, curvature=curvature, level=level), start.x, start.y)
    try:
        (finish_indefinite if indefinite else finish)(iterate, ACCURACY, Clock())
    except (Infeasible, Unbounded):
        return None
    iterate.dual = dual
    iterate.refresh()
    return iterate
