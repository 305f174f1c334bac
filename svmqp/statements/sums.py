"""Writes the linear maps of a `Lagrangian` as sums over indices."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.problems.problem import Function
from svmqp.statements import notation
from svmqp.statements.derivation import Derivation
from svmqp.statements.indices import Grid, Indices
from svmqp.statements.lagrangian import Group, Lagrangian
from svmqp.statements.notation import Product, Symbols, either, replaced, sub, symbol
from svmqp.statements.recognition import Factors, Part, Recogniser

Numbers = Callable[[Lagrangian], Any]


class Indexed(NamedTuple):
    """A group's typical member, such as αᵢⱼ for (i, j) ∈ P."""

    math: str
    grid: Grid = ()
    domain: tuple[str, ...] = ()

    @property
    def indices(self) -> list[str]:
        return [axis.name for axis in self.grid]


class Term(NamedTuple):
    constant: Product
    factors: Factors = ()
    unknown: str = ""
    over: str = ""
    """What stands under its Σ."""

    def times(self, size: float) -> "Term":
        return self._replace(constant=self.constant.times(size=size))


def summed(body: str, *indices: str) -> str:
    return f"{sub('Σ', *indices)} {body}" if any(indices) else body


def written(terms: Iterable[Term], gap: str = " ") -> str:
    """With common factors taken out, as in Σᵢ yᵢ(αᵢ − βᵢ)."""

    def constant(term: Term) -> tuple[str, Factors, bool]:
        return f"{abs(term.constant.size):.9g}", term.constant.factors, not term.unknown

    alike: dict[tuple[str, Factors, object], list[Term]] = defaultdict(list)
    for place, term in enumerate(terms):
        if term.over or (not term.factors and term.constant.unsigned() != "1"):
            kind: object = constant(term)
        else:
            kind = None if term.factors else place
        alike[term.over, term.factors, kind].append(term)
    found = []
    for (over, factors, _), members in alike.items():
        members.sort(key=lambda term: term.constant.size < 0)
        outer, inner = members[0].constant, members[0].unknown
        if len(members) > 1:
            common = len(set(map(constant, members))) == 1
            outer = outer if common else Product(1.0)
            inside = (
                (Product(t.constant.size / outer.size) if common else t.constant).times(t.unknown)
                for t in members
            )
            inner = notation.bracketed(notation.polynomial(inside))
        whole = Product(outer.size, (*outer.factors, *factors)).times(inner)
        found.append((outer.size, summed(whole.unsigned(), over)))
    return notation.added(found, gap)


class Vocabulary:
    """The symbols that the primal, the dual and the KKT conditions share."""

    def __init__(self, derivation: Derivation) -> None:
        self.derivation, problem = derivation, derivation.primal.problem
        own = [block.name for block in problem.variables]
        self.symbols = Symbols(
            [*"fwbxykφ", *derivation.named, *map(str, derivation.data.extras), *own]
        )
        self.indices = Indices(derivation.data, self.symbols)
        self.known = Recogniser(derivation, self.symbols, self.indices)
        self._letters: dict[object, str] = {}

    def letter(self, key: object, letters: str) -> str:
        if key not in self._letters:
            self._letters[key] = self.symbols.fresh(letters)
        return self._letters[key]

    def of(self, function: Function, name: str) -> str:
        """A further function's symbols have primes, unless it shares that with the first."""
        first, *_ = functions = self.derivation.primal.problem.functions
        same_kernel = function.embedding.kernel is first.embedding.kernel and not function.on
        shared = {"k": same_kernel, "φ": same_kernel, "x": not function.on}.get(name)
        primes = 0 if shared else [f.name for f in functions].index(function.name)
        return name + "′" * primes

    def point(self, function: Function, group: Group) -> str:
        if group.block.start == function.values[0, 0]:
            return self.of(function, "x")
        return self.letter(("point", group.block.start), "zZ")


class Side:
    """The primal as it was declared, or the dual."""

    def __init__(self, vocabulary: Vocabulary, name: str) -> None:
        self.vocabulary, self._name, self._indices = vocabulary, name, vocabulary.indices
        self.form: Lagrangian = getattr(vocabulary.derivation, name)
        self.padded: list[str] = []
        """The unknowns that have been written at indices that they do not have."""
        self._unknowns: dict[int, Indexed] = {}
        form = self.form
        for function in form.problem.functions:
            self._index_function(function)
        # A vector of pairs, or of some rows, takes its indices from the values in its terms.
        functions = [group for group in form.values if len(group.members) > 1]
        grids = [self._inferred(group, functions) for group in form.multipliers]
        for group in form.variables:
            self._index_variable(group, grids)
        self.multipliers = []
        for group, grid in zip(form.multipliers, grids, strict=True):
            grid = grid or self._inferred(group, form.variables) or self._own(group)
            letter = vocabulary.letter((group.block.start, group.rescaled), "αβγλμηθκπψχω")
            self.multipliers.append((group, self._indexed(letter, grid)))

    def unknown(self, group: Group) -> Indexed:
        return self._unknowns[group.block.start]

    def _indexed(self, name: str, grid: Grid) -> Indexed:
        return Indexed(sub(name, *(axis.name for axis in grid)), grid, self._indices.domain(grid))

    def _own(self, group: Group) -> Grid:
        if len(group.members) == 1:
            return ()
        sizes = [size for size in group.block.shape if size > 1]
        return self._indices.lettered(sizes, np.unravel_index(group.places, sizes, order="F"))

    def _inferred(self, group: Group, others: Sequence[Group]) -> Grid | None:
        roots = [root.shape[:1] for root, _ in self.vocabulary.derivation.declaration.reading.roots]
        if len(group.members) == 1 or len(group.block.shape) > 1 or group.block.shape in roots:
            return None
        own = self.form.matrix[group.members]
        grids = (self._indices.inferred(own[:, g.members], self.unknown(g).grid) for g in others)
        return next(filter(None, grids), None)

    def _index_function(self, function: Function) -> None:
        of, weights = self.vocabulary.of, self.form.weights_of(function)
        for group in (*self.form.points_of(function), *filter(None, [weights])):
            shape = group.block.shape  # The outputs choose first, so that they keep one letter.
            at = np.unravel_index(group.places, shape, order="F")
            grid = self._indices.lettered(shape[::-1], at[::-1])[::-1]
            point, *output = (axis.name for axis in grid)
            if group is weights:
                math = sub(of(function, "w"), *output, point)
            else:
                x = sub(self.vocabulary.point(function, group), point)
                math = sub(of(function, "f"), *output) + f"({x})"
            self._unknowns[group.block.start] = Indexed(math, grid)

    def _index_variable(self, group: Group, grids: Sequence[Grid | None]) -> None:
        block, grid, name = group.block, self._own(group), symbol(group.name)
        for terms, known in zip(self.form.multipliers, grids, strict=True):
            if known and len(grid) == 1 and len(terms.members) == len(group.members):
                own = self.form.pull(group.members, terms)
                if own.nnz == len(group.members) and (found := self._indices.inferred(own, known)):
                    grid = found
                    break
        if owners := [f for f in self.form.problem.functions if block.start in f.intercept]:
            name = self.vocabulary.of(owners[0], "b")
        elif norms := [
            f"‖{self.vocabulary.of(f, 'w')}‖" + "²" * (power - 1)
            for f in self.form.problem.functions
            for column, power in f.norms
            if column == block.start
        ]:
            name = norms[0]
        elif group.anonymous:
            name = self.vocabulary.letter(("variable", block.start), "ξζρστδ" if grid else "ρστδ")
        self._unknowns[block.start] = self._indexed(name, grid)

    def number(self, get: Numbers) -> Product:
        return self.vocabulary.known.constant(lambda other: get(getattr(other, self._name)))

    def constants(self, on: Indexed, get: Numbers) -> list[Term]:
        """`get` gives an entry for each member."""
        parts = self.vocabulary.known.array(lambda other: get(getattr(other, self._name)), on.grid)
        return [self._term(part, Indexed(""), {}) for part in parts]

    def total(self, by: Indexed, get: Numbers) -> list[Term]:
        """The sum over the members, each times its entry."""
        return self.linear(Indexed(by.math), by, lambda form: sparse.csr_array(get(form)[None]))

    def linear(self, on: Indexed, by: Indexed, get: Numbers) -> list[Term]:
        """`get` gives a matrix with a row for each member of `on` and a column for each of `by`."""
        if not (matrix := get(self.form)).nnz:
            return []
        rows, columns, grid, names = self._indices.joint(matrix, on.grid, by.grid)
        over = {axis.name: axis.size for axis in grid[len(on.grid) :]}
        renamed = Indexed(
            replaced(by.math, names), (), tuple(replaced(c, names) for c in by.domain)
        )

        def entries(other: Derivation) -> Array:
            return np.asarray(get(getattr(other, self._name))[rows, columns])

        terms, uneven = [], by.domain or set(over.values()) - {axis.size for axis in on.grid}
        for part in self.vocabulary.known.array(entries, grid, len(over)):
            terms.append(self._term(part, renamed, over))
            if uneven and not terms[-1].over and by.math not in self.padded:
                holds = part.relation.holds if over and part.relation else np.ones(len(rows))
                self.padded += [by.math] * int(np.count_nonzero(holds) < matrix.shape[0])
        return terms

    @staticmethod
    def _term(part: Part, by: Indexed, sizes: dict[str, int]) -> Term:
        constant, factors, relation = part
        names, over, conditions = {}, list(sizes), list(by.domain)
        if relation and relation.sign == "=" and relation.left in over:
            over.remove(solved := relation.left)
            # The letter that is set free may be a more familiar one than another that is left.
            if later := [i for i in over if i > solved and sizes[i] == sizes[solved]]:
                names[later[0]] = over[over.index(later[0])] = solved
            names[solved] = replaced(relation.right, names)
        elif relation and set(relation.math) & set(over):
            conditions.append(relation.math)
        elif relation:
            factors = ((f"[{relation.math}]", 1), *factors)
        conditions = [c for own in conditions if set(c := replaced(own, names)) & set(over)]
        if not (under := either(", ", r",\,").join(conditions)):
            under = notation.NEXT.join(over)
        # Σ over (i, j) ∈ P, or over m ≠ yᵢ, needs no list of its indices.
        elif not under.startswith(f"{notation.tupled(over)} "):
            under = ", ".join(over) + either(": ", r"\,:\,") + under
        factors = tuple((replaced(factor, names), power) for factor, power in factors)
        return Term(constant, factors, replaced(by.math, names), under)
