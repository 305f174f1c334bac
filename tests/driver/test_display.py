import csv
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import svmqp
from svmqp.cli.output import Table
from svmqp.tabular import csv_text, printable

X = np.array([[0.0], [1], [3], [4]])
Y = [0, 0, 1, 1]
AWKWARD = "<script>alert(1)</script> & $x_1$ 50% \\input{a} \x1b[2J"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def results():
    solution = svmqp.solve(svmqp.SoftMargin(10), X, Y)
    return [solution, solution.kkt, svmqp.compare(svmqp.SoftMargin(10), X, Y, backends="native")]


def test_every_form_has_a_row_for_each_record():
    for result in results():
        size = len(result.records())
        assert len(str(result).splitlines()) == len(result.heading()) + 2 + size
        assert Page(result._repr_html_()).tags.count("tr") == 1 + size
        assert result.to_latex().count("\\\\\n") == 1 + size
        assert result.to_latex().isascii()
        assert len(result.to_frame()) == size
        assert next(csv.reader(io.StringIO(result.to_csv()))) == list(result.to_frame())


def test_csv_keeps_numbers_in_full():
    table = Table([], [{"a": 1 / 3, "b": None}, {"a": np.float64(-2e-300), "c": "x,y"}])
    assert table.to_csv() == 'a,b,c\n0.3333333333333333,,\n-2e-300,,"x,y"\n'


def test_users_text_stays_text():
    table = Table([AWKWARD], [{AWKWARD: AWKWARD}, {AWKWARD: "[1]"}])
    assert "\x1b" not in str(table)
    page = Page(table._repr_html_())
    assert "script" not in page.tags
    assert page.text.count(printable(AWKWARD)) == 3
    latex = table.to_latex()
    assert r"\& \$x\_1\$ 50\% \textbackslash{}input\{a\}" in latex
    assert "{}[1]" in latex


@pytest.mark.parametrize(
    ("cell", "written"),
    [
        ("=1+1", "'=1+1"),
        ("@A1", "'@A1"),
        (" -A1", "' -A1"),
        ("-1", "-1"),
        ("+", "+"),
        (-2.5, "-2.5"),
    ],
)
def test_csv_cells_are_never_formulas(cell, written):
    assert csv_text(["h"], [[cell]]) == f"h\n{written}\n"


@given(st.text(min_size=1))
def test_any_text_is_one_printable_cell(text):
    table = Table([], [{"name": text, "n": 1}])
    assert all(line.isprintable() for line in str(table).split("\n"))
    assert len(str(table).split("\n")) == 3
    assert Page(table._repr_html_()).tags.count("td") == 2


def test_an_empty_table_is_its_heading():
    assert str(Table(["nothing"], [])) == "nothing"
