"""Solves that follow one another on the same rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from formulations import Formulation, NoSolutionError
from formulations.contract import Array
from svmqp.driver.options import Options
from svmqp.driver.run import Run
from svmqp.driver.solution import Solution
from svmqp.driver.warm_start import WarmStart
from svmqp.errors import NotCertifiedError
from svmqp.kernels.cache import SharedKernel
from svmqp.problems.inputs import Inputs, prepare
from svmqp.runtime.clock import showing_progress, working_time
from svmqp.runtime.threads import computing


def conclude(run: Run) -> tuple[Solution, WarmStart | None]:
    """The solution, and what it passes on. A failure is the cold solve's, never the start's."""
    try:
        solution = run.solution()
    except (NoSolutionError, NotCertifiedError):
        if not run.warm_start:
            raise
        return conclude(Run(run.reduction.inputs, run.options, run.started))
    if not (solution.finished and solution.kkt.ok):
        return solution, None
    return solution, WarmStart.at(run.solved, run.iterate, solution.values)


def _same_kernel_matrix(inputs: Inputs, other: Inputs) -> bool:
    A, B = inputs.data.X, other.data.X
    if inputs.kernel != other.kernel or not np.array_equal(inputs.data.rows, other.data.rows):
        return False
    if A is B or A.shape != B.shape:
        return A is B
    return not (A != B).nnz if sparse.issparse(A) else np.array_equal(A, B)


class WarmSolver:
    """Stands in for `svmqp.solve`. Each call starts from the last one's optimum, and takes over its
    kernel operator if the points and the kernel are the same."""

    def __init__(self, shared: SharedKernel, rows: Array, keeps_kernel: bool = True) -> None:
        """`rows` places the rows of each call's X among those of `shared`."""
        self.shared, self.rows, self.keeps_kernel = shared, rows, keeps_kernel
        self._last: Inputs | None = None
        self._start: WarmStart | None = None

    def __call__(
        self,
        formulation: Formulation,
        X: Any,
        y: Any = None,
        kernel: Any = None,
        sample_weight: Any = None,
        extras: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Solution:
        started, chosen = working_time(), Options(**options)
        with computing(), showing_progress():
            inputs, start = prepare(formulation, X, y, kernel, sample_weight, extras), self._start
            if self._last and _same_kernel_matrix(inputs, self._last):
                inputs = inputs.with_gram(self._last.gram)
            else:
                rows = self.rows[inputs.data.rows]
                inputs = inputs.with_gram(self.shared.serving(inputs.gram, rows))
                start = start and replace(start, values=None)
            self._last, self._start = inputs if self.keeps_kernel else None, None
            solution, self._start = conclude(Run(inputs, chosen, started, start))
        return solution
