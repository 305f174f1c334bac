"""The KKT report on a model fitted elsewhere."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from formulations import Classification, Fit, Formulation, InputError
from formulations.contract import Array
from formulations.errors import require_positive
from svmqp.auditing.foreign import ForeignFunction, ForeignModel
from svmqp.auditing.matching import REMEDY, checked_vector, coef_by_row
from svmqp.auditing.report import AuditReport
from svmqp.auditing.sources import describe, from_numbers
from svmqp.certificate.checker import Checked, Checker
from svmqp.certificate.conditions import Check, Values
from svmqp.kernels.functions import as_matrix
from svmqp.problems.affine import scatter
from svmqp.problems.inputs import Inputs, prepare
from svmqp.problems.problem import Point, Problem, named
from svmqp.problems.validation import checked_matrix, checked_weights
from svmqp.reductions.chain import Reduction
from svmqp.runtime.threads import computing
from svmqp.solving.options import Options
from svmqp.solving.restating import by_name, iterate_with
from svmqp.solving.run import Run
from svmqp.solving.solution import Solution


def audit(
    model: Any,
    X: Any,
    y: Any = None,
    tol: float = 1e-6,
    *,
    sample_weight: Any = None,
    extras: Mapping[str, Any] | None = None,
    kernel: Any = None,
    alpha: Any = None,
    coef: Any = None,
    w: Any = None,
    b: float | None = None,
) -> AuditReport:
    """Check a fitted model against its training data, and compare it with the exact optimum.

    Args:
        model: A fitted scikit-learn or svmqp estimator, a Pipeline that ends in one, a `Solution`
            or a `ForeignModel`. Or a formulation, whose answer the last five arguments give.
        tol: The largest scale-free KKT residual that passes.
        sample_weight: The weights that the model was fitted with; it does not remember them.
        alpha: One multiplier per row, in textbook units: coef = y·alpha for a classifier, and
            coef = alpha otherwise (α − α* for regression).
        coef: In place of `alpha`: g(x) = Σ coef[i]·k(xᵢ, x) + b.
        w: For the linear kernel, beside either or alone.
    """
    require_positive("tol", tol)
    if isinstance(model, Formulation):
        foreign = from_numbers(model, y, kernel, alpha, coef, w, b)
    elif any(part is not None for part in (kernel, alpha, coef, w, b)):
        raise InputError("kernel, alpha, coef, w and b go with a formulation, not a fitted model.")
    else:
        foreign, X = describe(model, X, y, sample_weight)
    X = checked_matrix(X)
    if foreign.n_rows not in (None, X.shape[0]):
        raise InputError(f"X has {X.shape[0]} rows, but the model had {foreign.n_rows}. {REMEDY}")
    if not foreign.functions:
        raise InputError("This ForeignModel has no functions; give it at least one.")
    weight = checked_weights(sample_weight, X.shape[0])
    labels = _labels(foreign, y, weight)

    parts = {}
    with computing():
        for function in foreign.functions:
            name, targets, weights, sign = _subproblem(function, y, labels, weight)
            inputs = prepare(foreign.formulation, X, targets, foreign.kernel, weights, extras)
            function = foreign.in_textbook_units(_checked(function, inputs, sign), inputs.data)
            parts[name] = _audit_function(inputs, function, tol)
    if len(parts) != len(foreign.functions):
        raise InputError("Two of this model's functions answer the same problem; give classes.")
    if len(parts) > 1:
        return AuditReport.of_problems(parts, foreign.notes)
    return replace(parts[name], notes=[*foreign.notes, *parts[name].notes])


def _labels(foreign: ForeignModel, y: Any, weight: Array) -> Array | None:
    """A classifier's y, which must hold the model's classes and no others."""
    if not isinstance(foreign.formulation, Classification):
        return None
    labels = np.ravel(y)
    if y is None or len(labels) != len(weight):
        raise InputError(f"y must have a label for each of X's {len(weight)} rows.")
    known = {label for f in foreign.functions for label in f.classes or ()} - {None}
    ignored = {
        label for f in foreign.functions for label, factor in f.class_weight.items() if not factor
    }
    present = set(labels[weight > 0].tolist())
    if known and known - ignored != present - ignored:
        raise InputError(
            f"The model's classes are {sorted(known, key=str)[:10]}, but those of y are "
            f"{sorted(present, key=str)[:10]}. {REMEDY}"
        )
    return labels


def _subproblem(
    function: ForeignFunction, y: Any, labels: Array | None, weight: Array
) -> tuple[str, Any, Array, float]:
    """The name, targets and weights of a function's problem, and the sign that gives its g."""
    if labels is None:
        return "", y, weight, 1.0
    weight = weight.copy()
    for label, factor in function.class_weight.items():
        weight[labels == label] *= factor
    if function.classes is None:
        return "", labels, weight, 1.0
    negative, positive = function.classes
    if negative is None:
        return f"{positive} v rest", labels == positive, weight, 1.0
    weight[(labels != negative) & (labels != positive)] = 0
    name = "{} v {}".format(*sorted(function.classes))
    return name, labels, weight, 1.0 if negative < positive else -1.0


def _checked(function: ForeignFunction, inputs: Inputs, sign: float) -> ForeignFunction:
    """The function with finite numbers, and one coef for each row of the inputs's data."""
    coef, w = function.coef, function.w
    if coef is None and w is None:
        raise InputError("This function has neither coef nor w; give one.")
    if coef is not None:
        coef = checked_vector(coef, "coef")
        if w is None and inputs.embedding.linear and function.vectors is not None:
            w = coef @ as_matrix(function.vectors) if len(coef) else None
        coef = coef_by_row(replace(function, coef=sign * coef), inputs)
    if w is not None:
        w = sign * checked_vector(w, "w")
        if not inputs.embedding.linear:
            raise InputError(f"w goes with the linear kernel, not {inputs.kernel}; give coef.")
        if len(w) != inputs.shape[1]:
            raise InputError(f"X has {inputs.shape[1]} features, but w has {len(w)}. {REMEDY}")
    b = checked_vector(function.b, "b")
    if len(b) != 1:
        raise InputError(f"b has {len(b)} entries; give one number.")
    return ForeignFunction(coef, sign * float(b[0]), w, variables=function.variables)


def _audit_function(inputs: Inputs, function: ForeignFunction, tol: float) -> AuditReport:
    run, data = Run(inputs, Options(indefinite="stationary")), inputs.data
    reduction, formulation = run.reduction, inputs.formulation
    problem, model = reduction.declaration.problem, reduction.simplified.functions[0]
    if not len(model.intercept) and function.b:
        raise InputError(f"b is {function.b}, but {formulation} has no intercept.")
    if function.coef is not None and (len(model.weights) or not model.ridge):
        raise InputError(f"{formulation} has no coef to audit; give w alone.")
    optimum, notes = None, []
    try:
        optimum = run.solution()
    except InputError as error:
        if error.best is None:
            raise
        notes = [f"No optimum to compare with. {error}"]

    @np.errstate(all="ignore")
    def check(point: Point) -> tuple[Checked, list[float]]:
        checker = Checker(reduction.declaration, point, run.convexity)
        declared = reduction.declared_point(checker.with_values(point), exact=False)
        return checker.check(declared, tol, exact=False), checker.norms

    best = run.solved.simplified_point(run.iterate)
    checked, norms = check(_as_point(reduction, function, best))
    point = checked.point
    g = point.z[: data.n] + function.b
    view = {"row": data.rows, "g": g}
    if function.coef is not None:
        view["coef"] = function.coef
    if (pull := _pull(reduction.simplified, function)) is not None:
        names = named(problem.variables, point.z), named(problem.constraints, point.multipliers)
        margin = optimum.margin if optimum else np.nan
        fit = Fit(g, function.b, norms[0], pull, np.zeros(data.n, bool), *names, margin)
        view |= formulation.columns(data, fit)
    report = replace(AuditReport(**vars(checked.report)), row_view=view, notes=notes)
    report = replace(report, primal_objective=_objective(problem, point, norms))
    support = _support(reduction.simplified, function, checked, tol)
    # A wrong model's own margin, such as ρ = 0, is no unit to measure it in.
    level = check(best)[0].level if optimum else checked.level
    return _compared(report, data.rows, optimum, support, level)


def _as_point(reduction: Reduction, function: ForeignFunction, best: Point) -> Point:
    """The function as a point of the simplified problem.

    What a model does not keep (ε, or every multiplier if it has only w) comes from the optimum.
    That cannot hide a fault: the conditions prove optimality whoever supplies the multipliers.
    """
    model, point, w = reduction.simplified.functions[0], best, function.w
    if function.coef is not None:
        variables, multipliers = by_name(reduction, best)
        coef, known = function.coef[:, None], variables | dict(function.variables)
        iterate = iterate_with(
            reduction, {model.name: coef}, {}, known, multipliers, best.multipliers
        )
        point = reduction.simplified_point(iterate)
        # Repeated rows may trade their coefficients, but g has to stay the model's own.
        lost, copies = function.coef - point.coef[: len(coef)], model.embedding.gram.copies
        point.coef[: len(coef)] += lost if copies is None else scatter(copies, lost, len(coef))
        if w is None and model.embedding.linear:
            w = function.coef @ model.embedding.gram.features
    z = point.z.copy()
    z[model.intercept] = function.b
    return replace(point, z=z, w=(None if w is None else w[:, None], *point.w[1:]))


@np.errstate(all="ignore")
def _objective(problem: Problem, point: Point, norms: list[float]) -> float:
    """The model's true cost. The report's own forgives each loss its error within tol."""
    penalty = sum(f.ridge / 2 * norm2 for f, norm2 in zip(problem.functions, norms, strict=True))
    values = Values(np.ones(problem.n_values), np.zeros(problem.n_values), penalty, 0.0)
    return Check(problem, point.z, point.multipliers, values, 0.0).objectives()[0]


def _pull(problem: Problem, function: ForeignFunction) -> Array | None:
    """Each row's own multiplier, which is its coef unless a constraint couples rows."""
    return None if (problem.term_rows[problem.value_terms.rows] < 0).any() else function.coef


def _support(
    problem: Problem, function: ForeignFunction, checked: Checked, tol: float
) -> tuple[Array, Array]:
    """The rows that surely are in the model's support, and those that may be."""
    if function.coef is not None:
        return function.coef != 0, function.coef != 0
    # Without its own multipliers, a row is in the support where its loss has a slope.
    terms, values, entries, _ = problem.value_terms
    rows, residual = problem.value_rows[values], problem.terms(checked.point.z)[terms]
    left, right = (
        np.clip(
            np.sign(residual + side * tol * checked.level * np.abs(entries)),
            problem.lower[terms],
            problem.upper[terms],
        )
        for side in (-1, 1)
    )
    sure, possible = (
        scatter(rows[rows >= 0], which[rows >= 0], problem.n_rows) > 0
        for which in (left * right > 0, (left != 0) | (right != 0))
    )
    return sure, possible


def _compared(
    report: AuditReport,
    rows: Array,
    optimum: Solution | None,
    support: tuple[Array, Array],
    level: float,
) -> AuditReport:
    sure, possible = support
    if optimum is None:
        blank = {"optimal g": np.full(len(rows), np.nan), "optimal role": np.full(len(rows), "")}
        return replace(report, row_view={**report.row_view, **blank})
    needed = np.isin(rows, optimum.support)
    wrong = np.where(needed, ~possible, sure)
    # Where other multipliers are optimal too, a row on the margin may be in or out.
    on_margin = np.isin(rows, optimum.on_margin)
    if (wrong & on_margin).any():
        wrong &= ~(on_margin if optimum.tight.tradable() else np.isin(rows, optimum.shared))

    g = report.row_view["g"]
    best = optimum.values[rows] + optimum.b
    # Of the optimal intercepts, the nearest one counts.
    low, high = np.subtract(optimum.b_interval, optimum.b)
    best += np.clip(((g - best).max() + (g - best).min()) / 2, low, high)
    size = max(abs(optimum.primal_objective), optimum.norm2 / 2) or 1.0
    return replace(
        report,
        excess=(report.primal_objective - optimum.primal_objective) / size,
        distance=float(np.abs(g - best).max() / level),
        wrongly_in=rows[wrong & ~needed],
        wrongly_out=rows[wrong & needed],
        optimum=optimum,
        row_view={**report.row_view, "optimal g": best, "optimal role": optimum.roles[rows]},
    )
