"""Arranges a dual's relations for printing: lower ≤ left ≤ upper, with the unknowns on the left."""

from dataclasses import dataclass, replace

from sympy import Expr, Mul, Tuple

from svmqp.statements.lagrangian import DualProgram
from svmqp.statements.notation import (
    ZERO,
    Bracket,
    Multiplier,
    Over,
    Relation,
    free_indices,
    over,
    renamed,
    unknowns,
)
from svmqp.statements.terms import cases, collected, common_factor, divided, factored, oriented


@dataclass(frozen=True)
class Bounded:
    """`relation` has the left side. For an equality, both bounds are the right side."""

    relation: Relation
    lower: Expr | None = None
    upper: Expr | None = None


def sign_of(multiplier: Multiplier) -> Bounded:
    """λ ≥ 0, or λ with no bound."""
    lower = ZERO if multiplier.is_nonnegative else None
    return Bounded(Relation.on(multiplier, multiplier.entry), lower)


def bounds(dual: DualProgram) -> list[Bounded]:
    """A line for each multiplier, and then one for each other relation or pair of them."""
    lines = [sign_of(multiplier) for multiplier in dual.multipliers]
    for relation in dual.relations:
        line = arranged(_in_coefficients(dual, relation), dual)
        for place, earlier in enumerate(lines):
            merged = _merged(earlier, line)
            if merged is not None:
                lines[place] = merged
                break
        else:
            lines.append(line)
    return [part for line in lines for part in by_cases(line)]


def arranged(relation: Relation, dual: DualProgram | None = None) -> Bounded:
    """With the constants on the right. For a dual, it is also divided by any common factor."""
    terms = collected(relation.expression, relation.condition)
    varying = [term for term in terms if term.factor != 1]
    curved = [term for term in varying if term.unknown is None]
    linear = [term for term in varying if term.unknown is not None]
    # A dual bounds a norm by what is linear, while KKT conditions set a multiplier to a slope.
    leading = (curved if dual else linear) or varying or terms
    if dual and not relation.is_equality:  # What is the same for all entries is their bound.
        leading = [term for term in leading if free_indices(term.formula)] or leading

    scale = common_factor(terms).as_coeff_Mul()[0]
    if dual and not curved:
        factors = Mul.make_args(common_factor(leading))
        signs = [dual.sign(factor, relation.condition) for factor in factors]
        scale = Mul(*(sign * factor for sign, factor in zip(signs, factors, strict=True) if sign))
    direction = oriented(factored(leading[0].coefficient / scale))[0] if leading else 1
    left = divided(leading, direction * scale)
    right = divided([term for term in terms if term not in leading], -direction * scale)

    relation = relation._replace(expression=left)
    if relation.is_equality:
        return Bounded(relation, right, right)
    return Bounded(relation, lower=right) if direction > 0 else Bounded(relation, upper=right)


def _in_coefficients(dual: DualProgram, relation: Relation) -> Relation:
    """An equality as Σᵢ cᵢ = 0, if it is that and c has a long formula."""
    for c, formula in dual.coefficients.items():
        i, *outputs = c.domain.indices
        same_axes = [m.axis for m in outputs] == [m.axis for m in relation.indices]
        if relation.is_equality and same_axes and _is_long(formula):
            total = renamed(over([i], formula), outputs, relation.indices)
            if _are_proportional(relation.expression, total):
                return relation._replace(expression=over([i], c[(i, *relation.indices)]))
    return relation


def _is_long(formula: Expr) -> bool:
    """Whether it is more than one coefficient times a sum of multipliers, as yᵢ(αᵢ − βᵢ) is."""
    terms = collected(formula)
    coefficients = {tuple(oriented(term.coefficient)[1]) for term in terms}
    return len(terms) > 1 and (formula.has(Over, Bracket) or len(coefficients) > 1)


def _are_proportional(first: Expr, second: Expr) -> bool:
    if unknowns(first) != unknowns(second) or not (collected(first) and collected(second)):
        return False
    a, b = (_scalar_part(collected(formula)[0].coefficient) for formula in (first, second))
    return not collected(b * first - a * second)


def _scalar_part(coefficient: Expr) -> Expr:
    return Mul(*(factor for factor in Mul.make_args(coefficient) if not free_indices(factor)))


def _merged(first: Bounded, second: Bounded) -> Bounded | None:
    """One line for both, if they bound the same thing from sides that are not yet bounded."""
    if first.relation.is_equality or second.relation.is_equality:
        return None
    if unknowns(first.relation.expression) != unknowns(second.relation.expression):
        return None
    left = first.relation.translated(second.relation.expression, second.relation)
    if left is None or collected(left - first.relation.expression):
        return None
    if first.lower is None and second.lower is not None:
        return replace(first, lower=first.relation.translated(second.lower, second.relation))
    if first.upper is None and second.upper is not None:
        return replace(first, upper=first.relation.translated(second.upper, second.relation))
    return None


def by_cases(line: Bounded) -> list[Bounded]:
    """A line for each class, if the bounds differ between them."""
    relation = line.relation
    limits = [limit for limit in (line.lower, line.upper) if limit is not None]
    lines = []
    for case in cases(Tuple(*limits), relation.indices, relation.condition):
        lower = None if line.lower is None else case.of(line.lower)
        upper = None if line.upper is None else case.of(line.upper)
        lines.append(Bounded(case.of_relation(relation), lower, upper))
    return lines
