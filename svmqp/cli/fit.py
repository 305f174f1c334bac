"""`svmqp fit`."""

import warnings
from argparse import Namespace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline

from formulations import Classification, InputError
from formulations.tasks import LABELLED
from svmqp.cli.inputs import Problem, class_weights
from svmqp.cli.output import Table, check_outputs, draw, report_facts, settings_of, show
from svmqp.cli.saved import Applied
from svmqp.driver.solution import Solution
from svmqp.files.models import Saved, write_model
from svmqp.runtime.clock import compiling, working_time
from svmqp.selection.grids import as_estimator
from svmqp.tabular import Tabular

LISTED_PROBLEMS, WORST_PROBLEMS = 15, 5
"""Of more problems than fit a screen, only the worst are listed."""

NOTICED = 1.0
"""Seconds. Loading loops that were compiled before takes less."""


def run(options: Namespace) -> bool:
    check_outputs(options, options.model, options.plot)
    problem = Problem.of(options)
    estimator = _estimator(options, problem)
    data = problem.data
    started = working_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # The report says as much.
        estimator.fit(problem.X, problem.y, extras=data.extras)
    seconds = working_time() - started
    model = make_pipeline(problem.scaler, estimator) if problem.scaler else estimator
    if options.model:
        write_model(Saved(model, data.columns), options.model)

    applied = Applied(model, data)
    report = estimator.kkt_
    first = estimator.solutions_[0]
    score, scored = applied.score(estimator.predict(problem.X, data.extras))
    facts = problem.facts(options) | {
        "formulation": settings_of(first.formulation),
        "kernel": settings_of(first.kernel),
        "classes": getattr(estimator, "classes_", None),
        "certified": report.ok,
        "residual": report.worst,
        "support_vectors": len(estimator.support_),
        "seconds": seconds,
        "training": score,
    }
    once = f", after {compiling.seconds:.1f} s of compiling" if compiling.seconds > NOTICED else ""
    ending = [
        f"Solved in {seconds:.3f} s{once}",
        *(f"On the training rows. {line}" for line in scored),
    ]
    if not report.ok:
        ending.append("Stopped at the limit, with no certificate.")
    if options.model:
        ending.append(f"Saved {options.model}")
    if len(estimator.solutions_) == 1:
        facts |= _facts(first)
        parts: list[Tabular] = [first, Table([], report.records())]
    else:
        named = dict(zip(report.names, estimator.solutions_, strict=True))
        facts["problems"] = {
            name: _facts(solution) | {"support": rows[solution.support]}
            for (name, solution), rows in zip(named.items(), estimator.rows_, strict=True)
        }
        parts = [_overview(estimator, named)]
    draw(
        options.plot,
        lambda plot, ax: plot.fitted(model, applied.features(), data.y, extras=data.extras, ax=ax),
    )
    show(options, facts, problem.lines, *parts, ending)
    return bool(report.ok)


def _estimator(options: Namespace, problem: Problem) -> Any:
    names = "tol", "max_iter", "time_limit", "side", "backend", "indefinite"
    settings = {name: getattr(options, name) for name in names}
    formulation, y = problem.formulation, problem.data.y
    if isinstance(formulation, LABELLED) and y is not None:
        if options.multiclass and not isinstance(formulation, Classification):
            raise InputError(f"--multiclass does not apply: {formulation} is one problem.")
        if options.multiclass and len(np.unique(y)) <= 2:
            raise InputError("--multiclass does not apply, as the data have only two classes.")
        weights = class_weights(options.class_weight, np.unique(y).tolist())
        settings |= {"multiclass": options.multiclass or "ovo", "class_weight": weights}
    elif options.multiclass or options.class_weight:
        flag = "--multiclass" if options.multiclass else "--class-weight"
        raise InputError(f"{flag} does not apply: {formulation} is not a classifier.")
    return as_estimator(formulation).set_params(kernel=problem.kernel, **settings)


def _facts(solution: Solution) -> dict[str, Any]:
    names = "side backend primal_objective dual_objective gap b b_interval summary support"
    facts = {name: getattr(solution, name) for name in names.split()}
    return facts | {"iterations": solution.stats.iterations, "kkt": report_facts(solution.kkt)}


def _overview(estimator: Any, named: dict[str, Solution]) -> Table:
    first = estimator.solutions_[0]
    lines = [
        first.heading()[0],
        f"{len(estimator.classes_)} classes by {estimator.multiclass}, with "
        f"{len(estimator.support_):,} support vectors",
        *estimator.kkt_.heading(),
    ]
    rows: list[dict[str, Any]] = [
        {
            "problem": name,
            "verdict": s.kkt.verdict,
            "objective": s.primal_objective,
            "support": len(s.support),
            "residual": s.kkt.worst,
        }
        for name, s in named.items()
    ]
    if len(rows) > LISTED_PROBLEMS:
        rows = sorted(rows, key=lambda row: -row["residual"])[:WORST_PROBLEMS]
        lines.append(f"The {WORST_PROBLEMS} with the largest residuals (--json has all):")
    return Table(lines, rows)
