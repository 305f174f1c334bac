"""Drives the finish: chooses the variables that matter, solves for them, and checks the rest."""

import numpy as np

from formulations.contract import Array
from svmqp.kernels.gram import EPS
from svmqp.problems.dual import FEW_EQUALITIES, Form
from svmqp.problems.iterate import Iterate, violation
from svmqp.runtime.clock import Clock
from svmqp.runtime.settings import fits_memory, require_memory
from svmqp.solvers.finish.active_set import ActiveSet, Infeasible, Unbounded
from svmqp.solvers.finish.basic_variables import WithoutIdle, idle_equalities
from svmqp.solvers.finish.faces import CholeskyFace, Face, FactorFace, IterativeFace
from svmqp.solvers.native.descent import refine
from svmqp.solvers.native.dominant_columns import WithoutHeavy, heavy_columns
from svmqp.solvers.native.working_set import DEPTH

NARROW = 2000
"""Up to this many features, the linear kernel is handled through them and not through K."""
MAX_ROUNDS = 60


def finish(iterate: Iterate, accuracy: float, clock: Clock) -> int:
    """Bring the violation under `accuracy` times the level, or down to rounding.

    Returns the number of active-set steps. Raises `Unbounded` or `Infeasible` with no optimum.
    """
    wide = iterate.w is not None and len(iterate.w) > NARROW
    if wide and len(columns := heavy_columns(iterate.form)):
        split = WithoutHeavy(iterate, columns)
        try:
            return _finish(split.inner, accuracy, clock)
        except Unbounded as unbounded:
            raise Unbounded(unbounded.ray[: iterate.form.size]) from None
        finally:
            split.restore()
    if (scope := iterate.scope) is None:
        return _finish_busy(iterate, accuracy, clock)
    # The others need no exact gradient here: the certificate computes it, and would object.
    inner = Iterate(iterate.form.subset(scope, iterate.x), iterate.x[scope], iterate.y)
    try:
        return _finish(inner, accuracy, clock)
    except (Infeasible, Unbounded):
        iterate.scope = None
    finally:
        if iterate.scope is not None:
            x = iterate.x.copy()
            x[scope] = inner.x
            iterate.jump(x, inner.y)
    return _finish(iterate, accuracy, clock)


def _finish_busy(iterate: Iterate, accuracy: float, clock: Clock) -> int:
    """Without the idle equalities, for as long as they stay idle."""
    steps, allowed = 0, np.ones(iterate.form.size, bool)
    for _ in range(8):
        rows, own = idle_equalities(iterate, allowed)
        if not len(rows) or len(own) == iterate.form.size:
            break
        reduced = WithoutIdle(iterate, rows, own)
        try:
            steps += _finish(reduced.inner, accuracy, clock)
        except Unbounded:
            break
        if not len(woken := reduced.restore()):
            return steps
        allowed[woken] = False
    return steps + _finish(iterate, accuracy, clock)


def _finish(iterate: Iterate, accuracy: float, clock: Clock) -> int:
    form = iterate.form
    steps, spare, least, failures = 0, 200, np.inf, 0
    narrow = form.gram.features is not None and form.gram.features.shape[1] <= NARROW
    bounded = np.isfinite(form.lower).any() or np.isfinite(form.upper).any()
    descending = bounded and not narrow and len(form.e) <= FEW_EQUALITIES
    solved = refreshed = False
    for attempt in range(MAX_ROUNDS):
        level = form.level(iterate.y) or 1.0
        # With a tiny C, the active set turns on differences in g far below the level.
        goal = accuracy * min(level, float(np.ptp(iterate.values)) or level)
        noise = iterate.rounding(goal)
        if solved and not refreshed and _drifted(iterate, noise, goal):
            iterate.refresh()
            refreshed = True
        g, free = iterate.gradient(), iterate.free()
        steep = violation(g, iterate.x, form.lower, form.upper)
        reach = np.abs(form.E) @ np.abs(iterate.x) + np.abs(form.e)
        slack = np.maximum(
            accuracy * np.abs(iterate.x).max() * form.equation_sizes, 8 * EPS * reach
        )
        imbalance = np.abs(form.E @ iterate.x - form.e) / (slack + 1e-300)
        excess = float(max((steep / (noise + goal + 1e-300)).max(), imbalance.max(initial=0)))
        count = int(np.count_nonzero(free))
        newton_cost = count**3 / 200 + count**2 * (4 * form.gram.entry_cost + 10) + 3e5
        # A face that is cheap to solve exactly is always solved exactly.
        if excess <= 1 and (solved or newton_cost > 2e6):
            break
        failures = 0 if excess < least / 2 else failures + solved
        least = min(least, excess)
        if failures > (3 if excess < 100 else 12):
            break

        wrong = int(np.count_nonzero((steep > noise + goal) & ~free))
        fits = fits_memory(count + spare, count + spare)
        worst = float(steep.max()) / level
        if descending and excess > 1 and (newton_cost > 2e6 or wrong > 2 or not fits):
            budget = newton_cost + wrong * (2e5 + 4 * count**2) if fits else np.inf
            aim = max(worst * DEPTH, goal / level / 4)
            descending = refine(iterate, aim, clock, budget) and (attempt < 6 or not fits)
            continue

        # The free variables, the violators, and then those closest to leaving their bounds.
        urgency = np.where(free | form.essential(), np.inf, np.where(steep > 0, steep, -np.abs(g)))
        size = min(count + spare + min(wrong, 4 * spare), form.size)
        chosen = np.sort(np.argpartition(-urgency, size - 1)[:size])
        face = _face(form.subset(chosen, iterate.x), count, narrow, attempt, clock)
        method = ActiveSet(face, iterate.x[chosen], g[chosen], noise[chosen] / 2, reach)
        x = iterate.x.copy()
        try:
            method.run(level, limit=200 + 20 * size)
        except Infeasible:
            if size == form.size:
                raise
        except Unbounded as unbounded:
            x[:] = 0
            x[chosen] = unbounded.ray
            raise Unbounded(x) from None
        finally:
            steps += method.steps
        x[chosen] = method.x
        iterate.move(x, None if iterate.w is None else method.moved @ face.form.features())
        iterate.y = iterate.y + method.dy
        solved = True
        spare = spare * 2 if attempt and fits_memory(2 * size, 2 * size) and spare < 1600 else spare
    _settle(iterate, accuracy * form.level(iterate.y))
    return steps


def _face(form: Form, free: int, narrow: bool, attempt: int, clock: Clock) -> Face:
    features = form.gram.features
    fits = fits_memory(form.size, form.size)
    if features is not None and fits_memory(free, features.shape[1] + len(form.e)):
        # K is quicker for a large face, but not once it has failed to deliver.
        quick_by_gram = fits and (not narrow or 64 < free <= 4 * features.shape[1]) and attempt < 3
        if not quick_by_gram and (narrow or free <= NARROW):
            return FactorFace(form, clock)
    if not fits and form.curvature.all() and np.isinf([form.lower, form.upper]).all():
        return IterativeFace(form, clock)
    purpose = f"The exact finish on {free:,} free support vectors"
    require_memory(form.size, form.size, purpose, "Use a smaller C or a smoother kernel")
    return CholeskyFace(form, clock)


def _drifted(iterate: Iterate, noise: Array, goal: float) -> bool:
    """Whether updates may have left more rounding error than a fresh computation would."""
    if iterate.w is not None:
        return True
    length = float(iterate.form.gram.lengths.max())
    return EPS * iterate.travel * length**2 > goal and iterate.travel > 0


def _settle(iterate: Iterate, negligible: float) -> None:
    """Put on its bound a variable that is off it by rounding alone, as at a degenerate vertex."""
    form, x = iterate.form, iterate.x
    nearest = np.where(x - form.lower < form.upper - x, form.lower, form.upper)
    distance, size = np.abs(x - nearest), np.abs(x * form.live).max()
    harmless = (distance * form.diag.max() <= negligible / 100) & (distance <= 1e-11 * size)
    close = (distance > 0) & (harmless | (distance <= 2 * EPS * size)) & (form.curvature == 0)
    if close.any():
        iterate.move(np.where(close, nearest, x), None if iterate.w is None else 0 * iterate.w)
