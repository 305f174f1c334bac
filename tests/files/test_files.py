import bz2
import gzip
import lzma
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.datasets import make_blobs

import svmqp
from svmqp.files import FileError, read_libsvm_model
from svmqp.files.datasets.dataset import DataColumns
from svmqp.files.datasets.libsvm_data import read_libsvm
from svmqp.files.datasets.tables import TableOptions, read_table
from svmqp.files.opening import writing

TABLE = "kind,a,b\nx,1.5,2\ny,-3,4e2\nx,5,6\n"
BARE = "1.5,2,x\n-3,4e2,y\n5,6,x\n"
ARFF = "% Notes\n@relation r\n@attribute kind {x,y}\n@attribute a real\n@attribute b real\n@data\n"
NOTED = "kind,a,b,note\nx,1.5,2,{}\ny,-3,4e2,{}\nx,5,6,{}\n"
ROWS = "+1 1:0.5 3:2\n-1 2:-1\n+1\n"


@pytest.fixture
def table(tmp_path):
    def read(text, suffix=".csv", **settings):
        path = tmp_path / f"t [1]*=a{suffix}"
        path.write_bytes(text.encode(settings.get("encoding", "utf-8")))
        return read_table(path, TableOptions(**{"target": "kind"} | settings))

    return read


@pytest.fixture
def rows(tmp_path):
    def read(text, like=None):
        (tmp_path / "rows").write_bytes(text.encode())
        return read_libsvm(tmp_path / "rows", like)

    return read


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (TABLE, {}),
        ("\ufeff" + TABLE.replace("\n", "\r\n"), {}),
        (TABLE.replace("\n", "\r\n", 2), {}),
        (TABLE.replace(",", "\t"), {"encoding": "utf-16"}),
        (TABLE.replace(",", ", "), {}),
        (TABLE.replace(",", ";").replace(".", ","), {"decimal": ","}),
        (TABLE.replace("\n", ",\n") + ",,,\n \n", {}),
        (TABLE.replace("kind", '"KIND"'), {}),
        (TABLE.replace(",", ";").replace(".", ","), {}),
        (TABLE.replace(",", "|"), {}),
        ("kind\ta  b\nx\t\t1.5 2\ny\t-3 4e2\t\nx 5 6\n", {"separator": "space"}),
        ("  kind    a   b\n     x  1.5   2 \n     y   -3 4e2\n     x    5   6\n", {}),
        ("'kind','a','b'\n'x',1.5,2\n'y',-3,4e2\n'x',5,6\n", {}),
        (ARFF + TABLE.partition("\n")[2], {"suffix": ".arff"}),
        ("Each kind of fruit, by size,,\n,,\n" + TABLE, {}),
        ("Kind\n" + TABLE, {}),
        (TABLE.replace("x", "'x'"), {}),
        ('"two\nlines",kind,a,b\n,x,1.5,2\n,y,-3,4e2\n,x,5,6\n', {"ignore": ["two\nlines"]}),
        (TABLE, {"target": "1", "header": True}),
        (NOTED.format("'tis", "fine", "dogs'"), {"ignore": ["note"]}),
        (NOTED.format('5" nail', '"two\nlines, ""so"""', "a;b|c"), {"ignore": ["note"]}),
        (NOTED.replace(",", "\t").format("a,b", "c,d", "e,f"), {"ignore": ["note"]}),
        (NOTED.replace("note", "a;b").format(1, 2, "x" * 200_000), {"ignore": ["a;b"]}),
        ("Exported today\n" + TABLE, {}),
        ("Report,,\n,,\n" + TABLE, {"skip_rows": 2}),
        (",kind,a,b\n0,x,1.5,2\n1,y,-3,4e2\n2,x,5,6\n", {"ignore": [""]}),
        ("b,note,a,kind\n2,,1.5,x\n4e2,ok,-3,y\n6,,5,x\n", {"features": ["a", "b"]}),
    ],
)
def test_forms_of_one_table(table, text, settings):
    data = table(text, **settings)
    assert data.X.tolist() == [[1.5, 2], [-3, 400], [5, 6]]
    assert (data.y.tolist(), data.columns.names) == (["x", "y", "x"], ("a", "b"))


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (TABLE.replace("-3", "low"), {}, "row 2, column 'a': 'low'.*--features"),
        (TABLE.replace("-3", "inf"), {}, "row 2, column 'a': 'inf'"),
        (TABLE.replace("-3", "1_0"), {}, "row 2, column 'a'"),
        (TABLE.replace("-3", "NA"), {}, "row 2, column 'a'.*missing.*--drop-missing"),
        (TABLE.replace("y", ""), {}, "row 2, column 'kind'.*missing"),
        (TABLE.replace("y", "#N/A"), {}, "row 2, column 'kind'.*missing"),
        (TABLE.replace("1.5", '"1,500"'), {}, "thousands separators"),
        (TABLE.replace(",", ";"), {"decimal": ","}, "row 1, column 'a'"),
        (TABLE, {"labels": "numbers"}, "row 1, column 'kind': 'x'"),
        (TABLE, {"target": None}, "--target.*'kind', 'a', 'b'"),
        (TABLE, {"target": "z"}, "no column 'z'"),
        (TABLE, {"features": ["a", "kind"]}, "names the target"),
        (TABLE.replace(",b", ",a"), {}, "2 columns named 'a'"),
        (TABLE.replace(",a", ","), {}, "column 2 has no name"),
        (TABLE.replace("-3,", ""), {}, "same number of cells"),
        (TABLE.replace("-3,", "-3,7,"), {}, "same number of cells"),
        (TABLE + "y,1,1\ny,2,2\nTotal,6.5,411\n", {}, "row 6 is the total"),
        (NOTED.format('"tis', "fine", 'dogs"'), {"ignore": ["note"]}, "line 2: a quote joins"),
        (NOTED.format(1, 2, '"3'), {"ignore": ["note"]}, "quote that is not closed"),
        (NOTED.format(1, 2, 3).replace("-3,", ""), {"ignore": ["note"]}, "line 3.*3 cells"),
        (TABLE.replace("-3", "-3\0007"), {}, "NUL"),
        (ARFF + "x,?,2\n", {"suffix": ".arff"}, "row 1, column 'a'.*missing"),
        (ARFF + "z,1,2\n", {"suffix": ".arff"}, "line 7.*'z' for 'kind'"),
        (BARE, {"target": "x"}, "line 1.*may be a row.*--target 3"),
        (BARE, {"target": "y"}, "line 2.*may be a row"),
        ("0,1,x\n2,3,y\n4,5,x\n", {"target": "x"}, "may be a row"),
        (BARE, {"target": "1.5", "features": ["2"]}, "may be a row"),
        ("1,7\n2,3\n", {"target": None, "needs_target": False}, "--no-header"),
        ("0,1,2\n5,6,1\n", {"target": "2"}, "may be a header or a row"),
        ("Fruit\n" + BARE, {"target": "3"}, "line 2.*--skip-rows"),
        ("Fruit,,\n" + BARE, {"target": "3"}, "'Fruit'.*--skip-rows"),
        (BARE.replace("x", "x;z", 1), {"target": "3"}, "--separator"),
        (BARE, {"target": "1"}, "row 1, column '3'.*--ignore"),
        (TABLE, {"target": "1"}, "row 1, column '2'.*--header"),
        ("kind,a,b\n", {}, "no data rows"),
        ("", {}, "no data rows"),
    ],
)
def test_a_faulty_table_is_refused_with_the_place(table, text, settings, message):
    with pytest.raises(FileError, match=message):
        table(text, **settings)


@pytest.mark.parametrize("separator", [",", "\t", ";", "   "])
def test_a_table_with_no_header_keeps_its_first_row(table, separator):
    data = table(BARE.replace(",", separator), ".data", target="3")
    assert (data.X.tolist(), data.y.tolist()) == ([[1.5, 2], [-3, 400], [5, 6]], ["x", "y", "x"])
    assert "no header" in data.notes[0]


def test_a_space_in_the_name_of_the_only_column(table):
    assert table("my a\n1\n2\n", target=None, needs_target=False).X.tolist() == [[1], [2]]


def test_headers_of_numbers(table):
    assert table("0,1,kind\n5,6,x\n").X.tolist() == [[5, 6]]
    assert table("0,1,2\n5,6,7\n", target="2", header=True).y.tolist() == [7]
    assert table("0,1,2\n5,6,7\n", target="2", header=False).y.tolist() == [1, 6]
    assert table("400.5,410,kind\n5,6,x\n", header=True).X.tolist() == [[5, 6]]


def test_lines_above_the_header_are_reported(table):
    assert "header is line 3" in table("Report,,\n,,\n" + TABLE).notes[0]


def test_truth_values_are_numbers_in_features_and_words_in_labels(table):
    data = table("kind,a,b\nTRUE,TRUE,NA\nTRUE,TRUE,FALSE\nFALSE,FALSE,TRUE\n", drop_missing=True)
    assert (data.X.tolist(), data.y.tolist()) == ([[1, 0], [0, 1]], ["TRUE", "FALSE"])


def test_a_very_wide_table(table):
    X = np.random.default_rng(0).integers(9, size=(3, 30_000))
    rows = [[*(f"g{j}" for j in range(X.shape[1])), "kind"], *([*row, "x"] for row in X.tolist())]
    assert table("\n".join(",".join(map(str, row)) for row in rows)).X.tolist() == X.tolist()


def test_dropped_rows_are_named_and_the_rest_keep_their_numbers(table):
    data = table(TABLE.replace("-3", "?"), drop_missing=True)
    assert data.rows.tolist() == [0, 2]
    assert data.notes[0].endswith("missing values: 2")


def test_labels_are_numbers_only_if_nothing_is_lost(table):
    assert table("kind,a\n+1,0\n-1.0,1\n").y.tolist() == [1, -1]
    assert table("kind,a\n007,0\n7,1\n").y.tolist() == ["007", "7"]
    assert table("kind,a\nNone,0\ne\u0301,1\n").y.tolist() == ["None", "é"]


@pytest.mark.parametrize("twin", ["Yes", "yes.", "\uff59es", "y es"])
def test_labels_that_look_alike_are_not_silently_two_classes(table, twin):
    text = f"kind,a\nyes,0\nno,1\n{twin},2\n"
    with pytest.raises(FileError, match=r"row 3.*'yes'.*--exact-labels"):
        table(text)
    assert table(text, exact_labels=True).y.tolist() == ["yes", "no", twin]


def test_a_sum_in_one_column_is_data(table):
    assert len(table("kind,a\nx,1\nx,2\nx,3\ny,4\ny,10\n").rows) == 5


def test_a_wrong_encoding_is_named(tmp_path):
    (tmp_path / "t.csv").write_bytes(TABLE.replace("x", "é").encode("cp1252"))
    with pytest.raises(FileError, match="--encoding"):
        read_table(tmp_path / "t.csv", TableOptions("kind"))


@given(arrays(float, (3, 2), elements=st.floats(-1e300, 1e300)), st.sampled_from(",;\t"))
def test_numbers_are_read_to_the_last_bit(tmp_path_factory, X, mark):
    folder = tmp_path_factory.mktemp("exact")
    lines = [mark.join("yab"), *(mark.join(map(repr, [1, *row])) for row in X.tolist())]
    (folder / "t.csv").write_text("\n".join(lines))
    (folder / "t.svm").write_text("".join(f"1 1:{a!r} 2:{b!r}\n" for a, b in X.tolist()))
    assert read_table(folder / "t.csv", TableOptions("y")).X.tolist() == X.tolist()
    assert read_libsvm(folder / "t.svm").X.toarray().tolist() == X.tolist()


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".XZ", lzma)])
def test_compressed_rows_whole_and_cut_short(tmp_path, suffix, module):
    path, packed = tmp_path / f"rows{suffix}", module.compress(ROWS.encode())
    path.write_bytes(packed)
    data = read_libsvm(path)
    assert data.X.toarray().tolist() == [[0.5, 0, 2], [0, -1, 0], [0, 0, 0]]
    assert data.y.tolist() == [1, -1, 1]
    path.write_bytes(packed[:-9])
    with pytest.raises(FileError, match="cut short"):
        read_libsvm(path)


def test_a_test_file_is_numbered_as_its_model_was(rows):
    from_zero = rows("1 0:1 2:1\n").columns
    assert rows("1 1:7\n", from_zero).X.toarray().tolist() == [[0, 7, 0]]
    assert rows("1 1:7\n", rows(ROWS).columns).X.toarray().tolist() == [[7, 0, 0]]
    assert rows("1 3:7\n", DataColumns(3)).X.toarray().tolist() == [[0, 0, 7]]
    with pytest.raises(FileError, match="--first-index"):
        rows("1 1:7\n", DataColumns(3))
    with pytest.raises(FileError, match="feature 0"):
        rows("1 0:7\n", rows(ROWS).columns)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROWS + "\n1 2:x\n", "line 5"),
        (ROWS + "1 2:1 1:1\n", "line 4"),
        (ROWS + "1 2000000000:1\n", "row 4: feature index 2,000,000,000"),
        (ROWS + "1 99999999999999999999:1\n", "line 4.*too large"),
        (ROWS + "1 2:nan\n", "row 4: feature 2 is nan"),
        (ROWS + "nan 2:1\n", "row 4: the label"),
        (TABLE, "--format csv"),
        ("1 0:1 1:4 2:6 3:1\n-1 0:2 1:6 2:18 3:0\n1 0:3 1:1 2:0 3:1\n", "precomputed kernel"),
        ("1 0:3 1:1 2:0 3:1\n1 0:1 1:4 2:6 3:1\n", "precomputed kernel"),
        ("1\n2\n", "no `index:value`"),
        ("", "no data rows"),
    ],
)
def test_faulty_rows_are_refused_with_the_place(rows, text, message):
    with pytest.raises(FileError, match=message):
        rows(text)


def test_a_feature_that_counts_the_rows_does_not_make_a_kernel(rows):
    assert rows("1 0:1 1:4 2:6\n-1 0:2 1:5 2:9\n").X.toarray().tolist() == [[1, 4, 6], [2, 5, 9]]


def test_a_read_only_file_is_kept(tmp_path):
    path = tmp_path / "kept.svmqp"
    path.write_text("old")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"read-only.*kept\.svmqp"):
        svmqp.save(svmqp.solve(svmqp.SoftMargin(), [[0], [1]], [0, 1]), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(not hasattr(os, "setresuid"), reason="sets the process's user")
def test_a_read_only_folder_is_named_by_the_users_file():
    users, nobody = os.getresuid(), 65534
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o555)
        try:
            if not os.getuid():  # Root may write anywhere.
                os.setresuid(nobody, nobody, 0)
            with pytest.raises(PermissionError, match="/mine"), writing(f"{folder}/mine"):
                pass
        finally:
            os.setresuid(*users)


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")

    def interrupted():
        with writing(path) as file:
            file.write(b"new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def trained(tmp_path, options, classes):
    svmutil = pytest.importorskip("libsvm.svmutil")
    X, y = make_blobs(60, 3, centers=classes, cluster_std=6, random_state=1)
    X, y = np.round(X / 10, 3), np.array([7, -1, 3])[y]
    svmutil.svm_save_model(str(tmp_path / "model"), svmutil.svm_train(y, X, f"-q {options}"))
    return read_libsvm_model(tmp_path / "model"), X, y


@pytest.mark.parametrize(
    ("options", "classes", "parameters"),
    [
        ("-s 0 -t 0 -c 3", 2, {"C": 3}),
        ("-s 0 -t 2 -c 3 -b 1", 3, {"C": 3}),
        ("-s 0 -t 1 -d 2 -r 1 -c 3 -w7 2", 3, {"C": 3, "class_weight": {7: 2}}),
        ("-s 1 -g 2 -n 0.75", 2, {"nu": 0.75}),
        ("-s 2 -n 0.25", 2, {"nu": 0.25}),
        ("-s 3 -c 2 -p 0.5", 3, {"C": 2, "epsilon": 0.5}),
        ("-s 4 -c 2 -n 0.25", 3, {"C": 2, "nu": 0.25}),
    ],
)
def test_models_of_the_real_libsvm(tmp_path, options, classes, parameters):
    file, X, y = trained(tmp_path, f"{options} -e 1e-9", classes)
    told = file.described(X.shape, **parameters)
    assert svmqp.audit(told, X, y, tol=1e-4).ok
    unimplied = {key: parameters[key] for key in ("epsilon", "class_weight") if key in parameters}
    guessed = file.described(X.shape, **unimplied)
    assert guessed.formulation == told.formulation
    assert "imply" in guessed.notes[0]
    rough = trained(tmp_path, f"{options} -e 0.5", classes)[0]
    assert not svmqp.audit(rough.described(X.shape, **parameters), X, y, tol=1e-4).ok


def test_a_libsvm_model_cut_short_is_refused(tmp_path):
    trained(tmp_path, "", 3)
    lines = (tmp_path / "model").read_text().splitlines(keepends=True)
    for end in (0, 2, 8, len(lines) - 1):
        (tmp_path / "model").write_text("".join(lines[:end]))
        with pytest.raises(FileError, match="not a whole LIBSVM model"):
            read_libsvm_model(tmp_path / "model")
