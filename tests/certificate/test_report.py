"""One report on several problems."""

import numpy as np
import pytest
from sklearn.datasets import load_iris

import svmqp
from svmqp.certificate.report import Condition, KKTReport


def report(residual, floor=0.0, convexity="by construction"):
    margin = Condition("primal feasibility", "margin", residual, 0.0, (1,), (0, 1))
    return KKTReport((margin, Condition("gap", "objective", 0.0, floor)), 1e-8, 2.0, 1.0, convexity)


def test_one_problem_s_floor_does_not_excuse_another():
    parts = [report(1e-7, floor=1e-6), report(1e-7, convexity="repaired")]
    assert [part.ok for part in parts] == [True, False]
    whole = KKTReport.of_parts(["a", "b"], parts, [np.array([0, 1]), np.array([5, 7])])
    assert not whole.ok
    assert [c.subject for c in whole.failures] == ["b: margin"]
    assert whole.violators.tolist() == [5, 7]
    assert whole.to_frame()["worst rows"].tolist() == ["1", "7"]
    assert (whole.primal_objective, whole.convexity) == (4.0, "repaired")
    assert KKTReport.of_parts(["a", "b"], [parts[0], report(0.0)]).ok


def test_figures_do_not_read_the_parts():
    whole = KKTReport(report(1.0).conditions, 1e-8, 2.0, 1.0, "verified", names=["a"], reports=None)
    assert (whole.verdict, whole.worst, len(whole)) == ("not certified", 1.0, 1)


def test_a_long_table_prints_its_worst_lines_and_converts_whole():
    parts = [report(0.0)] * 99 + [report(0.5)]
    whole = KKTReport.of_parts([f"p{number}" for number in range(100)], parts)
    lines = str(whole).splitlines()
    assert "not certified in 1 of 100" in lines[0]
    assert "45 of 100" in lines[1]
    assert lines[4].startswith("p99")
    assert len(lines) == 49
    assert len(whole.to_frame()) == 100


def test_a_report_on_one_problem_is_no_empty_sequence():
    with pytest.raises(TypeError, match="no parts"):
        all(part.ok for part in report(1.0))


def test_rows_of_class_pairs_are_the_caller_s():
    X, y = load_iris(return_X_y=True)
    model = svmqp.SVC().fit(X, y)
    rows = model.kkt_.per_row()
    assert rows.index[rows["problem"] == "0 v 2"].tolist() == np.flatnonzero(y != 1).tolist()
    assert model.kkt_.parts["1 v 2"] is model.kkt_[2] is model.solutions_[2].kkt
