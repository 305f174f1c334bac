"""Replaces each atom that is not affine by a variable, with constraints or a curve to define it.

    piecewise linear    a variable t, and piece ≤ t for each piece
    a loss or a norm    a stand-in, and a `ConvexTerm`

Every other atom is rewritten in those. A concave atom is minus a convex one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.affine.binary_operators import DivExpression, MulExpression
from cvxpy.atoms.affine.sum import Sum
from cvxpy.atoms.elementwise.huber import HuberAtom
from cvxpy.atoms.elementwise.power import Power
from cvxpy.atoms.pnorm import Pnorm
from cvxpy.atoms.quad_form import QuadForm
from scipy import sparse
from sympy import Expr

from svmqp.errors import DeclarationError
from svmqp.problems.declarations.quadratic_forms import root
from svmqp.statements import curves
from svmqp.statements.expressions import ExpressionReader, given_name, new_slots
from svmqp.statements.notation import ONE, Domain, Over, Role, Tensor, number
from svmqp.statements.terms import simplified
from svmqp.statements.vocabulary import Vocabulary
from svmqp.statements.wiring import Slot, Wired


class WiredConstraint(NamedTuple):
    """smaller ≤ larger or smaller = larger, as the two operands of `sides`."""

    name: str
    sides: Wired
    is_equality: bool = False
    atom: Wired | None = None
    """The variable that it defines, if it was made for an atom."""


class WiredCurve(NamedTuple):
    """A curve whose stand-in, argument and setting are the operands of `parts`."""

    name: str
    kind: type[curves.ConvexTerm]
    parts: Wired
    is_one_sided: bool
    exponent: float


def no_statement(what: str) -> NoReturn:
    raise DeclarationError(
        f"derive_dual has no formula for the dual of {what}. It takes linear, piecewise linear and "
        "squared terms, logistic, exp, log_sum_exp, power, inv_pos, norm2 and quad_over_lin."
    )


def _kind(e: Any) -> str:
    return type(e).__name__.removesuffix("Approx")


def _name(e: Any, default: str = "") -> str:
    return str(e.label or default or _kind(e))


def _kept_shape(e: Any) -> tuple[int, ...]:
    """The shape of a reduction's result, with a 1 for each axis that it reduces."""
    return tuple(np.sum(np.zeros(e.args[0].shape), axis=e.axis, keepdims=True).shape)


def _is_zero(e: Any) -> bool:
    """Whether it is the constant 0, whatever the parameters are."""
    has_parameters = any(getattr(leaf, "sources", None) for leaf in e.constants())
    return e.is_constant() and not (has_parameters or e.parameters() or np.any(e.value))


class AtomReader(ExpressionReader):
    """Collects the constraints and curves of a declaration's atoms.

    Attributes:
        comparisons: The constraints, with those that define the atoms' variables.
        definitions: The curves, each after those inside it.
    """

    def __init__(self, vocabulary: Vocabulary, placeholders: Sequence[Any]) -> None:
        super().__init__(vocabulary)
        self.comparisons: list[WiredConstraint] = []
        self.definitions: list[WiredCurve] = []
        self._by_weights = {id(f.weights): f for f in placeholders if f.weights is not None}
        self._lengths = {id(f.length) for f in placeholders if f.length is not None}

    def compare(self, name: str, smaller: Any, larger: Any, **options: Any) -> None:
        """Add the constraint smaller ≤ larger, except where a bound is infinite."""
        smaller, larger = map(cp.Expression.cast_to_const, (smaller, larger))
        shape = np.broadcast_shapes(smaller.shape, larger.shape)
        finite = np.ones(shape, bool)
        for side in (smaller, larger):
            if side.is_constant() and not sparse.issparse(side.value):
                finite &= np.isfinite(side.value)
        if not finite.any():
            return
        if not finite.all():
            smaller, larger = (self._where_finite(side, finite) for side in (smaller, larger))
        self.comparisons.append(
            WiredConstraint(name, self.side_by_side(smaller, larger), **options)
        )

    def _where_finite(self, side: Any, finite: Any) -> cp.Expression:
        if side.is_constant() and not np.isfinite(side.value).all():
            return cp.Constant(np.broadcast_to(self.value(side), finite.shape)[finite])
        return cp.broadcast_to(side, finite.shape)[finite]

    def _variable(self, variable: Any) -> Wired:
        wired = self._add_variable(variable, title=given_name(variable))
        self._add_attributes(variable)
        return wired

    def _add_variable(self, variable: Any, **names: str) -> Wired:
        choices = "ξζχψ" if variable.size > 1 else "ρtστ"
        wired = self.tensor(new_slots(variable.shape), Role.VARIABLE, choices=choices, **names)
        self.variables.append(wired)
        return self.register(variable, wired)

    def _add_attributes(self, variable: Any) -> None:
        name = variable.name()
        attributes = {key for key, value in variable.attributes.items() if value}
        for other in sorted(attributes - {"nonneg", "pos", "nonpos", "neg", "bounds"}):
            if other == "symmetric":
                self.compare(f"{name} symmetric", variable, variable.T, is_equality=True)
            elif other in ("diag", "sparsity"):
                outside = np.ones(variable.shape, bool)
                diagonal = np.diag_indices(variable.shape[0])
                outside[diagonal if other == "diag" else variable.sparse_idx] = False
                self.compare(f"{name} pattern", variable[outside], 0, is_equality=True)
            else:
                no_statement(f"the {other} variable {name}")
        if attributes & {"nonneg", "pos"}:
            self.compare(f"{name} >= 0", 0, variable)
        if attributes & {"nonpos", "neg"}:
            self.compare(f"{name} <= 0", variable, 0)
        if variable.bounds:
            self.compare(f"{name} lower bound", variable.bounds[0], variable)
            self.compare(f"{name} upper bound", variable, variable.bounds[1])

    def _lowered(self, e: Any) -> cp.Expression | None:
        if isinstance(e, AffAtom):
            return self._in_usual_terms(e)
        readers = (
            (cp.maximum | cp.minimum | cp.abs, self._read_maximum),
            (cp.max | cp.min, self._read_max),
            (cp.norm1 | cp.norm_inf, self._read_polyhedral_norm),
            (cp.sum_largest, self._read_sum_largest),
            (HuberAtom, self._read_huber),
            (Power, self._read_power),
            (cp.quad_over_lin, self._read_quad_over_lin),
            (QuadForm, self._read_quad_form),
            (cp.logistic | cp.exp, self._read_smooth_loss),
            (cp.log_sum_exp, self._read_log_sum_exp),
            (Pnorm, self._read_pnorm),
        )
        for kind, read in readers:
            if isinstance(e, kind):
                return read(e)
        no_statement(_kind(e))

    def _in_usual_terms(self, e: Any) -> cp.Expression | None:
        """Σwⱼ² as `f.norm2`, X·w as `f.values`, and a mean with its count."""
        x = e.args[0]
        if type(e) is Sum and e.size == 1 and isinstance(x, Power) and x.p.value == 2:
            f = self._by_weights.get(id(x.args[0]))
            return None if f is None else f.norm2
        if type(e) is MulExpression and id(e.args[1]) in self._by_weights:
            f = self._by_weights[id(e.args[1])]
            points = f.rows.points
            is_points = x.is_constant() and x.shape == points.shape
            return f.values if is_points and not (x.value != points).sum() else None
        if type(e) is DivExpression and type(x) is Sum and type(e.args[1]) is cp.Constant:
            is_mean = x.size == e.size == 1 and x.args[0].size == e.args[1].value > 2
            return x / self._count_of(x.args[0]) if is_mean else None
        return None

    def _count_of(self, x: Any) -> cp.Expression:
        """The number of x's entries, which is printed as n or n₊ if they are rows."""
        slots = self.read(x).slots

        def make(_: Domain) -> Expr:
            domain = self.wiring.domain(slots)
            count = simplified(domain.total(ONE))
            on_rows = all(index.axis is self.vocabulary.rows for index in domain.indices)
            return count if on_rows and not count.has(Over) else number(x.size)

        count = cp.Parameter(value=x.size)
        self.register(count, Wired([], make=make))
        return count

    # What atoms are made of.

    def _is_two_sided(self, e: Any) -> bool:
        """Whether e is |u|, for an affine u that is no `f.norm`. Any other u has a known sign."""
        if not isinstance(e, cp.abs):
            return False
        return e.args[0].is_affine() and id(e.args[0]) not in self._lengths

    def _auxiliary(self, name: str, shape: tuple[int, ...]) -> cp.Variable:
        variable = cp.Variable(shape)
        self._add_variable(variable, label=name)
        return variable

    def _bound_on(self, name: str, shape: tuple[int, ...], pieces: Sequence[Any]) -> cp.Variable:
        """A new variable that is at least each piece."""
        t = self._auxiliary(name, shape)
        for piece in pieces:
            self.compare(name, piece, t, atom=self.read(t))
        return t

    def _curve(
        self,
        kind: type[curves.ConvexTerm],
        name: str,
        argument: Any,
        setting: Any = 0,
        is_one_sided: bool = False,
        shape: tuple[int, ...] | None = None,
    ) -> cp.Variable:
        """The stand-in of a new curve."""
        setting = cp.Expression.cast_to_const(setting)
        stand_in = cp.Variable(argument.shape if shape is None else shape)
        self.register(stand_in, self.tensor(new_slots(stand_in.shape), Role.VARIABLE))
        parts = self.side_by_side(stand_in, argument, setting)
        exponent = float(setting.value) if kind is curves.Power else 2.0
        self.definitions.append(WiredCurve(name, kind, parts, is_one_sided, exponent))
        return stand_in

    def _even_curve(
        self, kind: type[curves.ConvexTerm], name: str, x: Any, setting: Any
    ) -> cp.Variable:
        """The same for an h of |x|. An `abs` or a `pos` in x becomes part of h."""
        if self._is_two_sided(x):
            return self._curve(kind, name, x.args[0], setting)
        if isinstance(x, cp.maximum) and len(x.args) == 2:
            others = [part for part in x.args if not _is_zero(part)]
            if len(others) == 1 and others[0].shape == x.shape:
                return self._curve(kind, name, others[0], setting, is_one_sided=True)
        if x.is_affine():
            return self._curve(kind, name, x, setting)
        return self._curve(kind, name, -x if x.is_nonpos() else x, setting, is_one_sided=True)

    # Piecewise linear atoms.

    def _pieces(self, e: Any) -> list[Any]:
        """Expressions whose maximum is e, entry by entry."""
        if isinstance(e, cp.maximum):
            return [piece for part in e.args for piece in self._pieces(part)]
        if self._is_two_sided(e):
            return [e.args[0], -e.args[0]]
        # Adding a constant, or multiplying by one that is not negative, commutes with a maximum.
        varying = [part for part in e.args if not part.is_constant()]
        if type(e) in (AddExpression, cp.multiply) and len(varying) == 1 and not e.is_affine():
            constants = [part for part in e.args if part.is_constant()]
            if type(e) is AddExpression:
                return [sum(constants, piece) for piece in self._pieces(varying[0])]
            if constants[0].is_nonneg():
                pieces = self._pieces(varying[0])
                return [x if _is_zero(x) else cp.multiply(constants[0], x) for x in pieces]
        return [e]

    def _read_maximum(self, e: Any) -> cp.Expression:
        if isinstance(e, cp.minimum):
            return -self._bound_on(_name(e), e.shape, [-part for part in e.args])
        x = e.args[0]
        if isinstance(e, cp.abs) and not self._is_two_sided(e):
            return -x if x.is_nonpos() else x
        return self._bound_on(_name(e), e.shape, self._pieces(e))

    def _read_max(self, e: Any) -> cp.Expression:
        x = e.args[0]
        if isinstance(e, cp.min):
            return -self._bound_on(_name(e), _kept_shape(e), [-x])
        if isinstance(x, cp.abs) and not self._is_two_sided(x):
            x = self._read_maximum(x)
        if self._is_two_sided(x) and x.size > e.size:
            return self._curve(curves.MaximumNorm, _name(e), x.args[0], shape=_kept_shape(e))
        return self._bound_on(_name(e), _kept_shape(e), self._pieces(x))

    def _read_polyhedral_norm(self, e: Any) -> cp.Expression:
        """‖x‖₁ = Σ|x| and ‖x‖∞ = max |x|."""
        magnitudes = cp.abs(e.args[0])
        if isinstance(e, cp.norm1):
            return cp.sum(magnitudes.set_label(e.label), axis=e.axis)
        return cp.max(magnitudes, axis=e.axis).set_label(e.label)

    def _read_sum_largest(self, e: Any) -> cp.Expression:
        """The sum of the k largest entries of x is the minimum over t of k·t + Σ pos(x − t).

        If x = pos(u), it is read as u with t ≥ 0, so that the dual stays a box.
        """
        x = e.args[0]
        name = _name(e)
        k = cp.Expression.cast_to_const(e.k)
        if k.value > x.size // e.size:
            k = min(self.value(k), x.size // e.size)
        all_pieces = self._pieces(x)
        pieces = [piece for piece in all_pieces if not _is_zero(piece)]
        t = self._bound_on(name, _kept_shape(e), [0] * (len(pieces) < len(all_pieces)))
        excess = self._bound_on(name, x.shape, [*(piece - t for piece in pieces), 0])
        return k * t + cp.sum(excess, axis=e.axis, keepdims=True)

    # Quadratic atoms.

    def _read_huber(self, e: Any) -> cp.Expression:
        return self._even_curve(curves.Huber, _name(e, "huber"), e.args[0], e.M)

    def _read_quad_form(self, e: Any) -> cp.Expression:
        """xᵀPx = ±‖Rx‖², where RᵀR = ±P."""
        x, P = e.args
        sign = 1 if e.is_atom_convex() else -1
        R = root(sign * self.value(P)) if P.is_constant() else None
        if R is None:
            no_statement("this quad_form")
        if not R.shape[0]:
            return cp.Constant(np.zeros(e.shape))
        names = [given_name(leaf) for leaf in P.constants()]
        title = names[0] if len(names) == 1 and sign > 0 else ""
        matrix = Tensor(Role.DATA, title=title, choices="PQ")
        if not title:
            matrix.about = "the matrix of the quadratic form"

        def make(domain: Domain) -> Any:
            if domain.indices:
                domain.indices[0].axis.about = "the rows of the factor"
            return Tensor(Role.DATA, domain, value=R, choices="RFG", root_of=matrix).entry

        factor = cp.Constant(R)
        self.register(factor, Wired([Slot(R.shape[0], "outputs"), Slot(x.size)], make=make))
        squares = cp.square(factor @ cp.vec(x, order="F")).set_label(_name(e, "square"))
        return sign * cp.sum(squares)

    def _read_quad_over_lin(self, e: Any) -> cp.Expression:
        x, divisor = e.args
        divisor = cp.reshape(divisor, (), order="F")
        if divisor.is_constant():
            squares = cp.square(x).set_label(e.label)
            return cp.sum(squares, axis=e.axis) / divisor
        is_one_sided = not x.is_affine() and x.is_nonneg()
        ratios = self._curve(curves.Ratio, _name(e), x, divisor, is_one_sided)
        return cp.sum(ratios, axis=e.axis)

    # Smooth losses and norms.

    def _read_smooth_loss(self, e: Any) -> cp.Expression:
        kind = curves.Exponential if isinstance(e, cp.exp) else curves.Softplus
        return self._curve(kind, _name(e), e.args[0], is_one_sided=True)

    def _read_log_sum_exp(self, e: Any) -> cp.Expression:
        """log Σ exp(x) is the minimum over t of t − 1 + Σ exp(x − t)."""
        t = self._auxiliary(_name(e), _kept_shape(e))
        exps = cp.exp(e.args[0] - t).set_label(_name(e))
        return t - 1 + cp.sum(exps, axis=e.axis, keepdims=True)

    def _read_pnorm(self, e: Any) -> cp.Expression:
        x = e.args[0]
        if e.p != 2:
            no_statement(f"a norm with p = {float(e.p):g}")
        if id(x) in self._by_weights and e.size == 1:
            f = self._by_weights[id(x)]
            if f.length is not None:
                return f.length
        if x.size == e.size:
            return cp.abs(x)
        return self._curve(curves.Euclidean, _name(e, "norm"), x, shape=_kept_shape(e))

    def _read_power(self, e: Any) -> cp.Expression:
        x = e.args[0]
        p = float(e.p.value)
        if p in (0, 1, 2):
            self.value(e.p)  # These have a form of their own.
        if p in (0, 1):
            return x if p else cp.Constant(np.ones(x.shape))
        if p == 2 and isinstance(x, Pnorm) and x.p == 2 and x.size == 1:
            return cp.sum_squares(x.args[0])
        if p == 2:
            return self._even_curve(curves.Power, _name(e, "square"), x, 2)

        name = _name(e, "power")
        if p < 1:
            stand_in = self._curve(curves.Power, name, x, e.p, is_one_sided=True)
            return -stand_in if p > 0 else stand_in
        if p % 2 and not x.is_nonneg():
            self.compare(f"{name} domain", 0, x)
        return self._even_curve(curves.Power, name, x, e.p)
