"""From the cells of a table to features and targets. Every cell that is used is checked."""

import re
import unicodedata
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from formulations.contract import Array
from svmqp.files.cells import Selection, Table, counts_from, number
from svmqp.files.dataset import Columns, Dataset, whole_if_exact
from svmqp.files.streams import FileError, listed, shown

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
"""In any letter case."""
TRUTHS = {"true": 1.0, "false": 0.0}
DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d*,\d+([eE][-+]?\d+)?")
"""A comma that cannot be a thousands separator."""
TOTALS_COLUMNS, TOTALS_TERMS = 2, 4
"""The fewest columns, and terms in each, that prove a row of totals: 1, 2, 3, 4, 10 may be data."""
TOTALS_RTOL, TOTALS_ATOL = 1e-6, 1e-9
"""A spreadsheet rounds what it shows."""


def read_table(path: Path, selection: Selection) -> Dataset:
    table = Table(path, selection)
    features, target = _chosen(table, selection)
    extras = {key: [table.find(name) for name in names] for key, *names in selection.extra}
    given = [*features, *chain(*extras.values())]
    used = given if target is None else [*given, target]
    numeric = used if selection.labels == "numbers" else given
    if selection.decimal is None and _has_decimal_commas(table, numeric):
        data = read_table(path, replace(selection, decimal=","))
        return replace(data, notes=(*data.notes, "The decimal mark is a comma."))
    values, missing = _numbers(table, used, numeric, target)

    # A row without a target can still be predicted, but then there is no score.
    if target is not None and not selection.needs_target and missing[:, -1].any():
        table.notes.append(f"No score: {table.names[target]!r} is missing in some rows.")
        target, missing, numeric = None, missing[:, :-1], given
    rows = _complete_rows(table, used, missing, selection.drop_missing)
    if _ends_in_totals(values[rows, : len(numeric)]):
        raise FileError(
            f"{path}, row {rows[-1] + 1} is the total of the others. Delete it or, if it is data, "
            "move it up."
        )
    X, y = np.ascontiguousarray(values[rows, : len(features)]), None
    if len(numeric) > len(given):
        y = whole_if_exact(values[rows, -1])
    elif target is not None:
        y = _labels(table, target, rows, selection)
    names = tuple(table.names[j] for j in features)
    columns = Columns(len(names), names, None if target is None else table.names[target])
    per_row = {}
    for key, own in extras.items():
        cells = whole_if_exact(values[:, [used.index(j) for j in own]][rows])
        per_row[key] = cells[:, 0] if len(own) == 1 else cells
    return Dataset(X, y, columns, rows, tuple(table.notes), per_row)


def _chosen(table: Table, selection: Selection) -> tuple[list[int], int | None]:
    """The feature columns and the target's."""
    name, target = selection.target, None
    if name is not None and (selection.needs_target or table.matches(name)):
        target = table.find(name)
    elif selection.needs_target:
        raise FileError(
            f"Give the column to predict as --target, by name or by number from 1. {table.path} "
            f"starts with {listed(table.names)}."
        )
    if selection.features is not None:
        if selection.ignore:
            raise FileError("Give --features or --ignore, and not both.")
        features = [table.find(name) for name in selection.features]
        if target in features or len(set(features)) < len(features):
            raise FileError("--features names the target, or a column twice; name each once.")
    else:
        others = chain(selection.ignore, *(names for _, *names in selection.extra))
        ignored = {j for name in others for j in table.matches(name) or [table.find(name)]}
        named = table.header_line != 0
        features = [
            j
            for j, own in enumerate(table.names)
            if j != target and j not in ignored and ((own and named) or not table.is_empty(j))
        ]
    if not features:
        raise FileError(f"{table.path} has no column left to use as a feature.")
    if table.header_line and not selection.header:
        _require_header(table, features, target)
    for j in features:
        if not table.names[j] and selection.features is None:
            raise FileError(
                f"{table.path}: column {j + 1} has no name, and may be row numbers. Name it, or "
                'leave it out with --ignore "" or --features.'
            )
        table.find(table.names[j])
    return features, target


def _require_header(table: Table, features: list[int], target: int | None) -> None:
    """A header that could be read as a row may be one. pandas names columns 0, 1, 2, ..."""
    names = [table.names[j] for j in features]
    if not all(
        name.lower() in (*MISSING, *TRUTHS) or np.isfinite(number(name.replace(",", ".")))
        for name in names
    ):
        return
    is_label = target is not None and table.names[target] in table.words(target)[1]
    if is_label or not counts_from(0, names):
        raise FileError(
            f"{table.path}, line {table.header_line}: {listed(table.names)} may be a row, and not "
            "a header. If there is none, give columns by number from 1, as in --target "
            f"{len(table.names)}, or --no-header. If this is the header, give --header."
        )


def _has_decimal_commas(table: Table, columns: list[int]) -> bool:
    worded = (table.words(j)[1] for j in columns if table.worded[j])
    return any(DECIMAL_COMMA.fullmatch(cell) for cells in worded for cell in cells)


def _numbers(
    table: Table, used: list[int], numeric: list[int], target: int | None
) -> tuple[Array, Array]:
    """The cells of these columns as numbers, and which of them are missing."""
    values = np.full((len(table.frame), len(used)), np.nan, order="F")
    plain = ~table.worded[used]
    values[:, plain] = table.frame[np.compress(plain, used)].to_numpy(np.float64)
    missing, faults = np.zeros(values.shape, bool), []
    for k in np.flatnonzero(~np.asarray(np.isfinite(values).all(axis=0))):
        places, cells = table.words(used[k])
        missing[:, k] = np.array([cell.lower() in MISSING for cell in cells])[places]
        if k < len(numeric):
            numbers = [TRUTHS.get(cell.lower(), number(cell, table.decimal)) for cell in cells]
            values[:, k] = np.array(numbers)[places]
            wrong = np.flatnonzero(~np.isfinite(values[:, k]) & ~missing[:, k])
            faults += [(row, used[k], cells[places[row]], len(wrong)) for row in wrong[:1]]
    if faults:
        row, column, cell, count = faults[0]
        if re.fullmatch(r"[-+]?\d[\d.,\s]*", cell):
            remedy = "Remove any thousands separators, or give the --decimal mark or --separator."
        elif (row, count, table.header_line) == (0, 1, 0):
            remedy = "Mend it. For a header, give --header; for a title, --skip-rows N."
        elif column == target:
            remedy = "Mend the cell, or choose another --target."
        else:
            remedy = "Mend the cell, or leave the column out with --ignore or --features."
        if others := [table.names[j] for _, j, *_ in faults[1:]]:
            remedy += f" There is such a cell in {listed(others)} too."
        raise table.fault(row, column, f"{shown(cell)} is not a finite number. {remedy}")
    return values, missing & table.filled[:, None]


def _complete_rows(table: Table, used: list[int], missing: Array, drop: bool) -> Array:
    incomplete = np.asarray(missing.any(axis=1))
    if incomplete.any() and not drop:
        row, place = np.argwhere(missing)[0]
        raise table.fault(
            row,
            used[place],
            f"the value is missing. Fill it in, or give --drop-missing to leave out all "
            f"{incomplete.sum():,} of the {table.filled.sum():,} rows that lack a value.",
        )
    if dropped := (np.flatnonzero(incomplete) + 1).tolist():
        table.notes.append(f"Left out {len(dropped):,} rows with missing values: {listed(dropped)}")
    rows = np.flatnonzero(table.filled & ~incomplete)
    if not rows.size:
        raise FileError(f"{table.path}: every row lacks a value; choose other --features.")
    return rows


def _labels(table: Table, target: int, rows: Array, selection: Selection) -> Array:
    places, cells = table.words(target)
    present, first, places = np.unique(places[rows], return_index=True, return_inverse=True)
    labels = [cells[k] for k in present]
    numbers = np.array([number(label, table.decimal) for label in labels])
    is_code = any(re.match(r"0\d", label) for label in labels)  # Such as 007.
    whole = whole_if_exact(numbers)
    if selection.labels == "either" and whole.dtype.kind == "i" and not is_code:
        return whole[places]
    if selection.needs_target and not selection.exact_labels:
        # Yes beside yes is more often a slip than a class of its own.
        seen: dict[str, str] = {}
        for label, row in zip(labels, rows[first], strict=True):
            plain = re.sub(r"\s|\.$", "", unicodedata.normalize("NFKC", label).casefold())
            if (other := seen.setdefault(plain, label)) != label:
                raise table.fault(
                    row,
                    target,
                    f"{shown(label)} and {shown(other)} would be two classes. Spell them alike or, "
                    "if they are two, give --exact-labels.",
                )
    return np.array(labels, object)[places]


def _ends_in_totals(X: Array) -> bool:
    """A spreadsheet's totals row would otherwise be fitted as one more point."""
    above, last = X[:-1], X[-1]
    telling = np.count_nonzero(above, axis=0) >= TOTALS_TERMS
    telling &= np.abs(last) > np.abs(above).max(axis=0, initial=0)
    adds_up = np.allclose(above.sum(axis=0), last, TOTALS_RTOL, TOTALS_ATOL)
    return bool(adds_up and telling.sum() >= TOTALS_COLUMNS)
