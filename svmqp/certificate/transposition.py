"""Holds the primal that was made from a declared dual to the reading of that dual."""

from collections.abc import Iterator

import numpy as np

from formulations.contract import Array
from svmqp.certificate.evaluation import Evaluation
from svmqp.certificate.independent import READING, fault
from svmqp.certificate.report import Condition
from svmqp.problems.declaration import Declaration
from svmqp.problems.tolerances import PROPORTIONAL


def transposition_faults(declaration: Declaration, columns: Array) -> Iterator[Condition]:
    """The primal's own dual must have the same bounds, objective, coef and equations."""
    primal, dual = declaration.problem, declaration.reading.problem
    n, length = primal.n_values, dual.terms.counts()
    inequality = (dual.upper > 0) & (dual.lower == 0)
    square = (dual.upper > 0) & (dual.curvature > 0)
    equality = (dual.lower < 0) & ~square
    slack = (inequality | square) & (length != 1)
    coupled = equality | slack

    rows, own, entries, offset = dual.terms.entries((inequality & ~slack)[dual.terms.rows])
    for side, ends in ((-1, primal.lower), (1, primal.upper)):
        limit, facing = np.full(dual.width, np.inf), side * entries > 0
        np.minimum.at(limit, own[facing], (-offset[rows] / np.abs(entries))[facing])
        slack_limit = np.where(square[slack] | (side < 0), np.inf, 0.0)
        if not np.array_equal(side * ends, np.append(limit[columns], slack_limit)):
            yield Condition(READING, "the dual's bounds", np.inf, 0.0)

    def differ(subject: str, error: Array, size: Array) -> list[Condition]:
        return fault(READING, f"the dual's {subject}", error, PROPORTIONAL * size, size)

    # Constants, slopes and squares each outweigh the others at one of these sizes of x.
    x, random, equations = np.zeros(dual.width), np.random.default_rng(0), []
    for scale in (0.0, 1.0, 1 / PROPORTIONAL):
        x[columns] = scale * random.normal(size=len(columns))
        residual, gross = dual.terms(x), dual.terms.magnitudes()(np.abs(x))
        multipliers = np.append(x[columns], residual[slack])
        gains = multipliers * (primal.terms.offset - primal.curvature * multipliers / 2)
        squares = residual[square] ** 2 / dual.curvature[square] / 2
        parts = np.concatenate([gains, dual.cost * x, squares, [primal.constant, dual.constant]])
        yield from differ("objective", parts.sum(), np.abs(parts).sum())

        gradient = primal.cost + primal.terms.adjoint(multipliers, primal.width)
        size = primal.terms.magnitudes().adjoint(np.abs(multipliers), primal.width)
        size += np.abs(primal.cost)
        cvxpy = Evaluation(declaration.reading, x)
        for f, K in zip(primal.functions, declaration.placeholders, strict=True):
            yield from cvxpy.faults("coef", K.coefs[0], -gradient[f.values].T.ravel() / f.ridge)
            # b's equation is Σcoef = constant, unless short ones such as coef = yα stand between.
            if len(f.intercept) and (length[equality] > 2).all():
                pull, b = gradient - primal.cost, f.intercept[0]
                yield from differ("intercept", pull[b] - pull[f.values].sum(axis=0), size[b])
        equations.append((gradient[n:], size[n:], (residual * equality)[coupled], gross[coupled]))

    # Stationarity in each free variable is one of the dual's equations, times a factor.
    far, far_size, far_residual, far_gross = equations[-1]
    for gradient, size, residual, gross in equations:
        error, unit = gradient * far_residual - far * residual, size * far_gross + far_size * gross
        yield from differ("equations", error, unit)
        yield from differ("equations", gradient * slack[coupled] + (far_size == 0) * gross, size)
