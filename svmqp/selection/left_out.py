"""Exact leave-one-out, with no more solves than the problem needs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import scipy.linalg

from formulations import Data, Formulation, InputError, Regression
from formulations.contract import Array
from svmqp.driver.locality import rows_stand_alone
from svmqp.driver.options import Options
from svmqp.driver.run import Run
from svmqp.driver.solution import Solution
from svmqp.driver.warm_solver import conclude
from svmqp.driver.warm_start import WarmStart
from svmqp.estimators.base import THREADED_ROWS
from svmqp.estimators.parameters import nested_parameters, rebuilt
from svmqp.kernels.cache import SharedKernel
from svmqp.kernels.cholesky import factorise
from svmqp.kernels.functions import Kernel
from svmqp.kernels.gram import dense
from svmqp.problems.inputs import Inputs, prepare
from svmqp.problems.validation import checked_extras, checked_matrix, checked_weights
from svmqp.reductions.chain import Reduction
from svmqp.runtime.clock import Clock, showing_progress
from svmqp.runtime.parallel import parallel_map
from svmqp.runtime.settings import require_memory
from svmqp.runtime.threads import computing
from svmqp.tabular import Tabular

BATCH = 32
"""Rows in one unit of parallel work."""


@dataclass(frozen=True, repr=False, eq=False)
class LeaveOneOut(Tabular):
    """For each row, what the fit on all the other rows makes of it."""

    decisions: Array
    predictions: Array
    measure: str
    error: float
    """The weighted error rate, mean squared error, share of outliers or negated score."""
    refitted: Array
    """The rows that needed a solve of their own."""
    closed_form: bool
    solution: Solution
    """On all rows."""

    def heading(self) -> list[str]:
        how = "in closed form" if self.closed_form else f"from {len(self.refitted)} further solves"
        return [f"Leave-one-out of {self.solution.formulation} with {self.solution.kernel}, {how}"]

    def records(self) -> list[dict[str, Any]]:
        return [{"rows": len(self.decisions), self.measure: self.error}]


@dataclass(frozen=True)
class _Arguments:
    """The caller's arguments."""

    formulation: Formulation
    X: Any
    y: Any
    kernel: Any
    weight: Array
    extras: Mapping[str, Any] | None

    def without(self, rows: Any) -> Inputs:
        weight = self.weight.copy()
        weight[rows] = 0
        return prepare(self.formulation, self.X, self.y, self.kernel, weight, self.extras)


def _kernel_follows_rows(kernel: Any, data: Data) -> bool:
    """Whether the kernel takes a parameter from the rows. A gamma of "auto" takes only d."""
    if not isinstance(kernel, Kernel):
        return False
    automatic = {
        name.removeprefix("__"): 1.0
        for name, value in nested_parameters("", kernel).items()
        if isinstance(value, str) and value == "auto" and name.endswith("__gamma")
    }
    if automatic:
        kernel = rebuilt(kernel, automatic)
    return bool(kernel.fitted(data.X, data.weight) != kernel)


def _is_linear_system(reduction: Reduction) -> bool:
    """Whether each of the rows, which stand alone, has one squared residual of g."""
    problem = reduction.simplified
    losses = problem.row_losses
    return bool(
        np.array_equal(losses.values, np.arange(problem.n_rows))
        and np.isinf([losses.lower, losses.upper]).all()
        and losses.curvature.all()
        and (reduction.dual.E == 1).all()
        and not reduction.inputs.formulation.declares("evaluate")
    )


def _own_shares(reduction: Reduction) -> Array:
    """1 − the leverage of each row: the share of a change in its target that its residual keeps."""
    gram, curvature = (
        reduction.centred.functions[0].embedding.gram,
        reduction.simplified.row_losses.curvature,
    )
    n, features = len(curvature), gram.features
    E = np.ones((len(reduction.dual.e), n))
    if features is not None and (d := features.shape[1]) < n / 2:
        require_memory(n + d, d + 1, "Leave-one-out in closed form", "Use svmqp.search")
        design = np.hstack([dense(features), E.T]) / np.sqrt(curvature)[:, None]
        Q = np.linalg.qr(np.vstack([design, np.eye(d, design.shape[1])]))[0][:n]
        return np.asarray(1 - np.einsum("ij,ij->i", Q, Q))
    require_memory(n, n, "Leave-one-out in closed form", "Use svmqp.search")
    H = gram.matrix()
    H[np.diag_indices(n)] += curvature
    if factorise(H, Clock()) < len(H):
        raise InputError("The system is singular to within rounding; regularise more.")
    # With H = RᵀR, the diagonal of H⁻¹ is the squared length of each row of R⁻¹.
    inverse = np.triu(scipy.linalg.lapack.dtrtri(H.T, lower=True, overwrite_c=True)[0].T)
    diagonal = np.einsum("ij,ij->i", inverse, inverse)
    for half in E @ inverse:
        diagonal -= (inverse @ half) ** 2 / (half @ half)
    return np.asarray(diagonal * curvature)


def _refit(
    problem: _Arguments, shared: SharedKernel, optimum: WarmStart | None, tol: float, rows: Array
) -> list[tuple[Any, Any]]:
    """Each row's decision value and prediction, from a certified solve without it."""
    found = []
    with computing(), shared:
        whole = problem.without([])
        for row in rows:
            try:
                inputs = problem.without(row)
                if inputs.data.k < whole.data.k:
                    raise InputError("Its class has no other row. Drop it, or merge that class.")
                inputs = inputs.with_gram(shared.serving(inputs.gram, inputs.data.rows))
                start = optimum and optimum.kept(whole, inputs.data.rows)
                solution = conclude(Run(inputs, Options(tol=tol), warm_start=start))[0]
            except InputError as error:
                error.args = (f"Without row {row}: {error}",)
                raise
            extras = checked_extras(problem.extras, len(problem.weight))
            point = problem.X[[row]], {key: value[[row]] for key, value in extras.items()}
            found.append((solution.decision_function(*point)[0], solution.predict(*point)[0]))
    return found


def _error(inputs: Inputs, predictions: Array) -> tuple[str, float]:
    formulation, data = inputs.formulation, inputs.data
    if inputs.classes is not None:
        labels = inputs.classes[np.maximum(data.y, 0).astype(np.intp)]
        measure, losses = "error rate", predictions != labels
    elif not isinstance(formulation, Regression):
        measure, losses = "share of outliers", predictions < 0
    elif formulation.declares("score"):
        return "negated score", -float(formulation.score(data, predictions))
    else:
        residuals = predictions.reshape(data.n, -1) - data.y.reshape(data.n, -1)
        measure, losses = "mean squared error", np.mean(residuals**2, axis=1)
    return measure, float(data.weight @ losses) / data.total


def leave_one_out(
    formulation: Formulation,
    X: Any,
    y: Any = None,
    kernel: Any = None,
    *,
    sample_weight: Any = None,
    extras: Mapping[str, Any] | None = None,
    tol: float = 1e-8,
) -> LeaveOneOut:
    """Each row's decision value under the fit on the others. Arguments are as for `svmqp.solve`.

    A gamma of "scale" comes from the other rows too, so every row then needs a solve of its own.
    """
    with computing(), showing_progress():
        inputs = prepare(formulation, X, y, kernel, sample_weight, extras)
        data = inputs.data
        run = Run(inputs, Options(tol=tol))
        one_kernel = not _kernel_follows_rows(kernel, data)
        alone = one_kernel and rows_stand_alone(run.reduction)
        closed_form = alone and _is_linear_system(run.reduction)
        # Before the solve, so that a matrix that is too large is refused at once.
        shares = _own_shares(run.reduction) if closed_form else 1.0
        solution, optimum = conclude(run)
        X = checked_matrix(X, kernel=inputs.kernel)
        decisions = solution.decision_function(X, extras)
        predictions = solution.predict(X, extras)
        if closed_form:
            residual = run.reduction.simplified.row_losses.curvature * solution.pull[data.rows]
            g = solution.values[data.rows] + solution.b + residual * (1 - 1 / shares)
            decisions[data.rows] = formulation.decision(g, lambda: inputs.gram.diag)
            predictions = solution.predictor.outputs(decisions)
            refitted = data.rows[:0]
        elif alone and solution.b_interval[0] == solution.b_interval[1]:
            refitted = np.union1d(solution.support, solution.on_margin)
        else:  # Any row may move the kernel, the others' terms or an end of the range of b.
            refitted = data.rows
    if len(refitted):
        if optimum and not one_kernel:
            optimum = replace(optimum, values=None)
        weight = checked_weights(sample_weight, inputs.shape[0])
        problem = _Arguments(formulation, X, y, kernel, weight, extras)
        batches = np.array_split(refitted, -(-len(refitted) // BATCH))
        shared = SharedKernel(X, len(batches[0]) if one_kernel else 0, len(batches))
        work = partial(_refit, problem, shared, optimum, tol)
        done = parallel_map(work, batches, "leave-one-out", data.n < THREADED_ROWS)
        decisions[refitted], predictions[refitted] = zip(*chain(*done), strict=True)

    measure, error = _error(inputs, predictions[data.rows])
    return LeaveOneOut(decisions, predictions, measure, error, refitted, closed_form, solution)
