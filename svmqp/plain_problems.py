"""Either side of a formulation as a plain cvxpy problem, whether it is declared or derived."""

from collections.abc import Mapping
from typing import Any

import cvxpy as cp

from formulations import Formulation
from svmqp.driver.explicit import explicit_problem
from svmqp.driver.nonconvex.concave_convex import final_convex
from svmqp.driver.options import Options
from svmqp.problems.arguments.inputs import prepare
from svmqp.runtime.threads import computing


def problem(
    formulation: Formulation,
    X: Any,
    y: Any = None,
    kernel: Any = None,
    side: str = "auto",
    sample_weight: Any = None,
    extras: Mapping[str, Any] | None = None,
) -> cp.Problem:
    """The declaration as a plain cvxpy problem, to print, edit or give to any solver.

    A kernel primal is written on a factor of K. "auto" is the primal, if there is one. A dual that
    is not declared is that of `derive_dual`. With `convex = False` it is the final convex problem,
    which takes a solve to find.
    """
    with computing():
        inputs = prepare(formulation, X, y, kernel, sample_weight, extras)
        side = Options(side).side
        if side == "dual" and not formulation.declares("dual"):
            from svmqp.statements.derived_dual import DerivedDual  # SymPy is slow to import.

            return DerivedDual(inputs).problem
        return explicit_problem(final_convex(inputs), side)
