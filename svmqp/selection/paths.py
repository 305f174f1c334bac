"""The solutions of one formulation along one of its parameters, or of its kernel's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, overload

import numpy as np

from formulations import Formulation, InputError, NoSolutionError
from formulations.contract import Array
from svmqp.driver.solution import Solution
from svmqp.driver.warm_solver import WarmSolver
from svmqp.errors import NotCertifiedError
from svmqp.estimators.base import THREADED_ROWS
from svmqp.estimators.parameters import kernel_parameter, rebuilt
from svmqp.kernels.cache import SharedKernel
from svmqp.kernels.functions import as_kernel
from svmqp.problems.inputs import require_formulation
from svmqp.problems.validation import checked_table
from svmqp.runtime.parallel import parallel_map
from svmqp.selection.grids import listed
from svmqp.solvers.backend import Backend
from svmqp.tabular import Tabular

STRETCH = 13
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

    def _steps(self) -> list[tuple[Array, Array]]:
        supports = [np.empty(0, np.intp), *(solution.support for solution in self)]
        return list(pairwise(supports))

    @property
    def entering(self) -> list[Array]:
        """For each value, the support vectors that the one before did not have."""
        return [np.setdiff1d(now, before) for before, now in self._steps()]

    @property
    def leaving(self) -> list[Array]:
        """For each value, the support vectors that only the one before had."""
        return [np.setdiff1d(before, now) for before, now in self._steps()]

    def heading(self) -> list[str]:
        if not self.solutions:
            return [f"An empty path over {self.parameter}"]
        name, certified = type(self[0].formulation).__name__, sum(s.kkt.ok for s in self)
        first, last = self[0].kernel, self[-1].kernel
        kernel = first if first == last else type(first).__name__
        return [
            f"{name} with {kernel} over {self.parameter}: "
            f"{certified} of {len(self)} solutions certified"
        ]

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                self.parameter: value,
                "objective": solution.primal_objective,
                **{
                    key: figure for key, figure in solution.summary.items() if key != self.parameter
                },
                "support vectors": len(solution.support),
                "on the margin": len(solution.on_margin),
                "entered": len(entered),
                "left": len(left),
                "KKT residual": solution.kkt.worst,
            }
            for value, solution, entered, left in zip(
                self.values, self, self.entering, self.leaving, strict=True
            )
        ]

    def format_cell(self, column: str, value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.1e}" if column == "KKT residual" else f"{value:.6g}"
        return super().format_cell(column, value)


def path(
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
    """Solve for each value of one parameter, such as `C=[0.1, 1, 10]`, each from the last optimum.

    The other arguments are those of `svmqp.solve`. If a value has no solution, the error names it,
    and holds the solutions before it as its `path`.
    """
    require_formulation(formulation)
    if len(parameter) != 1:
        raise InputError(
            f"A path goes over one parameter, but got {list(parameter)}. Give one, such as "
            "C=[0.1, 1, 10], and set the others in the formulation."
        )
    ((name, given),) = parameter.items()
    values = tuple(listed(name, given))
    if key := kernel_parameter(name, formulation, kernel):
        members = [(formulation, rebuilt(kernel, {key: value})) for value in values]
    else:
        members = [(rebuilt(formulation, {name: value}), kernel) for value in values]
    points = checked_table(X, kernel=None if kernel is None else as_kernel(kernel))
    count = -(-len(members) // STRETCH)
    stretches = [
        members[len(members) * i // count : len(members) * (i + 1) // count] for i in range(count)
    ]
    shared = SharedKernel(points, solves=0 if key else len(members) // count, users=count)
    options = {"side": side, "backend": backend, "tol": tol, "indefinite": indefinite}
    work = partial(
        _follow, shared, X, y, options | {"sample_weight": sample_weight, "extras": extras}
    )
    solutions: list[Solution] = []
    for found, error in parallel_map(work, stretches, "path", points.shape[0] < THREADED_ROWS):
        solutions += found
        if error:
            error.args = (f"At {name} = {values[len(solutions)]!r}: {error}",)
            error.path = Path(name, values[: len(solutions)], tuple(solutions))
            raise error
    return Path(name, values, tuple(solutions))


def _follow(
    shared: SharedKernel,
    X: Any,
    y: Any,
    options: dict[str, Any],
    members: list[tuple[Formulation, Any]],
) -> tuple[list[Solution], InputError | None]:
    """The solutions up to the first failure, and that failure."""
    solve, solutions = WarmSolver(shared, np.arange(shared.X.shape[0])), []
    with shared:
        for formulation, kernel in members:
            try:
                solutions.append(solve(formulation, X, y, kernel, **options))
            except (NoSolutionError, NotCertifiedError) as error:
                return solutions, error
    return solutions, None
