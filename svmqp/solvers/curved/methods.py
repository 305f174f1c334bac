"""The two solvers for a problem that is no QP. Each hands on a method that can refine its point."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from formulations.contract import Array
from formulations.errors import NoSolutionError
from svmqp.errors import BackendError
from svmqp.kernels.gram import dense
from svmqp.problems.iterate import Iterate
from svmqp.problems.problem import Point
from svmqp.reductions.chain import Reduction, centring, simplification
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.runtime.settings import require_memory
from svmqp.solvers.backend import Limits, RawPoint, Status
from svmqp.solvers.curved import explicit, tuning
from svmqp.solvers.curved.cones import ConeFinish
from svmqp.solvers.curved.newton import Newton
from svmqp.solvers.cvxpy_backend import Cvxpy
from svmqp.solvers.solver import Approximation
from svmqp.solvers.weights import substitution, weights_in


class Smooth:
    name, side, takes_start = "native", "dual", True

    @np.errstate(all="ignore")
    def solve(self, reduction: Reduction, start: Iterate | None, limits: Limits) -> Approximation:
        clock, method = Clock(limits.time_limit, limits.max_iter), Newton(reduction, start)
        reached = False
        with suppress(LimitReached):
            reached = method.refine(tuning.APPROXIMATE, clock)
        status: Status = "solved" if reached else "limit" if clock.expired else "inaccurate"
        raw = RawPoint(method.at.x, method.at.y, status, clock.iterations)
        return Approximation(raw, reduction.iterate_at(method.point()), method=method)


@dataclass(frozen=True)
class Conic:
    """A cvxpy solver, on the declared primal or on its dual."""

    backend: Cvxpy
    side: str
    takes_start = False

    @property
    def name(self) -> str:
        return self.backend.name

    @np.errstate(all="ignore")
    def solve(self, reduction: Reduction, start: Iterate | None, limits: Limits) -> Approximation:
        method = _WrittenOut(reduction)
        # A solver's tolerances are absolute, so small multipliers are brought near 1.
        declared, cost = method.declared, np.abs(method.declared.cost)
        size = min(float(np.median(cost[cost > 0])), 1.0) if cost.any() else 1.0
        scaled = replace(declared, cost=declared.cost / size, curvature=declared.curvature * size)
        posed, back = (explicit.primal if self.side == "primal" else explicit.dual)(scaled)
        solution, raw = self.backend.solve_problem(posed, limits)
        if raw.status == "failed" and self.name == "clarabel" and not self.backend.options:
            solution, raw = Cvxpy(self.name, **tuning.QUICK).solve_problem(posed, limits)
        if raw.status in ("infeasible", "unbounded"):
            infeasible = (raw.status == "infeasible") == (self.side == "primal")
            why = "infeasible: its constraints cannot all hold, within the domains of its atoms"
            raise NoSolutionError(
                f"{self.name} finds the primal {why if infeasible else 'unbounded'}. Check the "
                "signs and slacks of the declaration, or scale X."
            )
        found = back(solution) if solution else None
        if found is None and raw.status != "limit":
            raise BackendError(
                f"{self.name} ended as {raw.status!r} with no point. Scale X, or change the side."
            )
        z, multipliers = found or (np.zeros(method.declared.width), method.declared.curvature * 0)
        method.start(
            np.nan_to_num(z, posinf=0), size * np.nan_to_num(multipliers, posinf=0, neginf=0)
        )
        iterate = reduction.iterate_at(method.point())
        return Approximation(replace(raw, x=z, y=multipliers), iterate, method=method)


class _WrittenOut:
    """A backend's point, with each w on a factor of its K."""

    def __init__(self, reduction: Reduction) -> None:
        self._shift = centring(reduction.declaration.problem)
        self._centred = self._shift.reduced
        for f in self._centred.functions:
            if not f.embedding.linear:
                rows, remedy = tuning.COPIES * f.values.size, "Use fewer rows or the linear kernel"
                require_memory(rows, len(f.values), "A general backend's cone problem", remedy)
        self._factors = [f.embedding.gram.factor() for f in self._centred.functions]
        self._to_z = to_z = substitution(self._centred, self._factors)
        to_z.resize(to_z.shape[0], to_z.shape[1] + len(self._factors))  # For each ‖w‖.
        self.declared = explicit.written_out(self._centred, self._factors, to_z)
        self._simplification = simplification(self._centred)

    def start(self, z: Array, multipliers: Array) -> None:
        count, problem = self._centred.terms.size, self._simplification.reduced
        own = self._simplification.restrict(Point(z, multipliers[:count], z[:0], ())).multipliers
        units, level = [], self._level(self._to_z @ z)
        for f, factor in zip(problem.functions, self._factors, strict=True):
            sizes = dense(abs(factor).max(axis=0)).ravel()
            sizes = np.where((sizes > 0) & f.embedding.linear, sizes, sizes.max() or 1)
            units.append(np.tile(level / sizes, f.values.shape[1]))
        simplified = explicit.written_out(problem, self._factors, self._to_z)
        multipliers = np.append(own, multipliers[count:])
        self._finish = ConeFinish(simplified, z, multipliers, np.concatenate(units))

    def _level(self, z: Array) -> float:
        """The size of g, from all that stands beside the values, which may be zero."""
        problem = self._centred
        if not (own := problem.slopes > 0).any():
            return float(np.abs(z[: problem.n_values]).max()) or 1.0
        sizes = problem.terms.magnitudes()(np.abs(z))[own] / problem.slopes[own]
        on_rows = problem.term_rows[own] >= 0
        scaled = any(curve.loss and curve.loss.unit < np.inf for curve in problem.curves)
        return max(float(np.median(sizes[on_rows] if on_rows.any() else sizes)), scaled) or 1.0

    @property
    def steps(self) -> int:
        return self._finish.steps

    def refine(self, accuracy: float, clock: Clock) -> bool:
        return self._finish.refine(accuracy, clock)

    def point(self) -> Point:
        problem, z = self._simplification.reduced, self._finish.z
        multipliers = self._finish.multipliers[: problem.terms.size]
        coef, weights = problem.coef(multipliers), problem.weights(multipliers)
        w: list[Array | None] = []
        found = weights_in(problem, self._factors, z)
        for f, factor, own in zip(problem.functions, self._factors, found, strict=True):
            w.append(own if f.embedding.linear else None)
            if f.norms and (ridge := f.ridge_at(weights, float(np.vdot(own, own)))) > 0:
                coef[f.columns] *= (f.ridge or 1.0) / ridge
            elif f.norms:  # Nothing holds w, so any coef that gives it will do.
                coef[f.values] = np.linalg.lstsq(dense(factor).T, own)[0]
        return self._shift.invert(Point(self._to_z @ z, multipliers, coef + 0.0, tuple(w)))
