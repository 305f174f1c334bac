"""Reads a cvxpy problem into a `Problem` from its expression trees.

cvxpy's own compilation hides the multipliers inside atoms, pins auxiliary variables wrongly for
some solvers, and takes longer than a small solve. Here atoms and constraints become terms.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.promote import Promote
from cvxpy.atoms.elementwise.huber import HuberAtom
from cvxpy.atoms.elementwise.power import Power
from cvxpy.atoms.pnorm import Pnorm
from cvxpy.atoms.quad_form import QuadForm
from cvxpy.constraints import SOC, Equality, Inequality, NonNeg, NonPos, Zero

from formulations.contract import Array, Matrix
from svmqp.problems import curves
from svmqp.problems.affine import Affine
from svmqp.problems.curves import Curve
from svmqp.problems.expressions import (
    flat,
    number,
    owners,
    positions,
    refuse,
    stated,
)
from svmqp.problems.placeholders import FunctionPlaceholder
from svmqp.problems.problem import Block, Problem
from svmqp.problems.reading import Reading
from svmqp.problems.roots import root
from svmqp.problems.terms import Shape, TermReader, with_curves

_LINEAR_ATTRIBUTES = {"nonneg", "nonpos", "pos", "neg", "bounds", "symmetric", "diag", "sparsity"}


def _unique(blocks: list[Block]) -> tuple[Block, ...]:
    seen: Counter[str] = Counter()
    result = []
    for block in blocks:
        seen[block.name] += 1
        count = seen[block.name]
        result.append(block if count == 1 else block._replace(name=f"{block.name} ({count})"))
    return tuple(result)


class Reader(TermReader):
    """Collects the columns and terms of one problem. The functions' values come first."""

    def __init__(self, declared: cp.Problem, functions: Sequence[FunctionPlaceholder] = ()) -> None:
        super().__init__(functions)
        self._declared = declared
        self._columns: dict[int, Block] = {}
        self._rows: dict[int, Block] = {}
        self._domains: dict[int, list[Block]] = {}
        self._roots: list[tuple[Matrix, cp.Expression]] = []
        self._squares: list[tuple[Block, Block]] = []
        self._lengths = {f.length.id for f in functions if f.length is not None}
        self._hidden = {part.id for f in functions for part in (*f.at_points, f.norm2)}
        self._hidden |= self._lengths
        for f in functions:
            for variable in f.in_feature_space:
                self.read(variable)

    def reading(self, norms: Sequence[cp.Variable] = ()) -> Reading:
        """As a minimisation. `norms` stand for a ‖w‖² each, beside those of the functions."""
        declared = self._declared
        objective = self.read(declared.objective.expr)
        if isinstance(declared.objective, cp.Maximize):
            objective = objective.times(-1.0)
        for position, constraint in enumerate(declared.constraints):
            self._constraint(constraint, constraint.label or f"constraint {position}")
        if self._atoms:
            for part in (declared.objective, *declared.constraints):
                if not part.is_dcp():
                    refuse(part, "is not convex by cvxpy's rules")

        terms = Affine.stack(self._terms).canonical()
        cost = objective.canonical().adjoint(np.ones(1), self._width)
        sizes = [block.size for block in self._constraints]
        lower, upper = np.repeat(self._lower, sizes), np.full(terms.size, np.inf)
        curvature, in_terms = np.zeros(terms.size), np.bincount(terms.columns, minlength=len(cost))

        def take_weight(block: Block) -> Array:
            weight = cost[block.span].copy()
            if in_terms[block.start]:  # cvxpy takes ‖w‖² for linear, so its rules say nothing.
                rows, _, entries, _ = terms.entries(terms.columns == block.start)
                if norms or (entries < 0).any() or lower[rows].any():
                    refuse(block.name, "is bounded from below, or stands in an atom but a maximum")
            if (weight < 0).any():
                refuse(block.name, "has the wrong sign in the objective, which is then not convex")
            cost[block.span] = 0
            return weight

        squares = []
        for square, term in self._squares:
            if in_terms[square.span].any():
                own = (np.arange(block.start, block.span.stop) for block in (term, square))
                self._curves.append(Curve(curves.Power(2), *own))
                continue
            squares.append((square, term))
            weight = take_weight(square)
            curvature[term.span] = 0.5 / np.where(weight > 0, weight, 1.0)
            lower[term.span][weight == 0] = upper[term.span][weight == 0] = 0
        ridges = {
            norm2.id: 2 * float(take_weight(self._columns[norm2.id])[0])
            for norm2 in (*norms, *(f.norm2 for f in self._functions))
            if norm2.id in self._columns
        }
        if not np.isfinite(np.hstack([terms.values, cost, curvature, *ridges.values()])).all():
            refuse("A coefficient", "is NaN or infinite")
        vacuous = (terms.offset == -np.inf) & (lower == 0)
        upper[vacuous] = terms.offset[vacuous] = 0
        if not np.isfinite(terms.offset).all():
            refuse("A constant", "is NaN or infinite")
        names = _unique(self._variables), _unique(self._constraints), np.arange(terms.size)
        problem = Problem(terms, lower, upper, curvature, cost, float(objective.offset[0]), *names)
        problem = with_curves(problem, self._curves) if self._curves else problem
        places = self._columns, self._rows, self._domains
        rules, roots = tuple(self._rules), tuple(self._roots)
        atoms = tuple(self._atoms)
        return Reading(declared, problem, *places, ridges, rules, roots, tuple(squares), atoms)

    def _atom(self, e: Any) -> Affine:
        x, name = e.args[0], e.label or type(e).__name__
        if isinstance(e, cp.maximum | cp.minimum):
            sign = 1.0 if isinstance(e, cp.maximum) else -1.0
            pieces = [self._broadcast(part, e.shape).times(sign) for part in e.args]
            return self._maximum(name, e.shape, pieces).times(sign)
        if isinstance(e, cp.abs) and isinstance(x, cp.Variable) and x.id in self._lengths:
            length = self.read(x)
            self._rules.append((self._columns[x.id], lambda z: np.abs(length(z))))
            return length
        if isinstance(e, cp.abs):
            return self._abs(name, self.read(x), e.shape)
        if isinstance(e, cp.max) and e.size == 1 and isinstance(x, cp.abs | cp.maximum):
            return self._largest_piece(x, e.shape)
        if isinstance(e, cp.max | cp.min):
            sign = 1.0 if isinstance(e, cp.max) else -1.0
            piece = self.read(x).times(sign)
            top, owner = self._new_columns(name, e.shape), owners(x.shape, e.axis)
            self._term(name, x.shape, piece.minus(top.take(owner)), 0.0, hidden=True)
            return top.times(sign)
        if isinstance(e, cp.norm1 | cp.norm_inf):
            reduce = cp.sum if isinstance(e, cp.norm1) else cp.max
            return self.read(reduce(cp.abs(x), axis=e.axis, keepdims=e.keepdims))
        if isinstance(e, cp.sum_largest):
            if e.size > 1:
                refuse(e, "has an axis; write k * t + sum(pos(x - t), axis) with a variable t")
            return self._sum_largest(name, x, min(float(e.k), x.size))
        if isinstance(e, HuberAtom):
            inner, limit = self.read(x), float(number(e.M))
            core = self._auxiliary("huber", e.shape, lambda z: np.clip(inner(z), -limit, limit))
            tail = self._abs("abs", inner.minus(core), e.shape).times(2 * limit)
            return Affine.sum_of([self._square(core, e.shape), tail])
        if isinstance(e, Power) and number(e.p) == 1:
            return self.read(x)
        if isinstance(e, Power) and number(e.p) == 2:
            if isinstance(x, Pnorm) and x.p == 2 and x.size == 1:
                return self.read(cp.sum_squares(x.args[0]))
            return self._square(self.read(x), e.shape)
        if isinstance(e, cp.quad_over_lin) and e.args[1].is_constant():
            squares = cp.sum(cp.square(x), axis=e.axis, keepdims=e.keepdims)
            return self.read(squares / e.args[1])
        if isinstance(e, QuadForm) and e.args[1].is_constant():
            sign = 1.0 if e.is_atom_convex() else -1.0
            if (R := root(sign * number(e.args[1]))) is None:
                refuse(e, "has an indefinite matrix, so it is not convex")
            self._roots.append((R, sign * e.args[1]))
            roots = self.read(x).after(R)
            return self._square(roots, (roots.size,)).total().times(sign)
        return self._curved_atom(e, x)

    def _variable(self, variable: Any) -> Affine:
        name, shape = variable.name(), variable.shape
        attributes = {key for key, value in variable.attributes.items() if value}
        if attributes - _LINEAR_ATTRIBUTES:
            kinds = ", ".join(sorted(attributes - _LINEAR_ATTRIBUTES)).replace(
                "SD", "SD (semidefinite)"
            )
            refuse(f"The variable {name}", f"is {kinds}, which svmqp cannot solve")
        own = self._new_columns(name, shape, hidden=variable.id in self._hidden)
        self._columns[variable.id], first = self._variables[-1], len(self._constraints)
        if attributes & {"nonneg", "pos"}:
            self._term(f"{name} >= 0", shape, own.times(-1.0), 0.0)
        if attributes & {"nonpos", "neg"}:
            self._term(f"{name} <= 0", shape, own, 0.0)
        if "symmetric" in attributes:
            skew = own.minus(own.take(positions(shape).swapaxes(-1, -2).ravel(order="F")))
            self._term(f"{name} symmetric", shape, skew, -np.inf, hidden=True)
        if attributes & {"diag", "sparsity"}:
            zero = np.ones(shape)
            zero[np.diag_indices(shape[0]) if "diag" in attributes else variable.sparse_idx] = 0
            outside = own.times(flat(zero, shape))
            self._term(f"{name} pattern", shape, outside, -np.inf, hidden=True)
        for bound, sign in zip(variable.bounds or (), (-1, 1), strict=False):
            limit = flat(number(bound) if isinstance(bound, cp.Expression) else bound, shape)
            if np.isfinite(limit).any():
                label = f"{name} {'lower' if sign < 0 else 'upper'} bound"
                self._term(label, shape, own._replace(offset=-limit).times(sign), 0.0)
        if domain := self._constraints[first:]:
            self._domains[variable.id] = domain
        return own

    def _maximum(self, name: str, shape: Shape, pieces: list[Affine]) -> Affine:
        top = self._new_columns(name, shape)
        for piece in pieces:
            self._term(name, shape, piece.minus(top), 0.0, hidden=True)
        return top

    def _largest_piece(self, x: Any, shape: Shape) -> Affine:
        """The largest entry of an `abs` or a `maximum`, with no variable for each entry."""
        pieces = [self.read(part.args[0] if type(part) is Promote else part) for part in x.args]
        if isinstance(x, cp.abs):
            pieces.append(pieces[0].times(-1.0))
        top = self._new_columns("max", shape)
        for piece in pieces:
            excess = piece.minus(top.take(np.zeros(piece.size, np.intp)))
            self._term("max", (piece.size,), excess, 0.0, hidden=True)
        return top

    def _pieces(self, e: Any, shape: Shape) -> list[Affine]:
        """Affine maps whose largest is e, entry by entry."""
        if isinstance(e, cp.maximum):
            return [piece for part in e.args for piece in self._pieces(part, shape)]
        if isinstance(e, cp.abs):
            inner = self._broadcast(e.args[0], shape)
            return [inner, inner.times(-1.0), Affine.constant(np.zeros(inner.size))]
        unknown = [part for part in e.args if not part.is_constant()]
        if type(e) in (AddExpression, cp.multiply) and len(unknown) == 1 and not e.is_affine():
            known = [self._broadcast(part, shape) for part in e.args if part.is_constant()]
            if type(e) is AddExpression:
                return [Affine.sum_of([own, *known]) for own in self._pieces(unknown[0], shape)]
            if (known[0].offset >= 0).all():
                return [own.times(known[0].offset) for own in self._pieces(unknown[0], shape)]
        return [self._broadcast(e, shape)]

    def _sum_largest(self, name: str, x: Any, k: float) -> Affine:
        """The least k·cut + Σ pos(x − cut). A floor under all of x is one under the cut instead,
        so that a loss inside needs no variable of its own, and the dual stays a box."""
        pieces = self._pieces(x, x.shape)
        level = [not len(piece.rows) and not np.ptp(piece.offset) for piece in pieces]
        floor = max((p.offset[0] for p in compress(pieces, level)), default=-np.inf)
        rank, whole = int(np.ceil(k)), pieces
        cut = self._auxiliary(
            name, (), lambda z: np.sort(np.max([p(z) for p in whole], 0))[[-rank]]
        )
        pieces = [p for p, fixed in zip(whole, level, strict=True) if not fixed] or whole
        both, zero = Affine.sum_of(pieces).canonical(), Affine.constant(np.zeros(x.size))
        # Of two pieces such as r and −r, at most one is above the cut.
        apart = len(pieces) == 2 and not len(both.rows) and (both.offset <= 2 * floor).all()
        excess = [piece.minus(cut.take(np.zeros(x.size, np.intp))) for piece in pieces]
        groups = [[own] for own in excess] if apart else [excess]
        over = [self._maximum(name, x.shape, [*own, zero]).total() for own in groups]
        if floor > -np.inf:
            self._term(name, (), Affine.constant(np.array([floor])).minus(cut), 0.0, hidden=True)
        return Affine.sum_of([*over, cut.times(k)])

    def _abs(self, name: str, inner: Affine, shape: Shape) -> Affine:
        return self._maximum(name, shape, [inner, inner.times(-1.0)])

    def _square(self, inner: Affine, shape: Shape) -> Affine:
        """A stand-in whose cost, once the objective is read, becomes the term's curvature."""
        own = self._new_columns("A square", shape)
        term = self._term("square", shape, inner, -np.inf, hidden=True)
        self._squares.append((self._variables[-1], term))
        return own

    def _constraint(self, constraint: Any, name: str) -> None:
        if not isinstance(constraint, Equality | Zero | Inequality | NonPos | NonNeg | SOC):
            kind = type(constraint).__name__.replace("PSD", "semidefinite")
            refuse(constraint, f"is a constraint of the kind {kind}, which svmqp cannot solve")
        residual = self.read(expression := stated(constraint))
        residual = residual.times(-1.0) if isinstance(constraint, NonNeg) else residual
        lower = -np.inf if isinstance(constraint, Equality | Zero) else 0.0
        self._rows[constraint.id] = self._term(name, expression.shape, residual, lower)
