"""Reads a declaration as one member of `SmallDuals`.

That is possible for a QP in one function with one output, if simplifying it leaves

    min ½·ridge·‖w‖² + costᵀy + equally many terms on each row's value + terms on y alone.

y has the variables that the rows share, such as b, ρ and ε. A term with the residual
a·value + Aᵀy + offset and the multiplier λ gives the dual the variable x = −a·λ/ridge, which is its
part of the row's coef. Its target is the kink −offset/a, and its column of E is A/a.
"""

from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import cast

import numpy as np

from formulations import Classification, Fit, Formulation, NoveltyDetection, Regression
from formulations.contract import Array
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.declarations.check_model_variables import unpredicted_variable
from svmqp.problems.declarations.check_prediction_rule import contradiction
from svmqp.problems.declarations.declaration import Declaration, declare
from svmqp.problems.general_form.problem import Point, Problem
from svmqp.problems.small_duals import CURVATURE, EQUALITIES, IN_KERNEL, LOWER, TARGET, UPPER
from svmqp.problems.tolerances import PROPORTIONAL, SAME
from svmqp.reductions.chain import simplification
from svmqp.runtime.lazy import cached_property

MOST_SHARED = 8
"""With more variables in y, they are each row's own, or the problem is not a small one."""


class Unsuitable(Exception):
    """The problem is not of this module's form, or does not predict by values + b."""


@dataclass(eq=False)
class Confirmation:
    """The outcome of testing a table, which all that are `weighted` from it share."""

    passed: bool | None = None
    """Whether a problem that was read by itself had the table's terms, and passed the general
    certificate at their optimum. It is None until one has been tried."""


@dataclass(eq=False)
class RowTerms:
    """A problem's dual. Its variables are those of one row after another, then the shared ones."""

    terms: Array
    """As in `SmallDuals`."""
    e: Array
    per_row: int
    """The number of variables that each row has."""
    shared: int
    """The number of variables that belong to no row."""
    problem: Problem
    """The simplified problem, whose `free_columns` are y."""
    order: Array
    """For each variable, its term in that problem."""
    scale: Array
    """For each variable, x/λ."""
    confirmation: Confirmation = field(default_factory=Confirmation)

    @property
    def layout(self) -> tuple[int, int, int]:
        """What must be equal for two duals to be members of one batch."""
        return self.per_row, self.shared, len(self.e)

    @cached_property
    def intercept(self) -> Array:
        """The vector whose product with y is b. It is zero if there is no intercept."""
        columns = self.problem.functions[0].intercept
        return np.asarray(self.problem.free_columns == (columns[0, 0] if len(columns) else -1))

    def weighted(self, factor: float) -> "RowTerms":
        """The dual if all of the objective but ‖w‖² is multiplied by `factor`."""
        terms = self.terms.copy()
        terms[LOWER : UPPER + 1] *= factor
        terms[CURVATURE] /= factor
        return replace(self, terms=terms, e=self.e * factor, scale=self.scale * factor)

    def variables(self, y: Array) -> dict[str, Array]:
        """The entries of y, by the names that the declaration gave to single numbers."""
        names = {block.start: block.name for block in self.problem.variables if not block.shape}
        named = zip(self.problem.free_columns.tolist(), y, strict=True)
        return {names[column]: value for column, value in named if column in names}

    def point(self, x: Array, y: Array) -> Point:
        """The point of the simplified problem that the dual's (x, y) stands for."""
        problem = self.problem
        z = np.zeros(problem.width)
        z[problem.free_columns] = y
        multipliers = np.zeros(len(x))
        multipliers[self.order] = x / self.scale + 0.0
        for bound in problem.lower, problem.upper:  # Rounding must not take λ off its bound.
            reached = np.abs(multipliers - bound) <= SAME * np.abs(multipliers)
            multipliers[reached] = bound[reached]
        coef = x[: len(x) - self.shared].reshape(-1, self.per_row).sum(axis=1)
        return Point(z, multipliers, coef, (problem.functions[0].weights_from(coef),))


def has_plain_rule(formulation: Formulation) -> bool:
    """Whether the formulation is convex, and its task predicts from g = values + b alone."""
    if not isinstance(formulation, Classification | Regression | NoveltyDetection):
        return False
    own_rule = formulation.declares("evaluate") or formulation.declares("decision")
    return formulation.convex and not own_rule


def terms_of(problem: Problem) -> RowTerms:
    """The dual of a simplified problem. Raises `Unsuitable` unless it has this module's form."""
    f = problem.functions[0]
    free = problem.free_columns
    one_output = problem.n_values == problem.n_rows and not f.shape
    plain = problem.is_qp and f.ridge and not problem.cost[: problem.n_values].any()
    if not (one_output and plain and len(free) <= MOST_SHARED):
        raise Unsuitable
    losses = problem.row_losses
    counts = np.bincount(losses.values, minlength=problem.n_rows)
    shared = np.flatnonzero(problem.slopes == 0)
    all_terms = len(losses.terms) + len(shared) == problem.terms.size
    if not (all_terms and counts.min() == counts.max() > 0):
        raise Unsuitable

    on_free = problem.terms.entries(problem.terms.columns >= problem.n_values)
    A = np.zeros((len(free), problem.terms.size))
    np.add.at(A, (free.searchsorted(on_free.columns), on_free.rows), on_free.values)
    # A row's terms are sorted, so that every reading has them in the same order.
    by_row = np.lexsort((losses.kink, losses.upper > 0, losses.values))
    order = np.append(losses.terms[by_row], shared)
    slope = np.append(losses.slope[by_row], np.abs(A[:, shared]).max(axis=0, initial=0))
    if not slope.all():
        raise Unsuitable

    scale = -slope / f.ridge
    ends = problem.lower[order] * scale + 0.0, problem.upper[order] * scale + 0.0
    terms = np.empty((EQUALITIES + len(free), len(order)))
    terms[TARGET] = -problem.terms.offset[order] / slope + 0.0
    terms[LOWER] = np.minimum(*ends)
    terms[UPPER] = np.maximum(*ends)
    terms[CURVATURE] = problem.curvature[order] * f.ridge / slope**2
    terms[IN_KERNEL] = problem.slopes[order] > 0
    terms[EQUALITIES:] = A[:, order] / slope + 0.0
    e = problem.cost[free] / f.ridge
    return RowTerms(terms, e, int(counts[0]), len(shared), problem, order, scale)


def read_terms(inputs: Inputs) -> tuple[RowTerms, Declaration]:
    """Declare one problem, and return its dual with the declaration.

    Raises `Unsuitable` if it has another form, or if a solution might refuse to predict. A solve by
    itself then says what is wrong, if anything.
    """
    declaration = declare(inputs)
    simplified = simplification(declaration.problem).reduced
    read = terms_of(simplified)
    if declaration.refusal:
        raise Unsuitable
    origin = np.zeros(declaration.problem.width)
    if unpredicted_variable(declaration, simplified) or contradiction(declaration, origin):
        raise Unsuitable
    if isinstance(inputs.formulation, Classification):
        _require_one_margin(read, inputs.data.y)
    _require_distinct_kinks(read)
    try:  # The formulation's own methods must make do with y.
        y = np.ones(len(read.e))
        inputs.formulation.level(inputs.data, read.variables(y), 1.0)
        if isinstance(inputs.formulation, Classification):
            declared_margin(inputs.formulation, read.variables(y), 1.0, 1.0)
    except (AttributeError, KeyError):
        raise Unsuitable from None
    return read, declaration


def declared_margin(
    formulation: Formulation, variables: dict[str, Array], norm2: float, margin: float
) -> float:
    """A classifier's `margin` of a fit of which only these figures are known."""
    fit = SimpleNamespace(variables=variables, norm2=norm2, margin=margin)
    return cast(Classification, formulation).margin(cast(Fit, fit))


def _require_one_margin(read: RowTerms, labels: Array) -> None:
    """Require that each row has one term, in label·g − margin, that pushes g towards its class.

    The margin is the same for all rows. It is a constant of 0 or more, plus a combination of y.
    """
    terms = read.terms[:, : len(labels)]
    E = terms[EQUALITIES:]
    margins = np.vstack([terms[TARGET], E[~read.intercept]]) * labels
    same = np.abs(margins - margins[:, :1]) <= PROPORTIONAL * np.abs(margins)
    pushes = np.where(labels > 0, terms[UPPER], -terms[LOWER]) > 0
    one_margin = read.per_row == 1 and same.all() and margins[0, 0] >= 0
    if not (one_margin and pushes.all() and (E[read.intercept] == 1).all()):
        raise Unsuitable


def _require_distinct_kinks(read: RowTerms) -> None:
    """Refuse two terms of a row with one kink, as in a tube of no width: they would always tie."""
    terms = read.terms[:, : len(read.order) - read.shared]
    kinks = np.vstack([terms[TARGET], terms[EQUALITIES:]])
    by_row = kinks.reshape(len(kinks), -1, read.per_row)
    same_as_next = (by_row[..., 1:] == by_row[..., :-1]).all(axis=0)
    if same_as_next.any() and not terms[CURVATURE].all():
        raise Unsuitable
