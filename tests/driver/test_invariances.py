"""Changes to the input whose effect on the fitted function is known, for every formulation."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse, stats

import svmqp

FORMULATIONS = [
    svmqp.HardMargin(),
    svmqp.SoftMargin(0.3),
    svmqp.SquaredHinge(2),
    svmqp.NuMargin(0.23),
    svmqp.LeastSquares(2),
    svmqp.EpsilonTube(2, 0.1),
    svmqp.NuTube(2, 0.37),
    svmqp.LeastSquaresRegression(2),
    svmqp.OneClass(0.37),
    svmqp.SVDD(0.37),
]
pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.parametrize("formulation", FORMULATIONS, ids=lambda f: type(f).__name__),
]
few = settings(max_examples=10)
seeds = st.integers(0, 2**32)
kernels = st.sampled_from([svmqp.Linear(), svmqp.RBF(0.3), svmqp.Polynomial(2, 0.2, 1.0)])


def sample(formulation, seed):
    """Features on a binary grid, which a shift by a whole number does not round."""
    random = np.random.default_rng(seed)
    X, y = random.integers(2048, size=(24, 3)) / 1024, np.resize([1.0, -1.0], 24)
    if isinstance(formulation, svmqp.Regression):
        y = np.sin(X @ [1, 2, -1]) + 0.1 * random.normal(size=24)
    else:
        X[:, 0] += 2.25 * (y > 0)
    return X, y, random


def scores(formulation, X, y, kernel=None, at=None, **options):
    s = svmqp.solve(formulation, X, y, kernel, **options)
    assert s.kkt.ok
    return s.decision_function(X if at is None else at)


def assert_same(found, expected):
    assert_allclose(found, expected, rtol=0, atol=1e-7 * np.abs(expected).max())


@few
@given(seeds, kernels)
def test_row_order(formulation, seed, kernel):
    X, y, random = sample(formulation, seed)
    order = random.permutation(len(y))
    first = svmqp.solve(formulation, X, y, kernel)
    second = svmqp.solve(formulation, X[order], y[order], kernel)
    assert_same(second.decision_function(X), first.decision_function(X))
    if first.unique:
        assert sorted(order[second.support]) == first.support.tolist()


@few
@given(seeds, st.booleans(), st.integers(0, 6))
def test_translation(formulation, seed, linear, digits):
    # The one-class SVM separates from the origin, so with a linear kernel it is not invariant.
    linear = linear and not isinstance(formulation, svmqp.OneClass)
    if linear and isinstance(formulation, svmqp.SVDD):
        digits //= 2  # Its b holds the squared distance to the origin.
    X, y, random = sample(formulation, seed)
    shift = random.integers(-(10**digits), 10**digits + 1, 3)
    kernel = None if linear else svmqp.RBF(0.3)
    assert_same(scores(formulation, X + shift, y, kernel), scores(formulation, X, y, kernel))


@few
@given(seeds, kernels)
def test_rotation(formulation, seed, kernel):
    X, y, random = sample(formulation, seed)
    turned = X @ stats.ortho_group.rvs(3, random_state=random)
    assert_same(scores(formulation, turned, y, kernel), scores(formulation, X, y, kernel))


@few
@given(seeds, st.floats(-6, 6))
def test_rescaling_with_the_matching_c(formulation, seed, exponent):
    X, y, _ = sample(formulation, seed)
    factor, matching, growth = 10**exponent, formulation, 1
    if hasattr(formulation, "C"):
        matching = replace(formulation, C=formulation.C / factor**2)
    elif hasattr(formulation, "nu"):
        growth = factor**2
    assert_same(scores(matching, X * factor, y) / growth, scores(formulation, X, y))


@few
@given(seeds, kernels)
def test_label_swap(formulation, seed, kernel):
    X, y, _ = sample(formulation, seed)
    sign = 1 if isinstance(formulation, svmqp.NoveltyDetection) else -1
    assert_same(sign * scores(formulation, X, -y, kernel), scores(formulation, X, y, kernel))


@few
@given(seeds, kernels | st.just(svmqp.RBF("scale")))
def test_a_weight_is_repetition(formulation, seed, kernel):
    X, y, random = sample(formulation, seed)
    weight = random.integers(4, size=len(y))
    weight[:2] = 6
    assert_same(
        scores(formulation, X, y, kernel, sample_weight=weight),
        scores(formulation, X.repeat(weight, axis=0), y.repeat(weight), kernel, at=X),
    )


@few
@given(seeds, kernels, st.sampled_from([sparse.csr_array, sparse.csc_matrix]), st.booleans())
def test_dense_against_sparse(formulation, seed, kernel, layout, wide):
    X, y, random = sample(formulation, seed)
    rare = sparse.random_array((len(y), 5000 if wide else 20), density=0.002, rng=random)
    X = np.hstack([X, rare.toarray()])
    assert_same(scores(formulation, layout(X), y, kernel), scores(formulation, X, y, kernel))
