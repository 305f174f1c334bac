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
from svmqp.solvers.general.curves import solve_side
from svmqp.solvers.general.cvxpy_backend import Cvxpy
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
    """Seek both kinds of ray for a declared problem. Raise `NoSolutionError` if one holds."""
    clarabel = Cvxpy("CLARABEL", **SEARCH)
    multipliers = solve_side(clarabel, _least_violation(problem, units), "dual", limits).y
    if multipliers is not None and proves_infeasible(problem, multipliers, units):
        raise NoSolutionError(INFEASIBLE)
    direction = solve_side(clarabel, _steepest_ray(problem, units), "primal", limits).x
    if direction is not None:
        require_no_ray(problem, direction, units, PROOF)


def _least_violation(problem: Problem, units: Units) -> Problem:
    """Minimise the sum of the constraints' violations, each in its unit."""
    is_square = (problem.curvature > 0) & ~problem.in_curve
    reach = np.where(is_square, 0.0, 1 / units.residuals)
    lower = np.maximum(problem.lower, -reach)
    upper = np.minimum(problem.upper, reach)
    return replace(problem, cost=np.zeros(problem.width), lower=lower, upper=upper)


def proves_infeasible(problem: Problem, multipliers: Array, units: Units) -> bool:
    """Whether no feasible point has all its variables within 1/PROOF of their units.

    For any λ in the boxes that is zero on squares, and any μ ≥ 0, a feasible z has

        offsetᵀλ − Σ μ·h*(λ/μ)  ≤  (μ − Aᵀλ)ᵀz.
    """
    is_square = (problem.curvature > 0) & ~problem.in_curve
    multipliers = np.where(is_square, 0.0, np.clip(multipliers, problem.lower, problem.upper))
    balanced = np.maximum(problem.terms.adjoint(multipliers, problem.width), 0)
    # λ/μ must stay finite where both are a solver's noise.
    balanced += ROUNDING * np.abs(multipliers * units.residuals).max() / units.z
    weights = np.zeros(problem.width)
    conjugates = 0.0
    for curve in problem.curves:
        loss, terms, columns = curve
        if loss:
            weights[columns] = balanced[columns]
            slopes = np.clip(multipliers[terms] / weights[columns], *loss.slopes)
            multipliers[terms] = weights[columns] * slopes
            conjugates += float(weights[columns] @ loss.conjugate(slopes))
        else:
            weights[columns] = np.maximum(balanced[columns], curve.lengths(multipliers[terms]))
    gain = problem.terms.offset @ multipliers - conjugates
    imbalance = np.abs(weights - problem.terms.adjoint(multipliers, problem.width)) @ units.z
    rounding = ROUNDING * np.abs(problem.terms.offset) @ np.abs(multipliers)
    return bool(gain > max(imbalance / PROOF, rounding))


def _steepest_ray(problem: Problem, units: Units) -> Problem:
    """Minimise the objective's slope far out along z, over |z| ≤ its unit.

    Far out, constants vanish, a square must not move, and a loss is the largest of slope·u.
    """
    rates = problem.terms._replace(offset=np.zeros(problem.terms.size))
    z = Affine.select(0, problem.width)
    box = z.times(1 / units.z)._replace(offset=-np.ones(problem.width))
    added = [box, box._replace(values=-box.values)]
    in_loss = np.zeros(rates.size, bool)
    for loss, terms, columns in problem.curves:
        if not loss:
            continue
        in_loss[terms] = True
        u = rates.take(terms)
        stand_in = z.take(columns)
        for slope in loss.slopes:
            if np.isinf(slope):
                added.append(u.times(np.sign(slope)))
            else:
                added.append(u.times(slope).minus(stand_in))
        added.append(stand_in.times(-1.0))
    constraints = Affine.stack(added)
    zeros = np.zeros(constraints.size)
    costs = np.abs(problem.cost * units.z)
    return replace(
        problem,
        terms=Affine.stack([rates, constraints]),
        lower=np.append(np.where(in_loss, 0.0, problem.lower), zeros),
        upper=np.append(np.where(in_loss, 0.0, problem.upper), zeros + np.inf),
        curvature=np.zeros(rates.size + constraints.size),
        cost=problem.cost / (costs.max() or 1.0),
        origin=np.arange(rates.size + constraints.size),
        declared_curves=tuple(curve for curve in problem.curves if not curve.loss),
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
    rates = np.where(speed > noise * speed.max(), rates, 0.0)
    require_no_descent(problem, rates, problem.cost * direction, noise)


def require_no_descent(problem: Problem, rates: Array, costs: Array, noise: float) -> None:
    """The same for a ray on which the residuals have these `rates`, and the variables `costs`."""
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
    """Of the residuals."""
    return problem.terms._replace(offset=np.zeros(problem.terms.size))(direction)


def _with_stand_ins(problem: Problem, direction: Array) -> Array:
    """Each stand-in at its rate far out. A loss that is in no term counts by its slopes instead."""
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
