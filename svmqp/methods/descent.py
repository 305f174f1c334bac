"""Working-set descent in float32, from and to an exact gradient.

A call improves the point by up to five digits, and its errors are relative to its own step. So
calling it again refines the result, as in mixed-precision iterative refinement.

The equalities enter by the method of multipliers, which works for any number of them.
"""

import math

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.duality.form import Form
from svmqp.methods import loops
from svmqp.methods.iterate import Iterate, violation
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory

BLOCK = 512
"""Its float32 matrix stays in a core's own cache."""
SMALL = 768
"""Up to this size, one block holds all the variables."""
DEPTH = 1e-5
"""The reduction in violation that float32 can be trusted with."""


class _Active:
    """The variables that have not been shrunk away. Costs are modelled nanoseconds, not measured
    ones, so that the same input always takes the same path."""

    def __init__(self, iterate: Iterate, clock: Clock) -> None:
        self.clock, self.form = clock, iterate.form
        self.everything, self.y = iterate.x.copy(), iterate.y.copy()
        self.variables = np.arange(self.form.size)
        self.x, self.g = iterate.x.copy(), iterate.gradient()
        self.cost = self.cost_at_shrink = 0.0
        self.recent = np.zeros(self.form.size, bool)
        self.rounds = 0
        signs = np.sign(self.form.E[:4]).T @ 3.0 ** np.arange(min(len(self.y), 4))
        signs = (signs - signs.min()).astype(np.intp)
        common = np.bincount(signs) > self.form.size / 64
        self.kinds = int(np.clip(common.sum(), 1, 4))
        self.kind = ((np.cumsum(common) - 1) % self.kinds)[signs]

    def worst(self) -> float:
        form = self.form
        return float(violation(self.g, self.x, form.lower, form.upper).max(initial=0))

    def result(self) -> Array:
        self.everything[self.variables] = self.x
        return self.everything

    def shrink(self, margin: float) -> None:
        """Drop the variables that a gradient of more than `margin` holds on a bound."""
        form, x, g = self.form, self.x, self.g
        held = ((g > margin) & (x == form.lower)) | ((g < -margin) & (x == form.upper))
        if 10 * np.count_nonzero(held) > form.size and not held.all():
            keep = np.flatnonzero(~held)
            self.result()
            self.form = form.subset(keep, x)
            self.variables, self.x, self.g = self.variables[keep], x[keep], g[keep]
            self.recent, self.kind = self.recent[keep], self.kind[keep]

    def penalty(self, form: Form, worst: float) -> Array:
        """The root of each equality's penalty: as stiff as the Hessian, or as a narrow box needs."""
        stiffness = max(form.curvature, worst / float(np.mean(form.upper - form.lower) or math.inf))
        return np.asarray(math.sqrt(stiffness) / form.equation_sizes)

    def choose(self) -> Array:
        """The free variables of the last block, and the steepest of the others."""
        form, x = self.form, self.x
        chosen = self.recent & (form.lower < x) & (x < form.upper)
        kept = np.flatnonzero(chosen)
        if len(kept) > BLOCK // 2:
            chosen[np.roll(kept, 97 * self.rounds)[BLOCK // 2 :]] = False
        strata = (BLOCK - min(len(kept), BLOCK // 2)) // (2 * self.kinds) - self.rounds % 5
        loops.select(self.g, x, form.lower, form.upper, self.kind, strata, chosen)
        self.recent = chosen | (form.live == 0)
        return np.flatnonzero(self.recent)

    def solve_block(self, block: Array, worst: float, depth: float, steps: int) -> float:
        """Lower the block's violation by the factor `depth`; returns the rounding this adds."""
        form, x = self.form.subset(block), self.x[block]
        whole = form.size == self.form.size
        root = self.penalty(form, worst)
        E = form.E * root[:, None]
        diag = form.diag + np.einsum("kj,kj->j", E, E)
        scale = 1 / np.sqrt(np.where(diag > 0, diag, form.curvature))
        E *= scale
        Q = form.block(np.arange(form.size), np.float32)
        own = scale
        if Q.dtype != np.float32:
            Q, own = (Q * scale * scale[:, None]).astype(np.float32), np.ones(form.size)
        loops.normalise(Q, own.astype(np.float32), form.softness * scale**2, E.astype(np.float32))

        # In these units Q has a unit diagonal and the gradient starts near 1.
        unit = worst * float(scale.mean())
        lower, upper = (form.lower - x) / (scale * unit), (form.upper - x) / (scale * unit)
        start = root * (self.form.E @ self.x - self.form.e) / unit
        g = (self.g[block] * scale / unit).astype(np.float32)
        moved, prices, taken = np.zeros(form.size), np.zeros(len(start)), 0
        residual, coarse = start, max(depth, 0.03)
        for update in range(40 if whole else 2):
            push = residual @ E
            error = float(np.abs(push).max(initial=0))
            if update and (taken >= steps or (coarse <= depth and error <= depth)):
                break
            prices += residual
            g += push.astype(np.float32)
            coarse = max(depth, min(coarse, error) / 10) if update else coarse
            chunk = max(20_000_000 // form.size, 1)
            while taken < steps:
                allowed = self.clock.allow(min(steps - taken, chunk))
                count = loops.pair_steps(Q, g, moved, lower, upper, coarse, allowed)
                taken += count
                self.clock.iterations += count
                if count < chunk or self.clock.seconds_left <= 0:
                    break
            residual = start + E @ moved
        prices += residual - start

        new = np.clip(x + moved * scale * unit, form.lower, form.upper)
        new = np.where(moved == lower, form.lower, np.where(moved == upper, form.upper, new))
        step, dy = new - x, prices * root * unit
        self.x[block] = new
        self.y += dy
        if whole:
            self.g = g * unit / scale
        else:
            self.g += self.form.product(form.point, step * form.live, np.float32) + dy @ self.form.E
            self.g[block] += form.softness * step
        entries = form.size**2 + (not whole) * self.form.size * np.count_nonzero(step)
        self.cost += 1e5 + entries * form.gram.entry_cost + taken * step_cost(form.size)
        return 1e-7 * unit * float(np.linalg.norm(moved) / scale.mean())

    def sweep_coordinates(self, worst: float) -> None:
        """A few passes of coordinate descent, each as cheap as one product with sparse Φ."""
        form, passes = self.form, 8
        Phi = form.features()
        rows = np.array(Phi.data), Phi.indices.astype(np.uint32), Phi.indptr.astype(np.int64)
        root = self.penalty(form, worst) / 4
        columns = np.ascontiguousarray(form.E.T * root)
        diag = form.diag + np.einsum("jk,jk->j", columns, columns)
        rest = self.g - form.softness * self.x
        problem = np.column_stack(
            [rest, form.softness, np.where(diag > 0, diag, form.curvature), form.lower, form.upper]
        )
        dw, prices = np.zeros(Phi.shape[1]), np.zeros(len(root))
        shuffle = np.random.default_rng(self.rounds)
        for _ in range(passes):
            prices += root * (form.E @ self.x - form.e)
            order = shuffle.permutation(form.size)
            loops.coordinate_sweep(rows, order, columns, problem, self.x, dw, prices)
        self.g = rest + form.softness * self.x + Phi @ dw + columns @ prices
        self.y += root * prices
        self.clock.iterations += passes * form.size
        self.cost += 2e5 + passes * (3 * Phi.nnz + 40 * form.size)


def step_cost(size: int) -> float:
    return 50 + size * (0.25 if size <= 2048 else 0.5)


def descend(iterate: Iterate, accuracy: float, clock: Clock, budget: float = math.inf) -> bool:
    """Lower the violation to `accuracy` times the level, or as far as float32 goes.

    Returns False if it stalled, or spent its budget of modelled nanoseconds, before that.
    """
    form, active = iterate.form, _Active(iterate, clock)
    by_coordinates = sparse.issparse(form.gram.features) and form.size > SMALL
    patience = 3e6 + 50 * form.size**2 * form.gram.entry_cost
    before, mark, marked_at, rounding = active.g.copy(), math.inf, 0.0, 0.0
    first = active.worst()
    try:
        while True:
            worst = active.worst()
            goal = max(accuracy * form.level(active.y), rounding, DEPTH**2 * first)
            imbalance = np.abs(active.form.E @ active.x - active.form.e) / form.equation_sizes
            worst = max(worst, form.curvature * float(imbalance.max(initial=0)))
            if worst <= goal:
                return rounding < form.level(active.y)
            if worst < mark / 2:
                mark, marked_at = worst, active.cost
            allowance = min(budget - active.cost, patience - (active.cost - marked_at))
            if allowance <= 0 or not math.isfinite(worst):
                return False
            clock.tick(violation=worst / (form.level(active.y) or 1.0))
            if active.rounds % 2 == 0 and active.form.size > SMALL:
                active.shrink(worst)
            active.rounds += 1
            size = active.form.size
            if by_coordinates:
                active.sweep_coordinates(worst)
                continue
            # Hold the whole matrix once recomputing its rows has cost as much as it would.
            spent = active.cost > 2 * size**2 * form.gram.entry_cost
            if size <= SMALL or (spent and size <= 4096 and fits_memory(size, size)):
                block, depth = np.arange(size), max(min(goal / worst / 2, 0.1), DEPTH)
                steps = int(allowance / step_cost(size)) + 1
            else:
                block, depth, steps = active.choose(), 0.1, 8 * BLOCK
            rounding = math.hypot(rounding, active.solve_block(block, worst, depth, steps))
    finally:
        _accept(iterate, active, before)


def _accept(iterate: Iterate, active: _Active, before: Array) -> None:
    """Take the new point, unless float32 has led it astray."""
    kept = dict(vars(iterate))
    old_x, old_y, x = iterate.x, iterate.y, active.result()
    if not (np.isfinite(x).all() and np.isfinite(active.y).all()):
        return
    form, step = iterate.form, x - old_x
    iterate.move(x)
    change = (before + iterate.gradient()) @ step / 2
    # Restoring the equalities may cost objective; the new multipliers say how much at most.
    excused = (
        2
        * np.abs(active.y - old_y)
        @ (np.abs(form.E @ old_x - form.e) + np.abs(form.E @ x - form.e))
    )
    after = violation(iterate.gradient() + (active.y - old_y) @ form.E, x, form.lower, form.upper)
    diverged = after.max() > 1e3 * max(np.abs(before).max(), form.level(old_y))
    if diverged or change > excused + 1e-3 * np.abs(before) @ np.abs(step):
        vars(iterate).update(kept)  # Moving back would leave the rounding error of the way out.
    else:
        iterate.y = active.y
