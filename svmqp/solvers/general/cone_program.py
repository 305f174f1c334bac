"""Poses the primal or the dual of a problem with only boxes and cones as a cone programme."""

from dataclasses import dataclass, replace
from typing import Any

import clarabel
import cvxpy as cp
import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.problems.general_form.cones import (
    Cones,
    ExponentialCones,
    PowerCones,
    SemidefiniteCones,
)
from svmqp.problems.general_form.problem import Problem
from svmqp.solvers.backend import QP, Limits, RawPoint
from svmqp.solvers.general.cvxpy_backend import ClarabelData, Cvxpy, InCvxpy
from svmqp.solvers.general.saddle import Export, Saddle

ROTATION = np.array([[1.0, 1, 0], [1, -1, 0], [0, 0, 2]])
"""From a power cone with the exponent ½ to a second-order cone."""


@dataclass(frozen=True)
class ConeProgram:
    """A `QP` with the further constraint that Gx + h lies in some cones, whose terms are G's rows.

    Its multipliers are the QP's y, followed by λ for the cones, with Px + q + Aᵀy − Gᵀλ = 0.
    """

    qp: QP
    G: Matrix
    h: Array
    cones: list[Cones]


def solve_side(backend: Cvxpy, problem: Problem, side: str, limits: Limits) -> RawPoint:
    """Solve one side of a problem with no functions and no curves. On either, x is z and y is λ."""
    saddle = Saddle.of(problem)
    held = np.flatnonzero(problem.in_curve)
    cones = [each.on(held.searchsorted(each.terms)) for each in problem.cones]
    if side == "primal":
        export = Export(saddle, side, left_out=problem.in_curve)
        G = -saddle.A[held] @ export.to_x
        program = ConeProgram(export.qp, G, -problem.terms.offset[held], cones)
    else:
        export = Export(saddle, side)
        G = _dual_map(cones, len(held)) @ export.to_x[held]
        program = ConeProgram(export.qp, G, np.zeros(len(held)), cones)

    solve = _by_clarabel if backend.solver == cp.CLARABEL else _through_cvxpy
    raw = solve(backend, program, limits)
    if raw.x is None or raw.y is None:
        return raw
    of_rows, of_cones = np.split(raw.y, [len(export.qp.upper)])
    z, multipliers = export.point(raw.x, of_rows)
    if side == "primal":
        multipliers[held] = of_cones
    return replace(raw, x=z, y=multipliers)


def _dual_map(cones: list[Cones], size: int) -> Matrix:
    """The matrix T for which λ is in the dual cones just if Tλ is in the cones."""
    columns = np.empty(size, np.intp)
    entries = np.empty(size)
    for each in cones:
        order, factors = each.dual_map()
        columns[each.terms] = each.terms[:, order]
        entries[each.terms] = factors
    return sparse.csr_array((entries, columns, np.arange(size + 1)), (size, size))


def _through_cvxpy(backend: Cvxpy, program: ConeProgram, limits: Limits) -> RawPoint:
    """Solve by any of cvxpy's solvers. The slack is a variable, so one equality has all of λ."""
    stated = InCvxpy(program.qp)
    s = cp.Variable(len(program.h))
    definition = s == program.G @ stated.x + program.h
    constraints = [*stated.constraints, definition]
    for each in program.cones:
        constraints += each.constraints(s[each.terms])
    posed = cp.Problem(cp.Minimize(stated.objective), constraints)
    solution, raw = backend.solve_problem(posed, limits)
    if solution is None:
        return raw
    y = np.append(stated.multipliers(solution), solution.dual_vars[definition.id])
    return replace(raw, x=stated.variables(solution), y=y)


def _by_clarabel(backend: Cvxpy, program: ConeProgram, limits: Limits) -> RawPoint:
    """Solve in Clarabel's own form, Ax + s = b with s in cones, to save cvxpy's compilation."""
    qp = program.qp
    equal = np.flatnonzero(qp.lower == qp.upper)
    above = np.flatnonzero(np.isfinite(qp.upper) & (qp.lower < qp.upper))
    below = np.flatnonzero(np.isfinite(qp.lower) & (qp.lower < qp.upper))
    rows = [_selection(equal, 1.0), _selection(above, 1.0), _selection(below, -1.0)]
    kinds = [clarabel.ZeroConeT(len(equal)), clarabel.NonnegativeConeT(len(above) + len(below))]
    for each in program.cones:
        rows.append(_packing(each.on(len(qp.upper) + each.terms)))
        kinds += _clarabel_cones(each)

    # Each of Clarabel's rows is a combination of the rows of (A, −G).
    width = len(qp.upper) + len(program.h)
    for part in rows:
        part.resize(part.shape[0], width)
    packing = sparse.vstack(rows, format="csr")
    A = packing @ sparse.vstack([qp.A.tocsr(), -program.G], format="csr")
    of_cones = packing[len(equal) + len(above) + len(below) :, len(qp.upper) :] @ program.h
    b = np.concatenate([qp.upper[equal], qp.upper[above], -qp.lower[below], of_cones])
    data = ClarabelData(sparse.triu(qp.P, format="csc"), qp.q, A.tocsc(), b, kinds)
    raw = backend.solve_clarabel(data, limits)
    return raw if raw.y is None else replace(raw, y=raw.y @ packing)


def _selection(columns: Array, entries: Array | float) -> Matrix:
    """A row for each of these columns, with one entry there. It is as wide as it need be."""
    count = len(columns)
    parts = np.broadcast_to(entries, count), columns, np.arange(count + 1)
    return sparse.csr_array(parts, (count, columns.max(initial=0) + 1), copy=True)


def _packing(cones: Cones) -> Matrix:
    """The rows that give Clarabel's vector for each cone from the cone's terms.

    Of a matrix it takes one triangle, with the entries off the diagonal times √2.
    """
    if isinstance(cones, PowerCones) and cones.is_rotated:
        rotations = sparse.kron(sparse.eye_array(len(cones.terms)), ROTATION, format="csr")
        return rotations @ _selection(cones.terms.ravel(), 1.0)
    if not isinstance(cones, SemidefiniteCones):
        return _selection(cones.terms.ravel(), 1.0)
    rows, columns = np.tril_indices(cones.order)
    terms = cones.terms.reshape(-1, cones.order, cones.order)
    shares = np.tile(np.where(rows == columns, 1 / 2, np.sqrt(1 / 2)), len(terms))
    lower = _selection(terms[:, rows, columns].ravel(), shares)
    upper = _selection(terms[:, columns, rows].ravel(), shares)
    return lower + upper


def _clarabel_cones(cones: Cones) -> list[Any]:
    """Clarabel's description of each cone.

    Power cones with the exponent ½ go as second-order cones, into which `_packing` rotates them.
    """
    count, size = cones.terms.shape
    if isinstance(cones, SemidefiniteCones):
        return [clarabel.PSDTriangleConeT(cones.order)] * count
    if isinstance(cones, ExponentialCones):
        return [clarabel.ExponentialConeT()] * count
    if isinstance(cones, PowerCones) and not cones.is_rotated:
        return [clarabel.PowerConeT(exponent) for exponent in cones.exponents]
    return [clarabel.SecondOrderConeT(size)] * count
