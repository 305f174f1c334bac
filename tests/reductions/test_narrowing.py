"""Wide linear problems are solved on narrower features, and keep their optimum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import svmqp
from svmqp.kernels.gram import dense
from svmqp.problems.arguments.inputs import prepare
from svmqp.problems.declarations.declaration import declare
from svmqp.problems.dual_form.iterate import Iterate
from svmqp.reductions.chain import Reduction

rng = np.random.default_rng(0)
Y = np.arange(18) % 3
WIDE = rng.normal(size=(18, 300))
ROWS = {
    "plain": WIDE,
    "shifted": WIDE + 50,
    "repeated": WIDE[np.arange(18) % 15],
    "with an empty row": WIDE * (np.arange(18) > 0)[:, None],
    "of low rank": WIDE[:, :4] @ rng.normal(size=(4, 300)),
    "sparse": sparse.random_array((18, 50_000), density=1e-3, format="csr", rng=rng),
}
FORMULATIONS = {
    "hinge": (svmqp.SoftMargin(0.01), Y > 0),
    "several outputs": (svmqp.CrammerSinger(0.01), Y),
    "ball": (svmqp.SVDD(0.4), None),
}


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("name", FORMULATIONS)
def test_the_optimum_is_that_on_the_gram_matrix(name, rows):
    (formulation, y), X = FORMULATIONS[name], ROWS[rows]
    solution = svmqp.solve(formulation, X, y)
    on_gram = svmqp.solve(formulation, dense(X @ X.T), y, svmqp.Precomputed())
    assert solution.kkt.ok
    assert solution.primal_objective == pytest.approx(on_gram.primal_objective, rel=1e-8)
    assert_allclose(solution.w, X.T @ on_gram.coef, atol=1e-7 * np.abs(solution.w).max())


@pytest.mark.parametrize("rows", ROWS)
def test_the_dual_is_narrow_and_keeps_a_point(rows):
    X = ROWS[rows]
    reduction = Reduction(declare(prepare(svmqp.SoftMargin(), X, Y > 0, None, None)))
    assert reduction.dual.gram.features.shape[1] <= X.shape[0]
    iterate = Iterate(reduction.dual, np.linspace(-1, 1, reduction.dual.size), np.zeros(1))
    point = reduction.simplified_point(iterate)
    assert_allclose(reduction.iterate_at(point).w, iterate.w, atol=1e-10)


@pytest.mark.parametrize("largest", [1e3, 1e6, 1e9])
def test_small_columns_keep_their_digits(largest):
    """XXᵀ has lost them. A huge column acts as one whose weight has no penalty."""
    X = WIDE.copy()
    X[:, 7] *= largest
    solution = svmqp.solve(svmqp.HardMargin(), X, Y > 0)
    assert solution.kkt.ok
    support = solution.coef != 0
    values = X[support] @ solution.w + solution.b
    assert_allclose(values, np.where(Y > 0, 1, -1)[support], atol=1e-8)
    small = np.arange(300) != 7
    assert_allclose(solution.w[small], X[:, small].T @ solution.coef, atol=1e-10)
