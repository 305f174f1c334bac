"""What the independent checks have in common, and the check of the kernel products.

An independent check compares something that the checker shares with the solvers against something
that it does not share. It adds a condition to the report, a *fault*, only if the two differ by
more than rounding.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from formulations.contract import Array
from svmqp.certificate.report import Condition
from svmqp.certificate.tolerances import (
    FOREIGN_EVALUATION,
    SAME_EVALUATION,
    SAMPLE_WORK,
    SAMPLED_ROWS,
)
from svmqp.kernels.functions import calls_function
from svmqp.kernels.gram import EPS
from svmqp.problems.declarations.declaration import Declaration
from svmqp.problems.general_form.problem import Point
from svmqp.problems.tolerances import TINY

KERNEL = "kernel products"
READING = "reading"
INTERVAL = "intercept interval"


def faults_beyond(name: str, subject: str, error: Any, allowed: Any, unit: Any) -> list[Condition]:
    """No fault if |error| ≤ allowed everywhere; otherwise one, with the worst |error| / unit."""
    within = np.abs(error) <= allowed
    if within.all():
        return []
    residuals = np.where(within, 0.0, np.abs(error) / (unit + TINY))
    return [Condition(name, subject, float(np.nan_to_num(residuals, nan=np.inf).max()), 0.0)]


def outright_fault(name: str, subject: str) -> Condition:
    """A fault that has no size, and fails at any tolerance."""
    return Condition(name, subject, np.inf, 0.0)


def only_worst(faults: Iterable[Condition]) -> list[Condition]:
    """A list of the worst fault; empty if there is none."""
    return sorted(faults, key=lambda fault: fault.residual)[-1:]


def kernel_faults(declaration: Declaration, point: Point, level: float) -> list[Condition]:
    """Compare the values on a few rows with the kernel's plain formula.

    That uses no cache and no compiled code. k(x, x) is compared too, if the declaration reads it. A
    clipped kernel has no formula, and is skipped. On a long path or search, the other rows' values
    come from the same cached kernel entries as the solvers'.

    tests/certificate/test_planted_faults.py plants a fault in each layer.
    """
    faults = []
    for function, placeholder, w in zip(
        declaration.problem.functions, declaration.placeholders, point.w, strict=True
    ):
        embedding = function.embedding
        coef = point.coef[function.values]
        support = np.flatnonzero(coef.any(axis=1))
        if embedding.repaired or (w is None and not len(support)):
            continue
        n_points, n_features = embedding.points.shape
        rows = _sampled_rows(n_points, len(support) * n_features)
        lengths = embedding.gram.lengths
        if w is None:
            plain = embedding.plain_entries(rows, support) @ coef[support]
            size = lengths[support] @ np.abs(coef[support])
        else:
            plain = embedding.points[rows] @ w
            size = np.linalg.norm(w, axis=0)

        few_digits = calls_function(embedding.kernel) or embedding.rounding > EPS
        allowed = (FOREIGN_EVALUATION if few_digits else SAME_EVALUATION) * lengths[rows]
        error = point.z[function.values[rows]] - plain
        faults += faults_beyond(KERNEL, function.name, error, allowed[:, None] * size, level)
        if placeholder.reads_diag:
            error = embedding.gram.diag[rows] - embedding.plain_entries(rows, rows).diagonal()
            subject = f"{function.name}.diag"
            faults += faults_beyond(KERNEL, subject, error, allowed * lengths[rows], level)
    return faults


def _sampled_rows(n_points: int, work_per_row: int) -> Array:
    """Evenly spaced rows, from the first to the last; more of them where each is cheap."""
    fewest, most = SAMPLED_ROWS
    affordable = int(SAMPLE_WORK / (work_per_row + 1))
    count = min(max(affordable, fewest), most)
    return np.arange(count) * (n_points - 1) // (count - 1)
