"""States the primal and its KKT conditions as a textbook would."""

from collections.abc import Iterator

import numpy as np

from svmqp.statements import notation
from svmqp.statements.lagrangian import Group, Lagrangian
from svmqp.statements.notation import THIN, raised, sub
from svmqp.statements.statement import (
    Entry,
    Line,
    Writer,
    as_factor,
    label_of,
    of_group,
    product,
    ranged,
)
from svmqp.statements.sums import Indexed, summed, written


class PrimalWriter(Writer):
    def primal(self) -> list[Line]:
        form, terms = self.form, []
        for place, function in enumerate(form.problem.functions):
            if function.ridge:
                outputs = self._outputs(function)
                w = sub(self.vocabulary.of(function, "w"), *outputs)
                terms.append(self._penalty(place, summed(f"‖{w}‖²", *outputs)))
        for group in (*form.values, *form.variables):
            terms += self.total(self.unknown(group), of_group(lambda f: f.problem.cost, group))
        for group, own in self._of_kind(squares=True):
            square = own._replace(math=raised(self._factor(group, own), 2))
            terms += self.total(square, of_group(lambda f: 0.5 / _curvature(f), group))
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
                parts = [written(ridge)] * bool(ridge) + [f"{as_factor(ball)}/‖{w}‖"] * bool(ball)
                w = notation.bracketed(" + ".join(parts)) + THIN + w
            expansion = f"{w} = {written(self._expansion(function))}", ""
            penalised = function.ridge or function.norms
            stationary.append(expansion if penalised else self._balance(function))
        stationary += [*self._coefficients(), *map(self._stationarity, self.form.free)]
        stationary += self._curves(slopes=True)
        for group, own in self._of_kind(squares=True):
            factor = self._factor(group, own)
            slopes = self.constants(own, of_group(lambda f: 1 / _curvature(f), group))
            slope = written(term._replace(unknown=factor) for term in slopes)
            stationary.append((ranged(f"{own.math} = {slope}", own), label_of(group)))
        signed = [(g, own) for g, own in self._of_kind(False) if not self._is_equality(g)]
        sections = {
            "stationarity": stationary,
            "primal feasibility": self._constraints(),
            "dual feasibility": [(f"{own.math} ≥ 0", label_of(g)) for g, own in signed],
            "complementarity": [
                (f"{own.math}{THIN}{self._factor(g, own)} = 0", label_of(g)) for g, own in signed
            ],
        }
        return self._lines(sections, list(self._curves(slopes=False)))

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
                weight = as_factor(self._weight(own, columns))
                math = notation.bracketed(math) if slopes and math[0] == "−" else math
                math = f"{own.math} = {product(weight, math)}" if slopes else f"{t} = {math}"
                yield ranged(math, own), label_of(group)
                continue
            on, columns, length = self._length(group, own, self._factor(group, own))
            t = on.math
            if slopes:
                weight = as_factor(self._weight(on, columns))
                pull = product(weight, self._factor(group, own))
                yield f"{own.math}{THIN}{t} = {pull}", label_of(group)
                yield self._domain(group, own)[0], label_of(group)
            else:
                yield f"{t} = {length}", label_of(group)

    def _of_kind(self, squares: bool) -> list[tuple[Group, Indexed]]:
        curvature = self.form.problem.curvature
        plain = [(g, own) for g, own in self.multipliers if not self.form.in_curve(g)]
        return [(g, own) for g, own in plain if curvature[g.members].any() == squares]

    def _is_equality(self, group: Group) -> bool:
        return bool(np.isinf(self.form.problem.lower[group.members[0]]))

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
            found.append((ranged(written(left) + relation + written(right), own), label_of(group)))
        return found


def _curvature(form: Lagrangian) -> np.ndarray:
    return np.where(form.problem.curvature > 0, form.problem.curvature, np.inf)
