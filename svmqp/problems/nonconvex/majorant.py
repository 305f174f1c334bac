"""Replaces each atom whose curvature is wrong for its place by its tangent.

The objective, and the left side of each constraint h ≤ 0, gets a convex bound from above. Going
down its tree, an argument needs a bound on the same side if the atom increases in it, and on the
other side if it decreases. A convex atom can be its own bound from above, and a concave one from
below. On its other side, the bound is its tangent.

So the convex problem's objective is at least the true one, and its feasible points are truly
feasible. Where the tangents touch, both problems have the same KKT conditions.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NoReturn, TypeAlias

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.affine.binary_operators import DivExpression, MulExpression
from cvxpy.atoms.elementwise.huber import HuberAtom
from cvxpy.atoms.elementwise.power import Power
from cvxpy.atoms.pnorm import Pnorm
from cvxpy.constraints import SOC, Equality, Inequality, NonNeg, NonPos, Zero
from scipy import sparse

from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems.declarations.affine_expressions import constant_value, stated
from svmqp.problems.declarations.convexity_rules import with_magnitudes
from svmqp.problems.declarations.placeholders import FunctionPlaceholder
from svmqp.problems.declarations.refusals import as_typed
from svmqp.problems.nonconvex.tangents import (
    GENERIC,
    Tangent,
    Tangents,
    generic_tangent,
    is_even_power,
)

ABOVE = 1
"""The side of a convex bound. A concave bound is on the side −ABOVE."""
EVEN_ATOMS = cp.abs, cp.norm1, cp.norm_inf, Pnorm, Power, HuberAtom, cp.quad_over_lin
"""Where these are not monotone in their first argument, they depend on its magnitude alone."""
LONGEST_QUOTE = 100

TangentOf: TypeAlias = Callable[[Any], Tangent]
"""Gives the tangent of an atom, or of the variable that stands for a power of ‖w‖."""


class NonconvexProblem:
    """A primal as its formulation declared it, on the placeholders `functions`."""

    def __init__(self, declared: cp.Problem, functions: Sequence[FunctionPlaceholder]) -> None:
        """Number the primal's nonlinear atoms, and collect its nonlinear constraints."""
        self.objective = with_magnitudes(declared.objective).expr
        self.sign = -1 if isinstance(declared.objective, cp.Maximize) else 1
        """sign·objective is minimised."""
        self.constraints = list(declared.constraints)
        self.functions = functions
        self.norms = {id(norm): (f, power) for f in functions for norm, power in f.norms}
        """cvxpy takes these variables for linear, but they are convex functions of w."""
        self.atoms: list[Any] = []
        """Those that are not affine, in an order that is the same in every call of the primal."""
        self.numbers: dict[int, int] = {}
        """Each one's place among them, by its `id`."""
        self._is_affine: dict[int, bool] = {}
        self._survey(self.objective)

        self.residuals: dict[int, Any] = {}
        """The h of each nonlinear constraint h ≤ 0 or h = 0, by its position."""
        for position, constraint in enumerate(self.constraints):
            if isinstance(constraint, Equality | Zero | Inequality | NonPos | NonNeg | SOC):
                h = with_magnitudes(stated(constraint))
                h = -h if isinstance(constraint, NonNeg) else h
                if not self._survey(h):
                    self.residuals[position] = h

        self.equalities: dict[int, int] = {}
        """For each nonlinear equality, the sign s for which s·h ≤ 0 is tried first."""
        for position, h in self.residuals.items():
            if isinstance(self.constraints[position], Equality | Zero):
                is_concave = Majorant(self, GENERIC).bound(h, -ABOVE) is h
                self.equalities[position] = -1 if is_concave else 1

    def _survey(self, e: Any) -> bool:
        """Number the atoms in e, and return whether it is affine in w and the variables."""
        if id(e) not in self._is_affine:
            affine = id(e) not in self.norms
            if e.args and not e.is_constant():
                affine_arguments = [self._survey(argument) for argument in e.args]
                affine = all(affine_arguments) and e.is_affine()
            if not (affine or isinstance(e, AffAtom)):
                self.numbers[id(e)] = len(self.atoms)
                self.atoms.append(e)
            self._is_affine[id(e)] = affine
        return self._is_affine[id(e)]

    def is_affine(self, e: Any) -> bool:
        return self._is_affine[id(e)]

    def is_norm_of_w(self, e: Any) -> bool:
        """Whether e is an `f.norm`, which is `abs` of the variable that stands for ‖w‖."""
        if not (isinstance(e, cp.abs) and id(e.args[0]) in self.norms):
            return False
        _, power = self.norms[id(e.args[0])]
        return power == 1


class Majorant:
    """Builds the convex problem. Atoms that `tangents` lacks get theirs from `tangent_of`."""

    def __init__(
        self, source: NonconvexProblem, tangents: Tangents, tangent_of: TangentOf | None = None
    ) -> None:
        self._source = source
        self._given = tangents
        self._tangent_of = tangent_of or self._generic_tangent
        self._used: dict[int, Tangent] = {}
        self._bounds: dict[tuple[int, int], Any] = {}
        self._domains: list[Any] = []
        # A printed statement shows the tangents' arrays by these names.
        self._slope_names = ("σ" + "′" * primes for primes in count())
        self._offset_names = ("δ" + "′" * primes for primes in count())
        self.constrained = False
        """Whether some constraint has a tangent in it."""

    @property
    def tangents(self) -> Tangents:
        """All that `problem` has used."""
        return replace(self._given, by_atom=dict(self._used))

    def tangents_like(self, other: Tangents) -> Tangents:
        """The tangents of the atoms that `other` has, with no problem built."""
        for number in other.by_atom:
            self._tangent(self._source.atoms[number])
        return self.tangents

    def problem(self) -> cp.Problem:
        """Build the convex problem, with a bound for the objective and for each constraint."""
        source = self._source
        objective = self.bound(source.objective, source.sign * ABOVE)
        constraints = []
        for position, constraint in enumerate(source.constraints):
            h = source.residuals.get(position)
            upper: Any = h if h is None else self._constraint_bound(position, h)
            if upper is h and position not in source.equalities:
                constraints.append(constraint)
                continue
            self.constrained |= upper is not h
            if self._given.penalty is None or upper is h:
                constraints.append((upper <= 0).set_label(constraint.label))
            else:
                objective = objective + source.sign * self._given.penalty * cp.sum(cp.pos(upper))
        sense = cp.Minimize if source.sign > 0 else cp.Maximize
        return cp.Problem(sense(objective), constraints + self._domains)

    def _constraint_bound(self, position: int, h: Any) -> Any:
        """The convex bound on h or, for an equality, on ±h."""
        if position not in self._source.equalities:
            return self.bound(h, ABOVE)
        signs = equality_signs(self._source, self._given.reversed, position)
        if (signs > 0).all():
            return self.bound(h, ABOVE)
        return self._scaled(cp.Constant(signs), h, ABOVE)

    def bound(self, e: Any, side: int) -> Any:
        """A convex bound on e from `ABOVE`, or a concave one from below; e itself if it is one."""
        if self._source.is_affine(e):
            return e
        if (id(e), side) not in self._bounds:
            self._bounds[id(e), side] = self._new_bound(e, side)
        return self._bounds[id(e), side]

    def _new_bound(self, e: Any, side: int) -> Any:
        """Compute `bound` for an expression that is not affine.

        Its top atom stays if its curvature suits this side, and otherwise gives way to its tangent.
        """
        if id(e) in self._source.norms:
            return e if side == ABOVE else self._norm_tangent(e)
        if self._source.is_norm_of_w(e):
            return e if side == ABOVE else self.bound(e.args[0], side)
        if not (e.is_atom_convex() or e.is_atom_concave()):
            _refuse_shapeless(e)
        if isinstance(e, MulExpression | DivExpression):
            return self._product(e, side)
        suits = e.is_atom_convex() if side == ABOVE else e.is_atom_concave()
        return self._composition(e, side) if suits else self._atom_tangent(e, side)

    # Atoms that stay.

    def _composition(self, e: Any, side: int) -> Any:
        """The atom, with each argument bounded on the side that moves it to this side."""
        arguments = []
        for place, argument in enumerate(e.args):
            monotone = e.is_incr(place) or e.is_decr(place)
            even = place == 0 and _is_even(e)
            if self._source.is_affine(argument):
                arguments.append(argument)
            elif even:
                arguments.append(self._magnitude(argument))
            elif monotone:
                arguments.append(self.bound(argument, side if e.is_incr(place) else -side))
            else:
                raise DeclarationError(
                    f"{quoted(e)} neither rises nor falls with {quoted(argument)}, which is not "
                    "linear. Give that part a variable of its own, and a constraint that sets it."
                )
        return _rebuilt(e, arguments)

    def _magnitude(self, u: Any) -> Any:
        """A bound on |u| from above, or on −|u| from below, whose sign cvxpy can see."""
        if u.is_nonneg():
            upper = self.bound(u, ABOVE)
            return upper if upper.is_nonneg() else cp.pos(upper)
        if u.is_nonpos():
            lower = self.bound(u, -ABOVE)
            return lower if lower.is_nonpos() else cp.neg(lower)
        return cp.maximum(self.bound(u, ABOVE), -self.bound(u, -ABOVE), 0)

    def _product(self, e: Any, side: int) -> Any:
        """A constant times u. Its positive and its negative entries need opposite bounds on u."""
        place = 1 if e.args[0].is_constant() else 0
        u = e.args[place]
        factor = e.args[1 - place]
        if isinstance(e, DivExpression) and not (factor.is_nonneg() or factor.is_nonpos()):
            return self._scaled(1 / factor, u, side)

        def times(constant: Any, bound: Any) -> Any:
            return _rebuilt(e, [constant, bound] if place else [bound, constant])

        return self._scaled(factor, u, side, times)

    def _scaled(self, factor: Any, u: Any, side: int, times: Any = cp.multiply) -> Any:
        """A bound on times(factor, u), for a constant factor whose entries may have either sign."""
        if self._source.is_affine(u) or factor.is_nonneg():
            return times(factor, self.bound(u, side))
        if factor.is_nonpos():
            return times(factor, self.bound(u, -side))
        value = constant_value(factor)
        if not abs(value).max():
            return times(cp.Constant(value), self.bound(u, side))
        parts = []
        for sign, clip in ((1, cp.maximum), (-1, cp.minimum)):
            if (sign * value).max() <= 0:
                continue
            if sparse.issparse(value):
                part = cp.Constant((value + sign * abs(value)) / 2)
            else:
                part = clip(factor, 0)
            parts.append(times(part, self.bound(u, sign * side)))
        return sum(parts[1:], parts[0])

    # Atoms that give way to their tangent.

    def _tangent(self, e: Any) -> Tangent:
        """The tangent of the atom e: the given one if there is one, or else a new one, kept."""
        number = self._source.numbers[id(e)]
        if number not in self._used:
            self._used[number] = self._given.by_atom.get(number) or self._tangent_of(e)
        return self._used[number]

    def _generic_tangent(self, e: Any) -> Tangent:
        return Tangent(()) if id(e) in self._source.norms else generic_tangent(e)

    def _atom_tangent(self, e: Any, side: int) -> Any:
        """Replace the atom by offset + Σ slope·argument, with each product bounded on this side."""
        slopes, offset, _ = self._tangent(e)
        parts = [] if offset is None else [cp.Constant(offset, name=next(self._offset_names))]
        for slope, argument in zip(slopes, e.args, strict=True):
            if argument.is_constant() and not (slope.any() and np.any(argument.value)):
                continue
            named = cp.Constant(slope, name=next(self._slope_names))
            part = self._scaled(named, argument, side)
            if part.shape != e.shape:
                part = _in_shape(part, e)
            parts.append(part)
        if offset is not None:
            self._keep_domain(e)
        bound = sum(parts[1:], parts[0])
        return bound.set_label(e.label) if e.label else bound

    def _keep_domain(self, e: Any) -> None:
        """Hold the atom's arguments in its domain, since its tangent is defined outside it too.

        Each limit is a lower one, and at most zero: u ≥ 0 for log(u), and u ≥ −1 for log1p(u).
        """
        label = type(e).__name__.removesuffix("Approx").lower() + " domain"
        for place, u in enumerate(e.args):
            if u.is_constant() or u.is_nonneg() or (place == 0 and _is_even(e)):
                continue
            unknown = cp.Variable(u.shape)
            for limit in e.copy([*e.args[:place], unknown, *e.args[place + 1 :]]).domain:
                on_unknown = any(variable is unknown for variable in limit.variables())
                if on_unknown and isinstance(limit, Inequality):
                    on_bound = limit.tree_copy({id(unknown): self.bound(u, -ABOVE)})
                    self._domains.append(on_bound.set_label(label))

    def _norm_tangent(self, norm: Any) -> Any:
        """The tangent of ‖w‖ᵖ is a multiple of ⟨w⁰, w⟩, plus a constant."""
        f, _ = self._source.norms[id(norm)]
        variables = [f.w] if f.rows.linear else f.at_points
        slopes, offset, _ = self._tangent(norm)
        bound = cp.Constant(0.0 if offset is None else offset, name=next(self._offset_names))
        for slope, variable in zip(slopes, variables, strict=False):  # A generic one has none.
            named = cp.Constant(slope, name=next(self._slope_names))
            bound = bound + cp.sum(cp.multiply(named, variable))
        return bound


def equality_signs(source: NonconvexProblem, reversed: Mapping[int, Array], position: int) -> Array:
    """The s of the inequality s·h ≤ 0 that holds each entry of a nonlinear equality h = 0."""
    marks = reversed.get(position, np.zeros(source.residuals[position].shape, bool))
    return np.asarray(np.where(marks, -1.0, 1.0) * source.equalities[position])


def convexified(declared: cp.Problem, functions: Sequence[Any], tangents: Tangents | None) -> Any:
    """The convex problem that the tangents make of any call of a primal; with none, the primal."""
    if tangents is None:
        return declared
    return Majorant(NonconvexProblem(declared, functions), tangents).problem()


def nonconvex_hint(declared: cp.Problem, functions: Sequence[Any]) -> str:
    """What to add to the error for a primal that `convex = False` would allow; otherwise ""."""
    try:
        source = NonconvexProblem(declared, functions)
        majorant = Majorant(source, GENERIC)
        majorant.problem()
    except DeclarationError:
        return ""
    if majorant.tangents.by_atom:
        atom = source.atoms[min(majorant.tangents.by_atom)]
        curvature = "convex" if id(atom) in source.norms or atom.is_atom_convex() else "concave"
        fault = f"Here {quoted(atom)} is {curvature}, which is wrong for its place"
    elif source.equalities:
        fault = f"Here {quoted(source.constraints[min(source.equalities)])} is not linear"
    else:
        return ""
    return (
        f" {fault}. If that is no slip, such as a wrong sign, put `convex = False` in the class "
        "to get a stationary point."
    )


def quoted(e: Any) -> str:
    """An expression as a message shows it: on one short line, and without its arrays of data."""
    text = as_typed(e)
    return text if len(text) <= LONGEST_QUOTE else text[: LONGEST_QUOTE - 3] + "..."


def _is_even(e: Any) -> bool:
    """Whether the atom is convex, and depends only on the magnitudes of its first argument."""
    if isinstance(e, Power):
        return is_even_power(e)
    return isinstance(e, EVEN_ATOMS) and bool(e.is_atom_convex())


def _rebuilt(e: Any, arguments: list[Any]) -> Any:
    """The atom on these arguments; the same object if they are its own."""
    if all(new is old for new, old in zip(arguments, e.args, strict=True)):
        return e
    copy = e.copy(arguments)
    return copy.set_label(e.label) if e.label else copy


def _in_shape(part: Any, atom: Any) -> Any:
    """slope ⊙ u, summed along the axis that the atom reduces, or broadcast if it reduces none."""
    if part.size < atom.size:
        return cp.broadcast_to(part, atom.shape)
    total = cp.sum(part, axis=getattr(atom, "axis", None))
    return total if total.shape == atom.shape else cp.reshape(total, atom.shape, order="F")


def _refuse_shapeless(e: Any) -> NoReturn:
    if isinstance(e, AffAtom):
        left, right = (quoted(argument) for argument in e.args[:2])
        verb = "divides" if isinstance(e, DivExpression) else "multiplies"
        raise DeclarationError(
            f"The primal {verb} {left} by {right}. A product of unknowns is neither convex nor "
            "concave, so convex = False does not cover it. Write a·b as "
            "(square(a + b) − square(a − b))/4, or make one factor a parameter."
        )
    raise DeclarationError(
        f"{quoted(e)} is neither convex nor concave, so convex = False does not cover it. Write it "
        "as the difference of two convex terms."
    )
