"""The cells of a dense ARFF file, as text.

liac-arff splits the rows, and refuses one with too many or too few cells. It is told that every
attribute is a string, since it would cut 2.5 in an `integer` attribute to 2 and round a 64-bit id,
and since its pattern for a nominal attribute takes exponential time on a faulty one.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import arff

from svmqp.files.opening import FileError, listed, shown

MISSING = "?"
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ATTRIBUTE = re.compile(
    rf"""@attribute\s+(?P<name>{_QUOTED}|[^\s{{]+)\s*
    (?: \{{(?P<values>.*)\}} \s*(?:%.*)? | (?:numeric|real|integer|string|date)\b.* )""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class ArffAttribute:
    name: str
    values: list[str] | None
    """Those of a nominal attribute, in the order of its declaration."""


def read_arff(lines: list[str], path: Path) -> tuple[list[ArffAttribute], list[list[str]]]:
    """The attributes, and the cells of each row."""
    numbered = [(number, line.strip()) for number, line in enumerate(lines, 1)]
    content = [(number, line) for number, line in numbered if line and line[0] != "%"]
    attributes = []
    for index, (number, line) in enumerate(content):
        keyword = line.split()[0].lower()
        if keyword == "@attribute":
            attributes.append(_attribute(line, f"{path}, line {number}"))
        elif keyword == "@data" and attributes:
            return attributes, _rows(content[index + 1 :], attributes, path)
    raise FileError(f"{path} is not ARFF: it has no @attribute lines followed by @data.")


def _attribute(line: str, where: str) -> ArffAttribute:
    """Parse an @attribute line. `where` names its file and line for an error message."""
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
            return ArffAttribute(name, None)
        count = re.sub(_QUOTED, "", values).count(",") + 1
        return ArffAttribute(name, _split([values], count)[0])
    except (arff.ArffException, ValueError, IndexError):
        raise fault from None


def _split(rows: list[str], width: int) -> list[list[str]]:
    """Each row's cells, without their quotes. An error's `line` is its row's number, from 1."""
    header = ["@relation cells", *(f"@attribute a{j} string" for j in range(width)), "@data"]
    try:
        cells = arff.load([*header, *rows])["data"]
    except arff.ArffException as error:
        error.line -= len(header)
        raise
    return [[MISSING if cell is None else cell for cell in row] for row in cells]


def _rows(
    lines: list[tuple[int, str]], attributes: list[ArffAttribute], path: Path
) -> list[list[str]]:
    """The cells of the data lines, each of which comes with its line number."""
    for line in lines:
        if line[1].startswith("{"):
            remedy = "Save the file as dense ARFF, or as LIBSVM data."
            raise _line_error(path, line, f"is a sparse row. {remedy}")

    # ARFF allows tabs in the place of commas.
    separated = [text if "," in text else re.sub("\t+", ",", text) for _, text in lines]
    try:
        rows = _split(separated, len(attributes))
    except arff.ArffException as error:
        line = lines[error.line - 1]
        if line[1].endswith("}"):
            fault = "ends in a weight. Remove the weights, or fit in Python with sample_weight."
        else:
            fault = (
                f"is not {len(attributes)} cells between commas, one for each attribute. Mend it, "
                "with quotes around any cell that holds a space."
            )
        raise _line_error(path, line, fault) from None
    except ValueError as error:  # A backslash that escapes nothing.
        raise FileError(f"{path}: {error}. Write a backslash between quotes as two.") from None

    for column, attribute in enumerate(attributes):
        if attribute.values is None:
            continue
        allowed = {*attribute.values, MISSING}
        for index, row in enumerate(rows):
            if row[column] not in allowed:
                raise _line_error(
                    path,
                    lines[index],
                    f"has {shown(row[column])} for {attribute.name!r}, which declares "
                    f"{listed(attribute.values)}. Mend the cell, or declare it too.",
                )
    return rows


def _line_error(path: Path, line: tuple[int, str], fault: str) -> FileError:
    number, text = line
    return FileError(f"{path}, line {number}: {shown(text)} {fault}")
