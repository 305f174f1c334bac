"""A point of one problem as a point of another that has the same functions."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from formulations.contract import Array
from svmqp.problems.dual import columns
from svmqp.problems.iterate import Iterate
from svmqp.problems.problem import Block, Point, Problem, named
from svmqp.problems.tolerances import NEGLIGIBLE, SAME, SINGULAR
from svmqp.reductions.chain import Reduction

CORRECTION_STEPS = 100
"""Of the least-squares correction to multipliers that couple values; it is only a start."""
APART = 1e-6
"""Closer kinks, as in a tube of no width, are one, and their multipliers need not cancel."""


def by_name(reduction: Reduction, point: Point) -> tuple[dict[str, Array], dict[str, Array]]:
    """The variables and multipliers of a simplified point; its slacks need not be right."""
    problem, point = reduction.declaration.problem, reduction.declared_point(point, exact=True)
    variables = named(problem.variables, point.z)
    for function in problem.functions:
        if len(function.intercept):
            name = "b" if function is problem.functions[0] else f"{function.name}.b"
            variables[name] = point.z[function.intercept].reshape(function.shape)
    return variables, named(problem.constraints, point.multipliers)


def restated(iterate: Iterate, source: Reduction, target: Reduction) -> Iterate:
    """With the least multipliers that give the same coef."""
    point, functions = source.simplified_point(iterate), source.simplified.functions
    coefs = {f.name: point.coef[f.values] for f in functions}
    weights = {f.name: w for f, w in zip(functions, point.w, strict=True) if w is not None}
    same = point.multipliers if source is target else None
    return iterate_with(target, coefs, weights, *by_name(source, point), same)


def iterate_with(
    reduction: Reduction,
    coefs: Mapping[str, Array],
    weights: Mapping[str, Array],
    variables: Mapping[str, Array],
    multipliers: Mapping[str, Array],
    simplified: Array | None = None,
) -> Iterate:
    """The point with these coefficients, whatever made them; it is outside the box if they say so.

    Args:
        coefs, weights: By function, as far as they are known, with a column for each output.
        variables, multipliers: By name. The multipliers matter only for terms that couple values.
        simplified: In their place, the multipliers of the simplified problem.
    """
    declared, problem = reduction.declaration.problem, reduction.simplified
    z = _vector(declared.variables, variables, declared.width)
    given = _vector(declared.constraints, multipliers, declared.terms.size)
    point = reduction.simplify(Point(z, given, np.empty(0), ()))
    if simplified is None or len(simplified) != problem.terms.size:
        simplified = point.multipliers
    wanted = np.full(problem.n_values, np.nan)
    for function in problem.functions:
        own = coefs.get(function.name, np.empty((0, 1)))[: len(function.values)]
        if own.shape[1] == function.values.shape[1]:
            wanted[function.values[: len(own)]] = own
    found = _multipliers_for(problem, wanted, np.clip(simplified, problem.lower, problem.upper), z)
    coef = problem.coef(found)
    w = [weights[f.name] if f.name in weights else f.weights_from(coef) for f in problem.functions]
    iterate = reduction.iterate_at(replace(point, multipliers=found, coef=coef, w=tuple(w)))
    if iterate.dual.M.in_kernel.any():
        _meet_equalities(iterate)
    return iterate


def _vector(blocks: tuple[Block, ...], known: Mapping[str, Array], length: int) -> Array:
    vector = np.zeros(length)
    for block in blocks:
        if block.name in known and np.shape(known[block.name]) == block.shape:
            vector[block.span] = np.ravel(known[block.name], order="F")
    return vector


def _multipliers_for(problem: Problem, wanted: Array, multipliers: Array, z: Array) -> Array:
    """These multipliers, changed so that they give the wanted coef wherever that is not NaN.

    The free variables in z, such as thresholds, say where each term has its kink.
    """
    losses, multipliers = problem.row_losses, multipliers.copy()
    losses = losses._replace(kink=-problem.terms(z)[losses.terms] / losses.slope)
    losses = type(losses)(*(part[~np.isnan(wanted[losses.values])] for part in losses))
    per_multiplier = -losses.slope / problem.ridges[losses.values]
    # Start at the highest kink that can raise the coef. A term with a lower kink then lowers it.
    highest = np.full(problem.n_values, -np.inf)
    np.maximum.at(highest, losses.values[losses.upper > 0], losses.kink[losses.upper > 0])
    passed = highest[losses.values] - losses.kink > APART * np.abs(losses.kink).max(initial=0)
    x = np.clip(0.0, losses.lower, losses.upper)
    x = np.where(passed & np.isfinite(losses.lower), losses.lower, x)
    multipliers[losses.terms] = x / per_multiplier
    missing = np.nan_to_num(wanted - problem.coef(multipliers))

    coupled = ~np.isnan(wanted)
    coupled[losses.values] = False
    if (np.abs(missing[coupled]) > NEGLIGIBLE * np.abs(wanted[coupled]).max(initial=0)).any():
        A = problem.value_terms.matrix(problem.n_values)[:, coupled]
        force = -(missing * problem.ridges)[coupled]
        multipliers += lsqr(A.T, force, atol=SINGULAR, btol=SINGULAR, iter_lim=CORRECTION_STEPS)[0]
        for bound in (problem.lower, problem.upper):
            close = np.abs(multipliers - bound) <= NEGLIGIBLE * np.abs(multipliers).max()
            multipliers[close] = bound[close]
        missing = np.nan_to_num(wanted - problem.coef(multipliers))

    # A value's terms take up its coef in the order of their kinks, and the last takes the rest.
    for sign, bound in ((1, losses.upper), (-1, losses.lower)):
        waiting = np.flatnonzero(sign * missing[losses.values] > 0)
        waiting = waiting[np.lexsort((-sign * losses.kink[waiting], losses.values[waiting]))]
        while len(waiting):
            values = losses.values[waiting]
            first = np.append(True, values[1:] != values[:-1])
            turn, last = waiting[first], np.append(first[1:], True)[first]
            aim = x[turn] + missing[values[first]]
            over = sign * (aim - bound[turn])
            full = (np.abs(over) <= SAME * np.abs(aim)) | ((over > 0) & ~last)
            x[turn], waiting = np.where(full, bound[turn], aim), waiting[~first]
            missing[values[first]] = np.where(over > SAME * np.abs(aim), aim - x[turn], 0.0)
    own = x / per_multiplier + 0.0
    for bound in (problem.lower[losses.terms], problem.upper[losses.terms]):
        own = np.where(x == bound * per_multiplier, bound, own)
    multipliers[losses.terms] = own
    return multipliers


def _meet_equalities(iterate: Iterate) -> None:
    """By the variables that serve only them, as far as their bounds allow."""
    dual, x = iterate.dual, iterate.x
    if len(spare := np.flatnonzero(~dual.M.in_kernel)) and len(dual.e):
        E, missing = columns(dual.E, spare), dual.e - dual.E @ x
        if sparse.issparse(E):
            step = lsqr(E, missing, atol=SINGULAR, btol=SINGULAR, iter_lim=CORRECTION_STEPS)[0]
        else:
            step = np.linalg.lstsq(E, missing)[0]
        new = x[spare] + step
        new[np.abs(new) <= SAME * ((abs(dual.E) @ np.abs(x)) / dual.equation_sizes).max()] = 0
        x[spare] = np.clip(new, dual.lower[spare], dual.upper[spare])
