"""The last lines of a statement: what its letters mean, and for which values it holds."""

from collections.abc import Sequence

from sympy import Add, Expr, Mul

from svmqp.statements.derivation import Derivation
from svmqp.statements.functions import FunctionSymbols
from svmqp.statements.letters import spelled
from svmqp.statements.lines import Line, definition, for_all
from svmqp.statements.notation import Axis, Call, Role, Tensor, free_indices, tensors
from svmqp.statements.printer import Printer
from svmqp.statements.terms import factored, oriented
from svmqp.statements.typography import COMMA, SPACE, Math, decimal, enclosed, prose, words

LONGEST_LIST = 6
"""A note spells out a sequence of up to this many numbers."""


def legend(derivation: Derivation, printer: Printer) -> list[Line]:
    """Explain what the printer has printed, and then what the explanations have.

    Letters that have the same description, and indices that have the same range, share a line.
    """
    lines = []
    explained: set[Tensor | Axis] = {derivation.vocabulary.rows}
    while True:
        printed: list[Tensor | Axis] = [*printer.used, *(index.axis for index in printer.indices)]
        waiting = [each for each in printed if each not in explained]
        if not waiting:
            break
        first = waiting[0]
        alike = [each for each in waiting if _description(each) == _description(first)]
        explained.update(alike)
        if isinstance(first, Axis):
            indices = [index for index in printer.indices if index.axis in alike]
            lines.append(Line(COMMA.join(map(printer.sum, indices)) + _range(printer, first)))
        elif first.about:
            lines.append(Line(COMMA.join(map(printer.letter, alike)) + " = " + words(first.about)))
        else:
            lines += _meaning(derivation, printer, first)
    if printer.has_brackets:
        lines.append(Line(Math("[…]", r"[\,\cdot\,]") + " = " + prose("1 if true, else 0")))
    return lines


def _description(subject: Tensor | Axis) -> object:
    """What is equal for the subjects of one line."""
    if isinstance(subject, Axis):
        return subject.about, subject.first, subject.count
    return subject.about or subject


def _range(printer: Printer, axis: Axis) -> Math:
    if axis.about:
        return SPACE + prose(f"over {axis.about}")
    between = ", " if axis.count == 2 else ", …, "
    return f" = {axis.first}{between}" + printer.sum(axis.last)


def _meaning(derivation: Derivation, printer: Printer, tensor: Tensor) -> list[Line]:
    """The definition of a function or an array, or the name that a letter stands for."""
    for function in derivation.primal.functions:
        if function.letter is tensor:
            return [_function(printer, function)]
    if tensor.definition is not None:
        return definition(printer, tensor, tensor.definition)
    letter = printer.letter(tensor)
    if tensor.root_of is not None:
        return [Line(letter + "ᵀ" + letter + " = " + printer.sum(tensor.root_of))]
    if tensor.role is Role.OPERATOR or not tensor.title:
        return []
    is_spelled = spelled(tensor.title) == derivation.letters[tensor]
    return [] if is_spelled else [Line(letter + " = " + words(tensor.title))]


def _function(printer: Printer, function: FunctionSymbols) -> Line:
    outputs = function.outputs()
    x = function.points[0]
    value = Call(function.letter[outputs], x)
    parts = [value, " = ⟨", function.w[outputs], ", ", function.feature(x), "⟩"]
    return Line(for_all(printer, parts, outputs), function.label)


def notes(derivation: Derivation, printer: Printer, positives: Sequence[Expr]) -> list[Line]:
    """What the statement holds for. `positives` are formulas that it takes to be positive."""
    limits = [_name(derivation, printer, x) + " = " + decimal(x.value) for x in derivation.fixed]
    printed = {tensor.title for tensor in printer.used}
    for name, values in derivation.sequences.items():
        if name in printed:
            continue
        if len(values) > LONGEST_LIST:
            limits.append(prose("this ") + words(name))
        else:
            limits.append(words(name) + " = " + enclosed(COMMA.join(map(decimal, values))))
    in_doubt = map(_part_in_doubt, [*derivation.branches, *positives])
    limits += [_inequality(printer, part) for part in dict.fromkeys(in_doubt) if part is not None]
    if derivation.is_tied_to_data:
        limits.append(prose("these data"))

    lines = []
    if limits:
        lines.append(Line(prose("this holds only for ") + COMMA.join(limits)))
    if derivation.declaration.inputs.tangents is not None:
        lines.append(Line(prose("this is the final convex problem, with the solution's tangents")))
    return lines


def _name(derivation: Derivation, printer: Printer, parameter: Tensor) -> Math:
    """A parameter's letter, unless that would be printed only to be explained."""
    has_letter = parameter in printer.used or parameter in derivation.letters.chosen
    return printer.sum(parameter) if has_letter else words(parameter.title)


def _part_in_doubt(positive: Expr) -> Expr | None:
    """The factor of a formula in the parameters whose sign does not follow from theirs, if any."""
    numerator, denominator = factored(positive).as_numer_denom()
    sign, factors = oriented(factored(numerator * denominator))
    part = sign * Mul(*(factor for factor in factors if not factor.is_nonnegative))
    has_parameters = any(tensor.role is Role.PARAMETER for tensor in tensors(part))
    return part if has_parameters and not free_indices(part) else None


def _inequality(printer: Printer, positive: Expr) -> Math:
    """C − 1 > 0 as C > 1, and 1 − τ > 0 as τ < 1."""
    smaller = -Add(*(part for part in Add.make_args(positive) if part.could_extract_minus_sign()))
    larger = positive + smaller
    if larger.is_Number:
        return printer.sum(smaller) + " < " + printer.sum(larger)
    return printer.sum(larger) + " > " + printer.sum(smaller)
