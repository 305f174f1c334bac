"""Audits of models with outputs, further functions, other points and variables of their own."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest
from sklearn import svm
from sklearn.datasets import make_classification
from sklearn.metrics.pairwise import rbf_kernel

import svmqp
from svmqp.auditing import ForeignFunction
from svmqp.cli import main
from svmqp.files import FileError, read_libsvm_model

RNG = np.random.default_rng(0)
X, CLASSES = make_classification(36, 4, n_informative=3, n_redundant=0, n_classes=3, random_state=1)
SIGNS = np.where(CLASSES == 1, 1, -1)
TARGET = np.sin(X[:, 0]) + X[:, 1]
Z = np.tile(RNG.normal(size=(4, 4)), (2, 1))
EXTRAS = {"privileged": RNG.normal(size=(36, 4)) / 10 + SIGNS[:, None] * X}
WEIGHT = np.append(0, RNG.uniform(0.5, 2, 35))
OWN = np.eye(3)[CLASSES]


@dataclass(frozen=True)
class OtherPoints(svmqp.Classification):
    C: float = 1.0

    def primal(self, f, data):
        hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        loss = data.weight @ hinge + cp.norm1(f.at(Z) + f.b) / 4
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * loss))


@dataclass(frozen=True)
class Trend(svmqp.Regression):
    C: float = 1.0

    def primal(self, f, data):
        beta = cp.Variable(2, name="beta")
        residual = data.y - f.values - f.b - data.X[:, :2] @ beta
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * data.weight @ cp.square(residual)))

    def evaluate(self, new):
        return new.g + new.X[:, :2] @ new.variables["beta"]


@dataclass(frozen=True)
class TwoTargets(svmqp.Regression):
    C: float = 1.0

    def primal(self, f, data):
        f = f.outputs(2)
        worst = cp.max(cp.abs(data.y - f.values - f.b), axis=1)
        return cp.Problem(cp.Minimize(f.norm2 / 2 + self.C * data.weight @ worst))


CASES = {
    svmqp.CrammerSinger: CLASSES,
    svmqp.WestonWatkins: CLASSES,
    svmqp.OrdinalMargin: CLASSES,
    svmqp.RankMargin: CLASSES,
    svmqp.PrivilegedMargin: SIGNS,
    OtherPoints: SIGNS,
    Trend: TARGET,
    TwoTargets: np.column_stack([TARGET, X[:, 2] ** 2]),
}


@pytest.mark.parametrize("kernel", [svmqp.Linear(), svmqp.RBF(0.3)], ids=str)
@pytest.mark.parametrize("kind", CASES)
def test_a_solution_passes_and_that_of_another_C_fails(kind, kernel):
    per_row = {"sample_weight": WEIGHT, "extras": EXTRAS}
    solution = svmqp.solve(kind(C=0.02), X, CASES[kind], kernel, **per_row)
    report = svmqp.audit(solution, X, CASES[kind], tol=1e-7, **per_row)
    assert report.ok
    assert abs(report.excess) < 1e-8
    assert report.distance < 1e-6
    assert not len(report.wrongly_in) + len(report.wrongly_out)

    other = solution.with_predictor(formulation=kind(C=2))
    report = svmqp.audit(other, X, CASES[kind], tol=1e-3, **per_row)
    assert not report.ok
    assert report.excess > 1e-3
    assert report.distance > 1e-2


@pytest.mark.parametrize(
    "kind", [svmqp.WestonWatkins, svmqp.OrdinalMargin, svmqp.PrivilegedMargin, OtherPoints]
)
def test_estimators(kind):
    y = np.array(["8.5", "9.5", "10.5"])[CLASSES]
    model = svmqp.Classifier(kind(), kernel=svmqp.RBF(0.3), class_weight={"9.5": 2})
    model.fit(X, y, sample_weight=WEIGHT, extras=EXTRAS)
    assert svmqp.audit(model, X, y, sample_weight=WEIGHT, extras=EXTRAS).ok
    assert not svmqp.audit(model, X, y, sample_weight=WEIGHT**3, extras=EXTRAS).ok


@pytest.mark.parametrize("penalty", [lambda f: f.norm2, lambda f: cp.norm1(f.w)])
def test_a_row_with_a_loss_and_a_bound(penalty):
    class Capped(svmqp.Regression):
        def primal(self, f, data):
            cost = penalty(f) + 2 * cp.norm1(data.y - f.values - f.b)
            return cp.Problem(cp.Minimize(cost), [f.values <= 0.5])

    report = svmqp.audit(svmqp.solve(Capped(), X, TARGET), X, TARGET)
    assert report.ok
    assert not len(report.wrongly_in) + len(report.wrongly_out)


def test_distances_are_from_the_whole_range_of_intercepts():
    x = [[0.0], [1], [3], [4]]
    y = [-1, -1, 1, 1]
    optimum = svmqp.solve(svmqp.SoftMargin(0.01), x, y)
    low, high = optimum.b_interval
    for b, distance in (low, 0), (high, 0), (high + 0.5, 0.5), (low - 0.5, 0.5):
        report = svmqp.audit(optimum.formulation, x, y, w=optimum.w, b=b)
        assert report.distance == pytest.approx(distance, abs=1e-9)
    ranks = svmqp.solve(svmqp.OrdinalMargin(0.01), X[:3], [0, 1, 2])
    assert svmqp.audit(ranks, X[:3], [0, 1, 2]).distance < 1e-9


def minimised(objective):
    cp.Problem(cp.Minimize(objective)).solve("CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12)


def rivals(g):
    return 1 - OWN + g - cp.sum(cp.multiply(OWN, g), axis=1, keepdims=True)


def test_matrices_from_plain_cvxpy():
    w = cp.Variable((4, 3))
    b = cp.Variable(3)
    minimised(cp.sum_squares(w) / 2 + cp.sum(cp.pos(rivals(X @ w + b))))
    given = svmqp.WestonWatkins(), X, CLASSES, 1e-5
    report = svmqp.audit(*given, w=w.value, b=b.value + 7)
    assert report.ok
    assert report.distance < 1e-5
    assert not svmqp.audit(*given, w=w.value, b=np.add(b.value, [0, 0.1, 0])).ok

    def cost(w):
        return np.sum(w**2) / 2 + rivals(cp.Constant(X @ w)).value.max(axis=1).sum()

    report = svmqp.audit(svmqp.CrammerSinger(), X, CLASSES, w=w.value)
    assert not report.ok
    assert report.primal_objective == pytest.approx(cost(w.value), rel=1e-9)


def test_any_of_the_optimal_coefficients_pass():
    """Pairs of rows on a line have many optimal multipliers, and an interior point mixes them."""
    x = np.arange(6.0)[:, None] % 3
    y = np.arange(6) % 3
    i, j = np.nonzero(y[:, None] > y)
    alpha = (y[i] - y[j] == 1) * RNG.uniform(1, 2, len(i))
    coef = np.bincount(i, alpha, 6) - np.bincount(j, alpha, 6)
    assert svmqp.audit(svmqp.RankMargin(C=10), x, y, coef=coef / alpha.sum()).ok
    assert not svmqp.audit(svmqp.RankMargin(C=10), x, y, coef=1.1 * coef / alpha.sum()).ok


def test_own_variables_other_points_and_further_functions():
    kernel = svmqp.RBF(0.3)
    K = rbf_kernel(X, gamma=0.3)
    basis = np.column_stack([np.ones(36), X[:, :2]])
    system = np.block([[K + np.eye(36) / 2, basis], [basis.T, np.zeros((3, 3))]])
    coef, (b, *beta) = np.split(np.linalg.solve(system, np.append(TARGET, [0, 0, 0])), [36])
    answer = {"kernel": kernel, "coef": coef, "b": b}
    assert svmqp.audit(Trend(), X, TARGET, variables={"beta": beta}, **answer).ok
    report = svmqp.audit(Trend(), X, TARGET, variables={"beta": np.add(beta, [0.1, 0])}, **answer)
    assert not report.ok
    assert report.distance == pytest.approx(0.1 * np.abs(X[:, 0]).max() / TARGET.std())

    dual = svmqp.derive_dual(OtherPoints(), X, SIGNS, kernel).problem
    dual.solve("CLARABEL", tol_gap_abs=1e-13, tol_gap_rel=1e-13)
    coef = np.append(SIGNS * dual.var_dict["maximum"].value, dual.var_dict["abs"].value)
    answer = {"kernel": kernel, "b": svmqp.solve(OtherPoints(), X, SIGNS, kernel).b}
    assert svmqp.audit(OtherPoints(), X, SIGNS, 1e-5, coef=coef, **answer).ok
    assert not svmqp.audit(OtherPoints(), X, SIGNS, coef=coef * (np.arange(44) < 36), **answer).ok

    plus = svmqp.solve(svmqp.PrivilegedMargin(), X, SIGNS, kernel, extras=EXTRAS)
    xi = plus.functions["xi"]
    answer = {"kernel": kernel, "coef": plus.coef, "b": plus.b}
    for shift in (0, 0.1):
        answer["functions"] = {"xi": ForeignFunction(xi.coef, xi.b + shift)}
        assert svmqp.audit(plus.formulation, X, SIGNS, extras=EXTRAS, **answer).ok == (not shift)


@pytest.mark.parametrize(
    ("kind", "answer", "message"),
    [
        (
            svmqp.CrammerSinger,
            {"w": np.ones((3, 4))},
            r"shape \(3, 4\); give a column for each of 3",
        ),
        (svmqp.CrammerSinger, {"alpha": OWN}, "give coef or w"),
        (svmqp.CrammerSinger, {"coef": OWN, "b": [1, 2, 3]}, "no such intercept"),
        (svmqp.WestonWatkins, {"coef": OWN, "b": [1, 2]}, "2 entries; give 3"),
        (OtherPoints, {"coef": SIGNS}, "followed by 8 for the points of f.at"),
        (Trend, {"coef": SIGNS, "variables": {"gamma": 1}}, r"'gamma'; it has \['beta'\]"),
        (Trend, {"coef": SIGNS, "variables": {"beta": 1}}, r"give \(2,\)"),
        (Trend, {"coef": SIGNS, "functions": {"h": ForeignFunction()}}, "no further function 'h'"),
    ],
)
def test_an_answer_of_another_shape_is_refused(kind, answer, message):
    with pytest.raises(svmqp.InputError, match=message):
        svmqp.audit(kind(), X, CASES[kind], **answer)


@pytest.mark.parametrize("y", [CLASSES, SIGNS])
@pytest.mark.parametrize(
    "options", [{"fit_intercept": False}, {"intercept_scaling": 2, "class_weight": {1: 2}}]
)
def test_crammer_singer_of_scikit_learn(y, options):
    def audited(tol):
        model = svm.LinearSVC(
            multi_class="crammer_singer", C=0.2, tol=tol, random_state=0, **options
        )
        return svmqp.audit(model.fit(X, y), X, y, tol=1e-4)

    assert audited(1e-8).ok
    assert not audited(1.0).ok


def test_features_are_not_renumbered_as_the_rows_of_a_class_pair():
    report = svmqp.SVC(kernel="linear").fit(X, CLASSES).kkt_
    for name, part, rows in zip(report.names, report, report.rows, strict=True):
        for of_part in part.conditions:
            (whole,) = (
                c
                for c in report.conditions
                if c[:2] == (of_part.name, f"{name}: {of_part.subject}")
            )
            assert whole.by_row == (of_part.subject in ("margin", "slack", "xi", "coef"))
            assert whole.rows == (tuple(rows[list(of_part.rows)]) if whole.by_row else of_part.rows)
    wrong = svmqp.audit(svmqp.SoftMargin(), X, SIGNS, w=[0, 0, 90, 0])
    (record,) = (record for record in wrong.records() if record["of"] == "w")
    assert record["worst rows"].startswith("entry 2")


def write_rows(path, rows, y, first):
    lines = (
        f"{label} " + " ".join(f"{j}:{v:.17g}" for j, v in enumerate(row, first))
        for label, row in zip(y, rows, strict=True)
    )
    path.write_text("\n".join(lines))
    return str(path)


@pytest.mark.parametrize("y", [np.array([7, -1, 3])[CLASSES], SIGNS, 5 - SIGNS])
@pytest.mark.parametrize(
    "options",
    [
        "-s 1",
        "-s 2 -B 2",
        "-s 3 -B 1",
        "-s 4",
        "-s 4 -B 2",
        "-s 5 -B 1",
        "-s 0",
        "-s 6 -B 1",
        "-s 7 -B 2",
    ],
)
def test_models_of_the_real_liblinear(tmp_path, options, y):
    liblinear = pytest.importorskip("liblinear.liblinearutil")
    fitted = liblinear.train(y, X, f"-q {options} -c 0.05 -w{y[0]} 2 -e 1e-10")
    model = str(tmp_path / "model")
    liblinear.save_model(model, fitted)
    file = read_libsvm_model(model)
    weights = {y[0]: 2}
    assert svmqp.audit(file.described(X.shape, C=0.05, class_weight=weights), X, y, tol=1e-4).ok
    report = svmqp.audit(file.described(X.shape, class_weight=weights), X, y, tol=1e-4)
    assert not report.ok
    assert "does not record C" in report.notes[0]
    with pytest.raises(svmqp.InputError, match="has no nu"):
        file.described(X.shape, nu=0.5)
    with pytest.raises(svmqp.InputError, match=r"weights are for \[99\]"):
        file.described(X.shape, class_weight={99: 2})


@pytest.mark.parametrize("options", ["-s 11", "-s 12 -B 2", "-s 13 -B 1"])
def test_regressions_of_the_real_liblinear(tmp_path, options):
    liblinear = pytest.importorskip("liblinear.liblinearutil")
    y = np.sin(X[:, 0]) + 1
    model = str(tmp_path / "model")
    data = write_rows(tmp_path / "data", X, y, 1)
    liblinear.save_model(model, liblinear.train(y, X, f"-q {options} -c 0.05 -p 0.2 -e 1e-10"))
    audit = ["audit", model, data, "--C", "0.05", "--tol", "1e-4", "--epsilon"]
    assert [main([*audit, epsilon]) for epsilon in ("0.2", "0.3")] == [0, 1]


def test_model_files_on_the_command_line(tmp_path):
    liblinear = pytest.importorskip("liblinear.liblinearutil")
    libsvm = pytest.importorskip("libsvm.svmutil")
    model = str(tmp_path / "model")
    data = write_rows(tmp_path / "data", X + 3, CLASSES, 1)
    liblinear.save_model(model, liblinear.train(CLASSES, X + 3, "-q -s 21 -n 0.3 -e 1e-10"))
    assert [main(["audit", model, data, "--nu", nu]) for nu in ("0.3", "0.4")] == [0, 1]

    (tmp_path / "model").write_text("solver_type L3R\nnr_feature 1\nbias -1\nw\n1\n")
    with pytest.raises(FileError, match="'L3R' is missing or unknown"):
        read_libsvm_model(model)

    rows = np.column_stack([np.arange(1, 37), rbf_kernel(X, gamma=0.3)])
    data = write_rows(tmp_path / "data", rows, CLASSES, 0)
    problem = libsvm.svm_problem(*libsvm.svm_read_problem(data), isKernel=True)
    libsvm.svm_save_model(model, libsvm.svm_train(problem, "-q -t 4 -c 2 -e 1e-9"))
    assert [main(["audit", model, data, "--C", C, "--tol", "1e-4"]) for C in "23"] == [0, 1]
