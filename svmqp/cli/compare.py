"""`svmqp compare`."""

from argparse import Namespace
from itertools import combinations
from typing import Any

import numpy as np
from tqdm import tqdm

from formulations import Classification, InputError
from svmqp.cli.inputs import Problem
from svmqp.cli.output import Table, check_outputs, draw, settings_of, show
from svmqp.comparing import Comparison, compare
from svmqp.problems.validation import checked_matrix
from svmqp.runtime.clock import QUIET_SECONDS


def run(options: Namespace) -> bool:
    check_outputs(options, options.plot)
    problem = Problem.of(options)
    X = checked_matrix(problem.X)
    y = problem.y
    # One gamma for all pairs of classes, as in a fit.
    kernel = problem.kernel.fitted(X, np.ones(X.shape[0]))
    asked = {"backends": options.backend, "time_limit": options.time_limit}
    settings = {key: value for key, value in asked.items() if value is not None}
    settings |= {"kernel": kernel, "tol": options.tol, "indefinite": options.indefinite}
    facts = problem.facts(options)
    facts |= {"formulation": settings_of(problem.formulation), "kernel": settings_of(kernel)}

    classes = (
        np.unique(y) if isinstance(problem.formulation, Classification) and y is not None else ()
    )
    if y is None or len(classes) <= 2:
        comparison = compare(problem.formulation, X, y, extras=problem.data.extras, **settings)
        if solutions := comparison.solutions:
            last = solutions[-1]
            draw(options.plot, lambda plot, ax: plot.primal_dual(solutions[0], last, ax=ax))
        show(options, facts | _facts(comparison), problem.lines, comparison)
        return comparison.agree

    if options.plot:
        raise InputError("--plot shows one two-class problem; choose it with --classes A,B.")
    pairs, rows, remarks = {}, [], []
    every_pair = list(combinations(classes, 2))
    for pair in tqdm(every_pair, disable=None, delay=QUIET_SECONDS, leave=False):
        name, own = "{} v {}".format(*pair), np.isin(y, pair)
        extras = problem.data.subset(own).extras
        comparison = compare(problem.formulation, X[own], y[own], extras=extras, **settings)
        pairs[name] = _facts(comparison)
        rows.append({"classes": name, **_summary(comparison)})
        remarks += [f"{name}: {line}" for line in comparison.disagreements]
    agreeing = sum(row["agree"] for row in rows)
    heading = [
        f"{problem.formulation} with {kernel}",
        f"The certified solutions agree on {agreeing} of {len(rows)} pairs of classes. For one "
        "pair in full, give --classes A,B.",
    ]
    facts |= {"agree": agreeing == len(rows), "pairs": pairs}
    show(options, facts, problem.lines, Table(heading + remarks, rows))
    return agreeing == len(rows)


def _facts(comparison: Comparison) -> dict[str, Any]:
    solves = [
        {key.replace("Δ", "delta_").replace(" ", "_"): value for key, value in record.items()}
        | {"error": attempt.error}
        for record, attempt in zip(comparison.records(), comparison.attempts, strict=True)
    ]
    return {"agree": comparison.agree, "disagreements": comparison.disagreements, "solves": solves}


def _summary(comparison: Comparison) -> dict[str, Any]:
    records = [record for record in comparison.records() if record["status"] == "certified"]
    row = {"agree": comparison.agree, "certified": f"{len(records)} of {len(comparison.attempts)}"}
    if not records:
        return row
    worst = {key: max(r[key] or 0.0 for r in records) for key in ("Δg", "raw residual", "residual")}
    return row | {key: records[0][key] for key in ("objective", "support")} | worst
