"""Calls a formulation's primal or dual, and reads what it returns."""

from dataclasses import dataclass, replace
from typing import Any

import cvxpy as cp
import numpy as np

from formulations import Classification, Data, Formulation, InputError
from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems import mistakes
from svmqp.problems.affine import Affine
from svmqp.problems.inputs import Inputs
from svmqp.problems.placeholders import FunctionPlaceholder, KernelPlaceholder, Placeholder
from svmqp.problems.problem import Block, Function, Problem
from svmqp.problems.reader import Reader
from svmqp.problems.reading import Reading
from svmqp.problems.row_matching import with_rows_found
from svmqp.problems.transpose import transposed
from svmqp.problems.weighting import require_weighted_terms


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
    dual_columns: Array | None = None
    """For a dual: the entry of the reading's z that each of the problem's multipliers is."""
    refusal: str = ""
    """Why g = values + b cannot be had from a dual, and the remedy."""
    reads: frozenset[str] = frozenset()
    """Which of the data's `weight`, `X` and `rows` it has looked at."""

    @property
    def described_by(self) -> Formulation:
        """Whose optional methods apply. Beside a primal, they read the primal's variables."""
        beside_primal = self.side == "dual" and self.inputs.formulation.declares("primal")
        return Formulation() if beside_primal else self.inputs.formulation


def declare(inputs: Inputs, side: str = "auto") -> Declaration:
    """The side "auto" is the primal, or the dual if that is all there is."""
    formulation, name = inputs.formulation, type(inputs.formulation).__name__
    if side == "auto":
        if not (formulation.declares("primal") or formulation.declares("dual")):
            raise DeclarationError(f"{name} declares nothing; give it a primal or a dual.")
        side = "primal" if formulation.declares("primal") else "dual"
    if not formulation.declares(side):
        raise DeclarationError(f"{name}.{side} is not declared. Declare it, or use the other side.")
    watched = mistakes.WatchedData.of(inputs.data)
    declaration = replace(_read(side, inputs, watched), reads=frozenset(watched.reads))
    require_weighted_terms(
        inputs,
        declaration.problem,
        lambda other: _read(side, other, other.data).problem,
        uses_weight="weight" in watched.reads,
    )
    return declaration


def _read(side: str, inputs: Inputs, data: Data) -> Declaration:
    declaration = _read_primal(inputs, data) if side == "primal" else _read_dual(inputs, data)
    # As a cycle, it would keep the rows and the kernel's operator until a garbage collection.
    declaration.placeholders[0].family.clear()
    return declaration


def _call(side: str, unknown: Placeholder, data: Data) -> cp.Problem:
    formulation = unknown.inputs.formulation
    try:
        declared = _call_without_stars(side, unknown, data)
    except ValueError as error:
        if data.y.ndim == 1 or isinstance(error, InputError):
            raise
        raise InputError(
            f"y has shape {data.y.shape}, on which {type(formulation).__name__}.{side} fails "
            f"({error}). Give one column of y, or declare it with f.outputs({data.y.shape[1]})."
        ) from error
    sense = cp.Minimize if side == "primal" else cp.Maximize
    if not (isinstance(declared, cp.Problem) and isinstance(declared.objective, sense)):
        raise DeclarationError(
            f"{type(formulation).__name__}.{side} must return a cp.Problem with a "
            f"{sense.__name__} objective."
        )
    return declared


def _call_without_stars(side: str, unknown: Placeholder, data: Data) -> Any:
    """What the declaration returns, unless it has a `*` between vectors."""
    inputs = unknown.inputs
    stars = mistakes.star_products()
    method = getattr(inputs.formulation, side)
    try:
        return method(unknown, data)
    finally:
        if mistakes.star_products() != stars:
            mistakes.require_no_star_between_vectors(
                f"{type(inputs.formulation).__name__}.{side}",
                lambda: method(type(unknown)(inputs), data),
            )


def _read_primal(inputs: Inputs, data: Data) -> Declaration:
    first = FunctionPlaceholder(inputs)
    declared = _call("primal", first, data)
    unknowns = tuple(first.family.values())
    mistakes.require_an_output_per_target(inputs, unknowns[0].shape)
    reading = Reader(declared, unknowns).reading()
    functions = tuple(_function(f, reading) for f in unknowns)
    problem = replace(reading.problem, functions=functions, n_rows=data.n)
    if not reading.problem.in_use[: problem.n_values].any():
        raise DeclarationError(
            f"{type(inputs.formulation).__name__}.primal has no constraint or cost on f.values, so "
            "no row bears on the function. Use f.values, or data.X @ f.w, and pass the "
            "constraints to cp.Problem."
        )
    signs = inputs.data.y if isinstance(inputs.formulation, Classification) else None
    problem = with_rows_found(problem, signs)
    if problem.terms is not reading.problem.terms:  # The checker is to test the rewritten terms.
        reading = replace(reading, problem=replace(reading.problem, terms=problem.terms))
    mistakes.require_no_accidental_broadcast(inputs, problem)
    mistakes.require_plain_intercept(inputs, problem)
    return Declaration(inputs, "primal", _with_a_term(problem), reading, unknowns)


def _function(f: FunctionPlaceholder, reading: Reading) -> Function:
    k, used = f.values.size // f.inputs.data.n, reading.problem.in_use

    def columns(variable: cp.Variable | None) -> Array:
        if variable is None or (block := reading.columns.get(variable.id)) is None:
            return np.empty((0, k), np.intp)
        return np.arange(block.start, block.span.stop).reshape(k, -1).T

    formulation = type(f.inputs.formulation).__name__
    if (single := f.replaces) and any(
        part.id in reading.columns
        for part in (*single.in_feature_space, single.b, *(own for own, _ in single.norms))
    ):
        raise DeclarationError(
            f"{formulation} uses {f.name} itself beside {f.name}.outputs({k}), which takes its "
            f"place. For a further function, use {f.name}.another(name)."
        )
    values, weights = np.vstack([columns(part) for part in f.at_points]), columns(f.weights)
    ridge = reading.ridges.get(f.norm2.id, 0.0)
    blocks = [(reading.columns.get(own.id), power) for own, power in f.norms]
    norms = tuple((block.start, power) for block, power in blocks if block and used[block.start])
    if not (ridge or used[values].any() or used[weights].any()):
        ridge = 1.0  # Nothing bears on this function, so it is zero.
    if not (ridge or norms or f.rows.linear):
        raise DeclarationError(
            f"{formulation} does not penalise {f.name}.norm2, so it has no kernel form, but the "
            f"kernel is {f.rows.kernel}. Add {f.name}.norm2 to the objective, or use Linear()."
        )
    places = values, weights, columns(f.b)
    return Function(f.name, f.embedding(), ridge, *places, f.shape, f.on, norms)


def _with_a_term(problem: Problem) -> Problem:
    """A dual needs a variable, so a problem with a linear loss gets a term that does nothing."""
    if problem.terms.size:
        return problem
    zero, block = np.zeros(1), Block("nothing", 0, (1,), hidden=True)
    bounds: dict[str, Any] = {"lower": zero, "upper": zero, "curvature": zero}
    terms = Affine.constant(zero)
    return replace(problem, terms=terms, constraints=(block,), origin=np.arange(1), **bounds)


def _read_dual(inputs: Inputs, data: Data) -> Declaration:
    first = KernelPlaceholder(inputs)
    reader = Reader(_call("dual", first, data))
    unknowns, coefs, functions, start = tuple(first.family.values()), [], [], 0
    for K in unknowns:
        points, usable = K.embedding().weight.shape, len(K.coefs) == 1 and len(K.shape) <= 1
        if not (usable and K.coefs[0].shape == (*points, *K.shape) and K.coefs[0].is_affine()):
            raise _misused(K)
        coefs.append(reader.read(K.coefs[0]).canonical())
    reading = reader.reading([K.norm2 for K in unknowns])
    if reading.problem.curves:
        raise DeclarationError(
            f"{type(inputs.formulation).__name__}.dual has a smooth term or a cone, which only a "
            "primal may have. Declare the primal alone; svmqp derives its dual."
        )
    for K, coef in zip(unknowns, coefs, strict=True):
        if not (ridge := reading.ridges.get(K.norm2.id)):
            raise _misused(K)
        values = start + np.arange(coef.size).reshape(*K.shape or (1,), -1).T
        none, start = values[:0], start + coef.size
        functions.append(Function(K.name, K.embedding(), ridge, values, none, none, K.shape, K.on))
    mistakes.require_an_output_per_target(inputs, first.shape)
    problem, columns, refusal = transposed(reading.problem, Affine.stack(coefs), functions)
    problem = replace(problem, n_rows=data.n)
    return Declaration(inputs, "dual", problem, reading, unknowns, columns, refusal)


def _misused(K: KernelPlaceholder) -> DeclarationError:
    which = "" if len(K.family) == 1 else f" for the function {K.name!r}"
    n = len(K.embedding().weight)
    return DeclarationError(
        f"{type(K.inputs.formulation).__name__}.dual must subtract K.quad(coef) once{which}, with "
        f"coef linear in the variables and of shape ({n},), or ({n}, k) for k outputs."
    )
