"""The proximal method of multipliers (Rockafellar, 1976), with semismooth Newton steps.

Each round takes (xₖ, yₖ) to the saddle point of

    the dual's Lagrangian  +  ½‖x − xₖ‖²_P  −  ½‖y − yₖ‖²_δ,

as in QPALM (Hermans, Themelis and Patrinos, 2022) and SSNAL (Li, Sun and Toh, 2018). P and δ make
every Newton system definite, so a singular or degenerate face is no special case. Smaller weights
gain more in a round, and make its subproblem harder. So they fall while they are what holds the
point back, and rise when a subproblem is not solved.

Each round is posed in the change from the last, which makes the rounds iterative refinement too.
"""

from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS, dense
from svmqp.solvers import costs
from svmqp.solvers.newton import rays
from svmqp.solvers.newton.iterative import Aim
from svmqp.solvers.newton.linear_solver import LinearSolver
from svmqp.solvers.newton.optimality import HOPELESS, imbalance, violations
from svmqp.solvers.newton.projection import Projection
from svmqp.solvers.newton.spaces import FeatureSpace, KernelSpace, Space
from svmqp.solvers.newton.subproblem import Subproblem

COLD_WEIGHT = 1e-2
"""Far from the optimum, a first subproblem with this weight takes a few Newton steps."""
WARM_WEIGHT = 1e-11
"""Near it, one round with this weight comes close to rounding."""
TRIAL_STEPS = 6
"""A warm start that has not settled by then starts again with a larger weight."""
MOST_STEPS = 30
"""In any other subproblem."""
STALLED_ROUNDS = 6
"""So many rounds that neither halve the error nor change a weight end the method."""
FORCING = 1e-4
"""The relative error of an iterative solve, where the model is exact."""
POLISH = 1e-3
"""Where rounds are cheap they go this far beyond the aim, so that exact zeros can be told."""


class FirstPoint(NamedTuple):
    """A point of a working set's dual, and how near the optimum it has to get."""

    x: Array
    gradient: Array
    residual: Array
    """Ex − e."""
    gap: Array
    """w − Zᵀx, in the coordinates of the space."""
    reach: Array
    """|E||x| + |e| over all variables: the scale of the residual's rounding."""
    allowed: Array
    """Each variable's violation."""
    accuracy: float
    """Of the equalities."""
    level: float


class Weights:
    """P = θ·diag(Q), less any curvature that a variable has; and δ = η·diag(E·diag(Q)⁻¹·Eᵀ)."""

    def __init__(self, space: Space, start: FirstPoint, warm: bool) -> None:
        """Choose the first θ and η: small if the start is `warm`, which means near the optimum."""
        dual = space.dual
        typical = dual.typical_diagonal
        diagonal = np.where(dual.kernel_diagonal > 0, dual.kernel_diagonal, typical)
        self.diagonal = np.maximum(diagonal, 1e-4 * typical)
        self._curvature = dual.curvature + (dual.losses.least_curvature if dual.losses else 0)
        self._equalities = np.zeros(0)
        if space.E.shape[0]:
            sizes = dense((space.E * space.E / self.diagonal).max(axis=1)).ravel()
            self._equalities = np.where(sizes > 0, sizes, 1 / typical)

        size = np.abs(start.x * self.diagonal).max()
        if not (warm and size):
            width = np.mean((dual.upper - dual.lower) * self.diagonal)
            size = max(size, min(start.level, width))
        self.unit = float(start.level / (size or start.level))
        """The θ at which a force as large as g moves x by its own size."""
        # A smaller θ is lost in the rounding of Q or, with features at hand, in that of its root.
        self.least = 1e-24 if isinstance(space, FeatureSpace) else 1e-14
        # Squares need no smoothing, so there the weights only keep the system definite.
        share = WARM_WEIGHT if warm or dual.curvature.all() else COLD_WEIGHT
        well_conditioned = min(WARM_WEIGHT, 1e-4 * self.unit)
        self.theta = max(share * self.unit, well_conditioned, self.least)
        if dual.losses and not dual.kinks(np.flatnonzero(dual.lower < dual.upper)):
            share = min(share, COLD_WEIGHT**4)
        self.eta = share / max(self.unit, 1)

    @property
    def proximal(self) -> Array:
        return np.asarray(np.maximum(self.theta * self.diagonal - self._curvature, 0))

    @property
    def delta(self) -> Array:
        return np.asarray(self.eta * self._equalities)


class ProximalMultipliers:
    """The method's rounds on one working set, from a `start`.

    It moves `x`, and adds up the changes in y and in w as `dy` and `dw`.
    """

    def __init__(self, solver: LinearSolver, start: FirstPoint, warm: bool) -> None:
        self.solver = solver
        self.space = solver.space
        self.dual = solver.space.dual
        self.start = start
        self.weights = Weights(self.space, start, warm)
        self.steps = 0

        self.x = start.x
        self.dy = np.zeros(len(start.residual))
        self.dw = np.zeros(len(start.gap))
        self._gradient = start.gradient
        self._residual = start.residual
        self._gap = start.gap
        self._offset = np.zeros(self.dual.size)
        """xₖ − x, which is zero after a subproblem that was solved."""
        losses = self.dual.losses
        self._has_faces = not losses or 2 * np.count_nonzero(losses.smooth) < self.dual.size
        """Where most variables have a smooth loss, a first step needs its line search."""
        self._on_face = warm and self._has_faces
        """Whether the free variables of x are likely to be those of the next round."""
        self._on_trial = self._on_face
        """Whether that is still only the caller's word."""
        self._magnitudes = abs(self.dual.E)
        self._other_reach = np.maximum(start.reach - self._magnitudes @ np.abs(start.x), 0)
        self._measure()

    def run(self, most_steps: int) -> None:
        """Go on until the aim is met, or no more is gained. Raises if it finds a ray."""
        rays.require_bounded(self.space, self.x)
        least_excess = np.inf
        stalled = 0
        while self.steps < most_steps and stalled < STALLED_ROUNDS:
            previous = self._excess
            subproblem = self._round()
            if subproblem is None:
                continue
            if self._is_done(subproblem, previous):
                break
            changed = self._lower_weights(subproblem, previous)
            if self._excess < least_excess / 2:
                least_excess = self._excess
                stalled = 0
            elif not changed:
                stalled += 1

    def _round(self) -> Subproblem | None:
        """Solve a subproblem, and move to its point; None if it has to be tried again."""
        weights = self.weights
        subproblem = self._subproblem()
        trial = self._on_trial and weights.theta < weights.unit / 1000
        face = None
        if self._on_face:
            face = subproblem.project.on_face(subproblem.force, self._stiffness)
        try:
            subproblem.minimise(TRIAL_STEPS if trial else MOST_STEPS, face)
        except np.linalg.LinAlgError:
            weights.theta = weights.least = 10 * weights.theta
            return None
        finally:
            self.steps += subproblem.steps
        if not subproblem.close:
            factor = 1000 if trial else 10
            weights.theta *= factor
            weights.eta *= factor
            if self._on_face:  # Its first step had no line search, and may have gone far astray.
                return None
        if not np.isfinite(subproblem.force).all():
            return None

        previous = self._excess
        dy = self._accept(subproblem)
        self._measure()
        if self._excess > max(previous / 2, 1):
            rays.require_bounded(self.space, self.x)
            if self._imbalance > 1:
                rays.require_feasible(self.dual, dy, self.x)
        return subproblem

    def _subproblem(self) -> Subproblem:
        """The proximal subproblem about the current point, with the current weights."""
        dual, x = self.dual, self.x
        rounding = EPS * self._reach
        residual = np.where(np.abs(self._residual) > rounding, self._residual, 0.0)
        # Equalities that depend on each other disagree by rounding, which moves y by that over δ.
        delta = np.maximum(self.weights.delta, 100 * rounding[dual.coupling] / self.start.level)
        project = Projection(dual, x, residual, self.weights.proximal, self._offset)
        # A variable whose violation is within the tolerance stays exactly on its bound.
        outwards = (x >= dual.upper).astype(float) - (x <= dual.lower)
        force = outwards * self.start.allowed / 4 - self._gradient
        # The model of a smooth loss is only as good as the point is near.
        error = self._excess * self.start.accuracy if dual.losses else 0.0
        aim = Aim(float(np.clip(error**0.5 / 3, FORCING, 0.3)), self._allowed / 4)
        return Subproblem(self.solver, project, delta, force, self._gap, aim)

    def _accept(self, subproblem: Subproblem) -> Array:
        """Move to the subproblem's point, and return the change in y."""
        dual, projected, step = self.dual, subproblem.projected, subproblem.x
        self.x = self.x + step
        self._offset = projected.step - step
        if subproblem.solved:
            self.x = np.where(projected.side > 0, dual.upper, self.x)
            self.x = np.where(projected.side < 0, dual.lower, self.x)
            self._offset[:] = 0
        self._on_face = subproblem.solved and self._has_faces
        self._on_trial = False

        dy = projected.multipliers.copy()
        dy[dual.coupling] = subproblem.y
        self.dy += dy
        self.dw += subproblem.w - self._gap
        self._gap = subproblem.gap()
        self._gradient = self._gradient + subproblem.values + dual.curvature * step + dy @ dual.E
        self._residual = self._residual + dual.E @ step

        # The term in δ leaves the residual δ·dy. That is forgiven once it is near rounding, since
        # equalities that disagree by rounding would otherwise keep y moving.
        left = np.zeros(len(dy))
        left[dual.coupling] = subproblem.delta * subproblem.y
        self._held_back = imbalance(dual, self.x, left, self._reach, POLISH * self.start.accuracy)
        if self._held_back <= 1:
            self._residual = self._residual - left
        return dy

    def _measure(self) -> None:
        """Set `_excess`, the worst KKT residual in multiples of what it may be."""
        dual, start, x = self.dual, self.start, self.x
        errors = violations(dual, x, self._gradient, start.level)
        outside = np.maximum(dual.lower - x, x - dual.upper)
        # What a change in x counts for in g, also where K is too small beside the box to tell.
        self._stiffness = np.maximum(
            self.weights.diagonal, start.level / (np.abs(x).max() or np.inf)
        )
        errors = np.maximum(errors, outside * self._stiffness)
        self._allowed = start.allowed
        if isinstance(self.space, KernelSpace):
            self._allowed = start.allowed + self.space.rounding(x - start.x)
        else:
            errors = np.maximum(errors, np.abs(self.space.values(self._gap)))
        # The residual is updated, so it keeps the rounding of the start even where x goes to zero.
        self._reach = np.maximum(self._other_reach + self._magnitudes @ np.abs(x), start.reach)
        self._imbalance = imbalance(dual, x, self._residual, self._reach, start.accuracy)
        self._excess = max(float((errors / self._allowed).max()), self._imbalance)

    def _is_done(self, subproblem: Subproblem, previous: float) -> bool:
        """Whether rounding hides everything, or the aim is met and polishing gains no more.

        `previous` is the excess before this round.
        """
        if self._allowed.max() > HOPELESS * self.start.level:
            return True
        if self._excess > 1:
            return False
        polished = self._excess <= POLISH and self._held_back <= 1
        can_polish = self.solver.has_factorisation and not self.dual.losses
        gaining = self._excess < previous / 10 or self._held_back > 1
        return polished or not (can_polish and gaining and subproblem.solved)

    def _lower_weights(self, subproblem: Subproblem, previous: float) -> bool:
        """Lower each proximal weight whose term is what keeps the point from being optimal.

        Returns whether a weight has changed in this round. `previous` is the excess before it.
        """
        if not subproblem.close:
            return True
        # With the same weights the factorisation serves again, which is worth a slower rate.
        dimension = int(np.count_nonzero(subproblem.projected.derivative))
        costly = costs.factorisation(dimension) > costs.NOTICEABLE
        fast = self._excess < previous / (10 if costly else 1000) or (costly and self._excess <= 1)
        if fast and subproblem.solved and self.solver.has_factorisation and not self.dual.losses:
            return False
        weights = self.weights
        before = weights.theta, weights.eta
        # The easier the subproblem was, the bolder the change.
        if subproblem.solved and subproblem.steps <= 2:
            factor = 100
        elif subproblem.steps < 10:
            factor = 10
        else:
            factor = 3
        if (subproblem.project.proximal * np.abs(subproblem.x) > self._allowed).any():
            weights.theta = max(weights.theta / factor, weights.least)
        if self._held_back > 1 and (subproblem.delta == weights.delta).any():
            weights.eta /= factor
        return before != (weights.theta, weights.eta)
