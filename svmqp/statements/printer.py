"""Writes a formula as a person would: like terms under one sum, and constants in front of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf
from typing import NamedTuple

import sympy
from sympy import Add, Expr, Mul

from svmqp.statements import typography
from svmqp.statements.curves import MAX, Conjugate
from svmqp.statements.functions import Length
from svmqp.statements.letters import Letters
from svmqp.statements.notation import (
    ONE,
    ZERO,
    AtMost,
    Axis,
    Binder,
    Bracket,
    Call,
    Entry,
    Equal,
    Group,
    Index,
    Largest,
    Less,
    Magnitude,
    Norm,
    Over,
    Positive,
    Role,
    Tensor,
    Unequal,
    as_entry,
    free_indices,
    over,
    renamed,
    tensors,
    unknowns,
)
from svmqp.statements.terms import (
    Term,
    assuming,
    collected,
    common_factor,
    divided,
    factored,
    oriented,
    sorted_conditions,
    summands,
)
from svmqp.statements.typography import COMMA, NEW_LINE, NOTHING, Factor, Math, enclosed, signs

LONGEST_LINE = 66
PLAIN_DIVISORS = 1, 2, 3, 4, 8, 16
LONGEST_DECIMAL = 6
"""p/q is written as a fraction if q is one of those, or if its decimal has more characters."""
LONGEST_FRACTION = 10**4
"""A number that needs a larger numerator or denominator is rounded."""
_RELATIONS = {Equal: "=", Unequal: "≠", Less: "<", AtMost: "≤"}
_MEMBERSHIPS = {Equal: "∈", Unequal: "∉"}
_REVERSED = {"<": ">", "≤": "≥"}


class Signed(NamedTuple):
    sign: int
    math: Math


class _Bundle(NamedTuple):
    """What the terms that are written under one sum have in common."""

    indices: tuple[Index, ...]
    conditions: tuple[Bracket, ...]
    factors: tuple[Expr, ...]
    is_linear: bool


def joined(parts: Sequence[Signed], width: float = inf) -> Math:
    """The parts with their signs, in lines of about this many characters."""
    if not parts:
        return signs("0")
    first, *others = parts
    math = Math("−", "{-}") + first.math if first.sign < 0 else first.math
    for sign, part in others:
        summand = signs("− " if sign < 0 else "+ ") + part
        last_line = math.text.rpartition("\n")[2]
        math += (NEW_LINE if len(last_line + summand.text) >= width else signs(" ")) + summand
    return math


def _positive_first(parts: Sequence[Signed]) -> list[Signed]:
    parts = list(parts)
    first = next((k for k, part in enumerate(parts) if part.sign > 0), 0)
    return [parts.pop(first), *parts] if parts else []


def _elementary(expression: Expr) -> Expr:
    """The formula with each conjugate and each norm of an expansion written out."""
    if not expression.has(Conjugate, Length):
        return expression
    expression = expression.replace(lambda e: isinstance(e, Conjugate), lambda e: e.shown())
    squares = {length**2: length.shown_squared() for length in expression.atoms(Length)}
    return expression.xreplace(squares).replace(Length, lambda *c: Length(*c).shown())


class Printer:
    """Prints the formulas of one statement, and notes what they need explained.

    Attributes:
        used: The arrays whose letters have been printed.
        indices: The indices that have been printed.
        has_brackets: Whether a condition has been printed as a factor.
    """

    def __init__(self, letters: Letters) -> None:
        self._letters = letters
        self._scope: list[Index] = []
        self.used: dict[Tensor, None] = {}
        self.indices: dict[Index, None] = {}
        self.has_brackets = False

    # Indices.

    def _unused(self, indices: Sequence[Index]) -> list[Index]:
        """For each index, the first on its axis that has a letter and is not in scope."""
        chosen: list[Index] = []
        for index in indices:
            chosen.append(self._first_unused(index.axis, [*self._scope, *chosen]))
        return chosen

    def _first_unused(self, axis: Axis, taken: list[Index]) -> Index:
        k = 0
        while self._letters.index(axis, k) in taken:
            k += 1
        return self._letters.index(axis, k)

    @contextmanager
    def _within(self, indices: Sequence[Index]) -> Iterator[None]:
        outer = self._scope
        self._scope = [*outer, *indices]
        yield
        self._scope = outer

    @contextmanager
    def naming(self, indices: Sequence[Index]) -> Iterator[dict[Index, Index]]:
        """A block in which these free indices have letters. Give its formulas the mapping."""
        lettered = self._unused(indices)
        with self._within(lettered):
            yield dict(zip(indices, lettered, strict=True))

    # Sums.

    def sum(self, expression: Expr) -> Math:
        return joined(self._summands(expression))

    def side(self, expression: Expr) -> Math:
        """An objective or a side of a relation: with any common factor in front, or in lines."""
        terms = collected(_elementary(expression))
        common = common_factor(terms)
        if len(terms) < 2 or common == 1 or any(term.indices for term in terms):
            return joined(self._summands(expression), LONGEST_LINE)
        sign, factors = oriented(common)
        parts = self._summands(sign * divided(terms, common))
        outer = max(part.sign for part in parts)  # So −y(f + b), and not y(−f − b).
        rest = joined([part._replace(sign=outer * part.sign) for part in parts])
        return joined([Signed(outer, self._product(factors, [Factor.compound(rest)]))])

    def _summands(self, expression: Expr) -> list[Signed]:
        """The parts of a sum. Data are kept apart from parameters, unless that makes more parts."""
        terms = collected(_elementary(expression))
        terms = [self._lettered(part) for term in terms for part in _by_class(term)]
        apart = [part for term in terms for part in _with_data_apart(term)]
        bundles = min(_bundled(apart), _bundled(terms), key=len)
        parts = []
        for bundle, members in bundles.items():
            with self._within(bundle.indices):
                parts += self._bundle(bundle, members)
        return _positive_first(parts)

    def _lettered(self, term: Term) -> Term:
        """The term in indices that have letters, with those of one axis together."""
        axes = [index.axis for index in term.indices]
        indices = tuple(sorted(term.indices, key=lambda index: axes.index(index.axis)))
        return term._replace(indices=indices).with_indices(self._unused(indices))

    def _bundle(self, bundle: _Bundle, members: list[tuple[int, Expr]]) -> list[Signed]:
        if not (bundle.indices or bundle.factors):
            return [Signed(sign, self._product(Mul.make_args(x))) for sign, x in members]
        sign = 1 if any(member_sign > 0 for member_sign, _ in members) else -1
        if members[0][1] == 1 and not bundle.indices and _is_one_sum(bundle.factors):
            return self._constant_summands(sign * bundle.factors[0])

        factors = list(bundle.factors)
        rest = []
        if len(members) == 1:
            factors += Mul.make_args(members[0][1])
        else:
            parts = [
                Signed(sign * member_sign, self._product(Mul.make_args(x)))
                for member_sign, x in members
            ]
            rest = [Factor.compound(joined(_positive_first(parts)))]
        if not bundle.indices:
            return [Signed(sign, self._product(factors, rest))]

        bound = set(bundle.indices)
        outer = [x for x in factors if not (x.free_symbols & bound or unknowns(x))]
        inner = [x for x in factors if x not in outer]
        symbol = self._over(typography.SUM, bundle.indices, bundle.conditions)
        return [Signed(sign, self._leading(outer) + symbol + self._product(inner, rest))]

    def _constant_summands(self, constant: Expr) -> list[Signed]:
        parts = []
        for summand in summands(constant):
            sign, factors = oriented(summand)
            parts.append(Signed(sign, self._product(factors)))
        return parts

    # Products.

    def _leading(self, factors: Sequence[Expr]) -> Math:
        """A product that stands in front of a sum or a norm."""
        if all(factor == 1 for factor in factors):
            return NOTHING
        math = self._product(factors)
        return Math(f"({math.text}) " if "/" in math.text else f"{math.text} ", math.latex + " ")

    def _product(self, factors: Sequence[Expr], rest: Sequence[Factor] = ()) -> Math:
        """The factors in their usual order, followed by `rest`, as one fraction."""
        factors = sorted((factor for factor in factors if factor != 1), key=self._order)
        constants = [factor for factor in factors if not unknowns(factor)]
        others = [factor for factor in factors if factor not in constants]
        if constants and len(others) == 1 and _is_large(others[0]):
            return self._leading(constants) + self._product(others)

        above = []
        below = []
        roots = [factor for factor in factors if factor.as_base_exp()[1] == sympy.S.Half]
        if len(roots) > 1:
            radicand = self._product([factor.base for factor in roots])
            rest = [Factor.plain(typography.root(radicand, is_compound=True)), *rest]
            factors = [factor for factor in factors if factor not in roots]
        for factor in factors:
            if factor.is_Rational and _is_fraction(factor):
                above += [Factor.plain(signs(str(factor.p)))] * (factor.p != 1)
                below += [Factor.plain(signs(str(factor.q)))] * (factor.q != 1)
                continue
            base, exponent = (factor, ONE) if factor.is_Rational else factor.as_base_exp()
            if exponent.is_negative:
                below.append(self._power(base, -exponent))
            else:
                above.append(self._power(base, exponent))
        return typography.fraction([*above, *rest], below)

    def _order(self, factor: Expr) -> tuple[object, ...]:
        """Numbers, parameters, sums of those, conditions, data, unknowns, and then functions."""
        base = factor.as_base_exp()[0]
        present = unknowns(base) or tensors(base)
        letters = [self._scope.index(index) for index in free_indices(base) if index in self._scope]
        if isinstance(base, Bracket):
            return Role.COUNT.value, 2, 0, sorted(letters)
        if not present:
            return 0, not factor.is_Rational, 0, sorted(letters)
        if isinstance(base, Call) or (isinstance(base, Group) and unknowns(base)):
            return Role.NOTATION.value, isinstance(base, Call), 0, sorted(letters)
        role = max(tensor.role.value for tensor in present)
        if base.is_Add:
            return max(role, Role.COUNT.value), 1, present[0].rank, sorted(letters)
        return role, 0, present[0].rank, sorted(letters)

    def _power(self, base: Expr, exponent: Expr) -> Factor:
        factor = self._factor(base)
        if exponent == 1:
            return factor
        if exponent == sympy.S.Half:
            return Factor.plain(typography.root(factor.alone, factor.beside != factor.alone))
        is_ratio = exponent.is_Rational and _is_fraction(exponent)
        power = signs(str(exponent)) if is_ratio else self.sum(exponent)
        return Factor.plain(typography.raised(factor.beside, power), factor.is_wide)

    def _factor(self, e: Expr) -> Factor:
        tensor, coordinates = as_entry(e)
        if tensor is not None and tensor.shown is not None:
            shown = renamed(tensor.shown, tensor.domain.indices, coordinates)
            return Factor.plain(self.sum(shown), is_wide=isinstance(shown, Over))
        if isinstance(e, Group):
            return Factor.compound(self.sum(e.args[0]))
        if isinstance(e, Add | Mul | Over | sympy.Pow):
            return Factor.compound(self.sum(e))
        if isinstance(e, Positive):
            e = Call(MAX, ZERO, *e.args)
        return Factor.plain(self._atom(e), is_wide=_is_named_function(e))

    # What needs no parentheses.

    def _atom(self, e: Expr) -> Math:
        if e.is_Number:
            return typography.decimal(float(e))
        if isinstance(e, Index):
            self.indices[e] = None
            return self._letters[e].set()
        if isinstance(e, Tensor | Entry):
            return self.letter(e)
        if isinstance(e, Bracket):
            self.has_brackets = True
            return "[" + self.condition(e) + "]"
        if isinstance(e, Call):
            arguments = [x.args[0] if isinstance(x, Group) else x for x in e.args[1:]]
            return self.letter(e.args[0]) + enclosed(COMMA.join(map(self.sum, arguments)))
        if isinstance(e, Magnitude):
            return enclosed(self.sum(e.args[0]), "|", "|")
        if isinstance(e, Largest):
            return self._largest(e)
        assert isinstance(e, Norm)
        indices, body = e.opened()
        if indices:
            return typography.root(self.sum(over(indices, body**2)), is_compound=True)
        return enclosed(self.sum(body), "‖", "‖")

    def _largest(self, e: Largest) -> Math:
        indices, body = e.opened()
        with self.naming(indices) as lettered:
            body = body.xreplace(lettered)
            conditions = sorted_conditions(body)
            symbol = self._over(typography.MAXIMUM, list(lettered.values()), conditions)
            return symbol + self.sum(assuming(body, Mul(*conditions)))

    def _over(self, sign: Math, indices: Sequence[Index], conditions: Sequence[Bracket]) -> Math:
        """The sign of a sum or a maximum, with what it runs over."""
        letters = [self._atom(index) for index in indices]
        restrictions = [self.condition(part) for part in conditions]
        return typography.ranging(sign, letters, restrictions) + Math(" ")

    def letter(self, e: Expr) -> Math:
        """An array's letter, or one of its entries."""
        tensor, coordinates = as_entry(e)
        assert tensor is not None
        self.used[tensor] = None
        if tensor.role is Role.OPERATOR:
            return typography.operator_name(tensor.title)
        return self._letters[tensor].set([self._plain(coordinate) for coordinate in coordinates])

    def _plain(self, e: Expr) -> Math:
        """An index or a side of a condition, which has no sums."""
        return self._atom(e) if isinstance(e, Index) else joined(self._constant_summands(e))

    def condition(self, bracket: Bracket) -> Math:
        left, right = bracket.args
        indicator, coordinates = as_entry(left)
        if indicator is not None and indicator.is_set:
            members = COMMA.join(map(self._plain, coordinates))
            members = members if len(coordinates) == 1 else enclosed(members)
            return members + f" {_MEMBERSHIPS[type(bracket)]} " + self.letter(indicator)
        relation = _RELATIONS[type(bracket)]
        if self._side_order(right) < self._side_order(left):
            left, right = right, left
            relation = _REVERSED.get(relation, relation)
        return self._plain(left) + f" {relation} " + self._plain(right)

    def _side_order(self, side: Expr) -> tuple[bool, bool, list[int]]:
        """An index goes on the left and a constant on the right, and otherwise i before j."""
        places = [self._scope.index(index) for index in free_indices(side) if index in self._scope]
        return not free_indices(side), not isinstance(side, Index), places


def _bundled(terms: Sequence[Term]) -> dict[_Bundle, list[tuple[int, Expr]]]:
    """The signs and unknowns of the terms that differ in nothing else."""
    bundles: dict[_Bundle, list[tuple[int, Expr]]] = {}
    for term in terms:
        conditions = [x for x in sorted_conditions(term.coefficient) if x.has(*term.indices)]
        sign, factors = oriented(term.coefficient.xreplace(dict.fromkeys(conditions, ONE)))
        is_linear = term.unknown is not None or (bool(factors) and term.factor == 1)
        bundle = _Bundle(term.indices, tuple(conditions), tuple(factors), is_linear)
        bundles.setdefault(bundle, []).append((sign, term.factor))
    return bundles


def _by_class(term: Term) -> list[Term]:
    """Σᵢ (a[yᵢ = 1] + b[yᵢ = −1])ξᵢ as a sum for each of the two conditions."""
    inside = term.coefficient.atoms(Bracket)
    for part in sorted_conditions(Mul(*inside)):
        if part.negated() in inside and part.has(*term.indices):
            halves = [x * factored(assuming(term.coefficient, x)) for x in (part, part.negated())]
            return [term._replace(coefficient=half) for half in halves if half != 0]
    return [term]


def _with_data_apart(term: Term) -> list[Term]:
    """(yᵢ − ε)αᵢ as yᵢαᵢ and −εαᵢ."""
    sign, factors = oriented(term.coefficient)
    if not (_is_one_sum(factors) and free_indices(term.coefficient)):
        return [term]
    return [term._replace(coefficient=sign * part) for part in summands(factors[0])]


def _is_one_sum(factors: Sequence[Expr]) -> bool:
    return len(factors) == 1 and bool(factors[0].is_Add)


def _is_fraction(number: Expr) -> bool:
    if max(abs(number.p), number.q) > LONGEST_FRACTION:
        return False
    return bool(number.q in PLAIN_DIVISORS or len(f"{float(number):.6g}") > LONGEST_DECIMAL)


def _is_large(factor: Expr) -> bool:
    """Whether it is a power of a norm or of a long sum, whose coefficient goes in front of it."""
    base, exponent = factor.as_base_exp()
    shown = base.shown if isinstance(base, Tensor) and base.shown is not None else base
    return bool(exponent.is_positive and shown.has(Binder))


def _is_named_function(e: Expr) -> bool:
    """Whether it is a function such as log, max or the kernel, which stand apart in a product."""
    if isinstance(e, Call):
        return len(e.args) > 2 or tensors(e.args[0])[0].role is Role.OPERATOR
    return isinstance(e, Largest)
