"""Compares two cvxpy problems of different sizes, by their values at points that correspond.

They agree if their objectives differ by one constant, and if each entry of a constraint in either
is a positive multiple of an entry in the other. cvxpy evaluates them, so any atom may occur.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy.atoms.suppfunc import SuppFuncAtom
from cvxpy.transforms.partial_optimize import PartialProblem

from formulations.contract import Array
from svmqp.kernels.gram import dense
from svmqp.problems.declarations.affine_expressions import stated
from svmqp.problems.declarations.cvxpy_problem import LINEAR_CONSTRAINTS
from svmqp.problems.tolerances import PROPORTIONAL


class Outline(NamedTuple):
    """What a problem comes to at a sequence of points."""

    objective: Array
    """Its value at each point, which is not finite outside its domain."""
    constraints: Array
    """A number for each entry of a constraint, which is the same for its multiples; sorted."""


@np.errstate(all="ignore")
def outline(
    objective: cp.Expression,
    constraints: Sequence[cp.Constraint],
    points: Iterable[Mapping[int, Array]],
    ignored: Collection[int],
) -> Outline:
    """Evaluate a problem at these points, each of which has the variables' values by their ids.

    The atoms whose `id` is in `ignored` count as zero.
    """
    residuals = [residual for constraint in constraints for residual in _residuals(constraint)]
    values = []
    # Over the points, for each entry: a generic combination, the least value and the largest.
    combination: Any = 0.0
    least: Any = np.inf
    largest: Any = -np.inf
    random = np.random.default_rng(0)
    for point in points:
        evaluation = _Evaluation(point, ignored)
        values.append(evaluation.entries(objective)[0])
        entries = np.concatenate([[], *map(evaluation.entries, residuals)])
        entries[~np.isfinite(entries)] = 0
        combination = combination + random.normal() * entries
        least = np.minimum(least, entries)
        largest = np.maximum(largest, entries)

    # A constant entry, such as the difference between two copies of a row, constrains nothing.
    varies = least < largest
    normalised = combination / np.maximum(-least, largest)
    return Outline(np.array(values), np.sort(normalised[varies]))


def agree(first: Outline, second: Outline) -> bool | None:
    """Whether they are of the same problem; None if under two points are in both domains."""
    objectives = np.array([first.objective, second.objective])
    objectives = objectives[:, np.isfinite(objectives).all(axis=0)]
    if objectives.shape[1] < 2:
        return None
    differences = objectives[0] - objectives[1]
    sizes = np.abs(objectives).sum(axis=0)
    constant = differences[sizes.argmin()]
    return (
        bool((np.abs(differences - constant) <= PROPORTIONAL * sizes).all())
        and _among(first.constraints, second.constraints)
        and _among(second.constraints, first.constraints)
    )


def _among(numbers: Array, ordered: Array) -> bool:
    """Whether each of the numbers is in the sorted array, up to rounding."""
    below = ordered.searchsorted(numbers - PROPORTIONAL)
    above = ordered.searchsorted(numbers + PROPORTIONAL)
    return bool((below < above).all())


def _residuals(constraint: Any) -> list[cp.Expression]:
    """The expression that a constraint compares with zero, or those that it holds in a cone."""
    if isinstance(constraint, (*LINEAR_CONSTRAINTS, cp.SOC)):
        return [stated(constraint)]
    return list(constraint.args)


class _Evaluation:
    """Evaluates expressions at one point, without giving cvxpy's variables a value."""

    def __init__(self, point: Mapping[int, Array], ignored: Collection[int]) -> None:
        self._point = point
        self._known: dict[int, Any] = dict.fromkeys(ignored, 0.0)

    def entries(self, expression: Any) -> Array:
        """The expression's entries; NaN if it has no value here."""
        try:
            return np.ravel(dense(self._value(expression))).astype(np.float64)
        except ValueError:
            return np.full(expression.size, np.nan)

    def _value(self, e: Any) -> Any:
        if isinstance(e, cp.Variable):
            return self._point[e.id]
        if not e.args:
            return e.value
        if isinstance(e, PartialProblem | SuppFuncAtom):  # Only a solver could evaluate these.
            return np.full(e.shape, np.nan)
        if id(e) not in self._known:
            self._known[id(e)] = e.numeric([self._value(argument) for argument in e.args])
        return self._known[id(e)]
