"""The checker must fail: each test spoils one condition of a true optimum."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import make_moons

import svmqp
from benchmarks.stress.problems import FORMULATIONS
from svmqp.certificate.checker import Checker
from svmqp.problems.arguments.inputs import prepare
from svmqp.problems.declarations.declaration import declare
from svmqp.problems.general_form.problem import Point, named

X, LABELS = make_moons(40, noise=0.25, random_state=0)
Y = 2.0 * LABELS - 1
C = 2.0


class Optimum:
    """A solution in parts that a test can change. Row 0 has weight zero and shifts the others."""

    def __init__(self, formulation, kernel):
        rows = np.vstack([[9, 9], X + 2])
        labels = np.append(1, Y)
        weight = np.append(0, Y**2)
        self.solution = s = svmqp.solve(formulation, rows, labels, kernel, sample_weight=weight)
        self.declaration = declare(prepare(formulation, rows, labels, kernel, weight))
        self.y = labels
        self.coef = s.coef.copy()
        self.w = s.w
        self.variables = {name: np.array(value) for name, value in s.variables.items()}
        self.multipliers = {name: np.array(value) for name, value in s.multipliers.items()}

    def row(self, role):
        return int(np.flatnonzero(self.solution.roles == role)[-1])

    def set_alpha(self, row, alpha):
        """Change a multiplier, together with all that follows from it."""
        self.multipliers["margin"][row] = alpha
        self.multipliers["slack"][row] = C - alpha
        self.coef[row] = self.y[row] * alpha

    def report(self):
        problem = self.declaration.problem
        z = np.zeros(problem.width)
        multipliers = np.zeros(problem.terms.size)
        for blocks, vector, parts in (
            (problem.variables, z, self.variables),
            (problem.constraints, multipliers, self.multipliers),
        ):
            for block in blocks:
                if block.name in named(blocks, vector):
                    part = parts[block.name]
                    vector[block.span] = part[1:] if part.ndim else part
        # The multiplier of a square is its derivative.
        multipliers = np.where(
            problem.curvature > 0, problem.best_response(problem.terms(z), multipliers), multipliers
        )
        point = Point(z, multipliers, self.coef[1:], (None if self.w is None else self.w[:, None],))
        return (
            Checker(self.declaration, point, "by construction")
            .check(point, 1e-8, exact=True)
            .report
        )

    def failures(self):
        report = self.report()
        assert not report.ok
        assert "not certified" in repr(report)
        return {(c.name, c.subject): c.rows for c in report.failures}


@pytest.fixture(params=[svmqp.Linear(), svmqp.RBF(1.0)], ids=repr)
def optimum(request):
    optimum = Optimum(svmqp.SoftMargin(C), request.param)
    assert optimum.report().ok
    return optimum


def test_a_multiplier_on_a_row_outside_the_margin(optimum):
    row = optimum.row("outside margin")
    optimum.multipliers["margin"][row] = 1e-6
    assert optimum.failures()["complementary slackness", "margin"] == (row,)


def test_a_multiplier_that_disagrees_with_coef(optimum):
    row = optimum.row("on margin")
    optimum.multipliers["margin"][row] *= 1.001
    failures = optimum.failures()
    assert failures["stationarity", "coef"] == failures["stationarity", "xi"] == (row,)


def test_a_shifted_intercept(optimum):
    optimum.variables["b"] += 1e-6
    failures = optimum.failures()
    pushed_in = failures["primal feasibility", "margin"]
    pushed_out = failures["complementary slackness", "margin"]
    assert set(pushed_in + pushed_out) <= set(optimum.solution.support)
    assert (set(optimum.y[list(pushed_in)]), set(optimum.y[list(pushed_out)])) == ({-1}, {1})


def test_a_negative_multiplier(optimum):
    row = optimum.row("outside margin")
    optimum.set_alpha(row, -1e-6)
    assert optimum.failures()["dual feasibility", "margin"] == (row,)


def test_a_multiplier_above_its_bound(optimum):
    row = optimum.row("inside margin")
    optimum.set_alpha(row, C + 1e-6)
    assert optimum.failures()["dual feasibility", "slack"] == (row,)


def test_a_multiplier_just_short_of_its_bound(optimum):
    row = optimum.row("inside margin")
    optimum.set_alpha(row, C - 1e-12)
    assert optimum.failures() == {("complementary slackness", "slack"): (row,)}


def test_the_equality(optimum):
    row = optimum.row("on margin")
    optimum.set_alpha(row, optimum.multipliers["margin"][row] + 1e-6)
    assert ("stationarity", "b") in optimum.failures()


def test_a_negative_slack(optimum):
    row = optimum.row("outside margin")
    optimum.variables["xi"][row] = -1e-6
    assert optimum.failures()["primal feasibility", "slack"] == (row,)


def test_a_needless_slack_opens_the_gap(optimum):
    optimum.variables["xi"][optimum.row("inside margin")] += 1e-3
    assert ("gap", "objective") in optimum.failures()


def test_weights_that_the_multipliers_do_not_give():
    optimum = Optimum(svmqp.SoftMargin(C), svmqp.Linear())
    optimum.w = optimum.w + np.array([0, 1e-4])
    assert optimum.failures()["stationarity", "w"] == (1,)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_point_that_is_not_finite(optimum, value):
    optimum.variables["b"] += value
    with np.errstate(all="ignore"):
        assert optimum.failures()


@pytest.mark.parametrize("name", FORMULATIONS)
def test_every_part_of_every_formulation_is_checked(name):
    optimum = Optimum(getattr(svmqp, name)(), svmqp.RBF(5.0))
    assert optimum.report().ok
    for part in (optimum.coef, *optimum.variables.values(), *optimum.multipliers.values()):
        place = -1 if part.ndim else ()
        original = part[place]
        for change in (-1e-5, 1e-5):
            part[place] = original + change
            assert optimum.failures()
        part[place] = original


def test_residuals_do_not_depend_on_the_units():
    def raw_residual(unit):
        formulation = svmqp.EpsilonTube(unit, 0.1 * unit)
        loose = svmqp.Cvxpy("OSQP", eps_abs=1e-3, eps_rel=1e-3)
        return svmqp.solve(formulation, X, unit * Y, backend=loose, polish=False).kkt.worst

    assert raw_residual(1.0) > 1e-6
    assert raw_residual(2.0**20) == pytest.approx(raw_residual(1.0), rel=1e-6)


def test_nothing_is_certified_above_the_highest_floor(optimum):
    report = optimum.report()
    blurred = (report.conditions[0]._replace(floor=2e-5), *report.conditions[1:])
    assert not replace(report, conditions=blurred).ok


@pytest.mark.parametrize(
    ("kernel", "memory", "convexity"),
    [
        (svmqp.RBF(1.0), 2e9, "by construction"),
        (lambda a, b: a @ b.T, 2e9, "verified"),
        (lambda a, b: a @ b.T, 9e6, "assumed"),
    ],
)
def test_the_report_says_how_convexity_is_known(kernel, memory, convexity):
    with svmqp.configure(memory_limit=memory):
        s = svmqp.solve(svmqp.SoftMargin(0.1), *make_moons(1100, random_state=0), kernel)
    assert (s.kkt.ok, s.kkt.convexity) == (True, convexity)
    assert s.kkt.verdict == ("stationary" if convexity == "assumed" else "optimal")


def test_the_per_row_view():
    s = svmqp.solve(svmqp.SoftMargin(C), X, Y)
    view = s.kkt.per_row()
    margin = Y * (X @ s.w + s.b)
    np.testing.assert_allclose(
        view[["alpha", "functional margin", "geometric margin", "slack"]].T,
        [Y * s.coef, margin, margin / np.linalg.norm(s.w), np.maximum(1 - margin, 0)],
        atol=1e-12,
    )
    assert ((view["role"] == "misclassified") == (margin < 0)).all()
