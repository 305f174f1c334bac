"""Holds the reading to cvxpy's own evaluation of the declaration.

Each constraint and atom is compared by itself, and the objective as a linear function of its atoms,
so that a large cost cannot hide the misreading of a small one.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.elementwise.power import Power

from formulations.contract import Array
from svmqp.certificate.independent import READING, fault, worst
from svmqp.certificate.report import Condition
from svmqp.certificate.tolerances import PROBE_STEPS, SAME_EVALUATION
from svmqp.kernels.gram import EPS, dense
from svmqp.problems.affine import scatter_max
from svmqp.problems.declaration import Declaration
from svmqp.problems.expressions import stated
from svmqp.problems.problem import Point, by_block
from svmqp.problems.reading import Reading
from svmqp.problems.tolerances import INDEFINITE, NEGLIGIBLE


def _numeric(atom: Any, arguments: list[Any]) -> Any:
    """The atom's value, in the shape that it declares. cvxpy's `upper_tri` gives another."""
    value = atom.numeric(arguments)
    if np.shape(value) != atom.shape and np.size(value) == atom.size:
        return np.reshape(value, atom.shape, order="F")
    return value


class Evaluation:
    """By each atom's `numeric`, as `value` does it, but with no variable changed."""

    def __init__(self, reading: Reading, z: Array, given: Sequence[tuple[Any, Array]] = ()) -> None:
        """`given` has expressions whose entries are to be taken as they are."""
        self._columns, self._z, self._curved = reading.columns, z, bool(reading.problem.curves)
        self._known = {id(e): (e, entries.reshape(e.shape, order="F")) for e, entries in given}
        self._given = set(self._known)

    def _value(self, e: Any) -> Any:
        if id(e) not in self._known:
            if isinstance(e, cp.Variable):
                block = self._columns.get(e.id)
                value = block.of(self._z) if block else np.zeros(e.shape)
            else:
                parts = [self._value(part) for part in e.args]
                # Outside its domain, which a constraint of its own excludes, it is read as even.
                parts = [abs(parts[0])] if isinstance(e, Power) and e.p.value > 1 else parts
                value = _numeric(e, parts) if e.args else e.value
            self._known[id(e)] = e, value
        return self._known[id(e)][1]

    def _size(self, e: Any) -> Any:
        """Of the parts that the value is made of, which its rounding error follows."""
        if id(e) in self._given or not e.args or e.is_constant():
            return abs(self._value(e))
        parts = [self._size(part) for part in e.args]
        if isinstance(e, cp.minimum | cp.min):
            parts = [-dense(part) for part in parts]
        if isinstance(e, cp.quad_over_lin) or (isinstance(e, Power) and e.p.value < 1):
            divisor = abs(self._value(e.args[-1]))  # What cancels in it is magnified.
            return abs(e.numeric([*parts[:-1], divisor])) * parts[-1] / divisor
        return abs(_numeric(e, parts))

    def __call__(self, e: Any) -> Array:
        return np.ravel(dense(self._value(e)), order="F")

    def faults(self, subject: str, e: Any, read: Any) -> list[Condition]:
        value, precision = self(e), SAME_EVALUATION + EPS * len(self._z)
        if (np.abs(value - read) <= precision * np.abs(read)).all():
            return []
        if isinstance(e, cp.atoms.QuadForm):
            precision += INDEFINITE  # Such negative eigenvalues are read as zero.
        error = np.where(np.isinf(value) & (read == 0), 0.0, value - read)  # As in x <= inf.
        size = np.ravel(dense(self._size(e)), order="F")
        if self._curved:  # A probe may overflow, or be outside a domain.
            known = np.isfinite(error) & np.isfinite(size)
            error, size = error[known], size[known]
        return fault(READING, subject, error, precision * size, size)


def reading_faults(
    declaration: Declaration, point: Point, norms: Sequence[float]
) -> list[Condition]:
    reading, unknowns = declaration.reading, declaration.placeholders
    z = point.z.copy()
    if declaration.dual_columns is not None:
        z = np.zeros(reading.problem.width)
        z[declaration.dual_columns] = point.multipliers[: len(declaration.dual_columns)]
    for unknown, norm2 in zip(unknowns, norms, strict=True):
        if unknown.norm2.id in reading.columns:
            z[reading.columns[unknown.norm2.id].span] = norm2

    def tie(z: Array) -> None:
        """xᵢᵀw may have been read as a value, and Σwⱼ² as ‖w‖²."""
        for function, unknown in zip(declaration.problem.functions, unknowns, strict=True):
            if len(function.weights):
                z[function.values] = function.embedding.points @ z[function.weights]
                if unknown.norm2.id in reading.columns:
                    z[reading.columns[unknown.norm2.id].span] = np.sum(z[function.weights] ** 2)

    return misreadings(reading, z, tie)


@np.errstate(all="ignore")
def misreadings(
    reading: Reading, z: Array, tie: Callable[[Array], None] = lambda z: None
) -> list[Condition]:
    """At z, and on each side of it, which shows a wrong slope where z is at a kink. With no
    kinks, one point at random says everything."""
    problem, sizes = reading.problem, reading.problem.terms.magnitudes()
    direction = np.random.default_rng(0).uniform(-1, 1, len(z))
    direction += np.copysign(1, direction)
    # Each variable moves far enough to matter beside the others in its terms.
    unit = by_block(problem.constraints, sizes(np.abs(z)))[sizes.rows]
    unit[unit <= NEGLIGIBLE * unit.max(initial=0)] = np.inf
    reach = 1 / scatter_max(sizes.columns, sizes.values / unit, len(z))
    reach = np.where(reach < np.inf, np.maximum(reach, np.abs(z)), np.abs(z))
    reach[reach == 0] = reach.max(initial=0) or 1.0
    domains = [(own, own.domain) for own in reading.declared.variables() if own.num_attributes]
    linear = not (reading.atoms or domains or reading.domains)
    found = _objective_faults(reading, z, direction)
    for step in PROBE_STEPS[: 1 if linear else None]:
        probe = z + step * reach * direction
        if step:
            tie(probe)
        # The domains alone may call for further probes, but linear constraints need just one.
        with_constraints = bool(reading.atoms) or step == PROBE_STEPS[0]
        found += _differences(reading, reading.with_atoms(probe), domains, with_constraints)
    return worst(found)


def _differences(
    reading: Reading, z: Array, domains: list[tuple[Any, list[Any]]], with_constraints: bool
) -> Iterator[Condition]:
    problem, residual = reading.problem, reading.problem.terms(z)
    for square, term in reading.squares:
        z[square.span] = residual[term.span] ** 2
    cvxpy = Evaluation(reading, z)
    for atom, read in reading.atoms:
        name = type(atom).__name__.removesuffix("Approx")
        yield from cvxpy.faults(name, atom, read(z))
    for constraint in reading.declared.constraints if with_constraints else ():
        name, span = reading.rows[constraint.id].name, reading.rows[constraint.id].span
        own = -residual[span] if isinstance(constraint, cp.NonNeg) else residual[span]
        yield from cvxpy.faults(name, stated(constraint), own)
        equality = isinstance(constraint, cp.constraints.Equality | cp.Zero)
        if (problem.lower[span] != (-np.inf if equality else 0)).any():
            yield Condition(READING, name, np.inf, 0.0)

    # A violation of a variable's attributes is one subtraction, so both must give the same numbers.
    read_by_id = dict(reading.domains)
    if domains:
        violation = np.where(problem.lower < 0, np.abs(residual), residual) * (problem.upper > 0)
    for variable, domain in domains:
        x = cvxpy(variable).reshape(variable.shape, order="F")
        given = [cvxpy(bound.expr) for bound in domain] + list(_off_pattern(variable, x))
        found = [violation[block.span] for block in read_by_id.pop(variable.id, [])]
        one, other = (np.concatenate([[0], *parts]) for parts in (given, found))
        if not np.array_equal(np.unique(one[one > 0]), np.unique(other[other > 0])):
            yield Condition(READING, variable.name(), np.inf, 0.0)
    yield from (Condition(READING, reading.columns[key].name, np.inf, 0.0) for key in read_by_id)


def _off_pattern(variable: Any, x: Array) -> Iterator[Array]:
    """cvxpy's `domain` has only signs and bounds."""
    if variable.attributes["symmetric"]:
        yield np.abs(x - x.swapaxes(-1, -2)).ravel()
    if variable.attributes["diag"]:
        yield np.abs(x - np.diag(x.diagonal())).ravel()
    if variable.sparse_idx is not None:
        yield np.abs(np.delete(x, np.ravel_multi_index(variable.sparse_idx, x.shape)))


def _objective_faults(reading: Reading, z: Array, direction: Array) -> list[Condition]:
    """At a point where each variable and atom adds as much to the objective as any other."""
    problem, objective = reading.problem, reading.declared.objective
    cost = problem.cost.copy()
    for key, ridge in reading.ridges.items():
        cost[reading.columns[key].span] += ridge / 2
    for square, term in reading.squares:
        unbounded = (problem.upper[term.span] == np.inf) & (problem.lower[term.span] == -np.inf)
        cost[square.span] += unbounded / problem.curvature[term.span] / 2
    share = np.abs(cost)
    for block in problem.variables:
        share[block.span] *= block.size
    share[share == 0] = share[share > 0].min() if share.any() else 1.0
    z = direction * (abs(problem.constant) + np.abs(cost) @ np.abs(z) or 1.0) / share
    sign = -1.0 if isinstance(objective, cp.Maximize) else 1.0
    cvxpy = Evaluation(reading, z, [(atom, read(z)) for atom, read in reading.atoms])
    return cvxpy.faults("objective", objective.expr, sign * (cost @ z + problem.constant))
