"""The reader's columns and terms, and how it reads smooth losses and norms into them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import cvxpy as cp
import numpy as np
from cvxpy.atoms.elementwise.power import Power, PowerApprox
from cvxpy.atoms.pnorm import Pnorm
from cvxpy.utilities.power_tools import is_power2

from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems import curves
from svmqp.problems.affine import Affine, scatter
from svmqp.problems.curves import Curve, Loss
from svmqp.problems.expressions import (
    ExpressionReader,
    number,
    owners,
    refuse,
)
from svmqp.problems.placeholders import FunctionPlaceholder
from svmqp.problems.problem import Block, Problem

Shape: TypeAlias = tuple[int, ...]


def with_curves(problem: Problem, found: list[Curve]) -> Problem:
    """One curve for each function. A term's curvature is that of its loss at the start."""
    merged, curvature = [], problem.curvature.copy()
    for loss in dict.fromkeys(curve.loss for curve in found):
        same = sorted((own for own in found if own.loss == loss), key=lambda own: own.columns[0])
        terms, columns = (np.concatenate([own[part] for own in same]) for part in (1, 2))
        second = loss.derivatives(np.array([loss.start]))[1] if loss else 1.0
        curvature[terms] = 1 / (second * np.where(problem.cost > 0, problem.cost, 1.0)[columns])
        merged.append(Curve(loss, terms, columns))
    return replace(problem, curvature=curvature, declared_curves=tuple(merged))


class TermReader(ExpressionReader):
    def __init__(self, functions: Sequence[FunctionPlaceholder]) -> None:
        super().__init__(functions)
        self._functions = functions
        self._width = 0
        self._rules: list[tuple[Block, Callable[[Array], Array]]] = []
        self._variables: list[Block] = []
        self._constraints: list[Block] = []
        self._terms: list[Affine] = []
        self._lower: list[float] = []
        self._curves: list[Curve] = []

    def _new_columns(self, name: str, shape: Shape, hidden: bool = True) -> Affine:
        block = Block(name, self._width, shape, hidden)
        self._variables.append(block)
        self._width += block.size
        return Affine.select(block.start, block.size)

    def _auxiliary(self, name: str, shape: Shape, rule: Callable[[Array], Array]) -> Affine:
        own = self._new_columns(name, shape)
        self._rules.append((self._variables[-1], rule))
        return own

    def _term(
        self, name: str, shape: Shape, residual: Affine, lower: float, hidden: bool = False
    ) -> Block:
        start = self._constraints[-1].span.stop if self._constraints else 0
        self._constraints.append(Block(name, start, shape, hidden))
        self._terms.append(residual)
        self._lower.append(lower)
        return self._constraints[-1]

    def _curved_atom(self, e: Any, x: Any) -> Affine:
        name = e.label or type(e).__name__.removesuffix("Approx")
        if isinstance(e, cp.logistic | cp.exp):
            loss = curves.Exponential() if isinstance(e, cp.exp) else curves.Logistic()
            return self._curve(loss, name, self.read(x), x.shape)
        if isinstance(e, Power):
            return self._power(e.label or "power", e)
        if isinstance(e, cp.log_sum_exp):  # It is the least top − 1 + Σ exp(x − top).
            inner, owner = self.read(x), owners(x.shape, e.axis)

            def value(z: Array) -> Array:
                return np.ravel(e.numeric([inner(z).reshape(x.shape, order="F")]), order="F")

            top = self._auxiliary(name, e.shape, value)
            parts = self._curve(curves.Exponential(), name, inner.minus(top.take(owner)), x.shape)
            total = Affine(owner, parts.columns, parts.values, np.full(e.size, -1.0))
            return Affine.sum_of([top, total])
        if isinstance(e, Pnorm) and e.p == 2:
            return self._curve(
                None, e.label or "norm", self.read(x), x.shape, owners(x.shape, e.axis)
            )
        if isinstance(e, cp.quad_over_lin):  # ‖u‖² ≤ top·v is ‖(2u, top − v)‖ ≤ top + v.
            u, v, owner = self.read(x), self._broadcast(e.args[1], e.shape), owners(x.shape, e.axis)

            def ratio(z: Array) -> Array:
                squares = scatter(owner, u(z) ** 2, e.size)
                return np.asarray(np.divide(squares, v(z), out=0 * squares, where=squares != 0))

            top = self._auxiliary(name, e.shape, ratio)
            inner = Affine.stack([u.times(2.0), top.minus(v)])
            length = self._curve(None, name, inner, (inner.size,), np.append(owner, range(e.size)))
            self._term(name, e.shape, length.minus(top).minus(v), 0.0, hidden=True)
            return top
        refuse(e, f"uses {type(e).__name__.removesuffix('Approx')}, which svmqp cannot solve")

    def _power(self, name: str, e: Any) -> Affine:
        """A `pos` or an `abs` inside becomes part of the loss, which leaves no kink."""
        x = e.args[0]
        p = float(number(e.p))
        if not p:
            return Affine.constant(np.ones(x.size))
        if p > 1 and isinstance(x, cp.abs):
            return self._curve(curves.Power(p), name, self.read(x.args[0]), x.shape)
        if p > 1 and isinstance(x, cp.maximum) and len(x.args) == 2:
            inner, floor = x.args[::-1] if x.args[0].is_constant() else x.args
            if floor.is_constant() and not np.any(number(floor)):
                base = self._broadcast(inner, x.shape)
                return self._curve(curves.Power(p, one_sided=True), name, base, x.shape)
        if p > 1 and not x.is_nonneg():
            self._settle_negative_base(name, e)
        stand_ins = self._curve(curves.Power(p), name, self.read(x), x.shape)
        return stand_ins.times(-1.0) if 0 < p < 1 else stand_ins

    def _settle_negative_base(self, name: str, e: Any) -> None:
        """For xᵖ with p > 1: an even power is |x|ᵖ, and any other holds x at 0 or above.

        cvxpy does that to 6, 10, 12, … too, unless `approx=False`. In a declaration nobody means
        it, so only a plain cvxpy problem is read that way.
        """
        x = e.args[0]
        p = float(number(e.p))
        if p.is_integer() and is_power2(int(p)):
            return
        even = p % 2 == 0 and (bool(self._functions) or not isinstance(e, PowerApprox))
        if even and x.is_affine():
            return
        in_model = {part.id for f in self._functions for part in (*f.in_feature_space, f.b)}
        if (even and in_model) or any(variable.id in in_model for variable in x.variables()):
            raise DeclarationError(
                f"A power of {p:g} is taken of an expression that may be negative, which cvxpy "
                f"would then hold at 0 or above. Write cp.power(cp.abs(u), {p:g}) for a loss on "
                f"both sides, or cp.power(cp.pos(u), {p:g}) for a loss on one."
            )
        if not even:
            self._term(f"{name} domain", x.shape, self.read(x).times(-1.0), 0.0)

    def _curve(
        self, loss: Loss | None, name: str, inner: Affine, shape: Shape, owner: Array | None = None
    ) -> Affine:
        """The stand-ins. `owner` has the one that each entry goes into, if several share one."""
        owner = np.arange(inner.size) if owner is None else owner
        own = self._new_columns(name, shape if loss else (int(owner.max()) + 1,))
        term, order = self._term(name, shape, inner, -np.inf, hidden=True), np.argsort(owner)
        self._curves.append(Curve(loss, term.start + order, own.columns[owner[order]]))
        return own
