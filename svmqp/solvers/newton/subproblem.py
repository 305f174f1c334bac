"""One proximal subproblem, solved by semismooth Newton steps on its primal.

Everything is a change from the point (x₀, y₀, w₀) at which the subproblem starts, whose gradient is
g. At a trial (w, y), each term answers with its projection

    x̂ = project(force),   force = −g − Zw − Eᵀy,

and the subproblem is solved where w = Zᵀx̂ and δ·y = E(x₀ + x̂) − e. These equations are the
gradient of a convex function of (w, y), so a line search on it makes Newton's method converge from
anywhere. Where all terms are boxes and simplices they are piecewise linear, and a full step that
stays on its piece ends on the exact solution.
"""

import numpy as np
from scipy.optimize import brentq

from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.problems.tolerances import TINY
from svmqp.solvers.newton.iterative import Aim
from svmqp.solvers.newton.linear_solver import LinearSolver
from svmqp.solvers.newton.projection import Face, Projected, Projection
from svmqp.solvers.newton.systems import Direction, RightSide

FLAT_ENOUGH = 0.01
"""The line search ends where the slope is this share of the first."""
INEXACTNESS = 0.1
"""The share of a round's gain that its subproblem may leave."""
SATURATED = 1e-10
"""A smooth loss whose curvature is this far below the others' is taken as linear for a step."""


class Subproblem:
    """Newton's method on one proximal subproblem.

    Its `x` is the step that w stands for, so that w = Zᵀx + gap. That tends to x̂, and gap to zero.
    """

    def __init__(
        self,
        solver: LinearSolver,
        project: Projection,
        delta: Array,
        force: Array,
        gap: Array,
        aim: Aim,
    ) -> None:
        """`force` is that at the start, and `gap` is w₀ less the w that x₀ gives."""
        self.solver, self.project, self.delta = solver, project, delta
        self.space = solver.space
        self.dual = dual = solver.space.dual
        self.residual = project.residual[dual.coupling]
        self.force = force
        self.aim = aim
        self.x = np.zeros(dual.size)
        self.y = np.zeros(len(delta))
        self.w = gap
        self.values = np.zeros(dual.size)
        """The change in the values."""
        self.steps = 0
        self.solved = False
        """Whether x is x̂, so that the free variables are known."""
        self.close = False
        """Whether it is solved, or as nearly as the outer method needs."""
        self._decrement = np.inf

    def minimise(self, most_steps: int, face: Projected | None = None) -> None:
        """Take Newton steps until it is `close`.

        The first step takes a given `face` on trust, with no line search. That is what lets a start
        near the optimum use a small proximal weight.
        """
        self.projected = face or self.project(self.force)
        while self.steps < most_steps and not self.close:
            self.solver.clock.tick()
            self.solver.clock.iterations += 1
            self.steps += 1
            before = self.projected
            direction = self._direction()
            # An error within the tolerance is forgiven, since a small proximal weight would
            # magnify it into a step to a bound.
            self.force = self.force - direction.error
            change = direction.values + self.space.from_equalities(direction.y)
            if face and self.steps == 1:
                length = 1.0
                self.projected = self.project(self.force - change)
            else:
                length, self.projected = self._line_search(direction, change)
            self.x = self.x + length * direction.x
            self.y = self.y + length * direction.y
            self.w = self.w + length * direction.w
            self.values = self.values + length * direction.values
            self.force = self.force - length * change
            self.solved = length == 1 and self._is_solved(before)
            self.close = self.solved or self._is_close()
            if not length > 0:
                return

    def gap(self) -> Array:
        return np.asarray(self.w - self.space.combine(self.x))

    def _direction(self) -> Direction:
        """Newton's step on x = x̂. A variable on a bound goes straight there."""
        dual, space = self.dual, self.space
        derivative = self.projected.derivative
        if dual.losses:
            others = min(derivative.max(), 1 / dual.typical_diagonal)
            derivative = np.where(derivative > SATURATED * others, derivative, 0.0)
        face = Face(dual, derivative)

        wanted = self.projected.step - self.x
        fixed = ~face.free
        given = wanted * fixed
        force = (wanted - given) / (derivative + fixed)
        if dual.simplices:
            unmet = self.project.residual + dual.simplices.sums(self.x)
            given = face.meeting_simplices(given, unmet)

        shift = space.combine(self.x + given) - self.w
        residual = self.residual + space.E @ (self.x + given) - self.delta * self.y
        direction = self.solver.solve(face, self.delta, RightSide(force, shift, residual), self.aim)
        return direction._replace(x=given + direction.x)

    def _line_search(self, direction: Direction, change: Array) -> tuple[float, Projected]:
        """The length in (0, 1] at which the convex function is about level, and x̂ there.

        It uses slopes alone, which keep their digits to the end where the function's values do not.
        """
        space, dy = self.space, direction.y
        steady = space.inner(self.w, direction.w, direction.values)
        steady += float((self.delta * self.y - self.residual) @ dy)
        curvature = max(space.inner(direction.w, direction.w, direction.values), 0.0)
        curvature += float(self.delta @ dy**2)
        first_slope = steady - float(change @ self.projected.step)
        self._decrement = -first_slope
        tried = {0.0: self.projected}

        def slope(length: float) -> float:
            if length not in tried:
                tried[length] = self.project(self.force - length * change)
            rate = steady + length * curvature - change @ tried[length].step
            if not np.isfinite(rate):
                return -first_slope
            return 0.0 if abs(rate) <= FLAT_ENOUGH * -first_slope else float(rate)

        # A step that stays on its piece is exact, and its slopes may be rounding error.
        overshoots = slope(1.0) > 0 and first_slope < 0
        same_piece = not self.dual.losses and np.array_equal(tried[1.0].side, self.projected.side)
        if same_piece or not overshoots:
            return 1.0, tried[1.0]
        length = brentq(slope, 0.0, 1.0, xtol=TINY, rtol=4 * EPS, disp=False)
        slope(length)
        return length, tried[length]

    def _is_close(self) -> bool:
        """Whether the last step had little to gain, beside the round's own move.

        With thousands of kinks, waiting for all to settle would take many steps.
        """
        moved = self.project.proximal @ (self.projected.step - self.project.offset) ** 2
        return bool(0 <= self._decrement <= INEXACTNESS * moved)

    def _is_solved(self, before: Projected) -> bool:
        """Whether a full step has stayed on its piece, and has left little of the smooth losses.

        For those, x̂ must be at most half as far from x as it is from x₀.
        """
        if not np.array_equal(before.side, self.projected.side):
            return False
        if not self.dual.losses:
            return True
        weight = self.project.proximal * self.dual.losses.smooth
        step = self.projected.step
        return bool(weight @ (step - self.x) ** 2 <= weight @ step**2 / 4)
