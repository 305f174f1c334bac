"""The solutions of one formulation along one of its parameters, or of its kernel's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import ceil
from typing import Any, overload

import numpy as np

from formulations import Formulation, InputError, NoSolutionError
from formulations.contract import Array
from svmqp.driver.options import Options
from svmqp.driver.small.family import is_small
from svmqp.driver.small.solving import small_solutions
from svmqp.driver.solution import Solution
from svmqp.driver.warm_solver import WarmSolver
from svmqp.errors import NotCertifiedError
from svmqp.estimators.base import THREADED_ROWS
from svmqp.estimators.parameters import kernel_parameter, rebuilt
from svmqp.kernels.functions import as_kernel
from svmqp.kernels.shared_kernel import SharedKernel
from svmqp.problems.arguments.inputs import prepare, require_formulation
from svmqp.problems.arguments.validation import checked_table
from svmqp.runtime.parallel import parallel_map
from svmqp.runtime.threads import computing
from svmqp.selection.grids import listed
from svmqp.solvers.backend import Backend
from svmqp.tabular import Tabular

LONGEST_RUN = 13
"""The most values in one run of warm starts. Runs go side by side, each from a cold start."""


@dataclass(frozen=True, repr=False, eq=False)
class Path(Tabular, Sequence[Solution]):
    """A certified `Solution` for each value, in the order given."""

    parameter: str
    values: tuple[Any, ...]
    solutions: tuple[Solution, ...]

    def __len__(self) -> int:
        return len(self.solutions)

    @overload
    def __getitem__(self, index: int) -> Solution: ...
    @overload
    def __getitem__(self, index: slice) -> "Path": ...
    def __getitem__(self, index: int | slice) -> "Solution | Path":
        if isinstance(index, slice):
            return Path(self.parameter, self.values[index], self.solutions[index])
        return self.solutions[index]

    def _successive_supports(self) -> list[tuple[Array, Array]]:
        """For each value, the support at the value before it (empty at first), and its own."""
        supports = [np.empty(0, np.intp), *(solution.support for solution in self)]
        return list(pairwise(supports))

    @property
    def entering(self) -> list[Array]:
        """For each value, the support vectors that the one before did not have."""
        return [np.setdiff1d(after, before) for before, after in self._successive_supports()]

    @property
    def leaving(self) -> list[Array]:
        """For each value, the support vectors that only the one before had."""
        return [np.setdiff1d(before, after) for before, after in self._successive_supports()]

    def heading(self) -> list[str]:
        if not self.solutions:
            return [f"An empty path over {self.parameter}"]
        name = type(self[0].formulation).__name__
        certified = sum(solution.kkt.ok for solution in self)
        first = self[0].kernel
        last = self[-1].kernel
        kernel = first if first == last else type(first).__name__
        return [
            f"{name} with {kernel} over {self.parameter}: "
            f"{certified} of {len(self)} solutions certified"
        ]

    def records(self) -> list[dict[str, Any]]:
        records = []
        steps = zip(self.values, self, self.entering, self.leaving, strict=True)
        for value, solution, entered, left in steps:
            summary = dict(solution.summary)
            summary.pop(self.parameter, None)
            records.append(
                {
                    self.parameter: value,
                    "objective": solution.primal_objective,
                    **summary,
                    "support vectors": len(solution.support),
                    "on the margin": len(solution.on_margin),
                    "entered": len(entered),
                    "left": len(left),
                    "KKT residual": solution.kkt.worst,
                }
            )
        return records

    def format_cell(self, column: str, value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.1e}" if column == "KKT residual" else f"{value:.6g}"
        return super().format_cell(column, value)


def path(  # noqa: PLR0913
    formulation: Formulation,
    X: Any,
    y: Any = None,
    kernel: Any = None,
    *,
    sample_weight: Any = None,
    extras: Mapping[str, Any] | None = None,
    side: str = "auto",
    backend: str | Backend = "auto",
    tol: float = 1e-8,
    indefinite: str = "error",
    **parameter: Any,
) -> Path:
    """Solve for each value of one parameter, such as `C=[0.1, 1, 10]`.

    Small problems are solved side by side, and others each from the last optimum. The other
    arguments are those of `svmqp.solve`. If a value has no solution, the error names it, and holds
    the solutions before it as its `path`.
    """
    require_formulation(formulation)
    if len(parameter) != 1:
        raise InputError(
            f"A path goes over one parameter, but got {list(parameter)}. Give one, such as "
            "C=[0.1, 1, 10], and set the others in the formulation."
        )
    ((name, given),) = parameter.items()
    values = tuple(listed(name, given))
    kernel_key = kernel_parameter(name, formulation, kernel)
    if kernel_key:
        problems = [(formulation, rebuilt(kernel, {kernel_key: value})) for value in values]
    else:
        problems = [(rebuilt(formulation, {name: value}), kernel) for value in values]
    options: dict[str, Any] = {
        "side": side,
        "backend": backend,
        "tol": tol,
        "indefinite": indefinite,
    }
    points = checked_table(X, kernel=None if kernel is None else as_kernel(kernel))
    solutions: list[Solution | None] = [None] * len(problems)
    if is_small(points.shape[0], len(problems), kernel):
        groups = [[problem] for problem in problems] if kernel_key else [problems]
        arguments = X, y, sample_weight, extras
        solutions = [s for group in groups for s in _as_family(group, arguments, options)]

    left = [number for number, solution in enumerate(solutions) if solution is None]
    runs = _runs([problems[number] for number in left])
    solves_on_one_kernel = 0 if kernel_key or not runs else len(left) // len(runs)
    shared = SharedKernel(points, solves=solves_on_one_kernel, users=len(runs))
    options |= {"sample_weight": sample_weight, "extras": extras}
    work = partial(_follow, shared, X, y, options)
    # Values mostly rise, and their cost with them. The costliest run should not be left for last.
    outcomes = parallel_map(work, runs[::-1], "path", points.shape[0] < THREADED_ROWS)
    numbers = iter(left)
    for solved, error in reversed(outcomes):
        for solution in solved:
            solutions[next(numbers)] = solution
        if error:
            failed = next(numbers)
            error.args = (f"At {name} = {values[failed]!r}: {error}",)
            error.path = Path(name, values[:failed], tuple(filter(None, solutions[:failed])))
            raise error
    return Path(name, values, tuple(filter(None, solutions)))


def _as_family(
    problems: list[tuple[Formulation, Any]], arguments: tuple[Any, ...], options: dict[str, Any]
) -> list[Solution | None]:
    """Solve small problems that have one kernel side by side; None for each that this leaves.

    `arguments` are X, y, the sample weights and the extras.
    """
    X, y, sample_weight, extras = arguments
    formulations = [formulation for formulation, _ in problems]
    _, kernel = problems[0]
    with computing():
        try:
            inputs = prepare(formulations[0], X, y, kernel, sample_weight, extras)
        except NoSolutionError:  # The solve of that value by itself raises it again.
            return [None] * len(problems)
        return small_solutions(inputs, formulations, Options(**options))


def _runs(problems: list[tuple[Formulation, Any]]) -> list[list[tuple[Formulation, Any]]]:
    """Cut the problems into the fewest runs of at most `LONGEST_RUN`, of about equal length."""
    count = ceil(len(problems) / LONGEST_RUN)
    cuts = [len(problems) * i // count for i in range(count + 1)] if count else []
    return [problems[start:end] for start, end in pairwise(cuts)]


def _follow(
    shared: SharedKernel,
    X: Any,
    y: Any,
    options: dict[str, Any],
    run: list[tuple[Formulation, Any]],
) -> tuple[list[Solution], InputError | None]:
    """Solve each problem from the last optimum. Return the solutions, and the first failure."""
    solve = WarmSolver(shared, np.arange(shared.X.shape[0]))
    solutions: list[Solution] = []
    with shared:
        for formulation, kernel in run:
            try:
                solutions.append(solve(formulation, X, y, kernel, **options))
            except (NoSolutionError, NotCertifiedError) as error:
                return solutions, error
    return solutions, None
