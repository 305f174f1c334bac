"""`derive_dual`, and the printable statements that it returns."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import cvxpy as cp

from formulations import Formulation
from svmqp.driver.explicit import convex_grams
from svmqp.problems.arguments.inputs import Inputs, prepare
from svmqp.runtime.threads import computing
from svmqp.statements.derivation import Derivation
from svmqp.statements.dual import DualWriter
from svmqp.statements.explicit_dual import explicit_dual
from svmqp.statements.notation import as_latex, as_text
from svmqp.statements.primal import PrimalWriter
from svmqp.statements.sums import Vocabulary
from svmqp.statements.writer import Line
from svmqp.tabular import for_console, printable


class Statement:
    """A problem or a set of conditions, which prints as text and renders in a notebook."""

    def __init__(self, title: str, write: Callable[[], list[Line]]) -> None:
        self._title = printable(title)
        self._write = write

    @cached_property
    def _lines(self) -> list[Line]:
        with computing():
            return self._write()

    def __repr__(self) -> str:
        rows = [list(map(as_text, line)) for line in self._lines]
        indent = max(len(keyword) for keyword, _, _ in rows) + 2
        width = max((len(math) for _, math, label in rows if label), default=0)
        lines = [self._title]
        for keyword, math, label in rows:
            line = f"{keyword:{indent}}{math:{width}}"
            if label:
                line += f"   [{label}]"
            lines.append(line.rstrip())
        return "\n".join(lines)

    def __str__(self) -> str:
        return for_console(repr(self))

    def latex(self) -> str:
        """Return an `aligned` environment, for math mode with amsmath."""
        lines = []
        for keyword, math, label in self._lines:
            line = f"& {as_latex(math)}"
            if keyword:
                line = rf"\text{{{keyword}}} \quad {line}"
            if label:
                line += rf" \qquad [{as_latex(label)}]"
            lines.append(line)
        return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"

    def _repr_latex_(self) -> str:
        return f"$$\n{self.latex()}\n$$"


class DerivedDual(Statement):
    """The dual of a formulation, with its primal and its KKT conditions in the same letters.

    A multiplier inside an atom is named after the atom or its label, or "piece 1", "piece 2" and so
    on if the loss has several kinks. Only `problem` forms the kernel matrix.
    """

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(f"Dual of {inputs.formulation}", self._dual_lines)
        self._derivation = Derivation(inputs)

    @property
    def sizes(self) -> dict[str, int]:
        """The number of multipliers that go by each name."""
        return {group.name: group.size for group in self._derivation.dual.multipliers}

    @cached_property
    def problem(self) -> cp.Problem:
        """The dual as a cvxpy problem.

        Its variables are named after the primal's constraints. Its equalities are labelled with
        the primal's variables, whose values are their multipliers.
        """
        with computing():
            grams = convex_grams(self._derivation.declaration)
            return explicit_dual(self._derivation.dual, grams)

    @property
    def primal(self) -> Statement:
        """The declaration, with a variable and its constraints in the place of each atom."""
        title = f"Primal of {self._derivation.inputs.formulation}"
        return Statement(title, lambda: self._primal_writer.primal())

    @property
    def kkt(self) -> Statement:
        """The optimality conditions of `primal`. The dual's multipliers keep their letters."""
        title = f"KKT conditions of {self._derivation.inputs.formulation}"
        return Statement(title, lambda: self._primal_writer.kkt())

    def _dual_lines(self) -> list[Line]:
        self._vocabulary = Vocabulary(self._derivation)
        return DualWriter(self._vocabulary).dual()

    @cached_property
    def _primal_writer(self) -> PrimalWriter:
        # The dual is written first, so that it has the first choice of letters.
        _ = self._lines
        return PrimalWriter(self._vocabulary)


def derive_dual(
    formulation: Formulation,
    X: Any,
    y: Any = None,
    kernel: Any = None,
    sample_weight: Any = None,
    extras: Mapping[str, Any] | None = None,
) -> DerivedDual:
    """Return the Lagrangian dual of the formulation's primal, with slack multipliers eliminated.

    A hand-written dual is ignored, so that the two can be compared.
    """
    with computing():
        return DerivedDual(prepare(formulation, X, y, kernel, sample_weight, extras))
