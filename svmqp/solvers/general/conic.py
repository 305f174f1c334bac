"""A cvxpy solver for a problem that is no QP, on a factor of each K."""

from dataclasses import dataclass, replace

import numpy as np

from formulations.contract import Array
from svmqp.errors import BackendError
from svmqp.kernels.gram import dense
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.general_form.problem import Point, Problem
from svmqp.reductions.chain import Reduction, ReductionChain, centring, simplification
from svmqp.runtime.clock import Clock, working_time
from svmqp.runtime.settings import require_memory
from svmqp.solvers.backend import Limits, RawPoint
from svmqp.solvers.general.cone_finish import ConeFinish
from svmqp.solvers.general.curves import solve_side
from svmqp.solvers.general.cvxpy_backend import Cvxpy
from svmqp.solvers.general.rays import refuse_if_proved
from svmqp.solvers.general.units import observed_level, observed_units
from svmqp.solvers.general.writing import WrittenOut
from svmqp.solvers.solver import Approximation

QUICK = {
    "tol_gap_abs": 1e-6,
    "tol_gap_rel": 1e-6,
    "tol_feas": 1e-6,
    "iterative_refinement_reltol": 1e-9,
    "iterative_refinement_abstol": 1e-9,
}
"""For Clarabel. The finish needs no more digits, and it may lose a good point in seeking them."""
LAST_RESORT = 5000
"""Iterations of SCS. It is rough, but gives the finish a start where Clarabel gives none."""
COPIES = 8
"""Of a factor of K, with their indices, that cvxpy and a solver hold between them."""


@dataclass(frozen=True)
class Conic:
    """On the declared primal, or on its dual."""

    backend: Cvxpy
    side: str
    takes_start = False

    @property
    def name(self) -> str:
        return self.backend.name

    @np.errstate(all="ignore")
    def solve(self, reduction: Reduction, start: Iterate | None, limits: Limits) -> Approximation:
        started = working_time()

        def left() -> Limits:
            return limits.after(working_time() - started)

        shift = centring(reduction.declaration.problem)
        written = _on_factors(shift.reduced)
        problem = written.problem
        costs = np.abs(problem.cost[problem.cost != 0])
        typical_cost = float(np.median(costs)) if len(costs) else 1.0
        # Tolerances are absolute for numbers under 1, so small multipliers are brought near 1.
        size = min(typical_cost, 1.0)
        raw = self._solve(self.backend, problem, size, left())
        if raw.status == "failed" and self.name == "clarabel" and not self.backend.options:
            raw = self._solve(Cvxpy(self.name, **QUICK), problem, size, left())

        z = np.zeros(problem.width)
        multipliers = np.zeros(problem.terms.size)
        if raw.status in ("infeasible", "unbounded"):
            level = observed_level(written.source, written.to_source @ z)
            units = observed_units(written, z, multipliers, level)
            refuse_if_proved(problem, units, Limits(left().time_limit))
            if typical_cost > size:  # Large multipliers look like a ray to a solver.
                raw = self._solve(self.backend, problem, typical_cost, left())
        if raw.x is not None and raw.y is not None:
            z = np.nan_to_num(raw.x, posinf=0)
            multipliers = np.nan_to_num(raw.y, posinf=0, neginf=0)
        elif raw.status == "failed":
            raise BackendError(
                f"{self.name} ended as {raw.status!r} with no point. Scale X, or change the side."
            )
        method = _Finish(shift, written, z, multipliers)
        iterate = reduction.iterate_at(method.point())
        return Approximation(replace(raw, x=z, y=multipliers), iterate, method=method)

    def _solve(self, backend: Cvxpy, problem: Problem, size: float, limits: Limits) -> RawPoint:
        """With the objective divided by `size` for the solver."""
        scaled = replace(problem, cost=problem.cost / size, curvature=problem.curvature * size)
        raw = solve_side(backend, scaled, self.side, limits)
        return raw if raw.y is None else replace(raw, y=raw.y * size)


def _on_factors(problem: Problem) -> WrittenOut:
    purpose = "A general backend's cone problem"
    remedy = "Use fewer rows or the linear kernel"
    for f in problem.functions:
        if not f.embedding.linear:
            require_memory(COPIES * f.values.size, len(f.values), purpose, remedy)
    return WrittenOut(problem, [f.embedding.gram.factor() for f in problem.functions])


class _Finish:
    """The `Method` that refines a backend's point. It works on the problem without its slacks."""

    def __init__(
        self, shift: ReductionChain, declared: WrittenOut, z: Array, multipliers: Array
    ) -> None:
        steps = simplification(declared.source)
        self._shift = shift
        self._written = WrittenOut(steps.reduced, declared.factors)
        of_source, of_penalties = np.split(multipliers, [declared.source.terms.size])
        of_source = steps.restrict(Point(z, of_source, z[:0], ())).multipliers
        multipliers = np.append(of_source, of_penalties)
        level = observed_level(declared.source, declared.to_source @ z)
        units = observed_units(self._written, z, multipliers, level)
        self._newton = ConeFinish(self._written.problem, z, multipliers, units)

    @property
    def steps(self) -> int:
        return self._newton.steps

    def refine(self, accuracy: float, clock: Clock) -> bool:
        return self._newton.refine(accuracy, clock)

    def point(self) -> Point:
        written, problem = self._written, self._written.source
        z = self._newton.at.z
        multipliers = self._newton.at.multipliers[: problem.terms.size]
        coef = problem.coef(multipliers)
        weights = problem.weights(multipliers)
        linear_w: list[Array | None] = []
        for place, f in enumerate(problem.functions):
            w = z[written.weights[place]]
            linear_w.append(w if f.embedding.linear else None)
            if not f.norms:
                continue
            ridge = f.ridge_at(weights, float(np.vdot(w, w)))
            if ridge > 0:
                coef[f.columns] *= (f.ridge or 1.0) / ridge
            else:  # Nothing holds w, so any coef that gives it will do.
                coef[f.values] = np.linalg.lstsq(dense(written.factors[place]).T, w)[0]
        point = Point(written.to_source @ z, multipliers, coef + 0.0, tuple(linear_w))
        return self._shift.invert(point)
