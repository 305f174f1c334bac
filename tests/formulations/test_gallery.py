"""Each example against a cvxpy problem that is written here, without svmqp."""

import runpy
from functools import cache
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import svmqp

GALLERY = Path(__file__).parents[2] / "examples" / "gallery"
RNG = np.random.default_rng(0)
GROUP = RNG.integers(2, size=60)
X = RNG.normal(size=(60, 5)) + np.outer(GROUP, [1.5, 0, 0, 0, 0])
Y = np.where(X[:, 0] - X[:, 1] + 0.7 * RNG.normal(size=60) > 0.5, 1.0, -1.0)
WEIGHT = RNG.uniform(0.5, 2, 60)
COST = 0.3 * WEIGHT


@cache
def example(file, name):
    return runpy.run_path(str(GALLERY / f"{file}.py"))[name]


def pinball(w, g):
    hinge = 1 - cp.multiply(Y, g)
    return cp.sum_squares(w) / 2 + COST @ cp.maximum(hinge, -0.4 * hinge), []


def huberised(w, g):
    curved, straight = cp.Variable(60), cp.Variable(60, nonneg=True)
    loss = cp.square(curved) / (2 * 0.4) + straight
    return cp.sum_squares(w) / 2 + COST @ loss, [cp.multiply(Y, g) >= 1 - curved - straight]


def quantile(w, g):
    loss = 0.8 * cp.pos(X[:, 2] - g) + 0.2 * cp.pos(g - X[:, 2])
    return cp.sum_squares(w) / 2 + COST @ loss, []


def hinge_with(penalty, constraints):
    def build(w, g):
        xi = cp.Variable(60, nonneg=True)
        return penalty(w) + COST @ xi, [cp.multiply(Y, g) >= 1 - xi, *constraints(w, g)]

    return build


def ridge(w):
    return cp.sum_squares(w) / 2


def covariance(g):
    return (WEIGHT * (GROUP - np.average(GROUP, weights=WEIGHT))) @ g / WEIGHT.sum()


WITH_KERNELS = {
    ("pinball", "Pinball"): ({"tau": 0.4}, pinball),
    ("huberised_hinge", "HuberisedHinge"): ({"delta": 0.4}, huberised),
    ("quantile_regression", "Quantile"): ({"tau": 0.8}, quantile),
    ("fairness", "FairMargin"): (
        {"limit": 0.02},
        hinge_with(ridge, lambda w, g: [cp.abs(covariance(g)) <= 0.02]),
    ),
}
LINEAR_ONLY = {
    ("l1_svm", "L1Margin"): ({}, hinge_with(cp.norm1, lambda w, g: [])),
    ("sign_constrained", "NonnegativeWeights"): ({}, hinge_with(ridge, lambda w, g: [w >= 0])),
}
CASES = WITH_KERNELS | LINEAR_ONLY


def test_every_example_is_covered():
    assert {file.stem for file in GALLERY.glob("*.py")} == {file for file, _ in CASES}


@pytest.mark.parametrize(
    ("case", "linear"),
    [*((case, True) for case in CASES), *((case, False) for case in WITH_KERNELS)],
    ids=str,
)
def test_solution_and_derived_dual(case, linear):
    parameters, build = CASES[case]
    features = X if linear else np.linalg.cholesky(rbf_kernel(X, gamma=0.2))
    w = cp.Variable(features.shape[1])
    g = features @ w + cp.Variable()
    objective, constraints = build(w, g)
    best = cp.Problem(cp.Minimize(objective), constraints).solve(solver="CLARABEL")

    formulation = example(*case)(C=0.3, **parameters)
    y = X[:, 2] if isinstance(formulation, svmqp.Regression) else Y
    given = formulation, X, y, svmqp.Linear() if linear else svmqp.RBF(0.2)
    per_row = {"sample_weight": WEIGHT, "extras": {"group": GROUP}}
    solution = svmqp.solve(*given, **per_row)
    assert solution.kkt.ok
    assert solution.backend == "native" or case[0] == "l1_svm"
    assert solution.primal_objective == pytest.approx(best, rel=1e-6)
    assert solution.decision_function(X) == pytest.approx(g.value, abs=1e-3)
    dual = svmqp.derive_dual(*given, **per_row)
    assert dual.problem.solve(solver="CLARABEL") == pytest.approx(best, rel=1e-6)
    assert svmqp.audit(solution, X, y, tol=1e-8, **per_row).ok


@pytest.mark.parametrize("case", LINEAR_ONLY, ids=str)
def test_a_kernel_is_refused_where_w_is_used(case):
    with pytest.raises(svmqp.DeclarationError, match="no kernel form"):
        svmqp.solve(example(*case)(), X, Y, kernel=svmqp.RBF(0.2))


def test_the_fairness_constraint_is_stated_with_its_attribute():
    dual = svmqp.derive_dual(example("fairness", "FairMargin")(), X, Y, extras={"group": GROUP})
    assert "cᵢ = yᵢαᵢ + (groupᵢ − mean(group))(γ − β)/n" in str(dual)


@pytest.mark.parametrize("file", sorted(GALLERY.glob("*.py")), ids=lambda file: file.stem)
def test_demo_runs(file, capsys):
    runpy.run_path(str(file), run_name="__main__")
    assert "maximise" in capsys.readouterr().out
