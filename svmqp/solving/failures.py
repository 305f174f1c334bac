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
    inputs = model.inputs
    if ray is not None:
        x = model.dual.merge.split(ray) if model.dual.merge else ray
        ray = model.dual.reduced.value_terms().adjoint(x / model.dual.scale, model.program.n_values)
        ray = ray[: inputs.data.n]
    error = own_explanation(model, ray)
    if error is None and report is None:
        assert ray is not None
        rows = inputs.data.rows[np.flatnonzero(ray)]
        which = f"on rows {np.array2string(rows, threshold=12)}" if len(rows) else "on its scalars"
        error = NoSolutionError(
            f"The primal is infeasible, to within rounding: the constraints {which} "
            "cannot all hold. Give them slacks.",
            rows=rows,
        )
    elif error is None and report and report.floor > 0.1 and not model.program.terms.offset.any():
        error = NotCertifiedError(
            "The solution cannot be certified: w = 0 to within rounding, and no constraint has a "
            "constant that would set a scale. Reward the margin more, or use a richer kernel. "
            "The best point found is this error's `best`."
        )
    elif error is None:
        assert report is not None
        error = NotCertifiedError(_why_not_certified(report))
    return error


def own_explanation(model: Model, ray: Array | None) -> InputError | None:
    """The formulation's, if it has one and the features that it may ask for are affordable."""
    inputs = model.inputs

    def features() -> Matrix:
        """Equal rows get equal features, which a factorisation gives only to within rounding."""
        factor, copies = inputs.gram.factor(), inputs.gram.copies
        return factor if copies is None else factor[copies]

    if (
        inputs.linear
        or ray is not None
        or (inputs.data.n <= 4000 and fits_memory(inputs.data.n, inputs.data.n))
    ):
        return inputs.formulation.explain(inputs.data, Failure(ray, features, inputs.linear))
    return None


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
