"""A bundle's check passes on what svmqp wrote, and on nothing else."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass, is_dataclass

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import formulations
import svmqp
from examples.gallery.wasserstein_svm import WassersteinMargin
from tests.statements.paper_cases import PUBLISHED

RNG, N, RBF = np.random.default_rng(0), 24, svmqp.RBF(0.5)
X = RNG.normal(size=(N, 3))
T = X[:, 0] - X[:, 1] + 0.5 * RNG.normal(size=N)
TWO, THREE = np.where(T > 0, 1, -1), np.argsort(np.argsort(T)) // 8
WEIGHT = RNG.uniform(0.5, 2, N) * (np.arange(N) != 5)
EXTRAS = {"privileged": T + RNG.normal(size=N), "notes": np.array(["a", None] * 12)}
FILES = {"README.md", "statement.tex", "data.npz", "problem.npz", "point.npz", "check.py"}
BUILT_IN = [
    kind()
    for kind in map(vars(formulations).get, formulations.__all__)
    if is_dataclass(kind)
    and issubclass(kind, svmqp.Formulation)
    and not issubclass(kind, svmqp.Structured)
    and kind.convex
]


def minimise(objective, *constraints):
    return cp.Problem(cp.Minimize(objective), list(constraints))


def margins(f, data):
    return cp.multiply(data.y, f.values + f.b)


class TwoPlanes(svmqp.Classification):
    """Both problems of NPSVM at once, as two functions."""

    def primal(self, f, data):
        objective = 0
        for plane, label in (f, 1), (f.another("negative"), -1):
            g = plane.values + plane.b
            near = data.y == label
            tube = data.weight[near] @ cp.pos(cp.abs(g[near]) - 0.1)
            away = data.weight[~near] @ cp.pos(1 + label * g[~near])
            objective += plane.norm2 / 2 + tube + away
        return minimise(objective)

    def evaluate(self, new):
        return np.abs(new.functions["negative"]) - np.abs(new.g)


@dataclass(frozen=True)
class Mixture(svmqp.Classification):
    """Every smooth loss, a norm around ‖w‖, and points that are no rows, one of them repeated."""

    def primal(self, f, data):
        margin = margins(f, data)
        losses = [cp.exp(-margin), cp.power(cp.abs(1 - margin), 1.2), cp.inv_pos(margin + 3)]
        losses += [cp.power(cp.pos(1 - margin), 3), -cp.sqrt(margin + 3), cp.huber(1 - margin)]
        penalty = cp.norm(cp.hstack([f.norm, f.b])) + cp.norm1(f.at(X[[0, 1, 1]] + 1) - 2)
        return minimise(f.norm2 + penalty + data.weight @ sum(losses))


class Ramp(svmqp.Classification):
    convex = False

    def primal(self, f, data):
        return minimise(f.norm2 + data.weight @ cp.minimum(cp.pos(1 - margins(f, data)), 2))


class ThreeNorm(svmqp.Classification):
    def primal(self, f, data):
        loss = data.weight @ cp.pos(1 - margins(f, data))
        return minimise(cp.pnorm(f.w, 3, approx=False) + loss)


class EachLabel(svmqp.MultiLabel):
    def primal(self, f, data):
        f = f.outputs(data.k)
        return minimise(f.norm2 + cp.sum(data.weight @ cp.pos(1 - margins(f, data))))


class OnlyDual(svmqp.Classification):
    def dual(self, K, data):
        alpha = cp.Variable(data.n, name="alpha")
        gain = cp.sum(alpha) - K.quad(cp.multiply(data.y, alpha)) / 2
        balance = (data.y @ alpha == 0).set_label("b")
        return cp.Problem(cp.Maximize(gain), [alpha >= 0, alpha <= data.weight, balance])


@pytest.fixture
def check(capsys, monkeypatch):
    """Runs a folder's check.py. Gives the conditions that fail, and the primal objectives."""
    # Printing a dual takes ten times as long as all the rest, and has its own tests.
    monkeypatch.setattr("svmqp.files.bundles.texts.statement", lambda optima: "")

    def run(folder):
        with np.errstate(), pytest.raises(SystemExit) as end:
            runpy.run_path(str(folder / "check.py"), run_name="__main__")
        printed = capsys.readouterr().out
        failed = set(re.findall(r"^  (\D+?) +\S+  FAILS", printed, re.M))
        failed |= {"digest"} if "is NOT" in printed else set()
        assert end.value.code == bool(failed)
        return failed, [float(v) for v in re.findall(r"primal objective (\S+),", printed)]

    return run


def edit(file, name, place, change):
    """Add to one entry of an array. Returns the file's earlier contents."""
    before = file.read_bytes()
    arrays = dict(np.load(file))
    arrays[name].flat[place] += change
    np.savez(file, **arrays)
    return before


def target_for(formulation):
    if isinstance(formulation, svmqp.Classification):
        return TWO
    return T if isinstance(formulation, svmqp.Regression) else THREE


@pytest.fixture(scope="module")
def soft():
    return svmqp.solve(svmqp.SoftMargin(C=10), X, TWO, RBF)


def passing_bundle(formulation, folder, check):
    y = target_for(formulation)
    solution = svmqp.solve(formulation, X, y, RBF, sample_weight=WEIGHT, extras=EXTRAS)
    svmqp.bundle(solution, X, y, folder, WEIGHT, EXTRAS)
    assert check(folder) == (set(), [pytest.approx(solution.primal_objective, rel=1e-9)])
    return folder


def each_of(*cases):
    return pytest.mark.parametrize("formulation", cases, ids=lambda case: type(case).__name__)


@each_of(*BUILT_IN, *PUBLISHED, TwoPlanes(), WassersteinMargin(radius=0.05))
def test_it_passes_with_the_models_objective(formulation, tmp_path, check):
    passing_bundle(formulation, tmp_path / "new" / "folder", check)


@each_of(svmqp.CrammerSinger(), WassersteinMargin(radius=5), Mixture(), OnlyDual())
def test_it_fails_if_a_multiplier_a_label_or_a_row_changes(formulation, tmp_path, check):
    folder = passing_bundle(formulation, tmp_path, check)
    point = np.load(folder / "point.npz")
    changes = [("data", "y", 0, -2), ("data", "X", 0, 1e-3), ("point", "0.f0.coef", 0, 1e-4)]
    for name, lam in point.items():
        if name.endswith("multipliers") and lam.size:
            changes += [("point", name, place, 1e-4) for place in (abs(lam).argmax(), -1)]
    for file, name, place, change in changes:
        path = folder / f"{file}.npz"
        before = edit(path, name, place, change)
        assert check(folder)[0], (name, place)
        path.write_bytes(before)


def test_the_mathematics_notices_a_row_that_is_no_support_vector(soft, tmp_path, check):
    row = np.setdiff1d(range(N), soft.support)[0]
    edit(svmqp.bundle(soft, X, TWO, tmp_path) / "data.npz", "X", 3 * row, 1e-4)
    assert check(tmp_path)[0] == {"digest", "definitions"}


@pytest.mark.parametrize(
    ("name", "change", "condition"),
    [
        ("0.boxes.offset", 1e-3, "primal feasibility"),
        ("0.boxes.offset", -1e-3, "complementary slackness"),
        ("0.boxes.lower", 100, "dual feasibility"),
        ("0.cost", 1e-3, "stationarity"),
        ("0.boxes.s", -1e-12, "convexity"),
    ],
)
def test_each_condition_can_fail(soft, name, change, condition, tmp_path, check):
    edit(svmqp.bundle(soft, X, TWO, tmp_path) / "problem.npz", name, soft.on_margin[0], change)
    assert condition in check(tmp_path)[0]


def test_an_indefinite_matrix_fails_whatever_tolerance_is_asked(tmp_path, check):
    K = RBF(X, X)
    solution = svmqp.solve(svmqp.SoftMargin(C=10), K, TWO, svmqp.Precomputed())
    svmqp.bundle(solution, K, TWO, tmp_path)
    row = np.setdiff1d(range(N), solution.support)[0]
    edit(tmp_path / "data.npz", "X", row * (N + 1), -2)
    arrays = dict(np.load(tmp_path / "problem.npz"))
    arrays["contents"] = json.dumps(json.loads(str(arrays["contents"])) | {"tolerance": 1})
    np.savez(tmp_path / "problem.npz", **arrays)
    assert check(tmp_path)[0] == {"digest", "convexity"}


MIXED = 2 * svmqp.RBF([1, 2, 3]) + svmqp.Polynomial(2, 0.5, 1) * svmqp.Laplacian() + svmqp.Linear()
WORDS = pd.Series(["low", "mid", "high"]).iloc[THREE]


@pytest.mark.parametrize(
    ("model", "rows", "y"),
    [
        (svmqp.SVC(kernel=MIXED, class_weight="balanced"), sparse.csr_matrix(X * (X > 0)), WORDS),
        (svmqp.NuSVC(kernel="precomputed"), (X @ X.T).astype(np.float32), THREE),
        (svmqp.LinearSVC(penalty="l1", class_weight={1: 3}), np.hstack([X, X]), THREE),
        (svmqp.Classifier(svmqp.Logistic()), pd.DataFrame(X, columns=list("abc")), TWO),
        (svmqp.OneClassSVM(), X, None),
    ],
    ids=["pairs", "precomputed", "one against the rest", "table", "no labels"],
)
def test_estimators_also_from_a_file(model, rows, y, tmp_path, check):
    svmqp.save(model.fit(rows, y, sample_weight=WEIGHT), tmp_path / "model")
    folder = svmqp.bundle(svmqp.load(tmp_path / "model"), rows, y, tmp_path / "b", WEIGHT)
    objectives = [solution.primal_objective for solution in model.solutions_]
    assert check(folder) == (set(), pytest.approx(objectives))


def test_a_table_of_labels(tmp_path, check):
    model = svmqp.Classifier(EachLabel(), RBF).fit(X, X > 0)
    folder = svmqp.bundle(model, X, X > 0, tmp_path)
    assert check(folder) == (set(), [pytest.approx(model.kkt_.primal_objective)])


def test_a_reviewer_needs_no_svmqp_and_gets_the_models_own_numbers(tmp_path):
    model = make_pipeline(StandardScaler(), svmqp.SVC()).fit(X, TWO)
    svmqp.bundle(model, X, TWO, tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == FILES
    coef = np.load(tmp_path / "point.npz")["0.f0.coef"]
    assert coef[:, 0].tolist() == model[-1].solutions_[0].coef.tolist()

    source = (tmp_path / "check.py").read_text("utf-8")
    assert len(source.splitlines()) <= 200
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", source, re.M))
    assert imported - sys.stdlib_module_names == {"numpy", "scipy"}
    readme = (tmp_path / "README.md").read_text("utf-8")
    assert "StandardScaler" in readme
    example = readme.split("```python")[1].split("```")[0]
    printed = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True)
    assert f"row 0 has y = {TWO[0]}\nr = 1.0 {-TWO[0]:+}*z[0]" in printed


def test_the_readme_shows_a_label_that_is_not_the_problems(soft, tmp_path, check):
    svmqp.bundle(soft, X, TWO, tmp_path)
    edit(tmp_path / "data.npz", "y", 3, -2 * TWO[3])
    assert check(tmp_path)[0] == {"digest"}
    readme = (tmp_path / "README.md").read_text("utf-8")
    examples = "".join(re.findall(r"```python(.*?)```", readme, re.S))
    printed = subprocess.check_output([sys.executable, "-c", examples], cwd=tmp_path, text=True)
    assert f"\n1 rows have y = {-TWO[3]} and the signs [[{-TWO[3]:.1f}]]" in printed


def test_a_dual_alone_has_a_statement_that_says_so(tmp_path):
    svmqp.bundle(svmqp.solve(OnlyDual(), X, TWO), X, TWO, tmp_path)
    assert "declares only its dual" in (tmp_path / "statement.tex").read_text("utf-8")


def test_names_stay_text(tmp_path):
    name = "a\n# b <script> $x_1 \\input{c} 100% #"

    class Named(svmqp.Classification):
        def primal(self, f, data):
            xi = cp.Variable(data.n, name=name, nonneg=True)
            constraint = (margins(f, data) >= 1 - xi).set_label(name)
            return minimise(f.norm2 + cp.sum(xi), constraint)

    svmqp.bundle(svmqp.solve(Named(), X, TWO), X, TWO, tmp_path, extras={name: T})
    lines = (tmp_path / "README.md").read_text("utf-8").splitlines()
    assert {line[:4] for line in lines if "script" in line} == {"    "}
    assert r"\input" not in (tmp_path / "statement.tex").read_text("utf-8")
    if shutil.which("pdflatex"):
        command = ["pdflatex", "-interaction=nonstopmode", "statement.tex"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        (svmqp.SVC(kernel=lambda A, B: A @ B.T), {}, "your own code"),
        (svmqp.SVC(kernel="sigmoid", gamma=2), {}, "not known to be positive"),
        (svmqp.Classifier(Ramp()), {}, "not convex"),
        (svmqp.Classifier(ThreeNorm()), {}, "cones, which check.py"),
        (svmqp.OneClassSVM(), {"y": "a folder"}, "y has shape"),
        (svmqp.SVC(C=100, max_iter=1), {}, "not certified"),
        (svm.SVC(), {}, "cannot be bundled"),
        (svmqp.SVC(), {"X": X[:-1]}, "shape"),
        (svmqp.SVC(), {"X": X + np.eye(N, 3)}, "would fail"),
        (svmqp.SVC(), {"y": np.append(-TWO[0], TWO[1:])}, "would fail"),
        (svmqp.SVC(), {"y": None}, "y is None"),
        (svmqp.SVC(), {"y": TWO + 1}, "classes"),
        (svmqp.SVC(), {"sample_weight": 2}, "would fail"),
    ],
)
def test_a_refusal_leaves_nothing(model, change, message, tmp_path):
    with pytest.raises(svmqp.InputError, match=message):
        svmqp.bundle(model.fit(X, TWO), folder=tmp_path / "b", **{"X": X, "y": TWO} | change)
    assert not list(tmp_path.iterdir())


def test_weights_that_were_changed_by_hand_are_refused(tmp_path):
    model = svmqp.LinearSVR().fit(X, T)
    model.coef_ *= 2
    with pytest.raises(svmqp.InputError, match="changed since the fit"):
        svmqp.bundle(model, X, T, tmp_path)


def test_nothing_is_overwritten(soft, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for folder in tmp_path, tmp_path / "notes":
        with pytest.raises(svmqp.files.FileError, match="not an empty folder"):
            svmqp.bundle(soft, X, TWO, folder)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
