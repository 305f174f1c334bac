"""A problem's Lagrangian, in groups of multipliers and variables that each print under one letter.

With the residuals r = Az + offset of `Problem`, and λ within its bounds, the Lagrangian is

    Σ ½·ridge·‖w‖² + costᵀz + constant + λᵀr − ½Σ curvature·λ².

It is stationary where −Aᵀλ − cost is zero on the free variables, and ridge·coef on the values.
"""

import re
from typing import NamedTuple

import numpy as np

from formulations.contract import Array, Matrix
from svmqp.problems.general_form.curves import Loss
from svmqp.problems.general_form.problem import Block, Problem, UnknownFunction
from svmqp.runtime.lazy import cached_property

MOST_GROUPS = 12
"""Past this, as after a loop of scalar constraints, the rest make one group of each kind."""

# The kinds of multiplier. Those of each curve are a further kind, counted on from FIRST_CURVE.
BOUNDED_BELOW = 0
UNBOUNDED_BELOW = 1
BOUNDED_SQUARE = 2
UNBOUNDED_SQUARE = 3
FIRST_CURVE = 4


class Group(NamedTuple):
    """The multipliers of one constraint, or the entries of one variable, that are in use."""

    block: Block
    members: Array
    """The numbers of the terms, or of the entries of z."""
    places: Array
    """Where the members are in the block, which may have more."""
    rescaled: bool = False
    """Whether these multipliers differ from the declared terms' by a factor or a shift."""

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def anonymous(self) -> bool:
        """Whether these variables have no name from the user."""
        is_merged = self.block.start < 0
        return self.block.hidden or is_merged or bool(re.fullmatch(r"var\d+", self.name))


class Lagrangian:
    """The groups of a `Problem`, without the terms and variables that have no effect.

    Attributes:
        multipliers: The groups of terms.
        values: The groups of z that are the functions' values and weights.
        variables: The other groups of z, with the stand-ins for curves last.
        least, most: The bounds that stationarity sets on −Aᵀλ. Both are the cost, until
            `DualForm` eliminates multipliers.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.multipliers = _multiplier_groups(problem)
        self.variables = _variable_groups(problem)
        self.values = [
            Group(block, block.start + np.arange(block.size), np.arange(block.size))
            for block in problem.variables
            if block.start < problem.n_values
        ]
        self.least = problem.cost
        self.most = problem.cost

    @cached_property
    def matrix(self) -> Matrix:
        """A, with a row for each term and a column for each entry of z."""
        return self.problem.terms.matrix(self.problem.width)

    def minus_adjoint(self, columns: Array, multipliers: Group) -> Matrix:
        """Return the block of −Aᵀ that takes these multipliers to these entries of z."""
        return -self.matrix[multipliers.members][:, columns].T.tocsr()

    @property
    def free_variables(self) -> list[Group]:
        """The variables that are not stand-ins."""
        return [group for group in self.variables if not self.problem.stand_ins[group.members[0]]]

    def points_of(self, function: UnknownFunction) -> list[Group]:
        """Return the function's values at the rows, and at the points of each `at`."""
        return [group for group in self.values if group.block.start in function.values]

    def weights_of(self, function: UnknownFunction) -> Group | None:
        """Return the entries of the function's w, if the declaration uses them."""
        return next((group for group in self.values if group.block.start in function.weights), None)

    def values_of(self, function: UnknownFunction) -> list[Group]:
        """Return `points_of`, followed by any `weights_of`."""
        weights = self.weights_of(function)
        points = self.points_of(function)
        return [*points, weights] if weights else points

    def in_curve(self, group: Group) -> bool:
        """Return whether these terms are the argument of a smooth loss or of a norm."""
        return bool(self.problem.in_curve[group.members[0]])

    def loss_of(self, group: Group) -> Loss | None:
        """Return the loss of which these terms are the argument, or None if that is a norm."""
        return next(curve.loss for curve in self.problem.curves if group.members[0] in curve.terms)

    @cached_property
    def stand_in(self) -> Array:
        """For each term, the entry of z that stands in for its curve, or −1."""
        columns = np.full(self.problem.terms.size, -1)
        for curve in self.problem.curves:
            columns[curve.terms] = curve.columns
        return columns

    def variable_at(self, column: int) -> Group:
        """Return the group of variables that holds this entry of z."""
        return next(group for group in self.variables if column in group.members)


def is_penalised(function: UnknownFunction) -> bool:
    """Return whether ‖w‖ appears in the problem, so that stationarity gives a formula for w."""
    return bool(function.ridge or function.norms)


def _multiplier_groups(problem: Problem) -> list[Group]:
    terms = problem.terms
    always_zero = (np.bincount(terms.rows, minlength=terms.size) == 0) & (terms.offset == 0)
    allows_zero = (problem.lower <= 0) & (problem.upper >= 0)
    no_effect = allows_zero & (always_zero | (problem.lower == problem.upper))

    unbounded = np.isinf(problem.lower)
    kind = np.where(
        problem.curvature > 0,
        np.where(unbounded, UNBOUNDED_SQUARE, BOUNDED_SQUARE),
        np.where(unbounded, UNBOUNDED_BELOW, BOUNDED_BELOW),
    )
    for place, curve in enumerate(problem.curves):
        no_effect[curve.terms] = False
        kind[curve.terms] = FIRST_CURVE + place
    origin = np.where(no_effect, -1, problem.origin)
    return _groups(problem.constraints, origin, kind, problem.n_rows, "other multipliers")


def _variable_groups(problem: Problem) -> list[Group]:
    column = np.arange(problem.width)
    in_use = problem.in_use & (column >= problem.n_values)
    kind = problem.stand_ins.astype(int)
    groups = []
    for chosen in (~problem.stand_ins, problem.stand_ins):
        place = np.where(in_use & chosen, column, -1)
        groups += _groups(problem.variables, place, kind, 0, "other variables")
    return groups


def _groups(
    blocks: tuple[Block, ...], place: Array, kind: Array, n_rows: int, name_of_rest: str
) -> list[Group]:
    """Group the entries by the block in which their `place` lies. A place of −1 is left out.

    Linear terms that cover all rows come first, and scalars last, so that the margin gets α.
    """
    order = np.argsort(place, kind="stable")
    spans = np.searchsorted(place[order], [(block.start, block.span.stop) for block in blocks])
    groups = []
    for block, (start, stop) in zip(blocks, spans, strict=True):
        if stop > start:
            members = order[start:stop]
            groups.append(Group(block, members, place[members] - block.start))

    def rank(group: Group) -> tuple[bool, bool]:
        is_linear = kind[group.members[0]] < BOUNDED_SQUARE
        return group.size == 1, group.size < n_rows or not is_linear

    groups.sort(key=rank)
    if len(groups) > MOST_GROUPS:
        groups = _with_rest_merged(groups, kind, name_of_rest)
    return _with_distinct_names(groups)


def _with_rest_merged(groups: list[Group], kind: Array, name: str) -> list[Group]:
    """Keep the first few vectors, and merge the other groups into one of each kind."""
    n_kept = sum(group.size > 1 for group in groups[: MOST_GROUPS // 2])
    rest = np.concatenate([group.members for group in groups[n_kept:]])
    merged = groups[:n_kept]
    for one_kind in np.unique(kind[rest]):
        members = rest[kind[rest] == one_kind]
        # A block's start identifies its group, and no declared block has a negative one.
        block = Block(name, -1 - one_kind, members.shape)
        merged.append(Group(block, members, np.arange(len(members))))
    return merged


def _with_distinct_names(groups: list[Group]) -> list[Group]:
    by_name: dict[str, Group] = {}
    for group in groups:
        name = group.name
        if group.block.hidden:
            # An atom's terms are numbered, as in "abs (2)", but most of them may now be gone.
            name = re.sub(r" \(\d+\)$", "", name)
        while name in by_name:
            name += "'"
        by_name[name] = group._replace(block=group.block._replace(name=name))
    return list(by_name.values())
