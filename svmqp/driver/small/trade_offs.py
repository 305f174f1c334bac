"""Proves that a parameter, such as C, only trades ‖w‖² off against the rest of the objective.

The primal is called with a symbol θ for the parameter. If its expression trees have the form

    min θᵃ·c‖w‖² + θᵇ·(the rest)   subject to constraints without θ,

then a value θ > 0 only multiplies the rest by θᵇ⁻ᵃ. So the reading at θ = 1 serves for all values.
"""

import inspect
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from math import isfinite, nan
from typing import Any

import cvxpy as cp
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.affine.binary_operators import DivExpression, MulExpression

from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.declarations.self_contained import names_read
from svmqp.problems.declarations.symbolic_call import call_with_symbols
from svmqp.problems.declarations.traced import Traced

TYPE_TESTS = frozenset({"__class__", "isinstance", "isscalar", "type"})
"""Code that names one of these may take another branch for a symbol than for a number."""
TRACED_AT = 0.7
"""The value of θ at which that call is compared with a plain one. At 1, all its powers agree."""


def trade_off_power(inputs: Inputs, name: str) -> float | None:
    """b − a for the attribute of this name; None unless the primal is proved to have that form."""
    formulation = copy(inputs.formulation)
    vars(formulation)[name] = TRACED_AT
    # A constructor may compute further attributes from θ, and the call would then follow those.
    only_arguments = (
        vars(formulation).keys() <= inspect.signature(type(formulation)).parameters.keys()
    )
    if not (only_arguments and formulation.declares("primal")):
        return None
    if names_read(formulation) & TYPE_TESTS:
        return None
    call = call_with_symbols(replace(inputs, formulation=formulation), [name])
    if name not in call.symbols or call.comparisons:  # A branch holds only near the present value.
        return None
    theta = call.symbols[name]
    sides = [side for constraint in call.declared.constraints for side in constraint.args]
    if any(_degree(side, theta) != 0 for side in sides):
        return None

    norm2 = {call.placeholders[0].norm2.id}
    of_norm = set()
    of_rest = set()
    for summand in _summands(call.declared.objective.expr):
        variables = {variable.id for variable in summand.variables()}
        if variables == norm2:
            of_norm.add(_degree(summand, theta))
        elif variables & norm2:
            return None
        elif variables:
            of_rest.add(_degree(summand, theta))
    if not len(of_norm) == len(of_rest) == 1:
        return None
    power = of_rest.pop() - of_norm.pop()
    return power if isfinite(power) and power != 0 else None


def _summands(e: cp.Expression) -> Iterator[cp.Expression]:
    """The expressions that e adds up, or e itself if it is no sum."""
    if isinstance(e, AddExpression):
        for part in e.args:
            yield from _summands(part)
    else:
        yield e


def _degree(e: Any, theta: cp.Expression) -> float:
    """The p for which the expression is θᵖ times its value at θ = 1; NaN if none is proved."""
    if isinstance(e, Traced):
        return _degree(e.formula, theta)
    if isinstance(e, cp.Parameter):  # The author's own may have been given θ as its value.
        return 1 if e is theta else nan
    if not e.args:
        attributes = list(getattr(e, "attributes", {}).values())
        return nan if _has_symbol(attributes, theta) else 0
    if _has_symbol(e.get_data(), theta):
        return nan

    degrees = [_degree(part, theta) for part in e.args]
    if isinstance(e, MulExpression):
        return degrees[0] + degrees[1]
    if isinstance(e, DivExpression):
        return degrees[0] - degrees[1]
    is_linear = isinstance(e, AddExpression) or (isinstance(e, AffAtom) and len(degrees) == 1)
    common = degrees[0] if is_linear else 0
    return common if all(degree == common for degree in degrees) else nan


def _has_symbol(setting: Any, theta: cp.Expression) -> bool:
    """Whether θ is in an atom's or a variable's settings, such as the M of `huber`, or a bound."""
    if isinstance(setting, list | tuple):
        return any(_has_symbol(part, theta) for part in setting)
    return isinstance(setting, cp.Expression) and _degree(setting, theta) != 0
