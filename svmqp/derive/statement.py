"""States a primal, its dual and their KKT conditions as a textbook would."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.derive import notation
from svmqp.derive.lagrangian import Group, Lagrangian
from svmqp.derive.notation import SPACE, THIN, Product, either, raised, sub, words
from svmqp.derive.sums import Indexed, Numbers, Side, Term, summed, written
from svmqp.problems.problem import Function

LINE_WIDTH = 64
"""An objective is broken after so many characters, which in LaTeX are about a page's width."""


Line = tuple[str, str, str]
"""A keyword, a formula and its label."""
Entry = tuple[str, str]
"""The last two."""


def _ranged(math: str, on: Indexed) -> str:
    return either(",  ", r",\quad ").join([math, *on.domain])


def _label(group: Group) -> str:
    return words(group.name.rstrip("'") if group.block.hidden else group.name)


class Writer(Side):
    def dual(self) -> list[Line]:
        form, linear, squares, norms = self.form, [], [], []
        for group, own in self.multipliers:
            linear += self.total(own, _at(lambda f: f.problem.terms.offset, group))
            if form.in_curve(group):
                squares += self._conjugate(group, own)
                continue
            square = own._replace(math=raised(own.math, 2))
            squares += self.total(square, _at(lambda f: -f.problem.curvature / 2, group))
        constraints: list[Entry] = []
        for group, own in self.multipliers:
            ends = (_at(lambda f: f.problem.lower, group), _at(lambda f: f.problem.upper, group))
            label = words(group.name)
            if group.block.hidden or group.name.startswith("constraint "):
                label += f":{SPACE}{written(self._terms(group, own))}"
            limits = self._domain(group, own)
            if not limits or np.isfinite([end(form) for end in ends]).any():
                if limits and limits[0].startswith(f"{own.math} ≥ 0"):
                    limits, ends = [], (_at(lambda f: f.problem.lower.clip(0), group), ends[1])
                limits.append(self._between(own, [_bare(own.math)], *ends))
            constraints += [(math, label) for math in limits]
        constraints += map(self._stationarity, form.free)
        for place, function in enumerate(form.problem.functions):
            if function.norms:
                length, (ball, ridge) = _norm(self._expansion(function)), self._on_norms(function)
                excess = notation.formula("pos({})", f"{length} − {_one(ball)}") if ball else length
                halves = _one([term.times(2) for term in ridge])
                norms += [_bare(f"{excess}²/{halves}").times(-1)] * bool(ridge)
                constraints += [(f"{length} ≤ {written(ball)}", words("ball"))] * (not ridge)
            elif function.ridge:
                norms.append(self._penalty(place, self._dual_norm(function)).times(-1))
            else:
                constraints.append(self._balance(function))
        objective = self._objective([*linear, *norms, *squares])
        sections = {"maximise": objective, "subject to": constraints}
        legend = {curve.loss.legend for curve in form.problem.curves if curve.loss} - {""}
        entropies = [(notation.formula(line), words("entropy")) for line in sorted(legend)]
        return self._lines(sections, [*self._coefficients(), *entropies])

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

    def _conjugate(self, group: Group, own: Indexed) -> list[Term]:
        """−μ·h*(λ/μ), summed."""
        if not (loss := self.form.loss_of(group)):
            return []
        weight = _one(self._weight(own, self.form.stand_in[group.members]))
        slope, text = own.math if weight == "1" else f"{own.math}/{weight}", loss.printed[2]
        math = notation.formula(text.lstrip("-−"), slope)
        math = _times(weight, math)
        return [_bare(math, notation.NEXT.join(own.indices)).times(1 if text[0] in "-−" else -1)]

    def _domain(self, group: Group, own: Indexed) -> list[str]:
        """Where the conjugate of the curve that these terms are in is finite."""
        if not self.form.in_curve(group):
            return []
        if not (loss := self.form.loss_of(group)):
            on, columns, length = self._length(group, own, own.math)
            return [_ranged(f"{length} ≤ {written(self._weight(on, columns))}", on)]
        if loss.slopes == (0, 1):
            weight = self._weight(own, self.form.stand_in[group.members])
            return [_ranged(f"0 ≤ {own.math} ≤ {written(weight)}", own)]
        return [_ranged(own.math + (" ≥ 0" if 0 in loss.slopes else SPACE + words("free")), own)]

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

    def _curves(self, slopes: bool) -> Iterator[Entry]:
        """What each stand-in is, or what the multipliers inside it are."""
        for group, own in self.multipliers:
            if not self.form.in_curve(group):
                continue
            columns, loss = self.form.stand_in[group.members], self.form.loss_of(group)
            home = next(v for v in self.form.variables if columns[0] in v.members)
            u, t = written(self._terms(group, own)), self.unknown(home).math
            if loss:
                math = notation.formula(loss.printed[slopes], u)
                t = sub(notation.stem(t), *own.indices)
                weight = _one(self._weight(own, columns))
                math = notation.bracketed(math) if slopes and math[0] == "−" else math
                math = f"{own.math} = {_times(weight, math)}" if slopes else f"{t} = {math}"
                yield _ranged(math, own), _label(group)
                continue
            on, columns, length = self._length(group, own, self._factor(group, own))
            t = on.math
            if slopes:
                weight = _one(self._weight(on, columns))
                pull = _times(weight, self._factor(group, own))
                yield f"{own.math}{THIN}{t} = {pull}", _label(group)
                yield self._domain(group, own)[0], _label(group)
            else:
                yield f"{t} = {length}", _label(group)

    def primal(self) -> list[Line]:
        form, terms = self.form, []
        for place, function in enumerate(form.problem.functions):
            if function.ridge:
                outputs = self._outputs(function)
                w = sub(self.vocabulary.of(function, "w"), *outputs)
                terms.append(self._penalty(place, summed(f"‖{w}‖²", *outputs)))
        for group in (*form.values, *form.variables):
            terms += self.total(self.unknown(group), _at(lambda f: f.problem.cost, group))
        for group, own in self._of_kind(squares=True):
            square = own._replace(math=raised(self._factor(group, own), 2))
            terms += self.total(square, _at(lambda f: 0.5 / _curvature(f), group))
        objective = self._objective(terms)
        return self._lines(
            {"minimise": objective, "subject to": self._constraints()}, [*self._curves(False)]
        )

    def kkt(self) -> list[Line]:
        stationary: list[Entry] = []
        for function in self.form.problem.functions:
            w = sub(self.vocabulary.of(function, "w"), *self._outputs(function))
            if function.norms:
                ball, ridge = self._on_norms(function)
                parts = [written(ridge)] * bool(ridge) + [f"{_one(ball)}/‖{w}‖"] * bool(ball)
                w = notation.bracketed(" + ".join(parts)) + THIN + w
            expansion = f"{w} = {written(self._expansion(function))}", ""
            penalised = function.ridge or function.norms
            stationary.append(expansion if penalised else self._balance(function))
        stationary += [*self._coefficients(), *map(self._stationarity, self.form.free)]
        stationary += self._curves(slopes=True)
        for group, own in self._of_kind(squares=True):
            factor = self._factor(group, own)
            slopes = self.constants(own, _at(lambda f: 1 / _curvature(f), group))
            slope = written(term._replace(unknown=factor) for term in slopes)
            stationary.append((_ranged(f"{own.math} = {slope}", own), _label(group)))
        signed = [(g, own) for g, own in self._of_kind(False) if not self._is_equality(g)]
        sections = {
            "stationarity": stationary,
            "primal feasibility": self._constraints(),
            "dual feasibility": [(f"{own.math} ≥ 0", _label(g)) for g, own in signed],
            "complementarity": [
                (f"{own.math}{THIN}{self._factor(g, own)} = 0", _label(g)) for g, own in signed
            ],
        }
        return self._lines(sections, list(self._curves(slopes=False)))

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

    def _of_kind(self, squares: bool) -> list[tuple[Group, Indexed]]:
        curvature = self.form.problem.curvature
        plain = [(g, own) for g, own in self.multipliers if not self.form.in_curve(g)]
        return [(g, own) for g, own in plain if curvature[g.members].any() == squares]

    def _is_equality(self, group: Group) -> bool:
        return bool(np.isinf(self.form.problem.lower[group.members[0]]))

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
        return _bare(norm if factor == "1" else f"{factor} {norm}")

    def _residual(self, group: Group, own: Indexed) -> tuple[list[Term], list[Term]]:
        """The terms in the functions, and the others."""
        form, found = self.form, defaultdict[bool, list[Term]](list)
        for other in (*form.values, *form.variables):
            start, functions = other.block.start, form.problem.functions
            mine = start < form.problem.n_values or any(start in f.intercept for f in functions)
            found[mine] += self.linear(own, self.unknown(other), _part(group, other))
        offset = self.constants(own, _at(lambda f: f.problem.terms.offset, group))
        return (found[True], offset + found[False]) if found[True] else (found[False], offset)

    def _terms(self, group: Group, own: Indexed) -> list[Term]:
        """Of the residual, with the constants first."""
        return sorted(chain(*self._residual(group, own)), key=lambda term: bool(term.unknown))

    def _factor(self, group: Group, own: Indexed) -> str:
        """The residual, as one factor of a product."""
        terms = self._terms(group, own)
        if not self._is_equality(group):
            terms = [term.times(-1) for term in terms]
        return math if (math := written(terms)) == terms[0].unknown else notation.bracketed(math)

    def _constraints(self) -> list[Entry]:
        found: list[Entry] = []
        for group, own in self._of_kind(squares=False):
            left, right = self._residual(group, own)
            factors = [term.factors for term in left if term.factors]
            alike = [term for term in right if term.unknown and term.factors in factors]
            left, right = left + alike, [term for term in right if term not in alike]
            sign = -1.0 if any(term.constant.size < 0 for term in left) else 1.0
            left, right = [t.times(sign) for t in left], [t.times(-sign) for t in right]
            relation = " = " if self._is_equality(group) else " ≤ " if sign > 0 else " ≥ "
            found.append((_ranged(written(left) + relation + written(right), own), _label(group)))
        return found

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
            return _ranged(body + SPACE + words("free"), on)
        if low and high in ("", low):
            return _ranged(f"{body} {'=' if high else '≥'} {low}", on)
        return _ranged(" ≤ ".join(filter(None, [low, body, high])), on)

    def _pulls(self, on: Group, divisor: Numbers = lambda form: 1.0) -> list[Term]:
        terms = []
        for by, own in self.multipliers:
            terms += self.linear(self.unknown(on), own, _over(_pull(on, by), divisor))
        return terms

    def _stationarity(self, on: Group, others: Sequence[Term] = ()) -> Entry:
        ends = _at(lambda f: f.least, on), _at(lambda f: f.most, on)
        own = self.unknown(on)
        name = own.math if on.anonymous else _label(on)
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
                own, ridge = self.unknown(group), _at(lambda f: f.problem.ridges, group, first=True)
                ridge = (lambda _: 1.0) if function.norms else ridge
                rest = self.constants(own, _over(_at(lambda f: -f.problem.cost, group), ridge))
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
            terms.append(_bare(coef + THIN + self._image(function, x), over=point))
        if (function.ridge or function.norms) and (weights := self.form.weights_of(function)):
            terms.append(_bare(sub(self._coefficient(function, weights), *outputs)))
        return terms

    def _balance(self, function: Function) -> Entry:
        """Stationarity in a w that has no ‖w‖² to take up the multipliers' pull."""
        if weights := self.form.weights_of(function):
            feature = self.unknown(weights).indices[0]
            return self._stationarity(weights, self._expansion(function, feature))
        return f"{written(self._expansion(function))} = 0", self.vocabulary.of(function, "w")

    def _dual_norm(self, function: Function) -> str:
        terms, outputs, of = self._expansion(function), self._outputs(function), self.vocabulary.of
        if len(terms) > 1:
            return summed(f"{_norm(terms)}²", *outputs)
        rows, letter = self.form.points_of(function)[0], self.vocabulary.indices.letter
        i = letter(rows.block.shape[0], outputs)
        j = letter(rows.block.shape[0], [i, *outputs])
        coef, x = self._coefficient(function, rows), of(function, "x")
        pair = sub(coef, i, *outputs) + sub(coef, j, *outputs)
        kernel = f"{of(function, 'k')}({sub(x, i)}, {sub(x, j)})"
        return summed(f"{pair} {THIN}{kernel}", i, j, *outputs)


def _bare(unknown: str, over: str = "") -> Term:
    return Term(Product(1.0), (), unknown, over)


def _norm(terms: list[Term]) -> str:
    return either("‖", r"\Bigl\|") + written(terms) + either("‖", r"\Bigr\|")


def _times(factor: str, math: str) -> str:
    return math if factor == "1" else f"{factor}{notation.formula('·')}{math}"


def _one(terms: list[Term]) -> str:
    """As one factor, which may stand under a fraction's line."""
    math = written(terms)
    return (
        math
        if len(notation.as_text(notation.stem(math))) == 1 == len(terms) and " " not in math
        else notation.bracketed(math)
    )


def _at(get: Numbers, group: Group, first: bool = False) -> Numbers:
    return lambda form: get(form)[group.members[0] if first else group.members]


def _over(above: Numbers, below: Numbers) -> Numbers:
    return lambda form: above(form) / below(form)


def _pull(on: Group, by: Group) -> Numbers:
    return lambda form: form.pull(on.members, by)


def _part(terms: Group, variables: Group) -> Numbers:
    return lambda form: form.matrix[terms.members][:, variables.members]


def _curvature(form: Lagrangian) -> np.ndarray:
    return np.where(form.problem.curvature > 0, form.problem.curvature, np.inf)
