"""A foreign function as a point of its problem.

What a model does not keep (ε, or every multiplier if it has only w) comes from the optimum. That
cannot hide a fault: the conditions prove optimality whoever supplies the multipliers.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from formulations import InputError
from formulations.contract import Array
from svmqp.auditing.foreign import ForeignFunction
from svmqp.auditing.matching import REMEDY, checked_numbers, coef_by_point
from svmqp.auditing.multipliers import fit_multipliers
from svmqp.auditing.units import PlainUnits
from svmqp.driver.restating import by_name, iterate_with
from svmqp.kernels.functions import as_matrix
from svmqp.kernels.gram import first_copies
from svmqp.problems.affine import scatter
from svmqp.problems.declaration import Declaration
from svmqp.problems.inputs import Inputs
from svmqp.problems.problem import Function, Point, Problem
from svmqp.reductions.chain import Reduction


def checked_functions(
    given: ForeignFunction, declaration: Declaration
) -> dict[str, ForeignFunction]:
    """By name, each with a column for each output, and a row of coef for each of its points."""
    model, *others = declaration.problem.functions
    known = {function.name: function for function in others}
    _require_known(given.functions, known, "further function", declaration.inputs)
    further = {
        name: _checked(own, known[name], declaration.inputs)
        for name, own in given.functions.items()
    }
    return {model.name: _checked(given, model, declaration.inputs), **further}


def _require_known(
    given: Mapping[str, Any], known: Mapping[str, Any], what: str, inputs: Inputs
) -> None:
    if unknown := [name for name in given if name not in known]:
        raise InputError(
            f"{type(inputs.formulation).__name__} has no {what} {unknown[0]!r}; it has "
            f"{list(known)}."
        )


def _checked(given: ForeignFunction, function: Function, inputs: Inputs) -> ForeignFunction:
    embedding, k = function.embedding, function.values.shape[1]
    prefix, coef, w = f"{function.name}.".removeprefix("f."), given.coef, given.w
    if coef is None and w is None:
        raise InputError(f"The function {function.name} has neither coef nor w; give one.")
    if coef is not None:
        if len(function.weights) or not (function.ridge or function.norms):
            raise InputError(f"{inputs.formulation} has no {prefix}coef to audit; give w alone.")
        coef = checked_numbers(coef, f"{prefix}coef", k)
        if w is None and embedding.linear and given.vectors is not None and len(coef):
            w = as_matrix(given.vectors).T @ coef
        coef = coef_by_point(replace(given, coef=coef), function, inputs)
        if w is None and embedding.linear:
            w = embedding.points.T @ coef
    if w is not None:
        w, d = checked_numbers(w, f"{prefix}w", k), embedding.points.shape[1]
        if not embedding.linear:
            raise InputError(f"w goes with the linear kernel, not {embedding.kernel}; give coef.")
        if len(w) != d:
            raise InputError(f"X has {d} features, but {prefix}w has {len(w)}. {REMEDY}")
    b = checked_numbers(np.ravel(given.b), f"{prefix}b", 1).ravel()
    if len(b) != k and (len(b) != 1 or b.any()):
        raise InputError(f"{prefix}b has {len(b)} entries; give {k}.")
    if not len(function.intercept) and b.any():
        raise InputError(f"{prefix}b is {given.b}, but {inputs.formulation} has no such intercept.")
    return ForeignFunction(coef, b, w, rows=given.rows, variables=given.variables)


def _with_variables(reduction: Reduction, function: ForeignFunction, z: Array) -> Array:
    """z, with the declaration's variables that are given and do not follow from g."""
    problem, inputs, z = reduction.declaration.problem, reduction.inputs, z.copy()
    follows = _slacks(problem) | ~reduction.simplified.in_use
    known = {
        block.name: block
        for block in problem.variables
        if not block.hidden and block.start >= problem.n_values
        if not any(block.start in own.intercept for own in problem.functions)
    }
    _require_known(function.variables, known, "variable", inputs)
    rows = np.arange(inputs.shape[0]) if function.rows is None else function.rows
    for name, value in function.variables.items():
        if follows[known[name].span].all():
            continue
        shape, value = known[name].shape, np.asarray(value)
        if shape[:1] == (problem.n_rows,) and value.shape[:1] == (len(rows),):
            value = value[np.isin(rows, inputs.data.rows)]
        if np.squeeze(value).shape != tuple(size for size in shape if size != 1):
            raise InputError(f"The variable {name} has shape {value.shape}; give {shape}. {REMEDY}")
        z[known[name].span] = checked_numbers(value.ravel(order="F"), name, 1).ravel()
    return z


def points(
    reduction: Reduction, given: Mapping[str, ForeignFunction], best: Point, tol: float
) -> Iterator[Point]:
    """Of the simplified problem. They differ only in their multipliers; `best` has its values."""
    problem, z, w = reduction.simplified, best.z, list(best.w)
    coef, wanted = best.coef.copy(), {}
    for place, function in enumerate(problem.functions):
        if own := given.get(function.name):
            z = _with_variables(reduction, own, z)
            z[function.intercept], w[place] = own.b, own.w
            if own.coef is not None:
                own_coef, n = own.coef.copy(), problem.n_rows
                if len(own_coef) > n:  # A model does not say which copy of another point it uses.
                    copies = first_copies(function.embedding.points[n:])
                    own_coef[n:] = _merged(copies, own_coef[n:], best.coef[function.values[n:]])
                coef[function.values] = wanted[function.name] = own_coef

    def completed(multipliers: Array) -> Point:
        found = problem.coef(multipliers)
        # Repeated rows may trade their coefficients, but g has to stay the model's own.
        for function in problem.functions:
            at, copies = function.values, function.embedding.gram.copies
            found[at] = _merged(copies, coef[at], found[at])
        return Point(z, multipliers, found, tuple(w))

    if not (wanted and problem.is_qp):  # Otherwise a coef need not give the multipliers.
        yield replace(best, z=z, coef=coef, w=tuple(w))
        return
    iterate = iterate_with(reduction, wanted, {}, *by_name(reduction, best), best.multipliers)
    yield completed(reduction.simplified_point(iterate).multipliers)
    if _divides_in_many_ways(problem):
        cost = problem.cost.copy()
        cost[: problem.n_values] += problem.ridges * coef
        fixed = replace(problem, cost=cost)
        units = PlainUnits(fixed, best.z)
        at_kink = np.abs(problem.terms(best.z)) <= tol * units.residual
        unknown = np.where(at_kink & (problem.curvature == 0), np.nan, best.multipliers)
        yield completed(fit_multipliers(fixed, best.z, unknown, units, tol))


def _divides_in_many_ways(problem: Problem) -> bool:
    """Whether a coef leaves the multipliers open. It does if terms couple values, or if the order
    of a value's kinks depends on the free variables."""
    losses, z = problem.row_losses, np.sqrt(np.arange(problem.width))
    z[: problem.n_values] = 0
    moves = (problem.terms(z) - problem.terms.offset)[losses.terms] / losses.slope
    z[losses.values] = moves
    coupled = len(problem.value_terms.rows) > len(losses.values)
    return coupled or not np.allclose(z[losses.values], moves)


def _merged(copies: Array | None, coef: Array, other: Array) -> Array:
    """Coefficients with the same g as `coef`, that divide it among copies as `other` does."""
    if copies is None:
        return coef
    lost = [scatter(copies, column, len(copies)) for column in (coef - other).T]
    return np.asarray(other + np.column_stack(lost))


def _slacks(problem: Problem) -> Array:
    """The entries of z that have a cost and only ease inequalities, and so have a best value."""
    rows, columns, entries, _ = problem.terms
    eases = (entries < 0) & ((problem.lower == 0) & (problem.upper == np.inf))[rows]
    slack = problem.slacks() & (problem.cost > 0) & (scatter(columns, ~eases, problem.width) == 0)
    shared = scatter(rows, slack[columns], problem.terms.size) > 1  # These could trade.
    slack[columns[shared[rows]]] = False
    return np.asarray(slack)


def with_least_slacks(declaration: Declaration, z: Array) -> Array:
    """A model keeps no slacks. Those that no reduction has removed are as small as g allows."""
    problem, z = declaration.problem, declaration.reading.with_atoms(z)
    rows, columns, entries, _ = problem.terms
    own = _slacks(problem)[columns]
    needed = problem.terms.entries(~own)(z)[rows[own]] / -entries[own]
    z[columns[own]] = -np.inf
    np.maximum.at(z, columns[own], needed)
    return z
