"""The algebra of index notation: a formula as a list of terms, and its simplest such list."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Add, Expr, Mul

from svmqp.statements.grids import Grid, all_values, numbers
from svmqp.statements.notation import (
    BRACKETS,
    LARGEST_DENOMINATOR,
    ONE,
    ZERO,
    AtMost,
    Bracket,
    Curved,
    Entry,
    Equal,
    Index,
    Over,
    Relation,
    Role,
    Tensor,
    as_entry,
    brackets,
    free_indices,
    is_sign,
    over,
    renamed,
    tensors,
    unknowns,
)


class Term(NamedTuple):
    """The sum over `indices` of coefficient·factor. The factor has all the unknowns, or is 1."""

    indices: tuple[Index, ...]
    coefficient: Expr
    factor: Expr

    @property
    def formula(self) -> Expr:
        return over(self.indices, self.coefficient * self.factor)

    @property
    def unknown(self) -> Tensor | None:
        """The array of which the factor is one entry; None if the term is not linear."""
        return as_entry(self.factor)[0]

    def with_indices(self, indices: Sequence[Index]) -> "Term":
        coefficient = renamed(self.coefficient, self.indices, indices)
        return Term(tuple(indices), coefficient, renamed(self.factor, self.indices, indices))


def added(terms: Iterable[Term]) -> Expr:
    return Add(*(term.formula for term in terms))


def simplified(expression: Expr, given: Expr = ONE) -> Expr:
    """The formula with like terms collected, where the condition `given` holds."""
    return added(collected(expression, given))


def collected(expression: Expr, given: Expr = ONE) -> list[Term]:
    """The terms of a formula, with like terms added up, in the order in which they are printed."""
    return sorted(_distinct_terms(expression, given), key=_place)


@lru_cache(maxsize=256)
def _distinct_terms(expression: Expr, given: Expr) -> list[Term]:
    like_terms: dict[tuple[object, ...], Term] = {}
    for raw in _expanded(assuming(expression, given)):
        term = _settled(raw, given)
        standard = term.with_indices(_standard_indices(term.indices))
        key = standard.indices, standard.factor, _summation_conditions(standard)
        earlier = like_terms.get(key)
        if earlier is not None:
            total = earlier.coefficient + term.with_indices(earlier.indices).coefficient
            term = earlier._replace(coefficient=total)
        like_terms[key] = term
    terms = [term._replace(coefficient=factored(term.coefficient)) for term in like_terms.values()]
    return [term for term in terms if term.coefficient != 0]


def _expanded(expression: Expr) -> list[Term]:
    is_factor = unknowns(expression) or expression.has(Curved)
    if not (is_factor or expression.has(Over)):
        return [Term((), factored(expression), ONE)]
    if expression.is_Add:
        terms = [term for summand in expression.args for term in _expanded(summand)]
        constants = [term for term in terms if term.factor == 1 and not term.indices]
        others = [term for term in terms if term not in constants]
        return [*others, Term((), factored(added(constants)), ONE)] if constants else others
    if isinstance(expression, Over):
        indices, summand = expression.opened()
        return [term._replace(indices=indices + term.indices) for term in _expanded(summand)]
    if expression.is_Mul:
        return [_product(parts) for parts in product(*map(_expanded, expression.args))]
    if is_factor:
        return [Term((), ONE, expression)]
    return [Term((), expression, ONE)]


def _product(terms: Sequence[Term]) -> Term:
    indices = tuple(index for term in terms for index in term.indices)
    coefficient = Mul(*(term.coefficient for term in terms))
    return Term(indices, coefficient, Mul(*(term.factor for term in terms)))


def _standard_indices(indices: Sequence[Index]) -> list[Index]:
    axes = [index.axis for index in indices]
    return [axis.standard(axes[:k].count(axis)) for k, axis in enumerate(axes)]


def _summation_conditions(term: Term) -> frozenset[Bracket]:
    conditions = brackets(term.coefficient)
    return frozenset(part for part in conditions if part.free_symbols & set(term.indices))


def _place(term: Term) -> tuple[object, ...]:
    """A positive number comes first, then linear terms, curved ones and any other constant."""
    present = unknowns(term.factor)
    if not present:
        is_positive_number = term.coefficient.is_Number and term.coefficient > 0
        return -1 if is_positive_number else 1, len(term.indices)
    lead = present[0]
    is_curved = term.unknown is None and lead.role is not Role.VARIABLE
    direction = term.coefficient.could_extract_minus_sign()
    n_nodes = len(list(sympy.preorder_traversal(term.factor)))
    return 0, is_curved, lead.role.value, lead.rank, direction, n_nodes


@lru_cache(maxsize=256)
def factored(coefficient: Expr) -> Expr:
    """The coefficient as a product, in which 1 − [m = y] is [m ≠ y]."""
    if not coefficient.has(Add):
        return coefficient
    for part in coefficient.atoms(Bracket) - set(brackets(coefficient)):
        for condition in (part, part.negated()):
            if assuming(coefficient, condition.negated()) == 0:
                return condition * factored(assuming(coefficient, condition))
    return sympy.factor(coefficient)


def assuming(expression: Expr, condition: Expr) -> Expr:
    """The formula as it is wherever the condition holds."""
    known = {}
    for part in brackets(condition):
        known[part] = ONE
        known[part.negated()] = ZERO
        left, right = part.args
        if isinstance(part, Equal) and isinstance(left, Entry) and right.is_Number:
            known[left] = right
    return expression.xreplace(known) if known else expression


def _settled(term: Term, given: Expr) -> Term:
    """The term without the sums that can be done, and with its indices in their order of use."""
    # Of two indices that are set equal, the one with the wider range goes.
    for index in sorted(term.indices, key=lambda index: index.axis.size)[::-1]:
        term = _with_index_fixed(term, index)
    coefficient = assuming(term.coefficient, given)
    for condition in brackets(coefficient):
        coefficient = condition * assuming(coefficient, condition)
    term = term._replace(coefficient=coefficient)
    for index in term.indices:
        term = _with_named_total(term, index)

    in_order = [node for node in sympy.preorder_traversal(term.factor) if node in term.indices]
    return term._replace(indices=tuple(dict.fromkeys([*in_order, *term.indices])))


def _with_index_fixed(term: Term, index: Index) -> Term:
    """Use Σⱼ [j = e]·F(j) = F(e)·[e is in the range of j], if the term has such a condition."""
    for condition in brackets(term.coefficient):
        difference = condition.args[0] - condition.args[1]
        slope = difference.coeff(index)
        value = index - slope * difference
        if isinstance(condition, Equal) and slope in (1, -1) and not value.has(index):
            coefficient = term.coefficient.xreplace({index: value})
            if not (isinstance(value, Index) and value.axis is index.axis):
                coefficient *= AtMost(sympy.Integer(index.axis.first), value)
                coefficient *= AtMost(value, index.axis.last)
                coefficient = coefficient.replace(AtMost, _plainest_limit)
            others = tuple(other for other in term.indices if other is not index)
            return Term(others, coefficient, term.factor.xreplace({index: value}))
    return term


def _plainest_limit(left: Expr, right: Expr) -> Expr:
    """Simplify the Iverson bracket [left ≤ right], unless it has several indices.

    It is 1 if it holds over the index's whole range, and 0 if it holds nowhere. Otherwise a shift
    of the index moves to the other side, so that [i + 1 ≤ n] becomes [i ≤ n − 1].
    """
    limit = AtMost(left, right)
    indices = free_indices(limit)
    if len(indices) > 1:
        return limit
    holds = all_values(limit)
    if holds.all() or not holds.any():
        return ONE if holds.all() else ZERO
    shift = (left if left.has(*indices) else right) - indices[0]
    return limit if shift.has(*indices) else AtMost(left - shift, right - shift)


def _with_named_total(term: Term, index: Index) -> Term:
    """Do a sum that has a name, as Σᵢ 1 is n."""
    if index in term.factor.free_symbols:
        return term
    factors = Mul.make_args(term.coefficient)
    summand = Mul(*(factor for factor in factors if index in factor.free_symbols))
    axis = index.axis
    standard = summand.xreplace({index: axis.standard(0)})
    total = axis.count if summand == 1 else axis.totals.get(standard)
    if total is None:
        return term
    rest = Mul(*(factor for factor in factors if index not in factor.free_symbols))
    others = tuple(other for other in term.indices if other is not index)
    return Term(others, rest * total, term.factor)


def derivative(terms: Iterable[Term], tensor: Tensor) -> Expr:
    """The derivative in the entry at the array's own indices, of terms that are linear in it."""
    parts = []
    for term in terms:
        for factor in Mul.make_args(term.factor):
            owner, coordinates = as_entry(factor)
            if owner is tensor:
                same_entry = Mul(*map(Equal, tensor.domain.indices, coordinates))
                parts.append(
                    over(term.indices, term.coefficient * same_entry * term.factor / factor)
                )
    return simplified(Add(*parts), tensor.domain.condition)


class Case(NamedTuple):
    """A part of the range of some indices."""

    indices: tuple[Index, ...]
    condition: Expr
    known: dict[Expr, Expr]
    """The values that conditions and indices have there."""

    def of(self, expression: Expr) -> Expr:
        """The formula as it is in this part."""
        return simplified(expression.xreplace(self.known), self.condition)

    def of_relation(self, relation: Relation) -> Relation:
        """The relation on this part alone."""
        expression = self.of(relation.expression)
        return relation._replace(
            expression=expression, indices=self.indices, condition=self.condition
        )


def cases(expression: Expr, indices: tuple[Index, ...], condition: Expr) -> list[Case]:
    """The range in parts, if the formula has several conditions on it that exclude each other."""
    whole = [Case(indices, condition, {})]
    conditions = [
        part for part in expression.atoms(Bracket) if set(free_indices(part)) <= set(indices)
    ]
    if len(conditions) < 2:
        return whole
    grid = Grid.on(indices, condition)
    holds = {part: numbers(part, grid) for part in conditions}
    conditions.sort(key=lambda part: _case_order(part, holds[part]))
    n_holding = np.sum(list(holds.values()), axis=0)
    if n_holding.max(initial=0) != 1:
        return whole

    none_holds = dict.fromkeys(conditions, ZERO)
    parts = []
    for part in conditions:
        known = none_holds | {part: ONE}
        index, value = part.args
        if isinstance(part, Equal) and index in indices and value.is_Number:
            others = tuple(other for other in indices if other is not index)
            parts.append(Case(others, condition.xreplace({index: value}), known | {index: value}))
        else:
            parts.append(Case(indices, condition * part, known))
    if not n_holding.all():
        parts.append(Case(indices, condition * Mul(*(x.negated() for x in conditions)), none_holds))
    return parts


def _case_order(part: Bracket, holds: np.ndarray) -> tuple[float, int]:
    """The positive class comes first, and otherwise the earliest indices."""
    label, value = part.args
    if is_sign(label) and value.is_Number:
        return -float(value), 0
    return 0.0, int(holds.argmax())


def common_factor(terms: Sequence[Term]) -> Expr:
    """The product of the powers that all coefficients share, and that no sum runs over."""
    bound = {index for term in terms for index in term.indices}
    sizes = {abs(term.coefficient.as_coeff_Mul()[0]) for term in terms}
    common = sizes.pop() if len(sizes) == 1 else ONE
    powers = [term.coefficient.as_coeff_Mul()[1].as_powers_dict() for term in terms]
    for base, exponent in powers[0].items() if powers else ():
        shared = all(others.get(base) == exponent for others in powers)
        if shared and not isinstance(base, Bracket) and not base.free_symbols & bound:
            common *= base**exponent
    return common


def divided(terms: Iterable[Term], divisor: Expr) -> Expr:
    return added(term._replace(coefficient=factored(term.coefficient / divisor)) for term in terms)


def oriented(coefficient: Expr) -> tuple[int, list[Expr]]:
    """Write a coefficient as sign·Π factors for printing, and return the sign and the factors.

    A factor that is a sum is negated if need be, so that the first of its `summands` is positive.
    That gives a textbook's 1 − τ, n − 1 and yᵢ − ε, whatever values the parameters have.
    """
    size, rest = coefficient.as_coeff_Mul()
    sign = -1 if size < 0 else 1
    size = abs(size)
    factors = []
    for factor in Mul.make_args(rest):
        base, exponent = factor.as_base_exp()
        if base.is_Add and exponent.is_Integer:
            if summands(base)[0].as_coeff_Mul()[0] < 0:
                base = -base
                sign *= -1 if exponent.is_odd else 1
            scale = _decimal_scale(base, size, exponent)
            base *= scale
            size /= scale**exponent
        factors.append(base**exponent)
    return sign, [factor for factor in (size, *factors) if factor != 1]


def _decimal_scale(whole: Expr, size: Expr, exponent: Expr) -> Expr:
    """The number to multiply into the sum `whole`, which appears as size·whole**exponent.

    Factoring clears a sum's denominators, so that y − 0.2 becomes 0.2(5y − 1). This undoes that.
    """
    multiples = [abs(summand.as_coeff_Mul()[0]) for summand in whole.args]
    largest = max(multiples)
    if largest > LARGEST_DENOMINATOR:
        return size if exponent == 1 else 1 / largest
    return 1 / largest if exponent == 1 and size.q % largest == 0 else ONE


def summands(constant: Expr) -> list[Expr]:
    """The parts of a sum that has no unknowns: indices and data first, and parameters last."""

    def place(summand: Expr) -> tuple[object, ...]:
        present = tensors(summand)
        ranks = [tensor.rank for tensor in present]
        only_parameters = all(tensor.role is Role.PARAMETER for tensor in present)
        if isinstance(summand, Index) or not only_parameters:
            return 0, not free_indices(summand), ranks, list(map(_case, brackets(summand)))
        return 1, len(present), ranks

    return sorted(Add.make_args(constant), key=place)


def _case(condition: Bracket) -> tuple[int, float]:
    right = condition.args[1]
    return BRACKETS.index(type(condition)), -float(right) if right.is_Number else 0.0


def sorted_conditions(product: Expr) -> list[Bracket]:
    """The product's conditions, with equalities first and y = 1 before y = −1."""
    return sorted(brackets(product), key=_case)
