"""The lines of a statement: formulas and signs, for all values of some indices."""

from collections.abc import Sequence
from typing import NamedTuple

from sympy import Expr

from svmqp.statements.notation import ONE, Index, Tensor
from svmqp.statements.printer import Printer
from svmqp.statements.terms import cases, sorted_conditions
from svmqp.statements.typography import COMMA, NOTHING, Math


class Line(NamedTuple):
    math: Math
    label: Math = NOTHING
    keyword: str = ""


def section(keyword: str, lines: Sequence[Line]) -> list[Line]:
    """The lines, with a keyword such as "subject to" before the first."""
    return [line._replace(keyword="" if k else keyword) for k, line in enumerate(lines)]


def for_all(
    printer: Printer,
    parts: Sequence[Expr | Math | str],
    indices: Sequence[Index] = (),
    condition: Expr = ONE,
) -> Math:
    """Formulas and the signs between them, followed by the range of their indices."""
    math = NOTHING
    with printer.naming(indices) as lettered:
        for part in parts:
            if isinstance(part, Math | str):
                math += part
            else:
                math += printer.side(part.xreplace(lettered))
        letters = COMMA.join(map(printer.sum, lettered.values()))
        conditions = sorted_conditions(condition.xreplace(lettered))
        restriction = COMMA.join(map(printer.condition, conditions))
    if letters:
        math += Math("", rf"\quad \forall\, {letters.latex}")
    if restriction:
        math += Math(",  ", r"\,:\," if letters else r",\quad ") + restriction
    return math


def definition(
    printer: Printer, tensor: Tensor, formula: Expr, label: Math = NOTHING
) -> list[Line]:
    """A line for an array's formula, or one for each of its cases."""
    lines = []
    for case in cases(formula, tensor.domain.indices, tensor.domain.condition):
        parts = [case.of(tensor.entry), " = ", case.of(formula)]
        lines.append(Line(for_all(printer, parts, case.indices, case.condition), label))
    return lines
