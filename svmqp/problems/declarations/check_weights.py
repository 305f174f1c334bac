"""Holds a declaration to the sample weights, which stand for repeated rows.

The rule is that definition: the problem stays the same when a row is split into two copies that
have half its weight each. Every row is split, and the problems are compared by `outlines`. Rows
that the formulation's `grouped_by` joins are split together.

Most declarations need no splitting, because each term is about one row or one pair of rows, and
the weights are nothing but factors in the *prices* of those terms: their costs, the factors on
their squares, and the widths of their boxes. A price may have any other factor that is not the
weight's own, such as a fixed cost for each row, or one over a class's total weight.

A `quad_form` that couples rows, such as a graph's Laplacian, is part of the regulariser as the
kernel is, and takes no weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeAlias

import cvxpy as cp
import numpy as np
from cvxpy.atoms.quad_form import QuadForm

from formulations import InputError
from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.arguments.validation import Extras
from svmqp.problems.declarations.outlines import Outline, agree, outline
from svmqp.problems.declarations.reading import Reading
from svmqp.problems.general_form.affine import scatter
from svmqp.problems.general_form.ownership import SHARED, Ownership, ownership
from svmqp.problems.general_form.problem import Block, Problem, by_block, in_blocks
from svmqp.problems.tolerances import PROPORTIONAL
from svmqp.runtime.lazy import cached_property

AMPLITUDES = 1e-6, 1e-4, 1e-2, 0.3, 3.0, 30.0
"""The sizes of the points at which problems are compared. Each comes with four sets of signs."""


@dataclass(frozen=True, eq=False)
class Declared:
    """One side of a formulation, as it was typed and as it was read."""

    weight: Array
    objective: cp.Expression
    constraints: Sequence[cp.Constraint]
    reading: Reading
    problem: Problem
    """The primal, even if the side is the dual."""
    dual_columns: Array | None
    """For a dual: the entry of its z that each of the problem's first multipliers is."""

    @cached_property
    def regularisers(self) -> dict[int, Block]:
        """The terms of each `quad_form` of a primal that couples rows, by the atom's `id`."""
        if self.dual_columns is not None:
            return {}
        terms_of = {stand_ins.start: terms for stand_ins, terms in self.reading.squares}
        shared = (self.problem.slopes > 0) & (self.problem.term_rows == SHARED)
        coupling = {}
        for atom, as_read in self.reading.atoms:
            if isinstance(atom, QuadForm) and len(as_read.columns):
                terms = terms_of.get(int(as_read.columns.min()))
                if terms and shared[terms.span].any():
                    coupling[id(atom)] = terms
        return coupling

    @cached_property
    def judged(self) -> Problem:
        """The problem, with nothing in the terms of its `regularisers`."""
        if not self.regularisers:
            return self.problem
        terms = self.problem.terms
        kept = ~in_blocks(self.regularisers.values(), terms.size)
        return replace(self.problem, terms=terms.entries(kept[terms.rows]))

    @cached_property
    def owners(self) -> Ownership:
        """The row or the pair that each term and variable belongs to."""
        return ownership(self.judged, with_pairs=True)


Read: TypeAlias = Callable[[Inputs], Declared]
"""Reads the same declaration on other data."""


def require_weighted_terms(
    inputs: Inputs, declared: Declared, read: Read, uses_weight: bool
) -> None:
    """Refuse a declaration in which the weights do not act as repeats of the rows.

    `uses_weight` says whether it read `data.weight`.
    """
    data = inputs.data
    example = _examples(inputs)
    priced = same_terms = False
    if uses_weight and inputs.formulation.grouped_by is None and _is_separable(declared):
        factors = np.random.default_rng(0).uniform(1, 2, data.n)
        reweighted = _read_if_possible(read, inputs.with_data(weight=data.weight * factors))
        if reweighted is not None:
            priced = _prices_follow(declared, reweighted, factors)
            same_terms = _same_row_terms(declared, reweighted)
    if priced and same_terms:
        return
    unchanged = _unchanged_by_splitting(inputs, example, declared, read)
    # Where rows cannot be repeated there is no definition to meet, and the prices must do.
    if unchanged or (unchanged is None and priced):
        return

    if unchanged is None:
        fault = (
            "cannot be evaluated on repeated rows, to see that its sums over the rows scale with "
            "data.weight. Pass any array that has an entry for each row in `extras`, write"
        )
    else:
        fault = (
            "has terms that do not scale with data.weight, as repeats of a row would make them. "
            "Use data.total for the number of rows, write"
        )
    row = np.argmax(data.weight != 1)
    raise DeclarationError(
        f"Row {data.rows[row]} has the weight {data.weight[row]:g}, but "
        f"{type(inputs.formulation).__name__} {fault} each sum over rows as data.weight @ loss, "
        "and give a pair both its rows' weights. If a weight is that of a bag of rows, name the "
        "extra that marks the bags in `grouped_by`. Or give no sample or class weights."
    )


def _examples(inputs: Inputs) -> Array:
    """Each row's example, numbered from 0. Raises an error if an example has two weights."""
    data = inputs.data
    name = inputs.formulation.grouped_by
    if name is None:
        return np.arange(data.n)
    _, first, example = np.unique(data.extras[name], return_index=True, return_inverse=True)
    differing = np.flatnonzero(data.weight != data.weight[first[example]])
    if differing.size:
        raise InputError(
            f"Row {data.rows[differing[0]]} has another weight than the first row with its "
            f"extras[{name!r}]; give all the rows of an example that example's weight."
        )
    return example


def _read_if_possible(read: Read, inputs: Inputs) -> Declared | None:
    """Read the declaration on altered inputs; None if it fails on them."""
    try:
        return read(inputs)
    except (ValueError, IndexError):  # It holds a constant that fits only the caller's data.
        return None


# The prices.


def _is_separable(declared: Declared) -> bool:
    """Whether all that the rows bear on has a price, and belongs to one row or one pair.

    That fails for a row in a cone, for a sum or a norm over rows inside a term, and for slacks
    that have a cost and serve several rows.
    """
    problem = declared.judged
    owners = declared.owners
    terms = problem.terms
    on_rows = terms.rows[owners.column_rows[terms.columns] >= 0]
    if (owners.term_rows[on_rows] == SHARED).any():
        return False
    if any((owners.term_rows[cones.terms] >= 0).any() for cones in problem.cones):
        return False
    shared = owners.column_rows == SHARED
    if any(shared[curve.columns].any() for curve in problem.norm_curves):
        return False
    return not problem.cost[shared & problem.slacks()].any()


@np.errstate(over="ignore", invalid="ignore")
def _prices(declared: Declared) -> list[Array]:
    """What each row and each pair charges for moving its values: in costs, squares and boxes."""
    problem = declared.judged
    owners = declared.owners

    def by_owner(rows: Array, amounts: Array) -> Array:
        return scatter(rows[rows >= 0], amounts[rows >= 0], problem.n_rows + len(owners.pairs))

    squared = problem.is_square & (problem.lower < problem.upper)
    squares = np.zeros(problem.terms.size)
    squares[squared] = owners.term_scales[squared] ** 2 / problem.curvature[squared]
    box = sum(np.where(np.isinf(end), 0.0, np.abs(end)) for end in (problem.lower, problem.upper))
    return [
        by_owner(owners.column_rows, np.abs(problem.cost) * owners.column_scales),
        by_owner(owners.term_rows, squares),
        by_owner(owners.term_rows, box * owners.term_scales),
    ]


def _prices_follow(declared: Declared, reweighted: Declared, factors: Array) -> bool:
    """Whether multiplying the weights by these generic factors has done the same to the prices.

    A divisor such as a class's total weight changes too, but alike for the rows that share it.
    """
    if not np.array_equal(declared.owners.pairs, reweighted.owners.pairs):
        return False
    factors = declared.owners.products(factors)
    for before, after in zip(_prices(declared), _prices(reweighted), strict=True):
        priced = before > 0
        rates = np.sort(after[priced] / (before * factors)[priced])
        # Each rate must be 1, or be tied with that of another row.
        tied = np.diff(rates) <= PROPORTIONAL * rates[1:]
        explained = np.abs(rates - 1) <= PROPORTIONAL
        explained[1:] |= tied
        explained[:-1] |= tied
        if not explained.all():
            return False
    return True


def _same_row_terms(first: Declared, second: Declared) -> bool:
    """Whether the residuals that belong to rows are the same in both."""
    residuals = [side.judged.terms.only(side.owners.term_rows >= 0) for side in (first, second)]
    return all(map(np.array_equal, *residuals))


# Splitting the rows.


def _unchanged_by_splitting(
    inputs: Inputs, example: Array, declared: Declared, read: Read
) -> bool | None:
    """Whether the problem is the same when examples are split; None if that cannot be tried.

    Half of them are split at a time, since splitting all would leave a plain mean unchanged.
    """
    data = inputs.data
    random = np.random.default_rng(0)
    sizes = random.uniform(2, 4, data.n)
    signs = np.where(data.y.reshape(data.n, -1)[:, 0] > 0, 1.0, -1.0)
    whole = _outline(declared, sizes, signs)
    examples = random.permutation(example.max() + 1)
    for half in np.array_split(examples, min(len(examples), 2)):
        rows = np.append(np.arange(data.n), np.flatnonzero(np.isin(example, half)))
        split = _read_if_possible(read, _with_copies(inputs, example, rows))
        if split is None:
            return None
        same = agree(whole, _outline(split, sizes[rows], signs[rows]))
        if not same:
            return same
    return True


def _with_copies(inputs: Inputs, example: Array, rows: Array) -> Inputs:
    """The inputs on `rows`: all rows, and then copies that take half their originals' weight."""
    data = inputs.data
    split = inputs.on_rows(rows).with_data(weight=(data.weight / np.bincount(rows))[rows])
    name = inputs.formulation.grouped_by
    if name is None:
        return split
    of_copies = example[rows[data.n :]] + example.max() + 1
    extras = Extras({**split.data.extras, name: np.append(example, of_copies)})
    return split.with_data(extras=extras)


def _outline(declared: Declared, sizes: Array, signs: Array) -> Outline:
    """Evaluate the declaration where each row's variables follow its size and its sign."""
    variables = cp.Problem(cp.Minimize(declared.objective), declared.constraints).variables()
    bounds = [bound for variable in variables for bound in variable.domain]
    points = _points(declared, variables, sizes, signs)
    constraints = [*declared.constraints, *bounds]
    return outline(declared.objective, constraints, points, declared.regularisers)


def _points(
    declared: Declared, variables: Sequence[Any], sizes: Array, signs: Array
) -> Iterator[dict[int, Array]]:
    """Values for the variables, which reach many pieces of a loss, and the domain of most."""
    directions = [_direction(declared, sizes, sign) for sign in (1.0, -1.0, signs, -signs)]
    for amplitude, z in product(AMPLITUDES, directions):
        point = {}
        for variable in variables:
            block = declared.reading.columns.get(variable.id)
            value = block.of(z) if block else np.ones(variable.shape)
            if block and block.symmetric:  # Make it positive definite.
                value = value + np.eye(variable.shape[-1])
            point[variable.id] = amplitude * value
        yield point


def _direction(declared: Declared, sizes: Array, signs: Array | float) -> Array:
    """A z of the declared side, in which the copies of a row stand for that row as a whole.

    In a primal, they have the row's values, and its slacks in their own units. In a dual, they
    share its multipliers in proportion to their weights. Any other variable is 1.
    """
    owners = declared.owners
    z = np.ones(declared.reading.problem.width)
    if declared.dual_columns is None:
        owned = owners.column_rows >= 0
        z[owned] = owners.products(sizes)[owners.column_rows[owned]] * owners.column_scales[owned]
        for function in declared.problem.functions:
            values = function.values[: len(sizes)]
            z[values] = np.outer(signs * sizes, 1 + np.arange(values.shape[1]))
        return z

    # Entries past the declared z were added for cones.
    terms = np.flatnonzero(declared.dual_columns < len(z))
    owned = owners.term_rows >= 0
    # An entry that bears on no row, such as that for a row's own class, is 0 beside those that do.
    beside_owned = by_block(declared.problem.constraints, owned)[terms] > 0
    z[declared.dual_columns[terms[beside_owned]]] = 0
    terms = terms[owned[terms]]
    totals = owners.products(declared.weight * signs * sizes)
    z[declared.dual_columns[terms]] = totals[owners.term_rows[terms]] / owners.term_scales[terms]
    return z
