"""The dual of a formulation that declares a primal."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import cvxpy as cp

from formulations import Formulation
from svmqp.driver.explicit import convex_grams
from svmqp.problems.inputs import Inputs, prepare
from svmqp.runtime.threads import computing
from svmqp.statements.derivation import Derivation
from svmqp.statements.dual import DualWriter
from svmqp.statements.notation import as_latex, as_text
from svmqp.statements.primal import PrimalWriter
from svmqp.statements.statement import Line
from svmqp.statements.sums import Vocabulary
from svmqp.tabular import for_console, printable


class Statement:
    """Prints as math and renders in a notebook."""

    def __init__(self, title: str, write: Callable[[], list[Line]]) -> None:
        self._title, self._write = printable(title), write

    @cached_property
    def _lines(self) -> list[Line]:
        with computing():
            return self._write()

    def __repr__(self) -> str:
        rows = [list(map(as_text, line)) for line in self._lines]
        indent = max(len(keyword) for keyword, _, _ in rows) + 2
        width = max((len(math) for _, math, label in rows if label), default=0)
        lines = [
            f"{keyword:{indent}}{math:{width}}   {label and f'[{label}]'}".rstrip()
            for keyword, math, label in rows
        ]
        return "\n".join([self._title, *lines])

    def __str__(self) -> str:
        return for_console(repr(self))

    def latex(self) -> str:
        """An `aligned` environment, for math mode with amsmath."""
        lines = [
            (rf"\text{{{keyword}}} \quad " if keyword else "")
            + f"& {as_latex(math)}"
            + (rf" \qquad [{as_latex(label)}]" if label else "")
            for keyword, math, label in self._lines
        ]
        return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"

    def _repr_latex_(self) -> str:
        return f"$$\n{self.latex()}\n$$"


class DerivedDual(Statement):
    """Only `problem` forms the kernel matrix."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(f"Dual of {inputs.formulation}", self._dual_lines)
        self._derivation = Derivation(inputs)

    @property
    def sizes(self) -> dict[str, int]:
        """How many variables go by each name."""
        return {group.name: len(group.members) for group in self._derivation.dual.multipliers}

    @cached_property
    def problem(self) -> cp.Problem:
        """Its variables are named after the primal's constraints, and its equalities are labelled
        with the primal's variables, whose values are their multipliers."""
        with computing():
            return self._derivation.dual.explicit(convex_grams(self._derivation.declaration))

    @property
    def primal(self) -> Statement:
        """The declaration, with a variable and its constraints in the place of each atom."""
        return self._beside("Primal", lambda: self._declared.primal())

    @property
    def kkt(self) -> Statement:
        """The optimality conditions of `primal`. The dual's multipliers keep their letters."""
        return self._beside("KKT conditions", lambda: self._declared.kkt())

    def _beside(self, title: str, write: Callable[[], list[Line]]) -> Statement:
        return Statement(f"{title} of {self._derivation.inputs.formulation}", write)

    def _dual_lines(self) -> list[Line]:
        self._vocabulary = Vocabulary(self._derivation)
        return DualWriter(self._vocabulary, "dual").dual()

    @cached_property
    def _declared(self) -> PrimalWriter:
        repr(self)  # The dual has the first choice of letters, whichever is printed first.
        return PrimalWriter(self._vocabulary, "primal")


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
