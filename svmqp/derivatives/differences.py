"""Derivatives of what a formulation computes in plain NumPy, by differences.

Only the problem's data are differenced, never a solve. They are cheap, and mostly linear in what
varies, so that the quotient is exact but for rounding.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from formulations.contract import Array
from svmqp.derivatives.tolerances import AGREED, NEAR_ZERO, ROUNDING, SMOOTH, STEPS
from svmqp.errors import NotDifferentiableError
from svmqp.problems.affine import scatter
from svmqp.runtime.clock import Clock

T = TypeVar("T")


class NotSmoothError(NotDifferentiableError):
    """The problem itself has no derivative, whatever its solution does."""


class Stencil(Generic[T]):
    """`make` at a few small steps from zero, over which its `numbers` are seen to be smooth."""

    def __init__(
        self,
        make: Callable[[float], T],
        numbers: Callable[[T], Sequence[Array]],
        name: str,
        straight: bool = False,
    ) -> None:
        """If it is known to be `straight`, one step will do."""
        if straight:
            self.pairs = [(1 / STEPS[0], make(STEPS[0]), make(0.0))]
            return
        centre, why = numbers(make(0.0)), "has a kink or a jump"
        for h in STEPS:
            try:
                near = make(h), make(-h)
                parts = list(zip(centre, *map(numbers, near), strict=True))
                if all(_straight(*part) for part in parts):
                    self.pairs = [(1 / (2 * h), *near)]
                    return
                far = make(2 * h), make(-2 * h)
                if all(_smooth(*a, *b) for a, *b in zip(parts, *map(numbers, far), strict=True)):
                    self.pairs = [(2 / (3 * h), *near), (-1 / (12 * h), *far)]
                    return
            except (ValueError, TypeError) as error:
                why = f"does not allow a small step to both sides ({str(error).rstrip('.')})"
        raise NotSmoothError(
            f"There is no derivative in {name}: at this value, the formulation or kernel {why}. "
            "Move it a little, away from any tie and from the edge of its range."
        )

    @property
    def straight(self) -> bool:
        return len(self.pairs) == 1 and self.pairs[0][0] <= 1 / STEPS[0]

    def __call__(self, quantity: Callable[[T], Any]) -> Any:
        """Its derivative."""
        return sum(weight * (quantity(up) - quantity(down)) for weight, up, down in self.pairs)


def _size(array: Array) -> float:
    return float(np.abs(array).max(initial=0))


def _straight(centre: Array, up: Array, down: Array) -> bool:
    alike = centre.shape == up.shape == down.shape
    return alike and _size(up + down - 2 * centre) <= ROUNDING * _size(up)


def _smooth(centre: Array, up: Array, down: Array, far_up: Array, far_down: Array) -> bool:
    if not centre.shape == up.shape == down.shape == far_up.shape == far_down.shape:
        return False
    third, fourth = far_up - far_down - 2 * (up - down), far_up + far_down - 4 * (up + down)
    change = max(_size(up - centre), _size(down - centre))
    allowed = SMOOTH * change + 4 * ROUNDING * _size(centre)
    return _size(third) <= allowed and _size(fourth + 6 * centre) <= allowed


def spread(data: Array) -> Array:
    """For each entry, a change that is of the order of its column's variation."""
    size = np.maximum(np.std(data, axis=0), NEAR_ZERO * np.abs(data).max(axis=0))
    return np.broadcast_to(np.where(size > 0, size, 1.0), np.shape(data))


def pull_back(along: Callable[[Array], Array], unit: Array) -> Array:
    """The gradient of a sum, from `along`, which gives the rates of its terms in a direction.

    `unit` is a natural step in each input. A few directions suffice if each term depends on one
    input and their total, or on two inputs. Failing that it goes by columns, then by entries.
    """
    draw = np.random.default_rng(0)
    trial = unit * draw.uniform(0.5, 1, unit.shape) * draw.choice([-1, 1], unit.shape)
    if not (rates := along(trial)).any():
        return np.zeros(unit.shape)
    if unit.size == 1:
        return np.asarray(rates.sum() / trial)
    for gradient in _guesses(lambda v: along(v.reshape(unit.shape)).ravel(), unit.ravel()):
        if abs(gradient @ trial.ravel() - rates.sum()) <= AGREED * np.linalg.norm(rates):
            return gradient.reshape(unit.shape)

    def along_part(j: int, direction: Array) -> Array:
        Clock().tick()
        whole = np.zeros(unit.shape)
        whole[..., j] = direction
        return along(whole)

    parts = [pull_back(partial(along_part, j), unit[..., j]) for j in range(unit.shape[-1])]
    return np.stack(parts, axis=-1)


def _guesses(along: Callable[[Array], Array], unit: Array) -> Iterator[Array]:
    """The cheapest first, and each only if it takes fewer directions than there are inputs."""
    if len(unit) > 4:
        yield (gradient := _separable(along, unit))
        yield gradient + (along(unit).sum() - gradient @ unit) / unit.sum()
    if len(unit) > 8:
        yield _by_pairs(along, unit)


def _by_pairs(along: Callable[[Array], Array], unit: Array) -> Array:
    """Move the inputs whose numbers have a given bit. A term's rate is then the part of neither of
    its two inputs, of the first, of the second or of both, which spells out their numbers."""
    n = len(unit)
    v, bits = unit * np.random.default_rng(1).uniform(0.5, 1, n), range(n.bit_length())
    both = along(v)
    used = np.flatnonzero(both)
    both, first = both[used], both[used]
    rates = [along(v * (np.arange(n) >> bit & 1))[used] for bit in bits]
    for own in rates:
        first = np.where(np.abs(own * (both - own)) > np.abs(first * (both - first)), own, first)
    parts = np.array([0 * both, first, both - first, both])
    cases = [np.abs(parts - own).argmin(axis=0) for own in rates]
    owners = [sum((cases[bit] >> j & 1) << bit for bit in bits) % n for j in (0, 1)]
    return np.asarray(scatter(np.concatenate(owners), parts[1:3].ravel(), n) / v)


def _separable(along: Callable[[Array], Array], unit: Array) -> Array:
    """A term's rates in the directions v and tag·v have the tag of its input as their ratio."""
    n = len(unit)
    tag, v = 1 + np.arange(n) / n, unit * np.resize([1.0, -1.0], n)
    moments = np.array([np.ones(n), tag])
    # Neither direction changes the total.
    v -= unit * (np.linalg.lstsq((moments * unit) @ moments.T, moments @ v)[0] @ moments)
    rates, tagged = along(v), along(v * tag)
    tagged, rates = tagged[rates != 0], rates[rates != 0]
    owner = np.clip(np.rint((tagged / rates - 1) * n), 0, n - 1).astype(np.intp)
    return np.asarray(scatter(owner, rates, n) / v)
