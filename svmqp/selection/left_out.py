"""Exact leave-one-out, with no more solves than the problem needs.

- If the problem is one linear system, leaving row i out divides its residual by 1 − hᵢ, where hᵢ is
  its leverage. That needs no further solve.
- If each row's terms stand alone, a row with no multiplier can leave without moving the optimum.
  Only the others are solved for.
- Otherwise every row is.

Small problems are solved side by side. Any other convex one starts from the optimum on all rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import ceil
from typing import Any

import numpy as np
import scipy.linalg

from formulations import Data, Formulation, InputError, MultiLabel, Regression
from formulations.contract import Array, Matrix
from svmqp.driver.locality import rows_stand_alone
from svmqp.driver.nonconvex.concave_convex import ConcaveConvex, start_run
from svmqp.driver.options import Options
from svmqp.driver.run import Run
from svmqp.driver.small.family import Family, is_small
from svmqp.driver.small.members import Members
from svmqp.driver.small.solving import small_solutions
from svmqp.driver.solution import Solution
from svmqp.driver.warm_solver import conclude
from svmqp.driver.warm_start import WarmStart
from svmqp.estimators.base import THREADED_ROWS
from svmqp.estimators.parameters import nested_parameters, rebuilt
from svmqp.kernels.cholesky import factorise
from svmqp.kernels.functions import Kernel
from svmqp.kernels.gram import dense
from svmqp.kernels.shared_kernel import SharedKernel
from svmqp.kernels.stretches import Stretches
from svmqp.problems.arguments.inputs import Inputs, prepare
from svmqp.problems.arguments.validation import checked_extras, checked_matrix, checked_weights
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
    """Each row's decision value and prediction under the fit on all the other rows."""

    decisions: Array
    predictions: Array
    measure: str
    error: float
    """The weighted error rate, mean squared error, share of outliers or negated score."""
    refitted: Array
    """The rows that needed a solve of their own."""
    closed_form: bool
    solution: Solution
    """The solution on all rows."""

    def heading(self) -> list[str]:
        how = "in closed form" if self.closed_form else f"from {len(self.refitted)} further solves"
        return [f"Leave-one-out of {self.solution.formulation} with {self.solution.kernel}, {how}"]

    def records(self) -> list[dict[str, Any]]:
        return [{"rows": len(self.decisions), self.measure: self.error}]


@dataclass(frozen=True)
class _Arguments:
    """The arguments of `leave_one_out`, from which each further problem is made."""

    formulation: Formulation
    X: Any
    y: Any
    kernel: Any
    weight: Array
    extras: Mapping[str, Any] | None

    def without(self, rows: Any) -> Inputs:
        """The inputs of a solve, with weight zero on these rows."""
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
    """Whether each row's loss is one squared residual of g, as in a ridge regression.

    `rows_stand_alone` must hold already.
    """
    problem = reduction.simplified
    losses = problem.row_losses
    return bool(
        np.array_equal(losses.values, np.arange(problem.n_rows))
        and np.isinf([losses.lower, losses.upper]).all()
        and losses.curvature.all()
        and (reduction.dual.E == 1).all()
        and not reduction.inputs.formulation.declares("evaluate")
    )


def _residual_shares(reduction: Reduction) -> Array:
    """Compute 1 − hᵢ for each row, where hᵢ is its leverage.

    That is the share of a change in the row's target that stays in its residual.
    """
    gram = reduction.centred.functions[0].embedding.gram
    curvature = reduction.simplified.row_losses.curvature
    n = len(curvature)
    E = np.ones((len(reduction.dual.e), n))  # One row if there is an intercept, and else none.
    if gram.features is not None and gram.features.shape[1] < n / 2:
        return _shares_from_features(gram.features, curvature, E)
    require_memory(n, n, "Leave-one-out in closed form", "Use svmqp.search")
    return _shares_from_kernel(gram.matrix(), curvature, E)


def _shares_from_features(features: Matrix, curvature: Array, E: Array) -> Array:
    """Compute 1 − hᵢ = 1 − ‖Qᵢ‖² from a QR factorisation of the ridge regression's design:

        QR = [ D^(−½)Φ   D^(−½)Eᵀ ]
             [ I         0        ]

    Φ has the features, D is diag(curvature), and E is the intercept's row of ones, if there is one.
    """
    n, d = features.shape
    require_memory(n + d, d + 1, "Leave-one-out in closed form", "Use svmqp.search")
    design = np.hstack([dense(features), E.T]) / np.sqrt(curvature)[:, None]
    ridge = np.eye(d, design.shape[1])
    Q = np.linalg.qr(np.vstack([design, ridge])).Q[:n]
    return np.asarray(1 - np.einsum("ij,ij->i", Q, Q))


def _shares_from_kernel(K: Array, curvature: Array, E: Array) -> Array:
    """Compute 1 − hᵢ as the diagonal of D(H⁻¹ − H⁻¹Eᵀ(EH⁻¹Eᵀ)⁻¹EH⁻¹), where H = K + D.

    D is diag(curvature), and E is the intercept's row of ones, if there is one. K is overwritten.
    """
    H = K
    H[np.diag_indices(len(H))] += curvature
    if factorise(H, Clock()) < len(H):
        raise InputError("The system is singular to within rounding; regularise more.")
    # With H = RᵀR, the diagonal of H⁻¹ is the squared length of each row of R⁻¹.
    transposed, _ = scipy.linalg.lapack.dtrtri(H.T, lower=True, overwrite_c=True)
    R_inverse = np.triu(transposed.T)
    diagonal = np.einsum("ij,ij->i", R_inverse, R_inverse)
    for u in E @ R_inverse:
        diagonal -= (R_inverse @ u) ** 2 / (u @ u)
    return np.asarray(diagonal * curvature)


def _closed_form_values(reduction: Reduction, solution: Solution, shares: Array) -> Array:
    """Compute g at each row under the fit without it: target − residual/(1 − hᵢ).

    `shares` has 1 − hᵢ for each row of positive weight.
    """
    rows = reduction.inputs.data.rows
    residual = reduction.simplified.row_losses.curvature * solution.pull[rows]
    return np.asarray(solution.values[rows] + solution.b + residual * (1 - 1 / shares))


def _conclude(run: Run | ConcaveConvex) -> tuple[Solution, WarmStart | None]:
    """The solution, and a start for related problems if this one is convex."""
    return conclude(run) if isinstance(run, Run) else (run.solution(), None)


def _refit_as_family(
    inputs: Inputs, rows: Array, support: Array, tol: float
) -> tuple[Array, Array]:
    """Solve without each of `rows`, side by side, if these are small problems on one kernel.

    Returns those rows for which that is certified, and g at each under the fit without it.
    `support` is that of the fit on all rows.
    """
    data = inputs.data
    nothing = rows[:0], np.empty(0)
    small = is_small(data.n, len(rows), inputs.kernel)
    if not (small and data.n > 1 and data.y.ndim == 1 and len(rows)):
        return nothing
    left_out = data.rows.searchsorted(rows)
    others = np.arange(data.n - 1)
    kept = (others + (others >= left_out[:, None])).ravel()
    starts = np.arange(len(rows) + 1) * len(others)
    members = Members(starts, kept, data.y[kept], data.weight[kept])
    with computing():
        family = Family.of(inputs, members, [inputs.formulation], tol)
        if family is None:
            return nothing
        family.solve(None, likely=np.isin(data.rows, support))
        stretches = Stretches.of(left_out, np.arange(len(rows) + 1), kept, starts)
        g = inputs.gram.products(stretches, family.coef) + family.b
    certified = family.steps >= 0
    return rows[certified], g[certified]


def _refit_batch(
    arguments: _Arguments, shared: SharedKernel, optimum: WarmStart | None, tol: float, rows: Array
) -> list[tuple[Any, Any]]:
    """Solve without each of `rows` in turn, and return that row's decision value and prediction.

    Each solve is certified. Unless it is small, it starts from `optimum`, that of all rows.
    """
    results = []
    options = Options(tol=tol)
    with computing(), shared:
        whole = arguments.without([])
        extras = checked_extras(arguments.extras, len(arguments.weight))
        for row in rows:
            try:
                inputs = arguments.without(row)
                if inputs.data.k < whole.data.k:
                    raise InputError("Its class has no other row. Drop it, or merge that class.")
                (solution,) = small_solutions(inputs, [inputs.formulation], options)
                if solution is None:
                    inputs = inputs.with_gram(shared.serving(inputs.gram, inputs.data.rows))
                    start = optimum.kept(whole, inputs.data.rows) if optimum else None
                    solution, _ = _conclude(start_run(inputs, options, start=start))
            except InputError as error:
                error.args = (f"Without row {row}: {error}",)
                raise
            x = arguments.X[[row]]
            row_extras = {key: value[[row]] for key, value in extras.items()}
            decision = solution.decision_function(x, row_extras)[0]
            prediction = solution.predict(x, row_extras)[0]
            results.append((decision, prediction))
    return results


def _refit(
    arguments: _Arguments, rows: Array, optimum: WarmStart | None, one_kernel: bool, tol: float
) -> list[tuple[Any, Any]]:
    """Run `_refit_batch` on batches of the rows, in parallel.

    `one_kernel` says that the kernel is the same whichever row is left out, so they can share K.
    """
    if optimum and not one_kernel:
        optimum = replace(optimum, values=None)  # K·coef changes with the kernel.
    batches = np.array_split(rows, ceil(len(rows) / BATCH))
    solves_on_one_kernel = len(batches[0]) if one_kernel else 0
    shared = SharedKernel(arguments.X, solves_on_one_kernel, len(batches))
    work = partial(_refit_batch, arguments, shared, optimum, tol)
    brief = np.count_nonzero(arguments.weight) < THREADED_ROWS
    return list(chain(*parallel_map(work, batches, "leave-one-out", bool(brief))))


def _error(inputs: Inputs, predictions: Array) -> tuple[str, float]:
    """The name of the task's measure of error, and its weighted mean over the rows."""
    formulation = inputs.formulation
    data = inputs.data
    if isinstance(formulation, MultiLabel):
        measure = "share of wrong labels"
        losses = np.mean(predictions != (data.y > 0), axis=1)
    elif inputs.classes is not None:
        labels = inputs.classes[np.maximum(data.y, 0).astype(np.intp)]
        measure = "error rate"
        losses = predictions != labels
    elif not isinstance(formulation, Regression):
        measure = "share of outliers"
        losses = predictions < 0
    elif formulation.declares("score"):
        return "negated score", -float(formulation.score(data, predictions))
    else:
        residuals = predictions.reshape(data.n, -1) - data.y.reshape(data.n, -1)
        measure = "mean squared error"
        losses = np.mean(residuals**2, axis=1)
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
        run = start_run(inputs, Options(tol=tol))
        one_kernel = not _kernel_follows_rows(kernel, data)
        # The shortcuts are proved only for a convex problem whose rows stand alone.
        alone = None
        if isinstance(run, Run) and one_kernel and rows_stand_alone(run.reduction):
            alone = run.reduction
        # Before the solve, so that a matrix that is too large is refused at once.
        shares = _residual_shares(alone) if alone and _is_linear_system(alone) else None
        closed_form = shares is not None
        solution, optimum = _conclude(run)
        X = checked_matrix(X, kernel=inputs.kernel)
        decisions = solution.decision_function(X, extras)
        predictions = solution.predict(X, extras)
        if alone and shares is not None:
            g = _closed_form_values(alone, solution, shares)
            decisions[data.rows] = formulation.decision(g, lambda: inputs.gram.diag)
            predictions = solution.predictor.outputs(decisions)
            refitted = data.rows[:0]
        elif alone and solution.b_interval[0] == solution.b_interval[1]:
            refitted = np.union1d(solution.support, solution.on_margin)
        else:  # Any row may move the kernel, the others' terms or an end of the range of b.
            refitted = data.rows
    on_one_kernel = refitted if one_kernel else refitted[:0]
    done, g = _refit_as_family(inputs, on_one_kernel, solution.support, tol)
    if len(done):
        decisions[done] = g
        predictions[done] = solution.predictor.outputs(g)
    left = np.setdiff1d(refitted, done)
    if len(left):
        weight = checked_weights(sample_weight, inputs.shape[0])
        arguments = _Arguments(formulation, X, y, kernel, weight, extras)
        results = _refit(arguments, left, optimum, one_kernel, tol)
        decisions[left] = [decision for decision, _ in results]
        predictions[left] = [prediction for _, prediction in results]

    measure, error = _error(inputs, predictions[data.rows])
    return LeaveOneOut(decisions, predictions, measure, error, refitted, closed_form, solution)
