"""One reading for any two-class problem on some of the same rows.

Where each row has a loss of its own, whatever other rows there are, such a problem's dual is a
selection from two tables: the rows' terms as −1, and as +1.
"""

from copy import copy
from dataclasses import replace

import numpy as np

from formulations import Classification
from formulations.contract import Array
from svmqp.certificate.convexity import convexity
from svmqp.certificate.evaluation import misreadings
from svmqp.problems.declaration import Declaration, declare
from svmqp.problems.inputs import Inputs
from svmqp.problems.problem import Problem
from svmqp.reductions.chain import simplification

FEW_KINDS = 8
"""With so many rows to each distinct weight, it pays to read only one of them."""


class Unsuitable(Exception):
    """The problems cannot be had from one reading."""


def _terms(problem: Problem) -> Array:
    """Each row's kink, lower, upper and curvature, if the problem has nothing else but a free b."""
    n, losses, f = problem.n_rows, problem.row_losses, problem.functions[0]
    on_b = problem.terms.entries(problem.terms.columns >= problem.n_values)
    if not (
        problem.is_qp
        and problem.n_values == n == problem.terms.size
        and f.ridge
        and not f.shape
        and not problem.cost[problem.in_use].any()
        and np.array_equal(np.sort(losses.values), np.arange(n))
        and np.array_equal(problem.free_columns, f.intercept.ravel())
        and np.array_equal(np.bincount(on_b.rows, on_b.values, n)[losses.terms], losses.slope)
        and ((losses.lower <= 0) & (losses.upper >= 0) & (losses.lower < losses.upper)).all()
    ):
        raise Unsuitable
    table = np.empty((4, n))
    table[:, losses.values] = losses.kink, losses.lower, losses.upper, losses.curvature
    return table


def _declared(inputs: Inputs, signs: Array) -> Declaration:
    return declare(replace(inputs, data=replace(inputs.data, y=signs * 1.0)))


class RowTerms:
    """`table` is (kink, lower, upper, curvature) × sign × kind, and each row has a `kind`."""

    def __init__(self, inputs: Inputs) -> None:
        own, data = ("evaluate", "decision", "check", "level", "margin"), inputs.data
        kind = type(inputs.formulation)
        if any(getattr(kind, name) is not getattr(Classification, name) for name in own):
            raise Unsuitable
        self.weights = weights = np.unique(data.weight)
        # Rows are alike to a declaration that reads only their labels and weights.
        alike = inputs.kernel.positive and not data.extras and FEW_KINDS * len(weights) <= data.n
        if alike:
            self.kind, examples = weights.searchsorted(data.weight), np.empty(len(weights), np.intp)
            examples[self.kind] = np.arange(data.n)
            signs = np.repeat([-1, 1, 1], len(weights))  # Unequal classes show a use of shares.
            table, alike = self._read(inputs.on_rows(np.tile(examples, 3)), signs)
            self.table = table.reshape(4, 3, -1)
            alike &= np.array_equal(self.table[:, 1], self.table[:, 2])
            self.table = self.table[:, :2]
        self.alike = alike
        if not alike:
            self.kind, self.table = np.arange(data.n), np.empty((4, 2, data.n))
            for sides in self.kind % 2, 1 - self.kind % 2:
                self.table[:, sides, self.kind] = self._read(inputs, 2 * sides - 1)[0]
        if len(weights) > 1 or not alike:
            # Whatever the whole has the most or the least of, one of these few rows lack it.
            order = np.argsort(data.weight, kind="stable")
            for rows in order[:2], order[-2:]:
                self.require_same_on_two(inputs, rows)
        self.margin = float(self.table[0, 1, 0])
        if not (self.margin > 0 and (self.table[0] == [[-self.margin], [self.margin]]).all()):
            raise Unsuitable

    def _read(self, inputs: Inputs, signs: Array) -> tuple[Array, bool]:
        """The terms, and whether they come from labels and weights alone."""
        declaration = _declared(inputs, signs)
        alike = not (declaration.reads - {"weight"} or declaration.placeholders[0].reads_diag)
        problem = simplification(declaration.problem).reduced
        table, self.convexity = _terms(problem), convexity(inputs, problem, problem)
        # Under an assumed convexity, each problem may be small enough to be verified.
        if self.convexity == "assumed" or misreadings(
            declaration.reading, np.ones(declaration.reading.problem.width)
        ):
            raise Unsuitable
        return table, alike

    def for_rows(self, inputs: Inputs) -> "RowTerms | None":
        """The same formulation's terms on other rows, if this reading serves for them."""
        data, terms = inputs.data, copy(self)
        terms.kind = self.weights.searchsorted(data.weight)
        same = np.array_equal(self.weights.take(terms.kind, mode="clip"), data.weight)
        return terms if self.alike and same and inputs.kernel.positive else None

    def of(self, rows: Array, signs: Array) -> Array:
        return np.asarray(self.table[:, (signs + 1) // 2, self.kind[rows]])

    def require_same(self, problem: Problem, rows: Array, signs: Array) -> None:
        """Of a problem on these rows that was read by itself."""
        if not np.array_equal(_terms(problem), self.of(rows, signs)):
            raise Unsuitable

    def require_same_on_two(self, inputs: Inputs, rows: Array) -> None:
        """Of the problem that has these two rows as its classes."""
        signs = np.array([-1, 1])
        declaration = _declared(inputs.on_rows(rows), signs)
        self.require_same(simplification(declaration.problem).reduced, rows, signs)
