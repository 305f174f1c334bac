"""Traces the subgradient of many small parametric QPs at once.

Each is φ(s) = min over u of costᵀu + Σⱼ termⱼ(aⱼs + Bⱼu + hⱼ), a convex piecewise linear-quadratic
function with slope π = aᵀλ. In Minty's parameter θ = s + π, which runs over the whole line and
passes kinks and flat stretches alike, the solution (s, u, λ) is piecewise affine. Each piece has a
state: for each term, whether λ is on its lower bound, on its upper bound, or between them.
"""

from collections.abc import Iterator
from itertools import combinations, islice, product
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.problems.tolerances import JOINED, NEGLIGIBLE, SINGULAR

LOWER, BETWEEN, UPPER = -1, 0, 1
MAX_STATES = 50_000
"""A loss with more is left as it is, to a general backend."""
MAX_FAILURES = 3
"""After so many losses with no path, the others of their shape are not tried."""


class Losses(NamedTuple):
    """Losses with the same numbers of terms and variables; the first axis runs over them."""

    a: Array
    B: Array
    h: Array
    lower: Array
    upper: Array
    curvature: Array
    cost: Array

    def at(self, which: Array) -> "Losses":
        return Losses(*(part[which] for part in self))


class Path(NamedTuple):
    """On piece k, (s, u, λ) = start[:, k] + θ·rate[:, k] for θ in breaks[:, k : k + 2]."""

    which: Array
    start: Array
    rate: Array
    breaks: Array


def trace(losses: Losses) -> Iterator[Path]:
    """The paths, grouped by their sequence of states. Losses with no path found are left out.

    The sequence is searched for on one loss, and then verified on all the others together.
    """
    waiting, failures = np.arange(len(losses.a)), 0
    while len(waiting) and failures < MAX_FAILURES:
        states = _sequence(losses.at(waiting[:1]))
        if states is None:
            waiting, failures = waiting[1:], failures + 1
            continue
        batch = losses.at(waiting)
        pieces = [_piece(batch, np.broadcast_to(state, batch.a.shape)) for state in states]
        start, rate, low, high = (np.stack(part, axis=1) for part in zip(*pieces, strict=True))
        slack = JOINED * (1 + np.abs(np.nan_to_num(high[:, :-1], posinf=0, neginf=0)))
        joined = (low[:, 1:] <= high[:, :-1] + slack) & (high[:, :-1] < high[:, 1:])
        whole = joined.all(axis=1) & (low[:, 0] == -np.inf) & (high[:, -1] == np.inf)
        breaks = np.column_stack([low[:, 0], high])
        if whole.any():
            yield Path(waiting[whole], start[whole], rate[whole], breaks[whole])
        waiting = waiting[1:][~whole[1:]]


def _states(loss: Losses) -> Iterator[list[int]]:
    lower, upper, curvature = loss.lower[0], loss.upper[0], loss.curvature[0]
    ends = [
        [state for state, bound in ((LOWER, low), (UPPER, high)) if np.isfinite(bound)]
        + [BETWEEN] * int(curved > 0)
        for low, high, curved in zip(lower, upper, curvature, strict=True)
    ]
    # More tight hard terms than unknowns (s, u) would make the state's equations singular.
    for count in range(loss.B.shape[2] + 2):
        for tight in combinations(np.flatnonzero(curvature == 0), count):
            choices = ([BETWEEN] if j in tight else own for j, own in enumerate(ends))
            yield from map(list, product(*choices))


def _sequence(loss: Losses) -> list[Array] | None:
    """The fewest states whose intervals of θ cover the line."""
    states = np.array(list(islice(_states(loss), MAX_STATES)))
    if not len(states):
        return None
    _, _, low, high = _piece(loss.at(np.zeros(len(states), np.intp)), states)
    sequence, reached = [], -np.inf
    while reached < np.inf:
        slack = 0 if np.isinf(reached) else JOINED * (1 + abs(reached))
        reach = np.where(low <= reached + slack, high, -np.inf)
        if not reach.max() > reached + slack:
            return None
        sequence.append(states[reach.argmax()])
        reached = reach.max()
    return sequence


def _piece(losses: Losses, states: Array) -> tuple[Array, Array, Array, Array]:
    """Each loss's solution in its state, as start + θ·rate, and the interval where it holds."""
    count, m, k = losses.B.shape
    between = states == BETWEEN
    excess = np.concatenate(
        [losses.a[..., None], losses.B, -losses.curvature[..., None] * np.eye(m)], axis=2
    )
    system, known = np.zeros((count, 1 + k + m, 1 + k + m)), np.zeros((count, 1 + k + m, 2))
    system[:, 0, 0] = known[:, 0, 1] = 1
    system[:, : 1 + k, 1 + k :] = excess[..., : 1 + k].transpose(0, 2, 1)
    known[:, 1 : 1 + k, 0] = -losses.cost
    system[:, 1 + k :] = np.where(between[..., None], excess, np.eye(m, 1 + k + m, 1 + k))
    bound = np.where(states == LOWER, losses.lower, losses.upper)
    known[:, 1 + k :, 0] = np.where(between, -losses.h, bound)
    usable = (np.abs(np.linalg.det(system)) > SINGULAR) & np.isfinite(known).all(axis=(1, 2))
    system[~usable], known[~usable] = np.eye(1 + k + m), 0
    solution = np.linalg.solve(system, known)
    solution[np.abs(solution) < NEGLIGIBLE] = 0

    # Each condition reads value + θ·slope ≥ 0.
    multipliers, residuals = solution[:, 1 + k :], excess @ solution
    residuals[..., 0] += losses.h
    movable = (states * (losses.lower < losses.upper))[..., None]
    conditions = np.concatenate([multipliers, -multipliers, movable * residuals], axis=1)
    conditions[:, :m, 0] -= losses.lower
    conditions[:, m : 2 * m, 0] += losses.upper
    value, slope = conditions[..., 0], conditions[..., 1]
    constant = np.abs(slope) < NEGLIGIBLE
    crossing = -value / np.where(constant, 1, slope)
    usable &= (value > -NEGLIGIBLE).all(axis=1, where=constant)
    low = crossing.max(axis=1, where=~constant & (slope > 0), initial=-np.inf)
    high = crossing.min(axis=1, where=~constant & (slope < 0), initial=np.inf)
    usable &= low < high
    low, high = np.where(usable, low, np.inf), np.where(usable, high, -np.inf)
    return solution[..., 0], solution[..., 1], low, high
