"""From a declared dual to its primal: variables and constraints change places."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems.affine import Affine, exact_solution, scatter
from svmqp.problems.problem import Block, Function, Problem
from svmqp.problems.tolerances import NEGLIGIBLE, PROPORTIONAL


def transposed(
    dual: Problem, coef: Affine, functions: Sequence[Function]
) -> tuple[Problem, Array, str]:
    """The primal; the variable of `dual` that each of its multipliers is; and, if no one equality
    gives the intercept, what to do about that. `coef` has an entry for each value."""
    terms, width, n = dual.terms, dual.width, coef.size
    force = coef.times(np.concatenate([np.full(f.values.size, f.ridge) for f in functions]))

    # A term on one variable alone is a bound, or a diagonal entry of the Hessian.
    equality = (dual.lower < 0) & (dual.curvature == 0)
    alone = (terms.counts() == 1) & ~equality
    idle = dual.lower == dual.upper
    row, column, a, _ = terms.entries((alone & ~idle)[terms.rows])
    zero_at, squared = -terms.offset[row] / a, dual.curvature[row] > 0
    lower, upper = np.full(width, -np.inf), np.full(width, np.inf)
    np.maximum.at(lower, column[~squared & (a < 0)], zero_at[~squared & (a < 0)])
    np.minimum.at(upper, column[~squared & (a > 0)], zero_at[~squared & (a > 0)])
    hessian = a[squared] ** 2 / dual.curvature[row[squared]]
    gain = scatter(column[squared], hessian * zero_at[squared], width) - dual.cost
    constant = -dual.constant - hessian @ zero_at[squared] ** 2 / 2

    # Any other term is an equality r(x) = s, with s a further variable unless it is zero.
    coupled = ~alone & ~idle
    equations = terms.only(coupled)
    slack = np.flatnonzero(~equality[coupled])
    slack_curvature = dual.curvature[coupled][slack]
    scale, functions, refusal = _with_intercepts(equations, force, functions, dual)
    equations = equations.times(scale)
    used = np.bincount(np.concatenate([terms.columns, coef.columns]), minlength=width) > 0
    keep = np.concatenate([used | (dual.cost != 0), np.ones(len(slack), bool)])
    residuals = Affine(
        np.concatenate([force.columns, equations.columns, width + np.arange(len(slack))]),
        np.concatenate([force.rows, n + equations.rows, n + slack]),
        np.concatenate([-force.values, -equations.values, scale[slack]]),
        np.concatenate([gain, np.zeros(len(slack))]),
    )

    variables = [Block("f.values", 0, (n,), hidden=True)]
    place = n + np.cumsum(coupled) - coupled
    for block in dual.constraints:
        if count := int(coupled[block.span].sum()):
            shape = block.shape if count == block.size else (count,)
            variables.append(block._replace(start=int(place[block.start]), shape=shape))
    constraints, start = [], 0
    for block in (*dual.variables, Block("slack of the dual", width, (len(slack),), hidden=True)):
        if keep[block.span].any():
            keep[block.span] = True
            constraints.append(block._replace(start=start))
            start += block.size
    inverse = np.divide(1, slack_curvature, out=np.zeros(len(slack)), where=slack_curvature > 0)
    primal = Problem(
        terms=residuals.only(keep).canonical(),
        lower=np.concatenate([lower, np.full(len(slack), -np.inf)])[keep],
        upper=np.concatenate([upper, np.where(slack_curvature > 0, np.inf, 0.0)])[keep],
        curvature=np.concatenate([scatter(column[squared], hessian, width), inverse])[keep],
        cost=np.concatenate([-force.offset, -equations.offset]),
        constant=float(constant),
        variables=tuple(variables),
        constraints=tuple(constraints),
        origin=np.arange(start),
        functions=tuple(functions),
    )
    return primal, np.flatnonzero(keep[:width]), refusal


def _with_intercepts(
    equations: Affine, force: Affine, functions: Sequence[Function], dual: Problem
) -> tuple[Array, list[Function], str]:
    """Also the factors that make the equations' multipliers into intercepts, and any refusal.

    An output's equation is the one that fixes its Σcoef, so neither a sign nor a label can mislead.
    """
    scale, found, refusal = np.ones(equations.size), [], ""
    for function in functions:
        own = []
        for values in function.values.T:
            total = force.adjoint(np.bincount(values, minlength=force.size), dual.width)
            shares = _shares(equations, total)
            if len(involved := np.flatnonzero(shares)) == 1:
                scale[involved] = shares[involved]
                own.append(force.size + involved[0])
            elif len(involved) and function is functions[0]:
                refusal = (
                    f"{len(involved)} constraints of its dual together fix the sum of coef, so "
                    "none of them gives the intercept. Restate them so that one equality fixes "
                    "that sum"
                )
        whole = len(own) == function.values.shape[1]
        found.append(replace(function, intercept=np.array([own])) if whole else function)
    labelled = any(block.name == "b" for block in dual.constraints)
    if labelled and not (refusal or len(found[0].intercept)):
        raise DeclarationError(
            'The dual\'s constraint labelled "b" does not fix the sum of the coef given to '
            "K.quad, so it cannot give the intercept. Check the signs of y in both."
        )
    return scale, found, refusal


def _shares(equations: Affine, total: Array) -> Array:
    """Factors with which the equations add up to `total`; zeros if there are none."""
    lengths = scatter(equations.rows, equations.values**2, equations.size)
    overlap = equations(total) - equations.offset
    parallel = overlap**2 > (1 - NEGLIGIBLE) * lengths * (total @ total)
    if parallel.any() or equations.size < 2:
        return np.where(parallel, overlap / np.where(parallel, lengths, 1.0), 0.0)
    unit = 1 / np.sqrt(np.where(lengths > 0, lengths, 1.0))
    shares = exact_solution(equations.times(unit).matrix(len(total)).T, total)
    if shares is None:
        return np.zeros(equations.size)
    shares = np.where(np.abs(shares) > PROPORTIONAL * np.abs(shares).max(), shares * unit, 0.0)
    # Equations such as coef = yα only rename the variables.
    renames = equations.counts() <= 2
    return shares * ~renames if shares[~renames].any() else shares
