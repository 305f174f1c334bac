"""The header and the cells of a table, as they are written in a CSV, TSV or ARFF file."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas

from formulations.contract import Array
from svmqp.files.arff_cells import read_arff
from svmqp.files.streams import ENCODING, FileError, listed, plain_suffix, reading_text, shown

SEPARATORS = "\t;,|"
"""By preference, since cells hold commas more often than semicolons or tabs. Spaces come last."""
SNIFFED_CHARACTERS = 2**12
"""The sniffer's patterns can take quadratic time."""
LONGEST_CELL = 2**31 - 1
# Before 3.1, pandas rounds the last bit wrongly unless asked; since, it warns if asked.
_EXACT = {"float_precision": "round_trip"} if pandas.__version__ < "3.1" else {}
_SWAPPED_MARKS = str.maketrans(",.", ".,")
Labels: TypeAlias = Literal["numbers", "text", "either"]


@dataclass(frozen=True)
class Selection:
    """Which cells of a table to use, and how they are written."""

    target: str | None = None
    features: Sequence[str] | None = None
    """None takes all columns but the target and those ignored."""
    ignore: Sequence[str] = ()
    extra: Sequence[Sequence[str]] = ()
    """For each entry of `extras`, its name and then its columns."""
    labels: Labels = "either"
    """"either" gives integers if all targets are plain whole numbers, and text otherwise."""
    needs_target: bool = True
    drop_missing: bool = False
    exact_labels: bool = False
    """Whether labels that look alike, such as a and A, are meant as different classes."""
    separator: str | None = None
    """A character, "tab", or "space" for any run of spaces and tabs."""
    decimal: str | None = None
    header: bool | None = None
    """By default there is one, unless the columns are asked for by number."""
    skip_rows: int | None = None
    encoding: str = ENCODING

    @property
    def required(self) -> list[str]:
        """The columns that the file must have."""
        target = [self.target] if self.needs_target and self.target is not None else []
        return [*target, *(self.features or ())]

    @property
    def verbatim(self) -> list[str]:
        """The columns that may hold labels or ids, which reading them as floats would change."""
        target = [] if self.target is None else [self.target]
        return [*target, *(name for _, *names in self.extra for name in names)]


def tidy(cell: Any) -> str:
    return unicodedata.normalize("NFC", str(cell)).strip()


def number(cell: str, decimal: str | None = None) -> float:
    """NaN if the cell is not a number."""
    if decimal == ",":  # Swapping the marks, and not just replacing one, refuses 1.234,5 and 3.750.
        cell = cell.translate(_SWAPPED_MARKS)
    try:
        return np.nan if "_" in cell else float(cell)
    except ValueError:
        return np.nan


def counts_from(first: int, cells: Sequence[str]) -> bool:
    return all(cell.strip() == str(k) for k, cell in enumerate(cells, first))


class Table:
    """The columns of `frame` are numbered from 0.

    The target's and the extras' are text, and so is any that has words.
    """

    def __init__(self, path: Path, selection: Selection) -> None:
        self.path, self.decimal = path, selection.decimal
        self.notes: list[str] = []
        self.header_line: int | None = None
        """From 1. It is 0 if there is no header, and None for ARFF, which declares its names."""
        self.declared: dict[int, list[str]] = {}
        """For a nominal ARFF column, its values in the order of the header."""
        with reading_text(path, selection.encoding) as file:
            lines = file.readlines()
        if plain_suffix(path) == ".arff":
            self.frame = self._arff(lines)
        else:
            self.frame = self._separated(lines, selection)
        self.worded = np.array([kind.kind not in "biuf" for kind in self.frame.dtypes])
        self.filled = np.full(len(self.frame), not self.worded.all())
        """Which rows are not empty."""
        for j in range(len(self.names)):
            if not self.filled.all():
                places, cells = self.words(j)
                self.filled |= np.array(list(map(bool, cells)))[places]
        if not self.filled.any():
            raise FileError(f"{path} has no data rows.")

    def matches(self, name: str) -> list[int]:
        """The columns of this name, or else of this name in another case, or of this number."""
        name = tidy(name)
        alike = self._by_folded_name[name.casefold()]
        numbered = [int(name) - 1] if _is_place(name, len(self.names)) else []
        return [j for j in alike if self.names[j] == name] or alike or numbered

    def find(self, name: str) -> int:
        found = self.matches(name)
        if len(found) == 1:
            return found[0]
        if found:
            raise FileError(f"{self.path} has {len(found)} columns named {name!r}; rename one.")
        raise FileError(
            f"{self.path} has no column {name!r}, but {listed(self.names)}. If the file has no "
            "header, give columns by number, counting from 1; if they are split wrongly, "
            "--separator."
        )

    def words(self, column: int) -> tuple[Array, list[str]]:
        """For each row, the place of its cell in a list of the column's cells; and that list."""
        places, cells = pandas.factorize(self.frame[column], use_na_sentinel=False)
        # The header sets the quote, but some programs quote only the cells below it.
        words = map(tidy, cells.tolist())
        return places, [w[1:-1] if len(w) > 2 and w[0] == w[-1] == "'" else w for w in words]

    def is_empty(self, column: int) -> bool:
        return bool(self.worded[column]) and not any(self.words(column)[1])

    def fault(self, row: int, column: int, what: str) -> FileError:
        return FileError(f"{self.path}, row {row + 1}, column {self.names[column]!r}: {what}")

    def _name(self, names: Sequence[Any]) -> None:
        self.names, self._by_folded_name = [tidy(name) for name in names], defaultdict(list)
        for j, name in enumerate(self.names):
            self._by_folded_name[name.casefold()].append(j)

    def _arff(self, lines: list[str]) -> Any:
        attributes, rows = read_arff(lines, self.path)
        self._name([attribute.name for attribute in attributes])
        for j, attribute in enumerate(attributes):
            if attribute.values is not None:
                self.declared[j] = [tidy(value) for value in attribute.values]
        return pandas.DataFrame(rows, columns=range(len(attributes)), dtype=object)

    def _separated(self, lines: list[str], selection: Selection) -> Any:
        start = _filled_line(lines, selection.skip_rows or 0, self.path)
        last = next(line for line in reversed(lines) if line.strip())  # The first may be a title.
        width = max(len(re.split(f"[ {SEPARATORS}]", line)) for line in (lines[start], last))
        wanted = selection.required
        by_number = bool(wanted) and all(_is_place(name, width) for name in wanted)
        has_header = not by_number if selection.header is None else selection.header
        separators = SEPARATORS + " " * any(" " in line.strip() for line in lines[start + 1 :])
        if has_header:
            end = len(lines) if selection.skip_rows is None else start + 1
            name = wanted[0] if wanted and not by_number else None
            above, separators = _header(lines[start:end], name) or (0, separators)
            start += above
            if above:
                self.notes.append(f"The header is line {start + 1}; all above it is left out.")
        else:
            self.notes.append("Read with no header, so the columns are numbered from 1.")
        self.header_line = start + 1 if has_header else 0

        dialect = _dialect(lines[start], separators)
        if given := selection.separator:
            dialect["delimiter"] = {"tab": "\t", "space": " "}.get(given, given)
            lines = [line.replace("\t", " ") for line in lines] if given == "space" else lines
        if any("\0" in line for line in lines):  # pandas would end the cell there.
            raise FileError(f"{self.path} has NUL characters; remove them, or give --encoding.")
        ends = " \n" if dialect["delimiter"] == " " else "\n"
        lines = ["\n" if line.isspace() else line.strip(ends) + "\n" for line in lines[start:]]
        first, length = self._first_of_equal_rows(lines, start, dialect)
        self._name(first if has_header else range(1, len(first) + 1))
        if selection.header is None and by_number and any(counts_from(k, first) for k in (0, 1)):
            raise FileError(
                f"{self.path}, line {start + 1}: {listed(first)} may be a header or a row. Give "
                "--header or --no-header."
            )
        as_text = [j for name in selection.verbatim for j in self.matches(name)]
        try:
            return pandas.read_csv(
                io.BytesIO("".join(lines[length * has_header :]).encode()),
                names=range(len(first)),
                dtype=dict.fromkeys(as_text, object),
                decimal=self.decimal or ".",
                na_filter=False,
                low_memory=False,
                **_EXACT,
                **dialect,
            )
        except pandas.errors.ParserError as error:
            raise FileError(f"{self.path} has a quote that is not closed: {error}") from None

    def _first_of_equal_rows(
        self, lines: list[str], start: int, dialect: dict[str, Any]
    ) -> tuple[list[str], int]:
        """The first row and its count of lines. pandas would pad a short row, and say nothing."""
        csv.field_size_limit(LONGEST_CELL)
        rows, separator = csv.reader(lines, **dialect), dialect["delimiter"]
        first = next(rows)
        length = done = rows.line_num

        def is_row(line: str) -> bool:
            cells = line.split(separator)
            return len(cells) == len(first) and bool(np.isfinite(list(map(number, cells))).any())

        for cells in rows:
            if rows.line_num > done + 1 and all(map(is_row, lines[done : rows.line_num])):
                raise FileError(
                    f"{self.path}, line {start + done + 1}: a quote joins the rows from here to "
                    f"line {start + rows.line_num} in one cell. Remove it, or the line breaks."
                )
            if len(cells) > len(first) or (len(cells) < len(first) and any(cells)):
                raise FileError(
                    f"{self.path}, line {start + done + 1}: {shown(lines[done])} has {len(cells)} "
                    f"cells between {separator!r}, and line {start + 1} has {len(first)}. Give "
                    "each row the same number of cells, --separator if it is another, or "
                    "--skip-rows N for lines above the table."
                )
            done = rows.line_num
        return first, length


def _is_place(name: str, width: int) -> bool:
    return name.isdecimal() and 1 <= int(name) <= width


def _filled_line(lines: list[str], start: int, path: Path) -> int:
    for k in range(start, len(lines)):
        if lines[k].strip(f" \n{SEPARATORS}"):
            return k
    raise FileError(f"{path} has no data rows.")


def _header(lines: list[str], name: str | None) -> tuple[int, str] | None:
    """The first line with this name as a cell, and the separators beside the name.

    Failing that, the first line with two cells. A title may hold the name too, between spaces.
    """
    mark, patterns = f"[{SEPARATORS}]", []
    if name is not None:
        cell = f"[\"']? *{re.escape(tidy(name).casefold())} *[\"']?"
        patterns = [
            f"^(?=.*{mark})(?:.*({mark}))? *{cell} *($|{mark})",
            f"^(?!.*{mark})(?:.*( ))?{cell}($| )",
        ]
    for pattern in map(re.compile, [*patterns, mark]):
        for k, line in enumerate(lines):
            if found := pattern.search(tidy(line).casefold().strip(f" {SEPARATORS}")):
                # A quoted name with a line break begins on an earlier line.
                opened = [j for j in range(k + 1) if lines[j].count('"') % 2]
                first = opened[0] if len(opened) % 2 == 0 and opened[-1:] == [k] else k
                return first, "".join(found.groups("")) or SEPARATORS
    return None


def _dialect(line: str, separators: str) -> dict[str, Any]:
    """From the first row alone: apostrophes and commas in the cells below would mislead."""
    sniffer = csv.Sniffer()
    sniffer.preferred = [*SEPARATORS, " "]
    try:
        found = sniffer.sniff(line.strip(" \n")[:SNIFFED_CHARACTERS], separators)
    except csv.Error:  # There is one column.
        found = csv.excel
    return {"delimiter": found.delimiter, "quotechar": found.quotechar, "skipinitialspace": True}
