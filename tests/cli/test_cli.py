import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import svm
from sklearn.datasets import dump_svmlight_file, load_iris, make_moons
from sklearn.preprocessing import scale

import svmqp
from svmqp.cli import main
from svmqp.cli.by_name import FORMULATIONS

X, Y = make_moons(60, noise=0.25, random_state=0)
X = X.round(4)
PINBALL = """
from __future__ import annotations
from dataclasses import dataclass
import cvxpy as cp
import svmqp

@dataclass(frozen=True)
class Pinball(svmqp.Classification):
    tau: float
    scale: float = 1.0

    def primal(self, f, data):
        xi = cp.Variable(data.n, name="xi")
        margin = cp.multiply(data.y, f.values + f.b)
        return cp.Problem(
            cp.Minimize(f.norm2 / 2 + self.scale * data.weight @ xi),
            [margin >= 1 - xi, margin <= 1 + 1 / self.tau * xi],
        )
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    dump_svmlight_file(X, Y, "moons.svm", zero_based=False)
    labels = np.where(Y, "up", "=down")
    pd.DataFrame({"a": X[:, 0], "kind": labels, "b": X[:, 1]}).to_csv("moons.csv", index=False)
    Path("pinball.py").write_text(PINBALL)


@pytest.fixture
def run(capsys):
    def command(line, *more, status=0):
        found = main([*line.split(), *map(str, more)])
        printed = capsys.readouterr()
        assert found == status, printed.err
        if "--json" in line:
            return json.loads(printed.out, parse_constant=pytest.fail)
        return printed

    return command


def test_fit_gives_the_published_optimum(run, data_file):
    found = run(f"fit --json --kernel rbf --gamma {1 / 13}", data_file("heart_scale"))
    assert found["primal_objective"] == pytest.approx(100.87729156, abs=1e-8)
    assert (found["support_vectors"], found["training"]["correct"]) == (132, 234)


def test_the_main_command(run):
    text = run("compare breast-cancer --scale --plot agree.svg").out
    assert "All 6 certified solutions agree" in text
    assert text.count("26.5254552") == 6
    assert "<svg" in Path("agree.svg").read_text(encoding="utf-8")


def test_compare_takes_each_pair_of_classes(run):
    found = run("compare iris --backend native --json")
    assert (found["agree"], list(found["pairs"])) == (True, ["0 v 1", "0 v 2", "1 v 2"])
    one = run("compare iris --backend native --classes 1,2 --json")
    assert one["solves"][0]["objective"] == found["pairs"]["1 v 2"]["solves"][0]["objective"]


@pytest.mark.parametrize("name", FORMULATIONS)
def test_every_formulation_goes_through_every_command(run, name):
    kernel = "linear" if name == "penalised-intercept" else "rbf --gamma 2"
    data = "moons.csv --target kind --extra privileged=b" if "privileged" in name else "moons.svm"
    problem = f"{data} --formulation {name} --kernel {kernel} --json"
    fit = run(f"fit {problem} --model m")
    assert fit["training"].items() <= run(f"predict m {data} --json").items()
    audit = run(f"audit m {data} --json")
    assert audit["primal_objective"] == pytest.approx(fit["primal_objective"], rel=1e-7)
    assert run(f"compare {problem} --backend clarabel")["agree"]


@pytest.mark.parametrize("kind", [svmqp.CrammerSinger, svmqp.OrdinalMargin])
def test_one_problem_for_all_classes(run, kind):
    features, labels = load_iris(return_X_y=True)
    expected = svmqp.solve(kind(), scale(features), labels)
    problem = f"iris --scale --formulation {kind.__name__}"
    run(f"fit {problem} --model m --plot fit.png")
    table = pd.read_csv(io.StringIO(run("predict m iris --decision").out))
    assert table.to_numpy()[:, 2:] == pytest.approx(expected.decision_function(scale(features)))
    solves = run(f"compare {problem} --backend clarabel --json")["solves"]
    assert solves[0]["objective"] == pytest.approx(expected.primal_objective)
    assert "is one problem" in run(f"fit {problem} --multiclass ovr", status=2).err


def test_queries_come_from_a_column_or_from_qid(run):
    query, grade = np.arange(60) // 10, np.digitize(X[:, 0], [0, 1])
    expected = svmqp.Regressor(svmqp.RankMargin()).fit(X, grade, extras={"query": query})
    dump_svmlight_file(X, grade, "ranks.svm", query_id=query)
    pd.DataFrame({"a": X[:, 0], "query": query, "b": X[:, 1], "y": grade}).to_csv(
        "r.csv", index=False
    )
    for data in ("ranks.svm", "r.csv --target y --extra query"):
        fit = run(f"fit {data} --formulation rank-margin --model m --json")
        assert fit["primal_objective"] == pytest.approx(expected.kkt_.primal_objective)
        found = run(f"predict m {data} --json")
        assert found["prediction"] == pytest.approx(expected.predict(X))
        assert found["score"] == expected.score(X, grade, extras={"query": query})


def test_a_models_own_rule_reads_extras(run):
    task, gallery = np.arange(60) % 3, Path(__file__).parents[2] / "examples" / "gallery"
    pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "t": task, "y": Y}).to_csv("t.csv", index=False)
    own = "--formulation", f"{gallery / 'multi_task.py'}:MultiTask"
    fit = run("fit t.csv --target y --extra task=t --tasks 3 --model m --plot m.png --json", *own)
    assert fit["features"] == 2
    assert fit["training"].items() <= run("predict m t.csv --extra task=t --json", *own).items()
    assert "extras['task']" in run("predict m t.csv", *own, status=2).err
    assert "no column 'u'" in run("predict m t.csv --extra task=u", *own, status=2).err


def test_multiclass_predictions_are_scikit_learns(run):
    assert "3 of 3 binary problems" in run("fit iris --scale --model m --plot fit.png").out
    features, labels = load_iris(return_X_y=True)
    expected = svm.SVC(kernel="linear").fit(scale(features), labels).predict(scale(features))
    printed = run("predict m iris --decision")
    table = pd.read_csv(io.StringIO(printed.out))
    assert list(table) == ["row", "prediction", "decision 0", "decision 1", "decision 2"]
    assert table.prediction.tolist() == expected.tolist()
    assert f"({np.sum(expected == labels)} of 150)" in printed.err
    assert "KKT: optimal" in run("audit m iris --plot audit.pdf").out
    assert Path("fit.png").read_bytes()[1:4] == b"PNG"


def test_csv_columns_match_by_name(run):
    run("fit moons.csv --target kind --kernel rbf --scale --model m")
    frame = pd.read_csv("moons.csv")
    frame.assign(note="x")[["b", "note", "a"]].to_csv("new.tsv", sep="\t", index=False)
    run("predict m new.tsv --output out.csv")
    found = [row["prediction"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())]
    expected = svmqp.load("m").predict(frame[["a", "b"]])
    assert found == [label.replace("=", "'=") for label in expected]


@pytest.mark.parametrize("scaling", ["", "--scale"])
def test_test_files_with_fewer_and_with_more_features(run, scaling):
    run(f"fit moons.svm --kernel rbf --gamma 1 --model m {scaling}")
    assert "fitted on 2" in run("predict m iris", status=2).err
    Path("fewer").write_text("1 1:0.5\n")
    Path("more").write_text("1 1:0.5 3:1\n")
    wide, new = np.column_stack([X, 0 * Y]), np.array([[0.5, 0, 0], [0.5, 0, 1]])
    if scaling:
        centre, size = wide.mean(0), np.append(X.std(0), 1)
        wide, new = (wide - centre) / size, (new - centre) / size
    expected = svm.SVC(gamma=1, tol=1e-9).fit(wide, Y).decision_function(new)
    found = [
        run(f"predict m {name} --decision --json")["decision"][0] for name in ("fewer", "more")
    ]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_table_with_no_header_goes_through_every_command(run):
    np.savetxt("moons.data", np.column_stack([Y, X]), "%9.4f")
    np.savetxt("new.data", X, "%9.4f")
    expected = svm.SVC(kernel="linear").fit(X, Y).predict(X).tolist()
    assert run("fit moons.data --target 1 --model m --json")["rows"] == len(X)
    assert run("predict m moons.data --json")["prediction"] == expected
    assert run("predict m new.data --features 1,2 --json")["prediction"] == expected
    assert run("audit m moons.data --json")["certified"]


@pytest.mark.parametrize(
    "line", ["fit moons.svm --model", "fit moons.svm --plot", "predict m moons.svm --output"]
)
def test_a_read_only_output_is_refused(run, line):
    Path("kept.png").write_text("old")
    Path("kept.png").chmod(0o444)
    assert "kept.png: The file is read-only" in run(line, "kept.png", status=2).err
    assert Path("kept.png").read_text() == "old"


def test_scaling_leaves_wide_data_sparse(run):
    wide = sparse.hstack([X, sparse.eye_array(60, 400_000, k=399_940)], "csr")
    dump_svmlight_file(sparse.csr_matrix(wide), Y, "wide", zero_based=False)
    assert "left sparse" in run("fit wide --scale --model m").out
    assert sparse.issparse(svmqp.load("m")[-1].support_vectors_)


def test_a_solution_saved_from_python(run):
    solution = svmqp.solve(svmqp.SoftMargin(), X, Y)
    svmqp.save(solution, "m")
    expected = solution.predict(X).tolist()
    assert run("predict m moons.svm --json")["prediction"] == expected
    assert "--features" in run("predict m moons.csv", status=2).err
    assert run("predict m moons.csv --features a,b --json")["prediction"] == expected
    assert run("audit m moons.svm --json")["certified"]


def test_a_users_formulation(run):
    own = "--formulation pinball.py:Pinball"
    found = run(f"fit {own} --tau 0.3 --formulation-scale 2 iris --scale --model m --json")
    assert found["formulation"] == {"name": "Pinball", "tau": 0.3, "scale": 2.0}
    assert run("predict m iris --json")["correct"] == found["training"]["correct"]
    assert "--formulation file.py:Pinball" in run("audit m iris", status=2).err
    assert run(f"audit m iris {own} --json")["certified"]


def test_audit_of_libsvms_model(run):
    svmutil = pytest.importorskip("libsvm.svmutil")
    for name, precision in (("tight", 1e-9), ("rough", 0.5)):
        svmutil.svm_save_model(name, svmutil.svm_train(Y, X, f"-q -c 4 -w1 2 -e {precision}"))
    audit = "moons.svm --tol 1e-4 --class-weight 1=2"
    assert "takes 4, which its coefficients imply" in run(f"audit tight {audit}").out
    assert not run(f"audit tight {audit} --C 5 --json", status=1)["certified"]
    assert "not certified" in run(f"audit rough {audit} --plot p.png", status=1).out
    assert "no nu" in run(f"audit tight {audit} --nu 0.5", status=2).err
    assert "svm-predict" in run("predict tight moons.svm", status=2).err


def test_a_limit_gives_status_one_and_a_truthful_report(run):
    found = run("fit moons.svm --backend osqp --max-iter 2 --json", status=1)
    assert not found["certified"]
    assert found["residual"] > 1e-8


def test_json_has_no_infinity(run):
    Path("h").write_text("1 1:0\n-1 1:0\n")
    assert run("fit h --json")["summary"]["margin width"] is None
    assert "C is -1" in run("fit h --C -1 --json", status=2)["error"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit nothing", "no file nothing"),
        ("fit .", "directory"),
        ("fit moons.svm --nu 0.5", "--nu does not apply"),
        ("fit moons.svm --gamma 1", "--gamma does not apply"),
        ("fit moons.svm --multiclass ovr", "--multiclass does not apply"),
        ("fit diabetes --class-weight balanced", "--class-weight does not apply"),
        ("fit iris --target x", "--target does not apply"),
        ("fit moons.svm --drop-missing", "--drop-missing does not apply"),
        ("fit iris --tau 1", "unrecognized arguments: --tau"),
        ("fit iris --C many", "C is 'many'"),
        ("fit iris --C nan", "C is nan"),
        ("fit iris --threads 0", "threads is 0"),
        ("fit iris --backend none", "none"),
        ("fit iris --formulation soft", "no formulation 'soft'"),
        ("fit iris --classes 1", "one class"),
        ("fit iris --classes 1,9", "no class '9'"),
        ("fit moons.svm --formulation hard-margin", "separa"),
        ("fit moons.svm --encoding hex", "--encoding"),
        ("fit moons.csv", "--target"),
        ("fit moons.csv --target kind --features a --ignore b", "not both"),
        ("fit moons.csv --target a --ignore kind", "epsilon-tube"),
        ("fit moons.csv --target kind --skip-rows -1", "--skip-rows"),
        ("fit moons.svm --model ./moons.svm", "would replace the data"),
        (
            "fit iris --formulation transductive-margin --unlabelled moons.csv --model moons.csv",
            "would replace the rows of --unlabelled",
        ),
        ("fit moons.svm --model a.png --plot a.png", "another output"),
        ("fit moons.svm --model no/m", "folder"),
        ("fit moons.svm --plot p.docx", ".png"),
        ("fit iris --formulation pinball.py:Other", "It has: Pinball"),
        ("fit iris --formulation none.py:Other", "No such file"),
        ("fit iris --formulation pinball.py:Pinball", "give --tau"),
        ("fit iris --formulation pinball.py:Pinball --tau 0", "line 17: ZeroDivisionError"),
        ("predict moons.svm moons.svm", "not an svmqp model"),
        ("predict m moons.svm --output m", "would replace the model"),
    ],
)
def test_bad_input_gets_a_message(run, line, message):
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    printed = run(line, status=2)
    assert message in printed.err
    assert not printed.out
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


@pytest.mark.parametrize(
    ("name", "options", "least"),
    [
        ("winequality-red.csv", "--target quality --formulation epsilon-tube", {"r2": 0.5}),
        ("penguins.csv", "--target species --ignore island,sex --drop-missing", {"accuracy": 0.98}),
    ],
)
def test_public_tables(run, data_file, name, options, least):
    path, drop = data_file(name), "--drop-missing" * ("--drop-missing" in options)
    assert run(f"fit {options} --kernel rbf --scale --model m --json", path)["certified"]
    found = run(f"predict {drop} --json m", path)
    assert all(found[key] > value for key, value in least.items())
    assert run(f"audit {drop} --json m", path)["certified"]


def python(*arguments, **settings):
    environment = os.environ | {"PYTHONPATH": str(Path(svmqp.__file__).parents[1])}
    return subprocess.Popen(
        [sys.executable, *arguments], env=environment, stderr=subprocess.PIPE, text=True, **settings
    )


def test_help_loads_nothing_heavy():
    script = (
        "import sys, svmqp.cli; svmqp.cli.main(['fit', '--help']);"
        "sys.exit(len({'numba', 'sklearn', 'pandas', 'matplotlib'} & set(sys.modules)))"
    )
    process = python("-c", script, stdout=subprocess.PIPE)
    assert "soft-margin" in process.communicate()[0]
    assert process.returncode == 0


@pytest.mark.parametrize("module", ["numpy", "cvxpy", "sklearn"])
def test_ctrl_c_is_quiet_while_the_command_loads(module):
    script = f"""
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Finder:
    def find_spec(name, *_):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Finder)
runpy.run_module("svmqp", run_name="__main__")
"""
    process = python("-c", script, "fit", "iris")
    assert (process.communicate()[1], process.returncode) == ("", 130)


@pytest.mark.skipif(os.name != "posix", reason="uses a named pipe and signals")
def test_ctrl_c_and_a_closed_pipe_are_quiet(run):
    os.mkfifo("slow")
    waiting = python("-m", "svmqp", "fit", "slow")
    with open("slow", "w"):  # Opens once the command is reading.
        waiting.send_signal(signal.SIGINT)
        assert (waiting.communicate()[1], waiting.returncode) == ("", 130)
    run("fit moons.svm --model m")
    cut = python("-m", "svmqp", "predict", "m", "moons.svm", stdout=subprocess.PIPE)
    cut.stdout.close()
    with cut:
        assert (cut.stderr.read(), cut.wait()) == ("", 141)


def test_a_table_needs_no_temporary_folder(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "kind=b").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    (folder / "a.csv").write_text("x,kind\n0,a\n1,a\n3,b\n4,b\n")
    assert main(["fit", str(folder / "a.csv"), "--target", "kind", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["b"] == pytest.approx(-2)


def test_a_remedy_names_the_option_and_not_the_keyword(capsys):
    arguments = ["compare", "moons.svm", "--kernel", "sigmoid", "--backends", "native"]
    assert main(arguments) == 2
    assert "pass --indefinite clip to drop" in capsys.readouterr().err
    assert main([*arguments, "--indefinite", "clip"]) == 0
