"""`svmqp audit`."""

from argparse import Namespace
from typing import Any

from formulations import InputError, NoveltyDetection
from svmqp.auditing import audit
from svmqp.auditing.report import AuditReport
from svmqp.cli.arguments import given
from svmqp.cli.inputs import class_weights, describe, read
from svmqp.cli.output import check_outputs, draw, report_facts, show
from svmqp.cli.saved import Applied
from svmqp.files.dataset import Columns, Dataset
from svmqp.files.libsvm_model import is_libsvm_model, kernel_matrix, read_libsvm_model
from svmqp.kernels.functions import Precomputed


def run(options: Namespace) -> bool:
    check_outputs(options, options.plot)
    model, X, data = (_libsvm if is_libsvm_model(options.model) else _own)(options)
    report = audit(model, X, data.y, options.tol, extras=data.extras or None)
    lines = describe(options, data)
    if len(data.rows) <= data.rows[-1] and not report.ok:
        lines.append("The rows below are numbered among those kept, from 0.")
    facts = _facts(report) | {"notes": [*data.notes, *report.notes]}
    if report.parts:
        facts["problems"] = {name: _facts(part) for name, part in report.parts.items()}

    def paint(plot: Any, ax: Any) -> None:
        name = max(report.parts, key=lambda name: report.parts[name].worst, default="")
        plot.slackness(report.parts[name] if name else report, ax=ax)
        if name:
            ax.figure.suptitle(f"The worst problem: {name}", parse_math=False)

    draw(options.plot, paint)
    show(options, facts, lines, report)
    return report.ok


def _facts(report: AuditReport) -> dict[str, Any]:
    names = "primal_objective dual_objective excess distance wrongly_in wrongly_out"
    figures = {name: getattr(report, name) for name in names.split()}
    return {"certified": report.ok, **figures, "kkt": report_facts(report)}


def _own(options: Namespace) -> tuple[Any, Any, Dataset]:
    if extra := [*given(options, "formulation"), *["class-weight"] * bool(options.class_weight)]:
        raise InputError(f"--{extra[0]} is for LIBSVM's models; {options.model} records its own.")
    applied = Applied.of(options, training=True)
    return applied.model, applied.features(), applied.data


def _libsvm(options: Namespace) -> tuple[Any, Any, Dataset]:
    if options.kind or options.first_index is not None:
        flag = "--formulation" if options.kind else "--first-index"
        raise InputError(f"{flag} does not apply: LIBSVM's model file settles that.")
    file = read_libsvm_model(options.model)
    like = Columns(1, first_index=0) if isinstance(file.kernel, Precomputed) else None
    data = read(options, "numbers", not isinstance(file.formulation, NoveltyDetection), like)
    X = kernel_matrix(data.X) if like else data.X
    parameters: dict[str, Any] = given(options, "formulation")
    weights = class_weights(options.class_weight, file.labels or [])
    if isinstance(weights, str):
        raise InputError("Give --class-weight as svm-train was given it: LABEL=WEIGHT,...")
    first = data.columns.first_index
    model = file.described(
        X.shape, first_index=1 if first is None else first, class_weight=weights, **parameters
    )
    return model, X, data
