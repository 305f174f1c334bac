"""Directions along which the objective falls for ever."""

import numpy as np

from formulations.contract import Array
from formulations.errors import NoSolutionError
from svmqp.kernels.gram import dense
from svmqp.problems.dual import columns as columns_of
from svmqp.problems.iterate import Iterate
from svmqp.problems.problem import Problem
from svmqp.reductions.dualisation import Dualisation
from svmqp.solvers.curved import tuning
from svmqp.solvers.tuning import MOST_DENSE_FEATURES, RANK

NOT_ATTAINED = (
    "The infimum is not attained: the loss keeps falling as the variables grow without limit, as "
    "it does when a hyperplane separates some rows and nothing penalises w. Add f.norm2 or another "
    "penalty to the objective."
)


def require_attained(step: Dualisation, iterate: Iterate) -> None:
    """Rows whose slopes have all but vanished pass the certificate however far they might go on.
    So try the part of the free variables that only such rows see."""
    dual, size = step.reduced, np.abs(iterate.x)
    faded = size <= tuning.FADED * size.max()
    falling = any(c.loss and c.loss.limit and faded[c.terms].any() for c in step.problem.curves)
    if falling and 0 < len(dual.e) <= MOST_DENSE_FEATURES:
        E = columns_of(dual.E, np.flatnonzero(~faded)) / dual.equation_sizes[:, None]
        values, vectors = np.linalg.eigh(dense(E @ E.T))
        unseen = vectors[:, values <= RANK * values.max()]
        dy = unseen @ ((iterate.y * dual.equation_sizes) @ unseen)
        if (
            np.abs(dy @ (dual.E / dual.equation_sizes[:, None])).max()
            > tuning.FADED * np.abs(dy).max()
        ):
            require_no_free_ray(step, dy / dual.equation_sizes)


def require_no_free_ray(step: Dualisation, dy: Array) -> None:
    """Along this change in the multipliers of the dual's equalities."""
    dual = step.reduced
    rise = dy @ dual.E
    moves = np.abs(dy) * dual.equation_sizes > tuning.RAY * np.abs(rise).max()
    require_no_ray(step.problem, rise, step.scale, dual.e * step.ridge * dy * moves)


def require_no_ray(problem: Problem, rate: Array, unit: Array, costs: Array) -> None:
    """Along a direction that leaves w's penalty alone, each residual moves at this `rate` in its
    `unit`, and the variables add these `costs`. Raise if the objective falls for ever."""
    change = rate * unit
    rise, fall, falls_for_ever = problem.upper.copy(), problem.lower.copy(), np.zeros(len(change))
    for loss, terms, columns in problem.curves:
        if loss:
            weight = np.where(problem.degrees[columns], np.inf, problem.cost[columns])
            least, most = (
                np.where(weight > 0, weight * end, 0) if end else 0 for end in loss.slopes
            )
            rise[terms], fall[terms] = np.minimum(rise[terms], most), np.maximum(fall[terms], least)
            falls_for_ever[terms] = loss.limit * change[terms] * problem.cost[columns]
    moves = np.abs(rate) > tuning.RAY * np.abs(rate).max()
    parts = np.append(np.where(change > 0, rise, fall)[moves] * change[moves], costs)
    if not moves.any() or not np.isfinite(parts).all():
        return
    slope, rounding = parts.sum(), tuning.RAY * np.abs(parts).sum()
    if slope < -rounding:
        raise NoSolutionError(
            "The primal is unbounded: its objective falls without limit. Check the signs and costs "
            "of its free variables."
        )
    if slope <= rounding and (falls_for_ever[moves] > 0).any():
        raise NoSolutionError(NOT_ATTAINED)


def has_faded(problem: Problem, z: Array) -> bool:
    """Whether nothing holds w, and it has gone so far that a falling loss has no slope left.

    Inside another atom, as under a maximum, no ray tells whether that loss still counts.
    """
    if any(f.ridge or f.norms or len(f.weights) for f in problem.functions):
        return False
    r, falling = problem.terms(z), [c for c in problem.curves if c.loss and c.loss.limit]
    return any(np.abs(curve.slope(r[curve.terms])).max() < tuning.NEAR for curve in falling)
