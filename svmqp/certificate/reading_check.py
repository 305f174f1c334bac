"""Checks that the `Problem` which was read from a declaration is the problem that was declared.

The reading is compared with cvxpy's evaluation, at a few points. Each constraint and atom is
compared by itself, and the objective as a linear function of its atoms, so that a large cost
cannot hide the misreading of a small one.

Where a dual was declared, the primal that was made from it is compared with that reading in turn.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy.atoms.elementwise.power import Power

from formulations.contract import Array
from svmqp.certificate.independent import READING, faults_beyond, only_worst, outright_fault
from svmqp.certificate.report import Condition
from svmqp.certificate.tolerances import PROBE_STEPS, SAME_EVALUATION
from svmqp.kernels.gram import EPS, dense
from svmqp.problems.declarations.affine_expressions import stated
from svmqp.problems.declarations.cvxpy_problem import Reading
from svmqp.problems.declarations.declaration import Declaration
from svmqp.problems.general_form.affine import scatter_max
from svmqp.problems.general_form.problem import Point, Problem, by_block
from svmqp.problems.tolerances import INDEFINITE, NEGLIGIBLE, PROPORTIONAL


class _CvxpyValues:
    """Evaluates expressions at z by each atom's `numeric`, as cvxpy's `value` does.

    No variable of the caller's is changed. `given` has expressions whose entries are to be taken
    as they are.
    """

    def __init__(self, reading: Reading, z: Array, given: Sequence[tuple[Any, Array]] = ()) -> None:
        self._columns = reading.columns
        self._z = z
        self._has_curves = bool(reading.problem.curves)
        # Each expression is kept beside its value, so that its id is not used again.
        self._known = {
            id(expression): (expression, entries.reshape(expression.shape, order="F"))
            for expression, entries in given
        }
        self._given = set(self._known)

    def __call__(self, expression: Any) -> Array:
        """The expression's entries, column by column."""
        return np.ravel(dense(self._value(expression)), order="F")

    def faults(self, subject: str, expression: Any, as_read: Any) -> list[Condition]:
        """A fault, if the expression differs from `as_read` by more than rounding."""
        value = self(expression)
        precision = SAME_EVALUATION + EPS * len(self._z)
        if (np.abs(value - as_read) <= precision * np.abs(as_read)).all():
            return []
        if isinstance(expression, cp.atoms.QuadForm):
            precision += INDEFINITE  # Such negative eigenvalues are read as zero.
        error = np.where(np.isinf(value) & (as_read == 0), 0.0, value - as_read)  # As in x <= inf.
        size = np.ravel(dense(self._size(expression)), order="F")
        if self._has_curves:  # A probe may overflow, or be outside a domain.
            finite = np.isfinite(error) & np.isfinite(size)
            error = error[finite]
            size = size[finite]
        return faults_beyond(READING, subject, error, precision * size, size)

    def _value(self, expression: Any) -> Any:
        key = id(expression)
        if key in self._known:
            return self._known[key][1]
        if isinstance(expression, cp.Variable):
            block = self._columns.get(expression.id)
            value = block.of(self._z) if block else np.zeros(expression.shape)
        elif expression.args:
            arguments = [self._value(argument) for argument in expression.args]
            # Outside its domain, which a constraint of its own excludes, a power is read as even.
            if isinstance(expression, Power) and expression.p.value > 1:
                arguments = [abs(arguments[0])]
            value = _numeric(expression, arguments)
        else:
            value = expression.value
        self._known[key] = expression, value
        return value

    def _size(self, expression: Any) -> Any:
        """The size of the parts that the value is made of, which its rounding error follows."""
        if id(expression) in self._given or not expression.args or expression.is_constant():
            return abs(self._value(expression))
        sizes = [self._size(argument) for argument in expression.args]
        if isinstance(expression, cp.minimum | cp.min):
            sizes = [-dense(size) for size in sizes]
        divides = isinstance(expression, cp.quad_over_lin)
        if divides or (isinstance(expression, Power) and expression.p.value < 1):
            divisor = abs(self._value(expression.args[-1]))  # What cancels in it is magnified.
            return abs(expression.numeric([*sizes[:-1], divisor])) * sizes[-1] / divisor
        return abs(_numeric(expression, sizes))


def _numeric(atom: Any, arguments: list[Any]) -> Any:
    """The atom's value, in the shape that it declares. cvxpy's `upper_tri` gives another."""
    value = atom.numeric(arguments)
    if np.shape(value) != atom.shape and np.size(value) == atom.size:
        return np.reshape(value, atom.shape, order="F")
    return value


def reading_faults(
    declaration: Declaration, point: Point, norms: Sequence[float]
) -> list[Condition]:
    """The faults in the reading of a formulation's primal or dual, around a point of its primal."""
    reading = declaration.reading
    dual_columns = declaration.dual_columns
    if dual_columns is None:
        z = point.z.copy()
    else:
        z = np.zeros(reading.problem.width)
        z[dual_columns] = point.multipliers[: len(dual_columns)]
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
    if dual_columns is not None:
        faults += only_worst(_transposition_faults(declaration, dual_columns))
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

        cvxpy = _CvxpyValues(reading, probe)
        for atom, as_read in reading.atoms:
            name = type(atom).__name__.removesuffix("Approx")
            faults += cvxpy.faults(name, atom, as_read(probe))
        # The domains alone may call for further probes, but linear constraints need just one.
        if reading.atoms or step == PROBE_STEPS[0]:
            faults += _constraint_faults(reading, cvxpy, residual)
        faults += _attribute_faults(reading, cvxpy, residual, domains)
    return only_worst(faults)


def _probe_lengths(problem: Problem, z: Array) -> Array:
    """How far each variable must move to matter beside the others in its terms; at least |z|."""
    magnitudes = problem.terms.magnitudes()
    z_size = np.abs(z)
    term_size = by_block(problem.constraints, magnitudes(z_size))[magnitudes.rows]
    term_size[term_size <= NEGLIGIBLE * term_size.max(initial=0)] = np.inf
    lengths = 1 / scatter_max(magnitudes.columns, magnitudes.values / term_size, len(z))
    lengths = np.where(lengths < np.inf, np.maximum(lengths, z_size), z_size)
    lengths[lengths == 0] = lengths.max(initial=0) or 1.0
    return lengths


def _constraint_faults(
    reading: Reading, cvxpy: _CvxpyValues, residual: Array
) -> Iterator[Condition]:
    """Each constraint must have been read with its own residual, and as its own kind."""
    for constraint in reading.declared.constraints:
        block = reading.rows[constraint.id]
        as_read = residual[block.span]
        if isinstance(constraint, cp.NonNeg):
            as_read = -as_read
        yield from cvxpy.faults(block.name, stated(constraint), as_read)
        equality = isinstance(constraint, cp.constraints.Equality | cp.Zero)
        least_multiplier = -np.inf if equality else 0
        if (reading.problem.lower[block.span] != least_multiplier).any():
            yield outright_fault(READING, block.name)


def _attribute_faults(
    reading: Reading, cvxpy: _CvxpyValues, residual: Array, domains: list[tuple[Any, list[Any]]]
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
            declared = [cvxpy(bound.expr) for bound in domain]
            declared += _pattern_violations(variable, value)
            as_read = [violation[block.span] for block in unmatched.pop(variable.id, [])]
            if not np.array_equal(_distinct_positive(declared), _distinct_positive(as_read)):
                yield outright_fault(READING, variable.name())
    for variable_id in unmatched:
        yield outright_fault(READING, reading.columns[variable_id].name)


def _distinct_positive(parts: list[Array]) -> Array:
    entries = np.concatenate([[0], *parts])
    return np.unique(entries[entries > 0])


def _pattern_violations(variable: Any, value: Array) -> Iterator[Array]:
    """Of symmetry and sparsity. cvxpy's `domain` has only signs and bounds."""
    if variable.attributes["symmetric"]:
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
    cvxpy = _CvxpyValues(reading, probe, atoms)
    return cvxpy.faults("objective", objective.expr, sign * (cost @ probe + problem.constant))


class _DualTerms(NamedTuple):
    """Masks on the terms of a declared dual, by what each has become in the primal."""

    bound: Array
    """An inequality on one variable, which is a bound on a multiplier."""
    square: Array
    equality: Array
    """Stationarity in a free variable of the primal."""
    slack: Array
    """An inequality or square on several variables. Its residual is a further multiplier."""

    @classmethod
    def of(cls, dual: Problem) -> "_DualTerms":
        inequality = (dual.upper > 0) & (dual.lower == 0)
        square = (dual.upper > 0) & (dual.curvature > 0)
        equality = (dual.lower < 0) & ~square
        slack = (inequality | square) & (dual.terms.counts() != 1)
        return cls(inequality & ~slack, square, equality, slack)


class _Equations(NamedTuple):
    """At one point: the primal's slopes in its free variables, and the dual's equations."""

    gradient: Array
    gradient_size: Array
    residual: Array
    residual_size: Array


def _dual_faults(subject: str, error: Array, size: Array) -> list[Condition]:
    return faults_beyond(READING, f"the dual's {subject}", error, PROPORTIONAL * size, size)


def _transposition_faults(declaration: Declaration, columns: Array) -> Iterator[Condition]:
    """The primal that was made from a declared dual must have that dual as its own.

    So both must have the same bounds, objective, coef and equations. `columns` are the dual's
    variables, in the order of the primal's multipliers.
    """
    primal = declaration.problem
    dual = declaration.reading.problem
    kinds = _DualTerms.of(dual)
    yield from _dual_bound_faults(primal, dual, kinds, columns)

    random = np.random.default_rng(0)
    coupled = kinds.equality | kinds.slack
    free = slice(primal.n_values, None)
    equations = []
    # Constants, slopes and squares each outweigh the others at one of these sizes of x.
    for scale in (0.0, 1.0, 1 / PROPORTIONAL):
        x = np.zeros(dual.width)
        x[columns] = scale * random.normal(size=len(columns))
        residual = dual.terms(x)
        multipliers = np.append(x[columns], residual[kinds.slack])

        # The reader minimises minus the declared objective, so the two must add up to zero.
        gains = multipliers * (primal.terms.offset - primal.curvature * multipliers / 2)
        squares = residual[kinds.square] ** 2 / dual.curvature[kinds.square] / 2
        parts = np.concatenate([gains, dual.cost * x, squares, [primal.constant, dual.constant]])
        yield from _dual_faults("objective", parts.sum(), np.abs(parts).sum())

        gradient = primal.weights(multipliers)
        size = primal.terms.magnitudes().adjoint(np.abs(multipliers), primal.width)
        size += np.abs(primal.cost)
        yield from _dual_coef_faults(declaration, kinds, x, gradient, size)

        missed = np.where(kinds.equality, residual, 0.0)
        gross = dual.terms.magnitudes()(np.abs(x))
        equations.append(_Equations(gradient[free], size[free], missed[coupled], gross[coupled]))
    yield from _dual_equation_faults(equations, kinds.slack[coupled])


def _dual_bound_faults(
    primal: Problem, dual: Problem, kinds: _DualTerms, columns: Array
) -> Iterator[Condition]:
    """The box of the primal's multipliers must be exactly the dual's tightest bounds."""
    rows, variables, entries, offset = dual.terms.entries(kinds.bound[dual.terms.rows])
    bounds = -offset[rows] / np.abs(entries)
    for side, ends in ((-1, primal.lower), (1, primal.upper)):
        facing = side * entries > 0
        tightest = np.full(dual.width, np.inf)
        np.minimum.at(tightest, variables[facing], bounds[facing])
        # An inequality's residual is at most zero, and a square's is free.
        of_slacks = np.where(kinds.square[kinds.slack] | (side < 0), np.inf, 0.0)
        if not np.array_equal(side * ends, np.append(tightest[columns], of_slacks)):
            yield outright_fault(READING, "the dual's bounds")


def _dual_coef_faults(
    declaration: Declaration, kinds: _DualTerms, x: Array, gradient: Array, size: Array
) -> Iterator[Condition]:
    """The declared coef must be −gradient/ridge on the values, and b's slope must be its sum."""
    primal = declaration.problem
    cvxpy = _CvxpyValues(declaration.reading, x)
    # b's equation is Σcoef = constant, unless short ones such as coef = yα stand between.
    sums_coef = (declaration.reading.problem.terms.counts()[kinds.equality] > 2).all()
    for function, K in zip(primal.functions, declaration.placeholders, strict=True):
        coef = -gradient[function.values].T.ravel() / function.ridge
        yield from cvxpy.faults("coef", K.coefs[0], coef)
        if len(function.intercept) and sums_coef:
            from_terms = gradient - primal.cost
            b = function.intercept[0]
            error = from_terms[b] - from_terms[function.values].sum(axis=0)
            yield from _dual_faults("intercept", error, size[b])


def _dual_equation_faults(equations: list[_Equations], is_slack: Array) -> Iterator[Condition]:
    """Stationarity in each free variable must be one of the dual's equations, times a factor.

    The last point gives the factor, which the cross products below compare without dividing.
    """
    far = equations[-1]
    for near in equations:
        error = near.gradient * far.residual - far.gradient * near.residual
        size = near.gradient_size * far.residual_size + far.gradient_size * near.residual_size
        yield from _dual_faults("equations", error, size)
        # A slack's equation holds by construction, and no equation may have the factor zero.
        error = np.where(is_slack, near.gradient, 0.0)
        error += np.where(far.gradient_size == 0, near.residual_size, 0.0)
        yield from _dual_faults("equations", error, near.gradient_size)
