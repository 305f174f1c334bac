"""Writes a derived dual as a cvxpy problem, with a variable for each group of multipliers."""

import cvxpy as cp
import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.driver.explicit import quadratic
from svmqp.kernels.gram import Gram
from svmqp.problems.general_form.problem import UnknownFunction
from svmqp.solvers.general.curves import conjugates
from svmqp.statements.derivation import DualForm, with_signs
from svmqp.statements.lagrangian import Group


def explicit_dual(form: DualForm, grams: list[Gram]) -> cp.Problem:
    """Return the dual in cvxpy. `grams` holds the kernel matrix of each function."""
    builder = _DualBuilder(form)
    for group in form.multipliers:
        builder.add_multipliers(group)
    if form.problem.curves:
        builder.add_conjugates()
    for group in form.free_variables:
        builder.add_stationarity(builder.minus_adjoint(group.members), group)
    for function, gram in zip(form.problem.functions, grams, strict=True):
        builder.add_function(function, gram)
    return cp.Problem(cp.Maximize(builder.objective), builder.constraints)


class _DualBuilder:
    def __init__(self, form: DualForm) -> None:
        self.form = form
        self.problem = form.problem
        self.objective: cp.Expression = cp.Constant(self.problem.constant)
        self.constraints: list[cp.Constraint] = []
        self.multipliers: list[cp.Expression] = []
        """A vector for each group."""

    def add_multipliers(self, group: Group) -> None:
        """Add a variable λ, its bounds, and offsetᵀλ − ½Σ curvature·λ²."""
        problem = self.problem
        x = cp.vec(cp.Variable(_shape(group), name=group.name), order="F")
        self.multipliers.append(x)
        self.objective += problem.terms.offset[group.members] @ x
        curvature = problem.curvature[group.members]
        if curvature.any() and not self.form.in_curve(group):
            self.objective -= curvature / 2 @ cp.square(x)
        self._add_bounds(x, problem.lower, problem.upper, group)

    def add_conjugates(self) -> None:
        """Add −μ·h*(λ/μ) for every curve h, in the signs that were declared."""
        sign = self.form.sign
        members = np.concatenate([group.members for group in self.form.multipliers])
        to_declared = sparse.diags_array(sign, format="csc")[:, members]
        declared = to_declared @ cp.hstack(self.multipliers)
        total, cones = conjugates(with_signs(self.problem, sign), declared)
        self.objective -= total
        self.constraints += cones

    def minus_adjoint(self, columns: Array) -> cp.Expression:
        """Return −Aᵀλ at these entries of z, in their shape."""
        flat = columns.ravel(order="F")
        total: cp.Expression = cp.Constant(np.zeros(columns.size))
        for group, x in zip(self.form.multipliers, self.multipliers, strict=True):
            block = self.form.minus_adjoint(flat, group)
            if block.nnz:
                total += block @ x
        return cp.reshape(total, columns.shape, order="F")

    def _minus_gradient(self, columns: Array) -> cp.Expression:
        """Return −Aᵀλ − cost at these entries of z. On a function's values it is ridge·coef."""
        return self.minus_adjoint(columns) - self.problem.cost[columns]

    def add_stationarity(self, minus_adjoint: cp.Expression, group: Group) -> None:
        """Require least ≤ −Aᵀλ ≤ most for a group of free variables."""
        least = self.form.least[group.members]
        if not np.array_equal(least, self.form.most[group.members]):
            self._add_bounds(minus_adjoint, self.form.least, self.form.most, group)
        elif minus_adjoint.size > 1:
            self.constraints.append((minus_adjoint == least).set_label(group.name))
        else:
            self.constraints.append((minus_adjoint[0] == least[0]).set_label(group.name))

    def add_function(self, function: UnknownFunction, gram: Gram) -> None:
        """Add the minimum over w of ½·ridge·‖w‖² − ⟨v, w⟩, where v = Σ (−Aᵀλ − cost)·φ.

        That is −‖v‖²/(2·ridge) or, without a ridge, the constraint v = 0.
        """
        coef = self._minus_gradient(function.values)
        weights = self.form.weights_of(function)
        if function.norms:
            v = cp.vec(gram.factor().T @ coef, order="F")
            if weights:
                v += self._minus_gradient(weights.members)
            self._add_norms(function, cp.norm2(v))
            return
        if function.ridge and not weights:
            self.objective -= quadratic(gram, coef) / (2 * function.ridge)
            return
        v = cp.vec(function.embedding.points.T @ coef, order="F")
        if not weights:
            label = f"{function.name}.w".removeprefix("f.")
            self.constraints.append((v == 0).set_label(label))
        elif function.ridge:
            v += self._minus_gradient(weights.members)
            self.objective -= cp.sum_squares(v) / (2 * function.ridge)
        else:
            self.add_stationarity(v + self.minus_adjoint(weights.members), weights)

    def _add_norms(self, function: UnknownFunction, length: cp.Expression) -> None:
        """Add the minimum over w of μ₁‖w‖ + (½·ridge + μ₂)‖w‖² − ⟨v, w⟩, given ‖v‖.

        That is −pos(‖v‖ − μ₁)²/(2·ridge + 4μ₂) or, without a square, the constraint ‖v‖ ≤ μ₁.
        """
        mu = {
            power: self.problem.cost[column] - self.minus_adjoint(np.array([column]))[0]
            for column, power in function.norms
        }
        excess = length - mu.get(1, 0)
        if function.ridge or 2 in mu:
            divisor = 2 * function.ridge + 4 * mu.get(2, 0)
            self.objective -= cp.quad_over_lin(cp.pos(excess), divisor)
        else:
            self.constraints.append((excess <= 0).set_label("ball"))

    def _add_bounds(self, x: cp.Expression, lower: Array, upper: Array, group: Group) -> None:
        """Require lower ≤ x ≤ upper, at those of the group's members whose bound is finite."""
        for side, bounds in ("lower", lower[group.members]), ("upper", upper[group.members]):
            finite = np.isfinite(bounds)
            if finite.any():
                part = x if finite.all() else x[finite]
                limit = part >= bounds[finite] if side == "lower" else part <= bounds[finite]
                self.constraints.append(limit.set_label(f"{group.name} {side} bound"))


def _shape(group: Group) -> tuple[int, ...]:
    """Return the declared constraint's shape, if all its multipliers are in the group."""
    if group.size == 1:
        return ()
    return group.block.shape if group.size == group.block.size else (group.size,)
