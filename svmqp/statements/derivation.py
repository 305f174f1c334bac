"""Derives the dual of a declared primal, in the form that a textbook gives.

The dual is the one in the docstring of `Problem`, after four changes that keep its optimum:

- Each row's slack variables are eliminated, which turns α + β = C and β ≥ 0 into α ≤ C.
- The multipliers of a decreasing loss are negated, so that they are positive.
- The multipliers of an atom, such as |r|, are scaled and shifted to be the coefficients of w.
- Multipliers that only take up the slack of an equality are dropped, which leaves an inequality.
"""

import re
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from formulations.contract import Array
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.declarations.declaration import Declaration, declare
from svmqp.problems.general_form.affine import scatter
from svmqp.problems.general_form.problem import Problem
from svmqp.problems.tolerances import SAME
from svmqp.reductions.chain import simplification
from svmqp.runtime.lazy import cached_property
from svmqp.statements.lagrangian import Group, Lagrangian, is_penalised


class Derivation:
    """A formulation's primal and dual on some data.

    Attributes:
        fields: The values of the formulation's dataclass fields.
        named: Those, and the cvxpy constants and parameters to which the user gave a name.
    """

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.data = inputs.data
        self.declaration = declare(inputs, "primal")
        self.dual = DualForm(self.declaration)
        self.fields = _field_values(inputs.formulation)
        constants = named_constants(self.declaration.reading.declared)
        self.named = {name: leaf.value for name, leaf in constants} | self.fields

    @cached_property
    def primal(self) -> Lagrangian:
        return Lagrangian(self.declaration.problem)


def _field_values(formulation: Any) -> dict[str, Any]:
    if not is_dataclass(formulation):
        return {}
    names = [field.name for field in fields(formulation) if field.init]
    return {name: getattr(formulation, name) for name in names}


def named_constants(expression: Any) -> list[tuple[str, Any]]:
    """Return the constants and parameters of a cvxpy expression that the user has named."""
    leaves = [*expression.constants(), *expression.parameters()]
    # cvxpy has no other way to tell a constant's name from its printed value.
    return [(c._name, c) for c in leaves if c._name and not re.fullmatch(r"param\d+", c._name)]


class DualForm(Lagrangian):
    """The simplified dual. `sign` is −1 for each term whose multiplier was negated, else 1."""

    def __init__(self, declaration: Declaration) -> None:
        problem = simplification(declaration.problem).reduced
        self.sign = np.ones(problem.terms.size)
        for curve in problem.curves:
            if curve.loss and curve.loss.slopes[1] <= 0:
                self.sign[curve.terms] = -1
        problem = with_signs(problem, self.sign)

        rescaled_blocks = set()
        for group in Lagrangian(problem).multipliers:
            if problem.in_curve[group.members[0]]:
                if self.sign[group.members[0]] < 0:
                    rescaled_blocks.add(group.block.start)
            elif group.block.hidden:
                rescaled = _as_coefficients(problem, group.members, declaration.inputs.data.y)
                if rescaled is not None:
                    problem = rescaled
                    rescaled_blocks.add(group.block.start)
        super().__init__(problem)

        kept = []
        for group in self.multipliers:
            if self._is_slack(group):
                self._eliminate(group)
            else:
                kept.append(group._replace(rescaled=group.block.start in rescaled_blocks))
        self.multipliers = kept
        constrained = np.isfinite(self.least) | np.isfinite(self.most)
        self.variables = [group for group in self.variables if constrained[group.members].any()]

    def _is_slack(self, group: Group) -> bool:
        """Return whether these multipliers appear only in one group of equalities, one in each."""
        problem = self.problem
        if problem.terms.offset[group.members].any() or problem.curvature[group.members].any():
            return False
        rows = self.matrix[group.members]
        if (np.diff(rows.indptr) != 1).any():
            return False
        weights = [self.weights_of(f) for f in problem.functions if not is_penalised(f)]
        with_equalities = [*self.free_variables, *filter(None, weights)]
        columns = np.sort(rows.indices)
        return any(np.array_equal(columns, other.members) for other in with_equalities)

    def _eliminate(self, slack: Group) -> None:
        """Widen the bounds on −Aᵀλ by the range of what these multipliers added to it."""
        rows = self.matrix[slack.members]
        at_lower = rows.data * self.problem.lower[slack.members]
        at_upper = rows.data * self.problem.upper[slack.members]
        self.least = _shifted(self.least, rows.indices, np.minimum(at_lower, at_upper))
        self.most = _shifted(self.most, rows.indices, np.maximum(at_lower, at_upper))


def _shifted(bounds: Array, places: Array, shifts: Array) -> Array:
    """Return a copy of the bounds with these shifts, which may be infinite, added at `places`."""
    bounds = bounds.copy()
    bounds[places] = np.where(np.isinf(shifts), shifts, _cancelling_sum(bounds[places], shifts))
    return bounds


def with_signs(problem: Problem, sign: Array) -> Problem:
    """Return the problem in the multipliers sign·λ."""
    # Adding zero turns −0 into 0.
    first = problem.lower * sign + 0.0
    second = problem.upper * sign + 0.0
    return replace(
        problem,
        terms=problem.terms.times(sign),
        lower=np.minimum(first, second),
        upper=np.maximum(first, second),
    )


def _as_coefficients(problem: Problem, members: Array, y: Array) -> Problem | None:
    """Substitute λ = scale·λ′ + shift, so that each λ′ is its value's coefficient, up to a sign.

    For C·|r|, this turns coef = 2λ − C into coef = λ′. The user has not labelled an atom's
    multipliers, so they may be changed. Returns None if the terms and the values are not paired
    one to one, or if there is nothing to change.
    """
    on_values = problem.value_terms.entries(np.isin(problem.value_terms.rows, members))
    rows, columns, entries, _ = on_values
    if not len(members) == len(rows) == len(np.unique(rows)) == len(np.unique(columns)):
        return None
    scale = np.ones(problem.terms.size)
    scale[rows] = 1 / np.abs(entries)
    shift = np.zeros(problem.terms.size)
    shift[rows] = -problem.cost[columns] / entries
    lower = _cancelling_sum(problem.lower, -shift) / scale
    upper = _cancelling_sum(problem.upper, -shift) / scale

    # Prefer λ′ ≥ 0 to λ′ ≤ 0. Where λ′ takes both signs, prefer coef = λ′ or yλ′ to its negative.
    signs = np.sign(entries)
    negate = upper[rows] == 0
    if (signs > 0).all() or np.array_equal(signs, y):
        negate |= lower[rows] < 0
    negated = rows[negate]
    scale[negated] *= -1
    old_lower = lower[negated]
    lower[negated] = -upper[negated]
    upper[negated] = -old_lower

    if (scale == 1).all() and not shift.any():
        return None
    return replace(_substituted(problem, scale, shift), lower=lower + 0.0, upper=upper + 0.0)


def _substituted(problem: Problem, scale: Array, shift: Array) -> Problem:
    """Return the problem in λ′, where λ = scale·λ′ + shift, except for the bounds on λ′."""
    terms = problem.terms
    to_cost = terms.values * shift[terms.rows]
    cost = problem.cost + scatter(terms.columns, to_cost, problem.width)
    cost_size = np.abs(problem.cost) + scatter(terms.columns, np.abs(to_cost), problem.width)
    to_constant = shift * (terms.offset - problem.curvature * shift / 2)
    constant = problem.constant + float(to_constant.sum())
    offset = _cancelling_sum(terms.offset, -problem.curvature * shift)
    return replace(
        problem,
        terms=terms._replace(offset=offset).times(scale),
        curvature=problem.curvature * scale**2,
        cost=np.where(np.abs(cost) > SAME * cost_size, cost, 0.0),
        constant=constant if abs(constant) > SAME * np.abs(to_constant).sum() else 0.0,
    )


def _cancelling_sum(first: Array, second: Array) -> Array:
    """Return first + second, and exactly zero where they cancel to within rounding."""
    total = first + second
    return np.where(np.abs(total) > SAME * np.abs(second), total, 0.0)
