"""Solves a member of `SmallDuals` that has many rows, short ones, and curvature everywhere."""

import numpy as np

from svmqp.kernels.gram import Gram
from svmqp.problems.dual_form.coefficient_map import SelectionMap
from svmqp.problems.dual_form.dual import Dual
from svmqp.problems.small_duals import (
    CURVATURE,
    EQUALITIES,
    IN_KERNEL,
    LOWER,
    TARGET,
    UPPER,
    Optima,
    SmallDuals,
    merged,
)
from svmqp.problems.tolerances import NEGLIGIBLE
from svmqp.runtime.clock import Clock
from svmqp.solvers.batch.reviewing import REFINED
from svmqp.solvers.descent.strongly_convex import descend_to_optimum
from svmqp.solvers.feasible_start import cold_start
from svmqp.solvers.native import suits_normal_equations
from svmqp.solvers.newton.finite import finite_newton


def optimum_on_features(gram: Gram, duals: SmallDuals, clock: Clock) -> Optima | None:
    """The optimum of a batch of one member, with its w; None if its method gives up.

    That is Newton's method on few features, and descent on many sparse ones.
    """
    if not duals.terms[CURVATURE].all():
        return None
    by_newton = suits_normal_equations(gram.features, len(gram.diag))
    # Descent is slow to share a multiplier out among equal rows.
    distinct, spread = merged(duals, None if by_newton else gram.copies)
    dual = _as_dual(gram, distinct)
    if by_newton:
        iterate = finite_newton(cold_start(dual), NEGLIGIBLE, clock)
    else:
        iterate = descend_to_optimum(cold_start(dual), REFINED, clock)
    if iterate is None or iterate.w is None:
        return None

    # The curvature makes x unique, and y is if the free variables' columns of E span its space.
    holding_y = dual.E * iterate.free()
    unique = np.linalg.matrix_rank(holding_y @ holding_y.T, hermitian=True) == len(dual.e)
    return Optima(
        x=spread(iterate.x),
        values=(gram.features @ iterate.w)[duals.points] * duals.terms[IN_KERNEL],
        y=iterate.y[None],
        level=np.array([iterate.level()]),
        steps=np.array([clock.iterations]),
        unique=np.array([unique]),
        w=iterate.w[None],
    )


def _as_dual(gram: Gram, duals: SmallDuals) -> Dual:
    """The batch's one member, in the form that the native methods take."""
    _, points, terms, (e,) = duals
    n = len(gram.diag)
    return Dual.of(
        gram,
        SelectionMap(points, terms[IN_KERNEL] > 0, n),
        np.zeros(n),
        terms[EQUALITIES:],
        e,
        target=terms[TARGET],
        curvature=terms[CURVATURE],
        lower=terms[LOWER],
        upper=terms[UPPER],
    )
