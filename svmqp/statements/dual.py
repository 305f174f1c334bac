"""States the dual as a textbook would:

maximise    offsetᵀλ − Σ ½·ridge·coefᵀK·coef − ½Σ curvature·λ² − Σ μ·h*(λ/μ) + constant
subject to  lower ≤ λ ≤ upper, and stationarity in the free variables.
"""

import numpy as np

from svmqp.problems.general_form.problem import UnknownFunction
from svmqp.statements import notation
from svmqp.statements.lagrangian import Group
from svmqp.statements.notation import SPACE, THIN, either, raised, sub, words
from svmqp.statements.sums import Indexed, Term, Vocabulary, scaled, summed, written
from svmqp.statements.writer import (
    Entry,
    Line,
    StatementWriter,
    as_factor,
    as_term,
    of_group,
    times,
)


class DualWriter(StatementWriter):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, "dual")

    def dual(self) -> list[Line]:
        form = self.form
        linear = []
        conjugates = []
        for group, multiplier in self.multipliers:
            linear += self.total(multiplier, of_group(lambda f: f.problem.terms.offset, group))
            conjugates += self._minus_conjugate(group, multiplier)

        constraints: list[Entry] = []
        for group, multiplier in self.multipliers:
            label = self._label(group, multiplier)
            constraints += [(math, label) for math in self._limits(group, multiplier)]
        constraints += map(self.stationarity, form.free_variables)

        norms = []
        for place, function in enumerate(form.problem.functions):
            if function.norms:
                terms, balls = self._conjugate_of_norms(function)
                norms += terms
                constraints += balls
            elif function.ridge:
                norms.append(self.half_ridge_times(place, self._norm_squared(function)).scaled(-1))
            else:
                constraints.append(self.unpenalised_stationarity(function))

        objective = self.objective([*linear, *norms, *conjugates])
        legends = {curve.loss.legend for curve in form.problem.curves if curve.loss} - {""}
        entropies = [(notation.formula(line), words("entropy")) for line in sorted(legends)]
        sections = {"maximise": objective, "subject to": constraints}
        return self.lines(sections, [*self.coefficients(), *entropies])

    def _minus_conjugate(self, group: Group, multiplier: Indexed) -> list[Term]:
        """Write −½Σ curvature·λ² or, for a smooth loss h with the weight μ, −Σ μ·h*(λ/μ)."""
        if not self.form.in_curve(group):
            square = multiplier._replace(math=raised(multiplier.math, 2))
            return self.total(square, of_group(lambda form: -form.problem.curvature / 2, group))
        loss = self.form.loss_of(group)
        if loss is None:  # The conjugate of a norm is zero on its domain.
            return []
        weight = as_factor(self.loss_weight(group, multiplier))
        slope = multiplier.math if weight == "1" else f"{multiplier.math}/{weight}"
        _, _, conjugate = loss.printed
        math = times(weight, notation.formula(conjugate.lstrip("-−"), slope))
        term = as_term(math, over=notation.NEXT.join(multiplier.indices))
        return [term if conjugate[0] in "-−" else term.scaled(-1)]

    def _label(self, group: Group, multiplier: Indexed) -> str:
        """Return the constraint's label, followed by its residual if the user gave it none."""
        label = words(group.name)
        if group.block.hidden or group.name.startswith("constraint "):
            label += f":{SPACE}{written(self.residual(group, multiplier))}"
        return label

    def _limits(self, group: Group, multiplier: Indexed) -> list[str]:
        """Write the multiplier's box and, if it belongs to a curve, its conjugate's domain."""
        lower = of_group(lambda form: form.problem.lower, group)
        upper = of_group(lambda form: form.problem.upper, group)
        terms = [as_term(multiplier.math)]
        if not self.form.in_curve(group):
            return [self.between(multiplier, terms, lower, upper)]
        domain = self.conjugate_domain(group, multiplier)
        if not np.isfinite([lower(self.form), upper(self.form)]).any():
            return [domain]
        if domain.startswith(f"{multiplier.math} ≥ 0"):
            nonnegative = of_group(lambda form: form.problem.lower.clip(0), group)
            return [self.between(multiplier, terms, nonnegative, upper)]
        return [domain, self.between(multiplier, terms, lower, upper)]

    def _conjugate_of_norms(self, function: UnknownFunction) -> tuple[list[Term], list[Entry]]:
        """Write the minimum over w of μ‖w‖ + ½ρ‖w‖² − ⟨v, w⟩, as terms and constraints.

        That is −pos(‖v‖ − μ)²/(2ρ) or, if there is no ρ, the constraint ‖v‖ ≤ μ.
        """
        length = _norm(self.expansion(function))
        mu, rho = self.norm_weights(function)
        if not rho:
            return [], [(f"{length} ≤ {written(mu)}", words("ball"))]
        excess = notation.formula("pos({})", f"{length} − {as_factor(mu)}") if mu else length
        return [as_term(f"{excess}²/{as_factor(scaled(rho, 2))}").scaled(-1)], []

    def _norm_squared(self, function: UnknownFunction) -> str:
        """Write ‖w‖² as Σᵢⱼ cᵢcⱼ k(xᵢ, xⱼ) or, if w has several parts, as the norm of their sum."""
        vocabulary = self.vocabulary
        terms = self.expansion(function)
        outputs = self.outputs(function)
        if len(terms) > 1:
            return summed(f"{_norm(terms)}²", *outputs)
        rows = self.form.points_of(function)[0]
        i = vocabulary.indices.letter(rows.block.shape[0], outputs)
        j = vocabulary.indices.letter(rows.block.shape[0], [i, *outputs])
        coef = self.coefficient_letter(function, rows)
        x = vocabulary.of(function, "x")
        pair = sub(coef, i, *outputs) + sub(coef, j, *outputs)
        kernel = f"{vocabulary.of(function, 'k')}({sub(x, i)}, {sub(x, j)})"
        return summed(f"{pair} {THIN}{kernel}", i, j, *outputs)


def _norm(terms: list[Term]) -> str:
    return either("‖", r"\Bigl\|") + written(terms) + either("‖", r"\Bigr\|")
