"""The second layer of reading: a cvxpy problem's variables, constraints and objective.

Each variable gets entries of z, each constraint becomes a block of terms, and the objective becomes
the cost. cvxpy does not compile the whole problem, because that hides the multipliers inside atoms,
pins auxiliary variables wrongly for some solvers, and takes longer than a small solve.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.constraints import SOC, Equality, Inequality, NonNeg, NonPos, Zero

from formulations.contract import Array, Matrix
from svmqp.problems.declarations.affine_expressions import (
    AffineReader,
    Shape,
    constant_value,
    flat,
    positions,
    stated,
)
from svmqp.problems.declarations.canonical import (
    CONES,
    CanonicalAtom,
    cones_of,
    converted,
    converts,
    slack,
)
from svmqp.problems.declarations.convexity_rules import (
    require_convex,
    with_convex_norms,
    with_magnitudes,
)
from svmqp.problems.declarations.placeholders import FunctionPlaceholder
from svmqp.problems.declarations.reading import Minimiser, Reading
from svmqp.problems.declarations.refusals import refuse
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.cones import Cones, SemidefiniteCones
from svmqp.problems.general_form.curves import Curve, PowerLoss
from svmqp.problems.general_form.problem import Block, Problem

NONNEGATIVE = 0.0
"""The lower bound on the multiplier of r ≤ 0."""
UNBOUNDED = -np.inf
"""The lower bound on the multiplier of r = 0, of a square, and of a term in a curve or a cone."""
LINEAR_CONSTRAINTS = Equality, Zero, Inequality, NonPos, NonNeg
NOT_CONVEX = "which is not convex. svmqp.problem gives the declaration to a solver of integers"


class ProblemReader(AffineReader):
    """Collects the variables and terms of one problem. The functions' values come first in z."""

    def __init__(self, declared: cp.Problem, functions: Sequence[FunctionPlaceholder] = ()) -> None:
        super().__init__(functions)
        self._declared = declared
        self._functions = functions
        self._norm_ids = {f.length.id for f in functions if f.length is not None}
        self._hidden = {part.id for f in functions for part in (*f.at_points, f.norm2)}
        self._hidden |= self._norm_ids

        self._width = 0
        self._variables: list[Block] = []
        # These three have an item for each block of terms.
        self._constraints: list[Block] = []
        self._residuals: list[Affine] = []
        self._lower: list[float] = []
        self._curves: list[Curve] = []
        self._cones: list[Cones] = []
        self._owner = ""
        """While a canonical form is read: the name for its variables and terms."""
        # These become the fields of `Reading` that have the same names.
        self._columns: dict[int, Block] = {}
        self._rows: dict[int, Block] = {}
        self._domains: dict[int, list[Block]] = {}
        self._minimisers: list[tuple[Block, Minimiser]] = []
        self._roots: list[tuple[Matrix, cp.Expression]] = []
        self._squares: list[tuple[Block, Block]] = []
        self._epigraphs: list[Block] = []
        self._canonical_atoms: list[CanonicalAtom] = []
        self._implied: list[cp.Constraint] = []

        for f in functions:
            for variable in f.in_feature_space:
                self.read(variable)

    def reading(self, norms: Sequence[cp.Variable] = ()) -> Reading:
        """Read the problem, as a minimisation. `norms` are a dual's placeholders for K.quad."""
        declared = self._declared
        objective = self.read(declared.objective.expr)
        if isinstance(declared.objective, cp.Maximize):
            objective = objective.times(-1.0)
        for position, constraint in enumerate(declared.constraints):
            self._constraint(constraint, constraint.label or f"constraint {position}")
        if self._atoms:
            for part in (declared.objective, *declared.constraints):
                require_convex(part)

        # The steps after the first change the problem's arrays in place.
        problem = self._linear_program(objective)
        squares = self._absorb_squares(problem)
        ridges = self._absorb_ridges(problem, norms)
        _settle_infinities(problem, ridges)
        return Reading(
            declared,
            _with_curves(problem, self._curves) if self._curves else problem,
            columns=self._columns,
            rows=self._rows,
            domains=self._domains,
            ridges=ridges,
            minimisers=tuple(self._minimisers),
            roots=tuple(self._roots),
            squares=tuple(squares),
            atoms=tuple(self._atoms),
            epigraphs=tuple(self._epigraphs),
            canonical_atoms=tuple(self._canonical_atoms),
            implied=tuple(self._implied),
        )

    # Adding to z and to the terms.

    def _new_columns(self, name: str, shape: Shape, hidden: bool = True) -> Affine:
        """Append a block to z, and return the map that selects it."""
        block = Block(name, self._width, shape, hidden)
        self._variables.append(block)
        self._width += block.size
        return Affine.select(block.start, block.size)

    @property
    def _n_terms(self) -> int:
        return self._constraints[-1].span.stop if self._constraints else 0

    def _term(
        self, name: str, shape: Shape, residual: Affine, lower: float, hidden: bool = False
    ) -> Block:
        """Append a block of terms, whose multipliers lie in [lower, ∞)."""
        block = Block(self._owner or name, self._n_terms, shape, hidden or bool(self._owner))
        self._constraints.append(block)
        self._residuals.append(residual)
        self._lower.append(lower)
        return block

    # Variables and constraints.

    def _variable(self, variable: Any) -> Affine:
        """Give a variable its entries of z, and add the constraints of its attributes."""
        attributes = {key for key, value in variable.attributes.items() if value}
        if attributes & {"integer", "boolean"}:
            kind = "boolean" if "boolean" in attributes else "integer"
            refuse(f"The variable {variable.name()}", f"is {kind}, {NOT_CONVEX}")
        if variable.is_complex():
            refuse(variable, "is complex; declare its real and imaginary parts as real variables")
        hidden = variable.id in self._hidden or bool(self._owner)
        x = self._new_columns(self._owner or variable.name(), variable.shape, hidden)
        if attributes & {"symmetric", "PSD", "NSD"}:
            self._variables[-1] = self._variables[-1]._replace(symmetric=True)
            places = positions(variable.shape)
            x = x.take(np.maximum(places, places.swapaxes(-1, -2)).ravel(order="F"))
        self._columns[variable.id] = self._variables[-1]

        first = len(self._constraints)
        self._attribute_terms(variable, attributes, x)
        if len(self._constraints) > first:
            self._domains[variable.id] = self._constraints[first:]
        return x

    def _attribute_terms(self, variable: Any, attributes: set[str], x: Affine) -> None:
        """Add the constraints that a variable's attributes stand for. x selects it from z."""
        name = variable.name()
        shape = variable.shape
        if attributes & {"nonneg", "pos"}:
            self._term(f"{name} >= 0", shape, x.times(-1.0), NONNEGATIVE)
        if attributes & {"nonpos", "neg"}:
            self._term(f"{name} <= 0", shape, x, NONNEGATIVE)
        if "PSD" in attributes:
            self._semidefinite(f"{name} >> 0", shape, x)
        if "NSD" in attributes:
            self._semidefinite(f"{name} << 0", shape, x.times(-1.0))
        if attributes & {"diag", "sparsity"}:
            pattern = np.diag_indices(shape[0]) if "diag" in attributes else variable.sparse_idx
            outside = np.ones(shape)
            outside[pattern] = 0
            residual = x.times(flat(outside, shape))
            self._term(f"{name} pattern", shape, residual, UNBOUNDED, hidden=True)
        if variable.bounds:
            lower, upper = variable.bounds
            self._bound(f"{name} lower bound", shape, x, lower, sign=-1)
            self._bound(f"{name} upper bound", shape, x, upper, sign=1)

    def _semidefinite(self, name: str, shape: Shape, matrices: Affine) -> None:
        """Add the constraint that these symmetric matrices have no negative eigenvalue."""
        block = self._term(name, shape, matrices.times(-1.0), UNBOUNDED)
        self._cones.append(SemidefiniteCones(block.indices.reshape(-1, shape[-1] ** 2, order="F")))

    def _bound(self, name: str, shape: Shape, x: Affine, bound: Any, sign: int) -> None:
        """Add sign·(x − bound) ≤ 0, unless the bound is infinite everywhere."""
        limit = flat(constant_value(bound) if isinstance(bound, cp.Expression) else bound, shape)
        if np.isfinite(limit).any():
            self._term(name, shape, x._replace(offset=-limit).times(sign), NONNEGATIVE)

    def _constraint(self, constraint: Any, name: str) -> None:
        """Add a declared constraint. A second-order cone is read as a bound on a norm."""
        if isinstance(constraint, (*LINEAR_CONSTRAINTS, SOC)):
            self._comparison(constraint, name)
        else:
            self._cone(constraint, name)

    def _implied_constraint(self, constraint: Any, name: str) -> None:
        """Add a constraint of a canonical form."""
        self._implied.append(constraint)
        if isinstance(constraint, LINEAR_CONSTRAINTS):
            self._comparison(constraint, name)
        else:
            self._cone(constraint, name)

    def _cone(self, constraint: Any, name: str) -> None:
        """Add a constraint that some s lies in a cone, as the terms r = −s with λ in the dual cone.

        A cone that is not one of `CONES` is first rewritten as those and linear constraints.
        """
        if converts(constraint):
            parts = converted(constraint)
            # Read the user's variables first, so that only those of the rewriting are hidden.
            for variable in constraint.variables():
                self.read(variable)
            self._hidden |= {variable.id for part in parts for variable in part.variables()}
            outer_owner = self._owner
            # The first part has the constraint's name. Setting an owner hides the later ones.
            for part in parts:
                self._implied_constraint(part, name)
                self._owner = outer_owner or f"{name} parts"
            self._owner = outer_owner
            return
        if not isinstance(constraint, CONES):
            refuse(constraint, f"allows only a finite set of values, {NOT_CONVEX}")
        expression = slack(constraint)
        block = self._term(name, expression.shape, self.read(expression).times(-1.0), UNBOUNDED)
        self._rows[constraint.id] = block
        self._cones.append(cones_of(constraint, block.indices))

    def _comparison(self, constraint: Any, name: str) -> None:
        """Add the terms of a constraint r ≤ 0, with λ ≥ 0, or of r = 0, with λ of either sign."""
        expression = stated(constraint)
        residual = self.read(expression)
        if isinstance(constraint, NonNeg):
            residual = residual.times(-1.0)
        lower = UNBOUNDED if isinstance(constraint, Equality | Zero) else NONNEGATIVE
        self._rows[constraint.id] = self._term(name, expression.shape, residual, lower)

    # The objective.

    def _linear_program(self, objective: Affine) -> Problem:
        """The problem as collected, in which squares and ‖w‖² are still variables with a cost."""
        terms = Affine.stack(self._residuals).canonical()
        curvature = np.zeros(terms.size)
        for cones in self._cones:
            curvature[cones.terms] = 1  # As for a curve, this says that r need not be zero.
        return Problem(
            terms,
            lower=np.repeat(self._lower, [block.size for block in self._constraints]),
            upper=np.full(terms.size, np.inf),
            curvature=curvature,
            cost=objective.canonical().adjoint(np.ones(1), self._width),
            constant=float(objective.offset[0]),
            variables=_with_unique_names(self._variables),
            constraints=_with_unique_names(self._constraints),
            origin=np.arange(terms.size),
            declared_cones=tuple(self._cones),
        )

    def _absorb_squares(self, problem: Problem) -> list[tuple[Block, Block]]:
        """Turn each cost μ·r² into the curvature 1/(2μ) of the term r, and list those squares.

        A square that appears in a constraint or in another atom becomes a curve instead.
        """
        absorbed = []
        for stand_in, term in self._squares:
            if problem.degrees[stand_in.span].any():
                self._curves.append(Curve(PowerLoss(2), term.indices, stand_in.indices))
                continue
            weight = _remove_cost(problem, stand_in)
            problem.curvature[term.span] = 0.5 / np.where(weight > 0, weight, 1.0)
            problem.lower[term.span][weight == 0] = 0
            problem.upper[term.span][weight == 0] = 0
            absorbed.append((stand_in, term))
        return absorbed

    def _absorb_ridges(self, problem: Problem, norms: Sequence[cp.Variable]) -> dict[int, float]:
        """Turn each cost μ·‖w‖² into the ridge 2μ, by the id of its placeholder."""
        ridges = {}
        for norm2 in (*norms, *(f.norm2 for f in self._functions)):
            block = self._columns.get(norm2.id)
            if block is None:
                continue
            if problem.degrees[block.start] and not _bounded_above_only(problem, block):
                self._require_convex_in(norm2)
            ridges[norm2.id] = 2 * float(_remove_cost(problem, block)[0])
        return ridges

    def _require_convex_in(self, norm2: cp.Variable) -> None:
        """Apply cvxpy's rules again, which have taken this placeholder for linear."""
        for part in (self._declared.objective, *self._declared.constraints):
            if not with_magnitudes(with_convex_norms(part, {norm2.id})).is_dcp():
                refuse(part, f"is not convex, since {norm2.name()} is bounded from below in it")


def _bounded_above_only(problem: Problem, scalar: Block) -> bool:
    """Whether a variable appears only in inequalities r ≤ 0, and with positive factors."""
    rows, _, entries, _ = problem.terms.entries(problem.terms.columns == scalar.start)
    return not ((entries < 0).any() or problem.lower[rows].any())


def _remove_cost(problem: Problem, convex: Block) -> Array:
    """Set the cost of a convex function's stand-in to zero, and return what it was."""
    weight = problem.cost[convex.span].copy()
    if (weight < 0).any():
        refuse(convex.name, "has the wrong sign in the objective, which is then not convex")
    problem.cost[convex.span] = 0
    return weight


def _settle_infinities(problem: Problem, ridges: Mapping[int, float]) -> None:
    """Switch off each inequality with an infinite bound, and refuse any other infinity or NaN."""
    terms = problem.terms
    coefficients = np.hstack([terms.values, problem.cost, problem.curvature, *ridges.values()])
    if not np.isfinite(coefficients).all():
        refuse("A coefficient", "is NaN or infinite")
    vacuous = (terms.offset == -np.inf) & (problem.lower == 0)
    problem.upper[vacuous] = 0
    terms.offset[vacuous] = 0
    if not np.isfinite(terms.offset).all():
        refuse("A constant", "is NaN or infinite")


def _with_curves(problem: Problem, uses: list[Curve]) -> Problem:
    """The problem with one curve for all uses of each function h.

    The terms inside get the curvature 1/(μ·h″(start)) as their scale.
    """
    weights = np.where(problem.cost > 0, problem.cost, 1.0)
    curvature = problem.curvature.copy()
    curves = []
    for loss in dict.fromkeys(use.loss for use in uses):
        same = sorted((use for use in uses if use.loss == loss), key=lambda use: use.columns[0])
        terms = np.concatenate([use.terms for use in same])
        columns = np.concatenate([use.columns for use in same])
        second_derivative = loss.derivatives(np.array([loss.start]))[1] if loss else 1.0
        curvature[terms] = 1 / (second_derivative * weights[columns])
        curves.append(Curve(loss, terms, columns))
    return replace(problem, curvature=curvature, declared_curves=tuple(curves))


def _with_unique_names(blocks: list[Block]) -> tuple[Block, ...]:
    """The second block of a name becomes "name (2)", and so on."""
    seen: Counter[str] = Counter()
    renamed = []
    for block in blocks:
        seen[block.name] += 1
        count = seen[block.name]
        renamed.append(block if count == 1 else block._replace(name=f"{block.name} ({count})"))
    return tuple(renamed)
