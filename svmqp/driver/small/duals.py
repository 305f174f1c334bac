"""What the formulations say of a family's problems: their duals, their margins and their levels."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from formulations import Classification, Formulation, InputError, Regression
from formulations.contract import Array, is_rowwise
from svmqp.certificate.reading_check import misreadings
from svmqp.driver.small.members import Members
from svmqp.driver.small.row_terms import (
    RowTerms,
    Unsuitable,
    declared_margin,
    has_plain_rule,
    read_terms,
)
from svmqp.driver.small.term_tables import Tables, tables_for
from svmqp.errors import DeclarationError
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.small_duals import EQUALITIES, TARGET, SmallDuals, starts_of
from svmqp.problems.tolerances import NEGLIGIBLE, PROPORTIONAL
from svmqp.runtime.clock import Clock


class PosedBatch(NamedTuple):
    """Some of a family's problems, and their duals."""

    numbers: Array
    entries: Array
    duals: SmallDuals
    readings: list[RowTerms]
    reading_of: Array
    """For each problem, the position in `readings` of the one that its terms come from."""
    of_rows: Array | slice
    """The variables that belong to rows."""
    intercepts: Array
    """For each problem, the mask of b in its y."""


class _Lookup(NamedTuple):
    """Where some problems' terms are to be found among a batch's readings."""

    numbers: Array
    reading_of: Array
    """For each problem, the position of its reading."""
    entries: Array
    kind: Array
    """For each entry, its row in that reading."""
    shift: Array
    """For each entry, what is added to that row's kinks."""


class FamilyDuals:
    """The problems that each of the `members` of `inputs` makes under each of the `formulations`.

    Problem number f·len(members) + p is member p under formulation f. Entries are counted through
    the formulations in the same way.
    """

    def __init__(
        self, inputs: Inputs, members: Members, formulations: Sequence[Formulation], only_kept: bool
    ) -> None:
        """Read the formulations, as `tables_for` does. Raises `Unsuitable` if none suits."""
        self.inputs = inputs
        self.members = members
        self.formulations = list(formulations)
        self.tables: dict[int, Tables | None] = {}
        """For each formulation that suits, its tables; None if each member is read by itself."""
        for f, formulation in enumerate(formulations):
            # If the members have a fault that shows here, their own solves will name it.
            with suppress(Exception):
                if has_plain_rule(formulation):
                    self._read(f, formulation, only_kept)
        if not self.tables:
            raise Unsuitable

    def _read(self, f: int, formulation: Formulation, only_kept: bool) -> None:
        """Add a formulation to `tables`, if it has the layout of the `first` reading."""
        tables = tables_for(formulation, self.inputs, self.members, only_kept)
        if tables:
            readings = tables.readings
        elif only_kept:
            return
        else:
            reading, _ = read_terms(self.members.inputs(0, formulation, self.inputs))
            readings = [reading]
        if not self.tables:
            self.first = readings[0]
        if all(reading.layout == self.first.layout for reading in readings):
            self.tables[f] = tables

    def member(self, number: int) -> Inputs:
        """The inputs that `solve` would make of this problem."""
        f, p = divmod(number, len(self.members))
        return self.members.inputs(p, self.formulations[f], self.inputs)

    def span(self, number: int) -> slice:
        """The entries of this problem."""
        f, p = divmod(number, len(self.members))
        offset = f * len(self.members.rows)
        return slice(offset + self.members.starts[p], offset + self.members.starts[p + 1])

    def posed(self, numbers: Array, clock: Clock) -> PosedBatch | None:
        """Build one batch of duals for the problems with these numbers.

        A problem is left out if it does not have this route's form, or fails its formulation's
        `check`. None if no problem is left.
        """
        members = self.members
        readings: list[RowTerms] = []
        lookups = []
        formulation_of, member_of = np.divmod(numbers, len(members))
        for f in range(formulation_of[0], formulation_of[-1] + 1):
            if f not in self.tables:
                continue
            lookup, own_readings = self._lookup(f, member_of[formulation_of == f], clock)
            lookups.append(lookup._replace(reading_of=lookup.reading_of + len(readings)))
            readings += own_readings
        lookup = lookups[0]
        if len(lookups) > 1:
            lookup = _Lookup(*map(np.concatenate, zip(*lookups, strict=True)))
        if not len(lookup.numbers):
            return None

        sizes = members.sizes[lookup.numbers % len(members)]
        rows = members.rows.take(lookup.entries, mode="wrap")
        duals, of_rows = _looked_up(readings, lookup, sizes, rows)
        reading_of = lookup.reading_of
        intercepts = np.array([reading.intercept for reading in readings])[reading_of]
        return PosedBatch(
            lookup.numbers, lookup.entries, duals, readings, reading_of, of_rows, intercepts
        )

    def _lookup(self, f: int, chosen: Array, clock: Clock) -> tuple[_Lookup, list[RowTerms]]:
        """Where the terms of the chosen members are under formulation f, and in which readings."""
        members = self.members
        tables = self.tables[f]
        if tables is None or self.formulations[f].declares("check"):
            chosen, readings = self._each_checked(f, chosen, clock)
        entries, starts = members.entries(chosen)
        if tables:
            readings = tables.readings
            reading_of = tables.of_member[chosen]
            kind = tables.kind[entries]
        else:
            reading_of = np.arange(len(chosen))
            kind = np.arange(len(entries)) - starts[:-1].repeat(members.sizes[chosen])
        shift = members.y[entries] if tables and tables.shifted else np.zeros(len(entries))
        numbers = chosen + f * len(members)
        return _Lookup(numbers, reading_of, entries + f * len(members.rows), kind, shift), readings

    def _each_checked(self, f: int, chosen: Array, clock: Clock) -> tuple[Array, list[RowTerms]]:
        """The members that pass the `check` of formulation f and, with no table, their readings."""
        passed = []
        readings = []
        for p in chosen.tolist():
            if clock.expired_after(0):
                break
            inputs = self.member(f * len(self.members) + p)
            with suppress(Unsuitable, InputError):  # Its own solve will name the fault.
                inputs.formulation.check(inputs.data)
                if self.tables[f] is None:
                    readings.append(self._own_reading(inputs))
                passed.append(p)
        return np.array(passed, np.intp), readings

    def _own_reading(self, inputs: Inputs) -> RowTerms:
        """Read one problem, and hold that to cvxpy's evaluation. Raises `Unsuitable`."""
        reading, declaration = read_terms(inputs)
        faults = misreadings(declaration.reading, np.ones(declaration.reading.problem.width))
        if faults or reading.layout != self.first.layout:
            raise Unsuitable
        return reading

    def is_as_tabled(self, number: int, reading: RowTerms) -> bool:
        """Whether a problem's own reading has the terms and the constants that its table gave it.

        If the terms of its rows differ, the formulation's statement is false. For several
        members that is a `DeclarationError`; a single one need not rely on the statement.
        """
        batch = self.posed(np.array([number]), Clock())
        if batch is None or reading.layout != self.first.layout:
            return False
        tabled = batch.duals
        rounding = NEGLIGIBLE * np.abs(tabled.terms[TARGET]).max()
        same = np.isclose(reading.terms, tabled.terms, rtol=NEGLIGIBLE, atol=0)
        same[TARGET] = np.abs(reading.terms[TARGET] - tabled.terms[TARGET]) <= rounding
        if not same[:, batch.of_rows].all() and len(self.members) > 1:
            formulation = self.formulations[number // len(self.members)]
            statement = "rowwise" if is_rowwise(formulation) else "rowwise_given_total"
            raise DeclarationError(
                f"{type(formulation).__name__} states {statement} = True, but the terms of a row "
                "change with the rows around it. Remove that statement."
            )
        return bool(same.all() and np.allclose(reading.e, tabled.e[0], rtol=NEGLIGIBLE, atol=0))

    def margins(self, batch: PosedBatch, y: Array) -> Array:
        """For each problem of the batch, label·g at its rows' kinks; NaN if it has no classes."""
        if not isinstance(self.formulations[0], Classification):
            return np.full(len(y), np.nan)
        starts, _, terms, _ = batch.duals
        first_terms = terms.take(starts[:-1], axis=1)
        moved = np.add.reduce(first_terms[EQUALITIES:].T * y, axis=1, where=~batch.intercepts)
        labels = self.members.y[self.members.starts[batch.numbers % len(self.members)]]
        margin = labels * (first_terms[TARGET] - moved)
        margin[np.abs(margin - 1) <= PROPORTIONAL] = 1.0
        return np.asarray(margin)

    @property
    def has_own_figures(self) -> bool:
        """Whether a formulation replaces its task's `level` or `margin`."""
        return any(map(_has_own_figures, self.formulations))

    def own_figures(
        self, batch: PosedBatch, place: int, y: Array, norm2: float, margin: float
    ) -> tuple[float, float]:
        """The level and the margin that its formulation gives to the batch's problem at `place`.

        The level is infinite if the formulation gives none. `margin` is that of the kinks.
        """
        inputs = self.member(int(batch.numbers[place]))
        formulation = inputs.formulation
        variables = batch.readings[batch.reading_of[place]].variables(y)
        level = formulation.level(inputs.data, variables, norm2)
        if isinstance(formulation, Classification):
            margin = declared_margin(formulation, variables, norm2, margin)
        return np.inf if level is None else max(level, 0.0), margin


def _has_own_figures(formulation: Formulation) -> bool:
    """Whether the formulation replaces its task's `level` or `margin`."""
    cls = type(formulation)
    if cls.level not in (Formulation.level, Regression.level):
        return True
    return issubclass(cls, Classification) and cls.margin is not Classification.margin


def _looked_up(
    readings: list[RowTerms], lookup: _Lookup, sizes: Array, rows: Array
) -> tuple[SmallDuals, Array | slice]:
    """The duals of the lookup's problems, and which of their variables belong to rows.

    Problem p has sizes[p] entries, and `rows` has each entry's row of K.
    """
    _, reading_of, _, kind, shift = lookup
    per_row, shared, _ = readings[0].layout
    bounds = starts_of(np.array([len(reading.order) for reading in readings]))
    columns = bounds[reading_of].repeat(sizes) + per_row * kind
    if per_row > 1:
        columns = (columns[:, None] + np.arange(per_row)).ravel()
        rows = rows.repeat(per_row)
        shift = shift.repeat(per_row)

    starts = starts_of(per_row * sizes + shared)
    of_rows: Array | slice = slice(None)
    if shared:
        # A member's shared variables come last. They have no row of K, and borrow the one before.
        places = np.arange(-shared, 0)
        of_rows = np.ones(starts[-1], bool)
        of_rows[starts[1:, None] + places] = False
        row_columns = columns
        columns = np.empty(starts[-1], np.intp)
        columns[of_rows] = row_columns
        columns[~of_rows] = (bounds[reading_of + 1, None] + places).ravel()
        rows = rows[of_rows.cumsum() - 1]

    table = np.concatenate([reading.terms for reading in readings], axis=1)
    terms = table.take(columns, axis=1)
    terms[TARGET, of_rows] += shift
    e = np.array([reading.e for reading in readings])[reading_of]
    return SmallDuals(starts, rows, terms, e), of_rows
