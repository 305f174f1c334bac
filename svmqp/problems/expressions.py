"""Walks cvxpy's expression trees, and reads their linear parts as affine maps."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.affine.binary_operators import DivExpression, MulExpression
from cvxpy.atoms.affine.index import index, special_index
from cvxpy.atoms.affine.promote import Promote
from cvxpy.atoms.affine.sum import Sum
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.atoms.elementwise.power import Power
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.errors import DeclarationError
from svmqp.kernels.gram import dense, row_norms2
from svmqp.problems.affine import Affine
from svmqp.problems.placeholders import FunctionPlaceholder
from svmqp.problems.tolerances import CANCELLED
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import require_memory

LARGE_EXPRESSION, WORDS_PER_ENTRY = 1_000_000, 16
"""Past this many entries, the numbers that reading takes for each are held to the memory limit."""
_SHRINK = "Check that no column is broadcast against a row, use fewer pairs"
NODES_PER_TICK = 2048
"""A declaration has so many nodes only if it was made in a loop."""
_clock: ContextVar[Clock | None] = ContextVar("reading_clock", default=None)


@contextmanager
def reading_within(clock: Clock) -> Iterator[None]:
    """In this block, a long reading raises `LimitReached` once the clock has run out."""
    token = _clock.set(clock)
    try:
        yield
    finally:
        _clock.reset(token)


def refuse(what: Any, why: str) -> NoReturn:
    # Long arrays of data would crowd out the atoms.
    text = re.sub(r"\[[^\[\]]{40,}\]", "[...]", " ".join(str(what).split()))
    raise DeclarationError(
        f"{text if len(text) <= 100 else text[:97] + '...'} {why}. A declaration is convex, and "
        "made of linear, piecewise linear and squared terms, logistic, exp, log_sum_exp, power, "
        "inv_pos, norm2 and quad_over_lin."
    )


def number(expression: Any) -> Any:
    value = expression.value
    if value is None:
        raise DeclarationError(f"{expression} has no value; give every Parameter one.")
    return value


def stated(constraint: Any) -> Any:
    """The expression that a constraint compares with zero."""
    if not isinstance(constraint, cp.SOC):
        return constraint.expr
    radius, x = constraint.args
    return cp.norm2(x, axis=constraint.axis if x.ndim > 1 else None) - radius


def flat(value: Any, shape: tuple[int, ...]) -> Array:
    array = np.asarray(dense(value), dtype=np.float64)
    whole = array.size == math.prod(shape)  # Some atoms' values have other axes of length 1.
    return (array if whole else np.broadcast_to(array, shape)).ravel(order="F")


def positions(shape: tuple[int, ...]) -> Array:
    return np.arange(int(np.prod(shape))).reshape(shape, order="F")


def owners(shape: tuple[int, ...], axis: Any) -> Array:
    """For each entry, the one that it goes into when this axis is reduced."""
    kept = np.sum(np.zeros(shape), axis=axis, keepdims=True).shape
    return np.broadcast_to(positions(kept), shape).ravel(order="F")


def _row_factors(A: Matrix, X: Matrix) -> Array | None:
    """The factors that turn each row of X into that of A, if there are any."""
    if A.shape != X.shape or sparse.issparse(A) != sparse.issparse(X):
        return None
    A = sparse.csr_array(A) if sparse.issparse(A) else A
    lengths = row_norms2(X)
    factors = np.divide((A * X).sum(axis=1), lengths, out=np.ones(len(lengths)), where=lengths > 0)
    # Any factor fits a row of zeros, and with one feature any row fits another. Only the whole
    # term shows which is meant, so these are left to `row_matching`.
    if (X.shape[1] == 1 or not lengths.all()) and (np.abs(factors - 1) > CANCELLED).any():
        return None
    excess = abs(A - X * factors[:, None]) - CANCELLED * abs(A)
    return np.asarray(factors) if excess.max() <= 0 else None


class ExpressionReader(ABC):
    def __init__(self, functions: Sequence[FunctionPlaceholder]) -> None:
        self._by_weights = {f.weights.id: f for f in functions if f.weights is not None}
        self._seen: dict[int, tuple[Any, Affine]] = {}
        self._atoms: list[tuple[Any, Affine]] = []

    @abstractmethod
    def _variable(self, variable: Any) -> Affine: ...

    @abstractmethod
    def _atom(self, e: Any) -> Affine:
        """One that is not linear, in terms of further variables."""

    def read(self, expression: Any) -> Affine:
        """The entries of an expression, in column-major order."""
        if id(expression) not in self._seen:
            # Holding the expression keeps its id from being used again.
            self._seen[id(expression)] = expression, self._read(expression)
            if len(self._seen) % NODES_PER_TICK == 0:
                (_clock.get() or Clock()).tick()
        return self._seen[id(expression)][1]

    def _read(self, e: Any) -> Affine:
        kind = type(e)
        if isinstance(e, cp.Variable):
            return self._variable(e)
        if e.size > LARGE_EXPRESSION and not e.is_constant():
            require_memory(e.size, WORDS_PER_ENTRY, f"An expression of shape {e.shape}", _SHRINK)
        if e.is_constant():
            return Affine.constant(flat(number(e), e.shape))
        if kind is AddExpression:
            return Affine.sum_of([self._broadcast(part, e.shape) for part in e.args])
        if kind is NegExpression:
            return self.read(e.args[0]).times(-1.0)
        if kind is Promote:
            return self._broadcast(e.args[0], e.shape)
        if kind is Sum and e.size == 1:
            if (length := self._length_in(e.args[0])) is not None:
                return self._noted(e, self.read(length))
            return self.read(e.args[0]).total()
        if kind is Sum:  # cvxpy's Jacobian takes quadratic memory.
            owner = owners(e.args[0].shape, e.axis)
            entries = np.ones(len(owner)), (owner, np.arange(len(owner)))
            return self.read(e.args[0]).after(sparse.csr_array(entries))
        if kind in (index, special_index, cp.reshape, cp.transpose, cp.broadcast_to):
            order = np.asarray(e.numeric([positions(e.args[0].shape)]))
            return self.read(e.args[0]).take(order.astype(np.intp).ravel(order="F"))
        if kind is DivExpression and e.args[1].is_constant():
            return self._broadcast(e.args[0], e.shape).times(1 / flat(number(e.args[1]), e.shape))
        if isinstance(e, MulExpression) and any(part.is_constant() for part in e.args):
            on_left = e.args[0].is_constant()
            factor, other = e.args if on_left else e.args[::-1]
            value = number(factor)
            if kind is cp.multiply:
                return self._broadcast(other, e.shape).times(flat(value, e.shape))
            # X·w is the values, which are n entries and not n × d.
            f = self._function_of(other) if on_left and factor.ndim == 2 else None
            if f and (factors := _row_factors(value, f.rows.points)) is not None:
                return self._noted(e, self.read(f.values).times(np.resize(factors, e.size)))
            if other.ndim == 1 and factor.ndim == 1:
                return self.read(other).times(flat(value, other.shape)).total()
            if other.ndim == 1 and factor.ndim == 2:
                return self.read(other).after(value if on_left else value.T)
            if other.ndim == 2 and factor.ndim in (1, 2):  # cvxpy's Jacobian takes quadratic time.
                A = sparse.csr_array(
                    (value if on_left else value.T).reshape(-1, other.shape[not on_left])
                )
                same = sparse.eye_array(other.shape[on_left])
                pair = (same, A) if on_left else (A, same)
                return self.read(other).after(sparse.kron(*pair, format="csr"))
        if isinstance(e, AffAtom):
            return self._any_linear_atom(e)
        return self._noted(e, self._atom(e))

    def _noted(self, e: Any, reading: Affine) -> Affine:
        """For the checker, which holds each such reading to cvxpy's value."""
        self._atoms.append((e, reading))
        return reading

    def _length_in(self, e: Any) -> cp.Variable | None:
        """The placeholder for the sum of e, if e is the square of a function's weights."""
        f = self._function_of(e.args[0]) if isinstance(e, Power) and number(e.p) == 2 else None
        return f.norm2 if f else None

    def _function_of(self, e: Any) -> FunctionPlaceholder | None:
        """The function whose weights e is, if it is any."""
        return self._by_weights.get(e.id) if isinstance(e, cp.Variable) else None

    def _any_linear_atom(self, e: Any) -> Affine:
        """Ask cvxpy for the Jacobian."""
        stand_ins = [
            part if part.is_constant() else cp.Variable(part.shape, value=np.zeros(part.shape))
            for part in e.args
        ]
        twin = e.copy(stand_ins)
        if not twin.is_affine():
            refuse(e, "multiplies or divides unknowns")
        jacobians, parts = twin.grad, [Affine.constant(flat(twin.value, e.shape))]
        for part, stand_in in zip(e.args, stand_ins, strict=True):
            if stand_in is not part:
                jacobian = jacobians[stand_in]
                jacobian = jacobian if sparse.issparse(jacobian) else np.atleast_2d(jacobian)
                parts.append(self.read(part).after(jacobian.T))
        return Affine.sum_of(parts)

    def _broadcast(self, expression: Any, shape: tuple[int, ...]) -> Affine:
        affine = self.read(expression)
        if expression.shape == shape:
            return affine
        if affine.size == 1:
            return affine.take(np.zeros(int(np.prod(shape)), np.intp))
        return affine.take(np.broadcast_to(positions(expression.shape), shape).ravel(order="F"))
