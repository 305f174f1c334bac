"""A primal active-set method: Newton steps on a face, cut short at the first bound.

The objective never rises, which is why this converges where clipping the step does not.
"""

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.problems.iterate import violation
from svmqp.problems.tolerances import TINY
from svmqp.solvers import tuning
from svmqp.solvers.finish.faces import Face


class Unbounded(Exception):
    """The dual grows without limit along `ray`, as far as float64 can tell."""

    def __init__(self, ray: Array) -> None:
        self.ray = ray


class Infeasible(Exception):
    """No variable can move so as to meet the equalities."""


class ActiveSet:
    """Solves the face's dual from x, whose gradient is g. `noise` is g's rounding error."""

    def __init__(self, face: Face, x: Array, g: Array, noise: Array, reach: Array) -> None:
        """`reach` is |E||x| + |e| over the whole problem: the scale of the equalities' rounding."""
        self.face, self.dual = face, face.dual
        x = np.where(np.abs(x) < tuning.DENORMAL, 0.0, x)
        self.x, self.g, self.noise = x, g.copy(), noise
        self.free = (self.dual.lower < x) & (x < self.dual.upper)
        self.dy = np.zeros(len(self.dual.e))
        self.moved = np.zeros(len(x))
        """The steps' sum before rounding into x, less the parts that leave w as it is."""
        self.steps = 0
        self._others = np.maximum(reach - abs(self.dual.E) @ np.abs(x), 0)

    def run(self, level: float, limit: int) -> None:
        dual, face = self.dual, self.face
        if not dual.target.any() and level < tuning.VANISHED_LEVEL * dual.diagonal @ np.abs(self.x):
            return
        barred = np.zeros(dual.size, bool)
        entered, residual, stalls, idle = np.empty(0, np.intp), np.inf, 0, 0
        shuffle = np.random.default_rng(0)
        while self.steps < limit:
            face.clock.tick()
            self.steps += 1
            length, blocked, unmet = self._step()
            if length > 0:
                barred[:], stalls = False, 0
            if len(blocked):
                self.free[blocked], residual = False, np.inf
                if length == 0 and len(entered) == 1:  # It came in on rounding error alone.
                    barred[entered] = ~self.free[entered]
                continue
            self._require_bounded(level)
            if unmet.any():
                self.free[self._cheapest_remedy(unmet)] = True
                continue

            excess = violation(self.g, self.x, dual.lower, dual.upper) - self.noise
            before, residual = residual, float(excess.max(where=self.free, initial=0))
            excess[self.free | barred] = 0
            worst = float(excess.max(initial=0))
            if residual > worst and residual < 0.999 * before:
                continue  # The face is not solved yet: refine.
            # Where most rows tie, as at w = 0, rounding keeps offering steps that gain nothing.
            idle += bool((excess <= 64 * self.noise).all())
            if worst <= 0 or idle > 8:
                return
            stalls += 1
            violators = np.flatnonzero(excess > 0)
            if stalls > 20:  # A random choice breaks a cycle of degenerate steps.
                entered = shuffle.choice(violators, 1)
            else:
                count = 1 if stalls > 1 else 1 + np.count_nonzero(self.free) // 32
                entered = violators[np.argsort(-excess[violators])[:count]]
            self.free[entered], residual = True, np.inf

    def _step(self) -> tuple[float, Array, Array]:
        """One Newton step: its length, the variables that block it, and the part of the equalities'
        residual that this face cannot mend."""
        dual, face, x, free = self.dual, self.face, self.x, self.free
        rounding = 4 * EPS * (abs(dual.E) @ np.abs(x) + self._others) * face.equation_scale
        r = (dual.E @ x - dual.e) * face.equation_scale
        r[np.abs(r) <= rounding / 4] = 0
        E = face.E * free
        basis = _range(E[:, free])
        unmet = r - basis @ (r @ basis)
        if np.linalg.norm(unmet) <= np.linalg.norm(rounding) + tuning.RANK * np.linalg.norm(r):
            unmet = unmet[:0]
        if not free.any():
            return 0.0, np.empty(0, np.intp), unmet

        E, r = basis.T @ E, r @ basis
        solved, flat = face.solve(free, np.vstack([self.g * free, E]), self.noise)
        plain, per_multiplier = solved[0], solved[1:]
        multipliers = (
            np.linalg.lstsq(E @ per_multiplier.T, r - E @ plain, rcond=TINY)[0] if len(r) else r
        )
        curved = -plain - multipliers @ per_multiplier
        step = curved if flat is None else curved - flat
        # Where the equalities pin a variable, its step is rounding error and must not block.
        error = tuning.STEP_ERROR * (np.abs(plain) + np.abs(multipliers) @ np.abs(per_multiplier))
        moving = np.flatnonzero(np.abs(step) > error)
        bound = np.where(step[moving] > 0, dual.upper[moving], dual.lower[moving])
        with np.errstate(over="ignore"):
            room = (bound - x[moving]) / step[moving]
        length = float(room.min(initial=1.0))
        hit = room <= length * (1 + tuning.RANK)

        dy = basis @ (multipliers - r) * length
        self.x = np.clip(x + length * step, dual.lower, dual.upper)
        self.x[moving[hit]] = bound[hit]
        if length > 0:
            self.g += length * (face.apply(curved) + dual.curvature * step) + dy @ face.E
            self.dy += dy * face.equation_scale
            self.moved += length * curved
        return length * bool(len(moving)), moving[hit], unmet

    def _cheapest_remedy(self, unmet: Array) -> int:
        """The dual ratio test: the first variable to leave its bound as y moves along `unmet`."""
        dual, slope = self.dual, unmet @ self.face.E
        least = tuning.SETTLING * np.linalg.norm(unmet) * np.sqrt(dual.typical_diagonal)
        helps = ((slope < -least) & (self.x < dual.upper)) | (
            (slope > least) & (self.x > dual.lower)
        )
        candidates = np.flatnonzero(helps & ~self.free)
        if not len(candidates):
            raise Infeasible
        return int(candidates[np.argmin(-self.g[candidates] / slope[candidates])])

    def _require_bounded(self, level: float) -> None:
        dual, x = self.dual, self.x
        endless = np.isinf(np.where(x > 0, dual.upper, dual.lower)) & (dual.curvature == 0)
        held_by_ridge = endless & (
            np.minimum(self.face.ridge, tuning.RANK * self.face.diag) * np.abs(x) > 0.01 * level
        )
        if not held_by_ridge.any():
            return
        # A point may be far out for other reasons. A ray leaves w and the equalities as they are.
        ray = x * endless * (np.abs(x) > tuning.RAY_SHARE * np.abs(x).max(where=endless, initial=0))
        unit = ray / np.abs(ray).max()
        bend = unit @ self.face.apply(unit) + np.sum((self.face.E @ unit) ** 2)
        if bend <= tuning.RANK * (np.abs(unit) @ np.sqrt(self.face.diag)) ** 2:
            raise Unbounded(ray)


def _range(E: Array) -> Array:
    """An orthonormal basis of E's column space."""
    if len(E) <= 1 or not E.size:
        return np.ones((len(E), int(E.any())))
    U, values, _ = np.linalg.svd(E, full_matrices=False)
    return np.asarray(U[:, values > tuning.RANK * values[0]])
