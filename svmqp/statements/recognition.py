"""Recognises the numbers in a derived problem as parameters, labels, weights and so on.

The rest of the package uses only `Recogniser.constant` and `Recogniser.array`. Each takes a
function that reads numbers from a `Derivation`, and returns formulas for them.

That a bound equals C may be chance. So each parameter is moved a little, the problem is derived
again, and a number is written with the parameter only if it moves as that formula says. An array
is fitted by least squares with a few patterns, such as yᵢ or [m = yᵢ], and the coefficient of
each is then recognised as a number.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from itertools import combinations, groupby, islice, permutations, product
from math import prod
from typing import Any, NamedTuple, TypeAlias

import cvxpy as cp
import numpy as np
from scipy import sparse

from formulations import Data, Function
from formulations.contract import Array
from svmqp.kernels.functions import Precomputed
from svmqp.problems.tolerances import PROPORTIONAL, TINY
from svmqp.statements import notation
from svmqp.statements.derivation import Derivation, named_constants
from svmqp.statements.indices import (
    FEW_VALUES,
    LARGEST_GRID,
    Axis,
    Grid,
    Indices,
    Relation,
    Summand,
    names_of,
)
from svmqp.statements.notation import HOLE, Monomial, Symbols, either, number, sub, symbol, words

Getter: TypeAlias = Callable[[Derivation], Any]

STEP = 0.99
"""The factor by which a parameter moves: down, because a fraction such as ν may be at its limit."""
POWERS = range(-3, 4)
"""The powers of a parameter that are recognised."""
SAMPLE = 100
"""A formula is looked for on so many zeros and nonzeros of an array, and then tested on all."""
PATTERNS_TRIED = {1: 2000, 2: 120, 3: 30}
"""How many of the simplest patterns are tried in a sum of one, two and three."""
FITS_COMPARED = 16
"""Of so many formulas that fit, the shortest is written."""
ENTRIES_SHOWN = 4
"""Of a vector that is not recognised."""
PLUS_MINUS = "±"
"""The sign of a `Relation` that is +1 where its left side is true, and −1 elsewhere."""


class _Lookup(NamedTuple):
    """A power of a known array at some indices, such as 1/sᵢ."""

    array: str
    axes: Grid
    power: int = 1


class _Pattern(NamedTuple):
    """A product of lookups, times the indicator of a relation if there is one."""

    relation: Relation | None
    lookups: tuple[_Lookup, ...]

    def times(self, constant: Monomial) -> Summand:
        factors = tuple(
            (name.replace(HOLE, notation.NEXT.join(names_of(axes))), power)
            for name, axes, power in self.lookups
        )
        if self.relation and self.relation.sign == PLUS_MINUS:
            return Summand(constant, (*factors, (f"(2[{self.relation.left}] − 1)", 1)))
        return Summand(constant, factors, self.relation)


class Recogniser:
    """Writes numbers as formulas, and adds the letters that it introduces to the legend."""

    def __init__(self, base: Derivation, symbols: Symbols, indices: Indices) -> None:
        self._base = base
        self._data = base.data
        self._symbols = symbols
        self._indices = indices
        self._named_arrays = cache(_named_arrays)

        self._total = symbols.fresh("nN")
        self._weight = symbols.fresh("sqSW")
        row = indices.letter(base.data.n)
        meaning = words("the weight of row") + notation.SPACE + row
        symbols.legend[self._weight] = f"{sub(self._weight, row)} = {meaning}"
        symbols.legend[self._total] = f"{self._total} = {number(base.data.total)}"

        self._lettered_arrays: dict[str, Any] = {}
        """The arrays that had no name until they were given one here."""
        for root, matrix in base.declaration.reading.roots:
            letter = symbols.fresh("RUVT")
            self._lettered_arrays[sub(letter, HOLE)] = root
            symbols.legend[letter] = f"{letter}ᵀ{letter} = {_name_of_matrix(matrix)}"

        self._parameters = _parameters(base)
        probes = {name: self._moved({name: STEP}) for name in self._parameters}
        self._one_moved = {name: probe for name, probe in probes.items() if probe}
        # Unrelated steps, so that a sum of parameters does not pass for a product.
        self._joint_steps = {name: STEP ** (1.7 + k / 3) for k, name in enumerate(self._one_moved)}
        self._all_moved = self._moved(self._joint_steps)
        # The total weight n is moved through the last row alone, which is then left out of fits.
        weight = base.data.weight.copy()
        weight[-1] += base.data.total * (1 / STEP - 1)
        self._total_moved = self._moved({}, weight)

    def constant(self, get: Getter) -> Monomial:
        """Return a number as a product of powers of the parameters, of n, and of sums like 1 + τ.

        A number that is no such product is returned as it is.
        """
        value = float(get(self._base))
        if not value or not self._all_moved:
            return Monomial(value)
        coefficient = value
        factors = []
        predicted = [value]  # Its product is the value once all parameters have moved.
        for name, probe in self._one_moved.items():
            ratio = get(probe) / value
            if not np.isfinite(ratio):
                return Monomial(value)
            p = self._parameters[name]
            step = self._joint_steps[name]
            power = next((k for k in POWERS if _close(ratio, STEP**k)), None)
            if power is None:
                # Suppose that the value is proportional to p + shift.
                shift = p * (STEP - ratio) / (ratio - 1)
                sign = 1.0 if shift > 0 or p + shift > 0 else -1.0
                summands = [Monomial(sign * shift), Monomial(sign).times(symbol(name))]
                factors.append((notation.bracketed(notation.polynomial(summands)), 1))
                coefficient /= sign * (p + shift)
                predicted.append((p * step + shift) / (p + shift))
            elif power:
                factors.append((symbol(name), power))
                coefficient /= p**power
                predicted.append(step**power)
        if not _close(get(self._all_moved), prod(predicted)):
            return Monomial(value)
        for power in (-1, 1):
            if self._total_moved and _close(get(self._total_moved) / value, STEP**-power):
                factors.append((self._total, power))
                coefficient /= self._data.total**power
        return Monomial(coefficient, tuple(factors))

    def array(self, get: Getter, grid: Grid, n_summed: int = 0) -> list[Summand]:
        """Return a vector, whose entries have the indices `grid`, as a sum of a few formulas.

        The last `n_summed` indices will be summed over. A vector that no formula fits gets a
        letter of its own.
        """
        get = cache(get)
        entries = get(self._base)
        if not entries.any():
            return []
        if not grid:
            return [Summand(self.constant(lambda derivation: get(derivation)[0]))]
        if np.isfinite(entries).all():
            patterns = self._patterns(grid, n_summed, entries != 0)
            for candidates in self._fitting_a_sample(patterns, entries):
                fits = [self._fit(get, grid, candidate) for candidate in candidates]
                if any(fits):
                    return min(filter(None, fits), key=_length)
        return [self._with_new_letter(get, grid)]

    def _moved(self, steps: dict[str, float], weight: Array | None = None) -> Derivation | None:
        """Derive the problem again, with each named parameter times its step, or other weights.

        Returns None if that changes more than the problem's numbers.
        """
        base = self._base
        values = {name: self._parameters[name] * step for name, step in steps.items()}
        fields = {name: value for name, value in values.items() if name in base.fields}
        constants = {name: value for name, value in values.items() if name not in base.fields}
        formulation: Any = base.inputs.formulation
        try:
            if fields:
                formulation = replace(formulation, **fields)
            if constants:
                formulation = _with_constants(formulation, constants)
            data = base.data if weight is None else replace(base.data, weight=weight)
            inputs = replace(base.inputs, formulation=formulation, data=data)
            if base.declaration.placeholders[0].reads_diag:
                inputs = inputs.with_gram(base.inputs.gram)
            moved = Derivation(inputs)
        except Exception:  # The user's code may need a whole number; it then stays a number.
            return None
        return moved if _layout(moved) == _layout(base) else None

    def _patterns(self, grid: Grid, n_summed: int, nonzero: Array) -> list[_Pattern]:
        """Return the patterns to try, those with the fewest factors first."""
        relations = [None, *self._relations(grid, n_summed, nonzero)]
        products = sorted(self._products(grid), key=len)
        by_length = {length: list(same) for length, same in groupby(products, len)}

        def in_order() -> Iterator[_Pattern]:
            for n_factors in range(len(by_length) + 1):
                for relation in relations:
                    n_lookups = n_factors - 1 if relation else n_factors
                    for lookups in by_length.get(n_lookups, []):
                        yield _Pattern(relation, lookups)

        return list(islice(in_order(), PATTERNS_TRIED[1]))

    def _relations(self, grid: Grid, n_summed: int, nonzero: Array) -> list[Relation]:
        """Return the relations between indices, the signs 2[a < b] − 1, and the likes of m = 0."""
        relations = list(self._indices.relations(grid))
        relations += [
            Relation(less.math, PLUS_MINUS, "", 2 * less.holds - 1)
            for less in relations
            if less.sign == "<"
        ]
        for place_from_end, axis in enumerate(reversed(grid)):
            values = np.unique(axis.at[nonzero])
            most_values = FEW_VALUES if place_from_end < n_summed else 1
            if len(values) <= most_values:
                relations += [axis.compared("=", value) for value in values]
        return relations

    def _products(self, grid: Grid) -> list[tuple[_Lookup, ...]]:
        """Return each product of row weights, a target and a known array. Any may be left out."""
        rows = [axis for axis in grid if axis.size == self._data.n]
        weights: list[tuple[_Lookup, ...]] = [()]
        if np.ptp(self._data.weight):
            weights += [
                tuple(_Lookup(sub(self._weight, HOLE), (axis,), power) for axis in axes)
                for axes in [*combinations(rows, 1), *combinations(rows, 2)]
                for power in (1, -1)
            ]
        targets: list[tuple[_Lookup, ...]] = [()]
        if self._data.y.ndim == 1:
            targets += [(_Lookup(sub("y", HOLE), (axis,)),) for axis in rows]
        subscripts = self._indices.with_labels(grid) + _among_all_points(self._base, grid)
        arrays: list[tuple[_Lookup, ...]] = [()]
        for name, array in (self._named_arrays(self._base) | self._lettered_arrays).items():
            for axes in permutations(subscripts, array.ndim):
                if array.shape == tuple(axis.size for axis in axes):
                    arrays.append((_Lookup(name, axes),))
        return [s + y + array for s, y, array in product(weights, targets, arrays)]

    def _evaluate(self, pattern: _Pattern, derivation: Derivation, places: Array) -> Array:
        """Return the pattern's value at these entries of its grid."""
        values = np.ones(len(places))
        if pattern.relation:
            values *= pattern.relation.holds[places]
        named = self._named_arrays(derivation)
        for name, axes, power in pattern.lookups:
            # The row weights are the one array that is in neither table.
            array = named.get(name, self._lettered_arrays.get(name, derivation.data.weight))
            entries = array[tuple(axis.at[places] for axis in axes)]
            if sparse.issparse(entries):
                entries = entries.toarray()
            values = values * entries**power
        return values

    def _fitting_a_sample(
        self, patterns: list[_Pattern], entries: Array
    ) -> Iterator[list[list[_Pattern]]]:
        """Yield the sets of one pattern that fit a sample of the entries, then of two and three."""
        order = np.random.default_rng(0).permutation(len(entries))
        is_zero = entries[order] == 0
        sample = np.append(order[~is_zero][:SAMPLE], order[is_zero][:SAMPLE])
        values = [self._evaluate(pattern, self._base, sample) for pattern in patterns]
        table = np.array([entries[sample], *values])
        table /= np.linalg.norm(table, axis=1, keepdims=True) + TINY
        target = table[0]
        vectors = table[1:]
        distinct = _distinct_rows(vectors)
        for count, most in PATTERNS_TRIED.items():
            tried = distinct[:most]
            if len(tried) < count:
                return
            subsets = _spanning_subsets(vectors[tried], target, count)[:FITS_COMPARED]
            yield [[patterns[k] for k in tried[subset]] for subset in subsets]

    def _fit(self, get: Getter, grid: Grid, patterns: Sequence[_Pattern]) -> list[Summand]:
        """Return the vector as a combination of the patterns, or nothing if it is none."""
        avoids_last_row = np.ones(len(grid[0].at), bool)
        for axis in grid:
            if axis.size == self._data.n:
                avoids_last_row &= axis.at != self._data.n - 1

        @cache
        def coefficients(derivation: Derivation) -> Array:
            places = np.arange(len(avoids_last_row))
            if derivation is self._total_moved:
                places = places[avoids_last_row]
            columns = [self._evaluate(pattern, derivation, places) for pattern in patterns]
            return _exact_solution(np.column_stack(columns), get(derivation)[places])

        def constant(k: int) -> Monomial:
            return self.constant(lambda derivation: coefficients(derivation)[k])

        if np.isnan(coefficients(self._base)).any():
            return []
        return [pattern.times(constant(k)) for k, pattern in enumerate(patterns)]

    def _with_new_letter(self, get: Getter, grid: Grid) -> Summand:
        """Give a letter to what is left of a vector once any parameters are divided out of it."""
        letter = self._symbols.fresh("ABDEFG" if len(grid) > 1 else "uqdgo")
        entries = get(self._base)
        largest = np.abs(entries).argmax()

        def common_ratio(derivation: Derivation) -> float:
            ratio = get(derivation)[largest] / entries[largest]
            return float(ratio) if _close(get(derivation), ratio * entries) else np.nan

        constant = self.constant(common_ratio) if np.isfinite(entries).all() else Monomial(1.0)
        sign = -1.0 if (entries <= 0).all() else 1.0
        values = entries * constant.coefficient * sign + 0.0

        # Remember the array, so that it has the same letter where it appears again.
        sizes = tuple(axis.size for axis in grid)
        if np.isfinite(values).all() and (len(grid) <= 2 or prod(sizes) <= LARGEST_GRID):
            array = sparse.coo_array((values, tuple(axis.at for axis in grid)), sizes)
            stored = array.tocsr() if len(grid) == 2 else array.toarray()
            self._lettered_arrays[sub(letter, HOLE)] = stored
        self._symbols.legend[letter] = f"{letter} = {_description(values, sizes)}"
        return Summand(Monomial(sign, constant.factors), ((sub(letter, *names_of(grid)), 1),))


# What has a name


def _finite_array(value: Any, *dimensions: int) -> Array | None:
    """Return the value as an array, if it holds finite numbers in one of these dimensions."""
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        return None
    return array if array.ndim in dimensions and np.isfinite(array).all() else None


def _parameters(derivation: Derivation) -> dict[str, float]:
    """Return the named numbers that a factor can move, so not zeros, flags or text."""
    parameters = {}
    for name, value in derivation.named.items():
        scalar = _finite_array(value, 0)
        if scalar and not isinstance(value, bool | str):
            parameters[name] = float(scalar)
    return parameters


def _named_arrays(derivation: Derivation) -> dict[str, Any]:
    """Return the arrays that a reader knows by how they are written, the user's own first."""
    data = derivation.data
    candidates = {**derivation.named, **data.extras, "y": data.y}
    if not isinstance(derivation.inputs.kernel, Precomputed):
        candidates["x"] = data.X
    arrays = {}
    for name, value in candidates.items():
        letter = symbol(str(name))
        entry = sub(letter, HOLE)
        array = sparse.csr_array(value) if sparse.issparse(value) else _finite_array(value, 1, 2)
        if array is None:
            continue
        arrays[entry] = array
        if name in data.extras and array.shape == (data.n,) and not sparse.issparse(array):
            mean = either("mean(", r"\overline{") + letter + either(")", "}")
            arrays[f"({entry} − {mean})"] = array - np.average(array, weights=data.weight)
    if derivation.declaration.placeholders[0].reads_diag:
        x = sub("x", HOLE)
        arrays[f"k({x}, {x})"] = derivation.inputs.gram.diag
    return arrays


def _name_of_matrix(matrix: Any) -> str:
    """Return the user's name for the matrix of a quad_form, or words if it has none."""
    constants = named_constants(matrix)
    if len(constants) == 1:
        name, leaf = constants[0]
        if leaf.shape == matrix.shape and not abs(leaf.value - matrix.value).max():
            return symbol(name)
    return words("the matrix of a quad_form")


def _among_all_points(derivation: Derivation, grid: Grid) -> Grid:
    """Return indices such as m + 24, for an array that covers the rows and the points of `at`."""
    spans = []
    for function in derivation.primal.problem.functions:
        sizes = [group.block.shape[0] for group in derivation.primal.points_of(function)]
        if len(sizes) > 1:
            spans += [(sum(sizes[:k]), size, sum(sizes)) for k, size in enumerate(sizes)]
    return tuple(
        Axis(f"{axis.name} + {start}" if start else axis.name, total, axis.at + start)
        for axis in grid
        for start, size, total in spans
        if axis.size == size
    )


def _description(values: Array, sizes: tuple[int, ...]) -> str:
    """Return the legend's text for an array that was not recognised."""
    if len(sizes) > 1:
        return words(f"an unnamed constant, {' by '.join(map(str, sizes))}")
    shown = ", ".join(map(number, values[:ENTRIES_SHOWN]))
    return f"({shown}, …)" if len(values) > ENTRIES_SHOWN else f"({shown})"


# Moving a parameter


def _with_constants(formulation: Any, values: dict[str, float]) -> Any:
    """Return a copy of the formulation whose primal has other values in these named constants."""

    def primal(f: Function, data: Data) -> cp.Problem:
        declared = formulation.primal(f, data)
        copies = {
            id(leaf): cp.Constant(values[name])
            for name, leaf in named_constants(declared)
            if name in values
        }

        def copied(node: Any) -> Any:
            if not node.args:
                return copies.get(id(node), node)
            if id(node) not in copies:
                copies[id(node)] = node.copy([copied(argument) for argument in node.args])
            return copies[id(node)]

        return cp.Problem(copied(declared.objective), list(map(copied, declared.constraints)))

    changed = copy(formulation)
    object.__setattr__(changed, "primal", primal)
    return changed


def _layout(derivation: Derivation) -> list[object]:
    """Return what must agree for the numbers of two derivations to correspond."""
    dual = derivation.dual
    declared = derivation.declaration.problem
    groups = (*dual.multipliers, *dual.values, *dual.variables)
    return [declared.terms.size, declared.width, *(group.members.tobytes() for group in groups)]


# Fitting


def _close(first: Any, second: Any) -> bool:
    return np.allclose(first, second, rtol=PROPORTIONAL, atol=0)


def _distinct_rows(vectors: Array) -> Array:
    """Return the first of each set of equal rows, told apart by a product with a generic vector."""
    generic = np.sin(np.arange(vectors.shape[1]) ** 2 + 1)
    _, first = np.unique(np.round(vectors @ generic, 12), return_index=True)
    return np.sort(first)


def _spanning_subsets(vectors: Array, target: Array, count: int) -> Array:
    """Return each set of `count` independent unit vectors whose span holds the unit target.

    With a set's vectors as the rows of V, the squared distance is 1 − (Vt)ᵀ(VVᵀ)⁻¹Vt.
    """
    subsets = np.array(list(combinations(range(len(vectors)), count)))
    products = vectors @ vectors.T if count > 1 else np.diag((vectors**2).sum(axis=1))
    grams = products[subsets[:, :, None], subsets[:, None, :]]
    independent = np.linalg.det(grams) > PROPORTIONAL
    subsets = subsets[independent]
    along = (vectors @ target)[subsets][..., None]
    distance2 = 1 - (np.linalg.solve(grams[independent], along) * along).sum(axis=(1, 2))
    return np.asarray(subsets[distance2 < PROPORTIONAL])


def _exact_solution(basis: Array, target: Array) -> Array:
    """Return the x with basis·x = target in every entry, or NaNs if there is none."""
    scale = np.abs(basis).max(axis=0, initial=TINY)
    x = np.linalg.lstsq(basis / scale, target)[0] / scale
    allowed = PROPORTIONAL * np.abs(basis) @ np.abs(x)
    is_exact = (np.abs(basis @ x - target) <= allowed).all()
    return np.asarray(x) if is_exact else np.full(len(x), np.nan)


def _length(summands: list[Summand]) -> int:
    """Estimate a formula's length in symbols. A constant that is no round number makes it long."""
    length = 0
    for constant, factors, relation in summands:
        length += len(f"{abs(constant.coefficient):.6g}") + len(factors)
        if relation:
            length += 1
    return length
