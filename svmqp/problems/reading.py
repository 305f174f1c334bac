"""A cvxpy problem beside the `Problem` that was read from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from formulations.contract import Array, Matrix
from svmqp.problems.affine import Affine
from svmqp.problems.problem import Block, Problem


@dataclass(frozen=True, eq=False)
class Reading:
    """The mappings go by the ids of cvxpy's variables and constraints."""

    declared: cp.Problem
    problem: Problem
    columns: Mapping[int, Block]
    rows: Mapping[int, Block]
    domains: Mapping[int, list[Block]]
    """The terms for each variable's attributes."""
    ridges: Mapping[int, float]
    """Twice the cost of each placeholder for a ‖w‖², which `problem.cost` leaves out."""
    rules: tuple[tuple[Block, Callable[[Array], Array]], ...]
    """The best value of each atom's variable that is not simply the largest of its terms."""
    roots: tuple[tuple[Matrix, cp.Expression], ...]
    """For each `quad_form`: the R whose squares were read, and the matrix, which is ±RᵀR."""
    squares: tuple[tuple[Block, Block], ...]
    """The stand-in of each square, and the term that took its cost."""
    atoms: tuple[tuple[cp.Expression, Affine], ...]
    """Each expression that was read in terms of other variables than its own, and as what."""

    def with_atoms(self, z: Array) -> Array:
        """z with each atom's variable as small as its terms allow."""
        problem, z = self.problem, z.copy()
        rows, columns, entries, _ = problem.terms
        bounding = np.zeros(problem.terms.size, bool)
        for block in problem.constraints:
            bounding[block.span] = block.hidden
        bounding &= (problem.lower == 0) & (problem.upper > 0)
        rules = self.rules or problem.curves
        if not (rules or bounding.any()):
            return z
        # An atom's variable is made after those of its argument, so it comes last in its terms.
        last = np.append(rows[1:] != rows[:-1], True)[: len(rows)] & bounding[rows]
        pieces, own, owners = problem.terms.entries(~last), rows[last], columns[last]
        nested = rules or np.isin(pieces.columns, owners, kind="table").any()
        for _ in problem.variables:  # Each pass settles one more level of nested atoms.
            before, residuals = z.copy(), pieces(z)[own] / -entries[last]
            z[owners] = -np.inf
            np.maximum.at(z, owners, residuals)
            for block, rule in self.rules:
                z[block.span] = rule(z)
            z = problem.with_curves(z) if problem.curves else z
            if not nested or np.array_equal(z, before, equal_nan=True):
                break
        return z
