"""Reads a declaration, with symbols for its parameters and data, into index notation."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy.constraints import SOC, Equality, Inequality, NonNeg, NonPos, Zero
from sympy import Expr

from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.declarations import symbolic_call
from svmqp.problems.declarations.symbolic_call import SymbolicCall
from svmqp.statements import curves
from svmqp.statements.atoms import AtomReader, WiredConstraint, WiredCurve, no_statement
from svmqp.statements.expressions import new_slots
from svmqp.statements.functions import FunctionSymbols, mark_of
from svmqp.statements.loops import rolled_up
from svmqp.statements.notation import (
    Call,
    Domain,
    Index,
    Multiplier,
    Role,
    Tensor,
    as_entry,
    substituted,
    tensors,
)
from svmqp.statements.terms import collected, oriented
from svmqp.statements.vocabulary import Vocabulary, array_parameters
from svmqp.statements.wiring import Slot, Wired


class Constraint(NamedTuple):
    """smaller ≤ larger or smaller = larger, in the indices of its multiplier."""

    multiplier: Multiplier
    smaller: Expr
    larger: Expr

    @property
    def is_equality(self) -> bool:
        return not self.multiplier.is_nonnegative


@dataclass(frozen=True)
class PrimalProgram:
    """Minimise an objective under constraints, all of which are linear in the stand-ins."""

    sign: int
    """−1 if the declaration maximises the negative of this objective."""
    objective: Expr
    constraints: list[Constraint]
    curves: list[curves.ConvexTerm]
    variables: list[Tensor]
    """All but the stand-ins and what belongs to a function's w."""
    functions: list[FunctionSymbols]
    branches: list[Expr]
    """The formulas that the declaration found to be positive, where it chose a branch."""
    frozen: set[str]
    """The parameters of which some use is written as a number."""

    @property
    def formulas(self) -> list[Expr]:
        """The objective, and what each constraint and curve is made of."""
        formulas = [self.objective]
        formulas += [each.smaller - each.larger for each in self.constraints]
        return formulas + [curve.argument + curve.setting for curve in self.curves]

    @property
    def tensors(self) -> list[Tensor]:
        """The numbers and arrays in those formulas."""
        return [tensor for formula in self.formulas for tensor in tensors(formula)]

    def with_curves(self, expression: Expr) -> Expr:
        """The formula with each curve in the place of its stand-in."""
        for curve in reversed(self.curves):
            stand_in, coordinates = as_entry(curve.stand_in)
            assert stand_in is not None
            if expression.has(stand_in):
                pairs = zip(coordinates, stand_in.domain.indices, strict=True)
                indices = {old: new for old, new in pairs if isinstance(old, Index)}
                expression = substituted(expression, stand_in, curve.value().xreplace(indices))
        return expression


def read_primal(inputs: Inputs, call: SymbolicCall, vocabulary: Vocabulary) -> PrimalProgram:
    return _PrimalReader(inputs, call, vocabulary).primal()


class _WiredFunction(NamedTuple):
    """The leaves that become the members of `FunctionSymbols` with the same names."""

    placeholder: Any
    norm2: Wired
    length: Wired
    values: list[Wired]
    points: list[Wired]
    w: Wired
    b: Wired


class _PrimalReader(AtomReader):
    """All expressions are wired on construction, and `primal` then writes them."""

    def __init__(self, inputs: Inputs, call: SymbolicCall, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, call.placeholders)
        self._inputs = inputs
        self._features = Slot(inputs.data.X.shape[1], "features")
        self._data = self._data_leaves()
        for name, symbol in call.symbols.items():
            self.register(symbol, self._data[name])
        self.functions: list[FunctionSymbols] = []
        self._functions = [self._wire_function(f, k) for k, f in enumerate(call.placeholders)]

        objective, constraints = rolled_up(call.declared)
        for name, constraint in constraints:
            self._add_constraint(constraint, name)
        self._sign = -1 if isinstance(call.declared.objective, cp.Maximize) else 1
        self._objective = self.read(cp.sum(objective))
        self._branches = [self.read(cp.sum(b - a)) for a, b in call.comparisons]

    # Wiring.

    def _data_leaves(self) -> dict[str, Wired]:
        """By their names in the call. An array is also known by its value, if it is not traced."""
        vocabulary = self.vocabulary
        data = self._inputs.data
        rows = [self.wiring.rows]
        scalars = {
            symbolic_call.TOTAL: vocabulary.total,
            symbolic_call.COUNT: vocabulary.rows.count,
            symbolic_call.CLASSES: vocabulary.n_classes,
        }
        leaves = {name: _fixed([], t) for name, t in (vocabulary.parameters | scalars).items()}
        weights = Wired(rows, make=lambda domain: vocabulary.weight(*domain.indices))
        leaves[symbolic_call.WEIGHTS] = weights
        leaves[symbolic_call.FEATURES] = self.tensor(
            [*rows, self._features], Role.DATA, value=data.X, choices="xzX"
        )
        arrays = {f"{symbolic_call.EXTRAS}.{key}": extra for key, extra in data.extras.items()}
        arrays[symbolic_call.LABELS] = data.y
        for name, array in arrays.items():
            if name in vocabulary.labels:
                leaves[name] = _fixed(rows, vocabulary.labels[name])
            else:
                title = name.removeprefix(symbolic_call.EXTRAS + ".").removeprefix("data.")
                slots = [*rows, *new_slots(array.shape[1:])]
                leaves[name] = self.tensor(slots, Role.DATA, title=title, value=array)

        arrays |= {symbolic_call.WEIGHTS: data.weight, symbolic_call.FEATURES: data.X}
        for name, array in arrays.items():
            if array.dtype.kind in "iuf" and array.min() < array.max():
                self.add_array(array.astype(np.float64, copy=False), leaves[name])
        for name, array in array_parameters(self._inputs.formulation).items():
            if np.ptp(array):
                slots = new_slots(array.shape)
                self.add_array(array, self.tensor(slots, Role.DATA, title=name, value=array))
        return leaves

    def _wire_function(self, f: Any, position: int) -> _WiredFunction:
        mark = mark_of(position)
        outputs = [Slot(size, "outputs") for size in f.shape]
        points = [self._rows_of(f, mark)]
        features = points[0].slots[1]
        for Z in f.other_points:
            slots = [Slot(Z.shape[0], "points"), features]
            points.append(self.tensor(slots, Role.DATA, value=Z, choices="zuv"))
        if f.reads_diag:
            diagonal = Wired([self.wiring.rows], make=partial(self._diagonal, position))
            self.add_array(f.diag, diagonal)

        def variable(leaf: Any, slots: list[Slot], **attributes: Any) -> Wired:
            wired = self.tensor(slots, Role.VARIABLE, mark=mark, **attributes)
            return wired if leaf is None else self.register(leaf, wired)

        prefix = f"{f.name}." if position else ""
        return _WiredFunction(
            f,
            norm2=variable(f.norm2, []),
            length=variable(f.length, []),
            values=[
                variable(values, [at.slots[0], *outputs])
                for values, at in zip(f.at_points, points, strict=True)
            ],
            points=points,
            w=variable(f.weights, [features, *outputs], choices="wvW", label=f"{prefix}w"),
            b=variable(f.b, outputs, choices="bβB", label=f"{prefix}b"),
        )

    def _rows_of(self, f: Any, mark: str) -> Wired:
        if f.on is None:
            return self._data[symbolic_call.FEATURES]
        points = f.rows.points
        slots = [self.wiring.rows, Slot(points.shape[1], "features")]
        return self.tensor(slots, Role.DATA, value=points, choices="xzX", mark=mark, about=f.on)

    def _add_constraint(self, constraint: Any, name: str) -> None:
        """Record a constraint as smaller ≤ larger, or as an equality. `SOC` becomes ‖x‖ ≤ t."""
        if not constraint.size:
            return
        if isinstance(constraint, Equality | Inequality):
            smaller, larger = constraint.args
        elif isinstance(constraint, Zero | NonPos):
            (smaller,) = constraint.args
            larger = 0
        elif isinstance(constraint, NonNeg):
            smaller = 0
            (larger,) = constraint.args
        elif isinstance(constraint, SOC):
            larger, x = constraint.args
            smaller = cp.norm2(x, axis=constraint.axis if x.ndim > 1 else None)
        else:
            no_statement(f"a constraint of the kind {type(constraint).__name__}")
        self.compare(name, smaller, larger, is_equality=isinstance(constraint, Equality | Zero))

    # Writing.

    def primal(self) -> PrimalProgram:
        for position in range(len(self._functions)):
            self.functions.append(self._function(position))
        variables = [self._tensor_of(wired) for wired in self.variables]
        return PrimalProgram(
            sign=self._sign,
            objective=self._sign * self.wiring.formula(self._objective),
            constraints=[self._constraint(comparison) for comparison in self.comparisons],
            curves=[self._written_curve(definition) for definition in self.definitions],
            variables=variables + [function.b for function in self.functions],
            functions=self.functions,
            branches=[self.wiring.formula(branch) for branch in self._branches],
            frozen=self.frozen,
        )

    def _tensor_of(self, leaf: Wired) -> Tensor:
        return tensors(self.wiring.leaf(leaf)[1])[0]

    def _function(self, position: int) -> FunctionSymbols:
        leaves = self._functions[position]
        f = leaves.placeholder
        mark = mark_of(position)
        sharing = [other for other in self.functions if other.placeholder.rows is f.rows]
        if sharing:
            kernel = sharing[0].kernel
            feature_map = sharing[0].feature_map
        else:
            about = f"the kernel of {f.name}" if position else ""
            kernel = Tensor(Role.NOTATION, choices="kKκ", mark=mark, about=about)
            feature_map = Tensor(Role.NOTATION, choices="φψΦ", mark=mark)
        function = FunctionSymbols(
            f,
            Tensor(Role.NOTATION, choices="fgh", mark=mark),
            norm2=self._tensor_of(leaves.norm2),
            length=self._tensor_of(leaves.length),
            values=[self._tensor_of(values) for values in leaves.values],
            points=[self._tensor_of(points) for points in leaves.points],
            w=self._tensor_of(leaves.w),
            b=self._tensor_of(leaves.b),
            kernel=kernel,
            feature_map=feature_map,
        )
        function.set_notation()
        return function

    def _diagonal(self, position: int, domain: Domain) -> Expr:
        function = self.functions[position]
        point = function.points[0][domain.indices]
        shown = Call(function.kernel, point, point)
        return Tensor(Role.DATA, domain, value=function.placeholder.diag, shown=shown).entry

    def _constraint(self, comparison: WiredConstraint) -> Constraint:
        domain = self.wiring.domain(comparison.sides.slots)
        smaller, larger = self.wiring.operands(comparison.sides, domain.by_dimension)
        sign = "real" if comparison.is_equality else "nonnegative"
        multiplier = Multiplier(Role.MULTIPLIER, domain, sign, label=comparison.name)
        if comparison.atom is not None:
            multiplier.atom = self._tensor_of(comparison.atom)
            multiplier.meaning = smaller
        return Constraint(multiplier, smaller, larger)

    def _written_curve(self, definition: WiredCurve) -> curves.ConvexTerm:
        domain = self.wiring.domain(definition.parts.slots)
        stand_in, argument, setting = self.wiring.operands(definition.parts, domain.by_dimension)
        multiplier = Multiplier(
            Role.MULTIPLIER,
            domain,
            "nonnegative" if definition.is_one_sided else "real",
            label=definition.name,
            atom=as_entry(stand_in)[0],
        )
        if not definition.is_one_sided and self._rises_with_values(argument):
            argument = -argument  # The curve is even, and this gives c = α rather than c = −α.
        multiplier.meaning = argument
        return definition.kind(multiplier, stand_in, argument, setting, definition.exponent)

    def _rises_with_values(self, argument: Expr) -> bool:
        values = [tensor for function in self.functions for tensor in function.values]
        terms = [term for term in collected(argument) if term.unknown in values]
        return bool(terms) and oriented(terms[0].coefficient)[0] > 0


def _fixed(slots: list[Slot], tensor: Tensor) -> Wired:
    return Wired(slots, make=lambda domain: tensor[domain.indices])
