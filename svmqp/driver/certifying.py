"""From a solver's iterate to a checked point of the declared problem."""

from dataclasses import dataclass, replace

import numpy as np

from formulations.contract import Array
from svmqp.certificate.checker import Checked, Checker
from svmqp.certificate.interval import interval_faults
from svmqp.certificate.report import KKTReport
from svmqp.certificate.tolerances import VANISHED
from svmqp.driver.intercepts import FEW_VARIABLES, intercept_range
from svmqp.problems.affine import Affine
from svmqp.problems.iterate import Iterate
from svmqp.problems.problem import Point, Problem
from svmqp.problems.simplices import MANY
from svmqp.problems.tolerances import CANCELLED, SAME
from svmqp.reductions.chain import Reduction


@dataclass(frozen=True)
class Outcome:
    reduction: Reduction
    simplified: Point
    declared: Point
    report: KKTReport
    level: float
    norms: list[float]
    """‖w‖² of each function."""
    b_interval: tuple[Array, Array]
    finished: bool
    """Whether the active set is said to be exact."""


def certify(
    reduction: Reduction, found: Iterate | Point, convexity: str, tol: float, finished: bool
) -> Outcome:
    """`found` is of the dual, or of the simplified problem."""
    if finished and isinstance(found, Iterate):
        _drop_noise(found)
    point = reduction.simplified_point(found) if isinstance(found, Iterate) else found
    outcome = _checked(reduction, point, convexity, tol, finished)
    bare = _without_support(reduction.simplified, outcome.simplified) if finished else None
    if bare is not None:
        other = _checked(reduction, bare, convexity, tol, finished)
        if other.report.ok and other.report.worst <= max(other.report.floor, SAME):
            return other
    return outcome


def _checked(
    reduction: Reduction, point: Point, convexity: str, tol: float, finished: bool
) -> Outcome:
    problem = reduction.simplified
    if finished:
        point = _with_exact_weights(problem, point)
    checker = Checker(reduction.declaration, point, convexity)

    def check(simplified: Point) -> Checked:
        return checker.check(reduction.declared_point(simplified, finished), tol, finished)

    point = checker.with_values(point)
    interval = (point.z[problem.functions[0].intercept.ravel()],) * 2
    if finished:
        point = _with_exact_slacks(problem, point)
        own_rule = reduction.inputs.formulation.declares("evaluate")
        z, interval, ends = intercept_range(problem, point, own_rule)
        point = replace(point, z=z)
    checked = check(point)
    report = checked.report
    if finished and report.ok:
        faults = interval_faults(problem, point, interval, ends, checked, check)
        report = replace(report, conditions=(*report.conditions, *faults))
    return Outcome(
        reduction, point, checked.point, report, checked.level, checker.norms, interval, finished
    )


def _drop_noise(iterate: Iterate) -> None:
    """Where w = 0, no true multiplier is left to tell the finish which are rounding error."""
    dual, x = iterate.dual, iterate.x
    reach = np.minimum(dual.upper - dual.lower, dual.level(iterate.y) / (dual.diagonal.max() or 1))
    noise = (x != 0) & (np.abs(x) <= CANCELLED * reach) & (dual.lower <= 0) & (dual.upper >= 0)
    if noise.any() or (iterate.w is not None and not x[dual.M.in_kernel].any()):
        iterate.jump(np.where(noise, 0.0, x), iterate.y)


def _without_support(problem: Problem, point: Point) -> Point | None:
    """The point with no multiplier on any row, if w is about zero and the rows need none.

    That is so where b alone fits every row, as with a constant target. All rows then tie, and a
    solver may leave any multipliers that cancel. The caller checks whether this point is optimal.
    """
    terms, free = problem.terms, problem.free_columns
    noise = VANISHED * np.abs(terms.offset).max()
    if np.abs(point.z[: problem.n_values]).max() > noise or not point.coef.any():
        return None
    if not problem.is_qp or problem.cost[: problem.n_values].any() or len(free) > FEW_VARIABLES:
        return None

    # The free variables alone keep the tight terms tight.
    z = np.zeros(problem.width)
    z[free] = point.z[free]
    on_rows = problem.slopes > 0
    tight = np.abs(terms(z)) <= noise * terms.lengths()
    if point.multipliers[on_rows & ~tight].any():
        return None
    slopes = terms.matrix(problem.width)[:, free].toarray()
    z[free] -= np.linalg.lstsq(slopes[tight], terms(z)[tight])[0]

    # The other tight terms, such as ε ≥ 0, take over the rows' part in stationarity.
    multipliers = np.where(on_rows, 0.0, point.multipliers)
    others = tight & ~on_rows
    multipliers[others] -= np.linalg.lstsq(slopes[others].T, problem.weights(multipliers)[free])[0]
    w = tuple(None if weights is None else np.zeros_like(weights) for weights in point.w)
    return Point(z, multipliers, np.zeros_like(point.coef), w)


def _with_exact_weights(problem: Problem, point: Point) -> Point:
    """A weight or intercept that is at a kink of its own is exactly there: L1's zeros are zero."""
    if not any(len(function.weights) for function in problem.functions):
        return point
    z, unit = point.z.copy(), np.full(problem.width, np.nan)
    for f, w in zip(problem.functions, point.w, strict=True):
        unit[f.intercept] = 1
        if w is not None and len(f.weights):
            z[f.weights], unit[f.weights] = w, f.feature_sizes()[:, None]
    rows, columns, entries, offset = _holding(problem.terms, problem.curvature == 0)
    kinks = -offset[rows] / entries + 0.0
    # At a tie, such as the C at which a weight is about to enter, no multiplier holds it.
    distance = np.abs(z[columns] - kinks) * unit[columns]
    tied = distance <= SAME * np.abs(offset).max()
    there = tied | (problem.held(point.multipliers)[rows] & ~np.isnan(distance))
    z[columns[there]] = kinks[there]
    weights = zip(problem.functions, point.w, strict=True)
    exact = tuple(z[f.weights] if w is not None and len(f.weights) else w for f, w in weights)
    return replace(point, z=z, w=exact)


def _with_exact_slacks(problem: Problem, point: Point) -> Point:
    """A slack that several terms share, as in a largest loss, follows from one that holds it.

    A solver need not then keep the multiplier of each row's simplex up to date.
    """
    if len(problem.free_columns) < MANY:
        return point
    on_slacks, z = problem.terms.entries(problem.slacks()[problem.terms.columns]), point.z.copy()
    rows, columns, entries, _ = _holding(on_slacks, problem.held(point.multipliers))
    z[columns] = 0
    z[columns] = -problem.terms(z)[rows] / entries + 0.0
    return replace(point, z=z)


def _holding(terms: Affine, held: Array) -> Affine:
    """The entries that stand alone in a held term, which then fixes their variable."""
    return terms.entries((held & (terms.counts() == 1))[terms.rows])
