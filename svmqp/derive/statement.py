"""Writes a derived dual as a textbook would."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.derive.lagrangian import Group, Lagrangian
from svmqp.derive.notation import (
    Math,
    Product,
    Sum,
    added,
    joined,
    number,
    polynomial,
    symbol,
    words,
)
from svmqp.derive.recognition import Factors, Getter, Part, Recogniser

LETTERS = ["alpha", "beta", "gamma", "lambda", "mu", "eta", "theta", "zeta", "kappa", "pi", "psi"]


class Line(NamedTuple):
    keyword: str
    formula: Math
    label: str = ""


class _Term(NamedTuple):
    part: Part
    unknown: Math | None = None
    summed: str = ""
    """The index that it is summed over."""


def _constant(term: _Term) -> tuple[str, Factors, bool]:
    size, factors = term.part.constant
    return f"{abs(size):.9g}", factors, term.unknown is None


def _gathered(terms: list[_Term]) -> Sum:
    """The terms with common factors taken out, as in Σᵢ yᵢ(αᵢ − βᵢ)."""
    alike: dict[tuple[str, Factors, object], list[_Term]] = defaultdict(list)
    for place, term in enumerate(terms):
        shape = term.part.shape
        if term.summed or (term.part.constant.factors and not shape):
            kind: object = _constant(term)
        else:
            kind = None if shape else place
        alike[term.summed, shape, kind].append(term)
    found = []
    for (summed, shape, _), members in alike.items():
        members.sort(key=lambda term: term.part.constant.size < 0)
        outer, inner = members[0].part.constant, _listed(members[0].unknown)
        if len(members) > 1:
            common = len(set(map(_constant, members))) == 1
            outer = outer if common else Product(1.0)
            constants = (term.part.constant for term in members)
            inside = [Product(c.size / outer.size) if common else c for c in constants]
            inside = [c.times(*_listed(t.unknown)) for c, t in zip(inside, members, strict=True)]
            inner = [polynomial(inside).bracketed()]
        whole = Product(outer.size, (*outer.factors, *shape)).times(*inner).unsigned()
        found.append((outer.size, _summed(whole, summed)))
    return found


def _listed(unknown: Math | None) -> list[Math]:
    return [unknown] if unknown else []


def _summed(body: Math, index: str) -> Math:
    sign = Math(symbol("Σ").sub(index).text, rf"\sum_{{{index}}}")
    return joined([sign, body], " ") if index else body


class Statement:
    def __init__(self, dual: Lagrangian) -> None:
        self.dual, self.known = dual, Recogniser(dual)
        self.letters = {group.name: self.known.fresh(*LETTERS) for group in dual.multipliers}
        self.coef, self.direct = self.known.fresh("c", "a"), self.known.fresh("v", "z")

    def lines(self) -> list[Line]:
        dual = self.dual
        constraints = [(self._box(place), g.name) for place, g in enumerate(dual.multipliers)]
        constraints += [(self._equality(place), g.name) for place, g in enumerate(dual.equalities)]
        if not dual.penalised:
            constraints.append((self._w().within("@ = 0"), "w"))
        objective = self._objective()
        definitions = []
        for place, on in enumerate(dual.values):
            name = (self.coef, self.direct)[place].sub(self._index(on))
            definitions.append(joined([name, added(_gathered(self._pull("values", place)))], " = "))
        definitions += [joined(entry, " = ") for entry in self.known.legend.items()]
        shown = "".join(m.latex for m in (objective, *definitions, *(c for c, _ in constraints)))
        if self.known.weight.sub("i").latex in shown:
            definitions.append(
                joined([self.known.weight.sub("i"), words("the weight of row i")], " = ")
            )
        if self.known.uses_total:
            definitions.append(joined([self.known.total, number(dual.inputs.data.total)], " = "))
        return [
            Line("maximise", objective),
            *(Line("" if k else "subject to", *entry) for k, entry in enumerate(constraints)),
            *(Line("" if k else "where", entry) for k, entry in enumerate(definitions)),
        ]

    def _index(self, group: Group) -> str:
        size = len(group.members)
        return "" if size == 1 else "i" if size == self.dual.inputs.data.n else "j"

    def _unknown(self, group: Group) -> Math:
        return self.letters[group.name].sub(self._index(group))

    def _terms(
        self, get: Getter, index: str, unknown: Math | None, summed: str = ""
    ) -> list[_Term]:
        return [_Term(part, unknown, summed) for part in self.known.vector(get, index)]

    def _objective(self) -> Math:
        dual, linear, squares = self.dual, [], []
        for place, group in enumerate(dual.multipliers):
            index, unknown = self._index(group), self._unknown(group)
            linear += self._terms(partial(_entries, "offset", place), index, unknown, index)
            square = unknown.within("@²", "@^2")
            squares += self._terms(partial(_entries, "square", place), index, square, index)
        terms = _gathered(linear)
        if dual.penalised:
            factor = self.known.constant(lambda d: d.ridge / 2).unsigned()
            first, second = self.coef.sub("i"), self.coef.sub("j")
            pairs = joined([first, second], "").within("@ k(xᵢ, xⱼ)", r"@\, k(x_i, x_j)")
            norm = self._w().within("‖@‖²", r"\left\|@\right\|^2")
            body = _summed(pairs, "ij") if len(dual.values) == 1 else norm
            terms.append((-1.0, body if factor.text == "1" else joined([factor, body], " ")))
        terms += _gathered(squares)
        terms += _gathered(self._terms(lambda d: np.array([d.simplified.constant]), "", None))
        return added(terms)

    def _w(self) -> Math:
        total = _summed(joined([self.coef.sub("i"), symbol("x").sub("i")], ""), "i")
        return joined([total, self.direct][: len(self.dual.values)], " + ")

    def _box(self, place: int) -> Math:
        group = self.dual.multipliers[place]
        unknown, ends = self._unknown(group), {}
        for side in ("lower", "upper"):
            if np.isfinite(_entries(side, place, self.dual)).any():
                terms = self._terms(partial(_entries, side, place), self._index(group), None)
                ends[side] = added(_gathered(terms))
        if not ends:
            return joined([unknown, words("free")], " ", r"\ ")
        if "upper" not in ends:
            return joined([unknown, ends["lower"]], " ≥ ", r" \geq ")
        return joined(filter(None, [ends.get("lower"), unknown, ends["upper"]]), " ≤ ", r" \leq ")

    def _equality(self, place: int) -> Math:
        terms = self._pull("equalities", place)
        left: list[_Term] = []
        right: list[_Term] = []
        for (constant, shape), unknown, summed in terms:
            size = (1 if unknown else -1) / terms[0].part.constant.size
            term = _Term(Part(constant.times(size=size), shape), unknown, summed)
            (left if unknown else right).append(term)
        return joined([added(_gathered(left)), added(_gathered(right))], " = ")

    def _pull(self, kind: str, place: int) -> list[_Term]:
        """The linear form that gives coef, or that an equality sets to zero."""
        on = getattr(self.dual, kind)[place]
        index, terms = self._index(on), []

        def divisor(dual: Lagrangian) -> float:
            return dual.ridge if kind == "values" else 1.0

        def flat(source: int, dual: Lagrangian) -> Array:
            matrix = dual.pull(getattr(dual, kind)[place], dual.multipliers[source]) / divisor(dual)
            return np.asarray(matrix.toarray().ravel() if 1 in matrix.shape else matrix.diagonal())

        for source, by in enumerate(self.dual.multipliers):
            matrix, get = self.dual.pull(on, by).tocoo(), partial(flat, source)
            if not matrix.nnz:
                continue
            if not index:
                terms += self._terms(get, self._index(by), self._unknown(by), self._index(by))
            elif len(by.members) == 1 or (
                len(by.members) == len(on.members) and (matrix.row == matrix.col).all()
            ):
                terms += self._terms(get, index, self._unknown(by))
            else:
                name = self.known.fresh("A", "B", "D", "E", "F", "G")
                self.known.legend[name] = words("a {} by {} matrix".format(*matrix.shape))
                applied = joined([name, self.letters[by.name]], "").bracketed().sub(index)
                terms.append(_Term(Part(Product(1.0)), applied))
        return terms + self._terms(
            lambda dual: dual.rest(getattr(dual, kind)[place]) / divisor(dual), index, None
        )


def _entries(what: str, place: int, dual: Lagrangian) -> Array:
    simplified = dual.simplified
    vectors = {
        "offset": simplified.terms.offset,
        "square": -simplified.curvature / 2,
        "lower": simplified.lower,
        "upper": simplified.upper,
    }
    return np.asarray(vectors[what][dual.multipliers[place].members])
