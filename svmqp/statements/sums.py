"""Writes the linear maps of a `Lagrangian` as sums over indices, such as Σᵢ yᵢαᵢ."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.problems.general_form.problem import UnknownFunction
from svmqp.statements import notation
from svmqp.statements.derivation import Derivation
from svmqp.statements.indices import Grid, Indices, Summand, names_of
from svmqp.statements.lagrangian import Group, Lagrangian
from svmqp.statements.notation import Factors, Monomial, Symbols, either, replaced, sub, symbol
from svmqp.statements.recognition import Getter, Recogniser

Numbers: TypeAlias = Callable[[Lagrangian], Any]
"""Reads numbers from a problem. A function, so that they can be read at other parameters too."""

MULTIPLIER_LETTERS = "αβγλμηθκπψχω"


class Indexed(NamedTuple):
    """A group's typical member, such as αᵢⱼ for (i, j) ∈ P."""

    math: str
    grid: Grid = ()
    domain: tuple[str, ...] = ()
    """The conditions on its indices."""

    @property
    def indices(self) -> list[str]:
        return names_of(self.grid)


SCALAR = Indexed("")
"""Stands for a formula that has no free index."""


class Term(NamedTuple):
    """Σ[over] constant·factors·unknown, such as Σᵢ 2C·yᵢ·αᵢ. Any but the constant may be empty."""

    constant: Monomial
    factors: Factors = ()
    """The entries of known arrays."""
    unknown: str = ""
    over: str = ""
    """What stands under its Σ."""

    @property
    def coefficient(self) -> float:
        return self.constant.coefficient

    def scaled(self, factor: float) -> "Term":
        return self._replace(constant=self.constant._replace(coefficient=self.coefficient * factor))


def scaled(terms: Iterable[Term], factor: float) -> list[Term]:
    return [term.scaled(factor) for term in terms]


def summed(body: str, *indices: str) -> str:
    return f"{sub('Σ', *indices)} {body}" if any(indices) else body


def written(terms: Iterable[Term], gap: str = " ") -> str:
    """Write a sum of terms with common factors taken out, as in Σᵢ yᵢ(αᵢ − βᵢ)."""
    alike: dict[tuple[str, Factors, object], list[Term]] = defaultdict(list)
    for place, term in enumerate(terms):
        key: object
        if term.over or (not term.factors and term.constant.unsigned() != "1"):
            key = _constant_up_to_sign(term)
        elif term.factors:
            key = None  # Outside a Σ, terms with the same arrays join whatever their constants.
        else:
            key = place  # There is nothing to take out, so the term stands alone.
        alike[term.over, term.factors, key].append(term)
    return notation.added([_factored(members) for members in alike.values()], gap)


def _constant_up_to_sign(term: Term) -> tuple[str, Factors, bool]:
    return f"{abs(term.coefficient):.9g}", term.constant.factors, not term.unknown


def _factored(terms: list[Term]) -> tuple[float, str]:
    """Return the sign and the unsigned formula of terms that share their Σ and their arrays."""
    terms = sorted(terms, key=lambda term: term.coefficient < 0)
    first = terms[0]
    outer = first.constant
    inner = first.unknown
    if len(terms) > 1:
        if len(set(map(_constant_up_to_sign, terms))) == 1:
            inside = [Monomial(t.coefficient / outer.coefficient).times(t.unknown) for t in terms]
        else:
            outer = Monomial(1.0)
            inside = [term.constant.times(term.unknown) for term in terms]
        inner = notation.bracketed(notation.polynomial(inside))
    whole = Monomial(outer.coefficient, (*outer.factors, *first.factors)).times(inner)
    return outer.coefficient, summed(whole.unsigned(), first.over)


class Vocabulary:
    """The symbols that the primal, the dual and the KKT conditions share."""

    def __init__(self, derivation: Derivation) -> None:
        self.derivation = derivation
        variables = [block.name for block in derivation.primal.problem.variables]
        extras = map(str, derivation.data.extras)
        self.symbols = Symbols([*"fwbxykφ", *derivation.named, *extras, *variables])
        self.indices = Indices(derivation.data, self.symbols)
        self.recogniser = Recogniser(derivation, self.symbols, self.indices)
        self._letters: dict[object, str] = {}

    def letter(self, key: object, choices: str) -> str:
        """Return the letter of `key`. A new key gets the first of the choices that is free."""
        if key not in self._letters:
            self._letters[key] = self.symbols.fresh(choices)
        return self._letters[key]

    def of(self, function: UnknownFunction, name: str) -> str:
        """Return a function's f, w, b, k, φ or x: primed, unless it is the first function's too."""
        functions = self.derivation.primal.problem.functions
        same_points = not function.on
        same_kernel = same_points and function.embedding.kernel is functions[0].embedding.kernel
        if (name == "x" and same_points) or (name in ("k", "φ") and same_kernel):
            return name
        place = [other.name for other in functions].index(function.name)
        return name + "′" * place

    def point(self, function: UnknownFunction, group: Group) -> str:
        """Return the letter of the points at which these values are taken: x, or z for an `at`."""
        if group.block.start == function.values[0, 0]:
            return self.of(function, "x")
        return self.letter(("point", group.block.start), "zZ")


class SumWriter:
    """Gives letters and indices to the groups of the primal or the dual, and writes sums of them.

    Attributes:
        multipliers: Each group of multipliers, with its typical member.
        padded: The unknowns that have been written at indices that they do not have, as βᵢ₊₁ is
            for the last i.
    """

    def __init__(self, vocabulary: Vocabulary, side: Literal["primal", "dual"]) -> None:
        self.vocabulary = vocabulary
        self.side = side
        self._indices = vocabulary.indices
        self.form: Lagrangian = getattr(vocabulary.derivation, side)
        self.padded: list[str] = []
        self._unknowns: dict[int, Indexed] = {}

        form = self.form
        for function in form.problem.functions:
            self._index_function(function)
        # A vector of pairs, or of some rows, takes its indices from the values in its terms.
        values = [group for group in form.values if group.size > 1]
        grids = [self._inferred_grid(group, values) for group in form.multipliers]
        for group in form.variables:
            grid = self._variable_grid(group, grids)
            name = self._variable_name(group, grid)
            self._unknowns[group.block.start] = self.indexed(name, grid)
        self.multipliers = []
        for group, inferred in zip(form.multipliers, grids, strict=True):
            grid = inferred or self._inferred_grid(group, form.variables) or self.shape_grid(group)
            letter = vocabulary.letter((group.block.start, group.rescaled), MULTIPLIER_LETTERS)
            self.multipliers.append((group, self.indexed(letter, grid)))

    def unknown(self, group: Group) -> Indexed:
        """Return the typical member of a group of values or of variables."""
        return self._unknowns[group.block.start]

    def indexed(self, name: str, grid: Grid) -> Indexed:
        return Indexed(sub(name, *names_of(grid)), grid, self._indices.domain(grid))

    def shape_grid(self, group: Group) -> Grid:
        """Return the indices that the group's declared shape gives it."""
        if group.size == 1:
            return ()
        sizes = [size for size in group.block.shape if size > 1]
        return self._indices.lettered(sizes, np.unravel_index(group.places, sizes, order="F"))

    def _inferred_grid(self, terms: Group, unknowns: Sequence[Group]) -> Grid | None:
        """Return indices for a vector of terms, from the first unknown that tells them apart."""
        roots = self.vocabulary.derivation.declaration.reading.roots
        may_be_quad_form = any(terms.block.shape == root.shape[:1] for root, _ in roots)
        if terms.size == 1 or len(terms.block.shape) > 1 or may_be_quad_form:
            return None
        rows = self.form.matrix[terms.members]
        for group in unknowns:
            grid = self._indices.inferred(rows[:, group.members], self.unknown(group).grid)
            if grid:
                return grid
        return None

    def _index_function(self, function: UnknownFunction) -> None:
        """Write a function's values as fₘ(xᵢ), and its weights as wₘₗ."""
        vocabulary = self.vocabulary
        for group in self.form.values_of(function):
            shape = group.block.shape
            at = np.unravel_index(group.places, shape, order="F")
            # The outputs choose their letter first, so that it is the same in every group.
            grid = self._indices.lettered(shape[::-1], at[::-1])[::-1]
            point, *output = names_of(grid)
            if group is self.form.weights_of(function):
                math = sub(vocabulary.of(function, "w"), *output, point)
            else:
                x = sub(vocabulary.point(function, group), point)
                math = sub(vocabulary.of(function, "f"), *output) + f"({x})"
            self._unknowns[group.block.start] = Indexed(math, grid)

    def _variable_grid(self, group: Group, multiplier_grids: Sequence[Grid | None]) -> Grid:
        """Return a variable's indices. A vector of slacks takes those of its constraints."""
        grid = self.shape_grid(group)
        if len(grid) != 1:
            return grid
        for terms, terms_grid in zip(self.form.multipliers, multiplier_grids, strict=True):
            if terms_grid and terms.size == group.size:
                block = self.form.minus_adjoint(group.members, terms)
                if block.nnz == group.size:
                    inferred = self._indices.inferred(block, terms_grid)
                    if inferred:
                        return inferred
        return grid

    def _variable_name(self, group: Group, grid: Grid) -> str:
        start = group.block.start
        for function in self.form.problem.functions:
            if start in function.intercept:
                return self.vocabulary.of(function, "b")
            for column, power in function.norms:
                if column == start:
                    norm = f"‖{self.vocabulary.of(function, 'w')}‖"
                    return norm if power == 1 else f"{norm}²"
        if group.anonymous:
            return self.vocabulary.letter(("variable", start), "ξζρστδ" if grid else "ρστδ")
        return symbol(group.name)

    def _on_this_side(self, get: Numbers) -> Getter:
        return lambda derivation: get(getattr(derivation, self.side))

    def number(self, get: Numbers) -> Monomial:
        """Write one number."""
        return self.vocabulary.recogniser.constant(self._on_this_side(get))

    def constants(self, on: Indexed, get: Numbers) -> list[Term]:
        """Write the typical entry of a vector that has one for each member of `on`."""
        summands = self.vocabulary.recogniser.array(self._on_this_side(get), on.grid)
        return [_term(summand, SCALAR, {}) for summand in summands]

    def total(self, x: Indexed, get: Numbers) -> list[Term]:
        """Write cᵀx, where `get` gives the vector c."""
        return self.linear(SCALAR, x, lambda form: sparse.csr_array(get(form)[None]))

    def linear(self, on: Indexed, x: Indexed, get: Numbers) -> list[Term]:
        """Write (Mx)ᵢ = Σⱼ Mᵢⱼxⱼ for a general index i, as terms such as Σⱼ yⱼαⱼ.

        `get` gives M, which has a row for each member of the group `on`, and a column for each of
        the group `x`. The recogniser finds a formula for M's entries. An index in which M is
        diagonal is shared with the row and has no Σ, and x's other indices are summed over.
        """
        matrix = get(self.form)
        if not matrix.nnz:
            return []
        rows, columns, grid, renaming = self._indices.entries(matrix, on.grid, x.grid)
        summed_sizes = {axis.name: axis.size for axis in grid[len(on.grid) :]}
        domain = tuple(replaced(condition, renaming) for condition in x.domain)
        renamed = Indexed(replaced(x.math, renaming), (), domain)

        def entries(form: Lagrangian) -> Array:
            return np.asarray(get(form)[rows, columns])

        recogniser = self.vocabulary.recogniser
        summands = recogniser.array(self._on_this_side(entries), grid, len(summed_sizes))
        terms = [_term(summand, renamed, summed_sizes) for summand in summands]

        # Where x has another range than the rows, a term without a Σ may name an entry that x
        # lacks, as βᵢ₊₁ does for the last i. The statement then says that such entries are 0.
        other_range = x.domain or set(summed_sizes.values()) - {axis.size for axis in on.grid}
        for summand, term in zip(summands, terms, strict=True):
            if other_range and not term.over and x.math not in self.padded:
                n_rows_covered = len(rows)
                if summed_sizes and summand.relation:
                    n_rows_covered = int(np.count_nonzero(summand.relation.holds))
                if n_rows_covered < matrix.shape[0]:
                    self.padded.append(x.math)
        return terms


def _term(summand: Summand, x: Indexed, summed_sizes: dict[str, int]) -> Term:
    """Return the sum of summand·x over the indices in `summed_sizes`.

    An equation for one of them removes its sum: Σⱼ [j = i + 1]βⱼ is βᵢ₊₁. Any other relation on
    them goes under the Σ.
    """
    constant, factors, relation = summand
    over = list(summed_sizes)
    conditions = list(x.domain)
    renaming: dict[str, str] = {}
    if relation and relation.sign == "=" and relation.left in over:
        solved = relation.left
        over.remove(solved)
        # Letters sort in the order in which they were given out, the most familiar first. The one
        # that is set free replaces a later one of the same range.
        later = [i for i in over if i > solved and summed_sizes[i] == summed_sizes[solved]]
        if later:
            renaming[later[0]] = solved
            over[over.index(later[0])] = solved
        renaming[solved] = replaced(relation.right, renaming)
    elif relation and _mentions(relation.math, over):
        conditions.append(relation.math)
    elif relation:
        factors = ((f"[{relation.math}]", 1), *factors)
    conditions = [replaced(condition, renaming) for condition in conditions]
    factors = tuple((replaced(factor, renaming), power) for factor, power in factors)
    return Term(constant, factors, replaced(x.math, renaming), _under_sigma(over, conditions))


def _mentions(math: str, indices: list[str]) -> bool:
    return any(index in math for index in indices)


def _under_sigma(indices: list[str], conditions: list[str]) -> str:
    """Return the range of a sum: its indices, and those of the conditions that concern them."""
    relevant = [condition for condition in conditions if _mentions(condition, indices)]
    if not relevant:
        return notation.NEXT.join(indices)
    rule = either(", ", r",\,").join(relevant)
    # A sum over (i, j) ∈ P, or over m ≠ yᵢ, needs no list of its indices.
    if rule.startswith(f"{notation.tupled(indices)} "):
        return rule
    return ", ".join(indices) + either(": ", r"\,:\,") + rule
