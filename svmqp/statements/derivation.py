"""A formulation's primal and dual on some data, and the numbers in them that have names."""

import re
from copy import copy
from dataclasses import fields, is_dataclass, replace
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from formulations import Data, Function
from formulations.contract import Array
from svmqp.kernels.functions import Precomputed
from svmqp.problems.declaration import declare
from svmqp.problems.inputs import Inputs
from svmqp.runtime.lazy import cached_property
from svmqp.statements.lagrangian import DualForm, Lagrangian
from svmqp.statements.notation import HOLE, either, sub, symbol, words


def _named_constants(expression: Any) -> list[tuple[str, Any]]:
    leaves = [*expression.constants(), *expression.parameters()]
    # cvxpy has no other way to tell a constant's name from its printed value.
    return [(c._name, c) for c in leaves if c._name and not re.fullmatch(r"param\d+", c._name)]


class Derivation:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.data, self.declaration = inputs, inputs.data, declare(inputs, "primal")
        self.dual = DualForm(self.declaration)
        formulation: Any = inputs.formulation
        own = fields(formulation) if is_dataclass(formulation) else ()
        self._fields = {f.name: getattr(formulation, f.name) for f in own if f.init}
        constants = _named_constants(self.declaration.reading.declared)
        self.named = {name: leaf.value for name, leaf in constants} | self._fields

    @cached_property
    def primal(self) -> Lagrangian:
        return Lagrangian(self.declaration.problem)

    @cached_property
    def parameters(self) -> dict[str, float]:
        scalars = {name: _numbers(value, 0) for name, value in self.named.items()}
        return {
            name: float(value)
            for name, value in scalars.items()
            if value and not isinstance(self.named[name], bool | str)
        }

    @cached_property
    def arrays(self) -> dict[str, Any]:
        """By how they are written. The user's own names come first."""
        data, found = self.data, {}
        features = {} if isinstance(self.inputs.kernel, Precomputed) else {"x": data.X}
        for name, value in {**self.named, **data.extras, "y": data.y, **features}.items():
            if sparse.issparse(value):
                found[sub(symbol(name), HOLE)] = sparse.csr_array(value)
            elif (array := _numbers(value, 1, 2)) is not None:
                found[entry := sub(symbol(str(name)), HOLE)] = array
                if name in data.extras and array.shape == (data.n,):
                    mean = either("mean(", r"\overline{") + symbol(str(name)) + either(")", "}")
                    centred = array - np.average(array, weights=data.weight)
                    found[f"({entry} − {mean})"] = centred
        if self.declaration.placeholders[0].reads_diag:
            x = sub("x", HOLE)
            found[f"k({x}, {x})"] = self.inputs.gram.diag
        return found

    @cached_property
    def stacked_points(self) -> list[tuple[int, int, int]]:
        """For functions with `at`: where each group of points starts, its size, and the total."""
        found = []
        for function in self.primal.problem.functions:
            sizes = [group.block.shape[0] for group in self.primal.points_of(function)]
            found += [
                (sum(sizes[:k]), size, sum(sizes)) for k, size in enumerate(sizes) if sizes[1:]
            ]
        return found

    @staticmethod
    def name_of(matrix: Any) -> str:
        if len(names := _named_constants(matrix)) == 1:
            name, leaf = names[0]
            if leaf.shape == matrix.shape and not abs(leaf.value - matrix.value).max():
                return symbol(name)
        return words("the matrix of a quad_form")

    def moved(self, steps: dict[str, float], weight: Array | None = None) -> "Derivation | None":
        """With each of these parameters times its step; None if that changes more than numbers."""
        formulation: Any = self.inputs.formulation
        changes = {name: self.parameters[name] * step for name, step in steps.items()}
        own = {name: changes.pop(name) for name in steps if name in self._fields}
        try:
            formulation = replace(formulation, **own) if own else formulation
            data = self.data if weight is None else replace(self.data, weight=weight)
            inputs = replace(
                self.inputs, formulation=_with_constants(formulation, changes), data=data
            )
            if self.declaration.placeholders[0].reads_diag:
                inputs = inputs.with_gram(self.inputs.gram)
            other = Derivation(inputs)
        except Exception:  # The user's code may need a whole number; it then stays a number.
            return None
        return other if other._layout() == self._layout() else None

    def _layout(self) -> list[object]:
        dual, declared = self.dual, self.declaration.problem
        groups = (*dual.multipliers, *dual.values, *dual.variables)
        return [declared.terms.size, declared.width, *(group.members.tobytes() for group in groups)]


def _numbers(value: Any, *dimensions: int) -> Array | None:
    """An array of finite numbers, if it is one."""
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        return None
    return array if array.ndim in dimensions and np.isfinite(array).all() else None


def _with_constants(formulation: Any, values: dict[str, float]) -> Any:
    """A formulation whose primal has other values in these named constants."""

    def primal(f: Function, data: Data) -> cp.Problem:
        declared = formulation.primal(f, data)
        leaves = [(name, leaf) for name, leaf in _named_constants(declared) if name in values]
        new = {id(leaf): cp.Constant(values[name]) for name, leaf in leaves}

        def rebuilt(e: Any) -> Any:
            if id(e) not in new:
                new[id(e)] = e.copy([rebuilt(part) for part in e.args]) if e.args else e
            return new[id(e)]

        return cp.Problem(rebuilt(declared.objective), list(map(rebuilt, declared.constraints)))

    if not values:
        return formulation
    other = copy(formulation)
    object.__setattr__(other, "primal", primal)
    return other
