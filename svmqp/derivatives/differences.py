"""Gradients of what a formulation computes in plain NumPy, from its rates in a few directions."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from formulations.contract import Array
from svmqp.derivatives.tolerances import AGREED, NEAR_ZERO
from svmqp.problems.affine import scatter
from svmqp.runtime.clock import Clock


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
