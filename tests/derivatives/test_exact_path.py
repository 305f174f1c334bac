"""Exact paths against separate solves, and against paths that are known by hand."""

from dataclasses import dataclass
from itertools import pairwise

import cvxpy as cp
import numpy as np
import pytest
from derivative_cases import ALL, LINEAR_ONLY, problem
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import svmqp
from svmqp.estimators.parameters import rebuilt

SOFT = svmqp.SoftMargin()
RANGES = [
    *((name, "C", (0.01, 30)) for name in ("SoftMargin", "EpsilonTube", "NuTube", "CrammerSinger")),
    *((name, "C", (0.01, 10)) for name in ("WestonWatkins", "OrdinalMargin", "RankMargin", "l1")),
    *((name, "C", (0.01, 10)) for name in ("PrivilegedMargin", "PenalisedIntercept", "signs")),
    *((name, "C", (0.01, 10)) for name in ("quantiles", "multi-task", "twin", "dual only")),
    *((name, "nu", (0.05, 1)) for name in ("NuTube", "OneClass", "SVDD")),
    ("NuMargin", "nu", (0.3, 0.7)),
    ("EpsilonTube", "epsilon", (0, 2)),
    ("quantile", "tau", (0.05, 0.95)),
    ("fairness", "limit", (0, 0.5)),
    ("ridge", "penalty", (0.05, 20)),
]


def check(formulation, X, y, kernel, name, ends, extras=None, segments=2):  # noqa: PLR0913
    """Inside a segment, the path's own point is the optimum, and g is on a line."""
    path = svmqp.exact_path(formulation, X, y, kernel, extras=extras, **{name: ends})
    knots = np.concatenate([ends[:1], path.breakpoints, ends[1:]])
    assert (np.diff(knots) > 0).all()
    for i in np.unique(np.linspace(len(knots) - 2, 0, segments, endpoint=False).astype(int)):
        t = np.reciprocal if path.reciprocal else np.asarray
        values = t(t(knots[i]) + np.array([0.05, 0.5, 0.95]) * np.diff(t(knots[i : i + 2])))
        low, middle, high = (
            svmqp.solve(rebuilt(formulation, {name: value}), X, y, kernel, extras=extras)
            for value in values
        )
        on_path = path.at(values[1])
        assert on_path.kkt.ok
        assert_allclose(on_path.primal_objective, middle.primal_objective, rtol=1e-9, atol=1e-10)
        if on_path.strictly_convex:
            assert_allclose(on_path.values, middle.values, atol=1e-7)
            assert_allclose((low.values + high.values) / 2, middle.values, atol=1e-7)
        # Before any finish has had a chance to mend it.
        dual = path._reduction_at(values[1]).dual
        iterate = path._iterate(dual, float(t(values[1])))
        assert iterate.violations().max() < 1e-8
        assert_allclose(dual.E @ iterate.x, dual.e, atol=1e-8)
    return path


@pytest.mark.parametrize(("case", "name", "ends"), RANGES)
def test_each_kind_of_parameter(case, name, ends):
    X, y, extras = problem(ALL[case], 0)
    kernel = svmqp.Linear() if case in LINEAR_ONLY else svmqp.RBF(1.0)
    assert len(check(ALL[case], X, y, kernel, name, ends, extras).breakpoints)


@pytest.mark.parametrize("kind", ["grid", "repeats", "conflicts"])
@settings(max_examples=5)
@given(
    seed=st.integers(0, 1000),
    case=st.sampled_from(["SoftMargin", "EpsilonTube", "CrammerSinger", "quantile"]),
    kernel=st.sampled_from([svmqp.Linear(), svmqp.RBF(0.5), svmqp.Polynomial(2, 0.5, 1.0)]),
)
def test_degenerate_data(kind, seed, case, kernel):
    X, y, _ = problem(ALL[case], seed, 40, kind)
    check(ALL[case], X, y, kernel, "C", (0.01, 100))


@pytest.mark.parametrize("kernel", [svmqp.Linear(), svmqp.RBF(1.0)], ids=str)
def test_the_mixture_of_hastie_and_others(data_file, kernel):
    data = np.load(data_file("esl_mixture.npz"))
    path = check(SOFT, data["x"], data["y"], kernel, "C", (1e-3, 1e4), segments=20)
    # Their training errors at these values.
    C, error = (1e4, 0.27) if kernel == svmqp.Linear() else (1.0, 0.16)
    assert np.mean(path.at(C).predict(data["x"]) != data["y"].ravel()) == pytest.approx(error)


def test_rows_enter_and_leave_the_margin_at_the_breakpoints():
    X, y, _ = problem(SOFT, 4, 30, "repeats")
    weight = np.random.default_rng(0).uniform(0.5, 2, 30) * (np.arange(30) != 12)
    path = svmqp.exact_path(SOFT, X, y, svmqp.RBF(1.0), sample_weight=weight, C=(0.05, 50))
    knots = np.concatenate([[0.05], path.breakpoints, [50]])
    margins = [
        set(svmqp.solve(svmqp.SoftMargin(C), X, y, svmqp.RBF(1.0), sample_weight=weight).on_margin)
        for C in (knots[1:] + knots[:-1]) / 2
    ]
    assert len(margins) > 10
    for i, (before, after) in enumerate(pairwise(margins)):
        assert before != after
        assert (set(path.entering[i]), set(path.leaving[i])) == (after - before, before - after)


def test_a_path_in_a_reciprocal_is_told_as_the_parameter_grows():
    X, _, _ = problem(SOFT, 4)
    path = svmqp.exact_path(svmqp.OneClass(), X, kernel=svmqp.RBF(0.5), nu=(0.1, 0.5))
    assert path.reciprocal
    for nu, entering, leaving in zip(path.breakpoints, path.entering, path.leaving, strict=True):
        before, after = (set(path.at(nu + h).on_margin) for h in (-1e-6, 1e-6))
        assert (set(entering), set(leaving)) == (after - before, before - after)


def test_an_empty_margin_by_hand():
    """w is 6C, then 1/2 while the outer pair is on the margin, then 2C, and at last 1."""
    path = svmqp.exact_path(SOFT, [[-2.0], [-1], [1], [2]], [0, 0, 1, 1], C=(0.01, 10))
    assert_allclose(path.breakpoints, [1 / 12, 1 / 4, 1 / 2])
    assert [rows.tolist() for rows in path.entering] == [[0, 3], [], [1, 2]]
    assert [rows.tolist() for rows in path.leaving] == [[], [0, 3], []]
    assert_allclose([path.at(C).w[0] for C in (0.05, 0.2, 0.4, 10)], [0.3, 0.5, 0.8, 1])
    assert "3 breakpoints" in str(path)
    assert_allclose(path.to_frame()["C"], path.breakpoints)


@pytest.mark.parametrize("low", [1e-11, 1e-6])
def test_a_long_first_segment_has_no_breakpoint_from_rounding(low):
    X, y, _ = problem(SOFT, 0, 60)
    wide, narrow = (svmqp.exact_path(SOFT, X, y, C=(start, 1)) for start in (low, 0.01))
    assert_allclose(wide.breakpoints, narrow.breakpoints)


def test_a_whole_class_on_the_margin():
    X = np.random.default_rng(0).normal(size=(200, 3))
    path = check(SOFT, X, np.arange(200) % 5 == 0, svmqp.Linear(), "C", (0.01, 100))
    assert_allclose(path.at(1.0).w, 0, atol=1e-9)


@pytest.mark.parametrize(
    ("case", "name"),
    [("SquaredHinge", "C"), ("Logistic", "C"), ("huberised", "delta"), ("SoftMargin", "gamma")],
)
def test_a_curved_path_points_to_the_grid(case, name):
    X, y, _ = problem(ALL[case], 0)
    with pytest.raises(svmqp.InputError, match=r"not piecewise linear.*svmqp\.path"):
        svmqp.exact_path(ALL[case], X, y, svmqp.RBF(1.0), **{name: (0.1, 2)})


def test_a_parameter_that_no_symbol_follows_and_one_that_branches():
    X, y, _ = problem(SOFT, 0)

    def path(cost):
        @dataclass(frozen=True)
        class Indirect(svmqp.Classification):
            C: float = 1.0

            def primal(self, f, data):
                hinge = cp.pos(1 - cp.multiply(data.y, f.values + f.b))
                return cp.Problem(cp.Minimize(f.norm2 / 2 + cost(self.C) * cp.sum(hinge)))

        return svmqp.exact_path(Indirect(), X, y, C=(0.1, 10))

    assert_allclose(path(float).breakpoints, path(lambda C: C).breakpoints)
    with pytest.raises(svmqp.InputError, match="not piecewise linear"):
        path(lambda C: 1.0 if 0.2 < C < 0.3 else C)
    with pytest.raises(svmqp.InputError, match="another branch"):
        path(lambda C: 1.0 if 5 < C < 5.01 else C)
    assert_allclose(path(lambda C: min(C, 10)).breakpoints, path(float).breakpoints)


def test_bad_ranges():
    X, y, _ = problem(SOFT, 0)
    for ends in [(1, 1), (2, 1), [0.1, 1, 10], 1.0, (1, np.inf), ("a", "b"), (1, (2, 3))]:
        with pytest.raises(svmqp.InputError, match="ends of a range"):
            svmqp.exact_path(SOFT, X, y, C=ends)
    with pytest.raises(svmqp.InputError, match="C is 0"):
        svmqp.exact_path(SOFT, X, y, C=(0, 1))
    with pytest.raises(svmqp.InputError, match="no parameter 'nu'"):
        svmqp.exact_path(SOFT, X, y, nu=(0.1, 1))
    with pytest.raises(svmqp.NoSolutionError, match=r"nu is 1\.0, .* at most"):
        svmqp.exact_path(svmqp.NuMargin(), X, y, nu=(0.5, 1))
    with pytest.raises(svmqp.InputError, match=r"from 0\.1 to 1"):
        svmqp.exact_path(SOFT, X, y, C=(0.1, 1)).at(2)
