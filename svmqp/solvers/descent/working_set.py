"""One round of the working-set method: choose a block, solve it, update the gradient."""

import numpy as np

from formulations.contract import Array
from svmqp.problems.dual import Dual
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory
from svmqp.solvers.descent import pair_steps, tuning
from svmqp.solvers.descent.shrinking import Active


def all_at_once(dual: Dual, size: int) -> bool:
    """Whether the matrix of this many variables costs less than a few rounds of blocks would."""
    return (
        size <= tuning.SMALL
        or size**2 * (dual.gram.entry_cost + tuning.WRITE_COST) <= tuning.WHOLE_MATRIX_COST
    )


class WorkingSet:
    def __init__(self, active: Active, clock: Clock) -> None:
        self.active, self.clock = active, clock
        dual = active.whole
        self.size = int(np.clip(dual.size * tuning.BLOCK_SHARE, *tuning.BLOCK_SIZES))
        self.size = max(self.size, 16 * dual.size // pair_steps.LARGEST_BLOCK + 64)

    def round(self, worst: float, goal: float, allowance: float) -> None:
        active = self.active
        dual, size = active.dual, active.dual.size
        # Hold the whole matrix once recomputing its rows has cost as much as it would.
        matrix_cost = size**2 * (min(dual.gram.entry_cost, 3) + tuning.WRITE_COST)
        spent = (
            active.cost > matrix_cost * tuning.WHOLE_OVERHEAD
            and size <= tuning.LARGEST_WHOLE
            and fits_memory(size, size)
        )
        if spent or all_at_once(dual, size):
            steps = (
                int(min(allowance, 8 * matrix_cost + tuning.PATIENCE) / tuning.step_cost(size)) + 1
            )
            depth = max(min(goal / worst / 2, tuning.BLOCK_DEPTH), tuning.DEPTH)
            self._solve(np.arange(size), worst, depth, tuning.WHOLE_UPDATES, steps)
        else:
            block, steps = self._choose(worst), tuning.BLOCK_STEPS * self.size
            self._solve(block, worst, tuning.BLOCK_DEPTH, tuning.BLOCK_UPDATES, steps)

    def _choose(self, worst: float) -> Array:
        """The free variables of the last block, and the steepest of the others."""
        active, dual, half = self.active, self.active.dual, self.size // 2
        kept = np.flatnonzero(active.recent)
        kept = kept[(dual.lower[kept] < active.x[kept]) & (active.x[kept] < dual.upper[kept])]
        if len(kept) > half:
            kept = kept[(np.arange(half) + 97 * active.rounds) % len(kept)]
        chosen = dual.essential.copy()
        chosen[kept] = True
        kind, kinds = active.kinds
        strata = (self.size - len(kept)) // (2 * kinds) - active.rounds % 3
        box, scores = (active.x, dual.lower, dual.upper), np.empty((2, strata), np.int32)
        pair_steps.select(active.g, *box, kind[active.variables], kinds, worst, chosen, *scores)
        active.recent = chosen
        return np.flatnonzero(chosen)

    def _solve(self, block: Array, worst: float, depth: float, updates: int, steps: int) -> None:
        active, dual = self.active, self.active.dual
        root = active.penalty(worst)
        E = dual.E.take(block, axis=1) * root[:, None]
        diag = dual.diagonal[block] + np.einsum("kj,kj->j", E, E)
        x, curvature = active.x[block], dual.curvature[block]
        box = dual.lower[block], dual.upper[block]
        diag = np.where(diag > 0, diag, active.stiffness)
        variables = np.array([x, active.g[block], *box, curvature, diag])
        multipliers = root * active.imbalance
        K, starts = dual.block(block, np.float32).ravel(), np.array([0, len(block)])
        aims = np.array([[worst], [depth], [self.clock.allow(steps)]])
        outcome = pair_steps.solve_blocks(K, starts, variables, E, multipliers[None], aims, updates)
        taken, rounding = (own.item() for own in outcome)

        step, dy = variables[0] - x, multipliers * root
        active.x[block] = variables[0]
        active.y += dy
        entries = len(block) ** 2
        if len(block) == dual.size:
            active.g = variables[1]
        else:
            active.g += dual.values(dual.M.take(block) @ step, np.float32)
            active.g += np.dot(dy, dual.E)
            active.g[block] += curvature * step
            entries += dual.size * int(np.count_nonzero(step))
        self.clock.iterations += taken
        active.rounding = float(np.hypot(active.rounding, rounding))
        active.cost += (
            tuning.ROUND_COST
            + entries * dual.gram.entry_cost
            + taken * tuning.step_cost(len(block))
        )
