"""Units that bring a problem's numbers near 1, since solvers' tolerances are absolute."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from formulations.contract import Array
from svmqp.certificate.units import spread_units
from svmqp.kernels.gram import dense
from svmqp.problems.dual_form.dual import Dual
from svmqp.problems.general_form.cones import PowerCones
from svmqp.problems.general_form.curves import PowerLoss
from svmqp.problems.general_form.problem import Problem
from svmqp.reductions.chain import Reduction
from svmqp.solvers.general.writing import WrittenOut

NOISE = 1e-5
"""Multipliers under this share of their boxes may be all a solver's noise, and so set no unit."""


class Units(NamedTuple):
    """The unit of each variable, of each term and of the objective, with no functions left."""

    z: Array
    residuals: Array
    objective: float

    @property
    def multipliers(self) -> Array:
        """The unit of each multiplier, which times that of its term is the objective's."""
        return self.objective / self.residuals

    def scaled(self, problem: Problem) -> Problem:
        """The problem with everything measured in its unit. It must have no curves."""
        terms = problem.terms.times(1 / self.residuals)
        return replace(
            problem,
            terms=terms._replace(values=terms.values * self.z[terms.columns]),
            cost=problem.cost * self.z / self.objective,
            lower=problem.lower / self.multipliers,
            upper=problem.upper / self.multipliers,
            curvature=problem.curvature * self.multipliers / self.residuals,
        )

    def leading(self, problem: Problem) -> "Units":
        """The units of a problem, if these are of its conic form, which has further entries."""
        return Units(self.z[: problem.width], self.residuals[: problem.terms.size], self.objective)


def expected_units(
    written: WrittenOut, reduction: Reduction, as_values: Collection[int] = ()
) -> Units:
    """Units for a QP that has not been solved yet.

    The values have the expected size of g, which spreads through the terms to the other variables.
    The objective has ridge·g·coef. A w with a ridge is in the unit that makes its Hessian the
    identity. `as_values` are the places of the functions whose w is only their values.
    """
    source = written.source
    level, coef = _level_and_coef(reduction.dual)
    objective = reduction.dualisation.ridge * level * coef
    known = np.full(source.n_values, level)
    for function in source.functions:
        if len(function.weights):
            known[function.weights] /= function.feature_sizes()[:, None]
    magnitudes = source.terms.magnitudes()
    of_terms, of_variables, _ = spread_units(source, magnitudes, np.zeros(source.width), known)

    z = np.ones(written.problem.width)
    residuals = np.ones(written.problem.terms.size)
    others = of_variables[source.n_values :]
    z[written.n_weights :][: len(others)] = others
    residuals[: len(of_terms)] = of_terms
    for place, function in enumerate(source.functions):
        if function.ridge:
            unit = level if place in as_values else np.sqrt(objective / function.ridge)
            z[written.weights[place]] = unit
            residuals[written.ridge_terms[place]] = unit
        else:
            z[written.weights[place]] = level / function.feature_sizes()[:, None]
    return Units(z, residuals, objective)


def _level_and_coef(dual: Dual) -> tuple[float, float]:
    """The expected sizes of g, and of an entry of coef."""
    widths = dual.upper - dual.lower
    widths = widths[np.isfinite(widths) & (widths > 0)]
    width = float(np.median(widths)) if len(widths) else np.inf
    level = dual.level(np.zeros(len(dual.e))) or width * dual.typical_diagonal
    if level == np.inf:
        level = 1.0
    # A row's coef need only move its own value by the level, unless the equalities demand more.
    coef = min(level / dual.typical_diagonal, width)
    demanded = float((np.abs(dual.e) / dual.equation_sizes).max(initial=0)) / dual.size
    return level, max(coef, demanded)


def observed_units(
    written: WrittenOut, problem: Problem, z: Array, multipliers: Array, level: float
) -> Units:
    """Units for `problem`, the conic form of `written.problem`, from a solver's z and multipliers.

    One unit of a weight moves g by its `level`. That spreads through the terms to the other
    variables. The terms of a cone share their largest unit, so that it stays the same cone.
    """
    of_weights = []
    for function, factor in zip(written.source.functions, written.factors, strict=True):
        sizes = dense(abs(factor).max(axis=0)).ravel()
        # The columns of a kernel's factor fade, but its weights do not grow to match.
        sizes = np.where((sizes > 0) & function.embedding.linear, sizes, sizes.max() or 1)
        of_weights.append(np.tile(level / sizes, function.values.shape[1]))
    known = np.concatenate(of_weights)
    of_terms, of_variables, anchored = spread_units(problem, problem.terms.magnitudes(), z, known)
    for cones in problem.cones:
        of_terms[cones.terms] = of_terms[cones.terms].max(axis=1, keepdims=True)
    _set_power_units(written.problem, problem, z, of_variables, of_terms)
    objective = _objective_unit(problem, z, multipliers, of_terms, anchored)
    return Units(of_variables, of_terms, objective)


def _objective_unit(
    problem: Problem, z: Array, multipliers: Array, of_terms: Array, anchored: Array
) -> float:
    """The largest |λ|·unit among the `anchored` terms, but no less than a solver's noise in it."""
    work = np.abs(multipliers) * of_terms
    boxes = np.where(np.isfinite(problem.upper), np.abs(problem.upper), 0) * of_terms
    objective = work.max(where=anchored, initial=0) or work.max() or 1.0
    noise = NOISE * np.maximum(work, boxes).max()
    # A huge cost that nothing pays, as that of a slack which is zero, makes no such noise.
    squares = (problem.curvature * problem.is_square) @ multipliers**2
    paid = np.abs(problem.cost) @ np.abs(z) + squares
    least = np.clip(paid, NOISE * noise, noise)
    return float(max(objective, least))


def _set_power_units(
    source: Problem, problem: Problem, z: Array, of_variables: Array, of_terms: Array
) -> None:
    """Give the cone of each power t = uᵖ the units c for u, cᵖ for t and 1 for its constant.

    That scaling keeps the cone as it is. One unit for all three would lose the smallest of them.
    `problem` is the conic form of `source`.
    """
    on_new_variables = problem.terms.entries(problem.terms.columns >= source.width)
    for loss, terms, columns in source.loss_curves:
        if isinstance(loss, PowerLoss):
            copies = on_new_variables.take(terms).columns
            least = NOISE * of_terms[terms] if loss.p < 1 else of_terms[terms]
            of_variables[copies] = np.maximum(np.abs(z[copies]), least)
            of_variables[columns] = of_variables[copies] ** loss.p
    sizes = problem.terms.magnitudes()(of_variables)
    for cones in problem.cones[len(source.cones) :]:
        if isinstance(cones, PowerCones):
            of_terms[cones.terms] = sizes[cones.terms]


def observed_level(problem: Problem, z: Array) -> float:
    """The size of g: the median of (|A||z| + |offset|)/slope over the terms on the values.

    The values alone would not do, since they may be zero.
    """
    on_values = problem.slopes > 0
    if not on_values.any():
        return float(np.abs(z[: problem.n_values]).max()) or 1.0
    sizes = problem.terms.magnitudes()(np.abs(z))[on_values] / problem.slopes[on_values]
    on_rows = problem.term_rows[on_values] >= 0
    level = float(np.median(sizes[on_rows] if on_rows.any() else sizes))
    # A loss such as the logistic has a scale of its own.
    if any(curve.loss and curve.loss.unit < np.inf for curve in problem.curves):
        level = max(level, 1.0)
    return level or 1.0
