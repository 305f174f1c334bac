"""Files of the first release open whole."""

import json
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose
from version_1_cases import ARCHIVE, CASES, NEW, SET_A, STRAY, X, Y, facts

import svmqp

STOPPED_SLACKS = "stopped", "0 xi"


@pytest.fixture
def archive():
    with zipfile.ZipFile(ARCHIVE) as opened:
        yield opened


def is_withheld(name, key):
    """A new file has no figures of rows off the support. A stopped solve gives those slacks too."""
    return key.partition(" ")[2].startswith(("values", "view")) or (name, key) == STOPPED_SLACKS


@pytest.mark.parametrize("name", CASES)
def test_a_model_gives_what_it_gave_and_again_once_saved_anew(archive, tmp_path, name):
    _, new, user_code = CASES[name]
    file, expected = archive.extract(name, tmp_path), json.loads(archive.read("expected.json"))
    for version in 1, 3:
        with zipfile.ZipFile(file) as opened:
            assert json.loads(opened.read("model.json"))["version"] == version
        model = svmqp.load(file, **user_code)
        actual = facts(model, new)
        kept = {key for key in expected[name] if version == 1 or not is_withheld(name, key)}
        assert kept <= set(actual) <= set(expected[name])
        for key in kept:
            value = expected[name][key]
            if np.asarray(value).dtype.kind == "f":
                assert_allclose(actual[key], value, 1e-12, 1e-12, err_msg=key, strict=True)
            else:
                assert actual[key] == value, key
        svmqp.save(model, file)


@pytest.mark.parametrize("name", STRAY)
def test_the_guard_that_was_not_stored_is_recovered(archive, tmp_path, name):
    model = svmqp.load(archive.extract(name, tmp_path))
    assert getattr(model, "solutions_", [model])[0].kkt.ok
    for method in model.predict, model.decision_function:
        with pytest.raises(svmqp.DeclarationError, match="shift acts as the intercept"):
            method(SET_A[0])


def test_a_stream_goes_on_and_a_model_is_audited(archive, tmp_path):
    stream = svmqp.load(archive.extract("stream", tmp_path)).partial_fit(NEW[:2], [0, 1])
    batch = svmqp.SVC().fit(np.vstack([X[5:], NEW[:2]]), [*Y[5:], 0, 1])
    assert_allclose(stream.decision_function(NEW), batch.decision_function(NEW), atol=1e-8)
    assert svmqp.audit(svmqp.load(archive.extract("probability", tmp_path)), X, Y).ok
