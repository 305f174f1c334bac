"""The dual of a formulation that declares a primal."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import cvxpy as cp

from formulations import Formulation
from svmqp.derive.lagrangian import Lagrangian
from svmqp.derive.notation import words
from svmqp.derive.statement import Line, Statement
from svmqp.problems.inputs import Inputs, prepare
from svmqp.runtime.threads import computing
from svmqp.solving.explicit import convex_grams
from svmqp.tabular import for_console, printable


class DerivedDual:
    """Prints as math and renders in a notebook. Only `problem` forms the kernel matrix."""

    def __init__(self, inputs: Inputs) -> None:
        self._dual = Lagrangian(inputs)

    @property
    def sizes(self) -> dict[str, int]:
        """How many variables go by each name."""
        return {group.name: len(group.members) for group in self._dual.multipliers}

    @cached_property
    def problem(self) -> cp.Problem:
        """Its variables are named after the primal's constraints, and its equalities are labelled
        with the primal's variables, whose values are their multipliers."""
        with computing():
            return self._dual.problem(convex_grams(self._dual.declaration))

    @cached_property
    def _lines(self) -> list[Line]:
        return Statement(self._dual).lines()

    def __repr__(self) -> str:
        width = max((len(line.formula.text) for line in self._lines if line.label), default=0)
        lines = [
            f"{keyword:12}{formula.text:{width}}   {label and f'[{printable(label)}]'}".rstrip()
            for keyword, formula, label in self._lines
        ]
        return "\n".join([printable(f"Dual of {self._dual.inputs.formulation}"), *lines])

    def __str__(self) -> str:
        return for_console(repr(self))

    def latex(self) -> str:
        """An `aligned` environment, for math mode with amsmath."""
        lines = [
            (rf"\text{{{keyword}}} \quad " if keyword else "")
            + f"& {formula.latex}"
            + (f" && [{words(label).latex}]" if label else "")
            for keyword, formula, label in self._lines
        ]
        return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"

    def _repr_latex_(self) -> str:
        return f"$$\n{self.latex()}\n$$"


def derive_dual(
    formulation: Formulation,
    X: Any,
    y: Any = None,
    kernel: Any = None,
    sample_weight: Any = None,
    extras: Mapping[str, Any] | None = None,
) -> DerivedDual:
    """The Lagrangian dual of the formulation's primal, with slack multipliers eliminated.

    A hand-written dual is ignored, so that the two can be compared.
    """
    with computing():
        return DerivedDual(prepare(formulation, X, y, kernel, sample_weight, extras))
