"""Finds whether a statement has a number that the declaration computed from the data.

No symbol can follow `len(rows)`, a shape or `np.std(y)`, and the 14 that they give looks like any
other 14. So the declaration is read again on other data, and the numbers are compared. That only
ever adds a note: no formula is drawn from it.
"""

from collections.abc import Iterator

import numpy as np
from sympy import Expr, Number, Rational

from formulations import MultiClassification, Ordinal, Regression
from formulations.tasks import LABELLED
from svmqp.kernels.functions import Precomputed
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.declarations.symbolic_call import EXTRAS, TOTAL, SymbolicCall, call_with_symbols
from svmqp.statements.primal import PrimalProgram, read_primal
from svmqp.statements.vocabulary import Vocabulary

ROWS_PER_CLASS = 20
"""The other data are made from this many, so that reading them is quick."""
_OF_ANY_FORMULA = {Number(0), Number(1)}
_OF_A_SQUARE = {Number(2), Rational(1, 2)}


def is_tied_to_data(inputs: Inputs, call: SymbolicCall, primal: PrimalProgram) -> bool:
    """Whether the numbers in `primal`, which was read from `call`, change with the data."""
    if inputs.tangents is not None:  # These belong to the data too, and have a note of their own.
        return False
    if TOTAL not in call.symbols or TOTAL in primal.frozen:
        return True
    numbers = _numbers(primal)
    for other in _other_data(inputs):
        try:
            with np.errstate(all="ignore"):
                again = call_with_symbols(other, [*call.symbols, EXTRAS])
                return _numbers(read_primal(other, again, Vocabulary(other))) != numbers
        except Exception:  # The formulation fixes a size that these data do not have.
            continue
    return not numbers <= _OF_A_SQUARE  # Any other may be a count.


def _numbers(primal: PrimalProgram) -> set[Expr]:
    """The magnitudes of the numbers in the formulas, their ranges and their definitions."""
    formulas = primal.formulas
    definitions = [tensor.definition for tensor in primal.tensors]
    formulas += [definition for definition in definitions if definition is not None]
    formulas += [constraint.multiplier.domain.condition for constraint in primal.constraints]
    return {abs(x) for formula in formulas for x in formula.atoms(Number)} - _OF_ANY_FORMULA


def _other_data(inputs: Inputs) -> Iterator[Inputs]:
    """Other rows on another scale: first with a further feature and class, and then without."""
    formulation = inputs.formulation
    y = inputs.data.y
    classes = y if isinstance(formulation, LABELLED) else np.zeros(len(y))
    few = np.hstack([np.flatnonzero(classes == c)[:ROWS_PER_CLASS] for c in np.unique(classes)])
    rows = np.hstack([np.sort(few), np.sort(few), 0])  # The last upsets the classes' shares.
    if len(rows) == len(y):
        rows = np.append(rows, 0)
    other = inputs.on_rows(rows)
    data = other.data
    targets = 2 * data.y if isinstance(formulation, Regression) else data.y
    other = other.with_data(X=2 * data.X, y=targets, weight=data.weight**2)

    wider = other
    if not isinstance(inputs.kernel, Precomputed):
        wider = wider.with_data(X=other.data.X[:, np.append(np.arange(data.X.shape[1]), 0)])
    if isinstance(formulation, MultiClassification | Ordinal):
        wider = wider.with_data(y=np.append(data.y[:-1], data.k), k=data.k + 1)
    yield wider
    yield other
