"""Wires the leaves and the affine atoms of a declaration's cvxpy expressions.

A traced constant is read through its formula, so its parameters and data stay symbols.
"""

import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.affine.binary_operators import DivExpression, MulExpression
from cvxpy.atoms.affine.concatenate import Concatenate
from cvxpy.atoms.affine.diag import diag_mat
from cvxpy.atoms.affine.hstack import Hstack
from cvxpy.atoms.affine.promote import Promote
from cvxpy.atoms.affine.sum import Sum
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.atoms.affine.vstack import Vstack
from cvxpy.atoms.elementwise.power import Power
from scipy import sparse
from sympy import Add, Expr, Mul

from formulations.contract import Array, Matrix
from svmqp.problems.declarations.affine_expressions import REARRANGEMENTS, Shape, positions
from svmqp.problems.declarations.traced import Traced
from svmqp.statements.grids import Grid, numbers
from svmqp.statements.loops import with_sums_rolled
from svmqp.statements.notation import Domain, Over, Role, Tensor, number
from svmqp.statements.terms import simplified
from svmqp.statements.vocabulary import Vocabulary, assumed_sign
from svmqp.statements.wiring import FIRST, Place, Slot, Wired, Wiring

STACKS = Hstack, Vstack, Concatenate
_OPERATORS: dict[type, Callable[..., Expr]] = {
    AddExpression: Add,
    NegExpression: operator.neg,
    cp.multiply: Mul,
    DivExpression: operator.truediv,
    Promote: Mul,
    cp.broadcast_to: Mul,
}
"""The atoms that act entry by entry, after broadcasting."""
_VARIANTS = (1, 0), (-1, 0), (1, -1), (-1, 1)
"""The (a, b) for which a·A + b is written in the letter of an array A that has no formula."""


def given_name(leaf: Any) -> str:
    """The name that the user gave a cvxpy leaf, if any."""
    # cvxpy has no other way to tell a constant's name from its printed value.
    name = leaf._name or ""
    return "" if re.fullmatch(r"(param|var)\d+", name) else str(name)


class ExpressionReader(ABC):
    """Wires each node once. Atoms that are not affine are left to a subclass.

    Attributes:
        variables: The wiring of each cvxpy variable that has been met.
        frozen: The parameters of which some use is written as a number.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.wiring = Wiring(vocabulary)
        self.variables: list[Wired] = []
        self.frozen: set[str] = set()
        self._arrays: list[tuple[Matrix, Wired]] = []
        self._seen: dict[int, tuple[Any, Wired]] = {}

    @abstractmethod
    def _lowered(self, e: Any) -> cp.Expression | None:
        """The same entries in simpler atoms and any shape; None to read an affine atom as it is."""

    @abstractmethod
    def _variable(self, variable: Any) -> Wired:
        """Wire a variable of the declaration's own."""

    def read(self, e: Any) -> Wired:
        if id(e) not in self._seen:
            self.register(e, self._read(e))
        return self._seen[id(e)][1]

    def register(self, e: Any, wired: Wired) -> Wired:
        """Have a cvxpy expression read as this."""
        self._seen[id(e)] = e, wired  # Holding the expression keeps its id from being used again.
        return wired

    def side_by_side(self, *expressions: Any) -> Wired:
        """These expressions as the operands of one result, to which they are broadcast."""
        shape = np.broadcast_shapes(*(e.shape for e in expressions))
        return self._entrywise(shape, expressions, Mul)

    def value(self, constant: Any) -> Any:
        """A constant's value, for a use that has no formula."""
        for leaf in constant.constants():
            self.frozen |= getattr(leaf, "sources", set())
        self.frozen |= {given_name(parameter) for parameter in constant.parameters()}
        return constant.value

    # Leaves.

    def tensor(self, slots: Sequence[Slot], role: Role, **attributes: Any) -> Wired:
        """A leaf that has a letter of its own."""
        return Wired(list(slots), make=lambda domain: Tensor(role, domain, **attributes).entry)

    def add_array(self, value: Matrix, wired: Wired) -> None:
        """Have any constant with this value read as this. Later arrays take precedence."""
        self._arrays.insert(0, (value, wired))

    def _leaf(self, e: Any) -> Wired:
        value = e.value
        slots = new_slots(e.shape)
        name = given_name(e)
        if name:
            role = Role.DATA if e.shape else Role.PARAMETER
            return self.tensor(slots, role, sign=assumed_sign(value), title=name, value=value)
        for array, wired in self._arrays:
            for scale, shift in _VARIANTS:
                if _is_variant(value, array, scale, shift):
                    return self._variant(wired, number(scale), number(shift))
        return Wired(slots, make=lambda domain: self.vocabulary.constant(value, domain))

    def _variant(self, array: Wired, scale: Expr, shift: Expr) -> Wired:
        places = [Place((k,)) for k in range(len(array.slots))]
        return Wired(array.slots, [(array, places)], lambda entry: scale * entry + shift)

    # Atoms.

    def _read(self, e: Any) -> Wired:
        if isinstance(e, Traced):
            return self.read(with_sums_rolled(e.formula))
        if isinstance(e, cp.Variable):
            return self._variable(e)
        if not e.args:
            return self._leaf(e)
        if any(not part.size for part in e.args) and e.is_constant():
            return self._leaf(cp.Constant(np.zeros(e.shape)))
        if e.is_constant() and isinstance(e, Power):
            return self._entrywise(e.shape, [e.args[0], e.p], operator.pow)
        if e.is_constant() and not isinstance(e, AffAtom):
            return self._leaf(cp.Constant(self.value(e)))
        lowered = self._lowered(e)
        if lowered is None:
            return self._affine_atom(e)
        if lowered.shape != e.shape:
            lowered = cp.reshape(lowered, e.shape, order="F")
        return self.read(lowered)

    def _affine_atom(self, e: Any) -> Wired:
        kind = type(e)
        if kind in _OPERATORS:
            return self._entrywise(e.shape, e.args, _OPERATORS[kind])
        if kind is Sum:
            return self._named_if_constant(e, self._sum(e))
        if kind is MulExpression and all(part.ndim in (1, 2) for part in e.args):
            return self._named_if_constant(e, self._product(e))
        if kind in (*REARRANGEMENTS, cp.upper_tri, diag_mat):
            x = e.args[0]
            order = np.reshape(e.numeric([positions(x.shape)]), e.shape).astype(np.intp)
            operand = self.read(x), _places(order, x.shape)
            return self.wiring.connect(Wired(new_slots(e.shape), [operand]))
        if kind in STACKS:
            return self._stack(e)
        if e.is_constant():
            return self._leaf(cp.Constant(self.value(e)))
        return self.read(self._as_matrix_products(e))

    def _entrywise(self, shape: Shape, parts: Sequence[Any], combine: Any) -> Wired:
        operands = []
        for part in parts:
            first = len(shape) - part.ndim
            places = [_along(first + k, size) for k, size in enumerate(part.shape)]
            operands.append((self.read(part), places))
        return self.wiring.connect(Wired(new_slots(shape), operands, combine))

    def _sum(self, e: Any) -> Wired:
        x = e.args[0]
        every_axis = np.arange(x.ndim)
        reduced = every_axis if e.axis is None else every_axis[np.ravel(e.axis)]
        kept = [k for k in every_axis if e.keepdims or k not in reduced]
        numbers_by_axis = {k: kept.index(k) for k in kept}
        numbers_by_axis |= {k: e.ndim + place for place, k in enumerate(reduced)}
        places = [_along(numbers_by_axis[k], size) for k, size in enumerate(x.shape)]
        summed = new_slots([x.shape[k] for k in reduced])
        return self.wiring.connect(Wired(new_slots(e.shape), [(self.read(x), places)], Mul, summed))

    def _product(self, e: Any) -> Wired:
        left, right = e.args
        inner = _along(e.ndim, right.shape[0])
        left_places = [_along(0, size) for size in left.shape[:-1]]
        right_places = [_along(e.ndim - 1, size) for size in right.shape[1:]]
        operands = [
            (self.read(left), [*left_places, inner]),
            (self.read(right), [inner, *right_places]),
        ]
        summed = new_slots(right.shape[:1])
        return self.wiring.connect(Wired(new_slots(e.shape), operands, Mul, summed))

    def _named_if_constant(self, e: Any, wired: Wired) -> Wired:
        """Give a letter to a constant that is a sum, such as the mean of an extra."""
        if e.shape or not e.is_constant():
            return wired

        def make(domain: Domain) -> Expr:
            total = simplified(self.wiring.formula(wired))
            if not total.has(Over):
                return total
            value = numbers(total, Grid.on())[0]
            return Tensor(Role.COUNT, value=value, definition=total, choices="MSRQ")

        return Wired([], make=make)

    def _stack(self, e: Any) -> Wired:
        """Each part x adds Σ[p = the place of x's entry q]·x[q] to the entry p."""
        starts = np.cumsum([0, *(part.size for part in e.args)])
        numbered = [start + positions(x.shape) for start, x in zip(starts, e.args, strict=False)]
        destinations = np.argsort(np.ravel(e.numeric(numbered), order="F"))
        slots = new_slots(e.shape)
        whole = [_along(k, size) for k, size in enumerate(e.shape)]
        summands = []
        for x, entries in zip(e.args, numbered, strict=True):
            summed = [_along(e.ndim + k, size) for k, size in enumerate(x.shape)]
            operands = [(self.read(x), summed)]
            for k, place in enumerate(_places(destinations[entries], e.shape)):
                moved = place._replace(numbers=tuple(e.ndim + j for j in place.numbers))
                operands.append((self.wiring.same_position(slots[k]), [whole[k], moved]))
            part = self.wiring.connect(Wired(slots, operands, Mul, new_slots(x.shape)))
            summands.append((part, whole))
        return Wired(slots, summands, Add)

    def _as_matrix_products(self, e: Any) -> cp.Expression:
        """Any affine atom, from cvxpy's value and Jacobians for a copy with arguments of zero."""
        arguments = [
            cp.Constant(self.value(x)) if x.is_constant() else cp.Variable(x.shape) for x in e.args
        ]
        for variable in (argument for argument in arguments if not argument.is_constant()):
            variable.value = np.zeros(variable.shape)
        at_zero = e.copy(arguments)
        total = cp.Constant(np.ravel(at_zero.value, order="F"))
        for x, argument in zip(e.args, arguments, strict=True):
            if not x.is_constant():
                jacobian = at_zero.grad[argument]
                jacobian = jacobian if sparse.issparse(jacobian) else np.atleast_2d(jacobian)
                total += cp.Constant(jacobian.T) @ cp.vec(x, order="F")
        return cp.reshape(total, e.shape, order="F")


def new_slots(shape: Sequence[int]) -> list[Slot]:
    return [Slot(int(size)) for size in shape]


def _along(slot_number: int, size: int) -> Place:
    """The place of a dimension that runs along this slot, unless it is broadcast."""
    return FIRST if size == 1 else Place((slot_number,))


def _places(order: Array, shape: Shape) -> list[Place]:
    """The places of an operand of this shape. `order` has the entry that each result takes."""
    if not shape:
        return []
    places = []
    for coordinate, size in zip(np.unravel_index(order, shape, order="F"), shape, strict=True):
        varying = tuple(k for k in range(order.ndim) if np.ptp(coordinate, axis=k).any())
        key = tuple(slice(None) if k in varying else 0 for k in range(order.ndim))
        picked = np.asarray(np.asarray(coordinate)[key])
        is_whole = np.array_equal(picked, np.arange(size))
        places.append(Place(varying, None if is_whole else picked))
    return places


def _is_variant(value: Matrix, array: Matrix, scale: int, shift: int) -> bool:
    """Whether value = scale·array + shift, exactly."""
    if np.shape(value) != array.shape or sparse.issparse(value) != sparse.issparse(array):
        return False
    if sparse.issparse(value):
        return not shift and not (value != scale * array).nnz
    is_uniform = not np.ptp(array) and (scale, shift) != (1, 0)
    return not is_uniform and np.array_equal(value, scale * array + shift)
