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
from svmqp.kernels.functions import LARGEST_EXACT_INTEGER

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
"""In any letter case."""
TRUTHS = {"true": 1.0, "false": 0.0}
DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d*,\d+([eE][-+]?\d+)?")
"""A comma that cannot be a thousands separator."""
WHOLE = re.compile(r"[-+]?\d{1,100}")
TOTALS_COLUMNS, TOTALS_TERMS = 2, 4
"""The fewest columns, and terms in each, that prove a row of totals: 1, 2, 3, 4, 10 may be data."""
TOTALS_RTOL, TOTALS_ATOL = 1e-6, 1e-9
"""A spreadsheet rounds what it shows."""


def read_table(path: Path, selection: Selection) -> Dataset:
    table = Table(path, selection)
    features, target = _chosen(table, selection)
    extras = {key: [table.find(name) for name in names] for key, *names in selection.extra}
    targets = [] if target is None else [target]
    # An extra of one column may hold ids of any kind, and one of several is a matrix of numbers.
    lone_extras = [group[0] for group in extras.values() if len(group) == 1]
    numeric = [*features, *chain(*(group for group in extras.values() if len(group) > 1))]
    if selection.labels == "numbers":
        numeric += targets
    if selection.decimal is None and _has_decimal_commas(table, numeric + lone_extras):
        data = read_table(path, replace(selection, decimal=","))
        return replace(data, notes=(*data.notes, "The decimal mark is a comma."))
    used = list(dict.fromkeys([*numeric, *lone_extras, *targets]))
    numeric = used[: len(set(numeric))]
    values, missing = _numbers(table, used, numeric, target)

    # A row without a target can still be predicted, but then there is no score.
    if target is not None and not selection.needs_target and missing[:, used.index(target)].any():
        table.notes.append(f"No score: {table.names[target]!r} is missing in some rows.")
        if not any(target in group for group in extras.values()):
            missing[:, used.index(target)] = False
        numeric = [j for j in numeric if j != target]
        target = None
    rows = _complete_rows(table, used, missing, selection.drop_missing)
    places = {column: place for place, column in enumerate(used)}

    def numbers(columns: list[int]) -> Array:
        chosen = np.array([places[j] for j in columns], np.intp)
        return np.asarray(values[np.ix_(rows, chosen)])

    if _ends_in_totals(numbers(numeric)):
        raise FileError(
            f"{path}, row {rows[-1] + 1} is the total of the others. Delete it or, if it is data, "
            "move it up."
        )
    y, order = None, None
    if target in numeric:
        y = whole_if_exact(numbers(targets)[:, 0])
    elif target is not None:
        y = _labels(table, target, rows, selection)
        order = _label_order(table, target, y)
    names = tuple(table.names[j] for j in features)
    columns = Columns(len(names), names, None if target is None else table.names[target])
    per_row = {key: _extra(table, group, rows) for key, group in extras.items()}
    X = np.ascontiguousarray(numbers(features))
    return Dataset(X, y, columns, rows, tuple(table.notes), per_row, order)


def _extra(table: Table, columns: list[int], rows: Array) -> Array:
    """An entry of `extras`: a vector for one column, and a matrix for several."""
    parts = [_unrounded(table, column, rows) for column in columns]
    if len(parts) == 1:
        return parts[0]
    if all(part.dtype.kind == "i" for part in parts):
        return np.column_stack(parts)
    return np.column_stack([part.astype(np.float64) for part in parts])


def _unrounded(table: Table, column: int, rows: Array) -> Array:
    """A column as numbers, unless it has words or numbers would merge its ids; then as text."""
    places, words = table.words(column)
    cells, places = np.unique(np.array(words)[places[rows]], return_inverse=True)
    if all(map(WHOLE.fullmatch, cells)):
        whole = [int(cell) for cell in cells]
        if len(set(whole)) == len(cells) and max(map(abs, whole)) < 2**63:  # 07 may not be 7.
            return np.array(whole, np.int64)[places]
    else:
        numbers = np.array([_value(cell, table.decimal) for cell in cells])
        large = numbers[np.abs(numbers) >= LARGEST_EXACT_INTEGER]
        if np.isfinite(numbers).all() and len(np.unique(large)) == len(large):
            return whole_if_exact(numbers)[places]
    words = [str(cell) for cell in cells if not np.isfinite(_value(cell, table.decimal))]
    example = f", since it has {shown(words[0])}" if words else ""
    table.notes.append(f"Column {table.names[column]!r} is read as text{example}.")
    return np.asarray(cells[places])


def _value(cell: str, decimal: str | None) -> float:
    return TRUTHS.get(cell.lower(), number(cell, decimal))


def _label_order(table: Table, target: int, y: Array) -> list[str] | None:
    """Text labels by value if they are numerals, or else as an ARFF header lists them."""
    if y.dtype != object:
        return None
    labels = sorted(set(y.tolist()))
    decimal = table.decimal or ("," if any(map(DECIMAL_COMMA.fullmatch, labels)) else ".")
    values = np.array([number(label, decimal) for label in labels])
    if np.isfinite(values).all() and len(np.unique(values)) == len(values):
        return [labels[place] for place in np.argsort(values)]
    return table.declared.get(target)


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
            numbers = [_value(cell, table.decimal) for cell in cells]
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
