"""`svmqp predict`."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from formulations import InputError, Regression
from svmqp.cli.output import as_json, check_outputs, tell
from svmqp.cli.saved import Applied
from svmqp.driver.solution import Solution
from svmqp.files.libsvm_model import is_libsvm_model
from svmqp.files.streams import writing
from svmqp.tabular import csv_text


def run(options: Namespace) -> bool:
    check_outputs(options, options.output)
    if is_libsvm_model(options.model):
        raise InputError(
            f"{options.model} is LIBSVM's model, which `svmqp audit` reads. To predict with it, "
            "use svm-predict."
        )
    applied = Applied.of(options, training=False)
    classes, data = applied.parts.classes, applied.data
    if options.decision and isinstance(applied.parts.predictor.formulation, Regression):
        raise InputError("--decision does not apply: a regression's prediction is its value.")
    predictions = applied.evaluate("predict")
    table: dict[str, Any] = {"row": data.rows + 1, "prediction": predictions}
    if options.decision:
        values = applied.evaluate("decision_function").reshape(len(predictions), -1)
        several = values.shape[1] > 1
        per_class = several and values.shape[1] == len(classes)
        names = classes if per_class else range(1, values.shape[1] + 1)
        table |= {
            f"decision {name}" if several else "decision": column
            for name, column in zip(names, values.T, strict=True)
        }
    score, lines = applied.score(predictions)

    rows = zip(*(column.tolist() for column in table.values()), strict=True)
    if options.output:
        with writing(options.output) as file:
            file.write(csv_text(table, rows).encode())
    elif not options.json:
        print(csv_text(table, rows), end="", flush=True)
    last = applied.parts.last
    report = last.kkt if isinstance(last, Solution) else last.kkt_
    if options.json:
        print(as_json({"certified": report.ok, "notes": data.notes, **score, **table}))
    else:
        for line in (*data.notes, *lines):
            tell(line)
    if not report.ok:
        _tell_uncertified(applied.parts.solutions)
    return bool(report.ok)


def _tell_uncertified(solutions: Sequence[Solution]) -> None:
    failed = next(solution for solution in solutions if not solution.kkt.ok)
    tell(
        f"The model is not certified: its KKT residual is {failed.kkt.worst:.1e}, so these may not "
        "be the optimum's predictions."
    )
    if failed.note:
        tell(failed.note)
