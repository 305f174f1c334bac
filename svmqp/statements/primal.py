"""States the primal and its KKT conditions as a textbook would.

The primal is written as it was declared, before any simplification. So each of its terms is a
constraint r ≤ 0 or r = 0, a square r²/(2·curvature), or the argument of a smooth loss or a norm.
"""

from collections.abc import Iterator

import numpy as np

from formulations.contract import Array
from svmqp.problems.general_form.problem import UnknownFunction
from svmqp.statements import notation
from svmqp.statements.lagrangian import Group, Lagrangian, is_penalised
from svmqp.statements.notation import THIN, raised, sub
from svmqp.statements.sums import Indexed, Vocabulary, scaled, summed, written
from svmqp.statements.writer import (
    Entry,
    Line,
    StatementWriter,
    as_factor,
    label_of,
    of_group,
    times,
    with_domain,
)


class PrimalWriter(StatementWriter):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, "primal")
        self._curves: list[tuple[Group, Indexed]] = []
        self._squares: list[tuple[Group, Indexed]] = []
        self._constraints: list[tuple[Group, Indexed]] = []
        for group, multiplier in self.multipliers:
            if self.form.in_curve(group):
                self._curves.append((group, multiplier))
            elif self.form.problem.curvature[group.members].any():
                self._squares.append((group, multiplier))
            else:
                self._constraints.append((group, multiplier))

    def primal(self) -> list[Line]:
        form = self.form
        terms = []
        for place, function in enumerate(form.problem.functions):
            if function.ridge:
                norm_squared = summed(f"‖{self.w(function)}‖²", *self.outputs(function))
                terms.append(self.half_ridge_times(place, norm_squared))
        for group in (*form.values, *form.variables):
            terms += self.total(self.unknown(group), of_group(lambda f: f.problem.cost, group))
        for group, multiplier in self._squares:
            square = multiplier._replace(math=raised(self._residual_factor(group, multiplier), 2))
            terms += self.total(square, of_group(lambda f: _inverse_curvature(f) / 2, group))
        sections = {"minimise": self.objective(terms), "subject to": self._feasibility()}
        return self.lines(sections, list(self._stand_in_definitions()))

    def kkt(self) -> list[Line]:
        stationarity = [self._stationarity_in_w(f) for f in self.form.problem.functions]
        stationarity += self.coefficients()
        stationarity += map(self.stationarity, self.form.free_variables)
        for group, multiplier in self._curves:
            stationarity += self._multiplier_of_curve(group, multiplier)
        for group, multiplier in self._squares:
            stationarity.append(self._multiplier_of_square(group, multiplier))

        feasibility = self._feasibility()
        signs = []
        complementarity = []
        for group, multiplier in self._constraints:
            if not self._is_equality(group):
                residual = self._residual_factor(group, multiplier)
                signs.append((f"{multiplier.math} ≥ 0", label_of(group)))
                complementarity.append((f"{multiplier.math}{THIN}{residual} = 0", label_of(group)))
        sections = {
            "stationarity": stationarity,
            "primal feasibility": feasibility,
            "dual feasibility": signs,
            "complementarity": complementarity,
        }
        return self.lines(sections, list(self._stand_in_definitions()))

    def _is_equality(self, group: Group) -> bool:
        return bool(np.isinf(self.form.problem.lower[group.members[0]]))

    def _residual_factor(self, group: Group, multiplier: Indexed) -> str:
        """Write the residual r as a factor or, for an inequality r ≤ 0, its slack −r."""
        terms = self.residual(group, multiplier)
        if not self._is_equality(group):
            terms = scaled(terms, -1)
        math = written(terms)
        return math if math == terms[0].unknown else notation.bracketed(math)

    def _feasibility(self) -> list[Entry]:
        return [
            (self._constraint(group, multiplier), label_of(group))
            for group, multiplier in self._constraints
        ]

    def _constraint(self, group: Group, multiplier: Indexed) -> str:
        """Write a constraint with the functions on the left, as in yᵢ(f(xᵢ) + b) ≥ 1 − ξᵢ."""
        left, right = self.residual_parts(group, multiplier)
        # A variable that shares a factor such as yᵢ with the functions joins their bracket.
        left_factors = [term.factors for term in left if term.factors]
        joining = [term for term in right if term.unknown and term.factors in left_factors]
        left = left + joining
        right = [term for term in right if term not in joining]

        sign = -1.0 if any(term.coefficient < 0 for term in left) else 1.0
        inequality = "≤" if sign > 0 else "≥"
        relation = "=" if self._is_equality(group) else inequality
        math = f"{written(scaled(left, sign))} {relation} {written(scaled(right, -sign))}"
        return with_domain(math, multiplier)

    def _stationarity_in_w(self, function: UnknownFunction) -> Entry:
        """Write w = Σ cᵢφ(xᵢ). Under the penalty μ‖w‖ + ½ρ‖w‖², the left side is (ρ + μ/‖w‖)w."""
        w = self.w(function)
        if function.norms:
            mu, rho = self.norm_weights(function)
            summands = []
            if rho:
                summands.append(written(rho))
            if mu:
                summands.append(f"{as_factor(mu)}/‖{w}‖")
            w = notation.bracketed(" + ".join(summands)) + THIN + w
        expansion = written(self.expansion(function))
        if not is_penalised(function):
            return self.unpenalised_stationarity(function)
        return f"{w} = {expansion}", ""

    def _multiplier_of_square(self, group: Group, multiplier: Indexed) -> Entry:
        """Write λ = r/curvature."""
        residual = self._residual_factor(group, multiplier)
        constants = self.constants(multiplier, of_group(_inverse_curvature, group))
        slope = written(term._replace(unknown=residual) for term in constants)
        return with_domain(f"{multiplier.math} = {slope}", multiplier), label_of(group)

    def _multiplier_of_curve(self, group: Group, multiplier: Indexed) -> list[Entry]:
        """Write λ = μ·h′(r) for a loss h, or λt = μr and ‖λ‖ ≤ μ for a norm t = ‖r‖."""
        label = label_of(group)
        loss = self.form.loss_of(group)
        if loss is None:
            residual = self._residual_factor(group, multiplier)
            norm = self.norm(group, multiplier, residual)
            weight = as_factor(self.stand_in_weight(norm.stand_in, norm.columns))
            parallel = f"{multiplier.math}{THIN}{norm.stand_in.math} = {times(weight, residual)}"
            return [(parallel, label), (self.conjugate_domain(group, multiplier), label)]
        _, derivative, _ = loss.printed
        slope = notation.formula(derivative, written(self.residual(group, multiplier)))
        if slope.startswith("−"):
            slope = notation.bracketed(slope)
        weight = as_factor(self.loss_weight(group, multiplier))
        return [(with_domain(f"{multiplier.math} = {times(weight, slope)}", multiplier), label)]

    def _stand_in_definitions(self) -> Iterator[Entry]:
        """Yield t = h(r) for each loss h, and t = ‖r‖ for each norm."""
        for group, multiplier in self._curves:
            loss = self.form.loss_of(group)
            if loss is None:
                norm = self.norm(group, multiplier, self._residual_factor(group, multiplier))
                yield f"{norm.stand_in.math} = {norm.math}", label_of(group)
                continue
            variable = self.form.variable_at(self.form.stand_in[group.members[0]])
            t = sub(notation.stem(self.unknown(variable).math), *multiplier.indices)
            value, _, _ = loss.printed
            math = notation.formula(value, written(self.residual(group, multiplier)))
            yield with_domain(f"{t} = {math}", multiplier), label_of(group)


def _inverse_curvature(form: Lagrangian) -> Array:
    """Return 1/curvature for each square, and zero for the other terms."""
    curvature = form.problem.curvature
    return 1 / np.where(curvature > 0, curvature, np.inf)
