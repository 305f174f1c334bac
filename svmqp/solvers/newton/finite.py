"""Newton's method for a dual on few features, in which every variable has curvature.

That is the dual of a squared or a Huber loss. Its primal is smooth, so it needs no proximal term.
With A = [Z, Eᵀ], u = (w, y) and R = diag(1, 0), each variable answers u with

    x(u) = clip((target − Au) / curvature, lower, upper),

and the primal's gradient is Ru + (−Φᵀm, e) − Aᵀx(u). That is piecewise linear, so Newton's steps
with an exact line search end on the optimum (Mangasarian, 2002; Keerthi and DeCoste, 2005). The
Hessian is R + AᵀJA, where J is 1/curvature on the free variables.
"""

from contextlib import suppress

import numpy as np

from formulations.contract import Array
from svmqp.kernels import cholesky
from svmqp.problems.dual_form.iterate import SUMMING_ERROR, Iterate
from svmqp.problems.tolerances import NEGLIGIBLE
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.runtime.compiling import compiled_in_place
from svmqp.runtime.settings import fits_memory
from svmqp.solvers.newton.spaces import bordered
from svmqp.solvers.normal_matrix import normal_matrix

MOST_STEPS = 30
"""Ten are usual. More are needed where a huge C makes the squares kinks in effect."""
FLAT_ENOUGH = 1e-3
"""The line search ends where the slope is this share of the first."""
MOST_TRIALS = 30
"""In one line search. Three are usual."""


@np.errstate(all="ignore")  # What overflows does not converge.
def finite_newton(start: Iterate, accuracy: float, clock: Clock) -> Iterate | None:
    """A point whose violations are under `accuracy` times the level, or the last before a limit.

    None if the method gives up, since x(u) may then be far worse than the start.
    """
    assert start.w is not None
    order = len(start.w) + len(start.y)
    if not fits_memory(4 * order, order):
        return None
    method = _FiniteNewton(start, clock)
    solved = False
    with suppress(LimitReached, np.linalg.LinAlgError):
        solved = method.run(accuracy)
    if not (solved or clock.expired):
        return None
    w, y = np.split(method.u, [method.width])
    iterate = Iterate(start.dual, method.x, y, w)
    if solved:
        iterate.travel = 0.0  # w has just been compared with Φᵀc.
    return iterate


class _FiniteNewton:
    """The point `u`, with its `x` and the Hessian there."""

    def __init__(self, start: Iterate, clock: Clock) -> None:
        assert start.w is not None
        self.dual = dual = start.dual
        self.clock = clock
        self.width = len(start.w)
        self.u = np.append(start.w, start.y)
        self.A = bordered(dual.features(), dual.E)
        self._cost = np.append(0 * start.w, dual.e)
        if dual.m.any():
            self._cost[: self.width] = -dual.m @ dual.gram.features
        self._ridge = np.append(np.ones(self.width), 0 * dual.e)
        self._compliance = 1 / dual.curvature

        # This is updated, and never computed again, so that a small x keeps its digits.
        self._unclipped = (dual.target - self.A @ self.u) * self._compliance
        self._project()
        self._free = self._side == 0
        self._normal = normal_matrix(self.A, self._compliance * self._free)
        """AᵀJA for the variables `_free`."""

    def run(self, accuracy: float) -> bool:
        """Take Newton steps, and return whether they have reached this accuracy."""
        transposed = self.A.T
        on_face = False
        for _ in range(MOST_STEPS):
            self.clock.tick()
            gradient = self._ridge * self.u + self._cost - transposed @ self.x
            if on_face and self._settles(gradient, accuracy):
                return True
            if not on_face:
                factor = self._factorised_hessian()
            side = self._side
            self._step(-cholesky.solve_both(factor, gradient), gradient)
            self.clock.iterations += 1
            on_face = np.array_equal(side, self._side)
        return False

    def _project(self) -> None:
        """Set x(u), and each variable's side: −1 or +1 on its lower or upper bound, else 0."""
        lower, upper = self.dual.lower, self.dual.upper
        self.x = np.minimum(np.maximum(self._unclipped, lower), upper)
        self._side = (self._unclipped >= upper).view(np.int8) - (self._unclipped <= lower)

    def _factorised_hessian(self) -> Array:
        """The Cholesky factor of R + AᵀJA. The matrix is changed by the rows that join or leave."""
        free = self._side == 0
        joining = free & ~self._free
        leaving = self._free & ~free
        self._free = free
        if np.count_nonzero(joining | leaving) < np.count_nonzero(free):
            self._normal += self._normal_on(joining) - self._normal_on(leaving)
        else:
            self._normal = self._normal_on(free)

        ridge = np.append(self._ridge[: self.width], self._ridge_on_y())
        return cholesky.ridge_factor(self._normal, ridge, None, self.clock)

    def _ridge_on_y(self) -> Array:
        """Zero, unless too few variables are free to hold y. Then it is the curvature of one."""
        one_variable = self._compliance.min() * self.dual.equation_sizes**2
        on_y = self._normal[self.width :, self.width :]
        curvatures = np.linalg.eigvalsh(on_y / np.sqrt(np.outer(one_variable, one_variable)), "U")
        is_loose = curvatures.min(initial=np.inf) <= NEGLIGIBLE * curvatures.max(initial=1)
        return np.asarray(one_variable * is_loose)

    def _normal_on(self, marked: Array) -> Array:
        """The part of AᵀJA that the marked variables give."""
        rows = np.flatnonzero(marked)
        return normal_matrix(self.A[rows], self._compliance[rows])

    def _step(self, direction: Array, gradient: Array) -> None:
        """Move u to the least point along the direction."""
        change = self.A @ direction
        variables = self._unclipped, self.x, self.dual.lower, self.dual.upper, self._compliance
        bend = float(direction @ (self._ridge * direction))
        length = _line_search(variables, change, float(gradient @ direction), bend)
        self.u = self.u + length * direction
        self._unclipped -= length * change * self._compliance
        self._project()

    def _settles(self, gradient: Array, accuracy: float) -> bool:
        """Make w the sum Φᵀc, if that moves no value by much and Ex = e; return whether it did.

        A weight stays where rounding in that sum explains the difference, since it has more digits.
        """
        width = self.width
        sizes = np.abs(self.x) @ abs(self.A) + np.abs(self._cost)
        unexplained = np.where(np.abs(gradient) <= SUMMING_ERROR * sizes, 0.0, gradient)
        one_variable = np.abs(self.x).max() * self.dual.equation_sizes
        if not (np.abs(unexplained[width:]) <= accuracy * one_variable).all():
            return False
        correction = self._ridge * unexplained
        if not np.abs(self.A @ correction).max() <= accuracy * self.dual.level(self.u[width:]):
            return False
        self.u = self.u - correction
        return True


@compiled_in_place
def _line_search(
    variables: tuple[Array, Array, Array, Array, Array], change: Array, first: float, bend: float
) -> float:
    """The length t at which the primal is level along a direction d, where `change` is Ad.

    Its slope is first + t·bend + changeᵀ(x(u) − x(u + td)), which rises and is piecewise linear.
    Newton's steps on that are kept within a bracket of the root.
    """
    unclipped, x, lower, upper, compliance = variables
    short = 0.0
    long = np.inf
    length = 1.0
    for _ in range(MOST_TRIALS):
        slope = first + length * bend
        rate = bend
        crossings = 0
        for j in range(len(x)):
            speed = change[j] * compliance[j]
            wanted = unclipped[j] - length * speed
            moved = min(max(wanted, lower[j]), upper[j])
            is_free = moved == wanted
            stays_free = is_free & (x[j] == unclipped[j])
            slope += change[j] * (x[j] - moved)
            rate += change[j] * speed * is_free
            crossings += (moved != x[j]) & ~stays_free
        # A full step that stays on its piece is exact, and its slope may be rounding error.
        is_exact = length == 1 and crossings == 0 and rate > bend
        if is_exact or not abs(slope) > FLAT_ENOUGH * -first:
            return length
        if slope < 0:
            short = length
        else:
            long = length
        length -= slope / rate
        if not short < length < long:
            length = min((short + long) / 2, 2 * short + 1)
    return short
