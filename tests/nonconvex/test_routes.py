"""Every route gives a non-convex formulation the stationary point that `solve` does."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svmqp
from benchmarks.nonconvex import noisy_rows
from examples.gallery.laplacian_svm import LaplacianMargin
from examples.gallery.universum import Universum
from svmqp.cli import main

X, Y = noisy_rows(40)
KERNEL = svmqp.RBF(0.05)
RAMP = svmqp.RampMargin(C=3.0, s=0.0)


class ClaimsRowwise(svmqp.RampMargin):
    rowwise = True


def fresh(formulation=RAMP, rows=slice(None)):
    return svmqp.solve(formulation, X[rows], Y[rows], KERNEL)


def test_class_pairs_are_solved_each_by_itself():
    three = np.arange(40) % 3
    model = svmqp.Classifier(ClaimsRowwise(3.0, 0.0), KERNEL).fit(X, three)
    assert model.kkt_.verdict == "stationary"
    for solution, rows in zip(model.solutions_, model.rows_, strict=True):
        assert_allclose(solution.trace, svmqp.solve(RAMP, X[rows], three[rows], KERNEL).trace)


def test_a_path_and_a_search_start_each_value_afresh():
    values = [0.3, 100.0, 3.0]
    for C, solution in zip(values, svmqp.path(RAMP, X, Y, KERNEL, C=values), strict=True):
        assert_allclose(solution.trace, fresh(replace(RAMP, C=C)).trace)

    def mean_margin(model, rows, labels):
        return np.mean(labels * model.decision_function(rows))

    found = svmqp.search(RAMP, X, Y, kernel=KERNEL, C=values[1:], cv=2, scoring=mean_margin)
    expected = cross_val_score(svmqp.Classifier(RAMP, KERNEL), X, Y, cv=2, scoring=mean_margin)
    assert found.cv_results_["mean_test_score"][1] == pytest.approx(expected.mean())


def test_every_left_out_row_is_solved_for():
    few = np.arange(12)
    left_out = svmqp.leave_one_out(ClaimsRowwise(3.0, 0.0), X[few], Y[few], KERNEL)
    assert len(left_out.refitted) == 12
    assert left_out.decisions[0] == pytest.approx(fresh(rows=few[1:]).decision_function(X[:1])[0])


def test_a_stream_equals_a_fit_on_its_rows():
    stream = svmqp.IncrementalClassifier(RAMP, KERNEL)
    stream.partial_fit(X[:20], Y[:20]).partial_fit(X[20:], Y[20:])
    assert_allclose(stream.solutions_[0].trace, fresh().trace)


def test_compare_and_problem_take_the_final_convex_problem():
    comparison = svmqp.compare(RAMP, X, Y, KERNEL, backends=("native", "clarabel"))
    objective = fresh().primal_objective
    assert comparison.agree
    assert "final convex problem" in str(comparison)
    assert comparison.solutions[0].kkt.verdict == "stationary"
    assert comparison.solutions[0].primal_objective == pytest.approx(objective)
    assert svmqp.problem(RAMP, X, Y, KERNEL).solve("CLARABEL") == pytest.approx(objective)


def test_the_dual_is_that_of_the_final_convex_problem():
    dual = svmqp.derive_dual(RAMP, X, Y, KERNEL)
    assert "final convex problem" in str(dual)
    assert dual.problem.solve("CLARABEL") == pytest.approx(fresh().primal_objective)


def test_an_audit_tells_a_stationary_point_from_the_first_round():
    assert svmqp.audit(fresh(), X, Y).verdict == "stationary"
    first = fresh(svmqp.SoftMargin(RAMP.C))
    report = svmqp.audit(RAMP, X, Y, kernel=KERNEL, coef=first.coef, b=first.b)
    assert not report.ok
    assert report.primal_objective == pytest.approx(fresh().trace[0])


def test_derivatives_follow_the_stationary_point():
    formulation = svmqp.TransductiveMargin(X[15:], C=3.0, s=-0.2)

    def g(C):
        return fresh(replace(formulation, C=C), slice(15)).decision_function(X)

    found = svmqp.sensitivity(formulation, X[:15], Y[:15], KERNEL)
    assert found.solution.kkt.verdict == "stationary"
    expected = (g(3.0001) - g(2.9999)).sum() / 0.0002
    assert found.gradient(X, np.ones(40)).parameters["C"] == pytest.approx(expected, rel=1e-5)


def test_a_saved_model_keeps_its_trace_and_verdict(tmp_path):
    solution = fresh(svmqp.TransductiveMargin(X[15:]), slice(15))
    svmqp.save(solution, tmp_path / "model")
    loaded = svmqp.load(tmp_path / "model")
    assert_allclose(loaded.trace, solution.trace)
    assert_allclose(loaded.decision_function(X), solution.decision_function(X))
    assert loaded.kkt.verdict == "stationary"


def test_the_command_line_scales_unlabelled_points_as_it_does_the_rows(tmp_path, capsys):
    table = pd.DataFrame(5 * X + 1).add_prefix("x")
    table[:15].assign(label=Y[:15]).to_csv(tmp_path / "rows.csv", index=False)
    table[15:].iloc[:, ::-1].to_csv(tmp_path / "points.csv", index=False)
    files = [str(tmp_path / "rows.csv"), "--unlabelled", str(tmp_path / "points.csv")]
    options = "--target label --formulation transductive-margin --scale --kernel linear --json"
    assert main(["fit", *files, *options.split()]) == 0
    scaled = (X - X[:15].mean(axis=0)) / X[:15].std(axis=0)
    expected = svmqp.solve(svmqp.TransductiveMargin(scaled[15:]), scaled[:15], Y[:15])
    assert_allclose(json.loads(capsys.readouterr().out)["trace"], expected.trace)


def test_nothing_scales_the_rows_without_the_unlabelled_points():
    model = svmqp.Classifier(svmqp.TransductiveMargin(X[20:]))
    inner_search = GridSearchCV(model, {"formulation__C": [1.0]}, cv=2, error_score="raise")
    for fit in (
        make_pipeline(StandardScaler(), model).fit,
        make_pipeline(StandardScaler(), inner_search).fit,
        make_pipeline(StandardScaler(), svmqp.IncrementalClassifier(model.formulation)).fit,
        partial(svmqp.search, model, C=[1.0], scale=True),
        partial(svmqp.search, svmqp.TransductiveMargin(), unlabelled=[X[20:]], scale=True),
    ):
        with pytest.raises(svmqp.InputError, match="not the points of unlabelled"):
            fit(X[:20], Y[:20])
    assert make_pipeline("passthrough", model).fit(X[:20], Y[:20])[-1].kkt_.ok


@pytest.mark.parametrize("formulation", [LaplacianMargin, Universum])
def test_nor_without_the_points_of_a_gallery_formulation(formulation):
    pipeline = make_pipeline(StandardScaler(), svmqp.Classifier(formulation(X[20:])))
    with pytest.raises(svmqp.InputError, match="not the points of"):
        pipeline.fit(X[:20], Y[:20])


@pytest.mark.parametrize("fit", [svmqp.solve, lambda f, X, y: svmqp.Classifier(f).fit(X, y)])
def test_unlabelled_points_may_be_a_table_with_the_columns_of_the_rows(fit, tmp_path):
    table = pd.DataFrame(X).add_prefix("x")
    model = fit(svmqp.TransductiveMargin(table[15:]), table[:15], Y[:15])
    svmqp.save(model, tmp_path / "model")
    expected = svmqp.solve(svmqp.TransductiveMargin(X[15:]), X[:15], Y[:15]).decision_function(X)
    assert_allclose(svmqp.load(tmp_path / "model").decision_function(table), expected)
    for points, message in (table.iloc[:, ::-1], "the columns"), (X[:, :3], "3 columns; give 10"):
        with pytest.raises(svmqp.InputError, match=f"unlabelled has {message}"):
            fit(svmqp.TransductiveMargin(points), table[:15], Y[:15])
        with pytest.raises(svmqp.InputError, match=f"unlabelled has {message}"):
            svmqp.IncrementalClassifier(svmqp.TransductiveMargin(points)).partial_fit(table, Y)


def test_the_trace_is_plotted():
    solution = fresh()
    assert len(solution.trace) > 1
    ax = svmqp.plot.trace(solution, ax=Figure().subplots())
    assert_allclose(ax.lines[0].get_ydata(), solution.trace)
    model = clone(svmqp.Classifier(RAMP)).fit(X, np.arange(40) % 3)
    assert len(svmqp.plot.trace(model, ax=Figure().subplots()).lines) == 3
    with pytest.raises(svmqp.InputError, match="convex = False"):
        svmqp.plot.trace(fresh(svmqp.SoftMargin()))


@pytest.mark.parametrize(
    "call",
    [
        lambda: svmqp.exact_path(RAMP, X, Y, KERNEL, C=(1, 2)),
        lambda: svmqp.linear_system(RAMP, X, Y, KERNEL),
    ],
)
def test_what_needs_one_optimum_is_refused(call):
    with pytest.raises(svmqp.DeclarationError, match="convex = False"):
        call()
