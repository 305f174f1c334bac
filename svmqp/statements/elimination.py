"""Takes a dual to the form that a textbook gives, by steps that keep its optimum.

- The two multipliers of an atom such as |r| become one, which is the coefficient of w.
- An equality is solved for a multiplier that acts nowhere else. So α + β = C and β ≥ 0 become
  α ≤ C, and the multiplier of a square leaves α²/(4C).
- An array of multipliers that is a sum of others, or follows from one other, is replaced.
- A multiplier that is best as small as it can be is replaced by its lower bound.
- An inequality that follows from another, or from the multipliers' signs, is dropped.
"""

from collections.abc import Iterator
from typing import NamedTuple

from sympy import Expr, Mul

from svmqp.statements.curves import PowerConjugate
from svmqp.statements.grids import all_values
from svmqp.statements.lagrangian import DualProgram
from svmqp.statements.notation import (
    ONE,
    ZERO,
    Magnitude,
    Multiplier,
    Norm,
    Relation,
    Role,
    as_entry,
    brackets,
    is_sign,
    over,
    renamed,
    substituted,
    unknowns,
)
from svmqp.statements.terms import added, cases, collected, factored, simplified

MOST_MULTIPLIERS = 60
"""A dual with more arrays of multipliers is left as it is, since the steps take cubic time."""


class Pivot(NamedTuple):
    """A relation coefficient·λ + rest, in which each entry of a multiplier λ stands by itself."""

    relation: Relation
    multiplier: Multiplier
    coefficient: Expr
    rest: Expr
    """Like the coefficient, it is in the multiplier's indices."""

    @property
    def solution(self) -> Expr:
        return simplified(-self.rest / self.coefficient)


def simplify(dual: DualProgram) -> None:
    """Apply the first step that fits, until none does."""
    dual.objective = simplified(dual.objective)
    dual.relations = [_tidied(relation) for relation in dual.relations]
    steps = (
        _merge_pieces,
        _eliminate_loose,
        _eliminate_dependent,
        _split_into_cases,
        _drop_implied,
        _set_to_lower_bound,
        _cancel_in_objective,
    )
    while len(dual.multipliers) <= MOST_MULTIPLIERS and any(step(dual) for step in steps):
        pass


def _tidied(relation: Relation) -> Relation:
    return relation._replace(expression=simplified(relation.expression, relation.condition))


def _pivots(relation: Relation) -> Iterator[Pivot]:
    """Each multiplier that has a term of its own in the relation, the latest first."""
    terms = collected(relation.expression, relation.condition)
    for term in reversed(terms):
        multiplier, coordinates = as_entry(term.factor)
        if not isinstance(multiplier, Multiplier) or term.indices:
            continue
        domain = multiplier.domain
        if len(coordinates) != len(relation.indices) or set(coordinates) != set(relation.indices):
            continue
        rest = added(other for other in terms if other is not term)
        formulas = [renamed(x, coordinates, domain.indices) for x in (term.coefficient, rest)]
        same_axes = all(a.axis is b.axis for a, b in zip(coordinates, domain.indices, strict=True))
        same_condition = (
            renamed(relation.condition, coordinates, domain.indices) == domain.condition
        )
        if same_axes and same_condition and multiplier not in unknowns(rest):
            yield Pivot(relation, multiplier, *formulas)


def _equalities(dual: DualProgram) -> list[Relation]:
    return [relation for relation in dual.relations if relation.is_equality]


def _is_loose(
    dual: DualProgram, multiplier: Multiplier, apart_from: Relation | None = None
) -> bool:
    """Whether the multiplier is in no coefficient of w, and in no other equality."""
    others = [other.expression for other in _equalities(dual) if other is not apart_from]
    return not any(x.has(multiplier) for x in (*others, *dual.coefficients.values()))


def _replace(dual: DualProgram, multiplier: Multiplier, formula: Expr) -> None:
    dual.multipliers.remove(multiplier)

    def replaced(expression: Expr, condition: Expr = ONE) -> Expr:
        if not expression.has(multiplier):
            return expression
        return simplified(substituted(expression, multiplier, formula), condition)

    dual.objective = replaced(dual.objective)
    dual.coefficients = {c: replaced(formula) for c, formula in dual.coefficients.items()}
    dual.relations = [
        relation._replace(expression=replaced(relation.expression, relation.condition))
        for relation in dual.relations
    ]


def _solve_for(dual: DualProgram, pivot: Pivot) -> bool:
    """Use up an equality, unless its coefficient can be zero. The inequalities on λ take over."""
    multiplier = pivot.multiplier
    if pivot.rest == 0:  # λ = 0 stays, since a conjugate may divide by λ.
        return False
    if not all_values(pivot.coefficient, multiplier.domain.condition).all():
        return False
    place = dual.relations.index(pivot.relation)
    signs = [Relation.on(multiplier, multiplier.entry)] if multiplier.is_nonnegative else []
    dual.relations[place : place + 1] = signs
    for k, relation in enumerate(dual.relations):
        if relation.origin in (multiplier, multiplier.atom) and relation.expression.has(multiplier):
            dual.relations[k] = relation._replace(origin=pivot.relation.origin)
    _replace(dual, multiplier, pivot.solution)
    return True


def _eliminate_loose(dual: DualProgram) -> bool:
    """Solve an equality for a loose multiplier: at best a mere slack, and next an atom's."""

    def order(pivot: Pivot) -> tuple[bool, bool]:
        is_priced = dual.objective.has(pivot.multiplier)
        return is_priced, is_priced and pivot.multiplier.atom is None

    pivots = [pivot for relation in _equalities(dual) for pivot in _pivots(relation)]
    loose = [pivot for pivot in pivots if _is_loose(dual, pivot.multiplier, pivot.relation)]
    return any(_solve_for(dual, pivot) for pivot in sorted(loose, key=order))


def _eliminate_dependent(dual: DualProgram) -> bool:
    """Solve for an array that follows from one other, or is a sum that keeps its sign."""
    for relation in _equalities(dual):
        is_pair = len(unknowns(relation.expression)) == 2
        for pivot in _pivots(relation) if relation.indices else ():
            if (is_pair or _is_nonnegative(pivot.solution)) and _solve_for(dual, pivot):
                return True
    return False


def _merge_pieces(dual: DualProgram) -> bool:
    """Replace the multipliers of an atom's two pieces by one, if an equality fixes their sum."""
    for relation in _equalities(dual):
        pieces = list(_pivots(relation))
        if len(pieces) != 2:
            continue
        later, earlier = pieces
        merged = _as_coefficient(earlier.multiplier, later.multiplier)
        if merged is None:
            continue
        multiplier, formula = merged
        definition = Relation.on(multiplier, multiplier.entry - formula, is_equality=True)
        dual.relations.append(definition._replace(origin=relation.origin))
        dual.multipliers.append(multiplier)
        dual.substitutes[multiplier] = formula
        _solve_for(dual, later)
        pivots = _pivots(dual.relations[-1])
        return _solve_for(dual, next(x for x in pivots if x.multiplier is earlier.multiplier))
    return False


def _as_coefficient(first: Multiplier, second: Multiplier) -> tuple[Multiplier, Expr] | None:
    """A multiplier for the two pieces of an atom, and its formula in theirs.

    If the pieces have the slopes a and b in a variable, it is −(aα + bβ), or y times that. It is
    then what the pieces add to that variable's coefficient.
    """
    if first.atom is not second.atom or first.meaning is None or second.meaning is None:
        return None
    indices = first.domain.indices
    if len(indices) != len(second.domain.indices):
        return None
    first_slopes = _slopes(first.meaning)
    second_slopes = _slopes(renamed(second.meaning, second.domain.indices, indices))
    if not first_slopes or first_slopes.keys() != second_slopes.keys():
        return None
    variable, a = next(iter(first_slopes.items()))
    b = second_slopes[variable]
    y = Mul(*filter(is_sign, Mul.make_args(a)))
    gap = all_values(factored(y * (a - b)), first.domain.condition)
    if not ((gap > 0).all() or (gap < 0).all()):
        return None

    merged = Multiplier(Role.MULTIPLIER, first.domain, label=first.label, rank=first.rank)
    merged.atom = first.atom
    merged.meaning = simplified(-y * first.meaning / a)
    return merged, simplified(-y * (a * first.entry + b * second[indices]))


def _slopes(piece: Expr) -> dict[Expr, Expr]:
    """The coefficient of each unknown that is under no sum."""
    terms = [term for term in collected(piece) if term.factor != 1 and not term.indices]
    return {term.factor: term.coefficient for term in terms}


def _cancel_in_objective(dual: DualProgram) -> bool:
    """Add an atom's equality to the objective, if that makes it shorter, as for log Σ exp."""
    n_terms = len(collected(dual.objective))
    for relation in _equalities(dual):
        if any(x.atom and x.label == relation.origin.label for x in dual.multipliers):
            total = over(relation.indices, relation.condition * relation.expression)
            terms = collected(dual.objective - total)
            if len(terms) < n_terms:
                dual.objective = added(terms)
                return True
    return False


def _split_into_cases(dual: DualProgram) -> bool:
    """Split one relation whose terms have conditions that exclude each other; False if none has.

    So [yᵢ = 1]αᵢ + [yᵢ = −1]βᵢ ≤ C becomes αᵢ ≤ C where yᵢ = 1, and βᵢ ≤ C where yᵢ = −1.
    """
    for place, relation in enumerate(dual.relations):
        linear = [term for term in collected(relation.expression) if term.factor != 1]
        conditions = Mul(*{part for term in linear for part in brackets(term.coefficient)})
        parts = cases(conditions, relation.indices, relation.condition)
        if len(parts) > 1:
            dual.relations[place : place + 1] = [case.of_relation(relation) for case in parts]
            return True
    return False


def _is_nonnegative(expression: Expr) -> bool:
    """Whether the signs of the parameters and multipliers prove it."""
    terms = collected(expression)
    return all(term.coefficient.is_nonnegative and term.factor.is_nonnegative for term in terms)


def _drop_implied(dual: DualProgram) -> bool:
    inequalities = [relation for relation in dual.relations if not relation.is_equality]
    for relation in dual.relations:
        if relation.is_equality:
            implied = relation.expression == 0
        else:
            present = unknowns(relation.expression)
            others = [x for x in inequalities if x is not relation and x.expression.has(*present)]
            bounds = [ZERO, *(relation.translated(other.expression, other) for other in others)]
            implied = any(
                x is not None and _is_nonnegative(relation.expression - x) for x in bounds
            )
        if implied:
            dual.relations.remove(relation)
            return True
    return False


def _set_to_lower_bound(dual: DualProgram) -> bool:
    """Replace λ by L, where only λ ≥ L ≥ 0 keeps it from falling, which would be no worse."""
    inequalities = [relation for relation in dual.relations if not relation.is_equality]
    signs = [Relation.on(x, x.entry) for x in dual.multipliers if x.is_nonnegative]
    for relation in (*inequalities, *signs):
        others = [other for other in dual.relations if other is not relation]
        formulas = [dual.objective, *(other.expression for other in others)]
        for pivot in _pivots(relation):
            multiplier = pivot.multiplier
            if (
                pivot.coefficient.is_positive
                and _is_loose(dual, multiplier)
                and _is_nonnegative(pivot.solution)
                and all(_never_rises(formula, multiplier) for formula in formulas)
            ):
                dual.relations = others
                _replace(dual, multiplier, pivot.solution)
                return True
    return False


def _never_rises(expression: Expr, multiplier: Multiplier) -> bool:
    """Whether a formula is sure not to rise with a multiplier, while that is not negative."""
    terms = [term for term in collected(expression) if term.factor.has(multiplier)]
    return all(
        term.coefficient.is_nonpositive and _never_falls(term.factor, multiplier) for term in terms
    )


def _never_falls(factor: Expr, multiplier: Multiplier) -> bool:
    """Whether it is the multiplier, or a norm or a power of a sum that is never negative."""
    if isinstance(factor, PowerConjugate):
        _, weight, p, *_ = factor.args
        if weight.has(multiplier) or not (p - 1).is_positive:
            return False
    elif not isinstance(factor, Norm | Magnitude):
        return as_entry(factor)[0] is multiplier
    return all(
        term.coefficient.is_nonnegative
        and (term.unknown is multiplier or term.factor.is_nonnegative)
        and (term.unknown is multiplier or not term.factor.has(multiplier))
        for term in collected(factor.args[0])
    )
