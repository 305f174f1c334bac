"""A primal's Lagrangian dual, in named groups of multipliers."""

from dataclasses import replace
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from formulations.contract import Array, Matrix
from svmqp.kernels.gram import Gram
from svmqp.problems.affine import scatter
from svmqp.problems.declaration import declare
from svmqp.problems.inputs import Inputs
from svmqp.problems.problem import Block, Problem
from svmqp.reductions.chain import simplification
from svmqp.solving.explicit import quadratic

MOST_GROUPS = 12
"""Past this, as after a loop of scalar constraints, the rest make one group."""


class Group(NamedTuple):
    name: str
    members: Array
    """Terms of the simplified, or entries of z."""
    hidden: bool = False


class Lagrangian:
    """The dual in the docstring of `Problem`, once each row's own variables are eliminated."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.declaration = declare(inputs, "primal")
        simplified = simplification(self.declaration.problem).reduced
        self.penalised = bool(simplified.functions[0].ridge)
        n, self.ridge = inputs.data.n, simplified.functions[0].ridge or 1.0
        self.multipliers = _groups(simplified.constraints, simplified.origin, "other multipliers")
        self.values = [Group("coef", np.arange(n))]
        if simplified.n_values > n:
            self.values.append(Group("w", np.arange(n, simplified.n_values)))
        for group in self.multipliers:
            if group.hidden:
                simplified = _plainest(simplified, group.members, inputs.data.y)
        self.simplified = simplified

        place = np.arange(simplified.width)
        used = (np.bincount(simplified.terms.columns, minlength=simplified.width) > 0) | (
            simplified.cost != 0
        )
        place[~used | (place < simplified.n_values)] = -1
        self.equalities = _groups(simplified.variables, place, "other variables")
        self._pulls = -simplified.terms.matrix(simplified.width).T.tocsr()

    def pull(self, on: Group, by: Group) -> Matrix:
        """With `rest`: Σ pull·λ + rest is ridge·coef on the values, and zero on the others."""
        return self._pulls[on.members][:, by.members]

    def rest(self, on: Group) -> Array:
        return np.asarray(-self.simplified.cost[on.members])

    def problem(self, grams: list[Gram]) -> cp.Problem:
        simplified = self.simplified
        unknowns = [
            cp.Variable(len(g.members) if len(g.members) > 1 else (), name=g.name)
            for g in self.multipliers
        ]
        flat = [x if x.ndim else cp.reshape(x, 1, order="F") for x in unknowns]

        def total(on: Group) -> cp.Expression:
            pulls = [self.pull(on, by) for by in self.multipliers]
            parts = [pull @ x for pull, x in zip(pulls, flat, strict=True) if pull.nnz]
            return sum(parts, cp.Constant(self.rest(on)))

        gain, constraints = cp.Constant(simplified.constant), []
        for group, x in zip(self.multipliers, flat, strict=True):
            gain += simplified.terms.offset[group.members] @ x
            if (curvature := simplified.curvature[group.members]).any():
                gain -= curvature / 2 @ cp.square(x)
            for bounds, sign, side in (
                (simplified.lower, -1, "lower"),
                (simplified.upper, 1, "upper"),
            ):
                bound = bounds[group.members]
                if (finite := np.isfinite(bound)).any():
                    part, bound = (x if finite.all() else x[finite]), bound[finite]
                    limit = part <= bound if sign > 0 else part >= bound
                    constraints.append(limit.set_label(f"{group.name} {side} bound"))
        for group in self.equalities:
            net = total(group)
            constraints.append(((net if net.size > 1 else net[0]) == 0).set_label(group.name))

        coef, *direct = (total(on) / self.ridge for on in self.values)
        if self.penalised and not direct:
            return cp.Problem(
                cp.Maximize(gain - self.ridge / 2 * quadratic(grams[0], coef)), constraints
            )
        w = sum(direct, self.inputs.data.X.T @ coef)
        if self.penalised:
            return cp.Problem(cp.Maximize(gain - self.ridge / 2 * cp.sum_squares(w)), constraints)
        return cp.Problem(cp.Maximize(gain), [*constraints, (w == 0).set_label("w")])


def _groups(blocks: tuple[Block, ...], place: Array, others: str) -> list[Group]:
    """The entries whose place is in each block; vectors first."""
    order = np.argsort(place, kind="stable")
    ends = np.searchsorted(place[order], [(block.start, block.span.stop) for block in blocks])
    groups: dict[str, Group] = {}
    for block, (start, stop) in zip(blocks, ends, strict=True):
        name = block.name
        while name in groups:
            name += "'"
        if stop > start:
            groups[name] = Group(name, order[start:stop], block.hidden)
    found = sorted(groups.values(), key=lambda group: -len(group.members))
    if len(found) > MOST_GROUPS:
        rest = np.concatenate([group.members for group in found[MOST_GROUPS - 1 :]])
        found = [*found[: MOST_GROUPS - 1], Group(others, rest)]
    return found


def _plainest(simplified: Problem, members: Array, y: Array) -> Problem:
    """Rescale and shift an atom's multipliers, so that each is plainly its value's coefficient.

    They have no label to stay true to. For C·|r|, this turns coef = 2λ − C into coef = λ.
    """
    terms = simplified.terms
    on_values = simplified.value_terms.entries(np.isin(simplified.value_terms.rows, members))
    rows, columns, entries, _ = on_values
    if not len(members) == len(rows) == len(np.unique(rows)) == len(np.unique(columns)):
        return simplified
    scale, shift = np.ones(terms.size), np.zeros(terms.size)
    scale[rows], shift[rows] = 1 / np.abs(entries), -simplified.cost[columns] / entries
    lower, upper = (_sum(bound, -shift) / scale for bound in (simplified.lower, simplified.upper))
    signs = np.sign(entries)
    backwards = (signs > 0).all() or np.array_equal(signs, y)
    flip = rows[(upper[rows] == 0) | ((lower[rows] < 0) & backwards)]
    scale[flip], lower[flip], upper[flip] = -scale[flip], -upper[flip], -lower[flip]

    moved = terms.values * shift[terms.rows]
    cost = simplified.cost + scatter(terms.columns, moved, simplified.width)
    gross = np.abs(simplified.cost) + scatter(terms.columns, np.abs(moved), simplified.width)
    gains = shift * (terms.offset - simplified.curvature * shift / 2)
    constant = simplified.constant + float(gains.sum())
    return replace(
        simplified,
        terms=terms._replace(offset=_sum(terms.offset, -simplified.curvature * shift)).times(scale),
        lower=lower + 0.0,
        upper=upper + 0.0,
        curvature=simplified.curvature * scale**2,
        cost=np.where(np.abs(cost) > 1e-13 * gross, cost, 0.0),
        constant=constant if abs(constant) > 1e-13 * np.abs(gains).sum() else 0.0,
    )


def _sum(first: Array, second: Array) -> Array:
    """first + second, exactly zero where they cancel."""
    total = first + second
    return np.where(np.abs(total) > 1e-13 * np.abs(second), total, 0.0)
