"""Declarations that are valid QPs, and yet surely not what their authors meant."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from math import prod
from types import FrameType
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.binary_operators import MulExpression
from cvxpy.expressions import expression as cvxpy_expression

from formulations import Data, InputError
from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems.affine import scatter
from svmqp.problems.inputs import Inputs
from svmqp.problems.problem import Problem
from svmqp.problems.tolerances import NEGLIGIBLE, PROPORTIONAL


@dataclass(frozen=True)
class WatchedData(Data):
    """Notes whether a declaration reads the rows' own weights, features or numbers."""

    reads: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, data: Data) -> "WatchedData":
        return cls(*(getattr(data, member.name) for member in fields(data)))

    def __getattribute__(self, name: str) -> Any:
        if name == "total":
            return float(super().__getattribute__("weight").sum())
        if name == "n":
            return len(super().__getattribute__("rows"))
        if name in ("weight", "X", "rows"):
            self.reads.add(name)
        return super().__getattribute__(name)


def star_products() -> int:
    """cvxpy's count of the times that it has taken `*` for `@`, in any thread."""
    return int(vars(cvxpy_expression)["__STAR_MATMUL_COUNT__"])


def require_no_star_between_vectors(name: str, call: Callable[[], object]) -> None:
    """NumPy takes `a * b` entry by entry, but cvxpy builds the very tree of `a @ b`.

    So the declaration is called again, under a hook that sees the operators of this thread alone.
    """
    star = inspect.unwrap(cp.Expression.__mul__).__code__
    shapes = []

    def note(frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and frame.f_code is star and type(result) is MulExpression:
            shapes.append([factor.shape for factor in result.args])

    previous = sys.getprofile()
    sys.setprofile(note)
    try:
        with suppress(ValueError):  # The product's shape may not fit what follows.
            call()
    finally:
        sys.setprofile(previous if callable(previous) else None)
    for left, right in shapes:
        if (len(left) == 1 or left == right) and prod(left) > 1:
            raise DeclarationError(
                f"{name} has * between arrays of the shapes {left} and {right}, which cvxpy takes "
                "for a matrix product. Write cp.multiply(a, b) to multiply entry by entry, or "
                "a @ b for the sum of the products."
            )


def require_an_output_per_target(inputs: Inputs, shape: tuple[int, ...]) -> None:
    formulation, y = inputs.formulation, inputs.data.y
    if y.ndim > 1 and not shape and not formulation.declares("evaluate"):
        raise InputError(
            f"y has shape {y.shape}, but {type(formulation).__name__} has one function. Give one "
            f"column of y, or declare it with f.outputs({y.shape[1]})."
        )


def require_no_accidental_broadcast(inputs: Inputs, problem: Problem) -> None:
    """A column beside a row makes n × n terms, in which each value meets every row's target or
    slack. Deliberate pairs differ: each of their terms has two values."""
    n, targets = problem.n_rows, inputs.data.y
    y = targets.reshape(n, -1)[:, 0]  # Of several outputs, the first stands for all.
    for block in problem.constraints:
        if block.size not in (n * n, n * targets.size) or n < 3:
            continue
        inside = np.zeros(problem.terms.size, bool)
        inside[block.start :][: n * n] = True
        terms, probe = problem.terms.only(inside), np.zeros(problem.width)
        probe[: problem.n_values] = np.random.default_rng(0).normal(size=problem.n_values)
        effect = terms._replace(offset=np.zeros(n * n))(probe).reshape(n, n)
        offset = terms.offset.reshape(n, n)
        # With as many levels or quantiles as rows, the other axis would not follow the rows.
        slack = any(
            np.isin(np.arange(own.start, own.span.stop), terms.columns).all()
            for own in problem.variables
            if own.size == n and own.start >= problem.n_values and not own.hidden
        )
        if _broadcast(effect, offset, y, slack) or _broadcast(effect.T, offset.T, y, slack):
            raise DeclarationError(
                f"In {type(inputs.formulation).__name__}, {block.name} has shape {block.shape}: "
                "each row's value meets every other row's target or slack, as when a column is "
                f"broadcast against a row. Give every per-row array the shape ({n},)."
            )


def _broadcast(effect: Array, offset: Array, y: Array, slack: bool) -> bool:
    """Whether each line of terms has one value, and runs over the targets or the slacks."""
    size = np.abs(effect)
    line, alike = size.max(axis=1).argmax(), np.ptp(size, axis=1).max() < PROPORTIONAL * size.max()
    return _follows(effect[line], y) or (alike and (slack or _follows(offset[line], y)))


def _follows(vector: Array, y: Array) -> bool:
    if not np.ptp(y) or np.ptp(vector) <= NEGLIGIBLE * np.abs(vector).max():
        return False
    return bool(abs(np.corrcoef(vector, y)[0, 1]) > 1 - PROPORTIONAL)


def require_plain_intercept(inputs: Inputs, problem: Problem) -> None:
    function, terms = problem.functions[0], problem.terms
    if inputs.formulation.declares("evaluate") or not len(function.intercept):
        return
    in_output, (rows, columns, entries, _) = np.zeros(problem.n_values), problem.value_terms
    in_output[function.values[:, 0]] = 1
    response = scatter(rows, entries * in_output[columns], terms.size)
    rows, _, own, _ = terms.entries(terms.columns == function.intercept[0, 0])
    moved = (np.abs(response) > NEGLIGIBLE * np.abs(response).max(initial=0))[rows]
    ratios = own[moved] / response[rows[moved]]
    alike = len(ratios) and np.ptp(ratios) <= PROPORTIONAL * abs(ratios[0])
    if alike and abs(ratios[0] - 1) > PROPORTIONAL:
        raise DeclarationError(
            f"The primal uses f.values + ({ratios[0]:g})·f.b, but predictions use f.values + f.b. "
            "Write it in that form; a threshold, as in f.values >= rho, is rho = -f.b."
        )
