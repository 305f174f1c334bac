"""Solves that follow one another on the same rows."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from formulations import Formulation, NoSolutionError
from formulations.contract import Array, Matrix
from svmqp.certificate.report import INDEFINITE
from svmqp.errors import NotCertifiedError
from svmqp.kernels.cache import SharedKernel
from svmqp.problems.inputs import Inputs, prepare
from svmqp.runtime.clock import showing_progress
from svmqp.runtime.threads import computing
from svmqp.solving.model import Model
from svmqp.solving.options import Options
from svmqp.solving.run import Run
from svmqp.solving.solution import Solution
from svmqp.solving.warm_start import Earlier


def solve_from(
    earlier: Earlier | None, model: Model, options: Options, started: float | None = None
) -> tuple[Solution, Earlier | None]:
    """The solution, and what it passes on. A failure is the cold solve's, never the start's."""
    if model.convexity == INDEFINITE:  # Which stationary point is found would turn on the start.
        earlier = None
    run = Run(model, options, started, earlier)
    try:
        solution = run.solution()
    except (NoSolutionError, NotCertifiedError):
        if earlier is None:
            raise
        return solve_from(None, model, options, started)
    if not (solution.finished and solution.kkt.ok):
        return solution, None
    return solution, replace(Earlier.at(model, run.iterate), values=solution.values, travel=0.0)


def _equal(A: Matrix, B: Matrix) -> bool:
    if A is B or A.shape != B.shape:
        return A is B
    return not (A != B).nnz if sparse.issparse(A) else np.array_equal(A, B)


def _same_kernel_matrix(inputs: Inputs, other: Inputs) -> bool:
    return (
        inputs.kernel == other.kernel
        and np.array_equal(inputs.data.rows, other.data.rows)
        and _equal(inputs.data.X, other.data.X)
    )


class Succession:
    """Stands in for `svmqp.solve`. Each call starts from the last one's optimum, and takes over its
    kernel operator if the points and the kernel are the same."""

    def __init__(self, table: SharedKernel, rows: Array, keeps_kernel: bool = True) -> None:
        """`rows` places the rows of each call's X in the table."""
        self.table, self.rows, self.keeps_kernel = table, rows, keeps_kernel
        self._model: Model | None = None
        self._earlier: Earlier | None = None

    def __call__(
        self,
        formulation: Formulation,
        X: Any,
        y: Any = None,
        kernel: Any = None,
        sample_weight: Any = None,
        extras: Mapping[str, Any] | None = None,
        indefinite: str = "error",
        **options: Any,
    ) -> Solution:
        started, chosen = time.perf_counter(), Options(**options)
        with computing(), showing_progress():
            inputs = prepare(formulation, X, y, kernel, sample_weight, extras)
            earlier, model = self._earlier, self._on_last_kernel(inputs)
            if model is None:
                gram = self.table.serving(inputs.gram, self.rows[inputs.data.rows])
                model = Model.of(inputs.with_gram(gram), indefinite)
                earlier = earlier and replace(earlier, values=None)
            self._model, self._earlier = model if self.keeps_kernel else None, None
            solution, self._earlier = solve_from(earlier, model, chosen, started)
        return solution

    def _on_last_kernel(self, inputs: Inputs) -> Model | None:
        """The inputs's model, if what is known of the last one's kernel matrix holds for it too."""
        last = self._model
        if not (
            last
            and type(inputs.formulation) is type(last.inputs.formulation)
            and last.inputs.spectrum is None
            and last.convexity != INDEFINITE
            and _same_kernel_matrix(inputs, last.inputs)
        ):
            return None
        model = Model(inputs.with_gram(last.inputs.gram), last.side, last.convexity)
        # Convexity was tested on the centred matrix or on the plain one.
        return model if bool(model.dual.shift) == bool(last.dual.shift) else None
