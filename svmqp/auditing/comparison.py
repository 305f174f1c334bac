"""Checks one foreign function, and compares it with the exact optimum."""

from dataclasses import replace

import numpy as np

from formulations import Fit, InputError
from formulations.contract import Array
from svmqp.auditing.foreign import ForeignFunction
from svmqp.auditing.points import checked_functions, points, with_least_slacks
from svmqp.auditing.report import AuditReport
from svmqp.certificate.checker import Checked, Checker
from svmqp.certificate.conditions import Check, Values
from svmqp.certificate.report import INDEFINITE, UNPROVED
from svmqp.driver.options import Options
from svmqp.driver.run import Run
from svmqp.driver.solution import Solution
from svmqp.problems.affine import scatter
from svmqp.problems.declaration import Declaration
from svmqp.problems.inputs import Inputs
from svmqp.problems.problem import Point, Problem, named
from svmqp.problems.tolerances import SAME
from svmqp.reductions.chain import Reduction


@np.errstate(all="ignore")
def audit_function(inputs: Inputs, function: ForeignFunction, tol: float) -> AuditReport:
    run, data = Run(inputs, Options(indefinite="stationary")), inputs.data
    reduction, declaration = run.reduction, run.reduction.declaration
    problem, given = declaration.problem, checked_functions(function, declaration)
    try:
        optimum, notes = run.solution(), []
        fitted = optimum
    except InputError as error:
        if (fitted := error.best) is None:
            raise
        optimum, notes = None, [f"No optimum to compare with. {error}"]
    if run.convexity == INDEFINITE:
        optimum, notes = None, ["No optimum to compare with: there may be many stationary points."]
    elif run.convexity == UNPROVED:
        notes.append("The comparison is with a stationary point, as convexity is not proved.")

    def check(point: Point) -> tuple[Checked, list[float]]:
        checker = Checker(declaration, point, run.convexity)
        declared = reduction.declared_point(checker.with_values(point), exact=False)
        declared = replace(declared, z=with_least_slacks(declaration, declared.z))
        return checker.check(declared, tol, exact=False), checker.norms

    method = run.approximation.method
    best = method.point() if method else run.solved.simplified_point(run.iterate)
    best = replace(best, z=best.z.copy())
    # Where the intercept or other variables have a range, the solution is in its middle.
    best.z[problem.functions[0].intercept] = fitted.b
    for block in problem.variables:
        if block.name in fitted.variables and np.shape(fitted.variables[block.name]) == block.shape:
            best.z[block.span] = np.ravel(fitted.variables[block.name], order="F")
    exact, exact_norms = check(best)
    tried = map(check, points(reduction, given, replace(best, z=exact.point.z), tol))
    checked, norms = next(tried)
    if not checked.report.ok:
        checked, norms = min([(checked, norms), *tried], key=lambda own: own[0].report.worst)

    point, model = checked.point, problem.functions[0]
    own, g = given[model.name], _g(fitted, declaration, point.z, norms)
    view, coef = {"row": data.rows, "g": g}, None
    if own.coef is not None:
        view["coef"] = coef = own.coef[: data.n].reshape(data.n, *model.shape)
        # A row's coef is its own multiplier, unless a constraint couples rows.
        if (reduction.simplified.term_rows[reduction.simplified.value_terms.rows] >= 0).all():
            names = named(problem.variables, point.z), named(problem.constraints, point.multipliers)
            b = own.b if model.shape else float(own.b[0])
            fit = Fit(g, b, norms[0], coef, np.zeros(data.n, bool), *names, fitted.margin)
            view |= inputs.formulation.columns(data, fit)
    report = replace(AuditReport(**vars(checked.report)), row_view=view, notes=notes)
    report = replace(report, primal_objective=_objective(problem, point, norms))
    if optimum is None:
        blank = {"optimal g": g * np.nan, "optimal role": np.full(data.n, "")}
        return replace(report, row_view={**view, **blank})

    # A wrong model's own margin, such as ρ = 0, is no unit to measure it in.
    nearest = _nearest(problem, optimum, exact.point.z, point.z)
    best_g = _g(optimum, declaration, nearest, exact_norms)
    size = max(abs(optimum.primal_objective), optimum.norm2 / 2) or 1.0
    wrong, needed = _wrong_support(reduction, coef, checked, optimum, data.rows)
    return replace(
        report,
        excess=(report.primal_objective - optimum.primal_objective) / size,
        distance=float(np.abs(g - best_g).max() / exact.level),
        wrongly_in=data.rows[wrong & ~needed],
        wrongly_out=data.rows[wrong & needed],
        optimum=optimum,
        row_view={**view, "optimal g": best_g, "optimal role": optimum.roles[data.rows]},
    )


def _g(fitted: Solution, declaration: Declaration, z: Array, norms: list[float]) -> Array:
    """On the rows, by the formulation's own rule if it has one."""
    problem, data = declaration.problem, declaration.inputs.data
    variables, values = named(problem.variables, z), {}
    for function, norm2 in zip(problem.functions, norms, strict=True):
        own = z[function.values[: data.n]] + z[function.intercept].sum(axis=0)
        values[function.name] = own.reshape(data.n, *function.shape)
        variables[f"{function.name}.norm2"] = np.asarray(norm2)
    g: Array = values[problem.functions[0].name]
    if declaration.described_by is not declaration.inputs.formulation:
        return g
    return replace(fitted.predictor, variables=variables).evaluate(
        data.X, data.extras, g, values.__getitem__
    )


def _nearest(problem: Problem, optimum: Solution, best: Array, z: Array) -> Array:
    """Of the optima that differ from `best` in their intercepts, the nearest to z."""
    model, best = problem.functions[0], best.copy()
    if len(model.intercept):
        error = (z - best)[model.values[: problem.n_rows]] + (z - best)[model.intercept]
        middle = (error.max(axis=0) + error.min(axis=0)) / 2
        together = np.isin(np.arange(problem.width), model.intercept) * 1.0
        if model.shape and np.array_equal(problem.terms(together), problem.terms.offset):
            best[model.intercept] += middle.mean()  # Only their differences matter.
        else:
            best[model.intercept] += np.clip(middle, *np.subtract(optimum.b_interval, optimum.b))
    return best


def _objective(problem: Problem, point: Point, norms: list[float]) -> float:
    """The model's true cost. The report's own forgives each loss its error within tol."""
    penalty = sum(f.ridge / 2 * norm2 for f, norm2 in zip(problem.functions, norms, strict=True))
    values = Values(np.ones(problem.n_values), np.zeros(problem.n_values), penalty, 0.0)
    return Check(problem, point.z, point.multipliers, values, 0.0).objectives()[0]


def _support(reduction: Reduction, checked: Checked) -> tuple[Array, Array]:
    """Without a coef: the rows whose losses surely have a net slope, and those whose may."""
    problem = reduction.simplified
    terms, values, entries, _ = problem.value_terms
    residual, close = problem.terms(checked.point.z)[terms], checked.report.tol * checked.level
    box, cost = (problem.lower[terms], problem.upper[terms]), problem.cost[: problem.n_values]
    ends = []
    for side in (-close, close):
        slopes = entries * np.clip((residual + side * entries) / problem.curvature[terms], *box)
        if problem.curves:
            moved = problem.terms(checked.point.z + side * (np.arange(problem.width) < len(cost)))
            own = problem.best_response(moved, reduction.simplify(checked.point).multipliers)[terms]
            slopes = np.where(problem.in_curve[terms], entries * own, slopes)
        finite = np.abs(slopes, where=np.isfinite(slopes), out=np.zeros(len(slopes)))
        net = cost + scatter(values, slopes, len(cost))
        net[np.abs(net) <= SAME * (np.abs(cost) + scatter(values, finite, len(cost)))] = 0
        ends.append(net[problem.functions[0].values[: problem.n_rows]])
    low, high = ends
    return np.asarray(((low > 0) | (high < 0)).any(axis=1)), ((low != 0) | (high != 0)).any(axis=1)


def _wrong_support(
    reduction: Reduction, coef: Array | None, checked: Checked, optimum: Solution, rows: Array
) -> tuple[Array, Array]:
    """Which rows the model has on the wrong side of the support, and which the optimum needs."""
    if coef is None:
        sure, possible = _support(reduction, checked)
    else:
        sure = possible = np.asarray(coef.reshape(len(rows), -1).any(axis=1))
    needed = np.isin(rows, optimum.support)
    wrong = np.where(needed, ~possible, sure)
    # Where other multipliers are optimal too, a row on the margin may be in or out.
    on_margin = np.isin(rows, optimum.on_margin)
    if (wrong & on_margin).any():
        wrong &= ~(on_margin if optimum.tight.tradable() else np.isin(rows, optimum.shared))
    return wrong, needed
