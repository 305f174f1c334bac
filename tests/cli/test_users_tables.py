"""Grades, ids and ARFF on the command line, and what `predict` says of a certificate."""

import json

import pytest

import svmqp
from svmqp.cli import main

WORDS = ["low", "medium", "high"]
ORDINAL = "--target", "y", "--formulation", "ordinal-margin", "--C", "100"
HEADER = "@relation r\n@attribute a numeric\n@attribute b {}\n@attribute y {}\n@data\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(*arguments, **files):
        for suffix, text in files.items():
            (tmp_path / f"t.{suffix}").write_text(text, encoding="utf-8")
        status = main(list(arguments))
        return status, "".join(capsys.readouterr())

    return command


def graded(labels, separator=","):
    return "".join(f"{x}{separator}{labels[x // 3]}\n" for x in range(9))


@pytest.mark.parametrize(
    ("suffix", "head", "labels", "separator", "options"),
    [
        ("csv", "x,y\n", ["8.5", "9.5", "10.5"], ",", []),
        ("csv", "x;y\n", ["8,5", "9,5", "10,5"], ";", []),
        ("csv", "x,y\n", ["8", "9", "10"], ",", ["--classes", "10,8,9"]),
        ("csv", "x,y\n", WORDS, ",", ["--classes", "low,medium,high"]),
        ("arff", "@attribute x real\n@attribute y {none,low,medium,high}\n@data\n", WORDS, ",", []),
    ],
)
def test_grades_are_in_order(run, suffix, head, labels, separator, options):
    file, order = f"t.{suffix}", ", ".join(f"{label} (3)" for label in labels)
    text = head + graded(labels, separator)
    status, said = run("fit", file, *ORDINAL, *options, "--model", "m", **{suffix: text})
    assert status == 0
    assert f"Grades, lowest first: {order}" in said
    assert "Accuracy: 100.00%" in said
    assert "Accuracy: 100.00%" in run("predict", "m", file)[1]
    assert run("audit", "m", file)[0] == 0
    status, said = run("compare", file, *ORDINAL, *options, "--backends", "native")
    assert (status, order in said) == (0, True)


def test_words_with_no_order_ask_for_one(run):
    status, said = run("fit", "t.csv", *ORDINAL, csv="x,y\n" + graded(WORDS))
    assert (status, "--classes low,medium,high" in said) == (2, True)


@pytest.mark.parametrize("suffix", ["csv", "arff"])
@pytest.mark.parametrize(
    "ids",
    [
        (2**53, 2**53 + 1),
        (2**64, 2**64 + 1),
        (f"{2**53}.0", f"{2**53 + 1}.0"),
        ("07", "7"),
        ("q1", "q2"),
    ],
)
def test_ids_stay_apart(run, suffix, ids):
    names = "query", "x", "y"
    declared = "".join(f"@attribute {name} numeric\n" for name in names) + "@data\n"
    head = "query,x,y\n" if suffix == "csv" else declared
    text = head + "{0},0,2\n{0},1,3\n{1},5,0\n{1},7,1\n".format(*ids)
    ranking = "--target", "y", "--formulation", "rank-margin", "--C", "10", "--extra", "query"
    options = *ranking, "--model", "m", "--json"
    status, said = run("fit", f"t.{suffix}", *options, **{suffix: text})
    assert (status, json.loads(said)["summary"]["pairs"]) == (0, 2)
    assert svmqp.load("m").coef_.item() == pytest.approx(1)
    assert "Score: 1\n" in run("predict", "m", f"t.{suffix}", "--extra", "query")[1]


def test_long_integer_labels_are_scored_exactly(run):
    first, second = 2**53, 2**53 + 1
    svmqp.save(svmqp.SVC(kernel="linear").fit([[0.0], [4]], [first, second]), "m")
    text = f"x,y\n0,{first}\n4,{first}\n"
    said = run("predict", "m", "t.csv", "--target", "y", "--features", "x", csv=text)[1]
    assert "Accuracy: 50.00%" in said


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("3,5,p,100", "line 7: '3,5,p,100' is not 3 cells"),
        ("3,p", "line 7: '3,p' is not 3 cells"),
        ("0,1,p,{100}", "line 7: '0,1,p,{100}' ends in a weight"),
        ("{0 1, 2 p}", "line 7: '{0 1, 2 p}' is a sparse row"),
        ("0,x,p", "row 2, column 'b': 'x' is not a finite number"),
    ],
)
def test_arff_drops_no_cell(run, row, message):
    text = HEADER.format("numeric", "{p,q}") + f"1,1,q\n{row}\n"
    status, said = run("fit", "t.arff", "--target", "y", arff=text)
    assert (status, message in said) == (2, True), said


@pytest.mark.parametrize("kind", ["integer", "INTEGER [0,9]", "real % a remark", "{2.5, 0.5}"])
def test_arff_as_people_write_it(run, kind):
    labels = """{yes, 'not sure', "sí, claro"}"""
    rows = """0,2.5,yes\n0, 0.5, 'not sure'\n% A remark\n9,0.5,"sí, claro"\n0\t2.5\tyes\n"""
    text = HEADER.format(kind, labels).replace("@attribute a", "@ATTRIBUTE\t'an a'") + rows
    assert run("fit", "t.arff", "--target", "y", "--C", "9", "--model", "m", arff=text)[0] == 0
    model = svmqp.load("m")
    assert model.classes_.tolist() == ["not sure", "sí, claro", "yes"]
    assert model.feature_names_in_.tolist() == ["an a", "b"]
    assert {*model.support_vectors_[:, 1]} == {0.5, 2.5}


def test_a_long_faulty_nominal_attribute_is_refused(run):
    values = ",".join(f"v{j}" for j in range(200))
    text = HEADER.format("real", f"{{{values},not sure}}")
    status, said = run("fit", "t.arff", "--target", "y", arff=text)
    assert (status, "line 4" in said) == (2, True)


def test_predict_says_that_a_model_is_not_certified(run):
    limited = "--backend", "osqp", "--max-iter", "2"
    assert run("fit", "iris", *limited, "--model", "m")[0] == 1
    status, said = run("predict", "m", "iris")
    assert status == 1
    assert said.startswith("row,prediction\n1,")
    assert "The model is not certified" in said
    assert run("fit", "iris", "--model", "m")[0] == 0
    status, said = run("predict", "m", "iris", "--json")
    assert (status, json.loads(said)["certified"]) == (0, True)
