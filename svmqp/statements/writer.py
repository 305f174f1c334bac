"""The formulas that a primal, its dual and their KKT conditions have in common."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.problems.general_form.problem import UnknownFunction
from svmqp.statements import notation
from svmqp.statements.lagrangian import Group, Lagrangian, is_penalised
from svmqp.statements.notation import SPACE, THIN, Monomial, either, raised, sub, words
from svmqp.statements.sums import SCALAR, Indexed, Numbers, SumWriter, Term, scaled, written

LINE_WIDTH = 64
"""An objective is broken after so many characters, which in LaTeX are about a page's width."""

Line: TypeAlias = tuple[str, str, str]
"""A keyword such as "subject to", a formula and its label."""
Entry: TypeAlias = tuple[str, str]
"""A formula and its label."""


class WrittenNorm(NamedTuple):
    """Euclidean norms of terms, each of which has a stand-in t."""

    stand_in: Indexed
    columns: Array
    """The entries of z that are t."""
    math: str
    """√(Σ entry²), over the terms of one norm."""


class StatementWriter(SumWriter):
    """The base of `PrimalWriter` and `DualWriter`.

    A letter is given out when it is first needed, so the order of the calls decides the letters.
    """

    # Layout

    def lines(self, sections: dict[str, list[Entry]], definitions: list[Entry]) -> list[Line]:
        """Return the sections, followed by "where" and the meaning of each symbol in them."""
        symbols = self.vocabulary.symbols
        entries = chain(definitions, *sections.values())
        shown = "".join(math + label for math, label in entries)

        where = [*definitions, *self._function_definitions()]
        padded = [math for math in self.padded if notation.stem(math) in shown]
        if padded:
            where.append((f"{', '.join(padded)} = 0{SPACE}{words('out of range')}", ""))
        where += [(line, "") for letter, line in symbols.legend.items() if letter in shown]
        return [
            (keyword if place == 0 else "", symbols.settled(math), symbols.settled(label))
            for keyword, section in (sections | {"where": where}).items()
            for place, (math, label) in enumerate(section)
        ]

    def _function_definitions(self) -> Iterator[Entry]:
        """Yield f(x) = ⟨w, φ(x)⟩ for each function, except for the first in a dual."""
        vocabulary = self.vocabulary
        for place, function in enumerate(self.form.problem.functions):
            if place > 0 or self.side == "primal":
                f = sub(vocabulary.of(function, "f"), *self.outputs(function))
                meaning = f"{f}(x) = ⟨{self.w(function)}, {self._feature_map(function, 'x')}⟩"
                yield meaning, words(function.name) if place > 0 else ""
            if function.on:
                yield f"{vocabulary.of(function, 'x')} = {words(function.on)}", ""

    def objective(self, terms: list[Term]) -> list[Entry]:
        """Write the terms and the problem's constant, broken into lines."""
        constant = self.constants(SCALAR, lambda form: np.array([form.problem.constant]))
        first, *others = written(terms + constant, gap="\n").split("\n")
        lines = [first]
        for term in others:
            text = notation.as_text(self.vocabulary.symbols.settled(lines[-1] + term))
            if len(text) < LINE_WIDTH:
                lines[-1] += f" {term}"
            else:
                lines.append(term)
        return [(line, "") for line in lines]

    def between(self, on: Indexed, terms: list[Term], lower: Numbers, upper: Numbers) -> str:
        """Write lower ≤ terms ≤ upper, with the first term positive and no common coefficient."""
        coefficients = [term.coefficient for term in terms] or [1.0]
        if np.allclose(np.abs(coefficients), abs(coefficients[0])):
            scale = 1 / coefficients[0]
        else:
            scale = np.sign(coefficients[0])
        if scale <= 0:
            lower, upper = upper, lower
        body = written(scaled(terms, scale))
        low = self._bound(on, lower, scale)
        high = self._bound(on, upper, scale)
        if not low and not high:
            math = body + SPACE + words("free")
        elif low == high:
            math = f"{body} = {low}"
        elif not high:
            math = f"{body} ≥ {low}"
        elif not low:
            math = f"{body} ≤ {high}"
        else:
            math = f"{low} ≤ {body} ≤ {high}"
        return with_domain(math, on)

    def _bound(self, on: Indexed, bound: Numbers, scale: float) -> str:
        """Write scale·bound, or nothing if the bound is infinite."""
        if not np.isfinite(bound(self.form)).any():
            return ""
        return written(scaled(self.constants(on, bound), scale))

    # Residuals and stationarity

    def residual_parts(self, group: Group, multiplier: Indexed) -> tuple[list[Term], list[Term]]:
        """Write the residual Az + offset of a group of terms in two parts, for the two sides of ≥.

        The first holds the functions and their intercepts or, if there are none, the variables.
        """
        form = self.form
        of_functions = []
        of_variables = []
        for unknown in (*form.values, *form.variables):
            terms = self.linear(multiplier, self.unknown(unknown), _block(group, unknown))
            start = unknown.block.start
            is_intercept = any(start in f.intercept for f in form.problem.functions)
            if start < form.problem.n_values or is_intercept:
                of_functions += terms
            else:
                of_variables += terms
        offset = self.constants(multiplier, of_group(lambda form: form.problem.terms.offset, group))
        if of_functions:
            return of_functions, offset + of_variables
        return of_variables, offset

    def residual(self, group: Group, multiplier: Indexed) -> list[Term]:
        """Write the residual Az + offset of a group of terms, with the constants first."""
        first, second = self.residual_parts(group, multiplier)
        return sorted(first + second, key=lambda term: bool(term.unknown))

    def _minus_adjoint(
        self, on: Indexed, columns: Array, divisor: Numbers = lambda form: 1.0
    ) -> list[Term]:
        """Write −Aᵀλ/divisor at these entries of z."""

        def block(group: Group) -> Numbers:
            return lambda form: form.minus_adjoint(columns, group) / divisor(form)

        terms = []
        for group, multiplier in self.multipliers:
            terms += self.linear(on, multiplier, block(group))
        return terms

    def stationarity(self, group: Group, other_terms: Sequence[Term] = ()) -> Entry:
        """Write least ≤ other_terms − Aᵀλ ≤ most for a group of free variables."""
        variable = self.unknown(group)
        terms = [*other_terms, *self._minus_adjoint(variable, group.members)]
        least = of_group(lambda form: form.least, group)
        most = of_group(lambda form: form.most, group)
        label = variable.math if group.anonymous else label_of(group)
        return self.between(variable, terms, least, most), label

    # Smooth losses and norms

    def stand_in_weight(self, on: Indexed, columns: Array) -> list[Term]:
        """Write μ = cost + Aᵀλ, the weight in the Lagrangian of the stand-ins in these columns."""
        cost = self.constants(on, lambda form: form.problem.cost[columns])
        return cost + self._minus_adjoint(on, columns, lambda form: -1)

    def loss_weight(self, group: Group, multiplier: Indexed) -> list[Term]:
        """Write the weight μ of the loss whose argument these terms are."""
        return self.stand_in_weight(multiplier, self.form.stand_in[group.members])

    def norm_weights(self, function: UnknownFunction) -> tuple[list[Term], list[Term]]:
        """Write the weight of ‖w‖ in the Lagrangian, and that of ½‖w‖²."""
        by_power = {
            power: self.stand_in_weight(SCALAR, np.array([column]))
            for column, power in function.norms
        }
        place = self.form.problem.functions.index(function)
        ridge = self.constants(SCALAR, lambda form: np.array([form.problem.functions[place].ridge]))
        return by_power.get(1, []), ridge + scaled(by_power.get(2, []), 2)

    def conjugate_domain(self, group: Group, multiplier: Indexed) -> str:
        """Write where μ·h*(λ/μ) is finite, for the curve h whose argument these terms are."""
        loss = self.form.loss_of(group)
        if loss is None:
            norm = self.norm(group, multiplier, multiplier.math)
            weight = written(self.stand_in_weight(norm.stand_in, norm.columns))
            return with_domain(f"{norm.math} ≤ {weight}", norm.stand_in)
        if loss.slopes == (0, 1):
            math = f"0 ≤ {multiplier.math} ≤ {written(self.loss_weight(group, multiplier))}"
        elif 0 in loss.slopes:
            math = f"{multiplier.math} ≥ 0"
        else:
            math = multiplier.math + SPACE + words("free")
        return with_domain(math, multiplier)

    def norm(self, group: Group, multiplier: Indexed, entry: str) -> WrittenNorm:
        """Write the norms whose arguments these terms are, with `entry` for each term."""
        columns, norm_of_term = np.unique(self.form.stand_in[group.members], return_inverse=True)
        variable = self.form.variable_at(columns[0])
        stand_in = self.unknown(variable)
        if len(columns) < variable.size:  # Many small norms share one letter.
            places = variable.members.searchsorted(columns)
            letter = notation.stem(stand_in.math)
            grid = self.shape_grid(Group(variable.block, columns, places))
            stand_in = self.indexed(letter, grid) if grid else Indexed(sub(letter, str(places[0])))
        n_terms = len(norm_of_term)
        sum_by_norm = sparse.csr_array((np.ones(n_terms), (norm_of_term, np.arange(n_terms))))
        square = multiplier._replace(math=raised(entry, 2))
        squares = written(self.linear(stand_in, square, lambda form: sum_by_norm))
        return WrittenNorm(stand_in, columns, either("√(", r"\sqrt{") + squares + either(")", "}"))

    # Functions

    def outputs(self, function: UnknownFunction) -> list[str]:
        """Return the index of the function's outputs, or no index if it has one output."""
        return self.unknown(self.form.points_of(function)[0]).indices[1:]

    def w(self, function: UnknownFunction) -> str:
        return sub(self.vocabulary.of(function, "w"), *self.outputs(function))

    def half_ridge_times(self, place: int, math: str) -> Term:
        """Write ½·ridge·math, with the ridge of the function at this place."""
        factor = self.number(lambda form: form.problem.functions[place].ridge / 2).unsigned()
        return as_term(math if factor == "1" else f"{factor} {math}")

    def _feature_map(self, function: UnknownFunction, point: str) -> str:
        """Write φ(point), or the point itself where only the linear kernel is possible."""
        if len(function.weights) or not is_penalised(function):
            return point
        return self.vocabulary.of(function, "φ") + f"({point})"

    def coefficient_letter(self, function: UnknownFunction, group: Group) -> str:
        """Return the letter of these values' coefficients in w = Σ cᵢφ(xᵢ) + Σ aₘφ(zₘ) + v."""
        if group is self.form.weights_of(function):
            letter = self.vocabulary.letter(("coef", "weights"), "vV")
        else:
            starts = [points.block.start for points in self.form.points_of(function)]
            letter = self.vocabulary.letter(("coef", starts.index(group.block.start)), "cadeg")
        return self.vocabulary.of(function, letter)

    def coefficients(self) -> Iterator[Entry]:
        """Yield the definition of each coefficient of each w, such as cᵢ = yᵢαᵢ."""
        for function in self.form.problem.functions:
            for group in self.form.values_of(function):
                if is_penalised(function) or group is not self.form.weights_of(function):
                    yield self._coefficient(function, group), ""

    def _coefficient(self, function: UnknownFunction, group: Group) -> str:
        """Write coef = (−Aᵀλ − cost)/ridge. With other norms of w, the ridge is not divided out."""

        def ridge(form: Lagrangian) -> float:
            return 1.0 if function.norms else float(form.problem.ridges[group.members[0]])

        value = self.unknown(group)
        cost = self.constants(value, lambda form: -form.problem.cost[group.members] / ridge(form))
        indices = value.indices[::-1] if group is self.form.weights_of(function) else value.indices
        name = sub(self.coefficient_letter(function, group), *indices)
        return f"{name} = {written(self._minus_adjoint(value, group.members, ridge) + cost)}"

    def expansion(self, function: UnknownFunction, *feature: str) -> list[Term]:
        """Write Σ cᵢφ(xᵢ) + Σ aₘφ(zₘ) + v or, given the index of a feature, that entry of it."""
        outputs = self.outputs(function)
        terms = []
        for group in self.form.points_of(function):
            point = self.vocabulary.indices.letter(group.block.shape[0], [*outputs, *feature])
            x = sub(self.vocabulary.point(function, group), point, *feature)
            coef = sub(self.coefficient_letter(function, group), point, *outputs)
            terms.append(as_term(coef + THIN + self._feature_map(function, x), over=point))
        weights = self.form.weights_of(function)
        if weights and is_penalised(function):
            terms.append(as_term(sub(self.coefficient_letter(function, weights), *outputs)))
        return terms

    def unpenalised_stationarity(self, function: UnknownFunction) -> Entry:
        """Write stationarity in a w whose norm is not in the problem, such as Σ cᵢxᵢ = 0."""
        weights = self.form.weights_of(function)
        if weights:
            feature = self.unknown(weights).indices[0]
            return self.stationarity(weights, self.expansion(function, feature))
        return f"{written(self.expansion(function))} = 0", self.vocabulary.of(function, "w")


def with_domain(math: str, on: Indexed) -> str:
    """Follow a formula by the conditions on its indices."""
    return either(",  ", r",\quad ").join([math, *on.domain])


def label_of(group: Group) -> str:
    return words(group.name.rstrip("'") if group.block.hidden else group.name)


def as_term(math: str, over: str = "") -> Term:
    return Term(Monomial(1.0), (), math, over)


def times(factor: str, math: str) -> str:
    return math if factor == "1" else f"{factor}{notation.DOT}{math}"


def as_factor(terms: list[Term]) -> str:
    """Write a sum as a factor or a divisor: in brackets, unless it is one symbol."""
    math = written(terms)
    is_one_symbol = len(notation.as_text(notation.stem(math))) == 1 and " " not in math
    return math if len(terms) == 1 and is_one_symbol else notation.bracketed(math)


def of_group(get: Numbers, group: Group) -> Numbers:
    """Restrict a vector over all terms, or over all of z, to the group's members."""
    return lambda form: get(form)[group.members]


def _block(terms: Group, unknowns: Group) -> Numbers:
    def block(form: Lagrangian) -> Matrix:
        return form.matrix[terms.members][:, unknowns.members]

    return block
