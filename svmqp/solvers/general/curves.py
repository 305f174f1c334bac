"""Smooth losses and norms in cvxpy, as additions to the QP of either side.

Each stand-in t is h(u) by definition. The primal has h(u) ≤ t. The dual has the conjugate
μ·h*(λ/μ), where μ is the weight on t.
"""

from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np

from formulations.contract import Array
from svmqp.problems.general_form.curves import Conic, Curve, PowerLoss
from svmqp.problems.general_form.problem import Problem
from svmqp.solvers.backend import Limits, RawPoint
from svmqp.solvers.general.cvxpy_backend import Cvxpy, InCvxpy
from svmqp.solvers.general.saddle import Export, Saddle


def _norms(problem: Problem) -> list[tuple[Array, Array]]:
    """The norms' stand-ins, with a column of terms for each, in groups that have as many terms."""
    groups = []
    for curve in problem.curves:
        if curve.loss:
            continue
        columns, first, sizes = np.unique(curve.columns, return_index=True, return_counts=True)
        for size in np.unique(sizes):
            places = first[sizes == size] + np.arange(size)[:, None]
            groups.append((columns[sizes == size], curve.terms[places]))
    return groups


def _shaped_like(terms: Array, vector: Any) -> Any:
    return cp.reshape(vector, terms.shape, order="F")


class Epigraphs:
    """The `constraints` h(u) ≤ t on a cvxpy vector z, and the way back to the multipliers of u."""

    def __init__(self, problem: Problem, z: Any) -> None:
        self._problem = problem
        A = problem.terms.matrix(problem.width)

        def residual(terms: Array) -> Any:
            return A[terms] @ z + problem.terms.offset[terms]

        self.constraints: list[cp.Constraint] = []
        self._losses: list[tuple[Curve, cp.Constraint]] = []
        self._copies: list[tuple[Array, cp.Constraint]] = []
        self._cones: list[tuple[Array, cp.Constraint]] = []
        for curve in problem.curves:
            if not curve.loss:
                continue
            u = residual(curve.terms)
            if isinstance(curve.loss, PowerLoss) and 1 < curve.loss.p < 2:
                # Near zero its slope is too steep to be read from u, so the solver has to give it.
                copy = cp.Variable(u.size)
                self._copies.append((curve.terms, self._add(u == copy)))
                u = copy
            self._losses.append((curve, self._add(curve.loss.atom(u) <= z[curve.columns])))
        for columns, terms in _norms(problem):
            inside = _shaped_like(terms, residual(terms.ravel(order="F")))
            self._cones.append((terms, self._add(cp.SOC(z[columns], inside))))

    def _add(self, constraint: cp.Constraint) -> cp.Constraint:
        self.constraints.append(constraint)
        return constraint

    def multipliers(self, solution: Any, z: Array) -> Array:
        """λ = μ·h′(u) for each term that is in a curve, and zero for the others."""
        duals = solution.dual_vars
        residuals = self._problem.terms(z)
        multipliers = np.zeros(len(residuals))
        for curve, epigraph in self._losses:
            weights = np.ravel(duals[epigraph.id])
            multipliers[curve.terms] = weights * curve.slope(residuals[curve.terms])
        for terms, equality in self._copies:
            multipliers[terms] = np.ravel(duals[equality.id])
        for terms, cone in self._cones:
            by_cone = np.reshape(duals[cone.id], (terms.shape[1], -1))  # Each row is (μ, −λ).
            multipliers[terms] = -by_cone[:, 1:].T
        return multipliers


def conjugates(problem: Problem, multipliers: Any) -> Conic:
    """Σ μ·h*(λ/μ) over the curves, and the cones that hold λ, for a cvxpy vector of multipliers."""
    adjoint = problem.terms.matrix(problem.width).T.tocsr()

    def weight(columns: Array) -> Any:
        """μ, which is a plain array if the stand-ins are in the objective alone."""
        rows = adjoint[columns]
        cost = problem.cost[columns]
        return rows @ multipliers + cost if rows.nnz else cost

    total: Any = 0.0
    constraints: list[cp.Constraint] = []
    for loss, terms, columns in problem.curves:
        if loss:
            parts, needed = loss.perspective(multipliers[terms], weight(columns))
            total += cp.sum(parts)
            constraints += needed
    for columns, terms in _norms(problem):
        inside = _shaped_like(terms, multipliers[terms.ravel(order="F")])
        constraints.append(cp.SOC(cp.Constant(0) + weight(columns), inside))
    return total, constraints


def solve_side(backend: Cvxpy, problem: Problem, side: str, limits: Limits) -> RawPoint:
    """Solve one side of a problem with no functions. On either side, x is z and y is λ."""
    saddle = Saddle.of(problem)
    if side == "primal":
        export = Export(saddle, left_out=problem.in_curve)
        stated = InCvxpy(export.qp)
        epigraphs = Epigraphs(problem, export.to_x @ stated.x)
        loss, constraints = 0.0, epigraphs.constraints
    else:
        export = Export(saddle.transposed(), left_out=problem.stand_ins)
        stated = InCvxpy(export.qp)
        loss, constraints = conjugates(problem, export.to_x @ stated.x)
    posed = cp.Problem(cp.Minimize(stated.objective + loss), stated.constraints + constraints)
    solution, raw = backend.solve_problem(posed, limits)
    if solution is None:
        return raw
    x, y = export.point(stated.variables(solution), stated.multipliers(solution))
    if side == "primal":
        return replace(raw, x=x, y=y + epigraphs.multipliers(solution, x))
    return replace(raw, x=problem.with_curves(y), y=x)
