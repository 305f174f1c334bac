"""States the dual as a textbook would."""

import numpy as np

from svmqp.problems.problem import Function
from svmqp.statements import notation
from svmqp.statements.lagrangian import Group
from svmqp.statements.notation import SPACE, THIN, either, raised, sub, words
from svmqp.statements.statement import Entry, Line, Writer, as_factor, bare, of_group, product
from svmqp.statements.sums import Indexed, Term, summed, written


class DualWriter(Writer):
    def dual(self) -> list[Line]:
        form, linear, squares, norms = self.form, [], [], []
        for group, own in self.multipliers:
            linear += self.total(own, of_group(lambda f: f.problem.terms.offset, group))
            if form.in_curve(group):
                squares += self._conjugate(group, own)
                continue
            square = own._replace(math=raised(own.math, 2))
            squares += self.total(square, of_group(lambda f: -f.problem.curvature / 2, group))
        constraints: list[Entry] = []
        for group, own in self.multipliers:
            ends = (
                of_group(lambda f: f.problem.lower, group),
                of_group(lambda f: f.problem.upper, group),
            )
            label = words(group.name)
            if group.block.hidden or group.name.startswith("constraint "):
                label += f":{SPACE}{written(self._terms(group, own))}"
            limits = self._domain(group, own)
            if not limits or np.isfinite([end(form) for end in ends]).any():
                if limits and limits[0].startswith(f"{own.math} ≥ 0"):
                    limits, ends = [], (of_group(lambda f: f.problem.lower.clip(0), group), ends[1])
                limits.append(self._between(own, [bare(own.math)], *ends))
            constraints += [(math, label) for math in limits]
        constraints += map(self._stationarity, form.free)
        for place, function in enumerate(form.problem.functions):
            if function.norms:
                length, (ball, ridge) = _norm(self._expansion(function)), self._on_norms(function)
                excess = (
                    notation.formula("pos({})", f"{length} − {as_factor(ball)}") if ball else length
                )
                halves = as_factor([term.times(2) for term in ridge])
                norms += [bare(f"{excess}²/{halves}").times(-1)] * bool(ridge)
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

    def _conjugate(self, group: Group, own: Indexed) -> list[Term]:
        """−μ·h*(λ/μ), summed."""
        if not (loss := self.form.loss_of(group)):
            return []
        weight = as_factor(self._weight(own, self.form.stand_in[group.members]))
        slope, text = own.math if weight == "1" else f"{own.math}/{weight}", loss.printed[2]
        math = notation.formula(text.lstrip("-−"), slope)
        math = product(weight, math)
        return [bare(math, notation.NEXT.join(own.indices)).times(1 if text[0] in "-−" else -1)]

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


def _norm(terms: list[Term]) -> str:
    return either("‖", r"\Bigl\|") + written(terms) + either("‖", r"\Bigr\|")
