"""Coordinate descent alone, for a dual on sparse features in which every variable has curvature.

That is the dual of a squared loss on text. It is strongly convex, so passes in random order
converge linearly (Hsieh et al., 2008), and mostly end before a finish could have been set up.

With A = [Z, √ρEᵀ] and u = (w, y/√ρ), the Lagrangian's gradient is curvature·x − target + Au. The
equalities are a penalty ½ρ‖Ex − e‖², as in `coordinate_descent`, and y is updated in each pass.
"""

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.kernels.gram import row_norms2
from svmqp.problems.dual_form.iterate import Iterate, violation
from svmqp.problems.tolerances import TINY
from svmqp.runtime.clock import Clock
from svmqp.solvers.descent.coordinate_steps import SparseRows, sweep, variable_records
from svmqp.solvers.descent.shrinking import COORDINATE_PENALTY

PASSES = 8
"""Of a round, which visits only the variables that are not held on a bound."""
FIRST_PASSES = 3
"""Of the first round, in which no variable is held yet."""
MOST_ROUNDS = 64
"""Where more would be needed, as under a large C, conjugate gradients and Newton's method win."""
TRIAL_ROUNDS = 4
"""The rate of convergence is that over so many rounds."""


@np.errstate(all="ignore")  # What overflows does not converge.
def descend_to_optimum(start: Iterate, accuracy: float, clock: Clock) -> Iterate | None:
    """A point whose relative violations are under `accuracy`; None if that would take too long."""
    passes = _Passes(start, clock)
    violations = [passes.measure()]
    while not violations[-1] <= accuracy:
        if clock.expired or not _will_reach(accuracy, violations):
            return None
        passes.round(PASSES if len(violations) > 1 else FIRST_PASSES)
        violations.append(passes.measure())
    return Iterate(start.dual, passes.x, passes.y)


def _will_reach(accuracy: float, violations: list[np.float64]) -> bool:
    """Whether the last rounds' rate would bring the violation to this within `MOST_ROUNDS`."""
    if len(violations) <= TRIAL_ROUNDS:
        return True
    rate = (violations[-1] / violations[-1 - TRIAL_ROUNDS]) ** (1 / TRIAL_ROUNDS)
    return bool(violations[-1] * rate ** (MOST_ROUNDS - len(violations)) <= accuracy)


class _Passes:
    """The point (x, u), laid out for `sweep`."""

    def __init__(self, start: Iterate, clock: Clock) -> None:
        assert start.w is not None
        self.dual = dual = start.dual
        self.clock = clock
        self.random = np.random.default_rng(0)
        self.root = np.sqrt(COORDINATE_PENALTY * dual.typical_diagonal) / dual.equation_sizes
        """√ρ for each equality."""
        equalities = sparse.csr_array(dual.E.T * self.root)
        self.A = sparse.hstack([dual.features(), equalities], format="csr")
        self.rows = SparseRows.of(self.A)
        self.variables = variable_records(dual, row_norms2(self.A) + dual.curvature)
        self.variables["rest"] = -dual.target
        self.x = start.x.copy()
        self.u = np.append(start.w, start.y / self.root)
        self.multipliers = self.u[len(start.w) :]
        """The part y/√ρ of u, as a view."""
        self.visited = np.arange(dual.size)
        self.residual = np.zeros(len(dual.e))
        """√ρ(Ex − e)."""

    @property
    def y(self) -> Array:
        return np.asarray(self.root * self.multipliers)

    def measure(self) -> np.float64:
        """Choose the next round's variables, and return the worst violation.

        That of a variable is relative to the level, and that of an equality to the largest term.
        """
        dual = self.dual
        gradient = self.A @ self.u + dual.curvature * self.x - dual.target
        violations = violation(gradient, self.x, dual.lower, dual.upper)
        self.visited = np.flatnonzero(dual.free(self.x) | (violations > 0))
        imbalance = dual.E @ self.x - dual.e
        self.residual = self.root * imbalance
        largest_terms = np.abs(self.x).max() * dual.equation_sizes + np.abs(dual.e) + TINY
        of_variables = violations.max() / dual.level(self.y)
        return np.float64(np.max(np.abs(imbalance) / largest_terms, initial=of_variables))

    def round(self, passes: int) -> None:
        """Make so many passes over the chosen variables, each in a new order."""
        # The powers of one permutation serve as well as new ones, which are slow to draw.
        permutation = self.random.permutation(len(self.visited))
        for _ in range(passes):
            self.multipliers += self.residual
            # A pass adds the residual's change to `multipliers`, so it is read off from there.
            self.residual -= self.multipliers
            self.visited = self.visited[permutation]
            point = self.x, self.u, 1.0
            _, steps = sweep(self.rows, None, self.variables, None, self.visited, point, 0.0)
            self.residual += self.multipliers
            if self.clock.expired_after(steps):
                return
