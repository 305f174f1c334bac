"""The conditions that keep b in the middle of its range, as a solve returns it.

Where no free multiplier fixes b, each end of its range is a linear programme over the optimal face
(see `driver.intercepts`). With that programme's multipliers ν, the distance to the end is νᵀ·room,
where a term's room is how far it is from its kink. So b stays in the middle if

    (ν_upper − ν_lower)ᵀ·room′ = 0.

This is one more equality of the linearised problem, for each variable that has a range.
"""

import numpy as np

from formulations.contract import Array
from svmqp.derivatives.tolerances import AGREED, TIED
from svmqp.driver.intercepts import Gauge, RangeEnd, primal_face
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.problem import Point, Problem


class Middle:
    """`conditions` maps the rates of the terms' r − curvature·λ to what must be zero."""

    def __init__(self, problem: Problem, point: Point, own_rule: bool, level: float) -> None:
        """The point is that of a solve, and `own_rule` is as for `intercept_range`."""
        self._face = primal_face(problem, point, own_rule)
        self.gauge = self._face.gauge if self._face else Gauge.none(problem.width)
        ranges = list(self._face.ends(TIED * level)) if self._face else []
        self._ends = [end for ends in ranges for end in ends]
        self.conditions = Affine.stack([self._balance(ends) for ends in ranges])
        self.limiting = np.zeros(problem.terms.size, bool)
        """The terms that are tight at some end."""
        self.limiting[self.conditions.columns] = True

    def _balance(self, ends: list[RangeEnd]) -> Affine:
        """The difference of the distances to two ends, or the distance to the only one."""
        assert self._face
        parts = []
        for sign, (limits, _, multipliers) in zip((-1, 1), ends, strict=False):
            entries = sign * multipliers * self._face.room_per_excess[limits]
            parts.append(Affine(0 * limits, self._face.terms[limits], entries, np.zeros(1)))
        return Affine.sum_of(parts)

    def bends(self, excess_rates: Array, floor: float) -> bool:
        """Whether terms that tie for an end part, given the rates of r − curvature·λ.

        They stay tied if some move of the end keeps them all tight. A rate that is small beside
        `floor` may be rounding error.
        """
        for limits, slopes, _ in self._ends:
            assert self._face
            room_rates = (self._face.room_per_excess * excess_rates[self._face.terms])[limits]
            unmet = room_rates - slopes @ np.linalg.lstsq(slopes, room_rates)[0]
            if np.abs(unmet).max() > AGREED * np.abs(room_rates).max(initial=floor):
                return True
        return False


def middle_of_one(problem: Problem, A: Array, z: Array, multipliers: Array) -> tuple[Array, Array]:
    """The middle of b's range for many points at once, where b is a QP's only free variable.

    Each end is then a ratio test. z and the multipliers have a row for each point, and no tight
    term may fix its b. A is the terms' matrix.

    Returns each point's step to the middle, and that step's slope in each term's r − curvature·λ.
    """
    (b,) = problem.free_columns
    limits = (A[:, b] != 0) & (problem.lower < problem.upper)
    per_excess = np.divide(-1, A[:, b], out=np.zeros(len(A)), where=limits)
    to_kinks = (z @ A.T + problem.terms.offset - problem.curvature * multipliers) * per_excess
    # A term whose λ is on its lower bound must not rise above its kink, nor any other fall below.
    barred_side = np.where(multipliers == problem.lower, -1, 1) * np.sign(per_excess)

    ends = np.zeros(to_kinks.shape)
    for side in -1, 1:
        room = np.where(barred_side == side, side * to_kinks, np.inf)
        nearest = (room == room.min(axis=1, keepdims=True)) & (room < np.inf)
        ends += nearest / np.maximum(nearest.sum(axis=1, keepdims=True), 1)
    shares = ends / np.maximum(ends.sum(axis=1, keepdims=True), 1)
    return (shares * to_kinks).sum(axis=1), shares * per_excess
