"""The KKT conditions of a `Problem` at a point.

Residuals are free of scale. A constraint's is in its own unit, which follows from the unit of the
values. A multiplier's is relative to the largest of its constraint.
"""

from dataclasses import dataclass

import numpy as np

from formulations.contract import Array
from svmqp.certificate.curves import conjugates, curve_residuals
from svmqp.certificate.report import HIGHEST_FLOOR, Condition
from svmqp.certificate.tolerances import AT_KINK, MARGIN
from svmqp.kernels.gram import EPS
from svmqp.problems.affine import Affine, scatter, scatter_max
from svmqp.problems.problem import Block, Problem, by_block
from svmqp.problems.tolerances import TINY


@dataclass(frozen=True)
class Values:
    """What the kernel contributes to the check."""

    unit: Array
    rounding: Array
    penalty: float
    """Σ ½·ridge·‖w‖² at the primal point."""
    dual_penalty: float
    """The same from the multipliers."""


def condition(
    name: str,
    subject: str,
    residuals: Array,
    floors: Array | float,
    rows: Array | None,
    tol: float = np.inf,
) -> Condition:
    """The worst of the residuals. `rows` renumbers them, if there is one for each row."""
    floor = float(floors.max() if isinstance(floors, np.ndarray) else floors)
    worst = float(residuals.max())
    if not (worst < np.inf and floor < np.inf):  # NaN must fail, and no comparison would fail it.
        worst, floor, residuals = np.inf, np.inf, np.nan_to_num(residuals, nan=np.inf)
    places: Array = np.empty(0, np.intp)
    rows = rows if rows is not None and len(rows) == len(residuals) else None
    if len(residuals) > 1 and worst > 0:
        places = np.flatnonzero(residuals >= (worst / 10 if worst > floor else worst))
        places = places[np.argsort(-residuals[places], kind="stable")[: 3 if worst > floor else 1]]
        places = places if rows is None else rows[places]
    violators = []
    if worst > tol and rows is not None:
        violators = rows[residuals > max(tol, min(floor, HIGHEST_FLOOR))].tolist()
    where = tuple(places.tolist()), tuple(violators), rows is not None
    return Condition(name, subject, max(0.0, worst), floor, *where)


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


def _by_row(block: Block, residuals: Array, rows: Array | None) -> Array:
    """The block's residuals or, if it has several for each row, the worst of each row's."""
    if rows is None or len(block.shape) < 2 or block.shape[0] != len(rows):
        return residuals[block.span]
    return np.asarray(residuals[block.span].reshape(-1, len(rows)).max(axis=0))


@dataclass(frozen=True)
class Units:
    """What each kind of residual is measured against."""

    residual: Array
    slack: Array
    multiplier: Array
    """These three have an entry for each term."""
    force: Array
    """For each variable: the unit of the Lagrangian's gradient."""
    objective: float
    """The least size of the objective, for an optimum near zero."""


def largest_forces(problem: Problem, multipliers: Array) -> Array:
    """For each variable, the largest of the terms that stationarity adds up."""
    rows, columns, entries, _ = problem.terms
    forces = scatter_max(columns, np.abs(entries * multipliers.take(rows)), problem.width)
    return np.maximum(forces, np.abs(problem.cost))


class Check:
    def __init__(
        self,
        problem: Problem,
        z: Array,
        multipliers: Array,
        values: Values,
        tol: float,
        exact: bool = False,
        units: Units | None = None,
    ) -> None:
        """`exact` says that a multiplier which is off its bound at all claims a tight term. The
        units follow from those of the values, unless they are given."""
        self.problem, self.z, self.multipliers = problem, z, multipliers
        self.values, self.tol, self.exact = values, tol, exact
        sizes, self.residual = problem.terms.magnitudes(), problem.terms(z)
        error = EPS * np.abs(z)
        error[: len(values.rounding)] += values.rounding
        curved = problem.curvature * multipliers
        for curve in problem.curves:
            curved[curve.terms] = 0
            moved = sizes._replace(offset=EPS * sizes.offset)(error)[curve.terms]
            slope = np.abs(curve.slope(self.residual[curve.terms])) if curve.loss else 1.0
            error += scatter(curve.columns, slope * moved, len(z))
        constants = EPS * (sizes.offset + np.abs(curved))
        self.rounding = MARGIN * sizes._replace(offset=constants)(error)
        self.excess = self.residual - curved
        self.units = units or _units(problem, sizes, z, multipliers, values.unit)

    def constraints(self, rows: Array | None) -> list[Condition]:
        problem, multipliers = self.problem, self.multipliers
        excess, floor = self.excess / self.units.residual, self.rounding / self.units.residual
        positive, negative = np.maximum(excess, 0), np.maximum(-excess, 0)
        no_lower, no_upper = np.isinf(problem.lower), np.isinf(problem.upper)
        infeasible = np.maximum(positive * no_upper, negative * no_lower)
        with np.errstate(over="ignore"):
            above = (multipliers - problem.lower) / self.units.multiplier
            below = (problem.upper - multipliers) / self.units.multiplier
        outside = -np.minimum(above, below)
        if self.exact:
            above, below = np.where(above > 0, np.inf, 0), np.where(below > 0, np.inf, 0)
        off = self.excess / self.units.slack
        slack = np.maximum(
            np.minimum(above, np.maximum(-off, 0) * ~no_lower),
            np.minimum(below, np.maximum(off, 0) * ~no_upper),
        )
        plain = no_lower & no_upper
        for curve in problem.curves:
            own = curve_residuals(
                problem, curve, self.residual, multipliers, self.rounding, self.units
            )
            for whole, part in zip((infeasible, outside, slack, floor), own, strict=True):
                whole[curve.terms] = part
            plain[curve.terms] = False

        found = []
        for block in problem.constraints:
            span = block.span
            tests = [("primal feasibility", infeasible, floor[span])]
            if not plain[span].all():
                tests += [("dual feasibility", outside, EPS)]  # type: ignore[list-item]
                tests += [("complementary slackness", slack, floor[span])]
            found += [
                condition(name, block.name, _by_row(block, residuals, rows), floors, rows, self.tol)
                for name, residuals, floors in tests
                if block.size
            ]
        return found

    def stationarity(self, rows: Array | None) -> list[Condition]:
        """In every variable but the values, whose stationarity defines coef."""
        problem, terms = self.problem, self.problem.terms
        forces = terms.values * self.multipliers.take(terms.rows)
        net = np.abs(problem.cost + scatter(terms.columns, forces, problem.width))
        gross = np.abs(problem.cost) + scatter(terms.columns, np.abs(forces), problem.width)
        net /= self.units.force
        floor = MARGIN * EPS * gross * np.sqrt(1.0 + problem.degrees) / self.units.force
        return [
            condition("stationarity", v.name, _by_row(v, net, rows), floor[v.span], rows, self.tol)
            for v in problem.variables
            if v.start >= problem.n_values and problem.in_use[v.span].any()
            if problem.is_qp or not problem.stand_ins[v.start]
        ]

    def objectives(self) -> tuple[float, float, Condition]:
        """The primal and dual objectives, and their relative gap."""
        problem, z, multipliers, values = self.problem, self.z, self.multipliers, self.values
        close = min(self.tol, AT_KINK) * self.units.residual
        at_kink = np.abs(self.excess) <= np.maximum(self.rounding, close)
        residual = np.where(at_kink, problem.curvature * multipliers, self.residual)
        best = problem.best_response(residual, np.zeros(len(residual)))
        conjugate = multipliers * problem.curvature * multipliers / 2
        if problem.curves:  # Their stand-ins have their costs.
            best[problem.in_curve] = at_kink[problem.in_curve] = 0
            conjugate = np.where(problem.in_curve, conjugates(problem, multipliers), conjugate)
        loss = float(best @ (residual - problem.curvature * best / 2))
        near = at_kink.nonzero()[0]
        loss += float(multipliers[near] @ self.excess[near])  # What reaching it would cost.
        primal = values.penalty + float(problem.cost @ z) + loss + problem.constant
        gain = np.sum(multipliers * problem.terms.offset - conjugate)
        dual = float(gain) - values.dual_penalty + problem.constant
        scale = max(abs(primal), abs(dual), abs(values.penalty), self.units.objective, TINY)
        rounding = np.abs(multipliers) @ self.rounding
        rounding += MARGIN * EPS * (np.abs(problem.cost) @ np.abs(z) + abs(problem.constant))
        gap = np.array([abs(primal - dual) / scale])
        return primal, dual, condition("gap", "objective", gap, rounding / scale, None)


def _units(problem: Problem, sizes: Affine, z: Array, multipliers: Array, known: Array) -> Units:
    unit, variable_unit, anchored = spread_units(problem, sizes, z, known)
    # λ·unit is in units of the objective, so it can be compared between constraints.
    work = np.abs(multipliers) * unit
    reference = float(work.max(where=anchored, initial=0) or work.max())
    largest_work = np.maximum(by_block(problem.constraints, work), max(reference, TINY))
    largest_force = by_block(problem.variables, largest_forces(problem, multipliers))
    force = np.maximum(reference / variable_unit, largest_force + TINY)
    return Units(unit, unit, np.maximum(largest_work / unit, TINY), force, reference)


def spread_units(
    problem: Problem, sizes: Affine, z: Array, known: Array
) -> tuple[Array, Array, Array]:
    """The unit of each term and of each variable, and which terms have theirs at first hand.

    Units spread from the values through the terms: y·g ≥ 1 − ξ gives ξ the unit of g, and ξ ≥ 0
    takes it from ξ.
    """
    rows, columns, entries, _ = sizes
    unit = sizes.entries(columns < len(known))._replace(offset=np.zeros(sizes.size))(known)
    anchored = unit > 0
    variable_unit = np.zeros(problem.width)
    for _ in range(8):
        if ((missing := variable_unit == 0) & problem.in_use).any():
            reach = entries / np.where(unit > 0, unit, np.inf).take(rows)
            with np.errstate(divide="ignore"):
                fresh = 1 / scatter_max(columns, reach, problem.width)
            np.copyto(variable_unit, fresh, where=missing & (fresh < np.inf))
        if unit.all():
            break
        derived = scatter_max(rows, entries * variable_unit.take(columns), sizes.size)
        if not derived.any(where=unit == 0):
            derived = by_block(problem.constraints, sizes(np.abs(z)))
            # Terms with no constant go last, since their own size may be rounding error.
            constant = by_block(problem.constraints, sizes.offset) > 0
            derived = derived * constant if constant[unit == 0].any() else derived + (derived == 0)
        unit = np.where(unit > 0, unit, derived)
    unit[unit == 0] = variable_unit[variable_unit == 0] = 1
    return unit, variable_unit, anchored if anchored.any() else unit > 0
