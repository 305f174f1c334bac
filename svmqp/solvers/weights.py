"""Each function's w, on a factor of its K, as the variables that a general backend is given."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.problems.problem import Problem


def substitution(problem: Problem, factors: Sequence[Matrix]) -> Matrix:
    """It gives z from each w, output after output, followed by the entries of z past the values."""
    blocks, order = [], []
    for f, factor in zip(problem.functions, factors, strict=True):
        direct = sparse.eye_array(len(f.weights), factor.shape[1])
        blocks += [sparse.vstack([sparse.coo_array(factor), direct])] * f.values.shape[1]
        order.append(f.columns.ravel(order="F"))
    others = np.arange(problem.n_values, problem.width)
    whole = sparse.block_diag([*blocks, sparse.eye_array(len(others))], format="coo")
    place, shape = np.concatenate([*order, others]), (problem.width, whole.shape[1])
    return sparse.csr_array((whole.data, (place[whole.row], whole.col)), shape)


def weights_in(problem: Problem, factors: Sequence[Matrix], x: Array) -> list[Array]:
    """Each w, with a column for each output."""
    shapes = [
        (f.values.shape[1], own.shape[1]) for f, own in zip(problem.functions, factors, strict=True)
    ]
    parts = np.split(x, np.prod(shapes, axis=1).cumsum())
    return [part.reshape(shape).T for part, shape in zip(parts, shapes, strict=False)]
