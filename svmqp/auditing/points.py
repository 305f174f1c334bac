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
from svmqp.auditing.matching import REMEDY, checked_columns, coef_by_point
from svmqp.auditing.multipliers import fit_multipliers
from svmqp.certificate.units import UnitsFromConstants
from svmqp.driver.restating import by_name, iterate_with
from svmqp.kernels.functions import as_matrix
from svmqp.kernels.gram import first_copies
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.declarations.declaration import Declaration
from svmqp.problems.general_form.affine import scatter
from svmqp.problems.general_form.problem import Point, Problem, UnknownFunction
from svmqp.reductions.chain import Reduction


def checked_functions(
    given: ForeignFunction, declaration: Declaration
) -> dict[str, ForeignFunction]:
    """The model's function and its further ones by name, validated and in one layout.

    Each has a column for each output, and a row of coef for each of its points.
    """
    inputs = declaration.inputs
    model, *others = declaration.problem.functions
    known = {function.name: function for function in others}
    _require_known(given.functions, known, "further function", inputs)
    further = {
        name: _checked_function(foreign, known[name], inputs)
        for name, foreign in given.functions.items()
    }
    return {model.name: _checked_function(given, model, inputs), **further}


def _require_known(
    given: Mapping[str, Any], known: Mapping[str, Any], what: str, inputs: Inputs
) -> None:
    """Refuse any given name that the formulation does not have. `what` is the kind of name."""
    unknown = [name for name in given if name not in known]
    if unknown:
        raise InputError(
            f"{type(inputs.formulation).__name__} has no {what} {unknown[0]!r}; it has "
            f"{list(known)}."
        )


def _checked_function(
    given: ForeignFunction, function: UnknownFunction, inputs: Inputs
) -> ForeignFunction:
    """The given coef, w and b, validated against the shape of this function of the problem."""
    embedding = function.embedding
    k = function.values.shape[1]
    prefix = f"{function.name}.".removeprefix("f.")
    coef, w = given.coef, given.w
    if coef is None and w is None:
        raise InputError(f"The function {function.name} has neither coef nor w; give one.")
    if coef is not None:
        if len(function.weights) or not (function.ridge or function.norms):
            raise InputError(f"{inputs.formulation} has no {prefix}coef to audit; give w alone.")
        coef = checked_columns(coef, f"{prefix}coef", k)
        if w is None and embedding.linear and given.vectors is not None and len(coef):
            w = as_matrix(given.vectors).T @ coef
        coef = coef_by_point(replace(given, coef=coef), function, inputs)
        if w is None and embedding.linear:
            w = embedding.points.T @ coef
    if w is not None:
        w = checked_columns(w, f"{prefix}w", k)
        d = embedding.points.shape[1]
        if not embedding.linear:
            raise InputError(f"w goes with the linear kernel, not {embedding.kernel}; give coef.")
        if len(w) != d:
            raise InputError(f"X has {d} features, but {prefix}w has {len(w)}. {REMEDY}")
    b = _checked_intercept(given.b, function, f"{prefix}b", inputs)
    return ForeignFunction(coef, b, w, rows=given.rows, variables=given.variables)


def _checked_intercept(given: Any, function: UnknownFunction, name: str, inputs: Inputs) -> Array:
    """An entry for each output, or a single zero for them all."""
    b = checked_columns(np.ravel(given), name, 1).ravel()
    k = function.values.shape[1]
    single_zero = len(b) == 1 and not b.any()
    if len(b) != k and not single_zero:
        raise InputError(f"{name} has {len(b)} entries; give {k}.")
    if b.any() and not len(function.intercept):
        raise InputError(f"{name} is {given}, but {inputs.formulation} has no such intercept.")
    return b


def candidate_points(
    reduction: Reduction, given: Mapping[str, ForeignFunction], optimum: Point, tol: float
) -> Iterator[Point]:
    """The given functions as points of the simplified problem, which differ in their multipliers.

    One of them may take a linear programme, so each is made only when it is asked for.
    """
    problem = reduction.simplified
    point, given_coefs = _with_given_parts(reduction, given, optimum)
    if not (given_coefs and problem.is_qp):  # Beyond a QP, a coef need not give the multipliers.
        yield point
        return

    named_parts = by_name(reduction, optimum)
    iterate = iterate_with(reduction, given_coefs, {}, *named_parts, optimum.multipliers)
    yield _with_multipliers(problem, point, reduction.simplified_point(iterate).multipliers)

    losses = problem.row_losses
    squared = losses.values[losses.curvature > 0]
    if len(np.unique(squared)) < len(squared):  # How two squares share a coef depends on g.
        yield point

    if _coef_leaves_multipliers_open(problem):
        # With ridge·coef added to the cost of the values, stationarity in them says coef = given.
        cost = problem.cost.copy()
        cost[: problem.n_values] += problem.ridges * point.coef
        with_fixed_coef = replace(problem, cost=cost)
        scale = UnitsFromConstants(with_fixed_coef, optimum.z)
        at_kink = np.abs(problem.terms(optimum.z)) <= tol * scale.residual
        known = np.where(at_kink & (problem.curvature == 0), np.nan, optimum.multipliers)
        fitted = fit_multipliers(with_fixed_coef, optimum.z, known, scale, tol)
        yield _with_multipliers(problem, point, fitted)


def _with_given_parts(
    reduction: Reduction, given: Mapping[str, ForeignFunction], optimum: Point
) -> tuple[Point, dict[str, Array]]:
    """The optimum with each given coef, w, b and variable in its place; and those coefs by name."""
    problem = reduction.simplified
    n = problem.n_rows
    z = optimum.z
    w = list(optimum.w)
    coef = optimum.coef.copy()
    given_coefs = {}
    for place, function in enumerate(problem.functions):
        foreign = given.get(function.name)
        if foreign is None:
            continue
        z = _with_variables(reduction, foreign, z)
        z[function.intercept] = foreign.b
        w[place] = foreign.w
        if foreign.coef is None:
            continue
        given_coef = foreign.coef.copy()
        if len(given_coef) > n:  # A model does not say which copy of another point it uses.
            copies = first_copies(function.embedding.points[n:])
            optimal = optimum.coef[function.values[n:]]
            given_coef[n:] = _divided_like(optimal, given_coef[n:], copies)
        coef[function.values] = given_coef
        given_coefs[function.name] = given_coef
    return replace(optimum, z=z, coef=coef, w=tuple(w)), given_coefs


def _with_variables(reduction: Reduction, function: ForeignFunction, z: Array) -> Array:
    """A copy of z with the function's given variables, such as ρ, except any that follow from g."""
    problem = reduction.declaration.problem
    inputs = reduction.inputs
    follows_from_g = _determined_slacks(problem) | ~reduction.simplified.in_use
    known = {
        block.name: block
        for block in problem.variables
        if not block.hidden and block.start >= problem.n_values
        if not any(block.start in f.intercept for f in problem.functions)
    }
    _require_known(function.variables, known, "variable", inputs)

    rows = np.arange(inputs.shape[0]) if function.rows is None else function.rows
    z = z.copy()
    for name, given in function.variables.items():
        block = known[name]
        if follows_from_g[block.span].all():
            continue
        value = np.asarray(given)
        if block.shape[:1] == (problem.n_rows,) and value.shape[:1] == (len(rows),):
            value = value[np.isin(rows, inputs.data.rows)]  # Rows of weight zero are left out.
        if np.squeeze(value).shape != tuple(size for size in block.shape if size != 1):
            raise InputError(
                f"The variable {name} has shape {value.shape}; give {block.shape}. {REMEDY}"
            )
        z[block.span] = checked_columns(value.ravel(order="F"), name, 1).ravel()
    return z


def _with_multipliers(problem: Problem, point: Point, multipliers: Array) -> Point:
    """The point with these multipliers. Repeated rows may trade coefficients, but g stays."""
    coef = problem.coef(multipliers)
    for function in problem.functions:
        values = function.values
        copies = function.embedding.gram.copies
        coef[values] = _divided_like(coef[values], point.coef[values], copies)
    return replace(point, multipliers=multipliers, coef=coef)


def _divided_like(pattern: Array, coef: Array, copies: Array | None) -> Array:
    """Coefficients with the same g as `coef`, divided among copies of a point as in `pattern`.

    The first copy takes the difference between the two totals.
    """
    if copies is None:
        return coef
    differences = [scatter(copies, column, len(copies)) for column in (coef - pattern).T]
    return np.asarray(pattern + np.column_stack(differences))


def _coef_leaves_multipliers_open(problem: Problem) -> bool:
    """Whether one coef could come from several sets of multipliers.

    It could if a term couples values, or if the order of a value's kinks depends on the free
    variables. That order is fixed if all the kinks of a value move together.
    """
    losses = problem.row_losses
    if len(problem.value_terms.rows) > len(losses.values):
        return True
    generic_move = np.sqrt(np.arange(problem.width))
    generic_move[: problem.n_values] = 0
    kink_moves = (problem.terms(generic_move) - problem.terms.offset)[losses.terms] / losses.slope
    one_for_each_value = np.zeros(problem.n_values)
    one_for_each_value[losses.values] = kink_moves
    return not np.allclose(one_for_each_value[losses.values], kink_moves)


def _determined_slacks(problem: Problem) -> Array:
    """Which entries of z are slacks whose optimal value follows from the other variables.

    Such a slack has a positive cost, and appears only in inequalities r ≤ 0, with negative
    coefficients and beside no other such slack. Its optimum is the least value that meets them all,
    as ξ = max(0, 1 − y·g).
    """
    rows, columns, entries, _ = problem.terms
    inequality = (problem.lower == 0) & (problem.upper == np.inf)
    relaxes = (entries < 0) & inequality[rows]
    only_relaxes = scatter(columns, ~relaxes, problem.width) == 0
    determined = problem.slacks() & (problem.cost > 0) & only_relaxes
    # Of two slacks in one inequality, either could take up the violation.
    has_several = scatter(rows, determined[columns], problem.terms.size) > 1
    determined[columns[has_several[rows]]] = False
    return np.asarray(determined)


def with_least_slacks(declaration: Declaration, z: Array) -> Array:
    """z with each slack as small as g allows. A model keeps none of its own."""
    problem = declaration.problem
    z = declaration.reading.with_atoms(z)
    rows, columns, entries, _ = problem.terms
    on_slack = _determined_slacks(problem)[columns]
    without_slacks = problem.terms.entries(~on_slack)(z)
    needed = without_slacks[rows[on_slack]] / -entries[on_slack]
    z[columns[on_slack]] = -np.inf
    np.maximum.at(z, columns[on_slack], needed)
    return z
