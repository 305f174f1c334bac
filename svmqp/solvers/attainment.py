"""Smooth losses that fall for ever, so that the primal has an infimum and no optimum."""

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import dense
from svmqp.problems.dual_form.dual import columns
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.tolerances import NEGLIGIBLE
from svmqp.reductions.dualisation import Dualisation
from svmqp.solvers.general.rays import ROUNDING, require_no_descent

FADED = 1e-7
"""A multiplier under this share of the largest may belong to a row that is on its way out."""
MOST_EQUALITIES = 1000
"""With more, the eigenvectors that `require_attained` needs would take seconds."""


def require_attained(step: Dualisation, iterate: Iterate) -> None:
    """Raise `NoSolutionError` if the iterate is on its way along a ray, and near no optimum.

    Rows whose slopes have all but vanished pass the certificate however far they might go on. So
    the part of the free variables that only such rows see is tried as a ray.
    """
    dual = step.reduced
    faded = np.abs(iterate.x) <= FADED * np.abs(iterate.x).max()
    falling = [curve for curve in step.problem.curves if curve.loss and curve.loss.limit]
    has_faded_rows = any(faded[curve.terms].any() for curve in falling)
    if not (has_faded_rows and 0 < len(dual.e) <= MOST_EQUALITIES):
        return
    E = dual.E / dual.equation_sizes[:, None]
    seen = columns(dual.E, np.flatnonzero(~faded)) / dual.equation_sizes[:, None]
    values, vectors = np.linalg.eigh(dense(seen @ seen.T))
    unseen = vectors[:, values <= NEGLIGIBLE * values.max()]
    dy = unseen @ ((iterate.y * dual.equation_sizes) @ unseen)
    if np.abs(dy @ E).max() > FADED * np.abs(dy).max():
        require_no_free_ray(step, dy / dual.equation_sizes)


def require_no_free_ray(step: Dualisation, dy: Array) -> None:
    """Raise `NoSolutionError` if the primal objective falls for ever along dy.

    That is a change in the primal's free variables, which are the multipliers of Ex = e.
    """
    dual = step.reduced
    rise = dy @ dual.E
    least = ROUNDING * np.abs(rise).max()
    rates = np.where(np.abs(rise) > least, rise * step.scale, 0.0)
    costs = np.where(np.abs(dy) * dual.equation_sizes > least, dual.e * step.ridge * dy, 0.0)
    if rates.any():
        require_no_descent(step.problem, rates, costs, ROUNDING)
