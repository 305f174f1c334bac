"""Which training row each term and each variable belongs to.

A term on one row's values belongs to that row. So does a variable that stands only in that row's
terms, such as ξᵢ; and then a term on that variable, such as ξᵢ ≥ 0; and so on outwards.
"""

from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.problems.general_form.affine import Affine, scatter_max
from svmqp.problems.general_form.curves import Curve, ExponentialLoss, PowerLoss
from svmqp.problems.general_form.problem import Problem

SHARED = -1
"""In the place of a row, for what belongs to several."""
UNREACHED = -2
"""Likewise, for what has no link to any one row."""


class Ownership(NamedTuple):
    """Each term's and each column's row, and how far it moves when that row's values move by 1."""

    term_rows: Array
    term_scales: Array
    column_rows: Array
    column_scales: Array
    pairs: Array
    """The two rows of each pair that counts as a further row, numbered after the training rows."""

    def products(self, per_row: Array) -> Array:
        """An entry for each row, followed by the product of the two entries for each pair."""
        return np.append(per_row, per_row[self.pairs].prod(axis=1))


@np.errstate(over="ignore")
def ownership(problem: Problem, with_pairs: bool = False) -> Ownership:
    """A breadth-first search from the values, through terms and variables in turn.

    `with_pairs` gives a term on two rows' values to that pair. Otherwise it is `SHARED`.
    """
    terms = problem.terms
    term_rows = np.where(problem.slopes > 0, problem.term_rows, UNREACHED)
    pairs = np.empty((0, 2), np.intp)
    if with_pairs and (term_rows == SHARED).any():
        on_pairs, pair_numbers, pairs = _pair_terms(problem)
        term_rows[on_pairs] = problem.n_rows + pair_numbers
    term_scales = problem.slopes.copy()
    column_rows = np.full(problem.width, UNREACHED)
    column_rows[: problem.n_values] = problem.value_rows
    column_scales = np.ones(problem.width)
    for function in problem.functions:
        column_rows[function.intercept] = SHARED

    while True:
        for cones in problem.cones:
            _share_within(cones.terms, term_rows, term_scales)

        # From terms to the variables in them, and to the stand-ins of their curves.
        unreached = column_rows == UNREACHED
        links = terms.entries(unreached[terms.columns] & (term_rows[terms.rows] >= 0))
        rows = term_rows[links.rows]
        scales = term_scales[links.rows] / np.abs(links.values)
        _pass_on(links.columns, rows, scales, column_rows, column_scales)
        for curve in problem.curves:
            reached = unreached[curve.columns] & (term_rows[curve.terms] >= 0)
            rows = term_rows[curve.terms[reached]]
            scales = _stand_in_scales(curve, terms, term_scales)[reached]
            _pass_on(curve.columns[reached], rows, scales, column_rows, column_scales)

        # From those variables to further terms.
        newly_owned = unreached & (column_rows >= 0)
        if not newly_owned.any():
            return Ownership(term_rows, term_scales, column_rows, column_scales, pairs)
        links = terms.entries(newly_owned[terms.columns] & (term_rows[terms.rows] == UNREACHED))
        scales = column_scales[links.columns] * np.abs(links.values)
        _pass_on(links.rows, column_rows[links.columns], scales, term_rows, term_scales)


def _pair_terms(problem: Problem) -> tuple[Array, Array, Array]:
    """The terms on the values of just two rows; the number of each one's pair; and the pairs."""
    n = problem.n_rows
    terms, columns, _, _ = problem.value_terms
    rows = problem.value_rows[columns]
    first = np.full(problem.terms.size, n)
    last = np.full(problem.terms.size, -1)
    np.minimum.at(first, terms, rows)
    np.maximum.at(last, terms, rows)
    on_pair = (first >= 0) & (first < last)
    on_pair[terms[(rows != first[terms]) & (rows != last[terms])]] = False
    keys, numbers = np.unique(first[on_pair] * n + last[on_pair], return_inverse=True)
    return np.flatnonzero(on_pair), numbers, np.column_stack(np.divmod(keys, n))


def _share_within(groups: Array, term_rows: Array, term_scales: Array) -> None:
    """Give the unreached terms of each group the row of its others, if they have just one."""
    rows = term_rows[groups]
    unreached = rows == UNREACHED
    last = rows.max(axis=1, keepdims=True)
    of_one_row = ((rows == last) | unreached).all(axis=1, keepdims=True)
    term_rows[groups] = np.where(unreached, np.where(of_one_row, last, SHARED), rows)
    scales = term_scales[groups]
    term_scales[groups] = np.where(unreached, scales.max(axis=1, keepdims=True), scales)


def _pass_on(targets: Array, rows: Array, scales: Array, to_rows: Array, to_scales: Array) -> None:
    """Give each target its row and its largest scale. One that gets two rows is `SHARED`."""
    to_rows[targets] = rows
    to_rows[targets[to_rows[targets] != rows]] = SHARED
    to_scales[targets] = scatter_max(targets, scales, len(to_scales))[targets]


def _stand_in_scales(curve: Curve, terms: Affine, term_scales: Array) -> Array:
    """The factor that comes out of h: |su|ᵖ = sᵖ|u|ᵖ, ‖su‖ = s‖u‖ and exp(u + c) = eᶜ·exp(u)."""
    scales = term_scales[curve.terms]
    if isinstance(curve.loss, PowerLoss):
        return np.asarray(np.where(scales > 0, scales, 1.0) ** curve.loss.p)
    if isinstance(curve.loss, ExponentialLoss):
        return np.asarray(np.exp(terms.offset[curve.terms]))
    return np.asarray(scales if curve.loss is None else np.ones(len(scales)))
