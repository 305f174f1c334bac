"""A problem with smooth losses or norms of w, as the QP that agrees with it to second order.

    μ·h(u), a smooth loss          becomes a square, of curvature 1/(μ·h″(u))
    μ·‖w‖² or μ·‖w‖                adds 2μ or μ/‖w‖ to the function's ridge
    n = ‖w‖ᵖ, a norm's stand-in    becomes the equality  n′ = dn/d‖w‖² · 2·coefᵀz′

The two problems have the same linearised KKT conditions, and so the same derivatives.
"""

from dataclasses import replace

import numpy as np

from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.problem import Point, Problem


def expanded(problem: Problem, point: Point, norms: list[float]) -> Problem:
    """The QP at this point, but for the `norm_definitions`. `norms` has each function's ‖w‖²."""
    if problem.is_qp:
        return problem
    weights = problem.weights(point.multipliers)
    functions = tuple(
        replace(f, ridge=f.ridge_at(weights, norm2))
        for f, norm2 in zip(problem.functions, norms, strict=True)
    )
    has_dual = all(f.ridge or f.embedding.linear for f in functions)
    if not (problem.only_losses and _norms_only_in_bounds(problem) and has_dual):
        raise DeclarationError(
            "Derivatives cover QPs, smooth losses in the objective, f.norm2 anywhere, and a bound "
            "on f.norm that is tight. This declaration has another cone, or a smooth function in a "
            "constraint. Take differences of separate solves."
        )
    return replace(problem.quadratic_at(point.z), functions=functions)


def _norms_only_in_bounds(problem: Problem) -> bool:
    """Whether each unsquared ‖w‖ has no cost, and stands alone in its terms.

    A ridge curves along w too, which ‖w‖ does not. That is harmless only if a bound holds ‖w‖.
    """
    norms = [column for f in problem.functions for column, power in f.norms if power == 1]
    terms = problem.terms.rows[np.isin(problem.terms.columns, norms)]
    alone = problem.terms.counts()[terms] <= 1
    return bool(alone.all() and not problem.cost[norms].any())


def norm_definitions(problem: Problem, point: Point, norms: list[float]) -> tuple[Affine, Array]:
    """The linearised definition of each stand-in n for a power of ‖w‖.

    Returns:
        The terms  dn/d‖w‖² · 2·coefᵀz′ − n′,  which must be zero; and the slopes dn/d‖w‖², as
        stand-ins × functions.
    """
    terms = []
    slopes = []
    for j, (f, norm2) in enumerate(zip(problem.functions, norms, strict=True)):
        if not f.ridge:
            continue
        for column, power in f.norms:
            slope = 1.0 if power == 2 else 0.5 / (norm2**0.5 or np.inf)
            columns = np.append(f.columns, column)
            entries = np.append(2 * slope * point.coef[f.columns], -1.0)
            term = Affine(np.zeros(len(entries), np.intp), columns, entries, np.zeros(1))
            terms.append(term.canonical())
            slopes.append(np.where(np.arange(len(norms)) == j, slope, 0.0))
    return Affine.stack(terms), np.reshape(slopes, (-1, len(norms)))


def loss_slopes(problem: Problem, arguments: Array) -> Array:
    """The multiplier μ·h′(u) of each smooth loss at these arguments, and zero for other terms."""
    slopes = np.zeros(problem.terms.size)
    for loss, terms, columns in problem.curves:
        assert loss
        slopes[terms] = problem.cost[columns] * loss.derivatives(arguments[terms])[0]
    return slopes
