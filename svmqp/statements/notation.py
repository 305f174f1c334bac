"""Index notation as sympy expressions: arrays, their entries, conditions and sums.

A formula such as Σ[j: yᵢ > yⱼ] C·αᵢⱼ is `over([j], Less(y[j], y[i]) * C * alpha[i, j])`. A sum
always runs over a whole axis, and a subset is a factor that is 1 or 0. An index that a sum binds
occurs nowhere outside it, so `xreplace` substitutes safely.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from fractions import Fraction
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import sympy
from sympy import Dummy, Expr, Mul

from formulations.contract import Array

ONE = sympy.S.One
ZERO = sympy.S.Zero
LARGEST_DENOMINATOR = 1000
"""A float that is exactly the quotient of two whole numbers up to this is taken for it."""

Coordinates: TypeAlias = tuple[Expr, ...]


def number(value: float) -> Expr:
    """A float as an exact number, so that sums and products cancel exactly."""
    fraction = Fraction(value).limit_denominator(LARGEST_DENOMINATOR)
    if float(fraction) != value:
        fraction = Fraction(repr(float(value)))
    return sympy.Rational(fraction.numerator, fraction.denominator)


@dataclass(eq=False)
class Axis:
    """What an index runs over, such as the rows or the classes."""

    size: int
    count: Expr
    """The size as it is printed, such as n."""
    first: int = 1
    about: str = ""
    """What it runs over in words, where that says more than its range."""
    totals: dict[Expr, Expr] = field(default_factory=dict)
    """The sums that have a name, by their summand in `standard(0)`."""
    _indices: list["Index"] = field(default_factory=list)

    def standard(self, k: int) -> "Index":
        """The k-th of the axis's standard indices, which serve to compare formulas."""
        while len(self._indices) <= k:
            self._indices.append(Index(self))
        return self._indices[k]

    @property
    def last(self) -> Expr:
        return self.count + self.first - 1


class Index(Dummy):
    """A new index on an axis."""

    axis: Axis

    def __new__(cls, axis: Axis) -> "Index":
        index: Index = super().__new__(cls, "i", integer=True)
        index.axis = axis
        return index


def free_indices(expression: Expr) -> list[Index]:
    """The indices that no sum binds, oldest first."""
    indices = [symbol for symbol in expression.free_symbols if isinstance(symbol, Index)]
    return sorted(indices, key=lambda index: index.dummy_index)


def renamed(expression: Expr, old: Iterable[Expr], new: Iterable[Expr]) -> Expr:
    return expression.xreplace(dict(zip(old, new, strict=True)))


@dataclass(eq=False)
class Dimension:
    """One dimension of a cvxpy array, as a set of index tuples.

    Most are a whole axis. That of `v[pos]` is a subset of the rows, that of `v[i] - v[j]` is a set
    of pairs, and one of length 1 has no index.
    """

    indices: tuple[Index, ...]
    table: Array
    """The values of the indices, with a row for each position."""
    condition: Expr = ONE

    @classmethod
    def whole(cls, axis: Axis) -> "Dimension":
        return cls((Index(axis),), axis.first + np.arange(axis.size)[:, None])

    def positions(self, coordinates: Sequence[Array]) -> Array:
        """The position of each of these index tuples, or −1 if it has none."""
        keys = self._keys(coordinates)
        order, ordered_keys = self._ordered
        slots = np.minimum(np.searchsorted(ordered_keys, keys), len(order) - 1)
        return np.where(ordered_keys[slots] == keys, order[slots], -1)

    def _keys(self, coordinates: Sequence[Array]) -> Array:
        """One number for each tuple. A value outside its axis gives one that no member has."""
        shifted = [
            np.asarray(values, np.intp) - index.axis.first + 1
            for index, values in zip(self.indices, coordinates, strict=True)
        ]
        padded_sizes = [index.axis.size + 2 for index in self.indices]
        return np.asarray(np.ravel_multi_index(shifted, padded_sizes, mode="clip"))

    @cached_property
    def _ordered(self) -> tuple[Array, Array]:
        keys = self._keys(list(self.table.T))
        order = np.argsort(keys)
        return order, keys[order]


class Domain:
    """The entries of a cvxpy array: new indices for all its dimensions, and their condition."""

    def __init__(self, dimensions: Iterable[Dimension] = ()) -> None:
        self.dimensions = tuple(dimensions)
        self.shape = tuple(len(dimension.table) for dimension in self.dimensions)
        self.by_dimension = [
            tuple(Index(index.axis) for index in dimension.indices) for dimension in self.dimensions
        ]
        self.indices = tuple(index for indices in self.by_dimension for index in indices)
        self.condition = ONE
        for dimension, indices in zip(self.dimensions, self.by_dimension, strict=True):
            self.condition *= renamed(dimension.condition, dimension.indices, indices)

    def total(self, summand: Expr) -> Expr:
        """The sum of a formula in these indices."""
        return over(self.indices, self.condition * summand)


class Role(Enum):
    """What an array is. The factors of a product are printed in this order."""

    PARAMETER = auto()
    COUNT = auto()
    COEFFICIENT = auto()
    DATA = auto()
    MULTIPLIER = auto()
    VARIABLE = auto()
    NOTATION = auto()
    OPERATOR = auto()


UNKNOWN_ROLES = Role.COEFFICIENT, Role.MULTIPLIER, Role.VARIABLE


class Tensor(Dummy):
    """A number or an array that has a letter. `tensor[i, j]` is an entry.

    Attributes:
        title: Its name in the declaration, if that should suggest its letter.
        label: Its name in the declaration otherwise.
        choices, mark: The letters that suit it otherwise, and a prime or the like to go on them.
        value: Its value, if it is known.
        definition: A formula in the domain's indices that gives it.
        shown: A formula in those indices that is printed in its place, such as f(xᵢ).
        about: What it is, in words.
        root_of: The matrix P, if this is an R with RᵀR = P.
        is_sign: Whether each entry is ±1.
        is_set: Whether it is the indicator of a set S, so that S[i] = 1 is printed as i ∈ S.
        rank: Its place among the terms of a sum.
    """

    role: Role
    domain: Domain
    rank: int
    title = ""
    label = ""
    choices = ""
    mark = ""
    value: Any = None
    definition: Expr | None = None
    shown: Expr | None = None
    about = ""
    root_of: "Tensor | None" = None
    is_sign = False
    is_set = False

    def __new__(
        cls, role: Role, domain: Domain | None = None, sign: str = "real", **attributes: Any
    ) -> "Tensor":
        """`sign` is an assumption of sympy's about each entry, such as "positive"."""
        tensor: Tensor = super().__new__(cls, "T", **{sign: True})
        tensor.role = role
        tensor.domain = domain or Domain()
        tensor.rank = tensor.dummy_index
        for name, value in attributes.items():
            setattr(tensor, name, value)
        return tensor

    def __getitem__(self, coordinates: Any) -> Expr:
        if not isinstance(coordinates, tuple):
            coordinates = (coordinates,)
        return Entry(self, *coordinates) if coordinates else self

    _iterable = False  # Or sympy would take it for a sequence, as it has `__getitem__`.

    def _sympystr(self, printer: Any) -> str:
        """Sympy orders the variables of a polynomial by this text."""
        return f"T{self.dummy_index}"

    @property
    def entry(self) -> Expr:
        """The entry at the domain's own indices."""
        return self[self.domain.indices]


class Multiplier(Tensor):
    """The multipliers of one constraint or curve. `label` is that one's name.

    Attributes:
        atom: The variable that takes the place of the atom, if they belong to an atom.
        meaning: The piece or the argument of that atom.
    """

    atom: Tensor | None = None
    meaning: Expr | None = None


def tensors(expression: Expr) -> list[Tensor]:
    present = [symbol for symbol in expression.free_symbols if isinstance(symbol, Tensor)]
    return sorted(present, key=lambda tensor: tensor.rank)


def unknowns(expression: Expr) -> list[Tensor]:
    return [tensor for tensor in tensors(expression) if tensor.role in UNKNOWN_ROLES]


class Node(Expr):
    """A real-valued expression that sympy leaves as it is."""

    is_commutative = True
    is_real = True


class Entry(Node):
    """An array, followed by a formula for each of its indices."""

    def _eval_is_positive(self) -> bool | None:
        return self.args[0].is_positive or None

    def _eval_is_nonnegative(self) -> bool | None:
        return self.args[0].is_nonnegative or None

    def _eval_power(self, exponent: Expr) -> Expr | None:
        if self.args[0].is_sign and exponent.is_Integer:
            return self if exponent.is_odd else ONE
        return None


def as_entry(expression: Expr) -> tuple[Tensor | None, Coordinates]:
    """The array and the indices, if the expression is one entry."""
    if isinstance(expression, Entry):
        return expression.args[0], expression.args[1:]
    return (expression if isinstance(expression, Tensor) else None), ()


def is_sign(expression: Expr) -> bool:
    """Whether it is an entry of an array of ±1."""
    return isinstance(expression, Entry) and bool(expression.args[0].is_sign)


def substituted(expression: Expr, tensor: Tensor, formula: Expr) -> Expr:
    """The expression with a formula, in the array's own indices, in the place of each entry."""
    indices = tensor.domain.indices
    if not indices:
        return expression.xreplace({tensor: formula})
    entries = [entry for entry in expression.atoms(Entry) if entry.args[0] is tensor]
    return expression.xreplace({e: renamed(formula, indices, e.args[1:]) for e in entries})


class Call(Node):
    """A function's letter or name, followed by its arguments."""


class Curved(Node):
    """A convex function, which stays a factor of its term even if it has no unknowns."""


class Magnitude(Curved):
    """|u|. Sympy's `Abs` would turn |u|³ into u²|u|."""

    is_nonnegative = True

    def __new__(cls, u: Expr) -> Any:
        if u.as_coeff_Mul()[0] < 0:
            u = -u
        return u if u.is_nonnegative else super().__new__(cls, u)


class Positive(Curved):
    """max(0, u)."""

    is_nonnegative = True


class Group(Node):
    """A sum that stays in its parentheses."""

    def __new__(cls, inner: Expr) -> Any:
        is_sum = any(factor.is_Add or factor.has(Over) for factor in Mul.make_args(inner))
        return super().__new__(cls, inner) if is_sum else inner


class Bracket(Node):
    """1 if a comparison of two formulas holds, and otherwise 0."""

    is_nonnegative = True
    holds: ClassVar[Callable[[Any, Any], Any]]

    def __new__(cls, left: Expr, right: Expr) -> Any:
        difference = left - right
        if difference.is_Number:
            return ONE if cls.holds(difference, 0) else ZERO
        return super().__new__(cls, left, right)

    def _eval_power(self, exponent: Expr) -> Expr | None:
        return self if exponent.is_positive else None

    def negated(self) -> Expr:
        raise NotImplementedError


class Equal(Bracket):
    holds = operator.eq

    def negated(self) -> Expr:
        left, right = self.args
        if is_sign(left) and right.is_Number:
            return Equal(left, -right)
        return Unequal(left, right)


class Unequal(Bracket):
    holds = operator.ne

    def negated(self) -> Expr:
        return Equal(*self.args)


class Less(Bracket):
    holds = operator.lt

    def negated(self) -> Expr:
        return AtMost(*reversed(self.args))


class AtMost(Bracket):
    holds = operator.le

    def negated(self) -> Expr:
        return Less(*reversed(self.args))


BRACKETS = Equal, Unequal, Less, AtMost


def brackets(product: Expr) -> list[Bracket]:
    """The factors of a product that are conditions."""
    return [factor for factor in Mul.make_args(product) if isinstance(factor, Bracket)]


class Binder(Node):
    """A formula, followed by the indices that it runs over."""

    @property
    def free_symbols(self) -> set[Expr]:
        return set(self.args[0].free_symbols) - set(self.args[1:])

    @classmethod
    def of(cls, indices: Sequence[Index], body: Expr) -> Expr:
        bound = [Index(index.axis) for index in indices]
        return cls(renamed(body, indices, bound), *bound)

    def opened(self) -> tuple[tuple[Index, ...], Expr]:
        """New indices, and the formula in those."""
        body, *bound = self.args
        indices = tuple(Index(index.axis) for index in bound)
        return indices, renamed(body, bound, indices)


class Over(Binder):
    """A sum."""


class Norm(Binder, Curved):
    """The Euclidean norm over these indices or, with none, that of a vector such as w."""

    is_nonnegative = True


class Largest(Binder):
    """A maximum."""


def over(indices: Sequence[Index], summand: Expr) -> Expr:
    return Over.of(indices, summand) if indices and summand != 0 else summand


class Relation(NamedTuple):
    """expression ≥ 0 or expression = 0, for all values of the indices that meet the condition."""

    expression: Expr
    is_equality: bool
    indices: tuple[Index, ...]
    condition: Expr
    origin: Tensor
    """The multiplier that it limits, or the variable whose stationarity it states."""

    @classmethod
    def on(cls, origin: Tensor, expression: Expr, is_equality: bool = False) -> "Relation":
        """One for each entry of an array."""
        return cls(expression, is_equality, origin.domain.indices, origin.domain.condition, origin)

    def translated(self, formula: Expr, other: "Relation") -> Expr | None:
        """A formula in the other's indices, put in these; None unless both run over the same."""
        if [index.axis for index in self.indices] != [index.axis for index in other.indices]:
            return None
        if renamed(other.condition, other.indices, self.indices) != self.condition:
            return None
        return renamed(formula, other.indices, self.indices)
