"""A stationary point for an indefinite kernel, by Newton's method with a convexifying metric.

Each round adds the proximal term ½‖x − xₖ‖²_N on a working set, with N ⪰ 0 such that Q + N ⪰ 0. So
the objective never rises, and a fixed point is stationary. N is zero along the current face if Q is
convex there, so near a strict local minimum one round is exact.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from formulations.contract import Array
from svmqp.kernels.fused import LinearGram
from svmqp.kernels.gram import EPS, dense
from svmqp.problems.dual_form.coefficient_map import SelectionMap
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import require_memory
from svmqp.runtime.waiting import interruptibly
from svmqp.solvers.finish import settle
from svmqp.solvers.newton.optimality import Optimality
from svmqp.solvers.newton.working_sets import SPARE_VARIABLES, newton

MOST_ROUNDS = 100
"""A descent is sure to end only if the multipliers are boxed."""
CONCAVE = 1e-4
"""A negative curvature counts as this share of its size, so that the step runs on to a bound."""


def finish_indefinite(iterate: Iterate, accuracy: float, clock: Clock) -> int:
    """Move the iterate to a stationary point, and return the number of Newton steps taken."""
    if not iterate.dual.bounded:
        _go_to_saddle(iterate)
        return 1
    steps = 0
    previous = np.inf
    for _ in range(MOST_ROUNDS):
        optimality = Optimality(iterate, accuracy, afresh=True)
        if not (optimality.excess > 1 and optimality.noise.min() < optimality.level):
            break
        # Beyond the accuracy that was asked for, only quick progress is worth a round.
        worst = optimality.violations.max()
        if previous / 2 < worst <= accuracy * optimality.level:
            break
        previous = worst
        moving = iterate.free() | (optimality.violations > 0)
        distance = np.where(moving, 0, np.abs(optimality.gradient))
        variables = np.sort(np.argsort(distance)[: np.count_nonzero(moving) + SPARE_VARIABLES])
        model = _convex_model(iterate.subset(variables), clock)
        steps += newton(model, accuracy, clock).steps
        x = iterate.x.copy()
        x[variables] = model.x
        iterate.move(x)
        iterate.y = model.y
    settle(iterate, accuracy * iterate.level())
    return steps


def _convex_model(iterate: Iterate, clock: Clock) -> Iterate:
    """The iterate as a point of the convex dual that has the proximal term ½‖x − xₖ‖²_N added.

    That dual has a linear kernel, whose features are a root of Q + N.
    """
    dual, x = iterate.dual, iterate.x
    everything = np.arange(dual.size)
    require_memory(6 * dual.size, dual.size, "An indefinite kernel", "Use another kernel")
    Q = dual.block(everything) + np.diag(dual.curvature)
    E = dense(dual.E) / dual.equation_sizes[:, None]
    root = interruptibly(lambda: _convex_root(Q, E, iterate.free()), clock, dual.size**3)
    model = replace(
        dual,
        gram=LinearGram(root),
        M=SelectionMap(everything, np.ones(dual.size, bool), dual.size),
        m=-x,
        target=dual.target - iterate.values - dual.curvature * x,
        curvature=np.zeros(dual.size),
        kernel_diagonal=np.abs(dual.diagonal),
    )
    return Iterate(model, x, iterate.y)


def _convex_root(Q: Array, E: Array, free: Array) -> Array:
    """An L with LLᵀ ⪰ Q, and with equality along the face if Q is convex there.

    It is a block Cholesky factor with the face's directions first. Each of its two diagonal blocks
    has its negative eigenvalues raised.
    """
    least = len(Q) * EPS * np.abs(Q).max()

    def raised(block: Array) -> tuple[Array, Array]:
        values, vectors = np.linalg.eigh(block)
        return np.sqrt(np.maximum(values, -CONCAVE * values) + least), vectors

    constraints = E[:, free]
    rank = np.linalg.matrix_rank(constraints) if constraints.size else 0
    basis = np.eye(len(Q))
    basis[np.ix_(free, free)] = np.linalg.svd(constraints)[2].T
    on_face = np.zeros(len(Q), bool)
    on_face[np.flatnonzero(free)[rank:]] = True
    along = basis[:, on_face]
    across = basis[:, ~on_face]

    roots, vectors = raised(along.T @ Q @ along)
    coupling = across.T @ Q @ along @ vectors / roots
    first = along @ vectors * roots + across @ coupling
    roots, vectors = raised(across.T @ Q @ across - coupling @ coupling.T)
    return np.hstack([first, across @ vectors * roots])


def _go_to_saddle(iterate: Iterate) -> None:
    """Solve the linear KKT equations of a dual with no bounds, and move the iterate there.

    That is its one stationary point, which a descent would leave.
    """
    dual, n = iterate.dual, iterate.dual.size
    require_memory(n, n, "Least squares with an indefinite kernel", "Use another kernel")
    H = dual.block(np.arange(n)) + np.diag(dual.curvature)
    E = dense(dual.E)
    system = np.block([[H, E.T], [E, np.zeros((len(E), len(E)))]])
    residual = np.append(iterate.gradient(), E @ iterate.x - dual.e)
    with suppress(np.linalg.LinAlgError):  # The certificate then fails, and says why.
        step = interruptibly(lambda: np.linalg.solve(system, residual), Clock(), n**3)
        iterate.jump(iterate.x - step[:n], iterate.y - step[n:])
