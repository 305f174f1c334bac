"""cvxpy's canonical form, for each atom and constraint that the reader has no rule of its own for.

An atom becomes an affine expression in new variables, which cone constraints hold above it if it is
convex, and below it if it is concave. cvxpy's canonicalisers are private, and are used only here.
"""

from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy.atoms.perspective import PerspectiveAtom
from cvxpy.atoms.suppfunc import SuppFuncAtom
from cvxpy.constraints import PSD, SOC, ExpCone, PowCone3D
from cvxpy.constraints.psd import SvecPSD
from cvxpy.reductions.cone2cone.approx import ApproxCone2Cone
from cvxpy.reductions.cone2cone.exact import PowNDConversion, RSocConversion
from cvxpy.reductions.dcp2cone.canonicalizers import CANON_METHODS
from cvxpy.reductions.solvers.conic_solvers.clarabel_conif import CLARABEL
from cvxpy.transforms.partial_optimize import PartialProblem
from cvxpy.utilities.solver_context import SolverInfo

from formulations.contract import Array
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.cones import (
    Cones,
    ExponentialCones,
    PowerCones,
    SecondOrderCones,
    SemidefiniteCones,
)

CONES = PSD, SOC, ExpCone, PowCone3D
"""The constraints that are read as `Cones`."""
_CONVERSIONS = {
    RSocConversion.source: RSocConversion.canonicalize,
    PowNDConversion.source: PowNDConversion.canonicalize,
    **ApproxCone2Cone.CANON_METHODS,
}
_FOR_CLARABEL = SolverInfo(
    solver=cp.CLARABEL,
    supported_constraints=frozenset(CLARABEL.SUPPORTED_CONSTRAINTS),
    psd_triangle_kind=CLARABEL.PSD_TRIANGLE_KIND,
    psd_sqrt2_scaling=CLARABEL.PSD_SQRT2_SCALING,
)


class CanonicalAtom(NamedTuple):
    """An atom that was read through its canonical form."""

    expression: Any
    canonical: Any
    """The affine expression that took its place."""
    as_read: Affine
    proxies: tuple[tuple[cp.Variable, Affine], ...]
    """The variable that stood for each argument that is not affine, and that argument as read."""
    terms: slice
    """The terms of its constraints."""
    first_column: int
    """Where its new variables begin in z."""

    @property
    def pivots(self) -> Affine:
        """The last entry of each row of `as_read`, if that is on one of the atom's own variables.

        Each is in just one row, so the atom as read can be given any value through these.
        """
        as_read = self.as_read.canonical()
        on_own_variable = as_read.columns >= self.first_column
        return as_read.entries(as_read.last_in_row() & on_own_variable)

    @property
    def has_formula(self) -> bool:
        """Whether cvxpy can evaluate it without solving a problem."""
        atom = self.expression
        return isinstance(atom, cp.atoms.atom.Atom) and not isinstance(atom, SuppFuncAtom)


def has_canonical_form(atom: Any) -> bool:
    """Whether cvxpy can write it with cones."""
    return type(atom) in CANON_METHODS or isinstance(atom, PartialProblem)


def canonical_form(atom: Any, arguments: list[Any]) -> tuple[Any, list[cp.Constraint]]:
    """The expression for an atom of these affine arguments, and the constraints that it brings."""
    if isinstance(atom, PartialProblem):
        inner = atom.args[0]
        return inner.objective.expr, inner.constraints
    # These two compile a problem of their own. Given a solver, the others would give advice.
    context = _FOR_CLARABEL if isinstance(atom, PerspectiveAtom | SuppFuncAtom) else None
    expression, constraints = CANON_METHODS[type(atom)](atom, arguments, solver_context=context)
    return expression, list(constraints)


def converts(constraint: Any) -> bool:
    """Whether it is one of the rarer cones, which are written with others."""
    return isinstance(constraint, SvecPSD) or type(constraint) in _CONVERSIONS


def converted(constraint: Any) -> list[cp.Constraint]:
    """A rarer cone as linear constraints and `CONES`, the main one first."""
    if isinstance(constraint, SvecPSD):
        return _from_triangles(constraint)
    main, others = _CONVERSIONS[type(constraint)](constraint, constraint.args)
    return [main, *others]


def _from_triangles(constraint: Any) -> list[cp.Constraint]:
    """A semidefinite constraint for each triangle, which is in Clarabel's order and scale."""
    order = constraint.cone_sizes()[0]
    rows, columns = np.tril_indices(order)
    places = np.empty((order, order), np.intp)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    scale = np.where(np.eye(order), 1, np.sqrt(1 / 2))
    starts = range(0, constraint.size, len(rows))
    return [cp.multiply(scale, constraint.args[0][start + places]) >> 0 for start in starts]


def slack(constraint: Any) -> Any:
    """The expression that one of `CONES` holds in its cone, with a row or a matrix for each."""
    if isinstance(constraint, PSD):
        matrix = constraint.expr
        return (matrix + cp.swapaxes(matrix, -1, -2)) / 2
    if isinstance(constraint, SOC):
        radius, x = constraint.args
        rows = x.T if x.ndim == 2 and constraint.axis == 0 else x
        parts = [radius, rows]
    else:
        parts = constraint.args
    count = constraint.num_cones()
    return cp.hstack([cp.reshape(part, (count, part.size // count), order="F") for part in parts])


def cones_of(constraint: Any, terms: Array) -> Cones:
    """The cones of one of `CONES`, given the terms of its `slack` in column-major order."""
    terms = terms.reshape(constraint.num_cones(), -1, order="F")
    if isinstance(constraint, PSD):
        return SemidefiniteCones(terms)
    if isinstance(constraint, SOC):
        return SecondOrderCones(terms)
    if isinstance(constraint, ExpCone):
        return ExponentialCones(terms)
    return PowerCones(terms, np.ravel(constraint.alpha.value, order="F").astype(np.float64))
