"""Reads a `rowwise` formulation once for all the members of a family, and for later calls.

Its author states that a row's terms depend on that row alone. So a *table*, which is the reading of
one example of each *kind* of row, has the terms of any problem on such rows.

If the declaration looks only at a row's label and weight, those make its kind. A regression's
targets need no kinds if the declaration is seen to use them only in g − y, since each then just
moves its row's kinks. Such a table holds no data of the caller's, and is kept for later calls if
the formulation has a `declaration_key`. Otherwise each row is a kind, and is its own example.

A parameter that only trades ‖w‖² off against the rest, as C does, needs no table for each value.
Under `rowwise_given_total`, there is a table for each total weight that a member has.

A table serves only once a `Family` has confirmed it on a problem with another number of rows.
"""

from copy import copy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from formulations import Classification, Data, Formulation, Regression
from formulations.contract import Array, Function, is_rowwise
from svmqp.driver.small.members import Members
from svmqp.driver.small.row_terms import RowTerms, Unsuitable, read_terms
from svmqp.driver.small.trade_offs import trade_off_power
from svmqp.kernels.functions import Linear
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.arguments.validation import Extras
from svmqp.problems.declarations.declaration import declare
from svmqp.problems.declarations.self_contained import DeclarationKey, declaration_key

KEPT_TABLES = 512
"""The tables that are kept between calls, of a few kilobytes each. The least recently used goes."""
FEW_WEIGHTS = 16
"""Rows with more distinct weights are unlikely to come again, and their table is not kept."""


class Tables(NamedTuple):
    """The terms of a family's members under one formulation."""

    readings: list[RowTerms]
    of_member: Array
    """For each member, the position of its table in `readings`."""
    kind: Array
    """For each entry of the members, its example's row in that table."""
    shifted: bool
    """Whether each row's target is to be added to its example's kinks."""


@dataclass(frozen=True)
class _Request:
    """What determines a table by label and weight. Its `key` stands for the formulation."""

    key: DeclarationKey | None
    weights: tuple[float, ...]
    total: float | None
    formulation: Formulation = field(compare=False)

    def at_one(self, name: str) -> "_Request":
        """The request for the formulation in which this attribute is 1."""
        assert self.key is not None
        formulation = copy(self.formulation)
        vars(formulation)[name] = 1.0
        return _Request(self.key.with_attribute(name, 1.0), self.weights, self.total, formulation)


def tables_for(
    formulation: Formulation, inputs: Inputs, members: Members, only_kept: bool
) -> Tables | None:
    """The tables of these members of `inputs`; None if each needs a reading of its own.

    With `only_kept`, it is also None if the tables could serve no later call. Raises `Unsuitable`.
    """
    given_total = not is_rowwise(formulation)
    if not is_rowwise(formulation, given_total=True):
        return None
    weights, kind = _distinct(members.weight)
    key = declaration_key(formulation)
    kept = key is not None and len(weights) <= FEW_WEIGHTS and not inputs.data.extras
    if only_kept and not kept:
        return None
    if isinstance(formulation, Classification):
        kind = 2 * kind + (members.y > 0)

    totals: list[float | None] = [None]
    of_member = np.zeros(len(members), np.intp)
    if given_total:
        distinct, of_member = _distinct(np.add.reduceat(members.weight, members.starts[:-1]))
        totals = distinct.tolist()
    if not inputs.data.extras:
        read = _kept_table if kept else _table_by_weight
        tables = [read(_Request(key, tuple(weights.tolist()), t, formulation)) for t in totals]
        if Unsuitable in tables:
            raise Unsuitable
        if any(table and table.confirmation.passed is False for table in tables):
            return None
        if all(tables):
            return Tables(tables, of_member, kind, isinstance(formulation, Regression))
    if only_kept or given_total or inputs.embedding.precomputed:
        return None
    return _table_by_row(replace(inputs, formulation=formulation), members, kind)


def _distinct(numbers: Array) -> tuple[Array, Array]:
    """The distinct numbers, and each one's position among them. Mostly there is just one."""
    if not np.count_nonzero(numbers != numbers[0]):
        return numbers[:1], np.zeros(len(numbers), np.intp)
    distinct = np.unique(numbers)
    return distinct, distinct.searchsorted(numbers)


@lru_cache(KEPT_TABLES)
def _kept_table(request: _Request) -> Any:
    """As `_table_by_weight`, but from the table at C = 1 if the formulation has such a C."""
    for name, value in vars(request.formulation).items():
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < np.inf:
            continue
        at_one = request.at_one(name)
        # Most parameters are ruled out on the simplest rows, once for all weights and totals.
        simplest = replace(at_one, weights=(1.0,), total=None)
        power = _kept_power(simplest, name) and _kept_power(at_one, name)
        if power:
            table = _table_as_read(at_one)
            return table.weighted(float(value) ** power) if isinstance(table, RowTerms) else table
    return _table_as_read(request)


@lru_cache(KEPT_TABLES)
def _kept_power(request: _Request, name: str) -> float | None:
    """The `trade_off_power` of this attribute, on the request's made-up rows."""
    try:
        return trade_off_power(_made_up(request), name)
    except Exception:  # It reads more than made-up rows have, or a solve will name its fault.
        return None


def _table_by_weight(request: _Request) -> Any:
    """The `RowTerms` of the request's made-up rows; None if the terms depend on more than those.

    If the formulation is `Unsuitable`, it returns that class, for a cache to keep that answer.
    """
    try:
        examples = _made_up(request)
        table, declaration = read_terms(examples)
        if declaration.reads & {"X", "rows"} or declaration.placeholders[0].reads_diag:
            return None
        if isinstance(request.formulation, Regression) and not _only_residuals(examples):
            return None
    except Unsuitable:
        return Unsuitable
    except Exception:  # It reads more than made-up rows have, or a solve will name its fault.
        return None
    return table


_table_as_read = lru_cache(KEPT_TABLES)(_table_by_weight)


def _made_up(request: _Request) -> Inputs:
    """A row for each weight and, for a classifier, each label; then one that makes up any total.

    Raises `ValueError` if the others weigh too much for that.
    """
    formulation = request.formulation
    labels = [-1.0, 1.0] if isinstance(formulation, Classification) else [1.0]
    weight = np.repeat(request.weights, len(labels))
    last_weight = weight[-1] if request.total is None else request.total - weight.sum()
    if last_weight <= 0:
        raise ValueError("The examples outweigh the total.")
    y = np.resize(labels, len(weight))
    if isinstance(formulation, Regression):
        y[:] = 0  # The last row's differs, as the check of the prediction rule needs.

    n = len(weight) + 1
    classes = 2 if isinstance(formulation, Classification) else 0
    y = np.append(y, 1.0)
    weight = np.append(weight, last_weight)
    data = Data(np.zeros((n, 1)), y, weight, np.arange(n), Extras(), classes)
    return Inputs(formulation, data, Linear(), (n, 1))


def _table_by_row(inputs: Inputs, members: Members, kind: Array) -> Tables | None:
    """Read each row under each label and weight that it has in a member, as given by its `kind`.

    It is None if the declaration reads the numbers of the rows.
    """
    keys = members.rows * (kind.max() + 1) + kind
    _, entries, example = np.unique(keys, return_index=True, return_inverse=True)
    # One is repeated, since a member that confirms the table must have another number of rows.
    entries = np.append(entries, entries[-1])
    examples = inputs.on_rows(members.rows[entries])
    numbers = np.arange(len(entries))
    examples = examples.with_data(
        y=members.y[entries], weight=members.weight[entries], rows=numbers
    )
    table, declaration = read_terms(replace(examples, shape=examples.data.X.shape))
    if "rows" in declaration.reads:
        return None
    return Tables([table], np.zeros(len(members), np.intp), example, False)


class _UnknownTargets(Regression):
    """Another regression's primal, with a cvxpy variable in the place of `data.y`."""

    def __init__(self, regression: Formulation) -> None:
        self.regression = regression

    def primal(self, f: Function, data: Data) -> cp.Problem:
        """The regression's primal, with unknown targets."""
        unknown: Any = cp.Variable(data.n, name="unknown targets")
        return self.regression.primal(f, replace(data, y=unknown))


def _only_residuals(inputs: Inputs) -> bool:
    """Whether a regression's terms have the targets only in the differences values − y.

    It is read with y as a variable, whose entry in each term must then cancel that of the value.
    This raises an error if the declaration does with y what cannot be done with a variable.
    """
    problem = declare(replace(inputs, formulation=_UnknownTargets(inputs.formulation))).problem
    targets = next(block for block in problem.variables if block.name == "unknown targets")
    column = np.arange(problem.width)
    column[targets.span] = problem.model_values[:, 0]
    merged = problem.terms._replace(columns=column[problem.terms.columns]).canonical()
    has_cost = problem.cost[targets.span].any()
    return problem.is_qp and not has_cost and bool((merged.columns >= problem.n_values).all())
