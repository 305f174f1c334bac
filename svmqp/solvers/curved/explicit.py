"""A problem with its functions written out on a factor of K, and that as either side in cvxpy."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeAlias

import cvxpy as cp
import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.problems.affine import Affine, scatter
from svmqp.problems.curves import Conic, Curve, Power
from svmqp.problems.problem import Block, Problem

Posed: TypeAlias = tuple[cp.Problem, Callable[[Any], tuple[Array, Array]]]
"""Also the way from cvxpy's solution to z and the multipliers."""


def written_out(problem: Problem, factors: Sequence[Matrix], to_z: Matrix) -> Problem:
    """A problem with no functions. `to_z` turns its z into this one's.

    Its z is each w, output after output; the other variables; and a ‖w‖ for each function. Its
    terms are these, followed by each w once for a ridge and once for each norm.
    """
    width = to_z.shape[1]
    A = sparse.coo_array(problem.terms.matrix(problem.width) @ to_z)
    shift, start = width - len(factors) - problem.width, 0
    terms = [Affine(A.row.astype(np.intp), A.col.astype(np.intp), A.data, problem.terms.offset)]
    curves = [curve._replace(columns=curve.columns + shift) for curve in problem.curves]
    curvature = [problem.curvature]

    def add(own: Affine, give: float, column: int = -1, loss: Power | None = None) -> None:
        if column >= 0:
            places = sum(part.size for part in terms) + np.arange(own.size)
            curves.append(Curve(loss, places, np.full(own.size, column)))
        terms.append(own)
        curvature.append(np.full(own.size, give))

    for spare, (f, factor) in enumerate(zip(problem.functions, factors, strict=True)):
        w = Affine.select(start, factor.shape[1] * f.values.shape[1])
        start, norms = start + w.size, {power: column + shift for column, power in f.norms}
        if f.ridge:
            add(w, 1 / f.ridge)
        if norms:
            add(w, 1.0, length := norms.get(1, width - len(factors) + spare))
        if 2 in norms:
            add(Affine.select(length, 1), 1.0, norms[2], Power(2))
    stacked = Affine.stack(terms)
    free = np.full(stacked.size - problem.terms.size, np.inf)
    lower, upper = np.append(problem.lower, -free), np.append(problem.upper, free)
    # The blocks only group the units.
    cuts = problem.origin.searchsorted([block.start for block in problem.constraints])
    cuts = np.unique(np.append(cuts, np.cumsum([part.size for part in terms])))
    constraints = tuple(Block("", a, (b - a,)) for a, b in pairwise(cuts))
    variables = [
        b._replace(start=b.start + shift) for b in problem.variables if b.start >= problem.n_values
    ]
    names = (Block("w", 0, (start,)), *variables), constraints, np.arange(stacked.size)
    own = stacked, lower, upper, np.concatenate(curvature), problem.cost @ to_z, 0.0, *names
    return replace(Problem(*own), declared_curves=tuple(curves))


def _by_size(curve: Curve) -> list[tuple[Array, Array]]:
    """A norm's stand-ins, and a column of terms for each, in groups that have as many terms."""
    columns, first, sizes = np.unique(curve.columns, return_index=True, return_counts=True)
    return [
        (columns[sizes == size], curve.terms[first[sizes == size] + np.arange(size)[:, None]])
        for size in np.unique(sizes)
    ]


def _norms(problem: Problem) -> list[tuple[Array, Array]]:
    return [group for curve in problem.curves if not curve.loss for group in _by_size(curve)]


def _matrix(vector: Any, shape: tuple[int, ...]) -> Any:
    return cp.reshape(vector, shape, order="F")


def primal(problem: Problem) -> Posed:
    """Of a declaration with no functions, whose terms are constraints, squares or in curves."""
    x, A, offset = (
        cp.Variable(problem.width),
        problem.terms.matrix(problem.width),
        problem.terms.offset,
    )

    def residual(terms: Array) -> Any:
        return A[terms] @ x + offset[terms]

    open_ = (problem.lower < problem.upper) & ~problem.in_curve
    squares = open_ & (problem.curvature > 0)
    # cvxpy gives each square a variable, unless it is of one already.
    inline = squares & (problem.terms.counts() == 1) & (offset == 0)
    rows, columns, entries, _ = problem.terms.entries(inline[problem.terms.rows])
    objective, diagonal = (
        problem.cost @ x,
        scatter(columns, entries**2 / problem.curvature[rows], x.size),
    )
    if inline.any():
        objective += cp.quad_form(x, sparse.diags_array(diagonal / 2).tocsc(), assume_PSD=True)
    if (rest := squares & ~inline).any():
        objective += cp.sum_squares(
            cp.multiply((2 * problem.curvature[rest]) ** -0.5, residual(rest))
        )
    linear = [
        (terms, residual(terms) == 0 if equal else residual(terms) <= 0)
        for equal in (False, True)
        if (terms := open_ & ~squares & ((problem.lower < 0) == equal)).any()
    ]
    losses = []
    for curve in problem.curves:
        if loss := curve.loss:
            u = residual(curve.terms)
            if isinstance(loss, Power) and 1 < loss.p < 2:
                # Near zero its slope is too steep to be read from u, so the solver has to give it.
                u = cp.Variable(u.size)
                linear.append((curve.terms, residual(curve.terms) == u))
            losses.append((curve, loss.atom(u) <= x[curve.columns]))
    cones = [
        (terms, cp.SOC(x[columns], _matrix(residual(terms.ravel(order="F")), terms.shape)))
        for columns, terms in _norms(problem)
    ]

    def back(solution: Any) -> tuple[Array, Array]:
        z, duals = np.ravel(solution.primal_vars[x.id]), solution.dual_vars
        r = problem.terms(z)
        multipliers = np.divide(r, problem.curvature, out=0 * r, where=squares)
        for curve, constraint in losses:
            multipliers[curve.terms] = np.ravel(duals[constraint.id]) * curve.slope(r[curve.terms])
        for terms, constraint in linear:
            multipliers[terms] = np.ravel(duals[constraint.id])
        for terms, cone in cones:
            multipliers[terms] = -np.reshape(duals[cone.id], (terms.shape[1], -1)).T[1:]
        return z, multipliers

    constraints = [constraint for _, constraint in (*linear, *losses, *cones)]
    return cp.Problem(cp.Minimize(objective), constraints), back


def conjugates(problem: Problem, multipliers: Any) -> Conic:
    """Σ μ·h*(λ/μ) over the curves, and the cones that hold λ, for a cvxpy vector of multipliers."""
    pull, total = problem.terms.matrix(problem.width).T.tocsr(), 0.0
    constraints: list[cp.Constraint] = []

    def weight(columns: Array) -> Any:
        own = pull[columns]
        return own @ multipliers + problem.cost[columns] if own.nnz else problem.cost[columns]

    for loss, terms, columns in problem.curves:
        if loss:
            parts, needed = loss.perspective(multipliers[terms], weight(columns))
            total, constraints = total + cp.sum(parts), constraints + needed
    for columns, terms in _norms(problem):
        inside = _matrix(multipliers[terms.ravel(order="F")], terms.shape)
        constraints.append(cp.SOC(cp.Constant(0) + weight(columns), inside))
    return total, constraints


def dual(problem: Problem) -> Posed:
    x, free = cp.Variable(problem.terms.size), problem.free_columns
    loss, constraints = conjugates(problem, x)
    if (curvature := problem.curvature * ~problem.in_curve).any():
        loss += cp.quad_form(x, sparse.diags_array(curvature / 2).tocsc(), assume_PSD=True)
    for sign, bound in (1, problem.lower), (-1, problem.upper):
        if (finite := np.isfinite(bound)).any():
            constraints.append(sign * x[finite] >= sign * bound[finite])
    balance = problem.terms.matrix(problem.width).T.tocsr()[free] @ x + problem.cost[free] == 0

    def back(solution: Any) -> tuple[Array, Array]:
        z = np.zeros(problem.width)
        z[free] = -np.ravel(solution.dual_vars[balance.id])
        return problem.with_curves(z), np.ravel(solution.primal_vars[x.id])

    return cp.Problem(cp.Minimize(loss - problem.terms.offset @ x), [*constraints, balance]), back
