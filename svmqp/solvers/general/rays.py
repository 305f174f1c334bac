"""Proofs that a problem with no functions has no solution. A solver's word is not one.

A ray of multipliers proves it infeasible (Farkas), and a ray of variables proves it unbounded. Each
is sought by a problem that has an optimum whatever the costs are, and is then checked here.
"""

from dataclasses import replace

import numpy as np

from formulations.contract import Array
from formulations.errors import NoSolutionError
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.problem import Problem
from svmqp.solvers.backend import Limits
from svmqp.solvers.general.cone_program import solve_side
from svmqp.solvers.general.cvxpy_backend import Cvxpy
from svmqp.solvers.general.projections import project
from svmqp.solvers.general.units import Units

ROUNDING = 1e-10
"""An entry of a Newton step under this share of the largest is rounding error."""
PROOF = 1e-8
"""The relative error allowed in a solver's ray. It is the certificate's default tolerance."""
SEARCH = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), PROOF / 1e4)
"""For Clarabel, whose errors in single entries add up in a proof."""

INFEASIBLE = (
    "The primal is infeasible, to within rounding: its constraints cannot all hold, within the "
    "domains of its atoms. Check their signs, or give them slacks."
)
UNBOUNDED = (
    "The primal is unbounded: its objective falls without limit. Check the signs and costs of its "
    "free variables."
)
NOT_ATTAINED = (
    "The infimum is not attained: the loss keeps falling as the variables grow without limit, as "
    "it does when a hyperplane separates some rows and nothing penalises w. Add f.norm2 or another "
    "penalty to the objective."
)


def refuse_if_proved(problem: Problem, units: Units, limits: Limits) -> None:
    """Seek both kinds of ray for a problem in conic form. Raise `NoSolutionError` if one holds."""
    clarabel = Cvxpy("CLARABEL", **SEARCH)
    multipliers = solve_side(clarabel, _least_violation(problem, units), "dual", limits).y
    if multipliers is not None and _proves_infeasible(problem, multipliers, units):
        raise NoSolutionError(INFEASIBLE)
    direction = solve_side(clarabel, _steepest_ray(problem, units), "dual", limits).x
    if direction is not None:
        require_no_ray(problem, direction, units, PROOF)


def _hard_bounds(problem: Problem) -> tuple[Array, Array]:
    """The directions in which each multiplier can grow for ever: its constraint's, if it is one."""
    lower = np.where(np.isinf(problem.lower) & ~problem.is_square, -np.inf, 0.0)
    upper = np.where(np.isinf(problem.upper) & ~problem.is_square, np.inf, 0.0)
    return lower, upper


def _least_violation(problem: Problem, units: Units) -> Problem:
    """Minimise the sum of the constraints' violations, each in its unit."""
    reach = 1 / units.residuals
    lower, upper = np.clip(_hard_bounds(problem), -reach, reach)
    return replace(problem, cost=np.zeros(problem.width), lower=lower, upper=upper)


def _proves_infeasible(problem: Problem, multipliers: Array, units: Units) -> bool:
    """Whether no feasible point has all its variables within 1/PROOF of their units.

    For any λ of the constraints, with their signs and in their dual cones, a feasible z has
    offsetᵀλ ≤ −(Aᵀλ)ᵀz.
    """
    if not np.isfinite(multipliers).all():
        return False
    multipliers = np.clip(multipliers, *_hard_bounds(problem))
    for cones in problem.cones:
        multipliers[cones.terms] = project(cones, multipliers[cones.terms]).multipliers
    gain = problem.terms.offset @ multipliers
    imbalance = np.abs(problem.terms.adjoint(multipliers, problem.width)) @ units.z
    rounding = ROUNDING * np.abs(problem.terms.offset) @ np.abs(multipliers)
    return bool(gain > max(imbalance / PROOF, rounding))


def _steepest_ray(problem: Problem, units: Units) -> Problem:
    """Minimise the objective's slope far out along z, over |z| ≤ its unit.

    Far out, constants vanish, and a square must not move.
    """
    rates = _linear_part(problem)
    box = Affine.select(0, problem.width).times(1 / units.z)
    box = box._replace(offset=-np.ones(problem.width))
    zeros = np.zeros(2 * problem.width)
    scale = np.abs(problem.cost * units.z).max() or 1.0
    return replace(
        problem,
        terms=Affine.stack([rates, box, box._replace(values=-box.values)]),
        lower=np.append(problem.lower / scale, zeros),
        upper=np.append(problem.upper / scale, zeros + np.inf),
        curvature=np.zeros(rates.size + len(zeros)),
        cost=problem.cost / scale,
        origin=np.arange(rates.size + len(zeros)),
    )


def require_no_ray(problem: Problem, direction: Array, units: Units, noise: float) -> None:
    """Raise `NoSolutionError` if the objective falls for ever along this change in z.

    What moves by less than the share `noise` of the fastest, in their units, is taken to stay.
    """
    direction = _with_stand_ins(problem, direction)
    speed = np.abs(direction / units.z)
    direction[speed <= noise * speed.max()] = 0
    rates = _rates(problem, direction)
    for curve in problem.curves:
        if not curve.loss:  # A norm counts by its stand-in.
            rates[curve.terms] = 0
    speed = np.abs(rates / units.residuals)
    for cones in problem.cones:
        slacks = -(rates / units.residuals)[cones.terms]
        if not cones.violation(slacks).max() <= noise * speed.max():
            return
        rates[cones.terms] = 0
    stays = speed <= noise * speed.max()
    costs = problem.cost * direction
    # A slow variable may break a constraint that is slow too. That must not pass for a fall.
    parts = _linear_part(problem).magnitudes()(np.abs(direction))
    broken = np.where(rates > 0, problem.upper > 0, problem.lower < 0)
    if costs.sum() < 0 and (stays & broken & (np.abs(rates) > noise * parts)).any():
        return
    require_no_descent(problem, np.where(stays, 0.0, rates), costs, noise)


def require_no_descent(problem: Problem, rates: Array, costs: Array, noise: float) -> None:
    """Raise `NoSolutionError` if the objective falls for ever along a ray.

    On it the residuals change at these `rates`, and `costs` has each variable's part of the slope.
    The problem is unbounded if the whole slope is negative far out. If that is zero while a smooth
    loss still falls, the infimum is not attained.
    """
    moves = rates != 0
    least, most = _slopes_far_out(problem)
    of_terms = np.where(rates > 0, most, least)[moves] * rates[moves]
    parts = np.append(of_terms, costs)
    if not np.isfinite(parts).all():
        return
    slope = parts.sum()
    error = noise * np.abs(parts).sum()
    if slope < -error:
        raise NoSolutionError(UNBOUNDED)
    for loss, terms, columns in problem.curves:
        if loss and slope <= error:
            falls = loss.limit * rates[terms] * problem.cost[columns] > 0
            if (falls & moves[terms]).any():
                raise NoSolutionError(NOT_ATTAINED)


def _rates(problem: Problem, direction: Array) -> Array:
    """A·direction, the change in the residuals."""
    return _linear_part(problem)(direction)


def _linear_part(problem: Problem) -> Affine:
    """The terms without their offset."""
    return problem.terms._replace(offset=np.zeros(problem.terms.size))


def _with_stand_ins(problem: Problem, direction: Array) -> Array:
    """The direction in which each stand-in changes as its curve does far out.

    The stand-in of a loss that is only in the objective stays at zero: `_slopes_far_out` has it.
    """
    direction = direction * ~problem.stand_ins
    for _ in problem.variables:  # Each pass settles one more level of nested curves.
        before = direction.copy()
        rates = _rates(problem, direction)
        for curve in problem.curves:
            u = rates[curve.terms]
            if curve.loss:
                growth = [slope * u for slope in curve.loss.slopes if np.isfinite(slope)]
                in_terms = problem.degrees[curve.columns] > 0
                direction[curve.columns] = np.max([0 * u, *growth], axis=0) * in_terms
            else:
                direction[curve.columns] = curve.lengths(u)
        if np.array_equal(direction, before):
            break
    return direction


def _slopes_far_out(problem: Problem) -> tuple[Array, Array]:
    """The least and the greatest slope that each term can have in the objective."""
    least = problem.lower.copy()
    most = problem.upper.copy()
    for loss, terms, columns in problem.curves:
        if not loss:
            continue
        cost = np.where(problem.degrees[columns] > 0, 0.0, problem.cost[columns])
        low, high = (slope if np.isinf(slope) else cost * slope for slope in loss.slopes)
        least[terms] = np.maximum(least[terms], low)
        most[terms] = np.minimum(most[terms], high)
    return least, most
