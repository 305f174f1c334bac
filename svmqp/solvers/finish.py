"""Takes the point of any solver to the exact optimum, by Newton's method."""

from contextlib import suppress

import numpy as np

from svmqp.kernels.gram import EPS
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.problems.tolerances import SAME
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory
from svmqp.solvers import costs
from svmqp.solvers.descent.accuracy import DEPTH
from svmqp.solvers.descent.rounds import refine
from svmqp.solvers.descent.shrinking import COORDINATE_PENALTY
from svmqp.solvers.dominant_columns import DominantColumns, dominant_columns
from svmqp.solvers.native import FEW_FEATURES, obstacle
from svmqp.solvers.newton.optimality import Optimality
from svmqp.solvers.newton.rays import Infeasible, Unbounded
from svmqp.solvers.newton.working_sets import Finished, newton

WIDE = 2000
"""With more features than this, their normal equations cost more than descent does."""
SETTLING = 1e-10
"""A variable may be put on a bound, or on zero, from this share of the largest away."""


def finish(iterate: Iterate, accuracy: float, clock: Clock) -> Finished:
    """Bring the violation under `accuracy` times the level, or down to rounding.

    Raises `Unbounded` or `Infeasible` if there is no optimum.
    """
    columns = dominant_columns(iterate.dual) if _is_wide(iterate) else np.zeros(0, int)
    if len(columns):
        split = DominantColumns(iterate, columns)
        try:
            return _exactly(split.inner, accuracy, clock)
        except Unbounded as unbounded:
            raise Unbounded(unbounded.ray[: iterate.dual.size]) from None
        finally:
            split.invert()
    if iterate.undecided is not None:
        # That there is no optimum in some of the variables says nothing of all.
        with suppress(Infeasible, Unbounded):
            return _on_undecided(iterate, accuracy, clock)
    return _exactly(iterate, accuracy, clock)


def _is_wide(iterate: Iterate) -> bool:
    """Whether the iterate has an explicit w of more than `WIDE` features."""
    return iterate.w is not None and len(iterate.w) > WIDE


def _on_undecided(iterate: Iterate, accuracy: float, clock: Clock) -> Finished:
    """Finish in the iterate's `undecided` variables alone, with the others fixed on their bounds.

    The others need no exact gradient here: the certificate computes it, and would object.
    """
    variables = iterate.undecided
    assert variables is not None
    iterate.undecided = None
    part = iterate.subset(variables)
    try:
        return _exactly(part, accuracy, clock)._replace(clear=False)
    finally:
        x = iterate.x.copy()
        x[variables] = part.x
        iterate.jump(x, part.y)


def _exactly(iterate: Iterate, accuracy: float, clock: Clock) -> Finished:
    """Descend again for as long as that pays, take Newton steps, and round x onto its bounds."""
    dual = iterate.dual
    few_unknowns = iterate.w is not None and not _is_wide(iterate) and len(dual.e) <= FEW_FEATURES
    if dual.bounded and dual.M.in_kernel.any() and not (few_unknowns or obstacle(dual)):
        for _ in range(10):
            if not _descend_again(iterate, accuracy, clock):
                break
    finished = newton(iterate, accuracy, clock)
    settle(iterate, accuracy * iterate.level())
    return finished


def _descend_again(iterate: Iterate, accuracy: float, clock: Clock) -> bool:
    """Gain five more digits from an exact gradient, if descent can for less than Newton's steps.

    Where thousands of variables are free and K is well conditioned, that leaves Newton nothing.
    """
    dual = iterate.dual
    free = iterate.free()
    dimension = dual.dimension(free)
    step_cost = costs.factorisation(dimension, dual.gram.entry_cost)
    if step_cost < costs.NOTICEABLE / 2:
        return False
    optimality = Optimality(iterate, accuracy, afresh=False)
    steep = optimality.violations > optimality.allowed
    wrong = np.count_nonzero(steep & ~free)
    if optimality.excess <= 1 or (step_cost < costs.NOTICEABLE and wrong <= 2):
        return False

    budget = step_cost * (1 + np.log2(1 + wrong)) if fits_memory(dimension, dimension) else np.inf
    kinks = dual.kinks(np.flatnonzero(free))
    if 2 * kinks < dimension:  # Conjugate gradients then need few products.
        product = min(dimension, len(dual.m)) * len(dual.m) * dual.gram.entry_cost
        budget = min(budget, costs.factorisation(kinks, dual.gram.entry_cost) + 10 * product)
    # Descent weighs the equalities less than `Optimality` does, and may have to go on for them.
    beyond = 4 if steep.any() else 4 / COORDINATE_PENALTY
    aim = max(optimality.violations.max() * DEPTH, optimality.goal / beyond)
    if refine(iterate, aim / optimality.level, clock, budget):
        return True
    # A round that spent its budget is worth repeating only if the same gain again would suffice.
    remaining = Optimality(iterate, accuracy, afresh=False).excess
    return remaining**2 < optimality.excess


def settle(iterate: Iterate, negligible: float) -> None:
    """Put on its bound a variable that is off it by rounding alone, as at a degenerate vertex."""
    dual, x = iterate.dual, iterate.x
    nearest = np.where(x - dual.lower < dual.upper - x, dual.lower, dual.upper)
    # At a kink in the middle of its box, as in |y − g|, a row with no multiplier is no support.
    nearest = np.where((np.abs(x) < np.abs(x - nearest)) & dual.M.in_kernel, 0.0, nearest)
    distance = np.abs(x - nearest)
    size = np.abs(x * dual.M.in_kernel).max()
    effect = distance * dual.diagonal.max()
    harmless = (effect <= negligible / 100) & (distance <= SETTLING * size)
    harmless |= (effect <= negligible) & (distance <= SAME * size)
    close = (distance > 0) & (harmless | (distance <= 2 * EPS * size)) & (dual.curvature == 0)
    if close.any():
        iterate.move(np.where(close, nearest, x), None if iterate.w is None else 0 * iterate.w)
