"""Recognises the numbers in a formulation as parameters, labels, weights and so on.

That a bound equals C may be chance. So each parameter is moved a little, the dual is derived
again, and a number is written with the parameter only if it moves as that formula says.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations, groupby, islice, permutations, product
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.problems.tolerances import PROPORTIONAL, TINY
from svmqp.statements import notation
from svmqp.statements.derivation import Derivation
from svmqp.statements.indices import FEW, LARGEST_GRID, Axis, Grid, Indices, Relation
from svmqp.statements.notation import HOLE, Product, Symbols, number, polynomial, sub, symbol, words

Getter: TypeAlias = Callable[[Derivation], Any]
Factors: TypeAlias = tuple[tuple[str, int], ...]

STEP = 0.99
"""Downwards, because a fraction such as ν may be at its limit."""
SAMPLE = 100
"""A formula is looked for on so many zeros and nonzeros of an array, and then tested on all."""
SHAPES_TRIED = {1: 2000, 2: 120, 3: 30}
"""How many of the simplest are tried in a sum of one, two and three."""
FITS_COMPARED = 16
"""Of so many formulas that fit, the shortest is written."""


class Part(NamedTuple):
    """A constant times known arrays, such as y, where a relation between indices holds."""

    constant: Product
    factors: Factors = ()
    relation: Relation | None = None


class _Lookup(NamedTuple):
    """A known array at some indices."""

    array: str
    axes: Grid
    power: int = 1


class _Shape(NamedTuple):
    relation: Relation | None
    lookups: tuple[_Lookup, ...]


def _close(first: Any, second: Any) -> bool:
    return np.allclose(first, second, rtol=PROPORTIONAL, atol=0)


class Recogniser:
    def __init__(self, base: Derivation, symbols: Symbols, indices: Indices) -> None:
        self.base, self.data, self._symbols, self._indices = base, base.data, symbols, indices
        self._total, self._weight = symbols.fresh("nN"), symbols.fresh("sqSW")
        row = indices.letter(self.data.n)
        meaning = words("the weight of row") + notation.SPACE + row
        symbols.legend[self._weight] = f"{sub(self._weight, row)} = {meaning}"
        symbols.legend[self._total] = f"{self._total} = {number(self.data.total)}"
        self._unnamed: dict[str, Any] = {}
        for root, matrix in base.declaration.reading.roots:
            name = symbols.fresh("RUVT")
            self._unnamed[sub(name, HOLE)] = root
            symbols.legend[name] = f"{name}ᵀ{name} = {base.name_of(matrix)}"

        moved = {name: base.moved({name: STEP}) for name in base.parameters}
        self._moved = {name: probe for name, probe in moved.items() if probe}
        self._steps = {name: STEP ** (1.7 + k / 3) for k, name in enumerate(self._moved)}
        self._all_moved = base.moved(self._steps)
        # Only the last row is made heavier, and no constant is read from it.
        weight = self.data.weight.copy()
        weight[-1] += self.data.total * (1 / STEP - 1)
        self._heavier = base.moved({}, weight)

    def constant(self, get: Getter) -> Product:
        """A number as a product of powers of parameters, one of which may be as in 1 + τ."""
        value = float(get(self.base))
        if not value or not self._all_moved:
            return Product(value)
        size, expected, factors = value, [value], []
        for name, probe in self._moved.items():
            ratio, p = get(probe) / value, self.base.parameters[name]
            if not np.isfinite(ratio):
                return Product(value)
            power = next((k for k in range(-3, 4) if _close(ratio, STEP**k)), None)
            if power is None:
                # The value is proportional to p + root.
                root = p * (STEP - ratio) / (ratio - 1)
                sign = 1.0 if root > 0 or p + root > 0 else -1.0
                sides = [Product(sign * root), Product(sign).times(symbol(name))]
                factors.append((notation.bracketed(polynomial(sides)), 1))
                size /= sign * (p + root)
                expected.append((p * self._steps[name] + root) / (p + root))
            elif power:
                factors.append((symbol(name), power))
                size /= p**power
                expected.append(self._steps[name] ** power)
        if not _close(get(self._all_moved), prod(expected)):
            return Product(value)
        for power in (-1, 1):
            if self._heavier and _close(get(self._heavier) / value, STEP**-power):
                factors.append((self._total, power))
                size /= self.data.total**power
        return Product(size, tuple(factors))

    def array(self, get: Getter, grid: Grid, summed: int = 0) -> list[Part]:
        """An array as a sum of a few parts. The last `summed` indices will be summed over."""
        get = cache(get)
        if not (entries := get(self.base)).any():
            return []
        if not grid:
            return [Part(self.constant(lambda other: get(other)[0]))]
        if np.isfinite(entries).all():
            shapes = self._shapes(grid, summed, entries != 0)
            for choices in self._likely(shapes, entries):
                fits = filter(None, (self._fit(get, grid, choice) for choice in choices))
                if best := min(fits, key=_length, default=None):
                    return best
        return [self._new_array(get, grid)]

    def _shapes(self, grid: Grid, summed: int, nonzero: Array) -> list[_Shape]:
        """The arrays that a reader knows by name, from the ones to the least simple."""
        relations: list[Relation | None] = [None, *self._indices.relations(grid)]
        relations += [
            r._replace(sign="±", left=r.math, holds=2 * r.holds - 1)
            for r in filter(None, relations)
            if r.sign == "<"
        ]
        for place, axis in enumerate(grid[::-1]):
            if len(values := np.unique(axis.at[nonzero])) <= (FEW if place < summed else 1):
                relations += [axis.compared("=", value) for value in values]
        rows = [axis for axis in grid if axis.size == self.data.n]
        weight, y = sub(self._weight, HOLE), sub("y", HOLE)
        weights = [
            tuple(_Lookup(weight, (axis,), power) for axis in some)
            for some in [*combinations(rows, 1), *combinations(rows, 2)]
            for power in (1, -1)
            if np.ptp(self.data.weight)
        ]
        targets = [(_Lookup(y, (axis,)),) for axis in rows if self.data.y.ndim == 1]
        # An array may have an entry for each of a function's points, whichever group they are in.
        axes = self._indices.with_labels(grid) + tuple(
            Axis(f"{a.name} + {start}" if start else a.name, total, a.at + start)
            for a in grid
            for start, size, total in self.base.stacked_points
            if a.size == size
        )
        others = [
            (_Lookup(name, some),)
            for name, array in (self.base.arrays | self._unnamed).items()
            for some in permutations(axes, array.ndim)
            if array.shape == tuple(axis.size for axis in some)
        ]
        products = [sum(own, ()) for own in product([(), *weights], [(), *targets], [(), *others])]
        products.sort(key=len)
        by_length = {length: list(own) for length, own in groupby(products, len)}
        shapes = (
            _Shape(relation, lookups)
            for length in range(len(by_length) + 1)
            for relation in relations
            for lookups in by_length.get(length - bool(relation), [])
        )
        return list(islice(shapes, SHAPES_TRIED[1]))

    def _values(self, shape: _Shape, derivation: Derivation, places: Array) -> Array:
        values = shape.relation.holds[places] * 1.0 if shape.relation else np.ones(len(places))
        for name, axes, power in shape.lookups:
            array = derivation.arrays.get(name, self._unnamed.get(name, derivation.data.weight))
            found = array[tuple(axis.at[places] for axis in axes)]
            values = values * (found.toarray() if sparse.issparse(found) else found) ** power
        return np.asarray(values)

    def _likely(self, shapes: list[_Shape], entries: Array) -> Iterator[list[list[_Shape]]]:
        """The sums of one, two and three shapes that fit a sample of the entries."""
        order = np.random.default_rng(0).permutation(len(entries))
        places = np.append(*(order[(entries[order] == 0) == zero][:SAMPLE] for zero in (0, 1)))
        table = np.array([entries[places], *(self._values(s, self.base, places) for s in shapes)])
        table /= np.linalg.norm(table, axis=1, keepdims=True) + TINY
        prints = np.round(table[1:] @ np.sin(np.arange(len(places)) ** 2 + 1), 12)
        distinct = np.sort(np.unique(prints, return_index=True)[1])
        for count, most in SHAPES_TRIED.items():
            tried = distinct[:most]
            if not (choices := list(combinations(range(len(tried)), count))):
                return
            own, sums = table[1:][tried], np.array(choices)
            products = own @ own.T if count > 1 else np.diag((own**2).sum(axis=1))
            gram = products[sums[:, :, None], sums[:, None, :]]
            independent = np.linalg.det(gram) > PROPORTIONAL
            sums, gram = sums[independent], gram[independent]
            along = (own @ table[0])[sums][..., None]
            missed = 1 - (np.linalg.solve(gram, along) * along).sum(axis=(1, 2))
            fitting = islice(tried[sums[missed < PROPORTIONAL]], FITS_COMPARED)
            yield [[shapes[k] for k in choice] for choice in fitting]

    def _fit(self, get: Getter, grid: Grid, shapes: Sequence[_Shape]) -> list[Part]:
        """The array in terms of these shapes, or nothing if they cannot make it."""
        last = [axis.at == self.data.n - 1 for axis in grid if axis.size == self.data.n]
        every = np.arange(len(grid[0].at))

        @cache
        def amounts(other: Derivation) -> Array:
            places = every[~np.any(last, axis=0)] if last and other is self._heavier else every
            basis = np.column_stack([self._values(shape, other, places) for shape in shapes])
            size, entries = np.abs(basis).max(axis=0, initial=TINY), get(other)[places]
            found = np.linalg.lstsq(basis / size, entries)[0] / size
            allowed = PROPORTIONAL * np.abs(basis) @ np.abs(found)
            return np.where((np.abs(basis @ found - entries) <= allowed).all(), found, np.nan)

        def part(place: int, shape: _Shape) -> Part:
            factors = tuple(
                (name.replace(HOLE, notation.NEXT.join(axis.name for axis in axes)), power)
                for name, axes, power in shape.lookups
            )
            relation = shape.relation
            if relation and relation.sign == "±":
                factors, relation = (*factors, (f"(2[{relation.left}] − 1)", 1)), None
            return Part(self.constant(lambda other: amounts(other)[place]), factors, relation)

        fits = not np.isnan(amounts(self.base)).any()
        return [part(*one) for one in enumerate(shapes) if fits]

    def _new_array(self, get: Getter, grid: Grid) -> Part:
        """Names an array that has no name, once any parameters are taken out of it."""
        name, entries = self._symbols.fresh("ABDEFG" if grid[1:] else "uqdgo"), get(self.base)
        sizes, constant = tuple(axis.size for axis in grid), Product(1.0)
        top = np.abs(entries).argmax()

        def ratio(other: Derivation) -> float:
            found = get(other)[top] / entries[top]
            return float(found) if _close(get(other), found * entries) else np.nan

        if np.isfinite(entries).all():
            constant = self.constant(ratio)
        sign = -1.0 if (entries <= 0).all() else 1.0
        entries = entries * constant.size * sign + 0.0
        array = sparse.coo_array((entries, tuple(axis.at for axis in grid)), sizes)
        if np.isfinite(entries).all() and (len(grid) <= 2 or prod(sizes) <= LARGEST_GRID):
            self._unnamed[sub(name, HOLE)] = array.tocsr() if len(grid) == 2 else array.toarray()
        shown = ", ".join(map(number, entries[: FEW + 1]))
        what = f"({shown}, …)" if len(entries) > FEW + 1 else f"({shown})"
        if grid[1:]:
            what = words(f"an unnamed constant, {' by '.join(map(str, sizes))}")
        self._symbols.legend[name] = f"{name} = {what}"
        return Part(constant._replace(size=sign), ((sub(name, *(axis.name for axis in grid)), 1),))


def _length(parts: list[Part]) -> int:
    """Roughly, in symbols. A constant that is no round number has not been understood."""
    return sum(
        len(f"{abs(constant.size):.6g}") + len(factors) + bool(relation)
        for constant, factors, relation in parts
    )
