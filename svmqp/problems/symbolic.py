"""The symbolic reading of a declaration: O(n) data, with the kernel left out."""

from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np

from formulations.contract import Array
from svmqp.errors import DeclarationError
from svmqp.problems.affine import Affine, scatter
from svmqp.problems.inputs import Inputs
from svmqp.problems.intercepts import checked_primal_intercept, dual_intercept
from svmqp.problems.problem import Block, Problem
from svmqp.problems.reader import Reader
from svmqp.runtime.lazy import cached_property


def declare(inputs: Inputs, side: str, unknown: Any) -> cp.Problem:
    """Call the formulation's `primal` or `dual`."""
    name = f"{type(inputs.formulation).__name__}.{side}"
    if not inputs.formulation.declares(side):
        raise DeclarationError(f"{name} is not declared. Declare it, or ask for the other side.")
    problem = getattr(inputs.formulation, side)(unknown, inputs.data)
    sense = cp.Minimize if side == "primal" else cp.Maximize
    if not (isinstance(problem, cp.Problem) and isinstance(problem.objective, sense)):
        raise DeclarationError(
            f"{name} must return a cp.Problem with a {sense.__name__} objective."
        )
    return problem


def require_linear(inputs: Inputs) -> None:
    if not inputs.linear:
        raise DeclarationError(
            f"{type(inputs.formulation).__name__} uses f.w, which has no kernel form, but the kernel "
            f"is {inputs.kernel}. Use svmqp.Linear(), or only f.values and f.norm2."
        )


class Diagonal:
    """What the unknowns of every reading share."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs

    @property
    def diag(self) -> Array:
        return self._inputs.gram.diag.copy()


class _Placeholders(Diagonal):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.values = cp.Variable(inputs.data.n, name="f.values")
        self.norm2 = cp.Variable(name="f.norm2")
        self.b = cp.Variable(name="b")

    @cached_property
    def w(self) -> cp.Variable:
        require_linear(self._inputs)
        return cp.Variable(self._inputs.shape[1], name="w")


def read_primal(inputs: Inputs) -> Problem:
    """The weights, if used, count as d more values: wⱼ = ⟨w, eⱼ⟩."""
    f = _Placeholders(inputs)
    problem = declare(inputs, "primal", f)
    unknowns = [f.values, f.w] if "w" in vars(f) else [f.values]
    lengths = {w.id: f.norm2 for w in unknowns[1:]}
    reader = Reader(problem, unknowns, lengths)
    program = reader.program(f.norm2)
    if not program.ridge and not inputs.linear:
        raise DeclarationError(
            f"{type(inputs.formulation).__name__} does not penalise f.norm2, so it has no kernel "
            f"form, but the kernel is {inputs.kernel}. Add f.norm2 to the objective, or use Linear()."
        )
    variables = tuple(v._replace(hidden=v.hidden or v.name[:2] == "f.") for v in program.variables)
    intercept = reader.columns[f.b.id].start if f.b.id in reader.columns else None
    values = program.n_values
    if not ((program.terms.columns < values).any() or program.cost[:values].any()):
        raise DeclarationError(
            f"{type(inputs.formulation).__name__}.primal has no constraint or cost on f.values, so "
            "no row bears on the function. Use f.values, or data.X @ f.w, and pass the "
            "constraints to cp.Problem."
        )
    if not program.terms.size:  # A form needs a variable, so a linear loss gets an idle one.
        padded = cp.Problem(problem.objective, [f.values[0] <= np.inf])
        program = Reader(padded, unknowns, lengths).program(f.norm2)
        program = replace(program, constraints=(program.constraints[0]._replace(hidden=True),))
    program = replace(program, variables=variables, intercept=intercept)
    stray = checked_primal_intercept(program, inputs.data.n)
    return replace(program, stray_intercept=stray) if stray else program


class _RecordedKernel(Diagonal):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.placeholder = cp.Variable(name="K.quad")
        self.arguments: list[cp.Expression] = []

    def quad(self, coef: cp.Expression) -> cp.Expression:
        self.arguments.append(coef)
        return self.placeholder


def read_dual(inputs: Inputs) -> Problem:
    """The primal whose dual is the declared one: variables and constraints change places."""
    K, n = _RecordedKernel(inputs), inputs.data.n
    reader = Reader(declare(inputs, "dual", K))
    usable = len(K.arguments) == 1 and K.arguments[0].shape == (n,) and K.arguments[0].is_affine()
    coef = reader.read(K.arguments[0]).canonical() if usable else None
    dual = reader.program(K.placeholder)
    if coef is None or not dual.ridge:
        raise DeclarationError(
            f"{type(inputs.formulation).__name__}.dual must subtract K.quad(coef) once, with coef "
            f"linear in the variables and of shape ({n},)."
        )
    terms, width = dual.terms, dual.width

    # A term on one variable alone is a bound, or a diagonal entry of the Hessian.
    equality = (dual.lower < 0) & (dual.curvature == 0)
    alone = (np.bincount(terms.rows, minlength=terms.size) == 1) & ~equality
    idle = dual.lower == dual.upper
    row, column, a, _ = terms.entries((alone & ~idle)[terms.rows])
    zero_at, soft = -terms.offset[row] / a, dual.curvature[row] > 0
    lower, upper = np.full(width, -np.inf), np.full(width, np.inf)
    np.maximum.at(lower, column[~soft & (a < 0)], zero_at[~soft & (a < 0)])
    np.minimum.at(upper, column[~soft & (a > 0)], zero_at[~soft & (a > 0)])
    hessian = a[soft] ** 2 / dual.curvature[row[soft]]
    gain = scatter(column[soft], hessian * zero_at[soft], width) - dual.cost
    constant = -dual.constant - hessian @ zero_at[soft] ** 2 / 2

    # Any other term is an equality r(x) = s, with s a further variable unless it is zero.
    coupled = ~alone & ~idle
    equations = terms.only(coupled)
    slack = np.flatnonzero(~equality[coupled])
    slack_curvature = dual.curvature[coupled][slack]
    scale, intercept, stray = dual_intercept(equations, coef, dual)
    equations = equations.times(scale)
    used = np.bincount(np.concatenate([terms.columns, coef.columns]), minlength=width) > 0
    used |= dual.cost != 0
    keep = np.concatenate([used, np.ones(len(slack), bool)])
    transposed = Affine(
        np.concatenate([coef.columns, equations.columns, width + np.arange(len(slack))]),
        np.concatenate([coef.rows, n + equations.rows, n + slack]),
        np.concatenate([-dual.ridge * coef.values, -equations.values, scale[slack]]),
        np.concatenate([gain, np.zeros(len(slack))]),
    )

    variables = [Block("f.values", 0, (n,), hidden=True)]
    place = n + np.cumsum(coupled) - coupled
    for block in dual.constraints:
        if count := int(coupled[block.span].sum()):
            shape = block.shape if count == block.size else (count,)
            start = int(place[block.start])
            variables.append(block._replace(start=start, shape=shape))
    constraints, start = [], 0
    for block in (*dual.variables, Block("slack of the dual", width, (len(slack),), hidden=True)):
        if count := int(keep[block.span].sum()):
            keep[block.span], count = True, block.size
            constraints.append(block._replace(start=start))
        start += count
    with np.errstate(divide="ignore"):
        slack_curvature = np.where(slack_curvature > 0, 1 / slack_curvature, 0.0)
    return Problem(
        terms=transposed.only(keep).canonical(),
        lower=np.concatenate([lower, np.full(len(slack), -np.inf)])[keep],
        upper=np.concatenate([upper, np.where(slack_curvature > 0, np.inf, 0.0)])[keep],
        curvature=np.concatenate([scatter(column[soft], hessian, width), slack_curvature])[keep],
        cost=np.concatenate([-dual.ridge * coef.offset, -equations.offset]),
        constant=float(constant),
        ridge=dual.ridge,
        n_values=n,
        variables=tuple(variables),
        constraints=tuple(constraints),
        origin=np.arange(start),
        intercept=None if intercept is None else n + intercept,
        stray_intercept=stray,
    )
