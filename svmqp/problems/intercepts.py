"""Finds the b of g = ⟨w, φ⟩ + b, and notices a declaration that keeps it somewhere else.

Such a problem is solved and certified like any other, but g without its b would predict wrongly.
"""

import numpy as np
from scipy.sparse.linalg import lsqr

from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems.affine import Affine, scatter
from svmqp.problems.problem import Problem


def shift_factor(problem: Problem, column: int, n: int) -> float:
    """r if the values stand only as values + r·z[column], and otherwise 0."""
    rows, columns, entries, _ = problem.terms
    response, own = (
        scatter(rows, entries * which, problem.terms.size)
        for which in (columns < n, columns == column)
    )
    moved = np.abs(response) > 1e-12 * np.abs(response).max(initial=0)
    ratios = own[moved] / response[moved]
    return float(ratios[0]) if len(ratios) and np.ptp(ratios) <= 1e-9 * abs(ratios[0]) else 0.0


def checked_primal_intercept(problem: Problem, n: int) -> str:
    """What to do about an intercept that is not `f.b`; empty if there is none."""
    if problem.intercept is not None:
        factor = shift_factor(problem, problem.intercept, n)
        if factor and abs(factor - 1) > 1e-9:
            raise DeclarationError(
                f"The primal uses f.values + ({factor:g})·f.b, but predictions use f.values + f.b. "
                "Write it in that form; a threshold, as in f.values >= rho, is rho = -f.b."
            )
        return ""
    for block in problem.variables:
        scalar = block.size == 1 and not block.hidden and block.start >= problem.n_values
        if scalar and (factor := shift_factor(problem, block.start, n)):
            return (
                f"its variable {block.name} acts as the intercept, which has to be f.b. "
                f"Put {1 / factor:g} * f.b in its place"
            )
    return ""


def dual_intercept(equations: Affine, coef: Affine, dual: Problem) -> tuple[Array, int | None, str]:
    """The factor that makes a multiplier b, the equation that it belongs to, and what to do if
    several equations share that role.

    It is the one that fixes Σcoef, so that neither its sign nor a missing label can mislead.
    """
    scale = np.ones(equations.size)
    total = dual.ridge * coef.adjoint(np.ones(coef.size), dual.width)
    lengths = scatter(equations.rows, equations.values**2, equations.size)
    overlap = equations(total) - equations.offset
    parallel = overlap**2 > (1 - 1e-12) * lengths * (total @ total)
    if parallel.any():
        shares = np.divide(overlap, lengths, out=np.zeros(len(lengths)), where=parallel)
    else:
        shares = _combination(equations, lengths, total)
        # Equations such as coef = yα only rename the variables.
        renames = np.bincount(equations.rows, minlength=equations.size) <= 2
        if shares[~renames].any():
            shares[renames] = 0
    involved = np.flatnonzero(shares)
    if len(involved) == 1:
        scale[involved] = shares[involved]
        return scale, int(involved[0]), ""
    if len(involved):
        remedy = (
            f"{len(involved)} constraints of its dual together fix the sum of coef, so none of "
            "them gives the intercept. Restate them so that one equality fixes that sum"
        )
        return scale, None, remedy
    if any(block.name == "b" for block in dual.constraints):
        raise DeclarationError(
            'The dual\'s constraint labelled "b" does not fix the sum of the coef given to '
            "K.quad, so it cannot give the intercept. Check the signs of y in both."
        )
    return scale, None, ""


def _combination(equations: Affine, lengths: Array, total: Array) -> Array:
    """Factors with which the equations add up to `total`; zeros if there are none."""
    if equations.size < 2:
        return np.zeros(equations.size)
    unit = 1 / np.sqrt(np.where(lengths > 0, lengths, 1.0))
    columns = equations.times(unit).matrix(len(total)).T
    shares, _, _, missed, *_ = lsqr(columns, total, atol=1e-14, btol=1e-14, iter_lim=200)
    found = missed <= 1e-10 * np.linalg.norm(total)
    return np.where(found & (np.abs(shares) > 1e-9 * np.abs(shares).max()), shares * unit, 0.0)
