"""Turns a checked point into a `Solution`, by the caller's row numbers."""

from dataclasses import replace
from typing import Any

import numpy as np

from formulations import Classification, Fit, MultiClassification, Ordinal
from formulations.contract import Array
from svmqp.certificate.report import SMOOTH
from svmqp.driver import row_states
from svmqp.driver.certifying import Outcome
from svmqp.driver.functions import FittedFunction
from svmqp.driver.predictor import Predictor
from svmqp.driver.solution import UNDEFINED, Solution
from svmqp.driver.uniqueness import Kinks
from svmqp.problems.affine import Affine
from svmqp.problems.declaration import Declaration
from svmqp.problems.inputs import Inputs
from svmqp.problems.model_variables import unpredicted_variable
from svmqp.problems.prediction_rule import contradiction
from svmqp.problems.problem import Block, Function, Problem, named
from svmqp.problems.row_matching import has_support

NO_SUPPORT = (
    "Support vectors are not defined, since the terms in f.w are not multiples of training rows. "
    "So `support` rules out no row. Write the terms in f.values to have it."
)


def assemble(outcome: Outcome, **origin: Any) -> Solution:
    """`origin` has the solution's `side`, `backend`, `note`, `raw` and `stats`."""
    declaration, simplified = outcome.reduction.declaration, outcome.reduction.simplified
    inputs, problem, point = declaration.inputs, declaration.problem, outcome.declared
    data, formulation = inputs.data, declaration.described_by
    model = problem.functions[0]
    variables = named(problem.variables, point.z)
    multipliers = named(problem.constraints, point.multipliers)
    predictor = _predictor(outcome, variables)

    def at_rows(vector: Array, function: Function = model) -> Array:
        return np.asarray(vector[function.values[: data.n]].reshape(data.n, *function.shape))

    def further(name: str) -> Array:
        function = next(each for each in problem.functions if each.name == name)
        return np.asarray(at_rows(point.z, function) + predictor.functions[name].b)

    values = at_rows(point.z)
    coef = at_rows(point.coef)
    b = predictor.f.b
    g = values + b
    if formulation is inputs.formulation:
        g = predictor.evaluate(data.X, data.extras, g, further)

    tight = row_states.tight_terms(outcome)
    slacks = row_states.row_slacks(simplified)
    kinks = row_states.kinks(simplified, tight, slacks)
    pull, at_kink = row_states.pull_and_kinks(simplified, outcome.simplified, kinks)
    fit = Fit(g, b, outcome.norms[0], at_rows(pull), at_kink, variables, multipliers)
    if isinstance(formulation, Classification):
        fit = _with_margin(outcome, fit, values + b, slacks)
        origin["margin_from_norm"] = _margin_from_norm(outcome, formulation, fit, slacks)
    fit = replace(fit, on_margin=formulation.on_margin(data, _as_decided(declaration, fit)))

    view = {"row": data.rows, **formulation.columns(data, fit), "role": _roles(outcome, fit)}
    support = data.rows[coef.reshape(data.n, -1).any(axis=1)]
    if not has_support(problem):
        support = data.rows
        view["role"] = np.full(data.n, UNDEFINED)
        origin["note"] = f"{origin['note']} {NO_SUPPORT}".strip()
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
        support=support,
        on_margin=data.rows[fit.on_margin],
        shared=data.rows[row_states.sharing_rows(outcome)],
        multipliers=_by_row(inputs, problem, problem.constraints, multipliers),
        variables=_by_row(inputs, problem, problem.variables, variables),
        summary=formulation.summary(data, fit),
        strictly_convex=all(function.ridge for function in problem.functions),
        finished=outcome.finished,
        tight=Kinks.of(simplified, outcome.simplified, tight & outcome.finished, data.rows),
        **origin,
    )


def unread(inputs: Inputs, tol: float) -> Solution:
    """g = 0, uncertified, for a declaration that took longer to read than the time limit."""
    formulation, data = inputs.formulation, inputs.data
    solution = Solution.unstarted(formulation, inputs.kernel, inputs.shape, tol)
    outputs: tuple[int, ...] = data.y.shape[1:]
    if isinstance(formulation, MultiClassification | Ordinal):
        outputs = (data.k - isinstance(formulation, Ordinal),)
    f = solution.predictor.f
    if outputs:
        w = None if f.w is None else np.zeros((len(f.w), *outputs))
        f = replace(f, b=np.zeros(outputs), weights=np.zeros((0, *outputs)), w=w)
    solution = solution.with_predictor(f=f, classes=inputs.classes, columns=inputs.columns)
    note = "The time limit came while the declaration was read. Arrays read faster than loops."
    return replace(solution, w=f.w, coef=f.coef, b_interval=(f.b, f.b), note=note)


def _with_margin(outcome: Outcome, fit: Fit, g: Array, slacks: Array) -> Fit:
    """With what a two-class problem adds: the margin, the rows on it, and α. g is values + b."""
    declaration, point = outcome.reduction.declaration, outcome.declared
    y = declaration.inputs.data.y
    margin = row_states.margin(outcome.reduction.simplified, point.z, y, slacks)
    if g.ndim > 1:
        return replace(fit, margin=margin)
    on_margin = fit.on_margin & ~row_states.off_margin(y * g, margin, outcome.level)
    alpha = row_states.alpha(declaration.problem, point, y, fit.pull)
    return replace(fit, margin=margin, on_margin=on_margin, alpha=alpha)


def _margin_from_norm(
    outcome: Outcome, formulation: Classification, fit: Fit, slacks: Array
) -> float:
    """The part of the margin that a multiple of ‖w‖ adds."""
    problem, y = outcome.reduction.simplified, outcome.reduction.inputs.data.y
    if not (problem.functions[0].norms and fit.margin > 0):
        return 0.0
    plain = row_states.margin(problem, outcome.declared.z, y, slacks | problem.stand_ins)
    return formulation.margin(fit) - formulation.margin(replace(fit, margin=plain))


def _roles(outcome: Outcome, fit: Fit) -> Array:
    declaration = outcome.reduction.declaration
    roles = declaration.described_by.roles(declaration.inputs.data, _as_decided(declaration, fit))
    if row_states.smooth_on_every_row(outcome.reduction.simplified) and fit.active.all():
        return np.where(fit.on_margin | (roles == "misclassified"), roles, SMOOTH)
    return roles


def _as_decided(declaration: Declaration, fit: Fit) -> Fit:
    """With a classifier's decision values for g, so that the default roles follow its own rule."""
    formulation = declaration.described_by
    if formulation.declares("decision") and type(formulation).roles is Classification.roles:
        return replace(fit, g=formulation.decision(fit.g, lambda: declaration.inputs.gram.diag))
    return fit


def _has_coef(function: Function) -> bool:
    return bool((function.ridge or function.norms) and not len(function.weights))


def _shaped(function: Function, intercept: Array) -> Any:
    """A number, or a vector for several outputs; zero if the declaration has no intercept."""
    vector = intercept.ravel() + 0.0 if intercept.size else np.zeros(function.values.shape[1])
    return vector if function.shape else float(vector[0])


def _predictor(outcome: Outcome, variables: dict[str, Array]) -> Predictor:
    declaration, point, report = outcome.reduction.declaration, outcome.declared, outcome.report
    inputs, problem = declaration.inputs, declaration.problem
    fitted = {}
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
    refusal = refusal or unpredicted_variable(declaration, outcome.reduction.simplified)
    refusal = refusal or contradiction(declaration, point.z)
    return Predictor(
        inputs.formulation,
        fitted.pop(problem.functions[0].name),
        fitted,
        variables,
        inputs.classes,
        inputs.columns,
        4 * outcome.level * max(report.worst, report.floor) if report.ok else 0.0,
        refusal,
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
