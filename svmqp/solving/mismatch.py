"""Holds a hand-written dual to its primal, and says what differs."""

import numpy as np

from formulations.contract import Array
from formulations.errors import InputError
from svmqp.errors import DualMismatchError
from svmqp.problems.affine import scatter
from svmqp.solving.model import Model
from svmqp.solving.solution import Solution


def require_same_optimum(
    primal: Model, solution: Solution, dual: Model, declared: Solution | InputError
) -> None:
    """`declared` is the outcome of solving the hand-written dual by itself."""
    if isinstance(declared, InputError):
        if not (differences := _differences(primal, dual)):
            return  # The same problem, which rounding let one reading certify and not the other.
        effect = "the primal has an optimum, but the dual has none"
    else:
        slack = 1000 * max(
            solution.kkt.worst, solution.kkt.floor, declared.kkt.worst, declared.kkt.floor, 1e-10
        )
        mine, theirs = solution.primal_objective, declared.dual_objective
        size = max(abs(mine), abs(theirs), solution.norm2)
        drift = np.nanmax(np.abs(solution.values - declared.values))
        if abs(mine - theirs) > slack * size:
            effect = f"the primal's optimum is {mine:.9g}, and the dual's is {theirs:.9g}"
        elif drift > slack**0.5 * max(np.nanmax(np.abs(solution.values)), abs(solution.b)):
            effect = f"their optima are equal, but their values of g differ by {drift:.3g}"
        else:
            return
        differences = _differences(primal, dual)
    error = DualMismatchError(
        f"The declared dual of {type(primal.inputs.formulation).__name__} is not the dual of its "
        f"primal: {effect}. {''.join(f'{line} ' for line in differences)}"
        "svmqp.derive_dual shows the primal's own dual.",
        differences=differences,
    )
    error.best = solution
    raise error


def _profile(model: Model) -> dict[str, Array]:
    """What a dual says about each row, in terms that do not depend on how it was spelt."""
    dual, n = model.dual, model.inputs.data.n
    form, own = dual.unmerged, dual.row >= 0
    rows = dual.row[own]
    base = -dual.reduced.cost[:n] / dual.ridge
    count = np.maximum(np.bincount(rows, minlength=n), 1)
    return {
        "the lowest coef allowed": base + scatter(rows, form.lower[own], n),
        "the highest coef allowed": base + scatter(rows, form.upper[own], n),
        "the linear term, per unit of coef,": scatter(
            rows, (-dual.reduced.terms.offset / dual.scale)[own], n
        )
        / count,
        "the term added to K's diagonal": scatter(rows, form.curvature[own], n) / count,
    }


def _differences(primal: Model, dual: Model) -> list[str]:
    found = []
    if not np.isclose(primal.program.ridge, dual.program.ridge, rtol=1e-9, atol=0):
        found.append(
            f"K.quad has the factor {dual.program.ridge / 2:g}, "
            f"but f.norm2 has {primal.program.ridge / 2:g}."
        )
    expected, declared = primal.form, dual.form
    if len(expected.e) != len(declared.e):
        names = [v.name for v in primal.program.variables if v.start in primal.dual.columns]
        found.append(
            f"It has {len(declared.e)} constraints beyond bounds, but the primal's free variables "
            f"({', '.join(names) or 'none'}) call for {len(expected.e)}."
        )
    else:
        sides = [np.sort(np.abs(form.e) / form.equation_sizes) for form in (expected, declared)]
        if not np.allclose(sides[0], sides[1], rtol=1e-9, atol=0):
            found.append(
                f"Its equalities have the constants {sides[1]}, but should have {sides[0]}."
            )
    theirs = _profile(dual)
    for name, mine in _profile(primal).items():
        if len(wrong := np.flatnonzero(~np.isclose(mine, theirs[name], rtol=1e-9, atol=0))):
            i = wrong[0]
            found.append(
                f"On {len(wrong)} rows, {name} differs: on row {primal.inputs.data.rows[i]} it is "
                f"{theirs[name][i] + 0.0:.6g}, but the primal gives {mine[i] + 0.0:.6g}."
            )
    return found
