"""Turns a checked point into a `Solution`, by the caller's row numbers."""

from dataclasses import replace
from typing import Any

import numpy as np

from formulations import Classification, Fit
from formulations.contract import Array
from svmqp.certificate.report import SMOOTH
from svmqp.problems.affine import Affine
from svmqp.problems.inputs import Inputs
from svmqp.problems.model_variables import unpredicted_variable
from svmqp.problems.problem import Block, Function, Point, Problem, named
from svmqp.problems.tolerances import PROPORTIONAL, SAME
from svmqp.solving.certifying import Outcome
from svmqp.solving.functions import FittedFunction
from svmqp.solving.predictor import Predictor
from svmqp.solving.solution import Solution
from svmqp.solving.uniqueness import Kinks

WIDEST_KINK = 1e-4
"""However rough the point, a row further than this from its kink is not on the margin."""


def assemble(outcome: Outcome, **origin: Any) -> Solution:
    """`origin` has the solution's `side`, `backend`, `note`, `raw` and `stats`."""
    declaration, simplified = outcome.reduction.declaration, outcome.reduction.simplified
    inputs, problem, point = declaration.inputs, declaration.problem, outcome.declared
    data, formulation, model = inputs.data, declaration.described_by, problem.functions[0]
    variables = named(problem.variables, point.z)
    multipliers = named(problem.constraints, point.multipliers)
    predictor = _predictor(outcome, variables)

    def at_rows(vector: Array, function: Function = model) -> Array:
        return np.asarray(vector[function.values[: data.n]].reshape(data.n, *function.shape))

    def further(name: str) -> Array:
        function = next(own for own in problem.functions if own.name == name)
        return np.asarray(at_rows(point.z, function) + predictor.functions[name].b)

    values, coef, b = at_rows(point.z), at_rows(point.coef), predictor.f.b
    at_kink = _at_kink(simplified, outcome)
    pull, on_margin = _own_parts(simplified, outcome.simplified, at_kink)
    g = values + b
    if formulation is inputs.formulation:
        g = predictor.evaluate(data.X, data.extras, g, further)
    classifies = isinstance(formulation, Classification)
    margin = _margin(simplified, point, data.y) if classifies else np.nan
    fit = Fit(g, b, outcome.norms[0], at_rows(pull), on_margin, variables, multipliers, margin)
    fit = replace(fit, on_margin=formulation.on_margin(data, fit))
    view = {"row": data.rows, **formulation.columns(data, fit)}
    view["role"] = formulation.roles(data, fit)
    if problem.curves and fit.active.all() and _smooth_on_every_row(simplified):
        kept = fit.on_margin | (view["role"] == "misclassified")
        view["role"] = np.where(kept, view["role"], SMOOTH)
    if isinstance(formulation, Classification) and model.norms and margin > 0:
        plain = _margin(simplified, replace(point, z=point.z * ~simplified.stand_ins), data.y)
        rest = formulation.margin(replace(fit, margin=plain))
        origin["margin_from_norm"] = formulation.margin(fit) - rest
    return Solution(
        predictor=predictor,
        kkt=replace(outcome.report, row_view=view),
        w=predictor.f.w,
        coef=inputs.spread(coef) if _has_coef(model) else None,
        b_interval=(_shaped(model, outcome.b_interval[0]), _shaped(model, outcome.b_interval[1])),
        margin=formulation.margin(fit) if isinstance(formulation, Classification) else np.nan,
        norm2=fit.norm2,
        values=inputs.spread(values, np.nan),
        pull=inputs.spread(fit.pull),
        support=data.rows[coef.reshape(data.n, -1).any(axis=1)],
        on_margin=data.rows[fit.on_margin],
        shared=data.rows[_shared(simplified, outcome)],
        multipliers=_by_row(inputs, problem, problem.constraints, multipliers),
        variables=_by_row(inputs, problem, problem.variables, variables),
        summary=formulation.summary(data, fit),
        strictly_convex=all(function.ridge for function in problem.functions),
        finished=outcome.finished,
        tight=Kinks.of(simplified, outcome.simplified, at_kink & outcome.finished, data.rows),
        **origin,
    )


def _smooth_on_every_row(problem: Problem) -> bool:
    rows = [problem.term_rows[curve.terms] for curve in problem.curves if curve.loss]
    return bool(rows and np.isin(np.arange(problem.n_rows), np.concatenate(rows)).all())


def _has_coef(function: Function) -> bool:
    return bool((function.ridge or function.norms) and not len(function.weights))


def _shaped(function: Function, intercept: Array) -> Any:
    """A number, or a vector for several outputs; zero if the declaration has no intercept."""
    vector = intercept.ravel() + 0.0 if intercept.size else np.zeros(function.values.shape[1])
    return vector if function.shape else float(vector[0])


def _predictor(outcome: Outcome, variables: dict[str, Array]) -> Predictor:
    declaration, point, report = outcome.reduction.declaration, outcome.declared, outcome.report
    inputs, problem, fitted = declaration.inputs, declaration.problem, {}
    for function, w, norm2 in zip(problem.functions, point.w, outcome.norms, strict=True):
        variables = variables | {f"{function.name}.norm2": np.asarray(norm2)}
        embedding = function.embedding
        coef = embedding.unrepaired(point.coef[function.values])
        fitted[function.name] = FittedFunction.of(
            embedding.kernel,
            embedding.points,
            coef.reshape(-1, *function.shape) if _has_coef(function) else None,
            _shaped(function, point.z[function.intercept]),
            rows=function.numbered(inputs.data.rows),
            n_rows=inputs.shape[0],
            w=None if w is None else w.reshape(-1, *function.shape),
            on=function.on,
            rounding=embedding.rounding,
        )
    refusal = "" if inputs.formulation.declares("evaluate") else declaration.refusal
    return Predictor(
        inputs.formulation,
        fitted.pop(problem.functions[0].name),
        fitted,
        variables,
        inputs.classes,
        inputs.columns,
        4 * outcome.level * max(report.worst, report.floor) if report.ok else 0.0,
        refusal or unpredicted_variable(declaration, outcome.reduction.simplified),
    )


def _by_row(
    inputs: Inputs, problem: Problem, blocks: tuple[Block, ...], found: dict[str, Array]
) -> dict[str, Array]:
    """With the caller's rows of weight zero put back in what has an entry for each row."""
    per_row = {
        block.name
        for block in blocks
        if block.shape[:1] == (problem.n_rows,)
        and (inputs.shape[0] == problem.n_rows or _follows_rows(problem, block, blocks))
    }
    per_row -= {name for name in per_row if name.rpartition(".")[2] in ("w", "b")}
    return {key: inputs.spread(own) if key in per_row else own[()] for key, own in found.items()}


def _follows_rows(problem: Problem, block: Block, blocks: tuple[Block, ...]) -> bool:
    """Whether entry i bears on row i, if on any. There may happen to be as many pairs as rows."""
    terms, columns, _, _ = problem.value_terms
    n, rows = problem.n_rows, problem.value_rows[columns]
    on_row = Affine(terms, rows, np.ones(len(rows)), problem.terms.offset)
    matrix = on_row.entries(rows >= 0).matrix(n)
    if blocks is problem.variables:
        matrix = abs(problem.terms.matrix(problem.width)).T @ matrix
    entry, row = matrix[block.span].nonzero()
    return bool(np.isin(entry, entry[entry % n == row]).all())


def _at_kink(problem: Problem, outcome: Outcome) -> Array:
    """Which terms have no residual."""
    point, report, terms = outcome.simplified, outcome.report, problem.terms
    slope = np.where(problem.slopes > 0, problem.slopes, terms.lengths())
    # A finished point is far more exact than `tol`, and its ties can be told more sharply.
    width = max(4 * report.worst, report.floor, SAME) if outcome.finished else report.tol
    near = np.abs(terms(point.z)) <= min(width, WIDEST_KINK) * outcome.level * slope
    held = problem.held(point.multipliers) & outcome.finished
    near = near & ~problem.in_curve if problem.curves else near
    return np.asarray((near & (problem.lower < problem.upper)) | held)


def _own_parts(problem: Problem, point: Point, at_kink: Array) -> tuple[Array, Array]:
    """What the rows' own terms add to each coef, and which rows are at a kink of one. For a row
    that has none, the terms that couple it to others count."""
    on_model = np.zeros(problem.n_values, bool)
    on_model[problem.model_values] = True
    terms, columns, _, _ = problem.value_terms.entries(on_model[problem.value_terms.columns])
    rows, own = problem.value_rows[columns], problem.term_rows[terms] >= 0
    has_own, on_margin = np.zeros((2, problem.n_rows), bool)
    has_own[rows[own]] = True
    on_margin[rows[at_kink[terms] & (own | ~has_own[rows])]] = True
    if own.all():
        return point.coef, on_margin
    pull = problem.coef(point.multipliers * (problem.term_rows >= 0))
    return np.where(has_own[problem.value_rows], pull, point.coef), on_margin


def _margin(problem: Problem, point: Point, y: Array) -> float:
    """y·g at the kink of the rows' losses. Of several kinks, only one at 1 is taken for it."""
    model, z = problem.functions[0], point.z.copy()
    z[: problem.n_values] = z[model.intercept] = 0
    terms, rows, slope, _ = problem.lone_terms.entries(problem.lone_terms.columns < len(y))
    kinks = -problem.terms(z)[terms] / slope * y[rows]
    if not len(kinks):
        return np.nan
    at_one = np.abs(kinks - 1) <= PROPORTIONAL
    if at_one.any() and (at_one.all() or np.bincount(rows, at_one).all()):
        return 1.0
    return float(kinks[0]) if np.ptp(kinks) <= PROPORTIONAL * abs(kinks[0]) else np.nan


def _shared(problem: Problem, outcome: Outcome) -> Array:
    """Which rows have a free multiplier, as a copy of them has too."""
    model, shared = problem.functions[0], np.zeros(problem.n_rows, bool)
    losses, free = problem.lone_terms, np.zeros(problem.n_values, bool)
    free[losses.columns[problem.held(outcome.simplified.multipliers)[losses.rows]]] = True
    kinked = outcome.finished and model.ridge and free.any()
    if kinked and (copies := model.embedding.gram.copies) is not None:
        for values in problem.model_values.T:
            rows = np.flatnonzero(free[values])
            shared[rows[np.bincount(copies[rows], minlength=1)[copies[rows]] > 1]] = True
    return shared
