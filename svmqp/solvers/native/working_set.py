"""One round of the working-set method: choose a block, solve it, update the gradient."""

import numpy as np

from formulations.contract import Array
from svmqp.problems.dual import Form
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory
from svmqp.solvers.native import pair_steps
from svmqp.solvers.native.shrinking import Active

DEPTH = 1e-5
"""The reduction in violation that float32 can be trusted with."""
LARGEST_WHOLE = 4096


def step_cost(size: int) -> float:
    return 100 + size * (0.5 if size <= 2048 else 0.7)


def all_at_once(form: Form, size: int) -> bool:
    """Whether the matrix of this many variables costs less than a few rounds of blocks would."""
    return size <= 512 or size**2 * (form.gram.entry_cost + 0.3) <= 1.5e6


class WorkingSet:
    def __init__(self, active: Active, clock: Clock) -> None:
        self.active, self.clock = active, clock
        form = active.whole
        # Larger blocks need fewer rounds, until their own matrix costs as much as the update.
        self.size = int(np.clip(form.size // 6, 128, 1024))
        self.size = max(self.size, 16 * form.size // pair_steps.LARGEST_BLOCK + 64)
        self._kind: Array | None = None
        self._kinds = 1

    def round(self, worst: float, goal: float, allowance: float) -> None:
        active = self.active
        form, size = active.form, active.form.size
        # Hold the whole matrix once recomputing its rows has cost as much as it would.
        matrix_cost = size**2 * (min(form.gram.entry_cost, 3) + 0.3)
        spent = active.cost > matrix_cost and size <= LARGEST_WHOLE and fits_memory(size, size)
        if spent or all_at_once(form, size):
            steps = int(min(allowance, 8 * matrix_cost + 3e6) / step_cost(size)) + 1
            self._solve(np.arange(size), worst, max(min(goal / worst / 2, 0.1), DEPTH), 40, steps)
        else:
            self._solve(self._choose(worst), worst, 0.1, 2, 8 * self.size)

    def _classify(self) -> Array:
        """Variables are of one kind if their columns of E have the same signs."""
        E = self.active.whole.E[:4]
        signs = (3.0 ** np.arange(len(E)) @ (np.sign(E) + 1)).astype(np.intp)
        common = np.bincount(signs) > len(signs) / 1000 + 1
        self._kinds = int(np.clip(common.sum(), 1, 4))
        return np.asarray(((np.cumsum(common) - 1) % self._kinds).astype(np.int8)[signs])

    def _choose(self, worst: float) -> Array:
        """The free variables of the last block, and the steepest of the others."""
        if self._kind is None:
            self._kind = self._classify()
        active, form, half = self.active, self.active.form, self.size // 2
        kept = np.flatnonzero(active.recent)
        kept = kept[(form.lower[kept] < active.x[kept]) & (active.x[kept] < form.upper[kept])]
        if len(kept) > half:
            kept = kept[(np.arange(half) + 97 * active.rounds) % len(kept)]
        chosen = form.essential()
        chosen[kept] = True
        strata = (self.size - len(kept)) // (2 * self._kinds) - active.rounds % 3
        kind = self._kind[active.variables]
        pair_steps.select(
            active.g, active.x, form.lower, form.upper, kind, self._kinds, strata, worst, chosen
        )
        active.recent = chosen
        return np.flatnonzero(chosen)

    def _solve(self, block: Array, worst: float, depth: float, updates: int, steps: int) -> None:
        active, form = self.active, self.active.form
        root = active.penalty(worst)
        E = form.E.take(block, axis=1) * root[:, None]
        diag = form.diag[block] + np.einsum("kj,kj->j", E, E)
        scale = 1 / np.sqrt(np.where(diag > 0, diag, active.typical_curvature))
        x, curvature = active.x[block], form.curvature[block]
        variables = np.array(
            [x, active.g[block], form.lower[block], form.upper[block], curvature, scale]
        )
        Q, factor = form.block(block, np.float32), scale
        if Q.dtype != np.float32:
            Q, factor = (Q * scale * scale[:, None]).astype(np.float32), np.ones(len(block))
        prices = root * (form.E @ active.x - form.e)
        taken, rounding = pair_steps.solve_block(
            Q, factor, variables, E, prices, worst, depth, updates, self.clock.allow(steps)
        )

        step, dy = variables[0] - x, prices * root
        active.x[block] = variables[0]
        active.y += dy
        entries = len(block) ** 2
        if len(block) == form.size:
            active.g = variables[1]
        else:
            active.g += form.product(form.point[block], step * form.live[block], np.float32)
            active.g += np.dot(dy, form.E)
            active.g[block] += curvature * step
            entries += form.size * int(np.count_nonzero(step))
        self.clock.iterations += taken
        active.rounding = float(np.hypot(active.rounding, rounding))
        active.cost += 1e5 + entries * form.gram.entry_cost + taken * step_cost(len(block))
