"""Any installed cvxpy solver as a backend. cvxpy's private solver chain is used only here."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import clarabel
import cvxpy as cp
import numpy as np
import scs
from cvxpy.reductions.solvers.conic_solvers import scs_conif
from cvxpy.reductions.solvers.conic_solvers.clarabel_conif import CLARABEL

from formulations.contract import Array, Matrix
from formulations.errors import InputError
from svmqp.errors import BackendError
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.runtime.muting import muting_this_thread
from svmqp.runtime.threads import library_share
from svmqp.runtime.waiting import interruptibly
from svmqp.solvers.backend import NO_TIME, QP, Limits, RawPoint, Status
from svmqp.solvers.general.signals import Watch, one_at_a_time

GRACE = 0.5
"""Seconds past the time limit in which a solver may still hand over its point."""
LARGEST_LIMIT = 2**31 - 1
"""Solvers count iterations in 32 bits."""
NO_CONES = 'cannot take a cone or a smooth loss. Use backend="auto", "clarabel" or "scs".'


@dataclass(frozen=True)
class _Traits:
    """A solver's names for three options, and what else sets it apart."""

    time_limit: str | None = None
    max_iter: str | None = None
    threads: str | None = None
    defaults: dict[str, Any] = field(default_factory=dict)
    takes_sigint: bool = False
    """Whether it replaces the process's handler of Ctrl-C while it runs."""


_TRAITS = {
    "OSQP": _Traits(
        "time_limit",
        "max_iter",
        # Its own polishing prints whatever `verbose` says, and the finish does that job.
        # Its tests for a ray take a large C for an unbounded problem; the finish decides that too.
        defaults={"polishing": False, "eps_prim_inf": 1e-15, "eps_dual_inf": 1e-15},
        takes_sigint=True,
    ),
    # A stalled Clarabel still has a point that the finish can start from.
    "CLARABEL": _Traits("time_limit", "max_iter", "max_threads", {"accept_unknown": True}),
    "SCS": _Traits("time_limit_secs", "max_iters", takes_sigint=True),
    # HiGHS has no limit of its own, and can cycle.
    "HIGHS": _Traits(
        "time_limit", "qp_iteration_limit", "threads", {"qp_iteration_limit": 100_000}
    ),
    "PIQP": _Traits(max_iter="max_iter"),
}
_STATUSES: dict[str, Status] = {
    cp.OPTIMAL: "solved",
    cp.OPTIMAL_INACCURATE: "inaccurate",
    cp.USER_LIMIT: "limit",
    cp.INFEASIBLE: "infeasible",
    cp.INFEASIBLE_INACCURATE: "infeasible",
    cp.UNBOUNDED: "unbounded",
    cp.UNBOUNDED_INACCURATE: "unbounded",
}


@cache
def _installed() -> list[str]:
    """The names of cvxpy's installed solvers that can take a QP."""
    return [name for name in cp.installed_solvers() if name != "SCIPY"]  # That one is for LPs.


_Work: TypeAlias = Callable[[Limits, Clock, Watch], tuple[Any, RawPoint]]
"""Runs a solver. It returns cvxpy's solution, if there is one, and how the solver ended."""


class ClarabelData(NamedTuple):
    """min ½xᵀPx + qᵀx subject to b − Ax in the cones. P is an upper triangle."""

    P: Matrix
    q: Array
    A: Matrix
    b: Array
    cones: list[Any]


class InCvxpy:
    """A `QP` as cvxpy's variable, objective and constraints."""

    def __init__(self, qp: QP) -> None:
        self.x = cp.Variable(len(qp.q))
        self.objective = qp.q @ self.x
        if qp.P.nnz:
            # Convexity is established elsewhere; cvxpy's own test rejects valid Gram matrices.
            self.objective += cp.quad_form(self.x, qp.P / 2, assume_PSD=True)
        self.constraints: list[cp.Constraint] = []
        self._places: list[tuple[Array, float]] = []  # Each constraint's rows, and their sign.
        self._n_rows = len(qp.upper)

        A = qp.A.tocsr()
        equal = qp.lower == qp.upper
        if equal.any():
            self.constraints.append(A[equal] @ self.x == qp.upper[equal])
            self._places.append((equal, 1.0))
        for bound, sign in (qp.upper, 1.0), (qp.lower, -1.0):
            rows = np.isfinite(bound) & ~equal
            if rows.any():
                self.constraints.append(sign * A[rows] @ self.x <= sign * bound[rows])
                self._places.append((rows, sign))

    def variables(self, solution: Any) -> Array:
        """x, from cvxpy's solution."""
        return np.ravel(solution.primal_vars[self.x.id])

    def multipliers(self, solution: Any) -> Array:
        """In the signs of `RawPoint.y`."""
        y = np.zeros(self._n_rows)
        for constraint, (rows, sign) in zip(self.constraints, self._places, strict=True):
            y[rows] += sign * np.ravel(solution.dual_vars.get(constraint.id, 0.0))
        return y


class Cvxpy:
    """A cvxpy solver with options of its own, such as `Cvxpy("OSQP", eps_abs=1e-3)`."""

    def __init__(self, solver: str, **options: Any) -> None:
        self.solver = str(solver).upper()
        self.options = options
        if self.solver not in _installed():
            choices = ", ".join(["auto", "native", *map(str.lower, _installed())])
            raise InputError(f"The backend {solver!r} is not installed. Choose from {choices}.")

    @property
    def name(self) -> str:
        return self.solver.lower()

    def __repr__(self) -> str:
        options = "".join(f", {key}={value!r}" for key, value in self.options.items())
        return f"Cvxpy({self.solver!r}{options})"

    def solve(self, qp: QP, limits: Limits) -> RawPoint:
        """Solve a QP through cvxpy."""
        stated = InCvxpy(qp)
        problem = cp.Problem(cp.Minimize(stated.objective), stated.constraints)
        solution, raw = self.solve_problem(problem, limits)
        if solution is None:
            return raw
        return replace(raw, x=stated.variables(solution), y=stated.multipliers(solution))

    def solve_problem(self, problem: cp.Problem, limits: Limits) -> tuple[Any, RawPoint]:
        """cvxpy's solution, if it has a point; and how the solver ended."""
        return self._within(limits, partial(self._solve, problem))

    def solve_clarabel(self, data: ClarabelData, limits: Limits) -> RawPoint:
        """Call Clarabel itself. A stalled solve gives its last point, which refinement can use."""

        def work(limits: Limits, clock: Clock, _: Watch) -> tuple[None, RawPoint]:
            options = self._options(limits, clock)
            try:
                settings = CLARABEL.parse_solver_opts(bool(options.pop("verbose", False)), options)
            except TypeError as error:
                raise self._refusal(error) from None
            try:
                answer = clarabel.DefaultSolver(*data, settings).solve()
            except BaseException as error:
                # It panics where LAPACK fails on a matrix, and that class cannot be imported.
                if type(error).__name__ != "PanicException":
                    raise
                return None, RawPoint(None, status="failed")
            status = _STATUSES.get(CLARABEL.STATUS_MAP.get(str(answer.status), ""), "inaccurate")
            if status in ("infeasible", "unbounded"):
                return None, RawPoint(None, None, status, answer.iterations)
            return None, RawPoint(np.array(answer.x), np.array(answer.z), status, answer.iterations)

        return self._within(limits, work)[1]

    def _refusal(self, error: Exception) -> InputError:
        """The error for an option that the solver does not take."""
        return InputError(f"{self} is refused: {error}. See the solver's manual.")

    def _within(self, limits: Limits, solve: _Work) -> tuple[Any, RawPoint]:
        """Run a solver in a thread of its own, while this one hears Ctrl-C and the time limit."""
        clock = Clock(limits.time_limit)
        patience = Clock(clock.seconds_left + GRACE)
        watch = Watch()
        work = partial(solve, limits, clock, watch)
        try:
            solution, raw = interruptibly(work, patience, meanwhile=watch.listen)
        except LimitReached:
            return None, RawPoint(None, status="limit")
        finally:
            watch.abandoned = True
        # Some solvers report a guess at the outcome instead of the limit that stopped them.
        spent = clock.seconds_left <= 0 or raw.iterations >= (limits.max_iter or np.inf)
        if spent and raw.status != "solved":
            raw = replace(raw, status="limit")
        return solution, raw

    @property
    def _traits(self) -> _Traits:
        """What svmqp knows of this solver's options; nothing, for most solvers."""
        return _TRAITS.get(self.solver, _Traits())

    def _options(self, limits: Limits, clock: Clock) -> dict[str, Any]:
        """The solver's options, with the limits under its own names and the time that is left."""
        if limits.time_limit is not None:
            limits = replace(limits, time_limit=max(clock.seconds_left, NO_TIME))
        traits = self._traits
        threads = {traits.threads: library_share()} if traits.threads else {}
        options = traits.defaults | threads | self.options
        for limit, value in asdict(limits).items():
            if value is None:
                continue
            name = getattr(traits, limit)
            if name is None:
                raise InputError(
                    f"{limit} is {value}, but svmqp knows no such option of {self.solver}. Use "
                    f"another backend, or pass the solver's own option to svmqp.Cvxpy."
                )
            options[name] = min(value, self.options.get(name, value), LARGEST_LIMIT)
        return options

    def _solve(
        self, problem: cp.Problem, limits: Limits, clock: Clock, watch: Watch
    ) -> tuple[Any, RawPoint]:
        """The three steps of `problem.solve`, which alone carry no state and warn of nothing."""
        try:
            # `invert` reads accept_unknown from these options, and not from the solver's.
            options = self._traits.defaults | self.options
            data, chain, inverse = problem.get_problem_data(self.solver, solver_opts=options)
        except cp.SolverError:
            raise BackendError(f"{self.name} {NO_CONES}") from None
        try:
            with one_at_a_time() if self._traits.takes_sigint else nullcontext():
                if watch.abandoned:
                    raise LimitReached
                options = self._options(limits, clock)
                verbose = bool(options.pop("verbose", False))
                if self.solver == "SCS":
                    answer = _run_scs(data, verbose, options, watch)
                else:
                    answer = chain.solve_via_data(problem, data, False, verbose, options)
        except (cp.SolverError, TypeError, ValueError) as error:
            if any(name in str(error) for name in self.options):
                raise self._refusal(error) from None
            if not isinstance(error, cp.SolverError):
                raise
            return None, RawPoint(None, status="failed")
        if self._heard_ctrl_c(answer):
            raise KeyboardInterrupt
        solution = chain.invert(answer, inverse)
        status = _STATUSES.get(solution.status, "failed")
        iterations = int(solution.attr.get("num_iters") or 0)
        raw = RawPoint(None, None, status, iterations)
        return (solution if solution.primal_vars else None), raw

    def _heard_ctrl_c(self, answer: Any) -> bool:
        """A solver that takes the signal returns a status, which cvxpy calls a failure."""
        if self.solver == "OSQP":
            return bool(answer.info.status == "interrupted")
        return self.solver == "SCS" and answer["info"]["status"] == "interrupted"


def _run_scs(data: dict[str, Any], verbose: bool, options: dict[str, Any], watch: Watch) -> Any:
    """Run SCS as cvxpy does, but with the set-up apart, since it forgets a Ctrl-C that comes then.

    It prints warnings about its point even if it is not verbose. The certificate judges the point.
    """
    matrices = {name: data[name] for name in ("P", "A", "b", "c") if name in data}
    cones = scs_conif.dims_to_solver_dict(data["dims"])
    options = scs_conif.SCS.parse_solver_options(options)
    with nullcontext() if verbose else muting_this_thread():
        watch.deaf = True
        solver = scs.SCS(matrices, cones, verbose=verbose, **options)
        watch.deaf = False
        if watch.abandoned:
            raise LimitReached
        return solver.solve(warm_start=False)
