"""Turns the formulas of a dual into a cvxpy problem, so that what is solved is what is printed."""

from math import prod

import cvxpy as cp
import numpy as np
from scipy import sparse
from sympy import Expr

from svmqp.driver.explicit import quadratic
from svmqp.kernels.gram import Gram
from svmqp.statements.curves import Conjugate
from svmqp.statements.functions import Coefficient, FunctionSymbols, Length
from svmqp.statements.grids import Grid, entry_positions, numbers
from svmqp.statements.lagrangian import DualProgram
from svmqp.statements.notation import Magnitude, Multiplier, Norm, Positive, Relation, Tensor
from svmqp.statements.terms import Term, collected


def in_use(multiplier: Multiplier) -> np.ndarray:
    """Which entries of its constraint have a multiplier, in column-major order."""
    return numbers(multiplier.domain.condition, Grid.of(multiplier.domain)) > 0


def explicit_dual(dual: DualProgram, grams: dict[FunctionSymbols, Gram], sign: int) -> cp.Problem:
    """The dual in cvxpy. `grams` holds the kernel matrix of each function.

    `sign` is −1 for the dual of a maximisation, which is stated as a minimisation.
    """
    builder = _Builder(grams)
    for multiplier in dual.multipliers:
        builder.add_variable(multiplier)
    for c, formula in dual.coefficients.items():
        builder.vectors[c] = builder.vector(formula, Grid.of(c.domain))
    for relation in dual.relations:
        builder.add_relation(relation)
    objective = cp.sum(builder.vector(dual.objective, Grid.on()))
    goal = cp.Maximize(objective) if sign > 0 else cp.Minimize(-objective)
    return cp.Problem(goal, builder.constraints)


class _Builder:
    def __init__(self, grams: dict[FunctionSymbols, Gram]) -> None:
        self._grams = grams
        self.vectors: dict[Tensor, cp.Expression] = {}
        """The entries of each unknown, in column-major order."""
        self.constraints: list[cp.Constraint] = []

    def add_variable(self, multiplier: Multiplier) -> None:
        used = in_use(multiplier)
        shape = multiplier.domain.shape if used.all() else (int(used.sum()),)
        variable = cp.Variable(shape if prod(shape) > 1 else (), name=multiplier.label)
        vector = cp.vec(variable, order="F")
        if not used.all():
            vector = sparse.eye_array(len(used), format="csc")[:, used] @ vector
        self.vectors[multiplier] = vector
        if multiplier.is_nonnegative:
            self.constraints.append((variable >= 0).set_label(f"{multiplier.label} lower bound"))

    def add_relation(self, relation: Relation) -> None:
        grid = Grid.on(relation.indices, relation.condition)
        if not grid.size:
            return
        vector = self.vector(relation.expression, grid)
        side = vector if relation.indices else vector[0]
        name = relation.origin.title or relation.origin.label or "auxiliary"
        if relation.is_equality:
            self.constraints.append((side == 0).set_label(name))
        else:
            self.constraints.append((side >= 0).set_label(f"{name} bound"))

    def vector(self, expression: Expr, grid: Grid) -> cp.Expression:
        """The formula's value at each point of the grid."""
        total: cp.Expression = cp.Constant(np.zeros(grid.size))
        for term in collected(expression):
            total += self._term(term, grid)
        return total

    def _term(self, term: Term, grid: Grid) -> cp.Expression:
        inner = grid.extended(term.indices, term.coefficient)
        weights = numbers(term.coefficient, inner)
        if term.factor == 1 or not inner.size:
            return cp.Constant(inner.totals(weights, grid.size))
        if term.unknown is None:
            entries = self._curved(term.factor, inner)
            columns = np.arange(inner.size)
        else:
            entries = self.vectors[term.unknown]
            columns = entry_positions(term.factor, inner)
        exists = columns >= 0
        places = inner.owners[exists], columns[exists]
        return sparse.csr_array((weights[exists], places), (grid.size, entries.size)) @ entries

    def _curved(self, factor: Expr, grid: Grid) -> cp.Expression:
        """The value at each point of a factor that is not linear."""
        if isinstance(factor, Conjugate):
            multiplier, weight = (self.vector(part, grid) for part in factor.args[:2])
            setting = numbers(factor.args[2], grid)[0] if factor.args[2:] else 0.0
            value, cones = factor.conic(multiplier, weight, setting)
            self.constraints += cones
            return value
        if isinstance(factor, Positive):
            return cp.pos(self.vector(factor.args[0], grid))
        if isinstance(factor, Magnitude):
            return cp.abs(self.vector(factor.args[0], grid))
        if isinstance(factor, Norm):
            indices, body = factor.opened()
            inner = grid.extended(indices, body)
            entries = self.vector(body, inner)
            return cp.hstack([cp.norm2(entries[inner.owners == k]) for k in range(grid.size)])

        length, power = factor.as_base_exp()
        assert isinstance(length, Length)
        gram = self._grams[length.args[0].function]
        coef = self._coef(length.args)
        if power == 2:
            value = quadratic(gram, coef)
        else:
            value = cp.norm2(cp.vec(gram.factor().T @ coef, order="F"))
        return cp.hstack([value] * grid.size)

    def _coef(self, coefficients: tuple[Coefficient, ...]) -> cp.Expression:
        """A function's coef, with a row for each of its points and a column for each output."""
        given = {c.position: self.vectors[c] for c in coefficients}
        blocks = []
        for position, values in enumerate(coefficients[0].function.values):
            n_points, *outputs = values.domain.shape
            shape = n_points, prod(outputs)
            blocks.append(cp.reshape(given.get(position, np.zeros(shape)), shape, order="F"))
        return cp.vstack(blocks)
