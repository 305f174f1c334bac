"""Files of the second release open whole."""

import json
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose
from version_1_cases import NEW, SET_A, TARGET, TWO, X, Y, facts
from version_2_cases import ARCHIVE, CASES, PRIVILEGED, Semiparametric

import svmqp
from svmqp.cli import main


@pytest.fixture
def released(tmp_path):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", CASES)
def test_a_model_gives_what_it_gave(released, name):
    _, new, own = CASES[name]
    with zipfile.ZipFile(released / name) as opened:
        assert json.loads(opened.read("model.json"))["version"] == 2
    expected = json.loads((released / "expected.json").read_text())[name]
    actual = facts(svmqp.load(released / name, **own), new)
    assert set(actual) == set(expected)
    for key, value in expected.items():
        if np.asarray(value).dtype.kind == "f":
            assert_allclose(actual[key], value, 1e-12, 1e-12, err_msg=key, strict=True)
        else:
            assert actual[key] == value, key


def test_a_refusal_to_predict_stands(released):
    with pytest.raises(svmqp.DeclarationError, match="shift acts as the intercept"):
        svmqp.load(released / "stray").predict(SET_A[0])


def test_a_stream_goes_on(released):
    stream = svmqp.load(released / "stream").partial_fit(NEW[:2], [0, 1])
    batch = svmqp.SVC().fit(np.vstack([X[5:], NEW[:2]]), [*Y[5:], 0, 1])
    assert_allclose(stream.decision_function(NEW), batch.decision_function(NEW), atol=1e-8)


def test_models_are_audited(released):
    assert svmqp.audit(svmqp.load(released / "probability"), X, Y).ok
    assert svmqp.audit(svmqp.load(released / "privileged"), X, TWO, extras=PRIVILEGED).ok
    own = svmqp.load(released / "own evaluate", formulation=Semiparametric)
    assert svmqp.audit(own, X, TARGET).ok


def test_the_command_line_predicts_with_its_model(released, capsys):
    assert main(["predict", str(released / "command"), "wine", "--classes", "0,2"]) == 0
    assert "Accuracy: 100.00% (107 of 107)" in capsys.readouterr().err
