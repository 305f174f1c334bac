import io
import json
import pickle
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import preprocessing, svm
from sklearn.base import BaseEstimator, clone
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import svmqp
from svmqp.cli.by_name import FORMULATIONS
from svmqp.estimators.families import PartSolutions
from svmqp.files import FileError
from svmqp.files.models.schema import ESTIMATORS, RECORDS
from svmqp.files.models.schema import FORMULATIONS as FORMULATION_TYPES
from svmqp.runtime.lazy import LazySequence

X, Y = make_blobs(45, 3, centers=3, cluster_std=2.5, random_state=2)
X, NEW = X / 5, X[::-1] / 4
NAMES = np.array(["ant", "bee", "çat"])[Y]


def without_other_rows(solution):
    """A solution's fields, less those that a file withholds."""
    support, view, predictor = solution["support"], solution["kkt"].row_view, solution["predictor"]
    shown = np.isin(view["row"], support)
    functions = {name: replace(own, points=None) for name, own in predictor.functions.items()}
    return solution | {
        "values": solution["values"][support],
        "view": {name: column[shown] for name, column in view.items()},
        "raw": replace(solution["raw"], x=None, y=None),
        "predictor": replace(predictor, functions=functions),
    }


def assert_same(a, b, where="model"):  # noqa: C901, PLR0912
    """Equal in every part that a file keeps, to the last bit."""
    if isinstance(a, np.generic):
        a = a.item()
    elif isinstance(a, LazySequence):  # A file holds its items built.
        a = list(a)
    assert type(a) is type(b) or isinstance(a, Mapping), where
    if isinstance(a, BaseEstimator):
        a, b = ({k: v for k, v in vars(m).items() if k[0] != "_"} for m in (a, b))
        if isinstance(a.get("solutions_"), PartSolutions):
            for own in a, b:
                whole = own["predictor_"]
                own["predictor_"] = replace(whole, parts=()), len(whole.parts)
    elif is_dataclass(a):
        names = ["unique" if f.name == "tight" else f.name for f in fields(a)]
        a, b = ({name: getattr(m, name) for name in names} for m in (a, b))
        if "raw" in a:
            a, b = (without_other_rows(own) for own in (a, b))
        elif "row_view" in a:
            a["row_view"], b["row_view"] = (own["row_view"].get("role") for own in (a, b))
        elif "pool" in a and a["pool"].shape[0]:  # A file keeps only the points that are in use.
            for own in a, b:
                own["pool"] = own["pool"][own.pop("places")]
    elif sparse.issparse(a):
        a, b = a.toarray(), b.toarray()
    if isinstance(a, Mapping):
        assert set(a) == set(b), where
        for key in a:
            assert_same(a[key], b[key], f"{where}.{key}")
    elif isinstance(a, list | tuple):
        for k, pair in enumerate(zip(a, b, strict=True)):
            assert_same(*pair, f"{where}[{k}]")
    else:
        np.testing.assert_array_equal(a, b, where, strict=True)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.svmqp"


@pytest.fixture
def round_trip(file):
    def check(model, new=NEW, /, **own):
        svmqp.save(model, file)
        loaded = svmqp.load(file, **own)
        assert_same(model, loaded)
        for method in ("predict", "decision_function", "predict_proba"):
            if hasattr(model, method):
                assert_same(getattr(model, method)(new), getattr(loaded, method)(new))
        return loaded

    return check


@pytest.mark.parametrize("name", FORMULATIONS)
def test_solutions_come_back_whole(round_trip, name):
    kernel = None if name == "penalised-intercept" else svmqp.RBF(2.0)
    weight = np.arange(45) % 7
    per_row = {"sample_weight": weight, "extras": {"privileged": X[:, 0]}}
    s = svmqp.solve(FORMULATIONS[name](), X, Y == 1, kernel=kernel, **per_row)
    loaded = round_trip(s)
    assert (str(loaded), str(loaded.kkt), loaded.unique) == (str(s), str(s.kkt), s.unique)


@pytest.mark.parametrize(
    "kernel",
    [svmqp.Linear(), svmqp.Laplacian(), 2 * svmqp.RBF() + svmqp.Polynomial(2) * svmqp.Linear()],
    ids=["linear", "laplacian", "combined"],
)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_kernels_on_dense_and_sparse_rows(round_trip, kernel, form):
    round_trip(svmqp.Classifier(svmqp.SoftMargin(), kernel).fit(form(X), NAMES), form(NEW))


@pytest.mark.parametrize(
    "model",
    [
        svmqp.SVC(probability=True, random_state=0, class_weight={0: 2.0}),
        svmqp.SVC(C=np.inf, gamma=5.0, multiclass="dag", dag_order=(2, 0, 1)),
        svmqp.SVC(kernel="sigmoid", indefinite="clip"),
        svmqp.NuSVC(nu=0.3, multiclass="ovr"),
        svmqp.LSSVC(),
        svmqp.LinearSVC(),
        svmqp.SVR(),
        svmqp.NuSVR(),
        svmqp.LSSVR(),
        svmqp.OneClassSVM(),
        svmqp.Regressor(svmqp.EpsilonTube(epsilon=9)),
        svmqp.Detector(svmqp.SVDD()),
    ],
    ids=lambda model: type(model).__name__,
)
def test_estimators_come_back_whole(round_trip, model):
    assert round_trip(model.fit(X, Y)).kkt_.ok


def test_precomputed_kernel_and_uncertified_report(round_trip, file):
    round_trip(svmqp.SVC(kernel="precomputed").fit(X @ X.T, Y), NEW @ X.T)
    stopped = svmqp.solve(svmqp.SoftMargin(), X, Y == 1, backend="osqp", max_iter=2)
    svmqp.save(stopped, file)
    assert not stopped.kkt.ok
    assert_same(stopped.kkt, svmqp.load(file).kkt)


@pytest.mark.parametrize(
    "scaler", ["StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Normalizer"]
)
def test_pipelines_keep_scaling_names_and_labels(round_trip, scaler):
    frame = pd.DataFrame(X, columns=["a", "b", "µ"])
    model = make_pipeline(getattr(preprocessing, scaler)(), svmqp.SVC())
    loaded = round_trip(model.fit(frame, pd.Series(NAMES)), frame * 1.1)
    assert list(loaded.feature_names_in_) == ["a", "b", "µ"]


@dataclass(frozen=True)
class Mine(svmqp.SoftMargin):
    tag: str = "first"


class Shifted(svmqp.SoftMargin):
    def decision(self, g, diag):
        return g - 1


def test_own_formulation_predicts_without_its_class(round_trip, file):
    model = svmqp.Classifier(Mine(2.0, "second")).fit(X, Y)
    round_trip(model, formulation=Mine)
    svmqp.save(svmqp.load(file), file)
    bare = pickle.loads(pickle.dumps(svmqp.load(file)))
    assert_same(bare.decision_function(NEW), model.decision_function(NEW))
    assert str(bare.formulation) == "Mine(C=2.0, tag='second')"
    with pytest.raises(svmqp.InputError, match="formulation=Mine"):
        bare.fit(X, Y)
    with pytest.raises(svmqp.InputError, match="fitted with Mine, and not with Shifted"):
        svmqp.load(file, formulation=Shifted)


def test_code_that_prediction_needs_is_asked_for(round_trip, file):
    round_trip(svmqp.solve(Shifted(), X, Y == 1), formulation=Shifted)
    with pytest.raises(svmqp.InputError, match="Shifted to predict"):
        svmqp.load(file)

    def square(A, B):
        return (A @ B.T) ** 2

    round_trip(svmqp.SVC(kernel=square).fit(X, Y), kernel=square)
    with pytest.raises(svmqp.InputError, match="needs the kernel square"):
        svmqp.load(file)


def test_structured_models(round_trip, file):
    words, tags = np.split(X, 15), np.split(Y, 15)
    round_trip(svmqp.StructuredSVM(svmqp.Chain(3)).fit(words, tags), np.split(NEW, 9))
    costly = svmqp.Multiclass(3, cost=[[0, 1, 2], [1, 0, 1], [2, 1, 0]])
    round_trip(svmqp.StructuredSVM(costly, learner="block-coordinate").fit(X, Y))
    own = svmqp.Enumerated(lambda x, y: x * y, lambda a, b: float(a != b), [-1, 1])
    round_trip(svmqp.StructuredSVM(own).fit(X, np.where(Y, 1, -1)), model=own)
    with pytest.raises(svmqp.InputError, match="needs the model Enumerated"):
        svmqp.load(file)


def test_what_cannot_be_saved_leaves_the_old_file(file):
    file.write_text("old")
    unknown_step = make_pipeline(preprocessing.PolynomialFeatures(), svmqp.SVC())
    for model in (svm.SVC(), unknown_step):
        with pytest.raises(svmqp.InputError, match="cannot be saved"):
            svmqp.save(model.fit(X, Y), file)
    with pytest.raises(NotFittedError):
        svmqp.save(svmqp.SVC(), file)
    assert [path.read_text() for path in file.parent.iterdir()] == ["old"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model"
    solution = svmqp.solve(svmqp.SoftMargin(), X, Y == 1, kernel=svmqp.RBF())
    svmqp.save(solution, path)
    return path, solution


@given(st.floats(0, 1, exclude_max=True))
def test_damage_is_never_read_as_another_model(saved, share):
    path, solution = saved
    whole, damaged = bytearray(path.read_bytes()), path.with_name("damaged")
    place = int(share * len(whole))
    damaged.write_bytes(whole[:place])
    with pytest.raises(FileError, match="cut short"):
        svmqp.load(damaged)
    whole[place] ^= 0xFF
    damaged.write_bytes(whole)
    try:
        loaded = svmqp.load(damaged)
    except FileError:
        return
    assert_same(solution, loaded)


def edited(source, target, members):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, members.get(name, old.read(name)))
    return target


def test_newer_versions_unknown_types_and_pickles_are_refused(saved, file):
    document = json.loads(zipfile.ZipFile(saved[0]).read("model.json"))
    objects = [entry | {"dtype": "O"} for entry in document["arrays"]]
    for members, message in [
        ({"model.json": json.dumps(document | {"version": 4})}, "newer format version 4"),
        ({"model.json": json.dumps(document | {"model": {"type": "this.s"}})}, "does not know"),
        ({"model.json": json.dumps(document | {"arrays": objects})}, "OBJECT"),
    ]:
        with pytest.raises(FileError, match=message):
            svmqp.load(edited(saved[0], file, members))
    assert "this" not in sys.modules
    pickled = io.BytesIO()
    np.save(pickled, np.array([{}]))
    old = edited(RELEASED / "version-1-solution.svmqp", file, {"0.npy": pickled.getvalue()})
    with pytest.raises(FileError, match="allow_pickle"):
        svmqp.load(old)


RELEASED = Path(__file__).with_name("model_files")


def test_files_of_version_1_still_open():
    """Each was fitted on x = 0, 1, 3, 4 with C = 10. Once released, they never change."""
    points = np.array([[0.0], [1], [3], [4]])
    solution = svmqp.load(RELEASED / "version-1-solution.svmqp")
    assert (solution.formulation, solution.kernel) == (svmqp.SoftMargin(10), svmqp.Linear())
    np.testing.assert_allclose(solution.decision_function(points), [-2, -1, 1, 2], atol=1e-12)
    np.testing.assert_allclose(solution.multipliers["margin"], [0, 0.5, 0.5, 0], atol=1e-12)
    assert solution.kkt.per_row().role[1] == "on margin"
    assert solution.unique
    assert "KKT: optimal" in str(solution)

    frame, labels = pd.DataFrame({"x": points[:, 0]}), ["a", "b", "c", "c"]
    pipeline = svmqp.load(RELEASED / "version-1-command.svmqp")
    again = clone(pipeline).fit(frame, labels)
    assert pipeline.predict(frame).tolist() == labels
    np.testing.assert_allclose(pipeline.decision_function(frame), again.decision_function(frame))
    np.testing.assert_allclose(pipeline[-1].dual_coef_, again[-1].dual_coef_)
    assert svmqp.audit(pipeline, frame, labels).ok

    chain = svmqp.load(RELEASED / "version-1-structured.svmqp")
    assert chain.predict([points - 2])[0].tolist() == [0, 0, 1, 1]
    assert chain.kkt_.ok
    assert len(chain.support_)


def test_every_record_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "model-format.md").read_text(encoding="utf-8")
    listed = [record for record in RECORDS if record.kind not in FORMULATION_TYPES + ESTIMATORS]
    assert [record.name for record in listed if f"`{record.name}`" not in page] == []
