"""Holds what the checker shares with the solvers to something that they do not share.

Here, the kernel products are held to the kernel's plain formula. A condition of this sort is
reported only if the two differ by more than rounding.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from svmqp.certificate.report import Condition
from svmqp.certificate.tolerances import (
    FOREIGN_EVALUATION,
    SAME_EVALUATION,
    SAMPLE_WORK,
    SAMPLED_ROWS,
)
from svmqp.kernels.functions import calls_function
from svmqp.kernels.gram import EPS
from svmqp.problems.declaration import Declaration
from svmqp.problems.problem import Point
from svmqp.problems.tolerances import TINY

KERNEL, READING, INTERVAL = "kernel products", "reading", "intercept interval"


def fault(name: str, subject: str, error: Any, allowed: Any, unit: Any) -> list[Condition]:
    if (within := np.abs(error) <= allowed).all():
        return []
    beyond = np.where(within, 0.0, np.abs(error) / (unit + TINY))
    return [Condition(name, subject, float(np.nan_to_num(beyond, nan=np.inf).max()), 0.0)]


def worst(found: Iterable[Condition]) -> list[Condition]:
    return sorted(found, key=lambda condition: condition.residual)[-1:]


def kernel_faults(declaration: Declaration, point: Point, level: float) -> list[Condition]:
    found = []
    for function, unknown, w in zip(
        declaration.problem.functions, declaration.placeholders, point.w, strict=True
    ):
        embedding, coef = function.embedding, point.coef[function.values]
        used, (n, d) = np.flatnonzero(coef.any(axis=1)), embedding.points.shape
        if embedding.repaired or (w is None and not len(used)):
            continue
        count = min(max(int(SAMPLE_WORK / (len(used) * d + 1)), SAMPLED_ROWS[0]), SAMPLED_ROWS[1])
        rows, lengths = np.arange(count) * (n - 1) // (count - 1), embedding.gram.lengths
        if w is None:
            plain = embedding.plain_entries(rows, used) @ coef[used]
            size = lengths[used] @ np.abs(coef[used])
        else:
            plain, size = embedding.points[rows] @ w, np.linalg.norm(w, axis=0)
        rough = calls_function(embedding.kernel) or embedding.rounding > EPS
        allowed = (FOREIGN_EVALUATION if rough else SAME_EVALUATION) * lengths[rows]
        error = point.z[function.values[rows]] - plain
        found += fault(KERNEL, function.name, error, allowed[:, None] * size, level)
        if unknown.reads_diag:
            error = embedding.gram.diag[rows] - embedding.plain_entries(rows, rows).diagonal()
            found += fault(KERNEL, f"{function.name}.diag", error, allowed * lengths[rows], level)
    return found
