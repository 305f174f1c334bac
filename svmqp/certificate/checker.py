"""Checks a model against its data and declaration, with g computed afresh from the kernel."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from formulations.contract import Array
from svmqp.certificate.conditions import MARGIN, TINY, Check, Point, Values, condition
from svmqp.certificate.report import HIGHEST_FLOOR, Condition, KKTReport
from svmqp.kernels.extended import ATTAINABLE, LONG_EPS
from svmqp.kernels.gram import EPS, dense
from svmqp.problems.affine import scatter
from svmqp.problems.inputs import Inputs
from svmqp.problems.problem import Problem, named


@dataclass(frozen=True)
class Claim:
    """A model, and the multipliers that are said to make it optimal."""

    coef: Array
    w: Array | None
    """For the linear kernel; the values then come from it, and not from coef."""
    z: Array
    """The declaration's variables. The checker overwrites the values in it."""
    multipliers: Array
    exact: bool = False
    complete: Callable[[Array], None] | None = None
    """Sets the slacks in z once the values are known. Its work is checked like the rest."""


@dataclass(frozen=True)
class Checked:
    report: KKTReport
    z: Array
    norm2: float
    level: float
    rounding: Array
    """Of each value."""


def check_model(
    inputs: Inputs, problem: Problem, claim: Claim, tol: float, convexity: str
) -> Checked:
    data, gram, w = inputs.data, inputs.gram, claim.w
    n, z = data.n, claim.z.copy()
    if w is None:
        z[:n] = gram.times(claim.coef)
        norm2 = float(claim.coef @ z[:n])
    else:
        z[: problem.n_values] = np.concatenate([gram.features @ w, w])[: problem.n_values]
        norm2 = float(w @ w)
    if claim.complete:
        claim.complete(z)

    level = inputs.formulation.level(data, named(problem.variables, z), norm2)
    if level is None:
        level = _level(problem, z, n)
        # At w = 0 the kinks may all be at zero, and their spread is then only rounding error.
        if level < 1e-9 * np.abs(problem.terms.offset).max():
            constant = _least_constant(problem, claim.multipliers)
            level = constant if level < 1e-9 * constant else level
    level = max(level, 1e-150)
    unit = np.full(problem.n_values, level)
    rounding = np.zeros(problem.n_values)
    rounding[:n] = gram.rounding(claim.coef if w is None else w, tol * level / 16)
    if inputs.extended:
        rounding /= ATTAINABLE
    if problem.n_values > n:
        assert gram.features is not None
        size = dense(abs(gram.features).max(axis=0)).ravel()
        unit[n:] /= np.where(size > 0, size, 1.0)

    pull = problem.pull(claim.multipliers)
    gross = problem.value_terms().magnitudes().adjoint(np.abs(claim.multipliers), problem.n_values)
    gross += np.abs(problem.cost[: problem.n_values])
    found = []
    if problem.ridge:
        mismatch = np.abs(problem.ridge * claim.coef - pull[:n]) / (gross[:n].max() + TINY)
        found.append(condition("stationarity", "coef", mismatch, MARGIN * EPS, data.rows))
    if w is None:
        values = Values(unit, rounding, norm2, norm2)
    else:
        in_w, dual_norm2, vanishes = _stationarity_in_w(inputs, problem, w, pull, gross)
        found.append(in_w)
        values = Values(unit, rounding, norm2, dual_norm2)
    # With no constant in any constraint, w sets the level. If w is rounding error, so is that.
    if (not norm2 if w is None else vanishes) and not problem.terms.offset.any():
        rounding += unit

    check = Check(problem, Point(z, claim.multipliers, claim.exact), values, tol)
    primal, dual, gap = check.objectives()
    found = [*check.constraints(data.rows), *found, *check.stationarity(data.rows), gap]
    if inputs.extended:
        found = _measured(found, 2 * EPS * float(np.abs(z[:n]).max()) / level)
    return Checked(
        KKTReport(tuple(found), tol, primal, dual, convexity), z, norm2, level, rounding[:n]
    )


def _measured(found: list[Condition], storage_error: float) -> list[Condition]:
    """Residuals from long double are known better than float64's floor says. They may pass if,
    with the error of that measurement added, they stay under the highest floor."""
    error = storage_error + 2 * max(c.floor for c in found) * LONG_EPS / EPS
    if not error < HIGHEST_FLOOR / 2:
        return found
    capped = [c._replace(floor=min(c.floor, HIGHEST_FLOOR - error)) for c in found]
    return capped if max(c.residual for c in found) <= HIGHEST_FLOOR - error else found


def weights_condition(w: Array, net: Array, size: Array, count: int) -> tuple[Condition, Array]:
    """w = net, where net is a sum of `count` terms whose magnitudes add up to `size`.

    Also returns what each feature was measured against.
    """
    # A feature that is absent from the support is measured against the others.
    absent = size <= EPS * size.max()
    size = np.maximum(size, np.abs(w))
    size = np.where(absent, size.max(), size) + TINY
    error = MARGIN * EPS * np.sqrt(1 + count)
    return condition("stationarity", "w", np.abs(w - net) / size, error, None), size


def _stationarity_in_w(
    inputs: Inputs, problem: Problem, w: Array, pull: Array, gross: Array
) -> tuple[Condition, float, bool]:
    """ridge·w = Σ pullᵢxᵢ, feature by feature; the dual's ‖w‖²; and whether w may as well be 0."""
    n, used = inputs.data.n, np.flatnonzero(gross[: inputs.data.n])
    assert inputs.gram.features is not None
    rows = inputs.gram.features[used]
    net, size = pull[used] @ rows, gross[used] @ abs(rows)
    if problem.n_values > n:
        net, size = net + pull[n:], size + gross[n:]
    found, size = weights_condition(problem.ridge * w, net, size, len(used))
    if not problem.ridge:
        return found, 0.0, False
    # Where the sum cancels, the w within its rounding error is as good a value of it as any.
    doubt = 128 * EPS * size / problem.ridge
    nearest = np.clip(w, net / problem.ridge - doubt, net / problem.ridge + doubt)
    return found, float(nearest @ nearest), bool((np.abs(w) <= doubt).all())


def _level(problem: Problem, z: Array, n: int) -> float:
    """Half the range of the values at which the rows' own constraints become tight."""
    terms, shared = problem.terms, np.where(problem.private(), 0.0, z)
    shared[: problem.n_values] = 0
    on_rows = terms.entries(terms.columns < n)
    own = np.bincount(on_rows.rows, minlength=terms.size) == 1
    if not own.any():
        return float(np.abs(z[:n]).max()) or 1.0
    slope = scatter(on_rows.rows, on_rows.values, terms.size)[own]
    with_intercept = terms(shared)[own] / slope
    if problem.intercept is not None:
        shared[problem.intercept] = 0
    kinks = terms(shared)[own] / slope
    if (spread := float(np.ptp(kinks)) / 2) > 1e-12 * np.abs(kinks).max():
        return spread
    return float(np.abs(with_intercept).max()) or 1.0


def _least_constant(problem: Problem, multipliers: Array) -> float:
    """Among the terms with a multiplier, per unit of their coefficients; 0 if they have none."""
    rows, _, entries, offset = problem.terms.magnitudes()
    slope = scatter(rows, entries, len(offset))
    binding = (multipliers != 0) & (offset > 0) & (slope > 0)
    return float((offset[binding] / slope[binding]).min()) if binding.any() else 0.0
