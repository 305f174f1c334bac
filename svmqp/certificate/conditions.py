"""The KKT conditions of a `Problem` at a point.

Residuals are free of scale. A constraint's is in its own unit, which follows from the unit of the
values. A multiplier's is relative to the largest of its constraint.
"""

from dataclasses import dataclass

import numpy as np

from formulations.contract import Array
from svmqp.certificate.report import HIGHEST_FLOOR, Condition
from svmqp.kernels.gram import EPS
from svmqp.problems.affine import Affine, scatter, scatter_max
from svmqp.problems.problem import Block, Problem

TINY = 1e-300
MARGIN = 2.0
"""The floor, as a multiple of one rounding error in every term of a sum."""


@dataclass(frozen=True)
class Point:
    z: Array
    multipliers: Array
    exact: bool = False
    """Whether a multiplier that is off its bound at all claims a tight constraint."""


@dataclass(frozen=True)
class Values:
    """What the kernel contributes to the check."""

    unit: Array
    rounding: Array
    norm2: float
    """‖w‖² of the primal point."""
    dual_norm2: float
    """coefᵀK·coef."""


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
    if len(residuals) > 1 and worst > 0:
        places = (
            np.flatnonzero(residuals >= worst / 10)
            if worst > floor
            else residuals.argmax(axis=0, keepdims=True)
        )
        if len(places) > 1:
            places = places[np.argsort(-residuals[places], kind="stable")[:3]]
        places = rows[places] if rows is not None and len(rows) == len(residuals) else places
    violators = []
    if worst > tol and rows is not None and len(rows) == len(residuals):
        violators = rows[residuals > max(tol, min(floor, HIGHEST_FLOOR))].tolist()
    return Condition(
        name, subject, max(0.0, worst), floor, tuple(places.tolist()), tuple(violators)
    )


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
    forces = scatter_max(columns, np.abs(entries * multipliers[rows]), problem.width)
    return np.maximum(forces, np.abs(problem.cost))


class Check:
    def __init__(
        self, problem: Problem, point: Point, values: Values, tol: float, units: Units | None = None
    ) -> None:
        """The units follow from those of the values, unless they are given."""
        self.problem, self.point, self.values, self.tol = problem, point, values, tol
        self.sizes = sizes = problem.terms.magnitudes()
        self.residual = problem.terms(point.z)
        error = EPS * np.abs(point.z)
        error[: problem.n_values] += values.rounding
        soft = problem.curvature * point.multipliers
        self.rounding = MARGIN * (sizes._replace(offset=EPS * (sizes.offset + np.abs(soft))))(error)
        self.excess = self.residual - soft
        self.units = units or _units(problem, sizes, point, values.unit)

    def constraints(self, rows: Array | None) -> list[Condition]:
        problem, multipliers = self.problem, self.point.multipliers
        excess, floor = self.excess / self.units.residual, self.rounding / self.units.residual
        positive, negative = np.maximum(excess, 0), np.maximum(-excess, 0)
        no_lower, no_upper = np.isinf(problem.lower), np.isinf(problem.upper)
        infeasible = np.maximum(positive * no_upper, negative * no_lower)
        with np.errstate(over="ignore"):
            above = (multipliers - problem.lower) / self.units.multiplier
            below = (problem.upper - multipliers) / self.units.multiplier
        outside = -np.minimum(above, below)
        if self.point.exact:
            above, below = np.where(above > 0, np.inf, 0), np.where(below > 0, np.inf, 0)
        off = self.excess / self.units.slack
        slack = np.maximum(
            np.minimum(above, np.maximum(-off, 0) * ~no_lower),
            np.minimum(below, np.maximum(off, 0) * ~no_upper),
        )

        found = []
        for block in problem.constraints:
            span = block.span
            tests = [("primal feasibility", infeasible, floor[span])]
            if not (no_lower[span] & no_upper[span]).all():
                tests += [("dual feasibility", outside, EPS)]  # type: ignore[list-item]
                tests += [("complementary slackness", slack, floor[span])]
            found += [
                condition(name, block.name, residuals[span], floors, rows, self.tol)
                for name, residuals, floors in tests
                if block.size
            ]
        return found

    def stationarity(self, rows: Array | None) -> list[Condition]:
        """In every variable but the values, whose stationarity defines coef."""
        problem, terms = self.problem, self.problem.terms
        forces = terms.values * self.point.multipliers[terms.rows]
        net = np.abs(problem.cost + scatter(terms.columns, forces, problem.width))
        gross = np.abs(problem.cost) + scatter(terms.columns, np.abs(forces), problem.width)
        count = np.bincount(terms.columns, minlength=problem.width)
        floor = MARGIN * EPS * gross * np.sqrt(1 + count)

        def of(block: Block) -> Condition:
            span, scale = block.span, self.units.force[block.span]
            return condition(
                "stationarity", block.name, net[span] / scale, floor[span] / scale, rows, self.tol
            )

        in_use = (count > 0) | (problem.cost != 0)
        return [
            of(b) for b in problem.variables if b.start >= problem.n_values and in_use[b.span].any()
        ]

    def objectives(self) -> tuple[float, float, Condition]:
        """The primal and dual objectives, and their relative gap."""
        problem, (z, multipliers), values = (
            self.problem,
            (self.point.z, self.point.multipliers),
            self.values,
        )
        # This close to its kink a loss counts as zero, or a large C would fail an optimum.
        close = min(self.tol, 1e-8) * self.units.residual
        at_kink = np.abs(self.excess) <= np.maximum(self.rounding, close)
        residual = np.where(at_kink, problem.curvature * multipliers, self.residual)
        best = problem.best_response(residual, np.zeros(len(residual)))
        loss = float(best @ (residual - problem.curvature * best / 2))
        penalty = problem.ridge / 2 * values.norm2
        primal = penalty + float(problem.cost @ z) + loss + problem.constant
        gain = multipliers @ (problem.terms.offset - problem.curvature * multipliers / 2)
        dual = float(gain) - problem.ridge / 2 * values.dual_norm2 + problem.constant
        scale = max(abs(primal), abs(dual), abs(penalty), self.units.objective, TINY)
        rounding = np.abs(multipliers) @ self.rounding
        rounding += MARGIN * EPS * (np.abs(problem.cost) @ np.abs(z) + abs(problem.constant))
        gap = np.array([abs(primal - dual) / scale])
        return primal, dual, condition("gap", "objective", gap, rounding / scale, None)


def _units(problem: Problem, sizes: Affine, point: Point, known: Array) -> Units:
    unit, variable_unit, anchored = _spread_units(problem, sizes, point.z, known)
    # λ·unit is in units of the objective, so it can be compared between constraints.
    work = np.abs(point.multipliers) * unit
    reference = float(work.max(where=anchored, initial=0))
    largest_work = np.maximum(_by_block(problem.constraints, work), max(reference, TINY))
    largest_force = _by_block(problem.variables, largest_forces(problem, point.multipliers))
    force = np.maximum(reference / variable_unit, largest_force + TINY)
    return Units(unit, unit, np.maximum(largest_work / unit, TINY), force, reference)


def _spread_units(
    problem: Problem, sizes: Affine, z: Array, known: Array
) -> tuple[Array, Array, Array]:
    """The unit of each term and of each variable, and which terms have theirs at first hand.

    Units spread from the values through the terms: y·g ≥ 1 − ξ gives ξ the unit of g, and ξ ≥ 0
    takes it from ξ.
    """
    rows, columns, entries, _ = sizes
    on_values = columns < problem.n_values
    unit = scatter(rows[on_values], entries[on_values] * known[columns[on_values]], sizes.size)
    anchored = unit > 0
    variable_unit = np.zeros(problem.width)
    for _ in range(8):
        with np.errstate(divide="ignore"):
            reach = np.where(unit[rows] > 0, entries / unit[rows], 0)
            fresh = 1 / scatter_max(columns, reach, problem.width)
        variable_unit = np.where((variable_unit == 0) & (fresh < np.inf), fresh, variable_unit)
        if unit.all():
            break
        derived = scatter_max(rows, entries * variable_unit[columns], sizes.size)
        if not derived[unit == 0].any():
            derived = _by_block(problem.constraints, sizes(np.abs(z)))
            derived[derived == 0] = 1
        unit = np.where(unit > 0, unit, derived)
    unit[unit == 0] = variable_unit[variable_unit == 0] = 1
    return unit, variable_unit, anchored if anchored.any() else unit > 0


def _by_block(blocks: tuple[Block, ...], sizes: Array) -> Array:
    largest = np.zeros(len(sizes))
    for block in blocks:
        largest[block.span] = sizes[block.span].max(initial=0)
    return largest
