"""Calls a formulation's primal or dual, and reads what it returns into a `Problem`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import cvxpy as cp
import numpy as np

from formulations import Classification, Data, Formulation, InputError
from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems.arguments.embedding import Embedding
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.declarations import check_notation
from svmqp.problems.declarations.check_weights import Declared, require_weighted_terms
from svmqp.problems.declarations.conic_dual import BoundedQuad, Transposition, primal_of
from svmqp.problems.declarations.convex_atoms import Reader
from svmqp.problems.declarations.placeholders import (
    FunctionPlaceholder,
    KernelPlaceholder,
    Placeholder,
    with_roots,
)
from svmqp.problems.declarations.reading import Reading
from svmqp.problems.declarations.row_matching import with_rows_found
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.problem import Block, Problem, UnknownFunction
from svmqp.problems.nonconvex.majorant import Majorant, NonconvexProblem, nonconvex_hint
from svmqp.problems.nonconvex.tangents import GENERIC
from svmqp.runtime.settings import settings


@dataclass(frozen=True, eq=False)
class Declaration:
    """One side of a formulation, on the caller's data."""

    inputs: Inputs
    side: str
    problem: Problem
    """The primal as declared, or the primal whose dual was declared."""
    reading: Reading
    placeholders: tuple[Any, ...]
    """One for each of the problem's functions."""
    transposition: Transposition | None = None
    """For a dual: how the problem was made from it."""
    refusal: str = ""
    """Why g = values + b cannot be had from a dual, and the remedy."""
    reads: frozenset[str] = frozenset()
    """Which of the data's `weight`, `X` and `rows` it has looked at."""
    nonconvex: NonconvexProblem | None = None
    """With `convex = False`, the primal as declared. `problem` has `inputs.tangents` in it."""
    generic: "Declaration | None" = None
    """The same under the `GENERIC` tangents, on which its structure is checked."""

    @property
    def sign(self) -> float:
        """−1 if the declared objective is minus the problem's, as in a `Maximize` primal."""
        return self.reading.sign if self.side == "primal" else -self.reading.sign

    @property
    def described_by(self) -> Formulation:
        """The formulation whose optional methods, such as `evaluate`, apply to this side.

        Where there is a primal they read its variables, so its dual gets only the defaults.
        """
        beside_primal = self.side == "dual" and self.inputs.formulation.declares("primal")
        return Formulation() if beside_primal else self.inputs.formulation


def declare(inputs: Inputs, side: str = "auto", check_weights: bool = True) -> Declaration:
    """Call, read and check one side. "auto" is the primal, or the dual if that is all there is.

    The check of the weights takes further readings. A variation of a declaration that has passed
    it can do without.
    """
    formulation = inputs.formulation
    if not formulation.convex:
        return _declare_nonconvex(inputs, side, check_weights)
    return _read_and_check(_chosen_side(formulation, side), inputs, check_weights)


def called(inputs: Inputs, side: str = "auto") -> tuple[cp.Problem, tuple[Placeholder, ...]]:
    """The cvxpy problem that one side returns, neither read nor checked, and its placeholders."""
    side = _chosen_side(inputs.formulation, side)
    first = FunctionPlaceholder(inputs) if side == "primal" else KernelPlaceholder(inputs)
    return _call(side, first, inputs.data), tuple(first.family.values())


def _chosen_side(formulation: Formulation, side: str) -> str:
    """The side, "primal" or "dual", that this argument means. It must be declared."""
    name = type(formulation).__name__
    if side == "auto":
        if not (formulation.declares("primal") or formulation.declares("dual")):
            raise DeclarationError(f"{name} declares nothing; give it a primal or a dual.")
        side = "primal" if formulation.declares("primal") else "dual"
    if not formulation.declares(side):
        raise DeclarationError(f"{name}.{side} is not declared. Declare it, or use the other side.")
    return side


def _declare_nonconvex(inputs: Inputs, side: str, check_weights: bool) -> Declaration:
    """The convex problem that `inputs.tangents` make of the primal."""
    name = type(inputs.formulation).__name__
    if side == "dual" or not inputs.formulation.declares("primal"):
        raise DeclarationError(
            f"{name} has convex = False, so only its primal counts. Declare and use that side."
        )
    if inputs.tangents is None:
        raise DeclarationError(
            f"{name} has convex = False, and this call is for convex formulations only. Use "
            "svmqp.solve, or svmqp.path for several values of a parameter."
        )
    generic = _read_and_check("primal", inputs.with_tangents(GENERIC), check_weights)
    assert generic.nonconvex is not None
    if inputs.tangents is GENERIC:
        return generic
    return read_majorant(generic, Majorant(generic.nonconvex, inputs.tangents))


def read_majorant(generic: Declaration, majorant: Majorant) -> Declaration:
    """Read another convex problem of a non-convex primal, which is not called or checked again."""
    convex = majorant.problem()
    inputs = generic.inputs.with_tangents(majorant.tangents)
    embeddings = [function.embedding for function in generic.problem.functions]
    problem, reading = _general_form(inputs, convex, generic.placeholders, embeddings)
    problem = _with_a_term(problem)
    return replace(generic, inputs=inputs, problem=problem, reading=reading, generic=generic)


def _read_and_check(side: str, inputs: Inputs, check_weights: bool) -> Declaration:
    """Read one side, note which data it looks at, and check that it follows the weights."""
    watched = check_notation.WatchedData.of(inputs.data)
    declaration = replace(_read(side, inputs, watched), reads=frozenset(watched.reads))
    if check_weights and (inputs.data.weight != 1).any():
        require_weighted_terms(
            inputs,
            _as_declared(declaration),
            lambda other: _as_declared(_read(side, other, other.data)),
            uses_weight="weight" in watched.reads,
        )
    return declaration


def _as_declared(declaration: Declaration) -> Declared:
    """What the check of the weights reads. A non-convex primal is taken as it was typed."""
    reading = declaration.reading
    nonconvex = declaration.nonconvex
    transposition = declaration.transposition
    return Declared(
        declaration.inputs.data.weight,
        nonconvex.objective if nonconvex else reading.declared.objective.expr,
        (nonconvex or reading.declared).constraints,
        reading,
        declaration.problem,
        transposition.columns if transposition else None,
    )


def _read(side: str, inputs: Inputs, data: Data) -> Declaration:
    """Call the formulation's primal or dual, and read it into the general form.

    `data` is what it is called with: `inputs.data`, or a watched copy of that.
    """
    declaration = _read_primal(inputs, data) if side == "primal" else _read_dual(inputs, data)
    # This reference cycle would keep the rows and the kernel's operator until a garbage collection.
    declaration.placeholders[0].family.clear()
    return declaration


def _call(side: str, unknown: Placeholder, data: Data) -> cp.Problem:
    """The cvxpy problem that the formulation's `primal` or `dual` returns."""
    formulation = unknown.inputs.formulation
    try:
        with within_memory_limit():
            declared = _call_without_stars(side, unknown, data)
    except ValueError as error:
        if data.y.ndim == 1 or isinstance(error, InputError):
            raise
        raise InputError(
            f"y has shape {data.y.shape}, on which {type(formulation).__name__}.{side} fails "
            f"({error}). Give one column of y, or declare it with f.outputs({data.y.shape[1]})."
        ) from error
    if not isinstance(declared, cp.Problem):
        raise DeclarationError(
            f"{type(formulation).__name__}.{side} must return a cp.Problem, not "
            f"{type(declared).__name__}."
        )
    return declared if side == "primal" else with_roots(declared, list(unknown.family.values()))


def within_memory_limit() -> AbstractContextManager[None]:
    """Hold scikit-learn to `memory_limit` in a declaration, as in its search for neighbours.

    That search works on blocks of 1 GiB by default, and holds their distances and their order.
    """
    import sklearn

    mebibytes = min(sklearn.get_config()["working_memory"], settings.memory_limit / 2 / 2**20)
    return sklearn.config_context(working_memory=mebibytes)  # type: ignore[no-any-return]


def _call_without_stars(side: str, unknown: Placeholder, data: Data) -> Any:
    """Call the primal or the dual, and refuse it if it uses `*` between vectors."""
    inputs = unknown.inputs
    stars = check_notation.star_products()
    method = getattr(inputs.formulation, side)
    try:
        return method(unknown, data)
    finally:
        if check_notation.star_products() != stars:
            check_notation.require_no_star_between_vectors(
                f"{type(inputs.formulation).__name__}.{side}",
                lambda: method(type(unknown)(inputs), data),
            )


def _read_primal(inputs: Inputs, data: Data) -> Declaration:
    """Call the primal on a placeholder f, read it, and refuse common slips of notation.

    A non-convex primal is read with generic tangents in place of its wrongly curved atoms.
    """
    first = FunctionPlaceholder(inputs)
    declared = _call("primal", first, data)
    placeholders = tuple(first.family.values())  # `outputs(k)` may have replaced the first.
    check_notation.require_an_output_per_target(inputs, placeholders[0].shape)

    nonconvex = None
    if not inputs.formulation.convex:
        nonconvex = NonconvexProblem(declared, placeholders)
        declared = Majorant(nonconvex, GENERIC).problem()
    try:
        embeddings = [f.embedding() for f in placeholders]
        problem, reading = _general_form(inputs, declared, placeholders, embeddings)
    except DeclarationError as error:
        error.args = (f"{error}{nonconvex_hint(declared, placeholders)}",)
        raise
    if not problem.in_use[: problem.n_values].any():
        raise DeclarationError(
            f"{type(inputs.formulation).__name__}.primal has no constraint or cost on f.values, so "
            "no row bears on the function. Use f.values, or data.X @ f.w, and pass the "
            "constraints to cp.Problem."
        )
    check_notation.require_no_accidental_broadcast(inputs, problem)
    check_notation.require_plain_intercept(inputs, problem)
    problem = _with_a_term(problem)
    return Declaration(inputs, "primal", problem, reading, placeholders, nonconvex=nonconvex)


def _general_form(
    inputs: Inputs,
    declared: cp.Problem,
    placeholders: Sequence[FunctionPlaceholder],
    embeddings: Sequence[Embedding],
) -> tuple[Problem, Reading]:
    """Read a convex primal, whose functions are on these embeddings."""
    reading = Reader(declared, placeholders).reading()
    functions = tuple(
        _primal_function(f, embedding, reading)
        for f, embedding in zip(placeholders, embeddings, strict=True)
    )
    problem = replace(reading.problem, functions=functions, n_rows=inputs.data.n)
    signs = inputs.data.y if isinstance(inputs.formulation, Classification) else None
    problem = with_rows_found(problem, signs)
    if problem.terms is not reading.problem.terms:  # The checker is to test the rewritten terms.
        reading = replace(reading, problem=replace(reading.problem, terms=problem.terms))
    return problem, reading


def _primal_function(
    f: FunctionPlaceholder, embedding: Embedding, reading: Reading
) -> UnknownFunction:
    """Describe the function that a placeholder stands for: its indices in z, and its ridge."""
    n_outputs = f.values.size // f.inputs.data.n
    in_use = reading.problem.in_use
    _require_replaced_unused(f, reading)

    def indices(variable: cp.Variable | None) -> Array:
        """A column for each output; no rows if the declaration does not use the variable."""
        if variable is None or variable.id not in reading.columns:
            return np.empty((0, n_outputs), np.intp)
        return reading.columns[variable.id].indices.reshape(n_outputs, -1).T

    values = np.vstack([indices(part) for part in f.at_points])
    weights = indices(f.weights)
    norms = []
    for variable, power in f.norms:
        block = reading.columns.get(variable.id)
        if block and in_use[block.start]:
            norms.append((block.start, power))

    ridge = reading.ridges.get(f.norm2.id, 0.0)
    if not (ridge or in_use[values].any() or in_use[weights].any()):
        ridge = 1.0  # Nothing depends on this function, so any ridge makes it zero.
    if not (ridge or norms or f.rows.linear):
        raise DeclarationError(
            f"{type(f.inputs.formulation).__name__} does not penalise {f.name}.norm2, so it has no "
            f"kernel form, but the kernel is {f.rows.kernel}. Add {f.name}.norm2 to the objective, "
            "or use Linear()."
        )
    return UnknownFunction(
        f.name, embedding, ridge, values, weights, indices(f.b), f.shape, f.on, tuple(norms)
    )


def _require_replaced_unused(f: FunctionPlaceholder, reading: Reading) -> None:
    """Refuse a declaration that uses both a placeholder and its `outputs(k)`."""
    replaced = f.replaces
    if replaced is None:
        return
    variables = [*replaced.in_feature_space, replaced.b, *(norm for norm, _ in replaced.norms)]
    if any(variable.id in reading.columns for variable in variables):
        raise DeclarationError(
            f"{type(f.inputs.formulation).__name__} uses {f.name} itself beside "
            f"{f.name}.outputs({f.shape[0]}), which takes its place. For a further function, use "
            f"{f.name}.another(name)."
        )


def _with_a_term(problem: Problem) -> Problem:
    """Give a problem that has no terms one that does nothing, since a dual needs a variable."""
    if problem.terms.size:
        return problem
    zero = np.zeros(1)
    return replace(
        problem,
        terms=Affine.constant(zero),
        lower=zero,
        upper=zero,
        curvature=zero,
        constraints=(Block("nothing", 0, (1,), hidden=True),),
        origin=np.arange(1),
    )


def _read_dual(inputs: Inputs, data: Data) -> Declaration:
    """Call the dual on a placeholder K, read it, and transpose it into its primal."""
    first = KernelPlaceholder(inputs)
    reader = Reader(_call("dual", first, data))
    placeholders = tuple(first.family.values())
    coefs = [reader.read(_coef_expression(K)).canonical() for K in placeholders]
    reading = reader.reading([K.norm2 for K in placeholders])

    functions = []
    bounded = {}
    cost = reading.problem.cost.copy()
    start = 0
    for K, coef in zip(placeholders, coefs, strict=True):
        ridge = reading.ridges.get(K.norm2.id, 0.0)
        square = _column(reading, K.norm2)
        root = _column(reading, K.length)
        in_a_term = square is not None and reading.problem.degrees[square]
        if in_a_term or root is not None:
            bounded[K.name] = BoundedQuad(square, root)
            if square is not None:
                cost[square] = ridge / 2
            ridge = 0.0
        elif not ridge:
            raise _misused(K)
        functions.append(_dual_function(K, ridge, start + np.arange(coef.size)))
        start += coef.size
    check_notation.require_an_output_per_target(inputs, first.shape)
    of_quads = {column for quad in bounded.values() for column in quad}
    variables = tuple(
        block._replace(hidden=True) if block.start in of_quads else block
        for block in reading.problem.variables
    )
    dual = replace(reading.problem, cost=cost, variables=variables)
    problem, transposition, refusal = primal_of(dual, Affine.stack(coefs), functions, bounded)
    problem = replace(problem, n_rows=data.n)
    return Declaration(inputs, "dual", problem, reading, placeholders, transposition, refusal)


def _column(reading: Reading, scalar: cp.Variable | None) -> int | None:
    """The entry of z that is this variable; None if the declaration does not use it."""
    if scalar is None or scalar.id not in reading.columns:
        return None
    return reading.columns[scalar.id].start


def _coef_expression(K: KernelPlaceholder) -> cp.Expression:
    """The argument of the one call of K.quad, which must be affine with a row for each point."""
    n_points = len(K.embedding().weight)
    if len(K.coefs) != 1 or len(K.shape) > 1:
        raise _misused(K)
    coef = K.coefs[0]
    if coef.shape != (n_points, *K.shape) or not coef.is_affine():
        raise _misused(K)
    return coef


def _dual_function(K: KernelPlaceholder, ridge: float, indices: Array) -> UnknownFunction:
    """The function whose values have these indices in the primal's z. It has no intercept yet."""
    n_outputs = K.shape[0] if K.shape else 1
    values = indices.reshape(n_outputs, -1).T
    unused = values[:0]
    return UnknownFunction(K.name, K.embedding(), ridge, values, unused, unused, K.shape, K.on)


def _misused(K: KernelPlaceholder) -> DeclarationError:
    """The error for a dual that does not use `K.quad` as it must."""
    which = "" if len(K.family) == 1 else f" for the function {K.name!r}"
    n = len(K.embedding().weight)
    return DeclarationError(
        f"{type(K.inputs.formulation).__name__}.dual must subtract K.quad(coef) once{which}, with "
        f"coef linear in the variables and of shape ({n},), or ({n}, k) for k outputs."
    )
