"""svmqp and the other tools on a generated problem, each with its default settings."""

import warnings
from typing import Any

import clarabel
import numpy as np
import osqp
from scipy import sparse
from sklearn import svm
from sklearn.metrics.pairwise import laplacian_kernel

import svmqp
from benchmarks.stress.coupled import CoupledAnswer
from benchmarks.stress.judge import Answer, Textbook
from benchmarks.stress.problems import COUPLED, Array, Problem

LIBSVM_ITERATIONS = 1_000_000
"""Its default is no limit, under which some of these problems never end."""


def with_svmqp(p: Problem, **options: str) -> tuple[svmqp.Solution, Any]:
    kernel = {
        "linear": svmqp.Linear(),
        "rbf": svmqp.RBF(p.gamma),
        "laplacian": svmqp.Laplacian(p.gamma),
        "poly": svmqp.Polynomial(p.degree, p.gamma, p.coef0),
        "sigmoid": svmqp.Sigmoid(p.gamma, p.coef0),
    }[p.kernel]
    formulation = getattr(svmqp, p.formulation)(**p.parameters())
    extras = {"privileged": p.privileged} if p.formulation == "PrivilegedMargin" else None
    s = svmqp.solve(formulation, p.X, p.y, kernel, sample_weight=p.weight, extras=extras, **options)
    if p.formulation in COUPLED:
        return s, _coupled_answer(p, s)
    r = s.variables.get("rho", s.variables.get("epsilon", 0.0))
    return s, Answer(s.coef[p.weight > 0], s.b, float(r), s.w)


def _coupled_answer(p: Problem, s: svmqp.Solution) -> CoupledAnswer:
    kept, x, coef, w = p.weight > 0, s.multipliers["margin"], s.coef, s.w
    if p.formulation == "PrivilegedMargin":
        xi = s.functions["xi"]
        x, y = np.append(x[kept], s.multipliers["slack"][kept]), np.array([s.b, xi.b])
        coef, w = np.column_stack([coef, xi.coef]), w if w is None else np.column_stack([w, xi.w])
    elif p.formulation == "RankMargin":
        y = np.empty(0)
    else:
        x, y = x[kept].ravel(), s.variables.get("theta", s.b)
        y = s.variables["xi"][kept] if p.formulation == "CrammerSinger" else y
    return CoupledAnswer(x, y, np.atleast_2d(coef[kept].T), w if w is None else np.atleast_2d(w.T))


SCIKIT_LEARN = {
    "HardMargin": lambda **options: svm.SVC(C=np.inf, **options),
    "SoftMargin": svm.SVC,
    "NuMargin": svm.NuSVC,
    "EpsilonTube": svm.SVR,
    "NuTube": svm.NuSVR,
    "OneClass": svm.OneClassSVM,
}


def with_scikit_learn(book: Textbook) -> Array | None:
    """g on the training rows, in textbook units; None if the fit warned or raised."""
    p = book.problem
    X, kernel = p.X[book.kept], p.kernel
    if kernel == "laplacian":
        X, kernel = laplacian_kernel(X, gamma=p.gamma), "precomputed"
    shape = {"kernel": kernel, "gamma": p.gamma, "degree": p.degree, "coef0": p.coef0}
    model = SCIKIT_LEARN[p.formulation](max_iter=LIBSVM_ITERATIONS, **shape, **p.parameters())
    with warnings.catch_warnings(action="error"):
        try:
            model.fit(X, p.y[book.kept], sample_weight=p.weight[book.kept])
        except (ValueError, Warning):
            return None
    g = getattr(model, "decision_function", model.predict)(X)
    mass = {"NuMargin": p.nu, "OneClass": 1.0}.get(p.formulation)
    return g if mass is None else g * mass / np.abs(model.dual_coef_).sum()


def _dual(book: Textbook) -> tuple[sparse.csc_matrix, Array, Array, Array, Array, Array]:
    """The textbook dual, with each kernel value correctly rounded: P, q, E, e, lower, upper."""
    P = book.K[np.ix_(book.row, book.row)] + np.diag(book.soft)
    parts = -book.target, *book.equalities(), book.lower, book.upper
    return sparse.csc_matrix(np.triu(P.astype(float))), *(part.astype(float) for part in parts)


def _decisions(book: Textbook, x: Array, b: float) -> Array:
    return book.K.astype(float) @ np.bincount(book.row, x) + b


def with_osqp(book: Textbook) -> Array | None:
    """With the settings that cvxpy gives it."""
    P, q, E, e, lower, upper = _dual(book)
    A, solver = sparse.csc_matrix(np.vstack([E, np.eye(len(q))])), osqp.OSQP()
    settings = {"eps_abs": 1e-5, "eps_rel": 1e-5, "max_iter": 10_000, "polishing": True}
    try:
        solver.setup(P, q, A, np.append(e, lower), np.append(e, upper), verbose=False, **settings)
    except osqp.OSQPException:
        return None
    result = solver.solve(raise_error=False)
    return _decisions(book, result.x, result.y[0]) if result.info.status == "solved" else None


def with_clarabel(book: Textbook) -> Array | None:
    P, q, E, e, lower, upper = _dual(book)
    A, b = np.vstack([E, np.eye(len(q)), -np.eye(len(q))]), np.concatenate([e, upper, -lower])
    A, b = sparse.csc_matrix(A[np.isfinite(b)]), b[np.isfinite(b)]
    cones = [clarabel.ZeroConeT(len(e)), clarabel.NonnegativeConeT(len(b) - len(e))]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    result = clarabel.DefaultSolver(P, q, A, b, cones, settings).solve()
    solved = result.status == clarabel.SolverStatus.Solved
    return _decisions(book, np.array(result.x), result.z[0]) if solved else None
