"""The models in model_files/version-1.zip, and what release 0.1.0 said of each.

That release wrote the archive by running this file. It never changes.
"""

import json
import tempfile
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmqp

ARCHIVE = Path(__file__).with_name("model_files") / "version-1.zip"
Y = np.arange(15) % 3
X = np.round(np.sin(np.arange(45.0) ** 2).reshape(15, 3) + np.eye(3)[Y], 2)
NEW = np.round(np.cos(np.arange(18.0) ** 2).reshape(6, 3), 2)
NAMES, TWO, TARGET = np.array(["ant", "bee", "çat"])[Y], Y == 1, X[:, 0] * X[:, 1]
WEIGHT, RBF = np.arange(15) % 4, svmqp.RBF(0.5)
SET_A = np.array([[0.0], [1], [3], [4]]), np.array([-1, -1, 1, 1])


def square(A, B):
    return (A @ B.T + 1) ** 2


@dataclass(frozen=True)
class Hinge(svmqp.Classification):
    """Its own scalar is the intercept, at this cost."""

    cost: float = 0.0

    def primal(self, f, data):
        shift = cp.Variable(name="shift")
        loss = data.weight @ cp.pos(1 - cp.multiply(data.y, f.values + shift))
        penalty = self.cost * cp.square(shift) / 2 if self.cost else 0
        return cp.Problem(cp.Minimize(f.norm2 / 2 + penalty + 10 * loss))


class Unbiased(svmqp.Classification):
    """It has a scalar of its own, and no intercept."""

    def primal(self, f, data):
        rho = cp.Variable(name="rho")
        loss = data.weight @ cp.pos(rho - cp.multiply(data.y, f.values)) / data.total
        return cp.Problem(cp.Minimize(f.norm2 / 2 - 0.4 * rho + loss))


class Shifted(svmqp.SoftMargin):
    def decision(self, g, diag):
        return g - diag() / 10


def frame(X):
    return pd.DataFrame(X, columns=["a", "b", "µ"])


def case(make, new=NEW, **own):
    return make, new, own


CASES = {
    "solution": case(lambda: svmqp.solve(svmqp.SoftMargin(), X, TWO, RBF, sample_weight=WEIGHT)),
    "tied": case(
        lambda: svmqp.solve(svmqp.HardMargin(), [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 0, 1, 1]),
        NEW[:, :2],
    ),
    "nu": case(lambda: svmqp.solve(svmqp.NuMargin(0.4), X, TWO, 2 * RBF + svmqp.Polynomial(2))),
    "svdd": case(
        lambda: svmqp.solve(svmqp.SVDD(0.3), RBF(X, X), None, svmqp.Precomputed()), RBF(NEW, X)
    ),
    "stopped": case(lambda: svmqp.solve(svmqp.SoftMargin(), X, TWO, backend="osqp", max_iter=2)),
    "ovo": case(lambda: svmqp.SVC().fit(X, NAMES, WEIGHT)),
    "ovr": case(lambda: svmqp.NuSVC(nu=0.3, multiclass="ovr").fit(X, Y)),
    "dag": case(
        lambda: svmqp.LSSVC(kernel="linear", multiclass="dag", dag_order=[2, 0, 1]).fit(X, Y)
    ),
    "probability": case(lambda: svmqp.SVC(probability=True, random_state=0).fit(X, Y)),
    "two probabilities": case(lambda: svmqp.SVC(probability=True, random_state=0).fit(X, TWO)),
    "clipped": case(lambda: svmqp.SVC(kernel="sigmoid", indefinite="clip").fit(X, TWO)),
    "LinearSVC": case(lambda: svmqp.LinearSVC().fit(X, Y)),
    "l1": case(lambda: svmqp.LinearSVC(penalty="l1").fit(X, TWO).sparsify()),
    "precomputed": case(lambda: svmqp.SVC(kernel="precomputed").fit(X @ X.T, Y), NEW @ X.T),
    "sparse": case(
        lambda: svmqp.SVC().fit(sparse.csr_array(X * (X > 0)), Y), sparse.csr_array(NEW)
    ),
    "NuSVR": case(lambda: svmqp.NuSVR().fit(X, TARGET)),
    "no support": case(lambda: svmqp.SVR(epsilon=9).fit(X, TARGET)),
    "OneClassSVM": case(lambda: svmqp.OneClassSVM().fit(X), X),
    "stream": case(
        lambda: svmqp.IncrementalSVC(window=12).fit(X[:9], Y[:9]).partial_fit(X[9:], Y[9:])
    ),
    "own": case(lambda: svmqp.Classifier(Unbiased(), RBF).fit(X, Y)),
    "own, symmetric": case(lambda: svmqp.solve(Unbiased(), SET_A[0] - 2, SET_A[1]), NEW[:, :1]),
    "own decision": case(lambda: svmqp.Classifier(Shifted()).fit(X, Y), formulation=Shifted),
    "own kernel": case(lambda: svmqp.SVC(kernel=square).fit(X, Y), kernel=square),
    "pipeline": case(
        lambda: make_pipeline(StandardScaler(), svmqp.SVC()).fit(frame(X), NAMES), frame(NEW)
    ),
    "structured": case(lambda: svmqp.StructuredSVM(svmqp.Multiclass(3)).fit(X, Y)),
}
STRAY = {
    "stray": lambda: svmqp.solve(Hinge(), *SET_A),
    "stray, penalised": lambda: svmqp.solve(Hinge(1.0), *SET_A),
    "stray, stream": lambda: svmqp.IncrementalClassifier(Hinge()).fit(*SET_A),
}
METHODS = "predict decision_function predict_proba score_samples decision_path"
ATTRIBUTES = (
    "classes_ support_ support_vectors_ n_support_ dual_coef_ coef_ intercept_ offset_ probA_ "
    "n_iter_ fit_status_ n_features_in_ feature_names_in_ n_samples_seen_ w_"
)
SOLUTION = (
    "b b_interval w coef values support on_margin ties unique roles margin_width primal_objective "
    "dual_objective gap side backend finished"
)


def facts(model, new):
    found = {name: getattr(model, name)(new) for name in METHODS.split() if hasattr(model, name)}
    last = model[-1] if hasattr(model, "steps") else model
    found |= {name: getattr(last, name) for name in ATTRIBUTES.split() if hasattr(last, name)}
    if isinstance(last, svmqp.StructuredSVM):
        found["support_"] = last.support_.multipliers
    solutions = [last] if isinstance(last, svmqp.Solution) else getattr(last, "solutions_", [])
    report = getattr(last, "kkt_", None) or last.kkt
    found |= {name: getattr(report, name) for name in ("ok", "verdict", "worst", "floor", "tol")}
    for number, solution in enumerate(solutions):
        own = {name: getattr(solution, name) for name in SOLUTION.split()}
        own |= {**solution.multipliers, **solution.variables, **solution.summary}
        own |= {f"view {name}": column for name, column in solution.kkt.per_row().items()}
        own["residuals"] = [condition.residual for condition in solution.kkt.conditions]
        found |= {f"{number} {name}": value for name, value in own.items()}
    return {
        name: np.asarray(value.toarray() if sparse.issparse(value) else value).tolist()
        for name, value in found.items()
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with (
        zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive,
        tempfile.TemporaryDirectory() as folder,
    ):
        expected, file = {}, Path(folder, "model")
        for name, make in STRAY.items():
            svmqp.save(make(), file)
            archive.write(file, name)
        for name, (make, new, _) in CASES.items():
            model = make()
            svmqp.save(model, file)
            archive.write(file, name)
            expected[name] = facts(model, new)
        archive.writestr("expected.json", json.dumps(expected))
