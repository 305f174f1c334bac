"""Solves a member of `SmallDuals` that has many rows, few features and curvature everywhere."""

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
)
from svmqp.problems.tolerances import NEGLIGIBLE
from svmqp.runtime.clock import Clock
from svmqp.solvers.feasible_start import cold_start
from svmqp.solvers.newton.finite import finite_newton


def optimum_on_features(gram: Gram, duals: SmallDuals, clock: Clock) -> Optima | None:
    """The optimum of a batch of one member, with its w; None if `finite_newton` finds none."""
    _, points, terms, (e,) = duals
    if not terms[CURVATURE].all():
        return None
    n = len(gram.diag)
    dual = Dual.of(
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
    iterate = finite_newton(cold_start(dual), NEGLIGIBLE, clock)
    if iterate is None or iterate.w is None:
        return None
    # The curvature makes x unique, and y is if the free variables' columns of E span its space.
    holding_y = dual.E * iterate.free()
    unique = np.linalg.matrix_rank(holding_y @ holding_y.T, hermitian=True) == len(e)
    return Optima(
        x=iterate.x,
        values=iterate.values,
        y=iterate.y[None],
        level=np.array([iterate.level()]),
        steps=np.array([clock.iterations]),
        unique=np.array([unique]),
        w=iterate.w[None],
    )
