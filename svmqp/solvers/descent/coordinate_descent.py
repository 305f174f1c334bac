"""Coordinate descent, for where a slope costs far less than a row of the Hessian.

That is so for sparse features, and for a kernel whose points are shared by many variables, such as
ranked pairs or the classes of a row. Simplices are kept exactly, by steps in pairs.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from formulations.contract import Array
from svmqp.kernels.gram import row_norms2
from svmqp.problems.dual import Dual
from svmqp.runtime.clock import Clock
from svmqp.solvers.descent import tuning
from svmqp.solvers.descent.block import Block
from svmqp.solvers.descent.coordinate_steps import REST, Columns, Rows, Tiles, sweep, tiles_times
from svmqp.solvers.descent.copies import trade_between_copies
from svmqp.solvers.descent.neighbourhoods import Neighbourhoods
from svmqp.solvers.descent.shrinking import Active


class CoordinateDescent:
    def __init__(self, active: Active, clock: Clock) -> None:
        self.active, self.clock = active, clock
        self.random = np.random.default_rng(active.rounds)
        self.neighbourhoods = Neighbourhoods(active, self.random)
        self._prepared_for: tuple[Dual, bytes] | None = None

    def round(self, worst: float, goal: float, allowance: float) -> None:
        """Some passes over a block in random order, with the multipliers updated after each."""
        active, root = self.active, self.active.penalty(worst)
        trade_between_copies(active)
        if self._prepared_for != (active.dual, root.tobytes()):
            self._prepare(Block(active, root, self.neighbourhoods.choose()))
            self._prepared_for = (active.dual, root.tobytes()) if self.block.whole else None
        block, A, tiles = self.block, self.A, self.tiles
        x, curvature = active.x[block.variables], block.dual.curvature
        self.variables[:, REST] = active.g[block.variables] - curvature * x
        u = np.zeros(A.shape[1], tiles.entries.dtype if tiles else float)
        multipliers, residual = u[block.links], block.residual() / worst
        enough = goal / 2 if block.whole else max(goal / 2, tuning.BLOCK_DEPTH * worst)
        steepest, until = worst, active.cost + self.work
        problem = self.rows, tiles, self.variables, self.simplices
        while active.cost < until and not self.clock.expired:
            multipliers += residual
            residual -= multipliers
            order = self.random.permutation(len(block.groups) - 1)
            least = tuning.LAZINESS * steepest if tiles else 0.0
            steepest, steps = sweep(*problem, order, x, u, worst, least)
            residual += multipliers
            self.clock.iterations += steps
            active.cost += tuning.pass_cost(len(x), A.nnz) + steps * self.step_cost
            push = worst * np.abs(block.equalities @ residual).max(initial=0)
            if max(steepest, push) <= enough:
                break
        else:
            if not self.simplices:
                new = self._face_step(x, self.variables[:, REST] + curvature * x + worst * (A @ u))
                u += self._through((new - x) @ A) / worst
                x = new
        if tiles:
            length = self.diagonal @ (x - active.x[block.variables]) ** 2
            rounding = tuning.FLOAT32_ERROR * np.sqrt(length * active.whole.typical_diagonal)
            active.rounding = float(np.hypot(active.rounding, rounding))
        block.accept(x, worst * multipliers.astype(float), worst * (A @ u))

    def _prepare(self, block: Block) -> None:
        active, dual, part = self.active, self.active.dual, block.dual
        self.block, self.tiles, setup, self.step_cost = block, None, 0.0, 0.0
        self.entries = 0
        self.A = block.beside(part.features() if active.by_features else part.M.on_sites())
        if not active.by_features:
            self.tiles = _tiles(part, len(block.root))
            self.entries = len(self.tiles.entries)
            setup = (self.entries + len(dual.M.sites) * self.A.shape[1]) * dual.gram.entry_cost
            self.step_cost = tuning.row_cost(float(self.tiles.length.mean()))
        setup += tuning.round_cost(dual.size, self.A.nnz)
        active.cost += setup
        self.work, self.rows = tuning.WORK_FOR_SETUP * setup, Rows.of(self.A)
        diagonal, zeros = part.diagonal + row_norms2(block.equalities), np.zeros(part.size)
        self.diagonal = np.where(diagonal > 0, diagonal, tuning.LEAST_CURVATURE * active.stiffness)
        slope = part.simplices.slope if part.simplices else zeros
        self.variables = np.column_stack(
            [zeros, part.curvature, self.diagonal, part.lower, part.upper, slope]
        )
        pool, place = np.empty(tuning.POOL * part.size), np.append(np.full(part.size, -1), 0)
        self.simplices = part.simplices and (block.groups, Columns(pool, place))

    def _through(self, v: Array) -> Array:
        """Gv. Its scale is taken out, to be within the range of float32."""
        if not self.tiles or not (size := np.abs(v).max()):
            return v
        return np.asarray(
            size * tiles_times(self.tiles, (v / size).astype(self.tiles.entries.dtype))
        )

    def _face_step(self, x: Array, g: Array) -> Array:
        """Conjugate gradients on the free variables, once the passes change few of them (Moré and
        Toraldo, 1991)."""
        active, part = self.active, self.block.dual
        was_free, free = (part.free(at) for at in (active.x[self.block.variables], x))
        if np.count_nonzero(was_free != free) >= tuning.SETTLED * np.count_nonzero(free):
            return x
        A, g, curvature = self.A[free], g[free], part.curvature[free]
        transposed = A.T

        def times(step: Array) -> Array:
            active.cost += tuning.iteration_cost(A.nnz + self.entries // 16, len(g))
            return np.asarray(A @ self._through(transposed @ step) + curvature * step)

        H = LinearOperator((len(g), len(g)), times, dtype=float)
        M = sparse.diags_array(1 / self.diagonal[free])
        step, _ = cg(H, -g, rtol=tuning.FORCING, maxiter=tuning.FACE_STEPS, M=M)
        for length in tuning.BACKTRACKING:
            new = x.copy()
            new[free] = np.clip(x[free] + length * step, part.lower[free], part.upper[free])
            if (move := (new - x)[free]) @ (g + times(move) / 2) < 0:
                return new
        return x


def _tiles(dual: Dual, links: int) -> Tiles:
    """K on the points in use, and then the identity for the equalities."""
    gram, points = dual.gram, dual.M.sites
    parts = [points[own] for own, _ in gram.diagonal_blocks(points, points)]
    blocks = [gram.block(part, part, np.float32).ravel() for part in parts]
    sizes = np.array([len(part) for part in parts] + [1] * links, np.intp)
    count, first = np.repeat(sizes, sizes), np.repeat(np.cumsum(sizes) - sizes, sizes)
    entries = np.concatenate([*blocks, np.ones(links, np.float32)])
    return Tiles(entries, *(a.astype(np.uint64) for a in (np.cumsum(count) - count, first, count)))
