"""Calls a declaration with symbols for its parameters, so that its coefficients have formulas.

The declaration is called once as usual, and then with `Traced` numbers. A parameter stays a symbol
only if the second call loses track of it nowhere, and returns the same expression trees as the
first. An ordinary solve comes nowhere near this module.
"""

import copy
import inspect
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Real
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.add_expr import AddExpression
from scipy import sparse

from formulations import Classification, Data, Formulation
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.arguments.validation import Extras
from svmqp.problems.declarations.declaration import within_memory_limit
from svmqp.problems.declarations.placeholders import FunctionPlaceholder, KernelPlaceholder
from svmqp.problems.declarations.traced import Branch, Trace, Traced, TracedCount
from svmqp.problems.nonconvex.majorant import convexified

TOTAL = "data.total"
COUNT = "data.n"
CLASSES = "data.k"
LABELS = "data.y"
WEIGHTS = "data.weight"
FEATURES = "data.X"
EXTRAS = "data.extras"
"""The names of the symbols for the data. An extra's is `EXTRAS`, a dot, and its key."""
DATA = (TOTAL, COUNT, CLASSES, LABELS, WEIGHTS, FEATURES, EXTRAS)


@dataclass(frozen=True, eq=False)
class SymbolicCall:
    """A declaration whose constants are `Traced` wherever they depend on a symbol.

    Such a constant may also be an atom's setting, as the M of `huber`, the k of `sum_largest`, the
    p of `power` or a variable's bound.
    """

    formulation: Formulation
    """The copy that has the traced parameters."""
    declared: cp.Problem
    placeholders: tuple[Any, ...]
    symbols: Mapping[str, cp.Expression]
    """By name, what was followed: a `cp.Parameter` for a number, a `cp.Constant` for an array."""
    comparisons: tuple[Branch, ...]
    """The formulas hold as long as these do."""
    switched_off: frozenset[str] = frozenset()
    """The parameters that are no symbols because they were zero in a test such as `if self.s:`."""


def _held(formulation: Formulation) -> dict[str, Any]:
    """The instance's own fields and attributes."""
    names: list[str] = (
        [field.name for field in fields(formulation)] if is_dataclass(formulation) else []
    )
    return {name: getattr(formulation, name, None) for name in names} | vars(formulation)


def attributes(formulation: Formulation) -> dict[str, Any]:
    """All that the declaration can read from `self`, private or not, but for properties."""
    by_name = _held(formulation)
    for kind in type(formulation).__mro__:
        for name, value in vars(kind).items():
            if not name.startswith("__"):
                by_name.setdefault(name, value)
    return by_name


def real_parameters(formulation: Formulation) -> dict[str, Any]:
    """The attributes that are one finite number each."""
    return {name: value for name, value in attributes(formulation).items() if _is_real(value)}


def _is_real(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def call_with_symbols(inputs: Inputs, names: Collection[str], side: str = "primal") -> SymbolicCall:
    """Call one side with as many of these names as symbols as can be followed.

    The names are among `real_parameters` and `DATA`.
    """
    rebuild = _is_built_again(inputs.formulation, names)
    plain = _call(inputs, side, [], Trace(), rebuild=False)

    def faithful_call(names: list[str], trace: Trace) -> SymbolicCall | None:
        """The call with these symbols, unless it fails, loses one, or differs from `plain`."""
        try:
            call = _call(inputs, side, names, trace, rebuild)
            same = _TreeComparison().same(call.declared, plain.declared)
        except Exception:  # The plain call has passed, so the user's code cannot take a symbol.
            return None
        return call if same and not trace.lost else None

    trace = Trace()
    everything = faithful_call(list(names), trace)
    if everything is not None:
        return everything

    best = plain
    followed: list[str] = []
    for name in names:
        attempt = faithful_call([*followed, name], Trace())
        if attempt is not None:
            best = attempt
            followed.append(name)
    return replace(best, switched_off=frozenset(trace.switched_off))


def _call(inputs: Inputs, side: str, names: list[str], trace: Trace, rebuild: bool) -> SymbolicCall:
    """Call one side with a symbol for each name. `rebuild` runs the constructor on them too."""
    symbols: dict[str, cp.Expression] = {}

    def traced(name: str, value: Any, kind: type[Traced] = Traced) -> Traced:
        if np.ndim(value):
            symbols[name] = cp.Constant(value, name=name)
        else:
            symbols[name] = cp.Parameter(name=name, value=float(value))
        return kind(value, symbols[name], trace)

    parameters = real_parameters(inputs.formulation)
    changes = {name: traced(name, parameters[name]) for name in names if name in parameters}
    formulation = _with_parameters(inputs.formulation, changes, rebuild)

    data = inputs.data
    members = {member.name: getattr(data, member.name) for member in fields(data)}
    members |= {"n": data.n, "total": data.total}
    for name in (TOTAL, COUNT, LABELS, WEIGHTS, FEATURES):
        member = name.removeprefix("data.")
        if name in names and _is_numeric(members[member]):
            kind = TracedCount if name == COUNT else Traced
            members[member] = traced(name, members[member], kind)
    if CLASSES in names and data.k and not isinstance(formulation, Classification):
        members["k"] = traced(CLASSES, data.k, TracedCount)
    if EXTRAS in names:
        members["extras"] = Extras(data.extras)
        for key, extra in data.extras.items():
            if _is_numeric(extra):
                members["extras"][key] = traced(f"{EXTRAS}.{key}", extra)

    first = FunctionPlaceholder(inputs) if side == "primal" else KernelPlaceholder(inputs)
    with within_memory_limit():
        declared = getattr(formulation, side)(first, _SymbolicData(**members))
    placeholders = tuple(first.family.values())
    declared = convexified(declared, placeholders, inputs.tangents)
    return SymbolicCall(formulation, declared, placeholders, symbols, tuple(trace.comparisons))


@dataclass(frozen=True)
class _SymbolicData(Data):
    """`Data` whose n and total are given."""

    n: Any = None
    total: Any = None


def _is_numeric(value: Any) -> bool:
    return not sparse.issparse(value) and np.asarray(value).dtype.kind in "biuf"


def _is_built_again(formulation: Formulation, names: Collection[str]) -> bool:
    """Whether the symbols go through the constructor, which may compute attributes from them.

    They must, if such an attribute holds numbers and is to have no symbol of its own. Otherwise
    they do only if the constructor keeps their formulas, which a `float(C)` would not.
    """
    arguments = inspect.signature(type(formulation)).parameters
    derived = {name: x for name, x in _held(formulation).items() if name not in arguments}
    if not derived:
        return False
    if any(
        name not in names and not isinstance(x, str | bool | None) for name, x in derived.items()
    ):
        return True

    trace = Trace()
    changes = {
        name: Traced(value, cp.Parameter(name=name, value=float(value)), trace)
        for name, value in real_parameters(formulation).items()
    }
    try:
        built = _with_parameters(formulation, changes, rebuild=True)
    except Exception:  # It keeps its arguments under other names, or cannot take a symbol.
        return False
    is_same = all(_same_values(getattr(built, name, None), x) for name, x in derived.items())
    return is_same and not trace.lost


def _with_parameters(formulation: Any, changes: dict[str, Traced], rebuild: bool) -> Any:
    """A copy with these values, but for those that its constructor has computed from the others."""
    if rebuild and changes:
        names = inspect.signature(type(formulation)).parameters
        arguments = {name: changes.get(name, getattr(formulation, name)) for name in names}
        changed = type(formulation)(**arguments)
    else:
        changed = copy.copy(formulation)
    for name, value in changes.items():
        if not isinstance(getattr(changed, name), Traced):
            object.__setattr__(changed, name, value)
    return changed


class _TreeComparison:
    """Compares two cvxpy problems node by node. Constant parts count by their values alone."""

    def __init__(self) -> None:
        self._partners: dict[int, int] = {}
        """For each variable of the first problem, that of the second."""

    def same(self, a: Any, b: Any) -> bool:
        a = _without_zero_summands(a)
        b = _without_zero_summands(b)
        if _is_constant(a) or _is_constant(b):
            return _is_constant(a) and _is_constant(b) and _same_values(a, b)
        if type(a) is not type(b):
            return False
        if isinstance(a, list | tuple):
            return len(a) == len(b) and all(map(self.same, a, b))
        if isinstance(a, cp.Variable):
            paired = self._partners.setdefault(a.id, b.id) == b.id
            attributes = [list(variable.attributes.values()) for variable in (a, b)]
            return paired and a.shape == b.shape and self.same(*attributes)
        if isinstance(a, cp.Problem):
            return self.same([a.objective, a.constraints], [b.objective, b.constraints])
        if isinstance(a, cp.Constraint | cp.Minimize | cp.Maximize):
            return self.same(a.args, b.args)
        if isinstance(a, cp.Expression):
            return self.same(a.args, b.args) and self.same(a.get_data(), b.get_data())
        return bool(a == b)


def _is_constant(node: Any) -> bool:
    if isinstance(node, cp.Expression):
        return bool(node.is_constant())
    return isinstance(node, Real | np.ndarray | np.generic)


def _value(constant: Any) -> Any:
    return constant.value if isinstance(constant, cp.Expression) else constant


def _same_values(a: Any, b: Any) -> bool:
    a = _value(a)
    b = _value(b)
    if np.shape(a) != np.shape(b):
        return False
    if sparse.issparse(a) or sparse.issparse(b):
        return not (a != b).sum()
    return bool(np.array_equal(a, b))


def _without_zero_summands(node: Any) -> Any:
    """A sum as the list of its summands but those that are zero, as cvxpy drops plain zeros."""
    if type(node) is not AddExpression or node.is_constant():
        return node
    summands = [part for part in node.args if not _is_zero(part)]
    return summands[0] if len(summands) == 1 else summands


def _is_zero(part: cp.Expression) -> bool:
    return bool(part.is_constant() and not np.sum(abs(part.value)))
