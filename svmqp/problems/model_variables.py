"""Finds a variable that is part of the model, so that g = values + b would predict wrongly.

It is one that rows share, and that moves g alike in all of a row's terms, as the β of βᵀx does.
That leaves out slacks and ε. A margin ρ is left out because it moves g by the label alone.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from formulations import Classification, MultiClassification, NoveltyDetection, Ordinal, Regression
from formulations.contract import Array
from svmqp.problems.affine import Affine, exact_solution, scatter
from svmqp.problems.declaration import Declaration, declare
from svmqp.problems.inputs import Inputs
from svmqp.problems.problem import Problem
from svmqp.problems.tolerances import PROPORTIONAL

_LABELLED = Classification, MultiClassification, Ordinal


def unpredicted_variable(declaration: Declaration, simplified: Problem) -> str:
    """What g leaves out, and the remedy; empty if there is nothing."""
    inputs, declared = declaration.inputs, declaration.problem
    predicts = isinstance(inputs.formulation, (*_LABELLED, Regression, NoveltyDetection))
    if not predicts or inputs.formulation.declares("evaluate"):
        return ""
    # Simplifying brings out a variable that reaches g through others, but may remove another.
    for name, columns, shift in chain(_shifts(inputs, declared), _shifts(inputs, simplified)):
        if len(columns) == 1 and _is_constant(shift):
            return (
                f"its variable {name} acts as the intercept, which has to be f.b. "
                f"Put {1 / shift[0, 0]:g} * f.b in its place"
            )
        if not _turns_with_the_labels(declaration, columns, shift):
            return (
                f"{name} is part of its model, but predictions use only f.values + f.b. Declare "
                "evaluate(self, new), which gives g at new rows"
            )
    return ""


def _turns_with_the_labels(declaration: Declaration, columns: Array, shift: Array) -> bool:
    """As a margin does that differs from row to row, and as no part of a model could."""
    inputs, y = declaration.inputs, declaration.inputs.data.y
    if not isinstance(inputs.formulation, Classification) or np.ptp(np.sign(y * shift[:, 0])) > 1:
        return False
    opposite = replace(inputs, data=replace(inputs.data, y=-y))
    return any(
        np.array_equal(own, columns) and np.allclose(other, -shift, PROPORTIONAL, 0)
        for _, own, other in _shifts(opposite, declare(opposite, declaration.side).problem)
    )


def _shifts(inputs: Inputs, problem: Problem) -> Iterator[tuple[str, Array, Array]]:
    """The name and entries of each variable that moves g, and how it moves it at each row."""
    model = problem.functions[0]
    if not (candidates := list(_candidates(problem))):
        return
    values = problem.model_values
    on_model = np.zeros(problem.width, bool)
    on_model[values] = True
    on_values = problem.terms.entries(on_model[problem.terms.columns])
    judged = on_values.counts() > 0
    # Terms that couple rows count only if there are no others, and they outnumber the rows.
    coupled = not (judged & (problem.term_rows >= 0)).any()
    if coupled and judged.sum() <= values.size:
        return
    judged &= coupled | (problem.term_rows >= 0)
    # A bound on f.values alone says nothing of g.
    with_b = problem.terms.entries(np.isin(problem.terms.columns, model.intercept)).counts() > 0
    judged = judged & with_b if (judged & with_b).any() else judged
    terms, on_values = problem.terms.only(judged), on_values.only(judged)
    rows = np.arange(terms.size) if coupled else problem.term_rows[judged]

    for name, columns, always_shared in candidates:
        moved = np.zeros(problem.width, bool)
        moved[columns] = True
        if not always_shared:
            moved &= terms.shared(rows, problem.width)
        # All together, as for group slacks; if they then cancel, each by another amount.
        for amounts in (moved * 1.0, moved * np.sqrt(np.arange(problem.width))):
            if (change := terms(amounts) - terms.offset).any():
                break
        shift = _shift_in_g(on_values, change, problem.width) if change.any() else None
        if shift is None:
            continue
        shift = shift[values]
        by_label = coupled or isinstance(inputs.formulation, _LABELLED)
        if _is_constant(shift) or not (by_label and _is_function_of(shift, inputs.data.y)):
            yield name, columns, shift


def _is_constant(shift: Array) -> bool:
    return bool(np.abs(shift - shift[0]).max() <= PROPORTIONAL * np.abs(shift).max())


def _candidates(problem: Problem) -> Iterator[tuple[str, Array, bool]]:
    """Each one's name, its entries of z, and whether rows share it whatever its terms are."""
    for function in problem.functions[1:]:
        yield f"the function {function.name}", function.values.ravel(), True
    visible = [
        v
        for v in problem.variables
        if not v.hidden and v.start >= problem.n_values and problem.in_use[v.span].any()
        if v.start not in problem.functions[0].intercept
    ]
    if not visible:
        return
    # A term that couples rows counts as a row of its own.
    rows = np.where(problem.term_rows >= 0, problem.term_rows, -1 - np.arange(problem.terms.size))
    terms, seen = problem.terms, np.zeros(problem.width, bool)
    for block in visible:
        seen[block.span] = True
    terms = terms.entries((problem.slopes > 0).take(terms.rows) & seen.take(terms.columns))
    shared = terms.shared(rows, problem.width)
    for block in visible:
        if shared[block.span].any():
            yield block.name, np.arange(block.start, block.span.stop), False


def _shift_in_g(on_values: Affine, change: Array, width: int) -> Array | None:
    """The change in the values that has this effect on the terms, if there is one."""
    if len(on_values.rows) > on_values.size:
        return exact_solution(on_values.matrix(width), change)
    lengths = scatter(on_values.columns, on_values.values**2, width)
    shift = on_values.adjoint(change, width) / np.where(lengths > 0, lengths, 1.0)
    missed = np.abs(on_values(shift) - on_values.offset - change).max()
    return shift if missed <= PROPORTIONAL * np.abs(change).max() else None


def _is_function_of(shift: Array, y: Array) -> bool:
    _, first, label = np.unique(y, axis=0, return_index=True, return_inverse=True)
    varying = np.abs(shift - shift[first][label.ravel()]).max()
    return bool(varying <= PROPORTIONAL**0.5 * np.abs(shift).max())
