"""Coordinate descent, for where a slope costs far less than a row of the Hessian.

That is so for sparse features, and for a kernel whose points are shared by many variables, such as
ranked pairs or the classes of a row. Simplices are kept exactly, by steps in pairs.

The penalty on the coupling equalities is ½‖√ρ(Ex − e)‖², so √ρEᵀ joins A as further features. Their
entries of u, in the notation of `coordinate_steps`, hold the change in the multipliers.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from formulations.contract import Array
from svmqp.kernels.gram import row_norms2
from svmqp.problems.dual_form.dual import Dual
from svmqp.runtime.clock import Clock
from svmqp.solvers import costs
from svmqp.solvers.descent.accuracy import BLOCK_DEPTH, FLOAT32_ERROR, LEAST_CURVATURE
from svmqp.solvers.descent.coordinate_steps import (
    ColumnCache,
    SparseRows,
    Tiles,
    sweep,
    tiles_times,
    variable_records,
)
from svmqp.solvers.descent.neighbourhoods import Neighbourhoods
from svmqp.solvers.descent.shrinking import Active

WORK_FOR_SETUP = 2.0
"""A round's passes may cost this many times its preparation, which they then repay."""
WORK_FOR_SETUP_ON_FEATURES = 5.0
"""The same without a kernel, where passes gain more for their time than a new block does."""
LAZINESS = 0.3
"""A step that costs rows of K is taken only at this share of the last pass's worst violation."""
SLACK_PASSES = 8
"""Over the few variables that serve only equalities, before each update of y. Unless they have
settled, an update overshoots, and with many equalities the updates diverge."""

SETTLED = 0.05
"""The face is worth conjugate gradients once a round changes under this share of it."""
FORCING = 0.02
"""They lower their residual only this far, since the face may still be wrong."""
FACE_STEPS = 50
"""And they stop after so many steps, for the same reason."""
BACKTRACKING = (1, 0.5, 0.25, 0.1, 0.03)
"""The lengths of their step that are tried, since its projection on the box may not descend."""


class CoordinateBlock:
    """Some active variables, laid out for `sweep`. With no `indices`, it holds them all.

    The members of a simplex stand side by side as one group. Any other variable is a group alone.
    """

    def __init__(self, active: Active, penalty_root: Array, indices: Array | None) -> None:
        """`penalty_root` is √ρ for each coupling equality, and `indices` are among `active`."""
        self.source = active.dual
        self.penalty_root = penalty_root
        self.holds_all = indices is None
        self.indices = np.arange(active.dual.size) if indices is None else indices
        self.group_starts = np.arange(len(self.indices) + 1)
        if active.dual.simplices:
            order, self.group_starts = active.dual.simplices.take(self.indices).grouped()
            self.indices = self.indices[order]
        dual = active.dual
        if not np.array_equal(self.indices, np.arange(dual.size)):
            dual = dual.subset(self.indices)
        self.dual = dual
        is_slack = active.whole.essential[active.variables[self.indices]]
        self.slack_visits = np.tile(np.flatnonzero(is_slack[self.group_starts[:-1]]), SLACK_PASSES)

        self.equalities = sparse.csr_array(dual.E[active.whole.coupling].T * penalty_root)
        self.A = sparse.csr_array(dual.features() if active.by_features else dual.M.on_sites())
        self.equality_columns = slice(self.A.shape[1], None)
        if len(penalty_root):
            self.A = sparse.hstack([self.A, self.equalities], format="csr")
        self.rows = SparseRows.of(self.A)
        self.G = None if active.by_features else _kernel_tiles(dual, len(penalty_root))

        diagonal = dual.diagonal + row_norms2(self.equalities)
        self.diagonal = np.where(diagonal > 0, diagonal, LEAST_CURVATURE * active.stiffness)
        self.variables = variable_records(dual, self.diagonal)
        self.simplices = None
        if dual.simplices:
            self.simplices = self.group_starts, ColumnCache.empty(dual.size)

        self.setup_cost = costs.coordinate_setup(self.source.size, self.A.nnz)
        self.step_cost = 0.0
        if self.G:
            entries = len(self.G.entries) + len(self.source.M.sites) * self.A.shape[1]
            self.setup_cost += entries * self.source.gram.entry_cost
            self.step_cost = costs.coordinate_step(float(self.G.length.mean()))

    def serves(self, dual: Dual, penalty_root: Array) -> bool:
        """Whether it can be used again, for a round on this dual with this penalty."""
        same_penalty = np.array_equal(self.penalty_root, penalty_root)
        return self.holds_all and self.source is dual and same_penalty

    def G_times(self, v: Array) -> Array:
        """Gv. The scale of v is taken out, to be within the range of float32."""
        if self.G is None or not v.any():
            return v
        scale = np.abs(v).max()
        return np.asarray(scale * tiles_times(self.G, (v / scale).astype(self.G.entries.dtype)))


def _kernel_tiles(dual: Dual, equalities: int) -> Tiles:
    """G: the diagonal blocks of K on the points in use, and then the identity."""
    gram, points = dual.gram, dual.M.sites
    parts = [points[rows] for rows, _ in gram.diagonal_blocks(points, points)]
    blocks = [gram.block(part, part, np.float32).ravel() for part in parts]
    entries = np.concatenate([*blocks, np.ones(equalities, np.float32)])
    sizes = np.array([len(part) for part in parts] + [1] * equalities, np.intp)
    length = np.repeat(sizes, sizes)
    first = np.repeat(np.cumsum(sizes) - sizes, sizes)
    offset = np.cumsum(length) - length
    return Tiles(entries, *(indices.astype(np.uint64) for indices in (offset, first, length)))


class CoordinateDescent:
    """Takes the rounds of coordinate descent."""

    def __init__(self, active: Active, clock: Clock) -> None:
        self.active = active
        self.clock = clock
        self.random = np.random.default_rng(active.rounds)
        self.neighbourhoods = Neighbourhoods(active, self.random)
        self._block: CoordinateBlock | None = None

    def round(self, worst: float, goal: float, allowance: float) -> None:
        """Lower the violation from `worst` towards `goal`, on one block.

        A round is as long as its preparation warrants, whatever the `allowance`.
        """
        active = self.active
        _trade_between_twins(active)
        block = self._next_block(active.penalty_root(worst))
        x = active.x[block.indices]
        curvature = block.dual.curvature
        block.variables["rest"] = active.g[block.indices] - curvature * x
        # u is in multiples of `worst`, to be within the range of float32.
        u = np.zeros(block.A.shape[1], block.G.entries.dtype if block.G else float)

        block_goal = goal / 2
        if not block.holds_all:
            block_goal = max(block_goal, BLOCK_DEPTH * worst)
        reached = self._sweep(block, x, u, worst, block_goal)
        if not reached and not block.simplices:
            gradient = block.variables["rest"] + curvature * x + worst * (block.A @ u)
            new_x = self._face_step(block, x, gradient)
            u += block.G_times((new_x - x) @ block.A) / worst
            x = new_x
        self._move(block, x, u, worst)

    def _next_block(self, penalty_root: Array) -> CoordinateBlock:
        """The last block if it still serves, and otherwise a new one, whose cost is charged."""
        if self._block is None or not self._block.serves(self.active.dual, penalty_root):
            self._block = None  # Its tiles are freed before the next are made.
            self._block = CoordinateBlock(self.active, penalty_root, self.neighbourhoods.choose())
            self.active.cost += self._block.setup_cost
        return self._block

    def _sweep(self, block: CoordinateBlock, x: Array, u: Array, unit: float, goal: float) -> bool:
        """Make passes in random order, which update x and u. Returns whether they reach `goal`."""
        active = self.active
        multipliers = u[block.equality_columns]
        residual = block.penalty_root * active.imbalance[active.whole.coupling] / unit
        layout = block.rows, block.G, block.variables, block.simplices
        steepest = unit
        work = WORK_FOR_SETUP if block.G else WORK_FOR_SETUP_ON_FEATURES
        last_cost = active.cost + work * block.setup_cost
        while active.cost < last_cost and not self.clock.expired:
            multipliers += residual
            # A pass adds the residual's change to `multipliers`, so it is read off from there.
            residual -= multipliers
            order = self.random.permutation(len(block.group_starts) - 1)
            threshold = LAZINESS * steepest if block.G else 0.0
            steepest, steps = sweep(*layout, order, (x, u, unit), threshold)
            if len(block.slack_visits):
                sweep(*layout, block.slack_visits, (x, u, unit), 0.0)
            residual += multipliers

            self.clock.iterations += steps
            active.cost += costs.coordinate_pass(len(x), block.A.nnz) + steps * block.step_cost
            next_push = unit * np.abs(block.equalities @ residual).max(initial=0)
            if max(steepest, next_push) <= goal:
                return True
        return False

    def _face_step(self, block: CoordinateBlock, x: Array, gradient: Array) -> Array:
        """x after conjugate gradients on the free variables, if the passes changed few of them.

        This follows Moré and Toraldo (1991).
        """
        active, dual = self.active, block.dual
        was_free = dual.free(active.x[block.indices])
        free = dual.free(x)
        if np.count_nonzero(was_free != free) >= SETTLED * np.count_nonzero(free):
            return x
        A = block.A[free]
        transposed = A.T
        g = gradient[free]
        curvature = dual.curvature[free]
        # An entry of a tile costs a sixteenth of a sparse one.
        nonzeros = A.nnz + (len(block.G.entries) // 16 if block.G else 0)

        def hessian_times(step: Array) -> Array:
            active.cost += costs.iteration(2 * nonzeros, len(g))
            return np.asarray(A @ block.G_times(transposed @ step) + curvature * step)

        hessian = LinearOperator((len(g), len(g)), hessian_times, dtype=float)
        jacobi = sparse.diags_array(1 / block.diagonal[free])
        direction, _ = cg(hessian, -g, rtol=FORCING, maxiter=FACE_STEPS, M=jacobi)
        for length in BACKTRACKING:
            new_x = x.copy()
            new_x[free] = np.clip(x[free] + length * direction, dual.lower[free], dual.upper[free])
            step = (new_x - x)[free]
            if step @ (g + hessian_times(step) / 2) < 0:
                return new_x
        return x

    def _move(self, block: CoordinateBlock, x: Array, u: Array, unit: float) -> None:
        """Give the block's variables the values x, and bring y and g up to date."""
        active, coupling = self.active, self.active.whole.coupling
        step = x - active.x[block.indices]
        dy = block.penalty_root * (unit * u[block.equality_columns].astype(float))
        if block.G:
            squares = block.diagonal @ step**2
            active.add_rounding(FLOAT32_ERROR * np.sqrt(squares * active.whole.typical_diagonal))
        if block.holds_all:
            active.g[block.indices] += unit * (block.A @ u)
        else:
            active.g += active.dual.values(block.dual.M @ step, np.float32)
            active.g += dy @ active.dual.E[coupling]
        active.g[block.indices] += block.dual.curvature * step
        active.x[block.indices] = x
        active.y[coupling] += dy


def _trade_between_twins(active: Active) -> None:
    """Take exact steps on pairs of variables with equal rows, such as empty ones with either label.

    Their changes cancel in w, so single steps would need about C passes to go the same way.
    """
    if active.twins is None:
        return
    dual, x, g = active.dual, active.x, active.g
    up, down = _pair_twins(active.twins[active.variables], g)
    room_up = dual.upper[up] - x[up]
    room_down = x[down] - dual.lower[down]
    with np.errstate(divide="ignore", invalid="ignore"):
        wanted = (g[down] - g[up]) / (dual.curvature[up] + dual.curvature[down])
    step = np.minimum(wanted, np.minimum(room_up, room_down))
    step[~np.isfinite(step)] = 0
    x[up] = np.where(step == room_up, dual.upper[up], x[up] + step)
    x[down] = np.where(step == room_down, dual.lower[down], x[down] - step)
    g[up] += dual.curvature[up] * step
    g[down] -= dual.curvature[down] * step


def _pair_twins(group: Array, g: Array) -> tuple[Array, Array]:
    """Pair each group's lowest gradient with its highest, and so on inwards: (lows, highs)."""
    order = np.flatnonzero(group >= 0)
    order = order[np.lexsort((g[order], group[order]))]
    groups = group[order]
    first = np.searchsorted(groups, groups, "left")
    last = np.searchsorted(groups, groups, "right") - 1
    place = np.arange(len(order))
    mirror = first + last - place
    is_low = place < mirror
    return order[is_low], order[mirror[is_low]]
