"""Checks that the `Problem` which was read from a declaration is the problem that was declared.

The reading is compared with cvxpy's evaluation, at a few points. Each constraint and atom is
compared by itself, and the objective as a linear function of its atoms, so that a large cost
cannot hide the misreading of a small one.

Where a dual was declared, the primal that was made from it is compared with that reading in turn.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.utilities.deterministic import unique_list

from formulations.contract import Array
from svmqp.certificate.atom_values import VALUE, AtomValues
from svmqp.certificate.conditions import condition
from svmqp.certificate.evaluation import CvxpyValues
from svmqp.certificate.independent import READING, only_worst, outright_fault
from svmqp.certificate.report import Condition
from svmqp.certificate.tolerances import PROBE_STEPS
from svmqp.certificate.transposition_check import transposition_faults
from svmqp.certificate.units import ResidualUnits
from svmqp.problems.declarations.affine_expressions import stated
from svmqp.problems.declarations.canonical import CONES, converts, slack
from svmqp.problems.declarations.declaration import Declaration
from svmqp.problems.declarations.reading import Reading
from svmqp.problems.general_form.affine import scatter_max
from svmqp.problems.general_form.cones import PowerCones
from svmqp.problems.general_form.problem import Block, Point, Problem, by_block
from svmqp.problems.tolerances import NEGLIGIBLE

_CONE_NAMES = {cp.PSD: "semidefinite", cp.SOC: "second-order", cp.ExpCone: "exponential"}


def _in_reading(declaration: Declaration, of_z: Array, of_multipliers: Array) -> Array:
    """A vector like the reading's z, from vectors like the primal's z and λ."""
    sides = declaration.transposition
    if sides is None:
        return of_z.copy()
    vector = np.zeros(sides.dual.width)
    vector[sides.columns] = of_multipliers[: len(sides.columns)]
    return vector[: declaration.reading.problem.width]


def value_conditions(
    declaration: Declaration, point: Point, units: ResidualUnits, tol: float
) -> list[Condition]:
    """Whatever was solved as cones must have its true value at this point of the primal.

    That is each canonical atom and, in a declared dual, each curve too.
    """
    reading = declaration.reading
    problem = reading.problem
    is_dual = declaration.side == "dual"
    if not (reading.canonical_atoms or (is_dual and problem.curves)):
        return []
    z = _in_reading(declaration, point.z, point.multipliers)
    sizes = _in_reading(declaration, units.objective / units.gradient, units.multiplier)
    values = AtomValues(reading, z, sizes, tol)
    conditions = list(values.conditions(None if is_dual else point.multipliers, units.objective))
    if is_dual and problem.curves:
        stand_ins = problem.stand_ins
        excess = (problem.with_curves(z) - z)[stand_ins]
        unit = np.maximum(sizes, np.abs(z))[stand_ins]
        residuals = np.where(problem.cost[stand_ins] > 0, np.abs(excess), excess) / unit
        conditions.append(condition(VALUE, "the dual's atoms", residuals, 0.0, None))
    return conditions


def reading_faults(
    declaration: Declaration, point: Point, norms: Sequence[float]
) -> list[Condition]:
    """The faults in the reading of a formulation's primal or dual, around a point of its primal."""
    reading = declaration.reading
    z = _in_reading(declaration, point.z, point.multipliers)
    norm_blocks = [reading.columns.get(f.norm2.id) for f in declaration.placeholders]
    for block, norm2 in zip(norm_blocks, norms, strict=True):
        if block:
            z[block.span] = norm2

    def follow_weights(probe: Array) -> None:
        """xᵢᵀw may have been read as a value, and Σwⱼ² as ‖w‖², so a probe must keep them equal."""
        for function, block in zip(declaration.problem.functions, norm_blocks, strict=True):
            if len(function.weights):
                w = probe[function.weights]
                probe[function.values] = function.embedding.points @ w
                if block:
                    probe[block.span] = np.sum(w**2)

    faults = misreadings(reading, z, follow_weights)
    if declaration.transposition:
        faults += only_worst(transposition_faults(declaration, declaration.transposition))
    return faults


@np.errstate(all="ignore")
def misreadings(
    reading: Reading, z: Array, adjust: Callable[[Array], None] | None = None
) -> list[Condition]:
    """The worst difference between the reading and cvxpy's evaluation, if there is any.

    They are compared at z and on each side of it, which shows a wrong slope where z is at a kink.
    With no kinks, one point at random says everything. `adjust` may change a probe in place.

    They must agree to 1e-12 of the sizes of their terms, or 1e-7 for `quad_form`. A fault in one of
    the many pieces of a `max` may be missed. `check_kkt` and `audit` run this check too.
    """
    direction = np.random.default_rng(0).uniform(-1, 1, len(z))
    direction += np.copysign(1, direction)  # No entry is near zero.
    lengths = _probe_lengths(reading.problem, z)
    variables = reading.declared.variables()
    if reading.implied:
        parts = [*reading.implied, *(atom.canonical for atom in reading.canonical_atoms)]
        further = [variable for part in parts for variable in part.variables()]
        variables = unique_list(variables + further)
    domains = [(variable, variable.domain) for variable in variables if variable.num_attributes]
    has_kinks = bool(reading.atoms or domains or reading.domains)

    faults = _objective_faults(reading, z, direction)
    for step in PROBE_STEPS if has_kinks else PROBE_STEPS[:1]:
        probe = z + step * lengths * direction
        if step and adjust:
            adjust(probe)
        probe = reading.with_atoms(probe)
        residual = reading.problem.terms(probe)
        for square, term in reading.squares:
            probe[square.span] = residual[term.span] ** 2

        cvxpy = CvxpyValues(reading, probe)
        for atom, as_read in reading.atoms:
            name = type(atom).__name__.removesuffix("Approx")
            faults += cvxpy.faults(name, atom, as_read(probe))
        for each in reading.canonical_atoms:
            faults += cvxpy.faults("a canonical form", each.canonical, each.as_read(probe))
        # The domains alone may call for further probes, but linear constraints need just one.
        if reading.atoms or step == PROBE_STEPS[0]:
            faults += _constraint_faults(reading, cvxpy, residual)
        faults += _attribute_faults(reading, cvxpy, residual, domains)
    return only_worst(faults)


def _probe_lengths(problem: Problem, z: Array) -> Array:
    """For each entry of z, a step that is long enough to show a misread coefficient of it.

    Let Sᵢ be the largest entry of |A||z| + |offset| in the block of term i. The step is

        max(|zⱼ|, minᵢ Sᵢ/|Aᵢⱼ|),

    so that it changes some term by as much as that term's size. Blocks of negligible size are left
    out. An entry in no other block gets |zⱼ| or, if that is zero, the longest of the other steps.
    """
    magnitudes = problem.terms.magnitudes()
    z_size = np.abs(z)
    term_size = by_block(problem.constraints, magnitudes(z_size))[magnitudes.rows]
    term_size[term_size <= NEGLIGIBLE * term_size.max(initial=0)] = np.inf
    lengths = 1 / scatter_max(magnitudes.columns, magnitudes.values / term_size, len(z))
    lengths = np.where(lengths < np.inf, np.maximum(lengths, z_size), z_size)
    lengths[lengths == 0] = lengths.max(initial=0) or 1.0
    return lengths


def _constraint_faults(
    reading: Reading, cvxpy: CvxpyValues, residual: Array
) -> Iterator[Condition]:
    """Each constraint must have been read with its own residual, and as its own kind."""
    implied = {constraint.id for constraint in reading.implied}
    for constraint in (*reading.declared.constraints, *reading.implied):
        is_bound_on_norm = isinstance(constraint, cp.SOC) and constraint.id not in implied
        if converts(constraint):  # Its parts are among the implied constraints.
            continue
        block = reading.rows[constraint.id]
        if isinstance(constraint, CONES) and not is_bound_on_norm:
            yield from _cone_faults(reading.problem, constraint, block, cvxpy, residual)
            continue
        as_read = residual[block.span]
        if isinstance(constraint, cp.NonNeg):
            as_read = -as_read
        yield from cvxpy.faults(block.name, stated(constraint), as_read)
        equality = isinstance(constraint, cp.constraints.Equality | cp.Zero)
        least_multiplier = -np.inf if equality else 0
        if (reading.problem.lower[block.span] != least_multiplier).any():
            yield outright_fault(READING, block.name)


def _cone_faults(
    problem: Problem, constraint: Any, block: Block, cvxpy: CvxpyValues, residual: Array
) -> Iterator[Condition]:
    """A cone constraint must have been read with its own slack, and as cones of its own kind."""
    yield from cvxpy.faults(block.name, slack(constraint), -residual[block.span])
    expected = block.indices.reshape(constraint.num_cones(), -1, order="F")
    name = _CONE_NAMES.get(type(constraint), "power")
    for cones in problem.cones:
        if cones.name == name and np.array_equal(cones.terms, expected):
            if not isinstance(cones, PowerCones):
                return
            if np.array_equal(cones.exponents, cvxpy(constraint.alpha)):
                return
    yield outright_fault(READING, block.name)


def _attribute_faults(
    reading: Reading, cvxpy: CvxpyValues, residual: Array, domains: list[tuple[Any, list[Any]]]
) -> Iterator[Condition]:
    """The violations of attributes such as `nonneg` must be the same in cvxpy and as read.

    Each is one subtraction, so the numbers must agree exactly.
    """
    unmatched = dict(reading.domains)
    if domains:
        problem = reading.problem
        violation = np.where(problem.lower < 0, np.abs(residual), residual)
        violation = np.where(problem.upper > 0, violation, 0.0)
        for variable, domain in domains:
            value = cvxpy(variable).reshape(variable.shape, order="F")
            declared = [cvxpy(bound.expr) for bound in domain if not isinstance(bound, cp.PSD)]
            declared += _pattern_violations(variable, value)
            blocks = unmatched.pop(variable.id, [])
            in_cones = [block for block in blocks if problem.in_curve[block.span].any()]
            semidefinite = [bound for bound in domain if isinstance(bound, cp.PSD)]
            if len(in_cones) != len(semidefinite):
                yield outright_fault(READING, variable.name())
            for bound, block in zip(semidefinite, in_cones, strict=False):
                yield from _cone_faults(problem, bound, block, cvxpy, residual)
            as_read = [violation[block.span] for block in blocks if block not in in_cones]
            if not np.array_equal(_distinct_positive(declared), _distinct_positive(as_read)):
                yield outright_fault(READING, variable.name())
    for variable_id in unmatched:
        yield outright_fault(READING, reading.columns[variable_id].name)


def _distinct_positive(parts: list[Array]) -> Array:
    """The positive numbers among these, sorted and without repeats."""
    entries = np.concatenate([[0], *parts])
    return np.unique(entries[entries > 0])


def _pattern_violations(variable: Any, value: Array) -> Iterator[Array]:
    """Of symmetry and sparsity. cvxpy's `domain` has only signs and bounds."""
    if variable.attributes["symmetric"] or variable.attributes["PSD"] or variable.attributes["NSD"]:
        yield np.abs(value - value.swapaxes(-1, -2)).ravel()
    if variable.attributes["diag"]:
        yield np.abs(value - np.diag(value.diagonal())).ravel()
    if variable.sparse_idx is not None:
        yield np.abs(np.delete(value, np.ravel_multi_index(variable.sparse_idx, value.shape)))


def _objective_faults(reading: Reading, z: Array, direction: Array) -> list[Condition]:
    """Compare the objectives where each variable and atom adds as much to them as any other."""
    problem = reading.problem
    objective = reading.declared.objective
    # The reader has moved the costs of ‖w‖² and of squares elsewhere. Put them back.
    cost = problem.cost.copy()
    for variable_id, ridge in reading.ridges.items():
        cost[reading.columns[variable_id].span] += ridge / 2
    for square, term in reading.squares:
        is_square = (problem.upper[term.span] == np.inf) & (problem.lower[term.span] == -np.inf)
        cost[square.span] += np.where(is_square, 1.0, 0.0) / problem.curvature[term.span] / 2

    block_cost = np.abs(cost)
    for block in problem.variables:
        block_cost[block.span] *= block.size
    block_cost[block_cost == 0] = block_cost[block_cost > 0].min() if block_cost.any() else 1.0
    size = abs(problem.constant) + np.abs(cost) @ np.abs(z)
    probe = direction * (size or 1.0) / block_cost

    sign = -1.0 if isinstance(objective, cp.Maximize) else 1.0
    atoms = [(atom, as_read(probe)) for atom, as_read in reading.atoms]
    cvxpy = CvxpyValues(reading, probe, atoms)
    return cvxpy.faults("objective", objective.expr, sign * (cost @ probe + problem.constant))
