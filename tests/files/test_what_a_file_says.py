"""A model file tells no more than it must, and no more than is true."""

import json
import zipfile

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmqp
from svmqp import plot
from svmqp.cli import main
from svmqp.files import FileError

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2))
TARGET = X[:, 0] + RNG.normal(size=60) / 10
LABELS, THREE = X[:, 0] > 0, np.digitize(X[:, 0], [-0.5, 0.5])
EXTRAS = {"privileged": RNG.normal(size=(60, 3))}
RBF = svmqp.RBF(0.2)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.svmqp"


def revealed(file, secrets):
    """Which of these numbers are among the file's, to nine digits."""
    with zipfile.ZipFile(file) as archive:
        entries, data = json.loads(archive.read("model.json"))["arrays"], archive.read("arrays.bin")
    numbers = np.concatenate(
        [
            np.frombuffer(data, "<f8", np.prod(entry["shape"], dtype=int), entry["start"])
            for entry in entries
            if entry.get("dtype") == "<f8"
        ]
    )
    return (np.abs(np.abs(secrets)[..., None] - np.abs(numbers)) < 1e-9).any(axis=-1)


class NamedResiduals(svmqp.Regression):
    def primal(self, f, data):
        residual = cp.Variable(data.n, name="residual")
        loss = data.weight @ cp.pos(cp.abs(residual) - 0.2)
        return cp.Problem(cp.Minimize(f.norm2 / 2 + loss), [residual == data.y - f.values - f.b])


@pytest.mark.parametrize(
    "fit",
    [
        lambda: svmqp.SVR(epsilon=0.2).fit(X, TARGET),
        lambda: svmqp.solve(svmqp.EpsilonTube(epsilon=0.2), X, TARGET, None, "primal", "clarabel"),
        lambda: svmqp.solve(NamedResiduals(), X, TARGET, RBF),
    ],
)
def test_a_regression_keeps_no_other_rows_target(file, fit):
    model = fit()
    solution = getattr(model, "solutions_", [model])[0]
    others, g = np.setdiff1d(np.arange(60), solution.support), model.predict(X)
    assert len(others) > 30
    svmqp.save(model, file)
    for secret in TARGET, g, g - solution.b, TARGET - g, X:
        assert not revealed(file, secret[others]).any()
    assert revealed(file, (TARGET - g)[solution.support]).all()
    assert np.isfinite(solution.values).all()  # The model in memory is as it was.
    loaded = svmqp.load(file)
    assert_allclose(loaded.predict(X), g, rtol=0, atol=1e-13)
    legend = plot.slackness(loaded, ax=Figure().add_subplot()).get_legend()
    assert not any("inside tube" in text.get_text() for text in legend.get_texts())


@pytest.mark.parametrize("y", [LABELS, THREE])
def test_privileged_rows_stay_out(file, y):
    model = svmqp.Classifier(svmqp.PrivilegedMargin(C=10), RBF).fit(X, y, extras=EXTRAS)
    svmqp.save(model, file)
    assert not revealed(file, EXTRAS["privileged"]).any()
    assert set(np.flatnonzero(revealed(file, X).any(axis=1))) == set(model.support_)
    loaded = svmqp.load(file)
    assert_allclose(loaded.decision_function(X), model.decision_function(X), rtol=0, atol=1e-12)
    assert svmqp.audit(loaded, X, y, extras=EXTRAS).ok
    with pytest.raises(svmqp.InputError, match="came from a model file"):
        loaded.solutions_[0].functions["xi"].decision_function(EXTRAS["privileged"])


def test_a_row_on_the_margin_with_no_multiplier_stays_out(file):
    rows, y = np.array([[0.125, 0], [0.125, 7.25], [2.125, 0], [5.5, 3.75]]), [0, 0, 1, 1]
    model = svmqp.SVC(kernel="poly", degree=1, gamma=1, C=10).fit(rows, y)
    assert model.solutions_[0].ties.tolist() == [1]
    svmqp.save(model, file)
    assert revealed(file, np.array([2.125, 7.25, 3.75])).tolist() == [True, False, False]


def test_a_loaded_solution_starts_another(file):
    tube = svmqp.EpsilonTube(epsilon=0.2)
    svmqp.save(svmqp.solve(tube, X, TARGET, RBF), file)
    again = svmqp.solve(tube, X, TARGET, RBF, warm_start=svmqp.load(file))
    assert_allclose(again.coef, svmqp.load(file).coef, atol=1e-8)


SOURCE = """
import cvxpy as cp
import svmqp

WIDTH = 1.0

def hinge(u):
    return cp.pos(WIDTH - u)

class Mine(svmqp.Classification):
    cost = 2.0

    def penalty(self, f):
        return f.norm2 / 2

    def primal(self, f, data):
        loss = data.weight @ hinge(cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(self.penalty(f) + self.cost * loss))
"""


def defined(source, **names):
    namespace = {"__name__": "notebook", **names}
    exec(source, namespace)
    return namespace["Mine"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.cost * loss", "3 * self.cost * loss"),
        ("WIDTH - u", "WIDTH - 2 * u"),
        ("cost = 2.0", "cost = 3.0"),
        ("norm2 / 2", "norm2 / 3"),
        ("cp.pos", "cp.abs"),
        ("WIDTH = 1.0", "WIDTH = 0.5"),
    ],
)
def test_an_edited_formulation_is_not_called_optimal(file, old, new):
    model = svmqp.Classifier(defined(SOURCE)()).fit(X, THREE)
    svmqp.save(model, file)
    svmqp.save(svmqp.load(file), file)  # Without its class, it still remembers the code.
    loaded = svmqp.load(file, formulation=defined(SOURCE.replace(old, new)))
    assert loaded.kkt_.verdict == "not certified"
    assert "Mine has been edited" in str(loaded.solutions_[0])
    assert (loaded.predict(X) == model.predict(X)).all()
    assert loaded.fit(X, THREE).kkt_.ok


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("loss", "total"),
        ("        loss =", '        """The hinge."""\n\n        # A remark.\n        loss ='),
        ("    cost = 2.0", "    cost = 2\n    def summary(self, data, fit): return {}"),
        ("import cvxpy as cp", "y = weight = 'other data'"),
    ],
)
def test_other_edits_leave_the_verdict(file, old, new):
    svmqp.save(svmqp.solve(defined(SOURCE)(), X, LABELS), file)
    same = defined(SOURCE.replace(old, new), cp=cp)
    assert svmqp.load(file, formulation=same).kkt.verdict == "optimal"


def test_what_a_primal_keeps_on_its_instance_is_no_edit(file):
    keeping = SOURCE.replace("loss", "self.loss")
    svmqp.save(svmqp.solve(defined(keeping)(), X, LABELS), file)
    assert svmqp.load(file, formulation=defined(keeping)).kkt.verdict == "optimal"


def test_an_edited_structured_model_is_not_called_optimal(file):
    def model(cost):
        return svmqp.Enumerated(lambda x, y: x * y, lambda a, b: cost * (a != b), [-1, 1])

    svmqp.save(svmqp.StructuredSVM(model(1.0)).fit(X[:10], np.where(LABELS[:10], 1, -1)), file)
    assert svmqp.load(file, model=model(1.0)).kkt_.ok
    report = svmqp.load(file, model=model(2.0)).kkt_
    assert not report.ok
    assert "code unchanged since the fit" in str(report)


def test_the_command_line_notices_an_edit(tmp_path, capsys):
    source, file = tmp_path / "mine.py", str(tmp_path / "model")
    own = "iris", "--formulation", f"{source}:Mine"
    source.write_text(SOURCE)
    assert main(["fit", *own, "--model", file]) == 0
    assert main(["predict", file, *own]) == 0
    source.write_text(SOURCE.replace("cost = 2.0", "cost = 20.0"))
    assert main(["predict", file, *own]) == 1
    assert "Mine has been edited" in capsys.readouterr().err


def members(value, seen):
    """A record and the name of a member, once for each kind of both."""
    if isinstance(value, dict) and "type" in value:
        for member in value:
            if member != "type" and (value["type"], member) not in seen:
                seen.add((value["type"], member))
                yield value, member
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from members(item, seen)


FRAME = pd.DataFrame(X[:12], columns=["a", "b"])
MODELS = {
    "pipeline": lambda: make_pipeline(StandardScaler(), svmqp.SVC()).fit(FRAME, THREE[:12]),
    "solution": lambda: svmqp.solve(defined(SOURCE)(), FRAME, LABELS[:12]),
    "detector": lambda: svmqp.solve(svmqp.SVDD(0.3), FRAME, None, 2 * RBF),
    "stream": lambda: svmqp.IncrementalSVR().fit(FRAME, TARGET[:12]),
    "structured": lambda: svmqp.StructuredSVM(svmqp.Multiclass(3)).fit(FRAME, THREE[:12]),
}


def wrong_values(member, value):
    """Text, a number and a list, less those that the member may be."""
    may_be = {
        "text": isinstance(value, str) or member == "on",
        7: isinstance(value, int | float | None),
        (7,): isinstance(value, list) or member == "gamma",
    }
    return [wrong for wrong, right in may_be.items() if not right]


@pytest.mark.parametrize("name", MODELS)
def test_a_member_of_the_wrong_type_is_refused_or_harmless(file, name):
    model = MODELS[name]()
    svmqp.save(model, file)
    with zipfile.ZipFile(file) as archive:
        document, data = json.loads(archive.read("model.json")), archive.read("arrays.bin")
    refused = 0
    for record, member in [(document, "model"), (document, "columns"), *members(document, set())]:
        right = record[member]
        for wrong in wrong_values(member, right):
            record[member] = wrong
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("model.json", json.dumps(document))
                archive.writestr("arrays.bin", data)
            try:
                loaded = svmqp.load(file)
            except FileError:
                refused += 1
                continue
            assert np.array_equal(loaded.predict(FRAME), model.predict(FRAME)), (member, wrong)
            assert str(loaded), (member, wrong)
        record[member] = right
    assert refused > 50
