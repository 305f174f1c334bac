"""Fits the multipliers that cvxpy does not give, for a problem with cones or canonical atoms.

They are those of one proximal step from the point x₀, with the given multipliers held fixed:

    min  Lagrangian(x) + ‖x − x₀‖²/(2τ)     subject to the terms whose multipliers are missing.

They lie in their cones, and leave the gradient (x₀ − x)/τ. Among all that do, they minimise the gap
at x₀ plus τ/2 times that gradient's square. They cannot make a wrong point pass, since the KKT
conditions prove optimality whoever supplies the multipliers.
"""

from collections.abc import Iterator
from dataclasses import replace

import cvxpy as cp
import numpy as np

from formulations.contract import Array
from svmqp.certificate.atom_values import AtomValues
from svmqp.certificate.conditions import condition
from svmqp.certificate.evaluation import CvxpyValues
from svmqp.certificate.report import Condition
from svmqp.certificate.units import LONGEST_CHAIN, ResidualUnits, UnitsFromConstants
from svmqp.problems.declarations.reading import Reading
from svmqp.problems.declarations.refusals import function_name
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.conic_form import Extension, conic_form
from svmqp.problems.general_form.problem import Problem
from svmqp.runtime.clock import Clock
from svmqp.solvers.backend import Limits
from svmqp.solvers.general.cone_program import solve_side
from svmqp.solvers.general.cvxpy_backend import Cvxpy
from svmqp.solvers.general.refinement import Refinement
from svmqp.solvers.general.units import Units
from svmqp.solvers.newton.optimality import ACCURACY


def completed_point(
    reading: Reading, z: Array, given: Array, tol: float, step: float
) -> tuple[Array, Array, ResidualUnits]:
    """z with each atom at its true value; `given` with each NaN replaced; and their units.

    `step` is τ, in the units of the variables and of the objective.
    """
    problem = reading.problem
    z = _with_true_values(reading, z, tol)
    squares = problem.best_response(problem.terms(z), np.zeros(len(given)))
    given = np.where(problem.is_square, squares, given)

    nearby, fitted = _proximal_step(problem, z, given, step)
    z = _with_true_values(reading, np.where(problem.hidden_columns, nearby, z), tol)
    multipliers = np.where(np.isnan(given), fitted, given)
    return z, multipliers, _scale(problem, z).at(multipliers)


def _scale(problem: Problem, z: Array) -> UnitsFromConstants:
    """The units at z. The `curvature` of a term in a curve or a cone is no square."""
    return UnitsFromConstants(replace(problem, curvature=problem.curvature * problem.is_square), z)


def _with_true_values(reading: Reading, z: Array, tol: float) -> Array:
    """A copy of z in which each atom as read has cvxpy's value of it, if it has one."""
    sizes = _scale(reading.problem, np.nan_to_num(z, posinf=0, neginf=0)).travel
    for _ in range(LONGEST_CHAIN):  # Each pass settles one more level of nested atoms.
        previous = z
        z = reading.with_atoms(z)
        values = AtomValues(reading, z.copy(), sizes, tol)
        for atom in reading.canonical_atoms:
            if atom.has_formula:
                rows, columns, entries, _ = atom.pivots
                missing = np.nan_to_num(values.value(atom) - atom.as_read(z))
                z[columns] += missing[rows] / entries
        if np.allclose(z, previous, rtol=tol**2, atol=0):
            break
    return z


def _proximal_step(problem: Problem, z: Array, given: Array, step: float) -> tuple[Array, Array]:
    """The step's z and multipliers; or z itself and zeros, if no point meets the hidden terms."""
    known = ~np.isnan(given)
    z = np.nan_to_num(z, posinf=0, neginf=0)
    scale = _scale(problem, z)
    held = np.clip(np.nan_to_num(given), problem.lower, problem.upper)
    lagrangian = replace(
        problem,
        cost=problem.weights(held) / scale.objective,
        lower=np.where(known, 0.0, problem.lower),
        upper=np.where(known, 0.0, problem.upper),
        curvature=np.where(known, 0.0, problem.curvature),
        declared_cones=tuple(cones for cones in problem.cones if not known[cones.terms].any()),
    )

    # An atom's variable that is in a square, as Huber's is, has only a cost now. So it is held too.
    anchored = ~problem.hidden_columns
    anchored[problem.terms.columns[problem.is_square[problem.terms.rows]]] = True
    change = Affine.select(0, problem.width)._replace(offset=-z).times(1 / scale.travel)
    extension = Extension(conic_form(lagrangian))
    proximal = extension.new_terms(change.only(anchored & problem.in_use))
    extension.curvature[proximal] = step
    posed = extension.problem()

    raw = solve_side(Cvxpy(cp.CLARABEL), posed, "primal", Limits())
    if raw.x is None or raw.y is None or not np.isfinite(np.append(raw.x, raw.y)).all():
        return z, np.zeros(len(given))
    at_solution = _scale(conic_form(problem), raw.x)
    residuals = np.append(at_solution.residual, np.ones(len(proximal)))
    for cones in posed.cones:
        residuals[cones.terms] = residuals[cones.terms].max(axis=1, keepdims=True)
    refinement = Refinement(posed, raw.x, raw.y, Units(at_solution.travel, residuals, 1.0))
    refinement.refine(ACCURACY, Clock())
    return refinement.z[: len(z)], scale.objective * refinement.multipliers[: len(given)]


def domain_conditions(reading: Reading, z: Array, tol: float) -> Iterator[Condition]:
    """For each canonical atom, that its arguments are in its domain and that it has a value."""
    values = AtomValues(reading, z, _scale(reading.problem, z).travel, tol)
    cvxpy = CvxpyValues(reading, z)
    for atom in reading.canonical_atoms:
        if not atom.has_formula:
            continue
        residuals = [0 * values.value(atom)]
        for constraint in atom.expression._domain():
            value = cvxpy.shaped(constraint.expr)
            if isinstance(constraint, cp.PSD):
                value = -np.linalg.eigvalsh((value + value.T) / 2)
            elif isinstance(constraint, cp.constraints.Equality):
                value = np.abs(value)
            residuals.append(np.ravel(value) / values.argument_unit(constraint.expr))
        subject = f"the domain of {function_name(atom.expression)}"
        yield condition("primal feasibility", subject, np.concatenate(residuals), 0.0, None)


def left_to_the_gap(reading: Reading) -> set[tuple[str, str]]:
    """The name and subject of each condition that says nothing here, or says it too sharply.

    A canonical atom is at its true value, whatever its other variables are. The gap has how far the
    multipliers of any atom are from a subgradient there.
    """
    problem = reading.problem
    in_atom = np.zeros(problem.terms.size, bool)
    for atom in reading.canonical_atoms:
        in_atom[atom.terms] |= atom.has_formula
    implied = {reading.rows[each.id].start for each in reading.implied if each.id in reading.rows}
    skipped = set()
    for block in problem.constraints:
        if in_atom[block.span].any():
            skipped.add(("primal feasibility", block.name))
        if block.hidden or block.start in implied:
            skipped.add(("complementary slackness", block.name))
    return skipped
