"""The formulas that a primal, its dual and their KKT conditions have in common."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.problems.problem import Function
from svmqp.statements import notation
from svmqp.statements.lagrangian import Group
from svmqp.statements.notation import SPACE, THIN, Product, either, raised, sub, words
from svmqp.statements.sums import Indexed, Numbers, Side, Term, written

LINE_WIDTH = 64
"""An objective is broken after so many characters, which in LaTeX are about a page's width."""


Line = tuple[str, str, str]
"""A keyword, a formula and its label."""
Entry = tuple[str, str]
"""The last two."""


class Writer(Side):
    def _weight(self, on: Indexed, columns: Array) -> list[Term]:
        """What the costs and the multipliers put on these stand-ins."""
        terms = self.constants(on, lambda form: form.problem.cost[columns])
        for by, own in self.multipliers:
            terms += self.linear(
                on, own, _over(_pull(Group(by.block, columns, columns), by), lambda _: -1)
            )
        return terms

    def _on_norms(self, function: Function) -> tuple[list[Term], list[Term]]:
        """The weight on ‖w‖, and that on ½‖w‖²."""
        found = {p: self._weight(Indexed(""), np.array([at])) for at, p in function.norms}
        place = self.form.problem.functions.index(function)
        ridge = self.constants(Indexed(""), lambda f: np.array([f.problem.functions[place].ridge]))
        return found.get(1, []), ridge + [term.times(2) for term in found.get(2, [])]

    def _domain(self, group: Group, own: Indexed) -> list[str]:
        """Where the conjugate of the curve that these terms are in is finite."""
        if not self.form.in_curve(group):
            return []
        if not (loss := self.form.loss_of(group)):
            on, columns, length = self._length(group, own, own.math)
            return [ranged(f"{length} ≤ {written(self._weight(on, columns))}", on)]
        if loss.slopes == (0, 1):
            weight = self._weight(own, self.form.stand_in[group.members])
            return [ranged(f"0 ≤ {own.math} ≤ {written(weight)}", own)]
        return [ranged(own.math + (" ≥ 0" if 0 in loss.slopes else SPACE + words("free")), own)]

    def _length(self, group: Group, own: Indexed, entry: str) -> tuple[Indexed, Array, str]:
        """A norm's stand-ins, with their indices, and the length of these entries in each."""
        columns, owner = np.unique(self.form.stand_in[group.members], return_inverse=True)
        home = next(v for v in self.form.variables if columns[0] in v.members)
        on, places = self.unknown(home), home.members.searchsorted(columns)
        if len(columns) < len(home.members):  # Many small norms share one letter.
            grid = self._own(Group(home.block, columns, places))
            on = self._indexed(notation.stem(on.math), grid)
            on = on if grid else Indexed(sub(on.math, str(places[0])))
        members = sparse.csr_array((np.ones(len(owner)), (owner, np.arange(len(owner)))))
        squares = self.linear(on, own._replace(math=raised(entry, 2)), lambda _: members)
        return on, columns, either("√(", r"\sqrt{") + written(squares) + either(")", "}")

    def _lines(self, sections: dict[str, list[Entry]], definitions: list[Entry]) -> list[Line]:
        """Followed by what each symbol in them stands for."""
        symbols, of = self.vocabulary.symbols, self.vocabulary.of
        shown = "".join(chain(*definitions, *chain(*sections.values())))
        for place, function in enumerate(self.form.problem.functions):
            f, w = (sub(of(function, name), *self._outputs(function)) for name in "fw")
            if place or "maximise" not in sections:
                meaning = f"{f}(x) = ⟨{w}, {self._image(function, 'x')}⟩"
                definitions.append((meaning, words(function.name) if place else ""))
            if function.on:
                definitions.append((f"{of(function, 'x')} = {words(function.on)}", ""))
        if padded := [math for math in self.padded if notation.stem(math) in shown]:
            definitions.append((f"{', '.join(padded)} = 0{SPACE}{words('out of range')}", ""))
        definitions += [(line, "") for letter, line in symbols.legend.items() if letter in shown]
        return [
            ("" if place else keyword, symbols.settled(math), symbols.settled(label))
            for keyword, own in (sections | {"where": definitions}).items()
            for place, (math, label) in enumerate(own)
        ]

    def _objective(self, terms: list[Term]) -> list[Entry]:
        constant = self.constants(Indexed(""), lambda form: np.array([form.problem.constant]))
        settled, lines = self.vocabulary.symbols.settled, list[str]()
        for term in written(terms + constant, gap="\n").split("\n"):
            if lines and len(notation.as_text(settled(lines[-1] + term))) < LINE_WIDTH:
                term = f"{lines.pop()} {term}"
            lines.append(term)
        return [(line, "") for line in lines]

    def _penalty(self, place: int, norm: str) -> Term:
        factor = self.number(lambda form: form.problem.functions[place].ridge / 2).unsigned()
        return bare(norm if factor == "1" else f"{factor} {norm}")

    def _residual(self, group: Group, own: Indexed) -> tuple[list[Term], list[Term]]:
        """The terms in the functions, and the others."""
        form, found = self.form, defaultdict[bool, list[Term]](list)
        for other in (*form.values, *form.variables):
            start, functions = other.block.start, form.problem.functions
            mine = start < form.problem.n_values or any(start in f.intercept for f in functions)
            found[mine] += self.linear(own, self.unknown(other), _part(group, other))
        offset = self.constants(own, of_group(lambda f: f.problem.terms.offset, group))
        return (found[True], offset + found[False]) if found[True] else (found[False], offset)

    def _terms(self, group: Group, own: Indexed) -> list[Term]:
        """Of the residual, with the constants first."""
        return sorted(chain(*self._residual(group, own)), key=lambda term: bool(term.unknown))

    def _between(self, on: Indexed, terms: list[Term], lower: Numbers, upper: Numbers) -> str:
        """With the first term positive, and without a number that all of them share."""
        sizes = [term.constant.size for term in terms] or [1.0]
        scale = 1 / sizes[0] if np.allclose(np.abs(sizes), abs(sizes[0])) else np.sign(sizes[0])
        body = written(term.times(scale) for term in terms)
        low, high = (
            written(term.times(scale) for term in self.constants(on, end))
            if np.isfinite(end(self.form)).any()
            else ""
            for end in ((lower, upper) if scale > 0 else (upper, lower))
        )
        if not (low or high):
            return ranged(body + SPACE + words("free"), on)
        if low and high in ("", low):
            return ranged(f"{body} {'=' if high else '≥'} {low}", on)
        return ranged(" ≤ ".join(filter(None, [low, body, high])), on)

    def _pulls(self, on: Group, divisor: Numbers = lambda form: 1.0) -> list[Term]:
        terms = []
        for by, own in self.multipliers:
            terms += self.linear(self.unknown(on), own, _over(_pull(on, by), divisor))
        return terms

    def _stationarity(self, on: Group, others: Sequence[Term] = ()) -> Entry:
        ends = of_group(lambda f: f.least, on), of_group(lambda f: f.most, on)
        own = self.unknown(on)
        name = own.math if on.anonymous else label_of(on)
        return self._between(own, [*others, *self._pulls(on)], *ends), name

    def _outputs(self, function: Function) -> list[str]:
        return self.unknown(self.form.points_of(function)[0]).indices[1:]

    def _image(self, function: Function, point: str) -> str:
        if len(function.weights) or not (function.ridge or function.norms):
            return point
        return self.vocabulary.of(function, "φ") + f"({point})"

    def _coefficient(self, function: Function, group: Group) -> str:
        place = [own.block.start for own in self.form.points_of(function)] + [group.block.start]
        letters = "vV" if group is self.form.weights_of(function) else "cadeg"
        key = letters if letters == "vV" else place.index(group.block.start)
        return self.vocabulary.of(function, self.vocabulary.letter(("coef", key), letters))

    def _coefficients(self) -> Iterator[Entry]:
        """What the multipliers make of each coef, and add to a penalised w."""
        for function in self.form.problem.functions:
            weights = self.form.weights_of(function) if function.ridge or function.norms else None
            for group in (*self.form.points_of(function), *filter(None, [weights])):
                own, ridge = (
                    self.unknown(group),
                    of_group(lambda f: f.problem.ridges, group, first=True),
                )
                ridge = (lambda _: 1.0) if function.norms else ridge
                rest = self.constants(own, _over(of_group(lambda f: -f.problem.cost, group), ridge))
                indices = own.indices[::-1] if group is weights else own.indices
                name = sub(self._coefficient(function, group), *indices)
                yield f"{name} = {written(self._pulls(group, ridge) + rest)}", ""

    def _expansion(self, function: Function, *features: str) -> list[Term]:
        """w as the coefficients give it or, without its direct part, one feature of that."""
        terms, outputs = [], self._outputs(function)
        for group in self.form.points_of(function):
            point = self.vocabulary.indices.letter(group.block.shape[0], [*outputs, *features])
            x = sub(self.vocabulary.point(function, group), point, *features)
            coef = sub(self._coefficient(function, group), point, *outputs)
            terms.append(bare(coef + THIN + self._image(function, x), over=point))
        if (function.ridge or function.norms) and (weights := self.form.weights_of(function)):
            terms.append(bare(sub(self._coefficient(function, weights), *outputs)))
        return terms

    def _balance(self, function: Function) -> Entry:
        """Stationarity in a w that has no ‖w‖² to take up the multipliers' pull."""
        if weights := self.form.weights_of(function):
            feature = self.unknown(weights).indices[0]
            return self._stationarity(weights, self._expansion(function, feature))
        return f"{written(self._expansion(function))} = 0", self.vocabulary.of(function, "w")


def ranged(math: str, on: Indexed) -> str:
    return either(",  ", r",\quad ").join([math, *on.domain])


def label_of(group: Group) -> str:
    return words(group.name.rstrip("'") if group.block.hidden else group.name)


def bare(unknown: str, over: str = "") -> Term:
    return Term(Product(1.0), (), unknown, over)


def product(factor: str, math: str) -> str:
    return math if factor == "1" else f"{factor}{notation.formula('·')}{math}"


def as_factor(terms: list[Term]) -> str:
    """As one factor, which may stand under a fraction's line."""
    math = written(terms)
    return (
        math
        if len(notation.as_text(notation.stem(math))) == 1 == len(terms) and " " not in math
        else notation.bracketed(math)
    )


def of_group(get: Numbers, group: Group, first: bool = False) -> Numbers:
    return lambda form: get(form)[group.members[0] if first else group.members]


def _over(above: Numbers, below: Numbers) -> Numbers:
    return lambda form: above(form) / below(form)


def _pull(on: Group, by: Group) -> Numbers:
    return lambda form: form.pull(on.members, by)


def _part(terms: Group, variables: Group) -> Numbers:
    return lambda form: form.matrix[terms.members][:, variables.members]
