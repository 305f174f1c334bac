"""Names the cause of a solve that ended without a certificate. The formulation goes first."""

import numpy as np

from formulations import Failure
from formulations.contract import Array, Matrix
from formulations.errors import InputError, NoSolutionError
from svmqp.certificate.independent import INTERVAL, KERNEL, READING
from svmqp.certificate.report import HIGHEST_FLOOR, INDEFINITE, KKTReport
from svmqp.errors import NotCertifiedError
from svmqp.problems.embedding import VERIFIED_ROWS
from svmqp.problems.iterate import Iterate
from svmqp.problems.problem import Problem
from svmqp.reductions.chain import Reduction
from svmqp.runtime.settings import fits_memory
from svmqp.solvers.attainment import has_faded
from svmqp.solvers.general.rays import NOT_ATTAINED
from svmqp.solvers.newton.rays import Infeasible, Unbounded

NO_SCALE = 0.1
"""With no constants, a rounding floor this high means that w itself is rounding error."""
LARGEST_EXPONENT = 36.0
"""Past e to this power, a term of size 1 is lost in rounding."""
_OWN_FAULTS = {
    READING: "its reading of the declaration differs from cvxpy's evaluation, in {}. Write that "
    "part with other atoms",
    KERNEL: "its kernel products for {} differ from the kernel's formula. See that a kernel of "
    "your own always gives the same values, or pass the matrix with svmqp.Precomputed()",
    INTERVAL: "the range that it found for {} is not the optimal one. Use polish=False",
}


def own_explanation(reduction: Reduction, ray: Array | None) -> InputError | None:
    """The formulation's, if it has one and the features that it may ask for are affordable."""
    inputs, n = reduction.inputs, reduction.inputs.data.n

    def features() -> Matrix:
        """Equal rows get equal features, which a factorisation gives only to within rounding."""
        factor, copies = inputs.gram.factor(), inputs.gram.copies
        return factor if copies is None else factor[copies]

    failure = Failure(ray, features, inputs.embedding.linear)
    affordable = failure.linear or ray is not None or (n <= VERIFIED_ROWS and fits_memory(n, n))
    return reduction.declaration.described_by.explain(inputs.data, failure) if affordable else None


def no_optimum(reduction: Reduction, failure: Unbounded | Infeasible) -> InputError:
    if isinstance(failure, Infeasible):
        return NoSolutionError(
            "The dual is infeasible: no multipliers within their bounds meet its equalities, so "
            "the primal is unbounded. Check the costs of its free variables, and that each slack "
            "has a sign, as in xi >= 0."
        )
    dual, problem, data = reduction.dual, reduction.simplified, reduction.inputs.data
    far, origin = (
        reduction.simplified_point(Iterate(dual, x, np.zeros(len(dual.e)))).coef
        for x in (failure.ray, 0 * failure.ray)
    )
    ray = (far - origin)[problem.model_values]
    rows = data.rows[ray.any(axis=1)]
    which = f"on rows {np.array2string(rows, threshold=12)}" if len(rows) else "on its scalars"
    return own_explanation(
        reduction, ray.reshape(-1, *problem.functions[0].shape)
    ) or NoSolutionError(
        f"The primal is infeasible, to within rounding: the constraints {which} cannot all hold. "
        "Give them slacks.",
        rows=rows,
    )


def _outside_range(problem: Problem, z: Array) -> str:
    residual = problem.terms(z)
    for loss, terms, _ in problem.curves:
        if loss and loss.steep > 0 and (largest := residual[terms].max()) > LARGEST_EXPONENT:
            return (
                f"exp overflows the digits of float64, as its argument reaches {largest:.3g}. "
                "Scale that argument, or use cp.logistic or cp.log_sum_exp"
            )
        if loss and loss.steep < 0 and (least := residual[terms].min()) <= 0:
            return (
                f"the argument of inv_pos or a power stays at {least:.3g}, and no point seems to "
                "make it positive on every row. Add a slack to it"
            )
    return ""


def not_certified(reduction: Reduction, report: KKTReport, z: Array) -> InputError:
    worst = report.worst_condition
    rescale = "Standardise the features"
    if reduction.inputs.embedding.precomputed:
        rescale = "Normalise the matrix to K[i, j] / sqrt(K[i, i] * K[j, j])"
    remedy = f"{rescale}, or regularise more (a smaller C, a larger nu)"
    if own := next((c for c in report.failures if c.name in _OWN_FAULTS), None):
        reason = "svmqp found a fault in its own work: " + _OWN_FAULTS[own.name].format(own.subject)
    elif report.convexity == INDEFINITE:
        reason = (
            "the kernel is indefinite, and the descent reached no stationary point with a margin. "
            f'{rescale}, use a smaller C or gamma, or pass indefinite="clip"'
        )
    elif error := own_explanation(reduction, None):
        return error
    elif has_faded(reduction.declaration.problem, z):
        return NoSolutionError(NOT_ATTAINED)
    elif outside := _outside_range(reduction.declaration.problem, z):
        reason = outside
    elif report.floor > NO_SCALE and not reduction.declaration.problem.terms.offset.any():
        reason = (
            "w = 0 to within rounding, and no constraint has a constant that would set a scale. "
            "Reward the margin more, or use a richer kernel"
        )
    elif report.floor > HIGHEST_FLOOR:
        reason = (
            f"rounding in float64 alone can reach {report.floor:.1e} of the margin here, because "
            f"the terms of g(x) are so much larger than their sum. {remedy}"
        )
    else:
        reason = f"{worst.name} of {worst.subject} stays at {worst.residual:.1e}. {remedy}"
    return NotCertifiedError(
        f"The solution cannot be certified: {reason}. The best point found is this error's `best`."
    )
