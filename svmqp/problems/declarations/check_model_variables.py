"""Finds a declared variable that is part of the model, and that predictions would leave out.

Predictions use g = values + b. If a declaration constrains values + b + βᵀx, they would lack βᵀx.
Such a variable appears in the terms of several rows, and a change in it has the same effect on all
of a row's terms as some shift in that row's g. Slacks and ε fail that test. A margin ρ passes it,
but is told apart because its shift depends on the label alone.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from formulations import Classification, MultiLabel, NoveltyDetection, Regression
from formulations.contract import Array
from formulations.tasks import LABELLED
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.declarations.declaration import Declaration, declare
from svmqp.problems.general_form.affine import Affine, exact_solution, scatter
from svmqp.problems.general_form.problem import Problem, in_blocks
from svmqp.problems.tolerances import PROPORTIONAL


class SharedVariable(NamedTuple):
    """A variable, or a further function, that may appear in the terms of several rows."""

    name: str
    columns: Array
    is_function: bool
    """Rows share a function through its w, even if each has a value of its own."""


def unpredicted_variable(declaration: Declaration, simplified: Problem) -> str:
    """A message that names a variable of the model which predictions would omit; "" if none.

    `simplified` is the declared problem after its slacks have been eliminated.
    """
    inputs = declaration.inputs
    predicts = isinstance(inputs.formulation, LABELLED | MultiLabel | Regression | NoveltyDetection)
    if not predicts or inputs.formulation.declares("evaluate"):
        return ""
    # Simplifying brings out a variable that reaches g through others, but may remove another.
    for variable, shift in chain(_shifts(inputs, declaration.problem), _shifts(inputs, simplified)):
        if len(variable.columns) == 1 and _is_constant(shift):
            return (
                f"its variable {variable.name} acts as the intercept, which has to be f.b. "
                f"Put {1 / shift[0, 0]:g} * f.b in its place"
            )
        if not _flips_with_the_labels(declaration, variable, shift):
            return (
                f"{variable.name} is part of its model, but predictions use only f.values + f.b. "
                "Declare evaluate(self, new), which gives g at new rows"
            )
    return ""


def _flips_with_the_labels(
    declaration: Declaration, variable: SharedVariable, shift: Array
) -> bool:
    """Whether the variable's shift in g changes sign when the problem is declared on −y.

    That marks a margin, such as ρ in y·g ≥ ρ: no part of a model depends on the labels.
    """
    inputs = declaration.inputs
    y = inputs.data.y
    if not isinstance(inputs.formulation, Classification):
        return False
    along_label = y * shift[:, 0]
    if (along_label > 0).any() and (along_label < 0).any():
        return False
    flipped = declare(inputs.with_data(y=-y), declaration.side, check_weights=False)
    return any(
        np.array_equal(other.columns, variable.columns)
        and np.allclose(other_shift, -shift, rtol=PROPORTIONAL, atol=0)
        for other, other_shift in _shifts(flipped.inputs, flipped.problem)
    )


def _shifts(inputs: Inputs, problem: Problem) -> Iterator[tuple[SharedVariable, Array]]:
    """Yield each shared variable whose effect on the terms is that of a shift in g, with the shift.

    The shift is rows × outputs. One that depends on the label alone, and differs between the
    classes, is left out: it belongs to a margin or a threshold.
    """
    variables = list(_shared_variables(problem))
    if not variables:
        return
    on_model = np.zeros(problem.width, bool)
    on_model[problem.model_values] = True
    on_values = problem.terms.entries(on_model[problem.terms.columns])
    about_g, coupled = _terms_about_g(problem, on_values)
    if not about_g.any():
        return
    terms = problem.terms.only(about_g)
    on_values = on_values.only(about_g)
    rows = np.arange(terms.size) if coupled else problem.term_rows[about_g]
    may_go_by_label = coupled or inputs.classes is not None

    for variable in variables:
        moved = np.zeros(problem.width, bool)
        moved[variable.columns] = True
        if not variable.is_function:
            moved &= terms.shared(rows, problem.width)
        shift = _equivalent_shift(on_values, _change_in_terms(terms, moved), problem.width)
        if shift is None:
            continue
        shift = shift[problem.model_values]
        if _is_constant(shift) or not (may_go_by_label and _is_function_of(shift, inputs.data.y)):
            yield variable, shift


def _shared_variables(problem: Problem) -> Iterator[SharedVariable]:
    """Yield each further function, and each declared variable that is in several rows' terms."""
    for function in problem.functions[1:]:
        name = f"the function {function.name}"
        yield SharedVariable(name, function.values.ravel(), is_function=True)

    intercept = problem.functions[0].intercept
    declared = [
        block
        for block in problem.variables
        if not block.hidden and block.start >= problem.n_values
        if problem.in_use[block.span].any() and block.start not in intercept
    ]
    if not declared:
        return
    is_declared = in_blocks(declared, problem.width)
    terms = problem.terms
    terms = terms.entries((problem.slopes > 0).take(terms.rows) & is_declared.take(terms.columns))
    # A term that couples rows counts as a row of its own.
    rows = np.where(problem.term_rows >= 0, problem.term_rows, -1 - np.arange(terms.size))
    shared = terms.shared(rows, problem.width)
    for block in declared:
        if shared[block.span].any():
            yield SharedVariable(block.name, block.indices, is_function=False)


def _terms_about_g(problem: Problem, on_values: Affine) -> tuple[Array, bool]:
    """Mark the terms in which to look for a shift in g, and say whether they couple rows.

    They are the terms on a single row's values, as yᵢgᵢ ≥ 1 − ξᵢ is. A ranking has none of those,
    so its terms on several rows, such as gᵢ − gⱼ ≥ 1, are taken instead.

    `on_values` is the terms' matrix A, with only its entries in the columns of the model's values.
    """
    on_model = on_values.counts() > 0
    chosen = on_model & (problem.term_rows >= 0)
    # Terms that couple rows must outnumber the values, or some shift might explain any change.
    coupled = not chosen.any()
    if coupled and on_model.sum() > problem.model_values.size:
        chosen = on_model
    # A bound on f.values alone says nothing of g, if other terms have f.b too.
    on_b = np.isin(problem.terms.columns, problem.functions[0].intercept)
    with_b = chosen & (problem.terms.entries(on_b).counts() > 0)
    return (with_b if with_b.any() else chosen), coupled


def _change_in_terms(terms: Affine, moved: Array) -> Array:
    """The change in the terms' residuals when the entries of z marked in `moved` are increased.

    They all rise by 1, as suits the slacks of groups; or, if that cancels, by different amounts.
    """
    change = terms(moved.astype(float)) - terms.offset
    if not change.any():
        amounts = np.sqrt(np.arange(len(moved)))
        change = terms(np.where(moved, amounts, 0.0)) - terms.offset
    return np.asarray(change)


def _equivalent_shift(on_values: Affine, change: Array, width: int) -> Array | None:
    """Solve A·shift = change, where A holds the terms' slopes `on_values` in the model's values.

    None if there is no solution, or if `change` is zero. `width` is the length of z.
    """
    if not change.any():
        return None
    if len(on_values.rows) > on_values.size:
        return exact_solution(on_values.matrix(width), change)
    # With one value to a term, the normal equations are diagonal.
    diagonal = scatter(on_values.columns, on_values.values**2, width)
    shift = on_values.adjoint(change, width) / np.where(diagonal > 0, diagonal, 1.0)
    error = np.abs(on_values(shift) - on_values.offset - change).max()
    return shift if error <= PROPORTIONAL * np.abs(change).max() else None


def _is_constant(shift: Array) -> bool:
    """Whether all rows have the same shift, as they do from an intercept."""
    return bool(np.abs(shift - shift[0]).max() <= PROPORTIONAL * np.abs(shift).max())


def _is_function_of(shift: Array, y: Array) -> bool:
    """Whether rows with the same y have the same shift."""
    _, first, label = np.unique(y, axis=0, return_index=True, return_inverse=True)
    variation = np.abs(shift - shift[first][label.ravel()]).max()
    return bool(variation <= PROPORTIONAL**0.5 * np.abs(shift).max())
