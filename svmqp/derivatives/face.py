"""Solves the dual of a linearised problem, whose variables are given, free or one-sided."""

from dataclasses import replace

import numpy as np

from svmqp.certificate.report import INDEFINITE
from svmqp.derivatives.tolerances import ACCURACY, AGREED, PROXIMAL, REFINEMENTS
from svmqp.problems.dual import Dual, Level
from svmqp.problems.iterate import Iterate
from svmqp.runtime.clock import Clock
from svmqp.solvers.finish.active_set import Infeasible, Unbounded
from svmqp.solvers.finish.driver import finish
from svmqp.solvers.finish.indefinite import finish_indefinite
from svmqp.solvers.linear_step import solve_unbounded
from svmqp.solvers.pivoting import basic_variables
from svmqp.solving.certifying import Outcome


@np.errstate(all="ignore")
def solve_face(dual: Dual, level: float, singular: bool, outcome: Outcome) -> Iterate | None:
    """None if there is no optimum. Residuals are relative to the data, or to a higher `level`.

    It works on the variables that can move, and the equalities that have one.
    """
    whole = Iterate(dual, np.clip(0.0, dual.lower, dual.upper), np.zeros(len(dual.e)))
    if len(moving := np.flatnonzero(dual.lower < dual.upper)):
        part = dual.subset(moving, whole.x)
        used = np.flatnonzero(abs(part.E) @ np.ones(len(moving)))
        own = {name: getattr(part, name) for name in ("target", "curvature", "lower", "upper")}
        part = Dual.of(part.gram, part.M, part.m, part.E[used], part.e[used], **own)
        inner = Iterate(part, whole.x[moving], whole.y[used])
        unmet = part.typical_diagonal * (part.E @ inner.x - part.e) / part.equation_sizes
        level = np.abs(np.append(inner.gradient(), unmet)).max(initial=level)
        inner.dual = replace(part, level=Level(np.array([level]), np.zeros((1, 1))))
        try:
            if outcome.reduction.simplified.curves and part.curvature.all() and not part.bounded:
                solve_unbounded(inner, ACCURACY, Clock())
            exact = finish_indefinite if outcome.report.convexity == INDEFINITE else finish
            _proximal_finish(inner) if singular else exact(inner, ACCURACY, Clock())
        except (Infeasible, Unbounded):
            return None
        inner.refresh()
        if not inner.violations().max() <= AGREED * level:
            return None
        whole.x[moving], whole.y[used], whole.w = inner.x, inner.y, inner.w
    reach = (abs(dual.E) @ np.abs(whole.x) + np.abs(dual.e)) / dual.equation_sizes
    allowed = AGREED * reach.max(initial=level / dual.typical_diagonal) * dual.equation_sizes
    return whole if (np.abs(dual.E @ whole.x - dual.e) <= allowed).all() else None


def _proximal_finish(iterate: Iterate) -> None:
    """No bound stops a step along a flat direction here, which rounding alone would make huge."""
    dual = iterate.dual
    pull = PROXIMAL * np.maximum(dual.diagonal, dual.typical_diagonal) * (dual.curvature == 0)
    if dual.simplices:  # The finish sets an equality aside by a variable that has no curvature.
        pull[basic_variables(iterate, iterate.free(), np.ones(len(dual.e), bool))[1]] = 0
    for _ in range(REFINEMENTS):
        target = dual.target + pull * (before := iterate.x.copy())
        iterate.dual = replace(dual, curvature=dual.curvature + pull, target=target)
        finish(iterate, ACCURACY, Clock())
        if np.abs(pull * (iterate.x - before)).max() <= ACCURACY * dual.level(iterate.y):
            break
    iterate.dual = dual
