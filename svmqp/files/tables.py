"""CSV and TSV files with a header. DuckDB finds the dialect; every cell is then checked here."""

import re
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

import duckdb
import numpy as np

from formulations.contract import Array
from svmqp.files.dataset import Columns, Dataset, whole_if_exact
from svmqp.files.streams import ENCODING, FileError, reading_text

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
"""In any letter case."""
BATCH_CELLS = 2**18
_SWAPPED_MARKS = str.maketrans(",.", ".,")
Labels: TypeAlias = Literal["numbers", "text", "either"]


@dataclass(frozen=True)
class Selection:
    """Which cells of a table to use, and how they are written."""

    target: str | None = None
    features: Sequence[str] | None = None
    """None takes all columns but the target and those ignored."""
    ignore: Sequence[str] = ()
    labels: Labels = "either"
    """"either" gives integers if all targets are plain whole numbers, and text otherwise."""
    needs_target: bool = True
    drop_missing: bool = False
    exact_labels: bool = False
    """Whether labels that look alike, such as a and A, are meant as different classes."""
    decimal: str = "."
    skip_rows: int | None = None
    encoding: str = ENCODING


def _tidy(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip()


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:20]) + ", ..." * (len(names) > 20)


def _batches(path: Path, selection: Selection) -> Generator[Array, None, None]:
    """The header as one row of text, then the other rows, some at a time."""
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        copy = Path(folder, "table.csv")
        with (
            reading_text(path, selection.encoding) as lines,
            open(copy, "w", encoding="utf-8") as plain,
        ):
            plain.writelines("\n" if line.isspace() else line for line in lines)
        skip = "" if selection.skip_rows is None else f", skip = {selection.skip_rows:d}"
        # With comments on, the sniffer could drop a row that starts with "#N/A".
        options = f"header = false, all_varchar = true, comment = '', sample_size = -1{skip}"
        try:
            database.execute("SET enable_progress_bar = false")
            result, size = database.execute(f"FROM read_csv(?, {options})", [str(copy)]), 1
            while rows := result.fetchmany(size):
                cells, size = np.array(rows, object), max(BATCH_CELLS // len(rows[0]), 256)
                yield np.where(cells.astype(bool), cells, "")
        except duckdb.Error as error:
            raise FileError(
                f"{path} is not a table with the same number of cells in each row and matching "
                f"quotes: {str(error).splitlines()[0].replace(str(copy), path.name)}"
            ) from None
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # DuckDB's form of Ctrl-C.
                raise KeyboardInterrupt from None
            raise


def _number(cell: str) -> float:
    try:
        return np.nan if "_" in cell else float(cell)
    except ValueError:
        return np.nan


def _numbers(cells: Array, decimal: str) -> Array:
    """NaN where a cell is not a number."""
    flat = cells.ravel().tolist()
    if decimal == ",":  # Swapping the marks, and not just replacing one, refuses 1.234,5 and 3.750.
        flat = [cell.translate(_SWAPPED_MARKS) for cell in flat]
    return np.fromiter(map(_number, flat), np.float64, len(flat)).reshape(cells.shape)


class _Table:
    """Every cell as a number, and as text where it is none or may be a label."""

    def __init__(self, path: Path, selection: Selection) -> None:
        self.path, numbers, words = path, [], []
        with closing(_batches(path, selection)) as batches:
            self.names = [_tidy(name) for name in next(batches, [[]])[0]]
            self._by_folded_name = defaultdict(list)
            for j, name in enumerate(self.names):
                self._by_folded_name[name.casefold()].append(j)
            labels = [] if selection.target is None else self.matches(selection.target)
            for cells in batches:
                numbers.append(_numbers(cells, selection.decimal))
                worded = ~np.isfinite(numbers[-1])
                worded[:, labels] = True
                words.append(np.full(cells.shape, None))
                words[-1][worded] = [_tidy(cell) for cell in cells[worded]]
        if all((part == "").all() for part in words):
            raise FileError(f"{path} has no data rows below a header.")
        self.numbers, self.words = np.concatenate(numbers), np.concatenate(words)
        self.empty = self.words == ""

    def matches(self, name: str) -> list[int]:
        name = _tidy(name)
        alike = self._by_folded_name[name.casefold()]
        return [j for j in alike if self.names[j] == name] or alike

    def find(self, name: str) -> int:
        found = self.matches(name)
        if len(found) == 1:
            return found[0]
        if found:
            raise FileError(f"{self.path} has {len(found)} columns named {name!r}; rename one.")
        raise FileError(
            f"{self.path} has no column {name!r}. Its header was read as {_listed(self.names)}. If "
            "that is wrong, see that every row has the same number of cells, or give --skip-rows N "
            "for the lines above the header."
        )

    def fault(self, row: int, column: int, what: str) -> FileError:
        return FileError(f"{self.path}, row {row + 1}, column {self.names[column]!r}: {what}")


def _chosen(table: _Table, selection: Selection) -> tuple[list[int], int | None]:
    """The feature columns and the target's."""
    name, target = selection.target, None
    if name is not None and (selection.needs_target or table.matches(name)):
        target = table.find(name)
    elif selection.needs_target:
        raise FileError(
            f"Name the column to predict with --target. {table.path} has {_listed(table.names)}."
        )
    if selection.features is not None:
        if selection.ignore:
            raise FileError("Give --features or --ignore, and not both.")
        features = [table.find(name) for name in selection.features]
        if target in features or len(set(features)) < len(features):
            raise FileError("--features names the target, or a column twice; name each once.")
    else:
        others = {target, *(j for name in selection.ignore for j in _all_named(table, name))}
        unused = np.asarray(table.empty.all(axis=0))
        features = [
            j for j, own in enumerate(table.names) if j not in others and (own or not unused[j])
        ]
        for j in features:
            if not table.names[j]:
                raise FileError(
                    f"{table.path}: column {j + 1} has no name, and may be row numbers. Name it, "
                    'or leave it out with --ignore "" or --features.'
                )
            table.find(table.names[j])
    if not features:
        raise FileError(f"{table.path} has no column left to use as a feature.")
    return features, target


def _all_named(table: _Table, name: str) -> list[int]:
    return table.matches(name) or [table.find(name)]


def _is_missing(cells: Array) -> Array:
    return np.array([cell is not None and cell.lower() in MISSING for cell in cells], bool)


def read_table(path: Path, selection: Selection) -> Dataset:
    table = _Table(path, selection)
    features, target = _chosen(table, selection)
    used = features if target is None else [*features, target]
    numeric = used if selection.labels == "numbers" else features
    values, filled = table.numbers[:, used], ~np.asarray(table.empty.all(axis=1))
    missing = np.zeros(values.shape, bool)
    doubtful = ~np.isfinite(values) & filled[:, None]
    for place in np.flatnonzero(doubtful.any(axis=0)):
        cells = table.words[:, used[place]]
        missing[:, place] = _is_missing(cells) & filled
        wrong = np.flatnonzero(doubtful[:, place] & ~missing[:, place])
        if wrong.size and used[place] in numeric:
            all_text = np.asarray(np.isnan(values).all(axis=0))
            worded = [table.names[j] for k, j in enumerate(features) if all_text[k]]
            what = _not_a_number(cells[wrong[0]], used[place] == target, worded)
            raise table.fault(wrong[0], used[place], what)

    # A row without a target can still be predicted, but then there is no score.
    notes = []
    if target is not None and not selection.needs_target and missing[:, -1].any():
        notes.append(f"No score: {table.names[target]!r} is missing in some rows.")
        target, missing, numeric = None, missing[:, :-1], features
    incomplete = np.asarray(missing.any(axis=1))
    if incomplete.any() and not selection.drop_missing:
        row, place = np.argwhere(missing)[0]
        raise table.fault(
            row,
            used[place],
            f"the value is missing. Fill it in, or give --drop-missing to leave out all "
            f"{incomplete.sum():,} of the {filled.sum():,} rows that lack a value.",
        )
    if incomplete.any():
        shown = ", ".join(map(str, np.flatnonzero(incomplete)[:10] + 1))
        more = ", ..." * int(incomplete.sum() > 10)
        notes.append(f"Left out {incomplete.sum():,} rows with missing values: {shown}{more}")
    rows = np.flatnonzero(filled & ~incomplete)
    if not rows.size:
        raise FileError(f"{table.path}: every row lacks a value; choose other --features.")

    X, y = np.ascontiguousarray(values[rows, : len(features)]), None
    if _ends_in_totals(values[rows, : len(numeric)]):
        raise FileError(
            f"{table.path}, row {rows[-1] + 1} is the total of the others. Delete it or, if it is "
            "data, move it up."
        )
    if target is not None:
        y = whole_if_exact(values[rows, -1]) if target in numeric else table.words[rows, target]
        if selection.labels == "either":
            y = _integers_if_plain(y, values[rows, -1])
        if y.dtype.kind == "O" and selection.needs_target and not selection.exact_labels:
            _require_distinct(table, target, rows)
    names = tuple(table.names[j] for j in features)
    columns = Columns(len(names), names, None if target is None else table.names[target])
    return Dataset(X, y, columns, rows, tuple(notes))


def _not_a_number(cell: str, is_target: bool, worded: list[str]) -> str:
    if re.fullmatch(r"[-+]?\d[\d.,\s]*", cell):
        remedy = "Remove any thousands separators; for a decimal comma, give --decimal ,"
    elif is_target:
        remedy = "Mend the cell, or choose another --target."
    else:
        remedy = "Mend the cell, or leave the column out with --ignore or --features."
        remedy += f" These hold no numbers: {_listed(worded)}." * bool(worded)
    return f"{cell[:60]!r} is not a finite number. {remedy}"


def _integers_if_plain(text: Array, numbers: Array) -> Array:
    """Labels such as 007 are codes, and stay text."""
    if np.isfinite(numbers).all() and not any(re.match(r"0\d", cell) for cell in set(text)):
        whole = whole_if_exact(numbers)
        return whole if whole.dtype.kind == "i" else text
    return text


def _require_distinct(table: _Table, target: int, rows: Array) -> None:
    """Yes beside yes is more often a slip than a class of its own."""
    seen: dict[str, str] = {}
    for label, row in dict(zip(table.words[rows, target], rows, strict=True)).items():
        plain = unicodedata.normalize("NFKC", label).casefold()
        if (other := seen.setdefault(re.sub(r"[\s\0]|\.$", "", plain), label)) != label:
            raise table.fault(
                row,
                target,
                f"{label[:60]!r} and {other[:60]!r} would be two classes. Spell them alike or, if "
                "they are two, give --exact-labels.",
            )


def _ends_in_totals(X: Array) -> bool:
    """A spreadsheet's totals row would otherwise be fitted as one more point.

    One column alone proves nothing: 1, 2, 3, 4, 10 may well be data.
    """
    above, last = X[:-1], X[-1]
    telling = (np.count_nonzero(above, axis=0) >= 4) & (
        np.abs(last) > np.abs(above).max(0, initial=0)
    )
    return bool(telling.sum() >= 2 and np.allclose(above.sum(axis=0), last, rtol=1e-6, atol=1e-9))
