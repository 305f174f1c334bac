"""Mehrotra's predictor-corrector method (Mehrotra, 1992) on a `Dual`.

Each bound has a slack s > 0 and a multiplier z > 0, and the steps follow s·z = μ towards μ = 0.
A step solves the system of `newton.systems` with every variable free, and

    D = curvature + Σ over its bounds z/s.

It takes some tens of steps whatever C is. It ends near the optimum, but on no bound.
"""

from contextlib import suppress

import numpy as np
from scipy.linalg import lapack

from formulations.contract import Array, Matrix
from svmqp.kernels.gram import EPS, dense
from svmqp.problems.dual_form.dual import Dual
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.tolerances import SAME, TINY
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.runtime.compiling import compiled
from svmqp.solvers.newton.projection import Face
from svmqp.solvers.newton.spaces import ExplicitSpace, KernelSpace
from svmqp.solvers.newton.systems import (
    Direction,
    FreeVariables,
    NormalEquations,
    RightSide,
    System,
)

MOST_STEPS = 200
"""Several times what a problem with an optimum takes."""
STALLED_STEPS = 15
"""So many steps that do not halve the gap mean that rounding has taken over."""
GAP = 1e-11
"""The relative gap at which the active set is plain."""
TO_BOUNDARY = 0.995
"""The share of the longest step that is taken."""
MOST_TESTED = 256
"""More equalities than this are those of features, and are not tested for dependence."""
LEAST_CURVATURE = 1e-13
"""Keeps D above rounding, in units of g over x."""


class InteriorPoint:
    """One run of the method, on the dual of a `space`.

    The weight vector is w = base + Zᵀx at the end, but is an unknown of its own on the way.
    """

    def __init__(self, space: ExplicitSpace | KernelSpace, base: Array, clock: Clock) -> None:
        self.space, self.base, self.clock = space, base, clock
        self.dual = dual = space.dual
        self._first_level = dual.level(np.zeros(len(dual.e))) or 1.0
        self._unit = self._first_level / dual.typical_diagonal
        """The x that changes g by about the level."""
        self._delta = np.where(_implied(space.E), TINY**-0.5, TINY)
        self._pinned = dual.lower == dual.upper
        bounded = np.isfinite([dual.lower, dual.upper]) & ~self._pinned
        self.x, distance = _centre(dual, bounded, self._unit)
        self.y = np.zeros(len(dual.e))
        self.w = self.x + base if isinstance(space, KernelSpace) else np.zeros(space.width)
        # A row for the lower bounds and one for the upper. A missing bound keeps s = 1 and z = 0.
        self._bounded = bounded.astype(np.float64)
        self._slacks = np.where(bounded, distance, 1.0)
        self._multipliers = self._bounded * self._first_level
        self._from_zero = bounded & (np.array([dual.lower, dual.upper]) == 0)
        self._count = max(int(bounded.sum()), 1)
        self._infeasibility = 1.0
        """The share of the first residuals that is left."""

    @np.errstate(all="ignore")
    def run(self) -> float:
        """Step until the gap is closed or stalls, or the clock stops it.

        Returns the larger of the relative gap and the share of the first infeasibility that is
        left.
        """
        least_gap = np.inf
        stalled = 0
        with suppress(np.linalg.LinAlgError, LimitReached):
            for _ in range(MOST_STEPS):
                gap = float(np.vdot(self._slacks, self._multipliers))
                feasible = self._infeasibility <= 100 * GAP
                if gap < least_gap / 2:
                    least_gap = gap
                    stalled = 0
                elif feasible:
                    stalled += 1
                if (feasible and self._relative_gap() <= GAP) or stalled > STALLED_STEPS:
                    break
                if not self._step(gap) or self.clock.expired_after(1):
                    break
        if not self._meets_equalities():
            return 1.0
        return float(np.maximum(self._relative_gap(), self._infeasibility))

    def _meets_equalities(self) -> bool:
        """Whether Ex = e holds to a hundredth of the size of its terms.

        Where it cannot be met, y runs off while the steps stay full, so their lengths do not tell.
        """
        dual = self.dual
        reach = abs(dual.E) @ np.abs(self.x) + np.abs(dual.e)
        reach = np.maximum(reach, GAP * self._unit * dual.equation_sizes)
        return bool((np.abs(dual.E @ self.x - dual.e) <= reach / 100).all())

    def _relative_gap(self) -> float:
        """The duality gap Σs·z, over the level times ‖x‖₁."""
        gap = float(np.vdot(self._slacks, self._multipliers))
        size = float(np.abs(self.x).sum())
        # Where x or the level tends to zero, the gap only ever keeps pace with them.
        if gap < EPS**2 * self._first_level * max(size, self._unit):
            return 0.0
        level = self.dual.level(self.y) or self._first_level
        return gap / (level * size + TINY)

    def _step(self, gap: float) -> bool:
        """Take a predictor-corrector step from this duality `gap`; False if none is possible."""
        dual, space = self.dual, self.space
        least = LEAST_CURVATURE * self._first_level / (np.abs(self.x).max() or 1.0)
        derivative = _inverse_diagonal(self._slacks, self._multipliers, dual.curvature, least)
        derivative[self._pinned] = 0
        face = Face(dual, derivative)
        system = self._system(face)

        gradient = self.gradient()
        residual = dual.E @ self.x - dual.e
        given = face.meeting_simplices(np.zeros(dual.size), residual)
        shift = self.base + space.combine(self.x + given) - self.w
        coupling = residual[dual.coupling] + space.E @ given

        def direction(force: Array, targets: Array) -> tuple[Direction, Array, Array, float]:
            """Newton's step towards s·z = targets; that of s and of z; and its length."""
            step = system.solve(RightSide(force, shift, coupling))
            step = step._replace(x=step.x + given)
            bounds = self._slacks, self._multipliers, self._bounded
            ds, dz, longest = _bound_steps(*bounds, targets, step.x)
            return step, ds, dz, min(TO_BOUNDARY * longest, 1.0)

        _, ds, dz, length = direction(-gradient, np.zeros_like(self._slacks))
        second_order = ds * dz
        predicted = (1 - length) * gap + length**2 * float(second_order.sum())
        mu = min(max(predicted, 0) / (gap or 1.0), 1.0) ** 3 * gap / self._count
        targets = mu * self._bounded - second_order
        barrier = targets / self._slacks
        step, ds, dz, length = direction(barrier[0] - barrier[1] - gradient, targets)
        if not (np.isfinite(step.x).all() and length > EPS):
            return False

        self.x = self.x + length * step.x
        self.w = self.w + length * step.w
        self.y[dual.coupling] += length * step.y
        simplices = dual.simplices
        if simplices:
            left = barrier[0] - barrier[1] - gradient - step.values - step.y @ space.E
            reach = simplices.sums(derivative * simplices.slope)
            self.y += length * simplices.sums(derivative * left + given) / (reach + TINY)
        self._slacks += length * ds
        self._multipliers += length * dz
        # A slack keeps its digits on the way in from a far start, where x does not.
        np.copyto(self.x, self._slacks[0], where=self._from_zero[0])
        np.copyto(self.x, -self._slacks[1], where=self._from_zero[1])
        self._infeasibility *= 1 - length
        return True

    def gradient(self) -> Array:
        """The Lagrangian's gradient in x, without the multipliers of the bounds."""
        dual = self.dual
        values = self.space.values(self.w)
        return np.asarray(values + dual.curvature * self.x - dual.target + self.y @ dual.E)

    def _system(self, face: Face) -> System:
        """Factorise the step's system: on the variables for a kernel, or else on the features."""
        delta = self._delta
        if isinstance(self.space, KernelSpace):
            rounding = 4 * EPS * self.dual.size**0.5 * self.dual.kernel_diagonal
            face = Face(self.dual, face.derivative / (1 + face.derivative * rounding))
            return FreeVariables(self.space, face, delta, self.clock)
        return NormalEquations(self.space, face, delta, self.clock)

    def rounded(self) -> Array:
        """x, with each variable that is heading for a bound put on it."""
        return on_bounds(self.dual, self.x, self.gradient(), self.y)


def _implied(E: Matrix) -> Array:
    """Which equalities follow from the others, as one does if only differences in b matter.

    Rounding would drive their multipliers without limit, so a huge δ holds those at zero.
    """
    implied = np.zeros(E.shape[0], bool)
    if 1 < len(implied) <= MOST_TESTED:
        products = dense(E @ E.T)
        lengths = np.sqrt(products.diagonal()) + TINY**0.5
        _, order, rank, _ = lapack.dpstrf(products / lengths / lengths[:, None], tol=SAME)
        implied[order[rank:] - 1] = True
    return implied


def _centre(dual: Dual, bounded: Array, unit: float) -> tuple[Array, Array]:
    """A first x well inside the box, and its distance to each bound."""
    boxed = bounded.all(axis=0)
    distance = np.where(boxed, (dual.upper - dual.lower) / 2, unit)
    simplices = dual.simplices
    if simplices:
        equal_shares = np.abs(dual.e) / (abs(dual.E) @ np.ones(dual.size) + TINY)
        share = equal_shares[simplices.row] * ((simplices.row >= 0) & ~boxed)
        distance = np.where(share > 0, share, distance)
    x = np.select(bounded, [dual.lower + distance, dual.upper - distance])
    return np.where(dual.lower == dual.upper, dual.lower, x), distance


@compiled
def _inverse_diagonal(slacks: Array, multipliers: Array, curvature: Array, least: float) -> Array:
    """1/D, for D = curvature + Σ z/s + least, where the sum is over a variable's two bounds."""
    inverse = np.empty(len(curvature))
    for j in range(len(curvature)):
        barrier = multipliers[0, j] / slacks[0, j] + multipliers[1, j] / slacks[1, j]
        inverse[j] = 1 / (curvature[j] + barrier + least)
    return inverse


@compiled
def _bound_steps(
    slacks: Array, multipliers: Array, bounded: Array, targets: Array, dx: Array
) -> tuple[Array, Array, float]:
    """The steps of s and z that go with dx, and the length at which the first of them is zero."""
    ds = np.empty(slacks.shape)
    dz = np.empty(slacks.shape)
    steepest = TINY
    for side in range(2):
        s = slacks[side]
        z = multipliers[side]
        sign = 1.0 - 2 * side
        for j in range(len(dx)):
            ds[side, j] = sign * dx[j] * bounded[side, j]
            dz[side, j] = (targets[side, j] - z[j] * ds[side, j]) / s[j] - z[j]
        for j in range(len(dx)):
            if -ds[side, j] > steepest * s[j]:
                steepest = -ds[side, j] / s[j]
            if -dz[side, j] > steepest * z[j]:
                steepest = -dz[side, j] / z[j]
    return ds, dz, 1 / steepest


def on_bounds(dual: Dual, x: Array, gradient: Array, y: Array) -> Array:
    """x with each variable on the bound that it is heading for.

    Of a distance to a bound and its multiplier, the relatively smaller is the one going to zero.
    This is only a guess at the active set, which Newton's method then corrects.
    """
    x = np.clip(x, dual.lower, dual.upper)
    bound = np.where(gradient > 0, dual.lower, dual.upper)
    reach = np.minimum(np.abs(x).max(initial=0), dual.upper - dual.lower)
    near = np.abs(x - bound) * (dual.level(y) or 1.0) < np.abs(gradient) * reach
    return np.where(near, bound, x)


def round_to_bounds(iterate: Iterate) -> None:
    """Apply `on_bounds`. A w that is carried stays, since it is nearer the optimum than x is."""
    x = on_bounds(iterate.dual, iterate.x, iterate.gradient(), iterate.y)
    iterate.move(x, None if iterate.w is None else np.zeros(len(iterate.w)))
