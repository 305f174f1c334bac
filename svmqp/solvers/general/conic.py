"""The general route, for any convex problem that is no QP.

Each function is written on a factor of its K, and each curve as cones. A cvxpy solver takes that
cone programme or its dual, and `refinement` makes its answer exact.
"""

from dataclasses import dataclass, replace

import numpy as np

from formulations.contract import Array
from svmqp.errors import BackendError
from svmqp.kernels.gram import dense
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.general_form.cones import SemidefiniteCones
from svmqp.problems.general_form.conic_form import conic_form
from svmqp.problems.general_form.problem import Point, Problem
from svmqp.reductions.chain import Reduction, ReductionChain, centring, simplification
from svmqp.runtime.clock import Clock, working_time
from svmqp.runtime.settings import require_memory
from svmqp.solvers.backend import NO_TIME, Limits, RawPoint
from svmqp.solvers.general.balancing import Balancing
from svmqp.solvers.general.cone_program import solve_side
from svmqp.solvers.general.cvxpy_backend import Cvxpy
from svmqp.solvers.general.rays import ROUNDING, refuse_if_proved, require_no_ray
from svmqp.solvers.general.refinement import NEAR, SETTLED, Refinement
from svmqp.solvers.general.units import Units, observed_level, observed_units
from svmqp.solvers.general.writing import WrittenOut
from svmqp.solvers.solver import Approximation

QUICK = {"iterative_refinement_reltol": 1e-9, "iterative_refinement_abstol": 1e-9}
"""For Clarabel. Its steps need not be exact, since refinement follows."""
STALLED = 1e-12
"""Refinement that ends with a larger residual had too poor a start, and did not reach rounding."""
RESTARTS = 2
"""How often the backend may then solve the problem again, in the units that its point has shown."""
LAST_RESORT = 5000
"""Iterations of SCS. It is rough, but gives the finish a start where Clarabel gives none."""
COPIES = 8
"""How many copies of a factor of K cvxpy and a solver hold between them, counting indices."""
SEMIDEFINITE_COPIES = 2
"""The same for a matrix with a row and a column for each entry of a semidefinite cone."""


@dataclass(frozen=True)
class Conic:
    """The solver that gives a cvxpy backend the primal or the dual as a cone programme."""

    backend: Cvxpy
    side: str
    takes_start = False

    @property
    def name(self) -> str:
        return self.backend.name

    @np.errstate(all="ignore")
    def solve(self, reduction: Reduction, start: Iterate | None, limits: Limits) -> Approximation:
        """The backend's point, and the method that refines it. A start is of no use here."""
        started = working_time()

        def left() -> Limits:
            return limits.after(working_time() - started)

        shift = centring(reduction.declaration.problem)
        written = _on_factors(shift.reduced)
        problem = conic_form(written.problem)
        costs = np.abs(problem.cost[problem.cost != 0])
        typical_cost = float(np.median(costs)) if len(costs) else 1.0

        def in_cost_unit(size: float) -> RawPoint:
            units = Units(np.ones(problem.width), np.ones(problem.terms.size), size)
            return self.solve_in_units(problem, units, left())

        # Tolerances are absolute for numbers under 1, so small multipliers are brought near 1.
        raw = in_cost_unit(min(typical_cost, 1.0))
        z = np.zeros(problem.width)
        multipliers = np.zeros(problem.terms.size)
        if raw.status in ("infeasible", "unbounded"):
            units = observed_units(written, problem, z, multipliers, _level(written, z))
            refuse_if_proved(problem, units, Limits(left().time_limit))
            if typical_cost > 1:  # Large multipliers look like a ray to a solver.
                raw = in_cost_unit(typical_cost)
        if raw.x is not None and raw.y is not None:
            z = raw.x
            multipliers = raw.y
        elif raw.status == "failed":
            raise BackendError(
                f"{self.name} ended as {raw.status!r} with no point. Scale X, or change the side."
            )
        method = _Finish(self, shift, written, problem, z, multipliers)
        iterate = reduction.iterate_at(method.point())
        return Approximation(replace(raw, x=z, y=multipliers), iterate, method=method)

    def solve_in_units(self, problem: Problem, units: Units, limits: Limits) -> RawPoint:
        """Give the backend a problem in conic form, measured in these units, and undo that."""
        raw = solve_side(self.backend, units.scaled(problem), self.side, limits)
        if raw.x is None or raw.y is None:
            return raw
        z = np.nan_to_num(raw.x * units.z, posinf=0, neginf=0)
        return replace(raw, x=z, y=np.nan_to_num(raw.y * units.multipliers, posinf=0, neginf=0))


def _on_factors(problem: Problem) -> WrittenOut:
    """The problem with values = Φw for each function, where K = ΦΦᵀ, if memory allows."""
    purpose = "A general backend's cone problem"
    remedy = "Use fewer rows or the linear kernel"
    for f in problem.functions:
        if not f.embedding.linear:
            require_memory(COPIES * f.values.size, len(f.values), purpose, remedy)
    for cones in problem.cones:
        if isinstance(cones, SemidefiniteCones):  # Each step of a solver couples all its entries.
            count, entries = cones.terms.shape
            purpose = f"A semidefinite cone of order {cones.order}"
            require_memory(SEMIDEFINITE_COPIES * count * entries, entries, purpose, "Shrink it")
    return WrittenOut(problem, [f.embedding.gram.factor() for f in problem.functions])


def _level(written: WrittenOut, z: Array) -> float:
    """The size of g at a point of the conic form."""
    return observed_level(written.source, written.to_source @ z[: written.problem.width])


class _Finish:
    """The `Method` that refines a backend's point.

    The backend solved `declared_conic`, the conic form of `declared`. Refinement works on that of
    the simplified problem, which has no slacks, so that their multipliers come out exactly on their
    bounds. `shift` is the centring that both have had.
    """

    def __init__(
        self,
        solver: Conic,
        shift: ReductionChain,
        declared: WrittenOut,
        declared_conic: Problem,
        z: Array,
        multipliers: Array,
    ) -> None:
        self._solver = solver
        self._shift = shift
        self._declared = declared
        self._declared_conic = declared_conic
        self._simplification = simplification(declared.source)
        self._simplified = WrittenOut(self._simplification.reduced, declared.factors)
        self._simplified_conic = conic_form(self._simplified.problem)
        self._restarts = 0
        self.steps = 0
        self._refinement, self._balancing = self._started_at(z, multipliers)

    def _started_at(self, z: Array, multipliers: Array) -> tuple[Refinement, Balancing]:
        """A refinement from this point of `declared_conic`, and the balancing of its problem."""
        self._last_answer = z, multipliers
        # The terms for the penalties and for the curves' cones follow the source's in both.
        of_source, of_others = np.split(multipliers, [self._declared.source.terms.size])
        of_source = self._simplification.restrict(Point(z, of_source, z[:0], ())).multipliers
        multipliers = np.append(of_source, of_others)
        level = _level(self._declared, z)
        written = self._simplified
        conic = self._simplified_conic
        units = observed_units(written, conic, z, multipliers, level)
        self._units = units.leading(written.problem)

        balancing = Balancing(conic, written.problem.cones, z)
        if balancing.problem is not conic:
            multipliers = balancing.balanced(multipliers)
            units = observed_units(written, balancing.problem, z, multipliers, level)
        return Refinement(balancing.problem, z, multipliers, units, self._require_no_ray), balancing

    def _solved_again(self, clock: Clock) -> tuple[Array, Array] | None:
        """The backend's z and multipliers, in the units that its last point has shown."""
        z, multipliers = self._last_answer
        balancing = Balancing(self._declared_conic, self._declared.problem.cones, z)
        multipliers = balancing.balanced(multipliers)
        level = _level(self._declared, z)
        units = observed_units(self._declared, balancing.problem, z, multipliers, level)
        seconds = max(clock.seconds_left, NO_TIME) if clock.seconds_left < np.inf else None
        raw = self._solver.solve_in_units(balancing.problem, units, Limits(seconds))
        if raw.x is None or raw.y is None:
            return None
        return raw.x, balancing.restored(raw.y)

    def refine(self, accuracy: float, clock: Clock) -> bool:
        """Refine the point, unless it is far out on a ray. Say whether it has this accuracy."""
        self._run(self._refinement, accuracy, clock)
        enough = max(10 * accuracy, STALLED)
        while self._refinement.error > enough and self._restarts < RESTARTS:
            self._restarts += 1
            answer = self._solved_again(clock)
            if answer is None:
                break
            again, balancing = self._started_at(*answer)
            self._run(again, accuracy, clock)
            if again.error < self._refinement.error:
                self._refinement = again
                self._balancing = balancing
        return self._refinement.error <= accuracy

    def _run(self, refinement: Refinement, accuracy: float, clock: Clock) -> None:
        """Let a refinement take its steps, and count them."""
        self._require_no_ray(refinement.z)
        before = refinement.steps
        refinement.refine(accuracy, clock)
        self.steps += refinement.steps - before

    def _require_no_ray(self, direction: Array) -> None:
        """Raise `NoSolutionError` if the objective falls for ever along this change in z."""
        problem = self._simplified.problem
        require_no_ray(problem, direction[: problem.width], self._units, ROUNDING)

    def _with_exact_slopes(self, z: Array, multipliers: Array) -> Array:
        """Replace each tiny λ inside a loss by μ·h′(r), which keeps its relative accuracy.

        Refinement finds λ only to within a share of its unit.
        """
        problem = self._simplified.problem
        multipliers = multipliers.copy()
        residuals = problem.terms(z)
        weights = problem.weights(multipliers)
        for loss, terms, columns in problem.loss_curves:
            unit = self._units.multipliers[terms]
            exact = weights[columns] * loss.derivatives(residuals[terms])[0]
            exact = np.clip(exact, problem.lower[terms], problem.upper[terms])
            agrees = np.abs(exact - multipliers[terms]) <= 100 * SETTLED * unit
            tiny = np.abs(exact) <= NEAR * unit
            multipliers[terms] = np.where(agrees & tiny, exact, multipliers[terms])
        return multipliers

    def point(self) -> Point:
        """The point of the simplified problem, with each function's coef."""
        written = self._simplified
        problem = written.source
        z = self._refinement.z[: written.problem.width]
        multipliers = self._balancing.restored(self._refinement.multipliers)
        multipliers = multipliers[: written.problem.terms.size]
        multipliers = self._with_exact_slopes(z, multipliers)[: problem.terms.size]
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
