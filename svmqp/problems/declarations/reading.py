"""The result of reading a cvxpy problem: a `Problem`, and the map back to cvxpy's objects."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import cvxpy as cp
import numpy as np

from formulations.contract import Array, Matrix
from svmqp.problems.declarations.canonical import CanonicalAtom
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.problem import Block, Problem, in_blocks

Minimiser: TypeAlias = Callable[[Array], Array]
"""The optimal value of an atom's auxiliary variable, given the rest of z."""


@dataclass(frozen=True, eq=False)
class Reading:
    """A cvxpy problem beside the `Problem` that was read from it.

    The keys of the mappings are the ids of cvxpy's variables and constraints.
    """

    declared: cp.Problem
    problem: Problem
    columns: Mapping[int, Block]
    """Each variable's entries of z."""
    rows: Mapping[int, Block]
    """Each constraint's terms."""
    domains: Mapping[int, list[Block]]
    """The terms for each variable's attributes, such as `nonneg`."""
    ridges: Mapping[int, float]
    """Twice the cost of each placeholder for a ‖w‖², which `problem.cost` leaves out."""
    minimisers: tuple[tuple[Block, Minimiser], ...]
    """For each auxiliary variable that is not simply the largest of its pieces."""
    roots: tuple[tuple[Matrix, cp.Expression], ...]
    """For each `quad_form`: the R whose squares were read, and the matrix, which is ±RᵀR."""
    squares: tuple[tuple[Block, Block], ...]
    """The stand-in of each square, and the term whose curvature replaced its cost."""
    atoms: tuple[tuple[cp.Expression, Affine], ...]
    """Each expression that was read in other variables than its own, and what it was read as."""
    epigraphs: tuple[Block, ...]
    """The terms piece − t ≤ 0, which hold an atom's variable t above its pieces."""
    canonical_atoms: tuple[CanonicalAtom, ...]
    """Those of `atoms` that were read through cvxpy's canonical form, the inner ones first."""
    implied: tuple[cp.Constraint, ...]
    """The constraints that canonical forms have brought. They have `rows` too."""

    @property
    def sign(self) -> float:
        """The declared objective is this multiple of the problem's: −1 for a `Maximize`."""
        return -1.0 if isinstance(self.declared.objective, cp.Maximize) else 1.0

    def with_atoms(self, z: Array) -> Array:
        """A copy of z in which every atom's auxiliary variables are optimal, given the others.

        Those of `canonical_atoms` stay as they are, since only a solver could find them.
        """
        problem = self.problem
        z = z.copy()
        in_epigraph = in_blocks(self.epigraphs, problem.terms.size)
        in_epigraph &= problem.upper > 0  # A piece that is −∞ has been switched off.
        has_formulas = bool(self.minimisers or problem.curves)
        if not (has_formulas or in_epigraph.any()):
            return z

        # An epigraph term is piece − t ≤ 0. The variable t was made after those of the piece, so
        # it is the term's last entry.
        rows, columns, entries, _ = problem.terms
        on_t = problem.terms.last_in_row() & in_epigraph[rows]
        pieces = problem.terms.entries(~on_t)
        t_rows = rows[on_t]
        t_columns = columns[on_t]
        nested = has_formulas or np.isin(pieces.columns, t_columns, kind="table").any()

        for _ in problem.variables:  # Each pass settles one more level of nested atoms.
            previous = z.copy()
            lower_bounds = pieces(z)[t_rows] / -entries[on_t]
            z[t_columns] = -np.inf
            np.maximum.at(z, t_columns, lower_bounds)
            for block, minimiser in self.minimisers:
                z[block.span] = minimiser(z)
            if problem.curves:
                z = problem.with_curves(z)
            if not nested or np.array_equal(z, previous, equal_nan=True):
                break
        return z
