"""Solves problems on the same few rows as a `Family`, and gives each its `Solution`."""

from collections.abc import Sequence

import numpy as np

from formulations import Formulation
from svmqp.driver.functions import FittedFunction
from svmqp.driver.options import Options
from svmqp.driver.predictor import Predictor, as_fitted
from svmqp.driver.small.family import Family
from svmqp.driver.small.members import Members
from svmqp.driver.solution import Solution
from svmqp.problems.arguments.inputs import Inputs
from svmqp.runtime.clock import Deadline


def leaves_method_open(options: Options) -> bool:
    """Whether the options ask only for a certified optimum, and not for a way to reach it."""
    native = options.backend in ("auto", "native") and options.side == "auto"
    return native and options.polish and options.max_iter is None and options.warm_start is None


def small_solutions(
    inputs: Inputs, formulations: Sequence[Formulation], options: Options
) -> list[Solution | None]:
    """The solution under each formulation in the place of the inputs'; None where `Run` is needed.

    Call it inside `computing()`. The formulations must all be of the inputs' task.
    """
    family = None
    if leaves_method_open(options) and inputs.data.y.ndim == 1:
        members = Members.whole(inputs.data)
        family = Family.of(inputs, members, formulations, options.tol)
    if family is None:
        return [None] * len(formulations)
    deadline = None if options.time_limit is None else Deadline(options.time_limit)
    groups = None if inputs.classes is None else (inputs.data.y > 0).astype(np.intp)
    family.solve(deadline, groups)
    return [
        _solution(family, number, formulation) if family.steps[number] >= 0 else None
        for number, formulation in enumerate(formulations)
    ]


def _solution(family: Family, number: int, formulation: Formulation) -> Solution:
    """The solution of a certified problem that has all of the family's rows."""
    inputs = family.inputs
    data = inputs.data
    coef = family.coef[family.duals.span(number)]
    w = None
    if family.on_features:
        w = family.weights(slice(number, number + 1)).ravel()
    elif inputs.embedding.linear:
        w = np.asarray(coef @ data.X)
    b = float(family.b[number])
    f = FittedFunction.of(
        inputs.kernel,
        data.X,
        coef,
        b,
        rows=data.rows,
        n_rows=inputs.shape[0],
        w=w,
        rounding=inputs.embedding.rounding,
    )
    error = float(family.error[number])
    predictor = Predictor(as_fitted(formulation), f, {}, {}, inputs.classes, inputs.columns, error)
    return family.reports.solution(number, predictor)
