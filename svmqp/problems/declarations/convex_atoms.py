"""The last layer of reading: the atoms that are not affine, as new variables and terms.

    piecewise linear    by its epigraph: a variable t, and a term piece − t ≤ 0 for each piece
    a square            a stand-in for r², whose cost later becomes the curvature of the term r
    a loss or a norm    a stand-in for h(r), and a `Curve` that links it to the terms r

The common atoms are rewritten in these three, which the native solver and the printed duals know. A
concave atom is minus a convex one. Any other atom is read through its `canonical` form.
"""

from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.promote import Promote
from cvxpy.atoms.elementwise.huber import HuberAtom
from cvxpy.atoms.elementwise.power import Power, PowerApprox
from cvxpy.atoms.pnorm import Pnorm
from cvxpy.atoms.quad_form import QuadForm
from cvxpy.utilities.power_tools import is_power2

from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems.declarations.affine_expressions import (
    Shape,
    constant_value,
    reduction_groups,
)
from svmqp.problems.declarations.canonical import (
    CanonicalAtom,
    canonical_form,
    has_canonical_form,
)
from svmqp.problems.declarations.cvxpy_problem import NONNEGATIVE, UNBOUNDED, ProblemReader
from svmqp.problems.declarations.quadratic_forms import root
from svmqp.problems.declarations.reading import Minimiser
from svmqp.problems.declarations.refusals import function_name, refuse
from svmqp.problems.general_form.affine import Affine, scatter
from svmqp.problems.general_form.curves import (
    Curve,
    ExponentialLoss,
    LogisticLoss,
    Loss,
    PowerLoss,
)


def _name(e: Any) -> str:
    """The name for an atom's variables and terms."""
    return str(getattr(e, "label", None) or function_name(e))


def _repeated(scalar: Affine, size: int) -> Affine:
    """A map with one row, as a map with this many copies of that row."""
    return scalar.take(np.zeros(size, np.intp))


def _inside_pos(e: Any) -> Any:
    """The u for which e is maximum(u, 0), or None."""
    if not (isinstance(e, cp.maximum) and len(e.args) == 2):
        return None
    inner, floor = e.args
    if inner.is_constant():
        inner, floor = floor, inner
    return inner if floor.is_constant() and not np.any(constant_value(floor)) else None


class Reader(ProblemReader):
    """Reads a cvxpy problem into the general form, by `Reader(problem, functions).reading()`."""

    def _atom(self, e: Any) -> Affine:
        """Read an atom that is not affine, by its rule here or else by its canonical form."""
        readers = (
            (cp.maximum | cp.minimum, self._read_maximum),
            (cp.abs, self._read_abs),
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
        return self._read_canonical(e)

    def _read_canonical(self, e: Any) -> Affine:
        """Any convex or concave atom, as the expression and the constraints that cvxpy gives."""
        if not has_canonical_form(e):
            refuse(e, f"is not convex by cvxpy's rules, which have none for {function_name(e)}")
        arguments = list(e.args)
        proxies = []
        for place, argument in enumerate(e.args):
            if not isinstance(argument, cp.Expression):
                for variable in argument.variables():  # They keep their own names.
                    self.read(variable)
                continue
            as_read = self.read(argument)
            if not argument.is_affine():  # cvxpy's cones take only affine arguments.
                proxy = arguments[place] = cp.Variable(argument.shape)
                self._seen[id(proxy)] = proxy, as_read
                proxies.append((proxy, as_read))
        canonical, constraints = canonical_form(e, arguments)

        first_term = self._n_terms
        first_column = self._width
        outer = self._owner
        self._owner = _name(e)
        as_read = self.read(canonical)
        for constraint in constraints:
            self._implied_constraint(constraint, self._owner)
        self._owner = outer
        terms = slice(first_term, self._n_terms)
        atom = CanonicalAtom(e, canonical, as_read, tuple(proxies), terms, first_column)
        self._canonical_atoms.append(atom)
        return as_read

    # What atoms are made of.

    def _auxiliary(self, name: str, shape: Shape, minimiser: Minimiser) -> Affine:
        """A new variable that the atom is minimised over."""
        variable = self._new_columns(name, shape)
        self._minimisers.append((self._variables[-1], minimiser))
        return variable

    def _named(self, affine: Affine, shape: Shape) -> Affine:
        """A new variable t, with the constraint t = affine."""
        t = self._auxiliary("sum", shape, affine.__call__)
        self._term("sum", shape, affine.minus(t), UNBOUNDED, hidden=True)
        return t

    def _at_most(self, name: str, shape: Shape, left: Affine, right: Affine) -> None:
        """Add the terms left − right ≤ 0."""
        block = self._term(name, shape, left.minus(right), NONNEGATIVE, hidden=True)
        self._epigraphs.append(block)

    def _maximum(self, name: str, shape: Shape, pieces: list[Affine]) -> Affine:
        """A new variable t, with t ≥ piece for each piece, entry by entry."""
        t = self._new_columns(name, shape)
        for piece in pieces:
            self._at_most(name, shape, piece, t)
        return t

    def _abs(self, name: str, inner: Affine, shape: Shape) -> Affine:
        """A new variable t, with t ≥ |inner| entry by entry."""
        return self._maximum(name, shape, [inner, inner.times(-1.0)])

    def _square(self, inner: Affine, shape: Shape) -> Affine:
        """The stand-ins for inner², entry by entry."""
        stand_ins = self._new_columns("A square", shape)
        term = self._term("square", shape, inner, UNBOUNDED, hidden=True)
        self._squares.append((self._variables[-1], term))
        return stand_ins

    def _loss(self, loss: Loss, name: str, inner: Affine, shape: Shape) -> Affine:
        """The stand-ins for loss(inner), entry by entry."""
        stand_ins = self._new_columns(name, shape)
        term = self._term(name, shape, inner, UNBOUNDED, hidden=True)
        self._curves.append(Curve(loss, term.indices, stand_ins.columns))
        return stand_ins

    def _norms(self, name: str, inner: Affine, shape: Shape, groups: Array) -> Affine:
        """The stand-ins for the Euclidean norm of each group of the entries of `inner`."""
        stand_ins = self._new_columns(name, (int(groups.max()) + 1,))
        term = self._term(name, shape, inner, UNBOUNDED, hidden=True)
        order = np.argsort(groups)
        self._curves.append(Curve(None, term.start + order, stand_ins.columns[groups[order]]))
        return stand_ins

    # Piecewise linear atoms.

    def _read_maximum(self, e: Any) -> Affine:
        """`maximum` or `minimum`, which compare their arguments entry by entry."""
        sign = 1.0 if isinstance(e, cp.maximum) else -1.0
        pieces = [self._broadcast(part, e.shape).times(sign) for part in e.args]
        return self._maximum(_name(e), e.shape, pieces).times(sign)

    def _read_abs(self, e: Any) -> Affine:
        """`abs`, as the larger of x and −x."""
        x = e.args[0]
        inner = self.read(x)
        if isinstance(x, cp.Variable) and x.id in self._norm_ids:
            # This is f.norm, whose `abs` serves only cvxpy's rules.
            self._minimisers.append((self._columns[x.id], lambda z: np.abs(inner(z))))
            return inner
        return self._abs(_name(e), inner, e.shape)

    def _read_max(self, e: Any) -> Affine:
        """`max` or `min`, which reduce an axis or all entries."""
        x = e.args[0]
        if isinstance(e, cp.max) and e.size == 1 and isinstance(x, cp.abs | cp.maximum):
            return self._largest_entry(x, e.shape)
        sign = 1.0 if isinstance(e, cp.max) else -1.0
        piece = self.read(x).times(sign)
        t = self._new_columns(_name(e), e.shape)
        self._at_most(_name(e), x.shape, piece, t.take(reduction_groups(x.shape, e.axis)))
        return t.times(sign)

    def _largest_entry(self, x: Any, shape: Shape) -> Affine:
        """The largest entry of an `abs` or a `maximum`, with no variable for each entry."""
        pieces = [self.read(part.args[0] if type(part) is Promote else part) for part in x.args]
        if isinstance(x, cp.abs):
            pieces.append(pieces[0].times(-1.0))
        t = self._new_columns("max", shape)
        for piece in pieces:
            self._at_most("max", (piece.size,), piece, _repeated(t, piece.size))
        return t

    def _read_polyhedral_norm(self, e: Any) -> Affine:
        """‖x‖₁ = Σ|x| and ‖x‖∞ = max |x|."""
        reduce = cp.sum if isinstance(e, cp.norm1) else cp.max
        return self.read(reduce(cp.abs(e.args[0]), axis=e.axis, keepdims=e.keepdims))

    def _read_sum_largest(self, e: Any) -> Affine:
        """The sum of the k largest entries of x is the minimum over t of k·t + Σ pos(x − t).

        If x = max(u, floor), it is read as u with t ≥ floor. A loss inside then needs no variables
        of its own, and the dual stays a box.
        """
        x = e.args[0]
        name = _name(e)
        k = min(float(e.k), x.size // e.size)
        groups = reduction_groups(x.shape, e.axis)
        all_pieces = self._pieces(x, x.shape)

        def kth_largest(z: Array) -> Array:
            entries = np.max([piece(z) for piece in all_pieces], axis=0)
            by_group = entries[np.lexsort((entries, groups))].reshape(e.size, -1)
            return np.asarray(by_group[:, -int(np.ceil(k))])

        t = self._auxiliary(name, e.shape, kth_largest)
        pieces, floor = _without_floor(all_pieces)
        excesses = [piece.minus(t.take(groups)) for piece in pieces]
        # Where at most one piece exceeds t, pos(max(a, b) − t) = pos(a − t) + pos(b − t).
        rivals = [[excess] for excess in excesses] if _exclusive(pieces, floor) else [excesses]
        zero = Affine.constant(np.zeros(x.size))
        sums = []
        for rival in rivals:
            above = self._maximum(name, x.shape, [*rival, zero])
            sums.append(Affine(groups, above.columns, above.values, np.zeros(e.size)))
        if floor > -np.inf:
            self._at_most(name, e.shape, Affine.constant(np.full(e.size, floor)), t)
        return Affine.sum_of([*sums, t.times(k)])

    def _pieces(self, e: Any, shape: Shape) -> list[Affine]:
        """Affine maps whose maximum is e, entry by entry."""
        if isinstance(e, cp.maximum):
            return [piece for part in e.args for piece in self._pieces(part, shape)]
        if isinstance(e, cp.abs):
            inner = self._broadcast(e.args[0], shape)
            return [inner, inner.times(-1.0), Affine.constant(np.zeros(inner.size))]
        # Adding a constant, or multiplying by one that is not negative, commutes with a maximum.
        varying = [part for part in e.args if not part.is_constant()]
        if type(e) in (AddExpression, cp.multiply) and len(varying) == 1 and not e.is_affine():
            constants = [self._broadcast(part, shape) for part in e.args if part.is_constant()]
            if type(e) is AddExpression:
                pieces = self._pieces(varying[0], shape)
                return [Affine.sum_of([piece, *constants]) for piece in pieces]
            factor = constants[0].offset
            if (factor >= 0).all():
                return [piece.times(factor) for piece in self._pieces(varying[0], shape)]
        return [self._broadcast(e, shape)]

    # Quadratic atoms.

    def _read_huber(self, e: Any) -> Affine:
        """huber(x, M) is the minimum over u of u² + 2M·|x − u|."""
        x = self.read(e.args[0])
        M = float(constant_value(e.M))
        u = self._auxiliary("huber", e.shape, lambda z: np.clip(x(z), -M, M))
        tail = self._abs("abs", x.minus(u), e.shape).times(2 * M)
        return Affine.sum_of([self._square(u, e.shape), tail])

    def _read_quad_form(self, e: Any) -> Affine:
        """xᵀPx = ±‖Rx‖², where RᵀR = ±P."""
        x, P = e.args
        if not P.is_constant():
            refuse(e, "multiplies unknowns, which is not convex")
        sign = 1.0 if e.is_atom_convex() else -1.0
        R = root(sign * constant_value(P))
        if R is None:
            refuse(e, "has an indefinite matrix, so it is not convex")
        self._roots.append((R, sign * P))
        Rx = self.read(x).after(R)
        return self._square(Rx, (Rx.size,)).total().times(sign)

    def _read_quad_over_lin(self, e: Any) -> Affine:
        """‖u‖²/v. Unless v is constant, it is the least t with ‖(2u, t − v)‖ ≤ t + v."""
        x, divisor = e.args
        if divisor.is_constant():
            return self.read(cp.sum(cp.square(x), axis=e.axis, keepdims=e.keepdims) / divisor)
        name = _name(e)
        u = self.read(x)
        v = self._broadcast(divisor, e.shape)
        groups = reduction_groups(x.shape, e.axis)

        def ratio(z: Array) -> Array:
            squares = scatter(groups, u(z) ** 2, e.size)
            return np.asarray(np.divide(squares, v(z), out=0 * squares, where=squares != 0))

        t = self._auxiliary(name, e.shape, ratio)
        inner = Affine.stack([u.times(2.0), t.minus(v)])
        norms = self._norms(name, inner, (inner.size,), np.append(groups, range(e.size)))
        self._at_most(name, e.shape, norms.minus(t), v)
        return t

    # Smooth losses and norms.

    def _read_smooth_loss(self, e: Any) -> Affine:
        """`exp` or `logistic`."""
        loss = ExponentialLoss() if isinstance(e, cp.exp) else LogisticLoss()
        return self._loss(loss, _name(e), self.read(e.args[0]), e.shape)

    def _read_log_sum_exp(self, e: Any) -> Affine:
        """log Σ exp(x) is the minimum over t of t − 1 + Σ exp(x − t)."""
        shape = e.args[0].shape
        x = self.read(e.args[0])
        groups = reduction_groups(shape, e.axis)

        def log_sum_exp(z: Array) -> Array:
            return np.ravel(e.numeric([x(z).reshape(shape, order="F")]), order="F")

        t = self._auxiliary(_name(e), e.shape, log_sum_exp)
        exps = self._loss(ExponentialLoss(), _name(e), x.minus(t.take(groups)), shape)
        sums_less_one = Affine(groups, exps.columns, exps.values, np.full(e.size, -1.0))
        return Affine.sum_of([t, sums_less_one])

    def _read_pnorm(self, e: Any) -> Affine:
        """The Euclidean norm is a curve, and any other is read by its canonical form."""
        if e.p != 2:
            return self._read_canonical(e)
        x = e.args[0]
        groups = reduction_groups(x.shape, e.axis)
        return self._norms(e.label or "norm", self.read(x), x.shape, groups)

    def _read_power(self, e: Any) -> Affine:
        """xᵖ, as a square if p = 2 and otherwise as a smooth loss."""
        x = e.args[0]
        p = float(constant_value(e.p))
        if p == 0:
            return Affine.constant(np.ones(x.size))
        if p == 1:
            return self.read(x)
        if p == 2 and isinstance(x, Pnorm) and x.p == 2 and x.size == 1:
            return self.read(cp.sum_squares(x.args[0]))
        if p == 2:
            return self._square(self.read(x), e.shape)

        name = e.label or "power"
        if p < 1:
            stand_ins = self._loss(PowerLoss(p), name, self.read(x), x.shape)
            return stand_ins.times(-1.0) if p > 0 else stand_ins
        # An `abs` or a `pos` inside becomes part of the loss, which leaves no kink.
        if isinstance(x, cp.abs):
            return self._loss(PowerLoss(p), name, self.read(x.args[0]), x.shape)
        inner = _inside_pos(x)
        if inner is not None:
            base = self._broadcast(inner, x.shape)
            return self._loss(PowerLoss(p, one_sided=True), name, base, x.shape)
        if not x.is_nonneg():
            self._settle_negative_base(name, e, p)
        return self._loss(PowerLoss(p), name, self.read(x), x.shape)

    def _settle_negative_base(self, name: str, e: Any, p: float) -> None:
        """For xᵖ with p > 1: an even power is |x|ᵖ, and any other brings the constraint x ≥ 0.

        cvxpy adds that constraint for 6, 10, 12, … too, unless `approx=False`. In a formulation
        nobody means it, so only a plain cvxpy problem is read that way. Where the constraint would
        fall on the functions, the power is refused.
        """
        if p.is_integer() and is_power2(int(p)):
            return
        x = e.args[0]
        in_formulation = bool(self._functions)
        even = p % 2 == 0 and (in_formulation or not isinstance(e, PowerApprox))
        if even and x.is_affine():
            return
        function_ids = {part.id for f in self._functions for part in (*f.in_feature_space, f.b)}
        on_functions = any(variable.id in function_ids for variable in x.variables())
        if on_functions or (even and in_formulation):
            raise DeclarationError(
                f"A power of {p:g} is taken of an expression that may be negative, which cvxpy "
                f"would then hold at 0 or above. Write cp.power(cp.abs(u), {p:g}) for a loss on "
                f"both sides, or cp.power(cp.pos(u), {p:g}) for a loss on one."
            )
        if not even:
            self._term(f"{name} domain", x.shape, self.read(x).times(-1.0), NONNEGATIVE)


def _without_floor(pieces: list[Affine]) -> tuple[list[Affine], float]:
    """The pieces that are not one constant throughout, and the largest such constant, or −∞."""
    varying = []
    floor = -np.inf
    for piece in pieces:
        if len(piece.rows) or np.ptp(piece.offset):
            varying.append(piece)
        else:
            floor = max(floor, piece.offset[0])
    return varying or pieces, floor


def _exclusive(pieces: list[Affine], floor: float) -> bool:
    """Whether these are two pieces, such as r and −r, of which at most one can exceed the floor."""
    if len(pieces) != 2:
        return False
    total = Affine.sum_of(pieces).canonical()
    return not len(total.rows) and bool((total.offset <= 2 * floor).all())
