"""Names the cause of a solve that ended without a certificate."""

import numpy as np

from formulations import Failure
from formulations.contract import Array, Matrix
from formulations.errors import InputError, NoSolutionError
from svmqp.certificate.report import HIGHEST_FLOOR, KKTReport
from svmqp.errors import NotCertifiedError
from svmqp.runtime.settings import fits_memory
from svmqp.solving.model import Model


def cause(model: Model, report: KKTReport | None, ray: Array | None) -> InputError:
    """From the report of the best point, or from a ray of the dual. The formulation goes first."""
    task = model.task
    if ray is not None:
        x = model.dual.merge.split(ray) if model.dual.merge else ray
        ray = model.dual.reduced.value_terms().adjoint(x / model.dual.scale, model.program.n_values)
        ray = ray[: task.data.n]

    def features() -> Matrix:
        """Equal rows get equal features, which a factorisation gives only to within rounding."""
        factor, copies = task.gram.factor(), task.gram.copies
        return factor if copies is None else factor[copies]

    error = None
    if (
        task.linear
        or ray is not None
        or (task.data.n <= 4000 and fits_memory(task.data.n, task.data.n))
    ):
        error = task.formulation.explain(task.data, Failure(ray, features, task.linear))
    if error is None and report is None:
        assert ray is not None
        rows = task.data.rows[np.flatnonzero(ray)]
        error = NoSolutionError(
            "The primal is infeasible, to within rounding: the constraints on rows "
            f"{np.array2string(rows, threshold=12)} cannot all hold. Give them slacks.",
            rows=rows,
        )
    elif error is None:
        assert report is not None
        error = NotCertifiedError(_why_not_certified(report))
    return error


def _why_not_certified(report: KKTReport) -> str:
    worst = report.worst_condition
    reason = (
        f"rounding in float64 alone can reach {report.floor:.1e} of the margin here, because the "
        "terms of g(x) are so much larger than their sum"
        if report.floor > HIGHEST_FLOOR
        else f"{worst.name} of {worst.subject} stays at {worst.residual:.1e}"
    )
    return (
        f"The solution cannot be certified: {reason}. Standardise the features, or regularise more "
        "(a smaller C, a larger nu). The best point found is this error's `best`."
    )
