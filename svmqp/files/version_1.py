"""The migration from format version 1: its records that differ, read as today's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from formulations import Classification, NoveltyDetection
from formulations.contract import Array
from svmqp.driver.functions import FittedFunction
from svmqp.driver.predictor import Predictor
from svmqp.driver.solution import Solution
from svmqp.driver.uniqueness import Kinks, Touched
from svmqp.files.schema import ESTIMATORS, FORMULATIONS
from svmqp.kernels.functions import Linear, Precomputed
from svmqp.kernels.points import Points
from svmqp.problems.affine import Affine

AGREEMENT = 1e-6
"""Relative; two figures of a certified solution that are equal in theory are closer than this."""


def migrating(readers: Mapping[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    """Today's readers, made to take version 1."""
    estimators = {kind.__name__: partial(_estimator, readers[kind.__name__]) for kind in ESTIMATORS}
    changed: dict[str, Any] = {
        "Predictor": dict,
        "Expansion": dict,
        "Tight": _tight,
        "Solution": _solution,
    }
    return {**readers, **estimators, **changed}


def _tight(points: Any, kernel: Any, live: Array, E: Array, side: Array) -> Kinks:
    """Each multiplier had a point of its own, and a column of the equalities."""
    own, entries = (
        np.arange(len(side)),
        sparse.coo_array(sparse.hstack([sparse.diags_array(live), E.T])),
    )
    terms = Affine(entries.row, entries.col, entries.data, np.zeros(len(side)))
    kept = Points(points, own, np.full(len(side), -1))
    function = Touched(kernel or Linear(), kept, own[:, None], np.empty((0, 1), np.intp))
    return Kinks(terms, side, (function,), len(side))


def _function(old: dict[str, Any], coef: Array | None, w: Array | None, n: int) -> FittedFunction:
    kernel, weights, rows = old["kernel"], old["weights"], old["rows"]
    if old["centres"] is not None:
        points = Points(old["centres"], np.arange(len(rows)), rows)
        return FittedFunction(kernel, old["b"], weights, rows, n, points)
    coef = weights if isinstance(kernel, Precomputed) else coef
    rows = np.flatnonzero(() if coef is None else coef)
    weights = None if coef is None else coef[rows]
    return FittedFunction(kernel, old["b"], weights, rows, n, w=w, diagonal=old["diagonal"])


def _solution(predictor: dict[str, Any], **members: Any) -> Solution:
    formulation, norm2 = predictor["formulation"], members["norm2"]
    margin = np.nan
    if isinstance(formulation, Classification):
        width = members["summary"].get("margin width", np.nan)
        margin = width * norm2**0.5 / 2 if norm2 > 0 else 1.0
    model = Predictor(
        formulation,
        _function(predictor, members["coef"], members["w"], len(members["values"])),
        variables={**members["variables"], "f.norm2": np.asarray(norm2)},
        classes=predictor["classes"],
        boundary_tolerance=predictor["doubt"],
    )
    solution = Solution(predictor=model, margin=margin, **members)
    return solution.with_predictor(refusal=_lost_intercept(solution))


def _lost_intercept(solution: Solution) -> str:
    """The refusal, which version 1 did not store, from the marks that its cause leaves.

    A scalar that acts as the intercept makes Σcoef zero or, if it is penalised as ½b², equal to
    itself, and the rows on the margin lie off-centre without it.
    """
    formulation, variables, pull = solution.formulation, solution.variables, solution.pull
    scalars = {name: float(np.sum(z)) for name, z in variables.items() if np.size(z) == 1 and z}
    own = type(formulation) not in FORMULATIONS and not formulation.declares("decision")
    if not (own and scalars) or solution.b or "b" in variables:
        return ""
    distance = np.abs(np.subtract([0, *scalars.values()], pull.sum())).min()
    if distance > AGREEMENT * np.abs(pull).sum() and not isinstance(formulation, NoveltyDetection):
        return ""
    view = solution.kkt.row_view
    g = view.get("residual", solution.values[view["row"]])[np.isin(view["row"], solution.on_margin)]
    if len(g) and abs(g.max() + g.min()) <= AGREEMENT * np.nanmax(np.abs(solution.values)):
        return ""
    return (
        f"its variable {' or '.join(scalars)} acts as the intercept, which has to be f.b. Put f.b "
        "in its place, and fit again"
    )


def _estimator(read: Callable[..., Any], expansion_: Any = None, **state: Any) -> Any:
    """Each of its solutions had its own copy of the support vectors."""
    if "solutions_" in state:
        state["units_"] = expansion_["units"] if expansion_ else np.ones(len(state["solutions_"]))
    if expansion_:
        support, pool = expansion_["support"], expansion_["vectors"]
        place = np.zeros(state["shape_fit_"][0], np.intp)
        place[support] = np.arange(len(support))
        state["vectors_"] = Points(pool, place[support], support)
        state["n_support_"] = expansion_["sizes"].astype(np.int32)

        def view(rows: Array, points: Points) -> Points:
            return replace(points, pool=pool, places=place[rows[points.rows]])

        state["solutions_"] = [
            solution.with_predictor(f=solution.predictor.f.with_points(partial(view, rows)))
            for solution, rows in zip(state["solutions_"], state["rows_"], strict=True)
        ]
    return read(**state)
