"""Proximal steps on the dual of a linear kernel, each solved by semismooth Newton in (w, y).

This is the way out where coordinate steps crawl: a large C, unscaled features, or no ridge at all.
With A = [Φ, Eᵀ] and r the equalities' residual, a step is

    Δx(u) = project(−s·(g + Au))    at the root of    u − r − AᵀΔx(u),

the gradient of a convex piecewise quadratic function (Li, Sun and Toh, 2018). The step sizes s, and
the penalty by which E is scaled, grow with the `boldness` from round to round.
"""

import numpy as np
from scipy import sparse

from formulations.contract import Array, Matrix
from svmqp.runtime.clock import Clock
from svmqp.solvers import tuning
from svmqp.solvers.native.block import Block
from svmqp.solvers.native.newton_system import NewtonSystem
from svmqp.solvers.native.shrinking import Active


class ProximalNewton:
    def __init__(self, active: Active, clock: Clock) -> None:
        self.active, self.clock, self.system = active, clock, NewtonSystem(clock)
        # Near the optimum, a bold step stays on one piece.
        nearness = active.whole.level(active.y) / active.worst()
        self.boldness = float(np.clip(tuning.BLOCK_DEPTH * nearness, *tuning.FIRST_BOLDNESS))

    def round(self, worst: float, goal: float, allowance: float) -> None:
        active, spent = self.active, self.system.cost
        block = Block(active, active.penalty(worst) * self.boldness**0.5)
        step = ProximalStep(block, self.boldness)
        taken, enough = 0, max(goal, tuning.ENOUGH_DEPTH * worst)
        while taken < tuning.NEWTON_STEPS and not step.is_solved(enough):
            self.clock.iterations += 1
            self.clock.tick()
            step.advance(self.system.solve(step.face(), step.shortfall))
            taken += 1
        passes = (3 * taken + tuning.WORK_FOR_SETUP) * tuning.pass_cost(len(step.h), step.A.nnz)
        active.cost += passes + self.system.cost - spent
        if taken == tuning.NEWTON_STEPS:
            self.boldness /= tuning.BOLDER**2
            return
        easy = (taken <= tuning.FEW_NEWTON_STEPS) + (3 * taken <= tuning.FEW_NEWTON_STEPS)
        self.boldness = min(self.boldness * tuning.BOLDER**easy, tuning.MOST_BOLDNESS)
        step.accept()


class ProximalStep:
    """h is g + Au, and `change` is Δx(u)."""

    def __init__(self, block: Block, boldness: float) -> None:
        active, part = block.active, block.dual
        self.block, self.A = block, block.beside(part.features())
        self.x, self.h = active.x[block.variables], active.g[block.variables]
        self.give = boldness / active.whole.typical_diagonal * _boost(self.A)
        self.sizes = 1 / (part.curvature + 1 / self.give)
        self.box = part.lower - self.x, part.upper - self.x
        self.u, self.residual = np.zeros((2, self.A.shape[1]))
        self.residual[block.links] = block.residual()
        self.change = self._project(self.h)

    def _project(self, h: Array) -> Array:
        if simplices := self.block.dual.simplices:
            return simplices.project(h, self.sizes, *self.box, self.block.groups)
        return np.asarray(np.clip(-self.sizes * h, *self.box))

    def is_solved(self, enough: float) -> bool:
        self.shortfall = self.residual + self.change @ self.A - self.u
        error, left = np.abs([self.A @ self.shortfall, self.change / self.give]).max(1, initial=0)
        return bool(error <= tuning.INEXACTNESS * max(left, enough))

    def face(self) -> Matrix:
        """G, such that the Hessian is I + GᵀG."""
        free = (self.box[0] < self.change) & (self.change < self.box[1])
        if simplices := self.block.dual.simplices:
            row = simplices.row + 1
            free &= (row == 0) | (np.bincount(row, free)[row] > 1)
        root = np.sqrt(self.sizes[free])
        G = sparse.diags_array(root) @ self.A[free]
        if not simplices:
            return G
        normal, row = simplices.slope[free] * root, row[free]
        normal /= np.sqrt(np.bincount(row, normal**2)[row] + (row == 0))
        shape = len(row), len(simplices.rows) + 1
        normals = sparse.csr_array((normal, row, np.arange(len(row) + 1)), shape)
        return G - normals @ (normals.T.tocsr() @ G)

    def advance(self, du: Array) -> None:
        """Along du, the slope is increasing and piecewise linear: go to its zero."""
        dh, descent = self.A @ du, du @ self.shortfall
        short, long, length = (0.0, -descent), (1.0, 0.0), 1.0
        for _ in range(tuning.NEWTON_STEPS):
            u, h = self.u + length * du, self.h + length * dh
            change = self._project(h)
            slope = length * (du @ du) - descent - dh @ (change - self.change)
            if abs(slope) <= tuning.SUFFICIENT_SLOPE * descent or (slope <= 0 and length == 1):
                break
            short, long = ((length, slope), long) if slope < 0 else (short, (length, slope))
            share = np.clip(short[1] / (short[1] - long[1]), 0.1, 0.9)
            length = short[0] + share * (long[0] - short[0])
        self.u, self.h, self.change = u, h, change

    def accept(self) -> None:
        block, on_bounds = self.block, [self.change == end for end in self.box]
        x = np.select(on_bounds, [block.dual.lower, block.dual.upper], self.x + self.change)
        u = (x - self.x) @ self.A
        u[block.links] = self.u[block.links]
        block.accept(x, u[block.links], self.A @ u)


def _boost(A: Matrix) -> Array:
    """A variable on one column alone, as for |wⱼ|, weighs as much there as all the others do."""
    boost, lone = np.ones(A.shape[0]), np.flatnonzero(np.diff(A.indptr) == 1)
    lone = lone[A.data[A.indptr[lone]] != 0]
    entry = A.indptr[lone]
    boost[lone] = np.bincount(A.indices, A.data**2)[A.indices[entry]] / A.data[entry] ** 2
    return boost
