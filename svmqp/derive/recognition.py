"""Recognises the numbers in a derived dual as parameters, labels, weights and so on.

That a bound equals C may be chance. So each parameter is moved a little, the dual is derived
again, and a number is written with the parameter only if it moves as that formula says.
"""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from functools import cache, partial
from itertools import product
from math import prod
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from formulations.contract import Array
from svmqp.derive.lagrangian import Lagrangian
from svmqp.derive.notation import Math, Product, joined, number, polynomial, symbol
from svmqp.problems.inputs import Inputs

Getter: TypeAlias = Callable[[Lagrangian], Any]
Factors: TypeAlias = tuple[tuple[Math, int], ...]

STEP = 0.99
"""Downwards, because a fraction such as ν may be at its limit."""


class Part(NamedTuple):
    """A constant times a known vector, such as y."""

    constant: Product
    shape: Factors = ()


class _Shape(NamedTuple):
    factors: Factors
    base: Callable[[Inputs], Any]
    weight_power: int
    y_power: int

    def of(self, inputs: Inputs) -> Array:
        data = inputs.data
        return np.asarray(self.base(inputs) * data.weight**self.weight_power * data.y**self.y_power)


def _close(first: Any, second: Any) -> bool:
    return np.allclose(first, second, rtol=1e-9, atol=0)


class Recogniser:
    def __init__(self, dual: Lagrangian) -> None:
        self.dual, self.data = dual, dual.inputs.data
        formulation: Any = dual.inputs.formulation
        names = [f.name for f in fields(formulation) if f.init] if is_dataclass(formulation) else []
        values = {name: getattr(formulation, name) for name in names}
        self.parameters: dict[str, float] = {
            name: float(value)
            for name, value in values.items()
            if isinstance(value, Real)
            and not isinstance(value, bool)
            and 0 < abs(float(value)) < np.inf
        }
        self._taken = {symbol(name).text for name in (*values, *self.data.extras)}
        self.total, self.weight = self.fresh("n", "N"), self.fresh("s", "p", "q")
        self.legend: dict[Math, Math] = {}
        """What the symbols that have been used stand for."""
        self.uses_total = False
        self._unnamed: list[tuple[Math, Array]] = []

        moved = {name: self._probe({name: STEP}) for name in self.parameters}
        self._moved = {name: probe for name, probe in moved.items() if probe}
        self._steps = {name: STEP ** (1.7 + k / 3) for k, name in enumerate(self._moved)}
        self._all_moved = self._probe(self._steps)
        # Only the last row is made heavier, and no constant is read from it.
        weight = self.data.weight.copy()
        weight[-1] += self.data.total * (1 / STEP - 1)
        self._heavier = self._probe({}, weight)
        self._shapes = list(self._known_vectors())

    def fresh(self, *names: str) -> Math:
        """The first of these symbols that is not in use."""
        found = next((s for s in map(symbol, names) if s.text not in self._taken), None)
        found = found or symbol(names[0]).sub(str(len(self._taken))).within("@", "{@}")
        self._taken.add(found.text)
        return found

    def _probe(self, steps: dict[str, float], weight: Array | None = None) -> Lagrangian | None:
        inputs = self.dual.inputs
        formulation: Any = inputs.formulation
        changes = {name: self.parameters[name] * step for name, step in steps.items()}
        try:
            other = replace(
                inputs,
                formulation=replace(formulation, **changes) if changes else formulation,
                data=self.data if weight is None else replace(self.data, weight=weight),
            )
            if self.dual.declaration.placeholders[0].reads_diag:
                other = other.with_gram(inputs.gram)
            probe = Lagrangian(other)
        except Exception:  # The user's code may need a whole number; it then stays a number.
            return None
        return probe if _layout(probe) == _layout(self.dual) else None

    def constant(self, get: Getter) -> Product:
        """A number as a product of powers of parameters, one of which may be as in 1 + τ."""
        value = float(get(self.dual))
        if not value or not self._all_moved:
            return Product(value)
        size, expected, factors = value, [value], []
        for name, probe in self._moved.items():
            ratio, p = get(probe) / value, self.parameters[name]
            power = next((k for k in range(-3, 4) if _close(ratio, STEP**k)), None)
            if power is None:
                # The value is proportional to p + root.
                root = p * (STEP - ratio) / (ratio - 1)
                sides = [Product(root), Product(1, ((symbol(name), 1),))]
                sign = 1.0 if root > 0 or p + root > 0 else -1.0
                sides = [side.times(size=sign) for side in sides]
                factors.append((polynomial(sorted(sides, key=lambda s: s.size < 0)).bracketed(), 1))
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
                factors.append((self.total, power))
                size, self.uses_total = size / self.data.total**power, True
        return Product(size, tuple(factors))

    def vector(self, get: Getter, index: str) -> list[Part]:
        """A vector as the sum of one or two parts."""
        vector = np.asarray(get(self.dual))
        if not vector.any():
            return []
        if np.isfinite(vector).all():
            known = range(1, len(self._shapes) if index == "i" else 1)
            for choice in [[0], *([k] for k in known), *([k, 0] for k in known)]:
                if parts := self._combination(get, choice):
                    return parts
        for (name, other), sign in product(self._unnamed, (1.0, -1.0)):
            if other.shape == vector.shape and _close(vector, sign * other):
                return [Part(Product(sign), ((name.sub(index), 1),))]
        name = self.fresh("u", "r", "t", "h", "m")
        self._unnamed.append((name, vector))
        shown = joined((number(entry) for entry in vector[:4]), ", ")
        self.legend[name] = shown.within(
            *(("(@, …)", r"(@, \ldots)") if len(vector) > 4 else ("(@)",))
        )
        return [Part(Product(1.0), ((name.sub(index), 1),))]

    def _combination(self, get: Getter, choice: list[int]) -> list[Part]:
        """The vector in terms of these shapes, or nothing if they cannot make it."""
        vector = get(self.dual)

        def basis(dual: Lagrangian) -> Array:
            return np.column_stack(
                [self._shapes[k].of(dual.inputs) if k else vector * 0 + 1 for k in choice]
            )

        @cache
        def amounts(dual: Lagrangian) -> Array:
            rows, columns = slice(max(len(vector) - 1, 1)), basis(dual)
            size = np.abs(columns).max(axis=0) + 1e-300
            return np.asarray(np.linalg.lstsq(columns[rows] / size, get(dual)[rows])[0] / size)

        parts = basis(self.dual) * amounts(self.dual)
        if (np.abs(parts.sum(axis=1) - vector) > 1e-9 * np.abs(parts).sum(axis=1)).any():
            return []

        def amount(place: int) -> Getter:
            return lambda dual: amounts(dual)[place]

        return [
            Part(self.constant(amount(place)), self._shapes[k].factors)
            for place, k in enumerate(choice)
        ]

    def _known_vectors(self) -> Iterator[_Shape]:
        """Those that a reader knows by name, from the ones to the least simple."""
        named: list[tuple[Factors, Callable[[Inputs], Any]]] = [((), lambda inputs: 1.0)]
        if self.dual.declaration.placeholders[0].reads_diag:
            named.append(
                (((Math("k(xᵢ, xᵢ)", "k(x_i, x_i)"), 1),), lambda inputs: inputs.gram.diag)
            )
        for key, column in self.data.extras.items():
            if column.ndim == 1 and column.dtype.kind in "biuf" and np.isfinite(column).all():
                entry = symbol(str(key)).sub("i")
                mean = symbol(str(key)).within("mean(@)", r"\overline{@}")
                centred = joined([entry, mean], " − ", " - ").bracketed()
                named.append((((entry, 1),), partial(_extra, key, False)))
                named.append((((centred, 1),), partial(_extra, key, True)))
        powers = (0, 1, -1) if np.ptp(self.data.weight) else (0,)
        for (factors, base), power, signed in product(named, powers, (0, 1)):
            own = ((self.weight.sub("i"), power), (symbol("y").sub("i"), signed))
            yield _Shape((*(factor for factor in own if factor[1]), *factors), base, power, signed)


def _extra(key: str, centred: bool, inputs: Inputs) -> Array:
    column = inputs.data.extras[key].astype(np.float64)
    return np.asarray(column - centred * np.average(column, weights=inputs.data.weight))


def _layout(dual: Lagrangian) -> list[tuple[str, int]]:
    groups = (*dual.multipliers, *dual.values, *dual.equalities)
    return [(group.name, len(group.members)) for group in groups]
