"""Holds what the checker shares with the solvers to something that they do not share.

The reading is held to cvxpy's own evaluation of the declaration, and the kernel products to the
kernel's plain formula. A condition is reported only if they differ by more than rounding.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cvxpy as cp
import numpy as np

from formulations.contract import Array
from svmqp.certificate.report import Condition
from svmqp.certificate.tolerances import (
    FOREIGN_EVALUATION,
    SAME_EVALUATION,
    SAMPLE_WORK,
    SAMPLED_ROWS,
)
from svmqp.kernels.gram import dense
from svmqp.problems.declaration import Declaration
from svmqp.problems.problem import Point, Problem
from svmqp.problems.reading import Reading
from svmqp.problems.tolerances import TINY

KERNEL, READING = "kernel products", "reading"


def fault(name: str, subject: str, error: Any, allowed: Any, unit: Any) -> list[Condition]:
    beyond = np.where(np.abs(error) <= allowed, 0.0, np.abs(error) / (unit + TINY))
    worst = float(np.nan_to_num(beyond, nan=np.inf).max(initial=0))
    return [Condition(name, subject, worst, 0.0)] if worst else []


def kernel_faults(problem: Problem, point: Point, level: float) -> list[Condition]:
    found = []
    for function, w in zip(problem.functions, point.w, strict=True):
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
        precision = SAME_EVALUATION if embedding.kernel.positive else FOREIGN_EVALUATION
        error, allowed = (
            point.z[function.values[rows]] - plain,
            precision * lengths[rows, None] * size,
        )
        found += fault(KERNEL, function.name, error, allowed, level)
    return found


def reading_faults(
    declaration: Declaration, point: Point, norms: Sequence[float], dual_objective: float
) -> list[Condition]:
    reading, unknowns, problem = declaration.reading, declaration.placeholders, declaration.problem
    z = point.z.copy()
    if declaration.dual_columns is not None:
        z = np.zeros(reading.problem.width)
        z[declaration.dual_columns] = point.multipliers[: len(declaration.dual_columns)]
    for unknown, norm2 in zip(unknowns, norms, strict=True):
        if unknown.norm2.id in reading.columns:
            z[reading.columns[unknown.norm2.id].span] = norm2

    def tie(z: Array) -> None:
        """X·w may have been read as the values, and Σwⱼ² as ‖w‖²."""
        for function, unknown in zip(problem.functions, unknowns, strict=True):
            if len(function.weights):
                z[function.values] = function.embedding.points @ z[function.weights]
                if unknown.norm2.id in reading.columns:
                    z[reading.columns[unknown.norm2.id].span] = np.sum(z[function.weights] ** 2)

    found = misreadings(reading, z, tie)
    if declaration.dual_columns is not None:
        # The problem was turned round after it was read; both must describe this one dual.
        evaluate = _evaluator(reading, z)
        value, size = evaluate(reading.declared.objective.expr), _objective(reading, z)[1]
        found += fault(
            READING, "the dual", value - dual_objective, size * SAME_EVALUATION**0.5, size
        )
        for function, unknown in zip(problem.functions, unknowns, strict=True):
            coef, size = point.coef[function.values].ravel(order="F"), np.abs(z).max()
            error = _entries(evaluate(unknown.coefs[0])) - coef
            found += fault(READING, "coef", error, SAME_EVALUATION * size, np.abs(coef).max())
    return found


def misreadings(
    reading: Reading, z: Array, tie: Callable[[Array], None] = lambda z: None
) -> list[Condition]:
    """At z, and at a point around it, which shows a wrong slope where z is at a kink."""
    size = np.abs(z)
    for block in reading.columns.values():
        own = size[block.span]
        own[own == 0] = own.max(initial=0) or size.max() or 1.0
    probe = z + size * (4 * np.random.default_rng(0).random(len(z)) - 2)
    tie(probe)
    with np.errstate(all="ignore"):
        return list(_differences(reading, z)) or list(_differences(reading, probe))


def _differences(reading: Reading, z: Array) -> Iterator[Condition]:
    problem, declared, evaluate = reading.problem, reading.declared, _evaluator(reading, z)
    z, sizes = reading.with_atoms(z), problem.terms.magnitudes()
    residual = problem.terms(z)
    value, size = _objective(reading, z, residual)
    sign = -1.0 if isinstance(declared.objective, cp.Maximize) else 1.0
    error, expected = sign * evaluate(declared.objective.expr) - value, residual.copy()
    for constraint in declared.constraints:
        span, own = reading.rows[constraint.id].span, _entries(evaluate(constraint.expr))
        own = -own if isinstance(constraint, cp.NonNeg) else own
        expected[span] = np.where(own == -np.inf, residual[span], own)
        equality = isinstance(constraint, cp.constraints.Equality | cp.Zero)
        if (problem.lower[span] != (-np.inf if equality else 0)).any():
            yield Condition(READING, reading.rows[constraint.id].name, np.inf, 0.0)

    # An atom's rounding error follows the sizes of its argument's terms, and not its own size.
    gross = reading.with_atoms(np.abs(z), sizes)
    spread = sizes(np.abs(gross))
    yield from fault(
        READING, "objective", error, SAME_EVALUATION * _objective(reading, gross, spread)[1], size
    )
    yield from fault(READING, "constraints", expected - residual, SAME_EVALUATION * spread, spread)
    for variable in declared.variables() if reading.domains else ():
        blocks = reading.domains.get(variable.id, [])
        read = sum(np.maximum(residual[block.span], 0).sum() for block in blocks)
        stated = sum(np.maximum(evaluate(bound.expr), 0).sum() for bound in variable.domain)
        yield from fault(READING, variable.name(), read - stated, SAME_EVALUATION * stated, stated)


def _objective(reading: Reading, z: Array, residual: Array | None = None) -> tuple[float, float]:
    """As it was read, and the sum of the sizes of its parts."""
    problem = reading.problem
    residual, squared = problem.terms(z) if residual is None else residual, problem.curvature > 0
    squares = residual[squared] ** 2 @ ((problem.upper[squared] > 0) / problem.curvature[squared])
    norms = [ridge * z[reading.columns[key].start] for key, ridge in reading.ridges.items()]
    value = problem.cost @ z + problem.constant + (squares + sum(norms)) / 2
    size = (
        np.abs(problem.cost) @ np.abs(z)
        + abs(problem.constant)
        + (squares + np.abs(norms).sum()) / 2
    )
    return float(value), float(size)


def _entries(value: Any) -> Array:
    return np.ravel(dense(value), order="F")


def _evaluator(reading: Reading, z: Array) -> Callable[[Any], Any]:
    """By each atom's `numeric`, as `value` does it, but with no variable changed."""
    known: dict[int, Any] = {}
    columns: Mapping[int, Any] = reading.columns

    def evaluate(e: Any) -> Any:
        if id(e) not in known:
            if isinstance(e, cp.Variable):
                value = columns[e.id].of(z) if e.id in columns else np.zeros(e.shape)
            else:
                value = e.numeric([evaluate(part) for part in e.args]) if e.args else e.value
            known[id(e)] = e, value
        return known[id(e)][1]

    return evaluate
