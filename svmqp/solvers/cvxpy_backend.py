"""Any installed cvxpy solver as a backend. cvxpy's private solver chain is used only here."""

import threading
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cache
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from formulations.errors import InputError
from svmqp.errors import BackendError
from svmqp.runtime.clock import Clock, LimitReached
from svmqp.runtime.threads import library_share
from svmqp.runtime.waiting import interruptibly
from svmqp.solvers.backend import QP, Limits, RawPoint, Status

GRACE = 0.5
"""Seconds past the time limit in which a solver may still hand over its point."""
LEAST_SECONDS = 1e-6
"""Solvers refuse a time limit of 0, or take it for none."""
LARGEST_LIMIT = 2**31 - 1
"""Solvers count iterations in 32 bits."""
NO_CONES = 'cannot take a cone or a smooth loss. Use backend="auto", "clarabel" or "scs".'


class _Options(NamedTuple):
    time_limit: str | None
    max_iter: str | None
    defaults: dict[str, Any]
    threads: str | None = None


_OPTIONS = {
    # OSQP's own polishing prints whatever `verbose` says, and the finish does its job.
    # Its tests for a ray take a large C for an unbounded problem; the finish decides that too.
    "OSQP": _Options(
        "time_limit", "max_iter", {"polishing": False, "eps_prim_inf": 1e-15, "eps_dual_inf": 1e-15}
    ),
    # A stalled Clarabel still has a point that the finish can start from.
    "CLARABEL": _Options("time_limit", "max_iter", {"accept_unknown": True}, "max_threads"),
    "SCS": _Options("time_limit_secs", "max_iters", {}),
    # HiGHS has no limit of its own, and can cycle.
    "HIGHS": _Options(
        "time_limit", "qp_iteration_limit", {"qp_iteration_limit": 100_000}, "threads"
    ),
    "PIQP": _Options(None, "max_iter", {}),
}
# OSQP swaps the process's SIGINT handler. Two solves at once would leave Ctrl-C dead for good.
_ONE_AT_A_TIME = {"OSQP": threading.Lock()}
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
    return [name for name in cp.installed_solvers() if name != "SCIPY"]  # That one is for LPs.


class Cvxpy:
    """A cvxpy solver with options of its own, such as `Cvxpy("OSQP", eps_abs=1e-3)`."""

    def __init__(self, solver: str, **options: Any) -> None:
        self.solver, self.options = str(solver).upper(), options
        if self.solver not in _installed():
            choices = ", ".join(["auto", "native", *map(str.lower, _installed())])
            raise InputError(f"The backend {solver!r} is not installed. Choose from {choices}.")

    @property
    def name(self) -> str:
        return self.solver.lower()

    def __repr__(self) -> str:
        options = "".join(f", {key}={value!r}" for key, value in self.options.items())
        return f"Cvxpy({self.solver!r}{options})"

    def _options(self, limits: Limits) -> dict[str, Any]:
        known = _OPTIONS.get(self.solver, _Options(None, None, {}))
        threads = {known.threads: library_share()} if known.threads else {}
        options = known.defaults | threads | self.options
        for limit, value in asdict(limits).items():
            if value is None:
                continue
            if (name := getattr(known, limit)) is None:
                raise InputError(
                    f"{limit} is {value}, but svmqp knows no such option of {self.solver}. Use "
                    f"another backend, or pass the solver's own option to svmqp.Cvxpy."
                )
            options[name] = min(value, self.options.get(name, value), LARGEST_LIMIT)
        return options

    def solve(self, qp: QP, limits: Limits) -> RawPoint:
        x = cp.Variable(len(qp.q))
        A, equal = qp.A.tocsr(), qp.lower == qp.upper
        groups = [
            (equal, qp.upper, 1.0),
            (np.isfinite(qp.upper) & ~equal, qp.upper, 1.0),
            (np.isfinite(qp.lower) & ~equal, qp.lower, -1.0),
        ]
        groups = [group for group in groups if group[0].any()]
        residuals = [sign * A[rows] @ x - sign * bound[rows] for rows, bound, sign in groups]
        constraints = [
            residual == 0 if rows is equal else residual <= 0
            for residual, (rows, _, _) in zip(residuals, groups, strict=True)
        ]
        # Convexity is established elsewhere; cvxpy's own test rejects valid Gram matrices.
        curvature = cp.quad_form(x, qp.P / 2, assume_PSD=True) if qp.P.nnz else 0
        problem = cp.Problem(cp.Minimize(curvature + qp.q @ x), constraints)
        solution, raw = self.solve_problem(problem, limits)
        if not solution:
            return raw
        y = np.zeros(len(equal))
        for constraint, (rows, _, sign) in zip(constraints, groups, strict=True):
            y[rows] += sign * np.ravel(solution.dual_vars.get(constraint.id, 0.0))
        return replace(raw, x=np.ravel(solution.primal_vars[x.id]), y=y)

    def solve_problem(self, problem: cp.Problem, limits: Limits) -> tuple[Any, RawPoint]:
        """cvxpy's solution, if it has a point; and how the solver ended."""
        clock = Clock(limits.time_limit)
        patience = Clock(clock.seconds_left + GRACE)
        try:
            solution, raw = interruptibly(lambda: self._solve(problem, limits, clock), patience)
        except LimitReached:
            return None, RawPoint(None, status="limit")
        # Some solvers report a guess at the outcome instead of the limit that stopped them.
        spent = clock.seconds_left <= 0 or raw.iterations >= (limits.max_iter or np.inf)
        return solution, replace(raw, status="limit") if spent and raw.status != "solved" else raw

    def _solve(self, problem: cp.Problem, limits: Limits, clock: Clock) -> tuple[Any, RawPoint]:
        # A new problem each time carries no state over, and these steps warn of nothing.
        try:
            data, chain, inverse = problem.get_problem_data(
                self.solver, solver_opts={**self.options}
            )
        except cp.SolverError:
            raise BackendError(f"{self.name} {NO_CONES}") from None
        try:
            with _ONE_AT_A_TIME.get(self.solver, nullcontext()):
                if limits.time_limit is not None:
                    limits = replace(limits, time_limit=max(clock.seconds_left, LEAST_SECONDS))
                options = self._options(limits)
                verbose = bool(options.pop("verbose", False))
                answer = chain.solve_via_data(problem, data, False, verbose, options)
        except (cp.SolverError, TypeError, ValueError) as error:
            if any(name in str(error) for name in self.options):
                raise InputError(f"{self} is refused: {error}. See the solver's manual.") from None
            if not isinstance(error, cp.SolverError):
                raise
            return None, RawPoint(None, status="failed")
        if getattr(getattr(answer, "info", None), "status", None) == "interrupted":
            raise KeyboardInterrupt  # OSQP takes the signal for itself.
        solution = chain.invert(answer, inverse)
        status = _STATUSES.get(solution.status, "failed")
        iterations = int(solution.attr.get("num_iters") or 0)
        return solution if solution.primal_vars else None, RawPoint(None, None, status, iterations)
