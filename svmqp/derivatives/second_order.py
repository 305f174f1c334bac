"""A problem with smooth losses or norms of w, as the QP that agrees with it to second order."""

from dataclasses import replace

import numpy as np

from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems.affine import Affine
from svmqp.problems.problem import Point, Problem


def expanded(problem: Problem, point: Point, norms: list[float]) -> Problem:
    """Each loss becomes a square, and each function takes the ridge that acts as its norms do."""
    if problem.is_qp:
        return problem
    weights, (rows, columns, _, _) = problem.weights(point.multipliers), problem.terms
    pairs = zip(problem.functions, norms, strict=True)
    functions = tuple(replace(f, ridge=f.ridge_at(weights, norm2)) for f, norm2 in pairs)
    # A ridge curves along w too, which ‖w‖ does not. That is harmless only if a bound holds ‖w‖.
    lengths = [column for f in functions for column, power in f.norms if power == 1]
    beside = problem.terms.counts()[rows[np.isin(columns, lengths)]] > 1
    bounded = not (beside.any() or problem.cost[lengths].any())
    if not (
        problem.only_losses and bounded and all(f.ridge or f.embedding.linear for f in functions)
    ):
        raise DeclarationError(
            "Derivatives cover QPs, smooth losses in the objective, f.norm2 anywhere, and a bound "
            "on f.norm that is tight. This declaration has another cone, or a smooth function in a "
            "constraint. Take differences of separate solves."
        )
    return replace(problem.quadratic_at(point.z), functions=functions)


def definitions(problem: Problem, point: Point, norms: list[float]) -> tuple[Affine, Array]:
    """A term for each stand-in for a norm, which is zero if that moves as the norm does; and the
    slope of each norm in each function's ‖w‖²."""
    parts, slopes = [], []
    for j, (f, norm2) in enumerate(zip(problem.functions, norms, strict=True)):
        for column, power in f.norms if f.ridge else ():
            slope = 1.0 if power == 2 else 0.5 / (norm2**0.5 or np.inf)
            entries = np.append(2 * slope * point.coef[f.columns], -1.0)
            own = Affine(
                np.zeros(len(entries), np.intp), np.append(f.columns, column), entries, np.zeros(1)
            )
            parts.append(own.canonical())
            slopes.append(slope * (np.arange(len(norms)) == j))
    return Affine.stack(parts), np.reshape(slopes, (-1, len(norms)))


def loss_slopes(problem: Problem, arguments: Array) -> Array:
    """The multiplier of each smooth loss at these arguments, and zero for other terms."""
    slopes = np.zeros(problem.terms.size)
    for loss, terms, columns in problem.curves:
        assert loss
        slopes[terms] = problem.cost[columns] * loss.derivatives(arguments[terms])[0]
    return slopes
