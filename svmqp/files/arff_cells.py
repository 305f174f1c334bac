"""The cells of a dense ARFF file, as text.

liac-arff splits the rows, and refuses one with too many or too few cells. It is told that every
attribute is a string, since it would cut 2.5 in an `integer` attribute to 2 and round a 64-bit id,
and since its pattern for a nominal attribute takes exponential time on a faulty one.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import arff

from svmqp.files.streams import FileError, listed, shown

MISSING = "?"
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ATTRIBUTE = re.compile(
    rf"""@attribute\s+(?P<name>{_QUOTED}|[^\s{{]+)\s*
    (?: \{{(?P<values>.*)\}} \s*(?:%.*)? | (?:numeric|real|integer|string|date)\b.* )""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class Attribute:
    name: str
    values: list[str] | None
    """Those of a nominal attribute, in the order of its declaration."""


def read_arff(lines: list[str], path: Path) -> tuple[list[Attribute], list[list[str]]]:
    """The attributes, and the cells of each row."""
    numbered = [(number, line.strip()) for number, line in enumerate(lines, 1)]
    content = [(number, line) for number, line in numbered if line and line[0] != "%"]
    attributes = []
    for place, (number, line) in enumerate(content):
        keyword = line.split()[0].lower()
        if keyword == "@attribute":
            attributes.append(_attribute(line, f"{path}, line {number}"))
        elif keyword == "@data" and attributes:
            return attributes, _rows(content[place + 1 :], attributes, path)
    raise FileError(f"{path} is not ARFF: it has no @attribute lines followed by @data.")


def _attribute(line: str, where: str) -> Attribute:
    fault = FileError(
        f"{where}: {shown(line)} is no numeric, string, date or nominal attribute. Mend it, with "
        "quotes around any name or value that holds a space."
    )
    declaration = _ATTRIBUTE.fullmatch(line)
    if declaration is None:
        raise fault
    name, values = declaration.group("name", "values")
    try:
        if re.fullmatch(_QUOTED, name):
            name = _split([name], 1)[0][0]
        if values is None:
            return Attribute(name, None)
        count = re.sub(_QUOTED, "", values).count(",") + 1
        return Attribute(name, _split([values], count)[0])
    except (arff.ArffException, ValueError, IndexError):
        raise fault from None


def _split(rows: list[str], width: int) -> list[list[str]]:
    """Each row's cells, without their quotes. An error's `line` is its row's place, from 1."""
    header = ["@relation cells", *(f"@attribute a{j} string" for j in range(width)), "@data"]
    try:
        cells = arff.load([*header, *rows])["data"]
    except arff.ArffException as error:
        error.line -= len(header)
        raise
    return [[MISSING if cell is None else cell for cell in row] for row in cells]


def _rows(lines: list[tuple[int, str]], attributes: list[Attribute], path: Path) -> list[list[str]]:
    def fault(place: int, what: str) -> FileError:
        number, line = lines[place]
        return FileError(f"{path}, line {number}: {shown(line)} {what}")

    for place, (_, line) in enumerate(lines):
        if line.startswith("{"):
            raise fault(place, "is a sparse row. Save the file as dense ARFF, or as LIBSVM data.")
    # ARFF allows tabs in the place of commas.
    separated = [line if "," in line else re.sub("\t+", ",", line) for _, line in lines]
    try:
        rows = _split(separated, len(attributes))
    except arff.ArffException as error:
        if lines[error.line - 1][1].endswith("}"):
            remedy = "Remove the weights, or fit in Python with sample_weight."
            raise fault(error.line - 1, f"ends in a weight. {remedy}") from None
        raise fault(
            error.line - 1,
            f"is not {len(attributes)} cells between commas, one for each attribute. Mend it, with "
            "quotes around any cell that holds a space.",
        ) from None
    except ValueError as error:  # A backslash that escapes nothing.
        raise FileError(f"{path}: {error}. Write a backslash between quotes as two.") from None
    for j, attribute in enumerate(attributes):
        if attribute.values is None:
            continue
        allowed = {*attribute.values, MISSING}
        for place, row in enumerate(rows):
            if row[j] not in allowed:
                raise fault(
                    place,
                    f"has {shown(row[j])} for {attribute.name!r}, which declares "
                    f"{listed(attribute.values)}. Mend the cell, or declare it too.",
                )
    return rows
