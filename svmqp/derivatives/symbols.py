"""What the symbols of a declaration tell of one parameter θ: exact rates, and proofs of linearity.

In a symbolic call, each constant c of the expression trees has its formula in θ, and so its rate
c′ by the rules of calculus. The `Problem` P that is read from the trees is affine in any constants
that do not multiply one another. For such a group, and for any step h,

    ∂P/∂c · c′ = (P(c + h·c′) − P(c))/h

with no truncation error. A huge h leaves no rounding error either. The groups' rates add up to P′.
"""

from dataclasses import replace
from enum import Enum
from functools import reduce
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.affine.binary_operators import DivExpression, MulExpression
from cvxpy.atoms.affine.hstack import Hstack
from cvxpy.atoms.affine.promote import Promote
from cvxpy.atoms.affine.sum import Sum
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.atoms.affine.vstack import Vstack
from cvxpy.atoms.elementwise.huber import HuberAtom
from cvxpy.atoms.elementwise.power import Power
from cvxpy.atoms.pnorm import Pnorm

from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.kernels.functions import calls_function
from svmqp.kernels.gram import dense
from svmqp.problems.declarations.affine_expressions import REARRANGEMENTS
from svmqp.problems.declarations.convex_atoms import Reader
from svmqp.problems.declarations.declaration import Declaration
from svmqp.problems.declarations.symbolic_call import SymbolicCall, call_with_symbols
from svmqp.problems.declarations.traced import Traced
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.problem import Problem

HUGE_STEP = 2.0**200
"""Beside a change of this size, a problem's own numbers are lost in rounding, as is intended."""
LINEAR = (AddExpression, NegExpression, Sum, Promote, Hstack, Vstack, *REARRANGEMENTS)
"""The atoms that are linear in all their arguments at once."""
TRANSPARENT = (
    *(cp.maximum, cp.minimum, cp.abs, cp.max, cp.min, cp.norm1, cp.norm_inf),
    *(HuberAtom, Power, cp.quad_over_lin, cp.logistic, cp.exp, cp.log_sum_exp, Pnorm),
)
"""The convex atoms whose terms are affine in the constants inside their arguments."""


class Unreached(Exception):
    """θ is used in a way that has no rule here."""


class Rates(NamedTuple):
    """The rates of a `Problem`'s coefficients. Its bounds do not move."""

    terms: Affine
    cost: Array
    constant: float
    curvature: Array
    ridges: Array

    def plus(self, other: "Rates") -> "Rates":
        """The sum of two rates."""
        return Rates(
            Affine.sum_of([self.terms, other.terms]).canonical(),
            self.cost + other.cost,
            self.constant + other.constant,
            self.curvature + other.curvature,
            self.ridges + other.ridges,
        )

    def largest(self) -> float:
        """The largest rate of any coefficient but the constant."""
        arrays = self.terms.values, self.terms.offset, self.cost, self.curvature, self.ridges
        return float(np.abs(np.concatenate(arrays)).max())

    def tangent(self, problem: Problem, t: float) -> Problem:
        """P + t·P′."""
        pairs = zip(problem.functions, self.ridges.tolist(), strict=True)
        return replace(
            problem,
            terms=Affine.sum_of([problem.terms, self.terms.times(t)]).canonical(),
            cost=problem.cost + t * self.cost,
            constant=problem.constant + t * self.constant,
            curvature=problem.curvature + t * self.curvature,
            functions=tuple(replace(f, ridge=f.ridge + t * rate) for f, rate in pairs),
        )


def exact_rates(declaration: Declaration, name: str) -> Rates | None:
    """The rates of a declared primal in this parameter; None if no symbol reaches all its uses."""
    call = _call_following(declaration, name) if declaration.side == "primal" else None
    if call is None:
        return None
    problem = declaration.problem
    no_terms = np.zeros(problem.terms.size)
    no_ridges = np.zeros(len(problem.functions))
    zero = Rates(Affine.constant(no_terms), np.zeros(problem.width), 0.0, no_terms, no_ridges)
    try:
        trees = _Trees(call)
        parts = [_group_rates(problem, call, trees, group) for group in trees.groups()]
    except (Unreached, DeclarationError):
        return None
    return reduce(Rates.plus, parts, zero)


class Linearity(Enum):
    """What the symbols tell of a declaration over a range of θ."""

    PROVED = "Every coefficient is affine in θ, or every one in 1/θ."
    BRANCHES = "A comparison with θ has another outcome somewhere in the range."
    UNKNOWN = "No symbol follows θ, or its formulas are of another kind."


def linearity(declaration: Declaration, name: str, ends: tuple[float, float]) -> Linearity:
    """Judge the range between these ends of a parameter, from a declaration inside it."""
    call = _call_following(declaration, name)
    if call is None:
        return Linearity.UNKNOWN
    # A gap that is affine in θ or in 1/θ, and not negative at either end, is nowhere negative.
    gaps = [larger - smaller for smaller, larger in call.comparisons]
    try:
        _Trees(call)
        powers = set().union(*map(_powers, [*_roots(call.declared), *gaps]))
    except Unreached:
        powers = None
    for end in ends:
        call.symbols[name].value = end
        with np.errstate(all="ignore"):
            if any(np.any(gap.value < 0) for gap in gaps):
                return Linearity.BRANCHES
    is_affine = powers is not None and (powers <= {0, 1} or powers <= {0, -1})
    return Linearity.PROVED if is_affine else Linearity.UNKNOWN


def _call_following(declaration: Declaration, name: str) -> SymbolicCall | None:
    """The call in which this parameter is a symbol, if there is one."""
    inputs = declaration.inputs
    if not inputs.formulation.convex:  # Its tangents are built from numbers.
        return None
    kernels = [f.embedding.kernel for f in declaration.problem.functions]
    # A user's kernel that the declaration makes may keep θ, and use it only later.
    if any(kernel is not inputs.kernel and calls_function(kernel) for kernel in kernels):
        return None
    call = call_with_symbols(inputs, [name], declaration.side)
    return call if name in call.symbols else None


def _roots(declared: cp.Problem) -> list[Any]:
    """The expressions of the objective and of the constraints."""
    return [root for part in (declared.objective, *declared.constraints) for root in part.args]


# Formulas


def _has_symbol(e: Any) -> bool:
    """Whether a constant of the trees, or an atom's setting, depends on θ."""
    if not isinstance(e, cp.Expression):
        return False
    return any(isinstance(leaf, Traced) and leaf.sources for leaf in e.constants())


def _rate(e: Any, symbol: cp.Parameter) -> Array:
    """d/dθ of a constant expression, by the sum, product, quotient and power rules."""
    if isinstance(e, Traced):
        return _rate(e.formula, symbol).reshape(e.shape)
    if not e.args:
        return np.full(e.shape, float(e is symbol))
    rates = [_rate(part, symbol) for part in e.args]
    if isinstance(e, LINEAR):
        return np.reshape(e.numeric(rates), e.shape)
    if not any(rate.any() for rate in rates) and not _has_symbol(e):
        return np.zeros(e.shape)

    values = [dense(part.value) for part in e.args]
    if isinstance(e, MulExpression):
        rate = e.numeric([rates[0], values[1]]) + e.numeric([values[0], rates[1]])
    elif isinstance(e, DivExpression):
        rate = (rates[0] - e.value * rates[1]) / values[1]
    elif isinstance(e, Power) and not _has_symbol(e.p):
        p = float(e.p.value)
        rate = p * values[0] ** (p - 1) * rates[0]
    else:
        raise Unreached
    return np.reshape(rate, e.shape)


def _powers(e: Any) -> set[float]:
    """The exponents p for which the expression's coefficients may have a term in θᵖ."""
    if isinstance(e, Traced):
        return _powers(e.formula)
    if not e.args:
        return {1 if isinstance(e, cp.Parameter) else 0}
    parts = [_powers(part) for part in e.args]
    if isinstance(e, MulExpression):
        return {p + q for p in parts[0] for q in parts[1]}
    if isinstance(e, DivExpression) and len(parts[1]) == 1:
        return {p - q for p in parts[0] for q in parts[1]}
    if isinstance(e, Power) and e.is_constant() and len(parts[0]) == 1:
        return {p * float(e.p.value) for p in parts[0]}
    if isinstance(e, LINEAR):
        return set().union(*parts)
    if isinstance(e, DivExpression) or (e.is_constant() and set().union(*parts) != {0}):
        raise Unreached
    return set().union({0}, *parts)  # An atom is read as a variable of its own, with terms.


# Trees


class _MovingGroup(NamedTuple):
    """Entries of constants that can move together by a huge step."""

    level: int
    """0 for summands. A factor's level is above that of every constant in what it multiplies."""
    direction: int
    """The sign of a step that takes these entries away from zero, which keeps the trees convex."""


class _Coefficient(NamedTuple):
    """A constant argument of a node that has unknowns. A divisor counts as its reciprocal."""

    level: int
    value: Array
    rate: Array

    def rate_in(self, group: _MovingGroup) -> Array:
        """The rate, with zeros for the entries outside the group."""
        direction = np.where(np.sign(self.value) * np.sign(self.rate) < 0, -1, 1)
        return np.where((direction == group.direction) & (self.level == group.level), self.rate, 0)


class _Trees:
    """The expression trees of a symbolic call, with the constants that depend on θ.

    It raises `Unreached` if θ is anywhere else, as in the p of a power.
    """

    def __init__(self, call: SymbolicCall) -> None:
        """Search the objective and each constraint."""
        (self._symbol,) = call.symbols.values()
        self._declared = call.declared
        self._coefficients: dict[tuple[int, int], _Coefficient] = {}
        """By the node's id and the argument's position."""
        self._heights: dict[int, int] = {}
        """By a node's id, the highest level in it, or −1 if it has no θ."""
        for part in (call.declared.objective, *call.declared.constraints):
            self._height(part)

    def _height(self, node: Any) -> int:
        """The highest level of a coefficient in this node, which is searched on the first call."""
        if id(node) not in self._heights:
            self._heights[id(node)] = self._search(node)
        return self._heights[id(node)]

    def _search(self, node: Any) -> int:
        """Note the coefficients in and below a node, and return their highest level."""
        settings = node.bounds if isinstance(node, cp.Variable) else node.get_data()
        if any(map(_has_symbol, settings or ())):
            raise Unreached
        height = max((self._height(a) for a in node.args if not a.is_constant()), default=-1)
        is_product = isinstance(node, MulExpression | DivExpression)
        level = max(height, 0) + 1 if is_product else 0

        takes_constants = (*LINEAR, cp.maximum, cp.minimum, cp.Constraint)
        for position, part in enumerate(node.args):
            if not (part.is_constant() and _has_symbol(part)):
                continue
            if not (is_product or isinstance(node, takes_constants)):
                raise Unreached
            value = dense(part.value)
            with np.errstate(all="ignore"):
                rate = _rate(part, self._symbol)
            if isinstance(node, DivExpression):
                value = 1 / value
                rate = -rate * value**2
            if not np.isfinite(rate).all():
                raise Unreached
            self._coefficients[id(node), position] = _Coefficient(level, value, rate)
            height = max(height, level)

        is_convex_atom = isinstance(node, cp.Expression) and not isinstance(node, AffAtom)
        if height >= 0 and is_convex_atom and not isinstance(node, TRANSPARENT):
            raise Unreached
        return height

    def groups(self) -> list[_MovingGroup]:
        """The groups that have an entry which moves."""
        levels = sorted({coefficient.level for coefficient in self._coefficients.values()})
        candidates = [_MovingGroup(level, direction) for level in levels for direction in (1, -1)]
        return [group for group in candidates if self.speed(group)]

    def speed(self, group: _MovingGroup) -> float:
        """The largest rate in the group."""
        return max(float(np.abs(c.rate_in(group)).max()) for c in self._coefficients.values())

    def moved(self, group: _MovingGroup, step: float) -> cp.Problem:
        """The problem with the group's entries at c + step·c′. Shared nodes stay shared."""
        copies: dict[int, Any] = {}

        def argument(node: Any, position: int) -> Any:
            """One argument of the node's copy."""
            coefficient = self._coefficients.get((id(node), position))
            if coefficient is None:
                return copy(node.args[position])
            value = coefficient.value + step * coefficient.rate_in(group)
            return cp.Constant(1 / value if isinstance(node, DivExpression) else value)

        def copy(node: Any) -> Any:
            """The node with its coefficients moved."""
            if self._heights.get(id(node), -1) < 0:
                return node
            if id(node) not in copies:
                copies[id(node)] = node.copy([argument(node, i) for i in range(len(node.args))])
            return copies[id(node)]

        declared = self._declared
        return cp.Problem(copy(declared.objective), list(map(copy, declared.constraints)))


def _group_rates(problem: Problem, call: SymbolicCall, trees: _Trees, group: _MovingGroup) -> Rates:
    """The part of P′ that is due to one group, from one reading."""
    step = group.direction * HUGE_STEP / 2.0 ** np.frexp(trees.speed(group))[1]
    reading = Reader(trees.moved(group, step), call.placeholders).reading()
    moved = reading.problem
    same_bounds = np.array_equal([moved.lower, moved.upper], [problem.lower, problem.upper])
    if not (same_bounds and np.array_equal(moved.in_use, problem.in_use)):
        raise Unreached  # A constant that was zero has brought in a term or a variable.

    # A square's weight is affine in the constants, and its curvature s is one over that.
    squares = problem.is_square
    s = problem.curvature[squares]
    curvature = np.zeros(problem.terms.size)
    curvature[squares] = -(s**2) * (1 / moved.curvature[squares] - 1 / s) / step

    ridges = np.zeros(len(problem.functions))
    for j, (placeholder, f) in enumerate(zip(call.placeholders, problem.functions, strict=True)):
        ridge = reading.ridges.get(placeholder.norm2.id, 0.0)
        if ridge and not f.ridge:
            raise Unreached
        ridges[j] = (ridge - f.ridge) / step if ridge else 0.0
    return Rates(
        moved.terms.minus(problem.terms).canonical().times(1 / step),
        (moved.cost - problem.cost) / step,
        (moved.constant - problem.constant) / step,
        curvature,
        ridges,
    )
