"""The letters for a declaration's parameters and data, and formulas for the sets that it uses.

A formula follows arithmetic, but not the making of masks and index arrays, as by `np.nonzero`. So
those are compared, entry by entry and exactly, with a short list of conditions on the labels. One
that meets none gets a letter of its own.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, permutations
from math import prod
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sympy import Expr, Integer, Mul

from formulations import Classification, MultiClassification, MultiLabel, Ordinal
from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.declarations import symbolic_call
from svmqp.problems.declarations.traced import Traced
from svmqp.statements.grids import Grid, numbers
from svmqp.statements.notation import (
    ONE,
    AtMost,
    Axis,
    Bracket,
    Dimension,
    Domain,
    Equal,
    Index,
    Less,
    Role,
    Tensor,
    Unequal,
    number,
    renamed,
)

LARGEST_SEARCH = 30_000_000
"""No condition is sought for a subset of more index tuples than this."""
HIGHEST_DIFFERENCE = 3
"""Slices that leave out this many rows at most are taken for those of `cp.diff`."""


def assumed_sign(value: Any) -> str:
    """The assumption under which a parameter or an array is simplified."""
    least = value.min() if np.ndim(value) else value
    if least > 0:
        return "positive"
    return "nonnegative" if least == 0 else "real"


def _parameter(name: str, value: float) -> Tensor:
    """A symbol for a number. A private attribute's goes by its name without the underscore."""
    return Tensor(Role.PARAMETER, sign=assumed_sign(value), title=name.lstrip("_"), value=value)


def array_parameters(formulation: Any) -> dict[str, Array]:
    """The attributes that hold several plain numbers, as arrays. A dictionary gives its values."""
    arrays = {}
    for name, value in symbolic_call.attributes(formulation).items():
        if isinstance(value, dict):
            value = list(value.values())
        if isinstance(value, tuple | list) and all(map(_is_plain_number, value)):
            value = np.array(value)
        is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "iuf"
        if is_numeric and value.ndim and value.size:
            arrays[name.lstrip("_")] = value.astype(np.float64, copy=False)
    return arrays


def _is_plain_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, Traced)


class Vocabulary:
    """What the formulas of one declaration are written in.

    Attributes:
        parameters: The real parameters, by name.
        labels: y and the extras that have one value for each row, by their names in the call.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._data = data = inputs.data
        self._has_classes = isinstance(inputs.formulation, MultiClassification | Ordinal)
        self._has_label_table = isinstance(inputs.formulation, MultiLabel)
        self.parameters = {
            name: _parameter(name, float(value))
            for name, value in symbolic_call.real_parameters(inputs.formulation).items()
        }
        self._index_maps: dict[object, Tensor] = {}
        counted = "labels" if self._has_label_table else "classes"
        self.n_classes = _count(data.k, "KMQ", f"the number of {counted}")

        self._is_weighted = is_weighted = bool((data.weight != 1).any())
        n = _count(data.n, "NnM" if is_weighted else "nNM", "the number of examples")
        self.rows = Axis(data.n, n)
        self.row_dimension = Dimension.whole(self.rows)
        self.weights = self._per_row(data.weight, sign="positive", choices="suω")
        self.weights.about = "the weight of an example"
        self.labels = self._labels(isinstance(inputs.formulation, Classification))

        i = self.rows.standard(0)
        weight = self.weight(i)
        self.total = n
        if is_weighted:
            self.total = self._name_total(weight, "nN", "", "the total weight")
        if isinstance(inputs.formulation, Classification):
            y = self.labels[symbolic_call.LABELS][i]
            for label, mark, kind in (1, "+", "positive"), (-1, "−", "negative"):
                member = Equal(y, Integer(label))
                self._name_total(member, n.choices, mark, f"the number of {kind} examples")
                if is_weighted:
                    self._name_total(
                        member * weight, "nN", mark, f"the weight of all {kind} examples"
                    )

    def weight(self, row: Expr) -> Expr:
        return self.weights[row] if self._is_weighted else ONE

    def _per_row(self, value: Array, **attributes: Any) -> Tensor:
        return Tensor(Role.DATA, Domain([self.row_dimension]), value=value, **attributes)

    def _labels(self, y_is_sign: bool) -> dict[str, Tensor]:
        labels = {}
        y = self._data.y
        if y.ndim == 1:
            labels[symbolic_call.LABELS] = self._per_row(y, choices="ytY", is_sign=y_is_sign)
        for key, extra in self._data.extras.items():
            if extra.ndim != 1:
                continue
            tensor = self._per_row(extra, title=key)
            if extra.dtype.kind not in "biuf":
                tensor.value = np.unique(list(map(str, extra)), return_inverse=True)[1]
                tensor.about = f"{key}, numbered from 0 in sorted order"
            labels[f"{symbolic_call.EXTRAS}.{key}"] = tensor
        return labels

    def _name_total(self, summand: Expr, choices: str, mark: str, about: str) -> Tensor:
        i = self.rows.standard(0)
        value = numbers(summand, Grid.on([i])).sum()
        total = _count(value, choices, about)
        total.mark = mark
        self.rows.totals[summand] = total
        return total

    def axis(self, size: int, kind: str, is_label: bool) -> Axis:
        """A new axis. One that labels point into starts at 0, as they do."""
        if kind == "features":
            return Axis(size, _count(size, "dDP", "the number of features"))
        if kind == "points":
            return Axis(size, Integer(size), about="the further points")
        if self._has_classes and self._data.k - size in (0, 1):
            return Axis(size, self.n_classes - (self._data.k - size), first=0)
        if self._has_label_table and size == self._data.k:
            return Axis(size, self.n_classes)
        return Axis(size, Integer(size), first=0 if is_label else 1)

    def is_label(self, positions: Array) -> bool:
        return any(np.array_equal(positions, label.value) for label in self.labels.values())

    def constant(self, value: Any, domain: Domain) -> Expr:
        """A formula for an array that has no name: a number, a condition, or a new letter."""
        if not sparse.issparse(value):
            entries = np.ravel(value, order="F")
            low = entries.min()
            high = entries.max()
            if not np.isfinite(entries).all():
                raise DeclarationError(
                    "derive_dual cannot state an infinite constant inside an expression. Leave "
                    "those entries out, or put the infinite bound alone on its side."
                )
            if low == high:
                return number(low)
            if ((entries == low) | (entries == high)).all():
                if high == 0:
                    low, high = high, low
                mask = entries == high
                condition = self._condition_on(domain, mask)
                if condition is None and low == 0:
                    condition = _membership(domain, mask.reshape(domain.shape, order="F"))
                if condition is not None:
                    return number(high) * condition + number(low) * _negated(condition)
        about = "a constant of the declaration"
        return Tensor(Role.DATA, domain, value=value, choices="ABDEFG", about=about).entry

    def _condition_on(self, domain: Domain, mask: Array) -> Expr | None:
        grid = Grid.of(domain)
        return self._condition(domain.indices, grid.at(np.flatnonzero(mask)), grid)

    def subset(self, indices: Sequence[Index], table: Array) -> Dimension:
        """The dimension that has these distinct values of the indices."""
        bare = Dimension(tuple(indices), table)
        n_tuples = prod(index.axis.size for index in indices)
        if n_tuples == len(table):
            return bare
        condition = None
        if n_tuples <= LARGEST_SEARCH:
            coordinates = dict(zip(indices, table.T, strict=True))
            members = Grid(coordinates, np.zeros(len(table), np.intp))
            condition = self._condition(indices, members, Grid.on(indices))
        if condition is None:
            domain = Domain([bare])
            condition = renamed(_membership(domain, np.ones(len(table))), domain.indices, indices)
        return Dimension(bare.indices, table, condition)

    def _condition(self, indices: Sequence[Index], members: Grid, whole: Grid) -> Expr | None:
        """One or two comparisons that hold for the members, and for no other point."""
        necessary = {
            candidate: numbers(candidate, whole) > 0
            for candidate in self._comparisons(indices, members)
            if numbers(candidate, members).all()
        }
        for count in (1, 2):
            for chosen in combinations(necessary, count):
                holds = np.all([necessary[candidate] for candidate in chosen], axis=0)
                if holds.sum() == members.size:
                    return Mul(*chosen)
        return None

    def _comparisons(self, indices: Sequence[Index], members: Grid) -> Iterator[Expr]:
        """The conditions to try, the likeliest first."""
        rows = [index for index in indices if index.axis is self.rows]
        others = [index for index in indices if index.axis is not self.rows]
        for label in self.labels.values():
            for i in rows:
                for m in others:
                    position = label[i] + m.axis.first
                    yield from (
                        Equal(m, position),
                        Unequal(m, position),
                        Less(m, position),
                        AtMost(position, m),
                    )
            for i, j in combinations(rows, 2):
                yield from (Equal(label[i], label[j]), Less(label[j], label[i]))
                yield from (Less(label[i], label[j]), Unequal(label[i], label[j]))
            for i in rows:
                value = numbers(label[i], members)[0]
                if np.isfinite(value):
                    yield Equal(label[i], number(value))
        for i, j in permutations(indices, 2):
            if i.axis is j.axis:
                yield from (Equal(i, j), Unequal(i, j), Less(i, j), AtMost(i, j))
        for index in indices:
            values = members.coordinates[index]
            axis = index.axis
            yield AtMost(Integer(values.min()), index)
            left_out = axis.first + axis.size - 1 - int(values.max())
            from_end = left_out <= (HIGHEST_DIFFERENCE if axis is self.rows else 1)
            yield AtMost(index, axis.last - left_out if from_end else Integer(values.max()))

    def index_map(self, values: Array, domain: Domain) -> Expr:
        """A formula for an index that has these values at the domain's entries, or a new letter."""
        formula = self.position(values, domain.indices, Grid.of(domain))
        if formula is not None:
            return formula
        key = domain.dimensions, values.tobytes()
        if key not in self._index_maps:
            self._index_maps[key] = Tensor(
                Role.DATA,
                domain,
                value=values.reshape(domain.shape, order="F"),
                choices="πσ",
                about="an array of indices",
            )
        return self._index_maps[key][domain.indices]

    def position(self, values: Array, indices: Sequence[Index], grid: Grid) -> Expr | None:
        """A simple formula in the indices that has these values on the grid, if there is one.

        It is a constant, an index or a label, and may be shifted.
        """
        if not np.ptp(values):
            return Integer(values[0])
        rows = [index for index in indices if index.axis is self.rows]
        for candidate in (*indices, *(label[i] for label in self.labels.values() for i in rows)):
            shifts = values - numbers(candidate, grid)
            if not np.ptp(shifts):
                past_rows = shifts[0] == self.rows.size
                return candidate + (self.rows.count if past_rows else number(shifts[0]))
        return None


def _count(value: float, choices: str, about: str) -> Tensor:
    return Tensor(Role.COUNT, sign="positive", value=value, choices=choices, about=about)


def _negated(condition: Expr) -> Expr:
    return condition.negated() if isinstance(condition, Bracket) else 1 - condition


def _membership(domain: Domain, mask: Array) -> Expr:
    """The condition for a set that gets a letter."""
    is_single = len(domain.indices) == 1
    about = "a set of indices" if is_single else "a set of index tuples"
    choices = "STUV" if is_single else "PQRS"
    indicator = Tensor(Role.DATA, domain, value=mask, choices=choices, about=about, is_set=True)
    return Equal(indicator.entry, ONE)
