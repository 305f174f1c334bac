"""The public calls that solve a problem.

What they run on is imported on first use, which keeps numba out of `import svmqp`.
"""

from collections.abc import Mapping
from typing import Any

from formulations import Formulation
from svmqp.driver.options import Options
from svmqp.driver.predictor import as_fitted
from svmqp.driver.solution import Solution
from svmqp.problems.arguments.inputs import Inputs, prepare
from svmqp.runtime.clock import Clock, LimitReached, showing_progress, working_time
from svmqp.runtime.threads import computing
from svmqp.solvers.backend import Backend


def solve(  # noqa: PLR0913
    formulation: Formulation,
    X: Any,
    y: Any = None,
    kernel: Any = None,
    side: str = "auto",
    backend: str | Backend = "auto",
    sample_weight: Any = None,
    extras: Mapping[str, Any] | None = None,
    tol: float = 1e-8,
    polish: bool = True,
    time_limit: float | None = None,
    max_iter: int | None = None,
    warm_start: Solution | None = None,
    indefinite: str = "error",
) -> Solution:
    """Solve a formulation, and return it certified or raise an error that names the cause.

    Args:
        kernel: A kernel or a function of two matrices; linear by default.
        side: The declaration to solve. "dual" takes the hand-written dual, or derives one.
        backend: "auto", "native", an installed cvxpy solver's name, or a `Backend`.
        sample_weight: A weight counts as that many repeats of its row.
        extras: Per-row arrays that the formulation reads from `data.extras`.
        tol: The largest scale-free KKT residual that the certificate accepts.
        polish: False returns the backend's own point, with a truthful report.
        time_limit: In seconds. A solve that reaches it returns its point, with a truthful report.
        max_iter: The same, for the backend's iterations or, with `convex = False`, for the rounds.
        warm_start: An earlier solution, matched row by row; the native backend starts from it. With
            `convex = False`, it is where the first tangents are taken.
        indefinite: For an indefinite kernel, "error", "clip" (drop the negative eigenvalues) or
            "stationary" (accept a stationary point). "auto" accepts one for built-in kernels.
    """
    from svmqp.driver.small.solving import small_solutions

    started = working_time()
    options = Options(side, backend, tol, polish, time_limit, max_iter, warm_start, indefinite)
    with computing(), showing_progress():
        inputs = prepare(formulation, X, y, kernel, sample_weight, extras)
        (solution,) = small_solutions(inputs, [formulation], options)
        return solution or run_solution(inputs, options, started)


def run_solution(inputs: Inputs, options: Options, started: float) -> Solution:
    """Solve a problem by itself, on the general route. `started` is when its time limit began."""
    from svmqp.driver.assembly import unread
    from svmqp.driver.nonconvex.concave_convex import start_run
    from svmqp.problems.declarations.affine_expressions import reading_within

    try:
        with reading_within(Clock(options.time_limit)):
            run = start_run(inputs, options, started)
    except LimitReached:
        return unread(inputs, options.tol)
    solution = run.solution()
    return solution.with_predictor(formulation=as_fitted(solution.formulation))
