"""Compares each atom that was read through its canonical form with cvxpy's own value of it.

The KKT conditions see only the cones that stand for such an atom. The point is optimal for the
declaration itself if the atom as read is not better than its true value, and is equal to that
wherever it has a weight in the Lagrangian.
"""

from collections.abc import Iterator
from typing import Any

import cvxpy as cp
import numpy as np

from formulations.contract import Array
from svmqp.certificate.conditions import condition
from svmqp.certificate.evaluation import CvxpyValues
from svmqp.certificate.report import Condition
from svmqp.certificate.tolerances import SAME_EVALUATION
from svmqp.problems.declarations.canonical import CanonicalAtom
from svmqp.problems.declarations.reading import Reading
from svmqp.problems.declarations.refusals import function_name
from svmqp.problems.general_form.affine import scatter
from svmqp.problems.tolerances import TINY

VALUE = "cvxpy's value"
"""The name of these conditions."""


class AtomValues:
    """The canonical atoms' values at z, by cvxpy's formulas, and the conditions that test them.

    `sizes` has the size of each entry of z, and is never zero.
    """

    def __init__(self, reading: Reading, z: Array, sizes: Array, tol: float) -> None:
        self._reading = reading
        self._z = z
        self._sizes = np.maximum(sizes, np.abs(z))
        self._tol = tol
        self._cvxpy = CvxpyValues(reading, z)
        self._cvxpy_sizes = CvxpyValues(reading, self._sizes)

    @np.errstate(all="ignore")
    def value(self, atom: CanonicalAtom) -> Array:
        """The atom's true value; NaN where it has none.

        An optimum is often on the edge of an atom's domain, and rounding may put it just outside.
        So arguments that are within the tolerance of that edge are also tried a little inside it.
        Of those values, the one nearest to the atom as read is returned.
        """
        expression = atom.expression
        as_read = atom.as_read(self._z)
        arguments = [self._cvxpy.shaped(argument) for argument in expression.args]
        value = self._cvxpy.applied(expression, arguments)
        if (np.abs(value - as_read) <= SAME_EVALUATION * self.unit(atom)).all():
            return value
        for depth in (SAME_EVALUATION**2, SAME_EVALUATION, self._tol):
            inside = list(self._moved_inside(expression, arguments, depth))
            other = self._cvxpy.applied(expression, inside)
            nearer = np.abs(other - as_read) < np.abs(value - as_read)
            value = np.where(nearer | ~np.isfinite(value), other, value)
        return np.where(np.isfinite(value), value, np.nan)

    def unit(self, atom: CanonicalAtom) -> Array:
        """The size of each entry of the atom."""
        return np.asarray(atom.as_read.magnitudes()(self._sizes) + TINY)

    def argument_unit(self, argument: Any) -> float:
        """The size of the largest entry of an argument."""
        return float(np.max(self._cvxpy_sizes.size(argument)))

    def _moved_inside(self, atom: Any, arguments: list[Array], depth: float) -> Iterator[Array]:
        """The arguments, with each entry or eigenvalue near zero at `depth` times its unit."""
        for argument, value in zip(atom.args, arguments, strict=True):
            unit = 0.0 if argument.is_constant() else self.argument_unit(argument)

            def raised(x: Array, unit: float = unit) -> Array:
                return np.where(x >= -self._tol * unit, np.maximum(x, depth * unit), x)

            if type(atom) not in cp.atoms.PSD_ATOMS:
                yield raised(value)
            elif _is_symmetric(value, self._tol * unit):
                eigenvalues, vectors = np.linalg.eigh((value + value.T) / 2)
                yield (vectors * raised(eigenvalues)) @ vectors.T
            else:
                yield value

    def conditions(self, multipliers: Array | None, objective: float) -> Iterator[Condition]:
        """Yield each atom's condition that, as read, it agrees with its true value.

        `objective` is the unit of the objective.

        With no multipliers, only the atoms in the objective have a weight.
        """
        for atom in self._reading.canonical_atoms:
            if not atom.has_formula:
                continue
            expression = atom.expression
            sign = 1.0 if expression.is_atom_convex() else -1.0
            excess = sign * (self.value(atom) - atom.as_read(self._z))
            excess[~self._is_used(atom)] = 0
            weight = np.abs(self._weight(atom, multipliers))
            unit = self.unit(atom)
            in_objective = weight * np.abs(excess) / np.maximum(objective, weight * unit)
            residuals = np.maximum(excess / unit, in_objective)
            name = expression.label or function_name(expression)
            yield condition(VALUE, name, residuals, 0.0, None)

    def _is_used(self, atom: CanonicalAtom) -> Array:
        """Mark the atom's entries that appear in the cost, or in a term that is not the atom's own.

        The value of any other entry does not matter: in 0·log(x), the atom only keeps x ≥ 0.
        An entry is traced by its pivot, the variable of the canonical form that sets its value.
        One with no pivot counts as used.
        """
        problem = self._reading.problem
        terms, columns, _, _ = problem.terms
        column_used = problem.cost != 0
        column_used[columns[(terms < atom.terms.start) | (terms >= atom.terms.stop)]] = True
        entry_used = np.ones(atom.as_read.size, bool)
        entry_used[atom.pivots.rows] = column_used[atom.pivots.columns]
        return entry_used

    def _weight(self, atom: CanonicalAtom, multipliers: Array | None) -> Array:
        """The slope of the Lagrangian in each entry of the atom, without the atom's own terms."""
        problem = self._reading.problem
        slopes = problem.cost
        if multipliers is not None:
            others = multipliers[: problem.terms.size].copy()
            others[atom.terms] = 0
            slopes = problem.weights(others)
        rows, columns, entries, _ = atom.pivots
        return scatter(rows, slopes[columns] / entries, atom.as_read.size)


def _is_symmetric(value: Array, allowed: float) -> bool:
    """Whether it is a square matrix that differs from its transpose by no more than this."""
    if value.ndim != 2 or value.shape[0] != value.shape[1]:
        return False
    return bool(np.abs(value - value.T).max() <= allowed)
