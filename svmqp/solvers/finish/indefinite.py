"""The finish for an indefinite kernel, which ends at a stationary point."""

from contextlib import suppress

import numpy as np
import scipy.linalg

from formulations.contract import Array
from svmqp.kernels.gram import dense
from svmqp.problems.iterate import Iterate
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import require_memory
from svmqp.runtime.waiting import interruptibly
from svmqp.solvers import tuning
from svmqp.solvers.finish.distance import Distance
from svmqp.solvers.finish.driver import finish, most_urgent, solve_on
from svmqp.solvers.finish.faces import CholeskyFace

CONCAVE = 1e-6
"""A negative curvature counts as this share of its size, so that the step runs on to a bound."""
ROUNDS, SPARE = 12, 64
"""Faces to try once the usual finish has stalled, and the settled variables that each holds."""


class SpectralFace(CholeskyFace):
    """Mends only the concave directions, at O(m³) a step. A ridge would slow the others too."""

    def solve(self, free: Array, B: Array, noise: Array) -> tuple[Array, None]:
        E = self.E[:, free]
        H = self.K[np.ix_(free, free)] + np.diag(self.dual.curvature[free])
        allowed = scipy.linalg.null_space(E)
        values, vectors = np.linalg.eigh(allowed.T @ H @ allowed)
        least = np.maximum(-CONCAVE * values, tuning.RANK * np.abs(H).max())
        concave = allowed @ vectors * np.sqrt(np.maximum(least - values, 0))
        H += concave @ concave.T + E.T @ E
        result = np.zeros_like(B)
        result[:, free] = np.linalg.lstsq(H, B[:, free].T, rcond=tuning.DENORMAL)[0].T
        return result, None


def finish_indefinite(iterate: Iterate, accuracy: float, clock: Clock) -> int:
    """The number of steps. A descent is sure to end only if the multipliers are boxed."""
    dual = iterate.dual
    if not dual.bounded:
        _go_to_saddle(iterate)
        return 1
    steps = finish(iterate, accuracy, clock).steps
    boxed = np.isfinite(dual.upper - dual.lower)[dual.M.in_kernel].all()
    for _ in range(ROUNDS if boxed else 0):
        if (distance := Distance(iterate, accuracy, afresh=True)).excess <= 1:
            break
        size = np.count_nonzero(iterate.free() | (distance.steepness > 0)) + SPARE
        chosen = most_urgent(iterate, distance, min(int(size), dual.size))
        face = SpectralFace(dual.subset(chosen, iterate.x), clock)
        steps += solve_on(face, chosen, iterate, distance, 20 * len(chosen))
    return steps


def _go_to_saddle(iterate: Iterate) -> None:
    """With no bounds there is one stationary point, and a descent would leave it."""
    dual, n = iterate.dual, iterate.dual.size
    require_memory(n, n, "Least squares with an indefinite kernel", "Use another kernel")
    H, E = dual.block(np.arange(n)) + np.diag(dual.curvature), dense(dual.E)
    system = np.block([[H, E.T], [E, np.zeros((len(E), len(E)))]])
    residual = np.append(iterate.gradient(), E @ iterate.x - dual.e)
    with suppress(np.linalg.LinAlgError):  # The certificate then fails, and says why.
        step = interruptibly(lambda: np.linalg.solve(system, residual), Clock(), n**3)
        iterate.jump(iterate.x - step[:n], iterate.y - step[n:])
