"""The finish for cones: Newton's method on the KKT equations of the active constraints and cones.

Each step guesses them afresh, by comparing a term's residual with its multiplier's distance from
the bound. A norm at its apex has u = 0 as its equations, so its group comes out exactly zero.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse.linalg import splu

from formulations.contract import Array, Matrix
from svmqp.certificate.conditions import spread_units
from svmqp.problems.affine import scatter_max
from svmqp.problems.curves import Curve
from svmqp.problems.problem import Problem
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory
from svmqp.runtime.waiting import interruptibly
from svmqp.solvers.curved import tuning
from svmqp.solvers.curved.rays import require_no_ray


class ConeFinish:
    """For a problem with no functions. `known` has the unit of each of its first variables."""

    def __init__(self, problem: Problem, z: Array, multipliers: Array, known: Array) -> None:
        self.problem, self.z, self.multipliers, self.steps = problem, z, multipliers, 0
        unit, size, anchored = spread_units(problem, problem.terms.magnitudes(), z, known)
        for curve in problem.curves:
            if not curve.loss:
                size[curve.columns] = scatter_max(curve.columns, unit[curve.terms], len(z))[
                    curve.columns
                ]
                unit[curve.terms] = size[curve.columns]
        work = np.abs(multipliers) * unit
        self.work = float(work.max(where=anchored, initial=0) or work.max() or 1.0)
        # Where no loss is left at the optimum, all multipliers are a solver's noise.
        boxes = np.where(np.isfinite(problem.upper), np.abs(problem.upper), 0) * unit
        self.work = max(self.work, tuning.SAFE_STEP * float(np.maximum(work, boxes).max()))
        self.unit, self.size, self.A = unit, size, problem.terms.matrix(problem.width)
        self.stiffness = self.work / unit**2
        self.own = np.flatnonzero(problem.stand_ins)
        self.weights = problem.weights(multipliers) * problem.stand_ins
        self._in_terms = problem.degrees > 0

    def _trial(self, z: Array, multipliers: Array) -> Array:
        """Where a multiplier would go if it followed its residual."""
        excess = (
            self.problem.terms(z) - self.problem.curvature * multipliers * ~self.problem.in_curve
        )
        give = self.problem.curvature * ~self.problem.in_curve + 1 / self.stiffness
        return np.asarray(multipliers + excess / give)

    def _equations(self) -> tuple[Array, Array, Callable[[], Matrix]]:
        """Their residuals; which terms are tight; and their Jacobian in z, the weights and λ."""
        problem, z, multipliers, unit = self.problem, self.z, self.multipliers, self.unit
        r, trial, force = problem.terms(z), self._trial(z, multipliers), self.work / unit
        tight = (problem.lower < trial) & (trial < problem.upper)
        bound = np.clip(trial, problem.lower, problem.upper)
        # A term's equation is on_r·dr + on_own·dλ + on_weight·dμ + on_value·dt = −missed.
        missed = np.where(
            tight, (r - problem.curvature * multipliers) / unit, (bound - multipliers) / force
        )
        on_r, on_own = tight / unit, np.where(tight, -problem.curvature / unit, -1 / force)
        on_weight, on_value, slopes = np.zeros((3, len(r)))
        column, value = np.zeros(len(r), np.intp), z.copy()
        for curve in problem.curves:
            loss, terms, columns = curve
            u, weight, column[terms] = r[terms], self.weights[columns], columns
            if loss:
                wanted, slope, bend, height = self._of_loss(curve, u, force[terms] / unit[terms])
                apex, slopes[terms] = np.zeros(len(u), bool), slope * self._in_terms[columns]
            else:  # It is expanded where the trial multipliers, put back in their ball, leave u.
                beyond = (curve.lengths(trial[terms]) - weight) / self.stiffness[terms]
                tight[terms] = apex = ~(beyond > 0)
                slopes[terms] = slope = curve.slope(trial[terms]) * ~apex
                height = np.bincount(columns, slope * u)[columns]
                bend = np.where(apex, 0.0, np.maximum(weight, 0) / beyond)
                # The stand-in's step is the part of du along u, which has no curvature.
                wanted = weight * slope + bend * (u - slope * z[columns])
                on_value[terms] = -bend * slope
            scale = ~apex / (force[terms] + bend * unit[terms])
            missed[terms] = np.where(apex, u / unit[terms], (wanted - multipliers[terms]) * scale)
            on_r[terms], on_own[terms] = np.where(apex, 1 / unit[terms], bend * scale), -scale
            on_weight[terms], value[columns] = slope * scale, height
            on_value[terms] *= scale
        own, width, count = self.own, len(z), len(r)
        stationary = (problem.weights(multipliers) - self.weights) * self.size / self.work
        residuals = np.concatenate([stationary, ((value - z) / self.size)[own], missed])

        def jacobian() -> Matrix:
            def of_terms(entries: Array) -> Matrix:
                return sparse.csr_array((entries, (np.arange(count), column)), (count, width))

            def diagonal(entries: Array) -> Matrix:
                return sparse.diags_array(entries, format="csr")

            A, pick = self.A @ diagonal(self.size), sparse.eye_array(width, format="csr")[own]
            gradient = (diagonal(1 / self.size) @ of_terms(slopes).T.tocsr())[own] @ A
            proximal = np.where(problem.in_use, tuning.PROXIMAL * ~problem.stand_ins, 1.0)
            proximal[own] = 0
            blocks = [
                [diagonal(proximal), -pick.T, (diagonal(1 / unit) @ A).T],
                [gradient - pick, None, None],
                [
                    diagonal(on_r) @ A + of_terms(on_value * self.size[column]),
                    of_terms(on_weight * self.work / self.size[column])[:, own],
                    diagonal(on_own * force - tuning.PROXIMAL * (on_own == 0)),
                ],
            ]
            whole = sparse.block_array(blocks, format="csr")
            whole.eliminate_zeros()
            return whole

        return residuals, tight, jacobian

    def _of_loss(self, curve: Curve, u: Array, usual: Array) -> tuple[Array, Array, Array, Array]:
        """The multiplier that its expansion asks for, its slope, μ times its curvature, and its
        value. Where it bends more than is `usual`, the multiplier says better than u where to
        expand it, unless u is well on its flat side."""
        problem, (loss, terms, columns) = self.problem, curve
        assert loss
        weight = np.maximum(self.weights[columns], 0)
        other = loss.argument(np.clip(self.multipliers[terms] / weight, *loss.slopes))
        bend = weight * loss.derivatives(other)[1]
        slack = (loss.slopes[0] == 0 == loss.steep) & (self.multipliers[terms] + usual * u < 0)
        at = np.where((usual < bend) & (bend < np.inf) & ~slack, other, u)
        slope, second = loss.derivatives(at)
        bend = np.minimum(np.nan_to_num(weight * second), usual / tuning.PROXIMAL**2)
        free = weight * slope + np.where(at == u, 0.0, bend * (u - at))
        wanted = np.clip(free, problem.lower[terms], problem.upper[terms])
        # A loss in the objective alone has no use for its value.
        height = np.where(
            self._in_terms[columns], loss.value(at) + slope * (u - at), self.z[columns]
        )
        return wanted, np.where(wanted == free, slope, 0), bend * (wanted == free), height

    def refine(self, accuracy: float, clock: Clock) -> bool:
        width, count = len(self.z), len(self.own)
        solve, last, before, least, idle, best = None, self.z[:0], np.inf, np.inf, 0, None
        self._require_no_ray(self.z)
        for _ in range(tuning.CONE_STEPS):
            clock.tick()
            residuals, tight, jacobian = self._equations()
            error, same = np.abs(residuals).max(), np.array_equal(tight, last)
            idle = idle + 1 if same and error >= least / 2 and least < tuning.SAFE_STEP else 0
            if error < least and self.steps:
                least, best = error, (self.z, self.multipliers, self.weights, tight)
            if least <= accuracy / 100 or idle > 1 or not np.isfinite(error):
                break
            if not (solve and same and error < tuning.REUSE * before):
                try:
                    solve = interruptibly(partial(_factorised, jacobian(), width + count), clock)
                except RuntimeError:  # SuperLU's word for a singular matrix.
                    break
            step, last, before = solve(-residuals), tight, error
            dz, dl = step[:width] * self.size, step[width + count :] * self.work / self.unit
            length = self._length(dz, dl, np.abs(step).max())
            self.z, self.multipliers = self.z + length * dz, self.multipliers + length * dl
            self.weights = self.weights.copy()
            self.weights[self.own] += (
                length * step[width:][:count] * self.work / self.size[self.own]
            )
            self.steps += 1
            if np.abs(step).max() > tuning.SAFE_STEP:
                self._require_no_ray(dz)
        if best:
            self.z, self.multipliers, self.weights, tight = best
            self._settle(tight)
        return bool(least <= accuracy)

    def _require_no_ray(self, dz: Array) -> None:
        """A norm grows in proportion along it, so it counts by its stand-in."""
        problem, dz = self.problem, dz * ~self.problem.stand_ins
        inside = np.zeros(problem.terms.size, bool)
        for curve in [own for own in problem.curves if not own.loss] * 2:  # Twice, for nested ones.
            dz[curve.columns], inside[curve.terms] = curve.lengths((self.A @ dz)[curve.terms]), True
        dz[np.abs(dz) <= tuning.RAY * self.size * np.abs(dz / self.size).max()] = 0
        require_no_ray(problem, self.A @ dz * ~inside / self.unit, self.unit, problem.cost * dz)

    def _length(self, dz: Array, dl: Array, size: float) -> float:
        """Of a long step: a little past the first term that it makes tight or slack."""
        if size <= tuning.SAFE_STEP:
            return 1.0
        problem, now = self.problem, self._trial(self.z, self.multipliers)
        rate = self._trial(self.z + dz, self.multipliers + dl) - now
        room = np.concatenate([(bound - now) / rate for bound in (problem.lower, problem.upper)])
        return float(min(room.min(where=room > 0, initial=1) + tuning.SAFE_STEP / size, 1))

    def _settle(self, tight: Array) -> None:
        """Exactly on their bounds: slack multipliers, and variables that one tight term fixes."""
        problem, flat = self.problem, ~self.problem.in_curve
        trial = np.clip(self._trial(self.z, self.multipliers), problem.lower, problem.upper)
        inside = np.clip(self.multipliers, problem.lower, problem.upper)
        self.multipliers, self.z = np.where(flat & ~tight, trial, inside), self.z.copy()
        apex, r = np.zeros(len(flat), bool), problem.terms(self.z)
        for curve in problem.curves:
            apex[terms := curve.terms] = not curve.loss
            if curve.loss:  # A tiny multiplier takes its digits from its loss's slope.
                own = self.weights[curve.columns] * curve.slope(r[terms])
                own = np.clip(own, problem.lower[terms], problem.upper[terms])
                near = np.abs(own - inside[terms]) * self.unit[terms] <= tuning.SETTLED * self.work
                near &= np.abs(own) * self.unit[terms] <= tuning.SAFE_STEP * self.work
                self.multipliers[terms[near]] = own[near]
        fixing = tight & (apex | (problem.curvature == 0)) & (problem.terms.counts() == 1)
        rows, columns, entries, offset = problem.terms.entries(fixing[problem.terms.rows])
        self.z[columns] = -offset[rows] / entries + 0.0
        for curve in problem.curves:  # The multipliers inside a slack cone.
            idle = np.abs(self.weights * self.size / self.work)[curve.columns] < tuning.SETTLED
            self.multipliers[curve.terms[idle & self._in_terms[curve.columns]]] = 0


def _factorised(J: Matrix, first: int) -> Callable[[Array], Array]:
    """J⁻¹. Past `first`, its unknowns meet only on the diagonal, and the easy ones go first."""
    pivots, counts = J.diagonal(), np.diff(J.indptr)
    easy = (np.abs(pivots) > tuning.SAFE_STEP) & (counts <= tuning.SHORT_ROW)
    easy[:first] = False
    upper, lower = J[~easy], sparse.diags_array(1 / pivots[easy]) @ J[easy][:, ~easy]
    cross = upper[:, easy]
    rest = upper[:, ~easy] - cross @ lower
    size = rest.shape[0]
    solve: Callable[[Array], Array]
    if rest.nnz > tuning.DENSE_SYSTEM * size**2 and fits_memory(size, size):
        factors = scipy.linalg.lapack.dgetrf(rest.toarray(order="F"), overwrite_a=True)[:2]
        solve = partial(scipy.linalg.lu_solve, factors, check_finite=False)
    else:
        solve = splu(rest.tocsc()).solve

    def whole(right: Array) -> Array:
        step, own = np.empty(len(right)), right[easy] / pivots[easy]
        step[~easy] = solve(right[~easy] - cross @ own)
        step[easy] = own - lower @ step[~easy]
        return step

    return whole
