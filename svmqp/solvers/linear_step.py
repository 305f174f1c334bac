"""A Newton step where every variable is free and curved, with no n × n matrix."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.kernels.tuning import COSTLY
from svmqp.problems.dual import Dual
from svmqp.problems.iterate import Iterate
from svmqp.problems.tolerances import TINY
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory, settings
from svmqp.solvers import tuning
from svmqp.solvers.native.normal_equations import EliminatingSimplices, NormalEquations
from svmqp.solvers.native.suitability import affords_interior_point


class State(NamedTuple):
    """A point, or a step. Each part is linear in the others."""

    x: Array
    y: Array
    values: Array
    """MᵀKc."""
    w: Array
    """Empty unless the kernel is linear."""

    def plus(self, length: float, step: "State") -> "State":
        return State(*(own + length * change for own, change in zip(self, step, strict=True)))

    def norm2(self) -> float:
        """Of the w that a step adds."""
        return max(float(self.w @ self.w if len(self.w) else self.x @ self.values), 0.0)


class LinearStep:
    """With no kinks the model is linear: x + dx = slope − D·(H·dx + Eᵀdy) and E(x + dx) = e.

    For few features that is the normal equations. Otherwise they are those of a low-rank factor
    of H, and precondition conjugate gradients, so that no n × n matrix is needed.
    """

    def __init__(self, dual: Dual, typical: Array, budget: float = 0.0) -> None:
        """The first factor may take a `budget` of nanoseconds that no products have paid for."""
        self.dual, self.typical, self._spent, features = dual, typical, budget, dual.gram.features
        self._kind = EliminatingSimplices if dual.simplices else NormalEquations
        self.direct = features is not None and (
            not dual.M.in_kernel.any()
            or (affords_interior_point(dual) and features.shape[1] <= dual.size)
        )
        self.rank, self._H, self.rough, self.drift = 0, None, False, 0.0
        """While it is `rough`, products are in float32. Their errors add up to `drift`."""
        self._features = None if features is None or self.direct else dual.features()
        self._equations = self._kind(dual, None if self.direct else np.empty((dual.size, 0)))
        self._squares = dual.E * dual.E
        if self._features is not None:
            self._transposed = self._features.T  # SciPy would build it for each product.
            self._cost = tuning.iteration_cost(self._features.size, self._features.shape[1])
        elif not self.direct:
            self._cost = tuning.ROUND_COST + dual.size * len(dual.gram.diag) * dual.gram.entry_cost
            small = dual.size <= tuning.HELD_KERNEL or dual.gram.entry_cost >= COSTLY
            if small and fits_memory(dual.size, dual.size):
                self._H = dual.block(np.arange(dual.size))
                self._cost = tuning.ROUND_COST + dual.size**2 / 4
            self._spent += tuning.FIRST_PRODUCTS * self._cost
            self.rough = self._H is None

    def _times(self, x: Array) -> Array:
        self._spent += self._cost
        if self._features is not None:
            return np.asarray(self._features @ (self._transposed @ x))
        if self._H is not None:
            return np.asarray(self._H @ x)
        return self.dual.values(self.dual.M @ x, np.float32 if self.rough else np.float64)

    def _grow(self, clock: Clock) -> bool:
        """Raise the rank as far as the products since the last time would have paid for."""
        size, rank = self.dual.size, self.rank
        most = min(size, tuning.PRECONDITIONER_RANK, int(settings.memory_limit / 32 / size))
        while rank < most:
            more = min(max(2 * rank, tuning.FIRST_RANK), most)
            if tuning.low_rank_cost(size, more, self._features is not None) > self._spent:
                break
            rank = more
        if rank == self.rank:
            return False
        self.rank, self._spent = rank, 0.0
        self._equations = self._kind(self.dual, low_rank_factor(self.dual, rank, clock))
        return True

    def prepare(self, curvature: Array, clock: Clock) -> bool:
        """False if the system has overflowed."""
        if not self.direct:
            self._grow(clock)
        self._curvature, own = curvature, self._squares @ curvature
        damping = tuning.RANK * np.where(own > 0, own, self._squares @ self.typical) + TINY
        damping = damping[self.dual.coupling]
        return self._equations.factorise(curvature, np.append(np.zeros(self._equations.d), damping))

    def __call__(self, at: State, slope: Array, accuracy: float, clock: Clock) -> State:
        dual, D, equations, d = self.dual, self._curvature, self._equations, self._equations.d
        if self.direct:
            du = equations.solve(equations.imbalance(slope, np.append(at.w, at.y)))
            change = equations.times(du)
            return State(slope - at.x - D * change, du[d:], change - du[d:] @ dual.E, du[:d])

        right = equations.adjoint(slope - at.x)
        right[d:] = dual.E @ slope - dual.e
        du = equations.solve(right)
        change = equations.times(du)
        dx, dy = slope - at.x - D * change, du[d:]
        dv = self._times(dx)
        # D·g is the system's residual. No vector is ever divided by D, which may be zero.
        g, p, before = change - dv - dy @ dual.E, np.zeros(dual.size), np.inf
        for _ in range(tuning.CG_STEPS):
            clock.tick()
            du = equations.solve(equations.adjoint(D * g))
            z, dy, g = g - equations.times(du), dy + du[d:], g - du[d:] @ dual.E
            change = dv + dy @ dual.E
            if not g @ (D * g) > accuracy**2 * (dx @ dv + change @ (D * change)):
                break
            if self._grow(clock) and self.prepare(D, clock):
                return self(at, slope, accuracy, clock)
            if not (size := g @ (D * z)) > 0:
                break
            p, before = z + size / before * p, size
            product = self._times(direction := D * p)
            length = size / (direction @ (p + product))
            dx, dv, g = dx + length * direction, dv + length * product, g - length * (p + product)
        error = (
            (tuning.SINGLE if self.rough else EPS) * np.linalg.norm(dx) * dual.kernel_diagonal.max()
        )
        self.drift += error
        self.rough &= bool(error < tuning.ROUGH * np.abs(dv).max())
        if self._features is None:
            return State(dx, dy, dv, at.w)
        dw = self._transposed @ dx  # The values must be this w's, however much of dx cancels.
        return State(dx, dy, self._features @ dw, dw)


def solve_unbounded(iterate: Iterate, accuracy: float, clock: Clock, budget: float = 0.0) -> int:
    """Refine until the gradient is under `accuracy` times the level, or at rounding; the steps."""
    dual, give = iterate.dual, 1 / iterate.dual.curvature
    (method := LinearStep(dual, give, budget)).prepare(give, clock)
    # The errors of float32 must not drown the curvature.
    method.rough &= tuning.SINGLE * float(give @ dual.kernel_diagonal) < tuning.ROUGH
    for steps in range(tuning.CG_ROUNDS):
        x, y, w = iterate.x, iterate.y, np.empty(0) if iterate.w is None else iterate.w
        gradient, goal = iterate.gradient(), accuracy * dual.level(y)
        if steps and (np.abs(gradient) <= goal + iterate.rounding(goal)).all():
            return steps
        step = method(
            State(x, y, iterate.values, w), x - give * gradient, tuning.CG_ACCURACY, clock
        )
        iterate.move(x + step.x, None if iterate.w is None else step.w)
        iterate.y = y + step.y
    return tuning.CG_ROUNDS


def low_rank_factor(dual: Dual, rank: int, clock: Clock) -> Array:
    """Randomly pivoted Cholesky in blocks: pivots are drawn where K is least well explained."""
    columns, used = np.empty((rank, dual.size)), 0
    left, draw = dual.kernel_diagonal, np.random.default_rng(0)
    while used < rank and left.any():
        clock.tick()
        pivots = np.unique(draw.choice(dual.size, min(200, rank - used), p=left / left.sum()))
        rest = dual.block(pivots, others=np.arange(dual.size))
        rest -= columns[:used, pivots].T @ columns[:used]
        values, vectors = scipy.linalg.eigh(rest[:, pivots])
        if not (keep := values > tuning.RANK * dual.kernel_diagonal.max()).any():
            break
        new = columns[used : used + np.count_nonzero(keep)]
        new[:] = (vectors[:, keep] / np.sqrt(values[keep])).T @ rest
        left, used = np.maximum(left - np.einsum("kj,kj->j", new, new), 0), used + len(new)
    return columns[:used].T
