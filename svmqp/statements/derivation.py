"""Runs the steps from a formulation to its dual, and keeps what the statements are written from."""

from collections import Counter
from collections.abc import Mapping

from sympy import Expr

from formulations import Formulation
from svmqp.errors import DeclarationError
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.declarations import symbolic_call
from svmqp.problems.declarations.declaration import declare
from svmqp.statements.bounds import bounds
from svmqp.statements.elimination import simplify
from svmqp.statements.generality import is_tied_to_data
from svmqp.statements.lagrangian import Lagrangian
from svmqp.statements.letters import Letters
from svmqp.statements.notation import Multiplier, Role, Tensor, tensors
from svmqp.statements.primal import read_primal
from svmqp.statements.vocabulary import Vocabulary, array_parameters

_OF_TANGENTS = {"σ": "the slopes of a tangent", "δ": "the offsets of a tangent"}
"""By the initial that a non-convex formulation's convex problem gives to such an array."""


class Derivation:
    """A formulation's primal, Lagrangian and simplified dual, in one set of letters.

    Attributes:
        fixed: The parameters that are somewhere printed as numbers.
        sequences: The parameters that are sequences of numbers, which no symbol follows.
        branches: The formulas in the parameters that the declaration found to be positive.
        is_tied_to_data: Whether some number was computed from the data, as `len(rows)` is.
    """

    def __init__(self, inputs: Inputs, wishes: Mapping[str, str]) -> None:
        if not inputs.formulation.declares("primal"):
            raise DeclarationError(
                f"{type(inputs.formulation).__name__}.primal is not declared. Declare it, or get "
                'the hand-written dual from svmqp.problem(..., side="dual").'
            )
        self.declaration = declare(inputs, "primal")
        self.vocabulary = Vocabulary(inputs)
        parameters = self.vocabulary.parameters
        call = symbolic_call.call_with_symbols(inputs, [*parameters, *symbolic_call.DATA])
        self.primal = read_primal(inputs, call, self.vocabulary)
        if inputs.tangents is not None:
            for array in self.primal.tensors:
                array.about = array.about or _OF_TANGENTS.get(array.title[:1], "")
        self.lagrangian = Lagrangian(self.primal)
        _rank(self.lagrangian.multipliers, self.vocabulary)
        self.dual = self.lagrangian.dual()
        simplify(self.dual)
        self.dual.multipliers.sort(key=lambda multiplier: multiplier.rank)
        for rank, multiplier in enumerate(self.dual.multipliers, -len(self.dual.multipliers)):
            multiplier.rank = rank  # They come first in the KKT conditions too.
        _name_apart(self.dual.multipliers)
        self.bounds = bounds(self.dual)

        unfollowed = parameters.keys() - call.symbols.keys() - call.switched_off
        lost = unfollowed | self.lagrangian.frozen
        self.fixed = [x for name, x in parameters.items() if name in lost or x.title in lost]
        arrays = array_parameters(call.formulation)
        self.sequences = {name: array for name, array in arrays.items() if array.ndim == 1}
        self.is_tied_to_data = is_tied_to_data(inputs, call, self.primal)
        self.branches = self._branches(inputs.formulation)
        self.letters = self._letters(wishes)

    def _branches(self, formulation: Formulation) -> list[Expr]:
        """A whole number that is only compared, as a limit on the size is, counts as an option."""
        in_use = self.primal.tensors
        options = {
            symbol
            for name, symbol in self.vocabulary.parameters.items()
            if isinstance(getattr(formulation, name), int) and symbol not in in_use
        }
        return [x for x in self.primal.branches if not set(tensors(x)) <= options]

    def _letters(self, wishes: Mapping[str, str]) -> Letters:
        """Assign letters to the main symbols, in order of priority, since no two may share one.

        The user's `wishes` come first. Then come i and j for the rows, the labels, each function's
        symbols, the coefficients and totals, other data, and the dual's multipliers. Any other
        symbol takes a letter that is still free when it is first printed.
        """
        primal = self.primal
        in_use = primal.tensors
        parameters = list(self.vocabulary.parameters.values())
        multipliers = [*self.dual.multipliers, *self.lagrangian.multipliers]
        named = [*parameters, *self.dual.multipliers, *primal.variables, *in_use, *multipliers]
        letters = Letters(list(dict.fromkeys([*named, *(f.w for f in primal.functions)])), wishes)

        rows = self.vocabulary.rows
        letters.index(rows, 1, choices="ij")
        letters.reserve(x for x in in_use if x.is_sign)
        for f in primal.functions:
            letters.reserve([f.letter, f.w, f.kernel, f.feature_map, *f.points])
        letters.reserve(f.b for f in primal.functions if f.b in in_use)
        letters.reserve([*self.dual.coefficients, self.vocabulary.total, rows.count])
        letters.reserve(x for x in in_use if x.role is Role.DATA and x.choices and not x.title)
        letters.reserve(self.dual.multipliers)
        return letters


def _rank(multipliers: list[Multiplier], vocabulary: Vocabulary) -> None:
    """Rank the multipliers, those over the rows first and scalars last, so the margin's gets α."""

    def order(multiplier: Tensor) -> tuple[bool, bool, bool, int]:
        axes = [index.axis for index in multiplier.domain.indices]
        is_subset = multiplier.domain.condition != 1
        return not axes, vocabulary.rows not in axes, is_subset, multiplier.rank

    for rank, multiplier in enumerate(sorted(multipliers, key=order)):
        multiplier.rank = rank


def _name_apart(multipliers: list[Multiplier]) -> None:
    """Number the pieces of an atom that keeps several, and put a prime on a name that recurs."""
    per_atom = Counter(multiplier.atom for multiplier in multipliers)
    pieces: Counter[Tensor] = Counter()
    names = set()
    for multiplier in multipliers:
        if multiplier.atom is not None and per_atom[multiplier.atom] > 1:
            pieces[multiplier.atom] += 1
            multiplier.label = f"piece {pieces[multiplier.atom]}"
        while multiplier.label in names:
            multiplier.label += "'"
        names.add(multiplier.label)
