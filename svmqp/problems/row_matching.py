"""Finds the training rows in terms that were typed in `f.w`.

A term's part aᵀw with a = s·xᵢ is s·values[i]. Rewriting it so changes neither the problem nor its
multipliers, and it gives the row its coef, its role and its place in the support.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.kernels.gram import first_copies
from svmqp.problems.affine import Affine
from svmqp.problems.problem import Function, Problem
from svmqp.problems.tolerances import SAME

NO_ROW = -1


def with_rows_found(problem: Problem, signs: Array | None) -> Problem:
    """The same problem, with values in the place of each multiple of a row in a term.

    `signs` are a classifier's labels, which tell equal rows of different classes apart.
    """
    for function in problem.functions:
        if problem.degrees[function.weights].any():
            problem = replace(problem, terms=_rewritten_terms(problem, function, signs))
    return problem


def has_support(problem: Problem) -> bool:
    """Whether the terms tell which rows w rests on.

    They do not if some rows have no term while w has a part that could stand for them, such as
    (X[i] − X[j]) @ w. A part on a single weight, as in ‖w‖₁, could stand only for a row that has
    a single feature.
    """
    model = problem.functions[0]
    if not problem.in_use[model.weights].any():
        return True
    has_term = problem.in_use[problem.model_values].any(axis=1)
    if has_term.all() or not has_term.any():
        return bool(has_term.all())
    on_weights = problem.terms.entries(np.isin(problem.terms.columns, model.weights))
    waiting = model.embedding.points[np.flatnonzero(~has_term)]
    single_feature = (waiting != 0).sum(axis=1) == 1
    return bool(on_weights.counts().max() <= 1 and not single_feature.any())


def _rewritten_terms(problem: Problem, function: Function, signs: Array | None) -> Affine:
    """A *part* is what one term has on the w and b of one output."""
    terms = problem.terms
    outputs = function.weights.shape[1]
    values = function.values[: problem.n_rows]
    has_term = np.asarray(problem.in_use[values].any(axis=1))
    on_w, part_of_entry, feature = _parts(terms, function.weights)
    on_b, part_with_b, _ = _parts(terms, function.intercept)
    if has_term.all() and not np.isin(part_of_entry, part_with_b).any():
        return terms

    parts = np.union1d(part_of_entry, part_with_b)
    term, output = np.divmod(parts, outputs)
    place = parts.searchsorted(part_of_entry)
    shape = len(parts), len(function.weights)
    A = sparse.csr_array((terms.values[on_w], (place, feature)), shape)
    b_factor = np.zeros(len(parts))
    b_factor[parts.searchsorted(part_with_b)] = terms.values[on_b]

    X = function.embedding.points[: problem.n_rows]
    row, factor = _matches(problem, term, A, b_factor, X, has_term)
    matched = row != NO_ROW
    if not matched.any():
        return terms
    row = _dealt_to_copies(term[matched], row[matched], factor[matched], X, signs)
    kept = np.ones(len(terms.rows), bool)
    kept[on_w[matched[place]]] = False
    on_values = Affine(
        term[matched], values[row, output[matched]], factor[matched], np.zeros(terms.size)
    )
    return Affine.sum_of([terms.entries(kept), on_values]).canonical()


def _parts(terms: Affine, columns: Array) -> tuple[Array, Array, Array]:
    """The entries on these columns (features × outputs); each one's part; and its feature."""
    entries = np.flatnonzero(np.isin(terms.columns, columns))
    first = columns.flat[0] if columns.size else 0
    output, feature = np.divmod(terms.columns[entries] - first, max(len(columns), 1))
    return entries, terms.rows[entries] * columns.shape[1] + output, feature


def _matches(
    problem: Problem, term: Array, A: Matrix, b_factor: Array, X: Matrix, has_term: Array
) -> tuple[Array, Array]:
    """For each part a of A, the row i and the factor s with a = s·xᵢ; `NO_ROW` if there is none.

    Several rows may lie on one line, as all do with one feature. So the likeliest s comes first.
    """
    X = sparse.csr_array(X, dtype=np.float64, copy=True)
    X.sum_duplicates()
    X.eliminate_zeros()
    row = np.full(len(term), NO_ROW)
    factor = np.zeros(len(term))
    everyone = np.arange(X.shape[0])
    length = np.diff(A.indptr)

    def attempt(chosen: Array, scale: Array, rows: Array, row_scale: Array) -> None:
        """Match the chosen parts that are still open by a/scale = xᵢ/row_scale."""
        chosen = np.flatnonzero(chosen & (row == NO_ROW))
        if not (len(chosen) and len(rows)):
            return
        place = _equal_rows(_divided(A[chosen], scale[chosen]), _divided(X[rows], row_scale[rows]))
        chosen = chosen[place != NO_ROW]
        matched = rows[place[place != NO_ROW]]
        row[chosen] = matched
        factor[chosen] = scale[chosen] / row_scale[matched]

    # In s·(xᵢᵀw + b), the intercept shows s.
    unscaled = np.ones(X.shape[0])
    attempt((b_factor != 0) & (length > 0), b_factor, everyone, unscaled)

    # Other parts may be about w itself. They are taken only for rows that have no term yet,
    # and never if they are a bare weight, as in w ≥ 0 or |w|.
    has_term = has_term.copy()
    copies = first_copies(X)
    copies = everyone if copies is None else copies
    has_term |= np.isin(copies, copies[row[row != NO_ROW]])
    waiting = np.flatnonzero(~has_term)
    leading = _leading_entries(A)
    bare = (length == 1) & (np.abs(leading) == 1) & (problem.terms.offset[term] == 0)
    for sign in (1.0, -1.0):
        attempt((length > 0) & ~bare, np.full(len(term), sign), waiting, unscaled)
    nonzero = waiting[np.diff(X.indptr)[waiting] > 0]
    attempt(length > 1, leading, nonzero, _leading_entries(X))

    # A row of zeros leaves only b. Its terms are those of a kind that the other rows have too.
    kind = _kinds(problem)[term]
    with_b = np.flatnonzero((row != NO_ROW) & (b_factor != 0))
    if len(with_b):
        per_b = factor[with_b[0]] / b_factor[with_b[0]]
        attempt((length == 0) & np.isin(kind, kind[with_b]), per_b * b_factor, waiting, unscaled)
    return row, factor


def _kinds(problem: Problem) -> Array:
    """A number for each term, which tells constraints from atoms and equalities from bounds."""
    sizes = [block.size for block in problem.constraints]
    in_atom = np.repeat([block.hidden for block in problem.constraints], sizes)
    return np.asarray(2 * in_atom + (problem.lower == 0))


def _leading_entries(A: Matrix) -> Array:
    """The first entry of each row of a CSR matrix; arbitrary for an empty row."""
    return np.asarray(np.append(A.data, 1.0)[A.indptr[:-1]])


def _divided(A: Matrix, divisors: Array) -> Matrix:
    entries = A.data / divisors.repeat(np.diff(A.indptr))
    return sparse.csr_array((entries, A.indices, A.indptr), A.shape)


def _equal_rows(A: Matrix, B: Matrix) -> Array:
    """For each row of A, a row of B that equals it to rounding, or `NO_ROW`.

    A projection on a generic direction finds the one candidate, which is then compared in full.
    """
    direction = np.random.default_rng(0).uniform(1, 2, A.shape[1])
    keys = B @ direction
    order = np.argsort(keys, kind="stable")
    midpoints = (keys[order[1:]] + keys[order[:-1]]) / 2
    nearest = order[midpoints.searchsorted(A @ direction)]
    differs = abs(A - B[nearest]) > SAME * abs(A)
    return np.where(differs.sum(axis=1) == 0, nearest, NO_ROW)


def _dealt_to_copies(
    term: Array, row: Array, factor: Array, X: Matrix, signs: Array | None
) -> Array:
    """Equal rows take their terms in turn, separately for those that push g up and down."""
    copies = first_copies(X)
    if copies is None:
        return row
    members: dict[int, list[int]] = {}
    for copy in np.flatnonzero(np.bincount(copies)[copies] > 1):
        members.setdefault(copies[copy], []).append(int(copy))
    repeated = np.flatnonzero(np.isin(copies[row], list(members)))

    # A term with parts on several outputs goes to one copy, by the direction of its first part.
    pushes: dict[tuple[int, int], float] = {}
    for part in repeated:
        pushes.setdefault((term[part], copies[row[part]]), -np.sign(factor[part]))
    totals = Counter((first, push) for (_, first), push in pushes.items())

    takers = {}
    for (first, push), total in totals.items():
        takers[first, push] = members[first]
        if signs is not None and total < len(members[first]):
            of_class = [copy for copy in members[first] if signs[copy] == push]
            takers[first, push] = of_class or members[first]

    turns: Counter[tuple[int, float]] = Counter()
    dealt = {}
    for (own_term, first), push in pushes.items():
        queue = takers[first, push]
        dealt[own_term, first] = queue[turns[first, push] % len(queue)]
        turns[first, push] += 1
    row = row.copy()
    row[repeated] = [dealt[term[part], copies[row[part]]] for part in repeated]
    return row
