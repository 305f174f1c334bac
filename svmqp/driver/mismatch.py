"""Holds a hand-written dual to its primal, and says what differs."""

import numpy as np

from formulations.contract import Array
from svmqp.driver.certifying import Outcome
from svmqp.errors import DualMismatchError
from svmqp.problems.affine import scatter, scatter_max
from svmqp.problems.problem import Problem
from svmqp.problems.tolerances import JOINED, PROPORTIONAL

LENIENCE = 1000
"""Two optima may differ by this multiple of their residuals."""


def mismatch(primal: Outcome, problem: Problem, dual: Outcome | None) -> DualMismatchError | None:
    """`dual` is the optimum of the hand-written dual, whose simplified `problem` this is."""
    inputs = primal.reduction.inputs
    differences = _differences(primal.reduction.simplified, problem, inputs.data.rows)
    if dual is None:
        if not differences:  # The same problem, which rounding let only one reading certify.
            return None
        effect = "the primal has an optimum, but the dual has none"
    else:
        slack = LENIENCE * max(max(o.report.worst, o.report.floor, JOINED) for o in (primal, dual))
        mine, theirs = primal.report.primal_objective, dual.report.dual_objective
        values, others = (o.declared.z[o.reduction.simplified.model_values] for o in (primal, dual))
        drift = np.abs(values - others).max() if values.shape == others.shape else np.inf
        b = primal.declared.z[primal.reduction.simplified.functions[0].intercept]
        if abs(mine - theirs) > slack * max(abs(mine), abs(theirs), primal.norms[0]):
            effect = f"the primal's optimum is {mine:.9g}, and the dual's is {theirs:.9g}"
        elif drift > slack**0.5 * np.abs(np.append(values, b)).max():
            effect = f"their optima are equal, but their values of g differ by {drift:.3g}"
        else:
            return None
    return DualMismatchError(
        f"The declared dual of {type(inputs.formulation).__name__} is not the dual of its primal: "
        f"{effect}. {''.join(f'{line} ' for line in differences)}"
        "svmqp.derive_dual shows the primal's own dual.",
        differences=differences,
    )


def _profile(problem: Problem) -> dict[str, Array]:
    """What a dual says about each row, in terms that do not depend on how it was spelt."""
    losses, n = problem.row_losses, problem.n_rows
    least, most = problem.coef_range()
    count = np.maximum(np.bincount(losses.values, minlength=n), 1)
    return {
        "the lowest coef allowed": least[:, 0],
        "the highest coef allowed": most[:, 0],
        "the linear term, per unit of coef,": scatter(losses.values, losses.kink, n) / count,
        "the term added to K's diagonal": scatter(losses.values, losses.curvature, n) / count,
    }


def _constants(problem: Problem) -> Array:
    """Of the equalities, each divided by its largest factor on a coef."""
    slope = problem.slopes
    rows, columns, entries, _ = problem.terms.entries((slope > 0)[problem.terms.rows])
    size = scatter_max(columns, np.abs(entries) / slope[rows], problem.width)[problem.free_columns]
    costs = np.abs(problem.cost[problem.free_columns]) / problem.functions[0].ridge
    return np.sort(costs / np.where(size > 0, size, 1.0))


def _differences(primal: Problem, dual: Problem, rows: Array) -> list[str]:
    mine, theirs = ({f.name: f for f in problem.functions} for problem in (primal, dual))
    shapes = [{name: f.values.shape for name, f in own.items()} for own in (mine, theirs)]
    if shapes[0] != shapes[1]:
        return [f"Its coefficients have the shapes {shapes[1]}, but should have {shapes[0]}."]
    found = [
        f"K.quad has the factor {theirs[name].ridge / 2:g}, but {name}.norm2 has {f.ridge / 2:g}."
        for name, f in mine.items()
        if not np.isclose(f.ridge, theirs[name].ridge, rtol=PROPORTIONAL, atol=0)
    ]
    # With coupled values, one dual has too many spellings for a comparison row by row.
    if primal.n_values != primal.n_rows or not primal.functions[0].ridge:
        return found
    expected, declared = _constants(primal), _constants(dual)
    if len(expected) != len(declared):
        names = [v.name for v in primal.variables if v.start in primal.free_columns]
        found.append(
            f"It has {len(declared)} constraints beyond bounds, but the primal's free variables "
            f"({', '.join(names) or 'none'}) call for {len(expected)}."
        )
    elif not np.allclose(expected, declared, rtol=PROPORTIONAL, atol=0):
        found.append(f"Its equalities have the constants {declared}, but should have {expected}.")
    for (name, own), other in zip(_profile(primal).items(), _profile(dual).values(), strict=True):
        if len(wrong := np.flatnonzero(~np.isclose(own, other, rtol=PROPORTIONAL, atol=0))):
            found.append(
                f"On {len(wrong)} rows, {name} differs: on row {rows[wrong[0]]} it is "
                f"{other[wrong[0]] + 0.0:.6g}, but the primal gives {own[wrong[0]] + 0.0:.6g}."
            )
    return found
