"""When a row can come or go without touching the others' part of the problem."""

import numpy as np

from formulations import InputError
from formulations.contract import Array
from svmqp.kernels.gram import PointGram
from svmqp.problems.declaration import declare
from svmqp.problems.inputs import Inputs
from svmqp.problems.problem import Problem
from svmqp.reductions.chain import Reduction, simplification
from svmqp.solving.warm_start import WarmStart


def _by_rows(problem: Problem) -> bool:
    """Whether it has one function, and every term is a loss of one row's value."""
    n, losses = problem.n_rows, problem.row_losses
    plain = problem.n_values == n and problem.functions[0].ridge and not problem.cost[:n].any()
    has_slacks = problem.slacks()[problem.free_columns].any()
    return bool(
        plain and problem.is_qp and len(losses.terms) == problem.terms.size and not has_slacks
    )


def _on_rows(inputs: Inputs, rows: Array) -> Problem | None:
    """The simplified problem on only these rows, if it has a meaning there and goes by rows."""
    few = inputs.on_rows(rows)
    try:
        inputs.formulation.check(few.data)
        problem: Problem = simplification(declare(few).problem).reduced
    except InputError:
        return None
    return problem if _by_rows(problem) else None


def _terms(problem: Problem, rows: Array) -> list[Array]:
    losses = problem.row_losses
    own = np.isin(losses.values, rows, kind="table")
    free = problem.terms.matrix(problem.width)[losses.terms[own]][:, problem.free_columns].toarray()
    place = np.searchsorted(rows, losses.values[own])
    return [problem.cost[problem.free_columns], place, free, *(part[own] for part in losses[2:])]


def rows_stand_alone(reduction: Reduction) -> bool:
    """Whether dropping rows leaves the others' terms as they are, which C/n or a mean would not.

    It is tried on two halves, so that every row is dropped once.
    """
    problem, y = reduction.simplified, reduction.inputs.data.y
    if len(y) < 4 or y.ndim > 1 or not _by_rows(problem):
        return False
    order = np.argsort(y, kind="stable")
    for rows in np.sort(order[::2]), np.sort(order[1::2]):
        if not (half := _on_rows(reduction.inputs, rows)):
            return False
        pairs = zip(_terms(problem, rows), _terms(half, np.arange(len(rows))), strict=True)
        if not all(np.array_equal(own, other) for own, other in pairs):
            return False
    return True


def values_if_inactive(
    reduction: Reduction, optimum: WarmStart, inputs: Inputs, new: Array
) -> Array | None:
    """K·coef at the `new` rows of `inputs`, if the optimum needs no multiplier on them.

    The rows must stand alone, so that these can be read without the rest.
    """
    gram, coef = reduction.inputs.gram, optimum.coef[reduction.inputs.data.rows, 0]
    if not isinstance(gram, PointGram) and gram.features is None:
        return None
    X, y = inputs.data.X[new], inputs.data.y
    values = gram.at(X, coef) if isinstance(gram, PointGram) else X @ (coef @ gram.features)
    # A formulation may expect both classes, so the rows at the ends of y are read as well.
    rows = np.union1d(new, [y.argmin(), y.argmax()])
    if not (few := _on_rows(inputs, rows)):
        return None
    z, places = np.zeros(few.width), np.searchsorted(rows, new)
    z[places] = values
    for block in few.variables:
        if not block.shape and block.name in optimum.variables:
            z[block.start] = optimum.variables[block.name]
    own = np.isin(few.term_rows, places)
    residual, lower, upper = few.terms(z)[own], few.lower[own], few.upper[own]
    inactive = (lower <= 0) & (upper >= 0) & (np.clip(np.sign(residual), lower, upper) == 0)
    whole = reduction.simplified
    same = np.array_equal(few.cost[few.free_columns], whole.cost[whole.free_columns])
    return np.asarray(values) if inactive.all() and same else None
