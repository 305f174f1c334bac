"""A declaration as an ordinary cvxpy problem, with Φ or K in the place of each placeholder."""

from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.elementwise.power import Power

from svmqp.certificate.convexity import convexity
from svmqp.errors import IndefiniteKernelError
from svmqp.kernels.gram import Gram
from svmqp.problems.declaration import Declaration
from svmqp.reductions.chain import centring


def convex_grams(declaration: Declaration) -> list[Gram]:
    """Each function's K, unless only its centred form is convex and has the same optimum."""
    inputs, problem = declaration.inputs, declaration.problem
    try:
        convexity(inputs, problem, problem)
    except IndefiniteKernelError:
        declared, problem = problem, centring(problem).reduced
        convexity(inputs, declared, problem)
        if not np.array_equal(problem.terms.offset, declared.terms.offset):
            raise
    return [function.embedding.gram for function in problem.functions]


def quadratic(gram: Gram, coef: cp.Expression) -> cp.Expression:
    """coefᵀK·coef, summed over the columns of a matrix."""
    factor = gram.factor()
    # A factor is far quicker at low rank, and a little slower at full rank.
    if 2 * factor.shape[1] <= factor.shape[0]:
        return cp.sum_squares(factor.T @ coef)
    K = gram.matrix()
    K = (K + K.T) / 2
    columns = [coef] if coef.ndim == 1 else list(coef.T)
    # cvxpy's own test of convexity rejects valid Gram matrices.
    first, *others = (cp.quad_form(column, np.asarray(K), assume_PSD=True) for column in columns)
    return sum(others, first)


def _is_high_even_power(e: Any) -> bool:
    """Such as x⁶, which a declaration takes for |x|⁶, whereas cvxpy may add x ≥ 0."""
    return isinstance(e, Power) and e.p.value > 4 and e.p.value % 2 == 0 and e.args[0].is_affine()


def explicit_problem(declaration: Declaration) -> cp.Problem:
    known: dict[int, Any] = {}
    for f, gram in zip(declaration.placeholders, convex_grams(declaration), strict=True):
        if declaration.side == "dual":
            known[id(f.norm2)] = quadratic(gram, f.coefs[0])
            continue
        factor = gram.factor()
        w = f.weights
        start = 0
        if w is None:
            w = cp.Variable((factor.shape[1], *f.shape), name=f.b.name().removesuffix("b") + "w")
        known[id(f.norm2)] = cp.sum_squares(w)
        known[id(f.length)] = cp.norm2(cp.vec(w, order="F"))
        for part in f.at_points:
            end = start + part.shape[0]
            known[id(part)] = factor[start:end] @ w
            start = end

    lengths = declaration.placeholders if declaration.side == "primal" else ()

    def substituted(e: Any) -> Any:
        if isinstance(e, cp.abs) and any(e.args[0] is f.length for f in lengths):
            return known[id(e.args[0])]
        if id(e) not in known and _is_high_even_power(e):
            known[id(e)] = e.copy([cp.abs(substituted(e.args[0]))])
        if id(e) not in known:
            known[id(e)] = e.copy([substituted(part) for part in e.args]) if e.args else e
            if getattr(e, "label", None):
                known[id(e)].set_label(e.label)
        return known[id(e)]

    declared = declaration.reading.declared
    return cp.Problem(substituted(declared.objective), list(map(substituted, declared.constraints)))
