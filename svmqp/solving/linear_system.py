"""The KKT conditions of a formulation with equalities only, as one linear system."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from formulations import Formulation
from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems.inputs import prepare
from svmqp.runtime.settings import require_memory
from svmqp.runtime.threads import computing
from svmqp.solving.model import Model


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
        dual = Model.of(inputs).dual
        program, n = dual.reduced, inputs.data.n
        if (
            np.isfinite([program.lower, program.upper]).any()
            or program.n_values != n
            or not program.ridge
        ):
            raise DeclarationError(
                f"{type(formulation).__name__} has an inequality, uses f.w or lacks f.norm2, so it "
                "has no bordered system in K. svmqp.problem gives its QP."
            )
        size = len(dual.columns) + program.terms.size
        require_memory(size, size, "The bordered system", "Use svmqp.solve, which does without it")
        A = program.terms.matrix(program.width)
        on_values, border = A[:, :n], -A[:, dual.columns].toarray()
        KA = (on_values @ inputs.gram.matrix()).T / program.ridge
        corner = on_values @ KA + np.diag(program.curvature)
    matrix = np.block([[np.zeros((len(dual.columns),) * 2), border.T], [border, corner]])
    rhs = np.concatenate([program.cost[dual.columns], program.terms.offset - program.cost[:n] @ KA])
    return LinearSystem(matrix, rhs)
