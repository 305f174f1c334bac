"""Each tool as a function that fits, and gives back the arguments that `svmqp.audit` needs."""

from functools import partial

import cvxpy as cp
import numpy as np
from scipy import sparse
from sklearn import svm
from sklearn.metrics.pairwise import laplacian_kernel, polynomial_kernel, rbf_kernel

import svmqp
from examples.gallery.pinball import Pinball


def formulation(case):
    C = case.parameters["C"]
    return Pinball(C, case.parameters["tau"]) if "tau" in case.parameters else svmqp.SoftMargin(C)


def kernel(case):
    return svmqp.RBF(case.parameters["gamma"])


def other_kernel(case):
    """svmqp's kernel and a function that makes its matrix, unless every tool has that kernel."""
    gamma = case.parameters.get("gamma")
    rbf, poly = partial(rbf_kernel, gamma=gamma), partial(polynomial_kernel, degree=2, gamma=gamma)
    match case.parameters.get("kernel"):
        case "laplacian":
            return svmqp.Laplacian(gamma), partial(laplacian_kernel, gamma=gamma)
        case "rbf + poly":
            return svmqp.RBF(gamma) + svmqp.Polynomial(2, gamma, 1), lambda X: rbf(X) + poly(X)
        case "rbf * poly":
            return svmqp.RBF(gamma) * svmqp.Polynomial(2, gamma, 1), lambda X: rbf(X) * poly(X)
    return None


def hand_written(case, X, y, solver):
    """The dual as a researcher would type it; the pinball loss only lowers α's bound to −τC."""
    C, y = case.parameters["C"], np.where(y > 0, 1.0, -1.0)
    Q = np.outer(y, y) * rbf_kernel(X, gamma=case.parameters["gamma"])
    alpha = cp.Variable(len(y))
    balance = y @ alpha == 0
    box = [alpha >= -case.parameters.get("tau", 0) * C, alpha <= C]
    objective = cp.sum(alpha) - cp.quad_form(alpha, cp.psd_wrap(Q)) / 2
    cp.Problem(cp.Maximize(objective), [balance, *box]).solve(solver.upper())
    answer = {"alpha": alpha.value, "b": float(balance.dual_value), "kernel": kernel(case)}
    return formulation(case), answer


def fit(tool, case, X, y):
    """The model, and further arguments for its audit."""
    name, _, solver = tool.partition(" ")
    if name == "cvxpy":
        return hand_written(case, X, y, solver)
    if name == "svmqp" and (solver or case.estimator == "Pinball"):
        arguments = {"kernel": kernel(case), "side": "dual", "backend": solver or "auto"}
        return svmqp.solve(formulation(case), X, y, **arguments), {}
    parameters = case.parameters
    if other := other_kernel(case):
        own, X = (other[0], X) if name == "svmqp" else ("precomputed", other[1](X))
        parameters = {"C": parameters["C"], "kernel": own}
    if name == "svmqp":
        model = getattr(svmqp, case.estimator)(**parameters)
    elif case.estimator == "LinearSVC":
        model = svm.LinearSVC(random_state=0)
    elif name == "LinearSVC":
        model = svm.LinearSVC(C=parameters["C"], loss="hinge", max_iter=10**5, random_state=0)
    elif name == "intelex":
        import sklearnex.svm

        model = getattr(sklearnex.svm, case.estimator)(cache_size=2000, **parameters)
    else:
        model = getattr(svm, case.estimator)(cache_size=2000, **parameters)
    return model.fit(X, y), {}


def violation(case, model, answer, X, y):
    """The worst scale-free KKT residual, measured in the same way for every tool."""
    if own := getattr(model, "kkt_", None) or getattr(model, "kkt", None):
        return own.worst
    X = other[1](X) if (other := other_kernel(case)) else X
    if sparse.issparse(vectors := getattr(model, "support_vectors_", None)):
        vectors.resize(vectors.shape[0], X.shape[1])  # intelex drops trailing empty columns.
    return svmqp.audit(model, X, y, **answer).worst
