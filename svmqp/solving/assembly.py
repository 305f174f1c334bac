"""Turns an iterate into a checked `Solution`."""

from dataclasses import dataclass, field, replace

import numpy as np

from formulations import Classification, Fit
from formulations.contract import Array
from svmqp.certificate.checker import Checked
from svmqp.problems.iterate import Iterate
from svmqp.problems.problem import Block, named
from svmqp.solvers.finish.degeneracy import Tight, centre_price
from svmqp.solvers.protocol import RawPoint
from svmqp.solving.functions import FittedFunction
from svmqp.solving.model import Model
from svmqp.solving.predictor import Predictor
from svmqp.solving.solution import Solution, Stats


@dataclass(frozen=True)
class Origin:
    """Where a point came from."""

    side: str
    backend: str
    raw: RawPoint
    note: str = ""
    stats: Stats = field(default_factory=Stats)


def assemble(
    model: Model, iterate: Iterate, origin: Origin, tol: float, finished: bool
) -> Solution:
    inputs, program, dual = model.inputs, model.program, model.dual
    data, formulation = inputs.data, inputs.formulation
    low = high = 0.0
    has_intercept = program.intercept in dual.columns
    if finished and has_intercept:
        low, high = centre_price(iterate, int(np.flatnonzero(dual.columns == program.intercept)[0]))
    claim = model.claim(iterate, finished)
    checked = model.check(claim, tol)
    b = float(checked.z[program.intercept]) + 0.0 if has_intercept else 0.0

    reduced = dual.reduced_multipliers(iterate.x)
    own, rows = dual.row >= 0, dual.row[dual.row >= 0]
    pull = dual.reduced.pull(reduced * own)[: data.n] / dual.ridge
    tight = _at_kink(model, reduced, checked, finished)
    on_margin = np.bincount(rows, tight[own], data.n) > 0
    shared = np.zeros(data.n, bool)
    if dual.merge and finished:
        shared[rows[dual.merge.ambiguous(iterate.x)[own]]] = True

    variables, multipliers = (
        named(program.variables, checked.z),
        named(program.constraints, claim.multipliers),
    )
    values = checked.z[: data.n]
    fit = Fit(values + b, b, checked.norm2, pull, on_margin, variables, multipliers)
    view = {
        "row": data.rows,
        **formulation.columns(data, fit),
        "role": formulation.roles(data, fit),
    }

    def by_row(blocks: tuple[Block, ...], found: dict[str, Array], fill: float) -> dict[str, Array]:
        per_row = {block.name for block in blocks if block.shape[:1] == (data.n,)} - {"w"}
        return {
            key: inputs.spread(value, fill) if key in per_row else value[()]
            for key, value in found.items()
        }

    has_coef = program.ridge and program.n_values == data.n
    coef = claim.coef if has_coef else None
    if inputs.spectrum is not None:
        # With these coefficients the original kernel gives what the repaired one did.
        root, vectors = np.sqrt(data.weight), inputs.spectrum[1]
        coef = root * (vectors @ (claim.coef / root @ vectors))
    f = FittedFunction.of(
        inputs.kernel,
        data.X,
        coef,
        b,
        rows=data.rows,
        n_rows=inputs.shape[0],
        w=claim.w,
        rounding=inputs.rounding,
    )
    tolerance = 4 * checked.level * max(checked.report.worst, checked.report.floor)
    own_variables = by_row(program.variables, variables, 0.0)
    predictor = Predictor(
        formulation,
        f,
        variables={**own_variables, "f.norm2": np.asarray(checked.norm2)},
        classes=inputs.classes,
        columns=inputs.columns,
        boundary_tolerance=tolerance if checked.report.ok else 0.0,
        refusal=program.stray_intercept,
    )
    return Solution(
        predictor=predictor,
        kkt=replace(checked.report, row_view=view),
        w=claim.w,
        coef=inputs.spread(claim.coef) if has_coef else None,
        b_interval=(b + low, b + high),
        margin=formulation.margin(fit) if isinstance(formulation, Classification) else np.nan,
        norm2=checked.norm2,
        values=inputs.spread(values, np.nan),
        pull=inputs.spread(pull),
        support=data.rows[pull != 0],
        on_margin=data.rows[on_margin],
        shared=data.rows[shared],
        multipliers=by_row(program.constraints, multipliers, 0.0),
        variables=own_variables,
        summary=formulation.summary(data, fit),
        strictly_convex=program.ridge > 0,
        finished=finished,
        tight=Tight.of(
            iterate, (dual.merge.merge(tight) > 0 if dual.merge else tight) & finished, data
        ),
        **vars(origin),
    )


def _at_kink(model: Model, multipliers: Array, checked: Checked, finished: bool) -> Array:
    """Which terms of the reduced program have no residual."""
    program, report = model.dual.reduced, checked.report
    distance = np.abs(program.terms(checked.z) / model.dual.scale) / checked.level
    # A finished point is far more exact than `tol`, and its ties can be told more sharply.
    doubt = max(4 * report.worst, report.floor, 1e-13) if finished else report.tol
    between = (
        (program.lower < multipliers) & (multipliers < program.upper) & (program.curvature == 0)
    )
    return np.asarray((distance <= min(doubt, 1e-4)) | (between & finished))
