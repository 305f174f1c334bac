"""A primal and its Lagrangian dual, in named groups of variables and multipliers."""

import re
from dataclasses import replace
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.driver.explicit import quadratic
from svmqp.kernels.gram import Gram
from svmqp.problems.affine import scatter
from svmqp.problems.curves import Loss
from svmqp.problems.declaration import Declaration
from svmqp.problems.problem import Block, Function, Problem
from svmqp.problems.tolerances import SAME
from svmqp.reductions.chain import simplification
from svmqp.runtime.lazy import cached_property
from svmqp.solvers.general.curves import conjugates

MOST_GROUPS = 12
"""Past this, as after a loop of scalar constraints, the rest make one group of each kind."""


class Group(NamedTuple):
    block: Block
    members: Array
    """Terms, or entries of z."""
    places: Array
    """Where they are in the block, which may have more."""
    rescaled: bool = False
    """Whether these are no longer the declared terms' multipliers."""

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def anonymous(self) -> bool:
        """Whether these variables have no name from the user."""
        return self.block.hidden or self.block.start < 0 or bool(re.fullmatch(r"var\d+", self.name))


class Lagrangian:
    """A `Problem` without the terms and variables that do nothing."""

    def __init__(self, problem: Problem) -> None:
        self.problem, terms = problem, problem.terms
        empty = (np.bincount(terms.rows, minlength=terms.size) == 0) & (terms.offset == 0)
        allows_zero = (problem.lower <= 0) & (problem.upper >= 0)
        idle = allows_zero & (empty | (problem.lower == problem.upper))
        kind = np.isinf(problem.lower) + 2 * (problem.curvature > 0)
        for place, curve in enumerate(problem.curves):
            idle[curve.terms], kind[curve.terms] = False, 4 + place
        origin, column = np.where(idle, -1, problem.origin), np.arange(problem.width)
        self.multipliers = _groups(
            problem.constraints, origin, kind, problem.n_rows, "other multipliers"
        )
        free = np.where(problem.in_use & (column >= problem.n_values), column, -1)
        self.variables = [
            group
            for own in (~problem.stand_ins, problem.stand_ins)
            for group in _groups(
                problem.variables,
                np.where(own, free, -1),
                1 * problem.stand_ins,
                0,
                "other variables",
            )
        ]
        self.values = [
            Group(block, column[block.span], np.arange(block.size))
            for block in problem.variables
            if block.start < problem.n_values
        ]
        self.least = self.most = problem.cost
        """What `pull` times the multipliers is held between, unless it goes into a coef."""

    def loss_of(self, group: Group) -> Loss | None:
        return next(curve.loss for curve in self.problem.curves if group.members[0] in curve.terms)

    @cached_property
    def stand_in(self) -> Array:
        """For each term that is in a curve."""
        columns = np.full(self.problem.terms.size, -1)
        for curve in self.problem.curves:
            columns[curve.terms] = curve.columns
        return columns

    def in_curve(self, group: Group) -> bool:
        return bool(self.problem.in_curve[group.members[0]])

    @property
    def free(self) -> list[Group]:
        """The variables that are no stand-ins."""
        return [group for group in self.variables if not self.problem.stand_ins[group.members[0]]]

    @cached_property
    def matrix(self) -> Matrix:
        return self.problem.terms.matrix(self.problem.width)

    def pull(self, columns: Array, by: Group) -> Matrix:
        """Summed over the groups, pull·λ − cost is ridge·coef on values and zero on the rest."""
        return -self.matrix[by.members][:, columns].T.tocsr()

    def points_of(self, function: Function) -> list[Group]:
        """Its values at the rows, and at the points of each `at`."""
        return [group for group in self.values if group.block.start in function.values]

    def weights_of(self, function: Function) -> Group | None:
        return next((group for group in self.values if group.block.start in function.weights), None)


class DualForm(Lagrangian):
    """The dual in the docstring of `Problem`, with each row's own variables eliminated."""

    def __init__(self, declaration: Declaration) -> None:
        problem, y = simplification(declaration.problem).reduced, declaration.inputs.data.y
        rescaled = []
        self._sign = np.ones(problem.terms.size)
        """A falling loss's multipliers are negative, and are turned."""
        for loss, terms, _ in problem.curves:
            self._sign[terms] = -1 if loss and loss.slopes[1] <= 0 else 1
        problem = _turned(problem, self._sign)
        for group in Lagrangian(problem).multipliers:
            if problem.in_curve[group.members[0]]:
                rescaled += [group.block.start] * bool(self._sign[group.members[0]] < 0)
            elif group.block.hidden and (plainer := _plainest(problem, group.members, y)):
                problem = plainer
                rescaled.append(group.block.start)
        super().__init__(problem)
        self.multipliers = [
            group._replace(rescaled=group.block.start in rescaled)
            for group in self.multipliers
            if not self._absorbed(group)
        ]
        limited = np.isfinite(self.least) | np.isfinite(self.most)
        self.variables = [group for group in self.variables if limited[group.members].any()]

    def _absorbed(self, group: Group) -> bool:
        """Multipliers that only take up the slack of some equalities make those inequalities."""
        problem, members, own = self.problem, group.members, self.matrix[group.members]
        if problem.terms.offset[members].any() or problem.curvature[members].any():
            return False
        unpenalised = (self.weights_of(f) for f in problem.functions if not (f.ridge or f.norms))
        if (np.diff(own.indptr) != 1).any() or not any(
            np.array_equal(np.sort(own.indices), other.members)
            for other in (*self.free, *filter(None, unpenalised))
        ):
            return False
        ends = own.data * problem.lower[members], own.data * problem.upper[members]
        self.least, self.most = self.least.copy(), self.most.copy()
        for limit, end in (self.least, np.minimum(*ends)), (self.most, np.maximum(*ends)):
            limit[own.indices] = np.where(np.isinf(end), end, _sum(limit[own.indices], end))
        return True

    def explicit(self, grams: list[Gram]) -> cp.Problem:
        problem, flat, constraints = self.problem, [], []
        gain = cp.Constant(problem.constant)
        for group in self.multipliers:
            size = len(group.members)
            shape = () if size == 1 else group.block.shape if size == group.block.size else (size,)
            flat.append(x := cp.vec(cp.Variable(shape, name=group.name), order="F"))
            gain += problem.terms.offset[group.members] @ x
            if (curvature := problem.curvature[group.members]).any() and not self.in_curve(group):
                gain -= curvature / 2 @ cp.square(x)
            constraints += _bounds(x, problem.lower, problem.upper, group)

        if problem.curves:
            members = np.concatenate([group.members for group in self.multipliers])
            spread = sparse.diags_array(self._sign, format="csc")[:, members]
            loss, cones = conjugates(_turned(problem, self._sign), spread @ cp.hstack(flat))
            gain, constraints = gain - loss, constraints + cones

        def total(columns: Array) -> cp.Expression:
            flattened = columns.ravel(order="F")
            pulls = [self.pull(flattened, by) for by in self.multipliers]
            parts = [pull @ x for pull, x in zip(pulls, flat, strict=True) if pull.nnz]
            net = sum(parts, cp.Constant(np.zeros(columns.size)))
            return cp.reshape(net, columns.shape, order="F")

        def held(net: cp.Expression, group: Group) -> list[cp.Constraint]:
            least = self.least[group.members]
            if not np.array_equal(least, self.most[group.members]):
                return _bounds(net, self.least, self.most, group)
            return [(net == least if net.size > 1 else net[0] == least[0]).set_label(group.name)]

        for group in self.free:
            constraints += held(total(group.members), group)
        for function, gram in zip(problem.functions, grams, strict=True):
            force = total(function.values) - problem.cost[function.values]
            weights = self.weights_of(function)
            if function.norms:  # The pull on w, past the weight on ‖w‖, meets those on ‖w‖².
                w = cp.vec(gram.factor().T @ force, order="F")
                w += total(weights.members) - problem.cost[weights.members] if weights else 0
                on = {p: problem.cost[at] - total(np.array([at]))[0] for at, p in function.norms}
                excess = cp.norm2(w) - on.get(1, 0)
                if function.ridge or 2 in on:
                    gain -= cp.quad_over_lin(cp.pos(excess), 2 * function.ridge + 4 * on.get(2, 0))
                else:
                    constraints.append((excess <= 0).set_label("ball"))
                continue
            if function.ridge and not weights:
                gain -= quadratic(gram, force) / (2 * function.ridge)
                continue
            w = cp.vec(function.embedding.points.T @ force, order="F")
            if not weights:
                constraints.append((w == 0).set_label(f"{function.name}.w".removeprefix("f.")))
            elif function.ridge:
                w += total(weights.members) - problem.cost[weights.members]
                gain -= cp.sum_squares(w) / (2 * function.ridge)
            else:
                constraints += held(w + total(weights.members), weights)
        return cp.Problem(cp.Maximize(gain), constraints)


def _turned(problem: Problem, sign: Array) -> Problem:
    ends = problem.lower * sign + 0.0, problem.upper * sign + 0.0
    terms = problem.terms.times(sign)
    return replace(problem, terms=terms, lower=np.minimum(*ends), upper=np.maximum(*ends))


def _bounds(x: cp.Expression, lower: Array, upper: Array, group: Group) -> list[cp.Constraint]:
    found = []
    for side, bound in ("lower", lower[group.members]), ("upper", upper[group.members]):
        if (finite := np.isfinite(bound)).any():
            part, bound = (x if finite.all() else x[finite]), bound[finite]
            limit = part >= bound if side == "lower" else part <= bound
            found.append(limit.set_label(f"{group.name} {side} bound"))
    return found


def _groups(
    blocks: tuple[Block, ...], place: Array, kind: Array, n: int, others: str
) -> list[Group]:
    """The entries whose place is in each block. Those of the n rows' losses come first."""
    order = np.argsort(place, kind="stable")
    ends = np.searchsorted(place[order], [(block.start, block.span.stop) for block in blocks])
    found = [
        Group(block, order[start:stop], place[order[start:stop]] - block.start)
        for block, (start, stop) in zip(blocks, ends, strict=True)
        if stop > start
    ]
    found.sort(key=lambda g: (len(g.members) == 1, len(g.members) < n or kind[g.members[0]] > 1))
    if len(found) > MOST_GROUPS:
        kept = sum(len(group.members) > 1 for group in found[: MOST_GROUPS // 2])
        rest, found = np.concatenate([group.members for group in found[kept:]]), found[:kept]
        for own in np.unique(kind[rest]):
            members = rest[kind[rest] == own]
            block = Block(others, -1 - own, members.shape)
            found.append(Group(block, members, np.arange(len(members))))
    # The reader numbers an atom's terms, most of which may now be gone.
    named: dict[str, Group] = {}
    for group in found:
        name = re.sub(r" \(\d+\)$", "", group.name) if group.block.hidden else group.name
        while name in named:
            name += "'"
        named[name] = group._replace(block=group.block._replace(name=name))
    return list(named.values())


def _plainest(simplified: Problem, members: Array, y: Array) -> Problem | None:
    """Rescale and shift an atom's multipliers, so that each is plainly its value's coefficient.

    They have no label to stay true to. For C·|r|, this turns coef = 2λ − C into coef = λ.
    """
    terms = simplified.terms
    on_values = simplified.value_terms.entries(np.isin(simplified.value_terms.rows, members))
    rows, columns, entries, _ = on_values
    if not len(members) == len(rows) == len(np.unique(rows)) == len(np.unique(columns)):
        return None
    scale, shift = np.ones(terms.size), np.zeros(terms.size)
    scale[rows], shift[rows] = 1 / np.abs(entries), -simplified.cost[columns] / entries
    lower, upper = (_sum(bound, -shift) / scale for bound in (simplified.lower, simplified.upper))
    signs = np.sign(entries)
    backwards = (signs > 0).all() or np.array_equal(signs, y)
    flip = rows[(upper[rows] == 0) | ((lower[rows] < 0) & backwards)]
    scale[flip], lower[flip], upper[flip] = -scale[flip], -upper[flip], -lower[flip]
    if (scale == 1).all() and not shift.any():
        return None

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
        cost=np.where(np.abs(cost) > SAME * gross, cost, 0.0),
        constant=constant if abs(constant) > SAME * np.abs(gains).sum() else 0.0,
    )


def _sum(first: Array, second: Array) -> Array:
    """first + second, exactly zero where they cancel."""
    total = first + second
    return np.where(np.abs(total) > SAME * np.abs(second), total, 0.0)
