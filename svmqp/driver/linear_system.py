"""The KKT conditions of a formulation with equalities only, as one linear system."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from formulations import Formulation
from formulations.contract import Array
from svmqp.certificate.convexity import convexity
from svmqp.errors import DeclarationError
from svmqp.problems.declaration import declare
from svmqp.problems.inputs import prepare
from svmqp.problems.problem import Problem
from svmqp.reductions.chain import centring, simplification
from svmqp.runtime.settings import require_memory
from svmqp.runtime.threads import computing


class LinearSystem(NamedTuple):
    """matrix @ [scalars such as b, multipliers] = rhs."""

    matrix: Array
    rhs: Array


def linear_system(
    formulation: Formulation,
    X: Any,
    y: Any = None,
    kernel: Any = None,
    sample_weight: Any = None,
    extras: Mapping[str, Any] | None = None,
) -> LinearSystem:
    """The bordered system. For `LeastSquares` it is Suykens and Vandewalle's:

        [ 0   yᵀ               ] [ b ]   [ 0 ]
        [ y   yyᵀ∘K + diag(1/C) ] [ α ] = [ 1 ]

    Rows of weight zero are left out.
    """
    with computing():
        inputs = prepare(formulation, X, y, kernel, sample_weight, extras)
        problem: Problem = simplification(declare(inputs).problem).reduced
        functions, free = problem.functions, problem.free_columns
        if (
            not problem.is_qp
            or np.isfinite([problem.lower, problem.upper]).any()
            or any(len(f.weights) or not f.ridge for f in functions)
        ):
            raise DeclarationError(
                f"{type(formulation).__name__} has an inequality, a smooth loss or a cone, uses "
                "f.w or lacks f.norm2, so it has no bordered system in K. svmqp.problem "
                "states it."
            )
        convexity(inputs, problem, centring(problem).reduced)
        size = len(free) + problem.terms.size
        require_memory(size, size, "The bordered system", "Use svmqp.solve, which does without it")
        A, corner = problem.terms.matrix(problem.width), np.diag(problem.curvature)
        border, rhs = -A[:, free].toarray(), problem.terms.offset.copy()
        for function in functions:
            K = function.embedding.gram.matrix() / function.ridge
            for values in function.values.T:
                KA = (A[:, values] @ K).T
                corner += A[:, values] @ KA
                rhs -= problem.cost[values] @ KA
    matrix = np.block([[np.zeros((len(free),) * 2), border.T], [border, corner]])
    return LinearSystem(matrix, np.concatenate([problem.cost[free], rhs]))
